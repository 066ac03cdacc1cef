"""Vectors for searches: sequential loops in which an iteration does nothing unless it passes a test.

    for i:                        for each block of iterations:
        if x[i] < best:     ->        if x[i] < best for any i in it:    (vectors)
            best, k = x[i], i             run the block as written

A block in which no iteration passes leaves everything as it was, so skipping it changes no result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    Break,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    Var,
    changed_in,
    condition,
    const,
    contains,
    declared_in,
    exit_test,
    index_expr,
    map_blocks,
    name_of,
    names_in,
    names_used,
    values_in,
)
from kernelgen.codegen.vectors.memory import SHORT_STEPS, memory_step
from kernelgen.ir.expr import Expr, substitute
from kernelgen.ir.linear import COMPARISONS, add, all_of, compare, simplify
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind

# The iterations in a block; and those at the start, where a running extreme changes too often for blocks to pay.
_BLOCK, _UNTESTED = 64, 256
# These cannot fail, and give the same bits in vectors.
_EXACT_OPERATIONS = {
    *COMPARISONS, "+", "minus", "neg", "*", "/", "&", "|", "^", "~", "and", "or", "not", "select", "cast",
    "min", "max", "abs", "fabs", "sqrt", "isnan", "power2",
}  # fmt: skip


def _with_flag_for_effects(body: Sequence[Statement], local: Set[str], flag: Var) -> Iterator[Statement]:
    """Yield a block that only computes its own variables, and sets `flag` where it would do anything else."""
    sets_flag = Assign(flag, Op("|", (flag, const(1, flag.dtype)), flag.dtype))
    for statement in body:
        if isinstance(statement, If):
            arms = (tuple(_with_flag_for_effects(arm, local, flag)) for arm in (statement.body, statement.otherwise))
            yield If(statement.condition, *arms)
        elif isinstance(statement, Let) or (isinstance(statement, Assign) and name_of(statement.target) in local):
            yield statement
        else:
            yield sets_flag
            return


def _may_speculate(value: Value, changing: Set[str]) -> bool:
    """Return whether a value may be computed for an iteration that would not have got to it."""
    if isinstance(value, Load):
        is_affine = all(isinstance(axis, Index) for axis in value.index)
        return is_affine and changing.isdisjoint(names_in(*value.index)) and value.dtype.kind in "biuf"
    return not isinstance(value, Op) or value.name in _EXACT_OPERATIONS


def _stays_inside(loads: Iterable[Load], loop: str, ends: Sequence[Expr]) -> Iterator[Expr]:
    """Yield the conditions that some loads are in bounds for a whole block. An exit may be all that keeps them so."""
    for load in loads:
        for axis, extent in zip(load.index, load.buffer.shape, strict=True):
            for end in ends:
                index = simplify(substitute(index_expr(axis), {loop: end}))
                yield from (compare(index, ">=", 0), compare(index, "<", extent))


def _in_blocks(loop: For, has_all_extents: Set[str]) -> For | None:
    """Return an innermost loop as one that skips blocks, if it is a search."""
    exits = loop.body[:1] if exit_test(loop.body[0]) else ()
    body = loop.body[len(exits) :]
    loads = [value for value in values_in(body) if isinstance(value, Load) and loop.name in names_in(value)]
    if not loads or contains(body, Break):
        return None
    flag = Var(f"{loop.name}'passes", np.dtype(f"i{min(8, loads[0].dtype.itemsize)}"))
    local, carried = declared_in(body), changed_in(body) - declared_in(body)
    test = tuple(_with_flag_for_effects(body, local, flag))
    always_passes = isinstance(test[-1], Assign) and test[-1].target == flag
    # Few iterations pass if the first that does ends the loop, or raises the bar for the others.
    is_rare = exits or not carried.isdisjoint(names_used(test))
    tested = [value for value in values_in(test) if isinstance(value, Load)]
    walked = [load for load in tested if load in loads]
    if always_passes or not is_rare or not all(_may_speculate(value, local | carried) for value in values_in(test)):
        return None
    if not walked or any(memory_step(load, loop.name) not in (-1, 1, *SHORT_STEPS) for load in walked):
        return None
    if not all(load.buffer.name in has_all_extents for load in tested):
        return None

    start = p.Variable(f"{loop.name}'block")
    end = add(start, _BLOCK - 1)
    is_whole = compare(start, ">=", add(loop.first, _UNTESTED)), compare(end, "<=", loop.last)
    is_tested = all_of(dict.fromkeys((*is_whole, *_stays_inside(tested, loop.name, (start, end)))))
    vectors = For(loop.name, start, end, 1, test, Tag(TagKind.SIMD), None, True, accumulators=frozenset([flag.name]))
    as_written = replace(loop, first=start, last=p.Min((end, loop.last)))
    block = (
        *exits,
        Let(flag, const(1, flag.dtype)),
        If(condition(is_tested), (Assign(flag, const(0, flag.dtype)), vectors)),
        If(Op("!=", (flag, const(0, flag.dtype)), BOOL), (as_written,)),
    )
    return For(start.name, loop.first, loop.last, _BLOCK, block)


def skip_blocks_of_searches(program: Program, has_all_extents: Set[str]) -> Program:
    """Rewrite each search of unknown length through the arrays `has_all_extents`, whose shapes are known."""
    notes: dict[str, None] = {}

    def visit(body: Iterable[Statement]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and not contains(statement.body, For):
                is_plain = statement.tag == SEQUENTIAL and statement.step == 1 and statement.body and not statement.span
                if blocked := is_plain and _in_blocks(statement, has_all_extents):
                    note = f"{statement.name} is a search, which skips each {_BLOCK} iterations that find nothing"
                    notes[note] = None
                yield blocked or statement
            elif isinstance(statement, For) and statement.tag.is_vector:
                yield statement
            else:
                yield map_blocks(statement, visit)

    return replace(program, body=tuple(visit(program.body)), notes=(*program.notes, *notes))
