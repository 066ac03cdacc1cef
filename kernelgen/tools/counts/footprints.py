"""Footprints: the distinct elements of each array that a kernel reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import islpy as isl

from kernelgen.analysis.accesses import element, refs_of
from kernelgen.analysis.types import infer_types
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.errors import KernelgenError
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.printing import show
from kernelgen.legality.calls import inline_calls
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import PARAM, Region
from kernelgen.support.signatures import checked
from kernelgen.tools.counts.count import Count
from kernelgen.tools.counts.maps import ToCountPolynomialMap
from kernelgen.tools.counts.runs import check_entrypoint


def _footprints(kernel: KernelIR, ignore_uncountable: bool) -> Iterator[tuple[tuple[str, str], Region, list[str]]]:
    """Yield each (array, direction), with the set of elements that are accessed and the names of that set's axes."""
    regions = defaultdict(list)
    for ref in (
        ref for instruction in kernel.instructions for ref in refs_of(kernel.without_instance_axes(instruction), kernel)
    ):
        if ref.is_indirect and not ignore_uncountable:
            raise KernelgenError(
                f"the footprint of {show(ref.expr)} is unknown, because its index is not affine. "
                "Pass ignore_uncountable=True to leave such accesses out",
                ref.instruction.place,
            )
        if ref.index and not ref.is_indirect:
            regions[ref.name, "write" if ref.is_write else "read", len(ref.index)].append(ref.footprint)
    for (name, direction, rank), parts in regions.items():
        yield (name, direction), Region.union(parts).simplified(), [element(axis) for axis in range(rank)]


def _as_isl_set(region: Region, axes: list[str]) -> isl.Set:
    """Convert a region to a set in islpy's default context. That goes through text, where only plain names parse."""
    parameters = {f"_{k}": name for k, name in enumerate(sorted(region.names.difference(axes)))}
    indices = [f"i{axis}" for axis in range(len(axes))]
    plain_names = {name: plain for plain, name in parameters.items()} | dict(zip(axes, indices, strict=True))
    plain = region.renamed(plain_names)
    points = isl.Set(str(plain.over(indices).drop_unused_params()))
    for position, name in enumerate(points.get_var_names(PARAM)):
        points = points.set_dim_name(PARAM, position, parameters[str(name)])
    return points


@checked
def gather_access_footprints(
    program: Kernel, ignore_uncountable: bool = False, entrypoint: str | None = None
) -> dict[tuple[str, str], isl.Set]:
    """Return the set of indices for each (array, "read" or "write"). Conditions on data count as true."""
    require_kernel(program, "gather_access_footprints")
    check_entrypoint(program.ir, entrypoint)
    with budget("counting"):
        footprints = _footprints(inline_calls(program.ir), ignore_uncountable)
        return {key: _as_isl_set(region, axes) for key, region, axes in footprints}


@checked
def gather_access_footprint_bytes(program: Kernel, ignore_uncountable: bool = False) -> ToCountPolynomialMap:
    """Count the bytes of distinct elements for each (array, "read" or "write"). Conditions on data count as true."""
    require_kernel(program, "gather_access_footprint_bytes")
    with budget("counting"):
        kernel = inline_calls(program.ir)
        types = infer_types(kernel, infer_types(kernel.written, {}))
        return ToCountPolynomialMap.of(
            (key, Count.of(kernel, region, axes) * types[key[0]].dtype.itemsize)
            for key, region, axes in _footprints(kernel, ignore_uncountable)
        )
