"""The reference interpreter. It runs a kernel in written order, one iteration at a time, with no code generation."""

from __future__ import annotations

import heapq
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.analysis.tree import LoopNode, Node, is_endless, loops_in, tree_as_listed
from kernelgen.analysis.types import (
    TypeMismatch,
    infer_types,
)
from kernelgen.analysis.value_checks import wants_value_checks, with_value_checks
from kernelgen.codegen.c_calls import is_call_statement
from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import (
    Anything,
    Code,
    Expr,
    Invocation,
    Print,
    SubArray,
    data_in,
    expand_rules,
    parts,
    walk,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.ir.traces import trace_format, value_format
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.binding import Binding, Number, only_element
from kernelgen.runtime.executable import Executable
from kernelgen.runtime.reference_c import compiled_code
from kernelgen.runtime.reference_numbers import FOLDS, IndexValue, apply, apply_to_components, convert
from kernelgen.runtime.reference_state import Point, State
from kernelgen.runtime.reference_sums import BlockedSum, is_blocked
from kernelgen.runtime.reference_values import Evaluator
from kernelgen.transform.declare import redefine

# Instructions, each with the values of its loops.
_Instances: TypeAlias = Iterator[tuple[Instruction, Point]]


def _run_subroutine(kernel: KernelIR, operands: Sequence[Number]) -> Number:
    """Interpret a kernel that takes scalars and writes its last argument, and return that."""
    types = infer_types(kernel, {})
    *arguments, output = kernel.args
    scalars = {arg.name: convert(value, types[arg.name]) for arg, value in zip(arguments, operands, strict=True)}
    storage = np.zeros((), types[output.name].dtype)
    _Interpreter(State(kernel, types, {output.name: storage}, scalars)).run()
    return only_element(storage)


def _numbers_in(value: np.ndarray) -> Iterator[float]:
    """Yield the real numbers that `value_format` takes for a value."""
    if names := NumType(value.dtype).components or value.dtype.names:
        for name in names:
            yield from _numbers_in(value[name])
    else:
        yield from (value.real.item(), value.imag.item()) if value.dtype.kind == "c" else (value.item(),)


def _needs_stepping(loop: LoopNode) -> bool:
    """Return whether data decides the iterations of a loop or of one inside it, so that they cannot be listed first."""
    return any(map(is_endless, loops_in([loop]))) or any(data_in(*each.predicates) for each in loop.instructions)


class _Interpreter:
    """Runs a kernel's instructions on a state. It leaves their expressions to an `Evaluator`."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.kernel = state.kernel
        self.evaluator = Evaluator(state, _run_subroutine)
        # How many instances of instructions have run with all their predicates true.
        self.executed = 0
        # By accumulator and element, the single-precision sums that are under way.
        self.sums: dict[str, dict[Point, BlockedSum]] = defaultdict(dict)

    def run(self) -> None:
        instructions = [i.map_expressions(expand_rules) for i in self.kernel.instructions if not i.marker]
        if wants_value_checks(self.kernel):
            instructions = [with_value_checks(i, self.kernel, self.state.types) for i in instructions]
        compiled = {}
        instruction = None
        try:
            with budget("the reference interpreter"), np.errstate(all="ignore"):
                for instruction in instructions:
                    compiled[instruction] = self._compile(instruction)
                for instruction, point in self._instances(tree_as_listed(instructions), ()):
                    compiled[instruction](point)
        except (TypeMismatch, OverflowError) as error:
            raise KernelgenError(str(error), instruction.place if instruction else None) from error

    def _compile(self, instruction: Instruction) -> Callable[[Point], None]:
        """Return a function that runs an instruction for some values of its loops, if its predicates hold."""
        state, loops = self.state, instruction.loops
        predicates = [self.evaluator.compile(each, loops, instruction.domain) for each in instruction.predicates]
        if isinstance(instruction.expression, Print):
            execute = self._compile_print(instruction, instruction.expression)
        elif isinstance(instruction.expression, Code):
            execute = self._compile_c_code(instruction, instruction.expression.visible)
        elif isinstance(instruction.expression, Invocation) and is_call_statement(instruction):
            execute = self._compile_c_call(instruction, instruction.expression)
        else:
            execute = self._compile_assignment(instruction)

        def run(point: Point) -> None:
            state.place = instruction.place
            state.set_loops(loops, point)
            if all(predicate() for predicate in predicates):
                execute()
                self.executed += 1

        return run

    def _compile_assignment(self, instruction: Instruction) -> Callable[[], None]:
        state, evaluator = self.state, self.evaluator
        name, loops, domain = instruction.target, instruction.loops, instruction.domain
        operation = instruction.accumulates
        assignee: Expr = instruction.assignee
        for field in instruction.fields:
            assignee = p.Lookup(assignee, field)
        target_type = evaluator.type_of(assignee)
        evaluate = evaluator.compile_as(instruction.expression, target_type, loops, domain)
        locate = evaluator.compile_index(instruction.assignee, loops, domain)
        sums, is_traced = self.sums[name], self.kernel.options.is_traced

        def run() -> None:
            value, index = evaluate(), locate()
            if not operation:
                sums.pop(index, None)
            elif target_type.components:
                value = apply_to_components(FOLDS[operation], state.read(name, index), value, target_type)
            elif is_blocked(operation, target_type):
                if index not in sums:
                    sums[index] = BlockedSum(state.read(name, index))
                value = sums[index].add(value)
            else:
                value = apply(FOLDS[operation], state.read(name, index), value)
            state.write(name, index, instruction.fields, value)
            if is_traced:
                self._trace(instruction, index, target_type)

        return run

    def _trace(self, instruction: Instruction, index: Point, num_type: NumType) -> None:
        """Print the line for an assignment that has just run."""
        rank = len(parts(self.kernel.without_instance_axes(instruction).assignee)[1])
        line = trace_format(self.kernel, instruction, (), (), rank) % index[len(index) - rank :]
        if self.kernel.options.trace_assignment_values:
            value = np.asarray(self.state.read(instruction.target, index), self.state.types[instruction.target].dtype)
            for field in instruction.fields:
                value = value[field]
            line += f" = {value_format(num_type)}" % tuple(_numbers_in(value))
        print(line)

    def _compile_print(self, instruction: Instruction, line: Print) -> Callable[[], None]:
        types = list(map(self.evaluator.type_of, line.children))
        operands = [
            self.evaluator.compile_as(value, num_type, instruction.loops, instruction.domain)
            for value, num_type in zip(line.children, types, strict=True)
        ]

        def run() -> None:
            words = [
                value_format(num_type, is_precise=True) % tuple(_numbers_in(np.asarray(evaluate(), num_type.dtype)))
                for evaluate, num_type in zip(operands, types, strict=True)
            ]
            print("".join(text + word for text, word in zip(line.texts, [*words, ""], strict=True)))

        return run

    def _compile_c_call(self, instruction: Instruction, call: Invocation) -> Callable[[], None]:
        """Compile a call of a C function that is a whole statement."""
        state, evaluator, scope = self.state, self.evaluator, (instruction.loops, instruction.domain)
        results = instruction.assignees
        make_call = evaluator.compile_c_call(call, results, *scope)
        numbers = [(parts(r)[0], evaluator.compile_index(r, *scope)) for r in results if not isinstance(r, SubArray)]
        arrays = [
            (parts(r.child)[0], evaluator.compile_elements(r, *scope)) for r in results if isinstance(r, SubArray)
        ]

        def run() -> None:
            places = [(name, locate()) for name, locate in numbers]
            elements = [(name, index) for name, list_elements in arrays for index in list_elements()]
            values, contents = make_call()
            for name, index in elements:
                state.write(name, index, (), contents[name][index])
            for (name, index), value in zip(places, values, strict=True):
                state.write(name, index, (), value)

        return run

    def _compile_c_code(self, instruction: Instruction, code: Code) -> Callable[[], None]:
        """Compile a CInstruction as a kernel of its own. The temporaries that it takes are copied in and back."""
        state, evaluator = self.state, self.evaluator
        nodes = dict(zip(code.names, (*code.children, *instruction.assignees), strict=True))
        written = code.names[len(code.children) :]
        # By their names in the C code: the kernel's variables that it takes as arrays, and its scalar operands.
        variables = {
            name: parts(node)[0] for name, node in nodes.items() if name in written or Anything() in walk(node)
        }
        operands = {
            name: evaluator.compile(node, instruction.loops, instruction.domain)
            for name, node in nodes.items()
            if name not in variables
        }
        types = {name: evaluator.type_of(node) for name, node in nodes.items()}
        function = compiled_code(self.kernel, code, types, variables)

        def run() -> None:
            arrays = {variable: state.as_array(variable) for variable in variables.values()}
            scalars = {name: evaluate() for name, evaluate in operands.items()}
            function(**scalars, **{name: arrays[variable] for name, variable in variables.items()})
            for variable in set(instruction.targets) - state.arrays.keys():
                state.temporaries[variable].update(np.ndenumerate(arrays[variable]))

        return run

    def _instances(self, nodes: Sequence[Node], fixed: tuple[str, ...]) -> _Instances:
        """Yield the instances in some nodes in written order, while the loops in `fixed` have their current values.

        The caller runs each before it asks for the next, so a data bound is read after all that precedes its loop.
        """
        for node in nodes:
            if isinstance(node, LoopNode) and is_endless(node):
                yield from self._while_loop(node, fixed)
            elif isinstance(node, LoopNode) and _needs_stepping(node):
                yield from self._stepped_loop(node, fixed)
            else:
                outer = tuple(self.state.integers[loop] for loop in fixed)
                for time, instruction in sorted(self._timestamps(node, fixed), key=operator.itemgetter(0)):
                    yield instruction, outer + time[::2]

    def _timestamps(
        self, node: Node, fixed: tuple[str, ...], positions: tuple[int, ...] = ()
    ) -> Iterator[tuple[Point, Instruction]]:
        """Yield each instance in a node with its time: each loop's value, then the position in that loop's body."""
        if isinstance(node, LoopNode):
            for position, child in enumerate(node.body):
                yield from self._timestamps(child, fixed, (*positions, position))
        elif isinstance(node, Instruction):
            for point in self.state.points(node.domain, node.loops[len(fixed) :], fixed):
                yield tuple(itertools.chain.from_iterable(zip(point, positions, strict=True))), node

    def _while_loop(self, loop: LoopNode, fixed: tuple[str, ...]) -> _Instances:
        """Yield the instances in a loop without an upper bound. It ends after an iteration in which nothing ran."""
        for step in itertools.count():
            self.state.values[loop.name] = IndexValue(step)
            executed_before = self.executed
            yield from self._instances(loop.body, (*fixed, loop.name))
            if self.executed == executed_before:
                return

    def _stepped_loop(self, loop: LoopNode, fixed: tuple[str, ...]) -> _Instances:
        """Yield the instances in a loop one iteration at a time, for each value at which any instruction may run."""
        written = {name for instruction in loop.instructions for name in instruction.targets}
        candidates = []
        for each in loop.instructions:
            self.state.place = each.place
            candidates.append(
                self.evaluator.candidate_values(loop.name, fixed, each.loops, each.domain, each.predicates, written)
            )
        for value, _ in itertools.groupby(heapq.merge(*candidates)):
            self.state.values[loop.name] = IndexValue(value)
            yield from self._instances(loop.body, (*fixed, loop.name))


def _reads_unwritten_temporary(kernel: KernelIR) -> bool:
    """Return whether a kernel, run in its listed order, may read an element of a temporary before it is written."""
    liveness_of = liveness_as_listed(kernel)
    with budget("the reference interpreter"):
        return any(
            liveness_of(name).open_reads
            for name, temporary in kernel.temporary_variables.items()
            if not (temporary.table or temporary.is_vouched_for)
        )


class ReferenceExecutable(Executable):
    """Interprets the written kernel, or the transformed one if only its schedule supplies a temporary's values."""

    target = "reference"

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        if kernel.options.check_finite:
            raise KernelgenError("check_finite is for the target 'c', not for 'reference'. Run the kernel there.")
        if _reads_unwritten_temporary(self.kernel.written):
            self._interpreted = redefine(self.kernel)
            self._note = "interpreted in the transformed order, since written order leaves a temporary unwritten"
        else:
            self._interpreted = self.kernel.written
            self._note = "interpreted in written order"

    def _may_fail_midway(self) -> bool:
        return True

    def _run_on_host(self, binding: Binding, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Number]) -> None:
        self._record_version(binding.types, [self._note], "")
        types = infer_types(self._interpreted, infer_types(self.kernel.written, binding.types))
        sizes = {name: binding.sizes[name] for name in self.kernel.parameters}
        _Interpreter(State(self._interpreted, types, arrays, {**scalars, **sizes})).run()
