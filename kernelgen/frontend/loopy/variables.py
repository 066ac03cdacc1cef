"""loopy's arguments and temporaries as kernelgen's."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.array import ArrayBase, FixedStrideArrayDimTag, SeparateArrayArrayDimTag, VectorArrayDimTag
from loopy.kernel.data import InameImplementationTag
from loopy.symbolic import get_dependencies
from pymbolic.mapper.evaluator import evaluate
from pytools.tag import Taggable

from kernelgen.errors import KernelgenError
from kernelgen.frontend.dsl.declarations import GlobalArg, TemporaryVariable, ValueArg
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary, auto, dense_strides
from kernelgen.ir.expr import Expr
from kernelgen.ir.numtype import INDEX
from kernelgen.ir.user_tags import UserTags

_LARGE_SIZE = 2**20


def dtype_of(variable: lp.KernelArgument | lp.TemporaryVariable) -> np.dtype | None:
    dtype: np.dtype | None = None if variable.dtype in (None, lp.auto) else variable.dtype.numpy_dtype
    return dtype


def user_tags_of(owner: Taggable) -> UserTags:
    """Return the tags of a kernel, a loop, a variable or an instruction that say nothing on how it runs."""
    labels = (tag for tag in owner.tags if not isinstance(tag, InameImplementationTag))
    return frozenset(tag.value if isinstance(tag, lp.LegacyStringInstructionTag) else tag for tag in labels)


def _shape(array: ArrayBase) -> object:
    return auto if array.shape is lp.auto else array.shape


def declared_strides(array: ArrayBase) -> tuple[Expr, ...] | None:
    """Return an array's strides, if each axis has one that is declared."""
    strides = tuple(tag.stride if isinstance(tag, FixedStrideArrayDimTag) else lp.auto for tag in array.dim_tags or ())
    return strides if strides and not any(stride is lp.auto for stride in strides) else None


def declared_offset(array: ArrayBase) -> Expr:
    """Return an array's offset, or 0 if it has none or leaves it to each call."""
    if isinstance(array.offset, str):
        return p.Variable(array.offset)
    offset: Expr = 0 if array.offset is None or array.offset is lp.auto else array.offset
    return offset


def _magnitude(size: object) -> int:
    """Evaluate a stride or an extent for large sizes."""
    return int(evaluate(size, dict.fromkeys(get_dependencies(size), _LARGE_SIZE)))


def _axis_tags(array: ArrayBase) -> list[str] | None:
    """Return the tags that give an array's order of axes, or None for C order."""
    tags = array.dim_tags or ()
    special = {SeparateArrayArrayDimTag: "sep", VectorArrayDimTag: "vec"}
    plain = [axis for axis, tag in enumerate(tags) if type(tag) not in special]
    if any(getattr(tags[axis], "stride", lp.auto) is lp.auto for axis in plain):
        fastest_first = sorted(plain, key=lambda axis: (tags[axis].layout_nesting_level or 0, -axis))
    else:
        # Transforms leave the levels stale, so the strides decide. An axis of one element ties with the next.
        is_long = [not isinstance(array.shape, tuple) or array.shape[axis] != 1 for axis in range(len(tags))]
        fastest_first = sorted(plain, key=lambda axis: (_magnitude(tags[axis].stride), is_long[axis], -axis))
    return [special.get(type(tag)) or f"N{fastest_first.index(axis)}" for axis, tag in enumerate(tags)] or None


def _with_strides(converted: ArrayVariable, array: ArrayBase) -> ArrayVariable:
    """Add the declared strides, unless they are the dense ones."""
    # Only a callee has negative strides: those of a slice that it is passed, and which inlining follows anyway.
    if not (strides := declared_strides(array)) or any(isinstance(stride, int) and stride < 0 for stride in strides):
        return converted
    strided = converted.copy(strides=strides)
    extents = tuple(extent for extent in converted.shape or () if extent is not None)
    order = converted.axis_order(len(strides))
    is_dense = strides == (1,) or (len(extents) == len(order) and strided.strides == dense_strides(extents, order))
    return converted if is_dense else strided


def layout_names(kernel: lp.LoopKernel) -> set[str]:
    """Return the names in the shapes, strides and offsets of a kernel's arrays."""
    names = set[str]()
    for array in (*kernel.args, *kernel.temporary_variables.values()):
        if isinstance(array, ArrayBase):
            shape = array.shape if isinstance(array.shape, tuple) else ()
            sizes = (*shape, *(declared_strides(array) or ()), declared_offset(array))
            names.update(*(get_dependencies(size) for size in sizes if size is not None and size is not lp.auto))
    return names


def argument(arg: lp.KernelArgument, parameters: Container[str]) -> ArrayArgument | Scalar:
    if isinstance(arg, lp.ValueArg):
        scalar: ArrayArgument | Scalar = ValueArg(arg.name, dtype_of(arg), tags=user_tags_of(arg))
        return (
            replace(scalar, type=replace(INDEX, dtype=(scalar.type or INDEX).dtype))
            if arg.name in parameters
            else scalar
        )
    if not isinstance(arg, (lp.ArrayArg, lp.ConstantArg)):
        raise KernelgenError(f"from_loopy cannot carry the {type(arg).__name__} {arg.name!r}. Use a GlobalArg.")
    offset = declared_offset(arg)
    if offset != 0 and not isinstance(offset, p.Variable):
        # loopy would skip that many elements of the array that a call passes.
        raise KernelgenError(f"from_loopy cannot carry the offset {arg.offset} of {arg.name!r}. Add it to the index.")
    array = GlobalArg(
        arg.name,
        dtype_of(arg),
        _shape(arg),
        _axis_tags(arg),
        offset,
        order="C",
        dim_names=arg.dim_names,
        is_input=arg.is_input,
        is_output=arg.is_output,
        tags=user_tags_of(arg),
    )
    strided = _with_strides(array, arg)
    assert isinstance(strided, ArrayArgument)
    return strided


def temporary(variable: lp.TemporaryVariable) -> Temporary:
    """Convert a temporary. Its address space is left to code generation; `lock_step` keeps what that means."""
    if variable.offset:
        raise KernelgenError(f"from_loopy cannot carry the offset of the temporary {variable.name!r}")
    if variable.initializer is not None:
        table: Temporary = TemporaryVariable(
            variable.name, initializer=np.asarray(variable.initializer, dtype_of(variable)), tags=user_tags_of(variable)
        )
        return table
    converted = TemporaryVariable(
        variable.name,
        dtype_of(variable),
        _shape(variable) if variable.shape is not None else auto,
        dim_tags=_axis_tags(variable),
        dim_names=variable.dim_names,
        base_storage=variable.base_storage,
        tags=user_tags_of(variable),
    )
    strided = _with_strides(converted, variable)
    assert isinstance(strided, Temporary)
    return strided
