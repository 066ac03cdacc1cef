"""Finding the step that made a schedule illegal, and a skew that would make that step legal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from kernelgen.codegen.pipeline import Machine, arrange
from kernelgen.errors import IllegalTransformError, KernelgenError, Limit, OutOfBudget
from kernelgen.legality.plan import Plan, checked_plan, completed
from kernelgen.legality.verdict import Refusal, legal_plan, refusal_text
from kernelgen.legality.violations import Unproven, Violation
from kernelgen.polyhedra.budget import budget
from kernelgen.transform.loops import skew

if TYPE_CHECKING:
    from kernelgen.api.kernel import Kernel

_NO_STEP = "its schedule"
# A CPU and a device.
_MACHINES = (Machine(vector_bytes=16), Machine())
_MOST_SKEWS_TRIED = 6
# Pairs of an outer loop and an inner one that is skewed by it.
Skews = Sequence[tuple[str, str]]


def _error_of(kernel: Kernel, machine: Machine | None = None) -> KernelgenError | None:
    """Return the error that the legality check of a kernel raises, or arranging it for a machine."""
    try:
        plan = checked_plan(completed(kernel.ir))
        if machine:
            arrange(plan, machine, None)
    except KernelgenError as error:
        return error
    return None


def _step_to_blame(kernel: Kernel, has_fault: Callable[[Kernel], bool]) -> object:
    """Return the step since which a kernel has had a fault, or "its schedule" if no step has brought it."""
    if not has_fault(kernel):
        return _NO_STEP
    while kernel.previous and has_fault(kernel.previous):
        kernel = kernel.previous
    return kernel.history[-1] if kernel.history else _NO_STEP


def _candidate_skews(nest: Sequence[str]) -> list[Skews]:
    """Return the skews of a nest that are worth a try, the likeliest first."""
    singles: list[Skews] = [[pair] for pair in combinations(nest, 2)]
    if len(nest) <= 2:
        return singles
    by_outermost = [(nest[0], inner) for inner in nest[1:]]
    by_all_outer = [(outer, inner) for k, inner in enumerate(nest) for outer in nest[:k]]
    return [by_outermost, by_all_outer, *singles][:_MOST_SKEWS_TRIED]


def _skew_hint(kernel: Kernel) -> str:
    """Return a line that names a skew of the written kernel after which the same steps pass, if one is soon found."""
    # Go back to the kernel as it was written, or as `redefine` last left it.
    start = kernel
    while start.previous and start.ir.meaning:
        start = start.previous
    steps = kernel.history[len(start.history) :]
    deepest_nest = max((instruction.loops for instruction in start.instructions), key=len)
    for skews in _candidate_skews(deepest_nest):
        try:
            candidate = start
            for outer, inner in skews:
                candidate = replace(candidate, ir=skew(candidate.ir, inner, outer))
            for step in steps:
                candidate = step(candidate)
        except KernelgenError:
            continue
        if not _error_of(candidate):
            return f"\nSkewing {' and '.join(f'{inner} by {outer}' for outer, inner in skews)} first would allow it."
    return ""


def _violation_message(kernel: Kernel, violation: Violation) -> str:
    """Return the text of a refusal. It names the step after which the kernel has never been legal again."""
    is_proven = not isinstance(violation, Unproven)

    def is_refused(state: Kernel) -> bool:
        # A state between two transforms may be incomplete in other ways.
        error = violation if state is kernel else _error_of(state)
        return isinstance(error, Violation) and not (is_proven and isinstance(error, Unproven))

    hint = _skew_hint(kernel) if is_proven and "In the new order" in str(violation) else ""
    return refusal_text(_step_to_blame(kernel, is_refused), kernel.name, violation) + hint


def _step_with_limit(kernel: Kernel, limit: Limit) -> object:
    """Return the step that led to a limit."""
    if isinstance(limit, OutOfBudget):
        # Each earlier state could take as long again.
        return f"{_NO_STEP} up to {kernel.history[-1]}" if kernel.history else _NO_STEP
    if (loop := limit.loop) and loop in kernel.ir.iname_tags:
        return _step_to_blame(kernel, lambda state: state.ir.tag(loop) == kernel.ir.tag(loop))
    machine = next((machine for machine in _MACHINES if isinstance(_error_of(kernel, machine), Limit)), None)
    return _step_to_blame(kernel, lambda state: isinstance(_error_of(state, machine), Limit))


def blamed(kernel: Kernel, error: Refusal | Limit) -> KernelgenError:
    """Return the error for users, which names the step to blame."""
    try:
        with budget("the search for the step", OutOfBudget):
            if isinstance(error, Limit):
                step = _step_with_limit(kernel, error)
                kind = IllegalTransformError if isinstance(error, IllegalTransformError) else KernelgenError
                return kind(f"{step} meets a limit of kernelgen in kernel {kernel.name!r}\n{error}")
            assert isinstance(error.__cause__, Violation)
            return IllegalTransformError(_violation_message(kernel, error.__cause__))
    except OutOfBudget:
        return error


@contextmanager
def blaming_steps(kernel: Kernel) -> Iterator[None]:
    """Turn a refusal of the kernel's schedule in the block into an error that names the step to blame."""
    try:
        yield
    except (Refusal, Limit) as error:
        raise blamed(kernel, error) from None


def require_legal(kernel: Kernel) -> Plan:
    """Return the kernel's plan, or raise an IllegalTransformError that names the step to blame."""
    with blaming_steps(kernel):
        return legal_plan(kernel.ir)
