"""The typed statement tree, which the printers turn into text, and the functions that walk and rewrite it.

A `Program` holds statements, and statements hold values. `verifier.py` lists the invariants of the tree.
Generated names have a prime in them, as in `i'last`, so that they cannot clash with the user's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import Place
from kernelgen.ir.data import AddressSpace, Table
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.faults import Fault
from kernelgen.ir.kernel import Options
from kernelgen.ir.linear import FALSE, TRUE, simplify
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind

DType: TypeAlias = np.dtype[Any]
BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype(np.int64)
# In bytes.
CACHE_LINE = 64


@dataclass(frozen=True)
class Buffer:
    """An array in memory. Strides and the offset count elements."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = 0
    space: AddressSpace = AddressSpace.GLOBAL
    is_written: bool = True
    is_table: bool = False
    # Whether it holds the partial results of a reduction, of which only the first is read after they are folded.
    is_partial_result: bool = False
    # For a flat array that is used as rows, the sizes in its strides; see `analysis/flattened.py`.
    radices: frozenset[str] = frozenset()
    # Whether several lanes may store one value to one element of it at once.
    has_equal_stores: bool = False


@dataclass(frozen=True)
class Const:
    """A constant. Its value is kept as text, so that 0.0 and -0.0 compare as different."""

    text: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True)
class Index:
    """Exact integer arithmetic, or a condition, on loop variables and sizes. It may be simplified freely."""

    expr: Expr
    dtype: DType = INT64
    lanes: int = 1


@dataclass(frozen=True)
class Var:
    """A variable that is a scalar, or a vector of `lanes` scalars."""

    name: str
    dtype: DType
    lanes: int = 1


@dataclass(frozen=True)
class Load:
    """An element of a buffer, either as a value or as the target of a store.

    A vector load has `lanes` adjacent elements, from the one at `index` on. With a mask, only the lanes that it
    selects are accessed.
    """

    buffer: Buffer
    index: tuple[Value, ...]
    dtype: DType
    lanes: int = 1
    mask: Value | None = None
    # The path to a field of a struct, or the part "re" or "im" of a complex number.
    fields: tuple[str, ...] = ()
    # Whether a store to it may be non-temporal, and so bypass the caches.
    is_streamed: bool = False
    # Whether its index is affine. Such an index was proven in bounds without regard to conditions on data.
    is_affine: bool = True


@dataclass(frozen=True)
class Op:
    """An operator or function. Operands have been converted to the type that it works in.

    "+", "*", "and" and "or" take any number, from left to right; an operand of "+" that is
    wrapped in "minus" is subtracted. In vectors, a truth value is an integer of all ones.
    """

    name: str
    args: tuple[Value, ...]
    dtype: DType
    lanes: int = 1


Value: TypeAlias = Const | Index | Var | Load | Op


@dataclass(frozen=True)
class Located:
    """A statement that may know the user's line which it comes from. That takes no part in comparisons."""

    source: Place | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Assign(Located):
    target: Var | Load
    value: Value


@dataclass(frozen=True)
class Atomic(Located):
    """The atomic update `target = target <operation> value`, computed in the value's type."""

    target: Load
    operation: str
    value: Value


@dataclass(frozen=True)
class Verbatim(Located):
    """The user's C text. It refers to `values` by `names`, and may write those from position `first_written` on."""

    text: str
    names: tuple[str, ...]
    values: tuple[Value, ...]
    first_written: int


@dataclass(frozen=True)
class Template(Verbatim):
    """One statement of C, in which each of the `values` is printed in the place of its `placeholder`."""


@dataclass(frozen=True)
class Trace(Template):
    """A call of `printf`, for `print` or the option `trace_assignments`."""


@dataclass(frozen=True)
class Stop(Template):
    """A part of the message of `check_finite`, as the arguments of `printf`. The last part leaves the kernel."""

    is_last: bool = False


def placeholder(position: int) -> str:
    """Return what stands for a value in the text of a Template, or of a FOREIGN Op."""
    return f"kg_operand{position}"


@dataclass(frozen=True)
class Let(Located):
    """The declaration of a variable with its initial value. Its scope is the rest of the block."""

    target: Var
    value: Value
    is_constant: bool = False


@dataclass(frozen=True)
class Declare:
    """The declaration of an array. With a `pool`, the array is the running thread's part of that allocation.

    With `at`, it is the memory at that address.
    """

    buffer: Buffer
    pool: str | None = None
    at: Value | None = None


@dataclass(frozen=True)
class For:
    """A loop from `first` to `last`, both included, with a positive step."""

    name: str
    first: Expr
    last: Expr
    step: int
    body: tuple[Statement, ...]
    tag: Tag = SEQUENTIAL
    # Constant lower and upper bounds of the loop variable, if they are known.
    span: tuple[int, int] | None = None
    is_never_empty: bool = False
    # Whether it is an innermost loop that is proven to carry no dependence.
    is_independent: bool = False
    # The buffers in which no element written at a loop-invariant index is read at an index that varies with the loop.
    disjoint_buffers: frozenset[str] = frozenset()
    # For a `simd` loop, the variables and buffers that all its iterations update, in any order.
    accumulators: frozenset[str] = frozenset()
    # For a group loop, the buffers in which only a test of the data can show its iterations to be independent.
    inspected: frozenset[str] = frozenset()
    # For such a loop, the result of that test. It runs in order unless this holds.
    is_parallel_if: Value | None = None
    # For estimates of work: whether it only cuts a longer loop into pieces; and for a piece, that loop's bounds.
    is_over_pieces: bool = False
    share_of: tuple[Expr, Expr] | None = None
    # For profiles, the ids of the written instructions whose work it does. A loop that a pass adds may have none.
    sources: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @property
    def lower_bounds(self) -> tuple[Expr, ...]:
        """The expressions of which `first` is the maximum."""
        return self.first.children if isinstance(self.first, p.Max) else (self.first,)

    @property
    def upper_bounds(self) -> tuple[Expr, ...]:
        """The expressions of which `last` is the minimum."""
        return self.last.children if isinstance(self.last, p.Min) else (self.last,)


@dataclass(frozen=True)
class If(Located):
    condition: Value
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class CompoundStatement:
    """A block with a scope of its own."""

    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Break:
    """A jump out of the innermost loop."""


@dataclass(frozen=True)
class Prefetch:
    """A prefetch into cache `level` of the address `ahead` elements past `place`, which may be outside the array."""

    place: Load
    ahead: Expr
    level: int


@dataclass(frozen=True)
class Sync:
    """A barrier for the lanes of a group. It fences local memory, and global memory too if `fences_global`."""

    fences_global: bool


@dataclass(frozen=True)
class DeviceCall:
    """The launch of a device kernel. `groups` and `lanes` are the counts on each of the three axes."""

    name: str
    groups: tuple[Expr, ...]
    lanes: tuple[int, ...]
    body: tuple[Statement, ...]
    # For profiles, the ids of the written instructions whose work it does.
    sources: frozenset[str] = field(default=frozenset(), compare=False, repr=False)


Statement: TypeAlias = (
    Assign | Atomic | Verbatim | Let | Declare | For | If | CompoundStatement | Break | Prefetch | Sync | DeviceCall
)


S = TypeVar("S", bound=Statement)


@dataclass(frozen=True)
class Allocation:
    """A temporary on the heap or in global memory; with `per_thread`, a pool of one for each thread."""

    buffer: Buffer
    per_thread: bool = False
    # The temporaries that reuse the memory once `buffer` is dead.
    followers: tuple[Buffer, ...] = ()

    @property
    def users(self) -> tuple[Buffer, ...]:
        """All the temporaries that are kept in this memory."""
        return self.buffer, *self.followers


@dataclass(frozen=True)
class Program:
    """A whole kernel, with all that a printer and a runtime need to know of it."""

    name: str
    arguments: tuple[Buffer | Var, ...]
    # The arguments that Index values may use.
    integers: frozenset[str]
    allocations: tuple[Allocation, ...]
    body: tuple[Statement, ...]
    options: Options
    # The fault of each run-time check, from the number FIRST_CHECK on.
    checks: tuple[Fault, ...] = ()
    # The checks that are made before anything runs, each as the condition on the sizes under which it fails.
    entry_checks: tuple[tuple[Expr, Fault], ...] = ()
    # Whether a check that fails keeps the index that it refused.
    reports_index: bool = False
    # What nothing checks, such as an index into an array of unknown extent. It is left to the caller.
    unchecked: tuple[str, ...] = ()
    # A program with the same arguments that only makes the checks; see `probe.py`.
    probe: Program | None = None
    # This program without its checks, to run once the probe has passed.
    after_probe: Program | None = None
    # Whether it undoes by itself what a run in written order would not overwrite; see `undo.py`.
    undoes_failures: bool = False
    # What `explain` says of the choices made here.
    notes: tuple[str, ...] = ()
    tables: tuple[tuple[Buffer, Table], ...] = ()
    preambles: tuple[str, ...] = ()
    # The functions that it calls, each under its name in the target. The last argument of one is its result.
    subroutines: tuple[Program, ...] = ()


# A run-time check that fails puts its number in the variable STATUS. Lower numbers have other meanings.
FIRST_CHECK = 2
STATUS = "'status"
# On the CPU, the integer that holds the number of threads.
THREADS = "'threads"


# The start of the name of an Op that calls a user's function. The rest is its name, or C with placeholders.
FOREIGN = "call "
# An Op on a Load: the element's address, for a user's function.
POINTER = "pointer"
# The Ops that always evaluate their first operand, and the others only depending on it.
SHORT_CIRCUIT = ("select", "and", "or")
# An Op on a condition that nearly always holds.
LIKELY = "likely"


def const(value: object, dtype: DType) -> Const:
    return Const(repr(np.array(value).astype(dtype).item()), dtype)


def zero_like(place: Var | Load) -> Value:
    """Return a zero with the type and the lanes of a variable or an element."""
    zero = const(0, place.dtype)
    return Op("splat", (zero,), place.dtype, place.lanes) if place.lanes > 1 else zero


def index_expr(value: Value) -> Expr:
    """Return the expression of a value that is known to be an Index."""
    assert isinstance(value, Index), value
    return value.expr


def condition(expr: Expr) -> Index:
    return Index(expr, BOOL)


def logical(name: str, tests: Iterable[Value]) -> Value:
    """Return the "and" or the "or" of any number of conditions."""
    listed = tuple(tests)
    if not listed:
        return const(name == "and", BOOL)
    return Op(name, listed, BOOL) if len(listed) > 1 else listed[0]


def real_parts(value: Value) -> list[Value]:
    """Return the real and the imaginary part of a complex number, and any other value alone."""
    if value.dtype.kind != "c":
        return [value]
    return [Op(part, (value,), np.finfo(value.dtype).dtype) for part in ("real", "imag")]


def hardware_index(tag: Tag) -> p.Variable:
    """Return the variable that holds the number of the running group or lane. The printers know these names."""
    return p.Variable(f"'{tag}")


def guarded(guard: Expr, body: Iterable[Statement]) -> tuple[Statement, ...]:
    """Return the statements under an `if`, unless the guard is constant or there are none."""
    body = tuple(body)
    if guard == TRUE or not body:
        return body
    return () if guard == FALSE else (If(condition(guard), body),)


def scoped(body: Iterable[Statement]) -> tuple[Statement, ...]:
    """Return the statements, wrapped in a block if they declare something."""
    body = tuple(body)
    return (CompoundStatement(body),) if any(isinstance(statement, (Let, Declare)) for statement in body) else body


def operands(value: Value) -> tuple[Value, ...]:
    if isinstance(value, Load):
        return (*value.index, value.mask) if value.mask else value.index
    return value.args if isinstance(value, Op) else ()


def subvalues(*values: Value) -> Iterator[Value]:
    """Yield the values, and their operands at any depth."""
    pending = list(values)
    while pending:
        value = pending.pop()
        yield value
        pending += operands(value)


def certain_values(*values: Value) -> Iterator[Value]:
    """Yield the parts that every evaluation of some values computes, each after its operands."""
    for value in values:
        is_choice = isinstance(value, Op) and value.name in SHORT_CIRCUIT
        yield from certain_values(*operands(value)[:1] if is_choice else operands(value))
        yield value


def foreign_calls(values: Iterable[Value]) -> set[str]:
    """Return the names of the FOREIGN Ops among some values."""
    return {value.name for value in values if isinstance(value, Op) and value.name.startswith(FOREIGN)}


def name_of(place: Var | Load) -> str:
    return place.name if isinstance(place, Var) else place.buffer.name


def names_in(*values: Value) -> set[str]:
    """Return the names of the variables and buffers on which some values depend."""
    names: set[str] = set()
    for value in subvalues(*values):
        if isinstance(value, Index):
            names |= variables(value.expr)
        elif isinstance(value, (Var, Load)):
            names.add(name_of(value))
    return names


def rewrite_value(value: Value, replacement: Callable[[Value], Value | None]) -> Value:
    """Replace parts of a value from the top down. Descend into those for which `replacement` returns None."""
    new = replacement(value)
    if new is not None:
        return new
    if isinstance(value, Op):
        return Op(value.name, tuple(rewrite_value(arg, replacement) for arg in value.args), value.dtype, value.lanes)
    if isinstance(value, Load):
        index = tuple(rewrite_value(axis, replacement) for axis in value.index)
        return replace(value, index=index, mask=value.mask and rewrite_value(value.mask, replacement))
    return value


def own_values(statement: Statement) -> tuple[Value, ...]:
    """Return the values of a statement itself, its target included, but not those of nested statements.

    A Prefetch has none, since it neither reads nor writes.
    """
    match statement:
        case Assign(target, value) | Let(target, value) | Atomic(target, _, value):
            return target, value
        case Verbatim():
            return statement.values
        case If(test):
            return (test,)
        case Declare(at=address) if address:
            return (address,)
        case For(is_parallel_if=test):
            return Index(statement.first), Index(statement.last), *([test] if test else [])
        case DeviceCall():
            return tuple(map(Index, statement.groups))
    return ()


def used_values(statement: Statement) -> tuple[Value, ...]:
    """Return those values of a statement itself whose names must be declared in front of it."""
    if isinstance(statement, Prefetch):
        return statement.place, Index(statement.ahead)
    return (statement.value,) if isinstance(statement, Let) else own_values(statement)


def nested_statements(statement: Statement) -> tuple[Statement, ...]:
    """Return the statements directly inside a statement. For an If, those are both branches."""
    if isinstance(statement, If):
        return (*statement.body, *statement.otherwise)
    return statement.body if isinstance(statement, (For, CompoundStatement, DeviceCall)) else ()


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements at any depth, parents first."""
    for statement in body:
        yield statement
        if nested := nested_statements(statement):
            yield from statements_in(nested)


def statements_of(kind: type[S], body: Iterable[Statement]) -> list[S]:
    """Return the statements of one class, at any depth, parents first."""
    return [statement for statement in statements_in(body) if isinstance(statement, kind)]


def contains(body: Iterable[Statement], kinds: type | tuple[type, ...]) -> bool:
    """Return whether there is a statement of one of these classes, at any depth."""
    return any(isinstance(statement, kinds) for statement in statements_in(body))


def outside_loops(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements that no loop in a block encloses, the outermost loops included."""
    for statement in body:
        yield statement
        if not isinstance(statement, For):
            yield from outside_loops(nested_statements(statement))


def arrays_declared_in(body: Iterable[Statement]) -> set[str]:
    return {declaration.buffer.name for declaration in statements_of(Declare, body)}


def local_names(body: Sequence[Statement]) -> set[str]:
    """Return the names of all variables, arrays and loops that some statements declare, at any depth."""
    return declared_in(body) | arrays_declared_in(body) | {loop.name for loop in statements_of(For, body)}


def declared_in(body: Iterable[Statement]) -> set[str]:
    """Return the names of the variables that a Let declares in some statements, at any depth."""
    return {statement.target.name for statement in statements_of(Let, body)}


def changed_in(body: Iterable[Statement]) -> set[str]:
    """Return the names of what some statements assign, declare with a Let or loop over, at any depth."""
    names = set()
    for statement in statements_in(body):
        if isinstance(statement, (Assign, Atomic, Let)):
            names.add(name_of(statement.target))
        elif isinstance(statement, For):
            names.add(statement.name)
    return names


def values_in(body: Iterable[Statement]) -> Iterator[Value]:
    """Yield all values in some statements, with their operands, at any depth."""
    return subvalues(*(value for statement in statements_in(body) for value in own_values(statement)))


def exit_test(statement: Statement) -> Value | None:
    """Return the condition of `if (...) break;`, or None for another statement."""
    if isinstance(statement, If) and statement.body == (Break(),) and not statement.otherwise:
        return statement.condition
    return None


def likely_path(body: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements of a block as they nearly always run: with the first arm in place of a LIKELY branch."""
    for statement in body:
        match statement:
            case If(Op(name), then) if name == LIKELY:
                yield from likely_path(then)
            case _:
                yield statement


def has_group_loops(body: Iterable[Statement]) -> bool:
    return any(loop.tag.kind is TagKind.GROUP for loop in statements_of(For, body))


def names_used(body: Iterable[Statement]) -> set[str]:
    """Return the names of the variables and buffers that some statements read, write or declare with a Let."""
    return names_in(*(value for statement in statements_in(body) for value in own_values(statement)))


def map_blocks(statement: Statement, edit: Callable[[tuple[Statement, ...]], Iterable[Statement]]) -> Statement:
    """Apply `edit` to each block directly inside a statement: its body, and then its `else` branch."""
    if isinstance(statement, If):
        return replace(statement, body=tuple(edit(statement.body)), otherwise=tuple(edit(statement.otherwise)))
    if isinstance(statement, (For, CompoundStatement, DeviceCall)):
        return replace(statement, body=tuple(edit(statement.body)))
    return statement


def map_statements(
    body: Iterable[Statement], edit: Callable[[Statement], Iterable[Statement]]
) -> tuple[Statement, ...]:
    """Replace each statement, from the inside out, by any number of others."""
    edited: list[Statement] = []
    for statement in body:
        if isinstance(statement, If):
            statement = replace(statement, otherwise=map_statements(statement.otherwise, edit))
        if isinstance(statement, (For, If, CompoundStatement, DeviceCall)):
            statement = replace(statement, body=map_statements(statement.body, edit))
        edited += edit(statement)
    return tuple(edited)


def located(body: Iterable[Statement], source: Place | None) -> tuple[Statement, ...]:
    """Give the user's line to those statements, at any depth, that have none."""

    def edit(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, Located) and not statement.source:
            return [replace(statement, source=source)]
        return [statement]

    return map_statements(body, edit) if source else tuple(body)


def source_of(statement: Statement) -> Place | None:
    """Return the user's line of a statement, or else that of the first one inside it."""
    return next((s.source for s in statements_in([statement]) if isinstance(s, Located) and s.source), None)


def map_values(body: Iterable[Statement], replacement: Callable[[Value], Value | None]) -> tuple[Statement, ...]:
    """Apply `rewrite_value` to every value. Fold constant conditions, and drop empty loops and branches."""

    def bound(expr: Expr) -> Expr:
        new = replacement(Index(expr))
        return new.expr if isinstance(new, Index) else expr

    def edit(statement: Statement) -> Iterable[Statement]:
        match statement:
            case Verbatim():
                return [replace(statement, values=tuple(rewrite_value(v, replacement) for v in statement.values))]
            case Assign(target, value) | Let(target, value) | Atomic(target, _, value):
                # The new target has the kind that this statement needs, which the type checker cannot know.
                new_target: Any = rewrite_value(target, replacement)
                return [replace(statement, target=new_target, value=rewrite_value(value, replacement))]
            case For():
                if not statement.body:
                    return []
                whole = statement.share_of and (bound(statement.share_of[0]), bound(statement.share_of[1]))
                return [replace(statement, first=bound(statement.first), last=bound(statement.last), share_of=whole)]
            case Declare(at=address) if address:
                return [replace(statement, at=rewrite_value(address, replacement))]
            case Prefetch(place):
                moved = rewrite_value(place, replacement)
                return [replace(statement, place=moved)] if isinstance(moved, Load) else []
            case DeviceCall():
                return [replace(statement, groups=tuple(map(bound, statement.groups)))]
            case If(test, then, otherwise):
                test = rewrite_value(test, replacement)
                if test in (condition(TRUE), condition(FALSE)):
                    return scoped(then if test == condition(TRUE) else otherwise)
                return [If(test, then, otherwise, source=statement.source)] if then or otherwise else []
        return [statement]

    return map_statements(body, edit)


def bind(body: Iterable[Statement], values: Mapping[str, Expr]) -> tuple[Statement, ...]:
    """Substitute expressions for loop variables in some statements, and simplify the indices and conditions."""

    def replacement(value: Value) -> Value | None:
        return Index(simplify(substitute(value.expr, values)), value.dtype) if isinstance(value, Index) else None

    return map_values(body, replacement)
