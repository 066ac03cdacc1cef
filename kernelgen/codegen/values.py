"""Lower expressions to typed values, with NumPy's rules for types and with every conversion explicit."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.types import (
    TypeMismatch,
    component,
    dot_product,
    operands_of,
    result_type,
    type_of,
    working_type,
)
from kernelgen.codegen.checks import index_check, value_check
from kernelgen.codegen.nodes import BOOL, INT64, Const, DType, Index, Load, Op, Value, Var, condition, const
from kernelgen.ir.expr import (
    Anything,
    Checked,
    Datum,
    Expr,
    InBounds,
    Invocation,
    Literal,
    Minus,
    Negative,
    TypeCast,
    Widened,
    map_children,
    parts,
)
from kernelgen.ir.functions import DOT
from kernelgen.ir.linear import COMPARISONS, has_huge_coefficient, simplify, terms
from kernelgen.ir.numtype import INDEX, WEAK_BOOL, WEAK_INT, NumType
from kernelgen.ir.printing import INFIX, show

# A value and the type of its expression, which also says whether it is weak, as that of a Python literal is.
Typed = tuple[Value, NumType]
OPERATOR_NAMES = {
    **{node: symbol for node, (symbol, _) in INFIX.items()},
    Negative: "neg", p.BitwiseNot: "~", p.Min: "min", p.Max: "max",
}  # fmt: skip
# What NumPy's operators mean for booleans.
_ON_BOOLEANS = {"+": "|", "*": "&", "min": "&", "max": "|", "~": "not"}
_REDUCTION_OPERATORS = {"sum": "+", "product": "*", "min": "min", "max": "max", "any": "|", "all": "&"}
_MOST_MULTIPLICATIONS = 4


def convert(value: Value, dtype: DType) -> Value:
    """Convert a value to a dtype, folding constants. Raise TypeMismatch if there is no such conversion."""
    if isinstance(value, Index) and isinstance(value.expr, int):
        return _wrapped(value.expr, dtype) if dtype.kind in "iu" else const(float(value.expr), dtype)
    if value.dtype == dtype:
        return value
    if "V" in (value.dtype.kind, dtype.kind):
        raise TypeMismatch(f"a {NumType(value.dtype)} value cannot become {NumType(dtype)}")
    if dtype == BOOL:
        return Op("!=", (value, const(0, value.dtype)), BOOL)
    if value.dtype.kind == "c" and dtype.kind != "c":
        raise TypeMismatch(f"a {value.dtype} value cannot become {dtype}; use real, imag or abs")
    if isinstance(value, Const) and dtype.kind in "fc":
        with np.errstate(over="ignore"):
            return const(Literal(value.text).value, dtype)
    return Op("cast", (value,), dtype)


def _wrapped(number: int, dtype: DType) -> Const:
    """Return an integer constant, reduced modulo the range of its dtype."""
    limits = np.iinfo(dtype)
    return Const(str((number - limits.min) % 2**limits.bits + limits.min), dtype)


def operand(typed: Typed, dtype: DType) -> Value:
    """Convert a value to the type that an operation works in. As in NumPy, an integer literal must fit."""
    value, num_type = typed
    literal = value.expr if isinstance(value, Index) and num_type == WEAK_INT and dtype.kind in "iu" else None
    if isinstance(literal, int) and not np.iinfo(dtype).min <= literal <= np.iinfo(dtype).max:
        raise TypeMismatch(f"the integer {literal} is out of bounds for {dtype}; cast the other operand")
    return convert(value, dtype)


def operation(name: str, args: Sequence[Value], dtype: DType) -> Op:
    """Return an Op on converted operands, in a cheaper form where a constant or the dtype allows one."""
    if dtype.kind == "V":
        raise TypeMismatch(f"{name} is not defined for {NumType(dtype)} here")
    if dtype.kind in "iu" and len(args) == 2 and isinstance(args[1], Const):
        # With such a constant, C's own operators give NumPy's result, and have vector forms.
        number = int(args[1].text)
        if name in ("<<", ">>") and 0 <= number < 8 * dtype.itemsize:
            return Op(f"shift{name}", tuple(args), dtype)
        if name == "//" and number > 0 and number.bit_count() == 1:
            return Op("shift>>", (args[0], const(number.bit_length() - 1, dtype)), dtype)
        if name == "%" and number > 0 and number.bit_count() == 1:
            return Op("&", (args[0], const(number - 1, dtype)), dtype)
    return Op(_ON_BOOLEANS.get(name, name) if dtype == BOOL else name, tuple(args), dtype)


def neutral(reduction: str, dtype: DType) -> Value:
    """Return the identity element of a reduction."""
    if reduction not in ("min", "max"):
        return const(reduction in ("product", "all"), dtype)
    if dtype.kind in "iu":
        return Const(str(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min), dtype)
    if dtype == BOOL:
        return const(reduction == "min", dtype)
    return const(math.inf if reduction == "min" else -math.inf, dtype)


def identity(operator: str, dtype: DType) -> Value:
    """Return the value that leaves any other as it is, when an operator such as "+" or "min" combines the two."""
    if operator == "&" and dtype != BOOL:
        return Const(str(~dtype.type(0)), dtype)
    if operator == "+" and dtype.kind in "fc":
        # A positive zero would change a negative one.
        return const(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0, dtype)
    return neutral({"*": "product", "&": "all", "min": "min", "max": "max"}.get(operator, "sum"), dtype)


def accumulate(reduction: str, accumulator: Value, value: Value) -> Value:
    """Return the accumulator of a reduction combined with one more term."""
    return operation(
        _REDUCTION_OPERATORS[reduction], (accumulator, convert(value, accumulator.dtype)), accumulator.dtype
    )


class ValueLowering:
    """Lowers the expressions of one kernel.

    `integers` are the loops and sizes. `load(name, index)` lowers an access to a variable in memory, and returns
    None for a plain scalar. `call` lowers a call of the user's C.
    """

    def __init__(
        self,
        types: Mapping[str, NumType],
        integers: frozenset[str],
        load: Callable[[str, tuple[Expr, ...]], Value | None],
        call: Callable[[Invocation], Typed],
    ) -> None:
        self.types = types
        self.integers = integers
        self.load = load
        self.call = call
        self.is_in_index = False

    def index(self, expr: Expr) -> Value:
        """Lower an index. Products of loops and sizes are exact here, since they address memory."""
        outer, self.is_in_index = self.is_in_index, True
        value, num_type = self.lower(expr)
        self.is_in_index = outer
        if num_type.kind not in "iu":
            raise TypeMismatch(f"an index must be an integer, but {show(expr)} is a {num_type}")
        return value

    def truth(self, expr: Expr) -> Value:
        """Lower an expression as a condition."""
        value, _ = self.lower(expr)
        if isinstance(value, Index) and value.dtype != BOOL:
            return condition(simplify(p.Comparison(value.expr, "!=", 0)))
        return convert(value, BOOL)

    def lower(self, expr: Expr) -> Typed:
        """Return the value of an expression, and its type."""
        match expr:
            case int():
                return Index(expr), WEAK_INT
            case p.Variable(name) if name in self.integers:
                return Index(expr), INDEX
            case Literal() | p.Variable() | p.Subscript():
                num_type = type_of(expr, self.types)
                assert num_type is not None
                if isinstance(expr, Literal):
                    return const(expr.value, num_type.dtype), num_type
                return self.load(*parts(expr)) or Var(parts(expr)[0], num_type.dtype), num_type
            case TypeCast(target, child):
                value, _ = self.lower(child)
                return value if target.is_index else convert(value, target.dtype), target
            case Checked(child, fails, fault):
                value, num_type = self.lower(child)
                return value_check(convert(value, num_type.dtype), self.truth(fails), fault), num_type
            case InBounds(child, extent, wraps, fault):
                return index_check(self.index(child), convert(self.index(extent), INT64), fault, wraps), INDEX
            case Anything():
                return Index(0), INDEX
            case Datum(child):
                value, num_type = self.lower(child)
                if num_type.kind not in "iu":
                    raise TypeMismatch(f"{show(child)} bounds a loop, so it must be an integer, not {num_type}")
                return convert(value, INT64), INDEX
            case Widened(_, child):
                num_type = type_of(expr, self.types)
                assert num_type is not None
                return convert(self.lower(child)[0], num_type.dtype), num_type
            case Invocation():
                return self.call(expr)
            case p.Call(function) if function == DOT:
                total = dot_product(expr, self.types)
                assert total is not None
                return self.lower(total)
            case p.Lookup(aggregate, str(name)):
                whole = type_of(aggregate, self.types)
                assert whole is not None
                name, num_type = whole.field(name)
                if not isinstance(aggregate, (p.Variable, p.Subscript, p.Lookup)):
                    return convert(self.lower(component(aggregate, name, self.types))[0], num_type.dtype), num_type
                load, _ = self.lower(aggregate)
                assert isinstance(load, Load)
                return replace(load, dtype=num_type.dtype, fields=(*load.fields, name)), num_type
            case p.LogicalAnd(children) | p.LogicalOr(children):
                return self._logical(expr, "and" if isinstance(expr, p.LogicalAnd) else "or", children)
            case p.LogicalNot(child):
                return self._logical(expr, "not", (child,))
            case p.Sum() | p.Product():
                return self._sum_or_product(expr)
        return self._operation(expr)

    def _operation(self, expr: Expr) -> Typed:
        """Lower an operator or a function whose operands are all converted to one working type."""
        typed = [self.lower(child) for child in operands_of(expr)]
        working = working_type(expr, [num_type for _, num_type in typed])
        result = result_type(expr, working)
        if exact := self._as_index(expr, typed, result):
            return exact, result
        if isinstance(expr, p.Comparison):
            return _comparison(expr.operator, typed, working), result
        args = [operand(item, working.dtype) for item in typed]
        if isinstance(expr, p.If):
            return Op("select", (self.truth(expr.condition), *args), working.dtype), result
        if isinstance(expr, p.Call) and expr.function == p.Variable("ldexp"):
            args[1] = _exponent(typed[1][0])
        if isinstance(expr, p.Call):
            return _call(expr.function.name, args, result.dtype), result
        if (
            isinstance(expr, p.Power)
            and isinstance(expr.exponent, int)
            and 0 < abs(expr.exponent) <= _MOST_MULTIPLICATIONS
        ):
            return _small_power(args[0], expr.exponent, working), result
        value = args[0] if len(args) > 1 else operation(OPERATOR_NAMES[type(expr)], args, working.dtype)
        for arg in args[1:]:
            value = operation(OPERATOR_NAMES[type(expr)], (value, arg), working.dtype)
        return value, result

    def _as_index(self, expr: Expr, typed: Sequence[Typed], result: NumType) -> Index | None:
        """Return an operation as an Index, if it is arithmetic on loops and sizes that cannot overflow."""
        values = [value for value, _ in typed if isinstance(value, Index) and value.dtype == INT64]
        if len(values) < len(typed) or result.kind not in "bi" or not result.weak:
            return None
        # A literal past 64 bits is left to `operand`, which refuses it.
        if any(isinstance(value.expr, int) and not -(2**63) <= value.expr < 2**63 for value in values):
            return None
        if isinstance(expr, (p.FloorDiv, p.Remainder)):
            if not isinstance(values[1].expr, int) or values[1].expr <= 0:
                return None
        elif not isinstance(expr, (p.Sum, p.Product, p.Min, p.Max, p.Comparison, Negative)):
            return None
        exprs = iter(value.expr for value in values)
        exact = simplify(
            map_children(expr, lambda child: Minus(next(exprs)) if isinstance(child, Minus) else next(exprs))
        )
        may_overflow = any(
            isinstance(term, p.Product) or (term != 1 and abs(c) > 2**16) for term, c in terms(exact).items()
        )
        if may_overflow and (not self.is_in_index or has_huge_coefficient(exact)):
            return None
        return Index(exact, result.dtype)

    def _logical(self, expr: Expr, name: str, children: Sequence[Expr]) -> Typed:
        """Lower `and`, `or` or `not`. It stays an Index if all its operands are."""
        values = tuple(map(self.truth, children))
        exprs = [value.expr for value in values if isinstance(value, Index)]
        if len(exprs) == len(values):
            return condition(simplify(map_children(expr, lambda _: exprs.pop(0)))), WEAK_BOOL
        return Op(name, values, BOOL), type_of(expr, self.types) or WEAK_BOOL

    def _sum_or_product(self, expr: p.Sum | p.Product) -> Typed:
        """Lower a sum or product from left to right. Its type may widen on the way."""
        name = OPERATOR_NAMES[type(expr)]
        # The result so far is `first` while `run` is empty, and then the operation on `run`, all in `left_type`.
        first, left_type = self.lower(expr.children[0])
        run: list[Value] = []
        for child in expr.children[1:]:
            is_subtracted = isinstance(child, Minus)
            right = self.lower(child.child if isinstance(child, Minus) else child)
            working = working_type(child if is_subtracted else expr, (left_type, right[1]))
            if not run and (exact := self._as_index(type(expr)((0, child)), ((first, left_type), right), working)):
                first, left_type = exact, working
                continue
            if not run or working.dtype != left_type.dtype:
                so_far = operation(name, run, left_type.dtype) if run else first
                run = [operand((so_far, left_type), working.dtype)]
            value = operand(right, working.dtype)
            run.append(Op("minus", (value,), working.dtype) if is_subtracted else value)
            left_type = working
        return operation(name, run, left_type.dtype) if run else first, left_type


def _integer_literal(value: Value) -> int | None:
    return value.expr if isinstance(value, Index) and isinstance(value.expr, int) else None


def _comparison(relation: str, typed: Sequence[Typed], working: NumType) -> Value:
    """Return a comparison of two values. Integers compare exactly, whatever their types."""
    values = [value for value, _ in typed]
    if any(num_type.kind in "fc" for _, num_type in typed):
        return Op(relation, tuple(convert(value, working.dtype) for value in values), BOOL)
    literals = [_integer_literal(value) for value in values]
    others = [value.dtype for value, literal in zip(values, literals, strict=True) if literal is None]
    dtype = np.result_type(np.uint8, *others) if all(d.kind != "i" for d in others) else np.result_type(*others)
    if dtype.kind == "f":
        # No integer type holds both a signed value and a uint64, so the sign is tested first.
        is_left_signed = values[0].dtype.kind == "i"
        signed = values[0] if is_left_signed else values[1]
        is_negative = Op("<", (signed, const(0, signed.dtype)), BOOL)
        if_negative = COMPARISONS[relation](-1, 0) if is_left_signed else COMPARISONS[relation](0, -1)
        unsigned = Op(relation, tuple(convert(value, np.dtype(np.uint64)) for value in values), BOOL)
        return Op("select", (is_negative, const(if_negative, BOOL), unsigned), BOOL)
    if any(literal is not None and not np.iinfo(dtype).min <= literal <= np.iinfo(dtype).max for literal in literals):
        # All values of the type lie on one side of such a literal, so 0 can stand for them.
        return const(COMPARISONS[relation](*(literal or 0 for literal in literals)), BOOL)
    return Op(relation, tuple(convert(value, dtype) for value in values), BOOL)


def _small_power(base: Value, exponent: int, working: NumType) -> Value:
    """Return a power with a small constant exponent as multiplications."""
    if exponent < 0 and working.kind in "iu":
        raise TypeMismatch("an integer cannot be raised to a negative power; cast it to a float")
    power = Op(f"power{abs(exponent)}", (base,), working.dtype) if abs(exponent) > 1 else base
    return power if exponent > 0 else Op("/", (const(1, working.dtype), power), working.dtype)


def _exponent(value: Value) -> Value:
    """Convert a value to the int that ldexp takes. One that does not fit must saturate, not wrap."""
    dtype, limits = value.dtype, np.iinfo(np.int32)
    if isinstance(value, Index) and isinstance(value.expr, int):
        value = Index(min(max(value.expr, limits.min), limits.max))
    elif dtype.kind in "iu" and not np.can_cast(dtype, np.int32):
        value = Op("min", (value, const(limits.max, dtype)), dtype)
        value = Op("max", (value, const(limits.min, dtype)), dtype) if dtype.kind == "i" else value
    return convert(value, np.dtype(np.int32))


def _call(name: str, args: Sequence[Value], dtype: DType) -> Value:
    """Return a call of a built-in function, or a simpler equivalent for the type of its first argument."""
    first = args[0]
    kind = first.dtype.kind
    if kind != "c" and name == "imag":
        return const(0, dtype)
    if (kind != "c" and name in ("real", "conj")) or (kind in "biu" and name in ("floor", "ceil", "trunc")):
        return first
    if name == "abs" and kind in "buf":
        return Op("fabs", (first,), dtype) if kind == "f" else first
    # As comparisons, these are the same on every target and in vectors.
    if name == "rsqrt":
        return Op("/", (const(1, dtype), Op("sqrt", (first,), dtype)), dtype)
    if name == "isnan":
        return Op("!=", (first, first), BOOL)
    if name in ("isinf", "isfinite"):
        size = Op("fabs", (first,), first.dtype)
        return Op("==" if name == "isinf" else "<", (size, const(math.inf, first.dtype)), BOOL)
    if name == "signbit":
        return Op("<", (Op("copysign", (const(1, first.dtype), first), first.dtype), const(0, first.dtype)), BOOL)
    return Op(name, tuple(args), dtype)
