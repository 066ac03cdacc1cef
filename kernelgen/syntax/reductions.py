"""The reductions that are more than one operator: argmin, argmax, segmented and user-defined ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, cast

import numpy as np
import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import OPERATORS, Combiner, Expr, Neutral, Reduction, TypeCast, Values
from kernelgen.ir.numtype import NumType
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.conversion import converted

# Less than any index that argmin or argmax can find.
_NO_INDEX = -(2**62)
_parsers: list[Callable[[str], ReductionOperation | None]] = []


@p.expr_dataclass()
class Results(Values):
    """The right side of a tuple assignment, of which the last `count` children are assigned.

    A child may use the earlier ones, through `result_variable`. Elaboration replaces these nodes.
    """

    count: int
    mapper_method: ClassVar[str] = "map_values"


def result_variable(position: int) -> p.Variable:
    """Return the variable that stands for an earlier child of a `Results`."""
    return p.Variable(f"'result{position}")


class ReductionOperation:
    """An associative operation on tuples of `arg_count` values.

    Both methods build pymbolic expressions, and return them with the `callables_table` that they were given.
    They run when the kernel is made, so each dtype is None; literals take the type of the terms.
    """

    arg_count = 1

    def neutral_element(self, *dtypes: object, **keywords: object) -> tuple[object, object]:
        raise KernelgenError(f"{type(self).__name__} must define neutral_element")

    def __call__(
        self, dtypes: object, operand1: object, operand2: object, callables_table: object, target: object
    ) -> tuple[object, object]:
        raise KernelgenError(f"{type(self).__name__} must define __call__")


@p.expr_dataclass()
class OperationName(p.Variable):
    """The first argument of a call of `reduce`, where a user gave the operation as an object."""

    operation: ReductionOperation


def register_reduction_parser(parser: Callable[[str], ReductionOperation | None]) -> None:
    """Let `reduce(name, k, ...)` use the operation that `parser(name)` gives. It gives None for other names."""
    _parsers.append(parser)


def registered_operation(name: str) -> ReductionOperation | None:
    """Return the operation that the first willing parser gives for a name, or None."""
    return next((operation for parser in _parsers if (operation := parser(name)) is not None), None)


def _operands(count: int) -> list[tuple[Expr, ...]]:
    """Return the placeholders for the left and the right operand of a combiner with `count` components."""
    return [tuple(p.Variable(Combiner.operand(side, k)) for k in range(count)) for side in (0, 1)]


def user_combiner(operation: ReductionOperation, resolve: Callable[[Expr], Expr]) -> Combiner:
    """Build the combiner for a user's operation, by calling its methods on placeholders."""
    count = operation.arg_count
    # With a single component, the methods take and return plain values instead of tuples.
    dtypes, left, right = (given if count > 1 else given[0] for given in ((None,) * count, *_operands(count)))
    try:
        neutrals, _ = operation.neutral_element(*[None] * count, callables_table={}, target=None)
        results, _ = operation(dtypes, left, right, {}, None)
    except AttributeError as error:
        raise KernelgenError(
            f"the reduction {type(operation).__name__} failed: {error}. Its methods are given None for each dtype."
        ) from error

    def components(value: object) -> tuple[Expr, ...]:
        return tuple(map(resolve, cast("Iterable[Expr]", converted(value if count > 1 else (value,)))))

    return Combiner(components(neutrals), components(results))


def segmented_combiner(operation: str) -> Combiner:
    """Return the combiner of pairs (value, flag), in which a set flag restarts the reduction."""
    (total, was_started), (value, starts) = _operands(2)
    joined = p.If(p.Comparison(starts, "!=", 0), value, OPERATORS[operation]((total, value)))
    return Combiner((Neutral(operation), 0), (joined, p.BitwiseOr((was_started, starts))))


def tuple_reduction(name: str, combiner: Combiner, loops: tuple[str, ...], terms: Sequence[Expr]) -> Expr:
    """Return a reduction with a combiner: one node for each component, in a `Results` if there are several."""
    child = Values((*terms, *map(p.Variable, loops)))
    components = tuple(Reduction(name, loops, child, Region.everything(), (), combiner, k) for k in range(len(terms)))
    return Results(components, len(components)) if len(components) > 1 else components[0]


def arg_reduction(name: str, loops: tuple[str, ...], value: Expr, index: Expr) -> Expr:
    """Return argmin or argmax as two plain reductions, each of which may run in any order.

    The first finds the extreme value, and the second the greatest index that has it. An empty range gives -1.
    """
    extreme, position = result_variable(0), result_variable(1)
    is_extreme = p.LogicalOr((p.Comparison(value, "==", extreme), p.Comparison(value, "!=", value)))
    candidate = p.If(is_extreme, TypeCast(NumType(np.dtype(np.int64)), index), _NO_INDEX)
    find_extreme = Reduction(name.removeprefix("arg"), loops, value, Region.everything())
    find_position = Reduction("max", loops, candidate, Region.everything())
    final_position = p.If(p.Comparison(position, ">", _NO_INDEX), position, -1)
    return Results((find_extreme, find_position, extreme, final_position), 2)
