"""The reference interpreter's expressions. Each is compiled to a Python function that reads the run's state."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.types import (
    TypeMismatch,
    combined_types,
    component,
    dot_product,
    operands_of,
    type_of,
    working_type,
)
from kernelgen.errors import ArgumentError
from kernelgen.ir.affine import region_of
from kernelgen.ir.expr import (
    SWEPT,
    Checked,
    Combiner,
    Datum,
    Expr,
    InBounds,
    Invocation,
    Literal,
    Minus,
    Neutral,
    Reduction,
    SubArray,
    TypeCast,
    Values,
    Widened,
    data_in,
    mentioned,
    parts,
    rewrite,
)
from kernelgen.ir.formulas import formula
from kernelgen.ir.functions import DOT
from kernelgen.ir.instruction import is_endless_in
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import COMPARISONS
from kernelgen.ir.lower_bounds import lower_bound
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.ir.printing import show
from kernelgen.ir.subroutine import Subroutine
from kernelgen.polyhedra.region import Region
from kernelgen.runtime.binding import Number, only_element
from kernelgen.runtime.faults import fault_error, index_error
from kernelgen.runtime.reference_c import CompiledCall
from kernelgen.runtime.reference_numbers import FOLDS, OPERATORS, IndexValue, apply, convert, identity, math_function
from kernelgen.runtime.reference_state import Point, State
from kernelgen.runtime.reference_sums import BlockedSum, is_blocked

Evaluate: TypeAlias = Callable[[], Number]
# It compiles an operand of the expression at hand, in the same loops.
_Compile: TypeAlias = Callable[[Expr], Evaluate]
# It yields once for each iteration of a reduction, after it has set the reduction's loop variables.
_Iterations: TypeAlias = Callable[[], Iterator[None]]


def _require_real(source: NumType, target: NumType) -> None:
    if source.kind == "c" and target.kind not in "cb":
        raise TypeMismatch(f"a complex value cannot become {target}; use real, imag or abs")


def _integral(evaluate: Evaluate) -> Callable[[], int]:
    """Tell the type checker that an expression's value is an integer, be it Python's or NumPy's."""
    return cast("Callable[[], int]", evaluate)


def _structured(evaluate: Evaluate) -> Callable[[], np.void]:
    """Tell the type checker that an expression's value is a struct or a vector."""
    return cast("Callable[[], np.void]", evaluate)


class Evaluator:
    """Compiles expressions to functions without arguments, which evaluate them in the current `state`.

    Throughout, `loops` are the loops around an expression, and `domain` is the set of their values.
    `run_subroutine` interprets a kernel that an expression calls.
    """

    def __init__(self, state: State, run_subroutine: Callable[[KernelIR, Sequence[Number]], Number]) -> None:
        self.state = state
        self.kernel = state.kernel
        self.types = state.types
        self._run_subroutine = run_subroutine
        # For the conditions and bounds that are compiled while the kernel runs.
        self._compile_once = functools.cache(self.compile)

    def type_of(self, expr: Expr) -> NumType:
        result = type_of(expr, self.types)
        assert result is not None
        return result

    def compile(self, expr: Expr, loops: tuple[str, ...], domain: Region) -> Evaluate:
        """Return a function that evaluates an expression at the current values of `loops`."""
        state = self.state

        def operand(child: Expr) -> Evaluate:
            return self.compile(child, loops, domain)

        match expr:
            case int() | Literal():
                value = expr if isinstance(expr, int) else expr.value
                return lambda: value
            case p.Variable(name) if name not in self.kernel.arrays:
                return lambda: state.values[name]
            case p.Variable() | p.Subscript():
                name, locate = parts(expr)[0], self.compile_index(expr, loops, domain)
                return lambda: state.read(name, locate())
            case TypeCast(result, child):
                _require_real(self.type_of(child), result)
                inner = operand(child)
                return lambda: convert(inner(), result)
            case Datum(child):
                child_type = self.type_of(child)
                if child_type.kind not in "iu":
                    raise TypeMismatch(f"{show(child)} bounds a loop, so it must be an integer, not {child_type}")
                bound = _integral(operand(child))
                return lambda: IndexValue(bound())
            case Checked():
                return self._checked(expr, operand)
            case InBounds():
                return self._in_bounds(expr, operand)
            case Widened(_, child):
                inner, result = operand(child), self.type_of(expr)
                return lambda: convert(inner(), result)
            case Invocation():
                return self._invocation(expr, loops, domain)
            case p.Call(function) if function == DOT:
                total = dot_product(expr, self.types)
                assert total is not None
                return operand(total)
            case p.Lookup(aggregate, name):
                result = self.type_of(expr)
                if isinstance(aggregate, (p.Variable, p.Subscript, p.Lookup)):
                    struct = _structured(operand(aggregate))
                    return lambda: struct()[name]
                inner = operand(component(aggregate, name, self.types))
                return lambda: convert(inner(), result)
            case Reduction():
                return self._reduction(expr, loops, domain)
            case p.If(condition, then, otherwise):
                test, if_true, if_false = operand(condition), operand(then), operand(otherwise)
                result = self.type_of(expr)
                return lambda: convert(if_true() if test() else if_false(), result)
            case p.LogicalAnd(children) | p.LogicalOr(children):
                combine = all if isinstance(expr, p.LogicalAnd) else any
                tests, result = list(map(operand, children)), self.type_of(expr)
                return lambda: convert(combine(test() for test in tests), result)
            case p.LogicalNot(child):
                inner, result = operand(child), self.type_of(expr)
                return lambda: convert(not inner(), result)
        return self._arithmetic(expr, operand)

    def compile_index(self, node: Expr, loops: tuple[str, ...], domain: Region) -> Callable[[], Point]:
        """Return a function that evaluates the index of an access, and raises if it is out of bounds."""
        name, index = parts(node)
        axes = [_integral(self.compile(axis, loops, domain)) for axis in index]
        if any(self.type_of(axis).kind not in "iu" for axis in index):
            raise TypeMismatch(f"the indices of {show(node)} must be integers")
        shape = self.state.checked_shape(name)

        def locate() -> Point:
            point = tuple(int(axis()) for axis in axes)
            for axis, (position, extent) in enumerate(zip(point, shape, strict=False)):
                if not 0 <= position < extent:
                    declared = self.kernel.declared(node)
                    what = f"the index {show(parts(declared)[1][axis])} of {show(declared)} is out of bounds"
                    first = int(formula(lower_bound(self.kernel.arrays[name], axis))(self.state.integers))
                    raise index_error(self.kernel.name, what, position, name, axis, shape, first, self.state.place)
            return point

        return locate

    def compile_as(self, expr: Expr, target: NumType, loops: tuple[str, ...], domain: Region) -> Evaluate:
        """Return a function that evaluates an expression as a variable of the type `target` stores it."""
        if target.components:
            return self._vector(expr, target, loops, domain)
        if isinstance(expr, Neutral):
            return functools.partial(identity, expr.operation, target)
        source, evaluate = self.type_of(expr), self.compile(expr, loops, domain)
        _require_real(source, target)
        if isinstance(expr, int) and target.kind in "iu":
            limits = np.iinfo(target.dtype)
            if not limits.min <= expr <= limits.max:
                raise TypeMismatch(f"the integer {expr} is out of bounds for {target}")
        if "V" in (source.kind, target.kind) and source != target:
            raise TypeMismatch(f"a {source} value cannot become {target}")
        if target.kind == "V":
            # An element of an array of structs is a view.
            struct = _structured(evaluate)
            return lambda: struct().copy()
        return lambda: convert(evaluate(), target)

    def candidate_values(
        self,
        loop: str,
        fixed: tuple[str, ...],
        loops: Sequence[str],
        domain: Region,
        conditions: Sequence[Expr],
        written: set[str],
    ) -> Iterable[int]:
        """Return, in ascending order, a superset of the values of `loop` at which the `conditions` hold.

        The outer loops `fixed` have their current values. Data that depends on neither the other `loops` nor the
        variables `written` inside them is read at once, and narrows the domain.
        """
        inner = set(loops).difference(fixed)
        if not self.state.points(domain.without(inner), (), fixed):
            return ()
        varying = inner | written
        try:
            for condition in conditions:
                if mentioned(condition).isdisjoint(varying):
                    if not self._compile_once(condition, fixed, domain)():
                        return ()
                elif (data := data_in(condition)) and mentioned(*data).isdisjoint(varying):
                    values: dict[Expr, int] = {
                        datum: int(_integral(self._compile_once(datum, fixed, domain))()) for datum in data
                    }
                    domain &= region_of(rewrite(condition, values.get))
        except ArgumentError:
            # A bad read that no bound of this loop needs is an error only in an iteration that reaches it.
            if not domain.bounds_loop(loop, inner):
                raise
        return self.state.ascending_values(domain.without(inner - {loop}), loop, fixed)

    def _vector(self, expr: Expr, target: NumType, loops: tuple[str, ...], domain: Region) -> Evaluate:
        """Compile an expression of a vector dtype component by component. The padding is zero."""
        components = {}
        for name in target.components:
            components[name] = self.compile_as(component(expr, name, self.types), target.field(name)[1], loops, domain)

        def evaluate() -> Number:
            fields = tuple(components[name]() if name in components else 0 for name in target.dtype.names or ())
            return only_element(np.array(fields, target.dtype))

        return evaluate

    def _checked(self, check: Checked, operand: _Compile) -> Evaluate:
        value, fails = operand(check.child), operand(check.fails)

        def evaluate() -> Number:
            if fails():
                raise fault_error(self.kernel.name, check.fault, 0, {})
            return value()

        return evaluate

    def _in_bounds(self, check: InBounds, operand: _Compile) -> Evaluate:
        get_index, get_extent = _integral(operand(check.child)), _integral(operand(check.extent))

        def evaluate() -> Number:
            extent, index = int(get_extent()), int(get_index())
            lowest = -extent if check.wraps else 0
            if not lowest <= index < extent:
                raise fault_error(self.kernel.name, check.fault, 0, {})
            return IndexValue(index % extent)

        return evaluate

    def compile_elements(self, part: SubArray, loops: tuple[str, ...], domain: Region) -> Callable[[], list[Point]]:
        """Return a function that lists the indices of a sub-array's elements, and raises if one is out of bounds."""
        counters = SWEPT[: len(part.extents)]
        self.types = {**self.types, **dict.fromkeys(counters, INDEX)}
        extents = [_integral(self.compile(extent, loops, domain)) for extent in part.extents]
        locate = self.compile_index(part.child, loops, domain)

        def element(counts: Point) -> Point:
            self.state.set_loops(counters, counts)
            return locate()

        return lambda: list(map(element, itertools.product(*(range(extent()) for extent in extents))))

    def compile_c_call(
        self, call: Invocation, results: Sequence[Expr] | None, loops: tuple[str, ...], domain: Region
    ) -> Callable[[], tuple[list[Number], Mapping[str, np.ndarray]]]:
        """Return a function that checks the sub-arrays which a C function reads, and then runs a `CompiledCall`."""
        compiled = CompiledCall(self.state, call, results, loops, lambda expr: self.compile(expr, loops, domain))
        checks = [self.compile_elements(part, loops, domain) for part in call.children if isinstance(part, SubArray)]

        def run() -> tuple[list[Number], Mapping[str, np.ndarray]]:
            for check in checks:
                check()
            return compiled()

        return run

    def _invocation(self, call: Invocation, loops: tuple[str, ...], domain: Region) -> Evaluate:
        """Compile a call of a subroutine, which is interpreted, or of the user's C function."""
        if isinstance(call.function, Subroutine):
            callee, operands = call.function.kernel, [self.compile(each, loops, domain) for each in call.children]
            return lambda: self._run_subroutine(callee, [each() for each in operands])
        run = self.compile_c_call(call, None, loops, domain)
        return lambda: run()[0][0]

    def _arithmetic(self, expr: Expr, operand: _Compile) -> Evaluate:
        """Compile an operator or a mathematical function."""
        children, result = operands_of(expr), self.type_of(expr)
        if isinstance(expr, p.Power) and isinstance(expr.exponent, int) and expr.exponent < 0 and result.kind in "iu":
            raise TypeMismatch("an integer cannot be raised to a negative power; cast it to a float")
        operands = [operand(child.child if isinstance(child, Minus) else child) for child in children]
        first, *rest = operands

        if isinstance(expr, p.Call) or (isinstance(expr, p.Power) and result.weak):
            working = NumType(working_type(expr, [self.type_of(child) for child in children]).dtype)
            function = math_function(expr.function.name) if isinstance(expr, p.Call) else OPERATORS[p.Power]
            return lambda: convert(function(*(convert(each(), working) for each in operands)), result)
        if isinstance(expr, p.Comparison):
            return lambda: apply(COMPARISONS[expr.operator], first(), rest[0]())
        if not rest:
            return lambda: apply(OPERATORS[type(expr)], first())

        operators = [OPERATORS[Minus if isinstance(child, Minus) else type(expr)] for child in children[1:]]
        steps = list(zip(operators, rest, strict=True))

        def fold_from_the_left() -> Number:
            total = first()
            for operator, next_operand in steps:
                total = apply(operator, total, next_operand())
            return total

        return fold_from_the_left

    def _reduction(self, node: Reduction, loops: tuple[str, ...], domain: Region) -> Evaluate:
        nest, inside, result = loops + node.loops, domain & node.domain, self.type_of(node)
        has_static_bounds = (
            not node.bounds and inside.is_bounded(nest) and not any(is_endless_in(domain, loop) for loop in loops)
        )
        if has_static_bounds:
            iterations = self._static_iterations(node, loops, inside)
        else:
            iterations = functools.partial(self._dynamic_iterations, node, loops, nest, inside)
        if node.combiner:
            return self._combined(node, node.combiner, iterations, nest, inside)
        term, fold = self.compile(node.child, nest, inside), FOLDS[node.operation]

        def evaluate() -> Number:
            total = identity(node.operation, result)
            blocks = BlockedSum(total) if is_blocked(node.operation, result) else None
            for _ in iterations():
                value = convert(term(), result)
                total = blocks.add(value) if blocks else apply(fold, total, value)
            return total

        return evaluate

    def _static_iterations(self, node: Reduction, loops: tuple[str, ...], domain: Region) -> _Iterations:
        """List a reduction's iterations in advance, for each iteration of the loops around it."""
        state = self.state
        points_by_outer = defaultdict(list)
        for point in sorted(state.points(domain, loops + node.loops)):
            points_by_outer[point[: len(loops)]].append(point[len(loops) :])

        def iterations() -> Iterator[None]:
            for point in points_by_outer[tuple(state.integers[loop] for loop in loops)]:
                state.set_loops(node.loops, point)
                yield None

        return iterations

    def _dynamic_iterations(
        self, node: Reduction, fixed: tuple[str, ...], nest: tuple[str, ...], domain: Region
    ) -> Iterator[None]:
        """Run those loops of `nest` that are not yet `fixed`, and yield wherever the reduction's data bounds hold."""
        if len(fixed) < len(nest):
            loop = nest[len(fixed)]
            for value in self.candidate_values(loop, fixed, nest, domain, node.bounds, set()):
                self.state.values[loop] = IndexValue(value)
                yield from self._dynamic_iterations(node, (*fixed, loop), nest, domain)
        elif all(self._compile_once(bound, nest, domain)() for bound in node.bounds):
            yield None

    def _combined(
        self, node: Reduction, combiner: Combiner, iterations: _Iterations, loops: tuple[str, ...], domain: Region
    ) -> Evaluate:
        """Compile a reduction over tuples. `loops` and `domain` include the reduction's own loops."""
        types = [each for each in combined_types(node, self.types) if each]
        # The combiner's variables: the accumulator's components, then the term's.
        names = [combiner.operand(side, k) for side in (0, 1) for k in range(len(types))]
        outer_types = self.types
        self.types = {**outer_types, **dict(zip(names, (*types, *types), strict=True))}
        results = [self.compile(result, loops, domain) for result in combiner.results]
        self.types = outer_types

        assert isinstance(node.child, Values)
        terms = [self.compile(term, loops, domain) for term in node.child.children[: len(types)]]
        neutrals = [
            self.compile_as(neutral, type_, loops, domain)
            for neutral, type_ in zip(combiner.neutrals, types, strict=True)
        ]

        def evaluate_all(components: Sequence[Evaluate]) -> list[Number]:
            return [convert(each(), type_) for each, type_ in zip(components, types, strict=True)]

        def evaluate() -> Number:
            totals = evaluate_all(neutrals)
            for _ in iterations():
                self.state.values.update(zip(names, (*totals, *evaluate_all(terms)), strict=True))
                totals = evaluate_all(results)
            return totals[node.component]

        return evaluate
