"""Prints the loop bodies that `codegen/shared_bodies.py` has found, each as one function, and their calls."""

from __future__ import annotations

import re

from kernelgen.codegen.checks import checks_in
from kernelgen.codegen.nodes import (
    BOOL,
    INT64,
    STATUS,
    Buffer,
    Index,
    Load,
    Prefetch,
    Var,
    changed_in,
    local_names,
    statements_of,
    subvalues,
    used_values,
    values_in,
)
from kernelgen.codegen.shared_bodies import BodyCall, SharedBody
from kernelgen.codegen.streams import streams_in
from kernelgen.ir.expr import variables
from kernelgen.target.simd_memory import IS_LARGE
from kernelgen.target.statements import ALWAYS_INLINE, Printer, indented


def _outer_variables(shared: SharedBody) -> list[Buffer | Var]:
    """Return what a body may take from the function around it: first the arrays, then the variables."""
    values = list(values_in(shared.statements))
    values += subvalues(*(part for each in statements_of(Prefetch, shared.statements) for part in used_values(each)))
    buffers = {value.buffer.name: value.buffer for value in values if isinstance(value, Load)}
    scalars = {value.name: value for value in values if isinstance(value, Var)}
    integers = variables(*(value.expr for value in values if isinstance(value, Index)))
    integers |= variables(*(size for buffer in buffers.values() for size in (*buffer.strides, buffer.offset)))
    integers |= {STATUS} if checks_in(shared.statements) else set()
    scalars |= {name: Var(name, INT64) for name in integers}
    flags = (store.buffer.name + IS_LARGE for store in streams_in(shared.statements))
    scalars |= {name: Var(name, BOOL) for name in flags}

    own = {*shared.inputs, *local_names(shared.statements)}
    arrays = [buffers[name] for name in sorted(buffers.keys() - own) if not buffers[name].is_table]
    return [*arrays, *(scalars[name] for name in sorted(scalars.keys() - own))]


class BodyFunctions:
    """The functions of one kernel's shared bodies. They follow its floating-point pragmas, so they are no helpers."""

    def __init__(self, printer: Printer, kernel: str, attributes: str = "") -> None:
        self.printer, self.kernel, self.attributes = printer, kernel, attributes
        self.texts: list[str] = []
        # For each body, its function's name, and the arguments that all calls pass.
        self._defined: dict[SharedBody, tuple[str, list[str]]] = {}

    def call(self, call: BodyCall) -> str:
        if call.shared not in self._defined:
            self._defined[call.shared] = self._define(call.shared)
        name, passed = self._defined[call.shared]
        return f"{name}({', '.join([*map(self.printer.index_text, call.arguments), *passed])});"

    def _define(self, shared: SharedBody) -> tuple[str, list[str]]:
        printer, names = self.printer, self.printer.names
        lines = list(printer.statements(shared.statements))
        words = set(re.findall(r"\w+", "\n".join(lines)))
        changed = {*changed_in(shared.statements), STATUS}

        inputs = [names[name] for name in shared.inputs]
        parameters, passed = [f"int64_t {name}" for name in inputs], []
        before, after = [f"(void){name};" for name in inputs if name not in words], []
        for variable in (each for each in _outer_variables(shared) if names[each.name] in words):
            name = names[variable.name]
            if isinstance(variable, Buffer):
                parameters.append(printer.parameter(variable, is_restricted=False))
                passed.append(name)
                continue
            kind = printer.type(variable.dtype, variable.lanes)
            if variable.name in changed:
                pointer = names[f"{variable.name}'place"]
                parameters.append(f"{kind} *{pointer}")
                passed.append(f"&{name}")
                before.append(f"{kind} {name} = *{pointer};")
                after.append(f"*{pointer} = {name};")
            else:
                parameters.append(f"{kind} {name}")
                passed.append(name)

        function = f"kg_{self.kernel.removeprefix('kg_')}_{inputs[0]}_body{len(self.texts) or ''}"
        opening = f"static inline __attribute__(({ALWAYS_INLINE})) void {function}({', '.join(parameters)})"
        what = f"{inputs[1]} iterations from {inputs[0]} on, as one vector" if inputs[1:] else "one iteration"
        heading = f"/* The body of the loop over {inputs[0]}: {what}. */"
        self.texts.append(
            "\n".join([heading, self.attributes + opening, "{", *indented([*before, *lines, *after]), "}"])
        )
        return function, passed
