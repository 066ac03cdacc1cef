"""What the emitted files of all targets have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from kernelgen.errors import KernelgenError
from kernelgen.target.c import CPrinter
from kernelgen.target.statements import Printer
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.layout import comment
from kernelgen.tools.offline.routines import Routine

_MOST_INSTRUCTIONS_SHOWN = 24
# Routines, each with the printer of its host code, which knows the names that the header must use.
Printed = list[tuple[Routine, CPrinter]]


def _is_internal(routine: Routine) -> bool:
    """Return whether only other emitted functions call a routine."""
    return routine.name.startswith("kg_")


def kernel_comment(export: Export) -> str:
    """Return a comment with a kernel's instructions as they were written, and the scheduler's decisions."""
    kernel = export.kernel.ir.written
    lines = [f"  {kernel.shown(instruction)}" for instruction in kernel.instructions]
    more = ["  ..."] if len(lines) > _MOST_INSTRUCTIONS_SHOWN else []
    return comment(export.kernel.name, *lines[:_MOST_INSTRUCTIONS_SHOWN], *more, *map(str, export.kernel.decisions))


def helpers_of(printers: Iterable[Printer]) -> dict[str, str]:
    """Return the helper functions that these printers defined, by name."""
    helpers: dict[str, str] = {}
    for printer in printers:
        helpers |= {name: text for name, text in printer.definitions.items() if name not in helpers}
    return helpers


def compiler_flags_of(exports: Iterable[Export]) -> list[str]:
    """Return the kernels' compiler flags. Each kernel's stay together, since a flag may take several words."""
    return list(chain(*dict.fromkeys(export.kernel.options.build_options for export in exports)))


def linkage(routine: Routine, target: str) -> str:
    if _is_internal(routine) or routine.variant:
        return "static "
    return 'extern "C" ' if target == "cuda" else ""


def not_yet_in(blocks: Iterable[str], earlier: Sequence[str]) -> list[str]:
    return [block for block in blocks if block not in earlier]


def entries_of(versions: Sequence[Printed]) -> list[Entry]:
    """Return the public functions, from the routines of each CPU."""
    by_name = [{routine.name: routine for routine, _ in printed if not _is_internal(routine)} for printed in versions]
    for routine in chain.from_iterable(routines.values() for routines in by_name):
        if not all(routine.name in routines for routines in by_name):
            with routine.export.definition.blamed():
                raise KernelgenError("the file defines it for some of the CPUs only")
    entries = []
    for routine, printer in versions[-1]:
        if not _is_internal(routine):
            with routine.export.definition.blamed():
                entries.append(Entry([routines[routine.name] for routines in by_name], printer))
    return entries
