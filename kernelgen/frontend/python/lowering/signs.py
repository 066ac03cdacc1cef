"""Which numbers are plainly not negative, or not zero, so that they need no check. A NaN counts as both."""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering.values import Number
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, Minus, TypeCast, is_access, parts
from kernelgen.ir.linear import from_terms, terms

_MOST_STEPS = 8


def _defined(w: Writer, expr: Expr) -> Expr:
    buffer = w.buffers.get(expr.name) if isinstance(expr, p.Variable) else None
    return expr if not buffer or buffer.is_mutable or buffer.definition is None else buffer.definition


def is_nonnegative(w: Writer, expr: Expr, steps: int = _MOST_STEPS) -> bool:
    def each(children: tuple[Expr, ...]) -> list[bool]:
        return [not isinstance(child, Minus) and is_nonnegative(w, child, steps - 1) for child in children]

    expr = _defined(w, expr)
    if (known := Number(expr).known) is not None:
        return not isinstance(known, complex) and known >= 0
    if w.sizes.is_affine(expr):
        return isinstance(expr, (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)) or w.holds(expr, ">=", 0)
    if not steps:
        return False
    match expr:
        case p.Sum() if w.sizes.is_index(expr):
            found = terms(expr)
            affine = from_terms({term: c for term, c in found.items() if w.sizes.is_affine(term)})
            rest = {term: c for term, c in found.items() if not w.sizes.is_affine(term)}
            return all(c > 0 for c in rest.values()) and all(each((*rest, affine)))
        case p.Product((left, right)) if left == right:
            return True
        case p.Sum(children) | p.Product(children) | p.Min(children):
            return all(each(children))
        case p.Max(children) | p.BitwiseAnd(children):
            return any(each(children))
        case p.Quotient(left, right) | p.FloorDiv(left, right) | p.If(_, left, right):
            return all(each((left, right)))
        case p.Remainder(_, operand) | p.RightShift(operand, _):
            return each((operand,))[0]
        case p.Power(base, exponent):
            known = Number(exponent).known
            return (isinstance(known, (int, float)) and known % 2 == 0) or each((base,))[0]
        case p.Call(p.Variable(name)):
            return name in ("abs", "fabs", "sqrt", "exp", "cosh", "hypot")
        case TypeCast(target, child):
            return target.kind in "bu" or ((target.dtype.itemsize == 8 or target.kind == "f") and each((child,))[0])
    return is_access(expr) and parts(expr)[0] in w.buffers and w.buffers[parts(expr)[0]].type.kind in "bu"


def is_positive(w: Writer, expr: Expr, steps: int = _MOST_STEPS) -> bool:
    expr = _defined(w, expr)
    if (known := Number(expr).known) is not None:
        return not isinstance(known, complex) and known > 0
    if w.sizes.is_affine(expr):
        return not isinstance(expr, (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)) and w.holds(expr, ">", 0)
    match expr if steps else None:
        case p.Sum(children) if is_nonnegative(w, expr):
            return any(is_positive(w, child, steps - 1) for child in children)
        case p.Call(p.Variable("sqrt"), (child,)):
            return is_positive(w, child, steps - 1)
        case TypeCast(target, child):
            return target.dtype == "float64" and is_positive(w, child, steps - 1)
    return False
