"""The functions of `math` and `cmath`, which raise where those of C give a NaN or an infinity."""

from __future__ import annotations

import functools
import math
import sys

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering import numbers
from kernelgen.frontend.python.lowering.conditions import any_of
from kernelgen.frontend.python.lowering.numbers import call, reusable
from kernelgen.frontend.python.lowering.signs import is_nonnegative, is_positive, magnitude_bound
from kernelgen.frontend.python.lowering.values import Number
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Negative, constant
from kernelgen.ir.linear import FALSE
from kernelgen.ir.numtype import WEAK_FLOAT, NumType

_DOMAIN_ERROR, _RANGE_ERROR = "math domain error", "math range error"
# The operands that are outside a function's domain. An upper bound is for the magnitude.
_DOMAINS = {
    "sqrt": ("<", 0), "log": ("<=", 0), "log2": ("<=", 0), "log10": ("<=", 0), "log1p": ("<=", -1), "acosh": ("<", 1),
    "asin": (">", 1), "acos": (">", 1), "atanh": (">=", 1),
}  # fmt: skip
# The largest operands whose results are finite.
_LARGEST_OPERANDS = {
    **dict.fromkeys(("exp", "expm1"), math.log(sys.float_info.max)),
    **dict.fromkeys(("cosh", "sinh"), 710.4758600739439),
    "exp2": math.nextafter(1024, 0),
}
_PERIODIC = ("sin", "cos", "tan")


def _outside_domain(writer: Writer, name: str, value: Number, other: Number | None) -> Expr:
    """Return the condition for a domain error. `other` is the divisor of `fmod` or `remainder`."""
    x = writer.cast(value, WEAK_FLOAT)
    is_infinite = call("isinf", x) if magnitude_bound(writer, value) == math.inf else FALSE
    if name in _DOMAINS:
        relation, bound = _DOMAINS[name]
        return p.Comparison(call("abs", x) if relation.startswith(">") else x, relation, bound)
    if name in ("tgamma", "lgamma"):
        is_pole = p.LogicalAnd((p.Comparison(x, "<=", 0), p.Comparison(call("floor", x), "==", x)))
        return is_pole if name == "tgamma" else p.LogicalAnd((is_pole, call("isfinite", x)))
    if other is None:
        return is_infinite
    y = writer.cast(other, WEAK_FLOAT)
    fails = any_of((is_infinite, FALSE if other.known else p.Comparison(y, "==", 0)))
    return FALSE if fails == FALSE else p.LogicalAnd((fails, p.Comparison(x, "==", x), p.Comparison(y, "==", y)))


def _may_leave_domain(writer: Writer, name: str, value: Number) -> bool:
    """Return whether a function needs a test for a domain error."""
    if name in _DOMAINS:
        if _DOMAINS[name][1] > 0:
            return True
        least, is_inside = (1, is_positive) if name.startswith("log") else (0, is_nonnegative)
        return not ((value.type.kind in "biu" and value.bounds.low >= least) or is_inside(writer, value.expr))
    if name in _PERIODIC:
        return magnitude_bound(writer, value) == math.inf
    return name in ("fmod", "remainder") or (name in ("tgamma", "lgamma") and not is_positive(writer, value.expr))


def _may_overflow(writer: Writer, name: str, value: Number) -> bool:
    """Return whether an exponential function needs a test for an overflow."""
    is_negative = isinstance(value.expr, Negative) and is_nonnegative(writer, value.expr.child)
    is_small = (is_negative and name.startswith("exp")) or magnitude_bound(writer, value) <= _LARGEST_OPERANDS.get(
        name, math.inf
    )
    return not is_small


def real_function(name: str) -> numbers.Arithmetic:
    """Return the lowering of a function of `math`, by its name in the IR."""

    def lower(writer: Writer, result_type: NumType, value: Number, *others: Number) -> Expr:
        if name == "log" and others:
            return numbers.divide(
                writer,
                result_type,
                *(Number(lower(writer, result_type, operand), result_type) for operand in (value, *others)),
            )
        if name == "hypot":
            first, *rest = (writer.cast(side, result_type) for side in (value, *others))
            return functools.reduce(functools.partial(call, name), rest, first if others else call("abs", first))
        if not writer.settings.checks_arithmetic:
            return numbers.in_result_type(name)(writer, result_type, value, *others)
        if _may_leave_domain(writer, name, value):
            value, others = reusable(writer, value), tuple(reusable(writer, other) for other in others)
            fails = _outside_domain(writer, name, value, others[0] if others else None)
            writer.exits.check_arithmetic(fails, ValueError, _DOMAIN_ERROR)
        if _may_overflow(writer, name, value):
            value = reusable(writer, value)
            x = writer.cast(value, result_type)
            size = x if name.startswith("exp") else call("abs", x)
            fails = p.LogicalAnd((p.Comparison(size, ">", constant(_LARGEST_OPERANDS[name])), call("isfinite", x)))
            writer.exits.check_arithmetic(fails, OverflowError, _RANGE_ERROR)
        if name in ("tgamma", "lgamma"):
            value = reusable(writer, value)
            result = numbers.in_result_type(name)(writer, result_type, value)
            return numbers.raise_on_overflow(writer, result, result_type, [value], _RANGE_ERROR)
        return numbers.in_result_type(name)(writer, result_type, value, *others)

    return lower


def _complex_domain_error(name: str, z: Expr) -> Expr:
    """Return the condition under which a function of `cmath` has no value: a zero, or an infinite angle."""
    if name == "log":
        return p.Comparison(z, "==", 0)
    growth, angle = (call(part, z) for part in (("imag", "real") if name in _PERIODIC else ("real", "imag")))
    angle_matters: Expr
    if name == "exp":
        angle_matters = p.Comparison(growth, ">", constant(-math.inf))
    elif name.startswith("tan"):
        angle_matters = call("isfinite", growth)
    else:
        angle_matters = p.Comparison(growth, "==", growth)
    return p.LogicalAnd((call("isinf", angle), angle_matters))


def complex_function(name: str) -> numbers.Arithmetic:
    """Return the lowering of a function of `cmath`, by its name in the IR."""

    def lower(writer: Writer, result_type: NumType, value: Number) -> Expr:
        if name == "sqrt" or not writer.settings.checks_arithmetic:
            return numbers.in_result_type(name)(writer, result_type, value)
        z = reusable(writer, Number(writer.cast(value, result_type), result_type))
        if name == "log" or magnitude_bound(writer, z) == math.inf:
            writer.exits.check_arithmetic(_complex_domain_error(name, z.expr), ValueError, _DOMAIN_ERROR)
        result = call(name, z.expr)
        return (
            result
            if name in ("log", "tan", "tanh")
            else numbers.raise_on_overflow(writer, result, result_type, [z], _RANGE_ERROR)
        )

    return lower
