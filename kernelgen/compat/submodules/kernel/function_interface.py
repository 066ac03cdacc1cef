"""`loopy.kernel.function_interface`."""

from kernelgen.ir.foreign import ArrayArgDescriptor, ScalarCallable, ValueArgDescriptor

__all__ = ["ArrayArgDescriptor", "ScalarCallable", "ValueArgDescriptor"]
