"""Prints the definitions of constant tables."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from kernelgen.codegen.nodes import Buffer, DType, const
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import Table
from kernelgen.target.structs import GAP

if TYPE_CHECKING:
    from kernelgen.target.statements import Printer

# After 0.0, 1.0 or -1.0, this spells a NaN or an infinity. NAN and INFINITY are no constant expressions on a device.
OVER_ZERO = "f/0.0f"
_LINE_WIDTH = 110


def table_definition(printer: Printer, buffer: Buffer, table: Table) -> str:
    if buffer.dtype.names and GAP in printer.definitions[printer.type(buffer.dtype)]:
        raise KernelgenError(f"the table {buffer.name!r} cannot have gaps between its fields")
    items = ", ".join(_initializer(printer, value, table.dtype) for value in table.array.ravel()) or "0"
    opening = f"{printer.table_qualifier} {printer.type(buffer.dtype)} {printer.names[buffer.name]}[] = {{"
    lines = textwrap.wrap(items, _LINE_WIDTH, break_on_hyphens=False)
    return "\n".join([opening, *(f"  {line}" for line in lines), "};"])


def _initializer(printer: Printer, value: np.generic, dtype: DType) -> str:
    if dtype.names:
        assert isinstance(value, np.void)
        fields = (_initializer(printer, value[name], dtype[name]) for name in dtype.names)
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, np.complexfloating):
        real, imaginary = (_initializer(printer, part, part.dtype) for part in (value.real, value.imag))
        if value.dtype == np.complex128:
            # Both parts must have one type, and a NaN or an infinity is spelt as a float.
            real, imaginary = (f"(double)({part})" if OVER_ZERO in part else part for part in (real, imaginary))
        return printer.complex_initializer(real, imaginary)
    if not np.isfinite(value):
        return f"{0 if np.isnan(value) else np.sign(value):.1f}{OVER_ZERO}"
    return printer.text(const(value, dtype))
