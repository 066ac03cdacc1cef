"""Choose the non-temporal stores, which bypass the caches.

A plain store first reads its cache line, which is wasted on a large output.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelgen.codegen.nodes import (
    CACHE_LINE,
    Assign,
    Buffer,
    Index,
    Load,
    Program,
    Statement,
    declared_in,
    names_in,
    operands,
    own_values,
    statements_in,
    subvalues,
)
from kernelgen.ir.expr import variables


def outputs_to_stream(program: Program) -> frozenset[Buffer]:
    """Return the array arguments that nothing reads, and whose size can be computed from the arguments."""
    if not program.options.stream_threshold:
        return frozenset()
    read: set[str] = set()
    for statement in statements_in(program.body):
        values = own_values(statement)
        if isinstance(statement, Assign):
            values = (*operands(statement.target), statement.value)
        read.update(value.buffer.name for value in subvalues(*values) if isinstance(value, Load))
    given = {argument.name for argument in program.arguments}
    return frozenset(
        argument
        for argument in program.arguments
        if isinstance(argument, Buffer) and argument.name not in read and variables(*argument.shape) <= given
    )


def _whole_stores(body: Sequence[Statement]) -> list[Load]:
    """Return the unmasked vector stores of each iteration whose addresses can be computed in front of the loop."""
    declared = declared_in(body)
    targets = (statement.target for statement in body if isinstance(statement, Assign))
    return [
        store
        for store in targets
        if isinstance(store, Load) and store.lanes > 1 and not (store.mask or store.fields)
        if all(isinstance(axis, Index) for axis in store.index) and declared.isdisjoint(names_in(store))
    ]


def with_streams(body: Sequence[Statement], outputs: frozenset[Buffer], vector_bytes: int) -> tuple[Statement, ...]:
    """Mark the stores of full-width vectors to `outputs` in a loop's body as non-temporal."""
    stores = [s for s in _whole_stores(body) if s.buffer in outputs and s.lanes * s.dtype.itemsize == vector_bytes]
    if vector_bytes < CACHE_LINE and len(set(stores)) > 1:
        # Several streams that each fill a part of a line make the CPU write partial lines, which is many times slower.
        return tuple(body)
    return tuple(
        replace(statement, target=replace(statement.target, is_streamed=True))
        if isinstance(statement, Assign) and isinstance(statement.target, Load) and statement.target in stores
        else statement
        for statement in body
    )


def streams_in(body: Iterable[Statement]) -> list[Load]:
    """Return the targets of the non-temporal stores in some statements."""
    targets = (statement.target for statement in statements_in(body) if isinstance(statement, Assign))
    return [target for target in targets if isinstance(target, Load) and target.is_streamed]
