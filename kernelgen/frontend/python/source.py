"""Finding a function's source and syntax tree, and checking that they are those of the running code."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
import inspect
import io
import linecache
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.python.magics import texts_of_magics
from kernelgen.support.config import allow_depth

Definition = ast.FunctionDef | ast.Lambda
# Python's parser shares its limit on nesting with the stack, which is deeper here than where the function was defined.
_DEPTH_OF_PARSING = 100
# Bytecode that depends on the text around a function: a method is called differently if its module is imported in the
# same text, and `%%timeit` makes closures of globals.
_INCIDENTAL_OPERATIONS = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS")
_EQUIVALENT_OPERATIONS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_DEREF": "LOAD_GLOBAL"}
# A long expression is shown by this many characters from each of its ends.
_SHOWN_END = 30


@dataclass(frozen=True, eq=False)
class Excerpt:
    """An expression in the `lines` of a user's file. `str` gives its text on one line."""

    lines: tuple[str, ...]
    node: ast.expr

    @property
    def is_operation(self) -> bool:
        """Whether it needs parentheses in front of an index."""
        return not isinstance(self.node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call))

    def __str__(self) -> str:
        node = self.node
        # The tree counts columns in bytes.
        rows = [line.encode() for line in self.lines[node.lineno - 1 : node.end_lineno]]
        rows[-1] = rows[-1][: node.end_col_offset]
        rows[0] = rows[0][node.col_offset :]
        without_comments = (row.decode().partition("#")[0].strip().removesuffix("\\") for row in rows)
        text = " ".join(" ".join(without_comments).split())
        shortened = f"{text[:_SHOWN_END]} ... {text[-_SHOWN_END:]}"
        return min(text, shortened, key=len)


@dataclass(frozen=True)
class FunctionSource:
    """A function's syntax tree, with the name and all the lines of its file."""

    filename: str
    lines: tuple[str, ...]
    definition: Definition
    # For a function that is not the user's: the place of the call, at which all of its code is reported.
    call: Place | None = None

    def place(self, node: ast.AST) -> Place:
        if self.call:
            return self.call
        line, offset = (node.lineno, node.col_offset) if isinstance(node, (ast.expr, ast.stmt)) else (1, 0)
        text = self.lines[line - 1].rstrip("\r\n")
        # The tree counts columns in bytes.
        return Place(self.filename, line, text, len(text.encode()[:offset].decode()))

    def excerpt(self, node: ast.AST) -> Excerpt | None:
        """Return the user's expression for the value that a node computes. That of `a[i] += x` is `a[i]`."""
        shown = node.target if isinstance(node, ast.AugAssign) else node
        return Excerpt(self.lines, shown) if isinstance(shown, ast.expr) and not self.call else None


def body_nodes(definition: Definition) -> Iterator[ast.AST]:
    """Yield the nodes of a function's body, without those inside the functions that it defines."""
    pending: list[ast.AST] = list(definition.body) if isinstance(definition.body, list) else [definition.body]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Definition):
            pending += ast.iter_child_nodes(node)


def name_of(definition: Definition) -> str:
    return definition.name if isinstance(definition, ast.FunctionDef) else "lambda"


def assigned_names(definition: Definition) -> list[str]:
    """Return the names that a function's body binds, sorted, each once for each place that binds it."""
    nodes = list(body_nodes(definition))
    # The variables of a comprehension are its own.
    private = {name for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    bindings = (node for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
    names = [node.id for node in bindings if node not in private]
    return sorted(names + [node.name for node in nodes if isinstance(node, ast.FunctionDef)])


def free_names(definition: Definition) -> set[str]:
    """Return the names that a function, or one inside it, may take from around it."""
    own = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}.union(
        assigned_names(definition)
    )
    return {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)} - own


def is_generator(definition: Definition) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in body_nodes(definition))


def _heading(code: types.CodeType) -> tuple[object, ...]:
    """Return the name, the parameters and the first line of a function."""
    return code.co_name, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_firstlineno


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code of each function that is defined inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from codes_in(constant)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[list[Definition], list[types.CodeType]]:
    """Return the functions of a file, as trees and as code. A file with a syntax error has none."""
    allow_depth(_DEPTH_OF_PARSING)
    try:
        # Python has given the warnings about this text already.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            code = compile(text, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], list(codes_in(code))


def _is_same_code(running: types.CodeType, written: types.CodeType) -> bool:
    if _heading(running) != _heading(written):
        return False
    # pytest rewrites asserts, which leaves nothing else to compare.
    codes = (running, *codes_in(running))
    is_rewritten = any(name.startswith("@py") for code in codes for name in (*code.co_varnames, *code.co_names))
    return is_rewritten or _operations(running) == _operations(written)


def _operations(code: types.CodeType) -> list[tuple[str, object]]:
    """Return the bytecode, without what depends on the text around the function."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL_OPERATIONS]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> object:
        if isinstance(step.argval, types.CodeType):
            return _operations(step.argval)
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        return step.argval if isinstance(step.argval, frozenset) else repr(step.argval)

    return [(_EQUIVALENT_OPERATIONS.get(step.opname, step.opname), operand(step)) for step in steps]


def _defines(text: str, code: types.CodeType) -> bool:
    """Return whether compiling `text` gives a function with this code."""
    return any(_is_same_code(code, written) for written in _parsed(text)[1])


def _is_located_at(node: Definition, code: types.CodeType) -> bool:
    """Return whether a definition stands where `code` says that it was written."""
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return node.name == code.co_name and first_line == code.co_firstlineno
    if node.lineno != code.co_firstlineno:
        return False
    # One line may have several lambdas, so each instruction must lie inside this one.
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return all(
        start <= (line, column) <= end
        for line, _, column, end_column in code.co_positions()
        if line and column is not None and end_column
    )


def variables_of(function: types.FunctionType) -> set[str]:
    """Return the names of a function's parameters and local variables, with those that its closures capture."""
    return {*function.__code__.co_varnames, *function.__code__.co_cellvars}


def lines_of(function: types.FunctionType) -> tuple[str, ...]:
    """Return the text of the file or the cell in which the function was defined, or nothing."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    if lines := linecache.getlines(code.co_filename, function.__globals__):
        return tuple(lines)
    text = next((text for text in texts_of_magics(function) if _defines(text, code)), "")
    return tuple(io.StringIO(text))


def source_of(function: types.FunctionType, lines: tuple[str, ...] | None = None) -> FunctionSource:
    """Return the source of a function. `lines` are its file as it was when it was defined, if that is known."""
    code = function.__code__
    lines = lines or lines_of(function)
    if not lines:
        raise KernelgenError(
            f"jit needs the source of {function.__name__!r}, and there is none for {code.co_filename}. "
            "Define it in a file, or in an IPython or Jupyter cell."
        )
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise KernelgenError(f"jit cannot compile {function.__name__!r}, which is async")
    text = "".join(lines)
    definitions, _ = _parsed(text)
    candidates = [node for node in definitions if _is_located_at(node, code)]
    if not candidates or not _defines(text, code):
        raise KernelgenError(
            f"the source of {function.__name__!r} in {code.co_filename}, line {code.co_firstlineno}, "
            "is not what Python is running. If the file has changed, import it again."
        )
    # Of nested lambdas, the innermost comes last.
    return FunctionSource(code.co_filename, lines, candidates[-1])
