"""`loopy.kernel.creation`."""

from kernelgen.api.creation import make_function, make_kernel

__all__ = ["make_function", "make_kernel"]
