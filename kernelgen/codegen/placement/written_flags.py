"""Check at run time that a temporary is written before it is read, for the reads of which that is not proven.

Such a temporary gets a flag for each element. The flag is cleared first, set beside each write, and tested at the read.
This is done to a checked plan. A flag is accessed wherever its temporary is, so the plan is legal for it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, element, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, SECOND, differ, on_side, same
from kernelgen.analysis.liveness import Liveness, liveness_as_listed
from kernelgen.analysis.tree import LoopNode, Node, Order, instructions_in
from kernelgen.codegen.placement.storage import unknown_shape
from kernelgen.ir.affine import between, is_affine, region_of
from kernelgen.ir.expr import (
    Checked,
    Datum,
    Expr,
    Minus,
    access,
    data_in,
    is_access,
    map_children,
    mentioned,
    parts,
    walk,
)
from kernelgen.ir.faults import Fault
from kernelgen.ir.instruction import Instruction, Role, element_of, is_endless_in
from kernelgen.ir.linear import FALSE, TRUE, add, multiply
from kernelgen.ir.numtype import BOOL, INDEX, NumType
from kernelgen.ir.reindex import Reindexing, reindex_instruction
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.distribution import wrap
from kernelgen.legality.plan import Plan
from kernelgen.legality.tagged import STRIP_LENGTH, LoopExtent
from kernelgen.polyhedra.region import Region

# The path to a number inside a struct; empty for a plain number.
Field = tuple[str, ...]


def _fields(num_type: NumType) -> list[Field]:
    """Return the path to each number inside a type."""
    names = num_type.components or num_type.dtype.names
    return [(name, *rest) for name in names for rest in _fields(num_type.field(name)[1])] if names else [()]


def _path(node: Expr) -> Field:
    """Return the fields that an expression such as `a[i].x.y` selects."""
    return (*_path(node.aggregate), node.name) if isinstance(node, p.Lookup) else ()


def _is_copy(instruction: Instruction) -> bool:
    """Return whether an instruction is a plain copy that a transform has added."""
    return instruction.role is not Role.WRITTEN and is_access(instruction.expression)


def _is_passed_to_c(ref: Ref) -> bool:
    return any(part.child == ref.expr for part in ref.instruction.passed_to_c)


def _unproven_readers(plan: Plan, order: Order) -> Iterator[tuple[str, set[str]]]:
    """Yield each temporary that data may leave unwritten, with the ids of the instructions that may then read it."""
    kernel, written = plan.kernel, plan.kernel.written
    for name, refs in refs_by_variable(kernel).items():
        temporary = kernel.temporary_variables.get(name)
        if not temporary or not temporary.alias_of or temporary.alias_of not in written.temporary_variables:
            continue
        # What the user's C writes, or reads through a pointer, is its author's to get right.
        if any(not ref.instruction.target if ref.is_write else _is_passed_to_c(ref) for ref in refs):
            continue
        liveness = liveness_as_listed(written)(temporary.alias_of)
        if not (unproven := {read.instruction.id for read in liveness.unproven_reads}):
            continue
        readers = {ref.instruction for ref in refs if not ref.is_write}
        if any(ref.instruction.role is not Role.WRITTEN for ref in refs):
            ids = {reader.id for reader in readers}
        elif liveness.open_reads:
            # Lanes read what other lanes write, so only the present order gives these reads a value.
            ids = {read.instruction.id for read in Liveness(kernel, order, refs).unproven_reads}
        else:
            ids = {reader.id for reader in readers if reader.written_id in unproven}
        if ids:
            yield name, ids


class Flags:
    """Adds the flags of one temporary, and of the copies that prefetches and buffers make of it.

    `plan_with_flags` is the entry point. The class for deferred checks overrides `fault`, `flag_value`, `with_tests`
    and `clearing`.
    """

    def __init__(self, plan: Plan, name: str, readers: set[str], num_type: NumType, is_device: bool) -> None:
        self.plan, self.kernel, self.extents = plan, plan.kernel, dict(plan.extents)
        self.name, self.readers, self.element_type, self.is_device = name, readers, num_type, is_device
        self.fresh_name, self.fresh_id = self.kernel.name_generator(), self.kernel.id_generator()
        # The temporary, its copies, the copies of those, and so on. The list grows as it is walked.
        holders = [name]
        for holder in holders:
            copies = (i for i in self.kernel.instructions if _is_copy(i) and parts(i.expression)[0] == holder)
            holders += {copy.target: None for copy in copies if copy.target not in holders}
        # For each of those, the name of the flag for each field.
        self.flags = {
            holder: {field: self.fresh_name("_".join((holder, *field, "written"))) for field in _fields(num_type)}
            for holder in holders
            if holder in self.kernel.temporary_variables
        }

    def flags_under(self, holder: str, path: Sequence[str]) -> dict[Field, str]:
        """Return the flags of all numbers inside the field at `path` of a temporary."""
        num_type, fields = self.element_type, []
        for step in path:
            field, num_type = num_type.field(step)
            fields.append(field)
        return {field: flag for field, flag in self.flags[holder].items() if field[: len(fields)] == tuple(fields)}

    def fault(self, reader: Instruction) -> Fault:
        """Return the fault of an instruction that finds a flag clear."""
        shown = self.kernel.temporary_variables[self.name].alias_of
        return Fault(f"it reads the temporary {shown!r} where nothing has written it", reader.place)

    def flag_value(self, writer: Instruction) -> Expr:
        """Return the value to which a write sets its flag."""
        return TRUE

    def with_tested_reads(self, node: Expr, instruction: Instruction, value: Expr | None = None) -> Expr:
        """Return an expression with a test at each read of the temporary.

        If `value` is given, the outermost test guards that instead of the read itself.
        """
        whole, path = element_of(node), _path(node)
        if not is_access(whole) or parts(whole)[0] not in self.flags:
            return map_children(node, lambda child: self.with_tested_reads(child, instruction))
        holder, index = parts(map_children(whole, lambda child: self.with_tested_reads(child, instruction)))
        unset = tuple(p.LogicalNot(access(flag, index)) for flag in self.flags_under(holder, path).values())
        fails = p.LogicalOr(unset) if len(unset) > 1 else unset[0]
        return Checked(node if value is None else value, fails, self.fault(instruction))

    def with_tests(self, instruction: Instruction) -> Instruction:
        """Return an instruction with its unproven reads tested. Copies and the user's C are left alone."""
        is_reader = instruction.id in self.readers or not instruction.reads.isdisjoint(self.flags.keys() - {self.name})
        if not is_reader or _is_copy(instruction) or instruction.is_c_text:
            return instruction

        def checked(expr: Expr) -> Expr:
            return self.with_tested_reads(expr, instruction)

        expression = checked(instruction.expression)
        if instruction.update and instruction.target in self.flags:
            # An atomic update must keep its element as a bare operand, so the test goes on another one.
            kind, (first, *others) = instruction.update
            tested = self.with_tested_reads(
                instruction.assignee, instruction, first.child if isinstance(first, Minus) else first
            )
            expression = kind((instruction.assignee, Minus(tested) if isinstance(first, Minus) else tested, *others))
        assignee, predicates = map_children(instruction.assignee, checked), tuple(map(checked, instruction.predicates))
        return replace(instruction, assignee=assignee, expression=expression, predicates=predicates)

    def setters(self, writer: Instruction) -> Iterator[Instruction]:
        """Yield the instructions that set the flags of what an instruction writes. A copy copies the flags."""
        if writer.target not in self.flags or writer.update:
            return
        source, source_index = parts(writer.expression) if _is_copy(writer) else ("", ())
        for field, flag in self.flags_under(writer.target, writer.fields).items():
            key = self.fresh_id(f"{writer.id}_written")
            yield Instruction(
                key,
                access(flag, parts(element_of(writer.assignee))[1]),
                access(self.flags[source][field], source_index) if source in self.flags else self.flag_value(writer),
                writer.loops,
                writer.domain,
                writer.predicates,
                place=writer.place,
                written_id=key,
                independence=tuple(
                    replace(e, array=flag) if e.array == writer.target else e for e in writer.independence
                ),
            )

    def with_exit_tests(self, instrumented: Instruction, original: Instruction) -> Instruction:
        """Put `not flag or predicate` in front of each predicate on the temporary, inside a `while` loop.

        Such a loop ends by predicates that all its instructions share. Checked ones differ, but these do not.
        """
        if not any(is_endless_in(original.domain, loop) for loop in original.loops):
            return instrumented
        predicates = []
        for plain, tested in zip(original.predicates, instrumented.predicates, strict=True):
            reads = dict.fromkeys(parts(node) for node in walk(plain) if is_access(node))
            unset = [
                p.LogicalNot(access(flag, index))
                for name, index in reads
                if name in self.flags and not self.kernel.temporary_variables[name].shape
                for flag in self.flags[name].values()
            ]
            predicates += [p.LogicalOr((*unset, plain)), tested] if unset else [tested]
        return replace(instrumented, predicates=tuple(predicates))

    def instrumented(self, instruction: Instruction) -> list[Instruction]:
        """Return an instruction with its tests, and the setters of its flags, in the order to run them."""
        tested, setters = self.with_tests(instruction), list(self.setters(instruction))
        if not setters:
            return [tested]
        # The flag is set afterwards, unless the write could change the index or the conditions that pick the flag.
        picks_flag = instruction.target in mentioned(*parts(setters[0].assignee)[1], *instruction.predicates)
        is_set_first = picks_flag and instruction.target not in mentioned(instruction.expression)
        return [*setters, tested] if is_set_first else [tested, *setters]

    def clearing_scope(self, order: Order, refs: Sequence[Ref]) -> tuple[LoopNode, ...]:
        """Return the outer loops whose iterations use different elements, so that each can clear its own flags."""
        path = order.shared_path(dict.fromkeys(ref.instruction.id for ref in refs))
        for depth, loop in enumerate(path):
            names = [outer.name for outer in path[: depth + 1]]
            used = Region.union(ref.cells.without(set(ref.scope.loops).difference(names)) for ref in refs)
            shared = on_side(used, names, FIRST) & on_side(used, names, SECOND) & same(names[:-1]) & differ(names[-1:])
            # A vec or ilp loop must stay innermost.
            must_be_innermost = self.kernel.tag(loop.name).kind in (TagKind.VECTOR, TagKind.ILP)
            has_room = not must_be_innermost or all(all(ref.is_affine) for ref in refs)
            if not (shared.is_empty and has_room) or any(data_in(*i.predicates) for i in loop.instructions):
                return path[:depth]
        return path

    def clearing(self, read: Ref, scope: tuple[str, ...]) -> Iterator[Node]:
        """Yield the loop nests that clear the flags which a read may test in one iteration of `scope`."""
        temporary = self.kernel.temporary_variables[self.name]
        shape = (*[None] * temporary.instance_axes, *(temporary.shape or ()))
        inner = set(read.scope.loops).difference(scope)
        index, clearing_loops, cells = list(read.index), {}, read.cells
        bounds = []
        for axis, extent in enumerate(shape):
            if not read.is_affine[axis] or inner & mentioned(index[axis]):
                clearing_loops[element(axis)] = self.fresh_name(f"{self.name}_dim_{axis}")
                index[axis] = p.Variable(clearing_loops[element(axis)])
                if read.is_known[axis]:
                    continue
                if extent is None:
                    raise unknown_shape(temporary)
                if is_affine(extent, self.kernel.parameters):
                    cells &= between(0, element(axis), extent)
                else:
                    cells &= region_of(p.Comparison(p.Variable(element(axis)), ">=", 0))
                    bounds.append(p.Comparison(index[axis], "<", Datum(extent)))
        domain = cells.renamed(clearing_loops).without({*inner, *map(element, range(len(shape)))})
        for flag in self.flags[self.name].values():
            key = self.fresh_id(f"{flag}_clear")
            loops = (*scope, *clearing_loops.values())
            clear = Instruction(key, access(flag, index), FALSE, loops, domain, tuple(bounds), written_id=key)
            is_sequential = not any(self.kernel.tag(loop).is_parallel for loop in scope)
            if self.is_device and clearing_loops and is_sequential and not bounds:
                clear = self.spread_over_lanes(clear)
            yield wrap(clear.loops[len(scope) :], (clear,)) if clearing_loops else clear

    def spread_over_lanes(self, clear: Instruction) -> Instruction:
        """Spread a long clearing over a device, in a launch of its own."""
        loop, length = clear.loops[-1], STRIP_LENGTH[TagKind.LANE]
        low, high = clear.domain.extremes(loop)
        if low is None or (high is not None and high - low < length):
            return clear
        group, lane = self.fresh_name(f"{loop}_outer"), self.fresh_name(f"{loop}_inner")
        value = add(low, multiply(length, p.Variable(group)), p.Variable(lane))
        self.kernel = replace(
            self.kernel, iname_tags={**self.kernel.iname_tags, group: Tag(TagKind.GROUP, 0), lane: Tag(TagKind.LANE, 0)}
        )
        self.extents |= {group: LoopExtent(0, None), lane: LoopExtent(0, length)}
        return reindex_instruction(clear, Reindexing({loop: value}, (group, lane), between(0, lane, length)), ())

    def plan_with_flags(self) -> Plan:
        """Return the plan with a tree that clears, sets and tests the flags."""
        order, refs = Order(self.plan.tree), refs_by_variable(self.kernel)[self.name]
        scope = self.clearing_scope(order, refs)
        reads = {(ref.index, ref.cells): ref for ref in refs if not ref.is_write and ref.instruction.id in self.readers}
        clearings: dict[LoopNode | None, list[Node]] = defaultdict(list)
        for read in reads.values():
            clearings[scope[-1] if scope else None] += self.clearing(read, tuple(loop.name for loop in scope))

        def edited(nodes: Sequence[Node], parent: LoopNode | None) -> tuple[Node, ...]:
            body = list(clearings[parent])
            for node in nodes:
                if isinstance(node, LoopNode):
                    body.append(LoopNode(node.name, edited(node.body, node)))
                elif isinstance(node, Instruction):
                    body += (self.with_exit_tests(each, node) for each in self.instrumented(node))
            return tuple(body)

        tree = edited(self.plan.tree, None)
        temporaries = self.kernel.temporary_variables
        flags = (
            replace(
                temporaries[holder],
                name=flag,
                type=BOOL,
                typed_like=None,
                alias_of=None,
                base_storage=None,
                address_space=None,
            )
            for holder, fields in self.flags.items()
            for flag in fields.values()
        )
        kernel = self.kernel.with_instructions(instructions_in(tree)).with_temporaries(*flags)
        return replace(self.plan, kernel=kernel, tree=tree, extents=self.extents)


def check_written_reads(plan: Plan, types: Mapping[str, NumType], is_device: bool) -> tuple[Plan, dict[str, NumType]]:
    """Return the plan with its checks, and the types with those of the flags."""
    for name, readers in list(_unproven_readers(plan, Order(plan.tree))):
        plan = Flags(plan, name, readers, types[name], is_device).plan_with_flags()
    return plan, with_flag_types(plan, types)


def with_flag_types(plan: Plan, types: Mapping[str, NumType]) -> dict[str, NumType]:
    """Return the types, with those of the flags and loops that were added."""
    added = dict.fromkeys(plan.kernel.all_inames(), INDEX) | dict.fromkeys(plan.kernel.temporary_variables, BOOL)
    return added | dict(types)
