"""The iteration domain of each loop nest, which is derived from all of a kernel's written domains together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Datum, Expr, mentioned, substitute, variables
from kernelgen.ir.isl_ast import condition_of
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Iterations:
    """The iterations of a nest: the points of `region`, a set over its loops, at which the data bounds hold."""

    region: Region
    bounds: tuple[Expr, ...]


class Domains:
    """A kernel's written domains, with the queries that elaboration asks of them.

    A name in a constraint is a loop, a parameter or a datum. The data are array elements, and the variables that
    the kernel `writes`.
    """

    def __init__(self, domains: Sequence[Domain], writes: Collection[str] = ()) -> None:
        self.listed = tuple(domains)
        self.writes = frozenset(writes)
        # The domain that declares each loop.
        self.owner: dict[str, Domain] = {}
        for domain in domains:
            for loop in domain.loops:
                if loop in self.owner:
                    place = domain.place.at(loop) if domain.place else None
                    raise KernelgenError(f"loop {loop!r} is declared twice", place)
                self.owner[loop] = domain
        self.position = {loop: k for k, loop in enumerate(self.owner)}
        names = {name for domain in domains for name in domain.parameters}.difference(self.owner)
        self.parameters = names.difference(writes)
        # The expression for each datum, by its name in the constraints.
        self.data: dict[str, Expr] = {name: p.Variable(name) for name in sorted(names - self.parameters)}
        self.data |= {name: element for domain in domains for name, element in domain.elements.items()}
        self.of = functools.cache(self._iterations)
        self.parents = functools.cache(self._parents)

    def resolve_data(self, resolve: Callable[[Expr], Expr]) -> None:
        """Replace the expression of each datum by `resolve` of it."""
        self.data = {name: resolve(datum) for name, datum in self.data.items()}
        self.parents.cache_clear()

    def data_of(self, loop: str) -> list[Expr]:
        """Return the data that a loop's bounds read."""
        if not self.data:
            return []
        bounds = (constraint for constraint in self.owner[loop].constraints if self._bounded_loop(constraint) == loop)
        return [self.data[name] for bound in bounds for name in sorted(bound.names & self.data.keys())]

    def _bounded_loop(self, constraint: Region) -> str | None:
        """Return the loop that a constraint bounds: its last one, preferring those that index none of its data."""
        indexing = variables(*(self.data[name] for name in constraint.names & self.data.keys()))
        loops = self.owner.keys() & constraint.names
        return max(loops - indexing or loops, key=self.position.__getitem__, default=None)

    def _parents(self, loop: str) -> list[str]:
        """Return the loops that must enclose `loop`: its domain's parameters, and those in its data bounds."""
        names = self.owner[loop].parameters.union(mentioned(*self.data_of(loop))) - {loop}
        return sorted(self.owner.keys() & names, key=self.position.__getitem__)

    def _constraints(self, loops: Iterable[str]) -> list[Region]:
        """Return all constraints of the domains that declare these loops."""
        domains = {id(self.owner[loop]): self.owner[loop] for loop in loops}
        return [constraint for domain in domains.values() for constraint in domain.constraints]

    def _loops_in(self, constraint: Region) -> frozenset[str]:
        """Return the loops that a constraint names, directly or in the index of a datum."""
        data = (self.data[name] for name in constraint.names if name in self.data)
        return frozenset(self.owner.keys() & constraint.names.union(variables(*data)))

    def _iterations(self, loops: frozenset[str]) -> Iterations:
        """Return the iterations of the nest of `loops`.

        They satisfy each written constraint that names no other loop. Any bound that is then missing comes from
        projecting the other loops out.
        """
        nest = sorted(loops, key=self.position.__getitem__)
        constraints = [constraint for constraint in self._constraints(nest) if self._loops_in(constraint) <= loops]
        if not Region.intersection(constraints).is_bounded(nest):
            constraints += self._missing_bounds(Region.intersection(constraints), nest)
        data = {name: Datum(datum) for name, datum in self.data.items()}
        bounds = (substitute(condition_of(c), data) for c in constraints if not c.names.isdisjoint(data))
        return Iterations(Region.intersection(c for c in constraints if c.names.isdisjoint(data)), tuple(bounds))

    def related(self, nest: Sequence[str]) -> list[str]:
        """Return these loops with all that share a domain with one of them or enclose one, and so on."""
        related = list(nest)
        # The list grows while it is read.
        for loop in related:
            related += [n for n in (*self.owner[loop].loops, *self.parents(loop)) if n not in related]
        return related

    def _missing_bounds(self, region: Region, nest: Sequence[str]) -> list[Region]:
        """Return the constraints that bound `nest` where `region` does not, or raise if a loop stays unbounded."""
        related = self.related(nest)
        others = set(related).difference(nest)
        data_of_others = [name for name, datum in self.data.items() if not others.isdisjoint(variables(datum))]
        projection = Region.intersection(self._constraints(related)).without({*others, *data_of_others})

        added = [projection.given(projection.without(nest))] if len(projection.pieces()) > 1 else []
        candidates = projection.hull().constraints
        for loop in nest:
            for sign in (1, -1):
                if _is_unbounded(Region.intersection((region, *added)), nest, loop, sign):
                    added += [candidate.region() for candidate in candidates if candidate.bounds(loop, sign)]
        for loop in nest:
            for sign, side in ((1, "lower"), (-1, "upper")):
                if _is_unbounded(Region.intersection((region, *added)), nest, loop, sign):
                    place = self.owner[loop].place
                    raise KernelgenError(f"loop {loop!r} has no {side} bound", place.at(loop) if place else None)
        return added


def _is_unbounded(region: Region, nest: Sequence[str], loop: str, sign: int) -> bool:
    """Return whether `loop` lacks a lower (`sign` 1) or an upper (`sign` -1) bound, over all the nest's iterations."""
    projection = region.shadow(set(nest) - {loop})
    return any(
        not any(c.bounds(loop, sign) for c in piece.constraints) for piece in projection.pieces() if not piece.is_empty
    )
