"""The schedule for OpenCL and CUDA: lanes along memory, tiles in local memory, and reductions in two stages."""

from __future__ import annotations

from kernelgen.analysis.accesses import Ref
from kernelgen.autoschedule.contractions import Contraction, can_tile, contractions_in, follows, operands_of
from kernelgen.autoschedule.fission import apart, distribute
from kernelgen.autoschedule.loops import heaviest
from kernelgen.autoschedule.survey import CONTIGUOUS, STRIDED, Ids, Loops
from kernelgen.autoschedule.workbench import Ambition, Workbench, within
from kernelgen.ir.instruction import is_endless_in
from kernelgen.transform.prefetch import add_prefetch

# A group that makes a tile of a contraction has this many lanes on each side, and takes this many terms at a time.
_SIDE = 16
_FEWEST_LANES = 32
_TERMS_FOR_A_LANE = 16
_HARDWARE_AXES = 3


class DeviceScheduler:
    def __init__(self, bench: Workbench, ambition: Ambition) -> None:
        self.bench, self.ambition = bench, ambition

    def body(self, ids: Ids, fixed: Loops) -> None:
        """The loops `fixed` run on the host."""
        for loop, own in self.bench.survey.nests(ids, fixed):
            if loop and not (self.ambition >= Ambition.TILES and self.with_contractions(own, fixed)):
                self.nest(own, loop, fixed)

    def with_contractions(self, ids: Ids, fixed: Loops) -> bool:
        bench, survey = self.bench, self.bench.survey
        found = [
            nest
            for nest in contractions_in(bench, ids, fixed)
            if min(survey.count(nest.ids, n) for n in (nest.rows, nest.columns)) >= 2 * _SIDE
            and can_tile(survey, nest, fixed)
            and survey.is_parallel(nest.ids, nest.rows, fixed)
        ]
        if found and found[0].ids == ids:
            self.tile(found[0])
            return True
        groups = apart(survey, ids, fixed, {key for nest in found for key in nest.ids}) if found else []
        if not any(nest.ids in groups for nest in found):
            return False
        distribute(bench, groups, fixed)
        for group in groups:
            self.body(group, fixed)
        return True

    def tile(self, nest: Contraction) -> None:
        bench, survey = self.bench, self.bench.survey
        is_large = (
            min(survey.count(nest.ids, n) for n in (nest.rows, nest.columns)) >= 1024
            and bench.item_bytes(nest.ids) <= 4
        )
        each = {nest.rows: bench.choices.rows, nest.columns: bench.choices.vectors}
        pieces, groups = {}, []
        for axis, loop in ((1, nest.rows), (0, nest.columns)):
            group, tile = bench.split(loop, _SIDE * (each[loop] or (8 if is_large else 4)), f"g.{axis}")
            pieces[loop] = bench.split(tile, _SIDE, "ilp", f"l.{axis}")
            groups.append(group)
        for loop in nest.batch[-1:]:
            bench.tag(loop, "g.2")
        longest = (
            max(nest.sums, key=lambda loop: survey.count(nest.ids, loop))
            if survey.folds(nest.ids, nest.sums[-1])
            else nest.sums[-1]
        )
        panel, term = bench.split(longest, _SIDE)
        lanes = [lane for _, lane in pieces.values()]
        bench.nest([*nest.batch, *groups, *(loop for loop in nest.sums if loop != longest), panel, *lanes, term])
        operands = {(ref.name, ref.index): ref for ref in operands_of(survey, nest.ids) if follows(ref, longest)}
        for ref in operands.values():
            sides = [loop for loop in pieces if follows(ref, loop)]
            is_alone = (
                sum(o.name == ref.name and all(follows(o, loop) for loop in sides) for o in operands.values()) == 1
            )
            if len(sides) == 1 and is_alone and ref.name not in {survey.instruction(key).target for key in nest.ids}:
                self.stage(nest, ref, [term, *pieces[sides[0]]], survey.stride(ref, longest) == CONTIGUOUS)
        bench.remarks.append(
            f"{nest.rows}, {nest.columns} are tiled in local memory and in registers over {', '.join(nest.sums)}"
        )

    def stage(self, nest: Contraction, ref: Ref, sweep: list[str], walks_terms: bool) -> None:
        bench, before = self.bench, self.bench.kernel.all_inames()
        bench.apply(
            add_prefetch,
            ref.name,
            ",".join(sweep),
            layout="loops",
            temporary_address_space="local",
            within=within(nest.ids),
        )
        (copy,) = (i for i in bench.kernel.instructions if not before.issuperset(i.loops))
        tags = ("l.0", "unr", "l.1") if walks_terms else ("l.1", "unr", "l.0")
        for loop, tag in zip((loop for loop in copy.loops if loop not in before), tags, strict=True):
            bench.tag(loop, tag)

    def merit(self, ids: Ids, loop: str) -> float:
        """How well neighbouring lanes along a loop would read and write neighbouring elements."""
        survey = self.bench.survey
        found = 0.0
        for ref in (ref for key in ids for ref in survey.refs(key)):
            weight = 1 + ref.is_write if follows(ref, survey.innermost(ref.instruction.id)) else 0.1
            found += weight * {CONTIGUOUS: 1, STRIDED: -1}.get(survey.stride(ref, loop), 0)
        return found - 4 * (survey.count(ids, loop) < _FEWEST_LANES // 2)

    def lanes_for(self, ids: Ids, loop: str) -> int:
        return max(
            _FEWEST_LANES, min(self.bench.choices.lanes, 1 << (self.bench.survey.count(ids, loop) - 1).bit_length())
        )

    def is_free(self, ids: Ids, loop: str, outer: Loops) -> bool:
        survey = self.bench.survey
        return survey.trips(ids[0], loop) is not None and survey.is_parallel(ids, loop, outer)

    def nest(self, ids: Ids, loop: str, fixed: Loops) -> None:
        bench, survey = self.bench, self.bench.survey
        # The loops that hold all the instructions, and that can move in front of the others.
        common = [n for n in survey.free(ids[0], fixed) if survey.inside(ids, n) == ids]
        free = [n for n in common if self.is_free(ids, n, fixed)]
        is_bounded = survey.trips(ids[0], loop) is not None
        if loop not in free:
            bench.note_obstacle(ids, loop, fixed)
            if not free or not is_bounded or survey.is_irregular(ids, loop):
                if is_bounded or any(is_endless_in(survey.domain(key), loop) for key in ids):
                    self.body(ids, (*fixed, loop))
                return
        kept = [n for n in free if not survey.folds(ids, n)]
        if not kept:
            self.reduce(ids, free)
            return
        heavy = heaviest(survey, ids, fixed)
        best = max(reversed(kept), key=lambda n: self.merit(heavy, n))
        inner = self.inner_lanes(ids, (*fixed, *kept), heavy) if self.ambition >= Ambition.LOOPS else []
        if inner and self.merit(heavy, best) < min(self.merit(survey.inside(heavy, n), n) for n in inner):
            groups = kept[-_HARDWARE_AXES:]
            count = max(self.lanes_for(ids, n) for n in inner)
            for each in inner:
                bench.split(each, count, inner_tag="l.0")
        else:
            groups = [n for n in kept if n != best][1 - _HARDWARE_AXES :]
            groups.append(bench.split(best, self.lanes_for(ids, best), inner_tag="l.0")[0])
        for axis, each in enumerate(reversed(groups)):
            bench.tag(each, f"g.{axis}")
        if loop not in free:
            bench.nest([*groups, loop])

    def inner_lanes(self, ids: Ids, outer: Loops, heavy: Ids) -> list[str]:
        """For each heavy instruction, an innermost loop that the lanes of one group could share."""
        survey = self.bench.survey
        found = list(dict.fromkeys(map(survey.innermost, heavy)))
        for loop in found:
            own = survey.inside(ids, loop)
            around = survey.loops(own[0])[: survey.loops(own[0]).index(loop)]
            is_regular = all(survey.trips(own[0], n) is not None for n in around)
            if (
                loop in outer
                or not (is_regular and self.is_free(own, loop, around))
                or survey.count(own, loop) < _FEWEST_LANES
            ):
                return []
        return found

    def reduce(self, ids: Ids, free: list[str]) -> None:
        """Each lane folds some terms, then each group its lanes, and then one group the others."""
        bench, (*outer, last) = self.bench, free
        strip, _ = bench.split(last, self.lanes_for(ids, last), inner_tag="l.0")
        if outer:
            bench.tag(outer[0], "g.0")
        else:
            bench.split(strip, _TERMS_FOR_A_LANE, "g.0")
        bench.remarks.append(f"{', '.join(free)} is a reduction in two stages")
