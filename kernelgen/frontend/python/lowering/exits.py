"""Returns and exceptions. The kernel reports in its `status` by which of them the function was left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pymbolic.primitives as p

from kernelgen.errors import Place
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import INT64
from kernelgen.frontend.python.lowering.pending import LoopScope, require_all
from kernelgen.frontend.python.lowering.recipes import Recipe
from kernelgen.frontend.python.lowering.results import Part
from kernelgen.frontend.python.lowering.values import Value
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import Checked, Expr, InBounds
from kernelgen.ir.faults import Fault
from kernelgen.ir.linear import FALSE, TRUE, compare, simplify
from kernelgen.polyhedra.region import Region

if TYPE_CHECKING:
    from kernelgen.frontend.python.lowering.writer import Writer

# The room that the first call gives to an extent which only data bounds.
FIRST_CAPACITY = 64

# The class of an exception, or a function that makes one.
MakeError = Callable[..., BaseException]


@dataclass(frozen=True)
class Exit:
    """One place at which the function returns or raises."""

    # Gives the result; or, if there is an `error`, the arguments from which that makes the exception.
    value: Recipe
    place: Place
    error: MakeError | None = None
    # The result as emitted C returns it. None for a view, or anything else that only Python can make.
    parts: tuple[Part, ...] | None = None
    # The exception as emitted C reports it.
    fault: Fault | None = None


class TooSmall(Exception):
    """A buffer needs more room than this capacity gave it. The call is made again."""

    def __init__(self, capacity: str, needed: int = 0) -> None:
        self.capacity, self.needed = capacity, needed


class Exits:
    """Emits a function's returns, exceptions and run-time checks, and keeps the table of its exits.

    An exception sets `status`, which all later instructions test. That makes the iterations of a loop depend on each
    other. So with the setting `defers_errors`, a failed check of an index or of arithmetic in a loop only flags the
    call, which runs on. The dispatcher then restores the arguments, and calls a version that does not defer, to raise
    as CPython would.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        # The exit that leaves the status at 0 is the first return outside all loops.
        self.by_status: dict[int, Exit] = {}
        self.status: p.Variable | None = None
        # The variables that hold the values of deferred checks. They are computed even if nothing reads them.
        self.deferred_checks: set[str] = set()
        # Sets of iterations and sizes at which a check fails whatever the data.
        self.failures: list[Region] = []
        self.could_defer_raises = False
        self._status_writes = 0
        # In a prange loop that runs in order: the status of the first iteration that failed.
        self._first_failure: p.Variable | None = None

    @property
    def may_defer_errors(self) -> bool:
        return self.writer.settings.defers_errors and bool(self.writer.scope.loops)

    def _set_status(self, code: Expr, guards_rest: bool) -> None:
        """Assign the status. With `guards_rest`, all that is emitted later runs only while it is zero."""
        writer = self.writer
        if self.status is None:
            self.status = writer.new_variable("status", INT64, is_mutable=True, loops=())
        writer.emit(self.status, code)
        self._status_writes += 1
        is_running = p.Comparison(self.status, "==", 0)
        if guards_rest and is_running not in writer.running:
            writer.running += (is_running,)

    def fault(self, exception: MakeError, message: str) -> Fault:
        """Return the IR's description of an exception at the current place."""
        return Fault(message, self.writer.place, exception.__name__ if isinstance(exception, type) else "")

    def defer(self, check: Checked | InBounds, stem: str) -> p.Variable:
        """Emit a check that does not stop the function, and return the variable that holds its value."""
        variable = self.writer.new_variable(stem, INT64)
        self.writer.emit(variable, check)
        self.deferred_checks.add(variable.name)
        return variable

    def leave(
        self,
        value: Value,
        error: MakeError | None = None,
        guards_rest: bool = False,
        exception: type[BaseException] | None = None,
    ) -> None:
        """Emit `return value`, or `raise error(*value)`. `exception` is the class of that, if `error` is no class.

        `guards_rest` is for an exit in the middle of a block, which the control flow does not take into account.
        """
        writer = self.writer
        start = len(writer.instructions)
        with writer.where(compare(self._first_failure, "<=", 0) if self._first_failure else TRUE):
            recipe = writer.results.recipe(value)
        if writer.parallel_loops and not error:
            raise Unsupported("a prange loop cannot be left by return, since its iterations run at once")
        if writer.parallel_loops and len(writer.instructions) > start and not self._first_failure:
            raise Unsupported("an exception in a prange loop can only have constants in its message")
        needs_status = error or writer.scope.loops or 0 in self.by_status
        code = 1 + max(self.by_status, default=0) if needs_status else 0
        fault = self.fault(exception or error, "an exception is raised") if error else None
        self.by_status[code] = Exit(recipe, writer.place, error, writer.results.parts.get(recipe), fault)
        if code:
            self._set_status(code, guards_rest or bool(writer.scope.loops))

    def check(
        self,
        fails: Expr,
        error: MakeError,
        *values: Value,
        may_defer: bool = False,
        exception: type[BaseException] | None = None,
    ) -> None:
        """Emit `if fails: raise error(*values)`, unless the sizes rule that out.

        `may_defer` says that what follows is safe to run even if the check fails. `exception` is as for `leave`.
        """
        writer, sizes = self.writer, self.writer.sizes
        if sizes.is_index(fails):
            fails = sizes.linear(simplify(fails))
            if fails == FALSE or sizes.holds(p.LogicalNot(fails), writer.scope.domain):
                return
            if sizes.is_affine(fails) and not writer.scope.predicates:
                self.failures.append(writer.scope.domain & region_of(fails))
        message = values[0] if values and isinstance(values[0], str) else "an index is out of bounds"
        if may_defer and self.may_defer_errors and not sizes.is_affine(fails):
            self.defer(Checked(0, fails, self.fault(error, message)), "check")
            return
        with writer.where(fails):
            if exception and writer.parallel_loops and writer.settings.defers_errors:
                # Threads cannot leave the message's values behind, so the run in order must find them.
                self.defer(Checked(0, TRUE, self.fault(exception, message)), "check")
                error, values = exception, (message,)
            self.leave(values, error, guards_rest=True, exception=exception)

    def check_arithmetic(self, fails: Expr, error: MakeError, message: str) -> None:
        """Emit a check that may be deferred, unless the checks of arithmetic are turned off."""
        if self.writer.settings.checks_arithmetic:
            self.check(fails, error, message, may_defer=True)

    @contextmanager
    def around_loop(self) -> Iterator[None]:
        """Enclose the lowering of a loop. If the function may be left in it or before it, all of it tests the status.

        One instruction that did not would keep a `while` loop running, whose own exit is then never taken.
        """
        start = len(self.writer.instructions)
        yield
        require_all(self.writer.instructions[start:], self.writer.running)

    @contextmanager
    def private_status(self, outer: LoopScope) -> Iterator[list[p.Variable]]:
        """Privatise the status in the body of a parallel loop, so that an iteration that fails stops no other.

        `outer` is the scope around the loop. If an iteration can fail, the list that is yielded ends up holding the
        variable that combines their statuses, for `propagate`.
        """
        writer = self.writer
        status, running, writes, start, scope = (
            self.status,
            writer.running,
            self._status_writes,
            len(writer.instructions),
            writer.scope,
        )
        in_order = not writer.settings.defers_errors
        self.status = private = writer.new_variable("iteration_status", INT64, is_mutable=True)
        failure = writer.new_variable(
            "failure", INT64, is_accumulator=not in_order, is_mutable=in_order, loops=outer.loops
        )
        self._first_failure = failure if in_order else None
        failures: list[p.Variable] = []
        yield failures
        self.status, writer.running, self._first_failure = status, running, None
        if self._status_writes == writes:
            return
        self._status_writes = writes
        failures.append(failure)
        with writer.within(scope):
            writer.emit(private, 0)
            writer.move_last_to(start)
            if in_order:
                writer.emit(failure, p.If(compare(failure, ">", 0), failure, private))
            else:
                writer.emit(failure, private, accumulates="max")

    def propagate(self, failure: Expr) -> None:
        """After a parallel loop, leave the function with the combined status of its iterations, if one has failed."""
        with self.writer.where(p.Comparison(failure, ">", 0)):
            self._set_status(failure, guards_rest=True)
