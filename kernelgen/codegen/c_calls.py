"""Lower the calls of the user's C functions, which may take pointers to sub-arrays and print their own calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pymbolic.primitives as p
from pymbolic.mapper.c_code import CCodeMapper

from kernelgen.analysis.types import TypeMismatch, type_of, typed_function
from kernelgen.codegen.checks import FAILS, IN_BOUNDS, fault_code, value_check
from kernelgen.codegen.nodes import (
    BOOL,
    FOREIGN,
    INT64,
    POINTER,
    If,
    Index,
    Load,
    Op,
    Statement,
    Template,
    Value,
    condition,
    logical,
    placeholder,
)
from kernelgen.codegen.values import Typed, convert
from kernelgen.ir.expr import Expr, Invocation, Negative, SubArray, TypeCast, has_any, is_access, parts, variables
from kernelgen.ir.faults import Fault
from kernelgen.ir.foreign import (
    ArgDescriptor,
    ArrayArgDescriptor,
    FixedStrideArrayDimTag,
    Operand,
    ValueArgDescriptor,
    overrides,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.linear import TRUE, all_of, compare
from kernelgen.ir.numtype import NumpyType, NumType
from kernelgen.ir.sub_arrays import corners, swept_strides
from kernelgen.syntax.conversion import converted

if TYPE_CHECKING:
    from kernelgen.codegen.memory import Memory


_ARITHMETIC = (p.Variable, p.Sum, p.Product, p.FloorDiv, p.Remainder, p.Min, p.Max, Negative, TypeCast)


def is_call_statement(instruction: Instruction) -> bool:
    """Return whether an instruction is printed by its function's `emit_call_insn`."""
    call = instruction.expression
    if not (isinstance(call, Invocation) and call.function):
        return False
    if not instruction.target:
        return True
    is_plain = not (instruction.accumulates or instruction.fields)
    has_arrays = any(isinstance(operand, SubArray) for operand in call.children)
    return (
        is_plain
        and overrides(call.function, "emit_call_insn")
        and (has_arrays or not overrides(call.function, "emit_call"))
    )


class _CallPrinter(CCodeMapper):
    """Prints the pymbolic expression that a function makes of its call. The kernel's values become placeholders."""

    def __init__(self, call: CallLowering) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call = call

    def rec(self, expr: Expr | str | np.generic, enclosing_prec: int) -> str:  # type: ignore[override]
        if isinstance(expr, str):
            return expr
        if isinstance(expr, np.generic):
            return super().rec(expr.item(), enclosing_prec)
        if self.call.is_kernel_value(expr):
            return str(self.call.rec(expr))
        return super().rec(expr, enclosing_prec)


class CallLowering:
    """Lowers one call. It is also the `expression_to_code_mapper` that the function gets, and collects the operands.

    `results` are the assignees of a call statement, and None for a call in an expression.
    """

    def __init__(self, memory: Memory, call: Invocation, results: Sequence[Expr] | None = None) -> None:
        self.memory, self.call, self.results = memory, call, results or ()
        self.kernel = memory.kernel
        typed = typed_function(call, memory.types, results)
        assert typed is not None
        by_key = dict(enumerate(call.children)) | {-1 - k: result for k, result in enumerate(self.results)}
        descriptors = {key: self._descriptor(part) for key, part in by_key.items()}
        if results is None:
            descriptors[-1] = ValueArgDescriptor()
        signature = id(call.function), typed.arguments, typed.results, tuple(descriptors.values())
        self.function = memory.functions.setdefault(signature, typed.described(descriptors))
        for part, wanted in zip((*call.children, *self.results), (*typed.arguments, *typed.results), strict=False):
            if isinstance(part, SubArray):
                self._require_type(part, wanted)
        self.operands: list[Value] = []
        # The conditions under which a sub-array whose place depends on data leaves its array.
        self.overruns: list[Value] = []

    def _require_type(self, part: Expr, wanted: NumType) -> None:
        """Raise unless an operand or a result, to which the function gets a pointer, has the type that it expects."""
        if (actual := self.infer_type(part)) != wanted.dtype:
            name = parts(part.child if isinstance(part, SubArray) else part)[0]
            raise TypeMismatch(f"{self.call.name!r} takes a pointer to {wanted}, but {name!r} is {actual}")

    def _descriptor(self, part: Expr) -> ArgDescriptor:
        if not isinstance(part, SubArray):
            return ValueArgDescriptor()
        name, index = parts(part.child)
        buffer = self.memory.buffers[name]
        strides = swept_strides(self.memory.stored_index(name, index), buffer.strides, len(part.extents))
        assert strides is not None
        return ArrayArgDescriptor(part.extents, buffer.space, tuple(map(FixedStrideArrayDimTag, strides)))

    def _pointer(self, part: SubArray) -> Value:
        """Return the address of a sub-array's first element. The checks of its corners go to `overruns`."""
        ends = [self.memory.values.lower(corner)[0] for corner in corners(part)]
        checks = {axis: None for end in ends if isinstance(end, Load) for axis in end.index if _is_check(axis)}
        outside = [_is_outside(check) for check in checks if isinstance(check, Op)]
        if outside:
            has_elements = all_of(compare(extent, ">", 0) for extent in part.extents)
            overrun = logical("or", outside)
            self.overruns.append(
                overrun if has_elements == TRUE else Op("and", (condition(has_elements), overrun), BOOL)
            )
        first = ends[0]
        if isinstance(first, Load):
            first = replace(
                first, index=tuple(a.args[0] if isinstance(a, Op) and a in checks else a for a in first.index)
            )
        return Op(POINTER, (first,), first.dtype)

    def _overrun(self) -> tuple[Value, Fault]:
        fault = Fault(f"a sub-array is out of bounds in the call of {self.call.name!r}", self.memory.place)
        return logical("or", self.overruns), fault

    def is_kernel_value(self, expr: Expr) -> bool:
        """Return whether a function's expression is a size or a scalar argument, or arithmetic on these."""
        names = variables(expr) if isinstance(expr, _ARITHMETIC) and not has_any(expr, (p.Call, p.Subscript)) else set()
        return bool(names) and names <= self.memory.types.keys() - self.kernel.arrays.keys()

    # The mapper's interface.

    def infer_type(self, expr: Expr) -> NumpyType:
        found = type_of(expr, self.memory.types)
        assert found is not None
        return NumpyType(found.dtype)

    def rec(self, expr: Expr, type_context: object = None, needed_dtype: NumpyType | None = None) -> Expr:
        expr = expr if isinstance(expr, p.ExpressionNode) else converted(expr)
        if isinstance(expr, SubArray):
            value = self._pointer(expr)
        else:
            value = self.memory.values.lower(expr)[0]
            # A result must stay a place.
            if needed_dtype is not None and not (is_access(expr) and value.dtype == needed_dtype):
                value = convert(value, np.dtype(needed_dtype))
        self.operands.append(value)
        return p.Variable(placeholder(len(self.operands) - 1))

    def __call__(
        self, expr: Expr, prec: object = None, type_context: object = None, needed_dtype: NumpyType | None = None
    ) -> Operand:
        return Operand(self.rec(expr, type_context, needed_dtype))

    # The two forms of a call.

    def value(self) -> Typed:
        """Lower a call that gives one number."""
        function, (result,) = self.function.callable, self.function.results
        emitted = function.emit_call(self, self.call, self.memory.target)
        text = f"({_CallPrinter(self)(emitted)})" if overrides(function, "emit_call") else self.function.c_name
        value: Value = Op(FOREIGN + text, tuple(self.operands), result.dtype)
        return value_check(value, *self._overrun()) if self.overruns else value, result

    def statement(self, instruction: Instruction) -> Statement:
        """Lower a call that is the whole right side of an instruction."""
        emitted, is_returned = self.function.callable.emit_call_insn(instruction, self.memory.target, self)
        text = _CallPrinter(self)(emitted)
        for position, (result, wanted) in enumerate(zip(self.results, self.function.results, strict=True)):
            if position or not is_returned or not _is_assignable(wanted, self.infer_type(result).dtype):
                self._require_type(result, wanted)
        if is_returned:
            if not self.results or isinstance(self.results[0], SubArray):
                raise TypeMismatch(f"emit_call_insn of {self.call.name!r} returns a value, which no number receives")
            text = f"{self.rec(self.results[0])} = {text}"
        names = tuple(f"operand {k + 1} of {self.call.name}" for k in range(len(self.operands)))
        call = Template(text, names, tuple(self.operands), first_written=0)
        if not self.overruns:
            return call
        overrun, fault = self._overrun()
        return If(Op("not", (Op(FAILS, (overrun, fault_code(fault)), BOOL),), BOOL), (call,))


def _is_assignable(source: NumType, target: np.dtype) -> bool:
    """Return whether C's own assignment converts a value as NumPy would."""
    return source.kind in "biuf" and target.kind in "iuf" and np.can_cast(source.dtype, target, "same_kind")


def _is_check(index: Value) -> bool:
    return isinstance(index, Op) and index.name == IN_BOUNDS


def _is_outside(check: Op) -> Value:
    """Return the condition under which an index check fails."""
    index, extent = convert(check.args[0], INT64), check.args[1]
    return Op("or", (Op("<", (index, Index(0)), BOOL), Op(">=", (index, extent), BOOL)), BOOL)
