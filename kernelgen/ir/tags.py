"""Loop tags: how a loop is to run."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from kernelgen.errors import KernelgenError, unknown


class TagKind(enum.StrEnum):
    """The ways in which a loop can run. The values are the spellings in `tag_inames`."""

    SEQUENTIAL = "for"
    IN_ORDER = "ord"
    VECTOR = "vec"
    SIMD = "simd"
    UNROLL = "unr"
    UNROLL_HINT = "unr_hint"
    ILP = "ilp"
    LOOPED_ILP = "ilp.seq"
    AUTO_LANE = "l.auto"
    GROUP = "g"
    LANE = "l"


# The kinds that need no number.
_PLAIN = tuple(kind for kind in TagKind if kind not in (TagKind.GROUP, TagKind.LANE))


@dataclass(frozen=True)
class Tag:
    """How one loop is to run. `number` is the axis of a group or lane tag, or an unroll count."""

    kind: TagKind
    number: int | None = None

    @property
    def axis(self) -> int | None:
        return self.number if self.kind in (TagKind.GROUP, TagKind.LANE) else None

    @property
    def is_parallel(self) -> bool:
        """Whether the iterations may run in any order, or at once."""
        return self.kind in (TagKind.GROUP, TagKind.LANE, TagKind.AUTO_LANE, TagKind.SIMD) or self.is_innermost

    @property
    def is_vector(self) -> bool:
        """Whether the iterations run in the lanes of a CPU's vectors."""
        return self.kind in (TagKind.VECTOR, TagKind.SIMD)

    @property
    def is_innermost(self) -> bool:
        """Whether the loop is nested inside all loops that have no such tag."""
        return self.kind in (TagKind.VECTOR, TagKind.ILP, TagKind.LOOPED_ILP)

    @property
    def is_unrolled(self) -> bool:
        return self.kind in (TagKind.UNROLL, TagKind.ILP)

    def __str__(self) -> str:
        return self.kind.value if self.number is None else f"{self.kind}.{self.number}"


SEQUENTIAL = Tag(TagKind.SEQUENTIAL)


def parse_tag(text: object) -> Tag:
    """Return the tag that a user spells as "g.0", "unr" or the like. None means a sequential loop."""
    if isinstance(text, Tag):
        return text
    if text is None:
        return SEQUENTIAL
    spelling = str(text).strip()
    if spelling in _PLAIN or spelling == "ilp.unr":
        return Tag(TagKind(spelling.removesuffix(".unr")))
    if numbered := re.fullmatch(r"(g|l|unr_hint)\.([0-9]{1,4})", spelling):
        return Tag(TagKind(numbered[1]), int(numbered[2]))
    raise KernelgenError(unknown("tag", text, (*map(str, _PLAIN), "g.0", "g.1", "l.0", "l.1")))
