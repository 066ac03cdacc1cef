"""Statements as C-family text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from kernelgen.codegen.nodes import (
    INT64,
    Assign,
    Block,
    Buffer,
    Declare,
    For,
    If,
    Index,
    Let,
    Program,
    Statement,
    Var,
    statements_in,
)
from kernelgen.ir.linear import add
from kernelgen.target.expressions import SUM, ExpressionPrinter, within
from kernelgen.target.names import Names


@dataclass(frozen=True)
class Source:
    """Generated code, and the header that declares it."""

    code: str
    header: str

    def __str__(self) -> str:
        return self.code


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (line if line.startswith(("#if", "#else", "#endif")) else f"  {line}" for line in lines)


def _declared(body: Iterable[Statement]) -> set[str]:
    return {s.target.name if isinstance(s, Let) else s.buffer.name for s in body if isinstance(s, (Let, Declare))}


class Printer(ExpressionPrinter):
    """What C, OpenCL and CUDA have in common."""

    restrict: ClassVar[str] = "restrict"
    pointer_space: ClassVar[str] = ""

    def __init__(self, program: Program) -> None:
        own = [s.name for s in statements_in(program.body) if isinstance(s, For)]
        super().__init__(Names([*(argument.name for argument in program.arguments), *own]), program.integers)
        self.program = program

    def parameter(self, argument: Buffer | Var, name: str | None = None, is_restricted: bool = True) -> str:
        name = name or self.names[argument.name]
        if isinstance(argument, Var):
            return f"{self.type(argument.dtype)} {name}"
        qualifier = f"{self.restrict} " * is_restricted
        element = "const " * (not argument.is_written) + self.type(argument.dtype)
        return f"{self.pointer_space}{element} *{qualifier}{name}"

    def shape_comments(self) -> Iterator[str]:
        """Names are identifiers, so no user's text can end the comment."""
        for buffer in (argument for argument in self.program.arguments if isinstance(argument, Buffer)):
            shape, strides = (
                ", ".join(within(self.index(e), 0) for e in exprs) for exprs in (buffer.shape, buffer.strides)
            )
            layout = f"shape ({shape}), strides ({strides})" if buffer.shape else "one element"
            yield f"/* {self.names[buffer.name]}: {layout} */"

    def block(self, opening: str, body: Iterable[Statement]) -> Iterator[str]:
        yield f"{opening} {{".lstrip()
        yield from indented(self.statements(body))
        yield "}"

    def statements(self, body: Iterable[Statement]) -> Iterator[str]:
        """The contents of a scope. A block at its end needs no braces, unless it hides a name."""
        body = list(body)
        while body and isinstance(last := body[-1], Block) and _declared(body).isdisjoint(_declared(last.body)):
            body[-1:] = last.body
        for statement in body:
            yield from self.statement(statement)

    def statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Assign(target, value):
                yield f"{self.text(target)} = {self.text(value)};"
            case Let(target, Index(expr, dtype), True) if dtype == INT64:
                yield f"const {self.type(self.index_type)} {self.names[target.name]} = {self.index(expr)[0]};"
            case Let(target, value, is_constant):
                declared = f"{'const ' * is_constant}{self.type(target.dtype, target.lanes)}"
                yield f"{declared} {self.names[target.name]} = {self.text(value)};"
            case If(test, then, otherwise):
                *lines, closing = self.block(f"if ({self.text(test)})", then)
                yield from lines
                yield from self.block("} else", otherwise) if otherwise else [closing]
            case Block(body):
                yield from self.block("", body)
            case For():
                yield from self.loop(statement)
            case Declare(buffer):
                size = max(1, math.prod(buffer.shape))
                yield f"{self.array_qualifier(buffer)}{self.type(buffer.dtype)} {self.names[buffer.name]}[{size}];"

    def array_qualifier(self, buffer: Buffer) -> str:
        raise NotImplementedError

    def unroll_pragma(self, count: int | None) -> str:
        return f"#pragma unroll {count or ''}".rstrip()

    def loop(self, loop: For) -> Iterator[str]:
        if loop.tag.kind == "unr_hint":
            yield self.unroll_pragma(loop.tag.number)
        name, stop = self.names[loop.name], add(loop.last, 1)
        bound = min((f"< {within(self.index(stop), SUM)}", f"<= {within(self.index(loop.last), SUM)}"), key=len)
        step = f"++{name}" if loop.step == 1 else f"{name} += {loop.step}"
        opening = f"for ({self.type(self.index_type)} {name} = {self.index(loop.first)[0]}; {name} {bound}; {step})"
        yield from self.block(opening, loop.body)

    def assembled(self, head: Iterable[str], functions: Iterable[str]) -> str:
        """The head, then the helpers that the functions turned out to need, then the functions."""
        functions = list(functions)
        return "\n\n".join(filter(None, ("\n".join(head), *self.definitions.values(), *functions))) + "\n"
