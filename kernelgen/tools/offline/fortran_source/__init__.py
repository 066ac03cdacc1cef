"""Emission from a Fortran file: a C function for each whole routine, or the same Fortran with calls in place of loops."""

from kernelgen.tools.offline.fortran_source.conversion import Conversion
from kernelgen.tools.offline.fortran_source.loading import load

__all__ = ["Conversion", "load"]
