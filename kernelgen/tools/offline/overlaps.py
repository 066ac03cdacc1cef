"""The test, at the entry of an emitted C function, that no array which it writes overlaps another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.conflicts import conflict_region, same
from kernelgen.codegen.nodes import Buffer, Index, Program
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.faults import Fault
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import multiply, simplify
from kernelgen.polyhedra.budget import budget
from kernelgen.target.c import CPrinter

OVERLAP = Fault("an array that it writes overlaps another")
_PARAMETERS = "const void *a, int64_t a_bytes, const void *b, int64_t b_bytes, bool may_be_same"
_BODY = """const uintptr_t a_at = (uintptr_t)a, b_at = (uintptr_t)b;
if (a_bytes <= 0 || b_bytes <= 0 || (may_be_same && a_at == b_at)) return false;
return a_at - b_at < (uintptr_t)b_bytes || b_at - a_at < (uintptr_t)a_bytes;"""
# More pairs than this are tested in a loop over a table of the arrays.
_MOST_PAIRS_LISTED = 3
_SPAN = "struct kg_span { const void *start; int64_t bytes; };"
_TABLE_PARAMETERS = "const struct kg_span *arrays, int written, int count, const int (*in_place)[2], int pairs"
_TABLE_BODY = """/* The written arrays come first. Each pair `in_place` may be one array. */
for (int w = 0; w < written; ++w)
  for (int k = w + 1; k < count; ++k) {
    if (!kg_overlap(arrays[w].start, arrays[w].bytes, arrays[k].start, arrays[k].bytes, false)) continue;
    bool may_be_same = false;
    for (int pair = 0; pair < pairs; ++pair) may_be_same |= in_place[pair][0] == w && in_place[pair][1] == k;
    if (!may_be_same || arrays[w].start != arrays[k].start) return true;
  }
return false;"""


@dataclass(frozen=True)
class Disjoint:
    """Two arrays that must not overlap, except that they may start at one address if `may_be_same`."""

    first: Buffer
    second: Buffer
    may_be_same: bool


def _is_measurable(buffer: Buffer, given: Collection[str]) -> bool:
    """Return whether an array fills one range of memory, whose length follows from the `given` sizes."""
    if buffer.offset != 0 or not variables(*buffer.shape).issubset(given):
        return False
    extents = {simplify(stride): n for stride, n in zip(buffer.strides, buffer.shape, strict=True) if n != 1}
    step: Expr = 1
    while step in extents:
        step = multiply(extents.pop(step), step)
    return not extents


def _works_in_place(kernel: KernelIR, output: Buffer, source: Buffer) -> bool:
    """Return whether an element of `source` is read only to compute that of `output`, or `output` leaves it alone."""
    if source.is_written or (output.dtype, output.strides) != (source.dtype, source.strides):
        return False
    refs = refs_by_variable(kernel)
    writes = (ref for ref in refs.get(output.name, ()) if ref.is_write)
    for write, read in product(writes, refs.get(source.name, ())):
        conflicts = conflict_region(write, read) & kernel.assumed
        is_operand = write.instruction.id == read.instruction.id and write.scope.loops == read.scope.loops
        if not (conflicts.is_empty or (is_operand and conflicts <= same(write.scope.loops))):
            return False
    return True


def disjoint_pairs(kernel: KernelIR, program: Program, internal: Collection[str]) -> Iterator[Disjoint]:
    """Yield the pairs of arguments that can be tested. `internal` names those that the caller does not pass."""
    given = {argument.name for argument in program.arguments}
    arrays = [
        a for a in program.arguments if isinstance(a, Buffer) and a.name not in internal and _is_measurable(a, given)
    ]
    for output, other in combinations(sorted(arrays, key=lambda array: not array.is_written), 2):
        if output.is_written:
            with budget("the check of overlapping arguments"):
                may_be_same = _works_in_place(kernel, output, other)
            yield Disjoint(output, other, may_be_same)


def sizes_in(pairs: Sequence[Disjoint]) -> frozenset[str]:
    return frozenset(variables(*(extent for pair in pairs for extent in (*pair.first.shape, *pair.second.shape))))


def _byte_count(buffer: Buffer, printer: CPrinter) -> str:
    # Two negative extents must not make a positive size.
    extents = [p.Max((0, extent)) for extent in buffer.shape] if buffer.shape[1:] else buffer.shape
    return printer.text(Index(simplify(multiply(buffer.dtype.itemsize, *extents))))


def overlap_lines(pairs: Sequence[Disjoint], printer: CPrinter, status: int) -> Iterator[str]:
    """Yield C that returns `status` if a pair overlaps. `pairs` are all those that `disjoint_pairs` gave."""
    arrays = list(dict.fromkeys(array for pair in pairs for array in (pair.first, pair.second)))
    sizes = {array: _byte_count(array, printer) for array in arrays}
    for k, (size, count) in enumerate(Counter(sizes.values()).items()):
        if count > 1 and "(" in size:
            name = printer.names[f"'bytes{k or ''}"]
            yield f"const int64_t {name} = {size};"
            sizes |= {array: name for array in arrays if sizes[array] == size}
    spans = {array: f"{printer.names[array.name]}, {sizes[array]}" for array in arrays}
    overlap = printer.define("kg_overlap", "bool", _PARAMETERS, _BODY)
    if len(pairs) <= _MOST_PAIRS_LISTED:
        for pair in pairs:
            may_be_same = str(pair.may_be_same).lower()
            yield f"if ({overlap}({spans[pair.first]}, {spans[pair.second]}, {may_be_same})) return {status};"
        return

    printer.add_definition("kg_span", _SPAN)
    any_overlap = printer.define("kg_any_overlap", "bool", _TABLE_PARAMETERS, _TABLE_BODY)
    table, in_place = printer.names["'arrays"], printer.names["'in_place"]
    same = [f"{{{arrays.index(pair.first)}, {arrays.index(pair.second)}}}" for pair in pairs if pair.may_be_same]
    yield f"const struct kg_span {table}[] = {{{', '.join(f'{{{span}}}' for span in spans.values())}}};"
    if same:
        yield f"static const int {in_place}[][2] = {{{', '.join(same)}}};"
    written = sum(array.is_written for array in arrays)
    arguments = f"{table}, {written}, {len(arrays)}, {in_place if same else 0}, {len(same)}"
    yield f"if ({any_overlap}({arguments})) return {status};"
