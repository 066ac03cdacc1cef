"""Arithmetic on numbers, and elementwise on arrays. The kernel front end's library says what each function means."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import numpy as np

from kernelgen.frontend.host.program import Arithmetic, Case, Elementwise, Formula, Operand
from kernelgen.frontend.host.rules.call import Call
from kernelgen.frontend.host.types import INT, Type, is_number, is_numeric_array, widened
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind
from kernelgen.frontend.python.lowering.library import RULES
from kernelgen.frontend.python.operators import COMPARISONS, PLAIN_OPERATORS
from kernelgen.frontend.python.result_kinds import result_kind

_ELEMENTWISE = (
    *PLAIN_OPERATORS.values(), *COMPARISONS, operator.neg, operator.pos, operator.invert, operator.abs, abs, np.where,
)  # fmt: skip
# With a constant as the last operand, these get simpler code or another type.
_SPECIALISED = (
    operator.pow, pow, np.power, operator.lshift, operator.rshift, operator.floordiv, operator.mod, operator.and_,
    round, np.round,
)  # fmt: skip


def _as_kind(type_: Type) -> NumberKind | None:
    """Return the kind of a number. An integer beyond 64 bits is one too, as long as it is a constant."""
    if isinstance(type_, ObjectKind) and type(type_.value) is int:
        return NumberKind(INT.type, type_.value, repr(type_.value))
    return type_ if isinstance(type_, NumberKind) else None


def formula_of(
    function: Callable[..., object], args: Sequence[Operand], keeps_constants: bool
) -> tuple[Formula, tuple[Operand, ...]]:
    """Return the formula for one call, and the operands that are not constants in it."""
    leaves: list[int | NumberKind | ObjectKind] = []
    operands: list[Operand] = []
    for position, arg in enumerate(args):
        type_ = arg.type
        is_wanted = keeps_constants or (position == 1 and function in _SPECIALISED)
        if isinstance(type_, ObjectKind) or (isinstance(type_, NumberKind) and type_.value is not None and is_wanted):
            leaves.append(type_)
        else:
            leaves.append(len(operands))
            operands.append(arg)
    return Formula(function, tuple(leaves)), tuple(operands)


def _result(function: object, kinds: Sequence[NumberKind | ArrayKind | None]) -> Type | None:
    if None in kinds or not (isinstance(function, Hashable) and function in RULES):
        return None
    try:
        result = result_kind(function, cast("list[NumberKind]", kinds), {})
    except Unsupported:
        return None
    return widened(result) if isinstance(result, (NumberKind, ArrayKind)) else None


def arithmetic(call: Call) -> Case | None:
    if call.keywords or not call.args or not isinstance(call.function, Hashable):
        return None
    return arithmetic_case(PLAIN_OPERATORS.get(call.function, cast("Callable[..., object]", call.function)), call.args)


def arithmetic_case(function: Callable[..., object], args: Sequence[Operand]) -> Case | None:
    result = _result(function, [_as_kind(arg.type) for arg in args])
    if not isinstance(result, NumberKind):
        return None
    formula, operands = formula_of(function, args, keeps_constants=False)
    return Case(Arithmetic(formula), operands, result)


def elementwise(call: Call) -> Case | None:
    function = call.function
    is_ufunc = isinstance(function, np.ufunc) and function.nin == len(call.args) and not function.signature
    updates = call.is_of(*PLAIN_OPERATORS) and isinstance(call.types[0], ArrayKind)
    if call.keywords or not (is_ufunc or call.is_of(*_ELEMENTWISE, *PLAIN_OPERATORS)):
        return None
    if not updates:
        function = PLAIN_OPERATORS.get(function, function)
    kinds = [type_ if is_numeric_array(type_) else _as_kind(type_) for type_ in call.types]
    result = _result(function, kinds)
    if not (isinstance(result, ArrayKind) and result.rank):
        return None
    args = call.args
    if call.is_of(operator.pow, operator.ipow, np.power) and is_number(call.types[1], "f"):
        # NumPy takes a square root where the exponent is 0.5, which differs at -inf and -0.0.
        exponent = cast("NumberKind", call.types[1]).value
        if exponent == 0.5 and call.is_of(operator.pow) and call.types[0] == result:
            function, args = np.sqrt, args[:1]
        elif exponent in (0.5, None):
            return None
    formula, operands = formula_of(cast("Callable[..., object]", function), args, keeps_constants=True)
    return Case(Elementwise(formula, updates), operands, result)
