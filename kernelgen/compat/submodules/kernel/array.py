"""`loopy.kernel.array`."""

from kernelgen.ir.foreign import FixedStrideArrayDimTag

__all__ = ["FixedStrideArrayDimTag"]
