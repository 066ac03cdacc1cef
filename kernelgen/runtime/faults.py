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
    kernel: str, what: str, index: int, array: str, axis: int, shape: object, first: int, place: Place | None
) -> CheckFailed:
    """Return the error for an index that is out of bounds. `what` names the access.

    `index` counts from 0, and `first` is the axis's lower bound.
    """
    start = f" That axis starts at {first}." if first else ""
    where = f"on axis {axis} of {array!r}, whose shape is {shape}"
    return CheckFailed(f"kernel {kernel!r}: {what}. It is {index + first}, {where}.{start}", place)


def fault_error(kernel: str, fault: Fault, index: int, sizes: Mapping[str, int]) -> CheckFailed:
    """Return the error for a fault. `index` is the one that was refused, if the fault is of that kind."""
    if not isinstance(fault, IndexFault):
        return CheckFailed(f"kernel {kernel!r}: {fault.message}", fault.place)
    shape = tuple(None if extent is None else max(0, formula(extent)(sizes)) for extent in fault.shape)
    first = formula(fault.first)(sizes)
    return index_error(kernel, fault.message, index, fault.array, fault.axis, shape, first, fault.place)
