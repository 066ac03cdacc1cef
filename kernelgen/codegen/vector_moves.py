"""`vec` loops on a device: scalar arithmetic, between loads and stores of whole vectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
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
    condition,
    const,
    name_of,
    names_in,
    operands,
    rewrite_value,
    scoped,
)
from kernelgen.codegen.unroll import unrolled
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.linear import TRUE, all_of, compare, step_along

_LENGTHS = (2, 4, 8, 16)
_LAZY = ("select", "and", "or")


def _certain_loads(value: Value) -> Iterator[Load]:
    if isinstance(value, Load):
        yield value
    for operand in operands(value)[: 1 if isinstance(value, Op) and value.name in _LAZY else None]:
        yield from _certain_loads(operand)


def _is_contiguous(load: Load, loop: str) -> bool:
    buffer = load.buffer
    if buffer.space is AddressSpace.PRIVATE or buffer.is_table or buffer.dtype.kind not in "iuf":
        return False
    if not all(isinstance(axis, Index) for axis in load.index):
        return False
    moving = [(axis, stride) for axis, stride in zip(load.index, buffer.strides, strict=True) if loop in names_in(axis)]
    return len(moving) == 1 and moving[0][1] == 1 and step_along(moving[0][0].expr, loop) == 1  # type: ignore[union-attr]


def _moved(body: Sequence[Assign | Let], loop: str) -> tuple[list[Load], list[Load]]:
    """The elements to load first and to store last. The iterations are independent, so only one's own order counts."""
    used_after_a_write = {
        name_of(statement.target)
        for position, statement in enumerate(body)
        if any(name_of(statement.target) in names_in(later.target, later.value) for later in body[position + 1 :])
    }

    def movable(found: Iterable[Value]) -> list[Load]:
        loads = (value for value in dict.fromkeys(found) if isinstance(value, Load))
        return [load for load in loads if name_of(load) not in used_after_a_write and _is_contiguous(load, loop)]

    return movable(load for s in body for load in _certain_loads(s.value)), movable(s.target for s in body)


def with_vector_moves(loop: For) -> Sequence[Statement] | None:
    """None if the loop has nothing to move as a vector."""
    body = [statement for statement in loop.body if isinstance(statement, (Assign, Let))]
    defines_indices = any(isinstance(s, Let) and s.is_constant for s in body)
    if not loop.span or loop.step != 1 or len(body) < len(loop.body) or defines_indices:
        return None
    low, high = loop.span
    length = high - low + 1
    loads, stores = _moved(body, loop.name)
    if length not in _LENGTHS or not (loads or stores):
        return None
    vectors = {load: Var(f"{load.buffer.name}'in{k}", load.dtype, length) for k, load in enumerate(loads)}
    results = {s: [Var(f"{s.buffer.name}'out{k}_{n}", s.dtype) for n in range(length)] for k, s in enumerate(stores)}

    # If so, each iteration has a block of its own.
    has_variables = any(isinstance(statement, Let) for statement in body)

    def lane(statement: Assign | Let, n: int) -> Statement:
        def loaded(value: Value) -> Value | None:
            is_loaded = isinstance(value, Load) and value in vectors
            return Op("component", (vectors[value], Index(n)), value.dtype) if is_loaded else None  # type: ignore[index]

        target = (
            results[statement.target][n] if isinstance(statement.target, Load) and statement.target in results else None
        )
        value = rewrite_value(statement.value, loaded)
        return (Assign if has_variables else Let)(target, value) if target else replace(statement, value=value)

    first = {loop.name: low}
    whole = (
        *bind((Let(vector, replace(load, lanes=length), is_constant=True) for load, vector in vectors.items()), first),
        *(Let(part, const(0, part.dtype)) for parts in results.values() for part in parts if has_variables),
        *(
            s
            for n in range(length)
            for s in (scoped if has_variables else tuple)(bind((lane(s, n) for s in body), {loop.name: low + n}))
        ),
        *bind(
            (
                Assign(replace(s, lanes=length), Op("vector", tuple(parts), s.dtype, length))
                for s, parts in results.items()
            ),
            first,
        ),
    )
    is_full = all_of([compare(loop.first, "<=", low), compare(loop.last, ">=", high)])
    return scoped(whole) if is_full == TRUE else [If(condition(is_full), whole, tuple(unrolled(loop)))]
