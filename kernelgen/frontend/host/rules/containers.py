"""Lists, sets and dicts.

A list is compiled code's own unless Python can see it change, and most of its operations are in `library.lists`. The
operations on sets and dicts are calls of Python, whose types the rules keep; `target/host/tables.py` compiles some.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Iterable, Iterator

from kernelgen.frontend.host.library import lists
from kernelgen.frontend.host.program import Case, Primitive
from kernelgen.frontend.host.rules.call import Call, literal
from kernelgen.frontend.host.rules.language import item_type
from kernelgen.frontend.host.rules.tuples import new_list_case
from kernelgen.frontend.host.types import (
    BOOL,
    INT,
    NEVER,
    NONE,
    Boxed,
    Composite,
    ListType,
    Type,
    cases_of,
    is_instance,
    is_number,
    is_tuple,
    join,
    stored,
)
from kernelgen.frontend.python.graph import Unsupported, title
from kernelgen.frontend.python.host_calls import new_list
from kernelgen.frontend.python.kinds import ArrayKind
from kernelgen.frontend.python.operators import COMPARISONS

_LIST_METHODS: dict[str | None, Callable[..., object]] = {
    "extend": lists.extend, "insert": lists.insert, "pop": lists.pop_at, "remove": lists.remove, "index": lists.index,
    "count": lists.count, "reverse": lists.reverse, "sort": lists.sort, "clear": lists.clear, "copy": lists.copied,
}  # fmt: skip
_HEAP_FUNCTIONS: dict[object, Callable[..., object]] = {
    heapq.heappush: lists.heappush, heapq.heappop: lists.heappop, heapq.heapify: lists.heapify,
    heapq.heapreplace: lists.heapreplace, heapq.heappushpop: lists.heappushpop,
}  # fmt: skip


def _subscript(call: Call, whole: ListType) -> Case | None:
    cell, key = whole.cell, call.types[1]
    is_position, is_slice = is_number(key, "biu"), is_instance(key, slice)
    if call.is_of(operator.getitem) and is_position:
        return call.primitive(Primitive.GET_ITEM, cell.item)
    if call.is_of(operator.setitem) and is_position:
        cell.add(call.types[2])
        return call.primitive(Primitive.SET_ITEM, NONE)
    if call.is_of(operator.delitem) and is_position:
        return call.in_library(lists.pop_at)
    if not is_slice:
        return None
    if call.is_of(operator.getitem):
        return call.in_library(lists.sliced)
    cell.box()
    cell.resize()
    if call.is_of(operator.setitem):
        cell.add(item_type(call.types[2]))
    return call.in_python(NONE, writes_operands=True)


def list_rule(call: Call) -> Case | None:
    types = call.types
    if call.is_of(new_list):
        return new_list_case(call)
    if call.is_of(operator.mul) and isinstance(types[1], ListType) and is_number(types[0], "biu"):
        return call.in_library(lists.repeated, *call.args[::-1])
    if not types or not isinstance(whole := types[0], ListType):
        return None
    cell = whole.cell
    if call.is_of(operator.getitem, operator.setitem, operator.delitem):
        return _subscript(call, whole)
    if call.method == "append" and len(types) == 2:
        cell.resize()
        cell.add(types[1])
        return call.primitive(Primitive.APPEND, NONE)
    if call.method == "pop" and len(types) == 1:
        cell.resize()
        return call.primitive(Primitive.POP, cell.item)
    if call.method:
        if call.method not in _LIST_METHODS:
            raise Unsupported(f"a list has no method {call.method!r}")
        return call.in_library(_LIST_METHODS[call.method])
    if call.is_of(*_HEAP_FUNCTIONS):
        return call.in_library(_HEAP_FUNCTIONS[call.function])
    if len(types) != 2:
        return None
    is_list = isinstance(types[1], ListType) or is_instance(types[1], list)
    if call.is_of(operator.iadd) and not isinstance(types[1], ArrayKind):
        return call.in_library(lists.extended)
    if call.is_of(operator.add) and is_list:
        return call.in_library(lists.concatenated)
    if call.is_of(operator.mul, operator.imul) and is_number(types[1], "biu"):
        return call.in_library(lists.repeated if call.is_of(operator.mul) else lists.repeat_in_place)
    if call.is_of(*COMPARISONS) and is_list:
        return call.in_library(lists.compare, literal(call.function), *call.args)
    if call.is_of(operator.iadd, operator.imul):
        raise Unsupported(f"a list cannot be updated with {types[1]}")
    return None


def _pairs(source: Type) -> Iterator[tuple[Type, Type]]:
    """Yield the types of the keys and values that a dict takes from `source`."""
    if isinstance(source, Boxed) and source.cls is dict:
        yield source.cells[0].item, source.cells[1].item
        return
    for pair in cases_of(item_type(source)):
        if not (is_tuple(pair) and len(pair.items) == 2):
            raise Unsupported(f"a dict cannot be made of {source}")
        yield pair.items[0], pair.items[1]


def _add_pairs(target: Boxed, sources: Iterable[Type]) -> Boxed:
    for source in sources:
        for pair in _pairs(source):
            for cell, type_ in zip(target.cells, pair, strict=True):
                cell.add(type_)
    return target


def _new(call: Call, cls: type, count: int = 1) -> Boxed:
    return Boxed(cls, tuple(call.site.cell((cls, k), is_boxed=True) for k in range(count)))


def _with_items(target: Boxed, *items: Type) -> Boxed:
    for item in items:
        target.cells[0].add(item)
    return target


def _dict_result(call: Call, name: str, whole: Boxed) -> Type | None:
    (keys, values), others = whole.cells, call.types[1:]
    pair = NEVER if NEVER in (keys.item, values.item) else Composite((keys.item, values.item))
    match name:
        case "getitem":
            return values.item
        case "get" | "pop":
            defaults = others[1:] or ([NONE] if name == "get" else [NEVER])
            return join(values.item, _kept_in_python(defaults[0]))
        case "setitem" | "setdefault":
            keys.add(others[0])
            values.add((*others[1:], NONE)[0])
            return NONE if name == "setitem" else values.item
        case "update" | "ior":
            _add_pairs(whole, others)
            return NONE if name == "update" else whole
        case "copy" | "or_":
            return _add_pairs(_new(call, dict, 2), call.types)
        case "keys" | "values" | "items":
            return _with_items(_new(call, Iterable), {"keys": keys.item, "values": values.item, "items": pair}[name])
        case "popitem":
            return pair
    return None


def _kept_in_python(type_: Type) -> Type:
    """Return the type of a value that Python is given and may give back. A list must then be Python's own."""
    if isinstance(type_, ListType):
        type_.cell.box()
    return stored(type_)


def _set_result(call: Call, name: str, whole: Boxed) -> Type | None:
    others = call.types[1:]
    match name:
        case "add":
            _with_items(whole, *others)
            return NONE
        case "pop":
            return whole.cells[0].item
        case "update" | "intersection_update" | "difference_update" | "symmetric_difference_update":
            _with_items(whole, *map(item_type, others))
            return NONE
        case "ior" | "iand" | "isub" | "ixor":
            return _with_items(whole, *map(item_type, others))
        case "copy" | "union" | "intersection" | "difference" | "symmetric_difference" | "or_" | "and_" | "sub" | "xor":
            return _with_items(_new(call, whole.cls), *map(item_type, call.types))
    return None


_QUERIES: dict[str, Type] = {
    "len": INT,
    **dict.fromkeys(
        ["bool", "contains", "eq", "ne", "lt", "le", "gt", "ge", "issubset", "issuperset", "isdisjoint"], BOOL
    ),
}
_REMOVALS = ("delitem", "clear", "remove", "discard")
_READS = ("getitem", "get", "copy", "keys", "values", "items", "union", "intersection", "difference", "or_", "and_")


def set_and_dict_rule(call: Call) -> Case | None:
    types = call.types
    if call.is_of(dict) and not call.keywords:
        return call.in_python(_add_pairs(_new(call, dict, 2), types))
    if call.is_of(set, frozenset):
        return call.in_python(_with_items(_new(call, set if call.is_of(set) else frozenset), *map(item_type, types)))
    if not types or not isinstance(whole := types[0], Boxed) or not whole.cells:
        return None
    is_operator = getattr(call.function, "__module__", None) == operator.add.__module__
    if not (call.method or is_operator or call.is_of(len, bool)) or call.is_of(operator.not_):
        return None
    name = call.method or title(call.function)
    if name in _QUERIES:
        return call.in_python(_QUERIES[name])
    result: Type | None = NONE if name in _REMOVALS else None
    if result is None and not call.keywords and whole.cls in (dict, set, frozenset):
        result = (_dict_result if whole.cls is dict else _set_result)(call, name, whole)
    if result is None:
        raise Unsupported(f"{title(call.function)} of {whole} is not supported")
    return call.in_python(result, writes_operands=name not in _READS)
