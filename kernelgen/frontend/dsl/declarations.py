"""The public spellings of arguments and temporaries."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.frontend.dsl.expressions import parse_list
from kernelgen.frontend.dsl.resolve import Resolver
from kernelgen.ir.data import AddressSpace, ArrayArgument, Scalar, Temporary, auto, parse_layout, to_address_space
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import simplify
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.signatures import checked

_NAMES = re.compile(r"\s*[^\W\d]\w*\s*(,\s*[^\W\d]\w*\s*)*")


def _name(name: object) -> str:
    if not isinstance(name, str) or not _NAMES.fullmatch(name):
        raise KernelgenError(f"{name!r} is not a name, nor a list of names with commas between them")
    return name


def _type(dtype: Any, name: str) -> NumType | None:
    return None if dtype is None or dtype is auto else NumType(to_dtype(dtype, repr(name)))


def _sizes(spec: Any, what: str) -> tuple[Expr | None, ...] | None:
    """A shape or strides: text, a number, or a sequence of those."""
    if spec is None or spec is auto:
        return None
    if isinstance(spec, str):
        return tuple(simplify(Resolver({}, {}).resolve(item, None)) for item in parse_list(spec, what))
    if isinstance(spec, (tuple, list)):
        return tuple(size for item in spec for size in _sizes(item, what) or (None,))
    if isinstance(spec, (int, np.integer)) and spec >= 0:
        return (int(spec),)
    if isinstance(spec, p.ExpressionNode):
        return (simplify(spec),)
    raise KernelgenError(f"{spec!r} cannot stand in {what}: use integers from 0 up, or text such as 'n+1'")


def _layout(name: str, shape: Any, order: str | None, strides: Any, dim_tags: Any) -> dict[str, Any]:
    if order not in (None, "C", "F"):
        raise KernelgenError(f"the order of {name!r} must be 'C' or 'F', not {order!r}")
    return {
        "shape": _sizes(shape, f"the shape of {name!r}"),
        "strides": _sizes(strides, f"the strides of {name!r}"),
        "order": parse_layout(dim_tags, name) if dim_tags else order or "",
    }


@checked
def GlobalArg(  # noqa: N802
    name: str,
    dtype: Any = None,
    shape: Any = auto,
    dim_tags: Any = None,
    offset: Any = 0,
    *,
    strides: Any = None,
    order: str | None = None,
    is_input: bool | None = None,
    is_output: bool | None = None,
) -> ArrayArgument:
    """An array argument. `name` may list several, with commas.

    Strides and the offset count elements. `offset=auto` adds a parameter for it, such as `a_offset`.
    """
    (start,) = _sizes(offset, f"the offset of {name!r}") or (auto if offset is auto else 0,)
    return ArrayArgument(
        _name(name),
        _type(dtype, name),
        **_layout(name, shape, order, strides, dim_tags),
        offset=start,
        is_input=is_input,
        is_output=is_output,
    )


@checked
def ArrayArg(  # noqa: N802
    name: str, *args: Any, address_space: AddressSpace = AddressSpace.GLOBAL, **kwargs: Any
) -> ArrayArgument:
    """`GlobalArg`, with the address space spelt out."""
    if to_address_space(address_space) != AddressSpace.GLOBAL:
        raise KernelgenError(f"argument {name!r} must be in global memory")
    return GlobalArg(name, *args, **kwargs)


@checked
def ValueArg(name: str, dtype: Any = None, approximately: int = 1000) -> Scalar:  # noqa: N802
    """A scalar argument, passed by value. `approximately` is a hint that changes nothing."""
    return Scalar(_name(name), _type(dtype, name))


@checked
def TemporaryVariable(  # noqa: N802
    name: str,
    dtype: Any = None,
    shape: Any = auto,
    address_space: Any = None,
    dim_tags: Any = None,
    *,
    order: str | None = None,
) -> Temporary:
    """A variable that lives only while the kernel runs."""
    return Temporary(
        _name(name),
        _type(dtype, name),
        **_layout(name, shape, order, None, dim_tags),
        address_space=to_address_space(address_space),
    )
