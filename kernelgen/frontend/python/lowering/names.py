"""What the messages of `check_finite` call a kernel's temporaries: each has the name of the first value it holds."""

from __future__ import annotations

from collections.abc import Iterable

import pymbolic.primitives as p

from kernelgen.frontend.python.graph import Graph
from kernelgen.frontend.python.lowering.values import ArrayValue, Number, Value, axes, parts_of
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.frontend.python.naming import UNNAMED, ValueNames
from kernelgen.ir.expr import Expr, parts


class TemporaryNames:
    def __init__(self, writer: Writer, graph: Graph) -> None:
        self._writer, self._value_names = writer, ValueNames(graph)
        self._names: dict[str, str] = {}

    def _temporary_of(self, value: Value) -> str | None:
        """Return the temporary that a number or an array is, index for index."""
        if isinstance(value, Number) and isinstance(value.expr, p.Variable):
            name = value.expr.name
        elif isinstance(value, ArrayValue) and value.is_view and parts(value.element)[1] == axes(len(value.shape)):
            name = value.buffer
        else:
            return None
        variable = self._writer.buffers.get(name)
        return name if variable and variable.source is None else None

    def _name(self, temporary: str, value: str, is_indexed: bool = False) -> None:
        if temporary not in self._names and (text := self._value_names.describe(value, is_indexed)):
            self._names[temporary] = text

    def note_live_values(self) -> None:
        for name, value in self._writer.env.items():
            for part in parts_of(value):
                if temporary := self._temporary_of(part):
                    self._name(temporary, name, is_indexed=isinstance(part, ArrayValue))

    def note_operands(self, operands: Iterable[tuple[str, Value]], temporaries: Iterable[str]) -> None:
        """Name those of an operation's own temporaries that only hold one of its operands."""
        by_expression: dict[Expr | None, str] = {
            value.expr: name for name, value in operands if isinstance(value, Number)
        }
        for temporary in temporaries:
            if operand := by_expression.get(self._writer.buffers[temporary].definition):
                self._name(temporary, operand)

    def all(self) -> dict[str, str]:
        temporaries = (name for name, variable in self._writer.buffers.items() if variable.source is None)
        return dict.fromkeys(temporaries, UNNAMED) | self._names
