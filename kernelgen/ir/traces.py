"""The formats of what kernels print: for `print`, and for the options `trace_assignments` and `check_finite`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernelgen.errors import Place
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.support.debug_files import place_in_file

# By the kind of a dtype. A complex number takes its two parts.
_VALUE_FORMATS = {"b": "%ld", "i": "%ld", "u": "%lu", "f": "%g", "c": "%g + %gj"}


def c_string(text: str, hides_names: bool = True) -> str:
    """Return a C string literal without trigraphs. With `hides_names`, nothing in it looks like a generated name."""
    data = text.encode(errors="surrogateescape")
    plain = "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in data)
    plain = plain.replace("??", "?\\077").replace("\\012", "\\n")
    return '"' + (re.sub(r"(?i)(?<=kg)_", r"\\137", plain) if hides_names else plain) + '"'


def value_format(num_type: NumType, is_precise: bool = False) -> str:
    """Return printf's format for a value. A vector or a struct takes its fields, in order.

    A float has 6 digits, or with `is_precise` as many as its dtype is sure to hold.
    """
    names = num_type.components or num_type.dtype.names
    if not names:
        is_double = is_precise and num_type.dtype.name in ("float64", "complex128")
        return _VALUE_FORMATS[num_type.kind].replace("%g", "%.15g" if is_double else "%g")
    return f"({', '.join(value_format(num_type.field(name)[1], is_precise) for name in names)})"


def non_finite_heading(function: str, place: Place | None) -> str:
    """Return the first lines of the message of `check_finite`."""
    heading = f"a NaN or an infinity in {function!r}\n"
    if place is None:
        return heading
    place = place_in_file(place)
    return f"{heading}{place.source}, line {place.line}:\n  {place.text.strip()}\n"


def trace_format(
    kernel: KernelIR, instruction: Instruction, groups: Sequence[int], lanes: Sequence[int], rank: int
) -> str:
    """Return printf's format for the line up to the value: it takes the group, the lane and the element's index."""
    name = kernel.written_name(instruction.target)
    group, lane = (", ".join(f"{kind}{k}=%ld" for k in axes) for kind, axes in (("gid", groups), ("lid", lanes)))
    index = f"[{','.join(['%ld'] * rank)}]" if rank else ""
    source, fields = f"{kernel.name}.{instruction.id}", "".join(f".{field}" for field in instruction.fields)
    return f"{source.replace('%', '%%')}[{group}][{lane}]: {name}{index}{fields.replace('%', '%%')}"
