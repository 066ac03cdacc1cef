"""Find the variables whose writes in a loop may run in any order, because all that meet store the same value."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import crosses
from kernelgen.ir.expr import Anything, Invocation, Neutral, has_any, mentioned
from kernelgen.polyhedra.region import Region


def _is_plain_store(write: Ref) -> bool:
    """Return whether a write stores the value of its right side, and that value follows from its operands."""
    instruction = write.instruction
    is_assignment = instruction.target and instruction.writes_in_full and not instruction.accumulates
    return bool(is_assignment) and not has_any(instruction.expression, (Anything, Invocation, Neutral))


def stores_one_value(name: str, refs: Sequence[Ref], outer: Sequence[str], assumed: Region) -> bool:
    """Return whether all writes to one element of `name` store the same value, as those of `found[0] = 1` do.

    `refs` are all the references inside a loop, and the answer holds within one iteration of the loops `outer` to it.
    """
    writes = [ref for ref in refs if ref.is_write and ref.name == name]
    value = writes[0].instruction.expression
    if not all(_is_plain_store(write) and write.instruction.expression == value for write in writes):
        return False
    operands = mentioned(value)
    if any(ref.is_write and ref.name in operands for ref in refs):
        return False
    # The element must determine each loop that the value depends on.
    loops = tuple(sorted(operands.intersection(writes[0].scope.loops).difference(outer)))
    return not (loops and any(crosses(one, other, tuple(outer), loops, assumed) for one in writes for other in writes))


def without_equal_stores(
    pairs: Iterable[tuple[Ref, Ref]], refs: Sequence[Ref], outer: Sequence[str], assumed: Region
) -> Iterator[tuple[Ref, Ref]]:
    """Yield pairs of conflicting references, less the pairs of writes for which `stores_one_value` holds."""
    has_one_value = functools.cache(lambda name: stores_one_value(name, refs, outer, assumed))
    return ((a, b) for a, b in pairs if not (a.is_write and b.is_write and has_one_value(a.name)))
