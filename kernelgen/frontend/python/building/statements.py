"""Statements as blocks of the graph."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelgen.frontend.python.building import expressions, functions, loops
from kernelgen.frontend.python.building.builder import GraphBuilder, not_supported
from kernelgen.frontend.python.callees import is_function, parameters_of
from kernelgen.frontend.python.graph import BasicBlock, OpKind, Unsupported
from kernelgen.frontend.python.numba_objects import is_objmode
from kernelgen.frontend.python.operators import IN_PLACE_OPERATORS
from kernelgen.frontend.python.source import Definition, assigned_names


@dataclass(frozen=True)
class Raised:
    """The detail of a RAISE: it makes the exception from its arguments, or from the values that `message` formats."""

    kind: type[BaseException]
    message: Callable[..., str] | None = None

    def __call__(self, *values: object) -> BaseException:
        return self.kind(*values) if self.message is None else self.kind(self.message(*values))


def build_all(builder: GraphBuilder, nodes: Sequence[ast.stmt]) -> None:
    for node in nodes:
        try:
            with builder.nested():
                _build(builder, node)
        except Unsupported as reason:
            builder.refuse(reason, node)


def _build(builder: GraphBuilder, node: ast.stmt) -> None:
    frame = builder.frame
    match node:
        case ast.FunctionDef(name, decorator_list=[]):
            _define_function(builder, name, node, node)
        case ast.Assign([ast.Name(name)], ast.Lambda() as definition):
            _define_function(builder, name, definition, node)
        case ast.Assign([ast.Name(name)], assigned) if _is_alias(builder, name, assigned):
            _assignment(builder, node)
            frame.functions[name] = expressions.static_value(builder, assigned)
        case ast.Assign():
            _assignment(builder, node)
        case ast.AnnAssign(target, _, value) if value:
            expressions.assign(builder, target, expressions.build(builder, value))
        case ast.AugAssign():
            _augmented_assignment(builder, node)
        case ast.If() if builder.is_in_prange and (assignment := _as_min_or_max(node)):
            _assignment(builder, assignment)
        case ast.If():
            _if(builder, node)
        case ast.While() | ast.For():
            loops.build(builder, node)
        case ast.Break():
            builder.jump(frame.jumps[-1].on_break)
        case ast.Continue():
            builder.jump(frame.jumps[-1].on_continue)
        case ast.Return(value):
            assert frame.on_return
            frame.on_return(expressions.build_or_none(builder, value, node), node)
        case ast.Raise(ast.Call(exception, args, []), None):
            _raise(builder, node, expressions.static_value(builder, exception), args)
        case ast.Raise(ast.expr() as exception, None):
            _raise(builder, node, expressions.static_value(builder, exception), [])
        case ast.Assert() if __debug__:
            _assert(builder, node)
        case ast.Expr(ast.Yield(value)) if frame.on_yield:
            frame.on_yield(expressions.build_or_none(builder, value, node))
        case ast.Expr(ast.YieldFrom(sequence)) if on_yield := frame.on_yield:
            loops.iterate(builder, sequence, "item", lambda item, _: on_yield(item))
        case ast.Expr(expression):
            expressions.build(builder, expression)
        case ast.Delete(targets) if builder.is_for_host:
            for deleted in targets:
                _delete(builder, deleted)
        case ast.With([ast.withitem(ast.Call(context) | context, None)], body) if _is_objmode(builder, context):
            build_all(builder, body)
        case ast.Pass() | ast.AnnAssign() | ast.Assert():
            pass
        case _:
            raise not_supported(node)


def _is_objmode(builder: GraphBuilder, context: ast.expr) -> bool:
    return is_objmode(expressions.static_value(builder, context))


def _delete(builder: GraphBuilder, target: ast.expr) -> None:
    match target:
        case ast.Name(name):
            expressions.build_copy(builder, target)
            builder.emit(OpKind.UNDEFINE, target, result=builder.frame.variables[name])
        case ast.Subscript(base, index):
            builder.call(operator.delitem, target, *expressions.build_all(builder, [base, index]))
        case _:
            raise Unsupported("del takes only a variable or a subscript")


def _define_function(builder: GraphBuilder, name: str, definition: Definition, node: ast.stmt) -> None:
    frame = builder.frame
    if assigned_names(frame.source.definition).count(name) > 1:
        raise Unsupported(f"{name!r} is a function here, so it cannot be assigned again")
    frame.functions[name] = functions.nested_function(builder, definition)
    builder.emit(OpKind.CONSTANT, node, detail=frame.functions[name], result=frame.variables[name])


def _is_alias(builder: GraphBuilder, name: str, value: ast.expr) -> bool:
    """Return whether `name = value` names a function, and is the only binding of `name`."""
    if not isinstance(value, (ast.Name, ast.Attribute)):
        return False
    definition = builder.frame.source.definition
    bindings = assigned_names(definition) + [
        parameter.name for parameter in parameters_of(definition, takes_varargs=True)
    ]
    return bindings.count(name) == 1 and is_function(expressions.static_value(builder, value))


def _assignment(builder: GraphBuilder, node: ast.Assign) -> None:
    value = expressions.build(builder, node.value)
    if len(node.targets) > 1 or expressions.may_assign(node.targets):
        value = builder.copy(value, node)
    for target in node.targets:
        expressions.assign(builder, target, value)


def _augmented_assignment(builder: GraphBuilder, node: ast.AugAssign) -> None:
    target, update = node.target, IN_PLACE_OPERATORS[type(node.op)]
    if isinstance(target, ast.Subscript):
        base, index = [
            builder.copy(value, target) for value in expressions.build_all(builder, [target.value, target.slice])
        ]
        old = builder.call(operator.getitem, target, base, index)
        new = builder.call(update, node, old, expressions.build(builder, node.value))
        builder.call(operator.setitem, target, base, index, new)
    else:
        new = builder.call(update, node, *expressions.build_all(builder, [target, node.value]))
        expressions.assign(builder, target, new)


def _if(builder: GraphBuilder, node: ast.If) -> None:
    then, otherwise, end = BasicBlock(), BasicBlock(), BasicBlock()
    expressions.build_condition(builder, node.test, then, otherwise)
    for block, body in ((then, node.body), (otherwise, node.orelse)):
        builder.start(block)
        build_all(builder, body)
        builder.block.link(end)
    builder.start(end)


def _can_evaluate_once(value: ast.expr) -> bool:
    """Return whether an expression that is written twice may run just once: it is abs(), or has no call and no `:=`."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "abs":
        return True
    return not any(isinstance(inner, (ast.Call, ast.NamedExpr)) for inner in ast.walk(value))


def _as_min_or_max(node: ast.If) -> ast.Assign | None:
    """Rewrite `if x > m: m = x` as `m = max(m, x)`, which is recognised as a reduction. Other forms give None."""
    match node:
        case ast.If(
            ast.Compare(left, [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() as relation], [right]),
            [ast.Assign([ast.Name(name)], value)],
            [],
        ):
            sides = [ast.unparse(left), ast.unparse(right)]
            if _can_evaluate_once(value) and sorted(sides) == sorted([name, ast.unparse(value)]):
                is_greater = isinstance(relation, (ast.Gt, ast.GtE))
                # A constant, since the user's code may have bound the names `min` and `max` to something else.
                function = ast.Constant(max if is_greater == (sides[1] == name) else min)  # type: ignore[arg-type]
                assignment = ast.Assign([ast.Name(name)], ast.Call(function, [ast.Name(name), value], []))
                return ast.fix_missing_locations(ast.copy_location(assignment, node.body[0]))
    return None


def _assert(builder: GraphBuilder, node: ast.Assert) -> None:
    failed, passed = BasicBlock(), BasicBlock()
    expressions.build_condition(builder, node.test, passed, failed)
    builder.start(failed)
    _raise(builder, node, AssertionError, [node.msg] if node.msg else [])
    builder.start(passed)


def _raise(builder: GraphBuilder, node: ast.stmt, exception: object, args: list[ast.expr]) -> None:
    if isinstance(exception, type) and issubclass(exception, BaseException):
        message, args = _split_message(builder, args)
        builder.emit(OpKind.RAISE, node, *expressions.build_all(builder, args), detail=Raised(exception, message))
    else:
        builder.refuse("raise needs an exception class, as in `raise ValueError(...)`", node)
        # Type inference stops at the refusal, so no exception is ever made from this.
        builder.emit(OpKind.RAISE, node, *expressions.build_all(builder, args), detail=Raised(BaseException))
    builder.jump(None)


def _split_message(builder: GraphBuilder, args: list[ast.expr]) -> tuple[Callable[..., str] | None, list[ast.expr]]:
    """Split an exception's f-string or `%` format into a formatting function and the expressions that it takes.

    Any other arguments come back as they are, with None for the function.
    """
    match args:
        case [ast.JoinedStr() as text]:
            fields: list[ast.expr] = []
            return format_template(text, fields).format, fields
        case [ast.BinOp(left, ast.Mod(), right)]:
            template = left.value if isinstance(left, ast.Constant) else expressions.static_value(builder, left)
            if isinstance(template, str):
                return template.__mod__, [right]
    return None, args


def format_template(piece: ast.expr, fields: list[ast.expr]) -> str:
    """Return an f-string, or a piece of one, as a template for `str.format`. Append its expressions to `fields`."""
    if isinstance(piece, ast.JoinedStr):
        return "".join(format_template(part, fields) for part in piece.values)
    if isinstance(piece, ast.FormattedValue):
        fields.append(piece.value)
        conversion = f"!{chr(piece.conversion)}" if piece.conversion > 0 else ""
        spec = format_template(piece.format_spec, fields) if piece.format_spec else ""
        return f"{{{conversion}:{spec}}}"
    assert isinstance(piece, ast.Constant)
    return str(piece.value).replace("{", "{{").replace("}", "}}")
