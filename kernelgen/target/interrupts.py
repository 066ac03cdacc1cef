"""The C printer for kernels that run inside Python: their loops poll for signals, and stop if a handler raises.

`codegen/polls.py` decides where, and explains fuel and strips. `runtime/c_signals.py` has the C functions that the
polls call. A *row* is an innermost loop that needs only one poll, before it starts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.nodes import INT64, For, If, Index, Op, Program, exit_test
from kernelgen.codegen.plain import SimdLoop
from kernelgen.codegen.polls import FUEL, Polling, PollPlanner, is_while_loop, most_iterations
from kernelgen.ir.expr import Expr
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.linear import add, difference
from kernelgen.ir.tags import TagKind
from kernelgen.target import openmp
from kernelgen.target.c import CPrinter, Line
from kernelgen.target.fragments import ATOM, SUM, Fragment
from kernelgen.target.statements import indented

_DECLARATIONS = f"""/* Polls for signals. KG_POLL is true if the kernel must stop. */
typedef struct kg_watch kg_watch;
typedef struct {{ int64_t fuel, fuel_left; int finished; }} kg_team;
__attribute__((cold, noinline)) static int64_t kg_refuel(kg_watch *);
__attribute__((noinline)) static void kg_join(kg_watch *, kg_team *, int64_t, int, int);
#define KG_FUEL {FUEL}
#define KG_POLL(cost) (__builtin_expect((kg_fuel -= (cost)) < 0, 0) && (kg_fuel = kg_refuel(kg_signals)) < 0)"""
_TEAM_SIZE = """#ifdef _OPENMP
#define KG_TEAM_SIZE omp_get_num_threads()
#else
#define KG_TEAM_SIZE 1
#endif"""

# What a poll before a loop adds for the loop around it, which then needs no poll of its own.
_ENTRY_COST = 64
# The work of starting and joining threads.
_REGION_COST = 2**12
# The work of each thread in one strip of a parallel loop. It is long, since the threads wait for each other after it.
_PARALLEL_STRIP_COST = 8 * FUEL
# OpenMP has no way out of a loop, so after a stop each iteration that is left in the strip polls and does nothing.
_SKIP_COST = 2

# The function that returns the running thread's message of `check_finite`. The next part then starts a new one.
TAKE_MESSAGE = "kg_take_message"
_MESSAGE = f"""#include <stdarg.h>
#include <stdio.h>
static _Thread_local char kg_message[8192];
static _Thread_local size_t kg_message_length;
static void kg_add_to_message(const char *format, ...)
{{
  if (kg_message_length >= sizeof kg_message) return;
  va_list values;
  va_start(values, format);
  kg_message_length += vsnprintf(kg_message + kg_message_length, sizeof kg_message - kg_message_length, format, values);
  va_end(values);
}}
const char *{TAKE_MESSAGE}(void)
{{
  kg_message_length = 0;
  return kg_message;
}}"""


def _one_strip(loop: For) -> For:
    """Return a loop with the bounds of its current strip. `_strip_loop` declares those."""
    return replace(loop, first=p.Variable(f"{loop.name}'from"), last=p.Variable(f"{loop.name}'to"))


class InterruptiblePrinter(CPrinter):
    """Prints C whose long loops poll. A program that has such loops takes the parameter `kg_signals`."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.planner = PollPlanner(program)
        # The probe takes the kernel's parameters, and may have long loops where the kernel has none.
        versions = (program, program.probe, program.after_probe)
        self.has_polls = any(version and self.planner.polls(version.body) for version in versions)
        if self.has_polls:
            self.add_definition("KG_POLL", _DECLARATIONS)
        # Where a poll jumps to stop: the end of the function, or of an iteration of the parallel loop.
        self.stop_label = "kg_stopped"
        self.label_numbers = itertools.count()
        self.loop_depth = 0
        # How many of the next loops are collapsed into one parallel loop. Nothing may stand between them.
        self.collapsed_loops_left = 0
        # The row that needs no poll, since the loop around it counts its work.
        self.counted_row: For | None = None

    def leading_parameters(self) -> dict[str, str]:
        parameters = super().leading_parameters()
        if self.has_polls:
            parameters["kg_signals"] = "kg_watch *kg_signals"
        return parameters

    def computation(self) -> Iterator[str]:
        if self.has_polls:
            yield "int64_t kg_fuel = KG_FUEL;"
        yield from super().computation()
        if self.has_polls:
            yield f"{self.stop_label}:;"

    def loop(self, loop: For) -> Iterator[str]:
        is_nested = self.loop_depth > 0
        self.loop_depth += 1
        if isinstance(loop, SimdLoop):
            # A poll may jump out of its loop, which OpenMP forbids.
            polls_inside = (
                self.planner.polls(loop.body) or self.planner.polling(loop, is_nested) is Polling.EACH_ITERATION
            )
            loop = loop.in_order() if polls_inside else loop
        if self.collapsed_loops_left:
            self.collapsed_loops_left -= 1
            yield from super().loop(loop)
        elif loop is self.counted_row or self.planner.is_short(loop):
            yield from super().loop(loop)
        elif loop.tag.kind is TagKind.GROUP and not self.in_parallel_region:
            yield from self._parallel_loop(openmp.collapsed_loops(loop))
        else:
            yield from self._sequential_loop(loop, self.planner.polling(loop, is_nested))
        self.loop_depth -= 1

    def reporter(self) -> str:
        """Keep the message for the Python function that raises the error."""
        self.add_definition(TAKE_MESSAGE, _MESSAGE)
        return "kg_add_to_message("

    # Polls and strips.

    def _poll(self, cost: int | str) -> str:
        """Print the statement that subtracts `cost` from the fuel, and stops if a signal's handler has raised."""
        return f"if (KG_POLL({cost})) goto {self.stop_label};"

    def _extent(self, loop: For, at_least: int | None = None) -> str:
        """Print `last - first + 1`."""
        extent: Expr = add(difference(loop.last, loop.first), 1)
        return self.text(Index(extent if at_least is None else p.Max((at_least, extent))), ATOM)

    def _work(self, loop: For, at_least: int | None = 0) -> str:
        """Print the work of a whole loop. A vector loop's extent counts elements, not iterations."""
        return f"{math.ceil(self.planner.cost(loop.body) / loop.step)} * {self._extent(loop, at_least)}"

    def _strip_loop(self, loop: For, length: str, lines: Sequence[str]) -> Iterator[str]:
        """Yield a loop that runs `lines` for each strip of `loop`, with the bounds of `_one_strip` set."""
        strip = _one_strip(loop)
        start, end, first, last = (self.text(Index(e), SUM) for e in (strip.first, strip.last, loop.first, loop.last))
        strip_end = self.define(
            "kg_strip_end",
            self.type(INT64),
            "int64_t first, int64_t last, int64_t length",
            "return (uint64_t)last - (uint64_t)first < (uint64_t)length ? last : first + (length - 1);",
        )
        yield f"for (int64_t {start} = {first}, {end}; {start} <= {last}; {start} = {end} + 1) {{"
        yield from indented([f"{end} = {strip_end}({start}, {last}, {length});", *lines])
        yield "}"

    # Sequential loops.

    def _sequential_loop(self, loop: For, polling: Polling) -> Iterator[str]:
        cost = self.planner.cost(loop.body)
        if polling is Polling.BEFORE_THE_LOOP:
            yield self._poll(f"{_ENTRY_COST} + {self._work(loop)}")
            yield from super().loop(loop)
        elif polling is Polling.EACH_ITERATION:
            yield from self._polling_each_iteration(loop, cost)
        elif polling is Polling.EACH_STRIP:
            yield from self._polling_each_strip(loop, cost)
        else:
            yield from self._polling_each_strip_of_rows(loop, cost)

    def _polling_each_iteration(self, loop: For, cost: int) -> Iterator[str]:
        """Yield a loop whose body starts with a poll, unless the poll of a row in it counts the body's work too."""
        if cost > _ENTRY_COST or not self.planner.rows(loop):
            loop = replace(loop, body=(Line(self._poll(cost)), *loop.body))
        if is_while_loop(loop) and loop.step == 1:
            # It never reaches its bound, so the poll takes the place of that test.
            name = self.names[loop.name]
            return self.block(f"for (int64_t {name} = {self.index_text(loop.first)};; ++{name})", loop.body)
        return super().loop(loop)

    def _polling_each_strip(self, loop: For, cost: int) -> Iterator[str]:
        """Yield an innermost loop that polls after each strip. An early exit polls for the iterations that have run."""
        strip = _one_strip(loop)
        exit_label = f"kg_left_{next(self.label_numbers)}"
        iterations_run = replace(strip, last=p.Variable(loop.name))
        early_exit = (Line(self._poll(self._work(iterations_run, at_least=None))), Line(f"goto {exit_label};"))
        body = tuple(replace(s, body=early_exit) if isinstance(s, If) and exit_test(s) else s for s in loop.body)
        lines = [*super().loop(replace(strip, body=body)), self._poll(self._work(strip, at_least=None))]
        yield from self._strip_loop(loop, str(max(1, FUEL // cost) * loop.step), lines)
        if any(map(exit_test, loop.body)):
            yield f"{exit_label}:;"

    def _polling_each_strip_of_rows(self, loop: For, cost: int) -> Iterator[str]:
        """Yield a loop around one row that polls after each strip. The strips' length follows from the row's."""
        (row,) = self.planner.rows(loop)
        strip = _one_strip(loop)
        iteration_work = f"({cost} + {self._work(row)})"
        self.counted_row = row
        lines = [*super().loop(strip), self._poll(f"{iteration_work} * {self._extent(strip)}")]
        self.counted_row = None
        # Small nests are spared the division.
        body = "return (count | cost) < 1024 ? 1024 : 1 + KG_FUEL / cost;"
        rows_per_strip = self.define("kg_rows_per_strip", "int64_t", "uint64_t count, uint64_t cost", body)
        length = f"{rows_per_strip}({self._extent(loop)}, {iteration_work})"
        return self._strip_loop(loop, length if loop.step == 1 else f"{loop.step} * {length}", lines)

    # Parallel loops.

    def _parallel_loop(self, nest: Sequence[For]) -> Iterator[str]:
        """Yield the loops that threads share, in strips, so that the calling thread can stop between them."""
        body = nest[-1].body
        cost = self.planner.cost(body)
        # Uneven iterations lose by waiting for each other, so they poll for themselves and get long strips.
        threads_poll = self.planner.polls(body) or openmp.schedule(self, nest) != "static"
        iterations_per_thread = max(1, _PARALLEL_STRIP_COST // (_SKIP_COST if threads_poll else cost))
        needs_strips = math.prod(most_iterations(loop) or ENDLESS for loop in nest) > iterations_per_thread
        shared = [_one_strip(loop) for loop in nest] if needs_strips else nest

        if threads_poll:
            lines = self._region_with_polls(shared, openmp.if_clause(self, nest[0]))
        else:
            extents = " * ".join(self._extent(loop, at_least=0) for loop in shared)
            poll = self._poll(f"{_REGION_COST} + {cost} * {extents}")
            lines = [poll, *self._region(shared, openmp.if_clause(self, nest[0]))]

        if needs_strips:
            # A strip of an outer loop has as many iterations as fit, given the extents of the loops inside it.
            iterations = f"(int64_t){iterations_per_thread} * omp_get_max_threads()"
            for loop in reversed(nest):
                length = f"{loop.step} * ({iterations})" if loop.step > 1 else iterations
                lines = list(self._strip_loop(loop, length, lines))
                iterations = f"1 + ({iterations}) / {self._extent(loop, at_least=1)}"
        yield from lines

    def _region(
        self, nest: Sequence[For], clauses: str, before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> list[str]:
        """Return the lines of a parallel region. Each loop of `nest` gets the next one as its body."""
        rebuilt = [nest[-1]]
        for loop in reversed(nest[:-1]):
            rebuilt.insert(0, replace(loop, body=(rebuilt[0],)))
        self.collapsed_loops_left = len(nest) - 1
        return list(self.parallel_region(rebuilt, clauses, before, after))

    def _region_with_polls(self, nest: Sequence[For], clauses: str) -> list[str]:
        """Return the lines of a parallel region in which each thread has its own fuel, and polls in each iteration."""
        outer_label = self.stop_label
        self.stop_label = f"kg_skipped_{next(self.label_numbers)}"
        inner = nest[-1]
        body = (Line(self._poll(self.planner.cost(inner.body))), *inner.body, Line(f"{self.stop_label}:;"))
        region = self._region(
            [*nest[:-1], replace(inner, body=body)],
            clauses,
            before=["int64_t kg_fuel = kg_threads.fuel;"],
            after=["kg_join(kg_signals, &kg_threads, kg_fuel, omp_get_thread_num(), KG_TEAM_SIZE);"],
        )
        self.stop_label = outer_label
        self.add_definition("KG_TEAM_SIZE", _TEAM_SIZE)
        lines = ["kg_team kg_threads = {kg_fuel, 0, 0};", *region, "kg_fuel = kg_threads.fuel_left;"]
        return ["{", *indented([*lines, self._poll(_REGION_COST)]), "}"]

    # Subroutines.

    def subroutine(self, program: Program) -> str:
        """Print a subroutine. One that polls borrows its caller's fuel, and leaves it negative if it was stopped."""
        if not self.planner.polls(program.body):
            return super().subroutine(program)
        printer = self.for_program(program)
        *arguments, result = program.arguments
        result_type, result_name = self.type(result.dtype), printer.names[result.name]
        parameters = ", ".join(["kg_watch *kg_signals", "int64_t *kg_lent", *map(printer.parameter, arguments)])
        body = [
            f"{result_type} {result_name}[1] = {{0}};",
            "int64_t kg_fuel = *kg_lent;",
            *printer.statements(program.body),
            f"{printer.stop_label}: *kg_lent = kg_fuel;",
            f"return {result_name}[0];",
        ]
        signature = f"static __attribute__((noinline)) {result_type} {program.name}({parameters})"
        return "\n".join([signature, "{", *indented(body), "}"])

    def operation(self, op: Op) -> Fragment:
        callee = self.planner.subroutines.get(op.name)
        if callee is None or not self.planner.polls(callee.body):
            return super().operation(op)
        # A statement expression, so that the result of a call that was stopped is never stored or used as an index.
        arguments = ", ".join(["kg_signals", "&kg_spare", *map(self.text, op.args)])
        call = f"int64_t kg_spare = kg_fuel; const {self.type(op.dtype)} kg_value = {callee.name}({arguments});"
        return f"({{ {call} if ((kg_fuel = kg_spare) < 0) goto {self.stop_label}; kg_value; }})", ATOM
