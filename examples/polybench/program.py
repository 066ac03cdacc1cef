"""A function together with the data to run it on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Program:
    """Run it as `function(*arguments(*small))`. Each call of `arguments` makes the same values in fresh arrays."""

    function: Callable[..., object]
    arguments: Callable[..., tuple[object, ...]]
    small: tuple[int, ...]
    large: tuple[int, ...]
    # The same computation, where numba cannot compile the natural form.
    for_numba: Callable[..., object] | None = None


def arrays(*shapes: int | tuple[int, ...], dtype: type[np.floating] = np.float64) -> tuple[np.ndarray, ...]:
    """Positive values, so that sums do not cancel. Outputs get them too, which shows a missing initialisation."""
    random = np.random.default_rng(0)
    return tuple(random.random(shape, dtype) for shape in shapes)


def positive_definite(n: int) -> np.ndarray:
    """Symmetric and diagonally dominant, so that factorisations need no pivots."""
    (a,) = arrays((n, n))
    return (a + a.T) / 2 + n * np.eye(n)
