"""Text for error messages that shows one point of a region: an iteration, an element and the sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernelgen.analysis.accesses import Ref, element
from kernelgen.ir.expr import substitute
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add
from kernelgen.ir.lower_bounds import lower_bound
from kernelgen.ir.printing import show


def values_text(names: Iterable[str], point: Mapping[str, int], prefix: str = "", suffix: str = "") -> str:
    """Return text such as `i=1, j=0`. The point has each name between `prefix` and `suffix`."""
    return ", ".join(f"{name}={point.get(prefix + name + suffix, 0)}" for name in names)


def element_text(kernel: KernelIR, ref: Ref, point: Mapping[str, int]) -> str:
    """Return text such as `a[1,0]`, with the user's name and indices, and without instance axes."""
    name, array = kernel.written_name(ref.name), kernel.arrays.get(ref.name)
    hidden = array.instance_axes if array else 0

    def position(axis: int) -> str:
        if element(axis) not in point:
            return "?"
        return show(add(point[element(axis)], substitute(lower_bound(array, axis), point) if array else 0))

    index = list(map(position, range(hidden, len(ref.index))))
    return f"{name}[{','.join(index)}]" if index else name


def sizes_text(kernel: KernelIR, point: Mapping[str, int]) -> str:
    """Return text such as ` (with n=3)`, or nothing if the point has no parameter."""
    sizes = values_text(sorted(kernel.parameters.intersection(point)), point)
    return f" (with {sizes})" if sizes else ""
