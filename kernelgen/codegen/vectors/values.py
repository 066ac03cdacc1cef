"""Vectorise values: numbers become vectors, and truth values masks."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.checks import FAILS, INDEX_CHECKS, has_checks, unsigned_limit
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    SHORT_CIRCUIT,
    Const,
    DType,
    Index,
    Let,
    Load,
    Op,
    Value,
    Var,
    const,
    rewrite_value,
    subvalues,
)
from kernelgen.codegen.values import OPERATOR_NAMES, operation
from kernelgen.codegen.vectors.divergence import Divergence
from kernelgen.ir.expr import Expr, Minus, children_of, substitute, variables
from kernelgen.ir.linear import COMPARISONS, add, difference, multiply, simplify
from kernelgen.ir.primitives import TERM_PRODUCT

BYTE: DType = np.dtype(np.uint8)
_LOGICAL = {p.LogicalAnd: "and", p.LogicalOr: "or", p.LogicalNot: "not"}
# The operations that the printers have a vector form for. The others are done lane by lane.
WHOLE_VECTOR = {
    "+", "minus", "*", TERM_PRODUCT, "/", "neg", "&", "|", "^", "~", "power2", "power3", "power4", "shift<<", "shift>>",
}  # fmt: skip
# These are printed lane by lane, but compilers make one instruction of that where the machine has one.
COMPILER_VECTORISES = {"sqrt", "fabs", "fma", "copysign", "floor", "ceil", "trunc", "rint", "abs"}
# On floats, these have algorithms for whole vectors, in `target/vector_math`.
VECTOR_MATH = {
    "exp", "log", "sin", "cos", "**", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "atan2", "erf", "erfc",
    "exp2", "expm1", "log2", "log10", "log1p", "cbrt", "hypot", "asinh", "acosh", "atanh",
}  # fmt: skip


def mask_dtype(dtype: DType) -> DType:
    """Return the integer type of a mask for vectors of a dtype."""
    return np.dtype(f"i{dtype.itemsize}")


def is_proven_in_bounds(load: Load) -> bool:
    return load.is_affine and all(isinstance(axis, Index) for axis in load.index)


@dataclass(frozen=True)
class Masks:
    """The masks in force at one place in a vector body. None stands for all lanes."""

    # The lanes that run the code.
    active: Value | None = None
    # The same without the conditions on data. Affine indices were proven in bounds whatever those say,
    # so loads at such indices need only this mask.
    in_bounds: Value | None = None
    # A mask that is known to have an active lane.
    nonempty: Value | None = None


def _as_operation(index: Index) -> Op:
    """Return the outermost operation of an index expression, on the Index values of its operands."""
    expr = index.expr
    args: tuple[Value, ...] = tuple(
        Op("minus", (Index(c.child),), INT64) if isinstance(c, Minus) else Index(c) for c in children_of(expr)
    )
    if isinstance(expr, p.If):
        return Op("select", (Index(expr.condition, BOOL), *args[1:]), INT64)
    if isinstance(expr, p.Comparison):
        return Op(expr.operator, args, BOOL)
    if index.dtype == BOOL:
        return Op(_LOGICAL[type(expr)], tuple(Index(child, BOOL) for child in children_of(expr)), BOOL)
    if isinstance(expr, (p.FloorDiv, p.Remainder)) and isinstance(expr.denominator, int):
        args = (args[0], const(expr.denominator, INT64))
    name = OPERATOR_NAMES[type(expr)]
    if name in ("min", "max"):
        return functools.reduce(lambda a, b: Op(name, (a, b), INT64), args[2:], Op(name, args[:2], INT64))
    return operation(name, args, INT64)


class ValueVectorizer(ABC):
    """Rewrites values so that lane `k` has the value of the iteration `loop + k`."""

    def __init__(self, divergence: Divergence, lanes: int, mask_type: DType) -> None:
        self.divergence = divergence
        self.lanes = lanes
        # The type of the masks that are kept in variables.
        self.mask_type = mask_type
        # For `explain`, what has no vector form.
        self.lane_by_lane: set[str] = set()
        self.numbers = count()
        # The mask variables to declare in front of the current statement.
        self.pending_masks: list[Let] = []

    def op(self, name: str, dtype: DType, *args: Value) -> Op:
        return Op(name, args, dtype, self.lanes)

    def varies(self, value: Value) -> bool:
        return self.divergence.differs(value)

    @abstractmethod
    def load(self, load: Load, masks: Masks) -> Value:
        """Vectorise a load whose index is not uniform."""

    def resized(self, vector: Value, dtype: DType) -> Value:
        """Convert the lanes of a vector or a mask to a dtype."""
        if isinstance(vector, Op) and vector.name == "lanes_below":
            return replace(vector, dtype=dtype)
        return vector if vector.dtype == dtype else self.op("cast", dtype, vector)

    def mask_for(self, mask: Value | None, dtype: DType) -> Value | None:
        """Convert a mask, if there is one, to the size of a dtype's lanes."""
        return mask and self.resized(mask, mask_dtype(dtype))

    def intersect(self, mask: Value | None, other: Value) -> Value:
        return other if mask is None else self.op("&", self.mask_type, mask, other)

    def lanes_below(self, limit: Expr) -> Value:
        """Return the mask of the first `limit` lanes."""
        return self.op("lanes_below", self.mask_type, Index(limit))

    def named_mask(self, mask: Value) -> Value:
        """Return a variable that holds a mask. A new one is declared in front of the current statement."""
        if isinstance(mask, Var) and mask.name not in self.divergence.varying:
            return mask
        self.pending_masks.append(
            Let(Var(f"mask'{next(self.numbers)}", self.mask_type, self.lanes), mask, is_constant=True)
        )
        return self.pending_masks[-1].target

    def masks_if(self, masks: Masks, test: Value, truth: Value) -> Masks:
        """Return the masks for what is evaluated only if `test` holds. `truth` is the mask of `test`."""
        active = self.named_mask(self.intersect(masks.active, truth))
        tests = (part for part in subvalues(test) if part.dtype == BOOL)
        may_bound_indices = any(not any(isinstance(v, (Load, Var)) for v in subvalues(part)) for part in tests)
        return Masks(active, active if may_bound_indices else masks.in_bounds, masks.nonempty)

    def masks_unless(self, masks: Masks, test: Value, truth: Value) -> Masks:
        """Return the masks for what is evaluated only if `test` fails. `truth` is the mask of `test`."""
        return self.masks_if(masks, Op("not", (test,), BOOL), self.op("~", self.mask_type, truth))

    def uniform(self, value: Value, masks: Masks) -> Value:
        """Return a scalar that all lanes share. Its loads and checks may fail, so they run only if a lane needs it."""
        loads = [part for part in subvalues(value) if isinstance(part, Load)]
        is_unproven = has_checks(value) or not all(map(is_proven_in_bounds, loads))
        mask = masks.active if is_unproven else masks.in_bounds
        if not (loads or is_unproven) or mask is None or masks.nonempty in (mask, masks.active):
            return value
        return Op("select", (Op("any", (mask,), BOOL), value, const(0, value.dtype)), value.dtype)

    def mask_of(self, value: Value, masks: Masks) -> Value:
        """Vectorise a boolean as a mask."""
        mask_type = self.mask_type
        if not self.varies(value):
            return self.op(
                "splat", mask_type, Op("neg", (Op("cast", (self.uniform(value, masks),), mask_type),), mask_type)
            )
        match value:
            case Var(name):
                return Var(name, mask_type, self.lanes)
            case Index(p.Comparison(left, relation, right)):
                if lane_range := self.lane_range(left, relation, right):
                    return lane_range
                return self.mask_of(Op(relation, (Index(left), Index(right)), BOOL), masks)
            case Index(p.LogicalAnd(children) | p.LogicalOr(children) as whole):
                name = "&" if isinstance(whole, p.LogicalAnd) else "|"
                return self.op(name, mask_type, *(self.mask_of(Index(child, BOOL), masks) for child in children))
            case Index(p.LogicalNot(child)):
                return self.op("~", mask_type, self.mask_of(Index(child, BOOL), masks))
            case Load():
                stored = self.load(replace(value, dtype=BYTE), masks)
                is_true = self.op("!=", mask_dtype(BYTE), stored, self.op("splat", BYTE, const(0, BYTE)))
                return self.resized(is_true, mask_type)
            case Op(name, (fails, fault)) if name == FAILS:
                return self.op(name, mask_type, self.mask_of(fails, masks), fault, self.active_lanes(masks, mask_type))
            case Op("not", (child,)):
                return self.op("~", mask_type, self.mask_of(child, masks))
            case Op("and" | "or" as name, children):
                parts = []
                for child in children[:-1]:
                    parts.append(self.named_mask(self.mask_of(child, masks)))
                    masks = (self.masks_if if name == "and" else self.masks_unless)(masks, child, parts[-1])
                return self.op("&" if name == "and" else "|", mask_type, *parts, self.mask_of(children[-1], masks))
            case Op(relation, (left, right)) if relation in COMPARISONS:
                compared = self.op(
                    relation, mask_dtype(left.dtype), self.vector(left, masks), self.vector(right, masks)
                )
                return self.resized(compared, mask_type)
            case Op("select"):
                return self.select(value, masks)
        assert isinstance(value, Op)
        return self.op(value.name, mask_type, *(self.mask_of(arg, masks) for arg in value.args))

    def lane_range(self, left: Expr, relation: str, right: Expr) -> Value | None:
        """Return the mask of an inequality that is a bound on the lane's number, or None for any other comparison."""
        if relation not in ("<", "<=", ">", ">="):
            return None
        step = self.divergence.step_of(Index(difference(left, right)))
        if step is None or abs(step) != 1:
            return None
        gap = multiply(step, difference(right, left))
        # On lane k, the comparison is `k relation gap`, or its mirror image.
        is_upper_bound = (relation[0] == "<") == (step == 1)
        is_gap_below = ("=" in relation) == is_upper_bound
        below = self.lanes_below(add(gap, 1 if is_gap_below else 0))
        return below if is_upper_bound else self.op("~", self.mask_type, below)

    def select(self, value: Op, masks: Masks) -> Value:
        """Vectorise `test ? then : otherwise` as a blend, unless the test is uniform and no choice is nested in it."""
        test, then, otherwise = value.args
        vectorised = self.mask_of if value.dtype == BOOL else self.vector
        dtype = self.mask_type if value.dtype == BOOL else value.dtype
        # The masks of an inner choice are worked out ahead, whichever way this one goes.
        is_innermost = not any(isinstance(v, Op) and v.name in SHORT_CIRCUIT for v in subvalues(then, otherwise))
        if is_innermost and not self.varies(test):
            return self.op(
                "select", dtype, self.uniform(test, masks), vectorised(then, masks), vectorised(otherwise, masks)
            )
        truth = self.named_mask(self.mask_of(test, masks))
        branches = (
            vectorised(then, self.masks_if(masks, test, truth)),
            vectorised(otherwise, self.masks_unless(masks, test, truth)),
        )
        return self.op("blend", dtype, self.resized(truth, mask_dtype(dtype)), *branches)

    def vector(self, value: Value, masks: Masks) -> Value:
        """Vectorise a number."""
        dtype = value.dtype
        if not self.varies(value):
            return self.op("splat", dtype, self.uniform(value, masks))
        if (step := self.divergence.step_of(value)) is not None:
            offsets = self.op("pack", dtype, *(Index(step * lane) for lane in range(self.lanes)))
            return self.op("+", dtype, self.op("splat", dtype, self.uniform(value, masks)), offsets)
        match value:
            case Var():
                return replace(value, lanes=self.lanes)
            case Index(p.Variable(name)):
                return Var(name, dtype, self.lanes)
            case Index(expr) if variables(expr).isdisjoint(self.divergence.varying):
                return self.op("pack", dtype, *(Index(self.on_lane(expr, lane)) for lane in range(self.lanes)))
            case Index():
                return self.vector(_as_operation(value), masks)
            case Load():
                return self.load(value, masks)
            case Op("select"):
                return self.select(value, masks)
            case Op(name) if name in INDEX_CHECKS:
                return self.checked_index(value, masks)
            case Op("cast", (child,)) if child.dtype == BOOL:
                return self.resized(self.op("neg", self.mask_type, self.mask_of(child, masks)), dtype)
            case Op("cast", (child,)):
                return self.resized(self.vector(child, masks), dtype)
        assert isinstance(value, Op)
        if value.name == "+":
            signed = (
                self.op("minus", dtype, self.vector(a.args[0], masks))
                if isinstance(a, Op) and a.name == "minus"
                else self.vector(a, masks)
                for a in value.args
            )
            return self.op("+", dtype, *signed)
        args = [self.vector(arg, masks) for arg in value.args]
        if value.name in VECTOR_MATH and dtype.kind == "f":
            return self.op(value.name, dtype, *(self.with_plain_idle_lanes(arg, masks) for arg in args))
        divisor = value.args[-1]
        if value.name in ("//", "%") and dtype.kind in "iu" and isinstance(divisor, Const) and int(divisor.text) > 0:
            return self.op(f"{value.name} constant", dtype, args[0], divisor)
        if value.name not in WHOLE_VECTOR | COMPILER_VECTORISES | {"min", "max"}:
            self.lane_by_lane.add(value.name)
        return self.op(value.name, dtype, *args)

    def with_plain_idle_lanes(self, argument: Value, masks: Masks) -> Value:
        """Put an ordinary number in the lanes that do not run, since a special one costs a math function much time."""
        dtype = argument.dtype
        if not (mask := self.mask_for(masks.active, dtype)):
            return argument
        return self.op("blend", dtype, mask, argument, self.op("splat", dtype, const(0.5, dtype)))

    def active_lanes(self, masks: Masks, dtype: DType) -> Value:
        return self.resized(masks.active or self.lanes_below(self.lanes), mask_dtype(dtype))

    def checked_index(self, check: Op, masks: Masks) -> Value:
        index, _, fault = check.args
        limits = self.vector(unsigned_limit(check), masks)
        active = self.active_lanes(masks, check.dtype)
        return self.op(check.name, check.dtype, self.vector(index, masks), limits, fault, active)

    def on_lane(self, expr: Expr, lane: int) -> Expr:
        """Return an index expression at the iteration that a lane runs."""
        steps = self.divergence.steps
        return simplify(substitute(expr, {name: add(p.Variable(name), lane * steps[name]) for name in steps}))

    def scalar_on_lane(self, value: Value, lane: int) -> Value:
        """Return scalar code for the value that one lane has."""
        divergence = self.divergence

        def replacement(part: Value) -> Value | None:
            match part:
                case Var(name) | Index(p.Variable(name)) if name in divergence.varying:
                    return self.lane_of(Var(name, part.dtype), lane)
                case Var(name) if name in divergence.steps:
                    return Op("+", (part, const(lane * divergence.steps[name], INT64)), INT64)
                case Index(expr) if variables(expr).isdisjoint(divergence.varying):
                    return Index(self.on_lane(expr, lane), part.dtype)
                case Index():
                    return rewrite_value(_as_operation(part), replacement)
            return None

        return rewrite_value(value, replacement)

    def lane_of(self, variable: Var, lane: int) -> Value:
        """Return the number or the truth value in one lane of a varying variable."""
        dtype = self.mask_type if variable.dtype == BOOL else variable.dtype
        picked = Op("lane", (Var(variable.name, dtype, self.lanes), Index(lane)), dtype)
        return Op("!=", (picked, const(0, dtype)), BOOL) if variable.dtype == BOOL else picked
