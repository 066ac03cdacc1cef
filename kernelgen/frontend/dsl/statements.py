"""Instruction text: blocks, assignments, rules and their options."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count

from kernelgen.config import MAX_NESTING
from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.frontend.dsl.expressions import INFIX, ExpressionParser, combine
from kernelgen.frontend.dsl.tokens import Token, TokenStream, logical_lines
from kernelgen.ir.expr import Expr, is_access
from kernelgen.ir.numtype import NumType, to_dtype

_OPTIONS = ("id", "id_prefix", "dep", "inames", "if", "priority", "tags")
_UPDATES = tuple(f"{symbol}=" for symbol in INFIX if not symbol.isalpha())


@dataclass(frozen=True)
class Guard:
    """One branch's condition. The guards of one `if` chain share `chain`."""

    chain: int
    condition: Expr
    holds: bool
    # The context in which the condition is evaluated.
    context: Context
    place: Place


@dataclass(frozen=True)
class Context:
    """What the blocks around a statement, and its own options, say about it."""

    blocks: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    id: str | None = None
    id_prefix: str = "insn"
    dep: tuple[str, ...] = ()
    has_all_dependencies: bool = False
    inames: tuple[str, ...] = ()
    has_all_loops: bool = False
    priority: int = 0
    tags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Statement:
    assignee: Expr
    expression: Expr
    context: Context
    place: Place
    declares: bool = False
    declared_type: NumType | None = None


@dataclass(frozen=True)
class Rule:
    parameters: tuple[str, ...]
    body: Expr
    place: Place


@dataclass
class _Block:
    opener: Token
    outside: Context
    inside: Context
    # The earlier branches of an `if` chain, negated; None once `else` has come.
    passed: tuple[Guard, ...] | None = None


@dataclass
class Program:
    statements: list[Statement] = field(default_factory=list)
    rules: dict[str, Rule] = field(default_factory=dict)


class _Reader:
    def __init__(self) -> None:
        self.program = Program()
        self.blocks: list[_Block] = []
        self.chains = count()

    @property
    def context(self) -> Context:
        return self.blocks[-1].inside if self.blocks else Context()

    def read(self, line: list[Token]) -> None:
        tokens = TokenStream(line)
        first = tokens.peek()
        is_assignment = tokens.peek(1).text in ("=", "[", *_UPDATES)
        if first.text in ("for", "if", "with") and not is_assignment:
            self.open(tokens)
        elif first.text in ("elif", "else") and not is_assignment:
            self.branch(tokens)
        elif first.text == "end" and not is_assignment:
            if not self.blocks:
                raise KernelgenError("'end' closes no block", first.place)
            self.blocks.pop()
            tokens.advance()
        elif any(token.text == ":=" for token in line):
            self.rule(tokens)
        else:
            self.assignment(tokens)
        tokens.expect("")

    def open(self, tokens: TokenStream) -> None:
        opener, outside = tokens.advance(), self.context
        if len(self.blocks) == MAX_NESTING:
            raise KernelgenError(f"blocks are nested past the limit of {MAX_NESTING} levels", opener.place)
        self.blocks.append(block := _Block(opener, outside, outside))
        if opener.text == "for":
            block.inside = replace(outside, blocks=outside.blocks + tokens.names("a loop name"))
        elif opener.text == "with":
            block.inside = self.options(tokens, outside)
            if block.inside.id:
                raise KernelgenError("a 'with' block cannot give an id; use id_prefix", opener.place)
        else:
            self.enter_branch(block, tokens, next(self.chains), ())
        tokens.take(":")

    def enter_branch(self, block: _Block, tokens: TokenStream, chain: int, passed: tuple[Guard, ...]) -> None:
        context = replace(block.outside, guards=block.outside.guards + passed)
        place = tokens.peek().place
        guard = Guard(chain, ExpressionParser(tokens).expression(), True, context, place)
        block.inside = replace(context, guards=(*context.guards, guard))
        block.passed = (*passed, replace(guard, holds=False))

    def branch(self, tokens: TokenStream) -> None:
        word = tokens.advance()
        if not self.blocks or not (passed := self.blocks[-1].passed):
            raise KernelgenError(f"{word.text!r} does not follow an 'if' or 'elif'", word.place)
        block = self.blocks[-1]
        if word.text == "elif":
            self.enter_branch(block, tokens, passed[0].chain, passed)
        else:
            block.inside, block.passed = replace(block.outside, guards=block.outside.guards + passed), None
        tokens.take(":")

    def rule(self, tokens: TokenStream) -> None:
        place = tokens.peek().place
        name = tokens.name("a rule's name")
        parameters: tuple[str, ...] = ()
        if tokens.take("(") and not tokens.take(")"):
            parameters = tokens.names("a parameter")
            tokens.expect(")")
        tokens.expect(":=")
        if name in self.program.rules or len(set(parameters)) < len(parameters):
            raise KernelgenError(f"rule {name!r}, or one of its parameters, is defined twice", place)
        self.program.rules[name] = Rule(parameters, ExpressionParser(tokens).expression(), place)

    def assignment(self, tokens: TokenStream) -> None:
        place = tokens.peek().place
        declared_type = None
        if declares := bool(tokens.take("<")):
            if tokens.peek(1).text == "." and tokens.take("np", "numpy"):
                tokens.advance()
            if tokens.peek().kind == "name":
                token = tokens.advance()
                try:
                    declared_type = NumType(to_dtype(token.text, "this temporary"))
                except KernelgenError as error:
                    raise KernelgenError(str(error), token.place) from error
            tokens.expect(">")
        parser = ExpressionParser(tokens)
        start = tokens.peek()
        assignee = parser.atom() if start.kind == "name" else None
        if not is_access(assignee):
            raise KernelgenError("expected a variable or an array element to assign to", start.place)
        sign = tokens.take("=", *_UPDATES)
        if sign is None:
            raise tokens.expected("'='")
        value = parser.expression()
        if sign.text != "=":
            value = combine(sign.text[:-1], assignee, value)
        if tokens.peek().text not in ("", "{"):
            raise tokens.expected("an operator")
        context = self.options(tokens, self.context) if tokens.peek().text else self.context
        self.program.statements.append(Statement(assignee, value, context, place, declares, declared_type))

    def options(self, tokens: TokenStream, context: Context) -> Context:
        tokens.expect("{")
        while not tokens.take("}"):
            place = tokens.peek().place
            key = tokens.name("an option")
            if key not in _OPTIONS:
                raise KernelgenError(unknown("option", key, _OPTIONS), place)
            tokens.expect("=")
            if key == "if":
                context = self.predicates(tokens, context)
            else:
                words = []
                while tokens.peek().text not in (",", "}"):
                    words.append(tokens.advance().text)
                context = _with_option(context, key, "".join(words), place)
            if not tokens.take(",") and tokens.peek().text != "}":
                raise tokens.expected("',' or '}'")
        return context

    def predicates(self, tokens: TokenStream, context: Context) -> Context:
        while True:
            place = tokens.peek().place
            holds = not tokens.take("!")
            guard = Guard(next(self.chains), ExpressionParser(tokens).expression(), holds, context, place)
            context = replace(context, guards=(*context.guards, guard))
            if not tokens.take(":"):
                return context


def _with_option(context: Context, key: str, value: str, place: Place) -> Context:
    def words(text: str) -> tuple[str, ...]:
        return tuple(word for word in text.split(":") if word)

    match key:
        case "id" | "id_prefix" if re.fullmatch(r"\w+", value):
            return replace(context, **{key: value})  # type: ignore[arg-type]
        case "dep":
            final = value.startswith("*") or context.has_all_dependencies
            return replace(context, dep=context.dep + words(value.removeprefix("*")), has_all_dependencies=final)
        case "inames":
            inames = context.inames + words(value.removeprefix("+"))
            return replace(context, inames=inames, has_all_loops=not value.startswith("+"))
        case "priority" if re.fullmatch(r"-?[0-9]{1,9}", value):
            return replace(context, priority=int(value))
        case "tags":
            return replace(context, tags=context.tags.union(words(value)))
    raise KernelgenError(f"{value!r} is not a valid value for {key}", place)


def parse_program(texts: Iterable[str]) -> Program:
    reader = _Reader()
    for line in logical_lines("\n".join(texts), "instructions"):
        reader.read(line)
    if reader.blocks:
        opener = reader.blocks[-1].opener
        raise KernelgenError(f"this {opener.text!r} has no 'end'", opener.place)
    return reader.program
