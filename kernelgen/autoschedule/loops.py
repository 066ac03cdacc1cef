"""Cost estimates for single loops, and the rules that give a loop threads or vectors without moving it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.strides import Stride
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench
from kernelgen.codegen.vectors.memory import SHORT_STEPS
from kernelgen.codegen.vectors.values import VECTOR_MATH
from kernelgen.ir.expr import Expr, Invocation, variables, walk
from kernelgen.ir.printing import show

# The elements that a thread takes at a time from a loop with nothing inside.
_CHUNK = 4096
_FEW = 8
# In bytes. Memory streams poorly in the parts of a shorter row.
_SHARED_ROW = 8192
_SHORT_NEST_WORK = 32
# The most elements of an operand that is copied whole.
_LARGEST_TABLE = 32768


class Reuse(enum.Enum):
    """Which part of an operand is read often enough to pay for a transposed copy."""

    WHOLE = enum.auto()
    # The part that one strip of the vectorised loop reads.
    STRIP = enum.auto()


def heaviest(survey: Survey, ids: Ids, fixed: Loops) -> Ids:
    """Return the instructions that run at least a quarter as often as the most frequent one."""
    most = max(survey.work(key, fixed) for key in ids)
    return tuple(key for key in ids if survey.work(key, fixed) >= most / 4)


def moving_refs(survey: Survey, ids: Ids, loop: str) -> list[Ref]:
    """Return the distinct accesses that move with a loop, and cannot be hoisted out of their innermost loop."""
    distinct = {
        (ref.name, ref.index, ref.is_write): ref
        for key in survey.ids_in(ids, loop)
        for ref in survey.refs(key)
        if survey.stride(ref, loop) != Stride.STILL and survey.stride(ref, survey.innermost(key)) != Stride.STILL
    }
    return list(distinct.values())


def is_short_nest(survey: Survey, ids: Ids, fixed: Loops) -> bool:
    """Return whether the loops inside `fixed` are short enough to be unrolled in full."""
    return all(survey.work(key, fixed) <= _SHORT_NEST_WORK for key in ids)


def reuse_of(survey: Survey, ref: Ref, loop: str) -> Reuse | None:
    """Return which part of a read-only operand is worth copying so that `loop` is contiguous in it, if any."""
    key = ref.instruction.id
    indexing, loops = variables(*ref.index), survey.loops(key)
    is_plain = all(isinstance(axis, (int, p.Variable)) for axis in ref.index) and indexing <= set(loops)
    if not is_plain or ref.name in survey.kernel.written_variables or ref.scope.conditions:
        return None

    def count(names: Iterable[str]) -> int:
        return math.prod(survey.trip_count([key], name) for name in names)

    outer, inner = loops[: loops.index(loop)], loops[loops.index(loop) + 1 :]
    if indexing.isdisjoint(outer) and count(indexing) <= _LARGEST_TABLE and count(outer) >= _FEW:
        return Reuse.WHOLE
    is_reused = count(set(inner) - indexing) >= _FEW and count(indexing.intersection(inner)) <= _LARGEST_TABLE // 32
    return Reuse.STRIP if is_reused else None


def is_math_call(node: Expr) -> bool:
    """Return whether a node is a call of a math function that has a vector version, or a power that needs one."""
    if isinstance(node, p.Power):
        return not isinstance(node.exponent, int)
    return isinstance(node, p.Call) and show(node.function) in VECTOR_MATH


def has_library_calls(survey: Survey, ids: Ids) -> bool:
    return any(is_math_call(node) for key in ids for node in walk(survey.instruction(key).expression))


def strided_share(survey: Survey, ids: Ids, loop: str) -> float:
    """Return the share of a loop's accesses that vectors would gather or scatter. A store counts double."""
    refs = moving_refs(survey, ids, loop)
    is_outer = any(survey.innermost(key) != loop for key in ids)
    strided = (
        ref
        for ref in refs
        if survey.stride(ref, loop) == Stride.STRIDED and (ref.is_write or survey.step(ref, loop) not in SHORT_STEPS)
        if not (is_outer and reuse_of(survey, ref, loop))
    )
    weights = [2 if ref.is_write else 1 for ref in strided]
    return sum(weights) / max(1, len(refs))


def can_vectorize(bench: Workbench, ids: Ids, loop: str) -> bool:
    """Return whether a loop's instructions have vector forms, and it is regular and fills half a vector."""
    survey, ids = bench.survey, bench.survey.ids_in(ids, loop)
    for instruction in map(survey.instruction, ids):
        kinds = {bench.types[name].kind for name in instruction.dependency_names() if name in bench.types}
        calls = any(isinstance(node, Invocation) for node in walk(instruction.expression))
        if instruction.is_atomic or calls or not instruction.target or "V" in kinds:
            return False
    return not survey.is_irregular(ids, loop) and survey.trip_count(ids, loop) >= bench.lanes(ids) // 2


def _has_costly_operations(survey: Survey, ids: Ids) -> bool:
    nodes = (node for key in ids for node in walk(survey.instruction(key).expression))
    return any(isinstance(node, (p.Call, p.Quotient)) for node in nodes)


def should_vectorize(bench: Workbench, ids: Ids, loop: str) -> bool:
    """Return whether vectors pay: no access is strided, or few are and the arithmetic is costly."""
    share = strided_share(bench.survey, ids, loop)
    return can_vectorize(bench, ids, loop) and (
        share == 0 or (share <= 0.5 and _has_costly_operations(bench.survey, ids))
    )


def streams_short_rows(bench: Workbench, ids: Ids, inner: str) -> bool:
    """Return whether light work writes each row along `inner` once, and those are too short to cut between threads."""
    survey = bench.survey
    writes = [ref for key in ids for ref in survey.refs(key) if ref.is_write and survey.memory_index(ref)]
    is_light = not _has_costly_operations(survey, ids)
    is_short = survey.trip_count(ids, inner) * bench.item_bytes(ids) < _SHARED_ROW
    # A loop beyond the axes of the result, such as a sum's, makes the work for each element heavy.
    rank = max([2, *(len(ref.index) for ref in writes)])
    is_light &= all(len(survey.loops(key)) <= rank for key in ids)
    is_written_once = all(set(survey.loops(r.instruction.id)) <= variables(*survey.memory_index(r)) for r in writes)
    return is_light and is_short and is_written_once


def assign_threads(bench: Workbench, ids: Ids, loop: str, fixed: Loops) -> Loops:
    """Run a parallel loop on threads, with the next ones too while it is short. Return the loops that were tagged."""
    survey, chain = bench.survey, [loop]
    while math.prod(survey.trip_count(ids, each) for each in chain) < _FEW and len(chain) < 3:
        (inner, _), *others = survey.nests(ids, (*fixed, *chain))
        is_last = all(len(survey.loops_inside(key, fixed)) <= len(chain) + 1 for key in ids)
        if (
            others
            or not inner
            or is_last
            or survey.reduces_over(ids, inner)
            or not survey.graph.is_parallel(ids, inner, fixed)
        ):
            break
        chain.append(inner)
    for axis, each in enumerate(reversed(chain)):
        bench.tag(each, f"g.{axis}")
    return tuple(chain)


def schedule_innermost(
    bench: Workbench, ids: Ids, loop: str, may_thread: bool, is_requested: bool, is_vector: bool
) -> None:
    """Give threads to a parallel loop that has no other inside it, as far as they pay, and vectors if `is_vector`."""
    survey = bench.survey
    is_short_reduction = survey.reduces_over(ids, loop) and survey.trip_count(ids, loop) < 4 * bench.lanes(ids)
    is_vector &= survey.max_trips(ids[0], loop) is not None and not is_short_reduction
    if may_thread and survey.trip_count(ids, loop) > 2 * _CHUNK:
        bench.split(loop, _CHUNK, outer_tag="g.0", inner_tag="vec" if is_vector else None)
    elif may_thread and (
        is_requested or (_has_costly_operations(survey, ids) and survey.trip_count(ids, loop) > _CHUNK // 4)
    ):
        bench.split(loop, _CHUNK // 16, outer_tag="g.0", inner_tag="vec" if is_vector else None)
    elif is_vector:
        bench.tag(loop, "vec")
