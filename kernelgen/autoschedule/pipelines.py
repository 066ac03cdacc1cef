"""Pipelines: chains of nests that pass large temporaries, which are recomputed or kept in overlapped tiles."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.api.transforms import assignment_to_subst, expand_subst, move_instructions, overlap_tiles
from kernelgen.autoschedule.contractions import contractions_in
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.normal_form.orders import nest_in_memory_order
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import Expr, Invocation, Literal, Minus, Reduction, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.runtime import host
from kernelgen.transform.overlap import Chain
from kernelgen.transform.rebasing import rebased

# In operations: what it costs to get an element's memory, to write it there and to read it back.
_COST_OF_MEMORY = 160
# The same for an element of a tile.
_COST_OF_CACHE = 4
# A load from the L1 cache runs beside the arithmetic.
_LOAD = 0.5
_MOST_NODES = 400
_MOST_STAGES = 24
# In bytes: the longest row that a tile holds whole, and the length of the parts that a longer one is cut into.
_LONGEST_ROW, _TILE_ROW = 4096, 2048
# The most work that tiles may do, for each unit of the written work.
_MOST_REDUNDANCY = 1.6


def _cost(costs: CostModel, expr: Expr) -> float:
    """Estimate an expression's operations. Common subexpressions count once, and indices are free."""
    nodes = {node for node in walk(expr) if not isinstance(node, (int, p.Variable, Literal, Minus))}
    nodes -= {node for each in nodes if isinstance(each, p.Subscript) for axis in each.index for node in walk(axis)}
    return sum(_LOAD if isinstance(node, p.Subscript) else costs.operation(node)[0] for node in nodes)


def _definition(bench: Workbench, name: str) -> Instruction | None:
    """Return the only instruction that writes a temporary, if it is simple enough to be inlined."""
    writers = bench.kernel.writers(name)
    if len(writers) != 1:
        return None
    (definition,) = writers
    if definition.predicates or definition.accumulates or name in definition.reads:
        return None
    nodes = list(walk(definition.expression))
    is_plain = len(nodes) <= _MOST_NODES and not any(isinstance(node, (Reduction, Invocation)) for node in nodes)
    return definition if is_plain else None


def _scalar_definitions(bench: Workbench, definition: Instruction) -> list[Instruction]:
    """Return the assignments to scalars in the same loop body that a definition depends on, the latest first."""
    wanted, definitions = set(definition.reads), []
    for instruction in reversed(bench.kernel.instructions):
        temporary = bench.kernel.temporary_variables.get(instruction.target)
        if instruction.target in wanted and instruction.loops == definition.loops and temporary and not temporary.shape:
            definitions.append(instruction)
            wanted |= instruction.reads
    return definitions


def _is_cheaper_to_recompute(
    bench: Workbench, definition: Instruction, reads: list[Ref], cost_of_storing: float
) -> bool:
    survey = bench.survey
    places = {(survey.loops(ref.instruction.id), ref.index): survey.work(ref.instruction.id) for ref in reads}
    repeats = sum(places.values()) / survey.work(definition.id) - 1
    costs = CostModel(bench, (definition.id,), ())
    cost = sum(_cost(costs, each.expression) for each in (definition, *_scalar_definitions(bench, definition)))
    return repeats * cost <= cost_of_storing and not any(ref.is_indirect for ref in reads)


def _recompute_temporaries(bench: Workbench, cost_of_storing: float) -> None:
    """Inline each temporary array that is too large for the L2 cache, and cheap to compute where it is read."""
    arrays = [name for name, temporary in bench.kernel.temporary_variables.items() if temporary.shape]
    if len(arrays) > _MOST_STAGES:
        return
    for name in arrays:
        definition = _definition(bench, name)
        reads = [ref for ref in refs_by_variable(bench.kernel).get(name, ()) if not ref.is_write]
        if not (definition and reads) or bench.bytes_of(bench.survey.refs(definition.id)[-1]) <= host.cpu().l2_bytes:
            continue
        if not _is_cheaper_to_recompute(bench, definition, reads, cost_of_storing):
            continue
        with bench.trial() as trial:
            for scalar in _scalar_definitions(bench, definition):
                bench.apply(assignment_to_subst, scalar.target)
            bench.apply(assignment_to_subst, name)
            bench.apply(expand_subst)
            bench.resurvey()
            bench.decide("recompute", (), f"{name} is computed where it is read")
            trial.is_kept = True


def _chains(bench: Workbench, ids: Ids, fixed: Loops) -> Iterator[tuple[list[Ids], Loops]]:
    """Yield the runs of nests that large temporaries link, each with the loops around it."""
    survey = bench.survey
    nests = survey.nests(ids, fixed)
    place = {key: number for number, (_, nest) in enumerate(nests) for key in nest}
    # The nests that are linked to the next.
    linked = set[int]()
    for name, refs in refs_by_variable(survey.kernel).items():
        is_inside = name in survey.kernel.temporary_variables and all(ref.instruction.id in place for ref in refs)
        if is_inside and max(map(bench.bytes_of, refs)) > host.cpu().l2_bytes:
            places = [place[ref.instruction.id] for ref in refs]
            linked.update(range(min(places), max(places)))
    chain: list[Ids] = []
    for number, (loop, nest) in enumerate(nests):
        chain.append(nest)
        if number in linked:
            continue
        if len(chain) > 1:
            yield chain, fixed
        elif loop:
            yield from _chains(bench, nest, (*fixed, loop))
        chain = []


def _tile_lengths(bench: Workbench, ids: Ids, loops: Loops, fixed: Loops) -> list[int]:
    """Return the lengths on the first of these loops for which the temporaries of a tile fill half of the L2 cache."""
    survey, size = bench.survey, bench.item_bytes(ids)
    names = {ref.name for key in ids for ref in survey.refs(key) if ref.is_write and survey.memory_index(ref)}
    room = host.cpu().l2_bytes // 2 // size // min(max(1, len(names)), 4)
    row = math.prod(survey.trip_count(ids, loop) for loop in survey.loops_inside(ids[-1], fixed)[len(loops) - 1 :])
    if len(loops) == 1:
        return [max(1, room // 8 * survey.trip_count(ids, loops[0]) // row)]
    is_cut = row * size > _LONGEST_ROW and len(survey.loops_inside(ids[-1], fixed)) == len(loops)
    width = bench.choices.width or _TILE_ROW // size
    side = max(1, round((room / (width if is_cut else row)) ** (1 / (len(loops) - 1))))
    return [side] * (len(loops) - 1) + [width] * is_cut


def _overlap(bench: Workbench, chain: list[Ids], fixed: Loops) -> bool:
    """Give a chain overlapped tiles, if its stages need each other's borders and not too much of those."""
    survey = bench.survey
    stages = [nest for nest in chain if survey.loops_inside(nest[0], fixed)]
    ids = tuple(key for nest in stages for key in nest)
    rank = min(max(len(survey.instruction(key).loops) for key in nest) for nest in stages) - len(fixed)
    if len(stages) < 2 or not rank or contractions_in(bench, ids, fixed):
        return False
    last = max(stages[-1], key=lambda key: len(survey.instruction(key).loops))
    loops = survey.instruction(last).loops[len(fixed) :][:rank]
    lengths = _tile_lengths(bench, (*ids, last), loops, fixed)
    if scalars := [key for nest in chain if nest not in stages for key in nest]:
        bench.apply(move_instructions, match_ids(scalars), before=match_ids(ids[:1]))
    halos = Chain(rebased(bench.kernel, "overlap_tiles"), ids, fixed, len(lengths)).halos()
    redundancy = statistics.mean(
        math.prod(1 + (high - low) / length for (low, high), length in zip(halo, lengths, strict=True))
        for halo in halos
    )
    if not 1 < redundancy <= _MOST_REDUNDANCY:
        return False
    tiled = loops[: len(lengths)]
    bench.apply(overlap_tiles, ",".join(tiled), tuple(lengths), match_ids(ids))
    text = f"{len(stages)} nests run in overlapped tiles of {' by '.join(map(str, lengths))}"
    bench.decide("overlapped tiles", tiled, text)
    bench.resurvey()
    return True


def _overlap_pipelines(bench: Workbench) -> None:
    """Tile the pipelines of a kernel for a CPU, after inlining their cheapest stages."""
    if not any(_chains(bench, bench.ids, ())):
        return
    with bench.trial() as whole:
        _recompute_temporaries(bench, _COST_OF_CACHE)
        nest_in_memory_order(bench, bench.ids, ())
        for chain, fixed in list(_chains(bench, bench.ids, ())):
            with bench.trial() as trial:
                trial.is_kept = _overlap(bench, chain, fixed)
            whole.is_kept |= trial.is_kept


def shorten_pipelines(bench: Workbench, may_overlap: bool) -> None:
    """Keep the large temporaries between a kernel's nests out of main memory, as far as that pays."""
    if may_overlap:
        _overlap_pipelines(bench)
    _recompute_temporaries(bench, _COST_OF_MEMORY)
