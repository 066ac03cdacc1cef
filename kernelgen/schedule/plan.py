"""From a kernel to a checked loop tree, which is the same for every target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelgen.analysis.graphs import conflict_edges
from kernelgen.analysis.tree import Node, build_tree
from kernelgen.config import timed
from kernelgen.ir.expr import expand_rules
from kernelgen.ir.kernel import Kernel
from kernelgen.schedule.legality import check_tree
from kernelgen.schedule.mending import mend
from kernelgen.schedule.nesting import nest_loops
from kernelgen.schedule.partials import split_parallel_reductions
from kernelgen.schedule.privatize import drop_privatized_axes, privatize
from kernelgen.schedule.tagged import (
    Extent,
    assign_automatic_lanes,
    fix_extents,
    shorten_reduction_loops,
    shorten_vector_loops,
)


@dataclass(frozen=True)
class Plan:
    """`kernel` has the tree's instructions, without reductions or rules."""

    kernel: Kernel
    tree: tuple[Node, ...]
    extents: Mapping[str, Extent]


def expand_all_rules(kernel: Kernel) -> Kernel:
    if not kernel.rules:
        return kernel
    return kernel.with_instructions(i.map_expressions(expand_rules) for i in kernel.instructions)


PASSES: tuple[Callable[[Kernel], Kernel], ...] = (
    expand_all_rules,
    privatize,
    # After privatize, which says which accesses can meet at all.
    drop_privatized_axes,
    # Before nesting, so that the strips' outer loop stays where the long loop was.
    shorten_vector_loops,
    nest_loops,
    # After nesting, which drops the lane loops that a copy does not need.
    assign_automatic_lanes,
    shorten_reduction_loops,
)


def unchecked_plan(kernel: Kernel) -> Plan:
    kernel = kernel.with_meaning()
    for step in PASSES:
        with timed(step.__name__):
            kernel = step(kernel)
    with timed("fix_extents"):
        kernel, extents = fix_extents(kernel)
    with timed("split_parallel_reductions"):
        kernel, extents = split_parallel_reductions(kernel, extents)
    with timed("build_tree"):
        rank = {instruction.id: k for k, instruction in enumerate(kernel.instructions)}
        edges = [
            (source, i.id) for i in kernel.instructions for source in sorted(i.depends_on) if rank[source] < rank[i.id]
        ]
        tree = build_tree(kernel.instructions, edges + list(conflict_edges(kernel.instructions)))
    with timed("mend"):
        return Plan(kernel, mend(kernel, tree), extents)


@functools.lru_cache(maxsize=8)
def checked_plan(kernel: Kernel) -> Plan:
    """Raises a Violation if the tree would change the result."""
    plan = unchecked_plan(kernel)
    with timed("check_tree"):
        check_tree(plan.kernel, plan.tree, plan.extents)
    return plan
