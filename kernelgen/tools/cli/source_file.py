"""The file that a command is about, in Python or in Fortran."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kernelgen.frontend.fortran.source import SUFFIXES, Reading
from kernelgen.support.extras import library
from kernelgen.tools.offline.exports import Export, ExportSettings, exports_of
from kernelgen.tools.offline.loading import Module, load
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.sources import files_for

if TYPE_CHECKING:
    from kernelgen.tools.offline.fortran_source import Conversion


def _fortran_support() -> ModuleType:
    library("fparser", "fortran")
    return importlib.import_module("kernelgen.tools.offline.fortran_source")


class SourceFile:
    """Gives the kernels `names` of a file, or all of them, and prints a note on all that it leaves out.

    With `replaces_loops`, the kernels of a Fortran file are its routines' loops, and else its whole routines.
    """

    def __init__(
        self, path: Path, names: Sequence[str], settings: ExportSettings, reading: Reading, replaces_loops: bool
    ) -> None:
        self.path, self.settings, self.reading = path, settings, reading
        self.is_fortran = reading.is_free is not None or path.suffix.lower() in SUFFIXES
        self.names = [name.lower() for name in names] if self.is_fortran else names
        self.replaces_loops = self.is_fortran and replaces_loops
        # The files that were read for it.
        self.inputs: Sequence[object] = [path]
        self._notes: set[str] = set()

    def _note(self, notes: Iterable[str]) -> None:
        """Print notes once, though the file is loaded for each CPU."""
        for note in (each for each in notes if each not in self._notes):
            self._notes.add(note)
            print(note, file=sys.stderr)

    def module(self) -> Module:
        module: Module = _fortran_support().load(self.path, self.reading) if self.is_fortran else load(self.path)
        self.inputs = module.inputs or self.inputs
        return module

    def _conversion(self) -> Conversion:
        conversion: Conversion = _fortran_support().Conversion(self.path, self.reading, self.names, self.settings)
        return conversion

    def exports(self) -> list[Export]:
        """Return the kernels, scheduled for the present CPU."""
        if not self.replaces_loops:
            module = self.module()
            self._note(() if self.names else module.left_out())
            return exports_of(module.select(self.names), self.settings)
        conversion = self._conversion()
        exports = conversion.exports()
        self._note(conversion.notes())
        return exports

    def files(self, options: BuildOptions) -> dict[str, str]:
        """Return the text of each emitted file by its name."""
        if not self.replaces_loops:
            return files_for(self.path, self.exports, options)[0]
        conversion = self._conversion()
        files = conversion.files(options)
        self.inputs = conversion.sources.paths_read()
        self._note(conversion.notes())
        return files
