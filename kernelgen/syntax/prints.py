"""The parser for `print("text", value, ...)`."""

from __future__ import annotations

import ast
import warnings

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, Print
from kernelgen.syntax.expressions import ExpressionParser
from kernelgen.syntax.tokens import Token, TokenKind, TokenStream


def _text_of(token: Token) -> str:
    """Return the value of a string, whose escapes are Python's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            text: str = ast.literal_eval(token.text)
        text.encode()
    except (SyntaxError, ValueError) as error:
        raise KernelgenError("this text has an escape that stands for no character", token.place) from error
    if "\0" in text:
        raise KernelgenError("print cannot write the character 0", token.place)
    return text


def parse_print(tokens: TokenStream) -> Print:
    """Parse a whole `print(...)`. As in Python, a space stands between its items."""
    tokens.expect("print")
    tokens.expect("(")
    texts, separator = [""], ""
    values: list[Expr] = []
    while not tokens.take(")"):
        texts[-1] += separator
        if tokens.peek().kind is TokenKind.STRING:
            texts[-1] += _text_of(tokens.advance())
        else:
            values.append(ExpressionParser(tokens).expression())
            texts.append("")
        if not tokens.take(",") and tokens.peek().text != ")":
            raise tokens.expected("',' or ')'")
        separator = " "
    names = tuple(f"value{k}" for k in range(len(values)))
    return Print("print", names, tuple(values), is_straight=True, texts=tuple(texts))
