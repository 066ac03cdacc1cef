"""Optimisations that gcc 12 gets wrong, switched off for the programs that could meet them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator

from kernelgen.codegen.nodes import (
    Assign,
    For,
    If,
    Load,
    Op,
    Program,
    Var,
    names_in,
    own_values,
    statements_in,
    subvalues,
    values_in,
)
from kernelgen.codegen.vector_values import memory_step
from kernelgen.ir.linear import difference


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


def _has_permuted_sums(program: Program) -> bool:
    """A float that takes, in order, several elements of one array in an iteration, or a short run of them backwards."""
    for loop in (s for s in statements_in(program.body) if isinstance(s, For) and not program.options.fastmath):
        taken: Counter[tuple[str, str]] = Counter()
        for statement in loop.body:
            match statement:
                case Assign(Var(name, dtype, 1) as total, Op("+", terms)) if dtype.kind in "fc" and total in terms:
                    for loads in ([v for v in subvalues(term) if isinstance(v, Load)] for term in terms):
                        taken.update({(name, load.buffer.name) for load in loads})
                        is_short = isinstance(difference(loop.last, loop.first), int)
                        steps = [memory_step(load, loop.name) for load in loads]
                        if is_short and any(step is None or (isinstance(step, int) and step < 0) for step in steps):
                            return True
        if max(taken.values(), default=0) > 1:
            return True
    return False


def _has_nests_to_distribute(program: Program) -> bool:
    """A loop nest in which one statement writes an array that another one uses."""
    for nest in (s for s in statements_in(program.body) if isinstance(s, For)):
        inside = list(statements_in(nest.body))
        stored = {s.target.buffer.name for s in inside if isinstance(s, Assign) and isinstance(s.target, Load)}
        users = Counter(name for statement in inside for name in names_in(*own_values(statement)) & stored)
        if max(users.values(), default=0) > 1:
            return True
    return False


_FAULTS = (
    (
        _has_permuted_sums,
        ("no-tree-loop-vectorize",),
        "vectoriser takes the wrong elements into some sums that must keep their order",
    ),
    (
        _has_conditional_scalar_loads,
        ("no-tree-loop-if-convert",),
        "vectoriser gives some groups of conditional loads the wrong masks",
    ),
    (_has_variable_shifts, ("no-tree-vectorize",), "vectoriser narrows some shifts to fewer bits than they shift by"),
    (
        _has_nests_to_distribute,
        ("no-tree-loop-distribution", "no-tree-loop-distribute-patterns"),
        "loop distribution overlooks some dependences",
    ),
)


def gcc_faults(program: Program) -> dict[str, tuple[str, ...]]:
    """Each fault that a program could meet, with the switches against it."""
    programs = (program, *program.subroutines)
    return {f"gcc 12's {fault}.": switches for may_meet, switches, fault in _FAULTS if any(map(may_meet, programs))}


def gcc_workarounds(program: Program) -> Iterator[str]:
    for reason, switches in gcc_faults(program).items():
        yield "#if defined(__GNUC__) && !defined(__clang__)"
        yield f"/* {reason} */"
        yield f"#pragma GCC optimize({', '.join(map(json.dumps, switches))})"
        yield "#endif"
