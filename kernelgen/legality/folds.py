"""Expand folds into instructions. A *fold* is a reduction with a Combiner: a segmented or a user-defined one.

The order of a fold's terms matters, so it is expanded in the written kernel too, where the check sees that order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.errors import KernelgenError, Limit
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, Reduction, children_of, reductions_in, through_last_bound
from kernelgen.ir.instruction import REDUCTION_PIECE, Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import simplify


def _folds(expr: Expr) -> list[Reduction]:
    return [node for node in reductions_in(expr) if node.combiner]


def has_folds(instruction: Instruction) -> bool:
    return len(instruction.all_loops) > len(instruction.loops) and bool(_folds(instruction.expression))


def _expand_first_fold(
    kernel: KernelIR, present: Instruction, fresh_name: Callable[[str], str], fresh_id: Callable[[str], str]
) -> KernelIR:
    """Expand the first fold of an instruction, in both forms of the kernel.

    The totals start as the neutral elements. Each iteration then computes the terms, combines them with the totals into
    temporaries, and copies those to the totals.
    """
    if not present.is_whole:
        raise Limit(
            f"{kernel.quoted(present)}A segmented or user-defined reduction cannot be precomputed. "
            "Assign it to a temporary in the kernel."
        )
    written = _folds(kernel.written.id_to_insn[present.id].expression)[0]
    assert written.combiner
    count, stem = len(written.combiner.results), "_".join(written.loops)
    totals, terms, results = (
        [p.Variable(fresh_name(f"{word}_{stem}")) for _ in range(count)] for word in ("acc", "term", "next")
    )
    ids = [fresh_id(f"{present.id}_{stem}") for _ in range(4 * count)]
    temporaries = [Temporary(total.name, shape=()) for total in totals] + [
        Temporary(other.name, shape=(), typed_like=total.name)
        for group in (terms, results)
        for total, other in zip(totals, group, strict=True)
    ]

    def edit(form: KernelIR) -> KernelIR:
        instruction = form.id_to_insn[present.id]
        node = _folds(instruction.expression)[0]
        assert node.combiner
        combiner, operands = node.combiner, children_of(node.child)
        steps: list[Instruction] = []

        def replace_fold(read: Expr, scope: AccessScope) -> Expr | None:
            if read is not node:
                return None
            if scope.loops != instruction.loops:
                raise KernelgenError(
                    f"{node.operation} cannot stand inside another reduction. Assign it to a temporary first.",
                    instruction.place,
                )
            outside = replace(
                instruction,
                part_of=instruction.part_of or instruction.id,
                domain=scope.domain,
                predicates=scope.conditions,
                fields=(),
                is_atomic=False,
            )
            inside = replace(
                outside,
                loops=scope.loops + node.loops,
                domain=scope.domain & node.domain,
                predicates=scope.conditions + node.bounds,
                pieces={**instruction.pieces, **dict.fromkeys(node.loops, REDUCTION_PIECE if form.meaning else ids[0])},
                origin={
                    **instruction.origin,
                    **dict(zip(written.loops, map(simplify, operands[count:]), strict=True)),
                },
            )
            start = replace(outside, predicates=through_last_bound(scope.conditions))
            for model, targets, values in (
                (start, totals, combiner.neutrals),
                (inside, terms, operands),
                (inside, results, combiner(totals, terms)),
                (inside, totals, results),
            ):
                for target, value in zip(targets, values, strict=False):
                    key = ids[len(steps)]
                    steps.append(replace(model, id=key, written_id=key, assignee=target, expression=value))
            return totals[node.component]

        steps.append(rewrite_reads(instruction, form.integers, replace_fold))
        instructions = (new for i in form.instructions for new in (steps if i is instruction else [i]))
        return form.with_instructions(instructions).with_temporaries(*temporaries)

    return kernel.edited(edit)


def expand_folds(kernel: KernelIR) -> KernelIR:
    """Expand all folds. Return the same object if there are none."""
    if not any(map(has_folds, kernel.instructions)):
        return kernel
    fresh_name, fresh_id = kernel.name_generator(), kernel.id_generator()
    while instruction := next(filter(has_folds, kernel.instructions), None):
        kernel = _expand_first_fold(kernel, instruction, fresh_name, fresh_id)
    return kernel
