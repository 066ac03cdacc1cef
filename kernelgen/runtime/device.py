"""The base class of kernels compiled for OpenCL and CUDA: generating their versions, and moving their arrays."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.index_width import NARROW_LIMIT, largest_narrow_size
from kernelgen.codegen.nodes import DeviceCall, Program
from kernelgen.codegen.pipeline import Machine, generate
from kernelgen.errors import ToolchainError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.runtime.binding import Binding, Number, host_array
from kernelgen.runtime.device_api import Device, DeviceArray, DeviceLimits, Launcher
from kernelgen.runtime.device_parts import KernelCopier
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.faults import CheckFailed
from kernelgen.runtime.launches import Choice, Launches, temporary_sizes
from kernelgen.runtime.parts import Arrays, Results, run_with_parts
from kernelgen.support.cache import cached
from kernelgen.target.device import (
    ALIGNED,
    ALIGNMENT,
    DeviceFunction,
    DevicePrinter,
    without_device_code,
)
from kernelgen.target.large_tables import TableAllocation
from kernelgen.target.soft_float64 import NeedsFloat64


class Layout(NamedTuple):
    """Where an array's elements are, in bytes, and whether the first is aligned for vector loads."""

    strides: tuple[int, ...]
    offset: int
    starts_aligned: bool


@dataclass(frozen=True)
class Outcome:
    """The record of a call. Its `launches` can be run again for a call with the same sizes and layouts."""

    # At least the outputs.
    arrays: Results
    binding: Binding
    launches: Launches


@dataclass(frozen=True, eq=False)
class _DeviceCode:
    """The code for one combination of dtypes and strided arguments. It is kept in the disk cache."""

    # The source and its functions, by whether indices are narrow: whether they have 32 bits.
    sources: Mapping[bool, tuple[str, Sequence[DeviceFunction]]]
    # The largest value of a size at which narrow indices cannot overflow.
    largest_narrow_size: int
    # The host's part of the program, without the bodies of its launches.
    program: Program
    # If all of these are aligned, the source may be built with the macro ALIGNED.
    arrays_to_align: frozenset[str]


@dataclass(frozen=True)
class ReadyLaunches:
    """The launches of a call whose arrays are on the device. `written` has the arrays that they may change."""

    kernel: KernelIR
    binding: Binding
    launches: Launches
    values: Mapping[str, object]
    written: Sequence[DeviceArray]

    def run(self, after_each: Callable[[DeviceCall], None] | None = None) -> None:
        self.launches.run(dict(self.values), after_each)

    def timed_run(self) -> float:
        self.launches.device.finish()
        start = time.perf_counter()
        self.run()
        self.launches.device.finish()
        return time.perf_counter() - start


# While calls are timed, the function that runs their launches in this thread.
_launch_timer: ContextVar[Callable[[ReadyLaunches], None] | None] = ContextVar("launch_timer", default=None)


def _stride_name(array: str, axis: int) -> str:
    return f"{array}'stride{axis}"


def _offset_name(array: str) -> str:
    return f"{array}'stride_offset"


def _with_stride_arguments(
    args: Sequence[ArrayArgument | Scalar], strided: Collection[str]
) -> list[ArrayArgument | Scalar]:
    """Return the arguments, followed by new ones for the strides and the offset of each `strided` array."""
    result, added = [], []
    for arg in args:
        if isinstance(arg, ArrayArgument) and arg.name in strided:
            strides = [_stride_name(arg.name, axis) for axis in range(len(arg.shape or ()))]
            offset = _offset_name(arg.name)
            arg = replace(arg, strides=tuple(map(p.Variable, strides)), offset=p.Variable(offset))
            added += [Scalar(name, INDEX) for name in (*strides, offset)]
        result.append(arg)
    return [*result, *added]


def dense_strides_in_bytes(arg: ArrayArgument, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides, in bytes, of a dense array in the argument's axis order."""
    order = arg.axis_order(len(shape))
    return tuple(
        itemsize * math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )


def _is_dense(arg: ArrayArgument, shape: Sequence[int], itemsize: int, layout: Layout) -> bool:
    dense = dense_strides_in_bytes(arg, shape, itemsize)
    return not layout.offset and all(n < 2 or a == b for n, a, b in zip(shape, layout.strides, dense, strict=True))


def require_groups_fit(name: str, functions: Sequence[DeviceFunction], limits: DeviceLimits) -> None:
    """Raise unless a device has the lanes and the local memory for each launch of the kernel `name`."""
    needs = f"kernel {name!r} needs"
    for function in functions:
        if math.prod(function.lanes) > limits.lanes or any(map(int.__gt__, function.lanes, limits.lanes_by_axis)):
            raise ToolchainError(
                f"{needs} groups of {math.prod(function.lanes)} lanes {function.lanes}, but {limits.name} allows "
                f"{limits.lanes} {tuple(limits.lanes_by_axis)}"
            )
        if function.local_bytes > limits.local_bytes:
            raise ToolchainError(
                f"{needs} {function.local_bytes} bytes of local memory, but {limits.name} has {limits.local_bytes}"
            )


def are_launches_timed() -> bool:
    return _launch_timer.get() is not None


@contextmanager
def timing_launches(timer: Callable[[ReadyLaunches], None]) -> Iterator[None]:
    """Let `timer` run the launches of the calls in a `with` block."""
    token = _launch_timer.set(timer)
    try:
        yield
    finally:
        _launch_timer.reset(token)


class DeviceExecutable(Executable):
    """A kernel that runs on a `Device`. A subclass implements `_run_whole`: it picks the device, and calls `_run_on`.

    NumPy arrays are copied in and back. Arrays on the device are used where they are, with any strides. Outputs are
    then allocated there too, and the call does not wait for the device.
    """

    printer: ClassVar[type[DevicePrinter]]
    # The keywords that a call takes besides the kernel's arguments.
    keywords: ClassVar[tuple[str, ...]]

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self._generated: dict[object, _DeviceCode] = {}
        # By device, code, narrowness and alignment: the function of each launch.
        self._built: dict[tuple[Device, _DeviceCode, bool, bool], dict[str, tuple[DeviceFunction, Launcher]]] = {}
        self._tables: dict[tuple[Device, str], DeviceArray] = {}
        self._cached_launches = functools.lru_cache(maxsize=64)(self._make_launches)
        self._copy_executable = functools.cache(self._compile_another)

    def bind_and_run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        declared = self.kernel.arg_dict
        options = {word: kwargs.pop(word) for word in self.keywords if word in kwargs and word not in declared}
        arrays, scalars = self.split_arguments(args, kwargs)
        return self.binder.result(self.run_on_device(arrays, scalars, **options))

    def run_on_device(self, arrays: Arrays, scalars: Mapping[str, Number], **options: object) -> Results:
        """Run on arrays that may be passed in parts. `options` are the call's `keywords`."""
        if not self.binder.separated:
            return self._run_whole(arrays, scalars, **options)

        def run_copy(kernel: KernelIR, operands: Arrays, sizes: Mapping[str, int]) -> Results:
            return self._copy_executable(kernel)._run_whole(operands, sizes, **options)

        def run(whole: Arrays) -> Results:
            return self._run_whole(whole, scalars, **options)

        return run_with_parts(self.binder, arrays, run, KernelCopier(run_copy))

    def _compile_another(self, kernel: KernelIR) -> DeviceExecutable:
        """Compile another kernel for the same queue or stream."""
        raise NotImplementedError

    def run_by_name(self, values: Mapping[str, object]) -> Results:
        return self._run_whole(*self.split_arguments((), values))

    def timed_run(self, values: Mapping[str, object]) -> float:
        """Run one call, and return the seconds that its launches took, without the copies to the device and back."""
        times: list[float] = []
        with timing_launches(lambda ready: times.append(ready.timed_run())):
            self.run_by_name(values)
        return sum(times)

    def _run_whole(self, arrays: Arrays, scalars: Mapping[str, Number]) -> Results:
        """Run on arrays of which none is in parts. A subclass also takes its `keywords`."""
        raise NotImplementedError

    def _adapt_to_device(self, program: Program, limits: DeviceLimits) -> tuple[Program, type[DevicePrinter]]:
        """Return the program as a device with these limits can run it, and the printer for that."""
        return program, self.printer

    def _generate(self, types: Mapping[str, NumType], strided: Sequence[str], limits: DeviceLimits) -> _DeviceCode:
        for instruction in self.kernel.instructions:
            if indexed := instruction.indexed_by_c.intersection(strided):
                name = next(iter(indexed))
                raise self.binder.error(f"argument {name!r} must be dense, since C code indexes it")
        args = _with_stride_arguments(self._typed_args(types), strided)
        program = generate(
            self.kernel, args, Machine(loops_over_lanes=limits.is_cpu, target=self.target), self._checking()
        )
        program, printer_class = self._adapt_to_device(program, limits)

        printers = {is_narrow: printer_class(program, is_narrow) for is_narrow in (False, True)}
        sources = {}
        for is_narrow, printer in printers.items():
            source, functions = printer.source("kg_launch")
            sources[is_narrow] = source.code, functions
        return _DeviceCode(
            sources, largest_narrow_size(program), without_device_code(program), printers[True].arrays_to_align()
        )

    def generated_code(
        self, types: Mapping[str, NumType], strided: tuple[str, ...], limits: DeviceLimits
    ) -> _DeviceCode:
        """Return the code for these types, in which the `strided` arrays take their strides as arguments."""
        traits = (strided, limits.is_cpu, limits.has_float64)
        key = (tuple(types.values()), *traits)
        if key not in self._generated:
            disk_key = (self.target, self._fingerprint, repr(list(types.items())), *traits)
            try:
                generated = cached(disk_key, lambda: self._generate(types, strided, limits))
            except NeedsFloat64 as use:
                raise ToolchainError(
                    f"kernel {self.kernel.name!r} needs float64, which {limits.name} does not have, for {use}. "
                    "Use float32 there, or compute it before the call."
                ) from None
            self._generated[key] = generated
            self._record_version(types, generated.program.notes, generated.sources[False][0])
        return self._generated[key]

    def _build(
        self, device: Device, generated: _DeviceCode, is_narrow: bool, is_aligned: bool
    ) -> dict[str, tuple[DeviceFunction, Launcher]]:
        """Compile one variant of the code, and return the function and the launcher of each launch by its name."""
        code, functions = generated.sources[is_narrow]
        if is_aligned:
            code = f"#define {ALIGNED} 1\n{code}"
        require_groups_fit(self.kernel.name, functions, device.limits)
        launchers = device.build(code, functions, self.kernel.options) if functions else []
        return {f.call: (f, launcher) for f, launcher in zip(functions, launchers, strict=True)}

    def _check_layouts(self, arrays: Mapping[str, DeviceArray]) -> None:
        """Raise unless the device can address the elements of each array."""
        for name, array in arrays.items():
            if not array.dtype.isnative:
                raise self.binder.error(
                    f"argument {name!r} has dtype {array.dtype}, whose byte order is not the device's. "
                    "Convert it before it goes to the device."
                )
            if any(step % array.dtype.itemsize for step in (*array.strides, array.offset)):
                raise self.binder.error(f"the strides of argument {name!r} are no whole number of elements")
            if array.address % array.dtype.alignment:
                raise self.binder.error(f"argument {name!r} is not aligned to {array.dtype.alignment} bytes")

    def _resolve_aliases(self, arrays: dict[str, DeviceArray], device: Device) -> None:
        """Check the written arrays. In `arrays`, replace each harmless alias of one by a copy; raise for any other."""
        for name in self.kernel.written_variables.intersection(arrays):
            array = arrays[name]
            self.binder.check_writable(name, array.is_writable, array.shape, array.strides, array.dtype.itemsize)
            for other_name, other in arrays.items():
                if other_name == name or other.space != array.space:
                    continue
                span, other_span = array.span(), other.span()
                if max(span.start, other_span.start) < min(span.stop, other_span.stop):
                    view = (array.address, array.shape, array.strides, array.dtype)
                    other_view = (other.address, other.shape, other.strides, other.dtype)
                    self.binder.check_overlap(name, other_name, view == other_view)
                    arrays[other_name] = device.copy(other)

    def _run_on(
        self, device: Device, resident: Mapping[str, DeviceArray], arrays: Arrays, scalars: Mapping[str, Number]
    ) -> Outcome:
        """Check a call, copy its host arrays to the device, launch, and copy the outputs back.

        `resident` are those of the `arrays` that are on the device already.
        """
        on_device = dict(resident)
        on_host = {n: host_array(self.kernel.arrays[n], v) for n, v in arrays.items() if n not in on_device}
        binding = self.binder.bind({**on_device, **on_host}, scalars)
        self.binder.check_host_arrays(on_host)
        # If any array is on the device, new outputs stay there, as arrays of its library.
        like = next((array.owner for array in on_device.values()), None)
        results = dict(arrays)
        self._check_layouts(on_device)
        self._resolve_aliases(on_device, device)

        # The dense host arrays that will receive outputs.
        downloads = {}
        for arg in self.contract.arrays:
            name = arg.name
            if name in on_device:
                continue
            dtype, shape = binding.types[name].dtype, binding.shapes[name]
            stays_on_device = like is not None and name not in on_host
            strides = dense_strides_in_bytes(arg, shape, dtype.itemsize)
            on_device[name] = device.empty(shape, dtype, strides, like if stays_on_device else None)
            if name in on_host:
                device.upload(on_device[name], self._dense_array(arg, on_host[name], binding, must_copy=False))
            elif name not in self.contract.overwritten:
                device.clear(on_device[name])
            if stays_on_device:
                results[name] = on_device[name].owner
            elif name in self.contract.outputs:
                downloads[name] = self._dense_array(arg, on_host.get(name), binding, must_copy=False)

        ordered = (on_device[arg.name] for arg in self.contract.arrays)
        layouts = tuple(Layout(array.strides, array.offset, array.address % ALIGNMENT == 0) for array in ordered)
        launches = self._cached_launches(device, binding, layouts)
        values = {**scalars, **{name: array.memory for name, array in on_device.items()}}
        with self._restored_on_failure(launches, resident):
            if timer := _launch_timer.get():
                written = [on_device[name] for name in self.contract.outputs]
                timer(ReadyLaunches(self.kernel, binding, launches, values, written))
            else:
                launches.run(values)

        for name, fetched in downloads.items():
            device.download(on_device[name], fetched)
            if name in on_host and fetched is not on_host[name]:
                on_host[name][...] = fetched
            if not isinstance(arrays.get(name), np.ndarray):
                results[name] = on_host.get(name, fetched)
        return Outcome(results, binding, launches)

    def _saves_arrays(self, launches: Launches) -> bool:
        """Return whether a call first copies the device arrays that it writes, in case a check fails."""
        return self.restores_device_arrays and bool(launches.program.checks)

    @contextmanager
    def _restored_on_failure(self, launches: Launches, resident: Mapping[str, DeviceArray]) -> Iterator[None]:
        """Put the caller's device arrays back as they were if a check fails in the block, where that is asked for."""
        device = launches.device
        names = self.kernel.written_variables.intersection(resident) if self._saves_arrays(launches) else ()
        saved = {name: device.copy(resident[name]) for name in names if resident[name].span()}
        try:
            yield
        except CheckFailed:
            for name, original in saved.items():
                device.overwrite(resident[name], original)
            raise

    def _make_launches(self, device: Device, binding: Binding, layouts: tuple[Layout, ...]) -> Launches:
        """Choose the variant of the code for a call's sizes and layouts, and prepare its launches."""
        strided, aligned = [], set()
        sizes = dict(binding.sizes)
        # For each array, the distance in elements between its lowest and its highest address.
        spans = []
        for arg, layout in zip(self.contract.arrays, layouts, strict=True):
            itemsize, shape = binding.types[arg.name].dtype.itemsize, binding.shapes[arg.name]
            spans.append(sum(abs(step) * (n - 1) for step, n in zip(layout.strides, shape, strict=True)) // itemsize)
            outer_strides = (layout.strides[axis] for axis in arg.axis_order(len(shape))[:-1])
            if layout.starts_aligned and not any(step % ALIGNMENT for step in outer_strides):
                aligned.add(arg.name)
            if not _is_dense(arg, shape, itemsize, layout):
                strided.append(arg.name)
                sizes |= {_stride_name(arg.name, axis): step // itemsize for axis, step in enumerate(layout.strides)}
                sizes[_offset_name(arg.name)] = layout.offset // itemsize

        generated = self.generated_code(binding.types, tuple(strided), device.limits)
        spans += [count for _, count, _ in temporary_sizes(generated.program, sizes)]
        is_narrow = (
            all(abs(sizes[name]) <= generated.largest_narrow_size for name in generated.program.integers)
            and max(spans, default=0) < NARROW_LIMIT
            and generated.largest_narrow_size > 0
        )
        is_aligned = bool(generated.arrays_to_align) and generated.arrays_to_align <= aligned

        def choose(call: DeviceCall, groups: Sequence[int]) -> Choice:
            allowed_groups = list(map(min, groups, self.printer.most_groups))
            # Only the code with wide indices can loop over more groups than are launched.
            key = (device, generated, is_narrow and allowed_groups == groups, is_aligned)
            if key not in self._built:
                self._built[key] = self._build(*key)
            return *self._built[key][call.name], allowed_groups

        return Launches(device, generated.program, sizes, choose, self._uploaded_tables(device, generated.program))

    def _uploaded_tables(self, device: Device, program: Program) -> dict[str, object]:
        """Return the memory of each table that the program takes in a buffer. A device gets each one once."""
        memory = {}
        for allocation in program.allocations:
            if isinstance(allocation, TableAllocation):
                name, values = allocation.buffer.name, allocation.table.array
                if (device, name) not in self._tables:
                    array = device.empty(values.shape, values.dtype, values.strides)
                    device.upload(array, values)
                    self._tables[device, name] = array
                memory[name] = self._tables[device, name].memory
        return memory
