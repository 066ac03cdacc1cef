"""A function's syntax tree, and what its free names stand for."""

from __future__ import annotations

import ast
import builtins
import dis
import functools
import inspect
import linecache
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.frontend.python.graph import Unsupported

Definition = ast.FunctionDef | ast.Lambda
_MISSING = object()
_STEADY_PACKAGES = ("numpy", "math", "cmath", "kernelgen")


@dataclass(frozen=True)
class Source:
    filename: str
    lines: tuple[str, ...]
    definition: Definition
    # For a function that is not the user's: where it is called.
    call: Place | None = None

    def place(self, node: ast.AST) -> Place:
        if self.call:
            return self.call
        line, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        text = self.lines[line - 1].rstrip("\r\n")
        # The tree counts bytes.
        return Place(self.filename, line, text, len(text.encode()[:offset].decode()))


def own_nodes(definition: Definition) -> Iterator[ast.AST]:
    """The nodes of a function's body, without those inside the functions that it defines."""
    pending: list[ast.AST] = list(definition.body) if isinstance(definition.body, list) else [definition.body]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Definition):
            pending += ast.iter_child_nodes(node)


def is_generator(definition: Definition) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own_nodes(definition))


def _fingerprint(code: types.CodeType) -> tuple[object, ...]:
    """What survives pytest's and IPython's ways of compiling a function."""
    constants = {repr(c) for c in code.co_consts if isinstance(c, (int, float, complex))}
    return code.co_name, code.co_varnames[: code.co_argcount], code.co_firstlineno, constants


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from codes_in(constant)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[Definition], list[types.CodeType]]:
    """The functions of a file, as trees and as code."""
    try:
        tree = ast.parse(text)
        code = compile(tree, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(codes_in(code))


def _is_same_code(running: types.CodeType, written: types.CodeType) -> bool:
    # pytest rewrites asserts, and a method is called differently where its module is imported in the same text.
    if any(name.startswith("@py") for name in (*running.co_varnames, *running.co_names)):
        return _fingerprint(running)[:3] == _fingerprint(written)[:3]
    if (_fingerprint(running), running.co_names) != (_fingerprint(written), written.co_names):
        return False
    return _operations(running) == _operations(written)


def _operations(code: types.CodeType) -> list[tuple[str, object]]:
    kinds = ("BINARY_OP", "COMPARE_OP", "UNARY", "LOAD_FAST", "STORE_", "LOAD_CONST", "LOAD_SMALL")
    found = (step for step in dis.get_instructions(code) if step.opname.startswith(kinds))
    return [(step.opname, None if isinstance(step.argval, types.CodeType) else repr(step.argval)) for step in found]


def lines_of(function: types.FunctionType) -> tuple[str, ...]:
    filename = function.__code__.co_filename
    linecache.checkcache(filename)
    return tuple(linecache.getlines(filename, function.__globals__))


def source_of(function: types.FunctionType, lines: tuple[str, ...] | None = None) -> Source:
    """`lines` are the file as it was when the function was defined, if that is known."""
    code = function.__code__
    lines = lines or lines_of(function)
    if not lines:
        raise KernelgenError(
            f"jit needs the source of {function.__name__!r}, and there is none for {code.co_filename}. "
            "Define it in a file, or in an IPython or Jupyter cell."
        )
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise KernelgenError(f"jit cannot compile {function.__name__!r}, which is async")
    definitions, codes = _parsed("".join(lines))
    spans = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]

    def is_it(node: Definition) -> bool:
        if isinstance(node, ast.FunctionDef):
            return (node.name, min([node.lineno, *(n.lineno for n in node.decorator_list)])) == (code.co_name, first)
        end = (node.end_lineno or 0, node.end_col_offset or 0)
        return node.lineno == first and all((node.lineno, node.col_offset) <= span <= end for span in spans)

    first = code.co_firstlineno
    found = [node for node in definitions if is_it(node)]
    if not found or not any(_is_same_code(code, written) for written in codes if written.co_firstlineno == first):
        raise KernelgenError(
            f"the source of {function.__name__!r} in {code.co_filename}, line {first}, is not what Python is running. "
            "If the file has changed, import it again."
        )
    return Source(code.co_filename, lines, found[-1])


@dataclass
class Watched:
    """All that the compiled code took for constant, each with the way to look at it again."""

    facts: dict[tuple[int, str], tuple[Callable[[], object], object]] = field(default_factory=dict)

    def _read(self, owner: object, name: str, read: Callable[[], object]) -> Any:
        value = read()
        self.facts[id(owner), name] = read, value
        self._watch_contents(value)
        return value

    def _watch_contents(self, value: object) -> None:
        if isinstance(value, list):
            items = list(value)
            self.facts[id(value), ""] = lambda: len(value) == len(items) and all(map(operator.is_, value, items)), True
        for item in value if isinstance(value, (list, tuple)) else ():
            self._watch_contents(item)

    def attribute(self, owner: object, name: str) -> Any:
        if not hasattr(owner, name):
            raise Unsupported(
                unknown(f"attribute of {getattr(owner, '__name__', type(owner).__name__)}", name, dir(owner))
            )
        if isinstance(owner, types.ModuleType) and owner.__name__.partition(".")[0] in _STEADY_PACKAGES:
            return getattr(owner, name)
        value = getattr(owner, name)
        if value is getattr(owner, name):
            return self._read(owner, name, functools.partial(getattr, owner, name, _MISSING))
        # A property makes a new object each time.
        if not isinstance(value, (int, float, complex, tuple, np.generic)):
            raise Unsupported(f"the attribute {name!r} is a new {type(value).__name__} each time that it is read")
        self.facts[id(owner), name] = lambda: repr(getattr(owner, name, None)) == repr(value), True
        return value

    def entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        if key not in mapping:
            raise Unsupported(unknown("key", key, map(str, mapping)))
        return self._read(mapping, repr(key), functools.partial(mapping.get, key, _MISSING))

    def truth(self, container: object) -> None:
        self._read(container, "truth", functools.partial(bool, container))

    def free_name(self, function: types.FunctionType, name: str) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            try:
                return self.attribute(cells[name], "cell_contents")
            except ValueError as error:
                raise Unsupported(f"the variable {name!r} of the enclosing function has no value yet") from error
        if name in function.__globals__:
            return self.entry(function.__globals__, name)
        if not hasattr(builtins, name):
            raise Unsupported(unknown("name", name, (*function.__code__.co_varnames, *function.__globals__)))
        return getattr(builtins, name)
