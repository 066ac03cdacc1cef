"""What all transforms share: their decorators, the types of their arguments, and checks of names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence, Set
from typing import Concatenate, ParamSpec, TypeAlias

import numpy.typing as npt
from pymbolic.primitives import Variable

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.data import AddressSpace, ArrayVariable, Temporary, auto
from kernelgen.ir.expr import Expr
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumpyType
from kernelgen.ir.verifier import verified
from kernelgen.polyhedra.budget import budget
from kernelgen.support.signatures import name_list
from kernelgen.transform.automatic_lanes import with_named_parts

P = ParamSpec("P")
Transform = Callable[Concatenate[KernelIR, P], KernelIR]

# The forms in which users give arguments. `checked` does not test these; the function that reads one does.
# Text such as "i,j", a variable, or several of those. None stands for no names. `name_list` reads it.
Names: TypeAlias = str | Variable | Sequence[str | Variable] | Set[str] | None
# A match such as "id:load*", or the ids of instructions. None and "" stand for all instructions.
MatchOrIds: TypeAlias = Names
ExprLike: TypeAlias = str | Expr
DTypeLike: TypeAlias = npt.DTypeLike | NumpyType | None
# "private", "local" or "global". None and `auto` leave the choice to code generation.
AddressSpaceLike: TypeAlias = AddressSpace | str | type[auto] | None


def declaration(function: Transform[P]) -> Transform[P]:
    """Decorate an edit that may change the kernel's meaning.

    The edit runs under isl's budget. Afterwards, each argument records anew whether it is read and written.
    """

    @functools.wraps(function)
    def declared(kernel: KernelIR, /, *args: P.args, **kwargs: P.kwargs) -> KernelIR:
        with budget(function.__name__):
            try:
                edited = function(kernel, *args, **kwargs)
            except KernelgenError:
                # It may have named a part of an l.auto loop.
                if (split := with_named_parts(kernel, repr((args, kwargs)))) is kernel:
                    raise
                edited = function(split, *args, **kwargs)
            return verified(edited.with_roles(), function.__name__)

    return declared


def transform(function: Transform[P]) -> Transform[P]:
    """Decorate an edit that must keep the kernel's meaning.

    The result holds the written kernel as its `meaning`, which the legality check later compares it with.
    """

    @functools.wraps(function)
    def with_meaning(kernel: KernelIR, /, *args: P.args, **kwargs: P.kwargs) -> KernelIR:
        return function(kernel.with_meaning(), *args, **kwargs)

    return declaration(with_meaning)


def new_name(kernel: KernelIR, wanted: str | None, stem: str) -> str:
    """Return `wanted`, which must be a free identifier. If it is None, make a free name from `stem`."""
    fresh = kernel.name_generator()
    if wanted is None:
        return fresh(stem)
    if not isinstance(wanted, str) or not wanted.isidentifier():
        raise KernelgenError(f"{wanted!r} is not a valid name")
    if fresh.is_name_conflicting(wanted):
        raise KernelgenError(f"the name {wanted!r} is in use already in kernel {kernel.name!r}")
    return wanted


def new_declared_name(kernel: KernelIR, wanted: str | None, stem: str) -> str:
    """Return a name as `new_name` does, but one that is also free among the written kernel's loops.

    Use it for a variable that enters the written kernel too, where the loops that transforms replaced still exist.
    """
    name = new_name(kernel, wanted, stem)
    if name in kernel.written.all_inames():
        raise KernelgenError(f"the name {name!r} is a loop's in kernel {kernel.name!r} as it was written")
    return name


def require_array(kernel: KernelIR, name: str) -> ArrayVariable:
    if name not in kernel.arrays:
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('array', name, kernel.arrays)}")
    return kernel.arrays[name]


def require_temporaries(kernel: KernelIR, names: Names) -> list[Temporary]:
    for name in name_list(names):
        if name not in kernel.temporary_variables:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('temporary', name, kernel.temporary_variables)}")
    return [kernel.temporary_variables[name] for name in name_list(names)]
