"""Mixed integers that are a uint64 on some paths and signed on others.

No type holds all their values. Their common type is a uint64, which wraps the negative ones, or a float64, which rounds
the large ones. So each use converts the cases to the type that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeGuard

from kernelgen.frontend.python.intervals import SIGNED, range_of
from kernelgen.frontend.python.kinds import INT64, UINT64, is_always_integer
from kernelgen.frontend.python.lowering import integers, mixed
from kernelgen.frontend.python.lowering.values import ArrayValue, Mixed, Number, Value, expect
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr
from kernelgen.ir.numtype import WEAK_FLOAT, WEAK_INT, NumType, promote


def has_both_signs(value: Value) -> TypeGuard[Mixed]:
    """Return whether a value is such an integer."""
    if not (isinstance(value, Mixed) and is_always_integer(value.kind)):
        return False
    has_uint64_case = any(case.type == UINT64 for case in value.kind.cases)
    return has_uint64_case and not (value.kind.type == UINT64 and mixed.is_exact(value))


def _by_case(writer: Writer, value: Mixed, convert: Callable[[Number, Expr], Expr]) -> Expr:
    """Return what `convert` makes of the case at hand. It also gets the condition for that case."""
    tests = {case: mixed.is_case(writer, value, case) for case in value.kind.cases}
    *branches, (_, last) = [
        (test, convert(mixed.case_value(writer, value, case), test)) for case, test in tests.items()
    ]
    return mixed.first_match(branches, last)


def converted(writer: Writer, value: Mixed, element_type: NumType | None) -> Number:
    """Return the integer as an element of some type, or else as a Python int, and check that it fits."""
    if element_type and element_type.kind in "fc":
        return mixed.converted(writer, value, promote(element_type, NumType(WEAK_FLOAT.dtype)))
    is_unsigned = element_type == UINT64

    def checked(number: Number, is_case: Expr) -> Expr:
        # NumPy lets its own integers wrap to a uint64.
        if number.type.weak or not is_unsigned:
            integers.require_within(writer, number, range_of(UINT64) if is_unsigned else SIGNED, is_case)
        return integers.low_bits(number)

    bits = Number(_by_case(writer, value, checked), WEAK_INT)
    return Number(writer.cast(bits, UINT64), UINT64) if is_unsigned else bits


def as_slice_bound(writer: Writer, value: Mixed) -> Number:
    """Return the integer as an int64. A greater one becomes the greatest, since no axis is that long."""
    return Number(_by_case(writer, value, lambda number, _: writer.as_index(number)), INT64)


def compared(writer: Writer, compare: Callable[[Sequence[Value]], Value], operands: Sequence[Value]) -> ArrayValue:
    """Lower the comparison of such an integer with an array. `compare` lowers one whose operands are not mixed."""
    (value,) = (operand for operand in operands if isinstance(operand, Mixed))

    def compared_with(number: Number) -> ArrayValue:
        return expect(ArrayValue, compare([number if operand is value else operand for operand in operands]))

    element = _by_case(writer, value, lambda number, _: compared_with(number).element)
    return replace(compared_with(value.common), element=element)
