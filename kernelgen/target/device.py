"""The OpenCL and CUDA targets: one device function for each launch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgen.codegen.barriers import simplify_barriers
from kernelgen.codegen.nodes import (
    STATUS,
    Atomic,
    Buffer,
    Declare,
    DeviceCall,
    DType,
    For,
    Let,
    Load,
    Program,
    Statement,
    Sync,
    Var,
    names_in,
    statements_in,
    values_in,
)
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import variables
from kernelgen.target.atomics import AtomicPrinter
from kernelgen.target.statements import Source, indented


@dataclass(frozen=True)
class DeviceFunction:
    """What a runtime needs to launch one function."""

    call: str
    symbol: str
    arguments: tuple[Buffer | Var, ...]
    lanes: tuple[int, ...]
    local_bytes: int


class DevicePrinter(AtomicPrinter):
    local_qualifier: ClassVar[str]

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        super().__init__(program)
        self.index_type = np.dtype(np.int32 if has_narrow_indices else np.int64)

    def array_qualifier(self, buffer: Buffer) -> str:
        return self.local_qualifier if buffer.space is AddressSpace.LOCAL else ""

    def hardware(self, kind: str, axis: int) -> str:
        raise NotImplementedError

    def barrier(self, fences_global: bool) -> str:
        raise NotImplementedError

    def opening(self, function: DeviceFunction) -> str:
        raise NotImplementedError

    def head(self) -> list[str]:
        raise NotImplementedError

    def extra_arguments(self, call: DeviceCall) -> list[Var]:
        return []

    def variable(self, name: str) -> str:
        if name.startswith(("'g.", "'l.")):
            return f"({self.type(self.index_type)}){self.hardware(name[1], int(name[3:]))}"
        return super().variable(name)

    def statement(self, statement: Statement) -> Iterator[str]:
        yield from (
            [self.barrier(statement.fences_global)] if isinstance(statement, Sync) else super().statement(statement)
        )

    def function(self, call: DeviceCall, symbol: str) -> DeviceFunction:
        program = self.program
        inside = list(statements_in(call.body))
        used = names_in(*values_in(call.body))
        for buffer in {value.buffer for value in values_in(call.body) if isinstance(value, Load)}:
            used |= variables(*buffer.strides, buffer.offset)
        outside = (*program.arguments, *(allocation.buffer for allocation in program.allocations))
        bound = {s.name if isinstance(s, For) else s.target.name for s in inside if isinstance(s, (For, Let))}
        bound |= {s.buffer.name for s in inside if isinstance(s, Declare)} | {
            buffer.name for buffer, _ in program.tables
        }
        host_loops = sorted(name for name in used - bound - {a.name for a in outside} if not name.startswith("'"))
        arguments = [
            Var(a.name, self.index_type) if a.name in program.integers else a for a in outside if a.name in used
        ]
        arguments += [Var(loop, self.index_type) for loop in host_loops]
        arguments += [Buffer(STATUS, np.dtype(np.int32), (), ())] * bool(program.checks)
        local = [s.buffer for s in inside if isinstance(s, Declare) and s.buffer.space is AddressSpace.LOCAL]
        local_bytes = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in local)
        return DeviceFunction(call.name, symbol, (*arguments, *self.extra_arguments(call)), call.lanes, local_bytes)

    def source(self, stem: str) -> tuple[Source, list[DeviceFunction]]:
        calls = [statement for statement in statements_in(self.program.body) if isinstance(statement, DeviceCall)]
        functions = [self.function(call, f"{stem}_{k}" if k else stem) for k, call in enumerate(calls)]
        texts, declarations = [], list(self.shape_comments())
        for call, function in zip(calls, functions, strict=True):
            groups = ", ".join(self.index(count)[0] for count in call.groups)
            comment = f"/* groups: ({groups}); lanes: {call.lanes} */"
            signature = (
                f"{self.opening(function)} {function.symbol}({', '.join(map(self.parameter, function.arguments))})"
            )
            texts.append("\n".join([comment, signature, "{", *indented(self.statements(call.body)), "}"]))
            declarations += ["", comment, f"{signature};"]
        code = self.assembled([], texts)
        head = "".join(f"{line}\n" for line in self.head())
        return Source(f"{head}\n{code}".lstrip(), "\n".join([*self.typedefs(), *declarations, ""])), functions


_C_TYPES = {"8": "char", "16": "short", "32": "int", "64": "long"}


_RESUME = """#ifdef POCL_DEVICE_ADDRESS_BITS
/* PoCL cannot compile a branch that directly follows a barrier. */
#define kg_resume() do { volatile int kg_step = 0; (void)kg_step; } while (0)
#else
#define kg_resume()
#endif"""


class OpenCLPrinter(DevicePrinter):
    type_names = {  # noqa: RUF012
        **{f"{sign}int{bits}": sign + word for bits, word in _C_TYPES.items() for sign in ("", "u")},
        "bool": "uchar", "float32": "float", "float64": "double",
    }  # fmt: skip
    float_suffix = ""
    long_suffix = "L"
    table_qualifier = "__constant"
    status_type = "__global int *"
    local_qualifier = "__local "

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        super().__init__(simplify_barriers(program), has_narrow_indices)

    def space_of(self, buffer: Buffer) -> str:
        return "__constant " if buffer.is_table else f"__{buffer.space.name.lower()} "

    def native_atomic(self, word: str, dtype: DType) -> str | None:
        if dtype.kind not in "iu" or word == "mul" or (dtype.itemsize == 8 and word != "add"):
            return None
        return f"{'atom' if dtype.itemsize == 8 else 'atomic'}_{word}(p, $v)"

    def compare_and_swap(self, bits: DType) -> str:
        return "atom_cmpxchg" if bits.itemsize == 8 else "atomic_cmpxchg"

    def hardware(self, kind: str, axis: int) -> str:
        return f"get_{'group' if kind == 'g' else 'local'}_id({axis})"

    def barrier(self, fences_global: bool) -> str:
        self.definitions["kg_resume"] = _RESUME
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * fences_global}); kg_resume();"

    def opening(self, function: DeviceFunction) -> str:
        return f"__kernel __attribute__((reqd_work_group_size{function.lanes}))\nvoid"

    def head(self) -> list[str]:
        doubles = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * needs_float64(self.program)
        wide = ["#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable"] * needs_wide_atomics(self.program)
        return doubles + wide + ["#pragma OPENCL FP_CONTRACT OFF"] * (not self.program.options.fma)


# CUDA allows no more groups than this on its second and third axes, so a launch may take several goes.
MOST_CUDA_GROUPS = 65535


def first_group(axis: int) -> str:
    return f"'first_group_{axis}"


class CudaPrinter(DevicePrinter):
    type_names = {  # noqa: RUF012
        **{f"int{bits}": word for bits, word in _C_TYPES.items()},
        **{f"uint{bits}": f"unsigned {word}" for bits, word in _C_TYPES.items()},
        "int8": "signed char", "int64": "long long", "uint64": "unsigned long long",
        "bool": "bool", "float32": "float", "float64": "double",
    }  # fmt: skip
    helper_qualifier = "static __device__ inline"
    restrict = "__restrict__"
    table_qualifier = "static __device__ const"
    local_qualifier = "__shared__ __align__(16) "

    def hardware(self, kind: str, axis: int) -> str:
        if kind == "l":
            return f"threadIdx.{'xyz'[axis]}"
        return f"({self.names[first_group(axis)]} + blockIdx.{'xyz'[axis]})" if axis else "blockIdx.x"

    def native_atomic(self, word: str, dtype: DType) -> str | None:
        if word == "mul" or (dtype.kind == "f" and word != "add"):
            return None
        if dtype == np.int64 and word not in ("min", "max"):
            return f"atomic{word.title()}((unsigned long long *)p, (unsigned long long)$v)"
        return f"atomic{word.title()}(p, $v)"

    def compare_and_swap(self, bits: DType) -> str:
        return "atomicCAS"

    def extra_arguments(self, call: DeviceCall) -> list[Var]:
        used = names_in(*values_in(call.body))
        return [Var(first_group(axis), self.index_type) for axis in (1, 2) if f"'g.{axis}" in used]

    def barrier(self, fences_global: bool) -> str:
        return "__syncthreads();"

    def opening(self, function: DeviceFunction) -> str:
        return f'extern "C" __global__ void __launch_bounds__({math.prod(function.lanes)})'

    def special_float(self, name: str) -> str:
        # NVRTC has no math.h.
        return f"__int_as_float({'0x7fc00000' if name == 'NAN' else '0x7f800000'})"

    def head(self) -> list[str]:
        return ["/* Build with --fmad=false. */"] * (not self.program.options.fma)


def needs_float64(program: Program) -> bool:
    return any(value.dtype in (np.float64, np.complex128) for value in values_in(program.body))


def needs_wide_atomics(program: Program) -> bool:
    updated = (s.target.dtype for s in statements_in(program.body) if isinstance(s, Atomic))
    return any(dtype.alignment == 8 for dtype in updated)
