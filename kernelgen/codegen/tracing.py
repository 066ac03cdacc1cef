"""Print each assignment as it runs, under the options `trace_assignments` and `trace_assignment_values`."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping

import pymbolic.primitives as p

from kernelgen.analysis.types import type_of
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import CompoundStatement, Statement, Trace, placeholder
from kernelgen.ir.expr import Expr, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.ir.tags import TagKind
from kernelgen.ir.traces import trace_format, value_format
from kernelgen.legality.check import position
from kernelgen.legality.tagged import LoopExtent

# The casts that give printf the types which its formats name. Floats are widened by the call.
_CASTS = {"i": "(long)", "b": "(long)", "u": "(unsigned long)", "f": ""}


def _numbers(value: Expr, num_type: NumType) -> Iterator[Expr]:
    """Yield the real numbers that `value_format` takes for a value."""
    if names := num_type.components or num_type.dtype.names:
        for name in names:
            yield from _numbers(p.Lookup(value, name), num_type.field(name)[1])
    elif num_type.kind == "c":
        yield from (p.Call(p.Variable(part), (value,)) for part in ("real", "imag"))
    else:
        yield value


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
    text = trace_format(kernel, instruction, list(groups), list(lanes), rank)
    printed = [*groups.values(), *lanes.values(), *whole_index[len(whole_index) - rank :]]
    if has_value:
        target = functools.reduce(p.Lookup, instruction.fields, instruction.assignee)
        num_type = type_of(target, memory.types)
        assert num_type is not None
        text += f" = {value_format(num_type)}"
        printed += _numbers(target, num_type)
    values = tuple(memory.values.lower(expr)[0] for expr in printed)
    arguments = [json.dumps(text + "\n", ensure_ascii=False)]
    arguments += (_CASTS[value.dtype.kind] + placeholder(k) for k, value in enumerate(values))
    names = (f"the trace of {instruction.target}",) * len(values)
    line = Trace(f"printf({', '.join(arguments)})", names, values, len(values))
    return CompoundStatement((statement, line) if has_value else (line, statement))
