"""The tokeniser, which splits text into statements and tokens, and records the position of each."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgen.errors import KernelgenError, Place, Text
from kernelgen.support.config import MAX_TEXT_LENGTH

_TOKEN = re.compile(
    r"""(?P<space>[\s\ufeff]+|\#.*)
      # Letters directly after a number are part of it, so that `1d-3` is never read as `1d - 3`.
      | (?P<number>0[xX](?:[pP][-+][0-9]|[\w.])*
          |(?:[0-9][0-9_]*\.?|\.[0-9])[0-9_]*(?:[eEdDqQ][-+][0-9]+)?(?:(?!(?:if|else|and|or)\b)\w)*)
      # A quote directly after a name is a prime, as in isl's `i'`.
      | (?P<string>(?<![\w'])(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'))
      | (?P<name>[^\W\d]\w*)
      | (?P<symbol>\.\.\.|\*\*=|//=|<<=|>>=|:=|->|\*\*|//|<<|>>|&&|\|\||[-+*/%&|^<>=!]=|.)""",
    re.VERBOSE,
)
_CLOSING_BRACKET = {"(": ")", "[": "]", "{": "}"}


class TokenKind(enum.Enum):
    """The classes of tokens. Except for END, the values are the names of the groups in `_TOKEN`."""

    NUMBER = "number"
    NAME = "name"
    STRING = "string"
    SYMBOL = "symbol"
    END = "end"


# A lookup here is several times faster than a call of the enum.
_KIND_OF_GROUP: dict[str | None, TokenKind] = {kind.value: kind for kind in TokenKind}


class Token(NamedTuple):
    kind: TokenKind
    text: str
    # The start of the token's line.
    line: Place
    column: int

    @property
    def place(self) -> Place:
        return Place(self.line.source, self.line.line, self.line.text, self.column, within=self.line.within)


def _match_bracket(closer: Token, open_brackets: list[Token]) -> None:
    """Pop the innermost open bracket, which must be the one that `closer` closes."""
    if not open_brackets:
        raise KernelgenError(f"{closer.text!r} closes no bracket", closer.place)
    opener = open_brackets.pop()
    if _CLOSING_BRACKET[opener.text] != closer.text:
        raise KernelgenError(f"{opener.text!r} is not closed before {closer.text!r}", opener.place)


def logical_lines(text: str, source: str, within: Text | None = None) -> Iterator[list[Token]]:
    """Yield the tokens of each statement. A backslash or an open bracket continues a line, and `;` ends one.

    `source` is what error messages call the text.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise KernelgenError(f"the {source} text is past the limit of {MAX_TEXT_LENGTH} characters")
    tokens: list[Token] = []
    open_brackets: list[Token] = []
    for number, line in enumerate(text.splitlines(), 1):
        start = Place(source, number, line, within=within)
        for match in _TOKEN.finditer(line):
            if match.lastgroup == "space":
                continue
            token = Token(_KIND_OF_GROUP[match.lastgroup], match[0], start, match.start())
            if token.text in _CLOSING_BRACKET:
                open_brackets.append(token)
            elif token.text in _CLOSING_BRACKET.values():
                _match_bracket(token, open_brackets)
            if token.text != ";" or open_brackets:
                tokens.append(token)
            elif tokens:
                yield tokens
                tokens = []
        if tokens and tokens[-1].text == "\\":
            tokens.pop()
        elif tokens and not open_brackets:
            yield tokens
            tokens = []
    if open_brackets:
        raise KernelgenError(f"{open_brackets[0].text!r} is never closed", open_brackets[0].place)
    if tokens:
        yield tokens


class TokenStream:
    """A cursor in one statement's tokens. After the last comes an END token, whose text is empty."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        last = tokens[-1]
        end = Token(TokenKind.END, "", last.line, last.column + len(last.text))
        # The second END lets `peek(1)` work at the first.
        self.tokens = [*tokens, end, end]
        self.position = 0

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self.position + ahead]

    def advance(self) -> Token:
        """Consume and return the next token."""
        token = self.peek()
        if token.kind is not TokenKind.END:
            self.position += 1
        return token

    def take(self, *texts: str) -> Token | None:
        """Consume and return the next token if it is one of `texts`. Otherwise return None."""
        return self.advance() if self.tokens[self.position].text in texts else None

    def expected(self, what: str) -> KernelgenError:
        """Return the error that `what` was expected in place of the next token."""
        found = repr(self.peek().text) if self.peek().text else "the end"
        return KernelgenError(f"expected {what}, found {found}", self.peek().place)

    def expect(self, text: str) -> Token:
        """Consume the next token, which must be `text`. The empty text stands for the end."""
        if self.peek().text != text:
            raise self.expected(repr(text) if text else "the end")
        return self.advance()

    def name(self, what: str = "a name") -> str:
        """Consume a name and return it."""
        if self.peek().kind is not TokenKind.NAME:
            raise self.expected(what)
        return self.advance().text

    def names(self, what: str = "a name") -> tuple[str, ...]:
        """Consume one or more names with commas between them."""
        names = [self.name(what)]
        while self.take(","):
            names.append(self.name(what))
        return tuple(names)

    def text_until(self, *stops: str) -> str:
        """Consume and return the text up to the next stop outside brackets. Each gap becomes a single space."""
        text, depth, previous_end = "", 0, None
        while (token := self.peek()).text and (depth or token.text not in stops):
            if token.text in _CLOSING_BRACKET:
                depth += 1
            elif token.text in _CLOSING_BRACKET.values():
                depth -= 1
            if previous_end not in (None, token.column):
                text += " "
            text += self.advance().text
            previous_end = token.column + len(token.text)
        return text


def stream_of(text: str, source: str) -> TokenStream:
    """Return the tokens of a whole text as one statement."""
    tokens = [token for line in logical_lines(text, source) for token in line]
    if not tokens:
        raise KernelgenError(f"the {source} is empty")
    return TokenStream(tokens)
