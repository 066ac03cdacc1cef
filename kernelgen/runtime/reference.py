"""The reference interpreter: written order, one iteration at a time, with no code generation."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.analysis.liveness import Liveness
from kernelgen.analysis.tree import Loop, Node, Order, tree_as_listed
from kernelgen.analysis.types import TypeMismatch, infer_types, operands_of, type_of, working_type
from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr, Literal, Minus, Neutral, Reduction, TypeCast, expand_rules, parts
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.linear import COMPARISONS
from kernelgen.ir.numtype import NumType
from kernelgen.ir.printing import show
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.runtime.binding import Binding
from kernelgen.runtime.compiled import CompiledKernel, HostArray, out_of_bounds
from kernelgen.runtime.reference_numbers import FOLDS, OPERATORS, IndexValue, apply, cast, identity, math_function
from kernelgen.transform.declare import redefine

Evaluate = Callable[[], Any]


class _Interpreter:
    def __init__(
        self, kernel: Kernel, types: Mapping[str, NumType], arrays: Mapping[str, HostArray], scalars: Mapping[str, Any]
    ) -> None:
        self.kernel = kernel
        self.types = types
        self.arrays = arrays
        self.values = {name: IndexValue(v) if name in kernel.parameters else v for name, v in scalars.items()}
        self.sizes = equal((name, int(self.values[name])) for name in kernel.parameters)
        self.temporaries: dict[str, dict[tuple[int, ...], Any]] = defaultdict(dict)

    def points(self, domain: Region, loops: Sequence[str]) -> list[tuple[int, ...]]:
        return (domain & self.sizes).without(self.kernel.parameters).points_of(loops)

    def type(self, expr: Expr) -> NumType:
        found = type_of(expr, self.types)
        assert found is not None
        return found

    def element(self, node: Expr, loops: tuple[str, ...], domain: Region) -> Callable[[], tuple[int, ...]]:
        name, index = parts(node)
        axes = [self.compile(axis, loops, domain) for axis in index]
        if any(self.type(axis).kind not in "iu" for axis in index):
            raise TypeMismatch(f"the indices of {show(node)} must be integers")
        shape = self.arrays[name].shape if name in self.arrays else ()

        def locate() -> tuple[int, ...]:
            where = tuple(int(axis()) for axis in axes)
            if not all(0 <= position < extent for position, extent in zip(where, shape, strict=False)):
                raise out_of_bounds(self.kernel.name, f"the index {where} of {show(node)}")
            return where

        return locate

    def read(self, name: str, where: tuple[int, ...]) -> Any:
        if name in self.arrays:
            return self.arrays[name][where]
        if where not in self.temporaries[name]:
            raise ArgumentError(
                f"kernel {self.kernel.name!r} reads {name}{list(where) or ''}, which nothing has written"
            )
        return self.temporaries[name][where]

    def compile(self, expr: Expr, loops: tuple[str, ...], domain: Region) -> Evaluate:
        """A function that evaluates an expression at the present values of `loops`."""

        def sub(child: Expr) -> Evaluate:
            return self.compile(child, loops, domain)

        match expr:
            case int() | Literal():
                value = expr if isinstance(expr, int) else expr.value
                return lambda: value
            case p.Variable(name) if name not in self.kernel.arrays:
                return lambda: self.values[name]
            case p.Variable() | p.Subscript():
                name, locate = parts(expr)[0], self.element(expr, loops, domain)
                return lambda: self.read(name, locate())
            case TypeCast(to, child):
                inner = sub(child)
                return lambda: cast(inner(), to)
            case Reduction():
                return self.reduction(expr, loops, domain)
            case p.If(condition, then, otherwise):
                test, yes, no, result = sub(condition), sub(then), sub(otherwise), self.type(expr)
                return lambda: cast(yes() if test() else no(), result)
            case p.LogicalAnd(children) | p.LogicalOr(children):
                tests, combine = list(map(sub, children)), all if isinstance(expr, p.LogicalAnd) else any
                result = self.type(expr)
                return lambda: cast(combine(test() for test in tests), result)
            case p.LogicalNot(child):
                inner, result = sub(child), self.type(expr)
                return lambda: cast(not inner(), result)
        children, result = operands_of(expr), self.type(expr)
        first, *rest = (sub(child.child if isinstance(child, Minus) else child) for child in children)
        if isinstance(expr, p.Call) or (isinstance(expr, p.Power) and result.weak):
            working = NumType(working_type(expr, [self.type(child) for child in children]).dtype)
            function = math_function(expr.function.name) if isinstance(expr, p.Call) else OPERATORS[p.Power]  # type: ignore[union-attr]
            return lambda: cast(function(*(cast(operand(), working) for operand in (first, *rest))), result)
        if isinstance(expr, p.Comparison):
            return lambda: apply(COMPARISONS[expr.operator], first(), rest[0]())
        if not rest:
            return lambda: apply(OPERATORS[type(expr)], first())
        steps = [
            (OPERATORS[Minus if isinstance(c, Minus) else type(expr)], f)
            for c, f in zip(children[1:], rest, strict=True)
        ]
        return lambda: functools.reduce(lambda total, step: apply(step[0], total, step[1]()), steps, first())

    def reduction(self, node: Reduction, loops: tuple[str, ...], domain: Region) -> Evaluate:
        inside, result = domain & node.domain, self.type(node)
        ranges = defaultdict(list)
        for point in sorted(self.points(inside, loops + node.loops)):
            ranges[point[: len(loops)]].append(point[len(loops) :])
        term, fold = self.compile(node.child, loops + node.loops, inside), FOLDS[node.operation]

        def evaluate() -> Any:
            total = identity(node.operation, result)
            for point in ranges[tuple(self.values[loop] for loop in loops)]:
                self.values.update(zip(node.loops, map(IndexValue, point), strict=True))
                total = apply(fold, total, cast(term(), result))
            return total

        return evaluate

    def action(self, instruction: Instruction) -> Callable[[tuple[int, ...]], None]:
        instruction = instruction.map_expressions(expand_rules)
        name, loops, domain, expr = instruction.target, instruction.loops, instruction.domain, instruction.expression
        to = self.types[name]
        if not isinstance(expr, Neutral) and self.type(expr).kind == "c" and to.kind not in "cb":
            raise TypeMismatch(f"a complex value cannot become {to}; use real, imag or abs")
        predicates = [self.compile(predicate, loops, domain) for predicate in instruction.predicates]
        value = (
            functools.partial(identity, expr.operation, to)
            if isinstance(expr, Neutral)
            else self.compile(expr, loops, domain)
        )
        locate = self.element(instruction.assignee, loops, domain)
        memory: Any = self.arrays.get(name, self.temporaries[name])

        def run(point: tuple[int, ...]) -> None:
            self.values.update(zip(loops, map(IndexValue, point), strict=True))
            if all(predicate() for predicate in predicates):
                result, where = cast(value(), to), locate()
                if instruction.accumulates:
                    result = apply(FOLDS[instruction.accumulates], self.read(name, where), result)
                memory[where] = result

        return run

    def events(
        self, nodes: Sequence[Node], places: tuple[int, ...] = ()
    ) -> Iterator[tuple[tuple[int, ...], Instruction]]:
        """Each iteration, after its time: the places in the tree, with the loops' values between them."""
        for place, node in enumerate(nodes):
            if isinstance(node, Loop):
                yield from self.events(node.body, (*places, place))
            elif isinstance(node, Instruction):
                for point in self.points(node.domain, node.loops):
                    yield (*(n for pair in zip(places, point, strict=True) for n in pair), place), node

    def run(self) -> None:
        actions = {}
        instruction = self.kernel.instructions[0]
        try:
            with budget("the reference interpreter"):
                for instruction in self.kernel.instructions:
                    actions[instruction] = self.action(instruction)
                events = sorted(self.events(tree_as_listed(self.kernel.instructions)), key=lambda event: event[0])
            with np.errstate(all="ignore"):
                for time, instruction in events:
                    actions[instruction](time[1::2])
        except (TypeMismatch, OverflowError) as error:
            raise KernelgenError(str(error), instruction.place) from error


class ReferenceKernel(CompiledKernel):
    target = "reference"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._meaning, self._note = kernel.written, "interpreted in written order"
        order, refs = Order(tree_as_listed(self._meaning.instructions)), refs_by_variable(self._meaning)
        with budget("the reference interpreter"):
            if any(
                Liveness(self._meaning, order, refs.get(name, [])).open_reads
                for name in self._meaning.temporary_variables
            ):
                self._meaning = redefine(replace(kernel, history=()))
                self._note = "interpreted in the transformed order, since written order leaves a temporary unwritten"

    def _may_fail_midway(self) -> bool:
        return True

    def _run_on_host(self, binding: Binding, arrays: Mapping[str, HostArray], scalars: Mapping[str, Any]) -> None:
        self._record(binding.types, [self._note], "")
        types = infer_types(self._meaning, infer_types(self.kernel.written, binding.types))
        sizes = {name: binding.sizes[name] for name in self.kernel.parameters}
        _Interpreter(self._meaning, types, arrays, {**scalars, **sizes}).run()
