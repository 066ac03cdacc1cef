"""Edits of how arrays lie in memory. For an argument, they change what the caller passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count as naturals
from typing import Any, TypeVar

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.bounds import affine_shapes, overruns
from kernelgen.analysis.types import infer_types
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary, dense_strides
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.numtype import INDEX
from kernelgen.legality.equivalence.layout import index_within, validate_axis_split, validate_concatenation
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import integer, name_list, tuples
from kernelgen.syntax.layouts import parse_layout, with_stride_parameters
from kernelgen.transform.common import Names, declaration, new_declared_name, require_array
from kernelgen.transform.loops import split_iname
from kernelgen.transform.simplification import with_simplified_indices
from kernelgen.transform.staging import require_stageable

T = TypeVar("T")
# (array, axis) or (array, axis, order)
ArrayAxis = tuple[str, int] | tuple[str, int, str]


def with_array(form: KernelIR, array: ArrayVariable) -> KernelIR:
    """Put an array in the place of the one with its name, if the kernel has one."""
    if isinstance(array, Temporary):
        return form.with_temporaries(array) if array.name in form.temporary_variables else form
    assert isinstance(array, ArrayArgument)
    return replace(form, args=tuple(array if arg.name == array.name else arg for arg in form.args))


def with_accesses(
    form: KernelIR, name: str, edit: Callable[[tuple[Expr, ...]], Sequence[Expr]], new_name: str | None = None
) -> KernelIR:
    """Apply `edit` to the index of every access to an array, apart from its instance axes, and perhaps rename it."""
    hidden = form.arrays[name].instance_axes if name in form.arrays else 0
    return form.map_indices(name, lambda index: (*index[:hidden], *edit(index[hidden:])), new_name)


def is_used_by_c_text(kernel: KernelIR, name: str) -> bool:
    return any(i.is_c_text and name in i.dependency_names() for i in kernel.instructions)


def _require_changeable_layout(kernel: KernelIR, name: str) -> ArrayVariable:
    array = require_array(kernel, name)
    if name in kernel.tables or is_used_by_c_text(kernel, name):
        raise KernelgenError(f"the layout of {name!r} is fixed, since it has an initializer or a CInstruction uses it")
    return array


def _checked_axis(array: ArrayVariable, axis: int) -> int:
    rank = len(array.shape or ())
    if integer(axis, "an axis", least=0) >= rank:
        raise KernelgenError(f"{array.name!r} has {rank} axes, and so no axis {axis}")
    return axis


def _known_shape(array: ArrayVariable) -> tuple[Expr, ...]:
    shape = array.shape or ()
    extents = tuple(extent for extent in shape if extent is not None)
    if len(extents) < len(shape):
        raise KernelgenError(f"this needs the shape of {array.name!r} to be declared")
    return extents


def _with_strided_argument(kernel: KernelIR, array: ArrayArgument) -> KernelIR:
    """Replace an argument in both forms, and add a parameter for each new name in its strides."""
    names = sorted(variables(*array.strides or ()) - kernel.parameters)
    added = tuple(Scalar(new_declared_name(kernel, name, ""), INDEX) for name in names)
    return kernel.edited(lambda form: with_array(replace(form, args=(*form.args, *added)), array))


@declaration
def tag_array_axes(kernel: KernelIR, ary_names: Names, dim_tags: str | Sequence[str]) -> KernelIR:
    """Lay arrays out in memory: "c,c", "f,f", a rank for each axis, "N0" being the fastest, or "stride:n,stride:1".

    Indices stay as they are. An argument that is passed in another layout is copied.
    With "stride:auto", emitted code takes the stride as a parameter, such as `a_stride0`.
    """
    for name in name_list(ary_names):
        array = _require_changeable_layout(kernel, name)
        rank = len(array.shape or ())
        layout = parse_layout(dim_tags, name, rank)
        if len(layout["order"]) != rank:
            raise KernelgenError(f"{name!r} has {rank} axes, but {dim_tags!r} tags {len(layout['order'])}")
        array = with_stride_parameters(replace(array, **layout))
        if isinstance(array, ArrayArgument):
            kernel = _with_strided_argument(kernel, array)
        else:
            kernel = with_array(kernel, array)
    return kernel


@declaration
def set_array_axis_names(kernel: KernelIR, ary_names: Names, dim_names: Names) -> KernelIR:
    """Name the axes of arrays. A prefetch's loops are then `a_dim_NAME`."""
    names = name_list(dim_names)
    for array in [require_array(kernel, name) for name in name_list(ary_names)]:
        if len(names) != len(array.shape or ()) or not all(map(str.isidentifier, names)):
            raise KernelgenError(f"{array.name!r} needs {len(array.shape or ())} names for its axes, not {dim_names!r}")
        kernel = with_array(kernel, replace(array, axis_names=names))
    return kernel


def _split_axis(kernel: KernelIR, name: str, axis: int, count: int, order: str) -> KernelIR:
    """Split one axis of one array, in the present kernel and in its meaning, and validate the result."""
    if order not in ("C", "F"):
        raise KernelgenError(f"the order must be 'C' or 'F', not {order!r}")
    require_stageable(kernel, name)
    axis, count = _checked_axis(_require_changeable_layout(kernel, name), axis), integer(count, "the count", least=1)
    step = 1 if order == "C" else -1

    def spliced(items: Sequence[T], outer: T, inner: T) -> tuple[T, ...]:
        """Put the entries for the two new axes in the place of the old one's."""
        return (*items[:axis], *(outer, inner)[::step], *items[axis + 1 :])

    def index(old: tuple[Expr, ...]) -> Sequence[Expr]:
        return spliced(old, p.FloorDiv(old[axis], count), p.Remainder(old[axis], count))

    def edit(form: KernelIR) -> KernelIR:
        if not (old := form.arrays.get(name)):
            return form
        shape = old.shape or ()
        extent = shape[axis]
        blocks = None if extent is None else simplify(p.FloorDiv(add(extent, count - 1), count))
        nesting: list[int] = []
        for other in old.axis_order(len(shape)):
            if other == axis:
                nesting += (axis, axis + 1)[::step]
            else:
                nesting.append(other + 1 if other > axis else other)
        names = old.axis_names
        new = replace(
            old,
            shape=spliced(shape, blocks, count),
            order=tuple(nesting),
            strides=old.strides and spliced(old.strides, multiply(count, old.strides[axis]), old.strides[axis]),
            axis_names=names and spliced(names, f"{names[axis]}_outer", f"{names[axis]}_inner"),
            lower_bounds=normal_bounds(*spliced(old.lower_bounds, 0, 0)),
            separate_axes=(),
            vector_axis=None,
        )
        if isinstance(new, ArrayArgument):
            new = replace(new, slack=spliced(new.slack, 0 if new.slack[axis] == 0 else None, 0))
        return with_simplified_indices(with_array(with_accesses(form, name, index), new), {name})

    split = kernel.edited(edit)
    validate_axis_split(kernel, split, name, axis, count, order)
    return split


@declaration
def split_array_axis(kernel: KernelIR, array_names: Names, axis_nr: int, count: int, order: str = "C") -> KernelIR:
    """Split an axis in two. The elements within a block of `count` lie closer together than the blocks.

    a[i,j]   ->   a[i // 4, i % 4, j]        or, with order="F", a[i % 4, i // 4, j]
    """
    for name in name_list(array_names):
        kernel = _split_axis(kernel, name, axis_nr, count, order)
    return kernel


@declaration
def split_array_dim(
    kernel: KernelIR,
    arrays_and_axes: ArrayAxis | list[ArrayAxis],
    count: int,
    auto_split_inames: bool = True,
    split_kwargs: Mapping[str, Any] | None = None,
) -> KernelIR:
    """Apply `split_array_axis` to each (array, axis) or (array, axis, order), and split their loops too.

    for i: a[i] = 0   ->   for i_outer, i_inner: a[i_outer, i_inner] = 0
    """
    entries = [arrays_and_axes] if isinstance(arrays_and_axes, tuple) else arrays_and_axes
    for name, axis, *order in tuples(entries, (2, 3), "arrays_and_axes", "(array, axis) or (array, axis, order)"):
        rank = len(require_array(kernel, name).shape or ())
        refs = refs_by_variable(kernel).get(name, ())
        indices = [ref.index[_checked_axis(kernel.arrays[name], axis) - rank] for ref in refs]
        for loop in sorted(kernel.all_inames()):
            if auto_split_inames and p.Variable(loop) in indices:
                kernel = split_iname(kernel, loop, count, **(split_kwargs or {}))
        kernel = _split_axis(kernel, name, axis, count, order[0] if order else "C")
    return kernel


def _strides(array: ArrayVariable) -> tuple[Expr, ...]:
    return array.strides or dense_strides(_known_shape(array), array.axis_order(len(array.shape or ())))


@declaration
def add_padding(kernel: KernelIR, variable: str, axis: int, align_bytes: int) -> KernelIR:
    """Round an axis's stride up to a multiple of `align_bytes` *elements*, as loopy does.

    float a[n][5]   ->   float a[n][8]        add_padding(knl, "a", 0, 8)
    """
    array, unit = _require_changeable_layout(kernel, variable), integer(align_bytes, "align_bytes", least=1)
    shape, strides = list(_known_shape(array)), list(_strides(array))
    nesting = array.axis_order(len(shape))
    place = nesting.index(_checked_axis(array, axis))
    if isinstance(array, Temporary):
        faster = nesting[place + 1 :]
        if not faster or not all(isinstance(shape[k], int) for k in faster):
            raise KernelgenError(f"to pad the temporary {variable!r}, the faster axes must have constant lengths")
        # A temporary is dense, so the next faster axis gets longer instead.
        extent, stride = shape[faster[0]], strides[faster[0]]
        assert isinstance(extent, int) and isinstance(stride, int)
        multiple = unit // math.gcd(unit, stride)
        shape[faster[0]] = -(-extent // multiple) * multiple
        return with_array(kernel, replace(array, shape=tuple(shape), shape_is_inferred=False))
    strides[axis] = multiply(unit, p.FloorDiv(add(strides[axis], unit - 1), unit))
    for k in reversed(range(place)):
        strides[nesting[k]] = multiply(shape[nesting[k + 1]], strides[nesting[k + 1]])
    return kernel.edited(lambda form: with_array(form, replace(form.arrays[variable], strides=tuple(strides))))


def find_padding_multiple(
    kernel: KernelIR, variable: str, axis: int, align_bytes: int, allowed_waste: float = 0.1
) -> int:
    """Return the fewest steps along an axis that `add_padding` pads with at most this share of waste."""
    array, unit = require_array(kernel, variable), integer(align_bytes, "align_bytes", least=1)
    stride = _strides(array)[_checked_axis(array, axis)]
    if not isinstance(stride, int) or stride < 1 or allowed_waste < 0:
        raise KernelgenError(f"axis {axis} of {variable!r} needs a constant stride, and the waste cannot be negative")
    return next(steps for steps in naturals(1) if -steps * stride % unit <= allowed_waste * steps * stride)


def _require_concatenable(kernel: KernelIR, arrays: Sequence[ArrayVariable], axis: int) -> None:
    """Raise unless arrays agree in all but the length of `axis`, and their accesses stay in bounds."""
    types = infer_types(kernel, {}, partial=True)
    for array in arrays:
        require_stageable(kernel, array.name)
        if array.name not in types or array.name not in kernel.written.arrays:
            raise KernelgenError(
                f"{array.name!r} needs a known dtype to be concatenated, and cannot be a transform's copy"
            )
    kinds = set()
    for array in arrays:
        shape = _known_shape(array)
        kinds.add((type(array), types[array.name].dtype, shape[:axis], shape[_checked_axis(array, axis) + 1 :]))
    if len(kinds) != 1:
        raise KernelgenError("arrays that are concatenated must agree in their kind, their dtype and their other axes")
    # Afterwards, an index that left one array would land in the next.
    shapes = affine_shapes(kernel.written)
    if overrun := next(overruns(kernel.written, {array.name: shapes[array.name] for array in arrays}), None):
        raise overrun.error(kernel, Region.everything())


@declaration
def concatenate_arrays(kernel: KernelIR, array_names: Names, new_name: str | None = None, axis_nr: int = 0) -> KernelIR:
    """Join several temporaries, or several arguments, into one array along an axis.

    s[i], t[j]   ->   both[i], both[4 + j]
    """
    arrays = [_require_changeable_layout(kernel, name) for name in dict.fromkeys(name_list(array_names))]
    _require_concatenable(kernel, arrays, axis_nr)
    name = new_declared_name(kernel, new_name, "concatenated_array")
    dtype = infer_types(kernel, {}, partial=True)[arrays[0].name]

    def edit(form: KernelIR) -> KernelIR:
        start: Expr = 0
        for array in arrays:
            shift = _shifted(array, axis_nr, start, form)
            form = with_accesses(form, array.name, shift, name)
            start = add(start, _known_shape(array)[axis_nr])
        shape = (*_known_shape(arrays[0])[:axis_nr], start, *_known_shape(arrays[0])[axis_nr + 1 :])
        joined = replace(arrays[0], name=name, type=dtype, shape=shape, strides=None, shape_is_inferred=False)
        joined = replace(joined, lower_bounds=())
        replaced = {array.name for array in arrays}
        temporaries = {
            n: replace(t, typed_like=name) if t.typed_like in replaced else t
            for n, t in form.temporary_variables.items()
            if n not in replaced
        }
        if isinstance(joined, Temporary):
            return replace(form, temporary_variables={**temporaries, name: joined})
        assert isinstance(joined, ArrayArgument)
        joined = replace(joined, slack=(0,) * len(shape), declared_input=None, declared_output=None)
        args = (
            joined if arg.name == arrays[0].name else arg
            for arg in form.args
            if arg.name not in replaced - {arrays[0].name}
        )
        return replace(form, args=tuple(args), temporary_variables=temporaries)

    concatenated = kernel.edited(edit)
    validate_concatenation(kernel, concatenated, [array.name for array in arrays], name, axis_nr)
    return concatenated


def _shifted(
    array: ArrayVariable, axis: int, start: Expr, form: KernelIR
) -> Callable[[tuple[Expr, ...]], Sequence[Expr]]:
    """Return a function from an index into `array` to that into a concatenation where it begins at `start`."""

    def shift(index: tuple[Expr, ...]) -> Sequence[Expr]:
        old = index_within(index[axis], array, axis, form)
        return (*index[:axis], p.Sum((start, old)) if start else old, *index[axis + 1 :])

    return shift
