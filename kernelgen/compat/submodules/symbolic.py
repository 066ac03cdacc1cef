"""`loopy.symbolic`: expression nodes, a parser and mappers."""

from pymbolic.primitives import Variable

from kernelgen.compat.mapper import CombineMapper, IdentityMapper, SubstitutionMapper
from kernelgen.elaboration.objects import LinearSubscript, Reduction, SubArrayRef, TaggedVariable, TypeCast
from kernelgen.syntax.conversion import converted as parse

__all__ = [
    "CombineMapper",
    "IdentityMapper",
    "LinearSubscript",
    "Reduction",
    "SubArrayRef",
    "SubstitutionMapper",
    "TaggedVariable",
    "TypeCast",
    "Variable",
    "parse",
]
