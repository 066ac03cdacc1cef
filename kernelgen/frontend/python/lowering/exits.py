"""The ways out of a function: returns, and exceptions. The kernel reports which one it took."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pymbolic.primitives as p

from kernelgen.errors import Place
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import INT64
from kernelgen.frontend.python.lowering.results import Part, Recipe, Results
from kernelgen.frontend.python.lowering.values import Number, Value
from kernelgen.frontend.python.lowering.writer import Draft, Scope, Settings, Writer
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import Expr, TypeCast
from kernelgen.ir.linear import FALSE, simplify
from kernelgen.polyhedra.region import Region

FIRST_CAPACITY = 64


@dataclass(frozen=True)
class Exit:
    """`value` gives what is returned; or, with `error`, the arguments from which that makes the exception."""

    value: Recipe
    place: Place
    error: Callable[..., BaseException] | None = None
    # None if it returns a view, or anything else that only Python can make.
    parts: tuple[Part, ...] | None = None


class TooSmall(Exception):
    """A buffer needs more room than this capacity gave it. The call is made again."""

    def __init__(self, capacity: str, needed: int = 0) -> None:
        self.capacity, self.needed = capacity, needed


class MustStopAtOnce(Exception):
    """This nest put off its arithmetic errors, and turned out not to allow that. The lowering starts again."""


@dataclass
class _Outermost:
    """In a nest whose accesses do not depend on data, arithmetic errors are counted, and raised at its end.
    So its loops have no exit, and can be vectors or threads."""

    may_defer: bool
    deferred: list[tuple[Expr, Callable[..., BaseException], tuple[Value, ...], Place]] = field(default_factory=list)
    has_hazard: bool = False


class ExitWriter(Writer):
    def __init__(self, settings: Settings, prompt_nests: set[object]) -> None:
        super().__init__(settings)
        self.prompt_nests = prompt_nests
        self.results = Results(self)
        # By the value of `status`. The one that leaves it at 0 is the first return outside all loops.
        self.exits: dict[int, Exit] = {}
        self.status: Expr | None = None
        self.stops = 0
        # The iterations and sizes at which a check fails whatever the data.
        self.failures: list[Region] = []
        self.capacities: list[str] = []
        self._outermost: _Outermost | None = None

    def note_hazard(self) -> None:
        if self._outermost:
            self._outermost.has_hazard = True

    def _stop(self, code: Expr, is_sudden: bool) -> None:
        """What is written next must look at the status, if this is sudden."""
        self.status = self.status or self.variable("status", INT64, is_mutable=True, loops=())
        self.emit(self.status, code)
        self.stops += 1
        self.note_hazard()
        if is_sudden and (going := p.Comparison(self.status, "==", 0)) not in self.running:
            self.running += (going,)

    def leave(self, value: Value, error: Callable[..., BaseException] | None = None, is_sudden: bool = False) -> None:
        start = len(self.drafts)
        recipe = self.results.recipe(value)
        if self.parallel_loops and (not error or len(self.drafts) > start):
            raise Unsupported(
                "an exception in a prange loop can only have constants in its message"
                if error
                else "a prange loop cannot be left by return, since its iterations run at once"
            )
        is_plain = not (error or self.scope.loops or 0 in self.exits)
        code = 0 if is_plain else 1 + max(self.exits, default=0)
        self.exits[code] = Exit(recipe, self.place, error, self.results.parts.get(recipe))
        if code:
            self._stop(code, is_sudden or bool(self.scope.loops))

    def check(self, fails: Expr, error: Callable[..., BaseException], *values: Value, may_wait: bool = False) -> None:
        """Raise `error(*values)` where a condition holds."""
        if self.sizes.is_index(fails):
            fails = self.sizes.linear(simplify(fails))
            if fails == FALSE or self.sizes.holds(p.LogicalNot(fails), self.scope.domain):
                return
            if self.sizes.is_affine(fails) and not self.scope.predicates:
                self.failures.append(self.scope.domain & region_of(fails))
        nest = self._outermost
        if may_wait and nest and nest.may_defer and not self.sizes.is_affine(fails):
            count = self.variable("errors", INT64, is_accumulator=True, loops=())
            self.emit(count, TypeCast(INT64, fails), accumulates="sum")
            nest.deferred.append((count, error, values, self.place))
            return
        with self.within(self.under(self.scope, fails)):
            self.leave(values, error, is_sudden=True)

    def check_arithmetic(self, fails: Expr, error: Callable[..., BaseException], message: str) -> None:
        if self.settings.checks_arithmetic:
            self.check(fails, error, message, may_wait=True)

    def capacity(self, extent: Expr) -> Expr:
        self.capacities.append(name := self.fresh("capacity"))
        room = self.sizes.parameter(name, FIRST_CAPACITY)
        needed = self.variable_for(Number(extent), "needed")
        self.check(p.Comparison(needed, ">", room), TooSmall, name, *[Number(needed)] * (not self.parallel_loops))
        return room

    @contextmanager
    def loop_with_exits(self, key: object) -> Iterator[None]:
        """Around a loop of the user's. If it may stop the function, all of it looks at the status."""
        start, stops, is_outermost = len(self.drafts), self.stops, self._outermost is None
        nest = self._outermost = self._outermost or _Outermost(key not in self.prompt_nests)
        place = self.place
        yield
        if self.stops > stops:
            require_all(self.drafts[start:], self.running)
        if not is_outermost:
            return
        self._outermost = None
        if nest.deferred and nest.has_hazard:
            raise MustStopAtOnce(key)
        for count, error, values, self.place in nest.deferred:
            self.start_accumulator(start, count, "sum")
            self.check(p.Comparison(count, ">", 0), error, *values)
        self.place = place

    @contextmanager
    def status_of_its_own(self, outer: Scope) -> Iterator[list[Expr]]:
        """Inside a parallel loop, whose `outer` scope is given. An iteration that fails does not stop the others.

        The list that this gives holds the accumulator of the statuses, if there is need for one.
        """
        status, running, stops, start = self.status, self.running, self.stops, len(self.drafts)
        self.status = own = self.variable("iteration_status", INT64, is_mutable=True)
        scope = self.scope
        failures: list[Expr] = []
        yield failures
        self.status, self.running = status, running
        if self.stops > stops:
            self.stops = stops
            with self.within(scope):
                self.emit(own, 0)
                self.drafts.insert(start, self.drafts.pop())
                failures.append(self.variable("failure", INT64, is_accumulator=True, loops=outer.loops))
                self.emit(failures[0], own, accumulates="max")

    def pass_on(self, failure: Expr) -> None:
        with self.within(self.under(self.scope, p.Comparison(failure, ">", 0))):
            self._stop(failure, is_sudden=True)


def require_all(drafts: Sequence[Draft], predicates: Sequence[Expr]) -> None:
    for draft in drafts:
        for predicate in reversed(predicates):
            draft.require(predicate)
