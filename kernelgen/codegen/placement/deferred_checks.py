"""Checks in a precomputed rule, put off until the value is read.

`precompute` may evaluate a rule where the written kernel does not, and a check must not fail there. So the outcome
goes into a flag beside each value, and the readers test the flag.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.codegen.placement.written_flags import Flags, with_flag_types
from kernelgen.ir.expr import Checked, Expr, children_of, has_any, map_children, walk
from kernelgen.ir.faults import Fault
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.linear import FALSE
from kernelgen.ir.numtype import NumType
from kernelgen.legality.plan import Plan
from kernelgen.polyhedra.region import Region


def _unchecked(node: Expr) -> Expr:
    return _unchecked(node.child) if isinstance(node, Checked) else map_children(node, _unchecked)


def _fails(node: Expr) -> Expr:
    """Return the condition that a check fails when an expression is evaluated."""
    if not has_any(node, (Checked,)):
        return FALSE
    match node:
        case Checked():
            cases = [_fails(node.fails), _unchecked(node.fails), _fails(node.child)]
        case p.If(condition, then, otherwise):
            cases = [_fails(condition), p.If(_unchecked(condition), _fails(then), _fails(otherwise))]
        case p.LogicalAnd((first, *rest)) | p.LogicalOr((first, *rest)) if rest:
            goes_on = _unchecked(first if isinstance(node, p.LogicalAnd) else p.LogicalNot(first))
            cases = [_fails(first), p.LogicalAnd((goes_on, _fails(type(node)(tuple(rest)))))]
        case _:
            cases = list(map(_fails, children_of(node)))
    first, *rest = (case for case in cases if case != FALSE)
    return p.LogicalOr((first, *rest)) if rest else first


class _DeferredFlags(Flags):
    """A flag says that no check failed when its element was computed."""

    def __init__(self, plan: Plan, load: Instruction, held: NumType, is_device: bool) -> None:
        readers = {i.id for i in plan.kernel.instructions if load.target in i.reads}
        super().__init__(plan, load.target, readers, held, is_device)
        self.load = load

    def fault(self, reader: Instruction) -> Fault:
        messages = dict.fromkeys(node.fault.message for node in walk(self.load.expression) if isinstance(node, Checked))
        return Fault(", or ".join(messages), reader.place)

    def flag_value(self, writer: Instruction) -> Expr:
        return p.LogicalNot(_fails(writer.expression))

    def with_tests(self, instruction: Instruction) -> Instruction:
        if instruction.id == self.load.id:
            return replace(instruction, expression=_unchecked(instruction.expression))
        return super().with_tests(instruction)

    def clearing(self, read: Ref, scope: tuple[str, ...]) -> Iterator[Instruction]:
        return iter(())


def _is_speculative(load: Instruction, plan: Plan) -> bool:
    """Return whether an instruction precomputes, with checks, some values that may not be read."""
    if load.role is not Role.LOAD or load.target != load.staged or not has_any(load.expression, (Checked,)):
        return False
    write, *others = sorted(refs_by_variable(plan.kernel)[load.target], key=lambda ref: not ref.is_write)
    if any(ref.is_write for ref in others):
        return False
    sure_reads = (ref for ref in others if ref.is_certain and ref.instruction.role is Role.WRITTEN)
    return not write.footprint <= Region.union(ref.footprint for ref in sure_reads)


def defer_checks(plan: Plan, types: Mapping[str, NumType], is_device: bool) -> tuple[Plan, dict[str, NumType]]:
    """Return the plan, and the types with those of the flags."""
    # In order, since one rule may read another's values.
    for key in [instruction.id for instruction in plan.kernel.instructions if instruction.role is Role.LOAD]:
        if _is_speculative(load := plan.kernel.id_to_insn[key], plan):
            plan = _DeferredFlags(plan, load, types[load.target], is_device).plan_with_flags()
    return plan, with_flag_types(plan, types)
