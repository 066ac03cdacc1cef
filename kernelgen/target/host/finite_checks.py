"""`check_finite` in a host program: a test of what each operation on floats gives, by the rules for kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen.errors import NonFiniteError, Place
from kernelgen.frontend.host.program import Case, Elementwise, HostFunction, Primitive
from kernelgen.frontend.host.types import NONE, Type
from kernelgen.frontend.python.graph import Member
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind
from kernelgen.frontend.python.options import WITHOUT_ARITHMETIC
from kernelgen.ir.traces import non_finite_heading
from kernelgen.target.host.layouts import Value
from kernelgen.target.host.steps import Step

# These only copy numbers, or choose among them.
_COPIES = {
    *WITHOUT_ARITHMETIC, float, min, max, next, np.float64, np.full, np.full_like, np.array, np.asarray,
    np.ascontiguousarray, np.asfortranarray, np.where, np.concatenate, np.stack, np.hstack, np.vstack, np.sort, np.take,
    np.append, np.roll, np.flip, np.pad, np.tile, np.repeat, np.broadcast_to,
    *(Member(name, is_method=True) for name in ("flatten", "get", "pop", "item")),
}  # fmt: skip


def is_copy(function: object) -> bool:
    return isinstance(function, Hashable) and function in _COPIES


def _holds_floats(type_: Type) -> bool:
    return isinstance(type_, (NumberKind, ArrayKind)) and type_.type.kind in "fc"


def _shown(value: np.ndarray, shape: tuple[int, ...] | None, index: tuple[int, ...]) -> str:
    """Return a number, or the element at `index` of an array of this `shape`. Any other array is only described."""
    if value.ndim and value.shape != shape:
        return f"an array of shape {value.shape}{', with a NaN' * bool(np.isnan(value).any())}"
    number = value[index if value.ndim else ()].item()
    text = format(number, "" if value.dtype.kind in "biu" else ".15g")
    return f"{text} at {list(index)}" if value.ndim else text


@dataclass(frozen=True)
class _Verdict:
    """Takes an operation's result, the loops' values and the operands, and raises unless the result may pass."""

    function: str
    place: Place
    loops: tuple[str, ...]
    operands: tuple[str, ...]
    # Whether each element of the result comes from the operands' elements at its own index.
    is_elementwise: bool

    def __call__(self, *values: object) -> None:
        result, counters = np.asarray(values[0]), values[1 : 1 + len(self.loops)]
        named = zip(self.operands, map(np.asarray, values[1 + len(self.loops) :]), strict=True)
        # An operation in place has overwritten its operand.
        operands = [(name, value) for name, value in named if not np.may_share_memory(value, result)]
        is_bad, shape = np.isinf(result), result.shape if self.is_elementwise else None
        for _, value in operands:
            is_bad = is_bad & ~(np.isinf(value) if value.shape == shape else np.isinf(value).any())
        is_bad = is_bad | np.isnan(result)
        if not is_bad.any():
            return
        index = tuple(map(int, np.unravel_index(np.argmax(is_bad), result.shape)))
        iteration = ", ".join(f"{name} = {value}" for name, value in zip(self.loops, counters, strict=True))
        lines = [f"at {iteration}:" if iteration else "where:"]
        lines += (f"  {name} is {_shown(value, shape, index)}" for name, value in operands)
        lines.append(f"  the result is {_shown(result, result.shape, index)}")
        raise NonFiniteError(non_finite_heading(self.function, self.place) + "\n".join(lines))


@dataclass(frozen=True)
class FiniteCheck:
    """The check of one operation. `loops` has the variables of the loops around it; `names` are its arguments'."""

    function: str
    place: Place
    loops: Mapping[str, Value]
    names: Sequence[str]

    def emit(self, step: Step, case: Case, args: Sequence[Value], result: Value) -> None:
        is_users_function = isinstance(case.action, HostFunction) and not case.action.is_library
        if isinstance(case.action, Primitive) or is_users_function or not _holds_floats(result.type):
            return
        named = zip(self.names, map(step.layouts.as_case, args, case.given), strict=True)
        operands = [(name, value) for name, value in named if isinstance(value.type, (NumberKind, ArrayKind))]
        if not operands:
            # It only makes a value, as `float("nan")` does.
            return
        names, is_elementwise = tuple(name for name, _ in operands), isinstance(case.action, Elementwise)
        verdict = _Verdict(self.function, self.place, tuple(self.loops), names, is_elementwise)
        is_real = isinstance(result.type, NumberKind) and result.type.type.kind == "f"
        with step.block(f"if ({f'!__builtin_isfinite({result.text})' if is_real else 'true'})"):
            step.call_python(verdict, [result, *self.loops.values(), *(value for _, value in operands)], NONE)
