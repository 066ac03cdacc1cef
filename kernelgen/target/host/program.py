"""A whole host program as one C file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen.errors import Place
from kernelgen.frontend.host.pipeline import PlannedProgram
from kernelgen.frontend.host.types import Composite
from kernelgen.ir.kernel import Options
from kernelgen.ir.numtype import DTYPE_NAMES
from kernelgen.target.host.functions import FunctionPrinter, RegionRunner, identifier
from kernelgen.target.host.layouts import Value, number_type
from kernelgen.target.host.steps import File

NewPrinter = Callable[..., FunctionPrinter]
FACTORY = "kg_make_entry"
# The types of arrays' elements, which a packed struct or a buffer may leave at any address.
_ELEMENTS = "\n".join(
    f"typedef {number_type(np.dtype(name))} kg_{name} __attribute__((aligned(1)));" for name in DTYPE_NAMES
)


@dataclass(frozen=True)
class PrintedProgram:
    code: str
    # The Python objects that the code names by their positions, and the values that its entry converts for each call.
    objects: tuple[object, ...]
    captured: tuple[object, ...]
    # The number of lines in its longest function.
    longest_function: int
    # In the debug mode, what its kept files are named after.
    debug_name: str | None = None


@dataclass(frozen=True)
class _AddPlace:
    """Adds to an exception where it was raised. Compiled code gives that as a position in `places`."""

    places: Sequence[Place]

    def __call__(self, error: BaseException, number: int) -> None:
        if not any(note.startswith("raised at ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"raised at {self.places[number]}")


def print_program(
    planned: PlannedProgram, runner: RegionRunner, options: Options, new_printer: NewPrinter = FunctionPrinter
) -> PrintedProgram:
    file, entry = File(), planned.program.entry
    layouts = file.layouts
    places: list[Place] = []
    layouts.add_objects(_AddPlace(places))
    names = {
        function: identifier(function.graph.name, k) + "function"
        for k, function in enumerate(planned.program.functions)
    }
    printers = [new_printer(file, planned, function, names, runner, options) for function in names]
    functions = [*(f"{printer.signature()};" for printer in printers), *(printer.definition() for printer in printers)]

    arguments = Composite(tuple(entry.parameters))
    passed = Value(arguments, f"(*(const {layouts.name(arguments)} *)arguments)").parts
    call = f"{names[entry]}({', '.join(['task', *(each.text for each in passed)])})"
    captured = Composite(tuple(type_ for _, type_ in layouts.captured_values))
    tables = ", ".join(map(layouts.table, (arguments, captured, entry.result)))
    is_recursive = any(function.is_recursive and not function.is_library for function in names)
    functions += [
        "static void kg_run(kg_task *task, const void *arguments, void *result)\n"
        f"{{\n  *({layouts.name(entry.result)} *)result = {call};\n}}",
        f"kg_object *{FACTORY}(kg_object *state)\n{{\n"
        f"  static const kg_program program = {{{tables}, kg_run, {int(is_recursive)}}};\n"
        "  return kg_new_entry(&program, state);\n}",
    ]
    sections = [
        _ELEMENTS,
        "\n".join([*layouts.definitions, f"typedef {layouts.name(captured)} kg_captured;"]),
        *file.formulas.definitions(),
        *(text.replace("@", name) for text, name in file.definitions.items()),
        *functions,
    ]
    places += file.places
    values = tuple(value for value, _ in layouts.captured_values)
    longest = max(text.count("\n") for text in functions)
    debug_name = entry.graph.name if options.is_debug else None
    return PrintedProgram("\n\n".join(sections) + "\n", tuple(layouts.objects), values, longest, debug_name)
