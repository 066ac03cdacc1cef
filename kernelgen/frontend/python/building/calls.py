"""Calls. That of a library function becomes one operation; a Python function is inlined, or becomes a subroutine."""

from __future__ import annotations

import ast
import operator
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from kernelgen.frontend.python.building import comprehensions, expressions, functions
from kernelgen.frontend.python.building.builder import UNKNOWN, Argument, GraphBuilder
from kernelgen.frontend.python.callees import Callee, YieldHandler, callee_of_call, parameters_of
from kernelgen.frontend.python.graph import Member, Unsupported, refusal
from kernelgen.frontend.python.host_calls import Spread
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.source import is_generator, name_of
from kernelgen.frontend.python.stand_ins import STAND_INS
from kernelgen.support.config import MAX_BLOCKS

_WHY_INLINED = ", since only a function of numbers that returns one and cannot raise can be called"


def build(builder: GraphBuilder, node: ast.Call) -> str:
    """Build a call expression, and return the name of its result."""
    if any(keyword.arg is None for keyword in node.keywords):
        raise Unsupported("a call with ** is not supported")
    if isinstance(node.func, ast.Name) and builder.frame.owner(node.func.id):
        # Read the variable, so that it is checked: the statement that defines the function may not have run.
        # Unlike a bare read, the copy also makes it an input of a nest that becomes a kernel.
        expressions.build_copy(builder, node.func)
    callee = resolve(builder, node)
    if not callee:
        return _call_operation(builder, node)
    if is_generator(callee.definition):
        raise Unsupported("a generator can only be consumed by `for`, by enumerate there, or by a builtin such as sum")
    if builder.is_for_host and not _needs_callers_frame(builder, callee, node):
        return _emit_call(builder, callee, node, _operands(node))
    return call_function(builder, callee, node)


def resolve(builder: GraphBuilder, node: ast.Call) -> Callee | None:
    """Return the Python function that a call runs, or the stand-in for a library function. Otherwise None."""
    called = expressions.static_value(builder, node.func)
    stand_in = STAND_INS.get(called) if isinstance(called, Hashable) else None
    callee = callee_of_call(stand_in or called, builder.frame.options, builder.watched)
    if not callee:
        return None
    if isinstance(called, Jitted):
        builder.graph.uses_cache &= callee.options.uses_cache
    if stand_in or builder.frame.source.call:
        # The code of a stand-in is reported at the user's call.
        return replace(callee, source=replace(callee.source, call=builder.frame.source.place(node)))
    return callee


def _needs_callers_frame(builder: GraphBuilder, callee: Callee, node: ast.Call) -> bool:
    """Return whether a host function must inline a call: a stand-in, a nested function, or one that is passed such."""

    def is_nested_function(operand: ast.expr) -> bool:
        if isinstance(operand, ast.Name) and (owner := builder.frame.owner(operand.id)):
            return isinstance(owner.functions.get(operand.id), Callee)
        return isinstance(operand, ast.Lambda)

    return bool(callee.enclosing or callee.source.call) or any(map(is_nested_function, _operands(node)))


def _operands(node: ast.Call) -> list[ast.expr]:
    return [*node.args, *(keyword.value for keyword in node.keywords)]


def _call_operation(builder: GraphBuilder, node: ast.Call) -> str:
    """Emit one CALL: of a library function, of a method, or of a value that only type inference can identify."""
    function, operands = expressions.static_value(builder, node.func), _operands(node)
    if builder.is_for_host and function is iter:
        raise Unsupported("iter is not supported")
    takes_lazy_items = builder.is_for_host and node.args and comprehensions.is_lazy(builder, node.args[0])
    if takes_lazy_items and (result := comprehensions.consume(builder, function, node)):
        return result
    if str(getattr(function, "__module__", "")).startswith("numpy"):
        for operand in operands:
            expressions.mark_read_once(builder, operand)
    if function is UNKNOWN and isinstance(node.func, ast.Attribute):
        function, operands = Member(node.func.attr, is_method=True), [node.func.value, *operands]
    elif function is UNKNOWN:
        function, operands = operator.call, [node.func, *operands]
    elif function is np.ndindex and len(operands) == 1 and isinstance(operands[0], ast.Starred):
        operands = [operands[0].value]
    return _emit_call(builder, function, node, operands)


def _emit_call(builder: GraphBuilder, function: object, node: ast.Call, operands: list[ast.expr]) -> str:
    starred = frozenset(position for position, operand in enumerate(operands) if isinstance(operand, ast.Starred))
    if builder.is_for_host and starred:
        function = Spread(function, starred)
        operands = [operand.value if isinstance(operand, ast.Starred) else operand for operand in operands]
    return builder.call_as_written(function, node, *expressions.build_all(builder, operands))


def call_function(builder: GraphBuilder, callee: Callee, node: ast.Call, on_yield: YieldHandler | None = None) -> str:
    """Build a call of a Python function, inlined or as a subroutine. A generator needs `on_yield`."""
    name = name_of(callee.definition)
    if callee.identity in builder.active_calls:
        raise Unsupported(f"{name!r} calls itself, and recursion is not supported")
    if len(builder.graph.blocks) > MAX_BLOCKS:
        reason = f"with all that it calls, the function has more than {MAX_BLOCKS} blocks, which is the limit"
        raise refusal(reason, builder.frame.source.place(node))

    arguments = _bind(builder, callee, node)
    if callee.signatures:
        passed = [argument.value for argument in arguments.values()]
        for position, parameter in enumerate(arguments):
            converted = functions.as_declared(builder, callee, position, node, passed[position], passed)
            arguments[parameter] = Argument(converted)

    must_inline = on_yield or callee.enclosing
    if builder.inlining and not must_inline and (outlined := builder.inlining.choose(callee)):
        return builder.call(outlined, node, *(argument.value for argument in arguments.values()))
    why = _WHY_INLINED if callee.inline == "never" else ""
    builder.graph.calls.append((builder.frame.source.place(node), f"{name} is inlined{why}"))
    return functions.inline(builder, callee, arguments, on_yield)


def _bind(builder: GraphBuilder, callee: Callee, node: ast.Call) -> dict[str, Argument]:
    """Build the operands of a call, and return the argument for each parameter, in the order of the parameters."""
    parameters, operands = parameters_of(callee.definition), _operands(node)
    values = expressions.build_all(builder, operands)
    given = [
        Argument(value, expressions.static_value(builder, operand))
        for value, operand in zip(values, operands, strict=True)
    ]
    count = len(node.args)
    by_keyword = {keyword.arg or "": argument for keyword, argument in zip(node.keywords, given[count:], strict=True)}

    try:
        bound = callee.bind(given[:count], by_keyword)
    except TypeError as error:
        raise Unsupported(str(error)) from error

    for name, default in callee.defaults.items():
        if name in bound:
            continue
        if callee.enclosing:
            assert isinstance(default, str)
            bound[name] = Argument(default)
        else:
            bound[name] = Argument(builder.constant(default, node), default)
    return {parameter.name: bound[parameter.name] for parameter in parameters}
