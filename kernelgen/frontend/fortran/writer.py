"""Collects a kernel's instructions, inside the loops and conditions that are open."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from kernelgen.errors import Place
from kernelgen.frontend.fortran.syntax import OutsideSubset
from kernelgen.frontend.fortran.values import Index
from kernelgen.ir.affine import between, is_affine, region_of, try_region
from kernelgen.ir.data import Table, Temporary
from kernelgen.ir.expr import Datum, Expr, Literal, Minus, Negative, children_of, data_in, mentioned, parts, walk
from kernelgen.ir.instruction import ENDLESS, Instruction
from kernelgen.ir.kernel import Assumption, Requirement
from kernelgen.ir.linear import FALSE, TRUE, add, difference, from_terms, multiply, simplify, terms
from kernelgen.ir.numtype import BOOL, INDEX, NumType
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region
from kernelgen.support.names import NameKeeper

_MOST_INSTRUCTIONS, _MOST_LOOPS = 5000, 32
# The nodes of which arithmetic on loops and sizes consists.
_INDEX_NODES = (
    int, p.Variable, p.Sum, p.Product, Minus, Negative, p.FloorDiv, p.Remainder, p.Min, p.Max, p.If, p.Comparison,
    p.LogicalAnd, p.LogicalOr, p.LogicalNot,
)  # fmt: skip
COUNT = NumType(INDEX.dtype)


@dataclass(frozen=True)
class Nest:
    """Where an instruction runs: in some loops, on a set of their iterations, if some predicates hold."""

    loops: tuple[str, ...] = ()
    domain: Region = field(default_factory=Region.everything)
    predicates: tuple[Expr, ...] = ()


class Writer:
    def __init__(self) -> None:
        self.fresh_name, self._fresh_id = NameKeeper(), UniqueNameGenerator()
        self.instructions: list[Instruction] = []
        self.temporaries: dict[str, Temporary] = {}
        self.assumptions: dict[Region, Assumption] = {}
        self.parameters: set[str] = set()
        # The parameters and all loops.
        self.integers: set[str] = set()
        # The flags of conditions on data. Each is assigned in one place, so an index may choose by it.
        self.flags: set[str] = set()
        # What holds of the parameters in every call, such as that an extent is not negative.
        self.facts = Region.everything()
        self.nest = Nest()
        # What becomes the kernel's attributes of these names.
        self.loop_variables: dict[str, tuple[str, Expr]] = {}
        self.loop_places: dict[str, Place] = {}
        self.place: Place | None = None
        self.tags: frozenset[str] = frozenset()

    # Integers.

    def is_index(self, expr: Expr, may_choose: bool = False) -> bool:
        """Return whether an expression is arithmetic on loops and sizes, or with `may_choose` picks among such."""
        nodes = all(isinstance(node, _INDEX_NODES) or node in (TRUE, FALSE) for node in walk(expr))
        return nodes and all(name in self.integers or (may_choose and name in self.flags) for name in mentioned(expr))

    def is_size(self, expr: Expr) -> bool:
        return self.is_index(expr) and mentioned(expr) <= self.parameters

    def is_checked_at_entry(self, index: Expr) -> bool:
        """Return whether the sizes alone say which values a subscript takes here."""
        has_data_bounds = bool(data_in(*self.nest.predicates))
        return self.is_index(index) and is_affine(index, self.integers) and not (has_data_bounds and mentioned(index))

    def knows(self, left: Expr, relation: str, right: Expr) -> bool:
        """Return whether a comparison is sure to hold here."""
        test = p.Comparison(left, relation, right)
        region = try_region(test, self.integers) if self.is_index(test) else None
        return region is not None and self.nest.domain & self.facts <= region

    def at_least_zero(self, extent: Expr) -> Expr:
        if self.knows(extent, ">=", 0):
            return extent
        return simplify(p.Max((0, extent))) if self.is_index(extent) else p.Max((0, extent))

    def linear(self, expr: Expr, changing: frozenset[str] | None = frozenset()) -> Expr:
        """Return an integer as a sum of terms that `ir.linear` may regroup, with temporaries for other parts.

        No term reads a variable of `changing`. If that is None, no term reads any that may change.
        """
        if self.is_index(expr, may_choose=True):
            return simplify(expr)
        match expr:
            case p.Sum(children):
                return add(*(self.linear(child, changing) for child in children))
            case Minus(child) | Negative(child):
                return multiply(-1, self.linear(child, changing))
            case p.Product((int(factor), child) | (child, int(factor))):
                return multiply(factor, self.linear(child, changing))
            case p.Variable() | p.Subscript() if changing is not None and changing.isdisjoint(mentioned(expr)):
                return expr
        return self.captured("index", COUNT, expr)

    # Variables and instructions.

    def parameter(self, name: str) -> p.Variable:
        self.parameters.add(name)
        self.integers.add(name)
        return p.Variable(name)

    def temporary(
        self, stem: str, type_: NumType, shape: Sequence[Expr | None] = (), table: Table | None = None
    ) -> str:
        name = self.fresh_name(stem)
        if not all(extent is None or self.is_size(extent) for extent in shape):
            raise OutsideSubset(f"the array {stem} would have a size that changes while the kernel runs")
        order = "F" if shape and not table else "C"
        self.temporaries[name] = Temporary(name, type_, tuple(shape), order, table=table)
        return name

    def emit(self, assignee: Expr, expression: Expr, accumulates: str | None = None, phase: int = 0) -> None:
        if len(self.instructions) >= _MOST_INSTRUCTIONS:
            raise OutsideSubset(f"with its calls inlined it has more than {_MOST_INSTRUCTIONS} assignments")
        if self.is_unreachable:
            return
        key, nest = self._fresh_id(f"set_{parts(assignee)[0]}"), self.nest
        origin = {loop: p.Variable(loop) for loop in nest.loops}
        instruction = Instruction(key, assignee, expression, nest.loops, nest.domain, nest.predicates, tags=self.tags)
        self.instructions.append(
            replace(instruction, place=self.place, written_id=key, origin=origin, accumulates=accumulates, phase=phase)
        )

    def captured(self, stem: str, type_: NumType, expr: Expr) -> Expr:
        """Return a new temporary that holds an expression's present value."""
        variable = p.Variable(self.temporary(stem, type_))
        self.emit(variable, expr)
        return variable

    def require_equal(self, left: Expr, right: Expr, reason: str) -> None:
        """Restrict the kernel to the sizes for which two extents are equal. `reason` says what others would mean."""
        if self.knows(left, "==", right) or difference(left, right) == 0:
            return
        test = p.Comparison(left, "==", right)
        region = try_region(test, self.parameters) if self.is_index(test) else None
        if region is None or region.is_empty:
            raise OutsideSubset(reason)
        self.assumptions[region] = Requirement(show(test), region, reason)

    @contextmanager
    def attempt(self) -> Iterator[list[Instruction]]:
        """Collect a block's instructions in a list of their own. The caller may `keep` them."""
        outer, self.instructions = self.instructions, []
        try:
            yield self.instructions
        finally:
            self.instructions = outer

    def keep(self, instructions: Sequence[Instruction]) -> None:
        self.instructions += instructions

    # Loops and conditions.

    @property
    def is_unreachable(self) -> bool:
        return self.nest.domain.is_empty

    @contextmanager
    def inside(self, nest: Nest) -> Iterator[None]:
        outer, self.nest = self.nest, nest
        try:
            yield
        finally:
            self.nest = outer

    def test(self, condition: Expr) -> Expr:
        """Return a condition that later assignments cannot change: an affine one, or a new flag."""
        is_known_to_isl = self.is_index(condition) and is_affine(p.If(condition, 1, 0), self.integers)
        if isinstance(condition, Literal) or is_known_to_isl:
            return simplify(condition)
        flag = self.captured("test", BOOL, condition)
        self.flags.add(parts(flag)[0])
        return flag

    def where(self, condition: Expr) -> Nest:
        """Return the present nest with one more condition."""
        if region := try_region(condition, self.integers) if self.is_index(condition) else None:
            return replace(self.nest, domain=(self.nest.domain & region).simplified())
        return replace(self.nest, predicates=(*self.nest.predicates, condition))

    def _with_data(self, bound: Expr) -> Expr:
        """Mark the terms of a linear bound that isl cannot describe as data."""

        def marked(term: Expr) -> Expr:
            if self.is_index(term) and is_affine(term, self.integers):
                return term
            return Datum(term if isinstance(term, (p.Variable, p.Subscript)) else self.captured("bound", COUNT, term))

        return from_terms({marked(term): factor for term, factor in terms(bound).items()})

    def _new_loop(self, stem: str) -> tuple[p.Variable, Nest]:
        if len(self.nest.loops) == _MOST_LOOPS:
            raise OutsideSubset(f"its loops nest more than {_MOST_LOOPS} deep")
        self.integers.add(name := self.fresh_name(stem))
        if self.place:
            self.loop_places[name] = self.place
        return p.Variable(name), replace(self.nest, loops=(*self.nest.loops, name))

    def loop(self, stem: str, first: Expr, last: Expr, step: int = 1) -> tuple[Expr, Nest]:
        """Return the value and the nest of a loop from `first` to `last`. Nothing in it may change those.

        The kernel's loop has that value itself if the step is 1. For other steps and for windows, it counts from 0.
        """
        start, stop = self._with_data(first), self._with_data(last)
        counter, nest = self._new_loop(stem)
        # A short window such as `k` to `k + 1` can be unrolled only if its bounds are constants.
        is_window = isinstance(difference(last, first), int) and not isinstance(first, int)
        if step == 1 and not is_window:
            value, bounds = add(counter), (p.Comparison(counter, ">=", start), p.Comparison(counter, "<=", stop))
        else:
            value, span = add(first, multiply(step, counter)), multiply(step // abs(step), difference(stop, start))
            bounds = p.Comparison(counter, ">=", 0), p.Comparison(multiply(abs(step), counter), "<=", span)
        affine = [bound for bound in bounds if not data_in(bound)]
        domain = Region.intersection([nest.domain, *map(region_of, affine)]).simplified()
        self.loop_variables[counter.name] = stem, value
        return value, Nest(nest.loops, domain, (*nest.predicates, *(b for b in bounds if b not in affine)))

    def endless_loop(self) -> Nest:
        counter, nest = self._new_loop("while_step")
        return replace(nest, domain=nest.domain & between(0, counter.name, ENDLESS))

    @contextmanager
    def over(self, shape: Index) -> Iterator[Index]:
        """Open a loop for each axis of a shape, the first one innermost, and give their variables."""
        with self.inside(self.nest):
            index: list[Expr] = []
            for axis in reversed(range(len(shape))):
                counter, self.nest = self.loop(f"axis{axis + 1}", 0, add(shape[axis], -1))
                index.insert(0, counter)
            yield tuple(index)


def choices(expr: Expr) -> int:
    """Return among how many values an integer picks."""
    if isinstance(expr, p.If):
        return choices(expr.then) + choices(expr.else_)
    return max(map(choices, children_of(expr)), default=1)
