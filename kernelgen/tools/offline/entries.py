"""The public functions of an emitted file. One may pick a CPU's version, or run once for a team of threads."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelgen.codegen.nodes import FIRST_CHECK, Buffer, Var
from kernelgen.errors import KernelgenError
from kernelgen.target import openmp
from kernelgen.target.c import CPrinter
from kernelgen.target.statements import indented
from kernelgen.tools.offline.cpu_versions import PICK
from kernelgen.tools.offline.layout import c_function
from kernelgen.tools.offline.routines import SIZE_SUFFIX, Routine

_NO_OPENMP = "a team of threads calls it, but it was built without OpenMP"
# The program may have OpenMP even so, and then each of its threads would do all the work.
TEAM_WITHOUT_OPENMP = """#if !defined(_OPENMP) && defined(__ELF__)
extern int omp_get_num_threads(void) __attribute__((weak));
#define KG_IS_IN_TEAM (omp_get_num_threads && omp_get_num_threads() > 1)
#else
#define KG_IS_IN_TEAM 0
#endif"""


def _as_callers_see_it(parameter: Buffer | Var) -> Buffer | Var:
    if isinstance(parameter, Var):
        return parameter
    return Buffer(
        parameter.name,
        parameter.dtype,
        parameter.shape,
        parameter.strides,
        parameter.offset,
        is_written=parameter.is_written,
    )


@dataclass(frozen=True)
class Entry:
    """A public function, with its routine for each CPU in the order in which they are tried.

    `printer` has printed the last routine, and knows the names that the header must use.
    """

    versions: Sequence[Routine]
    printer: CPrinter

    def __post_init__(self) -> None:
        signatures = {tuple(map(_as_callers_see_it, each.most_general().parameters)) for each in self.versions}
        if len(signatures) > 1:
            raise KernelgenError("its arguments or their layouts differ between the CPUs, so it has no one signature")

    @property
    def routine(self) -> Routine:
        return self.versions[-1]

    @property
    def name(self) -> str:
        return self.routine.name

    @property
    def symbol(self) -> str:
        return self.routine.prefix + self.name

    @property
    def parameters(self) -> tuple[Buffer | Var, ...]:
        return self.routine.most_general().parameters

    def declarations(self) -> dict[str, str]:
        """Return all its C parameters, as name -> declaration."""
        return self.printer.leading_parameters() | self._declared(self.parameters) | self.printer.trailing_parameters()

    def size_declarations(self) -> dict[str, str]:
        """Return the C parameters of the function that gives the size of its workspace."""
        return self._declared(self.routine.sizes)

    def _declared(self, parameters: Iterable[Buffer | Var]) -> dict[str, str]:
        return {self.printer.names[each.name]: self.printer.parameter(each, is_restricted=False) for each in parameters}

    @functools.cached_property
    def statuses(self) -> dict[int, str]:
        """The reason for each error status. The last version keeps its numbers, and other reasons come after those."""
        statuses = self.routine.statuses()
        reasons = [reason for each in self.versions for reason in each.statuses().values()]
        for reason in [*reasons, _NO_OPENMP] if self.routine.export.joins_team else reasons:
            if reason not in statuses.values():
                statuses[max(statuses, default=FIRST_CHECK - 1) + 1] = reason
        return statuses

    def _status_for(self, reason: str) -> int:
        return next(status for status, its_reason in self.statuses.items() if its_reason == reason)

    def definitions(self) -> list[str]:
        """Return the C functions that stand in front of the routines. There are none if the routine is public."""
        if not self.routine.variant:
            return []
        declared, functions = self.declarations(), []
        arguments, callee = ", ".join(declared), self.routine.symbol
        if len(self.versions) > 1:
            callee = f"kg_best_{self.name}" if self.routine.export.joins_team else self.symbol
            opening = f"int {callee}" if callee == self.symbol else f"static int {callee}"
            functions.append(c_function(opening, declared.values(), self._dispatch_lines(arguments)))
        if self.routine.export.joins_team:
            lines = self._team_lines(f"{callee}({arguments})")
            functions.append(c_function(f"int {self.symbol}", declared.values(), lines))
        if self.printer.has_workspace:
            sizes = self.size_declarations()
            calls = [[f"return {each.symbol}{SIZE_SUFFIX}({', '.join(sizes)});"] for each in self.versions]
            functions.append(c_function(f"int64_t {self.symbol}{SIZE_SUFFIX}", sizes.values(), _picked(calls)))
        return functions

    def _dispatch_lines(self, arguments: str) -> Iterator[str]:
        """Yield C that calls the running CPU's version, and gives its status the number that the header has."""
        calls = []
        for routine in self.versions:
            call = f"{routine.symbol}({arguments})"
            renumbered = [
                f"if (kg_status == {status}) return {self._status_for(reason)};"
                for status, reason in routine.statuses().items()
                if self.statuses.get(status) != reason
            ]
            calls.append(
                [f"const int kg_status = {call};", *renumbered, "return kg_status;"]
                if renumbered
                else [f"return {call};"]
            )
        return _picked(calls)

    def _team_lines(self, call: str) -> Iterator[str]:
        """Yield C in which one thread of a team makes a call, and all get its status and its numbers."""
        results = {self.printer.names[each.name]: self.printer.type(each.dtype) for each in self.routine.host_results}
        shared = ["kg_status", *(f"kg_from_{name}" for name in results)]
        lines = ["int kg_status;", *(f"const {kind} *kg_from_{name} = {name};" for name, kind in results.items())]
        lines += ["#pragma omp barrier", f"#pragma omp single copyprivate({', '.join(shared)})", f"kg_status = {call};"]
        lines += [f"if (!kg_status && {name} != kg_from_{name}) *{name} = *kg_from_{name};" for name in results]
        lines += ["#pragma omp barrier"] if results else []
        yield from ["#ifdef _OPENMP", f"if ({openmp.IS_IN_TEAM}) {{", *indented([*lines, "return kg_status;"]), "}"]
        yield from ["#else", f"if (KG_IS_IN_TEAM) return {self._status_for(_NO_OPENMP)};", "#endif"]
        yield f"return {call};"


def _picked(branches: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield C that runs the branch of the running CPU's version. Each branch returns."""
    *others, last = branches
    if others:
        yield f"const int kg_cpu = {PICK}();"
    for position, lines in enumerate(others):
        test = f"if (kg_cpu == {position})"
        yield from [f"{test} {lines[0]}"] if len(lines) == 1 else [f"{test} {{", *indented(lines), "}"]
    yield from last
