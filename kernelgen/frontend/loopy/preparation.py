"""The few of loopy's own passes that a program goes through before it is converted."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.data import ConcurrentTag
from loopy.library import reduction
from loopy.preprocess import find_temporary_address_space
from loopy.symbolic import Reduction, WalkMapper, get_dependencies
from loopy.translation_unit import resolve_callables

from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy.pointers import with_flat_pointers

# The reductions that stay single nodes, which a schedule may regroup. loopy spells out all others.
REDUCTIONS: Mapping[type, str] = {
    reduction.SumReductionOperation: "sum",
    reduction.ProductReductionOperation: "product",
    reduction.MinReductionOperation: "min",
    reduction.MaxReductionOperation: "max",
    reduction.AnyReductionOperation: "any",
    reduction.AllReductionOperation: "all",
}
_MOST_IN_CONDITIONS = 4


def kernels_of(program: lp.TranslationUnit) -> Iterator[lp.LoopKernel]:
    return (each.subkernel for each in program.callables_table.values() if isinstance(each, lp.CallableKernel))


def concurrent_loops(kernel: lp.LoopKernel) -> set[str]:
    return {name for name, iname in kernel.inames.items() if any(isinstance(t, ConcurrentTag) for t in iname.tags)}


class _ReductionFinder(WalkMapper):  # type: ignore[misc]
    """Collects the reductions of an expression."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Reduction] = []
        self.in_conditions = 0

    def map_if(self, expr: p.If) -> None:
        before = len(self.found)
        self.rec(expr.condition)
        self.in_conditions += len(self.found) - before
        self.rec(expr.then)
        self.rec(expr.else_)

    def map_reduction(self, expr: Reduction) -> None:
        self.found.append(expr)
        super().map_reduction(expr)


def _with_involved_reductions(kernel: lp.LoopKernel) -> set[str]:
    """Return the instructions with a reduction that has an unusual operation, or shares or parallelises its loops.

    Those with many reductions in conditions are among them, since the check would prove each for all that it guards.
    """
    taken = concurrent_loops(kernel).union(*(instruction.within_inames for instruction in kernel.instructions))
    ids = set()
    for instruction in kernel.instructions:
        if isinstance(instruction, lp.MultiAssignmentBase) and instruction.reduction_inames():
            finder = _ReductionFinder()
            finder(instruction.expression)
            unusual = (type(node.operation) not in REDUCTIONS or taken & set(node.inames) for node in finder.found)
            if any(unusual) or finder.in_conditions > _MOST_IN_CONDITIONS:
                ids.add(instruction.id)
    return ids


def untyped_arguments(kernel: lp.LoopKernel) -> list[str]:
    """Return the arguments whose dtypes a call gives. Sizes are not among them: they have the index dtype."""
    sizes = kernel.all_params()
    return [arg.name for arg in kernel.args if arg.dtype is None and arg.name not in sizes]


def _with_dtypes(program: lp.TranslationUnit, entrypoint: str, dtypes: Mapping[str, np.dtype]) -> lp.TranslationUnit:
    kernel = program[entrypoint]
    missing = {name: dtypes[name] for name in untyped_arguments(kernel) if name in dtypes}
    return program.with_kernel(lp.add_dtypes(kernel, missing)) if missing else program


def _with_parallel_callees_inlined(program: lp.TranslationUnit) -> lp.TranslationUnit:
    """Inline the callees whose lanes and barriers are their callers' too."""
    for kernel in list(kernels_of(program)):
        has_barriers = any(isinstance(instruction, lp.BarrierInstruction) for instruction in kernel.instructions)
        if kernel.name not in program.entrypoints and (has_barriers or concurrent_loops(kernel)):
            program = lp.inline_callable_kernel(program, kernel.name)
    return program


def _without_saves(kernel: lp.LoopKernel) -> lp.LoopKernel:
    """Drop the copies of `save_and_reload_temporaries`. Here a temporary outlives a global barrier by itself."""

    def kept(instruction: lp.InstructionBase) -> lp.InstructionBase:
        is_copy = re.search(r"\.(save|reload)(_\d+)?$", instruction.id)
        if not (is_copy and any(re.search(r"_save_slot(_\d+)?$", name) for name in instruction.dependency_names())):
            return instruction
        loops = instruction.within_inames - get_dependencies((instruction.assignee, instruction.expression))
        return lp.NoOpInstruction(instruction.id, depends_on=instruction.depends_on, within_inames=loops)

    return kernel.copy(instructions=list(map(kept, kernel.instructions)))


def _prepared(program: lp.TranslationUnit) -> lp.TranslationUnit:
    program = lp.expand_subst(resolve_callables(program))
    for name in program.entrypoints:
        program = program.with_kernel(with_flat_pointers(program[name]))
    entries = (program[name] for name in program.entrypoints)
    if not any(kernel.arg_dict[name].is_input for kernel in entries for name in untyped_arguments(kernel)):
        program = lp.infer_unknown_types(program, expect_completion=False)
    program = _with_parallel_callees_inlined(program)
    if ids := set().union(*map(_with_involved_reductions, kernels_of(program))):
        program = lp.realize_reduction(program, insn_id_filter=ids)
    for kernel in list(kernels_of(program)):
        if any("_save_slot" in name for name in kernel.temporary_variables):
            program = program.with_kernel(kernel := _without_saves(kernel))
        if concurrent_loops(kernel):
            program = program.with_kernel(find_temporary_address_space(kernel))
    return program


def prepared(program: lp.TranslationUnit, entrypoint: str, dtypes: Mapping[str, np.dtype]) -> lp.TranslationUnit:
    """Return a program with resolved calls and no rules, and with all its dtypes if those of its inputs are known."""
    try:
        with warnings.catch_warnings():
            # They are advice on loopy's own code generation.
            warnings.simplefilter("ignore", lp.LoopyWarning)
            return _prepared(_with_dtypes(program, entrypoint, dtypes))
    except lp.LoopyError as error:
        raise KernelgenError(f"loopy itself refuses kernel {entrypoint!r}: {error}") from error
