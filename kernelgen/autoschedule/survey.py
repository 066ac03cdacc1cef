"""The analyses that the scheduler uses: a kernel's loop nests, trip counts, dependences and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_of
from kernelgen.analysis.conflicts import (
    carried_conflicts,
    commute,
    conflict_region,
    conflicts_both_ways,
    precedes,
    same,
)
from kernelgen.analysis.strides import Stride, index_in_memory_order, step_in_row, stride_of
from kernelgen.codegen.work import UNKNOWN_TRIPS
from kernelgen.ir.affine import equal
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, Reduction, access, mentioned, variables, walk
from kernelgen.ir.instruction import ENDLESS, Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference, terms
from kernelgen.ir.printing import show
from kernelgen.legality.nesting import nesting_rules
from kernelgen.legality.plan import expand_all_rules
from kernelgen.legality.privatize import privatize
from kernelgen.polyhedra.region import Region

# Instructions by id, and loops by name.
Ids = tuple[str, ...]
Loops = tuple[str, ...]


def is_indexed_by(ref: Ref, loop: str) -> bool:
    return loop in variables(*ref.index)


def unique_refs(refs: Iterable[Ref]) -> list[Ref]:
    """Return one reference for each distinct array and index."""
    return list({(ref.name, ref.index): ref for ref in refs}.values())


class Survey:
    """A snapshot of a kernel that answers the scheduler's questions, and caches the costly answers.

    Its rules are expanded and its temporaries privatised, so reusing a temporary is no conflict. `sizes` are the
    expected values of the parameters. They only affect trip counts: dependences hold for all sizes.
    """

    def __init__(self, kernel: KernelIR, sizes: Mapping[str, int]) -> None:
        self.kernel, self.sizes = privatize(expand_all_rules(kernel.with_meaning()), may_move=True), sizes
        # Each instruction's place in program order, by its id.
        self.position = {instruction.id: k for k, instruction in enumerate(kernel.instructions)}
        self._rules = nesting_rules(kernel.with_instructions(i for i in kernel.instructions if i.role is Role.WRITTEN))
        self.refs = functools.cache(self._refs)
        self.loops = functools.cache(self._loops)
        self.max_trips = functools.cache(self._max_trips)
        self.carried_conflict = functools.cache(self._carried_conflict)

    def instruction(self, key: str) -> Instruction:
        return self.kernel.id_to_insn[key]

    def _refs(self, key: str) -> list[Ref]:
        return refs_of(self.instruction(key), self.kernel)

    def operands(self, ids: Ids) -> list[Ref]:
        """Return the reads of array elements."""
        return [ref for key in ids for ref in self.refs(key) if not ref.is_write and self.memory_index(ref)]

    def reductions(self, key: str) -> list[Reduction]:
        return [node for node in walk(self.instruction(key).expression) if isinstance(node, Reduction)]

    def _loops(self, key: str) -> Loops:
        """Return an instruction's loops, outermost first. Those of its reductions count if they form one nest."""
        instruction, reductions = self.instruction(key), self.reductions(key)
        is_chain = all(inner in walk(outer.child) for outer, inner in pairwise(reductions))
        is_plain = is_chain and not any(node.combiner for node in reductions)
        return self._rules.sort(instruction.all_loops if is_plain else instruction.loops)

    def domain(self, key: str) -> Region:
        """Return the set of an instruction's iterations, over all of `loops(key)`."""
        instruction = self.instruction(key)
        inner = (node.domain for node in self.reductions(key) if set(node.loops) <= set(self.loops(key)))
        return Region.intersection((instruction.domain, *inner))

    def _max_trips(self, key: str, loop: str) -> int | None:
        """Return the most iterations that a loop has for the expected sizes, or None if data decides."""
        domain = self.domain(key)
        sized = domain & equal((name, self.sizes[name]) for name in sorted(domain.names) if name in self.sizes)
        if sized.is_empty:
            return 1
        low, high = sized.extremes(loop)
        if low is None or high is None or high >= ENDLESS - 1:
            return None
        outer = self.loops(key)[: self.loops(key).index(loop)]
        span = high - low + 1
        # If the bounds move with the outer loops, one run of the loop is shorter than the span of all its values.
        window = _window_length(sized, loop, outer) if high - low > 8 and outer else None
        return min(window, span) if window else span

    def trip_count(self, ids: Iterable[str], loop: str) -> int:
        """Estimate a loop's iterations: the most for any of these instructions, with a guess where data decides."""
        return max(self.max_trips(key, loop) or UNKNOWN_TRIPS for key in ids if loop in self.loops(key))

    def work(self, key: str, fixed: Loops = ()) -> float:
        """Estimate how often an instruction runs in one iteration of `fixed`."""
        return math.prod(float(self.trip_count([key], loop)) for loop in self.loops(key) if loop not in fixed)

    def loops_inside(self, key: str, fixed: Loops) -> Loops:
        """Return an instruction's loops other than `fixed`, outermost first."""
        return tuple(loop for loop in self.loops(key) if loop not in fixed)

    def ids_in(self, ids: Iterable[str], loop: str) -> Ids:
        """Return those of the instructions that are in a loop."""
        return tuple(key for key in ids if loop in self.loops(key))

    def nests(self, ids: Ids, fixed: Loops) -> list[tuple[str | None, Ids]]:
        """Group consecutive instructions by their outermost loop inside `fixed`, which is None if they have none."""

        def outermost(key: str) -> str | None:
            return next(iter(self.loops_inside(key, fixed)), None)

        return [(loop, tuple(run)) for loop, run in groupby(ids, outermost)]

    def is_reduction(self, key: str, loop: str) -> bool:
        """Return whether an instruction reduces over one of its loops, in an order that may be changed."""
        instruction = self.instruction(key)
        if loop not in instruction.loops:
            return True
        return bool(instruction.accumulates) and loop not in variables(instruction.assignee)

    def is_global_reduction(self, key: str) -> bool:
        """Return whether an instruction accumulates one number over all its loops, such as a residual."""
        instruction = self.instruction(key)
        return bool(instruction.accumulates) and not variables(instruction.assignee).intersection(instruction.loops)

    def reduces_over(self, ids: Iterable[str], loop: str) -> bool:
        """Return whether one of the instructions reduces over a loop.

        A global reduction does not count if the loop also writes array elements, since those decide how to schedule it.
        """
        ids = self.ids_in(ids, loop)
        writes = any(
            loop in variables(*self.memory_index(ref)) for key in ids for ref in self.refs(key) if ref.is_write
        )
        return any(self.is_reduction(key, loop) and not (writes and self.is_global_reduction(key)) for key in ids)

    def is_instruction_loop(self, ids: Iterable[str], loop: str) -> bool:
        """Return whether a loop is around whole instructions, rather than the loop of a `Reduction` node."""
        return all(loop in self.instruction(key).loops for key in self.ids_in(ids, loop))

    def innermost(self, key: str) -> str:
        """Return an instruction's innermost loop, or "" if it has none."""
        loops = self.loops(key)
        return loops[-1] if loops else ""

    def coupled_loops(self, key: str, fixed: Loops) -> set[str]:
        """Return the loops inside `fixed` that share a constraint with another such loop, as a triangle's do."""
        loops = set(self.loops_inside(key, fixed))
        together = (loops.intersection(constraint.coefficients) for constraint in self.domain(key).constraints)
        return set[str]().union(*(names for names in together if len(names) > 1))

    def index_same_axis(self, ids: Ids, loop: str, other: str) -> bool:
        """Return whether two loops index one axis of a written array, as `i` and `k` do in a[i,j] and a[k,j]."""
        refs = [ref for key in ids for ref in self.refs(key)]
        written = {ref.name for ref in refs if ref.is_write}

        def axes(name: str) -> set[tuple[str, int]]:
            return {
                (r.name, k)
                for r in refs
                if r.name in written
                for k, axis in enumerate(self.memory_index(r))
                if name in variables(axis)
            }

        return not axes(loop).isdisjoint(axes(other))

    def runs_forwards(self, ids: Ids, loop: str) -> bool:
        """Return whether no index decreases as the loop's variable increases."""
        indices = (axis for key in ids for ref in self.refs(key) for axis in self.memory_index(ref))
        return all(terms(axis).get(p.Variable(loop), 0) >= 0 for axis in indices)

    def shown(self, ref: Ref) -> str:
        """Return a reference as the user would write it, without the instance axes of a temporary."""
        array = self.kernel.arrays[ref.name]
        index = ref.index[array.instance_axes :] if isinstance(array, Temporary) else ref.index
        return show(access(ref.name, index))

    def _refs_to_written_variables(self, ids: Iterable[str]) -> list[Ref]:
        return [ref for key in ids for ref in self.refs(key) if ref.name in self.kernel.written_variables]

    def conflict_pairs(self, ids: Iterable[str]) -> Iterator[tuple[Ref, Ref]]:
        """Yield the pairs of references that may conflict, each in both orders."""
        return (pair for pair in conflicts_both_ways(self._refs_to_written_variables(ids)) if not _may_swap(*pair))

    def carried_conflicts(self, ids: Ids, loop: str, outer: Loops) -> Iterator[tuple[Ref, Ref]]:
        """Yield the references that conflict across iterations of `loop`, within one iteration of `outer`."""
        in_loop = [key for key in self.ids_in(ids, loop) if loop in self.instruction(key).loops]
        refs = self._refs_to_written_variables(in_loop)
        return carried_conflicts(refs, [loop], outer, self.kernel.assumed, _may_swap)

    def _carried_conflict(self, ids: Ids, loop: str, outer: Loops) -> tuple[Ref, Ref] | None:
        return next(self.carried_conflicts(ids, loop, outer), None)

    def is_parallel(self, ids: Ids, loop: str, outer: Loops) -> bool:
        """Return whether a loop carries no conflict within one iteration of `outer`."""
        return not self.carried_conflict(ids, loop, outer)

    def dependence(self, first: Ref, second: Ref, fixed: Loops) -> Region:
        """Return the pairs of iterations at which `first` accesses an element before `second` does.

        Both are in one iteration of `fixed`. The region's names are the loops with the suffixes FIRST and SECOND.
        """
        one, other = first.instruction, second.instruction
        shared = [loop for loop in self.loops(one.id) if loop in one.loops and loop in other.loops]
        region = conflict_region(first, second) & same([loop for loop in shared if loop in fixed])
        if region.is_empty:
            return region
        is_earlier = (self.position[one.id], first.is_write) < (self.position[other.id], second.is_write)
        return region & precedes([loop for loop in shared if loop not in fixed], is_earlier) & self.kernel.assumed

    def memory_index(self, ref: Ref) -> Sequence[Expr]:
        """Return a reference's index with the fastest axis last. It is empty for a scalar."""
        return index_in_memory_order(self.kernel.arrays[ref.name], ref.index)

    def step(self, ref: Ref, loop: str) -> int | None:
        return step_in_row(self.kernel.arrays[ref.name], ref.index, loop)

    def stride(self, ref: Ref, loop: str) -> Stride:
        return stride_of(self.kernel.arrays[ref.name], ref.index, loop)

    def is_irregular(self, ids: Iterable[str], loop: str) -> bool:
        """Return whether data bounds or ends a loop inside this one, so that its iterations cannot go in lockstep."""
        ids = self.ids_in(ids, loop)
        inner = {(key, n) for key in ids for n in self.loops(key)[self.loops(key).index(loop) + 1 :]}
        return (
            any(self.max_trips(*pair) is None for pair in inner)
            or any(node.bounds or node.combiner for key in ids for node in self.reductions(key))
            or self.has_exit(key for key in ids if self.instruction(key).loops[-1:] != (loop,))
        )

    def has_exit(self, ids: Iterable[str]) -> bool:
        """Return whether one of the instructions writes its own predicate, as a `break` does."""
        return any(i.target in mentioned(*i.predicates) for i in map(self.instruction, ids))


def _may_swap(first: Ref, second: Ref) -> bool:
    """Return whether two references belong to atomic updates that commute, or to updates of one accumulator."""
    are_updates = first.instruction.accumulates and second.instruction.accumulates
    return commute(first, second) or bool(are_updates and first.name == first.instruction.target)


def _window_length(domain: Region, loop: str, outer: Loops) -> int | None:
    """Return the most values that `loop` spans in one iteration of `outer`, or None if that is unbounded."""
    twin = domain.shadow(domain.names - {loop, *outer})
    gap = twin & twin.renamed({loop: "'twin"}) & equal([("'gap", difference(p.Variable("'twin"), p.Variable(loop)))])
    high = gap.extremes("'gap")[1]
    return None if high is None else high + 1
