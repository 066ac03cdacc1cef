"""Emitted functions as their callers see them. A jitted function gets a wrapper around its kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.contract import Contract, make_contract
from kernelgen.api.emitted_program import BROKEN_CONTRACT
from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    FOREIGN,
    INT64,
    Buffer,
    Index,
    Op,
    Program,
    Var,
    Verbatim,
    condition,
    const,
    statements_in,
    values_in,
)
from kernelgen.errors import KernelgenError
from kernelgen.frontend.python.lowering.function import Lowered
from kernelgen.frontend.python.lowering.results import Part
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import AddressSpace, ArrayArgument
from kernelgen.ir.expr import Expr, substitute, variables, walk
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.linear import TRUE, all_of, simplify
from kernelgen.legality.plan import completed
from kernelgen.polyhedra.budget import budget
from kernelgen.target.c import GIVEN, CPrinter
from kernelgen.target.statements import indented
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.layout import c_function
from kernelgen.tools.offline.overlaps import Disjoint

BROKEN_ASSUMPTION = 2
_RESULT = "'result"
# After a function's name, that of the function which gives the size of its workspace.
SIZE_SUFFIX = "_workspace_bytes"


def divisors_in(expr: Expr) -> list[Expr]:
    """Return the divisors in an expression that might be zero, the innermost first."""
    found = [node.denominator for node in walk(expr) if isinstance(node, (p.FloorDiv, p.Remainder))]
    return [divisor for divisor in reversed(found) if not isinstance(divisor, int) or not divisor]


def _has_foreign_code(program: Program) -> bool:
    """Return whether a program has a user's C, or calls a function that kernelgen has not made."""
    own = {FOREIGN + subroutine.name for subroutine in program.subroutines}
    body = [statement for each in (program, *program.subroutines) for statement in each.body]
    calls = {value.name for value in values_in(body) if isinstance(value, Op) and value.name.startswith(FOREIGN)}
    return bool(calls - own) or any(isinstance(statement, Verbatim) for statement in statements_in(body))


@dataclass(frozen=True)
class Routine:
    """An emitted function, and the `program` of its kernel. A parameter in private memory is one number on the host."""

    export: Export
    program: Program
    # The routine that it calls for the sizes that it is not specialised for.
    otherwise: Routine | None = None
    # What stands in front of its name in the linker's symbol.
    prefix: str = ""
    # The arrays whose overlap it tests.
    disjoint: tuple[Disjoint, ...] = ()
    # If a public function stands in front of it, what sets its symbol apart from that one's and the other CPUs'.
    variant: str = ""

    @property
    def symbol(self) -> str:
        return f"kg_{self.variant}_{self.name}" if self.variant else self.prefix + self.name

    @property
    def stem(self) -> str:
        """What the names of its own static functions are made from."""
        return f"{self.variant}_{self.name}" if self.variant else self.name.removeprefix("kg_")

    @property
    def name(self) -> str:
        return self.export.kernel.name

    @property
    def parameters(self) -> tuple[Buffer | Var, ...]:
        return self.program.arguments

    @property
    def numbers(self) -> frozenset[str]:
        """The kernel's scalar outputs that are wanted on the host."""
        return frozenset()

    @property
    def host_results(self) -> list[Buffer]:
        """The parameters through which it returns numbers."""
        buffers = (each for each in self.most_general().parameters if isinstance(each, Buffer))
        return [each for each in buffers if each.space is AddressSpace.PRIVATE and each.name.startswith(_RESULT)]

    @property
    def sizes(self) -> list[Var]:
        """The parameters that the size of its workspace may depend on, whatever the schedule."""
        return [each for each in self.most_general().parameters if isinstance(each, Var) and each.dtype.kind in "iub"]

    @property
    def own_arguments(self) -> frozenset[str]:
        """The parameters that a caller must pass even if a shape has the same value."""
        return frozenset()

    @property
    def made_arrays(self) -> frozenset[str]:
        """The arrays that stand for those which a jitted function makes and returns."""
        return frozenset()

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to affect only its arguments, and to wait for no other thread."""
        if self.export.joins_team or _has_foreign_code(self.program):
            return False
        return not self.otherwise or self.otherwise.is_pure

    @functools.cached_property
    def _contract(self) -> Contract:
        with budget("the bounds check"):
            return make_contract(completed(self.export.kernel.ir), exact=True)

    def slack_of(self, array: Buffer) -> tuple[int | None, ...]:
        """Return by how much each axis of an array may be longer than its extent. None is no limit."""
        return next(
            arg.slack for arg in self._contract.args if isinstance(arg, ArrayArgument) and arg.name == array.name
        )

    @functools.cached_property
    def partly_written(self) -> frozenset[str]:
        """The outputs that may keep some of the caller's values."""
        return frozenset(self._contract.outputs) - self._contract.overwritten

    def condition(self) -> Expr:
        """Return what must hold of the sizes, besides the assumptions that the user wrote."""
        kernel = completed(self.export.kernel.ir)
        with budget("the bounds check"):
            return condition_of(region_of(self._contract.condition).given(kernel.assumed))

    def statuses(self) -> dict[int, str]:
        """Return the reason for each error status that the function may return."""
        return {k: fault.summary() for k, fault in enumerate(self.program.checks, FIRST_CHECK)}

    def most_general(self) -> Routine:
        """Return the routine whose parameters and assumptions hold for all calls."""
        return self.otherwise or self

    def definitions(self, printer: CPrinter, linkage: str = "") -> list[str]:
        """Return the C functions that implement it."""
        return [printer.definition(self.symbol, linkage), *self._size_definitions(printer, linkage)]

    def _widened(self, printer: CPrinter, parameters: Sequence[Buffer | Var]) -> tuple[dict[str, str], list[str]]:
        """Return some parameters as name -> declaration, and the lines that give the sizes among them 64 bits."""
        names = printer.names
        narrow = [a.name for a in parameters if a.name in self.program.integers and a.dtype != INT64]
        given = {names[a.name + GIVEN if a.name in narrow else a.name]: a for a in parameters}
        lines = [f"const int64_t {names[name]} = (int64_t){names[name + GIVEN]};" for name in narrow]
        return {name: printer.parameter(a, name) for name, a in given.items()}, lines

    def _size_definitions(self, printer: CPrinter, linkage: str) -> list[str]:
        """Return the function that gives the size of its workspace, if it has one."""
        if not printer.has_workspace:
            return []
        declared, lines = self._widened(printer, self.sizes)
        lines += self._before_workspace_size(printer, ", ".join(declared))
        integers = [a for a in self.program.arguments if isinstance(a, Var) and a.name in self.program.integers]
        lines += (f"(void){name};" for name in dict.fromkeys(printer.names[a.name] for a in (*self.sizes, *integers)))
        lines += printer.workspace_size_lines()
        opening = f"{printer.function_attributes}{linkage}int64_t {self.symbol}{SIZE_SUFFIX}"
        return [c_function(opening, declared.values(), lines)]

    def _before_workspace_size(self, printer: CPrinter, sizes: str) -> Iterator[str]:
        """Yield C that returns for the `sizes` at which the kernel does not run."""
        return (f"if ({printer.index_text(fails)}) return 0;" for fails, _ in self.program.entry_checks)


class FunctionRoutine(Routine):
    """A jitted function. It takes its own arguments, then the extents of its arrays, then pointers for its results."""

    @property
    def lowered(self) -> Lowered:
        assert self.export.version
        return self.export.version.lowered

    @property
    def numbers(self) -> frozenset[str]:
        return self.lowered.numbers

    @property
    def own_arguments(self) -> frozenset[str]:
        return frozenset(self.lowered.passed)

    @property
    def made_arrays(self) -> frozenset[str]:
        return frozenset(each.name for each in self.results if each.shape) - self.own_arguments

    def slack_of(self, array: Buffer) -> tuple[int | None, ...]:
        return (0,) * len(array.shape)

    @functools.cached_property
    def partly_written(self) -> frozenset[str]:
        """This is empty: the function writes just what the Python function writes."""
        return frozenset()

    @functools.cached_property
    def returned(self) -> tuple[Part, ...]:
        """The values that the function returns. All its `return` statements must agree on their types and arrays."""
        if self.lowered.capacities:
            raise KernelgenError("it makes an array whose size depends on data, which only Python can run")
        returns = [exit_ for exit_ in self.lowered.exits.values() if not exit_.error]
        for exit_ in returns:
            if exit_.parts is None:
                raise KernelgenError("an emitted function can return only numbers and whole arrays", exit_.place)
        kinds = [[part.number_type or part.output for part in exit_.parts or ()] for exit_ in returns]
        for exit_, kind in zip(returns, kinds, strict=True):
            if kind != kinds[0]:
                raise KernelgenError("an emitted function must return the same types and arrays each time", exit_.place)
        if returns:
            return returns[0].parts or ()
        if not self.otherwise:
            raise KernelgenError("it raises an exception on every path")
        return ()

    @functools.cached_property
    def results(self) -> list[Buffer]:
        """The parameters through which the `returned` values are passed back."""
        buffers = {argument.name: argument for argument in self.program.arguments if isinstance(argument, Buffer)}
        names = [f"{_RESULT}{k if len(self.returned) > 1 else ''}" for k in range(len(self.returned))]
        results = [
            Buffer(name, part.number_type, (), (), space=AddressSpace.PRIVATE)
            if part.number_type
            else self._callers_buffer(buffers[part.output or ""])
            for name, part in zip(names, self.returned, strict=True)
        ]
        declared = self.export.signature and self.export.signature.result
        if (
            declared
            and results
            and [(b.dtype, len(b.shape)) for b in results] != [(declared.dtype, declared.rank or 0)]
        ):
            raise KernelgenError(f"its signature says that it returns {declared}, and it returns something else")
        return results

    def in_callers_sizes(self, expr: Expr) -> Expr:
        """Return an expression with the derived and the fixed parameters replaced by their values."""
        for name, definition in reversed(list(self.lowered.derived.items())):
            expr = substitute(expr, {name: definition})
        return substitute(expr, {name: value for name, value in self.export.fixed.items() if isinstance(value, int)})

    def _callers_buffer(self, buffer: Buffer) -> Buffer:
        shape, strides = (tuple(map(self.in_callers_sizes, exprs)) for exprs in (buffer.shape, buffer.strides))
        return replace(buffer, shape=shape, strides=strides)

    @property
    def parameters(self) -> tuple[Buffer | Var, ...]:
        lowered, arguments = self.lowered, {argument.name: argument for argument in self.program.arguments}
        declared = dict(enumerate(self.export.signature.arguments if self.export.signature else ()))
        given = (
            Var(name, declared[k].dtype) if isinstance(arguments[name], Var) else arguments[name]
            for name, k in lowered.passed.items()
            if name in arguments
        )
        extents = (arguments[name] for name in lowered.measured if name in arguments and name not in lowered.passed)
        return *given, *extents, *dict.fromkeys(self.results)

    def condition(self) -> Expr:
        with budget("emit"):
            return simplify(self.in_callers_sizes(condition_of(self.export.kernel.ir.assumed)))

    @functools.cached_property
    def errors(self) -> dict[int, tuple[int, str]]:
        """The caller's status and the reason for each error, by the exit's code or minus the kernel's status."""
        faults = {code: exit_.fault for code, exit_ in sorted(self.lowered.exits.items()) if exit_.fault}
        faults |= {-status: fault for status, fault in enumerate(self.program.checks, FIRST_CHECK)}
        status_of = {reason: status for status, reason in self.otherwise.statuses().items()} if self.otherwise else {}
        errors = {}
        for code, fault in sorted(faults.items(), key=lambda item: item[1].place.line if item[1].place else math.inf):
            reason = fault.summary()
            next_status = max([BROKEN_ASSUMPTION, *status_of.values()]) + 1
            errors[code] = status_of.setdefault(reason, next_status), reason
        return errors

    def statuses(self) -> dict[int, str]:
        reasons = {BROKEN_ASSUMPTION: BROKEN_CONTRACT} if self.condition() != TRUE else {}
        if self.otherwise:
            reasons = self.otherwise.statuses()
        return dict(sorted((reasons | dict(self.errors.values())).items()))

    def _size_lines(self, printer: CPrinter, otherwise: str) -> Iterator[str]:
        """Yield C that computes the derived sizes, and returns `otherwise` unless the kernel's assumptions hold."""
        for name, definition in self.lowered.derived.items():
            value = substitute(definition, {n: v for n, v in self.export.fixed.items() if n in variables(definition)})
            # The kernel tests for a division by zero before it uses the quotient.
            is_defined = all_of(p.Comparison(divisor, "!=", 0) for divisor in divisors_in(value))
            text = printer.text(Index(value))
            text = text if is_defined == TRUE else f"{printer.text(condition(is_defined))} ? {text} : 0"
            yield f"const int64_t {printer.names[name]} = {text};"
        with budget("emit"):
            assumed = condition_of(self.export.kernel.ir.assumed)
        if assumed != TRUE:
            yield f"if (!({printer.text(condition(assumed))})) return {otherwise};"

    def _before_workspace_size(self, printer: CPrinter, sizes: str) -> Iterator[str]:
        yield from self._size_lines(
            printer, f"{self.otherwise.symbol}{SIZE_SUFFIX}({sizes})" if self.otherwise else "0"
        )
        yield from super()._before_workspace_size(printer, sizes)

    def _exit_lines(self, printer: CPrinter, code: int) -> Iterator[str]:
        """Yield C that stores the numbers which one exit returns, and returns its status."""
        for result, part in zip(self.results, self.lowered.exits[code].parts or (), strict=False):
            if part.number_type and code not in self.errors:
                value = Var(part.output, result.dtype) if part.output else const(part.constant, result.dtype)
                yield f"*{printer.names[result.name]} = {printer.text(value)};"
        yield f"return {self.errors[code][0] if code in self.errors else 0};"

    def _call_lines(self, printer: CPrinter, inner: str) -> Iterator[str]:
        """Yield C that calls the kernel's function `inner`, and returns if one of its checks failed."""
        names, numbers = printer.names, self.lowered.numbers
        for argument in self.program.arguments:
            if argument.name in numbers:
                yield f"{printer.type(argument.dtype)} {names[argument.name]} = 0;"
        passed = [f"&{names[a.name]}" if a.name in numbers else names[a.name] for a in self.program.arguments]
        passed = [*printer.leading_parameters(), *passed, *printer.trailing_parameters()]
        yield f"const int kg_failure = {inner}({', '.join(passed)});"
        for code, (status, _) in self.errors.items():
            if code < 0:
                yield f"if (kg_failure == {-code}) return {status};"
        yield "if (kg_failure) return kg_failure;"

    def _return_lines(self, printer: CPrinter) -> Iterator[str]:
        """Yield C that leaves through the exit which the kernel took."""
        usual, *others = sorted(self.lowered.exits)
        for code in others:
            test = f"if ({printer.names[self.lowered.outputs[-1]]} == {code})"
            lines = list(self._exit_lines(printer, code))
            if len(lines) == 1:
                yield f"{test} {lines[0]}"
            else:
                yield from (f"{test} {{", *indented(lines), "}")
        yield from self._exit_lines(printer, usual)

    def _require_emittable(self, parameters: Sequence[Buffer | Var]) -> None:
        if [(a.dtype, type(a)) for a in parameters] != [(a.dtype, type(a)) for a in self.most_general().parameters]:
            raise KernelgenError("what it returns depends on its sizes. Give typical ones with --size.")
        hidden_arrays = set(self.lowered.outputs) - self.lowered.numbers - {parameter.name for parameter in parameters}
        for argument in self.program.arguments:
            if argument.name in hidden_arrays:
                raise KernelgenError(f"an emitted function cannot put the array {argument.name!r} into an exception")

    def definitions(self, printer: CPrinter, linkage: str = "") -> list[str]:
        """Return the kernel as a static function, and the wrapper that users call."""
        names = printer.names
        # The kernel's scalar outputs get a prefix, which leaves their names to the wrapper's parameters.
        names.identifiers |= {name: f"kg_{names[name]}" for name in sorted(self.lowered.numbers)}
        names.taken -= self.lowered.numbers
        inner, public = f"kg_run_{self.stem}", self.parameters
        self._require_emittable(public)

        declared, lines = self._widened(printer, public)
        declared = printer.leading_parameters() | declared | printer.trailing_parameters()
        fallback = f"{self.otherwise.symbol}({', '.join(declared)})" if self.otherwise else str(BROKEN_ASSUMPTION)
        lines += self._size_lines(printer, fallback)
        lines += self._call_lines(printer, inner)
        lines += self._return_lines(printer)
        wrapper = c_function(f"{printer.function_attributes}{linkage}int {self.symbol}", declared.values(), lines)
        return [printer.definition(inner, "static "), wrapper, *self._size_definitions(printer, linkage)]
