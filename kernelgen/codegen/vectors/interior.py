"""Split a loop into its interior and its borders, where its indices wrap around or are clamped, or are tested.

In `a[(j - 1) % n]` or `a[min(j + 1, n - 1)]`, the index is `j` plus an offset in all but the outermost iterations.
The interior then loads whole vectors. The borders run as scalar code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.codegen.checks import INDEX_CHECKS
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Const,
    For,
    Index,
    Load,
    Op,
    Value,
    Var,
    changed_in,
    condition,
    index_expr,
    map_values,
    names_in,
    rewrite_value,
    values_in,
)
from kernelgen.codegen.vectors.single_assignment import constants_of, without_dead_constants
from kernelgen.ir.expr import Expr, Minus, Negative, map_children, variables
from kernelgen.ir.linear import COMPARISONS, FALSE, TRUE, add, difference, multiply, simplify, step_along, terms
from kernelgen.ir.tags import SEQUENTIAL

# A shorter period is a pattern within the loop, such as `j % 2`, and no border.
SHORTEST_PERIOD = 64
_WIDEST_BORDER = 4
_NODES: dict[str, Callable[[tuple[Expr, ...]], Expr]] = {
    "+": p.Sum,
    "*": p.Product,
    "min": p.Min,
    "max": p.Max,
    "and": p.LogicalAnd,
    "or": p.LogicalOr,
}


class _Interior:
    """Resolves the choices in a loop's indices as they go in its middle, and collects the bounds of that middle."""

    def __init__(self, loop: For, constants: Mapping[str, Value], known: Set[str], sizes: Set[str]) -> None:
        self.loop, self.constants, self.known, self.sizes = loop.name, constants, known, sizes
        # In order, the expressions that are not negative in the interior.
        self.margins: dict[Expr, None] = {}

    def as_expr(self, value: Value) -> Expr | None:
        """Return a value as an expression in the loop, the loops around it and the sizes, if it is one."""
        match value:
            case Var(name) if name in self.constants:
                return self.as_expr(self.constants[name])
            case Index(expr) if variables(expr) <= self.known:
                return expr
            case Const(text) if value.dtype == INT64 and abs(int(text)) < 2**31:
                return int(text)
            case Op(name, args) if value.dtype in (INT64, BOOL):
                found = tuple(expr for expr in map(self.as_expr, args) if expr is not None)
                return _operation(name, found) if len(found) == len(args) else None
        return None

    def _require(self, margin: Expr) -> None:
        self.margins[margin] = None

    def _is_steep(self, expr: Expr) -> bool:
        return step_along(expr, self.loop) in (1, -1)

    def _sign_inside(self, gap: Expr) -> int:
        """Return the sign of an expression in the interior, where the loop is far from both 0 and the sizes."""
        step = step_along(gap, self.loop) or 1
        is_measured_from_the_end = any(c * step < 0 and variables(term) & self.sizes for term, c in terms(gap).items())
        return -step if is_measured_from_the_end else step

    def resolved(self, expr: Expr) -> Expr:
        """Return what an expression is in the interior."""
        if self.loop not in variables(expr):
            return expr
        expr = map_children(expr, self.resolved)
        match expr:
            case p.Min(children) | p.Max(children):
                moving = [child for child in children if self.loop in variables(child)]
                if len(moving) == 1 and self._is_steep(moving[0]):
                    for other in (child for child in children if child is not moving[0]):
                        self._require(difference(*((other, moving[0]), (moving[0], other))[isinstance(expr, p.Max)]))
                    return moving[0]
            case p.Remainder(dividend, period) if self._is_steep(dividend) and self.loop not in variables(period):
                if not isinstance(period, int) or period >= SHORTEST_PERIOD:
                    # As in `(j + n - 1) % n`.
                    turns = terms(dividend).get(period, 0) - (step_along(dividend, self.loop) == -1)
                    position = difference(dividend, multiply(turns, period))
                    self._require(position)
                    self._require(add(difference(period, position), -1))
                    return position
            case p.Comparison(left, relation, right) if self._is_steep(gap := difference(left, right)):
                return self._comparison_inside(gap, relation, self._sign_inside(gap))
            case p.LogicalNot(child) if simplify(child) in (TRUE, FALSE):
                return FALSE if simplify(child) == TRUE else TRUE
        return expr if isinstance(expr, Minus) else simplify(expr)

    def guard_inside(self, test: Expr, loop: For) -> Expr:
        """Return what a guard is in the interior, where that only takes comparisons near the loop's own ends."""
        if isinstance(test, (p.LogicalAnd, p.LogicalOr)):
            return simplify(map_children(test, lambda child: self.guard_inside(child, loop)))
        if not (isinstance(test, p.Comparison) and self._is_steep(gap := difference(test.left, test.right))):
            return test
        step = step_along(gap, self.loop) or 1
        turning_point = difference(p.Variable(self.loop), multiply(step, gap))
        for ends, sign in ((loop.lower_bounds, step), (loop.upper_bounds, -step)):
            distances = (difference(turning_point, end) for end in ends)
            if any(isinstance(distance, int) and abs(distance) <= _WIDEST_BORDER for distance in distances):
                return self._comparison_inside(gap, test.operator, sign)
        return test

    def _comparison_inside(self, gap: Expr, relation: str, sign: int) -> Expr:
        """Return whether `gap relation 0` holds where `gap` has this sign, and require that it does or is as good."""
        truth = COMPARISONS[relation](sign, 0)
        self._require(add(multiply(sign, gap), 0 if COMPARISONS[relation](0, 0) == truth else -1))
        return TRUE if truth else FALSE

    def linear_index(self, value: Value) -> Value | None:
        """Replace an index that is linear in the interior, and not elsewhere. This is for `rewrite_value`."""
        if isinstance(value, Op) and value.name in INDEX_CHECKS:
            return None
        expr = self.as_expr(value) if value.dtype == INT64 else None
        if expr is None or step_along(expr, self.loop) is not None:
            return None
        before = dict(self.margins)
        if step_along(inside := self.resolved(expr), self.loop) is not None:
            return Index(inside)
        self.margins = before
        return value


def _operation(name: str, operands: tuple[Expr, ...]) -> Expr | None:
    match name:
        case "minus":
            return Minus(operands[0])
        case "neg":
            return Negative(operands[0])
        case "not":
            return p.LogicalNot(operands[0])
        case "%":
            return p.Remainder(*operands)
        case "select":
            return p.If(*operands)
        case "*" if sum(not isinstance(operand, int) for operand in operands) > 1:
            # It might overflow.
            return None
    if name in COMPARISONS:
        return p.Comparison(operands[0], name, operands[1])
    return _NODES[name](operands) if name in _NODES else None


def split_at_borders(loop: For, sizes: Set[str], data: Set[str]) -> tuple[For, For, For] | None:
    """Return a loop's first border, its interior and its last border, or None if no index gains from that.

    The body must be in single assignment form. `data` names the outer variables that are no loops or sizes.
    """
    constants = constants_of(loop.body)
    used = names_in(*values_in(loop.body))
    interior = _Interior(loop, constants, (used - changed_in(loop.body) - data) | {loop.name}, sizes)

    def in_access(value: Value) -> Value | None:
        if not isinstance(value, Load):
            return None
        index = (rewrite_value(axis, lambda v: in_access(v) or interior.linear_index(v)) for axis in value.index)
        return replace(value, index=tuple(index))

    def guard(value: Value) -> Value | None:
        is_guard = isinstance(value, Index) and value.dtype == BOOL and names_in(value) <= interior.known
        return condition(interior.guard_inside(index_expr(value), loop)) if is_guard else None

    body = map_values(loop.body, in_access)
    body = body if loop.span else map_values(body, guard)
    if not interior.margins:
        return None

    lows, highs = [loop.first], [loop.last]
    for margin in interior.margins:
        step = step_along(margin, loop.name) or 1
        bound = difference(p.Variable(loop.name), multiply(step, margin))
        (lows if step > 0 else highs).append(bound)
    low, high = simplify(p.Max(tuple(lows))), simplify(p.Min(tuple(highs)))
    scalar = replace(loop, tag=SEQUENTIAL, span=None, is_never_empty=False)
    return (
        replace(scalar, last=simplify(p.Min((add(low, -1), loop.last)))),
        replace(loop, first=low, last=high, body=without_dead_constants(body), span=None, is_never_empty=False),
        replace(scalar, first=simplify(p.Max((low, add(high, 1))))),
    )
