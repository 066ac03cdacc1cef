"""Temporaries that are never alive at once. They can share storage, and aliased ones must."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.graphs import exclusive_edges
from kernelgen.analysis.tree import Edge, Loop, Order
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.numtype import NumType
from kernelgen.schedule.storage import Lifetime, Storage
from kernelgen.schedule.violations import Violation


def _users(kernel: Kernel, name: str) -> list[str]:
    return list(dict.fromkeys(ref.instruction.id for ref in refs_by_variable(kernel)[name]))


def _are_apart(kernel: Kernel, order: Order, homes: Mapping[str, Sequence[Loop]], one: str, other: str) -> bool:
    """Whether, in each iteration of the loops around both, one's life ends before the other's starts."""
    first, second = sorted(
        (sorted(_users(kernel, name), key=order.rank.__getitem__) for name in (one, other)),
        key=lambda users: order.rank[users[0]],
    )
    depth = len(order.shared_path((*first, *second)))
    return (
        all(len(homes[name]) >= depth for name in (one, other))
        and order.rank[first[-1]] < order.rank[second[0]]
        and len(order.shared_path((first[-1], second[0]))) == depth
    )


def _aliased_pairs(kernel: Kernel) -> Iterable[tuple[str, str]]:
    groups = defaultdict(list)
    for name, temporary in kernel.temporary_variables.items():
        if temporary.base_storage and not temporary.table and name in refs_by_variable(kernel):
            groups[temporary.base_storage].append(name)
    return (pair for names in groups.values() for pair in combinations(names, 2))


def alias_edges(kernel: Kernel, edges: Sequence[Edge]) -> list[Edge]:
    """More edges, which keep aliased temporaries apart where the others allow it."""
    added: list[Edge] = []
    for one, other in _aliased_pairs(kernel):
        ids = list(kernel.id_to_insn)
        added += exclusive_edges(ids, (*edges, *added), _users(kernel, one), _users(kernel, other)) or ()
    return added


def check_aliases(kernel: Kernel, order: Order) -> None:
    for pair in _aliased_pairs(kernel):
        if not _are_apart(kernel, order, {name: Lifetime(kernel, order, name).scope for name in pair}, *pair):
            one, other = (kernel.temporary_variables[name].alias_of or name for name in pair)
            last = max((_users(kernel, name)[-1] for name in pair), key=order.rank.__getitem__)
            raise Violation(
                f"  {kernel.shown(kernel.id_to_insn[last])}\n{one} and {other} share their storage, but up to here "
                "both are alive at once. This is conservative: it does not look at which elements are."
            )


def with_shared_storage(
    kernel: Kernel, order: Order, storage: Sequence[Storage], types: Mapping[str, NumType] | None
) -> dict[str, Storage]:
    """Those of some temporaries that can take over the memory of a dead one with their dtype."""
    if types is None:
        return {}
    by_name = {kept.name: kept for kept in storage}
    homes = {kept.name: kept.home for kept in storage}
    ranks = {name: sorted(map(order.rank.__getitem__, _users(kernel, name))) for name in homes}
    slabs: list[list[str]] = []

    def can_follow(earlier: str, name: str) -> bool:
        """If so, it can follow all that the earlier one does."""
        # Groups do not wait for each other within a launch.
        launches = ({order.launch[key] for key in _users(kernel, n) if key in order.launch} for n in (earlier, name))
        return (
            types[earlier].dtype == types[name].dtype
            and _are_apart(kernel, order, homes, earlier, name)
            and not set.intersection(*launches)
        )

    for name in sorted(homes, key=lambda name: ranks[name][0]):
        free = (slab for slab in slabs if ranks[slab[-1]][-1] < ranks[name][0])
        slab = next((slab for slab in free if can_follow(slab[-1], name)), None)
        if slab is None:
            slabs.append(slab := [])
        slab.append(name)
    return {name: replace(by_name[name], successor_of=slab[0]) for slab in slabs for name in slab[1:]}
