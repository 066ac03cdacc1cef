"""The Python functions whose bodies go into a graph, and the state of one call of such a function."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeGuard, TypeVar

import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.graph import BasicBlock, FunctionOptions, Unsupported
from kernelgen.frontend.python.markers import Jitted, prange
from kernelgen.frontend.python.numba_objects import counterpart, jitted_function
from kernelgen.frontend.python.signatures import Signature
from kernelgen.frontend.python.source import Definition, FunctionSource, name_of, source_of
from kernelgen.frontend.python.watching import Watched

T = TypeVar("T")
# The functions of these packages are never compiled from their source.
_LIBRARIES = ("numpy", "scipy", "random")
# Nor are those of these modules, which the compiler knows.
_INTRINSICS = ("kernelgen.frontend.host.library.intrinsics", "kernelgen.frontend.python.host_calls")


@dataclass(frozen=True, eq=False)
class Callee:
    """A function that is compiled from its source."""

    # For a nested function, the outermost function around it, which resolves its free names.
    function: types.FunctionType
    source: FunctionSource
    # By parameter: the default, which is a Python value; or, for a nested function, the name of a value in the graph.
    defaults: Mapping[str, object]
    options: FunctionOptions
    jitted: Jitted | None = None
    # For a nested function, the call in which it was defined.
    enclosing: CallFrame | None = None

    @property
    def definition(self) -> Definition:
        return self.source.definition

    @property
    def identity(self) -> tuple[types.FunctionType, Definition]:
        """The key by which recursion is detected. Two closures of one definition differ in it."""
        return self.function, self.definition

    @property
    def signatures(self) -> tuple[Signature, ...]:
        return self.jitted.declaration.signatures if self.jitted else ()

    @property
    def inline(self) -> str | None:
        """The `inline` option of its decorator."""
        return self.jitted.declaration.inline if self.jitted else None

    def bind(self, args: Sequence[T], keywords: Mapping[str, T]) -> dict[str, T]:
        """Return the arguments of a call by parameter, without the defaults. Raise TypeError if they do not fit."""
        parameters = parameters_of(self.definition, takes_varargs=True)
        signature = inspect.Signature([p.replace(default=None) if p.name in self.defaults else p for p in parameters])
        try:
            return signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise TypeError(f"{name_of(self.definition)}(): {error}") from error


class JumpTargets(NamedTuple):
    """Where `continue` and `break` go in one loop."""

    on_continue: BasicBlock
    on_break: BasicBlock


# These build a `return` statement and a `yield`, given the name of the value.
ReturnHandler = Callable[[str, ast.AST], None]
YieldHandler = Callable[[str], None]


@dataclass(eq=False)
class CallFrame:
    """One call of a function, while its body is being built."""

    function: types.FunctionType
    source: FunctionSource
    # The graph's name for each local variable.
    variables: Mapping[str, str]
    options: FunctionOptions
    # The frame in which this function was defined, if that is being compiled too.
    enclosing: CallFrame | None = None
    # The local variables that stand for one function throughout.
    functions: dict[str, object] = field(default_factory=dict)
    # The declared dtypes of local variables.
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    # One entry for each loop around the current statement, the innermost last.
    jumps: list[JumpTargets] = field(default_factory=list)
    on_return: ReturnHandler | None = None
    on_yield: YieldHandler | None = None

    def owner(self, name: str) -> CallFrame | None:
        """Return the frame of which `name` is a local variable: this one, an enclosing one, or None."""
        if name in self.variables:
            return self
        return self.enclosing.owner(name) if self.enclosing else None


def is_function(value: object) -> bool:
    return callable(value) or isinstance(value, Callee)


def parameters_of(definition: Definition, takes_varargs: bool = False) -> list[inspect.Parameter]:
    """Return the parameters of a function, without their defaults."""
    arguments = definition.args
    if arguments.kwarg:
        raise Unsupported("**kwargs is not supported")
    if arguments.vararg and not takes_varargs:
        raise Unsupported("*args is not supported in a function that must be inlined")
    groups = (
        (arguments.posonlyargs, inspect.Parameter.POSITIONAL_ONLY),
        (arguments.args, inspect.Parameter.POSITIONAL_OR_KEYWORD),
        ([arguments.vararg] if arguments.vararg else [], inspect.Parameter.VAR_POSITIONAL),
        (arguments.kwonlyargs, inspect.Parameter.KEYWORD_ONLY),
    )
    return [inspect.Parameter(argument.arg, kind) for group, kind in groups for argument in group]


def defaults_by_name(
    definition: Definition, positional: Sequence[object], keyword_only: Mapping[str, object]
) -> dict[str, object]:
    """Return all defaults by parameter name. `positional` has those of the last positional parameters."""
    names = [argument.arg for argument in (*definition.args.posonlyargs, *definition.args.args)]
    return {**dict(zip(reversed(names), reversed(positional), strict=False)), **keyword_only}


def counts_threads(function: object) -> bool:
    """Return whether a function is kernelgen's or numba's `get_num_threads`, which Python calls."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in ("kernelgen", "numba") and getattr(function, "__name__", "") == "get_num_threads"


def _is_compiled_from_source(function: object) -> TypeGuard[types.FunctionType]:
    if not isinstance(function, types.FunctionType) or function is prange or counts_threads(function):
        return False
    module = str(function.__module__)
    return module.partition(".")[0] not in _LIBRARIES and module not in _INTRINSICS


def callee_of(called: object, caller_options: FunctionOptions, watched: Watched) -> Callee | None:
    """Return the callee for a Python object, or None if that is not compiled from its source.

    A function that is not jitted takes the caller's options. Its code and its defaults are added to `watched`.
    """
    if isinstance(called, Callee):
        return called
    called = counterpart(called)
    jitted = jitted_function(called)
    function = jitted.declaration.function if jitted else called
    if not _is_compiled_from_source(function):
        return None

    watched.attribute(function, "__code__")
    source = source_of(function, jitted.declaration.lines if jitted else None)
    if jitted and jitted.declaration.definition:
        return Callee(
            function, replace(source, definition=jitted.declaration.definition), {}, jitted.declaration.options, jitted
        )
    positional = function.__defaults__ or ()
    if positional:
        watched.attribute(function, "__defaults__")
    keyword_only = function.__kwdefaults__ or {}
    if keyword_only:
        watched.attribute(function, "__kwdefaults__")
    for name in keyword_only:
        watched.entry(keyword_only, name)

    options = caller_options
    if jitted:
        declared = jitted.declaration.options
        options = replace(declared, allows_threads=caller_options.allows_threads and declared.allows_threads)
    return Callee(function, source, defaults_by_name(source.definition, positional, keyword_only), options, jitted)


def callee_of_call(called: object, caller_options: FunctionOptions, watched: Watched) -> Callee | None:
    """Do what `callee_of` does, for a call in compiled code. If the source is missing, only that call is refused."""
    try:
        return callee_of(called, caller_options, watched)
    except KernelgenError as error:
        raise Unsupported(str(error)) from error
