"""The directives and clauses with which OpenMP's threads share a kernel's group loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pymbolic.primitives as p

from kernelgen.codegen.nodes import CompoundStatement, For, If, Index, Let, Statement, statements_in
from kernelgen.codegen.polls import is_while_loop
from kernelgen.codegen.work import is_from_data, work_of
from kernelgen.ir.expr import variables
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.tags import TagKind
from kernelgen.target.statements import Printer

INCLUDE = """#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif"""
# A macro, since a function would go unused without OpenMP.
_CHUNK = "#define kg_chunk(n) ((n) > 0 ? 1 + (n) / (32 * omp_get_max_threads()) : 1)"
# An iteration that holds a loop nest this deep is long enough for dynamic scheduling to cost little.
_DEPTH_OF_LONG_ITERATIONS = 3


def directive(text: str) -> list[str]:
    """Return the lines of `#pragma omp <text>`, guarded for builds without OpenMP."""
    return ["#ifdef _OPENMP", f"#pragma omp {text}", "#endif"]


def collapsed_loops(loop: For) -> list[For]:
    """Return a group loop and those directly inside it that threads share with it, as one rectangle of iterations."""
    nest = [loop]
    while len(nest[-1].body) == 1:
        inner = nest[-1].body[0]
        if not isinstance(inner, For) or inner.tag.kind is not TagKind.GROUP:
            break
        if variables(inner.first, inner.last) & {outer.name for outer in nest}:
            break
        nest.append(inner)
    return nest


def if_clause(printer: Printer, loop: For) -> str:
    """Print the clause that starts threads only if a loop's inspector agrees, and its work is past the threshold."""
    tests = [printer.text(loop.is_parallel_if)] if loop.is_parallel_if else []
    if threshold := printer.program.options.thread_threshold:
        terms = []
        for cost, trip_counts in work_of([loop], {}):
            factors = [f"({printer.text(Index(count))})" for count in trip_counts]
            terms.append(" * ".join([f"{cost}.0", *factors]))
        tests.append(f"{' + '.join(terms) or 0} > {threshold}")
    return f" if({' && '.join(tests)})" if tests else ""


def schedule(printer: Printer, nest: Sequence[For]) -> str:
    """Print the argument of the `schedule` clause: static for short and even iterations, and else dynamic."""
    if _loop_depth(nest[-1].body) < _DEPTH_OF_LONG_ITERATIONS and not _has_uneven_iterations(nest):
        return "static"
    chunk = printer.add_definition("kg_chunk", _CHUNK)
    count = multiply(*(add(difference(loop.last, loop.first), 1) for loop in nest))
    # If its inspector objects, one thread must take the chunks in order.
    order = "monotonic: " if nest[0].is_parallel_if else ""
    return f"{order}dynamic, {chunk}({printer.text(Index(count))})"


def _has_uneven_iterations(nest: Sequence[For]) -> bool:
    """Return whether an inner loop's length differs between the nest's iterations, other than in a partial tile."""
    inside = list(statements_in(nest[-1].body))
    if any(isinstance(loop, For) and is_while_loop(loop) for loop in inside):
        return True
    varying = {loop.name for loop in nest}
    varying |= {let.target.name for let in inside if isinstance(let, Let) and is_from_data(let)}
    lengths = (difference(loop.last, loop.first) for loop in inside if isinstance(loop, For) and not loop.span)
    return any(varying & variables(length) and not isinstance(length, p.Min) for length in lengths)


def _loop_depth(body: Iterable[Statement]) -> int:
    """Return the depth of the deepest loop nest in some statements."""
    depth = 0
    for statement in body:
        if isinstance(statement, For):
            depth = max(depth, 1 + _loop_depth(statement.body))
        elif isinstance(statement, If):
            depth = max(depth, _loop_depth(statement.body), _loop_depth(statement.otherwise))
        elif isinstance(statement, CompoundStatement):
            depth = max(depth, _loop_depth(statement.body))
    return depth
