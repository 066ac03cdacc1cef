"""The loop nests of a host function that may run as kernels, and an estimate of their work.

A *region* is an outermost `for` statement over a range that has only numbers and arrays. Where its work is large, the
compiled function hands it to the kernel front end, and so gets a schedule with threads, vectors and tiles. Otherwise,
or if that front end refuses it, it runs as it is written.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelgen.frontend.host.library import intrinsics
from kernelgen.frontend.host.loops import LoopBody, loops_of
from kernelgen.frontend.host.program import HostFunction, Primitive
from kernelgen.frontend.host.types import (
    NEVER,
    Boxed,
    Composite,
    ListType,
    Record,
    Type,
    Union,
    is_index,
    is_number,
    known_integer,
    walk,
)
from kernelgen.frontend.python.callees import Callee
from kernelgen.frontend.python.graph import GraphOp, OpKind, spelling
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind
from kernelgen.frontend.python.lowering.library import RULES
from kernelgen.frontend.python.markers import prange
from kernelgen.frontend.python.operators import COMPARISONS
from kernelgen.frontend.python.signatures import Conversion

# With more operations, its callees' included, a kernel takes too long to compile.
_MOST_OPERATIONS = 1000
# What the estimate takes for a number of iterations or elements that it cannot tell before the loop.
_GUESS = "8"
_SYMBOLS: dict[object, str] = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "/"}
_SYNTAX = (intrinsics.loop_item, intrinsics.unpack, intrinsics.throw, intrinsics.not_none)
# On real scalars these have one right result, whichever compiler or schedule computes it.
_EXACT = (
    operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.neg,
    operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv, operator.imod, operator.not_,
    operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, operator.invert,
    operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift,
    *COMPARISONS, operator.getitem, operator.setitem,
    abs, bool, float, int, iter, len, max, min, range, math.floor, math.sqrt, np.abs, np.floor, np.sqrt,
)  # fmt: skip
_FREE = (Primitive.CONSTANT, Primitive.PART, Primitive.SHAPE, Primitive.COMPOSE)
_BOUNDS = ("kg_start", "kg_stop")


class Quantity(NamedTuple):
    """An integer from before the loop, or one extent of an array from there."""

    name: str
    axis: int | None = None


@dataclass(frozen=True)
class Region:
    body: LoopBody
    # The loop as a function. It takes the `inputs`, then the range's start and stop, and returns the `outputs`.
    definition: ast.FunctionDef
    inputs: list[str]
    outputs: list[GraphOp]
    # The number of innermost iterations and array elements: a formula for `str.format`, in floats, and its fields.
    work: str
    quantities: list[Quantity]
    # Whether a kernel gives the very bits that the host code does, so that it may take over at any time.
    is_exact: bool


class _Estimate:
    def __init__(self, body: LoopBody) -> None:
        self.body, self.function = body, body.function
        self.quantities: list[Quantity] = []

    def _field(self, quantity: Quantity) -> str:
        if quantity not in self.quantities:
            self.quantities.append(quantity)
        return f"{{{self.quantities.index(quantity)}}}"

    def _extents(self, name: str) -> list[str] | None:
        """Return estimates of an array's extents. Those of a view or a result are the last ones of its source."""
        type_, op = self.function.type_of(name), self.body.defined.get(name)
        if not isinstance(type_, ArrayKind):
            return None
        if not op:
            return [self._field(Quantity(name, axis)) for axis in range(type_.rank)]
        sources = op.args[:1] if op.kind is OpKind.PHI else op.args
        longest = max((self._extents(source) or [] for source in sources), key=len, default=[])
        return ([_GUESS] * type_.rank + longest)[len(longest) :]

    def greatest(self, name: str) -> str | None:
        """Return an estimate of the greatest value of an integer, or None."""
        type_, op = self.function.type_of(name), self.body.defined.get(name)
        if (known := known_integer(type_)) is not None:
            return f"({known}.0)"
        if not is_index(type_):
            return None
        if not op:
            return self._field(Quantity(name))
        if op.kind is OpKind.COPY:
            return self.greatest(op.args[0])
        if op.detail is intrinsics.loop_item:
            return self.trips(op.args[0])
        if op.detail is len and (extents := self._extents(op.args[0])):
            return extents[0]
        if op.detail is operator.getitem and self._is(shape := self.body.origin(op.args[0]), Primitive.SHAPE):
            axis, extents = known_integer(self.function.type_of(op.args[1])), self._extents(shape.args[0])
            return extents[axis] if extents and axis is not None and -len(extents) <= axis < len(extents) else None
        if isinstance(op.detail, Hashable) and op.detail in _SYMBOLS:
            left, right = map(self.greatest, op.args)
            if op.detail is operator.sub and op.args[1] in self.body.defined and left:
                # What is subtracted may be as little as zero.
                return left
            return f"({left} {_SYMBOLS[op.detail]} {right})" if left and right else None
        return None

    def _is(self, op: GraphOp, primitive: Primitive) -> bool:
        return [case.action for case in self.function.cases.get(op, ())] == [primitive]

    def trips(self, iterable: str) -> str:
        op = self.body.origin(iterable)
        if op.detail is range or op.detail is prange:
            bounds = [self.greatest(name) for name in op.args[:2]]
            return _GUESS if None in bounds else f"fmax(fabs({bounds[0]}), fabs({bounds[-1]}))"
        return (self._extents(op.result or "") or [_GUESS])[0]

    def work(self) -> str:
        """Return the work of one iteration of the loop."""
        terms = {"1": None}
        for block in self.body.blocks:
            inner = [loop for loop in block.loops() if loop is not self.body.loop and self.body.loop.holds(loop.header)]
            trips = [self.trips(LoopBody(self.function, loop).iterable or "") for loop in inner]
            terms[" * ".join(trips) or "1"] = None
            for op in (op for op in block.ops if op in self.function.cases):
                if not all(isinstance(case.action, Primitive) for case in self.function.cases[op]):
                    extents = max((self._extents(name) or [] for name in op.args), key=len, default=[])
                    terms[" * ".join([*trips, *extents]) or "1"] = None
        return " + ".join(terms)


def _suits_a_kernel(type_: Type) -> bool:
    for part in walk(type_):
        is_struct = isinstance(part, Record) or (isinstance(part, ArrayKind) and part.type.kind == "V")
        is_mixed = isinstance(part, Union) and part.cases and not is_number(part)
        if is_struct or is_mixed or isinstance(part, (ListType, Boxed)):
            return False
    return True


def _size(function: HostFunction, ops: Sequence[GraphOp]) -> float:
    """Return the number of operations with all calls inlined, or infinity if a kernel cannot have one of them."""
    size = float(len(ops))
    for op in ops:
        if not _suits_a_kernel(function.type_of(op.result or "")):
            return float("inf")
        callees = [callee for callee in function.callees([op]) if not callee.is_library]
        for callee in callees[:1]:
            if callee.is_recursive or not all(loop.is_counted for loop in loops_of(callee)):
                return float("inf")
            size += _size(callee, [each for _, each in callee.graph.all_ops()])
        is_syntax = op not in function.cases or op.detail in _SYNTAX
        is_known = isinstance(op.detail, Conversion) or (isinstance(op.detail, Hashable) and op.detail in RULES)
        is_free = all(case.action in (Primitive.CONSTANT, Primitive.PART) for case in function.cases.get(op, ()))
        if not (callees or is_syntax or is_known or is_free):
            return float("inf")
    return size


def _is_exact(function: HostFunction, ops: Sequence[GraphOp]) -> bool:
    """Return whether a kernel rounds these operations alike: it regroups no sum, and calls no other math library."""
    for op in (op for op in ops if op in function.cases):
        parts = [part for name in (*op.args, op.result or "") for part in walk(function.type_of(name))]
        is_complex = any(isinstance(part, (NumberKind, ArrayKind)) and part.type.kind == "c" for part in parts)
        if is_complex or op.detail is prange or (op.options and op.options.fastmath):
            return False
        if callees := [callee for callee in function.callees([op]) if not callee.is_library]:
            if not all(_is_exact(callee, [each for _, each in callee.graph.all_ops()]) for callee in callees):
                return False
            continue
        is_square = op.detail is operator.pow and known_integer(function.type_of(op.args[1])) == 2
        is_listed = any(op.detail is each for each in (*_EXACT, *_SYNTAX)) or isinstance(op.detail, Conversion)
        is_free = all(case.action in _FREE for case in function.cases[op])
        if not (is_square or is_listed or is_free):
            return False
    return True


def _definition(
    statement: ast.For, source: GraphOp, bounds: Composite, inputs: list[str], outputs: list[str]
) -> ast.FunctionDef:
    known = [known_integer(item) for item in bounds.items]
    operands: list[ast.expr] = [
        ast.Name(_BOUNDS[k], ast.Load()) if value is None else ast.Constant(value) for k, value in enumerate(known)
    ]
    iterable = ast.copy_location(ast.Call(ast.Constant(source.detail), operands, []), statement.iter)
    loop = ast.copy_location(ast.For(statement.target, iterable, statement.body, []), statement)
    result = ast.Return(ast.Tuple([ast.Name(name, ast.Load()) for name in outputs], ast.Load()))
    parameters = ast.arguments([], [ast.arg(name) for name in (*inputs, *_BOUNDS)], None, [], [], None, [])
    definition = ast.FunctionDef(name="loop", args=parameters, body=[loop, result], decorator_list=[])
    return ast.fix_missing_locations(ast.copy_location(definition, statement))


def find_region(body: LoopBody) -> Region | None:
    """Return a loop as a region, or None if it cannot be one. The function's liveness must be known."""
    function, loop, header = body.function, body.loop, body.loop.header
    if function.is_library or not (loop.statement and body.iterable) or body.is_left_early:
        return None
    source, bounds = body.origin(body.iterable), function.type_of(body.iterable)
    is_range = source.detail is range or source.detail is prange
    if not (is_range and isinstance(bounds, Composite) and known_integer(bounds.items[2])):
        return None
    is_counted = all(block.loop and block.loop.is_counted for block in body.blocks)
    if not is_counted or _size(function, body.ops) > _MOST_OPERATIONS:
        return None

    inputs = [name for name in (*body.inputs, *map(body.first_value, header.phis)) if name != body.iterable]
    inputs = list(dict.fromkeys(inputs))
    after = header.successors[1]
    live_after = function.graph.live_in[after].union(*(phi.args for phi in after.phis))
    outputs = [phi for phi in header.phis if phi.result in live_after]
    for name in inputs:
        type_ = function.type_of(name)
        is_nested_function = isinstance(type_, ObjectKind) and isinstance(type_.value, Callee)
        is_variable = spelling(name) and "@" not in name
        if not is_variable or is_nested_function or type_ == NEVER or not _suits_a_kernel(type_):
            return None

    names = [spelling(name) for name in inputs], [spelling(phi.result or "") for phi in outputs]
    estimate = _Estimate(body)
    work = estimate.work()
    definition = _definition(loop.statement, source, bounds, *names)
    is_exact = source.detail is range and _is_exact(function, body.ops)
    return Region(body, definition, inputs, outputs, work, estimate.quantities, is_exact)
