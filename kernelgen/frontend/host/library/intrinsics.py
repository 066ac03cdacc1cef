"""The functions that the library and the normalised graph call, and that the rules answer themselves.

A body says what its function means. It runs only where the compiled program leaves the call to Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn, TypeVar, cast

import numpy as np

from kernelgen.frontend.host.library.sequences import with_length

T = TypeVar("T")


def in_python(function: Callable[..., T], /, *args: object, **keywords: object) -> T:
    """Call NumPy's or Python's own function, and not its stand-in."""
    return function(*args, **keywords)


def throw(*values: object) -> NoReturn:
    """Raise the exception that the last argument makes of the others."""
    raise cast("Callable[..., BaseException]", values[-1])(*values[:-1])


def unpack(whole: Iterable[T], count: int) -> tuple[T, ...]:
    """Return the items of a value that is assigned to `count` targets."""
    return with_length(tuple(whole), count)


def not_none(value: T | None) -> T:
    """Return a value that a test has shown not to be None."""
    return cast("T", value)


def loop_item(iterator: Iterator[T]) -> T:
    return next(iterator)


def allocate(shape: tuple[int, ...], dtype: np.dtype, is_cleared: bool) -> np.ndarray:
    return np.zeros(shape, dtype) if is_cleared else np.empty(shape, dtype)


def is_contiguous(array: np.ndarray) -> bool:
    return array.flags.c_contiguous


def draw(source: object, distribution: str, *parameters: int) -> float:
    """Draw a number with the C function `kg_draw_<distribution>`, from a generator, or from the global one for None."""
    raise NotImplementedError("only compiled code draws so")
