"""Arrays: indexing, views, and the functions that make new ones. What no rule here takes is left to NumPy."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable

import numpy as np

from kernelgen.frontend.host.library import arrays, intrinsics
from kernelgen.frontend.host.program import Case, Elementwise, Formula, Operand, Primitive
from kernelgen.frontend.host.rules.call import Call, literal, packed
from kernelgen.frontend.host.trial import Raises
from kernelgen.frontend.host.types import (
    BOOL,
    INT,
    NONE,
    Composite,
    ListType,
    Record,
    Type,
    cases_of,
    constant,
    element_of,
    is_index,
    is_number,
    is_numeric_array,
    is_tuple,
)
from kernelgen.frontend.host.values import element_type
from kernelgen.frontend.python.graph import Member
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind

ELLIPSIS = constant(...)


def _is_slice(type_: Type) -> bool:
    """Return whether a type is that of a slice whose bounds are integers or None."""
    if not (isinstance(type_, Composite) and type_.container is slice):
        return False
    return all(case == NONE or is_index(case) for bound in type_.items for case in cases_of(bound))


def _field(dtype: np.dtype, rank: int, name: object) -> Type:
    if name not in (dtype.names or ()):
        raise Raises(f"{Record(dtype)} has no field {name!r}")
    field = dtype[str(name)]
    element, rank = element_type(field.base), rank + len(field.shape)
    return ArrayKind(element, rank) if rank else element_of(ArrayKind(element, 0))


def _indexed(whole: Type, key: Type) -> Type | None:
    """Return the type of a basic index into an array, a record or `.flat`. Return None for an advanced one."""
    if isinstance(key, ObjectKind) and isinstance(key.value, str):
        if isinstance(whole, Record):
            return _field(whole.dtype, 0, key.value)
        return _field(whole.type.dtype, whole.rank, key.value) if isinstance(whole, ArrayKind) and whole.rank else None
    if isinstance(whole, Composite) and whole.container is np.flatiter and isinstance(whole.items[0], ArrayKind):
        return element_of(whole.items[0]) if is_index(key) else None
    items = key.items if isinstance(key, Composite) and issubclass(key.container, tuple) else (key,)
    if not (isinstance(whole, ArrayKind) and all(is_index(i) or _is_slice(i) or i in (NONE, ELLIPSIS) for i in items)):
        return None
    integers, slices = sum(map(is_index, items)), sum(map(_is_slice, items))
    if integers + slices > whole.rank or items.count(ELLIPSIS) > 1:
        return None
    rank = whole.rank - integers + items.count(NONE)
    return ArrayKind(whole.type, rank) if rank or ELLIPSIS in items else element_of(whole)


def indexing(call: Call) -> Case | None:
    if not call.is_of(operator.getitem, operator.setitem):
        return None
    part = _indexed(*call.types[:2])
    if part is None:
        return None
    if call.is_of(operator.getitem):
        return call.primitive(Primitive.INDEX, part)
    value = call.types[2]
    if isinstance(part, NumberKind) and isinstance(value, NumberKind):
        if value.type.kind == "c" and part.type.kind not in "bc":
            return None
        return call.primitive(Primitive.SET_ELEMENT, NONE)
    if is_numeric_array(part) and (isinstance(value, NumberKind) or is_numeric_array(value)):
        return Case(Elementwise(Formula(operator.setitem, (0, 1, 2)), updates=True), call.args, NONE)
    if is_numeric_array(part) and part.rank == 1 and is_tuple(value) and all(map(is_number, value.items)):
        return call.in_library(arrays.assign_items)
    return None


def _extents(args: tuple[Operand, ...]) -> Operand | None:
    """Return a shape as a tuple, if it is given as integers or as a tuple of them."""
    if len(args) == 1 and is_tuple(args[0].type):
        return args[0] if all(map(is_index, args[0].type.items)) else None
    return packed(*args) if args and all(is_index(arg.type) for arg in args) else None


def _name(call: Call) -> str | None:
    """Return the name of a method, of an attribute, or of a function of NumPy's main module."""
    if isinstance(call.function, Member):
        return call.function.name
    name = getattr(call.function, "__name__", "")
    return name if vars(np).get(name) is call.function else None


def structure(call: Call) -> Case | None:
    """Resolve what only looks at an array's shape, or gives a view."""
    if not call.args or not isinstance(array := call.types[0], ArrayKind) or call.keywords:
        return None
    if call.is_of(intrinsics.is_contiguous):
        return call.primitive(Primitive.IS_CONTIGUOUS, BOOL)
    name, first = _name(call), call.args[0]
    if name == "reshape" and (call.method or len(call.args) == 2) and (shape := _extents(call.args[1:])):
        assert isinstance(shape.type, Composite)
        return call.primitive(Primitive.RESHAPE, ArrayKind(array.type, len(shape.type.items)), first, shape)
    if len(call.args) > 1:
        return None
    match name:
        case "shape" if not call.method:
            return call.primitive(Primitive.SHAPE, Composite((INT,) * array.rank))
        case "size" if not call.method:
            return call.primitive(Primitive.SIZE, INT)
        case "T" | "transpose" if bool(call.attribute) == (name == "T"):
            return call.primitive(Primitive.TRANSPOSE, array)
        case "flat" if call.attribute:
            return call.primitive(Primitive.COMPOSE, Composite((array,), np.flatiter))
        case "asarray":
            return call.primitive(Primitive.IDENTITY, array)
        case "ascontiguousarray" if array.rank:
            return call.in_library(arrays.contiguous)
        case "ravel" if not call.attribute:
            return call.in_library(arrays.ravel)
    return None


# By name: the stand-in, which gets the arguments of its own parameters, and `dtype` from the result's type.
_CREATORS: dict[str | None, Callable[..., object]] = {
    "empty": arrays.empty, "zeros": arrays.zeros, "ones": arrays.ones, "full": arrays.full,
    "empty_like": arrays.empty_like, "zeros_like": arrays.zeros_like, "ones_like": arrays.ones_like,
    "full_like": arrays.full_like,
}  # fmt: skip


def _from_parameters(call: Call, stand_in: Callable[..., object]) -> Case | None:
    """Answer with a creator's stand-in, if the call passes nothing that the stand-in has no parameter for."""
    signature = inspect.signature(stand_in)
    optional = signature.replace(
        parameters=[p.replace(default=None) if p.name == "dtype" else p for p in signature.parameters.values()]
    )
    try:
        given: dict[str, Operand] = optional.bind(*call.args, **call.keywords).arguments
    except TypeError:
        return None
    if "shape" in given:
        if not (shape := _extents((given["shape"],))):
            return None
        given["shape"] = shape
    elif not is_numeric_array(given["a"].type):
        return None
    if "fill_value" in given and not is_number(given["fill_value"].type, "biuf"):
        return None
    result = call.trial().result
    if not is_numeric_array(result):
        return None
    if "fill_value" in given and result.type.kind in "biu" and not is_number(given["fill_value"].type, "biu"):
        return None
    given["dtype"] = literal(result.type.dtype)
    return call.in_library(stand_in, *(given[name] for name in signature.parameters))


def _holds_numbers(type_: Type, depth: int) -> bool:
    """Return whether a value is numbers in tuples or lists that are nested so deeply."""
    if not depth:
        return is_number(type_)
    items = type_.items if is_tuple(type_) else (type_.cell.item,) if isinstance(type_, ListType) else ()
    return bool(items) and all(_holds_numbers(item, depth - 1) for item in items)


def creation(call: Call) -> Case | None:
    if call.is_of(intrinsics.allocate):
        shape, dtype, is_cleared = call.args
        assert isinstance(shape.type, Composite) and isinstance(dtype.type, ObjectKind)
        assert isinstance(dtype.type.value, np.dtype)
        allocated = ArrayKind(element_type(dtype.type.value), len(shape.type.items))
        return call.primitive(Primitive.ALLOCATE, allocated, shape, is_cleared)
    name = _name(call)
    if name in _CREATORS and not isinstance(call.function, Member):
        return _from_parameters(call, _CREATORS[name])
    if not call.args or call.attribute or call.keywords.keys() - {"dtype"}:
        return None
    first, has_only_dtype = call.types[0], len(call.operands) <= 2
    if is_numeric_array(first) and first.rank:
        if call.method == "fill" and len(call.args) == 2 and is_number(call.types[1]):
            return call.in_library(arrays.fill)
        if call.method in ("copy", "flatten") and len(call.operands) == 1:
            return call.in_library(arrays.copy_in_c_order if call.method == "copy" else arrays.flatten)
        is_copy = call.method == "astype" or call.is_of(np.array) or (call.is_of(np.copy) and len(call.operands) == 1)
        if is_copy and has_only_dtype and is_numeric_array(result := call.trial().result):
            return call.in_library(arrays.converted, call.args[0], literal(result.type.dtype))
    if call.is_of(np.array, np.asarray) and has_only_dtype:
        for depth, stand_in in ((1, arrays.vector), (2, arrays.matrix)):
            if _holds_numbers(first, depth) and is_numeric_array(result := call.trial(with_empty_lists=False).result):
                has_dtype = literal(len(call.operands) == 2)
                return call.in_library(stand_in, call.args[0], literal(result.type.dtype), has_dtype)
    is_plain_range = call.is_of(np.arange) and len(call.operands) <= 2 and not call.keywords
    if is_plain_range and all(map(_is_int64, call.types)):
        return call.in_library(arrays.arange, *(literal(0), *call.args)[-2:])
    return None


def _is_int64(type_: Type) -> bool:
    return isinstance(type_, NumberKind) and type_.type.dtype == np.int64
