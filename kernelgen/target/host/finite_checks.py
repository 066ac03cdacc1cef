"""`check_finite` in a host program: a test of what each operation on floats gives, by the rules for kernels."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen.errors import NonFiniteError, Place
from kernelgen.frontend.host.library import intrinsics
from kernelgen.frontend.host.program import Case, Elementwise, HostFunction, Primitive
from kernelgen.frontend.host.types import NONE, ListType, Type, Union, is_tuple, walk
from kernelgen.frontend.python.graph import Member
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, is_inexact
from kernelgen.frontend.python.options import WITHOUT_ARITHMETIC
from kernelgen.ir.traces import non_finite_heading
from kernelgen.target.host.layouts import Value
from kernelgen.target.host.steps import Step

# These only copy numbers, or choose among them.
_COPIES = {
    *WITHOUT_ARITHMETIC, float, min, max, next, tuple, intrinsics.unpack, heapq.heappop, heapq.heapreplace,
    heapq.heappushpop, np.float64, np.full, np.full_like, np.array, np.asarray, np.ascontiguousarray, np.asfortranarray,
    np.where, np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.sort, np.unique, np.take, np.append,
    np.roll, np.flip, np.pad, np.tile, np.repeat, np.broadcast_to, np.broadcast_arrays, np.meshgrid,
    *(Member(name, is_method=True) for name in ("flatten", "get", "pop", "popitem", "setdefault", "item")),
}  # fmt: skip


def is_copy(function: object) -> bool:
    return isinstance(function, Hashable) and function in _COPIES


def _is_numeric(type_: Type, *containers: type) -> bool:
    """Return whether a value has only numbers and arrays, in tuples or in containers whose types have these classes."""
    return all(is_tuple(part) or isinstance(part, (NumberKind, ArrayKind, Union, *containers)) for part in walk(type_))


def _arrays_in(value: object) -> Iterator[np.ndarray]:
    """Yield each number and each array in a value as an array, unless it is one of records."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _arrays_in(item)
    elif not (array := np.asarray(value)).dtype.names:
        yield array


def _shown(value: object, shape: tuple[int, ...] | None, index: tuple[int, ...]) -> str:
    """Return a number, or the element at `index` of an array of this `shape`. Anything else is only described."""
    with_nan = ", with a NaN" * any(np.isnan(array).any() for array in _arrays_in(value))
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of length {len(value)}{with_nan}"
    array = np.asarray(value)
    if array.dtype.names or (array.ndim and array.shape != shape):
        return f"an array of shape {array.shape}{with_nan}"
    text = format(array[index if array.ndim else ()].item(), "" if array.dtype.kind in "biu" else ".15g")
    return f"{text} at {list(index)}" if array.ndim else text


@dataclass(frozen=True)
class _Verdict:
    """Takes an operation's result, the loops' values and the operands, and raises unless the result may pass."""

    function: str
    place: Place
    result: str
    loops: tuple[str, ...]
    # An operand whose name is "" is not shown.
    operands: tuple[str, ...]
    # Whether each element of the result comes from the operands' elements at its own index.
    is_elementwise: bool

    def __call__(self, *values: object) -> None:
        counters, operands = values[1 : 1 + len(self.loops)], values[1 + len(self.loops) :]
        for result in _arrays_in(values[0]):
            self._check(result, counters, operands)

    def _check(self, result: np.ndarray, counters: Sequence[object], given: Sequence[object]) -> None:
        # An operation in place has overwritten its operand.
        operands = [
            (name, value)
            for name, value in zip(self.operands, given, strict=True)
            if not (isinstance(value, np.ndarray) and np.may_share_memory(value, result))
        ]
        is_bad, shape = np.isinf(result), result.shape if self.is_elementwise else None
        for array in _arrays_in([value for _, value in operands]):
            is_bad = is_bad & ~(np.isinf(array) if array.shape == shape else np.isinf(array).any())
        is_bad = is_bad | np.isnan(result)
        if not is_bad.any():
            return
        index = tuple(map(int, np.unravel_index(np.argmax(is_bad), result.shape)))
        iteration = ", ".join(f"{name} = {value}" for name, value in zip(self.loops, counters, strict=True))
        lines = [f"at {iteration}:" if iteration else "where:"]
        lines += dict.fromkeys(f"  {name} is {_shown(value, shape, index)}" for name, value in operands if name)
        lines.append(f"  {self.result} becomes {_shown(result, result.shape, index)}")
        raise NonFiniteError(non_finite_heading(self.function, self.place) + "\n".join(lines))


@dataclass(frozen=True)
class FiniteCheck:
    """The check of one operation, with the variables of the loops around it, and the names of its values."""

    function: str
    place: Place
    loops: Mapping[str, Value]
    result: str
    arguments: Sequence[str]

    def emit(self, step: Step, case: Case, args: Sequence[Value], result: Value) -> None:
        is_users_function = isinstance(case.action, HostFunction) and not case.action.is_library
        has_floats = _is_numeric(result.type) and any(map(is_inexact, walk(result.type)))
        if isinstance(case.action, Primitive) or is_users_function or not has_floats:
            return
        named = zip(self.arguments, map(step.layouts.as_case, args, case.given), strict=True)
        operands = [(name, value) for name, value in named if _is_numeric(value.type, ListType)]
        if not operands:
            # It only makes a value, as `float("nan")` does.
            return
        names, is_elementwise = tuple(name for name, _ in operands), isinstance(case.action, Elementwise)
        verdict = _Verdict(self.function, self.place, self.result, tuple(self.loops), names, is_elementwise)
        is_real = isinstance(result.type, NumberKind) and result.type.type.kind == "f"
        with step.block(f"if ({f'!__builtin_isfinite({result.text})' if is_real else 'true'})"):
            step.call_python(verdict, [result, *self.loops.values(), *(value for _, value in operands)], NONE)
