"""The error of a call in which a run-time check failed."""

from __future__ import annotations

from collections.abc import Mapping

from kernelgen.codegen.checks import IndexFault
from kernelgen.errors import ArgumentError, Place
from kernelgen.ir.faults import Fault
from kernelgen.ir.formulas import formula


class CheckFailed(ArgumentError):
    """A kernel ran, or its probe did, and one of its checks failed."""


class NotRun(CheckFailed):
    """A jitted function's kernel was not run, since saving its arguments would have taken far longer than its loops."""


class Hot(CheckFailed):
    """A jitted function's kernel was not run, since its calls have added up to work that is worth a schedule."""


def index_error(
    kernel: str, what: str, index: int, array: str, axis: int, shape: object, place: Place | None
) -> CheckFailed:
    """Return the error for an index that is out of bounds. `what` names the access."""
    return CheckFailed(
        f"kernel {kernel!r}: {what}. It is {index}, on axis {axis} of {array!r}, whose shape is {shape}.", place
    )


def fault_error(kernel: str, fault: Fault, index: int, sizes: Mapping[str, int]) -> CheckFailed:
    """Return the error for a fault. `index` is the one that was refused, if the fault is of that kind."""
    if not isinstance(fault, IndexFault):
        return CheckFailed(f"kernel {kernel!r}: {fault.message}", fault.place)
    shape = tuple(None if extent is None else max(0, formula(extent)(sizes)) for extent in fault.shape)
    return index_error(kernel, fault.message, index, fault.array, fault.axis, shape, fault.place)
