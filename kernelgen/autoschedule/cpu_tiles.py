"""Tiling a contraction for a CPU: register tiles, cache blocks and packed operands."""

from __future__ import annotations

import math

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.strides import Stride
from kernelgen.api.transforms import add_prefetch, extract_subst, precompute
from kernelgen.autoschedule.contractions import Contraction, results_of
from kernelgen.autoschedule.dependences import Loops
from kernelgen.autoschedule.survey import Survey, is_indexed_by, unique_refs
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import Expr, Literal, is_access, parts, variables, walk
from kernelgen.ir.printing import show
from kernelgen.runtime import host

# With fewer uses of each element than this, packing an operand costs more than it saves.
_LEAST_REUSE = 48
_LONGEST_PANEL = 2048
_ENOUGH_TASKS = 16
# In a block of rows. Small blocks share the work out evenly, but each streams the whole other operand.
_FEWEST_TILES = 6
_COLUMNS_COPIED = 4
_MINOR_SHARE = 1 / 8
# In elements. The last tile of a row is masked and slower, so it must be a small part of the row.
_WIDEST_TILE = 32


def _summed_operands(survey: Survey, nest: Contraction) -> list[Ref]:
    """Return the operands that a loop of the sum indexes."""
    return unique_refs(ref for ref in survey.operands(nest.ids) if any(is_indexed_by(ref, loop) for loop in nest.sums))


def _register_tile(bench: Workbench, nest: Contraction, fixed: Loops) -> tuple[int, int]:
    """Return the (rows, vectors) of the tile that fits the registers and has the least estimated time."""
    survey, lanes, choices = bench.survey, bench.lanes(nest.ids), bench.choices
    operands = _summed_operands(survey, nest)
    vector_loads = sum(is_indexed_by(ref, nest.columns) for ref in operands)
    broadcasts = len(operands) - vector_loads
    results = len(results_of(survey, nest.ids, (nest.rows, nest.columns, *nest.sums)))
    height, width = (survey.trip_count(nest.ids, loop) for loop in (nest.rows, nest.columns))
    registers = host.cpu().vector_registers if bench.vector_bytes == host.vector_bytes() else 16
    # A tile on the diagonal of a triangle is masked row by row, which is slow and takes much code.
    is_triangular = {nest.rows, nest.columns} <= survey.coupled_loops(nest.ids[0], fixed)
    # A large tile is not worth its compile time in a nest with little of the work.
    is_minor = survey.work(nest.ids[0]) < _MINOR_SHARE * max(map(survey.work, survey.position))
    is_small = is_triangular or is_minor
    widest = 2 * lanes if is_small and not choices.vectors else _WIDEST_TILE
    parts = 2 if bench.is_complex(nest.ids) else 1

    def estimated_time(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        tiles = math.ceil(height / rows) * math.ceil(width / (vectors * lanes))
        return tiles * (max(rows * vectors, 8) + 0.5 * (rows * broadcasts + 2 * vectors * vector_loads))

    fitting = [
        (rows, vectors)
        for rows in ([choices.rows] if choices.rows else range(1, 7) if is_small else (*range(1, 9), 12))
        for vectors in ([choices.vectors] if choices.vectors else range(1, 5))
        if vectors * lanes <= min(widest, _WIDEST_TILE)
        and parts * (rows * vectors * results + vectors * vector_loads + broadcasts) + len(nest.ids) <= registers
    ]
    return min(fitting, key=estimated_time, default=(choices.rows or 2, 1))


def _scaled_operand(survey: Survey, key: str, ref: Ref) -> Expr | None:
    """Return `alpha * a[i,k]` if it starts a longer product, since packing can then multiply each element once."""
    for node in walk(survey.instruction(key).expression):
        if isinstance(node, p.Product) and len(node.children) > 2:
            factor, element = node.children[:2]
            is_constant = isinstance(factor, (int, Literal)) or (
                isinstance(factor, p.Variable) and factor.name not in survey.kernel.arrays
            )
            is_plain = ref.name not in survey.kernel.written_variables
            if is_constant and is_plain and is_access(element) and parts(element) == (ref.name, ref.index):
                return p.Product((factor, element))
    return None


class _ContractionTiler:
    """Tiles one contraction. `counts` are the trip counts of its loops, and `length` is the terms of its sum."""

    def __init__(self, bench: Workbench, nest: Contraction, fixed: Loops, is_threaded: bool) -> None:
        self.bench, self.nest, self.fixed, self.is_threaded = bench, nest, fixed, is_threaded
        survey = self.survey = bench.survey
        self.counts = {loop: survey.trip_count(nest.ids, loop) for loop in survey.loops_inside(nest.ids[0], fixed)}
        self.length = math.prod(self.counts[loop] for loop in nest.sums)
        self.operands = _summed_operands(survey, nest)

    def operands_to_pack(self, loop: str, other: str) -> list[Ref]:
        """Return the operands that `loop` indexes and `other` does not, and that are worth a packed copy."""
        survey, nest = self.survey, self.nest
        candidates = [ref for ref in self.operands if is_indexed_by(ref, loop) and not is_indexed_by(ref, other)]

        def is_worth_packing(ref: Ref) -> bool:
            size = self.length * self.counts[loop] * self.bench.item_bytes(nest.ids)
            is_alone = sum(each.name == ref.name for each in candidates) == 1
            # In a convolution, a copy in the order of use would hold each element many times.
            is_plain = all(len(variables(axis).intersection(self.counts)) < 2 for axis in survey.memory_index(ref))
            is_gathered = loop == nest.columns and survey.stride(ref, loop) == Stride.STRIDED
            is_large = size > host.cpu().l2_bytes // 4 and self.counts[other] >= _LEAST_REUSE and is_plain
            return is_alone and (is_gathered or is_large)

        return list(filter(is_worth_packing, candidates))

    def extract_scaling(self, ref: Ref) -> str | None:
        """Make a substitution rule of an operand that has a constant factor or a flattened index. Return its name."""
        template = _scaled_operand(self.survey, ref.instruction.id, ref) or (ref.expr if ref.is_indirect else None)
        if template is None or ref.name in self.survey.kernel.temporary_variables:
            return None
        name = self.bench.fresh(f"scaled_{ref.name}")
        self.bench.apply(
            extract_subst, name, show(self.survey.kernel.declared(template)), within=match_ids(self.nest.ids)
        )
        return name

    def pack(
        self,
        ref: Ref,
        rule: str | None,
        sweep: list[str],
        outer: list[str],
        first_tag: str | None,
        last_tag: str | None,
        is_shared: bool,
    ) -> None:
        """Copy an operand, or the `rule` that scales it, to a temporary that is laid out in the order of `sweep`.

        The tags are for the first and the last loop of the copy. All threads use one copy if it `is_shared`.
        """
        bench, swept = self.bench, ",".join(sweep)
        common = {"within": match_ids(self.nest.ids), "temporary_address_space": "global" if is_shared else None}
        if rule:
            loops = bench.apply_copy(precompute, rule, swept, precompute_outer_inames=",".join(outer) or None, **common)
        else:
            around = ",".join(outer)
            loops = bench.apply_copy(add_prefetch, ref.name, swept, layout="loops", fetch_outer_inames=around, **common)
        if first_tag:
            bench.tag(loops[0], first_tag)
        if last_tag:
            bench.tag(loops[-1], last_tag)
        elif len(loops) > 2:
            # A few columns at a time, each of which is read along memory.
            group, _ = bench.split(loops[-1], _COLUMNS_COPIED, inner_tag="unr")
            bench.prioritize([group, *loops[1:-1]])

    def run(self) -> None:
        """Split the loops into panels of the sum, blocks and register tiles, nest them, and pack the operands."""
        bench, nest, counts, survey = self.bench, self.nest, self.counts, self.survey
        rows, vectors = _register_tile(bench, nest, self.fixed)
        width, size = vectors * bench.lanes(nest.ids), bench.item_bytes(nest.ids)
        row_operands = self.operands_to_pack(nest.rows, nest.columns)
        column_operands = self.operands_to_pack(nest.columns, nest.rows)
        rules = {ref: self.extract_scaling(ref) for ref in (*row_operands, *column_operands)}

        has_parallel_rows = survey.graph.is_parallel(nest.ids, nest.rows, self.fixed)
        batch = list(nest.batch)
        # The threads take the batch loops if those are long enough, or else blocks of rows, or else of columns.
        threads_batch = not self.is_threaded and batch and math.prod(counts[loop] for loop in batch) >= _ENOUGH_TASKS
        has_many_rows = counts[nest.rows] >= max(4 * rows, counts[nest.columns] // 8)
        threads_rows = not (self.is_threaded or threads_batch) and has_parallel_rows and has_many_rows
        threads_columns = not (self.is_threaded or threads_batch or threads_rows)

        row_tile, row = bench.split(nest.rows, rows, inner_tag="unr")
        column_tile, column = bench.split(nest.columns, width, inner_tag="vec")

        panels, sums, depth = [], list(nest.sums), self.length
        # The least block of rows and one tile of columns stay in the L2 cache together.
        bytes_per_term = max(1, len(row_operands)) * (_FEWEST_TILES * rows + width) * size
        longest = bench.choices.depth or min(_LONGEST_PANEL, 5 * host.cpu().l2_bytes // 8 // bytes_per_term // 16 * 16)
        # A sum may well be longer than expected.
        if self.length > longest // 2 and counts[sums[0]] > 1:
            inner, count = self.length // counts[sums[0]], math.ceil(self.length / longest)
            step = math.ceil(counts[sums[0]] / count) if count > 1 else max(1, longest // inner)
            panel, sums[0] = bench.split(sums[0], step)
            panels, depth = [panel], step * inner

        # A packed block of rows takes 3/8 of the L2 cache.
        tiles = bench.choices.block or max(
            _FEWEST_TILES, 3 * host.cpu().l2_bytes // 8 // (depth * size * rows * max(1, len(row_operands)))
        )
        if threads_rows and not bench.choices.block:
            tiles = min(tiles, max(_FEWEST_TILES, counts[nest.rows] // (32 * rows)))
            # An even number of equal blocks, so that a few threads end together.
            all_tiles = math.ceil(counts[nest.rows] / rows)
            tiles = math.ceil(all_tiles / (2 * math.ceil(all_tiles / tiles / 2)))
        row_block, row_tile = bench.split(
            row_tile, tiles, outer_tag="g.0" if threads_rows else None, stem=f"{nest.rows}_tile"
        )
        column_blocks = []
        if threads_columns:
            tiles_per_block = max(1, min(8, math.ceil(counts[nest.columns] / width / 4)))
            block, column_tile = bench.split(column_tile, tiles_per_block, outer_tag="g.0", stem=f"{nest.columns}_tile")
            column_blocks = [block]
        if threads_batch:
            for axis, loop in enumerate(reversed(batch[:3])):
                bench.tag(loop, f"g.{axis}")
        around = [*batch, *column_blocks, *panels]
        bench.prioritize([*around, row_block, column_tile, row_tile, *sums, row, column])

        def sums_of(ref: Ref) -> list[str]:
            return [new for old, new in zip(nest.sums, sums, strict=True) if is_indexed_by(ref, old)]

        def refetch_loops(ref: Ref, loops: list[str]) -> list[str]:
            """Return the loops that the copy must stay inside, because the kernel writes the operand."""
            return [*self.fixed, *loops] if ref.name in survey.kernel.written_variables else []

        for ref in column_operands:
            first_tag = "g.0" if threads_rows else None
            last_tag = "vec" if survey.stride(ref, nest.columns) == Stride.CONTIGUOUS else None
            sweep, outer = [column_tile, *sums_of(ref), column], refetch_loops(ref, around)
            self.pack(ref, rules[ref], sweep, outer, first_tag, last_tag, is_shared=threads_rows)
        for ref in row_operands:
            last_tag = "vec" if survey.stride(ref, nest.rows) == Stride.CONTIGUOUS else "unr"
            sweep, outer = [row_tile, *sums_of(ref), row], refetch_loops(ref, [*around, row_block])
            self.pack(ref, rules[ref], sweep, outer, None, last_tag, is_shared=False)

        remark = f"{nest.rows}, {nest.columns} are tiled {rows} by {width} in registers over {', '.join(nest.sums)}"
        packed = ", ".join(dict.fromkeys(ref.name for ref in (*row_operands, *column_operands)))
        bench.decide(
            "register tiles", (nest.rows, nest.columns), f"{remark}, with {packed} packed" if packed else remark
        )


def tile_contraction(bench: Workbench, nest: Contraction, fixed: Loops, is_threaded: bool) -> None:
    _ContractionTiler(bench, nest, fixed, is_threaded).run()
    bench.tiled_contractions += 1
