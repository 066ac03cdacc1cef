"""The parser for instruction text: blocks, assignments, rules and their options."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, groupby, takewhile
from typing import Protocol

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir.expr import Expr, Marker, MarkerKind, SubArray, Values, is_access, parts
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.numtype import DTYPE_NAMES, VECTOR_DTYPES, NumType, to_dtype
from kernelgen.ir.user_tags import UserTags
from kernelgen.support.config import MAX_NESTING
from kernelgen.support.debug_files import given_text
from kernelgen.syntax.expressions import INFIX, LINEAR, SWEEP, ExpressionParser, combine, list_node
from kernelgen.syntax.prints import parse_print
from kernelgen.syntax.tokens import Token, TokenKind, TokenStream, logical_lines

_OPTIONS = (
    "id", "id_prefix", "dep", "dep_query", "inames", "dup", "if", "priority", "tags", "groups", "conflicts",
    "atomic", "init", "nosync", "nosync_query", "mem_kind",
)  # fmt: skip
_MARKERS = tuple(kind.value for kind in MarkerKind)
_UPDATES = tuple(f"{symbol}=" for symbol in INFIX if not symbol.isalpha())


@dataclass(frozen=True)
class Guard:
    """A condition that must be true, or false if not `holds`. The guards of one `if ... elif` chain share `chain`."""

    chain: int
    condition: Expr
    holds: bool
    # The context in which the condition is evaluated.
    context: StatementContext
    place: Place


@dataclass(frozen=True)
class StatementContext:
    """What the blocks around a statement, and its own options, say about it."""

    # The loops of the enclosing `for` blocks, outermost first.
    blocks: tuple[str, ...] = ()
    # Those of them that an `inames` option has replaced. The statement is in these only if it names or uses them.
    replaced_blocks: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    id: str | None = None
    id_prefix: str = "insn"
    dep: tuple[str, ...] = ()
    # Whether `dep` starts with `*`, so that no dependency is inferred.
    has_all_dependencies: bool = False
    inames: tuple[str, ...] = ()
    # Whether `inames` was given without `+`, so that no loop is inferred from temporaries.
    has_all_loops: bool = False
    priority: int = 0
    tags: UserTags = frozenset()
    dep_queries: tuple[str, ...] = ()
    # (loop, the name of its copy or "")
    duplicates: tuple[tuple[str, str], ...] = ()
    groups: frozenset[str] = frozenset()
    conflicts: frozenset[str] = frozenset()
    is_atomic: bool = False

    @property
    def given_loops(self) -> set[str]:
        """The loops that its blocks and its `inames` option put the statement in."""
        return {*self.blocks[len(self.replaced_blocks) :], *self.inames}


@dataclass(frozen=True)
class ParsedStatement:
    """An assignment, a call or a marker, before its loops and its id are known."""

    assignee: Expr
    expression: Expr
    context: StatementContext
    place: Place
    # The temporaries that it declares, each with its type if it gives one.
    declares: tuple[tuple[str, NumType | None], ...] = ()
    # The existing instruction that it was made from, if any. The new one keeps its loops and its domain.
    original: Instruction | None = None

    @property
    def expressions(self) -> list[Expr]:
        """The assignee, then the right side, then all conditions."""
        guards = (guard.condition for guard in self.context.guards)
        return [self.assignee, self.expression, *guards, *(self.original.predicates if self.original else ())]

    @property
    def assignees(self) -> tuple[Expr, ...]:
        return self.assignee.children if isinstance(self.assignee, Values) else (self.assignee,)

    @property
    def targets(self) -> list[str]:
        """The names of the variables that it assigns to."""
        return [name for name in map(assigned_name, self.assignees) if name]


def written_by(statements: Iterable[ParsedStatement]) -> set[str]:
    return {name for statement in statements for name in statement.targets}


def assigned_name(assignee: Expr) -> str | None:
    """Return the name of the variable that an assignee writes, or None if it cannot be assigned to."""
    match assignee:
        case p.Lookup(inner, _) | SubArray(_, inner):
            return assigned_name(inner)
        case p.Call(function, (first, second)) if function in (LINEAR, SWEEP):
            return assigned_name(first if function == LINEAR else second)
    return parts(assignee)[0] if is_access(assignee) else None


@dataclass(frozen=True)
class ParsedRule:
    """A substitution rule, whose body is unresolved."""

    parameters: tuple[str, ...]
    body: Expr
    place: Place | None


@dataclass
class _Block:
    """A `for`, `if` or `with` block that is still open, with the contexts outside and inside it."""

    opener: Token
    outside: StatementContext
    inside: StatementContext
    # The conditions of an `if` chain so far, negated. None after `else`, and in other blocks.
    failed_guards: tuple[Guard, ...] | None = None


@dataclass
class ParsedProgram:
    statements: list[ParsedStatement] = field(default_factory=list)
    rules: dict[str, ParsedRule] = field(default_factory=dict)


class ProgramItem(Protocol):
    """An instruction or a rule that is given as an object instead of text."""

    def add_to(self, program: ParsedProgram, outer: StatementContext, chains: Iterator[int], /) -> None:
        """Add the item to a program, in the context of the open blocks. `chains` yields unused `Guard.chain`s."""


class _StatementParser:
    """Parses one logical line at a time into `program`, and keeps track of the open blocks."""

    def __init__(self) -> None:
        self.program = ParsedProgram()
        self.blocks: list[_Block] = []
        self.chains = count()

    @property
    def context(self) -> StatementContext:
        return self.blocks[-1].inside if self.blocks else StatementContext()

    def statement(self, line: list[Token]) -> None:
        tokens = TokenStream(line)
        first = tokens.peek()
        is_assignment = tokens.peek(1).text in ("=", "[", ",", ".", *_UPDATES)
        if first.text in ("for", "if", "with") and not is_assignment:
            self.open_block(tokens)
        elif first.text in ("elif", "else") and not is_assignment:
            self.next_branch(tokens)
        elif first.text == "end" and not is_assignment:
            if not self.blocks:
                raise KernelgenError("'end' closes no block", first.place)
            self.blocks.pop()
            tokens.advance()
        elif tokens.take("..."):
            kind = tokens.peek()
            if tokens.name("nop, lbarrier or gbarrier") not in _MARKERS:
                raise KernelgenError(unknown("kind of instruction", kind.text, _MARKERS), kind.place)
            marker = Marker(MarkerKind(kind.text))
            self.add_statement(tokens, ParsedStatement(Values(()), marker, self.context, first.place))
        elif any(token.text == ":=" for token in line):
            self.rule(tokens)
        elif first.text == "print" and tokens.peek(1).text == "(":
            self.add_statement(tokens, ParsedStatement(Values(()), parse_print(tokens), self.context, first.place))
        else:
            self.assignment(tokens)
        tokens.expect("")

    def open_block(self, tokens: TokenStream) -> None:
        opener, outside = tokens.advance(), self.context
        if len(self.blocks) == MAX_NESTING:
            raise KernelgenError(f"blocks are nested past the limit of {MAX_NESTING} levels", opener.place)
        block = _Block(opener, outside, outside)
        self.blocks.append(block)
        if opener.text == "for":
            block.inside = replace(outside, blocks=outside.blocks + tokens.names("a loop name"))
        elif opener.text == "with":
            block.inside = self.options(tokens, outside)
            if block.inside.id:
                raise KernelgenError("a 'with' block cannot give an id; use id_prefix", opener.place)
        else:
            self.enter_branch(block, tokens, next(self.chains), ())
        tokens.take(":")

    def enter_branch(self, block: _Block, tokens: TokenStream, chain: int, failed_guards: tuple[Guard, ...]) -> None:
        """Parse the condition of an `if` or `elif`, which is reached where `failed_guards` hold."""
        context = replace(block.outside, guards=block.outside.guards + failed_guards)
        place = tokens.peek().place
        guard = Guard(chain, ExpressionParser(tokens).expression(), True, context, place)
        block.inside = replace(context, guards=(*context.guards, guard))
        block.failed_guards = (*failed_guards, replace(guard, holds=False))

    def next_branch(self, tokens: TokenStream) -> None:
        """Parse an `elif` or `else` line."""
        word = tokens.advance()
        if not self.blocks or not (failed_guards := self.blocks[-1].failed_guards):
            raise KernelgenError(f"{word.text!r} does not follow an 'if' or 'elif'", word.place)
        block = self.blocks[-1]
        if word.text == "elif":
            self.enter_branch(block, tokens, failed_guards[0].chain, failed_guards)
        else:
            block.inside = replace(block.outside, guards=block.outside.guards + failed_guards)
            block.failed_guards = None
        tokens.take(":")

    def rule(self, tokens: TokenStream) -> None:
        """Parse `name(parameters) := body`."""
        place = tokens.peek().place
        name = tokens.name("a rule's name")
        parameters: tuple[str, ...] = ()
        if tokens.take("(") and not tokens.take(")"):
            parameters = tokens.names("a parameter")
            tokens.expect(")")
        tokens.expect(":=")
        if name in self.program.rules or len(set(parameters)) < len(parameters):
            raise KernelgenError(f"rule {name!r}, or one of its parameters, is defined twice", place)
        self.program.rules[name] = ParsedRule(parameters, ExpressionParser(tokens).expression(), place)

    def assignment(self, tokens: TokenStream) -> None:
        """Parse an assignment, an update such as `+=`, or a call without assignees."""
        place, parser = tokens.peek().place, ExpressionParser(tokens)
        assignees: list[Expr] = []
        declares = []
        is_bare_call = tokens.peek(1).text == "(" and all(t.text != "=" for t in _before_options(tokens))
        while not is_bare_call and (not assignees or tokens.take(",")):
            is_declared = tokens.take("<")
            declared_type = _declared_type(tokens) if is_declared else None
            assignee, name = _assignee(parser)
            assignees.append(assignee)
            if is_declared:
                declares.append((name, declared_type))

        sign = tokens.take("=", *(_UPDATES if len(assignees) == 1 else ()))
        if assignees and sign is None:
            raise tokens.expected("'='")
        values = [parser.expression()]
        while len(assignees) > 1 and tokens.take(","):
            values.append(parser.expression())
        value = list_node(values) if len(values) > 1 else values[0]
        if sign and sign.text != "=":
            value = combine(sign.text[:-1], assignees[0], value)
        if tokens.peek().text not in ("", "{"):
            raise tokens.expected("an operator")
        left = assignees[0] if len(assignees) == 1 else Values(tuple(assignees))
        self.add_statement(tokens, ParsedStatement(left, value, self.context, place, tuple(declares)))

    def add_statement(self, tokens: TokenStream, statement: ParsedStatement) -> None:
        """Add a statement to the program, with the options that follow it, if any."""
        if tokens.peek().text:
            statement = replace(statement, context=self.options(tokens, statement.context))
        self.program.statements.append(statement)

    def options(self, tokens: TokenStream, context: StatementContext) -> StatementContext:
        """Parse `{key=value, ...}`, and return the context with these options."""
        tokens.expect("{")
        while not tokens.take("}"):
            place = tokens.peek().place
            key = tokens.name("an option")
            if key not in _OPTIONS:
                raise KernelgenError(unknown("option", key, _OPTIONS), place)
            if key not in ("atomic", "init") or tokens.peek().text not in (",", "}"):
                tokens.expect("=")
            if key == "if":
                context = self.predicates(tokens, context)
            else:
                context = _with_option(context, key, tokens.text_until(",", "}"), place)
            if not tokens.take(",") and tokens.peek().text != "}":
                raise tokens.expected("',' or '}'")
        return context

    def predicates(self, tokens: TokenStream, context: StatementContext) -> StatementContext:
        """Parse the value of the option `if=a:!b`, and return the context with these guards."""
        while True:
            place = tokens.peek().place
            holds = not tokens.take("!")
            guard = Guard(next(self.chains), ExpressionParser(tokens).expression(), holds, context, place)
            context = replace(context, guards=(*context.guards, guard))
            if not tokens.take(":"):
                return context


def _assignee(parser: ExpressionParser) -> tuple[Expr, str]:
    """Parse one assignee, and return it with the name of the variable that it writes."""
    start = parser.tokens.peek()
    if start.kind is TokenKind.NAME or start.text == "[":
        assignee = parser.atom()
        if name := assigned_name(assignee):
            return assignee, name
    raise KernelgenError("expected a variable or an array element to assign to", start.place)


def _before_options(tokens: TokenStream) -> Iterable[Token]:
    return takewhile(lambda token: token.text != "{", tokens.tokens)


def _declared_type(tokens: TokenStream) -> NumType | None:
    """Parse the rest of `<dtype>` or `<>`, after the `<`. Return None if the type is to be inferred."""
    if tokens.peek(1).text == "." and tokens.take("np", "numpy"):
        tokens.advance()
    if tokens.take(">"):
        return None
    token = tokens.peek()
    name = tokens.name("a dtype or '>'")
    tokens.expect(">")
    try:
        # int8 and int16 are NumPy's, not OpenCL's vectors.
        return NumType(to_dtype(name if name in DTYPE_NAMES else VECTOR_DTYPES.get(name, name), "this temporary"))
    except KernelgenError as error:
        raise KernelgenError(str(error), token.place) from error


def _with_option(context: StatementContext, key: str, text: str, place: Place) -> StatementContext:
    """Return the context with the option `key=text`."""

    def words(text: str) -> tuple[str, ...]:
        return tuple(word for word in text.split(":") if word)

    value = text.replace(" ", "")
    match key:
        case "id" | "id_prefix" if re.fullmatch(r"\w+", value):
            return replace(context, id=value) if key == "id" else replace(context, id_prefix=value)
        case "dep":
            final = value.startswith("*") or context.has_all_dependencies
            return replace(context, dep=context.dep + words(value.removeprefix("*")), has_all_dependencies=final)
        case "dep_query" if text:
            return replace(context, dep_queries=(*context.dep_queries, text))
        case "inames":
            if value.startswith("+"):
                return replace(context, inames=context.inames + words(value[1:]), has_all_loops=False)
            return replace(context, inames=words(value), replaced_blocks=context.blocks, has_all_loops=True)
        case "dup" if all(re.fullmatch(r"\w+(->[^\W\d]\w*)?", word) for word in words(value)):
            pairs = (word.partition("->") for word in words(value))
            return replace(context, duplicates=context.duplicates + tuple((loop, copy) for loop, _, copy in pairs))
        case "priority" if re.fullmatch(r"-?[0-9]{1,9}", value):
            return replace(context, priority=int(value))
        case "tags" | "groups" | "conflicts":
            return replace(context, **{key: getattr(context, key).union(words(value))})
        case "atomic" | "init":
            return replace(context, is_atomic=key == "atomic" and value != "init")
        # Barriers, and the memory that they fence, follow from the accesses themselves.
        case "nosync" | "nosync_query":
            return context
        case "mem_kind" if value in ("local", "global"):
            return context
    raise KernelgenError(f"{value!r} is not a valid value for {key}", place)


def parse_program(items: Iterable[str | ProgramItem]) -> ParsedProgram:
    """Parse a mixture of text and objects. A block that is opened in text also encloses the objects that follow."""
    parser = _StatementParser()
    for _, run in groupby(items, lambda item: isinstance(item, str)):
        texts = []
        for item in run:
            if isinstance(item, str):
                texts.append(item)
            else:
                item.add_to(parser.program, parser.context, parser.chains)
        # Consecutive texts are joined, so that a statement can continue from one to the next.
        text = "\n".join(texts)
        for line in logical_lines(text, "instructions", given_text(text)):
            parser.statement(line)
    if parser.blocks:
        opener = parser.blocks[-1].opener
        raise KernelgenError(f"this {opener.text!r} has no 'end'", opener.place)
    return parser.program
