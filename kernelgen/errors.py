"""The errors that users see, and the pieces their messages are made of."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

_SHOWN_COLUMNS = 100
_NAMES_LISTED = 6
_NAME = re.compile(r"\w+")


@dataclass(frozen=True)
class Text:
    """A string with a user's code, and the file and line of the Python call that passed it."""

    content: str
    caller: str
    line: int


@dataclass(frozen=True)
class Place:
    """A position in the user's text. It keeps the text of its line, which `str` shows with a caret at the column."""

    # What a message calls the text, such as a file's name.
    source: str
    line: int
    text: str
    column: int = 0
    # Whether the text only stands for something that the user gave as an object.
    is_label: bool = False
    # The string that it is in, for the debug mode. Two places that differ only in this are the same.
    within: Text | None = field(default=None, compare=False, repr=False, metadata={"is_incidental": True})

    def at(self, word: str) -> Place:
        """Return the place of the first occurrence of `word` on this line, or the same place if there is none."""
        for name in _NAME.finditer(self.text):
            if word.startswith(name[0]) and self.text.startswith(word, name.start()):
                return replace(self, column=name.start())
        return self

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


class Limit(KernelgenError):
    """A schedule may be right, but kernelgen has no code for it. The message says what would work.

    `api.blame` puts the step in front of it. If the tag of one `loop` is the cause, that is the step which set it.
    """

    def __init__(self, message: str, loop: str | None = None) -> None:
        super().__init__(message)
        self.loop = loop


class UnprovenLimit(Limit, IllegalTransformError):
    """A limit that leaves a schedule unproven. `jit` reports it, where after others it tries a host program."""


class OutOfBudget(UnprovenLimit):
    """A question about a schedule took isl too long."""


class ArgumentError(KernelgenError):
    """The arguments of a call are not what the kernel needs."""


class NonFiniteError(KernelgenError, FloatingPointError):
    """Under `check_finite`, an assignment has computed a NaN or an infinity."""


class ToolchainError(KernelgenError):
    """A compiler, driver or device is missing, or failed."""


def refusal_heading(step: object, kernel_name: str, is_proven: bool) -> str:
    """Return the first line of a refusal. Only one that has a witness may say that the result changes."""
    if is_proven:
        return f"{step} changes the result of kernel {kernel_name!r}"
    return f"kernelgen cannot prove that {step} keeps the result of kernel {kernel_name!r}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that is most like `name`, however little, or None if no name is known."""
    close = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.0)
    return close[0] if close else None


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name. It suggests a known name that is close, or else lists the nearest."""
    ranked = difflib.get_close_matches(str(name), sorted(known), n=_NAMES_LISTED, cutoff=0.0)
    message = f"unknown {kind} {name!r}."
    if not ranked:
        return message
    if difflib.SequenceMatcher(None, str(name), ranked[0]).ratio() > 0.5:
        return f"{message} Did you mean {ranked[0]!r}?"
    return f"{message} The nearest known: {', '.join(map(repr, ranked))}."
