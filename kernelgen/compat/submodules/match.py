"""`loopy.match`. In the place of each of its classes stands a function that builds the text of a match."""

# ruff: noqa: N802

import functools
from collections.abc import Callable, Iterable

from kernelgen.ir.match import Match
from kernelgen.ir.user_tags import UserTag, match_key


def _matcher_for(field: str) -> Callable[[str], Match]:
    return lambda pattern: Match(f"{field}:{pattern}")


Id = _matcher_for("id")
Tagged = _matcher_for("tag")
Iname = _matcher_for("iname")
Reads = _matcher_for("reads")
Writes = _matcher_for("writes")
InKernel = _matcher_for("in_kernel")
Not = Match.__invert__


def ObjTagged(tag: UserTag) -> Match:
    return Tagged(tag) if isinstance(tag, str) else Match(f"object:{match_key(tag)}")


def All() -> Match:
    return Match("id:*")


def And(children: Iterable[str]) -> Match:
    return functools.reduce(Match.__and__, children, All())


def Or(children: Iterable[str]) -> Match:
    return functools.reduce(Match.__or__, children, ~All())


def parse_match(text: str | None) -> Match:
    return Match(text) if text else All()


parse_stack_match = parse_match
