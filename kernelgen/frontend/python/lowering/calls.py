"""Calls of operators and library functions: the choice of a lowering, by the types and ranges of the operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from kernelgen.frontend.python.cases import call_kind, kind_for
from kernelgen.frontend.python.graph import Graph, GraphOp, Member, OpKind
from kernelgen.frontend.python.inference import field_of
from kernelgen.frontend.python.inlining import Outlined
from kernelgen.frontend.python.integer_plan import Goal, IntegerPlan
from kernelgen.frontend.python.intervals import SIGNED, UNSIGNED, Interval, apply, operator_name, range_of
from kernelgen.frontend.python.kinds import (
    INT64,
    ArrayKind,
    Kind,
    NumberKind,
    ObjectKind,
    SequenceKind,
    TupleKind,
    is_held,
    join,
    kind_of,
    plain,
)
from kernelgen.frontend.python.lowering import (
    by_case,
    integers,
    list_indices,
    mixed,
    numbers,
    operands,
    uint64_cases,
    views,
    wrapping,
)
from kernelgen.frontend.python.lowering.by_case import ArrayResult, Call
from kernelgen.frontend.python.lowering.conversions import converted
from kernelgen.frontend.python.lowering.library import rule_for
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    ByCase,
    Mixed,
    Number,
    Residue,
    Value,
    as_number,
    common_part,
    expect,
    expect_scalar,
    literal,
)
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.operators import COMPARISONS, TRUE_DIVISIONS
from kernelgen.frontend.python.ranges import TO_INT, Fact, fact_at, item_fact
from kernelgen.frontend.python.result_kinds import item_kind
from kernelgen.frontend.python.signatures import Conversion
from kernelgen.ir.expr import Invocation, TypeCast
from kernelgen.ir.linear import FALSE, compare
from kernelgen.ir.numtype import WEAK_BOOL, WEAK_INT, NumType

_ITERATORS = (iter, reversed, enumerate, zip)
_COMPARE_ITEMS = (operator.eq, operator.ne, operator.contains)
_FILL = Member("fill", is_method=True)
# Besides the operators and ufuncs, these take the value of a Python int as an element, so it may be unsigned.
_TAKE_ELEMENTS = (np.array, np.asarray, np.where, operator.contains, _FILL)


def _element_operands(op: GraphOp, function: object, count: int) -> range:
    """Return the positions of the operands that a function takes as elements, of `count` in all."""
    if function in (np.full, np.full_like) and "shape" not in op.keywords:
        return range(1, count)
    is_operator = operator_name(function, count) or function in (*TRUE_DIVISIONS, *COMPARISONS)
    takes_elements = isinstance(function, np.ufunc) or function in (*_TAKE_ELEMENTS, *_COMPARE_ITEMS)
    return range(count if is_operator or takes_elements else 0)


def _is_python_integer(value: Value) -> bool:
    return isinstance(value, Residue) or (isinstance(value, Number) and value.type.weak and value.type.kind in "biu")


def _has_mixed(values: Sequence[Value]) -> bool:
    return any(isinstance(value, Mixed) for value in values)


def _has_array(values: Sequence[Value]) -> bool:
    return any(isinstance(value, ArrayValue) for value in values)


def _only_moves_items(function: object, kinds: Sequence[Kind], args: Sequence[Value]) -> bool:
    """Return whether a call on a tuple takes items at a constant key, or joins two tuples. Items stay as they are."""
    if function is operator.getitem:
        return isinstance(key := kinds[1], (NumberKind, ObjectKind)) and key.value is not None
    return function in (operator.add, operator.iadd) and isinstance(args[1], tuple)


def _numbers(values: Sequence[Value]) -> list[Number]:
    return [expect(Number, value) for value in values]


def _goal_at(fact: Fact, path: tuple[int, ...]) -> Goal:
    """Return how to store the Python int at `path` in a value of which `fact` is known, so that all its bits stay."""
    interval = fact_at(fact, path)
    return Goal.UNSIGNED if isinstance(interval, Interval) and interval.is_unsigned else Goal.SIGNED


class Calls:
    """Lowers the calls of one function.

    The lowerings in `library` know neither mixed numbers nor Python ints beyond int64. This class deals with both,
    and with NumPy's overflow warnings, and passes the rest on.
    """

    def __init__(self, writer: Writer, graph: Graph, plan: IntegerPlan) -> None:
        self.writer, self.graph, self.plan = writer, graph, plan
        self.warnings = wrapping.OverflowWarnings(writer)
        self._has_loops = any(block.loop for block in graph.blocks)

    def fact(self, name: str | None) -> Fact:
        """Return what range analysis knows of a value."""
        return self.plan.ranges.facts.get(name or "")

    def operands(self, op: GraphOp, args: Sequence[Value]) -> list[Value]:
        """Return the stored values of an operation's arguments as operands."""
        return [operands.as_operand(value, self.fact(name)) for value, name in zip(args, op.args, strict=True)]

    def phi_value(self, phi: GraphOp, source: str, value: Value) -> Value:
        """Return the value of a phi's argument `source` in the form in which the phi is stored."""
        kind = self.graph.types.get(phi.result or "")
        if kind is None:
            return value
        return self._stored_for(phi, operands.as_operand(value, self.fact(source)), kind)

    def _stored_for(self, op: GraphOp, value: Value, kind: Kind) -> Value:
        """Return an operand in its stored form, with the goals that the plan has for an operation's result."""
        return operands.as_stored(self.writer, value, kind, functools.partial(self.plan.goal, op.result or ""))

    def as_result(self, value: Value) -> Value:
        """Return an operand as the function returns it, or puts it into an exception.

        A mixed number gets its own type if the common one would change it, or if that costs no loop anything.
        """
        writer = self.writer

        def outgoing(given: Number | Mixed, _: tuple[int, ...]) -> Value:
            if isinstance(given, Number):
                is_signed = writer.settings.is_emitted and not self.plan.storage.prefers_unsigned
                return operands.as_int64(writer, given) if is_signed else given
            may_widen = mixed.is_exact(given) and self._has_loops and not writer.settings.keeps_result_types
            if writer.settings.is_emitted or may_widen:
                return operands.unmixed(writer, given) if given.kind.type.kind == "i" else given.common
            return ByCase(
                given.tag, {mixed.tag_for(c.type): mixed.case_value(writer, given, c) for c in given.kind.cases}
            )

        return operands.map_numbers(value, outgoing)

    def lower(self, op: GraphOp, args: Sequence[Value]) -> Value:
        """Lower a call or a conversion, given the stored values of its arguments."""
        writer, function, result = self.writer, op.detail, self.graph.types[op.result or ""]
        kinds = [self.graph.types[name] for name in op.args]
        if op.kind is OpKind.CONVERT:
            return self._apply(op, function, kinds, self.operands(op, args), result)
        if (field := field_of(op, kinds)) is not None:
            item: Value = expect(tuple, args[0])[field]
            return item
        is_on_tuple = bool(args) and isinstance(args[0], tuple)
        if is_on_tuple and _only_moves_items(function, kinds, args):
            return rule_for(function).lower(writer, result, *args)

        values = self.operands(op, args)
        if function in _ITERATORS or (is_on_tuple and function is operator.getitem):
            return self._on_items(op, values, result)
        if function is operator.setitem and isinstance(array := values[0], ArrayValue):
            key = self._unmixed_int64(values[1])
            if isinstance(values[2], Mixed) and not list_indices.has_lists(key):
                # NumPy raises for a bad index before it converts the value.
                array, key = views.indexed(writer, writer.materialise(array), key), ()
            return rule_for(function).lower(writer, result, array, key, self._elements(values[2], array.type))
        if function == _FILL and isinstance(array := values[0], ArrayValue):
            values[1] = self._elements(values[1], array.type)
        if function in (min, max) and len(values) > 1:
            return self._extreme(op, kinds, values)
        if function in (min, max) and is_on_tuple and isinstance(kinds[0], TupleKind):
            return self._extreme(op, kinds[0].items, expect(tuple, values[0]))
        if function is sum and isinstance(result, NumberKind):
            if is_on_tuple and isinstance(kinds[0], TupleKind):
                start_kind, start = (kinds[1], values[1]) if values[1:] else (kind_of(0, True), Number(0))
                return self._sum_of_items(op, [start_kind, *kinds[0].items], [start, *expect(tuple, values[0])])
            if isinstance(array := values[0], ArrayValue) and result.cases:
                return self._sum_of_elements(op, array, result)
        return self._apply(op, function, kinds, values, result)

    def _unmixed_int64(self, value: Value) -> Value:
        """Return an operand with mixed numbers in their common types, and Python ints as int64."""
        return operands.as_int64(self.writer, operands.unmixed(self.writer, value))

    def _on_items(self, op: GraphOp, values: Sequence[Value], result: Kind) -> Value:
        """Lower a call that may take any item of a tuple, for which all items must be stored in one form."""
        arguments: list[Value] = []
        for k, (name, value) in enumerate(zip(op.args, values, strict=True)):
            if not (isinstance(value, tuple) and (k == 0 or op.detail is zip)):
                arguments.append(self._unmixed_int64(value))
                continue
            if op.detail is operator.getitem and not isinstance(values[1], (Number, Mixed)):
                return rule_for(op.detail).lower(self.writer, result, operands.with_signed_bits(value), values[1])
            kind = item_kind(self.graph.types[name])
            goal = functools.partial(_goal_at, item_fact(self.fact(name), self.graph.types[name], kind))
            arguments.append(
                tuple(operands.spread(operands.as_stored(self.writer, item, kind, goal)) for item in value)
            )
        spread = self._by_rule(op, op.detail, operands.spread_kind(result), arguments)
        # The items of an iterator are gathered by the loop over it.
        return spread if isinstance(result, SequenceKind) else operands.gathered(spread, result)

    def _elements(self, value: Value, target_type: NumType) -> Value:
        """Return an operand without mixed numbers, for an assignment to an array of some type."""
        return operands.map_numbers(value, lambda number, _: self._element(number, target_type))

    def _element(self, value: Number | Mixed, target_type: NumType) -> Value:
        if isinstance(value, Number):
            return value
        if target_type.kind in "fc" and uint64_cases.has_both_signs(value):
            return uint64_cases.converted(self.writer, value, target_type)
        if target_type.kind in "fcb":
            return value.common if target_type.dtype == value.kind.type.dtype else mixed.widest(self.writer, value)

        def convert(_: Kind, given: Sequence[Value]) -> Number:
            return Number(
                numbers.checked_convert(self.writer, target_type, expect(Number, given[0]), is_element=True),
                target_type,
            )

        call = Call(operator.setitem, lambda _: NumberKind(target_type), convert)
        return by_case.lower_on_numbers(
            self.writer, call, [value.kind], [value], NumberKind(target_type), lambda converted: converted
        )

    def _unmixed_items(self, op: GraphOp, function: object, items: Value, element_type: NumType | None) -> Value:
        """Return a tuple without mixed numbers. `element_type` is that of the array that they go into, if any."""
        if element_type and "dtype" in op.keywords:
            return self._elements(items, element_type)
        is_converted = function not in _COMPARE_ITEMS and "dtype" not in op.keywords
        return operands.unmixed(self.writer, items, is_converted, element_type)

    def _apply(
        self, op: GraphOp, function: object, kinds: Sequence[Kind], values: Sequence[Value], result: Kind
    ) -> Value:
        """Lower a call on operands that may be mixed. `function` is the operation's own, or one step of it."""
        writer = self.writer

        def result_kind(given: Sequence[Kind]) -> Kind:
            if isinstance(function, Conversion):
                return function.result_kind(given)
            if op.kind is OpKind.CONVERT or isinstance(function, Outlined):
                return result
            return kind_for(function, given, op.keywords)

        interval = self.plan.ranges.results.get(op) if function is op.detail else None
        call = Call(function, result_kind, functools.partial(self._apply_unmixed, op, function), interval)
        array = None
        if isinstance(result, ArrayKind):
            array = ArrayResult(result, self.graph, op.result or "", _element_operands(op, function, len(values)))
            by_case.check_tuple_items(writer, call, kinds, values, array)
        values = [
            self._unmixed_items(op, function, value, array.element_type_of(k) if array else None)
            if isinstance(value, tuple)
            else value
            for k, value in enumerate(values)
        ]
        if function is slice:
            values = [uint64_cases.as_slice_bound(writer, v) if uint64_cases.has_both_signs(v) else v for v in values]
        if not _has_mixed(values):
            return call.lower(result, values)
        if function is operator.getitem or not isinstance(result, (NumberKind, TupleKind, ArrayKind)):
            return call.lower(result, [operands.unmixed(writer, value) for value in values])
        is_test = array and array.kind.type.kind == "b" and len(array.element_operands) == len(values) == 2
        if is_test and _has_array(values) and any(map(uint64_cases.has_both_signs, values)):
            return uint64_cases.compared(writer, functools.partial(call.lower, result), values)
        if array:
            return call.lower(result, by_case.array_operands(writer, call, kinds, values, array))

        def restore(value: Value) -> Value:
            is_python_int = isinstance(value, Number) and value.type == WEAK_INT and value.known is None
            return operands.as_operand(value, self.fact(op.result)) if is_python_int else value

        return by_case.lower_on_numbers(writer, call, kinds, values, result, restore)

    def _apply_unmixed(self, op: GraphOp, function: object, result: Kind, values: Sequence[Value]) -> Value:
        """Lower a call on operands none of which is mixed."""
        writer = self.writer
        if op.kind is OpKind.CONVERT and isinstance(result, NumberKind):
            return Number(numbers.checked_convert(writer, result.type, expect(Number, values[0])), result.type)
        if isinstance(function, Conversion):
            return operands.with_signed_bits(
                converted(writer, function, [self.graph.types[name] for name in op.args], values[0])
            )
        if isinstance(function, Outlined) and isinstance(result, NumberKind):
            return self._invocation(function, result, values)
        if (integer := self._on_python_ints(op, function, result, values)) is not None:
            return integer
        if (wrapped := self._with_overflow_warning(op, function, result, values)) is not None:
            return wrapped
        return self._by_rule(op, function, result, self._with_int64_operands(op, function, result, values))

    def _invocation(self, function: Outlined, result: NumberKind, values: Sequence[Value]) -> Number:
        """Lower the call of a Python function that is not inlined."""
        given = _numbers([operands.as_int64(self.writer, value) for value in values])
        subroutine, _ = function.subroutine([NumberKind(value.type) for value in given])
        arguments = tuple(self.writer.cast(value, value.type) for value in given)
        return Number(Invocation(subroutine.name, arguments, subroutine), result.type)

    def _with_int64_operands(
        self, op: GraphOp, function: object, result: Kind, values: Sequence[Value]
    ) -> Sequence[Value]:
        """Return operands whose Python ints are checked to fit in an int64, but for those that may be unsigned."""
        has_int64_result = isinstance(result, (NumberKind, ArrayKind)) and result.type == INT64
        gives_other_number = isinstance(result, NumberKind) and result.type not in (WEAK_INT, INT64)
        if gives_other_number and function is not operator.getitem:
            return values
        elements = () if has_int64_result else _element_operands(op, function, len(values))
        return [value if k in elements else operands.as_int64(self.writer, value) for k, value in enumerate(values)]

    def _by_rule(self, op: GraphOp, function: object, result: Kind, values: Sequence[Value]) -> Value:
        """Lower a call by its entry in the library."""
        keywords = op.keywords if function is op.detail else ()
        count = len(values) - len(keywords)
        by_name = dict(zip(keywords, values[count:], strict=True))
        return rule_for(function).lower(self.writer, result, *values[:count], **by_name)

    def _on_python_ints(self, op: GraphOp, function: object, result: Kind, values: Sequence[Value]) -> Value | None:
        """Lower a call from integers to Python ints. Return None for any other."""
        writer, name = self.writer, operator_name(function, len(values))
        is_on_python = all(map(_is_python_integer, values))
        if function is divmod and is_on_python:
            pair = [numbers.evaluate_operand(writer, value) for value in _numbers(values)]
            return tuple(integers.integer_operator(writer, part, Goal.SIGNED, pair) for part in ("floordiv", "mod"))
        if not (isinstance(result, NumberKind) and result.type == WEAK_INT):
            return None
        goal = self.plan.goal(op.result or "") if function is op.detail else Goal.SIGNED
        if function is pow and is_on_python and (len(values) == 3 or op.keywords):
            positional = ("base", "exp", "mod")[: len(values) - len(op.keywords)]
            named = dict(zip((*positional, *op.keywords), _numbers(values), strict=True))
            if "mod" in named:
                return integers.modular_power(writer, named["base"], named["exp"], named["mod"])
            values = [named["base"], named["exp"]]
        if name and is_on_python:
            if op in self.plan.residues:
                return integers.residue(
                    writer, name, *(value for value in values if isinstance(value, (Number, Residue)))
                )
            if isinstance(dividend := values[0], Residue):
                return integers.remainder_of(writer, dividend, expect(Number, values[1]))
            return integers.integer_operator(writer, name, goal, _numbers(values))
        if isinstance(function, Hashable) and function in TO_INT and len(values) == 1:
            (value,) = values
            if isinstance(value, ArrayValue) and not value.shape:
                value = as_number(value)
            if isinstance(value, Number) and value.type.kind in "iu":
                return integers.python_int(writer, value, goal)
        return None

    def _with_overflow_warning(
        self, op: GraphOp, function: object, result: Kind, values: Sequence[Value]
    ) -> Number | None:
        """Lower a call on NumPy's integers that has to warn if it wraps. Return None for any other."""
        if not (isinstance(result, NumberKind) and result.type.kind in "iu" and self.warnings.are_wanted):
            return None
        name = operator_name(function, len(values))
        is_on_integers = all(isinstance(value, Number) and value.type.kind in "biu" for value in values)
        if name and is_on_integers and self.plan.warns(op):
            return self._warning_operator(function, name, result, _numbers(values))
        is_narrow_sum = function is sum and len(values) == 1 and result.type.dtype.itemsize < 8
        if is_narrow_sum and isinstance(array := values[0], ArrayValue):
            return self._narrow_sum(array, result.type)
        return None

    def _warning_operator(self, function: object, name: str, result: NumberKind, values: Sequence[Number]) -> Number:
        """Lower an operator on NumPy's integer scalars, with the warning that NumPy gives if it wraps."""
        writer, target_type = self.writer, result.type

        def as_wrapping(value: Number) -> Number:
            """Cast an index expression, since index arithmetic does not wrap."""
            is_index = value.type == target_type and value.known is None and writer.sizes.is_index(value.expr)
            return replace(value, expr=TypeCast(target_type, value.expr)) if is_index else value

        given = [as_wrapping(numbers.reusable(writer, value)) for value in values]
        wrapped = expect(Number, rule_for(function).lower(writer, result, *given))
        self.warnings.warn(wrapping.overflows(writer, name, given, wrapped), name, target_type)
        return wrapped

    def _narrow_sum(self, array: ArrayValue, target_type: NumType) -> Number:
        """Lower Python's `sum` of an array of narrow integers, which wraps as their own additions would."""
        total = expect(Number, rule_for(sum).lower(self.writer, NumberKind(INT64), array))
        self.warnings.warn(numbers.is_outside(self.writer, total, range_of(target_type)), "add", target_type)
        return Number(self.writer.cast(total, target_type), target_type)

    def _sum_of_elements(self, op: GraphOp, array: ArrayValue, result: NumberKind) -> Mixed:
        """Lower `sum(array)`, which is Python's 0 if the array is empty."""
        writer = self.writer
        total = expect(Number, self._apply_unmixed(op, sum, plain(result), [array]))
        is_empty = FALSE if writer.holds(array.shape[0], ">", 0) else compare(array.shape[0], "==", 0)
        tag = mixed.first_match([(is_empty, mixed.tag_for(WEAK_INT))], mixed.tag_for(result.type))
        return Mixed(result, total, mixed.new_tag(writer, tag))

    def _sum_of_items(self, op: GraphOp, kinds: Sequence[Kind], values: Sequence[Value]) -> Value:
        """Lower `sum` of a tuple as a chain of additions. The first of `values` is the start."""
        total_kind, total = kinds[0], values[0]
        for term_kind, term in zip(kinds[1:], values[1:], strict=True):
            pair_kinds = total_kind, term_kind
            total_kind = call_kind(operator.add, pair_kinds)
            if isinstance(total_kind, NumberKind) and total_kind.value is not None:
                total = literal(total_kind.value, total_kind.type)
            elif total_kind == NumberKind(WEAK_INT):
                # Range analysis knows nothing of the partial sums.
                bounds = apply("add", expect(Number, total).bounds, expect(Number, term).bounds)
                partial_sum = expect(Number, self._apply(op, operator.add, pair_kinds, (total, term), total_kind))
                total = replace(partial_sum, interval=bounds.clipped(SIGNED))
            else:
                total = self._apply(op, operator.add, pair_kinds, (total, term), total_kind)
        return operands.as_stored(self.writer, total, self.graph.types[op.result or ""], lambda _: Goal.SIGNED)

    def _extreme(self, op: GraphOp, kinds: Sequence[Kind], values: Sequence[Value]) -> Value:
        """Lower `min` or `max` of numbers, which give one of them in its own type."""
        best_kind, best = kinds[0], values[0]
        for other_kind, other in zip(kinds[1:], values[1:], strict=True):
            joined = expect(NumberKind, join(best_kind, other_kind))
            if not joined.cases:
                joined = NumberKind(joined.type)
            best = self._extreme_of_two(op, (best_kind, other_kind), (best, other), joined)
            best_kind = joined
        return self._stored_for(op, best, self.graph.types[op.result or ""])

    def _extreme_of_two(self, op: GraphOp, kinds: Sequence[Kind], pair: Sequence[Value], result: NumberKind) -> Value:
        """Return the `min` or `max` of two numbers as an operand."""
        if result.cases:
            return self._mixed_extreme(op, kinds, [expect_scalar(value) for value in pair], result)
        if result.type != WEAK_INT:
            return rule_for(op.detail).lower(self.writer, result, *pair)
        name, ints = "min" if op.detail is min else "max", _numbers(pair)
        exact = apply(name, ints[0].bounds, ints[1].bounds)
        is_unsigned = exact.high > SIGNED.high and exact.low >= 0
        best = integers.integer_operator(self.writer, name, Goal.UNSIGNED if is_unsigned else Goal.SIGNED, ints)
        return integers.with_interval(best, exact.clipped(UNSIGNED if is_unsigned else SIGNED))

    def _mixed_extreme(
        self, op: GraphOp, kinds: Sequence[Kind], pair: Sequence[Number | Mixed], result: NumberKind
    ) -> Value:
        """Return the `min` or `max` of two numbers whose types differ, as a mixed operand."""
        writer = self.writer
        if result.type.kind == "f":
            pair = [
                numbers.reusable(writer, x)
                if isinstance(x, Number)
                else replace(x, common=numbers.reusable(writer, x.common))
                for x in pair
            ]
        # As in Python, the second is taken only if it is strictly better.
        relation = operator.lt if op.detail is min else operator.gt
        test_kind = call_kind(relation, kinds[::-1]) if _has_mixed(pair) else NumberKind(WEAK_BOOL)
        test = expect_scalar(self._apply(op, relation, kinds[::-1], pair[::-1], test_kind))
        takes_second = numbers.truth(writer, common_part(test))
        first, second = (expect(Mixed, self._stored_for(op, x, result)) for x in pair)
        best = expect(Mixed, mixed.select_number(writer, [(takes_second, second)], first))

        keeps_order = result.type.kind == "f" or all(is_held(case, result.type) for case in result.cases)
        if keeps_order and self.plan.goal(op.result or "") is not Goal.UNSIGNED:
            # Conversion to the common type keeps the order, so the plain operation will do for the common part.
            commons = [
                given if isinstance(given, Number) and not given.type.weak else stored.common
                for given, stored in zip(pair, (first, second), strict=True)
            ]
            common = rule_for(op.detail).lower(writer, NumberKind(result.type), *commons)
            best = replace(best, common=expect(Number, common))
        return operands.as_operand(best, self.fact(op.result))
