"""The spellings that exist only so that `import kernelgen as lp` runs loopy programs."""

import contextlib

from kernelgen.api.executor import Executor as ExecutorBase
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import set_array_axis_names, set_temporary_address_space, split_array_dim, tag_array_axes
from kernelgen.compat.comparison import auto_test_vs_ref
from kernelgen.compat.stages import (
    add_inames_for_unused_hw_axes,
    allocate_temporaries_for_base_storage,
    get_dot_dependency_graph,
    get_one_linearized_kernel,
    preprocess_kernel,
    remove_unused_inames,
    save_and_reload_temporaries,
)
from kernelgen.compat.targets import (
    CodeGenerationResult,
    generate_code,
    generate_code_v2,
    generate_header,
)
from kernelgen.compat.utilities import (
    LoopyWarning,
    Options,
    for_each_kernel,
    make_program,
    set_caching_enabled,
    to_loopy_type,
)
from kernelgen.elaboration.objects import InstructionSpec
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.numtype import NumpyType
from kernelgen.ir.targets import (
    CFamilyTarget,
    CTarget,
    CudaTarget,
    ExecutableCTarget,
    OpenCLTarget,
    PyOpenCLTarget,
    TargetBase,
)

LOOPY_USE_LANGUAGE_VERSION_2018_2 = MOST_RECENT_LANGUAGE_VERSION = (2018, 2)
LoopKernel = TranslationUnit = Kernel
LoopyError = KernelgenError
LoopyType = NumpyType
# These tuples serve `isinstance`.
InstructionBase = MultiAssignmentBase = (Instruction, InstructionSpec)
KernelArgument = (ArrayArgument, Scalar)
CWithGNULibcTarget = CTarget
ExecutableCWithGNULibcTarget = ExecutableCTarget
LegacyStringInstructionTag = str
get_one_scheduled_kernel = linearize = get_one_linearized_kernel
preprocess_program = preprocess_kernel
set_array_dim_names = set_array_axis_names
split_arg_axis = split_array_dim
tag_data_axes = tag_array_axes
set_temporary_scope = set_temporary_address_space
CacheMode = contextlib.nullcontext

__all__ = [
    "LOOPY_USE_LANGUAGE_VERSION_2018_2",
    "MOST_RECENT_LANGUAGE_VERSION",
    "CFamilyTarget",
    "CTarget",
    "CWithGNULibcTarget",
    "CacheMode",
    "CodeGenerationResult",
    "CudaTarget",
    "ExecutableCTarget",
    "ExecutableCWithGNULibcTarget",
    "ExecutorBase",
    "InstructionBase",
    "KernelArgument",
    "LegacyStringInstructionTag",
    "LoopKernel",
    "LoopyError",
    "LoopyType",
    "LoopyWarning",
    "MultiAssignmentBase",
    "NumpyType",
    "OpenCLTarget",
    "Options",
    "PyOpenCLTarget",
    "TargetBase",
    "TranslationUnit",
    "add_inames_for_unused_hw_axes",
    "allocate_temporaries_for_base_storage",
    "auto_test_vs_ref",
    "for_each_kernel",
    "generate_code",
    "generate_code_v2",
    "generate_header",
    "get_dot_dependency_graph",
    "get_one_linearized_kernel",
    "get_one_scheduled_kernel",
    "linearize",
    "make_program",
    "preprocess_kernel",
    "preprocess_program",
    "remove_unused_inames",
    "save_and_reload_temporaries",
    "set_array_dim_names",
    "set_caching_enabled",
    "set_temporary_scope",
    "split_arg_axis",
    "tag_data_axes",
    "to_loopy_type",
]
