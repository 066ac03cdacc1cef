"""Prints the use of a workspace: memory that the caller provides, in which a function keeps its temporaries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelgen.target.statements import Printer

# The names of the two parameters that pass it.
WORKSPACE, WORKSPACE_BYTES = "'workspace", "'workspace_bytes"
# The variable that holds how large it must be.
NEEDED = "kg_needed"

_WITH_PART = """const int64_t too_much = (int64_t)1 << 62;
return bytes >= too_much - total ? too_much : total + (bytes + alignment - 1) / alignment * alignment;"""
_TAKE = """char *part = *rest + -(uintptr_t)*rest % (uintptr_t)alignment;
*rest = part + bytes;
return part;"""


def needed_lines(printer: Printer, parts: Sequence[str], alignment: int) -> Iterator[str]:
    """Yield the lines that compute NEEDED for parts of these sizes. It saturates, and allows for any address."""
    yield f"int64_t {NEEDED} = {alignment if parts else 0};"
    for part in parts:
        helper = printer.define("kg_with_part", "int64_t", "int64_t total, int64_t bytes, int alignment", _WITH_PART)
        yield f"{NEEDED} = {helper}({NEEDED}, {part}, {alignment});"


def check_lines(printer: Printer, parts: Sequence[str], alignment: int, status: int) -> Iterator[str]:
    """Yield the lines that return `status` unless the workspace can hold parts of these sizes."""
    memory, size = printer.names[WORKSPACE], printer.names[WORKSPACE_BYTES]
    if not parts:
        yield f"(void){memory}, (void){size};"
        return
    yield from needed_lines(printer, parts, alignment)
    yield f"if (!{memory} || {size} < {NEEDED}) return {status};"


def start_line(printer: Printer) -> str:
    """Print the declaration of the pointer from which `next_part` takes."""
    return f"char *kg_rest = (char *){printer.names[WORKSPACE]};"


def next_part(printer: Printer, size: str, alignment: int) -> str:
    """Print the aligned address of the workspace's next part."""
    take = printer.define("kg_take", "void*", "char **rest, int64_t bytes, int alignment", _TAKE)
    return f"{take}(&kg_rest, {size}, {alignment})"
