"""Loops as blocks of the graph. Short loops over tuples are unrolled, and a generator is inlined around the body."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from kernelgen.frontend.python.building import calls, comprehensions, expressions, statements
from kernelgen.frontend.python.building.builder import GraphBuilder
from kernelgen.frontend.python.callees import Callee, JumpTargets
from kernelgen.frontend.python.graph import BasicBlock, GraphOp, OpKind, Unsupported, spelling
from kernelgen.frontend.python.markers import prange
from kernelgen.frontend.python.numba_objects import is_numbas_prange
from kernelgen.frontend.python.source import is_generator

# A loop over a tuple display of up to this many items is unrolled, so that they may differ in type.
_MOST_ITEMS_UNROLLED = 4
# So is a loop over up to this many indices of a constant tuple.
_MOST_INDICES_UNROLLED = 32

# Builds one iteration. It takes the name of the item, and the block to which `continue` goes.
LoopBody = Callable[[str, BasicBlock], None]


def build(builder: GraphBuilder, node: ast.While | ast.For) -> None:
    """Build a loop statement with its `else` clause."""
    end = BasicBlock()
    if isinstance(node, ast.While):
        _while(builder, node, end)
    else:
        _for(builder, node, end)
    statements.build_all(builder, node.orelse)
    builder.fall_into(end)


def _statements(builder: GraphBuilder, body: list[ast.stmt], targets: JumpTargets) -> None:
    builder.frame.jumps.append(targets)
    statements.build_all(builder, body)
    builder.frame.jumps.pop()


def _while(builder: GraphBuilder, node: ast.While, end: BasicBlock) -> None:
    body, latch, after = BasicBlock(), BasicBlock(), BasicBlock()
    builder.open_loop(node, "while_step", is_counted=False)
    expressions.build_condition(builder, node.test, body, after)
    builder.start(body)
    _statements(builder, node.body, JumpTargets(latch, end))
    builder.fall_into(latch)
    builder.close_loop(after)


def _for(builder: GraphBuilder, node: ast.For, end: BasicBlock) -> None:
    frame, was_in_prange = builder.frame, builder.is_in_prange

    def body(item: str, latch: BasicBlock) -> None:
        # The item may come from a generator, whose frame is then the current one.
        producer, builder.frame = builder.frame, frame
        builder.is_in_prange |= "prange" in ast.unparse(node.iter)
        try:
            expressions.assign(builder, node.target, item)
        except Unsupported as reason:
            builder.refuse(reason, node.target)
        _statements(builder, node.body, JumpTargets(latch, end))
        builder.frame, builder.is_in_prange = producer, was_in_prange

    match node.iter:
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function):
            if is_numbas_prange(expressions.static_value_as_written(builder, function)):
                builder.graph.numba_pranges.add(frame.source.place(node.iter))
    indices = None if builder.is_for_host else _indices_to_unroll(builder, node)
    if indices is None:
        names = [inner.id for inner in ast.walk(node.target) if isinstance(inner, ast.Name)]
        iterate(builder, _without_promise(builder, node.iter), names[0] if names else "item", body, statement=node)
    else:
        for index in indices:
            _iteration(builder, builder.constant(index, node.iter), body)


def _without_promise(builder: GraphBuilder, node: ast.expr) -> ast.expr:
    """Return a call of `prange` without its `assume_independent`, which the graph records. Others stay as they are."""
    match node:
        case ast.Call(function, args, [ast.keyword("assume_independent", value)]):
            if expressions.static_value(builder, function) is prange:
                if not (isinstance(value, ast.Constant) and isinstance(value.value, bool)):
                    raise Unsupported("assume_independent must be written as True or False")
                if value.value:
                    builder.graph.vouched_pranges.add(builder.frame.source.place(node))
                return ast.copy_location(ast.Call(function, args, []), node)
    return node


def _indices_to_unroll(builder: GraphBuilder, node: ast.For) -> range | None:
    """Return the values of a short loop over a constant range whose variable indexes a constant tuple, or None."""
    match node:
        case ast.For(ast.Name(name), ast.Call(function, bounds, [])):
            if expressions.static_value(builder, function) is not range:
                return None
            if not _indexes_constant_tuple(builder, node, name) or len(bounds) not in (1, 2):
                return None
            values = [_constant_bound(builder, bound) for bound in bounds]
            integers = [value for value in values if type(value) is int]
            if len(integers) == len(values) and not range(*integers)[_MOST_INDICES_UNROLLED:]:
                return range(*integers)
    return None


def _indexes_constant_tuple(builder: GraphBuilder, loop: ast.For, variable: str) -> bool:
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(ast.Name() as base, ast.Name(index)) if index == variable:
                if isinstance(expressions.static_value(builder, base), (tuple, list)):
                    return True
    return False


def _constant_bound(builder: GraphBuilder, bound: ast.expr) -> object:
    """Return the value of a literal, a static name, or `len` of a constant tuple. Other bounds give no int."""
    match bound:
        case ast.Call(function, [operand]) if expressions.static_value(builder, function) is len:
            items = expressions.static_value(builder, operand)
            return len(items) if isinstance(items, (tuple, list)) else None
        case ast.Constant(value):
            return value
    return expressions.static_value(builder, bound)


def _iteration(builder: GraphBuilder, item: str, body: LoopBody) -> None:
    latch = BasicBlock()
    body(item, latch)
    builder.fall_into(latch)


def generator_called(builder: GraphBuilder, node: ast.expr) -> Callee | None:
    callee = calls.resolve(builder, node) if isinstance(node, ast.Call) else None
    return callee if callee and is_generator(callee.definition) else None


def iterate(builder: GraphBuilder, node: ast.expr, name: str, body: LoopBody, statement: ast.For | None = None) -> None:
    """Build a loop that runs `body` for each item of the expression `node`. The kernel's loop is named after `name`."""
    if isinstance(node, ast.Call):
        if generator := generator_called(builder, node):
            calls.call_function(builder, generator, node, lambda item: _iteration(builder, item, body))
            return
        is_enumerate = expressions.static_value(builder, node.func) is enumerate
        if is_enumerate and node.args and generator_called(builder, node.args[0]):
            _enumerate_generator(builder, node, name, body)
            return
    if builder.is_for_host and isinstance(node, ast.GeneratorExp):
        element = node.elt
        comprehensions.each_iteration(
            builder, node.generators, lambda: _iteration(builder, expressions.build(builder, element), body)
        )
    elif not builder.is_for_host and isinstance(node, (ast.Tuple, ast.List)) and len(node.elts) <= _MOST_ITEMS_UNROLLED:
        items = [builder.copy(value, node) for value in expressions.build_all(builder, node.elts)]
        for item in items:
            _iteration(builder, item, body)
    else:
        _counted_loop(builder, node, name, body, statement)


def _enumerate_generator(builder: GraphBuilder, node: ast.Call, name: str, body: LoopBody) -> None:
    """Build a loop over `enumerate(generator(...))`, with a counter of its own."""
    starts = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
    counter = builder.copy(expressions.build(builder, starts[0]) if starts else builder.constant(0, node), node)
    frame = builder.frame

    def numbered_body(item: str, latch: BasicBlock) -> None:
        producer, builder.frame = builder.frame, frame
        pair = builder.emit(OpKind.TUPLE, node, counter, item, detail=tuple)
        builder.copy(builder.call(operator.add, node, counter, builder.constant(1, node)), node, counter)
        builder.frame = producer
        body(pair, latch)

    iterate(builder, node.args[0], name, numbered_body)


def _counted_loop(builder: GraphBuilder, node: ast.expr, name: str, body: LoopBody, statement: ast.For | None) -> None:
    sequence = builder.call(iter, node, expressions.build(builder, node))
    header, first, after = builder.open_loop(node, name, is_counted=True), BasicBlock(), BasicBlock()
    if header.loop and len(builder.active_calls) == 1:
        header.loop.statement = statement
    header.test = GraphOp(OpKind.NEXT, None, (sequence,), builder.frame.source.place(node))
    header.link(first)
    header.link(after)
    builder.start(first)
    item = builder.emit(OpKind.ITEM, node, sequence)
    _iteration(builder, item, body)
    # The body starts by assigning the item to the loop's target.
    assignment = next((op for op in first.ops if op.kind is OpKind.COPY and op.args == (item,)), None)
    if header.loop and assignment:
        header.loop.variable = spelling(assignment.result or "")
    builder.close_loop(after)
