"""A Fortran file, and the files beside it that hold the modules which it uses."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from pathlib import Path

from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.declarations import read_units
from kernelgen.frontend.fortran.scopes import Scope, Unit
from kernelgen.frontend.fortran.source import SUFFIXES, Reading, decoded, read_source

_MODULE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*module[ \t]+(\w+)[ \t]*(?:[!;\r].*)?$", re.I | re.M)


class Files:
    """Reads one file, and the others when a name is looked for in one of their modules."""

    def __init__(self, text: str, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.others: dict[Path, Scope | None] = {}
        self.main = self._new_file(text, name)
        read_units(self.main)

    def _new_file(self, text: str, name: str) -> Scope:
        return Scope(Unit.FILE, name, None, read_source(text, name, self.reading), find_module=self._module)

    @functools.cached_property
    def _paths(self) -> dict[str, list[Path]]:
        """The files that define each module, in the first folder that has any."""
        own = Path(self.name)
        paths: dict[str, list[Path]] = {}
        for folder in (*([own.parent] if own.suffix.lower() in SUFFIXES else []), *self.reading.folders):
            found = defaultdict(list)
            for path in sorted(folder.glob("*")):
                if path.suffix.lower() in SUFFIXES and path.is_file():
                    for module in set(_MODULE.findall(path.read_bytes())):
                        found[module.decode().lower()].append(path)
            paths = found | paths
        return paths

    def _other_file(self, path: Path) -> Scope | None:
        if path not in self.others:
            try:
                file = self.others[path] = self._new_file(decoded(path.read_bytes()), str(path))
                read_units(file)
            except KernelgenError:
                # The names that it may declare are then reported where they are used.
                self.others[path] = None
        return self.others[path]

    def _module(self, name: str) -> Scope | None:
        def defined_in(file: Scope | None) -> Scope | None:
            modules = (each for each in (file.children if file else ()) if each.unit is Unit.MODULE)
            return next((each for each in modules if each.name == name), None)

        if own := defined_in(self.main):
            return own
        paths = self._paths.get(name, [])
        return defined_in(self._other_file(paths[0])) if len(paths) == 1 else None

    def paths_read(self) -> list[str]:
        """Return the files on which the kernels so far depend, with those that they include."""
        files = (self.main, *filter(None, self.others.values()))
        names = {row.source for file in files for row in file.source.rows}
        return sorted(name for name in names if Path(name).is_file())
