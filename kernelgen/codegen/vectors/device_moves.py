"""Lower `vec` loops on a device to scalar arithmetic between loads and stores of whole vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelgen.codegen.nodes import (
    Assign,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    bind,
    certain_values,
    condition,
    const,
    index_expr,
    name_of,
    names_in,
    rewrite_value,
    scoped,
)
from kernelgen.codegen.unroll import unrolled
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.linear import TRUE, all_of, compare, step_along

_LENGTHS = (2, 4, 8, 16)


def _is_contiguous(load: Load, loop: str) -> bool:
    """Return whether a loop's iterations access adjacent numbers in global or local memory."""
    buffer = load.buffer
    if buffer.space is AddressSpace.PRIVATE or buffer.is_table or buffer.dtype.kind not in "iuf":
        return False
    if not all(isinstance(axis, Index) for axis in load.index):
        return False
    moving = [(axis, stride) for axis, stride in zip(load.index, buffer.strides, strict=True) if loop in names_in(axis)]
    return len(moving) == 1 and moving[0][1] == 1 and step_along(index_expr(moving[0][0]), loop) == 1


def _movable_accesses(body: Sequence[Assign | Let], loop: str) -> tuple[list[Load], list[Load]]:
    """Return the loads that can move in front of a loop as vectors, and the stores that can move behind it.

    The iterations are independent, so only the order within one of them counts.
    """
    used_after_a_write = {
        name_of(statement.target)
        for position, statement in enumerate(body)
        if any(name_of(statement.target) in names_in(later.target, later.value) for later in body[position + 1 :])
    }

    def movable(values: Iterable[Value]) -> list[Load]:
        loads = (value for value in dict.fromkeys(values) if isinstance(value, Load))
        return [load for load in loads if name_of(load) not in used_after_a_write and _is_contiguous(load, loop)]

    return movable(certain_values(*(s.value for s in body))), movable(s.target for s in body)


def with_vector_moves(loop: For) -> Sequence[Statement] | None:
    """Unroll a loop between vector loads and vector stores. Return None if it has nothing to move as a vector."""
    body = [statement for statement in loop.body if isinstance(statement, (Assign, Let))]
    defines_indices = any(isinstance(statement, Let) and statement.is_constant for statement in body)
    if not loop.span or loop.step != 1 or len(body) < len(loop.body) or defines_indices:
        return None
    low, high = loop.span
    length = high - low + 1
    loads, stores = _movable_accesses(body, loop.name)
    if length not in _LENGTHS or not (loads or stores):
        return None
    vectors = {load: Var(f"{load.buffer.name}'in{k}", load.dtype, length) for k, load in enumerate(loads)}
    results = {
        store: [Var(f"{store.buffer.name}'out{k}_{lane}", store.dtype) for lane in range(length)]
        for k, store in enumerate(stores)
    }
    # If the body declares variables, each iteration gets a block, and the results are declared outside those.
    needs_blocks = any(isinstance(statement, Let) for statement in body)

    def on_lane(statement: Assign | Let, lane: int) -> Statement:
        def loaded(value: Value) -> Value | None:
            if isinstance(value, Load) and value in vectors:
                return Op("component", (vectors[value], Index(lane)), value.dtype)
            return None

        value = rewrite_value(statement.value, loaded)
        if isinstance(statement.target, Load) and statement.target in results:
            result = results[statement.target][lane]
            return Assign(result, value) if needs_blocks else Let(result, value)
        return replace(statement, value=value)

    vector_loads = [Let(vector, replace(load, lanes=length), is_constant=True) for load, vector in vectors.items()]
    vector_stores = [
        Assign(replace(store, lanes=length), Op("vector", tuple(parts), store.dtype, length))
        for store, parts in results.items()
    ]
    whole = list(bind(vector_loads, {loop.name: low}))
    if needs_blocks:
        whole += [Let(part, const(0, part.dtype)) for parts in results.values() for part in parts]
    for lane in range(length):
        iteration = bind([on_lane(statement, lane) for statement in body], {loop.name: low + lane})
        whole += scoped(iteration) if needs_blocks else iteration
    whole += bind(vector_stores, {loop.name: low})
    is_full = all_of([compare(loop.first, "<=", low), compare(loop.last, ">=", high)])
    return scoped(whole) if is_full == TRUE else [If(condition(is_full), tuple(whole), tuple(unrolled(loop)))]
