"""The references to memory that an instruction makes, each with the iterations at which it happens."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import pymbolic.primitives as p

from kernelgen.analysis.indices import affine_equivalent
from kernelgen.analysis.offsets import Offset, offset_form
from kernelgen.errors import Place
from kernelgen.ir.affine import between, equal, is_affine, try_region
from kernelgen.ir.expr import (
    SWEPT,
    Anything,
    Expr,
    Reduction,
    RuleUse,
    SubArray,
    Values,
    access,
    data_in,
    expand_rules,
    has_any,
    is_access,
    map_children,
    mentioned,
    parts,
    substitute,
    walk,
)
from kernelgen.ir.instruction import Instruction, element_of
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class AccessScope:
    """The context in which a subexpression is evaluated.

    It is evaluated at each point of `domain`, a set of iterations of `loops`, at which all `conditions` hold.
    Those are the conditions that isl cannot describe; the others are part of the domain.
    """

    loops: tuple[str, ...]
    domain: Region
    conditions: tuple[Expr, ...] = ()
    # The values of the parameters of the rules around it.
    bindings: Mapping[str, Expr] = field(default_factory=dict)
    # The uses of rules around it, the outermost first.
    rules: tuple[RuleUse, ...] = ()

    @property
    def is_bounded(self) -> bool:
        """Return whether the domain is finite, so that no loop relies on a data bound to end."""
        return _is_bounded(self.domain, self.loops)

    def sweeping(self, node: Expr) -> AccessScope:
        """Return the scope inside `node`. A SubArray adds a loop for each of its axes; other nodes add nothing."""
        if not isinstance(node, SubArray) or not node.extents:
            return self
        extents = dict(zip(SWEPT, node.extents, strict=False))
        box = Region.intersection(between(0, name, extent) for name, extent in extents.items())
        return replace(self, loops=(*self.loops, *extents), domain=self.domain & box)

    def resolve(self, expr: Expr) -> Expr:
        """Expand the rules in an expression, and substitute the arguments of the rules around it."""
        return substitute(expand_rules(expr), self.bindings)

    def where(self, condition: Expr, integers: Container[str]) -> AccessScope:
        """Return this scope restricted to where a condition holds."""
        if isinstance(condition, p.LogicalAnd):
            return functools.reduce(lambda scope, part: scope.where(part, integers), condition.children, self)
        condition = self.resolve(condition)
        region = try_region(condition, integers)
        if region is None:
            possible = self.domain & _where_possible(condition, True, integers)
            return replace(self, domain=possible, conditions=(*self.conditions, condition))
        return replace(self, domain=self.domain & region)


@functools.lru_cache(maxsize=4096)
def _is_bounded(domain: Region, loops: tuple[str, ...]) -> bool:
    return domain.is_bounded(loops)


def _where_possible(condition: Expr, outcome: bool, integers: Container[str]) -> Region:
    """Return the iterations at which some data could give a condition this outcome."""
    if isinstance(condition, p.LogicalNot):
        return _where_possible(condition.child, not outcome, integers)
    if isinstance(condition, (p.LogicalAnd, p.LogicalOr)):
        regions = [_where_possible(child, outcome, integers) for child in condition.children]
        needs_all = isinstance(condition, p.LogicalAnd) == outcome
        return Region.intersection(regions) if needs_all else Region.union(regions).simplified()
    return try_region(condition if outcome else p.LogicalNot(condition), integers) or Region.everything()


# Gives what is to stand in a node's place, or None to go on to its children.
Replacement = Callable[[Expr, AccessScope], Expr | None]


def rewrite_in_scope(expr: Expr, scope: AccessScope, integers: Container[str], replacement: Replacement) -> Expr:
    """Replace nodes from the top down as `rewrite` does, and give `replacement` each node's scope."""

    def visit(node: Expr, scope: AccessScope) -> Expr:
        new = replacement(node, scope)
        if new is not None:
            return new
        match node:
            case p.If(condition, then, otherwise):
                condition = visit(condition, scope)
                return p.If(
                    condition,
                    visit(then, scope.where(condition, integers)),
                    visit(otherwise, scope.where(p.LogicalNot(condition), integers)),
                )
            case p.LogicalAnd(children) | p.LogicalOr(children):
                visited = []
                for child in children:
                    visited.append(visit(child, scope))
                    goes_on = visited[-1] if isinstance(node, p.LogicalAnd) else p.LogicalNot(visited[-1])
                    scope = scope.where(goes_on, integers)
                return type(node)(tuple(visited))
            case Reduction():
                scope = replace(scope, loops=scope.loops + node.loops, domain=scope.domain & node.domain)
                bounds = tuple(visit(bound, scope) for bound in node.bounds)
                scope = replace(scope, conditions=(*scope.conditions, *map(scope.resolve, bounds)))
                return replace(node, bounds=bounds, child=visit(node.child, scope))
            case SubArray():
                scope = scope.sweeping(node)
            case RuleUse(_, formals, arguments, body):
                arguments = tuple(visit(argument, scope) for argument in arguments)
                bindings = dict(zip(formals, map(scope.resolve, arguments), strict=True))
                inside = replace(scope, bindings=bindings, rules=(*scope.rules, node))
                return replace(node, arguments=arguments, body=visit(body, inside))
        return map_children(node, lambda child: visit(child, scope))

    return visit(expr, scope)


def rewrite_reads(instruction: Instruction, integers: Container[str], replacement: Replacement) -> Instruction:
    """Rewrite all that an instruction evaluates: its predicates, its value and its target's index."""
    scope = AccessScope(instruction.loops, instruction.domain)
    predicates = []
    for predicate in instruction.predicates:
        predicates.append(rewrite_in_scope(predicate, scope, integers, replacement))
        scope = replace(scope, conditions=(*scope.conditions, predicates[-1]))

    def rewrite_indices(node: Expr, scope: AccessScope) -> Expr:
        if isinstance(node, SubArray):
            return replace(node, child=rewrite_indices(node.child, scope.sweeping(node)))
        if isinstance(node, Values):
            return Values(tuple(rewrite_indices(child, scope) for child in node.children))
        return map_children(node, lambda index: rewrite_in_scope(index, scope, integers, replacement))

    return replace(
        instruction,
        predicates=tuple(predicates),
        expression=rewrite_in_scope(instruction.expression, scope, integers, replacement),
        assignee=rewrite_indices(instruction.assignee, scope),
    )


def element(axis: int) -> str:
    """Return the name that an array element's coordinate on this axis has in a Region."""
    return f"#{axis}"


@functools.lru_cache(maxsize=4096)
def _access_relation(domain: Region, coordinates: tuple[tuple[str, Expr], ...]) -> Region:
    """Return the map iteration -> element. Equal references share one Region, and so its caches."""
    return domain & equal(coordinates)


@dataclass(frozen=True, eq=False)
class Ref:
    """One read or write of an array argument or a temporary."""

    instruction: Instruction
    name: str
    index: tuple[Expr, ...]
    is_write: bool
    scope: AccessScope
    # Per axis: whether isl can describe the index. If not, it may be anything.
    is_affine: tuple[bool, ...]
    integers: frozenset[str]
    # By axis, an affine expression with the value of an index that is not affine. Only `cells` uses it.
    equivalents: Mapping[int, Expr] = field(default_factory=dict)
    # By axis, the form of an index that is affine but for one integer from data.
    offsets: Mapping[int, Offset] = field(default_factory=dict)

    @property
    def expr(self) -> Expr:
        return access(self.name, self.index)

    @property
    def place(self) -> Place | None:
        """Return where the variable's name stands in the user's statement, for an error."""
        return self.instruction.place and self.instruction.place.at(self.name)

    @property
    def is_indirect(self) -> bool:
        """Return whether some index is not affine."""
        return not all(self.is_affine)

    @functools.cached_property
    def depends_on_data(self) -> bool:
        """Return whether data decides which elements are touched, through an index or a loop's bounds."""
        if sum(self.is_affine) + len(self.equivalents) < len(self.index):
            return True
        return any(mentioned(datum) - self.integers for datum in data_in(*self.scope.conditions))

    @functools.cached_property
    def is_known(self) -> tuple[bool, ...]:
        """Return for each axis whether the index's range is known without the data."""
        if not self.index or self.scope.is_bounded:
            return self.is_affine
        names = [element(axis) for axis in range(len(self.index))]
        bounded = (self.cells.bounds_loop(name, (*self.scope.loops, *names)) for name in names)
        return tuple(map(operator.and_, self.is_affine, bounded))

    @property
    def update(self) -> type | None:
        """Return the operation of the commutative atomic update whose target this is, or else None."""
        update = self.instruction.update
        return update[0] if update and self.name == self.instruction.target else None

    @property
    def is_certain(self) -> bool:
        """Return whether `cells` is exact, rather than a superset."""
        return not self.scope.conditions and not self.is_indirect

    @functools.cached_property
    def cells(self) -> Region:
        """Return the access relation, iteration -> element. An axis whose index is unknown is unconstrained."""
        coordinates = [(element(axis), index) for axis, index in enumerate(self.index) if self.is_affine[axis]]
        coordinates += [(element(axis), index) for axis, index in self.equivalents.items()]
        return _access_relation(self.scope.domain, tuple(coordinates))

    @property
    def footprint(self) -> Region:
        """Return the set of elements that any iteration may touch."""
        return self.cells.without(self.scope.loops)


# The nodes whose children have another scope than the node itself.
_SCOPED = (p.If, p.LogicalAnd, p.LogicalOr, Reduction, SubArray, RuleUse)


def refs_of(instruction: Instruction, kernel: KernelIR) -> list[Ref]:
    """Return an instruction's distinct references, the writes last.

    The result is cached on the instruction, since most passes leave most instructions as they are.
    """
    names = instruction.dependency_names()
    key = names & kernel.integers, frozenset([name for name in names if name in kernel.arrays])
    cached = instruction.__dict__.get("_refs")
    if cached and cached[0] == key:
        return list(cached[1])
    refs = _collect_refs(instruction, kernel)
    # What an indirect index stands for depends on other instructions too.
    if not any(ref.is_indirect for ref in refs):
        instruction.__dict__["_refs"] = key, tuple(refs)
    return refs


def _new_ref(
    instruction: Instruction, name: str, index: tuple[Expr, ...], is_write: bool, scope: AccessScope, kernel: KernelIR
) -> Ref:
    affine = tuple(is_affine(value, kernel.integers) for value in index)
    equivalents, offsets = {}, {}
    for axis, value in enumerate(index):
        if not affine[axis] and name in kernel.arg_dict:
            equivalent = affine_equivalent(value, instruction, scope.domain, kernel)
            if equivalent is not None:
                equivalents[axis] = equivalent
        is_written = not affine[axis] and axis not in equivalents and name in kernel.written_variables
        if is_written and (offset := offset_form(value, instruction, kernel)):
            offsets[axis] = offset
    return Ref(instruction, name, index, is_write, scope, affine, kernel.integers, equivalents, offsets)


def _collect_refs(instruction: Instruction, kernel: KernelIR) -> list[Ref]:
    refs: dict[object, Ref] = {}

    def record(node: Expr, scope: AccessScope, is_write: bool = False) -> None:
        name, index = parts(node) if is_access(node) else ("", ())
        if name in kernel.arrays:
            index = tuple(map(scope.resolve, index)) if index else ()
            key = (name, index, is_write, scope.domain, scope.conditions)
            if key not in refs:
                refs[key] = _new_ref(instruction, name, index, is_write, scope, kernel)

    scope = AccessScope(instruction.loops, instruction.domain, instruction.predicates)
    if (
        instruction.predicates
        or has_any(instruction.expression, _SCOPED)
        or not is_access(instruction.assignee)
        or has_any(instruction.assignee, _SCOPED)
    ):
        rewrite_reads(instruction, kernel.integers, record)
    else:
        # The fast path: all reads have one scope.
        for node in (*walk(instruction.expression), *islice(walk(instruction.assignee), 1, None)):
            if isinstance(node, (p.Variable, p.Subscript)):
                record(node, scope)
    if instruction.accumulates:
        record(instruction.assignee, scope)
    for position, assignee in enumerate(instruction.assignees):
        # An unknown condition makes the write one that may not happen.
        where = (
            scope if instruction.overwrites(position) else replace(scope, conditions=(*scope.conditions, Anything()))
        )
        record(element_of(assignee), where.sweeping(assignee), is_write=True)
    return list(refs.values())


@remembered(16)
def refs_by_variable(kernel: KernelIR) -> Mapping[str, list[Ref]]:
    """Return the references to each variable, in the order of the instructions."""
    grouped = defaultdict(list)
    for instruction in kernel.instructions:
        for ref in refs_of(instruction, kernel):
            grouped[ref.name].append(ref)
    return grouped
