"""Every function, operator, method and attribute that compiled code may use, with its lowering.

A lowering takes the writer, the kind of its result, and the arguments that it supports, under NumPy's or Python's
names for them: type inference binds each call to that signature, and refuses one that does not fit. Inference also
finds the result's kind, by running the real function on example values. So a lowering sees only types that the real
function accepts, and no mixed numbers. Values are vetted so only for `result_kinds._CONSTANT_PARAMETERS`.

List the lowering of a function that allocates an array from sizes in `_CREATION`, and any other in `_STRUCTURE`. For a
ufunc, list its `numbers.Arithmetic` in `_OTHER_UFUNCS`. For a method that takes the arguments of NumPy's function of
its name, add the name to `_METHODS`; any other method or attribute is a `Member` in `_rules`.

The functions in `stand_ins` need no lowering, since they are inlined, nor do `dtype` and `ndim`, which kinds answer.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.python.containers import start_stop_step
from kernelgen.frontend.python.graph import Member, Unsupported, title
from kernelgen.frontend.python.kinds import ArrayKind, Kind, NumberKind, TupleKind, example
from kernelgen.frontend.python.lowering import (
    arrays,
    creation,
    list_indices,
    math_errors,
    numbers,
    products,
    reductions,
    reshaping,
    sequences,
    views,
)
from kernelgen.frontend.python.lowering.conditions import negation
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    Items,
    Number,
    Numeric,
    NumericKind,
    Slice,
    Value,
    ViewMethod,
    as_number,
    constant_axes,
    expect,
    python_constant,
)
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.markers import prange
from kernelgen.ir.expr import Expr, constant
from kernelgen.ir.functions import ALIASES, FUNCTIONS
from kernelgen.ir.linear import compare, simplify
from kernelgen.ir.numtype import DTYPE_NAMES, WEAK_FLOAT, WEAK_INT, NumType, promote

Lowering = Callable[..., Value]


@dataclass(frozen=True)
class LibraryFunction:
    lower: Lowering
    # If so, constant folding does not run it, which could take any amount of memory.
    makes_arrays: bool = False


def _elementwise(arithmetic: numbers.Arithmetic) -> Lowering:
    """Return the lowering that applies an operation to numbers, or to the elements of arrays."""
    return lambda writer, result, *values: arrays.elementwise(writer, result, arithmetic, *values)


def _unary(arithmetic: numbers.Arithmetic) -> Lowering:
    """Do what `_elementwise` does, for a function that is supported with one argument alone."""
    return lambda writer, result, z, /: arrays.elementwise(writer, result, arithmetic, z)


def _ufunc(function: np.ufunc, arithmetic: numbers.Arithmetic) -> Lowering:
    """Return the lowering of a ufunc, which may be given an array for its result."""
    arity = function.nin

    def lower(writer: Writer, result: Kind, *values: Value, out: Value = None) -> Value:
        target = values[arity] if len(values) > arity else out
        if isinstance(target, tuple):
            target = target[0]
        if not isinstance(target, ArrayValue):
            return arrays.elementwise(writer, result, arithmetic, *values[:arity])
        # It is computed in the type that its operands give, and then converted to that of the target.
        operands = [arrays.broadcast(writer, arrays.as_array(writer, value), target.shape) for value in values[:arity]]
        examples = [example(NumberKind(x.type)) for x in operands]
        with np.errstate(all="ignore"):
            natural = ArrayKind(NumType(np.result_type(function(*examples))), len(target.shape))
        target = writer.materialise(target)
        arrays.store(writer, target, expect(ArrayValue, arrays.elementwise(writer, natural, arithmetic, *operands)))
        return target

    return lower


def _in_place(arithmetic: numbers.Arithmetic, plain: Lowering) -> Lowering:
    """Return the lowering of `+=` or the like, which updates an array, and is the `plain` operator for all else."""

    def lower(writer: Writer, result: Kind, target: Value, value: Value) -> Value:
        if isinstance(target, ArrayValue):
            return arrays.update(writer, target, arithmetic, value)
        return plain(writer, result, target, value)

    return lower


def _add(writer: Writer, result: Kind, left: Value, right: Value) -> Value:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return left + right
    return arrays.elementwise(writer, result, numbers.add, left, right)


def _equality(relation: str) -> Lowering:
    """Return the lowering of `==` or `!=`, which also compare tuples and constants."""

    def lower(writer: Writer, result: NumericKind, left: Value, right: Value) -> Value:
        if isinstance(result, ArrayKind) or all(isinstance(side, (Number, ArrayValue)) for side in (left, right)):
            return arrays.elementwise(writer, result, numbers.comparison(relation), left, right)
        same = sequences.tuples_equal(writer, left, right)
        return Number(same if relation == "==" else negation(same), result.type)

    return lower


def _getitem(writer: Writer, result: Kind, whole: Value, key: Value) -> Value:
    if isinstance(whole, tuple):
        return _tuple_item(writer, result, whole, key)
    if not isinstance(whole, ArrayValue):
        raise Unsupported("only arrays and tuples can be indexed")
    if list_indices.has_lists(key):
        return list_indices.gather(writer, whole, key)
    view = views.indexed(writer, whole, key)
    return view if isinstance(result, ArrayKind) else as_number(view)


def _tuple_item(writer: Writer, result: Kind, items: tuple[Value, ...], key: Value) -> Value:
    if isinstance(key, Slice):
        # Type inference has required the bounds to be constant.
        return items[slice(*(cast("int | None", python_constant(part)) for part in key.parts))]
    index, length = expect(Number, key), len(items)
    if index.known_integer is not None and -length <= index.known_integer < length:
        return items[index.known_integer]
    position = writer.as_index(index)
    fails = p.LogicalOr((compare(position, "<", -length), compare(position, ">=", length)))
    writer.exits.check(fails, IndexError, "tuple index out of range")
    return sequences.select_item(writer, result, items, simplify(p.Remainder(position, length)))


def _setitem(writer: Writer, result: Kind, whole: ArrayValue, key: Value, value: Value) -> None:
    if list_indices.has_lists(key):
        list_indices.scatter(writer, writer.materialise(whole), key, value)
    else:
        arrays.assign(writer, views.indexed(writer, writer.materialise(whole), key), value)


def _slice(writer: Writer, result: Kind, *bounds: Number | None) -> Slice:
    return Slice(start_stop_step([bound and writer.evaluate(bound) for bound in bounds], None, None))


def _length(writer: Writer, result: Kind, whole: ArrayValue | Items, /) -> Number:
    if isinstance(whole, Items):
        return Number(views.at_least(writer, sequences.exact_length(writer, whole), 0))
    return Number(whole.shape[0])


def _transpose(writer: Writer, result: Kind, a: Value, *axes: Value) -> Value:
    if not isinstance(result, ArrayKind):
        return a
    # The axes may be given one by one, or as a tuple or None.
    order = python_constant(axes[0] if len(axes) == 1 and not isinstance(axes[0], Number) else axes)
    return views.transposed(creation.asarray(writer, result, a), cast("tuple[int, ...] | None", order))


def _swapaxes(writer: Writer, result: ArrayKind, a: Value, axis1: Value, axis2: Value) -> ArrayValue:
    order = list(range(result.rank))
    first, second = (cast("int", python_constant(axis)) for axis in (axis1, axis2))
    order[first], order[second] = order[second], order[first]
    return views.transposed(creation.asarray(writer, result, a), order)


def _expand_dims(writer: Writer, result: ArrayKind, a: Value, axis: Value) -> ArrayValue:
    return views.with_new_axes(creation.asarray(writer, result, a), constant_axes(axis))


def _clip(
    writer: Writer,
    result: NumericKind,
    a: Numeric | tuple[Value, ...],
    a_min: Value = None,
    a_max: Value = None,
    out: ArrayValue | None = None,
    *,
    min: Value = None,
    max: Value = None,
) -> Value:
    operand_type = arrays.as_array(writer, a).type if isinstance(a, tuple) else a.type
    kind = result if out is None else ArrayKind(promote(operand_type, result.type), expect(ArrayKind, result).rank)
    clipped = arrays.elementwise(writer, kind, numbers.convert, a)
    for bound, is_low in ((a_min or min, True), (a_max or max, False)):
        if bound is None:
            continue
        arithmetic = numbers.maximum if is_low else numbers.minimum
        if isinstance(bound, Number) and bound.type == WEAK_INT and kind.type.kind in "iu":
            # NumPy drops a bound that no element can pass.
            limits = np.iinfo(kind.type.dtype)
            limit = limits.min if is_low else limits.max
            if abs(limit) < 2**63:
                bound = Number(arithmetic(writer, WEAK_INT, bound, Number(limit)))
        clipped = arrays.elementwise(writer, kind, arithmetic, clipped, bound)
    if out is None:
        return clipped
    out = writer.materialise(out)
    arrays.assign(writer, out, clipped)
    return out


def _conjugate(writer: Writer, result: Kind, a: Numeric, /) -> Value:
    """Lower `a.conj()`. Unlike the function, the method gives a real array itself."""
    if isinstance(a, ArrayValue) and a.type.kind != "c":
        return a
    return RULES[np.conj].lower(writer, result, a)


def _np_round(writer: Writer, result: NumericKind, a: Value, decimals: Number | None = None) -> Value:
    places = decimals.known if decimals else 0
    if not isinstance(places, int) or places < 0 or result.type.kind == "c":
        raise Unsupported("np.round needs real numbers, and a constant number of decimals that is not negative")

    def arithmetic(writer: Writer, result_type: NumType, value: Number) -> Expr:
        if result_type.kind != "f":
            return writer.cast(value, result_type)
        scale = writer.cast(Number(constant(10.0**places), WEAK_FLOAT), result_type)
        return p.Quotient(numbers.call("rint", p.Product((writer.cast(value, result_type), scale))), scale)

    return arrays.elementwise(writer, result, arithmetic, a)


def _round(writer: Writer, result: NumericKind, x: Value, /, ndigits: Number | None = None) -> Value:
    if ndigits is None:
        return arrays.elementwise(writer, result, numbers.rounding_to_int("rint"), x)
    places = ndigits.known
    if not isinstance(places, int) or not 0 <= places <= numbers.MOST_DECIMALS:
        raise Unsupported(f"round needs a constant number of digits, from 0 to {numbers.MOST_DECIMALS}")
    if result.type != WEAK_FLOAT:
        return _np_round(writer, result, x, ndigits)
    return Number(numbers.round_to_places(writer, expect(Number, x), places), result.type)


def _complex_part(part: ViewMethod) -> Lowering:
    """Return the lowering of `real` or `imag`.

    The real part of a real array is the array. That of a complex one is a view in NumPy, so the result is frozen.
    """

    def lower(writer: Writer, result: NumericKind, value: Numeric | tuple[Value, ...], /) -> Value:
        if isinstance(value, tuple):
            value = arrays.as_array(writer, value)
        if part is ViewMethod.REAL and value.type.kind != "c":
            return (
                value
                if value.type == result.type
                else Number(writer.cast(expect(Number, value), result.type), result.type)
            )
        elements = arrays.elementwise(writer, result, numbers.in_operand_type(part.value), value)
        if isinstance(elements, ArrayValue) and value.type.kind == "c":
            return elements.as_part_of(expect(ArrayValue, value), part)
        return elements

    return lower


def _fill(writer: Writer, result: Kind, a: ArrayValue, value: Value, /) -> None:
    arrays.assign(writer, writer.materialise(a), value)


def _only_on_constants(function: object) -> Lowering:
    """Return the lowering of a function that must have been folded to a constant by now: it refuses."""

    def lower(writer: Writer, result: Kind, *values: Value, **keywords: Value) -> Value:
        raise Unsupported(f"{title(function)} is not supported here")

    return lower


def _cast(writer: Writer, result: Kind, x: Value, /) -> Value:
    """Lower `int`, `float`, `bool` or a NumPy scalar type. The last takes an array too, as `asarray` does."""
    if isinstance(x, ArrayValue) and x.shape and isinstance(result, ArrayKind):
        return creation.asarray(writer, result, x)
    return arrays.elementwise(writer, result, numbers.checked_convert, x)


def _divmod(writer: Writer, result: TupleKind, left: Value, right: Value, /) -> Value:
    operands = writer.evaluate_all(left), writer.evaluate_all(right)
    parts = zip(result.items, (numbers.floor_divide, numbers.remainder), strict=True)
    return tuple(arrays.elementwise(writer, kind, arithmetic, *operands) for kind, arithmetic in parts)


# By their names in the module `operator`, each with its ufunc.
_OPERATORS: dict[str, tuple[numbers.Arithmetic, np.ufunc]] = {
    "add": (numbers.add, np.add),
    "sub": (numbers.subtract, np.subtract),
    "mul": (numbers.multiply, np.multiply),
    "truediv": (numbers.divide, np.divide),
    "floordiv": (numbers.floor_divide, np.floor_divide),
    "mod": (numbers.remainder, np.remainder),
    "pow": (numbers.power, np.power),
    "lshift": (numbers.left_shift, np.left_shift),
    "rshift": (numbers.right_shift, np.right_shift),
    "and": (numbers.bit_and, np.bitwise_and),
    "or": (numbers.bit_or, np.bitwise_or),
    "xor": (numbers.bit_xor, np.bitwise_xor),
    "lt": (numbers.comparison("<"), np.less),
    "le": (numbers.comparison("<="), np.less_equal),
    "gt": (numbers.comparison(">"), np.greater),
    "ge": (numbers.comparison(">="), np.greater_equal),
    "eq": (numbers.comparison("=="), np.equal),
    "ne": (numbers.comparison("!="), np.not_equal),
    "neg": (numbers.negative, np.negative),
    "pos": (numbers.convert, np.positive),
    "invert": (numbers.invert, np.invert),
    "abs": (numbers.absolute, np.absolute),
}
_TESTS = ("isnan", "isinf", "isfinite", "signbit")
_TO_RADIANS, _TO_DEGREES = numbers.scaled(math.pi / 180), numbers.scaled(180 / math.pi)
# The functions that have another name in `math` than in the IR.
_MATH_NAMES = {"gamma": "tgamma"}
# The ufuncs that are neither an operator nor a function of the IR.
_OTHER_UFUNCS: dict[np.ufunc, numbers.Arithmetic] = {
    np.minimum: numbers.minimum,
    np.maximum: numbers.maximum,
    np.sign: numbers.sign,
    np.square: lambda writer, result_type, x: numbers.power(writer, result_type, x, Number(2)),
    np.reciprocal: numbers.reciprocal,
    np.fmod: numbers.c_remainder,
    np.fmin: numbers.ignoring_nan("fmin"),
    np.fmax: numbers.ignoring_nan("fmax"),
    np.logical_and: numbers.logical(p.LogicalAnd),
    np.logical_or: numbers.logical(p.LogicalOr),
    np.logical_not: lambda writer, _, x: negation(numbers.truth(writer, x)),
    np.logical_xor: lambda writer, _, x, y: p.Comparison(numbers.truth(writer, x), "!=", numbers.truth(writer, y)),
    np.deg2rad: _TO_RADIANS,
    np.radians: _TO_RADIANS,
    np.rad2deg: _TO_DEGREES,
    np.degrees: _TO_DEGREES,
}


def _operators() -> dict[object, Lowering]:
    """Return the lowerings of the operators, of their in-place forms and of their ufuncs."""
    special = {"add": _add, "eq": _equality("=="), "ne": _equality("!=")}
    rules: dict[object, Lowering] = {}
    for name, (arithmetic, ufunc) in _OPERATORS.items():
        plain = special.get(name) or _elementwise(arithmetic)
        rules[getattr(operator, f"__{name}__")] = plain
        if hasattr(operator, f"i{name}"):
            rules[getattr(operator, f"i{name}")] = _in_place(arithmetic, plain)
        rules[ufunc] = _ufunc(ufunc, arithmetic)
    return rules


def _mathematical_functions() -> dict[object, Lowering]:
    """Return the lowerings of the functions of NumPy, `math` and `cmath` that the IR has built in."""
    rules: dict[object, Lowering] = {}
    for name in (*FUNCTIONS, *ALIASES, *_MATH_NAMES):
        ir_name = ALIASES.get(name, _MATH_NAMES.get(name, name))
        is_test = ir_name in _TESTS
        unchecked = numbers.in_operand_type(ir_name) if is_test else numbers.in_result_type(ir_name)
        ufunc = getattr(np, name, None)
        if isinstance(ufunc, np.ufunc) and name not in ("remainder", "abs", "fmod", "ldexp"):
            rules[ufunc] = _ufunc(ufunc, unchecked)
        if name in ("floor", "ceil", "trunc"):
            rules[getattr(math, name)] = _elementwise(numbers.rounding_to_int(ir_name))
        elif hasattr(math, name) and name != "ldexp":
            rules[getattr(math, name)] = _elementwise(unchecked if is_test else math_errors.real_function(ir_name))
        if hasattr(cmath, name) and (FUNCTIONS[ir_name].takes_complex or is_test):
            rules[getattr(cmath, name)] = _unary(unchecked if is_test else math_errors.complex_function(ir_name))
    return rules


def _arithmetic() -> dict[object, Lowering]:
    """Return the lowerings of all that works on numbers, or elementwise on arrays."""
    rules = _operators() | _mathematical_functions()
    for ufunc, arithmetic in _OTHER_UFUNCS.items():
        rules[ufunc] = _ufunc(ufunc, arithmetic)
    for number_class in (int, operator.index, float, bool, *(np.dtype(name).type for name in DTYPE_NAMES)):
        rules[number_class] = _cast
    others: dict[object, Lowering] = {
        abs: rules[operator.abs],
        # `Calls` takes the form with a modulus, which is for Python ints alone.
        pow: lambda writer, result, base, exp, mod=None: rules[operator.pow](writer, result, base, exp),
        round: _round,
        complex: _elementwise(numbers.make_complex),
        divmod: _divmod,
        operator.not_: lambda writer, result, x: Number(negation(numbers.truth(writer, as_number(x))), result.type),
        math.pow: _elementwise(functools.partial(numbers.power, is_math=True)),
        math.radians: _elementwise(_TO_RADIANS),
        math.degrees: _elementwise(_TO_DEGREES),
        np.where: lambda writer, result, condition, x, y, /: arrays.elementwise(
            writer, result, numbers.select, condition, x, y
        ),
        np.clip: _clip,
        np.round: _np_round,
        np.around: _np_round,
        np.real: _complex_part(ViewMethod.REAL),
        np.imag: _complex_part(ViewMethod.IMAG),
    }
    return rules | others


# Indexing, iteration, views, shapes and reductions.
_STRUCTURE: dict[object, Lowering] = {
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    operator.contains: sequences.contains,
    slice: _slice,
    len: _length,
    range: lambda writer, result, *bounds: sequences.make_range(writer, *bounds),
    prange: lambda writer, result, *bounds: replace(sequences.make_range(writer, *bounds), is_parallel=True),
    iter: lambda writer, result, iterable, /: sequences.items_of(writer, result.item, iterable),
    reversed: sequences.reverse,
    enumerate: sequences.enumerate_items,
    zip: sequences.zip_items,
    np.ndindex: sequences.ndindex,
    np.transpose: _transpose,
    np.swapaxes: _swapaxes,
    np.reshape: reshaping.reshape,
    np.ravel: reshaping.ravel,
    np.expand_dims: _expand_dims,
    np.shape: lambda writer, result, a: tuple(map(Number, arrays.as_array(writer, a).shape)),
    np.size: lambda writer, result, a: Number(views.checked_size(writer, arrays.as_array(writer, a).shape)),
    np.sum: reductions.reduction("sum"),
    np.prod: reductions.reduction("product"),
    np.mean: reductions.reduction("sum", is_mean=True),
    **dict.fromkeys((np.min, np.amin), reductions.reduction("min")),
    **dict.fromkeys((np.max, np.amax), reductions.reduction("max")),
    np.any: reductions.reduction("any"),
    np.all: reductions.reduction("all"),
    np.argmin: reductions.position_of_extreme("<"),
    np.argmax: reductions.position_of_extreme(">"),
    min: reductions.python_extreme("<"),
    max: reductions.python_extreme(">"),
    sum: reductions.python_sum,
    np.dot: products.dot,
    np.einsum: products.einsum,
    np.matmul: products.matmul,
    operator.matmul: products.matmul,
    np.outer: products.outer,
    np.linalg.norm: reductions.norm,
}
# The functions that make new arrays.
_CREATION: dict[object, Lowering] = {
    np.empty: creation.constant_array(None),
    np.empty_like: creation.constant_like(None),
    np.zeros: creation.constant_array(Number(0)),
    np.zeros_like: creation.constant_like(Number(0)),
    np.ones: creation.constant_array(Number(1)),
    np.ones_like: creation.constant_like(Number(1)),
    np.full: creation.full,
    np.full_like: creation.full_like,
    np.arange: creation.arange,
    np.linspace: creation.linspace,
    np.eye: creation.eye,
    np.identity: creation.identity,
    np.array: creation.array,
    np.copy: creation.copy,
    np.asarray: creation.asarray,
}
_ON_CONSTANTS = (operator.is_, operator.is_not, isinstance, np.dtype, np.finfo, np.iinfo, np.result_type, type)
# The methods of arrays that are lowered as the NumPy functions of the same names are.
_METHODS = "sum prod mean min max any all argmin argmax dot reshape ravel transpose swapaxes clip round"


def _rules() -> dict[object, LibraryFunction]:
    rules = _arithmetic() | _STRUCTURE | _CREATION
    for function in _ON_CONSTANTS:
        rules[function] = _only_on_constants(function)
    for name in _METHODS.split():
        rules[Member(name, is_method=True)] = rules[getattr(np, name)]
    for name in ("shape", "size", "real", "imag"):
        rules[Member(name, is_method=False)] = rules[getattr(np, name)]
    rules |= {
        Member("T", is_method=False): _transpose,
        Member("itemsize", is_method=False): lambda writer, result, a: Number(a.type.dtype.itemsize),
        Member("astype", is_method=True): creation.astype,
        Member("flatten", is_method=True): reshaping.flatten,
        Member("copy", is_method=True): creation.copy_method,
        Member("fill", is_method=True): _fill,
        # Of a dtype, as in `a.dtype.type(0)`.
        Member("type", is_method=True): lambda writer, result, dtype, x, /: _cast(writer, result, x),
        Member("conj", is_method=True): _conjugate,
        Member("conjugate", is_method=True): _conjugate,
        Member("item", is_method=True): lambda writer, result, a: Number(
            writer.cast(as_number(a), result.type), result.type
        ),
    }
    return {key: LibraryFunction(lower, makes_arrays=key in _CREATION) for key, lower in rules.items()}


RULES = _rules()


def rule_for(function: object) -> LibraryFunction:
    """Return the library's entry for a function, and refuse one that has none."""
    if isinstance(function, Hashable) and function in RULES:
        return RULES[function]
    if isinstance(function, Member) and not function.is_method:
        # Any attribute may be taken of a constant.
        return LibraryFunction(_only_on_constants(function))
    name, module = title(function), getattr(function, "__module__", None)
    if module not in (None, "builtins", "_operator", __name__) and not isinstance(function, Member):
        name = f"{module}.{name}"
    raise Unsupported(f"{name} is not supported" if callable(function) else f"{name} cannot be called here")
