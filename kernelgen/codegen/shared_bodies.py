"""Find the copies of a loop's body, so that emitted C prints it once, as a function that the compiler inlines.

A vector loop has a body for whole vectors, and masked copies for the iterations in front of those and behind them.
The shared body is the masked one, with the number of lanes as a parameter. The main loop passes a constant, and the
compiler folds the masks away. Scalar loops share a body if theirs are equal, as those on both borders of a stencil are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    INT64,
    Assign,
    Break,
    CompoundStatement,
    Const,
    Declare,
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
    Verbatim,
    bind,
    contains,
    map_blocks,
    map_statements,
    map_values,
    nested_statements,
    statements_in,
    statements_of,
    values_in,
)
from kernelgen.codegen.streams import streams_in
from kernelgen.codegen.vectors.single_assignment import substituted
from kernelgen.ir.expr import Expr
from kernelgen.ir.tags import TagKind

# As the mask of a Load, an Op on a count: so many lanes from the first on, and at least one.
FIRST_LANES = "first_lanes"
# A body with fewer values than this is shorter than a function and its calls.
_FEWEST_VALUES = 30
# Stands for the mask of all lanes, of any type.
_ALL = Var("'all", INT64)


@dataclass(frozen=True)
class SharedBody:
    """The statements of a function. `inputs` are the integers that each call gives; the first is the loop's."""

    inputs: tuple[str, ...]
    statements: tuple[Statement, ...]


@dataclass(frozen=True)
class BodyCall(CompoundStatement):
    """A block that may be printed as a call. It keeps its own statements, so that analyses need not know of this."""

    shared: SharedBody
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class _Edge:
    """The masked vector at one end of a loop: `count` iterations from `start` on."""

    loop: str
    start: Expr
    mask: Var
    count: Expr
    body: tuple[Statement, ...]


def _edge(statement: Statement) -> _Edge | None:
    match statement:
        case If(_, body, ()) | CompoundStatement(body):
            match body:
                case Let(Var(loop), Index(start)), Let(mask, Op("lanes_below", (Index(count),))), *rest:
                    return _Edge(loop, start, mask, count, tuple(rest)) if mask.name == f"{loop}'mask" else None
    return None


def _is_worth_sharing(body: Sequence[Statement]) -> bool:
    inside = statements_in(body)
    is_rooted = any(isinstance(s, Verbatim) or (isinstance(s, Declare) and (s.pool or s.at)) for s in inside)
    return not is_rooted and len(list(values_in(body))) >= _FEWEST_VALUES


def _folded(value: Value, known: dict[str, Value]) -> Value:
    """Return a value with the `known` variables replaced, and without the masks that then select all lanes."""
    if isinstance(value, Load):
        mask = value.mask and _folded(value.mask, known)
        index = tuple(_folded(axis, known) for axis in value.index)
        return replace(value, index=index, mask=None if mask == _ALL and not value.fields else mask, is_streamed=False)
    if not isinstance(value, Op):
        return substituted(value, known) or value
    args = tuple(_folded(arg, known) for arg in value.args)
    match value.name, args:
        case "splat", (Const("-1"),) if value.dtype.kind == "i":
            return _ALL
        case "cast", (mask,) if mask == _ALL and value.dtype.kind == "i":
            return _ALL
        case "&", (mask, other) if _ALL in args:
            return other if mask == _ALL else mask
        case "blend", (mask, chosen, _) if mask == _ALL:
            return chosen
        case "gather", (*unmasked, mask) if mask == _ALL and len(args) == 4:
            args = tuple(unmasked)
    return replace(value, args=args)


def _normal_form(body: Sequence[Statement], full_mask: Var | None = None) -> tuple[Statement, ...]:
    """Return a form that is equal for bodies which differ only in their local names, once `full_mask` is all ones."""
    known: dict[str, Value] = {full_mask.name: _ALL} if full_mask else {}
    aliases = set()
    for let in statements_of(Let, body):
        value, name = _folded(let.value, known), let.target.name
        if name.startswith("mask'") and (value == _ALL or (isinstance(value, Var) and value.name.startswith("'mask"))):
            known[name] = value
            aliases.add(name)
        elif name not in known:
            stem = "'mask" if name.startswith("mask'") else "'local"
            known[name] = replace(let.target, name=f"{stem}{len(known) - len(aliases) - bool(full_mask)}")
    kept = map_statements(body, lambda s: [] if isinstance(s, Let) and s.target.name in aliases else [s])
    return map_values(kept, lambda value: _folded(value, known))


def _for_any_count(edge: _Edge, whole: Sequence[Statement]) -> SharedBody:
    """Return an edge's body for any number of lanes. It makes the non-temporal stores that `whole` makes."""
    count = p.Variable(f"{edge.loop}'count")
    streamed = {(store.buffer, store.index) for store in streams_in(whole)}

    def counted(value: Value) -> Value | None:
        if not (isinstance(value, Load) and value.mask and not value.fields):
            return None
        if _folded(value.mask, {edge.mask.name: _ALL}) != _ALL or not all(isinstance(k, Index) for k in value.index):
            return None
        return replace(value, mask=Op(FIRST_LANES, (Index(count),), value.mask.dtype, value.lanes))

    def with_stream(statement: Statement) -> Statement:
        match statement:
            case Assign(Load(buffer, index, mask=Op(name)) as target, value) if name == FIRST_LANES:
                return Assign(replace(target, is_streamed=(buffer, index) in streamed), value)
        return statement

    mask = Let(edge.mask, Op("lanes_below", (Index(count),), edge.mask.dtype, edge.mask.lanes), is_constant=True)
    body = tuple(map(with_stream, map_values(edge.body, counted)))
    uses_mask = edge.mask in values_in(body)
    return SharedBody((edge.loop, count.name), (mask, *body) if uses_mask else body)


def _main_loop(statement: Statement, edge: _Edge) -> For | None:
    """Return the loop over whole vectors, if it is `statement` or ends it, and does just what `edge` does."""
    loop = statement.body[-1] if isinstance(statement, CompoundStatement) and statement.body else statement
    if not (isinstance(loop, For) and (loop.name, loop.step) == (edge.loop, edge.mask.lanes)):
        return None
    _, body = _split_prefetches(loop)
    return loop if _normal_form(body) == _normal_form(edge.body, edge.mask) else None


def _split_prefetches(loop: For) -> tuple[tuple[Statement, ...], tuple[Statement, ...]]:
    """Return the prefetches at the top of a loop's body, and the rest."""
    start = next((k for k, statement in enumerate(loop.body) if not isinstance(statement, Prefetch)), 0)
    return loop.body[:start], loop.body[start:]


def _with_shared_vectors(block: Sequence[Statement]) -> tuple[Statement, ...]:
    """Share the body of each vector loop that stands directly in a block."""
    edited = list(block)

    def call_edge(position: int, edge: _Edge, shared: SharedBody) -> None:
        old = edited[position]
        assert isinstance(old, (If, CompoundStatement))
        call = BodyCall(old.body, shared, (edge.start, edge.count))
        edited[position] = replace(old, body=(call,)) if isinstance(old, If) else call

    for k in range(1, len(block)):
        if not ((tail := _edge(block[k])) and _is_worth_sharing(tail.body)):
            continue
        head = _edge(edited[k - 2]) if k > 1 else None
        if head and (head.mask, _normal_form(head.body)) != (tail.mask, _normal_form(tail.body)):
            head = None
        main = _main_loop(around := edited[k - 1], tail)
        if not (head or main):
            continue
        shared = _for_any_count(tail, main.body if main else ())
        call_edge(k, tail, shared)
        if head:
            call_edge(k - 2, head, shared)
        if main:
            prefetches, body = _split_prefetches(main)
            main = replace(main, body=(*prefetches, BodyCall(body, shared, (p.Variable(main.name), main.step))))
            is_wrapped = isinstance(around, CompoundStatement)
            edited[k - 1] = CompoundStatement((*nested_statements(around)[:-1], main)) if is_wrapped else main
    return tuple(edited)


def _scalar_body(statement: Statement) -> SharedBody | None:
    """Return the body of an innermost scalar loop, under the name of the user's loop, if it could be shared."""
    if not isinstance(statement, For) or statement.step != 1 or statement.tag.kind is TagKind.GROUP:
        return None
    if contains(statement.body, (For, Break, BodyCall)):
        return None
    if not _is_worth_sharing(statement.body):
        return None
    name = statement.name.removesuffix("'one")
    return SharedBody((name,), bind(statement.body, {statement.name: p.Variable(name)}))


def _with_shared_scalars(body: Sequence[Statement]) -> tuple[Statement, ...]:
    def loops_in(block: Iterable[Statement]) -> Iterator[For]:
        for statement in block:
            if not isinstance(statement, BodyCall):
                yield from [statement] if isinstance(statement, For) else ()
                yield from loops_in(nested_statements(statement))

    counts = Counter(filter(None, map(_scalar_body, loops_in(body))))

    def edit(loop: Statement) -> Iterable[Statement]:
        shared = _scalar_body(loop)
        if not (shared and counts[shared] > 1 and isinstance(loop, For)):
            return [loop]
        return [replace(loop, body=(BodyCall(loop.body, shared, (p.Variable(loop.name),)),))]

    return map_statements(body, edit) if max(counts.values(), default=0) > 1 else tuple(body)


def with_shared_bodies(program: Program) -> Program:
    """Mark the copies of each long body as calls of one function. No pass may change the statements after this."""

    if program.options.is_plain:
        return program
    body = map_statements(program.body, lambda statement: [map_blocks(statement, _with_shared_vectors)])
    return replace(program, body=_with_shared_scalars(_with_shared_vectors(body)))
