"""What prefetches, precomputes and buffers share: a temporary that holds one tile of something."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, element
from kernelgen.analysis.boxes import filled_box, window
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.affine import equal, is_affine, substitute_region, try_region
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import (
    SWEPT,
    Expr,
    access,
    bounded_names,
    data_in,
    expand_rules,
    mentioned,
    parts,
    substitute,
    variables,
    walk,
)
from kernelgen.ir.instruction import REDUCTION_PIECE, Instruction, Role
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference, simplify
from kernelgen.ir.printing import show
from kernelgen.legality.data_bounds import bound_region
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class Use:
    """A place that needs the value at `coordinates`: an array's index, or a rule's arguments.

    `node` is the read or the use of the rule, and None for a write.
    """

    instruction: Instruction
    scope: AccessScope
    coordinates: tuple[Expr, ...]
    node: Expr | None = None


def _are_equal(one: Expr, other: Expr, kernel: KernelIR) -> bool:
    """Return whether two coordinates are equal. Only affine ones are simplified, since data may wrap."""
    return one == other or (is_affine(one, kernel.integers) and simplify(one) == simplify(other))


def _variables_of_data(condition: Expr) -> set[str]:
    """Return the variables in the data that a data bound reads, or all variables of any other condition."""
    data = data_in(condition)
    return variables(*data) if data else variables(condition)


class Tile:
    """The coordinates that some uses cover while the loops `sweep` run and the others stand still.

    `sources` are the variables that the values are made from, and `pinned` are more loops for
    each iteration of which the tile is made anew, unless they are swept or not around all uses. If it `is_placed`,
    no loop is added to those for writing a source, and the legality check says whether that will do.

    outer           the loops around the copies
    instance_loops  those of them in whose iterations the tile differs, which become the temporary's instance axes
    fixed           by axis, the coordinates that are the same for all uses, and so take no storage
    axes            the other axes
    windows         the range that the tile covers on each of `axes`
    """

    def __init__(
        self,
        kernel: KernelIR,
        name: str,
        uses: Sequence[Use],
        sweep: Sequence[str],
        sources: set[str],
        pinned: set[str],
        is_buffer: bool = False,
        is_placed: bool = False,
    ) -> None:
        self.kernel, self.name, self.uses = kernel, name, uses
        for loop in sweep:
            if not any(loop in use.scope.loops for use in uses):
                raise KernelgenError(f"no access that {name!r} would hold is inside the swept loop {loop!r}")
        first = uses[0]
        unswept = (n for n in first.scope.loops if n not in (*sweep, *SWEPT))
        self.outer = tuple(n for n in unswept if all(n in use.scope.loops for use in uses))
        invariant = {*self.outer, *kernel.arrays, *kernel.arg_dict}
        self.fixed = {
            axis: coordinate
            for axis, coordinate in enumerate(first.coordinates)
            if all(_are_equal(use.coordinates[axis], coordinate, kernel) for use in uses)
            and variables(coordinate) <= invariant
            # A store must go where the writes would have gone, whatever happens to an index array.
            and (is_affine(coordinate, kernel.integers) or not is_buffer)
        }
        self.axes = [axis for axis in range(len(first.coordinates)) if axis not in self.fixed]
        moving = [use.coordinates[axis] for use in uses for axis in self.axes]
        for coordinate in moving:
            if not is_affine(coordinate, kernel.integers):
                raise KernelgenError(
                    f"{name!r} cannot hold a tile along the index {show(coordinate)}, which is not affine. "
                    "Make a rule with affine arguments by extract_subst, and precompute that."
                )
        sources = sources | mentioned(*self.fixed.values())
        users = {use.instruction for use in uses}

        # A loop that holds a writer of a source may change it from one iteration to the next.
        def loops_writing(names: set[str]) -> set[str]:
            writers = [i for i in kernel.instructions if names & {*i.targets} and not (is_buffer and i in users)]
            # Each written iteration may have its own instance of a temporary, whatever the writer's present loops.
            written = {loop for i in writers if i.target in kernel.temporary_variables for loop in i.origin}
            instances = (value for loop, value in first.instruction.origin.items() if loop in written)
            return {loop for i in writers for loop in i.loops} | variables(*instances)

        needed = variables(*moving, *self.fixed.values()) | (set() if is_placed else loops_writing(sources)) | pinned
        self._inherit_bounds(needed)
        needed |= variables(*self.guards, *self.bounds) | loops_writing(mentioned(*self.guards, *self.bounds))
        self.instance_loops = tuple(loop for loop in self.outer if loop in needed)
        if is_buffer and is_placed:
            self.outer = self.instance_loops
        covered = self.cells(uses) & kernel.assumed
        self.windows = {
            axis: window(covered, element(axis), self.instance_loops, kernel.parameters) for axis in self.axes
        }

    def _inherit_bounds(self, needed: set[str]) -> None:
        """Choose the data bounds that the copies take over from the uses, and the guards of those.

        A bound is taken if all uses have it, its data does not change while the tile is used, and it bounds a loop that
        is `needed`, or that another chosen bound mentions.
        """
        loops = self.kernel.all_inames()
        common = [c for c in self.uses[0].scope.conditions if all(c in use.scope.conditions for use in self.uses)]
        invariant = [c for c in common if _variables_of_data(c) & loops <= set(self.outer)]
        self.bounds: list[Expr] = []
        for bound in reversed(list(filter(data_in, invariant))):
            if bounded_names(bound) & (needed | variables(*self.bounds)) & loops:
                self.bounds.insert(0, bound)
        last = max(map(invariant.index, self.bounds), default=0)
        self.guards = [condition for condition in invariant[:last] if not data_in(condition)]
        self.data: dict[Expr, str] = {datum: f"'datum{k}" for k, datum in enumerate(data_in(*self.bounds))}
        # Whether the copy reads only what the uses would.
        self.is_exact = all({*self.bounds, *self.guards} >= set(use.scope.conditions) for use in self.uses)

    def _predicates(self, uses: Sequence[Use], values: Mapping[str, Expr], domain: Region) -> tuple[Expr, ...]:
        """Return a copy's predicates: the guards, and what the data bounds add to its `domain`."""
        if not self.bounds:
            return ()
        bounded = Region.intersection(bound_region(bound, self.data) for bound in self.bounds)
        remainder = substitute_region(self.cells(uses, bounded), values).given(domain)
        pieces = [c.region() for c in remainder.constraints]
        if not (len(remainder.pieces()) == 1 and Region.intersection(pieces) <= remainder):
            pieces = [remainder]
        data = {name: datum for datum, name in self.data.items()}
        bounds = (substitute(condition_of(piece), data) for piece in pieces)
        return (*self.guards, *sorted(bounds, key=lambda bound: len(variables(bound).difference(self.outer))))

    def cells(self, uses: Sequence[Use], limit: Region | None = None) -> Region:
        """Return the map iteration of `outer` -> coordinates that some uses need, in the iterations within `limit`."""
        limit = limit or Region.everything()

        def needed_by(use: Use) -> Region:
            coordinates = equal((element(axis), use.coordinates[axis]) for axis in self.axes)
            return (use.scope.domain & limit & coordinates).without(set(use.scope.loops).difference(self.outer))

        return Region.union(map(needed_by, uses)).simplified()

    def temporary(self) -> Temporary:
        shape = tuple(self.windows[axis].size for axis in self.axes)
        return Temporary(self.name, shape=shape, shape_is_inferred=True, instance_axes=len(self.instance_loops))

    def element_at(self, coordinates: Sequence[Expr]) -> Expr:
        """Return the element of the temporary that holds the value at these coordinates."""
        offsets = (difference(coordinates[axis], self.windows[axis].base) for axis in self.axes)
        return access(self.name, (*map(p.Variable, self.instance_loops), *offsets))

    def coordinates(self, loops: Sequence[str]) -> tuple[Expr, ...]:
        """Return the coordinates at an iteration of a copy, which has one of `loops` for each of `axes`."""
        moving = {axis: add(self.windows[axis].base, p.Variable(n)) for axis, n in zip(self.axes, loops, strict=True)}
        return tuple(value for _, value in sorted({**self.fixed, **moving}.items()))

    def copy(
        self, key: str, role: Role, value: Expr, loops: Sequence[str], uses: Sequence[Use], bounding_box: bool = False
    ) -> Instruction:
        """Return the instruction that loads the tile from `value`, or stores it there, where `uses` need it."""
        coordinates = self.coordinates(loops)
        cells = self.cells(uses)
        if bounding_box:
            cells = filled_box(cells, [element(axis) for axis in self.axes])
        tile_element = self.element_at(coordinates)
        first = uses[0].instruction
        values = {element(axis): coordinates[axis] for axis in self.axes}
        domain = substitute_region(cells, values).simplified()
        self._require_in_bounds(value, domain, loops)
        reducing = [loop for loop in self.outer if loop not in first.loops]
        return Instruction(
            id=key,
            assignee=value if role is Role.STORE else tile_element,
            expression=tile_element if role is Role.STORE else value,
            loops=(*self.outer, *loops),
            domain=domain,
            predicates=self._predicates(uses, values, domain),
            pieces={
                **{n: piece for n, piece in first.pieces.items() if n in self.outer},
                **dict.fromkeys(reducing, REDUCTION_PIECE),
            },
            place=first.place,
            written_id=key,
            origin={
                loop: value
                for loop, value in first.origin.items()
                if variables(value) & self.kernel.all_inames() <= set(self.outer)
                and all(use.instruction.origin.get(loop) == value for use in uses)
            },
            role=role,
        )

    def _require_in_bounds(self, value: Expr, domain: Region, loops: Sequence[str]) -> None:
        """Raise if a copy may leave an array of a Python function.

        Such a function may test its indices as it runs, and a copy would come before that test.
        """
        kernel, integers = self.kernel, {*self.kernel.integers, *loops}
        for node in (node for node in walk(expand_rules(value)) if isinstance(node, p.Subscript)):
            array = kernel.arrays[parts(node)[0]]
            if self.bounds or not array.is_vouched_for:
                continue
            for index, extent in zip(reversed(node.index), reversed(array.shape or ()), strict=False):
                if extent is None:
                    continue
                inside = try_region(
                    p.LogicalAnd((p.Comparison(0, "<=", index), p.Comparison(index, "<", extent))), integers
                )
                if inside and not domain & kernel.assumed <= inside:
                    raise IllegalTransformError(
                        f"{self.name!r} would copy {show(node)}, which may be out of bounds. "
                        "Sweep fewer loops, or leave out fetch_bounding_box."
                    )

    def surround(
        self, edited: Sequence[Instruction], before: Sequence[Instruction], after: Sequence[Instruction] = ()
    ) -> KernelIR:
        """Return the kernel with the `edited` instructions, and copies before the first use and after the last."""
        users = {use.instruction.id for use in self.uses}
        places = [k for k, instruction in enumerate(edited) if instruction.id in users]
        start, stop = places[0], places[-1] + 1
        return self.kernel.with_instructions((*edited[:start], *before, *edited[start:stop], *after, *edited[stop:]))


def require_stageable(kernel: KernelIR, name: str) -> None:
    """Raise if a variable is an accumulator or is privatised, and so cannot be copied or laid out anew."""
    temporary = kernel.temporary_variables.get(name)
    if temporary and temporary.is_accumulator:
        raise KernelgenError(f"{name!r} is a reduction's accumulator, which is kept in registers without a copy")
    if temporary and temporary.privatized_axes:
        raise KernelgenError(f"{name!r} is privatised already; do this before that")
