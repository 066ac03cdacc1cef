"""Expand each reduction into an instruction that starts an accumulator, and one that updates it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import (
    Expr,
    Neutral,
    Reduction,
    RuleUse,
    access,
    expand_rules,
    has_any,
    rewrite,
    through_last_bound,
)
from kernelgen.ir.instruction import REDUCTION_PIECE, Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.reindex import origin_of


def _expand_rule_with_reduction(node: Expr) -> Expr | None:
    if isinstance(node, RuleUse) and has_any(node, Reduction):
        return expand_rules(node)
    return None


def realize(kernel: KernelIR, ids: Container[str]) -> KernelIR:
    """Expand the reductions of the instructions `ids`.

    Each accumulator is privatised: it has an instance for each iteration of the loops around the reduction, so the
    reduction's loops can be nested anywhere among those.
    """
    chosen = [i for i in kernel.instructions if i.id in ids and len(i.all_loops) > len(i.loops)]
    if not chosen:
        return kernel
    fresh_name, fresh_id = kernel.name_generator(), kernel.id_generator()
    accumulators = []

    def parts_of(instruction: Instruction, stem: str) -> list[Instruction]:
        """Return the starts and updates of an instruction's accumulators, followed by the instruction itself."""
        earlier: list[Instruction] = []

        def replace_reduction(node: Expr, scope: AccessScope) -> Expr | None:
            if not isinstance(node, Reduction):
                return None
            over = "_".join(node.loops)
            name = fresh_name(f"acc_{over}")
            accumulators.append(
                Temporary(name, shape=(), shape_is_inferred=True, instance_axes=len(scope.loops), is_accumulator=True)
            )
            accumulator = access(name, map(p.Variable, scope.loops))
            start = replace(
                instruction,
                id=fresh_id(f"{stem}_{over}_init"),
                assignee=accumulator,
                expression=Neutral(node.operation),
                domain=scope.domain,
                predicates=through_last_bound(scope.conditions),
                accumulates=None,
                term_origin={},
                fields=(),
                is_atomic=False,
            )
            update = replace(
                start,
                id=fresh_id(f"{stem}_{over}_update"),
                expression=node.child,
                loops=scope.loops + node.loops,
                domain=scope.domain & node.domain,
                predicates=scope.conditions + node.bounds,
                pieces={**instruction.pieces, **dict.fromkeys(node.loops, REDUCTION_PIECE)},
                accumulates=node.operation,
                term_origin=dict(origin_of(node)),
            )
            earlier.extend([start, *parts_of(update, stem)])
            return accumulator

        rest = rewrite_reads(instruction, kernel.integers, replace_reduction)
        return [*earlier, rest]

    replacements = {}
    for instruction in chosen:
        expanded = parts_of(
            instruction.map_expressions(lambda expr: rewrite(expr, _expand_rule_with_reduction)), instruction.id
        )
        first_phase = instruction.phase - len(expanded) + 1
        replacements[instruction.id] = [replace(part, phase=k) for k, part in enumerate(expanded, first_phase)]
    instructions = (part for i in kernel.instructions for part in replacements.get(i.id, [i]))
    return kernel.with_instructions(instructions).with_temporaries(*accumulators)
