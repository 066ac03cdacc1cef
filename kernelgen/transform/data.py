"""Transforms of how variables are stored, and of reductions' accumulators."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from kernelgen.analysis.boxes import window
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.data import ArrayArgument, Temporary, parse_layout, to_address_space
from kernelgen.ir.expr import Expr, access, rewrite_accesses
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.match import select
from kernelgen.polyhedra.region import Region
from kernelgen.schedule.reductions import realize
from kernelgen.signatures import name_list
from kernelgen.transform.recording import declaration, transform


def _temporaries(kernel: Kernel, names: Any) -> list[Temporary]:
    for name in name_list(names):
        if name not in kernel.temporary_variables:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('temporary', name, kernel.temporary_variables)}")
    return [kernel.temporary_variables[name] for name in name_list(names)]


@transform
def realize_reduction(kernel: Kernel, insn_id_filter: Any = None, unknown_types_ok: bool = True) -> Kernel:
    """Spell out reductions, so that their parts can be named. Compiling does this in any case.

                             acc_k = 0          {id=insn_k_init}
    s = sum(k, a[k])   ->    acc_k += a[k]      {id=insn_k_update}
                             s = acc_k          {id=insn}

    No dtypes are needed, whatever `unknown_types_ok` says.
    """
    ids = select(kernel, " or ".join(f"id:{key}" for key in name_list(insn_id_filter)))
    return realize(kernel, {key for key in ids if kernel.id_to_insn[key].role is Role.WRITTEN})


@transform
def privatize_temporaries_with_inames(kernel: Kernel, privatizing_inames: Any, only_var_names: Any = None) -> Kernel:
    """Give each iteration of some loops its own copy of the temporaries written in them.

    for i:                 for i:
        t = a[i]       ->      t[i] = a[i]
        b[i] = t               b[i] = t[i]

    kernelgen makes such copies itself where a schedule needs them, and stores only those that
    are alive at once. This has it check that no value passes between the iterations.
    """
    loops = name_list(privatizing_inames)
    kernel.require_loops(loops)
    chosen = kernel.temporary_variables.values() if only_var_names is None else _temporaries(kernel, only_var_names)
    added: dict[str, list[str]] = {}
    for temporary in chosen:
        writers = [i for i in kernel.instructions if i.target == temporary.name]
        if own := [loop for loop in loops if any(loop in writer.loops for writer in writers)]:
            added[temporary.name] = own
            domain = Region.union(writer.domain for writer in writers if set(own) <= set(writer.loops))
            shape = (*(temporary.shape or ()), *(window(domain, loop, (), kernel.parameters).size for loop in own))
            order = temporary.axis_order(len(temporary.shape or ()))
            order += tuple(range(len(order), len(shape)))
            count = temporary.privatized_axes + len(own)
            kernel = kernel.with_temporaries(replace(temporary, shape=shape, order=order, privatized_axes=count))

    def privatized(instruction: Instruction) -> Instruction:
        def edit(name: str, index: tuple[Expr, ...]) -> Expr:
            return access(
                name, (*index, *(p.Variable(n) if n in instruction.loops else 0 for n in added.get(name, ())))
            )

        return instruction.map_expressions(lambda expr: rewrite_accesses(expr, edit))

    return kernel.with_instructions(map(privatized, kernel.instructions))


@transform
def set_temporary_address_space(kernel: Kernel, temp_var_names: Any, address_space: Any) -> Kernel:
    """Keep temporaries "private" to a lane, "local" to a group, or in "global" memory.

    It is refused if a value would have to leave its lane or group.
    """
    space = to_address_space(address_space)
    return kernel.with_temporaries(*(replace(t, address_space=space) for t in _temporaries(kernel, temp_var_names)))


@declaration
def tag_array_axes(kernel: Kernel, ary_names: Any, dim_tags: Any) -> Kernel:
    """Lay arrays out in memory: "c,c", "f,f", or a rank for each axis, "N0" being the fastest.

    Indices stay as they are. An argument that is passed in another layout is copied.
    """
    orders = {}
    for name in name_list(ary_names):
        if name not in kernel.arrays:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('array', name, kernel.arrays)}")
        orders[name] = parse_layout(dim_tags, name)
        if len(orders[name]) != (rank := len(kernel.arrays[name].shape or ())):
            raise KernelgenError(f"{name!r} has {rank} axes, but {dim_tags!r} tags {len(orders[name])}")

    def edit(kernel: Kernel) -> Kernel:
        args = tuple(
            replace(arg, order=orders[arg.name], strides=None)
            if isinstance(arg, ArrayArgument) and arg.name in orders
            else arg
            for arg in kernel.args
        )
        return replace(kernel, args=args)

    temporaries = [replace(t, order=orders[name]) for name, t in kernel.temporary_variables.items() if name in orders]
    return kernel.edited(edit).with_temporaries(*temporaries)
