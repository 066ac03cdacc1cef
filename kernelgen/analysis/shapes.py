"""Shape inference: the extents that a kernel's accesses imply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, element, refs_by_variable
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import ArrayArgument, ArrayVariable
from kernelgen.ir.expr import Expr, has_any
from kernelgen.ir.isl_ast import greatest
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, terms
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region

A = TypeVar("A", bound=ArrayVariable)


def _without_gaps(indices: Region, name: str) -> Region:
    """Return a superset of a set of indices that has no strides, and is convex if that leaves it bounded."""
    hull = indices.relaxed().hull()
    return hull if hull.is_bounded([name]) else indices.relaxed()


def _period(kernel: KernelIR, index: Expr) -> Expr | None:
    """Return `n` for an index `... % n`, where `n` is affine in the parameters."""
    if isinstance(index, p.Remainder) and is_affine(index.denominator, kernel.parameters):
        return index.denominator
    return None


def _extent(kernel: KernelIR, refs: Sequence[Ref], axis: int) -> tuple[Expr | None, int | None]:
    """Return an axis's extent and its slack: by how much an array may exceed it and still be what was meant.

    The extent is None if the accesses do not give one, and the slack is None if it has no limit.
    """
    name = element(axis)
    direct = {ref.cells: ref for ref in refs if ref.is_known[axis]}
    if not direct:
        periods = {_period(kernel, ref.index[axis]) for ref in refs}
        return (periods.pop(), 0) if len(periods) == 1 and None not in periods else (None, None)
    index_sets = list(dict.fromkeys(cells.shadow(cells.names - kernel.parameters - {name}) for cells in direct))
    index_sets = [_without_gaps(indices, name) & kernel.assumed.relaxed() for indices in index_sets]
    # Sizes that empty some loops would only add special cases to the formula.
    ordinary = Region.intersection(indices.without([name]) for indices in index_sets)
    indices = Region.union(index_sets)
    if indices.is_empty:
        return 0, None
    extent = add(greatest(indices, name, None if ordinary.is_empty else ordinary), 1)
    if has_any(extent, (p.Min, p.Max, p.If, p.FloorDiv)):
        return extent, None
    if all(isinstance(ref.index[axis], int) for ref in direct.values()):
        return extent, None
    coefficients = (c for ref in direct.values() for term, c in terms(ref.index[axis]).items() if term != 1)
    step = max(map(abs, coefficients), default=1)
    margin = indices.extremes(name)[0] or 0
    return extent, max(margin, step - 1, -terms(extent).get(1, 0))


def _is_declared_open(array: ArrayVariable, axis: int) -> bool:
    """Return whether an axis may have any length. Before inference, a `slack` of (None,) says so of all axes."""
    return isinstance(array, ArrayArgument) and (None,) in (array.slack, array.slack[axis : axis + 1])


def _with_shape(kernel: KernelIR, array: A) -> A:
    """Check that an array's accesses and layout agree on its rank, and infer its missing extents."""
    refs = refs_by_variable(kernel).get(array.name, [])
    if array.shape is not None and (array.shape_is_inferred or array.instance_axes):
        return array
    rank = len(array.shape) if array.shape is not None else len(refs[0].index) if refs else 0
    for ref in refs:
        if len(ref.index) != rank:
            raise KernelgenError(
                f"{array.name!r} has {rank} axes, but {show(kernel.declared(ref.expr))} gives {len(ref.index)} indices",
                ref.place,
            )
    for layout in (array.order, array.strides):
        if isinstance(layout, tuple) and len(layout) != rank:
            raise KernelgenError(f"{array.name!r} has {rank} axes, but its layout describes {len(layout)}")
    shape = list(array.shape or [None] * rank)
    slack: list[int | None] = [0] * rank
    for axis in range(rank):
        if shape[axis] is None:
            shape[axis], slack[axis] = _extent(kernel, refs, axis)
            if _is_declared_open(array, axis) or not all(ref.is_known[axis] for ref in refs):
                slack[axis] = None
    shaped = replace(array, shape=tuple(shape), shape_is_inferred=tuple(shape) != array.shape)
    return replace(shaped, slack=tuple(slack)) if isinstance(shaped, ArrayArgument) else shaped


def infer_shapes(kernel: KernelIR) -> KernelIR:
    """Fill in the extents that were not declared, where the affine accesses give them."""
    return replace(
        kernel,
        args=tuple(_with_shape(kernel, arg) if isinstance(arg, ArrayArgument) else arg for arg in kernel.args),
        temporary_variables={name: _with_shape(kernel, t) for name, t in kernel.temporary_variables.items()},
    )
