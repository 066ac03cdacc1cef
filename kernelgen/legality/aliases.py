"""Decide whether two temporaries are never live at once. Such temporaries can share storage, and aliased ones must."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.graphs import exclusive_edges
from kernelgen.analysis.lifetimes import enclosing_loops
from kernelgen.analysis.tree import Edge, LoopNode, Order
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.doubts import Doubt
from kernelgen.legality.violations import Unproven


def users_of(kernel: KernelIR, name: str) -> list[str]:
    """Return the ids of the instructions that access a variable."""
    return list(dict.fromkeys(ref.instruction.id for ref in refs_by_variable(kernel)[name]))


def have_disjoint_lifetimes(
    kernel: KernelIR, order: Order, homes: Mapping[str, Sequence[LoopNode]], one: str, other: str
) -> bool:
    """Return whether, in each iteration of the loops around both temporaries, one is dead before the other is used.

    `homes` has, for each temporary, the loops whose iterations its values never leave.
    """
    first, second = sorted(
        (sorted(users_of(kernel, name), key=order.rank.__getitem__) for name in (one, other)),
        key=lambda users: order.rank[users[0]],
    )
    depth = len(order.shared_path((*first, *second)))
    return (
        all(len(homes[name]) >= depth for name in (one, other))
        and order.rank[first[-1]] < order.rank[second[0]]
        and len(order.shared_path((first[-1], second[0]))) == depth
    )


def _aliased_pairs(kernel: KernelIR) -> Iterable[tuple[str, str]]:
    """Return the pairs of temporaries that the user has given the same storage."""
    groups = defaultdict(list)
    for name, temporary in kernel.temporary_variables.items():
        if temporary.base_storage and not temporary.table and name in refs_by_variable(kernel):
            groups[temporary.base_storage].append(name)
    return (pair for names in groups.values() for pair in combinations(names, 2))


def alias_edges(kernel: KernelIR, edges: Sequence[Edge]) -> list[Edge]:
    """Return edges that put all uses of one aliased temporary before those of the other, if `edges` allow it."""
    added: list[Edge] = []
    for one, other in _aliased_pairs(kernel):
        ids = list(kernel.id_to_insn)
        added += exclusive_edges(ids, (*edges, *added), users_of(kernel, one), users_of(kernel, other)) or ()
    return added


def check_aliases(kernel: KernelIR, order: Order) -> None:
    """Raise a Violation if two temporaries that share their storage are live at once."""
    for pair in _aliased_pairs(kernel):
        homes = {name: enclosing_loops(kernel, order, name) for name in pair}
        if not have_disjoint_lifetimes(kernel, order, homes, *pair):
            one, other = map(kernel.written_name, pair)
            last = max((users_of(kernel, name)[-1] for name in pair), key=order.rank.__getitem__)
            doubt = Doubt(
                "it does not look at which of their elements are",
                "Give them different base_storage, or end all uses of one before the other is written.",
            )
            raise Unproven(
                f"{kernel.quoted(kernel.id_to_insn[last])}{one} and {other} share their storage, "
                f"but up to here both are alive at once.\n{doubt}"
            )
