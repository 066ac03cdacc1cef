"""Rewrite complex arithmetic as arithmetic on the real and imaginary parts, which vectors hold apart.

The formulas are those of `target/complex_bodies.py`, so they round alike.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelgen.codegen.checks import BLANK
from kernelgen.codegen.nodes import (
    BOOL,
    SHORT_CIRCUIT,
    Assign,
    Atomic,
    CompoundStatement,
    Const,
    DType,
    For,
    If,
    Let,
    Load,
    Op,
    Statement,
    Value,
    Var,
    const,
    operands,
    statements_in,
    subvalues,
    values_in,
)
from kernelgen.codegen.values import convert
from kernelgen.ir.primitives import TERM_PRODUCT

# The `fields` of the loads of a complex element's parts.
PARTS = ("re", "im")
SPLIT_OPERATIONS = frozenset(
    [
        "+",
        "minus",
        "*",
        TERM_PRODUCT,
        "/",
        "python_div",
        "neg",
        "conj",
        "real",
        "imag",
        "abs",
        "==",
        "!=",
        "cast",
        "select",
        "from_parts",
        "power2",
        "power3",
        "power4",
        "exp",
    ]
) | {BLANK}


class Parts(NamedTuple):
    re: Value
    im: Value


def _real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def parts_of(variable: Var) -> tuple[Var, Var]:
    """Return the variables that take the place of a complex one."""
    re, im = (Var(f"{variable.name}'{part}", _real_dtype(variable.dtype)) for part in PARTS)
    return re, im


def joined(parts: Parts, dtype: DType) -> Value:
    return Op("from_parts", tuple(convert(part, dtype) for part in parts), dtype)


def complex_obstacle(loop: For, private: Set[str]) -> str | None:
    """Return the reason why a loop's complex numbers cannot be split, if there is one."""
    for value in values_in(loop.body):
        is_complex = isinstance(value, Op) and any(arg.dtype.kind == "c" for arg in value.args)
        if isinstance(value, Op) and is_complex and value.name not in SPLIT_OPERATIONS:
            return f"it has {value.name} of complex numbers"
    for statement in statements_in(loop.body):
        if isinstance(statement, (Assign, Atomic)) and statement.target.dtype.kind == "c":
            target = statement.target
            is_shared = (
                target.name not in private if isinstance(target, Var) else target.buffer.name in loop.accumulators
            )
            if is_shared or isinstance(statement, Atomic):
                return "its iterations update one complex number"
    return None


def _op(name: str, *args: Value) -> Op:
    return Op(name, args, args[0].dtype)


def _minus(value: Value) -> Op:
    return _op("minus", value)


def _test(relation: str, left: Value, right: Value | float) -> Op:
    return Op(relation, (left, const(right, left.dtype) if isinstance(right, (int, float)) else right), BOOL)


def _select(test: Value, then: Value, otherwise: Value) -> Op:
    return Op("select", (test, then, otherwise), then.dtype)


class _Splitter:
    """`private` names the complex variables that become two. With `may_regroup`, a product's terms join a sum."""

    def __init__(self, private: Set[str], may_regroup: bool) -> None:
        self.private, self.may_regroup = private, may_regroup
        self.numbers = itertools.count()
        # The block that is being written.
        self.lines: list[Statement] = []

    def collected(self, write: Callable[[], object]) -> tuple[Statement, ...]:
        """Return the statements that a function writes, in place of adding them to the block."""
        outer, self.lines = self.lines, []
        write()
        written, self.lines = self.lines, outer
        return tuple(written)

    def named(self, value: Value) -> Var:
        variable = Var(f"part'{next(self.numbers)}", value.dtype)
        self.lines.append(Let(variable, value))
        return variable

    def atoms(self, parts: Parts) -> Parts:
        return Parts(*(part if isinstance(part, (Var, Const)) else self.named(part) for part in parts))

    def reusable(self, value: Value) -> Parts:
        return self.atoms(self.parts(value))

    def assign(self, targets: Iterable[Var], values: Iterable[Value]) -> None:
        self.lines += map(Assign, targets, values)

    def choice(self, test: Value, *arms: Callable[[], tuple[Value, ...]]) -> tuple[Value, ...]:
        """Return the values of the first arm where a test holds, and else of the second. Only that arm is evaluated."""
        results: list[tuple[Value, ...]] = []
        then, otherwise = (self.collected(lambda arm=arm: results.append(arm())) for arm in arms)  # type: ignore[misc]
        if not (then or otherwise):
            shared = self.named(test) if len(results[0]) > 1 else test
            return tuple(_select(shared, *pair) for pair in zip(*results, strict=True))
        chosen = [self.named(const(0, value.dtype)) for value in results[0]]
        first, second = (tuple(map(Assign, chosen, values)) for values in results)
        self.lines.append(If(test, then + first, otherwise + second))
        return tuple(chosen)

    def real(self, value: Value) -> Value:
        """Rewrite a value that is not complex itself."""
        if isinstance(value, Load):
            return replace(value, index=tuple(map(self.real, value.index)))
        if not isinstance(value, Op) or not any(part.dtype.kind == "c" for part in subvalues(value)):
            return value
        name, args = value.name, value.args
        if name in SHORT_CIRCUIT:
            rest = Op(name, args[1:], BOOL) if len(args) > 2 else args[-1]
            arms = {"select": args[1:], "and": (rest, const(False, BOOL)), "or": (const(True, BOOL), rest)}[name]
            return self.choice(self.real(args[0]), *(functools.partial(self.alone, arm) for arm in arms))[0]
        if args[0].dtype.kind != "c":
            return replace(value, args=tuple(map(self.real, args)))
        if name in ("==", "!="):
            # Both parts are evaluated, for their checks.
            tests = map(functools.partial(_test, name), self.parts(args[0]), self.parts(args[1]))
            return Op("&" if name == "==" else "|", tuple(tests), BOOL)
        re, im = self.parts(args[0])
        return {"real": re, "imag": im, "abs": _op("hypot", re, im)}[name]

    def alone(self, value: Value) -> tuple[Value]:
        return (self.real(value),)

    def elements(self, load: Load) -> tuple[Load, Load]:
        """Return the accesses to the parts of an element."""
        index = tuple(self.named(self.real(axis)) if isinstance(axis, (Op, Load)) else axis for axis in load.index)
        re, im = (replace(load, index=index, dtype=_real_dtype(load.dtype), fields=(part,)) for part in PARTS)
        return re, im

    def parts(self, value: Value) -> Parts:
        real = _real_dtype(value.dtype)
        match value:
            case Const(text):
                return Parts(const(complex(text).real, real), const(complex(text).imag, real))
            case Var(name) if name in self.private:
                return Parts(*parts_of(value))
            case Var():
                return Parts(Op("real", (value,), real), Op("imag", (value,), real))
            case Load():
                return Parts(*self.elements(value))
            case Op("cast" | "blank", (source,)) if source.dtype.kind != "c":
                return Parts(self.named(convert(self.real(source), real)), const(0, real))
            case Op("cast", (source,)):
                return Parts(*(convert(part, real) for part in self.parts(source)))
            case Op("select", (test, *arms)):
                return Parts(*self.choice(self.real(test), *(functools.partial(self.parts, arm) for arm in arms)))
            case Op("from_parts", args):
                return Parts(*(self.parts(arg).re for arg in args))
            case Op("neg" | "conj" as name, (operand,)):
                re, im = self.parts(operand)
                return Parts(_op("neg", re) if name == "neg" else re, _op("neg", im))
            case Op("+", terms):
                return self.total(terms)
            case Op("*", factors):
                return functools.reduce(self.product, map(self.reusable, factors))
            case Op(name, (a, b)) if name == TERM_PRODUCT:
                return self.product(self.reusable(a), self.reusable(b), name)
            case Op("/" | "python_div" as name, (a, b)):
                return self.quotient(self.reusable(a), self.reusable(b), by_reciprocal=name == "/")
            case Op("exp", (operand,)):
                return self.exp(*self.reusable(operand))
        assert isinstance(value, Op) and value.name.startswith("power")
        base = self.reusable(value.args[0])
        square = self.product(base, base)
        return square if value.name == "power2" else self.product(square, base if value.name == "power3" else square)

    def total(self, terms: Iterable[Value]) -> Parts:
        sums: tuple[list[Value], list[Value]] = [], []
        for term in terms:
            is_subtracted = isinstance(term, Op) and term.name == "minus"
            for found, part in zip(sums, self.parts(operands(term)[0] if is_subtracted else term), strict=True):
                is_sum = isinstance(part, Op) and part.name == "+"
                is_spread = is_sum and (self.may_regroup or (isinstance(term, Op) and term.name == TERM_PRODUCT))
                for addend in operands(part) if is_spread else (part,):
                    is_negated = isinstance(addend, Op) and addend.name == "minus"
                    found.append(operands(addend)[0] if is_negated else addend)
                    found[-1] = _minus(found[-1]) if is_negated != is_subtracted else found[-1]
        return Parts(*(_op("+", *found) for found in sums))

    def product(self, left: Parts, right: Parts, times: str = "*") -> Parts:
        (a, b), (c, d) = self.atoms(left), self.atoms(right)
        return Parts(_op("+", _op(times, a, c), _minus(_op(times, b, d))), _op("+", _op(times, a, d), _op(times, b, c)))

    def quotient(self, a: Parts, b: Parts, by_reciprocal: bool) -> Parts:
        """Divide by Smith's method. The roles of the divisor's parts depend on which is the larger."""
        is_wide = self.named(_test(">=", _op("fabs", b.re), _op("fabs", b.im)))
        large, small = self.named(_select(is_wide, *b)), self.named(_select(is_wide, b.im, b.re))
        ratio = self.named(_op("/", small, large))
        size = _op("+", large, _op("*", small, ratio))
        factor = self.named(_op("/", const(1, size.dtype), size) if by_reciprocal else size)
        re, im = (self.named(_op("*", part, ratio)) for part in a)
        numerators = (
            _select(is_wide, _op("+", a.re, im), _op("+", re, a.im)),
            _select(is_wide, _op("+", a.im, _minus(re)), _op("+", im, _minus(a.re))),
        )
        results = [self.named(_op("*" if by_reciprocal else "/", part, factor)) for part in numerators]
        by_zero = self.collected(lambda: self.assign(results, (_op("/", part, _op("fabs", b.re)) for part in a)))
        self.lines.append(If(Op("&", (_test("==", b.re, 0), _test("==", b.im, 0)), BOOL), by_zero))
        return Parts(*results)

    def exp(self, x: Value, y: Value) -> Parts:
        real = x.dtype
        size, cosine, sine = self.named(_op("exp", x)), self.named(_op("cos", y)), self.named(_op("sin", y))
        results = [self.named(_op("*", size, cosine)), self.named(_select(_test("==", y, 0), y, _op("*", size, sine)))]

        def large_or_infinite() -> None:
            # The exponential comes in four factors, since it may overflow alone.
            root = self.named(_op("exp", _op("/", x, const(4, real))))
            is_large, zero = _test(">", x, 0), const(0, real)
            scaled = (_op("*", turn, root, root, root, root) for turn in (cosine, sine))
            limits = (_select(is_large, x, zero), _select(is_large, sine, _op("copysign", zero, y)))
            has_no_angle = Op("&", (_test("==", _op("fabs", x), math.inf), _test("!=", sine, sine)), BOOL)
            self.assign(results, map(functools.partial(_select, self.named(has_no_angle)), limits, scaled))

        is_extreme = Op("|", (_test(">", x, 88 if real.itemsize == 4 else 709), _test("==", x, -math.inf)), BOOL)
        self.lines.append(If(Op("&", (is_extreme, _test("!=", y, 0)), BOOL), self.collected(large_or_infinite)))
        return Parts(*results)

    def block(self, body: Iterable[Statement]) -> tuple[Statement, ...]:
        def add_all() -> None:
            for statement in body:
                self.statement(statement)

        return self.collected(add_all)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Let(target, value) if target.dtype.kind == "c":
                self.lines += [*map(Let, parts_of(target), self.parts(value))]
                return
            case Assign(target, value) if target.dtype.kind == "c":
                # Both parts are computed before one is stored.
                values = [self.named(part) for part in self.parts(value)]
                places = parts_of(target) if isinstance(target, Var) else self.elements(target)
                self.lines += map(Assign, places, values)
                return
            case Assign(target, value) | Let(target, value) | Atomic(target, _, value):
                statement = replace(statement, value=self.real(value), target=self.real(target))  # type: ignore[arg-type]
            case If(test, then, otherwise):
                statement = If(self.real(test), self.block(then), self.block(otherwise))
            case For() | CompoundStatement():
                statement = replace(statement, body=self.block(statement.body))
        self.lines.append(statement)


def with_split_complex_numbers(loop: For, private: Set[str], may_regroup: bool) -> For:
    """Split the complex numbers in a loop for which `complex_obstacle` finds nothing."""
    if not any(value.dtype.kind == "c" for value in values_in(loop.body)):
        return loop
    return replace(loop, body=_Splitter(private, may_regroup).block(loop.body))
