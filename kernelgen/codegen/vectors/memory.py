"""Vectorise loads and stores: as whole vectors where the lanes' elements are adjacent, and else lane by lane."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import cast

from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    Atomic,
    Buffer,
    CompoundStatement,
    Const,
    Declare,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    name_of,
    names_in,
)
from kernelgen.codegen.scatters import flattened
from kernelgen.codegen.values import convert
from kernelgen.codegen.vectors.complex_parts import PARTS
from kernelgen.codegen.vectors.values import BYTE, Masks, ValueVectorizer, is_proven_in_bounds
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, difference, multiply, step_along

# Elements this far apart are moved as whole vectors, and shuffled.
SHORT_STEPS = (2, 3, 4)
# Only AVX-512 has masked stores that are fast on all CPUs.
_MASKED_VECTOR_BYTES = 64


def memory_step(load: Load, loop: str) -> Expr | None:
    """Return the distance in elements between the accesses of two successive iterations, or None if it varies.

    Only the axes whose index is an Index are counted.
    """
    steps = []
    for axis, stride in zip(load.index, load.buffer.strides, strict=True):
        if isinstance(axis, Index):
            if (step := step_along(axis.expr, loop)) is None:
                return None
            steps.append(multiply(step, stride))
    return add(0, *steps)


def _offset(load: Load) -> Expr | None:
    """Return the position of an element in its buffer, if each of its indices is an Index."""
    axes = [axis.expr for axis in load.index if isinstance(axis, Index)]
    return add(0, *map(multiply, axes, load.buffer.strides)) if len(axes) == len(load.index) else None


def _position(axes: Iterable[tuple[Value, Expr]]) -> Value:
    """Return the sum of some indices, each times its stride."""
    wide = ((convert(axis, INT64), stride) for axis, stride in axes)
    scaled = (axis if stride == 1 else Op("*", (axis, Index(stride)), INT64) for axis, stride in wide)
    return Op("+", tuple(scaled), INT64)


class MemoryVectorizer(ValueVectorizer):
    """Adds the accesses to memory. An access to a part of a complex element counts its steps in whole elements."""

    # For a load that is made together with its neighbour: the lower of the two, and which of them it is.
    paired: Mapping[Load, tuple[Load, str]] = MappingProxyType({})

    def lane_step(self, load: Load) -> Expr | None:
        """Return the distance in elements between the accesses of neighbouring lanes, or None if it varies."""
        steps = [step for step in map(self.divergence.step_of, load.index) if step is not None]
        return add(0, *map(multiply, steps, load.buffer.strides)) if len(steps) == len(load.index) else None

    def first_lane_index(self, load: Load, masks: Masks) -> tuple[Value, ...]:
        """Return the index of an access, with its scalar axes guarded by `uniform`."""
        return tuple(
            axis if self.divergence.step_of(axis) is None else self.uniform(axis, masks) for axis in load.index
        )

    def whole_vector(self, load: Load, step: Expr, mask: Value | None, masks: Masks) -> Load:
        """Return the access to the lanes' adjacent elements. For a step of -1 it starts at the last lane's."""
        index = self.first_lane_index(load, masks)
        if step == -1:
            index = tuple(self.scalar_on_lane(axis, self.lanes - 1) for axis in index)
            mask = mask and self.reversed(mask)
        return Load(load.buffer, index, load.dtype, self.lanes, mask, load.fields)

    def reversed(self, vector: Value) -> Value:
        return self.op("reversed", vector.dtype, vector)

    def load(self, load: Load, masks: Masks) -> Value:
        """Vectorise a load as a contiguous, reversed, strided or gathering one."""
        mask = self.mask_for(masks.in_bounds if is_proven_in_bounds(load) else masks.active, load.dtype)
        step, index = self.lane_step(load), self.first_lane_index(load, masks)
        if step in (1, -1):
            whole = self.whole_vector(load, step, mask, masks)
            return whole if step == 1 else self.reversed(whole)
        unit = load.buffer.dtype.itemsize // load.dtype.itemsize
        last_operands = (mask,) if mask else ()
        # Both parts of a complex number come in one load, which the C compiler shares if both name the same address.
        part = f" {load.fields[0]}" if load.fields and load.dtype.itemsize == 8 and (not mask or step is None) else ""
        whole = replace(load, fields=PARTS[:1]) if part else load
        if load in self.paired and (step is None or not (mask or step in SHORT_STEPS)):
            load, half = self.paired[load]
            whole, part, index = load, f" {half}", self.first_lane_index(load, masks)
        if step is not None:
            step = multiply(step, unit)
            if step in SHORT_STEPS and not mask and self.lanes >= 4:
                return self.op(
                    f"load_every_{step}", load.dtype, Op("address", (replace(load, index=index),), load.dtype)
                )
            if step not in SHORT_STEPS:
                self.lane_by_lane.add(f"loads of {load.buffer.name}")
            first = Op("address", (replace(whole, index=index),), load.dtype)
            return self.op(f"load_every{part}", load.dtype, first, Index(step), *last_operands)

        self.lane_by_lane.add(f"loads of {load.buffer.name}")
        start = replace(whole, index=tuple(Index(0) if self.varies(axis) else axis for axis in index))
        offsets, stride = self.lane_offsets(load, masks)
        address = Op("address", (start,), load.dtype)
        return self.op(f"gather{part}", load.dtype, address, offsets, Index(multiply(stride, unit)), *last_operands)

    def lane_offsets(self, access: Load, masks: Masks) -> tuple[Value, Expr]:
        """Return a vector and a factor, whose product is what the varying axes add to an access's position."""
        moving = [pair for pair in zip(access.index, access.buffer.strides, strict=True) if self.varies(pair[0])]
        if len(moving) == 1:
            return self.vector(moving[0][0], masks), moving[0][1]
        return self.vector(_position(moving), masks), 1

    def places(self, target: Var | Load, masks: Masks, statements: list[Statement]) -> list[Var | Load]:
        """Return each lane's target. An index with several varying axes is computed in `statements`, as a vector."""
        if isinstance(target, Load) and sum(self.divergence.step_of(axis) is None for axis in target.index) > 1:
            position = _position(zip(target.index, target.buffer.strides, strict=True))
            statements.append(let := self.named_vector(position, masks))
            flat = flattened(target.buffer)
            return [replace(target, buffer=flat, index=(self.lane_of(let.target, k),)) for k in range(self.lanes)]
        return cast("list[Var | Load]", [self.scalar_on_lane(target, lane) for lane in range(self.lanes)])

    def named_vector(self, value: Value, masks: Masks) -> Let:
        """Return the declaration of a new constant that holds a number's vector."""
        variable = Var(f"lanes'{next(self.numbers)}", value.dtype, self.lanes)
        return Let(variable, self.vector(value, masks), is_constant=True)

    def stored_vector(self, value: Value, masks: Masks) -> Value:
        """Vectorise a value as memory holds it, where a truth value is a byte."""
        return self.vector(Op("cast", (value,), BYTE) if value.dtype == BOOL else value, masks)

    def store(self, target: Var | Load, value: Value, masks: Masks) -> Statement:
        """Vectorise an assignment to anything but a vector variable."""
        vector = self.stored_vector(value, masks)
        step = self.lane_step(target) if isinstance(target, Load) else None
        if isinstance(target, Load) and step is not None and step in (1, -1):
            mask = self.mask_for(masks.active, vector.dtype)
            whole = self.whole_vector(replace(target, dtype=vector.dtype), step, mask, masks)
            return Assign(whole, vector if step == 1 else self.reversed(vector))
        if isinstance(target, Load) and step == 2 and (spread := self.store_every_other(target, vector, masks)):
            return spread
        return self.lane_by_lane_store(Assign(target, value), vector, masks)

    def store_every_other(self, target: Load, vector: Value, masks: Masks) -> Statement | None:
        """Return two masked stores of a vector to every other element, or None where masked stores are slow.

        The second ends at the last element, so that a load of the next ones does not have to wait for it.
        """
        dtype, lanes, start = vector.dtype, self.lanes, _offset(target)
        if start is None or target.fields or dtype.itemsize < 4 or dtype.itemsize * lanes != _MASKED_VECTOR_BYTES:
            return None
        let = Let(Var(f"lanes'{next(self.numbers)}", dtype, lanes), vector, is_constant=True)
        active, idle = (
            self.mask_for(mask, dtype) for mask in (masks.active or self.lanes_below(lanes), self.lanes_below(0))
        )
        assert active and idle
        statements: list[Statement] = [let]
        for k, halves in enumerate(((active, idle), (idle, active))):
            mask = self.op(f"interleave_{k}", active.dtype, *halves)
            place = Load(flattened(target.buffer), (Index(add(start, k * (lanes - 1))),), dtype, lanes, mask)
            statements.append(Assign(place, self.op(f"interleave_{k}", dtype, let.target, let.target)))
        return CompoundStatement(tuple(statements))

    def lane_by_lane_store(
        self, store: Assign | Atomic, vector: Value, masks: Masks, operation: str | None = None
    ) -> Statement:
        """Return a block that stores each active lane of a vector, or combines it into the target by `operation`."""
        self.lane_by_lane.add(f"stores to {name_of(store.target)}")
        variable = Var(f"lanes'{next(self.numbers)}", vector.dtype, self.lanes)
        statements: list[Statement] = [Let(variable, vector, is_constant=True)]
        for lane, place in enumerate(self.places(store.target, masks, statements)):
            value: Value = Op("lane", (variable, Index(lane)), variable.dtype)
            if store.value.dtype == BOOL and (operation or isinstance(store, Atomic)):
                value = Op("!=", (value, Const("0", BYTE)), BOOL)
            value = Op(operation, (place, value), place.dtype) if operation else value
            scalar: Statement = replace(store, target=place, value=value)  # type: ignore[arg-type]
            statements.append(self.if_active(lane, scalar, masks))
        return CompoundStatement(tuple(statements))

    def paired_stores(self, low: Var | Load, terms: Sequence[Value], masks: Masks, adds: bool) -> Statement:
        """Return a block that stores two vectors in neighbouring elements, or adds them, with one move per lane."""
        self.lane_by_lane.add(f"stores to {name_of(low)}")
        dtype, lanes = terms[0].dtype, self.lanes
        pairs = Buffer(f"pairs'{next(self.numbers)}", dtype, (2 * lanes,), (1,), space=AddressSpace.PRIVATE)
        statements: list[Statement] = [Declare(pairs)]
        for k in range(2):
            half = Load(pairs, (Index(k * lanes),), dtype, lanes)
            statements.append(Assign(half, self.op(f"interleave_{k}", dtype, *terms)))
        for lane, first in enumerate(self.places(low, masks, statements)):
            both, added = replace(first, lanes=2), Load(pairs, (Index(2 * lane),), dtype, 2)
            store = Assign(both, Op("+", (both, added), dtype, 2) if adds else added)
            statements.append(self.if_active(lane, store, masks))
        return CompoundStatement(tuple(statements))

    def if_active(self, lane: int, statement: Statement, masks: Masks) -> Statement:
        return If(Op("lane", (masks.active, Index(lane)), self.mask_type), (statement,)) if masks.active else statement

    def interleaved_stores(self, body: Sequence[Statement], masks: Masks) -> tuple[int, Statement] | None:
        """Merge the stores at the start of `body` that fill a record, as those to `p[i, 0]` up to `p[i, 2]` do.

        Return their number, and a block that shuffles their values together and stores whole vectors.
        """
        first = body[0].target if isinstance(body[0], Assign) else None
        if not isinstance(first, Load) or first.fields or first.dtype == BOOL or masks.active:
            return None
        step, start = self.lane_step(first), _offset(first)
        if not isinstance(step, int) or step not in SHORT_STEPS or start is None:
            return None
        values: dict[Expr, Value] = {}
        for store in body[:step]:
            if not (isinstance(store, Assign) and isinstance(store.target, Load)):
                return None
            offset = _offset(store.target)
            if store.target.buffer != first.buffer or offset is None or first.buffer.name in names_in(store.value):
                return None
            values[difference(offset, start)] = store.value
        if values.keys() != set(range(step)):
            return None
        lets = [self.named_vector(values[k], masks) for k in range(step)]
        fields, statements = [let.target for let in lets], list[Statement](lets)
        flat = flattened(first.buffer)
        for k in range(step):
            place = Load(flat, (Index(add(start, k * self.lanes)),), first.dtype, self.lanes)
            statements.append(Assign(place, self.op(f"interleave_{k}", first.dtype, *fields)))
        return step, CompoundStatement(tuple(statements))
