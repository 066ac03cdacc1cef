"""Validate the expansion of folds: the new instructions combine a fold's terms one by one, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.tree import LoopNode
from kernelgen.ir.expr import Combiner, Expr, Reduction, children_of
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.expressions import Comparer, EvaluationContext, same_points
from kernelgen.legality.equivalence.rewrites import Rewrite


class _Folds:
    """Compares each fold with the variable that has replaced it."""

    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.form = rewrite, rewrite.after
        self.comparer = Comparer(self._compare_fold)
        self.new_ids = {instruction.id for instruction in rewrite.added}

    def _compare_fold(self, expected: Expr, actual: Expr, context: EvaluationContext) -> bool | None:
        """Return whether the variable `actual` holds the value of the fold `expected`. Return None for other nodes."""
        if not (isinstance(expected, Reduction) and expected.combiner):
            return None
        writers = self.form.kernel.writers(actual.name) if isinstance(actual, p.Variable) else []
        if len(writers) != 2 or not all(writer.id in self.new_ids for writer in writers):
            return False
        count, reader = len(expected.combiner.results), context.instruction
        if writers[1].loops != reader.loops + expected.loops:
            return False
        path = self.form.order.path[writers[1].id]
        steps = [node for node in path[-1].body if isinstance(node, Instruction)] if expected.loops else []
        # The loop's body ends by computing the next totals, and by copying them to the totals.
        results, commits = steps[-2 * count : -count], steps[-count:]
        totals = [commit.assignee for commit in commits]
        inside = context.within(expected.domain).where(*expected.bounds)
        return (
            len(results) == count
            and len(set(totals)) == count
            and totals[expected.component] == actual
            and [commit.expression for commit in commits] == [result.assignee for result in results]
            and self._is_just_above(path[len(reader.loops)], reader)
            and all(self._runs_for_each_term(step, expected, context) for step in (*results, *commits))
            and all(self._is_started(expected.combiner, k, commit, context) for k, commit in enumerate(commits))
            and self._combines(expected, results, totals, context, inside)
        )

    def _is_just_above(self, loop: LoopNode, reader: Instruction) -> bool:
        """Return whether a loop runs in the reader's own iteration, with only new instructions up to the reader."""
        order, first = self.form.order, loop.instructions[0]
        between = self.form.kernel.instructions[order.rank[first.id] : order.rank[reader.id]]
        return (
            self.form.is_above(loop.instructions[-1], reader)
            and order.shared(first.id, reader.id) == reader.loops
            and all(instruction.id in self.new_ids for instruction in between)
        )

    def _runs_for_each_term(self, step: Instruction, fold: Reduction, context: EvaluationContext) -> bool:
        """Return whether a plain assignment runs exactly once for each term of a fold."""
        inside = context.within(fold.domain).where(*fold.bounds)
        own_bounds = step.predicates[len(step.predicates) - len(fold.bounds) :]
        return (
            not (step.accumulates or step.fields)
            and same_points(step.domain, fold.domain, context.region)
            and self.comparer.all_same(fold.bounds, own_bounds, inside)
            and all(self.comparer.is_known(predicate, inside) for predicate in step.predicates)
        )

    def _is_started(self, combiner: Combiner, component: int, commit: Instruction, context: EvaluationContext) -> bool:
        """Return whether the total that `commit` writes starts neutral in each iteration of the reader."""
        start, *others = self.form.kernel.writers(commit.target)
        reader = context.instruction
        return (
            others == [commit]
            and start.loops == reader.loops == self.form.order.shared(start.id, reader.id)
            and context.region <= start.domain
            and all(self.comparer.is_known(predicate, context) for predicate in start.predicates)
            and self.comparer.same(combiner.neutrals[component], start.expression, context)
        )

    def _combines(
        self,
        fold: Reduction,
        results: Sequence[Instruction],
        totals: Sequence[Expr],
        outside: EvaluationContext,
        inside: EvaluationContext,
    ) -> bool:
        """Return whether `results` apply the fold's Combiner to the totals and to temporaries that hold the terms."""
        assert fold.combiner
        temporaries = self.form.kernel.temporary_variables
        earlier = {Combiner.operand(0, k): total for k, total in enumerate(totals)}
        later = {Combiner.operand(1, k): k for k in range(len(totals))}

        def is_like_total(step: Instruction, component: int) -> bool:
            """Return whether a step is the only writer of its temporary, and that has the type of a total."""
            is_only_writer = self.form.kernel.writers(step.target) == [step]
            return is_only_writer and p.Variable(temporaries[step.target].typed_like or "") == totals[component]

        def compare_operand(expected: Expr, actual: Expr, _: EvaluationContext) -> bool | None:
            name = expected.name if isinstance(expected, p.Variable) else ""
            if name not in later:
                return bool(earlier[name] == actual) if name in earlier else None
            writers = self.form.kernel.writers(actual.name) if isinstance(actual, p.Variable) else []
            if not writers:
                return False
            term = writers[0]
            return (
                term.id in self.new_ids
                and is_like_total(term, later[name])
                and self.form.is_above(term, results[0])
                and term.loops == results[0].loops == self.form.order.shared(term.id, results[0].id)
                and self._runs_for_each_term(term, fold, outside)
                and self.comparer.same(
                    children_of(fold.child)[later[name]], term.expression, replace(inside, instruction=term)
                )
            )

        operands = Comparer(compare_operand)
        return all(
            is_like_total(result, k) and operands.same(fold.combiner.results[k], result.expression, inside)
            for k, result in enumerate(results)
        )


def validate_folds(before: KernelIR, after: KernelIR) -> None:
    """Raise unless `after` only expands the folds of `before`."""
    rewrite = Rewrite.between("spelling out a segmented or user-defined reduction", before, after)
    rewrite.require_only_new_temporaries_written()
    rewrite.compare_kept(_Folds(rewrite).comparer)
