"""Undo the splits that a program made for its parallel tags, so that the automatic scheduler sees whole loops."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.liveness import Liveness, liveness_as_listed
from kernelgen.ir.affine import is_affine
from kernelgen.ir.expr import Expr, Reduction, access, rewrite, rewrite_accesses, variables, walk
from kernelgen.ir.instruction import Independence, Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify
from kernelgen.ir.reindex import as_own_origin, detached, substitute_in
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class _Strips:
    """Two loops that may stand for the single one `length*outer + inner`, and the instructions in them."""

    outer: str
    inner: str
    length: int
    users: Sequence[Instruction]


def _may_become_neighbours(strips: _Strips, parallel: Collection[str]) -> bool:
    """Return whether `inner` can move to just inside `outer` without a change of the result."""
    first = strips.users[0]
    start, end = sorted(map(first.loops.index, (strips.outer, strips.inner)))
    nest = first.loops[: end + 1]

    def place(instruction: Instruction) -> tuple[object, ...]:
        return instruction.loops[: end + 1], [instruction.pieces.get(loop) for loop in nest]

    if any(place(each) != place(first) for each in strips.users):
        return False
    # A parallel loop may sink anywhere, but rise only past other parallel loops.
    moved = nest[start : start + 1] if nest[start] == strips.inner else nest[start + 1 :]
    return moved == (strips.inner,) == nest[start + 1 :] or all(loop in parallel for loop in moved)


def _candidates(kernel: KernelIR, parallel: Collection[str]) -> Iterator[_Strips]:
    loops = dict.fromkeys(loop for each in kernel.instructions for loop in each.loops)
    users = {loop: [each for each in kernel.instructions if loop in each.loops] for loop in loops}
    for inner in loops:
        low, high = Region.union(each.domain for each in users[inner]).extremes(inner)
        if low != 0 or not high:
            continue
        for outer in users[inner][0].loops:
            if outer != inner and users[outer] == users[inner] and (inner in parallel or outer in parallel):
                yield _Strips(outer, inner, high + 1, users[inner])


def _is_carried(liveness: Liveness, loop: str) -> bool:
    """Return whether a temporary may carry a value from one iteration of a loop to another."""
    shared = liveness.order.shared(*(ref.instruction.id for ref in liveness.refs))
    depths = range(len(shared), shared.index(loop), -1) if loop in shared else ()
    return not any(liveness.is_self_contained(liveness.refs, depth) for depth in depths)


def _joined(kernel: KernelIR, strips: _Strips) -> KernelIR | None:
    """Return the kernel with one loop for the two, or None if something tells them apart."""
    outer, inner = p.Variable(strips.outer), p.Variable(strips.inner)
    name = kernel.name_generator()(strips.inner.removesuffix("_inner"))
    whole = add(multiply(strips.length, outer), inner)
    # For each temporary with instances along only one of the two loops, the other.
    shared_across: dict[str, str] = {}

    def with_whole_instance(array: str, index: tuple[Expr, ...]) -> Expr:
        temporary = kernel.temporary_variables.get(array)
        instance = index[: temporary.instance_axes if temporary else 0]
        axes = [each for each in (inner, outer) if each in instance]
        if len(axes) == 1:
            shared_across[array] = strips.outer if axes == [inner] else strips.inner
        values: dict[Expr, Expr] = dict(zip(axes, (whole, 0), strict=False))
        return access(array, (*(values.get(each, each) for each in instance), *index[len(instance) :]))

    def simplified(node: Expr) -> Expr | None:
        is_sum = isinstance(node, p.Sum) and strips.outer in variables(node)
        return simplify(node) if is_sum and is_affine(node, kernel.integers | {name}) else None

    def on_whole_loop(fact: Independence) -> Independence:
        position, values = p.Variable(name), fact.values
        if outer in values and inner in values:
            return replace(fact, values=(*(each for each in values if each not in (outer, inner)), position))
        parts: dict[Expr, Expr] = {
            outer: p.FloorDiv(position, strips.length),
            inner: p.Remainder(position, strips.length),
        }
        return replace(fact, values=tuple(parts.get(each, each) for each in values))

    replaced = {}
    for user in strips.users:
        each = replace(user, expression=detached(user.expression, user.domain))
        each = each.map_expressions(lambda expr: rewrite_accesses(expr, with_whole_instance))
        each = substitute_in(each, {strips.inner: add(p.Variable(name), multiply(-strips.length, outer))})
        each = each.map_expressions(lambda expr: rewrite(expr, simplified))
        exprs = (each.assignee, each.expression, *each.predicates)
        domains = (node.domain for node in walk(each.expression) if isinstance(node, Reduction))
        if strips.outer in variables(*exprs).union(*(domain.names for domain in domains)):
            return None
        replaced[user.id] = as_own_origin(
            replace(
                each,
                loops=tuple(name if loop == strips.outer else loop for loop in each.loops if loop != strips.inner),
                independence=tuple(map(on_whole_loop, user.independence)),
                domain=each.domain.without([strips.outer]).simplified(),
            )
        )
    liveness_of = liveness_as_listed(kernel)
    if any(_is_carried(liveness_of(array), loop) for array, loop in shared_across.items()):
        return None
    labels = {name if loop == strips.inner else loop: tags for loop, tags in kernel.loop_user_tags.items()}
    joined = kernel.with_instructions(replaced.get(each.id, each) for each in kernel.instructions)
    return replace(joined, loop_user_tags=labels)


def with_strips_joined(kernel: KernelIR, parallel: Collection[str]) -> KernelIR:
    """Join each pair of loops that is used only as `length*outer + inner`, if one of the two is `parallel`."""
    for strips in _candidates(kernel, parallel):
        if _may_become_neighbours(strips, parallel) and (joined := _joined(kernel, strips)):
            are_parallel = strips.outer in parallel and strips.inner in parallel
            new = joined.all_inames() - kernel.all_inames() if are_parallel else ()
            return with_strips_joined(joined, {*parallel, *new} - {strips.outer, strips.inner})
    return kernel
