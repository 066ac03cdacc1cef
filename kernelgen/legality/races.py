"""Find races: conflicts between different iterations of a loop that is to run in parallel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import carried_conflicts, conflict_region, distinct, precedes, same
from kernelgen.analysis.tree import loops_in, tree_as_listed
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.distribution import RefIndex
from kernelgen.legality.doubts import doubt_about
from kernelgen.legality.inspection import can_inspect
from kernelgen.legality.tagged import may_swap
from kernelgen.legality.violations import describe_pair


@dataclass(frozen=True)
class Race:
    """Two iterations of `loop` conflict in `variable`. `description` names them."""

    loop: str
    variable: str
    description: str
    # False if indices, bounds or conditions from data may keep the two accesses apart.
    is_proven: bool


def racing_pairs(kernel: KernelIR, refs: Sequence[Ref], loop: str, outer: Sequence[str]) -> list[tuple[Ref, Ref]]:
    """Return the ordered pairs that race in a loop, those that would make the clearest message first."""
    pairs = carried_conflicts(
        distinct(refs), [loop], outer, kernel.assumed, functools.partial(may_swap, kernel, loops=[loop])
    )
    # A read after a write comes first: a value that does not arrive is easier to understand than an overwritten one.
    return sorted(pairs, key=lambda pair: (not pair[0].is_write, pair[1].is_write))


def find_race_as_written(
    kernel: KernelIR, loops: Collection[str], is_exempt: Callable[[str, Ref], bool]
) -> Race | None:
    """Return a race in one of these loops of a kernel without a schedule, if there is one.

    `is_exempt(loop, ref)` picks the references that are not judged in a loop. Neither are the conflicts
    that an inspector can rule out.
    """
    index = RefIndex.of(kernel)
    for loop in loops_in(tree_as_listed(kernel.instructions)):
        if loop.name not in loops:
            continue
        around = loop.instructions[0].loops
        outer = around[: around.index(loop.name)]
        refs = [ref for ref in index.under(loop) if not is_exempt(loop.name, ref)]
        for first, second in racing_pairs(kernel, refs, loop.name, outer):
            if can_inspect(kernel, loop.instructions, loop.name, first, second):
                continue
            # The pairs of iterations in which `first` is the earlier one.
            region = conflict_region(first, second) & same(outer) & precedes([loop.name], False) & kernel.assumed
            if not region.is_empty:
                is_proven = not any(ref.depends_on_data or ref.scope.conditions for ref in (first, second))
                description = describe_pair(kernel, first, second, region, is_proven=is_proven)
                if not is_proven and (doubt := doubt_about(kernel, first, second)):
                    description += f"This is a limit of the check: {doubt.cause}.\n"
                return Race(loop.name, first.name, description, is_proven)
    return None
