"""Map a kernel's variables to buffers and scalars, and lower accesses to them with their index checks."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import cast

from kernelgen.analysis.flattened import radices
from kernelgen.codegen.c_calls import CallLowering
from kernelgen.codegen.checks import Checking, IndexFault, index_check
from kernelgen.codegen.nodes import Buffer, Index, Load, Value
from kernelgen.codegen.placement.storage import Axis, Storage
from kernelgen.codegen.values import ValueLowering
from kernelgen.errors import Place
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import AddressSpace, ArrayArgument, Temporary, dense_strides, strides_of
from kernelgen.ir.expr import Anything, Expr, InBounds, access, data_in, is_access, parts, substitute, variables
from kernelgen.ir.foreign import TypedFunction
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference, simplify
from kernelgen.ir.lower_bounds import lower_bound
from kernelgen.ir.numtype import NumType
from kernelgen.ir.printing import show
from kernelgen.ir.tags import TagKind


def _with_fixed_sizes(expr: Expr, kernel: KernelIR) -> Expr:
    return simplify(substitute(expr, kernel.fixed_parameters)) if kernel.fixed_parameters else expr


class Memory:
    """Holds the buffers of one kernel, and lowers accesses to them. A variable with no buffer is a plain scalar."""

    def __init__(
        self,
        kernel: KernelIR,
        arrays: Iterable[ArrayArgument],
        storage: Mapping[str, Storage],
        types: Mapping[str, NumType],
        checking: Checking,
        target: object = None,
    ) -> None:
        self.kernel = kernel
        self.storage = storage
        self.types = types
        self.checking = checking
        # What the user's C functions get as their `target`.
        self.target = target
        # Descriptions of the indices that are left to the caller to check, in order.
        self.unchecked: dict[str, None] = {}
        self.values = ValueLowering(
            types, kernel.integers, self.location, lambda call: CallLowering(self, call).value()
        )
        # The user's functions that the lowered expressions call, one for each combination of types and shapes.
        self.functions: dict[object, TypedFunction] = {}
        # The source line of the instruction that is being lowered, for its faults. Those who lower one set it.
        self.place: Place | None = None
        self.buffers = {
            array.name: Buffer(
                array.name,
                types[array.name].dtype,
                # The arguments of a program have all their extents.
                tuple(_with_fixed_sizes(extent, kernel) for extent in cast("tuple[Expr, ...]", array.shape or ())),
                tuple(_with_fixed_sizes(stride, kernel) for stride in strides_of(array)),
                array.offset,
                is_written=array.name in kernel.written_variables,
                radices=radices(kernel, array.name) if array.name in kernel.written_variables else frozenset(),
            )
            for array in arrays
        }
        # An atomic update needs an address, so a scalar that threads or vector lanes share is no plain variable.
        contended = {i.target for i in kernel.instructions if i.update and self.is_shared_on_cpu(i)}
        for name, placed in storage.items():
            if placed.axes or placed.space is not AddressSpace.PRIVATE or types[name].kind == "V" or name in contended:
                strides = dense_strides(placed.shape, tuple(range(len(placed.axes))))
                is_partial = kernel.temporary_variables[name].is_partial_result
                self.buffers[name] = Buffer(
                    name,
                    types[name].dtype,
                    placed.shape,
                    strides,
                    space=placed.space,
                    is_partial_result=is_partial,
                    has_equal_stores=placed.has_equal_stores,
                )
        for name, table in kernel.tables.items():
            shape = cast("tuple[Expr, ...]", table.shape or ())
            strides = dense_strides(shape, tuple(range(len(shape))))
            self.buffers[name] = Buffer(name, types[name].dtype, shape, strides, is_written=False, is_table=True)

    def is_shared_on_cpu(self, instruction: Instruction) -> bool:
        """Return whether several threads, or several lanes of a vector, use one copy of an instruction's target."""
        storage = self.storage.get(instruction.target)
        private_to = {loop.name for loop in storage.home} if storage else set()
        return any(
            self.kernel.tag(loop).kind in (TagKind.GROUP, TagKind.VECTOR, TagKind.SIMD)
            for loop in instruction.loops
            if loop not in private_to
        )

    def location(self, name: str, index: tuple[Expr, ...]) -> Load | None:
        """Lower an access to a variable in memory. Return None for a scalar that is a plain variable."""
        buffer = self.buffers.get(name)
        if buffer is None:
            return None
        # For each axis of the buffer: its position, and which of the indices that is, if any.
        positions: list[tuple[Expr, int | None]] = list(zip(index, range(len(index)), strict=True))
        if placed := self.storage.get(name):
            positions = [self._stored_position(axis, index) for axis in placed.axes]
        lowered = []
        for (position, axis), extent in zip(positions, buffer.shape, strict=True):
            value = self.values.index(position)
            lowered.append(value if axis is None else self._checked_index(value, extent, name, index, axis))
        affine = all(is_affine(position, self.kernel.integers) for position, _ in positions)
        return Load(buffer, tuple(lowered), buffer.dtype, is_affine=affine)

    def stored_index(self, name: str, index: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """Return the index that an access has in its variable's buffer."""
        placed = self.storage.get(name)
        return tuple(self._stored_position(axis, index)[0] for axis in placed.axes) if placed else index

    def _stored_position(self, axis: Axis, index: tuple[Expr, ...]) -> tuple[Expr, int | None]:
        """Return the position of an access on one axis of storage, and which of its indices to check there, if any.

        A window that does not start at 0 was made to hold its accesses, so they need no check.
        """
        position = axis.of(index)
        if is_affine(position, self.kernel.integers):
            position = difference(position, axis.window.base)
        return position, axis.source if isinstance(axis.source, int) and axis.window.base == 0 else None

    def _checked_index(self, value: Value, extent: Expr, name: str, index: tuple[Expr, ...], axis: int) -> Value:
        """Return one index of an access, with a run-time check unless something else has proven it in bounds."""
        array, position = self.kernel.arrays[name], index[axis]
        hidden = array.instance_axes if isinstance(array, Temporary) else 0
        is_checked = is_access(position) and parts(position)[0] in self._checked_scalars
        is_safe = array.is_vouched_for and (is_checked or not array.needs_guards)
        if is_safe or axis < hidden or position == Anything() or (name, axis) in self.checking.checked_at_entry:
            return value
        if is_affine(position, self.kernel.integers) and self.data_bounded_loops.isdisjoint(variables(position)):
            return value
        _, declared = parts(self.kernel.declared(access(name, index)))
        what = f"the index {show(declared[axis])} of {show(access(name, declared[hidden:]))}"
        is_switched_off = self.kernel.options.check_bounds is False and not array.needs_guards
        if is_switched_off or (name, axis) in self.checking.unknown:
            self.unchecked[f"whether {what} is out of bounds"] = None
            return value
        shape = (array.shape if isinstance(array, Temporary) else self.buffers[name].shape) or ()
        fault = IndexFault(
            f"{what} is out of bounds",
            self.place,
            array=name,
            axis=axis - hidden,
            shape=shape,
            first=lower_bound(array, axis),
        )
        return index_check(value, Index(extent), fault)

    @functools.cached_property
    def _checked_scalars(self) -> set[str]:
        """The variables that hold nothing but checked indices."""
        others = {
            name for i in self.kernel.instructions if not isinstance(i.expression, InBounds) for name in i.targets
        }
        return {i.target for i in self.kernel.instructions} - others - self.kernel.arg_dict.keys()

    @property
    def with_all_extents(self) -> set[str]:
        """The buffers whose shapes the program is told."""
        return self.buffers.keys() - {name for name, _ in self.checking.unknown}

    @functools.cached_property
    def data_bounded_loops(self) -> frozenset[str]:
        """The loops that have no bound but one that is read from data."""
        nests = {(i.loops, i.domain) for i in self.kernel.instructions if data_in(*i.predicates)}
        return frozenset(loop for loops, domain in nests for loop in loops if not domain.bounds_loop(loop, loops))
