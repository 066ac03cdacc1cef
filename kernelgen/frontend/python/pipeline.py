"""From a Python function to a kernel: the passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.assumptions import note_assumptions
from kernelgen.frontend.python.building.functions import build_graph
from kernelgen.frontend.python.callees import Callee
from kernelgen.frontend.python.graph import Graph, OpKind
from kernelgen.frontend.python.inference import check_support, infer_kinds
from kernelgen.frontend.python.inlining import Inlining, MustInline, TypedSubroutine
from kernelgen.frontend.python.inputs import Input
from kernelgen.frontend.python.kinds import Kind, NumberKind, ObjectKind, is_held
from kernelgen.frontend.python.lists import check_list_updates
from kernelgen.frontend.python.liveness import find_last_uses
from kernelgen.frontend.python.lowering.function import lower
from kernelgen.frontend.python.lowering.writer import LoweringSettings
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.options import kernel_options
from kernelgen.frontend.python.rewrites import expose_updates, fold_constants, remove_dead_code
from kernelgen.frontend.python.source import Definition
from kernelgen.frontend.python.ssa import find_dominators, guard_unassigned, to_ssa
from kernelgen.frontend.python.variables import find_reductions, leave_ssa
from kernelgen.frontend.python.watching import Watched
from kernelgen.ir.kernel import Options
from kernelgen.ir.subroutine import Subroutine
from kernelgen.polyhedra.budget import budget
from kernelgen.support.config import timed

# These run after `build_graph`, which also inlines, and before `lower`, which needs the sizes of a call.
PASSES: tuple[Callable[[Graph], None], ...] = (
    find_dominators,
    # Before SSA, so that the flags get their phis like any variable.
    guard_unassigned,
    to_ssa,
    infer_kinds,
    # After the types, which say what can be reached.
    check_support,
    # Before folding, which forgets where constants came from, and that two constant lists are one object.
    note_assumptions,
    check_list_updates,
    fold_constants,
    expose_updates,
    remove_dead_code,
    find_last_uses,
    leave_ssa,
    find_reductions,
)

# A function with more, once all its calls are inlined, compiles much faster as a host program.
_MOST_OPERATIONS = 2500
_MOST_LOOPS = 24


class TooLarge(Exception):
    """A function, with all its calls inlined, would take long to compile as one kernel."""


def _subroutine(
    watched: Watched,
    settings: LoweringSettings,
    options: Options,
    active: tuple[Definition, ...],
    callee: Callee,
    kinds: tuple[Kind, ...],
) -> TypedSubroutine | None:
    """Compile a callee as a subroutine, or return None if it is more than arithmetic on numbers.

    An error in the callee gives None too, and is reported when the callee is inlined.
    """
    if callee.definition in active:
        return None
    try:
        graph = typed_graph(callee, kinds, watched, settings, options, active=(*active, callee.definition))
        if graph.captured:
            return None
        inputs = [Input(f"x{position}", kind) for position, kind in enumerate(kinds)]
        with budget(f"jit of {graph.name!r}"):
            lowered = lower(graph, inputs, replace(settings, parallel=False, is_emitted=True))
    except KernelgenError:
        return None

    if lowered.has_status or len(lowered.numbers) != 1:
        return None
    result = next(graph.types[op.args[0]] for _, op in graph.all_ops() if op.kind is OpKind.RETURN)
    if not isinstance(result, NumberKind):
        return None
    if any(case.type.kind in "biu" or not is_held(case, result.type) for case in result.cases):
        return None
    if any(array.shape for array in lowered.kernel.arrays.values()):
        return None
    return Subroutine(replace(lowered.kernel, options=kernel_options(graph, options))), NumberKind(result.type)


def _require_small(graph: Graph) -> None:
    operations = sum(op.kind is not OpKind.READ for block in graph.blocks for op in block.ops)
    loops = len({block.loop for block in graph.blocks if block.loop})
    for count, most, what in ((operations, _MOST_OPERATIONS, "operations"), (loops, _MOST_LOOPS, "loops")):
        if count > most:
            raise TooLarge(f"it would have {count} {what}, and take long to compile")


def typed_graph(
    function: Jitted | Callee,
    arguments: Sequence[Kind],
    watched: Watched,
    settings: LoweringSettings,
    options: Options,
    show: Callable[[str, Graph], None] = lambda *_: None,
    active: tuple[Definition, ...] = (),
    must_be_small: bool = False,
) -> Graph:
    """Build the graph of a function for arguments of these kinds, and run all passes on it.

    `show` sees the graph after each pass. `active` has the subroutines that are being compiled further out.
    The work starts again whenever a callee turns out not to work as a subroutine.
    """
    static_values = [kind.value if isinstance(kind, ObjectKind) else None for kind in arguments]
    inlining = Inlining(functools.partial(_subroutine, watched, settings, options, active))
    while True:
        inlining.copies.clear()
        with timed("build_graph"):
            graph = build_graph(function, static_values, watched, inlining)
        if must_be_small:
            _require_small(graph)
        graph.arguments = tuple(arguments)
        show("build_graph", graph)
        try:
            for step in PASSES:
                with timed(step.__name__):
                    step(graph)
                show(step.__name__, graph)
        except MustInline as signal:
            inlining.forced.update(signal.args)
        else:
            for owner, name in graph.class_attributes:
                watched.attribute_by_value(owner, name)
            return graph
