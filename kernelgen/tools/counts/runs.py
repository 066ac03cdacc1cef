"""The instructions of a kernel as a device runs them, and how often each of them runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.analysis.tree import instructions_in
from kernelgen.codegen.checks import Checking
from kernelgen.codegen.device_loops import DeviceLoopGenerator
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.pipeline import Machine, all_types, arrange
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import between, equal
from kernelgen.ir.expr import SWEPT, Expr, variables
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.match import select
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.plan import completed
from kernelgen.legality.verdict import legal_plan
from kernelgen.polyhedra.region import Region
from kernelgen.tools.counts.count import Count

_SUBGROUP = "subgroup'"
_USUAL_SUBGROUP_SIZE = 32


def device_generator(kernel: KernelIR) -> DeviceLoopGenerator:
    """Return the generator of a kernel's device code, which has the arranged plan, the storage and the types."""
    plan = legal_plan(kernel)
    types = all_types(plan, {})
    plan, storage = arrange(plan, Machine(), types)
    return DeviceLoopGenerator(plan, Memory(plan.kernel, (), storage, types, Checking()))


def checked_subgroup_size(size: object) -> int:
    if size is None or size == "guess":
        return _USUAL_SUBGROUP_SIZE
    if not isinstance(size, numbers.Integral) or int(size) < 1:
        raise KernelgenError(f"subgroup_size must be a positive integer, 'guess' or None, not {size!r}")
    return int(size)


def check_entrypoint(kernel: KernelIR, entrypoint: str | None) -> None:
    if entrypoint not in (None, kernel.name):
        raise KernelgenError(unknown("entrypoint", entrypoint, [kernel.name]))


def evaluated_nodes(instruction: Instruction, kernel: KernelIR) -> list[tuple[Expr, Region]]:
    """Return each occurrence of a node in an instruction, with the set of iterations that may evaluate it."""
    nodes: list[tuple[Expr, Region]] = []

    def record(node: Expr, scope: AccessScope) -> None:
        nodes.append((node, scope.domain))

    rewrite_reads(instruction, kernel.integers, record)
    return nodes


@dataclass(frozen=True)
class LaunchedInstruction:
    """One instruction in its launch, which has `lanes[axis]` lanes on each axis."""

    device: DeviceLoopGenerator
    instruction: Instruction
    lanes: Mapping[Tag, int]
    counts_redundant_work: bool

    def count(self, domain: Region, subgroup_size: int | None = None) -> Count:
        """Count the iterations in `domain` over all lanes, or with `subgroup_size` over the active sub-groups."""
        kernel, instruction = self.device.kernel, self.instruction
        loops = {kernel.tag(loop): loop for loop in instruction.loops if kernel.tag(loop).kind is TagKind.LANE}
        names = [*instruction.loops, *sorted(domain.names.intersection(SWEPT))]
        if self.counts_redundant_work and self._is_repeated():
            for axis in sorted(self.lanes.keys() - loops.keys(), key=str):
                loops[axis] = f"lane{axis.number}'"
                names.append(loops[axis])
                domain &= between(0, loops[axis], self.lanes[axis])
        if not self.counts_redundant_work and instruction.role is not Role.WRITTEN:
            # Groups that make the same copy count as one.
            shown = kernel.without_instance_axes(instruction)
            used = variables(shown.assignee, shown.expression, *shown.predicates)
            idle = [loop for loop in names if kernel.tag(loop).kind is TagKind.GROUP and loop not in used]
            domain, names = domain.without(idle), [name for name in names if name not in idle]
        if subgroup_size and loops:
            domain, names = self._subgroups(domain, names, loops, subgroup_size)
        return Count.of(kernel, domain, names)

    def _is_repeated(self) -> bool:
        """Return whether it writes a temporary that each lane computes for itself, even outside the lane loops."""
        storage, refs = self.device.memory.storage, self.device.refs.under(self.instruction)
        return any(ref.is_write and ref.name in storage and storage[ref.name].is_repeated for ref in refs)

    def _subgroups(
        self, domain: Region, names: list[str], loops: Mapping[Tag, str], size: int
    ) -> tuple[Region, list[str]]:
        """Return a domain and its loops, with the lane `loops` replaced by the number of the sub-group.

        Lanes are numbered with axis 0 the fastest, and each `size` of them in a row are a sub-group.
        """
        number: Expr = 0
        rounds = {}
        for axis, loop in loops.items():
            extent = self.device.plan.extents.get(loop)
            lane = difference(p.Variable(loop), extent.first if extent else 0)
            if extent and extent.size is None:
                # The lanes stride over such a loop, and each round is an iteration of its own.
                rounds[f"{loop}'round"] = loop
                domain &= equal([(f"{loop}'round", p.FloorDiv(lane, self.lanes[axis]))])
                lane = p.Remainder(lane, self.lanes[axis])
            faster = math.prod(count for other, count in self.lanes.items() if str(other) < str(axis))
            number = add(number, multiply(faster, lane))
        domain = (domain & equal([(_SUBGROUP, p.FloorDiv(number, size))])).without(set(loops.values())).renamed(rounds)
        return domain, [*(name for name in names if name in rounds.values() or name not in loops.values()), _SUBGROUP]


def launched_instructions(
    kernel: KernelIR, within: str | None, counts_redundant_work: bool
) -> Iterator[LaunchedInstruction]:
    """Yield the instructions that match `within`, and those that planning made of them."""
    kernel = completed(kernel)
    chosen = select(kernel, within)
    sources = {kernel.id_to_insn[key].written_id for key in chosen}
    device = device_generator(kernel)
    for launch in dict.fromkeys(device.order.launch.values()):
        lanes = device.lane_counts(launch)
        for instruction in instructions_in([launch]):
            is_new = instruction.id not in kernel.id_to_insn
            has_chosen_source = instruction.written_id in sources or instruction.part_of in sources
            if instruction.id in chosen or (is_new and has_chosen_source):
                yield LaunchedInstruction(device, instruction, lanes, counts_redundant_work)
