"""Vectorise loads and stores: as whole vectors where the lanes' elements are adjacent, and else lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    Atomic,
    CompoundStatement,
    Const,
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
from kernelgen.codegen.vectors.complex_parts import PARTS
from kernelgen.codegen.vectors.values import BYTE, Masks, ValueVectorizer, is_proven_in_bounds
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, difference, multiply, step_along

# Elements this far apart are moved as whole vectors, and shuffled.
SHORT_STEPS = (2, 3, 4)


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


class MemoryVectorizer(ValueVectorizer):
    """Adds the accesses to memory. An access to a part of a complex element counts its steps in whole elements."""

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
        moving = [pair for pair in zip(load.index, load.buffer.strides, strict=True) if self.varies(pair[0])]
        start = replace(whole, index=tuple(Index(0) if self.varies(axis) else axis for axis in index))
        if len(moving) == 1:
            offsets, stride = self.vector(moving[0][0], masks), moving[0][1]
        else:
            wide = [(axis if axis.dtype == INT64 else Op("cast", (axis,), INT64), stride) for axis, stride in moving]
            scaled = (axis if stride == 1 else Op("*", (axis, Index(stride)), INT64) for axis, stride in wide)
            offsets, stride = self.vector(Op("+", tuple(scaled), INT64), masks), 1
        address = Op("address", (start,), load.dtype)
        return self.op(f"gather{part}", load.dtype, address, offsets, Index(multiply(stride, unit)), *last_operands)

    def stored_vector(self, value: Value, masks: Masks) -> Value:
        """Vectorise a value as memory holds it, where a truth value is a byte."""
        return self.vector(Op("cast", (value,), BYTE) if value.dtype == BOOL else value, masks)

    def store(self, target: Var | Load, value: Value, masks: Masks) -> Statement:
        """Vectorise an assignment to anything but a vector variable."""
        vector = self.stored_vector(value, masks)
        if isinstance(target, Load) and (step := self.lane_step(target)) in (1, -1):
            mask = self.mask_for(masks.active, vector.dtype)
            whole = self.whole_vector(replace(target, dtype=vector.dtype), step, mask, masks)
            return Assign(whole, vector if step == 1 else self.reversed(vector))
        return self.lane_by_lane_store(Assign(target, value), vector, masks)

    def lane_by_lane_store(
        self, store: Assign | Atomic, vector: Value, masks: Masks, operation: str | None = None
    ) -> Statement:
        """Return a block that stores each active lane of a vector, or combines it into the target by `operation`."""
        self.lane_by_lane.add(f"stores to {name_of(store.target)}")
        variable = Var(f"lanes'{next(self.numbers)}", vector.dtype, self.lanes)
        statements: list[Statement] = [Let(variable, vector, is_constant=True)]
        for lane in range(self.lanes):
            place = self.scalar_on_lane(store.target, lane)
            assert isinstance(place, (Var, Load))
            value: Value = Op("lane", (variable, Index(lane)), variable.dtype)
            if store.value.dtype == BOOL and (operation or isinstance(store, Atomic)):
                value = Op("!=", (value, Const("0", BYTE)), BOOL)
            value = Op(operation, (place, value), place.dtype) if operation else value
            scalar: Statement = replace(store, target=place, value=value)  # type: ignore[arg-type]
            if masks.active:
                scalar = If(Op("lane", (masks.active, Index(lane)), self.mask_type), (scalar,))
            statements.append(scalar)
        return CompoundStatement(tuple(statements))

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
        fields = [Var(f"lanes'{next(self.numbers)}", first.dtype, self.lanes) for _ in range(step)]
        statements: list[Statement] = [
            Let(field, self.vector(values[k], masks), is_constant=True) for k, field in enumerate(fields)
        ]
        flat = replace(first.buffer, shape=(multiply(*first.buffer.shape),), strides=(1,))
        for k in range(step):
            place = Load(flat, (Index(add(start, k * self.lanes)),), first.dtype, self.lanes)
            statements.append(Assign(place, self.op(f"interleave_{k}", first.dtype, *fields)))
        return step, CompoundStatement(tuple(statements))
