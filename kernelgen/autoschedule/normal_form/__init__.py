"""The normal form: steps that bring different spellings of one computation to the same loops.

They only rename, shift, mirror and reorder, so they make nothing faster by themselves. Two more spellings need no step.
`Survey.memory_index` reads a flattened index as axes, and the front end turns swapped arrays into a parity.
"""

from __future__ import annotations

from kernelgen.autoschedule.normal_form.indices import align_loops
from kernelgen.autoschedule.normal_form.orders import nest_in_memory_order
from kernelgen.autoschedule.normal_form.owners import nest_by_owner
from kernelgen.autoschedule.normal_form.scalars import forward_operands, sum_in_results
from kernelgen.autoschedule.workbench import Workbench


def normalise(bench: Workbench, for_blocks: bool) -> None:
    """Bring a kernel to the normal form. The steps that only a CPU's cache blocks gain from run `for_blocks`."""
    # First, so that the other steps see each contraction's operands.
    forward_operands(bench)
    if for_blocks:
        sum_in_results(bench)
    nest_in_memory_order(bench, bench.ids, ())
    if for_blocks:
        align_loops(bench)
        # After the loops are aligned, since it matches them by the axes that they index.
        nest_by_owner(bench)
