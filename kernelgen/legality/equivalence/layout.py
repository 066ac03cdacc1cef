"""Validate changes of layout: each access goes to the new place of its element, and no two values share a place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import FIRST, conflict_region, same
from kernelgen.ir.affine import is_affine, region_of, try_region
from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import Expr, InBounds, TypeCast, access, children_of, mentioned
from kernelgen.ir.faults import Fault
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, terms
from kernelgen.ir.numtype import INDEX
from kernelgen.legality.equivalence.expressions import Comparer
from kernelgen.legality.equivalence.rewrites import Rewrite
from kernelgen.polyhedra.region import Region

# old index -> new access
Move = Callable[[tuple[Expr, ...]], Expr]


def _position(array: ArrayVariable, axis: int) -> int:
    """Return the position of an array's axis in its accesses, where a temporary's instance axes come first."""
    return array.instance_axes + axis


def _known_extent(array: ArrayVariable, axis: int) -> Expr:
    """Return the length of an axis along which arrays are concatenated. The transform has made sure that it has one."""
    extent = (array.shape or ())[axis]
    assert extent is not None
    return extent


def _require_moved(rewrite: Rewrite, moves: Mapping[str, Move]) -> None:
    """Raise unless the rewrite has changed nothing but the accesses to some arrays, as `moves` says."""

    def moved(name: str, index: tuple[Expr, ...]) -> Expr:
        return moves[name](index) if name in moves else access(name, index)

    rewrite.require_same_instructions()
    kept = rewrite.before.kernel.id_to_insn
    rewrite.compare_kept(Comparer(), exempt=kept)
    for key, instruction in kept.items():
        expected = instruction.map_accesses(moved)
        rewrite.compare(expected, rewrite.after.kernel.id_to_insn[key], Comparer())


def _require_room(rewrite: Rewrite, name: str, axis: int, needed: Expr | None, scale: int = 1) -> None:
    """Raise if the new length of an axis, times `scale`, can be less than `needed`."""
    kernel = rewrite.after.kernel
    extent = (kernel.arrays[name].shape or ())[axis]
    if needed is None or extent is None or terms(needed) == terms(extent):
        return
    fits = try_region(p.Comparison(multiply(scale, extent), ">=", needed), kernel.parameters)
    if fits and not kernel.assumed <= fits:
        raise rewrite.refuse(f"Axis {axis} of {name} is too short for the elements that have moved to it.")


def validate_axis_split(before: KernelIR, after: KernelIR, name: str, axis: int, count: int, order: str) -> None:
    """Raise unless `after` only splits an axis of an array into blocks of `count` elements."""
    if name not in before.written.arrays:
        # It is a copy, which the comparison with the written kernel covers.
        return
    rewrite = Rewrite.between(f'split_array_axis("{name}")', before, after)
    old = before.written.arrays[name]
    position = _position(old, axis)

    def move(index: tuple[Expr, ...]) -> Expr:
        block, within = p.FloorDiv(index[position], count), p.Remainder(index[position], count)
        halves = (block, within) if order == "C" else (within, block)
        return access(name, (*index[:position], *halves, *index[position + 1 :]))

    _require_moved(rewrite, {name: move})
    block_axis, within_axis = (axis, axis + 1) if order == "C" else (axis + 1, axis)
    _require_room(rewrite, name, block_axis, (old.shape or ())[axis], scale=count)
    _require_room(rewrite, name, within_axis, count)


def index_within(index: Expr, array: ArrayVariable, axis: int, kernel: KernelIR) -> Expr:
    """Return an index into one of several arrays that are concatenated, ready to be added to that array's start.

    An index from data gets a bounds check, since it could otherwise reach into the next array.
    """
    if is_affine(index, kernel.integers):
        return index
    if kernel.options.check_bounds is False or mentioned(index) <= kernel.integers:
        # In the narrow type of an index from data, its sum with the array's start would wrap.
        return TypeCast(INDEX, index)
    fault = Fault(f"an index is out of bounds on axis {axis} of {array.name!r}, before it was concatenated")
    return InBounds(index, _known_extent(array, axis), False, fault)


def validate_concatenation(before: KernelIR, after: KernelIR, names: Sequence[str], joined: str, axis: int) -> None:
    """Raise unless `after` only concatenates some arrays along an axis, as the array `joined`."""
    rewrite = Rewrite.between("concatenate_arrays", before, after)
    arrays = [before.written.arrays[name] for name in names]
    lengths = [_known_extent(array, axis) for array in arrays]

    def move_by(array: ArrayVariable, start: Expr) -> Move:
        position = _position(array, axis)

        def move(index: tuple[Expr, ...]) -> Expr:
            old = index_within(index[position], array, axis, before.written)
            return access(joined, (*index[:position], p.Sum((start, old)) if start else old, *index[position + 1 :]))

        return move

    _require_moved(rewrite, {array.name: move_by(array, add(0, *lengths[:k])) for k, array in enumerate(arrays)})
    _require_room(rewrite, joined, axis, add(0, *lengths))


class _Conditions:
    """Turns conditions on data into sets, with a new name for the outcome of each distinct test."""

    def __init__(self) -> None:
        self.names: dict[Expr, Expr] = {}

    def _abstract(self, condition: Expr) -> Expr:
        if isinstance(condition, p.LogicalNot):
            return p.LogicalNot(self._abstract(condition.child))
        if isinstance(condition, (p.LogicalAnd, p.LogicalOr)):
            return type(condition)(tuple(map(self._abstract, children_of(condition))))
        return p.Comparison(self.names.setdefault(condition, p.Variable(f"'test{len(self.names)}")), ">", 0)

    def of(self, ref: Ref) -> Region:
        """Return the outcomes of the tests at which a reference is evaluated."""
        return Region.intersection(region_of(self._abstract(condition)) for condition in ref.scope.conditions)


def _require_private(rewrite: Rewrite, name: str, axis: int) -> None:
    """Raise unless one loop indexes the axis, and no value outlives an iteration of that loop."""
    form, kernel = rewrite.before, rewrite.before.kernel
    refs = refs_by_variable(kernel)[name]
    shared = form.order.shared(*(ref.instruction.id for ref in refs))
    index, *others = {ref.index[axis] for ref in refs}
    if others or not (isinstance(index, p.Variable) and index.name in shared):
        raise rewrite.refuse(f"Axis {axis} of {name} is not indexed by one loop around all its uses.")
    one_iteration, conditions = same(shared[: shared.index(index.name) + 1]), _Conditions()
    for read in (ref for ref in refs if not ref.is_write):
        # Where the read may see a write of an earlier iteration, and where it is sure to see one of its own.
        carried, renewed = Region.nothing(), Region.nothing()
        for write in (ref for ref in refs if ref.is_write):
            flow = conflict_region(write, read) & form.earlier(write.instruction, read.instruction) & kernel.assumed
            write_loops = [loop + FIRST for loop in write.scope.loops]
            carried |= (flow - one_iteration).without(write_loops)
            if not write.is_indirect:
                renewed |= (flow & one_iteration).without(write_loops) & conditions.of(write)
        if not carried & conditions.of(read) <= renewed:
            raise rewrite.refuse(f"This may read a value of {name} that has outlived its iteration.", read.instruction)


def validate_dropped_axes(before: KernelIR, after: KernelIR, name: str, axes: Sequence[int]) -> None:
    """Raise unless `after` only drops axes of a temporary along which no two elements are live at once."""
    rewrite = Rewrite.between("unprivatize_temporaries_with_inames", before, after)
    hidden = before.written.temporary_variables[name].instance_axes
    gone = [hidden + axis for axis in axes]
    _require_moved(rewrite, {name: lambda index: access(name, (i for k, i in enumerate(index) if k not in gone))})
    for axis in gone:
        _require_private(rewrite, name, axis)
