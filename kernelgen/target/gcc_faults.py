"""Optimisations that gcc 12 gets wrong, switched off for the programs that could meet them."""

from __future__ import annotations

from collections.abc import Iterator

from kernelgen.codegen.nodes import For, If, Load, Op, Program, statements_in, subvalues, values_in


def _has_conditional_scalar_loads(program: Program) -> bool:
    loops = [statement for statement in statements_in(program.body) if isinstance(statement, For)]
    innermost = [
        s for loop in loops if not any(isinstance(inner, For) for inner in statements_in(loop.body)) for s in loop.body
    ]
    branches = [
        s for branch in statements_in(innermost) if isinstance(branch, If) for s in (*branch.body, *branch.otherwise)
    ]
    choices = [v for v in values_in(innermost) if isinstance(v, Op) and v.name in ("select", "and", "or")]
    conditional = (*values_in(branches), *subvalues(*(arg for choice in choices for arg in choice.args[1:])))
    return any(isinstance(value, Load) and value.lanes == 1 for value in conditional)


def _has_variable_shifts(program: Program) -> bool:
    return any(isinstance(value, Op) and value.name in ("<<", ">>") for value in values_in(program.body))


_FAULTS = (
    (
        _has_conditional_scalar_loads,
        "no-tree-loop-if-convert",
        "gives some groups of conditional loads the wrong masks",
    ),
    (_has_variable_shifts, "no-tree-vectorize", "narrows some shifts to fewer bits than they shift by"),
)


def gcc_workarounds(program: Program) -> Iterator[str]:
    for may_meet, switch, fault in _FAULTS:
        if may_meet(program):
            yield "#if defined(__GNUC__) && !defined(__clang__)"
            yield f"/* gcc 12's vectoriser {fault}. */"
            yield f'#pragma GCC optimize("{switch}")'
            yield "#endif"
