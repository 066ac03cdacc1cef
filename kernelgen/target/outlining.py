"""Prints each nest of group loops as a function of its own, which runs a range of the nest's iterations.

Two things need that. The same function can run as a task of a team that exists, or on the threads of a new one. And it
can have a `target` attribute, which clang does not pass on to the code of an OpenMP region.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import checks_in
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    STATUS,
    THREADS,
    Buffer,
    Declare,
    For,
    Index,
    Let,
    Program,
    Statement,
    Var,
    Verbatim,
    changed_in,
    names_in,
    statements_of,
)
from kernelgen.codegen.streams import streams_in
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, difference, multiply, simplify
from kernelgen.ir.tags import TagKind
from kernelgen.target import heap, openmp
from kernelgen.target.c import CPrinter, Line
from kernelgen.target.simd_memory import IS_LARGE
from kernelgen.target.statements import indented

# The range of iterations that one call runs, without its end.
_FIRST, _END = p.Variable("'first"), p.Variable("'end")
# Stands for the elements of a pool, which are C's plain `char`.
_CHAR = np.dtype("S1")


def _trip_count(loop: For) -> Expr:
    return simplify(p.Max((0, p.FloorDiv(add(difference(loop.last, loop.first), loop.step), loop.step))))


def _assigned_in(loop: For) -> set[str]:
    """Return the names that a loop may assign, its user's C included."""
    texts = statements_of(Verbatim, loop.body)
    return changed_in(loop.body).union(*(names_in(*text.values[text.first_written :]) for text in texts))


class OutliningPrinter(CPrinter):
    """Outlines the group loops once `outline` has been called. Their functions join the shared bodies."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._stem = ""
        self._joins_team = False
        # What is declared around the statement that is being printed.
        self._scope: ChainMap[str, Buffer | Var] = ChainMap()

    def outline(self, stem: str, joins_team: bool) -> None:
        """Name the functions after `stem`. With `joins_team`, a team that runs already takes them as tasks."""
        self._stem, self._joins_team = stem, joins_team
        self.thread_number = "kg_thread"
        if joins_team:
            self.thread_count = openmp.TEAM_SIZE

    def includes(self) -> list[str]:
        return [*super().includes(), openmp.INCLUDE, openmp.TEAM_INCLUDE] if self._joins_team else super().includes()

    def for_program(self, program: Program) -> OutliningPrinter:
        printer = super().for_program(program)
        printer._stem = ""
        printer.thread_number, printer.thread_count = CPrinter.thread_number, CPrinter.thread_count
        return printer

    def computation(self) -> Iterator[str]:
        program = self.program
        declared: list[Buffer | Var] = [Var(THREADS, INT64), Var(STATUS, INT64)]
        declared += (Var(each.name, INT64) if each.name in program.integers else each for each in program.arguments)
        declared += (Var(store.buffer.name + IS_LARGE, BOOL) for store in streams_in(program.body))
        for allocation in program.allocations:
            pool = Buffer(heap.pointer_name(allocation), _CHAR, (), ())
            declared += [pool if allocation.per_thread else allocation.buffer]
            declared += [Var(heap.size_name(allocation.buffer), INT64)]
        self._scope = ChainMap({each.name: each for each in declared})
        return super().computation()

    def statements(self, body: Iterable[Statement]) -> Iterator[str]:
        self._scope = self._scope.new_child()
        yield from super().statements(body)
        self._scope = self._scope.parents

    def statement(self, statement: Statement) -> Iterator[str]:
        yield from super().statement(statement)
        if isinstance(statement, Let):
            self._scope[statement.target.name] = statement.target
        elif isinstance(statement, Declare):
            self._scope[statement.buffer.name] = statement.buffer

    def loop(self, loop: For) -> Iterator[str]:
        if self._stem and loop.tag.kind is TagKind.GROUP and not self.in_parallel_region:
            yield from self._shared_nest(openmp.collapsed_loops(loop))
            return
        self._scope = self._scope.new_child({loop.name: Var(loop.name, INT64)})
        yield from super().loop(loop)
        self._scope = self._scope.parents

    def _loop_over_range(self, nest: Sequence[For]) -> For:
        """Return a loop over the iterations from _FIRST to _END of a nest, as they are numbered in order."""
        *outer, inner = nest

        def part(first: Expr, end: Expr) -> For:
            bounds = (add(inner.first, multiply(inner.step, k)) for k in (first, add(end, -1)))
            return For(inner.name, next(bounds), next(bounds), inner.step, inner.body, inner.tag)

        if not outer:
            return part(_FIRST, _END)
        row, length = p.Variable("'row"), _trip_count(inner)
        body: list[Statement] = []
        rest: Expr = row
        for loop in reversed(outer):
            position = rest if loop is outer[0] else p.Remainder(rest, _trip_count(loop))
            value = Index(add(loop.first, multiply(loop.step, position)))
            body += [Let(Var(loop.name, INT64), value, is_constant=True), Line(f"(void){self.names[loop.name]};")]
            rest = p.FloorDiv(rest, _trip_count(loop))
        before = multiply(row, length)
        body.append(part(p.Max((0, difference(_FIRST, before))), p.Min((length, difference(_END, before)))))
        return For(row.name, p.FloorDiv(_FIRST, length), p.FloorDiv(add(_END, -1), length), 1, tuple(body), inner.tag)

    def _captured(self, lines: Iterable[str]) -> list[Buffer | Var]:
        """Return what is declared around some lines, and named in them."""
        words = set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", "\n".join(lines)))
        return [each for name, each in self._scope.items() if self.names.identifiers.get(name) in words]

    def _declaration(self, variable: Buffer | Var, pointer: str = "") -> str:
        if variable.dtype == _CHAR:
            return f"char *{self.names[variable.name]}"
        if isinstance(variable, Buffer):
            return self.parameter(variable, is_restricted=False)
        return f"{self.type(variable.dtype, variable.lanes)} {pointer}{self.names[variable.name]}"

    def _shared_nest(self, nest: Sequence[For]) -> Iterator[str]:
        """Outline a nest, and yield the call that shares its iterations among the threads."""
        loop, names = self._loop_over_range(nest), self.names
        self.in_parallel_region = True
        lines = list(self._fenced_loop(loop) if streams_in(loop.body) else self.loop(loop))
        self.in_parallel_region = False

        has_checks, assigned = bool(checks_in(loop.body)), _assigned_in(nest[0])
        # A nest with checks has a status of its own, which it returns.
        captured = [each for each in self._captured(lines) if not (has_checks and each.name == STATUS)]
        # A scalar that the nest assigns is copied in, and copied back by a call that has changed it.
        changed = {each.name for each in captured if isinstance(each, Var) and each.name in assigned}
        fields = [f"{self._declaration(each)};" for each in captured]
        values = [names[each.name] for each in captured]
        copies_in = [f"{self._declaration(each)} = kg_shared->{names[each.name]};" for each in captured]
        copies_back = []
        for each in captured:
            if each.name in changed:
                name = names[each.name]
                fields.append(f"{self._declaration(each, '*kg_place_of_')};")
                values.append(f"&{name}")
                differs = f"__builtin_memcmp(&{name}, &kg_shared->{name}, sizeof {name})"
                copies_back.append(f"if ({differs}) *kg_shared->kg_place_of_{name} = {name};")

        function = f"{self._stem}_loop{len(self.body_functions.texts)}"
        status = names[STATUS] if has_checks else "INT64_MAX"
        parameters = f"const void *kg_from, int64_t {names[_FIRST.name]}, int64_t {names[_END.name]}, int kg_thread"
        body = [f"const struct {function} *kg_shared = kg_from;", "(void)kg_shared, (void)kg_thread;", *copies_in]
        body += [f"int64_t {status} = INT64_MAX;"] if has_checks else []
        body += [*lines, *copies_back, f"return {status};"]
        self.body_functions.texts += [
            f"struct {function} {{ {' '.join(fields) or 'char nothing;'} }};\n"
            + "\n".join(
                [f"{self.function_attributes}static int64_t {function}({parameters})", "{", *indented(body), "}"]
            )
        ]

        count = self.index_text(multiply(*map(_trip_count, nest)))
        call = openmp.sharing_call(self, nest, f"{function}, &kg_shared, {count}", self._joins_team)
        block = [f"const struct {function} kg_shared = {{{', '.join(values) or 0}}};"]
        if has_checks:
            block += [f"const int64_t kg_found = {call};", f"if (kg_found < {status}) {status} = kg_found;"]
        else:
            block += [f"{call};"]
        yield from ["{", *indented(block), "}"]
