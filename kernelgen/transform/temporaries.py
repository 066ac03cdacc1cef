"""Transforms of how temporaries are stored."""

from __future__ import annotations

import operator
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.boxes import window
from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading
from kernelgen.ir.data import Temporary, to_address_space
from kernelgen.ir.expr import Expr, access, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.legality.equivalence.layout import validate_dropped_axes
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import AddressSpaceLike, Names, declaration, require_temporaries, transform
from kernelgen.transform.layout import with_accesses, with_array
from kernelgen.transform.rebasing import rebased


@transform
def privatize_temporaries_with_inames(
    kernel: KernelIR, privatizing_inames: Names, only_var_names: Names = None
) -> KernelIR:
    """Give each iteration of some loops its own copy of the temporaries written in them.

    for i:                 for i:
        t = a[i]       ->      t[i] = a[i]
        b[i] = t               b[i] = t[i]

    kernelgen makes such copies itself where a schedule needs them, and stores only those that
    are alive at once. This has it check that no value passes between the iterations.
    """
    loops = name_list(privatizing_inames)
    kernel.require_loops(loops)
    chosen = (
        kernel.temporary_variables.values() if only_var_names is None else require_temporaries(kernel, only_var_names)
    )
    added: dict[str, list[str]] = {}
    for temporary in chosen:
        writers = kernel.writers(temporary.name)
        if new_axes := [loop for loop in loops if any(loop in writer.loops for writer in writers)]:
            added[temporary.name] = new_axes
            domain = Region.union(writer.domain for writer in writers if set(new_axes) <= set(writer.loops))
            shape = (*(temporary.shape or ()), *(window(domain, loop, (), kernel.parameters).size for loop in new_axes))
            order = temporary.axis_order(len(temporary.shape or ()))
            order += tuple(range(len(order), len(shape)))
            count = temporary.privatized_axes + len(new_axes)
            kernel = kernel.with_temporaries(replace(temporary, shape=shape, order=order, privatized_axes=count))

    def privatized(instruction: Instruction) -> Instruction:
        def edit(name: str, index: tuple[Expr, ...]) -> Expr:
            return access(
                name, (*index, *(p.Variable(n) if n in instruction.loops else 0 for n in added.get(name, ())))
            )

        return instruction.map_accesses(edit)

    return kernel.with_instructions(map(privatized, kernel.instructions))


@transform
def set_temporary_address_space(kernel: KernelIR, temp_var_names: Names, address_space: AddressSpaceLike) -> KernelIR:
    """Keep temporaries "private" to a lane, "local" to a group, or in "global" memory.

    It is refused if a value would have to leave its lane or group.
    """
    space = to_address_space(address_space)
    return kernel.with_temporaries(
        *(replace(t, address_space=space) for t in require_temporaries(kernel, temp_var_names))
    )


def _without_axes(form: KernelIR, name: str, axes: list[int]) -> KernelIR:
    old = form.temporary_variables[name]
    remaining = [axis for axis in range(len(old.shape or ())) if axis not in axes]
    order = tuple(remaining.index(axis) for axis in old.axis_order(len(remaining) + len(axes)) if axis in remaining)
    new = replace(old, shape=tuple((old.shape or ())[axis] for axis in remaining), order=order, axis_names=())
    bounds = normal_bounds(*(bound for axis, bound in enumerate(old.lower_bounds) if axis not in axes))
    new = replace(new, lower_bounds=bounds, privatized_axes=max(0, old.privatized_axes - len(axes)))
    return with_array(with_accesses(form, name, lambda index: [index[axis] for axis in remaining]), new)


def _unprivatized(kernel: KernelIR, temporary: Temporary, loops: tuple[str, ...]) -> KernelIR:
    """Drop the axes of a temporary that `loops` index.

    Axes that privatising added just go. Those that the user wrote go from the meaning too, if no value outlives an
    iteration.
    """
    name, rank = temporary.name, len(temporary.shape or ())
    was_privatized = bool(temporary.privatized_axes)
    form = kernel if was_privatized else kernel.written
    refs = refs_by_variable(form).get(name, [])
    axes = {
        axis: loop
        for axis in range(rank - temporary.privatized_axes if was_privatized else 0, rank)
        for loop in loops
        if any(ref.index[axis - rank] == p.Variable(loop) for ref in refs)
    }
    if not axes:
        return kernel
    if was_privatized:
        return _without_axes(kernel, name, list(axes))
    (web,) = liveness_as_listed(form)(name).webs(may_split=False)
    for axis, loop in axes.items():
        if loop not in web.private or any(ref.index[axis - rank] != p.Variable(loop) for ref in refs):
            raise IllegalTransformError(
                f"{refusal_heading('unprivatize_temporaries_with_inames', kernel.name, is_proven=False)}\n"
                f"{form.quoted(refs[-1].instruction)}Values of {name!r} may outlive an iteration of {loop!r}, so it "
                f"needs its axis {axis}. It can lose it if each iteration writes what it reads, at the index {loop}."
            )
    shrunk = kernel.edited(lambda form: _without_axes(form, name, list(axes)))
    validate_dropped_axes(kernel, shrunk, name, list(axes))
    return shrunk


@declaration
def unprivatize_temporaries_with_inames(
    kernel: KernelIR, privatizing_inames: Names, only_var_names: Names = None
) -> KernelIR:
    """Drop the axes of temporaries that some loops index, if no value outlives an iteration of those.

    for i:                     for i:
        t[i] = a[i]        ->      t = a[i]
        b[i] = t[i]                b[i] = t
    """
    loops = name_list(privatizing_inames)
    kernel.require_loops(loops)
    names = [name for name in kernel.temporary_variables if name not in kernel.tables]
    for temporary in require_temporaries(kernel, names if only_var_names is None else only_var_names):
        kernel = _unprivatized(kernel, temporary, loops)
    return kernel


@declaration
def share_temporaries(kernel: KernelIR, names: Names) -> KernelIR:
    """Have all iterations use one copy of some temporaries, as they do of an argument.

    kernelgen otherwise makes a copy for each iteration that a schedule keeps open at the same time. For
    a whole grid under time tiles that is much memory. A schedule that needs such copies is then refused.
    """
    kernel = rebased(kernel, "share_temporaries")
    for temporary in require_temporaries(kernel, names):
        if not variables(*(extent for extent in temporary.shape or () if extent is not None)) <= kernel.parameters:
            raise KernelgenError(f"{temporary.name!r} cannot be shared, since its shape changes as the kernel runs")
        if temporary.is_accumulator or _is_live_in_two_instances(kernel, temporary):
            raise KernelgenError(f"{temporary.name!r} cannot be shared, since several of its copies are in use at once")
        kernel = kernel.map_indices(temporary.name, operator.itemgetter(slice(temporary.instance_axes, None)))
        kernel = kernel.with_temporaries(replace(temporary, instance_axes=0, is_shared=True))
    return kernel


def _is_live_in_two_instances(kernel: KernelIR, temporary: Temporary) -> bool:
    """Return whether a temporary's instance axes are anything but the outermost loops around all its accesses."""
    refs, count = refs_by_variable(kernel).get(temporary.name, []), temporary.instance_axes
    return any(
        ref.index[:count] != refs[0].index[:count]
        or set(ref.index[:count]) != set(map(p.Variable, ref.scope.loops[:count]))
        for ref in refs
    )


@transform
def alias_temporaries(
    kernel: KernelIR, names: Names, base_name_prefix: str | None = None, synchronize_for_exclusive_use: bool = True
) -> KernelIR:
    """Order temporaries' lifetimes so that they can share storage. It is refused if two must be live at once.

    s = f(); t = g(); use(s); use(t)   ->   s = f(); use(s); t = g(); use(t)

    Large, local and global temporaries of one dtype share storage whenever their lifetimes are disjoint.
    """
    temporaries = require_temporaries(kernel, names)
    base = f"{base_name_prefix or 'temp_storage'} of {', '.join(name_list(names))}"
    return kernel.with_temporaries(*(replace(temporary, base_storage=base) for temporary in temporaries))
