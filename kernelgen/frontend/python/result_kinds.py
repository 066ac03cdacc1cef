"""The kind of a call's result. For most functions it is found by calling NumPy or Python on small examples."""

from __future__ import annotations

import enum
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from kernelgen.frontend.python.containers import concatenated, example_index, known_container, plain_container
from kernelgen.frontend.python.graph import Member, Unsupported, title
from kernelgen.frontend.python.kinds import (
    ArrayKind,
    Kind,
    NumberKind,
    ObjectKind,
    SequenceKind,
    SliceKind,
    TupleKind,
    example,
    is_known,
    join,
    kind_of,
)
from kernelgen.frontend.python.lowering.library import rule_for
from kernelgen.frontend.python.markers import prange
from kernelgen.frontend.python.operators import IDENTITY_TESTS, POWERS
from kernelgen.frontend.python.trials import CALL_ERRORS, EXPONENTIALS, LARGEST_FOLDED_EXPONENT, without_warnings
from kernelgen.ir.numtype import WEAK_BOOL, WEAK_INT

# The parameters of NumPy's functions that decide the type or the loops, and so must be constants.
_CONSTANT_PARAMETERS = (
    "axis", "axis1", "axis2", "axes", "keepdims", "endpoint", "order", "copy", "strict", "subscripts", "optimize",
)  # fmt: skip
# The classes of the constant objects that a call may take.
_IMMUTABLE = (type(None), type(...), str, type, slice, enum.Enum, np.dtype, np.finfo, np.iinfo)
# The functions whose result, if it is a constant object, depends on the operands' kinds alone.
_TYPE_QUERIES = (
    type, np.result_type, np.finfo, np.iinfo, np.shape,
    *(Member(name, is_method=False) for name in ("dtype", "shape", "__class__")),
)  # fmt: skip
_INT = NumberKind(WEAK_INT)


def _join_all(kinds: Sequence[Kind], purpose: str) -> Kind:
    """Return the join of some kinds. If there is none, refuse what `purpose` describes."""
    if not kinds:
        raise Unsupported(f"{purpose} needs at least one item")
    result = kinds[0]
    for kind in kinds:
        joined = join(result, kind)
        if not joined:
            raise Unsupported(f"{purpose} needs items of one type, not {kinds[0]} and {kind}")
        result = joined
    return result


def item_kind(kind: Kind) -> Kind:
    """Return the kind of the items that a loop over a value gets."""
    match kind:
        case SequenceKind(item):
            return item
        case ArrayKind(num_type, rank) if rank:
            return ArrayKind(num_type, rank - 1) if rank > 1 else NumberKind(num_type)
        case TupleKind(items):
            return _join_all(items or [_INT], "a loop over a tuple")
    raise Unsupported(f"a loop cannot run over {kind}")


def _is_integer(kind: Kind) -> bool:
    return isinstance(kind, NumberKind) and (kind.type.kind in "iu" or kind.type == WEAK_BOOL)


def _range_or_slice(function: object, args: Sequence[Kind]) -> Kind:
    for kind in args:
        if not (_is_integer(kind) or (function is slice and kind == kind_of(None))):
            raise Unsupported(f"{title(function)} needs integers, not {kind}")
    if not 1 <= len(args) <= 3:
        raise Unsupported(f"{title(function)} takes one to three integers")
    if function is not slice:
        return SequenceKind(_INT, is_iterator=False)
    if not all(map(is_known, args)):
        return SliceKind()
    constant = slice(*(example(kind, is_exact=True) for kind in args))
    return ObjectKind(constant, repr(constant))


def _min_or_max(function: object, args: Sequence[Kind]) -> Kind:
    if len(args) > 1:
        candidates = args
    elif isinstance(args[0], TupleKind):
        candidates = args[0].items
    else:
        candidates = [item_kind(args[0])]
    kind = _join_all(candidates, title(function))
    if not isinstance(kind, NumberKind):
        raise Unsupported(f"{title(function)} compares numbers, not {kind}; use np.{title(function)}imum")
    return kind if kind.cases else NumberKind(kind.type)


def _check_store(target: Kind, value: Kind) -> None:
    """Refuse a value that cannot be assigned to an element or a part of an array, whose kind is `target`."""
    assert isinstance(target, (NumberKind, ArrayKind))
    if isinstance(value, TupleKind):
        value = kind_of(np.array(example(value)))
    is_array_in_element = isinstance(target, NumberKind) and isinstance(value, ArrayKind) and value.rank > 0
    if not isinstance(value, (NumberKind, ArrayKind)) or is_array_in_element:
        raise Unsupported(f"{value} cannot be assigned to {target}")
    if value.type.kind == "c" and target.type.kind != "c":
        raise Unsupported(f"a complex value cannot be stored in an array of {target.type}; use real or abs")


def _tuple_operation(function: object, sequence: TupleKind, others: Sequence[Kind]) -> Kind | None:
    """Return the kind of a subscript, the length or a concatenation of a tuple or a list; for other calls, None."""
    if function is operator.getitem and is_known(others[0]):
        index: int | slice = example(others[0], is_exact=True)
        picked = sequence.items[index]
        return TupleKind(picked, plain_container(sequence)) if isinstance(picked, tuple) else picked
    if function is operator.getitem and _is_integer(others[0]):
        return _join_all(sequence.items, "an index into a tuple that is no constant")
    if function is len:
        return kind_of(len(sequence.items), is_known=True)
    if function in (operator.add, operator.iadd) and isinstance(others[0], TupleKind):
        return concatenated(sequence, others[0], is_in_place=function is operator.iadd)
    if function in (operator.setitem, operator.getitem, operator.mul, operator.imul):
        raise Unsupported("lists and tuples cannot be changed, repeated or cut at variable places; use an array")
    return None


def _kind_by_rule(function: object, args: Sequence[Kind]) -> Kind | None:
    """Return the kind of a call for which examples would give a wrong answer. For any other call, return None."""
    first = args[0] if args else None
    if function in (range, prange, slice):
        return _range_or_slice(function, args)
    if function in (iter, reversed) and first:
        return SequenceKind(item_kind(first))
    if function is enumerate and first:
        return SequenceKind(TupleKind((_INT, item_kind(first))))
    if function is zip and first:
        return SequenceKind(TupleKind(tuple(map(item_kind, args))))
    if function is np.ndindex:
        rank = len(first.items if isinstance(first, TupleKind) else args)
        return SequenceKind(TupleKind((_INT,) * rank))
    if function in (min, max) and first:
        return _min_or_max(function, args)
    if function in IDENTITY_TESTS:
        if not any(isinstance(kind, ObjectKind) for kind in args):
            raise Unsupported("`is` can only compare with None or a constant object")
        is_same = args[0] == args[1]
        return kind_of(is_same if function is operator.is_ else not is_same, is_known=True)
    if function == Member("ndim", is_method=False) and isinstance(first, ArrayKind):
        return kind_of(first.rank, is_known=True)
    if function in (isinstance, type) and isinstance(first, TupleKind):
        # This refuses a sequence whose class depends on the path.
        known_container(first.container)
    if function is isinstance and len(args) == 2 and is_known(args[1]):
        return kind_of(isinstance(example(args[0]), example(args[1])), is_known=True)
    if function in (operator.getitem, operator.setitem) and isinstance(first, ArrayKind):
        part = kind_of(example(first)[example_index(args[1])])
        if function is operator.getitem:
            return part
        _check_store(part, args[2])
        return kind_of(None)
    return _tuple_operation(function, first, args[1:]) if isinstance(first, TupleKind) else None


def _call_quietly(function: object, args: Sequence[object], keywords: Mapping[str, object]) -> object:
    """Call a function that has a lowering rule, with all warnings off."""
    with without_warnings():
        result = cast("Callable[..., object]", function)(*args, **keywords)
    if isinstance(result, np.ndarray) and not result.dtype.isnative:
        raise Unsupported(f"a new array cannot have the foreign byte order of dtype {result.dtype.str}")
    return result


def _kind_by_folding(function: object, args: Sequence[Kind], keywords: Mapping[str, Kind]) -> Kind | None:
    """Return the constant result of a call on constants, or None. An error is left for the compiled call to raise."""
    if not all(map(is_known, (*args, *keywords.values()))):
        return None
    values = [example(kind, is_exact=True) for kind in args]
    is_huge = function in EXPONENTIALS and isinstance(values[-1], int) and values[-1] > LARGEST_FOLDED_EXPONENT
    if is_huge or rule_for(function).makes_arrays:
        return None
    try:
        by_name = {name: example(kind, is_exact=True) for name, kind in keywords.items()}
        result = kind_of(_call_quietly(function, values, by_name), is_known=True)
    except (*CALL_ERRORS, Unsupported):
        return None
    return result if is_known(result) else None


def _kind_by_example(
    function: object, args: Sequence[Kind], keywords: Mapping[str, Kind], exact: Sequence[Kind]
) -> Kind:
    """Return the kind of what a function gives for examples. The operands in `exact` keep their constant values."""

    def operand(kind: Kind) -> object:
        value = example(kind, is_exact=any(kind is other for other in exact))
        # 1 is a pole of atanh, and no base of a logarithm.
        avoids_one = function in (math.atanh, math.log) and isinstance(kind, NumberKind)
        return 0.5 if avoids_one and not isinstance(value, complex) else value

    values = [operand(kind) for kind in args]
    return kind_of(_call_quietly(function, values, {name: operand(kind) for name, kind in keywords.items()}))


@functools.cache
def _signature(lower: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(lower)


def _constant_operands(function: object, args: Sequence[Kind], keywords: Mapping[str, Kind]) -> list[Kind]:
    """Check a call against the signature of its lowering rule, and return the operands that must be constants."""
    signature = _signature(rule_for(function).lower)
    try:
        # A rule's first two parameters are not operands of the call.
        bound = signature.bind(None, None, *args, **keywords).arguments
    except TypeError as error:
        raise Unsupported(f"{title(function)} is not supported with these arguments: {error}") from error
    constants: list[Kind] = []
    for name in bound.keys() & _CONSTANT_PARAMETERS:
        constants += bound[name] if isinstance(bound[name], tuple) else [bound[name]]
        if not all(map(is_known, constants)):
            raise Unsupported(f"the argument {name!r} of {title(function)} must be a constant")
    return constants


def _check_objects(function: object, operands: Sequence[Kind]) -> None:
    """Refuse an operand that is a mutable object, unless only its identity or its class is tested."""
    if function in IDENTITY_TESTS or function is isinstance:
        return
    for kind in operands:
        if isinstance(kind, ObjectKind) and not isinstance(kind.value, _IMMUTABLE):
            raise Unsupported(f"a value of type {type(kind.value).__name__} cannot be used here")


def result_kind(function: object, args: Sequence[Kind], keywords: Mapping[str, Kind]) -> Kind:
    """Return the kind of a call of a library function, or refuse the call.

    A rule for the function decides if there is one, else constant folding, else a trial with examples.
    """
    operands = (*args, *keywords.values())
    exact = _constant_operands(function, args, keywords)
    if function in POWERS and all(isinstance(kind, NumberKind) and kind.type.weak for kind in args):
        # A negative exponent makes the power of a Python int a float.
        if is_known(args[1]) and _is_integer(args[1]) and example(args[1], is_exact=True) < 0:
            exact.append(args[1])
        if len(operands) == 3 and all(map(_is_integer, operands)):
            return _INT
    _check_objects(function, operands)

    def call_text() -> str:
        return f"{title(function)} of {', '.join(map(str, operands))}"

    try:
        # The rule for these two would forget that the result is a constant.
        if function in (min, max) and (kind := _kind_by_folding(function, args, keywords)):
            return kind
        if kind := _kind_by_rule(function, args) or _kind_by_folding(function, args, keywords):
            return kind
        kind = _kind_by_example(function, args, keywords, exact)
    except CALL_ERRORS as error:
        raise Unsupported(f"{call_text()} fails with {type(error).__name__}: {error}") from error
    # Such a result would become a constant, though it is only that of the examples.
    if is_known(kind) and kind != kind_of(None) and function not in _TYPE_QUERIES:
        raise Unsupported(f"{call_text()} is not supported: its result cannot be known in advance")
    return kind
