"""From the text of a Fortran file, in either source form, to its statements and directives.

fparser gets one clean statement on each line. Its own reader ignores tab format and column 72, and does not say where a
statement ends, which the emitted Fortran depends on.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from kernelgen.errors import KernelgenError, Place, ToolchainError

FIXED_SUFFIXES = (".f", ".for", ".ftn", ".f77", ".fpp")
SUFFIXES = (*FIXED_SUFFIXES, ".f90", ".f95", ".f03", ".f08", ".f18")
_LONGEST_TEXT, _DEEPEST_INCLUDE = 10_000_000, 20
LAST_COLUMN, _CARD_WIDTH = 72, 80

_LINE_MARKER = re.compile(r'#\s*(?:line\s+)?(\d+)\s+"(.*)"')
_INCLUDE = re.compile(r"""\s*include\s*(['"])(.+)\1\s*(!.*)?$""", re.I)
_DIRECTIVE = re.compile(r"\$(omp|acc|loopy)(.*)", re.I)
# A string, which may be left open for the next line, or a character that ends a statement.
_STRING_OR_END = re.compile(r"""'[^']*'?|"[^"]*"?|[!;]""")
_TAB_FORMAT = re.compile(r"([ \d]{0,5})\t([1-9]?)")


@dataclass(frozen=True)
class Reading:
    """What a Fortran compiler's options say about how to read a file."""

    # None leaves the form to the file's suffix.
    is_free: bool | None = None
    # The last column of fixed form. None stands for 72, and makes code beyond it an error.
    line_length: int | None = None
    # Where included files and used modules are looked for, after the file's own folder.
    folders: tuple[Path, ...] = ()
    # Each is NAME or NAME=VALUE.
    macros: tuple[str, ...] = ()
    # Whether the preprocessor takes the branches that `#ifdef _OPENMP` guards.
    has_openmp: bool = False


@dataclass(frozen=True)
class Line:
    """One statement, without its label, comments and continuations. It stands on the rows `start` to `end`."""

    text: str
    label: int | None
    start: int
    end: int
    place: Place


@dataclass(frozen=True)
class Directive:
    """A comment that starts with `!$`, in lower case. The `family` of a statement that only OpenMP compiles is ""."""

    family: str
    text: str
    start: int
    end: int
    place: Place


@dataclass
class Source:
    """A file after preprocessing and with its included files in place. A *row* is a line of that text."""

    name: str
    is_free: bool
    rows: list[Place]
    lines: list[Line] = field(default_factory=list)
    directives: list[Directive] = field(default_factory=list)


def decoded(data: bytes) -> str:
    """Return a file's text. Bytes that are not UTF-8, as in a Latin-1 comment, come back when it is encoded again."""
    return data.decode("utf-8-sig", errors="surrogateescape")


def preprocessed(text: str, name: str, reading: Reading) -> str:
    """Run the Fortran compiler's preprocessor, whose rules and macros differ from C's."""
    compiler = shlex.split(os.environ.get("FC") or "gfortran")
    flags = ["-ffree-form" if reading.is_free else "-ffixed-form", *(["-fopenmp"] if reading.has_openmp else [])]
    flags += [*(f"-I{folder}" for folder in reading.folders), *(f"-D{macro}" for macro in reading.macros)]
    command = [*compiler, "-E", "-cpp", *flags, "-x", "f95-cpp-input", "-"]
    try:
        done = subprocess.run(command, input=text.encode(errors="surrogateescape"), capture_output=True)
    except OSError as error:
        raise ToolchainError(f"{name} needs the preprocessor of {compiler[0]}, or of $FC: {error.strerror}") from error
    if done.returncode:
        raise KernelgenError(f"the preprocessor refuses {name}:\n{decoded(done.stderr).replace('<stdin>', name)}")
    return decoded(done.stdout)


def _rows(text: str, name: str, folders: Sequence[Path], depth: int = 0) -> Iterator[Place]:
    """Yield each row with the file and line that it came from."""
    current, number = name, 0
    for row in re.split(r"\r\n|\r|\n", text.removesuffix("\n").removesuffix("\r")):
        number += 1
        place = Place(current, number, row.replace("\f", " "))
        include = _INCLUDE.match(row)
        found = include and next((path for f in folders if os.path.isfile(path := f / include[2])), None)
        if marker := _LINE_MARKER.match(row):
            current, number = name if marker[2] == "<stdin>" else marker[2], int(marker[1]) - 1
        elif found and depth == _DEEPEST_INCLUDE:
            raise KernelgenError(f"files include each other more than {_DEEPEST_INCLUDE} deep", place)
        elif found:
            yield from _rows(decoded(found.read_bytes()), str(found), folders, depth + 1)
        else:
            yield place


def _without_comment(text: str, quote: str) -> tuple[str, str]:
    """Return a row's code, and the quote of a string that it leaves open. `quote` is that of the row before."""
    for found in _STRING_OR_END.finditer(quote + text):
        token = found[0]
        if token == "!":
            return text[: found.start() - len(quote)], ""
        if token != ";" and (len(token) == 1 or token[-1] != token[0]):
            return text, token[0]
    return text, ""


def _with_if_as_construct(text: str) -> list[str]:
    """Split `if (c) a = b` into the statements of an `if` construct, so that a call can take the assignment's place."""
    if not re.match(r"if\s*\(", text, re.I) or re.search("['\"]", text):
        return [text]
    depths = accumulate((c == "(") - (c == ")") for c in text)
    cut = next((k + 1 for k, depth in enumerate(depths) if text[k] == ")" and not depth), len(text))
    action = text[cut:].strip()
    return [f"{text[:cut]} then", action, "end if"] if re.match(r"[a-z].*=", action, re.I) else [text]


class _Assembler:
    """Joins the rows of a source into statements."""

    def __init__(self, source: Source) -> None:
        self.source = source
        # The statement so far, its rows, and the quote of a string that is still open.
        self.text, self.start, self.end, self.quote = "", 0, 0, ""

    def finish(self) -> None:
        cuts = [found.start() for found in _STRING_OR_END.finditer(self.text) if found[0] == ";"]
        for low, high in zip([-1, *cuts], [*cuts, None], strict=True):
            part = self.text[low + 1 : high].strip()
            label = re.match(r"[0-9]{1,5}\s+", part)
            if text := part[label.end() if label else 0 :]:
                place = self.source.rows[self.start]
                place = replace(place, column=len(place.text) - len(place.text.lstrip()))
                number = int(label[0]) if label else None
                for each in [text] if label else _with_if_as_construct(text):
                    self.source.lines.append(Line(each, number, self.start, self.end, place))
        self.text = self.quote = ""

    def add(self, number: int, text: str) -> None:
        if not self.text:
            self.start = number
        code, self.quote = _without_comment(text, self.quote)
        self.text, self.end = self.text + code, number

    def comment(self, number: int, text: str) -> None:
        """Record a directive. `text` is what follows the comment's first character."""
        directives, place = self.source.directives, self.source.rows[number]
        if not (found := _DIRECTIVE.match(text)):
            if re.match(r"\$[\s&\d]", text):
                directives.append(Directive("", text[1:].lower(), number, number, place))
            return
        family, words = found[1].lower(), found[2].partition("!")[0].rstrip()
        words = words if family == "loopy" else words.lower()
        last = directives[-1] if directives and directives[-1].family == family != "loopy" else None
        if last and (last.text.endswith("&") if self.source.is_free else words[:1] not in " 0\t"):
            rest = words.strip().removeprefix("&") if self.source.is_free else words[1:]
            directives[-1] = replace(last, text=f"{last.text.removesuffix('&')} {rest}", end=number)
        else:
            directives.append(Directive(family, words.strip(), number, number, place))

    def read_free_form(self) -> None:
        is_continued = False
        for number, row in enumerate(self.source.rows):
            text = row.text.strip()
            if text.startswith("!"):
                self.comment(number, text[1:] + " ")
            elif text:
                self.add(number, text[1:] if is_continued and text.startswith("&") else f" {text}")
                if is_continued := self.text.rstrip().endswith("&"):
                    self.text = self.text.rstrip()[:-1]
                else:
                    self.finish()
        self.finish()

    def _fixed_code(self, row: Place, text: str, line_length: int | None) -> str:
        """Return the columns of a row that count."""
        code, beyond = text[6 : line_length or LAST_COLUMN], text[LAST_COLUMN:]
        is_cut = not line_length and _without_comment(text[6:], self.quote)[0].rstrip()[len(code) :]
        if is_cut and not (len(text) == _CARD_WIDTH and re.fullmatch(r"[\w ]{4}\d{4}", beyond)):
            raise KernelgenError(
                f"this line of fixed form goes on past column {LAST_COLUMN}. Say where your compiler cuts it, "
                "as in --fixed-line-length 132, or fixed_line_length=132.",
                replace(row, column=min(LAST_COLUMN, len(row.text))),
            )
        return code.rstrip()

    def read_fixed_form(self, line_length: int | None) -> None:
        for number, row in enumerate(self.source.rows):
            text = row.text.rstrip()
            if tab := _TAB_FORMAT.match(text):
                text = f"{tab[1]:5}{tab[2]:1}{text[tab.end() :]}"
            if text[:1] in "cC*" or (text.lstrip().startswith("!") and text.index("!") != 5):
                self.comment(number, text.lstrip()[1:] + " ")
                continue
            if not re.fullmatch(r"[ 0-9]*", text[:5]):
                raise KernelgenError("in fixed form, only a label may stand in the first five columns", row)
            if text[5:6] in " 0":
                self.finish()
                self.add(number, text[:5].replace(" ", "") + " ")
            self.add(number, self._fixed_code(row, text, line_length))
        self.finish()


def _looks_fixed(text: str) -> bool:
    """Return whether text without a file name keeps to the columns of fixed form, and has a line that needs it."""
    code = [row for row in text.splitlines() if row.strip() and not re.match(r"[cC*#]|\s*!", row)]
    keeps_columns = all(re.match(r"[ \d]{5}|[ \d]*\t", row) and not row.rstrip().endswith("&") for row in code)
    return keeps_columns and bool(re.search(r"^([cC*](\s|$|[-*=$])|     [^\s0!\w]|     [1-9]|\t[1-9])", text, re.M))


def read_source(text: str, name: str, reading: Reading) -> Source:
    """Split a file's text into statements. It is preprocessed if its suffix is in capitals, or if it has a `#` line."""
    if len(text) > _LONGEST_TEXT:
        raise KernelgenError(f"{name} has more than {_LONGEST_TEXT:,} characters")
    if "\0" in text:
        raise KernelgenError(f"{name} is no Fortran source: it has NUL bytes. If it is UTF-16, save it as UTF-8.")
    text, suffix = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), Path(name).suffix
    is_free = reading.is_free
    if is_free is None:
        is_free = suffix.lower() not in FIXED_SUFFIXES if suffix.lower() in SUFFIXES else not _looks_fixed(text)
    folders = (Path(name).parent, *reading.folders)
    if suffix.startswith(".F") or suffix == ".fpp" or re.search(r"^#", text, re.M):
        text = preprocessed(text, name, replace(reading, is_free=is_free, folders=folders))
    assembler = _Assembler(source := Source(name, is_free, list(_rows(text, name, folders))))
    if is_free:
        assembler.read_free_form()
    else:
        assembler.read_fixed_form(reading.line_length)
    return source
