"""The `#line` directives of the debug mode, which tell a compiler the user's line for each line of generated code."""

from __future__ import annotations

import re

from kernelgen.errors import Place
from kernelgen.ir.traces import c_string
from kernelgen.support.debug_files import file_and_line

_DIRECTIVE = re.compile(r'\s*#line \d+ ".*"')
_OWN = " /* generated code */"


def line_directive(place: Place) -> str:
    file, line = file_and_line(place)
    return f"#line {line} {c_string(file)}"


def with_pinned_lines(code: str, own_name: str) -> str:
    """Make each directive hold up to the next one, where a compiler would count on from it.

    The end of a function goes back to the generated file, `own_name`. This may be repeated with another name.
    """
    if "#line " not in code:
        return code
    lines: list[str] = []
    current = None
    for line in code.split("\n"):
        if line.startswith("#line ") and line.endswith(_OWN):
            continue
        if _DIRECTIVE.fullmatch(line):
            current = line.strip()
            continue
        if current and line == "}":
            lines.append(f"#line {len(lines) + 2} {c_string(own_name)}{_OWN}")
            current = None
        elif current and not (lines and lines[-1].endswith("\\")):
            lines.append(current)
        lines.append(line)
    return "\n".join(lines)
