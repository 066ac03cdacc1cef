"""Build the inspectors of group loops whose independence only the data shows.

An inspector is the slice of its loop that computes the indices into one array. There are two, and each runs only where
it costs little beside the loop:

1. Do the iterations use ascending ranges of one axis, as the rows of a sparse matrix do? An inner loop that moves
   evenly along that axis is only looked at in its first and last iteration.
2. If not, does any iteration touch an element that another has marked as written, or write one that another has read?
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import INDEX_CHECKS
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    SHORT_CIRCUIT,
    Allocation,
    Assign,
    Atomic,
    Break,
    Buffer,
    CompoundStatement,
    Declare,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    Var,
    arrays_declared_in,
    changed_in,
    condition,
    const,
    contains,
    declared_in,
    exit_test,
    guarded,
    map_blocks,
    map_statements,
    name_of,
    names_in,
    names_used,
    operands,
    own_values,
    scoped,
    statements_in,
    statements_of,
    values_in,
)
from kernelgen.codegen.values import convert
from kernelgen.codegen.vectors.single_assignment import constants_of, with_constants
from kernelgen.codegen.work import total_work
from kernelgen.ir.expr import Expr, Minus, Negative, children_of, variables
from kernelgen.ir.linear import TRUE, add, all_of, compare, difference, multiply
from kernelgen.ir.tags import SEQUENTIAL, TagKind

# Gives the statements that an inspector runs for one access, given whether it writes.
Visit = Callable[[Load, bool], Sequence[Statement]]
_MARK = np.dtype(np.int32)
# The mark of an element that several iterations have read. Iteration k marks what it reads 2k + 2, and adds 1 to write.
_READ_BY_SEVERAL = -2
_MOST_MARKS = 2**28
# A loop must have this many times the work of the first inspector, and of the second.
_TIMES_THE_FIRST, _TIMES_THE_SECOND = 2, 3


def _op(name: str, *args: Value) -> Op:
    return Op(name, args, BOOL if name in ("<=", "==", "!=", "and", "or", "not") else args[0].dtype)


def _visits(value: Value, array: str, visit: Visit) -> Iterator[Statement]:
    """Yield the visits of the loads from an array that a value makes, under the conditions on which it makes them."""
    if isinstance(value, Op) and value.name in SHORT_CIRCUIT and array in names_in(*value.args[1:]):
        test, *rest = value.args
        arms = [[each] for each in rest] if value.name == "select" else [[replace(value, args=tuple(rest))], []]
        then, otherwise = (tuple(s for each in arm for s in _visits(each, array, visit)) for arm in arms)
        yield If(test, otherwise, then) if value.name == "or" else If(test, then, otherwise)
        return
    for operand in operands(value):
        yield from _visits(operand, array, visit)
    if isinstance(value, Load) and value.buffer.name == array:
        yield from visit(value, False)


def _with_visits(body: Sequence[Statement], array: str, visit: Visit) -> tuple[Statement, ...]:
    """Put the visits of an array's accesses in front of the statements that make them, and make all loops plain."""

    def edit(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, For):
            return [For(statement.name, statement.first, statement.last, statement.step, statement.body)]
        visits, values = list[Statement](), own_values(statement)
        if isinstance(statement, (Assign, Atomic)) and isinstance(statement.target, Load):
            values = (*operands(statement.target), *values[1:])
            if statement.target.buffer.name == array:
                visits += visit(statement.target, True)
        reads = (each for value in values for each in _visits(value, array, visit))
        return [*dict.fromkeys((*visits, *reads)), statement]

    return map_statements(body, edit)


def _sliced(body: Sequence[Statement], results: Set[str]) -> tuple[Statement, ...]:
    """Return the statements that the variables and buffers `results` depend on."""
    needed, local = set(results), declared_in(body) | arrays_declared_in(body)

    def edit(statement: Statement) -> Iterable[Statement]:
        match statement:
            case Assign(target) | Let(target):
                return [statement] if name_of(target) in needed else []
            case Declare(buffer):
                return [statement] if buffer.name in needed else []
            case If(_, then, otherwise):
                return [statement] if then or otherwise else []
            case For(body=inner) | CompoundStatement(inner):
                return [statement] if contains(inner, Assign) else []
        return [statement] if isinstance(statement, Break) else []

    while not (used := names_used(kept := map_statements(body, edit)) & local) <= needed:
        needed |= used
    return kept


def _degree(value: Value | Expr, loop: str, constants: Mapping[str, Value]) -> float:
    """Return the degree of an integer as a polynomial in a loop's variable, or infinity if it is none."""
    inner = functools.partial(_degree, loop=loop, constants=constants)
    match value:
        case Var(name) | p.Variable(name):
            return inner(constants[name]) if name in constants else int(name == loop)
        case Index(expr):
            return inner(expr)
    parts = (
        operands(value)
        if isinstance(value, (Op, Load))
        else children_of(value)
        if isinstance(value, p.ExpressionNode)
        else ()
    )
    degrees = [inner(part) for part in parts]
    name = value.name if isinstance(value, Op) and value.dtype == INT64 else ""
    if name == "*" or isinstance(value, p.Product):
        return sum(degrees)
    is_sum = name in ("+", "minus", "neg") or isinstance(value, (p.Sum, Minus, Negative))
    return max(degrees) if is_sum else np.inf if any(degrees) else 0


def _unchecked(index: Value, constants: Mapping[str, Value]) -> Value:
    """Return an index as the user gave it: without its check, and not yet counted from the end if it is negative."""
    match index:
        case Var(name) if name in constants:
            inner = _unchecked(constants[name], constants)
            return index if inner is constants[name] else inner
        case Op(name, (inner, *_)) if name in INDEX_CHECKS:
            return _unchecked(inner, constants)
    return index


class _Inspector:
    """The test of one array in one loop. It clears the variable `verdict` unless the iterations are independent."""

    def __init__(self, loop: For, array: Buffer, verdict: Var) -> None:
        self.loop, self.array, self.verdict = loop, array, verdict
        # A load whose value is unused could still race.
        self.body = with_constants(loop.body, keeps_dead=True)
        self.constants = constants_of(self.body)
        accesses = [v for v in values_in(self.body) if isinstance(v, Load) and v.buffer.name == array.name]
        # The axes that may tell iterations apart: all but those that the inner loops walk alike in each iteration.
        telling = {loop.name, *declared_in(self.body)}
        for inner in statements_in(self.body):
            if isinstance(inner, For) and not telling.isdisjoint(variables(inner.first, inner.last)):
                telling.add(inner.name)
        axes = range(len(array.shape))
        self.axes = [k for k in axes if any(telling & names_in(each.index[k]) for each in accesses)]

    def variable(self, stem: str, dtype: np.dtype[np.generic] = INT64) -> Var:
        return Var(f"{self.array.name}'{stem}", dtype)

    def pass_over_loop(self, body: Sequence[Statement]) -> For:
        leave = If(_op("not", self.verdict), (Break(),))
        return For(self.loop.name, self.loop.first, self.loop.last, self.loop.step, (leave, *body))

    def at_its_ends(self, loop: Statement, extremes: Set[str]) -> Iterable[Statement]:
        """Shorten a loop to its first and last iteration, if the extremes of the index are found there."""
        if not isinstance(loop, For) or loop.step != 1:
            return [loop]
        degree = functools.partial(_degree, loop=loop.name, constants=self.constants)
        for statement in statements_in(loop.body):
            if isinstance(statement, Assign) and name_of(statement.target) in extremes:
                is_even = degree(operands(statement.value)[1]) <= 1
            else:
                is_constant = isinstance(statement, Let) and statement.is_constant
                is_fixed = isinstance(statement, (If, For)) and not any(map(degree, own_values(statement)))
                is_even = is_constant or is_fixed
            if not is_even:
                return [loop]
        end = p.Variable(f"{loop.name}'end")
        position = Index(add(loop.first, multiply(end, difference(loop.last, loop.first))))
        self.constants[loop.name] = position
        body = (Let(Var(loop.name, INT64), position, is_constant=True), *loop.body)
        return guarded(compare(loop.first, "<=", loop.last), [For(end.name, 0, 1, 1, body)])

    def ascending(self) -> Statement:
        """Return the test that each iteration's indices on one axis are above all earlier ones."""
        low, high, earlier = map(self.variable, ("least", "greatest", "earlier"))

        def visit(access: Load, _: bool) -> Sequence[Statement]:
            index = convert(_unchecked(access.index[self.axes[0]], self.constants), INT64)
            return Assign(low, _op("min", low, index)), Assign(high, _op("max", high, index))

        extremes = {low.name, high.name}
        sliced = _sliced(_with_visits(self.body, self.array.name, visit), extremes)
        body = (
            Let(low, const(np.iinfo(np.int64).max, INT64)),
            Let(high, earlier),
            *map_statements(sliced, functools.partial(self.at_its_ends, extremes=extremes)),
            If(_op("<=", low, earlier), (Assign(self.verdict, const(False, BOOL)),)),
            Assign(earlier, high),
        )
        return CompoundStatement((Let(earlier, const(-1, INT64)), self.pass_over_loop(body)))

    @property
    def mark_count(self) -> Expr:
        return multiply(1, *(p.Max((1, self.array.shape[axis])) for axis in self.axes))

    @property
    def marks(self) -> Buffer:
        return Buffer(
            f"{self.array.name}'{self.loop.name}'marks", _MARK, (p.Min((self.mark_count, _MOST_MARKS)),), (1,)
        )

    def without_repeats(self) -> Statement:
        """Return the test that marks each element with the iteration that uses it."""
        number = Index(multiply(2, add(difference(p.Variable(self.loop.name), self.loop.first), 1)))
        read, written = (convert(Index(add(number.expr, bit)), _MARK) for bit in (0, 1))
        mark, fail = self.variable("mark", _MARK), Assign(self.verdict, const(False, BOOL))

        def visit(access: Load, is_write: bool) -> Sequence[Statement]:
            position = convert(access.index[self.axes[0]], INT64)
            for axis in self.axes[1:]:
                scaled = _op("*", position, Index(self.array.shape[axis]))
                position = _op("+", scaled, convert(access.index[axis], INT64))
            place = Load(self.marks, (position,), _MARK, is_affine=False)
            is_free = _op("or", _op("==", mark, const(0, _MARK)), _op("==", mark, read))
            if is_write:
                by_another: Statement = fail
            else:
                was_written = _op("!=", _op("&", mark, const(1, _MARK)), const(0, _MARK))
                by_another = If(was_written, (fail,), (Assign(place, const(_READ_BY_SEVERAL, _MARK)),))
            taken = If(_op("!=", mark, written), (by_another,))
            return [
                CompoundStatement(
                    (Let(mark, place), If(is_free, (Assign(place, written if is_write else read),), (taken,)))
                )
            ]

        body = _sliced(_with_visits(self.body, self.array.name, visit), {self.marks.name, self.verdict.name})
        element = p.Variable(f"{self.array.name}'element")
        clear = Assign(Load(self.marks, (Index(element),), _MARK), const(0, _MARK))
        return CompoundStatement(
            (For(element.name, 0, add(self.mark_count, -1), 1, (clear,)), self.pass_over_loop(body))
        )

    def statements(self, may_mark: bool, must_pay: bool) -> list[Statement]:
        def run(test: Statement, times: int, *needs: Expr) -> list[Statement]:
            pays = compare(total_work([self.loop]), ">", multiply(times, total_work([test]))) if must_pay else TRUE
            return [Assign(self.verdict, condition(all_of([*needs, pays]))), If(self.verdict, (test,))]

        first = run(self.ascending(), _TIMES_THE_FIRST)
        if not may_mark:
            return first
        fits = (
            compare(count, "<=", _MOST_MARKS)
            for count in (self.mark_count, difference(self.loop.last, self.loop.first))
        )
        return [*first, If(_op("not", self.verdict), tuple(run(self.without_repeats(), _TIMES_THE_SECOND, *fits)))]


@dataclass(frozen=True)
class Inspection:
    """The inspectors of one loop. `verdict` holds after them if it is parallel, and is None if none can show that."""

    statements: tuple[Statement, ...] = ()
    verdict: Value | None = None
    allocations: tuple[Allocation, ...] = ()
    notes: tuple[str, ...] = ()


def inspection_of(loop: For, has_all_extents: Set[str], sizes: Set[str], must_pay: bool) -> Inspection:
    """Return the inspectors of the arrays that a loop stores into. With `must_pay`, a costly one gives up at once."""
    stores = (s.target for s in statements_in(loop.body) if isinstance(s, (Assign, Atomic)))
    arrays = dict.fromkeys(s.buffer for s in stores if isinstance(s, Load) and s.buffer.name in loop.inspected)
    if scalars := loop.inspected & (changed_in(loop.body) - {array.name for array in arrays}):
        return Inspection(notes=(f"{loop.name} runs in order, since its iterations share {min(scalars)}",))
    statements: list[Statement] = []
    verdicts: list[Value] = []
    allocations = []
    for array in arrays:
        verdict = Var(f"{array.name}'{loop.name}'is_unshared", BOOL)
        inspector = _Inspector(loop, array, verdict)
        if not inspector.axes:
            return Inspection(notes=(f"{loop.name} runs in order, since no index of {array.name} varies with it",))
        may_mark = array.name in has_all_extents and variables(*array.shape) <= sizes
        allocations += [Allocation(inspector.marks)] * may_mark
        statements += [Let(verdict, const(False, BOOL)), *inspector.statements(may_mark, must_pay)]
        verdicts.append(verdict)
    pays = " pays, and" * must_pay
    notes = (
        f"{loop.name} is parallel if a test in front of it{pays} finds no element of {a.name} shared" for a in arrays
    )
    return Inspection(tuple(statements), _op("and", *verdicts or [const(True, BOOL)]), tuple(allocations), tuple(notes))


class _Placement:
    def __init__(self, program: Program, has_all_extents: Set[str]) -> None:
        self.program, self.has_all_extents = program, has_all_extents
        self.allocations: dict[str, Allocation] = {}
        self.notes: dict[str, None] = {}

    def inspected(self, loop: For) -> tuple[Sequence[Statement], For]:
        """Return the inspectors of a group loop, and the loop as it runs after them."""
        if not loop.inspected:
            return (), loop
        found = inspection_of(loop, self.has_all_extents, self.program.integers, must_pay=True)
        self.allocations |= {allocation.buffer.name: allocation for allocation in found.allocations}
        self.notes |= dict.fromkeys(found.notes)
        return found.statements, replace(
            loop, is_parallel_if=found.verdict, tag=loop.tag if found.verdict else SEQUENTIAL
        )

    def block(self, body: Iterable[Statement]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and statement.tag.kind is TagKind.GROUP:
                tests, loop = self.inspected(replace(statement, body=map_statements(statement.body, _in_order)))
                yield CompoundStatement((*tests, loop)) if tests else loop
            elif isinstance(statement, For):
                yield from self.outside_if_invariant(statement)
            elif isinstance(statement, (If, CompoundStatement)):
                yield map_blocks(statement, self.block)
            else:
                yield statement

    def outside_if_invariant(self, loop: For) -> Sequence[Statement]:
        """Move the inspectors out of a loop, such as one over time steps, that leaves their indices alone."""
        changed, may_be_left = changed_in([loop]), any(map(exit_test, loop.body))
        moved: list[Statement] = []
        body: list[Statement] = []
        for statement in self.block(loop.body):
            *tests, last = (
                statement.body if isinstance(statement, CompoundStatement) and statement.body else [statement]
            )
            is_invariant = changed.isdisjoint(names_used(tests) - changed_in(tests))
            is_new = _verdicts(tests).isdisjoint(_verdicts(moved))
            if isinstance(last, For) and last.is_parallel_if and is_invariant and is_new and not may_be_left:
                moved, statement = [*moved, *tests], last
            body.append(statement)
        if not moved:
            return [replace(loop, body=tuple(body))]
        return scoped(guarded(compare(loop.first, "<=", loop.last), (*moved, replace(loop, body=tuple(body)))))


def _verdicts(tests: Iterable[Statement]) -> set[str]:
    return {statement.target.name for statement in tests if isinstance(statement, Let)}


def _in_order(loop: Statement) -> Iterable[Statement]:
    """Take its tag from an unproven loop inside a group loop, which has the threads."""
    return [replace(loop, tag=SEQUENTIAL) if isinstance(loop, For) and loop.inspected else loop]


def add_inspectors(program: Program, has_all_extents: Set[str]) -> Program:
    """Put the inspectors in front of their loops. Only the arrays `has_all_extents` can be marked."""
    if not any(statement.inspected for statement in statements_of(For, program.body)):
        return program
    placement = _Placement(program, has_all_extents)
    body = tuple(placement.block(program.body))
    allocations = (*program.allocations, *placement.allocations.values())
    return replace(program, body=body, allocations=allocations, notes=(*program.notes, *placement.notes))
