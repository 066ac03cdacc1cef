"""Drop the checks that a float's sign rules out once all assignments are known, as in the root of a sum of squares.

`signs` answers while a function is lowered, so it knows nothing of a variable that a later statement assigns again.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Container

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering.signs import type_in
from kernelgen.frontend.python.lowering.values import constant_in
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Checked, Expr, Minus, Neutral, Reduction, TypeCast


class Sign(enum.IntEnum):
    """What is known of a number, unless it is NaN."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class _Signs:
    def __init__(self, writer: Writer, inputs: Container[str]) -> None:
        self.writer, instructions = writer, writer.instructions
        self.shapes = [buffer.shape for name, buffer in writer.buffers.items() if name in inputs]
        writes = Counter(i.target for i in instructions if isinstance(i.assignee, p.Variable))
        floats = (name for name in writes if name not in inputs and writer.buffers[name].type.kind == "f")
        # The analysis starts from the best case, and weakens that until all assignments agree.
        self.of_variables = {name: Sign.POSITIVE if writes[name] == 1 else Sign.NOT_NEGATIVE for name in floats}
        is_settled = False
        while not is_settled:
            is_settled = True
            for instruction in (i for i in instructions if self.of_variables.get(i.target)):
                if (sign := self.of(instruction.expression)) < self.of_variables[instruction.target]:
                    self.of_variables[instruction.target], is_settled = sign, False

    def of(self, expr: Expr) -> Sign:
        if isinstance(expr, Neutral):
            return Sign.NOT_NEGATIVE if expr.operation == "sum" else Sign.ANY
        if isinstance(known := constant_in(expr), (int, float)):
            return Sign.POSITIVE if known > 1e-30 else Sign.NOT_NEGATIVE if known >= 0 else Sign.ANY
        if isinstance(expr, Minus) or type_in(self.writer, expr).kind != "f":
            return Sign.ANY
        match expr:
            case p.Variable(name):
                return self.of_variables.get(name, Sign.ANY)
            case p.Sum(children) if all(signs := list(map(self.of, children))):
                return max(signs)
            case p.Product(children) if len(children) == 2 and children[0] == children[1]:
                return Sign.NOT_NEGATIVE
            case p.Product(children) if all(map(self.of, children)):
                return Sign.NOT_NEGATIVE
            case p.Power(_, exponent) if constant_in(exponent) in (2, 4):
                return Sign.NOT_NEGATIVE
            case p.Quotient(dividend, divisor) if self.of(divisor) == Sign.POSITIVE or self._is_extent(divisor):
                return min(self.of(dividend), Sign.NOT_NEGATIVE)
            case Reduction("sum", _, child):
                return min(self.of(child), Sign.NOT_NEGATIVE)
            case p.Call(p.Variable("abs" | "fabs" | "exp")):
                return Sign.NOT_NEGATIVE
            case p.Call(p.Variable("sqrt"), (child,)):
                return self.of(child)
            case TypeCast(target, child):
                cannot_underflow = target.dtype == "float64" or constant_in(child) is not None
                return self.of(child) if cannot_underflow else min(self.of(child), Sign.NOT_NEGATIVE)
        return Sign.ANY

    def _is_extent(self, expr: Expr) -> bool:
        size = expr.child if isinstance(expr, TypeCast) else expr
        return isinstance(size, p.Variable) and any(size in shape for shape in self.shapes)

    def rules_out(self, condition: Expr) -> bool:
        match condition:
            case p.Comparison(value, "<", 0):
                return self.of(value) >= Sign.NOT_NEGATIVE
            case p.Comparison(value, "<=" | "==", 0) | p.LogicalNot(p.Comparison(value, "!=", 0)):
                return self.of(value) == Sign.POSITIVE
        return False


def impossible_checks(writer: Writer, inputs: Container[str]) -> set[str]:
    """Return the variables of the deferred checks that can never fail."""
    checks = [i for i in writer.instructions if i.target in writer.exits.deferred_checks]
    conditions = {i.target: i.expression.fails for i in checks if isinstance(i.expression, Checked)}
    if not conditions:
        return set()
    signs = _Signs(writer, inputs)
    return {name for name, condition in conditions.items() if signs.rules_out(condition)}
