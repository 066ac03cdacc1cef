"""Tuples and named tuples, and the parts of ranges and slices."""

from __future__ import annotations

import inspect
import operator

from kernelgen.frontend.host.library import sequences
from kernelgen.frontend.host.program import Case, Operand, Primitive
from kernelgen.frontend.host.rules.call import Call, literal
from kernelgen.frontend.host.trial import Raises
from kernelgen.frontend.host.types import (
    Composite,
    ListType,
    box_lists,
    is_constant,
    is_index,
    is_instance,
    is_tuple,
    join_all,
    known_integer,
)
from kernelgen.frontend.host.values import constant_value
from kernelgen.frontend.python.containers import LONGEST_TUPLE
from kernelgen.frontend.python.graph import Unsupported
from kernelgen.frontend.python.host_calls import new_list
from kernelgen.frontend.python.kinds import container_of
from kernelgen.frontend.python.operators import COMPARISONS


def _parts(call: Call, whole: Operand, positions: list[int]) -> Case:
    """Answer with the plain tuple of some parts of a composite."""
    assert isinstance(whole.type, Composite)
    result = Composite(tuple(whole.type.items[k] for k in positions))
    return call.primitive(Primitive.PARTS, result, whole, literal(tuple(positions)))


def _named_tuple(call: Call, cls: type) -> Case:
    if "_fields" not in vars(cls) and "__new__" in vars(cls):
        raise Unsupported(f"{cls.__name__} is a named tuple with a constructor of its own")
    try:
        bound = inspect.signature(cls).bind(*call.args, **call.keywords)
    except TypeError as error:
        raise Raises(f"{cls.__name__}(): {error}") from error
    bound.apply_defaults()
    parts = [part if isinstance(part, Operand) else literal(part) for part in bound.arguments.values()]
    container = container_of(tuple.__new__(cls, parts))
    return Case(Primitive.COMPOSE, tuple(parts), Composite(tuple(part.type for part in parts), container))


def _getitem(call: Call, whole: Composite) -> Case | None:
    key = call.types[1]
    position = known_integer(key)
    if position is not None and -len(whole.items) <= position < len(whole.items):
        return call.primitive(Primitive.PART, whole.items[position])
    if is_index(key):
        return call.primitive(Primitive.PART, join_all(whole.items))
    if is_instance(key, slice) and is_constant(key) and whole.container is not list:
        bounds = constant_value(key)
        assert isinstance(bounds, slice)
        return _parts(call, call.args[0], list(range(len(whole.items))[bounds]))
    if is_instance(key, slice):
        raise Unsupported("a slice of a tuple needs constant bounds, since they decide its length")
    return None


def rule(call: Call) -> Case | None:
    function, types = call.function, call.types
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
        return _named_tuple(call, function)
    if call.is_of(tuple) and len(types) == 1 and not is_tuple(types[0]):
        if not (isinstance(types[0], ListType) and types[0].cell.length is not None):
            raise Unsupported(f"a tuple's length must be known, and that of {types[0]} is not; keep it a list")
        box_lists(types[0].cell.item)
        return call.in_python(Composite((types[0].cell.item,) * types[0].cell.length))
    if not types or not isinstance(whole := types[0], Composite) or call.keywords:
        return None
    fields = ("start", "stop", "step") if whole.container in (range, slice) else getattr(whole.container, "_fields", ())
    if call.attribute in fields:
        position = fields.index(call.attribute)
        return call.primitive(Primitive.PART, whole.items[position], call.args[0], literal(position))
    if not is_tuple(whole):
        return None
    everything = list(range(len(whole.items)))
    if call.is_of(operator.getitem):
        return _getitem(call, whole)
    if call.is_of(bool):
        return call.constant(bool(whole.items))
    if call.is_of(tuple):
        return _parts(call, call.args[0], everything)
    if call.is_of(list) and call.args[0].position is not None and call.args[0].item is None:
        items = (Operand(item, call.args[0].position, k) for k, item in enumerate(whole.items))
        return new_list_case(call.with_function(new_list, *items))
    if len(types) != 2:
        return None
    if call.is_of(operator.mul, operator.imul) and is_index(types[1]):
        count = known_integer(types[1])
        if count is None or count * len(everything) > LONGEST_TUPLE:
            raise Unsupported(f"a tuple can be repeated only by a constant, to at most {LONGEST_TUPLE} items")
        return _parts(call, call.args[0], everything * count)
    if not (is_tuple(other := types[1]) and list not in (whole.container, other.container)):
        return None
    if call.is_of(operator.add, operator.iadd):
        if len(whole.items) + len(other.items) > LONGEST_TUPLE:
            raise Unsupported(f"a tuple can have at most {LONGEST_TUPLE} items")
        return call.primitive(Primitive.CONCATENATE, Composite(whole.items + other.items))
    if call.is_of(*COMPARISONS):
        return call.in_library(sequences.compare_tuples, literal(function), *call.args)
    return None


def new_list_case(call: Call) -> Case:
    cell = call.site.cell(("display", len(call.args)), length=len(call.args))
    for type_ in call.types:
        cell.add(type_)
    return Case(Primitive.NEW_LIST, call.args, ListType(cell))
