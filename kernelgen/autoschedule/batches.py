"""Rules for a loop over many small problems, such as the cells of a finite-element mesh.

Each iteration is a long program of short loops on scratch arrays of its own. It must stay in one piece, so that those
stay in the L1 cache, and the C compiler unrolls and vectorises its loops well.
"""

from __future__ import annotations

from kernelgen.autoschedule import simd
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.distribution import distribute
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.legality.tagged import span_of
from kernelgen.runtime import host

_FEWEST_INSTRUCTIONS, _FEWEST_PROBLEMS, _LONGEST_LOOP = 14, 64, 256
# Threads pay for the rest of a loop if its ordered tail has at most this share of the work.
_TAIL_SHARE = 1 / 5
_FEWEST_IN_A_BLOCK = 256


def is_batch(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Return whether a nest is a long loop whose iterations each fill small scratch arrays in loops of their own."""
    survey = bench.survey
    if len(ids) < _FEWEST_INSTRUCTIONS or survey.trip_count(ids, loop) < _FEWEST_PROBLEMS or survey.has_exit(ids):
        return False
    inner = {name: key for key in ids for name in survey.loops_inside(key, (*fixed, loop))}
    spans = (span_of(survey.domain(key), name) for name, key in inner.items())
    targets = {survey.instruction(key).target for key in ids}
    scratch = [each for name, each in survey.kernel.temporary_variables.items() if name in targets and each.shape]
    return len(scratch) > 1 and all(span and span <= _LONGEST_LOOP for span in spans)


def schedule_batch(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> None:
    """Share a batch, which must be parallel, among the threads, and among the lanes if that pays."""
    costs = CostModel(bench, ids, fixed)
    if simd.pays(costs, loop):
        simd.vectorize(costs, loop, may_thread)
    elif may_thread and not simd.try_thread_chunks(costs, loop):
        bench.tag(loop, "g.0")
    bench.decide("batch", [loop], f"each iteration of {loop} is a small problem that stays in one piece")


def try_ordered_tail(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> bool:
    """Give threads to a loop that only its last instructions keep in order, as a scatter into a global vector does.

    The loop runs in blocks. The threads compute a block's values, and one of them then runs its tail.
    """
    survey = bench.survey
    ordered = {ref.instruction.id for pair in survey.graph.carried_conflicts(ids, loop, fixed) for ref in pair}
    cut = min(map(ids.index, ordered))
    head, tail = ids[:cut], ids[cut:]
    if not head or not survey.is_instruction_loop(ids, loop) or survey.max_trips(ids[0], loop) is None:
        return False
    costs, inside = CostModel(bench, ids, fixed), (*fixed, loop)
    head_cost, tail_cost = (sum(survey.work(key, inside) * costs.scalar(key) for key in part) for part in (head, tail))
    shares_a_loop = set(survey.loops_inside(head[-1], inside)) & set(survey.loops_inside(tail[0], inside))
    if shares_a_loop or tail_cost > _TAIL_SHARE * (head_cost + tail_cost):
        return False
    written = {survey.instruction(key).target for key in head}
    passed = {ref.name: ref for key in tail for ref in survey.refs(key) if ref.name in written}
    # What a block hands to its tail should stay in the L2 cache.
    fitting = host.cpu().l2_bytes // max(1, sum(bench.bytes_of(ref, inside) for ref in passed.values()))
    length = 1 << max(_FEWEST_IN_A_BLOCK, int(fitting)).bit_length() - 1
    with bench.trial() as trial:
        blocks, problems = bench.split(loop, length)
        bench.resurvey()
        distribute(bench, [head, tail], (*fixed, blocks))
        schedule_batch(bench, head, problems, (*fixed, blocks), may_thread=True)
        bench.decide("ordered tail", [loop], f"the end of {loop} runs in order, after each block of {length}")
        trial.is_kept = True
    return trial.is_kept
