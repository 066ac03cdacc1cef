"""Tell the temporaries through which lanes or groups exchange values across a barrier from those that each keeps.

After `t[i] = 0`, a barrier, `t[3-i] = x[i]` and another barrier, lane `i` reads its neighbour's value from `t[i]`.
Liveness alone would give each lane a copy, since each has written the element that it reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import crosses
from kernelgen.ir.data import AddressSpace, Temporary
from kernelgen.ir.expr import mentioned, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind


def tag_kinds(kernel: KernelIR, loop: str) -> set[TagKind]:
    """Return the kinds of the tags of the present loops that a written loop has become."""
    present = variables(*(i.origin[loop] for i in kernel.instructions if loop in i.origin))
    return {kernel.tag(name).kind for name in present}


def _varying(written: KernelIR, loop: str) -> set[str]:
    """Return a loop's name, and the variables into which a value that depends on it may flow inside that loop."""
    inside = [instruction for instruction in written.instructions if loop in instruction.loops]
    varying = {loop}
    while added := {name for i in inside if varying & i.reads for name in i.targets} - varying:
        varying |= added
    return varying


def _would_race(written: KernelIR, writes: Sequence[Ref], loop: str) -> bool:
    """Return whether a write stores a value of each iteration's own to one element, so that it needs private copies."""
    varying = _varying(written, loop)
    return any(
        write.is_certain
        and not write.instruction.is_atomic
        and varying & mentioned(write.instruction.expression)
        and crosses(write, write, write.scope.loops[: write.scope.loops.index(loop)], (loop,), written.assumed)
        for write in writes
    )


def is_exchanged(kernel: KernelIR, temporary: Temporary, refs: Sequence[Ref], loop: str) -> bool:
    """Return whether the lanes or groups of a written loop share a temporary that each could have a copy of.

    They do if its address space says so, or if it has none and they write it at indices of their own.
    """
    writes = [ref for ref in refs if ref.is_write]
    kinds = tag_kinds(kernel, loop)
    if len(writes) < 2 or kinds.isdisjoint((TagKind.GROUP, TagKind.LANE)):
        return False
    if temporary.address_space is None:
        is_meant_so = any(loop in variables(*write.index[temporary.instance_axes :]) for write in writes)
    else:
        is_meant_so = temporary.address_space >= (AddressSpace.LOCAL if TagKind.LANE in kinds else AddressSpace.GLOBAL)
    return is_meant_so and not _would_race(kernel.written, writes, loop)
