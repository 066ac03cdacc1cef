"""The walk over the control-flow graph, in the order of the text, and the lowering of its loops.

A loop that may end early has a variable that says by which exit, and runs while that is zero.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.graph import BasicBlock, SourceLoop, Unsupported, refusal, spelling
from kernelgen.frontend.python.kinds import INT64
from kernelgen.frontend.python.lowering.blocks import Blocks, Edge
from kernelgen.frontend.python.lowering.carried import CarriedValues
from kernelgen.frontend.python.lowering.conditions import any_of
from kernelgen.frontend.python.lowering.flags import free_the_order
from kernelgen.frontend.python.lowering.folds import (
    Fold,
    is_repeatable,
    is_tested_at_the_end,
    restarts_at_nan,
    tag_after_search,
)
from kernelgen.frontend.python.lowering.guards import Choice, Guard, with_choice
from kernelgen.frontend.python.lowering.mixed import select_number, tag_after_loop
from kernelgen.frontend.python.lowering.paths import TOO_MANY_VERSIONS, BodyFrame, Path
from kernelgen.frontend.python.lowering.pending import LoopScope, PendingInstruction, needed_for, require_all
from kernelgen.frontend.python.lowering.sequences import item_at
from kernelgen.frontend.python.lowering.values import (
    Items,
    Mixed,
    Number,
    Reducing,
    Value,
    expect,
    expect_scalar,
    map_exprs,
    map_parts,
    names_in,
)
from kernelgen.frontend.python.lowering.views import flat_position
from kernelgen.frontend.python.lowering.writer import Nest, NestKind
from kernelgen.frontend.python.options import may_regroup
from kernelgen.ir.expr import Expr, substitute
from kernelgen.ir.instruction import ENDLESS
from kernelgen.ir.linear import add, compare, difference, simplify
from kernelgen.ir.numtype import BOOL
from kernelgen.support.config import MAX_LOOP_DEPTH, MAX_VERSIONS

_NAN_IN_PLACE = (
    "after a NaN, k = min(x, k) and k = max(x, k) depend on the order of the iterations, and this prange loop has "
    "overwritten what it read. Put the variable first, as in min(k, x), or use range"
)


def lower_body(
    blocks: Blocks, loop: SourceLoop | None, entry: Path, is_rerun: bool = False
) -> dict[BasicBlock, list[Path]]:
    """Lower the blocks of a loop, or of the function if `loop` is None, with the loops inside.

    Return the paths that lead back to the loop's header or out of the loop, by their targets.
    """
    writer, graph = blocks.writer, blocks.graph
    first = loop.header if loop else graph.blocks[0]
    arrivals: dict[BasicBlock, list[Path]] = defaultdict(list)
    for target, path in blocks.lower(first, entry):
        arrivals[target].append(path)
    for block in graph.blocks[graph.blocks.index(first) + 1 :]:
        inner_loop = block.loop if block.loop and block.is_header and block.loop.parent is loop else None
        if block not in arrivals or not (inner_loop or block.loop is loop):
            continue
        writer.place = next((op.place for op in (*block.steps(), *block.phis)), writer.place)
        paths = blocks.paths.merge(block, arrivals.pop(block))
        if len(paths) > MAX_VERSIONS:
            raise refusal(TOO_MANY_VERSIONS, writer.place)
        for path in paths:
            edges = _lower_loop(blocks, inner_loop, path, is_rerun) if inner_loop else blocks.lower(block, path)
            for target, onward in edges:
                arrivals[target].append(onward)
    return arrivals


def _lower_loop(blocks: Blocks, loop: SourceLoop, entry: Path, is_rerun: bool) -> list[Edge]:
    """Lower a loop for one path into it, and return the paths out of it."""
    if loop.is_counted and not (loop.header.test and entry.env[loop.header.test.args[0]]):
        return []
    lowering = _LoopLowering(blocks, loop, entry, is_rerun)
    lowering.run()
    return lowering.edges_out()


def _with_choice(guard: Guard, variable: p.Variable | None, value: int, possible: range) -> Guard:
    """Add `variable == value` to a guard. There is no variable where only one value is possible."""
    if variable is None:
        return guard
    return with_choice(guard, Choice(variable, frozenset([value]), frozenset(possible)))


class _LoopLowering:
    """One loop, for one path into it. `is_rerun` is true inside the sequential copy that `_rerun_after_nan` adds."""

    def __init__(self, blocks: Blocks, loop: SourceLoop, entry: Path, is_rerun: bool) -> None:
        writer = blocks.writer
        self.writer, self.graph, self.blocks, self.paths = writer, blocks.graph, blocks, blocks.paths
        self.loop, self.entry, self.is_rerun = loop, entry, is_rerun
        writer.use_options(loop.options)
        self.outer = self.paths.scope_of(entry.guard)
        self.carried = CarriedValues(self.paths, loop, self.outer)

        test = loop.header.test
        # None for a `while` loop.
        self.items = expect(Items, entry.env[test.args[0]]) if loop.is_counted and test else None
        is_ordered = is_rerun or loop.place in writer.settings.ordered_pranges
        may_have_threads = writer.settings.parallel is not False and not is_ordered
        self.is_prange = self.items is not None and self.items.is_parallel and may_have_threads
        self.is_parallel = self.is_prange and not writer.parallel_loops
        # The kernel's loops that it becomes.
        self.names: tuple[str, ...] = ()

        # Each early exit's target and live values. The exit variable counts them from 1.
        self.early_exits: list[tuple[BasicBlock, dict[str, Value]]] = []
        self.exit_variable: p.Variable | None = None
        # The variables that keep the values of the loop variables past an early exit.
        self.last_positions: dict[str, p.Variable] = {}
        # The values after the loop of those phis that do not simply keep the value which they are carried in.
        self.final_values: dict[str, Value] = {}
        # What the state variable holds in front of the loop: the first state, or the last if the loop leaves it alone.
        self.final_state: Expr = 0

    def run(self) -> None:
        """Emit the loop, with what starts and finishes its reductions."""
        writer, loop = self.writer, self.loop
        writer.scope = self.outer
        with writer.at(loop.place):
            folds = self._reductions()
            self.carried.enter(self.entry.env | {name: Reducing(fold.add_term) for name, fold in folds.items()})
            with writer.exits.around_loop():
                scope = self._declare_loops()
                self.carried.outer_buffers = set(writer.buffers)
                start = len(writer.instructions)
                nest = Nest(self.names, loop.place, self._nest_kind(), is_inner=self.is_prange and not self.is_parallel)
                writer.nests.append(nest)

                failures = self._lower_inside(scope)
                body = writer.instructions[start:]
                self._find_final_tags(body)
                self._emit_control_variables(nest, start)
                runs_to_end = self.items and not self.early_exits and len(self.carried.states) == 1
                if self.is_parallel or (runs_to_end and not (loop.parent or self.is_rerun)):
                    free_the_order(writer, start, self.carried.outer_buffers, self.is_parallel)
                for failure in failures:
                    writer.start_accumulator(start, failure, "max")
                    writer.exits.propagate(failure)
                for name, fold in folds.items():
                    self.final_values[name] = fold.finish(start)
                    nest.notes.append(f"{spelling(name)} is a reduction by {fold.operation}")
            self._rerun_after_nan(folds, body)

    def edges_out(self) -> list[Edge]:
        """Return the paths that follow the loop: one for each early exit, and one for each state it may end in."""
        header, states = self.loop.header, self.carried.states
        exit_numbers = range(0 if self.loop.is_counted else 1, len(self.early_exits) + 1)

        def left_by(exit_number: int) -> Guard:
            return _with_choice(self.entry.guard, self.exit_variable, exit_number, exit_numbers)

        edges = [(target, Path(left_by(k), env)) for k, (target, env) in enumerate(self.early_exits, 1)]
        if self.loop.is_counted:
            for k, state in enumerate(states):
                self.writer.env = {**self.entry.env, **state, **self.final_values}
                guard = _with_choice(left_by(0), self.carried.state_variable, k, range(len(states)))
                after = header.successors[1]
                edges.append((after, self.blocks.follow_edge(header, after, guard)))
        return edges

    def _nest_kind(self) -> NestKind:
        if self.is_prange:
            return NestKind.PRANGE
        return NestKind.FOR if self.items else NestKind.WHILE

    def _declare_loops(self) -> LoopScope:
        """Declare the kernel's loops, and return the scope of the body."""
        writer, items = self.writer, self.items
        lengths = items.lengths if items else (ENDLESS,)
        stem = f"{self.loop.name}_again" if self.is_rerun else self.loop.name
        self.names = tuple(writer.fresh(stem) for _ in lengths)
        if len(writer.scope.loops) + len(self.names) > MAX_LOOP_DEPTH:
            raise Unsupported(f"loops are nested more than {MAX_LOOP_DEPTH} deep, which is the limit")
        return writer.loop_scope(self.names, lengths, items.first if items else 0)

    def _lower_inside(self, scope: LoopScope) -> list[p.Variable]:
        """Enter the loop, lower its body and leave it. Return the combined status of a parallel loop that can fail."""
        writer = self.writer
        pools, parallel_loops = writer.pools, writer.parallel_loops
        self.paths.frames.append(BodyFrame(self.loop, scope))
        writer.scope = scope
        failures: list[p.Variable] = []
        if self.is_parallel:
            # Threads must not share the buffers of outer loops.
            writer.pools, writer.parallel_loops = [self.carried.pool], self.names
            with writer.exits.private_status(self.outer) as failures:
                self._lower_states(scope)
        else:
            writer.pools = [*pools, self.carried.pool]
            self._lower_states(scope)
        self.paths.frames.pop()
        writer.pools, writer.parallel_loops = pools, parallel_loops
        writer.scope, writer.place = self.outer, self.loop.place
        writer.use_options(self.loop.options)
        return failures

    def _lower_states(self, scope: LoopScope) -> None:
        """Lower the body once for each state of the carried values, and make each copy run only in its state."""
        writer, carried = self.writer, self.carried
        start = len(writer.instructions)
        bodies = []
        # Lowering a body may append a new state to this list.
        for state in carried.states:
            first = len(writer.instructions)
            self._lower_iteration(state)
            bodies.append(writer.instructions[first:])
        writer.scope = scope

        if len(carried.states) == 1:
            writer.instructions[start:] = [
                instruction for instruction in writer.instructions[start:] if instruction not in carried.transitions
            ]
            return
        if self.is_parallel:
            name = next(name for name, value in carried.states[0].items() if value != carried.states[1][name])
            raise Unsupported(
                f"{spelling(name)!r} is bound to another array in this prange loop, and is used in a later iteration "
                "or after it. To add to an array, use +="
            )
        assert carried.state_variable is not None
        if self._select_states_by_count(bodies, scope, start):
            return
        current_state = writer.variable_for(Number(carried.state_variable), "now")
        writer.move_last_to(start)
        for k, body in enumerate(bodies):
            require_all(body, [p.Comparison(current_state, "==", k)])

    def _select_states_by_count(self, bodies: list[list[PendingInstruction]], scope: LoopScope, start: int) -> bool:
        """If each state always leads to the next, let the iteration's number select it. Return whether it does.

        After `u, v = v, u`, one body then runs where `t % 2 == 0`, which isl can describe.
        """
        writer, carried, items = self.writer, self.carried, self.items
        if not items or len(self.names) > 1 or self.early_exits or not writer.sizes.is_affine(items.lengths[0]):
            return False
        transitions = [[each for each in body if each in carried.transitions] for body in bodies]
        is_certain = all(
            len(found) == 1 and found[0].scope.predicates == scope.predicates and scope.domain <= found[0].scope.domain
            for found in transitions
        )
        if not is_certain:
            return False
        *following, cycle_start = (found[0].expression for found in transitions)
        assert isinstance(cycle_start, int) and carried.state_variable
        if following != list(range(1, len(bodies))):
            return False

        def state_at(count: Expr) -> Expr:
            in_cycle = add(cycle_start, p.Remainder(add(count, -cycle_start), len(bodies) - cycle_start))
            return p.If(compare(count, "<", cycle_start), count, in_cycle) if cycle_start else in_cycle

        state = state_at(difference(p.Variable(self.names[0]), items.first))
        for k, body in enumerate(bodies):
            for instruction in body:
                instruction.scope = writer.restricted(instruction.scope, compare(state, "==", k))
        writer.instructions[start:] = [each for each in writer.instructions[start:] if each not in carried.transitions]
        self.final_state = state_at(simplify(p.Max((0, items.lengths[0]))))
        return True

    def _lower_iteration(self, state: dict[str, Value]) -> None:
        """Lower the body for one state, with its back edges and its early exits."""
        writer, items = self.writer, self.items
        counts = [difference(p.Variable(name), items.first if items else 0) for name in self.names]
        self.blocks.item = item_at(writer, items, counts) if items else None
        if self.names and not self.loop.is_in_stand_in:
            writer.loop_variables[self.names[-1]] = self._shown_variable(self.blocks.item, counts)
        arrivals = lower_body(self.blocks, self.loop, Path((), {**self.entry.env, **state}), self.is_rerun)
        with writer.at(self.loop.place):
            for target, paths in arrivals.items():
                for path in paths:
                    writer.scope = self.paths.scope_of(path.guard)
                    if target is self.loop.header:
                        self.carried.continue_with(path.env)
                    else:
                        self._exit_early(target, path.env)

    def _shown_variable(self, item: Value, counts: list[Expr]) -> tuple[str, Expr]:
        """Return the user's loop variable with its value, or where that is no index, the iteration's number."""
        if self.loop.variable and isinstance(item, Number) and self.writer.sizes.is_index(item.expr):
            return self.loop.variable, item.expr
        return self.loop.count_name, flat_position(counts, self.items.lengths) if self.items else counts[0]

    def _exit_early(self, target: BasicBlock, env: dict[str, Value]) -> None:
        """Emit a jump out of the loop. The loop variables that live values read are saved."""
        if self.is_parallel:
            raise Unsupported("a prange loop cannot be left by break or return, since its iterations run at once")
        writer = self.writer
        saved = {}
        for name in sorted(names_in(tuple(env.values())).intersection(self.names)):
            if name not in self.last_positions:
                self.last_positions[name] = writer.new_variable(f"{name}_last", INT64, loops=self.outer.loops)
            saved[name] = self.last_positions[name]
            writer.emit(saved[name], p.Variable(name))

        def after_loop(part: Value) -> Value:
            if isinstance(part, Number) and not names_in(part).isdisjoint(saved):
                part = Number(writer.cast(part, part.type), part.type)
            return map_exprs(part, lambda expr: substitute(expr, saved))

        self.early_exits.append((target, {name: map_parts(value, after_loop) for name, value in env.items()}))
        if self.exit_variable is None:
            self.exit_variable = self.carried.new_variable("exit")
        writer.emit(self.exit_variable, len(self.early_exits))

    def _emit_control_variables(self, nest: Nest, start: int) -> None:
        """Make the body test the exit variable, and set that and the state variable to zero in front of the loop."""
        writer, state_count = self.writer, len(self.carried.states)
        if self.exit_variable:
            require_all(writer.instructions[start:], [p.Comparison(self.exit_variable, "==", 0)])
            writer.instructions.insert(start, PendingInstruction(self.exit_variable, 0, self.outer, writer.place))
            if self.loop.is_counted:
                nest.notes.append("may end early")
        if state_count > 1 and self.carried.state_variable:
            writer.instructions.insert(
                start, PendingInstruction(self.carried.state_variable, self.final_state, self.outer, writer.place)
            )
            nest.notes.append(f"has a body for each of {state_count} states of its arrays")

    def _find_final_tags(self, body: list[PendingInstruction]) -> None:
        """Find the mixed variables whose type after the loop follows from its bounds, or from their value.

        The loop then need not carry their tags.
        """
        if not self.loop.is_counted or len(self.carried.states) != 1:
            return
        for name, value in self.carried.states[0].items():
            initial = self.entry.env[name]
            if isinstance(value, Mixed) and isinstance(initial, Mixed):
                tag = tag_after_loop(self.writer, value.tag.expr, initial.tag, body, self.outer)
                tag = tag or tag_after_search(self.writer, self.graph, name, value, initial)
                if tag:
                    self.final_values[name] = replace(value, tag=tag)

    def _reductions(self) -> dict[str, Fold]:
        """Return the reductions that get accumulators, by the names of their phis."""
        folds = {}
        for phi in self.loop.header.phis:
            name = phi.result or ""
            if name not in self.graph.reductions:
                continue
            initial = self.entry.env[name]
            if isinstance(initial, (Number, Mixed)) and (self.is_parallel or self._gains_from_accumulators(name)):
                folds[name] = Fold(self.blocks.calls, name, initial)
        return folds

    def _gains_from_accumulators(self, name: str) -> bool:
        """Return whether a reduction of a sequential loop may be reassociated, and is faster for it."""
        graph, loop = self.graph, self.loop
        body = [block for block in graph.blocks if loop.holds(block) and block is not loop.header]
        runs_to_end = loop.is_counted and all(loop.holds(successor) for block in body for successor in block.successors)
        if not runs_to_end or self.is_rerun:
            return False
        # The scheduler regroups the other inner loops itself, where that pays.
        has_data_bounds = self.items is not None and not all(map(self.writer.sizes.is_affine, self.items.lengths))
        is_wanted = not loop.parent or (has_data_bounds and not restarts_at_nan(graph, name))
        is_regrouped = self.writer.settings.regroups and is_wanted and may_regroup(graph, name)
        if is_regrouped and restarts_at_nan(graph, name):
            # `_rerun_after_nan` must be able to run the loop again.
            writes_arrays = any(op.detail is operator.setitem for block in body for op in block.ops)
            return not writes_arrays and all(phi.result in graph.reductions for phi in loop.header.phis)
        return is_regrouped or is_tested_at_the_end(self.blocks.calls, name)

    def _rerun_after_nan(self, folds: dict[str, Fold], body: list[PendingInstruction]) -> None:
        """Emit a sequential copy of the loop for the reductions in which a NaN makes the order of the terms matter.

        It runs only if there was such a NaN, and computes nothing else.
        """
        writer, names = self.writer, [name for name, fold in folds.items() if fold.restarts]
        if not names:
            return
        has_nan = writer.variable_for(Number(any_of(folds[name].has_restarted() for name in names), BOOL), "has_nan")
        arrays = {
            name
            for name in self.carried.outer_buffers
            if writer.buffers[name].shape or writer.buffers[name].source is not None
        }
        accumulators = {step.accumulator.name for name in names for step in folds[name].steps}
        if not is_repeatable(body, accumulators, arrays):
            writer.exits.check(has_nan, KernelgenError, _NAN_IN_PLACE)
            return

        nest_count, start, status, running = (
            len(writer.nests),
            len(writer.instructions),
            writer.exits.status,
            writer.running,
        )
        entry = Path((*self.entry.guard, Choice.of_branch(has_nan, True)), self.entry.env)
        rerun = _LoopLowering(self.blocks, self.loop, entry, is_rerun=True)
        rerun.run()
        writer.scope, writer.exits.status, writer.running = self.outer, status, running
        del writer.nests[nest_count:]

        results = tuple(expect_scalar(rerun.carried.states[0][name]) for name in names)
        unchanged = arrays | {status.name} if status else arrays
        writer.instructions[start:] = needed_for(writer.instructions[start:], names_in(results), unchanged)
        for name, result in zip(names, results, strict=True):
            chosen = select_number(writer, [(has_nan, result)], expect_scalar(self.final_values[name]))
            self.final_values[name] = writer.evaluate_all(chosen, "total")
