"""Lower the loop tree to statements: loop bounds, guards, branches, and separate versions for full tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.tree import Barrier, LoopNode, Node, Order, is_endless, loops_in
from kernelgen.analysis.types import TypeMismatch
from kernelgen.codegen.assignments import StatementLowering
from kernelgen.codegen.bounds import range_of
from kernelgen.codegen.branches import Branches, negated
from kernelgen.codegen.independence import disjoint_buffers, is_independent
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    Break,
    For,
    If,
    Index,
    Let,
    Op,
    Statement,
    Sync,
    Value,
    Var,
    bind,
    condition,
    const,
    guarded,
    names_used,
    scoped,
)
from kernelgen.codegen.tiles import FullTile, TileFinder, constant_span
from kernelgen.errors import KernelgenError, Limit
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import Expr
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import Scan, condition_of
from kernelgen.ir.linear import TRUE, simplify
from kernelgen.ir.tags import SEQUENTIAL, TagKind
from kernelgen.legality.data_bounds import DataBounds, Reading
from kernelgen.legality.distribution import RefIndex
from kernelgen.legality.plan import Plan
from kernelgen.legality.races import racing_pairs
from kernelgen.legality.tagged import updates_across
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Site:
    """What is known at one place in the generated code."""

    # The values that the sizes and the enclosing loops can have there.
    context: Region
    # The enclosing loops, outermost first.
    loops: tuple[str, ...] = ()
    # The instructions for which this is the version for partial tiles, so that they are not versioned again.
    at_edge: frozenset[Instruction] = frozenset()
    # The predicates that are known to hold.
    tested: frozenset[Expr] = frozenset()

    def where(self, region: Region) -> Site:
        return replace(self, context=self.context & region)

    def inside(self, loop: LoopNode) -> Site:
        return replace(self, loops=(*self.loops, loop.name))

    def at_edge_of(self, tile: FullTile) -> Site:
        return replace(self, at_edge=self.at_edge | tile.instructions)


class LoopGenerator:
    """Generates the statements of a plan for the CPU.

    `declarations` go at the top of the loops that are their keys, and those under None at the top of the program.

    `DeviceLoopGenerator` specialises this class through these hooks, and overrides nothing else:

    - the decisions `wants_full_tiles`, `can_read_data_bounds`, `shared_predicates` and `exit_predicates`;
    - the steps `lower_node`, `lower_instruction`, `lower_loop_with_data_bounds` and `lower_loop`;
    - the attributes `is_device` and `widened_domains`.
    """

    is_device = False

    def __init__(self, plan: Plan, memory: Memory, declarations: Mapping[LoopNode | None, Sequence[Statement]]) -> None:
        self.plan = plan
        self.kernel = plan.kernel
        self.memory = memory
        self.declarations = declarations
        self.order = Order(plan.tree)
        self.refs = RefIndex.of(self.kernel)
        self.lowering = StatementLowering(memory, plan.extents, self.is_device)
        self.branches = Branches(memory, self.order)
        self.data_bounds = DataBounds(self.kernel, self.order, self.can_read_data_bounds)
        # By id, the larger domains of the instructions that may harmlessly run extra iterations.
        self.widened_domains: Mapping[str, Region] = {}
        self.tiles = TileFinder(self.order, self.kernel.assumed, self.wants_full_tiles, self._static_domain)

    def generate(self) -> tuple[Statement, ...]:
        return (*self.declarations.get(None, ()), *self.lower_nodes(self.plan.tree, Site(self.kernel.assumed)))

    # The hooks that decide.

    def wants_full_tiles(self, loop: LoopNode) -> bool:
        """Return whether a loop gains from a version with constant bounds."""
        if self.kernel.options.is_plain:
            return loop.name in self.kernel.slabbed
        kind = self.kernel.tag(loop.name).kind
        is_innermost = kind not in (TagKind.GROUP, TagKind.SIMD) and not any(
            isinstance(node, LoopNode) for node in loop.body
        )
        return (
            is_innermost
            or kind is TagKind.UNROLL_HINT
            or loop.name in self.plan.extents
            or loop.name in self.kernel.slabbed
        )

    def can_read_data_bounds(self, loop: LoopNode) -> bool:
        """Return whether bounds can be read from arrays in front of a loop."""
        return True

    def shared_predicates(self, node: Node, site: Site) -> list[Expr]:
        """Return the predicates that may be tested once, in front of a node."""
        return self.branches.shared(node, site.loops)

    def exit_predicates(self, loop: LoopNode, site: Site) -> list[Expr]:
        """Return the predicates that may be tested at the top of a loop's body, to leave it when one fails."""
        return self.shared_predicates(loop, site)

    # The hooks that lower.

    def lower_node(self, node: Node, site: Site) -> Sequence[Statement]:
        if isinstance(node, Instruction):
            return self.lower_instruction(node, site)
        if isinstance(node, Barrier):
            return [Sync(node.fences_global)]
        assert isinstance(node, LoopNode)
        region = self.iterations(node, len(site.loops))
        if (region & site.context).is_empty:
            return ()
        if is_endless(node):
            # Where none of its instructions runs, nothing would end it.
            domains = (i.domain.without(set(i.loops) - set(site.loops)) for i in node.instructions)
            runs = Region.union(domains).simplified()
            if not site.context <= runs:
                guard = condition_of(runs.given(site.context))
                return guarded(guard, self.lower_loop_with_data_bounds(node, region, site.where(runs)))
        return self.lower_loop_with_data_bounds(node, region, site)

    def lower_instruction(self, instruction: Instruction, site: Site) -> Sequence[Statement]:
        """Lower an instruction, under those of its constraints and predicates that the site does not ensure."""
        domain = self._domain(instruction)
        predicates = self.data_bounds.predicates.get(instruction.id, instruction.predicates)
        guard = TRUE if site.context <= domain else condition_of(domain.given(site.context))
        untested = tuple(predicate for predicate in predicates if predicate not in site.tested)
        return guarded(guard, [self.lowering.statement(instruction, untested)])

    def lower_loop_with_data_bounds(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Lower a loop, preceded by the variables that hold the bounds which it reads from data, if any."""
        self.memory.place = loop.instructions[0].place
        readings = [self._read_bound(reading, site) for reading in self.data_bounds.readings[loop].values()]
        statements = tuple(self.lower_loop(loop, region, site))
        return scoped((*readings, *statements)) if readings and statements else statements

    def lower_loop(self, loop: LoopNode, region: Region, site: Site) -> Sequence[Statement]:
        """Lower a loop over `region`, its `iterations`. Split it in two if the full tiles lie at one end."""
        inside = site.inside(loop)
        tiles = self.full_tiles(loop, inside.where(region.hull()))
        tile = next((tile for tile in tiles if tile.stop - tile.start == len(loop.body)), None)
        constraints = tile.region.constraints if tile else ()
        is_one_end = (
            len(constraints) == 1 and loop.name in constraints[0].coefficients and not constraints[0].is_equality
        )
        if not (tile and is_one_end) or self.kernel.tag(loop.name).kind is TagKind.GROUP:
            return self._lower_range(loop, region, inside, tiles)
        full = constraints[0].region()
        versions = [(region & full, inside), (region - full, inside.at_edge_of(tile))]
        are_full_tiles_first = constraints[0].coefficients[loop.name] < 0
        if not are_full_tiles_first:
            versions.reverse()
        statements: list[Statement] = []
        for part, part_site in versions:
            if not (part & site.context).is_empty:
                limit = full if part_site is inside else Region.everything() - full
                statements += self._lower_range(loop, part, part_site, (), limit)
        return statements

    # Sequences and branches.

    def lower_nodes(self, nodes: Sequence[Node], site: Site) -> tuple[Statement, ...]:
        """Lower a sequence of nodes, and merge neighbouring branches that have the same guard."""
        merged: list[Statement] = []
        for statement in self._lower_with_branches(nodes, site):
            last = merged[-1] if merged else None
            # Only conditions on loops and sizes are sure not to change between neighbours.
            if (
                isinstance(statement, If)
                and isinstance(last, If)
                and isinstance(last.condition, Index)
                and last.condition == statement.condition
                and not (last.otherwise or statement.otherwise)
            ):
                merged[-1] = If(last.condition, (*scoped(last.body), *scoped(statement.body)))
            else:
                merged.append(statement)
        return tuple(merged)

    def _lower_with_branches(self, nodes: Sequence[Node], site: Site) -> Iterator[Statement]:
        """Lower some nodes. Greedily put the longest run that shares a predicate under one `if`."""
        start = 0
        while start < len(nodes):
            node = nodes[start]
            untested = (test for test in self.shared_predicates(node, site) if test not in site.tested)
            ends = {predicate: self.branches.end_of_branch(nodes, start, predicate) for predicate in untested}
            if ends:
                predicate = max(ends, key=ends.__getitem__)
                stop = middle = ends[predicate]
                then = self._lower_assuming(predicate, nodes[start:middle], site)
                # The nodes that follow under the opposite predicate become the `else`.
                opposite = p.LogicalNot(predicate)
                if not self.branches.changes(nodes[middle - 1], predicate):
                    stop = self.branches.end_of_branch(nodes, middle, opposite)
                otherwise = self._lower_assuming(opposite, nodes[middle:stop], site)
                if then or otherwise:
                    yield If(self._lower_predicate(predicate), then, otherwise)
            else:
                stop = start + 1
                # What one iteration of a loop changes is not known in the next.
                yield from self.lower_node(node, self._site_after([node], site) if isinstance(node, LoopNode) else site)
            site, start = self._site_after(nodes[start:stop], site), stop

    def _lower_assuming(self, predicate: Expr, nodes: Sequence[Node], site: Site) -> tuple[Statement, ...]:
        return self.lower_nodes(nodes, replace(site, tested=site.tested | {predicate}))

    def _site_after(self, nodes: Sequence[Node], site: Site) -> Site:
        """Return the site without the tested predicates that some nodes may change."""
        lost = {predicate for predicate in site.tested for node in nodes if self.branches.changes(node, predicate)}
        return replace(site, tested=site.tested - lost) if lost else site

    def _lower_predicate(self, predicate: Expr) -> Value:
        try:
            return self.memory.values.truth(predicate)
        except TypeMismatch as mismatch:
            raise KernelgenError(str(mismatch)) from mismatch

    # Domains.

    def _static_domain(self, instruction: Instruction) -> Region:
        """Return the iterations at which an instruction may run, whatever the data."""
        return self.widened_domains.get(instruction.id, instruction.domain)

    def _domain(self, instruction: Instruction) -> Region:
        """Return the iterations at which an instruction runs, with a parameter for each bound read from data."""
        return self.data_bounds.domains.get(instruction.id) or self._static_domain(instruction)

    def iterations(self, loop: LoopNode, depth: int) -> Region:
        """Return the values of a loop and of the `depth` loops around it at which something inside may run."""

        def inner_names(instruction: Instruction) -> tuple[str, ...]:
            inner_loops = (inner.name for inner in self.order.path[instruction.id][depth + 1 :])
            return *inner_loops, *self.data_bounds.read_within(instruction.id, depth + 1)

        domains = dict.fromkeys((self._domain(i), inner_names(i)) for i in loop.instructions)
        return Region.union(domain.shadow(inner) for domain, inner in domains).simplified()

    # Loops.

    def _read_bound(self, reading: Reading, site: Site) -> Statement:
        """Declare the variable for a bound that comes from data. It is read only if some instruction needs it."""
        values = self.memory.values
        # For each instruction that uses the bound, the conditions under which it does.
        tests: list[list[Value]] = []
        try:
            value, _ = values.lower(reading.datum)
            for region, conditions in reading.users:
                runs = condition_of(region.given(site.context))
                in_domain = [] if runs == TRUE else [condition(runs)]
                tests.append([*in_domain, *map(values.truth, conditions)])
        except TypeMismatch as mismatch:
            raise KernelgenError(str(mismatch)) from mismatch
        if all(tests):
            is_needed = Op("or", tuple(Op("and", tuple(test), BOOL) for test in tests), BOOL)
            value = Op("select", (is_needed, value, const(0, INT64)), INT64)
        return Let(Var(reading.name, INT64), value, is_constant=True)

    def full_tiles(self, loop: LoopNode, site: Site) -> list[FullTile]:
        """Return the parts of a loop's body that get a second version for full tiles. `site` is inside the loop."""
        tag = self.kernel.tag(loop.name)
        first, *others = loop.body
        # A test between two group loops would keep them from running as one.
        holds_groups = not others and isinstance(first, LoopNode) and self.kernel.tag(first.name).kind is TagKind.GROUP
        if holds_groups or tag.is_unrolled or tag.is_vector:
            return []
        return self.tiles.find(loop.body, len(site.loops), site.context, site.at_edge)

    def lower_body(self, loop: LoopNode, site: Site, tiles: Sequence[FullTile] = ()) -> tuple[Statement, ...]:
        """Lower the body of a loop, with an `if` that chooses between the full and the partial version of each tile."""
        statements = list(self.declarations.get(loop, ()))
        done = 0
        for tile in tiles:
            before, versioned = loop.body[done : tile.start], loop.body[tile.start : tile.stop]
            statements += self.lower_nodes(before, site)
            site = self._site_after(before, site)
            full = self.lower_nodes(versioned, site.where(tile.region))
            partial = self.lower_nodes(versioned, site.at_edge_of(tile))
            statements.append(If(condition(condition_of(tile.region)), full, partial))
            done, site = tile.stop, self._site_after(versioned, site)
        return (*statements, *self.lower_nodes(loop.body[done:], site))

    def _lower_range(
        self, loop: LoopNode, region: Region, site: Site, tiles: Sequence[FullTile], limit: Region | None = None
    ) -> Sequence[Statement]:
        """Return one `for` that visits all of `region` and nothing outside `limit`. `site.loops` ends with the loop."""
        bounds, context = range_of(region, loop.name, site.context)
        inner_guard = bounds.inner_guard
        if limit is not None and not context <= limit:
            inner_guard = p.LogicalAnd((inner_guard, condition_of(limit)))
            context &= limit
        exits = self._exits(loop, bounds, site)
        inside = replace(site, context=context, tested=site.tested.union(exits))
        body = guarded(simplify(inner_guard), self.lower_body(loop, inside, tiles))
        if body:
            breaks = [If(self._lower_predicate(negated(predicate)), (Break(),)) for predicate in exits]
            body = (*breaks, *body)
        if bounds.first == bounds.last or not body:
            return _single_iteration(loop.name, bounds, body)

        tag = self.kernel.tag(loop.name)
        span = constant_span(region & context, loop.name) if tag != SEQUENTIAL else None
        # The proof that a loop is never empty takes time, and pays only where updates can stay in registers.
        has_updates = any(instruction.target in instruction.reads for instruction in loop.instructions)
        statement = For(
            loop.name,
            bounds.first,
            bounds.last,
            bounds.step,
            body,
            tag,
            span,
            is_never_empty=has_updates and _is_never_empty(bounds, site.context),
            is_independent=not self.is_device and is_independent(self.memory, self.refs, loop, site.loops[:-1]),
            disjoint_buffers=disjoint_buffers(self.kernel, self.refs, loop, site.loops[:-1]),
            inspected=self._unproven_arrays(loop, site.loops[:-1]),
            accumulators=frozenset(i.target for i in loop.instructions if updates_across(self.kernel, i, loop.name)),
            sources=frozenset(instruction.written_id for instruction in loop.instructions),
        )
        return guarded(bounds.outer_guard, [statement])

    def _unproven_arrays(self, loop: LoopNode, outer: tuple[str, ...]) -> frozenset[str]:
        """Return the arrays for which the check has left a group loop to an inspector."""
        if not self.plan.unproven or self.kernel.tag(loop.name).kind is not TagKind.GROUP:
            return frozenset()
        return frozenset(first.name for first, _ in racing_pairs(self.kernel, self.refs.under(loop), loop.name, outer))

    def _exits(self, loop: LoopNode, bounds: Scan, site: Site) -> list[Expr]:
        """Return the predicates whose failure ends a loop. Raise if a `while` loop cannot test all its conditions."""
        tag = self.kernel.tag(loop.name)
        may_break = bounds.first != bounds.last and not (tag.is_parallel or tag.is_unrolled)
        shared = self.exit_predicates(loop, replace(site, loops=site.loops[:-1])) if may_break else []
        exits = [predicate for predicate in shared if predicate not in site.tested]
        if is_endless(loop) and not self.branches.while_conditions(loop) <= set(exits):
            tagged = (each.name for each in loops_in([loop]) if self.kernel.tag(each.name) != SEQUENTIAL)
            raise Limit(
                f"{self.kernel.quoted(loop.instructions[0])}The while loop around this cannot be unrolled or have a "
                "parallel loop inside it whose iterations would each end it at their own time. "
                "Leave it without a tag, and keep the parallel loops outside it.",
                next(tagged, None),
            )
        return exits


def _single_iteration(name: str, bounds: Scan, body: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """Return the body of a loop that runs at most once, with its variable substituted or declared."""
    if isinstance(bounds.first, int):
        body = bind(body, {name: bounds.first})
    if name in names_used(body):
        body = (Let(Var(name, INT64), Index(bounds.first), is_constant=True), *body)
    return scoped(body) if bounds.outer_guard == TRUE else guarded(bounds.outer_guard, body)


def _is_never_empty(bounds: Scan, context: Region) -> bool:
    """Return whether a loop has an iteration wherever `context` and its outer guard hold."""
    return context & region_of(bounds.outer_guard) <= region_of(p.Comparison(bounds.first, "<=", bounds.last))
