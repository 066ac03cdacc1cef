"""Transforms of reductions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, Reduction, map_children, variables
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.ir.reindex import origin_of, substitute_everywhere
from kernelgen.legality.folds import has_folds
from kernelgen.legality.reductions import realize
from kernelgen.legality.scans import is_scan
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, transform
from kernelgen.transform.tagging import LoopTag, tags_of_loop, with_tags


@transform
def realize_reduction(
    kernel: KernelIR,
    insn_id_filter: Names = None,
    unknown_types_ok: bool = True,
    automagic_scans_ok: bool = False,
    force_scan: bool = False,
    force_outer_iname_for_scan: str | None = None,
) -> KernelIR:
    """Turn reductions into instructions on accumulators, so that those can be named. Compiling does this too.

                             acc_k = 0          {id=insn_k_init}
    s = sum(k, a[k])   ->    acc_k += a[k]      {id=insn_k_update}
                             s = acc_k          {id=insn}

    It needs no dtypes. Scans, and segmented and user-defined reductions, are left until the kernel is
    compiled, when their tags are known. Scans are always found, so the other keywords change nothing.
    """
    ids = select(kernel, " or ".join(f"id:{key}" for key in name_list(insn_id_filter)))
    chosen = (i for i in kernel.instructions if i.id in ids and i.role is Role.WRITTEN and i.reduction_inames())
    return realize(kernel, {i.id for i in chosen if not has_folds(i) and not is_scan(kernel, i)})


def _with_reductions(kernel: KernelIR, within: str | None, edit: Callable[[Reduction], Expr]) -> KernelIR:
    """Apply `edit` to each reduction of the selected instructions, inner ones first."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return edit(node) if isinstance(node, Reduction) else node

    def edited(instruction: Instruction) -> Instruction:
        return replace(instruction, expression=visit(instruction.expression))

    ids = select(kernel, within)
    return kernel.with_instructions(edited(i) if i.id in ids else i for i in kernel.instructions)


def _split_reductions(kernel: KernelIR, inames: Names, within: str | None, moves_inward: bool) -> KernelIR:
    """Make two nested reductions of each that runs over `inames`. Those loops go to one, the rest to the other."""
    loops = set(name_list(inames))
    kernel.require_loops(sorted(loops))
    matched = []

    def nested(node: Reduction) -> Expr:
        if not loops <= set(node.loops):
            return node
        matched.append(node)
        inner = tuple(loop for loop in node.loops if (loop in loops) == moves_inward)
        outer = tuple(loop for loop in node.loops if loop not in inner)
        if not (inner and outer):
            return node
        if node.combiner:
            raise KernelgenError(f"{node.operation} cannot be split, since the order of its terms matters")
        inner_bounds = tuple(bound for bound in node.bounds if not variables(bound).isdisjoint(inner))
        outer_bounds = tuple(bound for bound in node.bounds if bound not in inner_bounds)
        child = replace(node, loops=inner, bounds=inner_bounds, origin=origin_of(node))
        domain = node.domain.without(inner)
        if not domain.is_bounded(outer) and not outer_bounds:
            raise KernelgenError(f"only data bounds {', '.join(outer)}, and only together with {', '.join(inner)}")
        return replace(node, loops=outer, bounds=outer_bounds, domain=domain.simplified(), child=child, origin=())

    split = _with_reductions(kernel, within, nested)
    if not matched:
        raise KernelgenError(f"no selected reduction of kernel {kernel.name!r} runs over {', '.join(sorted(loops))}")
    return split


@transform
def split_reduction_inward(kernel: KernelIR, inames: Names, within: str | None = None) -> KernelIR:
    """Move some of a reduction's loops into an inner reduction.

    sum((j,k), a[j,k])   ->   sum(k, sum(j, a[j,k]))        split_reduction_inward(knl, "j")
    """
    return _split_reductions(kernel, inames, within, moves_inward=True)


@transform
def split_reduction_outward(kernel: KernelIR, inames: Names, within: str | None = None) -> KernelIR:
    """Move some of a reduction's loops into an outer reduction.

    sum((j,k), a[j,k])   ->   sum(k, sum(j, a[j,k]))        split_reduction_outward(knl, "k")
    """
    return _split_reductions(kernel, inames, within, moves_inward=False)


@transform
def make_reduction_inames_unique(kernel: KernelIR, inames: Names = None, within: str | None = None) -> KernelIR:
    """Rename the loops that several reductions share, so that each has its own.

    sum(k, a[k]) / max(k, a[k])   ->   sum(k, a[k]) / max(k_0, a[k_0])
    """
    kernel.require_loops(name_list(inames))
    taken: set[str] = set()
    tags: dict[str, LoopTag] = {}
    fresh = kernel.name_generator()

    def unique(node: Reduction) -> Expr:
        names = {n: fresh(n) for n in node.loops if n in taken and (inames is None or n in name_list(inames))}
        taken.update(node.loops)
        tags.update({new: tags_of_loop(kernel, old) for old, new in names.items()})
        moved = substitute_everywhere(node, {old: p.Variable(new) for old, new in names.items()})
        assert isinstance(moved, Reduction)
        return replace(moved, loops=tuple(names.get(loop, loop) for loop in node.loops))

    return with_tags(_with_reductions(kernel, within, unique), tags, force=True, ignore_nonexistent=True)
