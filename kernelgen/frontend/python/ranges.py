"""Range analysis: an interval for each integer of a typed graph.

It runs twice. The first run takes integers to have any number of bits, as Python's do. The second knows that each
Python int is held in 64 bits, as an int64 or a uint64, and that one which does not fit raises OverflowError.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from pytools.graph import compute_sccs

from kernelgen.frontend.python.containers import start_stop_step
from kernelgen.frontend.python.graph import BasicBlock, Graph, GraphOp, Member, OpKind, SourceLoop
from kernelgen.frontend.python.inference import field_of
from kernelgen.frontend.python.intervals import (
    ANY_INTEGER,
    GROWING,
    INDEX_RANGE,
    SIGNED,
    UNSIGNED,
    Interval,
    apply,
    hull,
    operator_name,
    point,
    range_of,
)
from kernelgen.frontend.python.kinds import (
    ArrayKind,
    Kind,
    NumberKind,
    ObjectKind,
    SequenceKind,
    TupleKind,
    cases_of,
    example,
    is_always_integer,
    is_mixed,
)
from kernelgen.frontend.python.markers import prange
from kernelgen.ir.numtype import WEAK_INT
from kernelgen.support.config import LARGEST_SIZE

ANY_EXTENT = Interval(0, LARGEST_SIZE)
# No statement runs more often than this in one call, whatever the loops around it. That would take years.
_MOST_EXECUTIONS = 2**56
_ROUNDS_BEFORE_WIDENING = 2
# The functions that turn a number into a Python int.
TO_INT = (int, operator.index, round, math.floor, math.ceil, math.trunc, Member("item", is_method=True))
# The functions, other than ufuncs and integer operators, whose result has only extents that an operand has.
_KEEP_EXTENTS = {
    np.transpose, np.copy, np.array, np.asarray, np.empty_like, np.zeros_like, np.ones_like, np.full_like, np.where,
    operator.getitem, operator.truediv, operator.itruediv, operator.matmul, np.dot,
    Member("T", is_method=False), *(Member(name, is_method=True) for name in ("copy", "astype", "transpose")),
}  # fmt: skip
# The operators whose result is no larger in magnitude than their largest operand.
_NOT_GROWING = ("min", "max", "floordiv", "mod", "rshift", "neg", "abs")


@dataclass(frozen=True)
class Extents:
    """What is known of an array: an interval for the extent of each axis."""

    axes: tuple[Interval, ...]


@dataclass(frozen=True)
class Iteration:
    """What is known of a range or an iterator: its item, and how many there are."""

    item: Fact
    count: Interval
    # The item when the sequence is run through from its other end.
    reversed_item: Fact = None


# What is known of a value. The interval of a mixed number is that of its Python int. None says nothing, as for a float.
Fact: TypeAlias = "Interval | Extents | Iteration | tuple[Fact, ...] | None"
# A number in a value: the value's name, and the number's position in each tuple around it.
Leaf: TypeAlias = tuple[str, tuple[int, ...]]


def holds_python_int(kind: Kind | None) -> bool:
    """Return whether a number is a Python int on some path."""
    return isinstance(kind, NumberKind) and any(case.type == WEAK_INT for case in cases_of(kind))


def _has_constant_python_int(kind: NumberKind) -> bool:
    return any(case.type == WEAK_INT and case.value is not None for case in cases_of(kind))


def intervals_in(fact: Fact) -> Iterator[Interval]:
    """Yield the intervals of the integers in a value, and of the items of a sequence."""
    if isinstance(fact, Interval):
        yield fact
    elif isinstance(fact, Iteration):
        yield from intervals_in(fact.item)
    elif isinstance(fact, tuple):
        for part in fact:
            yield from intervals_in(part)


def _fact_of_kind(kind: Kind | None) -> Fact:
    """Return what is known of a value from its kind alone."""
    match kind:
        case NumberKind() if kind.cases:
            return next((_fact_of_kind(case) for case in kind.cases if case.type == WEAK_INT), None)
        case NumberKind(num_type, value) if num_type.kind in "biu":
            return range_of(num_type) if value is None else point(int(value.real))
        case ArrayKind(_, rank):
            return Extents((ANY_EXTENT,) * rank)
        case TupleKind(items):
            return tuple(map(_fact_of_kind, items))
        case SequenceKind(item):
            return Iteration(_fact_of_kind(item), ANY_EXTENT, _fact_of_kind(item))
    return None


def _join(one: Fact, other: Fact, combine: Callable[[Sequence[Interval]], Interval] = hull) -> Fact:
    """Return a fact that holds of the values of both. `combine` joins two intervals."""
    match one, other:
        case Interval(), Interval():
            return combine((one, other))
        case Extents(), Extents():
            return Extents(tuple(combine(pair).clipped(ANY_EXTENT) for pair in zip(one.axes, other.axes, strict=True)))
        case Iteration(), Iteration():
            forwards = _join(one.item, other.item, combine)
            backwards = _join(one.reversed_item, other.reversed_item, combine)
            return Iteration(forwards, combine((one.count, other.count)).clipped(ANY_EXTENT), backwards)
        case tuple(), tuple():
            return tuple(_join(*pair, combine) for pair in zip(one, other, strict=True))
    return other if one is None else one


def _widened(pair: Sequence[Interval]) -> Interval:
    """Widen an old interval by a new one: a bound that still moves jumps to zero or to infinity."""
    old, new = pair
    low, high = old.low, old.high
    if new.low < low:
        low = 0 if new.low >= 0 else ANY_INTEGER.low
    if new.high > high:
        high = 0 if new.high <= 0 else ANY_INTEGER.high
    return Interval(low, high, old.sizes | new.sizes)


def _contributes(source: Kind | None, target: Kind | None) -> bool:
    """Return whether an operand counts towards the interval of a result, which if mixed is that of its Python int."""
    if not is_mixed(target):
        return True
    return isinstance(source, NumberKind) and any(
        case.type.weak and case.type.kind in "bi" for case in cases_of(source)
    )


def _contribution(fact: Fact, source: Kind | None, target: Kind | None) -> Fact:
    """Return what a value of kind `source` adds to the fact of a variable of kind `target` that it is assigned to."""
    if isinstance(fact, tuple) and isinstance(source, TupleKind) and isinstance(target, TupleKind):
        return tuple(map(_contribution, fact, source.items, target.items))
    return None if is_mixed(target) and not holds_python_int(source) else fact


def _product(factors: Sequence[Interval]) -> Interval:
    return functools.reduce(functools.partial(apply, "mul"), factors, point(1))


def _range(bounds: Sequence[Interval]) -> Iteration:
    """Return the fact of `range(*bounds)`."""
    start, stop, step = start_stop_step(bounds, point(0), point(1))
    # The least and the greatest item, for each direction that the step may have.
    ends = []
    if step.high > 0:
        ends.append((start.low, apply("sub", stop, point(1)).high))
    if step.low <= 0:
        ends.append((apply("add", stop, point(1)).low, start.high))
    low = min(least for least, _ in ends)
    high = max(low, *(greatest for _, greatest in ends))

    sizes = start.sizes | stop.sizes | step.sizes
    item = Interval(low, high, sizes).clipped(SIGNED)
    count = Interval(0, min(item.high - item.low + 1, LARGEST_SIZE), sizes)
    reachable = apply("add", start, apply("mul", step, count))
    return Iteration(item.clipped(reachable), count, item)


def _length(sequence: Fact) -> Interval:
    """Return how many items a loop over a value gets."""
    if isinstance(sequence, Extents):
        return sequence.axes[0]
    if isinstance(sequence, Iteration):
        return sequence.count
    return point(len(sequence)) if isinstance(sequence, tuple) else ANY_EXTENT


@dataclass(frozen=True)
class IntegerStorage:
    """What the second run knows of how Python ints are held."""

    # The facts from the first run.
    unlimited: Mapping[str, Fact]
    # The numbers of which no more than the low 64 bits are used, and which may therefore wrap.
    wrapping: frozenset[Leaf]
    # Whether the function has a constant or an argument from 2**63 up, as code for unsigned 64-bit words does.
    prefers_unsigned: bool


class RangeAnalysis:
    """One run of the analysis. `run` fills `facts` and `results`.

    `components` come from `components_of`. `inputs` has the facts of the arguments and captured arrays, by name.
    """

    def __init__(self, graph: Graph, components: Sequence[Sequence[GraphOp]], inputs: Mapping[str, Fact]) -> None:
        self.graph, self.components, self.inputs = graph, components, inputs
        self.blocks = {op: block for block, op in graph.all_ops()}
        self.facts: dict[str, Fact] = {}
        # For each integer operator, its result before that is made to fit in 64 bits or in its dtype.
        self.results: dict[GraphOp, Interval] = {}
        self.storage: IntegerStorage | None = None
        self.untrusted: frozenset[str] = frozenset()
        # The Python ints that are held as uint64. The choice is final, so that the iteration converges.
        self._unsigned: set[Leaf] = set()

    def run(self, storage: IntegerStorage | None, untrusted: frozenset[str]) -> RangeAnalysis:
        """Find all facts: for unlimited integers if `storage` is None, else for integers in 64 bits.

        A Python int takes no bounds from the `untrusted` sizes. Those come as NumPy's scalars, and an emitted function
        does not test them.
        """
        self.storage, self.untrusted = storage, untrusted
        for component in self.components:
            if len(component) > 1 or component[0].kind is OpKind.PHI:
                self._solve(component)
            else:
                self.facts[component[0].result or ""] = self._evaluate(component[0])
        return self

    def _solve(self, cycle: Sequence[GraphOp]) -> None:
        """Iterate an SCC to a fixed point with widening, narrow that once, and make sure that it still is one."""
        limit = self._counter_limit(cycle)

        def ascend() -> bool:
            """Iterate to a fixed point, and return whether that took widening."""
            for _ in range(_ROUNDS_BEFORE_WIDENING + 1):
                if not self._sweep(cycle, limit, _join):
                    return False
            while self._sweep(cycle, limit, functools.partial(_join, combine=_widened)):
                pass
            return True

        if ascend():
            self._sweep(cycle, limit, lambda _, new: new)
            ascend()

    def _sweep(self, cycle: Sequence[GraphOp], limit: Interval | None, merge: Callable[[Fact, Fact], Fact]) -> bool:
        """Evaluate each operation of an SCC once, and return whether a fact changed.

        At a loop's header, `merge` combines a phi's old fact with its new one. `limit` bounds every phi.
        """
        before = [self.facts.get(op.result or "") for op in cycle]
        for op, old in zip(cycle, before, strict=True):
            name = op.result or ""
            if op.kind is OpKind.PHI:
                fact = self._evaluate(op)
                if self.blocks[op].is_header:
                    fact = merge(old, fact)
                if limit and isinstance(fact, Interval):
                    fact = fact.clipped(limit)
                self.facts[name] = self._stored(op, fact, self.graph.types.get(name), ())
            elif all(arg in self.facts or arg not in self.graph.types for arg in op.args):
                self.facts[name] = self._evaluate(op)
        return before != [self.facts.get(op.result or "") for op in cycle]

    def _counter_limit(self, cycle: Sequence[GraphOp]) -> Interval | None:
        """Return a bound for an SCC that is a counter, whose values grow only by steps from outside it; or None.

        The bound is the largest starting value, plus each step times the number of times that it is taken.
        """
        members = {op.result for op in cycle}
        loops = {self.blocks[op].loop for op in cycle if op.kind is OpKind.PHI and self.blocks[op].is_header}
        starts, growth = [point(1)], point(0)
        for op in cycle:
            kind = self.graph.types[op.result or ""]
            outside = {arg: self.graph.types[arg] for arg in op.args if arg not in members and arg in self.graph.types}
            # A subtraction of unsigned scalars can wrap to a larger magnitude.
            is_signed = holds_python_int(kind) or (isinstance(kind, NumberKind) and kind.type.kind == "i")
            if not is_signed or not all(isinstance(source, NumberKind) for source in outside.values()):
                return None
            interval_of = self._python_operand if holds_python_int(kind) else self.integer
            intervals = (interval_of(arg) for arg, source in outside.items() if _contributes(source, kind))
            operands = [interval for interval in intervals if interval]

            name = operator_name(op.detail, len(op.args)) if op.kind is OpKind.CALL else None
            if name in ("add", "sub") and operands:
                growth = apply("add", growth, apply("mul", apply("abs", operands[0]), self._executions(op, loops)))
            elif op.kind in (OpKind.PHI, OpKind.COPY) or name in _NOT_GROWING:
                starts += operands
            else:
                return None
        bound = apply("add", apply("abs", hull(starts)), growth)
        return Interval(-bound.high, bound.high, bound.sizes)

    def _executions(self, op: GraphOp, loops: set[SourceLoop | None]) -> Interval:
        """Return how often an operation runs in one run of the outermost of `loops` that is around it."""
        around = list(self.blocks[op].loops())
        while around and around[-1] not in loops:
            around.pop()
        count = point(1)
        for loop in around:
            sequence = self.facts.get(loop.header.test.args[0]) if loop.is_counted and loop.header.test else None
            count = apply("mul", count, sequence.count if isinstance(sequence, Iteration) else ANY_EXTENT)
        return count.clipped(Interval(0, _MOST_EXECUTIONS))

    def integer(self, name: str) -> Interval | None:
        """Return the interval of a number over all the integer types that it may have."""
        kind, fact = self.graph.types.get(name), self.facts.get(name)
        if not isinstance(kind, NumberKind):
            return None
        others = [_fact_of_kind(case) for case in kind.cases if case.type != WEAK_INT]
        intervals = [each for each in (fact, *others) if isinstance(each, Interval)]
        return hull(intervals) if intervals else None

    def _python_operand(self, name: str) -> Interval | None:
        """Return the interval of a number. For a mixed one, only the cases that are Python's int or bool count."""
        kind, fact = self.graph.types[name], self.facts.get(name)
        cases = kind.cases if isinstance(kind, NumberKind) else ()
        booleans = [_fact_of_kind(case) for case in cases if case.type.weak and case.type.kind == "b"]
        facts = tuple(each for each in (fact, *booleans) if each)
        return hull(intervals_in(facts)) if facts else None

    def _stored(self, op: GraphOp, fact: Fact, kind: Kind | None, path: tuple[int, ...]) -> Fact:
        """Return what remains of a result once it is held in 64 bits, or in its dtype."""
        if isinstance(fact, tuple) and isinstance(kind, TupleKind):
            pairs = enumerate(zip(fact, kind.items, strict=True))
            return tuple(self._stored(op, part, item, (*path, k)) for k, (part, item) in pairs)
        if not (isinstance(fact, Interval) and isinstance(kind, NumberKind)):
            return fact
        if not holds_python_int(kind):
            limits = range_of(kind.type)
            is_wrapped = op.kind is not OpKind.PHI and not fact.within(limits)
            return replace(limits, sizes=fact.sizes) if is_wrapped else fact.clipped(limits)
        leaf = (op.result or "", path)
        if not self.storage or leaf in self.storage.wrapping or fact.within(SIGNED) or _has_constant_python_int(kind):
            return fact
        if leaf in self._unsigned or self._chooses_unsigned(op, fact, path):
            self._unsigned.add(leaf)
            return fact.clipped(UNSIGNED)
        return fact.clipped(SIGNED)

    def _chooses_unsigned(self, op: GraphOp, fact: Interval, path: tuple[int, ...]) -> bool:
        """Return whether a Python int that may not fit in an int64 is better held as a uint64."""
        assert self.storage
        unlimited = fact_at(self.storage.unlimited.get(op.result or ""), path)
        if isinstance(unlimited, Interval) and unlimited.within(UNSIGNED):
            return True
        operands = [each for arg in op.args for each in intervals_in(fact_at(self.facts.get(arg), path))]
        name = operator_name(op.detail, len(op.args))
        if not any(each.is_unsigned for each in operands) or name == "neg":
            return False
        may_be_negative = any(each.high < 0 for each in operands) or (name == "sub" and fact.high <= -fact.low)
        # A true 64-bit word comes from a mask or a constant. Other unsigned intervals, such as that of abs(x), reach
        # just past an int64, and their values seldom get there.
        has_word = any(each.is_unsigned and (each.high == UNSIGNED.high or each.low == each.high) for each in operands)
        # In a loop `fact` may still grow, and this choice is final.
        may_turn_negative = isinstance(unlimited, Interval) and unlimited.low < 0 and not has_word
        return (fact.low >= 0 and not may_turn_negative) or (
            self.storage.prefers_unsigned and has_word and not may_be_negative
        )

    def _evaluate(self, op: GraphOp) -> Fact:
        """Return the fact of an operation's result, from the current facts of its operands."""
        name, types = op.result or "", self.graph.types
        kind, args = types.get(name), [self.facts.get(arg) for arg in op.args]
        if name in self.inputs:
            return self.inputs[name]
        if isinstance(kind, NumberKind) and _has_constant_python_int(kind):
            return _fact_of_kind(kind)
        match op.kind:
            case OpKind.COPY:
                return args[0]
            case OpKind.TUPLE:
                return tuple(args)
            case OpKind.PHI:
                sources = (_contribution(self.facts.get(arg), types.get(arg), kind) for arg in op.args)
                return functools.reduce(_join, sources, None)
            case OpKind.ITEM if isinstance(args[0], Iteration):
                return args[0].item
            case OpKind.UNPACK if isinstance(args[0], tuple):
                return args[0]
            case OpKind.CALL if (field := field_of(op, [types[arg] for arg in op.args])) is not None:
                return fact_at(args[0], (field,))
            case OpKind.CALL | OpKind.CONVERT if op.args and (fact := self._call(op, kind, args)) is not None:
                return fact
        return _fact_of_kind(kind)

    def _call(self, op: GraphOp, kind: Kind | None, args: Sequence[Fact]) -> Fact:
        """Return the fact of a call or a conversion, or None if no more is known than its kind says."""
        function, first = op.detail if isinstance(op.detail, Hashable) else None, args[0]
        if isinstance(kind, SequenceKind):
            return self._sequence(op, kind)
        if isinstance(kind, ArrayKind):
            return self._array(op, kind, args)
        if function is operator.getitem and isinstance(first, tuple):
            key = self.graph.types[op.args[1]]
            if isinstance(key, NumberKind) and key.value is None:
                return self._item_of(op.args[0], kind)
            if not isinstance(key, (NumberKind, ObjectKind)):
                return None
            index: int | slice = example(key, is_exact=True)
            return first[index]
        if isinstance(first, Extents) and function in (len, np.shape, Member("shape", is_method=False)):
            return first.axes[0] if function is len else first.axes
        if isinstance(first, Extents) and function in (np.size, Member("size", is_method=False)):
            return _product(first.axes).clipped(ANY_EXTENT)
        if function is divmod and isinstance(kind, TupleKind) and all(map(holds_python_int, kind.items)):
            operands = [self._python_operand(arg) for arg in op.args]
            return tuple(apply(name, *filter(None, operands)).clipped(SIGNED) for name in ("floordiv", "mod"))
        if not isinstance(kind, NumberKind) or _fact_of_kind(kind) is None or kind.type.kind == "b":
            return None
        return self._number(op, kind)

    def _number(self, op: GraphOp, kind: NumberKind) -> Fact:
        """Return the fact of a call whose result is an integer."""
        if name := operator_name(op.detail, 2 if op.detail in (min, max) else len(op.args)):
            return self._operator(op, name, kind)
        operands = [interval for arg in op.args if (interval := self.integer(arg))]
        if len(operands) < len(op.args) or not all(is_always_integer(self.graph.types[arg]) for arg in op.args):
            return None
        if op.detail is pow and len(operands) == 3:
            return apply("mod", operands[0], operands[2]).clipped(SIGNED)
        is_cast = op.kind is OpKind.CONVERT or (isinstance(op.detail, type) and issubclass(op.detail, np.integer))
        if is_cast or (op.detail in TO_INT and len(operands) == 1):
            return self._conversion(op, operands[0], kind)
        return None

    def _operator(self, op: GraphOp, name: str, kind: NumberKind) -> Fact:
        """Return the fact of an integer operator, min and max included, and note its unlimited result."""
        is_choice = name in ("min", "max")
        if is_choice and len(op.args) == 1 and isinstance(self.facts.get(op.args[0]), tuple):
            return self._item_of(op.args[0], kind)
        interval_of = self._python_operand if holds_python_int(kind) else self.integer
        operands = [interval for arg in op.args if (interval := interval_of(arg))]
        if is_choice and kind.cases and operands:
            return hull(operands).clipped(SIGNED) if self.storage and len(operands) > 1 else hull(operands)
        if len(operands) < len(op.args):
            return None
        result = functools.reduce(functools.partial(apply, name), operands) if is_choice else apply(name, *operands)
        self.results[op] = result
        return self._stored(op, result, kind, ())

    def _conversion(self, op: GraphOp, operand: Interval, kind: NumberKind) -> Fact:
        """Return the fact of an integer after its conversion to `kind`."""
        if holds_python_int(kind):
            source = self.graph.types[op.args[0]]
            if isinstance(source, NumberKind) and operand.sizes & self.untrusted:
                return operand if source.type.weak else replace(range_of(source.type), sizes=operand.sizes)
            if operand.within(SIGNED) or operand.within(UNSIGNED):
                return operand
        return self._stored(op, operand, kind, ())

    def _item_of(self, name: str, kind: Kind | None) -> Fact:
        return item_fact(self.facts.get(name), self.graph.types[name], kind)

    def _sequence(self, op: GraphOp, kind: SequenceKind) -> Fact:
        """Return the fact of a call that makes a range or an iterator."""
        function, first = op.detail, self.facts.get(op.args[0])
        if function in (range, prange):
            return _range([(self.integer(arg) or SIGNED).clipped(SIGNED) for arg in op.args])
        count = _length(first)
        if function in (iter, reversed):
            item = self._item_of(op.args[0], kind.item)
            backwards = first.reversed_item if isinstance(first, Iteration) else item
            return Iteration(item, count, backwards) if function is iter else Iteration(backwards, count, item)
        parts = kind.item.items if isinstance(kind.item, TupleKind) else ()
        if function is zip:
            items = tuple(self._item_of(arg, part) for arg, part in zip(op.args, parts, strict=False))
            return Iteration(items, count, _fact_of_kind(kind.item))
        if function is enumerate:
            start = self.integer(op.args[1]) if len(op.args) > 1 else point(0)
            number = apply("add", start or SIGNED, hull((point(0), count))).clipped(SIGNED)
            return Iteration((number, self._item_of(op.args[0], parts[1])), count, _fact_of_kind(kind.item))
        if function is np.ndindex:
            extents = tuple(self.integer(arg) or self.facts.get(arg) for arg in op.args)
            axes = [hull((point(0), extent)).clipped(ANY_EXTENT) for extent in intervals_in(extents)]
            return Iteration(tuple(axes), _product(axes), _fact_of_kind(kind.item)) if len(axes) == len(parts) else None
        return None

    def _array(self, op: GraphOp, kind: ArrayKind, args: Sequence[Fact]) -> Fact:
        """Return the extents of an array that a call makes: its given shape, or at most those of the operands."""
        if op.detail in (np.empty, np.zeros, np.ones, np.full) and "shape" not in op.keywords:
            axes = [extent.clipped(ANY_EXTENT) for extent in intervals_in(self.integer(op.args[0]) or args[0])]
            return Extents(tuple(axes)) if len(axes) == kind.rank else None
        if not self._keeps_extents(op, args):
            return None
        extents = [axis for fact in args if isinstance(fact, Extents) for axis in fact.axes]
        return Extents((hull([Interval(0, 1), *extents]),) * kind.rank)

    def _keeps_extents(self, op: GraphOp, args: Sequence[Fact]) -> bool:
        """Return whether no extent of a call's result can be longer than all those of its operands, or than 1."""
        if op.detail is operator.getitem:
            # A list as an index may pick more elements than the axis has.
            index = self.graph.types[op.args[1]]
            is_list = isinstance(index, TupleKind) and index.container is list
            has_list = isinstance(args[1], tuple) and any(isinstance(part, (tuple, Extents)) for part in args[1])
            return isinstance(args[0], Extents) and not (is_list or has_list)
        if "shape" in op.keywords or any(isinstance(fact, tuple) for fact in args):
            return False
        is_elementwise = isinstance(op.detail, np.ufunc) or operator_name(op.detail, len(args)) is not None
        return is_elementwise or op.detail in _KEEP_EXTENTS

    def may_overflow(self, op: GraphOp) -> bool:
        """Return whether an integer operator may leave the range of index arithmetic, or of its dtype."""
        kind, result = self.graph.types[op.result or ""], self.results.get(op)
        assert isinstance(kind, NumberKind)
        if operator_name(op.detail, len(op.args)) not in GROWING:
            return False
        if result is None or (kind.cases and not holds_python_int(kind)):
            return True
        return not result.within(INDEX_RANGE if holds_python_int(kind) else range_of(kind.type))


def fact_at(fact: Fact, path: Sequence[int]) -> Fact:
    """Return the fact of the part of a nested tuple that these positions lead to."""
    for position in path:
        fact = fact[position] if isinstance(fact, tuple) else None
    return fact


def item_fact(whole: Fact, source: Kind, kind: Kind | None) -> Fact:
    """Return the fact of any one item, of kind `kind`, of a tuple, an array or a sequence of kind `source`."""
    if isinstance(whole, Iteration):
        return whole.item
    if isinstance(whole, Extents) and isinstance(kind, ArrayKind):
        return Extents(whole.axes[1:])
    if not (isinstance(whole, tuple) and isinstance(source, TupleKind) and whole):
        return _fact_of_kind(kind)
    items = (_contribution(fact, item, kind) for fact, item in zip(whole, source.items, strict=True))
    return _with_one_signedness(functools.reduce(_join, items, None))


def _with_one_signedness(fact: Fact) -> Fact:
    """Return the fact of integers that are all held in one way: as uint64 if they need that and all fit."""
    if isinstance(fact, tuple):
        return tuple(map(_with_one_signedness, fact))
    return fact.clipped(SIGNED) if isinstance(fact, Interval) and not fact.within(UNSIGNED) else fact


def _dependences(graph: Graph, block: BasicBlock, op: GraphOp) -> list[str]:
    """Return the values on whose facts that of an operation depends."""
    kind, names = graph.types[op.result or ""], list(op.args)
    is_element = op.detail is operator.getitem and isinstance(graph.types[op.args[0]], ArrayKind)
    if _fact_of_kind(kind) is None or (isinstance(kind, NumberKind) and (kind.type.kind == "b" or is_element)):
        return []
    if op.kind is not OpKind.PHI:
        return names
    if is_mixed(kind):
        names = [name for name in names if holds_python_int(graph.types.get(name))]
    if names and block.is_header and block.test and block.test.kind is OpKind.NEXT:
        # A counter's bound depends on the number of iterations.
        names += block.test.args
    return names


def components_of(graph: Graph) -> list[list[GraphOp]]:
    """Return the SCCs of the operations, each after those that its facts depend on, and each in written order."""
    definitions = {op.result: op for _, op in graph.all_ops() if op.result in graph.types}
    positions = {op: k for k, op in enumerate(definitions.values())}
    needs = {
        op: [definitions[name] for name in _dependences(graph, block, op) if name in definitions]
        for block, op in graph.all_ops()
        if op in positions
    }
    return [sorted(component, key=positions.__getitem__) for component in compute_sccs(needs)]
