"""Binding the arguments of a call: converting them, finding their types and sizes, and reporting what is wrong."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, cast

import numpy as np

from kernelgen.analysis.contract import Contract, may_share_memory
from kernelgen.analysis.narrowing import Narrowing, narrowings
from kernelgen.analysis.types import infer_types
from kernelgen.errors import ArgumentError, KernelgenError, Place, unknown
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, dense_strides
from kernelgen.ir.formulas import formula
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.masks import refuse_masks
from kernelgen.ir.numtype import NUMBER_KINDS, PYTHON_TYPES, NumType, to_dtype
from kernelgen.ir.printing import show
from kernelgen.polyhedra.budget import budget
from kernelgen.runtime.sizes import SizeSolver, argument_error, contract_shape, evaluate_shape
from kernelgen.support.config import LARGEST_SIZE

# A Python number or a NumPy scalar.
Number: TypeAlias = int | float | complex | np.generic
# The name, the dtype and the shape of each array of a call.
_ArraysKey: TypeAlias = tuple[tuple[str, np.dtype, tuple[int, ...]], ...]
# The name of each scalar of a call, with its value if it is a parameter, and else with its type.
_ScalarsKey: TypeAlias = tuple[tuple[str, Number | type], ...]

_LAST_INTEGER_KIND = NUMBER_KINDS.index("i")


class Shaped(Protocol):
    """An array on the host or on a device."""

    @property
    def dtype(self) -> np.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True, eq=False)
class Binding:
    """The types, sizes and shapes of a call. Calls with the same dtypes, shapes and parameters share one."""

    types: Mapping[str, NumType]
    # The types of the passed arguments that the kernel does not declare.
    given: Mapping[str, NumType]
    sizes: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    # The conversions of scalars to narrower types. Their ranges are checked at each call.
    narrowings: list[Narrowing]


def host_array(arg: ArrayVariable, value: object) -> np.ndarray:
    """Return an argument as a NumPy array: a view if it has memory, and a new array for a list or a number."""
    declared = arg.type
    is_struct_literal = declared and declared.kind == "V" and isinstance(value, (list, tuple))
    try:
        array = np.asarray(value, declared.dtype if declared and is_struct_literal else None)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"argument {arg.name!r} is not an array of numbers: {error}") from error
    if not declared or declared.kind == "V":
        return array
    if isinstance(value, (list, tuple, *PYTHON_TYPES)) and not isinstance(value, np.generic):
        return _converted(arg.name, array, declared.dtype)
    return array


@functools.cache
def canonical_dtype(dtype: np.dtype) -> np.dtype:
    """Return the same object for all equal dtypes, since the compiled entry compares them by identity."""
    return dtype if dtype.names else np.dtype(dtype.name)


def _converted(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert numbers to a declared dtype. They may be rounded, but may not change their kind, wrap or overflow."""
    kinds = NUMBER_KINDS
    # Booleans and integers convert to each other, if their values fit.
    if array.dtype.kind in kinds and (
        not array.size or kinds.index(array.dtype.kind) <= max(kinds.index(dtype.kind), _LAST_INTEGER_KIND)
    ):
        with np.errstate(over="ignore"):
            converted = array.astype(dtype)
        is_rounded = dtype.kind in "fc" and np.array_equal(np.isfinite(converted), np.isfinite(array))
        if is_rounded or np.array_equal(converted, array):
            return converted
    shown = repr(array.item()) if not array.ndim else f"these {array.dtype} values"
    raise ArgumentError(f"argument {name!r} is declared {dtype}, which cannot hold {shown}")


def only_element(array: np.ndarray) -> np.generic:
    """Return the element of an array of rank 0."""
    return array[()]  # type: ignore[return-value]  # NumPy's stubs take it for an array.


def scalar_value(arg: Scalar, value: object) -> Number:
    """Check a scalar argument. Return a Python number for a weak argument or a size, and else a NumPy scalar."""
    number = cast("Number", value)
    # Two fast paths for the Python numbers that need no conversion.
    if arg.type is None and type(value) in PYTHON_TYPES and not (isinstance(value, int) and abs(value) >= 2**63):
        return number
    if arg.type and arg.type.is_index and type(value) is int and abs(value) < 2**31 and arg.type.dtype.itemsize == 8:
        return number

    refuse_masks(arg.name, value)
    array = np.asarray(value if isinstance(value, (np.ndarray, np.generic, *PYTHON_TYPES)) else None)
    if type(value) is int and array.dtype == object:
        raise ArgumentError(f"argument {arg.name!r} is an integer of more than 64 bits; pass a float")
    if array.ndim or array.dtype.kind not in "biufc":
        raise ArgumentError(
            f"argument {arg.name!r} has no index in the kernel, so it must be one number, not {value!r:.60}"
        )
    if arg.type is None:
        return only_element(array)
    converted = _converted(arg.name, array, arg.type.dtype)
    if arg.type.is_index and arg.type.weak and abs(int(converted)) >= LARGEST_SIZE:
        raise ArgumentError(f"argument {arg.name!r} is {value}, past the limit of 2**48 for sizes")
    number = converted.item() if arg.type.weak else only_element(converted)
    return number


def is_same_view(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two arrays have the same address, shape, strides and dtype."""
    return len({(array.ctypes.data, array.shape, array.strides, array.dtype) for array in (one, other)}) == 1


def _outputs_type(names: Sequence[str]) -> Callable[..., tuple[object, ...]]:
    return namedtuple("Outputs", names, rename=True)


class Binder:
    """Matches the arguments of calls with a kernel's declarations and its contract."""

    def __init__(self, kernel: KernelIR, contract: Contract) -> None:
        self.kernel = kernel
        self.contract = contract
        self.declared = kernel.arg_dict
        # The arrays that may be passed in parts.
        self.separated = {a.name: a for a in kernel.args if isinstance(a, ArrayArgument) and a.separate_axes}
        # The named tuple that a call returns, if it has several outputs.
        self.result_type = _outputs_type(contract.outputs) if len(contract.outputs) > 1 else None
        self._cached_binding: Callable[[_ArraysKey, _ScalarsKey], Binding] = functools.lru_cache(maxsize=256)(
            self._make_binding
        )
        self._cached_types = functools.cache(self._infer_types)
        self._cached_may_share = functools.cache(self._may_share)

    def error(self, message: str, place: Place | None = None) -> ArgumentError:
        return argument_error(self.kernel, message, place)

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Return a call's arguments by name. None counts as not passed."""
        if len(args) > len(self.declared):
            raise self._position_error(f"it has {len(self.declared)} arguments, but {len(args)} were passed")
        values = dict(zip(self.declared, args, strict=False))
        for name, value in values.items():
            self._check_position(self.declared[name], value)
        for name, value in kwargs.items():
            if name not in self.declared:
                raise self.error(unknown("argument", name, self.declared))
            if name in values:
                raise self._position_error(f"argument {name!r} was passed twice, by position and by name")
            values[name] = value
        for name, value in values.items():
            refuse_masks(name, value)
        return {name: value for name, value in values.items() if value is not None}

    def _position_error(self, message: str) -> ArgumentError:
        order = ", ".join(self.declared)
        return self.error(f"{message}. By position, the order is ({order}). Arguments may also be passed by name.")

    def _check_position(self, arg: ArrayArgument | Scalar, value: object) -> None:
        """Raise if an array stands at the position of a number, or a number at that of an array."""
        if isinstance(arg, Scalar):
            if isinstance(value, (list, tuple)) or getattr(value, "shape", None):
                raise self._position_error(f"argument {arg.name!r} must be one number, but an array is in its place")
        elif arg.shape and isinstance(value, (np.generic, *PYTHON_TYPES)):
            raise self._position_error(f"argument {arg.name!r} must be an array, but {value} is in its place")

    def result(self, arrays: Mapping[str, object]) -> object:
        """Return the result of a call: a named tuple of several outputs, a single output, or None."""
        outputs = [arrays[name] for name in self.contract.outputs]
        if self.result_type:
            return self.result_type(*outputs)
        return outputs[0] if outputs else None

    def scalars_among(self, values: Mapping[str, object]) -> dict[str, Number]:
        """Return those of a call's arguments that are declared as scalars, each checked and converted."""
        declared = ((self.declared[name], value) for name, value in values.items())
        return {arg.name: scalar_value(arg, value) for arg, value in declared if isinstance(arg, Scalar)}

    def bind(self, arrays: Mapping[str, Shaped], scalars: Mapping[str, Number]) -> Binding:
        """Return the binding of a call, or raise if its arguments do not fit the kernel."""
        parameters = self.kernel.parameters
        binding = self._cached_binding(
            tuple((name, array.dtype, array.shape) for name, array in arrays.items()),
            tuple((name, value if name in parameters else type(value)) for name, value in scalars.items()),
        )
        for narrowing in binding.narrowings:
            # A narrowing reads only scalars that are integers.
            integers = cast("Mapping[str, int]", scalars)
            try:
                if not formula(narrowing.guard)(integers):
                    continue
                value = formula(narrowing.value)(integers)
            except (ZeroDivisionError, ValueError) as error:
                raise self.error(f"{show(narrowing.value)} has no value: {error}") from error
            low, high = narrowing.limits
            if not low <= value <= high:
                raise self.error(f"{show(narrowing.value)} is {value}, which is out of bounds for {narrowing.purpose}")
        return binding

    def _make_binding(self, arrays: _ArraysKey, scalars: _ScalarsKey) -> Binding:
        shapes = {name: shape for name, _, shape in arrays}
        available = {*shapes, *(name for name, _ in scalars), *self.kernel.parameters, *self.contract.allocatable}
        for name in self.declared:
            if name not in available:
                raise self.error(f"argument {name!r} is missing")
        given = self._given_types(arrays, scalars)

        parameters = {name: cast("int", value) for name, value in scalars if name in self.kernel.parameters}
        sizes = SizeSolver(self.kernel, self.contract, shapes, parameters).solve()
        for array in self.contract.arrays:
            shapes.setdefault(array.name, evaluate_shape(contract_shape(array), sizes))
        self._check_c_strides(sizes, shapes)

        types, narrowed = self._cached_types(tuple(sorted(given.items())))
        return Binding(types, given, sizes, shapes, narrowed)

    def _given_types(self, arrays: _ArraysKey, scalars: _ScalarsKey) -> dict[str, NumType]:
        """Return the types of the arguments that declare none. Check the arrays' dtypes and ranks on the way."""
        given: dict[str, NumType] = {}
        for name, spec, shape in arrays:
            array = self.kernel.arrays[name]
            try:
                dtype = to_dtype(spec, f"argument {name!r}")
            except KernelgenError as error:
                raise self.error(str(error)) from error
            if array.type and array.type.dtype != dtype:
                raise self.error(f"argument {name!r} has dtype {dtype}, but is declared {array.dtype}")
            if len(shape) != len(array.shape or ()):
                raise self.error(
                    f"argument {name!r} has shape {shape}, but the kernel gives it {len(array.shape or ())} indices"
                )
            if not array.type:
                given[name] = NumType(dtype)
        for name, kind in scalars:
            if self.declared[name].type is None:
                given[name] = PYTHON_TYPES.get(cast("type", kind)) or NumType(to_dtype(kind, f"argument {name!r}"))
        return given

    def _check_c_strides(self, sizes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise if the user's C indexes an array by declared strides other than the dense ones that it gets."""
        for instruction in self.kernel.instructions:
            for name in sorted(instruction.indexed_by_c.intersection(shapes)):
                array, shape = self.kernel.arrays[name], shapes[name]
                declared = tuple(formula(stride)(sizes) for stride in array.strides or ())
                dense = dense_strides(shape, array.axis_order(len(shape)))
                if 0 not in shape and any(n > 1 and a != b for n, a, b in zip(shape, declared, dense, strict=False)):
                    raise self.error(
                        f"C code indexes {name!r}, which is declared with the strides {declared}, "
                        f"but a call lays it out with {dense}. Declare its order in their place."
                    )

    def _infer_types(self, given: tuple[tuple[str, NumType], ...]) -> tuple[dict[str, NumType], list[Narrowing]]:
        """Return the types of all arguments, and the narrowing conversions under those types."""
        types = infer_types(self.kernel.written, dict(given))
        return {name: types[name] for name in self.declared}, narrowings(self.kernel.written, types)

    def _may_share(self, output: str, other: str) -> bool:
        with budget("the check of overlapping arguments"):
            return may_share_memory(self.kernel, output, other)

    def check_overlap(self, output: str, other: str, is_same_view: bool) -> None:
        """Raise unless two overlapping arguments are the same view, and the kernel's result allows that.

        If they pass, the caller must copy `other`.
        """
        if not (is_same_view and self._cached_may_share(output, other)):
            raise self.error(
                f"the arguments {output!r} and {other!r} overlap in memory, and {output!r} is written, "
                "so the result would depend on it. Pass a copy."
            )

    def check_writable(
        self, name: str, is_writable: bool, shape: Sequence[int], strides: Sequence[int], itemsize: int
    ) -> None:
        """Raise if a written array is read-only, or if its strides may make two of its elements overlap."""
        if not is_writable:
            raise self.error(f"argument {name!r} is written, but the array is read-only")
        if 0 in shape:
            return
        # The bytes that the axes with smaller strides cover.
        spanned = itemsize
        for stride, extent in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
            if stride < spanned:
                raise self.error(f"argument {name!r} is written, but its elements overlap each other in memory")
            spanned += stride * (extent - 1)

    def check_host_arrays(self, arrays: Mapping[str, np.ndarray]) -> set[str]:
        """Check the written arrays, and return the names of those arrays that must be copied since they alias one."""
        copied = set()
        for name in self.kernel.written_variables.intersection(arrays):
            array = arrays[name]
            self.check_writable(name, array.flags.writeable, array.shape, array.strides, array.itemsize)
            for other_name, other in arrays.items():
                if other_name != name and np.may_share_memory(array, other) and np.shares_memory(array, other):
                    self.check_overlap(name, other_name, is_same_view(array, other))
                    copied.add(other_name)
        return copied
