"""Add software prefetches to vector loops. A core's own prefetcher has too few lines in flight to fill the bus."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    CACHE_LINE,
    INT64,
    Assign,
    Buffer,
    CompoundStatement,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Prefetch,
    Program,
    Statement,
    Value,
    Var,
    condition,
    declared_in,
    index_expr,
    likely_path,
    names_in,
    operands,
    scoped,
    statements_in,
    subvalues,
    values_in,
)
from kernelgen.codegen.vectors.memory import memory_step
from kernelgen.ir.expr import substitute
from kernelgen.ir.linear import add, compare, difference, multiply

# With vectors shorter than a cache line, each line is asked for several times, which costs more than many streams gain.
_MOST_PREFETCHES, _MOST_REPEATED_PREFETCHES = 16, 3
# A loop that covers this many prefetch distances prefetches its own elements. A shorter one prefetches those that
# it will load in the next iteration of the loop around it.
_LONG_RUN = 4
_RECORD_LOADS = ("load_every", "load_every re", "load_every im")
# In bytes.
_LARGEST_RECORD = 1024


def _vector_loads(body: Iterable[Statement]) -> Iterator[Load]:
    """Yield the unmasked vector loads that each iteration of a loop with this body makes."""
    for statement in likely_path(body):
        if isinstance(statement, CompoundStatement):
            yield from _vector_loads(statement.body)
        elif isinstance(statement, (Assign, Let)):
            for value in subvalues(statement.value):
                if isinstance(value, Load) and value.lanes > 1 and not value.mask:
                    yield value
                elif isinstance(value, Op) and value.name.startswith("load_every_"):
                    yield from _loads_of_strided(value)


def _loads_of_strided(op: Op) -> Iterator[Load]:
    """Yield the contiguous vector loads that a `load_every_N` operation makes before it shuffles them."""
    first = operands(op.args[0])[0]
    if isinstance(first, Load) and 1 in first.buffer.strides:
        axis = _fastest_axis(first.buffer)
        for k in range(int(op.name[-1])) if isinstance(first.index[axis], Index) else ():
            moved = Index(add(index_expr(first.index[axis]), k * op.lanes))
            yield replace(first, index=(*first.index[:axis], moved, *first.index[axis + 1 :]), lanes=op.lanes)


def _fastest_axis(buffer: Buffer) -> int:
    """Return the last axis whose stride is 1, or else the last axis."""
    return max((axis for axis, stride in enumerate(buffer.strides) if stride == 1), default=len(buffer.strides) - 1)


def _gaps(one: Load, other: Load) -> list[int] | None:
    """Return the differences of two loads' indices on each axis, if all are constant."""
    gaps = [difference(index_expr(a), index_expr(b)) for a, b in zip(one.index, other.index, strict=True)]
    constant = [gap for gap in gaps if isinstance(gap, int)]
    return constant if len(constant) == len(gaps) else None


def _leading_loads(loads: Sequence[Load], outer: For | None) -> list[Load]:
    """Return the loads that reach each cache line first.

    The other loads of a stencil follow them in the same iteration of `outer`, or in the next few.
    """

    def follows(load: Load, leader: Load) -> bool:
        if load.buffer != leader.buffer or (gaps := _gaps(leader, load)) is None:
            return False
        fastest = _fastest_axis(load.buffer)
        column_gap, row_gaps = gaps[fastest], [0 if axis == fastest else gap for axis, gap in enumerate(gaps)]
        if not any(row_gaps):
            return 0 < column_gap <= load.lanes // 2
        if outer is None:
            return False
        reaches_row_later = all(
            gap == 0 or (gap > 0 and outer.name in names_in(axis))
            for gap, axis in zip(row_gaps, load.index, strict=True)
        )
        if not reaches_row_later or abs(column_gap) >= load.lanes:
            return False
        row_step = memory_step(load, outer.name)
        return row_step is not None and row_step in load.buffer.strides

    return [load for load in loads if not any(follows(load, other) for other in loads)]


def _forward_steps(loop: For, can_prefetch: Callable[[Buffer], bool]) -> dict[Load, int]:
    """Return the vector loads that advance by a constant number of elements in each iteration, with that number."""
    declared = declared_in(loop.body)
    steps = {}
    for load in _vector_loads(loop.body):
        is_affine = all(isinstance(axis, Index) for axis in load.index)
        if can_prefetch(load.buffer) and is_affine and declared.isdisjoint(names_in(load)):
            step = memory_step(load, loop.name)
            if isinstance(step, int) and step > 0:
                steps[load] = step
    return steps


def _record_prefetches(loop: For, program: Program) -> Iterator[Prefetch]:
    """Yield prefetches for a vector loop whose lanes each read a record, such as a small matrix, element by element.

    The lanes take turns in memory, and a core's prefetcher sees no stream in that.
    """
    inner = dict.fromkeys((each.name for each in statements_in(loop.body) if isinstance(each, For)), 0)
    starts: dict[Buffer, tuple[Load, int]] = {}
    for value in values_in(loop.body):
        first = operands(value.args[0])[0] if isinstance(value, Op) and value.name in _RECORD_LOADS else None
        if not isinstance(first, Load) or first.buffer not in program.arguments:
            continue
        if all(isinstance(axis, Index) for axis in first.index) and isinstance(
            step := memory_step(first, loop.name), int
        ):
            start = Load(
                first.buffer, tuple(Index(substitute(index_expr(a), inner)) for a in first.index), first.buffer.dtype
            )
            if declared_in(loop.body).isdisjoint(names_in(start)):
                starts.setdefault(first.buffer, (start, step))
    for buffer, (start, step) in starts.items():
        if 0 < step * buffer.dtype.itemsize <= _LARGEST_RECORD:
            covered, line = step * loop.step, max(1, CACHE_LINE // buffer.dtype.itemsize)
            yield from (Prefetch(start, 2 * covered + k, level=1) for k in range(0, covered, line))


def _with_prefetches(loop: For, around: Sequence[For], program: Program) -> Iterable[Statement]:
    """Return an innermost loop with prefetches at the top of its body. `around` are the loops that enclose it."""
    shared = {allocation.buffer for allocation in program.allocations if not allocation.per_thread}
    steps = _forward_steps(loop, lambda buffer: buffer in program.arguments or buffer in shared)
    # A load that varies with fewer of the loops is repeated, and so finds its data in the cache.
    varies_with = {load: [outer for outer in around if outer.name in names_in(load)] for load in steps}
    most = max(map(len, varies_with.values()), default=0)
    uncached = [load for load in steps if len(varies_with[load]) == most]
    outer = around[-1] if around else None
    leaders = _leading_loads([load for load in uncached if not outer or outer in varies_with[load]], outer)
    # A packed panel is read over and over, but is too long for the L1 cache.
    repeated = [load for load in steps if load.buffer in shared and outer and outer not in varies_with[load]]
    panels = _leading_loads(repeated, outer)
    takes_whole_lines = all(steps[load] * loop.step * load.dtype.itemsize >= CACHE_LINE for load in leaders)
    if len(leaders) + len(panels) > (_MOST_PREFETCHES if takes_whole_lines else _MOST_REPEATED_PREFETCHES):
        return [loop]

    distance_in_bytes = program.options.prefetch_distance
    prefetches = [Prefetch(load, distance_in_bytes // 2 // load.dtype.itemsize, level=1) for load in panels]
    distance_variables: dict[Value, Var] = {}
    for load in leaders:
        distance = distance_in_bytes // load.dtype.itemsize
        ahead: Value = Index(distance)
        if outer and (row_step := memory_step(load, outer.name)) is not None:
            covered = multiply(difference(loop.last, loop.first), steps[load])
            is_long = condition(compare(covered, ">=", _LONG_RUN * distance))
            ahead = Op("select", (is_long, ahead, Index(multiply(row_step, outer.step))), INT64)
        if ahead not in distance_variables:
            distance_variables[ahead] = Var(f"{loop.name}'ahead{len(distance_variables) or ''}", INT64)
        prefetches.append(Prefetch(load, p.Variable(distance_variables[ahead].name), level=2))
    lets = (Let(variable, value, is_constant=True) for value, variable in distance_variables.items())
    return scoped((*lets, replace(loop, body=(*prefetches, *loop.body))))


def _is_innermost(loop: For) -> bool:
    return not any(isinstance(statement, For) for statement in statements_in(likely_path(loop.body)))


def add_prefetches(program: Program) -> Program:
    """Prefetch records, and the vector loads of each innermost loop, unless the option `prefetch_distance` is 0."""

    def visit(body: Iterable[Statement], around: tuple[For, ...]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and statement.step > 1:
                statement = replace(statement, body=(*_record_prefetches(statement, program), *statement.body))
            if isinstance(statement, For) and _is_innermost(statement):
                yield from _with_prefetches(statement, around, program)
            elif isinstance(statement, If):
                arms = (tuple(visit(arm, around)) for arm in (statement.body, statement.otherwise))
                yield If(statement.condition, *arms)
            elif isinstance(statement, (For, CompoundStatement)):
                inside = (*around, statement) if isinstance(statement, For) else around
                yield replace(statement, body=tuple(visit(statement.body, inside)))
            else:
                yield statement

    return replace(program, body=tuple(visit(program.body, ()))) if program.options.prefetch_distance else program
