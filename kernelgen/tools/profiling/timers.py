"""The C printer that puts timers around loop nests. It changes no loop.

One timer runs at any time: entering a nest stops the one around it. So a timer's time excludes that of the timers
inside it. Only the calling thread reads the clock, outside the parallel regions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from kernelgen.codegen.nodes import (
    DeviceCall,
    For,
    Program,
    Statement,
    exit_test,
    has_group_loops,
    outside_loops,
    statements_in,
    values_in,
)
from kernelgen.codegen.plain import SimdLoop
from kernelgen.codegen.polls import is_while_loop
from kernelgen.ir.tags import TagKind
from kernelgen.target.c import Line
from kernelgen.target.interrupts import InterruptiblePrinter
from kernelgen.target.statements import Source, indented

# The C function that copies four doubles for each timer to its argument, and clears the timers.
READ_TIMERS = "kg_read_timers"
_PROTOTYPES = """static void kg_run_timer(int timer, int is_entry);
static void kg_note_threads(int timer, int has_threads);
static void kg_note_step(int timer);"""
# It stands at the end of the file, where the names in time.h cannot clash with the user's.
_DEFINITIONS = """
#include <time.h>
static _Thread_local struct {{ double seconds, entries, threaded, steps; }} kg_timers[{count}];
static _Thread_local struct timespec kg_timer_start;
static _Thread_local int kg_running_timer;

static __attribute__((noinline)) void kg_run_timer(int timer, int is_entry)
{{
  struct timespec now;
#ifdef CLOCK_MONOTONIC
  clock_gettime(CLOCK_MONOTONIC, &now);
#else
  timespec_get(&now, TIME_UTC);
#endif
  kg_timers[kg_running_timer].seconds +=
    (double)(now.tv_sec - kg_timer_start.tv_sec) + 1e-9 * (double)(now.tv_nsec - kg_timer_start.tv_nsec);
  kg_timers[timer].entries += is_entry;
  kg_running_timer = timer, kg_timer_start = now;
}}

static __attribute__((unused)) void kg_note_threads(int timer, int has_threads)
{{
  kg_timers[timer].threaded += has_threads;
}}

static __attribute__((unused)) void kg_note_step(int timer)
{{
  kg_timers[timer].steps += 1;
}}

__attribute__((visibility("default"))) void {read}(double *readings)
{{
  __builtin_memcpy(readings, kg_timers, sizeof kg_timers);
  __builtin_memset(kg_timers, 0, sizeof kg_timers);
  kg_running_timer = 0;
}}
"""


@dataclass(frozen=True)
class Timer:
    """The timer of the loops that do the work of the written instructions `sources`, inside the timer `parent`."""

    sources: frozenset[str]
    parent: Timer | None = None


# The timer of all that is in no nest.
OUTSIDE = Timer(frozenset())


@dataclass
class TimedCode:
    """What is known of the code under a timer. `around` has the scheduled loops around it."""

    around: tuple[str, ...] = ()
    has_threads: bool = False
    has_vectors: bool = False


def _sources(loop: For) -> frozenset[str]:
    return frozenset[str]().union(*(each.sources for each in statements_in([loop]) if isinstance(each, For)))


def _holds_several_nests(loop: For) -> bool:
    """Return whether a loop runs in order around nests that do different work, as a time loop does."""
    if loop.tag.kind is TagKind.GROUP or isinstance(loop, SimdLoop):
        return False
    inner = [each for each in outside_loops(loop.body) if isinstance(each, For) and _sources(each)]
    return len(set(map(_sources, inner))) > 1 or any(map(_holds_several_nests, inner))


def _has_vectors(loop: For) -> bool:
    is_marked = any(isinstance(each, SimdLoop) for each in statements_in([loop]))
    return is_marked or any(value.lanes > 1 for value in values_in([loop]))


def has_several_threads(launch: DeviceCall) -> bool:
    return any(count != 1 for count in (*launch.groups, *launch.lanes))


def features_of(program: Program) -> tuple[frozenset[str], frozenset[str]]:
    """Return the ids of the written instructions that a program runs on threads, and of those in loops with vectors."""
    loops = [each for each in statements_in(program.body) if isinstance(each, For)]
    launches = [each for each in statements_in(program.body) if isinstance(each, DeviceCall)]
    threaded = [_sources(loop) for loop in loops if loop.tag.kind is TagKind.GROUP]
    threaded += (launch.sources for launch in launches if has_several_threads(launch))
    vectorised = (_sources(loop) for loop in loops if not _holds_several_nests(loop) and _has_vectors(loop))
    return frozenset[str]().union(*threaded), frozenset[str]().union(*vectorised)


class TimingPrinter(InterruptiblePrinter):
    """Times the outermost nests, and the nests in each loop that holds several, unless its timer is in `undivided`."""

    def __init__(self, program: Program, undivided: Collection[Timer]) -> None:
        super().__init__(program)
        self._undivided = undivided
        # A probe's time is no nest's, and a subroutine's is its caller's.
        self._timed_programs = program, program.after_probe
        # The timers in the order of their numbers.
        self.timers: dict[Timer, TimedCode] = {OUTSIDE: TimedCode()}
        self._running = OUTSIDE
        self._around: tuple[str, ...] = ()
        self._may_add_timers = True
        self.add_definition("kg_run_timer", _PROTOTYPES)

    def _number(self, timer: Timer) -> int:
        return list(self.timers).index(timer)

    def _is_timed(self) -> bool:
        return any(self.program is each for each in self._timed_programs)

    def statement(self, statement: Statement) -> Iterator[str]:
        if not (isinstance(statement, For) and self._may_add_timers and self._is_timed()):
            yield from super().statement(statement)
            return
        outer, around, sources = self._running, self._around, _sources(statement)
        timer = Timer(sources, outer) if sources and sources != outer.sources else outer
        code = self.timers.setdefault(timer, TimedCode(around))
        is_divided = timer not in self._undivided and _holds_several_nests(statement)
        if sources and not is_divided:
            code.has_threads |= has_group_loops([statement])
            code.has_vectors |= _has_vectors(statement)
        if is_divided and timer is not outer and is_while_loop(statement):
            exits, step = tuple(takewhile(exit_test, statement.body)), Line(f"kg_note_step({self._number(timer)});")
            statement = replace(statement, body=(*exits, step, *statement.body[len(exits) :]))

        self._running, self._around, self._may_add_timers = timer, (*around, statement.name), is_divided
        lines = list(super().statement(statement))
        self._running, self._around, self._may_add_timers = outer, around, True
        if timer is outer:
            yield from lines
        else:
            start, stop = f"kg_run_timer({self._number(timer)}, 1);", f"kg_run_timer({self._number(outer)}, 0);"
            yield from ["{", *indented([start, *lines, stop]), "}"]

    def parallel_region(
        self, nest: Sequence[For], clauses: str, before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> Iterator[str]:
        if self._is_timed():
            # The only clause so far is the `if` by which a run decides on threads.
            yield f"kg_note_threads({self._number(self._running)}, {clauses.removeprefix(' if') or 1});"
        yield from super().parallel_region(nest, clauses, before, after)

    def source(self, function: str, linkage: str = "", caller: str = "") -> Source:
        source = super().source(function, linkage, caller)
        definitions = _DEFINITIONS.format(count=len(self.timers), read=READ_TIMERS)
        return Source(source.code + definitions, source.header)
