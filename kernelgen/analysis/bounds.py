"""The static bounds check: finding affine indices that leave their arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, element, refs_by_variable
from kernelgen.analysis.witness import sizes_text, values_text
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import is_affine, region_of
from kernelgen.ir.expr import Expr, substitute
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, simplify
from kernelgen.ir.lower_bounds import lower_bound
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Overrun:
    """An access that is out of bounds on one axis.

    `cells` is the part of the map iteration -> element in which the index is negative or at least `extent`.
    """

    ref: Ref
    axis: int
    extent: Expr
    cells: Region

    def error(self, kernel: KernelIR, sizes: Region, kind: type[KernelgenError] = KernelgenError) -> KernelgenError:
        """Return an error that shows one such iteration, for parameters in the set `sizes`."""
        loops = self.ref.scope.loops
        point = (self.cells & sizes).sample(loops)
        name, first = self.ref.name, lower_bound(kernel.arrays[self.ref.name], self.axis)

        def evaluated(size: Expr) -> str:
            number = simplify(substitute(size, point))
            return show(number) if number == size or "'" in show(size) else f"{show(size)} = {show(number)}"

        distance = point[element(self.axis)]
        value = show(add(distance, substitute(first, point)))
        if distance < 0:
            bound = f"below the lower bound {evaluated(first)}"
        elif first == 0:
            bound = f"but the extent is {evaluated(self.extent)}"
        else:
            bound = f"above the upper bound {evaluated(add(self.extent, first, -1))}"
        shown = {name: value for name, value in point.items() if "'" not in name}
        subject = f"At ({values_text(loops, point)}) the" if loops else "The"
        return kind(
            f"kernel {kernel.name!r}: {show(kernel.declared(self.ref.expr))} is out of bounds on axis {self.axis} of "
            f"{self.ref.name!r}. {subject} index "
            f"{kernel.shown_index(name, self.axis, self.ref.index[self.axis])} is {value}, "
            f"{bound}{sizes_text(kernel, shown)}.",
            self.ref.place,
        )


def affine_shapes(kernel: KernelIR) -> dict[str, tuple[Expr | None, ...]]:
    """Return the shape of each array, with None for each extent that is not affine in the parameters."""
    return {
        name: tuple(e if e is not None and is_affine(e, kernel.parameters) else None for e in array.shape or ())
        for name, array in kernel.arrays.items()
    }


def overruns(kernel: KernelIR, shapes: Mapping[str, tuple[Expr | None, ...]]) -> Iterator[Overrun]:
    """Yield the accesses that leave their array for some parameters. Extents must be affine or None.

    An array that `shapes` lacks is not checked.
    """
    for name, refs in refs_by_variable(kernel).items():
        if not kernel.arrays[name].has_binding_shape:
            continue
        for ref in {ref.cells: ref for ref in refs}.values():
            for axis, extent in enumerate(shapes.get(name, ())):
                if ref.is_known[axis] and extent is not None:
                    index = p.Variable(element(axis))
                    outside = p.LogicalOr((p.Comparison(index, "<", 0), p.Comparison(index, ">=", extent)))
                    cells = ref.cells & region_of(outside) & kernel.assumed
                    if not cells.is_empty:
                        yield Overrun(ref, axis, extent, cells)
