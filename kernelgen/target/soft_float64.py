"""OpenCL for a device without float64.

Kernels on float32 arrays still have some: a Python float is one, and so is the accumulator of a long sum.
Computing those in integers, with the same rounding, keeps the results that other devices give.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from kernelgen.codegen.nodes import FOREIGN, Buffer, Const, DType, Op, Program, Template, Value, Verbatim
from kernelgen.errors import ToolchainError
from kernelgen.ir.data import Table
from kernelgen.ir.primitives import TERM_PRODUCT
from kernelgen.target.expressions import nested_calls
from kernelgen.target.fragments import ATOM, Fragment
from kernelgen.target.opencl import OpenCLPrinter
from kernelgen.target.soft_float64_bodies import CONSTANTS, ROUTINES
from kernelgen.target.tables import OVER_ZERO

_OPERATOR_NAMES = {
    "+": "add", "*": "mul", TERM_PRODUCT: "mul", "/": "div", "//": "floordiv", "%": "mod",
    "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge",
}  # fmt: skip


class NeedsFloat64(ToolchainError):
    """A kernel does something that software float64 does not cover. The message names it."""


def has_float64(dtype: DType) -> bool:
    """Return whether a dtype is float64 or has a part that is."""
    if dtype.names:
        return any(has_float64(dtype[name]) for name in dtype.names)
    return dtype in (np.float64, np.complex128)


class SoftFloat64Printer(OpenCLPrinter):
    """Prints a float64 as the `ulong` of its bits, and each operation on one as a call."""

    type_names: ClassVar[Mapping[str, str]] = {**OpenCLPrinter.type_names, "float64": "ulong"}

    def __init__(self, program: Program, has_narrow_indices: bool = False) -> None:
        super().__init__(program, has_narrow_indices)
        # These only hand a float64 on, to code that this printer prints too.
        self.pass_through_operations = {"select", *(FOREIGN + subroutine.name for subroutine in program.subroutines)}

    def _define_routine(self, routine: str) -> str:
        """Define one of the `ROUTINES` after those that it calls, and return its name."""

        def expand(match: re.Match[str]) -> str:
            if match[1] == "C":
                return self.type(np.dtype(np.complex128))
            return CONSTANTS.get(match[1]) or self._define_routine(match[1])

        name = f"kg_soft_{routine}"
        if name not in self.definitions:
            result, parameters, body = (re.sub(r"\$(\w+)", expand, template) for template in ROUTINES[routine])
            self.define(name, result, parameters, body)
        return name

    def constant(self, constant: Const) -> Fragment:
        if constant.dtype != np.float64:
            return super().constant(constant)
        return f"{np.float64(constant.text).view(np.uint64):#x}UL", ATOM

    def conversion(self, value: Value, dtype: DType) -> Fragment:
        if dtype == np.float64:
            source = {"f": "float", "i": "long"}.get(value.dtype.kind, "ulong")
            return self.call(self._define_routine(f"from_{source}"), [value])
        if value.dtype != np.float64 or dtype.kind == "c":
            return super().conversion(value, dtype)
        if dtype.kind == "f":
            return self.call(self._define_routine("to_float"), [value])
        return self.cast(dtype, self.call(self._define_routine("to_ulong"), [value]))

    def operation(self, op: Op) -> Fragment:
        dtypes = [op.dtype, *(arg.dtype for arg in op.args)]
        if op.name == "cast" or op.name in self.pass_through_operations or not any(map(has_float64, dtypes)):
            return super().operation(op)
        prefix = "complex_" if any(dtype.kind == "c" for dtype in dtypes) else ""
        routine = prefix + _OPERATOR_NAMES.get(op.name, op.name)
        if routine not in ROUTINES:
            raise NeedsFloat64(f"{op.name.removeprefix(FOREIGN)!r} in {'complex128' if prefix else 'float64'}")
        if op.name in ("+", "*"):
            return nested_calls(self, op, lambda step: self._define_routine(prefix + step))
        return self.call(self._define_routine(routine), op.args)

    def verbatim(self, code: Verbatim) -> Iterator[str]:
        for name, value in zip(code.names, code.values, strict=True):
            if has_float64(value.dtype):
                raise NeedsFloat64(name if isinstance(code, Template) else f"{name!r} in a CInstruction")
        return super().verbatim(code)

    def table(self, buffer: Buffer, table: Table) -> str:
        text = super().table(buffer, table)
        # C would convert the float that spells an infinity or a NaN to an integer, and not to its bits.
        if has_float64(buffer.dtype) and OVER_ZERO in text:
            raise NeedsFloat64(f"the infinities or NaNs of the table {buffer.name!r}")
        return text

    def head(self) -> list[str]:
        return [line for line in super().head() if "cl_khr_fp64" not in line]
