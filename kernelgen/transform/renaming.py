"""Loop fusion and loop distribution. Instructions share a loop by its name, so both are done by renaming."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from kernelgen.errors import KernelgenError
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.ir.reindex import Reindexing, reindex
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, new_name, transform
from kernelgen.transform.loops import iterations_in
from kernelgen.transform.tagging import LoopTag, with_inherited_tags, with_tags


def _range(kernel: KernelIR, loop: str) -> Region:
    """Return the set of a loop's values, under a name that is the same for all loops."""
    values = Region.union(iterations_in(kernel, [loop])).without(kernel.all_inames() - {loop})
    return values.renamed({loop: "'loop"}) & kernel.assumed


def have_equal_ranges(kernel: KernelIR, one: str, other: str) -> bool:
    """Return whether two loops take the same values."""
    return _range(kernel, one) <= _range(kernel, other) <= _range(kernel, one)


def _rename(
    kernel: KernelIR,
    old_iname: str,
    new_iname: str,
    existing_ok: bool,
    within: str | None = None,
    preserve_tags: bool = True,
    needs_equal_ranges: bool | None = None,
) -> KernelIR:
    kernel.require_loops([old_iname])
    if old_iname == new_iname:
        return kernel
    host = next((i for i in kernel.instructions if new_iname in i.loops), None)
    if not (existing_ok and new_iname in kernel.all_inames()):
        new_name(kernel, new_iname, "")
    elif needs_equal_ranges and not have_equal_ranges(kernel, old_iname, new_iname):
        raise KernelgenError(f"the loops {old_iname!r} and {new_iname!r} have different bounds")
    renamed = reindex(kernel, Reindexing.renaming(old_iname, new_iname), select(kernel, within))
    if host:
        # Join the same piece of the existing loop as its first instruction.
        piece = {new_iname: host.pieces.get(new_iname, "")}
        renamed = renamed.with_instructions(
            i if i is before else replace(i, pieces={**i.pieces, **piece})
            for i, before in zip(renamed.instructions, kernel.instructions, strict=True)
        )
    if preserve_tags:
        renamed = with_inherited_tags(renamed, new_iname, kernel, old_iname)
    if old_iname in kernel.slabbed:
        renamed = replace(renamed, slabbed=renamed.slabbed | {new_iname})
    return renamed


@transform
def rename_iname(
    kernel: KernelIR,
    old_iname: str,
    new_iname: str,
    existing_ok: bool = False,
    within: str | None = None,
    preserve_tags: bool = True,
    raise_on_domain_mismatch: bool | None = None,
) -> KernelIR:
    """Rename a loop. With `existing_ok` the new name may be another loop's, which fuses the two.

    for i: b[i] = a[i]         for i:
    for j: c[j] = b[j]     ->      b[i] = a[i]
                                   c[i] = b[i]

    Each instruction keeps its own iterations, so the loops' bounds may differ.
    """
    return _rename(kernel, old_iname, new_iname, existing_ok, within, preserve_tags, raise_on_domain_mismatch)


@transform
def rename_inames(
    kernel: KernelIR,
    old_inames: Names,
    new_iname: str,
    existing_ok: bool = False,
    within: str | None = None,
    raise_on_domain_mismatch: bool | None = None,
) -> KernelIR:
    """Give several loops one name, which fuses them. See `rename_iname`."""
    for position, loop in enumerate(name_list(old_inames)):
        kernel = _rename(kernel, loop, new_iname, existing_ok or position > 0, within, True, raise_on_domain_mismatch)
    return kernel


@transform
def duplicate_inames(
    kernel: KernelIR,
    inames: Names,
    within: str | None,
    new_inames: str | Sequence[str | None] | None = None,
    suffix: str | None = None,
    tags: Mapping[str, LoopTag] | None = None,
) -> KernelIR:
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
        kernel = with_tags(reindex(kernel, Reindexing.renaming(loop, name), ids), {name: (tags or {}).get(loop)})
    return kernel


def get_iname_duplication_options(kernel: KernelIR) -> Iterator[tuple[str, str]]:
    """Yield (loop, within) for `duplicate_inames`, for each two loops that do not nest.

    Those are loops that share some instructions, while each also has instructions that the other lacks.
    """
    users = defaultdict(set)
    for instruction in kernel.instructions:
        for loop in (loop for loop in instruction.loops if not kernel.tag(loop).is_parallel):
            users[loop].add(instruction.id)
    for one, other in permutations(users, 2):
        if users[one] & users[other] and (alone := users[one] - users[other]) and users[other] - users[one]:
            yield one, " or ".join(f"id:{key}" for key in sorted(alone))


def has_schedulable_iname_nesting(kernel: KernelIR) -> bool:
    """Return whether the loops nest as they are. If not, kernelgen distributes one of them."""
    return not any(get_iname_duplication_options(kernel))
