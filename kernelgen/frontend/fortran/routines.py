"""A kernel for each whole routine of a Fortran file."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from kernelgen.frontend.fortran.calls import Lowering
from kernelgen.frontend.fortran.directives import refuse_conditional_lines
from kernelgen.frontend.fortran.effects import Effects
from kernelgen.frontend.fortran.kernels import finished, size_variables
from kernelgen.frontend.fortran.scopes import Scope, Unit
from kernelgen.frontend.fortran.syntax import RETURN, OutsideSubset
from kernelgen.frontend.fortran.variables import Boundary
from kernelgen.ir.kernel import KernelIR
from kernelgen.polyhedra.budget import budget


def routine_kernel(routine: Scope, effects: Effects) -> KernelIR:
    """Return a kernel that takes the routine's dummies, then its result, then any variables of modules and hosts."""
    if routine.obstacle:
        raise routine.obstacle
    if routine.unit is Unit.PROGRAM:
        raise OutsideSubset("it is a main program")
    signature = [routine.declare(name) for name in (*routine.dummies, *filter(None, [routine.result]))]
    mentioned = effects.mentioned(routine.body).union(signature)
    live_out = frozenset(symbol for symbol in mentioned if not (symbol.is_local and symbol.scope.routine is routine))
    live_in = effects.live_before(routine.body, live_out, {RETURN: live_out})
    live_in = frozenset(s for s in live_in if (s in live_out or s.has("dummy")) and not s.has("out", "result"))
    assigned = frozenset(effects.assigned_by(routine))
    sizes = size_variables(routine.body, mentioned)
    lowering = Lowering(Boundary(routine, False, assigned, live_in, live_out, sizes, frozenset()), effects)
    # A line such as `!$ use omp_lib` does no harm.
    lines = lowering.directives(routine).conditional_lines()
    refuse_conditional_lines([each for each in lines if not re.match(r"\s*use\b|.*::", each.text)])
    lowering.reserve_names(signature)
    for symbol in sorted(signature, key=lambda symbol: bool(symbol.axes)):
        if symbol.has("optional", "allocatable", "pointer"):
            raise OutsideSubset(f"its argument {symbol.name} is optional, allocatable or a pointer")
        lowering.storage(symbol)
    lowering.run_leavable(routine.body, RETURN)
    return finished(lowering, routine.name, signature)


class Converted(NamedTuple):
    routine: Scope
    # Its kernel, or the reason why it has none.
    kernel: KernelIR | OutsideSubset


def routine_kernels(file: Scope) -> dict[str, Converted]:
    """Convert each routine of a file. Where several have one name, each has that of its module or host in front."""
    effects, routines, converted = Effects(), list(file.routines()), {}
    counts = Counter(routine.name for routine in routines)
    for routine in routines:
        assert routine.line and routine.parent
        is_shared = counts[routine.name] > 1 and routine.parent is not file
        name = f"{routine.parent.name}_{routine.name}" if is_shared else routine.name
        try:
            with budget("reading Fortran", OutsideSubset):
                converted[name] = Converted(routine, replace(routine_kernel(routine, effects), name=name))
        except OutsideSubset as error:
            converted[name] = Converted(routine, OutsideSubset(error.reason, error.place or routine.line.place))
    return converted
