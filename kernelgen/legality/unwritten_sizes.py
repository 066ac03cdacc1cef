"""Exclude the sizes at which a kernel reads elements of a temporary that no order of its instructions would write.

A sum over a tile of 4 has a value only if 4 divides `n`. That is a condition on each call, and no fault of the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, SECOND, differ, on_side
from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR, Requirement
from kernelgen.ir.printing import show
from kernelgen.ir.tags import Tag
from kernelgen.legality.exchanges import tag_kinds
from kernelgen.polyhedra.region import Region


def _with_gaps_excluded(kernel: KernelIR, refs: Sequence[Ref], fresh: Sequence[str]) -> KernelIR:
    """Require sizes at which each element that is read is written in the same iteration of the loops `fresh`."""

    def elements(ref: Ref) -> Region:
        return ref.cells.without(set(ref.scope.loops).difference(fresh))

    def sizes(region: Region) -> Region:
        return region.onto(kernel.parameters)

    written = Region.union(elements(ref) for ref in refs if ref.is_write)
    for read in (ref for ref in refs if not ref.is_write and all(ref.is_known)):
        failing = sizes(elements(read) - written) & kernel.assumed
        if failing.is_empty:
            continue
        loops, domain = read.scope.loops, read.scope.domain & kernel.assumed
        repeats = sizes(on_side(domain, loops, FIRST) & on_side(domain, loops, SECOND) & differ(loops))
        # A read that fails whenever it runs, or whenever it runs twice, is a mistake. The check refuses it.
        if (sizes(domain) if repeats.is_empty else repeats) <= failing:
            continue
        allowed = (kernel.assumed - failing).given(kernel.assumed)
        reader = kernel.written.shown(read.instruction)
        reason = f"in '{reader}' it reads the temporary {read.name!r} before it is written"
        assumptions = (*kernel.assumptions, Requirement(show(condition_of(allowed)), allowed, reason))
        kernel = replace(
            kernel, assumptions=assumptions, meaning=kernel.meaning and replace(kernel.meaning, assumptions=assumptions)
        )
    return kernel


def with_unwritten_sizes_excluded(kernel: KernelIR) -> KernelIR:
    """Add a requirement for each temporary that has gaps at some sizes only. Return the same object if none has."""
    names = [name for name, t in kernel.written.temporary_variables.items() if not (t.table or t.is_vouched_for)]
    if not (names and kernel.parameters):
        return kernel
    liveness_of, refs = liveness_as_listed(kernel.written), refs_by_variable(kernel.written)
    for name in names:
        liveness = liveness_of(name)
        if not liveness.open_reads:
            continue
        # A value may stay from an earlier iteration of a sequential loop, unless some read is still open then.
        fresh = liveness.webs(may_split=False)[0].private
        parallel = [loop for loop in fresh if any(Tag(kind).is_parallel for kind in tag_kinds(kernel, loop))]
        kernel = _with_gaps_excluded(kernel, refs[name], parallel)
        liveness_of = liveness_as_listed(kernel.written)
        if liveness_of(name).open_reads:
            kernel = _with_gaps_excluded(kernel, refs[name], fresh)
            liveness_of = liveness_as_listed(kernel.written)
    return kernel
