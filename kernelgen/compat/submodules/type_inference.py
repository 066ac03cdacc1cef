"""`loopy.type_inference`."""

from kernelgen.api.transforms import infer_unknown_types

__all__ = ["infer_unknown_types"]
