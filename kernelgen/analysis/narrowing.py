"""Range checks on the Python integers that a kernel is passed.

As in NumPy, such an integer must fit the type that it is converted to. Arithmetic on them must fit 64 bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_in_scope, rewrite_reads
from kernelgen.analysis.types import operands_of, type_of, working_type
from kernelgen.ir.expr import Expr, Minus, Negative, Reduction, children_of, expand_rules, mentioned, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import TRUE
from kernelgen.ir.numtype import WEAK_INT, NumType
from kernelgen.ir.printing import INFIX, show

_CONVERTING = (*INFIX.keys() - {p.LogicalAnd, p.LogicalOr}, p.Min, p.Max, p.If)
# The low bits of their results follow from the low bits of their operands.
_MODULAR = (p.Sum, p.Product, p.Power, p.LeftShift, Minus, Negative, p.BitwiseXor, p.BitwiseOr, p.BitwiseNot)
_DIVISIONS = (p.FloorDiv, p.Remainder)
_TESTS = (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot)
_ARITHMETIC = (int, p.Variable, p.RightShift, p.Min, p.Max, *_MODULAR, *_DIVISIONS)
_ABS = p.Variable("abs")
_INT64 = (-(2**63), 2**63 - 1)


@dataclass(frozen=True)
class Narrowing:
    """A check before a call: `value` must be within `limits` if `guard` holds.

    Both are made of scalar arguments and literals. `purpose` says in the error message what the value must fit.
    """

    value: Expr
    limits: tuple[int, int]
    purpose: str
    guard: Expr = TRUE

    @property
    def safe_range(self) -> tuple[int, int]:
        """Return a range, perhaps empty, such that the value fits if all its arguments are in it."""
        if isinstance(self.value, p.Variable):
            return self.limits
        room = min(-self.limits[0], self.limits[1])
        bounds = (2**bits for bits in (48, 31, 15))
        return next(((-bound, bound) for bound in bounds if _magnitude(self.value, bound) <= room), (1, 0))


def _magnitude(node: Expr, bound: int) -> float:
    """Return a bound on a value's magnitude, given one on its variables. It is infinite if the value may not exist."""
    match node:
        case int():
            return abs(node)
        case p.Variable():
            return bound
        case p.Sum() | Minus() | Negative() | p.Min() | p.Max():
            return sum(_magnitude(child, bound) for child in children_of(node))
        case p.Product(factors):
            return math.prod(_magnitude(factor, bound) for factor in factors)
        case p.Power(base, int(exponent)) if 0 <= exponent <= 4:
            return _magnitude(base, bound) ** exponent
        case p.FloorDiv(dividend, int(divisor)) | p.Remainder(dividend, int(divisor)) if divisor:
            return max(_magnitude(dividend, bound), abs(divisor))
    return math.inf


def _conversions(node: Expr, types: Mapping[str, NumType]) -> Iterator[tuple[Expr, NumType]]:
    """Yield each operand of an operation with the type that it is converted to, going from left to right."""
    first, *rest = (child.child if isinstance(child, Minus) else child for child in operands_of(node))
    left_type = type_of(first, types)
    for position, operand in enumerate(rest):
        left_type = working_type(node, [known for known in (left_type, type_of(operand, types)) if known])
        if position == 0:
            yield first, left_type
        yield operand, left_type


def _is_arithmetic(node: Expr, weak: set[str], kinds: tuple[type, ...] = _ARITHMETIC) -> bool:
    """Return whether the host can evaluate an expression from the Python integers `weak` alone."""
    if isinstance(node, p.Call):
        return node.function == _ABS and _is_arithmetic(node.parameters[0], weak, kinds)
    if isinstance(node, p.Variable):
        return node.name in weak
    return isinstance(node, kinds) and all(_is_arithmetic(child, weak, kinds) for child in children_of(node))


def _risky_results(node: Expr, weak: set[str]) -> Iterator[Expr]:
    """Yield the results of one operation on Python integers that may outgrow 64 bits, or not exist."""
    if isinstance(node, (p.Sum, p.Product)):
        # These go from left to right, and their first operands may be the only weak ones.
        first = tuple(takewhile(lambda child: _is_arithmetic(child, weak), node.children))
        if len(first) > 1:
            yield type(node)(first)
    elif isinstance(node, (p.Power, p.LeftShift, *_DIVISIONS)) and _is_arithmetic(node, weak):
        yield node


def _overflows(
    instruction: Instruction, weak: set[str], kernel: KernelIR, types: Mapping[str, NumType]
) -> list[Narrowing]:
    """Return the checks that arithmetic on Python integers fits 64 bits. Each comes after those of its operands."""
    checks: list[Narrowing] = []

    def visit(node: Expr, scope: AccessScope, is_masked: bool = False) -> Expr | None:
        if isinstance(node, (p.If, p.LogicalAnd, p.LogicalOr, Reduction)):
            return None
        may_wrap = is_masked and isinstance(node, _MODULAR)
        inner = functools.partial(visit, is_masked=may_wrap or isinstance(node, p.BitwiseAnd))
        for child in children_of(node):
            rewrite_in_scope(child, scope, kernel.integers, inner)
        guards = tuple(test for test in scope.conditions if _is_arithmetic(test, weak, (*_ARITHMETIC, *_TESTS)))
        for value in _risky_results(node, weak):
            if not may_wrap and mentioned(value) and type_of(value, types) == WEAK_INT:
                checks.extend(_exponent_limit(value, guards))
                checks.append(Narrowing(value, _INT64, "int64", p.LogicalAnd(guards) if guards else TRUE))
        return node

    rewrite_reads(instruction, kernel.integers, visit)
    return checks


def _exponent_limit(value: Expr, tests: tuple[Expr, ...]) -> Iterator[Narrowing]:
    """Yield a check of a power's or shift's exponent, so that the host never computes a huge result."""
    if isinstance(value, (p.Power, p.LeftShift)):
        base, exponent = children_of(value)
        grows = p.Comparison(p.Call(_ABS, (base,)), ">", int(isinstance(value, p.Power)))
        if not (isinstance(exponent, int) and exponent < 64):
            purpose = f"the exponent of {show(value)} in int64"
            yield Narrowing(exponent, (_INT64[0], 63), purpose, p.LogicalAnd((*tests, grows)))


def _narrow_conversions(instruction: Instruction, weak: set[str], types: Mapping[str, NumType]) -> Iterator[Narrowing]:
    """Yield a check for each Python integer that an instruction converts to an integer type other than int64."""
    conversions = [(instruction.expression, types[instruction.target])] if instruction.target else []
    for node in instruction.nodes():
        if isinstance(node, _CONVERTING):
            conversions += _conversions(node, types)
    for value, target in conversions:
        if target.kind not in "iu" or target.dtype == np.int64 or type_of(value, types) != WEAK_INT:
            continue
        if isinstance(value, p.If):
            conversions += [(value.then, target), (value.else_, target)]
        elif mentioned(value) and mentioned(value) <= weak:
            limits = np.iinfo(target.dtype)
            yield Narrowing(value, (int(limits.min), int(limits.max)), str(target))


def _negative_exponents(instruction: Instruction, weak: set[str], types: Mapping[str, NumType]) -> Iterator[Narrowing]:
    """Yield a check that the exponent is not negative, for each integer that is raised to a Python integer."""
    for node in walk(instruction.expression):
        if not isinstance(node, p.Power) or not set() < mentioned(node.exponent) <= weak:
            continue
        if type_of(node.exponent, types) == WEAK_INT and (type_of(node, types) or WEAK_INT).kind in "iu":
            yield Narrowing(node.exponent, (0, 2**63 - 1), f"an exponent of the integer {show(node.base)}")


def narrowings(kernel: KernelIR, types: Mapping[str, NumType]) -> list[Narrowing]:
    """Return the checks that a call must pass, in the order in which to make them."""
    weak = {name for name in kernel.arg_dict if types[name] == WEAK_INT}
    checks = []
    for instruction in kernel.instructions:
        if instruction.reads & weak:
            expanded = instruction.map_expressions(expand_rules)
            checks += _overflows(expanded, weak, kernel, types)
            checks += _narrow_conversions(expanded, weak, types)
            checks += _negative_exponents(expanded, weak, types)
    return list(dict.fromkeys(checks))
