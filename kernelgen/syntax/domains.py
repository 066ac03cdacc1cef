"""The parser for loop domains and assumptions, in isl's notation.

isl's own parser reports no position, reserves names such as `mod`, and merges the constraints that `nests` needs
as they were written.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import ClassVar

import islpy as isl
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir import printing
from kernelgen.ir.affine import NotAffine, region_of
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Expr, Negative, rewrite, substitute, variables
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.linear import COMPARISONS, FALSE, TRUE
from kernelgen.polyhedra.region import PARAM, SET, Region
from kernelgen.syntax.expressions import INFIX, ExpressionParser, list_items
from kernelgen.syntax.numerals import literal
from kernelgen.syntax.tokens import Token, TokenKind, TokenStream, stream_of

# A number token that is really a product, and the kinds of token that the pattern's groups become.
_COEFFICIENT_KINDS = (TokenKind.NUMBER, TokenKind.NAME, TokenKind.SYMBOL, TokenKind.NUMBER)
_COEFFICIENT = re.compile(r"(?!0[xXoObB])([0-9]+(?:_[0-9]+)*)([^\W\d_]\w*)(?:([-+])(.+))?")


def _split_coefficients(tokens: Sequence[Token]) -> Iterator[Token]:
    """Split numbers from the names that they multiply. Here `5j` is 5 times j, and `2d-1` is 2 times d, less 1."""
    for token in tokens:
        if token.kind is TokenKind.NUMBER and (match := _COEFFICIENT.fullmatch(token.text)):
            for group, kind in enumerate(_COEFFICIENT_KINDS, 1):
                if match[group]:
                    part = token._replace(kind=kind, text=match[group], column=token.column + match.start(group))
                    yield from _split_coefficients([part])
        elif token.text:
            yield token


class _ConstraintParser(ExpressionParser):
    """The expression parser with isl's additions: `2i`, `0 <= i,j < n`, `exists`, and its spellings of operators."""

    spellings: ClassVar[dict[str, str]] = {
        "=": "==",
        "mod": "%",
        "&&": "and",
        "&": "and",
        "||": "or",
        "|": "or",
        "!": "not",
    }

    def __init__(self, tokens: TokenStream) -> None:
        super().__init__(TokenStream(list(_split_coefficients(tokens.tokens))))
        self.numbers = count()
        # The array elements that the constraints read, by the placeholder names that stand for them.
        self.elements: dict[str, Expr] = {}

    def comparison_operands(self) -> list[Expr]:
        items = super().comparison_operands()
        while self.tokens.take(","):
            items += super().comparison_operands()
        return items

    def item(self) -> Expr:
        return self.expression(printing.BIT_OR)

    def expression(self, level: int = printing.CONDITIONAL) -> Expr:
        left = super().expression(level)
        if level <= printing.COMPARISON and self.tokens.take(","):
            # `i,j < n`: a list in front of the first comparison.
            items = [left, *self.comparison_operands()]
            if self.symbol() not in COMPARISONS:
                raise self.tokens.expected("a comparison")
            left = self.comparison(items)
            while self.symbol() in ("and", "or") and level <= INFIX[self.symbol()][1]:
                left = self.operator_run(left)
        return left

    def atom(self) -> Expr:
        tokens, start = self.tokens, self.tokens.position
        if tokens.peek().kind is TokenKind.NUMBER:
            value = literal(tokens.advance())
            follower = tokens.peek()
            is_variable = follower.kind is TokenKind.NAME and self.symbol() not in ("and", "or", "%")
            return p.Product((value, self.atom())) if is_variable or follower.text == "(" else value
        if tokens.take("("):
            inner = self.expression()
            tokens.expect(")")
            return inner
        if tokens.peek().text == "exists" and (tokens.peek(1).kind is TokenKind.NAME or tokens.peek(1).text == "("):
            return self.existential()
        if truth := tokens.take("true", "false"):
            return TRUE if truth.text == "true" else FALSE
        if tokens.peek().kind is TokenKind.NAME and tokens.peek(1).text == "[":
            element = ExpressionParser(tokens).atom()
            name = "'" + "".join(token.text for token in tokens.tokens[start : tokens.position])
            self.elements[name] = element
            return p.Variable(name)
        return super().atom()

    def existential(self) -> Expr:
        """Parse `exists a, b = ...: ...`, and return an equivalent condition without the bound names."""
        tokens = self.tokens
        tokens.advance()
        bracketed = tokens.take("(")
        names: list[str] = []
        definitions = []
        while not names or tokens.take(","):
            names.append(tokens.name())
            if tokens.take("="):
                definitions.append(p.Comparison(p.Variable(names[-1]), "==", self.item()))
        tokens.expect(":")
        body = p.LogicalAnd((*definitions, self.expression()))
        if bracketed:
            tokens.expect(")")
        bound = {name: p.Variable(f"{name}'{next(self.numbers)}") for name in names}
        inner = self.region(substitute(body, bound)).without([variable.name for variable in bound.values()])
        return condition_of(inner)

    def region(self, condition: Expr) -> Region:
        """Return the set of points at which a parsed condition holds, or raise at the part that is not affine."""
        try:
            return region_of(rewrite(condition, _in_isl_terms))
        except NotAffine as error:
            culprit = error.args[0]
            is_list = isinstance(culprit, tuple)
            names = set() if is_list else variables(culprit)
            place = next((t.place for t in self.tokens.tokens if t.text in names), self.tokens.tokens[0].place)
            shown = "a list" if is_list else printing.show(culprit)
            raise KernelgenError(
                f"{shown} is not affine: a domain may add names, and multiply or divide them by integers", place
            ) from error

    def conjuncts(self) -> list[Expr]:
        """Parse a condition, and return the operands of its outermost `and`s."""
        start = self.tokens.peek()

        def split(condition: Expr) -> Iterator[Expr]:
            if isinstance(condition, p.LogicalAnd):
                for child in condition.children:
                    yield from split(child)
            elif isinstance(condition, (p.Comparison, p.LogicalOr, p.LogicalNot)) or condition in (TRUE, FALSE):
                yield condition
            else:
                raise KernelgenError("expected a comparison, such as 0 <= i < n", start.place)

        return list(split(self.expression()))

    def name_list(self) -> tuple[str, ...]:
        """Parse `[i, j]`."""
        self.tokens.expect("[")
        names = () if self.tokens.peek().text == "]" else self.tokens.names()
        self.tokens.expect("]")
        return names

    def domain(self) -> Domain:
        """Parse `[n] -> {[i, j]: ...}`, in which the list of parameters is optional."""
        tokens = self.tokens
        start = tokens.peek().place
        parameters: tuple[str, ...] = ()
        if tokens.peek().text == "[":
            parameters = self.name_list()
            tokens.expect("->")
        tokens.expect("{")
        if tokens.peek().kind is TokenKind.NAME and tokens.peek(1).text == "[":
            tokens.advance()
        loops = self.name_list() if tokens.peek().text != ":" else ()
        conditions = self.conjuncts() if tokens.take(":") and tokens.peek().text != "}" else []
        tokens.expect("}")
        tokens.expect("")
        regions = tuple(map(self.region, conditions))
        used = variables(*(rewrite(condition, _in_isl_terms) for condition in conditions))
        names = frozenset({*parameters, *used}).difference(loops, self.elements)
        return Domain(loops, regions, names, start, self.elements)


def _in_isl_terms(node: Expr) -> Expr | None:
    """Translate isl's functions and its exact division to nodes that `region_of` knows. For use with `rewrite`."""

    def visit(expr: Expr) -> Expr:
        return rewrite(expr, _in_isl_terms)

    match node:
        case p.Call(p.Variable("floor"), (p.Quotient(a, b),)) | p.Call(p.Variable("floord"), (a, b)):
            return p.FloorDiv(visit(a), visit(b))
        case p.Call(p.Variable("ceil"), (p.Quotient(a, b),)) | p.Call(p.Variable("ceild"), (a, b)):
            return Negative(p.FloorDiv(Negative(visit(a)), visit(b)))
        case p.Call(p.Variable("min" | "max" as name), arguments) if arguments:
            return (p.Min if name == "min" else p.Max)(tuple(map(visit, arguments)))
        # isl divides exactly, so `i < n/2` is `2*i < n`.
        case p.Comparison(p.Quotient(numerator, int(divisor)), relation, right) if divisor > 0:
            return visit(p.Comparison(numerator, relation, p.Product((divisor, right))))
        case p.Comparison(left, relation, p.Quotient(numerator, int(divisor))) if divisor > 0:
            return visit(p.Comparison(p.Product((divisor, left)), relation, numerator))
    if list_items(node) is not None:
        raise NotAffine(node)
    return None


def _from_isl(points: isl.Set | isl.BasicSet) -> Domain:
    """Return the domain for a user's isl set, split into single constraints as far as it can be."""
    loops = tuple(points.get_var_names(SET))
    if None in loops:
        raise KernelgenError(f"every dimension of the domain {points} needs a name")
    whole = points.to_set() if isinstance(points, isl.BasicSet) else points
    region = Region.from_isl(whole)
    bounds = [constraint.region() for constraint in region.constraints] if len(region.pieces()) == 1 else []
    # This holds what single constraints cannot say: strides and unions.
    rest = region.given(Region.intersection(bounds))
    return Domain(tuple(map(str, loops)), (*bounds, rest), frozenset(map(str, whole.get_var_names(PARAM))))


def parse_domain(domain: object) -> Domain:
    """Return the domain that a user gives as text or as an isl set."""
    if isinstance(domain, Domain):
        return domain
    if isinstance(domain, (isl.Set, isl.BasicSet)):
        return _from_isl(domain)
    if not isinstance(domain, str):
        raise KernelgenError(f"a domain is text such as '{{[i]: 0<=i<n}}' or an isl set, not {domain!r}")
    # isl stops at the brace that ends the set, so scripts may have more of them.
    return _ConstraintParser(stream_of(re.sub(r"}[}\s]+$", "}", domain), "domain")).domain()


def _conjuncts(assumption: object, source: str) -> Sequence[Region]:
    if not isinstance(assumption, str) or "{" in assumption:
        return parse_domain(assumption).constraints
    parser = _ConstraintParser(stream_of(assumption, source))
    conditions = parser.conjuncts()
    parser.tokens.expect("")
    if parser.elements:
        raise KernelgenError(f"an {source} cannot read an array: {assumption!r}")
    return list(map(parser.region, conditions))


def parse_assumption(assumption: object, source: str = "assumption", data: Collection[str] = ()) -> Region:
    """Return the set of parameter values that satisfy a condition, which is bare text or a set.

    The conjuncts that mention any of `data` are left out: no call could check them, so nothing may rely on them.
    """
    return Region.intersection(part for part in _conjuncts(assumption, source) if part.names.isdisjoint(data))
