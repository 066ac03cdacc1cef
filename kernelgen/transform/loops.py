"""Transforms that give iterations new coordinates: splitting, tiling, skewing, reversing and joining loops."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import between
from kernelgen.ir.expr import Datum, Expr, Negative, reductions_in
from kernelgen.ir.instruction import Independence
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference, multiply, simplify
from kernelgen.ir.match import select
from kernelgen.ir.reindex import Reindexing, reindex, split_loop
from kernelgen.ir.tags import TagKind
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import integer, name_list
from kernelgen.transform.common import Names, new_name, transform
from kernelgen.transform.tagging import LoopTag, with_priority, with_tags


def _outer_and_inner_names(kernel: KernelIR, loop: str, outer: str | None, inner: str | None) -> tuple[str, str]:
    outer, inner = new_name(kernel, outer, f"{loop}_outer"), new_name(kernel, inner, f"{loop}_inner")
    if outer == inner:
        raise KernelgenError(f"the outer and the inner loop cannot both be named {outer!r}")
    return outer, inner


def _require_untagged(kernel: KernelIR, loop: str, is_checked: bool) -> None:
    if is_checked and kernel.tag(loop).kind not in (TagKind.SEQUENTIAL, TagKind.IN_ORDER, TagKind.AUTO_LANE):
        raise KernelgenError(f"loop {loop!r} is tagged {kernel.tag(loop)}; untag it before you split it")


def _split(
    kernel: KernelIR, loop: str, length: object, outer: str | None, inner: str | None, within: str | None
) -> tuple[KernelIR, str, str]:
    """Return the kernel with a loop split, and the names of the outer and the inner loop."""
    kernel.require_loops([loop])
    outer, inner = _outer_and_inner_names(kernel, loop, outer, inner)
    tile_length = integer(length, "the length of a tile", least=1)
    return split_loop(kernel, loop, tile_length, outer, inner, select(kernel, within)), outer, inner


@transform
def split_iname(
    kernel: KernelIR,
    split_iname: str,
    inner_length: int,
    outer_iname: str | None = None,
    inner_iname: str | None = None,
    outer_tag: LoopTag = None,
    inner_tag: LoopTag = None,
    slabs: tuple[int, int] = (0, 0),
    do_tagged_check: bool = True,
    within: str | None = None,
) -> KernelIR:
    """Split a loop into tiles. The length need not divide the loop's.

    for i:             for i_outer:
        a[i] = 0   ->      for i_inner in 0..15:
                               a[16*i_outer + i_inner] = 0

    Full tiles get code of their own when the inner loop is innermost, unrolled, a vector or
    a lane loop. Any `slabs` but (0, 0) ask for that in other cases too.
    """
    _require_untagged(kernel, split_iname, do_tagged_check)
    if not isinstance(slabs, (tuple, list)) or len(slabs) != 2:
        raise KernelgenError(f"slabs must be a pair of integers, not {slabs!r}")
    split, outer, inner = _split(kernel, split_iname, inner_length, outer_iname, inner_iname, within)
    slab_counts = [integer(count, "a slab", least=0) for count in slabs]
    if any(slab_counts):
        split = replace(split, slabbed=split.slabbed | {inner})
    return with_tags(split, {outer: outer_tag, inner: inner_tag})


@transform
def tile(
    kernel: KernelIR,
    inames: Names | Mapping[str, int],
    sizes: int | Sequence[int] | None = None,
    *,
    within: str | None = None,
) -> KernelIR:
    """Split several loops, and nest all the outer loops outside all the inner ones.

    for i:             for i_outer, j_outer:
        for j:     ->      for i_inner, j_inner:     tile(knl, "i,j", (32, 64))

    `sizes` is one length for each loop or one for all, unless `inames` is a dict of lengths.
    """
    loops = name_list(list(inames) if isinstance(inames, Mapping) else inames)
    lengths: Sequence[object]
    if isinstance(inames, Mapping):
        lengths = list(inames.values())
    else:
        lengths = sizes if isinstance(sizes, (tuple, list)) else [sizes] * len(loops)
    if len(lengths) != len(loops):
        raise KernelgenError(f"tile has {len(loops)} loops, but {len(lengths)} sizes")
    outers, inners = [], []
    for loop, length in zip(loops, lengths, strict=True):
        kernel, outer, inner = _split(kernel, loop, length, None, None, within)
        outers.append(outer)
        inners.append(inner)
    return with_priority(kernel, (*outers, *inners))


@transform
def skew(
    kernel: KernelIR, iname: str, by: str, factor: int = 1, *, offset: int = 0, within: str | None = None
) -> KernelIR:
    """Shift a loop's variable by `factor * by + offset`, where `by` is another loop. It keeps its name.

    for i:                   for i:
        for j in 0..n:   ->      for j in i..n+i:       skew(knl, "j", "i")
            a[i,j] = 0               a[i,j-i] = 0

    With `within`, this moves some instructions against the others in the loop.
    """
    kernel.require_loops([iname, by])
    if iname == by:
        raise KernelgenError(f"loop {iname!r} cannot be skewed by itself")
    shift = multiply(-integer(factor, "the factor"), p.Variable(by))
    value = add(p.Variable(iname), shift, -integer(offset, "the offset"))
    return reindex(kernel, Reindexing({iname: value}, (iname,)), select(kernel, within))


@transform
def reverse(kernel: KernelIR, iname: str, *, within: str | None = None) -> KernelIR:
    """Run a loop backwards. It keeps its name, and ascends through the negated values.

    for i in 0..n-1:       for i in -n+1..0:
        a[i] = 0       ->      a[-i] = 0
    """
    kernel.require_loops([iname])
    return reindex(kernel, Reindexing({iname: Negative(p.Variable(iname))}, (iname,)), select(kernel, within))


def iterations_in(kernel: KernelIR, loops: Sequence[str], ids: Container[str] | None = None) -> list[Region]:
    """Return the domains of the instructions and reductions that run in all of these loops."""
    wanted, domains = set(loops), []
    for instruction in kernel.instructions:
        if ids is not None and instruction.id not in ids:
            continue
        if wanted <= set(instruction.loops):
            domains.append(instruction.domain)
            continue
        for node in reductions_in(instruction.expression):
            if wanted <= set(node.loops):
                domains.append(instruction.domain & node.domain)
    return domains


def _convex_range(kernel: KernelIR, loop: str, ids: Container[str]) -> Region:
    """Return a convex set that holds a loop's values, over all values of the other loops."""
    whole = Region.union(iterations_in(kernel, [loop], ids)) & kernel.assumed
    return whole.shadow(kernel.all_inames() - {loop}).relaxed().hull()


@transform
def chunk_iname(
    kernel: KernelIR,
    split_iname: str,
    num_chunks: int,
    outer_iname: str | None = None,
    inner_iname: str | None = None,
    outer_tag: LoopTag = None,
    inner_tag: LoopTag = None,
    slabs: tuple[int, int] = (0, 0),
    do_tagged_check: bool = True,
    within: str | None = None,
) -> KernelIR:
    """Split a loop into a given number of contiguous chunks.

    for i in 0..n-1:       for i_outer in 0..3:
        a[i] = 0       ->      for i_inner in that quarter of 0..n-1:
                                   a[i_inner] = 0
    """
    loop, count = split_iname, integer(num_chunks, "the number of chunks", least=1)
    kernel.require_loops([loop])
    _require_untagged(kernel, loop, do_tagged_check)
    outer, inner = _outer_and_inner_names(kernel, loop, outer_iname, inner_iname)
    ids = select(kernel, within)
    values = _convex_range(kernel, loop, ids)
    if not values.is_bounded([loop]):
        raise KernelgenError(f"loop {loop!r} cannot be cut into chunks, since only data bounds it")
    first = least(values, loop)
    length = simplify(p.FloorDiv(add(difference(greatest(values, loop), first), count), count))
    chunk, iteration = p.Variable(outer), p.Variable(inner)
    if isinstance(length, int):
        limits = between(0, outer, count) & between(0, inner, max(length, 1))
        kernel = reindex(
            kernel, Reindexing({loop: add(first, multiply(length, chunk), iteration)}, (outer, inner), limits), ids
        )
    else:
        # A chunk starts at a product of a loop and a size, which isl cannot hold. It is told that chunks ascend.
        start, stop = (Datum(add(first, multiply(length, add(chunk, k)))) for k in (0, 1))
        bounds = (p.Comparison(iteration, ">=", start), p.Comparison(iteration, "<", stop))
        kernel = reindex(kernel, Reindexing({loop: iteration}, (outer, inner), between(0, outer, count), bounds), ids)
        fact = Independence(kernel.new_independence_label(), None, (chunk, iteration, first, length))
        kernel = kernel.with_instructions(
            replace(i, independence=(*i.independence, fact)) if outer in i.loops else i for i in kernel.instructions
        )
    return with_tags(replace(kernel, splits=(*kernel.splits, (outer, inner))), {outer: outer_tag, inner: inner_tag})


@transform
def join_inames(
    kernel: KernelIR, inames: Names, new_iname: str | None = None, tag: LoopTag = None, within: str | None = None
) -> KernelIR:
    """Coalesce several loops into one. List the fastest last. All but the first need constant bounds.

    for i:                     for j_and_i:
        for j in 0..3:     ->      a[j_and_i // 4, j_and_i % 4] = 0
            a[i,j] = 0
    """
    loops = name_list(inames)
    kernel.require_loops(loops)
    if len(set(loops)) < max(len(loops), 1):
        raise KernelgenError(f"join_inames needs distinct loops, not {inames!r}")
    ids, name = select(kernel, within), new_name(kernel, new_iname, "_and_".join(reversed(loops)))
    rest: Expr = p.Variable(name)
    values = {}
    for loop in reversed(loops[1:]):
        low, high = _convex_range(kernel, loop, ids).extremes(loop)
        if low is None or high is None:
            raise KernelgenError(f"loop {loop!r} needs constant bounds to be joined; use fix_parameters or assume")
        values[loop] = add(p.Remainder(rest, high - low + 1), low)
        rest = simplify(p.FloorDiv(rest, high - low + 1))
    return with_tags(reindex(kernel, Reindexing({loops[0]: rest, **values}, (name,)), ids), {name: tag})
