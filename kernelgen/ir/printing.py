"""Printing of expressions in the kernel language."""

from __future__ import annotations

from typing import cast

import pymbolic.primitives as p

from kernelgen.ir import expr as e
from kernelgen.ir.expr import Expr, Literal, Minus, Negative, Neutral, Reduction, RuleUse, TypeCast

# Python's precedences, from the loosest.
CONDITIONAL, OR, AND, NOT, COMPARISON, BIT_OR, BIT_XOR, BIT_AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(14)
INFIX: dict[type, tuple[str, int]] = {
    p.LogicalOr: ("or", OR), p.LogicalAnd: ("and", AND),
    p.BitwiseOr: ("|", BIT_OR), p.BitwiseXor: ("^", BIT_XOR), p.BitwiseAnd: ("&", BIT_AND),
    p.LeftShift: ("<<", SHIFT), p.RightShift: (">>", SHIFT), p.Sum: ("+", SUM),
    p.Product: ("*", PRODUCT), p.Quotient: ("/", PRODUCT), p.FloorDiv: ("//", PRODUCT),
    p.Remainder: ("%", PRODUCT), p.Power: ("**", POWER),
}  # fmt: skip


def operands(node: Expr) -> tuple[Expr, ...]:
    """Return the operands of an infix operator, a Min or a Max."""
    match node:
        case p.QuotientBase(numerator, denominator):
            return numerator, denominator
        case p.LeftShift(left, right) | p.RightShift(left, right) | p.Power(left, right):
            return left, right
    return tuple(cast("e.NaryOperation", node).children)


def show(expr: Expr, within: int = CONDITIONAL) -> str:
    """Return an expression as kernel text, in brackets if it binds more loosely than the precedence `within`."""
    text, level = _show(expr)
    return f"({text})" if level < within else text


def _listed(exprs: tuple[Expr, ...], comma: str = ", ") -> str:
    return comma.join(map(show, exprs))


def _tags(expr: Expr) -> str:
    return "".join(f"${tag}" for tag in sorted(e.tags_of(expr)))


def _printed_items(texts: tuple[str, ...], values: tuple[Expr, ...]) -> list[str]:
    """Return the items of a `print`, without the spaces that it puts between them."""
    items = []
    for k, text in enumerate(texts):
        text = text[bool(k) : len(text) - (k < len(values))]
        items += [repr(text)] * bool(text) + list(map(show, values[k : k + 1]))
    return items


def _show(expr: Expr) -> tuple[str, int]:
    """Return an expression's text, and the precedence of its outermost operator."""
    match expr:
        case int() | Literal():
            text = str(expr) if isinstance(expr, int) else expr.text
            return text, UNARY if text.startswith("-") else ATOM
        case p.Variable(name):
            # A rule's formal is shown without the rule's name, and a sub-array's index without its prime.
            plain = name.removeprefix("'") if name in e.SWEPT else name.rpartition(".")[2]
            return plain + _tags(expr), ATOM
        case p.Subscript():
            index = _listed(expr.index_tuple, ",").replace(" + ", "+").replace(" - ", "-")
            return f"{show(expr.aggregate)}[{index}]", ATOM
        case p.Call(function, arguments):
            return f"{show(function)}({_listed(arguments)})", ATOM
        case p.Min(children) | p.Max(children):
            return f"{type(expr).__name__.lower()}({_listed(children)})", ATOM
        case RuleUse(name, _, arguments):
            return f"{name}{_tags(expr)}({_listed(arguments)})", ATOM
        case e.Invocation(name, arguments):
            return f"{name}({_listed(arguments)})", ATOM
        case e.Vector(kind, arguments):
            return f"make_{kind}({_listed(arguments)})", ATOM
        case p.Lookup(aggregate, name):
            return f"{show(aggregate, ATOM)}.{name}", ATOM
        case e.Datum(child) | e.Widened(_, child):
            return _show(child)
        case e.Values(children):
            return _listed(children), CONDITIONAL
        case e.SubArray(extents, child):
            return f"[{_listed(tuple(map(p.Variable, e.SWEPT[: len(extents)])))}]: {show(child)}", CONDITIONAL
        case e.Marker(kind):
            return f"... {kind}", ATOM
        case e.Print(children=values, texts=texts):
            return f"print({', '.join(_printed_items(texts, values))})", ATOM
        case e.Code(text):
            return f"C({text.strip()!r})", ATOM
        case e.Checked(child, fails):
            return f"checked({show(child)}, fails={show(fails)})", ATOM
        case e.InBounds(child, extent):
            return f"in_bounds({show(child)}, {show(extent)})", ATOM
        case e.Anything():
            return "?", ATOM
        case TypeCast(target, child):
            return _show(child) if target.weak else (f"{target}({show(child)})", ATOM)
        case Reduction(operation, loops, child):
            over = loops[0] if len(loops) == 1 else f"({', '.join(loops)})"
            if expr.combiner:
                assert isinstance(child, e.Values)
                terms = _listed(child.children[: len(expr.combiner.results)])
                return f"reduce({operation}, {over}, {terms})[{expr.component}]", ATOM
            return f"{operation}({over}, {show(child)})", ATOM
        case Neutral(operation):
            return f"neutral({operation})", ATOM
        case Negative(child) | Minus(child):
            return f"-{show(child, UNARY)}", UNARY
        case p.BitwiseNot(child):
            return f"~{show(child, UNARY)}", UNARY
        case p.LogicalNot(child):
            return f"not {show(child, NOT)}", NOT
        case p.Comparison(left, relation, right):
            return f"{show(left, BIT_OR)} {relation} {show(right, BIT_OR)}", COMPARISON
        case p.If(condition, then, otherwise):
            return f"{show(then, OR)} if {show(condition, OR)} else {show(otherwise)}", CONDITIONAL
        case p.Power(base, exponent):
            return f"{show(base, ATOM)}**{show(exponent, UNARY)}", POWER
    return _show_infix(expr)


def _show_infix(expr: Expr) -> tuple[str, int]:
    symbol, level = INFIX[type(expr)]
    first, *rest = operands(expr)
    pieces = [show(first, level)]
    for operand in rest:
        sign, operand = ("-", operand.child) if isinstance(operand, Minus) else (symbol, operand)
        pieces.append((sign if level == PRODUCT else f" {sign} ") + show(operand, level + 1))
    return "".join(pieces), level
