"""Follow an access to a copy or an accumulator to the iterations of other instructions that touch the same element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.ir.affine import is_affine, region_of, substitute_region, try_region
from kernelgen.ir.expr import Datum, Expr, as_index, data_in, parts, rewrite
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.coverage import Piece, images, restricted
from kernelgen.legality.equivalence.expressions import Comparer, EvaluationContext, as_loop_value, instantiate
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Link:
    """The iterations of `instruction` that touch a given element.

    `values` gives its loops in terms of the names of `context`. `loops` are fresh names for those that the element does
    not determine.
    """

    instruction: Instruction
    values: Mapping[str, Expr]
    loops: tuple[str, ...]
    context: EvaluationContext

    def bound(self, expr: Expr) -> Expr:
        """Return an expression of the linked instruction in terms of the names of `context`."""
        return instantiate(expr, self.values)

    @property
    def predicates(self) -> list[Expr]:
        return [self.bound(predicate) for predicate in self.instruction.predicates]


def link_to(
    kernel: KernelIR, instruction: Instruction, element: Expr, index: Sequence[Expr], context: EvaluationContext
) -> Link:
    """Return the iterations of an instruction at which its access `element` has the given `index`."""
    element_index = parts(element)[1]
    if len(element_index) != len(index) or not all(
        is_affine(axis, context.integers) for axis in (*element_index, *index)
    ):
        raise Mismatch(f"{kernel.quoted(instruction)}The elements that this touches cannot be matched to its uses.")
    known: dict[str, Expr] = {}
    equations = []
    for position, value in zip(element_index, index, strict=True):
        if isinstance(position, p.Variable) and position.name in instruction.loops and position.name not in known:
            known[position.name] = value
        else:
            equations.append((position, value))
    fresh = {loop: context.integers.fresh(loop) for loop in instruction.loops if loop not in known}
    changed = {loop: as_loop_value(value) for loop, value in known.items() if value != p.Variable(loop)}
    values = changed | {loop: p.Variable(name) for loop, name in fresh.items()}
    region = substitute_region(instruction.domain.renamed(fresh), changed)
    for position, value in equations:
        region &= region_of(p.Comparison(instantiate(position, values), "==", value))
    origin = {loop: as_index(instantiate(value, values)) for loop, value in instruction.origin.items()}
    inside = replace(context.within(region), instruction=instruction, origin=origin)
    _check_instance(kernel, inside)
    return Link(instruction, values, tuple(fresh.values()), inside)


def _check_instance(kernel: KernelIR, linked: EvaluationContext) -> None:
    """Raise unless a linked instruction touches the same instance of each temporary as its user would.

    `privatize` takes an access's instance from the origin of its instruction.
    """
    instruction, wanted = linked.instruction, linked.user_origin
    touched = instruction.reads.union(instruction.targets) & kernel.written.temporary_variables.keys()
    if touched and not all(linked.proves_equal(linked.origin[n], wanted[n]) for n in linked.origin.keys() & wanted):
        raise Mismatch(f"{kernel.quoted(instruction)}This uses the {min(touched)} of another iteration than its user.")


def _follows_from_data_bounds(comparer: Comparer, predicate: Expr, context: EvaluationContext) -> bool:
    """Return whether a data bound follows from those of a context, whatever values their data have."""
    known = data_in(*context.conditions)

    def name_datum(node: Expr) -> Expr | None:
        if not isinstance(node, Datum):
            return None
        if is_affine(node.child, context.integers):
            return node.child
        equal_data = (k for k, datum in enumerate(known) if datum == node or comparer.same(datum, node, context))
        position = next(equal_data, None)
        return node if position is None else names[position]

    names = [p.Variable(context.integers.fresh("datum")) for _ in known]
    wanted = try_region(rewrite(predicate, name_datum), context.integers)
    if wanted is None:
        return False
    bounds = (
        try_region(rewrite(bound, name_datum), context.integers) for bound in context.conditions if data_in(bound)
    )
    return Region.intersection((context.region, *filter(None, bounds))) <= wanted


def open_predicates(comparer: Comparer, predicates: Sequence[Expr], context: EvaluationContext) -> list[Expr]:
    """Return the predicates that the conditions of a context do not imply."""
    return [
        predicate
        for predicate in predicates
        if not comparer.is_known(predicate, context)
        and not (data_in(predicate) and _follows_from_data_bounds(comparer, predicate, context))
    ]


def runs_throughout(kernel: KernelIR, comparer: Comparer, links: Sequence[Link], context: EvaluationContext) -> bool:
    """Return whether, at each point of a context, one of the linked instructions is sure to run."""
    reached = []
    for link in links:
        bounds = open_predicates(comparer, link.predicates, link.context)
        if piece := restricted(Piece(link.context.region, link.loops), bounds, link.context, kernel.parameters):
            reached += images(piece)
    return context.region <= Region.union(reached)
