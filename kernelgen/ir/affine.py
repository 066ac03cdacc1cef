"""Conversion of quasi-affine expressions and conditions to isl regions."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping

import pymbolic.primitives as p

from kernelgen.ir.expr import Expr, Literal, rewrite
from kernelgen.ir.linear import from_terms, simplify, terms
from kernelgen.polyhedra.region import Constraint, Region, parse_region


class NotAffine(Exception):
    """Raised for a node that isl cannot describe. The node is the only argument."""


class _IslPrinter:
    """Prints expressions in isl's syntax. Each name is printed as `$k`, where k is its entry in `names`."""

    def __init__(self, integers: Container[str] | None) -> None:
        self.integers = integers
        self.names: dict[str, int] = {}

    def value(self, expr: Expr) -> str:
        printed = (
            str(coefficient) if term == 1 else f"{coefficient}*{self._term(term)}"
            for term, coefficient in terms(expr).items()
        )
        return " + ".join(printed) or "0"

    def _term(self, term: Expr) -> str:
        match term:
            case p.Variable(name) if self.integers is None or name in self.integers:
                return f"${self.names.setdefault(name, len(self.names))}"
            case p.FloorDiv(numerator, int(divisor)) if divisor:
                return f"floor(({'-' if divisor < 0 else ''}({self.value(numerator)}))/{abs(divisor)})"
            case p.Remainder(numerator, int(divisor)) if divisor:
                return f"({self.value(numerator)} + {-divisor}*{self._term(p.FloorDiv(numerator, divisor))})"
            case p.Min(children) | p.Max(children):
                return f"({type(term).__name__.lower()}({', '.join(map(self.value, children))}))"
            case p.Call(p.Variable("abs"), (operand,)):
                return f"(max({self.value(operand)}, -({self.value(operand)})))"
            case p.If():
                raise _ConditionalTerm(term)
        raise NotAffine(term)

    def condition(self, expr: Expr) -> str:
        match expr:
            case Literal("True" | "False"):
                return expr.text.lower()
            case p.Comparison(left, relation, right):
                return self._comparison(left, relation, right)
            case p.LogicalAnd(children) | p.LogicalOr(children):
                word = " and " if isinstance(expr, p.LogicalAnd) else " or "
                return f"({word.join(map(self.condition, children))})"
            case p.LogicalNot(child):
                return f"(not {self.condition(child)})"
        return self._comparison(expr, "!=", 0)

    def _comparison(self, left: Expr, relation: str, right: Expr) -> str:
        try:
            return f"(0 + {self.value(left)} {'=' if relation == '==' else relation} 0 + {self.value(right)})"
        except _ConditionalTerm as conditional:
            return self._by_cases(p.Comparison(simplify(left), relation, simplify(right)), conditional.term)

    def _by_cases(self, comparison: p.Comparison, term: p.If) -> str:
        """Print a comparison that contains the conditional `term` as a disjunction, with one case for each branch."""

        def with_branch(branch: Expr) -> str:
            return self.condition(rewrite(comparison, lambda node: branch if node == term else None))

        then, otherwise = with_branch(term.then), with_branch(term.else_)
        holds = self.condition(term.condition)
        return f"(({holds} and {then}) or ((not {holds}) and {otherwise}))"


class _ConditionalTerm(Exception):
    """Raised at a conditional value, so that the enclosing comparison can be split into cases."""

    def __init__(self, term: p.If) -> None:
        self.term = term


def region_of(condition: Expr, integers: Container[str] | None = None) -> Region:
    """Return the set of points at which a condition holds.

    Raise NotAffine if it is not quasi-affine, or if `integers` is given and it uses any other name.
    """
    printer = _IslPrinter(integers)
    text = printer.condition(condition)
    return parse_region(text, tuple(printer.names))


def try_region(condition: Expr, integers: Container[str]) -> Region | None:
    """Return the set of points at which a condition holds, or None if isl cannot describe it."""
    try:
        return region_of(condition, integers)
    except NotAffine:
        return None


def holds_on(condition: Expr, region: Region, integers: Container[str]) -> bool:
    """Return whether a condition holds at every point of a region. One that isl cannot describe is taken to fail."""
    return region <= (try_region(condition, integers) or Region.nothing())


def is_affine(expr: Expr, integers: Container[str]) -> bool:
    """Return whether an expression is a quasi-affine function of the names in `integers`."""
    if isinstance(expr, (int, p.Variable)):
        return isinstance(expr, int) or expr.name in integers
    try:
        _IslPrinter(integers).condition(p.Comparison(expr, "==", 0))
    except NotAffine:
        return False
    return True


def equal(pairs: Iterable[tuple[str, Expr]]) -> Region:
    """Return the set of points at which each name equals its expression."""
    return _equal(tuple(pairs))


@functools.lru_cache(maxsize=4096)
def _equal(pairs: tuple[tuple[str, Expr], ...]) -> Region:
    conditions = tuple(p.Comparison(p.Variable(name), "==", value) for name, value in pairs)
    return region_of(p.LogicalAnd(conditions)) if conditions else Region.everything()


@functools.lru_cache(maxsize=4096)
def between(low: Expr, name: str, stop: Expr) -> Region:
    """Return the set of points with `low <= name < stop`."""
    variable = p.Variable(name)
    return region_of(p.LogicalAnd((p.Comparison(low, "<=", variable), p.Comparison(variable, "<", stop))))


def extremes_of(expr: Expr, region: Region) -> tuple[int | None, int | None]:
    """Return the least and the greatest value of an affine expression over a region, each None if there is none."""
    return (region & equal([("'value", expr)])).extremes("'value")


def bound_from(constraint: Constraint, name: str, sign: int) -> Expr:
    """Solve a constraint for the bound that it puts on `name`: from below (sign 1) or from above (sign -1)."""
    scale = constraint.coefficients[name]
    flip = -1 if scale > 0 else 1
    others: dict[Expr, int] = {p.Variable(n): flip * c for n, c in constraint.coefficients.items() if n != name}
    # A lower bound is rounded up, and an upper one down.
    rounding = abs(scale) - 1 if sign > 0 else 0
    return simplify(p.FloorDiv(from_terms({**others, 1: flip * constraint.constant + rounding}), abs(scale)))


def substitute_region(region: Region, values: Mapping[str, Expr]) -> Region:
    """Replace names in a region's constraints by affine expressions, all at once. This gives a preimage."""
    old_names = {name: f"{name}'old" for name in values if name in region.names}
    if not old_names:
        return region
    definitions = equal((old, values[name]) for name, old in old_names.items())
    return (region.renamed(old_names) & definitions).without(set(old_names.values()))
