"""`loopy.statistics`."""

from kernelgen.tools.counts.footprints import gather_access_footprint_bytes, gather_access_footprints
from kernelgen.tools.counts.keys import CountGranularity, MemAccess, Op, Sync
from kernelgen.tools.counts.maps import ToCountMap, ToCountPolynomialMap
from kernelgen.tools.counts.memory import get_mem_access_map
from kernelgen.tools.counts.operations import get_op_map
from kernelgen.tools.counts.synchronization import get_synchronization_map

__all__ = [
    "CountGranularity",
    "MemAccess",
    "Op",
    "Sync",
    "ToCountMap",
    "ToCountPolynomialMap",
    "gather_access_footprint_bytes",
    "gather_access_footprints",
    "get_mem_access_map",
    "get_op_map",
    "get_synchronization_map",
]
