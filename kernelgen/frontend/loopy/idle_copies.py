"""Drop the iterations that copy an unwritten element from one temporary to another.

loopy's transforms make such copies, for instance to save every lane's value across a barrier. There they move
arbitrary bits that nothing uses. Here reading an unwritten element is an error, as it still is where the value counts.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.ir.expr import is_access, parts
from kernelgen.ir.kernel import KernelIR
from kernelgen.polyhedra.region import Region


def _without_idle_iterations(kernel: KernelIR, key: str, source: str) -> KernelIR:
    liveness = liveness_as_listed(kernel)(source)
    copy = kernel.id_to_insn[key]
    cells = [read.cells for read in liveness.unwritten if read.ref.instruction.id == key]
    if not cells:
        return kernel
    idle = Region.union(each.without(each.names - kernel.parameters - set(copy.loops)) for each in cells)
    trimmed = replace(copy, domain=(copy.domain - idle).simplified())
    return kernel.with_instructions(trimmed if each is copy else each for each in kernel.instructions)


def without_idle_copies(kernel: KernelIR) -> KernelIR:
    temporaries = {name for name, temporary in kernel.temporary_variables.items() if not temporary.table}
    for each in kernel.instructions:
        if each.loops and each.target in temporaries and is_access(each.expression):
            source, _ = parts(each.expression)
            if source in temporaries:
                kernel = _without_idle_iterations(kernel, each.id, source)
    return kernel
