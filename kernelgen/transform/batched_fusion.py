"""Fusing loops in batches, and the search for batches that can be fused."""

from __future__ import annotations

from collections.abc import Mapping

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.analysis.tree import loops_in
from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, Reduction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.nesting import nesting_rules
from kernelgen.legality.plan import Plan, checked_plan, completed
from kernelgen.polyhedra.budget import budget
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, transform
from kernelgen.transform.renaming import have_equal_ranges, rename_iname, rename_inames
from kernelgen.transform.tagging import with_priority


def _users(kernel: KernelIR, loop: str) -> set[str]:
    return {instruction.id for instruction in kernel.body_of(loop)}


def _legal_plan(kernel: KernelIR) -> Plan | None:
    try:
        return checked_plan(completed(kernel))
    except KernelgenError:
        return None


def _perfect_nest_around(kernel: KernelIR, loop: str) -> list[str]:
    """Return the loops outside `loop` that hold no other instructions than it does, and so can go inside it."""
    users = _users(kernel, loop)
    if not users:
        return []
    nest = nesting_rules(kernel).sort(kernel.id_to_insn[min(users)].loops)
    return [outer for outer in nest[: nest.index(loop)] if _users(kernel, outer) == users]


def _with_loop_outside(fused: KernelIR, name: str, others: list[str]) -> KernelIR:
    """Move the loop `name` outside those of `others` that only some of its instructions are in, if that is legal."""
    moved = fused
    for other in others:
        if _users(fused, other) < _users(fused, name):
            moved = with_priority(moved, (name, other))
    return moved if moved is fused or _legal_plan(moved) else fused


@transform
def rename_inames_in_batch(kernel: KernelIR, batches: Mapping[str, Names]) -> KernelIR:
    """Apply `rename_inames` to each entry of `{new name: old loops}`.

    To be shared, a loop moves outside the others of a perfect nest, where that is legal.
    """
    for name, loops in batches.items():
        kernel.require_loops(name_list(loops))
        around = [outer for loop in name_list(loops) for outer in _perfect_nest_around(kernel, loop)]
        kernel = _with_loop_outside(rename_inames(kernel, loops, name), name, around)
    return kernel


def _reduction_sites(kernel: KernelIR, loop: str) -> set[frozenset[str]]:
    """Return, for each reduction over `loop`, the loops around it."""
    sites = set()

    def record(node: Expr, scope: AccessScope) -> None:
        if isinstance(node, Reduction) and loop in node.loops:
            sites.add(frozenset(scope.loops))

    for instruction in kernel.instructions:
        if loop in instruction.reduction_inames():
            rewrite_reads(instruction, kernel.integers, record)
    return sites


def _are_alike(kernel: KernelIR, one: str, other: str) -> bool:
    """Return whether two loops have the same values and parallel tags, and no instruction is inside both."""
    tags = kernel.tag(one), kernel.tag(other)
    return (
        (tags[0] == tags[1] or not any(tag.is_parallel for tag in tags))
        and _users(kernel, one).isdisjoint(_users(kernel, other))
        and have_equal_ranges(kernel, one, other)
    )


def _try_fusion(kernel: KernelIR, loop: str, name: str) -> KernelIR | None:
    """Return the kernel with `loop` fused into the loop `name`, or None unless that legally gives one loop.

    Reductions in the same loops may always take one name. One that needs another's result still runs after it.
    """
    sites = _reduction_sites(kernel, loop)
    are_reductions = not (_users(kernel, loop) or _users(kernel, name))
    if not _are_alike(kernel, loop, name) or (are_reductions and sites != _reduction_sites(kernel, name)):
        return None
    around = [*_perfect_nest_around(kernel, name), *_perfect_nest_around(kernel, loop)]
    try:
        fused = _with_loop_outside(rename_iname(kernel, loop, name, existing_ok=True), name, around)
    except KernelgenError:
        return None
    if not (plan := _legal_plan(fused)):
        return None
    return fused if are_reductions or sum(node.name == name for node in loops_in(plan.tree)) == 1 else None


def get_kennedy_unweighted_fusion_candidates(
    kernel: KernelIR, candidates: Names, prefix: str = "ifused"
) -> dict[str, frozenset[str]]:
    """Return batches of loops that can be fused, for `rename_inames_in_batch`.

    Each loop joins the first batch that has the same bounds, and with which fusing it is legal.
    """
    loops = name_list(candidates)
    kernel.require_loops(loops)
    fresh = kernel.name_generator()
    batches: dict[str, frozenset[str]] = {}
    with budget("the search for loops to fuse"):
        for loop in dict.fromkeys(n for i in kernel.instructions for n in i.all_loops if n in loops):
            for name in batches:
                if fused := _try_fusion(kernel, loop, name):
                    kernel = fused
                    break
            else:
                name = fresh(prefix)
                kernel = rename_iname(kernel, loop, name)
            batches[name] = batches.get(name, frozenset()) | {loop}
    return batches
