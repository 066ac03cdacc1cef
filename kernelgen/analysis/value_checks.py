"""Run-time checks of the operations that have no value for some operands.

These are a float that does not fit the integer type that it becomes, an integer to a negative power, and a power such
as `2**i` that would wrap on its way to becoming a float.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_in_scope, rewrite_reads
from kernelgen.analysis.types import TypeMismatch, component, operands_of, type_of
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import try_region
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import (
    Checked,
    Expr,
    Literal,
    Minus,
    Negative,
    TypeCast,
    Vector,
    children_of,
    constant,
    has_any,
    map_children,
    mentioned,
    walk,
)
from kernelgen.ir.faults import Fault
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.ir.printing import show

_CHECKED_NODES = (TypeCast, Vector, p.Power, p.LeftShift)
_ARITHMETIC = (p.Sum, p.Product, Minus, Negative)


def wants_value_checks(kernel: KernelIR) -> bool:
    """Return whether a kernel's operations are to be checked here.

    Those of a Python function are not: its front end has spelt out CPython's rules already.
    """
    is_function = any(isinstance(arg, ArrayArgument) and arg.is_vouched_for for arg in kernel.args)
    return kernel.options.check_bounds is not False and not is_function


def _nearest_outside(source: NumType, target: NumType) -> tuple[float, float]:
    """Return the two floats nearest to an integer type's range that are still outside it when truncated."""
    limits, real = np.iinfo(target.dtype), source.dtype.type
    below = real(limits.min - 1)
    if int(below) >= limits.min:
        below = np.nextafter(below, real(-np.inf))
    return float(below), float(limits.max + 1)


def _greatest_exponent(node: Expr) -> int | None:
    """Return the greatest exponent at which a power or a shift of a literal fits int64, if there is one."""
    base, exponent = children_of(node)
    if not isinstance(base, int) or isinstance(exponent, int):
        return None
    values = (base**k if isinstance(node, p.Power) else base << k for k in range(65))
    return next((k - 1 for k, value in enumerate(values) if abs(value) >= 2**63), None)


class _Checker:
    """Inserts the checks into one instruction."""

    def __init__(self, instruction: Instruction, kernel: KernelIR, types: Mapping[str, NumType]) -> None:
        self.instruction, self.kernel, self.types = instruction, kernel, types

    def fault(self, template: str, expr: Expr) -> Fault:
        """Return a fault whose message is `template`, with the expression as the user wrote it."""
        shown = self.kernel.shown(replace(self.instruction, expression=expr)).expression
        # Accumulators and copies have names that the user did not write.
        generated = self.kernel.temporary_variables.keys() - self.kernel.written.temporary_variables.keys()
        name = show(shown) if generated.isdisjoint(mentioned(shown)) else "a value"
        return Fault(template.format(name), self.instruction.place)

    def overflow_conditions(self, value: Expr, target: NumType) -> list[Expr]:
        """Return the conditions under which a float, or a component, does not fit `target`."""
        if target.components:
            fields = ((component(value, name, self.types), target.field(name)[1]) for name in target.components)
            return [condition for field in fields for condition in self.overflow_conditions(*field)]
        source = type_of(value, self.types) if target.kind in "iu" else None
        if not source or source.kind != "f":
            return []
        below, above = _nearest_outside(source, target)
        if isinstance(value, Literal) and below < float(value.text) < above:
            return []
        fits = p.LogicalAnd((p.Comparison(value, ">", constant(below)), p.Comparison(value, "<", constant(above))))
        return [p.LogicalNot(fits)]

    def check_conversion(self, written: Expr, value: Expr, target: NumType) -> Expr:
        """Check a value that becomes `target`. `written` is the value without the checks inside it."""
        if not (conditions := self.overflow_conditions(value, target)):
            return value
        fails = p.LogicalOr(tuple(conditions)) if len(conditions) > 1 else conditions[0]
        return Checked(value, fails, self.fault(f"{{}} is NaN or does not fit {target}", written))

    def may_hold(self, condition: Expr, scope: AccessScope) -> bool:
        holds = try_region(condition, self.kernel.integers)
        return holds is None or not (holds & scope.domain & self.kernel.assumed).is_empty

    def powers_in(self, node: Expr) -> Iterator[Expr]:
        """Yield the powers and shifts of literals and loop variables that are terms or factors of an integer."""
        if isinstance(node, (p.Power, p.LeftShift)) and type_of(node, self.types) == INDEX:
            yield node
        elif isinstance(node, _ARITHMETIC):
            for child in children_of(node):
                yield from self.powers_in(child)

    @functools.cached_property
    def floated_powers(self) -> set[Expr]:
        """Return the integer powers that are converted to floats. The others wrap as any int64 does."""
        instruction = self.instruction
        stored = type_of(instruction.assignee, self.types) if instruction.target else None
        operands = [instruction.expression] if stored and stored.kind in "fc" else []
        for node in (node for expr in (instruction.expression, *instruction.predicates) for node in walk(expr)):
            is_operation = isinstance(node, (*_ARITHMETIC, p.Quotient, p.Power, p.Call, TypeCast))
            if is_operation and (result := type_of(node, self.types)) and result.kind in "fc":
                operands += [node.child] if isinstance(node, TypeCast) else operands_of(node)
        return {power for operand in operands for power in self.powers_in(operand)}

    def check_power(self, written: Expr, value: Expr, scope: AccessScope) -> Expr:
        """Check a power or a shift. `written` is the value without the checks inside it."""
        exponent, checked_exponent = children_of(written)[1], children_of(value)[1]
        result, exponent_type = type_of(written, self.types), type_of(exponent, self.types)
        # A negative literal is refused when the kernel is compiled.
        if isinstance(exponent, int) or not (result and exponent_type and result.kind == exponent_type.kind == "i"):
            return value
        if isinstance(written, p.Power) and self.may_hold(p.Comparison(exponent, "<", 0), scope):
            fault = self.fault("the exponent of {} is negative; cast the base to a float", written)
            value = Checked(value, p.Comparison(checked_exponent, "<", 0), fault)
        greatest = _greatest_exponent(written) if written in self.floated_powers else None
        if greatest is not None and self.may_hold(p.Comparison(exponent, ">", greatest), scope):
            fault = self.fault("{} does not fit int64; use a power of a float", written)
            value = Checked(value, p.Comparison(checked_exponent, ">", greatest), fault)
        return value

    def visit(self, node: Expr, scope: AccessScope) -> Expr | None:
        if not isinstance(node, _CHECKED_NODES):
            return None
        inner = map_children(node, lambda child: rewrite_in_scope(child, scope, self.kernel.integers, self.visit))
        if isinstance(node, TypeCast):
            return TypeCast(node.type, self.check_conversion(node.child, children_of(inner)[0], node.type))
        if isinstance(node, Vector):
            field = NumType(node.type.dtype[0])
            pairs = zip(node.children, children_of(inner), strict=True)
            return Vector(node.type, tuple(self.check_conversion(written, value, field) for written, value in pairs))
        return self.check_power(node, inner, scope)

    def checked(self) -> Instruction:
        old = new = self.instruction
        if any(has_any(expr, _CHECKED_NODES) for expr in old.expressions):
            new = rewrite_reads(old, self.kernel.integers, self.visit)
        if old.target and not old.update:
            target = type_of(functools.reduce(p.Lookup, old.fields, old.assignee), self.types)
            if (
                target
                and (value := self.check_conversion(old.expression, new.expression, target)) is not new.expression
            ):
                new = replace(new, expression=value)
        return old if new.expressions == old.expressions else new


def with_value_checks(instruction: Instruction, kernel: KernelIR, types: Mapping[str, NumType]) -> Instruction:
    """Wrap each such operation in a `Checked`, unless it is proven safe. Rules must be expanded already."""
    try:
        return _Checker(instruction, kernel, types).checked()
    except TypeMismatch as mismatch:
        raise KernelgenError(str(mismatch), instruction.place) from mismatch
