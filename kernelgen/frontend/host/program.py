"""A typed host program: its functions, and for each of their calls the way in which it runs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from kernelgen.frontend.host.types import NEVER, Type
from kernelgen.frontend.host.values import constant_value
from kernelgen.frontend.python.callees import Callee
from kernelgen.frontend.python.graph import Graph, GraphOp, SourceLoop
from kernelgen.frontend.python.kinds import NumberKind, ObjectKind


@dataclass(frozen=True)
class Operand:
    """What a case passes on: the operation's argument at `position`, or one `item` of that if it is starred.

    Without a position it is the tuple of its `parts` if it has those, and else a constant.
    """

    type: Type
    position: int | None = None
    item: int | None = None
    parts: tuple[Operand, ...] | None = None


class Primitive(enum.Enum):
    """An operation that the printer knows. The comments name its operands."""

    # None: the result's type says what it is.
    CONSTANT = enum.auto()
    # The result itself.
    IDENTITY = enum.auto()
    # The parts of the composite that is the result.
    COMPOSE = enum.auto()
    # A composite, and the position of one part.
    PART = enum.auto()
    # A composite, and the constant positions of the parts that make the result.
    PARTS = enum.auto()
    # Two tuples.
    CONCATENATE = enum.auto()
    # A sequence.
    LENGTH = enum.auto()
    # The iterables of the iterator that is the result: zip, enumerate or reversed. `iter` has one.
    ITERATOR = enum.auto()
    # The iterable of the enclosing loop.
    LOOP_ITEM = enum.auto()
    # The items.
    NEW_LIST = enum.auto()
    # A list, and then a position, a position and an item, an item, or nothing.
    GET_ITEM = enum.auto()
    SET_ITEM = enum.auto()
    APPEND = enum.auto()
    POP = enum.auto()
    # A tuple of extents, and whether to clear the array.
    ALLOCATE = enum.auto()
    # An array, a record or `.flat`, and an index or the name of a field. SET_ELEMENT also has a number.
    INDEX = enum.auto()
    SET_ELEMENT = enum.auto()
    # An array.
    SHAPE = enum.auto()
    SIZE = enum.auto()
    TRANSPOSE = enum.auto()
    IS_CONTIGUOUS = enum.auto()
    # An array, and a tuple of extents.
    RESHAPE = enum.auto()
    # A generator or None for NumPy's global one, the constant name of a distribution, and its parameters.
    DRAW = enum.auto()


# The result of one of these may be its first operand, a part of it, or a view of it.
VIEWS = frozenset(
    {Primitive.IDENTITY, Primitive.PART, Primitive.PARTS, Primitive.INDEX, Primitive.TRANSPOSE, Primitive.LOOP_ITEM}
)


@dataclass(frozen=True)
class Formula:
    """A tree of calls. A leaf is a constant, or the position of one of the case's operands."""

    function: Callable[..., object]
    operands: tuple[Formula | int | NumberKind | ObjectKind, ...]

    def __call__(self, *values: object) -> object:
        """Evaluate it in Python. Compiled code does so wherever its own way does not apply, and for every error."""

        def evaluate(operand: Formula | int | NumberKind | ObjectKind) -> object:
            if isinstance(operand, Formula):
                return operand(*values)
            return values[operand] if isinstance(operand, int) else constant_value(operand)

        return self.function(*map(evaluate, self.operands))


@dataclass(frozen=True)
class Arithmetic:
    """A formula on numbers."""

    formula: Formula


@dataclass(frozen=True)
class Elementwise:
    """A formula on arrays and numbers, which runs as one loop.

    One that `updates` writes its first operand: its root is an operator in place, or a `setitem` of a view.
    """

    formula: Formula
    updates: bool = False


@dataclass(frozen=True)
class PythonCall:
    """A call of NumPy or Python itself. The last `len(keywords)` operands are passed by those names."""

    function: Callable[..., object]
    keywords: tuple[str, ...] = ()
    writes_operands: bool = False
    # Whether the order of such calls shows outside their operands, as with `print` and the global random state.
    has_effects: bool = False


@dataclass(eq=False)
class HostFunction:
    """One Python function, for one combination of argument types."""

    callee: Callee
    graph: Graph
    parameters: list[Type]
    # Whether it is one of `library/`. Its errors are reported at the user's call.
    is_library: bool
    result: Type = NEVER
    types: dict[str, Type] = field(default_factory=dict)
    # For each call, a case for each combination of its operands' types.
    cases: dict[GraphOp, list[Case]] = field(default_factory=dict)
    is_recursive: bool = False
    # What `explain` says of each loop.
    notes: dict[SourceLoop, list[str]] = field(default_factory=dict)

    def type_of(self, name: str) -> Type:
        return self.types.get(name, NEVER)

    def callees(self, ops: Sequence[GraphOp] | None = None) -> list[HostFunction]:
        """Return the functions that some operations call directly, by default all of this function's."""
        cases = (case for op in (self.cases if ops is None else ops) for case in self.cases.get(op, ()))
        return list(dict.fromkeys(case.action for case in cases if isinstance(case.action, HostFunction)))


Action: TypeAlias = Primitive | Arithmetic | Elementwise | PythonCall | HostFunction


@dataclass(frozen=True)
class Case:
    """How a call runs when its arguments have the types `given`."""

    action: Action
    operands: tuple[Operand, ...]
    result: Type
    given: tuple[Type, ...] = ()


def reachable(functions: Sequence[HostFunction]) -> list[HostFunction]:
    """Return these functions and all that they call, each once."""
    found = list(functions)
    for function in found:
        found += [callee for callee in function.callees() if callee not in found]
    return found


@dataclass
class HostProgram:
    entry: HostFunction
    # The arrays and other run-time objects that it takes from globals, closures and defaults, by their ids.
    captured: dict[int, tuple[object, Type]]

    @property
    def functions(self) -> list[HostFunction]:
        return reachable([self.entry])

    @property
    def users_functions(self) -> list[HostFunction]:
        return [function for function in self.functions if not function.is_library]
