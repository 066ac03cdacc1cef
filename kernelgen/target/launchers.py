"""Host code in C that does all of a kernel's launches, through OpenCL or the CUDA runtime."""

from __future__ import annotations

import enum
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from kernelgen.codegen.checks import STATUS_BUFFER
from kernelgen.codegen.nodes import (
    Allocation,
    Buffer,
    DeviceCall,
    Index,
    Load,
    Program,
    Statement,
    Value,
    Var,
    names_used,
)
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import variables
from kernelgen.target import workspace
from kernelgen.target.c import OUT_OF_MEMORY, CPrinter
from kernelgen.target.device import DeviceFunction, without_device_code
from kernelgen.target.fragments import ATOM, Fragment, type_suffix
from kernelgen.target.heap import byte_count
from kernelgen.target.large_tables import TableAllocation
from kernelgen.target.statements import indented

_LEAVE_ON_ERROR = "if (kg_status) goto kg_done;"


class _Command(enum.StrEnum):
    """The helpers that wrap the device's API. Each is named `kg_<value>`."""

    RESERVE = "reserve"
    UPLOAD = "upload"
    SUBDIVIDE = "subdivide"
    WRITE = "write"
    RELEASE = "release"
    CLEAR = "clear"
    FENCE = "fence"
    FETCH = "fetch"
    LAUNCH = "launch"


# The parameters that follow the status and the stream. `$M` is the type of device memory.
_PARAMETERS = {
    _Command.RESERVE: "int64_t bytes, $M *memory",
    _Command.UPLOAD: "const void *values, size_t bytes, $M *memory",
    _Command.SUBDIVIDE: "$M workspace, int64_t *used, int64_t bytes, $M *memory",
    _Command.WRITE: "$M memory, const void *values, size_t bytes",
    _Command.RELEASE: "$M memory",
    _Command.CLEAR: "$M memory, size_t bytes",
    _Command.FENCE: "",
    _Command.FETCH: "$M memory, void *to, size_t bytes",
    _Command.LAUNCH: (
        "cl_kernel kernel, const int64_t *groups, const size_t *lanes, cl_uint count, kg_argument_t *arguments"
    ),
}


class LaunchPrinter(CPrinter):
    """Prints the host's part of a program as a C function that allocates device memory and launches the functions.

    An error is kept in `kg_status`. Once that is set, all commands but RELEASE do nothing, and the function jumps to
    its clean-up after the next launch.
    """

    helper_attributes = " __attribute__((unused))"
    memory_type: ClassVar[str]
    # The type of the stream or queue, and the name of the parameter that passes it.
    stream_type: ClassVar[str]
    stream_name: ClassVar[str]
    command_bodies: ClassVar[Mapping[_Command, str]]

    def __init__(self, program: Program, functions: Sequence[DeviceFunction], on_host: Collection[str]) -> None:
        """The arguments `on_host` are single results, which the caller wants in its own memory."""
        super().__init__(replace(without_device_code(program), tables=(), preambles=(), subroutines=()))
        self.functions = {function.call: function for function in functions}
        self.host_results = [each for each in program.arguments if each.name in on_host and isinstance(each, Buffer)]
        self.stream = self.names[f"'{self.stream_name}"]

    # Hooks for each API.

    @abstractmethod
    def launch(self, function: DeviceFunction, groups: Sequence[str]) -> Iterator[str]:
        """Yield the lines that launch a function with so many groups on each axis. They get a block of their own."""

    @abstractmethod
    def workspace_parts(self, sizes: Mapping[str, str]) -> Iterator[str]:
        """Yield the lines that declare some variables as parts of the workspace. `sizes` has the bytes of each."""

    def release(self, memory: str) -> list[str]:
        """Return the lines that give a temporary's memory back."""
        return [self.command(_Command.RELEASE, memory)]

    def fence(self) -> list[str]:
        """Return the lines that make later commands wait for earlier ones, where the stream does not do so itself."""
        return []

    def acquire_functions(self) -> list[str]:
        """Return the lines that make the device functions ready to launch."""
        return []

    def release_functions(self) -> list[str]:
        """Return the lines that undo `acquire_functions`."""
        return []

    # What the APIs share.

    def device_variable(self, argument: Buffer | Var) -> str:
        """Return the variable that a launch is given for an argument. A result on the host has a copy on the device."""
        return self.names[f"{argument.name}'on_device" if argument in self.host_results else argument.name]

    def command(self, command: _Command, *arguments: str) -> str:
        """Print the statement that calls a command."""
        return f"{self._define_command(command)}({', '.join(('&kg_status', self.stream, *arguments))});"

    def _define_command(self, command: _Command) -> str:
        parameters = f"int *status, {self.stream_type} stream"
        if _PARAMETERS[command]:
            parameters += ", " + _PARAMETERS[command].replace("$M", self.memory_type)
        body = f"(void)stream;\n{self.command_bodies[command]}"
        if command is not _Command.RELEASE:
            body = f"if (*status) return;\n{body}"
        return self.define(f"kg_{command}", "void", parameters, body)

    def leading_parameters(self) -> dict[str, str]:
        return {self.stream: f"{self.stream_type} {self.stream}"}

    def parameter(self, argument: Buffer | Var, name: str | None = None, is_restricted: bool = True) -> str:
        return super().parameter(argument, name, is_restricted=False)

    def value(self, value: Value) -> Fragment:
        if not isinstance(value, Load):
            return super().value(value)
        # The host reads only buffers of one element, which it fetches from the device.
        result = self.type(value.dtype)
        fetch = self._define_command(_Command.FETCH)
        helper = self.define(
            f"kg_fetch_{type_suffix(value.dtype)}",
            result,
            f"int *status, {self.stream_type} stream, {self.memory_type} memory",
            f"{result} found = 0;\n{fetch}(status, stream, memory, &found, sizeof found);\nreturn found;",
        )
        return f"{helper}(&kg_status, {self.stream}, {self.device_variable(value.buffer)})", ATOM

    def statement(self, statement: Statement) -> Iterator[str]:
        if isinstance(statement, DeviceCall):
            groups = [self.text(Index(count)) for count in statement.groups]
            lines = [*self.launch(self.functions[statement.name], groups), *self.fence(), _LEAVE_ON_ERROR]
            yield from ["{", *indented(lines), "}"]
        else:
            yield from super().statement(statement)

    def function_body(self) -> Iterator[str]:
        zeroed, allocations = self._zeroed(), self._allocations()
        acquire_functions = self.acquire_functions()

        yield from self.opening_lines(self._names_needed(allocations))
        yield from self.entry_checks()
        if self.has_workspace:
            sizes = [byte_count(self, allocation) for allocation in allocations]
            yield from workspace.check_lines(self, sizes, self.workspace_alignment, OUT_OF_MEMORY)
        yield "int kg_status = 0;"
        yield from acquire_functions
        if self.has_workspace and allocations:
            yield from self.workspace_parts({self.device_variable(a.buffer): byte_count(self, a) for a in allocations})
        for allocation in allocations:
            yield from self._allocate(allocation)
        for buffer in zeroed:
            yield self.command(_Command.CLEAR, self.device_variable(buffer), str(buffer.dtype.itemsize))
        yield from self.fence()
        yield _LEAVE_ON_ERROR

        yield from self.block("", self.program.body)

        for result in self.host_results:
            size = str(result.dtype.itemsize)
            yield self.command(_Command.FETCH, self.device_variable(result), self.names[result.name], size)
        if STATUS_BUFFER in zeroed:
            failed_check = self.text(Load(STATUS_BUFFER, (), STATUS_BUFFER.dtype))
            yield from ["{", f"  const int kg_check = {failed_check};", "  if (!kg_status) kg_status = kg_check;", "}"]
        yield "kg_done:"
        for allocation in allocations:
            yield from self.release(self.device_variable(allocation.buffer))
        yield from self.release_functions()
        yield "return kg_status;"

    def _zeroed(self) -> list[Buffer]:
        """Return the single values on the device that the host clears first, and fetches last."""
        has_checks = any(STATUS_BUFFER in function.arguments for function in self.functions.values())
        return [*self.host_results, STATUS_BUFFER] if has_checks else self.host_results

    def _allocations(self) -> list[Allocation]:
        return [*self.program.allocations, *map(Allocation, self._zeroed())]

    def workspace_size_lines(self) -> Iterator[str]:
        sizes = [byte_count(self, allocation) for allocation in self._allocations()]
        yield from workspace.needed_lines(self, sizes, self.workspace_alignment)
        yield f"return {workspace.NEEDED};"

    def _names_needed(self, allocations: Sequence[Allocation]) -> set[str]:
        """Return the names that the host's statements, the launches and the sizes of the allocations use."""
        names = names_used(self.program.body) | {result.name for result in self.host_results}
        for function in self.functions.values():
            names |= {argument.name for argument in function.arguments}
        for allocation in allocations:
            for buffer in allocation.users:
                names |= variables(*buffer.shape)
        return names

    def _allocate(self, allocation: Allocation) -> Iterator[str]:
        """Yield the lines that allocate a buffer, unless it is in the workspace, and fill it if it is a table's."""
        memory = self.device_variable(allocation.buffer)
        if not self.has_workspace:
            yield f"{self.memory_type} {memory} = 0;"
        if isinstance(allocation, TableAllocation):
            on_host = replace(allocation.buffer, name=f"{allocation.buffer.name}'values")
            yield from self.table(on_host, allocation.table).splitlines()
            values = self.names[on_host.name]
            if self.has_workspace:
                yield self.command(_Command.WRITE, memory, values, f"sizeof {values}")
            else:
                yield self.command(_Command.UPLOAD, values, f"sizeof {values}", f"&{memory}")
        elif not self.has_workspace:
            yield self.command(_Command.RESERVE, byte_count(self, allocation), f"&{memory}")


class OpenCLLaunchPrinter(LaunchPrinter):
    memory_type = "cl_mem"
    stream_type = "cl_command_queue"
    stream_name = "queue"
    # A sub-buffer must start at a multiple of the device's CL_DEVICE_MEM_BASE_ADDR_ALIGN, which divides this.
    workspace_alignment = 4096
    command_bodies: ClassVar[Mapping[_Command, str]] = {
        _Command.RESERVE: """cl_context context;
*status = clGetCommandQueueInfo(stream, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
if (!*status) *memory = clCreateBuffer(context, CL_MEM_READ_WRITE, (size_t)bytes, NULL, status);""",
        _Command.UPLOAD: """cl_context context;
*status = clGetCommandQueueInfo(stream, CL_QUEUE_CONTEXT, sizeof context, &context, NULL);
const cl_mem_flags flags = CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR;
if (!*status) *memory = clCreateBuffer(context, flags, bytes, (void *)values, status);""",
        _Command.SUBDIVIDE: f"""const cl_buffer_region region = {{(size_t)*used, (size_t)bytes}};
*memory = clCreateSubBuffer(workspace, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, status);
*used += (bytes + {workspace_alignment - 1}) / {workspace_alignment} * {workspace_alignment};""",
        _Command.WRITE: "*status = clEnqueueWriteBuffer(stream, memory, CL_FALSE, 0, bytes, values, 0, NULL, NULL);",
        _Command.RELEASE: "(void)status;\nif (memory) clReleaseMemObject(memory);",
        _Command.CLEAR: """const char zero = 0;
*status = clEnqueueFillBuffer(stream, memory, &zero, 1, 0, bytes, 0, NULL, NULL);""",
        _Command.FENCE: """cl_command_queue_properties properties = 0;
*status = clGetCommandQueueInfo(stream, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
  *status = clEnqueueBarrierWithWaitList(stream, 0, NULL, NULL);""",
        _Command.FETCH: "*status = clEnqueueReadBuffer(stream, memory, CL_TRUE, 0, bytes, to, 0, NULL, NULL);",
        _Command.LAUNCH: """size_t items[3];
for (int k = 0; k < 3; ++k) {
  if (groups[k] < 1) return;
  items[k] = (size_t)groups[k] * lanes[k];
}
for (cl_uint k = 0; k < count && !*status; ++k)
  *status = clSetKernelArg(kernel, k, arguments[k].size, arguments[k].value);
if (!*status) *status = clEnqueueNDRangeKernel(stream, kernel, 3, NULL, items, lanes, 0, NULL, NULL);""",
    }

    def fence(self) -> list[str]:
        return [self.command(_Command.FENCE)]

    def leading_parameters(self) -> dict[str, str]:
        program = self.names["'program"]
        return {**super().leading_parameters(), program: f"cl_program {program}"}

    def trailing_parameters(self) -> dict[str, str]:
        return {name: text.replace("void *", "cl_mem ") for name, text in super().trailing_parameters().items()}

    def workspace_parts(self, sizes: Mapping[str, str]) -> Iterator[str]:
        yield "int64_t kg_used = 0;"
        for memory, size in sizes.items():
            yield f"cl_mem {memory} = 0;"
            yield self.command(_Command.SUBDIVIDE, self.names[workspace.WORKSPACE], "&kg_used", size, f"&{memory}")

    def parameter(self, argument: Buffer | Var, name: str | None = None, is_restricted: bool = True) -> str:
        if isinstance(argument, Buffer) and argument.space is AddressSpace.GLOBAL and argument not in self.host_results:
            return f"cl_mem {name or self.names[argument.name]}"
        return super().parameter(argument, name)

    def acquire_functions(self) -> list[str]:
        program = self.names["'program"]
        if not self.functions:
            return [f"(void){self.stream};", f"(void){program};"]
        symbols = (function.symbol for function in self.functions.values())
        return [
            f'const cl_kernel {symbol} = kg_status ? NULL : clCreateKernel({program}, "{symbol}", &kg_status);'
            for symbol in symbols
        ]

    def release_functions(self) -> list[str]:
        return [f"if ({function.symbol}) clReleaseKernel({function.symbol});" for function in self.functions.values()]

    def launch(self, function: DeviceFunction, groups: Sequence[str]) -> Iterator[str]:
        self.add_definition("kg_argument", "typedef const struct { size_t size; const void *value; } kg_argument_t;")
        arguments = [f"{{sizeof {name}, &{name}}}" for name in map(self.device_variable, function.arguments)]
        yield f"const int64_t kg_groups[] = {{{', '.join(groups)}}};"
        yield f"const size_t kg_lanes[] = {{{', '.join(map(str, function.lanes))}}};"
        yield f"kg_argument_t kg_arguments[] = {{{', '.join(arguments) or '{0, NULL}'}}};"
        yield self.command(
            _Command.LAUNCH, function.symbol, "kg_groups", "kg_lanes", str(len(arguments)), "kg_arguments"
        )


class CudaLaunchPrinter(LaunchPrinter):
    memory_type = "void*"
    stream_type = "cudaStream_t"
    stream_name = "stream"
    # As cudaMalloc aligns.
    workspace_alignment = 256
    command_bodies: ClassVar[Mapping[_Command, str]] = {
        _Command.RESERVE: "*status = -(int)cudaMallocAsync(memory, (size_t)bytes, stream);",
        _Command.RELEASE: "(void)status;\nif (memory) cudaFreeAsync(memory, stream);",
        _Command.CLEAR: "*status = -(int)cudaMemsetAsync(memory, 0, bytes, stream);",
        _Command.FETCH: """*status = -(int)cudaMemcpyAsync(to, memory, bytes, cudaMemcpyDeviceToHost, stream);
if (!*status) *status = -(int)cudaStreamSynchronize(stream);""",
    }

    def workspace_parts(self, sizes: Mapping[str, str]) -> Iterator[str]:
        yield workspace.start_line(self)
        for memory, size in sizes.items():
            yield f"void *{memory} = {workspace.next_part(self, size, self.workspace_alignment)};"

    def release(self, memory: str) -> list[str]:
        return [] if self.has_workspace else super().release(memory)

    def launch(self, function: DeviceFunction, groups: Sequence[str]) -> Iterator[str]:
        self.add_definition("kg_launch", _CUDA_LAUNCH)
        arguments = ", ".join(f"(void *)&{name}" for name in map(self.device_variable, function.arguments))
        yield f"const int64_t kg_groups[] = {{{', '.join(groups)}}};"
        yield f"void *kg_arguments[] = {{{arguments or 'nullptr'}}};"
        yield f"kg_launch(&kg_status, {self.stream}, {function.symbol}, kg_groups, dim3{function.lanes}, kg_arguments);"


_CUDA_LAUNCH = """/* The groups stride, so a grid past the device's limits can be cut down to them. */
template <class Kernel>
static void kg_launch(int *status, cudaStream_t stream, Kernel *kernel, const int64_t *groups, dim3 lanes,
                      void **arguments)
{
  const int64_t most[] = {2147483647, 65535, 65535};
  unsigned grid[3];
  for (int k = 0; k < 3; ++k) {
    if (*status || groups[k] < 1) return;
    grid[k] = (unsigned)(groups[k] < most[k] ? groups[k] : most[k]);
  }
  *status = -(int)cudaLaunchKernel(kernel, dim3(grid[0], grid[1], grid[2]), lanes, arguments, 0, stream);
}"""
