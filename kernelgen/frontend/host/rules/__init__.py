"""How each call in a host program runs.

A rule takes a `Call`, and returns its `Case`, or None if it does not apply. The last one calls NumPy or Python itself.
To make a function fast on small operands, write it in `library/`, and choose it in the rule for its kind of operands.
"""

from __future__ import annotations

from collections.abc import Callable

from kernelgen.frontend.host.library import intrinsics
from kernelgen.frontend.host.program import Case
from kernelgen.frontend.host.rules import (
    arrays,
    containers,
    language,
    matrices,
    numba_intrinsics,
    numbers,
    python,
    random,
    reductions,
    tuples,
    vectors,
)
from kernelgen.frontend.host.rules.call import LIBRARY, Call, as_passed
from kernelgen.frontend.python.callees import Callee
from kernelgen.frontend.python.host_calls import Spread, formatted, new_list

__all__ = ["LIBRARY", "as_passed", "resolve", "splits"]

_RULES: tuple[Callable[[Call], Case | None], ...] = (
    language.intrinsic,
    language.user_function,
    numba_intrinsics.rule,
    language.type_query,
    python.folded,
    language.iteration,
    tuples.rule,
    containers.list_rule,
    containers.set_and_dict_rule,
    arrays.indexing,
    arrays.structure,
    arrays.creation,
    language.builtin,
    numbers.arithmetic,
    numbers.elementwise,
    reductions.rule,
    vectors.rule,
    matrices.rule,
    random.rule,
)
_TAKE_UNIONS = (new_list, formatted, print, slice, intrinsics.throw)


def splits(function: object, position: int) -> bool:
    """Return whether a call is resolved apart for each case of its argument at `position`, if that is a union."""
    if isinstance(function, Spread):
        return position in function.positions or splits(function.function, position)
    return not (isinstance(function, Callee) or any(function is each for each in _TAKE_UNIONS))


def resolve(call: Call) -> Case:
    for rule in _RULES:
        if case := rule(call):
            return case
    return python.called(call)
