"""Decide whether two expressions have the same value: node by node, and with isl where both are affine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope
from kernelgen.ir.affine import is_affine, region_of, substitute_region, try_region
from kernelgen.ir.expr import (
    Datum,
    Expr,
    Minus,
    Reduction,
    SubArray,
    TypeCast,
    children_of,
    is_access,
    map_children,
    mentioned,
    parts,
    rewrite,
    walk,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import terms
from kernelgen.ir.numtype import INDEX, WEAK_INT
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region

_ShortCircuit = p.LogicalAnd | p.LogicalOr


class Integers(Container[str]):
    """The names that isl may reason about: those of some kernels, and the ones that a proof makes up."""

    def __init__(self, *kernels: KernelIR) -> None:
        self._known = set[str]().union(*(kernel.integers for kernel in kernels))

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def fresh(self, stem: str) -> str:
        """Add a new name and return it."""
        return self.add(f"{stem}'{len(self._known)}x")

    def add(self, name: str) -> str:
        self._known.add(name)
        return name

    def has_all(self, expr: Expr) -> bool:
        """Return whether an expression mentions only these names, and so reads no data."""
        return mentioned(expr) <= self._known


@dataclass(frozen=True, eq=False)
class EvaluationContext:
    """The iterations of `instruction` at which an expression is evaluated.

    Most comparisons are settled syntactically, so the set `region` is computed only when it is asked for.
    """

    instruction: Instruction
    integers: Integers
    find_region: Callable[[], Region]
    # What is known to be true here.
    conditions: tuple[Expr, ...] = ()
    # The written iteration that `instruction` stands for here.
    origin: Mapping[str, Expr] = field(default_factory=dict)
    # The origin of the instruction that the proof started from. It stays as the proof follows links to others.
    user_origin: Mapping[str, Expr] = field(default_factory=dict)

    @functools.cached_property
    def region(self) -> Region:
        return self.find_region()

    def within(self, region: Region) -> EvaluationContext:
        """Return the context restricted to a set of iterations."""
        return replace(self, find_region=lambda: self.region & region)

    def where(self, *conditions: Expr) -> EvaluationContext:
        """Return the context in which these conditions hold too."""

        def find_region() -> Region:
            scope = AccessScope((), self.region)
            for condition in conditions:
                scope = scope.where(without_affine_data(condition, self.integers), self.integers)
            return scope.domain

        if not conditions:
            return self
        return replace(self, find_region=find_region, conditions=(*self.conditions, *_with_conjuncts(conditions)))

    def proves(self, condition: Expr) -> bool:
        """Return whether an affine condition holds at all these iterations."""
        return self.region <= region_of(condition)

    def proves_equal(self, one: Expr, other: Expr) -> bool:
        """Return whether two affine expressions are equal at all these iterations."""
        return terms(one) == terms(other) or self.proves(p.Comparison(one, "==", other))


def _with_conjuncts(conditions: Iterable[Expr]) -> list[Expr]:
    """Return the conditions, each followed by its operands if it is a conjunction."""
    implied = []
    for condition in conditions:
        implied.append(condition)
        if isinstance(condition, p.LogicalAnd):
            implied += _with_conjuncts(condition.children)
    return implied


def without_affine_data(condition: Expr, integers: Container[str]) -> Expr:
    """Unwrap each Datum that is affine, as the ends of chunks are once `fix_parameters` has given their length."""

    def unwrap(node: Expr) -> Expr | None:
        return node.child if isinstance(node, Datum) and is_affine(node.child, integers) else None

    return rewrite(condition, unwrap)


def split_affine(conditions: Iterable[Expr], integers: Container[str]) -> tuple[Region, list[Expr]]:
    """Return the set on which the affine conditions hold, and the other conditions."""
    region, others = Region.everything(), []
    for condition in conditions:
        if affine := try_region(without_affine_data(condition, integers), integers):
            region &= affine
        else:
            others.append(condition)
    return region, others


def _has_index_type(affine: Expr) -> bool:
    """Return whether an affine expression has the index type, and not the weak type of a literal.

    A literal takes the type of a narrow integer that it is combined with, whereas a loop or a size widens that integer.
    """
    return any(
        isinstance(node, p.Variable) or (isinstance(node, TypeCast) and node.type == INDEX) for node in walk(affine)
    )


def as_loop_value(expr: Expr) -> Expr:
    """Give an index the type of the loop whose place it takes."""
    return expr if isinstance(expr, p.Variable) else TypeCast(INDEX, expr)


def instantiate(expr: Expr, values: Mapping[str, Expr], in_domains: Mapping[str, Expr] | None = None) -> Expr:
    """Replace loops by their values, all at once. A reduction's own loop can be given another name.

    The domains of reductions take `in_domains` instead, if some values are not affine.
    """

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, p.Variable):
            return values.get(node.name)
        if not isinstance(node, Reduction):
            return None
        return replace(
            node,
            bounds=tuple(rewrite(bound, visit) for bound in node.bounds),
            child=rewrite(node.child, visit),
            loops=tuple(parts(values[loop])[0] if loop in values else loop for loop in node.loops),
            domain=substitute_region(node.domain, values if in_domains is None else in_domains),
            origin=node.origin and tuple((loop, rewrite(value, visit)) for loop, value in node.origin),
        )

    return rewrite(expr, visit) if values else expr


def _operands(node: p.Sum | p.Product, most: int) -> Sequence[Expr]:
    """Return at most `most` operands of a sum or product, by putting brackets around the first ones.

    It is evaluated from left to right, so those brackets change nothing.
    """
    grouped = len(node.children) - most + 1
    return node.children if grouped < 2 else (type(node)(node.children[:grouped]), *node.children[grouped:])


def _without_weak_casts(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: node.child if isinstance(node, TypeCast) and node.type == WEAK_INT else None)


def _is_weak(affine: Expr) -> bool:
    """Return whether an affine expression, which may hold casts to a literal's type, has a literal's type."""
    return not _has_index_type(
        rewrite(affine, lambda node: 0 if isinstance(node, TypeCast) and node.type == WEAK_INT else None)
    )


# (expected, actual, context) -> the verdict, or None for a pair that is to be compared as usual.
SpecialCase = Callable[[Expr, Expr, EvaluationContext], bool | None]
# (actual, context) -> the expression with reads of copies replaced by their values, and the context for that one.
Expansion = Callable[[Expr, EvaluationContext], tuple[Expr, EvaluationContext]]


class Comparer:
    """Compares expressions over the same loops.

    `special` judges the nodes that a rewrite was meant to change. `expand` looks through copies in integer expressions.
    """

    def __init__(self, special: SpecialCase = lambda *_: None, expand: Expansion | None = None) -> None:
        self._special, self._expand = special, expand

    def same(self, expected: Expr, actual: Expr, context: EvaluationContext, is_index: bool = False) -> bool:
        """Return whether the two have one value and one type. An index needs only the value."""
        if expected is actual:
            return True
        verdict = self._special(expected, actual, context)
        if verdict is not None:
            return verdict
        if context.integers.has_all(expected) and not isinstance(expected, Minus) and not isinstance(actual, Minus):
            verdict = self._same_integer(expected, actual, context, is_index)
        return self.same_structure(expected, actual, context, is_index) if verdict is None else verdict

    def all_same(
        self, expected: Iterable[Expr], actual: Iterable[Expr], context: EvaluationContext, is_index: bool = False
    ) -> bool:
        expected, actual = list(expected), list(actual)
        return len(expected) == len(actual) and all(
            self.same(one, other, context, is_index) for one, other in zip(expected, actual, strict=True)
        )

    def is_known(self, predicate: Expr, context: EvaluationContext) -> bool:
        """Return whether a predicate is one of the conditions that hold in a context."""
        for condition in reversed(context.conditions):
            # Most conditions are unrelated, so an accumulator that stands for another reduction is no fault.
            with suppress(Mismatch):
                if self.same(condition, predicate, context):
                    return True
        return False

    def _same_integer(self, expected: Expr, actual: Expr, context: EvaluationContext, is_index: bool) -> bool | None:
        """Compare where `expected` reads no data. Return None if the operands have to be compared one by one."""
        integers = context.integers
        if expected == actual:
            return True
        if self._expand and not integers.has_all(actual):
            actual, context = self._expand(actual, context)
        if not integers.has_all(actual):
            return None
        one, other = _without_weak_casts(expected), _without_weak_casts(actual)
        if is_index and terms(one) == terms(other):
            return True
        if not (is_affine(one, integers) and is_affine(other, integers)):
            return None
        return (is_index or _is_weak(expected) == _is_weak(actual)) and context.proves_equal(one, other)

    def same_structure(self, expected: Expr, actual: Expr, context: EvaluationContext, is_index: bool = False) -> bool:
        """Return whether the two are the same operation on the same values."""
        if is_access(expected) and is_access(actual):
            (name, index), (actual_name, actual_index) = parts(expected), parts(actual)
            return name == actual_name and self.all_same(index, actual_index, context, is_index=True)
        if type(expected) is not type(actual):
            return False
        if isinstance(expected, (p.Sum, p.Product)) and isinstance(actual, (p.Sum, p.Product)):
            count = min(len(expected.children), len(actual.children))
            return self.all_same(_operands(expected, count), _operands(actual, count), context)
        if isinstance(expected, p.If) and isinstance(actual, p.If):
            return (
                self.same(expected.condition, actual.condition, context)
                and self.same(expected.then, actual.then, context.where(expected.condition))
                and self.same(expected.else_, actual.else_, context.where(p.LogicalNot(expected.condition)))
            )
        if isinstance(expected, _ShortCircuit) and isinstance(actual, _ShortCircuit):
            return self._same_short_circuit(expected, actual, context)
        if isinstance(expected, Reduction) and isinstance(actual, Reduction):
            return self._same_reduction(expected, actual, context)
        if isinstance(expected, SubArray):
            context = context.within(AccessScope((), Region.everything()).sweeping(expected).domain)
        # With their children blanked out, the nodes show whether their other fields agree.
        one, other = (map_children(node, lambda _: 0) for node in (expected, actual))
        return bool(one == other) and self.all_same(children_of(expected), children_of(actual), context)

    def _same_short_circuit(self, expected: _ShortCircuit, actual: _ShortCircuit, context: EvaluationContext) -> bool:
        """Compare each pair of operands under the condition that evaluation gets that far."""
        for one, other in zip(expected.children, actual.children, strict=False):
            if not self.same(one, other, context):
                return False
            context = context.where(one if isinstance(expected, p.LogicalAnd) else p.LogicalNot(one))
        return len(expected.children) == len(actual.children)

    def _same_reduction(self, expected: Reduction, actual: Reduction, context: EvaluationContext) -> bool:
        kinds = [(node.operation, node.loops, node.combiner, node.component) for node in (expected, actual)]
        inside = context.within(expected.domain)
        return (
            kinds[0] == kinds[1]
            and same_points(expected.domain, actual.domain, context.region)
            and self.all_same(expected.bounds, actual.bounds, inside)
            and self.same(expected.child, actual.child, inside.where(*expected.bounds))
        )


def same_points(one: Region, other: Region, given: Region) -> bool:
    """Return whether two sets are equal within the set `given`."""
    return one is other or (one & given <= other and other & given <= one)


def context_of(instruction: Instruction, kernel: KernelIR, integers: Integers) -> EvaluationContext:
    """Return the context of all iterations of an instruction, before its predicates are tested."""
    origin = instruction.origin
    return EvaluationContext(
        instruction, integers, lambda: instruction.domain & kernel.assumed, origin=origin, user_origin=origin
    )


def is_affine_origin(origin: Mapping[str, Expr], instruction: Instruction, kernel: KernelIR) -> bool:
    """Return whether an origin gives its loops as affine functions of an instruction's loops and the sizes."""
    known = {*instruction.loops, *kernel.parameters}
    return all(is_affine(value, known) for value in origin.values())
