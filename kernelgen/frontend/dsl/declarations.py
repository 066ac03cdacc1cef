"""The public constructors of arguments and temporaries, and the translation of their keywords."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.data import (
    AddressSpace,
    ArrayArgument,
    Scalar,
    Table,
    Temporary,
    Variable,
    auto,
    dense_strides,
    parse_layout,
    to_address_space,
)
from kernelgen.ir.expr import Expr, Minus, Negative, map_children
from kernelgen.ir.linear import multiply, simplify
from kernelgen.ir.masks import refuse_masks
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.printing import show
from kernelgen.ir.user_tags import user_tags
from kernelgen.support.signatures import constructor, name_list
from kernelgen.syntax.conversion import converted
from kernelgen.syntax.expressions import parse_list
from kernelgen.syntax.resolve import Resolver

_NAMES = re.compile(r"\s*[^\W\d]\w*\s*(,\s*[^\W\d]\w*\s*)*")
_GREATEST_POWER = 8
# Hints for loopy's code, which can change no result here.
_HINTS = ("for_atomic", "alignment", "approximately", "read_only", "target")
_KEYWORDS = (
    "name", "dtype", "shape", "order", "strides", "offset", "dim_tags", "dim_names", "is_input", "is_output",
    "address_space", "initializer", "base_storage", "storage_shape", "tags", *_HINTS,
)  # fmt: skip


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


def _parse_sizes(spec: object, what: str) -> tuple[Expr | None, ...] | None:
    """Parse a shape or strides: text, a number, or a sequence of those. None and `auto` give None."""
    if spec is None or spec is auto:
        return None
    if isinstance(spec, (tuple, list)) or (isinstance(spec, np.ndarray) and spec.ndim == 1):
        return tuple(size for item in spec for size in _parse_sizes(item, what) or (None,))
    if isinstance(spec, (int, np.integer)) and spec >= 0:
        return (int(spec),)
    if isinstance(spec, (str, p.ExpressionNode)):
        items = parse_list(spec, what) if isinstance(spec, str) else (converted(spec),)
        return tuple(simplify(_checked_size(Resolver().index(item), what)) for item in items)
    raise KernelgenError(f"{spec!r} cannot stand in {what}: use integers from 0 up, or text such as 'n+1'")


def _fields_for(name: str, key: str, value: Any) -> dict[str, Any]:
    """Return the fields of the variable `name` that the keyword argument `key=value` sets."""
    match key:
        case "name":
            if not isinstance(value, str) or not _NAMES.fullmatch(value):
                raise KernelgenError(f"{value!r} is not a name, nor a list of names with commas between them")
        case "dtype":
            return {"type": None if value is None or value is auto else NumType(to_dtype(value, repr(name)))}
        case "shape":
            return {"shape": _parse_sizes(value, f"the shape of {name!r}"), "shape_is_inferred": False}
        case "strides":
            value = _parse_sizes(value, f"the strides of {name!r}")
        case "offset":
            (value,) = _parse_sizes(value, f"the offset of {name!r}") or (auto if value is auto else 0,)
        case "order":
            if value not in (None, auto, "C", "F"):
                raise KernelgenError(f"the order of {name!r} must be 'C' or 'F', not {value!r}")
            return {key: value} if value in ("C", "F") else {}
        case "dim_tags":
            return parse_layout(value, name) if value else {}
        case "is_input" | "is_output":
            return {key.replace("is", "declared", 1): value}
        case "dim_names":
            return {"axis_names": name_list(value)}
        case "tags":
            value = user_tags(value)
        case "address_space":
            value = to_address_space(value)
        case "initializer" if value is not None:
            refuse_masks(name, value)
            array = np.asarray(value)
            array = array.astype(to_dtype(array.dtype, f"the initializer of {name!r}"))
            table = Table(array.tobytes(), array.dtype, array.shape)
            return {"table": table, "type": NumType(array.dtype), "shape": array.shape}
        case "initializer" | "storage_shape":
            return {}
    return {key: value}


def _storage_strides(temporary: Temporary, storage_shape: tuple[Expr | None, ...]) -> tuple[Expr, ...]:
    """Return the strides of a temporary that is stored in an array of another shape."""
    order = temporary.axis_order(len(storage_shape))
    extents = tuple(extent for extent in storage_shape if extent is not None)
    if not len(extents) == len(order) == len(storage_shape):
        raise KernelgenError(f"the storage_shape of {temporary.name!r} needs an extent for each of its axes")
    return dense_strides(extents, order)


def _read_attributes(variable: Variable, given: dict[str, Any]) -> dict[str, Any]:
    """Translate the keywords of a constructor or of `copy` to new values for the variable's fields."""
    name = given.get("name", variable.name)
    field_names = {field.name for field in fields(variable)}
    changes: dict[str, Any] = {}
    for key, value in given.items():
        new_fields = {} if key in _HINTS else _fields_for(name, key, value)
        if key not in _KEYWORDS or not new_fields.keys() <= field_names:
            raise KernelgenError(f"{name!r}: {unknown('keyword argument', key, _KEYWORDS)}")
        if "table" in new_fields and any(changes.get(f) not in (None, new_fields[f]) for f in ("type", "shape")):
            raise KernelgenError(f"the initializer of {name!r} has another dtype or shape than it declares")
        changes |= new_fields

    storage_shape = _parse_sizes(given.get("storage_shape"), f"the storage_shape of {name!r}")
    if isinstance(variable, Temporary) and storage_shape:
        declared = replace(variable, **changes)
        if storage_shape != declared.shape:
            # Only linear indices could see the padding, and those are refused for an array with strides.
            changes["strides"] = _storage_strides(declared, storage_shape)
    if isinstance(variable, ArrayArgument) and "shape" in given:
        # With shape=None, an array may be longer than its accesses need.
        changes["slack"] = (None,) if given["shape"] is None else ()
    return changes


Variable.read_attributes = _read_attributes


@constructor(lambda value: isinstance(value, ArrayArgument))
def GlobalArg(  # noqa: N802
    name: str,
    dtype: object = None,
    shape: object = auto,
    dim_tags: object = None,
    offset: object = 0,
    **keywords: object,
) -> ArrayArgument:
    """An array argument. `name` may list several, with commas.

    The keywords are `order`, `strides`, `dim_names`, `is_input`, `is_output` and `tags`. Strides and the
    offset count elements. `offset=auto` adds a parameter for it, such as `a_offset`.
    """
    blank = ArrayArgument(name, order="")
    return blank.copy(name=name, dtype=dtype, shape=shape, offset=offset, **keywords, dim_tags=dim_tags)


@constructor(lambda value: isinstance(value, ArrayArgument))
def ArrayArg(name: str, *args: object, address_space: object = AddressSpace.GLOBAL, **keywords: object) -> object:  # noqa: N802
    """`GlobalArg`. A called kernel's array lives where the caller's does, whatever `address_space` says."""
    to_address_space(address_space)
    return GlobalArg(name, *args, **keywords)


@constructor(lambda value: isinstance(value, ArrayArgument) and value.declared_output is False)
def ConstantArg(name: str, *args: object, **keywords: object) -> object:  # noqa: N802
    """A `GlobalArg` that the kernel cannot write."""
    return ArrayArg(name, *args, **{**keywords, "is_output": False})


@constructor(lambda value: isinstance(value, Scalar))
def ValueArg(  # noqa: N802
    name: str,
    dtype: object = None,
    approximately: int = 1000,
    is_output: bool = False,
    is_input: bool = True,
    tags: object = None,
) -> Scalar | ArrayArgument:
    """A scalar argument, passed by value; a struct is passed as an array without axes."""
    if is_output:
        raise KernelgenError(f"the ValueArg {name!r} cannot be an output; use GlobalArg with shape=()")
    scalar = Scalar(name).copy(name=name, dtype=dtype, tags=tags)
    if scalar.type and scalar.type.kind == "V":
        return ArrayArgument(name, scalar.type, shape=(), declared_output=False, tags=scalar.tags)
    return scalar


@constructor(lambda value: isinstance(value, Temporary))
def TemporaryVariable(  # noqa: N802
    name: str,
    dtype: object = None,
    shape: object = auto,
    address_space: object = None,
    dim_tags: object = None,
    *,
    initializer: object = None,
    base_indices: Iterable[int] | None = None,
    offset: object = 0,
    **keywords: object,
) -> Temporary:
    """A variable that lives only while the kernel runs.

    The keywords are `order`, `dim_names`, `tags` and `base_storage`; see `alias_temporaries` for that one.
    With an `initializer`, it is a constant table.
    """
    if offset or any(base_indices or ()):
        raise KernelgenError(f"the temporary {name!r}: an offset and base_indices are not supported")
    attributes = {"dtype": dtype, "shape": shape, "address_space": address_space, **keywords, "dim_tags": dim_tags}
    return Temporary(name).copy(name=name, **attributes, initializer=initializer)
