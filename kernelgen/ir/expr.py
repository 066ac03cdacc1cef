"""Expressions: pymbolic's nodes, the few that a kernel adds, and ways to walk them.

Integers are plain ints. A Sum or Product is evaluated from left to right and never
regrouped, so nesting stands for the user's parentheses.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import pymbolic.primitives as p
from pymbolic.mapper import IdentityMapper

from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.polyhedra.region import Region

# pymbolic's own alias admits tuples and NumPy scalars, which never stand for a value here.
Expr: TypeAlias = Any


@p.expr_dataclass()
class Literal(p.ExpressionNode):
    """A float, complex or bool. It is kept as text, because `1 == 1.0` would merge nodes."""

    text: str

    @property
    def value(self) -> bool | float | complex:
        if self.text in ("True", "False"):
            return bool(ast.literal_eval(self.text))
        return complex(self.text) if "j" in self.text else float(self.text)


@p.expr_dataclass()
class Minus(p.ExpressionNode):
    """A term that its Sum subtracts. Adding `-1*x` would differ for unsigned x."""

    child: Expr


@p.expr_dataclass()
class Negative(p.ExpressionNode):
    child: Expr


@p.expr_dataclass()
class TypeCast(p.ExpressionNode):
    type: NumType
    child: Expr


@p.expr_dataclass()
class Reduction(p.ExpressionNode):
    """`operation` over the values of `child`. The domain may mention the loops around it."""

    operation: str
    loops: tuple[str, ...]
    child: Expr
    domain: Region


@p.expr_dataclass()
class Neutral(p.ExpressionNode):
    """The value from which a reduction starts, in the type of the variable it is assigned to."""

    operation: str


@p.expr_dataclass()
class RuleUse(p.ExpressionNode):
    """A use of a substitution rule. Each use has its own body, so transforms can edit one alone."""

    name: str
    formals: tuple[str, ...]
    arguments: tuple[Expr, ...]
    body: Expr


def formal_name(rule: str, parameter: str) -> str:
    """A name for a rule's parameter that no loop can capture."""
    return f"{rule}.{parameter}"


def constant(value: bool | int | float | complex) -> Expr:
    return value if type(value) is int else Literal(repr(value))


def access(name: str, index: Iterable[Expr] = ()) -> Expr:
    index = tuple(index)
    return p.Subscript(p.Variable(name), index) if index else p.Variable(name)


def parts(node: Expr) -> tuple[str, tuple[Expr, ...]]:
    """The name and the index of a Variable or Subscript."""
    if isinstance(node, p.Variable):
        return node.name, ()
    return node.aggregate.name, node.index


def is_access(node: Expr) -> bool:
    return isinstance(node, (p.Variable, p.Subscript))


class Rewriter(IdentityMapper[[]]):
    """Rebuilds an expression. The names of arrays and functions are not values, and are not visited."""

    def __init__(self, visit: Callable[[Expr], Expr]) -> None:
        self.visit = visit

    def rec(self, expr: Expr) -> Expr:
        return self.visit(expr)

    def map_subscript(self, expr: Expr) -> Expr:
        return p.Subscript(expr.aggregate, tuple(map(self.visit, expr.index)))

    def map_call(self, expr: Expr) -> Expr:
        return p.Call(expr.function, tuple(map(self.visit, expr.parameters)))

    def map_literal(self, expr: Expr) -> Expr:
        return expr

    def map_minus(self, expr: Expr) -> Expr:
        return replace(expr, child=self.visit(expr.child))

    def map_rule_use(self, expr: Expr) -> Expr:
        return replace(expr, arguments=tuple(map(self.visit, expr.arguments)), body=self.visit(expr.body))

    map_neutral = map_literal
    map_negative = map_type_cast = map_reduction = map_minus


def map_children(node: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    if isinstance(node, (int, p.Variable)):
        return node
    return Rewriter(visit)(node)


def rewrite(expr: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """Replace nodes from the top down. Below a node for which `replacement` gives None, go on."""

    def visit(node: Expr) -> Expr:
        new = replacement(node)
        return map_children(node, visit) if new is None else new

    return visit(expr)


def rewrite_accesses(expr: Expr, edit: Callable[[str, tuple[Expr, ...]], Expr]) -> Expr:
    """Replace each variable and array element, from the bottom up, by `edit(name, index)`."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return edit(*parts(node)) if is_access(node) else node

    return visit(expr)


def children_of(node: Expr) -> list[Expr]:
    children: list[Expr] = []

    def collect(child: Expr) -> Expr:
        children.append(child)
        return child

    map_children(node, collect)
    return children


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first."""
    nodes: list[Expr] = []
    rewrite(expr, nodes.append)
    return iter(nodes)


def variables(*exprs: Expr) -> set[str]:
    """The names that stand alone, without an index."""
    return {node.name for expr in exprs for node in walk(expr) if isinstance(node, p.Variable)}


def mentioned(*exprs: Expr) -> set[str]:
    """The names of all variables and arrays."""
    return {parts(node)[0] for expr in exprs for node in walk(expr) if is_access(node)}


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace variables. The domains of reductions are left alone: see `ir.reindex`."""
    return rewrite(expr, lambda node: values.get(node.name) if isinstance(node, p.Variable) else None)


def as_index(expr: Expr) -> Expr:
    """Keep an integer's type when it takes the place of a loop variable or a size."""
    return TypeCast(INDEX, expr) if isinstance(expr, int) else expr


def expand_rules(expr: Expr) -> Expr:
    def expand(node: Expr) -> Expr | None:
        if not isinstance(node, RuleUse):
            return None
        arguments = (as_index(expand_rules(argument)) for argument in node.arguments)
        return substitute(expand_rules(node.body), dict(zip(node.formals, arguments, strict=True)))

    return rewrite(expr, expand)
