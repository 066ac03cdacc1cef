"""Calls with mixed operands.

A *combination* picks one case for each mixed operand. The call is lowered once on the operands' common types, and
once more for each combination in which that could give another value or another exception.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.array_uses import uses_of
from kernelgen.frontend.python.cases import combinations
from kernelgen.frontend.python.graph import Graph, Unsupported
from kernelgen.frontend.python.intervals import EXACT_AS_FLOAT, INDEX_RANGE, Interval, operator_name, range_of
from kernelgen.frontend.python.kinds import (
    ArrayKind,
    Kind,
    NumberKind,
    TupleKind,
    is_held,
    kind_of,
    leaves_of,
    plain,
)
from kernelgen.frontend.python.lowering import mixed, numbers, uint64_cases
from kernelgen.frontend.python.lowering.conditions import any_of, conjunction, negation
from kernelgen.frontend.python.lowering.values import Mixed, Number, Value, expect, expect_scalar, literal
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.operators import COMPARISONS, TRUE_DIVISIONS
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import FALSE, TRUE
from kernelgen.ir.numtype import BOOL, WEAK_INT, NumType, promote

_NEVER_RAISE = ("add", "sub", "mul", "neg", "pos", "abs", "invert", "and", "or", "xor")
# Every float type holds the integers below this.
_SMALL = 2**24
# Each mixed item of a tuple at least doubles the combinations to be looked at.
_MOST_MIXED_ITEMS = 10

# The kinds of all operands, none of them mixed.
_Combination = tuple[Kind, ...]


@dataclass(frozen=True)
class Call:
    """A function, with the ways to find the kind and the value of its result for operands that are not mixed."""

    function: object
    kind: Callable[[Sequence[Kind]], Kind]
    lower: Callable[[Kind, Sequence[Value]], Value]
    # The values that it has where it gives a Python int, if range analysis knows them.
    interval: Interval | None = None


def _number_kind(kind: Kind) -> NumberKind:
    return expect(NumberKind, kind)


def _python_value(kind: NumberKind) -> object:
    return kind.value.item() if isinstance(kind.value, np.generic) else kind.value


class _Cases:
    """One call, with the kind that its result has in each combination of its operands' cases."""

    def __init__(self, writer: Writer, call: Call, kinds: Sequence[Kind], values: Sequence[Value]) -> None:
        self.writer, self.call = writer, call
        self.values = list(values)
        self.common_kinds = [plain(kind) for kind in kinds]
        self.common_result = call.kind(self.common_kinds)
        # None where the call is not supported.
        self.results: dict[_Combination, Kind | None] = {}
        for combination in combinations(kinds):
            try:
                self.results[combination] = call.kind(combination)
            except Unsupported:
                self.results[combination] = None

    def chosen_cases(self, combination: _Combination) -> list[tuple[Mixed, NumberKind]]:
        """Return each mixed operand with its case in a combination."""
        pairs = zip(self.values, combination, strict=True)
        return [(value, _number_kind(case)) for value, case in pairs if isinstance(value, Mixed)]

    def condition(self, combination: _Combination) -> Expr:
        """Return the condition that the operands are in a combination."""
        return conjunction([mixed.is_case(self.writer, value, case) for value, case in self.chosen_cases(combination)])

    def possible(self, combinations: Sequence[_Combination]) -> dict[_Combination, Expr]:
        """Return the condition of each combination that the sizes do not rule out."""
        conditions = {}
        for combination in combinations:
            condition = self.condition(combination)
            if condition != FALSE and not self.writer.sizes.holds(negation(condition), self.writer.scope.domain):
                conditions[combination] = condition
        return conditions

    def agrees_with_common(self, combination: _Combination) -> bool:
        """Return whether the call on the common types gives the value of a combination, and raises when that does."""
        result, common = self.results[combination], self.common_result
        if result is None:
            return True
        chosen = self.chosen_cases(combination)
        is_exact = all(mixed.is_in_common(value, case) for value, case in chosen)
        if not (isinstance(result, NumberKind) and isinstance(common, NumberKind)):
            return result == common and is_exact
        if result.value is not None:
            return self._constant_agrees(combination, result)
        numeric = [kind for kind in combination if isinstance(kind, NumberKind)]
        if self.call.function in COMPARISONS and len(numeric) == 2:
            return self._comparison_agrees(numeric, chosen, is_exact)

        # Rounding to the common type does no harm if the call converts its operands to that type anyway.
        is_on_integers = all(kind.type.kind in "biu" for kind in numeric)
        is_exact_quotient = result.type.weak and is_on_integers and self.call.function in TRUE_DIVISIONS
        is_converted = result.type.kind in "fc" and all(
            value.kind.type.dtype == result.type.dtype for value, _ in chosen
        )
        if not (is_exact or (is_converted and not is_exact_quotient)):
            return False
        if result.type != common.type:
            return self._python_result_agrees(result, common, numeric)
        # NumPy refuses a Python int that does not fit, and lets its own scalars wrap.
        is_narrowed = result.type.kind in "iu" and result.type.dtype != np.int64
        python_ints = (mixed.case_value(self.writer, value, case) for value, case in chosen if case.type == WEAK_INT)
        return not is_narrowed or all(each.bounds.within(range_of(result.type)) for each in python_ints)

    def _constant_agrees(self, combination: _Combination, result: NumberKind) -> bool:
        """Return whether a constant result stays the same if the constant operands are put in their common types."""

        def in_common_type(case: Kind, value: Value) -> Kind:
            if not isinstance(value, Mixed):
                return plain(case)
            if not isinstance(case, NumberKind) or case.value is None:
                return plain(value.kind)
            converted = value.kind.type.dtype.type(case.value)
            return kind_of(converted.item() if value.kind.type.weak else converted, is_known=True)

        try:
            with np.errstate(all="ignore"):
                common = self.call.kind([in_common_type(*pair) for pair in zip(combination, self.values, strict=True)])
        except (OverflowError, Unsupported):
            return False
        return (
            isinstance(common, NumberKind)
            and common.value is not None
            and _python_value(common) == _python_value(result)
        )

    def _comparison_agrees(
        self, operands: Sequence[NumberKind], chosen: Sequence[tuple[Mixed, NumberKind]], is_exact: bool
    ) -> bool:
        """Do what `agrees_with_common` does for a comparison. `is_exact` says that the common types hold the cases."""
        promoted = functools.reduce(promote, (kind.type for kind in operands))
        common = functools.reduce(promote, (_number_kind(kind).type for kind in self.common_kinds))
        unmixed = [kind for kind, value in zip(operands, self.values, strict=True) if not isinstance(value, Mixed)]
        is_small = all(case.value is not None and abs(complex(case.value)) < _SMALL for _, case in chosen)
        is_integral = is_small or all(value.kind.type.kind in "biu" for value, _ in chosen)
        if is_exact and is_integral and all(kind.type.kind in "biu" for kind in unmixed):
            return True
        if promoted.dtype == common.dtype and not promoted.weak:
            return is_exact or all(value.kind.type.dtype == promoted.dtype for value, _ in chosen)
        return is_exact and all(is_held(kind, promoted) and is_held(kind, common) for kind in operands)

    def _python_result_agrees(self, result: NumberKind, common: NumberKind, operands: Sequence[NumberKind]) -> bool:
        """Do what `agrees_with_common` does where the common types give a result of another type.

        They agree only if the result is a Python number that the other type holds, and computing it cannot raise.
        """
        function = self.call.function
        name = "truediv" if function in TRUE_DIVISIONS else operator_name(function, len(operands))
        right = operands[-1]
        is_positive = right.value is not None and right.type.kind != "c" and right.value.real > 0
        cannot_raise = name in _NEVER_RAISE or (name != "pow" and name is not None and is_positive)
        if not (result.type.weak and cannot_raise):
            return False
        if result.type != WEAK_INT:
            return result.type.dtype == common.type.dtype
        limits = {"int64": INDEX_RANGE, "float64": EXACT_AS_FLOAT}.get(common.type.dtype.name)
        return bool(limits and self.call.interval and self.call.interval.within(limits))

    def lower(self, combination: _Combination | None, condition: Expr) -> Value:
        """Lower the call for one combination, or if that is None, for the common types.

        Its checks apply only under the condition.
        """
        kind = self.common_result if combination is None else self.results[combination]
        assert kind
        if isinstance(kind, NumberKind) and kind.value is not None:
            return literal(kind.value, kind.type)
        operands = list(self.values)
        for k, value in enumerate(self.values):
            if isinstance(value, Mixed) and combination is None:
                operands[k] = value.common
            elif isinstance(value, Mixed) and combination is not None:
                operands[k] = mixed.case_value(self.writer, value, _number_kind(combination[k]))
        with self.writer.where(condition):
            return self.call.lower(kind, operands)

    def make_reusable(self) -> None:
        """Evaluate the operands, since the call is lowered more than once."""
        for k, value in enumerate(self.values):
            if isinstance(value, Mixed):
                self.values[k] = replace(expect(Mixed, self.writer.evaluate_all(value)), interval=value.interval)
            elif isinstance(value, Number):
                self.values[k] = numbers.reusable(self.writer, value)

    def result_types(self, combinations: Iterable[_Combination], path: tuple[int, ...]) -> dict[NumType, Expr]:
        """Return each type that the result's number at `path` has in some combinations, with its condition."""
        conditions: dict[NumType, list[Expr]] = {}
        for combination in combinations:
            kind = self.results[combination] or self.common_result
            for position in path:
                kind = expect(TupleKind, kind).items[position]
            conditions.setdefault(_number_kind(kind).type, []).append(self.condition(combination))
        return {number_type: any_of(tests) for number_type, tests in conditions.items()}


def _from_common(writer: Writer, value: Number, kind: NumberKind, types: Mapping[NumType, Expr]) -> Number | Mixed:
    """Return the result on the common types as a number of some kind. `types` says where it has which type."""

    def converted(target_type: NumType) -> Number:
        return Number(numbers.convert(writer, target_type, value), target_type)

    if not kind.cases:
        return value if value.type == kind.type else converted(kind.type)
    *branches, (_, last) = ((condition, mixed.tag_for(each)) for each, condition in types.items())
    tag = mixed.new_tag(writer, mixed.first_match(branches, last))
    common = value if value.type == kind.type else converted(kind.type)
    return Mixed(kind, common, tag, tuple(converted(case.type) for case in mixed.payload_cases(kind)))


def lower_on_numbers(
    writer: Writer,
    call: Call,
    kinds: Sequence[Kind],
    values: Sequence[Value],
    result: Kind,
    restore: Callable[[Value], Value],
) -> Value:
    """Lower a call that gives a number or a tuple of them. `restore` makes an operand of a Python int that it gives."""
    cases = _Cases(writer, call, kinds, values)
    agreeing = [each for each in cases.results if cases.agrees_with_common(each) and cases.condition(each) != FALSE]
    separate = [each for each in cases.results if each not in agreeing]
    if cases.possible(separate):
        cases.make_reusable()
    conditions = {
        each: test if writer.sizes.is_affine(test) else writer.variable_for(Number(test, BOOL), "is_case")
        for each, test in cases.possible(separate).items()
    }
    branches = [(test, restore(cases.lower(each, test))) for each, test in conditions.items()]
    common_value = None
    if not branches or (agreeing and TRUE not in conditions.values()):
        common_value = cases.lower(None, negation(any_of(conditions.values())))

    def merge(kind: Kind, branches: Sequence[tuple[Expr, Value]], common: Value, path: tuple[int, ...]) -> Value:
        """Return the part of the result at `path`, chosen from the branches and else from the common value."""
        if isinstance(kind, TupleKind):
            items = []
            for k, item_kind in enumerate(kind.items):
                item_branches = [(test, expect(tuple, value)[k]) for test, value in branches]
                common_item = None if common is None else expect(tuple, common)[k]
                items.append(merge(item_kind, item_branches, common_item, (*path, k)))
            return tuple(items)
        if not isinstance(kind, NumberKind):
            return common
        options = [(test, mixed.as_kind(writer, expect_scalar(value), kind)) for test, value in branches]
        if common is None:
            return mixed.select_number(writer, options[:-1], options[-1][1])
        otherwise = _from_common(
            writer, expect(Number, common), kind, cases.result_types(agreeing or cases.results, path)
        )
        return mixed.select_number(writer, options, otherwise) if options else otherwise

    return merge(result, branches, common_value, ())


@dataclass(frozen=True)
class ArrayResult:
    """The array that a call gives, with its place in the graph."""

    kind: ArrayKind
    graph: Graph
    name: str
    # The operands that give it elements. The others are shapes, shifts and the like.
    element_operands: range

    def element_type_of(self, position: int) -> NumType | None:
        """Return the array's type if the operand at this position gives it elements."""
        return self.kind.type if position in self.element_operands else None


def _require_one_dtype(
    writer: Writer, call: Call, kinds: Sequence[Kind], values: Sequence[Value], array: ArrayResult
) -> None:
    """Deal with the paths on which an array would have another dtype than the one that it gets.

    The kernel raises there, unless floats can stand in for int64. If any difference could show, it is noted in
    `writer.has_varying_dtype`, so that a host program can take the kernel's place.
    """
    cases, result = _Cases(writer, call, kinds, values), array.kind
    others = {c: kind for c, kind in cases.results.items() if isinstance(kind, ArrayKind) and kind.type != result.type}
    conditions = cases.possible([*others])
    if not conditions:
        return
    uses = uses_of(array.graph, array.name)
    has_integer_operand = any(isinstance(kind, ArrayKind) and kind.type.kind in "iu" for kind in kinds)
    writer.has_varying_dtype |= has_integer_operand or uses.may_be_returned

    for combination, condition in conditions.items():
        is_exact = all(mixed.is_in_common(value, case) for value, case in cases.chosen_cases(combination))
        is_float_for_int = others[combination].type.dtype == np.int64 and result.type.kind in "fc"
        # A store into an array of integers would truncate.
        floats_stand_in = is_float_for_int and not uses.may_be_written and (is_exact or result.type.dtype == np.float64)
        writer.has_varying_dtype |= not (floats_stand_in and is_exact)
        if floats_stand_in:
            continue
        given = " and ".join(str(case) for _, case in cases.chosen_cases(combination))
        reason = (
            f"this array is {result.type} on other paths, and would be {cases.results[combination]} with the {given} "
            "that it gets here. Convert the number, so that it has one type"
        )
        writer.exits.check(condition, KernelgenError, reason, may_defer=True)


def check_tuple_items(
    writer: Writer, call: Call, kinds: Sequence[Kind], values: Sequence[Value], array: ArrayResult
) -> None:
    """Check that the mixed numbers inside tuples leave an array one dtype, as in `np.array([x, y])`."""
    item_kinds: dict[tuple[int, ...], Kind] = {}
    items = []
    for path, kind in leaves_of(TupleKind(tuple(kinds))):
        if len(path) > 1 and isinstance(kind, NumberKind) and len({case.type.dtype for case in kind.cases}) > 1:
            item = values[path[0]]
            for position in path[1:]:
                item = expect(tuple, item)[position]
            item_kinds[path] = kind
            items.append(item)
    if not items:
        return
    if len(items) > _MOST_MIXED_ITEMS:
        raise Unsupported("the types of many of these items depend on the path; convert them to one type")

    def result_kind(cases: Sequence[Kind]) -> Kind:
        by_path = dict(zip(item_kinds, cases, strict=True))

        def with_cases(kind: Kind, path: tuple[int, ...]) -> Kind:
            if not isinstance(kind, TupleKind):
                return by_path.get(path, plain(kind))
            return replace(kind, items=tuple(with_cases(item, (*path, k)) for k, item in enumerate(kind.items)))

        return call.kind([with_cases(kind, (k,)) for k, kind in enumerate(kinds)])

    _require_one_dtype(writer, replace(call, kind=result_kind), tuple(item_kinds.values()), items, array)


def array_operands(
    writer: Writer, call: Call, kinds: Sequence[Kind], values: Sequence[Value], array: ArrayResult
) -> list[Value]:
    """Return unmixed operands for a call that gives an array, and check that its dtype does not depend on the path."""
    _require_one_dtype(writer, call, kinds, values, array)
    result = array.kind
    array_dtypes = [kind.type.dtype for kind in kinds if isinstance(kind, ArrayKind)]

    def operand(position: int, value: Mixed) -> Number:
        if uint64_cases.has_both_signs(value):
            return uint64_cases.converted(writer, value, array.element_type_of(position))
        common = value.kind.type
        if common.kind in "iu" and result.type.kind in "iu" and common.dtype != result.type.dtype:
            # As a Python int, it is checked to fit in the narrower type.
            is_narrowed = common.dtype == np.int64 and not np.can_cast(common.dtype, result.type.dtype)
            return replace(value.common, type=WEAK_INT) if is_narrowed else value.common
        is_converted = common.dtype == (np.result_type(*array_dtypes) if array_dtypes else result.type.dtype)
        return value.common if is_converted else mixed.widest(writer, value)

    return [operand(k, value) if isinstance(value, Mixed) else value for k, value in enumerate(values)]
