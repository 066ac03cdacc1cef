"""What a version of a function is compiled for: its arguments with tuples flattened, then the arrays it captures."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen.frontend.python.kinds import Kind


@dataclass(frozen=True)
class Shared:
    """How an array that overlaps others lies in the memory that they span together. All is counted in elements."""

    # The position of the first input of the overlapping group.
    first: int
    # None if they are all one and the same view.
    strides: tuple[int, ...] | None = None
    # Where this array starts in that memory, and the length of that memory.
    offset: int = 0
    span: int = 0


@dataclass(frozen=True)
class Input:
    """One number, array or constant object that a call passes."""

    name: str
    kind: Kind
    # An array's extents in the call at hand, or the value of an integer that is small enough for a size.
    sizes: tuple[int, ...] = ()
    # "C" or "F" for an array that is contiguous in that order, else "".
    order: str = "C"
    shared: Shared | None = None
    # An array's axes from the slowest to the fastest, without those that it is broadcast along.
    layout: tuple[int, ...] = ()
    # False if it is contiguous in that layout.
    has_gaps: bool = False
    # For a view with a leading dimension that is passed in place, the shape of the dense array that starts with it.
    padded: tuple[int, ...] = ()
