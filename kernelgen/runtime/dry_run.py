"""Code generation for a target without its compiler, to find the errors that only that target raises."""

from __future__ import annotations

import os
import sys

import numpy as np

from kernelgen.analysis.types import TypeMismatch, infer_types
from kernelgen.errors import KernelgenError, ToolchainError
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.runtime.c import CExecutable, UnbuiltExecutable
from kernelgen.runtime.cuda import CudaExecutable
from kernelgen.runtime.device import DeviceExecutable, require_groups_fit
from kernelgen.runtime.device_api import DeviceLimits
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.opencl import OpenCLExecutable
from kernelgen.runtime.opencl_device import default_queue, device_for
from kernelgen.transform.declare import set_options

# The same for every compute capability. More shared memory than this must be dynamic, which kernels never use.
_CUDA_LIMITS = DeviceLimits("CUDA", 1024, (1024, 1024, 64), 48 * 1024, has_float64=True)
_NO_LIMITS = DeviceLimits("OpenCL", sys.maxsize, (sys.maxsize,) * 3, sys.maxsize, has_float64=True)
# The dtypes to try for arguments that have none. Integers can index arrays and bound loops as well as be values.
_TRIAL_DTYPES = (np.int32, np.int64)


def _opencl_limits() -> DeviceLimits:
    """Return the limits of the default device, or none if there is no device."""
    try:
        return device_for(default_queue(os.environ.get("PYOPENCL_CTX"))).limits
    except ToolchainError:
        # The kernel is for another machine.
        return _NO_LIMITS


class _DryOpenCL(OpenCLExecutable):
    def __init__(self, kernel: KernelIR) -> None:
        DeviceExecutable.__init__(self, kernel)


class _DryCuda(CudaExecutable):
    def __init__(self, kernel: KernelIR) -> None:
        DeviceExecutable.__init__(self, kernel)


# The targets' own classes, so that the errors are theirs, but with constructors that look for no compiler or driver.
_DRY_TARGETS = {kind.target: kind for kind in (UnbuiltExecutable, _DryOpenCL, _DryCuda)}


def _generate(compiled: Executable, given: dict[str, NumType]) -> None:
    kernel = compiled.kernel
    inferred = infer_types(kernel.written, given)
    types = {name: inferred[name] for name in kernel.arg_dict}
    if isinstance(compiled, CExecutable):
        compiled.generate_source(types)
    elif isinstance(compiled, DeviceExecutable):
        limits = _CUDA_LIMITS if isinstance(compiled, CudaExecutable) else _opencl_limits()
        _, functions = compiled.generated_code(types, (), limits).sources[False]
        require_groups_fit(kernel.name, functions, limits)


def check_code_generation(kernel: KernelIR, target: str) -> None:
    """Raise what generating a legal kernel's code for a target raises.

    Arguments without a dtype get one trial dtype and then another. An error counts only if it is the same for both.
    """
    if target == "reference":
        return
    if kernel.options.write_code:
        kernel = set_options(kernel, write_code=False)
    compiled = _DRY_TARGETS[target](kernel)
    written = compiled.kernel.written
    known = infer_types(written, {}, partial=True)
    untyped = [arg.name for arg in written.args if arg.name not in known and arg.is_input]
    if not untyped:
        _generate(compiled, {})
        return
    refusals = []
    for dtype in _TRIAL_DTYPES:
        try:
            _generate(compiled, dict.fromkeys(untyped, NumType(np.dtype(dtype))))
            return
        except KernelgenError as refusal:
            refusals.append(refusal)
    if len(set(map(str, refusals))) == 1 and not isinstance(refusals[0].__cause__, TypeMismatch):
        raise refusals[0]
