"""Prints index arithmetic: the exact integer expressions and conditions in bounds, guards and subscripts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pymbolic.primitives as p

from kernelgen.codegen.nodes import INT64, Index, Load, Op, Statement
from kernelgen.codegen.work import work_of
from kernelgen.ir.expr import Expr, Literal, Minus, Negative
from kernelgen.ir.linear import add, loops_first, multiply
from kernelgen.target.fragments import ATOM, COMPARISON, MIXED, PRODUCT, SUM, TERNARY, UNARY, Fragment, as_operand
from kernelgen.target.helpers import define_helper

if TYPE_CHECKING:
    from kernelgen.target.statements import Printer


def integer_literal(printer: Printer, number: int, is_unsigned: bool = False, is_long: bool = False) -> Fragment:
    """Print an integer. One that does not fit an int is long whatever `is_long` says."""
    if number == -(2**63):
        # C reads a minus sign as an operator, and 2**63 fits no signed type.
        return f"(-{2**63 - 1}{printer.long_suffix} - 1)", ATOM
    text = f"{number}u" if is_unsigned else str(number)
    if is_long or abs(number) >= 2**31:
        text += printer.long_suffix
    return text, UNARY if number < 0 else ATOM


def index_expression(printer: Printer, expr: Expr) -> Fragment:
    """Print an expression in loop variables and sizes, computed in the printer's `index_type`."""

    def operand(child: Expr, level: int = TERNARY) -> str:
        return as_operand(index_expression(printer, child), level)

    match expr:
        case int():
            return integer_literal(printer, expr)
        case Literal():
            return "1" if expr.value else "0", ATOM
        case p.Variable(name):
            return printer.index_variable(name), ATOM
        case p.Sum((first, *rest)):
            text = operand(first, SUM)
            for term in rest:
                text += (
                    f" - {operand(term.child, PRODUCT)}" if isinstance(term, Minus) else f" + {operand(term, PRODUCT)}"
                )
            return text, SUM
        case p.Product(children):
            return "*".join(operand(child, PRODUCT) for child in children), PRODUCT
        case Negative(child):
            return f"-{operand(child, ATOM)}", UNARY
        case p.FloorDiv(numerator, int(divisor)) if printer.index_type != INT64 and abs(divisor) >= 2**31:
            # The quotient fits a narrow index, though the divisor does not.
            quotient = f"{define_helper(printer, '//', INT64)}({operand(numerator)}, {operand(divisor)})"
            return printer.cast(printer.index_type, (quotient, ATOM))
        case p.FloorDiv(numerator, int(divisor)) if _is_power_of_two(divisor):
            return f"{operand(numerator, UNARY)} >> {divisor.bit_length() - 1}", MIXED
        case p.Remainder(numerator, int(divisor)) if _is_power_of_two(divisor):
            return f"{operand(numerator, UNARY)} & {operand(divisor - 1)}", MIXED
        case p.FloorDiv(numerator, denominator) | p.Remainder(numerator, denominator):
            helper = define_helper(printer, "//" if isinstance(expr, p.FloorDiv) else "%", printer.index_type)
            return f"{helper}({operand(numerator)}, {operand(denominator)})", ATOM
        case p.Min((first, *rest)) | p.Max((first, *rest)):
            text = operand(first)
            for child in rest:
                helper = define_helper(printer, "min" if isinstance(expr, p.Min) else "max", printer.index_type)
                text = f"{helper}({text}, {operand(child)})"
            return text, ATOM
        case p.Comparison():
            ordered = loops_first(expr, printer.program.integers)
            return f"{operand(ordered.left, SUM)} {ordered.operator} {operand(ordered.right, SUM)}", COMPARISON
        case p.LogicalAnd(children) | p.LogicalOr(children):
            symbol = " && " if isinstance(expr, p.LogicalAnd) else " || "
            return symbol.join(operand(child, COMPARISON) for child in children), MIXED
        case p.LogicalNot(child):
            return f"!{operand(child, ATOM)}", UNARY
        case p.If(condition, then, otherwise):
            return f"{operand(condition, MIXED)} ? {operand(then, MIXED)} : {operand(otherwise, MIXED)}", TERNARY
    raise AssertionError(f"{expr!r} is no index expression")


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def work_text(printer: Printer, body: Iterable[Statement], clamp: str = "") -> str:
    """Print the estimated operations of some statements, as a double. Trip counts go through the macro `clamp`."""
    terms = []
    for cost, trip_counts in work_of(body, {}):
        factors = [f"{clamp}({printer.text(Index(count))})" for count in trip_counts]
        terms.append(" * ".join([f"{cost}.0", *factors]))
    return " + ".join(terms) or "0"


def element_offset(printer: Printer, load: Load) -> str:
    """Print the distance of an element from the buffer's pointer, in elements."""
    buffer = load.buffer
    printed_terms = []
    # The terms with a constant factor, which are simplified together.
    linear_terms: list[Expr] = []
    for axis, stride in zip(load.index, buffer.strides, strict=True):
        if not isinstance(axis, Index):
            # An index that is computed from data is widened before any arithmetic.
            is_whole_offset = (buffer.strides, buffer.offset) == ((1,), 0)
            widened = axis if axis.dtype == INT64 or is_whole_offset else Op("cast", (axis,), INT64)
            text = printer.text(widened, PRODUCT)
            printed_terms.append(text if stride == 1 else f"{text}*{printer.index_text(stride, UNARY)}")
        elif isinstance(stride, int) or isinstance(axis.expr, int):
            linear_terms.append(multiply(axis.expr, stride))
        else:
            printed_terms.append(printer.index_text(multiply(axis.expr, stride), SUM))
    linear_part = add(buffer.offset, *linear_terms)
    if linear_part != 0 or not printed_terms:
        printed_terms.append(printer.index_text(linear_part, SUM))
    return " + ".join(printed_terms).replace("+ -", "- ")
