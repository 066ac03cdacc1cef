"""Reductions whose terms other instructions compute, as in `<>t = a[k]` followed by `s = sum(k, t)`.

Normally no other instruction shares a reduction's loops. Here each term needs the value of `t` from its own
iteration, so either the reduction is expanded to share the loop `k`, or `t` becomes an array over `k`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.analysis.tree import Order, tree_as_listed
from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, access, expand_rules, is_access, map_children, parts, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.folds import has_folds
from kernelgen.legality.reductions import realize
from kernelgen.syntax.reductions import Results


def _term_temporaries(kernel: KernelIR) -> tuple[dict[str, tuple[str, ...]], set[str]]:
    """Find the temporaries that get a new value in each iteration of a reduction that reads them.

    Return those loops for each such temporary, and the ids of the instructions with the reductions.
    """
    # The loops in which every writer overwrites the same elements.
    overwritten_in: dict[str, set[str]] = {}
    for instruction in kernel.instructions:
        for name in kernel.temporary_variables.keys() & instruction.targets:
            not_in_index = set(instruction.loops) - variables(expand_rules(instruction.assignee))
            overwritten_in[name] = overwritten_in.get(name, not_in_index) & not_in_index
    loops: dict[str, dict[str, None]] = defaultdict(dict)
    readers = set()

    def record(instruction: Instruction, node: Expr, scope: AccessScope) -> None:
        if not is_access(node):
            return
        name = parts(node)[0]
        reduction_loops = scope.loops[len(instruction.loops) :]
        shared = [loop for loop in reduction_loops if loop in overwritten_in.get(name, ())]
        if shared:
            loops[name].update(dict.fromkeys(shared))
            readers.add(instruction.id)

    for instruction in kernel.instructions:
        if instruction.reduction_inames():
            rewrite_reads(instruction, kernel.integers, functools.partial(record, instruction))
    return {name: tuple(shared) for name, shared in loops.items()}, readers


def _with_reductions_expanded(kernel: KernelIR, readers: set[str]) -> KernelIR:
    """Replace the reductions of `readers` by accumulators, whose instructions count as written ones."""
    realized = realize(kernel, readers)
    earlier: dict[str, list[str]] = defaultdict(list)

    def as_written(part: Instruction) -> Instruction:
        if part.written_id not in readers:
            return part
        statement_id, is_initialization = part.written_id, part.id != part.written_id and not part.accumulates
        depends_on = frozenset() if is_initialization else part.depends_on.union(earlier[statement_id])
        earlier[statement_id].append(part.id)
        origin = {loop: p.Variable(loop) for loop in part.loops}
        return replace(part, written_id=part.id, part_of=statement_id, origin=origin, pieces={}, depends_on=depends_on)

    return realized.with_instructions(map(as_written, realized.instructions))


def _users_share_loops(kernel: KernelIR, loops: Mapping[str, tuple[str, ...]]) -> bool:
    """Return whether all instructions that use each temporary share one instance of its `loops`."""
    order = Order(tree_as_listed(kernel.instructions))
    users = {name: [i.id for i in kernel.instructions if name in i.dependency_names()] for name in loops}
    return all(set(loops[name]) <= set(order.shared(*users[name])) for name in loops)


def _with_temporaries_expanded(kernel: KernelIR, loops: Mapping[str, tuple[str, ...]]) -> KernelIR:
    """Expand each temporary into an array, with one leading axis for each of its `loops`."""

    def indexed(instruction: Instruction) -> Instruction:
        def edit(node: Expr, scope: AccessScope) -> Expr | None:
            if not (is_access(node) and (name := parts(node)[0]) in loops):
                return None
            if instruction.is_c_text or not set(loops[name]) <= set(scope.loops):
                raise KernelgenError(
                    f"{name!r} is new in each iteration of {', '.join(loops[name])}, where a reduction uses it, "
                    "so it cannot be used here too. Give it an index.",
                    instruction.place,
                )
            return access(name, (*map(p.Variable, loops[name]), *parts(node)[1]))

        def edit_assignee(node: Expr) -> Expr:
            scope = AccessScope(instruction.loops, instruction.domain)
            return (edit(node, scope) or node) if is_access(node) else map_children(node, edit_assignee)

        edited = rewrite_reads(instruction, kernel.integers, edit)
        return replace(edited, assignee=edit_assignee(edited.assignee))

    arrays = (replace(kernel.temporary_variables[n], shape=None, shape_is_inferred=False, order="C") for n in loops)
    return kernel.with_instructions(map(indexed, kernel.instructions)).with_temporaries(*arrays)


def order_with_reduction_terms(kernel: KernelIR, sort: Callable[[KernelIR], KernelIR]) -> KernelIR:
    """Put a kernel's instructions in order with `sort`, so that each reduction sees the terms of its own iterations."""
    loops, readers = _term_temporaries(kernel)
    if not readers:
        return sort(kernel)
    reductions = (kernel.id_to_insn[key] for key in readers)
    if not any(isinstance(reader.expression, Results) or has_folds(reader) for reader in reductions):
        ordered = sort(_with_reductions_expanded(kernel, readers))
        if _users_share_loops(ordered, loops):
            return ordered
    return sort(_with_temporaries_expanded(kernel, loops))
