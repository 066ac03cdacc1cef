"""Calls that NumPy or Python itself makes: as the program is compiled if the operands are constants, or as it runs."""

from __future__ import annotations

import enum
import inspect
import math
import operator
import random
from collections.abc import Callable
from typing import cast

import numpy as np

from kernelgen.frontend.host.program import Case
from kernelgen.frontend.host.rules.call import Call
from kernelgen.frontend.host.types import (
    RANDOM_GENERATORS,
    ListType,
    box_lists,
    is_constant,
    is_instance,
    join_all,
    walk,
)
from kernelgen.frontend.host.values import constant_value
from kernelgen.frontend.python.callees import Callee, counts_threads
from kernelgen.frontend.python.graph import Member, Unsupported, title
from kernelgen.frontend.python.host_calls import formatted
from kernelgen.frontend.python.kinds import ArrayKind, ObjectKind
from kernelgen.frontend.python.markers import Broadcasting
from kernelgen.frontend.python.numba_objects import is_numbas, jitted_function
from kernelgen.frontend.python.trials import CALL_ERRORS, EXPONENTIALS, LARGEST_FOLDED_EXPONENT, without_warnings

_PURE_BUILTINS = (
    abs, bool, complex, divmod, float, int, len, max, min, pow, round, str, repr, format, sum, tuple, range, slice,
    chr, ord, bin, hex, oct, formatted,
)  # fmt: skip
# A hash differs from process to process, so it is never folded.
_OTHER_BUILTINS = (hash, any, all, sorted, list, set, frozenset, dict)
_TYPE_FUNCTIONS = (np.dtype, np.finfo, np.iinfo, np.result_type, np.promote_types, np.issubdtype, np.can_cast)
_PURE_MODULES = ("_operator.", "math.", "cmath.")
_SCIPY = "special linalg fft signal interpolate integrate optimize ndimage spatial stats"
_MODULES = (*_PURE_MODULES, "numpy.", "random.", "_bisect.", *(f"scipy.{name}." for name in _SCIPY.split()))
_REFUSED_MODULES = ("numpy.lib.format.", "numpy.lib.npyio.", "numpy.ctypeslib.", "numpy.testing.", "numpy.f2py.")
_RANDOM_MODULES = ("numpy.random.", "random.", "scipy.stats.")
# These use files or settings, or change an array's shape in place, none of which may happen in a trial or unseen.
_REFUSED_NAMES = (
    "save", "load", "set", "fromfile", "tofile", "dump", "genfromtxt", "memmap", "open", "resize", "errstate",
    "fromregex", "printoptions", "test", "show_", "info",
)  # fmt: skip
# These change an operand in ways that a trial on read-only arrays does not show.
_MUTATORS = ("setitem", "delitem", "at", "shuffle", "insort", "insort_left", "insort_right")


def _module(function: object) -> str:
    """Return the module of a function or a class, with a dot after it."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, (*RANDOM_GENERATORS, random.Random)):
        return "numpy.random." if isinstance(owner, RANDOM_GENERATORS) else "random."
    return "numpy." if isinstance(function, np.ufunc) else f"{getattr(function, '__module__', '')}."


def _is_pure(call: Call) -> bool:
    """Return whether a function has no effect, and is quick on constants."""
    function = call.function
    if call.method:
        return not isinstance(call.types[0], ObjectKind) or isinstance(call.types[0].value, (str, int, np.dtype))
    is_scalar_class = isinstance(function, type) and issubclass(function, np.generic)
    return (
        call.is_of(*_PURE_BUILTINS, *_TYPE_FUNCTIONS)
        or is_scalar_class
        or isinstance(function, (np.ufunc, Member))
        or (_module(function) in _PURE_MODULES and not call.is_of(operator.setitem, operator.delitem))
    )


def folded(call: Call) -> Case | None:
    """Evaluate a pure function of constants. An error is left for the compiled call to raise."""
    if not (_is_pure(call) and all(is_constant(operand.type) for operand in call.operands)):
        return None
    args = [constant_value(type_) for type_ in call.types]
    keywords = {name: constant_value(operand.type) for name, operand in call.keywords.items()}
    grows = call.is_of(*EXPONENTIALS, math.factorial, math.comb)
    is_repeat = call.is_of(operator.mul, operator.imul) and any(isinstance(arg, (str, tuple)) for arg in args)
    # The base of a power may have any size.
    counts = (args[1:] or args) if grows else args if is_repeat else []
    if any(type(count) is int and count > LARGEST_FOLDED_EXPONENT for count in counts):
        return None
    is_fixed = all(map(_is_immutable, args))
    if call.attribute and (not is_fixed or isinstance(args[0], (type, enum.Enum))):
        return _if_constant(call, call.site.watched.attribute(args[0], call.attribute))
    if not is_fixed or (call.is_of(str, repr, format, formatted) and any(map(_has_numpy_number, args))):
        return None
    try:
        with without_warnings():
            return _if_constant(call, cast("Callable[..., object]", call.function)(*args, **keywords))
    except CALL_ERRORS:
        return None


def _is_immutable(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_immutable, value))
    classes = (type(None), int, float, complex, str, range, slice, type, np.generic, np.dtype, np.finfo, np.iinfo)
    return isinstance(value, (*classes, enum.Enum))


def _if_constant(call: Call, value: object) -> Case | None:
    return call.constant(value) if _is_immutable(value) and not _has_list(value) else None


def _has_numpy_number(value: object) -> bool:
    """Return whether the text of a value depends on NumPy's print options."""
    return isinstance(value, np.generic) or (isinstance(value, (tuple, list)) and any(map(_has_numpy_number, value)))


def _has_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, tuple) and any(map(_has_list, value)))


def _is_allowed(call: Call) -> bool:
    """Return whether a function may be tried now and called later."""
    name = title(call.function).strip(".()")
    is_refused = name.startswith(_REFUSED_NAMES) and not name.startswith(("setdiff", "setxor", "setitem"))
    if is_refused and call.function not in (set, np.resize):
        return False
    if isinstance(call.function, Broadcasting) or any(is_numbas(call.function, cls) for cls in ("DUFunc", "GUFunc")):
        return True
    if counts_threads(call.function):
        return True
    module = _module(call.function)
    is_in_library = module.startswith(_MODULES) and not module.startswith(_REFUSED_MODULES)
    return is_in_library or isinstance(call.function, Member) or call.is_of(*_PURE_BUILTINS, *_OTHER_BUILTINS)


def _has_no_state(value: object) -> bool:
    """Return whether a trial can neither change a constant object nor run the user's code through it."""
    if isinstance(value, type) or callable(value):
        return _module(value) == "builtins." or _module(value).startswith(_MODULES)
    return value is ... or _is_immutable(value) or _module(type(value)).startswith("numpy.lib.")


def called(call: Call) -> Case:
    """Leave a call to NumPy or Python, or refuse it."""
    name = title(call.function)
    if not _is_allowed(call):
        module = getattr(call.function, "__module__", None)
        is_qualified = module not in (None, "builtins") and not isinstance(call.function, Member)
        if not callable(call.function):
            raise Unsupported(f"{name} cannot be called here")
        raise Unsupported(f"{module}.{name} is not supported" if is_qualified else f"{name} is not supported")
    for part in (part for operand in call.operands for part in walk(operand.type)):
        if isinstance(part, ObjectKind) and not _has_no_state(part.value):
            is_routine = inspect.isroutine(part.value) or isinstance(part.value, Callee) or jitted_function(part.value)
            what = "a function of the program's own" if is_routine else f"a {type(part.value).__name__}"
            raise Unsupported(f"{what} cannot be passed to {name}")
    return tried(call)


def tried(call: Call) -> Case:
    """Leave a call to NumPy or Python, with the result that a trial shows."""
    name = title(call.function).strip(".()")
    types = [operand.type for operand in call.operands]
    if name in _MUTATORS and isinstance(types[0], ListType):
        types[0].cell.box()
        if name != "shuffle":
            types[0].cell.resize()
        if name == "setitem" or name.startswith("insort"):
            types[0].cell.add(types[2 if name == "setitem" else 1])
    elif name in _MUTATORS:
        # The generator of a method comes first.
        for type_ in types:
            box_lists(type_)

    outcome = call.trial()
    result = outcome.result
    if outcome.returns_lists:
        for type_ in (*types, result):
            box_lists(type_)
    if name == "squeeze" and isinstance(result, ArrayKind) and len(types) == 1:
        # Its rank depends on the extents.
        result = join_all(ArrayKind(result.type, rank) for rank in range(result.rank + 1))
    has_generator = any(is_instance(part, *RANDOM_GENERATORS) for type_ in types for part in walk(type_))
    is_random = has_generator or _module(call.function).startswith(_RANDOM_MODULES)
    return call.in_python(result, outcome.writes_arrays or name in _MUTATORS, has_effects=is_random)
