"""The passes of the plain style, in which C keeps the schedule's loops, and the compiler makes the vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

import pymbolic.primitives as p

from kernelgen.codegen.checks import FAILS, checks_in, has_checks
from kernelgen.codegen.nodes import (
    INT64,
    POINTER,
    STATUS,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    Const,
    Declare,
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
    Verbatim,
    changed_in,
    contains,
    declared_in,
    foreign_calls,
    guarded,
    map_blocks,
    map_statements,
    name_of,
    names_in,
    names_used,
    operands,
    outside_loops,
    scoped,
    statements_of,
    subvalues,
    values_in,
)
from kernelgen.codegen.values import identity
from kernelgen.codegen.vectors.accumulators import with_lane_accumulators
from kernelgen.codegen.vectors.preparation import obstacle
from kernelgen.ir.affine import try_region
from kernelgen.ir.expr import Expr, variables, walk
from kernelgen.ir.linear import TRUE, compare
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region

# The operations of accumulators for which the printer has a `reduction` clause.
REDUCTIONS = ("+", "*", "min", "max", "and", "or", "&", "|", "^")
_MOST_UNROLLED = 64


@dataclass(frozen=True)
class SimdLoop(For):
    """A loop for `omp simd`. Its iterations share only the variables in `reductions`, each with its operation."""

    reductions: tuple[tuple[str, Var], ...] = ()

    def in_order(self) -> For:
        """Return the loop without its directive."""
        return For(**{field.name: getattr(self, field.name) for field in fields(For)})


def _why_not_simd(loop: SimdLoop) -> str | None:
    """Return why `omp simd` could be wrong on a loop that the check has found parallel, or else None."""
    reductions = loop.reductions
    if reason := obstacle(replace(loop, step=1)):
        return reason
    has_index_checks = any(check.name != FAILS for check in checks_in(loop.body))
    has_exit = any(isinstance(statement, Break) for statement in outside_loops(loop.body))
    if has_index_checks or STATUS in names_used(loop.body) or has_exit:
        return "it has run-time checks of indices, or an exit"
    if contains(loop.body, Atomic):
        return "it has atomic updates"
    if contains(loop.body, Declare):
        return "it has private arrays"
    if contains(loop.body, SimdLoop):
        return "a loop inside it has one"
    if any(operation not in REDUCTIONS or variable.dtype.kind == "c" for operation, variable in reductions):
        return "OpenMP has no clause for its reduction"
    private = declared_in(loop.body) | {variable.name for _, variable in reductions}
    for target in (statement.target for statement in statements_of(Assign, loop.body)):
        if isinstance(target, Var):
            is_shared = target.name not in private
        else:
            is_shared = target.buffer.has_equal_stores or target.buffer.name in loop.accumulators
            is_shared |= names_in(*operands(target)).isdisjoint({loop.name, *private})
        if is_shared:
            return f"several iterations may write one element of {name_of(target)}"
    return None


def _as_simd_loop(written: For) -> Sequence[Statement]:
    """Return a SimdLoop with a variable for each accumulator, and the statements around it that those need."""
    loop, accumulators = with_lane_accumulators(written)
    starts: list[Statement] = []
    totals: list[Statement] = []
    if all(isinstance(each.target, Var) and each.target.dtype == each.variable.dtype for each in accumulators):
        # The kernel's own variables will do.
        loop = written
        reductions = tuple((each.operation, Var(name_of(each.target), each.target.dtype)) for each in accumulators)
    else:
        reductions = tuple((each.operation, each.variable) for each in accumulators)
        starts += (Let(variable, identity(operation, variable.dtype)) for operation, variable in reductions)
        totals += (each.total([each.variable]) for each in accumulators)
    simd = SimdLoop(**vars(replace(loop, tag=SEQUENTIAL)), reductions=reductions)
    # An accumulator's element may be out of bounds if the loop does not run.
    has_elements = any(isinstance(value, Load) for value in values_in(totals))
    runs = compare(loop.first, "<=", loop.last) if has_elements and not loop.is_never_empty else TRUE
    return scoped(guarded(runs, (*starts, simd, *totals)))


def mark_simd_loops(program: Program) -> Program:
    """Make a SimdLoop of each `vec` and `simd` loop."""

    def edit(loop: Statement) -> Iterable[Statement]:
        return _as_simd_loop(loop) if isinstance(loop, For) and loop.tag.is_vector else [loop]

    return replace(program, body=map_statements(program.body, edit))


def confirm_simd_loops(program: Program) -> Program:
    """Let each SimdLoop run in order if the directive could be wrong on it. No pass may change a loop after this."""
    notes: list[str] = []

    def edit(loop: Statement) -> Iterable[Statement]:
        if not isinstance(loop, SimdLoop):
            return [loop]
        if reason := _why_not_simd(loop):
            notes.append(f"{loop.name} has no `omp simd`, because {reason}")
            return [loop.in_order()]
        notes.append(f"{loop.name} has `omp simd`")
        # Each lane records its own faults.
        status = [("min", Var(STATUS, INT64))] if checks_in(loop.body) else []
        return [replace(loop, reductions=(*loop.reductions, *status))]

    body = map_statements(program.body, edit)
    return replace(program, body=body, notes=(*program.notes, *dict.fromkeys(notes)))


def leave_unrolling_to_compiler(program: Program) -> Program:
    """Put a hint on each loop that the tuned style would write out."""

    def edit(loop: Statement) -> Iterable[Statement]:
        if not (isinstance(loop, For) and loop.tag.is_unrolled and loop.span):
            return [loop]
        # gcc ignores a hint, with a warning, if the loop's test has a branch.
        has_plain_test = not any(isinstance(node, (p.If, p.LogicalAnd, p.LogicalOr)) for node in walk(loop.last))
        count = (loop.span[1] - loop.span[0]) // loop.step + 1
        return [
            replace(loop, tag=Tag(TagKind.UNROLL_HINT, min(count, _MOST_UNROLLED)) if has_plain_test else SEQUENTIAL)
        ]

    return replace(program, body=map_statements(program.body, edit))


def _is_pure(value: Value) -> bool:
    """Return whether a value has no check and calls no C function, so that it may go if its variable is unused."""
    return not (foreign_calls(subvalues(value)) or has_checks(value))


def _with_late_declarations(block: Sequence[Statement]) -> tuple[Statement, ...]:
    """Declare each variable of a block where it first gets a value, and as a constant if it keeps that."""
    edited: list[Statement] = []
    waiting: dict[str, Let] = {}
    for k, statement in enumerate(block):
        match statement:
            case Let(Var(name), Const(), is_constant=False) if name not in waiting:
                waiting[name] = statement
                continue
            case Assign(Var(name) as target, value) if (
                name in waiting and name not in names_in(value) and _is_pure(value)
            ):
                del waiting[name]
                statement = Let(target, value, is_constant=name not in _written_in(block[k + 1 :]))
        if waiting:
            needed = names_used([statement])
            edited += [waiting.pop(name) for name in list(waiting) if name in needed]
        edited.append(statement)
    return tuple(edited)


def _written_in(body: Sequence[Statement]) -> set[str]:
    """Return the names that some statements may change. The user's C may change any that it is given."""
    in_c = statements_of(Verbatim, body)
    pointers = (value for value in values_in(body) if isinstance(value, Op) and value.name == POINTER)
    return changed_in(body) | names_used(in_c) | names_in(*pointers)


def _region(test: Expr) -> Region | None:
    return try_region(test, variables(test))


def _does_nothing(body: Iterable[Statement], where: Region) -> bool:
    """Return whether some statements only run empty loops, wherever the loops and sizes around them are in `where`."""
    if where.is_empty:
        return True
    for statement in body:
        if isinstance(statement, For):
            counter = p.Variable(statement.name)
            ends = (p.Comparison(statement.first, "<=", counter), p.Comparison(counter, "<=", statement.last))
            iterations = _region(p.LogicalAnd(ends))
            if iterations is None or not _does_nothing(statement.body, where & iterations):
                return False
        elif isinstance(statement, CompoundStatement):
            if not _does_nothing(statement.body, where):
                return False
        else:
            return False
    return True


def _is_dead_guard(statement: If) -> bool:
    """Return whether a test on loops and sizes only skips loops that would be empty anyway."""
    if statement.otherwise or not isinstance(statement.condition, Index):
        return False
    holds = _region(statement.condition.expr)
    return holds is not None and _does_nothing(statement.body, Region.everything() - holds)


def tidy(program: Program) -> Program:
    """Drop the guards that decide nothing, and declare variables where they get their values."""
    threaded = [s for s in statements_of(For, program.body) if s.tag.kind is TagKind.GROUP]
    inner_loops = {s.name for loop in threaded for s in statements_of(For, loop.body)}
    # Without a guard between them, threads would share two group loops as one, which earlier passes do not expect.
    inner_groups = inner_loops.intersection(loop.name for loop in threaded)

    def edit(statement: Statement) -> Iterable[Statement]:
        if isinstance(statement, If):
            parts_groups = any(isinstance(inner, For) and inner.name in inner_groups for inner in statement.body)
            if not parts_groups and _is_dead_guard(statement):
                return statement.body
        return [map_blocks(statement, _with_late_declarations)]

    with budget("code generation"):
        return replace(program, body=_with_late_declarations(map_statements(program.body, edit)))
