"""Find the parameters that no single extent gives, such as `n` and `m` in the shape `(n + m, n - m)`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.ir.affine import equal, substitute_region, try_region
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import Expr, as_index, substitute, variables
from kernelgen.ir.isl_ast import least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import simplify
from kernelgen.polyhedra.region import Region


def _equations(
    kernel: KernelIR, shapes: Mapping[str, Sequence[Expr]], sizes: Mapping[str, Expr], is_exact: bool
) -> Iterator[Region]:
    """Yield `extent == length` for each axis where that is affine, and has a parameter that is not among `sizes`.

    With `is_exact`, leave out the axes that may be longer than their extents.
    """
    for name, lengths in shapes.items():
        array = kernel.arg_dict[name]
        if not isinstance(array, ArrayArgument) or len(array.shape or ()) != len(lengths):
            continue
        for extent, slack, length in zip(array.shape or (), array.slack, lengths, strict=True):
            if extent is None or variables(extent) <= sizes.keys() or (is_exact and slack != 0):
                continue
            equation = p.Comparison(simplify(substitute(extent, sizes)), "==", length)
            if region := try_region(equation, variables(equation)):
                yield region


def _only_value(solutions: Region, name: str, unknowns: frozenset[str]) -> Expr | None:
    """Return the value that `name` has in all solutions, as a function of the known names, or None if it has none."""
    values = solutions.without(unknowns - {name})
    if not values.is_bounded([name]):
        return None
    value = least(values, name, values.without([name]))
    return as_index(value) if values <= equal([(name, value)]) else None


def solve_together(
    kernel: KernelIR, shapes: Mapping[str, Sequence[Expr]], sizes: Mapping[str, Expr]
) -> dict[str, Expr] | None:
    """Return `sizes` with each other parameter for which the `shapes` of some arguments leave just one value.

    Return None if no values give those shapes.
    """
    sizes = dict(sizes)
    for is_exact in (True, False):
        # An extent such as `n*m` becomes affine once one factor is known.
        while unknowns := kernel.parameters.difference(sizes):
            solutions = Region.intersection(_equations(kernel, shapes, sizes, is_exact))
            if solutions.is_empty:
                return None
            # Sizes that break an assumption get an error of their own later.
            allowed = solutions & substitute_region(kernel.assumed, sizes)
            candidates = solutions if allowed.is_empty else allowed
            values = {name: _only_value(candidates, name, unknowns) for name in sorted(unknowns & solutions.names)}
            if not (found := {name: value for name, value in values.items() if value is not None}):
                break
            sizes |= found
    return sizes
