"""Values for the sizes that the user of `bench` or `profile` has left out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.autoschedule.entry import typical_sizes
from kernelgen.ir.affine import extremes_of
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.counting import fixed


def _indices(refs: Iterable[Ref], axis: int, sizes: Mapping[str, int]) -> list[int]:
    """Return the least and the greatest index on one axis, for each reference that runs at these sizes."""
    found: list[int | None] = []
    for ref in (each for each in refs if not each.is_indirect):
        index = substitute(ref.index[axis], sizes)
        iterations = fixed(ref.scope.domain, sizes)
        found += () if iterations.is_empty else extremes_of(index, iterations)
    return [each for each in found if each is not None]


def guessed_sizes(kernel: KernelIR, given: Mapping[str, int]) -> dict[str, int]:
    """Return a value for each parameter: the given one, or a typical one for a loop's bound.

    An array's own lower bound and extent, as Fortran's allocatable arrays have them, fit the elements that are used.
    """
    kernel = kernel.written
    sizes = typical_sizes(kernel) | dict(given)
    in_loops = set[str]().union(*(each.full_domain.names for each in kernel.instructions))
    refs = refs_by_variable(kernel)

    def free_name(bound: Expr | None) -> str | None:
        return bound.name if isinstance(bound, p.Variable) and bound.name in kernel.parameters - set(given) else None

    with budget("the guess of sizes"):
        for name, array in kernel.arrays_with_bounds.items():
            for axis, first in enumerate(array.lower_bounds):
                if lower := free_name(first):
                    # Indices in the IR count from the lower bound, so at 0 they are as the user wrote them.
                    moving = (ref for ref in refs.get(name, ()) if lower in variables(*ref.index[axis : axis + 1]))
                    sizes[lower] = min([1, *_indices(moving, axis, sizes | {lower: 0})])
        needed: dict[str, int] = {}
        for name, array in kernel.arrays.items():
            for axis, extent in enumerate(map(free_name, array.shape or ())):
                if extent and (indices := _indices(refs.get(name, ()), axis, sizes)):
                    needed[extent] = max(needed.get(extent, 0), max(indices) + 1)
    # An extent that bounds loops keeps at least its typical value.
    return sizes | {name: max(least, sizes[name] if name in in_loops else 1) for name, least in needed.items()}
