"""The public constructors of arguments and temporaries, and the translation of their keywords."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

import numpy as np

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
    to_address_space,
)
from kernelgen.ir.expr import Expr
from kernelgen.ir.masks import refuse_masks
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.user_tags import user_tags
from kernelgen.support.signatures import constructor, name_list
from kernelgen.syntax.layouts import parse_layout, parse_shape, parse_sizes, parse_strides

_NAMES = re.compile(r"\s*[^\W\d]\w*\s*(,\s*[^\W\d]\w*\s*)*")
# Hints for loopy's code, which can change no result here.
_HINTS = ("for_atomic", "alignment", "approximately", "read_only", "target")
_KEYWORDS = (
    "name", "dtype", "shape", "order", "strides", "offset", "dim_tags", "dim_names", "is_input", "is_output",
    "address_space", "initializer", "base_storage", "storage_shape", "tags", *_HINTS,
)  # fmt: skip


def _fields_for(name: str, rank: int | None, key: str, value: Any) -> dict[str, Any]:
    """Return the fields of the variable `name` that the keyword argument `key=value` sets."""
    match key:
        case "name":
            if not isinstance(value, str) or not _NAMES.fullmatch(value):
                raise KernelgenError(f"{value!r} is not a name, nor a list of names with commas between them")
        case "dtype":
            return {"type": None if value is None or value is auto else NumType(to_dtype(value, repr(name)))}
        case "shape":
            shape, lower_bounds = parse_shape(value, name)
            return {"shape": shape, "lower_bounds": lower_bounds, "shape_is_inferred": False}
        case "strides":
            value = parse_strides(value, name)
        case "offset":
            (value,) = parse_sizes(value, f"the offset of {name!r}") or (auto if value is auto else 0,)
        case "order":
            if value not in (None, auto, "C", "F"):
                raise KernelgenError(f"the order of {name!r} must be 'C' or 'F', not {value!r}")
            return {key: value} if value in ("C", "F") else {}
        case "dim_tags":
            layout = dict(parse_layout(value, name, rank)) if value else {}
            # Other tags leave the strides that were given with `strides=`.
            return {field: given for field, given in layout.items() if field != "strides" or given}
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
        shape = changes.get("shape", getattr(variable, "shape", None))
        new_fields = {} if key in _HINTS else _fields_for(name, None if shape is None else len(shape), key, value)
        if key not in _KEYWORDS or not new_fields.keys() <= field_names:
            raise KernelgenError(f"{name!r}: {unknown('keyword argument', key, _KEYWORDS)}")
        if "table" in new_fields and any(changes.get(f) not in (None, new_fields[f]) for f in ("type", "shape")):
            raise KernelgenError(f"the initializer of {name!r} has another dtype or shape than it declares")
        changes |= new_fields

    storage_shape = parse_sizes(given.get("storage_shape"), f"the storage_shape of {name!r}")
    if isinstance(variable, Temporary) and storage_shape:
        declared = replace(variable, **changes)
        if storage_shape != declared.shape:
            # Only linear indices could see the padding, and those are refused for an array with strides.
            changes["strides"] = _storage_strides(declared, storage_shape)
    if isinstance(variable, ArrayArgument) and "shape" in given:
        # Where the shape or one extent is None, an array may be longer than its accesses need.
        extents = given["shape"] if isinstance(given["shape"], (tuple, list)) else [given["shape"]]
        if changes["shape"] and not any(extent is auto for extent in extents):
            extents = changes["shape"]
        slack = tuple(None if extent is None else 0 for extent in extents)
        changes["slack"] = slack if None in slack else ()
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

    An axis of `shape` is an extent, or a range such as "-1:n+2", which includes both its ends.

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
        raise KernelgenError(
            f"the temporary {name!r}: an offset and base_indices are not supported. For lower bounds, use shape='1:n'."
        )
    attributes = {"dtype": dtype, "shape": shape, "address_space": address_space, **keywords, "dim_tags": dim_tags}
    return Temporary(name).copy(name=name, **attributes, initializer=initializer)
