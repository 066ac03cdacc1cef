"""The bodies of functions: that of the function being compiled, and those that are inlined into it."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from kernelgen.frontend.python.building import expressions, statements
from kernelgen.frontend.python.building.builder import UNKNOWN, Argument, GraphBuilder
from kernelgen.frontend.python.callees import (
    Callee,
    CallFrame,
    ReturnHandler,
    YieldHandler,
    callee_of,
    defaults_by_name,
    is_function,
    parameters_of,
)
from kernelgen.frontend.python.graph import BasicBlock, Graph, OpKind, Unsupported, refusal
from kernelgen.frontend.python.inlining import Inlining
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.signatures import Conversion
from kernelgen.frontend.python.source import (
    Definition,
    FunctionSource,
    assigned_names,
    body_nodes,
    is_generator,
    name_of,
)
from kernelgen.frontend.python.watching import Watched


def _refuse_generator(node: Definition) -> None:
    if is_generator(node):
        raise Unsupported("a generator can only be consumed by a `for` loop of a jitted function")


def build_graph(
    function: Jitted | Callee, static_values: Sequence[object], watched: Watched, inlining: Inlining
) -> Graph:
    """Return the graph of a jitted function, or of a callee that is to be a subroutine.

    `static_values` has an entry for each argument. Where that is a function, calls of the parameter are resolved to it.
    """
    is_subroutine = isinstance(function, Callee)
    callee = function if isinstance(function, Callee) else callee_of(function, function.declaration.options, watched)
    assert callee
    node = callee.definition
    try:
        _refuse_generator(node)
        parameters = parameters_of(node)
    except Unsupported as reason:
        raise refusal(reason, callee.source.place(node)) from None

    frame = CallFrame(callee.function, callee.source, {}, callee.options)
    builder = GraphBuilder(callee.function.__code__.co_name.strip("<>"), frame, watched, inlining)

    arguments = {
        parameter.name: Argument(builder.emit(OpKind.ARGUMENT, node, detail=position), static_values[position])
        for position, parameter in enumerate(parameters)
    }
    if is_subroutine:
        # A subroutine has one result, so all its `return` statements join in one.
        builder.leave(inline(builder, callee, arguments), node)
    else:
        builder.graph.uses_cache = callee.options.uses_cache
        _build_body(builder, callee, "", arguments, builder.leave)
    builder.graph.drop_unreachable()
    return builder.graph


def build_host_graph(callee: Callee, passed: Sequence[str], functions: Mapping[str, object], watched: Watched) -> Graph:
    """Return the graph of a host function that is given the parameters `passed`. The others take their defaults.

    `functions` has the parameters that are known to be functions.
    """
    node = callee.definition
    _refuse_generator(node)
    frame = CallFrame(callee.function, callee.source, {}, callee.options)
    builder = GraphBuilder(name_of(node), frame, watched, inlining=None)
    builder.graph.uses_cache = callee.options.uses_cache

    arguments = {}
    for name in (parameter.name for parameter in parameters_of(node, takes_varargs=True)):
        if name in passed:
            value = builder.emit(OpKind.ARGUMENT, node, detail=passed.index(name))
            arguments[name] = Argument(value, functions.get(name, UNKNOWN))
        else:
            arguments[name] = Argument(builder.constant(callee.defaults[name], node), callee.defaults[name])
    values = [argument.value for argument in arguments.values()]
    for position, (name, argument) in enumerate(arguments.items()):
        arguments[name] = argument._replace(value=as_declared(builder, callee, position, node, argument.value, values))
    _build_body(builder, callee, "", arguments, builder.leave)
    builder.graph.drop_unreachable()
    return builder.graph


def nested_function(builder: GraphBuilder, node: Definition) -> Callee:
    """Return the callee for a `def` or a lambda in the current function, and build its defaults."""
    positional = [expressions.build_copy(builder, default) for default in node.args.defaults]
    keyword_only = {
        parameter.arg: expressions.build_copy(builder, default)
        for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        if default
    }
    defaults, frame = defaults_by_name(node, positional, keyword_only), builder.frame
    source = FunctionSource(frame.source.filename, frame.source.lines, node)
    return Callee(frame.function, source, defaults, frame.options, enclosing=frame)


def as_declared(
    builder: GraphBuilder, callee: Callee, position: int | None, node: ast.AST, value: str, arguments: Sequence[str]
) -> str:
    """Convert an argument of `callee` to its declared type, or the result if `position` is None.

    If the callee has several signatures, its `arguments` choose one.
    """
    if not callee.signatures:
        return value
    conversion = Conversion(callee.function.__name__, callee.signatures, position)
    return builder.call(conversion, node, value, *(arguments if len(callee.signatures) > 1 else ()))


def inline(
    builder: GraphBuilder, callee: Callee, arguments: Mapping[str, Argument], on_yield: YieldHandler | None = None
) -> str:
    """Build the body of `callee` at the current point, with variables of its own, and return its result."""
    result, end = builder.fresh_name(), BasicBlock()

    def on_return(value: str, statement: ast.AST) -> None:
        builder.copy(value, statement, result)
        builder.jump(end)

    def suspend_and_yield(item: str) -> None:
        # The loop that consumes a generator may call that generator again, which is no recursion.
        assert on_yield
        builder.active_calls.remove(callee.identity)
        on_yield(item)
        builder.active_calls.append(callee.identity)

    caller = builder.frame
    _build_body(builder, callee, builder.fresh_suffix(), arguments, on_return, suspend_and_yield if on_yield else None)
    builder.frame = caller
    builder.start(end)
    return result


def _build_body(
    builder: GraphBuilder,
    callee: Callee,
    suffix: str,
    arguments: Mapping[str, Argument],
    on_return: ReturnHandler,
    on_yield: YieldHandler | None = None,
) -> None:
    """Enter a new frame for `callee`, whose variables get `suffix`, bind its parameters, and build its body."""
    node, assigned = callee.definition, assigned_names(callee.definition)
    passed = [argument.value for argument in arguments.values()]

    def convert_and_return(value: str, statement: ast.AST) -> None:
        on_return(as_declared(builder, callee, None, statement, value, passed), statement)

    builder.frame = CallFrame(
        callee.function,
        callee.source,
        variables={name: name + suffix for name in (*arguments, *assigned)},
        options=callee.options,
        enclosing=callee.enclosing,
        functions={
            name: argument.static_value
            for name, argument in arguments.items()
            if is_function(argument.static_value) and name not in assigned
        },
        dtypes=callee.jitted.declaration.dtypes if callee.jitted else {},
        on_return=convert_and_return,
        on_yield=on_yield,
    )
    if callee.source.call:
        builder.graph.stand_in_variables.update(builder.frame.variables.values())
    for name in builder.frame.variables:
        if name in arguments:
            expressions.assign(builder, ast.copy_location(ast.Name(name), node), arguments[name].value)
        else:
            builder.emit(OpKind.UNDEFINE, node, result=name + suffix)

    builder.active_calls.append(callee.identity)
    if isinstance(node, ast.Lambda):
        convert_and_return(expressions.build(builder, node.body), node)
    else:
        statements.build_all(builder, node.body)
        last = node.body[-1]
        if _must_return_value(callee):
            # This is an error of the call, since only running tells whether control reaches the end of the body.
            message = builder.constant(f"{node.name} ended without the result that its signature declares", last)
            builder.emit(OpKind.RAISE, last, message, detail=statements.Raised(TypeError))
            builder.jump(None)
        else:
            convert_and_return(builder.constant(None, last), last)
    builder.active_calls.remove(callee.identity)


def _must_return_value(callee: Callee) -> bool:
    """Return whether all signatures of a function declare a result, and some `return` in it has a value."""
    if not (callee.signatures and all(signature.result for signature in callee.signatures)):
        return False
    return any(isinstance(node, ast.Return) and node.value for node in body_nodes(callee.definition))
