"""Prints the allocation of temporaries on the heap."""

from __future__ import annotations

from kernelgen.codegen.nodes import INT64, Allocation, Buffer
from kernelgen.target.helpers import define_helper
from kernelgen.target.statements import Printer

ALIGNMENT = 64
INCLUDES = ["#include <stdlib.h>", "#ifdef __linux__\n#include <sys/mman.h>\n#endif"]

_SCRATCH = """char *p = aligned_alloc(64, (size_t)bytes);
#ifdef MADV_HUGEPAGE
/* The first touch of so many small pages takes longer than most loops over them. */
if (p && bytes >= 4 << 20) madvise(p + -(uintptr_t)p % 4096, (size_t)bytes - 4096, MADV_HUGEPAGE);
#endif
return p;"""
_SATURATING_PRODUCT = """const int64_t too_much = (int64_t)1 << 62;
return b < 1 ? a : a > too_much / b ? too_much : a * b;"""


def byte_count(printer: Printer, allocation: Allocation) -> str:
    """Print the size of the largest array that uses an allocation. It saturates, so that a huge one fails."""
    times = printer.define("kg_times", "int64_t", "int64_t a, int64_t b", _SATURATING_PRODUCT)
    sizes = []
    for buffer in allocation.users:
        size = str(allocation.buffer.dtype.itemsize)
        for extent in buffer.shape:
            size = f"{times}({size}, {printer.index_text(extent)})"
        sizes.append(size)
    largest, *others = dict.fromkeys(sizes)
    for size in others:
        largest = f"{define_helper(printer, 'max', INT64)}({largest}, {size})"
    return largest


def size_name(buffer: Buffer) -> str:
    """Return the name of the variable that holds a buffer's bytes; in a pool, those of one thread's copy of it."""
    return f"{buffer.name}'bytes"


def pointer_name(allocation: Allocation) -> str:
    """Return the name of the variable that points to the start of an allocation."""
    name = allocation.buffer.name
    return f"{name}'pool" if allocation.per_thread else name


def size_declaration(printer: Printer, allocation: Allocation) -> str:
    size = printer.names[size_name(allocation.buffer)]
    return f"const int64_t {size} = ({byte_count(printer, allocation)} + 63) / 64 * 64;"


def total_size(printer: Printer, allocation: Allocation, threads: str | None) -> str:
    """Print the bytes of a whole allocation. `threads` is their number, if the function has any."""
    size = printer.names[size_name(allocation.buffer)]
    return f"kg_times({size}, {threads})" if allocation.per_thread and threads else size


def pointer_declaration(printer: Printer, allocation: Allocation, address: str) -> str:
    if allocation.per_thread:
        return f"char *{printer.names[pointer_name(allocation)]} = {address};"
    return f"{printer.parameter(allocation.buffer)} = {address};"


def allocate(printer: Printer, size: str) -> str:
    """Print the address of new memory, which is null if there is none."""
    return f"{printer.define('kg_scratch', 'void*', 'int64_t bytes', _SCRATCH)}({size})"
