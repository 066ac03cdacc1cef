"""Add up long single-precision sums in blocks, to keep their accuracy.

A float32 accumulator stops growing at 2^24 times its terms, and loses digits long before. So after each block of
terms it is flushed into a subtotal, and after a block of those the subtotal is flushed into a total. A sum that fits
one block gives the same bits as a plain one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    Break,
    CompoundStatement,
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
    Value,
    Var,
    arrays_declared_in,
    bind,
    const,
    contains,
    declared_in,
    guarded,
    map_blocks,
    map_statements,
    name_of,
    names_in,
    nested_statements,
    own_values,
    statements_in,
    statements_of,
    subvalues,
    zero_like,
)
from kernelgen.ir.expr import Expr
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, compare, difference, simplify
from kernelgen.ir.numtype import NumType

BLOCK = 256
SINGLE_PRECISION = (np.dtype(np.float32), np.dtype(np.complex64))
# Loops that add no more terms than this are left alone.
_MOST_PLAIN_TERMS = 4096
# More accumulators than this are the register tile of a product, which has no registers to spare.
_MOST_ACCUMULATORS = 8
_COUNTER = np.dtype(np.int32)

Accumulator = Var | Load


def sum_accumulators(kernel: KernelIR, types: Mapping[str, NumType]) -> set[str]:
    """Return the temporaries that hold single-precision sums whose terms may be regrouped."""
    temporaries = kernel.temporary_variables.values()
    regroupable = {t.name for t in temporaries if t.is_accumulator or t.is_partial_result}
    sums = regroupable.intersection(i.target for i in kernel.instructions if i.accumulates == "sum")
    return {name for name in sums if types[name].dtype in SINGLE_PRECISION}


def _declared_names(loop: For) -> set[str]:
    inner_loops = (each.name for each in statements_of(For, loop.body))
    return {loop.name, *declared_in(loop.body), *inner_loops}


def _invariant_indices(loop: For) -> dict[str, Expr]:
    """Return the index variables that a loop declares with one value throughout, such as the lane's number."""
    values, declared = defaultdict(set), _declared_names(loop)
    for statement in statements_in(loop.body):
        if isinstance(statement, Let):
            values[statement.target.name].add(statement.value if statement.is_constant else statement.target)
        elif isinstance(statement, For):
            values[statement.name].add(Index(p.Variable(statement.name)))
    return {
        name: value.expr
        for name, (value, *others) in values.items()
        if isinstance(value, Index) and not others and declared.isdisjoint(names_in(value))
    }


def _only_added_to(loop: For, names: Collection[str]) -> list[Accumulator]:
    """Return the accumulators among `names` at a loop-invariant place, which the loop uses only to update them."""
    updated: dict[Accumulator, None] = {}
    other_uses = arrays_declared_in(loop.body)
    for statement in statements_in(loop.body):
        used = names_in(*own_values(statement))
        if isinstance(statement, Assign):
            target, name = statement.target, name_of(statement.target)
            # An element that is kept in a register is named like `acc'0`.
            is_sum = name in names or name.rpartition("'")[0] in names
            if is_sum and target in subvalues(statement.value):
                updated[target] = None
                used.remove(name)
        other_uses |= used
    changing = _declared_names(loop) - _invariant_indices(loop).keys()
    # The totals are added to an element behind the loop, where no barrier may follow the last one inside.
    has_barriers = contains(loop.body, (Sync, DeviceCall))
    return [
        each
        for each in updated
        if name_of(each) not in other_uses
        and (isinstance(each, Var) or not (each.mask or has_barriers or changing & names_in(*each.index)))
    ]


def _most_terms(body: Iterable[Statement], accumulator: Accumulator) -> int | None:
    """Return the most terms that some statements add to an accumulator, or None if no constant bounds that."""
    total = 0
    for statement in body:
        inner = _most_terms(nested_statements(statement), accumulator)
        if inner is None:
            return None
        if inner and isinstance(statement, For):
            if statement.span is None:
                return None
            inner *= (statement.span[1] - statement.span[0]) // statement.step + 1
        total += inner
        if isinstance(statement, Assign) and statement.target == accumulator:
            total += 1
    return total


def _is_long(body: Sequence[Statement], accumulators: Iterable[Accumulator]) -> bool:
    """Return whether some statements may add too many terms to one of the accumulators for a plain sum."""
    counts = (_most_terms(body, accumulator) for accumulator in accumulators)
    return any(count is None or count > _MOST_PLAIN_TERMS for count in counts)


def _map_nested(statement: Statement, edit: Callable[[Statement], Statement]) -> Statement:
    """Apply `edit` to each statement directly inside a statement."""
    return map_blocks(statement, lambda block: map(edit, block))


def _plus(left: Value, right: Value) -> Value:
    return Op("+", (left, right), left.dtype, left.lanes)


def _flush(sources: Iterable[Accumulator], targets: Iterable[Var]) -> list[Statement]:
    """Return the statements that add each source to its target and reset it to zero."""
    statements: list[Statement] = []
    for source, target in zip(sources, targets, strict=True):
        statements += [Assign(target, _plus(target, source)), Assign(source, zero_like(source))]
    return statements


def _every(period: int, count: Var, body: Iterable[Statement]) -> list[Statement]:
    """Return the statements that increment `count`, and run `body` and reset it when it reaches `period`."""
    is_due = Op("==", (count, const(period, _COUNTER)), BOOL)
    return [Assign(count, _plus(count, const(1, _COUNTER))), If(is_due, (*body, Assign(count, zero_like(count))))]


class _BlockedSums:
    """The subtotals and totals of some accumulators, in a nest that only adds to them. `stem` makes names unique."""

    def __init__(self, accumulators: Sequence[Accumulator], stem: str = "") -> None:
        self.accumulators = accumulators
        self.subtotals, self.totals = (
            [Var(f"{name_of(each)}{stem}'{word}", each.dtype, each.lanes) for each in accumulators]
            for word in ("subtotal", "total")
        )
        self.blocks, self.terms = (Var(f"{name_of(accumulators[0])}{stem}'{n}", _COUNTER) for n in ("blocks", "terms"))

    def declarations(self) -> list[Statement]:
        return [Let(variable, zero_like(variable)) for variable in (*self.subtotals, *self.totals, self.blocks)]

    def final_sums(self) -> list[Statement]:
        """Return the statements that add the totals and subtotals back to the accumulators."""
        return [
            Assign(accumulator, _plus(total, _plus(subtotal, accumulator)))
            for accumulator, subtotal, total in zip(self.accumulators, self.subtotals, self.totals, strict=True)
        ]

    def end_of_block(self) -> list[Statement]:
        """Return the statements that flush the accumulators, and after every BLOCK blocks the subtotals."""
        return [
            *_flush(self.accumulators, self.subtotals),
            *_every(BLOCK, self.blocks, _flush(self.subtotals, self.totals)),
        ]

    def block_variables(self, loop: Statement) -> CompoundStatement:
        """Return a loop with its sums in blocks, for accumulators that are variables."""
        return CompoundStatement((*self.declarations(), self.with_block_ends(loop), *self.final_sums()))

    def block_element(self, loop: Statement, indices: Mapping[str, Expr]) -> CompoundStatement:
        """Return a loop with its sum in blocks, for an accumulator that is an array element.

        The element may be accessed only under the conditions of its updates, so the terms are counted at each update.
        `indices` are the loop's `_invariant_indices`.
        """
        has_flushed = Var(f"{self.terms.name}'many", BOOL)
        counted = _every(BLOCK, self.terms, (*self.end_of_block(), Assign(has_flushed, const(True, BOOL))))

        def edit(statement: Statement) -> list[Statement]:
            is_update = isinstance(statement, Assign) and statement.target in self.accumulators
            return [statement, *counted] if is_update else [statement]

        starts = (
            *self.declarations(),
            Let(self.terms, zero_like(self.terms)),
            Let(has_flushed, zero_like(has_flushed)),
        )
        return CompoundStatement(
            (*starts, *map_statements([loop], edit), If(has_flushed, bind(self.final_sums(), indices)))
        )

    def with_block_ends(self, loop: Statement) -> Statement:
        """End a block every so many iterations of each long loop in a statement."""
        if not _is_long([loop], self.accumulators):
            return loop
        if not isinstance(loop, For) or loop.tag.is_parallel:
            return _map_nested(loop, self.with_block_ends)
        if _is_long(loop.body, self.accumulators):
            # The inner loops end their own blocks, but they may be too short for that.
            iterations = _MOST_PLAIN_TERMS // BLOCK
        else:
            iterations = max(1, BLOCK // max(_most_terms(loop.body, each) or 1 for each in self.accumulators))
        length, body = iterations * loop.step, tuple(map(self.with_block_ends, loop.body))
        if contains(body, (For, Break, Sync)):
            position = simplify(p.Remainder(difference(p.Variable(loop.name), loop.first), length))
            is_due = compare(position, "==", length - loop.step)
            return replace(loop, body=(*guarded(is_due, self.end_of_block()), *body))
        # An innermost loop is strip-mined, so that it gets no branch.
        first = p.Variable(f"{loop.name}'block")
        strip = replace(loop, first=first, last=p.Min((add(first, length - loop.step), loop.last)), is_never_empty=True)
        earlier_block = guarded(compare(first, ">", loop.first), self.end_of_block())
        return For(first.name, loop.first, loop.last, length, (*earlier_block, strip))


def block_long_sums(program: Program, names: Collection[str]) -> Program:
    """Add up the long sums of a program in blocks. `names` are those of `sum_accumulators`.

    An array of accumulators that an inner loop walks over is left alone.
    """
    notes: list[str] = []

    def edit(statement: Statement, done: frozenset[Accumulator] = frozenset()) -> Statement:
        if not isinstance(statement, For) or statement.tag.is_parallel:
            return _map_nested(statement, lambda inner: edit(inner, done))
        accumulators = [each for each in _only_added_to(statement, names) if each not in done]
        loop = _map_nested(statement, lambda inner: edit(inner, done.union(accumulators)))
        accumulators = [each for each in accumulators if _is_long([statement], [each])]
        if not 0 < len(accumulators) <= _MOST_ACCUMULATORS:
            return loop
        notes.append(f"the single-precision sum over {statement.name} is added up in blocks")
        if variables := [each for each in accumulators if isinstance(each, Var)]:
            loop = _BlockedSums(variables).block_variables(loop)
        for number, element in enumerate(each for each in accumulators if isinstance(each, Load)):
            loop = _BlockedSums([element], f"'element{number}").block_element(loop, _invariant_indices(statement))
        return loop

    if not names:
        return program
    body = tuple(map(edit, program.body))
    return replace(program, body=body, notes=(*program.notes, *dict.fromkeys(notes)))
