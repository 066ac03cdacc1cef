"""Check that a loop tree runs a kernel's work in an order, and in storage, that keeps the written result.

That the work itself is the written one is proven in `equivalence`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import FIRST, SECOND, commute, conflict_region, conflicts, crossing
from kernelgen.analysis.equal_stores import without_equal_stores
from kernelgen.analysis.liveness import Liveness
from kernelgen.analysis.tree import Node, loops_in
from kernelgen.analysis.witness import element_text
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference
from kernelgen.ir.tags import TagKind
from kernelgen.legality.aliases import check_aliases
from kernelgen.legality.data_bounds import DataBounds
from kernelgen.legality.dependences import DependenceAnalysis
from kernelgen.legality.distribution import RefIndex
from kernelgen.legality.doubts import Doubt
from kernelgen.legality.inspection import can_inspect
from kernelgen.legality.ordering import check_order
from kernelgen.legality.races import racing_pairs
from kernelgen.legality.tagged import LoopExtent
from kernelgen.legality.violations import Unproven, Violation, conflict_violation
from kernelgen.polyhedra.region import Region


def check_tree(
    kernel: KernelIR, tree: Sequence[Node], extents: Mapping[str, LoopExtent], may_inspect: bool = False
) -> None:
    """Raise a Violation unless the tree computes what the written kernel does.

    With `may_inspect`, a group loop may have the conflicts that `inspection.py` allows. It may then run in order.
    """
    analysis = DependenceAnalysis(kernel, tree)
    check_races(analysis, may_inspect)
    check_order(analysis)
    check_values_exist(analysis)
    check_address_spaces(analysis, extents)
    check_aliases(kernel, analysis.order)
    # This raises if the data that bounds a loop cannot be read in front of it.
    DataBounds(kernel, analysis.order)


def check_order_alone(kernel: KernelIR, tree: Sequence[Node]) -> None:
    """Run only `check_order`, on a tree without parallel loops whose temporaries are not privatised yet."""
    check_order(DependenceAnalysis(kernel, tree))


def check_races(analysis: DependenceAnalysis, may_inspect: bool) -> None:
    """Raise a Violation if two iterations of a parallel loop conflict."""
    kernel, order = analysis.kernel, analysis.order
    index = RefIndex.of(kernel)
    for loop in loops_in(order.tree):
        if not kernel.tag(loop.name).is_parallel:
            continue
        path = order.path[loop.instructions[0].id]
        outer = tuple(around.name for around in path[: path.index(loop)])
        refs = index.under(loop)
        races = list(without_equal_stores(kernel, racing_pairs(kernel, refs, loop.name, outer), refs, outer))
        if may_inspect and kernel.tag(loop.name).kind is TagKind.GROUP:
            races = [pair for pair in races if not can_inspect(kernel, loop.instructions, loop.name, *pair)]
        if not races:
            continue

        # Any race is refused. One that breaks a dependence makes the better message.
        reason = f"With {loop.name} tagged {kernel.tag(loop.name)}, nothing keeps them in that order."
        for first, second in races:
            for dependence in analysis.between(first, second):
                broken = dependence.region & crossing(first, second, outer, (loop.name,))
                if not broken.is_empty:
                    raise dependence.violation(kernel, broken, reason, is_race=True)
        first, second = races[0]
        conflict = crossing(first, second, outer, (loop.name,)) & kernel.assumed
        raise conflict_violation(kernel, first, second, conflict, reason)


def check_values_exist(analysis: DependenceAnalysis) -> None:
    """Raise if the tree reads an element of a temporary before it is written.

    Only two kinds of temporaries need this: staged ones, and those that the written order reads too early, for which
    a schedule must supply the values. For all others it follows from the dependences.
    """
    kernel = analysis.kernel
    staged = {instruction.staged for instruction in kernel.instructions}
    for name in kernel.temporary_variables:
        if name not in staged and not analysis.reads_without_value(name):
            continue
        refs = [ref for ref in analysis.refs[name] if ref.instruction.role is not Role.FILL]
        if len(refs) < len(analysis.refs[name]):
            # A write that may not happen could leave the value of a FILL in place.
            refs = [ref for ref in refs if ref.is_certain or not ref.is_write]
        liveness = Liveness(kernel, analysis.order, refs)
        read = next(iter(liveness.unwritten if name in staged else liveness.open_reads), None)
        if read is None:
            continue
        if name not in staged:
            raise read.error(kernel)
        point = read.cells.sample(read.ref.scope.loops)
        quote, cell = kernel.quoted(read.ref.instruction), element_text(kernel, read.ref, point)
        if all(ref.is_certain for ref in analysis.refs[name]):
            raise Violation(f"{quote}This reads {cell} before it holds the value that the written kernel reads.")
        doubt = Doubt(
            "an index or a condition that is not affine may have any value",
            "Let the copy start from the array, and so leave out init_expression.",
        )
        raise Unproven(f"{quote}This may read an element of {name} that holds no value yet.\n{doubt}")


def check_address_spaces(analysis: DependenceAnalysis, extents: Mapping[str, LoopExtent]) -> None:
    """Raise a Violation if a value would leave the lane of a private temporary, or the group of a local one."""
    kernel = analysis.kernel
    for name, temporary in kernel.temporary_variables.items():
        if temporary.address_space in (AddressSpace.PRIVATE, AddressSpace.LOCAL):
            is_private = temporary.address_space == AddressSpace.PRIVATE
            for write, other in conflicts(analysis.refs.get(name, [])):
                if not other.is_write:
                    _check_same_owner(kernel, write, other, is_private, extents)


def _check_same_owner(
    kernel: KernelIR, write: Ref, read: Ref, is_private: bool, extents: Mapping[str, LoopExtent]
) -> None:
    """Raise a Violation if the two touch one element from different groups or, if `is_private`, different lanes."""
    kinds = (TagKind.GROUP, TagKind.LANE) if is_private else (TagKind.GROUP,)
    for write_loop in write.scope.loops:
        tag = kernel.tag(write_loop)
        if tag.kind not in kinds:
            continue
        read_loop = next((loop for loop in read.scope.loops if kernel.tag(loop) == tag), None)
        differs = p.Comparison(position(write_loop, FIRST, extents), "!=", position(read_loop, SECOND, extents))
        region = conflict_region(write, read) & region_of(differs) & kernel.assumed
        if not region.is_empty:
            owner, space = ("lane", "private") if is_private else ("group", "local")
            reason = f"They differ on axis {tag}, and each {owner} has its own copy of a {space} temporary."
            raise conflict_violation(kernel, write, read, region, reason)


def position(loop: str | None, side: str, extents: Mapping[str, LoopExtent]) -> Expr:
    """Return the number of the lane or group that runs an iteration of `loop`, on one side of a pair.

    None stands for an instruction that has no loop on the axis, and so runs on number 0.
    """
    if loop is None:
        return 0
    return difference(p.Variable(loop + side), extents[loop].first if loop in extents else 0)


def dependences_of(
    kernel: KernelIR, tree: Sequence[Node]
) -> Iterator[tuple[tuple[Instruction, Instruction], Region, Region]]:
    """Yield each dependence: its written instructions, its pairs of iterations, and the pairs that the tree breaks."""
    analysis = DependenceAnalysis(kernel, tree)
    pairs = (pair for name in sorted(kernel.written_variables) for pair in conflicts(analysis.refs[name]))
    for pair in pairs:
        if commute(*pair):
            continue
        for first, second in dict.fromkeys((pair, pair[::-1])):
            shared = analysis.order.shared(first.instruction.id, second.instruction.id)
            races = (
                crossing(first, second, shared[:depth], (loop,))
                for depth, loop in enumerate(shared)
                if kernel.tag(loop).is_parallel
            )
            unordered = Region.union((analysis.reordered(first.instruction, second.instruction), *races))
            for dependence in analysis.between(first, second):
                if dependence.written:
                    yield dependence.written, dependence.region, dependence.region & unordered
