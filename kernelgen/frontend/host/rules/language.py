"""Calls of the user's functions, of intrinsics, and of the builtins that work on any type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from kernelgen.frontend.host.library import intrinsics, lists, sequences
from kernelgen.frontend.host.program import Case, Operand, Primitive
from kernelgen.frontend.host.rules import python
from kernelgen.frontend.host.rules.call import Call, literal, packed
from kernelgen.frontend.host.trial import Raises
from kernelgen.frontend.host.types import (
    BOOL,
    INT,
    NEVER,
    NONE,
    STRING,
    Boxed,
    Composite,
    ListType,
    Record,
    Type,
    Union,
    element_of,
    family,
    is_constant,
    is_index,
    is_instance,
    is_number,
    is_text,
    is_tuple,
    join_all,
    known_integer,
)
from kernelgen.frontend.host.values import Sample, constant_value, example
from kernelgen.frontend.python.callees import Callee
from kernelgen.frontend.python.containers import start_stop_step
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.host_calls import formatted
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind, kind_of
from kernelgen.frontend.python.markers import Broadcasting, prange
from kernelgen.frontend.python.signatures import Conversion
from kernelgen.frontend.python.source import free_names
from kernelgen.ir.numtype import NumType

ITERATORS = (zip, enumerate, reversed, np.ndindex)
# The builtins that take any iterable, and their stand-ins.
_CONSUMERS: dict[object, Callable[..., object]] = {
    sum: sequences.total,
    any: sequences.has_true,
    all: sequences.has_only_true,
    list: lists.copied,
    sorted: lists.sorted_copy,
}


def _constant_of(type_: Type) -> object:
    assert isinstance(type_, ObjectKind)
    return type_.value


def intrinsic(call: Call) -> Case | None:
    """Resolve the functions of `intrinsics` that no other rule has, and the conversions that signatures ask for."""
    if call.is_of(intrinsics.in_python):
        return python.tried(replace(call, function=_constant_of(call.types[0]), args=call.args[1:]))
    if call.is_of(intrinsics.not_none):
        return call.in_python(NEVER) if call.types[0] == NONE else call.primitive(Primitive.IDENTITY, call.types[0])
    if call.is_of(intrinsics.throw):
        return call.in_python(NEVER)
    if call.is_of(intrinsics.unpack):
        whole, count = call.types[0], known_integer(call.types[1])
        if is_tuple(whole) and len(whole.items) == count:
            return call.primitive(Primitive.IDENTITY, whole, call.args[0])
        if is_tuple(whole):
            raise Raises(f"{len(whole.items)} values cannot be unpacked into {count}")
        if not isinstance(whole, (ArrayKind, ListType)):
            raise Raises(f"{whole} cannot be unpacked")
        return call.in_library(sequences.with_length)
    if isinstance(call.function, Conversion):
        kinds = [type_ if isinstance(type_, (NumberKind, ArrayKind)) else kind_of(None) for type_ in call.types]
        try:
            declared = call.function.declared(kinds)
        except Unsupported as reason:
            # Other cases of a union may fit, as for `np.array(items)`, which has another dtype if there are none.
            raise Raises(str(reason)) from None
        if declared and declared.rank is None and call.types[0] != NumberKind(NumType(declared.dtype)):
            return call.in_library(sequences.applied, literal(declared.dtype.type), call.args[0])
        return call.primitive(Primitive.IDENTITY, call.types[0], call.args[0])
    return None


def user_function(call: Call) -> Case | None:
    if isinstance(call.function, Broadcasting) and call.function.scalar_function and all(map(is_number, call.types)):
        call = replace(call, function=call.function.scalar_function)
    callee = call.callee()
    if callee and callee.enclosing:
        callee = _on_its_own(callee)
    return call.invoke(callee) if callee else None


def _on_its_own(callee: Callee) -> Callee:
    """Return a nested function that is called through a value, and so is not inlined."""
    assert callee.enclosing
    for name in sorted(free_names(callee.definition)):
        if callee.enclosing.owner(name):
            raise Unsupported(f"a function that uses {name!r} of the function around it can only be called by name")
    if callee.defaults:
        raise Unsupported("an inner function with defaults can only be called by name")
    return replace(callee, enclosing=None)


def type_query(call: Call) -> Case | None:
    """Resolve the calls whose result follows from the types alone."""
    types = call.types
    if call.is_of(operator.is_, operator.is_not):
        is_same = _is_same_object(*types)
        if is_same is None:
            relation = operator.eq if call.is_of(operator.is_) else operator.ne
            return call.with_function(relation, *call.args).in_python(BOOL)
        return call.constant(is_same == call.is_of(operator.is_))
    if call.is_of(isinstance) and len(types) == 2 and is_constant(types[1]):
        classes = constant_value(types[1])
        if isinstance(classes, (type, tuple)):
            return call.constant(isinstance(example(types[0], Sample()), classes))
    if call.is_of(type) and len(types) == 1 and not is_instance(types[0], Iterator, Iterable):
        return call.constant(type(example(types[0], Sample())))
    if call.is_of(callable) and len(types) == 1:
        return call.constant(isinstance(types[0], ObjectKind) and callable(types[0].value))
    if call.attribute in ("dtype", "ndim", "itemsize") and isinstance(types[0], (ArrayKind, NumberKind, Record)):
        value = example(types[0], Sample())
        return call.constant(getattr(value, call.attribute)) if hasattr(value, call.attribute) else None
    are_plain = not call.keywords and all(isinstance(type_, (ArrayKind, NumberKind, ObjectKind)) for type_ in types)
    if call.is_of(np.result_type, np.iscomplexobj, np.isrealobj, np.isscalar) and are_plain:
        # This raises for operands that the function does not take.
        call.trial()
        assert callable(call.function)
        return call.constant(call.function(*(example(type_, Sample()) for type_ in types)))
    return None


def _is_same_object(one: Type, other: Type) -> bool | None:
    """Return what `one is other` gives, or None if that is `one == other`, as it is for two bools."""
    if isinstance(one, ObjectKind) and isinstance(other, ObjectKind) and not (is_text(one) and is_text(other)):
        return one.value is other.value
    if family(one) != family(other) and not (is_text(one) and is_text(other)):
        return False
    if is_number(one, "b"):
        return None
    raise Unsupported(f"`is` cannot compare {one} with {other}, since compiled values have no identity; use ==")


def item_type(type_: Type) -> Type:
    """Return the type of the items that a loop over a value gets."""
    match type_:
        case ArrayKind(element, rank) if rank:
            return ArrayKind(element, rank - 1) if rank > 1 else element_of(type_)
        case Union(cases):
            return join_all(map(item_type, cases))
        case ListType(cell) | Boxed(_, (cell, *_)):
            return cell.item
        case Composite(items, container):
            if container is range:
                return INT
            if container is np.flatiter and isinstance(items[0], ArrayKind):
                return element_of(items[0])
            if container is np.ndindex:
                return Composite(items)
            if container is reversed:
                return item_type(items[0])
            if container in (zip, enumerate):
                parts = [INT, item_type(items[0])] if container is enumerate else list(map(item_type, items))
                return NEVER if NEVER in parts else Composite(tuple(parts))
            if is_tuple(type_):
                return join_all(items)
    if is_text(type_):
        return STRING
    raise Raises(f"a loop cannot run over {type_}")


def _iterator(call: Call, position: int) -> Type:
    """Return what a loop holds for an iterable: a Python iterator for a boxed one, and else the value itself."""
    type_ = call.types[position]
    item = item_type(type_)
    if not (isinstance(type_, Boxed) or is_text(type_)):
        return type_
    cell = call.site.cell(("iterator", position), is_boxed=True)
    cell.add(item)
    return Boxed(Iterator, (cell,))


def _is_indexed(type_: Type) -> bool:
    return isinstance(type_, (ArrayKind, ListType)) or is_tuple(type_) or is_instance(type_, range, np.flatiter)


def iteration(call: Call) -> Case | None:
    """Resolve ranges, slices and iterators."""
    types, args = call.types, call.args
    if call.is_of(intrinsics.loop_item):
        return call.primitive(Primitive.LOOP_ITEM, item_type(types[0]))
    if call.is_of(range, prange) and not call.keywords:
        if not (1 <= len(types) <= 3 and all(is_number(type_, "biu") for type_ in types)):
            raise Raises(f"range takes one to three integers, not {', '.join(map(str, types))}")
        bounds = start_stop_step(args, literal(0), literal(1))
        items = tuple(each.type if _is_python_int(each.type) else INT for each in bounds)
        return call.primitive(Primitive.COMPOSE, Composite(items, range), *bounds)
    if call.is_of(slice) and 1 <= len(args) <= 3:
        bounds = start_stop_step(args, literal(None), literal(None))
        return call.primitive(Primitive.COMPOSE, Composite(tuple(each.type for each in bounds), slice), *bounds)
    if call.is_of(np.ndindex):
        shape = types[0].items if len(types) == 1 and is_tuple(types[0]) else types
        if all(map(is_index, shape)):
            extents = args[0] if shape is not types else packed(*args)
            return call.primitive(Primitive.ITERATOR, Composite((INT,) * len(shape), np.ndindex), extents)
    if call.is_of(iter) and len(args) == 1:
        return call.primitive(Primitive.ITERATOR, _iterator(call, 0))
    if call.is_of(zip) and not call.keywords:
        return call.primitive(Primitive.ITERATOR, Composite(tuple(_iterator(call, k) for k in range(len(args))), zip))
    if call.is_of(zip) and list(call.keywords) == ["strict"]:
        return call.in_library(sequences.zipped, call.keywords["strict"], packed(*args))
    if call.is_of(enumerate) and args and set(call.keywords) <= {"start"}:
        start = (*call.operands[1:], literal(0))[0]
        if is_index(start.type):
            return call.primitive(Primitive.ITERATOR, Composite((_iterator(call, 0), INT), enumerate), args[0], start)
    if call.is_of(reversed) and len(args) == 1 and _is_indexed(types[0]):
        return call.primitive(Primitive.ITERATOR, Composite((types[0], INT), reversed))
    if call.is_of(len) and len(args) == 1 and _is_indexed(types[0]):
        item_type(types[0])
        return call.constant(len(types[0].items)) if is_tuple(types[0]) else call.primitive(Primitive.LENGTH, INT)
    return None


def _is_python_int(type_: Type) -> bool:
    return isinstance(type_, NumberKind) and type_.type == INT.type


def _is_iterable(type_: Type) -> bool:
    return _is_indexed(type_) or is_instance(type_, *ITERATORS) or (isinstance(type_, Boxed) and bool(type_.cells))


def _extreme(call: Call) -> Case | None:
    """Resolve `min` and `max`, which give one of their operands in its own type."""
    is_min, key = literal(call.is_of(min)), call.keywords.get("key")
    if len(call.args) == 2 and not call.keywords:
        return call.in_library(sequences.smaller if call.is_of(min) else sequences.larger)
    items: Operand = call.args[0] if len(call.args) == 1 else packed(*call.args)
    if not _is_iterable(items.type) or call.keywords.keys() - {"key", "default"}:
        return None
    default = packed(*(operand for name, operand in call.keywords.items() if name == "default"))
    return call.in_library(sequences.extreme, items, is_min, key or literal(None), default)


def builtin(call: Call) -> Case | None:
    """Resolve the builtins that the library has for any sequence, and truth."""
    types = call.types
    if call.is_of(print):
        return call.in_python(NONE, has_effects=True)
    if call.is_of(formatted):
        return call.in_python(STRING)
    if call.is_of(list) and not call.operands:
        return call.in_library(lists.empty)
    if not types:
        return None
    first = types[0]
    if call.is_of(bool) and isinstance(first, ObjectKind):
        return call.constant(bool(first.value))
    if call.is_of(bool) and first == BOOL:
        return call.primitive(Primitive.IDENTITY, BOOL)
    if call.is_of(bool) and (isinstance(first, ListType) or is_instance(first, range)):
        return call.in_library(sequences.has_items)
    if call.is_of(operator.not_) and not is_number(first):
        return call.in_library(sequences.negation)
    if call.is_of(operator.eq, operator.ne) and NONE in types and not any(isinstance(t, ArrayKind) for t in types):
        return call.constant((types[0] == types[1]) == call.is_of(operator.eq))
    if call.is_of(divmod) and len(types) == 2 and all(is_number(type_, "biuf") for type_ in types):
        return call.in_library(sequences.quotient_and_remainder)
    if call.is_of(min, max):
        return _extreme(call)
    if call.is_of(operator.contains) and (_is_indexed(first) and not isinstance(first, ArrayKind)):
        is_in_range = is_instance(first, range) and is_index(types[1])
        return call.in_library(sequences.is_in_range if is_in_range else sequences.contains)
    if _is_iterable(first):
        for function, stand_in in _CONSUMERS.items():
            if call.is_of(function):
                return call.in_library(stand_in)
    return None
