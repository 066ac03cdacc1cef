"""The range of one loop. The loops around it are parameters to isl's AST builder.

One loop at a time keeps the builder's cost flat, where a whole nest of instructions with
different domains would make it explode.
"""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p

from kernelgen.ir.isl_ast import Scan, condition_of, greatest, least, scan
from kernelgen.ir.linear import TRUE, simplify
from kernelgen.polyhedra.region import Region


def range_of(region: Region, loop: str, context: Region) -> tuple[Scan, Region]:
    """A loop that visits all of a region, and what is known to hold inside it."""
    pieces: Sequence[Region] = region.pieces()
    for candidate in (region, region.hull()) if len(pieces) == 1 else ((region & context).hull(),):
        if (candidate & context).is_bounded([loop]) and (found := scan(candidate, loop, context)):
            return found, context & candidate
    # No one bound holds for all pieces. The instructions' own guards skip the gaps.
    relaxed = [piece.relaxed() & context.relaxed() for piece in pieces]
    first = simplify(p.Min(tuple(least(piece, loop) for piece in relaxed)))
    last = simplify(p.Max(tuple(greatest(piece, loop) for piece in relaxed)))
    return Scan(condition_of(region.shadow([loop]).given(context)), first, last, 1, TRUE), context
