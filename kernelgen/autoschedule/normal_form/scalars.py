"""Putting array elements in the place of the scalars around a contraction: its hoisted operands, and its sum."""

from __future__ import annotations

from collections import Counter

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.api.transforms import accumulate_in_place, assignment_to_subst, expand_subst
from kernelgen.autoschedule.contractions import contractions_in
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.expr import Literal, Negative, variables
from kernelgen.transform.regrouping import is_update

_FEW = 8


def _is_hoisted_operand(bench: Workbench, key: str) -> bool:
    """Return whether an instruction only names an element, perhaps scaled, for the updates of a long inner loop."""
    survey = bench.survey
    definition = survey.instruction(key)
    value = survey.kernel.without_instance_axes(definition).expression
    value = value.child if isinstance(value, Negative) else value
    factors = value.children if isinstance(value, p.Product) else (value,)
    is_plain = all(isinstance(factor, (p.Subscript, p.Variable, Literal, int)) for factor in factors)
    *reads, write = survey.refs(key)
    if not is_plain or definition.predicates or len(definition.loops) < 2 or survey.memory_index(write):
        return False
    if len(reads) != 1 or survey.is_indirect(reads[0]) or len(variables(*reads[0].index) & set(definition.loops)) < 2:
        return False
    users = [ref.instruction for ref in refs_by_variable(survey.kernel)[write.name] if not ref.is_write]
    return bool(users) and all(
        is_update(user) and not user.predicates and survey.work(user.id, definition.loops) >= _FEW for user in users
    )


def forward_operands(bench: Workbench) -> None:
    """Turn `t = a[i,k]; c[i,j] += t*b[k,j]` into `c[i,j] += a[i,k]*b[k,j]`."""
    writes = Counter(instruction.target for instruction in bench.kernel.instructions)
    for instruction in bench.kernel.instructions:
        name = instruction.target
        if (
            name in bench.kernel.temporary_variables
            and writes[name] == 1
            and _is_hoisted_operand(bench, instruction.id)
        ):
            with bench.trial() as trial:
                bench.apply(assignment_to_subst, name)
                bench.apply(expand_subst)
                bench.resurvey()
                trial.is_kept = True


def sum_in_results(bench: Workbench) -> None:
    """Make each contraction that sums in a scalar sum in its result. Tiles would need an array of such scalars."""
    kernel = bench.kernel
    updates = [i for i in kernel.instructions if len(i.loops) > 2 and is_update(i)]
    if not any(i.target in kernel.temporary_variables for i in updates):
        return
    contracted = {key for nest in contractions_in(bench, bench.ids, ()) for key in nest.ids}
    for name in dict.fromkeys(i.target for i in updates if i.id in contracted):
        if name in kernel.temporary_variables and not kernel.temporary_variables[name].shape:
            with bench.trial() as trial:
                bench.apply(accumulate_in_place, name)
                bench.resurvey()
                trial.is_kept = True
