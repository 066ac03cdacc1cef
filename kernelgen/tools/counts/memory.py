"""`get_mem_access_map`, which counts the loads and stores of global and local memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.api.blame import blaming_steps
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.ir.data import AddressSpace, Temporary, dense_strides
from kernelgen.ir.expr import Expr, is_access, mentioned, parts, tags_of, variables, walk
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.tags import TagKind
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import checked
from kernelgen.tools.counts.keys import CountGranularity, MemAccess, monomials
from kernelgen.tools.counts.maps import ToCountPolynomialMap
from kernelgen.tools.counts.runs import (
    LaunchedInstruction,
    check_entrypoint,
    checked_subgroup_size,
    evaluated_nodes,
    launched_instructions,
)

_UNKNOWN_EXTENT = p.Variable("'extent")


def _layout(launched: LaunchedInstruction, name: str, index: tuple[Expr, ...]) -> list[tuple[Expr, Expr]]:
    """Return the position and the stride of an access, on each axis of the storage that holds the variable."""
    if storage := launched.device.memory.storage.get(name):
        index = tuple(difference(axis.of(index), axis.window.base) for axis in storage.axes)
        strides = dense_strides(storage.shape, tuple(range(len(index))))
    else:
        array = launched.device.kernel.arrays[name]
        shape = tuple(_UNKNOWN_EXTENT if extent is None else extent for extent in array.shape or ())
        strides = array.strides or dense_strides(shape, array.axis_order(len(shape)))
    return list(zip(index, strides, strict=True))


def _strides(launched: LaunchedInstruction, layout: list[tuple[Expr, Expr]], kind: TagKind) -> dict[int, Expr | None]:
    """Return how far the address moves between neighbouring lanes or groups, on each axis that moves it.

    A stride is None unless it depends on the parameters alone.
    """
    kernel = launched.device.kernel
    address = monomials(add(*(multiply(*axis) for axis in layout)))
    strides: dict[int, Expr | None] = {}
    for loop in launched.instruction.loops:
        tag = kernel.tag(loop)
        if tag.kind is not kind:
            continue
        variable = p.Variable(loop)
        moving = {factors: c for factors, c in address.items() if c and loop in variables(*factors)}
        if not moving:
            continue
        stride = add(*(multiply(c, *(f for f in factors if f != variable)) for factors, c in moving.items()))
        is_linear = all(factors.count(variable) == 1 for factors in moving)
        strides[tag.number or 0] = stride if is_linear and mentioned(stride) <= kernel.parameters else None
    return strides


def _accesses(launched: LaunchedInstruction) -> Iterator[tuple[Expr, str, Region]]:
    """Yield each access of an instruction, with its direction and the set of iterations that make it."""
    kernel, instruction = launched.device.kernel, launched.instruction
    for node, domain in evaluated_nodes(instruction, kernel):
        if is_access(node) and parts(node)[0] in kernel.arrays:
            yield node, "load", domain
    for ref in refs_of(instruction, kernel):
        if ref.is_write:
            # A Ref has no tags.
            node = next(n for n in walk(instruction.assignee) if is_access(n) and parts(n) == (ref.name, ref.index))
            if instruction.accumulates:
                yield node, "load", instruction.domain
            yield node, "store", ref.scope.domain


def _keys(launched: LaunchedInstruction) -> Iterator[tuple[MemAccess, Region]]:
    """Yield the key of each access to global or local memory, with the set of iterations that make it."""
    kernel, memory = launched.device.kernel, launched.device.memory
    for node, direction, domain in _accesses(launched):
        name, index = parts(node)
        space = memory.storage[name].space if name in memory.storage else AddressSpace.GLOBAL
        if space is AddressSpace.PRIVATE:
            continue
        layout = _layout(launched, name, index)
        lanes = _strides(launched, layout, TagKind.LANE)
        is_per_subgroup = space is AddressSpace.LOCAL or 0 not in lanes
        array = kernel.arrays[name]
        alias_of = array.alias_of if isinstance(array, Temporary) else None
        key = MemAccess(
            space.name.lower(),
            memory.types[name].dtype,
            lanes,
            _strides(launched, layout, TagKind.GROUP),
            direction,
            alias_of or name,
            variable_tags=tags_of(node),
            count_granularity=CountGranularity.SUBGROUP if is_per_subgroup else CountGranularity.WORKITEM,
            kernel_name=kernel.name,
        )
        yield key, domain


@checked
def get_mem_access_map(
    program: Kernel,
    count_redundant_work: bool = False,
    subgroup_size: int | str | None = None,
    entrypoint: str | None = None,
    within: str | None = None,
) -> ToCountPolynomialMap:
    """Count how often each kind of `MemAccess` happens.

    A global access whose address moves along lane axis 0 counts for each lane. The others count for each
    sub-group with an active lane. Conditions on data count as true, and both arms of a choice by data count.
    """
    require_kernel(program, "get_mem_access_map")
    check_entrypoint(program.ir, entrypoint)
    size = checked_subgroup_size(subgroup_size)
    with blaming_steps(program), budget("counting"):
        return ToCountPolynomialMap.of(
            (key, launched.count(domain, size if key.count_granularity == CountGranularity.SUBGROUP else None) * times)
            for launched in launched_instructions(program.ir, within, count_redundant_work)
            for (key, domain), times in Counter(_keys(launched)).items()
        )
