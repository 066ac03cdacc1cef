"""The directives and clauses with which OpenMP's threads share a kernel's group loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pymbolic.primitives as p

from kernelgen.codegen.nodes import For, Index, Let, Statement, outside_loops, statements_in
from kernelgen.codegen.polls import is_while_loop
from kernelgen.codegen.work import is_from_data
from kernelgen.ir.expr import variables
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.tags import TagKind
from kernelgen.target.indices import work_text
from kernelgen.target.statements import Printer

INCLUDE = """#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#define omp_get_thread_num() 0
#endif"""
IS_IN_TEAM = "omp_get_level() > 0"
# The number of threads that share the loops of a function which joins a running team.
TEAM_SIZE = "kg_team_size()"
TEAM_INCLUDE = f"""#ifdef _OPENMP
#define {TEAM_SIZE} ({IS_IN_TEAM} ? omp_get_num_threads() : omp_get_max_threads())
#else
#define {TEAM_SIZE} 1
#endif"""
# A macro, since a function would go unused without OpenMP.
_CHUNK = "#define kg_chunk(n) ((n) > 0 ? 1 + (n) / (32 * omp_get_max_threads()) : 1)"
# An iteration that holds a loop nest this deep is long enough for dynamic scheduling to cost little.
_DEPTH_OF_LONG_ITERATIONS = 3

_SHARE_PARAMETERS = (
    "int64_t (*run)(const void *, int64_t, int64_t, int), const void *shared, int64_t count, bool is_parallel, "
    "bool is_even"
)
# Beyond 64 tasks for each thread, gcc's runtime would run them all on one.
_SHARE = """if (count < 1) return INT64_MAX;
#ifdef _OPENMP
const int64_t threads = {threads}, most = is_even ? threads : 32 * threads;
if (is_parallel && threads > 1 && count > 1) {{
  const int64_t parts = count < most ? count : most, size = count / parts, longer = count % parts;
  int64_t status = INT64_MAX;
{loops}
  return status;
}}
#endif
(void)is_parallel, (void)is_even;
return run(shared, 0, count, 0);"""
_PARTS = """{before}    #pragma omp {directive}
    for (uint64_t part = 0; part < (uint64_t)parts; ++part) {{
{choice}
      const int64_t first = k * size + (k < longer ? k : longer);
      const int64_t found = run(shared, first, first + size + (k < longer), omp_get_thread_num());
      if (found != INT64_MAX) {{
        #pragma omp critical(kg_status)
        status = found < status ? found : status;
      }}
    }}"""
_IN_ORDER = "      const int64_t k = (int64_t)part;"
_FLAGS = """    char flags[parts], *is_taken = __builtin_memset(flags, 0, sizeof flags);
"""
_OWN_PART = """      /* A thread takes the same even part each time if it can, since its cache has that data. */
      int64_t k = is_even ? omp_get_thread_num() % parts : (int64_t)part;
      while (__atomic_exchange_n(is_taken + k, 1, __ATOMIC_RELAXED)) k = (k + 1) % parts;"""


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
    test = _is_parallel(printer, loop)
    return f" if({test})" if test else ""


def _is_parallel(printer: Printer, loop: For) -> str:
    """Print the test, if any, that a loop's inspector agrees to threads, and that its work is past the threshold."""
    tests = [printer.text(loop.is_parallel_if)] if loop.is_parallel_if else []
    if threshold := printer.program.options.thread_threshold:
        tests.append(f"{work_text(printer, [loop])} > {threshold}")
    return " && ".join(tests)


def sharing_call(printer: Printer, nest: Sequence[For], arguments: str, joins_team: bool) -> str:
    """Print the call that runs an outlined nest in parts, and gives the least of their statuses.

    `arguments` are the function, what it shares, and the number of iterations. Without threads they run in order.
    """
    static, dynamic = (
        _PARTS.format(before="", directive=f"parallel for schedule({kind})", choice=_IN_ORDER)
        for kind in ("static", "dynamic")
    )
    ways = {"if (is_even) ": static, "": dynamic}
    if joins_team:
        tasks = _PARTS.format(before=_FLAGS, directive="taskloop default(shared) grainsize(1)", choice=_OWN_PART)
        ways = {f"if ({IS_IN_TEAM}) ": tasks, **ways}
    loops = " else ".join(f"{test}{{\n{lines}\n  }}" for test, lines in ways.items())
    body = _SHARE.format(threads=TEAM_SIZE if joins_team else "omp_get_max_threads()", loops=f"  {loops}")
    helper = printer.define(
        "kg_share_in_team" if joins_team else "kg_share", "int64_t", _SHARE_PARAMETERS, body, "noinline"
    )
    return f"{helper}({arguments}, {_is_parallel(printer, nest[0]) or 'true'}, {str(_is_even(nest)).lower()})"


def _is_even(nest: Sequence[For]) -> bool:
    """Return whether a nest's iterations are short and of one length, so that equal shares suit them."""
    return _loop_depth(nest[-1].body) < _DEPTH_OF_LONG_ITERATIONS and not _has_uneven_iterations(nest)


def schedule(printer: Printer, nest: Sequence[For]) -> str:
    """Print the argument of the `schedule` clause: static for short and even iterations, and else dynamic."""
    if _is_even(nest):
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
    return max((1 + _loop_depth(loop.body) for loop in outside_loops(body) if isinstance(loop, For)), default=0)
