"""Transforms that give the iterations new coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.affine import equal, substitute_region
from kernelgen.ir.expr import Negative, Reduction, walk
from kernelgen.ir.isl_ast import least
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.linear import add, multiply
from kernelgen.ir.match import select
from kernelgen.ir.reindex import Reindexing, reindex, split_loop
from kernelgen.ir.tags import SEQUENTIAL
from kernelgen.polyhedra.region import Region
from kernelgen.signatures import name_list
from kernelgen.transform.recording import integer, new_name, transform
from kernelgen.transform.tagging import with_priority, with_tags


def _split(
    kernel: Kernel, loop: str, length: int, outer: str | None, inner: str | None, within: str | None
) -> tuple[Kernel, str, str]:
    kernel.require_loops([loop])
    outer, inner = new_name(kernel, outer, f"{loop}_outer"), new_name(kernel, inner, f"{loop}_inner")
    if outer == inner:
        raise KernelgenError(f"the outer and the inner loop cannot both be named {outer!r}")
    length = integer(length, "the length of a tile", least=1)
    return split_loop(kernel, loop, length, outer, inner, select(kernel, within)), outer, inner


@transform
def split_iname(
    kernel: Kernel,
    split_iname: str,
    inner_length: int,
    *,
    outer_iname: str | None = None,
    inner_iname: str | None = None,
    outer_tag: str | None = None,
    inner_tag: str | None = None,
    slabs: tuple[int, int] = (0, 0),
    do_tagged_check: bool = True,
    within: str | None = None,
) -> Kernel:
    """Split a loop into tiles. The length need not divide the loop's.

    for i:             for i_outer:
        a[i] = 0   ->      for i_inner in 0..15:
                               a[16*i_outer + i_inner] = 0

    Full tiles get code of their own when the inner loop is innermost, unrolled, a vector or
    a lane loop. Any `slabs` but (0, 0) ask for that in other cases too.
    """
    if do_tagged_check and kernel.tag(split_iname).kind not in (SEQUENTIAL.kind, "ord", "l.auto"):
        raise KernelgenError(f"loop {split_iname!r} is tagged {kernel.tag(split_iname)}; untag it before you split it")
    if not isinstance(slabs, (tuple, list)) or len(slabs) != 2:
        raise KernelgenError(f"slabs must be a pair of integers, not {slabs!r}")
    split, outer, inner = _split(kernel, split_iname, inner_length, outer_iname, inner_iname, within)
    if [count for count in slabs if integer(count, "a slab", least=0)]:
        split = replace(split, slabbed=split.slabbed | {inner})
    return with_tags(split, {outer: outer_tag, inner: inner_tag})


@transform
def tile(kernel: Kernel, inames: Any, sizes: int | Sequence[int] | None = None, *, within: str | None = None) -> Kernel:
    """Split several loops, and nest all the outer loops outside all the inner ones.

    for i:             for i_outer, j_outer:
        for j:     ->      for i_inner, j_inner:     tile(knl, "i,j", (32, 64))

    `sizes` is one length for each loop or one for all, unless `inames` is a dict of lengths.
    """
    loops = name_list(list(inames) if isinstance(inames, Mapping) else inames)
    if isinstance(inames, Mapping):
        lengths = list(inames.values())
    else:
        lengths = list(sizes) if isinstance(sizes, (tuple, list)) else [sizes] * len(loops)
    if len(lengths) != len(loops):
        raise KernelgenError(f"tile has {len(loops)} loops, but {len(lengths)} sizes")
    outers, inners = [], []
    for loop, length in zip(loops, lengths, strict=True):
        kernel, outer, inner = _split(kernel, loop, length, None, None, within)
        outers.append(outer)
        inners.append(inner)
    return with_priority(kernel, (*outers, *inners))


@transform
def skew(kernel: Kernel, iname: str, by: str, factor: int = 1, *, offset: int = 0, within: str | None = None) -> Kernel:
    """Count a loop from `factor * by + offset` on. It keeps its name.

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
def reverse(kernel: Kernel, iname: str, *, within: str | None = None) -> Kernel:
    """Run a loop backwards. It keeps its name, and ascends through the negated values.

    for i in 0..n-1:       for i in -n+1..0:
        a[i] = 0       ->      a[-i] = 0
    """
    kernel.require_loops([iname])
    return reindex(kernel, Reindexing({iname: Negative(p.Variable(iname))}, (iname,)), select(kernel, within))


def _renamed(kernel: Kernel, old: str, new: str, ids: set[str]) -> Kernel:
    return reindex(kernel, Reindexing({old: p.Variable(new)}, (new,)), ids)


@transform
def rename_iname(
    kernel: Kernel,
    old_iname: str,
    new_iname: str,
    existing_ok: bool = False,
    within: str | None = None,
    preserve_tags: bool = True,
) -> Kernel:
    """Rename a loop. With `existing_ok` the new name may be another loop's, which fuses the two.

    for i: b[i] = a[i]         for i:
    for j: c[j] = b[j]     ->      b[i] = a[i]
                                   c[i] = b[i]

    Each instruction keeps its own iterations, so the loops' bounds may differ.
    """
    kernel.require_loops([old_iname])
    if old_iname == new_iname:
        return kernel
    host = next((i for i in kernel.instructions if new_iname in i.loops), None)
    if not (existing_ok and new_iname in kernel.all_inames()):
        new_name(kernel, new_iname, "")
    renamed = _renamed(kernel, old_iname, new_iname, select(kernel, within))
    if host:
        piece = {new_iname: host.pieces.get(new_iname, "")}
        renamed = renamed.with_instructions(
            i if i is before else replace(i, pieces={**i.pieces, **piece})
            for i, before in zip(renamed.instructions, kernel.instructions, strict=True)
        )
    if preserve_tags and old_iname in kernel.iname_tags:
        renamed = with_tags(renamed, {new_iname: kernel.tag(old_iname)})
    return replace(renamed, slabbed=renamed.slabbed | ({new_iname} if old_iname in kernel.slabbed else set()))


@transform
def duplicate_inames(
    kernel: Kernel,
    inames: Any,
    within: str | None,
    new_inames: Any = None,
    suffix: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> Kernel:
    """Give some instructions loops of their own, which distributes those loops.

    for i:                     for i: b[i] = a[i]
        b[i] = a[i]        ->  for i_0: c[i_0] = b[i_0]
        c[i] = b[i]

    `tags` are for the new loops, under their old names.
    """
    loops = name_list(inames)
    kernel.require_loops((*loops, *(tags or ())))
    wanted = list(name_list(new_inames) if isinstance(new_inames, str) else new_inames or [None] * len(loops))
    if len(wanted) != len(loops):
        raise KernelgenError(f"duplicate_inames has {len(loops)} loops, but {len(wanted)} new names")
    ids = select(kernel, within)
    for loop, name in zip(loops, wanted, strict=True):
        name = new_name(kernel, name, loop + (suffix or ""))
        kernel = with_tags(_renamed(kernel, loop, name, ids), {name: (tags or {}).get(loop)})
    return kernel


def _parse_map(spec: Any) -> tuple[tuple[str, ...], tuple[str, ...], Region]:
    """(old loops, new loops, the relation, in which the old loops' names end in a prime)"""
    try:
        relation = isl.Map(str(spec))
    except isl.Error as error:
        raise KernelgenError(
            f"map_domain takes an isl map such as '{{ [i] -> [j]: j = i + 1 }}', not {spec!r}"
        ) from error
    # isl's printer drops the name of a dimension that equals an expression, so ask the user's own object.
    named = spec if isinstance(spec, (isl.Map, isl.BasicMap)) else relation
    old, new = (
        tuple(name or "" for name in named.get_var_names(side)) for side in (isl.dim_type.in_, isl.dim_type.out)
    )
    for position in (position for position, name in enumerate(new) if not name):
        # In `[i,j] -> [s,j]`, isl reads the second j as a value, not as a name.
        kept = (
            n for k, n in enumerate(old) if relation <= relation.equate(isl.dim_type.in_, k, isl.dim_type.out, position)
        )
        new = (*new[:position], next(kept, ""), *new[position + 1 :])
    if "" in (*old, *new):
        raise KernelgenError("every dimension of the map needs a name, as in '{ [i] -> [j]: j = i + 1 }'")
    points = relation.wrap().flatten()
    for position, name in enumerate((*(f"{loop}'" for loop in old), *new)):
        points = points.set_dim_name(isl.dim_type.set, position, name)
    return old, new, Region.from_isl(points)


@transform
def map_domain(kernel: Kernel, transform_map: Any) -> Kernel:
    """Replace loops by their images under a one-to-one isl map. The new loops nest as listed.

    for i, j:              for s, j:
        a[i,j] = 0     ->      a[s-j,j] = 0      "{ [i,j] -> [s,j]: s = i + j }"
    """
    old, new, relation = _parse_map(transform_map)
    kernel.require_loops(old)
    for name in new:
        if name not in old:
            new_name(kernel, name, "")
    primed = {loop: f"{loop}'" for loop in old}
    for name in relation.names - {*primed.values(), *new} - kernel.integers:
        raise KernelgenError(f"the map uses {name!r}, which is no loop or parameter of kernel {kernel.name!r}")
    domains = [
        domain
        for i in kernel.instructions
        for domain in (
            [i.domain] if set(old) <= set(i.loops) else
            [i.domain & n.domain for n in walk(i.expression) if isinstance(n, Reduction) and set(old) <= set(n.loops)]
        )
    ]  # fmt: skip
    others = kernel.all_inames() - relation.names - set(old)
    covered = Region.union(domain.without(others) for domain in domains).renamed(primed) & kernel.assumed
    used = relation & covered
    twin = used.renamed({name: f"{name}''" for name in new})
    is_function = used & twin <= equal((f"{name}''", p.Variable(name)) for name in new)
    if not (covered <= relation.without(new) and is_function and used.is_bounded(list(primed.values()))):
        raise IllegalTransformError(
            f"map_domain: the map must give each iteration of {', '.join(old)} exactly one image"
        )
    # The map's own bounds only add cases to the inverse, if it has one without them.
    source = relation if relation.is_bounded(list(primed.values())) else used
    inverse = {loop: least(source.without(set(primed.values()) - {primed[loop]}), primed[loop]) for loop in old}
    if not used <= equal((primed[loop], value) for loop, value in inverse.items()):
        raise IllegalTransformError(f"map_domain: the map gives two iterations of {', '.join(old)} the same image")
    image = substitute_region(relation, {primed[loop]: value for loop, value in inverse.items()})
    return reindex(kernel, Reindexing(inverse, new, image))
