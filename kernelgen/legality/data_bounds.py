"""Decide where the data that bounds a loop is read, and compute the exact domains that follow.

To the check, a data bound is a predicate in an unbounded loop. Here it becomes a constraint again, on a name that holds
the datum from the point at which it is read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pymbolic.primitives as p

from kernelgen.analysis.tree import LoopNode, Order
from kernelgen.errors import UnprovenLimit
from kernelgen.ir.affine import is_affine, region_of
from kernelgen.ir.expr import Datum, Expr, bounded_names, data_in, mentioned, rewrite, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region


@dataclass
class Reading:
    """The assignment `name = datum` in front of a loop."""

    name: str
    datum: Expr
    # An ordered set. The datum is read in the iterations of one of these regions, if its conditions hold.
    users: dict[tuple[Region, tuple[Expr, ...]], None] = field(default_factory=dict)


def bound_region(bound: Expr, names: Mapping[Expr, str]) -> Region:
    """Return the set on which a data bound holds, with each datum replaced by its name in `names`."""
    return region_of(rewrite(bound, lambda node: p.Variable(names[node]) if isinstance(node, Datum) else None))


class DataBounds:
    """The reads of all data bounds in a loop tree. Making one raises an UnprovenLimit if a loop is left unbounded.

    `may_read` says in front of which loops data can be read.
    """

    def __init__(self, kernel: KernelIR, order: Order, may_read: Callable[[LoopNode], bool] = lambda _: True) -> None:
        self.kernel, self.order, self.may_read = kernel, order, may_read
        # loop -> datum -> its read in front of that loop
        self.readings: dict[LoopNode, dict[Expr, Reading]] = defaultdict(dict)
        # By id, for the instructions that have data bounds: the domain with those bounds, and the other predicates.
        self.domains: dict[str, Region] = {}
        self.predicates: dict[str, tuple[Expr, ...]] = {}
        for instruction in kernel.instructions:
            if data_in(*instruction.predicates):
                self._place_readings(instruction)
        for instruction in dict.fromkeys(i for loop in self.readings for i in loop.instructions):
            if not self._is_bounded(instruction):
                raise Mismatch(f"{kernel.quoted(instruction)}This has lost the bound of one of its loops.")

    def _is_bounded(self, instruction: Instruction) -> bool:
        """Return whether an instruction's loops are bounded, by its domain or by data.

        A partial result passes in any case: storage allocation refuses an unbounded one with a better message.
        """
        temporary = self.kernel.temporary_variables.get(instruction.target)
        is_exempt = instruction.id in self.domains or (temporary is not None and temporary.is_partial_result)
        return is_exempt or instruction.domain.is_bounded(instruction.loops)

    def _is_invariant(self, expr: Expr, loop: LoopNode, inner: set[str]) -> bool:
        """Return whether an expression keeps its value throughout `loop`. `inner` names that loop and those inside."""
        return mentioned(expr).isdisjoint(inner.union(*(i.targets for i in loop.instructions)))

    def _has_affine_indices(self, datum: Expr) -> bool:
        """Return whether a datum has only affine indices. These are proven in bounds without the help of guards."""
        indices = (axis for node in walk(datum) if isinstance(node, p.Subscript) for axis in node.index)
        return all(is_affine(axis, self.kernel.integers) for axis in indices)

    def _guards_for_reading(
        self, bound: Expr, earlier: Sequence[Expr], loop: LoopNode, inner: set[str], domain: Region
    ) -> tuple[Expr, ...] | None:
        """Return the conditions under which a bound's data is read in front of `loop`, or None if not there.

        `earlier` are the predicates in front of the bound, which may protect the read.
        """
        if loop.name not in bounded_names(bound) and domain.bounds_loop(loop.name, inner):
            return None
        data = data_in(bound)
        if not all(self._is_invariant(datum, loop, inner) for datum in data):
            return None
        if all(self._is_invariant(condition, loop, inner) for condition in earlier):
            return tuple(earlier)
        return () if all(map(self._has_affine_indices, data)) else None

    def _place_readings(self, instruction: Instruction) -> None:
        """Read each of an instruction's data bounds in front of the outermost loop that needs it and allows it."""
        path = self.order.path[instruction.id]
        domain, pending = instruction.domain, list(instruction.predicates)
        for depth, loop in enumerate(path):
            inner = {later.name for later in path[depth:]}
            runs = domain.without(inner)
            bounds = [bound for bound in pending if data_in(bound) and self.may_read(loop)]
            for bound in bounds:
                guards = self._guards_for_reading(bound, pending[: pending.index(bound)], loop, inner, domain)
                if guards is None:
                    continue
                data, readings = data_in(bound), self.readings[loop]
                for datum in data:
                    name = f"{loop.name}'bound{len(readings) or ''}"
                    readings.setdefault(datum, Reading(name, datum)).users[runs, guards] = None
                domain &= bound_region(bound, {datum: readings[datum].name for datum in data})
                pending.remove(bound)
            if not domain.bounds_loop(loop.name, inner):
                raise UnprovenLimit(
                    f"{self.kernel.quoted(instruction)}Loop {loop.name!r} is bounded by data that cannot be read "
                    "in front of it. Keep it inside the loops that this data depends on, and on a device inside the "
                    "group loops; or give its domain a bound in the sizes too."
                )
        self.domains[instruction.id], self.predicates[instruction.id] = domain, tuple(pending)

    def read_within(self, key: str, depth: int) -> list[str]:
        """Return the names of the data that are read inside the first `depth` loops of the instruction `key`."""
        return [reading.name for loop in self.order.path[key][depth:] for reading in self.readings[loop].values()]
