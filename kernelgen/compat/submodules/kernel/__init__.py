"""`loopy.kernel`."""

from kernelgen.compat import LoopKernel

from . import array, creation, data, function_interface, instruction, tools

__all__ = ["LoopKernel", "array", "creation", "data", "function_interface", "instruction", "tools"]
