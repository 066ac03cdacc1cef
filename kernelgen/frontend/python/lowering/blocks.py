"""The lowering of one basic block. Its instructions carry the condition under which it runs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from kernelgen.frontend.python.graph import BasicBlock, Graph, GraphOp, OpKind, spelling
from kernelgen.frontend.python.kinds import Kind, TupleKind, is_inexact, leaves_of
from kernelgen.frontend.python.lowering import mixed, numbers, operands
from kernelgen.frontend.python.lowering.calls import Calls
from kernelgen.frontend.python.lowering.conditions import negation
from kernelgen.frontend.python.lowering.guards import Choice, Guard
from kernelgen.frontend.python.lowering.names import TemporaryNames
from kernelgen.frontend.python.lowering.paths import Path, Paths
from kernelgen.frontend.python.lowering.values import (
    UNDEFINED,
    ArrayValue,
    Mixed,
    Number,
    Reducing,
    Value,
    as_number,
    constant_value,
    expect,
    exprs_of,
    packed,
    parts_of,
)
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Checked, Expr, walk
from kernelgen.ir.linear import FALSE, TRUE, compare
from kernelgen.ir.numtype import BOOL

# A block, with one path into it.
Edge = tuple[BasicBlock, Path]
# A lazy value that grows past this many nodes is evaluated, since passes recurse over expressions.
_MOST_LAZY_NODES = 150


def _with_containers(value: Value, kind: Kind | None) -> Value:
    """Return a value whose tuples know their Python classes, for operations that tell lists from tuples."""
    if not (isinstance(value, tuple) and isinstance(kind, TupleKind)):
        return value
    return packed(list(map(_with_containers, value, kind.items)), kind.container)


def _computes_floats(op: GraphOp, result: Kind | None) -> bool:
    is_arithmetic = op.kind in (OpKind.CALL, OpKind.CONVERT) and op.detail is not operator.getitem
    return is_arithmetic and any(is_inexact(leaf) for _, leaf in leaves_of(result))


class Blocks:
    """Lowers the basic blocks of one function. `captured` has the arrays of its globals and closures, by their ids."""

    def __init__(self, writer: Writer, graph: Graph, arguments: Sequence[Value], captured: Mapping[int, Value]) -> None:
        self.writer, self.graph = writer, graph
        self.arguments, self.captured = arguments, captured
        self.paths = Paths(writer, graph)
        self.calls = Calls(writer, graph, operands.plan_for_call(writer, graph, arguments, captured))
        # The current item of the `for` loop that was entered last.
        self.item: Value = None
        self.names = TemporaryNames(writer, graph) if writer.settings.is_eager else None

    def lower(self, block: BasicBlock, path: Path) -> list[Edge]:
        """Lower a block for one path into it. Return the paths out of it that can be taken."""
        writer = self.writer
        writer.env, writer.scope = dict(path.env), self.paths.scope_of(path.guard)
        self._name_live_values()
        for op in block.ops:
            if any(part is UNDEFINED for name in op.args for part in parts_of(writer.env[name])):
                # The check that the variable is assigned has raised.
                return []
            with writer.at(op.place):
                self._lower_op(op)
            self._name_live_values()

        condition: Expr = TRUE
        with writer.at(block.test.place if block.test else writer.place):
            if block.test and block.test.kind is OpKind.BRANCH:
                condition = self._branch_condition(block.test)
            self.paths.evaluate_live_values()
        self._name_live_values()
        if condition in (TRUE, FALSE):
            taken = block.successors[:1] if condition == TRUE else block.successors[1:2]
            return [(target, self.follow_edge(block, target, path.guard)) for target in taken]

        feasible = []
        for target, outcome in zip(block.successors, (True, False), strict=True):
            guard = (*path.guard, Choice.of_branch(condition, outcome))
            if not (
                writer.sizes.is_affine(condition) and (self.paths.scope_of(guard).domain & writer.sizes.known).is_empty
            ):
                feasible.append((target, guard))
        if len(feasible) == 1:
            feasible = [(feasible[0][0], path.guard)]
        return [(target, self.follow_edge(block, target, guard)) for target, guard in feasible]

    def follow_edge(self, source: BasicBlock, target: BasicBlock, guard: Guard) -> Path:
        """Return the path along an edge: the values that stay alive, and those of the target's phis."""
        env, position = self.writer.env, target.predecessors.index(source)
        live = {name: value for name, value in env.items() if name in self.graph.live_in[target]}
        with self.writer.within(self.paths.scope_of(guard)):
            for phi in target.phis:
                name = phi.args[position]
                live[phi.result or ""] = self.calls.phi_value(phi, name, env.get(name, UNDEFINED))
        return Path(guard, live)

    def _name_live_values(self) -> None:
        if self.names:
            self.names.note_live_values()

    def _branch_condition(self, op: GraphOp) -> Expr:
        """Return the condition of a branch: affine if it can be, and else in a variable."""
        writer = self.writer
        writer.use_options(op.options)
        value = writer.env[op.args[0]]
        condition = numbers.truth(writer, mixed.widest(writer, value) if isinstance(value, Mixed) else as_number(value))
        if writer.sizes.is_index(condition):
            condition = writer.sizes.linear(condition)
        if not writer.sizes.is_affine(condition):
            condition = writer.variable_for(Number(condition, BOOL), "test")
        for name in self.graph.dying[op]:
            del writer.env[name]
        return condition

    def _lower_op(self, op: GraphOp) -> None:
        """Lower an operation, and bind its result. That stays lazy if it has one use and is small."""
        writer, name = self.writer, op.result or ""
        writer.use_options(op.options)
        args = [_with_containers(writer.env[arg], self.graph.types.get(arg)) for arg in op.args]
        users = [user for _, user in self.graph.uses[name]]
        writer.site = op
        writer.stem = spelling(users[0].result or "") if len(users) == 1 else ""
        # What dies here needs no protection from this operation's writes, but its memory is not free yet.
        writer.dying_operands = tuple(writer.env.pop(arg) for arg in self.graph.dying[op])
        declared = len(writer.buffers)
        value = self._value_of(op, args)
        if self.names:
            self.names.note_operands(zip(op.args, args, strict=True), list(writer.buffers)[declared:])
        writer.dying_operands = ()
        if not users:
            return
        writer.env[name] = value
        size = sum(len(list(walk(expr))) for expr in exprs_of(value)) if op.kind is OpKind.CALL else 0
        is_checked = writer.settings.is_eager and _computes_floats(op, self.graph.types.get(name))
        if is_checked or len(users) > 1 or size > _MOST_LAZY_NODES:
            self.paths.evaluate(name)

    def _value_of(self, op: GraphOp, args: list[Value]) -> Value:
        """Emit the effects of an operation, and return its result. That is UNDEFINED if it has none."""
        writer, calls = self.writer, self.calls
        match op.kind:
            case OpKind.ARGUMENT:
                return operands.with_signed_bits(self.arguments[op.detail])
            case OpKind.CONSTANT:
                return self.captured[id(op.detail)] if isinstance(op.detail, np.ndarray) else constant_value(op.detail)
            case OpKind.COPY:
                return args[0]
            case OpKind.TUPLE:
                return tuple(args)
            case OpKind.ITEM:
                return operands.gathered(self.item, self.graph.types.get(op.result or ""))
            case OpKind.UNPACK:
                return self._unpack_array(args[0], op.detail) if isinstance(args[0], ArrayValue) else args[0]
            case OpKind.REQUIRE:
                message = f"cannot access local variable {op.detail!r} where it is not associated with a value"
                writer.exits.check(negation(expect(Number, args[0]).expr), UnboundLocalError, message)
            case OpKind.RETURN:
                writer.exits.leave(calls.as_result(calls.operands(op, args)[0]))
            case OpKind.RAISE:
                self._raise(op, args)
            case OpKind.CALL if any(isinstance(arg, Reducing) for arg in args):
                position = 1 if isinstance(args[1], Reducing) else 0
                variable = expect(Reducing, args[position])
                variable.add_term(op, position, calls.operands(op, args)[1 - position])
                return variable
            case OpKind.CALL | OpKind.CONVERT:
                return calls.lower(op, args)
        return UNDEFINED

    def _raise(self, op: GraphOp, args: list[Value]) -> None:
        """Emit a `raise`. The loops around it may run on after it, if they carry nothing but reductions."""
        writer, exits = self.writer, self.writer.exits
        loops = [frame.loop for frame in self.paths.frames if frame.loop]
        carried = {phi.result for loop in loops for phi in loop.header.phis}
        may_run_on = all(loop.is_counted for loop in loops) and carried <= self.graph.reductions.keys()
        if may_run_on and exits.may_defer_errors and not writer.parallel_loops:
            exits.could_defer_raises = True
            if writer.settings.defers_raises:
                exits.defer(Checked(0, TRUE, exits.fault(op.detail, "an exception is raised")), "check")
                return
        exits.leave(self.calls.as_result(tuple(self.calls.operands(op, args))), op.detail)

    def _unpack_array(self, array: ArrayValue, count: int) -> Value:
        array = self.writer.materialise(array)
        self.writer.exits.check(compare(array.shape[0], "!=", count), ValueError, f"expected {count} values to unpack")
        return tuple(map(array.item, range(count)))
