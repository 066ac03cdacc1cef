"""Widen the domains of accumulator updates on a device to whole tiles.

At the edge of a tile, it is cheaper to compute accumulators that nothing reads than to test for each whether to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kernelgen.analysis.accesses import Ref, refs_by_variable, refs_of
from kernelgen.codegen.placement.storage import Storage
from kernelgen.ir.affine import between, region_of
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Checked, InBounds, Invocation, has_any, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.linear import add, all_of, compare
from kernelgen.ir.tags import TagKind
from kernelgen.legality.plan import Plan
from kernelgen.polyhedra.region import Region


def _stays_inside(ref: Ref, storage: Storage | None, domain: Region) -> bool:
    """Return whether an access stays inside private or local storage at all iterations in `domain`."""
    if not storage or storage.space is AddressSpace.GLOBAL:
        return False
    if ref.is_indirect or ref.scope.domain != ref.instruction.domain:
        return False
    bounds = []
    for axis in storage.axes:
        position, base = axis.of(ref.index), axis.window.base
        bounds += [compare(position, ">=", base), compare(position, "<", add(base, axis.window.size))]
    return domain <= region_of(all_of(bounds))


def _widened(
    plan: Plan, accumulator: Storage, updates: Sequence[Instruction], storage: Mapping[str, Storage]
) -> Iterator[tuple[str, Region]]:
    """Yield the id and the wider domain of each update of an accumulator that can run on a whole tile."""
    kernel = plan.kernel
    refs = refs_by_variable(kernel)[accumulator.name]
    # Iterations of these loops have accumulators of their own.
    loops = [
        loop
        for loop in sorted(variables(*refs[0].index).intersection(plan.extents))
        if plan.extents[loop].size
        and all(loop in ref.scope.loops and ref.index == refs[0].index for ref in refs)
        and (kernel.tag(loop).kind is TagKind.LANE or any(axis.source == loop for axis in accumulator.axes))
    ]
    if not loops:
        return
    extents = {loop: plan.extents[loop] for loop in loops}
    box = Region.intersection(between(e.first, loop, e.first + (e.size or 0)) for loop, e in extents.items())
    users = (ref.instruction for ref in refs)
    readers = dict.fromkeys((user.loops, user.domain) for user in users if user.target != accumulator.name)
    for update in updates:
        domain = (update.domain.without(loops) & box).simplified()
        needed = Region.union(region.without(set(nest).difference(update.loops)) for nest, region in readers)
        is_harmless = (
            not (update.predicates or has_any(update.expression, (Invocation, Checked, InBounds)))
            # So each reader sees an accumulator only when it is complete.
            and all(variables(update.assignee) >= set(nest).intersection(update.loops) for nest, _ in readers)
            and domain & needed & kernel.assumed <= update.domain
            and all(_stays_inside(ref, storage.get(ref.name), domain) for ref in refs_of(update, kernel))
        )
        if is_harmless and not domain <= update.domain:
            yield update.id, domain


def widened_domains(plan: Plan, storage: Mapping[str, Storage]) -> dict[str, Region]:
    """Return by id the domains of private accumulators' updates, widened to all lanes and unrolled iterations.

    Only updates that access nothing in global memory are widened, and none if they are traced.
    """
    if plan.kernel.options.is_traced:
        return {}
    private = {
        name
        for name, placed in storage.items()
        if not plan.kernel.temporary_variables[name].shape
        and placed.space is AddressSpace.PRIVATE
        and not placed.is_repeated
    }
    updates = defaultdict(list)
    for i in plan.kernel.instructions:
        if i.target in private and (i.target in i.reads or plan.kernel.temporary_variables[i.target].is_accumulator):
            updates[i.target].append(i)
    return dict(pair for name, of_name in updates.items() for pair in _widened(plan, storage[name], of_name, storage))
