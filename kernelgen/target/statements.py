"""The base class of the printers: the state of one printed file, the statements, and the hooks for targets."""

from __future__ import annotations

import copy
import math
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np

from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    INT64,
    Assign,
    Atomic,
    Break,
    Buffer,
    CompoundStatement,
    Const,
    Declare,
    DType,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Template,
    Value,
    Var,
    Verbatim,
    placeholder,
    source_of,
    statements_of,
)
from kernelgen.ir.data import Table
from kernelgen.ir.expr import Expr
from kernelgen.ir.linear import add
from kernelgen.ir.tags import TagKind
from kernelgen.target import expressions
from kernelgen.target.atomics import atomic_update
from kernelgen.target.comments import comment_text
from kernelgen.target.fragments import ATOM, SUM, TERNARY, UNARY, Fragment, as_operand, type_suffix
from kernelgen.target.gcc_faults import OptimizationBarrier
from kernelgen.target.indices import element_offset, index_expression
from kernelgen.target.names import Names, field_name
from kernelgen.target.source_lines import line_directive, with_pinned_lines
from kernelgen.target.structs import define_struct
from kernelgen.target.tables import table_definition

# gcc stops inlining in a long function, and a call spills all vector registers.
ALWAYS_INLINE = "always_inline"


@dataclass(frozen=True)
class Source:
    """Generated code, and the header that declares it."""

    code: str
    header: str

    def __str__(self) -> str:
        return self.code


def indented(lines: Iterable[str]) -> Iterator[str]:
    """Indent lines by one level, except for the preprocessor's conditionals."""
    return (line if line.startswith(("#if", "#else", "#endif")) else f"  {line}" for line in lines)


def element_count(buffer: Buffer) -> int:
    """Return the size of an array that a function declares. Such an array has a constant shape."""
    return math.prod(cast("tuple[int, ...]", buffer.shape))


def _declared_names(body: Iterable[Statement]) -> set[str]:
    """Return the names that some statements declare in their own scope."""
    declarations = (statement for statement in body if isinstance(statement, (Let, Declare)))
    return {each.target.name if isinstance(each, Let) else each.buffer.name for each in declarations}


class Printer(ABC):
    """Prints one program in a language of the C family.

    Printing has two side effects: a name gets its identifier in `names` at its first use, and the helpers, types and
    macros that the text needs gather in `definitions`. So the head of a file is put together after its functions.

    A target sets the class attributes, implements the abstract methods, and may override the other hooks.
    """

    # The spelling of each real scalar type, by NumPy's name for it.
    type_names: ClassVar[Mapping[str, str]]
    # What stands in front of a helper's result type.
    helper_qualifier: ClassVar[str] = "static inline"
    helper_attributes: ClassVar[str] = ""
    table_qualifier: ClassVar[str] = "static const"
    restrict: ClassVar[str] = "restrict"
    # The suffixes of math functions on float32, and of 64-bit literals.
    float_suffix: ClassVar[str] = "f"
    long_suffix: ClassVar[str] = "LL"
    nan: ClassVar[str] = "NAN"
    infinity: ClassVar[str] = "INFINITY"

    def __init__(self, program: Program) -> None:
        self.program = program
        loops = [statement.name for statement in statements_of(For, program.body)]
        self.names = Names([*(argument.name for argument in program.arguments), *loops])
        for buffer, _ in program.tables:
            # A table stands at file scope, beside the C library's names.
            self.names.identifiers[buffer.name] = self.names[f"{buffer.name}'table"]
        # The text of each definition by its name. Each comes after those that it uses.
        self.definitions: dict[str, str] = {}
        self.index_type: DType = INT64

    def for_program(self, program: Program) -> Self:
        """Return a printer for another function in the same file. It has its own names, and shares the definitions."""
        printer = copy.copy(self)
        Printer.__init__(printer, program)
        printer.definitions = self.definitions
        return printer

    # Hooks that each target must implement.

    @abstractmethod
    def array_qualifier(self, buffer: Buffer) -> str:
        """Return what stands in front of the declaration of an array in a function, with its trailing space."""

    @abstractmethod
    def native_atomic(self, operation: str, dtype: DType, operand: str) -> str | None:
        """Return the call that atomically updates `*p` by `operand`, or None if the target has none.

        `operation` is one of add, mul, min, max, and, or, xor.
        """

    @abstractmethod
    def compare_and_swap(self, bits: DType) -> str:
        """Return the name of the function that takes (pointer, expected, desired), and returns the old value."""

    # Hooks for spellings.

    def type(self, dtype: DType, lanes: int = 1) -> str:
        """Return the name of a type, and define it if need be. Targets add their vector types, for `lanes` over 1."""
        if dtype.kind == "c":
            name = f"kg_{type_suffix(dtype)}"
            return self.add_definition(name, f"typedef struct {{ {self.real_type(dtype)} re, im; }} {name};")
        return define_struct(self, dtype) if dtype.names else self.type_names[dtype.name]

    def complex_part(self, variable: str, part: str) -> str:
        """Print the part "re" or "im" of a complex variable."""
        return f"{variable}.{part}"

    def complex_constructor(self, dtype: DType) -> str:
        """Define the function that makes a complex number from its parts, and return its name."""
        real, result = self.real_type(dtype), self.type(dtype)
        body = f"{result} z = {{re, im}};\nreturn z;"
        return self.define(f"kg_make_{type_suffix(dtype)}", result, f"{real} re, {real} im", body)

    def complex_initializer(self, real: str, imaginary: str) -> str:
        """Print a complex number as a constant expression, for a table."""
        return f"{{{real}, {imaginary}}}"

    def product_barrier(self) -> OptimizationBarrier | None:
        """Return the macro that keeps a product from being fused with a sum, if the compiler needs one."""
        return None

    def address_space(self, buffer: Buffer) -> str:
        """Return the qualifier of a pointer into a buffer, with its trailing space."""
        return ""

    def index_variable(self, name: str) -> str:
        """Print a variable in index arithmetic."""
        return self.names[name]

    def unroll_pragma(self, count: int | None) -> str:
        """Return the line that asks the compiler to unroll the next loop."""
        return f"#pragma unroll {count}" if count else "#pragma unroll"

    def loop_step(self, loop: For) -> str:
        """Print what each iteration adds to a loop's variable."""
        return str(loop.step)

    def parameter(self, argument: Buffer | Var, name: str | None = None, is_restricted: bool = True) -> str:
        """Print the declaration of an argument, under its own identifier or under `name`."""
        name = name or self.names[argument.name]
        if isinstance(argument, Var):
            return f"{self.type(argument.dtype)} {name}"
        const = "" if argument.is_written else "const "
        restrict = f"{self.restrict} " if is_restricted else ""
        return f"{self.address_space(argument)}{const}{self.type(argument.dtype)} *{restrict}{name}"

    # Hooks for nodes. A target handles the nodes that it prints in its own way, and passes the others to `super()`.

    def value(self, value: Value) -> Fragment:
        match value:
            case Const():
                return self.constant(value)
            case Index(expr, dtype) if dtype == INT64 and self.index_type != INT64:
                return self.cast(INT64, self.index(expr))
            case Index(expr):
                return self.index(expr)
            case Var(name):
                return self.names[name], ATOM
            case Load():
                return self.element(value), ATOM
        return self.operation(value)

    def constant(self, constant: Const) -> Fragment:
        return expressions.constant(self, constant)

    def conversion(self, value: Value, dtype: DType) -> Fragment:
        return expressions.conversion(self, value, dtype)

    def operation(self, op: Op) -> Fragment:
        return expressions.operation(self, op)

    def statement(self, statement: Statement) -> Iterator[str]:
        """Yield a statement's lines. One that only other targets know, such as a prefetch on a device, has none."""
        match statement:
            case Assign(target, value):
                yield f"{self.text(target)} = {self.text(value)};"
            case Atomic():
                yield atomic_update(self, statement)
            case Let(target, Index(expr, dtype), is_constant=True) if dtype == INT64:
                yield f"const {self.type(self.index_type)} {self.names[target.name]} = {self.index_text(expr)};"
            case Let(target, value, is_constant):
                const = "const " if is_constant else ""
                yield f"{const}{self.type(target.dtype, target.lanes)} {self.names[target.name]} = {self.text(value)};"
            case Declare(buffer):
                size = max(1, element_count(buffer))
                yield f"{self.array_qualifier(buffer)}{self.type(buffer.dtype)} {self.names[buffer.name]}[{size}];"
            case If(test, (Break(),), ()):
                yield f"if ({self.text(test)}) break;"
            case If(test, then, ()):
                yield from self.block(f"if ({self.text(test)})", then)
            case If(test, then, otherwise):
                yield f"if ({self.text(test)}) {{"
                yield from indented(self.statements(then))
                yield from self.block("} else", otherwise)
            case CompoundStatement(body):
                yield from self.block("", body)
            case Verbatim():
                yield from self.verbatim(statement)
            case For():
                yield from self.loop(statement)

    def loop(self, loop: For) -> Iterator[str]:
        if loop.tag.kind is TagKind.UNROLL_HINT:
            yield self.unroll_pragma(loop.tag.number)
        name = self.names[loop.name]
        exclusive_bound = f"< {self.index_text(add(loop.last, 1), SUM)}"
        inclusive_bound = f"<= {self.index_text(loop.last, SUM)}"
        bound = min(exclusive_bound, inclusive_bound, key=len)
        step = self.loop_step(loop)
        increment = f"++{name}" if step == "1" else f"{name} += {step}"
        start = f"{self.type(self.index_type)} {name} = {self.index_text(loop.first)}"
        yield from self.block(f"for ({start}; {name} {bound}; {increment})", loop.body)

    def verbatim(self, code: Verbatim) -> Iterator[str]:
        """Yield a user's C in a block that declares the names which it uses.

        Values pass through the variables `kg_0`, `kg_1`, ... of an outer block, since the user's names may hide the
        variables that the values are computed from.
        """
        if isinstance(code, Template):
            yield f"{self.filled(code.text, code.values)};"
            return
        outer_declarations, inner_declarations, copies_out, stores = [], [], [], []
        for k, (name, value) in enumerate(zip(code.names, code.values, strict=True)):
            is_written = k >= code.first_written
            const = "" if is_written else "const "
            if isinstance(value, Op) and value.name == "address" and isinstance(value.args[0], Load):
                declared_type = f"{self.address_space(value.args[0].buffer)}{const}{self.type(value.dtype)} *"
                text = f"&{self.element(value.args[0])}"
            else:
                declared_type = f"{const}{self.type(value.dtype)} "
                text = self.text(value)
                if is_written:
                    copies_out.append(f"kg_{k} = {name};")
                    stores.append(f"{text} = kg_{k};")
            outer_declarations.append(f"{declared_type}kg_{k} = {text};")
            inner_declarations.append(f"{declared_type}{name} = kg_{k}; (void){name};")
        inner = [*inner_declarations, *textwrap.dedent(code.text).strip().splitlines(), *copies_out]
        outer = [*outer_declarations, "{", *indented(inner), "}", *stores]
        yield from ["{", *indented(outer), "}"]

    def table(self, buffer: Buffer, table: Table) -> str:
        return table_definition(self, buffer, table)

    def subroutine(self, program: Program) -> str:
        """Print the definition of a function that the kernel calls. Its last argument becomes the result."""
        printer = self.for_program(program)
        *arguments, result = program.arguments
        result_type, result_name = self.type(result.dtype), printer.names[result.name]
        qualifier = self.helper_qualifier.replace("inline", "").strip()
        parameters = ", ".join(map(printer.parameter, arguments)) or "void"
        signature = f"{qualifier} __attribute__((noinline)) {result_type} {program.name}({parameters})"
        body = [f"{result_type} {result_name}[1];", *printer.statements(program.body), f"return {result_name}[0];"]
        return "\n".join([signature, "{", *indented(body), "}"])

    # Definitions.

    def add_definition(self, name: str, text: str) -> str:
        """Add a definition to the file unless it has one of this name, and return the name."""
        self.definitions.setdefault(name, text)
        return name

    def define(self, name: str, result: str, parameters: str, body: str, attributes: str = "") -> str:
        """Add a helper function to the file unless it has one of this name, and return the name.

        With `attributes` other than ALWAYS_INLINE, such as "noinline", it is not declared inline.
        """
        lines = "".join(f"{line}\n" if line.startswith("#") else f"  {line}\n" for line in body.splitlines())
        usual = f"{self.helper_qualifier}{self.helper_attributes}"
        inline = " inline" * (attributes == ALWAYS_INLINE)
        qualifier = f"static{inline} __attribute__((unused, {attributes}))" if attributes else usual
        return self.add_definition(name, f"{qualifier} {result} {name}({parameters})\n{{\n{lines}}}")

    # Expressions.

    def text(self, value: Value, level: int = TERNARY) -> str:
        """Print a value, in parentheses if it binds more loosely than `level`."""
        return as_operand(self.value(value), level)

    def index(self, expr: Expr) -> Fragment:
        """Print index arithmetic, or a condition on it."""
        return index_expression(self, expr)

    def index_text(self, expr: Expr, level: int = TERNARY) -> str:
        """Print index arithmetic, in parentheses if it binds more loosely than `level`."""
        return as_operand(self.index(expr), level)

    def element(self, load: Load) -> str:
        """Print an array element, or a field of one, as an lvalue. For a vector, that is its first lane."""
        fields = "".join(f".{field_name(name)}" for name in load.fields)
        return f"{self.names[load.buffer.name]}[{element_offset(self, load)}]{fields}"

    def call(self, function: str, args: Sequence[Value]) -> Fragment:
        return f"{function}({', '.join(map(self.text, args))})", ATOM

    def filled(self, template: str, values: Sequence[Value]) -> str:
        """Print C text with the values in the place of their placeholders."""
        by_name = {placeholder(position): value for position, value in enumerate(values)}

        def fill(word: re.Match[str]) -> str:
            if word[0] not in by_name:
                return word[0]
            is_argument = template[: word.start()].endswith(("(", ", ")) and template.startswith((",", ")"), word.end())
            return self.text(by_name[word[0]], TERNARY if is_argument else ATOM)

        return re.sub(r"\w+", fill, template)

    def cast(self, dtype: DType, operand: Fragment, lanes: int = 1) -> Fragment:
        return f"({self.type(dtype, lanes)}){as_operand(operand, UNARY)}", UNARY

    def real_type(self, dtype: DType) -> str:
        """Return the name of the type of a complex number's parts."""
        return self.type(np.finfo(dtype).dtype)

    def math_suffix(self, dtype: DType) -> str:
        """Return what follows `sqrt`, `exp` and so on, for arguments of a float type or the parts of a complex one."""
        return self.float_suffix if np.finfo(dtype).dtype == np.float32 else ""

    # Blocks.

    def block(self, opening: str, body: Iterable[Statement]) -> Iterator[str]:
        """Yield statements in braces, with `opening` in front of the first brace."""
        yield f"{opening} {{".lstrip()
        yield from indented(self.statements(body))
        yield "}"

    def statements(self, body: Iterable[Statement]) -> Iterator[str]:
        """Yield the contents of a scope. A block at its end loses its braces, unless it redeclares a name."""
        body = list(body)
        while body and type(last := body[-1]) is CompoundStatement:
            if _declared_names(body) & _declared_names(last.body):
                break
            body[-1:] = last.body
        is_debug = self.program.options.is_debug
        for position, statement in enumerate(body):
            # A statement that a pass has added mostly prepares the next one.
            source = next(filter(None, map(source_of, body[position:])), None) if is_debug else None
            if source and not source.is_label:
                yield line_directive(source)
            yield from self.statement(statement)

    # The parts of a file and of its header.

    def prefix_tables(self, prefix: str) -> None:
        """Put a prefix on the tables' identifiers, since another kernel in the file may have the same names."""
        for buffer, _ in self.program.tables:
            self.names.identifiers[buffer.name] = f"kg_{prefix}_{self.names[buffer.name]}"

    def prelude(self) -> list[str]:
        """Print the user's preambles, the tables and the subroutines. They follow the definitions in a file."""
        tables = [self.table(buffer, table) for buffer, table in self.program.tables]
        return [*self.program.preambles, *tables, *map(self.subroutine, self.program.subroutines)]

    def file_text(self, head: Iterable[str], functions: Iterable[str]) -> str:
        """Join the lines of `head`, the definitions, the prelude and `functions` into a file."""
        # Printing these can still add definitions.
        code = [*self.prelude(), *functions]
        sections = ["\n".join(head), *self.definitions.values(), *code]
        text = "\n\n".join(section for section in sections if section) + "\n"
        if not self.program.options.is_debug:
            return text
        return with_pinned_lines(text, f"{self.program.name}.c", copies_helpers=False)

    def typedefs(self) -> list[str]:
        """Return the definitions of the struct types so far, which a header needs."""
        return [text for text in self.definitions.values() if re.match(r"typedef struct|#ifndef KG_HAS", text)]

    def shape_comments(self) -> Iterator[str]:
        """Yield a comment on the layout of each array argument. Only identifiers appear, so none needs escaping."""
        for argument in self.program.arguments:
            if isinstance(argument, Buffer):
                shape = ", ".join(map(self.index_text, argument.shape))
                strides = ", ".join(map(self.index_text, argument.strides))
                layout = f"shape ({shape}), strides ({strides})" if argument.shape else "one element"
                yield f"/* {self.names[argument.name]}: {layout} */"

    def check_comments(self) -> Iterator[str]:
        """Yield a comment for each status that a check gives, and for each check that is left to the caller."""
        lines = [f"Status {number}: {fault.summary()}" for number, fault in enumerate(self.program.checks, FIRST_CHECK)]
        lines += [f"Not checked: {what}" for what in self.program.unchecked]
        return (f"/* {comment_text(line)} */" for line in lines)
