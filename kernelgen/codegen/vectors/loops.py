"""Turn a `vec` or `simd` loop into a loop over whole vectors, and masked vectors for the remainder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import rolled
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    LIKELY,
    Assign,
    Atomic,
    Buffer,
    For,
    If,
    Index,
    Let,
    Op,
    Program,
    Statement,
    Value,
    Var,
    arrays_declared_in,
    bind,
    contains,
    declared_in,
    guarded,
    map_blocks,
    scoped,
    statements_of,
    values_in,
)
from kernelgen.codegen.registers import with_iteration_registers
from kernelgen.codegen.streams import outputs_to_stream, streams_in, with_streams
from kernelgen.codegen.unroll import reaches, unrolled
from kernelgen.codegen.values import identity
from kernelgen.codegen.vectors import preparation
from kernelgen.codegen.vectors.accumulators import LaneAccumulator, with_lane_accumulators
from kernelgen.codegen.vectors.complex_parts import (
    Parts,
    complex_obstacle,
    joined,
    parts_of,
    with_split_complex_numbers,
)
from kernelgen.codegen.vectors.device_moves import with_vector_moves
from kernelgen.codegen.vectors.divergence import LANE, Divergence
from kernelgen.codegen.vectors.exits import with_threaded_exits
from kernelgen.codegen.vectors.interior import split_at_borders
from kernelgen.codegen.vectors.interleaving import interleaved
from kernelgen.codegen.vectors.lookahead import gather_prefetches
from kernelgen.codegen.vectors.narrowing import narrowed
from kernelgen.codegen.vectors.preparation import MOST_PRIVATE_BYTES, obstacle, private_bytes, widest_element
from kernelgen.codegen.vectors.single_assignment import with_constants
from kernelgen.codegen.vectors.speculation import side_exit, speculated
from kernelgen.codegen.vectors.statements import Vectorizer
from kernelgen.codegen.vectors.values import VECTOR_MATH, Masks
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import TRUE, add, all_of, compare, difference, simplify
from kernelgen.ir.tags import SEQUENTIAL, TagKind

# A loop of up to this many vectors is written out, so that its elements can stay in registers.
_MOST_VECTORS_UNROLLED, _MOST_VALUES_UNROLLED = 16, 1200
# It stays a loop if its body has at least so many divisions and square roots, and so many values.
_FEWEST_SLOW_OPERATIONS, _FEWEST_VALUES_ROLLED = 2, 30
# On a device, a `vec` loop with nothing to move as a vector is unrolled if it has at most this many iterations.
_MOST_SCALARS_UNROLLED = 64
# So many vectors run side by side through an inner loop that is shorter than this. More would run out of registers.
_INTERLEAVED, _MOST_OPERATIONS_INTERLEAVED = 2, 250


def _vector_body(loop: For, vectorizer: Vectorizer, mask: Value | None) -> tuple[Statement, ...]:
    """Return the body of a loop for one vector of iterations, of which `mask` selects those that exist."""
    body = vectorizer.block(loop.body, Masks(mask, mask, mask))
    return bind(body, {LANE: 0}) if private_bytes(loop) else body


def _speculative_body(
    loop: For, written: For, vectorizer: Vectorizer, streamed: frozenset[Buffer], vector_bytes: int
) -> tuple[Statement, ...] | None:
    """Return the body for a whole vector of a loop that `speculated` has given a side exit, or else None."""
    if not (pieces := side_exit(loop)):
        return None
    first, test, rest = pieces
    fails = Var(f"{loop.name}'fails", BOOL)
    vectorizer.divergence.varying.add(fails.name)
    tested = vectorizer.block([*first, Let(fails, test, is_constant=True)], Masks())
    fast = bind(vectorizer.block(rest, Masks()), {LANE: 0})
    fast = with_streams([*tested, *fast], streamed, vector_bytes)[len(tested) :]
    one, start = p.Variable(f"{loop.name}'one"), p.Variable(loop.name)
    scalar = For(one.name, start, add(start, vectorizer.lanes - 1), 1, bind(rolled(written.body), {loop.name: one}))
    passes = Op("not", (Op("any", (vectorizer.mask_of(fails, Masks()),), BOOL),), BOOL)
    return *tested, If(Op(LIKELY, (passes,), BOOL), fast, (scalar,))


def _unrolled_vectors(loop: For, span: tuple[int, int], vectorizer: Vectorizer) -> Iterator[Statement]:
    """Yield a copy of the vector body for each vector in a loop's span, masked where the bounds may cut it."""
    lanes, start = vectorizer.lanes, p.Variable(loop.name)
    tail = vectorizer.lanes_below(add(difference(loop.last, start), 1))
    low, high = span
    for chunk in range(low, high + 1, lanes):
        mask: Value | None = None if compare(loop.last, ">=", chunk + lanes - 1) == TRUE else tail
        if compare(loop.first, "<=", chunk) != TRUE:
            head = vectorizer.lanes_below(difference(loop.first, start))
            mask = vectorizer.intersect(mask, vectorizer.op("~", head.dtype, head))
        # Some lane must be active, since values that are the same on all are computed regardless.
        is_ordered = TRUE if isinstance(loop.first, int) else compare(loop.first, "<=", loop.last)
        guard = all_of([reaches(loop, chunk, chunk + lanes - 1), is_ordered])
        yield from scoped(guarded(guard, bind(_vector_body(loop, vectorizer, mask), {loop.name: chunk})))


def _waits_for_a_recurrence(body: Sequence[Statement]) -> bool:
    """Return whether a vector body has an inner loop that carries a variable, and too little else for the CPU to do."""
    for loop in statements_of(For, body):
        targets = (statement.target for statement in statements_of(Assign, loop.body))
        local = declared_in(loop.body)
        if any(isinstance(target, Var) and target.lanes > 1 and target.name not in local for target in targets):
            operations = [value.name for value in values_in(loop.body) if isinstance(value, Op)]
            return len(operations) < _MOST_OPERATIONS_INTERLEAVED and not any("gather" in name for name in operations)
    return False


def _has_math(loop: For) -> bool:
    return any(isinstance(value, Op) and value.name in VECTOR_MATH for value in values_in(loop.body))


def _gains_nothing_from_copies(loop: For, lanes: int) -> bool:
    """Return whether a short loop would have many copies of a long body, whose time goes to divisions and roots."""
    values = list(values_in(loop.body))
    slow = sum(isinstance(value, Op) and value.name in ("/", "sqrt") for value in values)
    has_many_vectors = loop.span is not None and loop.span[1] - loop.span[0] >= 2 * lanes
    return has_many_vectors and slow >= _FEWEST_SLOW_OPERATIONS and len(values) >= _FEWEST_VALUES_ROLLED


def _vector_loop(
    loop: For, written: For, vectorizer: Vectorizer, program: Program, streamed: frozenset[Buffer], vector_bytes: int
) -> tuple[Statement, ...]:
    """Return a loop over whole vectors, and its remainder. Stores to `streamed` may be non-temporal.

    The remainder is masked, unless masks would cost more than the scalar code of the loop as it was `written`.
    """
    lanes = vectorizer.lanes
    prologue: list[Statement] = []

    def named(bound: Expr, suffix: str) -> Expr:
        """Put a long bound in a variable, since it is used several times."""
        if not isinstance(bound, (p.Min, p.Max)):
            return bound
        prologue.append(Let(Var(f"{loop.name}'{suffix}", INT64), Index(bound), is_constant=True))
        return p.Variable(f"{loop.name}'{suffix}")

    def masked_body(count: Expr) -> tuple[Statement, ...]:
        mask = Var(f"{loop.name}'mask", vectorizer.mask_type, lanes)
        return Let(mask, vectorizer.lanes_below(count), is_constant=True), *_vector_body(loop, vectorizer, mask)

    def masked_vector(start: Expr, count: Expr, guard: Expr) -> tuple[Statement, ...]:
        if has_scalar_remainder:
            return guarded(guard, [For(loop.name, start, add(start, count, -1), 1, scalar_body, sources=loop.sources)])
        position = Let(Var(loop.name, INT64), Index(start), is_constant=True)
        return scoped(guarded(guard, (position, *masked_body(count))))

    first, stop = named(loop.first, "first"), add(named(loop.last, "last"), 1)
    speculative = _speculative_body(loop, written, vectorizer, streamed, vector_bytes)
    whole = speculative or _vector_body(loop, vectorizer, None)
    # Math functions have other last bits in scalar code.
    has_costly_masks = bool(vectorizer.lane_by_lane) or vectorizer.mask_type.itemsize < 4
    has_scalar_remainder = speculative or (loop.tag.kind is TagKind.SIMD and has_costly_masks and not _has_math(loop))
    is_long = len(list(values_in(loop.body))) > _MOST_VALUES_UNROLLED
    scalar_body = rolled(written.body) if is_long else written.body
    count = _INTERLEAVED
    is_interleaved = not speculative and _waits_for_a_recurrence(whole)
    if is_interleaved and count * private_bytes(replace(loop, body=whole)) <= MOST_PRIVATE_BYTES:
        own = {let.target.name for let in statements_of(Let, whole) if let.target.lanes > 1} | arrays_declared_in(whole)
        own |= vectorizer.divergence.steps.keys() - {loop.name}
        several = interleaved(whole, loop.name, lanes, count, own)
        main = For(loop.name, first, add(stop, -count * lanes), count * lanes, several, sources=loop.sources)
        rest = difference(stop, simplify(p.Remainder(difference(stop, first), count * lanes)))
        remainder = For(loop.name, rest, add(stop, -1), lanes, masked_body(difference(stop, p.Variable(loop.name))))
        return scoped((*prologue, main, *guarded(compare(first, "<", stop), [remainder])))

    whole = whole if contains(whole, For) else with_streams(whole, streamed, vector_bytes)
    whole = (*gather_prefetches(loop, lanes), *whole) if program.options.prefetch_distance else whole
    if stores := streams_in(whole):
        # Non-temporal stores must be aligned, so a masked vector is peeled off the front.
        peeled = p.Variable(f"{loop.name}'head")
        length = Op("lanes_to_alignment", (stores[0], Index(difference(stop, first))), INT64)
        prologue += bind([Let(Var(peeled.name, INT64), length, is_constant=True)], {loop.name: first})
        prologue += masked_vector(first, peeled, compare(peeled, ">", 0))
        first = add(first, peeled)
    left_over = simplify(p.Remainder(difference(stop, first), lanes))
    has_remainder = all_of([compare(first, "<", stop), compare(left_over, "!=", 0)])
    last_vector = masked_vector(difference(stop, left_over), left_over, has_remainder)
    main = For(loop.name, first, add(stop, -lanes), lanes, whole, sources=loop.sources)
    return scoped((*prologue, main, *last_vector))


def _has_complex_numbers_or_atomics(loop: For) -> bool:
    return contains(loop.body, Atomic) or any(value.dtype.kind == "c" for value in values_in(loop.body))


def _for_device(loop: For, notes: list[str]) -> Sequence[Statement]:
    """Lower a loop for a device. `notes` are those of the loops of its name, and may get one more."""
    is_plain = loop.tag.kind is TagKind.VECTOR and not (obstacle(loop) or _has_complex_numbers_or_atomics(loop))
    if is_plain and (moved := with_vector_moves(loop)):
        notes.append(f"{loop.name} loads and stores vectors")
        return moved
    if not notes:
        notes.append(f"{loop.name} is scalar code, with nothing to move as a vector")
    if loop.tag.kind is TagKind.VECTOR and loop.span and loop.span[1] - loop.span[0] < _MOST_SCALARS_UNROLLED:
        return unrolled(loop)
    return [replace(loop, tag=SEQUENTIAL)]


def _real_variables(accumulator: LaneAccumulator) -> tuple[Var, ...]:
    return parts_of(accumulator.variable) if accumulator.variable.dtype.kind == "c" else (accumulator.variable,)


def _folds(variable: Var, operation: str, vectorizer: Vectorizer) -> Iterator[Statement]:
    """Yield the steps of a butterfly, after which every lane of an accumulator has the total of all."""
    vector, distance = replace(variable, lanes=vectorizer.lanes), vectorizer.lanes
    while distance := distance // 2:
        partners = (vectorizer.lane_of(variable, lane ^ distance) for lane in range(vectorizer.lanes))
        swapped = vectorizer.op("pack", vector.dtype, *partners)
        yield Assign(vector, vectorizer.op(operation, vector.dtype, vector, swapped))


def _around_accumulators(
    accumulators: Sequence[LaneAccumulator], vectorizer: Vectorizer, body: Sequence[Statement]
) -> list[Statement]:
    """Return some statements between the start of the lanes' accumulators and the sums of their lanes."""
    starts, totals = list[Statement](), list[Statement]()
    for accumulator in accumulators:
        variables, dtype = _real_variables(accumulator), accumulator.variable.dtype
        neutrals = [identity(accumulator.operation, variables[0].dtype), identity("+", variables[0].dtype)]
        starts += vectorizer.block(list(map(Let, variables, neutrals)), Masks())
        is_folded = dtype.kind in "fiu" and accumulator.operation in ("+", "min", "max")
        totals += _folds(variables[0], accumulator.operation, vectorizer) if is_folded else ()
        lanes = range(1 if is_folded else vectorizer.lanes)
        parts = ([vectorizer.lane_of(each, lane) for each in variables] for lane in lanes)
        totals.append(accumulator.total([joined(Parts(*each), dtype) if each[1:] else each[0] for each in parts]))
    return [*starts, *body, *totals]


class _CpuLowering:
    """Lowers the loops of one program for a CPU."""

    def __init__(self, program: Program, vector_bytes: int) -> None:
        self.program, self.vector_bytes = program, vector_bytes
        self.streamed = outputs_to_stream(program)
        lets = statements_of(Let, program.body)
        self.data = {let.target.name for let in lets if not (let.is_constant and isinstance(let.value, Index))}

    def lower(self, written: For, notes: list[str]) -> Sequence[Statement]:
        """`notes` are those of the loops of its name, and may get one more."""
        loop, accumulators = with_lane_accumulators(with_threaded_exits(preparation.with_unrolled_inner_loops(written)))
        loop = loop if obstacle(loop) else with_iteration_registers(preparation.with_stores_behind_branches(loop))
        private = declared_in(loop.body) | {each.variable.name for each in accumulators}
        if reason := obstacle(loop) or complex_obstacle(loop, private):
            notes.append(f"{loop.name} is scalar code, because {reason}")
            return [replace(written, tag=SEQUENTIAL)]
        loop = with_split_complex_numbers(loop, private, self.program.options.fastmath)
        loop = replace(loop, body=with_constants(loop.body))
        borders = split_at_borders(loop, self.program.integers, self.data)
        if not borders:
            return self._vectors(loop, written, accumulators, notes, "")
        before, interior, after = borders
        first, last = (replace(border, body=written.body) for border in (before, after))
        return [first, *self._vectors(interior, written, accumulators, notes, " between its borders"), last]

    def _vectors(
        self, loop: For, written: For, accumulators: Sequence[LaneAccumulator], notes: list[str], where: str
    ) -> Sequence[Statement]:
        own = {variable.name for each in accumulators for variable in _real_variables(each)}
        may_be_written_out = loop.span and loop.tag.kind is TagKind.VECTOR
        if not may_be_written_out and (fast := speculated(loop, Divergence(loop, own))):
            loop = replace(fast, body=with_constants(fast.body))
        loop = preparation.with_stores_together(loop)
        invariants, loop = preparation.without_invariants(preparation.with_shared_values(loop))
        sums = {each.variable.name for each in accumulators if each.operation == "+"}
        divergence = Divergence(loop, own)
        loop = narrowed(loop, divergence, widest_element(loop, divergence, sums), sums)
        size = widest_element(loop, divergence, sums)

        lanes = self.vector_bytes // size
        if loop.span:
            lanes = max(2, min(lanes, 1 << (loop.span[1] - loop.span[0]).bit_length()))
        while lanes > 2 and lanes * private_bytes(loop) > MOST_PRIVATE_BYTES:
            lanes //= 2
        loop = replace(loop, body=preparation.with_array_for_each_lane(loop.body, lanes))
        vectorizer = Vectorizer(Divergence(loop, own), lanes, np.dtype(f"i{size}"), loop.accumulators)
        most_copies = min(_MOST_VECTORS_UNROLLED, max(2, _MOST_VALUES_UNROLLED // len([None, *values_in(loop.body)])))
        is_short = loop.span and loop.span[1] - loop.span[0] < most_copies * lanes
        is_tile = is_short and loop.tag.kind is TagKind.VECTOR
        if loop.span and is_tile and not _gains_nothing_from_copies(loop, lanes):
            statements = list(_unrolled_vectors(loop, loop.span, vectorizer))
        else:
            streamed = frozenset() if is_tile else self.streamed
            statements = list(_vector_loop(loop, written, vectorizer, self.program, streamed, self.vector_bytes))

        special_cases = {
            "lane by lane": vectorizer.lane_by_lane,
            "past the caches when large": {store.buffer.name for store in streams_in(statements)},
        }
        remarks = "".join(f"; {case}: {', '.join(sorted(names))}" for case, names in special_cases.items() if names)
        # Later copies of a loop are its edges and the steps of its reductions, which are narrower and need no note.
        if remarks or not notes:
            notes.append(f"{loop.name} runs as vectors of {lanes} lanes{where}{remarks}")
        if not (invariants or accumulators):
            return statements
        runs = TRUE if loop.is_never_empty else compare(loop.first, "<=", loop.last)
        return scoped(guarded(runs, (*invariants, *_around_accumulators(accumulators, vectorizer, statements))))


def vectorize(program: Program, vector_bytes: int | None) -> Program:
    """Lower all vector loops. On a device, where `vector_bytes` is None, only loads and stores become vectors."""
    notes: dict[str, list[str]] = defaultdict(list)
    lower = _CpuLowering(program, vector_bytes).lower if vector_bytes else _for_device

    def visit(body: Iterable[Statement]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and statement.tag.is_vector:
                # If it stays scalar, a loop inside it may still become vectors.
                yield from visit(lower(statement, notes[statement.name]))
            else:
                yield map_blocks(statement, visit)

    body = tuple(visit(program.body))
    distinct_notes = dict.fromkeys(note for of_loop in notes.values() for note in of_loop)
    return replace(program, body=body, notes=(*program.notes, *distinct_notes))
