"""Resolution of the accesses that depend on an array's declaration: linear indices, `indexof` and sub-arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import between, is_affine
from kernelgen.ir.data import ArrayVariable, dense_strides
from kernelgen.ir.expr import (
    SWEPT,
    Expr,
    Invocation,
    SubArray,
    access,
    as_index,
    is_access,
    parts,
    substitute,
    variables,
)
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.linear import add, difference, multiply, simplify
from kernelgen.ir.lower_bounds import lower_bound
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.nests import Domains

# Makes an error from a message and the word to point at.
ErrorFactory = Callable[[str, str], KernelgenError]


def offset_of(array: ArrayVariable, index: Sequence[Expr], counts_components: bool) -> Expr | None:
    """Return an element's offset, or None if the array's shape does not give it.

    Each part of an array with `sep` axes counts from 0. With a `vec` axis, the offset is in whole vectors, unless it
    `counts_components`.
    """
    if array.strides:
        return as_index(add(0, *map(multiply, array.strides, index)))
    shape = array.shape or (None,) * len(index)
    if len(shape) != len(index) or len(array.axis_order(len(index))) != len(index):
        return None
    skipped = (*array.separate_axes, None if counts_components else array.vector_axis)
    offset: Expr = 0
    for depth, axis in enumerate(axis for axis in array.axis_order(len(index)) if axis not in skipped):
        extent = shape[axis] if depth else 1
        if extent is None:
            return None
        offset = add(multiply(extent, offset), index[axis])
    return as_index(offset)


class Subscripts:
    """Turns the special forms of access into plain subscripts and `SubArray` nodes."""

    def __init__(self, arrays: Mapping[str, ArrayVariable], domains: Domains, fail: ErrorFactory) -> None:
        self.arrays, self.domains, self.fail = arrays, domains, fail

    def _shape(self, name: str) -> tuple[Expr | None, ...]:
        """Return an array's declared shape, or () if it has none."""
        return (self.arrays[name].shape if name in self.arrays else None) or ()

    def _first(self, name: str, axis: int) -> Expr:
        """Return the first index on an axis, as the user counts."""
        return lower_bound(self.arrays[name], axis) if name in self.arrays else 0

    def _element(self, variable: p.Variable, distances: Sequence[Expr]) -> Expr:
        """Return the element that lies so far from the start of each axis."""
        firsts = (self._first(variable.name, axis) for axis in range(len(distances)))
        pairs = zip(distances, firsts, strict=True)
        return p.Subscript(variable, tuple(k if first == 0 else p.Sum((k, as_index(first))) for k, first in pairs))

    def _strides(self, name: str, rank: int, purpose: str) -> tuple[Expr, ...]:
        """Return an array's strides, or raise an error that says that `purpose` needs its shape."""
        array, shape = self.arrays.get(name), self._shape(name)
        if array and array.strides:
            return array.strides
        if rank < 2:
            return (1,) * rank
        if not array or len(shape) != rank or any(shape[axis] is None for axis in array.axis_order(rank)[1:]):
            raise self.fail(f"{purpose} needs the shape of {name!r} to be declared, with {rank} axes", name)
        return dense_strides(tuple(1 if extent is None else extent for extent in shape), array.axis_order(rank))

    def index_of(self, function: str, element: Expr) -> Expr:
        """Resolve `indexof(a[i,j])` or `indexof_vec(a[i,j])` to the element's offset in the array.

        If that needs a shape which is yet to be inferred, the call stays for `elaboration.offsets`.
        """
        if not isinstance(element, p.Subscript):
            raise self.fail(f"{function} takes an array element", function)
        name, index = parts(element)
        array = self.arrays.get(name, ArrayVariable(name))
        if array.lower_bounds:
            index = tuple(difference(position, self._first(name, axis)) for axis, position in enumerate(index))
        offset = offset_of(array, index, counts_components=function == "indexof_vec")
        return Invocation(function, (element,)) if offset is None else offset

    def linear_element(self, variable: p.Variable, position: Expr) -> Expr:
        """Resolve `a[[position]]` to the element at that offset, with one index for each axis."""
        name, shape = variable.name, self._shape(variable.name)
        if name in self.arrays and self.arrays[name].strides not in (None, (), (1,)):
            raise self.fail(f"{name!r} has declared strides or a storage_shape, so it cannot take a linear index", name)
        if len(shape) < 2:
            return self._element(variable, (position,))
        strides = self._strides(name, len(shape), "a linear index")
        slowest = self.arrays[name].axis_order(len(shape))[0]
        index = []
        for axis, (stride, extent) in enumerate(zip(strides, shape, strict=True)):
            quotient = position if stride == 1 else p.FloorDiv(position, stride)
            # Only the slowest axis can have an unknown extent here.
            index.append(quotient if axis == slowest or extent is None else p.Remainder(quotient, extent))
        return self._element(variable, index)

    def _sub_array(self, extents: Sequence[Expr], element: Expr) -> Expr:
        if len(extents) > len(SWEPT):
            raise self.fail(f"a sub-array may have at most {len(SWEPT)} axes", parts(element)[0])
        for extent in extents:
            if not is_affine(extent, variables(extent)):
                raise self.fail(f"the length {show(extent)} of a sub-array must be affine", parts(element)[0])
        return SubArray(tuple(extents), element)

    def swept_sub_array(self, over: Sequence[Expr], element: Expr) -> Expr:
        """Resolve `[i,j]: a[e,i,j]`, in which the loops `over` sweep out the sub-array."""
        loops = [loop.name if isinstance(loop, p.Variable) else "" for loop in over]
        if not is_access(element) or len(self.domains.owner.keys() & loops) < len(loops):
            raise self.fail("a sub-array is written `[i,j]: a[e,i,j]`, with distinct loops in front", "")
        iterations = self.domains.of(frozenset(loops).union(*map(self.domains.parents, loops)))
        region = iterations.region
        if iterations.bounds:
            raise self.fail("the loops of a sub-array cannot be bounded by data", loops[0])
        ranges = [region.without(set(loops) - {loop}) for loop in loops]
        firsts = list(map(least, ranges, loops))
        stops = [add(last, 1) for last in map(greatest, ranges, loops)]
        if not Region.intersection(map(between, firsts, loops, stops)) & region.without(loops) <= region:
            raise self.fail("the loops of a sub-array must span a box", loops[0])
        values = {loop: add(first, p.Variable(name)) for loop, first, name in zip(loops, firsts, SWEPT, strict=False)}
        return self._sub_array(list(map(difference, stops, firsts)), substitute(element, values))

    def _slice_range(self, name: str, part: p.Slice, first: Expr, length: Expr | None) -> tuple[Expr, Expr, int]:
        """Return the start, stop and step of a slice, on an axis with this first index and this length."""
        start, stop, step = (*part.children, None, None, None)[:3]
        if step is None:
            step = 1
        if not isinstance(step, int) or not step:
            raise self.fail("the step of a slice must be an integer other than 0", name)

        def end() -> Expr:
            if length is None:
                raise self.fail(f"an open slice needs the shape of {name!r} to be declared", name)
            return add(first, length)

        if start is None:
            start = first if step > 0 else add(end(), -1)
        if stop is None:
            stop = end() if step > 0 else add(first, -1)
        return start, stop, step

    def sliced_sub_array(self, name: str, index: Sequence[Expr]) -> Expr:
        """Resolve an access with slices, such as `a[e,1:5]`."""
        shape = self._shape(name)
        extents: list[Expr] = []
        positions = list(index)
        for axis, part in enumerate(index):
            if not isinstance(part, p.Slice):
                continue
            length = shape[axis] if axis < len(shape) else None
            start, stop, step = self._slice_range(name, part, self._first(name, axis), length)
            # `_sub_array` refuses more axes than SWEPT has names.
            counter = p.Variable(SWEPT[len(extents) % len(SWEPT)])
            positions[axis] = add(start, multiply(step, counter))
            span = difference(stop, start) if step > 0 else difference(start, stop)
            extents.append(simplify(p.FloorDiv(add(span, abs(step) - 1), abs(step))))
        return self._sub_array(extents, access(name, positions))

    def whole_array(self, node: Expr) -> Expr:
        """Resolve an array's bare name in a call to the sub-array of all its elements. Leave other nodes alone."""
        if not isinstance(node, p.Variable):
            return node
        rank = len(self._shape(node.name))
        return self.sliced_sub_array(node.name, [p.Slice(())] * rank) if rank else node
