"""Privatise temporaries: give each one an instance for each iteration of the loops that its values never leave.

After this pass, two accesses conflict only if a value flows between them or is overwritten too early, so loops that
merely reuse a temporary are free to move. `codegen.placement.storage` folds the instances together again.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.conflicts import agree, carried_conflicts, conflict_region, conflicts
from kernelgen.analysis.liveness import Liveness, Web, liveness_as_listed
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, access
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.violations import conflict_violation
from kernelgen.polyhedra.region import Region

# A scratch array with more references is not analysed for further axes, which would take too long.
_MOST_SCRATCH_REFS = 24


def needed_axes(web: Web, kernel: KernelIR) -> tuple[str, ...]:
    """Return the private loops of a web that need an instance axis, because its own indices do not separate them."""
    return _needed_axes(web, kernel.assumed) if web.refs[0].index else web.private


@functools.lru_cache(maxsize=1024)
def _needed_axes(web: Web, assumed: Region) -> tuple[str, ...]:
    loops = list(web.private)
    for loop in web.private:
        others = tuple(other for other in loops if other != loop)
        if not any(carried_conflicts(web.refs, [loop], others, assumed)):
            loops.remove(loop)
    return tuple(loops)


def _scratch_axes(liveness: Liveness, temporary: Temporary) -> tuple[str, ...]:
    """Return the loops to privatise a Python function's scratch array over.

    Such an array may be allocated outside a loop of which every iteration fills it anew.
    """
    written, refs = liveness.kernel, liveness.refs
    shared = liveness.order.shared(*(ref.instruction.id for ref in refs))
    if not temporary.shape or len(shared) <= temporary.instance_axes or len(refs) > _MOST_SCRATCH_REFS:
        return ()
    return () if liveness.open_reads else needed_axes(liveness.webs(may_split=False)[0], written)


def privatize(kernel: KernelIR, may_move: bool = False) -> KernelIR:
    """Add instance axes to the temporaries, and give each web of a temporary its own name.

    The temporaries of a Python function get more axes only if the kernel has a schedule, or if `may_move`.
    """
    written = kernel.written
    may_move = may_move or bool(kernel.iname_tags or kernel.priorities) or kernel.instructions != written.instructions
    liveness_of = liveness_as_listed(written)
    copies_using: dict[str, list[Instruction]] = {}
    for instruction in kernel.instructions:
        if instruction.role is not Role.WRITTEN:
            for name in instruction.reads.union(instruction.targets):
                copies_using.setdefault(name, []).append(instruction)

    fresh = kernel.name_generator()
    # (temporary, written instruction or None for all) -> (new name, private written loops)
    instances: dict[tuple[str, str | None], tuple[str, tuple[str, ...]]] = {}
    temporaries: list[Temporary] = []
    for name in refs_by_variable(written):
        temporary = kernel.temporary_variables.get(name)
        if temporary is None or temporary.is_accumulator or temporary.table or temporary.is_shared:
            continue
        if temporary.is_vouched_for:
            loops = _scratch_axes(liveness_of(name), temporary) if may_move and name not in copies_using else ()
            if loops:
                temporaries.append(replace(temporary, instance_axes=temporary.instance_axes + len(loops)))
                instances[name, None] = name, loops
            continue
        webs = liveness_of(name).webs(name not in copies_using)
        for number, web in enumerate(webs):
            shared = tuple(loop for loop in web.private if all(loop in i.origin for i in copies_using.get(name, ())))
            loops = needed_axes(replace(web, private=shared), written)
            renamed = replace(temporary, name=fresh(name), typed_like=name) if number else temporary
            temporaries.append(replace(renamed, instance_axes=renamed.instance_axes + len(loops), alias_of=name))
            users = [None] if name in copies_using else [ref.instruction.id for ref in web.refs]
            instances |= {(name, user): (renamed.name, loops) for user in users}

    def with_instances(instruction: Instruction) -> Instruction:
        def edit(name: str, index: tuple[Expr, ...]) -> Expr:
            name, loops = instances.get((name, None)) or instances.get((name, instruction.written_id), (name, ()))
            return access(name, (*(instruction.origin[loop] for loop in loops), *index))

        return instruction.map_accesses(edit)

    if not temporaries:
        return kernel
    return kernel.with_instructions(map(with_instances, kernel.instructions)).with_temporaries(*temporaries)


def _check_privatized_axes(kernel: KernelIR, name: str, count: int) -> None:
    """Raise a Violation if a value flows between accesses that differ in the last `count` axes of a temporary."""
    # a reference without those axes -> its indices on them
    added = {
        replace(ref, index=ref.index[:-count], is_affine=ref.is_affine[:-count]): ref.index[-count:]
        for ref in refs_by_variable(kernel).get(name, [])
    }
    for write, other in conflicts(list(added)):
        region = (conflict_region(write, other) & kernel.assumed) - agree(write, added[write], other, added[other])
        if not other.is_write and not region.is_empty:
            raise conflict_violation(kernel, write, other, region, "With private copies, the value does not get there.")


def drop_privatized_axes(kernel: KernelIR) -> KernelIR:
    """Remove the axes that the user has privatised, after checking that no value crosses them.

    They are redundant, since `privatize` has added an instance axis wherever one is needed.
    """
    counts: Mapping[str, int] = {
        name: t.privatized_axes for name, t in kernel.temporary_variables.items() if t.privatized_axes
    }
    if not counts:
        return kernel
    for name, count in counts.items():
        _check_privatized_axes(kernel, name, count)

    def edit(name: str, index: tuple[Expr, ...]) -> Expr:
        return access(name, index[: len(index) - counts.get(name, 0)])

    def without_axes(temporary: Temporary) -> Temporary:
        shape = (temporary.shape or ())[: -temporary.privatized_axes]
        order = tuple(axis for axis in temporary.axis_order(len(temporary.shape or ())) if axis < len(shape))
        return replace(temporary, shape=shape, order=order, privatized_axes=0)

    stripped = (i.map_accesses(edit) for i in kernel.instructions)
    return kernel.with_instructions(stripped).with_temporaries(
        *(without_axes(kernel.temporary_variables[n]) for n in counts)
    )
