"""Compute wide integers in a narrower type where their ranges allow it, so that a vector holds more of them.

Python's ints have 64 bits here, but the sum of nine `int(image[i, j])` of bytes fits 16.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelgen.codegen.checks import FAILS, INDEX_CHECKS, has_checks
from kernelgen.codegen.nodes import (
    BOOL,
    Assign,
    Atomic,
    Const,
    DType,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    map_statements,
    own_values,
    statements_in,
)
from kernelgen.codegen.values import convert
from kernelgen.codegen.vectors.divergence import Divergence
from kernelgen.ir.linear import COMPARISONS

_EXACT_OPERATIONS = ("+", "minus", "neg", "*", "min", "max", "abs", "&", "|", "^", "//", "%", "shift>>", "shift<<")


class Range(NamedTuple):
    low: int
    high: int

    @staticmethod
    def of(dtype: DType) -> Range:
        return Range(0, 1) if dtype == BOOL else Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    @staticmethod
    def around(numbers: Iterable[int]) -> Range:
        numbers = list(numbers)
        return Range(min(numbers), max(numbers))

    def fits(self, dtype: DType) -> bool:
        limits = Range.of(dtype)
        return limits.low <= self.low and self.high <= limits.high


def _result_range(name: str, args: Sequence[Range]) -> Range | None:
    """Return the range of an operation's exact result, if it has a simple one."""
    first, last = args[0], args[-1]
    match name:
        case "+":
            return Range(*map(sum, zip(*args, strict=True)))
        case "minus" | "neg":
            return Range(-first.high, -first.low)
        case "*":
            return functools.reduce(lambda a, b: Range.around(map(math.prod, itertools.product(a, b))), args)
        case "min" | "max":
            return Range(*map(min if name == "min" else max, zip(*args, strict=True)))
        case "abs":
            return Range(0, max(-first.low, first.high))
        case "&" if any(arg.low >= 0 for arg in args):
            return Range(0, min(arg.high for arg in args if arg.low >= 0))
        case "|" | "^" if all(arg.low >= 0 for arg in args):
            return Range(0, 2 ** max(arg.high for arg in args).bit_length() - 1)
        case "//" if last.low > 0:
            return Range.around(a // b for a in first for b in last)
        case "%" if last.low > 0:
            return Range(0, last.high - 1)
        case "shift>>" | "shift<<" if last.low == last.high:
            return Range(*(a >> last.low if name == "shift>>" else a << last.low for a in first))
    return None


class _TooWide(Exception):
    pass


class _Narrower:
    """Rewrites a body so that no vector has elements wider than `dtype`, or raises _TooWide."""

    def __init__(self, loop: For, divergence: Divergence, dtype: DType, sums: Set[str]) -> None:
        self.divergence, self.dtype, self.sums = divergence, dtype, sums
        # Variables in different blocks may share a name, as those of `evaluated` do, and differ in type.
        self.assigned: dict[Var, list[Value]] = {}
        for statement in statements_in(loop.body):
            if isinstance(statement, Let):
                self.assigned.setdefault(statement.target, []).append(statement.value)
            elif isinstance(statement, Assign) and isinstance(statement.target, Var):
                self.assigned.get(statement.target, []).append(statement.value)
        self._ranges: dict[Var, Range] = {}

    def range_of(self, value: Value) -> Range:
        whole = Range.of(value.dtype)
        found: Range | None = None
        match value:
            case Const(text) if value.dtype != BOOL:
                found = Range(int(text), int(text))
            case Index(int(number)):
                found = Range(number, number)
            case Var() if value in self.assigned:
                if value not in self._ranges:
                    # A variable that depends on itself may have any value.
                    self._ranges[value] = whole
                    self._ranges[value] = Range.around(n for each in self.assigned[value] for n in self.range_of(each))
                found = self._ranges[value]
            case Op("cast", (source,)) if source.dtype.kind in "biu":
                found = self.range_of(source)
            case Op("select", (_, *arms)):
                found = Range.around(number for arm in arms for number in self.range_of(arm))
            case Op(name, args) if name in _EXACT_OPERATIONS and value.dtype != BOOL:
                found = _result_range(name, [self.range_of(arg) for arg in args])
        return found if found and found.fits(value.dtype) else whole

    def is_wide(self, value: Value) -> bool:
        return value.dtype.itemsize > self.dtype.itemsize

    def operand(self, value: Value) -> Value:
        """Return a value that is computed on in vectors, in the narrow type if its own is wider."""
        if not self.is_wide(value):
            return self.within(value)
        if value.dtype.kind not in "iu" or not self.range_of(value).fits(self.dtype):
            raise _TooWide
        match value:
            case Const(text):
                return Const(text, self.dtype)
            case _ if not self.divergence.differs(value):
                return convert(value, self.dtype)
            case Var(name):
                return Var(name, self.dtype)
            case Op("cast", (source,)):
                return convert(self.operand(source), self.dtype)
            case Op("select", (test, *arms)):
                return Op("select", (self.within(test), *map(self.operand, arms)), self.dtype)
            case Op("shift>>" | "shift<<", (_, count)) if self.range_of(count).high >= 8 * self.dtype.itemsize:
                raise _TooWide
            case Op(name, args) if name in _EXACT_OPERATIONS:
                return Op(name, tuple(map(self.operand, args)), self.dtype)
        raise _TooWide

    def index(self, axis: Value) -> Value:
        if self.divergence.step_of(axis) is not None:
            return axis
        if isinstance(axis, Op) and axis.name in INDEX_CHECKS and self.is_wide(axis):
            raise _TooWide
        return self.operand(axis)

    def within(self, value: Value) -> Value:
        """Narrow the operands of a value whose own type is narrow enough."""
        if not self.divergence.differs(value) or isinstance(value, (Index, Var)):
            return value
        if isinstance(value, Load):
            return replace(value, index=tuple(map(self.index, value.index)))
        assert isinstance(value, Op)
        if value.name == "cast":
            return convert(self.operand(value.args[0]), value.dtype)
        if value.name in (*INDEX_CHECKS, FAILS):
            return replace(value, args=(self.operand(value.args[0]), *value.args[1:]))
        if value.name in COMPARISONS and value.args[0].dtype.kind in "iu" and value.name not in ("==", "!="):
            # As in a test for overflow, which the ranges rule out.
            corners = itertools.product(*map(self.range_of, value.args))
            if len(outcomes := {COMPARISONS[value.name](*corner) for corner in corners}) == 1 and not has_checks(value):
                return Const(str(outcomes.pop()), BOOL)
        return replace(value, args=tuple(map(self.operand, value.args)))

    def statement(self, statement: Statement) -> Iterable[Statement]:
        match statement:
            case If(test):
                return [replace(statement, condition=self.within(test))]
            case For() if self.divergence.differs(*own_values(statement)):
                raise _TooWide
            case Assign(Var(name) as total, Op(args=(_, term))) if name in self.sums:
                narrow = self.operand(term.args[0] if isinstance(term, Op) and term.name == "cast" else term)
                return [Assign(total, Op("+", (total, convert(narrow, total.dtype)), total.dtype))]
            case Let(Var(name) as target, value) | Assign(Var(name) as target, value) if target in self.assigned:
                if name in self.divergence.varying:
                    narrow = self.operand(target)
                    assert isinstance(narrow, Var)
                    return [replace(statement, target=narrow, value=self.operand(value))]
            case Assign(target, value) | Atomic(target, _, value):
                if self.is_wide(target) or self.is_wide(value):
                    raise _TooWide
                place = self.within(target)
                assert isinstance(place, (Var, Load))
                return [replace(statement, target=place, value=self.within(value))]  # type: ignore[arg-type]
        return [statement]


def narrowed(loop: For, divergence: Divergence, widest: int, sums: Set[str]) -> For:
    """Return a loop with the narrowest vector elements that do, if those are under `widest` bytes.

    `sums` names the accumulators that are only added to. They keep their types.
    """
    for size in (size for size in (1, 2, 4) if size < widest):
        try:
            narrower = _Narrower(loop, divergence, np.dtype(f"i{size}"), sums)
            return replace(loop, body=map_statements(loop.body, narrower.statement))
        except _TooWide:
            continue
    return loop
