"""Variables as buffers and scalars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    INT64,
    Buffer,
    Index,
    Load,
    Op,
    Value,
)
from kernelgen.codegen.values import ValueLowering, convert
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import AddressSpace, ArrayArgument, dense_strides, strides_of
from kernelgen.ir.expr import Anything, Expr, access, variables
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
        # The loops of the instruction at hand that only data bounds.
        self.open_loops: set[str] = set()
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
            if kept.axes or kept.space is not AddressSpace.PRIVATE or types[name].kind == "V":
                strides = dense_strides(kept.shape, tuple(range(len(kept.axes))))
                self.buffers[name] = Buffer(name, types[name].dtype, kept.shape, strides, space=kept.space)
        for name, table in kernel.tables.items():
            shape = table.shape or ()
            strides = dense_strides(shape, tuple(range(len(shape))))
            self.buffers[name] = Buffer(name, types[name].dtype, shape, strides, is_written=False, is_table=True)

    def enter(self, instruction: Instruction) -> None:
        loops, domain = instruction.loops, instruction.domain
        is_checked = self.kernel.options.check_bounds
        self.open_loops = {n for n in loops if is_checked and not domain.shadow(set(loops) - {n}).is_bounded([n])}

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
        lowered: list[Value] = []
        affine = [is_affine(position, self.kernel.integers) for position in index]
        for position, extent, is_known in zip(index, buffer.shape, affine, strict=True):
            value = self.values.index(position)
            is_proven = is_known and (
                self.open_loops.isdisjoint(variables(position)) or (kept and kept.axes[len(lowered)].window.base != 0)
            )
            if self.kernel.options.check_bounds and not is_proven and position != Anything():
                what = f"the index {show(position)} of {show(access(name, shown))}"
                number = self.checks.setdefault(what, FIRST_CHECK + len(self.checks))
                value = Op("checked", (convert(value, INT64), Index(extent), Index(number)), INT64)
            lowered.append(value)
        return Load(buffer, tuple(lowered), buffer.dtype, is_affine=all(affine))
