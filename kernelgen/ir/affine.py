"""From expressions to isl regions."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping

import pymbolic.primitives as p

from kernelgen.ir.expr import Expr, Literal, rewrite
from kernelgen.ir.linear import simplify, terms
from kernelgen.polyhedra.region import Region, parse_region


class NotAffine(Exception):
    """isl cannot describe this node."""


class _Formula:
    """Prints expressions in isl's syntax, and numbers the names it meets."""

    def __init__(self, integers: Container[str] | None) -> None:
        self.integers = integers
        self.names: dict[str, int] = {}

    def value(self, expr: Expr) -> str:
        found = terms(expr)
        printed = (str(c) if term == 1 else f"{c}*{self._term(term)}" for term, c in found.items())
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
            case p.If(condition, then, otherwise):
                raise _Branch(term, condition, then, otherwise)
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
        except _Branch as branch:
            term, condition, *choices = branch.args
            whole = p.Comparison(simplify(left), relation, simplify(right))
            then, otherwise = (
                self.condition(rewrite(whole, lambda node, c=choice: c if node == term else None))  # type: ignore[misc]
                for choice in choices
            )
            holds = self.condition(condition)
            return f"(({holds} and {then}) or ((not {holds}) and {otherwise}))"


class _Branch(Exception):
    """A conditional value was met. Its comparison is printed once for each branch."""


def region_of(condition: Expr, integers: Container[str] | None = None) -> Region:
    """Where a condition holds. Raises NotAffine if it reads a name outside `integers`."""
    formula = _Formula(integers)
    text = formula.condition(condition)
    return parse_region(text, tuple(formula.names))


def try_region(condition: Expr, integers: Container[str]) -> Region | None:
    try:
        return region_of(condition, integers)
    except NotAffine:
        return None


def is_affine(expr: Expr, integers: Container[str]) -> bool:
    if isinstance(expr, (int, p.Variable)):
        return isinstance(expr, int) or expr.name in integers
    try:
        _Formula(integers).condition(p.Comparison(expr, "==", 0))
    except NotAffine:
        return False
    return True


def equal(pairs: Iterable[tuple[str, Expr]]) -> Region:
    """Where each name has the value of its expression."""
    return _equal(tuple(pairs))


@functools.lru_cache(maxsize=4096)
def _equal(pairs: tuple[tuple[str, Expr], ...]) -> Region:
    conditions = tuple(p.Comparison(p.Variable(name), "==", value) for name, value in pairs)
    return region_of(p.LogicalAnd(conditions)) if conditions else Region.everything()


@functools.lru_cache(maxsize=4096)
def between(low: Expr, name: str, stop: Expr) -> Region:
    """low <= name < stop"""
    variable = p.Variable(name)
    return region_of(p.LogicalAnd((p.Comparison(low, "<=", variable), p.Comparison(variable, "<", stop))))


def substitute_region(region: Region, values: Mapping[str, Expr]) -> Region:
    """The region with affine expressions in the place of some names, all at once."""
    hidden = {name: f"{name}'old" for name in values if name in region.names}
    if not hidden:
        return region
    link = equal((old, values[name]) for name, old in hidden.items())
    return (region.renamed(hidden) & link).without(set(hidden.values()))
