"""Computing a tile of a rule's values ahead of the loops that use them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import (
    Expr,
    RuleUse,
    as_index,
    mentioned,
    reduced_loops,
    reductions_in,
    variables,
)
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.printing import show
from kernelgen.ir.reindex import detached, substitute_everywhere
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import AddressSpaceLike, DTypeLike, ExprLike, Names, transform
from kernelgen.transform.staging import Tile, Use
from kernelgen.transform.tagging import LoopTag, with_tags
from kernelgen.transform.uses import find_uses, instruction_id, load_tile, loop_names, tile_name, tile_space


def _parse_uses(kernel: KernelIR, subst_use: object) -> tuple[str, list[set[str]]]:
    """Return the rule that some uses name, and each use's tags.

    A use such as "f(i)" stands for its rule, and "f$tag" for the uses so tagged.
    """
    given = subst_use if isinstance(subst_use, (tuple, list)) and subst_use else [subst_use]
    words = [str(use).partition("(")[0].replace(" ", "").split("$") for use in given]
    rule_name, *others = {name for name, *_ in words}
    if others:
        raise KernelgenError("precompute takes the uses of one rule at a time")
    if rule_name not in kernel.rules:
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('rule', rule_name, kernel.rules)}")
    return rule_name, [set(tags) for _, *tags in words]


def _common_rule(kernel: KernelIR, rule_name: str, uses: Sequence[Use]) -> RuleUse:
    """Return the first use of a rule, after checking that all uses have the same body."""
    nodes = [detached(use.node, use.scope.domain) for use in uses if use.node is not None]
    rules = [node for node in nodes if isinstance(node, RuleUse)]
    if not rules:
        raise KernelgenError(f"no selected instruction of kernel {kernel.name!r} uses the rule {rule_name!r}")
    if any(rule.body != rules[0].body for rule in rules):
        raise KernelgenError(f"transforms have made the uses of {rule_name!r} differ; pick alike ones with within=")
    return rules[0]


def _free_loops(kernel: KernelIR, body: Expr) -> set[str]:
    """Return the loops that a rule's body uses directly, other than those of its own reductions."""
    used = variables(body).union(*(node.domain.names for node in reductions_in(body))) & kernel.all_inames()
    return used - reduced_loops(body)


def _storage_axes(rule: RuleUse, swept: Sequence[str], first: Sequence[str]) -> dict[str, str]:
    """Map the name of each axis of the temporary to the loop or formal that it stores, those in `first` first."""
    axes = {loop: loop for loop in swept} | {show(p.Variable(formal)): formal for formal in rule.formals}
    # A trailing space tells a loop from a parameter of the same name.
    axes |= {f"{loop} ": loop for loop in swept if axes[loop] != loop}
    for axis in first:
        if axis not in axes:
            raise KernelgenError(unknown("storage axis", axis, axes))
    return {axis: axes[axis] for axis in (*first, *axes)}


@transform
def precompute(
    kernel: KernelIR,
    subst_use: ExprLike | Sequence[ExprLike],
    sweep_inames: Names = None,
    *,
    within: str | None = None,
    storage_axes: Names = None,
    temporary_name: str | None = None,
    precompute_inames: Names = None,
    precompute_outer_inames: Names = None,
    storage_axis_to_tag: Mapping[str, LoopTag] | None = None,
    default_tag: LoopTag = None,
    dtype: DTypeLike = None,
    fetch_bounding_box: bool = False,
    temporary_address_space: AddressSpaceLike = None,
    compute_insn_id: str | None = None,
) -> KernelIR:
    """Compute the values of a rule that the loops `sweep_inames` need, and keep them in a temporary.

    f(x) := exp(a[x])                  for x: f_0[x] = exp(a[x])
    for i: b[i] = f(i) + f(i+1)    ->  for i: b[i] = f_0[i] + f_0[i+1]

    The temporary has an axis for each swept loop that the rule uses directly, then one for
    each parameter; `storage_axes` gives another order. The loops over them are named after
    them, or by `precompute_inames`. A `dtype` must be the one that the rule has anyway.
    """
    rule_name, tag_sets = _parse_uses(kernel, subst_use)
    sweep, pinned = name_list(sweep_inames), name_list(precompute_outer_inames)
    kernel.require_loops((*sweep, *pinned))

    def is_selected(node: Expr) -> bool:
        return isinstance(node, RuleUse) and node.name == rule_name and any(node.tags >= tags for tags in tag_sets)

    rule = _common_rule(kernel, rule_name, find_uses(kernel, within, lambda node: () if is_selected(node) else None))
    free = _free_loops(kernel, rule.body)
    axes = _storage_axes(rule, [loop for loop in sweep if loop in free], name_list(storage_axes))

    def find(node: Expr) -> tuple[Expr, ...] | None:
        if not (isinstance(node, RuleUse) and is_selected(node)):
            return None
        arguments = dict(zip(node.formals, node.arguments, strict=True))
        return tuple(arguments.get(name, p.Variable(name)) for name in axes.values())

    def computed(coordinates: tuple[Expr, ...]) -> Expr:
        return substitute_everywhere(rule.body, dict(zip(axes.values(), map(as_index, coordinates), strict=True)))

    name = tile_name(kernel, temporary_name, rule_name)
    uses = find_uses(kernel, within, find)
    tile = Tile(kernel, name, uses, sweep, mentioned(rule.body), {*pinned, *free.difference(sweep)})
    stems = [list(axes)[axis].strip() for axis in tile.axes]
    wanted = [*name_list(precompute_inames), *[None] * len(stems)][: len(stems)]
    loops = loop_names(tile, wanted, stems)
    temporary = replace(
        tile.temporary(),
        type=None if dtype is None else NumType(to_dtype(dtype, repr(name))),
        address_space=tile_space(kernel, temporary_name, temporary_address_space),
    )
    key = instruction_id(kernel, compute_insn_id, rule_name)
    staged = load_tile(tile, find, computed, loops, key, temporary, fetch_bounding_box)
    tags = {loop: (storage_axis_to_tag or {}).get(stem, default_tag) for loop, stem in zip(loops, stems, strict=True)}
    return with_tags(staged, {loop: tag for loop, tag in tags.items() if loop not in kernel.all_inames()})
