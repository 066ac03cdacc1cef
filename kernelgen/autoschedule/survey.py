"""The analyses that the scheduler uses: a kernel's loop nests, trip counts and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, pairwise

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.flattened import as_axes
from kernelgen.analysis.strides import Stride, index_in_memory_order, step_in_last_axis
from kernelgen.autoschedule.dependences import DependenceGraph, Ids, Loops
from kernelgen.codegen.work import UNKNOWN_TRIPS
from kernelgen.ir.affine import equal, extremes_of, is_affine
from kernelgen.ir.expr import Expr, Reduction, access, parts, reductions_in, variables, walk
from kernelgen.ir.instruction import ENDLESS, Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference, step_along
from kernelgen.ir.printing import show
from kernelgen.legality.nesting import nesting_rules
from kernelgen.legality.plan import expand_all_rules
from kernelgen.legality.privatize import privatize
from kernelgen.polyhedra.region import Region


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
        self.source = kernel
        self.kernel, self.sizes = privatize(expand_all_rules(kernel.with_meaning()), may_move=True), sizes
        # Each instruction's place in program order, by its id.
        self.position = {instruction.id: k for k, instruction in enumerate(kernel.instructions)}
        self._rules = nesting_rules(kernel.with_instructions(i for i in kernel.instructions if i.role is Role.WRITTEN))
        self.loops = functools.cache(self._loops)
        self.max_trips = functools.cache(self._max_trips)
        self.memory_index = functools.cache(self._memory_index)
        self.graph = DependenceGraph(self.kernel, self.position, self.loops)
        self.refs = self.graph.refs

    def instruction(self, key: str) -> Instruction:
        return self.kernel.id_to_insn[key]

    def operands(self, ids: Ids) -> list[Ref]:
        """Return the reads of array elements."""
        return [ref for key in ids for ref in self.refs(key) if not ref.is_write and self.memory_index(ref)]

    def reductions(self, key: str) -> list[Reduction]:
        return reductions_in(self.instruction(key).expression)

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

    def runs_alike(self, ids: Ids, loops: Iterable[str]) -> bool:
        """Return whether some loops all move the same way along each axis of the arrays that are written."""
        refs = [ref for key in ids for ref in self.refs(key)]
        written = {ref.name for ref in refs if ref.is_write}
        axes = [axis for ref in refs if ref.name in written for axis in self.memory_index(ref)]
        steps = {step > 0 for loop in loops for axis in axes if (step := step_along(axis, loop))}
        return len(steps) == 1

    def shown(self, ref: Ref) -> str:
        """Return a reference as the user would write it, without the instance axes of a temporary."""
        array = self.kernel.arrays[ref.name]
        _, index = parts(self.kernel.declared(access(ref.name, ref.index)))
        return show(access(ref.name, index[array.instance_axes :]))

    def _memory_index(self, ref: Ref) -> Sequence[Expr]:
        """Return a reference's index with the fastest axis last. It is empty for a scalar.

        A flattened index such as `i*n + j` counts as one axis for each stride.
        """
        index = index_in_memory_order(self.kernel.arrays[ref.name], ref.index)
        return [part for axis in index for part in as_axes(axis, ref.scope.loops, ref.integers)]

    def is_indirect(self, ref: Ref) -> bool:
        """Return whether an index is neither affine nor flattened."""
        return ref.is_indirect and not all(is_affine(axis, ref.integers) for axis in self.memory_index(ref))

    def step(self, ref: Ref, loop: str) -> int | None:
        return step_in_last_axis(self.memory_index(ref), loop)

    def stride(self, ref: Ref, loop: str) -> Stride:
        return Stride.of_step(self.step(ref, loop))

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
        return any(self.instruction(key).is_exit for key in ids)


def _window_length(domain: Region, loop: str, outer: Loops) -> int | None:
    """Return the most values that `loop` spans in one iteration of `outer`, or None if that is unbounded."""
    twin = domain.shadow(domain.names - {loop, *outer})
    _, high = extremes_of(difference(p.Variable("'twin"), p.Variable(loop)), twin & twin.renamed({loop: "'twin"}))
    return None if high is None else high + 1
