"""loopy's functions and named constants: kernelgen's own where it has them, and else the user's C."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.codegen import PreambleInfo, SeenFunction

from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy.arithmetic import DOUBLE, FLOAT, Value, literal, operation
from kernelgen.frontend.loopy.c_functions import (
    CFunction,
    SelfPrintingStatement,
    SelfPrintingValue,
    complex_adapter,
    dtypes_of,
    prints_itself,
    pyopencl_complex_header,
)
from kernelgen.ir.expr import Expr, Invocation, SubArray, Vector
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.functions import DOT, FUNCTIONS
from kernelgen.ir.numtype import VECTOR_DTYPES, NumType

_MATH_CONSTANTS = {
    "E": math.e, "LOG2E": math.log2(math.e), "LOG10E": math.log10(math.e), "LN2": math.log(2), "LN10": math.log(10),
    "PI": math.pi, "PI_2": math.pi / 2, "PI_4": math.pi / 4, "1_PI": 1 / math.pi, "2_PI": 2 / math.pi,
    "2_SQRTPI": 2 / math.sqrt(math.pi), "SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5),
}  # fmt: skip
_LIMITS: dict[str, type[np.integer]] = {"INT": np.int32, "UINT": np.uint32, "LONG": np.int64, "ULONG": np.uint64}


def _c_constants() -> dict[str, np.generic]:
    """Return the constants that C and OpenCL define, by name."""
    constants: dict[str, np.generic] = {"INFINITY": np.float32(np.inf), "NAN": np.float32(np.nan)}
    constants["HUGE_VAL"] = np.float64(np.inf)
    for name, value in _MATH_CONSTANTS.items():
        constants |= {f"M_{name}": np.float64(value), f"M_{name}_F": np.float32(value)}
    for prefix, integer in _LIMITS.items():
        constants |= {f"{prefix}_MIN": integer(np.iinfo(integer).min), f"{prefix}_MAX": integer(np.iinfo(integer).max)}
    for prefix, limits in (("FLT", np.finfo(FLOAT)), ("DBL", np.finfo(DOUBLE))):
        constants |= {f"{prefix}_MAX": limits.max, f"{prefix}_MIN": limits.tiny, f"{prefix}_EPSILON": limits.eps}
    return constants


_CONSTANTS = _c_constants()


def is_loopys_own(function: lp.InKernelCallable) -> bool:
    return type(function).__module__.startswith("loopy.")


class Functions:
    """Translates the calls of one kernel, and collects the C functions and the preambles that they need.

    `converted` translates an operand to a dtype.
    """

    def __init__(
        self, kernel: lp.LoopKernel, program: lp.TranslationUnit, converted: Callable[[object, np.dtype | None], Value]
    ) -> None:
        self.kernel, self.program, self.converted = kernel, program, converted
        self.c_functions: dict[str, ScalarCallable] = {}
        self._called: dict[str, lp.ScalarCallable] = {}
        self._definitions: dict[str, str] = {}

    def callee(self, call: p.Call) -> lp.InKernelCallable:
        if not isinstance(call.function, lp.symbolic.ResolvedFunction):
            raise KernelgenError(f"the function {str(call.function)!r} is not registered with the loopy program")
        return self.program.callables_table[call.function.name]

    def operands(self, call: p.Call) -> list[Value]:
        dtypes = dtypes_of(self.callee(call))
        return [
            self.converted(operand, None if isinstance(operand, lp.symbolic.SubArrayRef) else dtypes.get(k))
            for k, operand in enumerate(call.parameters)
        ]

    def call(self, call: p.Call) -> Value:
        """Translate a call that gives one value."""
        function = self.callee(call)
        name, result = str(function.name), dtypes_of(function).get(-1)
        operands = self.operands(call)
        if is_loopys_own(function) and (value := _built_in(name, operands, result)):
            return value
        return Value.of(self.invocation(call, operands), result)

    def invocation(self, call: p.Call, operands: Sequence[Value], statement: object = None) -> Invocation:
        """Return the call of a C function, and register that. `statement` is the call's instruction, if it has one."""
        function, target = self.callee(call), self.kernel.target
        name, dtypes = f"{self.kernel.name}_{call.function.name}", dtypes_of(function)
        registered: ScalarCallable
        if prints_itself(function, "emit_call_insn" if statement else "emit_call"):
            name += f"_{len(self.c_functions)}"
            kind = SelfPrintingStatement if statement else SelfPrintingValue
            registered = kind(name, function, statement or call, target)
        else:
            c_name = str(function.name_in_target or function.name)
            if isinstance(target, lp.PyOpenCLTarget) and any(dtype.kind == "c" for dtype in dtypes.values()):
                if any(isinstance(operand.expr, SubArray) for operand in operands):
                    raise KernelgenError(f"from_loopy cannot pass complex arrays to the C function {c_name!r}")
                c_name = f"kg_call_{name}"
                self._definitions[f"zz_{c_name}"] = complex_adapter(c_name, function, target)
            registered = CFunction(name, dtypes, c_name)
            self._called[name] = function
        self.c_functions[name] = registered
        return Invocation(name, tuple(operand.expr for operand in operands))

    def symbol(self, name: str) -> Value:
        """Translate a name that is no variable: one of C's constants, or a symbol that the user's C defines."""
        for mangler in self.kernel.symbol_manglers:
            if found := mangler(self.kernel, name):
                dtype, macro = lp.to_loopy_type(found[0]).numpy_dtype, f"loopy_symbol_{name}"
                self._definitions[f"zz_{macro}"] = f"#define {macro}() ({found[1]})"
                self.c_functions[macro] = CFunction(macro, {-1: dtype}, macro)
                return Value.of(Invocation(macro, ()), dtype)
        if name not in _CONSTANTS:
            raise KernelgenError(f"from_loopy does not know the name {name!r}, which is no variable and no loop")
        return literal(_CONSTANTS[name].item(), _CONSTANTS[name].dtype)

    def preambles(self) -> Iterable[tuple[str, str]]:
        """Yield the user's C texts: the kernel's own, its generators', and those of the functions that it calls."""
        kernel = self.kernel
        dtypes = {each.dtype for each in (*kernel.args, *kernel.temporary_variables.values()) if each.dtype}
        info = PreambleInfo(kernel, dtypes, set(map(_seen, self._called.values())), set(), None)
        texts = [*kernel.preambles, *self._definitions.items()]
        for function in self._called.values():
            texts += function.generate_preambles(kernel.target) or ()
        for generator in kernel.preamble_generators:
            texts += generator(info) or ()
        yield from texts
        types = {real for _, text in texts for real in re.findall(r"\bc(float|double)_t\b", text)}
        if types and isinstance(kernel.target, lp.PyOpenCLTarget):
            yield pyopencl_complex_header("double" in types)


def _seen(function: lp.ScalarCallable) -> SeenFunction:
    dtypes = function.arg_id_to_dtype or {}
    operands = tuple(dtypes[k] for k in sorted(dtypes) if k >= 0)
    results = tuple(dtypes[k] for k in sorted(dtypes, reverse=True) if k < 0)
    return SeenFunction(function.name, function.name_in_target, operands, results)


def _built_in(name: str, operands: list[Value], result: np.dtype | None) -> Value | None:
    """Return one of loopy's own functions in kernelgen's terms, or None if it has no counterpart."""
    exprs = tuple(operand.expr for operand in operands)
    is_float = result is not None and result.kind == "f"
    node: Expr
    if name in ("min", "max") and not is_float:
        node = p.Min(exprs) if name == "min" else p.Max(exprs)
    elif name in ("min", "max"):
        node = p.Call(p.Variable(f"f{name}"), exprs)
    elif name == "pow":
        node = p.Power(*exprs)
    elif name == "clamp":
        node = p.Min((p.Max(exprs[:2]), exprs[2]))
    elif name == DOT.name and operands[0].type:
        return Value.of(p.Call(DOT, exprs), result)
    elif (vector := re.fullmatch(r"make_(\w+)", name)) and vector[1] in VECTOR_DTYPES:
        return Value.of(Vector(NumType(VECTOR_DTYPES[vector[1]]), exprs), VECTOR_DTYPES[vector[1]])
    elif name in FUNCTIONS:
        node = p.Call(p.Variable(name), exprs)
    else:
        return None
    return operation(node, operands, result)
