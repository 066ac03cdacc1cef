"""From fparser's executable constructs to statements. A forward `goto` becomes a jump out of a block."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kernelgen.frontend.fortran.nodes import (
    LOCALITY,
    application,
    children,
    construct_name,
    descendants,
    expression,
    items,
    kind_of,
    line_of,
    optional,
    triplet,
    word,
    words_in,
)
from kernelgen.frontend.fortran.scopes import Scope
from kernelgen.frontend.fortran.source import Line
from kernelgen.frontend.fortran.syntax import (
    RETURN,
    SELECTOR,
    Assign,
    Block,
    Body,
    Call,
    Concurrent,
    Do,
    Expression,
    If,
    Leave,
    Name,
    Operation,
    Other,
    Statement,
    Where,
    While,
    cycle_of,
    statements_in,
)

_LOOP_HEADERS = ("Nonlabel_Do_Stmt", "Label_Do_Stmt")
# Rules that only group the statements of loops with a common last one.
_GROUPS = ("Do_Body", "Do_Block", "Outer_Shared_Do_Construct", "Inner_Shared_Do_Construct")
_TRANSFERS = ("print", "write", "read", "open", "close", "flush", "rewind", "inquire", "backspace", "endfile")


def _goto_key(label: object) -> str:
    return f"label {int(str(label))}"


def _jumps_in(node: object) -> Iterator[str]:
    """Yield the key of each label to which some code may jump."""
    if kind_of(node) == "Label":
        yield _goto_key(node)
    elif kind_of(node) not in _LOOP_HEADERS:
        for child in children(node):
            yield from _jumps_in(child)


def _flattened(nodes: Sequence[object]) -> list[object]:
    return [each for node in nodes for each in (_flattened(children(node)) if kind_of(node) in _GROUPS else [node])]


def _case_test(selector: object) -> Expression | None:
    """Return the condition for one `case`, or None for the default."""
    tests: list[Expression] = []
    for choice in items(children(selector)[0]):
        low, high = children(choice) if kind_of(choice) == "Case_Value_Range" else (choice, choice)
        limits = [("==", low)] if low is high else [(">=", low), ("<=", high)]
        parts = [Operation(sign, (Name(SELECTOR), expression(limit))) for sign, limit in limits if limit is not None]
        tests.append(parts[0] if len(parts) == 1 else Operation(".and.", tuple(parts)))
    return functools.reduce(lambda left, right: Operation(".or.", (left, right)), tests) if tests else None


class StatementParser:
    """Converts the execution part of one routine. `declare` enters a specification part into a scope."""

    def __init__(self, scope: Scope, part: object, declare: Callable[[Scope, object], None]) -> None:
        self.scope, self.declare = scope, declare
        statements = (node for node in descendants(part) if getattr(node, "item", None))
        labels = {_goto_key(label) for node in statements if (label := self.line(node).label)}
        labels |= {_goto_key(scope.end.label)} if scope.end and scope.end.label else set()
        # How many statements may jump to each label. Those of formats are left out.
        self.jumps = Counter(key for key in _jumps_in(part) if key in labels)
        # The name and the key of each construct around the present statement, and whether it is a loop.
        self.around: list[tuple[str, str, bool]] = []

    def line(self, node: object, last: bool = False) -> Line:
        return line_of(node, self.scope.source, last)

    def body(self, nodes: Sequence[object], closing: Line | None = None) -> Body:
        """Convert a list of statements. `closing` is the line behind them, whose label they may jump to."""
        nodes, result = _flattened(nodes), list[Statement]()
        for position, node in enumerate(nodes):
            if kind_of(node) in _LOOP_HEADERS:
                # Loops that share their last statement are listed flat.
                result = self._with_landing(result, self._loop(nodes[position:]))
                break
            result = self._with_landing(result, self.statement(node, self.line(node)))
        if closing and closing.label and self.jumps[_goto_key(closing.label)]:
            result = self._with_landing(result, Statement(closing, closing, self.scope))
        return tuple(result)

    def _with_landing(self, earlier: list[Statement], statement: Statement) -> list[Statement]:
        """Append a statement. If `goto`s above jump to it, put what they skip into a block."""
        line = statement.line
        if not (line.label and self.jumps[key := _goto_key(line.label)]):
            return [*earlier, statement]
        counts = [sum(isinstance(s, Leave) and s.target == key for s in statements_in([each])) for each in earlier]
        if sum(counts) < self.jumps[key]:
            reason = f"a jump to label {line.label} goes backwards or into a construct, or is no plain goto"
            return [*earlier, Other(line, line, self.scope, reason), statement]
        start = next(position for position, count in enumerate(counts) if count)
        skipped = Block(earlier[start].line, earlier[-1].end, self.scope, key, tuple(earlier[start:]))
        return [*earlier[:start], skipped, statement]

    def _inside(
        self, header: object, is_loop: bool, scope: Scope, nodes: Sequence[object], closing: Line | None
    ) -> Body:
        outer, self.scope = self.scope, scope
        self.around.append((construct_name(header), self._key(header), is_loop))
        body = self.body(nodes, closing)
        self.around.pop()
        self.scope = outer
        return body

    def _key(self, header: object) -> str:
        return f"construct {id(self.line(header))}"

    def _loop(self, nodes: Sequence[object]) -> Statement:
        header, *rest = nodes
        line, end, key = self.line(header), self.line(nodes[-1], last=True), self._key(header)
        closing = end if kind_of(rest[-1]) == "End_Do_Stmt" else None
        rest = rest[:-1] if closing else rest
        control = children(header)[-1]
        test, counter, _, concurrent = (*children(control), None, None, None, None)[:4]
        if concurrent:
            return self._concurrent(header, concurrent, rest, end, closing)
        body = self._inside(header, True, self.scope, rest, closing)
        if not counter:
            return While(line, end, self.scope, key, body, optional(test))
        name, bounds = children(counter)
        return Do(line, end, self.scope, key, body, word(name), triplet(children(bounds)))

    def _concurrent(
        self, header: object, control: object, nodes: Sequence[object], end: Line, closing: Line | None
    ) -> Concurrent:
        line, inner = self.line(header), self.scope.nested()
        specs, mask = children(control)
        ranges = tuple((word(children(spec)[0]), triplet(children(spec)[1:])) for spec in items(specs))
        for name, _ in ranges:
            inner.declare(name).attributes.add("index")
        is_forall, reduced = kind_of(header) not in _LOOP_HEADERS, set[str]()
        clauses = [] if is_forall else LOCALITY.findall(line.text.lower())
        for clause, names in clauses:
            listed = words_in(names.rpartition(":")[2])
            if clause == "reduce":
                reduced |= listed
            elif clause.startswith("local"):
                for name in sorted(listed):
                    inner.declare(name).attributes.add(clause)
                    inner.declare(name).selector = Name(name)
        if kind_of(header) == "Forall_Stmt":
            outer, self.scope = self.scope, inner
            body: Body = (self.statement(nodes[0], line),)
            self.scope = outer
        else:
            body = self._inside(header, True, inner, nodes, closing)
        key = self._key(header)
        return Concurrent(
            line, end, self.scope, key, body, inner, ranges, optional(mask), is_forall, frozenset(reduced)
        )

    def _branches(
        self, node: object, headers: tuple[str, ...], test_of: Callable[[object], Expression | None]
    ) -> tuple[tuple[Expression | None, Body], ...]:
        """Split a construct at the statements of the rules `headers`."""
        opening, *_, closing = parts = children(node)
        starts = [position for position, part in enumerate(parts) if kind_of(part) in headers]
        bounds = zip(starts, [*starts[1:], len(parts) - 1], strict=False)
        return tuple(
            (test_of(parts[low]), self._inside(opening, False, self.scope, parts[low + 1 : high], self.line(closing)))
            for low, high in bounds
        )

    def _named(self, node: object, statement: Statement) -> Statement:
        """Put a block around an `if` or `select case` that an `exit` names."""
        key = self._key(children(node)[0])
        is_left = any(isinstance(each, Leave) and each.target == key for each in statements_in([statement]))
        return Block(statement.line, statement.end, self.scope, key, (statement,)) if is_left else statement

    def _associate(self, inner: Scope, name: str, selector: Expression) -> None:
        variable = self.scope.variable(selector.name) if isinstance(selector, Name) else None
        # A pointer or a subscript may change while the name keeps its meaning.
        if variable and not any(each.has("pointer") or each.subscripts for each in variable.owners()):
            inner.aliases[name] = variable
        else:
            inner.declare(name).selector = selector

    def _block(self, node: object) -> Block:
        header, *rest, closing = children(node)
        inner = self.scope.nested()
        if kind_of(header) == "Associate_Stmt":
            for name, _, selector in map(children, items(children(header)[1])):
                self._associate(inner, word(name), expression(selector))
        if rest and kind_of(rest[0]) == "Specification_Part":
            self.declare(inner, rest.pop(0))
        body = self._inside(header, False, inner, rest, self.line(closing))
        return Block(self.line(header), self.line(closing), self.scope, self._key(header), body, inner)

    def _construct(self, node: object) -> Statement | None:
        parts, line, end = children(node), self.line(node), self.line(node, last=True)

        def first_part(header: object) -> Expression | None:
            return None if kind_of(header) in ("Else_Stmt", "Elsewhere_Stmt") else expression(children(header)[0])

        match kind_of(node):
            case "If_Construct":
                branches = self._branches(node, ("If_Then_Stmt", "Else_If_Stmt", "Else_Stmt"), first_part)
                return self._named(node, If(line, end, self.scope, branches))
            case "Case_Construct":
                cases = self._branches(node, ("Case_Stmt",), lambda header: _case_test(children(header)[0]))
                ordered = tuple(sorted(cases, key=lambda case: case[0] is None))
                return self._named(node, If(line, end, self.scope, ordered, first_part(parts[0])))
            case "Where_Construct":
                headers = ("Where_Construct_Stmt", "Masked_Elsewhere_Stmt", "Elsewhere_Stmt")
                return Where(line, end, self.scope, self._branches(node, headers, first_part))
            case "Forall_Construct":
                return self._concurrent(parts[0], children(parts[0])[-1], parts[1:-1], end, None)
            case "Block_Construct" | "Associate_Construct":
                return self._block(node)
        return self._loop(_flattened(parts)) if kind_of(parts[0]) in _LOOP_HEADERS else None

    def _leave(self, node: object, line: Line) -> Statement | None:
        name = children(node)[1]
        keys = (key for own, key, is_loop in reversed(self.around) if (own == word(name) if name else is_loop))
        if not (key := next(keys, None)):
            return None
        return Leave(line, line, self.scope, cycle_of(key) if kind_of(node) == "Cycle_Stmt" else key)

    def _simple(self, node: object, line: Line) -> Statement | None:
        parts, here = children(node), (line, line, self.scope)
        match kind_of(node):
            case "Continue_Stmt":
                return Statement(*here)
            case "Assignment_Stmt":
                return Assign(*here, expression(parts[0]), expression(parts[2]))
            case "If_Stmt":
                return If(*here, ((expression(parts[0]), (self.statement(parts[1], line),)),))
            case "Where_Stmt":
                return Where(*here, ((expression(parts[0]), (self.statement(parts[1], line),)),))
            case "Forall_Stmt":
                return self._concurrent(node, parts[0], parts[1:], line, None)
            case "Call_Stmt" if kind_of(parts[0]) == "Name" and not any(_jumps_in(node)):
                return Call(*here, application(word(parts[0]), parts[1]))
            case "Exit_Stmt" | "Cycle_Stmt":
                return self._leave(node, line)
            case "Return_Stmt" if parts[0] is None:
                return Leave(*here, RETURN)
            case "Goto_Stmt":
                return Leave(*here, _goto_key(parts[0]))
        return None

    def statement(self, node: object, line: Line) -> Statement:
        is_construct = kind_of(node).endswith("_Construct")
        if statement := self._construct(node) if is_construct else self._simple(node, line):
            return statement
        text, words = word(node), words_in(node)
        keyword = kind_of(node).rpartition("_")[0].replace("_", " ").lower()
        reason = "it does input or output" if keyword in _TRANSFERS else f"the {keyword} statement is not supported"
        # Only an implied do or a specifier such as iostat= lets an output statement assign.
        only_reads = keyword in ("print", "write", "stop", "error stop") and not re.search(r"[^=<>/]=[^=]", text)
        may_jump = any(self.jumps[key] for key in _jumps_in(node)) or not words.isdisjoint(("exit", "cycle", "return"))
        end = self.line(node, last=True) if is_construct else line
        other = Other(line, end, self.scope, reason, words, may_jump=may_jump)
        return other if only_reads else replace(other, assigned=words)
