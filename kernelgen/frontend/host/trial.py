"""The type of a call of NumPy or Python, found by trying the function on small examples.

A trial is only a guess, since a result's type may depend on values. The compiled call therefore tests what it gets.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.frontend.host.types import NEVER, ListType, Type, Union, join, stored, walk
from kernelgen.frontend.host.values import NewCell, Sample, example, type_of
from kernelgen.frontend.python.graph import Unsupported, title
from kernelgen.frontend.python.trials import without_warnings

# In the order in which they are tried, until one is valid for the function.
_SAMPLES = [
    Sample(extent, integer, keeps_constants)
    for keeps_constants in (True, False)
    for extent, integer in ((3, 1), (3, 0), (1, 1), (2, 2), (3, 3), (4, 2), (6, 1))
]
# The lengths at which a list is tried, since its length may be the rank of the result, and an empty one has no dtype.
_LIST_LENGTHS = (0, 1, 2, 4)


class Raises(Unsupported):
    """A function raises for every example of some types."""


@dataclass(frozen=True)
class Outcome:
    result: Type
    # Whether the function fails on read-only arrays.
    writes_arrays: bool
    # Whether its result may hold one of the very lists that it is given.
    returns_lists: bool


@contextmanager
def _without_effects() -> Iterator[None]:
    """Silence warnings, and restore the global random generators afterwards."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with without_warnings():
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _lists_in(value: object) -> Iterator[list[object]]:
    if isinstance(value, list):
        yield value
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _lists_in(item)


def _variants(sample: Sample, types: Sequence[Type], with_empty_lists: bool) -> Iterator[Sample]:
    """Yield the samples that cover the cases of the unions inside some types, and the lengths of their lists."""
    parts = [part for type_ in types for part in walk(type_)]
    cases = max((len(part.cases) for part in parts if isinstance(part, Union)), default=1)
    has_any_length = any(isinstance(part, ListType) and part.cell.length is None for part in parts)
    lengths = (None, *_LIST_LENGTHS[not with_empty_lists :]) if has_any_length else (None,)
    for case, length in itertools.product(range(cases), lengths):
        yield replace(sample, case=case, length=length)
    if cases > 1:
        yield replace(sample, mixes_cases=True)


def try_call(
    function: Callable[..., object],
    args: Sequence[Type],
    keywords: Mapping[str, Type],
    new_cell: NewCell,
    with_empty_lists: bool = True,
) -> Outcome:
    """Return what a function gives for examples of these types. Raise `Raises` if it takes none of them."""
    types = [*args, *keywords.values()]
    errors: list[Exception] = []
    returned: list[object] = []

    def attempt(sample: Sample) -> list[object]:
        try:
            by_name = {name: example(type_, sample) for name, type_ in keywords.items()}
            given = [example(type_, sample) for type_ in args]
            value = function(*given, **by_name)
        except Exception as error:
            errors.append(error)
            return []
        passed = {id(each) for each in _lists_in((*given, by_name))}
        returned.extend(each for each in _lists_in(value) if id(each) in passed)
        return [value]

    with _without_effects():
        for sample in _SAMPLES:
            outcomes = {variant: attempt(variant) for variant in _variants(sample, types, with_empty_lists)}
            valid = [variant for variant, values in outcomes.items() if values]
            # What only an empty list gives says nothing of the others.
            if any(variant.length != 0 for variant in valid):
                writes_arrays = not attempt(replace(valid[0], is_read_only=True))
                break
        else:
            call = f"{title(function)} of {', '.join(map(str, types)) or 'nothing'}"
            raise Raises(f"{call} fails with {type(errors[0]).__name__}: {errors[0]}") from errors[0]

    result: Type = NEVER
    for variant in valid:
        try:
            result = join(result, stored(type_of(outcomes[variant][0], new_cell)))
        except Unsupported as reason:
            raise Unsupported(f"the result of {title(function)} cannot be used: {reason}") from None
    return Outcome(result, writes_arrays, bool(returned))
