"""A loop as `Kernel.inames` shows it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kernelgen.errors import KernelgenError
from kernelgen.ir.tags import Tag, parse_tag
from kernelgen.ir.user_tags import Taggable, TagObject, UserTag, tag_items, user_tags


def loop_tags(given: object) -> frozenset[UserTag | Tag]:
    """Return the tags that a user gives for one loop. Text, such as "g.0", says how the loop runs."""
    items = tag_items(given)
    objects = user_tags(item for item in items if isinstance(item, (TagObject, type)))
    ways = {parse_tag(item) for item in items if item is not None and not isinstance(item, TagObject)}
    if len(ways) > 1:
        raise KernelgenError(f"a loop can run in only one way, not as {' and '.join(sorted(map(str, ways)))}")
    return objects | ways


@dataclass(frozen=True)
class Iname(Taggable):
    """A loop's name and tags. Those are its user tags, and the `Tag` that says how it runs, if it has one."""

    name: str
    tags: frozenset[UserTag | Tag] = frozenset()

    def _parsed_tags(self, given: object) -> frozenset[UserTag | Tag]:
        return loop_tags(given)

    def copy(self, *, name: str | None = None, tags: object = None) -> Iname:
        return replace(self, name=name or self.name, tags=self.tags if tags is None else loop_tags(tags))
