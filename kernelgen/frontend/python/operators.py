"""Python's operators as functions: the one for each node of the syntax tree, and the families that passes ask for."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from kernelgen.ir import linear

_BINARY_NAMES = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip
OPERATORS: dict[type, Callable[..., object]] = {
    **{node: getattr(operator, f"__{name}__") for node, name in _BINARY_NAMES.items()},
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: operator.not_,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
}  # fmt: skip
IN_PLACE_OPERATORS: dict[type, Callable[..., object]] = {
    node: getattr(operator, f"i{name}") for node, name in _BINARY_NAMES.items()
}
# The plain operator for each elementwise one in place.
PLAIN_OPERATORS: dict[object, Callable[..., object]] = {
    in_place: OPERATORS[node] for node, in_place in IN_PLACE_OPERATORS.items() if node is not ast.MatMult
}

COMPARISONS = tuple(linear.COMPARISONS.values())
IDENTITY_TESTS = (operator.is_, operator.is_not)
SUBTRACTIONS = (operator.sub, operator.isub)
TRUE_DIVISIONS = (operator.truediv, operator.itruediv)
POWERS = (operator.pow, operator.ipow, pow)
