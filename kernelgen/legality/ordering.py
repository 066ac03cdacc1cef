"""Check that a loop tree reorders no dependence when all its loops run in order.

The plain way is to test each pair of conflicting references with isl, which takes quadratic time. Four shortcuts
avoid that in long kernels, and none changes a verdict: `_all_keep_order`, `representatives`,
`_no_iterations_reordered` and `_pair_keeps_order`. Each says which kind of kernel needs it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise, product

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import FIRST, SECOND, commute, conflicts, is_loop_itself, same
from kernelgen.analysis.equal_stores import stores_one_value
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.legality.dependences import DependenceAnalysis
from kernelgen.legality.distribution import RefIndex
from kernelgen.legality.representatives import representatives
from kernelgen.legality.violations import with_side
from kernelgen.polyhedra.region import Region

# Up to this many references to a variable, testing all pairs is too cheap for `_no_iterations_reordered` to pay.
_FEW_REFS = 12


def check_order(analysis: DependenceAnalysis) -> None:
    """Raise a Violation if the tree runs the sink of a dependence before its source."""
    for name in sorted(analysis.kernel.written_variables):
        temporary, refs = analysis.kernel.temporary_variables.get(name), analysis.refs[name]
        if temporary and temporary.is_partial_result:
            continue
        if _all_keep_order(analysis, {ref.instruction for ref in refs}):
            continue
        # Whether a read has a value depends on its own rank, so then no reference can stand for another.
        if not analysis.reads_without_value(name):
            refs = representatives(refs, analysis.order, analysis.written_order)
        is_accumulator = temporary is not None and temporary.is_accumulator
        if len(refs) > _FEW_REFS and not is_accumulator and _no_iterations_reordered(analysis, name):
            continue
        for one, other in conflicts(refs):
            if commute(one, other) or _pair_keeps_order(analysis, one.instruction, other.instruction):
                continue
            _check_pair(analysis, one, other)
            if one != other:
                _check_pair(analysis, other, one)


def _check_pair(analysis: DependenceAnalysis, first: Ref, second: Ref) -> None:
    """Raise a Violation if the tree reorders a dependence from `first` to `second`."""
    for dependence in analysis.between(first, second):
        broken = dependence.region & analysis.reordered(first.instruction, second.instruction)
        if not broken.is_empty and first.is_write and second.is_write:
            broken -= _equal_stores(analysis, first, second)
        if not broken.is_empty:
            raise dependence.violation(analysis.kernel, broken, _describe_reordering(first, second))


def _equal_stores(analysis: DependenceAnalysis, first: Ref, second: Ref) -> Region:
    """Return pairs of iterations at which two writes to one element store the same value, and so may change places."""
    kernel = analysis.kernel
    path = analysis.order.shared_path((first.instruction.id, second.instruction.id))
    for depth, loop in enumerate(path):
        outer = [around.name for around in path[:depth]]
        if stores_one_value(kernel, first.name, RefIndex.of(kernel).under(loop), outer):
            return same(outer)
    return Region.nothing()


def _describe_reordering(first: Ref, second: Ref) -> str:
    if second.instruction.staged and not second.is_write:
        return f"The copy in {second.instruction.staged} is made before that write."
    if first.instruction.role is Role.STORE:
        return f"That value is still in {first.instruction.staged} then."
    if first.is_write and second.is_write:
        return "In the new order the two writes change places."
    return f"In the new order the {'write' if second.is_write else 'read'} comes first."


def _pair_keeps_order(analysis: DependenceAnalysis, first: Instruction, second: Instruction) -> bool:
    """Return whether two instructions share their written loops, untransformed, and are listed in the written order.

    Then no dependence between them is reordered. This shortcut is needed where many unlike instructions use one
    array and a transform has touched only a few, as with many indirect writes and one prefetch.
    """
    if not (first.is_whole and second.is_whole):
        return False
    order, written_order = analysis.order, analysis.written_order
    shared = order.shared(first.id, second.id)
    return (
        shared == written_order.shared(first.id, second.id)
        and all(is_loop_itself(i.origin[loop], loop) for i in (first, second) for loop in shared)
        and (order.rank[first.id] < order.rank[second.id])
        == (written_order.rank[first.id] < written_order.rank[second.id])
    )


def _all_keep_order(analysis: DependenceAnalysis, instructions: Iterable[Instruction]) -> bool:
    """Return whether `_pair_keeps_order` holds for all pairs, in linear time.

    Two instructions share the loops that all neighbours between them share, so it is enough to test neighbours.
    This shortcut is needed where many loops, which no transform has touched, use one array.
    """
    listed = sorted(instructions, key=lambda instruction: analysis.order.rank[instruction.id])
    return all(_pair_keeps_order(analysis, instruction, instruction) for instruction in listed) and all(
        _pair_keeps_order(analysis, above, below) for above, below in pairwise(listed)
    )


def _no_iterations_reordered(analysis: DependenceAnalysis, name: str) -> bool:
    """Return whether all iterations that use a variable keep their written order, whichever elements they touch.

    This shortcut is needed where a split loop holds many accesses to one array that all differ in their indices, as
    indirect writes do. Since it ignores the indices, a few instructions can stand for all.
    """
    refs = analysis.refs[name]
    if any(ref.instruction.role is not Role.WRITTEN for ref in refs):
        return False
    chosen = representatives(refs, analysis.order, analysis.written_order, lambda ref: ref.instruction.domain)
    for first, second in product(dict.fromkeys(ref.instruction for ref in chosen), repeat=2):
        if _pair_keeps_order(analysis, first, second):
            continue
        (source,), (sink,) = analysis.written_positions(first.id), analysis.written_positions(second.id)
        pairs = with_side(source.region & first.domain, first, source.written, FIRST)
        pairs &= with_side(sink.region & second.domain, second, sink.written, SECOND)
        if not (pairs & analysis.written_earlier(source, sink) & analysis.reordered(first, second)).is_empty:
            return False
    return True
