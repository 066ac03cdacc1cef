"""The user's C functions of a loopy program, as kernelgen's registered functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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


def dtypes_of(function: lp.InKernelCallable) -> dict[int, np.dtype]:
    """Return the known dtypes of a function's parameters, and at -1, -2 and so on those of its results."""
    known = ((key, dtype) for key, dtype in (function.arg_id_to_dtype or {}).items() if dtype is not None)
    return {key: np.dtype(getattr(dtype, "numpy_dtype", dtype)) for key, dtype in known if isinstance(key, int)}


def prints_itself(function: lp.InKernelCallable, method: str) -> bool:
    return getattr(type(function), method) is not getattr(lp.ScalarCallable, method)


def pyopencl_complex_header(has_float64: bool) -> tuple[str, str]:
    return "10_pyopencl_complex", "#define PYOPENCL_DEFINE_CDOUBLE\n" * has_float64 + "#include <pyopencl-complex.h>"


def complex_adapter(adapter: str, function: lp.ScalarCallable, target: lp.TargetBase) -> str:
    """Return the C of a function that takes kernelgen's complex types, and calls one that takes pyopencl's."""
    dtypes = dtypes_of(function)
    theirs = {key: target.dtype_to_typename(lp.to_loopy_type(dtype)) for key, dtype in dtypes.items()}
    ours = theirs | {key: f"kg_c{8 * dtype.itemsize}" for key, dtype in dtypes.items() if dtype.kind == "c"}
    operands, results = sorted(k for k in dtypes if k >= 0), sorted((k for k in dtypes if k < 0), reverse=True)

    def passed(key: int) -> str:
        is_complex = dtypes[key].kind == "c"
        return f"{theirs[key].removesuffix('_t')}_new(x{key}.re, x{key}.im)" if is_complex else f"x{key}"

    def received(key: int) -> str:
        return f"({ours[key]}){{y{-key}.real, y{-key}.imag}}" if dtypes[key].kind == "c" else f"y{-key}"

    parameters = [*(f"{ours[k]} x{k}" for k in operands), *(f"{ours[k]} *result{-k}" for k in results[1:])]
    arguments = [*map(passed, operands), *(f"&y{-k}" for k in results[1:])]
    body = [
        *(f"{theirs[k]} y{-k};" for k in results),
        f"{'y1 = ' * bool(results)}{function.name_in_target or function.name}({', '.join(arguments)});",
        *(f"*result{-k} = {received(k)};" for k in results[1:]),
        *(f"return {received(k)};" for k in results[:1]),
    ]
    return f"{ours.get(-1, 'void')} {adapter}({', '.join(parameters)})\n{{\n  " + "\n  ".join(body) + "\n}"


class CFunction(ScalarCallable):
    """A C function that is printed as a plain call. loopy has settled its types already."""

    def __init__(self, name: str, dtypes: Mapping[int, np.dtype], name_in_target: str) -> None:
        super().__init__(name, {key: NumpyType(dtype) for key, dtype in dtypes.items()}, name_in_target=name_in_target)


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
