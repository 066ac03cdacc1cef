"""Arrange a checked loop tree for a device: launches, address spaces and barriers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.tree import Launch, LoopNode, Node, Order, is_endless, loops_in
from kernelgen.codegen.placement.lanes import Lanes, insert_barriers
from kernelgen.codegen.placement.launches import form_launches, group_loops
from kernelgen.codegen.placement.sharing import with_shared_storage
from kernelgen.codegen.placement.storage import Lifetime, Storage, used_temporaries
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.linear import difference
from kernelgen.ir.numtype import NumType
from kernelgen.ir.tags import TagKind
from kernelgen.legality.distribution import RefIndex, distribute_loops, wrap
from kernelgen.legality.plan import Plan

HARDWARE_AXES = 3
# In elements. Larger temporaries go to the next address space, unless the user chose this one.
_MOST_PRIVATE = 4096
_MOST_LOCAL = 4096


class _LaunchPlanner:
    """Chooses the private and local temporaries of one launch, and distributes its lane loops to suit them."""

    def __init__(self, plan: Plan, launch: Launch, host_loops: tuple[str, ...], confined: Sequence[str]) -> None:
        self.plan = plan
        self.groups, self.body = group_loops(plan.kernel, launch)
        self.outer = host_loops + self.groups
        self.refs = refs_by_variable(plan.kernel)
        # The temporaries that no other launch uses.
        self.confined = confined
        tags = {plan.kernel.tag(loop.name) for loop in loops_in(self.body)}
        axes = sorted((tag for tag in tags if tag.kind is TagKind.LANE), key=str)
        self.lanes = Lanes(plan.kernel, plan.extents, tuple(axes))

    def on_chip_storage(self, name: str, order: Order, is_private: bool) -> Storage | None:
        """Return private or else local storage for a temporary, or None if it cannot have that."""
        kernel = self.plan.kernel
        lifetime = Lifetime(kernel, order, name)
        declared = kernel.temporary_variables[name].address_space
        if len(lifetime.scope) < len(self.outer) or declared is AddressSpace.GLOBAL:
            return None
        if is_private:
            write = next(ref for ref in lifetime.refs if ref.is_write)
            lanes = [loop for loop in write.scope.loops if kernel.tag(loop).kind is TagKind.LANE]
            # A lane runs several iterations of a loop with no constant length.
            striding = {loop for loop in lanes if self.plan.extents[loop].size is None}
            if striding - {loop.name for loop in lifetime.scope}:
                return None
            storage, limit = lifetime.storage(len(lifetime.scope), lanes=lanes), _MOST_PRIVATE
        else:
            depth = lifetime.depth_outside(lambda loop: kernel.tag(loop.name).kind is TagKind.LANE)
            storage, limit = lifetime.storage(depth, AddressSpace.LOCAL), _MOST_LOCAL
        size = storage.constant_size
        return storage if size is not None and (size <= limit or declared is storage.space) else None

    def distributed_body(self, lanes: Lanes) -> tuple[Node, ...]:
        """Return the body with its lane loops distributed until no two lanes conflict within one of them."""
        kernel = self.plan.kernel
        return distribute_loops(
            kernel,
            self.body,
            self.is_lane,
            lambda first, second, outer, _: lanes.conflict_across_lanes(first, second, outer),
            self.outer,
        )

    def has_equal_stores(self, name: str, lanes: Lanes) -> bool:
        """Return whether lanes write one element of a temporary at once, and never update it atomically."""
        writes = [ref for ref in self.refs[name] if ref.is_write]
        return not any(ref.update for ref in writes) and any(
            lanes.conflict_across_lanes(ref, ref, [n for n in ref.scope.loops if not self.is_lane(n)]) for ref in writes
        )

    def is_lane(self, loop: str) -> bool:
        return self.plan.kernel.tag(loop).kind is TagKind.LANE

    def arrange(self, types: Mapping[str, NumType] | None) -> tuple[tuple[Node, ...], Lanes, dict[str, Storage]]:
        """Return what each group runs, its lanes, and the storage of the private and local temporaries."""
        kernel = self.plan.kernel
        private = {
            name
            for name in self.confined
            if kernel.temporary_variables[name].address_space in (None, AddressSpace.PRIVATE)
            and self.lanes.can_privatise(self.refs[name])
        }
        while True:
            lanes = replace(self.lanes, private=frozenset(private))
            body = self.distributed_body(lanes)
            order = Order([wrap(self.outer, body)] if self.outer else body)
            candidates = {name: self.on_chip_storage(name, order, name in private) for name in self.confined}
            on_chip = {name: storage for name, storage in candidates.items() if storage}
            if private <= on_chip.keys():
                break
            # The lanes must share a temporary that cannot be private after all, which may call for more distribution.
            private.intersection_update(on_chip)
        local = [storage for storage in on_chip.values() if storage.space is AddressSpace.LOCAL]
        local = [replace(storage, has_equal_stores=self.has_equal_stores(storage.name, lanes)) for storage in local]
        on_chip |= {storage.name: storage for storage in local}
        on_chip |= with_shared_storage(kernel, order, [each for each in local if not each.has_equal_stores], types)
        on_chip = {name: replace(storage, is_repeated=name in lanes.repeated) for name, storage in on_chip.items()}
        return body, lanes, on_chip


def _in_storage(ref: Ref, storage: Storage | None, plan: Plan) -> Ref:
    """Return a reference with the index that it has in its temporary's storage."""
    if storage is None:
        return ref
    index = tuple(difference(axis.of(ref.index), axis.window.base) for axis in storage.axes)
    return replace(ref, index=index, is_affine=tuple(is_affine(axis, plan.kernel.integers) for axis in index))


def _has_no_static_end(loop: LoopNode) -> bool:
    return is_endless(loop) or not all(i.domain.bounds_loop(loop.name, i.loops) for i in loop.instructions)


def arrange_for_device(plan: Plan, types: Mapping[str, NumType] | None) -> tuple[Plan, dict[str, Storage]]:
    """Return the plan with launches and barriers, and the storage of its temporaries.

    Group and lane loops beyond the hardware's axes become sequential. Without `types`, no memory is shared.
    """
    tags = {
        loop: tag
        for loop, tag in plan.kernel.iname_tags.items()
        if tag.kind not in (TagKind.GROUP, TagKind.LANE) or (tag.number or 0) < HARDWARE_AXES
    }
    kernel = replace(plan.kernel, iname_tags=tags)
    plan = replace(plan, kernel=kernel)
    tree = form_launches(kernel, plan.tree)
    order = Order(tree)
    on_device = set(loops_in(dict.fromkeys(order.launch.values())))
    storage: dict[str, Storage] = {}
    confined: dict[Launch, list[str]] = defaultdict(list)
    for name in used_temporaries(kernel):
        launch, *others = {order.launch[ref.instruction.id] for ref in refs_by_variable(kernel)[name]}
        if not others:
            confined[launch].append(name)

    def visit(nodes: Sequence[Node], host_loops: tuple[str, ...]) -> Iterator[Node]:
        for node in nodes:
            if isinstance(node, LoopNode):
                yield LoopNode(node.name, tuple(visit(node.body, (*host_loops, node.name))))
                continue
            assert isinstance(node, Launch)
            planner = _LaunchPlanner(plan, node, host_loops, confined[node])
            body, lanes, on_chip = planner.arrange(types)
            storage.update(on_chip)
            refs = RefIndex.of(kernel).under(*body)
            for name in {ref.name: None for ref in refs if ref.name in kernel.temporary_variables}:
                if name not in storage:
                    storage[name] = in_global_memory(name)
            if lanes.axes:
                physical = RefIndex(_in_storage(ref, storage.get(ref.name), plan) for ref in refs)
                body = insert_barriers(body, lanes, physical, on_chip, planner.outer)
            yield Launch((wrap(planner.groups, body),) if planner.groups else body)

    def in_global_memory(name: str) -> Storage:
        lifetime = Lifetime(kernel, order, name)
        depth = lifetime.depth_outside(lambda loop: loop in on_device)
        # The iterations of a loop without a known end all use one copy, one after another.
        open_ended = [
            loop.name
            for loop in lifetime.scope[depth:]
            if not kernel.tag(loop.name).is_parallel and _has_no_static_end(loop)
        ]
        return lifetime.storage(depth, AddressSpace.GLOBAL, open_ended)

    arranged = tuple(visit(tree, ()))
    in_global = [placed for placed in storage.values() if placed.space is AddressSpace.GLOBAL]
    return replace(plan, tree=arranged), storage | with_shared_storage(kernel, order, in_global, types)
