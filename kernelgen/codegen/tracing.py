"""Statements that print: `print`, and each assignment under the option `trace_assignments`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TypeVar

import pymbolic.primitives as p

from kernelgen.analysis.types import type_of
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    CompoundStatement,
    Statement,
    Template,
    Trace,
    Value,
    placeholder,
    real_parts,
)
from kernelgen.ir.expr import Expr, Print, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.ir.tags import TagKind
from kernelgen.ir.traces import c_string, trace_format, value_format
from kernelgen.legality.check import position
from kernelgen.legality.tagged import LoopExtent

# The casts that give printf the types which its formats name. Floats are widened by the call.
_CASTS = {"i": "(long)", "b": "(long)", "u": "(unsigned long)", "f": ""}
T = TypeVar("T", bound=Template)


def _numbers(value: Expr, num_type: NumType) -> Iterator[Expr]:
    """Yield the real numbers that `value_format` takes for a value."""
    if names := num_type.components or num_type.dtype.names:
        for name in names:
            yield from _numbers(p.Lookup(value, name), num_type.field(name)[1])
    elif num_type.kind == "c":
        yield from (p.Call(p.Variable(part), (value,)) for part in ("real", "imag"))
    else:
        yield value


class Message:
    """The arguments of a call of `printf`, which are gathered piece by piece."""

    def __init__(self, memory: Memory, format: str = "") -> None:
        self.memory, self.format = memory, format
        self.values: list[Value] = []

    def add_text(self, text: str) -> None:
        self.format += text.replace("%", "%%")

    def add_value(self, expr: Expr, is_precise: bool = True) -> None:
        num_type = type_of(expr, self.memory.types)
        assert num_type is not None
        self.format += value_format(num_type, is_precise)
        self.values += (self.memory.values.lower(number)[0] for number in _numbers(expr, num_type))

    def add_lowered(self, value: Value) -> None:
        """Add a real or a complex number."""
        self.format += value_format(NumType(value.dtype), is_precise=True)
        self.values += real_parts(value)

    def statement(self, kind: type[T], what: str = "a printed value") -> T:
        """Return a Trace, which is the whole call, or another kind of statement with only its arguments."""
        operands = (_CASTS[value.dtype.kind] + placeholder(k) for k, value in enumerate(self.values))
        arguments, count = ", ".join([c_string(self.format), *operands]), len(self.values)
        return kind(f"printf({arguments})" if kind is Trace else arguments, (what,) * count, tuple(self.values), count)


def printed(line: Print, memory: Memory) -> Statement:
    message = Message(memory)
    for text, value in zip(line.texts, line.children, strict=False):
        message.add_text(text)
        message.add_value(value)
    message.add_text(line.texts[-1] + "\n")
    return message.statement(Trace)


def _positions(
    kernel: KernelIR, instruction: Instruction, kind: TagKind, extents: Mapping[str, LoopExtent]
) -> dict[int, Expr]:
    """Return, for each axis of groups or lanes that the kernel uses, the number of the one that runs an instruction."""
    axes = sorted({kernel.tag(loop).number or 0 for loop in kernel.all_inames() if kernel.tag(loop).kind is kind})
    loops = {kernel.tag(loop).number: loop for loop in instruction.loops if kernel.tag(loop).kind is kind}
    return {axis: position(loops.get(axis), "", extents) for axis in axes}


def traced(
    statement: Statement, instruction: Instruction, memory: Memory, extents: Mapping[str, LoopExtent]
) -> Statement:
    """Return an instruction's statement with the line that the options ask for, if they do.

    A line without the value comes first, so that the last line names an assignment that crashes.
    """
    kernel = memory.kernel
    has_value = kernel.options.trace_assignment_values
    if not kernel.options.is_traced:
        return statement
    if instruction.role is Role.WRITTEN and instruction.written_id not in kernel.written.id_to_insn:
        # It only serves a run-time check.
        return statement
    groups, lanes = (_positions(kernel, instruction, kind, extents) for kind in (TagKind.GROUP, TagKind.LANE))
    rank = len(parts(kernel.shown(instruction).assignee)[1])
    whole_index = parts(instruction.assignee)[1]
    message = Message(memory, trace_format(kernel, instruction, list(groups), list(lanes), rank))
    positions = [*groups.values(), *lanes.values(), *whole_index[len(whole_index) - rank :]]
    message.values += (memory.values.lower(expr)[0] for expr in positions)
    if has_value:
        message.add_text(" = ")
        message.add_value(functools.reduce(p.Lookup, instruction.fields, instruction.assignee), is_precise=False)
    message.add_text("\n")
    line = message.statement(Trace, f"the trace of {instruction.target}")
    return CompoundStatement((statement, line) if has_value else (line, statement))
