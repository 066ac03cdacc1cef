"""Building up a value in the array element that it is meant for, and not in a scalar."""

from __future__ import annotations

from dataclasses import replace

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.conflicts import conflict_region, same
from kernelgen.analysis.tree import order_as_listed
from kernelgen.analysis.types import infer_types
from kernelgen.errors import IllegalTransformError
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import Expr, access, mentioned, parts
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.plan import expand_all_rules
from kernelgen.transform.common import declaration, require_temporaries
from kernelgen.transform.instructions import without_instructions
from kernelgen.transform.rebasing import rebased


def _is_plain(instruction: Instruction) -> bool:
    is_update = instruction.accumulates or instruction.is_atomic or instruction.fields
    return bool(instruction.target) and not is_update and not instruction.predicates


def _obstacle(kernel: KernelIR, name: str, uses: list[Instruction]) -> str | None:
    """Return why the scalar `name` cannot live in the element that the last of its `uses` writes, or None."""
    if kernel.temporary_variables[name].shape or len(uses) < 2:
        return "it is no scalar that is assigned and then read"
    first, *_, store = uses
    shared = order_as_listed(kernel).shared(*(use.id for use in uses))
    if not all(map(_is_plain, uses)):
        return "it is used under a condition on data, or in a reduction, an atomic update or a call"
    if first.target != name or name in first.reads or store.target == name:
        return "its uses must start with an assignment to it, and end with one to an array"
    if not first.loops == store.loops == shared or any(
        not (use.domain & kernel.assumed).without(use.loops[len(shared) :]) <= first.domain & store.domain
        for use in uses
    ):
        return "not every iteration that uses it also assigns it first, and stores it last"
    if kernel.temporary_variables[name].address_space or any(kernel.tag(loop).is_parallel for loop in shared):
        return "it has an address space, or its loops are parallel already"
    if not mentioned(*parts(store.assignee)[1]) <= kernel.integers:
        return f"the index of {store.target!r} comes from data"
    types = infer_types(kernel, {}, partial=True)
    if name not in types or types[name] != types.get(store.target):
        return f"its dtype is not known to be that of {store.target!r}"
    write, listed = refs_of(store, kernel)[-1], kernel.instructions
    for instruction in listed[listed.index(first) + 1 : listed.index(store) + 1]:
        if instruction.marker:
            return "a barrier stands between its uses"
        for ref in refs_of(instruction, kernel):
            is_other = ref.name == write.name and not (instruction is store and ref.is_write)
            if is_other and not (conflict_region(write, ref) & same(shared) & kernel.assumed).is_empty:
                return f"{kernel.shown(instruction)} uses the element meanwhile"
    return None


@declaration
def accumulate_in_place(kernel: KernelIR, name: str) -> KernelIR:
    """Replace a scalar by the array element that it ends up in, so that its updates can get loops of their own.

    t = 0                         c[i,j] = 0
    for k: t = t + a[i,k]    ->   for k: c[i,j] = c[i,j] + a[i,k]
    c[i,j] = t/2                  c[i,j] = c[i,j]/2

    Both must have the same dtype, and nothing else may use the element between the first assignment and the last.
    """
    require_temporaries(kernel, [name])
    kernel = expand_all_rules(rebased(kernel, "accumulate_in_place"))
    uses = [instruction for instruction in kernel.instructions if name in instruction.dependency_names()]
    if reason := _obstacle(kernel, name, uses):
        raise IllegalTransformError(f"{name!r} cannot be accumulated in place: {reason}")
    store = uses[-1]

    def in_place(accessed: str, index: tuple[Expr, ...]) -> Expr:
        return store.assignee if accessed == name else access(accessed, index)

    # That the array is now read makes it no input.
    args = tuple(
        replace(arg, declared_input=arg.is_input)
        if isinstance(arg, ArrayArgument) and arg.name == store.target
        else arg
        for arg in kernel.args
    )
    temporaries = {key: temporary for key, temporary in kernel.temporary_variables.items() if key != name}
    kernel = kernel.with_instructions(i.map_accesses(in_place) if i in uses else i for i in kernel.instructions)
    kernel = replace(kernel, args=args, temporary_variables=temporaries)
    edited = (kernel.id_to_insn[use.id] for use in uses)
    idle = {instruction.id for instruction in edited if instruction.assignee == instruction.expression}
    return without_instructions(kernel, idle) if 0 < len(idle) < len(kernel.instructions) else kernel
