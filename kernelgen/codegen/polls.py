"""Decide where a CPU kernel polls for signals such as Ctrl-C, and how much work it counts between two polls.

Each thread has *fuel*, a count of rough operations. A *poll* subtracts from it, and looks at the clock and the
signals only when it runs out. Loops that are sure to be short do not poll, and innermost loops poll outside their
bodies, so that the C compiler can still vectorise them.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator

from kernelgen.codegen.nodes import (
    FOREIGN,
    SHORT_CIRCUIT,
    Assign,
    Atomic,
    Break,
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
    Verbatim,
    declared_in,
    exit_test,
    nested_statements,
    outside_loops,
    own_values,
    subvalues,
)
from kernelgen.ir.expr import variables
from kernelgen.ir.functions import FUNCTIONS
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.linear import difference, step_along
from kernelgen.ir.tags import TagKind

# A thread's full supply. It lasts a millisecond or two, and a fifth of a second if every load misses the caches.
FUEL = 2**22
# A loop with no more work than this is counted as a part of the body around it.
_SHORT_LOOP_COST = 2**14
# With no more work than this for each element, a loop along an array runs at about the speed of memory.
_LIGHT_ELEMENT_COST = 32
_FUNCTION_COST = 24
# Threads may all be waiting for one cache line.
_ATOMIC_COST = 256
_COSTLY_OPERATIONS = frozenset({*FUNCTIONS, "**", "//", "%"} - {"abs", "fabs", "real", "imag", "conj", "fma"})
# The user's C may take any time. This assumes that it takes under a millisecond.
_USER_CODE_COST = 2**14


class Polling(enum.Enum):
    """Where a loop polls."""

    NEVER = enum.auto()
    BEFORE_THE_LOOP = enum.auto()
    EACH_ITERATION = enum.auto()
    # The loop is strip-mined: an outer loop runs it on one range of iterations at a time.
    EACH_STRIP = enum.auto()
    # As EACH_STRIP, for a loop around rows of equal length. No poll stands between the two, so that the C compiler can
    # still interchange them, or unroll and jam.
    EACH_STRIP_OF_ROWS = enum.auto()


def most_iterations(loop: For) -> int | None:
    """Return a constant bound on a loop's trip count, if its bounds show one."""
    distances = [difference(last, first) for first in loop.lower_bounds for last in loop.upper_bounds]
    if loop.span:
        distances.append(loop.span[1] - loop.span[0])
    constant = [distance for distance in distances if isinstance(distance, int)]
    return max(0, min(constant) // loop.step + 1) if constant else None


def is_while_loop(loop: For) -> bool:
    return bool(loop.last == ENDLESS - 1)


def _may_break(body: Iterable[Statement]) -> bool:
    """Return whether a loop with this body can end early. The user's C may hold a `break`."""
    return any(isinstance(statement, (Break, Verbatim)) for statement in outside_loops(body))


def _unconditional_loads(value: Value) -> Iterator[Load]:
    """Yield the loads that every evaluation of a value makes."""
    if isinstance(value, Load) and not value.mask:
        yield value
        for axis in value.index:
            yield from _unconditional_loads(axis)
    elif isinstance(value, Op):
        always_evaluated = value.args[:1] if value.name in SHORT_CIRCUIT else value.args
        for operand in always_evaluated:
            yield from _unconditional_loads(operand)
        if value.name == "select":
            # As in the index of an array that may be empty, which is checked either way.
            yield from set(_unconditional_loads(value.args[1])).intersection(_unconditional_loads(value.args[2]))


def walks_an_array(loop: For) -> bool:
    """Return whether each iteration touches a new element of some array, whose size then bounds the trip count."""
    # The induction variables: those that hold the loop's variable plus an offset.
    induction_variables = {loop.name}

    def advances(value: Value) -> bool:
        match value:
            case Index(expr):
                return step_along(expr, loop.name) not in (None, 0)
            case Var(name):
                return name in induction_variables
            case Op("+", terms):
                return sum(map(advances, terms)) == 1
            case Op("select", (_, *choices)):
                return all(map(advances, choices))
        return False

    for statement in loop.body:
        loads = (load for value in own_values(statement) for load in _unconditional_loads(value))
        if any(advances(axis) for load in loads for axis in load.index):
            return True
        if isinstance(statement, (Assign, Let)) and isinstance(statement.target, Var):
            if advances(statement.value):
                induction_variables.add(statement.target.name)
            else:
                induction_variables.discard(statement.target.name)
    return False


class PollPlanner:
    """Decides where the loops of a program and of its subroutines poll."""

    def __init__(self, program: Program) -> None:
        self.subroutines = {FOREIGN + subroutine.name: subroutine for subroutine in program.subroutines}
        # By the identity of a body: the body, which is kept alive so that no other takes its identity, and its summary.
        self._summaries: dict[int, tuple[tuple[Statement, ...], int, bool]] = {}

    def cost(self, body: tuple[Statement, ...]) -> int:
        """Return the work of one run of some statements, without that of the loops which poll for themselves."""
        return self._summary(body)[0]

    def polls(self, body: tuple[Statement, ...]) -> bool:
        """Return whether some statements hold a loop that polls, or call a subroutine that does."""
        return self._summary(body)[1]

    def polling(self, loop: For, is_nested: bool) -> Polling:
        """Choose where a sequential loop polls. `is_nested` says whether a loop is around it."""
        if self.is_short(loop):
            return Polling.NEVER
        if is_while_loop(loop) or _may_break(statement for statement in loop.body if not exit_test(statement)):
            return Polling.EACH_ITERATION
        has_exit = any(map(exit_test, loop.body))
        if self.polls(loop.body):
            return Polling.EACH_STRIP_OF_ROWS if not has_exit and self._has_equal_rows(loop) else Polling.EACH_ITERATION
        if has_exit:
            return Polling.EACH_STRIP
        cost, count = self.cost(loop.body), most_iterations(loop)
        if count is not None and count * cost <= FUEL:
            return Polling.BEFORE_THE_LOOP
        # Setting up strips would slow short rows, such as those of a sparse matrix.
        is_light_row = is_nested and cost <= _LIGHT_ELEMENT_COST * loop.step and walks_an_array(loop)
        return Polling.BEFORE_THE_LOOP if is_light_row else Polling.EACH_STRIP

    def rows(self, loop: For) -> list[For]:
        """Return the loops directly inside a loop that would poll once, before they start."""
        inner = (
            statement
            for statement in loop.body
            if isinstance(statement, For) and statement.tag.kind is not TagKind.GROUP
        )
        innermost = (row for row in inner if not self.polls(row.body))
        return [row for row in innermost if self.polling(row, is_nested=True) is Polling.BEFORE_THE_LOOP]

    def _has_equal_rows(self, loop: For) -> bool:
        """Return whether the only thing that polls in a loop is one row, as long in each iteration."""
        rows = self.rows(loop)
        if len(rows) != 1 or self.polls(tuple(statement for statement in loop.body if statement is not rows[0])):
            return False
        return variables(rows[0].first, rows[0].last).isdisjoint({loop.name, *declared_in(loop.body)})

    def is_short(self, loop: For) -> bool:
        """Return whether a loop is sure to do so little work that it need not poll."""
        count = most_iterations(loop)
        return count is not None and count * self.cost(loop.body) <= _SHORT_LOOP_COST and not self.polls(loop.body)

    def _summary(self, body: tuple[Statement, ...]) -> tuple[int, bool]:
        """Return `cost` and `polls` of some statements, and cache them."""
        if id(body) not in self._summaries:
            parts = [*map(self._statement_summary, body), *map(self._value_summary, self._own_values(body))]
            self._summaries[id(body)] = body, 1 + sum(cost for cost, _ in parts), any(polls for _, polls in parts)
        return self._summaries[id(body)][1:]

    @staticmethod
    def _own_values(body: Iterable[Statement]) -> Iterator[Value]:
        return subvalues(*(value for statement in body for value in own_values(statement)))

    def _statement_summary(self, statement: Statement) -> tuple[int, bool]:
        """Return the cost of a statement without that of its own values, and whether it polls."""
        match statement:
            case For() if self.is_short(statement):
                return (most_iterations(statement) or 0) * self.cost(statement.body), False
            case For():
                return 0, True
            case If(_, then, otherwise):
                return max(self.cost(then), self.cost(otherwise)), self.polls(then) or self.polls(otherwise)
            case Atomic():
                return _ATOMIC_COST, False
            case Verbatim():
                return _USER_CODE_COST, False
        return self._summary(nested) if (nested := nested_statements(statement)) else (0, False)

    def _value_summary(self, value: Value) -> tuple[int, bool]:
        """Return the cost of a value without that of its operands, and whether it polls."""
        if not isinstance(value, Op):
            return int(isinstance(value, Load)), False
        if value.name in self.subroutines:
            return self._summary(self.subroutines[value.name].body)
        if value.name.startswith(FOREIGN):
            return _USER_CODE_COST, False
        return _FUNCTION_COST * value.lanes if value.name in _COSTLY_OPERATIONS else 1, False
