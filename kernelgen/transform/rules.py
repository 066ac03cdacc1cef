"""Making and removing substitution rules."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pymbolic.primitives as p

from kernelgen.analysis.types import type_of
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import is_affine
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import (
    Code,
    Expr,
    Minus,
    Reduction,
    RuleUse,
    SubArray,
    TypeCast,
    as_index,
    children_of,
    data_in,
    formal_name,
    has_any,
    map_children,
    mentioned,
    reduced_loops,
    rewrite,
    substitute,
    variables,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import simplify
from kernelgen.ir.match import select, stack_match
from kernelgen.ir.numtype import WEAK_INT
from kernelgen.ir.printing import show
from kernelgen.support.signatures import name_list
from kernelgen.syntax.conversion import converted
from kernelgen.syntax.expressions import parse_list
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.resolve import Resolver
from kernelgen.transform.common import ExprLike, Names, new_name, transform


@dataclass
class _Unifier:
    """Matches one template against one expression, and records in `bindings` what its `parameters` stand for."""

    parameters: Sequence[str]
    # The names whose values are data, as opposed to loops and sizes.
    data: set[str]
    bindings: dict[str, Expr] = field(default_factory=dict)

    def unify(self, template: Expr, node: Expr, is_index: bool = False) -> bool:
        if isinstance(template, p.Variable) and template.name in self.parameters:
            return not isinstance(node, Minus) and self.bindings.setdefault(template.name, node) == node
        # The terms of an index may stand in any order, unless they are data, which may wrap.
        is_equal = template == node or (
            is_index and self.data.isdisjoint(mentioned(template, node)) and simplify(template) == simplify(node)
        )
        if is_equal and variables(template).isdisjoint(self.parameters):
            return True
        if map_children(template, lambda _: 0) != map_children(node, lambda _: 0):
            return False
        is_index = is_index or isinstance(node, p.Subscript)
        pairs = zip(children_of(template), children_of(node), strict=True)
        return all(self.unify(pattern, child, is_index) for pattern, child in pairs)


def _with_ranges(template: Expr, node: Expr) -> Expr:
    """Return the template with each reduction running over the range of its counterpart in `node`."""
    if not has_any(node, Reduction):
        return template
    if isinstance(node, Reduction):
        # The front end takes `min(k, x)` for a function until it knows the loops around it.
        if isinstance(template, (p.Min, p.Max)) and template.children[:-1] == tuple(map(p.Variable, node.loops)):
            template = Reduction(type(template).__name__.lower(), node.loops, template.children[-1], node.domain)
        if not isinstance(template, Reduction):
            return template
        child = _with_ranges(template.child, node.child)
        return replace(template, domain=node.domain, bounds=node.bounds, origin=node.origin, child=child)
    counterparts = iter(children_of(node))
    return map_children(template, lambda child: _with_ranges(child, next(counterparts, 0)))


def _keeping_literal_types(template: Expr, bindings: Mapping[str, Expr], data: set[str]) -> Expr:
    """Cast the parameters that match integer literals, wherever they may be combined with data.

    A rule's integer argument has 64 bits, but a literal takes the other operand's type: `x + 100` wraps in uint8.
    """
    literals = {name for name, value in bindings.items() if is_affine(value, ()) and type_of(value, {}) == WEAK_INT}

    def cast(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable):
            return TypeCast(WEAK_INT, node) if node.name in literals else node
        names = mentioned(substitute(node, bindings))
        is_index_arithmetic = data.isdisjoint(names) and (names or node is template or isinstance(node, p.Comparison))
        return node if is_index_arithmetic or isinstance(node, p.Subscript) else None

    return rewrite(template, cast) if literals else template


def _extract_rule(
    kernel: KernelIR, name: str, template: Expr, parameters: Sequence[str], within: str | None
) -> KernelIR:
    """Replace each match of a template in the selected instructions by a use of a new rule, `name`."""
    new_name(kernel, name, "")
    if unused := set(parameters) - variables(template):
        raise KernelgenError(f"the parameter {min(unused)!r} does not occur in the template {show(template)}")
    formals = {parameter: p.Variable(formal_name(name, parameter)) for parameter in parameters}
    data = {*kernel.arrays, *kernel.arg_dict} - kernel.integers

    def extract(node: Expr) -> Expr | None:
        if isinstance(node, (SubArray, Code)):
            return node
        # A product is computed from left to right, so its first factors are a product of their own.
        candidate: Expr = node
        rest: tuple[Expr, ...] = ()
        if isinstance(template, p.Product) and isinstance(node, p.Product):
            count = len(template.children)
            candidate, rest = p.Product(node.children[:count]), node.children[count:]
        pattern, unifier = _with_ranges(template, node), _Unifier(parameters, data)
        is_match = unifier.unify(pattern, candidate)
        # An argument is evaluated outside the rule, where the loops of its reductions have no value.
        if not is_match or reduced_loops(pattern) & variables(*unifier.bindings.values()):
            return replace(node, child=rewrite(node.child, extract)) if isinstance(node, Reduction) else None
        body = substitute(_keeping_literal_types(pattern, unifier.bindings, data), formals)
        arguments = tuple(unifier.bindings[parameter] for parameter in parameters)
        use = RuleUse(name, tuple(formal.name for formal in formals.values()), arguments, body)
        return p.Product((use, *(rewrite(factor, extract) for factor in rest))) if rest else use

    def extracted(instruction: Instruction) -> Instruction:
        edited = instruction.map_expressions(lambda expr: rewrite(expr, extract))
        indexed = map_children(instruction.assignee, lambda index: rewrite(index, extract))
        # Data bounds stay as they are.
        predicates = (
            old if data_in(old) else new for old, new in zip(instruction.predicates, edited.predicates, strict=True)
        )
        return replace(
            edited, assignee=indexed if instruction.target else instruction.assignee, predicates=tuple(predicates)
        )

    ids = select(kernel, within)
    edited = kernel.with_instructions(extracted(i) if i.id in ids else i for i in kernel.instructions)
    if name not in edited.rules:
        raise KernelgenError(f"the template {show(template)} matches nothing in kernel {kernel.name!r}")
    return edited


def _with_arguments(body: Expr, values: Mapping[str, Expr]) -> Expr:
    """Substitute values for a rule's parameters in its body, but not in the bodies of the rules it uses."""

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, RuleUse):
            return replace(node, arguments=tuple(rewrite(argument, visit) for argument in node.arguments))
        return values.get(node.name) if isinstance(node, p.Variable) else None

    return rewrite(body, visit)


@transform
def expand_subst(kernel: KernelIR, within: str | None = None) -> KernelIR:
    """Replace the uses of rules by their bodies. Compiling does this in any case.

    f(x) := 2*a[x]
    b[i] = f(i+1)      ->  b[i] = 2*a[i+1]
    """
    matches = stack_match(kernel, within)

    def expanded(instruction: Instruction, node: Expr, stack: tuple[RuleUse, ...] = ()) -> Expr:
        if not isinstance(node, RuleUse):
            return map_children(node, lambda child: expanded(instruction, child, stack))
        arguments = tuple(expanded(instruction, argument, stack) for argument in node.arguments)
        body = expanded(instruction, node.body, (*stack, node))
        if not matches(instruction, (*stack, node)):
            return replace(node, arguments=arguments, body=body)
        return _with_arguments(body, dict(zip(node.formals, map(as_index, arguments), strict=True)))

    return kernel.with_instructions(i.map_expressions(functools.partial(expanded, i)) for i in kernel.instructions)


@transform
def extract_subst(
    kernel: KernelIR, subst_name: str, template: ExprLike, parameters: Names = (), within: str | None = None
) -> KernelIR:
    """Make a rule of the expressions that match a template, in which `parameters` match anything.

                                   f(x) := exp(a[x])
    b[i] = exp(a[i+1]) + 1     ->  b[i] = f(i+1) + 1       extract_subst(knl, "f", "exp(a[x])", "x")
    """
    parsed = parse_list(template, "template") if isinstance(template, str) else (converted(template),)
    if len(parsed) != 1:
        raise KernelgenError(f"the template must be one expression, not {template!r}")
    loops = Domains([Domain(tuple(sorted(kernel.all_inames())), (), frozenset())], kernel.written_variables)
    pattern = Resolver(loops).resolve(parsed[0], None)
    # The template has the user's indices.
    extracted = _extract_rule(kernel.with_declared_indices(), subst_name, pattern, name_list(parameters), within)
    return extracted.with_zero_based_indices()
