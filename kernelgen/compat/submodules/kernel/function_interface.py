"""`loopy.kernel.function_interface`."""

from kernelgen.ir.foreign import ScalarCallable

__all__ = ["ScalarCallable"]
