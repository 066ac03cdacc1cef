"""`loopy.kernel`."""

from kernelgen.compat import LoopKernel

from . import creation, data, function_interface, instruction, tools

__all__ = ["LoopKernel", "creation", "data", "function_interface", "instruction", "tools"]
