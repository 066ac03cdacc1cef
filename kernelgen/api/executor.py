"""Calling a kernel without `compile`, as loopy has it: `event, outputs = knl(queue, a=a)`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from kernelgen.analysis.contract import Contract
from kernelgen.api.blame import blamed, blaming_steps
from kernelgen.errors import ArgumentError, KernelgenError, Limit
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.kernel import KernelIR
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.opencl import OpenCLExecutable, Replayed
from kernelgen.runtime.opencl_device import device_for
from kernelgen.runtime.opencl_memory import Allocator
from kernelgen.runtime.parts import parts_by_position
from kernelgen.runtime.targets import TARGETS, require_target

if TYPE_CHECKING:
    from pyopencl import CommandQueue
    from pyopencl.array import Array

    from kernelgen.api.kernel import Kernel

# By position, or by name under the option `return_dict`.
Outputs: TypeAlias = tuple[object, ...] | dict[str, object]
# The keywords of a call that are not for the kernel, unless it has an argument of that name.
_CALL_OPTIONS = ("queue", "wait_for", "out_host")


def target_name(kernel: KernelIR, default: str) -> str:
    """Return the name of the target that the kernel was declared for."""
    target = default if kernel.target is None else kernel.target
    name = getattr(target, "name", target)
    if not isinstance(name, str):
        raise KernelgenError(f"the target of kernel {kernel.name!r} must be a name or a Target object, not {target!r}")
    return name


def _is_on_device(value: object) -> TypeGuard[Array]:
    """Return whether a value is a pyopencl array, without importing pyopencl."""
    return hasattr(value, "base_data")


def _on_host(value: object) -> np.ndarray:
    return cast("np.ndarray", value.get() if _is_on_device(value) else value)


def _named_parts(array: ArrayArgument, result: object) -> Iterator[tuple[str, object]]:
    """Yield an output as loopy returns it: whole, or with a name such as `out_s0` for each part."""
    if not array.separate_axes:
        yield array.name, result
        return
    parts = parts_by_position(array, result)
    if not parts:
        count = len(array.separate_axes)
        whole = np.moveaxis(_on_host(result), array.separate_axes, range(count))
        parts = {position: whole[position] for position in np.ndindex(whole.shape[:count])}
    for position, part in parts.items():
        yield array.name + "".join(f"_s{index}" for index in position), part


def dtypes_of(values: Mapping[str, object], names: Collection[str]) -> dict[str, np.dtype]:
    """Return the dtypes of those of a call's arguments that have one of these names."""
    dtypes = {}
    for name in names:
        value = values.get(name)
        while isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object):
            # An array in parts.
            value = value[0] if len(value) else None
        if value is not None:
            dtypes[name] = np.dtype(getattr(value, "dtype", None) or np.asarray(value).dtype)
    return dtypes


def named_outputs(contract: Contract, result: object) -> dict[str, object]:
    """Return the result of a compiled kernel's call as loopy's outputs, by name."""
    names = contract.outputs
    wholes = (result,) if len(names) == 1 else cast("tuple[object, ...]", result or ())
    arrays = {array.name: array for array in contract.arrays}
    outputs: dict[str, object] = {}
    for name, whole in zip(names, wholes, strict=True):
        # A program of loopy's may write an argument that it does not return.
        if arrays[name].declared_output is not False:
            outputs.update(_named_parts(arrays[name], whole))
    return outputs


class Executor:
    """Runs a kernel on the queue that a call starts with; without one, on the kernel's target or else as C."""

    def __init__(self, kernel: Kernel, *context: object) -> None:
        self.kernel = kernel
        self._executables: dict[str, Executable] = {}
        # The fast path for calls that are like an earlier one, once the kernel is compiled for OpenCL.
        self._try_replay: Callable[[object, Mapping[str, object], Allocator | None], Replayed | None] = lambda *_: None
        # For a kernel that loopy's rules must type: an executor for each combination of dtypes.
        self._typed: dict[object, Executor] = {}

    @property
    def t_unit(self) -> Kernel:
        return self.kernel

    @property
    def entrypoint(self) -> str:
        return self.kernel.name

    def __call__(self, first: object = None, /, *others: object, **values: object) -> tuple[Any, Any]:
        """Return the call's OpenCL event, or None on other targets, and its outputs."""
        if self.kernel.convert_again:
            dtypes = dtypes_of(values, self.kernel.untyped_arguments)
            if (key := tuple(dtypes.items())) not in self._typed:
                self._typed[key] = Executor(self.kernel.for_dtypes(dtypes))
            return self._typed[key](first, *others, **values)
        event: object
        outputs: Mapping[str, object]
        allocator = None if "allocator" in self.kernel.arg_dict else values.pop("allocator", None)
        allocator = cast("Allocator | None", allocator)
        if not others and (replayed := self._try_replay(first, values, allocator)):
            event, outputs = replayed
        else:
            try:
                event, outputs = self._run(first, others, values, allocator)
            except Limit as limit:
                raise blamed(self.kernel, limit) from None
        return event, outputs if self.kernel.options.return_dict else tuple(outputs.values())

    def _run(
        self, first: object, others: tuple[object, ...], values: dict[str, object], allocator: Allocator | None
    ) -> tuple[object, dict[str, object]]:
        declared = self.kernel.arg_dict
        options = {word: values.pop(word, None) for word in _CALL_OPTIONS if word not in declared}
        if others or not (first is None or hasattr(first, "context")):
            raise ArgumentError(
                f"kernel {self.kernel.name!r}: only a queue goes by position here; see kernelgen.compile"
            )
        # The OpenCL target checks its type.
        queue = cast("CommandQueue | None", first or options.get("queue"))
        executable = self._executable(queue)
        if queue is None or not isinstance(executable, OpenCLExecutable):
            return None, named_outputs(executable.contract, executable.call((), values))

        device = device_for(executable.checked_queue(queue))
        with device.entered():
            arrays, scalars = executable.split_arguments((), values)
            wait_for = options.get("wait_for")
            results = executable.run_on_device(arrays, scalars, queue=queue, wait_for=wait_for, allocator=allocator)
            outputs = named_outputs(executable.contract, executable.binder.result(results))
            out_host = options.get("out_host")
            if out_host is None:
                out_host = self._passes_only_host_arrays(values)
            for name, output in outputs.items():
                if out_host:
                    outputs[name] = _on_host(output)
                elif not (_is_on_device(output) or isinstance(values.get(name), np.ndarray)):
                    outputs[name] = device.cl.array.to_device(queue, _on_host(output).copy("A"), allocator=allocator)
            return device.cl.enqueue_marker(queue), outputs

    def _executable(self, queue: CommandQueue | None) -> Executable:
        """Return the kernel compiled for its declared target; else for OpenCL if there is a queue, and for C if not."""
        ir = self.kernel.ir
        target = target_name(ir, "c" if queue is None else "opencl")
        if target not in self._executables:
            require_target(target)
            with blaming_steps(self.kernel):
                executable = OpenCLExecutable(ir, queue) if target == "opencl" else TARGETS[target](ir)
            self._executables[target] = executable
            is_plain = not any(array.separate_axes for array in ir.arrays.values())
            hides_outputs = any(a.is_written and not a.is_output for a in executable.contract.arrays)
            if isinstance(executable, OpenCLExecutable) and is_plain and not hides_outputs:
                self._try_replay = executable.try_replay
        return self._executables[target]

    def _passes_only_host_arrays(self, values: Mapping[str, object]) -> bool:
        """Return whether a call passes arrays, all of them on the host. By default its outputs then go there too."""
        passed: list[object] = []
        for name, array in self.kernel.ir.arrays.items():
            if values.get(name) is not None:
                passed += parts_by_position(array, values[name]).values() or [values[name]]
        return bool(passed) and not any(map(_is_on_device, passed))
