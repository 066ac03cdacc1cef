"""Turn explicit barriers into loop distribution, in the written kernel.

A barrier ends a *phase*: all iterations of the parallel loops around it finish the code above it before any starts the
code below. Which loops are parallel is known only once the kernel is tagged, so the written kernel is edited late.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.liveness import Liveness, Web
from kernelgen.analysis.tree import (
    LoopNode,
    Node,
    Order,
    flatten,
    instructions_in,
    map_instructions,
    order_as_listed,
    tree_as_listed,
)
from kernelgen.errors import UnprovenLimit
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr, Marker, MarkerKind, access, substitute, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import multiply, simplify, terms
from kernelgen.ir.tags import TagKind
from kernelgen.legality.distribution import wrap
from kernelgen.legality.exchanges import is_exchanged
from kernelgen.legality.privatize import needed_axes


def cut_at_barriers(tree: Sequence[Node], ended: Mapping[str, Collection[str]]) -> tuple[Node, ...]:
    """Distribute loops at the barriers, and remove all markers. `ended` has the loops to cut, by the barrier's id."""

    def cut(key: str, cut_loops: tuple[str, ...], nodes: Sequence[Node]) -> Iterator[Node]:
        """Yield the nodes before and after the barrier `key`, each part in its own nest of `cut_loops`."""

        def nested(part: Sequence[Node]) -> Sequence[Node]:
            return [wrap(cut_loops, part)] if cut_loops and part else part

        place = next(k for k, node in enumerate(nodes) if any(i.id == key for i in instructions_in([node])))
        holder = nodes[place]
        yield from nested(nodes[:place])
        if isinstance(holder, LoopNode) and holder.name in ended[key]:
            yield from cut(key, (*cut_loops, holder.name), holder.body)
        elif isinstance(holder, LoopNode):
            yield LoopNode(holder.name, tuple(cut(key, cut_loops, holder.body)))
        yield from nested(nodes[place + 1 :])

    for key in ended:
        tree = tuple(cut(key, (), tree))
    return map_instructions(tree, lambda instruction: None if instruction.marker else instruction)


def _parallel_loops(kernel: KernelIR, barrier: Instruction) -> set[str]:
    """Return the parallel loops that a barrier synchronises. A local barrier does not synchronise groups."""
    tags = {loop: kernel.tag(loop) for loop in barrier.loops}
    return {
        loop
        for loop, tag in tags.items()
        if tag.is_parallel and (tag.kind, barrier.marker) != (TagKind.GROUP, MarkerKind.LOCAL_BARRIER)
    }


def _written_loops(barrier: Instruction, loops: Collection[str]) -> set[str]:
    """Return the written loops of a barrier that these present loops come from."""
    return {loop for loop, value in barrier.origin.items() if not variables(value).isdisjoint(loops)}


def _with_cut_loops(form: KernelIR, cuts: Mapping[str, Collection[str]]) -> KernelIR:
    """Record in each barrier the loops that it cuts. `cuts` has them by the barrier's id."""

    def with_loops(barrier: Instruction) -> Instruction:
        assert barrier.marker
        return replace(barrier, expression=Marker(barrier.marker, tuple(map(p.Variable, sorted(cuts[barrier.id])))))

    return form.with_instructions(with_loops(i) if i.id in cuts else i for i in form.instructions)


def _add_phase_loop(kernel: KernelIR, barrier: Instruction, loop: str, step: str) -> KernelIR:
    """Split the written `loop` as the present one was split, so that its part `step` can stay around the barrier."""
    written, value = kernel.written, barrier.origin[loop]
    sign = 1 if terms(value).get(p.Variable(step), 0) > 0 else -1
    written_name = f"{loop}'written"
    relation = barrier.domain & equal([(written_name, value)])
    relation = relation.onto({written_name, step, *kernel.parameters})
    # The number of the phase, as a function of the written loop.
    inverse = multiply(sign, least(relation, step))
    if p.Variable(step) not in terms(value) or not relation <= equal([(step, multiply(sign, inverse))]):
        raise UnprovenLimit(
            f"{kernel.quoted(barrier)}This barrier is inside {step!r} and a loop that it ends, which both come from "
            f"{loop!r}, but not by splits alone, so its phases are not known. Only split {loop!r}, or write the "
            "two loops out in the kernel."
        )
    name = written.name_generator()(f"{loop}_phase")
    node = next(n for n in order_as_listed(written).path[barrier.written_id] if n.name == loop)
    members = {instruction.id for instruction in node.instructions}

    def in_phase_loop(i: Instruction) -> Instruction:
        at = i.loops.index(loop)
        return replace(
            i,
            loops=(*i.loops[:at], name, *i.loops[at:]),
            domain=i.domain & equal([(name, substitute(inverse, {written_name: p.Variable(loop)}))]),
            origin={**i.origin, name: p.Variable(name)},
            pieces={**i.pieces, name: i.pieces.get(loop, "")},
        )

    def with_phase_origin(i: Instruction) -> Instruction:
        if loop not in i.origin:
            return i
        is_alike = i.origin[loop] == value
        phase = (
            multiply(sign, p.Variable(step))
            if is_alike
            else simplify(substitute(inverse, {written_name: i.origin[loop]}))
        )
        return replace(i, origin={**i.origin, name: phase})

    meaning = written.with_instructions(in_phase_loop(i) if i.id in members else i for i in written.instructions)
    return replace(kernel.with_instructions(map(with_phase_origin, kernel.instructions)), meaning=meaning)


def _add_phase_loops(kernel: KernelIR, key: str, written: Collection[str], present: set[str]) -> KernelIR:
    """Split the `written` loops of which the barrier `key` cuts only the parts in `present`.

    The other parts stay around the barrier, and count its phases.
    """
    barrier = kernel.id_to_insn[key]
    ended = _written_loops(barrier, present)
    whole = variables(*(value for loop, value in barrier.origin.items() if loop not in ended))
    for loop in sorted(written):
        weights = terms(barrier.origin[loop])
        steps = variables(barrier.origin[loop]).intersection(barrier.loops) - present - whole
        for step in sorted(steps, key=lambda step: (-abs(weights.get(p.Variable(step), 0)), step)):
            kernel = _add_phase_loop(kernel, kernel.id_to_insn[key], loop, step)
    return kernel


def with_cut_as_meaning(kernel: KernelIR, key: str) -> KernelIR:
    """Record in the written kernel which loops the new barrier `key` cuts, so that no later transform changes that."""
    barrier = kernel.id_to_insn[key]
    cut = variables(barrier.expression)
    written = _written_loops(barrier, cut)
    kernel = _add_phase_loops(kernel, key, written, cut | _parallel_loops(kernel, barrier))
    return replace(kernel, meaning=_with_cut_loops(kernel.written, {key: written}))


def _with_instances(kernel: KernelIR, axes: Mapping[str, Sequence[str]]) -> KernelIR:
    """Privatise each temporary over the written loops that `axes` gives for it."""

    def edited(instruction: Instruction) -> Instruction:
        def edit(name: str, index: tuple[Expr, ...]) -> Expr:
            missing = [loop for loop in axes.get(name, ()) if loop not in instruction.origin]
            if missing:
                raise UnprovenLimit(
                    f"{kernel.quoted(instruction)}Each iteration of {missing[0]} keeps its own {name} across a "
                    f"barrier, and this serves several of them. Do not sweep {missing[0]}, "
                    f"or give {name} an axis for it."
                )
            return access(name, (*(instruction.origin[loop] for loop in axes.get(name, ())), *index))

        return instruction.map_accesses(edit)

    temporaries = (kernel.temporary_variables[name] for name in axes)
    widened = (replace(t, instance_axes=t.instance_axes + len(axes[t.name])) for t in temporaries)
    return kernel.with_instructions(map(edited, kernel.instructions)).with_temporaries(*widened)


def _private_loops(written: KernelIR, refs: Sequence[Ref], ended: Mapping[str, set[str]]) -> tuple[str, ...]:
    """Return the loops of which each iteration writes all that it reads of a temporary.

    It may write those elements in the earlier phases of the loops inside it, as a group does whose lanes fill a tile.
    """
    unbroken = tree_as_listed(replace(i, pieces={}) for i in written.instructions)

    def liveness(whole: Collection[str]) -> Liveness:
        """Return the temporary's liveness if barriers cut all their loops but `whole`."""
        cuts = {key: loops.difference(whole) for key, loops in ended.items()}
        return Liveness(written, Order(cut_at_barriers(unbroken, cuts)), refs)

    in_order = Order(tree_as_listed(replace(i, pieces={}) for i in written.instructions if not i.marker))
    (web,) = Liveness(written, in_order, refs).webs(may_split=False)
    shared = in_order.shared(*(ref.instruction.id for ref in refs))
    for depth in reversed(range(1, len(shared))):
        if set(shared[:depth]) <= set(web.private):
            break
        phased = liveness(shared[:depth])
        if not phased.open_reads and len(phased.webs(may_split=False)[0].private) >= depth:
            return tuple(loop for loop in shared if loop in (*shared[:depth], *web.private))
    return web.private


def _private_axes(kernel: KernelIR, phased: Order, ended: Mapping[str, set[str]]) -> dict[str, list[str]]:
    """Return, for each temporary, the loops that it is private to although a barrier cuts them."""
    written, cut = kernel.written, set[str]().union(*ended.values())
    axes = {}
    for name, refs in refs_by_variable(written).items():
        temporary = kernel.temporary_variables.get(name)
        if temporary and not temporary.table and not temporary.is_accumulator:
            needed = needed_axes(Web(tuple(refs), _private_loops(written, refs, ended)), written)
            shared = phased.shared(*(ref.instruction.id for ref in refs))
            left = (loop for loop in needed if loop in cut or loop not in shared)
            axes[name] = [loop for loop in left if not is_exchanged(kernel, temporary, refs, loop)]
    return axes


def with_phases(kernel: KernelIR) -> KernelIR:
    """Distribute the written kernel's loops at its barriers, and record in the present barriers which loops they cut.

    Return the same object if there are no barriers.
    """
    if not any(instruction.is_barrier for instruction in kernel.written.instructions):
        return kernel
    kernel = kernel.with_meaning()
    # The loops that each barrier cuts: the written ones by its written id, and the present ones by its id.
    ended: dict[str, set[str]] = {}
    cuts = {}
    for key in [instruction.id for instruction in kernel.instructions if instruction.is_barrier]:
        barrier = kernel.id_to_insn[key]
        declared = variables(kernel.written.id_to_insn[barrier.written_id].expression)
        uncut = variables(*(value for loop, value in barrier.origin.items() if loop not in declared))
        parallel = _parallel_loops(kernel, barrier)
        cuts[key] = parallel | (variables(barrier.expression) - uncut)
        ended[barrier.written_id] = declared | _written_loops(barrier, parallel)
        kernel = _add_phase_loops(kernel, key, ended[barrier.written_id] - declared, cuts[key])
    tree = cut_at_barriers(tree_as_listed(kernel.written.instructions), ended)
    axes = _private_axes(kernel, Order(tree), ended)
    kernel = replace(_with_cut_loops(kernel, cuts), meaning=kernel.written.with_instructions(flatten(tree)))
    return kernel.edited(lambda form: _with_instances(form, axes))
