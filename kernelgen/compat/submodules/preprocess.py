"""`loopy.preprocess`."""

from kernelgen.compat import preprocess_kernel, preprocess_program
from kernelgen.compat.missing import missing

infer_arg_descr = missing("infer_arg_descr")

__all__ = ["preprocess_kernel", "preprocess_program"]
