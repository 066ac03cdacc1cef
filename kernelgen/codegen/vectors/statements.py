"""Vectorise statements, with masks in place of the branches and loop exits that differ from lane to lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    Declare,
    DType,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    certain_values,
    condition,
    contains,
    exit_test,
    located,
    name_of,
    names_in,
    names_used,
    operands,
    source_of,
    values_in,
)
from kernelgen.codegen.vectors.complex_parts import PARTS
from kernelgen.codegen.vectors.divergence import Divergence
from kernelgen.codegen.vectors.memory import MemoryVectorizer
from kernelgen.codegen.vectors.neighbours import Neighbours
from kernelgen.codegen.vectors.values import VECTOR_MATH, Masks
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.linear import add, compare, multiply
from kernelgen.ir.tags import SEQUENTIAL

# A branch with more operations than this is skipped when no lane takes it. A shorter one is not worth a misprediction.
_MOST_RUN_IDLY = 150


def _is_worth_skipping(body: Sequence[Statement]) -> bool:
    operations = [value.name for value in values_in(body) if isinstance(value, Op)]
    has_loop = contains(body, For)
    return has_loop or len(operations) > _MOST_RUN_IDLY or not VECTOR_MATH.isdisjoint(operations)


def _any(mask: Value) -> Op:
    return Op("any", (mask,), BOOL)


class Vectorizer(MemoryVectorizer):
    """Rewrites the body of one loop. `block` is the entry point.

    `accumulators` names the arrays that all lanes update, and which have no copy for each.
    """

    def __init__(self, divergence: Divergence, lanes: int, mask_type: DType, accumulators: frozenset[str]) -> None:
        super().__init__(divergence, lanes, mask_type)
        self.accumulators = accumulators
        # For each vector variable of the body, the lanes for which it exists. An assignment in fewer must blend.
        self.declared_under: dict[str, Value | None] = {}
        self.neighbours = Neighbours(divergence.body)
        # For each update that is made together with its neighbour, the two. And the terms of those that wait for it.
        self.paired_with: dict[Assign, tuple[Assign, Assign]] = {}
        self.waiting_terms: dict[Assign, Var] = {}

    def find_neighbours(self, body: Sequence[Statement]) -> None:
        """Pair the loads, and the updates of sums, that a block is sure to make."""
        certain = list(takewhile(lambda statement: not exit_test(statement), body))
        values = (value for each in certain if isinstance(each, (Let, Assign)) for value in certain_values(each.value))
        loads = (v for v in values if isinstance(v, Load))
        self.paired = dict(self.paired)
        for pair in self.neighbours.pairs(loads):
            self.paired |= {load: (pair[0], part) for load, part in zip(pair, PARTS, strict=True)}
        sums = [
            each
            for each in certain
            if isinstance(each, Assign) and name_of(each.target) in self.accumulators
            if isinstance(each.value, Op) and each.value.name == "+" and certain.count(each) == 1
        ]
        updates = {each.target: each for each in sums if isinstance(each.target, Load)}
        pairs = ((updates[low], updates[high]) for low, high in self.neighbours.pairs(updates))
        self.paired_with = {update: pair for pair in pairs for update in pair}

    def block(self, body: Sequence[Statement], masks: Masks) -> tuple[Statement, ...]:
        """Vectorise some statements, and declare in front of each the mask variables that it uses."""
        written: list[Statement] = []
        position, around = 0, (self.paired, self.paired_with)
        self.find_neighbours(body)
        while position < len(body):
            outer, self.pending_masks = self.pending_masks, []
            following = body[position : position + 4]
            if merged := self.interleaved_stores(following, masks) or self.neighbouring_stores(following, masks):
                position, vectorised = position + merged[0], [merged[1]]
            else:
                position, vectorised = position + 1, list(self.statement(body[position], masks))
            written += located(self.with_pending_masks(vectorised), source_of(following[0]))
            self.pending_masks = outer
        self.paired, self.paired_with = around
        return tuple(written)

    def neighbouring_stores(self, body: Sequence[Statement], masks: Masks) -> tuple[int, Statement] | None:
        """Merge the first two statements, if each lane stores them in neighbouring elements. Return 2 and a block."""
        match body[:2]:
            case Assign(Load() as low, first), Assign(Load() as high, second):
                is_plain = low.buffer.name not in self.accumulators | names_in(first, second)
                is_scattered = self.lane_step(low) not in (0, 1, -1)
                if is_plain and is_scattered and (low, high) in self.neighbours.pairs([low, high]):
                    lets = [self.named_vector(value, masks) for value in (first, second)]
                    stores = self.paired_stores(low, [let.target for let in lets], masks, adds=False)
                    return 2, CompoundStatement((*lets, stores))
        return None

    def with_pending_masks(self, statements: list[Statement]) -> list[Statement]:
        needed = names_used(statements)
        for let in reversed(self.pending_masks):
            if let.target.name in needed:
                statements.insert(0, let)
                needed |= names_in(let.value)
        return statements

    def vector_or_mask(self, value: Value, masks: Masks) -> Value:
        return self.mask_of(value, masks) if value.dtype == BOOL else self.vector(value, masks)

    def statement(self, statement: Statement, masks: Masks) -> Iterator[Statement]:
        varying = self.divergence.varying
        match statement:
            case Let(Var(name), value, is_constant) if name in varying:
                self.declared_under[name] = masks.active
                vector = self.vector_or_mask(value, masks)
                yield Let(Var(name, vector.dtype, self.lanes), vector, is_constant)
            case Let(target, value):
                self.declared_under[target.name] = masks.active
                yield replace(statement, value=self.uniform(value, masks))
            case Assign(Var(name), value) if name in varying:
                vector = self.vector_or_mask(value, masks)
                variable = Var(name, vector.dtype, self.lanes)
                if masks.active != self.declared_under.get(name) and (
                    mask := self.mask_for(masks.active, vector.dtype)
                ):
                    vector = self.op("blend", vector.dtype, mask, vector, variable)
                yield Assign(variable, vector)
            case Assign(Var(name) as target, value) if name in self.declared_under:
                yield Assign(target, self.uniform(value, masks))
            case Assign(_, update) if statement in self.paired_with:
                # The order of a sum's terms is free, so the first of the two can wait for the second.
                let, pair = self.named_vector(operands(update)[1], masks), self.paired_with[statement]
                self.waiting_terms[statement] = let.target
                yield let
                if all(each in self.waiting_terms for each in pair):
                    yield self.paired_stores(pair[0].target, list(map(self.waiting_terms.pop, pair)), masks, adds=True)
            case Assign(target, Op(operation) as update) if name_of(target) in self.accumulators:
                term = self.stored_vector(operands(update)[1], masks)
                yield self.lane_by_lane_store(statement, term, masks, operation)
            case Assign(target, value):
                yield self.store(target, value, masks)
            case Atomic(_, _, value):
                yield self.lane_by_lane_store(statement, self.stored_vector(value, masks), masks)
            case If(test, then, otherwise) if not self.varies(test):
                yield If(self.uniform(test, masks), self.block(then, masks), self.block(otherwise, masks))
            case If(test, then, otherwise):
                truth = self.mask_of(test, masks)
                truth = self.named_mask(truth) if otherwise or not then else truth
                yield from self.branch(then, self.masks_if(masks, test, truth))
                if otherwise:
                    yield from self.branch(otherwise, self.masks_unless(masks, test, truth))
            case For():
                yield from self.loop(statement, masks)
            case CompoundStatement(body):
                yield CompoundStatement(self.block(body, masks))
            case _:
                assert isinstance(statement, (Break, Declare))
                yield statement

    def branch(self, body: Sequence[Statement], masks: Masks) -> Sequence[Statement]:
        """Vectorise statements that only some lanes run."""
        assert masks.active
        if not _is_worth_skipping(body):
            return self.block(body, masks)
        return [If(_any(masks.active), self.block(body, replace(masks, nonempty=masks.active)))]

    def loop(self, loop: For, masks: Masks) -> Iterator[Statement]:
        """Vectorise an inner loop. It runs until the last lane has left it."""
        confined = self.divergence.confined_to(loop)
        loop = replace(loop, tag=SEQUENTIAL if loop.tag.is_parallel else loop.tag, is_independent=False)
        if not self.divergence.has_divergent_end(loop):
            yield replace(loop, body=self.block(loop.body, masks), disjoint_buffers=frozenset())
            return
        if self.divergence.has_varying_range(loop):
            loop = self.with_exit_for_bounds(loop)

        running = Var(f"{loop.name}'running{next(self.numbers)}", self.mask_type, self.lanes)
        yield Let(running, self.active_lanes(masks, self.mask_type))
        outer, self.pending_masks = self.pending_masks, []
        # The masks must be constants.
        still = Var(f"mask'{next(self.numbers)}", self.mask_type, self.lanes)
        body: list[Statement] = [Let(still, running, is_constant=True)]
        inside = replace(masks, active=still, nonempty=None)
        if any(isinstance(test, Index) and self.varies(test) for test in map(exit_test, loop.body)):
            inside = replace(inside, in_bounds=still)

        last_exit = max(k for k, statement in enumerate(loop.body) if exit_test(statement))
        for statement in loop.body[: last_exit + 1]:
            # A lane that has left does not care what becomes of the variables that only the loop reads.
            self.declared_under |= dict.fromkeys(confined, inside.active)
            if not (test := exit_test(statement)):
                body += self.block([statement], inside)
                continue
            inside = self.masks_unless(inside, test, self.mask_of(test, inside))
            assert inside.active
            leave = If(Op("not", (_any(inside.active),), BOOL), (Break(),))
            body += self.with_pending_masks([Assign(running, inside.active), leave])
            self.pending_masks, inside = [], replace(inside, nonempty=inside.active)
        self.declared_under |= dict.fromkeys(confined, inside.active)
        body += self.block(loop.body[last_exit + 1 :], inside)
        self.pending_masks = outer
        yield replace(loop, body=tuple(body), is_never_empty=False, disjoint_buffers=frozenset())

    def with_exit_for_bounds(self, loop: For) -> For:
        """Return a loop whose bounds differ between lanes as an endless one, which each lane leaves at its own end."""
        variable = p.Variable(loop.name)
        leave = If(condition(compare(variable, ">", loop.last)), (Break(),))
        if loop.name not in self.divergence.varying:
            return For(loop.name, loop.first, ENDLESS - 1, loop.step, (leave, *loop.body))
        counter = p.Variable(f"{loop.name}'step")
        position = Let(Var(loop.name, INT64), Index(add(loop.first, multiply(loop.step, counter))), is_constant=True)
        return For(counter.name, 0, ENDLESS - 1, 1, (position, leave, *loop.body))
