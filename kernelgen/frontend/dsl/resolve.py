"""What each call in an expression means: a function, a cast, a reduction or a rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.config import MAX_EXPANDED_NODES, MAX_EXPRESSION_DEPTH, allow_depth
from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.frontend.dsl.domains import Domains
from kernelgen.frontend.dsl.statements import Rule
from kernelgen.ir.expr import Expr, Reduction, RuleUse, TypeCast, formal_name, map_children, rewrite, substitute
from kernelgen.ir.functions import ALIASES, FUNCTIONS, REDUCTIONS
from kernelgen.ir.numtype import DTYPE_NAMES, NumType, to_dtype
from kernelgen.polyhedra.region import Region

_CASTS = {**{name: name for name in DTYPE_NAMES}, "int": "int64", "float": "float64", "complex": "complex128"}
_SPECIAL = ("if", "pow", "reduce", "simul_reduce")


class Resolver:
    def __init__(self, loops: Mapping[str, object], rules: Mapping[str, Rule]) -> None:
        self.loops = loops
        self.rules = rules
        self.expanding: list[str] = []
        self.nodes = 0
        self.depth = 0

    def resolve(self, expr: Expr, place: Place | None) -> Expr:
        def fail(message: str, word: str) -> KernelgenError:
            return KernelgenError(message, place.at(word) if place else None)

        def visit(node: Expr) -> Expr:
            self.depth += 1
            allow_depth(self.depth)
            if self.depth > MAX_EXPRESSION_DEPTH:
                raise KernelgenError(f"this is nested past the limit of {MAX_EXPRESSION_DEPTH} levels", place)
            resolved = meaning(node)
            self.depth -= 1
            return resolved

        def meaning(node: Expr) -> Expr:
            self.nodes += bool(self.expanding)
            if self.nodes > MAX_EXPANDED_NODES:
                raise KernelgenError(f"the rules expand past the limit of {MAX_EXPANDED_NODES} nodes", place)
            if isinstance(node, tuple):
                raise fail("a list or tuple cannot stand here", "")
            if isinstance(node, p.Variable) and node.name in self.rules:
                node = p.Call(node, ())
            if not isinstance(node, p.Call):
                return map_children(node, visit)
            name, arguments = node.function.name, node.parameters  # type: ignore[union-attr]

            def take(count: int) -> tuple[Expr, ...]:
                if len(arguments) != count:
                    raise fail(f"{name} takes {count} argument{'s' * (count != 1)}, not {len(arguments)}", name)
                return tuple(map(visit, arguments))

            if name in self.rules:
                return self.use(name, take(len(self.rules[name].parameters)))
            if name in ("reduce", "simul_reduce") and arguments and isinstance(arguments[0], p.Variable):
                name, arguments = arguments[0].name, arguments[1:]
                if name not in REDUCTIONS:
                    raise fail(unknown("reduction", name, REDUCTIONS), name)
            elif name in ("min", "max") and not (len(arguments) == 2 and isinstance(arguments[0], tuple)):
                if len(arguments) < 2:
                    take(2)
                # `decide_extremes` makes a reduction of this, if that is what it is.
                return (p.Min if name == "min" else p.Max)(tuple(map(visit, arguments)))
            if name in REDUCTIONS:
                if len(arguments) != 2:
                    raise fail(f"{name} takes loops and a value, as in {name}(k, a[k]) or {name}((j, k), a[j,k])", name)
                over = arguments[0] if isinstance(arguments[0], tuple) else arguments[:1]
                loops = tuple(loop.name if isinstance(loop, p.Variable) else "" for loop in over)
                if not loops or "" in loops or len(set(loops)) < len(loops):
                    raise fail(f"{name} needs distinct loop names as its first argument", name)
                for loop in loops:
                    if loop not in self.loops:
                        raise fail(unknown("loop", loop, self.loops), loop)
                return Reduction(name, loops, visit(arguments[1]), Region.everything())
            if name in _CASTS:
                return TypeCast(NumType(to_dtype(_CASTS[name], name)), *take(1))
            if name in ("if", "pow"):
                return p.If(*take(3)) if name == "if" else p.Power(*take(2))
            function = ALIASES.get(name, name)
            if function not in FUNCTIONS:
                known = (*FUNCTIONS, *ALIASES, *REDUCTIONS, *_CASTS, *_SPECIAL, *self.rules)
                raise fail(unknown("function", name, known), name)
            return p.Call(p.Variable(function), take(FUNCTIONS[function].arity))

        return visit(expr)

    def use(self, name: str, arguments: tuple[Expr, ...]) -> RuleUse:
        rule = self.rules[name]
        if name in self.expanding:
            raise KernelgenError(f"rule {name!r} uses itself: {' -> '.join([*self.expanding, name])}", rule.place)
        formals = {parameter: p.Variable(formal_name(name, parameter)) for parameter in rule.parameters}
        self.expanding.append(name)
        body = self.resolve(substitute(rule.body, formals), rule.place)
        self.expanding.pop()
        return RuleUse(name, tuple(formal.name for formal in formals.values()), arguments, body)


def _may_reduce(node: Expr, loops: Mapping[str, object]) -> bool:
    """`min(k, x)` with a loop k: a function if the instruction runs in k, else a reduction."""
    is_pair = isinstance(node, (p.Min, p.Max)) and len(node.children) == 2
    return is_pair and isinstance(node.children[0], p.Variable) and node.children[0].name in loops


def free_loops(expr: Expr, loops: Mapping[str, object]) -> set[str]:
    """The loops that an expression uses outside reductions over them."""
    found = set()

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable) and node.name in loops:
            found.add(node.name)
        elif isinstance(node, Reduction):
            found.update(free_loops(node.child, loops).difference(node.loops))
            return node
        elif _may_reduce(node, loops):
            found.update(free_loops(node.children[1], loops) - {node.children[0].name})
            return node
        return None

    rewrite(expr, visit)
    return found


def bind_reductions(expr: Expr, around: frozenset[str], domains: Domains, place: Place | None) -> Expr:
    """Give each reduction its domain, now that the loops around it are known."""

    def visit(node: Expr) -> Expr | None:
        if _may_reduce(node, domains.owner) and node.children[0].name not in around:
            operation = type(node).__name__.lower()
            node = Reduction(operation, (node.children[0].name,), node.children[1], Region.everything())
        if not isinstance(node, Reduction):
            return None
        if clash := around.intersection(node.loops):
            raise KernelgenError(
                f"{node.operation} runs over {min(clash)!r}, but the instruction is inside that loop already",
                place.at(node.operation) if place else None,
            )
        inside = around.union(node.loops)
        child = bind_reductions(node.child, inside, domains, place)
        return replace(node, child=child, domain=domains.of(inside))

    return rewrite(expr, visit)
