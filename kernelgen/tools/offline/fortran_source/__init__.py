"""Emission from a Fortran file: a C function for each routine, or the same Fortran with calls for its loops."""

from kernelgen.tools.offline.fortran_source.conversion import Conversion
from kernelgen.tools.offline.fortran_source.loading import load

__all__ = ["Conversion", "load"]
