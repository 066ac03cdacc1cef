"""Threads, vectors and unrolling for nests that are neither contractions nor stencils in time."""

from __future__ import annotations

import math
from collections.abc import Iterable

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.autoschedule.survey import CONTIGUOUS, STILL, STRIDED, Ids, Loops, Survey
from kernelgen.autoschedule.workbench import Workbench, within
from kernelgen.codegen.vector_values import VECTOR_MATH
from kernelgen.ir.expr import Invocation, variables, walk
from kernelgen.ir.printing import show
from kernelgen.schedule.tagged import LONGEST_STRIP, span_of
from kernelgen.transform.prefetch import add_prefetch

# The elements that a thread takes at a time from a loop with nothing inside.
_CHUNK = 4096
_FEW = 8
_BRIEF = 32
_LARGEST_TABLE = 32768
_TRANSPOSE_TILE = 32
_MOST_JAMMED_INSTRUCTIONS = 12


def heaviest(survey: Survey, ids: Ids, fixed: Loops) -> Ids:
    """The instructions that do about as much work as any."""
    most = max(survey.work(key, fixed) for key in ids)
    return tuple(key for key in ids if survey.work(key, fixed) >= most / 4)


def _walked(survey: Survey, ids: Ids, loop: str) -> list[Ref]:
    """The accesses that move with a loop, and cannot be taken out of the innermost one."""
    found = {
        (ref.name, ref.index, ref.is_write): ref
        for key in survey.inside(ids, loop)
        for ref in survey.refs(key)
        if survey.stride(ref, loop) != STILL and survey.stride(ref, survey.innermost(key)) != STILL
    }
    return list(found.values())


def is_brief(survey: Survey, ids: Ids, fixed: Loops) -> bool:
    """Whether the loops inside `fixed` are so short that they may as well be written out."""
    return all(survey.work(key, fixed) <= _BRIEF for key in ids)


def _reuse(survey: Survey, ref: Ref, loop: str) -> str | None:
    """Whether an operand is read so often that a transposed copy costs little: "whole", or of each "strip"."""
    key = ref.instruction.id
    own, loops = variables(*ref.index), survey.loops(key)
    is_plain = all(isinstance(axis, (int, p.Variable)) for axis in ref.index) and own <= set(loops)
    if not is_plain or ref.name in survey.kernel.written_variables or ref.scope.conditions:
        return None

    def count(names: Iterable[str]) -> int:
        return math.prod(survey.count([key], name) for name in names)

    outer, inner = loops[: loops.index(loop)], loops[loops.index(loop) + 1 :]
    if own.isdisjoint(outer) and count(own) <= _LARGEST_TABLE and count(outer) >= _FEW:
        return "whole"
    is_reused = count(set(inner) - own) >= _FEW and count(own.intersection(inner)) <= _LARGEST_TABLE // 32
    return "strip" if is_reused else None


def has_library_calls(survey: Survey, ids: Ids) -> bool:
    nodes = (node for key in ids for node in walk(survey.instruction(key).expression))
    return any(isinstance(node, p.Call) and show(node.function) in VECTOR_MATH for node in nodes)


def strided_share(survey: Survey, ids: Ids, loop: str) -> float:
    """A strided store counts double."""
    refs = _walked(survey, ids, loop)
    is_outer = any(survey.innermost(key) != loop for key in ids)
    strided = (
        ref for ref in refs if survey.stride(ref, loop) == STRIDED and not (is_outer and _reuse(survey, ref, loop))
    )
    weights = [1 + ref.is_write for ref in strided]
    return sum(weights) / max(1, len(refs))


def can_be_vector(bench: Workbench, ids: Ids, loop: str) -> bool:
    survey, ids = bench.survey, bench.survey.inside(ids, loop)
    for instruction in map(survey.instruction, ids):
        kinds = {bench.types[name].kind for name in instruction.dependency_names() if name in bench.types}
        calls = any(isinstance(node, Invocation) for node in walk(instruction.expression))
        if instruction.is_atomic or calls or not instruction.target or not kinds.isdisjoint("cV"):
            return False
    return not survey.is_irregular(ids, loop) and survey.count(ids, loop) >= bench.lanes(ids) // 2


def _is_costly(survey: Survey, ids: Ids) -> bool:
    nodes = (node for key in ids for node in walk(survey.instruction(key).expression))
    return any(isinstance(node, (p.Call, p.Quotient)) for node in nodes)


def wants_vector(bench: Workbench, ids: Ids, loop: str) -> bool:
    share = strided_share(bench.survey, ids, loop)
    return can_be_vector(bench, ids, loop) and (share == 0 or (share <= 0.5 and _is_costly(bench.survey, ids)))


def thread(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> Loops:
    """Make threads of a parallel loop, and of the next ones too while it is short. Gives those loops."""
    survey, chain = bench.survey, [loop]
    while math.prod(survey.count(ids, each) for each in chain) < _FEW and len(chain) < 3:
        (inner, _), *others = survey.nests(ids, (*fixed, *chain))
        is_last = all(len(survey.free(key, fixed)) <= len(chain) + 1 for key in ids)
        if others or not inner or is_last or survey.folds(ids, inner) or not survey.is_parallel(ids, inner, fixed):
            break
        chain.append(inner)
    for axis, each in enumerate(reversed(chain)):
        bench.tag(each, f"g.{axis}")
    return tuple(chain)


def innermost(bench: Workbench, ids: Ids, loop: str, may_thread: bool, is_wished: bool) -> None:
    """A parallel loop with no other inside it."""
    survey = bench.survey
    is_vector = wants_vector(bench, ids, loop) and not (
        survey.folds(ids, loop) and survey.count(ids, loop) < 4 * bench.lanes(ids)
    )
    is_vector &= survey.trips(ids[0], loop) is not None
    if may_thread and survey.count(ids, loop) > 2 * _CHUNK:
        bench.split(loop, _CHUNK, outer_tag="g.0", inner_tag="vec" if is_vector else None)
    elif may_thread and (is_wished or (_is_costly(survey, ids) and survey.count(ids, loop) > _CHUNK // 4)):
        bench.split(loop, _CHUNK // 16, outer_tag="g.0", inner_tag="vec" if is_vector else None)
    elif is_vector:
        bench.tag(loop, "vec")


def sink(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> None:
    """Vectors along a parallel loop that is not innermost: a strip of it moves inside all the others.

    The strip is long where it streams an array from memory, and short where its values can stay in registers.
    """
    survey, lanes = bench.survey, bench.lanes(ids)
    heavy, length = heaviest(survey, ids, fixed), survey.count(ids, loop)
    streams = [
        ref
        for ref in _walked(survey, heavy, loop)
        if survey.innermost(ref.instruction.id) != loop or len(variables(*ref.index)) > 1
    ]
    tag = "g.0" if may_thread else None
    tables = [ref for ref in streams if survey.stride(ref, loop) == STRIDED and _reuse(survey, ref, loop)]
    is_short = is_brief(survey, survey.inside(ids, loop), (*fixed, loop))
    if not streams or tables or is_short or length <= 4 * lanes or survey.folds(ids, loop):
        vectors = (
            1
            if is_short or len(ids) > _MOST_JAMMED_INSTRUCTIONS
            else 4
            if length >= 32 * lanes and len(heavy) <= 2
            else 2
            if length >= 6 * lanes
            else 1
        )
        halves = bench.split(loop, min(LONGEST_STRIP, lanes * vectors), tag, "vec")
        for inner in dict.fromkeys(n for key in ids for n in survey.free(key, (*fixed, loop))) if is_short else ():
            if all(span_of(survey.domain(key), inner) for key in survey.inside(ids, inner)):
                bench.tag(inner, "unr")
        for ref in {(ref.name, ref.index): ref for ref in tables}.values():
            is_whole = _reuse(survey, ref, loop) == "whole"
            others = [n for n in survey.free(ref.instruction.id, (*fixed, loop)) if n in variables(*ref.index)]
            readers = [key for key in ids if any((r.name, r.index) == (ref.name, ref.index) for r in survey.refs(key))]
            sweep, space = ",".join([*halves[:is_whole], *others, halves[1]]), "global" if is_whole else None
            bench.apply(
                add_prefetch, ref.name, sweep, layout="loops", temporary_address_space=space, within=within(readers)
            )
            bench.remarks.append(f"{survey.shown(ref)} is copied so that {loop} walks along it")
        return
    # Sums in an array would share a cache line with the next thread's, unless they stay in registers.
    sums = [
        ref
        for key in heavy
        for ref in survey.refs(key)
        if ref.is_write and survey.stride(ref, survey.innermost(key)) == STILL
    ]
    is_contended = may_thread and any(survey.stride(ref, loop) != STILL for ref in sums)
    longest = bench.choices.strip * lanes or (LONGEST_STRIP if is_contended else 128 * lanes)
    strips = max(2 * may_thread, math.ceil(length / longest))
    strips += strips % 2 * (strips > 1)
    outer, inner = bench.split(loop, max(lanes, lanes * math.ceil(length / strips / lanes)), tag, "vec")
    for chain in dict.fromkeys(survey.free(key, (*fixed, loop)) for key in survey.inside(ids, loop)):
        if chain:
            bench.nest([outer, *chain, inner])


def _is_plain_sum(survey: Survey, key: str) -> bool:
    """One along memory, which the C compiler makes vectors of if it may regroup it."""
    instruction, last = survey.instruction(key), survey.innermost(key)
    is_sum = isinstance(instruction.expression, p.Sum) and instruction.assignee in instruction.expression.children
    strides = [survey.stride(ref, last) for ref in survey.refs(key)]
    return is_sum and strides[-1] == STILL and STRIDED not in strides


def jam(bench: Workbench, ids: Ids, loop: str, fixed: Loops, may_thread: bool) -> bool:
    """Several iterations of a parallel loop share each pass over the inner ones, whose steps wait for each other."""
    survey, factor = bench.survey, bench.choices.jam
    if (
        survey.is_irregular(ids, loop)
        or len(ids) > _MOST_JAMMED_INSTRUCTIONS
        or factor < 2
        or survey.count(ids, loop) < 2 * factor
    ):
        return False
    if survey.folds(ids, loop) or any(loop in survey.bounded_by(key, fixed) for key in heaviest(survey, ids, fixed)):
        return False
    heavy = heaviest(survey, ids, fixed)
    if bench.kernel.options.fastmath and all(_is_plain_sum(survey, key) for key in heavy):
        return False
    bench.split(loop, factor, "g.0" if may_thread else None, "ilp")
    return True


def transpose_tiles(bench: Workbench, ids: Ids, loop: str, inner: str, may_thread: bool) -> bool:
    """Square tiles for two parallel loops of which each walks some array along memory."""
    survey = bench.survey
    refs = _walked(survey, ids, loop)
    crossed = [ref for ref in refs if (survey.stride(ref, loop), survey.stride(ref, inner)) == (CONTIGUOUS, STRIDED)]
    if not crossed or min(survey.count(ids, each) for each in (loop, inner)) < 4 * _TRANSPOSE_TILE:
        return False
    (rows, row), (columns, column) = (
        bench.split(loop, _TRANSPOSE_TILE, "g.0" if may_thread else None),
        bench.split(inner, _TRANSPOSE_TILE),
    )
    bench.nest([rows, columns, row, column])
    bench.remarks.append(
        f"{loop}, {inner} are tiled {_TRANSPOSE_TILE} by {_TRANSPOSE_TILE}, since {crossed[0].name} is walked across"
    )
    return True
