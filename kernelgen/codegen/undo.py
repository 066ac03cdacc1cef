"""Undo only the last strip of a loop after a failed check, in place of saving its whole output first.

After a failure a jitted function runs again in written order, up to the exception. What the first run wrote before
that point does no harm, if the kernel never reads it: the second run writes it again. So the loop runs in strips, and
each iteration first copies the rows that it will write to a scratch array, which stays in the cache. A failure
restores the rows of its strip, and ends the loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.tree import LoopNode
from kernelgen.codegen.checks import Checking, checks_in, failure_test
from kernelgen.codegen.nodes import (
    THREADS,
    Allocation,
    Assign,
    Break,
    Buffer,
    CompoundStatement,
    For,
    If,
    Index,
    Load,
    Program,
    Statement,
    guarded,
    has_group_loops,
    map_statements,
    statements_of,
)
from kernelgen.codegen.scatters import flattened, is_dense
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, compare, difference, multiply, simplify, step_along
from kernelgen.ir.tags import TagKind
from kernelgen.legality.plan import Plan
from kernelgen.polyhedra.region import Region

# In a strip, each thread gets at least this many iterations and this many bytes, so that little is lost at its end.
_ITERATIONS_PER_THREAD, _BYTES_PER_THREAD = 24, 2**18


@dataclass(frozen=True)
class _Slabs:
    """In iteration `i`, a value stays in `range(length*i + start, length*(i + 1) + start)`."""

    length: int
    start: int


def _slabs(values: Iterable[tuple[Expr, Region]], loop: str) -> _Slabs | None:
    """Return the slabs that hold some expressions, each on its domain, if there are such."""
    lengths: set[int | None] = set()
    offsets: set[int | None] = set()
    for value, domain in values:
        lengths.add(length := step_along(value, loop))
        offset = difference(value, multiply(length or 0, p.Variable(loop)))
        offsets.update((domain & equal([("'offset", offset)])).extremes("'offset"))
    known = [offset for offset in offsets if offset is not None]
    if len(lengths) != 1 or len(known) != len(offsets) or not length or max(known) - min(known) >= length:
        return None
    return _Slabs(length, min(known))


def _rows_written(plan: Plan, loop: LoopNode, buffers: Iterable[Buffer]) -> dict[Buffer, _Slabs] | None:
    """Return the slabs along each buffer's slowest axis that a loop's iterations write, and nothing else uses."""
    found = {}
    for buffer in buffers:
        refs = refs_by_variable(plan.kernel)[buffer.name]
        if not (buffer.shape and is_dense(buffer)):
            return None
        axis = 0 if buffer.strides[-1] == 1 else -1
        if not all(ref.is_write and ref.is_affine[axis] and ref.instruction in loop.instructions for ref in refs):
            return None
        if not (slabs := _slabs(((ref.index[axis], ref.scope.domain) for ref in refs), loop.name)):
            return None
        found[buffer] = slabs
    return found


def _keeps_written_order(plan: Plan, loop: LoopNode, repeated: Set[str]) -> bool:
    """Return whether a loop's iterations are successive pieces of an outermost written loop, one of `repeated`."""
    written = [plan.kernel.written.id_to_insn.get(i.written_id) for i in loop.instructions]
    outermost = {each.loops[0] if each and each.loops else None for each in written}
    if len(outermost) != 1 or not (name := outermost.pop()) or name not in repeated:
        return False
    return bool(_slabs(((i.origin[name], i.domain) for i in loop.instructions), loop.name))


def _outside_loops(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, If) and not checks_in([If(statement.condition, ())]):
            yield from _outside_loops((*statement.body, *statement.otherwise))
        elif isinstance(statement, CompoundStatement):
            yield from _outside_loops(statement.body)
        else:
            yield statement


def _in_strips(loop: For, rows: Mapping[Buffer, _Slabs]) -> tuple[For, list[Allocation]]:
    """Return the loop over the strips, and the scratch arrays."""

    def row_size(buffer: Buffer) -> Expr:
        return multiply(1, *(buffer.shape[1:] if buffer.strides[-1] == 1 else buffer.shape[:-1]))

    def slab_size(buffer: Buffer) -> Expr:
        return multiply(rows[buffer].length, row_size(buffer))

    iteration_bytes = p.Max((1, add(*(multiply(buffer.dtype.itemsize, slab_size(buffer)) for buffer in rows))))
    per_thread = p.Max((_ITERATIONS_PER_THREAD, p.FloorDiv(_BYTES_PER_THREAD, iteration_bytes)))
    length = multiply(p.Variable(THREADS), simplify(per_thread))
    strip, iteration = p.Variable(f"{loop.name}'strip"), p.Variable(loop.name)
    first = add(loop.first, multiply(length, strip))
    last = p.Min((loop.last, add(first, length, -1)))

    allocations, saves, restores = [], [], []
    for buffer, slabs in rows.items():
        whole, element = flattened(buffer), p.Variable(f"{buffer.name}'element")
        room = p.Min((whole.shape[0], multiply(length, slab_size(buffer))))
        saved = Buffer(f"{buffer.name}'saved", buffer.dtype, (room,), (1,))
        allocations.append(Allocation(saved))
        starts = (
            multiply(row_size(buffer), add(multiply(slabs.length, at), slabs.start))
            for at in (first, iteration, add(iteration, 1), add(last, 1))
        )
        strip_start, start, stop, strip_stop = (p.Max((0, p.Min((each, whole.shape[0])))) for each in starts)
        original = Load(whole, (Index(element),), buffer.dtype)
        copy = Load(saved, (Index(difference(element, strip_start)),), buffer.dtype)
        saves.append(For(element.name, start, add(stop, -1), 1, (Assign(copy, original),), is_independent=True))
        restores.append(For(element.name, strip_start, add(strip_stop, -1), 1, (Assign(original, copy),)))

    inner = replace(
        loop, first=first, last=last, span=None, body=(*saves, *loop.body), share_of=(loop.first, loop.last)
    )
    body = (inner, If(failure_test(is_device=False), (*restores, Break())))
    return For(
        strip.name, 0, p.FloorDiv(difference(loop.last, loop.first), length), 1, body, is_over_pieces=True
    ), allocations


def with_undo(program: Program, plan: Plan, checking: Checking) -> Program | None:
    """Return a program that undoes its writes to the kept arrays from a failed check on, or None if it cannot."""
    checked = [statement for statement in _outside_loops(program.body) if checks_in([statement])]
    loop = checked[0] if len(checked) == 1 else None
    if not (isinstance(loop, For) and loop.tag.kind is TagKind.GROUP and loop.step == 1 and not loop.inspected):
        return None
    nodes = [node for node in plan.tree if isinstance(node, LoopNode) and node.name == loop.name]
    namesakes = [each for each in statements_of(For, program.body) if each.name == loop.name]
    if (
        len(nodes) != 1
        or len(namesakes) != 1
        or has_group_loops(loop.body)
        or not _keeps_written_order(plan, nodes[0], checking.repeated_loops)
    ):
        return None
    buffers = [each for each in program.arguments if isinstance(each, Buffer) and each.name in checking.kept]
    if not (rows := _rows_written(plan, nodes[0], buffers)):
        return None
    strips, allocations = _in_strips(loop, rows)
    replacement = guarded(compare(loop.first, "<=", loop.last), [strips])
    return replace(
        program,
        body=map_statements(program.body, lambda s: replacement if isinstance(s, For) and s.name == loop.name else [s]),
        allocations=(*program.allocations, *allocations),
        undoes_failures=True,
    )
