"""A version of a function that runs as a host program, and what `explain` and `annotate` say of it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

from kernelgen.dispatch.stored import Storable
from kernelgen.errors import Place
from kernelgen.frontend.host.loops import loops_of
from kernelgen.frontend.host.pipeline import plan_program
from kernelgen.frontend.host.program import Case, HostFunction, PythonCall, reachable
from kernelgen.frontend.host.regions import Region
from kernelgen.frontend.host.types import NEVER
from kernelgen.frontend.python.callees import callee_of
from kernelgen.frontend.python.graph import GraphOp, OpKind, SourceLoop, spelling, title
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.watching import Watched
from kernelgen.ir.kernel import Options
from kernelgen.runtime.executable import Entry
from kernelgen.runtime.host_programs.loading import HostEntryRecipe
from kernelgen.support.config import cache_bypassed, timed
from kernelgen.target.host.program import NewPrinter, PrintedProgram, print_program
from kernelgen.target.host.tables import is_table_operation


class RegionKernel(Protocol):
    """Runs a region as a kernel, and returns its outputs. It returns None, having done nothing, if it cannot."""

    def __call__(self, /, *args: object) -> object: ...

    def describe(self) -> str: ...


class HostVersion:
    """A function's host program for arguments like `args`. `reason` says why it is not one kernel."""

    def __init__(
        self,
        function: Jitted,
        args: Sequence[object],
        reason: str,
        region_kernel: Callable[[HostFunction, Region], RegionKernel],
        options: Options,
    ) -> None:
        self.reason, self._options = reason, options
        self.is_as_written = options.checks_finite
        self.watched = Watched(lists_are_constant=False)
        callee = callee_of(function, function.declaration.options, self.watched)
        assert callee
        self.planned = plan_program(callee, args, self.watched, self.is_as_written)
        self._kernels: dict[SourceLoop, RegionKernel] = {}

        def runner(owner: HostFunction, region: Region) -> RegionKernel:
            return self._kernels.setdefault(region.body.loop, region_kernel(owner, region))

        self._runner = runner
        with timed("print host program"):
            self.printed = print_program(self.planned, runner, options)

    def printed_by(self, new_printer: NewPrinter) -> PrintedProgram:
        """Print the program again, with the same kernels for its regions."""
        return print_program(self.planned, self._runner, self._options, new_printer)

    def assembly(self) -> str:
        printed = print_program(self.planned, self._runner, replace(self._options, debug=True))
        return HostEntryRecipe(printed).assembly()

    @functools.cached_property
    def entry(self) -> Entry:
        uses_cache = all(function.graph.uses_cache for function in self.planned.program.functions)
        with nullcontext() if uses_cache else cache_bypassed():
            return HostEntryRecipe(self.printed).load()

    def storable(self) -> Storable:
        """Return what another process needs to run the program, with the kernels of its regions as extras."""
        recipe, kernels = HostEntryRecipe(self.printed), tuple(self._kernels.values())
        return Storable(self.entry, self.entry, recipe, self.watched, {}, kernels)

    @property
    def heading(self) -> list[str]:
        entry = self.planned.program.entry
        return [f"{_signature(entry)}, as a host program in C", f"it is not one kernel, because {self.reason}"]

    def _remarks_on(self, function: HostFunction) -> Iterator[tuple[Place, str]]:
        """Yield how each loop runs, and each call that is not compiled code."""
        for loop in loops_of(function):
            notes = function.notes.get(loop) or ["runs in order"]
            if description := self.description_of_kernel(loop):
                notes = [description, f"otherwise it {notes[0]}", *notes[1:]]
            yield loop.place, f"{'for' if loop.is_counted else 'while'} loop: {'; '.join(notes)}"
        yield from self.remarks_on_calls(function)

    def description_of_kernel(self, loop: SourceLoop) -> str | None:
        """Return whether and how a loop has run as a kernel, or None if it is no region."""
        return self._kernels[loop].describe() if loop in self._kernels else None

    def remarks_on_calls(self, function: HostFunction) -> Iterator[tuple[Place, str]]:
        for op, cases in function.cases.items():
            for case in cases:
                if remark := _remark_on_call(op, case):
                    yield op.place, remark

    def remarks_on_speed(self) -> list[tuple[Place, str]]:
        """Return how each loop runs, and which calls go to Python."""
        return [remark for function in self.planned.program.users_functions for remark in self._remarks_on(function)]

    def remarks(self) -> list[tuple[Place, str]]:
        """Return the remarks for `annotate`: the variables' types, and those of `explain`."""
        remarks = []
        for function in self.planned.program.users_functions:
            for _, op in function.graph.all_ops():
                if op.kind not in (OpKind.PHI, OpKind.UNDEFINE) and (name := spelling(op.result or "")):
                    remarks.append((op.place, f"{name}: {function.type_of(op.result or '')}"))
            remarks += self._remarks_on(function)
        return remarks

    def explain(self) -> str:
        lines = self.heading
        for function in self.planned.program.users_functions:
            by_line: dict[int, dict[str, None]] = defaultdict(dict)
            for place, remark in self._remarks_on(function):
                by_line[place.line][remark] = None
            lines.append(f"function {_signature(function)} -> {function.result}")
            lines += (f"  line {line}: {remark}" for line in sorted(by_line) for remark in by_line[line])
        return "\n".join(lines)


def _calls_python(case: Case) -> bool:
    """Return whether a case has Python compute something, and not only raise."""
    return isinstance(case.action, PythonCall) and case.result != NEVER


def _remark_on_call(op: GraphOp, case: Case) -> str | None:
    if isinstance(case.action, PythonCall) and _calls_python(case):
        name = title(case.action.function)
        if is_table_operation(case.action, case.result, [operand.type for operand in case.operands]):
            return f"{name} is compiled, until Python has seen the container"
        return f"{name} is called in Python"
    if isinstance(case.action, HostFunction) and case.action.is_library:
        functions = (each for each in reachable([case.action]) if each.is_library)
        if any(_calls_python(inner) for each in functions for cases in each.cases.values() for inner in cases):
            return f"{title(op.detail)} is called in Python for large or unusual operands"
    return None


def _signature(function: HostFunction) -> str:
    return f"{function.graph.name}({', '.join(map(str, function.parameters))})"
