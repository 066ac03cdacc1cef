"""The targets as objects. A kernel may be declared for one, and a user's C functions are told by one where they run."""

from __future__ import annotations

from typing import ClassVar

from kernelgen.errors import KernelgenError


class TargetBase:
    """Says where `knl(...)` runs a kernel, and which language `generate_code_v2` generates."""

    name: ClassVar[str]

    def __init__(self, *settings: object, **keywords: object) -> None:
        """Ignore the settings, which describe loopy's own compilers and wrappers, but refuse `fortran_abi`."""
        has_fortran_abi = bool(keywords.get("fortran_abi"))
        if isinstance(self, CTarget):
            # By position it is a C target's first setting, or the second if there is a compiler to name.
            has_fortran_abi = has_fortran_abi or any(settings[1:] if isinstance(self, ExecutableCTarget) else settings)
        if has_fortran_abi:
            raise KernelgenError("fortran_abi is not supported: emitted C takes its scalars by value")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class CFamilyTarget(TargetBase):
    """The base of all targets below. By itself it is C."""

    name = "c"


class CTarget(CFamilyTarget):
    pass


class ExecutableCTarget(CTarget):
    pass


class OpenCLTarget(CFamilyTarget):
    name = "opencl"


class PyOpenCLTarget(OpenCLTarget):
    pass


class CudaTarget(CFamilyTarget):
    name = "cuda"


def target_object(declared: object, name: str) -> object:
    """Return the object that a kernel was declared with, or else one for the target `name`."""
    if declared is not None and not isinstance(declared, str):
        return declared
    return {"c": CTarget, "opencl": PyOpenCLTarget, "cuda": CudaTarget}[name]()
