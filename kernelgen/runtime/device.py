"""What kernels compiled for OpenCL and CUDA share: moving arrays, and the host's part of a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pymbolic.primitives as p

from kernelgen.cache import cached
from kernelgen.codegen.index_width import NARROW_LIMIT, largest_narrow_size
from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    STATUS,
    Block,
    Buffer,
    DeviceCall,
    For,
    If,
    Let,
    Program,
    Statement,
    map_statements,
)
from kernelgen.codegen.pipeline import Machine, generate
from kernelgen.errors import ToolchainError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.expr import Code
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.runtime.binding import Binding, host_array
from kernelgen.runtime.compiled import CompiledKernel, out_of_bounds
from kernelgen.runtime.device_api import Device, DeviceArray, Launcher
from kernelgen.runtime.formulas import formula
from kernelgen.target.device import DeviceFunction, DevicePrinter, needs_float64


@dataclass(frozen=True, eq=False)
class _Generated:
    # By whether indices have 32 bits.
    versions: Mapping[bool, tuple[str, Sequence[DeviceFunction]]]
    largest_narrow_size: int
    # Without the bodies of its launches.
    program: Program
    needs_float64: bool


def _stride_name(array: str, axis: int | str) -> str:
    return f"{array}'stride{axis}"


def _dense_strides(arg: ArrayArgument, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    order = arg.axis_order(len(shape))
    return tuple(
        itemsize * math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )


def _is_dense(arg: ArrayArgument, array: DeviceArray) -> bool:
    dense = _dense_strides(arg, array.shape, array.dtype.itemsize)
    return not array.offset and all(n < 2 or a == b for n, a, b in zip(array.shape, array.strides, dense, strict=True))


def run_host_part(
    body: Iterable[Statement], sizes: dict[str, Any], launch: Callable[[DeviceCall, Sequence[int]], None]
) -> None:
    for statement in body:
        match statement:
            case DeviceCall():
                groups = [formula(count)(sizes) for count in statement.groups]
                if min(groups) > 0:
                    launch(statement, groups)
            case For(name, first, last, step):
                for sizes[name] in range(formula(first)(sizes), formula(last)(sizes) + 1, step):  # noqa: B020
                    run_host_part(statement.body, sizes, launch)
            case If(test, then, otherwise):
                run_host_part(then if formula(test.expr)(sizes) else otherwise, sizes, launch)  # type: ignore[union-attr]
            case Let(target, value):
                sizes[target.name] = formula(value.expr)(sizes)  # type: ignore[union-attr]
            case Block(inner):
                run_host_part(inner, sizes, launch)


class DeviceKernel(CompiledKernel):
    """NumPy arrays are copied in and back. Arrays on the device are used where they are, with any
    strides; outputs are then allocated there too, and the call does not wait for the device."""

    printer: ClassVar[type[DevicePrinter]]

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._generated: dict[object, _Generated] = {}
        self._built: dict[object, dict[str, tuple[DeviceFunction, Launcher]]] = {}

    def _generate(self, types: Mapping[str, NumType], strided: Sequence[str]) -> _Generated:
        args = self._typed_args(types)
        for k, arg in enumerate(args[: len(types)]):
            if isinstance(arg, ArrayArgument) and arg.name in strided:
                *strides, offset = names = [
                    _stride_name(arg.name, axis) for axis in (*range(len(arg.shape or ())), "_offset")
                ]
                args[k] = replace(arg, strides=tuple(map(p.Variable, strides)), offset=p.Variable(offset))
                args += [Scalar(name, INDEX) for name in names]
        for instruction in (i for i in self.kernel.instructions if isinstance(i.expression, Code)):
            for name in instruction.dependency_names().intersection(strided):
                raise self._binder.error(f"argument {name!r} must be dense, since a CInstruction indexes it")
        program = generate(self.kernel, args, Machine())
        printed = {narrow: self.printer(program, narrow).source("kg_launch") for narrow in (False, True)}
        versions = {narrow: (source.code, functions) for narrow, (source, functions) in printed.items()}
        body = map_statements(program.body, lambda s: [replace(s, body=()) if isinstance(s, DeviceCall) else s])
        return _Generated(versions, largest_narrow_size(program), replace(program, body=body), needs_float64(program))

    def _version(self, types: Mapping[str, NumType], strided: tuple[str, ...]) -> _Generated:
        key = (tuple(types.values()), strided)
        if key not in self._generated:
            stored = (self.target, self._fingerprint, repr(list(types.items())), strided)
            self._generated[key] = generated = cached(stored, lambda: self._generate(types, strided))
            self._record(types, generated.program.notes, generated.versions[False][0])
        return self._generated[key]

    def _build(
        self, device: Device, generated: _Generated, is_narrow: bool
    ) -> dict[str, tuple[DeviceFunction, Launcher]]:
        code, functions = generated.versions[is_narrow]
        limits = device.limits
        needs = f"kernel {self.kernel.name!r} needs"
        if generated.needs_float64 and not limits.has_float64:
            raise ToolchainError(f"{needs} float64, which {limits.name} does not have")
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
        launchers = device.build(code, functions, self.kernel.options) if functions else []
        return {f.call: (f, launcher) for f, launcher in zip(functions, launchers, strict=True)}

    def _check_device_arrays(self, arrays: dict[str, DeviceArray], device: Device) -> None:
        for name, array in arrays.items():
            if any(step % array.dtype.itemsize for step in (*array.strides, array.offset)):
                raise self._binder.error(f"the strides of argument {name!r} are no whole number of elements")
        for name in self.kernel.written_variables.intersection(arrays):
            array = arrays[name]
            self._binder.check_writable(name, array.is_writable, array.shape, array.strides, array.dtype.itemsize)
            for other_name, other in arrays.items():
                if other_name != name and other.space == array.space:
                    mine, theirs = array.span(), other.span()
                    if max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
                        view = (array.address, array.shape, array.strides, array.dtype)
                        self._binder.allow_overlap(
                            name, other_name, view == (other.address, other.shape, other.strides, other.dtype)
                        )
                        arrays[other_name] = device.copy(other)

    def _run_on(
        self, device: Device, resident: Mapping[str, DeviceArray], arrays: Mapping[str, Any], scalars: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """`resident` are those of the `arrays` that are on the device already."""
        on_device = dict(resident)
        on_host = {n: host_array(self.kernel.arrays[n], v) for n, v in arrays.items() if n not in on_device}  # type: ignore[arg-type]
        binding = self._binder.bind({**on_device, **on_host}, scalars)
        self._binder.check_host_arrays(on_host)
        like = next((array.owner for array in on_device.values()), None)
        results = dict(arrays)
        self._check_device_arrays(on_device, device)

        returning = {}
        for arg in self._contract.arrays:
            name = arg.name
            if name in on_device:
                continue
            dtype, shape = binding.types[name].dtype, binding.shapes[name]
            stays = like is not None and name not in on_host
            on_device[name] = device.empty(
                shape, dtype, _dense_strides(arg, shape, dtype.itemsize), like if stays else None
            )
            if name in on_host:
                device.upload(on_device[name], self._laid_out(arg, on_host[name], binding, must_copy=False))
            elif name not in self._contract.overwritten:
                device.clear(on_device[name])
            if stays:
                results[name] = on_device[name].owner
            elif name in self._contract.outputs:
                returning[name] = self._laid_out(arg, on_host.get(name), binding, must_copy=False)

        self._launch_all(device, binding, on_device, scalars)
        for name, fetched in returning.items():
            device.download(on_device[name], fetched)
            if name in on_host and fetched is not on_host[name]:
                on_host[name][...] = fetched
            if not isinstance(arrays.get(name), np.ndarray):
                results[name] = on_host.get(name, fetched)
        return results

    def _launch_all(
        self, device: Device, binding: Binding, arrays: dict[str, DeviceArray], scalars: Mapping[str, Any]
    ) -> None:
        strided = tuple(arg.name for arg in self._contract.arrays if not _is_dense(arg, arrays[arg.name]))
        generated = self._version(binding.types, strided)
        program = generated.program
        values: dict[str, Any] = {**scalars, **binding.sizes}
        for name in strided:
            array = arrays[name]
            steps: list[tuple[int | str, int]] = [*enumerate(array.strides), ("_offset", array.offset)]
            values |= {_stride_name(name, axis): step // array.dtype.itemsize for axis, step in steps}
        memory = dict(arrays)
        for allocation in program.allocations:
            buffer = allocation.buffer
            count = max(math.prod(max(1, formula(e)(values)) for e in b.shape) for b in (buffer, *allocation.followers))
            memory[buffer.name] = device.empty((count,), buffer.dtype, (buffer.dtype.itemsize,))
        if program.checks:
            memory[STATUS] = device.empty((), np.dtype(np.int32), ())
            device.clear(memory[STATUS])

        is_narrow = (
            all(abs(values[name]) <= generated.largest_narrow_size for name in program.integers)
            and all(len(array.span()) < NARROW_LIMIT * array.dtype.itemsize for array in memory.values())
            and generated.largest_narrow_size > 0
        )
        if (key := (device, generated, is_narrow)) not in self._built:
            self._built[key] = self._build(*key)
        launchers = self._built[key]

        def launch(call: DeviceCall, groups: Sequence[int]) -> None:
            function, launcher = launchers[call.name]
            launcher(
                groups,
                [memory[a.name].memory if isinstance(a, Buffer) else values.get(a.name, 0) for a in function.arguments],
            )

        run_host_part(program.body, values, launch)
        if program.checks:
            device.download(memory[STATUS], status := np.zeros((), np.int32))
            if status:
                raise out_of_bounds(self.kernel.name, program.checks[int(status) - FIRST_CHECK])
