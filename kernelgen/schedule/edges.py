"""At the edge of a tile, a device computes accumulators that nothing reads, rather than test for each whether to."""

from __future__ import annotations

from collections.abc import Mapping

from kernelgen.analysis.accesses import Ref, refs_by_variable, refs_of
from kernelgen.ir.affine import between, region_of
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Invocation, variables, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.linear import add, all_of, compare
from kernelgen.polyhedra.region import Region
from kernelgen.schedule.plan import Plan
from kernelgen.schedule.storage import Storage


def _stays_inside(ref: Ref, storage: Storage | None, domain: Region) -> bool:
    if (
        not storage
        or storage.space is AddressSpace.GLOBAL
        or ref.is_indirect
        or ref.scope.domain != ref.instruction.domain
    ):
        return False
    ends = ((axis.of(ref.index), axis.window.base, add(axis.window.base, axis.window.size)) for axis in storage.axes)
    return domain <= region_of(
        all_of(c for at, low, stop in ends for c in (compare(at, ">=", low), compare(at, "<", stop)))
    )


def _widened(plan: Plan, instruction: Instruction, storage: Mapping[str, Storage]) -> Region | None:
    kernel, own = plan.kernel, storage[instruction.target]
    refs = refs_by_variable(kernel)[own.name]
    # Iterations of these loops have accumulators of their own.
    loops = [
        loop
        for loop in sorted(variables(instruction.assignee).intersection(plan.extents))
        if plan.extents[loop].size
        and all(loop in ref.scope.loops and ref.index == refs[0].index for ref in refs)
        and (kernel.tag(loop).kind == "l" or any(axis.source == loop for axis in own.axes))
    ]
    boxes = (between((extent := plan.extents[n]).first, n, extent.first + (extent.size or 0)) for n in loops)
    domain = (instruction.domain.without(loops) & Region.intersection(boxes)).simplified()
    readers = {ref.instruction for ref in refs if ref.instruction.target != own.name}
    needed = Region.union(reader.domain.without(set(reader.loops).difference(instruction.loops)) for reader in readers)
    is_harmless = (
        not (instruction.predicates or any(isinstance(node, Invocation) for node in walk(instruction.expression)))
        # So each reader sees an accumulator only when it is complete.
        and all(variables(instruction.assignee) >= set(r.loops).intersection(instruction.loops) for r in readers)
        and domain & needed & kernel.assumed <= instruction.domain
        and all(_stays_inside(ref, storage.get(ref.name), domain) for ref in refs_of(instruction, kernel))
    )
    return domain if is_harmless and not domain <= instruction.domain else None


def widened_domains(plan: Plan, storage: Mapping[str, Storage]) -> dict[str, Region]:
    """By id, for the instructions that work on chip alone: all of their lanes and unrolled iterations."""
    private = {
        name
        for name, kept in storage.items()
        if not plan.kernel.temporary_variables[name].shape
        and kept.space is AddressSpace.PRIVATE
        and not kept.is_repeated
    }
    chosen = (
        i
        for i in plan.kernel.instructions
        if i.target in private
        and (i.target in i.reads or plan.kernel.temporary_variables[i.target].is_accumulator)
        and not plan.kernel.options.check_bounds
    )
    return {i.id: domain for i in chosen if (domain := _widened(plan, i, storage))}
