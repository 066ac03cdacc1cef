"""Reductions in the user's loops: variables that a loop only updates, as in `s += a[i]`.

Each updating call, a *step*, gets an accumulator of its own, whose updates may run in any order. After the loop the
accumulators are combined with the variable's initial value. A reduction is named by its phi in the loop's header.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.frontend.python.graph import Graph, GraphOp, OpKind
from kernelgen.frontend.python.integer_plan import Goal
from kernelgen.frontend.python.intervals import SIGNED, TOO_LARGE, UNSIGNED, range_of
from kernelgen.frontend.python.kinds import INT64, WEAK_UINT, NumberKind, cases_of
from kernelgen.frontend.python.lowering import integers, mixed, numbers, operands
from kernelgen.frontend.python.lowering.calls import Calls
from kernelgen.frontend.python.lowering.conditions import any_of
from kernelgen.frontend.python.lowering.library import rule_for
from kernelgen.frontend.python.lowering.pending import PendingInstruction, needed_for
from kernelgen.frontend.python.lowering.values import (
    Mixed,
    Number,
    Value,
    as_number,
    common_part,
    expect,
    expect_scalar,
)
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.operators import SUBTRACTIONS
from kernelgen.frontend.python.ranges import holds_python_int
from kernelgen.ir.expr import Expr, Minus, Negative, constant, parts
from kernelgen.ir.linear import FALSE, TRUE
from kernelgen.ir.numtype import BOOL, WEAK_FLOAT, WEAK_INT, NumType


def _steps_of(graph: Graph, name: str) -> list[GraphOp]:
    """Return the calls that update a reduction."""
    _, members = graph.reductions[name]
    return [op for member in members for _, op in graph.uses[member] if op.kind is OpKind.CALL and op.result in members]


def restarts_at_nan(graph: Graph, name: str) -> bool:
    """Return whether a reduction has a step such as `k = min(x, k)`, which forgets all earlier terms if x is a NaN."""
    _, members = graph.reductions[name]
    is_float = expect(NumberKind, graph.types[name]).type.kind == "f"
    return is_float and any(op.detail in (min, max) and op.args[0] not in members for op in _steps_of(graph, name))


def _narrow_type(kind: NumberKind) -> NumType | None:
    """Return the NumPy type of a variable that has only one, if that is an integer of less than 64 bits."""
    numpy_types = [case.type for case in cases_of(kind) if not case.type.weak]
    if len(numpy_types) != 1 or kind.type.kind not in "iu":
        return None
    (only,) = numpy_types
    return only if only.kind in "iu" and only.dtype.itemsize < 8 else None


def is_tested_at_the_end(calls: Calls, name: str) -> bool:
    """Return whether a reduction is an integer sum that may overflow, and that one test after the loop can serve."""
    graph = calls.graph
    operation, members = graph.reductions[name]
    if operation != "sum" or not calls.writer.settings.checks_arithmetic:
        return False
    kind, steps = expect(NumberKind, graph.types[name]), _steps_of(graph, name)
    if narrow := _narrow_type(kind):
        # A Python int that the narrow type may not hold must raise in the iteration where the two meet.
        has_python_term = any(holds_python_int(graph.types[term]) for op in steps for term in {*op.args} - members)
        may_raise = has_python_term or kind.type != narrow
        return calls.warnings.are_wanted and any(map(calls.plan.warns, steps)) and not may_raise
    return kind == NumberKind(WEAK_INT) and any(map(calls.plan.needs_test, steps))


def tag_after_search(writer: Writer, graph: Graph, name: str, value: Mixed, initial: Mixed) -> Number | None:
    """Return the tag of `best` after a loop of `best = max(best, x)` that starts from a constant.

    It has the constant's type unless its value has changed. Return None for any other variable.
    """
    operation, members = graph.reductions.get(name, ("", set()))
    first, last = value.kind.cases[0], value.kind.cases[-1]
    is_from_constant = (
        len(value.kind.cases) == 2 and first.value is not None and initial.tag.expr == mixed.tag_for(first.type)
    )
    if not (is_from_constant and operation in ("min", "max") and value.kind.type == last.type):
        return None
    for op in _steps_of(graph, name):
        if op.detail not in (min, max) or op.args[0] not in members or graph.types[op.args[1]] != last:
            return None
    start = mixed.converted(writer, mixed.case_value(writer, initial, first), last.type)
    has_changed = p.Comparison(value.common.expr, "<" if operation == "min" else ">", start.expr)
    return Number(p.If(has_changed, mixed.tag_for(last.type), initial.tag.expr), mixed.TAG)


def is_repeatable(body: Sequence[PendingInstruction], results: set[str], arrays: set[str]) -> bool:
    """Return whether a loop's results can be computed again after it, from what it has left in some arrays.

    That is so if each read of those arrays comes after the last write of its element.
    """
    needed = set(needed_for(body, results, arrays))
    for write_position, write in enumerate(body):
        if write.target not in arrays:
            continue
        index_loops = {index.name for index in parts(write.assignee)[1] if isinstance(index, p.Variable)}
        for read_position, read in enumerate(body):
            if read in needed and write.target in read.reads():
                shared_loops = set(write.scope.loops) & set(read.scope.loops)
                if read_position <= write_position or not shared_loops <= index_loops:
                    return False
    return True


@dataclass(frozen=True)
class _Step:
    """One call that updates a reduction, with its accumulators."""

    op: GraphOp
    accumulator: p.Variable
    update: PendingInstruction
    # The tag of its term, and if the variable is mixed, an accumulator for the largest of those.
    tag: Expr
    largest_tag: p.Variable | None
    # An accumulator for the same reduction in floats, which shows whether an integer has overflowed.
    estimate: p.Variable | None


class Fold:
    """One reduction of one loop. It is made in front of the loop, is given each step, and is finished after it."""

    def __init__(self, calls: Calls, name: str, initial: Number | Mixed) -> None:
        graph, plan = calls.graph, calls.plan
        self.calls, self.writer = calls, calls.writer
        self.outer = self.writer.scope
        self.kind = expect(NumberKind, graph.types[name])
        self.operation, self.members = graph.reductions[name]
        self.initial = expect_scalar(operands.as_operand(initial, calls.fact(name)))
        self.goal = plan.goal(name)
        self.is_python_int = self.kind == NumberKind(WEAK_INT)

        ops = _steps_of(graph, name)
        is_arithmetic = self.operation in ("sum", "product")
        # The NumPy type in which a sum or a product of narrow integers wraps, and whether it must warn of that.
        self.narrow = _narrow_type(self.kind) if is_arithmetic else None
        self.warns = bool(self.narrow) and calls.warnings.are_wanted and any(map(plan.warns, ops))
        # Whether it may be a Python int that grows beyond 64 bits.
        on_python_ints = (op for op in ops if holds_python_int(graph.types[op.result or ""]))
        may_raise = is_arithmetic and self.kind.type.kind in "iu" and self.writer.settings.checks_arithmetic
        self.may_overflow = may_raise and any(map(plan.needs_test, on_python_ints))
        # The type of the accumulators.
        self.type = self.kind.type
        if self.warns and self.operation == "sum":
            self.type = INT64
        elif self.is_python_int and self.goal is Goal.UNSIGNED and not is_arithmetic:
            self.type = WEAK_UINT

        self.steps: list[_Step] = []
        # Flags that say whether a NaN has made the reduction start again.
        self.restarts: list[p.Variable] = []
        # Flags that say whether a term was a Python int that the narrow type cannot hold.
        self.misfits: list[p.Variable] = []

    def _accumulate(
        self, stem: str, number_type: NumType, operation: str, term: Expr
    ) -> tuple[p.Variable, PendingInstruction]:
        """Declare an accumulator and emit its update. Return both."""
        accumulator = self.writer.new_variable(stem, number_type, is_accumulator=True, loops=self.outer.loops)
        return accumulator, self.writer.emit(accumulator, term, accumulates=operation)

    def _largest(self, stem: str, term: Number) -> p.Variable:
        """Return an accumulator for the maximum of a tag, or of a condition, which makes it a flag."""
        accumulator, _ = self._accumulate(stem, mixed.TAG, "max", self.writer.cast(term, mixed.TAG))
        return accumulator

    def _converted_term(self, term: Number) -> Expr:
        """Return a term in the type of the accumulators, and check that it fits."""
        writer = self.writer
        if self.is_python_int and term.type.kind != "b":
            if self.operation in ("min", "max"):
                return writer.cast(
                    integers.checked_low_bits(writer, term, UNSIGNED if self.type == WEAK_UINT else SIGNED), self.type
                )
            return integers.low_bits(term)
        if self.narrow and term.type.weak and NumberKind(WEAK_INT) not in self.kind.cases:
            term = Number(numbers.checked_cast(writer, term, self.narrow), self.narrow)
        return numbers.cast_operands(writer, self.type, term)[0]

    def add_term(self, op: GraphOp, position: int, given: Value) -> None:
        """Emit one step. The variable itself is the call's operand at `position`, and `given` is the other."""
        writer, scope = self.writer, self.writer.scope
        term = mixed.converted(writer, given, self.kind.type) if isinstance(given, Mixed) else as_number(given)
        tag = mixed.tag_of(given if isinstance(given, Mixed) else term)
        is_estimated = self.may_overflow or (self.warns and self.operation == "product")
        is_float_extreme = op.detail in (min, max) and self.type.kind == "f"
        if is_estimated or is_float_extreme:
            term = numbers.reusable(writer, term)
        if is_float_extreme and term.type.kind == "f":
            # Python's `min(k, x)` and `max(k, x)` ignore a NaN in x.
            scope = writer.restricted(scope, p.Comparison(term.expr, "==", term.expr))
        if is_float_extreme and position == 1:
            is_nan = p.Comparison(term.expr, "!=", term.expr) if term.type.kind == "f" else FALSE
            self.restarts.append(self._largest("restarts", Number(is_nan, BOOL)))
        if self.narrow and NumberKind(WEAK_INT) in self.kind.cases and writer.settings.checks_arithmetic:
            fails = numbers.is_outside(writer, term, range_of(self.narrow))
            if fails != FALSE and (term.type.weak or isinstance(given, Mixed)):
                self.misfits.append(self._largest("misfit", Number(fails, BOOL)))

        def signed(value: Expr) -> Expr:
            return Negative(value) if op.detail in SUBTRACTIONS else value

        value = self._converted_term(term)
        largest_tag = estimate = None
        with writer.within(scope):
            accumulator, update = self._accumulate("acc", self.type, self.operation, signed(value))
            if self.kind.cases:
                largest_tag = self._largest("type", Number(tag, mixed.TAG))
            if is_estimated:
                estimate, _ = self._accumulate(
                    "estimate", WEAK_FLOAT, self.operation, signed(writer.cast(term, WEAK_FLOAT))
                )
        self.steps.append(_Step(op, accumulator, update, tag, largest_tag, estimate))

    def finish(self, start: int) -> Value:
        """Return the variable's value after the loop, whose first instruction is at `start`."""
        writer = self.writer
        self._start_accumulators(start)
        initial = common_part(self.initial)
        if self.is_python_int and self.type == WEAK_INT:
            initial = Number(integers.low_bits(initial))
        initial = Number(initial.expr if initial.type == self.type else writer.cast(initial, self.type), self.type)
        total = writer.evaluate(self._combined(initial, [step.accumulator for step in self.steps]), "total")
        tag = self._tag(initial) if self.kind.cases else Number(mixed.tag_for(self.kind.type), mixed.TAG)
        tagged = Mixed(self.kind, total, tag)
        if self.may_overflow:
            as_int = integers.with_interval(Number(total.expr), UNSIGNED if self.goal is Goal.UNSIGNED else SIGNED)
            fails = p.LogicalAnd(
                (mixed.is_case(writer, tagged, NumberKind(WEAK_INT)), self._has_wrapped(as_int, 2**64))
            )
            writer.exits.check_arithmetic(fails, OverflowError, TOO_LARGE)
        if self.narrow:
            total = self._in_narrow_type(total, self.narrow, mixed.is_case(writer, tagged, NumberKind(self.narrow)))
        if not isinstance(self.initial, Mixed):
            return operands.with_signed_bits(total)

        is_unchanged = p.Comparison(total.expr, "==", initial.expr)
        payloads = []
        for old in self.initial.payloads:
            payload = p.If(is_unchanged, writer.cast(old, old.type), numbers.convert(writer, old.type, total))
            payloads.append(writer.evaluate(Number(payload, old.type)))
        return Mixed(self.kind, total, tag, tuple(payloads))

    def has_restarted(self) -> Expr:
        """Return the condition under which a NaN makes the result depend on the order of the terms.

        This is only for a reduction that has `restarts`.
        """
        initial = common_part(self.initial).expr
        return any_of([*(p.Comparison(flag, ">", 0) for flag in self.restarts), p.Comparison(initial, "!=", initial)])

    def _start_accumulators(self, start: int) -> None:
        writer = self.writer
        for step in self.steps:
            writer.start_accumulator(start, step.accumulator, self.operation)
            if step.largest_tag is not None:
                writer.start_accumulator(start, step.largest_tag, "max")
            if step.estimate is not None:
                writer.start_accumulator(start, step.estimate, self.operation)
        for flag in (*self.restarts, *self.misfits):
            writer.start_accumulator(start, flag, "max")

    def _combined(self, initial: Number, accumulators: Sequence[Expr]) -> Number:
        """Return an initial value combined with one accumulator for each step."""
        total = initial
        for step, accumulator in zip(self.steps, accumulators, strict=True):
            lower = rule_for(operator.add if self.operation == "sum" else step.op.detail).lower
            total = expect(Number, lower(self.writer, NumberKind(total.type), total, Number(accumulator, total.type)))
        return total

    def _largest_tag_of(self, step: _Step) -> Expr:
        """Return the largest tag among a step's terms, which is 0 if it never ran."""
        has_run = mixed.ever_runs(self.writer, [step.update], self.outer) if isinstance(step.tag, int) else None
        if has_run is not None:
            return mixed.first_match([(has_run, step.tag)], 0)
        assert step.largest_tag is not None
        return step.largest_tag

    def _tag(self, initial: Number) -> Number:
        """Return the result's tag: that of the latest type in NUMBER_TYPES among the terms that made it."""
        writer = self.writer
        initial_tag = mixed.tag_of(self.initial)
        step_tags = [self._largest_tag_of(step) for step in self.steps]
        if self.operation in ("min", "max"):
            strict = "<" if self.operation == "min" else ">"
            winning_tags = []
            for step, tag in zip(self.steps, step_tags, strict=True):
                # A tie keeps the first operand.
                relation = f"{strict}=" if step.op.args[1] in self.members else strict
                winning_tags.append(
                    mixed.first_match([(p.Comparison(step.accumulator, relation, initial.expr), tag)], 0)
                )
            winner = p.Max((0, *winning_tags))
            return mixed.new_tag(writer, p.If(p.Comparison(winner, ">", 0), winner, initial_tag))
        latest = mixed.new_tag(writer, p.Max((initial_tag, *step_tags)) if step_tags else initial_tag).expr
        # The result has the first of the variable's cases that is no earlier than that.
        *earlier, last = (mixed.tag_for(case.type) for case in self.kind.cases)
        tests = [
            (numbers.simplify_index(writer, p.Comparison(latest, "<=", case_tag)), case_tag) for case_tag in earlier
        ]
        return mixed.new_tag(writer, mixed.first_match(tests, last))

    def _has_wrapped(self, total: Number, span: int) -> Expr:
        """Return the condition that a total has wrapped in a type of `span` values: it is far from its estimate."""
        writer = self.writer
        initial = Number(writer.cast(common_part(self.initial), WEAK_FLOAT), WEAK_FLOAT)
        estimate = self._combined(initial, [step.estimate for step in self.steps if step.estimate is not None])
        gap = numbers.call("abs", p.Sum((estimate.expr, Minus(writer.cast(total, WEAK_FLOAT)))))
        return p.Comparison(gap, ">", constant(span / 2))

    def _in_narrow_type(self, total: Number, narrow: NumType, is_narrow: Expr) -> Number:
        """Return a total as NumPy's narrow type holds it where `is_narrow`, with the warning if that changes it."""
        writer, common = self.writer, self.kind.type
        if common == narrow:
            # A constant that the narrow type holds is right in either type.
            is_narrow = TRUE
        wrapped = Number(writer.cast(total, narrow), narrow)
        limits = range_of(narrow)
        if isinstance(self.initial, Mixed) and common != narrow:
            misfits = (p.Comparison(flag, ">", 0) for flag in self.misfits)
            is_misfit = any_of([numbers.is_outside(writer, self.initial.common, limits), *misfits])
            fails = p.LogicalAnd((is_narrow, is_misfit))
            writer.exits.check_arithmetic(fails, OverflowError, f"Python integer out of bounds for {narrow.dtype}")
        if self.warns and self.steps:
            first_step = self.steps[0].op
            if self.operation == "sum":
                name = "sub" if first_step.detail in SUBTRACTIONS else "add"
                overflows = numbers.is_outside(writer, total, limits)
            else:
                name, overflows = "mul", self._has_wrapped(wrapped, limits.high - limits.low)
            place, writer.place = writer.place, first_step.place
            self.calls.warnings.warn(
                overflows if is_narrow == TRUE else p.LogicalAnd((is_narrow, overflows)), name, narrow
            )
            writer.place = place
        if is_narrow == TRUE:
            return writer.evaluate(Number(writer.cast(wrapped, common), common), "total")
        return writer.evaluate(
            Number(p.If(is_narrow, writer.cast(wrapped, common), writer.cast(total, common)), common), "total"
        )
