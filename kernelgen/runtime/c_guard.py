"""The part of a C entry that keeps a failing run from changing the caller's arrays.

Each call takes the cheaper of two ways. It saves the arrays that it writes, and restores them if a check fails. Or it
first runs the kernel's probe, which makes the checks and writes no argument, and the kernel only if that passes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelgen.codegen.nodes import FIRST_CHECK, Program
from kernelgen.target.c import OUT_OF_MEMORY, CPrinter
from kernelgen.target.checks import REPORT
from kernelgen.target.indices import work_text
from kernelgen.target.statements import indented

PROBE, AFTER_PROBE = "kg_probe", "kg_after_probe"
# The linkage of a function that the entry calls. Inlined there, its `restrict` would count for less.
NOT_INLINED = "static __attribute__((noinline)) "
# The status of a call that did not run; see `NotRun`.
NOT_RUN = -2
# Saving this many bytes takes about as long as one of the operations that `work_of` counts.
_BYTES_PER_OPERATION = 1
# A call that may decline, and has no probe, saves at most a few bytes plus this many for each operation.
_FEW_BYTES, _MOST_BYTES_PER_OPERATION = 2**18, 16


def estimated_work(printer: CPrinter, program: Program) -> str:
    """Return a C expression for the number of operations that a program runs."""
    return f"({work_text(printer, program.body, clamp='KG_AT_LEAST_0')})"


class GuardedCall:
    """Writes the C code that calls a kernel with run-time checks.

    `protected` are the positions of the arrays that a failure must leave unchanged. With `may_decline`, the entry may
    report NOT_RUN rather than save much memory, since its caller has another way to run the call.
    """

    def __init__(self, printer: CPrinter, protected: Sequence[int], may_decline: bool) -> None:
        self.printer, self.program = printer, printer.program
        self.protected, self.may_decline = protected, may_decline

    def definitions(self) -> str:
        """Return the functions of the probe and of what follows it. They share the kernel's helpers."""
        programs = {PROBE: self.program.probe, AFTER_PROBE: self.program.after_probe}
        printers = {name: self.printer.for_program(program) for name, program in programs.items() if program}
        return "\n\n".join(printer.definition(name, NOT_INLINED) for name, printer in printers.items())

    def _copies(self, is_restoring: bool) -> Iterator[str]:
        """Yield the lines that copy the caller's protected arrays to `kg_saved`, or back."""
        yield "char *kg_at = kg_saved;"
        for k in self.protected:
            array, size = f"kg_views[{k}].start", f"kg_views[{k}].bytes"
            target, source = (array, "kg_at") if is_restoring else ("kg_at", array)
            yield f"if (!kg_made[{k}]) __builtin_memcpy({target}, {source}, {size}), kg_at += {size};"

    def lines(self, kernel: str, arguments: str, is_stopped: str) -> Iterator[str]:
        """Yield the lines that run the kernel and set `kg_status`. `is_stopped` tests for an interruption."""
        yield f"int64_t {REPORT}[{FIRST_CHECK + len(self.program.checks)}] = {{0}};"
        yield "int kg_status = 0;"
        # An array that the entry made is not the caller's.
        sizes = (f"(kg_made[{k}] ? 0 : kg_views[{k}].bytes)" for k in self.protected)
        yield f"const intptr_t kg_bytes = {' + '.join(sizes) or 0};"
        yield "char *kg_saved = 0;"
        yield "if (!kg_bytes) {}"
        if self.program.probe:
            yield f"else if (kg_bytes > {_BYTES_PER_OPERATION} * {estimated_work(self.printer, self.program.probe)})"
            yield f"  kg_status = {PROBE}({arguments});"
        elif self.may_decline:
            work = estimated_work(self.printer, self.program)
            yield f"else if (kg_bytes > {_FEW_BYTES} + {_MOST_BYTES_PER_OPERATION} * {work})"
            yield f"  kg_status = {NOT_RUN};"
        yield f"else if (!(kg_saved = __builtin_malloc(kg_bytes))) kg_status = {OUT_OF_MEMORY};"
        yield from ["else {", *indented(self._copies(is_restoring=False)), "}"]
        run = f"(kg_bytes && !kg_saved ? {AFTER_PROBE} : {kernel})" if self.program.after_probe else kernel
        yield f"if (!kg_status && !{is_stopped}) kg_status = {run}({arguments});"
        yield from ["if (kg_status && kg_saved) {", *indented(self._copies(is_restoring=True)), "}"]
        yield "__builtin_free(kg_saved);"

    def failure(self) -> str:
        """Return the format and the values that report a failure: the status, the refused index, the sizes."""
        sizes = [f"(long long){self.printer.names[name]}" for name in sorted(self.program.integers)]
        index = f"(long long){REPORT}[kg_status > 0 ? kg_status : 0]"
        return ", ".join([f'"iL{"L" * len(sizes)}"', "kg_status", index, *sizes])
