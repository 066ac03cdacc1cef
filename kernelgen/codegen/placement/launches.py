"""Split a loop tree into launches: a new one starts wherever groups must wait for each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from kernelgen.analysis.conflicts import carried_conflicts, commute
from kernelgen.analysis.tree import Launch, LoopNode, Node, instructions_in, is_endless, loops_in
from kernelgen.ir.expr import data_in, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.legality.distribution import RefIndex, wrap


def group_loops(kernel: KernelIR, launch: Launch) -> tuple[tuple[str, ...], tuple[Node, ...]]:
    """Return the names of a launch's group loops, and the nodes that each group runs."""
    loops: tuple[str, ...] = ()
    body = launch.body
    while isinstance(body[0], LoopNode) and kernel.tag(body[0].name).kind is TagKind.GROUP:
        loops, body = (*loops, body[0].name), body[0].body
    return loops, body


def form_launches(kernel: KernelIR, tree: Sequence[Node]) -> tuple[Node, ...]:
    """Return a tree of host loops around launches.

    The tree must be checked: only then may its group loops be distributed and moved inwards.
    """
    refs = RefIndex.of(kernel)

    def has_groups(node: Node) -> bool:
        return any(kernel.tag(loop.name).kind is TagKind.GROUP for loop in loops_in([node]))

    def split_at_while_loops(run: tuple[Node, ...]) -> list[tuple[Node, ...]]:
        """Separate `while` loops from other nodes if there are lanes, since an idle lane would never see them end."""
        if not any(kernel.tag(loop.name).kind is TagKind.LANE for loop in loops_in(run)):
            return [run]
        return [tuple(part) for _, part in groupby(run, lambda node: any(map(is_endless, loops_in([node]))))]

    def visit(groups: tuple[str, ...], body: Sequence[Node], host_loops: tuple[str, ...]) -> Iterator[Node]:
        for is_grouped, neighbours in groupby(body, has_groups):
            run = tuple(neighbours)
            if not is_grouped:
                yield from (Launch((wrap(groups, part),) if groups else part) for part in split_at_while_loops(run))
                continue
            for loop in run:
                assert isinstance(loop, LoopNode)
                if kernel.tag(loop.name).kind is TagKind.GROUP:
                    yield from visit((*groups, loop.name), loop.body, host_loops)
                else:
                    yield around_launches(
                        loop.name, tuple(visit(groups, loop.body, (*host_loops, loop.name))), host_loops
                    )

    def around_launches(loop: str, body: tuple[Node, ...], host_loops: tuple[str, ...]) -> Node:
        """Return a sequential loop around launches. Move it into a single launch if no groups conflict across it."""
        if len(body) == 1 and isinstance(body[0], Launch):
            groups, inside = group_loops(kernel, body[0])
            bounds = (variables(test) for i in instructions_in(inside) for test in i.predicates if data_in(test))
            has_data_bounds = any(not names.isdisjoint(groups) for names in bounds if loop in names)
            if not has_data_bounds and not any(
                carried_conflicts(refs.under(*inside), groups, host_loops, kernel.assumed, commute)
            ):
                return Launch((wrap((*groups, loop), inside),))
        return LoopNode(loop, body)

    return tuple(visit((), tree, ()))
