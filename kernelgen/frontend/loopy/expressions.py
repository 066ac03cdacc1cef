"""loopy's expressions as kernelgen's, with the types that they have in the C which loopy prints.

There a Python number takes its type from the *context*: the dtype of the assignee, of a function's parameter, or of
the two sides of a comparison. So `0.1` is a float in an assignment to a float32, and `i/2` truncates in one to an int.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy import symbolic
from loopy.diagnostic import DependencyTypeInferenceFailure, TypeInferenceFailure
from loopy.type_inference import TypeReader

from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy import arithmetic
from kernelgen.frontend.loopy.arithmetic import (
    DOUBLE,
    FLOAT,
    INT,
    UNSIGNED,
    Value,
    binary,
    cast,
    condition,
    literal,
    truth,
)
from kernelgen.frontend.loopy.functions import Functions
from kernelgen.frontend.loopy.preparation import REDUCTIONS
from kernelgen.frontend.loopy.variables import dtype_of
from kernelgen.ir.expr import Expr, Reduction, TypeCast, access
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import allow_depth
from kernelgen.syntax.subscripts import Subscripts

# An expression of loopy's: a number, a tuple, or one of pymbolic's or loopy's nodes.
LoopyExpr = object
_CHAINS = (p.Sum, p.Product)


def _literal_type(context: np.dtype | None) -> np.dtype | None:
    """Return the C type that Python's numbers have in a context."""
    if context is not None and context.names:
        context = context[0]
    if context is None or context.kind == "V":
        return None
    return np.finfo(context).dtype if context.kind in "fc" else INT


class _Types(TypeReader):  # type: ignore[misc]
    """loopy's inference of types, which remembers those of names."""

    def __init__(self, kernel: lp.LoopKernel, callables: Mapping[str, lp.InKernelCallable]) -> None:
        super().__init__(kernel, callables)
        self.symbols_with_unknown_types = set[str]()
        self._of_name = functools.cache(lambda name: TypeReader.map_variable(self, p.Variable(name)))

    def map_variable(self, expr: p.Variable) -> object:
        return self._of_name(expr.name)

    map_tagged_variable = map_variable


class Expressions:
    """Translates the expressions of one kernel. `integers` are its loops and parameters."""

    def __init__(
        self, kernel: lp.LoopKernel, program: lp.TranslationUnit, integers: frozenset[str], subscripts: Subscripts
    ) -> None:
        self.kernel, self.integers, self.subscripts = kernel, integers, subscripts
        self.variables = {**kernel.arg_dict, **kernel.temporary_variables}
        self.functions = Functions(kernel, program, self.converted)
        self._types = _Types(kernel, program.callables_table)
        self._depth = 0
        self._unsigned = {name for name in integers & self.variables.keys() if self._dtype(name) in UNSIGNED}
        # Whether those are taken as unbounded integers in the present expression.
        self._is_exact = False

    def inferred(self, expr: LoopyExpr) -> np.dtype | None:
        """Return the dtype that loopy infers for an expression. That need not be its type in C."""
        try:
            dtype: np.dtype = self._types(expr).numpy_dtype
        except DependencyTypeInferenceFailure:
            return None
        except TypeInferenceFailure as error:
            raise KernelgenError(f"loopy finds no dtype for {expr}: {error}") from error
        return dtype

    def converted(self, expr: LoopyExpr, dtype: np.dtype | None) -> Value:
        """Translate an expression in the context of a dtype, and convert it to that."""
        # A bare parameter may be a callee's size.
        is_size = isinstance(expr, p.Variable) and expr.name in self.integers
        return cast(self._as_index(expr) if is_size else self.value(expr, dtype), dtype)

    @contextmanager
    def _affine(self, expr: LoopyExpr) -> Iterator[None]:
        """Keep unsigned parameters from wrapping in an expression of only loops and parameters, so that isl sees it."""
        was_exact = self._is_exact
        self._is_exact = bool(self._unsigned) and symbolic.get_dependencies(expr) <= self.integers
        yield
        self._is_exact = was_exact

    def _as_index(self, expr: LoopyExpr) -> Value:
        with self._affine(expr):
            return self.value(expr, INT)

    def index(self, expr: LoopyExpr) -> Expr:
        value = self._as_index(expr)
        return value.expr if value.dtype is None or value.dtype.kind in "iu" else cast(value, INT).expr

    def _as_inferred(self, expr: LoopyExpr, context: np.dtype | None, dtype: np.dtype | None) -> Value:
        """Translate an expression with the cast that loopy prints, which is none if it infers that dtype anyway."""
        value = self.value(expr, context)
        is_inferred = dtype is not None and (found := self.inferred(expr)) is not None and found == dtype
        return value if is_inferred else cast(value, dtype)

    def value(self, expr: LoopyExpr, context: np.dtype | None) -> Value:
        self._depth += 1
        allow_depth(self._depth)
        value = self._node(expr, context) if isinstance(expr, p.ExpressionNode) else _number(expr, context)
        self._depth -= 1
        return value

    def _node(self, expr: p.ExpressionNode, context: np.dtype | None) -> Value:
        match expr:
            case p.Variable(name):
                return self._name(name)
            case p.Subscript(p.Variable(name), _):
                index = map(self.index, expr.index_tuple)
                return Value.of(access(name, index), self._dtype(name))
            case p.Sum() | p.Product() | p.BitwiseAnd() | p.BitwiseOr() | p.BitwiseXor():
                inner = context if isinstance(expr, _CHAINS) else INT
                operands = [self.value(child, inner) for child in expr.children or [int(isinstance(expr, p.Product))]]
                return arithmetic.chain(type(expr), operands)
            case p.Quotient(numerator, denominator):
                return self._quotient(self.value(numerator, context), self.value(denominator, context), context)
            case p.FloorDiv() | p.Remainder():
                return self._floor_division(expr)
            case p.LeftShift(left, right) | p.RightShift(left, right):
                shifted = arithmetic.promoted(self.value(left, INT))
                count = self.value(right, INT)
                return binary(
                    type(expr), shifted, count if count.type and count.type.weak else cast(count, shifted.dtype)
                )
            case p.BitwiseNot(child):
                operand = arithmetic.promoted(self.value(child, INT))
                return Value(p.BitwiseNot(operand.expr), operand.dtype, operand.type)
            case p.Power():
                return self._power(expr, context)
            case p.Comparison(left, operator, right):
                inner = self.inferred(p.Sum((left, p.Product((-1, right)))))
                with self._affine(expr):
                    sides = self.value(left, inner), self.value(right, inner)
                return condition(binary(lambda a, b: p.Comparison(a, operator, b), *sides).expr)
            case p.LogicalAnd(children) | p.LogicalOr(children):
                return condition(type(expr)(tuple(truth(self.value(child, context)) for child in children)))
            case p.LogicalNot(child):
                return condition(p.LogicalNot(truth(self.value(child, context))))
            case p.If(test, then, otherwise):
                holds, dtype = truth(self.value(test, context)), self.inferred(expr)
                branches = (self._as_inferred(branch, context, dtype) for branch in (then, otherwise))
                return binary(lambda a, b: p.If(holds, a, b), *branches)
            case p.Min(children) | p.Max(children):
                extreme = functools.partial(binary, lambda a, b: type(expr)((a, b)))
                return functools.reduce(extreme, (self.value(child, context) for child in children))
            case p.Call(function, (element,)) if function.name in ("indexof", "indexof_vec"):
                return Value(self.subscripts.index_of(function.name, self.value(element, INT).expr), INT, INDEX)
            case p.Call():
                return self.functions.call(expr)
            case p.CommonSubexpression():
                return self.value(expr.child, context)
            case p.Lookup(aggregate, field):
                struct = self.value(aggregate, context)
                return Value.of(p.Lookup(struct.expr, field), None if struct.dtype is None else struct.dtype[field])
            case p.NaN():
                return _number((expr.data_type or np.float32)(np.nan), context)
        return self._loopy_node(expr, context)

    def _loopy_node(self, expr: LoopyExpr, context: np.dtype | None) -> Value:
        if isinstance(expr, symbolic.TypeCast):
            return self._as_inferred(expr.child, context, expr.type.numpy_dtype)
        if isinstance(expr, symbolic.Reduction):
            return self._reduction(expr)
        if isinstance(expr, symbolic.LinearSubscript):
            name = expr.aggregate.name
            return Value.of(self.subscripts.linear_element(p.Variable(name), self.index(expr.index)), self._dtype(name))
        if isinstance(expr, symbolic.SubArrayRef):
            element = self.value(expr.subscript, INT)
            loops = [p.Variable(loop.name) for loop in expr.swept_inames]
            return Value.of(self.subscripts.swept_sub_array(loops, element.expr) if loops else element.expr, None)
        if isinstance(expr, symbolic.FortranDivision):
            return self._quotient(self.value(expr.numerator, context), self.value(expr.denominator, context), INT)
        raise KernelgenError(f"from_loopy cannot carry the {type(expr).__name__} {expr}")

    def _dtype(self, name: str) -> np.dtype | None:
        if name not in self.variables:
            raise KernelgenError(f"{name!r} is neither an argument nor a temporary")
        return dtype_of(self.variables[name])

    def _name(self, name: str) -> Value:
        if name in self.integers:
            dtype = self._dtype(name) if name in self.variables else self.kernel.index_dtype.numpy_dtype
            if name in self._unsigned and not self._is_exact:
                return cast(Value(p.Variable(name), dtype, INDEX), dtype)
            return Value(p.Variable(name), INT if dtype is None or dtype.itemsize <= 4 else np.dtype(np.int64), INDEX)
        return Value.of(p.Variable(name), self._dtype(name)) if name in self.variables else self.functions.symbol(name)

    def _quotient(self, numerator: Value, denominator: Value, context: np.dtype | None) -> Value:
        if all(each.dtype is not None and each.dtype.kind in "biu" for each in (numerator, denominator)):
            real = _literal_type(context)
            if real is None or real.kind == "i":
                return binary(arithmetic.truncating_quotient, *map(arithmetic.promoted, (numerator, denominator)))
            numerator, denominator = cast(numerator, real), cast(denominator, real)
        is_idle = arithmetic.is_idle_factor(denominator, numerator)
        return numerator if is_idle else binary(p.Quotient, numerator, denominator)

    def _floor_division(self, expr: p.FloorDiv | p.Remainder) -> Value:
        """Translate `//` or `%`. Unless both operands are known not to be negative, loopy converts them first."""
        operands = [self.value(each, INT) for each in (expr.numerator, expr.denominator)]
        kinds = {each.dtype.kind for each in operands if each.dtype is not None}
        is_natural = [isinstance(each.expr, int) and each.expr >= 0 for each in operands]
        if kinds == {"i", "u"} and not any(is_natural):
            dtype = self.inferred(expr)
            if dtype is not None and dtype.kind == "i":
                operands = [cast(each, dtype) for each in operands]
        return binary(type(expr), *operands)

    def _power(self, expr: p.Power, context: np.dtype | None) -> Value:
        if not isinstance(expr.exponent, p.ExpressionNode) and expr.exponent in (0, 1, 2):
            base = arithmetic.promoted(self.value(expr.base, context))
            if expr.exponent == 0:
                return literal(1, INT)
            return base if expr.exponent == 1 else Value(p.Power(base.expr, 2), base.dtype, base.type)
        exponent_dtype = self.inferred(expr.exponent)
        is_whole = exponent_dtype is not None and exponent_dtype.kind in "iu"
        exponent = self.value(expr.exponent, INT if is_whole else context)
        return arithmetic.power(self.value(expr.base, context), exponent, self.inferred(expr))

    def _reduction(self, expr: symbolic.Reduction) -> Value:
        operation, dtype = REDUCTIONS[type(expr.operation)], self.inferred(expr.expr)
        term = self.converted(expr.expr, dtype)
        if not expr.inames:
            return term
        child = term.expr
        if operation in ("any", "all"):
            child = truth(term)
        elif operation in ("min", "max") and dtype is not None and dtype.kind == "f":
            # loopy combines the terms by fmin or fmax, which pass over a NaN.
            neutral = literal(np.inf if operation == "min" else -np.inf, dtype)
            child = p.Call(p.Variable(f"f{operation}"), (child, neutral.expr))
        node = Reduction(operation, tuple(expr.inames), child, Region.everything())
        is_exact = dtype is None or (dtype.kind in "fc" and term.type == NumType(dtype))
        return Value.of(node if is_exact or dtype is None else TypeCast(NumType(dtype), node), dtype)


def _number(number: LoopyExpr, context: np.dtype | None) -> Value:
    if isinstance(number, np.unsignedinteger):
        # loopy gives it the suffix `u`, and `ul` from 32 bits on.
        return literal(number.item(), np.dtype(np.uint32 if number.itemsize < 4 else np.uint64))
    if isinstance(number, np.generic):
        return literal(number.item(), number.dtype)
    if isinstance(number, complex):
        return literal(number, np.dtype(np.complex64) if context is not None else None)
    if not isinstance(number, (int, float)):
        raise KernelgenError(f"from_loopy cannot carry the {type(number).__name__} {number!r}")
    dtype = _literal_type(context)
    if not np.isfinite(float(number)):
        return literal(float(number), FLOAT)
    if dtype in (FLOAT, DOUBLE) and dtype is not None:
        return literal(float(number), dtype)
    if dtype is None and isinstance(number, float):
        return literal(number, None)
    return literal(int(number), INT if -(2**31) <= number < 2**31 else np.dtype(np.int64))
