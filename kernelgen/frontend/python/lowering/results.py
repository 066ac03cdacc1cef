"""A function's results: the kernel's outputs, and the recipes that make Python's values from them after a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernelgen.frontend.python.containers import known_container
from kernelgen.frontend.python.graph import Unsupported, refusal
from kernelgen.frontend.python.kinds import make_container
from kernelgen.frontend.python.lowering.recipes import (
    NOTHING,
    Converted,
    Fixed,
    FromOutput,
    Recipe,
    RuntimeValue,
    RuntimeValues,
    Switch,
    TupleOf,
)
from kernelgen.frontend.python.lowering.values import (
    ArrayValue,
    ByCase,
    Items,
    Number,
    Origin,
    Packed,
    Slice,
    Value,
    ViewMethod,
    at_position,
    axes,
)
from kernelgen.ir.expr import Expr, parts, variables
from kernelgen.ir.linear import terms

if TYPE_CHECKING:
    from kernelgen.frontend.python.lowering.writer import Writer


def container_class(value: tuple[Value, ...]) -> type:
    """Return the Python class of a tuple or a list, for an operation whose result depends on it."""
    return known_container(value.container) if isinstance(value, Packed) else tuple


def _strided_view(
    base: RuntimeValue, starts: Sequence[int], steps: Sequence[Sequence[int]], shape: Sequence[int]
) -> RuntimeValue:
    """Return a view of an array. `steps[i][j]` is how far one step along its axis i moves along axis j of `base`."""
    strides = [sum(step * stride for step, stride in zip(row, base.strides, strict=True)) for row in steps]
    if not isinstance(base, np.ndarray):
        offset = base.offset + sum(start * stride for start, stride in zip(starts, base.strides, strict=True))
        return type(base)(base.queue, shape, base.dtype, data=base.base_data, offset=offset, strides=tuple(strides))
    if 0 in shape:
        return np.empty(shape, base.dtype)
    from_start: RuntimeValue = (*(slice(start, None) for start in starts), ...)
    return as_strided(base[from_start], shape, strides)


def _trimmed_copy(buffer: RuntimeValue, shape: Sequence[int]) -> RuntimeValue:
    """Return a copy of the used part of a buffer that is too large, since a new array must own its memory."""
    index = tuple(map(slice, shape))
    if isinstance(buffer, np.ndarray):
        return buffer[index].copy(order="K")
    # pyopencl cannot copy an array with gaps.
    copy = type(buffer)(buffer.queue, shape, buffer.dtype)
    copy.set(buffer.get()[index].copy())
    return copy


def _is_linear(view: ArrayValue) -> bool:
    """Return whether a start and constant steps describe the view."""
    view_axes = axes(len(view.shape))
    axis_names = variables(*view_axes)
    index_terms = (term for position in parts(view.element)[1] for term in terms(position))
    return all(term in view_axes or axis_names.isdisjoint(variables(term)) for term in index_terms)


def _numpy_view(base: RuntimeValue, origin: Origin, shape: Sequence[int]) -> RuntimeValue:
    """Return the result of the origin's method if that is a view of `base`, and None if NumPy would copy."""
    if origin.method is ViewMethod.REAL:
        return base.real
    if origin.method is ViewMethod.IMAG:
        return base.imag
    if origin.method is ViewMethod.RAVEL and not base.flags[origin.order]:
        return None
    reshaped = base.reshape(shape, order=origin.order)
    return reshaped if np.may_share_memory(reshaped, base) else None


class Part(NamedTuple):
    """One number or whole array in what is returned: an output of the kernel, or else a constant."""

    output: str | None
    number_type: np.dtype[np.generic] | None = None
    constant: RuntimeValue = None


class ResultWriter:
    """Emits what stores a returned value in the kernel's outputs, and makes the recipe for the value."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        # The kernel's outputs, and those of them that are scalars, which recipes get as Python's numbers.
        self.outputs: list[str] = []
        self.numbers: set[str] = set()
        # The arguments and captured arrays, as they came in.
        self.inputs: list[Value] = []
        # Views that have all the elements of an argument, in its order.
        self.reshaped: set[ArrayValue] = set()
        # The buffers that hold several arguments which overlap.
        self.shared_memory: set[str] = set()
        # What each recipe returns, where C could return it too. An argument that comes back is left out.
        self.parts: dict[Recipe, tuple[Part, ...]] = {NOTHING: ()}

    def recipe(self, value: Value, stem: str = "result") -> Recipe:
        """Emit the outputs for any value that is returned or put into an exception, and return its recipe."""
        match value:
            case Number():
                return self.number(value, stem)
            case ArrayValue():
                return self._array(value)
            case tuple():
                return self._container(value, stem)
            case ByCase():
                tag = self.number(value.tag, "result_type")
                cases = {key: self.number(case, stem) for key, case in value.cases.items()}
                return Switch(tag, cases)
            case Items() | Slice():
                raise Unsupported("a range, a slice or an iterator cannot be returned")
        return NOTHING if value is None else Fixed(value)

    def number(self, value: Number, stem: str = "result") -> Recipe:
        """Return the recipe for a Python number or a NumPy scalar. One that is not constant gets an output."""
        writer, dtype = self.writer, value.type.dtype
        scalar_class = type(dtype.type(0).item()) if value.type.weak else dtype.type
        if value.known is not None:
            known = scalar_class(value.known)
            return self._with_parts(Fixed(known), Part(None, dtype, known))
        variable = writer.new_variable(stem, value.type)
        writer.emit(variable, writer.cast(value, value.type))
        self.numbers.add(variable.name)
        output, part = self._output(variable.name), Part(variable.name, dtype)
        if value.type.weak:
            return self._with_parts(output, part)
        return self._with_parts(Converted(scalar_class, output), part)

    def _with_parts(self, recipe: Recipe, *parts: Part) -> Recipe:
        """Note how C would return a recipe's value, and return the recipe."""
        self.parts[recipe] = parts
        return recipe

    def _output(self, name: str) -> Recipe:
        """Make a buffer an output of the kernel, and return the recipe that gives it as it is."""
        if name not in self.outputs:
            self.outputs.append(name)
        return FromOutput(self.outputs.index(name))

    def _shape(self, shape: Sequence[Expr]) -> Recipe:
        return self.recipe(tuple(map(Number, shape)), "result_extent")

    def _container(self, value: tuple[Value, ...], stem: str) -> Recipe:
        items = [self.recipe(item, stem) for item in value]
        container = container_class(value)
        build: Recipe = TupleOf(items)
        if container is not tuple:
            build = Converted(list if container is list else functools.partial(make_container, container), build)
        if all(item in self.parts for item in items):
            return self._with_parts(build, *(part for item in items for part in self.parts[item]))
        return build

    def _array(self, array: ArrayValue) -> Recipe:
        """Return the recipe for an array. A view of an argument comes back as a view of the caller's array."""
        writer = self.writer
        if array in self.inputs and array.is_view:
            position = self.inputs.index(array)
            return self._with_parts(lambda _, inputs: inputs[position])
        array = writer.materialise(array, "result")
        buffer = writer.buffers[array.buffer]
        source, is_linear = buffer.source, _is_linear(array)
        is_describable = is_linear or array in self.reshaped
        if array.frozen or (not is_describable and (source is None or (array.origin and array.origin.is_whole))):
            return self._view_or_copy(array.origin, self._array(writer.copy(array, "result")))

        is_output = source is None or array.buffer in self.shared_memory
        base: Recipe = self._output(array.buffer) if is_output else lambda _, inputs: inputs[source or 0]
        if parts(array.element)[1] == axes(len(array.shape)) and array.shape == buffer.shape:
            return self._with_parts(base, Part(array.buffer)) if source is None else self._with_parts(base)
        shape = self._shape(array.shape)
        if array in self.reshaped:
            return lambda outputs, inputs: base(outputs, inputs).reshape(shape(outputs, inputs))
        if not is_linear:
            raise Unsupported("this view of an argument cannot be returned; return a copy")
        return self._part_of_buffer(array, base, shape)

    def _part_of_buffer(self, array: ArrayValue, base: Recipe, shape: Recipe) -> Recipe:
        """Return the recipe for a linear view, given those for its buffer and its shape."""
        writer, buffer = self.writer, self.writer.buffers[array.buffer]
        index, view_axes = parts(array.element)[1], axes(len(array.shape))
        first_element = (at_position(position, [0] * len(view_axes)) for position in index)
        starts = self.recipe(tuple(Number(writer.as_index(Number(start))) for start in first_element), "result_start")
        steps = [[terms(position).get(view_axis, 0) for position in index] for view_axis in view_axes]
        place = writer.place
        is_new_array = buffer.source is None and array.shape == buffer.requested_shape and index == view_axes

        def view(outputs: RuntimeValues, inputs: RuntimeValues) -> RuntimeValue:
            memory, extents = base(outputs, inputs), shape(outputs, inputs)
            if not isinstance(memory, np.ndarray) and not hasattr(memory, "base_data"):
                raise refusal("a CUDA array can be returned only whole, with a shape that no data decides", place)
            if is_new_array:
                return _trimmed_copy(memory, extents)
            return _strided_view(memory, starts(outputs, inputs), steps, extents)

        return view

    def _can_be_made_again(self, origin: Origin) -> bool:
        """Return whether a recipe can give an origin's base and shape: nothing that they read may have changed."""
        writer, base = self.writer, origin.base
        names = variables(*parts(base.element)[1], *base.shape, *origin.shape)
        names -= {*variables(*axes(len(base.shape))), *writer.scope.loops}
        is_unchanged = all(
            n in writer.sizes.values or (n in writer.buffers and not writer.buffers[n].is_mutable) for n in names
        )
        return is_unchanged and (_is_linear(base) or base in self.reshaped)

    def _view_or_copy(self, origin: Origin | None, copy: Recipe) -> Recipe:
        """Return a recipe that gives what NumPy makes of an argument if that is a view, and else `copy`."""
        if not origin or self.writer.settings.is_emitted:
            return copy
        source = self.writer.buffers[origin.base.buffer].source
        if source is None or not self._can_be_made_again(origin):
            return copy
        base, shape = self._array(origin.base), self._shape(origin.shape)

        def choose(outputs: RuntimeValues, inputs: RuntimeValues) -> RuntimeValue:
            copied = copy(outputs, inputs)
            if not isinstance(inputs[source], np.ndarray):
                return copied
            view = _numpy_view(base(outputs, inputs), origin, shape(outputs, inputs))
            if view is None:
                return copied
            if origin.is_whole:
                return view
            # A write to the copy would not reach the argument, so it must fail.
            copied.flags.writeable = False
            return copied

        return choose
