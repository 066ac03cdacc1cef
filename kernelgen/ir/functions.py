"""The built-in functions, casts and reductions of the kernel language."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import pymbolic.primitives as p

from kernelgen.ir.numtype import DTYPE_NAMES
from kernelgen.ir.random123 import RANDOM_FUNCTIONS


@dataclass(frozen=True)
class Function:
    """The typing rule of a built-in function.

    `computes` says whether the arguments are converted to a float type or keep their common type.
    `gives` says whether the result has that type, the type of its real part, or bool.
    """

    arity: int = 1
    computes: Literal["float", "same"] = "float"
    gives: Literal["same", "real", "bool"] = "same"
    takes_complex: bool = False


def _each(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS = {
    **_each("sqrt exp log sin cos tan sinh cosh tanh", Function(takes_complex=True)),
    **_each("asin acos atan asinh acosh atanh exp2 expm1 log2 log10 log1p cbrt", Function()),
    **_each("erf erfc tgamma lgamma fabs rsqrt logb", Function()),
    **_each("floor ceil trunc rint round", Function()),
    **_each("atan2 ldexp hypot copysign fmod fmin fmax fdim nextafter remainder", Function(arity=2)),
    **_each("isnan isinf isfinite signbit", Function(gives="bool")),
    **_each("abs real imag", Function(computes="same", gives="real", takes_complex=True)),
    "conj": Function(computes="same", takes_complex=True),
    "fma": Function(arity=3),
}
ALIASES = {
    "nearbyint": "rint", "scalbn": "ldexp",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2",
    "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
}  # fmt: skip
REDUCTIONS = ("sum", "product", "min", "max", "any", "all")
CASTS = {**{name: name for name in DTYPE_NAMES}, "int": "int64", "float": "float64", "complex": "complex128"}
# The product of two vectors. A kernel or a C function may have this name, and then hides it.
DOT = p.Variable("dot")
# Every name that has a built-in meaning when it is called.
KNOWN_NAMES = (
    *FUNCTIONS, *ALIASES, *REDUCTIONS, *CASTS, *RANDOM_FUNCTIONS,
    "if", "pow", "minimum", "maximum", "clamp", "cse", "indexof", "indexof_vec", "make_tuple",
    "reduce", "simul_reduce", "argmin", "argmax",
)  # fmt: skip
