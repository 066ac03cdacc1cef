"""Tags and priorities: how loops run, and how they nest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

from kernelgen.errors import KernelgenError
from kernelgen.ir.iname import Iname, loop_tags
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import SEQUENTIAL, Tag, TagKind, parse_tag
from kernelgen.ir.user_tags import TagObject, UserTag, merged_tags, user_tags
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, transform

# For one loop: how it is to run, such as "g.0", a user tag, or several of those. None changes nothing.
LoopTag = UserTag | Tag | Iterable[UserTag | Tag] | None
# Text such as "i:g.0, j:vec", a dict, or entries that are pairs or such text.
LoopTags = str | Mapping[str, LoopTag] | Iterable[str | tuple[Names, LoopTag]] | None


def _pairs(spec: LoopTags) -> list[tuple[str, object]]:
    """Return (pattern for loops, spelling of a tag) for each entry."""
    if isinstance(spec, Mapping):
        spec = list(spec.items())
    items = name_list(spec) if isinstance(spec, str) else spec or ()
    pairs = [item.split(":") if isinstance(item, str) else item for item in items]
    if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise KernelgenError(f"tags are given as 'i:g.0, j:vec', as a dict or as pairs, not as {spec!r}")
    return [(loop, tag) for loops, tag in pairs for loop in name_list(loops)]


def tags_of_loop(kernel: KernelIR, loop: str) -> frozenset[UserTag | Tag]:
    """Return a loop's user tags, with the tag that says how it runs if it has one."""
    labels = kernel.loop_user_tags.get(loop, frozenset())
    return labels | {kernel.iname_tags[loop]} if loop in kernel.iname_tags else labels


def with_tags(kernel: KernelIR, spec: LoopTags, force: bool = False, ignore_nonexistent: bool = False) -> KernelIR:
    """Tag loops as `tag_inames` does, for use inside other transforms."""
    tags, labels = dict(kernel.iname_tags), dict(kernel.loop_user_tags)
    for pattern, spelling in _pairs(spec):
        given = loop_tags(spelling)
        loops = sorted(loop for loop in kernel.all_inames() if fnmatchcase(loop, pattern))
        if not loops and not ignore_nonexistent:
            kernel.require_loops([pattern])
        for loop, tag in product(loops, given):
            if not isinstance(tag, Tag):
                labels[loop] = user_tags({tag, *labels.get(loop, ())})
                continue
            if tags.get(loop, tag) not in (tag, SEQUENTIAL) and tags[loop].kind is not TagKind.AUTO_LANE and not force:
                raise KernelgenError(f"loop {loop!r} is tagged {tags[loop]} already; use untag_inames or force=True")
            tags[loop] = tag
    return replace(kernel, iname_tags=tags, loop_user_tags=labels)


def with_inherited_tags(kernel: KernelIR, loop: str, source: KernelIR, old: str) -> KernelIR:
    """Add the tags that the loop `old` has in `source` to a loop that takes its place, or is fused with it."""
    kernel = with_tags(kernel, {loop: source.iname_tags.get(old)}, ignore_nonexistent=True)
    if not (labels := source.loop_user_tags.get(old)):
        return kernel
    merged = merged_tags(kernel.loop_user_tags.get(loop, frozenset()), labels)
    return replace(kernel, loop_user_tags={**kernel.loop_user_tags, loop: merged})


def _without_tags(kernel: KernelIR, is_removed: Callable[[str, UserTag | Tag], bool]) -> KernelIR:
    """Remove the tags of loops that pass a test of the loop and the tag."""
    tags = {loop: tag for loop, tag in kernel.iname_tags.items() if not is_removed(loop, tag)}
    labels = {
        loop: frozenset(tag for tag in present if not is_removed(loop, tag))
        for loop, present in kernel.loop_user_tags.items()
    }
    return replace(kernel, iname_tags=tags, loop_user_tags=labels)


def with_inames(kernel: KernelIR, inames: object) -> KernelIR:
    """Replace all tags of the loops in `inames`, a dict such as `Kernel.inames`."""
    if not (isinstance(inames, Mapping) and all(isinstance(iname, Iname) for iname in inames.values())):
        raise KernelgenError(f"inames must be a dict with values from a kernel's inames, not {inames!r:.60}")
    bare = _without_tags(kernel.with_meaning(), lambda loop, _: loop in inames)
    return with_tags(bare, {loop: iname.tags for loop, iname in inames.items()})


@transform
def tag_inames(
    kernel: KernelIR, iname_to_tag: LoopTags, force: bool = False, ignore_nonexistent: bool = False
) -> KernelIR:
    """Tag loops with how they are to run: `"i:g.0, j:vec"`, a dict, or pairs. Names may have wildcards.

    for i:             for i in parallel:
        a[i] = 0   ->      a[i] = 0

    A `pytools.tag.Tag` only labels the loop, and a loop may have many of those.
    """
    return with_tags(kernel, iname_to_tag, force, ignore_nonexistent)


@transform
def untag_inames(kernel: KernelIR, iname_to_untag: Names, tag_type: UserTag | Tag | type | None = None) -> KernelIR:
    """Make loops sequential again; with `tag_type`, such as "g" or "g.0", only those so tagged.

    A user tag, or a class of tags, removes those tags alone.
    """
    loops = name_list(iname_to_untag)
    kernel.require_loops(loops)
    if isinstance(tag_type, type):
        tag_class = tag_type
        return _without_tags(kernel, lambda loop, tag: loop in loops and isinstance(tag, tag_class))
    if isinstance(tag_type, TagObject):
        return _without_tags(kernel, lambda loop, tag: loop in loops and tag == tag_type)
    # A tag stands for its kind.
    tag_type = getattr(tag_type, "kind", tag_type)
    if tag_type not in (None, TagKind.GROUP, TagKind.LANE):
        parse_tag(tag_type)
    remaining = {
        loop: tag
        for loop, tag in kernel.iname_tags.items()
        if loop not in loops or tag_type not in (None, tag.kind, str(tag))
    }
    return replace(kernel, iname_tags=remaining)


def with_priority(kernel: KernelIR, loops: tuple[str, ...]) -> KernelIR:
    kernel.require_loops(loops)
    if len(set(loops)) < len(loops):
        raise KernelgenError(f"loop {max(loops, key=loops.count)!r} stands twice in the priority")
    return replace(kernel, priorities=(*kernel.priorities, loops))


@transform
def prioritize_loops(kernel: KernelIR, loop_priority: Names) -> KernelIR:
    """Nest these loops in this order, outermost first. It overrides earlier priorities that disagree.

    for i:             for j:
        for j:     ->      for i:          prioritize_loops(knl, "j,i")
    """
    return with_priority(kernel, name_list(loop_priority))
