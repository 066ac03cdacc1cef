"""Rebasing: making a transformed kernel's present instructions its written ones, for edits that need that."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.graphs import conflict_edges, declared_edges
from kernelgen.analysis.tree import build_tree, flatten
from kernelgen.errors import IllegalTransformError
from kernelgen.ir.expr import children_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.reindex import as_own_origin
from kernelgen.legality.check import check_order_alone
from kernelgen.legality.plan import check_unscheduled_work
from kernelgen.legality.violations import Unproven, Violation


def rebased(kernel: KernelIR, edit: str) -> KernelIR:
    """Return an equivalent kernel that has no separate meaning. It keeps its tags and priorities.

    Raise unless the instructions compute the written result in the order in which they are listed, with no private
    copies. `edit` is the public function's name, for the error.
    """
    if not kernel.meaning:
        return kernel
    advice = f"{edit} must come before the transforms of kernel {kernel.name!r}, or after redefine:"
    for instruction in kernel.instructions:
        if not instruction.is_whole:
            raise IllegalTransformError(f"{advice} a transform made the instruction {instruction.id!r}")
    for name, temporary in kernel.temporary_variables.items():
        if temporary.privatized_axes:
            raise IllegalTransformError(f"{advice} {name!r} is privatised")
    if any(i.is_barrier and len(i.origin) != len(i.loops) and children_of(i.expression) for i in kernel.instructions):
        raise IllegalTransformError(f"{advice} add_barrier has cut a loop that is split")
    tree = build_tree(kernel.instructions, [*declared_edges(kernel.instructions), *conflict_edges(kernel.instructions)])
    try:
        check_unscheduled_work(kernel)
        check_order_alone(kernel, tree)
    except Violation as violation:
        verb = "may not be" if isinstance(violation, Unproven) else "are not"
        raise IllegalTransformError(f"{advice} its loops {verb} legal as they are listed\n{violation}") from None
    reindexed = {loop for i in kernel.instructions for loop in i.loops if i.origin.get(loop) != p.Variable(loop)}
    instructions = map(as_own_origin, flatten(tree))
    domains = tuple(domain for domain in kernel.domains if reindexed.isdisjoint(domain.loops))
    return replace(kernel.with_instructions(instructions), meaning=None, domains=domains)
