"""Fortran's operators on scalars, in the kernel language, whose own rules are NumPy's.

Operands are cast to a common type first. Arithmetic on loops and sizes has 64 bits, and stays affine where it can.
"""

from __future__ import annotations

from collections.abc import Callable

import pymbolic.primitives as p

from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.syntax import Category, OutsideSubset
from kernelgen.frontend.fortran.values import LOGICAL, Type, Value, common_type, literal, scalar
from kernelgen.frontend.fortran.writer import Writer
from kernelgen.ir.expr import Expr, Literal, Minus, Negative, TypeCast
from kernelgen.ir.linear import FALSE, TRUE, simplify, terms

# A greater factor is taken for a hash or a random number, whose arithmetic must wrap as its kind does.
_LARGEST_INDEX_FACTOR = 2**16
_LARGEST_MULTIPLIED_POWER = 64
_RELATIONS = {"==": "==", "/=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_EQUIVALENCES = {".eqv.": "==", ".neqv.": "!=", ".xor.": "!="}


def call(name: str, *arguments: Expr) -> Expr:
    return p.Call(p.Variable(name), arguments)


def negation(condition: Expr) -> Expr:
    if condition in (TRUE, FALSE):
        return FALSE if condition == TRUE else TRUE
    return p.LogicalNot(condition)


def choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition in (TRUE, FALSE):
        return then if condition == TRUE else otherwise
    return p.If(condition, then, otherwise)


def _is_literal(expr: Expr) -> bool:
    return isinstance(expr.child if isinstance(expr, TypeCast) else expr, Literal)


def require(value: Value, what: str, *categories: Category) -> None:
    if value.type.category not in categories:
        raise OutsideSubset(f"{what} does not take a value of the type {value.type}")


class Arithmetic:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def is_index(self, value: Value) -> bool:
        return value.type.category is Category.INTEGER and self.writer.is_index(value.expr, may_choose=True)

    def convert(self, value: Value, target: Type) -> Value:
        """Convert a scalar as an assignment does."""
        source, expr = value.type, value.expr
        if (source.category is Category.LOGICAL) != (target.category is Category.LOGICAL):
            raise OutsideSubset(f"it converts {source} to {target}")
        is_wide_enough = target.category is Category.INTEGER and (target.kind >= source.kind or isinstance(expr, int))
        if source == target or target.category is Category.LOGICAL or (is_wide_enough and self.is_index(value)):
            return scalar(target, expr)
        if isinstance(expr, int) or (target.is_floating and source.category is Category.REAL and _is_literal(expr)):
            return scalar(target, literal(folded(expr), target))
        if source.category is Category.COMPLEX and target.category is not Category.COMPLEX:
            expr = call("real", expr)
        return scalar(target, TypeCast(target.computed, expr))

    def wrapping(self, value: Value) -> Expr:
        """Return an integer in the dtype of its kind, so that operations on it wrap there."""
        is_exact = isinstance(value.expr, (p.Subscript, TypeCast)) or value.type.category is not Category.INTEGER
        return value.expr if is_exact else TypeCast(value.type.computed, value.expr)

    def held(self, value: Value, stem: str = "value") -> Value:
        """Return a scalar that is cheap to use twice."""
        if isinstance(value.expr, (int, Literal, p.Variable)) or self.writer.is_index(value.expr):
            return value
        return scalar(value.type, self.writer.captured(stem, value.type.computed, value.expr))

    def integer(self, type_: Type, expr: Expr) -> Value:
        return scalar(type_, simplify(expr) if self.writer.is_index(expr, may_choose=True) else expr)

    def alike(self, *operands: Value) -> list[Value]:
        common = common_type(*(each.type for each in operands))
        return [self.convert(each, common) for each in operands]

    def operation(self, operator: str, *operands: Value) -> Value:
        """Apply one of Fortran's intrinsic operators."""
        if operator in (".not.", ".and.", ".or.", *_EQUIVALENCES):
            return self._logical(operator, operands)
        for operand in operands:
            require(operand, f"the operator {operator}", Category.INTEGER, Category.REAL, Category.COMPLEX)
        if len(operands) == 1 and operator in ("+", "-"):
            (operand,) = operands
            return operand if operator == "+" else self.integer(operand.type, Negative(operand.expr))
        if operator == "**":
            return self.power(*operands)
        if operator not in ("+", "-", "*", "/", *_RELATIONS):
            raise OutsideSubset(f"the operator {operator} is not supported")
        left, right = self.alike(*operands)
        if operator in _RELATIONS:
            return self.integer(LOGICAL, p.Comparison(left.expr, _RELATIONS[operator], right.expr))
        if operator == "/":
            return self.quotient(left, right)
        return self._product(left, right) if operator == "*" else self._sum(left, right, operator == "-")

    def _logical(self, operator: str, operands: tuple[Value, ...]) -> Value:
        for operand in operands:
            require(operand, f"the operator {operator}", Category.LOGICAL)
        tests = tuple(each.expr for each in operands)
        if operator == ".not.":
            return scalar(LOGICAL, negation(tests[0]))
        if operator in _EQUIVALENCES:
            left, right = (TypeCast(LOGICAL.computed, test) for test in tests)
            return scalar(LOGICAL, p.Comparison(left, _EQUIVALENCES[operator], right))
        neutral, decisive = (TRUE, FALSE) if operator == ".and." else (FALSE, TRUE)
        rest = tuple(test for test in tests if test != neutral)
        if decisive in rest or len(rest) < 2:
            return scalar(LOGICAL, decisive if decisive in rest else (*rest, neutral)[0])
        return scalar(LOGICAL, p.LogicalAnd(rest) if operator == ".and." else p.LogicalOr(rest))

    def _sum(self, left: Value, right: Value, subtracts: bool) -> Value:
        earlier = left.expr.children if isinstance(left.expr, p.Sum) else (left.expr,)
        total = p.Sum((*earlier, Minus(right.expr) if subtracts else right.expr))
        return (
            self.integer(left.type, total) if self.is_index(left) and self.is_index(right) else scalar(left.type, total)
        )

    def _product(self, left: Value, right: Value) -> Value:
        earlier = left.expr.children if isinstance(left.expr, p.Product) else (left.expr,)
        product = p.Product((*earlier, right.expr))
        if not (self.is_index(left) and self.is_index(right)):
            return scalar(left.type, product)
        if all(abs(factor) <= _LARGEST_INDEX_FACTOR or term == 1 for term, factor in terms(product).items()):
            return self.integer(left.type, product)
        return scalar(left.type, p.Product((self.wrapping(left), self.wrapping(right))))

    def _by_sign(self, dividend: Value, divisor: Value, floor: Callable[[Expr, Expr], Expr]) -> Value | None:
        """Return a truncating division of loops and sizes in terms of the flooring one, if the divisor is positive."""
        x, y, knows = dividend.expr, divisor.expr, self.writer.knows
        if not (self.writer.is_index(x) and knows(y, ">", 0)):
            return None
        upwards, downwards = floor(x, y), Negative(floor(simplify(Negative(x)), y))
        if knows(x, ">=", 0) or knows(x, "<=", 0):
            return self.integer(dividend.type, upwards if knows(x, ">=", 0) else downwards)
        return (
            self.integer(dividend.type, p.If(p.Comparison(x, ">=", 0), upwards, downwards))
            if isinstance(y, int)
            else None
        )

    def _rounds_down(self, x: Expr, y: Expr) -> Expr:
        """Return the condition that flooring and truncating give different quotients."""
        signs_differ = p.Comparison(x if isinstance(y, int) and y > 0 else p.BitwiseXor((x, y)), "<", 0)
        return p.LogicalAnd((signs_differ, p.Comparison(p.Remainder(x, y), "!=", 0)))

    def _division_operands(self, dividend: Value, divisor: Value) -> tuple[Expr, Expr]:
        x, y = (
            self.held(scalar(each.type, self.wrapping(each)) if self.is_index(each) else each)
            for each in (dividend, divisor)
        )
        return x.expr, divisor.expr if isinstance(divisor.expr, int) else y.expr

    def quotient(self, dividend: Value, divisor: Value) -> Value:
        type_ = dividend.type
        if type_.is_floating:
            return scalar(type_, p.Quotient(dividend.expr, divisor.expr))
        if isinstance(divisor.expr, int) and divisor.expr < 0:
            return self.operation("-", self.quotient(dividend, scalar(type_, -divisor.expr)))
        if exact := self._by_sign(dividend, divisor, p.FloorDiv):
            return exact
        x, y = self._division_operands(dividend, divisor)
        return scalar(type_, p.Sum((p.FloorDiv(x, y), TypeCast(type_.computed, self._rounds_down(x, y)))))

    def mod(self, dividend: Value, divisor: Value) -> Value:
        """Return the remainder that has the dividend's sign."""
        type_ = dividend.type
        if type_.is_floating:
            return scalar(type_, call("fmod", dividend.expr, divisor.expr))
        divisor = scalar(type_, abs(divisor.expr)) if isinstance(divisor.expr, int) else divisor
        if exact := self._by_sign(dividend, divisor, p.Remainder):
            return exact
        x, y = self._division_operands(dividend, divisor)
        floored = p.Remainder(x, y)
        return scalar(type_, p.If(self._rounds_down(x, y), p.Sum((floored, Minus(y))), floored))

    def modulo(self, dividend: Value, divisor: Value) -> Value:
        """Return the remainder that has the divisor's sign."""
        if self.writer.is_index(dividend.expr) and self.writer.knows(divisor.expr, ">", 0):
            return self.integer(dividend.type, p.Remainder(dividend.expr, divisor.expr))
        return scalar(dividend.type, p.Remainder(self.wrapping(dividend), self.wrapping(divisor)))

    def _by_squaring(self, base: Value, exponent: int) -> Value:
        if exponent == 1:
            return base
        half = self._by_squaring(base, exponent // 2)
        square = self.operation("*", half, half) if self.is_index(half) else scalar(half.type, p.Power(half.expr, 2))
        return self.operation("*", square, base) if exponent % 2 else square

    def power(self, base: Value, exponent: Value) -> Value:
        is_whole, count = exponent.type.category is Category.INTEGER, exponent.expr
        type_ = common_type(base.type, exponent.type)
        base, one = self.convert(base, type_), scalar(type_, literal(1, type_))
        if is_whole and isinstance(count, int) and abs(count) <= _LARGEST_MULTIPLIED_POWER:
            if count == 0:
                return one
            result = self._by_squaring(base, abs(count))
            return result if count > 0 else self.quotient(one, result)
        if type_.is_floating:
            return scalar(type_, p.Power(base.expr, self.convert(exponent, type_).expr))
        x, n = (self.wrapping(self.held(each)) for each in (base, self.convert(exponent, type_)))
        # A negative power truncates to 0, unless the base is 1 or -1. For those, its parity is all that counts.
        vanishes = p.LogicalAnd((p.Comparison(n, "<", 0), p.Comparison(call("abs", x), "!=", 1)))
        return scalar(type_, p.If(vanishes, 0, p.Power(x, p.If(p.Comparison(n, "<", 0), p.BitwiseAnd((n, 1)), n))))

    def elementwise(self, function: Callable[..., Value], *operands: Value) -> Value:
        """Apply a function of scalars to arrays of one shape, or to scalars. A scalar operand is computed once."""
        shapes = [each.shape for each in operands if each.shape]
        if not shapes:
            return function(*operands)
        if len(set(map(len, shapes))) > 1:
            raise OutsideSubset("it combines arrays of different ranks")
        held = [each if each.shape else self.held(each) for each in operands]
        with self.writer.attempt():
            samples = (scalar(each.type, self.writer.captured("sample", each.type.computed, 0)) for each in held)
            type_ = function(*(sample if each.shape else each for sample, each in zip(samples, held, strict=True))).type
        return Value(type_, lambda index: function(*(each.element(index) for each in held)).expr, shapes[0])

    def converted(self, value: Value, target: Type) -> Value:
        return self.elementwise(lambda element: self.convert(element, target), value)
