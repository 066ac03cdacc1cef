"""Leave or skip loops after a run-time check has failed.

The kernel runs on with the zeros that failed checks give. Those could keep a `while` loop from ending, or become the
bound of a loop. And a loop that has run off the end of an array may have a very long way to go.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kernelgen.codegen.checks import INDEX_CHECKS, checks_in, failure_test
from kernelgen.codegen.nodes import (
    Break,
    For,
    If,
    Index,
    Let,
    Program,
    Statement,
    Sync,
    contains,
    map_statements,
    statements_of,
)
from kernelgen.codegen.polls import is_while_loop, most_iterations, walks_an_array
from kernelgen.codegen.work import is_from_data
from kernelgen.ir.expr import variables
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.tags import TagKind

_SHORT_LOOP = 2**20


def add_exits(program: Program, is_device: bool) -> Program:
    """Test the status at the top of, or in front of, each loop that could run long after a failed check."""
    if not checks_in(program.body):
        return program
    data = {s.target.name for s in statements_of(Let, program.body) if is_from_data(s)}
    has_failed, has_not_failed = failure_test(is_device), failure_test(is_device, has_failed=False)

    def has_data_bounds(loop: For) -> bool:
        return not data.isdisjoint(variables(loop.first, loop.last))

    def needs_exit(loop: For, inner_loops: list[For]) -> bool:
        if is_while_loop(loop):
            return True
        checks = checks_in(loop.body)
        index_checks = [check for check in checks if check.name in INDEX_CHECKS]
        if is_device:
            # Reading the status costs a load there, so only a loop that walks an array itself does.
            return has_data_bounds(loop) and any(isinstance(check.args[0], Index) for check in index_checks)
        if inner_loops:
            return bool(checks)
        # An exit costs an innermost loop time, and its vectors. Most of those end soon enough without one.
        ends_soon = (most_iterations(loop) or ENDLESS) < _SHORT_LOOP or walks_an_array(loop)
        return bool(index_checks) and not ends_soon

    def edit(loop: Statement) -> Iterable[Statement]:
        if not isinstance(loop, For):
            return [loop]
        # The lanes of a group must all reach its barriers.
        if contains(loop.body, Sync):
            return [loop]
        inner_loops = statements_of(For, loop.body)
        if loop.tag.kind is TagKind.GROUP:
            # Threads start with a status of their own, and would not see an earlier fault.
            may_run_long = any(has_data_bounds(each) or is_while_loop(each) for each in (loop, *inner_loops))
            is_outermost = loop.name not in collapsed
            return [If(has_not_failed, (loop,))] if may_run_long and is_outermost else [loop]
        if needs_exit(loop, inner_loops):
            return [replace(loop, body=(If(has_failed, (Break(),)), *loop.body))]
        return [If(has_not_failed, (loop,))] if has_data_bounds(loop) else [loop]

    # A thread loop that is the whole body of another runs as one with it, so no test may stand between them.
    threaded = [s for s in statements_of(For, program.body) if s.tag.kind is TagKind.GROUP]
    collapsed = {s.name for loop in threaded for s in loop.body if isinstance(s, For) and len(loop.body) == 1}
    return replace(program, body=map_statements(program.body, edit))
