"""Loop tags: how a loop is to run."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kernelgen.errors import KernelgenError, unknown

_PLAIN = ("for", "ord", "vec", "unr", "unr_hint", "ilp", "ilp.seq", "l.auto")


@dataclass(frozen=True)
class Tag:
    """`kind` is one of the plain tags, or `g` or `l`. `number` is an axis or an unroll count."""

    kind: str
    number: int | None = None

    @property
    def is_parallel(self) -> bool:
        """Whether the iterations may run in any order, or at once."""
        return self.kind in ("g", "l", "l.auto") or self.is_innermost

    @property
    def is_innermost(self) -> bool:
        """Whether the loop moves inside all the loops that do not."""
        return self.kind in ("vec", "ilp", "ilp.seq")

    @property
    def is_unrolled(self) -> bool:
        return self.kind in ("unr", "ilp")

    def __str__(self) -> str:
        return self.kind if self.number is None else f"{self.kind}.{self.number}"


SEQUENTIAL = Tag("for")


def parse_tag(text: object) -> Tag:
    if isinstance(text, Tag):
        return text
    if text is None:
        return SEQUENTIAL
    spelling = str(text).strip()
    if spelling in _PLAIN or spelling == "ilp.unr":
        return Tag(spelling.removesuffix(".unr"))
    if numbered := re.fullmatch(r"(g|l|unr_hint)\.([0-9]{1,4})", spelling):
        return Tag(numbered[1], int(numbered[2]))
    raise KernelgenError(unknown("tag", text, (*_PLAIN, "g.0", "g.1", "l.0", "l.1")))
