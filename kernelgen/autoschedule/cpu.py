"""The scheduler for CPUs. It takes each nest from the outside in, and applies the first rule that fits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from kernelgen.autoschedule import batches, loops, outer_loops, simd, sums, triangles, unproven
from kernelgen.autoschedule.contractions import Contraction, can_tile, contractions_in, strip_length
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.cpu_tiles import tile_contraction
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.distribution import distribute, isolating_groups, sccs
from kernelgen.autoschedule.fusion import can_fuse, fuse, fuse_pointwise_sweeps, gains_from_fusion, try_fusing_all
from kernelgen.autoschedule.stencils import tile_in_time
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.wavefronts import tile_in_wavefronts
from kernelgen.autoschedule.workbench import Ambition, Workbench

# A nest with fewer iterations than this, or with less than this share of the kernel's, is left as it is.
_LEAST_WORK, _LEAST_SHARE = 64, 1 / 2000
# The lengths of the blocks of a triangular solver's outer loop, and of the one inside it.
_BLOCKS = (96, 24)
_LEAST_REGROUPED = 256
# The iterations in one step of a sequential loop for which starting the threads anew costs next to nothing.
_AMPLE_STEP = 2**18


class CpuScheduler:
    """Each `try_` method is a rule. If it fits, it schedules the whole nest and returns True."""

    def __init__(self, bench: Workbench, ambition: Ambition, has_threads: bool, requested: Collection[str]) -> None:
        """A nest with one of the loops `requested` gets threads, however little work it seems to have."""
        self.bench, self.ambition, self.has_threads, self.requested = bench, ambition, has_threads, requested
        self.total_work = sum(map(bench.survey.work, bench.survey.position))
        # How many blocks or time tiles are around the nest that is being scheduled.
        self.block_depth = 0

    @property
    def survey(self) -> Survey:
        return self.bench.survey

    def schedule_body(self, ids: Ids, fixed: Loops, is_threaded: bool) -> None:
        """Schedule the instructions inside the loops `fixed`, after fusing the nests that can be fused."""
        while self.ambition >= Ambition.TILES and self.fuse_one_pair(ids, fixed):
            pass
        self.schedule_nests(ids, fixed, is_threaded)

    def schedule_nests(self, ids: Ids, fixed: Loops, is_threaded: bool) -> None:
        seen = set[str]()
        for loop, nest_ids in self.survey.nests(ids, fixed):
            # The pieces of one loop have its name, so a split of the first has split them all.
            if loop and (loop not in seen or loop in self.bench.kernel.all_inames()):
                self.schedule_nest(nest_ids, loop, fixed, is_threaded)
                seen.add(loop)

    def distribute_and_schedule(self, groups: Sequence[Ids], fixed: Loops, is_threaded: bool) -> None:
        distribute(self.bench, groups, fixed)
        for group in groups:
            self.schedule_nests(group, fixed, is_threaded)

    def fuse_one_pair(self, ids: Ids, fixed: Loops) -> bool:
        """Fuse the first pair of neighbouring nests that can be, and return whether there was one."""
        if self.block_depth:
            return False
        for (first, first_ids), (second, second_ids) in pairwise(self.survey.nests(ids, fixed)):
            if not (first and second) or contractions_in(self.bench, (*first_ids, *second_ids), fixed):
                continue
            pair = (first, first_ids), (second, second_ids)
            if gains_from_fusion(self.survey, *pair, fixed) and can_fuse(self.survey, *pair, fixed):
                fuse(self.bench, first, second)
                return True
        return False

    def schedule_nest(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        """Schedule the nest whose outermost loop is `loop`."""
        survey = self.survey
        is_requested = any(name in self.requested for key in ids for name in survey.loops_inside(key, fixed))
        if sum(map(survey.work, ids)) < max(_LEAST_WORK, self.total_work * _LEAST_SHARE) and not is_requested:
            return
        is_threaded |= not self.has_threads
        is_threaded = is_threaded or not (is_requested or CostModel(self.bench, ids, fixed).threads_may_pay())
        is_parallel = survey.graph.is_parallel(ids, loop, fixed)
        if self.ambition >= Ambition.TILES and self.try_batch(ids, loop, fixed, is_threaded, is_parallel):
            return
        if self.ambition >= Ambition.TILES and self.try_contractions(ids, loop, fixed, is_threaded, is_parallel):
            return
        if is_parallel:
            self.schedule_parallel(ids, loop, fixed, is_threaded)
        else:
            self.schedule_sequential(ids, loop, fixed, is_threaded)

    def try_batch(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool, is_parallel: bool) -> bool:
        if not batches.is_batch(self.bench, ids, loop, fixed):
            return False
        if is_parallel:
            batches.schedule_batch(self.bench, ids, loop, fixed, may_thread=not is_threaded)
        return is_parallel or (not is_threaded and batches.try_ordered_tail(self.bench, ids, loop, fixed))

    def try_contractions(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool, is_parallel: bool) -> bool:
        """Tile the contractions of a nest. Distribute or block the nest first, unless it is a single one."""
        bench, survey = self.bench, self.survey
        contractions = contractions_in(bench, ids, fixed)
        if not contractions:
            return False
        if contractions[0].ids == ids and can_tile(survey, contractions[0], fixed):
            tile_contraction(bench, contractions[0], fixed, is_threaded)
            return True
        # A loop over many small problems stays around all their steps.
        inner = contractions_in(self.bench, ids, (*fixed, loop))
        if (
            is_parallel
            and survey.is_instruction_loop(ids, loop)
            and len(inner) == len(contractions)
            and survey.trip_count(ids, loop) >= 16
        ):
            around = (loop,) if is_threaded else loops.assign_threads(bench, ids, loop, fixed)
            self.schedule_body(ids, (*fixed, *around), is_threaded=True)
            return True
        groups = isolating_groups(survey, ids, fixed, {key for nest in contractions for key in nest.ids})
        if len(groups) > 1:
            tiled = bench.tiled_contractions
            with bench.trial() as trial:
                if is_parallel and (length := strip_length(bench, contractions, loop, fixed)):
                    strips, _ = bench.split(loop, length, None if is_threaded else "g.0")
                    fixed, is_threaded = (*fixed, strips), True
                    bench.resurvey()
                self.distribute_and_schedule(groups, fixed, is_threaded)
                # Inside a block, the distribution pays even if it leads to no tiles.
                trial.is_kept = bench.tiled_contractions > tiled or self.block_depth > 0
            return trial.is_kept
        return self.ambition >= Ambition.BLOCKS and self.try_blocks(ids, loop, fixed, is_threaded, contractions)

    def try_blocks(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool, contractions: list[Contraction]) -> bool:
        """Run a triangular solver in blocks. Most of its work then is a contraction that reads earlier blocks only."""
        bench, survey = self.bench, self.survey
        chain = [n for n in survey.loops_inside(contractions[0].ids[0], fixed) if survey.ids_in(ids, n) == ids][:2]
        carrier = next(
            (n for k, n in enumerate(chain) if not survey.graph.is_parallel(ids, n, (*fixed, *chain[:k]))), None
        )
        if not carrier or self.block_depth >= len(_BLOCKS) or len(ids) > triangles.MOST_INSTRUCTIONS_CUT:
            return False
        length = _BLOCKS[0] if carrier == loop else _BLOCKS[1]
        is_triangular = any(
            carrier in survey.coupled_loops(nest.ids[0], ()) and carrier not in nest.sums for nest in contractions
        )
        linked = {n for key in ids for n in survey.loops_inside(key, fixed) if survey.index_same_axis(ids, carrier, n)}
        if not is_triangular or survey.trip_count(ids, carrier) < 4 * length or not survey.runs_alike(ids, linked):
            return False
        tiled = bench.tiled_contractions
        with bench.trial() as trial:
            self.schedule_blocks(ids, chain[: chain.index(carrier) + 1], fixed, is_threaded, length)
            trial.is_kept = bench.tiled_contractions > tiled
        return trial.is_kept

    def schedule_blocks(self, ids: Ids, chain: Sequence[str], fixed: Loops, is_threaded: bool, length: int) -> None:
        """Block the last loop of `chain`, which carries the dependences. A parallel loop before it moves inside."""
        bench, around = self.bench, fixed
        *parallel, carrier = chain
        if parallel and not is_threaded:
            rows, parallel[0] = bench.split(parallel[0], _BLOCKS[0] // 2, outer_tag="g.0")
            around, is_threaded = (*fixed, rows), True
        outer, inner = triangles.block(bench, ids, carrier, (*fixed, *chain[:-1]), length)
        if parallel:
            bench.prioritize([outer, *parallel, inner])
        bench.resurvey()
        self.block_depth += 1
        self.schedule_body(bench.ids_in(outer), (*around, outer), is_threaded)
        self.block_depth -= 1

    def schedule_parallel(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        """Schedule a nest whose outermost loop is parallel."""
        bench, survey = self.bench, self.survey
        is_bounded = survey.max_trips(ids[0], loop) is not None
        has_unbounded_reduction = not is_bounded and any(survey.is_reduction(key, loop) for key in ids)
        may_thread = not (is_threaded or has_unbounded_reduction)
        if self.ambition >= Ambition.LOOPS:
            costs = CostModel(bench, ids, fixed)
            is_innermost = all(survey.innermost(key) == loop for key in ids)
            is_irregular = simd.is_irregular(costs, loop)
            if not (is_irregular or is_innermost) and outer_loops.move_inwards(bench, ids, loop, fixed, may_thread):
                return
            is_regular_vector = is_innermost and not is_irregular and loops.should_vectorize(bench, ids, loop)
            if is_regular_vector and costs.masks_cost_more(loop):
                bench.decide("short row", [loop], f"{loop} is left to the C compiler's vectors, which need no masks")
                loops.schedule_innermost(bench, ids, loop, may_thread, loop in self.requested, is_vector=False)
                return
            has_regular_vectors = is_regular_vector or (not is_irregular and simd.has_long_parallel_loop(costs, loop))
            if not has_regular_vectors and survey.is_instruction_loop(ids, loop) and simd.pays(costs, loop):
                simd.vectorize(costs, loop, may_thread)
                return
            if is_innermost:
                loops.schedule_innermost(bench, ids, loop, may_thread, loop in self.requested, is_regular_vector)
                return
            if may_thread and is_irregular and (chunks := simd.try_thread_chunks(costs, loop)):
                self.schedule_body(ids, (*fixed, *chunks), is_threaded=True)
                return
        around = loops.assign_threads(bench, ids, loop, fixed) if may_thread else (loop,)
        if self.ambition >= Ambition.LOOPS:
            self.schedule_body(ids, (*fixed, *around), is_threaded or may_thread)

    def schedule_sequential(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        """Schedule a nest whose outermost loop carries a dependence."""
        is_innermost = all(self.survey.innermost(key) == loop for key in ids)
        rules = (
            (self.try_cut_at_pivot, self.try_distributing_recurrence, self.try_reduction)
            if is_innermost
            else (self.try_outer_reduction, self.try_time_tiles, self.try_cut_at_pivot, self.try_wavefronts)
        )
        if self.ambition >= Ambition.TILES and any(rule(ids, loop, fixed, is_threaded) for rule in rules):
            return
        if self.ambition >= Ambition.LOOPS and not is_threaded and self.try_unproven(ids, loop, fixed):
            return
        self.bench.note_conflict(ids, loop, fixed)
        if self.ambition >= Ambition.LOOPS and not is_threaded:
            if self.block_depth:
                # What a block leaves is too little for the threads to share step by step.
                with self.bench.trial() as trial:
                    trial.is_kept = try_fusing_all(self.bench, ids, (*fixed, loop))
            if self.try_hoisting_parallel_loop(ids, loop, fixed):
                return
        self.schedule_body(ids, (*fixed, loop), is_threaded)

    def try_unproven(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """Give threads to a loop whose conflicts depend on data: by a test in front of it, or as a scatter reduction.

        The test comes first where the loops inside have bounds from data, since those are mostly disjoint ranges.
        """
        bench, survey = self.bench, self.survey
        is_bounded = survey.max_trips(ids[0], loop) is not None
        if not is_bounded and any(survey.is_reduction(key, loop) for key in ids):
            return False
        refs = [ref for pair in survey.graph.carried_conflicts(ids, loop, fixed) for ref in pair]
        if (
            all(ref.is_indirect and not survey.is_indirect(ref) for ref in refs)
            and len({ref.index for ref in refs}) > 1
        ):
            # Neighbours in a flattened grid do conflict.
            return False
        is_testable = unproven.can_be_inspected(bench, ids, loop, fixed)
        has_ranges = is_testable and unproven.walks_ranges(bench, ids, loop, fixed)
        if not has_ranges and unproven.try_scatter_reduction(bench, ids, loop, fixed):
            self.schedule_parallel(ids, loop, fixed, is_threaded=False)
            return True
        if not is_testable or not (
            has_ranges or loop in self.requested or unproven.may_be_distinct(bench, ids, loop, fixed)
        ):
            return False
        bench.tag(loop, "g.0")
        self.schedule_body(ids, (*fixed, loop), is_threaded=True)
        return True

    def try_time_tiles(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        if around := tile_in_time(self.bench, ids, loop, fixed, not is_threaded):
            self.bench.resurvey()
            fuse_pointwise_sweeps(self.bench, ids, (*fixed, *around))
            self.block_depth += 1
            self.schedule_body(ids, (*fixed, *around), is_threaded=True)
            self.block_depth -= 1
        return bool(around)

    def try_wavefronts(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        return not (is_threaded or self.block_depth) and tile_in_wavefronts(self.bench, ids, loop, fixed)

    def try_cut_at_pivot(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        parts = triangles.cut_at_pivot(self.bench, ids, loop, fixed)
        for name, nest_ids in self.survey.nests(parts, fixed):
            if name and self.survey.trip_count(nest_ids, name) > 1:
                self.schedule_nest(nest_ids, name, fixed, is_threaded)
            elif name:
                self.schedule_body(nest_ids, (*fixed, name), is_threaded=True)
        return bool(parts)

    def try_reduction(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        """Turn the updates of a long innermost loop into reductions, and vectorise it.

        The C compiler vectorises a short sum well. One that streams from memory needs explicit vectors, to prefetch.
        """
        bench = self.bench
        if self.survey.trip_count(ids, loop) < _LEAST_REGROUPED or not bench.streams_memory or self.block_depth:
            return False
        if not (loops.should_vectorize(bench, ids, loop) and sums.try_make_reductions(bench, ids, loop, fixed)):
            return False
        loops.schedule_innermost(bench, ids, loop, not is_threaded, is_requested=False, is_vector=True)
        return True

    def try_outer_reduction(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        """Give threads to a loop around others that only counters or sums, if they may be regrouped, keep in order."""
        survey = self.survey
        targets = {survey.instruction(key).target for key in sums.updates_over(survey, ids, loop)}
        carried = (first for first, _ in survey.graph.carried_conflicts(ids, loop, fixed))
        is_tally = all(ref.name in targets and not survey.memory_index(ref) for ref in carried)
        if is_threaded or not is_tally or survey.max_trips(ids[0], loop) is None:
            return False
        if not sums.try_make_reductions(self.bench, ids, loop, fixed):
            return False
        self.schedule_parallel(ids, loop, fixed, is_threaded)
        return True

    def try_distributing_recurrence(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        """Move math functions that are no part of a recurrence into a loop of their own, which can be vectorised."""
        bench, survey = self.bench, self.survey
        if len(ids) > triangles.MOST_INSTRUCTIONS_CUT or not loops.has_library_calls(survey, ids):
            return False
        serial = [scc for scc in sccs(survey, ids, fixed) if not survey.graph.is_parallel(scc, loop, fixed)]
        if any(loops.has_library_calls(survey, scc) for scc in serial) or not loops.can_vectorize(bench, ids, loop):
            return False
        groups = isolating_groups(survey, ids, fixed, {key for scc in serial for key in scc})
        self.distribute_and_schedule(groups, fixed, is_threaded)
        return True

    def try_hoisting_parallel_loop(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """Move an inner loop that is parallel even across `loop` outside it, whole or in strips, for the threads."""
        bench, survey = self.bench, self.survey
        for inner in survey.loops_inside(ids[0], (*fixed, loop)):
            if (
                survey.ids_in(ids, inner) != ids
                or survey.reduces_over(ids, inner)
                or not survey.graph.is_parallel(ids, inner, fixed)
            ):
                continue
            if (
                survey.max_trips(ids[0], loop) is None
                or survey.is_irregular(ids, loop)
                or survey.trip_count(ids, inner) < 64
            ):
                return False
            heavy = loops.heaviest(survey, ids, fixed)
            if loops.can_vectorize(bench, ids, inner) and loops.should_vectorize(bench, heavy, inner):
                if loops.streams_short_rows(bench, heavy, inner):
                    return False
                outer_loops.vectorize_outer_loop(bench, ids, inner, fixed, may_thread=True)
            elif sum(survey.work(key, (*fixed, loop)) for key in ids) >= _AMPLE_STEP:
                return False
            else:
                bench.prioritize([inner, loop])
                bench.resurvey()
                self.schedule_nest(ids, inner, fixed, is_threaded=False)
            return True
        return False
