"""Variables as buffers and scalars, and instructions as statements on them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from kernelgen.analysis.types import TypeMismatch
from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    INT64,
    Assign,
    Buffer,
    If,
    Index,
    Load,
    Op,
    Statement,
    Value,
    Var,
)
from kernelgen.codegen.values import ValueLowering, convert, fold, neutral, operand
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import AddressSpace, ArrayArgument, dense_strides, strides_of
from kernelgen.ir.expr import Expr, Neutral, access, parts
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.linear import difference
from kernelgen.ir.numtype import NumType
from kernelgen.ir.printing import show
from kernelgen.schedule.storage import Storage


class Memory:
    def __init__(
        self,
        kernel: Kernel,
        arrays: Iterable[ArrayArgument],
        storage: Mapping[str, Storage],
        types: Mapping[str, NumType],
    ) -> None:
        self.kernel = kernel
        self.storage = storage
        self.types = types
        self.checks: dict[str, int] = {}
        self.values = ValueLowering(types, kernel.integers, self.location)
        self.statement = functools.cache(self._statement)
        self.buffers = {
            array.name: Buffer(
                array.name,
                types[array.name].dtype,
                array.shape or (),
                strides_of(array),
                array.offset,
                is_written=array.name in kernel.written_variables,
            )
            for array in arrays
        }
        for name, kept in storage.items():
            if kept.axes or kept.space is not AddressSpace.PRIVATE:
                strides = dense_strides(kept.shape, tuple(range(len(kept.axes))))
                self.buffers[name] = Buffer(name, types[name].dtype, kept.shape, strides, space=kept.space)

    def location(self, name: str, index: tuple[Expr, ...]) -> Load | None:
        """None for a scalar that is a plain variable."""
        buffer = self.buffers.get(name)
        if buffer is None:
            return None
        shown = index
        if kept := self.storage.get(name):
            shown = index[self.kernel.temporary_variables[name].instance_axes :]
            index = tuple(
                difference(axis.of(index), axis.window.base)
                if is_affine(axis.of(index), self.kernel.integers)
                else axis.of(index)
                for axis in kept.axes
            )
        lowered = []
        for position, extent in zip(index, buffer.shape, strict=True):
            value = self.values.index(position)
            if self.kernel.options.check_bounds and not is_affine(position, self.kernel.integers):
                what = f"the index {show(position)} of {show(access(name, shown))}"
                number = self.checks.setdefault(what, FIRST_CHECK + len(self.checks))
                value = Op("checked", (convert(value, INT64), Index(extent), Index(number)), INT64)
            lowered.append(value)
        return Load(buffer, tuple(lowered), buffer.dtype)

    def _statement(self, instruction: Instruction) -> Statement:
        try:
            target = self.location(*parts(instruction.assignee)) or Var(
                instruction.target, self.types[instruction.target].dtype
            )
            statement: Statement = Assign(target, self._value(instruction, target))
            for predicate in reversed(instruction.predicates):
                statement = If(self.values.truth(predicate), (statement,))
            return statement
        except TypeMismatch as mismatch:
            raise KernelgenError(str(mismatch), instruction.place) from mismatch

    def _value(self, instruction: Instruction, target: Value) -> Value:
        if isinstance(instruction.expression, Neutral):
            return neutral(instruction.expression.operation, target.dtype)
        typed = self.values.lower(instruction.expression)
        return (
            fold(instruction.accumulates, target, typed[0]) if instruction.accumulates else operand(typed, target.dtype)
        )
