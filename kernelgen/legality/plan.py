"""The passes that turn a kernel into a checked loop tree, which is the same for every target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.graphs import conflict_edges, declared_edges, stable_order
from kernelgen.analysis.tree import Node, build_tree
from kernelgen.ir.expr import expand_rules, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.ir.tags import TagKind
from kernelgen.ir.verifier import verified
from kernelgen.legality.aliases import alias_edges
from kernelgen.legality.c_functions import check_passed_strides
from kernelgen.legality.calls import inline_calls
from kernelgen.legality.check import check_tree
from kernelgen.legality.distribution import distribute_parallel_loops
from kernelgen.legality.equivalence.folds import validate_folds
from kernelgen.legality.equivalence.present import check_affine_origins, check_same_work
from kernelgen.legality.folds import expand_folds
from kernelgen.legality.nesting import nest_loops
from kernelgen.legality.partials import split_parallel_reductions
from kernelgen.legality.phases import cut_at_barriers, with_phases
from kernelgen.legality.privatize import drop_privatized_axes, privatize
from kernelgen.legality.reductions import realize
from kernelgen.legality.scans import expand_scans
from kernelgen.legality.tagged import (
    LoopExtent,
    assign_automatic_lanes,
    fix_extents,
    keep_around_irregular_loops,
    shorten_reduction_loops,
    shorten_vector_loops,
)
from kernelgen.legality.unwritten_sizes import with_unwritten_sizes_excluded
from kernelgen.legality.violations import Violation
from kernelgen.polyhedra.budget import budget
from kernelgen.support.config import timed


@dataclass(frozen=True)
class Plan:
    """A loop tree, with the extents of its tagged loops. `kernel` has its instructions, without reductions or rules."""

    kernel: KernelIR
    tree: tuple[Node, ...]
    extents: Mapping[str, LoopExtent]
    # If some group loops need an inspector, the conflict that only that can rule out.
    # It has no default, since a pass that dropped it would let those loops race.
    unproven: str | None


def expand_all_rules(kernel: KernelIR) -> KernelIR:
    """Replace each use of a substitution rule by its body, in both forms of a kernel."""

    if not (kernel.rules or kernel.written.rules):
        return kernel
    return kernel.edited(lambda form: form.map_expressions(expand_rules))


def check_unscheduled_work(kernel: KernelIR) -> None:
    """Run `check_same_work` on a kernel that has been through none of the passes."""
    expanded = expand_all_rules(kernel)
    check_same_work(realize(expanded, expanded.id_to_insn))


def _validate_phases(before: KernelIR, after: KernelIR) -> None:
    """Raise unless `with_phases` has kept the work. It may change the order, and add loops that count phases."""

    def with_old_origin(instruction: Instruction) -> Instruction:
        loops = before.id_to_insn.get(instruction.id, instruction).loops
        return replace(instruction, origin={loop: p.Variable(loop) for loop in loops})

    check_unscheduled_work(replace(after.with_instructions(map(with_old_origin, after.instructions)), meaning=before))


def _expand_folds(kernel: KernelIR) -> KernelIR:
    """Expand the folds, and validate the result."""
    expanded = expand_folds(kernel)
    if expanded is not kernel:
        validate_folds(kernel, expanded)
    return expanded


@remembered(8)
def completed(kernel: KernelIR) -> KernelIR:
    """Complete a kernel's written form: inline its calls, distribute its loops at barriers, and limit its sizes."""
    check_affine_origins(kernel)
    with budget("inlining"):
        inlined = inline_calls(kernel)
        phased = with_phases(inlined)
        if phased is not inlined:
            _validate_phases(inlined.written, phased.written)
        return with_unwritten_sizes_excluded(phased)


def _run(step: Callable[[KernelIR], KernelIR], kernel: KernelIR) -> KernelIR:
    """Run one pass, with its timer and the IR's verifier."""
    with timed(step.__name__):
        return verified(step(kernel), step.__name__)


def _loop_tree(kernel: KernelIR) -> tuple[Node, ...]:
    """Order the instructions by their dependencies, conflicts and aliases, and group them into loops."""
    edges = [*declared_edges(kernel.instructions), *conflict_edges(kernel.instructions)]
    edges += alias_edges(kernel, edges)
    return build_tree([kernel.id_to_insn[key] for key in stable_order(list(kernel.id_to_insn), edges)], edges)


def _apply_barriers(kernel: KernelIR, tree: tuple[Node, ...]) -> tuple[KernelIR, tuple[Node, ...]]:
    """Distribute the tree's loops at the explicit barriers, and remove all markers from the kernel and the tree."""
    if not any(instruction.marker for instruction in kernel.instructions):
        return kernel, tree
    cut_loops = {i.id: variables(i.expression) for i in kernel.instructions if i.is_barrier}
    return kernel.with_instructions(i for i in kernel.instructions if not i.marker), cut_at_barriers(tree, cut_loops)


def unchecked_plan(kernel: KernelIR, may_inspect: bool = False) -> Plan:
    """Run all passes. The plan is proven to do the written work, but its order is not checked yet.

    With `may_inspect`, a group loop is not distributed for a conflict that an inspector can rule out.
    """
    kernel = verified(completed(kernel), "completed").with_meaning()
    kernel = _run(expand_all_rules, kernel)
    check_passed_strides(kernel)
    # Before folds, since a fold that can be a scan would else be expanded as a plain loop.
    kernel = _run(expand_scans, kernel)
    kernel = _run(_expand_folds, kernel)
    # After scans and folds, so that their temporaries are privatised too.
    kernel = _run(privatize, kernel)
    # After privatize, whose instance axes decide which accesses conflict.
    kernel = _run(drop_privatized_axes, kernel)
    kernel = _run(keep_around_irregular_loops, kernel)
    # Before nesting, so that the loop over the strips stays where the long loop was.
    kernel = _run(shorten_vector_loops, kernel)
    kernel = _run(nest_loops, kernel)
    # After nesting, which drops the lane loops that a copy does not need.
    kernel = _run(assign_automatic_lanes, kernel)
    # After nesting, which expands the reductions, and once every lane loop has its axis.
    kernel = _run(shorten_reduction_loops, kernel)
    # After all strip-mining, which makes new tagged loops.
    with timed("fix_extents"):
        kernel, extents = fix_extents(kernel)
        verified(kernel, "fix_extents")
    # As late as the instructions still have written counterparts, so that it covers the passes above too.
    with timed("check_same_work"):
        check_same_work(kernel)
    with timed("split_parallel_reductions"):
        kernel, extents = split_parallel_reductions(kernel, extents)
        verified(kernel, "split_parallel_reductions")
    with timed("build_tree"):
        tree = _loop_tree(kernel)
    kernel, tree = _apply_barriers(kernel, tree)
    # After the explicit barriers, so that it adds cuts only for the conflicts that those leave.
    with timed("distribute_parallel_loops"):
        tree = distribute_parallel_loops(kernel, tree, may_inspect)
    return Plan(kernel, tree, extents, unproven=None)


@remembered(8)
def checked_plan(kernel: KernelIR) -> Plan:
    """Return a kernel's plan, or raise a Violation if that would change the result."""
    plan = unchecked_plan(kernel)
    try:
        with timed("check_tree"):
            check_tree(plan.kernel, plan.tree, plan.extents)
    except Violation as violation:
        refs = (ref for name in plan.kernel.written_variables for ref in refs_by_variable(plan.kernel)[name])
        has_groups = any(tag.kind is TagKind.GROUP for tag in kernel.iname_tags.values())
        if not (has_groups and any(ref.depends_on_data for ref in refs)):
            raise
        plan = replace(unchecked_plan(kernel, may_inspect=True), unproven=str(violation))
        check_tree(plan.kernel, plan.tree, plan.extents, may_inspect=True)
    return plan
