"""Buffering: reading and writing a tile of an array in a temporary."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, refs_by_variable
from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading
from kernelgen.ir.data import to_address_space
from kernelgen.ir.expr import access, children_of, expand_rules, mentioned, parts, variables
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.legality.privatize import needed_axes
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import AddressSpaceLike, Names, new_name, require_array, transform
from kernelgen.transform.staging import Tile, Use, require_stageable
from kernelgen.transform.tagging import LoopTag, with_tags
from kernelgen.transform.uses import array_finder, find_uses, loop_names, redirect_uses

# (what the buffer starts as, what is stored) -> the operation that all updates must be
_FOLDS = {
    (start, stored): node
    for node, symbol, starts in ((p.Sum, "+", ("0", "0.0")), (p.Product, "*", ("1", "1.0")))
    for start in starts
    for stored in (f"base{symbol}buffer", f"buffer{symbol}base")
}


def _is_update(instruction: Instruction, operation: type) -> bool:
    """Return whether an instruction is `x = x + ...` or the like, with no other use of x."""
    if not isinstance(instruction.expression, operation):
        return False
    operands = list(children_of(instruction.expression))
    if instruction.assignee not in operands:
        return False
    operands.remove(instruction.assignee)
    return instruction.target not in mentioned(*operands, *instruction.predicates)


def _initial_role(
    kernel: KernelIR, var_name: str, uses: list[Use], init_expression: str | None, store_expression: str | None
) -> Role:
    """Return whether the buffer is loaded from the array or only filled. Raise if the store would change the result."""
    start = "base" if init_expression is None else "".join(str(init_expression).split())
    stored = "buffer" if store_expression is None else "".join(str(store_expression).split())
    operation = _FOLDS.get((start, stored))
    if operation and all(use.instruction.target == var_name and _is_update(use.instruction, operation) for use in uses):
        return Role.LOAD
    if stored != "buffer":
        raise IllegalTransformError(
            f"{refusal_heading('buffer_array', kernel.name, is_proven=False)}\n{kernel.quoted(uses[0].instruction)}"
            f"It would store {store_expression} to {var_name!r}, which is known to be right only if the buffer starts "
            "at 0 or 1 and every access adds to it or multiplies it. Leave out init_expression and store_expression."
        )
    return Role.LOAD if start == "base" else Role.FILL


def _private_loops(kernel: KernelIR, name: str, user: Instruction) -> set[str]:
    """Return the loops of `user` in which a temporary is new in each iteration, so that its buffer must be too."""
    written = kernel.written
    if name not in written.temporary_variables:
        return set()
    liveness = liveness_as_listed(written)(name)
    (web,) = liveness.webs(may_split=False)
    return variables(*(user.origin[loop] for loop in needed_axes(web, written) if loop in user.origin))


def _require_old_values(kernel: KernelIR, name: str, writes: list[Use]) -> None:
    """Raise if `name` is itself a buffer, and lacks the old values of elements that `writes` may leave alone.

    That happens if the writes were certain when it was made, and their loop has since been cut into chunks.
    """
    roles = {instruction.role for instruction in kernel.instructions if instruction.staged == name}
    if not roles or Role.FILL in roles:
        return
    refs = refs_by_variable(kernel)[name]
    loaded = Region.union(ref.footprint for ref in refs if ref.is_write and ref.instruction.staged == name)
    uncertain = {write.instruction.id for write in writes if write.scope.conditions}
    for ref in refs:
        if ref.is_write and ref.instruction.id in uncertain and not ref.footprint & kernel.assumed <= loaded:
            raise KernelgenError(
                f"a buffer of {name!r} would start from elements that {name!r} does not load, since it was made "
                f"before {ref.instruction.id!r} was cut into chunks. Call chunk_iname before or after both buffers."
            )


@transform
def buffer_array(
    kernel: KernelIR,
    var_name: str,
    buffer_inames: Names,
    init_expression: str | None = None,
    store_expression: str | None = None,
    within: str | None = None,
    default_tag: LoopTag = "l.auto",
    temporary_scope: AddressSpaceLike = None,
    fetch_bounding_box: bool = False,
    outer_inames: Names = None,
) -> KernelIR:
    """Read and write a tile of an array in a temporary, while the loops `buffer_inames` run.

    for i_outer:                       for i_outer:
        for k, i_inner:            ->      for c_init_0: c_buf[c_init_0] = c[16*i_outer + c_init_0]
            c[i] = c[i] + a[k,i]           for k, i_inner: c_buf[i_inner] = c_buf[i_inner] + a[k,i]
                                           for c_store_0: c[16*i_outer + c_store_0] = c_buf[c_store_0]

    `init_expression="0", store_expression="base+buffer"`, and their like for products, are
    accepted where every access is such an update. The buffer then starts from the array
    all the same, so that no sum is regrouped. Any other `init_expression` must never be read.
    Given `outer_inames`, the buffer is filled and stored in those loops, and in no others that nest around them.
    """
    var_name, index_of = array_finder(var_name)
    require_array(kernel, var_name)
    require_stageable(kernel, var_name)
    sweep, pinned = name_list(buffer_inames), name_list(outer_inames)
    kernel.require_loops((*sweep, *pinned))
    ids = select(kernel, within) - {i.id for i in kernel.instructions if i.staged == var_name}
    for i in kernel.instructions:
        if i.id in ids and var_name in i.targets and not i.target:
            raise KernelgenError(f"{i.id!r} writes {var_name!r} in a call or in C text, which cannot go to a buffer")
    reads = find_uses(kernel, within, index_of, var_name)
    writes = [
        Use(i, AccessScope(i.loops, i.domain, i.predicates), parts(expand_rules(i.assignee))[1])
        for i in kernel.instructions
        if i.id in ids and i.target == var_name
    ]
    if not reads and not writes:
        raise KernelgenError(f"no selected instruction of kernel {kernel.name!r} uses {var_name!r}")
    _require_old_values(kernel, var_name, writes)
    uses = reads + writes
    initial_role = _initial_role(kernel, var_name, uses, init_expression, store_expression)
    name = new_name(kernel, None, f"{var_name}_buf")
    anew = _private_loops(kernel, var_name, uses[0].instruction).union(pinned)
    tile = Tile(kernel, name, uses, sweep, {var_name}, anew, is_buffer=True, is_placed=outer_inames is not None)
    fresh_id = kernel.id_generator()

    def copy(role: Role, action: str, served: list[Use], bounding_box: bool) -> list[Instruction]:
        if not served:
            return []
        loops = loop_names(tile, [None] * len(tile.axes), [f"{var_name}_{action}_{axis}" for axis in tile.axes])
        value = 0 if role is Role.FILL else access(var_name, tile.coordinates(loops))
        return [tile.copy(fresh_id(f"{action}_{var_name}"), role, value, loops, served, bounding_box)]

    # A write that may not happen, or that sets one field, needs the old value too.
    loaded = reads + [write for write in writes if write.scope.conditions or write.instruction.fields]
    before = copy(initial_role, "init", loaded, fetch_bounding_box)
    after = copy(Role.STORE, "store", writes, bounding_box=False)
    targets = {write.instruction.id: tile.element_at(write.coordinates) for write in writes}
    edited = [replace(i, assignee=targets[i.id]) if i.id in targets else i for i in redirect_uses(tile, index_of)]
    temporary = replace(tile.temporary(), typed_like=var_name, address_space=to_address_space(temporary_scope))
    buffered = tile.surround(edited, before, after).with_temporaries(temporary)
    return with_tags(buffered, dict.fromkeys(sorted(buffered.all_inames() - kernel.all_inames()), default_tag))
