"""The C target: one function for a kernel, with OpenMP threads for its group loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from kernelgen.codegen.checks import BLANK, INDEX_CHECKS, checks_in, is_check
from kernelgen.codegen.nodes import (
    BOOL,
    FIRST_CHECK,
    INT64,
    STATUS,
    THREADS,
    Assign,
    Buffer,
    Declare,
    DType,
    For,
    If,
    Index,
    Load,
    Op,
    Prefetch,
    Program,
    Statement,
    Stop,
    Trace,
    Value,
    Var,
    Verbatim,
    contains,
    has_group_loops,
    names_used,
    source_of,
    values_in,
)
from kernelgen.codegen.plain import SimdLoop
from kernelgen.codegen.shared_bodies import BodyCall
from kernelgen.codegen.streams import streams_in
from kernelgen.errors import Place
from kernelgen.ir.expr import variables
from kernelgen.ir.linear import multiply
from kernelgen.ir.numtype import DTYPE_NAMES
from kernelgen.ir.tags import TagKind
from kernelgen.target import heap, openmp, plain, simd, workspace
from kernelgen.target.body_functions import BodyFunctions
from kernelgen.target.checks import REPORT, CpuCheckPrinter
from kernelgen.target.fragments import ATOM, UNARY, Fragment, type_suffix
from kernelgen.target.gcc_faults import ROUNDED_PRODUCT, TRUNCATED_FLOAT, OptimizationBarrier, gcc_workarounds
from kernelgen.target.simd_memory import (
    IS_LARGE,
    complex_store,
    define_any_lane,
    define_vector_type,
    vector_load,
    vector_store,
)
from kernelgen.target.statements import Printer, Source, indented

# The status that a function returns if it cannot allocate its temporaries.
OUT_OF_MEMORY = 1
# After the name of a size, the name of the parameter in which the caller passes it, before it is widened.
GIVEN = "'given"
_NOT_FINITE = "kg_not_finite"

_INDEPENDENT = """/* `restrict` does not reach into an OpenMP region. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define KG_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define KG_INDEPENDENT _Pragma("GCC ivdep")
#endif"""
_HAS_BUILTIN = """#ifndef __has_builtin /* gcc 9 */
#define __has_builtin(name) 0
#endif"""
_CONTRACTION_OFF = """#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif"""
_STORE_FENCE = """#ifdef __x86_64__
__asm__ __volatile__("sfence" ::: "memory");
#endif"""


class Line(Verbatim):
    """A line of a printer's own C, to be put among the statements of a block."""

    def __init__(self, text: str, source: Place | None = None) -> None:
        super().__init__(text, (), (), 0, source=source)


def uses_threads(program: Program) -> bool:
    versions = (program, program.probe, program.after_probe)
    return any(version and has_group_loops(version.body) for version in versions)


class CPrinter(Printer):
    """Prints a program as a C function that returns a status.

    Its dialects change the function through the hooks `leading_parameters`, `function_body`, `opening_lines`,
    `entry_checks` and `computation`.
    """

    type_names: ClassVar[Mapping[str, str]] = {
        **{name: f"{name}_t" for name in DTYPE_NAMES},
        "bool": "bool",
        "float32": "float",
        "float64": "double",
    }
    # The number of threads that share a group loop, and which of them is running.
    thread_count = "omp_get_max_threads()"
    thread_number = "omp_get_thread_num()"
    # Whether the caller provides the memory for temporaries, and the alignment of each in it.
    has_workspace = False
    workspace_alignment: ClassVar[int] = heap.ALIGNMENT
    # What stands in front of each function's definition.
    function_attributes = ""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        # Whether the statements being printed are in a parallel region, and in a loop that a store fence follows.
        self.in_parallel_region = False
        self.in_fenced_loop = False
        # Whether the loop around them has index checks, which are branches.
        self.in_loop_with_branches = False
        self.body_functions = BodyFunctions(self, program.name)

    # Spellings.

    def type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype.kind == "c":
            return f"{self.real_type(dtype)} _Complex"
        return super().type(dtype) if lanes == 1 else define_vector_type(self, dtype, lanes)

    def define(self, name: str, result: str, parameters: str, body: str, attributes: str = "") -> str:
        if "__has_builtin" in body:
            self.add_definition("__has_builtin", _HAS_BUILTIN)
        return super().define(name, result, parameters, body, attributes)

    def product_barrier(self) -> OptimizationBarrier | None:
        return None if self.program.options.fma or self.program.options.fastmath else ROUNDED_PRODUCT

    def complex_part(self, variable: str, part: str) -> str:
        return f"(__real__ {variable})" if part == "re" else f"(__imag__ {variable})"

    def complex_constructor(self, dtype: DType) -> str:
        real = self.real_type(dtype)
        body = "return __builtin_complex(re, im);"
        return self.define(f"kg_make_{type_suffix(dtype)}", self.type(dtype), f"{real} re, {real} im", body)

    def complex_initializer(self, real: str, imaginary: str) -> str:
        return f"__builtin_complex({real}, {imaginary})"

    def native_atomic(self, operation: str, dtype: DType, operand: str) -> str | None:
        if dtype.kind in "iu" and operation in ("add", "and", "or", "xor"):
            return f"__atomic_fetch_{operation}(p, {operand}, __ATOMIC_RELAXED)"
        return None

    def compare_and_swap(self, bits: DType) -> str:
        return "__sync_val_compare_and_swap"

    def array_qualifier(self, buffer: Buffer) -> str:
        return "_Alignas(64) "

    def unroll_pragma(self, count: int | None) -> str:
        return f"#pragma GCC unroll {count or 8}"

    # Values.

    def value(self, value: Value) -> Fragment:
        if isinstance(value, Load) and value.lanes > 1:
            return vector_load(self, value), ATOM
        return super().value(value)

    def element(self, load: Load) -> str:
        if load.fields and load.buffer.dtype.kind == "c":
            return self.complex_part(super().element(replace(load, fields=())), load.fields[0])
        return super().element(load)

    def operation(self, op: Op) -> Fragment:
        if is_check(op) and op.lanes > 1:
            return CpuCheckPrinter(self).vector_operation(op, define_any_lane(self, op.dtype, op.lanes))
        if is_check(op) or op.name == BLANK:
            return CpuCheckPrinter(self, self.in_loop_with_branches).operation(op)
        text, level = simd.operation(self, op)
        if op.name == "cast" and op.args[0].dtype.kind == "f" and op.dtype.kind in "iu":
            return self._opaque_truncation(op, text), ATOM
        return text, level

    def _opaque_truncation(self, op: Op, conversion: str) -> str:
        """Wrap a conversion from float to integer, so that gcc cannot merge it with a conversion back."""
        if op.lanes == 1:
            macro = self.add_definition(TRUNCATED_FLOAT.name, TRUNCATED_FLOAT.definition())
            return f"{macro}({conversion})"
        # That macro would take a vector apart, so a zero that gcc cannot see stands between the two conversions.
        body = f'/* {TRUNCATED_FLOAT.fault} */\nint zero = 0;\n__asm__("" : "+r"(zero));\nreturn zero;'
        zero = self.define("kg_hidden_zero", "int", "void", body)
        return f"({conversion} | ({self.type(op.dtype)}){zero}())"

    # Statements.

    def statements(self, body: Iterable[Statement]) -> Iterator[str]:
        merged: list[Statement] = []
        for statement in body:
            if line := merged and complex_store(self, merged[-1], statement):
                merged[-1] = Line(line, source_of(statement))
            else:
                merged.append(statement)
        return super().statements(merged)

    def verbatim(self, code: Verbatim) -> Iterator[str]:
        if isinstance(code, Stop):
            yield f"{self.reporter()}{self.filled(code.text, code.values)});"
            yield from [f"goto {_NOT_FINITE};"] * code.is_last
            return
        yield from [code.text] if isinstance(code, Line) else super().verbatim(code)
        if isinstance(code, Trace):
            self.add_definition("printf", "#include <stdio.h>")
            # The line must be out before a crash.
            yield "fflush(stdout);"

    def reporter(self) -> str:
        """Return the start of the call that takes a part of the message of `check_finite`, up to its format."""
        self.add_definition("printf", "#include <stdio.h>")
        return "fprintf(stderr, "

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Assign(Load() as target, value) if target.lanes > 1:
                yield f"{vector_store(self, target, value)};"
            case BodyCall():
                yield self.body_functions.call(statement)
            case Declare(buffer, str(pool)):
                yield self._declaration_in_pool(buffer, pool)
            case Declare(buffer, at=address) if address:
                yield f"{self.parameter(buffer)} = {self.text(address)};"
            case If(Op("==", (term, same)), (Assign(target, Op("min" | "max" as name, pair, lanes=1)),), ()) if (
                term == same and pair == (target, term)
            ):
                # An extreme that passes over NaNs is one instruction in this form.
                is_better = Op("<" if name == "min" else ">", (term, target), BOOL)
                yield from super().statement(Assign(target, Op("select", (is_better, term, target), term.dtype)))
            case Assign() if self.program.options.is_plain:
                yield plain.update(self, statement)
            case For(body=body):
                around, own = self.in_loop_with_branches, [each for each in body if not isinstance(each, For)]
                self.in_loop_with_branches = any(check.name in INDEX_CHECKS for check in checks_in(own))
                yield from super().statement(statement)
                self.in_loop_with_branches = around
            case Prefetch():
                yield self._prefetch(statement)
            case _:
                yield from super().statement(statement)

    def _declaration_in_pool(self, buffer: Buffer, pool: str) -> str:
        """Print the declaration of a pointer to the running thread's part of an allocation."""
        start, size = self.names[pool], self.names[heap.size_name(buffer)]
        # A group loop of one iteration has no threads.
        if self.in_parallel_region:
            start += f" + {self.thread_number} * {size}"
        return f"{self.parameter(buffer)} = (void *)({start});"

    def _prefetch(self, prefetch: Prefetch) -> str:
        # The address is computed in integers, since a pointer may not leave its array.
        body = f"__builtin_prefetch((const void *)((uintptr_t)p + (uintptr_t)bytes), 0, {4 - prefetch.level});"
        helper = self.define(f"kg_prefetch_l{prefetch.level}", "void", "const void *p, int64_t bytes", body)
        bytes_ahead = self.text(Index(multiply(prefetch.ahead, prefetch.place.dtype.itemsize)))
        return f"{helper}(&{self.element(prefetch.place)}, {bytes_ahead});"

    def loop(self, loop: For) -> Iterator[str]:
        if isinstance(loop, SimdLoop):
            yield from openmp.directive(plain.simd_directive(self, loop))
            yield from super().loop(loop)
        elif self.in_parallel_region:
            wants_hint = loop.is_independent and not self.program.options.is_plain
            if wants_hint and loop.tag.kind not in (TagKind.GROUP, TagKind.UNROLL_HINT):
                yield self.add_definition("KG_INDEPENDENT", _INDEPENDENT)
            yield from super().loop(loop)
        elif loop.tag.kind is TagKind.GROUP:
            yield from self.parallel_region(openmp.collapsed_loops(loop), openmp.if_clause(self, loop))
        elif not self.in_fenced_loop and not has_group_loops(loop.body) and streams_in(loop.body):
            yield from self._fenced_loop(loop)
        else:
            yield from super().loop(loop)

    def parallel_region(
        self, nest: Sequence[For], clauses: str, before: Sequence[str] = (), after: Sequence[str] = ()
    ) -> Iterator[str]:
        """Yield loops that threads share. Each thread runs the lines `before` and `after` around its share."""
        loop = nest[0]
        collapse = f" collapse({len(nest)})" if len(nest) > 1 else ""
        work_sharing = f"for{collapse} schedule({openmp.schedule(self, nest)})"
        if checks_in(loop.body):
            clauses += f" reduction(min: {self.names[STATUS]})"
        needs_fence = bool(streams_in(loop.body))

        self.in_parallel_region = True
        lines = list(self._fenced_loop(loop) if needs_fence else super().loop(loop))
        self.in_parallel_region = False

        if before or after or needs_fence:
            yield from openmp.directive(f"parallel{clauses}")
            yield from ["{", *indented([*before, *openmp.directive(f"{work_sharing} nowait"), *lines, *after]), "}"]
        else:
            yield from openmp.directive(f"parallel {work_sharing}{clauses}")
            yield from lines

    def _fenced_loop(self, loop: For) -> Iterator[str]:
        """Yield a loop and a store fence. Only after that are other threads sure to see its streaming stores."""
        self.in_fenced_loop = True
        yield from super().loop(loop)
        self.in_fenced_loop = False
        yield f"{self.define('kg_fence', 'void', 'void', _STORE_FENCE)}();"

    # The function.

    def leading_parameters(self) -> dict[str, str]:
        """Return the parameters in front of the kernel's own, as name -> declaration."""
        return {REPORT: f"int64_t *{REPORT}"} if self.program.checks and self.program.reports_index else {}

    def trailing_parameters(self) -> dict[str, str]:
        """Return the parameters behind the kernel's own, as name -> declaration."""
        if not self.has_workspace:
            return {}
        memory, size = self.names[workspace.WORKSPACE], self.names[workspace.WORKSPACE_BYTES]
        return {memory: f"void *{memory}", size: f"int64_t {size}"}

    def function_body(self) -> Iterator[str]:
        """Yield all the lines between the function's braces."""
        program = self.program
        streamed = list(dict.fromkeys(store.buffer for store in streams_in(program.body)))
        needed = _names_needed(program, streamed)
        yield from self.opening_lines(needed)
        for buffer in streamed:
            size = " * ".join([f"{buffer.dtype.itemsize}.0", *(self.text(Index(n), UNARY) for n in buffer.shape)])
            yield f"const bool {self.names[buffer.name + IS_LARGE]} = {size} > {program.options.stream_threshold};"
        yield from self.entry_checks()
        if THREADS in needed:
            yield f"const int64_t {self.names[THREADS]} = {self.thread_count};"

        result = "0"
        if checks_in(program.body):
            status = self.names[STATUS]
            result = f"{status} == INT64_MAX ? 0 : (int){status}"
            yield f"int64_t {status} = INT64_MAX;"

        allocated = () if self.has_workspace else program.allocations
        pointers = [self.names[heap.pointer_name(allocation)] for allocation in allocated]
        frees = [f"free({pointer});" for pointer in pointers]
        yield from self._temporaries()
        if pointers:
            yield f"if ({' || '.join(f'!{pointer}' for pointer in pointers)}) {{"
            yield from indented([*frees, f"return {OUT_OF_MEMORY};"])
            yield "}"

        yield from self.computation()
        if contains(program.body, Stop):
            yield f"{_NOT_FINITE}:;"
        yield from frees
        yield f"return {result};"

    def _temporaries(self) -> Iterator[str]:
        """Yield the declarations of the allocations, in new memory or in the workspace."""
        allocations, sizes = self.program.allocations, self._allocation_sizes()
        if not self.has_workspace:
            for allocation, size in zip(allocations, sizes, strict=True):
                address = heap.allocate(self, size)
                yield heap.size_declaration(self, allocation)
                yield heap.pointer_declaration(self, allocation, address)
            return
        yield from (heap.size_declaration(self, allocation) for allocation in allocations)
        yield from workspace.check_lines(self, sizes, self.workspace_alignment, OUT_OF_MEMORY)
        if allocations:
            yield workspace.start_line(self)
        for allocation, size in zip(allocations, sizes, strict=True):
            yield heap.pointer_declaration(self, allocation, workspace.next_part(self, size, self.workspace_alignment))

    def _allocation_sizes(self) -> list[str]:
        threads = self.thread_count if uses_threads(self.program) else None
        return [heap.total_size(self, allocation, threads) for allocation in self.program.allocations]

    def workspace_size_lines(self) -> Iterator[str]:
        """Yield the lines that return how large the workspace must be. The sizes must be in scope, with 64 bits."""
        allocations = self.program.allocations
        if any(THREADS in variables(*each.buffer.shape) for each in allocations):
            yield f"const int64_t {self.names[THREADS]} = {self.thread_count};"
        yield from (heap.size_declaration(self, allocation) for allocation in allocations)
        yield from workspace.needed_lines(self, self._allocation_sizes(), self.workspace_alignment)
        yield f"return {workspace.NEEDED};"

    def opening_lines(self, used: set[str]) -> Iterator[str]:
        """Yield the lines that widen narrow sizes, and that keep warnings away from the arguments not in `used`."""
        used = used | variables(*(fails for fails, _ in self.program.entry_checks))
        for argument in self.program.arguments:
            parameter = self._parameter_name(argument)
            if argument.name not in used:
                yield f"(void){parameter};"
            elif parameter != self.names[argument.name]:
                yield f"const int64_t {self.names[argument.name]} = (int64_t){parameter};"

    def entry_checks(self) -> Iterator[str]:
        """Yield the tests that return a status before anything has run."""
        for fails, fault in self.program.entry_checks:
            yield f"if ({self.index_text(fails)}) return {FIRST_CHECK + self.program.checks.index(fault)};"

    def computation(self) -> Iterator[str]:
        """Yield what the function does between allocating its temporaries and freeing them."""
        return self.statements(self.program.body)

    def _parameter_name(self, argument: Buffer | Var) -> str:
        """Return an argument's name in the signature. A narrow size has another there, since it is widened on entry."""
        is_narrow_size = argument.name in self.program.integers and argument.dtype != INT64
        return self.names[argument.name + GIVEN if is_narrow_size else argument.name]

    def definition(self, function: str, linkage: str = "") -> str:
        """Print the kernel as a function of this name. `linkage`, such as "static ", stands in front."""
        parameters = list(self.leading_parameters().values())
        parameters += [self.parameter(argument, self._parameter_name(argument)) for argument in self.program.arguments]
        parameters += self.trailing_parameters().values()
        signature = f"{self.function_attributes}{linkage}int {function}({', '.join(parameters) or 'void'})"
        self.body_functions = BodyFunctions(self, function, self.function_attributes)
        own = "\n".join([signature, "{", *indented(self.function_body()), "}"])
        text = "\n\n".join([*self.body_functions.texts, own])
        return plain.with_bare_directives(self, text) if self.program.options.is_plain else text

    # The file.

    def includes(self) -> list[str]:
        lines = ["#include <math.h>", "#include <stdbool.h>", "#include <stdint.h>"]
        if self.program.allocations and not self.has_workspace:
            lines += heap.INCLUDES
        if uses_threads(self.program):
            lines.append(openmp.INCLUDE)
        return lines

    def source(self, function: str, linkage: str = "", caller: str = "") -> Source:
        """Print a whole file and its header. `caller` is text for the end of the file, and may use the definitions."""
        definition = self.definition(function, linkage)
        head = self.includes()
        if not self.program.options.fma:
            head.append(_CONTRACTION_OFF)
        head += gcc_workarounds(self.program)
        return Source(self.file_text(head, [definition, caller]), self._header(function))

    def _header(self, function: str) -> str:
        parameters = ", ".join(self.parameter(argument, is_restricted=False) for argument in self.program.arguments)
        guard = f"KERNELGEN_{function}_H"
        lines = [
            f"#ifndef {guard}",
            f"#define {guard}",
            "",
            "#include <stdbool.h>",
            "#include <stdint.h>",
            "",
            *self.typedefs(),
            *self.shape_comments(),
            *self.check_comments(),
            f"/* Returns 0, or {OUT_OF_MEMORY} if it cannot allocate. Arrays that it writes must overlap no other. */",
            "#ifdef __cplusplus",
            'extern "C"',
            "#endif",
            f"int {function}({parameters or 'void'});",
            "",
            "#endif",
            "",
        ]
        return "\n".join(lines)


def _names_needed(program: Program, streamed: Sequence[Buffer]) -> set[str]:
    """Return the names in a program's statements, and the sizes in the strides and shapes that its function prints."""
    names = names_used(program.body)
    for load in {value for value in values_in(program.body) if isinstance(value, Load)}:
        axes = zip(load.index, load.buffer.strides, strict=True)
        names |= variables(load.buffer.offset, *(stride for axis, stride in axes if axis != Index(0)))
    allocated = [buffer for each in program.allocations for buffer in each.users]
    for buffer in (*allocated, *streamed):
        names |= variables(*buffer.shape)
    return names
