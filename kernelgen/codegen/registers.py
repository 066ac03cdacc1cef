"""Keep in variables the array elements that a loop updates over and over (scalar replacement)."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, count
from typing import TypeAlias

from kernelgen.analysis.flattened import split_by_stride
from kernelgen.codegen.nodes import (
    POINTER,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    Declare,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Prefetch,
    Program,
    Statement,
    Sync,
    Value,
    Var,
    Verbatim,
    arrays_declared_in,
    changed_in,
    condition,
    contains,
    guarded,
    has_group_loops,
    index_expr,
    map_statements,
    map_values,
    names_in,
    names_used,
    operands,
    own_values,
    scoped,
    statements_of,
    zero_like,
)
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.linear import TRUE, all_of, compare, difference, multiply, terms

_ADDRESSES = ("address", POINTER)
_MOST_REGISTERS = 256
_FEWEST_PREFETCHED = 12
# The conditions around an access, outermost first. None stands for one that is not known to be loop-invariant.
_Guards: TypeAlias = tuple[Expr | None, ...]


@dataclass(frozen=True)
class _Access:
    load: Load
    is_write: bool
    guards: _Guards


def _reads(value: Value, guards: _Guards) -> Iterator[_Access]:
    if isinstance(value, Load):
        yield _Access(value, False, guards)
    if isinstance(value, Op) and value.name in _ADDRESSES:
        # What is read through an address is not known here, so the address itself stands in for the index.
        (first,) = value.args
        assert isinstance(first, Load)
        yield _Access(replace(first, index=(value,)), False, guards)
    for part in operands(value):
        yield from _reads(part, guards)


def _accesses(body: Iterable[Statement], changing: set[str], guards: _Guards = ()) -> Iterator[_Access]:
    """Yield the accesses to buffers in the body of a loop that changes the names in `changing`."""
    for statement in body:
        read = own_values(statement)
        if isinstance(statement, Assign) and isinstance(statement.target, Load):
            yield _Access(statement.target, True, guards)
            read = (*operands(statement.target), statement.value)
        for value in read:
            yield from _reads(value, guards)
        if isinstance(statement, If):
            test = statement.condition
            invariant = test.expr if isinstance(test, Index) and changing.isdisjoint(names_in(test)) else None
            yield from _accesses(statement.body, changing, (*guards, invariant))
            yield from _accesses(statement.otherwise, changing, (*guards, None))
        elif isinstance(statement, For):
            yield from _accesses(statement.body, changing, (*guards, None))
        elif isinstance(statement, CompoundStatement):
            yield from _accesses(statement.body, changing, guards)


def _gaps(one: Load, other: Load) -> Iterator[tuple[Expr, Expr]]:
    """Yield the distance between two accesses on each axis that is an Index in both, with the axis's stride."""
    for a, b, stride in zip(one.index, other.index, one.buffer.strides, strict=True):
        if not (isinstance(a, Index) and isinstance(b, Index)):
            continue
        yield difference(b.expr, a.expr), stride
        if one.buffer.radices:
            moving = variables(a.expr, b.expr) - one.buffer.radices
            first, second = (split_by_stride(axis.expr, moving) or {} for axis in (a, b))
            rows = first.keys() & second.keys() - {()}
            yield from ((difference(second[row], first[row]), multiply(*row)) for row in rows)


def _are_disjoint(one: Load, other: Load) -> bool:
    """Return whether two accesses to one buffer are a constant distance apart on some axis, and cannot overlap."""
    if one.buffer != other.buffer:
        return False
    if one.fields and other.fields and one.fields != other.fields:
        return True
    for gap, stride in _gaps(one, other):
        first_lanes, second_lanes = (one.lanes, other.lanes) if stride == 1 else (1, 1)
        if isinstance(gap, int) and (gap >= first_lanes or -gap >= second_lanes):
            return True
    return False


def _promotable(accesses: Sequence[_Access], changing: set[str]) -> dict[Load, Expr]:
    """Return the written elements of one buffer, each with the condition under which the loop writes it.

    Return none of them unless all accesses to the buffer are loop-invariant and no written element overlaps another.
    """
    cells: dict[Load, list[_Access]] = defaultdict(list)
    for access in accesses:
        cells[access.load].append(access)
    if len(cells) > _MOST_REGISTERS or any(not changing.isdisjoint(names_in(*operands(cell))) for cell in cells):
        return {}
    if any(isinstance(axis, Op) and axis.name in _ADDRESSES for cell in cells for axis in cell.index):
        return {}
    written = {}
    for cell, uses in cells.items():
        if writes := [use.guards for use in uses if use.is_write]:
            guards = min(writes, key=len)
            invariant = [guard for guard in guards if guard is not None]
            if len(invariant) < len(guards) or any(use.guards[: len(guards)] != guards for use in uses):
                return {}
            written[cell] = all_of(invariant)
    pairs = ((a, b) for a, b in combinations(cells, 2) if a in written or b in written)
    return written if all(_are_disjoint(a, b) for a, b in pairs) else {}


def _prefetch_next_tile(cells: Mapping[Load, Expr], program: Program) -> list[Prefetch]:
    """Return prefetches of the tile beside a large register tile, which is likely to come next.

    A loop cannot start until its tile has arrived from memory.
    """
    vectors = [c for c, guard in cells.items() if c.lanes > 1 and guard == TRUE and c.buffer in program.arguments]
    rows = Counter((cell.buffer, cell.index[:-1]) for cell in vectors)
    if len(vectors) < _FEWEST_PREFETCHED or any(
        cell.mask or cell.fields or cell.buffer.strides[-1] != 1 for cell in vectors
    ):
        return []
    return [Prefetch(cell, rows[cell.buffer, cell.index[:-1]] * cell.lanes, level=1) for cell in vectors]


def _allows_registers(loop: For) -> bool:
    """Return whether elements may be loaded in front of a loop and stored behind it."""
    if contains(loop.body, (Sync, DeviceCall, Verbatim)) or has_group_loops([loop]):
        return False
    # Its elements may be out of bounds if it is left at once.
    return not any(isinstance(statement, If) and statement.body == (Break(),) for statement in loop.body)


def _updated_atomically(loop: For) -> set[str]:
    return {update.target.buffer.name for update in statements_of(Atomic, loop.body)}


def _is_read(cell: Load, accesses: Iterable[_Access]) -> bool:
    return any(access.load == cell and not access.is_write for access in accesses)


def _register_cells(loop: For, is_device: bool) -> dict[Load, Expr]:
    """Return the elements to keep in variables across a loop, each with the condition under which it writes them."""
    local_arrays = arrays_declared_in(loop.body)
    changing = changed_in([loop]) | local_arrays
    candidates = changing - local_arrays - _updated_atomically(loop)
    by_buffer = defaultdict(list)
    for access in _accesses(loop.body, changing):
        buffer = access.load.buffer
        if buffer.name in loop.disjoint_buffers and loop.name in names_in(*operands(access.load)):
            continue
        if buffer.name in candidates and buffer.dtype.kind != "V":
            by_buffer[buffer.name].append(access)
    return {
        cell: guard
        for accesses in by_buffer.values()
        for cell, guard in _promotable(accesses, changing).items()
        # Other lanes may store the same value in an element that is only written, so loading it would be a race.
        if not is_device or _is_read(cell, accesses)
    }


def with_iteration_registers(loop: For) -> For:
    """Keep in variables the elements that one iteration of a parallel loop writes and then uses again.

    Each is then loaded and stored once, which matters where a vector does that lane by lane.
    """
    changing = changed_in(loop.body)
    local_arrays = {statement.buffer.name for statement in loop.body if isinstance(statement, Declare)}
    excluded = (arrays_declared_in(loop.body) - local_arrays) | loop.accumulators | _updated_atomically(loop)
    by_buffer = defaultdict(list)
    for access in _accesses(loop.body, changing | {loop.name}):
        by_buffer[access.load.buffer.name].append(access)

    registers: dict[Load, Var] = {}
    for name, accesses in by_buffer.items():
        writes = Counter(access.load for access in accesses if access.is_write)
        reads = Counter(access.load for access in accesses if not access.is_write)
        # A variable costs one load and one store, so it pays from the third access on.
        is_reused = name in local_arrays or any(reads[cell] + writes[cell] > 2 for cell in writes if cell in reads)
        is_affine = all(isinstance(axis, Index) for access in accesses for axis in access.load.index)
        if name in excluded or not (is_reused and is_affine) or accesses[0].load.buffer.dtype.kind == "V":
            continue
        cells = _promotable(accesses, changing)
        if all(guard == TRUE for guard in cells.values()):
            in_memory_order = sorted(cells, key=lambda cell: [terms(index_expr(axis)).get(1, 0) for axis in cell.index])
            registers |= {cell: Var(f"{name}'at{k}", cell.dtype) for k, cell in enumerate(in_memory_order)}
    if not registers:
        return loop
    shared = [cell for cell in registers if cell.buffer.name not in local_arrays]
    starts = (Let(variable, cell if cell in shared else zero_like(cell)) for cell, variable in registers.items())
    body = map_values(loop.body, lambda value: registers.get(value) if isinstance(value, Load) else None)
    used = names_used(body)
    body = tuple(each for each in body if not isinstance(each, Declare) or each.buffer.name in used)
    return replace(loop, body=(*starts, *body, *(Assign(cell, registers[cell]) for cell in shared)))


def keep_in_registers(program: Program, is_device: bool) -> Program:
    """Load the loop-invariant elements that a loop writes into variables in front of it, and store them behind it."""
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    notes: list[str] = []

    def edit(loop: Statement) -> Iterable[Statement]:
        if not (isinstance(loop, For) and _allows_registers(loop) and (cells := _register_cells(loop, is_device))):
            return [loop]
        registers: dict[Load, Var] = {}
        before: list[Statement] = []
        after: list[Statement] = []
        for cell, guard in cells.items():
            name = cell.buffer.name
            registers[cell] = Var(f"{name}'{next(numbers[name])}", cell.dtype, cell.lanes)
            initial: Value = cell
            if guard != TRUE:
                initial = Op("select", (condition(guard), cell, zero_like(cell)), cell.dtype, cell.lanes)
            before.append(Let(registers[cell], initial))
            after += guarded(guard, [Assign(cell, registers[cell])])
            notes.append(f"{name} is kept in registers across {loop.name}")
        if not (is_device or loop.span):
            before += _prefetch_next_tile(cells, program)
        body = map_values(loop.body, lambda value: registers.get(value) if isinstance(value, Load) else None)
        # The elements may be out of bounds if the loop does not run.
        runs = TRUE if loop.is_never_empty else compare(loop.first, "<=", loop.last)
        return scoped(guarded(runs, (*before, replace(loop, body=body), *after)))

    body = map_statements(program.body, edit)
    return replace(program, body=body, notes=(*program.notes, *dict.fromkeys(notes)))
