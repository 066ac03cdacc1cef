"""Fortran that holds its own transforms, as Python in comments between `!$loopy begin` and `!$loopy end`."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.fortran.source import Reading, preprocessed

_MARKER = re.compile(r"\s*[!cC*]\$loopy\s+(begin|end)\s*$", re.I)


def c_preprocess(
    source: str,
    defines: Iterable[str] | None = None,
    filename: str | None = None,
    include_paths: Iterable[str] | None = None,
) -> str:
    """Run the preprocessor. Each of `defines` is what follows a `#define`, such as "TWICE(x) (2*(x))"."""
    parts = (re.match(r"\s*(\w+(?:\([^)]*\))?)[\s=]*(.*)", each, re.S) for each in defines or ())
    macros = [f"{found[1]}={found[2]}" for found in parts if found]
    reading = Reading(is_free=True, folders=tuple(map(Path, include_paths or ())), macros=tuple(macros))
    return preprocessed(source, filename or "Fortran", reading)


def _split(source: str, filename: str) -> tuple[str, str]:
    """Return the Fortran and the Python of a text. Each has blank lines in the place of the other's."""
    fortran, python, is_python = [], [], False
    for number, line in enumerate(source.removeprefix("\ufeff").splitlines(), 1):
        marker = _MARKER.match(line)
        if marker and is_python == (marker[1].lower() == "begin"):
            raise KernelgenError("`!$loopy begin` and `!$loopy end` must take turns", Place(filename, number, line))
        if is_python and not marker and line.strip()[:1] not in "!cC*":
            raise KernelgenError(
                "between `!$loopy begin` and `!$loopy end`, each line must be a comment", Place(filename, number, line)
            )
        fortran.append("" if marker or is_python else line)
        python.append(line.lstrip()[1:] if is_python and not marker else "")
        is_python ^= bool(marker)
    return "\n".join(fortran), textwrap.dedent("\n".join(python))


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def parse_transformed_fortran(
    source: str,
    free_form: bool = True,
    strict: bool = True,
    pre_transform_code: str | None = None,
    transform_code_context: Mapping[str, object] | None = None,
    filename: str = "Fortran",
) -> object:
    """Run the Python in a Fortran text's comments, and return what it assigns to RESULT.

    That code sees kernelgen as `lp`, NumPy as `np`, the Fortran as SOURCE, `filename` as FILENAME, and the names of
    `transform_code_context`. `pre_transform_code` runs before it. `free_form` and `strict` change nothing.
    """
    fortran, python = _split(source, filename)
    if not python.strip():
        raise KernelgenError(f"{filename} has no code between `!$loopy begin` and `!$loopy end`; use parse_fortran")
    names = {**(transform_code_context or {}), "np": np, "SOURCE": fortran, "FILENAME": filename}
    names["lp"] = importlib.import_module("kernelgen")
    with _importing_from(Path(filename).resolve().parent):
        exec(compile(pre_transform_code or "", "pre_transform_code", "exec"), names)
        exec(compile(python, filename, "exec"), names)
    if "RESULT" not in names:
        raise KernelgenError(f"the transforms in {filename} assign nothing to RESULT")
    return names["RESULT"]
