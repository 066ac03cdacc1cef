"""Validate scans: each element of a scan's arrays combines a run of consecutive terms, and the reader gets its run.

The pass claims which run each element holds. That is proven by induction over the written order: each assignment gives
the claimed run if the elements that it reads hold theirs, and each read follows a write. The operation is taken to be
associative.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.ir.affine import between, is_affine, substitute_region
from kernelgen.ir.expr import (
    Combiner,
    Expr,
    NaryOperation,
    Neutral,
    Reduction,
    Widened,
    children_of,
    is_access,
    mentioned,
    parts,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, step_along
from kernelgen.legality.equivalence.expressions import (
    Comparer,
    EvaluationContext,
    as_loop_value,
    context_of,
    instantiate,
    same_points,
)
from kernelgen.legality.equivalence.rewrites import Rewrite

# The name for the number of a term in a scan's sequence, counted from 0.
POSITION = "'position"
# A copy of `ir.expr.OPERATORS`, so that the proofs do not share a table with the code that they judge.
OPERATORS: dict[str, type[NaryOperation]] = {
    "sum": p.Sum,
    "product": p.Product,
    "min": p.Min,
    "max": p.Max,
    "any": p.BitwiseOr,
    "all": p.BitwiseAnd,
}
# The positions of the first and the last term. In an empty run the last is one before the first.
Run = tuple[Expr, Expr]


@dataclass(frozen=True)
class ScanClaims:
    """What `legality.scans` claims of the scan that it has made of a reduction."""

    reduction: Reduction
    # The value of the reduction's loop at POSITION, and the last position that the reader needs.
    term: Expr
    last: Expr
    # array -> the component that it holds, and the run at an index on its last axis
    arrays: Mapping[str, tuple[int, Callable[[Expr], Run]]]


class _Scan:
    """Proves the claims about one scan."""

    def __init__(self, rewrite: Rewrite, reader: Instruction, claims: ScanClaims) -> None:
        self.rewrite, self.reader, self.claims, self.node = rewrite, reader, claims, claims.reduction
        node = self.node
        if node.combiner:
            self.combiner, self.terms = node.combiner, children_of(node.child)
        else:
            pair = tuple(p.Variable(Combiner.operand(side, 0)) for side in (0, 1))
            self.combiner = Combiner((Neutral(node.operation),), (OPERATORS[node.operation](pair),))
            self.terms = (Widened(node.operation, node.child),)
        # The loops for each iteration of which the scan is made anew.
        self.outer = parts(rewrite.added[0].assignee)[1][:-1]

    def _loop_at(self, position: Expr) -> dict[str, Expr]:
        """Return the substitution that gives the reduction's loop its value at a position."""
        return {self.node.loops[0]: as_loop_value(instantiate(self.claims.term, {POSITION: position}))}

    def _claim(self, node: Expr) -> tuple[int, Run] | None:
        """Return the component and the run that an element of the scan's arrays should hold. None for other nodes."""
        if not (is_access(node) and parts(node)[0] in self.claims.arrays):
            return None
        name, (*outer, position) = parts(node)
        component, run_at = self.claims.arrays[name]
        return (component, run_at(position)) if tuple(outer) == self.outer else None

    def holds(self, expr: Expr, component: int, run: Run, context: EvaluationContext) -> bool:
        """Return whether an expression is one component of the combination of a run of terms."""
        if self._is_operand(expr, component, run, context) or self._is_combination(expr, component, run, context):
            return True
        return (
            isinstance(expr, p.If)
            and context.integers.has_all(expr.condition)
            and self.holds(expr.then, component, run, context.where(expr.condition))
            and self.holds(expr.else_, component, run, context.where(p.LogicalNot(expr.condition)))
        )

    def _is_operand(self, expr: Expr, component: int, run: Run, context: EvaluationContext) -> bool:
        """Return whether an element of the scan's arrays, the neutral element or a single term holds a run."""
        first, last = run
        if claim := self._claim(expr):
            return claim[0] == component and all(map(context.proves_equal, claim[1], run))
        if expr == self.combiner.neutrals[component] and context.proves_equal(add(last, 1), first):
            return True
        if not context.proves_equal(first, last):
            return False
        # The term must be the same for all iterations of the reader that use it.
        loop = self._loop_at(last)
        users = self.reader.domain & substitute_region(self.node.domain, loop)
        is_used = context.region <= users.without(set(self.reader.loops).difference(context.instruction.loops))
        return is_used and Comparer().same(instantiate(self.terms[component], loop), expr, context.within(users))

    def _is_combination(self, expr: Expr, component: int, run: Run, context: EvaluationContext) -> bool:
        """Return whether an expression applies the operation to two adjacent runs that make up `run`."""
        operands: dict[tuple[int, int], Expr] = {}
        places = {Combiner.operand(side, k): (side, k) for side in (0, 1) for k in range(len(self.combiner.results))}

        def record(expected: Expr, actual: Expr, _: EvaluationContext) -> bool | None:
            if isinstance(expected, p.Variable) and expected.name in places:
                return bool(operands.setdefault(places[expected.name], actual) == actual)
            return None

        if not Comparer(record).same(self.combiner.results[component], expr, context):
            return False
        first, last = run
        middle = next(self._starts_of_later_run(operands), last)
        runs = (first, add(middle, -1)), (middle, last)
        return (
            context.proves(p.Comparison(first, "<=", middle))
            and context.proves(p.Comparison(middle, "<=", add(last, 1)))
            and all(self._is_operand(value, k, runs[side], context) for (side, k), value in operands.items())
        )

    def _starts_of_later_run(self, operands: Mapping[tuple[int, int], Expr]) -> Iterator[Expr]:
        """Yield the position at which the right operand's run starts, according to each operand that has a claim."""
        for (side, _), value in operands.items():
            if claim := self._claim(value):
                first, last = claim[1]
                yield first if side else add(last, 1)

    def check_steps(self, steps: Sequence[Instruction]) -> None:
        """Raise unless each step computes the run that is claimed for it, from elements that have been written."""
        kernel = self.rewrite.after.kernel
        for step in steps:
            claim = self._claim(step.assignee)
            is_plain = not (step.predicates or step.accumulates or step.fields)
            context = context_of(step, kernel, self.rewrite.integers)
            if not (claim and is_plain and self.holds(step.expression, *claim, context)):
                raise self.rewrite.refuse("This step does not combine the terms that it should.", step)
        for name in self.claims.arrays:
            if reads := liveness_as_listed(kernel)(name).unwritten:
                raise self.rewrite.refuse("This reads a total that has not been computed.", reads[0].ref.instruction)

    def check_terms_unchanged(self, first_step: Instruction) -> None:
        """Raise if what the terms read is written between the first step and the last reader that the steps serve."""
        form, reader = self.rewrite.after, self.reader
        depth = len(form.order.shared(first_step.id, reader.id))
        path = form.order.path[reader.id]
        stop = form.order.rank[path[depth].instructions[-1].id] + 1 if depth < len(path) else form.order.rank[reader.id]
        for instruction in form.kernel.instructions[form.order.rank[first_step.id] : stop]:
            if changed := mentioned(self.node.child).intersection(instruction.targets):
                raise self.rewrite.refuse(f"This writes {min(changed)}, which the terms read.", instruction)

    def compare_reduction(self, expected: Expr, actual: Expr, context: EvaluationContext) -> bool | None:
        """Return whether `actual` holds the run that the reduction `expected` needs, or None for other nodes."""
        if not isinstance(expected, Reduction) or isinstance(actual, Reduction):
            return None
        claims, node = self.claims, self.node
        directions = (1,) if node.combiner else (1, -1)
        if expected != node or node.bounds or step_along(claims.term, POSITION) not in directions:
            return False
        needed = substitute_region(node.domain, self._loop_at(p.Variable(POSITION)))
        return (
            is_affine(claims.last, context.integers)
            and same_points(needed, between(0, POSITION, add(claims.last, 1)), context.region)
            and self.holds(actual, node.component, (0, p.Max((claims.last, -1))), context)
        )


def validate_scan(before: KernelIR, after: KernelIR, reader: str, claims: ScanClaims) -> None:
    """Raise unless `after` only computes one reduction of the instruction `reader` by a scan."""
    rewrite = Rewrite.between("the scan for a reduction", before, after)
    rewrite.require_only_new_temporaries_written()
    steps = rewrite.added
    scan = _Scan(rewrite, rewrite.before.kernel.id_to_insn[reader], claims)
    scan.check_steps(steps)
    scan.check_terms_unchanged(steps[0])
    rewrite.compare_kept(Comparer(scan.compare_reduction))
