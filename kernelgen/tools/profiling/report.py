"""A profile, as text and as a table for notebooks."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen.errors import Place
from kernelgen.tools.counts.work import Work
from kernelgen.tools.pictures.limits import MachineRates

_COLUMNS = ("time", "share", "GFLOP/s", "GB/s", "of the limit", "runs on")
_WIDTHS = (9, 6, 8, 8, 16, 17)
_MOST_LINES, _WIDTH_OF_REMARKS = 8, 100
_LEFT = 'style="text-align:left;vertical-align:top;padding:3px 8px"'
_RIGHT = 'style="text-align:right;vertical-align:top;padding:3px 8px;white-space:nowrap"'


@dataclass(frozen=True)
class NestProfile:
    """One row of a profile: a loop nest with its source lines, or the time that is outside all nests."""

    lines: tuple[Place, ...]
    seconds: float
    # None for a row that is no nest, which has a `title` instead.
    work: Work | None = None
    title: str = ""
    threads: bool = False
    vectors: bool = False
    # What keeps it from threads or vectors, the changes that give it some, and other remarks.
    causes: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def remarks(self) -> list[tuple[str, str]]:
        kinds = {"note": self.notes, "why": self.causes, "try": self.changes}
        return [(kind, text) for kind, texts in kinds.items() for text in texts]


def in_order_of_text(places: Sequence[Place]) -> tuple[Place, ...]:
    """Return one place for each line, sorted within each file. The files keep the order of their first places."""
    sources = list(dict.fromkeys(place.source for place in places))
    lines = {(sources.index(place.source), place.line, place.text): place for place in places}
    return tuple(lines[key] for key in sorted(lines))


def _duration(seconds: float) -> str:
    unit, name = (1, "s") if seconds >= 0.9995 else (1e-3, "ms") if seconds >= 0.9995e-3 else (1e-6, "us")
    return f"{_figure(seconds / unit)} {name}"


def _figure(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text.expandtabs(4))


def _source_lines(row: NestProfile) -> Iterator[str]:
    """Yield a row's title and its numbered lines. Those of another file than the first follow that file's name."""
    if row.title:
        yield row.title
    shown = row.lines if len(row.lines) <= _MOST_LINES + 1 else row.lines[:_MOST_LINES]
    texts = textwrap.dedent("\n".join(_printable(place.text.rstrip()) for place in shown)).split("\n")
    for position, (place, text) in enumerate(zip(shown, texts, strict=False)):
        if position and place.source != shown[position - 1].source:
            yield f"      in {_printable(place.source)}:"
        yield f"{place.line:>4}  {text}"
    if len(shown) < len(row.lines):
        yield f"      and {len(row.lines) - len(shown)} more, up to line {row.lines[-1].line}"


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` returns. It prints as text, and shows as a table in a notebook.

    `result` is what the call returned, `seconds` its time, and `nests` has a row for each loop nest. A row has
    `lines`, `seconds`, `work.operations`, `work.bytes`, `threads`, `vectors`, `causes` and `changes`.
    """

    name: str
    target: str
    result: object
    nests: tuple[NestProfile, ...]
    # The time outside the nests.
    rest: tuple[NestProfile, ...]
    limits: MachineRates
    # The sizes of the call, and other remarks on it as a whole.
    notes: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in (*self.nests, *self.rest))

    def _heading(self) -> list[str]:
        heading = [f"{self.name} took {_duration(self.seconds)} on target {self.target}", *self.notes]
        return [_printable(line) for line in heading]

    def _share(self, row: NestProfile) -> float:
        return row.seconds / self.seconds if self.seconds else 0

    def _cells(self, row: NestProfile) -> list[str]:
        cells, work = [_duration(row.seconds), f"{self._share(row):.0%}"], row.work
        if work is None or not row.seconds:
            return [*cells, "", "", "", ""]
        at_most = "<" if work.is_upper_bound else ""
        for count in (work.operations, work.bytes):
            cells.append("?" if count is None else at_most + _figure(count / row.seconds / 1e9) if count else "0")
        if work.operations is None or work.bytes is None:
            cells.append("?")
        else:
            limit, fraction = self.limits.share(work, row.seconds)
            cells.append(f"{at_most}{fraction:.0%} {limit}")
        features = ["threads" if row.threads else "1 thread", *["vectors"] * row.vectors]
        return [*cells, ", ".join(features)]

    def __str__(self) -> str:
        def aligned(cells: list[str] | tuple[str, ...]) -> str:
            figures = (cell.rjust(width) for cell, width in zip(cells[:-1], _WIDTHS, strict=False))
            return f"{' '.join(figures)}  {cells[-1]}".rstrip()

        lines = [*self._heading(), "", aligned(_COLUMNS)]
        for row in self.nests:
            lines += [aligned(self._cells(row)), *(f"  {line}" for line in _source_lines(row))]
            lines += [*self._remark_lines(row), ""]
        for row in self.rest:
            lines += [f"{aligned(self._cells(row))}  {row.title}", *self._remark_lines(row)]
        return "\n".join([*lines, str(self.limits)])

    def _remark_lines(self, row: NestProfile) -> Iterator[str]:
        for kind, text in row.remarks:
            start = f"{kind:>11}: "
            yield textwrap.fill(
                _printable(text), _WIDTH_OF_REMARKS, initial_indent=start, subsequent_indent=" " * len(start)
            )

    __repr__ = __str__

    def _html_row(self, row: NestProfile) -> str:
        source = html.escape("\n".join(_source_lines(row)))
        remarks = "".join(f"<div><b>{kind}:</b> {html.escape(_printable(text))}</div>" for kind, text in row.remarks)
        cells = "".join(f"<td {_RIGHT}>{html.escape(cell)}</td>" for cell in self._cells(row))
        # A translucent colour suits light and dark themes.
        style = f"border-top:1px solid #999;background-color:rgba(255,140,0,{0.3 * self._share(row):.2f})"
        code = f'<pre style="margin:0;background-color:transparent">{source}</pre>' if row.work else source
        return f'<tr style="{style}"><td {_LEFT}>{code}{remarks}</td>{cells}</tr>'

    def _repr_html_(self) -> str:
        title, *notes = map(html.escape, self._heading())
        head = f"<th {_LEFT}>nest</th>" + "".join(f"<th {_RIGHT}>{name}</th>" for name in _COLUMNS)
        rows = "".join(map(self._html_row, (*self.nests, *self.rest)))
        # The class keeps a notebook from reading dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br>".join([f"<b>{title}</b>", *notes])}</p>'
            f'<table style="border-collapse:collapse"><tr>{head}</tr>{rows}</table>'
            f"<p>{html.escape(str(self.limits))}</p></div>"
        )
