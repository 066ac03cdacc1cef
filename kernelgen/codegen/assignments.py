"""Lower instructions to statements: assignments, atomic updates and the user's C."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.types import TypeMismatch, component, type_of
from kernelgen.codegen.c_calls import CallLowering, is_call_statement
from kernelgen.codegen.finite_checks import with_finite_check
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    Assign,
    Atomic,
    CompoundStatement,
    If,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    Verbatim,
    located,
)
from kernelgen.codegen.tracing import printed, traced
from kernelgen.codegen.values import OPERATOR_NAMES, accumulate, neutral, operand, operation
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import AddressSpace, Temporary
from kernelgen.ir.expr import Anything, Code, Expr, Invocation, Minus, Neutral, Print, children_of, is_access, parts
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.numtype import NumType
from kernelgen.ir.tags import TagKind
from kernelgen.legality.tagged import LoopExtent


class StatementLowering:
    """Lowers the instructions of one kernel.

    `statement(instruction, predicates)` is the entry point. It is cached, since an instruction stands in each version
    of its loops.
    """

    def __init__(self, memory: Memory, extents: Mapping[str, LoopExtent], is_device: bool) -> None:
        self.memory = memory
        self.extents = extents
        self.values = memory.values
        self.kernel = memory.kernel
        self.is_device = is_device
        self.statement = functools.cache(self._statement)

    def _statement(self, instruction: Instruction, predicates: Sequence[Expr]) -> Statement:
        """Return the statement for an instruction, inside an `if` for each predicate."""
        self.memory.place = instruction.place
        try:
            if isinstance(instruction.expression, Print):
                statement = printed(instruction.expression, self.memory)
            elif isinstance(instruction.expression, Code):
                statement = self.verbatim(instruction.expression.visible, instruction.assignees)
            elif isinstance(instruction.expression, Invocation) and is_call_statement(instruction):
                statement = CallLowering(self.memory, instruction.expression, instruction.assignees).statement(
                    instruction
                )
            else:
                statement = self.assignment(instruction)
                if self.memory.checking.checks_finite:
                    statement = with_finite_check(statement, instruction, self.memory)
                statement = traced(statement, instruction, self.memory, self.extents)
            for predicate in reversed(predicates):
                statement = If(self.values.truth(predicate), (statement,))
            return located([statement], instruction.place)[0] if self.kernel.options.is_debug else statement
        except TypeMismatch as mismatch:
            raise KernelgenError(str(mismatch), instruction.place) from mismatch

    def location(self, node: Expr) -> Load | Var:
        """Lower an expression that can be assigned to."""
        place, _ = self.values.lower(node)
        assert isinstance(place, (Load, Var))
        return place

    def stored_value(self, instruction: Instruction, expr: Expr, target: Value) -> Value:
        """Return what to store in `target`: `expr` in its type, combined with its old value if it accumulates."""
        if isinstance(expr, Neutral):
            return neutral(expr.operation, target.dtype)
        typed = self.values.lower(expr)
        if instruction.accumulates:
            return accumulate(instruction.accumulates, target, typed[0])
        return operand(typed, target.dtype)

    def assignment(self, instruction: Instruction) -> Statement:
        whole = instruction.assignee
        for name in instruction.fields:
            whole = p.Lookup(whole, name)
        target, expr = self.location(whole), instruction.expression
        if instruction.update:
            self.require_commuting_updates(instruction, target)
        if isinstance(target, Load) and instruction.update and self.is_contended(instruction, target):
            return self.atomic(instruction, target)
        if not (names := NumType(target.dtype).components):
            return Assign(target, self.stored_value(instruction, expr, target))
        # All components are computed before any is stored, since each may read the others.
        fields = [self.location(p.Lookup(whole, name)) for name in names]
        lets, stores = [], []
        for name, field in zip(names, fields, strict=True):
            variable = Var(f"'{name}", field.dtype)
            lets.append(Let(variable, self.stored_value(instruction, component(expr, name, self.memory.types), field)))
            stores.append(Assign(field, variable))
        return CompoundStatement((*lets, *stores))

    @functools.cached_property
    def updated_by_lanes(self) -> set[str]:
        """The variables that get atomic updates inside a lane loop.

        No barrier separates updates that commute, so any other update of such a variable may run at the same time.
        """
        updates = (instruction for instruction in self.kernel.instructions if instruction.update)
        return {i.target for i in updates if any(self.kernel.tag(loop).kind is TagKind.LANE for loop in i.loops)}

    def is_contended(self, instruction: Instruction, target: Load) -> bool:
        """Return whether other threads or lanes may update the target at the same time."""
        if self.is_device:
            is_in_group = any(self.kernel.tag(loop).kind is TagKind.GROUP for loop in instruction.loops)
            is_shared = is_in_group or instruction.target in self.updated_by_lanes
            return is_shared and target.buffer.space is not AddressSpace.PRIVATE
        # The lanes of a vector make an atomic statement one after another.
        return self.memory.is_shared_on_cpu(instruction)

    def require_commuting_updates(self, instruction: Instruction, target: Value) -> None:
        """Refuse atomic updates whose conversion makes their order matter. The legality check took them to commute."""
        assert instruction.update
        dtype = (type_of(instruction.expression, self.memory.types) or NumType(target.dtype)).dtype
        kind = target.dtype.kind
        is_modular = kind in "iu" and dtype.kind in "biu" and instruction.update[0] not in (p.Min, p.Max)
        if dtype != target.dtype and not (kind in "fc" or is_modular):
            raise TypeMismatch(
                f"each atomic update would be cut from {dtype} to {target.dtype}, so their order would matter; "
                "cast the operand"
            )

    def atomic(self, instruction: Instruction, target: Load) -> Statement:
        """Return an atomic update of `target`, with all other operands combined into one value."""
        assert instruction.update
        kind, others = instruction.update
        working = type_of(instruction.expression, self.memory.types)
        assert working is not None
        name, dtype = OPERATOR_NAMES[kind], working.dtype
        if target.dtype.kind == "V" or (dtype.kind == "c" and (name != "+" or target.dtype.kind != "c")):
            raise TypeMismatch(f"there is no atomic {name} of {NumType(target.dtype)} and {working}")
        if self.is_device and target.dtype.itemsize < 4:
            raise TypeMismatch(f"devices have no atomic updates of {target.dtype}; use 32 or 64 bits")
        terms = tuple(children_of(instruction.expression))
        position = next(
            k for k, term in enumerate(terms) if is_access(term) and parts(term) == parts(instruction.assignee)
        )
        if kind in (p.Sum, p.Product) and position > 1 and self.values.lower(kind(terms[:2]))[1].dtype != dtype:
            # Terms in front of the target are combined first, in a type of their own.
            others = (kind(others[:position]), *others[position:])
        args = [operand(self.values.lower(term.child if isinstance(term, Minus) else term), dtype) for term in others]
        signed = [
            Op("minus", (arg,), dtype) if isinstance(term, Minus) else arg
            for arg, term in zip(args, others, strict=True)
        ]
        if isinstance(others[0], Minus):
            signed[0] = Op("neg", (args[0],), dtype)
        value = functools.reduce(lambda left, right: operation(name, (left, right), dtype), signed)
        return Atomic(target, operation(name, (target, value), dtype).name, value)

    def verbatim(self, code: Code, assignees: Sequence[Expr]) -> Statement:
        """Return the user's C, with the values that it reads and the places that it writes."""
        inputs = [self.code_operand(node, is_written=False) for node in code.children]
        outputs = [self.code_operand(node, is_written=True) for node in assignees]
        return Verbatim(code.text, code.names, (*inputs, *outputs), len(inputs))

    def code_operand(self, node: Expr, is_written: bool) -> Value:
        """Lower an operand of the user's C. An array that it writes or indexes itself becomes a pointer."""
        if not isinstance(node, p.Subscript) or not (is_written or Anything() in node.index):
            return self.values.lower(node)[0]
        name, index = parts(node)
        array = self.kernel.arrays[name]
        hidden = array.instance_axes if isinstance(array, Temporary) else 0
        if len(index) == hidden:
            return self.location(node)
        first = self.location(p.Subscript(node.aggregate, (*index[:hidden], *(Anything() for _ in index[hidden:]))))
        return Op("address", (first,), first.dtype)
