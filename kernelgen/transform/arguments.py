"""Edits of a kernel's argument list."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.contract import used_names
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import between
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.embedding import inside_loops, renamed
from kernelgen.ir.expr import Expr, mentioned, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import INDEX
from kernelgen.support.signatures import integer, name_list
from kernelgen.transform.common import Names, declaration, new_declared_name
from kernelgen.transform.layout import is_used_by_c_text, with_accesses


def _require_argument(kernel: KernelIR, name: str) -> ArrayArgument | Scalar:
    if name not in kernel.arg_dict:
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('argument', name, kernel.arg_dict)}")
    return kernel.arg_dict[name]


def _rank(arg: ArrayArgument | Scalar) -> int:
    return len(arg.shape or ()) if isinstance(arg, ArrayArgument) else 0


def _without_independence(form: KernelIR, arrays: Collection[str]) -> KernelIR:
    """Drop what `assume_independent` has said of some arrays."""
    if not any(fact.array in arrays for instruction in form.instructions for fact in instruction.independence):
        return form
    return form.with_instructions(
        replace(i, independence=tuple(fact for fact in i.independence if fact.array not in arrays))
        for i in form.instructions
    )


@declaration
def rename_argument(kernel: KernelIR, old_name: str, new_name: str, existing_ok: bool = False) -> KernelIR:
    """Rename an argument. With `existing_ok`, another argument of the same kind may take its place."""
    old, other = _require_argument(kernel, old_name), kernel.arg_dict.get(new_name)
    if old is other:
        return kernel
    if not (existing_ok and other):
        new_declared_name(kernel, new_name, "")
    elif type(old) is not type(other) or old.type not in (None, other.type) or _rank(old) != _rank(other):
        raise KernelgenError(f"{old_name!r} and {new_name!r} differ in their kind, dtype or number of axes")

    def edit(form: KernelIR) -> KernelIR:
        assumptions = (replace(a, text=re.sub(rf"\b{old_name}\b", new_name, a.text)) for a in form.assumptions)
        args = tuple(arg for arg in form.args if not (other and arg.name == old_name))
        # That iterations share no element of one array says nothing of what they share once it is also another.
        form = _without_independence(form, {old_name, new_name} if other else {new_name})
        return replace(form, args=args, assumptions=tuple(assumptions))

    return renamed(kernel.edited(edit), {old_name: new_name}, {})


@declaration
def set_argument_order(kernel: KernelIR, arg_names: Names) -> KernelIR:
    """List the arguments in another order."""
    names = [_require_argument(kernel, name).name for name in name_list(arg_names)]
    if sorted(names) != sorted(kernel.arg_dict):
        raise KernelgenError(f"each of the arguments {', '.join(kernel.arg_dict)} must be listed once")
    return kernel.edited(lambda form: replace(form, args=tuple(form.arg_dict[name] for name in names)))


@declaration
def remove_unused_arguments(kernel: KernelIR) -> KernelIR:
    """Drop the arguments that no instruction, bound, assumption or layout of another argument needs."""
    written = kernel.written
    accessed = written.read_variables | written.written_variables
    arrays = [arg for arg in written.args if isinstance(arg, ArrayArgument) and arg.name in accessed]
    used = accessed | used_names(replace(written, args=tuple(arrays)))
    used |= variables(*(size for array in arrays for size in (*(array.strides or ()), array.offset)))
    return kernel.edited(lambda form: replace(form, args=tuple(arg for arg in form.args if arg.name in used)))


def _with_batch_axis(arg: ArrayArgument | Scalar, count: Expr) -> ArrayArgument:
    if isinstance(arg, Scalar):
        return ArrayArgument(arg.name, arg.type, (count,), slack=(0,), tags=arg.tags)
    shape = arg.shape or ()
    if arg.strides:
        raise KernelgenError(f"{arg.name!r} has declared strides, which leave no room for a batch axis")
    return replace(
        arg,
        shape=(count, *shape),
        slack=(0, *arg.slack),
        order=(0, *(axis + 1 for axis in arg.axis_order(len(shape)))),
        axis_names=arg.axis_names and ("ibatch", *arg.axis_names),
        lower_bounds=arg.lower_bounds and (0, *arg.lower_bounds),
        separate_axes=(),
        vector_axis=None,
    )


def _without_lapsed_independence(form: KernelIR, varying: Collection[str]) -> KernelIR:
    """Drop `assume_independent` for the arrays that batches share, each at its own indices.

    The user's statement was about a single run, and says nothing of two batches.
    """
    if not any(fact.array for instruction in form.instructions for fact in instruction.independence):
        return form
    changing = form.written_variables.union(varying)
    lapsed = {
        name
        for name, refs in refs_by_variable(form).items()
        if name not in varying and any(changing & mentioned(*ref.index, *ref.scope.conditions) for ref in refs)
    }
    return _without_independence(form, lapsed)


@declaration
def to_batched(
    kernel: KernelIR,
    nbatches: int | str,
    batch_varying_args: Names,
    batch_iname_prefix: str = "ibatch",
    sequential: bool = False,
) -> KernelIR:
    """Run the kernel `nbatches` times, a number or a new parameter. The varying arguments get a first axis.

    for i: y[i] = a[i]*x[i]   ->   for ibatch, i: y[ibatch,i] = a[i]*x[ibatch,i]

    Temporaries get copies wherever the schedule needs them, whatever `sequential` says.
    `assume_independent` must be said again for an array that batches share, each at its own indices.
    """
    varying = [name for name in dict.fromkeys(name_list(batch_varying_args)) if name not in kernel.temporary_variables]
    for name in varying:
        _require_argument(kernel, name)
        if name in kernel.parameters or is_used_by_c_text(kernel, name):
            raise KernelgenError(f"{name!r} is a size or is used by a CInstruction, so it cannot vary by batch")
    added = []
    if isinstance(nbatches, str) and nbatches not in kernel.parameters:
        added.append(Scalar(new_declared_name(kernel, nbatches, ""), replace(INDEX, dtype=kernel.index_dtype)))
    count = p.Variable(nbatches) if isinstance(nbatches, str) else integer(nbatches, "nbatches", least=0)
    fresh = kernel.name_generator()
    fresh.add_names({*kernel.written.all_inames(), *(arg.name for arg in added)}, conflicting_ok=True)
    loop = new_declared_name(kernel, fresh(batch_iname_prefix), "")
    host = Instruction("", 0, 0, (loop,), between(0, loop, count), origin={loop: p.Variable(loop)})

    def edit(form: KernelIR) -> KernelIR:
        form = _without_lapsed_independence(form, varying)
        for name in varying:
            form = with_accesses(form, name, lambda index: (p.Variable(loop), *index))
        args = (_with_batch_axis(arg, count) if arg.name in varying else arg for arg in form.args)
        return replace(inside_loops(form, host), args=(*added, *args))

    return kernel.edited(edit)
