"""A function's source, with the types of its variables and what became of each loop."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kernelgen.api.explanation import meanings_of_tags
from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.hosted import HostVersion
from kernelgen.dispatch.version import Version
from kernelgen.errors import Place
from kernelgen.frontend.python.lowering.writer import Nest, NestKind
from kernelgen.frontend.python.source import FunctionSource
from kernelgen.ir.expr import variables


class Annotation(str):
    """Text that shows itself as it is at a prompt, and as a table in a notebook. `html` is that table."""

    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


class _Row(NamedTuple):
    line_number: str
    code: str
    remarks: list[str]


def _scheduled_loops(kernel: Kernel, written: str) -> list[str]:
    """Return the loops of the scheduled kernel that a written loop has become."""
    names = (written, f"{written}_outer", f"{written}_inner")
    loops = (
        loop
        for instruction in kernel.instructions
        for loop in instruction.all_loops
        if loop in names or loop in variables(instruction.origin.get(written, 0))
    )
    return list(dict.fromkeys(loops))


def _describe_nest(version: Version, nest: Nest, loops: Sequence[str]) -> str:
    """Return the remark on a loop nest, which has become these `loops` of the scheduled kernel."""
    subject = f"{nest.kind} loops" if len(loops) > 1 else f"{nest.kind} loop"
    if not loops:
        return f"{subject}: removed, with nothing to do"
    words = meanings_of_tags(version.target)
    execution = ", ".join(f"{loop} {words.get(version.kernel.ir.tag(loop).kind, 'sequential')}" for loop in loops)
    is_bounded_by_data = nest.kind is NestKind.WHILE or not version.lowered.open_loops.isdisjoint(nest.loops)
    bounds = "bounded by data" if is_bounded_by_data else "affine"
    return "; ".join([f"{subject}: {execution}", bounds, *dict.fromkeys(nest.notes)])


def _kernel_remarks(version: Version) -> list[tuple[Place, str]]:
    placed = [(place, f"{name}: {kind}") for place, name, kind in version.graph.assignments]
    placed += version.graph.calls
    for nest in version.lowered.nests:
        loops = [loop for written in nest.loops for loop in _scheduled_loops(version.kernel, written)]
        if loops or nest.kind in (NestKind.FOR, NestKind.WHILE, NestKind.PRANGE):
            placed.append((nest.place, _describe_nest(version, nest, loops)))
    return placed


def _by_line(placed: Iterable[tuple[Place, str]]) -> dict[tuple[str, int, str], list[str]]:
    """Return the remarks on each line of source, without repeats, by its file, its number and its text."""
    by_line: dict[tuple[str, int, str], list[str]] = defaultdict(list)
    for place, remark in placed:
        by_line[place.source, place.line, place.text].append(remark)
    return {line: list(dict.fromkeys(remarks)) for line, remarks in by_line.items()}


def _rows(source: FunctionSource, placed: Iterable[tuple[Place, str]], caption: str) -> Iterator[_Row]:
    """Yield all lines of the function, then those lines of its callees that have remarks."""
    by_line, node = _by_line(placed), source.definition
    for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
        text = source.lines[line - 1].rstrip("\r\n")
        yield _Row(str(line), text, by_line.pop((source.filename, line, text), []))
    for filename in dict.fromkeys(filename for filename, _, _ in by_line):
        yield _Row("", f"# {caption} {filename}", [])
        for (its_file, line, text), remarks in sorted(by_line.items()):
            if its_file == filename:
                yield _Row(str(line), text, remarks)


def _as_text(heading: Sequence[str], rows: Sequence[_Row]) -> str:
    lines = list(heading)
    for line_number, code, remarks in rows:
        indent = " " * (len(code) - len(code.lstrip()))
        lines.append(f"{line_number:>4}  {code}".rstrip())
        lines += [f"      {indent}  # {remark}" for remark in remarks]
    return "\n".join(lines)


def _as_html(heading: Sequence[str], rows: Sequence[_Row]) -> str:
    caption = "<br>".join(map(html.escape, heading))
    body = "".join(
        f'<tr><td>{line_number}</td><td style="text-align:left"><pre style="margin:0">{html.escape(code)}</pre></td>'
        f'<td style="text-align:left">{"<br>".join(map(html.escape, remarks))}</td></tr>'
        for line_number, code, remarks in rows
    )
    return f"<table><caption>{caption}</caption>{body}</table>"


def annotate(source: FunctionSource, version: Version | HostVersion) -> Annotation:
    """Return a function's source with the remarks of one version, under a heading that says what that is for."""
    if isinstance(version, HostVersion):
        heading, rows = version.heading, list(_rows(source, version.remarks(), "from"))
    else:
        graph = version.graph
        heading = [
            f"{graph.name}({', '.join(map(str, graph.arguments))}), for target {version.target}",
            *(f"assumes {assumption.text}" for assumption in version.kernel.assumptions),
            *version.notes,
        ]
        rows = list(_rows(source, _kernel_remarks(version), "inlined from"))
    annotation = Annotation(_as_text(heading, rows))
    annotation.html = _as_html(heading, rows)
    return annotation
