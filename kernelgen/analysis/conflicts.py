"""The search for conflicts: pairs of references that touch one element, where at least one writes.

A relation between two iterations is a Region over two copies of the loops' names. The first reference's loops end in
FIRST and the second's in SECOND; the suffix is called a *side*. Parameters and the element's coordinates are shared.

`conflict_region` relates the iterations in which two references touch one element. Intersecting it with `same`,
`differ` or `precedes` selects a direction. `carried_conflicts` builds on these to say whether loops are parallel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.flattened import digits, dividends
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import Expr, data_in, substitute
from kernelgen.ir.instruction import Independence
from kernelgen.polyhedra.region import Region, parse_region

FIRST, SECOND = "'1", "'2"


def on_side(region: Region, loops: Iterable[str], side: str) -> Region:
    """Return a region with the suffix `side` on the names of `loops`."""
    return region.renamed({loop: loop + side for loop in loops})


def _expr_on_side(expr: Expr, loops: Iterable[str], side: str) -> Expr:
    return substitute(expr, {loop: p.Variable(loop + side) for loop in loops})


def _relation(formula: str, loops: Sequence[str], sides: tuple[str, str] = (FIRST, SECOND)) -> Region:
    """Parse a formula in which `$0` and `$1` are the first loop on the two sides, `$2` and `$3` the next, ..."""
    return parse_region(formula, tuple(loop + side for loop in loops for side in sides))


def _equal_prefix(count: int) -> str:
    """Return the formula for `_relation` which says that the first `count` loops are equal on both sides."""
    return " and ".join(["true", *(f"${2 * k} = ${2 * k + 1}" for k in range(count))])


def same(loops: Sequence[str]) -> Region:
    """Return the pairs of iterations that are equal in all these loops."""
    return _relation(_equal_prefix(len(loops)), loops)


def differ(loops: Sequence[str]) -> Region:
    """Return the pairs of iterations that differ in at least one of these loops."""
    return precedes(loops, False) | precedes(loops, False, (SECOND, FIRST))


def precedes(loops: Sequence[str], on_a_tie: bool, sides: tuple[str, str] = (FIRST, SECOND)) -> Region:
    """Return the pairs in which the iteration on `sides[0]` is lexicographically earlier in these loops.

    With `on_a_tie`, the pairs that are equal in all of them are included.
    """
    cases = [f"({_equal_prefix(k)} and ${2 * k} < ${2 * k + 1})" for k in range(len(loops))]
    if on_a_tie:
        cases.append(f"({_equal_prefix(len(loops))})")
    return _relation(" or ".join(cases) or "false", loops, sides)


@functools.lru_cache(maxsize=4096)
def cells_on_side(ref: Ref, side: str) -> Region:
    """Return a reference's map iteration -> element, with its loops on one side."""
    return on_side(ref.cells, ref.scope.loops, side)


def agree(first: Ref, values: Iterable[Expr], second: Ref, others: Iterable[Expr]) -> Region:
    """Return the pairs of iterations in which `values`, at the first reference, equal `others`, at the second."""
    lefts = (_expr_on_side(value, first.scope.loops, FIRST) for value in values)
    rights = (_expr_on_side(value, second.scope.loops, SECOND) for value in others)
    return Region.intersection(
        region_of(p.Comparison(left, "==", right)) for left, right in zip(lefts, rights, strict=True)
    )


def _in_chunk_order(first: Ref, fact: Independence, second: Ref, other: Independence) -> Region:
    """Return the pairs that chunking allows: both in one chunk, or the earlier iteration in the earlier chunk."""
    chunk, iteration = (_expr_on_side(value, first.scope.loops, FIRST) for value in fact.values[:2])
    other_chunk, other_iteration = (_expr_on_side(value, second.scope.loops, SECOND) for value in other.values[:2])
    ordered = (
        p.LogicalAnd((p.Comparison(chunk, relation, other_chunk), p.Comparison(iteration, relation, other_iteration)))
        for relation in "<>"
    )
    return region_of(p.LogicalOr((p.Comparison(chunk, "==", other_chunk), *ordered)))


def _are_chunked_alike(fact: Independence, other: Independence) -> bool:
    """Return whether two facts about chunks, perhaps of two kernels, have one start and chunk length."""
    return other.array is None and fact.values[2:] == other.values[2:] and not (fact.within or other.within)


def _in_different_calls(first: Ref, fact: Independence, second: Ref, other: Independence) -> Region:
    """Return the pairs that lie in different calls of the kernel of which a fact was declared."""
    return Region.everything() - agree(first, fact.within, second, other.within)


def commute(first: Ref, second: Ref) -> bool:
    """Return whether two references belong to atomic updates whose order does not matter."""
    return first.update is not None and first.update is second.update


def _chunk_constraints(first: Ref, second: Ref) -> Iterator[Region]:
    """Yield the relations that `chunk_iname` guarantees between the iterations of two references."""
    for fact in first.instruction.independence:
        if fact.array is not None:
            continue
        for other in second.instruction.independence:
            if other.declaration == fact.declaration:
                yield _in_chunk_order(first, fact, second, other) | _in_different_calls(first, fact, second, other)
            elif _are_chunked_alike(fact, other):
                yield _in_chunk_order(first, fact, second, other)


def _non_affine_constraints(first: Ref, second: Ref) -> Iterator[Region]:
    """Yield affine relations that must hold wherever two indices that are not affine are equal."""
    # Equal flattened indices, such as `i*m + j`, have equal digits.
    for axis, is_affine in enumerate(first.is_affine):
        if not (is_affine or second.is_affine[axis]):
            (ones, overflowing), (others, also_overflowing) = digits(first, axis), digits(second, axis)
            if ones and ones.keys() == others.keys():
                are_equal = agree(first, ones.values(), second, [others[stride] for stride in ones])
                yield Region.union(
                    [are_equal, *(each for each in (overflowing, also_overflowing) if not each.is_empty)]
                )

    # Equal indices `[k // m, k % m]` have equal `k`.
    first_dividends, second_dividends = dividends(first), dividends(second)
    for key, dividend in first_dividends.items():
        if key in second_dividends:
            yield agree(first, [dividend], second, [second_dividends[key]])

    # With one value of `start`, equal indices `start + q` have equal `q`.
    for axis, offset in first.offsets.items():
        if (other := second.offsets.get(axis)) and other.base == offset.base:
            is_other_start = Region.everything() - agree(first, offset.instance, second, other.instance)
            yield agree(first, [offset.rest], second, [other.rest]) | is_other_start

    # `assume_independent` says that only equal iterations of some loops share an element.
    second_facts = {(fact.declaration, fact.array): fact for fact in second.instruction.independence}
    for fact in first.instruction.independence:
        if fact.array == first.name and (same_fact := second_facts.get((fact.declaration, fact.array))):
            elsewhere = _in_different_calls(first, fact, second, same_fact)
            yield agree(first, fact.values, second, same_fact.values) | elsewhere


@functools.lru_cache(maxsize=4096)
def conflict_region(first: Ref, second: Ref) -> Region:
    """Return the set of (iteration of `first`, iteration of `second`, element) where both may touch the element."""
    region = cells_on_side(first, FIRST) & cells_on_side(second, SECOND)
    for constraint in _chunk_constraints(first, second):
        region &= constraint
    if first.depends_on_data or second.depends_on_data:
        for constraint in _non_affine_constraints(first, second):
            region &= constraint
    return region


def kind_of(ref: Ref) -> object:
    """Return a key such that references with equal keys conflict with any other in the same iterations."""
    scope = ref.scope
    if ref.is_indirect or ref.instruction.independence or (scope.conditions and data_in(*scope.conditions)):
        return ref
    return (
        ref.name,
        ref.index,
        ref.is_write,
        scope.loops,
        scope.domain,
        bool(scope.conditions),
        ref.update,
        bool(ref.instruction.accumulates),
    )


def distinct(refs: Iterable[Ref]) -> list[Ref]:
    """Return the first reference for each key of `kind_of`. These suffice to tell whether a loop carries a conflict."""
    first_by_key: dict[object, Ref] = {}
    for ref in refs:
        first_by_key.setdefault(kind_of(ref), ref)
    return list(first_by_key.values())


class Uses:
    """A lookup table of references, by variable and by constant indices.

    It keeps references such as `a[0,i]` and `a[1,j]`, which cannot conflict, from being paired at all.
    """

    def __init__(self, refs: Iterable[Ref] = ()) -> None:
        # (variable, whether it writes) -> the axes with constants -> those constants -> references
        self.filed: dict[tuple[str, bool], dict[tuple[int, ...], dict[tuple[Expr, ...], list[Ref]]]] = {}
        self._keys: set[object] = set()
        self.extend(refs)

    def extend(self, refs: Iterable[Ref], only_distinct: bool = False) -> None:
        """Add references. With `only_distinct`, skip those whose key an earlier such addition had."""
        for ref in refs:
            if only_distinct:
                if (key := kind_of(ref)) in self._keys:
                    continue
                self._keys.add(key)
            constants = {axis: index for axis, index in enumerate(ref.index) if isinstance(index, int)}
            by_value = self.filed.setdefault((ref.name, ref.is_write), {}).setdefault(tuple(constants), {})
            by_value.setdefault(tuple(constants.values()), []).append(ref)

    def near(self, ref: Ref, is_write: bool) -> Iterator[Ref]:
        """Yield the writes, or the reads, of `ref`'s variable that constant indices do not keep apart from it."""
        for axes, by_value in self.filed.get((ref.name, is_write), {}).items():
            values = tuple([ref.index[axis] for axis in axes if axis < len(ref.index)])
            if len(values) == len(axes) and all(isinstance(index, int) for index in values):
                yield from by_value.get(values, ())
            else:
                yield from chain.from_iterable(by_value.values())

    def conflicts(self, refs: Iterable[Ref]) -> Iterator[tuple[Ref, Ref]]:
        """Yield the pairs (reference in the table, one of `refs`) that may conflict."""
        for ref in refs:
            yield from ((other, ref) for other in self.near(ref, is_write=True))
            if ref.is_write:
                yield from ((other, ref) for other in self.near(ref, is_write=False))


def conflicts(refs: Sequence[Ref]) -> Iterator[tuple[Ref, Ref]]:
    """Yield each unordered pair of references to one variable that may conflict. The first is a write."""
    writes = [ref for ref in refs if ref.is_write]
    table, rank = Uses(refs), {write: k for k, write in enumerate(writes)}
    yield from ((write, other) for write in writes for other in table.near(write, True) if rank[other] >= rank[write])
    yield from ((write, read) for write in writes for read in table.near(write, False))


def crossing(first: Ref, second: Ref, outer: Sequence[str], loops: Sequence[str]) -> Region:
    """Return the part of `conflict_region` that `loops` carry, within one iteration of `outer`."""
    region = conflict_region(first, second) & same(outer)
    return region if region.is_empty else region & differ(loops)


def is_loop_itself(value: Expr, loop: str) -> bool:
    return isinstance(value, p.Variable) and value.name == loop


def is_pinned(refs: Sequence[Ref], loop: str) -> bool:
    """Return whether all references index one axis by `loop` itself, so that it carries no conflict.

    This settles most questions without isl.
    """
    axes = zip(*(ref.index for ref in refs), strict=True)
    return any(all(is_loop_itself(index, loop) for index in axis) for axis in axes)


@functools.lru_cache(maxsize=4096)
def crosses(first: Ref, second: Ref, outer: tuple[str, ...], loops: tuple[str, ...], assumed: Region) -> bool:
    """Return whether `loops` carry a conflict between two references, for some parameters in `assumed`."""
    if all(is_pinned((first, second), loop) for loop in loops):
        return False
    return not (crossing(first, second, outer, loops) & assumed).is_empty


def conflicts_both_ways(refs: Sequence[Ref]) -> Iterator[tuple[Ref, Ref]]:
    """Yield each pair of references to one variable that may conflict, in both orders."""
    return Uses(refs).conflicts(refs)


def carried_conflicts(
    refs: Sequence[Ref],
    loops: Sequence[str],
    outer: Sequence[str],
    assumed: Region,
    is_harmless: Callable[[Ref, Ref], bool] | None = None,
) -> Iterator[tuple[Ref, Ref]]:
    """Yield the ordered pairs that touch one element in different iterations of `loops`, and the same of `outer`.

    This is the one test of whether loops are parallel. Only the outer loops that a pair shares count.
    Pairs that are `is_harmless`, such as updates that commute, are left out.
    """
    verdicts: dict[frozenset[Ref], bool] = {}
    for first, second in conflicts_both_ways(refs):
        if is_harmless and is_harmless(first, second):
            continue
        # The question is symmetric, so the pair's other order gets the same answer.
        if (pair := frozenset((first, second))) not in verdicts:
            shared = tuple(loop for loop in outer if loop in first.scope.loops and loop in second.scope.loops)
            verdicts[pair] = crosses(first, second, shared, tuple(loops), assumed)
        if verdicts[pair]:
            yield first, second
