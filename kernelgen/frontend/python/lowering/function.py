"""The lowering of a whole function: its arguments, the walk over its graph, and the kernel's IR that comes of it."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from kernelgen.frontend.python.graph import Graph, OpKind
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.integer_plan import Goal, IntegerPlan
from kernelgen.frontend.python.kinds import ArrayKind, Kind, NumberKind, ObjectKind, TupleKind, leaves_of
from kernelgen.frontend.python.lowering.blocks import Blocks
from kernelgen.frontend.python.lowering.exits import Exit
from kernelgen.frontend.python.lowering.loops import lower_body
from kernelgen.frontend.python.lowering.paths import Path
from kernelgen.frontend.python.lowering.pending import LoweredVariable, PendingInstruction, needed_for
from kernelgen.frontend.python.lowering.redundancy import without_repeats
from kernelgen.frontend.python.lowering.sums_of_squares import impossible_checks
from kernelgen.frontend.python.lowering.values import ArrayValue, Number, Opaque, Value, axes
from kernelgen.frontend.python.lowering.writer import LoweringSettings, Nest, Writer
from kernelgen.frontend.python.naming import UNNAMED
from kernelgen.frontend.python.ranges import holds_python_int
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import ArrayArgument, Scalar, Temporary
from kernelgen.ir.expr import Expr, Neutral, access, mentioned, rewrite_accesses
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import Assumption, KernelIR
from kernelgen.ir.linear import add, multiply
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.ir.printing import show
from kernelgen.ir.verifier import verified
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Lowered:
    """A function's kernel, with all that a caller needs to pass its arguments and to make its result."""

    kernel: KernelIR
    # The kernel's arguments that are inputs, with the position of each among those.
    passed: Mapping[str, int]
    # The parameters that a call determines, each with its (input, axis). An axis of None is for an integer or an
    # offset, and -1 for the span of memory that overlapping arrays share. Those of a padded array follow its view's.
    measured: Mapping[str, tuple[int, int | None]]
    # The other parameters: those that follow from the measured ones, and the capacities of buffers.
    derived: Mapping[str, Expr]
    capacities: tuple[str, ...]
    # The kernel's outputs, of which the status is the last if there is one, and those of them that are scalars.
    outputs: tuple[str, ...]
    numbers: frozenset[str]
    # The returns and exceptions, by the value of the status.
    exits: Mapping[int, Exit]
    has_status: bool
    # Whether the setting `defers_raises` applies to one of its `raise` statements.
    could_defer_raises: bool
    nests: tuple[Nest, ...]
    # The loops whose trip count depends on data.
    open_loops: frozenset[str]
    # Sets of iterations and sizes at which a check fails whatever the data.
    failures: tuple[Region, ...]
    # Whether it has checks that only flag the call, and whether those made it check indices that it was to trust.
    defers_errors: bool
    checks_all_indices: bool
    # The positions of the inputs that are Python ints of which more than the low 64 bits are used.
    whole_integers: frozenset[int]
    # Whether an array would have another dtype on some path, in a way that could show.
    has_varying_dtype: bool

    @property
    def only_for_exceptions(self) -> frozenset[str]:
        """The scalar outputs that only go into the messages of exceptions."""
        returned = {part.output for exit_ in self.exits.values() if not exit_.error for part in exit_.parts or ()}
        return self.numbers - returned - set(self.outputs[-1:] if self.has_status else ())

    @property
    def reason_for_host(self) -> str | None:
        """Why a host program should run the function where one can, although it is a kernel."""
        if self.capacities:
            return "it makes an array whose size comes from data"
        return "it makes an array whose dtype depends on the path" if self.has_varying_dtype else None


class _Parameters:
    """Declares the kernel's arguments and size parameters for a function's inputs."""

    def __init__(self, writer: Writer, inputs: Sequence[Input]) -> None:
        self.writer, self.inputs = writer, inputs
        self.args: list[ArrayArgument | Scalar] = []
        # As in `Lowered`.
        self.passed: dict[str, int] = {}
        self.measured: dict[str, tuple[int, int | None]] = {}
        self._names = [writer.fresh(each.name) for each in inputs]

    def declare(self, position: int) -> Value:
        """Declare what the kernel takes for one input, and return the input's value. Inputs must come in order."""
        given, name = self.inputs[position], self._names[position]
        kind = given.kind
        if isinstance(kind, ObjectKind):
            return Opaque(kind.value)
        if isinstance(kind, NumberKind):
            self.passed[name] = position
            self.args.append(Scalar(name, INDEX if given.sizes else kind.type))
            if given.sizes:
                size = self._size(name, given.sizes[0], (position, None), is_extent=False)
                return Number(self._pinned_if_short(size), kind.type)
            self.writer.scalar_arguments[name] = kind.type
            return Number(p.Variable(name), kind.type)
        assert isinstance(kind, ArrayKind)
        return self._array(position, kind)

    def _array(self, position: int, kind: ArrayKind) -> Value:
        """Declare an array. Those that overlap become views of one flat argument, so that the aliasing is exact."""
        writer, given, name = self.writer, self.inputs[position], self._names[position]
        shared = given.shared
        if shared and shared.strides is None and shared.first != position:
            return writer.results.inputs[shared.first]
        shape = tuple(self._size(writer.fresh(f"{name}_size{k}"), n, (position, k)) for k, n in enumerate(given.sizes))
        writer.variable_names |= {show(extent): f"{given.name}.shape[{k}]" for k, extent in enumerate(shape)}
        if not shared or shared.strides is None:
            self._array_argument(name, position, kind.type, shape, given.order)
            element = access(name, axes(kind.rank))
            shape = tuple(map(self._pinned_if_short, shape))
        else:
            memory = f"{self._names[shared.first]}_memory"
            if shared.first == position:
                span = self._size(writer.fresh(f"{memory}_size"), shared.span, (position, -1))
                self._array_argument(memory, position, kind.type, (span,), order="")
                writer.results.shared_memory.add(memory)
                writer.fresh.add_name(memory)
            offset = self._size(writer.fresh(f"{name}_offset"), shared.offset, (position, None))
            element = access(memory, [add(offset, *map(multiply, shared.strides, axes(kind.rank)))])
        return ArrayValue(element, shape, kind.type, is_view=True, has_gaps=given.has_gaps).with_layout(given.layout)

    def _pinned_if_short(self, size: Expr) -> Expr:
        return self.writer.sizes.pinned(size) if show(size) in self.writer.settings.pinned_sizes else size

    def _stored_shape(self, position: int, shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """Return the shape of the array that the kernel gets for an input: the input's own, unless it is padded."""
        given, sizes, stored = self.inputs[position], self.writer.sizes, list(shape)
        for axis in given.layout[1:] if given.padded else ():
            name = self.writer.fresh(f"{self._names[position]}_padded{axis}")
            stored[axis] = self._size(name, given.padded[axis], (position, len(shape) + axis))
            sizes.assume(region_of(p.Comparison(self._pinned_if_short(stored[axis]), ">=", shape[axis])))
        return tuple(stored)

    def _size(self, name: str, value: int, source: tuple[int, int | None], is_extent: bool = True) -> Expr:
        self.measured[name] = source
        return self.writer.sizes.parameter(name, value, is_extent)

    def _array_argument(
        self, name: str, position: int, element_type: NumType, shape: tuple[Expr, ...], order: str
    ) -> None:
        self.writer.buffers[name] = LoweredVariable(element_type, shape, source=position, order=order, is_mutable=True)
        self.passed[name] = position
        given, slack = self.inputs[position], (0,) * len(shape)
        order = order or ("F" if given.padded and given.layout[0] else "C")
        stored = self._stored_shape(position, shape)
        self.args.append(
            ArrayArgument(name, element_type, stored, order, is_vouched_for=True, declared_input=True, slack=slack)
        )


def _execute(writer: Writer, graph: Graph, inputs: Sequence[Input]) -> tuple[_Parameters, IntegerPlan]:
    """Execute the function symbolically, which fills the writer."""
    parameters = _Parameters(writer, inputs)
    writer.place = next(op.place for _, op in graph.all_ops())
    for position in range(len(inputs)):
        writer.results.inputs.append(parameters.declare(position))
    values = iter(writer.results.inputs)

    def next_argument(kind: Kind) -> Value:
        return tuple(map(next_argument, kind.items)) if isinstance(kind, TupleKind) else next(values)

    arguments = list(map(next_argument, graph.arguments))
    captured = {id(array): next(values) for _, array in graph.captured}
    root = writer.scope
    blocks = Blocks(writer, graph, arguments, captured)
    lower_body(blocks, None, Path((), {}))
    blocks.calls.warnings.finish()
    if blocks.names:
        writer.variable_names |= dict.fromkeys(writer.sizes.derived.values(), UNNAMED) | blocks.names.all()

    writer.scope, writer.running = root, ()
    if status := writer.exits.status:
        writer.instructions.insert(0, PendingInstruction(status, 0, root, writer.place))
        writer.results.number(Number(status), "exit_status")
    return parameters, blocks.calls.plan


def _whole_integers(graph: Graph, plan: IntegerPlan) -> frozenset[int]:
    """Return the positions of the inputs that are Python ints of which more than the low 64 bits are used."""
    names = {op.detail: op.result or "" for _, op in graph.all_ops() if op.kind is OpKind.ARGUMENT}
    leaves = [(argument, path, leaf) for argument, kind in enumerate(graph.arguments) for path, leaf in leaves_of(kind)]
    return frozenset(
        position
        for position, (argument, path, kind) in enumerate(leaves)
        if holds_python_int(kind) and argument in names and plan.goal(names[argument], path) is not Goal.LOW_BITS
    )


def _instance_loops(
    writer: Writer, instructions: Sequence[PendingInstruction], arguments: Container[str]
) -> dict[str, tuple[str, ...]]:
    """Return for each temporary the loops in which it is privatised: those of its own that enclose all its uses."""
    loops: dict[str, tuple[str, ...]] = {}
    for instruction in instructions:
        for name in sorted(mentioned(instruction.assignee, instruction.expression, *instruction.scope.predicates)):
            if name in writer.buffers and name not in arguments:
                pairs = zip(loops.get(name, writer.buffers[name].loops), instruction.scope.loops, strict=False)
                loops[name] = tuple(loop for loop, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return loops


def _phase(pending: PendingInstruction) -> int:
    """Return an instruction's `phase`: -2 if it starts an accumulator, -1 if it updates one, and else 0."""
    if isinstance(pending.expression, Neutral):
        return -2
    return -1 if pending.accumulates else 0


def _instruction(pending: PendingInstruction, key: str, instance_loops: Mapping[str, tuple[str, ...]]) -> Instruction:
    """Return an instruction as IR. Each temporary gets its instance loops as its first indices."""

    def with_instance(name: str, index: tuple[Expr, ...]) -> Expr:
        return access(name, (*map(p.Variable, instance_loops.get(name, ())), *index))

    scope = pending.scope
    return Instruction(
        key,
        pending.assignee,
        pending.expression,
        scope.loops,
        scope.domain,
        scope.predicates,
        place=pending.place,
        written_id=key,
        origin={loop: p.Variable(loop) for loop in scope.loops},
        phase=_phase(pending),
        accumulates=pending.accumulates,
        is_atomic=pending.is_atomic,
    ).map_expressions(lambda expr: rewrite_accesses(expr, with_instance))


def _temporary(name: str, buffer: LoweredVariable, instance_axes: int) -> Temporary:
    return Temporary(
        name,
        buffer.type,
        buffer.shape,
        buffer.order,
        is_vouched_for=True,
        needs_guards=buffer.needs_guards,
        instance_axes=instance_axes,
        is_accumulator=buffer.is_accumulator,
    )


def _kernel_arguments(writer: Writer, parameters: _Parameters) -> tuple[ArrayArgument | Scalar, ...]:
    """Return the kernel's arguments: the inputs, the sizes and the outputs."""
    # The sizes that a call must spell out come first.
    sizes = sorted(
        writer.sizes.values.keys() - parameters.passed.keys(), key=lambda name: (name in parameters.measured, name)
    )
    args = [*parameters.args, *(Scalar(name, INDEX) for name in sizes)]
    for name in writer.results.outputs:
        if name not in parameters.passed:
            buffer = writer.buffers[name]
            order, slack = writer.settings.result_order or buffer.order, (0,) * len(buffer.shape)
            args.append(
                ArrayArgument(
                    name, buffer.type, buffer.shape, order, is_vouched_for=True, declared_output=True, slack=slack
                )
            )
    return tuple(
        replace(arg, needs_guards=writer.buffers[arg.name].needs_guards) if isinstance(arg, ArrayArgument) else arg
        for arg in args
    )


def _build_kernel(writer: Writer, kernel_name: str, parameters: _Parameters) -> KernelIR:
    """Return the IR of what has been emitted, without the instructions whose values nothing reads."""
    arguments = {*parameters.passed, *writer.results.outputs}
    instructions = needed_for(writer.instructions, arguments | writer.exits.deferred_checks)
    instructions = without_repeats(instructions, writer.buffers, arguments)
    instance_loops = _instance_loops(writer, instructions, arguments)
    fresh_id = UniqueNameGenerator()
    return KernelIR(
        kernel_name,
        _kernel_arguments(writer, parameters),
        {name: _temporary(name, writer.buffers[name], len(loops)) for name, loops in instance_loops.items()},
        tuple(
            _instruction(instruction, fresh_id(f"set_{instruction.target}"), instance_loops)
            for instruction in instructions
        ),
        tuple(Assumption(show(condition_of(region)), region) for region in writer.sizes.assumptions),
        loop_variables=dict.fromkeys(sorted(writer.sizes.integers - writer.sizes.values.keys()))
        | writer.loop_variables,
        variable_names=writer.variable_names,
        loop_places={loop: nest.place for nest in writer.nests for loop in nest.loops},
    ).with_roles()


def lower(graph: Graph, inputs: Sequence[Input], settings: LoweringSettings) -> Lowered:
    """Lower a typed graph to a kernel for the given inputs."""
    writer = Writer(settings)
    parameters, plan = _execute(writer, graph, inputs)
    if writer.exits.deferred_checks and writer.trusts_an_index:
        # The value that a deferred error leaves could become that index.
        writer = Writer(settings, checks_all_indices=True)
        parameters, plan = _execute(writer, graph, inputs)
    writer.exits.deferred_checks -= impossible_checks(writer, parameters.passed)
    return Lowered(
        kernel=verified(_build_kernel(writer, graph.name, parameters), "lowering"),
        passed=parameters.passed,
        measured=parameters.measured,
        derived={name: definition for definition, name in writer.sizes.derived.items()},
        capacities=tuple(writer.capacities),
        outputs=tuple(writer.results.outputs),
        numbers=frozenset(writer.results.numbers),
        exits=writer.exits.by_status,
        has_status=writer.exits.status is not None,
        could_defer_raises=writer.exits.could_defer_raises,
        nests=tuple(writer.nests),
        open_loops=frozenset(writer.open_loops),
        failures=tuple(writer.exits.failures),
        defers_errors=bool(writer.exits.deferred_checks),
        checks_all_indices=writer.checks_all_indices,
        whole_integers=_whole_integers(graph, plan),
        has_varying_dtype=writer.has_varying_dtype,
    )
