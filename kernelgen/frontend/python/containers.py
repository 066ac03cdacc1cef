"""The rules for tuples, lists and ranges that are the same in inference, in lowering and in host programs."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import TypeVar

from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.kinds import ArrayKind, Kind, NumberKind, TupleKind, example

T = TypeVar("T")
LONGEST_TUPLE = 256
NAN_IDENTITY = (
    "jit cannot compare two NaNs inside tuples or lists: for Python they are equal only if they are one object. "
    "Compare the numbers with =="
)


def require_short_tuple(value: Sized) -> None:
    if len(value) > LONGEST_TUPLE:
        raise Unsupported(f"it has more than {LONGEST_TUPLE} items, which is the limit; pass an array")


def start_stop_step(arguments: Sequence[T], start: T, step: T) -> tuple[T, ...]:
    """Complete the one to three arguments of `range` or `slice` with these defaults."""
    return (start, arguments[0], step) if len(arguments) == 1 else (*arguments, step)[:3]


def known_container(container: type) -> type:
    """Return the class of a sequence, or refuse one whose class differs between paths."""
    if container is Sequence:
        raise Unsupported(
            "the class of this sequence differs between paths: make it a list, or one class of tuple, on all"
        )
    return container


def plain_container(kind: TupleKind) -> type:
    """Return the class of a slice or a concatenation. That of a named tuple is a plain tuple."""
    return tuple if issubclass(kind.container, tuple) else kind.container


def concatenated(left: TupleKind, right: TupleKind, is_in_place: bool) -> TupleKind:
    """Return the kind of `left + right`, or of `left += right`, which extends a list by any sequence."""
    extends_list = is_in_place and left.container is list
    if not extends_list and (known_container(left.container) is list) != (known_container(right.container) is list):
        raise Unsupported(f"a list and a tuple cannot be added, as {left} and {right} are here")
    return TupleKind(left.items + right.items, plain_container(left))


def _example_position(kind: Kind) -> object:
    """Return 0 for an integer index, or a list of zeros for a list of such indices."""
    if isinstance(kind, TupleKind) and kind.items:
        return [_example_position(item) for item in kind.items]
    if isinstance(kind, ArrayKind) or (isinstance(kind, NumberKind) and kind.type.kind == "b"):
        raise Unsupported("indexing with an array or a boolean is not supported; write a loop")
    if not (isinstance(kind, NumberKind) and kind.type.kind in "iu"):
        raise Unsupported(f"an index must be an integer or a list of some, not {kind}")
    return 0


def example_index(index: Kind) -> tuple[object, ...]:
    """Return an index to try on an example array. A tuple has an item for each axis, but a list is one item."""
    items = index.items if isinstance(index, TupleKind) and known_container(index.container) is not list else (index,)
    return tuple(
        _example_position(item) if isinstance(item, (NumberKind, ArrayKind, TupleKind)) else example(item)
        for item in items
    )
