"""The test, in Fortran, that a region has too little work at the sizes of a call to pay for calling C."""

from __future__ import annotations

from collections import Counter

import pymbolic.primitives as p

from kernelgen.frontend.fortran.regions import Region
from kernelgen.frontend.fortran.variables import is_polynomial
from kernelgen.ir.expr import Expr, Reduction, data_in, mentioned, substitute, walk
from kernelgen.ir.instruction import Instruction, is_endless_in
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.printing import show
from kernelgen.polyhedra.budget import budget

# In nodes of expressions. The least is about 200 iterations of `y(i) = y(i) + a*x(i)`.
_LEAST_WORK, _FUNCTION = 3000, 30
# A reduction in vectors must clear its lanes and combine them, so it pays only with more work.
_LEAST_WORK_WITH_REDUCTIONS = 12_000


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
    """Return the condition that a call has little work, or None if the sizes do not tell."""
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
    # In floats, so that nothing overflows.
    sizes = {name: p.Variable(f"dble({region.passed[name].actual})") for name in mentioned(total)}
    reduces = any(isinstance(node, Reduction) for each in region.kernel.instructions for node in walk(each.expression))
    return f"{show(substitute(total, sizes))} < {_LEAST_WORK_WITH_REDUCTIONS if reduces else _LEAST_WORK}"
