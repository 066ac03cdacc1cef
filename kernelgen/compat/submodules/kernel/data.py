"""`loopy.kernel.data`: the declarations of variables, and the classes of loop tags."""

from kernelgen.compat import KernelArgument
from kernelgen.compat.utilities import tag_class
from kernelgen.elaboration.objects import SubstitutionRule
from kernelgen.frontend.dsl.declarations import ArrayArg, ConstantArg, GlobalArg, TemporaryVariable, ValueArg
from kernelgen.ir.data import AddressSpace, auto
from kernelgen.ir.iname import Iname
from kernelgen.ir.tags import Tag, TagKind

GroupInameTag = tag_class("GroupInameTag", TagKind.GROUP)
LocalInameTag = tag_class("LocalInameTag", TagKind.LANE)
AutoFitLocalInameTag = tag_class("AutoFitLocalInameTag", TagKind.AUTO_LANE)
VectorizeTag = tag_class("VectorizeTag", TagKind.VECTOR)
UnrollTag = tag_class("UnrollTag", TagKind.UNROLL)
UnrollHintTag = tag_class("UnrollHintTag", TagKind.UNROLL_HINT)
UnrolledIlpTag = tag_class("UnrolledIlpTag", TagKind.ILP)
LoopedIlpTag = tag_class("LoopedIlpTag", TagKind.LOOPED_ILP)
ForceSequentialTag = tag_class("ForceSequentialTag", TagKind.SEQUENTIAL)
InOrderSequentialSequentialTag = tag_class("InOrderSequentialSequentialTag", TagKind.IN_ORDER)

# The base classes.
InameImplementationTag = tag_class("InameImplementationTag", *TagKind)
ConcurrentTag = tag_class("ConcurrentTag", *(kind for kind in TagKind if Tag(kind).is_parallel))
HardwareConcurrentTag = tag_class(
    "HardwareConcurrentTag", TagKind.GROUP, TagKind.LANE, TagKind.AUTO_LANE, TagKind.VECTOR
)
AxisTag = tag_class("AxisTag", TagKind.GROUP, TagKind.LANE)
LocalInameTagBase = tag_class("LocalInameTagBase", TagKind.LANE, TagKind.AUTO_LANE)
IlpBaseTag = tag_class("IlpBaseTag", TagKind.ILP, TagKind.LOOPED_ILP)

__all__ = [
    "AddressSpace",
    "ArrayArg",
    "AutoFitLocalInameTag",
    "AxisTag",
    "ConcurrentTag",
    "ConstantArg",
    "ForceSequentialTag",
    "GlobalArg",
    "GroupInameTag",
    "HardwareConcurrentTag",
    "IlpBaseTag",
    "InOrderSequentialSequentialTag",
    "Iname",
    "InameImplementationTag",
    "KernelArgument",
    "LocalInameTag",
    "LocalInameTagBase",
    "LoopedIlpTag",
    "SubstitutionRule",
    "TemporaryVariable",
    "UnrollHintTag",
    "UnrollTag",
    "UnrolledIlpTag",
    "ValueArg",
    "VectorizeTag",
    "auto",
]
