"""Let a step name the parts of an `l.auto` loop, such as `a_dim_0_outer`, which else exist only in the plan."""

from __future__ import annotations

import re
from dataclasses import replace

from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.reindex import split_loop
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.plan import unchecked_plan


def with_named_parts(kernel: KernelIR, text: str) -> KernelIR:
    """Split each `l.auto` loop of which `text` names a part, as the plan would. Return the same object if none is."""
    taken = kernel.name_generator().existing_names
    stems = (match[1] for match in re.finditer(r"(\w+)_(?:outer|inner)\b", text) if match[0] not in taken)
    loops = [loop for loop in dict.fromkeys(stems) if loop in taken and kernel.tag(loop).kind is TagKind.AUTO_LANE]
    if not loops:
        return kernel
    extents = unchecked_plan(kernel).extents
    for loop in loops:
        outer, inner = f"{loop}_outer", f"{loop}_inner"
        lanes = extents.get(inner) or extents.get(loop)
        if lanes and lanes.size:
            kernel = split_loop(kernel.with_meaning(), loop, lanes.size, outer, inner)
            kernel = replace(kernel, iname_tags={**kernel.iname_tags, inner: Tag(TagKind.AUTO_LANE)})
    return kernel
