"""The errors that users see, and the pieces their messages are made of."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

_SHOWN_COLUMNS = 100
_NAMES_LISTED = 6
_NAME = re.compile(r"\w+")


@dataclass(frozen=True)
class Place:
    """A position in the user's text. It keeps its line, so that it can show itself."""

    source: str
    line: int
    text: str
    column: int = 0

    def at(self, word: str) -> Place:
        """The first occurrence of a name on this line, or the same place without one."""
        starts = (name.start() for name in _NAME.finditer(self.text) if word.startswith(name[0]))
        found = (start for start in starts if self.text.startswith(word, start))
        return Place(self.source, self.line, self.text, next(found, self.column))

    def __str__(self) -> str:
        indent = len(self.text) - len(self.text.lstrip())
        start = max(min(indent, self.column), self.column - _SHOWN_COLUMNS // 2)
        shown = self.text[start : start + _SHOWN_COLUMNS].replace("\t", " ").rstrip()
        caret = " " * (self.column - start) + "^"
        return f"{self.source}, line {self.line}:\n  {shown}\n  {caret}"


class KernelgenError(Exception):
    """The base of every error that kernelgen raises."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(f"{message}\n{place}" if place else message)


class IllegalTransformError(KernelgenError):
    """A transform would change the result, or could not be shown to keep it."""


class ArgumentError(KernelgenError):
    """The arguments of a call are not what the kernel needs."""


class ToolchainError(KernelgenError):
    """A compiler, driver or device is missing, or failed."""


def nearest(name: str, known: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.0)
    return close[0] if close else None


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A sentence that names something unknown and the nearest thing that is known."""
    ranked = difflib.get_close_matches(str(name), sorted(known), n=_NAMES_LISTED, cutoff=0.0)
    if ranked and difflib.SequenceMatcher(None, str(name), ranked[0]).ratio() > 0.5:
        return f"unknown {kind} {name!r}. Did you mean {ranked[0]!r}?"
    return f"unknown {kind} {name!r}." + f" The nearest known: {', '.join(map(repr, ranked))}." * bool(ranked)
