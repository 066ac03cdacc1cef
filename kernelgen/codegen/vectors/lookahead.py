"""Prefetch what a later vector will gather, by reading its indices early.

A CPU does that by itself in a short loop. A long body fills its window before the next iteration's loads are in sight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pymbolic.primitives as p

from kernelgen.codegen.checks import INDEX_CHECKS
from kernelgen.codegen.nodes import (
    CACHE_LINE,
    INT64,
    Assign,
    Buffer,
    For,
    Index,
    Let,
    Load,
    Op,
    Prefetch,
    Statement,
    Value,
    Var,
    bind,
    certain_values,
    changed_in,
    const,
    names_in,
    scoped,
    values_in,
)
from kernelgen.codegen.values import convert
from kernelgen.codegen.vectors.single_assignment import constants_of
from kernelgen.codegen.vectors.values import is_proven_in_bounds
from kernelgen.ir.linear import add, multiply

_LONG_BODY = 1000
_VECTORS_AHEAD, _MOST_LINES = 2, 48
# An index is prefetched before it is checked. Cut to these bits, it cannot overflow an address.
_INDEX_BITS = 2**32 - 1


def _source(index: Value, constants: Mapping[str, Value]) -> Load | None:
    """Return the element that an index is a copy of, if it is one."""
    match index:
        case Var(name) if name in constants:
            return _source(constants[name], constants)
        case Op(name, (inner, *_)) if name in ("cast", *INDEX_CHECKS):
            return _source(inner, constants)
    return index if isinstance(index, Load) and index.dtype.kind in "iu" else None


def _lines(offsets: Iterable[int], itemsize: int) -> Iterator[int]:
    """Yield some of the offsets, which touch all the cache lines that the others do, however they are aligned."""
    ordered, reach = sorted(offsets), CACHE_LINE // itemsize
    yield (last := ordered[0])
    for offset, following in zip(ordered[1:], [*ordered[2:], None], strict=False):
        if following is None or following - last > reach:
            yield (last := offset)


def gather_prefetches(loop: For, lanes: int) -> tuple[Statement, ...]:
    """Return the prefetches for one vector of a loop whose body is in single assignment."""
    if len(list(values_in(loop.body))) < _LONG_BODY:
        return ()
    constants, changing = constants_of(loop.body), changed_in(loop.body)
    values = (each.value for each in loop.body if isinstance(each, (Let, Assign)))
    loads = dict.fromkeys(value for value in certain_values(*values) if isinstance(value, Load))
    # By array, the element that holds the first index, and the offsets that the other indices add.
    rows: dict[tuple[Buffer, Load], set[int]] = defaultdict(set)
    for load in (load for load in loads if load.index):
        source, (stride, *strides) = _source(load.index[0], constants), load.buffer.strides
        rest = [axis.expr for axis in load.index[1:] if isinstance(axis, Index)]
        if not (source and source in loads and is_proven_in_bounds(source) and len(rest) == len(strides)):
            continue
        offset = add(0, *map(multiply, rest, strides))
        is_readable = changing.isdisjoint(names_in(source)) and loop.name in names_in(source)
        if is_readable and isinstance(offset, int) and isinstance(stride, int) and load.buffer.name not in changing:
            rows[load.buffer, source].add(offset)

    body: list[Statement] = []
    for number, ((buffer, source), offsets) in enumerate(rows.items()):
        row = Var(f"{loop.name}'row{number}", INT64)
        body.append(Let(row, Op("&", (convert(source, INT64), const(_INDEX_BITS, INT64)), INT64), is_constant=True))
        start, place = multiply(buffer.strides[0], p.Variable(row.name)), (Index(0),) * len(buffer.strides)
        lines = _lines(offsets, buffer.dtype.itemsize)
        body += (Prefetch(Load(buffer, place, buffer.dtype), add(start, offset), level=1) for offset in lines)
    if len(body) > _MOST_LINES:
        return ()
    later = (p.Min((add(p.Variable(loop.name), _VECTORS_AHEAD * lanes + lane), loop.last)) for lane in range(lanes))
    return tuple(statement for at in later for statement in scoped(bind(body, {loop.name: at})))
