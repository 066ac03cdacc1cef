"""Displays and comprehensions of lists, sets and dicts. Only host functions have them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence

from kernelgen.frontend.python.building import expressions, loops
from kernelgen.frontend.python.building.builder import GraphBuilder
from kernelgen.frontend.python.callees import CallFrame
from kernelgen.frontend.python.graph import BasicBlock, Member, OpKind
from kernelgen.frontend.python.host_calls import new_list

_APPEND, _EXTEND, _ADD = (Member(name, is_method=True) for name in ("append", "extend", "add"))
# These take all items of their first argument before they return, so a list can stand for a generator there.
_CONSUMERS = (list, set, dict, sorted, sum, min, max)


def display(builder: GraphBuilder, node: ast.List | ast.Set | ast.Dict) -> str:
    """Build `[a, *b]`, `{a, b}` or `{a: b}`."""
    if isinstance(node, ast.Dict):
        result = builder.call(dict, node)
        for key, value in zip(node.keys, node.values, strict=True):
            if key:
                builder.call(operator.setitem, node, result, *expressions.build_all(builder, [key, value]))
            else:
                builder.call(Member("update", is_method=True), node, result, expressions.build(builder, value))
        return result
    if not any(isinstance(item, ast.Starred) for item in node.elts):
        result = builder.call(new_list, node, *expressions.build_all(builder, node.elts))
    else:
        result = builder.call(new_list, node)
        for item in node.elts:
            method, source = (_EXTEND, item.value) if isinstance(item, ast.Starred) else (_APPEND, item)
            builder.call(method, item, result, expressions.build(builder, source))
    return builder.call(set, node, result) if isinstance(node, ast.Set) else result


def starred_tuple(builder: GraphBuilder, node: ast.Tuple) -> str:
    """Build `(a, *b)` as `() + (a,) + tuple(b)`."""
    result = builder.emit(OpKind.TUPLE, node, detail=tuple)
    for item in node.elts:
        if isinstance(item, ast.Starred):
            part = builder.call(tuple, item, expressions.build(builder, item.value))
        else:
            part = builder.emit(OpKind.TUPLE, item, expressions.build(builder, item), detail=tuple)
        result = builder.call(operator.add, item, result, part)
    return result


def _iterate(builder: GraphBuilder, iterable: ast.expr, frame: CallFrame, body: loops.LoopBody) -> None:
    """Build a loop whose body is in `frame`, even if the items come from a generator with a frame of its own."""

    def in_frame(item: str, latch: BasicBlock) -> None:
        producer, builder.frame = builder.frame, frame
        body(item, latch)
        builder.frame = producer

    loops.iterate(builder, iterable, "item", in_frame)


def each_iteration(builder: GraphBuilder, clauses: Sequence[ast.comprehension], body: Callable[[], None]) -> None:
    """Build the loops and conditions of a comprehension around `body`. Their variables get a frame of their own."""
    outer, suffix = builder.frame, builder.fresh_suffix()
    targets = (node for clause in clauses for node in ast.walk(clause.target))
    variables = {node.id: node.id + suffix for node in targets if isinstance(node, ast.Name)}
    frame = CallFrame(outer.function, outer.source, variables, outer.options, enclosing=outer)
    for variable in variables.values():
        builder.emit(OpKind.UNDEFINE, clauses[0].target, result=variable)

    def build_clause(position: int) -> None:
        clause = clauses[position]

        def iteration(item: str, latch: BasicBlock) -> None:
            expressions.assign(builder, clause.target, item)
            for condition in clause.ifs:
                kept = BasicBlock()
                expressions.build_condition(builder, condition, kept, latch)
                builder.start(kept)
            if position + 1 < len(clauses):
                build_clause(position + 1)
            else:
                body()

        _iterate(builder, clause.iter, frame, iteration)

    # The first iterable is evaluated outside the comprehension's frame.
    build_clause(0)


def comprehension(builder: GraphBuilder, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> str:
    """Build a comprehension. A generator expression gives a list."""
    make = dict if isinstance(node, ast.DictComp) else set if isinstance(node, ast.SetComp) else new_list
    result = builder.call(make, node)

    def add_item() -> None:
        if isinstance(node, ast.DictComp):
            builder.call(operator.setitem, node, result, *expressions.build_all(builder, [node.key, node.value]))
        else:
            builder.call(_ADD if make is set else _APPEND, node, result, expressions.build(builder, node.elt))

    each_iteration(builder, node.generators, add_item)
    return result


def is_lazy(builder: GraphBuilder, node: ast.expr) -> bool:
    """Return whether an expression is a generator expression, or a call of a generator function."""
    return isinstance(node, ast.GeneratorExp) or loops.generator_called(builder, node) is not None


def consume(builder: GraphBuilder, function: object, node: ast.Call) -> str | None:
    """Build a call of a builtin whose first argument `is_lazy`. Return None if it is no builtin that consumes one."""
    if function is any or function is all:
        return _search(builder, node, stops_at=function is any)
    if not any(function is consumer for consumer in _CONSUMERS):
        return None
    items = builder.call(new_list, node)

    def append(item: str, _: BasicBlock) -> None:
        builder.call(_APPEND, node, items, item)

    _iterate(builder, node.args[0], builder.frame, append)
    others = expressions.build_all(builder, [*node.args[1:], *(keyword.value for keyword in node.keywords)])
    return builder.call_as_written(function, node, items, *others)


def _search(builder: GraphBuilder, node: ast.Call, stops_at: bool) -> str:
    """Build `any` or `all`, which stop at the first item whose truth is `stops_at`."""
    result, found, end = builder.fresh_name(), BasicBlock(), BasicBlock()

    def test(item: str, latch: BasicBlock) -> None:
        builder.branch(item, node, *((found, latch) if stops_at else (latch, found)))
        builder.start(BasicBlock())

    _iterate(builder, node.args[0], builder.frame, test)
    builder.copy(builder.constant(not stops_at, node), node, result)
    builder.jump(end)
    builder.start(found)
    builder.copy(builder.constant(stops_at, node), node, result)
    builder.fall_into(end)
    return result
