"""Functions that front ends call, and that kernel text does not have in this form.

mulmod(a, b, m)     Python's `a*b % m` for int64 operands, without overflow. It is 0 if m is 0.
powmod(a, b, m)     `pow(a, b, m)`, for b >= 0.
invmod(a, m)        `pow(a, -1, abs(m))`, or -1 if there is no such inverse.
quotient(a, b)      `a / b` for uint64 operands, as a float64 that is rounded only once.
from_parts(a, b)    The complex number whose parts are the real parts of a and b.
python_div(a, b)    `a / b` for complex numbers, rounded as Python rounds it. NumPy's last bits differ.
term_product(a, b)  `a * b` as a term of a sum, with which it may fuse even where the option `fma` is off.

Each generator in `random123.py` is one too: `philox4x32(k, *counter, *key)` is word k of the block for those words.
"""

from __future__ import annotations

import pymbolic.primitives as p

from kernelgen.ir.functions import Function
from kernelgen.ir.random123 import GENERATORS

TERM_PRODUCT = "term_product"
PRIMITIVES = {
    "mulmod": Function(arity=3, computes="same"),
    "powmod": Function(arity=3, computes="same"),
    "invmod": Function(arity=2, computes="same"),
    # Its operands stay integers, and `result_type` makes its result a float.
    "quotient": Function(arity=2, computes="same"),
    "python_div": Function(arity=2, takes_complex=True),
    "from_parts": Function(arity=2, takes_complex=True),
    TERM_PRODUCT: Function(arity=2, takes_complex=True),
    **{name: Function(arity=1 + each.width + each.key_width, computes="same") for name, each in GENERATORS.items()},
}


def is_term_product(node: object) -> bool:
    return isinstance(node, p.Call) and node.function == p.Variable(TERM_PRODUCT)
