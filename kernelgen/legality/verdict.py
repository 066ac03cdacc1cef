"""Report the verdict of the legality check as the error that users see."""

from __future__ import annotations

from kernelgen.errors import IllegalTransformError, OutOfBudget, refusal_heading
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.plan import Plan, checked_plan, completed
from kernelgen.legality.violations import Mismatch, Unproven, Violation
from kernelgen.polyhedra.budget import budget

_MISMATCH_ADVICE = (
    "\nThis is a limit of the check, which could not match the new loops with the written ones. "
    "Apply the steps in another order, or write the loops out as you want them."
)


class Refusal(IllegalTransformError):
    """The check refuses a schedule. A caller that knows the kernel's history can name the step to blame."""


def refusal_text(step: object, kernel_name: str, violation: Violation) -> str:
    heading = refusal_heading(step, kernel_name, is_proven=not isinstance(violation, Unproven))
    return f"{heading}\n{violation}{_MISMATCH_ADVICE if isinstance(violation, Mismatch) else ''}"


def legal_plan(kernel: KernelIR) -> Plan:
    """Return the kernel's loop tree. Raise a Limit, or a Refusal with the Violation as its cause."""
    with budget("the check", OutOfBudget):
        try:
            return checked_plan(completed(kernel))
        except Violation as violation:
            raise Refusal(refusal_text("its schedule", kernel.name, violation)) from violation
