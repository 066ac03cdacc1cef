"""Calls of functions under `numba.extending.intrinsic`. Their bodies are LLVM code, so numba itself has to run them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from kernelgen.frontend.host.program import Case
from kernelgen.frontend.host.rules.call import Call
from kernelgen.frontend.host.types import BOOL, INT, NONE, Type, is_number, is_numeric_array
from kernelgen.frontend.host.values import Sample, example
from kernelgen.frontend.python.graph import Unsupported, title
from kernelgen.frontend.python.kinds import NumberKind
from kernelgen.frontend.python.numba_objects import is_numbas
from kernelgen.ir.numtype import PYTHON_TYPES

# By numba's class of a type, the type of the Python object that it returns for one.
_RESULTS: dict[str, Type] = {
    "Boolean": BOOL,
    "Integer": INT,
    "Float": NumberKind(PYTHON_TYPES[float]),
    "Complex": NumberKind(PYTHON_TYPES[complex]),
    "NoneType": NONE,
}


@functools.cache
def _caller(intrinsic: Callable[..., object]) -> Callable[..., object]:
    """Return a function that Python can call, as it cannot call the intrinsic."""
    compiled = sys.modules["numba"].njit(lambda *args: intrinsic(*args))
    compiled.__name__ = title(intrinsic)
    return cast("Callable[..., object]", compiled)


def rule(call: Call) -> Case | None:
    """Ask numba for the result's type. A trial could write anywhere, since nothing checks an intrinsic's indices."""
    if not is_numbas(call.function, "_Intrinsic"):
        return None
    numba, name = sys.modules["numba"], title(call.function)
    if call.keywords or not all(is_number(type_) or is_numeric_array(type_) for type_ in call.types):
        raise Unsupported(f"numba's intrinsic {name} can only be given numbers and arrays, by position")
    caller = _caller(call.function)
    arguments = tuple(numba.typeof(example(type_, Sample())) for type_ in call.types)
    try:
        returned = vars(caller)["typingctx"].resolve_function_type(numba.typeof(caller), arguments, {})
    except numba.NumbaError:
        returned = None
    if returned is None:
        raise Unsupported(f"numba's intrinsic {name} does not take {', '.join(map(str, call.types))}")
    for class_name, result in _RESULTS.items():
        if is_numbas(returned.return_type, class_name):
            return replace(call, function=caller).in_python(result, writes_operands=True, has_effects=True)
    raise Unsupported(f"numba's intrinsic {name} returns {returned.return_type}, and not a number")
