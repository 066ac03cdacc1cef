"""The call of a region's kernel, as Fortran and as the C that receives it.

A kernel that finds at its entry that it cannot run changes nothing, and the original statements run instead. That is
so if its arrays overlap, for example. The first time, it says so on standard error.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernelgen.codegen.checks import IndexFault
from kernelgen.codegen.nodes import Buffer, Var
from kernelgen.frontend.fortran.regions import Region
from kernelgen.frontend.fortran.syntax import Category
from kernelgen.ir.traces import c_string
from kernelgen.target.c import OUT_OF_MEMORY
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.fortran import FortranNames, declaration
from kernelgen.tools.offline.fortran_source.short_calls import is_short
from kernelgen.tools.offline.layout import c_function
from kernelgen.tools.offline.overlaps import OVERLAP

C_SUPPORT = r"""#include <stdio.h>
#include <stdlib.h>

/* Say once that some loops run as Fortran. */
static inline void kg_decline(bool *is_noted, const char *place, const char *reason)
{
  if (!__atomic_exchange_n(is_noted, true, __ATOMIC_RELAXED))
    fprintf(stderr, "%s: note: these loops run as Fortran, and not as kernelgen's C, where %s\n", place, reason);
}

/* A check has failed in the midst of the work, so the program cannot go on. */
static inline void kg_stop(const char *place, const char *reason)
{
  fprintf(stderr, "%s: error: %s\n", place, reason);
  exit(2);
}"""
_UNGUARDED = "an array is absent, has gaps or has other bounds, or a fixed size has another value"


@dataclass(frozen=True)
class RegionCall:
    region: Region
    entry: Entry
    # The values of the scalars that are constants in the kernel.
    fixed: Mapping[str, int]

    @property
    def guards(self) -> list[str]:
        return [*self.region.guards, *(f"{self.region.passed[name].actual} == {n}" for name, n in self.fixed.items())]

    def _status_lines(self) -> Iterator[str]:
        programs = [each.program for each in self.entry.versions]
        at_entry = {OVERLAP, *(fault for program in programs for _, fault in program.entry_checks)}
        fatal = {fault.summary(): fault for program in programs for fault in program.checks if fault not in at_entry}
        for status, reason in {OUT_OF_MEMORY: "memory runs out", **self.entry.statuses}.items():
            fault = fatal.get(reason)
            place = (fault and fault.place) or self.region.place
            if isinstance(fault, IndexFault):
                reason = f"subscript {fault.axis + 1} of {fault.array} is out of bounds"
            call = "kg_stop(" if fault else "kg_decline(&kg_is_noted, "
            yield f"if (kg_status == {status}) {call}{self._place(place.source, place.line)}, {c_string(reason)});"

    @staticmethod
    def _place(source: str, line: int) -> str:
        return c_string(f"{source.rpartition('/')[2]}:{line}")

    def c_functions(self) -> Iterator[str]:
        """Yield what the Fortran calls. They are procedures without results, which Fortran allows to be pure."""
        entry, declared, noted = self.entry, self.entry.declarations(), "static bool kg_is_noted;"
        call = f"const int kg_status = {entry.symbol}({', '.join(declared)});"
        body = [noted, call, "*kg_done = !kg_status;", *self._status_lines()]
        yield c_function(f"void {entry.symbol}_run", [*declared.values(), "bool *kg_done"], body)
        if self.guards:
            place = self._place(self.region.place.source, self.region.place.line)
            body = [noted, "*kg_done = false;", f"kg_decline(&kg_is_noted, {place}, {c_string(_UNGUARDED)});"]
            yield c_function(f"void {entry.symbol}_decline", ["bool *kg_done"], body)

    def _is_logical(self, parameter: Buffer | Var) -> bool:
        return self.region.passed[parameter.name].type.category is Category.LOGICAL

    def _interface(self, suffix: str, parameters: tuple[Buffer | Var, ...]) -> Iterator[str]:
        scope = FortranNames(f"kg_{suffix}", "kg_done", "iso_c_binding")
        names = [scope.name(parameter.name) for parameter in parameters]
        binding = f'bind(c, name="{self.entry.symbol}_{suffix}")'
        yield f"pure subroutine kg_{suffix}({', '.join([*names, 'kg_done'])}) {binding}"
        yield "  use, intrinsic :: iso_c_binding"
        groups: dict[str, list[str]] = {}
        for name, parameter in zip(names, parameters, strict=True):
            kind, shape = declaration(parameter, "c")
            if isinstance(parameter, Buffer) and self._is_logical(parameter):
                # C has no type for Fortran's default logical.
                kind = f"type(*),{kind.partition(',')[2]}"
            groups.setdefault(kind, []).append(name + shape)
        yield from (f"  {kind} :: {', '.join(members)}" for kind, members in groups.items())
        yield "  logical(c_bool), intent(out) :: kg_done"
        yield "end subroutine"

    def _actual(self, parameter: Buffer | Var) -> str:
        actual = self.region.passed[parameter.name].actual
        return f"logical({actual}, 1)" if isinstance(parameter, Var) and self._is_logical(parameter) else actual

    def _guarded_call(self) -> Iterator[str]:
        call = f"call kg_run({', '.join([*map(self._actual, self.entry.parameters), 'kg_done'])})"
        # Fortran's `.and.` may evaluate both sides, so each guard has a statement of its own.
        for position, guard in enumerate(self.guards):
            yield f"{'if (kg_done) ' * bool(position)}kg_done = {guard}"
        branches = [(".not. kg_done", "call kg_decline(kg_done)")] if self.guards else []
        # The Fortran would run a short call unchecked.
        short = None if self.entry.routine.program.options.check_finite else is_short(self.region)
        branches += [(short, "kg_done = .false.")] if short else []
        for position, (test, action) in enumerate(branches):
            yield from [f"{'else ' * bool(position)}if ({test}) then", f"  {action}"]
        yield from ["else", f"  {call}", "end if"] if branches else [call]

    def opening(self) -> Iterator[str]:
        """Yield the Fortran in front of the region's statements."""
        parameters = self.entry.parameters
        interfaces = [*self._interface("run", parameters), *(self._interface("decline", ()) if self.guards else ())]
        yield f"! kernelgen: {self.entry.name} replaces the statements below, unless it declines."
        # OpenMP takes a `block` right behind a directive for the whole of that directive's construct.
        yield from ["continue"] * self.region.joins_team
        yield "block"
        yield from (f"  use {s.scope.name}, only: {name} => {s.name}" for s, name in self.region.imports.items())
        yield from ["  interface", *(f"    {line}" for line in interfaces), "  end interface"]
        yield "  logical(1) :: kg_done"
        lines = list(self._guarded_call())
        if tests := [f"{'' if holds else '.not. '}present({s.name})" for s, holds in self.region.presence.items()]:
            lines = [f"kg_done = {' .and. '.join(tests)}", "if (kg_done) then", *(f"  {e}" for e in lines), "end if"]
        yield from (f"  {line}" for line in lines)
        yield "  if (.not. kg_done) then"

    def closing(self) -> list[str]:
        return ["  end if", "end block"]
