"""The line that the options `trace_assignments` and `trace_assignment_values` print for an assignment."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType

# By the kind of a dtype. A complex number takes its two parts.
_VALUE_FORMATS = {"b": "%ld", "i": "%ld", "u": "%lu", "f": "%g", "c": "%g + %gj"}


def value_format(num_type: NumType) -> str:
    """Return printf's format for a value. A vector or a struct takes its fields, in order."""
    names = num_type.components or num_type.dtype.names
    if not names:
        return _VALUE_FORMATS[num_type.kind]
    return f"({', '.join(value_format(num_type.field(name)[1]) for name in names)})"


def trace_format(
    kernel: KernelIR, instruction: Instruction, groups: Sequence[int], lanes: Sequence[int], rank: int
) -> str:
    """Return printf's format for the line up to the value: it takes the group, the lane and the element's index."""
    temporary = kernel.temporary_variables.get(instruction.target)
    name = (temporary and temporary.alias_of) or instruction.target
    group, lane = (", ".join(f"{kind}{k}=%ld" for k in axes) for kind, axes in (("gid", groups), ("lid", lanes)))
    index = f"[{','.join(['%ld'] * rank)}]" if rank else ""
    source, fields = f"{kernel.name}.{instruction.id}", "".join(f".{field}" for field in instruction.fields)
    return f"{source.replace('%', '%%')}[{group}][{lane}]: {name}{index}{fields.replace('%', '%%')}"
