"""The quick schedule of a compiled Python function, for the versions that the automatic scheduler does not take.

It follows the loop nests that the lowering recorded, and analyses only the loops with math functions. It is made of
public transforms, so it is checked like any other schedule.
"""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.strides import fits_a_vector
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import prioritize_loops, split_iname, tag_inames, untag_inames
from kernelgen.autoschedule import simd
from kernelgen.autoschedule.costs import CostModel
from kernelgen.autoschedule.loops import is_math_call
from kernelgen.autoschedule.workbench import Budget, Choices, Workbench
from kernelgen.codegen.placement.device import HARDWARE_AXES
from kernelgen.frontend.python.lowering.function import Lowered
from kernelgen.frontend.python.lowering.writer import Nest, NestKind
from kernelgen.ir.expr import Expr, reductions_in, variables, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import SEQUENTIAL
from kernelgen.legality.tagged import span_of
from kernelgen.runtime.c_compiler import NO_OPENMP, can_use_threads

_LANES = 64
_SHORTEST_VECTOR_LOOP = 16
_TYPICAL_LENGTH, _CHUNK = 256, 64


def _instructions_in(kernel: KernelIR, loop: str) -> list[Instruction]:
    return [instruction for instruction in kernel.instructions if loop in instruction.all_loops]


def _parallel_loops(lowered: Lowered) -> set[str]:
    """Return the loops of all `prange`s and of all element-wise operations on arrays."""
    return {loop for nest in lowered.nests if nest.kind in (NestKind.PRANGE, NestKind.ARRAY) for loop in nest.loops}


def _has_unit_strides(kernel: KernelIR, expr: Expr, loop: str) -> bool:
    """Return whether every array access in `expr` is contiguous or constant along `loop`."""
    elements = (node for node in walk(expr) if isinstance(node, p.Subscript))
    return all(fits_a_vector(kernel.arrays[node.aggregate.name], node.index, loop) for node in elements)


def _schedule_reduction(kernel: Kernel, lowered: Lowered, nest: Nest) -> Kernel:
    """Make a NumPy reduction run along memory: vectorise its loop, or move the loop over its results inside it.

    NumPy promises no order for its reductions, so either is allowed.
    """
    loop = nest.loops[-1]
    instruction, *others = _instructions_in(kernel.ir, loop)
    reductions = reductions_in(instruction.expression)
    if others or len(reductions) != 1 or not lowered.open_loops.isdisjoint(instruction.all_loops[-2:]):
        return kernel
    (reduction,) = reductions

    if _has_unit_strides(kernel.ir, reduction.child, loop):
        is_short = (span_of(reduction.domain, loop) or _SHORTEST_VECTOR_LOOP) < _SHORTEST_VECTOR_LOOP
        if is_short or reduction.operation in ("any", "all"):
            return kernel
        return tag_inames(kernel, {loop: "vec"})

    # This is empty if the reduction has a single result.
    result_loop = instruction.loops[-1:]
    is_array_loop = any(other.kind is NestKind.ARRAY and other.loops[-1:] == result_loop for other in lowered.nests)
    if (
        is_array_loop
        and _has_unit_strides(kernel.ir, reduction.child, result_loop[0])
        and instruction.target not in instruction.reads
    ):
        return prioritize_loops(kernel, [*nest.loops, *result_loop])
    return kernel


def _writes_shared_scalar(kernel: KernelIR, instruction: Instruction, loop: str) -> bool:
    """Return whether an instruction writes a scalar temporary that is not indexed by `loop`."""
    temporary = kernel.temporary_variables.get(instruction.target)
    return temporary is not None and not temporary.shape and loop not in variables(instruction.assignee)


def _perfect_parallel_nest(kernel: KernelIR, lowered: Lowered, nest: Nest) -> list[str]:
    """Return a nest's outermost loop, and the parallel loops that are perfectly nested in it."""
    outermost = nest.loops[0]
    body = _instructions_in(kernel, outermost)
    candidates = _parallel_loops(lowered) - lowered.open_loops
    loops = [outermost]
    for loop in body[0].loops[body[0].loops.index(outermost) + 1 :]:
        if loop not in candidates or _instructions_in(kernel, loop) != body:
            break
        if any(_writes_shared_scalar(kernel, instruction, loop) for instruction in body):
            break
        loops.append(loop)
    return loops


def _map_to_grid(kernel: Kernel, loops: Sequence[str]) -> Kernel:
    """Split the last loop into groups and lanes, and give each of the others a further axis of groups."""
    *outer, last = loops
    kernel = split_iname(kernel, last, _LANES, outer_tag="g.0", inner_tag="l.0")
    if not outer:
        return kernel
    return tag_inames(kernel, {loop: f"g.{axis}" for axis, loop in enumerate(reversed(outer), 1)})


def _reason_to_run_in_order(kernel: KernelIR, lowered: Lowered, nest: Nest, is_device: bool) -> str | None:
    """Return why a nest's outermost loop cannot be made parallel, or None if it can."""
    loop = nest.loops[0]
    body = _instructions_in(kernel, loop)
    loop_and_outer = body[0].all_loops[: body[0].all_loops.index(loop) + 1]
    if is_device and not lowered.open_loops.isdisjoint(loop_and_outer):
        return "data bounds it or a loop around it, and a device's grid is set before the data is seen"
    if nest.is_outer_array and any(ref.is_write and ref.is_indirect for i in body for ref in refs_of(i, kernel)):
        return "data says where it writes"
    if loop in lowered.open_loops and any(i.accumulates and loop not in variables(i.assignee) for i in body):
        return "data bounds it, and it has a reduction or can raise"
    if not (is_device or can_use_threads()):
        return NO_OPENMP
    return None


def _should_be_parallel(lowered: Lowered, nest: Nest, is_device: bool, takes_arrays: bool) -> bool:
    if nest.is_unordered_reduction and takes_arrays and is_device:
        # A reduction inside a parallel loop is left to the lanes of that loop.
        instruction = _instructions_in(lowered.kernel, nest.loops[0])[0]
        return _parallel_loops(lowered).isdisjoint(instruction.loops)
    return nest.is_outer_prange or (nest.is_outer_array and takes_arrays)


def with_parallel_loops(kernel: Kernel, lowered: Lowered, is_device: bool, takes_arrays: bool) -> Kernel:
    """Run `prange` loops on threads or on a device's grid, and with `takes_arrays` also the operations on arrays.

    A nest that has to stay sequential gets a note that says why.
    """
    for nest in lowered.nests:
        if not nest.loops or nest.loops[0] not in kernel.all_inames():
            continue
        if not _should_be_parallel(lowered, nest, is_device, takes_arrays):
            continue
        if reason := _reason_to_run_in_order(kernel.ir, lowered, nest, is_device):
            nest.notes.append(f"runs in order, because {reason}")
        elif not is_device:
            kernel = tag_inames(kernel, {nest.loops[0]: "g.0"})
        elif nest.is_unordered_reduction:
            kernel = _map_to_grid(kernel, nest.loops[-1:])
        else:
            kernel = _map_to_grid(kernel, _perfect_parallel_nest(kernel.ir, lowered, nest)[-HARDWARE_AXES:])
    return kernel


def with_array_schedules(kernel: Kernel, lowered: Lowered) -> Kernel:
    """Make each NumPy reduction run along memory, where that is simple."""
    for nest in lowered.nests:
        if nest.is_unordered_reduction and nest.loops[-1] in kernel.all_inames():
            kernel = _schedule_reduction(kernel, lowered, nest)
    return kernel


def with_vector_math(kernel: Kernel) -> Kernel:
    """Vectorise the innermost loops that call math functions, so that small calls get the same bits as large."""
    with_math = [i for i in kernel.ir.instructions if any(map(is_math_call, walk(i.expression)))]
    candidates = dict.fromkeys(i.loops[-1] for i in with_math if i.loops and i.loops == i.all_loops)
    for loop in candidates:
        bench = Workbench(kernel, dict.fromkeys(kernel.ir.parameters, _TYPICAL_LENGTH), Choices(), Budget())
        survey, ids = bench.survey, bench.ids_in(loop)
        *outer, _ = survey.loops(ids[0])
        tags = [kernel.ir.tag(name) for name in (*outer, loop)]
        if any(survey.loops(key) != (*outer, loop) for key in ids) or any(tag.is_vector for tag in tags):
            continue
        if not survey.graph.is_parallel(ids, loop, tuple(outer)) or not simd.pays(
            CostModel(bench, ids, tuple(outer)), loop
        ):
            continue
        if tags[-1] == SEQUENTIAL:
            kernel = tag_inames(kernel, {loop: "simd"})
        elif survey.max_trips(ids[0], loop) is not None:
            kernel = split_iname(untag_inames(kernel, loop), loop, _CHUNK, outer_tag=str(tags[-1]), inner_tag="simd")
    return kernel
