"""Print a vector math function as a C helper."""

from __future__ import annotations

import decimal
import functools
import re
from collections.abc import Callable

import numpy as np

from kernelgen.codegen.nodes import DType, Op, values_in
from kernelgen.codegen.vectors.values import mask_dtype
from kernelgen.target.fragments import type_suffix
from kernelgen.target.helper_bodies import OPERATOR_NAMES
from kernelgen.target.simd_memory import X86_VECTORS, define_any_lane, define_keep, define_vector_helper
from kernelgen.target.statements import Printer
from kernelgen.target.vector_math.approximations import CONTEXT
from kernelgen.target.vector_math.functions import ALGORITHMS
from kernelgen.target.vector_math.terms import Bits, Format, Real, Term

_HAS_FMA = "defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)"
# A call costs a fifth more time than inlined code, which the C compiler takes long over.
_MOST_INLINED = 6


@functools.cache
def _straight_code(name: str, dtype: DType, arity: int) -> str:
    """Return the C that computes `result` and the mask `is_valid` from the arguments `x` and `y`."""
    arguments = [Real(Format(dtype), letter) for letter in "xy"[:arity]]
    with decimal.localcontext(CONTEXT):
        result = ALGORITHMS[name](*arguments)
    # From the text of each operation to its variable, so that equal ones are computed once.
    variables: dict[str, str] = {}
    lines: list[str] = []

    @functools.cache
    def variable(term: Term) -> str:
        if not term.operands:
            return term.text
        text = term.text.format(*map(variable, term.operands))
        if text not in variables:
            variables[text] = f"t{len(variables)}"
            lines.append(f"const {'$U' if isinstance(term, Bits) else '$V'} {variables[text]} = {text};")
        return variables[text]

    value, is_valid = map(variable, result)
    return "\n".join([*lines, f"const $V result = {value};", f"const $M is_valid = ($M){is_valid};"])


def define_mul_add(printer: Printer, dtype: DType, lanes: int) -> str:
    """Define `a * b + c`, which is fused if the CPU can do that, and return its name."""
    fma, size = f"__builtin_fma{printer.math_suffix(dtype)}", dtype.itemsize * lanes
    if lanes == 1:
        number, body = printer.type(dtype), f"#if {_HAS_FMA}\nreturn {fma}(a, b, c);\n#else\nreturn a * b + c;\n#endif"
        return printer.define(f"kg_mul_add_{type_suffix(dtype)}", number, f"{number} a, {number} b, {number} c", body)
    lines, keep = [f"#if {_HAS_FMA}"], define_keep(printer, dtype, lanes)
    by_lane = f"$each a[k] = {fma}(a[k], b[k], c[k]);\nreturn a;"
    if size in X86_VECTORS:
        ending, rest = {16: ("", ""), 32: ("256", ""), 64: ("512_mask", ", -1, 4")}[size]
        builtin = f"__builtin_ia32_vfmadd{'pd' if dtype.itemsize == 8 else 'ps'}{ending}"
        lines.append(f"#if defined({X86_VECTORS[size]}) && __has_builtin({builtin})")
        by_lane = f"return {builtin}(a, b, c{rest});\n#else\n{by_lane}\n#endif"
    lines += [by_lane, "#else", f"return {keep}({keep}(a * b) + c);", "#endif"]
    return define_vector_helper(printer, "mul_add", dtype, lanes, "$V", "$V a, $V b, $V c", "\n".join(lines))


class _Helpers:
    """Defines what the texts of terms call, for one vector type. `define_operation` does so for an Op."""

    def __init__(self, printer: Printer, op: Op, define_operation: Callable[[Op], str]) -> None:
        self.printer, self.dtype, self.lanes = printer, op.dtype, op.lanes
        self.makers: dict[str, Callable[[], str]] = {
            "keep": lambda: define_keep(printer, op.dtype, op.lanes),
            "mul_add": lambda: define_mul_add(printer, op.dtype, op.lanes),
            "residual": self._residual,
            "any": lambda: define_any_lane(printer, mask_dtype(op.dtype), op.lanes),
            "U": lambda: printer.type(np.dtype(f"u{op.dtype.itemsize}"), op.lanes),
        }
        for name in ("splat", "blend", "sqrt"):
            self.makers[name] = functools.partial(define_operation, Op(name, op.args[:1], op.dtype, op.lanes))
        self._made = functools.cache(lambda name: self.makers[name]())

    def define(self, stem: str, parameters: str, body: str, attributes: str = "") -> str:
        body = re.sub(rf"\$({'|'.join(self.makers)})\b", lambda match: self._made(match[1]), body)
        return define_vector_helper(self.printer, stem, self.dtype, self.lanes, "$V", parameters, body, attributes)

    def _residual(self) -> str:
        splitter = 2 ** (Format(self.dtype).fraction_bits // 2 + 1) + 1
        body = f"""#if {_HAS_FMA}
return $mul_add(a, b, c);
#else
/* Dekker's product, from halves that multiply exactly. */
const $V a_large = $keep(a * {splitter}), a_high = $keep(a_large - $keep(a_large - a)), a_low = $keep(a - a_high);
const $V b_large = $keep(b * {splitter}), b_high = $keep(b_large - $keep(b_large - b)), b_low = $keep(b - b_high);
const $V product = $keep(a * b), high_error = $mul_add(a_high, b_high, -product);
const $V error = $mul_add(a_low, b_low, $mul_add(a_low, b_high, $mul_add(a_high, b_low, high_error)));
return $keep($keep(product + c) + error);
#endif"""
        return self.define("residual", "$V a, $V b, $V c", body)


def define_math_function(printer: Printer, op: Op, define_operation: Callable[[Op], str]) -> str:
    """Define the helper for one of `ALGORITHMS` on vectors, and return its name."""
    stem, arguments = OPERATOR_NAMES.get(op.name, op.name), "xy"[: len(op.args)]
    if (name := f"kg_{stem}_{type_suffix(op.dtype, op.lanes)}") in printer.definitions:
        return name
    helpers = _Helpers(printer, op, define_operation)
    parameters = ", ".join(f"$V {letter}" for letter in arguments)
    scalar = f"{stem}{printer.math_suffix(op.dtype)}({', '.join(f'{letter}[k]' for letter in arguments)})"
    special = helpers.define(
        f"special_{stem}",
        f"$V result, $M is_valid, {parameters}",
        f"$each\n  if (!is_valid[k]) result[k] = {scalar};\nreturn result;",
        attributes="cold, noinline",
    )
    calls = sum(isinstance(v, Op) and v.name in ALGORITHMS and v.lanes > 1 for v in values_in(printer.program.body))
    attributes = "const, noinline" if calls > _MOST_INLINED else ""
    ending = f"return $any(~is_valid) ? {special}(result, is_valid, {', '.join(arguments)}) : result;"
    return helpers.define(
        stem, parameters, f"{_straight_code(op.name, op.dtype, len(arguments))}\n{ending}", attributes=attributes
    )
