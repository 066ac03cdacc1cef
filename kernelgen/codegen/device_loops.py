"""Generate statements for a device, where group and lane loops become the numbers of the running group and lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.tree import Launch, LoopNode, Node, Order, instructions_in, loops_in
from kernelgen.codegen.barriers import synchronises
from kernelgen.codegen.bounds import range_of
from kernelgen.codegen.branches import is_flag_test
from kernelgen.codegen.device_inspectors import DeviceInspector
from kernelgen.codegen.loops import LoopGenerator, Site
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    INT64,
    Declare,
    DeviceCall,
    For,
    Index,
    Let,
    Statement,
    Sync,
    Var,
    const,
    guarded,
    hardware_index,
    names_used,
    scoped,
)
from kernelgen.codegen.placement.edges import widened_domains
from kernelgen.codegen.placement.launches import group_loops
from kernelgen.codegen.values import convert
from kernelgen.ir.affine import between
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, all_of, compare, difference, multiply
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.plan import Plan
from kernelgen.polyhedra.region import Region

# A lane loop with no constant length strides over the lanes. It gets as many as keep the group within this size.
_FILLED_GROUP = 256
# A group loop that data bounds strides over this many groups, since the host cannot count its iterations.
_STRIDING_GROUPS = 1024


def _is_first_lane(axes: Sequence[Tag]) -> Expr:
    return all_of(compare(hardware_index(tag), "==", 0) for tag in axes)


def _runs_on_host(node: Node) -> bool:
    """Return whether a node is a launch, or a loop around one."""
    return isinstance(node, Launch) or (isinstance(node, LoopNode) and any(map(_runs_on_host, node.body)))


def can_read_data_bounds(kernel: KernelIR, order: Order, loop: LoopNode) -> bool:
    """Return whether a loop's bounds may come from arrays. The host cannot read those, so the loop must be in a launch.

    Of a launch's group loops, only the innermost can have such bounds.
    """
    launch = order.launch[loop.instructions[0].id]
    is_outer_group = kernel.tag(loop.name).kind is TagKind.GROUP and loop.name in group_loops(kernel, launch)[0][:-1]
    return loop in loops_in(launch.body) and not is_outer_group


class DeviceLoopGenerator(LoopGenerator):
    """Specialises `LoopGenerator` for a plan with launches, by overriding the hooks that it lists."""

    is_device = True

    def __init__(
        self,
        plan: Plan,
        memory: Memory,
        loops_over_lanes: bool = False,
        inspectors: Mapping[str, DeviceInspector] | None = None,
    ) -> None:
        super().__init__(plan, memory, {})
        self.inspectors = inspectors or {}
        self.loops_over_lanes = loops_over_lanes
        self.widened_domains = widened_domains(plan, memory.storage)
        self.launch_count = 0
        # Of the current launch: the number of lanes on each axis, the first value of each group loop,
        # and the values of the group loops that the launch covers.
        self.lanes: dict[Tag, int] = {}
        self.first_group: dict[str, Expr] = {}
        self.grid = Region.everything()

    # The overridden hooks.

    def wants_full_tiles(self, loop: LoopNode) -> bool:
        if not self.loops_over_lanes:
            return super().wants_full_tiles(loop)
        # PoCL puts a test for full tiles inside its loop over the lanes, where it costs more than it saves.
        tag = self.kernel.tag(loop.name)
        return tag.is_unrolled or tag.kind is TagKind.VECTOR

    def can_read_data_bounds(self, loop: LoopNode) -> bool:
        return can_read_data_bounds(self.kernel, self.order, loop)

    def shared_predicates(self, node: Node, site: Site) -> list[Expr]:
        """Share predicates only inside the loops of all lane axes, since an idle lane may lack their variables."""
        enclosing_tags = set(map(self.kernel.tag, site.loops))
        is_inside_all_axes = all(tag in enclosing_tags for tag, count in self.lanes.items() if count > 1)
        return super().shared_predicates(node, site) if is_inside_all_axes and not _runs_on_host(node) else []

    def exit_predicates(self, loop: LoopNode, site: Site) -> list[Expr]:
        """Give a host loop exits only if it can change one of them, since each test waits for the device."""
        if not _runs_on_host(loop):
            return self.shared_predicates(loop, site)
        shared = [test for test in self.branches.shared(loop, site.loops) if is_flag_test(test, self.memory.storage)]
        return shared if any(self.branches.changes(loop, test) for test in shared) else []

    def lower_node(self, node: Node, site: Site) -> Sequence[Statement]:
        return self._lower_launch(node, site) if isinstance(node, Launch) else super().lower_node(node, site)

    def lower_instruction(self, instruction: Instruction, site: Site) -> Sequence[Statement]:
        """Run an instruction only on the first lane of each axis whose loop it is outside of."""
        return guarded(_is_first_lane(self._idle_axes(instruction)), super().lower_instruction(instruction, site))

    def lower_loop_with_data_bounds(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Keep a lane that is idle throughout a loop from reading its bounds, which another lane may be changing."""
        statements = super().lower_loop_with_data_bounds(loop, region, site)
        if not self.data_bounds.readings[loop] or _runs_on_host(loop) or any(map(synchronises, statements)):
            return statements
        idle = [tag for tag in self.lanes if all(tag in self._idle_axes(i) for i in loop.instructions)]
        return guarded(_is_first_lane(idle), statements)

    def lower_loop(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Replace a group or lane loop by the number of the running group or lane."""
        tag = self.kernel.tag(loop.name)
        if tag.kind is TagKind.GROUP and (self.data_bounds.readings[loop] or loop.name in self.inspectors):
            return self._lower_several_iterations(loop, region, site.where(self.grid))
        if tag.kind is TagKind.GROUP:
            inside = site.inside(loop).where(self.grid)
            return self._lower_one_iteration(loop, region, inside, self.first_group[loop.name])
        if tag.kind is not TagKind.LANE:
            return super().lower_loop(loop, region, site)
        extent = self.plan.extents[loop.name]
        if extent.size is None:
            return self._lower_striding_loop(loop, region, site)
        inside = site.inside(loop).where(between(extent.first, loop.name, extent.first + self.lanes[tag]))
        return self._lower_one_iteration(loop, region, inside, extent.first)

    # Launches and lanes.

    def lane_counts(self, launch: Launch) -> dict[Tag, int]:
        """Return the number of lanes on each axis that a launch uses."""
        counts: dict[Tag, int] = {}
        striding = set()
        for loop in loops_in(launch.body):
            tag = self.kernel.tag(loop.name)
            if tag.kind is TagKind.LANE:
                size = self.plan.extents[loop.name].size
                counts[tag] = max(counts.get(tag, 1), size or 1)
                if not size:
                    striding.add(tag)
        while striding and 2 * math.prod(counts.values()) <= _FILLED_GROUP:
            counts[min(striding, key=lambda tag: (counts[tag], tag.number))] *= 2
        return counts

    def _lower_launch(self, launch: Launch, site: Site) -> Sequence[Statement]:
        """Return a DeviceCall whose grid is the bounding box of the launch's group loops."""
        self.lanes = self.lane_counts(launch)
        self.grid = Region.everything()
        groups, _ = group_loops(self.kernel, launch)
        group_counts: dict[Tag, Expr] = {}
        guards = []
        if groups:
            depth = len(site.loops) + len(groups) - 1
            innermost = self.order.path[next(instructions_in([launch])).id][depth]
            region = self.iterations(innermost, depth)
            if (region & site.context).is_empty:
                return ()
            read = {reading.name for reading in self.data_bounds.readings[innermost].values()}
            if read:
                group_counts[self.kernel.tag(groups[-1])] = _STRIDING_GROUPS
            for loop in groups[:-1] if read else groups:
                others = read.union(groups) - {loop}
                bounds, _ = range_of(region.shadow(others).relaxed().simplified(), loop, site.context)
                guards.append(bounds.outer_guard)
                group_counts[self.kernel.tag(loop)] = add(difference(bounds.last, bounds.first), 1)
                self.first_group[loop] = bounds.first
                self.grid &= between(bounds.first, loop, add(bounds.last, 1))
        body = self.lower_nodes(launch.body, site)
        if not body:
            return ()
        self.launch_count += 1
        call = DeviceCall(
            f"{self.kernel.name}'{self.launch_count}",
            tuple(group_counts.get(Tag(TagKind.GROUP, axis), 1) for axis in range(3)),
            tuple(self.lanes.get(Tag(TagKind.LANE, axis), 1) for axis in range(3)),
            (*self._declarations(launch), *body),
            frozenset(instruction.written_id for instruction in instructions_in([launch])),
        )
        inspections = (self.inspectors[loop].launch(f"{call.name}'test") for loop in groups if loop in self.inspectors)
        return guarded(all_of(guards), [*inspections, call])

    def _declarations(self, launch: Launch) -> Iterator[Statement]:
        """Yield the declarations of the private and local temporaries that a launch writes."""
        for name in dict.fromkeys(name for instruction in instructions_in([launch]) for name in instruction.targets):
            storage = self.memory.storage.get(name)
            if not storage or storage.space is AddressSpace.GLOBAL:
                continue
            if name in self.memory.buffers:
                yield Declare(self.memory.buffers[name])
            else:
                dtype = self.memory.types[name].dtype
                yield Let(Var(name, dtype), const(0, dtype))

    def _idle_axes(self, instruction: Instruction) -> list[Tag]:
        """Return the lane axes on which only the first lane runs an instruction."""
        storage = self.memory.storage.get(instruction.target)
        if storage and storage.is_repeated:
            return []
        enclosing_tags = set(map(self.kernel.tag, instruction.loops))
        return [tag for tag, count in self.lanes.items() if tag not in enclosing_tags and count > 1]

    def _lower_one_iteration(self, loop: LoopNode, region: Region, inside: Site, first: Expr) -> Sequence[Statement]:
        """Lower a loop of which group or lane `k` runs the iteration `first + k`, if that is in `region`."""
        tag = self.kernel.tag(loop.name)
        guard = condition_of(region.given(inside.context))
        inside = inside.where(region if len(region.pieces()) == 1 else region.hull())
        tiles = self.full_tiles(loop, inside) if tag.kind is TagKind.GROUP else []
        body = guarded(guard, self.lower_body(loop, inside, tiles))
        if loop.name not in names_used(body):
            return body
        variable = Let(Var(loop.name, INT64), Index(add(first, hardware_index(tag))), is_constant=True)
        return scoped((variable, *body))

    def _lower_several_iterations(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Lower a group loop of which one group may run several iterations.

        If data bounds it, each group steps by the number of groups. If its inspector objects, the first group runs all.
        """
        group = hardware_index(self.kernel.tag(loop.name))
        bounds, context = range_of(region.relaxed().simplified(), loop.name, site.context)
        guard = condition_of(region.given(context))
        body = guarded(guard, self.lower_body(loop, site.inside(loop).where(context & region.hull())))
        inspector = self.inspectors.get(loop.name)
        if (inspector and math.prod(self.lanes.values()) > 1) or any(map(synchronises, body)):
            body = (*scoped(body), Sync(fences_global=inspector is not None))

        step = _STRIDING_GROUPS if self.data_bounds.readings[loop] else None
        if not inspector:
            return guarded(bounds.outer_guard, [For(loop.name, add(bounds.first, group), bounds.last, step or 1, body)])
        # Each group takes one run of iterations: an equal share, or else all or none.
        is_parallel = Var(f"{loop.name}'is_shared_out", INT64)
        trips = add(difference(bounds.last, bounds.first), 1)
        share = p.FloorDiv(add(trips, step - 1), step) if step else 1
        length = p.If(compare(p.Variable(is_parallel.name), "!=", 0), share, p.If(compare(group, "==", 0), trips, 0))
        count = Var(f"{loop.name}'count", INT64)
        first = add(bounds.first, multiply(group, share))
        last = p.Min((bounds.last, add(first, p.Variable(count.name), -1)))
        lets = (Let(is_parallel, convert(inspector.verdict, INT64), True), Let(count, Index(length), True))
        return scoped(guarded(bounds.outer_guard, [*lets, For(loop.name, first, last, 1, body)]))

    def _lower_striding_loop(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Lower a lane loop with no constant length to one in which each lane steps by the number of lanes."""
        tag = self.kernel.tag(loop.name)
        first: Expr = self.plan.extents[loop.name].first
        bounds, _ = range_of(region, loop.name, site.context)
        start, stop = add(first, hardware_index(tag)), add(bounds.last, 1)
        if not region & site.context <= between(first, loop.name, stop):
            # Data decides where the loop starts. Each value must still fall to the same lane.
            first = bounds.first
            start = add(first, p.Remainder(difference(start, first), self.lanes[tag]))
        body = self.lower_body(loop, site.inside(loop).where(between(first, loop.name, stop)))
        return guarded(bounds.outer_guard, [For(loop.name, start, bounds.last, self.lanes[tag], body)])
