"""The C header of the emitted functions, and the description of each that its callers need."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import pymbolic.primitives as p

from kernelgen.codegen.nodes import Buffer
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.linear import TRUE, add, multiply, simplify
from kernelgen.ir.printing import show
from kernelgen.target.c import OUT_OF_MEMORY, CPrinter
from kernelgen.target.launchers import LaunchPrinter
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.layout import c_file, c_function, comment
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.routines import SIZE_SUFFIX, Routine


def _is_dense(shape: Sequence[Expr], strides: Sequence[Expr]) -> bool:
    """Return whether strides are those of a contiguous array in C order."""
    return all(simplify(stride) == simplify(multiply(1, *shape[k + 1 :])) for k, stride in enumerate(strides))


def shown(printer: CPrinter, *exprs: Expr) -> str:
    """Return expressions as a list in text, with their variables named as in the emitted code."""
    names = {name: p.Variable(printer.names[name]) for name in sorted(variables(*exprs))}
    return ", ".join(show(substitute(expr, names)) for expr in exprs)


def lower_bounds(array: Buffer, routine: Routine) -> tuple[Expr, ...]:
    """Return the first index of each axis as the user declared it, or nothing if all are 0."""
    declared = routine.export.kernel.ir.arrays.get(array.name)
    firsts = declared.lower_bounds if declared else ()
    return tuple(map(simplify, firsts)) if len(firsts) == len(array.shape) else ()


def _extents(printer: CPrinter, shape: Sequence[Expr], firsts: Sequence[Expr]) -> str:
    if not firsts:
        return f"shape ({shown(printer, *shape)})"
    bounds = (f"{shown(printer, a)}:{shown(printer, add(a, n, -1))}" for a, n in zip(firsts, shape, strict=True))
    return f"bounds ({', '.join(bounds)})"


def layout(array: Buffer, entry: Entry, is_fortran: bool) -> str:
    """Describe an array's shape and strides. In Fortran, the fastest axis comes first."""
    shape, strides, firsts, printer = array.shape, array.strides, lower_bounds(array, entry.routine), entry.printer
    if not shape:
        is_on_host = array.space is AddressSpace.PRIVATE and isinstance(printer, LaunchPrinter)
        return "one element on the host" if is_on_host else "one element"
    text = _extents(printer, shape, firsts)
    if _is_dense(shape, strides):
        if is_fortran:
            return _extents(printer, shape[::-1], firsts[::-1])
        return f"{text}, C order" if len(shape) > 1 else text
    if _is_dense(shape[::-1], strides[::-1]):
        return text if is_fortran else f"{text}, Fortran order"
    return f"{text}, strides ({shown(printer, *strides)})"


def _use(array: Buffer, entry: Entry) -> str:
    if not array.is_written:
        return "read"
    if array.name in entry.routine.most_general().export.kernel.ir.read_variables:
        return "read and written"
    is_partial = any(array.name in routine.partly_written for routine in entry.versions)
    return "written, perhaps only in part" if is_partial else "written"


def _assumptions(routine: Routine, printer: CPrinter) -> Iterator[str]:
    if not routine.export.version:
        yield from (assumption.text for assumption in routine.export.kernel.assumptions)
    if (needed := routine.most_general().condition()) != TRUE:
        yield shown(printer, needed)


def description(entry: Entry, is_fortran: bool = False, statuses: Mapping[int, str] | None = None) -> Iterator[str]:
    """Yield the lines of a function's comment: its arrays, its assumptions and its error statuses, or `statuses`."""
    printer, versions = entry.printer, entry.versions
    yield entry.name
    for array in entry.parameters:
        if not isinstance(array, Buffer):
            continue
        place = layout(array, entry, is_fortran)
        if array.offset != 0:
            place += f", from element {shown(printer, array.offset)} on"
        kind = printer.type(array.dtype) if array.dtype.names else array.dtype
        yield f"  {printer.names[array.name]}: {kind}, {place}; {_use(array, entry)}"
    if entry.routine.export.joins_team:
        yield "In a team of OpenMP threads, all must call it. They share the work."
    yield from dict.fromkeys(f"Assumes {what}" for each in versions for what in _assumptions(each, printer))
    yield from (f"Returns {status} if {reason}" for status, reason in (statuses or entry.statuses).items())
    yield from dict.fromkeys(f"Does not check {what}" for each in versions for what in each.program.unchecked)


_CONVENTIONS = {
    "c": f"Each function returns 0, or {OUT_OF_MEMORY} if it cannot allocate its temporaries.",
    "opencl": "Each function puts its launches into a queue, in order, and waits only where it needs a value. "
    "It returns 0, or OpenCL's negative error code.",
    "cuda": "Each function puts its launches into a stream, and waits only where it needs a value. "
    "Arrays are in the device's memory. It returns 0, or minus the cudaError_t.",
}
_INCLUDES = {
    "opencl": """#ifndef CL_TARGET_OPENCL_VERSION
#define CL_TARGET_OPENCL_VERSION 120
#endif
#ifdef __APPLE__
#include <OpenCL/opencl.h>
#else
#include <CL/cl.h>
#endif""",
    "cuda": "#include <cuda_runtime_api.h>",
}


def conventions(options: BuildOptions) -> list[str]:
    """Return the paragraphs that hold for all functions of a file."""
    workspace = (
        f"A function keeps its temporaries in the workspace, for which NAME{SIZE_SUFFIX} gives the size. It returns "
        f"{OUT_OF_MEMORY} if that is too small. The workspace needs no alignment, and must overlap no array."
    )
    return [
        _CONVENTIONS[options.target],
        *[workspace] * options.has_workspace,
        "Strides count elements. An array that is written may overlap neither itself nor another.",
    ]


def identifier(stem: str) -> str:
    """Return a file's stem as a name that is valid in C and Fortran."""
    return re.sub(r"^(?![A-Za-z])", "kernels_", re.sub(r"[^A-Za-z0-9_]", "_", stem))


_BUILDER_PARAMETERS = {"context": "cl_context context", "device": "cl_device_id device", "error": "cl_int *error"}
# A source that defines this as nothing, and then includes the header, exports the names without their prefix.
LINKAGE = "KERNELGEN_LINKAGE"


def builder_name(stem: str) -> str:
    return f"{identifier(stem)}_build"


def cpu_function_name(stem: str) -> str:
    return f"{identifier(stem)}_cpu"


def builder(stem: str, prefix: str) -> str:
    """Return the prototype of the function that builds the OpenCL program."""
    return f"cl_program {prefix}{builder_name(stem)}({', '.join(_BUILDER_PARAMETERS.values())})"


def _declaration(result: str, name: str, parameters: Mapping[str, str], prefix: str) -> str:
    """Declare a function. Where its symbol has a prefix, the plain name is a function that calls it."""
    listed = ", ".join(parameters.values()) or "void"
    result += "" if result.endswith("*") else " "
    declaration, call = f"{result}{prefix}{name}({listed});", f"{prefix}{name}({', '.join(parameters)})"
    forwarder = c_function(f"{LINKAGE} {result}{name}", parameters.values(), [f"return {call};"])
    return f"{declaration}\n{forwarder}" if prefix else declaration


def header(banner: str, stem: str, entries: Sequence[Entry], options: BuildOptions) -> str:
    target, prefix = options.target, options.prefix
    declarations, types = [], dict[str, None]()
    if target == "opencl":
        explanation = "The program that the functions take. If it fails to build, *error says so and it holds the log."
        declaration = _declaration("cl_program", builder_name(stem), _BUILDER_PARAMETERS, prefix)
        declarations.append(f"{comment(explanation)}\n{declaration}")
    if any(len(entry.versions) > 1 for entry in entries):
        explanation = "The name of the CPU whose versions of the functions run on this machine."
        declaration = _declaration("const char *", cpu_function_name(stem), {}, prefix)
        declarations.append(f"{comment(explanation)}\n{declaration}")
    for entry in entries:
        lines = [comment(*description(entry)), _declaration("int", entry.name, entry.declarations(), prefix)]
        if options.has_workspace:
            lines.append(_declaration("int64_t", entry.name + SIZE_SUFFIX, entry.size_declarations(), prefix))
        declarations.append("\n".join(lines))
        types |= dict.fromkeys(entry.printer.typedefs())
    guard = f"KERNELGEN_{prefix}{identifier(stem).upper()}_H"
    return c_file(
        comment(banner, "", *conventions(options)),
        f"#ifndef {guard}\n#define {guard}",
        "#include <stdbool.h>\n#include <stdint.h>",
        _INCLUDES.get(target, ""),
        f"#ifndef {LINKAGE}\n#define {LINKAGE} static inline\n#endif" if prefix else "",
        *types,
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *declarations,
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    )
