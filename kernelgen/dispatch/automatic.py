"""The use of the automatic scheduler: whether a call is worth it, and for which sizes its schedule is good."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import pymbolic.primitives as p

from kernelgen.api.kernel import Kernel
from kernelgen.autoschedule.entry import Threads, scheduled
from kernelgen.autoschedule.loops import is_math_call
from kernelgen.autoschedule.workbench import Choices
from kernelgen.codegen.work import UNKNOWN_TRIPS
from kernelgen.frontend.python.lowering.function import Lowered
from kernelgen.frontend.python.lowering.writer import NestKind
from kernelgen.ir.expr import Literal, Reduction, walk
from kernelgen.ir.instruction import ENDLESS, Instruction
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.ir.primitives import is_term_product
from kernelgen.legality.tagged import span_of
from kernelgen.runtime import host
from kernelgen.runtime.c_compiler import can_use_threads
from kernelgen.support.cache import cached
from kernelgen.support.config import is_reproducible

# A call with fewer iterations than this takes a millisecond or so, and scheduling would only delay it.
LITTLE_WORK = 2**20
# For NumPy's matrix products, which gain ten times from a schedule, and cannot get one later.
_LITTLE_PRODUCT = 2**14
# That is for a body of up to this many operations.
_PLAIN_BODY, _COST_OF_A_FUNCTION = 32, 30
# A loop that may end early counts for at most this many iterations.
_LONGEST_COUNTED = 64
_NEVER_LARGE, _LONGEST_PINNED = 8, 16
# A schedule serves sizes up to this many times those that it was made for, and any size from _LARGE on.
_GROWTH, _LARGE = 8, 256


def _operations(instruction: Instruction) -> int:
    """Estimate the operations of one run of an instruction."""
    nodes = [node for node in walk(instruction.expression) if not isinstance(node, (int, p.Variable, Literal))]
    return 1 + len(nodes) + _COST_OF_A_FUNCTION * sum(is_math_call(node) for node in nodes)


class _Nest(NamedTuple):
    # How many of its loops the sizes bound, the trips of the others, and the most iterations that are little work.
    depth: int
    trips: int
    little: int


def _loop_sizes(kernel: KernelIR, little_work: int = LITTLE_WORK) -> tuple[set[str], int | None]:
    """Return the parameters that bound loops, and a value up to which they leave every nest with little work.

    That is None if loops of constant length have much work by themselves.
    """
    names = set[str]()
    nests: dict[tuple[str, ...], _Nest] = {}
    operations: Counter[tuple[str, ...]] = Counter()
    has_exits = {loop for i in kernel.instructions if i.is_exit for loop in i.loops[-1:]}
    for instruction in kernel.instructions:
        domain = instruction.full_domain
        loops = set(instruction.all_loops)
        # The loops that a constraint relates to a parameter or to another loop.
        bounded: set[str] = set()
        for constraint in domain.constraints:
            related = constraint.coefficients.keys()
            if len(related) > 1 and related & loops:
                names |= related - loops
                bounded |= related & loops
        if instruction.all_loops not in nests:
            spans = {loop: span_of(domain, loop) or UNKNOWN_TRIPS for loop in loops - bounded}
            trips = (
                min(span, _LONGEST_COUNTED) if loop in has_exits or span >= ENDLESS else span
                for loop, span in spans.items()
            )
            is_product = len(loops) > 2 and any(map(is_term_product, walk(instruction.expression)))
            little = _LITTLE_PRODUCT if is_product else little_work
            nests[instruction.all_loops] = _Nest(len(bounded), math.prod(trips), little)
        operations[instruction.all_loops] += _operations(instruction)
    room = {loops: nest.little / nest.trips / max(1, operations[loops] / _PLAIN_BODY) for loops, nest in nests.items()}
    if any(room[loops] < 1 for loops, nest in nests.items() if not nest.depth):
        return names, None
    longest = (room[loops] ** (1 / nest.depth) for loops, nest in nests.items() if nest.depth)
    return names, max(_NEVER_LARGE, round(min(longest, default=little_work)))


def keeps_bits_when_scheduled(kernel: KernelIR, options: Options) -> bool:
    """Return whether a call may change from the quick schedule to the automatic one between two runs.

    Without `fastmath` that must change no bit. It might if floats are summed in no set order, or go to a math function.
    """
    has_floats = any(each.type is None or each.type.kind in "fc" for each in kernel.arrays.values())

    def depends_on_schedule(instruction: Instruction) -> bool:
        nodes = list(walk(instruction.expression))
        folds = {instruction.accumulates, *(node.operation for node in nodes if isinstance(node, Reduction))}
        return any(map(is_math_call, nodes)) or (has_floats and bool(folds & {"sum", "product"}))

    return options.fastmath or not any(map(depends_on_schedule, kernel.instructions))


def inner_bounds(kernel: KernelIR) -> set[str]:
    """Return the names that bound a loop inside another."""
    inner = {loop for i in kernel.instructions for loop in i.all_loops[1:]}
    reductions = (node for i in kernel.instructions for node in walk(i.expression) if isinstance(node, Reduction))
    domains = (*(i.domain for i in kernel.instructions), *(node.domain for node in reductions))
    related = (constraint.coefficients.keys() for domain in domains for constraint in domain.constraints)
    return set[str]().union(*(names for names in related if names & inner))


def short_sizes(lowered: Lowered, sizes: Mapping[str, int]) -> frozenset[str]:
    """Return the sizes that are worth a version of their own for a large call, such as the 3 of an (n, 3) array.

    They are extents, and the integers that bound inner loops. As constants, they let loops unroll and make the
    distance between rows known.
    """
    extents = {name for name, (_, axis) in lowered.measured.items() if axis is not None and axis >= 0}
    names = extents | inner_bounds(lowered.kernel).intersection(lowered.measured, lowered.passed)
    return frozenset(name for name in names if 2 <= sizes[name] <= _LONGEST_PINNED)


def rounded(size: int) -> int:
    """Round a size above 128 to three binary digits, so that calls of similar sizes share a cached schedule."""
    shift = max(0, abs(size).bit_length() - 3) if abs(size) > 128 else 0
    return (size + (1 << shift >> 1)) >> shift << shift


def sizes_to_schedule_for(
    kernel: KernelIR, sizes: Mapping[str, int], little_work: int = LITTLE_WORK
) -> tuple[dict[str, int] | None, dict[str, int]]:
    """Return the sizes to schedule for, or None for a small call; and the most that each may be in a later call."""
    names, longest = _loop_sizes(kernel, little_work)
    if longest is not None and all(sizes[name] <= longest for name in names):
        return None, dict.fromkeys(sorted(names), longest)
    return hints_for(kernel, sizes)


def hints_for(kernel: KernelIR, sizes: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Do what `sizes_to_schedule_for` does, for a call that is known to be large."""
    hints = {name: rounded(sizes[name]) for name in sorted(_loop_sizes(kernel)[0])}
    return hints, {name: _GROWTH * max(size, 2) for name, size in hints.items() if size < _LARGE}


def schedule_automatically(
    kernel: Kernel, lowered: Lowered, target: str, hints: Mapping[str, int], parallel: bool | None
) -> Kernel:
    """Return the kernel with the automatic schedule for the sizes `hints`, from the cache if it is there."""
    prange_loops = frozenset(loop for nest in lowered.nests if nest.is_outer_prange for loop in nest.loops)
    has_unknown_work = bool(lowered.open_loops) or any(nest.kind is NestKind.WHILE for nest in lowered.nests)
    threads = Threads(parallel is not False, prange_loops, bool(prange_loops) and has_unknown_work)
    sizes = dict.fromkeys(kernel.ir.parameters, 1) | {**kernel.ir.fixed_parameters, **hints}
    has_threads = target == "c" and threads.are_allowed and can_use_threads()
    facts = hints, sorted(prange_loops), parallel, has_threads, host.cpu(), is_reproducible.get()
    key = ("schedule", kernel.ir.fingerprint(), target, repr(facts))
    return cached(key, lambda: replace(scheduled(kernel, target, sizes, Choices(), threads=threads), previous=None))
