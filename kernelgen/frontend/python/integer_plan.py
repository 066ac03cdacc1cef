"""How one version of a function computes its integers: which may wrap, which need a test, and for which sizes.

An operation that only large sizes could make overflow, such as `i*m + j`, gets no test. The version is then for sizes
up to some bound, and a call with larger ones gets another.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pytools.graph import compute_sccs

from kernelgen.frontend.python.graph import Graph, GraphOp, OpKind
from kernelgen.frontend.python.intervals import (
    EXACT_AS_FLOAT,
    SIGNED,
    UNSIGNED,
    Interval,
    hull,
    operator_name,
    power_of_two,
)
from kernelgen.frontend.python.kinds import NumberKind, cases_of, is_mixed
from kernelgen.frontend.python.low_bits import paths_in, wrapping_numbers
from kernelgen.frontend.python.operators import COMPARISONS, TRUE_DIVISIONS
from kernelgen.frontend.python.ranges import (
    Fact,
    IntegerStorage,
    RangeAnalysis,
    components_of,
    fact_at,
    holds_python_int,
    intervals_in,
)
from kernelgen.support.config import LARGEST_SIZE

# The bounds that a version may assume of a size: for sums, for products of two sizes, of three, and so on.
_SIZE_BOUNDS = (LARGEST_SIZE - 1, 2**30, 2**20, 2**15, 2**12, 2**10, 2**7, 60, 30)
_NARROW_BYTES, _INT32_BYTES = 2, 4
# The greatest depth of a loop nest that counts as shallow.
_SHALLOW_NEST = 2


class Goal(enum.Enum):
    """What is wanted of an operation on Python ints."""

    SIGNED = "its value as an int64, or OverflowError"
    UNSIGNED = "its value as a uint64, or OverflowError"
    LOW_BITS = "its low 64 bits"


@dataclass
class IntegerPlan:
    """The ranges of all integers of a graph, and the decisions that follow from them."""

    ranges: RangeAnalysis
    storage: IntegerStorage
    # The bounds on sizes under which the ranges hold.
    assumed: Mapping[str, Interval]
    # The operations that are computed modulo the right operand of the `%` that uses them.
    residues: set[GraphOp] = field(default_factory=set)

    def goal(self, name: str, path: tuple[int, ...] = ()) -> Goal:
        """Return what is wanted of a Python int. `path` leads to it if the value is a tuple."""
        fact = fact_at(self.ranges.facts.get(name), path)
        if (name, path) in self.storage.wrapping:
            return Goal.LOW_BITS
        return Goal.UNSIGNED if isinstance(fact, Interval) and fact.is_unsigned else Goal.SIGNED

    def needs_test(self, op: GraphOp) -> bool:
        """Return whether an operator's Python int may not fit in the 64 bits that hold it."""
        goal, result = self.goal(op.result or ""), self.ranges.results.get(op)
        limits = UNSIGNED if goal is Goal.UNSIGNED else SIGNED
        return goal is not Goal.LOW_BITS and not (result and result.within(limits))

    @functools.cached_property
    def _definitions(self) -> dict[str, GraphOp]:
        return self.ranges.graph.definitions()

    @functools.cached_property
    def _cycles(self) -> dict[GraphOp, list[GraphOp]]:
        """The operations whose result comes back to them in a later iteration, each with its SCC."""
        definitions = self._definitions
        needs = {op: [definitions[name] for name in op.args if name in definitions] for op in definitions.values()}
        return {op: component for component in compute_sccs(needs) if len(component) > 1 for op in component}

    def _depth(self, op: GraphOp) -> int:
        return len(list(self.ranges.blocks[op].loops()))

    def _widest_that_warns(self, op: GraphOp) -> int:
        """Return the size in bytes of the widest type for which an operator in a loop is worth an overflow test.

        A test halves the speed of a stencil at worst, but would cost a matrix product its register tiles.
        """
        cycle, is_shallow = self._cycles.get(op), self._depth(op) <= _SHALLOW_NEST
        if cycle is None:
            return _NARROW_BYTES if is_shallow else 0
        if is_shallow or min(map(self._depth, cycle)) == 1:
            return _INT32_BYTES
        has_product = any(self._definitions[name].detail is operator.mul for name in op.args)
        return 0 if has_product else _NARROW_BYTES

    def warns(self, op: GraphOp) -> bool:
        """Return whether an operator on NumPy's integer scalars may overflow, and must then give NumPy's warning.

        In a loop the test would cost vectors and tiles, so there it is kept only for the types that overflow easily.
        """
        kind, name = self.ranges.graph.types.get(op.result or ""), operator_name(op.detail, len(op.args))
        if op.kind is not OpKind.CALL or name not in ("add", "sub", "mul", "neg", "abs", "floordiv"):
            return False
        cases = cases_of(kind) if isinstance(kind, NumberKind) else ()
        sizes = [case.type.dtype.itemsize for case in cases if case.type.kind in "iu" and not case.type.weak]
        if not sizes or not (holds_python_int(kind) or self.ranges.may_overflow(op)):
            return False
        return not self.ranges.blocks[op].loop or min(sizes) <= self._widest_that_warns(op)

    def costly_operations(self) -> Iterator[tuple[GraphOp, frozenset[str]]]:
        """Yield each operation that needs more than its plain instruction, with the sizes that this depends on."""
        graph, facts = self.ranges.graph, self.ranges.facts
        for op, result in self.ranges.results.items():
            is_python = holds_python_int(graph.types[op.result or ""])
            if self.warns(op) or (is_python and self.ranges.may_overflow(op)):
                yield op, result.sizes
        for _, op in graph.all_ops():
            if op.kind is OpKind.PHI:
                for path in paths_in(graph.types.get(op.result or "")):
                    sources = [each for arg in op.args for each in intervals_in(fact_at(facts.get(arg), path))]
                    fits = not sources or hull(sources).within(SIGNED) or hull(sources).within(UNSIGNED)
                    if not fits and self.goal(op.result or "", path) is not Goal.LOW_BITS:
                        yield op, hull(sources).sizes
            elif op.kind is OpKind.CALL and _needs_exact_integer(graph, op):
                operands = [each for arg in op.args for each in intervals_in(facts.get(arg))]
                if operands and not hull(operands).within(EXACT_AS_FLOAT):
                    yield op, hull(operands).sizes

    def possible_masks(self) -> set[str]:
        """Return the sizes that would turn an operand of `&` into a mask, if they were known not to be negative."""
        sizes: set[str] = set()
        for op in self.ranges.results:
            operands = [each for arg in op.args for each in intervals_in(self.storage.unlimited.get(arg))]
            has_mask = any(operand.within(UNSIGNED) for operand in operands)
            if operator_name(op.detail, len(op.args)) == "and" and not has_mask:
                sizes.update(*(each.sizes for each in operands if each.within(SIGNED)))
        return sizes

    def find_residues(self) -> None:
        """Mark the sums, products and powers that may overflow and are used only on the left of a `%`."""
        for op in self.ranges.results:
            if operator_name(op.detail, len(op.args)) == "mod" and self._has_python_operands(op):
                modulus = self.ranges.integer(op.args[1])
                if modulus and power_of_two(modulus) is None:
                    self._mark_residue(op.args[0], op)

    def _has_python_operands(self, op: GraphOp) -> bool:
        """Return whether each operand is a Python number of one type."""
        kinds = (self.ranges.graph.types[arg] for arg in op.args)
        return all(isinstance(kind, NumberKind) and kind.type.weak and not kind.cases for kind in kinds)

    def _mark_residue(self, value: str, user: GraphOp) -> bool:
        """Mark the residues among the operations behind an operand of `user`. Return whether the operand is one."""
        graph, blocks = self.ranges.graph, self.ranges.blocks
        op, kind = self._definitions[value], graph.types[value]
        has_one_local_use = len(graph.uses[value]) == 1 and blocks[op] is blocks[user]
        if not has_one_local_use or not holds_python_int(kind) or is_mixed(kind):
            return False
        if op.kind is OpKind.COPY:
            return self._mark_residue(op.args[0], op)
        name = operator_name(op.detail, len(op.args)) if op.kind is OpKind.CALL else None
        if name not in ("add", "sub", "mul", "pow", "lshift") or not self._has_python_operands(op):
            return False
        # An exponent or a shift count is needed whole.
        operands = op.args[:1] if name in ("pow", "lshift") else op.args
        are_residues = [self._mark_residue(operand, op) for operand in operands]
        if any(are_residues) or self.needs_test(op):
            self.residues.add(op)
        return op in self.residues


def _needs_exact_integer(graph: Graph, op: GraphOp) -> bool:
    """Return whether this is Python's `int / int` or a comparison of an int with a float. Neither may round the int."""
    kinds = [graph.types[name] for name in op.args]
    types = {kind.type.kind if isinstance(kind, NumberKind) and kind.type.weak else "" for kind in kinds}
    if op.detail in TRUE_DIVISIONS:
        return types == {"i"}
    return op.detail in COMPARISONS and types == {"i", "f"}


def plan_integers(
    graph: Graph,
    inputs: Callable[[Mapping[str, Interval]], Mapping[str, Fact]],
    sizes: Mapping[str, int],
    scalars: frozenset[str],
) -> IntegerPlan:
    """Return the plan with the weakest assumptions that leave the fewest tests.

    `sizes` has the parameters that may be assumed small, with their values in this call. `inputs` gives the facts of
    the function's inputs under some assumptions. `scalars` are the parameters that came as NumPy's scalars.
    """
    components = components_of(graph)

    def plan(assumed: Mapping[str, Interval]) -> IntegerPlan:
        given, untrusted = inputs(assumed), scalars - assumed.keys()
        unlimited = RangeAnalysis(graph, components, given).run(None, untrusted).facts
        leaves = (op for _, op in graph.all_ops() if op.kind in (OpKind.CONSTANT, OpKind.ARGUMENT))
        given_facts = tuple(unlimited.get(op.result or "") for op in leaves)
        prefers_unsigned = any(SIGNED.high < each.high <= 2**64 for each in intervals_in(given_facts))
        storage = IntegerStorage(unlimited, wrapping_numbers(graph, unlimited), prefers_unsigned)
        return IntegerPlan(RangeAnalysis(graph, components, given).run(storage, untrusted), storage, assumed)

    def bounded(names: Iterable[str], bound: int) -> dict[str, Interval]:
        """Return the assumption that these sizes are within `bound`, or the next bound that this call satisfies."""
        intervals = {}
        for name in names:
            high = min(each for each in _SIZE_BOUNDS if each >= max(bound, abs(sizes[name])))
            intervals[name] = Interval(-high if sizes[name] < 0 else 0, high)
        return intervals

    def costly_within(bound: int) -> set[GraphOp]:
        return {op for op, _ in plan(bounded(sizes, bound)).costly_operations()}

    best = plan({})
    assumed: dict[str, Interval] = {}
    # Assume the sign of a size if that makes a mask of it, and thereby changes which numbers may wrap.
    if masks := bounded(best.possible_masks() & sizes.keys(), _SIZE_BOUNDS[0]):
        masked = plan(masks)
        if masked.storage.wrapping != best.storage.wrapping:
            best, assumed = masked, dict(masks)

    # The operations that a bound on sizes can make cheap, each with its sizes.
    costly = {op: names & sizes.keys() for op, names in best.costly_operations() if names & sizes.keys()}
    if costly:
        for op in costly_within(0):
            costly.pop(op, None)
    # Give each of them the largest bound that is enough.
    for bound in _SIZE_BOUNDS:
        if not costly:
            break
        for op in costly.keys() - costly_within(bound):
            assumed |= bounded(costly.pop(op), bound)

    if assumed:
        best = plan(dict(sorted(assumed.items())))
    best.find_residues()
    return best
