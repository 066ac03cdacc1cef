"""Signatures and `locals=`, in numba's spelling or with NumPy's dtypes."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.ir.numtype import to_dtype

_SPELLINGS = {"boolean": "bool", "b1": "bool", "double": "float64"}
_EXAMPLE = "'float64(float64[:, :], int64)'"
# The extent of each axis, when a kernel is made from a signature alone.
_TYPICAL_SIZE = 1024
_TYPICAL_NUMBER = 24


@dataclass(frozen=True)
class Declared:
    """`rank` is None for a number."""

    dtype: np.dtype[Any]
    rank: int | None = None

    def __str__(self) -> str:
        return self.dtype.name if self.rank is None else f"{self.dtype}[{', '.join(':' * self.rank)}]"

    def takes(self, value: Any, is_exact: bool) -> bool:
        if self.rank is not None:
            return (
                getattr(value, "dtype", None) == self.dtype
                and len(value.shape) == self.rank
                and not isinstance(value, np.generic)
            )
        if not isinstance(value, (int, float, complex, np.number, np.bool_)):
            return False
        kinds, own = "buifc", np.asarray(value).dtype
        return bool(own == self.dtype if is_exact else 0 <= kinds.find(own.kind) <= max(kinds.find(self.dtype.kind), 2))

    def converted(self, name: str, value: Any) -> Any:
        if self.rank is not None:
            return value
        try:
            return self.dtype.type(value.item() if isinstance(value, np.generic) else value)
        except OverflowError as error:
            raise ArgumentError(f"the argument {name!r} is declared {self}, which cannot hold {value}") from error

    def example(self) -> Any:
        """An array takes no memory until it is written, which this one never is."""
        if self.rank is None:
            return self.dtype.type(_TYPICAL_NUMBER)
        return np.empty((round(_TYPICAL_SIZE ** (2 / max(self.rank, 2))),) * self.rank, self.dtype)


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Declared, ...]
    result: Declared | None = None

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.arguments))})"


def declared_dtype(spec: Any, owner: str) -> np.dtype[Any]:
    spec = str(spec) if type(spec).__module__.startswith("numba") else spec
    return to_dtype(_SPELLINGS.get(spec, spec) if isinstance(spec, str) else spec, owner)


def _declared(node: ast.expr) -> Declared:
    match node:
        case ast.Name(name):
            return Declared(declared_dtype(name, "the signature"))
        case ast.Subscript(ast.Name(name), index):
            axes = index.elts if isinstance(index, ast.Tuple) else [index]
            if all(isinstance(axis, ast.Slice) for axis in axes):
                return Declared(declared_dtype(name, "the signature"), len(axes))
    raise KernelgenError(f"a signature reads like {_EXAMPLE}; {ast.unparse(node)!r} is no type")


def _from_text(text: str) -> Signature:
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise KernelgenError(f"a signature reads like {_EXAMPLE}, not {text!r}") from error
    if isinstance(node, ast.Call):
        is_void = ast.unparse(node.func) in ("void", "none", "None")
        return Signature(tuple(map(_declared, node.args)), None if is_void else _declared(node.func))
    return Signature(tuple(map(_declared, node.elts if isinstance(node, ast.Tuple) else [node])))


def signatures_from(spec: Any) -> list[Signature]:
    """Text, a tuple of dtypes and texts, or a list of those."""
    if spec is None or isinstance(spec, list):
        return [signature for item in spec or () for signature in signatures_from(item)]
    if isinstance(spec, str):
        return [_from_text(spec)]
    if not isinstance(spec, tuple):
        raise KernelgenError(f"jit takes a function, or a signature such as {_EXAMPLE}, not {spec!r:.60}")
    texts = (item if isinstance(item, str) else declared_dtype(item, "the signature").name for item in spec)
    return [_from_text(f"({''.join(f'{text}, ' for text in texts)})")]
