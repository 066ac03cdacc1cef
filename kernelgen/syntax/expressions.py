"""The parser for expressions, which have Python's operators and precedence.

Python's own parser will not do: it knows no `if(c, x, y)`, takes no keyword as a name, and overflows on long sums.

The result is *unresolved*: each call is a plain `Call`, and slices and bracketed lists may occur in it.
`resolve` turns it into an expression of the IR.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import ClassVar, cast

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place
from kernelgen.ir import printing
from kernelgen.ir.expr import Expr, Literal, Minus, Negative, TaggedVariable
from kernelgen.ir.linear import COMPARISONS
from kernelgen.support.config import MAX_EXPRESSION_DEPTH, allow_depth
from kernelgen.syntax.numerals import LARGEST_INTEGER, literal
from kernelgen.syntax.tokens import TokenKind, TokenStream, stream_of

_KEYWORDS = ("and", "or", "not", "if", "else")
# The nodes that take any number of operands.
_FLAT = (p.Sum, p.Product, p.LogicalAnd, p.LogicalOr, p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor)
_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "**": operator.pow, "<<": operator.lshift, ">>": operator.rshift,
}  # fmt: skip

# The node class and the precedence of each binary operator.
INFIX: dict[str, tuple[Callable[..., Expr], int]] = {
    symbol: (node, level) for node, (symbol, level) in printing.INFIX.items()
}
INFIX["-"] = INFIX["+"]
# Until they are resolved, `a[[k]]` and `[i]: a[e,i]` are calls of these.
LINEAR, SWEEP = p.Variable("[[]]"), p.Variable("[]:")


def list_node(items: Iterable[Expr]) -> Expr:
    """Return a bracketed list, such as the loops in `sum((j, k), ...)`, as a part of an unresolved expression.

    It is a plain tuple, as in the pymbolic expressions of users. `Expr` leaves tuples out, since the IR has none.
    """
    return cast("Expr", tuple(items))


def list_items(node: object) -> tuple[Expr, ...] | None:
    """Return the items of a bracketed list, or None for any other node."""
    return node if isinstance(node, tuple) else None


def combine(symbol: str, left: Expr, right: Expr) -> Expr:
    """Return the node for `left symbol right`."""
    node = INFIX[symbol][0]
    return node((left, Minus(right) if symbol == "-" else right)) if node in _FLAT else node(left, right)


def _folded(symbol: str, left: int, right: int, place: Place) -> int | None:
    """Evaluate an operator on two integer constants. Return None if it is to stay in the expression."""
    if symbol not in _FOLDS or (right < 0 and symbol in ("**", "<<", ">>")):
        return None
    if symbol in ("//", "%") and right == 0:
        raise KernelgenError("division by zero", place)
    if symbol in ("**", "<<") and right > LARGEST_INTEGER.bit_length():
        raise KernelgenError("this integer is too large", place)
    value = _FOLDS[symbol](left, right)
    if abs(value) > LARGEST_INTEGER:
        raise KernelgenError("this integer is too large", place)
    return value


class ExpressionParser:
    """A precedence-climbing parser. Each method consumes the construct that it is named after."""

    # Other spellings of operators, each with the usual one.
    spellings: ClassVar[dict[str, str]] = {}

    def __init__(self, tokens: TokenStream) -> None:
        self.tokens = tokens
        self.depth = 0

    def symbol(self) -> str:
        """Return the next token's text in its usual spelling, without consuming it."""
        text = self.tokens.peek().text
        return self.spellings.get(text, text)

    def deepen(self) -> None:
        """Count one more level of nesting, and raise past the limit."""
        self.depth += 1
        allow_depth(self.depth)
        if self.depth > MAX_EXPRESSION_DEPTH:
            raise KernelgenError(
                f"this is nested past the limit of {MAX_EXPRESSION_DEPTH} levels", self.tokens.peek().place
            )

    def expression(self, level: int = printing.CONDITIONAL) -> Expr:
        """Parse an expression whose operators bind at least as tightly as `level`."""
        outer_depth = self.depth
        self.deepen()
        left = self.unary()
        while True:
            symbol = self.symbol()
            if symbol in INFIX and INFIX[symbol][1] >= level:
                left = self.operator_run(left)
            elif symbol in COMPARISONS and level <= printing.COMPARISON:
                left = self.comparison([left])
            elif level == printing.CONDITIONAL and self.tokens.take("if"):
                condition = self.expression(printing.OR)
                self.tokens.expect("else")
                left = p.If(condition, left, self.expression())
            else:
                self.depth = outer_depth
                return left
            self.deepen()

    def operator_run(self, left: Expr) -> Expr:
        """Parse a run of one operator after `left` as a flat node, so that a long sum is not a deep tree."""
        node, level = INFIX[self.symbol()]
        children = [left]
        while (symbol := self.symbol()) in INFIX and INFIX[symbol][0] is node:
            place = self.tokens.advance().place
            right = self.expression(printing.UNARY if node is p.Power else level + 1)
            if len(children) == 1 and isinstance(children[0], int) and isinstance(right, int):
                value = _folded(symbol, children[0], right, place)
                if value is not None:
                    children[0] = value
                    continue
            if node not in _FLAT:
                return node(children[0], right)
            children.append(Minus(right) if symbol == "-" else right)
        return node(tuple(children)) if len(children) > 1 else children[0]

    def comparison_operands(self) -> list[Expr]:
        """Parse one side of a comparison. In a domain, that may be a list, as in `0 <= i,j`."""
        return [self.expression(printing.BIT_OR)]

    def comparison(self, left: list[Expr]) -> Expr:
        """Parse a chain of comparisons after its first operands, as the conjunction of its links."""
        links = []
        while (symbol := self.symbol()) in COMPARISONS:
            self.tokens.advance()
            right = self.comparison_operands()
            links += [p.Comparison(a, symbol, b) for a in left for b in right]
            left = right
        return p.LogicalAnd(tuple(links)) if len(links) > 1 else links[0]

    def unary(self) -> Expr:
        if self.symbol() == "not":
            self.tokens.advance()
            return p.LogicalNot(self.expression(printing.NOT))
        if sign := self.tokens.take("-", "+", "~"):
            operand = self.expression(printing.UNARY)
            if sign.text == "+":
                return operand
            if isinstance(operand, int):
                return -operand if sign.text == "-" else ~operand
            return Negative(operand) if sign.text == "-" else p.BitwiseNot(operand)
        return self.atom()

    def items_until(self, closer: str, item: Callable[[], Expr] | None = None) -> tuple[Expr, ...]:
        """Parse items with commas between them, up to and including `closer`."""
        items = []
        while not self.tokens.take(closer):
            items.append((item or self.item)())
            if not self.tokens.take(",") and self.tokens.peek().text != closer:
                raise self.tokens.expected(f"an operator, ',' or {closer!r}")
        return tuple(items)

    def item(self) -> Expr:
        """Parse one item of a list, such as an argument."""
        return self.expression()

    def index(self) -> Expr:
        """Parse one axis of a subscript: an expression or a slice."""

        def bound() -> Expr | None:
            return None if self.tokens.peek().text in (":", ",", "]", "") else self.item()

        start = None if self.tokens.peek().text == ":" else self.item()
        bounds = [start]
        while len(bounds) < 3 and self.tokens.take(":"):
            bounds.append(bound())
        return start if start is not None and len(bounds) == 1 else p.Slice(tuple(bounds))

    def atom(self) -> Expr:
        """Parse a number, something in brackets, or a name with its call, subscript and fields."""
        tokens = self.tokens
        token = tokens.peek()
        if token.kind is TokenKind.NUMBER:
            return literal(tokens.advance())
        if opener := tokens.take("(", "["):
            items = self.items_until(")" if opener.text == "(" else "]")
            if opener.text == "[" and tokens.take(":"):
                return p.Call(SWEEP, (list_node(items), self.atom()))
            return items[0] if len(items) == 1 and opener.text == "(" else list_node(items)
        is_keyword = token.text in _KEYWORDS and (token.text, tokens.peek(1).text) != ("if", "(")
        if token.kind is not TokenKind.NAME or is_keyword:
            raise tokens.expected("a value")
        value = self.name_or_call()
        while tokens.peek(1).kind is TokenKind.NAME and tokens.take("."):
            self.deepen()
            value = p.Lookup(value, tokens.name())
        return value

    def name_or_call(self) -> Expr:
        """Parse a name with its tags, and the arguments or the subscript that follow it."""
        tokens = self.tokens
        name, tags = tokens.advance().text, set()
        while tokens.take("$"):
            tags.add(tokens.name("a tag"))
        variable = TaggedVariable(name, frozenset(tags)) if tags else p.Variable(name)
        if tokens.take("("):
            return p.Call(variable, self.items_until(")"))
        if not tokens.take("["):
            return Literal(name) if name in ("True", "False") else variable
        opener = tokens.peek().text
        index = self.items_until("]", self.index)
        inner = list_items(index[0]) if len(index) == 1 else None
        if inner is not None and opener == "(":
            # As in Python, `a[(i, j)]` is `a[i, j]`, and `a[()]` is the element of an array without axes.
            index = inner
        elif inner and len(inner) == 1:
            return p.Call(LINEAR, (variable, *inner))
        return p.Subscript(variable, index) if index else variable


def parse_list(text: str, source: str) -> tuple[Expr, ...]:
    """Parse expressions with commas between them, and perhaps brackets around them all."""
    if not text.strip():
        return ()
    tokens = stream_of(text, source)
    items = ExpressionParser(tokens).items_until("")
    inner = list_items(items[0]) if len(items) == 1 else None
    return items if inner is None else inner


def parse_axes(text: str, source: str) -> tuple[Expr, ...]:
    """Parse a list whose items may be slices, such as `-1:n, 3`. Brackets may stand around it."""
    if ":" not in text:
        return parse_list(text, source)
    bare = text.strip()
    depths = list(accumulate((letter in "([") - (letter in ")]") for letter in bare))
    is_bracketed = bare[0] + bare[-1] in ("()", "[]") and all(depths[:-1])
    parser = ExpressionParser(stream_of(bare[1:-1] if is_bracketed else text, source))
    return parser.items_until("", parser.index)


def parse_expression(text: str, source: str) -> Expr:
    tokens = stream_of(text, source)
    expr = ExpressionParser(tokens).expression()
    tokens.expect("")
    return expr
