"""The control-flow graph of a Python function: blocks of operations on named values."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelgen.errors import KernelgenError, Place

if TYPE_CHECKING:
    from kernelgen.frontend.python.kinds import Kind
    from kernelgen.frontend.python.source import Excerpt

# The prefix of the names that the compiler makes up. No Python variable can start with it.
HIDDEN = "$"


class Unsupported(Exception):
    """Something cannot be compiled, for the reason given. The pass that catches this adds the place."""


def refusal(reason: object, place: Place) -> KernelgenError:
    """Return the error that tells the user why the code at `place` cannot be compiled."""
    return KernelgenError(f"jit cannot compile this: {reason}", place)


@dataclass(frozen=True)
class Member:
    """The function that reads `x.name` or calls `x.name(...)`, with x as its first argument."""

    name: str
    is_method: bool

    def __call__(self, owner: object, /, *args: object, **kwargs: object) -> object:
        attribute = getattr(owner, self.name)
        return attribute(*args, **kwargs) if self.is_method else attribute


def title(function: object) -> str:
    """Return the name of a function, as messages show it."""
    if isinstance(function, Member):
        return f".{function.name}()" if function.is_method else f".{function.name}"
    return str(getattr(function, "__name__", function))


@dataclass(frozen=True)
class FunctionOptions:
    """The options of `jit` that belong to one function, wherever it is inlined."""

    boundscheck: bool
    checks_arithmetic: bool
    fastmath: bool
    # False if this function, or one that calls it, says `parallel=False`.
    allows_threads: bool
    uses_cache: bool


class OpKind(StrEnum):
    """What a `GraphOp` does, and what its `detail` is."""

    # A parameter of the function. detail: its position.
    ARGUMENT = "argument"
    # detail: the value.
    CONSTANT = "constant"
    # detail: the function. Operators, subscripts and attributes are calls too.
    CALL = "call"
    # Builds a container of its arguments. detail: the class, which is tuple, list or a named tuple.
    TUPLE = "tuple"
    # Passes its argument on, after checking its length. detail: the number of parts.
    UNPACK = "unpack"
    # Assigns to a variable whose type is declared. detail: the dtype.
    CONVERT = "convert"
    COPY = "copy"
    # Marks a variable as unassigned.
    UNDEFINE = "undefine"
    # Marks where Python reads a variable that a later operation uses. `guard_unassigned` removes it.
    READ = "read"
    # Raises unless its argument says that a variable is assigned. detail: the variable's name.
    REQUIRE = "require"
    # Its arguments correspond to the predecessors of its block.
    PHI = "phi"
    # The current item of the sequence of the enclosing loop.
    ITEM = "item"
    RETURN = "return"
    # detail: a callable that makes the exception from the arguments.
    RAISE = "raise"
    # Code that cannot be compiled, which is an error only if it is reachable. detail: the reason.
    REFUSE = "refuse"
    # The two tests that can end a block: whether a value is true, and whether a sequence has another item.
    BRANCH = "branch"
    NEXT = "next"


@dataclass(eq=False)
class GraphOp:
    """One operation, `result = kind(args)`. The last `len(keywords)` arguments of a call are passed by those names."""

    kind: OpKind
    result: str | None
    args: tuple[str, ...]
    place: Place
    # Its type depends on `kind`; see `OpKind`.
    detail: Any = None
    keywords: tuple[str, ...] = ()
    # The options of the function in which it was written. None for an operation to which no option applies.
    options: FunctionOptions | None = None
    # The user's expression for its result, if there is one.
    excerpt: Excerpt | None = None

    def __str__(self) -> str:
        detail = "" if self.detail is None and self.kind is not OpKind.CONSTANT else f" {title(self.detail):.40}"
        target = f"{self.result} = " if self.result else ""
        return f"{target}{self.kind}{detail}({', '.join(self.args)})"


@dataclass(eq=False)
class SourceLoop:
    """A `for` or `while` statement. Its header is the only block that is entered from outside."""

    header: BasicBlock
    parent: SourceLoop | None
    place: Place
    # What the kernel's loop is named after.
    name: str
    # True for a `for` loop.
    is_counted: bool
    options: FunctionOptions
    # The `for` statement, if it stands in the graph's own function and not in an inlined one.
    statement: ast.For | None = None
    # The user's variable that gets each item, or "" if there is not just one.
    variable: str = ""
    # Messages do not show the loops of a library function's stand-in.
    is_in_stand_in: bool = False

    @property
    def count_name(self) -> str:
        """What messages call the number of an iteration, where no variable of the user's shows that."""
        return f"the count of the loop in line {self.place.line}"

    def holds(self, block: BasicBlock) -> bool:
        """Return whether `block` is inside this loop, at any depth."""
        return self in block.loops()


@dataclass(eq=False)
class BasicBlock:
    """Operations that run in sequence, followed by at most two successors.

    With two successors, `test` chooses: the first is taken if a value is true (BRANCH) or if a sequence has another
    item (NEXT). A block without successors returns or raises.
    """

    # The position in the order of the text.
    number: int = -1
    # The innermost loop around it.
    loop: SourceLoop | None = None
    phis: list[GraphOp] = field(default_factory=list)
    ops: list[GraphOp] = field(default_factory=list)
    test: GraphOp | None = None
    successors: list[BasicBlock] = field(default_factory=list)
    predecessors: list[BasicBlock] = field(default_factory=list)
    # The immediate dominator.
    dominator: BasicBlock | None = None

    @property
    def is_header(self) -> bool:
        return self.loop is not None and self.loop.header is self

    def loops(self) -> Iterator[SourceLoop]:
        """Yield the loops around this block, from the innermost outwards."""
        loop = self.loop
        while loop:
            yield loop
            loop = loop.parent

    def steps(self) -> list[GraphOp]:
        """Return the operations and then the test, without the phis."""
        return [*self.ops, self.test] if self.test else self.ops

    def link(self, successor: BasicBlock) -> None:
        self.successors.append(successor)
        successor.predecessors.append(self)

    def unlink(self, successor: BasicBlock) -> None:
        """Remove the edge to `successor`, and the arguments of its phis that came by that edge."""
        position = successor.predecessors.index(self)
        self.successors.remove(successor)
        del successor.predecessors[position]
        for phi in successor.phis:
            phi.args = phi.args[:position] + phi.args[position + 1 :]


@dataclass(eq=False)
class ValueWeb:
    """SSA values that phis connect, and that therefore share one variable of the kernel.

    No pass moves a use or propagates a copy, so no two of them are live at once.
    """

    name: str
    # The loops around all its values, from the outermost inwards. The variable is private to each of their iterations.
    loops: list[SourceLoop]
    # The kinds of its phis. A value of another kind is converted when it is stored.
    kinds: list[Kind] = field(default_factory=list)


@dataclass(eq=False)
class Graph:
    """The control-flow graph of a function, with what the passes have found out about it.

    Blocks are in the order of the text, so only a loop's back edges lead to an earlier block.
    """

    name: str
    blocks: list[BasicBlock] = field(default_factory=list)
    arguments: tuple[Kind, ...] = ()
    # False if the function, or one that it calls, says `cache=False`.
    uses_cache: bool = True
    # The arrays that the function takes from globals and closures, with their names.
    captured: list[tuple[str, np.ndarray]] = field(default_factory=list)
    # The operations that stand for lists which the function did not make: globals, closures and defaults.
    outer_lists: set[GraphOp] = field(default_factory=set)
    # The variables of inlined stand-ins, which the user has not written.
    stand_in_variables: set[str] = field(default_factory=set)
    # The loops that are written with numba's `prange`, which asks for threads only under `parallel=True`.
    numba_pranges: set[Place] = field(default_factory=set)
    # The loops that are written with `assume_independent=True`.
    vouched_pranges: set[Place] = field(default_factory=set)

    # For `annotate`: (place, variable, kind) of each assignment, and whether each call of a function was inlined.
    assignments: list[tuple[Place, str, Kind]] = field(default_factory=list)
    calls: list[tuple[Place, str]] = field(default_factory=list)

    # From `infer_kinds`: the kind of each value.
    types: dict[str, Kind] = field(default_factory=dict)
    # From `note_assumptions`: the attributes of classes that have become constants, and the places at which the byte
    # order of a dtype would show.
    class_attributes: list[tuple[object, str]] = field(default_factory=list)
    dtype_tests: list[Place] = field(default_factory=list)
    # From `find_last_uses`: the values that are live on entry to each block, the values of which each operation is
    # the last use, and all uses of each value.
    live_in: dict[BasicBlock, set[str]] = field(default_factory=dict)
    dying: dict[GraphOp, set[str]] = field(default_factory=dict)
    uses: dict[str, list[tuple[BasicBlock, GraphOp]]] = field(default_factory=dict)
    # From `leave_ssa`: the web of each value that is the result or an argument of a phi.
    webs: dict[str, ValueWeb] = field(default_factory=dict)
    # From `find_reductions`, by the accumulator's phi in a loop's header: the operation, and the values that the
    # accumulator has in that loop.
    reductions: dict[str, tuple[str, set[str]]] = field(default_factory=dict)

    def all_ops(self) -> Iterator[tuple[BasicBlock, GraphOp]]:
        """Yield each operation with its block, phis and tests included."""
        return ((block, op) for block in self.blocks for op in (*block.phis, *block.steps()))

    def definitions(self) -> dict[str, GraphOp]:
        """Return the operation that defines each value. The graph must be in SSA form."""
        return {op.result: op for _, op in self.all_ops() if op.result}

    def drop_unreachable(self) -> None:
        reached = {self.blocks[0]}
        for block in self.blocks:
            if block in reached:
                reached.update(block.successors)
            else:
                for successor in list(block.successors):
                    block.unlink(successor)
        self.blocks = [block for block in self.blocks if block in reached]

    def __str__(self) -> str:
        lines = [f"function {self.name}"]
        for block in self.blocks:
            lines += self._lines_of(block)
        return "\n".join(lines)

    def _lines_of(self, block: BasicBlock) -> Iterator[str]:
        indent = "  " * len(list(block.loops()))
        remarks = []
        if block.loop and block.is_header:
            remarks.append(f"header of loop {block.loop.name}")
        if block.dominator:
            remarks.append(f"dominator {block.dominator.number}")
        yield f"{indent}block {block.number}:  {', '.join(remarks)}".rstrip()

        for op in (*block.phis, *block.steps()):
            remarks = []
            if op.result in self.types:
                remarks.append(str(self.types[op.result]))
            if self.dying.get(op):
                remarks.append(f"last use of {', '.join(sorted(self.dying[op]))}")
            comment = f"  # {'; '.join(remarks)}" if remarks else ""
            yield f"{indent}  {op}{comment}"

        if block.successors:
            yield f"{indent}  go to {' or '.join(str(successor.number) for successor in block.successors)}"


def spelling(name: str) -> str:
    """Return the user's name for a value, or "" if there is none. Inlining appends `@n` to a name, and SSA `.n`."""
    return "" if name.startswith(HIDDEN) else name.partition(".")[0].partition("@")[0]
