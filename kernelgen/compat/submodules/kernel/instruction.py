"""`loopy.kernel.instruction`."""

from kernelgen.compat import InstructionBase, LegacyStringInstructionTag, MultiAssignmentBase
from kernelgen.compat.utilities import make_assignment
from kernelgen.elaboration.objects import (
    Assignment,
    AtomicInit,
    AtomicUpdate,
    BarrierInstruction,
    CallInstruction,
    CInstruction,
    NoOpInstruction,
)

__all__ = [
    "Assignment",
    "AtomicInit",
    "AtomicUpdate",
    "BarrierInstruction",
    "CInstruction",
    "CallInstruction",
    "InstructionBase",
    "LegacyStringInstructionTag",
    "MultiAssignmentBase",
    "NoOpInstruction",
    "make_assignment",
]
