"""From isl regions back to expressions, through isl's AST builder."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

import islpy as isl
import pymbolic.primitives as p

from kernelgen.ir.expr import Expr, Minus, Negative, substitute
from kernelgen.ir.linear import FALSE, TRUE, add, all_of, simplify
from kernelgen.polyhedra.budget import CONTEXT, renew
from kernelgen.polyhedra.region import Region

# islpy's type stubs do not describe these enumerations as they are.
_OP: Any = isl.ast_expr_op_type
_EXPR: Any = isl.ast_expr_type
_NODE: Any = isl.ast_node_type
_RELATIONS = {_OP.eq: "==", _OP.le: "<=", _OP.lt: "<", _OP.ge: ">=", _OP.gt: ">"}
_VARIADIC = {
    _OP.and_: p.LogicalAnd, _OP.and_then: p.LogicalAnd, _OP.or_: p.LogicalOr, _OP.or_else: p.LogicalOr,
    _OP.min: p.Min, _OP.max: p.Max, _OP.add: p.Sum, _OP.mul: p.Product,
}  # fmt: skip
# isl's manual: the other divisions agree with floor division wherever isl emits them, and
# zdiv_r is only ever compared with zero.
_FIXED_ARITY = {
    _OP.div: p.FloorDiv, _OP.fdiv_q: p.FloorDiv, _OP.pdiv_q: p.FloorDiv,
    _OP.pdiv_r: p.Remainder, _OP.zdiv_r: p.Remainder,
    _OP.cond: p.If, _OP.select: p.If, _OP.minus: Negative,
}  # fmt: skip


def _convert(node: isl.AstExpr) -> Expr:
    if node.get_type() == _EXPR.id:
        return p.Variable(node.get_id().get_name())
    if node.get_type() == _EXPR.int:
        return node.get_val().to_python()
    operation = node.get_op_type()
    operands = tuple(_convert(node.get_op_arg(k)) for k in range(node.get_op_n_arg()))
    if operation in _RELATIONS:
        return p.Comparison(operands[0], _RELATIONS[operation], operands[1])
    if operation == _OP.sub:
        return p.Sum((operands[0], Minus(operands[1])))
    if operation in _VARIADIC:
        return _VARIADIC[operation](operands)
    return _FIXED_ARITY[operation](*operands)


def condition_of(region: Region) -> Expr:
    """A condition that holds exactly on the region."""
    if region.is_plainly_everything:
        return TRUE
    if region.is_empty:
        return FALSE
    build = isl.AstBuild.from_context(isl.Set.universe(region.points.get_space()))
    condition = simplify(_convert(build.expr_from_set(region.points)))
    return (TRUE if condition else FALSE) if isinstance(condition, int) else condition


def value_of(function: isl.PwAff, context: Region | None = None) -> Expr:
    """A piecewise function of parameters. Outside its domain or `context`, it has any value."""
    renew()
    function = function.project_domain_on_params()
    if context is not None:
        function = function.intersect_params(context.points)
    function = function.coalesce()
    if function.domain().is_empty():
        return 0
    pieces = [isl.PwAff.from_aff(piece) for _, piece in function.get_pieces()]
    build = isl.AstBuild.from_context(isl.Set.universe(function.domain().get_space()))
    values = tuple(_convert(build.expr_from_pw_aff(piece)) for piece in pieces)
    for kind, compare in ((p.Min, function.le_set), (p.Max, function.ge_set)):
        if all(function.domain().is_subset(compare(piece)) for piece in pieces):
            return simplify(kind(values))
    return simplify(_convert(build.expr_from_pw_aff(function)))


P = ParamSpec("P")
T = TypeVar("T")
_MOST_REMEMBERED = 4096


def _for_any_names(function: Callable[P, T]) -> Callable[P, T]:
    """Remembers results up to renaming. Large kernels have many loops of one shape, and isl's builder is slow."""
    known: dict[object, tuple[list[str], Any]] = {}

    @functools.wraps(function)
    def remembered(*args: Any) -> Any:
        regions = [arg for arg in args if isinstance(arg, Region)]
        # In their order, since that is the order of the terms in a result.
        names = sorted({arg for arg in args if isinstance(arg, str)}.union(*(r.dimensions for r in regions)))
        numbers = {name: k for k, name in enumerate(names)}
        key = tuple(arg.form(numbers) if isinstance(arg, Region) else numbers.get(arg) for arg in args)
        if (entry := known.get(key)) is None:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            entry = known[key] = names, function(*args)  # type: ignore[call-arg]
        new, found = {old: p.Variable(name) for old, name in zip(entry[0], names, strict=True) if old != name}, entry[1]
        if isinstance(found, Scan):
            return Scan(*(substitute(part, new) for part in vars(found).values()))
        return None if found is None else substitute(found, new)

    return cast("Callable[P, T]", remembered)


@_for_any_names
def least(region: Region, name: str, context: Region | None = None) -> Expr:
    """The least value of a name, as a function of the region's other names."""
    return value_of(region.over([name]).dim_min(0), context)


@_for_any_names
def greatest(region: Region, name: str, context: Region | None = None) -> Expr:
    return value_of(region.over([name]).dim_max(0), context)


@dataclass(frozen=True)
class Scan:
    """`if outer_guard: for name in first..last by step: if inner_guard: ...`"""

    outer_guard: Expr
    first: Expr
    last: Expr
    step: int
    inner_guard: Expr


@_for_any_names
def scan(piece: Region, name: str, context: Region) -> Scan | None:
    """The loop over `name` that visits exactly the points of a convex region, where `context` holds.

    None if isl needs several loops for it.
    """
    renew()
    # The builder matches the parameters of divisions by position, so both must list the same ones.
    known = context.without([name]).points
    points = piece.over([name]).align_params(known.get_space()).set_tuple_name("body")
    known = known.align_params(points.get_space())
    order = isl.Map.identity(points.get_space().map_from_set()).intersect_domain(points)
    order = order.reset_tuple_id(isl.dim_type.out)
    counter = "'counter"
    build = isl.AstBuild.from_context(known)
    build = build.set_iterators(isl.IdList.from_id(isl.Id(counter, context=CONTEXT)))
    build = build.set_options(isl.UnionMap.read_from_str(CONTEXT, "{ [i] -> atomic[0] }"))
    node = build.node_from_schedule_map(isl.UnionMap.from_map(order))

    def unguard(node: isl.AstNode) -> tuple[Expr, isl.AstNode]:
        guards = []
        while node.get_type() == _NODE.if_ and not node.if_has_else_node():
            guards.append(_convert(node.if_get_cond()))
            node = node.if_get_then_node()
        return all_of(guards), node

    outer_guard, node = unguard(node)
    if node.get_type() == _NODE.user:
        value = simplify(_convert(node.user_get_expr().get_op_arg(1)))
        return Scan(outer_guard, value, value, 1, TRUE)
    if node.get_type() != _NODE.for_:
        return None
    inner_guard, body = unguard(node.for_get_body())
    if body.get_type() != _NODE.user:
        return None
    first = simplify(_convert(node.for_get_init()))
    visited = simplify(_convert(body.user_get_expr().get_op_arg(1)))
    if node.for_is_degenerate():
        value = simplify(substitute(visited, {counter: first}))
        guard = simplify(substitute(inner_guard, {counter: first}))
        return Scan(all_of([outer_guard, guard]), value, value, 1, TRUE)
    bound = _convert(node.for_get_cond())
    if visited != p.Variable(counter) or not isinstance(bound, p.Comparison) or bound.left != visited:
        return None
    last = add(bound.right, {"<": -1, "<=": 0}[bound.operator])
    inner_guard = substitute(inner_guard, {counter: p.Variable(name)})
    return Scan(outer_guard, first, last, _convert(node.for_get_inc()), inner_guard)
