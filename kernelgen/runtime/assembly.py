"""Turn a compiler's assembly or PTX into a listing that has the user's lines as comments."""

from __future__ import annotations

import ast
import linecache
import os
import re
from collections.abc import Callable, Iterator

_STRING = r'"(?:[^"\\]|\\.)*"'
_FILE = re.compile(rf"\s*\.file\s+(\d+)\s+({_STRING})(?:\s+({_STRING}))?")
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_LABEL = re.compile(r'"?([^\s":]+)"?:')


def _path(literal: str) -> str:
    """Return the path in an assembler's string, whose octal escapes stand for bytes."""
    return os.fsdecode(ast.literal_eval(literal).encode("latin-1") if literal.isascii() else literal[1:-1])


def _with_users_lines(text: str, generated: str, comment: str) -> Iterator[str]:
    """Yield the lines with a comment wherever the user's line changes. The helpers in `generated` change nothing."""
    lines = text.splitlines()
    files = {m[1]: os.path.join(*map(_path, filter(None, m.groups()[1:]))) for m in map(_FILE.match, lines) if m}
    # Only the files that a `#line` names are the user's; the others are headers.
    users = {number: path for number, path in files.items() if not path.endswith((generated, ".h"))}
    shown = pending = None
    for line in lines:
        if location := _LOCATION.match(line):
            if location[1] in users and int(location[2]):
                pending = users[location[1]], int(location[2])
        elif not _FILE.match(line):
            if pending and pending != shown and re.match(r"\s+[@\w]", line):
                shown = path, number = pending
                source = " ".join(linecache.getline(path, number).split())
                yield f"{comment} {os.path.basename(path)}:{number}: {source}"
            yield line


def cpu_listing(text: str, generated: str, is_wanted: Callable[[str], bool]) -> str:
    """Return the instructions of the functions whose symbols are wanted, with the labels that they use."""
    kept, is_inside = [], False
    for line in _with_users_lines(text, generated, "##!"):
        label = _LABEL.match(line)
        if label and not label[1].startswith((".", "L")):
            is_inside = is_wanted(label[1])
        elif line.strip().startswith(".cfi_endproc"):
            is_inside = False
        if is_inside and (label or line.startswith("##!") or re.match(r"\s+\w", line)):
            kept.append(label[0] if label else line.replace("##!", "#", 1))
    used = {word for line in kept if line[0].isspace() for word in re.findall(r"[.\w]+", line)}
    listed = (line for line in kept if not line.startswith((".", "L")) or line[:-1] in used)
    return "\n".join(listed).expandtabs()


def ptx_listing(text: str, generated: str) -> str:
    return "\n".join(line for line in _with_users_lines(text, generated, "//") if line.strip("\0 \t"))
