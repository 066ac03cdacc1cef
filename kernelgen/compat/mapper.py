"""The base classes of users' expression mappers: pymbolic's, extended to the nodes that kernelgen adds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

import pymbolic.primitives as p
from pymbolic import mapper

from kernelgen.elaboration import objects
from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import (
    OPERATORS,
    Expr,
    Invocation,
    Literal,
    Reduction,
    Rewriter,
    RuleUse,
    SubArray,
    children_of,
)
from kernelgen.ir.printing import show

T = TypeVar("T")


class IdentityMapper(mapper.IdentityMapper[...]):
    """Rebuilds an expression."""

    def _map_kernel_node(self, expr: Expr, *args: object, **kwargs: object) -> Expr:
        def visit(child: Expr) -> Expr:
            return cast("Expr", self.rec(child, *args, **kwargs))

        return cast("Expr", Rewriter(visit)(expr))

    map_literal = map_minus = map_negative = map_type_cast = map_datum = map_widened = _map_kernel_node
    map_neutral = map_anything = map_rule_use = map_reduction = map_values = map_sub_array = _map_kernel_node
    map_marker = map_invocation = map_code = map_vector = map_checked = map_in_bounds = _map_kernel_node


class SubstitutionMapper(IdentityMapper):
    """Replaces each variable, element or field by `subst_func` of it, unless that is None.

    As in loopy, the body of a rule and the bounds of a loop are no part of an instruction, and stay as they are.
    """

    def __init__(self, subst_func: Callable[[Expr], object]) -> None:
        super().__init__()
        self.subst_func = subst_func

    def _substituted(self, expr: Expr, otherwise: Callable[[], object]) -> Expr:
        found = self.subst_func(expr)
        return cast("Expr", otherwise() if found is None else found)

    def map_variable(self, expr: p.Variable) -> Expr:
        return self._substituted(expr, lambda: expr)

    def map_subscript(self, expr: p.Subscript) -> Expr:
        return self._substituted(expr, lambda: IdentityMapper.map_subscript(self, expr))

    def map_lookup(self, expr: p.Lookup) -> Expr:
        return self._substituted(expr, lambda: IdentityMapper.map_lookup(self, expr))

    def _map_call(self, expr: RuleUse | Invocation) -> Expr:
        call = self.rec(_as_call(expr))
        assert isinstance(call, p.Call)
        if call.function != p.Variable(expr.name):
            return call
        if isinstance(expr, RuleUse):
            return replace(expr, arguments=call.parameters)
        return replace(expr, children=call.parameters)

    def _map_reduction(self, expr: Reduction) -> Expr:
        child = cast("Expr", self.rec(expr.child))
        loops = [self.map_variable(p.Variable(loop)) for loop in expr.loops]
        if loops == list(map(p.Variable, expr.loops)):
            return replace(expr, child=child)
        if expr.operation not in OPERATORS or expr.combiner or not all(isinstance(n, p.Variable) for n in loops):
            raise KernelgenError(f"the loops of {show(expr)} cannot be substituted; use rename_iname or map_domain")
        return cast("Expr", objects.Reduction(expr.operation, loops, child))

    map_rule_use = map_invocation = _map_call  # type: ignore[assignment]
    map_reduction = _map_reduction  # type: ignore[assignment]


def _as_call(expr: RuleUse | Invocation) -> p.Call:
    """Return the plain call that loopy has for a use of a rule, or a call of a kernel."""
    return p.Call(p.Variable(expr.name), expr.arguments if isinstance(expr, RuleUse) else expr.children)


class CombineMapper(mapper.CombineMapper[T, ...]):
    """Folds an expression to one value. A subclass defines `combine`, `map_constant` and `map_variable`.

    It sees a float as a constant, a use of a rule as a call, and a negation or a cast as its operand.
    """

    def map_literal(self, expr: Literal, *args: object, **kwargs: object) -> T:
        return self.rec(expr.value, *args, **kwargs)

    def map_rule_use(self, expr: RuleUse | Invocation, *args: object, **kwargs: object) -> T:
        return self.rec(_as_call(expr), *args, **kwargs)

    def map_reduction(self, expr: Reduction | SubArray, *args: object, **kwargs: object) -> T:
        return self.rec(expr.child, *args, **kwargs)

    def _map_kernel_node(self, expr: Expr, *args: object, **kwargs: object) -> T:
        results = [self.rec(child, *args, **kwargs) for child in children_of(expr)]
        return results[0] if len(results) == 1 else self.combine(results)

    map_invocation = map_rule_use
    map_sub_array = map_reduction
    map_minus = map_negative = map_type_cast = map_datum = map_widened = map_neutral = _map_kernel_node
    map_anything = map_values = map_marker = map_code = map_vector = map_checked = map_in_bounds = _map_kernel_node
