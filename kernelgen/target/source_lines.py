"""The `#line` directives of the debug mode, which tell a compiler the user's line for each line of generated code.

A printer puts a directive in front of each statement. `with_pinned_lines` then finishes the whole file.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgen.errors import Place
from kernelgen.ir.traces import c_string
from kernelgen.support.debug_files import file_and_line

_DIRECTIVE = re.compile(r'\s*#line \d+ ".*"')
_OWN = " /* generated code */"
_HELPER = re.compile(r"(?:static inline|KG_INLINE) .*?\b(kg_\w+)\(.*\)")
_CALL = re.compile(r"\bkg_\w+(?=\()")


class _Line(NamedTuple):
    text: str
    # The directive with the user's line, if it has one.
    directive: str | None


def line_directive(place: Place) -> str:
    file, line = file_and_line(place)
    return f"#line {line} {c_string(file)}"


def _lines_of(code: str) -> Iterator[_Line]:
    """Yield each line with the directive before it in its function."""
    current = None
    for text in code.split("\n"):
        if _DIRECTIVE.fullmatch(text):
            current = text.strip()
        elif not (text.startswith("#line ") and text.endswith(_OWN)):
            yield _Line(text, current)
            current = None if text == "}" else current


def _helpers(lines: Sequence[_Line]) -> dict[str, list[range]]:
    """Return by name the lines of each inline function that has no state, and none of the user's lines."""
    helpers = defaultdict(list)
    for start, line in enumerate(lines[:-1]):
        if (heading := _HELPER.fullmatch(line.text)) and lines[start + 1].text == "{":
            stop = next(k for k in range(start, len(lines)) if lines[k].text == "}") + 1
            if not any(each.directive or "static " in each.text for each in lines[start + 1 : stop]):
                helpers[heading[1]].append(range(start, stop))
    return helpers


def _with_own_helpers(lines: Sequence[_Line]) -> Iterator[_Line]:
    """Give each of the user's lines its own copies of the inline functions that it calls.

    Tools show the innermost line of inlined code, so the time of each vector load would else go to a helper's line.
    """
    helpers = _helpers(lines)
    numbers: dict[str, int] = {}
    # By the position of the original's last line and the directive, the copy that follows it.
    copies: dict[int, dict[str, list[_Line]]] = defaultdict(dict)

    def renamed(line: _Line, directive: str, position: int) -> _Line:
        def rename(call: re.Match[str]) -> str:
            definitions = helpers.get(call[0])
            if not definitions or definitions[0].start > position:
                return call[0]
            for span in definitions:
                if directive not in copies[span[-1]]:
                    # First an empty entry, since the copy's heading names the helper again.
                    copies[span[-1]][directive] = []
                    copies[span[-1]][directive] = [renamed(lines[k], directive, k) for k in span]
            return f"{call[0]}_at{numbers.setdefault(directive, len(numbers))}"

        return _Line(_CALL.sub(rename, line.text), directive)

    edited = [renamed(line, line.directive, k) if line.directive else line for k, line in enumerate(lines)]
    for position, line in enumerate(edited):
        yield line
        for copy in copies.get(position, {}).values():
            yield from copy


def with_pinned_lines(code: str, own_name: str, copies_helpers: bool = True) -> str:
    """Make each directive hold up to the next one, where a compiler would count on from it.

    The end of a function goes back to the generated file, `own_name`. This may be repeated with another name.
    """
    if "#line " not in code:
        return code
    lines = list(_lines_of(code))
    written: list[str] = []
    previous = None
    for text, directive in _with_own_helpers(lines) if copies_helpers else lines:
        if previous and not directive:
            written.append(f"#line {len(written) + 2} {c_string(own_name)}{_OWN}")
        elif directive and not (written and written[-1].endswith("\\")):
            written.append(directive)
        written.append(text)
        previous = directive
    return "\n".join(written)
