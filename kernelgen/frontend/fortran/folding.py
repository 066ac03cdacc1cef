"""The values of constant expressions, which kinds and named constants need."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np
import pymbolic.primitives as p
from numpy.typing import NDArray

from kernelgen.frontend.fortran.syntax import OutsideSubset
from kernelgen.ir.expr import Expr, Literal, Minus, Negative, TypeCast, children_of
from kernelgen.ir.linear import COMPARISONS

Number = NDArray[np.generic]

_OPERATORS: Mapping[type, Callable[..., Number]] = {
    p.Sum: np.add, p.Product: np.multiply, p.Quotient: np.divide, p.FloorDiv: np.floor_divide, p.Remainder: np.mod,
    p.Power: np.power, p.Min: np.minimum, p.Max: np.maximum, p.LogicalAnd: np.logical_and, p.LogicalOr: np.logical_or,
    p.BitwiseAnd: np.bitwise_and, p.BitwiseOr: np.bitwise_or, p.BitwiseXor: np.bitwise_xor,
    p.LeftShift: np.left_shift, p.RightShift: np.right_shift,
}  # fmt: skip
_UNARY: Mapping[type, Callable[..., Number]] = {
    Minus: np.negative, Negative: np.negative, p.LogicalNot: np.logical_not, p.BitwiseNot: np.invert,
}  # fmt: skip
# Those that NumPy lacks, or has with another meaning.
_FUNCTIONS: Mapping[str, Callable[..., object]] = {
    "erf": math.erf, "erfc": math.erfc, "tgamma": math.gamma, "lgamma": math.lgamma,
    "round": lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x))),
}  # fmt: skip


def _call(name: str, arguments: list[Number]) -> Number:
    """Compute in double precision and round once, which gives the correctly rounded value that compilers fold to."""
    dtype = arguments[0].dtype
    wide = [each.astype(np.result_type(each.dtype, np.float64)) if dtype.kind in "fc" else each for each in arguments]
    result = np.asarray((_FUNCTIONS.get(name) or getattr(np, name))(*wide))
    if dtype.kind not in "fc" or name == "isnan":
        return result
    is_single = dtype in (np.float32, np.complex64)
    return result.astype(np.complex64 if result.dtype.kind == "c" else np.float32) if is_single else result


def _folded(expr: Expr) -> Number:
    match expr:
        case int():
            return np.asarray(expr)
        case Literal():
            return np.asarray(expr.value)
        case TypeCast(target, child):
            return _folded(child).astype(target.dtype)
        case p.If(condition, then, otherwise):
            return _folded(then if _folded(condition) else otherwise)
        case p.Comparison(left, relation, right):
            return np.asarray(COMPARISONS[relation](_folded(left), _folded(right)))
        case p.Power(base, int(exponent)):
            return np.asarray(_folded(base) ** exponent)
        case p.Call(p.Variable("from_parts"), (real, imaginary)):
            return np.asarray(_folded(real).real + 1j * _folded(imaginary).real)
        case p.Call(p.Variable(name), arguments):
            return _call(name, list(map(_folded, arguments)))
    if type(expr) in _UNARY:
        return np.asarray(_UNARY[type(expr)](_folded(children_of(expr)[0])))
    if type(expr) in _OPERATORS:
        return np.asarray(functools.reduce(_OPERATORS[type(expr)], map(_folded, children_of(expr))))
    raise OutsideSubset("a constant is needed, and this expression is none that kernelgen can evaluate")


def folded(expr: Expr) -> Number:
    """Return the value of an expression that reads no variable."""
    try:
        with np.errstate(all="ignore"):
            return _folded(expr)
    except (ValueError, OverflowError, TypeError) as error:
        raise OutsideSubset(f"a constant expression has no value: {error}") from error
