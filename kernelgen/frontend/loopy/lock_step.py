"""A written order that has the meaning of loopy's parallel tags.

To loopy a parallel loop is no loop: each lane runs the whole sequential program, with private temporaries of its own,
and in step with the other lanes wherever they share memory. So this nests the sequential loops first. It then wraps
each parallel loop around the longest runs of that tree in which its iterations do not communicate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable, refs_of
from kernelgen.analysis.conflicts import carried_conflicts, distinct, is_pinned
from kernelgen.analysis.graphs import conflict_edges
from kernelgen.analysis.tree import LoopNode, Node, build_tree, flatten, instructions_in, map_instructions
from kernelgen.frontend.loopy.strips import with_strips_joined
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr, MarkerKind, Reduction, access, data_in, mentioned, rewrite_accesses, walk
from kernelgen.ir.instruction import Independence, Instruction
from kernelgen.ir.isl_ast import least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import difference
from kernelgen.ir.reindex import as_own_origin
from kernelgen.ir.tags import Tag, TagKind

# What the iterations of a parallel loop are: those of a hardware axis, which several loops may share, or of one loop.
Axis = Tag | str


def rank(tag: Tag) -> int:
    """Order parallel loops from the outside in: groups, lanes, `ilp` and `vec`, and higher axes first."""
    kinds = (TagKind.GROUP, TagKind.LANE, TagKind.LOOPED_ILP, TagKind.ILP, TagKind.VECTOR)
    return 100 * kinds.index(tag.kind) - (tag.number or 0)


class _LockStep:
    """`tags` has the parallel loops, and `spaces` the address space that loopy gives each temporary."""

    def __init__(self, kernel: KernelIR, tags: Mapping[str, Tag], spaces: Mapping[str, AddressSpace]) -> None:
        self.kernel, self.tags, self.spaces = kernel, tags, spaces
        # For each instruction, the facts that its indirect accesses are independent.
        self.facts: dict[str, list[Independence]] = defaultdict(list)

    def axis(self, loop: str) -> Axis:
        return loop if self.tags[loop].is_innermost else self.tags[loop]

    def loops_by_axis(self, instruction: Instruction) -> dict[Axis, str]:
        loops = sorted(self.tags.keys() & instruction.loops, key=lambda loop: (rank(self.tags[loop]), loop))
        return {self.axis(loop): loop for loop in loops}

    def is_private(self, name: str, loop: str) -> bool:
        """Return whether each iteration of a parallel loop has its own copy of a variable."""
        if name not in self.spaces or name in self.kernel.tables:
            return False
        if self.tags[loop].is_innermost:
            writes = (ref for ref in refs_by_variable(self.kernel)[name] if ref.is_write)
            return not any(loop in mentioned(*ref.index) for ref in writes)
        widest = AddressSpace.LOCAL if self.tags[loop].kind is TagKind.GROUP else AddressSpace.PRIVATE
        return self.spaces[name] <= widest

    def _varying(self, loop: str) -> set[str]:
        """Return the instructions that may do different things in different iterations of a parallel loop."""
        axis, instructions = self.axis(loop), self.kernel.instructions
        names, ids = {loop}, set[str]()
        for each in instructions:
            constraints = (c.coefficients.keys() for c in each.domain.constraints if loop in c.coefficients)
            is_ragged = any(
                not self.tags.keys() >= related.intersection(each.loops) for related in map(set, constraints)
            )
            reductions = (node for node in walk(each.expression) if isinstance(node, Reduction))
            is_ragged = is_ragged or any(loop in node.domain.names for node in reductions)
            is_irregular = (
                each.is_atomic or is_ragged or not each.target or self.loops_by_axis(each).get(axis, loop) != loop
            )
            ids.update([each.id] * is_irregular)
        writers = defaultdict(set)
        for each in instructions:
            for name in each.targets:
                writers[name].add(each.domain.without(set(each.loops) - self.tags.keys()))
        count = -1
        names |= {name for name, domains in writers.items() if len(domains) > 1 and self.is_private(name, loop)}
        while count < len(ids) + len(names):
            count = len(ids) + len(names)
            ids |= {each.id for each in instructions if not names.isdisjoint(each.dependency_names())}
            names |= {
                name for each in instructions if each.id in ids for name in each.targets if self.is_private(name, loop)
            }
        return ids

    def hoist_uniform_instructions(self, loop: str, hoists_all: bool) -> None:
        """Take out of a parallel loop what all its iterations compute alike, where that is needed.

        It is needed for the bounds of loops in which lanes communicate, and for a value that all lanes store.
        `hoists_all` also takes out the assignments that stand in no other loop, and would keep two strips apart.
        """
        inside = [each for each in self.kernel.instructions if loop in each.loops and not each.marker]
        is_shared = {name: not self.is_private(name, loop) for each in inside for name in each.targets}
        stores = {
            each.id for each in inside if each.target and is_shared[each.target] and loop not in each.dependency_names()
        }
        has_local_memory = AddressSpace.LOCAL in self.spaces.values() and self.tags[loop].kind is TagKind.LANE
        needed = (
            mentioned(*data_in(*(test for each in inside for test in each.predicates))) if has_local_memory else set()
        )
        needed |= {each.target for each in inside if hoists_all and each.loops == (loop,) and each.target}
        if not (stores or needed):
            return
        varying = self._varying(loop)
        uniform, hoisted = [each for each in inside if each.id not in varying], set[str]()
        while fresh := [
            each
            for each in uniform
            if each.id not in hoisted and (each.id in stores or (each.target in needed and not is_shared[each.target]))
        ]:
            hoisted.update(each.id for each in fresh)
            needed = needed.union(*(each.reads for each in fresh))

        def outside(each: Instruction) -> Instruction:
            loops = tuple(other for other in each.loops if other != loop)
            return as_own_origin(replace(each, loops=loops, domain=each.domain.without([loop])))

        self.kernel = self.kernel.with_instructions(
            outside(i) if i.id in hoisted else i for i in self.kernel.instructions
        )

    def _position(self, instruction: Instruction, loop: str) -> Expr:
        """Return the number of the lane or group that runs an iteration."""
        kernel = self.kernel
        domain = next(each for each in kernel.domains if loop in each.loops)
        whole = instruction.domain.intersection(domain.constraints) & kernel.assumed
        return difference(p.Variable(loop), least(whole.without(whole.names - kernel.parameters - {loop}), loop))

    def add_instance_axes(self) -> None:
        """Give each temporary an instance for each iteration of the parallel loops to which it is private."""
        kernel = self.kernel
        # By temporary and instruction.
        indices: dict[tuple[str, str], list[Expr]] = defaultdict(list)
        temporaries = []
        for name, refs in refs_by_variable(kernel).items():
            users = {ref.instruction.id: self.loops_by_axis(ref.instruction) for ref in refs}
            first = next(iter(users.values()))
            axes = [
                a for a, loop in first.items() if self.is_private(name, loop) and all(a in u for u in users.values())
            ]
            for axis in axes:
                is_one_loop = all(loops[axis] == first[axis] for loops in users.values())
                for key, loops in users.items():
                    loop = loops[axis]
                    index = p.Variable(loop) if is_one_loop else self._position(kernel.id_to_insn[key], loop)
                    indices[name, key].append(index)
            if axes:
                temporaries.append(replace(kernel.temporary_variables[name], instance_axes=len(axes)))

        def with_instances(instruction: Instruction) -> Instruction:
            def edit(name: str, index: tuple[Expr, ...]) -> Expr:
                return access(name, (*indices.get((name, instruction.id), ()), *index))

            return instruction.map_expressions(lambda expr: rewrite_accesses(expr, edit))

        self.kernel = kernel.with_instructions(map(with_instances, kernel.instructions)).with_temporaries(*temporaries)

    def _refs(self, nodes: Sequence[Node]) -> Iterator[Ref]:
        """Yield the references of some nodes to variables that the kernel writes."""
        instructions = (self.kernel.id_to_insn[each.id] for each in instructions_in(nodes) if not each.marker)
        written = self.kernel.written_variables
        return (ref for each in instructions for ref in refs_of(each, self.kernel) if ref.name in written)

    def _is_inside(self, instruction: Instruction, loop: str) -> bool:
        """Return whether an instruction may stand in a parallel loop. A barrier ends those that it synchronises."""
        if instruction.marker is MarkerKind.LOCAL_BARRIER:
            return self.tags[loop].kind is TagKind.GROUP
        return instruction.marker is MarkerKind.NOP or (
            not instruction.marker and loop in self.kernel.id_to_insn[instruction.id].loops
        )

    def _communicates(self, nodes: Sequence[Node], loop: str, outer: Sequence[str]) -> bool:
        """Return whether loopy keeps a loop's iterations in step within some nodes.

        It does so for lanes that share local memory, and for `ilp` and `vec` loops that share any.
        """
        tag = self.tags[loop]
        if tag.kind is TagKind.GROUP or (len(nodes) == 1 and isinstance(nodes[0], Instruction)):
            return False
        by_name = defaultdict(list)
        for ref in self._refs(nodes):
            if tag.is_innermost or self.spaces.get(ref.name) is AddressSpace.LOCAL:
                by_name[ref.name].append(ref)
        shared = (distinct(refs) for refs in by_name.values() if not is_pinned(refs, loop))
        return any(any(carried_conflicts(refs, [loop], outer, self.kernel.assumed)) for refs in shared)

    def _run_length(self, nodes: Sequence[Node], loop: str, outer: Sequence[str]) -> int:
        """Return how many of these nodes, from the first on, one parallel loop can hold."""
        fits = [all(self._is_inside(each, loop) for each in instructions_in([node])) for node in nodes]
        low, high = 0, [*fits, False].index(False)
        if not self._communicates(nodes[:high], loop, outer):
            return high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._communicates(nodes[:middle], loop, outer) else (middle, high)
        return low

    def _note_independence(self, nodes: Sequence[Node], loops: Sequence[str]) -> None:
        """Record what a tag on a hardware axis promises: no iteration uses an element that another writes."""
        refs = list(self._refs(nodes))
        arrays = {ref.name for ref in refs if ref.depends_on_data} - {r.name for r in refs if r.instruction.is_atomic}
        label = f"tag of {loops[-1]} at {next(instructions_in(nodes)).id}"
        values = tuple(map(p.Variable, loops))
        for key, name in sorted({(ref.instruction.id, ref.name) for ref in refs if ref.name in arrays}):
            self.facts[key].append(Independence(label, name, values))

    def wrapped(self, nodes: Sequence[Node], outer: tuple[str, ...]) -> tuple[Node, ...]:
        """Return a tree of sequential loops with the parallel loops in it. The loops `outer` are around it."""
        result: list[Node] = []
        while nodes:
            working = (self.kernel.id_to_insn[each.id] for each in instructions_in(nodes[:1]) if not each.marker)
            first = next(working, None)
            pending = [loop for loop in self.loops_by_axis(first).values() if loop not in outer] if first else []
            runs = ((loop, self._run_length(nodes, loop, outer)) for loop in pending)
            loop, length = next((run for run in runs if run[1]), ("", 1))
            run, nodes = nodes[:length], nodes[length:]
            if loop:
                if all(each in self.tags and not self.tags[each].is_innermost for each in (*outer, loop)):
                    self._note_independence(run, (*outer, loop))
                result.append(LoopNode(loop, self.wrapped(run, (*outer, loop))))
            elif isinstance(run[0], LoopNode):
                result.append(LoopNode(run[0].name, self.wrapped(run[0].body, (*outer, run[0].name))))
            else:
                result.append(run[0])
        return tuple(result)


def without_markers(tree: Sequence[Node]) -> list[Instruction]:
    """Return a tree's instructions in order, without barriers and no-ops, whose dependencies the others inherit."""
    inherited: dict[str, frozenset[str]] = {}

    def edit(instruction: Instruction) -> Instruction | None:
        sources = frozenset().union(*(inherited.get(key, {key}) for key in instruction.depends_on))
        if instruction.marker:
            inherited[instruction.id] = sources
            return None
        return replace(instruction, depends_on=sources)

    return flatten(map_instructions(tree, edit))


def in_lock_step(
    kernel: KernelIR, tags: Mapping[str, Tag], spaces: Mapping[str, AddressSpace], joins_strips: bool
) -> KernelIR:
    """Return a kernel whose written order gives what loopy's lanes and groups do. Its loops are not tagged yet.

    The kernel's instructions must be in an order that respects their dependencies.
    """
    lanes = _LockStep(kernel, tags, spaces)
    for loop in sorted(tags):
        lanes.hoist_uniform_instructions(loop, hoists_all=joins_strips)
    lanes.add_instance_axes()
    kernel = lanes.kernel
    sequential = [
        replace(each, loops=tuple(loop for loop in each.loops if loop not in tags), pieces={})
        for each in kernel.instructions
    ]
    edges = [(source, each.id) for each in sequential for source in sorted(each.depends_on)]
    tree = lanes.wrapped(build_tree(sequential, edges, list(conflict_edges(sequential))), ())
    written = kernel.with_instructions(without_markers(tree))
    stated = written.with_instructions(
        replace(each, independence=tuple(lanes.facts[each.id])) for each in written.instructions
    )
    if joins_strips:
        stated = with_strips_joined(stated, tags)
    if not any(lanes.facts.values()):
        return stated
    # Like `assume_independent`, a promise belongs to the schedule.
    plain = stated.with_instructions(replace(each, independence=()) for each in stated.instructions)
    return plain.with_meaning().with_instructions(stated.instructions)
