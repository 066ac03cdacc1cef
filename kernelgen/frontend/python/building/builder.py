"""The state of a graph under construction, and the steps that add blocks and operations to it."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kernelgen.frontend.python.callees import CallFrame
from kernelgen.frontend.python.graph import HIDDEN, BasicBlock, Graph, GraphOp, OpKind, SourceLoop, Unsupported
from kernelgen.frontend.python.inlining import Inlining
from kernelgen.frontend.python.kinds import container_of
from kernelgen.frontend.python.source import Definition
from kernelgen.frontend.python.watching import Watched
from kernelgen.support.config import allow_depth

# Python's own compiler stops at about this depth.
_DEEPEST = 3000
# The levels that stand for the stack frames below the builder's, and for those of its helpers.
_DEPTH_OF_CALLER = 50
_PLAIN_CONSTANTS = (type(None), int, float, complex, str, np.generic, np.ndarray, np.dtype)
_CONSTRUCT_NAMES = {
    ast.ListComp: "a list comprehension", ast.SetComp: "a set", ast.DictComp: "a dict", ast.Dict: "a dict",
    ast.Set: "a set", ast.GeneratorExp: "a generator expression", ast.JoinedStr: "an f-string outside raise",
    ast.Starred: "a starred expression", ast.Yield: "the value of yield", ast.Lambda: "a lambda used as a value",
    ast.Try: "try", ast.With: "with", ast.Delete: "del", ast.Import: "import", ast.ImportFrom: "import",
    ast.Global: "assigning to a global", ast.Nonlocal: "nonlocal", ast.ClassDef: "a class", ast.Match: "match",
}  # fmt: skip

# A host function reads the contents of these as it runs, even if they are globals.
RUN_TIME_OBJECTS = (list, dict, set, frozenset, np.random.Generator, np.random.RandomState)

# Stands for the value of an expression that is not known before the function runs.
UNKNOWN = object()


class Argument(NamedTuple):
    """What a call passes for one parameter: the name of a value, and the Python object that it is known to be."""

    value: str
    static_value: object = UNKNOWN


def not_supported(node: ast.AST) -> Unsupported:
    """Return the exception for a construct that lies outside the subset."""
    return Unsupported(f"{_CONSTRUCT_NAMES.get(type(node), type(node).__name__)} is not supported")


def _name_of_array(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else "table"


class GraphBuilder:
    """A graph under construction, and the point at which it grows. Values are passed around by their names.

    Without `inlining`, the graph is that of a host function: calls stay calls, and lists are objects that can change.
    """

    def __init__(self, name: str, frame: CallFrame, watched: Watched, inlining: Inlining | None) -> None:
        self.graph = Graph(name)
        self.watched = watched
        self.inlining = inlining
        self.is_for_host = inlining is None
        # The call whose body is being built, and the identities of all callees whose bodies are unfinished.
        self.frame = frame
        self.active_calls: list[tuple[types.FunctionType, Definition]] = []
        # The innermost loop around the current block, and whether any loop around it says `prange`.
        self.loop: SourceLoop | None = None
        self.is_in_prange = False
        self.lists_read_once: set[ast.expr] = set()
        self._numbers = itertools.count()
        self._depth = 0
        self.start(BasicBlock())

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Make room on Python's stack for one more level of expressions, statements or calls."""
        if self._depth >= _DEEPEST:
            raise Unsupported(f"expressions, statements and calls are nested past the limit of {_DEEPEST} levels")
        self._depth += 1
        allow_depth(self._depth + _DEPTH_OF_CALLER)
        try:
            yield
        finally:
            self._depth -= 1

    def fresh_name(self) -> str:
        return f"{HIDDEN}{next(self._numbers)}"

    def fresh_suffix(self) -> str:
        """Return the suffix that sets the variables of one inlined call apart from all others."""
        return f"@{next(self._numbers)}"

    def start(self, block: BasicBlock) -> None:
        """Append a block to the graph and make it the current one. No edge is added."""
        block.number, block.loop = len(self.graph.blocks), self.loop
        self.graph.blocks.append(block)
        self.block = block

    def fall_into(self, block: BasicBlock) -> None:
        """End the current block with an edge to `block`, and start that."""
        self.block.link(block)
        self.start(block)

    def jump(self, target: BasicBlock | None) -> None:
        """End the current block, with an edge to `target` if there is one. What follows is unreachable."""
        if target:
            self.block.link(target)
        self.start(BasicBlock())

    def branch(self, value: str, node: ast.AST, then: BasicBlock, otherwise: BasicBlock) -> None:
        """End the current block with a choice by the truth of `value`."""
        place = self.frame.source.place(node)
        self.block.test = GraphOp(OpKind.BRANCH, None, (value,), place, options=self.frame.options)
        self.block.link(then)
        self.block.link(otherwise)

    def open_loop(self, node: ast.AST, name: str, is_counted: bool) -> BasicBlock:
        """Start the header of a new loop, and return it."""
        header, source = BasicBlock(), self.frame.source
        self.loop = SourceLoop(header, self.loop, source.place(node), name, is_counted, self.frame.options)
        self.loop.is_in_stand_in = source.call is not None
        self.fall_into(header)
        return header

    def close_loop(self, after: BasicBlock) -> None:
        """End the innermost loop with its back edge, and start the block that follows it."""
        assert self.loop
        self.block.link(self.loop.header)
        self.loop = self.loop.parent
        self.start(after)

    def emit(self, kind: OpKind, node: ast.AST, *args: str, detail: object = None, result: str | None = None) -> str:
        """Append an operation to the current block, and return the name of its result, by default a fresh one."""
        result = result or self.fresh_name()
        source, options = self.frame.source, self.frame.options
        self.block.ops.append(
            GraphOp(kind, result, args, source.place(node), detail, (), options, source.excerpt(node))
        )
        return result

    def read(self, variable: str, node: ast.AST) -> str:
        """Return a variable as an operand. If it is unassigned, that is raised here, before later operands run."""
        self.block.ops.append(GraphOp(OpKind.READ, None, (variable,), self.frame.source.place(node)))
        return variable

    def copy(self, value: str, node: ast.AST, result: str | None = None) -> str:
        return self.emit(OpKind.COPY, node, value, result=result)

    def call(self, function: object, node: ast.AST, *args: str) -> str:
        return self.emit(OpKind.CALL, node, *args, detail=function)

    def call_as_written(self, function: object, node: ast.Call, *args: str) -> str:
        """Emit a call whose last arguments are passed by the keywords of `node`."""
        result = self.call(function, node, *args)
        self.block.ops[-1].keywords = tuple(keyword.arg or "" for keyword in node.keywords)
        return result

    def leave(self, value: str, statement: ast.AST) -> None:
        """Return from the graph's own function."""
        self.emit(OpKind.RETURN, statement, value)
        self.jump(None)

    def refuse(self, reason: Unsupported | str, node: ast.AST) -> str:
        """Mark code that cannot be compiled. That becomes an error only if the code turns out to be reachable."""
        return self.emit(OpKind.REFUSE, node, detail=str(reason))

    def constant(self, value: object, node: ast.AST) -> str:
        """Emit a Python value as a constant, a tuple or a list item by item. An array is noted as captured."""
        if self.is_for_host and isinstance(value, RUN_TIME_OBJECTS):
            return self.emit(OpKind.CONSTANT, node, detail=value)
        if isinstance(value, (tuple, list)):
            items = [self.constant(item, node) for item in value]
            container = self.emit(OpKind.TUPLE, node, *items, detail=container_of(value))
            if isinstance(value, list):
                self.graph.outer_lists.add(self.block.ops[-1])
            return container
        is_plain = isinstance(value, _PLAIN_CONSTANTS)
        if not is_plain and any(hasattr(type(value), name) for name in ("__bool__", "__len__")):
            # As a whole it can only be tested, and whether it is true may change.
            self.watched.truth(value)
        if isinstance(value, np.ndarray) and not any(value is array for _, array in self.graph.captured):
            self.graph.captured.append((_name_of_array(node), value))
        return self.emit(OpKind.CONSTANT, node, detail=value)
