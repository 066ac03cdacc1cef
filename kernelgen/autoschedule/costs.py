"""Estimate what a nest costs as scalar code, with one of its loops in the lanes of vectors, and in traffic.

The unit is one simple scalar operation. Indices are followed through the scalars that hold them, so an index that
comes from data, is checked, or wraps around is seen for what it is.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator

import pymbolic.primitives as p

from kernelgen.analysis.strides import Stride
from kernelgen.analysis.types import TypeMismatch, type_of
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.sums import updates_over
from kernelgen.autoschedule.survey import unique_refs
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.codegen.vectors.complex_parts import SPLIT_OPERATIONS
from kernelgen.codegen.vectors.interior import SHORTEST_PERIOD
from kernelgen.codegen.vectors.memory import SHORT_STEPS
from kernelgen.codegen.vectors.preparation import MOST_PRIVATE_BYTES
from kernelgen.codegen.vectors.values import COMPILER_VECTORISES, VECTOR_MATH
from kernelgen.ir.data import Temporary, dense_strides
from kernelgen.ir.expr import (
    Checked,
    Expr,
    InBounds,
    Invocation,
    Literal,
    Minus,
    Negative,
    TypeCast,
    children_of,
    data_in,
    mentioned,
    parts,
    reductions_in,
    variables,
    walk,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.primitives import TERM_PRODUCT
from kernelgen.ir.printing import show
from kernelgen.runtime import host

_FUNCTION, _DIVISION, _COMPLEX_FACTOR = 40.0, 4.0, 3.0
# For each lane.
_STRIDED_LOAD, _GATHER, _SCATTER, _MASKED_LANE = 1.5, 2.0, 2.5, 2.0
# Lanes that each walk a long row of their own compete for the sets of the L1 cache, and evict each other's stores.
_ROW_OF_ITS_OWN = 3.0
# A later load of its elements must wait until it has reached the cache.
_MASKED_STORE = 8.0
# The lanes wait for the one that stays longest in a loop.
_WAITING_FACTOR = 1.5
# Masks, shuffles and a slower clock make an operation on vectors dearer than one on scalars.
_VECTOR_FACTOR = 1.3
# To enter a vector loop; and if its length varies, to mask its remainder, which the CPU cannot predict.
_ENTRY, _RAGGED_ENTRY = 8.0, 40.0
# For each lane, to combine the accumulators at the end.
_FOLDED_LANE = 3.0
# The most iterations over which a loaded value is taken to stay in a register.
_MOST_KEPT = 4
# In a register tile: the share of the arithmetic that fused multiply-adds leave, and the loads for each term.
_FUSED, _TILE_LOADS = 0.75, 0.4
_DIAGONAL_FACTOR = 3.0
# With fewer terms, the sum over the lanes at the end costs what vectors save.
_LONG_SUM = 32
# In a longer row, the remainder does not matter.
_FEW_VECTORS = 4
# A masked access to a row in main memory, which the CPU's prefetcher may not follow.
_MASKED_MISS = 6.0
# For each byte from the L2 cache, the L3 cache and main memory.
_BYTE_COSTS = (0.03, 0.15, 0.4)
# To wake the threads and to wait for them.
THREAD_START = 40_000
# In iterations.
_LEAST_THREADED = 2048
_CHEAP_FUNCTIONS = COMPILER_VECTORISES | {
    "isnan",
    "isinf",
    "isfinite",
    "real",
    "imag",
    "conj",
    "from_parts",
    "rsqrt",
    TERM_PRODUCT,
}


def traffic(moved_bytes: float, footprint: float) -> float:
    """Return the cost of moving some bytes to or from the first level of memory that holds `footprint` bytes."""
    cpu = host.cpu()
    level = sum(footprint > size for size in (cpu.l2_bytes, cpu.l3_bytes))
    return moved_bytes * _BYTE_COSTS[level]


def _is_plain(node: Expr) -> bool:
    """Return whether a node is an access or an operation that C compilers vectorise by themselves."""
    if isinstance(node, p.Call):
        return show(node.function) in COMPILER_VECTORISES
    return isinstance(node, (p.Subscript, p.Sum, p.Product, p.Quotient, p.Min, p.Max, Negative, TypeCast))


def _tests(instruction: Instruction) -> tuple[Expr, ...]:
    """Return an instruction's predicates, and the bounds from data of its reductions."""
    reductions = reductions_in(instruction.expression)
    return (*instruction.predicates, *(bound for node in reductions for bound in node.bounds))


class CostModel:
    """The costs of the instructions `ids`, which form a nest inside the loops `fixed`."""

    def __init__(self, bench: Workbench, ids: Ids, fixed: Loops) -> None:
        self.bench, self.survey, self.ids, self.fixed = bench, bench.survey, ids, fixed
        kernel = self.survey.kernel
        # Without the instance axes of temporaries.
        self.plain = {key: kernel.without_instance_axes(self.survey.instruction(key)) for key in ids}
        writes = Counter(instruction.target for instruction in kernel.instructions)
        scalars = (i for i in self.plain.values() if isinstance(i.assignee, p.Variable) and writes[i.target] == 1)
        self.definitions = {i.target: i.expression for i in scalars if i.target not in i.reads}
        self.varying = functools.cache(self._varying)
        self._targets_in = functools.cache(self._find_targets_in)
        self._step_of = functools.cache(lambda name, loop: self.step(self.definitions[name], loop))

    def _varying(self, loop: str) -> set[str]:
        """Return the names that differ between the lanes of `loop`."""
        names, count = {loop}, 0
        inside = [self.plain[key] for key in self.survey.ids_in(self.ids, loop)]
        while len(names) > count:
            count = len(names)
            for instruction in inside:
                is_constant = instruction.target in self.definitions
                if mentioned(instruction.expression, *() if is_constant else instruction.predicates) & names:
                    names.update(name for name in instruction.targets if self._is_private(name, loop))
                for bound in (test for test in _tests(instruction) if mentioned(*data_in(test)) & names):
                    if variables(bound) & names:
                        names.update(self._starts_from_data(instruction, bound))
        return names

    def _starts_from_data(self, instruction: Instruction, bound: Expr) -> set[str]:
        """Return the loops that a data bound bounds from below."""
        loops = variables(bound).intersection(instruction.all_loops) - mentioned(*data_in(bound))
        return {loop for loop in loops if instruction.full_domain.extremes(loop)[0] is None}

    def _is_private(self, name: str, loop: str) -> bool:
        refs = (ref for key in self.ids for ref in self.survey.refs(key) if ref.name == name)
        array = self.survey.kernel.arrays[name]
        return isinstance(array, Temporary) and loop in variables(*next(refs).index[: array.instance_axes])

    def has_small_private_arrays(self, loop: str) -> bool:
        """Return whether each lane can have a copy of the arrays that are private to an iteration."""
        kernel = self.survey.kernel
        names = {each.target for each in self.plain.values() if each.target and self._is_private(each.target, loop)}
        shapes = (kernel.arrays[name].shape or () for name in names)
        sizes = ([kernel.fixed_parameters.get(show(n), n) for n in shape if n is not None] for shape in shapes)
        counts = (math.prod(n if isinstance(n, int) else math.inf for n in size) for size in sizes if size)
        return sum(counts) * self.bench.vector_bytes <= 4 * MOST_PRIVATE_BYTES

    def step(self, expr: Expr, loop: str) -> int | None:
        """Return an integer's step from lane to lane, away from the borders of a loop. It is None if it varies."""
        varying = self.varying(loop)
        if varying.isdisjoint(mentioned(expr)):
            return 0
        match expr:
            case p.Variable(name) if name in self.definitions:
                return self._step_of(name, loop)
            case p.Variable(name):
                return 1 if name == loop else None
            case InBounds(child) | Checked(child) | TypeCast(_, child):
                return self.step(child, loop)
            case Minus(child) | Negative(child):
                return None if (inner := self.step(child, loop)) is None else -inner
            case p.Remainder(child, period) if not isinstance(period, int) or period >= SHORTEST_PERIOD:
                return self.step(child, loop) if self.step(period, loop) == 0 else None
            case p.Product((int(factor), child) | (child, int(factor))):
                return None if (inner := self.step(child, loop)) is None else factor * inner
            case p.Sum() | p.Min() | p.Max() | p.If():
                children = children_of(expr)[isinstance(expr, p.If) :]
                steps = [step for child in children if (step := self.step(child, loop)) is not None]
                if len(steps) == len(children) and (isinstance(expr, p.Sum) or any(steps)):
                    return sum(steps) if isinstance(expr, p.Sum) else max(steps, key=abs)
        return None

    def memory_step(self, access: p.Subscript, loop: str) -> float | None:
        """Return the distance in elements between the lanes of an access. It is infinite if the sizes decide it."""
        name, index = parts(access)
        steps = [step for axis in index if (step := self.step(axis, loop)) is not None]
        if len(steps) < len(index):
            return None
        if name in self.varying(loop):
            return None if any(steps) else 1
        array = self.survey.kernel.arrays[name]
        if len(array.shape or ()) != len(index):
            return math.inf if any(steps[:-1]) else steps[-1]
        fixed = self.survey.kernel.fixed_parameters
        shape = tuple(p.Variable("'any") if n is None else fixed.get(show(n), n) for n in array.shape or ())
        strides = dense_strides(shape, array.axis_order(len(index)))
        return sum(
            step * stride if isinstance(stride, int) else math.inf
            for step, stride in zip(steps, strides, strict=True)
            if step
        )

    def _nodes(self, key: str) -> Iterator[Expr]:
        """Yield the accesses and operations of an instruction. Sums and products of loops and sizes are free."""
        instruction, integers = self.plain[key], self.survey.kernel.integers
        for node in (*walk(instruction.assignee), *walk(instruction.expression)):
            is_address = isinstance(node, (p.Sum, p.Product)) and mentioned(node) <= integers
            if not (is_address or isinstance(node, (int, p.Variable, Literal, Minus))):
                yield node

    def _share(self, key: str, node: Expr) -> float:
        """Return the share of an instruction's runs in which an access is made anew, and not kept from an earlier."""
        names = variables(node)
        loops = (
            [] if names & self.survey.kernel.temporary_variables.keys() else self.survey.loops_inside(key, self.fixed)
        )
        idle = (loop for loop in loops[1:] if loop not in names and self.survey.max_trips(key, loop))
        return 1 / math.prod(min(self.survey.trip_count([key], loop), _MOST_KEPT) for loop in idle)

    def _kind(self, expr: Expr) -> str:
        try:
            found = type_of(expr, self.bench.types)
        except TypeMismatch:
            found = None
        return found.kind if found else "f"

    def operation(self, node: Expr) -> tuple[float, bool]:
        """Return the cost of one node that is no access, and whether it has a form for whole vectors."""
        if isinstance(node, (TypeCast, InBounds)):
            # Most of these are free, or are moved out of their loops.
            return 0.3, True
        if isinstance(node, p.Call):
            name, is_complex = show(node.function), self._kind(node.parameters[0]) == "c"
            if is_complex and name not in SPLIT_OPERATIONS:
                return math.inf, False
            if name in _CHEAP_FUNCTIONS:
                return _DIVISION if "sqrt" in name else 1, True
            return _FUNCTION * (2 if is_complex else 1), name in VECTOR_MATH or is_complex
        if isinstance(node, p.Power) and not isinstance(node.exponent, int):
            return math.inf if self._kind(node) == "c" else 2 * _FUNCTION, self._kind(node) == "f"
        if isinstance(node, (p.FloorDiv, p.Remainder)):
            return 2 * _DIVISION, isinstance(node.denominator, int) and self._kind(node) in "iu"
        if isinstance(node, (p.Sum, p.Product, p.Quotient)):
            cost = _DIVISION if isinstance(node, p.Quotient) else len(node.children) - 1
            return cost * (_COMPLEX_FACTOR if self._kind(node) == "c" else 1), True
        return (math.inf, False) if isinstance(node, Invocation) else (1, True)

    def _is_hoisted(self, key: str, node: Expr) -> bool:
        """Return whether an operation leaves its innermost loop: it is invariant, or an affine index or its check."""
        loop = self.survey.innermost(key)
        is_long = loop not in ("", *self.fixed) and self.survey.trip_count([key], loop) > _MOST_KEPT
        if not is_long or self.step(node, loop) is None:
            return False
        targets = self._targets_in(loop)
        seen, pending = set[str](), [node]
        while pending:
            changing = (mentioned(pending.pop()) & targets) - seen
            if any(name not in self.definitions or self._step_of(name, loop) is None for name in changing):
                return False
            seen |= changing
            pending += (self.definitions[name] for name in changing)
        return True

    def _find_targets_in(self, loop: str) -> frozenset[str]:
        return frozenset(self.plain[key].target for key in self.survey.ids_in(self.ids, loop))

    def scalar(self, key: str) -> float:
        """Return the cost of one run of an instruction."""
        costs = (
            self._share(key, node) * (2 if self._kind(node) == "c" else 1)
            if isinstance(node, p.Subscript)
            else self.operation(node)[0]
            for node in self._nodes(key)
            if isinstance(node, p.Subscript) or not self._is_hoisted(key, node)
        )
        return sum(min(cost, _FUNCTION) if math.isinf(cost) else cost for cost in costs)

    def _in_lanes(self, key: str, loop: str, lanes: int, is_masked: bool, transposed: Collection[str] = ()) -> float:
        """Return the cost of one run of an instruction for a whole vector."""
        instruction, varying, total = self.plain[key], self.varying(loop), 0.0
        if not instruction.target or (instruction.is_atomic and self._kind(instruction.assignee) == "c"):
            return math.inf
        for node in self._nodes(key):
            if isinstance(node, p.Subscript):
                step = 1 if parts(node)[0] in transposed else self.memory_step(node, loop)
                is_store = node is instruction.assignee
                if self._kind(node) == "V":
                    return math.inf
                if step in (0, 1, -1) or (step in SHORT_STEPS and self._kind(node) != "c"):
                    total += self._share(key, node) * _VECTOR_FACTOR * max(1, abs(step or 0))
                    total += _MASKED_STORE * (is_store and is_masked and step != 0)
                else:
                    each = _SCATTER if is_store else _GATHER if step is None else _STRIDED_LOAD
                    each += _ROW_OF_ITS_OWN * (is_store and step == math.inf and self.survey.innermost(key) != loop)
                    total += self._share(key, node) * lanes * (each + _MASKED_LANE * is_masked)
                continue
            cost, has_vector_form = self.operation(node)
            if varying.isdisjoint(mentioned(node)) or self.step(node, loop) is not None:
                total += min(cost, 1) if math.isfinite(cost) else cost
            else:
                total += cost * _VECTOR_FACTOR if has_vector_form else lanes * (cost + 2)
        return total

    def vectorised(self, ids: Ids, loop: str, transposed: Collection[str] = ()) -> float:
        """Return the cost of some instructions in one iteration of `fixed`, with `loop` in the lanes.

        The arrays `transposed` are read from copies in which the lanes are neighbours.
        """
        survey, lanes = self.survey, self.bench.lanes(ids)
        trips, total = survey.trip_count(ids, loop), 0.0
        is_exact = survey.max_trips(ids[0], loop) is not None and not any(
            loop in survey.coupled_loops(key, self.fixed) for key in ids
        )
        vectors = math.ceil(trips / lanes) if is_exact else trips / lanes + 1
        for key in ids:
            inner = survey.loops(key)[survey.loops(key).index(loop) + 1 :]
            tests = mentioned(*_tests(self.plain[key]))
            is_waiting = bool(tests & self.varying(loop)) and any(survey.max_trips(key, name) is None for name in inner)
            runs = survey.work(key, self.fixed) / trips * vectors
            each = self._in_lanes(key, loop, lanes, is_waiting or trips < lanes, transposed)
            total += runs * each * (_WAITING_FACTOR if is_waiting else 1)
        outer = survey.loops_inside(ids[0], self.fixed)
        entry = _ENTRY if is_exact else _RAGGED_ENTRY
        entry += _FOLDED_LANE * lanes * (survey.reduces_over(ids, loop) or bool(updates_over(survey, ids, loop)))
        return total + entry * math.prod(survey.trip_count(ids, name) for name in outer[: outer.index(loop)])

    def tiled(self, columns: str, sums: Loops) -> float:
        """Return the cost of a contraction in register tiles, whose vectors run along `columns`."""
        survey, lanes, total = self.survey, self.bench.lanes(self.ids), 0.0
        width = survey.trip_count(self.ids, columns)
        filled = width / math.ceil(width / lanes)
        for key in self.ids:
            nodes = (node for node in self._nodes(key) if not isinstance(node, p.Subscript))
            arithmetic = sum(min(self.operation(node)[0], _FUNCTION) for node in nodes)
            total += survey.work(key, self.fixed) / filled * (arithmetic * _FUSED + _TILE_LOADS) * _VECTOR_FACTOR
        # Most tiles of a small triangle are on its diagonal, and masked.
        total *= _DIAGONAL_FACTOR if survey.coupled_loops(self.ids[0], self.fixed) else 1
        for ref in unique_refs(ref for key in self.ids for ref in survey.refs(key) if survey.memory_index(ref)):
            loops = variables(*ref.index).intersection(survey.loops_inside(ref.instruction.id, self.fixed))
            elements = math.prod(survey.trip_count(self.ids, loop) for loop in loops)
            if survey.stride(ref, columns) == Stride.STRIDED:
                total += elements * (_GATHER + (1 if loops.intersection(sums) else _SCATTER))
        return total

    def masks_cost_more(self, loop: str) -> bool:
        """Return whether an innermost loop is faster in the C compiler's ever narrower vectors than with a masked one.

        The compiler is trusted only with plain arithmetic.
        """
        survey, lanes = self.survey, self.bench.lanes(self.ids)
        nodes = [node for key in self.ids for node in self._nodes(key)]
        tested = mentioned(*(test for each in self.plain.values() for test in each.predicates))
        is_plain = tested.isdisjoint(self.varying(loop)) and all(map(_is_plain, nodes))
        whole, rest = divmod(survey.trip_count(self.ids, loop), lanes)
        if not is_plain or self.bench.is_complex(self.ids) or survey.reduces_over(self.ids, loop) or not rest:
            return False
        each = sum(self._in_lanes(key, loop, lanes, is_masked=False) for key in self.ids)
        masked = sum(self._in_lanes(key, loop, lanes, is_masked=True) for key in self.ids)
        # Whole vectors keep the prefetcher going.
        masked += _MASKED_MISS * sum(isinstance(node, p.Subscript) for node in nodes) / (1 + whole // 2)
        return whole < _FEW_VECTORS and rest.bit_count() * each / _VECTOR_FACTOR < masked

    def _is_long_sum(self, ids: Ids, loop: str) -> bool:
        """Return whether an innermost loop is a sum that `fastmath` lets the scheduler or the compiler vectorise."""
        survey = self.survey
        is_innermost = all(survey.innermost(key) == loop for key in ids)
        is_counted = survey.max_trips(ids[0], loop) is not None and not survey.has_exit(ids)
        is_long = is_counted and survey.trip_count(ids, loop) >= _LONG_SUM
        return survey.kernel.options.fastmath and is_innermost and is_long and bool(updates_over(survey, ids, loop))

    def _only_reads_ahead(self, ids: Ids, loop: str, around: Loops) -> bool:
        """Return whether a loop is like `a[i] = a[i+1]`, which carries a dependence that the C compiler vectorises."""
        survey = self.survey
        if len(ids) > 1 or survey.innermost(ids[0]) != loop or any(map(survey.is_indirect, survey.refs(ids[0]))):
            return False
        return not any(edge.source.is_write for edge in survey.graph.edges(ids, around))

    def without_vectors_on(self, ids: Ids, around: Loops) -> float:
        """Return the least cost of some instructions if none of the loops `around` them is in the lanes."""
        total = 0.0
        for loop, nest in self.survey.nests(ids, around):
            if loop is None:
                total += sum(self.survey.work(key, self.fixed) * self.scalar(key) for key in nest)
                continue
            cost = self.without_vectors_on(nest, (*around, loop))
            is_short_sum = (
                not self.survey.is_instruction_loop(nest, loop) and self.survey.trip_count(nest, loop) < _LONG_SUM
            )
            is_parallel = self.survey.graph.is_parallel(nest, loop, around) and not is_short_sum
            if is_parallel or self._is_long_sum(nest, loop) or self._only_reads_ahead(nest, loop, around):
                cost = min(cost, self.vectorised(nest, loop))
            total += cost
        return total

    def threads_may_pay(self) -> bool:
        """Return whether the nest may outweigh the start of the threads, for sizes a few times the expected ones."""
        work = sum(self.survey.work(key, self.fixed) for key in self.ids)
        if not _LEAST_THREADED < work < THREAD_START * self.bench.lanes(self.ids):
            return work > _LEAST_THREADED
        return self.without_vectors_on(self.ids, self.fixed) > THREAD_START / 3

    def has_irregular_accesses(self) -> bool:
        """Return whether some index comes from data, or is made of pieces."""
        refs = (ref for key in self.ids for ref in self.survey.refs(key))
        pieces = (p.Min, p.Max, p.Remainder, p.If)
        return any(
            self.survey.is_indirect(ref) or any(isinstance(node, pieces) for axis in ref.index for node in walk(axis))
            for ref in refs
        )
