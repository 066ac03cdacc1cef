"""`compile`, which makes a kernel callable, and `check`, which raises the same errors without a compiler."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from kernelgen.analysis.contract import make_contract
from kernelgen.api.blame import blamed, blaming_steps, require_legal
from kernelgen.api.executor import dtypes_of
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.api.transforms import set_options
from kernelgen.errors import KernelgenError, Limit, unknown
from kernelgen.ir.kernel import Options
from kernelgen.legality.plan import completed
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.dry_run import check_code_generation
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.targets import TARGETS, require_target
from kernelgen.support.signatures import checked

# The keywords of `compile` that only one target takes, with that target.
_TARGET_KEYWORDS = {"queue": "opencl", "stream": "cuda"}


class CompiledKernel:
    """A kernel that can be called. Code is made for each combination of dtypes, when it is first needed.

    Arguments go by name, or by position in the order of `kernel.args`. The call returns the
    written arguments: one alone, several as a named tuple. An array that is passed for one is
    updated in place; the others are allocated.
    """

    def __init__(self, kernel: Kernel, executable: Executable) -> None:
        # This IR has the called kernels inlined, as the executable's has, but keeps the user tags.
        self.kernel = replace(kernel, ir=completed(kernel.ir))
        self.executable = executable

    @property
    def target(self) -> str:
        return self.executable.target

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # This is `Executable.call`, inlined to spare small calls a Python frame.
        for shortcut in self.executable.shortcuts:
            result = shortcut(args, kwargs)
            if result is not NotImplemented:
                return result
        try:
            return self.executable.bind_and_run(args, kwargs)
        except Limit as limit:
            raise blamed(self.kernel, limit) from None

    def __repr__(self) -> str:
        return f"<kernel {self.kernel.name!r} compiled for {self.target}>"

    def _repr_html_(self) -> str:
        return self.kernel.with_types(self.executable.latest_types or {})._repr_html_()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the kernel, which is compiled again where it is unpickled. A queue or a stream is left out."""
        return _compiled_again, (self.target, pickle.dumps(replace(self.kernel, previous=None)))


class _CompiledForEachDtype(CompiledKernel):
    """A loopy program without dtypes. It is converted and compiled anew for those of each call."""

    def __init__(self, kernel: Kernel, executable: Executable, for_target: Mapping[str, object]) -> None:
        super().__init__(kernel, executable)
        self._untyped, self._for_target = kernel, for_target
        self._typed: dict[object, CompiledKernel] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        values = dict(zip(self._untyped.arg_dict, args, strict=False)) | kwargs
        dtypes = dtypes_of(values, self._untyped.untyped_arguments)
        if (key := tuple(dtypes.items())) not in self._typed:
            self._typed[key] = compile(self._untyped.for_dtypes(dtypes), self.target, **self._for_target)
        self.kernel, self.executable = self._typed[key].kernel, self._typed[key].executable
        return self._typed[key](*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return _compiled_again, (self.target, pickle.dumps(replace(self._untyped, previous=None)))


@checked
def check(kernel: Kernel, target: str | None = None) -> None:
    """Raise IllegalTransformError unless the transformed kernel computes what the written one does,
    for all values of the parameters. Compiling and emitting do this too.

    With a `target`, also raise whatever compiling for it would. That needs no compiler and no GPU. The lanes and the
    local memory of an OpenCL kernel are held against the default device, if there is one. Refusals that depend on
    dtypes are found only if the dtypes are declared.
    """
    require_kernel(kernel, "check")
    require_legal(kernel)
    with budget("the bounds check"):
        make_contract(completed(kernel.ir))
    if target is not None:
        require_target(target)
        with blaming_steps(kernel):
            check_code_generation(kernel.ir, target)


@checked
def compile(kernel: Kernel, target: str = "c", **options: object) -> CompiledKernel:
    """Check a kernel and compile it for "c", "opencl", "cuda" or "reference".

    `options` are those of `set_options`. For OpenCL, `queue` is the pyopencl command queue to
    run on; for CUDA, `stream` is the pycuda stream.
    """
    require_kernel(kernel, "compile")
    require_target(target)
    known = ["target", *(option.name for option in fields(Options))]
    known += [keyword for keyword, its_target in _TARGET_KEYWORDS.items() if its_target == target]
    for keyword in options:
        if keyword not in known:
            raise KernelgenError(f"compile for {target}: {unknown('keyword argument', keyword, known)}")
    for_target = {keyword: options.pop(keyword) for keyword in _TARGET_KEYWORDS if keyword in options}
    if options:
        kernel = set_options(kernel, **options)
    if kernel.ir.has_typed_inputs:
        kernel = kernel.for_dtypes({})
    with blaming_steps(kernel):
        executable = TARGETS[target](kernel.ir, **for_target)
    return (
        _CompiledForEachDtype(kernel, executable, for_target)
        if kernel.convert_again
        else CompiledKernel(kernel, executable)
    )


@functools.lru_cache(maxsize=64)
def _compiled_again(target: str, pickled_kernel: bytes) -> CompiledKernel:
    """Compile an unpickled kernel. A worker that gets the same kernel with each task loads it once."""
    return compile(pickle.loads(pickled_kernel), target)
