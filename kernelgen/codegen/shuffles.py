"""Finish a reduction over lanes inside a warp, by shuffles between registers, with no barriers.

`legality.partials` folds the upper half of the partial results onto the lower half until one is left. The folds by 16
lanes and fewer stay within a warp. They keep their order here, so the result keeps its bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.codegen.nodes import (
    FOREIGN,
    Assign,
    CompoundStatement,
    Const,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Sync,
    Var,
    condition,
    const,
    hardware_index,
    map_statements,
)
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.linear import all_of, compare, difference, simplify
from kernelgen.ir.tags import Tag, TagKind

WARP = 32
_LANE_INDICES = [hardware_index(Tag(TagKind.LANE, axis)) for axis in range(3)]


@dataclass(frozen=True)
class _Fold:
    """Some lanes combine their own partial result with that of the lane `distance` further on."""

    # In terms of the hardware's lane indices.
    own: Load
    distance: int


def _as_fold(statement: Statement, lanes: Mapping[str, Expr]) -> _Fold | None:
    """Return the fold that a statement is. `lanes` has the values of the variables around it."""
    match statement:
        case Assign(Load() as own, Op(_, (first, Load() as other))) if first == own and other.buffer == own.buffer:
            indices = [axis.expr for axis in (*own.index, *other.index) if isinstance(axis, Index)]
            is_partial = own.buffer.is_partial_result and own.buffer.space is AddressSpace.LOCAL
            if (
                not (is_partial and own.index and len(indices) == 2 * len(own.index))
                or own.index[:-1] != other.index[:-1]
            ):
                return None
            index = [simplify(substitute(axis, lanes)) for axis in indices[: len(own.index)]]
            distance = difference(indices[-1], indices[len(own.index) - 1])
            is_by_lane = index[-1] == _LANE_INDICES[0] and variables(*index) <= variables(*_LANE_INDICES)
            is_movable = own.dtype.kind in "iuf" and own.dtype.itemsize >= 4 and own.lanes == 1
            if is_by_lane and is_movable and isinstance(distance, int) and 0 < distance <= WARP // 2:
                return _Fold(replace(own, index=tuple(map(Index, index))), distance)
    return None


def _actions(body: Iterable[Statement], lanes: Mapping[str, Expr]) -> Iterator[tuple[Statement, _Fold | None]]:
    """Yield the statements that do something, under any branches, each with the fold that it is."""
    for statement in body:
        if isinstance(statement, Let) and isinstance(statement.value, Index):
            lanes = {**lanes, statement.target.name: substitute(statement.value.expr, lanes)}
        elif isinstance(statement, If):
            yield from _actions(statement.body, lanes)
            yield from _actions(statement.otherwise, lanes)
        elif isinstance(statement, CompoundStatement):
            yield from _actions(statement.body, lanes)
        else:
            yield statement, _as_fold(statement, lanes)


def _fold_in(step: Statement) -> tuple[_Fold | None, bool]:
    """Return the fold that a statement starts with, if it has no other, and whether it does nothing else."""
    found = [fold for _, fold in _actions([step], {})]
    folds = set(filter(None, found))
    return (found[0] if len(folds) == 1 else None), all(found)


class _Shuffler:
    def __init__(self) -> None:
        self.numbers = itertools.count()

    def block(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        """Rewrite the runs of folds in a block. One that has barriers is run by all lanes together."""
        result: list[Statement] = []
        k = 0
        while k < len(body):
            steps = self._run_at(body, k)
            if len(steps) > 1:
                result += self._shuffled(steps)
                k += 2 * len(steps) - 1
                continue
            statement = body[k]
            if isinstance(statement, (For, If, CompoundStatement)):
                statement = replace(statement, body=self.block(statement.body))
            result.append(statement)
            k += 1
        return tuple(result)

    def _run_at(self, body: Sequence[Statement], start: int) -> list[tuple[Statement, _Fold]]:
        """Return the folds of one array from a position to its last, each of which follows a barrier."""
        steps: list[tuple[Statement, _Fold]] = []
        for k in range(start, len(body), 2):
            fold, is_alone = _fold_in(body[k])
            if not (fold and k and isinstance(body[k - 1], Sync)) or (steps and fold.own != steps[0][1].own):
                break
            steps.append((body[k], fold))
            if fold.distance == 1:
                return steps
            if not is_alone:
                break
        return []

    def _shuffled(self, steps: Sequence[tuple[Statement, _Fold]]) -> Iterator[Statement]:
        own, number = steps[0][1].own, next(self.numbers)
        mine = Var(f"partial'{number}", own.dtype)
        axes = zip(own.index, own.buffer.shape, strict=True)
        exists = all_of(compare(axis.expr, "<", extent) for axis, extent in axes if isinstance(axis, Index))
        yield Let(mine, Op("select", (condition(exists), own, const(0, own.dtype)), own.dtype))
        for step, fold in steps:
            theirs = Var(f"other'{number}'{fold.distance}", own.dtype)
            operands = Const(str(2**WARP - 1), np.dtype(np.uint32)), mine, const(fold.distance, np.dtype(np.uint32))
            yield Let(theirs, Op(f"{FOREIGN}__shfl_down_sync", operands, own.dtype), is_constant=True)
            yield from _in_registers(step, mine, theirs, is_last=fold.distance == 1)


def _in_registers(step: Statement, mine: Var, theirs: Var, is_last: bool) -> tuple[Statement, ...]:
    """Return a fold that takes its operands from registers. Only the last one stores its result."""
    folds = [statement for statement, fold in _actions([step], {}) if fold]

    def edit(statement: Statement) -> Iterable[Statement]:
        if not (isinstance(statement, Assign) and isinstance(statement.value, Op) and statement in folds):
            return [statement]
        return [Assign(statement.target if is_last else mine, replace(statement.value, args=(mine, theirs)))]

    return map_statements([step], edit)


def with_shuffles(program: Program) -> Program:
    """Use shuffles in the launches whose warps are full, and have whole rows of the first lane axis or parts of one."""
    shuffler = _Shuffler()

    def edit(call: Statement) -> Iterable[Statement]:
        if not isinstance(call, DeviceCall):
            return [call]
        has_whole_rows = call.lanes[0] % WARP == 0 or WARP % call.lanes[0] == 0
        fits = has_whole_rows and math.prod(call.lanes) % WARP == 0
        return [replace(call, body=shuffler.block(call.body)) if fits else call]

    return replace(program, body=map_statements(program.body, edit))
