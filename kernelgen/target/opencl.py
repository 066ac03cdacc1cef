"""The OpenCL target."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from kernelgen.codegen.barriers import loops_between_barriers, simplify_barriers, synchronises
from kernelgen.codegen.nodes import (
    BOOL,
    Atomic,
    Buffer,
    DeviceCall,
    DType,
    For,
    Index,
    Load,
    Op,
    Program,
    Value,
    statements_of,
)
from kernelgen.ir.tags import TagKind
from kernelgen.target.device import INTEGER_TYPES, DeviceFunction, DevicePrinter, needs_float64
from kernelgen.target.fragments import Fragment

_RESUME = """#ifdef POCL_DEVICE_ADDRESS_BITS
/* PoCL cannot compile a branch that directly follows a barrier. */
#define kg_resume() __asm__ volatile("")
#else
#define kg_resume()
#endif"""
_OPAQUE = """#ifdef POCL_DEVICE_ADDRESS_BITS
/* PoCL miscompiles some loops with barriers once it sees that a test of the lane never changes. */
static inline size_t kg_opaque(size_t lane) { volatile size_t copy = lane; return copy; }
#else
#define kg_opaque(lane) (lane)
#endif"""
_EACH_LANE = """#ifdef POCL_DEVICE_ADDRESS_BITS
/* In a kernel with barriers, PoCL adds more to loops that all lanes seem to enter, and then miscompiles some. */
static inline bool kg_any_lane(size_t lane) { volatile size_t copy = lane; return copy != (size_t)-1; }
#define KG_EACH_LANE if (kg_any_lane(get_local_id(0) + get_local_id(1) + get_local_id(2)))
#else
#define KG_EACH_LANE
#endif"""


class OpenCLPrinter(DevicePrinter):
    type_names: ClassVar[Mapping[str, str]] = {
        **{f"int{bits}": name for bits, name in INTEGER_TYPES.items()},
        **{f"uint{bits}": f"u{name}" for bits, name in INTEGER_TYPES.items()},
        "bool": "uchar",
        "float32": "float",
        "float64": "double",
    }
    float_suffix = ""
    long_suffix = "L"
    table_qualifier = "__constant"
    local_qualifier = "__local "

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        super().__init__(simplify_barriers(program), has_narrow_indices)
        # These two say where PoCL needs `_OPAQUE` and `_EACH_LANE`.
        loops = statements_of(For, program.body)
        self.has_barriers_in_loops = any(map(synchronises, loops))
        launches = (s for s in statements_of(DeviceCall, self.program.body) if synchronises(s))
        self.guarded_loop_ids = {id(loop) for launch in launches for loop in loops_between_barriers(launch.body)}

    def head(self) -> list[str]:
        lines = []
        if needs_float64(self.program):
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        if _needs_64_bit_atomics(self.program):
            lines.append("#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable")
        if not self.program.options.fma:
            lines.append("#pragma OPENCL FP_CONTRACT OFF")
        return lines

    def function_prefix(self, function: DeviceFunction) -> str:
        return f"__kernel __attribute__((reqd_work_group_size{function.lanes}))\nvoid"

    def hardware_index(self, kind: TagKind, axis: int) -> str:
        return f"get_group_id({axis})" if kind is TagKind.GROUP else f"get_local_id({axis})"

    def barrier(self, fences_global: bool) -> str:
        fences = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE" if fences_global else "CLK_LOCAL_MEM_FENCE"
        return f"barrier({fences}); {self.add_definition('kg_resume', _RESUME)}();"

    def loop(self, loop: For) -> Iterator[str]:
        if id(loop) in self.guarded_loop_ids:
            yield self.add_definition("KG_EACH_LANE", _EACH_LANE)
        yield from super().loop(loop)

    def value(self, value: Value) -> Fragment:
        text, level = super().value(value)
        if self.has_barriers_in_loops and isinstance(value, Index) and value.dtype == BOOL and "get_local_id(" in text:
            self.add_definition("kg_opaque", _OPAQUE)
            text = re.sub(r"get_local_id\(\d\)", r"kg_opaque(\g<0>)", text)
        return text, level

    def array_qualifier(self, buffer: Buffer) -> str:
        # PoCL gives each lane its own copy of a local variable that all lanes write before any reads it.
        return "volatile " * buffer.has_equal_stores + super().array_qualifier(buffer)

    def address_space(self, buffer: Buffer) -> str:
        if not buffer.is_table:
            return f"__{buffer.space.name.lower()} "
        # A large table has left the program's tables, and comes in a buffer.
        return "__constant " if any(buffer.name == table.name for table, _ in self.program.tables) else "__global "

    def native_atomic(self, operation: str, dtype: DType, operand: str) -> str | None:
        if dtype.kind not in "iu" or operation == "mul":
            return None
        if dtype.itemsize == 8:
            return f"atom_add(p, {operand})" if operation == "add" else None
        return f"atomic_{operation}(p, {operand})"

    def compare_and_swap(self, bits: DType) -> str:
        return "atom_cmpxchg" if bits.itemsize == 8 else "atomic_cmpxchg"

    def type(self, dtype: DType, lanes: int = 1) -> str:
        element = super().type(dtype)
        return f"{element}{lanes}" if lanes > 1 else element

    def vector_component(self, vector: str, position: int) -> str:
        return f"{vector}.s{position:x}"

    def vector_literal(self, op: Op, components: Sequence[str]) -> str:
        return f"(({self.type(op.dtype, op.lanes)})({', '.join(components)}))"

    def vector_load(self, load: Load) -> str:
        return f"vload{load.lanes}(0, &{self.element(load)})"

    def vector_store(self, target: Load, vector: str) -> str:
        return f"vstore{target.lanes}({vector}, 0, &{self.element(target)})"


def _needs_64_bit_atomics(program: Program) -> bool:
    """Return whether an atomic update is of 64 bits. A complex64 is not, since its parts are updated one by one."""
    updates = statements_of(Atomic, program.body)
    return any(update.target.dtype.alignment == 8 for update in updates)
