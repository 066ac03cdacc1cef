"""The objects of kernelgen that a function to be compiled may use: `prange`, and other jitted functions."""

from __future__ import annotations

import abc
import ast
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

# `import kernelgen` loads this module for `prange`, and should not load the front end with it.
if TYPE_CHECKING:
    from kernelgen.frontend.python.graph import FunctionOptions
    from kernelgen.frontend.python.signatures import Signature


def prange(*bounds: int, assume_independent: bool = False) -> range:
    """`range` for a loop whose iterations may run at once. `jit` checks that they can.

    `assume_independent=True` vouches that indices and bounds from data keep the iterations apart. Nothing checks it.
    """
    return range(*bounds)


@dataclass(frozen=True)
class JitDeclaration:
    """A function, and what its `jit` decorator says of it wherever it is compiled."""

    function: types.FunctionType
    # Its file as it was when the function was decorated.
    lines: tuple[str, ...]
    options: FunctionOptions
    signatures: tuple[Signature, ...]
    # The declared dtypes of its variables.
    dtypes: Mapping[str, np.dtype]
    # "always", "never", or None to leave the choice to `Inlining`.
    inline: str | None
    # What to compile in place of the function's own definition: one of its loops, as a function.
    definition: ast.FunctionDef | None = None


class Jitted(abc.ABC):
    """A jitted function as the front end sees it, whether it is the one to compile or a callee."""

    @property
    @abc.abstractmethod
    def declaration(self) -> JitDeclaration: ...


class Broadcasting:
    """A function from `vectorize` or `guvectorize`. On numbers alone it is its `scalar_function`, if it has one."""

    scalar_function: Jitted | None = None
