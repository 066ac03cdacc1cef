"""User tags: labels on kernels, loops, variables and instructions, which change no generated code."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

from pytools.tag import NonUniqueTagError, check_tag_uniqueness
from pytools.tag import Tag as TagObject

from kernelgen.errors import KernelgenError
from kernelgen.ir.tags import Tag

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

__all__ = [
    "TagObject",
    "Taggable",
    "UserTag",
    "UserTags",
    "match_key",
    "merged_tags",
    "tag_items",
    "text_tags",
    "user_tags",
]

UserTag: TypeAlias = str | TagObject
UserTags: TypeAlias = frozenset[UserTag]
T = TypeVar("T")


def tag_items(given: object) -> list[object]:
    """Return the items of what a user gives as tags: None, one tag or a collection."""
    if isinstance(given, Iterable) and not isinstance(given, (str, TagObject)):
        return list(given)
    return [] if given is None else [given]


def user_tags(given: object) -> UserTags:
    """Return the tags that a user gives as None, as one tag or as a collection.

    A tag is text or a `pytools.tag.Tag`. Any other object stands for its `value`, as a member of an enum does.
    """
    items = tag_items(given)
    for item in items:
        if isinstance(item, type):
            raise KernelgenError(f"a tag must be an object, such as {item.__name__}(), and not a class")
    tags = frozenset(item if isinstance(item, TagObject) else str(getattr(item, "value", item)) for item in items)
    check_tag_uniqueness(frozenset(tag for tag in tags if isinstance(tag, TagObject)))
    return tags


def merged_tags(kept: UserTags, others: UserTags) -> UserTags:
    """Return the tags of two things that become one. Of two `UniqueTag`s of one kind, the one in `kept` stays."""
    for tag in others - kept:
        with suppress(NonUniqueTagError):
            kept = user_tags(kept | {tag})
    return kept


def text_tags(tags: UserTags) -> frozenset[str]:
    return frozenset(tag for tag in tags if isinstance(tag, str))


def match_key(tag: UserTag) -> str:
    """Return the word that stands for a tag object in the match `object:WORD`."""
    digest = hashlib.sha256(f"{type(tag).__module__} {tag!r}".encode()).hexdigest()
    return f"{type(tag).__name__}-{digest[:16]}"


class Taggable:
    """The methods of `pytools.tag.Taggable`, without its equality, for a dataclass that has the field `tags`."""

    if TYPE_CHECKING:

        @property
        def tags(self) -> frozenset[UserTag | Tag]: ...

    def _with_tags(self, tags: frozenset[UserTag | Tag]) -> Self:
        instance: DataclassInstance = self  # type: ignore[assignment]
        return replace(instance, tags=tags)  # type: ignore[return-value]

    def _parsed_tags(self, given: object) -> frozenset[UserTag | Tag]:
        return user_tags(given)

    def tagged(self, tags: object) -> Self:
        """Return a copy with one more tag, or with several."""
        combined = self._parsed_tags(self.tags | self._parsed_tags(tags))
        return self if combined == self.tags else self._with_tags(combined)

    def without_tags(self, tags: object, verify_existence: bool = True) -> Self:
        """Return a copy without a tag, or without several. By default, each of them must be there."""
        removed = self._parsed_tags(tags)
        if verify_existence and (absent := removed - self.tags):
            raise KernelgenError(f"there is no tag {min(map(repr, absent))} to remove")
        return self._with_tags(self.tags - removed) if removed & self.tags else self

    def tags_of_type(self, tag_t: type[T] | tuple[type[T], ...]) -> frozenset[T]:
        return frozenset(tag for tag in self.tags if isinstance(tag, tag_t))

    def tags_not_of_type(self, tag_t: type | tuple[type, ...]) -> frozenset[UserTag | Tag]:
        return frozenset(tag for tag in self.tags if not isinstance(tag, tag_t))
