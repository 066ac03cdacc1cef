"""The elemental intrinsic functions, on scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import Arithmetic, call, choice, require
from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.syntax import Category
from kernelgen.frontend.fortran.values import DOUBLE, LOGICAL, Type, Value, literal, scalar
from kernelgen.ir.expr import Expr, Negative, TypeCast
from kernelgen.ir.numtype import NumType

_INTEGER, _REAL, _COMPLEX = Category.INTEGER, Category.REAL, Category.COMPLEX
_ORDERED, _NUMBERS = (_INTEGER, _REAL), (_INTEGER, _REAL, _COMPLEX)


@dataclass(frozen=True)
class Elemental:
    """`function` takes an `Arithmetic` and the arguments, of which `keywords` names those that may be there."""

    function: Callable[..., Value]
    keywords: tuple[str, ...]
    # For the first argument.
    categories: tuple[Category, ...]
    least: int


ELEMENTALS: dict[str, Elemental] = {}


def _register(names: str, keywords: str, categories: tuple[Category, ...], function: Callable[..., Value]) -> None:
    """Enter a function under its generic name and its specific ones. A keyword with `?` behind it is optional."""
    words = keywords.split()
    least = sum(not each.endswith("?") for each in words)
    entry = Elemental(function, tuple(each.rstrip("?") for each in words), categories, least)
    ELEMENTALS.update(dict.fromkeys(names.split(), entry))


def kind_from(kind: Value | None, default: int) -> int:
    return default if kind is None else int(folded(kind.expr))


def _library(name: str, arithmetic: Arithmetic, *arguments: Value) -> Value:
    operands = arithmetic.alike(*arguments)
    return scalar(operands[0].type, call(name, *(each.expr for each in operands)))


def _abs(arithmetic: Arithmetic, a: Value) -> Value:
    if arithmetic.is_index(a):
        return (
            a
            if arithmetic.writer.knows(a.expr, ">=", 0)
            else arithmetic.integer(a.type, p.Max((a.expr, Negative(a.expr))))
        )
    return scalar(Type(_REAL, a.type.kind) if a.type.is_floating else a.type, call("abs", a.expr))


def _sign(arithmetic: Arithmetic, a: Value, b: Value) -> Value:
    if a.type.is_floating:
        return _library("copysign", arithmetic, a, arithmetic.convert(b, a.type))
    size = _abs(arithmetic, a).expr
    return arithmetic.integer(a.type, p.If(p.Comparison(b.expr, ">=", 0), size, Negative(size)))


def _extreme(node: type[p.Min | p.Max], arithmetic: Arithmetic, *arguments: Value) -> Value:
    operands = arithmetic.alike(*arguments)
    require(operands[0], node.__name__.lower(), *_ORDERED)
    return arithmetic.integer(operands[0].type, node(tuple(each.expr for each in operands)))


def _dim(arithmetic: Arithmetic, x: Value, y: Value) -> Value:
    gap = arithmetic.operation("-", x, y)
    return _extreme(p.Max, arithmetic, gap, scalar(gap.type, literal(0, gap.type)))


def _real(arithmetic: Arithmetic, a: Value, kind: Value | None = None) -> Value:
    return arithmetic.convert(a, Type(_REAL, kind_from(kind, a.type.kind if a.type.category is _COMPLEX else 4)))


def _rounded(name: str, category: Category, arithmetic: Arithmetic, a: Value, kind: Value | None = None) -> Value:
    target = Type(category, kind_from(kind, a.type.kind if category is _REAL else 4))
    return arithmetic.convert(scalar(a.type, call(name, a.expr)) if name else a, target)


def complex_of(arithmetic: Arithmetic, x: Value, y: Value | None = None, kind: Value | None = None) -> Value:
    target = Type(_COMPLEX, kind_from(kind, 4))
    if y is None:
        return arithmetic.convert(x, target)
    parts = (TypeCast(target.computed, arithmetic.convert(each, Type(_REAL, target.kind)).expr) for each in (x, y))
    return scalar(target, call("from_parts", *parts))


def _merge(arithmetic: Arithmetic, tsource: Value, fsource: Value, mask: Value) -> Value:
    require(mask, "the mask of merge", Category.LOGICAL)
    return arithmetic.integer(
        tsource.type, choice(mask.expr, tsource.expr, arithmetic.convert(fsource, tsource.type).expr)
    )


def _bitwise(
    node: type[p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor], arithmetic: Arithmetic, i: Value, j: Value
) -> Value:
    require(j, "a bitwise function", _INTEGER)
    left, right = arithmetic.alike(i, j)
    return scalar(left.type, node((arithmetic.wrapping(left), arithmetic.wrapping(right))))


def _shifted(
    node: type[p.LeftShift | p.RightShift], is_signed: bool, arithmetic: Arithmetic, i: Value, by: Value
) -> Value:
    require(by, "a shift", _INTEGER)
    working = i.type.computed if is_signed else NumType(np.dtype(f"u{i.type.kind}"))
    bits: Expr = node(TypeCast(working, arithmetic.wrapping(i)), TypeCast(working, arithmetic.wrapping(by)))
    return scalar(i.type, TypeCast(i.type.computed, bits))


def _ishft(arithmetic: Arithmetic, i: Value, shift: Value) -> Value:
    left = _shifted(p.LeftShift, False, arithmetic, i, shift)
    right = _shifted(p.RightShift, False, arithmetic, i, arithmetic.operation("-", shift))
    return _merge(arithmetic, left, right, arithmetic.operation(">=", shift, scalar(shift.type, 0)))


def _bit(arithmetic: Arithmetic, i: Value, position: Value) -> Value:
    return _shifted(p.LeftShift, False, arithmetic, scalar(i.type, 1), position)


def _not(arithmetic: Arithmetic, i: Value) -> Value:
    return scalar(i.type, p.BitwiseNot(arithmetic.wrapping(i)))


def _btest(arithmetic: Arithmetic, i: Value, pos: Value) -> Value:
    return scalar(LOGICAL, p.Comparison(_bitwise(p.BitwiseAnd, arithmetic, i, _bit(arithmetic, i, pos)).expr, "!=", 0))


_partial = functools.partial
for _name in ("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _register(f"{_name} d{_name} c{_name} z{_name} cd{_name}", "x", (_REAL, _COMPLEX), _partial(_library, _name))
for _name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "log10", "erf", "erfc"):
    _register(f"{_name} d{_name}", "x", (_REAL,), _partial(_library, _name))
_register("alog", "x", (_REAL,), _partial(_library, "log"))
_register("alog10", "x", (_REAL,), _partial(_library, "log10"))
_register("gamma dgamma", "x", (_REAL,), _partial(_library, "tgamma"))
_register("log_gamma", "x", (_REAL,), _partial(_library, "lgamma"))
_register("atan2 datan2", "y x", (_REAL,), _partial(_library, "atan2"))
_register("hypot", "x y", (_REAL,), _partial(_library, "hypot"))
_register("abs dabs iabs cabs zabs cdabs", "a", _NUMBERS, _abs)
_register("sign dsign isign", "a b", _ORDERED, _sign)
_register("dim ddim idim", "x y", _ORDERED, _dim)
_register("mod amod dmod", "a p", _ORDERED, lambda arithmetic, a, b: arithmetic.mod(*arithmetic.alike(a, b)))
_register("modulo", "a p", _ORDERED, lambda arithmetic, a, b: arithmetic.modulo(*arithmetic.alike(a, b)))
_MANY = "a1 a2 " + " ".join(f"a{k}?" for k in range(3, 64))
_register("min min0 amin1 dmin1", _MANY, _ORDERED, _partial(_extreme, p.Min))
_register("max max0 amax1 dmax1", _MANY, _ORDERED, _partial(_extreme, p.Max))

_register("real float sngl", "a kind?", _NUMBERS, _real)
_register("dble dfloat dreal", "a", _NUMBERS, lambda arithmetic, a: arithmetic.convert(a, DOUBLE))
_register(
    "dprod", "x y", (_REAL,), lambda arithmetic, x, y: arithmetic.operation("*", arithmetic.convert(x, DOUBLE), y)
)
_register("int ifix idint", "a kind?", _NUMBERS, _partial(_rounded, "", _INTEGER))
_register("nint idnint", "a kind?", (_REAL,), _partial(_rounded, "round", _INTEGER))
_register("floor", "a kind?", (_REAL,), _partial(_rounded, "floor", _INTEGER))
_register("ceiling", "a kind?", (_REAL,), _partial(_rounded, "ceil", _INTEGER))
_register("aint dint", "a kind?", (_REAL,), _partial(_rounded, "trunc", _REAL))
_register("anint dnint", "a kind?", (_REAL,), _partial(_rounded, "round", _REAL))
_register("logical", "l kind?", (Category.LOGICAL,), lambda _, value, kind=None: value)
_register("cmplx", "x y? kind?", _NUMBERS, complex_of)
_register("dcmplx", "x y?", _NUMBERS, lambda arithmetic, x, y=None: complex_of(arithmetic, x, y, scalar(x.type, 8)))
_register("aimag dimag imag", "z", (_COMPLEX,), lambda _, z: scalar(Type(_REAL, z.type.kind), call("imag", z.expr)))
_register("conjg dconjg", "z", (_COMPLEX,), _partial(_library, "conj"))
_register("merge", "tsource fsource mask", tuple(Category), _merge)
_register("isnan ieee_is_nan", "x", (_REAL,), lambda _, x: scalar(LOGICAL, call("isnan", x.expr)))
_register("ieee_is_finite", "x", (_REAL,), lambda _, x: scalar(LOGICAL, call("isfinite", x.expr)))

_register("iand", "i j", (_INTEGER,), _partial(_bitwise, p.BitwiseAnd))
_register("ior", "i j", (_INTEGER,), _partial(_bitwise, p.BitwiseOr))
_register("ieor", "i j", (_INTEGER,), _partial(_bitwise, p.BitwiseXor))
_register("not", "i", (_INTEGER,), _not)
_register("ishft", "i shift", (_INTEGER,), _ishft)
_register("shiftl", "i shift", (_INTEGER,), _partial(_shifted, p.LeftShift, False))
_register("shiftr", "i shift", (_INTEGER,), _partial(_shifted, p.RightShift, False))
_register("shifta", "i shift", (_INTEGER,), _partial(_shifted, p.RightShift, True))
_register("btest", "i pos", (_INTEGER,), _btest)
_register("ibset", "i pos", (_INTEGER,), lambda a, i, pos: _bitwise(p.BitwiseOr, a, i, _bit(a, i, pos)))
_register("ibclr", "i pos", (_INTEGER,), lambda a, i, pos: _bitwise(p.BitwiseAnd, a, i, _not(a, _bit(a, i, pos))))
