"""Sets of integer points whose dimensions are known by name alone.

isl matches set dimensions by position but parameters by name, so a Region keeps every
dimension as a parameter. A relation is a Region over the names of both its sides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import islpy as isl

from kernelgen.polyhedra.budget import CONTEXT, renew

PARAM = isl.dim_type.param
SET = isl.dim_type.set


@dataclass(frozen=True)
class Constraint:
    """sum(coefficient * name) + constant >= 0, or == 0."""

    coefficients: Mapping[str, int]
    constant: int
    is_equality: bool

    def bounds(self, name: str, sign: int) -> bool:
        """Return whether this bounds a name from below (sign 1) or from above (sign -1)."""
        coefficient = self.coefficients.get(name, 0)
        return bool(coefficient) and (self.is_equality or sign * coefficient > 0)

    def region(self) -> Region:
        """Return the points that satisfy this constraint."""
        total = "".join(f"{c}*${k} + " for k, c in enumerate(self.coefficients.values()))
        relation = "=" if self.is_equality else ">="
        return parse_region(f"0 + {total}{self.constant} {relation} 0", tuple(self.coefficients))


# The most regions that are united without simplifying in between.
_UNION_BATCH = 16
# For each operation.
_MOST_MEMOISED = 4096

A = TypeVar("A", bound=Hashable)
R = TypeVar("R")


def _with_names(points: isl.Set, names: Sequence[str]) -> isl.Set:
    for position, name in enumerate(names):
        points = points.set_dim_name(PARAM, position, name)
    return points


def _from_text(text: str, names: tuple[str, ...]) -> Region:
    """Parse a parameter set in isl's syntax, and give its parameters these names. Pickles refer to this function."""
    return Region(_with_names(isl.Set.read_from_str(CONTEXT, text), names))


@functools.lru_cache(maxsize=20_000)
def parse_region(formula: str, names: tuple[str, ...]) -> Region:
    """Return the points where an isl formula holds. In it, `$k` stands for `names[k]`.

    isl never sees the names as text, since it cannot read `mod`, `min` or `größe`.
    """
    header = ", ".join(f"${position}" for position in range(len(names)))
    renew()
    return _from_text(f"[{header}] -> {{ : {formula} }}".replace("$", "_"), names)


def _memoised(operation: Callable[[Region, A], R]) -> Callable[[Region, A], R]:
    """Cache an operation's latest results, by the identity of the regions that it is given.

    The instructions of a long kernel share a few domains and indices, so most queries repeat an earlier one. Equal
    queries then give the same object, which carries the hits on to the next operation and to `is_empty`.
    """
    # An entry holds its operands, so that no other object takes their identity.
    results: dict[tuple[int, Hashable], tuple[R, Region, A]] = {}

    @functools.wraps(operation)
    def memoised(region: Region, operand: A) -> R:
        key = id(region), id(operand) if isinstance(operand, Region) else operand
        if (entry := results.get(key)) is None:
            if len(results) >= _MOST_MEMOISED:
                results.clear()
            entry = results[key] = operation(region, operand), region, operand
        return entry[0]

    return memoised


class Region:
    """An immutable set of integer points. Names that it does not mention are unconstrained.

    `&`, `|`, `-` and `<=` are the operations on sets. `==` compares spellings, so equal sets may compare as unequal.
    """

    def __init__(self, points: isl.Set) -> None:
        self.points = points

    @staticmethod
    def everything() -> Region:
        return parse_region("true", ())

    @staticmethod
    def nothing() -> Region:
        return parse_region("false", ())

    @staticmethod
    def intersection(regions: Iterable[Region]) -> Region:
        return functools.reduce(Region.__and__, regions, Region.everything())

    @staticmethod
    def union(regions: Iterable[Region]) -> Region:
        parts = list(dict.fromkeys(regions))
        # Each union looks at all the pieces so far, so many are first merged in small groups.
        while len(parts) > _UNION_BATCH:
            groups = (parts[k : k + _UNION_BATCH] for k in range(0, len(parts), _UNION_BATCH))
            parts = [Region.union(group).simplified() for group in groups]
        return functools.reduce(Region.__or__, parts, Region.nothing())

    @staticmethod
    def from_isl(foreign: isl.Set | isl.BasicSet) -> Region:
        """Convert a user's isl set, from any context, whose dimensions are all named."""
        points = foreign.to_set() if isinstance(foreign, isl.BasicSet) else foreign
        names = (*points.get_var_names(PARAM), *points.get_var_names(SET))
        points = points.move_dims(PARAM, points.dim(PARAM), SET, 0, points.dim(SET)).params()
        text = str(_with_names(points, [f"_{position}" for position in range(len(names))]))
        return _from_text(text, tuple(map(str, names)))

    @functools.cached_property
    def dimensions(self) -> tuple[str, ...]:
        """The names in the isl set's space, in its order. Some may be unconstrained."""
        points = self.points
        return tuple([str(points.get_dim_name(PARAM, k)) for k in range(points.dim(PARAM))])

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names that are constrained."""
        involves = self.points.involves_dims
        return frozenset(name for k, name in enumerate(self.dimensions) if involves(PARAM, k, 1))

    @functools.cached_property
    def _spelling(self) -> tuple[str, tuple[str, ...]]:
        """The isl text with numbers in the place of names, and the names."""
        anonymous = _with_names(self.points, [f"_{k}" for k in range(len(self.dimensions))])
        return str(anonymous), self.dimensions

    def form(self, numbers: Mapping[str, int]) -> tuple[object, ...]:
        """Return a key for caching up to renaming: the spelling, with each name replaced by its number."""
        return self._spelling[0], *map(numbers.__getitem__, self.dimensions)

    # Equality is by spelling: cheap, and enough for caches and for grouping.
    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Region) and self._spelling == other._spelling)

    def __hash__(self) -> int:
        return hash(self._spelling)

    def __reduce__(self) -> tuple[object, ...]:
        return _from_text, self._spelling

    def __repr__(self) -> str:
        return str(self.points)

    @_memoised
    def __and__(self, other: Region) -> Region:
        if other.is_plainly_everything:
            return self
        if self.is_plainly_everything:
            return other
        renew()
        return Region(self.points.intersect(other.points))

    @_memoised
    def __or__(self, other: Region) -> Region:
        return Region(self.points.union(other.points))

    @_memoised
    def __sub__(self, other: Region) -> Region:
        renew()
        return Region(self.points.subtract(other.points))

    @_memoised
    def __le__(self, other: Region) -> bool:
        renew()
        return self is other or bool(self.points.is_subset(other.points))

    @functools.cached_property
    def is_plainly_everything(self) -> bool:
        """Whether there are no constraints at all. This is cheap, and misses those that only cancel out."""
        return bool(self.points.plain_is_universe())

    @functools.cached_property
    def is_empty(self) -> bool:
        renew()
        return bool(self.points.is_empty())

    def renamed(self, new_names: Mapping[str, str]) -> Region:
        """Return the same points under other names. The new names must not be constrained already."""
        taken = set(new_names.values()).difference(new_names)
        source = self.without(taken) if taken.intersection(self.dimensions) else self
        return source._with_dimensions(tuple([new_names.get(name, name) for name in source.dimensions]))

    @_memoised
    def _with_dimensions(self, names: tuple[str, ...]) -> Region:
        points = self.points
        for position, (old, new) in enumerate(zip(self.dimensions, names, strict=True)):
            if new != old:
                points = points.set_dim_name(PARAM, position, new)
        return self if points is self.points else Region(points)

    def _positions(self, names: Collection[str]) -> tuple[int, ...]:
        """Return the positions of some dimensions from last to first, so that removing one does not move the next."""
        return tuple([k for k, name in enumerate(self.dimensions) if name in names][::-1])

    def without(self, names: Collection[str]) -> Region:
        """Project `names` out exactly: return the points for which some value of `names` exists."""
        positions = self._positions(names)
        return self._projected(positions) if positions else self

    def onto(self, names: Iterable[str]) -> Region:
        """Project out exactly all names other than `names`."""
        return self.without(self.names.difference(names))

    @_memoised
    def _projected(self, positions: tuple[int, ...]) -> Region:
        renew()
        points = self.points
        for position in positions:
            points = points.project_out(PARAM, position, 1)
        return Region(points)

    def shadow(self, names: Collection[str]) -> Region:
        """Project `names` out over the rationals: return a superset of `without(names)` that has no new divisions."""
        positions = self._positions(names)
        return self._shadow(positions) if positions else self

    @_memoised
    def _shadow(self, positions: tuple[int, ...]) -> Region:
        renew()
        points = self.points
        for position in positions:
            points = points.remove_divs_involving_dims(PARAM, position, 1)
            points = points.remove_dims(PARAM, position, 1)
        return Region(points)

    def simplified(self) -> Region:
        """Return the same points, with pieces coalesced and redundant constraints removed."""
        return self._simplified

    @functools.cached_property
    def _simplified(self) -> Region:
        renew()
        return Region(self.points.coalesce().remove_redundancies())

    def relaxed(self) -> Region:
        """Return a superset without strides, by dropping all integer divisions."""
        renew()
        return Region(self.points.remove_divs())

    def hull(self) -> Region:
        """Return a convex superset, bounded by shifts of this region's own constraints."""
        renew()
        return Region(self.points.simple_hull().to_set())

    @_memoised
    def given(self, context: Region) -> Region:
        """Return isl's gist: a region with fewer constraints, and the same points as this one within `context`."""
        renew()
        return Region(self.points.gist(context.points).coalesce())

    def pieces(self) -> list[Region]:
        """Return the parts whose union is this region. Each is convex but for its strides, and they may overlap."""
        return [Region(piece.to_set()) for piece in self.points.get_basic_sets()]

    @functools.cached_property
    def constraints(self) -> tuple[Constraint, ...]:
        """The constraints of all pieces, once strides are dropped."""
        constraints = []
        for piece in self.points.remove_divs().get_basic_sets():
            for constraint in piece.get_constraints():
                coefficients = {
                    name: constraint.get_coefficient_val(PARAM, k).to_python()
                    for k, name in enumerate(self.dimensions)
                    if constraint.involves_dims(PARAM, k, 1)
                }
                constant = constraint.get_constant_val().to_python()
                constraints.append(Constraint(coefficients, constant, constraint.is_equality()))
        return tuple(constraints)

    def over(self, names: Sequence[str]) -> isl.Set:
        """Return an isl set with `names` as its set dimensions, and the other names as parameters."""
        points = self.points.from_params()
        for position, name in enumerate(names):
            source = points.find_dim_by_name(PARAM, name)
            points = points.add_dims(SET, 1) if source < 0 else points.move_dims(SET, position, PARAM, source, 1)
        return points

    def is_bounded(self, names: Sequence[str]) -> bool:
        """Return whether `names` take finitely many values once the other names are fixed."""
        return bool(self.over(names).is_bounded())

    def bounds_loop(self, loop: str, loops: Iterable[str]) -> bool:
        """Return whether `loop` has finitely many values over all values of the other `loops`, for fixed parameters."""
        return self.shadow(set(loops) - {loop}).is_bounded([loop])

    @_memoised
    def extremes(self, name: str) -> tuple[int | None, int | None]:
        """Return the least and the greatest value of a name over all points, each None if there is none."""
        renew()
        points = self.over([name])
        low, high = points.copy().dim_min_val(0), points.dim_max_val(0)
        return (low.to_python() if low.is_int() else None, high.to_python() if high.is_int() else None)

    def points_of(self, names: Sequence[str]) -> list[tuple[int, ...]]:
        """Return all values of `names`, in no order. No other name may be constrained."""
        points = self.over(names)
        coordinates: list[tuple[int, ...]] = []

        def record(point: isl.Point) -> None:
            renew()
            coordinates.append(tuple(point.get_coordinate_val(SET, k).get_num_si() for k in range(len(names))))

        points.project_out(PARAM, 0, points.dim(PARAM)).foreach_point(record)
        return coordinates

    def sample(self, first: Sequence[str] = ()) -> dict[str, int]:
        """Return one point with small values.

        Each name in turn, starting with `first`, gets its least value that is not negative, or else its greatest.
        """
        names = list(dict.fromkeys([*first, *self.dimensions]))
        rest = self
        point = {}
        for name in names:
            non_negative = rest & parse_region("$0 >= 0", (name,))
            value = rest.extremes(name)[1] if non_negative.is_empty else non_negative.extremes(name)[0]
            assert value is not None, "an empty region has no sample"
            point[name] = value
            rest = rest & parse_region(f"$0 = {value}", (name,))
        return point
