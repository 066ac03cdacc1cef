"""The spellings of the plain style. `codegen/plain.py` chooses the loops that get `omp simd`."""

from __future__ import annotations

import re

from kernelgen.codegen.nodes import Assign, Op, Var
from kernelgen.codegen.plain import SimdLoop
from kernelgen.target.fragments import type_suffix
from kernelgen.target.helpers import define_helper
from kernelgen.target.statements import Printer

_OPERATORS = {"and": "&&", "or": "||"}
_GUARDED_DIRECTIVE = re.compile(r"^#ifdef _OPENMP\n( *#pragma omp .*)\n#endif$", re.MULTILINE)
_HINTS = """/* The directives on loops are hints: the results do not need OpenMP, or vectors. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#elif !defined(_OPENMP)
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#endif"""


def _reduction_identifier(printer: Printer, operation: str, variable: Var) -> str:
    """Return what stands in front of the colon in a `reduction` clause, and declare it if need be."""
    dtype = variable.dtype
    if not (dtype.kind == "f" and operation in ("min", "max")):
        return _OPERATORS.get(operation, operation)
    name = f"kg_nan_{operation}_{type_suffix(dtype)}"
    combiner = f"omp_out = {define_helper(printer, operation, dtype)}(omp_out, omp_in)"
    lines = [
        f"/* Unlike OpenMP's own {operation}, this passes a NaN on. */",
        f"#pragma omp declare reduction({name}: {printer.type(dtype)}: {combiner}) initializer(omp_priv = omp_orig)",
    ]
    return printer.add_definition(name, "\n".join(lines))


def simd_directive(printer: Printer, loop: SimdLoop) -> str:
    """Return the text of a loop's directive. Its private variables need no clause, since its body declares them."""
    printer.add_definition("kg_hints", _HINTS)
    clauses = (
        f"reduction({_reduction_identifier(printer, operation, variable)}: {printer.names[variable.name]})"
        for operation, variable in loop.reductions
    )
    return " ".join(["simd", *clauses])


def update(printer: Printer, assignment: Assign) -> str:
    """Print an assignment, with `+=` and the like if it updates a float with one operand."""
    target, value = printer.text(assignment.target), assignment.value
    text = printer.text(value)
    if isinstance(value, Op) and value.dtype.kind == "f" and value.args[:-1] == (assignment.target,):
        for sign in "+-*/":
            if text.startswith(start := f"{target} {sign} "):
                return f"{target} {sign}= {text.removeprefix(start)};"
    return f"{target} = {text};"


def with_bare_directives(printer: Printer, function: str) -> str:
    """Return a function's text without a test for OpenMP around each directive."""
    if "#pragma" in function:
        printer.add_definition("kg_hints", _HINTS)
    return _GUARDED_DIRECTIVE.sub(r"\1", function)
