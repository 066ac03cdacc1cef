"""loopy's small classes and helper functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.elaboration.objects import CallInstruction, InstructionSpec, Optional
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


def check_each_kernel(check: Callable[..., None]) -> Callable[..., None]:
    """Make a check of one kernel run on each kernel of a program."""

    def check_each(program: Kernel, *args: object, **kwargs: object) -> None:
        for name in (program.name, *program.ir.subkernels):
            check(program[name], *args, **kwargs)

    return check_each


def uses_c_text(kernel: ir.KernelIR) -> bool:
    """Return whether a program has C instructions, or calls the user's C functions."""
    instructions = (i for each in (kernel, *kernel.subkernels.values()) for i in each.instructions)
    return kernel.has_c_functions or any(instruction.is_c_text for instruction in instructions)


def make_program(kernel: Kernel) -> Kernel:
    """Return the kernel, which is a program already."""
    require_kernel(kernel, "make_program")
    return kernel


def make_assignment(
    assignees: Sequence[object], expression: object, temp_var_types: Sequence[object] | None = None, **keywords: object
) -> InstructionSpec:
    """Return an `Assignment` for one assignee, and a `CallInstruction` for any other number.

    Each entry of `temp_var_types` declares its assignee as a temporary, unless it is `Optional()`. None is a dtype
    that is to be inferred.
    """
    if not isinstance(assignees, (tuple, list)):
        raise KernelgenError(f"make_assignment takes a tuple of assignees, not {assignees!r:.60}")
    if temp_var_types is not None and len(temp_var_types) != len(assignees):
        raise KernelgenError(f"make_assignment has {len(assignees)} assignees, but {len(temp_var_types)} types")
    if keywords.get("atomicity") and len(assignees) != 1:
        raise KernelgenError("only an assignment to one variable can be atomic")
    types = [each if isinstance(each, Optional) else Optional(each) for each in temp_var_types or ()]
    made: InstructionSpec = CallInstruction(assignees, expression, temp_var_types=types, **keywords)
    return made


def set_caching_enabled(flag: bool = True) -> None:
    """Do nothing. KERNELGEN_NO_CACHE=1 switches the cache off."""
