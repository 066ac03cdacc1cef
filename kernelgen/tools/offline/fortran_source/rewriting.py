"""Editing the text of a Fortran file. All that is not edited keeps its bytes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelgen.frontend.fortran.source import Directive, Line, Source

_FREE_WIDTH, _FIXED_MARGIN, _DEEPEST_INDENT = 120, 6, 24
# Such as `!GCC$ ivdep`, which must stay right in front of its loop.
_COMPILER_DIRECTIVE = re.compile(r"\s*[!cC*]\w+\$")


class Rewriting:
    """A source with statements put around some of its own."""

    def __init__(self, source: Source, line_length: int) -> None:
        self.source, self.line_length = source, line_length
        self.rows = [row.text for row in source.rows]
        self._sharing: dict[int, list[Line]] = defaultdict(list)
        for line in source.lines:
            self._sharing[line.start].append(line)
        # The rows to put before or after a row, or a statement that shares its rows with others.
        self._before: dict[int | Line, list[str]] = defaultdict(list)
        self._after: dict[int | Line, list[str]] = defaultdict(list)
        # The first rows of the statements that are printed anew, and the statements that lose their labels.
        self._reprinted: set[int] = set()
        self._unlabelled: set[Line] = set()

    def _statement(self, text: str, indent: int, label: int | None = None) -> Iterator[str]:
        """Yield the rows of a statement. Both forms can cut a line anywhere, but a string must then fill it."""
        is_free = self.source.is_free
        margin = " " * min(indent, _DEEPEST_INDENT) if is_free else ""
        width = _FREE_WIDTH - len(margin) - 2 if is_free else self.line_length - _FIXED_MARGIN
        start = margin + (f"{label} " if label else "") if is_free else f"{label or '':<{_FIXED_MARGIN}}"
        while len(text) > width:
            cut = text.rfind(" ", width // 2, width) + 1
            cut = width if not cut or re.search("['\"]", text[:cut]) or text.count('"') % 2 or text.count("'") else cut
            yield f"{start}{text[:cut]}{'&' * is_free}"
            start, text = f"{margin}&" if is_free else "     &", text[cut:]
        yield start + text

    def _printed(self, statements: Iterable[str], beside: Line) -> list[str]:
        """Return the rows of statements and comments. Blanks in front of one indent it further."""
        rows: list[str] = []
        indent = beside.place.column
        for text in statements:
            if text.startswith("!"):
                rows.append(" " * indent * self.source.is_free + text)
            else:
                rows += self._statement(text, indent)
        return rows

    def _shares_rows(self, line: Line) -> bool:
        return len(self._sharing[line.start]) > 1

    def insert_before(self, line: Line, directives: Iterable[Directive], statements: Iterable[str]) -> None:
        """Put statements in front of one and its directives. Its label moves to the front of them."""
        rows = self._printed(statements, line)
        if line.label and line not in self._unlabelled:
            rows[:0] = self._statement("continue", line.place.column, line.label)
            self._unlabelled.add(line)
        if line.label or self._shares_rows(line):
            self._reprinted.add(line.start)
        if self._sharing[line.start][0] is not line:
            self._before[line] += rows
            return
        row = min([line.start, *(each.start for each in directives)])
        while row and _COMPILER_DIRECTIVE.match(self.rows[row - 1]):
            row -= 1
        self._before[row] += rows

    def insert_after(self, line: Line, last_row: int, statements: Iterable[str], like: Line) -> None:
        """Put statements behind one, and behind its `end` directives, which reach to `last_row`."""
        is_last = self._sharing[line.start][-1] is line
        self._reprinted |= set() if is_last else {line.start}
        self._after[max(line.end, last_row) if is_last else line] += self._printed(statements, like)

    def disable(self, directive: Directive) -> None:
        """Turn a directive into a plain comment."""
        for row in range(directive.start, directive.end + 1):
            self.rows[row] = re.sub(r"^(\s*)[!cC*]\$", r"\1!!", self.rows[row])

    def _rows_with_statements_reprinted(self) -> list[list[str]]:
        rows = [[row] for row in self.rows]
        for start in self._reprinted:
            lines = self._sharing[start]
            rows[start : lines[0].end + 1] = [[] for _ in range(start, lines[0].end + 1)]
            for line in lines:
                own = self._statement(line.text, line.place.column, None if line in self._unlabelled else line.label)
                rows[start] += [*self._before[line], *own, *self._after[line]]
        return rows

    def text(self, banner: Iterable[str]) -> str:
        rows = self._rows_with_statements_reprinted()
        edited = (each for k, own in enumerate(rows) for each in (*self._before[k], *own, *self._after[k]))
        return "".join(f"{row}\n" for row in (*banner, *edited))
