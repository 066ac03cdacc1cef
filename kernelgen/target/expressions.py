"""Prints constants, conversions and operators, in the ways that C, OpenCL and CUDA share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kernelgen.codegen.nodes import (
    BOOL,
    FOREIGN,
    INT64,
    POINTER,
    Const,
    DType,
    Op,
    Value,
    real_parts,
)
from kernelgen.ir.linear import COMPARISONS
from kernelgen.ir.primitives import TERM_PRODUCT
from kernelgen.ir.random123 import GENERATORS
from kernelgen.target.fragments import ATOM, COMPARISON, MIXED, PRODUCT, SUM, TERNARY, UNARY, Fragment, as_operand
from kernelgen.target.helper_bodies import BODIES
from kernelgen.target.helpers import define_helper, product_macro, wrapping_type
from kernelgen.target.indices import integer_literal
from kernelgen.target.random123 import define_generator

if TYPE_CHECKING:
    from kernelgen.target.statements import Printer


def constant(printer: Printer, value: Const) -> Fragment:
    dtype = value.dtype
    if dtype == BOOL:
        return "1" if value.text == "True" else "0", ATOM
    if dtype.kind in "iu":
        # A signed number is the same when C widens it, but `~5u` and `-5u` would wrap at 32 bits.
        is_unsigned = dtype.kind == "u" and dtype.itemsize >= 4
        return integer_literal(printer, int(value.text), is_unsigned, is_long=dtype == np.uint64)
    if dtype.kind == "c":
        number, real = complex(value.text), np.finfo(dtype).dtype
        parts = [Const(repr(number.real), real), Const(repr(number.imag), real)]
        return printer.call(printer.complex_constructor(dtype), parts)
    return _float_literal(printer, float(value.text), dtype)


def _float_literal(printer: Printer, number: float, dtype: DType) -> Fragment:
    if not math.isfinite(number):
        sign = "-" if number < 0 else ""
        magnitude = printer.nan if math.isnan(number) else printer.infinity
        return f"{sign}({printer.type(dtype)}){magnitude}", UNARY
    text = f"{np.float32(number)!s}f" if dtype == np.float32 else repr(number)
    return text, UNARY if text.startswith("-") else ATOM


def converts_through_int64(source: DType, target: DType) -> bool:
    """Return whether a float goes to a narrow integer by way of int64, to wrap as in NumPy if out of range."""
    return source.kind == "f" and target.kind in "iu" and target.itemsize < 8 and target != np.int32


def conversion(printer: Printer, value: Value, dtype: DType) -> Fragment:
    if dtype.kind == "c":
        return _to_complex(printer, value, dtype)
    if converts_through_int64(value.dtype, dtype):
        return printer.cast(dtype, printer.cast(INT64, printer.value(value)))
    return printer.cast(dtype, printer.value(value))


def _to_complex(printer: Printer, value: Value, dtype: DType) -> Fragment:
    real = np.finfo(dtype).dtype
    parts = real_parts(value) if value.dtype.kind == "c" else [value, Const("0.0", real)]
    converted = [part if part.dtype == real else Op("cast", (part,), real) for part in parts]
    return printer.call(printer.complex_constructor(dtype), converted)


def operation(printer: Printer, op: Op) -> Fragment:
    """Print an operation on scalars, or one on vectors that is spelled as on scalars."""
    name, args = op.name, op.args
    if name.startswith(FOREIGN):
        function = name.removeprefix(FOREIGN)
        return printer.call(function, args) if function.isidentifier() else (printer.filled(function, args), ATOM)
    if name == POINTER:
        return f"&{printer.text(args[0])}", UNARY
    if name in GENERATORS:
        return printer.call(define_generator(printer, name), args)
    if name == "select":
        condition, then, otherwise = (printer.text(arg, MIXED) for arg in args)
        return f"{condition} ? {then} : {otherwise}", TERNARY
    if name == "cast":
        return printer.conversion(args[0], op.dtype)

    if name == TERM_PRODUCT:
        return printer.operation(replace(op, name="*"))
    kind = args[0].dtype.kind
    if name == "+" and kind == "f" and not printer.program.options.fma and (fused := _fused(op)) is not op:
        return printer.value(fused)
    if kind == "c" and name in ("+", "*"):
        return nested_calls(printer, op, lambda step: define_helper(printer, step, op.dtype))
    if name in BODIES[kind]:
        return printer.call(define_helper(printer, name, args[0].dtype, op.dtype), args)
    if name in ("+", "*", "/", "neg"):
        return _real_arithmetic(printer, op)
    if name in COMPARISONS:
        return f"{printer.text(args[0], SUM)} {name} {printer.text(args[1], SUM)}", COMPARISON
    if name in ("and", "or"):
        symbol = " && " if name == "and" else " || "
        return symbol.join(printer.text(arg, COMPARISON) for arg in args), MIXED
    if name in ("&", "|", "^"):
        return f" {name} ".join(printer.text(arg, UNARY) for arg in args), MIXED
    if name in ("shift<<", "shift>>"):
        return _shift(printer, op)
    if name == "not":
        return f"!{printer.text(args[0], ATOM)}", UNARY
    if name == "~":
        return printer.cast(op.dtype, (f"~{printer.text(args[0], ATOM)}", UNARY), op.lanes)
    math_function = {"**": "pow", "mul_add": "fma"}.get(name, name)
    return printer.call(math_function + printer.math_suffix(op.dtype), args)


def _fused(total: Op) -> Value:
    """Return a sum that ends in a `term_product` as a "mul_add", and any other as it is."""
    *leading, last = total.args
    is_subtracted = isinstance(last, Op) and last.name == "minus"
    term = last.args[0] if isinstance(last, Op) and is_subtracted else last
    rest = replace(total, args=tuple(leading)) if len(leading) > 1 else leading[0]
    if isinstance(term, Op) and term.name == TERM_PRODUCT:
        a, b = term.args
        if is_subtracted and isinstance(a, Op) and a.name == "splat":
            # gcc would negate the scalar with an instruction of its own. A vector's sign joins the multiply-add.
            a, b = b, a
        return replace(
            total, name="mul_add", args=(replace(total, name="neg", args=(a,)) if is_subtracted else a, b, rest)
        )
    return total


def nested_calls(printer: Printer, op: Op, function_for: Callable[[str], str]) -> Fragment:
    """Print a sum or a product as calls, from left to right. `function_for` is given "add", "sub" or "mul"."""
    text = printer.text(op.args[0])
    for arg in op.args[1:]:
        if isinstance(arg, Op) and arg.name == "minus":
            text = f"{function_for('sub')}({text}, {printer.text(arg.args[0])})"
        else:
            text = f"{function_for('add' if op.name == '+' else 'mul')}({text}, {printer.text(arg)})"
    return text, ATOM


def _real_arithmetic(printer: Printer, op: Op) -> Fragment:
    """Print `+`, `*`, `/` or a negation so that integers wrap, and products fuse only if the options allow it."""
    kind = op.args[0].dtype.kind
    if kind in "iu":
        return printer.cast(op.dtype, _as_unsigned(printer, op), op.lanes)
    is_float_product = op.name == "*" and kind == "f" and op.lanes == 1
    macro = product_macro(printer) if is_float_product else ""
    text, level = _with_operators(op, printer.value)
    return (f"{macro}({text})", ATOM) if macro else (text, level)


def _with_operators(op: Op, print_operand: Callable[[Value], Fragment]) -> Fragment:
    """Join the operands of `+`, `*`, `/` or a negation with C's own operator."""
    if op.name == "neg":
        return f"-{as_operand(print_operand(op.args[0]), ATOM)}", UNARY
    level = SUM if op.name == "+" else PRODUCT
    pieces = [as_operand(print_operand(op.args[0]), level)]
    for arg in op.args[1:]:
        if isinstance(arg, Op) and arg.name == "minus":
            pieces += ["-", as_operand(print_operand(arg.args[0]), level + 1)]
        else:
            pieces += [op.name, as_operand(print_operand(arg), level + 1)]
    return " ".join(pieces), level


def _as_unsigned(printer: Printer, value: Value) -> Fragment:
    """Print an integer in an unsigned type, in which overflow wraps rather than being undefined."""
    if isinstance(value, Op) and value.name in ("+", "*", "neg"):
        return _with_operators(value, lambda operand: _as_unsigned(printer, operand))
    # The lanes of a vector are not promoted to int.
    unsigned = wrapping_type(value.dtype) if value.lanes == 1 else np.dtype(f"u{value.dtype.itemsize}")
    if value.dtype == unsigned and not isinstance(value, Const):
        return printer.value(value)
    return printer.cast(unsigned, printer.value(value), value.lanes)


def _shift(printer: Printer, op: Op) -> Fragment:
    """Print a shift whose count is known to be in range, and which so needs no helper."""
    symbol = op.name.removeprefix("shift")
    if symbol == "<<":
        shifted, count = (_as_unsigned(printer, arg) for arg in op.args)
    else:
        shifted, count = map(printer.value, op.args)
        if isinstance(op.args[1], Const) and int(op.args[1].text) >= 32:
            # To C, a choice between small constants is an int, which cannot be shifted so far.
            shifted = printer.cast(op.dtype, shifted, op.lanes)
    text = f"{as_operand(shifted, UNARY)} {symbol} {as_operand(count, UNARY)}"
    return printer.cast(op.dtype, (text, MIXED), op.lanes)
