"""Whether a region has too little work to pay for calling C: at typical sizes, or at those of each call."""

from __future__ import annotations

from collections import Counter

import pymbolic.primitives as p

from kernelgen.autoschedule.entry import typical_sizes
from kernelgen.autoschedule.survey import Survey
from kernelgen.frontend.fortran.regions import Region
from kernelgen.frontend.fortran.variables import in_fortran, is_polynomial
from kernelgen.ir.expr import Expr, Reduction, data_in, has_any, mentioned, walk
from kernelgen.ir.instruction import Instruction, is_endless_in
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.polyhedra.budget import budget

# In nodes of expressions. The least is about 200 iterations of `y(i) = y(i) + a*x(i)`.
_LEAST_WORK, _FUNCTION = 3000, 30
# A reduction in vectors must clear its lanes and combine them, so it pays only with more work.
_LEAST_WORK_WITH_REDUCTIONS = 12_000
_LONGEST_BORDER = 2**13


def is_border(region: Region) -> bool:
    """Return whether a region's loops are as short as those over the edge of a grid, at typical sizes."""
    with budget("the estimate of work"):
        survey = Survey(region.kernel, typical_sizes(region.kernel))
        return max(map(survey.work, survey.position)) <= _LONGEST_BORDER


def _iterations(instruction: Instruction) -> Expr | None:
    """Return the size of the box around an instruction's iterations, if that is a polynomial in the sizes."""
    domain, loops = instruction.full_domain, instruction.all_loops
    if data_in(*instruction.predicates) or any(is_endless_in(domain, loop) for loop in loops):
        return None
    ranges = {loop: domain.hull().shadow(set(loops) - {loop}) for loop in loops}
    if not all(each.is_bounded([loop]) for loop, each in ranges.items()):
        return None
    spans = (
        difference(greatest(each, n, each.without([n])), least(each, n, each.without([n])))
        for n, each in ranges.items()
    )
    count = multiply(1, *(add(span, 1) for span in spans))
    return count if is_polynomial(count) else None


def is_short(region: Region) -> str | None:
    """Return the Fortran condition that a call has little work, or None if the sizes do not tell."""
    work = Counter[Expr]()
    for instruction in (each for each in region.kernel.instructions if each.all_loops):
        with budget("the estimate of work"):
            count = _iterations(instruction)
        if count is None:
            return None
        work[count] += sum(
            _FUNCTION if isinstance(node, (p.Call, p.Power)) else 1 for node in walk(instruction.expression)
        )
    total = add(0, *(multiply(cost, count) for count, cost in work.items()))
    if not mentioned(total) or region.routine.lookup("dble"):
        return None
    reduces = any(has_any(each.expression, Reduction) for each in region.kernel.instructions)
    # In floats, so that nothing overflows.
    return f"{in_fortran(total, region.passed, 'dble({})')} < {_LEAST_WORK_WITH_REDUCTIONS if reduces else _LEAST_WORK}"
