"""Reductions that show only in a loop's instructions: `found = True`, and `h ^= x` with the other bitwise operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering import mixed
from kernelgen.frontend.python.lowering.pending import PendingInstruction
from kernelgen.frontend.python.lowering.values import Number
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Literal, TypeCast, mentioned
from kernelgen.ir.numtype import NumType

_BITWISE = (p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor)


def _sets_one_constant(writes: Sequence[PendingInstruction]) -> bool:
    values = {write.expression for write in writes}
    value = values.pop()
    return not values and isinstance(value.child if isinstance(value, TypeCast) else value, (int, Literal))


def _as_flag(writer: Writer, start: int, writes: Sequence[PendingInstruction]) -> None:
    """Note in an accumulator whether any of the writes runs, and make the assignment after the loop."""
    variable, value = writes[0].assignee, writes[0].expression
    is_set = writer.new_variable(f"{writes[0].target}_is_set", mixed.TAG, is_accumulator=True)
    writer.start_accumulator(start, is_set, "max")
    for write in writes:
        write.assignee, write.expression, write.accumulates = is_set, writer.cast(Number(1), mixed.TAG), "max"
    with writer.where(p.Comparison(is_set, ">", 0)):
        writer.emit(variable, value)


def _is_bitwise_update(write: PendingInstruction, operator: type) -> bool:
    value = write.expression
    if not (isinstance(value, _BITWISE) and type(value) is operator and write.assignee in value.children):
        return False
    others = [child for child in value.children if child != write.assignee]
    return len(others) == len(value.children) - 1 and write.target not in mentioned(*others, *write.scope.predicates)


def _in_memory(writer: Writer, start: int, writes: Sequence[PendingInstruction], number_type: NumType) -> None:
    """Make updates atomic ones of an array's only element, which holds the variable during the loop."""
    variable = writes[0].assignee
    element = writer.allocate((1,), number_type, f"{writes[0].target}_bits").at((0,)).expr
    writer.emit(element, variable)
    writer.move_last_to(start)
    for write in writes:
        assert isinstance(write.expression, _BITWISE)
        operands = tuple(element if child == variable else child for child in write.expression.children)
        write.assignee, write.expression, write.is_atomic = element, type(write.expression)(operands), True
    writer.emit(variable, element)


def free_the_order(writer: Writer, start: int, outer_variables: Set[str], is_parallel: bool) -> None:
    """Rewrite such reductions in the loop whose instructions begin at `start`. The writer must stand after the loop."""
    body = writer.instructions[start:]
    writes: dict[str, list[PendingInstruction]] = defaultdict(list)
    for instruction in body:
        variable = writer.buffers[instruction.target]
        is_scalar = variable.is_mutable and not (variable.shape or variable.source is not None)
        if is_scalar and instruction.target in outer_variables and instruction.assignee != writer.exits.status:
            writes[instruction.target].append(instruction)
    for name, own in writes.items():
        readers = [instruction for instruction in body if name in instruction.reads()]
        number_type, operator = writer.buffers[name].type, type(own[0].expression)
        if not readers and _sets_one_constant(own):
            _as_flag(writer, start, own)
        elif is_parallel and readers == own and all(_is_bitwise_update(write, operator) for write in own):
            _in_memory(writer, start, own, number_type)
