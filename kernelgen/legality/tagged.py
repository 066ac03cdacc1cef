"""Give tagged loops the form that their tags need: short enough, and starting at a constant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_of
from kernelgen.analysis.boxes import Unbounded, Window, window
from kernelgen.analysis.conflicts import commute
from kernelgen.errors import Limit
from kernelgen.ir.expr import Anything, data_in, reductions_in, variables
from kernelgen.ir.instruction import Instruction, is_endless_in
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add
from kernelgen.ir.reindex import Reindexing, reindex, split_loop
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind
from kernelgen.legality.nesting import nesting_rules, sunk
from kernelgen.polyhedra.region import Region

# The most iterations of a vec loop that are under way at once.
LONGEST_STRIP = 64
# The length to which a long parallel loop is strip-mined when each iteration in flight needs storage.
STRIP_LENGTH = {TagKind.ILP: 4, TagKind.VECTOR: 32, TagKind.LANE: 256, TagKind.GROUP: 1024}


@dataclass(frozen=True)
class LoopExtent:
    """A loop stays within first <= value < first + size. `size` is None if it has no constant bound."""

    first: int
    size: int | None


def _loop_window(kernel: KernelIR, loop: str) -> Window:
    """Return the start and the length of a range that holds a loop's values. The start may depend on outer loops."""
    users = kernel.body_of(loop)
    outer = set.intersection(*(set(user.loops[: user.loops.index(loop)]) for user in users))
    try:
        return window(Region.union(user.domain for user in users) & kernel.assumed, loop, outer, kernel.parameters)
    except Unbounded:
        return Window(0, Anything())


def span_of(domain: Region, loop: str) -> int | None:
    """Return the length of the smallest constant range that holds all values of a loop, or None if there is none."""
    low, high = domain.extremes(loop)
    return None if low is None or high is None else high - low + 1


def _retagged(kernel: KernelIR, tags: Mapping[str, Tag]) -> KernelIR:
    return replace(kernel, iname_tags={**kernel.iname_tags, **tags})


def _strip_mine(kernel: KernelIR, loop: str, length: int, outer_tag: Tag, inner_tag: Tag) -> KernelIR:
    """Split a loop into strips of `length` iterations, and tag the two new loops."""
    fresh = kernel.name_generator()
    outer, inner = fresh(f"{loop}_outer"), fresh(f"{loop}_inner")
    return _retagged(split_loop(kernel, loop, length, outer, inner), {outer: outer_tag, inner: inner_tag})


def reduction_loops(kernel: KernelIR, instruction: Instruction) -> tuple[str, ...]:
    """Return the loops over which an instruction updates one instance of an accumulator."""
    temporary = kernel.temporary_variables.get(instruction.target)
    if not (instruction.accumulates and temporary and temporary.is_accumulator):
        return ()
    indexing = variables(instruction.assignee)
    return tuple(loop for loop in instruction.loops if loop not in indexing)


def updates_across(kernel: KernelIR, instruction: Instruction, loop: str) -> bool:
    """Return whether all iterations of a `simd` loop update the same accumulator in an instruction.

    That is no race, since the vectoriser gives each lane a copy.
    """
    is_simd = kernel.tag(loop).kind is TagKind.SIMD and loop in instruction.loops
    return is_simd and bool(instruction.accumulates) and loop not in variables(instruction.assignee)


def may_swap(kernel: KernelIR, first: Ref, second: Ref, loops: Iterable[str]) -> bool:
    """Return whether two conflicting references may run in either order in the iterations of some parallel loops."""
    instructions = (first.instruction, second.instruction)
    return commute(first, second) or all(
        first.name == each.target and updates_across(kernel, each, loop) for each in instructions for loop in loops
    )


def _is_irregular(instruction: Instruction, inner: set[str]) -> bool:
    """Return whether data bounds or ends one of the loops `inner` of an instruction."""
    reductions = reductions_in(instruction.expression)
    bounds = (*instruction.predicates, *(bound for node in reductions for bound in node.bounds))
    has_data_bound = any(data_in(bound) and inner & variables(bound) for bound in bounds)
    return has_data_bound or any(is_endless_in(instruction.domain, name) for name in inner)


def keep_around_irregular_loops(kernel: KernelIR) -> KernelIR:
    """Retag as `simd` the vec and ilp loops around a loop that data bounds or ends. They cannot move inside that."""
    for loop in _loops_tagged(kernel, TagKind.VECTOR, TagKind.ILP, TagKind.LOOPED_ILP):
        for user in (user for user in kernel.body_of(loop) if _is_irregular(user, set(user.all_loops))):
            nest = nesting_rules(kernel).sort(user.all_loops)
            if _is_irregular(user, set(nest[nest.index(loop) + 1 :])):
                kernel = _retagged(kernel, {loop: Tag(TagKind.SIMD)})
                break
    return kernel


def _loops_tagged(kernel: KernelIR, *kinds: TagKind) -> list[str]:
    """Return the loops with a tag of these kinds that hold an instruction."""
    return [loop for loop, tag in kernel.iname_tags.items() if tag.kind in kinds and kernel.body_of(loop)]


def shorten_vector_loops(kernel: KernelIR) -> KernelIR:
    """Strip-mine the vec and ilp loops that are too long to be moved innermost whole.

    These are a long vec loop that has other loops inside it, and an ilp loop without a constant length.
    """
    for loop in _loops_tagged(kernel, TagKind.ILP):
        if not isinstance(_loop_window(kernel, loop).size, int):
            kernel = _strip_mine(kernel, loop, STRIP_LENGTH[TagKind.ILP], SEQUENTIAL, kernel.tag(loop))
    for loop in _loops_tagged(kernel, TagKind.VECTOR):
        size = _loop_window(kernel, loop).size
        if isinstance(size, int) and size <= LONGEST_STRIP:
            continue
        rules = nesting_rules(kernel)
        if any(rules.sort(user.all_loops)[-1] != loop for user in kernel.body_of(loop) if not user.staged):
            kernel = _strip_mine(kernel, loop, STRIP_LENGTH[TagKind.VECTOR], SEQUENTIAL, kernel.tag(loop))
    return kernel


def shorten_reduction_loops(kernel: KernelIR) -> KernelIR:
    """Strip-mine long parallel reduction loops, since each of their iterations needs a partial result."""
    for instruction in kernel.instructions:
        loops = reduction_loops(kernel, instruction)
        for loop in loops:
            tag = kernel.tag(loop)
            # A loop has no users if it has been strip-mined for an earlier instruction.
            if tag.kind not in STRIP_LENGTH or not kernel.body_of(loop):
                continue
            size, length = _loop_window(kernel, loop).size, STRIP_LENGTH[tag.kind]
            longest = max(4 * length if tag.kind is TagKind.LANE else length, LONGEST_STRIP)
            if isinstance(size, int) and size <= longest:
                continue
            if tag.kind is not TagKind.GROUP:
                kernel = _strip_mine(kernel, loop, length, SEQUENTIAL, tag)
            elif loop == loops[-1] and all(user.loops[-1] == loop for user in kernel.body_of(loop)):
                kernel = _strip_mine(kernel, loop, length, tag, SEQUENTIAL)

    def with_sunk_loops(instruction: Instruction) -> Instruction:
        loops = sunk(kernel, instruction.loops)
        return instruction if loops == instruction.loops else replace(instruction, loops=loops)

    return kernel.with_instructions(map(with_sunk_loops, kernel.instructions))


def _memory_distance(kernel: KernelIR, loop: str) -> int:
    """Return 0 if the loop indexes an argument's fastest axis, 1 for the next axis, and so on."""
    distances = (
        distance
        for user in kernel.body_of(loop)
        for ref in refs_of(user, kernel)
        if ref.name in kernel.arg_dict
        for distance, axis in enumerate(reversed(kernel.arrays[ref.name].axis_order(len(ref.index))))
        if loop in variables(ref.index[axis])
    )
    return min(distances, default=len(kernel.all_inames()))


def assign_automatic_lanes(kernel: KernelIR) -> KernelIR:
    """Give l.auto loops the kernel's free lane axes, the fastest axis to the loop that walks memory fastest."""
    automatic = _loops_tagged(kernel, TagKind.AUTO_LANE)
    if not automatic:
        return kernel
    # lane axis -> its number of lanes
    sizes: dict[Tag, int] = {}
    for loop in _loops_tagged(kernel, TagKind.LANE):
        size = _loop_window(kernel, loop).size
        sizes[kernel.tag(loop)] = max(sizes.get(kernel.tag(loop), 1), size if isinstance(size, int) else 1)
    for loop in sorted(automatic, key=lambda loop: _memory_distance(kernel, loop)):
        taken = {kernel.tag(other) for user in kernel.body_of(loop) for other in user.loops}
        tag = min((tag for tag in sizes if tag not in taken), key=str, default=SEQUENTIAL)
        size = _loop_window(kernel, loop).size
        if tag == SEQUENTIAL or (isinstance(size, int) and size <= sizes[tag]):
            kernel = _retagged(kernel, {loop: tag})
        else:
            kernel = _strip_mine(kernel, loop, sizes[tag], SEQUENTIAL, tag)
    return kernel


def _check_axes_used_once(kernel: KernelIR, instruction: Instruction) -> None:
    """Raise if an instruction is in two loops with the same group, lane or vector tag."""
    for tag, count in Counter(map(kernel.tag, instruction.loops)).items():
        if count > 1 and tag.kind in (TagKind.GROUP, TagKind.LANE, TagKind.VECTOR):
            loops = " and ".join(repr(loop) for loop in instruction.loops if kernel.tag(loop) == tag)
            raise Limit(
                f"{kernel.quoted(instruction)}This is inside two loops tagged {tag}: {loops}. "
                "Take the tag from one or give it another axis, or make them one loop with join_inames."
            )


def fix_extents(kernel: KernelIR) -> tuple[KernelIR, dict[str, LoopExtent]]:
    """Shift lane, vector and unrolled loops to a constant start, and return the kernel with their extents.

    Raise if a loop cannot run as it is tagged.
    """
    for instruction in kernel.instructions:
        _check_axes_used_once(kernel, instruction)
    extents = {}
    for loop in _loops_tagged(kernel, TagKind.LANE, TagKind.VECTOR, TagKind.UNROLL, TagKind.ILP):
        span = _loop_window(kernel, loop)
        size = span.size if isinstance(span.size, int) else None
        if size is None and kernel.tag(loop).is_unrolled:
            raise Limit(
                f"{kernel.quoted(kernel.body_of(loop)[0])}Loop {loop!r} is tagged {kernel.tag(loop)}, but no constant "
                "bounds its length. Split it and tag the inner loop, or bound it with fix_parameters or assume."
            )
        if not isinstance(span.base, int) and (size is not None or kernel.tag(loop).kind is TagKind.LANE):
            kernel = reindex(kernel, Reindexing({loop: add(p.Variable(loop), span.base)}, (loop,)))
        extents[loop] = LoopExtent(span.base if isinstance(span.base, int) else 0, size)
    return kernel, extents
