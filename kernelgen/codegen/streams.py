"""Stores that pass the caches by. A plain store first reads its cache line, which is wasted on a large output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelgen.codegen.nodes import (
    Assign,
    Block,
    Buffer,
    Index,
    Let,
    Load,
    Program,
    Statement,
    names_in,
    operands,
    own_values,
    statements_in,
    subvalues,
)
from kernelgen.ir.expr import variables


def outputs_to_stream(program: Program) -> frozenset[Buffer]:
    """The arguments that nothing reads, and whose size a run can work out."""
    if not program.options.stream_threshold:
        return frozenset()
    read: set[Buffer] = set()
    for statement in statements_in(program.body):
        values = own_values(statement)
        if isinstance(statement, Assign):
            values = (*operands(statement.target), statement.value)
        read.update(value.buffer for value in subvalues(*values) if isinstance(value, Load))
    given = {argument.name for argument in program.arguments}
    return frozenset(
        argument
        for argument in program.arguments
        if isinstance(argument, Buffer) and argument not in read and variables(*argument.shape) <= given
    )


def with_streams(body: Sequence[Statement], outputs: frozenset[Buffer], vector_bytes: int) -> tuple[Statement, ...]:
    """Marks the stores of whole vectors that a loop makes in each iteration, at addresses known in front of it."""
    declared = {statement.target.name for statement in statements_in(body) if isinstance(statement, Let)}

    def marked(statement: Statement) -> Statement:
        if isinstance(statement, Block):
            return Block(tuple(map(marked, statement.body)))
        if isinstance(statement, Assign) and isinstance(store := statement.target, Load) and store.buffer in outputs:
            is_whole = not store.mask and store.lanes * store.dtype.itemsize == vector_bytes
            is_known = all(isinstance(axis, Index) for axis in store.index) and declared.isdisjoint(names_in(store))
            return replace(statement, target=replace(store, is_streamed=is_whole and is_known))
        return statement

    return tuple(map(marked, body))


def streams_in(body: Iterable[Statement]) -> list[Load]:
    targets = (statement.target for statement in statements_in(body) if isinstance(statement, Assign))
    return [target for target in targets if isinstance(target, Load) and target.is_streamed]
