"""Write the loops once, transform them freely, and the result never changes."""

import importlib as _importlib
import typing as _typing

import kernelgen.support.platforms as _platforms  # noqa: F401
from kernelgen import compat
from kernelgen.api.assembly import assembly
from kernelgen.api.compilation import CompiledKernel, check, compile
from kernelgen.api.creation import make_copy_kernel, make_einsum, make_function, make_kernel
from kernelgen.api.emission import emit
from kernelgen.api.explanation import explain
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import (
    accumulate_in_place,
    add_and_infer_dtypes,
    add_barrier,
    add_dependency,
    add_dtypes,
    add_inames_to_insn,
    add_nosync,
    add_padding,
    add_prefetch,
    affine_map_inames,
    alias_temporaries,
    assignment_to_subst,
    assume,
    assume_independent,
    buffer_array,
    chunk_iname,
    collect_common_factors_on_increment,
    concatenate_arrays,
    cut_iname,
    double_buffer,
    duplicate_inames,
    expand_subst,
    extract_subst,
    find_instructions,
    find_padding_multiple,
    fix_parameters,
    fold_constants,
    fuse_kernels,
    get_iname_duplication_options,
    get_kennedy_unweighted_fusion_candidates,
    has_schedulable_iname_nesting,
    infer_unknown_types,
    inline_callable_kernel,
    join_inames,
    make_atomic,
    make_reduction,
    make_reduction_inames_unique,
    map_domain,
    map_instructions,
    merge,
    merge_instructions,
    move_instructions,
    overlap_tiles,
    precompute,
    prioritize_loops,
    privatize_temporaries_with_inames,
    realize_reduction,
    redefine,
    register_callable,
    register_preamble_generators,
    remove_inames_from_insn,
    remove_instructions,
    remove_unused_arguments,
    rename_argument,
    rename_callable,
    rename_iname,
    rename_inames,
    rename_inames_in_batch,
    replace_instruction_ids,
    reverse,
    set_argument_order,
    set_array_axis_names,
    set_instruction_priority,
    set_options,
    set_temporary_address_space,
    share_temporaries,
    simplify_indices,
    skew,
    split_array_axis,
    split_array_dim,
    split_iname,
    split_reduction_inward,
    split_reduction_outward,
    tag_array_axes,
    tag_inames,
    tag_instructions,
    tile,
    to_batched,
    unprivatize_temporaries_with_inames,
    untag_inames,
)
from kernelgen.compat import *  # noqa: F403
from kernelgen.compat import shared_packages as _shared_packages
from kernelgen.compat import submodules as _submodules
from kernelgen.compat.missing import missing as _missing
from kernelgen.elaboration.objects import (
    Assignment,
    AtomicInit,
    AtomicUpdate,
    BarrierInstruction,
    CallInstruction,
    CInstruction,
    LinearSubscript,
    NoOpInstruction,
    Optional,
    Reduction,
    SubArrayRef,
    SubstitutionRule,
    TaggedVariable,
    TypeCast,
)
from kernelgen.errors import ArgumentError, IllegalTransformError, KernelgenError, NonFiniteError, ToolchainError
from kernelgen.frontend.dsl.declarations import ArrayArg, ConstantArg, GlobalArg, TemporaryVariable, ValueArg
from kernelgen.frontend.python.markers import prange
from kernelgen.ir.data import AddressSpace, auto
from kernelgen.ir.foreign import PreambleInfo, ScalarCallable
from kernelgen.runtime.host import vector_bytes
from kernelgen.support.config import VERSION as __version__  # noqa: N811
from kernelgen.support.forks import no_fork as _no_fork
from kernelgen.syntax.reductions import ReductionOperation, register_reduction_parser
from kernelgen.target.statements import Source
from kernelgen.tools.pictures.graph import dependency_graph

if _typing.TYPE_CHECKING:
    from kernelgen.api.fortran import parse_fortran
    from kernelgen.autoschedule.entry import auto_schedule, schedule_script
    from kernelgen.autoschedule.tuning import autotune
    from kernelgen.compat.real_loopy import from_loopy, run_loopy_kernels
    from kernelgen.compat.to_python.script import t_unit_to_python
    from kernelgen.compat.transformed_fortran import c_preprocess, parse_transformed_fortran
    from kernelgen.dispatch.function import jit, njit
    from kernelgen.dispatch.vectorized import guvectorize, vectorize
    from kernelgen.runtime.threads import get_num_threads, set_num_threads
    from kernelgen.tools.counts.footprints import gather_access_footprint_bytes, gather_access_footprints
    from kernelgen.tools.counts.keys import CountGranularity, MemAccess, Op, Sync
    from kernelgen.tools.counts.maps import ToCountMap, ToCountPolynomialMap
    from kernelgen.tools.counts.memory import get_mem_access_map
    from kernelgen.tools.counts.operations import get_op_map
    from kernelgen.tools.counts.synchronization import get_synchronization_map
    from kernelgen.tools.pictures.iterations import iteration_space
    from kernelgen.tools.profiling.entry import profile
    from kernelgen.tools.profiling.report import Profile

# This makes compat/submodules/symbolic.py importable as `kernelgen.symbolic`, and so on.
__path__.extend(_submodules.__path__)  # noqa: F405
_shared_packages.install()

# These are a third of the package, so they are imported at their first use.
_LATER = {
    "api.fortran": "parse_fortran",
    "compat.transformed_fortran": "c_preprocess parse_transformed_fortran",
    "autoschedule.entry": "auto_schedule schedule_script",
    "autoschedule.tuning": "autotune",
    "tools.counts.footprints": "gather_access_footprint_bytes gather_access_footprints",
    "tools.counts.keys": "CountGranularity MemAccess Op Sync",
    "tools.counts.maps": "ToCountMap ToCountPolynomialMap",
    "tools.counts.memory": "get_mem_access_map",
    "tools.counts.operations": "get_op_map",
    "tools.counts.synchronization": "get_synchronization_map",
    "compat.real_loopy": "from_loopy run_loopy_kernels",
    "compat.to_python.script": "t_unit_to_python",
    "dispatch.function": "jit njit",
    "dispatch.vectorized": "guvectorize vectorize",
    "runtime.threads": "get_num_threads set_num_threads",
    "tools.pictures.iterations": "iteration_space",
    "tools.profiling.entry": "profile",
    "tools.profiling.report": "Profile",
}
_MODULE_OF = {name: module for module, names in _LATER.items() for name in names.split()}


def __getattr__(name: str) -> _typing.Any:
    """Import a name of `_LATER` or one of loopy's submodules, or stand in for a name that only loopy has."""
    if name in _submodules.NAMES:
        return _import(name)
    if name in _MODULE_OF:
        return globals().setdefault(name, getattr(_import(_MODULE_OF[name]), name))
    return _missing(name)


def _import(module: str) -> object:
    # After a fork, the child would wait for ever on an import that another thread had begun.
    with _no_fork:
        return _importlib.import_module(f"kernelgen.{module}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF, *_submodules.NAMES})


__all__ = [
    "AddressSpace",
    "ArgumentError",
    "ArrayArg",
    "Assignment",
    "AtomicInit",
    "AtomicUpdate",
    "BarrierInstruction",
    "CInstruction",
    "CallInstruction",
    "CompiledKernel",
    "ConstantArg",
    "CountGranularity",
    "GlobalArg",
    "IllegalTransformError",
    "Kernel",
    "KernelgenError",
    "LinearSubscript",
    "MemAccess",
    "NoOpInstruction",
    "NonFiniteError",
    "Op",
    "Optional",
    "PreambleInfo",
    "Profile",
    "Reduction",
    "ReductionOperation",
    "ScalarCallable",
    "Source",
    "SubArrayRef",
    "SubstitutionRule",
    "Sync",
    "TaggedVariable",
    "TemporaryVariable",
    "ToCountMap",
    "ToCountPolynomialMap",
    "ToolchainError",
    "TypeCast",
    "ValueArg",
    "__version__",
    "accumulate_in_place",
    "add_and_infer_dtypes",
    "add_barrier",
    "add_dependency",
    "add_dtypes",
    "add_inames_to_insn",
    "add_nosync",
    "add_padding",
    "add_prefetch",
    "affine_map_inames",
    "alias_temporaries",
    "assembly",
    "assignment_to_subst",
    "assume",
    "assume_independent",
    "auto",
    "auto_schedule",
    "autotune",
    "buffer_array",
    "c_preprocess",
    "check",
    "chunk_iname",
    "collect_common_factors_on_increment",
    "compile",
    "concatenate_arrays",
    "cut_iname",
    "dependency_graph",
    "double_buffer",
    "duplicate_inames",
    "emit",
    "expand_subst",
    "explain",
    "extract_subst",
    "find_instructions",
    "find_padding_multiple",
    "fix_parameters",
    "fold_constants",
    "from_loopy",
    "fuse_kernels",
    "gather_access_footprint_bytes",
    "gather_access_footprints",
    "get_iname_duplication_options",
    "get_kennedy_unweighted_fusion_candidates",
    "get_mem_access_map",
    "get_num_threads",
    "get_op_map",
    "get_synchronization_map",
    "guvectorize",
    "has_schedulable_iname_nesting",
    "infer_unknown_types",
    "inline_callable_kernel",
    "iteration_space",
    "jit",
    "join_inames",
    "make_atomic",
    "make_copy_kernel",
    "make_einsum",
    "make_function",
    "make_kernel",
    "make_reduction",
    "make_reduction_inames_unique",
    "map_domain",
    "map_instructions",
    "merge",
    "merge_instructions",
    "move_instructions",
    "njit",
    "overlap_tiles",
    "parse_fortran",
    "parse_transformed_fortran",
    "prange",
    "precompute",
    "prioritize_loops",
    "privatize_temporaries_with_inames",
    "profile",
    "realize_reduction",
    "redefine",
    "register_callable",
    "register_preamble_generators",
    "register_reduction_parser",
    "remove_inames_from_insn",
    "remove_instructions",
    "remove_unused_arguments",
    "rename_argument",
    "rename_callable",
    "rename_iname",
    "rename_inames",
    "rename_inames_in_batch",
    "replace_instruction_ids",
    "reverse",
    "run_loopy_kernels",
    "schedule_script",
    "set_argument_order",
    "set_array_axis_names",
    "set_instruction_priority",
    "set_num_threads",
    "set_options",
    "set_temporary_address_space",
    "share_temporaries",
    "simplify_indices",
    "skew",
    "split_array_axis",
    "split_array_dim",
    "split_iname",
    "split_reduction_inward",
    "split_reduction_outward",
    "t_unit_to_python",
    "tag_array_axes",
    "tag_inames",
    "tag_instructions",
    "tile",
    "to_batched",
    "unprivatize_temporaries_with_inames",
    "untag_inames",
    "vector_bytes",
    "vectorize",
]
__all__ += compat.__all__
