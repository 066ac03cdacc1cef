"""The least and greatest value of a polynomial index, such as `i*m + j`, as expressions in the sizes.

isl takes no product of two names. So the loops are eliminated from the innermost out: if the index is monotonic in a
loop, the loop's variable is replaced by the bound at which the index is greatest.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.ir.affine import bound_from, is_affine, try_region
from kernelgen.ir.expr import Expr, children_of, rewrite, substitute, variables, walk
from kernelgen.ir.linear import add, difference, multiply, simplify, terms
from kernelgen.polyhedra.region import Region

# Sorted factors -> coefficient.
Polynomial = Counter[tuple[Expr, ...]]
# An index with more terms than this, or more cases of conditionals, gets a check in its loop.
_MOST_TERMS, _MOST_SPLITS = 64, 16


class _NoBound(Exception):
    """The index is not monotonic in a loop, or the loop has no bound in that direction."""


@dataclass(frozen=True)
class IndexRange:
    """`least <= index <= greatest` wherever the index is evaluated. If `is_exact`, it takes both values."""

    least: Expr
    greatest: Expr
    is_exact: bool


def _expanded(expr: Expr) -> Polynomial:
    """Multiply out an expression."""
    polynomial: Polynomial = Counter()
    for term, coefficient in terms(expr).items():
        if not isinstance(term, p.Product):
            polynomial[() if term == 1 else (term,)] += coefficient
            continue
        for choice in itertools.product(*(_expanded(factor).items() for factor in term.children)):
            factors = tuple(sorted((factor for monomial, _ in choice for factor in monomial), key=repr))
            polynomial[factors] += coefficient * math.prod(scale for _, scale in choice)
            if len(polynomial) > _MOST_TERMS:
                raise _NoBound
    return polynomial


def _collected(polynomial: Polynomial) -> Expr:
    """Return a polynomial as an expression."""
    return add(0, *(multiply(coefficient, *factors) for factors, coefficient in polynomial.items()))


def _negated(expr: Expr) -> Expr:
    return difference(0, expr)


class _Eliminator:
    """Bounds expressions over one domain by eliminating its loops.

    A `depth` counts loops from the outermost. `is_exact` stays true while every bound found is sure to be attained.
    """

    def __init__(self, loops: Sequence[str], domain: Region, holds: Callable[[Expr, Region], bool]) -> None:
        self.loops, self.domain, self.holds = loops, domain, holds
        self.is_exact = True
        self.splits = 0

    def outer_domain(self, depth: int) -> Region:
        """Return a convex region that holds all values of the first `depth` loops."""
        return self.domain.without(self.loops[depth:]).relaxed().hull().simplified()

    def is_nonnegative(self, expr: Expr, depth: int) -> bool:
        """Return whether an expression in the first `depth` loops is provably never negative."""
        domain = self.outer_domain(depth)
        if is_affine(expr, variables(expr)):
            return self.holds(p.Comparison(expr, ">=", 0), domain)
        polynomial = _expanded(expr)
        if len(polynomial) == 1:
            ((factors, coefficient),) = polynomial.items()
            if len(factors) > 1 and coefficient > 0 and all(self.is_nonnegative(f, depth) for f in factors):
                return True
        if variables(expr).isdisjoint(self.loops):
            return self.holds(p.Comparison(expr, ">=", 0), domain)
        # A bound that only gives a sign need not be reached.
        inner = _Eliminator(self.loops, self.domain, self.holds)
        return self.holds(p.Comparison(inner.greatest(_negated(expr), depth), "<=", 0), domain)

    def direction(self, expr: Expr, depth: int) -> int:
        """Return 1 if an expression never falls as loop number `depth` grows, and -1 if it never rises."""
        loop = self.loops[depth]
        if isinstance(expr, p.FloorDiv) and loop not in variables(expr.denominator):
            if not self.is_nonnegative(add(expr.denominator, -1), depth):
                raise _NoBound
            return self.direction(expr.numerator, depth)
        if isinstance(expr, (p.Min, p.Max)):
            return self.common_direction(children_of(expr), depth)
        polynomial = _expanded(expr)
        factors = {factor for monomial in polynomial for factor in monomial if loop in variables(factor)}
        if factors <= {p.Variable(loop)}:
            return self.direction_of_polynomial(expr, depth)
        if polynomial.keys() == {(expr,)}:
            raise _NoBound
        directions = set()
        for monomial, coefficient in polynomial.items():
            if loop not in variables(*monomial):
                continue
            if len(monomial) > 1 and not all(self.is_nonnegative(factor, depth + 1) for factor in monomial):
                raise _NoBound
            directions.add(self.common_direction(monomial, depth) * (1 if coefficient > 0 else -1))
        return self.sole_direction(directions)

    def direction_of_polynomial(self, expr: Expr, depth: int) -> int:
        """Return the direction of a polynomial in a loop, from the sign of its forward difference."""
        loop = self.loops[depth]
        step = _collected(_expanded(difference(substitute(expr, {loop: add(p.Variable(loop), 1)}), expr)))
        step_depth = depth + 1 if loop in variables(step) else depth
        for direction in (1, -1):
            if self.is_nonnegative(multiply(direction, step), step_depth):
                return direction
        raise _NoBound

    def common_direction(self, exprs: Sequence[Expr], depth: int) -> int:
        return self.sole_direction(
            {self.direction(expr, depth) for expr in exprs if self.loops[depth] in variables(expr)}
        )

    def sole_direction(self, directions: set[int]) -> int:
        if len(directions) != 1:
            raise _NoBound
        return directions.pop()

    def end_of(self, depth: int, direction: int) -> Expr:
        """Return the last value of loop number `depth` if `direction` is 1, and its first if it is -1."""
        loop, hull = self.loops[depth], self.outer_domain(depth + 1)
        ends = [bound_from(each, loop, -direction) for each in hull.constraints if each.bounds(loop, -direction)]
        if not ends:
            raise _NoBound
        self.is_exact &= hull <= self.domain.without(self.loops[depth + 1 :])
        return simplify((p.Min if direction > 0 else p.Max)(tuple(ends)))

    def without_remainders(self, expr: Expr, depth: int) -> Expr:
        """Return an upper bound in which each remainder that a loop changes is 0 or its greatest value."""
        bound: Polynomial = Counter()
        for monomial, coefficient in _expanded(expr).items():
            factors = list(monomial)
            for position, factor in enumerate(monomial):
                if not isinstance(factor, p.Remainder) or variables(factor).isdisjoint(self.loops):
                    continue
                most = add(factor.denominator, -1)
                others = (*monomial[:position], *monomial[position + 1 :])
                if not all(self.is_nonnegative(part, depth) for part in (most, *others)):
                    raise _NoBound
                factors[position] = most if coefficient > 0 else 0
                self.is_exact = False
            bound[tuple(factors)] += coefficient
        return _collected(bound)

    def greatest_of_branches(self, expr: Expr, choice: p.If, depth: int) -> Expr:
        """Return the greater of an expression's bounds with one value of a conditional, and with the other."""
        holds = try_region(choice.condition, variables(choice.condition))
        self.splits += 1
        if holds is None or self.splits > _MOST_SPLITS:
            raise _NoBound
        self.is_exact = False
        whole, bounds = self.domain, []
        for domain, value in ((whole & holds, choice.then), (whole - holds, choice.else_)):
            if not domain.is_empty:
                self.domain = domain
                branch: dict[Expr, Expr] = {choice: value}
                bounds.append(self.greatest(rewrite(expr, branch.get), depth))
        self.domain = whole
        return simplify(p.Max(tuple(bounds)))

    def greatest(self, expr: Expr, depth: int) -> Expr:
        """Return an upper bound, in the sizes, of an expression that has only the first `depth` loops."""
        if choice := next((node for node in walk(expr) if isinstance(node, p.If)), None):
            return self.greatest_of_branches(expr, choice, depth)
        expr = self.without_remainders(expr, depth)
        for inner in reversed(range(depth)):
            if self.loops[inner] in variables(expr):
                end = self.end_of(inner, self.direction(expr, inner))
                expr = _collected(_expanded(substitute(expr, {self.loops[inner]: end})))
        return expr


def index_range(
    index: Expr, loops: Sequence[str], domain: Region, holds: Callable[[Expr, Region], bool]
) -> IndexRange | None:
    """Return the range of an index over a domain, or None if none is found.

    The index has only `loops`, which go from the outermost in, and sizes. `holds(condition, region)` says whether a
    condition is sure to hold on a region. It may be asked about products of sizes.
    """
    if domain.is_empty:
        return None
    eliminator = _Eliminator(loops, domain, holds)
    try:
        least = _negated(eliminator.greatest(_negated(index), len(loops)))
        return IndexRange(least, eliminator.greatest(index, len(loops)), eliminator.is_exact)
    except _NoBound:
        return None
