"""Remove the declarations and outputs that nothing uses, such as those of instructions that assumptions rule out."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

from kernelgen.codegen.checks import has_checks
from kernelgen.codegen.nodes import (
    Assign,
    Declare,
    Let,
    Program,
    Statement,
    map_blocks,
    map_statements,
    name_of,
    names_in,
    own_values,
    statements_in,
    used_values,
)


def _pruned(body: Sequence[Statement], outer_uses: set[str]) -> tuple[Statement, ...]:
    """Return a block without its unused declarations. Add the names that it takes from outside to `outer_uses`."""
    remaining: list[Statement] = []
    used: set[str] = set()
    for statement in reversed(body):
        if isinstance(statement, (Let, Declare)):
            name = (statement.target if isinstance(statement, Let) else statement.buffer).name
            if name not in used:
                continue
            used.remove(name)
        remaining.append(map_blocks(statement, lambda block: _pruned(block, used)))
        used.update(names_in(*used_values(statement)))
    outer_uses |= used
    return tuple(reversed(remaining))


def without_outputs(program: Program, unwanted: Set[str]) -> Program:
    """Drop those of the `unwanted` arguments that only get plain stores, together with these stores."""

    def is_dropped(statement: Statement, names: Set[str]) -> bool:
        return isinstance(statement, Assign) and name_of(statement.target) in names and not has_checks(statement.value)

    needed: set[str] = set()
    for statement in statements_in(program.body):
        values = own_values(statement)
        needed |= names_in(*values[1:] if is_dropped(statement, unwanted) else values)
    names = unwanted - needed
    body = map_statements(program.body, lambda statement: [] if is_dropped(statement, names) else [statement])
    return replace(program, body=body, arguments=tuple(each for each in program.arguments if each.name not in names))


def without_unused(program: Program) -> Program:
    return replace(program, body=_pruned(program.body, set()))
