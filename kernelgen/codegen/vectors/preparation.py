"""Simplify a loop as scalar code, so that more of it can be done on whole vectors."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from typing import cast

import pymbolic.primitives as p

from kernelgen.codegen.checks import INDEX_CHECKS, has_checks
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Assign,
    Break,
    Buffer,
    Const,
    Declare,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    Trace,
    Value,
    Var,
    Verbatim,
    certain_values,
    changed_in,
    const,
    contains,
    declared_in,
    foreign_calls,
    has_group_loops,
    map_statements,
    map_values,
    names_in,
    operands,
    own_values,
    rewrite_value,
    statements_in,
    statements_of,
    subvalues,
    values_in,
)
from kernelgen.codegen.unroll import unrolled
from kernelgen.codegen.vectors.divergence import LANE, Divergence
from kernelgen.codegen.vectors.memory import SHORT_STEPS
from kernelgen.codegen.vectors.values import VECTOR_MATH
from kernelgen.ir.linear import multiply

# In bytes, for all lanes' copies of a loop's private arrays. They are on the stack.
MOST_PRIVATE_BYTES = 16 * 1024


def private_bytes(loop: For) -> float:
    """Return the size of the arrays that each iteration of a loop has to itself. It is infinite unless constant."""
    arrays = statements_of(Declare, loop.body)
    sizes = ((each.buffer.dtype.itemsize, *each.buffer.shape) for each in arrays)
    if any(each.pool for each in arrays):
        return math.inf
    return sum(math.prod(n for n in size if isinstance(n, int)) for size in sizes)


def obstacle(loop: For) -> str | None:
    """Return the reason why a loop cannot be vectorised, if there is one."""
    values = list(values_in(loop.body))
    if loop.step != 1:
        return "its domain has a stride"
    if contains(loop.body, Trace):
        return "it prints"
    if contains(loop.body, Verbatim) or foreign_calls(values):
        return "it has C code of the user's"
    if any(isinstance(value, Load) and value.buffer.dtype.kind == "V" for value in values):
        return "it has structs"
    if has_group_loops(loop.body):
        return "it has threads inside"
    return "its private arrays may be large" if 2 * private_bytes(loop) > MOST_PRIVATE_BYTES else None


def with_unrolled_inner_loops(loop: For) -> For:
    def edit(inner: Statement) -> Iterable[Statement]:
        return unrolled(inner) if isinstance(inner, For) and inner.tag.is_unrolled and inner.span else [inner]

    return replace(loop, body=map_statements(loop.body, edit))


def _is_costly(value: Value) -> bool:
    if isinstance(value, Load):
        return not all(isinstance(axis, Index) for axis in value.index)
    return isinstance(value, Op) and value.name in (*VECTOR_MATH, *INDEX_CHECKS)


def with_shared_values(loop: For) -> For:
    """Compute each math function, index check and gather once where a block repeats it. The C compiler would not."""
    numbers = itertools.count()

    def block(body: Sequence[Statement], known: dict[Value, Value]) -> Iterator[Statement]:
        repeats = Counter(filter(_is_costly, values_in(body)))
        for statement in body:
            if isinstance(statement, (Let, Assign)):
                for part in filter(_is_costly, certain_values(statement.value)):
                    if repeats[part] > 1 and part not in known and part != statement.target:
                        variable = Var(f"shared'{next(numbers)}", part.dtype)
                        yield Let(variable, rewrite_value(part, known.get), is_constant=True)
                        known[part] = variable
                statement = replace(statement, value=rewrite_value(statement.value, known.get))
            changed = changed_in([statement])
            known = {part: variable for part, variable in known.items() if changed.isdisjoint(names_in(part))}
            if isinstance(statement, If):
                statement = replace(statement, otherwise=tuple(block(statement.otherwise, dict(known))))
            if isinstance(statement, (If, For)):
                statement = replace(statement, body=tuple(block(statement.body, dict(known))))
            yield statement

    return replace(loop, body=tuple(block(loop.body, {})))


def _only_stores(arm: Sequence[Statement]) -> list[Load]:
    """Return the affine elements that a branch is sure to store, in arrays that it accesses nowhere else."""
    accesses = Counter(value.buffer.name for value in values_in(arm) if isinstance(value, Load))
    targets = (statement.target for statement in arm if isinstance(statement, Assign))
    stores = (target for target in targets if isinstance(target, Load) and accesses[target.buffer.name] == 1)
    return [store for store in stores if store.dtype.kind in "fiu" and not store.fields and not _is_costly(store)]


def with_stores_behind_branches(loop: For) -> For:
    """Store an element once, behind an `if` whose arms both store it. A blend costs less than two masked stores."""
    numbers = itertools.count()

    def edit(branch: Statement) -> Iterable[Statement]:
        if not isinstance(branch, If) or contains([branch], Break):
            return [branch]
        changed, in_other_arm = changed_in([branch]), _only_stores(branch.otherwise)
        variables: dict[Value, Var] = {}
        stores = []
        for store in _only_stores(branch.body):
            index_names = names_in(*store.index)
            if store in in_other_arm and loop.name in index_names and changed.isdisjoint(index_names):
                variables[store] = Var(f"{store.buffer.name}'chosen{next(numbers)}", store.dtype)
                stores.append(Assign(store, variables[store]))
        if not stores:
            return [branch]
        arms = (map_values(arm, variables.get) for arm in (branch.body, branch.otherwise))
        return [*(Let(each, const(0, each.dtype)) for each in variables.values()), If(branch.condition, *arms), *stores]

    return replace(loop, body=map_statements(loop.body, edit))


def with_stores_together(loop: For) -> For:
    """Move a body's few stores to one array down to the last of them, where they may fill whole vectors together."""
    body, declared = list(loop.body), declared_in(loop.body)
    if contains(body, Break):
        return loop
    places: dict[str, list[int]] = defaultdict(list)
    for k, statement in enumerate(body):
        target = statement.target if isinstance(statement, Assign) else None
        if isinstance(target, Load) and declared.isdisjoint(names_in(target)) and not _is_costly(target):
            places[target.buffer.name].append(k)
    accesses = Counter(value.buffer.name for value in values_in(body) if isinstance(value, Load))
    blocks = [[statement] for statement in body]
    for name, found in places.items():
        if len(found) in SHORT_STEPS and accesses[name] == len(found) and found[-1] - found[0] >= len(found):
            for k in found:
                store = cast("Assign", body[k])
                value = Var(f"{name}'stored{k}", store.value.dtype)
                blocks[k][0] = Let(value, store.value, is_constant=True)
                blocks[found[-1]].append(replace(store, value=value))
    return replace(loop, body=tuple(itertools.chain.from_iterable(blocks)))


def without_invariants(loop: For) -> tuple[list[Statement], For]:
    """Move in front of a loop the constants, divisions and math functions that are the same in all its iterations.

    Those with loads or checks move only from the top of the body, and the caller must see that the loop is not empty.
    """
    changing = changed_in([loop])
    hoisted: dict[Value, Let] = {}

    def costly(value: Value) -> Value | None:
        if not (
            isinstance(value, Op) and value.name in ("//", "%", *VECTOR_MATH) and changing.isdisjoint(names_in(value))
        ):
            return None
        if has_checks(value) or any(isinstance(part, Load) for part in subvalues(value)):
            return None
        variable = Var(f"{loop.name}'fixed{len(hoisted)}", value.dtype)
        return hoisted.setdefault(value, Let(variable, value, is_constant=True)).target

    body: list[Statement] = []
    for statement in loop.body:
        if isinstance(statement, Let) and statement.is_constant and changing.isdisjoint(names_in(statement.value)):
            changing.remove(statement.target.name)
            hoisted[statement.target] = statement
        else:
            body += map_values([statement], costly)
    return list(hoisted.values()), replace(loop, body=tuple(body))


def with_array_for_each_lane(body: Sequence[Statement], lanes: int) -> tuple[Statement, ...]:
    """Give the arrays that a body declares a last axis for the lanes."""
    widened: dict[str, Buffer] = {}

    def declare(statement: Statement) -> Iterable[Statement]:
        if not isinstance(statement, Declare):
            return [statement]
        buffer = statement.buffer
        strides = (*(multiply(stride, lanes) for stride in buffer.strides), 1)
        widened[buffer.name] = replace(buffer, shape=(*buffer.shape, lanes), strides=strides)
        return [Declare(widened[buffer.name])]

    def access(value: Value) -> Value | None:
        if not (isinstance(value, Load) and value.buffer.name in widened):
            return None
        index = (*(rewrite_value(axis, access) for axis in value.index), Index(p.Variable(LANE)))
        return replace(value, buffer=widened[value.buffer.name], index=index)

    body = map_statements(body, declare)
    return map_values(body, access) if widened else body


def widest_element(loop: For, divergence: Divergence, sums: Set[str]) -> int:
    """Return the size in bytes of the largest element that a loop would hold in a vector.

    The accumulators `sums` do not count, since a sum of wide vectors is as quick as one of their parts.
    """

    def sizes(value: Value, is_index: bool) -> Iterator[int]:
        if not (divergence.differs(value) or isinstance(value, Const)):
            return
        if is_index and divergence.step_of(value) is not None:
            return
        if isinstance(value, Index):
            yield INT64.itemsize if value.dtype != BOOL or names_in(value) & divergence.varying else 1
            return
        yield value.dtype.itemsize
        for part in operands(value):
            yield from sizes(part, isinstance(value, Load))

    def sizes_in(statement: Statement) -> Iterator[int]:
        values = own_values(statement)
        if isinstance(statement, Let) and statement.target.name not in divergence.varying:
            return
        if values and isinstance(values[0], Var) and values[0].name in sums:
            term = operands(values[1])[1]
            values = (term.args[0] if isinstance(term, Op) and term.name == "cast" else term,)
        for value in values:
            yield from sizes(value, is_index=False)

    return max((size for statement in statements_in(loop.body) for size in sizes_in(statement)), default=1)
