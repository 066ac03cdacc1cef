"""What the proofs of all rewrites share: the comparison of the instructions that a rewrite keeps."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass

from kernelgen.analysis.conflicts import FIRST, SECOND, precedes
from kernelgen.analysis.tree import order_as_listed
from kernelgen.errors import refusal_heading
from kernelgen.ir.expr import expand_rules
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.legality.equivalence.expressions import Comparer, Integers, context_of, same_points
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region


# A series of rewrites meets the same instructions again and again.
@functools.lru_cache(maxsize=4096)
def _without_rules(instruction: Instruction) -> Instruction:
    return instruction.map_expressions(expand_rules)


class Form:
    """A written kernel with its rules expanded, and the order of its instructions."""

    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel.written.with_instructions(map(_without_rules, kernel.written.instructions))
        self.order = order_as_listed(self.kernel)

    def earlier(self, one: Instruction, other: Instruction, sides: tuple[str, str] = (FIRST, SECOND)) -> Region:
        """Return the pairs of iterations at which `one` runs before `other`."""
        return precedes(self.order.shared(one.id, other.id), self.is_above(one, other), sides)

    def is_above(self, one: Instruction, other: Instruction) -> bool:
        """Return whether `one` is listed before `other`."""
        return self.order.rank[one.id] < self.order.rank[other.id]


# The result of one rewrite is the input of the next.
@remembered(2)
def _form_of(written: KernelIR) -> Form:
    return Form(written)


@dataclass
class Rewrite:
    """The written kernel before and after the rewrite that messages call `name`."""

    name: str
    before: Form
    after: Form
    integers: Integers

    @staticmethod
    def between(name: str, before: KernelIR, after: KernelIR) -> Rewrite:
        return Rewrite(name, _form_of(before.written), _form_of(after.written), Integers(before.written, after.written))

    def refuse(self, reason: str, *shown: Instruction) -> Mismatch:
        """Return the error that says that the rewrite is wrong, with some instructions and the reason."""
        lines = "".join(f"  {instruction}\n" for instruction in shown)
        return Mismatch(f"{refusal_heading(self.name, self.before.kernel.name, is_proven=False)}\n{lines}{reason}")

    @property
    def added(self) -> list[Instruction]:
        return [i for i in self.after.kernel.instructions if i.id not in self.before.kernel.id_to_insn]

    @property
    def removed(self) -> list[Instruction]:
        return [i for i in self.before.kernel.instructions if i.id not in self.after.kernel.id_to_insn]

    def require_only_new_temporaries_written(self) -> None:
        """Refuse unless all old instructions are kept, and the new ones write only new temporaries."""
        if lost := self.removed:
            raise self.refuse("This instruction is lost.", lost[0])
        new = self.after.kernel.temporary_variables.keys() - self.before.kernel.arrays.keys()
        for instruction in self.added:
            if instruction.target not in new:
                raise self.refuse("This new instruction writes a variable of the written kernel.", instruction)

    def require_same_instructions(self) -> None:
        if changed := self.removed + self.added:
            raise self.refuse("This instruction is lost or added.", changed[0])

    def compare_kept(self, comparer: Comparer, exempt: Collection[str] = ()) -> None:
        """Raise unless the instructions that both forms have keep their order and, except for `exempt`, their work."""
        before, after = self.before, self.after
        old = [i for i in before.kernel.instructions if i.id in after.kernel.id_to_insn]
        new = [i for i in after.kernel.instructions if i.id in before.kernel.id_to_insn]
        for k, (one, other) in enumerate(zip(old, new, strict=True)):
            if one.id != other.id or (k and not self._shares_as_before(old[k - 1], one)):
                raise self.refuse("This instruction has moved.", one)
            if one.id not in exempt:
                self.compare(one, other, comparer)

    def _shares_as_before(self, above: Instruction, below: Instruction) -> bool:
        """Return whether two instructions share the same loops before and after the rewrite."""
        return self.before.order.shared(above.id, below.id) == self.after.order.shared(above.id, below.id)

    def compare(self, expected: Instruction, actual: Instruction, comparer: Comparer) -> None:
        """Raise unless two instructions have the same iterations, predicates, left side and right side."""
        if expected is actual:
            return
        context = context_of(actual, self.before.kernel, self.integers)
        kinds = [(i.loops, i.accumulates, i.fields, i.is_atomic, len(i.predicates)) for i in (expected, actual)]
        if kinds[0] != kinds[1] or not same_points(expected.domain, actual.domain, self.before.kernel.assumed):
            raise self.refuse("The second does not run at the iterations of the first.", expected, actual)
        for one, other in zip(expected.predicates, actual.predicates, strict=True):
            if not comparer.same(one, other, context):
                raise self.refuse("The second does not have the conditions of the first.", expected, actual)
            context = context.where(one)
        if not comparer.same(expected.assignee, actual.assignee, context):
            raise self.refuse("The second does not have the left side of the first.", expected, actual)
        if not comparer.same(expected.expression, actual.expression, context):
            raise self.refuse("The second does not have the right side of the first.", expected, actual)
