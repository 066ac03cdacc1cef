"""Find the accesses of one iteration that are neighbours in memory, as `pos[j, 0]` and `pos[j, 1]` are.

Where each lane must go to memory on its own, it can then move both elements at once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pymbolic.primitives as p

from kernelgen.codegen.nodes import (
    INT64,
    Buffer,
    Const,
    For,
    Index,
    Load,
    Op,
    Statement,
    Value,
    Var,
    changed_in,
    names_in,
    statements_of,
)
from kernelgen.codegen.vectors.single_assignment import constants_of
from kernelgen.codegen.vectors.values import is_proven_in_bounds
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add, terms

_PAIRED = np.dtype(np.float64)


class Neighbours:
    """Compares the indices in a loop's body, which must be in single assignment."""

    def __init__(self, body: Sequence[Statement]) -> None:
        self.constants = constants_of(body)
        loops = {statement.name for statement in statements_of(For, body)}
        # What may change between two statements of a block.
        self.changing = changed_in(body) - self.constants.keys() - loops
        # A variable for each integer that is no sum.
        self.atoms: dict[Value, Expr] = {}

    def _as_sum(self, value: Value) -> Expr:
        match value:
            case Index(expr):
                return expr
            case Const(text):
                return int(text)
            case Var(name) if name in self.constants and self.changing.isdisjoint(names_in(self.constants[name])):
                return self._as_sum(self.constants[name])
            case Op("+", args) if value.dtype == INT64:
                return add(*map(self._as_sum, args))
            case Op("minus", (operand,)) if value.dtype == INT64:
                return p.Product((-1, self._as_sum(operand)))
        return self.atoms.setdefault(value, p.Variable(f"'atom{len(self.atoms)}"))

    def pairs(self, accesses: Iterable[Load]) -> Iterator[tuple[Load, Load]]:
        """Yield disjoint pairs of accesses to doubles, of which the second is right behind the first."""
        rows: dict[tuple[Buffer, tuple[object, ...]], dict[int, Load]] = defaultdict(dict)
        for access in accesses:
            buffer = access.buffer
            if buffer.dtype != _PAIRED or 1 not in buffer.strides or self.changing & names_in(*access.index):
                continue
            forms = [terms(self._as_sum(axis)) for axis in access.index]
            fastest = len(forms) - 1 if buffer.strides[-1] == 1 else buffer.strides.index(1)
            place = forms[fastest].pop(1, 0)
            row = (is_proven_in_bounds(access), *(frozenset(form.items()) for form in forms))
            rows[buffer, row].setdefault(place, access)
        for places in rows.values():
            # Runs of successive places.
            for _, run in itertools.groupby(enumerate(sorted(places)), lambda each: each[1] - each[0]):
                members = [places[place] for _, place in run]
                yield from zip(members[::2], members[1::2], strict=False)
