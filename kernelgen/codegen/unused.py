"""Declarations that nothing uses, such as those of instructions that the assumptions rule out."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.codegen.nodes import (
    Declare,
    Index,
    Let,
    Prefetch,
    Program,
    Statement,
    map_statements,
    names_in,
    own_values,
    statements_in,
)


def _used_by(statement: Statement) -> set[str]:
    if isinstance(statement, Prefetch):
        return names_in(statement.place, Index(statement.ahead))
    return names_in(statement.value) if isinstance(statement, Let) else names_in(*own_values(statement))


def without_unused(program: Program) -> Program:
    used = set[str]().union(*map(_used_by, statements_in(program.body)))

    def edit(statement: Statement) -> list[Statement]:
        if isinstance(statement, (Let, Declare)):
            return [statement] * ((statement.target if isinstance(statement, Let) else statement.buffer).name in used)
        return [statement]

    body = map_statements(program.body, edit)
    return program if body == program.body else without_unused(replace(program, body=body))
