"""isl by dimension name, and the budget it works under."""

from kernelgen.polyhedra.own_isl import load_islpy

load_islpy()
