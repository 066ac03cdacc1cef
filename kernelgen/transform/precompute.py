"""Computing or fetching a tile ahead of the loops that use it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Scope, rewrite_reads
from kernelgen.errors import IllegalTransformError, KernelgenError, unknown
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import Temporary, to_address_space
from kernelgen.ir.expr import (
    Expr,
    Reduction,
    RuleUse,
    access,
    as_index,
    expand_rules,
    is_access,
    mentioned,
    parts,
    variables,
    walk,
)
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.match import select
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.printing import show
from kernelgen.ir.reindex import substitute_everywhere
from kernelgen.signatures import name_list
from kernelgen.transform.recording import new_name, transform
from kernelgen.transform.staging import Tile, Use, stageable
from kernelgen.transform.tagging import with_tags

# A node's coordinates, if it is one of the uses.
Finder = Callable[[Expr], tuple[Expr, ...] | None]


def find_uses(kernel: Kernel, ids: Container[str], find: Finder) -> list[Use]:
    uses = []
    for instruction in kernel.instructions:

        def record(node: Expr, scope: Scope, instruction: Instruction = instruction) -> Expr | None:
            if (coordinates := find(node)) is None:
                return None
            uses.append(Use(instruction, scope, tuple(map(scope.resolve, coordinates))))
            return node

        if instruction.id in ids:
            rewrite_reads(instruction, kernel.integers, record)
    return uses


def redirect_uses(tile: Tile, find: Finder) -> list[Instruction]:
    def redirect(node: Expr, scope: Scope) -> Expr | None:
        coordinates = find(node)
        return None if coordinates is None else tile.element_at([expand_rules(c) for c in coordinates])

    users = {use.instruction for use in tile.uses}
    return [rewrite_reads(i, tile.kernel.integers, redirect) if i in users else i for i in tile.kernel.instructions]


def loop_names(tile: Tile, wanted: Sequence[str | None], stems: Sequence[str]) -> list[str]:
    """A loop for each axis of a tile. One that the user names may exist already, and is then shared."""
    kernel = tile.kernel
    fresh = kernel.name_generator()
    fresh.add_names({tile.name, *filter(None, wanted)}, conflicting_ok=True)
    names: list[str] = []
    for name, stem in zip(wanted, stems, strict=True):
        if name in (*tile.outer, *names) or (name and name not in kernel.all_inames()):
            new_name(kernel.with_temporaries(*map(Temporary, (tile.name, *names))), name, "")
        names.append(name or fresh(stem))
    return names


def _stage(
    tile: Tile,
    find: Finder,
    value: Callable[[tuple[Expr, ...]], Expr],
    loops: Sequence[str],
    key: str,
    temporary: Temporary,
    bounding_box: bool,
) -> Kernel:
    kernel = tile.kernel
    load = tile.copy(key, Role.LOAD, value(tile.coordinates(loops)), loops, tile.uses, bounding_box)
    nodes = walk(expand_rules(load.expression))
    indirect = [
        n
        for n in nodes
        if isinstance(n, p.Subscript) and not all(is_affine(i, {*kernel.integers, *loops}) for i in n.index_tuple)
    ]
    if indirect and (bounding_box or any(use.scope.conditions for use in tile.uses)):
        raise IllegalTransformError(
            f"{tile.name!r} would read {show(indirect[0])} where the kernel does not, "
            "and that index may be out of bounds"
        )
    return tile.surround(redirect_uses(tile, find), [load]).with_temporaries(temporary)


def _instruction_id(kernel: Kernel, wanted: str | None, stem: str) -> str:
    if wanted in kernel.id_to_insn:
        raise KernelgenError(f"the id {wanted!r} is in use already")
    return wanted or kernel.id_generator()(stem)


@transform
def add_prefetch(
    kernel: Kernel,
    var_name: str,
    sweep_inames: Any = None,
    dim_arg_names: Any = None,
    default_tag: str | None = None,
    *,
    temporary_name: str | None = None,
    temporary_address_space: Any = None,
    fetch_bounding_box: bool = False,
    fetch_outer_inames: Any = None,
    prefetch_insn_id: str | None = None,
    within: str | None = None,
    layout: str = "array",
) -> Kernel:
    """Copy what the loops `sweep_inames` read of an array to a temporary, and read it from there.

    for i_outer:                       for i_outer:
        for i_inner:               ->      for a_dim_0: a_fetch[a_dim_0] = a[16*i_outer + a_dim_0]
            b[i] = a[i] + a[i+1]           for i_inner: b[i] = a_fetch[i_inner] + a_fetch[i_inner+1]

    Writes are not redirected. The temporary has the array's axes, less those on which the
    tile is one element thick. With `layout="loops"` it has one axis for each swept loop
    instead, in the order given, which packs an operand in the order in which it is used.
    The copy's loops are `a_dim_0`, `a_dim_1` and so on, and are tagged `default_tag`.
    """
    if var_name not in kernel.arrays:
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('array', var_name, kernel.arrays)}")
    if layout not in ("array", "loops"):
        raise KernelgenError(unknown("layout", layout, ("array", "loops")))
    stageable(kernel, var_name)
    sweep, pinned = name_list(sweep_inames), name_list(fetch_outer_inames)
    kernel.require_loops((*sweep, *pinned))
    ids = select(kernel, within) - {i.id for i in kernel.instructions if i.staged == var_name}

    def index_of(node: Expr) -> tuple[Expr, ...] | None:
        return parts(node)[1] if is_access(node) and parts(node)[0] == var_name else None

    uses = find_uses(kernel, ids, index_of)
    if not uses:
        raise KernelgenError(f"no selected instruction of kernel {kernel.name!r} reads {var_name!r}")
    name = new_name(kernel, temporary_name, f"{var_name}_fetch")
    source = kernel.temporary_variables.get(var_name)
    hidden = source.instance_axes if source else 0
    index = uses[0].coordinates

    def swept_loops(node: Expr) -> tuple[Expr, ...] | None:
        return None if index_of(node) is None else tuple(map(p.Variable, sweep))

    def fetched(coordinates: tuple[Expr, ...]) -> Expr:
        if layout == "array":
            return access(var_name, coordinates)
        return substitute_everywhere(access(var_name, index), dict(zip(sweep, coordinates, strict=True)))

    find, outer = index_of, set(pinned)
    if layout == "loops":
        if any(use.coordinates != index or not set(sweep) <= set(use.scope.loops) for use in uses):
            raise KernelgenError(
                f"layout='loops' needs all reads of {var_name!r} to have one index, inside all swept loops"
            )
        find, hidden = swept_loops, 0
        outer |= variables(*index) & kernel.all_inames() - set(sweep)
        uses = find_uses(kernel, ids, find)
    tile = Tile(kernel, name, uses, sweep, {var_name, *mentioned(*index)}, outer)
    rank = len(uses[0].coordinates) - hidden
    wanted = name_list(dim_arg_names) or (None,) * rank
    if len(wanted) != rank:
        raise KernelgenError(f"dim_arg_names needs {rank} names for {var_name!r}, not {len(wanted)}")
    loops = loop_names(
        tile,
        [wanted[axis - hidden] if axis >= hidden else None for axis in tile.axes],
        [f"{var_name}_dim_{max(axis - hidden, 0)}" for axis in tile.axes],
    )
    temporary = replace(tile.temporary(), typed_like=var_name, address_space=to_address_space(temporary_address_space))
    key = _instruction_id(kernel, prefetch_insn_id, f"{var_name}_fetch_rule")
    staged = _stage(tile, find, fetched, loops, key, temporary, fetch_bounding_box)
    return with_tags(staged, {loop: default_tag for loop in loops if loop not in kernel.all_inames()})


@transform
def precompute(
    kernel: Kernel,
    subst_use: str,
    sweep_inames: Any = None,
    *,
    within: str | None = None,
    storage_axes: Any = None,
    temporary_name: str | None = None,
    precompute_inames: Any = None,
    precompute_outer_inames: Any = None,
    storage_axis_to_tag: Mapping[str, str] | None = None,
    default_tag: str | None = None,
    dtype: Any = None,
    fetch_bounding_box: bool = False,
    temporary_address_space: Any = None,
    compute_insn_id: str | None = None,
) -> Kernel:
    """Evaluate a rule for all that the loops `sweep_inames` need of it, and keep the values.

    f(x) := exp(a[x])                  for x: f_0[x] = exp(a[x])
    for i: b[i] = f(i) + f(i+1)    ->  for i: b[i] = f_0[i] + f_0[i+1]

    The temporary has an axis for each swept loop that the rule uses directly, then one for
    each parameter; `storage_axes` gives another order. The loops over them are named after
    them, or by `precompute_inames`. A `dtype` must be the one that the rule has anyway.
    """
    if subst_use not in kernel.rules:
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('rule', subst_use, kernel.rules)}")
    sweep, pinned = name_list(sweep_inames), name_list(precompute_outer_inames)
    kernel.require_loops((*sweep, *pinned))
    ids = select(kernel, within)
    found: list[RuleUse] = []

    def collect(node: Expr) -> tuple[Expr, ...] | None:
        if not isinstance(node, RuleUse) or node.name != subst_use:
            return None
        found.append(node)
        return ()

    if not find_uses(kernel, ids, collect):
        raise KernelgenError(f"no selected instruction of kernel {kernel.name!r} uses the rule {subst_use!r}")
    rule = found[0]
    if any(use.body != rule.body for use in found):
        raise KernelgenError(f"transforms have made the uses of {subst_use!r} differ; pick alike ones with within=")
    reductions = [node for node in walk(rule.body) if isinstance(node, Reduction)]
    free = variables(rule.body).union(*(node.domain.names for node in reductions)) & kernel.all_inames()
    free -= {loop for node in reductions for loop in node.loops}
    axes = {**{loop: loop for loop in sweep if loop in free}, **{show(p.Variable(f)): f for f in rule.formals}}
    axes |= {f"{loop} ": loop for loop in sweep if loop in free and axes[loop] != loop}
    for axis in name_list(storage_axes):
        if axis not in axes:
            raise KernelgenError(unknown("storage axis", axis, axes))
    axes = {axis: axes[axis] for axis in (*name_list(storage_axes), *axes)}

    def find(node: Expr) -> tuple[Expr, ...] | None:
        if not isinstance(node, RuleUse) or node.name != subst_use:
            return None
        arguments = dict(zip(node.formals, node.arguments, strict=True))
        return tuple(arguments.get(name, p.Variable(name)) for name in axes.values())

    def computed(coordinates: tuple[Expr, ...]) -> Expr:
        return substitute_everywhere(rule.body, dict(zip(axes.values(), map(as_index, coordinates), strict=True)))

    name = new_name(kernel, temporary_name, subst_use)
    tile = Tile(
        kernel, name, find_uses(kernel, ids, find), sweep, mentioned(rule.body), {*pinned, *free.difference(sweep)}
    )
    stems = [list(axes)[axis].strip() for axis in tile.axes]
    wanted = [*name_list(precompute_inames), *[None] * len(stems)][: len(stems)]
    loops = loop_names(tile, wanted, stems)
    temporary = replace(
        tile.temporary(),
        type=None if dtype is None else NumType(to_dtype(dtype, repr(name))),
        address_space=to_address_space(temporary_address_space),
    )
    key = _instruction_id(kernel, compute_insn_id, subst_use)
    staged = _stage(tile, find, computed, loops, key, temporary, fetch_bounding_box)
    tags = {n: (storage_axis_to_tag or {}).get(stem, default_tag) for n, stem in zip(loops, stems, strict=True)}
    return with_tags(staged, {loop: tag for loop, tag in tags.items() if loop not in kernel.all_inames()})
