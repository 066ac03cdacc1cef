"""Index-set splitting: cutting loops where their dependences change, at one iteration or at the edges of blocks."""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.analysis.conflicts import FIRST, SECOND, crossing
from kernelgen.api.transforms import cut_iname
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.ir.affine import region_of
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.domains import parse_assumption

MOST_INSTRUCTIONS_CUT = 12


def find_pivot(survey: Survey, ids: Ids, loop: str, fixed: Loops) -> str | None:
    """Return an outer loop `k` such that every conflict which `loop` carries involves the iteration `loop == k`.

    The pivot row of an elimination is an example. The iterations on either side of it are parallel.
    """
    if survey.reduces_over(ids, loop) or any(survey.reductions(key) for key in ids):
        return None
    carried = [crossing(*pair, fixed, (loop,)) & survey.kernel.assumed for pair in survey.graph.conflict_pairs(ids)]
    for outer in reversed(fixed):
        sides = (p.Comparison(p.Variable(loop + side), "==", p.Variable(outer + side)) for side in (FIRST, SECOND))
        at_pivot = region_of(p.LogicalOr(tuple(sides)))
        if all(region <= at_pivot for region in carried):
            return outer
    return None


def cut(bench: Workbench, loop: str, bound: str) -> str | None:
    """Cut a loop in front of the value `bound`. Return the loop that runs from there on, or None if that is empty."""
    kernel, condition = bench.kernel, f"{loop} < {bound}"
    before: Region = parse_assumption(condition)
    domains = [i.domain & kernel.assumed for i in kernel.instructions if loop in i.loops]
    if not domains:
        return None
    if all((domain & before).is_empty for domain in domains):
        return loop
    if all(domain <= before for domain in domains):
        return None
    name = bench.fresh(loop)
    bench.apply(cut_iname, loop, condition, name)
    return name


def cut_at_pivot(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> Ids:
    """Cut a loop before and after its pivot. Return the instructions of all parts, or () if it was not cut."""
    if len(ids) > MOST_INSTRUCTIONS_CUT or bench.survey.trip_count(ids, loop) < 64:
        return ()
    pivot = find_pivot(bench.survey, ids, loop, fixed)
    if not pivot:
        return ()
    others = set(bench.kernel.id_to_insn).difference(ids)
    if rest := cut(bench, loop, pivot):
        cut(bench, rest, f"{pivot} + 1")
    bench.decide("pivot", [loop], f"{loop} is cut at {pivot}, the only iteration that the others depend on")
    return tuple(key for key in bench.resurvey().position if key not in others)


def block(bench: Workbench, ids: Ids, loop: str, fixed: Loops, length: int) -> tuple[str, str]:
    """Split a loop that carries dependences, and cut the loops that index the same axis at the edges of the block.

    The parts before and after the block then do not depend on its own iterations. Return the two halves of `loop`.
    """
    survey = bench.survey
    linked = [
        n for key in ids for n in survey.loops_inside(key, fixed) if n != loop and survey.index_same_axis(ids, loop, n)
    ]
    depths = {n: max(survey.loops(key).index(n) for key in survey.ids_in(ids, n)) for n in linked}
    outer, inner = bench.split(loop, length)
    # The inner loops first, so that their copies are cut already.
    for linked_loop in sorted(depths, key=depths.__getitem__, reverse=True):
        if rest := cut(bench, linked_loop, f"{length}*{outer}"):
            cut(bench, rest, f"{length}*{outer} + {length}")
    bench.decide("blocks", [loop], f"{loop} runs in blocks of {length}")
    return outer, inner
