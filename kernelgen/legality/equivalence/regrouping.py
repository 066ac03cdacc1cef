"""Validate `make_reduction` and `collect_common_factors_on_increment`, which group the same terms another way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.conflicts import conflict_region, same
from kernelgen.analysis.tree import LoopNode
from kernelgen.ir.expr import (
    Expr,
    Literal,
    Minus,
    Negative,
    Neutral,
    TypeCast,
    children_of,
    is_access,
    mentioned,
    parts,
    substitute,
    variables,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.expressions import Comparer, EvaluationContext, same_points
from kernelgen.legality.equivalence.rewrites import Rewrite
from kernelgen.legality.equivalence.scans import OPERATORS


def _is_converted(old: Expr, new: Expr) -> bool:
    """Return whether `new` is the term `old`, perhaps cast, and with a negation in place of a subtraction."""
    if isinstance(old, Minus):
        return isinstance(new, Negative) and _is_converted(old.child, new.child)
    return bool(new == old or (isinstance(new, TypeCast) and new.child == old))


def _has_terms_of(update: Instruction, step: Instruction) -> bool:
    """Return whether `step` adds to its accumulator the terms that `update` adds to its target."""
    kind = OPERATORS.get(step.accumulates or "")
    old = list(children_of(update.expression))
    if type(update.expression) is not kind or update.assignee not in old:
        return False
    old.remove(update.assignee)
    new = children_of(step.expression) if len(old) > 1 and type(step.expression) is kind else [step.expression]
    return len(old) == len(new) and all(map(_is_converted, old, new))


def _require_target_unused(rewrite: Rewrite, step: Instruction, total: Instruction, loop: LoopNode) -> None:
    """Raise if the loop uses the target of `total`, or changes its index or condition.

    The target gets its updates only after the loop.
    """
    kernel = rewrite.after.kernel
    changing = {*step.loops[len(total.loops) :], *(name for i in loop.instructions for name in i.targets)}
    if not changing.isdisjoint(mentioned(*parts(total.assignee)[1], *total.predicates)):
        raise rewrite.refuse(f"The target or the condition of this changes in loop {loop.name}.", total)
    target, outer = refs_of(total, kernel)[-1], same(total.loops) & kernel.assumed
    for instruction in loop.instructions:
        for ref in refs_of(instruction, kernel):
            if ref.name == target.name and not (conflict_region(target, ref) & outer).is_empty:
                raise rewrite.refuse(
                    "The first uses the element that the second now updates later.", instruction, total
                )


def validate_make_reduction(before: KernelIR, after: KernelIR, key: str) -> None:
    """Raise unless `after` only gathers the updates of the instruction `key` in an accumulator, for one loop."""
    rewrite = Rewrite.between("make_reduction", before, after)
    form, update = rewrite.after, rewrite.before.kernel.id_to_insn[key]
    if rewrite.removed or len(rewrite.added) != 2:
        raise rewrite.refuse("Instructions are lost or added.", update)
    rewrite.compare_kept(Comparer(), exempt=[key])
    (start, total), step = rewrite.added, form.kernel.id_to_insn[key]
    depth, accumulator = len(total.loops), step.assignee
    loop, rank = form.order.path[key][depth], form.order.rank
    users = [i for i in form.kernel.instructions if step.target in i.dependency_names()]
    outside = update.domain.without(update.loops[depth:])
    operator = OPERATORS.get(step.accumulates or "")
    is_new_accumulator = step.target not in before.written.arrays and users == [start, step, total]
    step_adds_the_terms = (
        (step.loops, step.predicates) == (update.loops, update.predicates)
        and same_points(step.domain, update.domain, form.kernel.assumed)
        and _has_terms_of(update, step)
    )
    starts_and_finishes = (
        operator is not None
        and (start.assignee, start.expression) == (accumulator, Neutral(step.accumulates or ""))
        and (total.assignee, total.expression) == (update.assignee, operator((update.assignee, accumulator)))
        and variables(accumulator) - {step.target} == set(total.loops)
    )
    surround_the_loop = (
        (rank[start.id] + 1, rank[total.id] - 1) == (rank[loop.instructions[0].id], rank[loop.instructions[-1].id])
        and form.order.shared(start.id, key, total.id) == start.loops == total.loops
        and all(same_points(i.domain, outside, form.kernel.assumed) for i in (start, total))
        and start.predicates == total.predicates == update.predicates[: len(total.predicates)]
    )
    if not (is_new_accumulator and step_adds_the_terms and starts_and_finishes and surround_the_loop):
        raise rewrite.refuse("The others do not add up the updates of the first.", update, start, step, total)
    _require_target_unused(rewrite, step, total, loop)
    dtype = form.kernel.temporary_variables[step.target].type
    if step.accumulates in ("sum", "product") and not (form.kernel.options.fastmath or (dtype and dtype.kind in "iu")):
        raise rewrite.refuse("Floating-point numbers are regrouped only under fastmath.", update)


def _summands(expr: Expr) -> Sequence[Expr]:
    return expr.children if isinstance(expr, p.Sum) else [expr]


def _factors(term: Expr) -> list[Expr]:
    """Return the factors of a term other than 1, without their casts."""
    factors = term.children if isinstance(term, p.Product) else [term]
    return [factor.child if isinstance(factor, TypeCast) else factor for factor in factors if factor != 1]


class _CommonFactors:
    """Proves that a variable holds its old value divided by some factors, by which each read multiplies it again."""

    def __init__(self, rewrite: Rewrite, name: str) -> None:
        self.rewrite, self.name = rewrite, name
        # For each read, its index and its factors.
        self.reads: list[tuple[tuple[Expr, ...], Sequence[Expr]]] = []

    def compare_read(self, expected: Expr, actual: Expr, _: EvaluationContext) -> bool | None:
        """Compare a read of the variable with what has replaced it, and record the factors of that."""
        if not (is_access(expected) and parts(expected)[0] == self.name):
            return None
        *factors, element = actual.children if isinstance(actual, p.Product) else [actual]
        self.reads.append((parts(expected)[1], factors))
        return bool(element == expected)

    def _dropped(self, old: Instruction, new: Instruction, before: Expr, after: Expr) -> list[Expr]:
        """Return the factors that a term has lost. Raise if it has gained one."""
        if isinstance(before, Minus) and isinstance(after, Minus):
            before, after = before.child, after.child
        dropped = _factors(before)
        for factor in _factors(after):
            # A cast that was there before may have been cast again.
            matches = [f for f in dropped if factor == f or (isinstance(factor, TypeCast) and factor.child == f)]
            if not matches:
                raise self.rewrite.refuse("The second has a factor that the first lacks.", old, new)
            dropped.remove(matches[0])
        return dropped

    def check_writer(self, old: Instruction, new: Instruction) -> None:
        """Raise unless each term of a write has lost exactly the factors that every read restores."""
        rewrite, kernel = self.rewrite, self.rewrite.before.kernel
        if len(_summands(old.expression)) != len(_summands(new.expression)):
            raise rewrite.refuse("The second has other terms than the first.", old, new)
        rewrite.compare(replace(old, expression=new.expression), new, Comparer())
        index = parts(old.assignee)[1]
        for before, after in zip(_summands(old.expression), _summands(new.expression), strict=True):
            if before == after and before in (old.assignee, 0, Literal("0.0")):
                continue
            dropped = self._dropped(old, new, before, after)
            axes = {position.name: k for k, position in enumerate(index) if isinstance(position, p.Variable)}
            is_invariant = mentioned(*dropped).isdisjoint(
                (kernel.all_inames() - axes.keys()) | kernel.written_variables
            )
            for read_index, factors in self.reads:
                wanted = [substitute(factor, {n: read_index[k] for n, k in axes.items()}) for factor in dropped]
                if not is_invariant or Counter(wanted) != Counter(_factors(p.Product(tuple(factors)))):
                    raise rewrite.refuse(f"The reads of {self.name} do not restore the factors that this loses.", old)


def validate_common_factors(before: KernelIR, after: KernelIR, name: str) -> None:
    """Raise unless `after` only moves factors from all increments of a variable to all its reads."""
    rewrite = Rewrite.between("collect_common_factors_on_increment", before, after)
    rewrite.require_same_instructions()
    proof, writers = _CommonFactors(rewrite, name), rewrite.before.kernel.writers(name)
    rewrite.compare_kept(Comparer(proof.compare_read), exempt=[writer.id for writer in writers])
    readers = [instruction for instruction in rewrite.before.kernel.instructions if instruction not in writers]
    nodes = (node for i in readers for node in i.nodes())
    if len(proof.reads) < sum(is_access(node) and parts(node)[0] == name for node in nodes):
        raise rewrite.refuse(f"A read of {name} does not restore the common factors.")
    for writer in writers:
        proof.check_writer(writer, rewrite.after.kernel.id_to_insn[writer.id])
