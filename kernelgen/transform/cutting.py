"""Index-set splitting, which cuts a loop's range in two; and moving and merging instructions."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.errors import IllegalTransformError, KernelgenError, unknown
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.ir.reindex import Reindexing, reindex
from kernelgen.ir.user_tags import merged_tags
from kernelgen.legality.folds import has_folds
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.domains import parse_assumption
from kernelgen.transform.common import declaration, new_name, transform
from kernelgen.transform.rebasing import rebased
from kernelgen.transform.tagging import tags_of_loop, with_tags


def _require_cuttable(kernel: KernelIR, instruction: Instruction, loop: str, first: Region) -> None:
    if loop not in instruction.loops or instruction.role is not Role.WRITTEN or instruction.marker:
        raise KernelgenError(f"loop {loop!r} cannot be cut, since it holds a copy or a barrier, or is a reduction's")
    if kernel.callee_of(instruction) or has_folds(instruction):
        raise KernelgenError(
            f"loop {loop!r} cannot be cut, since it holds a call of a kernel, or a reduction whose order matters"
        )
    known = {*instruction.loops, *kernel.parameters}
    if strays := first.names - known:
        raise KernelgenError(f"the condition has an {unknown('loop or parameter', min(strays), known)}")


def _cut_loop(kernel: KernelIR, loop: str, first: Region, name: str | None) -> KernelIR:
    """Keep the iterations in the set `first` in `loop`, and run the others after it in a new loop, `name`."""
    kernel.require_loops([loop])
    name = new_name(kernel, name, loop)
    inside = [instruction for instruction in kernel.instructions if loop in instruction.all_loops]
    for instruction in inside:
        _require_cuttable(kernel, instruction, loop, first)

    # An instruction that has iterations on only one side of the cut keeps its id there.
    fresh_id = kernel.id_generator()
    early_parts: dict[Instruction, Instruction | None] = {}
    late_parts = []
    for instruction in inside:
        early, late = (instruction.domain & first).simplified(), (instruction.domain - first).simplified()
        if (early & kernel.assumed).is_empty:
            early_parts[instruction] = None
            late_parts.append(replace(instruction, domain=late))
            continue
        early_parts[instruction] = replace(instruction, domain=early)
        if not (late & kernel.assumed).is_empty:
            late_parts.append(replace(instruction, id=fresh_id(instruction.id), domain=late))

    end = kernel.instructions.index(inside[-1]) + 1
    above = filter(None, (early_parts.get(instruction, instruction) for instruction in kernel.instructions[:end]))
    fresh = kernel.name_generator()
    fresh.add_name(name)
    kernel = kernel.with_instructions((*above, *late_parts, *kernel.instructions[end:]))

    copied_loops = (inner for part in late_parts for inner in part.all_loops[part.all_loops.index(loop) :])
    for old in dict.fromkeys(copied_loops):
        new = name if old == loop else fresh(old)
        tags = tags_of_loop(kernel, old)
        kernel = reindex(kernel, Reindexing.renaming(old, new), {part.id for part in late_parts})
        kernel = with_tags(kernel, {new: tags}, force=True, ignore_nonexistent=True)
    return kernel


@transform
def move_instructions(kernel: KernelIR, within: str, before: str | None = None) -> KernelIR:
    """Put some instructions in front of the first one that matches `before`, or else at the end.

    for i: b[i] = a[i]         for j: c[j] = 0
    for j: c[j] = 0        ->  for i: b[i] = a[i]
    """
    ids, anchors = select(kernel, within), select(kernel, before) if before else set()
    moved = [instruction for instruction in kernel.instructions if instruction.id in ids]
    others = [instruction for instruction in kernel.instructions if instruction.id not in ids]
    place = next((k for k, instruction in enumerate(others) if instruction.id in anchors), len(others))
    return kernel.with_instructions((*others[:place], *moved, *others[place:]))


@transform
def cut_iname(kernel: KernelIR, iname: str, first: str, new_iname: str | None = None) -> KernelIR:
    """Run the iterations for which the condition `first` holds, and then the others in a loop of their own.

    for j in 0..n:         for j in 0..k-1: a[j] += a[k]
        a[j] += a[k]   ->  for j_0 in k..n: a[j_0] += a[k]       cut_iname(knl, "j", "j < k")

    The loops inside are copied too, under new names.
    """
    return _cut_loop(kernel, iname, parse_assumption(first, "expression"), new_iname)


def _work(i: Instruction) -> tuple[object, ...]:
    """Return all that decides what an instruction does in one iteration."""
    kind = i.accumulates, i.fields, i.is_atomic, i.phase, i.independence
    return i.loops, i.pieces, i.predicates, i.assignee, i.expression, kind


@declaration
def merge_instructions(kernel: KernelIR, within: str) -> KernelIR:
    """Make one instruction of neighbours that have the same text and loops, and run at different iterations.

    for i, j:                          for i, j:
        if j < i:  a[i,j] += b[j]  ->      a[i,j] += b[j]
        if j >= i: a[i,j] += b[j]

    This undoes `cut_iname`, once `rename_iname` has given the parts the same loops. The first id stays.
    """
    kernel = rebased(kernel, "merge_instructions")
    ids = select(kernel, within)
    places = [place for place, instruction in enumerate(kernel.instructions) if instruction.id in ids]
    first, *others = kernel.instructions[places[0] : places[-1] + 1]
    for other in others:
        if other.id not in ids:
            raise IllegalTransformError(f"merge_instructions: {other.id!r} stands between the instructions")
        if _work(other) != _work(first) or not first.target:
            raise IllegalTransformError(f"merge_instructions: {other.id!r} does not do what {first.id!r} does")
        if not (first.domain & other.domain & kernel.assumed).is_empty:
            raise IllegalTransformError(f"merge_instructions: {first.id!r} and {other.id!r} share some iterations")
        depends_on, domain = (first.depends_on | other.depends_on) - ids, (first.domain | other.domain).simplified()
        first = replace(first, domain=domain, depends_on=depends_on, tags=merged_tags(first.tags, other.tags))
    later = (
        replace(each, depends_on=each.depends_on - ids | {first.id}) if each.depends_on & ids else each
        for each in kernel.instructions[places[-1] + 1 :]
    )
    return kernel.with_instructions((*kernel.instructions[: places[0]], first, *later))
