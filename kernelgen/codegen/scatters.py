"""On the CPU, replace atomic updates by plain ones of private copies, as for `h[ix[i]] += w`.

A parallel loop is cut into *parts* of successive iterations, at most one for each thread. The first part updates the
array itself, and each other a copy of its own. The copies are then combined into the array in order, so that the
result is the same on every run. The sizes decide how many parts pay: a large array with few updates gets only one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    THREADS,
    Allocation,
    Assign,
    Atomic,
    Buffer,
    CompoundStatement,
    Declare,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    Var,
    condition,
    contains,
    guarded,
    has_group_loops,
    map_blocks,
    map_statements,
    own_values,
    statements_in,
    subvalues,
)
from kernelgen.codegen.values import identity
from kernelgen.codegen.work import total_work
from kernelgen.ir.data import dense_strides
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.linear import add, compare, difference, multiply, simplify
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind

# The operations that a part must have for each element of its copy, which is cleared and combined.
_WORK_PER_ELEMENT = 4
# For all copies of one array.
_MOST_BYTES = 2**30
# Atomic updates take the place of the copies if there are this many threads for each part.
_THREADS_PER_PART_FOR_ATOMICS = 4
_COMBINED_AT_ONCE = 4096


def is_dense(buffer: Buffer) -> bool:
    """Return whether a buffer's elements are adjacent, in C order or in Fortran's."""
    axes = tuple(range(len(buffer.shape)))
    return buffer.offset == 0 and buffer.strides in (dense_strides(buffer.shape, order) for order in (axes, axes[::-1]))


def flattened(buffer: Buffer) -> Buffer:
    """Return a dense buffer as one of rank 1."""
    return replace(buffer, shape=(multiply(1, *buffer.shape),), strides=(1,))


def _without_atomics(body: Sequence[Statement], buffers: Mapping[str, Buffer]) -> tuple[Statement, ...]:
    """Make the updates of some arrays plain ones of other buffers. Vector loops make those lane by lane."""
    names = frozenset(buffer.name for buffer in buffers.values())

    def edit(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, For) and statement.tag.is_vector:
            return [replace(statement, accumulators=statement.accumulators | names)]
        if not (isinstance(statement, Atomic) and statement.target.buffer.name in buffers):
            return [statement]
        target = replace(statement.target, buffer=buffers[statement.target.buffer.name])
        return [Assign(target, Op(statement.operation, (target, statement.value), target.dtype))]

    return map_statements(body, edit)


def _updated_alone(loop: For) -> dict[Buffer, str]:
    """Return the buffers that a loop uses only in atomic updates by one operation, each with that operation."""
    statements = list(statements_in(loop.body))
    updates = [statement for statement in statements if isinstance(statement, Atomic)]
    found = {update.target.buffer: update.operation for update in updates}
    for update in updates:
        if found.get(update.target.buffer) != update.operation or update.value.dtype != update.target.dtype:
            found.pop(update.target.buffer, None)
    targets = {id(update.target) for update in updates}
    for value in subvalues(*(value for statement in statements for value in own_values(statement))):
        if isinstance(value, Load) and id(value) not in targets:
            found.pop(value.buffer, None)
    declared = {statement.buffer for statement in statements if isinstance(statement, Declare)}
    return {buffer: operation for buffer, operation in found.items() if buffer not in declared}


def _most_copies(buffer: Buffer) -> Expr:
    size = p.Max((1, multiply(buffer.dtype.itemsize, *buffer.shape)))
    return p.Min((add(p.Variable(THREADS), -1), p.FloorDiv(_MOST_BYTES, size)))


class _Privatiser:
    def __init__(self, program: Program, has_all_extents: set[str]) -> None:
        self.program, self.has_all_extents = program, has_all_extents
        self.allocations: dict[str, Allocation] = {}
        self.notes: dict[str, None] = {}

    def copies_of(self, buffer: Buffer) -> Buffer:
        """Return the scratch array whose rows are the copies. Each starts on a cache line of its own."""
        row = multiply(64, p.FloorDiv(add(flattened(buffer).shape[0], 63), 64))
        copies = Buffer(f"{buffer.name}'copies", buffer.dtype, (_most_copies(buffer), row), (row, 1))
        return self.allocations.setdefault(copies.name, Allocation(copies)).buffer

    def start_of_part(self, buffer: Buffer, operation: str, part: Expr) -> Iterator[Statement]:
        """Yield the declaration of what a part updates, and the loop that clears it if it is a copy."""
        own, element = replace(buffer, name=f"{buffer.name}'own"), p.Variable(f"{buffer.name}'element")
        copy = Load(self.copies_of(buffer), (Index(add(part, -1)), Index(0)), buffer.dtype)
        starts = (Load(flattened(buffer), (Index(0),), buffer.dtype), copy)
        addresses = (Op("address", (start,), buffer.dtype) for start in starts)
        yield Declare(own, at=Op("select", (condition(compare(part, "==", 0)), *addresses), buffer.dtype))
        clear = Assign(Load(flattened(own), (Index(element),), buffer.dtype), identity(operation, buffer.dtype))
        last = add(flattened(buffer).shape[0], -1)
        yield from guarded(compare(part, ">", 0), [For(element.name, 0, last, 1, (clear,), is_independent=True)])

    def combination(self, buffer: Buffer, operation: str, parts: Expr) -> Statement:
        """Return the parallel loop that combines the copies into the array."""
        block, copy, element = (p.Variable(f"{buffer.name}'{name}") for name in ("block", "copy", "element"))
        total = Load(flattened(buffer), (Index(element),), buffer.dtype)
        term: Value = Load(self.copies_of(buffer), (Index(copy), Index(element)), buffer.dtype)
        update = Assign(total, Op(operation, (total, term), buffer.dtype))
        last, first = add(flattened(buffer).shape[0], -1), multiply(_COMBINED_AT_ONCE, block)
        row = For(
            element.name, first, p.Min((last, add(first, _COMBINED_AT_ONCE - 1))), 1, (update,), is_independent=True
        )
        rows = For(copy.name, 0, add(parts, -2), 1, (row,))
        return For(block.name, 0, simplify(p.FloorDiv(last, _COMBINED_AT_ONCE)), 1, (rows,), Tag(TagKind.GROUP, 0))

    def in_parts(self, loop: For, updated: Mapping[Buffer, str]) -> Statement:
        part, parts = p.Variable(f"{loop.name}'part"), p.Variable(f"{loop.name}'parts")
        trips = add(difference(loop.last, loop.first), 1)
        elements = add(1, *(flattened(buffer).shape[0] for buffer in updated))
        least_work = add(multiply(_WORK_PER_ELEMENT, elements), self.program.options.thread_threshold // 2)
        limits = (trips, p.FloorDiv(total_work([loop]), least_work), *(add(_most_copies(b), 1) for b in updated))

        share = p.FloorDiv(add(trips, parts, -1), parts)
        first = add(loop.first, multiply(share, part))
        own = {buffer.name: replace(buffer, name=f"{buffer.name}'own") for buffer in updated}
        iterations = replace(
            loop,
            first=first,
            last=p.Min((loop.last, add(first, share, -1))),
            body=_without_atomics(loop.body, own),
            tag=SEQUENTIAL,
            span=None,
            is_never_empty=False,
            share_of=(loop.first, loop.last),
        )
        starts = (statement for buffer in updated for statement in self.start_of_part(buffer, updated[buffer], part))
        combinations = (self.combination(buffer, operation, parts) for buffer, operation in updated.items())
        body: tuple[Statement, ...] = (
            For(part.name, 0, add(parts, -1), 1, (*starts, iterations), loop.tag, is_over_pieces=True),
            *guarded(compare(parts, ">", 1), combinations),
        )
        if not self.program.options.reproducible:
            are_few = compare(multiply(_THREADS_PER_PART_FOR_ATOMICS, parts), "<=", p.Min((p.Variable(THREADS), trips)))
            body = (If(Index(p.LogicalNot(are_few), BOOL), body, (loop,)),)
        names = ", ".join(buffer.name for buffer in updated)
        self.notes[f"the threads of {loop.name} update copies of {names}, as many as pay for its size"] = None
        return CompoundStatement(
            (Let(Var(parts.name, INT64), Index(p.Max((1, p.Min(limits)))), is_constant=True), *body)
        )

    def can_copy(self, buffer: Buffer) -> bool:
        has_known_size = buffer.name in self.has_all_extents and variables(*buffer.shape) <= self.program.integers
        return has_known_size and is_dense(buffer)

    def block(self, body: Iterable[Statement]) -> Iterator[Statement]:
        """Rewrite statements that no threads share."""
        for statement in body:
            if isinstance(statement, For) and statement.tag.kind is TagKind.GROUP:
                updated = {b: operation for b, operation in _updated_alone(statement).items() if self.can_copy(b)}
                is_plain = statement.step == 1 and not statement.inspected
                yield self.in_parts(statement, updated) if updated and is_plain else statement
            elif isinstance(statement, For) and statement.tag.is_vector and not has_group_loops(statement.body):
                yield from _without_atomics([statement], {buffer.name: buffer for buffer in _updated_alone(statement)})
            else:
                yield map_blocks(statement, self.block)


def privatise_updates(program: Program, has_all_extents: set[str]) -> Program:
    """Replace the atomic updates of the arrays `has_all_extents`, wherever a loop does nothing else with them."""
    if not contains(program.body, Atomic):
        return program
    privatiser = _Privatiser(program, has_all_extents)
    body = tuple(privatiser.block(program.body))
    allocations = (*program.allocations, *privatiser.allocations.values())
    return replace(program, body=body, allocations=allocations, notes=(*program.notes, *privatiser.notes))
