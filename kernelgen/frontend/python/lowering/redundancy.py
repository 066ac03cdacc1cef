"""Drop the instructions that compute what an earlier one in the same loop body has (local value numbering).

Each subscript converts and checks its indices anew. After this, `h[k] += w` reads and writes at one variable.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering.pending import LoweredVariable, PendingInstruction
from kernelgen.ir.expr import Checked, Expr, InBounds, substitute


def _what_it_computes(expr: Expr) -> object:
    """Return a key for an expression. Of two checks that differ only in their lines, the first decides."""
    if isinstance(expr, InBounds):
        return InBounds, expr.child, expr.extent, expr.wraps
    return (Checked, expr.child, expr.fails) if isinstance(expr, Checked) else expr


def _constants(
    instructions: Sequence[PendingInstruction], variables: Mapping[str, LoweredVariable], kept: Container[str]
) -> set[str]:
    """Return the scalars in loops that one instruction assigns, and that are read only in its own iteration."""
    writes = Counter(instruction.target for instruction in instructions)
    loops = {}
    for instruction in instructions:
        name = instruction.target
        variable = variables[name]
        is_plain = not (variable.shape or variable.is_mutable or variable.is_accumulator or name in kept)
        if is_plain and writes[name] == 1 and variable.loops and variable.loops == instruction.scope.loops:
            loops[name] = variable.loops
    for instruction in instructions:
        for name in instruction.reads() & loops.keys():
            if instruction.scope.loops[: len(loops[name])] != loops[name]:
                del loops[name]
    return set(loops)


def _runs_whenever(earlier: PendingInstruction, later: PendingInstruction) -> bool:
    first, second = earlier.scope, later.scope
    is_as_wide = first.domain is second.domain or second.domain <= first.domain
    return set(first.predicates) <= set(second.predicates) and is_as_wide


def without_repeats(
    instructions: Sequence[PendingInstruction], variables: Mapping[str, LoweredVariable], kept: Container[str]
) -> list[PendingInstruction]:
    """Return the instructions without those that repeat an earlier one. The variables in `kept` all stay."""
    constants = _constants(instructions, variables, kept)
    renamed: dict[str, Expr] = {}
    # By loops, type and value, the instruction whose variable still holds that; and by name, the keys that read it.
    available: dict[object, PendingInstruction] = {}
    readers: dict[str, list[object]] = defaultdict(list)
    remaining = []
    for instruction in instructions:
        if not instruction.reads().isdisjoint(renamed):
            predicates = tuple(substitute(predicate, renamed) for predicate in instruction.scope.predicates)
            instruction = replace(
                instruction,
                assignee=substitute(instruction.assignee, renamed),
                expression=substitute(instruction.expression, renamed),
                scope=replace(instruction.scope, predicates=predicates),
            )
        name = instruction.target
        if name in constants:
            key = instruction.scope.loops, variables[name].type, _what_it_computes(instruction.expression)
            if key in available and _runs_whenever(available[key], instruction):
                renamed[name] = p.Variable(available[key].target)
                continue
            available[key] = instruction
            for read in instruction.reads():
                readers[read].append(key)
        for stale in readers.pop(name, ()):
            available.pop(stale, None)
        remaining.append(instruction)
    return remaining
