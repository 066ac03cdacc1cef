"""`loopy.translation_unit`."""

from kernelgen.compat import TranslationUnit, for_each_kernel, make_program
from kernelgen.compat.utilities import check_each_kernel

__all__ = ["TranslationUnit", "check_each_kernel", "for_each_kernel", "make_program"]
