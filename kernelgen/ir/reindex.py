"""Reindexing: the change of loop variables by which loops are split, skewed, shifted, reversed and renamed."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import cast

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import between, substitute_region
from kernelgen.ir.expr import (
    Expr,
    Reduction,
    as_index,
    has_any,
    map_children,
    reduced_loops,
    reductions_in,
    rewrite,
    substitute,
    variables,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import MAX_LOOP_DEPTH


@dataclass(frozen=True)
class Reindexing:
    """A change of variables: the loops `new` replace the keys of `old`, which gives each old loop's value.

    `constraint` is a set over the new loops. On it, and for fixed values of the other loops, the map from the new
    loops to the old ones must be a bijection.
    """

    old: Mapping[str, Expr]
    new: tuple[str, ...]
    constraint: Region = field(default_factory=Region.everything)
    # Data bounds on the new loops, for what the constraint cannot say.
    bounds: tuple[Expr, ...] = ()

    @staticmethod
    def renaming(old: str, new: str) -> Reindexing:
        return Reindexing({old: p.Variable(new)}, (new,))

    def replace_in(self, loops: Sequence[str]) -> tuple[str, ...]:
        """Replace the old loops in a nest by the new ones, in order. The last old loop gives way to all that remain."""
        places = [position for position, loop in enumerate(loops) if loop in self.old]
        replacements = {place: self.new[k : k + 1] for k, place in enumerate(places)}
        if places:
            replacements[places[-1]] = self.new[len(places) - 1 :]
        return tuple(name for position, loop in enumerate(loops) for name in replacements.get(position, (loop,)))


def origin_of(node: Reduction) -> tuple[tuple[str, Expr], ...]:
    """Return each written loop of a reduction, with its value as a function of the present loops."""
    return tuple((loop, p.Variable(loop)) for loop in node.loops) if node.origin is None else node.origin


def as_own_origin(instruction: Instruction) -> Instruction:
    """Make an instruction and its reductions their own origins, as they are in a written kernel."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return replace(node, origin=None) if isinstance(node, Reduction) else node

    expression = visit(instruction.expression) if has_any(instruction.expression, Reduction) else instruction.expression
    return replace(instruction, expression=expression, origin={loop: p.Variable(loop) for loop in instruction.loops})


def substitute_everywhere(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace loops or sizes by affine expressions, in the domains of reductions too."""

    def composed(node: Reduction) -> tuple[tuple[str, Expr], ...] | None:
        if node.origin is None and values.keys().isdisjoint(node.loops):
            return None
        return tuple((loop, simplify(substitute(value, values))) for loop, value in origin_of(node))

    def visit(node: Expr) -> Expr | None:
        if isinstance(node, Reduction):
            inner = cast("Reduction", map_children(node, lambda child: rewrite(child, visit)))
            return replace(inner, domain=substitute_region(node.domain, values), origin=composed(node))
        return values.get(node.name) if isinstance(node, p.Variable) else None

    return rewrite(expr, visit)


def detached(node: Expr, around: Region) -> Expr:
    """Drop from the domain of each reduction the constraints that `around`, the enclosing domain, implies."""
    node = map_children(node, lambda child: detached(child, around))
    return replace(node, domain=node.domain.given(around)) if isinstance(node, Reduction) else node


def substitute_in(instruction: Instruction, values: Mapping[str, Expr]) -> Instruction:
    """Replace loops or sizes by affine expressions throughout an instruction, including its domain and origin."""

    def index(expr: Expr) -> Expr:
        return simplify(substitute_everywhere(expr, values))

    return replace(
        instruction.map_expressions(lambda expr: substitute_everywhere(expr, values)),
        domain=substitute_region(instruction.domain, values),
        origin={loop: index(value) for loop, value in instruction.origin.items()},
        term_origin={loop: index(value) for loop, value in instruction.term_origin.items()},
        independence=tuple(entry.map_expressions(index) for entry in instruction.independence),
    )


def _reindex_own_loops(instruction: Instruction, change: Reindexing, values: Mapping[str, Expr]) -> Instruction:
    """Apply a reindexing to loops that enclose the whole instruction."""
    moved = substitute_in(instruction, values)
    pieces = {loop: piece for loop, piece in instruction.pieces.items() if loop not in change.old}
    inherited = [piece for loop, piece in instruction.pieces.items() if loop in change.old]
    if inherited:
        pieces |= dict.fromkeys(change.new, inherited[0])
    loops = change.replace_in(instruction.loops)
    predicates = () if moved.marker else change.bounds + moved.predicates
    return replace(moved, loops=loops, pieces=pieces, domain=moved.domain & change.constraint, predicates=predicates)


def _reindex_reductions(
    instruction: Instruction, change: Reindexing, values: Mapping[str, Expr], needed: set[str]
) -> Instruction:
    """Apply a reindexing to each reduction that runs over all the old loops and has the `needed` loops in scope."""
    changed = []

    def reindex_within(expr: Expr, enclosing: set[str]) -> Expr:
        def visit(node: Expr) -> Expr | None:
            if not isinstance(node, Reduction):
                return None
            scope = enclosing.union(node.loops)
            if not (set(change.old) <= set(node.loops) and needed <= scope):
                return replace(node, child=reindex_within(node.child, scope))
            changed.append(node)
            moved = cast("Reduction", substitute_everywhere(node, values))
            loops, bounds = change.replace_in(node.loops), change.bounds + moved.bounds
            return replace(moved, loops=loops, domain=moved.domain & change.constraint, bounds=bounds)

        return rewrite(expr, visit)

    expression = reindex_within(instruction.expression, set(instruction.loops))
    return replace(instruction, expression=expression) if changed else instruction


def _nested_with(instruction: Instruction, loops: set[str]) -> set[str]:
    """Return an instruction's loops that are around or inside any of `loops`. Other reductions' loops are not."""
    if not loops.isdisjoint(instruction.loops):
        return set(instruction.all_loops)
    nested = set(instruction.loops)
    for reduction in reductions_in(instruction.expression):
        inside = reduced_loops(reduction)
        if not loops.isdisjoint(reduction.loops):
            nested |= inside
        elif not loops.isdisjoint(inside):
            nested.update(reduction.loops)
    return nested


def reindex_instruction(instruction: Instruction, change: Reindexing, all_loops: Container[str]) -> Instruction:
    """Return the instruction over the new loops, or the same object if it lacks a loop that `change` needs."""
    old = set(change.old)
    # The other loops on which the values of the old ones depend.
    needed = {name for name in variables(*change.old.values()) - set(change.new) if name in all_loops}
    if old.isdisjoint(instruction.all_loops):
        return instruction
    if clash := (set(change.new) - old) & _nested_with(instruction, old):
        raise KernelgenError(f"instruction {instruction.id!r} is already inside loop {min(clash)!r}")
    if len(instruction.all_loops) + len(change.new) - len(old) > MAX_LOOP_DEPTH:
        raise KernelgenError(f"instruction {instruction.id!r} would pass the limit of {MAX_LOOP_DEPTH} loops")
    # A loop with one value is replaced by a constant, which must keep the loop's type.
    values = {loop: as_index(value) for loop, value in change.old.items()}
    if old | needed <= set(instruction.loops):
        return _reindex_own_loops(instruction, change, values)
    return _reindex_reductions(instruction, change, values, needed)


def reindex(kernel: KernelIR, change: Reindexing, ids: Container[str] | None = None) -> KernelIR:
    """Apply a reindexing to the instructions in `ids`, or to all, and update the priorities, splits and tags."""
    instructions = tuple(
        reindex_instruction(instruction, change, kernel.all_inames())
        if ids is None or instruction.id in ids
        else instruction
        for instruction in kernel.instructions
    )
    if instructions == kernel.instructions:
        loops = ", ".join(sorted({*change.old, *variables(*change.old.values())} & kernel.all_inames()))
        raise KernelgenError(
            f"no selected instruction runs in all of the loops {loops}. If only some of them are "
            "loops of a reduction, call realize_reduction first."
        )
    moved = kernel.with_instructions(instructions)
    survivors = moved.all_inames().intersection(change.old).difference(change.new)

    def orders(order: tuple[str, ...]) -> list[tuple[str, ...]]:
        if not set(change.old) <= set(order):
            return [order]
        # The instructions that were left alone still need the old order.
        return [order, change.replace_in(order)] if survivors else [change.replace_in(order)]

    splits = [(a, b) for split in kernel.splits for order in orders(split) for a, b in pairwise(order)]
    return replace(
        moved,
        priorities=tuple(order for priority in kernel.priorities for order in orders(priority)),
        splits=tuple(splits),
        iname_tags={loop: tag for loop, tag in kernel.iname_tags.items() if loop in moved.all_inames()},
        loop_user_tags={loop: tags for loop, tags in kernel.loop_user_tags.items() if loop in moved.all_inames()},
    )


def split_loop(
    kernel: KernelIR, loop: str, length: int, outer: str, inner: str, ids: Container[str] | None = None
) -> KernelIR:
    """Replace `loop` by `length*outer + inner`, with `0 <= inner < length`."""
    value = add(multiply(length, p.Variable(outer)), p.Variable(inner))
    split = reindex(kernel, Reindexing({loop: value}, (outer, inner), between(0, inner, length)), ids)
    return replace(split, splits=(*split.splits, (outer, inner)))
