"""Bounding boxes: the smallest window that holds a dimension's values in each iteration of the outer loops."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.errors import UnprovenLimit
from kernelgen.ir.affine import bound_from, equal
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.linear import add, difference
from kernelgen.polyhedra.region import Region, parse_region

_OFFSET = "'offset"
# An assumption such as `n <= 2**20` says nothing of the usual n, so no window takes its size from one this loose.
_LOOSE_BOUND = 2**19
_UNBOUNDED = (
    "A temporary would need an element for each iteration of a loop that only data bounds. "
    "Split that loop and sweep the inner one, or give its domain a bound in the parameters too."
)


@dataclass(frozen=True)
class Window:
    """The range `base <= value < base + size`. The base may depend on outer loops, the size only on parameters."""

    base: Expr
    size: Expr


class Unbounded(UnprovenLimit):
    """A window's size would depend on data."""


def _lower_bounds(region: Region, name: str) -> list[Expr]:
    """Return candidates for a window's base: 0 and the lower bounds on `name`, fewest variables first."""
    bounds = [bound_from(constraint, name, 1) for constraint in region.constraints if constraint.bounds(name, 1)]
    return sorted(dict.fromkeys([0, *bounds]), key=lambda bound: len(variables(bound)))


def _without_loose_bounds(region: Region, parameters: Collection[str]) -> Region:
    greatest_values = {name: region.extremes(name)[1] or 0 for name in sorted(region.names.intersection(parameters))}
    loose = [parse_region(f"$0 <= {most}", (name,)) for name, most in greatest_values.items() if most >= _LOOSE_BOUND]
    return region.given(Region.intersection(loose)) if loose else region


def window(region: Region, name: str, outer: Collection[str], parameters: Collection[str]) -> Window:
    """Return a window on the values of `name` for fixed `outer` loops and parameters, of constant size if possible."""
    region = region.shadow(region.names - {name, *outer, *parameters})
    if region.is_empty:
        return Window(0, 1)
    if not region.is_bounded([name]):
        raise Unbounded(_UNBOUNDED)
    region = _without_loose_bounds(region, parameters)
    bases_by_size: dict[int, Expr] = {}
    other_bases = []
    for bound in _lower_bounds(region, name):
        low, high = _offsets(region, name, bound).extremes(_OFFSET)
        if (
            low is not None
            and high is not None
            and (high - low < 2 * _LOOSE_BOUND or not region.names & set(parameters))
        ):
            bases_by_size.setdefault(high - low + 1, add(bound, low))
        elif low is not None:
            other_bases.append(add(bound, low))
    if bases_by_size:
        size = min(bases_by_size)
        return Window(bases_by_size[size], size)
    return _parametric_window(region, name, outer, other_bases)


def _parametric_window(region: Region, name: str, outer: Collection[str], bases: list[Expr]) -> Window:
    """Return the narrowest window that starts at one of `bases`. Without any, it spans all outer iterations."""
    if not bases:
        if not region.bounds_loop(name, outer):
            raise Unbounded(_UNBOUNDED)
        bases = [least(region.shadow(outer).relaxed(), name)]

    def offsets_from(base: Expr) -> Region:
        exact = _offsets(region, name, base).without({name, *outer})
        relaxed = exact.relaxed()
        return relaxed if relaxed.is_bounded([_OFFSET]) else exact

    best_base, best_offsets = bases[0], offsets_from(bases[0])
    for base in bases[1:]:
        offsets = offsets_from(base)
        if offsets <= best_offsets and not best_offsets <= offsets:
            best_base, best_offsets = base, offsets
    if not best_offsets.is_bounded([_OFFSET]):
        raise Unbounded(_UNBOUNDED)
    return Window(best_base, add(greatest(best_offsets, _OFFSET), 1))


def _offsets(region: Region, name: str, base: Expr) -> Region:
    """Return the region with one more dimension, `_OFFSET`, that equals `name - base`."""
    return region & equal([(_OFFSET, difference(p.Variable(name), base))])


def filled_box(region: Region, names: Collection[str]) -> Region:
    """Return a region's bounding box in the dimensions `names`, for each value of the other dimensions."""
    sides = []
    for name in names:
        values = region.without(set(names) - {name})
        for relation in ("<=", ">="):
            beyond = values.renamed({name: _OFFSET}) & parse_region(f"$0 {relation} $1", (_OFFSET, name))
            sides.append(beyond.without([_OFFSET]).simplified())
    return Region.intersection(sides) if sides else region
