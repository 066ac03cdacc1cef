"""Distribute parallel loops whose iterations conflict. On a device, each cut becomes a barrier or a new launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import Uses, crosses, distinct
from kernelgen.analysis.equal_stores import without_equal_stores
from kernelgen.analysis.tree import LoopNode, Node, instructions_in
from kernelgen.ir.expr import data_in, variables
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.ir.tags import TagKind
from kernelgen.legality.tagged import may_swap

# (first, second, outer, loops) -> whether the two conflict in one iteration of `outer` but different ones of `loops`
Exchanges = Callable[[Ref, Ref, tuple[str, ...], tuple[str, ...]], bool]


class RefIndex:
    """The references to variables that the kernel writes, by instruction."""

    def __init__(self, refs: Iterable[Ref]) -> None:
        self.by_id: dict[str, list[Ref]] = defaultdict(list)
        for ref in refs:
            self.by_id[ref.instruction.id].append(ref)

    @staticmethod
    @remembered(4)
    def of(kernel: KernelIR) -> RefIndex:
        refs = refs_by_variable(kernel)
        return RefIndex(ref for name in sorted(kernel.written_variables) for ref in refs[name])

    def under(self, *nodes: Node) -> list[Ref]:
        """Return the references of the instructions in these nodes."""
        return [ref for instruction in instructions_in(nodes) for ref in self.by_id[instruction.id]]


def wrap(loops: Sequence[str], body: Sequence[Node]) -> LoopNode:
    """Return a perfect nest of `loops` around `body`."""
    return LoopNode(loops[0], (wrap(loops[1:], body),) if loops[1:] else tuple(body))


def _has_data_bound_on(loop: LoopNode, outer: Sequence[str]) -> bool:
    """Return whether a data bound of `loop` involves one of the loops `outer`, so that it must stay inside them."""
    bounds = (variables(bound) for i in loop.instructions for bound in i.predicates if data_in(bound))
    return any(loop.name in names and not names.isdisjoint(outer) for names in bounds)


def distribute_loops(
    kernel: KernelIR,
    tree: Sequence[Node],
    is_cut: Callable[[str], bool],
    exchanges: Exchanges,
    outer: tuple[str, ...] = (),
) -> tuple[Node, ...]:
    """Distribute the loops that `is_cut` picks until `exchanges` holds for no two of their iterations.

    Where the conflict is inside an inner loop, the cut loops are interchanged with that loop. An instruction that
    conflicts with itself is left as it is, for the check to refuse.
    """
    refs = RefIndex.of(kernel)

    def visit(nodes: Iterable[Node], outer: tuple[str, ...]) -> Iterator[Node]:
        for node in nodes:
            if not isinstance(node, LoopNode):
                yield node
            elif is_cut(node.name):
                yield from distribute((node.name,), node.body, outer)
            else:
                yield LoopNode(node.name, tuple(visit(node.body, (*outer, node.name))))

    def distribute(cut_loops: tuple[str, ...], body: Sequence[Node], outer: tuple[str, ...]) -> Iterator[Node]:
        """Yield one nest of `cut_loops` for each longest run of `body` in which they carry no conflict."""

        def conflicting(uses: Uses, child_refs: list[Ref]) -> Iterator[tuple[Ref, Ref]]:
            return (pair for pair in uses.conflicts(child_refs) if exchanges(*pair, outer, cut_loops))

        group: list[Node] = []
        uses = Uses()
        for child in body:
            child_refs = distinct(refs.under(child))
            conflicts_with_itself = isinstance(child, LoopNode) and any(
                without_equal_stores(kernel, conflicting(Uses(child_refs), child_refs), refs.under(*body), outer)
            )
            if group and (conflicts_with_itself or any(conflicting(uses, child_refs))):
                yield wrap(cut_loops, list(visit(group, outer + cut_loops)))
                group, uses = [], Uses()
            if not conflicts_with_itself:
                group.append(child)
                uses.extend(child_refs, only_distinct=True)
            elif isinstance(child, LoopNode) and is_cut(child.name):
                yield from distribute((*cut_loops, child.name), child.body, outer)
            elif isinstance(child, LoopNode) and _has_data_bound_on(child, cut_loops):
                yield wrap(cut_loops, [child])
            elif isinstance(child, LoopNode):
                yield LoopNode(child.name, tuple(distribute(cut_loops, child.body, (*outer, child.name))))
        if group:
            yield wrap(cut_loops, list(visit(group, outer + cut_loops)))

    return tuple(visit(tree, outer))


def distribute_parallel_loops(kernel: KernelIR, tree: Sequence[Node], may_inspect: bool) -> tuple[Node, ...]:
    """Distribute the parallel loops of a tree wherever that removes a conflict between their iterations."""

    def is_parallel(loop: str) -> bool:
        return kernel.tag(loop).is_parallel

    def exchanges(first: Ref, second: Ref, outer: tuple[str, ...], loops: tuple[str, ...]) -> bool:
        is_for_inspector = may_inspect and (first.depends_on_data or second.depends_on_data)
        if is_for_inspector and all(kernel.tag(loop).kind is TagKind.GROUP for loop in loops):
            return False
        return not may_swap(kernel, first, second, loops) and crosses(first, second, outer, loops, kernel.assumed)

    if not any(map(is_parallel, kernel.iname_tags)):
        return tuple(tree)
    return distribute_loops(kernel, tree, is_parallel, exchanges)
