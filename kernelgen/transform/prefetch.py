"""Fetching a tile of an array ahead of the loops that read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import (
    SWEPT,
    Expr,
    access,
    mentioned,
    variables,
)
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.reindex import substitute_everywhere
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import AddressSpaceLike, ExprLike, Names, require_array, transform
from kernelgen.transform.staging import Tile, Use, require_stageable
from kernelgen.transform.tagging import LoopTag, with_tags
from kernelgen.transform.uses import (
    array_finder,
    find_uses,
    instruction_id,
    load_tile,
    loop_names,
    tile_name,
    tile_space,
)

# Text such as "e,:,:", or one entry for each axis.
Footprint = str | tuple[ExprLike | slice, ...]


def _loops_of_whole_axes(uses: Sequence[Use], subscript: Footprint, kernel: KernelIR) -> tuple[str, ...]:
    """Return the loops to sweep so that the axes marked `:` in a subscript are fetched whole."""
    entries = subscript.split(",") if isinstance(subscript, str) else subscript
    marks = [isinstance(entry, (slice, p.Slice)) or ":" in str(entry) for entry in entries]
    if len(marks) != len(uses[0].coordinates):
        raise KernelgenError(f"the subscript [{subscript}] does not have one entry for each axis")
    moving = variables(
        *(index for use in uses for index, is_whole in zip(use.coordinates, marks, strict=True) if is_whole)
    )
    return tuple(sorted(moving & kernel.all_inames()))


def _uses_along_sweep(uses: Sequence[Use], sweep: Sequence[str], kernel: KernelIR) -> list[Use]:
    """Return the reads that make one tile. In `x[i] - x[j]`, swept over j, that leaves out x[i]."""
    loops = [frozenset(variables(*use.coordinates) & kernel.all_inames()) for use in uses]
    most_swept = max(loops, key=lambda names: len(names.intersection(sweep)))
    return [
        use
        for use, names in zip(uses, loops, strict=True)
        if names.difference(sweep) <= most_swept or names.intersection(sweep) >= most_swept.intersection(sweep)
    ]


def _require_packable(uses: Sequence[Use], sweep: Sequence[str], var_name: str) -> None:
    """Raise unless the reads can be copied with one axis for each swept loop."""
    index = uses[0].coordinates
    if any(use.coordinates != index or not set(sweep) <= set(use.scope.loops) for use in uses):
        raise KernelgenError(
            f"layout='loops' needs all reads of {var_name!r} to have one index, inside all swept loops"
        )
    if not variables(*index).isdisjoint(SWEPT):
        raise KernelgenError(f"layout='loops' cannot copy what a call takes of {var_name!r}; inline it first")


@transform
def add_prefetch(
    kernel: KernelIR,
    var_name: str,
    sweep_inames: Names = None,
    dim_arg_names: Names = None,
    default_tag: LoopTag = None,
    rule_name: str | None = None,
    temporary_name: str | None = None,
    temporary_address_space: AddressSpaceLike = None,
    temporary_scope: AddressSpaceLike = None,
    footprint_subscripts: Footprint | list[Footprint] | None = None,
    fetch_bounding_box: bool = False,
    fetch_outer_inames: Names = None,
    prefetch_insn_id: str | None = None,
    within: str | None = None,
    layout: str = "array",
) -> KernelIR:
    """Copy what the loops `sweep_inames` read of an array to a temporary, and read it from there.

    for i_outer:                       for i_outer:
        for i_inner:               ->      for a_dim_0: a_fetch[a_dim_0] = a[16*i_outer + a_dim_0]
            b[i] = a[i] + a[i+1]           for i_inner: b[i] = a_fetch[i_inner] + a_fetch[i_inner+1]

    `"u$tag"` for the name picks the reads so tagged. `"u[e,:,:]"`, or `footprint_subscripts`, also
    sweeps the loops that index the axes marked `:`. Writes are not
    redirected, nor are reads that follow other loops instead of the swept ones. The temporary
    has the array's axes, less those on which the tile is one element thick. With
    `layout="loops"` it has one axis for each swept loop instead, in the order given, which
    packs an operand in the order in which it is used. Only the reads that follow all those loops are then
    taken, and with `fetch_outer_inames` the copy is not made anew in other loops that write the array.
    The copy's loops are `a_dim_0`, `a_dim_1` and so on, and are tagged `default_tag`.
    """
    var_name, _, subscript = (part.strip() for part in var_name.strip().removesuffix("]").partition("["))
    stem = var_name.replace("$", "_")
    var_name, index_of = array_finder(var_name)
    array = require_array(kernel, var_name)
    if layout not in ("array", "loops"):
        raise KernelgenError(unknown("layout", layout, ("array", "loops")))
    require_stageable(kernel, var_name)
    sweep, pinned = name_list(sweep_inames), name_list(fetch_outer_inames)
    kernel.require_loops((*sweep, *pinned))

    uses = find_uses(kernel, within, index_of, var_name)
    if not uses:
        raise KernelgenError(f"no selected instruction of kernel {kernel.name!r} reads {var_name!r}")
    footprints = (
        [footprint_subscripts] if isinstance(footprint_subscripts, (str, tuple)) else footprint_subscripts or ()
    )
    for footprint in filter(None, (subscript, *footprints)):
        sweep = tuple(dict.fromkeys((*sweep, *_loops_of_whole_axes(uses, footprint, kernel))))
    if layout == "array":
        uses = _uses_along_sweep(uses, sweep, kernel)
    else:
        uses = [use for use in uses if variables(*use.coordinates) >= set(sweep)] or uses

    name = tile_name(kernel, temporary_name, f"{stem}_fetch")
    instance_axes = array.instance_axes
    index, nodes = uses[0].coordinates, {use.node for use in uses}

    def swept_loops(node: Expr) -> tuple[Expr, ...] | None:
        return tuple(map(p.Variable, sweep)) if index_of(node) is not None and node in nodes else None

    def fetched(coordinates: tuple[Expr, ...]) -> Expr:
        if layout == "array":
            return access(var_name, coordinates)
        return substitute_everywhere(access(var_name, index), dict(zip(sweep, coordinates, strict=True)))

    find, outer = index_of, set(pinned)
    if layout == "loops":
        _require_packable(uses, sweep, var_name)
        find, instance_axes = swept_loops, 0
        outer |= variables(*index) & kernel.all_inames() - set(sweep)
        uses = [replace(use, coordinates=tuple(map(p.Variable, sweep))) for use in uses]
    tile = Tile(
        kernel,
        name,
        uses,
        sweep,
        {var_name, *mentioned(*index)},
        outer,
        is_placed=layout == "loops" and fetch_outer_inames is not None,
    )

    rank = len(uses[0].coordinates) - instance_axes
    axis_names = array.axis_names if array.axis_names and layout == "array" else range(max(rank, 1))
    wanted = name_list(dim_arg_names) or (None,) * rank
    if len(wanted) != rank:
        raise KernelgenError(f"dim_arg_names needs {rank} names for {var_name!r}, not {len(wanted)}")
    loops = loop_names(
        tile,
        [wanted[axis - instance_axes] if axis >= instance_axes else None for axis in tile.axes],
        [f"{stem}_dim_{axis_names[max(axis - instance_axes, 0)]}" for axis in tile.axes],
    )
    given_space = temporary_scope if temporary_address_space is None else temporary_address_space
    space = tile_space(kernel, temporary_name, given_space)
    temporary = replace(tile.temporary(), typed_like=var_name, address_space=space)
    key = instruction_id(kernel, prefetch_insn_id, rule_name or f"{stem}_fetch_rule")
    staged = load_tile(tile, find, fetched, loops, key, temporary, fetch_bounding_box)
    return with_tags(staged, {loop: default_tag for loop in loops if loop not in kernel.all_inames()})
