"""Tiles in a group's local memory: for contractions, which reuse them, and for transposes, to coalesce accesses."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.strides import Stride
from kernelgen.api.transforms import add_padding, add_prefetch, buffer_array, join_inames
from kernelgen.autoschedule.contractions import Contraction
from kernelgen.autoschedule.dependences import Ids
from kernelgen.autoschedule.survey import is_indexed_by, unique_refs
from kernelgen.autoschedule.workbench import Workbench, match_ids

# A group that makes a tile of a contraction has this many lanes on each side, and takes this many terms at a time.
SIDE = 16
_VECTOR_BYTES = 16
# Large tiles load less, but a device wants about this many groups.
_ENOUGH_GROUPS = 256
_LOCAL_BYTES = 32768
_TRANSPOSE_TILE, _TRANSPOSE_ROWS = 32, 8


def _copy_to_local(bench: Workbench, ids: Ids, ref: Ref, sweep: Sequence[str], row_length: int) -> list[str]:
    """Copy an operand to local memory, with its rows padded to `row_length`. Return the loops of the copy."""
    name = bench.fresh(f"{ref.name}_fetch")
    loops = bench.apply_copy(
        add_prefetch, ref.name, ",".join(sweep), layout="loops", temporary_address_space="local", within=match_ids(ids)
    )
    if len(loops) == 2:
        bench.apply(add_padding, name, 0, row_length)
    return loops


def _share_copy_among_lanes(bench: Workbench, loops: Sequence[str], vector: int) -> None:
    """Make neighbouring lanes fetch neighbouring vectors along the last of a copy's loops."""
    *slower, loop = loops
    if vector > 1:
        loop, _ = bench.split(loop, vector, inner_tag="vec")
    if slower:
        joined = bench.fresh(f"{slower[0]}_all")
        bench.apply(join_inames, ",".join((*slower, loop)), joined)
        loop = joined
    rest, _ = bench.split(loop, SIDE, inner_tag="l.0")
    bench.split(rest, SIDE, "ilp", "l.1")


def _shared_operands(bench: Workbench, nest: Contraction, term: str) -> dict[Ref, str]:
    """Return the operands that just one of the rows and the columns index, each with that loop."""
    survey = bench.survey
    operands = unique_refs(ref for ref in survey.operands(nest.ids) if is_indexed_by(ref, term))
    written = {survey.instruction(key).target for key in nest.ids}
    shared = {}
    for ref in operands:
        if ref.name in written:
            continue
        sides = [loop for loop in (nest.rows, nest.columns) if is_indexed_by(ref, loop)]
        if (
            len(sides) == 1
            and sum(other.name == ref.name and is_indexed_by(other, sides[0]) for other in operands) == 1
        ):
            shared[ref] = sides[0]
    return shared


def _buffer_results(bench: Workbench, nest: Contraction) -> None:
    """Keep the elements that the sum updates in registers. Otherwise each barrier would store and reload them."""
    survey = bench.survey
    refs = [ref for key in nest.ids for ref in survey.refs(key) if survey.memory_index(ref)]
    for name in dict.fromkeys(ref.name for ref in refs if ref.is_write and ref.is_certain):
        uses = [ref for ref in refs if ref.name == name]
        loops = [loop for loop in uses[0].instruction.loops if loop not in nest.sums]
        # A scratch array that has a copy keeps the instances that it was written with.
        is_expanded = survey.kernel.arrays[name] != bench.kernel.arrays[name]
        if not is_expanded and len({ref.index for ref in uses}) == 1 and len(loops) < len(uses[0].instruction.loops):
            bench.apply(buffer_array, name, "", within=match_ids(nest.ids), outer_inames=",".join(loops))


def _results_per_lane(trip_count: int, is_large: bool) -> int:
    """Return how many rows or columns of a tile one lane computes."""
    if is_large and trip_count >= 8 * SIDE:
        return 8
    return 4 if trip_count > 2 * SIDE else 2


def tile_contraction(bench: Workbench, nest: Contraction) -> None:
    """Tile a contraction so that each lane has a few blocks of results in registers, each one vector wide."""
    survey, size = bench.survey, max(4, bench.item_bytes(nest.ids))
    counts = {loop: survey.trip_count(nest.ids, loop) for loop in (nest.rows, nest.columns, *nest.sums, *nest.batch)}
    # Sums that keep their order can only be cut along their last loop.
    term = max(nest.sums, key=counts.__getitem__) if survey.reduces_over(nest.ids, nest.sums[-1]) else nest.sums[-1]
    operands = _shared_operands(bench, nest, term)
    _buffer_results(bench, nest)
    groups = survey.work(nest.ids[0], nest.sums) / (8 * SIDE) ** 2
    is_large = groups >= _ENOUGH_GROUPS and size * len(nest.ids) <= 4 and len(operands) <= 2
    blocks, tiles = {}, []
    for axis, loop, chosen in ((1, nest.rows, bench.choices.rows), (0, nest.columns, bench.choices.vectors)):
        blocks[loop] = chosen or _results_per_lane(counts[loop], is_large)
        tiles.append(bench.split(loop, SIDE * blocks[loop], f"g.{axis}"))
    vector = min(max(1, _VECTOR_BYTES // size), *blocks.values())
    if nest.batch:
        bench.tag(nest.batch[-1], "g.2")
    row_bytes = size * sum(SIDE * blocks[side] + vector for side in operands.values())
    depth = min(2 * SIDE if is_large else SIDE, counts[term], max(1, _LOCAL_BYTES // max(1, row_bytes) // 8 * 8))
    panel, step = bench.split(term, max(2, depth), inner_tag="unr_hint")
    (row_group, rows), (column_group, columns) = tiles
    around = [*nest.batch, row_group, column_group, *(loop for loop in nest.sums if loop != term), panel]
    bench.prioritize([*around, rows, columns, step])
    for ref, side in operands.items():
        loops = _copy_to_local(
            bench, nest.ids, ref, [step, rows if side == nest.rows else columns], SIDE * blocks[side] + vector
        )
        along = term if survey.stride(ref, term) == Stride.CONTIGUOUS else side
        is_vector = survey.stride(ref, along) == Stride.CONTIGUOUS and (along == side or depth % vector == 0)
        _share_copy_among_lanes(bench, loops[::-1] if along == term else loops, vector if is_vector else 1)
    for loop, tag, lane in ((rows, "ilp", "l.1"), (columns, "vec", "l.0")):
        block, _ = bench.split(loop, vector, inner_tag=tag)
        bench.split(block, SIDE, "ilp", lane)
    bench.decide(
        "register tiles",
        (nest.rows, nest.columns),
        f"{nest.rows}, {nest.columns} are tiled in local memory and in registers over {', '.join(nest.sums)}",
    )


def tile_transpose(bench: Workbench, ids: Ids, rows: str, columns: str) -> tuple[str, str] | None:
    """Run lanes along `columns`, and pass the operands that are contiguous along `rows` through local memory.

    Return the two loops over the tiles, or None if the nest is no transpose.
    """
    survey = bench.survey
    reads = unique_refs(survey.operands(ids))
    transposed = [
        ref
        for ref in reads
        if (survey.stride(ref, rows), survey.stride(ref, columns)) == (Stride.CONTIGUOUS, Stride.STRIDED)
        and ref.is_certain
        and ref.name not in {survey.instruction(key).target for key in ids}
        and sum(other.name == ref.name for other in reads) == 1
    ]
    if not 0 < len(transposed) <= 2 or min(survey.trip_count(ids, loop) for loop in (rows, columns)) < _TRANSPOSE_TILE:
        return None
    (row_group, row), (column_group, column) = (bench.split(loop, _TRANSPOSE_TILE) for loop in (rows, columns))
    bench.prioritize([row_group, column_group, row, column])
    # The extra element puts the elements of a column in different banks.
    copies = [_copy_to_local(bench, ids, ref, [column, row], _TRANSPOSE_TILE + 1) for ref in transposed]
    for slow, fast in (*copies, (row, column)):
        bench.split(slow, _TRANSPOSE_ROWS, "ilp", "l.1")
        bench.tag(fast, "l.0")
    bench.decide(
        "transposition",
        (rows, columns),
        f"{rows}, {columns} are tiled in local memory, since {transposed[0].name} is walked across",
    )
    return row_group, column_group
