"""Expressions and assignment targets as operations of the graph. Short circuits become branches."""

from __future__ import annotations

import ast
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from kernelgen.frontend.python.building import calls, comprehensions, functions, statements
from kernelgen.frontend.python.building.builder import RUN_TIME_OBJECTS, UNKNOWN, GraphBuilder, not_supported
from kernelgen.frontend.python.graph import BasicBlock, Member, OpKind, Unsupported
from kernelgen.frontend.python.host_calls import formatted
from kernelgen.frontend.python.numba_objects import counterpart
from kernelgen.frontend.python.operators import OPERATORS


def may_assign(nodes: Sequence[ast.expr]) -> bool:
    """Return whether the expressions contain `:=`, so that a variable which was read before them must be copied."""
    return any(isinstance(inner, ast.NamedExpr) for node in nodes for inner in ast.walk(node))


def static_value(builder: GraphBuilder, node: ast.expr) -> object:
    """Return the Python object that a name, a dotted name or an entry of a dict stands for, or else UNKNOWN.

    What is read from outside the function is watched for changes. A lambda gives its `Callee`, and emits its defaults.
    """
    return counterpart(static_value_as_written(builder, node))


def static_value_as_written(builder: GraphBuilder, node: ast.expr) -> object:
    """Do what `static_value` does, but leave an object of numba's as it is."""
    match node:
        case ast.Constant(value) if callable(value):
            # Only a rewritten statement has a function as a constant.
            return value
        case ast.Lambda():
            return functions.nested_function(builder, node)
        case ast.Name(name):
            if owner := builder.frame.owner(name):
                return owner.functions.get(name, UNKNOWN)
            return builder.watched.free_name(builder.frame.function, name)
        case ast.Attribute(base, attribute):
            holder = static_value(builder, base)
            has_methods = builder.is_for_host and isinstance(holder, (*RUN_TIME_OBJECTS, str, np.ufunc))
            if holder is not UNKNOWN and not (has_methods or isinstance(holder, (np.ndarray, np.generic, list))):
                return builder.watched.attribute(holder, attribute)
        case ast.Subscript(base, ast.Constant(key)):
            mapping = static_value(builder, base)
            # A host function may change a dict, so only a table of functions is constant there.
            if isinstance(mapping, dict) and (not builder.is_for_host or callable(mapping.get(key))):
                return builder.watched.entry(mapping, key)
    return UNKNOWN


def build(builder: GraphBuilder, node: ast.expr) -> str:
    """Emit the operations that compute an expression, and return the name of its value."""
    try:
        with builder.nested():
            return _build(builder, node)
    except Unsupported as reason:
        return builder.refuse(reason, node)


def build_all(builder: GraphBuilder, nodes: Sequence[ast.expr]) -> list[str]:
    """Build expressions from left to right. A value is copied if a later expression may assign to its variable."""
    values = []
    for position, node in enumerate(nodes):
        value = build(builder, node)
        values.append(builder.copy(value, node) if may_assign(nodes[position + 1 :]) else value)
    return values


def build_or_none(builder: GraphBuilder, node: ast.expr | None, parent: ast.AST) -> str:
    """Build an optional part of `parent`. A missing one is None."""
    return build(builder, node) if node else builder.constant(None, parent)


def build_copy(builder: GraphBuilder, node: ast.expr, result: str | None = None) -> str:
    """Build an expression and copy its value to `result`, or to a fresh name that no later assignment changes."""
    return builder.copy(build(builder, node), node, result)


def _build(builder: GraphBuilder, node: ast.expr) -> str:
    if isinstance(node, ast.Name) and (owner := builder.frame.owner(node.id)):
        return builder.read(owner.variables[node.id], node)
    if (static := static_value(builder, node)) is not UNKNOWN:
        return builder.constant(static, node)
    if builder.is_for_host and (value := _build_for_host(builder, node)):
        return value
    match node:
        case ast.Constant(constant):
            return builder.constant(constant, node)
        case ast.Tuple(items):
            return builder.emit(OpKind.TUPLE, node, *build_all(builder, items), detail=tuple)
        case ast.List(items):
            return builder.emit(OpKind.TUPLE, node, *build_all(builder, items), detail=list)
        case ast.BinOp(left, op, right):
            return builder.call(OPERATORS[type(op)], node, *build_all(builder, [left, right]))
        case ast.UnaryOp(op, operand):
            return builder.call(OPERATORS[type(op)], node, build(builder, operand))
        case ast.Subscript(base, index):
            return builder.call(operator.getitem, node, *build_all(builder, [base, index]))
        case ast.Slice(start, stop, step):
            return builder.call(slice, node, *(build_or_none(builder, bound, node) for bound in (start, stop, step)))
        case ast.Attribute(base, name):
            return builder.call(Member(name, is_method=False), node, build(builder, base))
        case ast.Compare(left, [relation], [right]):
            return _comparison(builder, relation, node, *build_all(builder, [left, right]))
        case ast.Compare():
            return _chained_comparison(builder, node)
        case ast.Call():
            return calls.build(builder, node)
        case ast.NamedExpr(target, assigned):
            value = builder.copy(build(builder, assigned), node)
            assign(builder, target, value)
            return value
        case ast.IfExp():
            return _conditional(builder, node)
        case ast.BoolOp():
            return _short_circuit(builder, node)
    raise not_supported(node)


def _build_for_host(builder: GraphBuilder, node: ast.expr) -> str | None:
    """Build an expression that only host functions have, or that means more there. Return None for any other."""
    match node:
        case ast.List() if node not in builder.lists_read_once:
            return comprehensions.display(builder, node)
        case ast.Set() | ast.Dict():
            return comprehensions.display(builder, node)
        case ast.ListComp() | ast.SetComp() | ast.DictComp():
            return comprehensions.comprehension(builder, node)
        case ast.Tuple(items) if any(isinstance(item, ast.Starred) for item in items):
            return comprehensions.starred_tuple(builder, node)
        case ast.JoinedStr():
            fields: list[ast.expr] = []
            template = builder.constant(statements.format_template(node, fields), node)
            return builder.call(formatted, node, template, *build_all(builder, fields))
        case ast.Subscript(_, operand) | ast.Compare(comparators=[operand]):
            mark_read_once(builder, operand)
    return None


def mark_read_once(builder: GraphBuilder, node: ast.expr) -> None:
    """Note that the list displays in an operand are only read, and at once. They need no memory, like tuples."""
    if isinstance(node, (ast.List, ast.Tuple)) and not any(isinstance(item, ast.Starred) for item in node.elts):
        builder.lists_read_once.add(node)
        for item in node.elts:
            mark_read_once(builder, item)


def _comparison(builder: GraphBuilder, relation: ast.cmpop, node: ast.AST, left: str, right: str) -> str:
    if type(relation) in OPERATORS:
        return builder.call(OPERATORS[type(relation)], node, left, right)
    is_contained = builder.call(operator.contains, node, right, left)
    return is_contained if isinstance(relation, ast.In) else builder.call(operator.not_, node, is_contained)


def _comparisons(builder: GraphBuilder, node: ast.Compare) -> Iterator[str]:
    """Yield each comparison of a chain. Each is built on demand, in the block that is current by then."""
    left = build_copy(builder, node.left)
    for relation, comparator in zip(node.ops, node.comparators, strict=True):
        right = build_copy(builder, comparator)
        yield _comparison(builder, relation, node, left, right)
        left = right


def _chained_comparison(builder: GraphBuilder, node: ast.Compare) -> str:
    """Build `a < b < c`. Its value is that of the last comparison to run, which may be NumPy's bool."""
    result, end = builder.fresh_name(), BasicBlock()
    for comparison in _comparisons(builder, node):
        rest = BasicBlock()
        builder.branch(builder.copy(comparison, node, result), node, rest, end)
        builder.start(rest)
    builder.fall_into(end)
    return result


def _conditional(builder: GraphBuilder, node: ast.IfExp) -> str:
    result, then, otherwise, end = builder.fresh_name(), BasicBlock(), BasicBlock(), BasicBlock()
    build_condition(builder, node.test, then, otherwise)
    for block, choice in ((then, node.body), (otherwise, node.orelse)):
        builder.start(block)
        build_copy(builder, choice, result)
        builder.block.link(end)
    builder.start(end)
    return result


def _short_circuit(builder: GraphBuilder, node: ast.BoolOp) -> str:
    """Build `and` or `or` for its value, which is that of the last operand to run."""
    result, end = builder.fresh_name(), BasicBlock()
    for operand in node.values[:-1]:
        build_copy(builder, operand, result)
        rest = BasicBlock()
        if isinstance(node.op, ast.And):
            builder.branch(result, operand, rest, end)
        else:
            builder.branch(result, operand, end, rest)
        builder.start(rest)
    build_copy(builder, node.values[-1], result)
    builder.fall_into(end)
    return result


def build_condition(builder: GraphBuilder, node: ast.expr, then: BasicBlock, otherwise: BasicBlock) -> None:
    """Build an expression for its truth alone: control goes to `then` or to `otherwise`. Neither is started."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            build_condition(builder, operand, otherwise, then)
        case ast.BoolOp(op, operands):
            for operand in operands[:-1]:
                rest = BasicBlock()
                if isinstance(op, ast.And):
                    build_condition(builder, operand, rest, otherwise)
                else:
                    build_condition(builder, operand, then, rest)
                builder.start(rest)
            build_condition(builder, operands[-1], then, otherwise)
        case ast.Compare(ops=relations) if len(relations) > 1:
            for comparison in _comparisons(builder, node):
                rest = BasicBlock()
                builder.branch(comparison, node, rest, otherwise)
                builder.start(rest)
            builder.block.link(then)
        case _:
            builder.branch(build(builder, node), node, then, otherwise)


def assign(builder: GraphBuilder, target: ast.expr, value: str) -> None:
    """Emit the assignment of a value to a variable, to a subscript, or to a tuple of targets."""
    match target:
        case ast.Name(name):
            # In a comprehension, `:=` assigns to a variable of the function around it.
            frame = builder.frame.owner(name) or builder.frame
            dtype = frame.dtypes.get(name)
            kind = OpKind.CONVERT if dtype else OpKind.COPY
            builder.emit(kind, target, value, detail=dtype, result=frame.variables[name])
        case ast.Tuple(targets) | ast.List(targets):
            unpacked = builder.emit(OpKind.UNPACK, target, value, detail=len(targets))
            items = [
                builder.call(operator.getitem, inner, unpacked, builder.constant(position, inner))
                for position, inner in enumerate(targets)
            ]
            for inner, item in zip(targets, items, strict=True):
                assign(builder, inner, item)
        case ast.Subscript(base, index):
            mark_read_once(builder, index)
            builder.call(operator.setitem, target, *build_all(builder, [base, index]), value)
        case ast.Attribute():
            raise Unsupported("assigning to an attribute is not supported")
        case _:
            raise not_supported(target)
