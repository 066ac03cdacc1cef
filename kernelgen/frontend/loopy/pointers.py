"""Arguments without a shape. To loopy they are bare pointers, to which it applies their strides and offset itself."""

from __future__ import annotations

from collections.abc import Mapping

import loopy as lp
import pymbolic.primitives as p
from loopy.symbolic import IdentityMapper, LinearSubscript

from kernelgen.frontend.loopy.variables import declared_offset, declared_strides
from kernelgen.ir.expr import Expr


def is_pointer(arg: lp.KernelArgument) -> bool:
    """Return whether an argument has no shape, and no axis whose layout is left to a call."""
    is_shapeless = isinstance(arg, (lp.ArrayArg, lp.ConstantArg)) and arg.shape is None
    return is_shapeless and not (arg.dim_tags and declared_strides(arg) is None)


class _Flattener(IdentityMapper):  # type: ignore[misc]
    """Turns the index of each access to one of the `pointers` into the element's distance from that pointer."""

    def __init__(self, pointers: Mapping[str, lp.ArrayArg]) -> None:
        super().__init__()
        self.pointers = pointers

    def _element(self, array: p.Variable, terms: list[Expr]) -> p.Subscript:
        return p.Subscript(array, (p.flattened_sum([declared_offset(self.pointers[array.name]), *terms]),))

    def map_subscript(self, expr: p.Subscript) -> p.Subscript:
        index = self.rec(expr.index_tuple)
        if expr.aggregate.name not in self.pointers:
            return p.Subscript(expr.aggregate, index)
        strides = declared_strides(self.pointers[expr.aggregate.name]) or (1,)
        if len(strides) != len(index):
            raise lp.LoopyError(f"{expr} has {len(index)} indices, but its array has {len(strides)} axes")
        return self._element(expr.aggregate, [p.flattened_product(pair) for pair in zip(strides, index, strict=True)])

    def map_linear_subscript(self, expr: LinearSubscript) -> p.Subscript | LinearSubscript:
        index = self.rec(expr.index)
        is_flattened = expr.aggregate.name in self.pointers
        return self._element(expr.aggregate, [index]) if is_flattened else LinearSubscript(expr.aggregate, index)


def with_flat_pointers(kernel: lp.LoopKernel) -> lp.LoopKernel:
    """Return a kernel without rules whose pointers have one dense axis, with their strides and offsets in the index."""
    pointers = {
        arg.name: arg
        for arg in filter(is_pointer, kernel.args)
        if declared_strides(arg) not in (None, (1,)) or declared_offset(arg) != 0
    }
    if not pointers:
        return kernel
    flatten = _Flattener(pointers)
    return kernel.copy(
        args=[arg.copy(dim_tags="c", dim_names=None, offset=0) if arg.name in pointers else arg for arg in kernel.args],
        instructions=[each.with_transformed_expressions(flatten) for each in kernel.instructions],
    )
