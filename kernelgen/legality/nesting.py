"""Decide the order of each instruction's loops, and the loop in which each load and store of a temporary goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.graphs import NestingRules
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr, access, variables
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.legality.reductions import realize
from kernelgen.legality.violations import Mismatch


@dataclass(frozen=True)
class _Stage:
    """A temporary that a transform made, with the `copies` that load and store it and the `users` that they serve."""

    name: str
    copies: tuple[Instruction, ...]
    users: tuple[Instruction, ...]
    # The loops of which each iteration needs a separate instance of the temporary.
    required: frozenset[str]
    # The loops in which the copies run over the elements of one instance.
    copy_loops: frozenset[str]
    # The loops in which the users do.
    swept: frozenset[str]


def _stage(kernel: KernelIR, name: str) -> _Stage:
    """Collect the instructions and loops of the staged temporary `name`."""
    refs = refs_by_variable(kernel).get(name, [])
    count = kernel.temporary_variables[name].instance_axes
    copying = [ref for ref in refs if ref.instruction.staged == name]
    using = [ref for ref in refs if ref.instruction.staged != name]
    copies = tuple(dict.fromkeys(ref.instruction for ref in copying))
    read_loops = {loop for copy in copies for loop in copy.reads.intersection(copy.loops)}
    element_loops = variables(*(axis for ref in copying for axis in ref.index[count:]))
    element_loops -= variables(*(axis for ref in copying for axis in ref.index[:count]))
    swept = variables(*(axis for ref in using for axis in ref.index[count:])) & kernel.all_inames()
    users = tuple(dict.fromkeys(ref.instruction for ref in using))
    return _Stage(
        name,
        copies,
        users,
        frozenset(read_loops - element_loops),
        frozenset(element_loops & read_loops),
        frozenset(swept - read_loops),
    )


def _is_lane(kernel: KernelIR, loop: str) -> bool:
    return kernel.tag(loop).kind in (TagKind.LANE, TagKind.AUTO_LANE)


def _is_shared_by_lanes(kernel: KernelIR, stage: _Stage) -> bool:
    """Return whether the lanes of a group use one instance of a staged temporary together."""
    is_local = kernel.temporary_variables[stage.name].address_space is AddressSpace.LOCAL
    return is_local or any(_is_lane(kernel, loop) for loop in stage.copy_loops | stage.swept)


def _staged_names(kernel: KernelIR) -> list[str]:
    return list(dict.fromkeys(i.staged for i in kernel.instructions if i.staged))


def nesting_rules(kernel: KernelIR) -> NestingRules:
    """Return the rules for which loop goes outside which, from the strongest to the weakest."""
    rules = NestingRules()
    nests = list(dict.fromkeys(instruction.all_loops for instruction in kernel.instructions))
    groups = [(nest, k) for nest in nests for k, loop in enumerate(nest) if kernel.tag(loop).kind is TagKind.GROUP]
    # Group loops go outside lane loops.
    for nest, k in groups:
        for loop in nest:
            if _is_lane(kernel, loop):
                rules.add(nest[k], loop)
    for priority in reversed(kernel.priorities):
        rules.add_chain(priority)
    # The loops that select an instance of a staged temporary go outside those that use it.
    for name in _staged_names(kernel):
        stage = _stage(kernel, name)
        inside = set(stage.swept)
        if _is_shared_by_lanes(kernel, stage):
            inside.update(loop for user in stage.users for loop in user.all_loops if _is_lane(kernel, loop))
        for outer in sorted(stage.required):
            for inner in sorted(inside - stage.required):
                if not kernel.tag(outer).is_innermost:
                    rules.add(outer, inner)
    for outer, inner in kernel.splits:
        rules.add(outer, inner)
    # A loop that is pulled outwards stays inside a group loop. Outside, each of its iterations would cost a launch.
    for nest, k in groups:
        for inner in nest[k + 1 :]:
            rules.add(nest[k], inner)
    return rules


def sunk(kernel: KernelIR, loops: Iterable[str]) -> tuple[str, ...]:
    """Return the loops with those tagged ilp, and then those tagged vec, moved innermost."""
    return tuple(
        sorted(loops, key=lambda loop: (kernel.tag(loop).is_innermost, kernel.tag(loop).kind is TagKind.VECTOR))
    )


def _loops_around_copies(kernel: KernelIR, stage: _Stage, common_loops: Sequence[str]) -> list[str]:
    """Return the loops that a stage's copies share with its users: `common_loops`, down to the last one needed."""
    candidates = [loop for loop in common_loops if loop not in stage.copy_loops and not kernel.tag(loop).is_innermost]
    if _is_shared_by_lanes(kernel, stage):
        candidates = [loop for loop in candidates if loop in stage.required or not _is_lane(kernel, loop)]
    # A group loop that holds all of a user's sweep holds the copy too, or it would take another launch.
    sweep_starts = min((k for k, loop in enumerate(stage.users[0].loops) if loop in stage.swept), default=0)
    holds_sweep = {loop for loop in stage.users[0].loops[:sweep_starts] if kernel.tag(loop).kind is TagKind.GROUP}
    is_global = kernel.temporary_variables[stage.name].address_space is AddressSpace.GLOBAL
    anchors = stage.required if is_global else stage.required | holds_sweep
    depth = max((k + 1 for k, loop in enumerate(candidates) if loop in anchors), default=0)
    return candidates[:depth]


def _place_copies(kernel: KernelIR, stage: _Stage, rules: NestingRules) -> KernelIR:
    """Nest a stage's copies in their users' loops, down to the last one that they need.

    A copy starts out in all the loops of its users that it does not sweep. Those that end up further in are dropped,
    and the others become instance axes of the temporary.
    """
    members = (*stage.users, *stage.copies)
    common_loops = [loop for loop in stage.users[0].loops if all(loop in member.loops for member in members)]
    outer = _loops_around_copies(kernel, stage, common_loops)
    instance_index = tuple(p.Variable(loop) for loop in outer if loop not in stage.required)

    def with_instance(name: str, index: tuple[Expr, ...]) -> Expr:
        return access(name, instance_index + index if name == stage.name else index)

    def placed(instruction: Instruction) -> Instruction:
        if instruction in stage.copies:
            rest = [loop for loop in instruction.loops if loop not in outer]
            kept = [loop for loop in rest if loop in stage.copy_loops | stage.required]
            dropped = set(rest).difference(kept)
            shared = outer
            if any(kernel.tag(loop).kind is TagKind.GROUP for loop in kept):
                # No lane can hold a group loop, so the copy leaves its users' lane loops and has them inside.
                shared = list(takewhile(lambda loop: not _is_lane(kernel, loop), outer))
            instruction = replace(
                instruction,
                loops=sunk(kernel, (*shared, *rules.sort([*outer[len(shared) :], *kept]))),
                domain=instruction.domain.without(dropped).simplified(),
                origin={n: value for n, value in instruction.origin.items() if dropped.isdisjoint(variables(value))},
                pieces={loop: piece for loop, piece in stage.users[0].pieces.items() if loop in common_loops},
            )
        elif instruction not in stage.users:
            return instruction
        if not instance_index:
            return instruction
        return instruction.map_accesses(with_instance)

    temporary = kernel.temporary_variables[stage.name]
    kernel = kernel.with_temporaries(replace(temporary, instance_axes=temporary.instance_axes + len(instance_index)))
    return kernel.with_instructions(map(placed, kernel.instructions))


def _sort_loops(kernel: KernelIR, rules: NestingRules, ids: Sequence[str]) -> KernelIR:
    """Expand the reductions of some instructions, and sort the loops of all the instructions that result."""
    others = set(kernel.id_to_insn).difference(ids)
    kernel = realize(kernel, set(ids))

    def with_sorted_loops(instruction: Instruction) -> Instruction:
        loops = sunk(kernel, rules.sort(instruction.loops))
        return instruction if loops == instruction.loops else replace(instruction, loops=loops)

    return kernel.with_instructions(i if i.id in others else with_sorted_loops(i) for i in kernel.instructions)


def nest_loops(kernel: KernelIR) -> KernelIR:
    """Expand the reductions, put each instruction's loops in their final order, and place the loads and stores."""
    rules = nesting_rules(kernel)
    kernel = _sort_loops(kernel, rules, [i.id for i in kernel.instructions if i.role is Role.WRITTEN])
    pending = _staged_names(kernel)
    while pending:
        # A copy takes its loops from its users, so a stage waits for those whose copies use it.
        stages = [_stage(kernel, name) for name in pending]
        stage = next((s for s in stages if not any(user.staged in pending for user in s.users)), stages[-1])
        pending.remove(stage.name)
        if not stage.users:
            raise Mismatch(f"{kernel.quoted(stage.copies[0])}What this copy was made for never runs.")
        kernel = _place_copies(kernel, stage, rules)
        reducing = [copy.id for copy in stage.copies if len(copy.all_loops) > len(copy.loops)]
        if reducing:
            kernel = _sort_loops(kernel, rules, reducing)
    return kernel
