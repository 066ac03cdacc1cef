"""The `prange` loops of a host function that run on threads.

One does if each array that it writes is used only at the loop's own position along one axis, and if all that it carries
from one iteration to the next are reductions. Whether those arrays overlap others is tested as the loop starts. Any
other `prange` loop runs in order, and `explain` says why.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.frontend.host.effects import CAPTURED, EffectAnalysis, Effects, holds_memory
from kernelgen.frontend.host.library import intrinsics
from kernelgen.frontend.host.loops import LoopBody
from kernelgen.frontend.host.program import Case, HostFunction, HostProgram, Operand
from kernelgen.frontend.host.rules.numbers import arithmetic_case
from kernelgen.frontend.host.types import (
    Record,
    Type,
    cases_of,
    has_cells,
    is_constant,
    is_index,
    is_instance,
    is_number,
    join,
    join_all,
    walk,
    widened,
)
from kernelgen.frontend.python.graph import GraphOp, OpKind, spelling
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind
from kernelgen.frontend.python.operators import SUBTRACTIONS

# For each function of a step: the one that combines partial results. `<` and `>` say whether to take the later one.
_COMBINERS: dict[object, Callable[..., object]] = {
    **dict.fromkeys((operator.add, operator.iadd, operator.sub, operator.isub), operator.add),
    **dict.fromkeys((operator.mul, operator.imul), operator.mul),
    **dict.fromkeys((operator.or_, operator.ior), operator.or_),
    **dict.fromkeys((operator.and_, operator.iand), operator.and_),
    min: operator.gt, max: operator.lt, np.minimum: np.minimum, np.maximum: np.maximum,
}  # fmt: skip
_WIDE = ("int64", "float64", "complex128")


class _InOrder(Exception):
    """A loop must run in order, for the reason given."""


@dataclass(frozen=True)
class Reduction:
    phi: GraphOp
    combiner: Callable[..., object]
    # The combiner's cases, for the result so far and the next partial result.
    cases: list[Case]

    @property
    def neutral(self) -> int | None:
        """The value from which a partial result starts. None stands for the first value, where that may be repeated."""
        return 0 if self.combiner is operator.add else 1 if self.combiner is operator.mul else None

    @property
    def chooses(self) -> bool:
        return self.combiner in (operator.lt, operator.gt)


@dataclass(frozen=True)
class ParallelLoop:
    body: LoopBody
    reductions: list[Reduction]
    # The arrays that it writes, each with the axis of its own position, and the other values whose arrays it reads.
    written: dict[str, int]
    read: list[str]
    reads_captured: bool
    draws: bool


def _own_axis(body: LoopBody, key: str) -> int | None:
    def is_own_position(name: str) -> bool:
        op = body.origin(name)
        return op.detail is intrinsics.loop_item and op.args[0] == body.iterable

    op = body.origin(key)
    for axis, name in enumerate(op.args if op.kind is OpKind.TUPLE and op.detail is tuple else (key,)):
        if is_own_position(name):
            return axis
        if not (is_index(body.function.type_of(name)) or is_instance(body.function.type_of(name), slice)):
            break
    return None


def _is_wide(type_: Type) -> bool:
    return all(
        isinstance(case, NumberKind) and (case.type.weak or case.type.dtype in _WIDE) for case in cases_of(type_)
    )


def _combiner(body: LoopBody, phi: GraphOp) -> Callable[..., object] | None:
    """Return the combiner, if the loop only folds into a variable, in one way, and reads it for nothing else."""
    members, combiners = [phi.result or ""], set()
    # The list grows while the variable is followed from use to use.
    for name in members:
        for op in (each for each in body.ops if name in each.args and each is not phi):
            if op.kind is OpKind.CALL:
                combiner = next((found for step, found in _COMBINERS.items() if op.detail is step), None)
                # With a NaN, `min(x, m)` is not associative, though `min(m, x)` is.
                is_choice_of_floats = op.detail in (min, max) and not is_number(body.function.type_of(name), "biu")
                must_be_first = op.detail in SUBTRACTIONS or is_choice_of_floats
                if not combiner or len(op.args) != 2 or op.keywords or (must_be_first and op.args[0] != name):
                    return None
                combiners.add(combiner)
            elif op.kind not in (OpKind.COPY, OpKind.PHI):
                return None
            if op.result not in members:
                members.append(op.result or "")
    steps = [body.defined[name] for name in members]
    terms = join_all(
        body.function.type_of(name) for op in steps if op.kind is OpKind.CALL for name in op.args if name not in members
    )
    # In a narrow type a step's result depends on the steps before it, unless all terms have that type.
    total = body.function.type_of(phi.result or "")
    narrow = {case for case in cases_of(total) if not (isinstance(case, NumberKind) and case.type.weak)}
    if not (_is_wide(total) or narrow == {widened(terms)} or isinstance(total, NumberKind)):
        return None
    for op in steps:
        from_members = [name for name in op.args if name in members]
        expected = 1 if op.kind is OpKind.CALL else len(op.args) - (op is phi)
        if len(from_members) != expected:
            return None
    return combiners.pop() if len(combiners) == 1 else None


def _reduction(body: LoopBody, phi: GraphOp) -> Reduction:
    type_ = body.function.type_of(phi.result or "")
    name = spelling(phi.result or "") or spelling((phi.result or "").rpartition(" ")[2])
    reason = _InOrder(f"{name!r} passes from one iteration to another, or out of the loop, and is no reduction")
    if not (is_number(type_) and (combiner := _combiner(body, phi))):
        raise reason
    cases = []
    for given in itertools.product(cases_of(widened(type_)), repeat=2):
        if not (case := arithmetic_case(combiner, [Operand(each, k) for k, each in enumerate(given)])):
            raise reason
        cases.append(replace(case, given=given))
    reduction = Reduction(phi, combiner, cases)
    if not reduction.chooses and join(type_, join_all(case.result for case in cases)) != type_:
        raise reason
    return reduction


def _hides_arrays(type_: Type) -> bool:
    """Return whether a value holds arrays in containers, where the test for overlap does not look."""
    containers = (part for part in walk(type_) if has_cells(part) and not isinstance(part, (ArrayKind, Record)))
    return any(isinstance(inner, (ArrayKind, Record)) for part in containers for inner in walk(part))


def _written_axes(body: LoopBody, effects: Effects) -> dict[str, int]:
    written = {}
    for root in sorted({alias.root for alias in effects.writes}):
        name = root if root == CAPTURED else repr(spelling(root))
        axis, *others = {alias.axis for alias in effects.reads | effects.writes if alias.root == root}
        if root == CAPTURED or not isinstance(body.function.type_of(root), ArrayKind):
            raise _InOrder(f"it changes {name}, which all its iterations share")
        if axis is None or others:
            raise _InOrder(f"it writes {name}, and does not use that only at its own position along one axis")
        written[root] = axis
    return written


def _plan(program: HostProgram, body: LoopBody, summaries: Mapping[HostFunction, Effects]) -> ParallelLoop:
    function = body.function
    if not body.loop.options.allows_threads:
        raise _InOrder("of parallel=False")
    if body.is_left_early:
        raise _InOrder("break or return can leave it")
    carried = (phi for phi in body.loop.header.phis if not is_constant(function.type_of(phi.result or "")))
    reductions = [_reduction(body, phi) for phi in carried]
    effects = EffectAnalysis(function, summaries, lambda key: _own_axis(body, key)).run(body.ops, body.inputs)
    if effects.is_ordered:
        raise _InOrder("it prints, or has NumPy or Python draw random numbers")
    written = _written_axes(body, effects)
    read = [name for name in body.inputs if name not in written and holds_memory(function.type_of(name))]
    reads_captured = any(alias.root == CAPTURED for alias in effects.reads)
    types = [*map(function.type_of, read), *(type_ for _, type_ in program.captured.values() if reads_captured)]
    if written and any(map(_hides_arrays, types)):
        raise _InOrder("it reads arrays from a container, and those may be the ones that it writes")
    return ParallelLoop(body, reductions, written, read, reads_captured, effects.draws)


def plan_parallel_loop(
    program: HostProgram, body: LoopBody, summaries: Mapping[HostFunction, Effects]
) -> ParallelLoop | None:
    """Return how a `prange` loop runs on threads, or None if it runs in order. Either way, leave a note."""
    notes = body.function.notes.setdefault(body.loop, [])
    try:
        plan = _plan(program, body, summaries)
    except _InOrder as reason:
        notes.append(f"runs in order, because {reason}")
        return None
    notes.append("runs on threads" + (", unless an array that it writes overlaps another" if plan.written else ""))
    notes += (f"{spelling(each.phi.result or '')} is a reduction" for each in plan.reductions)
    if plan.draws:
        notes.append("each iteration has a random stream of its own")
    return plan
