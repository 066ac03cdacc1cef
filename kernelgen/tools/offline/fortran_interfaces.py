"""A Fortran module of procedures that take arrays with their shapes, under generic names."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import pymbolic.primitives as p

from kernelgen.codegen.nodes import Buffer, Var
from kernelgen.ir.expr import Expr, substitute
from kernelgen.ir.linear import terms
from kernelgen.ir.printing import show
from kernelgen.target.c import OUT_OF_MEMORY
from kernelgen.target.comments import comment_text
from kernelgen.tools.offline.fortran import FortranNames, comments, declaration, module_name, opening_comments
from kernelgen.tools.offline.headers import description, lower_bounds
from kernelgen.tools.offline.layout import WIDTH
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.routines import SIZE_SUFFIX
from kernelgen.tools.offline.shaped_calls import ShapedCall

# What the procedures use, and no other name may hide.
_USED = ("iso_c_binding", "shape", "present", "merge", "is_contiguous")
_STATUS = "Without the argument `status`, a call that fails stops the program with the reason."
_LONGEST_TEXT = 80


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}".rstrip() for line in lines]


def _continued(statement: str) -> list[str]:
    """Break a statement that holds no text into lines."""
    *firsts, last = textwrap.wrap(
        statement, WIDTH - 12, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return [*(f"{line} &" for line in firsts), last]


def _stop(text: str) -> list[str]:
    """Return the statement that stops the program with a message, which may hold a user's text."""
    # Some compilers take a backslash for an escape.
    text = comment_text(text).encode("ascii", "replace").decode().replace("\\", "/")[: 10 * _LONGEST_TEXT]
    *firsts, last = (text[k : k + _LONGEST_TEXT].replace('"', "'") for k in range(0, len(text), _LONGEST_TEXT))
    return ("error stop " + "".join(f'"{part}" // &\n    ' for part in firsts) + f'"{last}"').split("\n")


def _type_of(parameter: Buffer | Var) -> str:
    return declaration(parameter, "c")[0].partition(",")[0]


class _Procedure:
    """The Fortran procedure for one call. It is a function if the call returns one number and nothing else."""

    def __init__(self, call: ShapedCall, name: str, size_name: str, has_workspace: bool) -> None:
        self.call, self.name, self.size_name, self.has_workspace = call, name, size_name, has_workspace
        routine, scope = call.routine, FortranNames(name, size_name, "size", *_USED)
        self.names = {each.name: scope.name(call.entry.printer.names[each.name]) for each in call.parameters}
        self.own = {word: scope.name(word) for word in ("status", "workspace", "code", "in_c", "extents", "bytes")}
        self.numbers = routine.host_results
        self.result = self.numbers[0] if len(self.numbers) == 1 and not routine.made_arrays else None
        self.dummies = [each for each in call.parameters if each != self.result]
        writes = has_workspace or any(isinstance(each, Buffer) and each.is_written for each in self.dummies)
        self.is_pure = all(each.is_pure for each in call.entry.versions) and not (self.result and writes)
        # A pure function can have no output but its result.
        self.has_status = not (self.result and self.is_pure)

    def can_share_a_name_with(self, other: _Procedure) -> bool:
        """Return whether Fortran can tell two procedures apart by the types and ranks of their arguments."""
        pairs = zip(self.dummies, other.dummies, strict=False)
        differ = any(
            (_type_of(a), self._rank(a)) != (_type_of(b), other._rank(b)) and not (a.dtype.names or b.dtype.names)
            for a, b in pairs
        )
        return differ and bool(self.result) == bool(other.result)

    def _rank(self, parameter: Buffer | Var) -> int:
        return self.call.arrays[parameter.name].rank if parameter.name in self.call.arrays else 0

    def _lower_bound(self, first: Expr) -> str:
        """Print a lower bound, or nothing if it is no sum of the arguments. Elements are matched by position anyway."""
        if all(term == 1 or (isinstance(term, p.Variable) and term.name in self.names) for term in terms(first)):
            return show(substitute(first, {name: p.Variable(dummy) for name, dummy in self.names.items()}))
        return ""

    def _declaration(self, parameter: Buffer | Var, is_read_only: bool) -> str:
        is_written = isinstance(parameter, Buffer) and parameter.is_written and not is_read_only
        intent = "out" if parameter in self.numbers else "inout" if is_written else "in"
        attributes, name = f"{_type_of(parameter)}, intent({intent})", self.names[parameter.name]
        if not (array := self.call.arrays.get(parameter.name)):
            return f"{attributes} :: {name}"
        firsts = lower_bounds(array.buffer, self.call.routine)
        bounds = (
            [f"{self._lower_bound(firsts[k])}:" for k in array.axes] if firsts and array.axes else [":"] * array.rank
        )
        # In a team each thread would make a contiguous copy of its own, and copy that back over the result.
        if not (is_read_only or self.call.entry.routine.export.joins_team):
            attributes += ", contiguous"
        return f"{attributes} :: {name}({', '.join(bounds)})"

    def _declarations(self, dummies: Sequence[Buffer | Var], is_read_only: bool = False) -> Iterator[str]:
        """Yield the declarations of some arguments. Scalars come first, since bounds may use them."""
        for dummy in sorted(dummies, key=lambda each: self._rank(each) > 0):
            yield from _continued(self._declaration(dummy, is_read_only))

    def _extents(self, must_be_contiguous: bool) -> str:
        """Print the list of all arrays' lengths. Those of an array that is wrongly not contiguous are -1."""
        shapes = (
            f"merge(shape({name}, c_int64_t), -1_c_int64_t, is_contiguous({name}))"
            if must_be_contiguous
            else f"shape({name}, c_int64_t)"
            for name in map(self.names.__getitem__, self.call.arrays)
        )
        return f"[{', '.join(shapes) or '0_c_int64_t'}]"

    def _interface(self, kind: str, symbol: str, passed: Sequence[Buffer | Var], more: dict[str, str]) -> list[str]:
        """Return the interface of a C function that takes `passed`, the lengths, and the arguments `more`."""
        declared = {
            self.names[each.name]: "{} :: {name}{}".format(*declaration(each, "c"), name=self.names[each.name])
            for each in passed
        }
        declared |= {self.own["extents"]: f"integer(c_int64_t), intent(in) :: {self.own['extents']}(*)"} | more
        *opening, last = _continued(f"{kind} {self.own['in_c']}({', '.join(declared)})")
        lines = [*opening, f"{last} &", f'    bind(c, name="{symbol}")', *_indented(["import", *declared.values()])]
        return ["interface", *_indented([*lines, f"end {kind.split()[-1]}"]), "end interface"]

    def _failure_lines(self) -> Iterator[str]:
        code, status = self.own["code"], self.own["status"]
        if self.has_status:
            yield from [f"if (present({status})) then", f"  {status} = {code}", "  return", "end if"]
        no_memory = "the workspace is too small" if self.has_workspace else "it cannot allocate its temporaries"
        yield f"select case ({code})"
        for number, reason in {OUT_OF_MEMORY: no_memory, **self.call.statuses}.items():
            yield from [f"case ({number})", *_indented(_stop(f"{self.call.entry.name}: {reason}"))]
        yield "end select"

    def definition(self) -> list[str]:
        call, own, pure = self.call, self.own, "pure " * self.is_pure
        dummies = [self.names[each.name] for each in self.dummies]
        lines = [*["intrinsic :: size"] * self.has_workspace, *self._declarations(self.dummies)]
        passed = [
            *(self.names[each.name] for each in call.parameters),
            self._extents(call.entry.routine.export.joins_team),
        ]
        more = {}
        if self.has_workspace:
            workspace = own["workspace"]
            dummies.append(workspace)
            lines.append(f"integer(c_int8_t), intent(inout), contiguous :: {workspace}(:)")
            passed += [workspace, f"size({workspace}, kind=c_int64_t)"]
            more[workspace] = f"integer(c_int8_t), intent(inout) :: {workspace}(*)"
            more[own["bytes"]] = f"integer(c_int64_t), value :: {own['bytes']}"
        if self.has_status:
            dummies.append(own["status"])
            lines.append(f"integer, intent(out), optional :: {own['status']}")
        kind, ending = "subroutine", ""
        if self.result:
            kind, ending = "function", f" result({self.names[self.result.name]})"
            lines.append(f"{_type_of(self.result)} :: {self.names[self.result.name]}")
        more[own["code"]] = f"integer(c_int), intent(out) :: {own['code']}"
        lines.append(f"integer(c_int) :: {own['code']}")
        lines += self._interface(f"{pure}subroutine", call.symbol, call.parameters, more)
        lines += _continued(f"call {own['in_c']}({', '.join([*passed, own['code']])})")
        lines += self._failure_lines()
        return [
            *_continued(f"{pure}{kind} {self.name}({', '.join(dummies)}){ending}"),
            *_indented(lines),
            f"end {kind}",
        ]

    def size_definition(self) -> list[str]:
        """Return the function that gives the size of the workspace, for the arguments of a call."""
        own, sizes = self.own, self.call.size_parameters()
        dummies = [each for each in self.dummies if each not in self.numbers]
        lines = [*self._declarations(dummies, is_read_only=True), f"integer(c_int64_t) :: {own['bytes']}"]
        lines += self._interface("pure integer(c_int64_t) function", self.call.symbol + SIZE_SUFFIX, sizes, {})
        # Compilers warn of arguments that nothing mentions.
        unused = [self.names[each.name] for each in dummies if not self._rank(each) and each not in sizes]
        lines += (f"associate ({own['code']} => {name}); end associate" for name in unused)
        passed = [*(self.names[each.name] for each in sizes), self._extents(must_be_contiguous=False)]
        lines += _continued(f"{own['bytes']} = {own['in_c']}({', '.join(passed)})")
        listed = ", ".join(self.names[each.name] for each in dummies)
        return [
            *_continued(f"pure function {self.size_name}({listed}) result({own['bytes']})"),
            *_indented(lines),
            "end function",
        ]


def _generic_names(procedures: Sequence[_Procedure]) -> dict[str, list[_Procedure]]:
    """Return the procedures by each public name. A function's signatures share its name, if Fortran can pick one."""
    families: dict[str, list[_Procedure]] = {}
    for procedure in procedures:
        families.setdefault(procedure.call.entry.routine.export.definition.name, []).append(procedure)
    own_names = {procedure.call.entry.name: [procedure] for procedure in procedures}
    return own_names | {
        name: family
        for name, family in families.items()
        if name not in own_names and all(a.can_share_a_name_with(b) for a, b in combinations(family, 2))
    }


def module(banner: str, stem: str, calls: Sequence[ShapedCall], options: BuildOptions) -> str:
    scope = FortranNames(*_USED)
    procedures = []
    for number, call in enumerate(calls, 1):
        # The linker sees these names, so they have the prefix.
        name, size_name = (scope.name(f"{options.prefix}kg{number}{end}_{call.entry.name}") for end in ("", "w"))
        with call.entry.routine.export.definition.blamed():
            procedures.append(_Procedure(call, name, size_name, options.has_workspace))

    generics: list[str] = []
    for wanted, family in _generic_names(procedures).items():
        name = scope.name(wanted)
        members = {name: [each.name for each in family]}
        if options.has_workspace:
            members[scope.name(name + SIZE_SUFFIX)] = [each.size_name for each in family]
        for generic, specifics in members.items():
            listed = _indented(f"module procedure {specific}" for specific in specifics)
            generics += ["", f"public :: {generic}", f"interface {generic}", *listed, "end interface"]

    definitions: list[str] = []
    for procedure in procedures:
        call = procedure.call
        with call.entry.routine.export.definition.blamed():
            definitions += ["", *comments(*description(call.entry, True, call.statuses)), *procedure.definition()]
            definitions += ["", *procedure.size_definition()] if options.has_workspace else []
    head = [*opening_comments(banner, options), *comments(_STATUS), f"module {module_name(stem, scope)}"]
    specification = ["use, intrinsic :: iso_c_binding", "implicit none", "private", *generics]
    return "\n".join([*head, *_indented(specification), "", "contains", *_indented(definitions), "end module", ""])
