"""One host function in C: a variable for each SSA value, a label for each block, and the counting of references.

A value holds a reference from its definition to its last use, unless it is *borrowed*: a parameter, a captured value,
or a view of one, all of which the caller keeps alive.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kernelgen.frontend.host.loops import LoopBody, loops_of
from kernelgen.frontend.host.pipeline import PlannedProgram
from kernelgen.frontend.host.program import VIEWS, HostFunction, Primitive
from kernelgen.frontend.host.regions import Region
from kernelgen.frontend.host.types import INT, NEVER, Composite, is_constant
from kernelgen.frontend.python.graph import BasicBlock, GraphOp, OpKind, SourceLoop, spelling
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind
from kernelgen.frontend.python.liveness import live_out
from kernelgen.frontend.python.naming import UNNAMED, ValueNames
from kernelgen.ir.kernel import Options
from kernelgen.target.comments import comment_text
from kernelgen.target.host import large_loops, sequences
from kernelgen.target.host.calls import print_call
from kernelgen.target.host.finite_checks import FiniteCheck, is_copy
from kernelgen.target.host.layouts import Value
from kernelgen.target.host.steps import File, Step
from kernelgen.target.source_lines import line_directive
from kernelgen.target.statements import indented

# Makes the Python function that runs a region as a kernel. It gives None where the region cannot be one.
RegionRunner = Callable[[HostFunction, Region], Callable[..., object]]


def identifier(name: str, number: int) -> str:
    """Return a C name that shows the user's. Its number keeps it apart from all others, and from C's own."""
    return f"{re.sub(r'[^0-9A-Za-z_]', '', name).lstrip('_0123456789') or 'v'}_{number}_"


class FunctionPrinter:
    def __init__(
        self,
        file: File,
        planned: PlannedProgram,
        function: HostFunction,
        names: Mapping[HostFunction, str],
        runner: RegionRunner,
        options: Options,
    ) -> None:
        self._checks_finite = options.checks_finite and not function.is_library
        self._shows_lines = options.is_debug and not function.is_library
        self.file, self.layouts, self.planned, self.function = file, file.layouts, planned, function
        self.names, self.runner, self.graph = names, runner, function.graph
        self._ops = self.graph.definitions()
        self._variables = {name: identifier(spelling(name), k) for k, name in enumerate(self._ops)}
        self._loop_numbers = {loop: k for k, loop in enumerate(loops_of(function))}
        self._borrowed: set[str] = set()
        for name, op in self._ops.items():
            if self._borrows(op):
                self._borrowed.add(name)
        # The C functions that parallel loops have been moved to.
        self.outlined: list[str] = []
        # The parallel loop whose function is being printed, if any.
        self._inside: SourceLoop | None = None

    # Values

    def value(self, name: str) -> Value:
        type_ = self.function.type_of(name)
        if type_ == NEVER or is_constant(type_):
            return Value(type_, "0") if type_ == NEVER else self.layouts.constant(type_)
        return Value(type_, self._variables[name])

    def has_variable(self, name: str) -> bool:
        type_ = self.function.type_of(name)
        return type_ != NEVER and not is_constant(type_)

    def _borrows(self, op: GraphOp) -> bool:
        if op.kind in (OpKind.ARGUMENT, OpKind.CONSTANT):
            return True
        holders = [name for name in op.args if self.layouts.owners(self.value(name))]
        if op.kind is OpKind.PHI or not self._borrowed.issuperset(holders):
            return False
        if op.kind is not OpKind.CALL:
            return True
        for case in self.function.cases[op]:
            is_iter = case.action is Primitive.ITERATOR and isinstance(case.result, ArrayKind)
            is_taken = case.action is Primitive.LOOP_ITEM and not isinstance(case.operands[0].type, ArrayKind)
            if is_taken or not (is_iter or case.action in VIEWS or case.action is Primitive.COMPOSE):
                return False
        return True

    def _counts(self, change: str, names: Iterable[str]) -> list[str]:
        """Print the calls that "retain" or "release" some values."""
        counted = (name for name in sorted(names) if name not in self._borrowed)
        return [f"kg_{change}(task, {owner});" for name in counted for owner in self.layouts.owners(self.value(name))]

    def counter(self, loop: SourceLoop) -> str:
        return f"k{self._loop_numbers[loop]}"

    def step(self, op: GraphOp, loop: SourceLoop | None = None) -> Step:
        place = "place" if self.function.is_library else self.file.place(op.place)
        return Step(self.file, place, op.options or self.function.callee.options, self.counter(loop) if loop else "")

    def declarations(self, names: Iterable[str], loops: Iterable[SourceLoop]) -> Iterator[str]:
        by_type: dict[str, list[str]] = {}
        for value in (self.value(name) for name in names if self.has_variable(name)):
            base = self.layouts.name(value.type).removesuffix(" *")
            by_type.setdefault(base, []).append(f"{'*' * (base != self.layouts.name(value.type))}{value.text}")
        for loop in loops:
            by_type.setdefault("int64_t", []).extend((self.counter(loop), f"{self.counter(loop)}_stop"))
        return (f"{c_type} {', '.join(variables)};" for c_type, variables in by_type.items())

    # Operations

    def _operation(self, block: BasicBlock, op: GraphOp) -> Iterator[str]:
        name, args = op.result or "", [self.value(arg) for arg in op.args]
        if NEVER in (arg.type for arg in args):
            yield "__builtin_unreachable();"
            return
        if op.kind is OpKind.RETURN:
            result = Value(self.function.result, "result")
            yield f"result = {self.layouts.converted(args[0], result.type).text};"
            yield from (f"kg_retain(task, {owner});" for owner in self.layouts.owners(result))
            yield from self._counts("release", op.args)
            yield "return result;"
            return
        if op.kind is OpKind.CALL:
            new_step = functools.partial(self.step, op, block.loop)
            target = Value(self.function.type_of(name), self._variables[name])
            cases, check = self.function.cases[op], self._finite_check(block, op)
            yield from print_call(new_step, cases, args, target, name in self._borrowed, self.names, check)
        elif self.has_variable(name):
            yield f"{self._variables[name]} = {self._simple_value(op, args).text};"
            if op.kind is OpKind.COPY and name not in self._borrowed and op.args[0] in self.graph.dying[op]:
                # The reference moves with the value.
                yield from self._counts("release", () if self.graph.uses.get(name) else [name])
                return
            yield from self._counts("retain", [name])
        yield from self._counts("release", self.graph.dying[op])
        yield from self._counts("release", () if self.graph.uses.get(name) else [name])

    def _finite_check(self, block: BasicBlock, op: GraphOp) -> FiniteCheck | None:
        if not self._checks_finite or is_copy(op.detail):
            return None
        loops: dict[str, Value] = {}
        for loop in reversed([each for each in block.loops() if not each.is_in_stand_in]):
            items = (
                self.value(each.result)
                for owner, each in self.graph.all_ops()
                if owner.loop is loop and each.result and each is not op
                if any(case.action is Primitive.LOOP_ITEM for case in self.function.cases.get(each, ()))
            )
            if loop.variable and (item := next(items, None)) and isinstance(item.type, NumberKind):
                loops[loop.variable] = item
            else:
                loops[loop.count_name] = Value(INT, self.counter(loop))
        arguments = [self._shown_name(name) for name in op.args]
        return FiniteCheck(self.graph.name, op.place, loops, self._shown_name(op.result or ""), arguments)

    @functools.cached_property
    def _value_names(self) -> ValueNames:
        return ValueNames(self.graph)

    def _shown_name(self, name: str) -> str:
        """Return what `check_finite` calls a value. A constant needs a name only if it is in a variable."""
        if not self.has_variable(name):
            return self._value_names.variable(name)
        return self._value_names.describe(name) or UNNAMED

    def _simple_value(self, op: GraphOp, args: Sequence[Value]) -> Value:
        type_ = self.function.type_of(op.result or "")
        if op.kind is OpKind.ARGUMENT:
            return Value(type_, f"given{op.detail}")
        if op.kind is OpKind.CONSTANT:
            return self.layouts.captured(op.detail, type_)
        return (
            self.layouts.composite(type_, args) if op.kind is OpKind.TUPLE and isinstance(type_, Composite) else args[0]
        )

    # Control flow

    def _moves(self, source: BasicBlock, target: BasicBlock) -> Iterator[str]:
        """Print the assignments to the phis of `target`, and release what dies on the way there."""
        live = live_out(source, self.graph.live_in).union(source.test.args if source.test else ())
        dying = live - self.graph.live_in[target]
        position, assignments = target.predecessors.index(source), []
        for k, phi in enumerate(each for each in target.phis if self.has_variable(each.result or "")):
            variable, arg = self.value(phi.result or ""), phi.args[position]
            new = Value(variable.type, f"next{k}")
            converted = self.layouts.converted(self.value(arg), new.type)
            yield f"{self.layouts.name(new.type)} {new.text} = {converted.text};"
            if arg in dying and arg not in self._borrowed:
                dying.remove(arg)
            else:
                yield from (f"kg_retain(task, {owner});" for owner in self.layouts.owners(new))
            assignments.append(f"{variable.text} = {new.text};")
        yield from self._counts("release", dying)
        yield from assignments
        yield from self._counts(
            "release", (phi.result or "" for phi in target.phis if not self.graph.uses.get(phi.result or ""))
        )

    def edge(self, source: BasicBlock, target: BasicBlock) -> list[str]:
        """Print what runs on the way from one block to another, and the jump."""
        lines = [f"kg_pay(task, {self.counter(loop)} % KG_FUEL);" for loop in source.loops() if not loop.holds(target)]
        if source.loop is self._inside and source.loop and not source.loop.holds(target):
            return [*lines, "goto done;"]
        lines += self._moves(source, target)
        loop = target.loop
        if loop and target.is_header and loop.holds(source):
            lines.append(f"if (KG_UNLIKELY(++{self.counter(loop)} % KG_FUEL == 0)) kg_poll(task);")
        elif loop and target.is_header:
            lines += self._loop_entry(LoopBody(self.function, loop))
            if loop in self.planned.parallel_loops:
                return lines
        return [*lines, f"goto block{target.number};"]

    def _loop_entry(self, body: LoopBody) -> Iterator[str]:
        loop, counter = body.loop, self.counter(body.loop)
        yield f"{counter} = 0;"
        if body.iterable and (length := sequences.fixed_length(self.value(body.iterable))):
            yield f"{counter}_stop = {length};"
        if region := self.planned.regions.get(loop):
            yield from large_loops.as_kernel(self, region)
        if plan := self.planned.parallel_loops.get(loop):
            yield from large_loops.on_threads(self, plan)

    def _test(self, block: BasicBlock, test: GraphOp) -> tuple[list[str], str]:
        """Return the lines that prepare a block's test, and its condition."""
        value = self.value(test.args[0])
        if test.kind is OpKind.BRANCH:
            return [], value.text
        assert block.loop
        counter = self.counter(block.loop)
        if sequences.fixed_length(value):
            return [], f"{counter} < {counter}_stop"
        step = self.step(test)
        flag = step.let("bool", "true")
        sequences.test_for_item(step, value, counter, flag)
        return step.lines, flag

    def _block(self, block: BasicBlock) -> Iterator[str]:
        shown = None
        for op in block.ops:
            lines = list(self._operation(block, op))
            if lines and op.place.line != shown:
                shown = op.place.line
                yield f"/* {comment_text(op.place.text.strip())} */"
                if self._shows_lines:
                    yield line_directive(op.place)
            yield from lines
        if not block.successors:
            return
        lines, condition = self._test(block, block.test) if block.test else ([], "")
        if block.test and self._shows_lines:
            yield line_directive(block.test.place)
        if condition:
            lines += [f"if ({condition}) {{", *indented(self.edge(block, block.successors[0])), "}"]
        yield from ["{", *indented([*lines, *self.edge(block, block.successors[-1])]), "}"]

    def blocks(self, blocks: Sequence[BasicBlock]) -> Iterator[str]:
        """Print blocks, indented by their loops. Those of a parallel loop have a function of their own."""
        for block in blocks:
            if self._parallel_loop_of(block) is self._inside:
                indent = "  " * len(list(block.loops()))
                yield f"{indent}block{block.number}:;"
                yield from (f"{indent}  {line}" for line in self._block(block))

    def _parallel_loop_of(self, block: BasicBlock) -> SourceLoop | None:
        return next((loop for loop in block.loops() if loop in self.planned.parallel_loops), None)

    def blocks_of_parallel_loop(self, body: LoopBody) -> list[str]:
        """Print a loop's blocks for its own function. Its exit goes to the label `done`."""
        outer, self._inside = self._inside, body.loop
        lines = list(self.blocks(body.blocks))
        self._inside = outer
        return lines

    # The whole function

    def signature(self) -> str:
        function = self.function
        parameters = (f"{self.layouts.name(type_)} given{k}" for k, type_ in enumerate(function.parameters))
        listed = ", ".join(["kg_task *task", *["int place"] * function.is_library, *parameters])
        qualifier = "static inline" if function.is_library or function.callee.inline == "always" else "static"
        return f"{qualifier} {self.layouts.name(function.result)} {self.names[function]}({listed})"

    def prologue(self) -> list[str]:
        """Print what runs before the first block."""
        if self.function.is_library or not self.function.is_recursive:
            return []
        step = self.step(self.graph.blocks[0].ops[0])
        is_deep = "(const char *)__builtin_frame_address(0) < task->stack_limit"
        step.raise_if(is_deep, "RecursionError", "maximum recursion depth exceeded")
        return [*step.lines, "kg_pay(task, 1);"]

    def definition(self) -> str:
        lines = [
            f"{self.layouts.name(self.function.result)} result;",
            *self.declarations(self._ops, self._loop_numbers),
            *self.prologue(),
            *self.blocks(self.graph.blocks),
        ]
        first = [line_directive(op.place) for op in self.graph.blocks[0].ops[:1] if self._shows_lines]
        return "\n\n".join([*self.outlined, "\n".join([*first, self.signature(), "{", *indented(lines), "}"])])
