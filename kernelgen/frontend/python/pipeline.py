"""From a Python function to a kernel: the passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelgen.config import timed
from kernelgen.frontend.python.build_calls import build_graph
from kernelgen.frontend.python.graph import Graph
from kernelgen.frontend.python.inference import check_support, infer_kinds
from kernelgen.frontend.python.kinds import Kind
from kernelgen.frontend.python.liveness import find_last_uses
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.rewrites import fold_constants, remove_dead_code
from kernelgen.frontend.python.source import Watched
from kernelgen.frontend.python.ssa import find_dominators, guard_unassigned, to_ssa
from kernelgen.frontend.python.variables import find_reductions, leave_ssa

# They stand between `build_graph`, which also inlines, and `lower`, which needs the sizes of a call.
PASSES: tuple[Callable[[Graph], None], ...] = (
    find_dominators,
    # Before SSA, so that the flags get their phis like any variable.
    guard_unassigned,
    to_ssa,
    infer_kinds,
    # After the types, which say what can be reached.
    check_support,
    fold_constants,
    remove_dead_code,
    find_last_uses,
    leave_ssa,
    find_reductions,
)


def passes(jitted: Jitted, arguments: Sequence[Kind], watched: Watched) -> Iterator[tuple[str, Graph]]:
    """Each pass by name, with the graph as it leaves it."""
    known: list[Any] = [getattr(kind, "value", None) for kind in arguments]
    with timed("build_graph"):
        graph = build_graph(jitted, known, watched)
    graph.arguments = tuple(arguments)
    yield "build_graph", graph
    for step in PASSES:
        with timed(step.__name__):
            step(graph)
        yield step.__name__, graph
