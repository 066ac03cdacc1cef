"""Build, number and remove the run-time checks in the statement tree.

A check that fails records its fault in a sticky status, which each thread has to itself, and gives a harmless value:
index 0, or the number 0. The kernel then runs on, so checks keep neither threads nor vectors from a loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernelgen.codegen.nodes import (
    BOOL,
    FIRST_CHECK,
    INT64,
    SHORT_CIRCUIT,
    STATUS,
    Assign,
    Atomic,
    Buffer,
    CompoundStatement,
    Const,
    DType,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    Var,
    changed_in,
    condition,
    const,
    map_blocks,
    map_statements,
    map_values,
    names_in,
    operands,
    own_values,
    rewrite_value,
    statements_in,
    subvalues,
    values_in,
)
from kernelgen.ir.expr import Expr
from kernelgen.ir.faults import Fault
from kernelgen.ir.linear import TRUE, all_of, compare
from kernelgen.ir.tags import SEQUENTIAL, TagKind

# Ops on (index, extent, fault). The second counts a negative index from the end.
IN_BOUNDS, WRAPPED_IN_BOUNDS = "in_bounds", "wrapped_in_bounds"
# An Op on (condition, fault), whose value is the condition.
FAILS = "fails"
# An Op that evaluates an integer for its checks, and gives a struct or a complex number that is zero.
BLANK = "blank"
INDEX_CHECKS = (IN_BOUNDS, WRAPPED_IN_BOUNDS)
AFTER_A_FAILURE = "to restore after a failed check"
# On the CPU the status is the least number of a check that failed, so this stands for none.
NO_FAULT = 2**63 - 1
# On a device it is the number of the first check that failed, or 0.
STATUS_BUFFER = Buffer(STATUS, np.dtype(np.int32), (), ())


@dataclass(frozen=True)
class IndexFault(Fault):
    """The fault of an index that is outside one axis of an array."""

    array: str = ""
    axis: int = 0
    shape: tuple[Expr | None, ...] = ()
    # The axis's lower bound.
    first: Expr = 0


@dataclass(frozen=True)
class Checking:
    """How the caller of a program takes part in its checks. Axes are given as (array, axis)."""

    # The axes whose indices are checked before the program runs: by the caller, or by `entry_checks`.
    checked_at_entry: frozenset[tuple[str, int]] = frozenset()
    entry_checks: tuple[tuple[Expr, Fault], ...] = ()
    # The axes whose extent the program is not told.
    unknown: frozenset[tuple[str, int]] = frozenset()
    # Whether the caller can be told of a fault at all, and whether it wants the index that was refused.
    has_status: bool = True
    reports_index: bool = False
    # The written arguments that a failing run must leave unchanged. The program then gets a probe, if it can.
    kept: frozenset[str] = frozenset()
    # The written loops that the caller runs again after a failure, each iteration in order, up to the one that fails.
    repeated_loops: frozenset[str] = frozenset()
    # Whether the kernel runs in written order, and stops at a NaN or an infinity; see `finite_checks.py`.
    checks_finite: bool = False


@dataclass(frozen=True)
class FaultCode(Const):
    """A placeholder for a fault's number, until `number_checks` has given it one."""

    fault: Fault = field(kw_only=True)


def fault_code(fault: Fault) -> Value:
    return FaultCode("0", INT64, fault=fault)


def _zero(dtype: DType) -> Value:
    return Op(BLANK, (Index(0),), dtype) if dtype.kind == "V" else const(0, dtype)


def index_check(index: Value, extent: Value, fault: Fault, wraps: bool = False) -> Value:
    """Return `index` if it is in `range(extent)`, and else 0 with a fault. If it `wraps`, -1 is the last index."""
    # A 32-bit index stays one, so that a vector holds as many of them as before.
    index = index if index.dtype == np.int32 and not wraps else _cast(index, INT64)
    return Op(WRAPPED_IN_BOUNDS if wraps else IN_BOUNDS, (index, extent, fault_code(fault)), index.dtype)


def unsigned_limit(check: Op) -> Value:
    """Return what an index check's index must be below as an unsigned number, which tests both its ends at once."""
    limit: Value = Op("max", (check.args[1], Index(0)), INT64)
    if check.dtype != INT64:
        limit = Op("min", (limit, Index(int(np.iinfo(check.dtype).max) + 1)), INT64)
    return Op("cast", (limit,), np.dtype(f"u{check.dtype.itemsize}"))


def value_check(value: Value, fails: Value, fault: Fault) -> Value:
    """Return `value`, or zero with a fault if the condition `fails` holds."""
    has_failed = Op(FAILS, (fails, fault_code(fault)), BOOL)
    return Op("select", (has_failed, _zero(value.dtype), value), value.dtype)


def is_check(value: Value) -> bool:
    return isinstance(value, Op) and value.name in (*INDEX_CHECKS, FAILS)


def has_checks(*values: Value) -> bool:
    return any(map(is_check, subvalues(*values)))


def outermost_checks(value: Value) -> Iterator[Value]:
    """Yield the parts of a value that must be evaluated for all its checks to be made."""
    if isinstance(value, Op) and value.name in SHORT_CIRCUIT and has_checks(*value.args[1:]):
        # Whether these are made depends on the first operand.
        yield value
    elif is_check(value):
        yield value
    else:
        for operand in operands(value):
            yield from outermost_checks(operand)


def checks_in(body: Iterable[Statement]) -> list[Op]:
    return [value for value in values_in(body) if isinstance(value, Op) and is_check(value)]


def failure_test(is_device: bool, has_failed: bool = True) -> Value:
    """Return the condition that a check has failed, or that none has."""
    relation = "!=" if has_failed else "=="
    if is_device:
        return Op(relation, (Load(STATUS_BUFFER, (), STATUS_BUFFER.dtype), const(0, STATUS_BUFFER.dtype)), BOOL)
    return Op(relation, (Var(STATUS, INT64), const(NO_FAULT, INT64)), BOOL)


def _in_evaluation_order(value: Value) -> Iterator[Value]:
    for operand in operands(value):
        yield from _in_evaluation_order(operand)
    yield value


def number_checks(program: Program) -> Program:
    """Number the faults in the order of evaluation, so that a cause has a lower number than what follows from it."""
    first = dict.fromkeys(fault for _, fault in program.entry_checks)
    numbers = {fault: number for number, fault in enumerate(first, FIRST_CHECK)}
    if not checks_in(program.body):
        return replace(program, checks=tuple(numbers))
    for statement in statements_in(program.body):
        # An assignment's value comes before its target.
        for root in reversed(own_values(statement)):
            for value in _in_evaluation_order(root):
                if isinstance(value, FaultCode):
                    numbers.setdefault(value.fault, FIRST_CHECK + len(numbers))
    body = map_values(program.body, lambda v: Index(numbers[v.fault]) if isinstance(v, FaultCode) else None)
    return replace(program, body=body, checks=tuple(numbers))


def check_notes(program: Program, checking: Checking, has_probe: bool) -> list[str]:
    """Return what `explain` says of each check, of where it is made, and of the arguments that are saved."""
    notes = [
        f"checks from the sizes, at each call, the indices on axis {axis} of {array}"
        for array, axis in sorted(checking.checked_at_entry)
    ]
    at_entry = {fault for _, fault in program.entry_checks}
    for fault in program.checks:
        if fault not in at_entry:
            line = f", in line {fault.place.line}" if fault.place else ""
            exception = f"{fault.exception}, " if fault.exception else ""
            notes.append(f"checks as it runs{line}: {exception}{fault.message}")
    saved = ", ".join(sorted(checking.kept))
    if program.undoes_failures:
        notes.append(f"each strip of iterations saves its rows of {saved}, {AFTER_A_FAILURE}")
    elif program.checks and checking.kept:
        alternative = ", or makes all checks first where that is cheaper" if has_probe else ""
        notes.append(f"a call saves {saved}, {AFTER_A_FAILURE}{alternative}")
    return list(dict.fromkeys(notes))


def _unchecked(value: Value) -> Value | None:
    """Return the value that a check has when it passes, or None for a value that is no check."""
    if not (isinstance(value, Op) and is_check(value)):
        return None
    if value.name == FAILS:
        return const(False, BOOL)
    index, extent = (rewrite_value(operand, _unchecked) for operand in value.args[:2])
    if value.name == IN_BOUNDS:
        return index
    return Op("select", (Op("<", (index, Index(0)), BOOL), Op("+", (index, extent), INT64), index), INT64)


def without_checks(program: Program) -> Program:
    """Return the program as it runs when no check fails."""
    return replace(program, body=map_values(program.body, _unchecked), checks=(), entry_checks=())


def _checked_axes(load: Load) -> list[Op]:
    return [axis for axis in load.index if isinstance(axis, Op) and axis.name in INDEX_CHECKS]


def _has_elements(checks: Sequence[Op]) -> Index:
    """Return the condition that none of the axes that some index checks test is empty."""
    extents = (check.args[1] for check in checks)
    return condition(all_of(compare(extent.expr, ">", 0) for extent in extents if isinstance(extent, Index)))


def _without_load(value: Value) -> Value | None:
    """Replace a load from an array that may be empty by zero, so that nested loads do not double the code."""
    if isinstance(value, Load) and _has_elements(_checked_axes(value)) != condition(TRUE):
        return _zero(value.dtype)
    return None


def _cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else Op("cast", (value,), dtype)


def _checks_alone(place: Load) -> Value:
    """Return a zero of an element's type whose evaluation checks the element's indices."""
    checks = tuple(_cast(rewrite_value(check, _without_load), INT64) for check in _checked_axes(place))
    zero = checks[0] if len(checks) == 1 else Op("|", checks, INT64)
    if place.dtype.kind in "cV":
        return Op(BLANK, (zero,), place.dtype)
    return Op("!=", (zero, const(0, INT64)), BOOL) if place.dtype == BOOL else _cast(zero, place.dtype)


def _guarded_load(value: Value) -> Value | None:
    """Return a checked load that is skipped if its array is empty, or None if a value needs no such guard."""
    if not isinstance(value, Load) or (has_elements := _has_elements(_checked_axes(value))) == condition(TRUE):
        return None
    return Op("select", (has_elements, _with_guarded_index(value), _checks_alone(value)), value.dtype)


def _with_guarded_index(place: Load) -> Load:
    return replace(place, index=tuple(rewrite_value(axis, _guarded_load) for axis in place.index))


def rolled(body: Iterable[Statement]) -> tuple[Statement, ...]:
    """Return a copy of some statements that seldom runs, and so unrolls no loop."""

    def edit(loop: Statement) -> Iterable[Statement]:
        return [replace(loop, tag=SEQUENTIAL) if isinstance(loop, For) and loop.tag.is_unrolled else loop]

    return map_statements(body, edit)


def guard_empty_arrays(program: Program) -> Program:
    """Skip the checked accesses to an array without elements, which has no index 0 to fall back on."""

    def edit(statement: Statement) -> Iterable[Statement]:
        if not has_checks(*own_values(statement)):
            return [statement]
        if isinstance(statement, If):
            return [replace(statement, condition=rewrite_value(statement.condition, _guarded_load))]
        if not (isinstance(statement, (Assign, Atomic)) and isinstance(target := statement.target, Load)):
            return map_values([statement], _guarded_load)
        stored = _with_guarded_index(target)
        # An update reads its own element under the guard of the store.
        value = rewrite_value(statement.value, lambda part: stored if part == target else _guarded_load(part))
        store = replace(statement, target=stored, value=value)
        if (has_elements := _has_elements(_checked_axes(target))) == condition(TRUE):
            return [store]
        return [If(has_elements, (store,), tuple(evaluated(check) for check in _checked_axes(stored)))]

    def visit(body: Iterable[Statement]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and statement.tag.is_vector:
                # Its guards would be in the way of the vectors, so they go to a scalar copy.
                loads = (value for value in values_in(statement.body) if isinstance(value, Load))
                test = _has_elements([check for load in loads for check in _checked_axes(load)])
                scalar = rolled(map_statements([statement], made_sequential))
                is_known_in_front = changed_in([statement]).isdisjoint(names_in(test))
                if test == condition(TRUE) or not is_known_in_front:
                    yield from map_statements([statement], edit)
                else:
                    yield If(test, (statement,), map_statements(scalar, edit))
            elif isinstance(statement, (If, For, CompoundStatement)):
                yield from edit(map_blocks(statement, visit))
            else:
                yield from map_statements([statement], edit)

    return replace(program, body=tuple(visit(program.body))) if program.checks else program


def made_sequential(statement: Statement) -> Iterable[Statement]:
    """Make a loop a plain one, for a copy that seldom runs. Only a sequential loop can be left when a check fails."""
    if isinstance(statement, For) and (statement.tag.is_vector or statement.tag.kind is TagKind.GROUP):
        return [replace(statement, tag=SEQUENTIAL)]
    return [statement]


def evaluated(value: Value) -> Statement:
    """Return a statement that evaluates a value only for its checks."""
    unused = Var("'unused", value.dtype)
    return CompoundStatement((Let(unused, _zero(value.dtype)), Assign(unused, value)))
