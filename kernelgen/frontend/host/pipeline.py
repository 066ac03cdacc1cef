"""From a Python function to a host program that is ready to be printed: the passes, in order."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.errors import ArgumentError
from kernelgen.frontend.host.effects import summarise
from kernelgen.frontend.host.fusion import fuse
from kernelgen.frontend.host.inference import Inference
from kernelgen.frontend.host.library import intrinsics
from kernelgen.frontend.host.loops import LoopBody, loops_of
from kernelgen.frontend.host.parallel import ParallelLoop, plan_parallel_loop
from kernelgen.frontend.host.program import HostFunction, HostProgram, Primitive
from kernelgen.frontend.host.regions import Region, find_region
from kernelgen.frontend.host.rules.language import ITERATORS
from kernelgen.frontend.host.types import Composite, Type, Union, is_instance, walk
from kernelgen.frontend.host.values import type_of
from kernelgen.frontend.python.callees import Callee, parameters_of
from kernelgen.frontend.python.graph import OpKind, SourceLoop, Unsupported, refusal, spelling
from kernelgen.frontend.python.liveness import find_last_uses
from kernelgen.frontend.python.markers import prange
from kernelgen.frontend.python.watching import Watched
from kernelgen.support.config import timed


@dataclass(frozen=True)
class PlannedProgram:
    """A typed program, with the loops that may run as kernels or on threads."""

    program: HostProgram
    regions: dict[SourceLoop, Region]
    parallel_loops: dict[SourceLoop, ParallelLoop]


def _argument_types(inference: Inference, callee: Callee, values: Sequence[object]) -> dict[str, Type]:
    try:
        parameters = parameters_of(callee.definition, takes_varargs=True)
    except Unsupported as reason:
        raise refusal(reason, callee.source.place(callee.definition)) from None
    types = {}
    # By id: a container that is passed twice has one type, since a store through one name shows through the other.
    found: dict[int, Type] = {}
    for parameter, value in zip(parameters, values, strict=True):
        try:
            if id(value) not in found:
                found[id(value)] = type_of(value, inference.python_cells())
        except Unsupported as reason:
            raise ArgumentError(f"jit cannot take the argument {parameter.name!r}: {reason}") from None
        types[parameter.name] = found[id(value)]
    return types


def _is_iterator(type_: Type) -> bool:
    parts = type_.items if isinstance(type_, Composite) else type_.cases if isinstance(type_, Union) else ()
    return is_instance(type_, *ITERATORS) or any(map(_is_iterator, parts))


def _check_iterators(function: HostFunction) -> None:
    """Refuse an iterator that may be used twice. In Python it keeps its position, and here it would start again."""
    for block, op in function.graph.all_ops():
        type_ = function.type_of(op.result or "")
        if is_instance(type_, np.flatiter) and spelling(op.result or "") and not function.is_library:
            uses_of_flat = (use for _, use in function.graph.uses[op.result or ""])
            if any(use.detail not in (operator.getitem, operator.setitem, len) for use in uses_of_flat):
                raise refusal("a variable that holds `.flat` can only be indexed; write `.flat` in the loop", op.place)
        if not any(is_instance(part, *ITERATORS) for part in walk(type_)):
            continue
        uses = [
            where
            for where, use in function.graph.uses[op.result or ""]
            if use.kind is not OpKind.NEXT
            and use.detail is not intrinsics.loop_item
            and [case.action for case in function.cases.get(use, ())] != [Primitive.CONSTANT]
        ]
        if not _is_iterator(type_) or len(uses) > 1 or any(where.loop is not block.loop for where in uses):
            raise refusal("zip, enumerate and their like can be used only once, where they are made", op.place)


def plan_program(
    callee: Callee,
    values: Sequence[object],
    watched: Watched,
    is_as_written: bool = False,
    takes_range_for_prange: bool = False,
) -> PlannedProgram:
    """Return the program for a call that has these values for the function's parameters.

    One that `is_as_written` has no kernels, no threads and no fused operations. `takes_range_for_prange` is for
    a profile, which tries what `prange` would do.
    """
    inference = Inference(watched)
    with timed("infer host types"):
        program = inference.program(callee, _argument_types(inference, callee, values))
    planned = PlannedProgram(program, {}, {})
    functions = program.functions
    summaries = functools.cache(lambda: summarise(functions))
    with timed("plan host loops"):
        for function in functions:
            find_last_uses(function.graph)
            _check_iterators(function)
        if is_as_written:
            return planned
        for function in functions:
            for body in (LoopBody(function, loop) for loop in loops_of(function)):
                around = body.loop.header.loops()
                is_inner = any(loop in planned.regions or loop in planned.parallel_loops for loop in around)
                if not is_inner and (region := find_region(body)):
                    planned.regions[body.loop] = region
                source = body.iterable and body.origin(body.iterable).detail
                is_prange = source is prange or (takes_range_for_prange and source is range)
                if is_prange and (plan := plan_parallel_loop(program, body, summaries())):
                    planned.parallel_loops[body.loop] = plan
        # Last, since the analyses above follow single operations.
        for function in functions:
            fuse(function)
            find_last_uses(function.graph)
    for loop, plan in planned.parallel_loops.items():
        planned.parallel_loops[loop] = replace(plan, body=LoopBody(plan.body.function, loop))
    return planned
