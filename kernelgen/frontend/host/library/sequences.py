"""Python's builtins on any sequence, and the parts of its syntax that are calls in a host program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Protocol, Self, TypeVar

import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.containers import NAN_IDENTITY

_INEXACT = (float, complex, np.inexact)


class Ordered(Protocol):
    def __lt__(self, other: Self, /) -> bool: ...
    def __gt__(self, other: Self, /) -> bool: ...


T = TypeVar("T")
S = TypeVar("S", bound=Sized)
Key = TypeVar("Key", bound=Ordered)


def require_assigned(is_assigned: bool, name: str) -> None:
    if not is_assigned:
        raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")


def with_length(whole: S, count: int) -> S:
    if len(whole) > count:
        raise ValueError(f"too many values to unpack (expected {count})")
    if len(whole) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(whole)})")
    return whole


def applied(function: Callable[[object], T], value: object) -> T:
    return function(value)


def negation(value: object) -> bool:
    return not bool(value)


def has_items(whole: Sized) -> bool:
    return len(whole) > 0


def quotient_and_remainder(a: float, b: float) -> tuple[float, float]:
    return a // b, a % b


def smaller(a: Key, b: Key) -> Key:
    return b if b < a else a


def larger(a: Key, b: Key) -> Key:
    return b if b > a else a


def extreme(items: Iterable[Key], is_min: bool, key: Callable[[Key], Key] | None, default: tuple[Key, ...]) -> Key:
    is_first = True
    for item in items:
        rank = item if key is None else key(item)
        if is_first:
            best, best_rank, is_first = item, rank, False
        elif rank < best_rank if is_min else rank > best_rank:
            best, best_rank = item, rank
    if not is_first:
        return best
    if default:
        return default[0]
    raise ValueError("min() arg is an empty sequence" if is_min else "max() arg is an empty sequence")


def total(items: Iterable[float], /, start: float = 0) -> float:
    result = start
    for item in items:
        result = result + item
    return result


def has_true(items: Iterable[object], /) -> bool:
    return any(item for item in items)


def has_only_true(items: Iterable[object], /) -> bool:
    return all(item for item in items)


def are_equal(a: object, b: object) -> bool:
    """Compare two items of containers. There a NaN equals the same object, and compiled numbers have no identity."""
    if a == b:
        return True
    if isinstance(a, _INEXACT) and isinstance(b, _INEXACT) and a != a and b != b:
        raise KernelgenError(NAN_IDENTITY)
    return False


def contains(items: Iterable[object], wanted: object) -> bool:
    return any(are_equal(item, wanted) for item in items)


def is_in_range(numbers: range, wanted: int) -> bool:
    number = int(wanted)
    is_between = numbers.start <= number < numbers.stop if numbers.step > 0 else numbers.stop < number <= numbers.start
    return is_between and (number - numbers.start) % numbers.step == 0


def compare_tuples(relation: Callable[[object, object], bool], a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    """Compare two tuples by their first items that differ, or else by their lengths."""
    if not a or not b:
        return relation(len(a), len(b))
    if are_equal(a[0], b[0]):
        return compare_tuples(relation, a[1:], b[1:])
    if relation(0, 1) == relation(1, 0):
        return relation(0, 1)
    return relation(a[0], b[0])


def zipped(is_strict: bool, sequences: tuple[Sequence[T], ...]) -> Iterable[tuple[T, ...]]:
    if is_strict and any(len(each) != len(sequences[0]) for each in sequences):
        raise ValueError("the arguments of zip have different lengths")
    return zip(*sequences)  # noqa: B905
