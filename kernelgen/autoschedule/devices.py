"""The scheduler for OpenCL and CUDA. It takes each nest from the outside in, and applies the first rule that fits."""

from __future__ import annotations

import math

from kernelgen.api.transforms import skew
from kernelgen.autoschedule import device_tiles, sums, triangles, unproven
from kernelgen.autoschedule.contractions import Contraction, can_tile, contractions_in
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.device_lanes import (
    assign_inner_lanes,
    by_coalescing,
    can_map_to_grid,
    coalescing,
    common_loops,
    group_shape,
    prepare_shared_sum,
)
from kernelgen.autoschedule.distribution import distribute, isolating_groups
from kernelgen.autoschedule.loops import heaviest
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.wavefronts import wavefront_skew
from kernelgen.autoschedule.workbench import Ambition, Workbench
from kernelgen.codegen.placement.device import HARDWARE_AXES
from kernelgen.codegen.shuffles import WARP
from kernelgen.ir.instruction import is_endless_in

_TERMS_FOR_A_LANE = 32
# With fewer lanes than this at work, a large device mostly waits.
_ENOUGH_LANES = 2**16
# A lane that has little to do takes several elements, so that their loads are under way at once.
_ELEMENTS_FOR_A_LANE, _LIGHT_WORK = 4, 6
# One group does about this many iterations in the time that a launch takes.
_WORK_OF_A_LAUNCH = 2**14
_LONG_SUM = 256


class DeviceScheduler:
    """Each `try_` method is a rule. If it fits, it schedules the whole nest and returns True."""

    def __init__(self, bench: Workbench, ambition: Ambition) -> None:
        self.bench, self.ambition = bench, ambition

    @property
    def survey(self) -> Survey:
        return self.bench.survey

    def schedule_body(self, ids: Ids, fixed: Loops) -> None:
        """Schedule the instructions inside the loops `fixed`, which run on the host."""
        for loop, nest_ids in self.survey.nests(ids, fixed):
            if loop and not (self.ambition >= Ambition.TILES and self.try_contractions(nest_ids, fixed)):
                self.schedule_nest(nest_ids, loop, fixed)

    def shares_lanes_with_rest(self, nest: Contraction, ids: Ids, fixed: Loops) -> bool:
        """Return whether the other instructions of `ids` can share a contraction's lanes, and so its registers."""
        survey, result_loops = self.survey, {nest.rows, nest.columns, *nest.batch}
        if any(set(survey.loops_inside(key, fixed)) != result_loops for key in ids if key not in nest.ids):
            return False
        return all(survey.graph.is_parallel(ids, loop, fixed) for loop in result_loops)

    def try_contractions(self, ids: Ids, fixed: Loops) -> bool:
        """Tile a contraction, after distributing the nest if its other instructions are in the way."""
        bench, survey = self.bench, self.survey
        contractions = [
            nest
            for nest in contractions_in(bench, ids, fixed)
            if min(survey.trip_count(nest.ids, n) for n in (nest.rows, nest.columns)) >= 2 * device_tiles.SIDE
            and can_tile(survey, nest, fixed)
            and survey.graph.is_parallel(nest.ids, nest.rows, fixed)
        ]
        if not contractions:
            return False
        if self.shares_lanes_with_rest(contractions[0], ids, fixed):
            device_tiles.tile_contraction(bench, contractions[0])
            return True
        groups = isolating_groups(survey, ids, fixed, {key for nest in contractions for key in nest.ids})
        if len(groups) <= 1 or not any(nest.ids in groups for nest in contractions):
            return False
        self.distribute_and_schedule(groups, fixed)
        return True

    def distribute_and_schedule(self, groups: list[Ids], fixed: Loops) -> None:
        distribute(self.bench, groups, fixed)
        for group in groups:
            self.schedule_body(group, fixed)

    def parallel_loops(self, ids: Ids, fixed: Loops) -> list[str]:
        """Return the parallel loops that hold all the instructions, and so can move outside the others."""
        return [
            loop for loop in common_loops(self.survey, ids, fixed) if can_map_to_grid(self.survey, ids, loop, fixed)
        ]

    def schedule_nest(self, ids: Ids, loop: str, fixed: Loops) -> None:
        """Schedule the nest whose outermost loop is `loop`."""
        survey, parallel = self.survey, self.parallel_loops(ids, fixed)
        if loop not in parallel and (
            not parallel or survey.max_trips(ids[0], loop) is None or survey.is_irregular(ids, loop)
        ):
            self.schedule_sequential(ids, loop, fixed)
        elif independent := [each for each in parallel if not survey.reduces_over(ids, each)]:
            self.bench.note_conflict(ids, loop, fixed)
            (inner, _), *others = survey.nests(ids, (*fixed, *independent))
            if inner and not others and loop in independent and self.ambition >= Ambition.TILES:
                around = (*fixed, *independent)
                if not survey.graph.is_parallel(ids, inner, around):
                    ids = triangles.cut_at_pivot(self.bench, ids, inner, around) or ids
            groups = self.map_to_grid(ids, independent, fixed)
            if loop not in parallel and loop in self.bench.kernel.all_inames():
                self.bench.prioritize([*groups, loop])
        else:
            self.schedule_reduction(ids, parallel)

    def map_to_grid(self, ids: Ids, independent: list[str], fixed: Loops) -> list[str]:
        """Give groups and lanes to the parallel loops `independent`, and return the group loops."""
        bench, survey = self.bench, self.survey
        heavy, inside = heaviest(survey, ids, fixed), (*fixed, *independent)
        best, *others = by_coalescing(survey, heavy, independent)
        is_flat = not any(survey.loops_inside(key, inside) for key in ids)
        groups = None
        if is_flat and others and self.ambition >= Ambition.TILES:
            tiles = filter(None, (device_tiles.tile_transpose(bench, ids, rows, best) for rows in others))
            if groups := list(next(tiles, ())):
                groups[:0] = (loop for loop in independent if loop in bench.kernel.all_inames())
        elif not is_flat and self.ambition >= Ambition.LOOPS:
            # In their written order, so that no loop has to move.
            are_outermost = list(survey.loops_inside(ids[0], fixed)[: len(independent)]) == independent
            is_few = math.prod(survey.trip_count(ids, loop) for loop in independent) < _ENOUGH_LANES
            if are_outermost and coalescing(survey, heavy, best) < (0.5 if is_few else 0):
                groups = independent if assign_inner_lanes(bench, ids, inside, is_needed=False) else None
        groups = (groups or self.split_into_lanes(ids, [best, *others], fixed))[-HARDWARE_AXES:]
        for axis, loop in enumerate(reversed(groups)):
            bench.tag(loop, f"g.{axis}")
        return groups

    def shared_inner_sum(self, ids: Ids, inside: Loops) -> str | None:
        """Return the only loop within the loops `inside`, if it is long and lanes can share it."""
        nests = [(loop, nest_ids) for loop, nest_ids in self.survey.nests(ids, inside) if loop]
        if len(nests) != 1:
            return None
        loop, nest_ids = nests[0]
        is_long = self.survey.trip_count(nest_ids, loop) >= _LONG_SUM
        return loop if is_long and prepare_shared_sum(self.bench, nest_ids, loop, inside) else None

    def split_into_lanes(self, ids: Ids, loops: list[str], fixed: Loops) -> list[str]:
        """Split lanes off the first of the loops, and off the next ones if it is short. Return the group loops."""
        bench, inside = self.bench, (*fixed, *loops)
        counts = [self.survey.trip_count(ids, loop) for loop in loops]
        order = [loop for loop in self.survey.loops_inside(ids[0], fixed) if loop in loops[1:]] + loops[:1]
        is_light = sum(self.survey.work(key, inside) for key in ids) <= _LIGHT_WORK
        shape = group_shape(counts if counts[0] <= 2 * WARP else counts[:1], bench.choices.lanes)
        if (
            self.ambition >= Ambition.LOOPS
            and math.prod(counts) < _ENOUGH_LANES
            and (last := self.shared_inner_sum(ids, inside))
        ):
            shape = [min(WARP, shape[0])]
            bench.split(last, 2 * bench.choices.lanes // shape[0], inner_tag="l.1")
        elif math.prod(counts) < _ENOUGH_LANES and not is_light and len(shape) == 1:
            # Small groups, so that more of the device's cores get one.
            shape = [min(WARP, shape[0])]
        outer = {}
        for axis, (loop, length) in enumerate(zip(loops, shape, strict=False)):
            outer[loop], _ = bench.split(loop, length, inner_tag=f"l.{axis}")
        groups = [outer.get(loop, loop) for loop in order]
        if self.ambition >= Ambition.LOOPS and is_light and math.prod(counts) >= 16 * _ENOUGH_LANES:
            # Neighbouring rows, where there are some, since a stencil's share their loads.
            k = -2 if len(order) > 1 and counts[loops.index(order[-2])] >= WARP else -1
            groups[k], _ = bench.split(groups[k], _ELEMENTS_FOR_A_LANE, inner_tag="ilp")
        return groups

    def schedule_reduction(self, ids: Ids, parallel: list[str]) -> None:
        """Reduce in stages: each lane some terms, then each group its lanes, and then one group all the groups."""
        bench = self.bench
        *outer, last = parallel
        lanes = max(WARP, *group_shape([self.survey.trip_count(ids, last)], bench.choices.lanes))
        is_light = sum(self.survey.work(key, tuple(self.survey.loops(ids[0]))) for key in ids) <= _LIGHT_WORK
        strip, _ = bench.split(last, lanes, inner_tag="l.0")
        if outer or not is_light:
            bench.tag(outer[0] if outer else strip, "g.0")
        else:
            bench.split(strip, _TERMS_FOR_A_LANE, "g.0", "unr_hint")
        bench.decide("two stages", parallel, f"{', '.join(parallel)} is a reduction in two stages")

    def schedule_sequential(self, ids: Ids, loop: str, fixed: Loops) -> None:
        """Schedule a nest whose outermost loop must run in order: inside one group, or on the host around launches."""
        bench, survey = self.bench, self.survey
        is_bounded = survey.max_trips(ids[0], loop) is not None
        is_regular = is_bounded and not survey.is_irregular(ids, loop)
        rules = (self.try_reduction, self.try_cut_at_pivot, self.try_distribution, self.try_wavefronts)
        if is_regular and self.ambition >= Ambition.TILES and any(rule(ids, loop, fixed) for rule in rules):
            return
        if self.ambition >= Ambition.TILES and self.try_unproven(ids, loop, fixed):
            return
        bench.note_conflict(ids, loop, fixed)
        if is_regular and self.ambition >= Ambition.LOOPS and self.is_for_one_group(ids, (*fixed, loop)):
            assign_inner_lanes(bench, ids, (*fixed, loop), is_needed=True)
        elif is_bounded or any(is_endless_in(survey.domain(key), loop) for key in ids):
            self.schedule_body(ids, (*fixed, loop))

    def try_unproven(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """Spread a loop over groups although data bounds it, or decides whether its iterations conflict."""
        bench, survey = self.bench, self.survey
        inside = (*fixed, loop)
        is_bounded = survey.max_trips(ids[0], loop) is not None
        if survey.has_exit(key for key in ids if survey.innermost(key) == loop) or survey.reduces_over(ids, loop):
            return False
        if not is_bounded and any(survey.is_reduction(key, loop) for key in ids):
            return False
        is_testable = unproven.can_be_inspected(bench, ids, loop, fixed)
        has_ranges = is_testable and unproven.walks_ranges(bench, ids, loop, fixed)
        is_parallel = survey.graph.is_parallel(ids, loop, fixed)
        if is_parallel or (not has_ranges and unproven.try_scatter_reduction(bench, ids, loop, fixed)):
            if is_bounded:
                self.schedule_nest(ids, loop, fixed)
            else:
                bench.split(loop, bench.choices.lanes, "g.0", "l.0")
            return True
        is_worth_a_test = has_ranges or (is_testable and unproven.may_be_distinct(bench, ids, loop, fixed))
        if not is_worth_a_test:
            return False
        bench.tag(loop, "g.0")
        for inner, nest in survey.nests(ids, inside):
            if inner and survey.graph.is_parallel(nest, inner, inside) and not survey.reduces_over(nest, inner):
                bench.split(inner, 2 * WARP, inner_tag="l.0")
        return True

    def is_for_one_group(self, ids: Ids, fixed: Loops) -> bool:
        """Return whether one iteration of `fixed` has too little work for a launch of its own."""
        return sum(self.survey.work(key, fixed) for key in ids) < _WORK_OF_A_LAUNCH

    def try_reduction(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """Make a long loop parallel by turning its updates into reductions."""
        if self.survey.trip_count(ids, loop) < _LONG_SUM or not sums.try_make_reductions(self.bench, ids, loop, fixed):
            return False
        self.schedule_nest(ids, loop, fixed)
        return True

    def try_cut_at_pivot(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        parts = triangles.cut_at_pivot(self.bench, ids, loop, fixed)
        self.schedule_body(parts, fixed)
        return bool(parts)

    def try_distribution(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """Distribute instructions that are parallel in different loops, as those of `A @ x` and `A.T @ y` are."""
        if not 1 < len(ids) <= triangles.MOST_INSTRUCTIONS_CUT:
            return False
        heavy = heaviest(self.survey, ids, fixed)
        parts = isolating_groups(self.survey, ids, fixed, heavy)
        is_better = len(parts) > 1 and any(self.parallel_loops(part, fixed) for part in parts if set(part) & set(heavy))
        if is_better:
            self.distribute_and_schedule(parts, fixed)
        return is_better

    def try_wavefronts(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        bench, survey = self.bench, self.survey
        if survey.trip_count(ids, loop) < 2 * WARP or not (inner_and_slope := wavefront_skew(survey, ids, loop, fixed)):
            return False
        inner, slope = inner_and_slope
        is_unknown = any(
            ref.depends_on_data for pair in survey.graph.carried_conflicts(ids, loop, fixed) for ref in pair
        )
        if is_unknown or self.parallel_loops(ids, (*fixed, loop, inner)):
            return False
        is_small = self.is_for_one_group(ids, (*fixed, inner))
        bench.apply(skew, inner, loop, slope + 1)
        rows, row = bench.split(loop, bench.choices.lanes if is_small else WARP, None if is_small else "g.0", "l.0")
        bench.prioritize([inner, rows, row])
        bench.decide("wavefronts", (loop, inner), f"{loop}, {inner} run in wavefronts")
        return True
