"""Operations on vectors for the C target, in the extension that gcc and clang share."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kernelgen.codegen.nodes import LIKELY, DType, Load, Op, Var
from kernelgen.codegen.vectors.values import VECTOR_MATH, mask_dtype
from kernelgen.ir.linear import COMPARISONS
from kernelgen.ir.primitives import TERM_PRODUCT
from kernelgen.target import expressions
from kernelgen.target.fragments import ATOM, UNARY, Fragment, type_suffix
from kernelgen.target.helper_bodies import OPERATOR_NAMES
from kernelgen.target.simd_conversions import converted
from kernelgen.target.simd_memory import (
    address,
    define_any_lane,
    define_lanes_below,
    define_vector_helper,
    gathered_parts_body,
    interleaving_body,
    lanes_to_alignment,
    strided_load_body,
)
from kernelgen.target.vector_math.printing import define_math_function, define_mul_add

if TYPE_CHECKING:
    from kernelgen.target.c import CPrinter

# The operations that are spelled on vectors as they are on scalars.
_OPERATORS = {"+", "*", TERM_PRODUCT, "/", "neg", "&", "|", "^", "~", "select", "shift<<", "shift>>"}


def operation(printer: CPrinter, op: Op) -> Fragment:
    """Print an operation that makes or takes vectors, and pass any other on to `expressions`."""
    name, args, dtype, lanes = op.name, op.args, op.dtype, op.lanes
    if name == "lane":
        return f"{printer.text(args[0], ATOM)}[{printer.text(args[1])}]", ATOM
    if name == "address":
        assert isinstance(args[0], Load)
        return address(printer, args[0], may_be_outside=True), UNARY
    if name == "lanes_to_alignment":
        return lanes_to_alignment(printer, op), ATOM
    if name == LIKELY:
        return f"__builtin_expect({printer.text(args[0])}, 1)", ATOM
    if name == "any":
        return printer.call(define_any_lane(printer, args[0].dtype, args[0].lanes), args)
    if name == "mul_add" and lanes == 1:
        return printer.call(define_mul_add(printer, dtype, lanes), args)
    if lanes == 1 or name in _OPERATORS:
        return expressions.operation(printer, op)
    if name in COMPARISONS:
        return printer.cast(dtype, expressions.operation(printer, op), lanes)
    if name == "cast":
        return converted(printer, printer.text(args[0]), args[0].dtype, dtype, lanes), ATOM
    if name == "pack":
        return f"({printer.type(dtype, lanes)}){{{', '.join(map(printer.text, args))}}}", UNARY
    return printer.call(_define_operation(printer, op), args)


def _define_operation(printer: CPrinter, op: Op) -> str:
    """Define the helper for a vector operation that has no operator, and return its name."""
    name, dtype, lanes = op.name, op.dtype, op.lanes

    def define(parameters: str, body: str, stem: str = name) -> str:
        return define_vector_helper(printer, stem, dtype, lanes, "$V", parameters, body)

    match name:
        case "splat":
            return define("$T x", f"return ($V){{{', '.join(['x'] * lanes)}}};")
        case "lanes_below":
            return define_lanes_below(printer, dtype, lanes)
        case "mul_add":
            return define_mul_add(printer, dtype, lanes)
        case "reversed":
            elements = ", ".join(f"v[{k}]" for k in reversed(range(lanes)))
            return define("$V v", f"return ($V){{{elements}}};")
        case "blend":
            return define("$M mask, $V a, $V b", _blend_body(dtype, lanes))
        case "fabs":
            return define("$V v", f"return ($V)(($M)v & {np.iinfo(mask_dtype(dtype)).max});")
        case "// constant" | "% constant":
            # The quotient of a negative number is the complement of that of its complement.
            unsigned = printer.type(np.dtype(f"u{dtype.itemsize}"), lanes)
            sign = f"x >> {8 * dtype.itemsize - 1}" if dtype.kind == "i" else "{0}"
            quotient = f"({unsigned})(x ^ sign) / ({printer.type(np.dtype(f'u{dtype.itemsize}'))})divisor"
            rest = f"($V)(({unsigned})x - ({unsigned})quotient * ({unsigned})(($V){{0}} + divisor))"
            result = "quotient" if name[0] == "/" else rest
            body = f"const $V sign = {sign}, quotient = ($V)({quotient}) ^ sign;\nreturn {result};"
            return define("$V x, $T divisor", body, f"{OPERATOR_NAMES[name.split()[0]]}_by")
        case "interleave_0" | "interleave_1" | "interleave_2" | "interleave_3":
            count = len(op.args)
            parameters = ", ".join(f"$V v{k}" for k in range(count))
            return define(parameters, interleaving_body(lanes, count, int(name[-1])), f"{name}_of_{count}")
        case "min" | "max":
            blend = _define_operation(printer, replace(op, name="blend"))
            takes_a = "(a < b)" if name == "min" else "(a > b)"
            if dtype.kind == "f":
                takes_a += " | (a != a)"
            return define("$V a, $V b", f"return {blend}(($M)({takes_a}), a, b);")
        case "power2" | "power3" | "power4":
            base = Var("'a", dtype, lanes)
            square = Op("*", (base, base), dtype, lanes)
            factors = (square, square) if name == "power4" else (base,) * int(name[-1])
            return define(f"$V {printer.text(base)}", f"return {printer.text(Op('*', factors, dtype, lanes))};")
        case "load_every_2" | "load_every_3" | "load_every_4":
            return define("const $T *p", strided_load_body(printer, dtype, lanes, step=int(name[-1])))
        case "load_every" if len(op.args) == 2:
            return define("const $T *p, int64_t step", f"return ($V){{{_each_lane('p[{} * step]', lanes)}}};")
        case "load_every":
            body = "$V v = {0};\n$each\n  if (mask[k]) v[k] = p[k * step];\nreturn v;"
            return define("const $T *p, int64_t step, $M mask", body, "load_every_if")
        case "load_every re" | "load_every im":
            body = gathered_parts_body(printer, dtype, [f"{k} * step" for k in range(lanes)], name[-2:])
            return define("const $T *p, int64_t step", body, name.replace(" ", "_"))
        case "gather" | "gather re" | "gather im":
            return _define_gather(printer, op)
    if name in VECTOR_MATH and dtype.kind == "f":
        return define_math_function(printer, op, functools.partial(_define_operation, printer))
    return _define_lane_by_lane(printer, op, OPERATOR_NAMES.get(name, name))


def _each_lane(template: str, lanes: int) -> str:
    return ", ".join(map(template.format, range(lanes)))


def _blend_body(dtype: DType, lanes: int) -> str:
    portable = "return ($V)((mask & ($M)a) | (~mask & ($M)b));"
    if dtype.itemsize * lanes != 32:
        return portable
    element, builtin = {8: ("double", "blendvpd256"), 4: ("float", "blendvps256")}.get(
        dtype.itemsize, ("char", "pblendvb256")
    )
    # With AVX-512, gcc 12 loses the negation in a mask such as `a != b` when it blends bytes.
    is_sound = "defined(__AVX2__)" if dtype.itemsize >= 4 else "defined(__AVX2__) && !defined(__AVX512VL__)"
    return f"""#if {is_sound} && __has_builtin(__builtin_ia32_{builtin})
typedef {element} bits __attribute__((vector_size(32)));
return ($V)__builtin_ia32_{builtin}((bits)b, (bits)a, (bits)mask);
#else
{portable}
#endif"""


def _define_gather(printer: CPrinter, op: Op) -> str:
    """Define a load of one element for each lane. Under a mask the idle lanes load element 0, so it has no branch."""
    dtype, lanes, index_dtype = op.dtype, op.lanes, op.args[1].dtype
    stem, indices = f"{op.name.replace(' ', '_')}_by_{type_suffix(index_dtype)}", printer.type(index_dtype, lanes)
    parameters = f"const $T *p, {indices} index, int64_t step"
    offsets = [f"(int64_t)index[{k}] * step" for k in range(lanes)]
    body = f"return ($V){{{', '.join(f'p[{offset}]' for offset in offsets)}}};"
    if op.name != "gather":
        body = gathered_parts_body(printer, dtype, offsets, op.name[-2:])
    name = define_vector_helper(printer, stem, dtype, lanes, "$V", parameters, body)
    if len(op.args) == 3:
        return name
    mask = converted(printer, "mask", mask_dtype(dtype), mask_dtype(index_dtype), lanes)
    has_lane = f"{define_any_lane(printer, mask_dtype(dtype), lanes)}(mask)"
    body = f"return {has_lane} ? {name}(p, index & ({indices}){mask}, step) : ($V){{0}};"
    return define_vector_helper(printer, f"{stem}_if", dtype, lanes, "$V", f"{parameters}, $M mask", body)


def _define_lane_by_lane(printer: CPrinter, op: Op, stem: str) -> str:
    """Define a helper that does a scalar operation on each lane."""
    vectors = [Var(f"'{letter}", arg.dtype, op.lanes) for letter, arg in zip("abc", op.args, strict=False)]
    lane = Var("'lane", np.dtype(int))
    scalar = Op(op.name, tuple(Op("lane", (vector, lane), vector.dtype) for vector in vectors), op.dtype)
    parameters = ", ".join(f"{printer.type(vector.dtype, vector.lanes)} {printer.text(vector)}" for vector in vectors)
    k = printer.text(lane)
    body = f"""$V result = {{0}};
for (int {k} = 0; {k} < {op.lanes}; ++{k})
  result[{k}] = {printer.text(scalar)};
return result;"""
    return define_vector_helper(printer, stem, op.dtype, op.lanes, "$V", parameters, body)
