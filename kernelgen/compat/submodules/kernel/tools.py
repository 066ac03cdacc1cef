"""`loopy.kernel.tools`."""

from kernelgen.api.transforms import add_and_infer_dtypes, add_dtypes
from kernelgen.compat import get_dot_dependency_graph

__all__ = ["add_and_infer_dtypes", "add_dtypes", "get_dot_dependency_graph"]
