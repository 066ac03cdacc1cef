"""Choose the storage of temporaries: as little as holds the instances that are live at the same time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, element, refs_by_variable
from kernelgen.analysis.boxes import Unbounded, Window, window
from kernelgen.analysis.lifetimes import enclosing_loops, stays_in
from kernelgen.analysis.tree import LoopNode, Order
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import AddressSpace, Temporary
from kernelgen.ir.expr import SWEPT, Expr, parts, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Axis:
    """One axis of storage, which holds the values in `window`.

    `source` is the name of the loop that indexes it, or the position of an index of the temporary.
    """

    source: str | int
    window: Window

    def of(self, index: Sequence[Expr]) -> Expr:
        """Return the value on this axis of an access with some index, before the window's base is subtracted."""
        return p.Variable(self.source) if isinstance(self.source, str) else index[self.source]


@dataclass(frozen=True)
class Storage:
    """The memory of one temporary. It is private to each iteration of the loops `home`.

    The axes go from the slowest to the fastest. A scalar has none.
    """

    name: str
    home: tuple[LoopNode, ...]
    axes: tuple[Axis, ...]
    space: AddressSpace = AddressSpace.PRIVATE
    # Whether its writers run on all lanes of the axes that they are outside of.
    is_repeated: bool = False
    # Whether it is local, and several lanes may store one value to one element at once.
    has_equal_stores: bool = False
    # The first temporary in the memory that this one reuses.
    successor_of: str | None = None

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(axis.window.size for axis in self.axes)

    @property
    def constant_size(self) -> int | None:
        """The number of elements, if it is a constant."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.axes) else None


def unknown_shape(temporary: Temporary) -> KernelgenError:
    return KernelgenError(
        f"the shape of the temporary {temporary.alias_of or temporary.name!r} cannot be found from its indices; "
        "declare it with TemporaryVariable. If it has a value for each iteration of a loop that only data bounds, "
        "as across a barrier, give that loop a bound in the sizes too."
    )


class Lifetime:
    """The accesses to one temporary, and its `scope`: the loops of which each iteration could have its own copy."""

    def __init__(self, kernel: KernelIR, order: Order, name: str) -> None:
        self.kernel = kernel
        self.temporary = kernel.temporary_variables[name]
        self.refs: list[Ref] = refs_by_variable(kernel)[name]
        self.scope = enclosing_loops(kernel, order, name)

    def depth_outside(self, is_excluded: Callable[[LoopNode], bool]) -> int:
        """Return the number of loops of the scope that are outside the first excluded one."""
        return next((depth for depth, loop in enumerate(self.scope) if is_excluded(loop)), len(self.scope))

    def storage(self, depth: int, space: AddressSpace = AddressSpace.PRIVATE, lanes: Collection[str] = ()) -> Storage:
        """Return storage that is private to each iteration of the first `depth` loops of the scope, and of `lanes`."""
        kernel, temporary, refs = self.kernel, self.temporary, self.refs
        fixed = [*(loop.name for loop in self.scope[:depth]), *lanes]
        # Loops make denser axes than the written iterations that the instance axes count.
        indexing = variables(*refs[0].index[: temporary.instance_axes])
        expanded = [
            loop
            for loop in refs[0].scope.loops
            if loop in indexing
            and loop not in fixed
            and all(loop in ref.scope.loops for ref in refs)
            and stays_in(kernel, refs, loop, fixed)
        ]
        domains = Region.union(ref.scope.domain for ref in refs) & kernel.assumed
        try:
            axes = [Axis(loop, window(domains, loop, fixed, kernel.parameters)) for loop in expanded]
        except Unbounded as limit:
            raise Unbounded(f"{kernel.quoted(refs[0].instruction)}{limit}") from None
        known = {*fixed, *expanded, *kernel.parameters}
        hidden = temporary.instance_axes
        declared_order = temporary.axis_order(len(temporary.shape or ()))
        positions = [*self._instance_axes_as_walked(), *(hidden + axis for axis in declared_order)]
        seen_by_c = self._axes_seen_by_c(positions)
        for position in positions:
            needed = Window(0, self._extent(position)) if position in seen_by_c else self._window_at(position, known)
            if needed:
                axes.append(Axis(position, needed))
        if not seen_by_c:
            # The axis of a `vec` loop is the fastest.
            axes.sort(key=lambda axis: isinstance(axis.source, str) and kernel.tag(axis.source).kind is TagKind.VECTOR)
        return Storage(temporary.name, self.scope[:depth], tuple(axes), space)

    def _axes_seen_by_c(self, positions: Sequence[int]) -> Sequence[int]:
        """Return the last of the `positions`, from the first on that a C function walks. They stay as declared."""
        passed = (parts(part.child) for ref in self.refs for part in ref.instruction.passed_to_c)
        indices = [index for name, index in passed if name == self.temporary.name]
        return list(dropwhile(lambda k: all(variables(index[k]).isdisjoint(SWEPT) for index in indices), positions))

    def _extent(self, position: int) -> Expr:
        """Return the declared or inferred extent of the axis at a position of the index."""
        temporary = self.temporary
        extent = (*[None] * temporary.instance_axes, *(temporary.shape or ()))[position]
        if extent is None:
            raise unknown_shape(temporary)
        return extent

    def _instance_axes_as_walked(self) -> list[int]:
        """Return the positions of the instance axes, with the one last that the deepest access walks fastest."""
        ref = max(self.refs, key=lambda ref: len(ref.scope.loops))

        def depth(position: int) -> int:
            return max((k for k, n in enumerate(ref.scope.loops) if n in variables(ref.index[position])), default=0)

        return sorted(range(self.temporary.instance_axes), key=depth)

    def _window_at(self, position: int, known: set[str]) -> Window | None:
        """Return the values that one index takes while the variables `known` are fixed, or None if it needs no axis."""
        kernel, temporary, refs = self.kernel, self.temporary, self.refs
        index = refs[0].index[position]
        is_affine = all(ref.is_affine[position] for ref in refs)
        if is_affine and variables(index) <= known and all(ref.index[position] == index for ref in refs):
            return None
        hidden, shape = temporary.instance_axes, temporary.shape or ()
        declared = shape[position - hidden] if position >= hidden else None
        is_known = is_affine and (declared is None or all(ref.is_known[position] for ref in refs))
        is_fixed = isinstance(declared, int) or (declared is not None and temporary.is_vouched_for)
        if not is_known or (is_fixed and not temporary.shape_is_inferred):
            return Window(0, self._extent(position))
        cells = Region.union(ref.cells for ref in refs) & kernel.assumed
        used = window(cells, element(position), known - kernel.parameters, kernel.parameters)
        return used if used.size != 1 else None


def used_temporaries(kernel: KernelIR) -> list[str]:
    """Return the temporaries that some instruction accesses, without the constant tables."""
    refs = refs_by_variable(kernel)
    return [name for name in kernel.temporary_variables if name in refs and name not in kernel.tables]


def host_storage(kernel: KernelIR, order: Order) -> dict[str, Storage]:
    """Return the storage of each temporary on the CPU, where it is declared in the innermost loop possible."""
    storage = {}
    for name in used_temporaries(kernel):
        lifetime = Lifetime(kernel, order, name)
        storage[name] = lifetime.storage(len(lifetime.scope))
        # Only a scalar can become a vector.
        if storage[name].axes and lifetime.scope and kernel.tag(lifetime.scope[-1].name).kind is TagKind.VECTOR:
            storage[name] = lifetime.storage(len(lifetime.scope) - 1)
    return storage
