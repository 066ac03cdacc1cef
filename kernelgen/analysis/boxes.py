"""The smallest window that holds a dimension's values, as the loops around it move."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.errors import IllegalTransformError
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.isl_ast import greatest, least
from kernelgen.ir.linear import add, difference, from_terms, simplify
from kernelgen.polyhedra.region import Region, parse_region

_OFFSET = "'offset"
_UNBOUNDED = (
    "a temporary would need an element for each iteration of a loop that only data bounds. "
    "Split that loop and sweep the inner one, or give its domain a bound in the parameters too."
)


@dataclass(frozen=True)
class Window:
    """base <= value < base + size. The base may follow the outer loops; the size only parameters."""

    base: Expr
    size: Expr


class Unbounded(IllegalTransformError):
    """Only data says how large a window would have to be."""


def _lower_bounds(region: Region, name: str) -> list[Expr]:
    bounds = []
    for constraint in region.constraints:
        if constraint.bounds(name, 1):
            coefficient = constraint.coefficients[name]
            sign = -1 if coefficient > 0 else 1
            rest: dict[Expr, int] = {
                p.Variable(other): sign * c for other, c in constraint.coefficients.items() if other != name
            }
            numerator = from_terms({**rest, 1: sign * constraint.constant + abs(coefficient) - 1})
            bounds.append(simplify(p.FloorDiv(numerator, abs(coefficient))))
    return sorted(dict.fromkeys([0, *bounds]), key=lambda bound: len(variables(bound)))


def window(region: Region, name: str, outer: Collection[str], parameters: Collection[str]) -> Window:
    """The window on `name` for fixed values of `outer` and the parameters. It is of constant size if it can be."""
    region = region.shadow(region.names - {name, *outer, *parameters})
    if region.is_empty:
        return Window(0, 1)
    if not region.is_bounded([name]):
        raise Unbounded(_UNBOUNDED)
    fixed, bases = [], []
    for bound in _lower_bounds(region, name):
        low, high = _offsets(region, name, bound).extremes(_OFFSET)
        if low is not None and high is not None:
            fixed.append(Window(add(bound, low), high - low + 1))
        elif low is not None:
            bases.append(add(bound, low))
    if fixed:
        return min(fixed, key=lambda option: option.size)
    if not bases and not region.shadow(outer).is_bounded([name]):
        raise Unbounded(_UNBOUNDED)
    best: tuple[Expr, Region] | None = None
    for base in bases or [least(region.shadow(outer).relaxed(), name)]:
        offsets = _offsets(region, name, base).without({name, *outer})
        offsets = relaxed if (relaxed := offsets.relaxed()).is_bounded([_OFFSET]) else offsets
        if best is None or (offsets <= best[1] and not best[1] <= offsets):
            best = base, offsets
    assert best is not None
    if not best[1].is_bounded([_OFFSET]):
        raise Unbounded(_UNBOUNDED)
    return Window(best[0], add(greatest(best[1], _OFFSET), 1))


def _offsets(region: Region, name: str, base: Expr) -> Region:
    return region & equal([(_OFFSET, difference(p.Variable(name), base))])


def filled_box(region: Region, names: Collection[str]) -> Region:
    """On each of `names`, all that lies between two of the region's values."""
    sides = []
    for name in names:
        values = region.without(set(names) - {name})
        for relation in ("<=", ">="):
            beyond = values.renamed({name: _OFFSET}) & parse_region(f"$0 {relation} $1", (_OFFSET, name))
            sides.append(beyond.without([_OFFSET]).simplified())
    return Region.intersection(sides) if sides else region
