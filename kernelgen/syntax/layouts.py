"""The parser for an array's shape, strides and axis tags."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypedDict, TypeVar

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, ArrayVariable, auto, stride_parameter
from kernelgen.ir.expr import Expr, Minus, Negative, map_children
from kernelgen.ir.linear import add, difference, multiply, simplify
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.printing import show
from kernelgen.syntax.conversion import converted
from kernelgen.syntax.expressions import parse_axes, parse_list
from kernelgen.syntax.resolve import Resolver

A = TypeVar("A", bound=ArrayVariable)

_GREATEST_POWER = 8
_STRIDE_TAG = re.compile(r"(?:[Nn][0-9]+:)?stride:(.+)")
# Stands for a stride of `auto` until the array is in a kernel, where it becomes a parameter.
AUTO_STRIDE = p.Variable("'auto")


class Layout(TypedDict):
    """The fields of an `ArrayVariable` that its axis tags give."""

    order: tuple[int, ...]
    strides: tuple[Expr, ...] | None
    separate_axes: tuple[int, ...]
    vector_axis: int | None


def _checked_size(expr: Expr, what: str) -> Expr:
    """Check that an expression is integer arithmetic on sizes, and multiply out its powers."""
    match expr:
        case p.Power(base, int(exponent)) if 0 <= exponent <= _GREATEST_POWER:
            return multiply(1, *[_checked_size(base, what)] * exponent)
        case p.If(condition, then, otherwise):
            return p.If(condition, _checked_size(then, what), _checked_size(otherwise, what))
        case int() | p.Variable() | p.Sum() | p.Product() | p.FloorDiv() | p.Remainder() | p.Min() | p.Max():
            return map_children(expr, lambda child: _checked_size(child, what))
        case Minus() | Negative():
            return map_children(expr, lambda child: _checked_size(child, what))
    raise KernelgenError(
        f"{show(expr)} cannot stand in {what}: use integers and sizes with +, -, *, //, %, min and max"
    )


def _size(item: Expr, what: str) -> Expr:
    return simplify(_checked_size(Resolver().index(item), what))


def parse_sizes(spec: object, what: str) -> tuple[Expr | None, ...] | None:
    """Parse a shape or strides: text, a number, or a sequence of those. None and `auto` give None."""
    if spec is None or spec is auto:
        return None
    if isinstance(spec, (tuple, list)) or (isinstance(spec, np.ndarray) and spec.ndim == 1):
        return tuple(size for item in spec for size in parse_sizes(item, what) or (None,))
    if isinstance(spec, (int, np.integer)) and spec >= 0:
        return (int(spec),)
    if isinstance(spec, (str, p.ExpressionNode)):
        items = parse_list(spec, what) if isinstance(spec, str) else (converted(spec),)
        return tuple(_size(item, what) for item in items)
    raise KernelgenError(f"{spec!r} cannot stand in {what}: use integers from 0 up, or text such as 'n+1'")


def _bound(spec: object, what: str) -> Expr | None:
    """Parse the first or the last index of an axis, which unlike an extent may be negative."""
    if spec is None or spec is auto:
        return None
    if isinstance(spec, (int, np.integer)):
        return int(spec)
    sizes = parse_sizes(spec, what) if isinstance(spec, (str, p.ExpressionNode)) else None
    if not sizes or sizes[1:]:
        raise KernelgenError(f"{spec!r} cannot be a bound in {what}: use an integer, or text such as 'n+1'")
    return sizes[0]


def _range(ends: Sequence[object], what: str) -> tuple[Expr, Expr | None]:
    """Return the lower bound and the extent of an axis with these first and last indices."""
    if len(ends) != 2 or ends[0] is None or ends[0] is auto:
        raise KernelgenError(f"a range in {what} needs a first index and takes no step, as in '-1:n' or (-1, 'n')")
    first, last = (_bound(end, what) for end in ends)
    assert first is not None
    extent = None if last is None else add(difference(last, first), 1)
    if last is not None and isinstance(extent, int) and extent < 0:
        raise KernelgenError(f"the range {show(first)}:{show(last)} in {what} ends before it starts")
    return first, extent


def _axes(item: object, what: str) -> list[tuple[Expr, Expr | None]]:
    """Return the lower bound and the extent of each axis that one item of a shape gives."""
    if isinstance(item, str):
        parts = parse_axes(item, what)
        return [_range(part.children, what) if isinstance(part, p.Slice) else (0, _size(part, what)) for part in parts]
    if isinstance(item, slice):
        return [_range((item.start, item.stop, *([] if item.step is None else [item.step])), what)]
    if isinstance(item, (p.Slice, tuple, list)):
        return [_range(item.children if isinstance(item, p.Slice) else item, what)]
    return [(0, extent) for extent in parse_sizes(item, what) or (None,)]


def parse_shape(spec: object, owner: str) -> tuple[tuple[Expr | None, ...] | None, tuple[Expr, ...]]:
    """Return the extents and the lower bounds of the array `owner`.

    An axis is an extent, or a range that includes both ends: "-1:n", (-1, "n") or slice(-1, "n").
    """
    if spec is None or spec is auto:
        return None, ()
    items = spec if isinstance(spec, (tuple, list)) else [spec]
    is_empty_array = isinstance(spec, np.ndarray) and spec.shape == (0,)
    axes = [] if is_empty_array else [axis for item in items for axis in _axes(item, f"the shape of {owner!r}")]
    return tuple(extent for _, extent in axes), normal_bounds(*(bound for bound, _ in axes))


def parse_strides(spec: object, owner: str) -> tuple[Expr, ...] | None:
    """Parse the strides of the array `owner`. A single stride that is `auto` gives AUTO_STRIDE."""
    strides = parse_sizes(spec, f"the strides of {owner!r}")
    if strides is None:
        return None
    return tuple(AUTO_STRIDE if stride in (None, p.Variable("auto")) else stride for stride in strides)


def with_stride_parameters(array: A) -> A:
    """Replace each AUTO_STRIDE of an argument by its parameter. A temporary that has one is dense."""
    if not array.strides or AUTO_STRIDE not in array.strides:
        return array
    if not isinstance(array, ArrayArgument):
        return replace(array, strides=None)
    named = (stride_parameter(array.name, k) if each == AUTO_STRIDE else each for k, each in enumerate(array.strides))
    return replace(array, strides=tuple(named))


def _strided_layout(texts: Sequence[str], owner: str) -> Layout:
    """Return the layout with these strides. Constant ones are taken to be the shorter ones."""
    strides = parse_strides(texts, owner) or ()

    def length(axis: int) -> float:
        stride = strides[axis]
        return abs(stride) if isinstance(stride, int) else math.inf

    order = sorted(range(len(strides)), key=length, reverse=True)
    return Layout(order=tuple(order), strides=strides, separate_axes=(), vector_axis=None)


def _axis_tags(dim_tags: str | Iterable[object], rank: int | None) -> list[str]:
    """Return the text of each tag. Those that end in "?" are left out, from the first on, while there are too many."""
    # The commas of a stride such as `max(n, 1)` part no tags.
    given = re.split(r",(?![^(]*\))", dim_tags) if isinstance(dim_tags, str) else dim_tags
    tags = [str(tag).strip() for tag in given]
    for optional in [tag for tag in tags if tag.endswith("?")]:
        if rank is not None and len(tags) > rank:
            tags.remove(optional)
    return [tag.removesuffix("?") for tag in tags]


def parse_layout(dim_tags: str | Iterable[object], owner: str, rank: int | None = None) -> Layout:
    """Parse the axis tags of the array `owner`, which has `rank` axes if that is known.

    Examples are "c,c", "f,f", "N0,N1" (N0 is the fastest axis), "sep,c,vec" and "stride:auto,stride:1".
    """
    tags = _axis_tags(dim_tags, rank)
    strides = [match[1] for match in map(_STRIDE_TAG.fullmatch, tags) if match]
    if strides and len(strides) == len(tags):
        return _strided_layout(strides, owner)

    tags = [tag.lower() for tag in tags]
    separate = [axis for axis, tag in enumerate(tags) if tag == "sep"]
    vector = [axis for axis, tag in enumerate(tags) if tag == "vec"]
    axes = [axis for axis in range(len(tags)) if axis not in separate + vector]
    kinds = {tags[axis] for axis in axes}
    if kinds <= {"c", "f"}:
        # Each "c" axis goes inside those before it, and each "f" axis outside them.
        axes = [*(axis for axis in reversed(axes) if tags[axis] == "f"), *(axis for axis in axes if tags[axis] == "c")]
    elif kinds == {f"n{level}" for level in range(len(axes))}:
        axes.sort(key=lambda axis: -int(tags[axis][1:]))
    else:
        raise KernelgenError(
            f"the axis tags of {owner!r} must be 'c' and 'f', or N0 to N{len(axes) - 1} once each, "
            f"besides 'sep' and 'vec'; or else all like 'stride:n' or 'stride:auto'; not {dim_tags!r}"
        )
    if len(vector) > 1:
        raise KernelgenError(f"only one axis of {owner!r} can be tagged 'vec'")
    order = (*separate, *axes, *vector)
    return Layout(order=order, strides=None, separate_axes=tuple(separate), vector_axis=vector[0] if vector else None)
