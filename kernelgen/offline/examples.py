"""Arguments for a signature. A version of a function is made for facts about its sizes, so these must be typical."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymbolic.primitives as p
from numpy.lib.stride_tricks import as_strided

from kernelgen.dispatch.declared import Declared, Signature
from kernelgen.dispatch.function import JitFunction
from kernelgen.dispatch.version import Version
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import equal, region_of
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region

# Of the array with the most axes. That is large enough for every rule of the scheduler.
_TYPICAL_ELEMENTS = 2**22
_MOST_ATTEMPTS = 12
# (argument, axis), with None for the value of an integer.
Sizes = dict[tuple[int, int | None], int]


def _example(declared: Declared, position: int, sizes: Sizes, typical: int) -> Any:
    """An array has a shape and strides, but no memory that anything may touch."""
    if declared.rank is None:
        most = np.iinfo(declared.dtype).max if declared.dtype.kind in "iu" else 1
        return declared.dtype.type(min(sizes.get((position, None), typical), most))
    shape = [sizes.get((position, axis), typical) for axis in range(declared.rank)]
    strides = [declared.dtype.itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(declared.rank)]
    return as_strided(np.empty(1, declared.dtype), shape, strides)


def _nearest(allowed: Region, present: Mapping[str, int], order: Sequence[str]) -> dict[str, int]:
    found = {}
    for name in order:
        sides = (allowed & region_of(p.Comparison(p.Variable(name), sign, present[name])) for sign in (">=", "<="))
        above, below = (None if side.is_empty else side.extremes(name)[k] for k, side in enumerate(sides))
        found[name] = min((n for n in (above, below) if n is not None), key=lambda n: abs(n - present[name]))
        allowed &= equal([(name, found[name])])
    return found


def typical_version(
    function: JitFunction, signature: Signature, target: str, wished: Mapping[str, int]
) -> tuple[Version, dict[str, int]]:
    """One for sizes at which the function raises no error of shapes or indices, and those sizes."""
    rank = max((declared.rank or 1 for declared in signature.arguments), default=1)
    typical, failing = round(_TYPICAL_ELEMENTS ** (1 / rank)), list[Region]()
    sizes: Sizes = {}
    for _ in range(_MOST_ATTEMPTS):
        examples = [_example(declared, k, sizes, typical) for k, declared in enumerate(signature.arguments)]
        version = function._apart(examples, target)
        measured = version.lowered.measured
        present = {name: version.inputs[k].sizes[axis or 0] for name, (k, axis) in measured.items()}
        # A global array has the sizes that it has.
        pinned = {name: present[name] for name, (k, _) in measured.items() if k >= len(examples)}
        pinned |= {name: value for name, value in wished.items() if name in measured}
        with budget("the search for typical sizes"):
            # What follows from the sizes may have another value next time, so those failures say nothing here.
            own = (region for region in version.lowered.failures if region.names.isdisjoint(version.lowered.derived))
            failing += (region.without(region.names - measured.keys()) for region in own)
            positive = (region_of(p.Comparison(p.Variable(name), ">", 0)) for name in measured if name not in pinned)
            allowed = (Region.intersection(positive) & equal(pinned.items())) - Region.union(failing)
            found = present | pinned if allowed.is_empty else _nearest(allowed, present, list(measured))
        if found == present:
            break
        sizes = {measured[name]: value for name, value in found.items()}
    if not any(way_out.error is None for way_out in version.lowered.exits.values()):
        shown = ", ".join(f"{name}={value}" for name, value in present.items())
        raise KernelgenError(f"it raises at the sizes that were tried ({shown}). Give typical ones with --size.")
    return version, present
