"""The user's own C, for the reference interpreter. Each piece is compiled as a kernel of one instruction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.types import type_of
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.expr import (
    SWEPT,
    Anything,
    Code,
    Expr,
    Invocation,
    SubArray,
    TypeCast,
    Values,
    access,
    parts,
    substitute,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.ir.linear import add, multiply
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.ir.sub_arrays import step_of
from kernelgen.polyhedra.region import Region
from kernelgen.runtime.binding import Number, only_element
from kernelgen.runtime.c import CExecutable
from kernelgen.runtime.reference_state import State


def _compile_instruction(
    kernel: KernelIR, args: Sequence[ArrayArgument | Scalar], assignee: Expr, expression: Expr
) -> Callable[..., object]:
    """Compile `assignee = expression` as a kernel with `args`. It keeps the preambles and functions of `kernel`."""
    instruction = Instruction("code", assignee, expression, (), Region.everything(), written_id="code")
    bare = replace(kernel.written, temporary_variables={}, assumptions=(), options=Options())
    compiled = CExecutable(replace(bare, args=tuple(args), instructions=(instruction,)))
    return lambda *values, **named: compiled.call(values, named)


class CompiledCall:
    """One call of a C function, as a kernel of its own. `results` is None for a call in an expression.

    That kernel takes the scalars and `loops` of the caller, the arrays that are passed, each other operand's value,
    and the index of each sub-array's first element. `compile_value` gives the function that evaluates an expression.
    """

    def __init__(
        self,
        state: State,
        call: Invocation,
        results: Sequence[Expr] | None,
        loops: Sequence[str],
        compile_value: Callable[[Expr], Callable[[], Number]],
    ) -> None:
        self.state, self.compile_value = state, compile_value
        self.args: dict[str, ArrayArgument | Scalar] = {}
        self.values: dict[str, Callable[[], object]] = {}
        self.fresh_name = state.kernel.name_generator()
        for name in (*loops, *(arg.name for arg in state.kernel.args if isinstance(arg, Scalar))):
            self._add_scalar(name, p.Variable(name), name in state.kernel.integers)

        expression: Expr = replace(call, children=tuple(map(self._operand, call.children)), overwrites=())
        if results is None:
            # The cast keeps the call an expression, which its function may print in another way than a statement.
            results, expression = [call], TypeCast(self._type_of(call), expression)
        assignees = [self._sub_array(part) if isinstance(part, SubArray) else self._number(part) for part in results]
        # The names of the arguments that receive the results which are numbers.
        self.numbers = [assignee.name for assignee in assignees if isinstance(assignee, p.Variable)]
        left = assignees[0] if len(assignees) == len(self.numbers) == 1 else Values(tuple(assignees))
        self.function = _compile_instruction(state.kernel, list(self.args.values()), left, expression)

    def _type_of(self, expr: Expr) -> NumType:
        found = type_of(expr, self.state.types)
        assert found is not None
        return NumType(found.dtype)

    def _add_scalar(self, name: str, value: Expr, is_index: bool = False) -> Expr:
        evaluate, num_type = self.compile_value(value), self._type_of(value)
        self.args[name] = Scalar(name, INDEX if is_index else num_type)
        self.values[name] = (lambda: int(cast("int", evaluate()))) if is_index else evaluate
        return p.Variable(name)

    def _operand(self, part: Expr) -> Expr:
        return self._sub_array(part) if isinstance(part, SubArray) else self._add_scalar(self.fresh_name("x"), part)

    def _number(self, result: Expr) -> Expr:
        name, num_type = self.fresh_name("result"), self._type_of(result)
        self.args[name] = ArrayArgument(name, num_type, ())
        self.values[name] = lambda: np.zeros((), num_type.dtype)
        return p.Variable(name)

    def _sub_array(self, part: SubArray) -> Expr:
        name, index = parts(part.child)
        array, parameters = self.state.kernel.arrays[name], self.state.kernel.parameters
        slack = array.slack if isinstance(array, ArrayArgument) else (0,) * len(index)
        shape = tuple(
            extent if extent is not None and extra == 0 and is_affine(extent, parameters) else None
            for extent, extra in zip(array.shape or (), slack, strict=True)
        )
        slack = tuple(None if extent is None else 0 for extent in shape)
        self.args[name] = ArrayArgument(name, self._type_of(part), shape, array.order, slack=slack)
        self.values[name] = lambda: self.state.as_array(name)
        counters = SWEPT[: len(part.extents)]

        def from_first(axis: Expr) -> Expr:
            first = self._add_scalar(self.fresh_name("first"), substitute(axis, dict.fromkeys(counters, 0)), True)
            return add(first, *(multiply(step_of(axis, counter) or 0, p.Variable(counter)) for counter in counters))

        return replace(part, child=access(name, map(from_first, index)))

    def __call__(self) -> tuple[list[Number], Mapping[str, np.ndarray]]:
        """Make the call. Return the results that are numbers, and the arrays as it has left them."""
        values = {name: evaluate() for name, evaluate in self.values.items()}
        self.function(**values)
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        return [only_element(arrays[name]) for name in self.numbers], arrays


def compiled_code(
    kernel: KernelIR, code: Code, types: Mapping[str, NumType], arrays: Mapping[str, str]
) -> Callable[..., object]:
    """Return a Python function that runs C code, and takes each of the code's names as a keyword.

    `arrays` maps some of those names to the kernel's variables that they stand for. The others are scalars.
    """
    args: list[ArrayArgument | Scalar] = []
    nodes = []
    for name in code.names:
        type_, rank = NumType(types[name].dtype), 0
        if name in arrays:
            variable = kernel.arrays[arrays[name]]
            rank = len(variable.shape or ())
            args.append(ArrayArgument(name, type_, (None,) * rank, variable.order, slack=(None,) * rank))
        else:
            args.append(Scalar(name, type_))
        nodes.append(access(name, [Anything()] * rank))
    operands, assignees = nodes[: len(code.children)], nodes[len(code.children) :]
    return _compile_instruction(kernel, args, Values(tuple(assignees)), replace(code, children=tuple(operands)))
