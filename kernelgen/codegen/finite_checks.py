"""The option `check_finite`: stop at the first assignment that computes a NaN or an infinity.

The kernel runs in written order, and tests each float before it stores it. A copy passes. So does an infinity, if an
operand or a constant of the statement is infinite already.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import FAILS, failure_test, fault_code
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    CompoundStatement,
    Const,
    If,
    Let,
    Op,
    Statement,
    Stop,
    Value,
    Var,
    const,
    logical,
    real_parts,
    subvalues,
)
from kernelgen.codegen.tracing import Message
from kernelgen.ir.expr import (
    Checked,
    Expr,
    SubArray,
    children_of,
    expand_rules,
    is_access,
    mentioned,
    parts,
    substitute,
)
from kernelgen.ir.faults import Fault
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.traces import non_finite_heading


@dataclass(frozen=True)
class NonFiniteFault(Fault):
    """The fault of an assignment. The running code writes the message, which has the values."""

    def summary(self) -> str:
        return f"{self.message} at: {self.place.text.strip()}" if self.place else self.message


def in_written_order(kernel: KernelIR) -> KernelIR:
    """Return a kernel without its schedule."""
    return replace(kernel.written, name=kernel.name, options=kernel.options, iname_tags={}, priorities=())


def _reads(expr: Expr, conditions: tuple[Expr, ...] = ()) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Yield the variables and elements that an expression reads, each with the conditions under which it does."""
    if is_access(expr) or isinstance(expr, p.Lookup):
        yield expr, conditions
    elif isinstance(expr, p.If):
        yield from _reads(expr.condition, conditions)
        yield from _reads(expr.then, (*conditions, expr.condition))
        yield from _reads(expr.else_, (*conditions, p.LogicalNot(expr.condition)))
    elif isinstance(expr, (p.LogicalAnd, p.LogicalOr)):
        for child in expr.children:
            yield from _reads(child, conditions)
            conditions = (*conditions, child if isinstance(expr, p.LogicalAnd) else p.LogicalNot(child))
    elif isinstance(expr, Checked):
        yield from _reads(expr.child, conditions)
    elif not isinstance(expr, SubArray):
        for child in expr.parameters if isinstance(expr, p.Call) else children_of(expr):
            yield from _reads(child, conditions)


def _is_loop(node: Expr, instruction: Instruction) -> bool:
    return isinstance(node, p.Variable) and node.name in instruction.loops


def _is_nan(value: Value) -> Value:
    return logical("or", (Op("!=", (part, part), BOOL) for part in real_parts(value)))


def _is_infinite(value: Value) -> Value:
    pairs = ((part, const(end, part.dtype)) for part in real_parts(value) for end in (math.inf, -math.inf))
    return logical("or", (Op("==", pair, BOOL) for pair in pairs))


def _is_computed(value: Value) -> Value:
    """Return the condition that a value is more than a copy of a variable, an element or a constant."""
    match value:
        case Op("select", (test, first, second)):
            one, other = _is_computed(first), _is_computed(second)
            return one if one == other else Op("select", (test, one, other), BOOL)
        case Op("cast", (operand,)) if isinstance(operand, Const) or np.can_cast(operand.dtype, value.dtype):
            return _is_computed(operand)
    return const(isinstance(value, Op), BOOL)


def _users_loops(kernel: KernelIR, instruction: Instruction) -> Iterator[tuple[str, Expr]]:
    """Yield the name and the value of each of the user's loop variables at an instruction."""
    origin = {**instruction.origin, **instruction.term_origin}
    known = {*kernel.integers, *kernel.arg_dict, *kernel.temporary_variables}
    for loop, counter in origin.items():
        if not (variable := kernel.loop_variables.get(loop, (loop, p.Variable(loop)))):
            continue
        name, value = variable
        # The value may have used a size that has since been fixed.
        is_computable = mentioned(value) <= known.union(origin)
        yield (name, substitute(value, origin)) if is_computable else (f"the count of {name}", counter)


class _Report:
    """Builds the statements that describe one failed assignment."""

    def __init__(self, instruction: Instruction, memory: Memory) -> None:
        self.instruction, self.memory, self.kernel = instruction, memory, memory.kernel
        updated = [(instruction.assignee, ())] if instruction.accumulates else []
        reads = dict.fromkeys([*updated, *_reads(expand_rules(instruction.expression))])
        # Each operand, with its value and the tests that say whether it is read.
        self.operands = [
            (node, memory.values.lower(node)[0], [memory.values.truth(each) for each in conditions])
            for node, conditions in reads
            if not (conditions and (node, ()) in reads) and not _is_loop(node, instruction)
        ]

    def has_infinite_operand(self) -> Value:
        floats = ((value, tests) for _, value, tests in self.operands if value.dtype.kind in "fc")
        return logical("or", (logical("and", [*tests, _is_infinite(value)]) for value, tests in floats))

    def _add_name(self, message: Message, node: Expr) -> None:
        """Add a variable's name, or an element's with the values of the user's own indices."""
        if isinstance(node, p.Lookup):
            self._add_name(message, node.aggregate)
            message.add_text(f".{node.name}")
            return
        name, index = parts(self.kernel.declared(node))
        temporary = self.kernel.temporary_variables.get(name)
        index = index[temporary.instance_axes if temporary else 0 :]
        updates = [each for each in self.kernel.instructions if each.accumulates and each.target == name]
        is_total = bool(updates)
        message.add_text(f"the {updates[0].accumulates}" if is_total else self.kernel.variable_names.get(name, name))
        for axis, position in enumerate(() if is_total else index):
            message.add_text(", " if axis else "[")
            message.add_value(position)
        message.add_text("]" if index and not is_total else "")

    def _line(self, node: Expr, value: Value, verb: str) -> Message:
        message = Message(self.memory)
        message.add_text("  ")
        self._add_name(message, node)
        message.add_text(f" {verb} ")
        message.add_lowered(value)
        message.add_text("\n")
        return message

    def statements(self, result: Value) -> Iterator[Statement]:
        instruction, heading = self.instruction, Message(self.memory)
        heading.add_text(non_finite_heading(self.kernel.name, instruction.place))
        loops = list(_users_loops(self.kernel, instruction))
        for position, (name, counter) in enumerate(loops):
            heading.add_text(f"{', ' if position else 'at '}{name} = ")
            heading.add_value(counter)
        heading.add_text(":\n" if loops else "where:\n")
        yield heading.statement(Stop)
        for node, value, tests in self.operands:
            if value.dtype.kind != "V":
                line = self._line(node, value, "is").statement(Stop)
                yield If(logical("and", tests), (line,)) if tests else line
        assignee = instruction.assignee
        for field in instruction.fields:
            assignee = p.Lookup(assignee, field)
        yield replace(self._line(assignee, result, "would become").statement(Stop), is_last=True)


def with_finite_check(statement: Statement, instruction: Instruction, memory: Memory) -> Statement:
    """Return an instruction's statement with a test of the value that it stores, if it computes a float."""
    if not (isinstance(statement, Assign) and statement.value.dtype.kind in "fc"):
        return statement
    if (is_computed := _is_computed(statement.value)) == const(False, BOOL):
        return statement
    constants = (each for each in subvalues(statement.value) if isinstance(each, Const) and each.dtype.kind == "f")
    has_infinity = any(math.isinf(float(each.text)) for each in constants)
    result, report = Var("'result", statement.target.dtype), _Report(instruction, memory)
    is_new_infinity = logical("and", [_is_infinite(result), Op("not", (report.has_infinite_operand(),), BOOL)])
    is_bad = _is_nan(result) if has_infinity else logical("or", [_is_nan(result), is_new_infinity])
    # After another check has failed, the kernel runs on with zeros, and that check is the one to report.
    is_first = logical("and", [is_bad, is_computed, failure_test(is_device=False, has_failed=False)])
    fault = NonFiniteFault("a NaN or an infinity", instruction.place)
    test = If(Op(FAILS, (is_first, fault_code(fault)), BOOL), tuple(report.statements(result)))
    return CompoundStatement((Let(result, statement.value), test, replace(statement, value=result)))
