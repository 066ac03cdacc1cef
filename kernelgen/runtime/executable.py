"""The base class of the targets' compiled kernels. Users hold one through `api.compilation.CompiledKernel`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypeAlias

import numpy as np

from kernelgen.analysis.contract import Contract, make_contract
from kernelgen.analysis.flattened import sized_axes
from kernelgen.analysis.types import infer_types
from kernelgen.codegen.checks import Checking
from kernelgen.errors import ArgumentError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.legality.plan import completed
from kernelgen.legality.verdict import legal_plan
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.binding import Binder, Binding, Number, host_array
from kernelgen.runtime.exchange import adopted
from kernelgen.runtime.parts import Results, run_with_parts
from kernelgen.support.cache import cached

# A function that takes a call's `(args, kwargs)` and runs it, or returns NotImplemented. See `c_entry`.
Entry: TypeAlias = Callable[..., object]
# The flag of a result of `np.broadcast_arrays`, which only NumPy's own assignment may write.
_WARNS_ON_WRITE = 1 << 31


def _checked_contract(kernel: KernelIR) -> Contract:
    """Check that the kernel's schedule is legal, and return its contract."""
    legal_plan(kernel)
    with budget("the bounds check"):
        return make_contract(kernel)


def contract_of(kernel: KernelIR) -> Contract:
    """Return the contract of a kernel whose calls are inlined, from the cache if it is there."""
    return cached(("contract", kernel.fingerprint()), lambda: _checked_contract(kernel.without_user_tags()))


def allocator(
    array: ArrayArgument, dtype: np.dtype, make: Callable[..., np.ndarray]
) -> Callable[[tuple[int, ...]], np.ndarray]:
    """Return a function that makes an array of a shape in the argument's axis order, with `np.empty` or `np.zeros`."""
    order = array.axis_order(len(array.shape or ()))
    if order == tuple(sorted(order)):
        return lambda shape: make(shape, dtype)
    return lambda shape: make([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def _is_usable_in_place(arg: ArrayArgument, array: np.ndarray) -> bool:
    """Return whether generated code can work in an array's own memory. `kg_take_array` in `c_entry` tests the same."""
    # NumPy asks less of a complex64 or a struct.
    alignment = math.gcd(array.itemsize, 8)
    is_dense = array.transpose(arg.axis_order(array.ndim)).flags.c_contiguous
    return is_dense and not (array.ctypes.data % alignment or array.flags.num & _WARNS_ON_WRITE)


class Executable:
    """A kernel that can be called. Code is generated for each combination of dtypes, when it is first needed.

    A target that runs on NumPy arrays implements `_run_on_host`. For those with a device, see `device`.
    """

    target: ClassVar[str]
    # Whether a failed check must also leave the arrays that live on a device as they were. That costs a copy.
    restores_device_arrays = False
    # The compiled entries that a call tries before `bind_and_run`, the newest first.
    shortcuts: tuple[Entry, ...] = ()

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel = completed(kernel).without_user_tags()
        self._fingerprint = kernel.fingerprint()
        self.contract = contract_of(kernel)
        self.binder = Binder(kernel, self.contract)
        # For `explain`: the notes on each version of the code, by the text of its dtypes, and the last one's types.
        self.notes_by_dtypes: dict[str, tuple[str, ...]] = {}
        self.latest_types: Mapping[str, NumType] | None = None

    def call(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Run on a call's arguments, and return the outputs."""
        for shortcut in self.shortcuts:
            result = shortcut(args, kwargs)
            if result is not NotImplemented:
                return result
        return self.bind_and_run(args, kwargs)

    def bind_and_run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Run a call on the slow path, which converts arguments, compiles for new dtypes and explains errors."""
        arrays, scalars = self.split_arguments(args, kwargs)
        return self.binder.result(run_with_parts(self.binder, arrays, lambda whole: self._run(whole, scalars)))

    def device_name(self) -> str:
        return self.target

    def run_by_name(self, values: Mapping[str, object]) -> Results:
        """Run on arguments by name, and return at least the outputs by name. No array may be passed in parts."""
        return self._run(*self.split_arguments((), values))

    def timed_run(self, values: Mapping[str, object]) -> float:
        """Run one call, and return the seconds that it took."""
        start = time.perf_counter()
        self.run_by_name(values)
        return time.perf_counter() - start

    def split_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[dict[str, object], dict[str, Number]]:
        """Split a call's arguments into its arrays and its scalars, each by name."""
        values = self.binder.by_name(args, kwargs)
        scalars = self.binder.scalars_among(values)
        arrays = {name: adopted(name, value) for name, value in values.items() if name not in scalars}
        return arrays, scalars

    def _run(self, arrays: Mapping[str, object], scalars: Mapping[str, Number]) -> Results:
        """Run on host arrays, and return at least the outputs."""
        views = {name: host_array(self.kernel.arrays[name], value) for name, value in arrays.items()}
        binding = self.binder.bind(views, scalars)
        copied = self.binder.check_host_arrays(views)
        if self._may_fail_midway():
            copied.update(self.contract.outputs)
        working = {
            arg.name: self._dense_array(arg, views.get(arg.name), binding, arg.name in copied)
            for arg in self.contract.arrays
        }
        self._run_on_host(binding, working, scalars)
        for name in self.contract.outputs:
            if name in views:
                if working[name] is not views[name]:
                    views[name][...] = working[name]
                passed = arrays[name]
                working[name] = passed if isinstance(passed, np.ndarray) else views[name]
        return working

    def _may_fail_midway(self) -> bool:
        """Return whether the kernel must work on copies, so that a failure leaves the caller's arrays unchanged."""
        return False

    def _checking(self) -> Checking:
        """Return which checks the generated code makes. The binder checks the indices whose range the sizes decide."""
        with budget("the bounds check"):
            vetted = frozenset(sized_axes(self.kernel.written)) if self.contract.has_sized_indices else frozenset()
        return Checking(vetted, reports_index=True)

    def _dense_array(
        self, arg: ArrayArgument, array: np.ndarray | None, binding: Binding, must_copy: bool
    ) -> np.ndarray:
        """Return an argument in the dense, aligned layout of the generated code: `array` itself, or a copy of it.

        Without an `array`, allocate the output.
        """
        dtype, shape = binding.types[arg.name].dtype, binding.shapes[arg.name]
        if array is not None and array.dtype == dtype and not must_copy and _is_usable_in_place(arg, array):
            return array
        is_cleared = array is None and arg.name not in self.contract.overwritten
        try:
            fresh = allocator(arg, dtype, np.zeros if is_cleared else np.empty)(shape)
        except (MemoryError, ValueError) as error:
            raise ArgumentError(f"cannot allocate {arg.name!r} with shape {shape}: {error}") from error
        if array is not None:
            fresh[...] = array
        return fresh

    def _run_on_host(self, binding: Binding, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Number]) -> None:
        """Run the kernel in place, on dense arrays for all its array arguments."""
        raise NotImplementedError

    def _declared_types(self) -> dict[str, NumType] | None:
        """Return the arguments' types, if they all follow from the declarations."""
        types = infer_types(self.kernel.written, {}, partial=True)
        if types.keys() >= self.kernel.arg_dict.keys():
            return {name: types[name] for name in self.kernel.arg_dict}
        return None

    def _typed_args(self, types: Mapping[str, NumType]) -> list[ArrayArgument | Scalar]:
        """Return the generated code's arguments: the kernel's, then the contract's extents. All sizes have 64 bits."""
        args = [
            replace(arg, type=INDEX if arg.name in self.kernel.parameters else types[arg.name])
            for arg in self.contract.args
        ]
        return [*args, *(Scalar(extent.name, INDEX) for extent in self.contract.extents)]

    def _record_version(self, types: Mapping[str, NumType], notes: Sequence[str], code: str) -> None:
        """Keep what `explain` says of a version, and print its code under the option `write_code`."""
        shown = (f"{name}: {type_}" for name, type_ in types.items() if name not in self.kernel.parameters)
        self.notes_by_dtypes[", ".join(shown)] = tuple(notes)
        self.latest_types = types
        if self.kernel.options.write_code:
            print(code)
