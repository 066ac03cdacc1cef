"""The 30 algorithms of PolyBench 4.2.1, as plain loops that update their arrays in place.

`prange` is on the outermost race-free loop of each nest. A loop over one vector that is only a part of a sequential
loop's work stays serial, since starting threads would cost more than it saves.

`large` is PolyBench's LARGE size, shrunk where serial numba would need more than about 0.4 s. Stencils keep their
grids and take fewer steps.
"""

from . import blas, medley, products, solvers, statistics, stencils
from .program import Program

__all__ = ["PROGRAMS", "Program"]

PROGRAMS: dict[str, Program] = {
    name: program
    for family in (blas, products, solvers, statistics, medley, stencils)
    for name, program in family.PROGRAMS.items()
}
