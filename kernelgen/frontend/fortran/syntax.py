"""The syntax tree of the Fortran subset. What lies outside it is kept as `Opaque` and `Other` nodes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, TypeAlias

from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.fortran.source import Line

if TYPE_CHECKING:
    from kernelgen.frontend.fortran.scopes import Scope


class OutsideSubset(KernelgenError):
    """Some Fortran cannot be a kernel. `place` is that of the innermost statement to blame."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        super().__init__(reason, place)
        self.reason, self.place = reason, place


class Category(enum.StrEnum):
    """The types that kernels compute with. Numbers are listed in the order in which they are promoted."""

    LOGICAL = "logical"
    INTEGER = "integer"
    REAL = "real"
    COMPLEX = "complex"


@dataclass(frozen=True)
class Name:
    """A name, or a path of components such as `grid%density` or `blocks(k)%density`."""

    name: str


@dataclass(frozen=True)
class Number:
    """A literal. `kind` is None for the default one."""

    category: Category
    text: str
    kind: Expression | None = None


@dataclass(frozen=True)
class Operation:
    """An operator with one or two operands. "()" stands for parentheses, and "(,)" for a complex literal."""

    operator: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Triplet:
    first: Expression | None
    last: Expression | None
    step: Expression | None = None


@dataclass(frozen=True)
class Apply:
    """An array element, a section or a function call. `keywords` has an entry for each argument, or ""."""

    name: str
    arguments: tuple[Expression, ...]
    keywords: tuple[str, ...]


@dataclass(frozen=True)
class Constructor:
    items: tuple[Expression, ...]
    type: TypeSpec | None = None


@dataclass(frozen=True)
class ImpliedDo:
    items: tuple[Expression, ...]
    name: str
    range: Triplet


@dataclass(frozen=True)
class Opaque:
    """An expression outside the subset, with the words in it."""

    reason: str
    words: frozenset[str]


Expression: TypeAlias = Name | Number | Operation | Triplet | Apply | Constructor | ImpliedDo | Opaque


@dataclass(frozen=True)
class TypeSpec:
    """A declared type. For any but a `Category`, `name` is "character" or that of a derived type."""

    name: str
    kind: Expression | None = None
    is_derived: bool = False


def parts_of(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and all those in it, in no particular order."""
    pending = [expression]
    while pending:
        yield (node := pending.pop())
        for each in fields(node):
            value = getattr(node, each.name)
            pending += (
                part for part in (value if isinstance(value, tuple) else (value,)) if isinstance(part, Expression)
            )


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement, or a construct from `line` to `end`. By itself this class stands for `continue`."""

    line: Line
    end: Line
    scope: Scope

    @property
    def bodies(self) -> tuple[Body, ...]:
        """The lists of statements that are directly inside it."""
        return ()


Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Expression
    value: Expression


@dataclass(frozen=True, eq=False)
class Call(Statement):
    call: Apply


@dataclass(frozen=True, eq=False)
class Leave(Statement):
    """A jump to the end of the construct that has the key `target`: an `exit`, `cycle`, `return` or `goto`."""

    target: str


@dataclass(frozen=True, eq=False)
class If(Statement):
    """An `if`, or a `select case` with comparisons for its cases. The test of an `else` is None."""

    branches: tuple[tuple[Expression | None, Body], ...]
    # For `select case`, the value that the tests know under the name SELECTOR.
    selector: Expression | None = None

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(body for _, body in self.branches)


@dataclass(frozen=True, eq=False)
class Where(Statement):
    """Masked array assignments. The mask of a plain `elsewhere` is None."""

    branches: tuple[tuple[Expression | None, Body], ...]

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(body for _, body in self.branches)


@dataclass(frozen=True, eq=False)
class Construct(Statement):
    """Statements that a `Leave` with this `key` jumps out of."""

    key: str
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Block(Construct):
    """A `block` or `associate` with its `inner` scope. Without one, the statements that a `goto` skips."""

    inner: Scope | None = None


@dataclass(frozen=True, eq=False)
class Loop(Construct):
    """A `cycle` leaves the key `cycle_of(key)`."""


@dataclass(frozen=True, eq=False)
class Do(Loop):
    name: str
    range: Triplet


@dataclass(frozen=True, eq=False)
class While(Loop):
    test: Expression | None


@dataclass(frozen=True, eq=False)
class Concurrent(Loop):
    """A `do concurrent` or a `forall`. Its indices and local variables are declared in `inner`."""

    inner: Scope
    ranges: tuple[tuple[str, Triplet], ...]
    mask: Expression | None
    is_forall: bool = False
    # The variables of its `reduce` clauses.
    reduced: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Other(Statement):
    """A statement outside the subset, with the words in it. It may change any of those that are `assigned`."""

    reason: str
    words: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    may_jump: bool = False


# The keys of a routine's own body, and the name of a `select case`'s value.
RETURN, SELECTOR = "return", "'selector"


def cycle_of(key: str) -> str:
    return f"cycle {key}"


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements at any depth, parents first."""
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from statements_in(inner)


def expressions_of(statement: Statement) -> list[Expression]:
    """Return the expressions of a statement itself, without those of the statements in it."""
    found: Iterable[Expression | None] = ()
    match statement:
        case Assign():
            found = statement.target, statement.value
        case Call():
            found = (statement.call,)
        case If():
            found = statement.selector, *(test for test, _ in statement.branches)
        case Where():
            found = (mask for mask, _ in statement.branches)
        case Do():
            found = (statement.range,)
        case While():
            found = (statement.test,)
        case Concurrent():
            found = statement.mask, *(bounds for _, bounds in statement.ranges)
    return [each for each in found if each is not None]


def parts_in(body: Iterable[Statement]) -> Iterator[tuple[Expression, Statement]]:
    """Yield each part of each expression in some statements, at any depth, with the statement that holds it."""
    for statement in statements_in(body):
        for expression in expressions_of(statement):
            yield from ((part, statement) for part in parts_of(expression))


def left_by(body: Iterable[Statement]) -> set[str]:
    """Return the keys to which some statements jump, except those of the constructs among them."""
    inside = list(statements_in(body))
    own = {key for each in inside if isinstance(each, Construct) for key in (each.key, cycle_of(each.key))}
    return {each.target for each in inside if isinstance(each, Leave)} - own
