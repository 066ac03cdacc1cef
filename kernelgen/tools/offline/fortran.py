"""A Fortran module with an interface to each emitted function."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from kernelgen.codegen.nodes import Buffer, Var
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import AddressSpace
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.headers import builder_name, conventions, description, identifier
from kernelgen.tools.offline.layout import WIDTH, wrapped_words
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.routines import SIZE_SUFFIX

_LONGEST_NAME = 63
# Fortran has no unsigned integers, so those go as signed ones of their size.
_TYPES = {
    **{f"{sign}int{bits}": f"integer(c_int{bits}_t)" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "logical(c_bool)", "float32": "real(c_float)", "float64": "real(c_double)",
    "complex64": "complex(c_float_complex)", "complex128": "complex(c_double_complex)",
}  # fmt: skip


class FortranNames:
    """Makes distinct Fortran names. Those ignore case, start with a letter and have a limited length."""

    def __init__(self, *taken: str) -> None:
        self.taken = {name.lower() for name in taken}

    def name(self, wanted: str) -> str:
        stem = identifier(wanted)[: _LONGEST_NAME - 8]
        if re.match(r"c_|(integer|real|complex|logical)$", stem, re.I):
            stem = f"v_{stem}"
        name, number = stem, 1
        while name.lower() in self.taken:
            number += 1
            name = f"{stem}_{number}"
        self.taken.add(name.lower())
        return name


def declaration(parameter: Buffer | Var, target: str) -> tuple[str, str]:
    """Return the text before and after a parameter's name in its declaration."""
    if isinstance(parameter, Buffer) and target != "c" and parameter.space is not AddressSpace.PRIVATE:
        return "type(c_ptr), value", ""
    if isinstance(parameter, Var):
        if parameter.dtype.names:
            raise KernelgenError(f"the struct {parameter.name!r} cannot be passed by value from Fortran")
        return f"{_TYPES[parameter.dtype.name]}, value", ""
    kind = "type(*)" if parameter.dtype.names else _TYPES[parameter.dtype.name]
    return f"{kind}, intent({'inout' if parameter.is_written else 'in'})", "(*)" if parameter.shape else ""


def _interface(name: str, symbol: str, parameters: dict[str, tuple[str, str]], result: str) -> Iterator[str]:
    """Yield the interface of one function. `parameters` has the `declaration` of each."""
    scope = FortranNames(name, "iso_c_binding")
    names = list(map(scope.name, parameters))
    opening = textwrap.wrap(
        f"function {name}({', '.join(names)})", WIDTH - 8, subsequent_indent="    ", break_long_words=False
    )
    yield from (f"{line} &" for line in opening)
    yield f'    bind(c, name="{symbol}")'
    yield "  use, intrinsic :: iso_c_binding"
    yield "  implicit none"
    yield f"  {result} :: {name}"
    yield from (f"  {kind} :: {dummy}{shape}" for dummy, (kind, shape) in zip(names, parameters.values(), strict=True))
    yield "end function"


def comments(*lines: str) -> Iterator[str]:
    return (f"! {line}".rstrip() for line in wrapped_words(lines, WIDTH - 6))


def opening_comments(banner: str, options: BuildOptions) -> Iterator[str]:
    return comments(banner, "", *conventions(options), "Arrays that hold indices count from 0.")


def module_name(stem: str, scope: FortranNames) -> str:
    """Return the module's name, which may not be that of a function."""
    return scope.name(f"{stem}_kernels" if identifier(stem).lower() in scope.taken else stem)


def _declarations(entry: Entry, parameters: Iterable[Buffer | Var], target: str) -> dict[str, tuple[str, str]]:
    with entry.routine.export.definition.blamed():
        return {entry.printer.names[each.name]: declaration(each, target) for each in parameters}


def module(banner: str, stem: str, entries: Sequence[Entry], options: BuildOptions) -> str:
    target, scope, lines, handle = options.target, FortranNames(), list[str](), ("type(c_ptr), value", "")
    names = [scope.name(entry.name) for entry in entries]
    if target == "opencl":
        parameters = {"context": handle, "device": handle, "error": ("integer(c_int), intent(out)", "")}
        builder = builder_name(stem)
        lines += ["", *_interface(scope.name(builder), options.prefix + builder, parameters, "type(c_ptr)")]
    workspace = ("type(*), intent(inout)", "(*)") if target == "c" else handle, ("integer(c_int64_t), value", "")
    for name, entry in zip(names, entries, strict=True):
        parameters = dict.fromkeys(entry.printer.leading_parameters(), handle)
        parameters |= _declarations(entry, entry.parameters, target)
        parameters |= zip(entry.printer.trailing_parameters(), workspace, strict=False)
        lines += ["", *comments(*description(entry, is_fortran=True))]
        lines += _interface(name, entry.symbol, parameters, "integer(c_int)")
        if options.has_workspace:
            sizes = _declarations(entry, entry.routine.sizes, target)
            lines += _interface(scope.name(name + SIZE_SUFFIX), entry.symbol + SIZE_SUFFIX, sizes, "integer(c_int64_t)")
    head = [*opening_comments(banner, options), f"module {module_name(stem, scope)}", "  implicit none", "  interface"]
    body = (f"    {line}".rstrip() for line in lines[1:])
    return "\n".join([*head, *body, "  end interface", "end module", ""])
