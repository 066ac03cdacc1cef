"""Name resolution, which finds whether each call is a function, a cast, a reduction, a rule or another kernel."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import cast

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import (
    Code,
    Combiner,
    Expr,
    Invocation,
    Reduction,
    RuleUse,
    SubArray,
    TypeCast,
    Vector,
    formal_name,
    has_any,
    map_children,
    rewrite,
    substitute,
    tags_of,
    variables,
)
from kernelgen.ir.functions import ALIASES, CASTS, FUNCTIONS, REDUCTIONS
from kernelgen.ir.numtype import INDEX, VECTOR_DTYPES, NumType, to_dtype
from kernelgen.ir.random123 import RANDOM_FUNCTIONS
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import MAX_EXPANDED_NODES, MAX_EXPRESSION_DEPTH, allow_depth
from kernelgen.syntax import reductions
from kernelgen.syntax.conversion import is_index_arithmetic, with_plain_integers, with_visible_overflow
from kernelgen.syntax.expressions import LINEAR, SWEEP, list_items
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.random_calls import random_results
from kernelgen.syntax.reductions import OperationName, Results
from kernelgen.syntax.statements import ParsedRule
from kernelgen.syntax.subscripts import Subscripts

_MAY_REDUCE = (Reduction, p.Min, p.Max)
_BUILTIN_REDUCTIONS = (*REDUCTIONS, "argmin", "argmax")


class Resolver:
    """Turns the parser's unresolved expressions into expressions of the IR.

    Reductions get their domains later, from `bind_reductions`.
    """

    def __init__(
        self,
        domains: Domains | None = None,
        rules: Mapping[str, ParsedRule] | None = None,
        arrays: Mapping[str, ArrayVariable] | None = None,
    ) -> None:
        domains = domains or Domains(())
        self.domains = domains
        self.loops = domains.owner
        self.rules = rules or {}
        self.subscripts = Subscripts(arrays or {}, domains, self.fail)
        # The rules whose bodies are being resolved, outermost first.
        self.expanding: list[str] = []
        self.place: Place | None = None
        self.expanded_nodes = 0
        self.depth = 0

    def fail(self, message: str, word: str) -> KernelgenError:
        """Return an error that points at `word` in the present statement, or at its start."""
        return KernelgenError(message, self.place.at(word) if self.place and word else self.place)

    def resolve(self, expr: Expr, place: Place | None, is_whole_side: bool = False) -> Expr:
        """Resolve an expression from `place`. Only a whole side of an assignment may be a tuple or a sub-array."""
        outer, self.place = self.place, place
        resolved = self.visit(expr, (Results, SubArray) if is_whole_side else ())
        self.place = outer
        return resolved

    def visit(self, node: Expr, allowed: tuple[type, ...] = ()) -> Expr:
        """Resolve a node within the limits on size. It may give a `Results` or `SubArray` only if that is `allowed`."""
        self.depth += 1
        allow_depth(self.depth)
        if self.depth > MAX_EXPRESSION_DEPTH:
            raise self.fail(f"this is nested past the limit of {MAX_EXPRESSION_DEPTH} levels", "")
        if self.expanding:
            self.expanded_nodes += 1
        if self.expanded_nodes > MAX_EXPANDED_NODES:
            raise self.fail(f"the rules expand past the limit of {MAX_EXPANDED_NODES} nodes", "")
        resolved = self.resolve_node(node)
        self.depth -= 1
        if isinstance(resolved, (Results, SubArray)) and not isinstance(resolved, allowed):
            what = "a list, a tuple or several results" if isinstance(resolved, Results) else "a sub-array or slice"
            raise self.fail(f"{what} cannot stand here", "")
        return resolved

    def resolve_node(self, node: Expr) -> Expr:
        if (items := list_items(node)) is not None:
            return self.results(items)
        match node:
            case p.Variable(name) if name in self.rules:
                return self.call(node, ())
            case p.Call(function, arguments):
                return self.call(function, arguments)
            case p.Subscript(p.Variable(name), tuple(index)) if any(isinstance(part, p.Slice) for part in index):
                return self.subscripts.sliced_sub_array(name, [self.index(part) for part in index])
            case p.Subscript(array, tuple(index)):
                return p.Subscript(array, tuple(map(self.index, index)))
            case p.Comparison() if variables(node) <= self.domains.parameters.union(self.loops):
                return self.exact_for_isl(map_children(node, self.visit))
            case p.Slice():
                raise self.fail("a slice cannot stand here", "")
            case Invocation() | Code():
                return map_children(node, lambda child: self.visit(child, (SubArray,)))
        return map_children(node, self.visit)

    def results(self, items: tuple[Expr, ...]) -> Results:
        return Results(tuple(map(self.visit, items)), len(items))

    def index(self, part: Expr) -> Expr:
        """Resolve one axis of a subscript, which may be a slice."""
        return self.exact_for_isl(map_children(part, self.visit) if isinstance(part, p.Slice) else self.visit(part))

    def exact_for_isl(self, expr: Expr) -> Expr:
        """Rewrite an index or a comparison, keeping its value, so that it is affine where its arithmetic is exact."""
        if isinstance(expr, (int, p.Variable)) or not is_index_arithmetic(expr):
            return expr
        # A variable that the kernel writes, or a rule's parameter, may be narrower than 64 bits.
        if any(name in self.domains.writes or "." in name for name in variables(expr)):
            return expr
        return with_visible_overflow(with_plain_integers(expr) if has_any(expr, TypeCast) else expr)

    def call(self, function: p.Variable, arguments: tuple[Expr, ...]) -> Expr:
        """Resolve a call. A rule hides any built-in function of its name."""
        name = function.name

        def take(count: int) -> tuple[Expr, ...]:
            """Resolve the arguments, of which there must be `count`."""
            if len(arguments) != count:
                noun = "argument" if count == 1 else "arguments"
                raise self.fail(f"{name} takes {count} {noun}, not {len(arguments)}", name)
            return tuple(map(self.visit, arguments))

        if name in self.rules:
            return replace(self.rule_use(name, take(len(self.rules[name].parameters))), tags=tags_of(function))
        match name:
            case LINEAR.name:
                return self.subscripts.linear_element(cast("p.Variable", arguments[0]), self.index(arguments[1]))
            case SWEEP.name:
                return self.subscripts.swept_sub_array(list_items(arguments[0]) or (), self.visit(arguments[1]))
            case "indexof" | "indexof_vec":
                return self.subscripts.index_of(name, *take(1))
            case "reduce" | "simul_reduce" if arguments:
                return self.reduction(arguments[0], arguments[1:])
            case "min" | "max" | "minimum" | "maximum" if not arguments or list_items(arguments[0]) is None:
                first, *rest = take(max(2, len(arguments)))
                # `bind_reductions` makes a reduction of min(k, x), if that is what it is. The cast prevents that.
                if name.endswith("imum") and isinstance(first, p.Variable) and first.name in self.loops:
                    first = TypeCast(INDEX, first)
                return (p.Min if name.startswith("min") else p.Max)((first, *rest))
            case "make_tuple":
                return self.results(tuple(arguments))
            case "cse" if 1 <= len(arguments) <= 2:
                return self.visit(arguments[0])
            case "clamp":
                value, low, high = arguments if len(arguments) == 3 else take(3)
                return self.call(p.Variable("minimum"), (p.Call(p.Variable("maximum"), (value, low)), high))
            case "if":
                return p.If(*take(3))
            case "pow":
                return p.Power(*take(2))
        if name in _BUILTIN_REDUCTIONS or reductions.registered_operation(name):
            return self.reduction(function, arguments)
        if name in RANDOM_FUNCTIONS:
            return random_results(name, *take(2))
        if name in CASTS:
            return TypeCast(NumType(to_dtype(CASTS[name], name)), *take(1))
        if name.startswith("make_") and name[5:] in VECTOR_DTYPES:
            vector = NumType(VECTOR_DTYPES[name[5:]])
            return Vector(vector, take(len(vector.components)))
        if (known := ALIASES.get(name, name)) in FUNCTIONS:
            return p.Call(p.Variable(known), take(FUNCTIONS[known].arity))
        # A kernel or a C function may be given this name later.
        return Invocation(name, tuple(self.subscripts.whole_array(self.visit(part, (SubArray,))) for part in arguments))

    def reduction_operation(self, operation: Expr) -> tuple[str, Combiner | None]:
        """Return the name of a reduction's operation, and its combiner unless it is a built-in one."""
        match operation:
            case p.Call(p.Variable("segmented"), (p.Variable(inner),)) if inner in REDUCTIONS:
                return f"segmented({inner})", reductions.segmented_combiner(inner)
            case p.Variable(name) if name in _BUILTIN_REDUCTIONS:
                return name, None
            case p.Variable(name):
                attached = operation.operation if isinstance(operation, OperationName) else None
                custom = attached or reductions.registered_operation(name)
                if not custom:
                    raise self.fail(unknown("reduction", name, _BUILTIN_REDUCTIONS), name)
                return name, reductions.user_combiner(custom, self.visit)
        raise self.fail("reduce takes an operation first, such as sum or segmented(sum)", "reduce")

    def reduction_loops(self, name: str, argument: Expr) -> tuple[str, ...]:
        """Return the loops that the first argument of the reduction `name` lists."""
        items = list_items(argument)
        nodes = (argument,) if items is None else items
        loops = tuple(node.name if isinstance(node, p.Variable) else "" for node in nodes)
        if "" in loops or len(set(loops)) < len(loops):
            raise self.fail(f"{name} needs distinct loop names as its first argument", name)
        for loop in loops:
            if loop not in self.loops:
                raise self.fail(unknown("loop", loop, self.loops), loop)
        return loops

    def reduction(self, operation: Expr, arguments: tuple[Expr, ...]) -> Expr:
        """Resolve a reduction whose arguments are its loops and then its terms, which may be in brackets."""
        name, combiner = self.reduction_operation(operation)
        count = len(combiner.results) if combiner else (1 if name in REDUCTIONS else 2)
        bracketed = list_items(arguments[1]) if len(arguments) == 2 else None
        terms = arguments[1:] if bracketed is None else bracketed
        if len(terms) != count:
            values, example = "a value" if count == 1 else f"{count} values", ", ".join(["a[k]", "b[k]"][:count])
            raise self.fail(f"{name} takes loops and {values}, as in {name}(k, {example}) or {name}((j, k), ...)", name)
        loops = self.reduction_loops(name, arguments[0])
        terms = tuple(map(self.visit, terms))
        if not loops:
            # There is one term, which is the result.
            return Results(terms, count) if count > 1 else terms[0]
        if combiner:
            return reductions.tuple_reduction(name, combiner, loops, terms)
        if count == 1:
            return Reduction(name, loops, terms[0], Region.everything())
        return reductions.arg_reduction(name, loops, *terms)

    def rule_use(self, name: str, arguments: tuple[Expr, ...]) -> RuleUse:
        """Return a use of a rule, with a resolved copy of the rule's body."""
        rule = self.rules[name]
        if name in self.expanding:
            raise KernelgenError(f"rule {name!r} uses itself: {' -> '.join([*self.expanding, name])}", rule.place)
        formals = {parameter: p.Variable(formal_name(name, parameter)) for parameter in rule.parameters}
        self.expanding.append(name)
        body = self.resolve(substitute(rule.body, formals), rule.place)
        self.expanding.pop()
        return RuleUse(name, tuple(formal.name for formal in formals.values()), arguments, body)


def as_reduction(node: Expr, loops: Container[str]) -> Reduction | None:
    """Return the reduction that `min(k, x)` or `max(k, x)` could mean if k is a loop, or None for any other node.

    It does mean that unless the instruction runs inside k.
    """
    if not isinstance(node, (p.Min, p.Max)) or len(node.children) != 2:
        return None
    loop, term = node.children
    if not (isinstance(loop, p.Variable) and loop.name in loops):
        return None
    return Reduction(type(node).__name__.lower(), (loop.name,), term, Region.everything())


def free_loops(expr: Expr, loops: Mapping[str, object]) -> set[str]:
    """Return the loops that an expression uses outside reductions over them."""
    if not has_any(expr, _MAY_REDUCE):
        return variables(expr) & loops.keys()
    free = set()

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable) and node.name in loops:
            free.add(node.name)
        reduction = node if isinstance(node, Reduction) else as_reduction(node, loops)
        if reduction is None:
            return None
        free.update(free_loops(reduction.child, loops).difference(reduction.loops))
        return node

    rewrite(expr, visit)
    return free


def bind_reductions(expr: Expr, around: frozenset[str], domains: Domains, place: Place | None) -> Expr:
    """Give each reduction its domain and data bounds, given the loops `around` the expression."""

    def visit(node: Expr) -> Expr | None:
        extreme = as_reduction(node, domains.owner)
        if extreme is not None and around.isdisjoint(extreme.loops):
            node = extreme
        if not isinstance(node, Reduction):
            return None
        if clash := around.intersection(node.loops):
            raise KernelgenError(
                f"{node.operation} runs over {min(clash)!r}, but the instruction is inside that loop already",
                place.at(node.operation) if place else None,
            )
        inside = around.union(node.loops)
        child = bind_reductions(node.child, inside, domains, place)
        if node.bounds or not node.domain.is_plainly_everything:
            return replace(node, child=child)
        iterations = domains.of(inside)
        bounds = tuple(bound for bound in iterations.bounds if bound not in domains.of(around).bounds)
        return replace(node, child=child, domain=iterations.region, bounds=bounds)

    return rewrite(expr, visit) if has_any(expr, _MAY_REDUCE) else expr
