"""The user's C functions of a loopy program, as kernelgen's registered functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Self, TypeVar

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel import array, function_interface

from kernelgen.ir.expr import Expr, Invocation
from kernelgen.ir.foreign import ArgDescriptor, ArrayArgDescriptor, Operand, OperandMapper, ScalarCallable
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.numtype import NumpyType

Table = TypeVar("Table")
# The real types of pyopencl's complex ones, which the C of a program for that target takes and gives.
_PARTS = {np.dtype(np.complex64): "float", np.dtype(np.complex128): "double"}


def dtypes_of(function: lp.InKernelCallable) -> dict[int, np.dtype]:
    """Return the known dtypes of a function's parameters, and at -1, -2 and so on those of its results."""
    known = ((key, dtype) for key, dtype in (function.arg_id_to_dtype or {}).items() if dtype is not None)
    return {key: np.dtype(getattr(dtype, "numpy_dtype", dtype)) for key, dtype in known if isinstance(key, int)}


def prints_itself(function: lp.InKernelCallable, method: str) -> bool:
    return getattr(type(function), method) is not getattr(lp.ScalarCallable, method)


def pyopencl_complex_preambles(has_float64: bool) -> Iterator[tuple[str, str]]:
    """Yield pyopencl's complex types, and conversions between them and the vectors that stand for them here."""
    yield "10_pyopencl_complex", "#define PYOPENCL_DEFINE_CDOUBLE\n" * has_float64 + "#include <pyopencl-complex.h>"
    for real in ("float", "double")[: 1 + has_float64]:
        theirs, ours = f"c{real}_t", f"{real}2"
        to_theirs = f"{theirs} kg_to_{theirs}({ours} z) {{ return c{real}_new(z.x, z.y); }}"
        to_ours = f"{ours} kg_from_{theirs}({theirs} z) {{ return ({ours})(z.real, z.imag); }}"
        yield f"11_pyopencl_{theirs}", f"{to_theirs}\n{to_ours}"


class CFunction(ScalarCallable):
    """A C function that is printed as a plain call. loopy has settled its types already."""

    def __init__(self, name: str, dtypes: Mapping[int, np.dtype], name_in_target: str) -> None:
        super().__init__(name, {key: NumpyType(dtype) for key, dtype in dtypes.items()}, name_in_target=name_in_target)


class PyOpenCLComplexFunction(CFunction):
    """A C function that takes or gives pyopencl's complex types."""

    def _real(self, key: int) -> str | None:
        return _PARTS.get(np.dtype(NumpyType((self.arg_id_to_dtype or {})[key]).dtype))

    def _adapted(self, call: Expr, operand_count: int, is_returned: bool) -> Expr:
        assert isinstance(call, p.Call)
        keys = [*range(operand_count), *range(-1 - is_returned, -1 - len(call.parameters), -1)]
        operands = []
        for key, operand in zip(keys, call.parameters, strict=False):
            is_pointer = key < 0 or isinstance((self.arg_id_to_descr or {}).get(key), ArrayArgDescriptor)
            adapter = f"(c{self._real(key)}_t *)" if is_pointer else f"kg_to_c{self._real(key)}_t"
            operands.append(p.Call(p.Variable(adapter), (operand,)) if self._real(key) else operand)
        call = p.Call(call.function, tuple(operands))
        return p.Call(p.Variable(f"kg_from_c{self._real(-1)}_t"), (call,)) if is_returned and self._real(-1) else call

    def emit_call(self, expression_to_code_mapper: OperandMapper, expression: Invocation, target: object) -> Expr:
        call = super().emit_call(expression_to_code_mapper, expression, target)
        return self._adapted(call, len(expression.children), is_returned=True)

    def emit_call_insn(
        self, insn: Instruction, target: object, expression_to_code_mapper: OperandMapper
    ) -> tuple[Expr, bool]:
        assert isinstance(insn.expression, Invocation)
        call, is_returned = super().emit_call_insn(insn, target, expression_to_code_mapper)
        return self._adapted(call, len(insn.expression.children), is_returned), is_returned


class _TranslatingMapper:
    """The mapper that a loopy function gets. For each of loopy's operands, it prints the present one."""

    def __init__(self, mapper: OperandMapper, loopys: Sequence[object], present: Sequence[Expr]) -> None:
        self._mapper, self._present = mapper, dict(zip(loopys, present, strict=True))

    def rec(self, expr: Expr, type_context: object = None, needed_dtype: lp.LoopyType | None = None) -> Expr:
        dtype = None if needed_dtype is None else NumpyType(getattr(needed_dtype, "numpy_dtype", needed_dtype))
        return self._mapper.rec(self._present.get(expr, expr), None, dtype)

    def __call__(
        self, expr: Expr, prec: object = None, type_context: object = None, needed_dtype: lp.LoopyType | None = None
    ) -> Operand:
        return Operand(self.rec(expr, type_context, needed_dtype))

    def infer_type(self, expr: Expr) -> lp.LoopyType:
        return lp.to_loopy_type(self._mapper.infer_type(self._present.get(expr, expr)).dtype)


def _loopy_descriptor(descriptor: ArgDescriptor) -> object:
    if not isinstance(descriptor, ArrayArgDescriptor):
        return function_interface.ValueArgDescriptor()
    tags = tuple(array.FixedStrideArrayDimTag(tag.stride) for tag in descriptor.dim_tags)
    return function_interface.ArrayArgDescriptor(descriptor.shape, lp.AddressSpace(int(descriptor.address_space)), tags)


class _SelfPrinting(CFunction):
    """One call of a loopy function that prints its calls itself. `site` is that call or its instruction, in loopy."""

    def __init__(self, name: str, function: lp.ScalarCallable, site: object, target: lp.TargetBase) -> None:
        super().__init__(name, dtypes_of(function), str(function.name_in_target or function.name))
        self.function, self.site, self.target = function, site, target

    def with_descrs(self, arg_id_to_descr: Mapping[int, ArgDescriptor], callables_table: Table) -> tuple[Self, Table]:
        descriptors = {key: _loopy_descriptor(each) for key, each in arg_id_to_descr.items()}
        function, _ = self.function.with_descrs(descriptors, callables_table)
        return self.copy(function=function, arg_id_to_descr=arg_id_to_descr), callables_table

    def generate_preambles(self, target: object) -> list[tuple[str, str]]:
        # They may depend on the shapes.
        return list(self.function.generate_preambles(self.target) or ())


class SelfPrintingValue(_SelfPrinting):
    site: p.Call

    def emit_call(self, expression_to_code_mapper: OperandMapper, expression: Invocation, target: object) -> Expr:
        mapper = _TranslatingMapper(expression_to_code_mapper, self.site.parameters, expression.children)
        call: Expr = self.function.emit_call(mapper, self.site, self.target)
        return call


class SelfPrintingStatement(_SelfPrinting):
    site: lp.CallInstruction

    def emit_call_insn(
        self, insn: Instruction, target: object, expression_to_code_mapper: OperandMapper
    ) -> tuple[Expr, bool]:
        assert isinstance(insn.expression, Invocation)
        loopys = (*self.site.expression.parameters, *self.site.assignees)
        mapper = _TranslatingMapper(expression_to_code_mapper, loopys, (*insn.expression.children, *insn.assignees))
        call, is_returned = self.function.emit_call_insn(self.site, self.target, mapper)
        return call, is_returned
