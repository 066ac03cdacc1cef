"""loopy's small classes and helper functions."""

from __future__ import annotations

from collections.abc import Callable

from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError
from kernelgen.ir import kernel as ir
from kernelgen.ir.data import auto
from kernelgen.ir.numtype import NumpyType
from kernelgen.ir.tags import Tag, TagKind, parse_tag
from kernelgen.support.signatures import constructor
from kernelgen.transform.declare import updated_options


class LoopyWarning(UserWarning):
    """kernelgen never issues this: what loopy warns of is either an error here, or harmless."""


def tag_class(name: str, *kinds: TagKind) -> type:
    """Return what stands for a class of `loopy.kernel.data`, whose instances are the loop tags of these kinds."""

    def make(axis: int | None = None) -> Tag:
        if len(kinds) > 1:
            raise KernelgenError(f"{name} is only a base class of tags; use one such as 'g.0' or 'unr'")
        return parse_tag(kinds[0] if axis is None else f"{kinds[0]}.{axis}")

    # Pickle finds the class by these.
    make.__name__, make.__module__ = name, "kernelgen.kernel.data"
    made: type = constructor(lambda tag: isinstance(tag, Tag) and tag.kind in kinds)(make)
    return made


@constructor(lambda value: isinstance(value, ir.Options))
def Options(**options: object) -> ir.Options:  # noqa: N802
    """Return the keywords of `set_options` as an object."""
    return updated_options(ir.Options(), options)


def to_loopy_type(
    dtype: object, allow_auto: bool = False, allow_none: bool = False, **_: object
) -> NumpyType | type[auto] | None:
    """Return a dtype as a `NumpyType`. `auto` and None are returned as they are, where they are allowed."""
    if dtype is auto and allow_auto:
        return auto
    if dtype is None and allow_none:
        return None
    return NumpyType(dtype)


def for_each_kernel(transform: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Make a function of one kernel apply to each kernel of a program."""

    def for_each(program: Kernel, *args: object, **kwargs: object) -> Kernel:
        for name in program.ir.subkernels:
            program = program.with_kernel(transform(program[name], *args, **kwargs))
        return transform(program, *args, **kwargs)

    return for_each


def set_caching_enabled(flag: bool = True) -> None:
    """Do nothing. KERNELGEN_NO_CACHE=1 switches the cache off."""
