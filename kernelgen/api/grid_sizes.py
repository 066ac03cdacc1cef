"""The numbers of groups and lanes that a kernel's tagged loops need, for `get_grid_size_upper_bounds`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import islpy as isl
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr, Minus, Negative, map_children
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference, simplify
from kernelgen.ir.tags import TagKind
from kernelgen.legality.plan import Plan, unchecked_plan
from kernelgen.legality.violations import Violation
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.transform.loops import iterations_in

T = TypeVar("T")
# The sizes for groups and those for lanes, each by axis.
Grid: TypeAlias = tuple[tuple[T, ...] | dict[int, T], ...]


def _length(plan: Plan, loop: str) -> Expr:
    """Return the length of a range that holds all values of a loop, as a function of the parameters."""
    if loop in plan.extents and (size := plan.extents[loop].size) is not None:
        return size
    kernel = plan.kernel
    iterations = Region.union(iterations_in(kernel, [loop])) & kernel.assumed
    values = iterations.without(kernel.all_inames() - {loop})
    if not values.is_bounded([loop]):
        raise KernelgenError(f"the length of loop {loop!r} is read from an array, so the grid has no upper bound")
    return 0 if values.is_empty else add(difference(greatest(values, loop), least(values, loop)), 1)


def _lengths_by_axis(plan: Plan, kind: TagKind) -> dict[int, Expr]:
    """Return the greatest length of the loops on each axis of groups, or of lanes."""
    lengths = defaultdict(list)
    for loop, tag in plan.kernel.iname_tags.items():
        if tag.kind is kind and loop in plan.kernel.all_inames():
            lengths[tag.number or 0].append(_length(plan, loop))
    return {axis: simplify(p.Max(tuple(found))) for axis, found in sorted(lengths.items())}


def upper_bounds(kernel: KernelIR, convert: Callable[[Expr, KernelIR], T], as_dicts: bool) -> Grid[T]:
    """Return the sizes of the grid in the form that `convert` gives. In a tuple, an unused axis has the size 1."""
    grid: list[tuple[T, ...] | dict[int, T]] = []
    with budget("the size of the grid"):
        try:
            plan = unchecked_plan(kernel)
        except Violation as violation:
            raise KernelgenError(f"kernel {kernel.name!r} has no grid, since it is refused\n{violation}") from None
        for kind in (TagKind.GROUP, TagKind.LANE):
            lengths = _lengths_by_axis(plan, kind)
            axes = lengths if as_dicts else range(max(lengths, default=-1) + 1)
            sizes = {axis: convert(lengths.get(axis, 1), kernel) for axis in axes}
            grid.append(sizes if as_dicts else tuple(sizes.values()))
    return tuple(grid)


def as_isl_function(size: Expr, kernel: KernelIR) -> isl.PwAff:
    """Return a size as a function of all the kernel's parameters, in isl's default context."""
    function = equal([("'size", size)]).over(["'size"]).dim_max(0).coalesce()
    parameters = isl.Space.create_from_names(isl.DEFAULT_CONTEXT, set=[], params=sorted(kernel.parameters)).params()
    return isl.PwAff(str(function)).align_params(parameters)


def as_pymbolic(size: Expr, kernel: KernelIR) -> Expr:
    """Return a size with none but pymbolic's own nodes, so that pymbolic can evaluate it."""
    if isinstance(size, (Minus, Negative)):
        negated = as_pymbolic(size.child, kernel)
        return -negated if isinstance(negated, int) else p.Product((-1, negated))
    return map_children(size, lambda child: as_pymbolic(child, kernel))
