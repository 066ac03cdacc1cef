"""The files that the debug mode keeps, and the file and line at which a debugger finds the user's text."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import os
from dataclasses import replace
from pathlib import Path

from kernelgen.errors import Place, Text, ToolchainError
from kernelgen.support.cache import private_folder
from kernelgen.support.config import debug_directory
from kernelgen.support.files import write_atomically

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def debug_folder() -> Path:
    """Create and return the folder for kept files. It is private, since libraries are loaded from it."""
    try:
        return private_folder(debug_directory()).absolute()
    except OSError as error:
        raise ToolchainError(f"the debug mode cannot keep its files: {error}. Set KERNELGEN_DEBUG_DIR.") from error


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def keep(path: Path, content: bytes) -> Path:
    """Write a file so that it appears whole, and return its path."""
    try:
        write_atomically(path, content)
    except OSError as error:
        raise ToolchainError(f"the debug mode cannot write {path}: {error.strerror}") from error
    return path


def given_text(content: str) -> Text:
    """Return a string of the user's, with the place of the call that has brought it into kernelgen."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Text(content, frame.f_code.co_filename, frame.f_lineno) if frame else Text(content, "", 0)


@functools.lru_cache(maxsize=64)
def _lines_before(text: Text) -> int | None:
    """Return how many lines of the calling file precede a string, or None if it does not stand there line by line."""
    if not os.path.isfile(text.caller):
        return None
    rows = linecache.getlines(text.caller)
    lines = [line.strip() for line in text.content.splitlines()]
    offsets = range(len(rows) - len(lines) + 1)
    found = (k for k in offsets if all(line in rows[k + j] for j, line in enumerate(lines)))
    return min(found, key=lambda k: abs(k + 1 - text.line), default=None)


def place_in_file(place: Place) -> Place:
    """Return a place in a string as one in the Python file that holds the string, if there is such a file."""
    if place.within and (offset := _lines_before(place.within)) is not None:
        return replace(place, source=place.within.caller, line=offset + place.line, within=None)
    return place


def _copy_of(content: str) -> Path:
    path = debug_folder() / f"text-{digest(content)}.txt"
    return path if path.exists() else keep(path, content.encode(errors="replace") + b"\n")


def file_and_line(place: Place) -> tuple[str, int]:
    """Return where a tool can read a place. Text that is in no file, such as a notebook's cell, is put into one."""
    place = place_in_file(place)
    if place.within:
        return str(_copy_of("\n".join(place.within.content.splitlines()))), place.line
    if os.path.isfile(place.source):
        return os.path.abspath(place.source), place.line
    known = "".join(linecache.getlines(place.source))
    return str(_copy_of(known or "\n" * (place.line - 1) + place.text)), place.line
