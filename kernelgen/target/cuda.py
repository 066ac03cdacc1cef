"""The CUDA target."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from kernelgen.codegen.grid import fold_grids
from kernelgen.codegen.nodes import DType, For, Index, Load, Op, Program, values_in
from kernelgen.codegen.shuffles import with_shuffles
from kernelgen.ir.linear import add, multiply, terms
from kernelgen.ir.tags import TagKind
from kernelgen.target.device import ALIGNED, ALIGNMENT, INTEGER_TYPES, DeviceFunction, DevicePrinter
from kernelgen.target.fragments import type_suffix

_REGISTER_FILE_BYTES = 256 * 1024
# NVRTC 13 may never finish unrolling a loop with this many bounds, such as the edge of a skewed tile has.
_TOO_MANY_BOUNDS = 5
_ALIGNED_DEFAULT = f"""/* 1 if each row of each array starts at a multiple of {ALIGNMENT} bytes. */
#ifndef {ALIGNED}
#define {ALIGNED} 0
#endif"""


def _has_aligned_offset(load: Load) -> bool:
    """Return whether a vector's address is aligned, provided that the array's start and its variable strides are."""
    products = []
    for axis, stride in zip(load.index, load.buffer.strides, strict=True):
        if isinstance(stride, int):
            assert isinstance(axis, Index)
            products.append(multiply(axis.expr, stride))
    aligned_elements = min(ALIGNMENT // load.dtype.itemsize, load.lanes)
    return all(coefficient % aligned_elements == 0 for coefficient in terms(add(*products)).values())


class CudaPrinter(DevicePrinter):
    type_names: ClassVar[Mapping[str, str]] = {
        **{f"int{bits}": name for bits, name in INTEGER_TYPES.items()},
        **{f"uint{bits}": f"unsigned {name}" for bits, name in INTEGER_TYPES.items()},
        "int8": "signed char",
        "int64": "long long",
        "uint64": "unsigned long long",
        "bool": "bool",
        "float32": "float",
        "float64": "double",
    }
    helper_qualifier = "static __device__ inline"
    restrict = "__restrict__"
    table_qualifier = "static __device__ const"
    local_qualifier = "__shared__ __align__(16) "
    # NVRTC has no math.h.
    nan = "__int_as_float(0x7fc00000)"
    infinity = "__int_as_float(0x7f800000)"
    most_groups = (2**31 - 1, 65535, 65535)

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        """With narrow indices, the grid must fit the device. Otherwise groups stride over a grid of any size."""
        program = with_shuffles(program)
        super().__init__(program if has_narrow_indices else fold_grids(program, self.most_groups), has_narrow_indices)

    def head(self) -> list[str]:
        return [] if self.program.options.fma else ["/* Build with --fmad=false. */"]

    def function_prefix(self, function: DeviceFunction) -> str:
        lanes = math.prod(function.lanes)
        # Left alone, the compiler gives a function with a register tile so many registers that only one group fits on
        # a multiprocessor. The second bound asks for room for two.
        has_register_tile = _REGISTER_FILE_BYTES // 8 < lanes * function.private_bytes <= _REGISTER_FILE_BYTES * 5 // 16
        bounds = f"{lanes}, 2" if has_register_tile else str(lanes)
        return f'extern "C" __global__ void __launch_bounds__({bounds})'

    def hardware_index(self, kind: TagKind, axis: int) -> str:
        return f"{'threadIdx' if kind is TagKind.LANE else 'blockIdx'}.{'xyz'[axis]}"

    def loop(self, loop: For) -> Iterator[str]:
        bound_count = len(loop.lower_bounds) + len(loop.upper_bounds)
        if bound_count >= _TOO_MANY_BOUNDS and loop.tag.kind is not TagKind.UNROLL_HINT:
            yield self.unroll_pragma(1)
        yield from super().loop(loop)

    def loop_step(self, loop: For) -> str:
        # The only group loops left are the grid-stride loops that `fold_grids` makes.
        if loop.tag.kind is TagKind.GROUP:
            return f"gridDim.{'xyz'[loop.tag.number or 0]}"
        return super().loop_step(loop)

    def barrier(self, fences_global: bool) -> str:
        return "__syncthreads();"

    def native_atomic(self, operation: str, dtype: DType, operand: str) -> str | None:
        if operation == "mul" or (dtype.kind == "f" and operation != "add"):
            return None
        if dtype == np.int64 and operation not in ("min", "max"):
            return f"atomic{operation.title()}((unsigned long long *)p, (unsigned long long){operand})"
        return f"atomic{operation.title()}(p, {operand})"

    def compare_and_swap(self, bits: DType) -> str:
        return "atomicCAS"

    def type(self, dtype: DType, lanes: int = 1) -> str:
        element = super().type(dtype)
        if lanes == 1:
            return element
        name, alignment = f"kg_{type_suffix(dtype, lanes)}", min(ALIGNMENT, lanes * dtype.itemsize)
        return self.add_definition(name, f"struct __align__({alignment}) {name} {{ {element} s[{lanes}]; }};")

    def vector_component(self, vector: str, position: int) -> str:
        return f"{vector}.s[{position}]"

    def vector_literal(self, op: Op, components: Sequence[str]) -> str:
        return self.type(op.dtype, op.lanes) + "{{" + ", ".join(components) + "}}"

    def vector_load(self, load: Load) -> str:
        vector_type, element = self.type(load.dtype, load.lanes), self.type(load.dtype)
        is_aligned = self._is_aligned(load)
        body = f"""{vector_type} v;
if (is_aligned) v = *(const {vector_type} *)p;
else for (int k = 0; k < {load.lanes}; ++k) v.s[k] = p[k];
return v;"""
        name = f"kg_load_{type_suffix(load.dtype, load.lanes)}"
        helper = self.define(name, vector_type, f"const {element} *p, bool is_aligned", body)
        return f"{helper}(&{self.element(load)}, {is_aligned})"

    def vector_store(self, target: Load, vector: str) -> str:
        vector_type, element = self.type(target.dtype, target.lanes), self.type(target.dtype)
        is_aligned = self._is_aligned(target)
        body = f"""if (is_aligned) *({vector_type} *)p = v;
else for (int k = 0; k < {target.lanes}; ++k) p[k] = v.s[k];"""
        name = f"kg_store_{type_suffix(target.dtype, target.lanes)}"
        helper = self.define(name, "void", f"{element} *p, bool is_aligned, {vector_type} v", body)
        return f"{helper}(&{self.element(target)}, {is_aligned}, {vector})"

    def _is_aligned(self, load: Load) -> str:
        """Print a compile-time constant that says whether a vector is aligned, and so moves in one instruction.

        A test of each address at run time would keep loads from overlapping.
        """
        if not _has_aligned_offset(load):
            return "false"
        if load.buffer in self.program.arguments:
            return self.add_definition(ALIGNED, _ALIGNED_DEFAULT)
        return "true" if all(isinstance(stride, int) for stride in load.buffer.strides) else "false"

    def arrays_to_align(self) -> frozenset[str]:
        loads = (value for value in values_in(self.program.body) if isinstance(value, Load) and value.lanes > 1)
        return frozenset(load.buffer.name for load in loads if load.buffer in self.program.arguments)
