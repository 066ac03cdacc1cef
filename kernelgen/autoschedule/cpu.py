"""The schedule for a CPU: each nest from the outside in, by the first rule that fits it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from kernelgen.autoschedule import loops, outer_loops, sums, triangles
from kernelgen.autoschedule.contractions import Contraction, can_tile, contractions_in
from kernelgen.autoschedule.cpu_tiles import tile_contraction
from kernelgen.autoschedule.fission import apart, distribute, knots
from kernelgen.autoschedule.fusion import can_fuse, fuse
from kernelgen.autoschedule.stencils import tile_in_time
from kernelgen.autoschedule.survey import Ids, Loops, Survey
from kernelgen.autoschedule.wavefronts import tile_in_wavefronts
from kernelgen.autoschedule.workbench import Ambition, Workbench

# A nest with fewer iterations than this, or with less than this share of the kernel's, is left as it is.
_LEAST_WORK, _LEAST_SHARE = 64, 1 / 2000
# Threads can pay from about this many iterations. Each run decides whether they do.
_LEAST_THREADED_WORK = 8192
# The lengths of the blocks of a triangular solver's outer loop, and of the one inside it.
_BLOCKS = (96, 24)
_LEAST_REGROUPED = 256


class CpuScheduler:
    def __init__(self, bench: Workbench, ambition: Ambition, has_threads: bool, wished: Collection[str]) -> None:
        """The loops `wished` get threads, or others of their nests do, however little work they seem to have."""
        self.bench, self.ambition, self.has_threads, self.wished = bench, ambition, has_threads, wished
        self.total = sum(map(bench.survey.work, bench.survey.rank))
        self.blocks = 0

    @property
    def survey(self) -> Survey:
        return self.bench.survey

    def body(self, ids: Ids, fixed: Loops, is_threaded: bool) -> None:
        """Schedule what stands inside the loops `fixed`, which stay as they are."""
        while self.ambition >= Ambition.TILES and self.fused(ids, fixed):
            pass
        self.nests(ids, fixed, is_threaded)

    def nests(self, ids: Ids, fixed: Loops, is_threaded: bool) -> None:
        for loop, own in self.survey.nests(ids, fixed):
            if loop:
                self.nest(own, loop, fixed, is_threaded)

    def separately(self, groups: Sequence[Ids], fixed: Loops, is_threaded: bool) -> None:
        distribute(self.bench, groups, fixed)
        for group in groups:
            self.nests(group, fixed, is_threaded)

    def fused(self, ids: Ids, fixed: Loops) -> bool:
        survey = self.survey
        for (one, ours), (other, theirs) in pairwise(survey.nests(ids, fixed)) if not self.blocks else ():
            if (
                one
                and other
                and not contractions_in(self.bench, (*ours, *theirs), fixed)
                and can_fuse(survey, (one, ours), (other, theirs), fixed)
            ):
                fuse(self.bench, one, other)
                return True
        return False

    def nest(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        survey = self.survey
        is_wished = any(name in self.wished for key in ids for name in survey.free(key, fixed))
        if sum(map(survey.work, ids)) < max(_LEAST_WORK, self.total * _LEAST_SHARE) and not is_wished:
            return
        is_slight = sum(survey.work(key, fixed) for key in ids) < _LEAST_THREADED_WORK
        is_threaded |= not self.has_threads or (is_slight and not is_wished)
        is_parallel = survey.is_parallel(ids, loop, fixed)
        if self.ambition >= Ambition.TILES and self.with_contractions(ids, loop, fixed, is_threaded, is_parallel):
            return
        if is_parallel:
            self.parallel(ids, loop, fixed, is_threaded)
        else:
            self.sequential(ids, loop, fixed, is_threaded)

    def with_contractions(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool, is_parallel: bool) -> bool:
        bench, survey = self.bench, self.survey
        if not (found := contractions_in(self.bench, ids, fixed)):
            return False
        if found[0].ids == ids and can_tile(survey, found[0], fixed):
            tile_contraction(bench, found[0], fixed, is_threaded)
            return True
        # A loop over many small problems stays around all their steps.
        inner = contractions_in(self.bench, ids, (*fixed, loop))
        if is_parallel and survey.is_own(ids, loop) and len(inner) == len(found) and survey.count(ids, loop) >= 16:
            around = (loop,) if is_threaded else loops.thread(bench, ids, loop, fixed)
            self.body(ids, (*fixed, *around), True)
            return True
        groups = apart(survey, ids, fixed, {key for nest in found for key in nest.ids})
        if len(groups) > 1:
            tiled = bench.tiled
            with bench.trial() as verdict:
                self.separately(groups, fixed, is_threaded)
                # Inside a block, the parts are wanted apart anyway.
                verdict.append(bench.tiled > tiled or self.blocks > 0)
            return verdict[0]
        return self.ambition >= Ambition.BLOCKS and self.blocked(ids, loop, fixed, is_threaded, found)

    def blocked(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool, found: list[Contraction]) -> bool:
        """Triangular solvers: in blocks, most of their work is a contraction that depends on earlier blocks alone."""
        bench, survey = self.bench, self.survey
        chain = [n for n in survey.free(found[0].ids[0], fixed) if survey.inside(ids, n) == ids][:2]
        carrier = next((n for k, n in enumerate(chain) if not survey.is_parallel(ids, n, (*fixed, *chain[:k]))), None)
        if not carrier or self.blocks >= len(_BLOCKS) or len(ids) > triangles.MOST_INSTRUCTIONS_CUT:
            return False
        length = _BLOCKS[carrier != loop]
        is_triangular = any(
            carrier in survey.bounded_by(nest.ids[0], ()) and carrier not in nest.sums for nest in found
        )
        if not is_triangular or survey.count(ids, carrier) < 4 * length or not survey.runs_forwards(ids, carrier):
            return False
        tiled = bench.tiled
        with bench.trial() as verdict:
            self.in_blocks(ids, chain[: chain.index(carrier) + 1], fixed, is_threaded, length)
            verdict.append(bench.tiled > tiled)
        return verdict[0]

    def in_blocks(self, ids: Ids, chain: Sequence[str], fixed: Loops, is_threaded: bool, length: int) -> None:
        """The last of `chain` carries the dependences. A parallel loop in front of it moves inside the blocks."""
        bench, (*parallel, carrier), around = self.bench, chain, fixed
        if parallel and not is_threaded:
            rows, parallel[0] = bench.split(parallel[0], _BLOCKS[0] // 2, outer_tag="g.0")
            around, is_threaded = (*fixed, rows), True
        outer, inner = triangles.block(bench, ids, carrier, (*fixed, *chain[:-1]), length)
        if parallel:
            bench.nest([outer, *parallel, inner])
        bench.look_again()
        self.blocks += 1
        self.body(bench.ids_in(outer), (*around, outer), is_threaded)
        self.blocks -= 1

    def parallel(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        bench, survey = self.bench, self.survey
        has_endless_fold = survey.trips(ids[0], loop) is None and any(survey.is_reduction(key, loop) for key in ids)
        may_thread = not (is_threaded or has_endless_fold)
        if self.ambition >= Ambition.LOOPS:
            if all(survey.innermost(key) == loop for key in ids):
                loops.innermost(bench, ids, loop, may_thread, loop in self.wished)
                return
            if outer_loops.move_inwards(bench, ids, loop, fixed, may_thread):
                return
        around = loops.thread(bench, ids, loop, fixed) if may_thread else (loop,)
        if self.ambition >= Ambition.LOOPS:
            self.body(ids, (*fixed, *around), is_threaded or may_thread)

    def sequential(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> None:
        is_last = all(self.survey.innermost(key) == loop for key in ids)
        rules = (
            (self.at_pivot, self.apart_from_recurrence, self.regrouped)
            if is_last
            else (self.in_time_tiles, self.at_pivot, self.in_wavefronts)
        )
        if self.ambition >= Ambition.TILES and any(rule(ids, loop, fixed, is_threaded) for rule in rules):
            return
        self.bench.note_obstacle(ids, loop, fixed)
        if self.ambition >= Ambition.LOOPS and not is_threaded and self.hoisted(ids, loop, fixed):
            return
        self.body(ids, (*fixed, loop), is_threaded)

    def in_time_tiles(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        if around := tile_in_time(self.bench, ids, loop, fixed, not is_threaded):
            self.bench.look_again()
            self.blocks += 1
            self.body(ids, (*fixed, *around), True)
            self.blocks -= 1
        return bool(around)

    def in_wavefronts(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        return not (is_threaded or self.blocks) and tile_in_wavefronts(self.bench, ids, loop, fixed)

    def at_pivot(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        parts = triangles.cut_at_pivot(self.bench, ids, loop, fixed)
        for name, own in self.survey.nests(parts, fixed):
            if name and self.survey.count(own, name) > 1:
                self.nest(own, name, fixed, is_threaded)
            elif name:
                self.body(own, (*fixed, name), True)
        return bool(parts)

    def regrouped(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        """The C compiler makes good vectors of a short sum. One that streams from memory needs ours, to prefetch."""
        bench = self.bench
        is_long = self.survey.count(ids, loop) >= _LEAST_REGROUPED and bench.streams_memory and not self.blocks
        if not (is_long and loops.wants_vector(bench, ids, loop) and sums.regroup(bench, ids, loop, fixed)):
            return False
        loops.innermost(bench, ids, loop, not is_threaded, is_wished=False)
        return True

    def apart_from_recurrence(self, ids: Ids, loop: str, fixed: Loops, is_threaded: bool) -> bool:
        """Math functions that a recurrence merely stands beside get a loop of their own, which can be vectors."""
        bench, survey = self.bench, self.survey
        if len(ids) > triangles.MOST_INSTRUCTIONS_CUT or not loops.has_library_calls(survey, ids):
            return False
        serial = [knot for knot in knots(survey, ids, fixed) if not survey.is_parallel(knot, loop, fixed)]
        if any(loops.has_library_calls(survey, knot) for knot in serial) or not loops.can_be_vector(bench, ids, loop):
            return False
        groups = apart(survey, ids, fixed, {key for knot in serial for key in knot})
        self.separately(groups, fixed, is_threaded)
        return True

    def hoisted(self, ids: Ids, loop: str, fixed: Loops) -> bool:
        """An inner loop whose iterations never meet, even across this one, gives the threads strips of it."""
        bench, survey = self.bench, self.survey
        for inner in survey.free(ids[0], (*fixed, loop)):
            if (
                survey.inside(ids, inner) != ids
                or survey.folds(ids, inner)
                or not survey.is_parallel(ids, inner, fixed)
            ):
                continue
            if survey.trips(ids[0], loop) is None or survey.is_irregular(ids, loop) or survey.count(ids, inner) < 64:
                return False
            if loops.can_be_vector(bench, ids, inner) and loops.wants_vector(
                bench, loops.heaviest(survey, ids, fixed), inner
            ):
                outer_loops.sink(bench, ids, inner, fixed, may_thread=True)
            else:
                bench.nest([inner, loop])
                bench.look_again()
                self.nest(ids, inner, fixed, False)
            return True
        return False
