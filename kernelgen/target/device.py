"""What the OpenCL and CUDA targets share: one device function for each launch."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from kernelgen.codegen.checks import BLANK, STATUS_BUFFER, checks_in, is_check
from kernelgen.codegen.nodes import (
    Assign,
    Buffer,
    Declare,
    DeviceCall,
    Index,
    Load,
    Op,
    Program,
    Statement,
    Sync,
    Value,
    Var,
    local_names,
    map_statements,
    names_used,
    statements_of,
    values_in,
)
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import variables
from kernelgen.ir.tags import TagKind
from kernelgen.target.checks import DeviceCheckPrinter
from kernelgen.target.fragments import ATOM, Fragment
from kernelgen.target.statements import Printer, Source, element_count, indented

# The macro that a build sets to 1 if each row of `arrays_to_align` starts at a multiple of ALIGNMENT bytes.
ALIGNED = "KG_ALIGNED"
ALIGNMENT = 16
# C's integer types by their bits, as OpenCL fixes them.
INTEGER_TYPES = {8: "char", 16: "short", 32: "int", 64: "long"}


@dataclass(frozen=True)
class DeviceFunction:
    """What a runtime needs to launch one function."""

    # The name of its DeviceCall in the program, and its own name in the source.
    call: str
    symbol: str
    arguments: tuple[Buffer | Var, ...]
    lanes: tuple[int, ...]
    # The sizes of the arrays that it declares, for each group and for each lane.
    local_bytes: int
    private_bytes: int


class PrintedFunction(NamedTuple):
    function: DeviceFunction
    declaration: str
    body: str


class DevicePrinter(Printer):
    """Prints the launches of a program as device functions. The host's part is left to a runtime or a launcher."""

    # What stands in front of the declaration of an array that a group shares.
    local_qualifier: ClassVar[str]
    # The largest number of groups on each axis.
    most_groups: ClassVar[tuple[int, ...]] = (2**62,) * 3

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        """With `has_narrow_indices`, index arithmetic has 32 bits. The caller must know that it does not overflow."""
        super().__init__(program)
        self.index_type = np.dtype(np.int32 if has_narrow_indices else np.int64)
        self.has_checks = bool(checks_in(program.body))
        self.has_global_fences = any(s.fences_global for s in statements_of(Sync, program.body))

    # Hooks for each device language.

    @abstractmethod
    def head(self) -> list[str]:
        """Return the first lines of the file."""

    @abstractmethod
    def function_prefix(self, function: DeviceFunction) -> str:
        """Print what stands in front of a function's name: its qualifiers, attributes and result type."""

    @abstractmethod
    def hardware_index(self, kind: TagKind, axis: int) -> str:
        """Print the number of the running group or lane on one axis."""

    @abstractmethod
    def barrier(self, fences_global: bool) -> str:
        """Print the statement at which the lanes of a group wait for each other."""

    @abstractmethod
    def vector_component(self, vector: str, position: int) -> str:
        """Print one element of a vector."""

    @abstractmethod
    def vector_literal(self, op: Op, components: Sequence[str]) -> str:
        """Print a vector of `op`'s type, made of all its components."""

    @abstractmethod
    def vector_load(self, load: Load) -> str:
        """Print the load of a vector from neighbouring elements."""

    @abstractmethod
    def vector_store(self, target: Load, vector: str) -> str:
        """Print the store of a vector to neighbouring elements, without a semicolon."""

    def arrays_to_align(self) -> frozenset[str]:
        """Return the arguments that must be aligned for the macro ALIGNED to be set."""
        return frozenset()

    # The hooks of `Printer`.

    def parameter(self, argument: Buffer | Var, name: str | None = None, is_restricted: bool = True) -> str:
        # NVIDIA's compiler moves a load through a restricted pointer in front of a barrier.
        is_shared_by_lanes = self.has_global_fences and isinstance(argument, Buffer) and argument.is_written
        return super().parameter(argument, name, is_restricted and not is_shared_by_lanes)

    def array_qualifier(self, buffer: Buffer) -> str:
        return self.local_qualifier if buffer.space is AddressSpace.LOCAL else ""

    def index_variable(self, name: str) -> str:
        # `codegen` names the running group or lane after its tag.
        if name.startswith(("'g.", "'l.")):
            kind, axis = name.removeprefix("'").split(".")
            return f"({self.type(self.index_type)}){self.hardware_index(TagKind(kind), int(axis))}"
        return super().index_variable(name)

    def value(self, value: Value) -> Fragment:
        match value:
            case Load(lanes=lanes) if lanes > 1:
                return self.vector_load(value), ATOM
            case Op(name) if is_check(value) or name == BLANK:
                return DeviceCheckPrinter(self).operation(value)
            case Op("component", (vector, Index(int(position)))):
                return self.vector_component(self.text(vector, ATOM), position), ATOM
            case Op("vector" | "splat", args, lanes=lanes):
                components = [self.text(arg) for arg in args] * (lanes // len(args))
                return self.vector_literal(value, components), ATOM
        return super().value(value)

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Sync(fences_global):
                yield self.barrier(fences_global)
            case Assign(Load(lanes=lanes) as target, value) if lanes > 1:
                yield f"{self.vector_store(target, self.text(value))};"
            case _:
                yield from super().statement(statement)

    # Functions and the file.

    def functions(self, stem: str) -> Iterator[PrintedFunction]:
        """Yield a function for each launch. They are named `stem`, `stem_1`, `stem_2` and so on."""
        calls = statements_of(DeviceCall, self.program.body)
        for k, call in enumerate(calls):
            function = self._describe(call, f"{stem}_{k}" if k else stem)
            comment = self._grid_comment(call)
            parameters = ", ".join(map(self.parameter, function.arguments))
            declaration = f"{comment}\n{self.function_prefix(function)} {function.symbol}({parameters})"
            body = "\n".join(["{", *indented(self.statements(call.body)), "}"])
            yield PrintedFunction(function, declaration, body)

    def _describe(self, call: DeviceCall, symbol: str) -> DeviceFunction:
        arrays = [statement.buffer for statement in statements_of(Declare, call.body)]

        def bytes_in(space: AddressSpace) -> int:
            return sum(element_count(array) * array.dtype.itemsize for array in arrays if array.space is space)

        arguments = self._arguments(call)
        return DeviceFunction(
            call.name, symbol, arguments, call.lanes, bytes_in(AddressSpace.LOCAL), bytes_in(AddressSpace.PRIVATE)
        )

    def _arguments(self, call: DeviceCall) -> tuple[Buffer | Var, ...]:
        """Return the arguments and allocations that a launch uses, the host's loop variables, and the status buffer."""
        program = self.program
        used = names_used(call.body)
        for buffer in {value.buffer for value in values_in(call.body) if isinstance(value, Load)}:
            used |= variables(*buffer.strides, buffer.offset)

        candidates = (*program.arguments, *(allocation.buffer for allocation in program.allocations))
        arguments = [
            Var(each.name, self.index_type) if each.name in program.integers else each
            for each in candidates
            if each.name in used
        ]
        known = {each.name for each in candidates} | {buffer.name for buffer, _ in program.tables}
        host_loops = sorted(name for name in used - known - local_names(call.body) if not name.startswith("'"))
        arguments += [Var(loop, self.index_type) for loop in host_loops]
        if self.has_checks:
            arguments.append(STATUS_BUFFER)
        return tuple(arguments)

    def _grid_comment(self, call: DeviceCall) -> str:
        """Print a comment with a launch's numbers of groups and lanes. The helpers that it names are not defined."""
        definitions = dict(self.definitions)
        groups = ", ".join(map(self.index_text, call.groups))
        self.definitions = definitions
        # kg_floordiv_i64 is shown as floordiv.
        groups = re.sub(r"kg_(\w+)_i\d+", r"\1", groups)
        return f"/* groups: ({groups}); lanes: {call.lanes} */"

    def source(self, stem: str) -> tuple[Source, list[DeviceFunction]]:
        """Print a whole file and its header. Return them with what is needed to launch each function."""
        comments = [*self.shape_comments(), *self.check_comments()]
        printed = list(self.functions(stem))
        code = self.file_text([], [f"{each.declaration}\n{each.body}" for each in printed])
        head = "".join(f"{line}\n" for line in self.head())
        header = "\n".join([*self.typedefs(), *comments, *(f"\n{each.declaration};" for each in printed), ""])
        return Source(f"{head}\n{code}".lstrip(), header), [each.function for each in printed]


def without_device_code(program: Program) -> Program:
    """Return the host's part of a program: the launches keep their groups and lanes, and lose their bodies."""
    body = map_statements(program.body, lambda s: [replace(s, body=()) if isinstance(s, DeviceCall) else s])
    return replace(program, body=body)


def needs_float64(program: Program) -> bool:
    """Return whether a program, or a subroutine of it, has a float64 or complex128 value."""
    if any(value.dtype in (np.float64, np.complex128) for value in values_in(program.body)):
        return True
    return any(map(needs_float64, program.subroutines))
