"""Time tiling for stencils: skewed tiles that are swept many times while they are in cache, in parallel wavefronts.

A sweep is one loop nest inside the time loop.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import pymbolic.primitives as p

from kernelgen.analysis.conflicts import FIRST, SECOND, same
from kernelgen.analysis.strides import Stride
from kernelgen.api.transforms import join_inames, map_domain, rename_iname, share_temporaries, skew
from kernelgen.autoschedule.costs import CostModel, traffic
from kernelgen.autoschedule.dependences import Ids, Loops, least_distance
from kernelgen.autoschedule.distribution import distribute
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.linear import step_along
from kernelgen.legality.tagged import span_of
from kernelgen.runtime import host

_MOST_SKEW = 8
# In bytes. A tile of a one-dimensional grid is long enough even if it has to fit any L1 cache.
_ROOM_FOR_A_LINE = 12288
_MOST_SWEEPS = 8
# The share of the arithmetic that a wavefront loses to idle threads and short loops.
_SKEW_OVERHEAD = 0.15
_AMPLE_TILES = 8
_FEWEST_STEPS, _MOST_STEPS = 4, 16
# Where a sweep is on each axis of the grid: a loop, or a constant.
Position = tuple[str | int, ...]
# Of a dependence: the sweep that it starts in, the one that it ends in, the time steps between them, and its least
# distance on one axis. The steps are 0 or 1, since a dependence over more steps needs less skew.
_Distance = tuple[Ids, Ids, int, int]


def _position(survey: Survey, ids: Ids, fixed: Loops, rank: int) -> Position | None:
    """Return a sweep's position in a grid of `rank` axes, or None if the instructions are no sweep.

    A sweep along an edge of the grid has fewer loops, and constants in the index that it writes.
    """
    loops = survey.loops_inside(ids[0], fixed)
    if any(survey.loops(key) != survey.loops(ids[0]) or survey.reductions(key) for key in ids):
        return None
    if any(survey.max_trips(ids[0], loop) is None or survey.reduces_over(ids, loop) for loop in loops):
        return None
    if len(loops) == rank:
        return loops
    index = [
        axis.name if isinstance(axis, p.Variable) else axis for axis in survey.memory_index(survey.refs(ids[-1])[-1])
    ]
    position = tuple(axis for axis in index if isinstance(axis, (str, int)))
    is_edge = len(position) == len(index) == rank and tuple(axis for axis in index if isinstance(axis, str)) == loops
    return position if is_edge and loops else None


def _coordinate(coordinate: str | int, side: str) -> Expr:
    return coordinate if isinstance(coordinate, int) else p.Variable(coordinate + side)


def _distances(
    survey: Survey, sweeps: Mapping[Ids, Position], time: str, fixed: Loops, axis: int
) -> set[_Distance] | None:
    """Return the distances of the dependences on one axis, or None if one of them has no lower bound."""
    sweep_of = {key: ids for ids in sweeps for key in ids}
    distances = set()
    for edge in survey.graph.edges(tuple(sweep_of), fixed):
        source, sink = (sweep_of[ref.instruction.id] for ref in (edge.source, edge.sink))
        ends = _coordinate(sweeps[source][axis], FIRST), _coordinate(sweeps[sink][axis], SECOND)
        for steps, part in enumerate((edge.region & same([time]), edge.region - same([time]))):
            if not part.is_empty:
                low = least_distance(part, *ends)
                if low is None:
                    return None
                distances.add((source, sink, steps, low))
    return distances


def _skew_for(sweeps: list[Ids], distances: set[_Distance]) -> tuple[int, dict[Ids, int]] | None:
    """Return the least skew by time, and a shift for each sweep, that leave no distance negative."""
    for factor in range(_MOST_SKEW + 1):
        shifts = dict.fromkeys(sweeps, 0)
        for _ in range(len(sweeps) + 1):
            needed = [(sink, shifts[source] - factor * steps - low) for source, sink, steps, low in distances]
            needed = [(sink, shift) for sink, shift in needed if shift > shifts[sink]]
            if not needed:
                return factor, shifts
            for sink, shift in needed:
                shifts[sink] = max(shifts[sink], shift)
    return None


def _fuse_axis(bench: Workbench, sweeps: dict[Ids, Position], axis: int) -> str:
    """Give all sweeps the same loop on one axis, and return it. Update their positions in `sweeps`."""
    name = next(position[axis] for position in sweeps.values() if isinstance(position[axis], str))
    assert isinstance(name, str)
    for ids, position in sweeps.items():
        coordinate = position[axis]
        if isinstance(coordinate, int):
            # The new loop goes in front of the next one, or behind the last.
            later, new = [n for n in position[axis:] if isinstance(n, str)], bench.fresh(name)
            neighbour = later[0] if later else [n for n in position if isinstance(n, str)][-1]
            loops = f"{new}, {neighbour}" if later else f"{neighbour}, {new}"
            bench.apply(map_domain, f"{{ [{neighbour}] -> [{loops}]: {new} = {coordinate} }}")
            coordinate = new
        if coordinate != name:
            bench.apply(rename_iname, coordinate, name, existing_ok=True)
        sweeps[ids] = (*position[:axis], name, *position[axis + 1 :])
    return name


def _counts_phases(survey: Survey, ids: Ids, loop: str, outer: Loops) -> bool:
    """Return whether a loop runs over the few parts of a time step, such as the two colours of a red-black sweep."""
    is_short = all((span_of(survey.domain(key), loop) or math.inf) <= _MOST_SWEEPS for key in ids)
    return is_short and survey.is_instruction_loop(ids, loop) and not survey.graph.is_parallel(ids, loop, outer)


def _tiles_pay(bench: Workbench, sweeps: list[Ids], inside: Loops, grid_bytes: float, height: int) -> bool:
    """Return whether tiles of `height` steps save more traffic than they cost. `inside` ends with the time loop."""
    survey, ids = bench.survey, tuple(key for sweep in sweeps for key in sweep)
    if grid_bytes <= host.cpu().l2_bytes or bench.choices.steps:
        return True
    if not all(survey.graph.is_parallel(sweep, survey.loops_inside(sweep[0], inside)[0], inside) for sweep in sweeps):
        # Only the wavefronts give such a sweep threads.
        return True
    arithmetic = CostModel(bench, ids, inside).without_vectors_on(ids, inside)
    # A store moves its cache line twice.
    touched = ({(ref.name, ref.is_write): ref for key in sweep for ref in survey.refs(key)} for sweep in sweeps)
    moved = sum(bench.bytes_of(ref, inside) * (1 + ref.is_write) for refs in touched for ref in refs.values())
    untiled = traffic(moved, grid_bytes)
    return traffic(moved, 0) + untiled / height + _SKEW_OVERHEAD * arithmetic < untiled


def tile_in_time(bench: Workbench, ids: Ids, time: str, fixed: Loops, may_thread: bool) -> Loops | None:
    """Tile the sweeps inside the loop `time` in time and space.

    Return the loops that are then around the sweeps' innermost ones, or None if the nest is no stencil worth tiling.
    """
    survey = bench.survey
    if survey.max_trips(ids[0], time) is None or not all(loop for loop, _ in survey.nests(ids, (*fixed, time))):
        return None
    refs = (ref for key in ids for ref in survey.refs(key) if ref.is_write and survey.memory_index(ref))
    temporaries = (survey.kernel.temporary_variables.get(ref.name) for ref in refs if time in variables(*ref.index))
    # A grid that each step makes anew would be kept for all steps.
    per_step = sorted({each.alias_of or each.name for each in temporaries if each and each.instance_axes})
    around = None
    with bench.trial() as trial:
        if per_step:
            bench.apply(share_temporaries, ",".join(per_step))
            bench.resurvey()
        (inner, _), *others = survey.nests(ids, (*fixed, time))
        if inner and not others and _counts_phases(survey, ids, inner, (*fixed, time)):
            joined = bench.fresh("phase")
            bench.apply(join_inames, f"{time},{inner}", joined)
            bench.resurvey()
            time = joined
        around = _tile_in_time(bench, ids, time, fixed, may_thread)
        trial.is_kept = bool(around)
    return around


def _tile_in_time(bench: Workbench, ids: Ids, time: str, fixed: Loops, may_thread: bool) -> Loops | None:
    survey, inside = bench.survey, (*fixed, time)
    rank = max(len(survey.loops_inside(key, inside)) for key in ids)
    positions = {
        sweep: _position(survey, sweep, inside, rank) if loop else None for loop, sweep in survey.nests(ids, inside)
    }
    sweeps = {sweep: position for sweep, position in positions.items() if position}
    steps = survey.max_trips(ids[0], time) or 0
    if len(sweeps) < len(positions) or len(sweeps) > _MOST_SWEEPS or steps < _FEWEST_STEPS:
        return None
    main_sweep = max(sweeps, key=lambda sweep: survey.work(sweep[0]))
    extents = [survey.trip_count(main_sweep, str(loop)) for loop in sweeps[main_sweep]]
    grids = {ref.name for key in ids for ref in survey.refs(key) if len(survey.memory_index(ref)) >= rank}
    point_bytes, cache_bytes = max(1, len(grids)) * bench.item_bytes(ids), host.cpu().l2_bytes // 2
    if rank == 1 and point_bytes * extents[0] <= 2 * cache_bytes:
        # Such tiles are too small to hand to threads.
        cache_bytes, may_thread = _ROOM_FOR_A_LINE, False
    writes = [ref for key in main_sweep for ref in survey.refs(key) if ref.is_write and survey.memory_index(ref)]
    if all(step_along(axis, time) for ref in writes for axis in survey.memory_index(ref)[:1]):
        # Each step writes a grid of its own, so there is nothing to keep in cache.
        return None
    if point_bytes * math.prod(extents) <= 2 * cache_bytes:
        return None
    if all(survey.stride(ref, str(sweeps[main_sweep][0])) == Stride.STILL for ref in writes):
        return None

    # The innermost axis stays whole if a few dozen of its rows fit in the cache.
    rows_fit = rank > 1 and 24 ** (rank - 1) * extents[-1] * point_bytes <= 8 ** (rank - 2) * 2 * cache_bytes
    tiled_axes = rank - 1 if rows_fit else rank
    skews = []
    for axis in range(tiled_axes):
        distances = _distances(survey, sweeps, time, fixed, axis)
        axis_skew = None if distances is None else _skew_for(list(sweeps), distances)
        if not axis_skew:
            break
        skews.append(axis_skew)
    if not skews:
        return None

    # The tile's length on each axis. Those that are zero here share the rest of the cache evenly.
    lengths = [min(extents[-1], 512) if axis == rank - 1 and rank > 1 else 0 for axis in range(len(skews))]
    row_bytes = point_bytes * math.prod(extents[len(skews) :]) * max(1, *lengths)
    side = max(8, round((cache_bytes / row_bytes) ** (1 / lengths.count(0))))
    # Each step moves a tile by its skew, so only that much is new to the cache, however many steps there are.
    height = bench.choices.steps or max(2, min(_MOST_STEPS // max(1, rank - 1), steps // 4))
    if not _tiles_pay(bench, list(sweeps), inside, point_bytes * math.prod(extents), height):
        return None
    lengths = [length or bench.choices.width or 3 * side // 4 for length in lengths]

    tiles, points = [], []
    for axis, (factor, shifts) in enumerate(skews):
        loop = _fuse_axis(bench, sweeps, axis)
        for sweep, shift in shifts.items():
            if factor or shift:
                bench.apply(
                    skew, loop, time, factor, offset=shift or None, within=match_ids(sweep) if len(sweeps) > 1 else None
                )
        points.append(loop)
    time_tile, step = bench.split(time, height)
    for axis, length in enumerate(lengths):
        tile, points[axis] = bench.split(points[axis], length)
        tiles.append(tile)
    if may_thread:
        # The tiles on one diagonal are independent of each other. An axis with few tiles would have short diagonals.
        counts = [min(extent / length, _AMPLE_TILES) for extent, length in zip(extents, lengths, strict=False)]
        tiles.insert(0, tiles.pop(counts.index(max(counts))))
        bench.apply(skew, tiles[0], time_tile)
        bench.tag(time_tile, "g.0")
    around = (*([tiles[0], time_tile] if may_thread else [time_tile, tiles[0]]), *tiles[1:], step, *points)
    bench.prioritize(around)
    if len(points) == rank and len(sweeps) > 1:
        bench.resurvey()
        distribute(bench, list(sweeps), (*fixed, *around[:-1]))
    bench.streams_memory = False
    bench.decide(
        "time tiles",
        (time,),
        f"{time} is tiled by {height} steps, over skewed tiles of {' by '.join(map(str, lengths))}"
        + (" in wavefronts" if may_thread else ""),
    )
    return around[:-1] if len(points) == rank else around
