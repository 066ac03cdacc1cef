"""Declared types: which arguments a signature takes, and the conversions that it asks of compiled code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import ArrayKind, Kind, NumberKind, example, kind_of, number_type
from kernelgen.ir.numtype import NUMBER_KINDS

# The extent of each axis, when a kernel is made from a signature alone.
_TYPICAL_SIZE = 1024
_TYPICAL_NUMBER = 24


@dataclass(frozen=True)
class Declared:
    """The type of one argument or result. `rank` is None for a number."""

    dtype: np.dtype
    rank: int | None = None
    # "C" for `float64[:, ::1]`, "F" for `float64[::1, :]`, and "" where no axis is marked.
    order: str = ""

    @property
    def is_open(self) -> bool:
        """Whether it stands for a type such as a tuple or a function, whose values are passed as they are."""
        return self.dtype.hasobject

    def __str__(self) -> str:
        if self.rank is None:
            return self.dtype.name
        axes = [":"] * self.rank
        if self.order:
            axes[0 if self.order == "F" else -1] = "::1"
        return f"{self.dtype}[{', '.join(axes)}]"

    def takes(self, value: object, is_exact: bool) -> bool:
        """Return whether `value` may be passed: as it is if `is_exact`, else after conversion. Any layout will do."""
        if self.is_open:
            return True
        if self.rank is not None:
            # Arrays on devices have no base class in common with NumPy's.
            return (
                getattr(value, "dtype", None) == self.dtype
                and len(getattr(value, "shape", ())) == self.rank
                and not isinstance(value, np.generic)
            )
        if not isinstance(value, (int, float, complex, np.number, np.bool_)):
            return False
        given = np.asarray(value).dtype
        if is_exact:
            return bool(given == self.dtype)
        # A number converts to a wider kind, and among bools and integers also to a narrower one.
        widest = max(NUMBER_KINDS.find(self.dtype.kind), NUMBER_KINDS.find("i"))
        return 0 <= NUMBER_KINDS.find(given.kind) <= widest

    def converted(self, name: str, value: object) -> object:
        """Return the argument `name` in this type. An array is returned as it is."""
        if self.rank is not None or self.is_open:
            return value
        try:
            return self.dtype.type(value.item() if isinstance(value, np.generic) else value)
        except OverflowError as error:
            raise ArgumentError(f"the argument {name!r} is declared {self}, which cannot hold {value}") from error

    def example(self) -> np.generic | np.ndarray:
        """Return a typical value. An array takes no memory until it is written, which this one never is."""
        if self.is_open:
            raise KernelgenError("a signature with a type that is no number and no array gives no example arguments")
        if self.rank is None:
            number: np.generic = self.dtype.type(_TYPICAL_NUMBER)
            return number
        shape = (round(_TYPICAL_SIZE ** (2 / max(self.rank, 2))),) * self.rank
        return np.empty(shape, self.dtype, order="F" if self.order == "F" else "C")


OPEN = Declared(np.dtype(object))


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Declared, ...]
    # None if the signature says `void`, or nothing of the result.
    result: Declared | None = None
    is_void: bool = False

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.arguments))})"


def matching(signatures: Sequence[Signature], values: Sequence[object]) -> Signature | None:
    """Return the first signature that takes `values` as they are, or else the first that can convert them."""
    for is_exact in (True, False):
        for signature in signatures:
            pairs = zip(signature.arguments, values, strict=True)
            if all(declared.takes(value, is_exact) for declared, value in pairs):
                return signature
    return None


def mismatch(function: str, signatures: Sequence[Signature], kinds: Sequence[Kind]) -> str:
    """Return the message for a call that no signature takes."""
    return f"{function} is declared for {' or '.join(map(str, signatures))}, not for ({', '.join(map(str, kinds))})"


@dataclass(frozen=True)
class Conversion:
    """What the graph calls to give one argument of a function, or its result, the declared type.

    The first operand is the value. If there are several signatures, the function's arguments follow, and choose one.
    """

    function: str
    signatures: tuple[Signature, ...]
    # The position of the argument, or None for the result.
    position: int | None

    @property
    def __name__(self) -> str:
        return "declared"

    def __call__(self, value: object, *arguments: object) -> NoReturn:
        """Raise the error for a value that does not fit. A host program calls this only for such a one."""
        what = "its result" if self.position is None else f"argument {self.position + 1}"
        found = Declared(value.dtype, value.ndim) if isinstance(value, np.ndarray) else type(value).__name__
        raise ArgumentError(f"the signature of {self.function} does not allow {found} for {what}")

    def declared(self, kinds: Sequence[Kind]) -> Declared | None:
        """Return the type that the value gets, or None if it stays as it is."""
        value, *arguments = kinds
        is_overloaded = len(self.signatures) > 1
        signature = matching(self.signatures, [*map(example, arguments)]) if is_overloaded else self.signatures[0]
        if not signature:
            raise Unsupported(mismatch(self.function, self.signatures, arguments))
        if self.position is not None:
            declared = signature.arguments[self.position]
            if not declared.takes(example(value), is_exact=False):
                raise Unsupported(
                    f"argument {self.position + 1} of {self.function} is declared {declared}, not {value}"
                )
            return None if declared.is_open else declared
        if signature.is_void and value != kind_of(None):
            raise Unsupported(f"the signature of {self.function} says void, but it returns {value}")
        if signature.result and not _can_return(signature.result, value):
            raise Unsupported(f"the signature of {self.function} says {signature.result}, but it returns {value}")
        return signature.result

    def result_kind(self, kinds: Sequence[Kind]) -> Kind:
        declared = self.declared(kinds)
        return NumberKind(number_type(declared.dtype)) if declared and declared.rank is None else kinds[0]


def _can_return(declared: Declared, kind: Kind) -> bool:
    """Return whether a result fits its declaration: an array exactly, a number unless it loses an imaginary part."""
    if declared.rank is None:
        return isinstance(kind, NumberKind) and (kind.type.kind != "c" or declared.dtype.kind == "c")
    return isinstance(kind, ArrayKind) and (kind.type.dtype, kind.rank) == (declared.dtype, declared.rank)
