"""loopy's modules in the packages whose names kernelgen uses too, such as `loopy.target.c` and `loopy.transform.iname`.

They hold names that `kernelgen` itself has. A module that kernelgen has too keeps its own names, and gains loopy's.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from kernelgen.compat.missing import MISSING

# A package comes before its modules. kernelgen's own modules among these must be imported before `install` runs.
MODULES = {
    "codegen": "PreambleInfo generate_body generate_code generate_code_v2",
    "codegen.result": "CodeGenerationResult GeneratedProgram",
    "target": "ASTBuilderBase TargetBase",
    "target.c": "CFamilyTarget CTarget CWithGNULibcTarget ExecutableCTarget ExecutableCWithGNULibcTarget "
    "generate_header",
    "target.c.c_execution": "CCompiler",
    "target.cuda": "CudaTarget",
    "target.execution": "ExecutorBase",
    "target.ispc": "ISPCTarget",
    "target.opencl": "OpenCLTarget",
    "target.pyopencl": "PyOpenCLTarget",
    "tools": "Optional clear_in_mem_caches memoize_on_disk t_unit_to_python",
    "transform.add_barrier": "add_barrier",
    "transform.arithmetic": "collect_common_factors_on_increment fold_constants",
    "transform.batch": "to_batched",
    "transform.buffer": "buffer_array",
    "transform.callable": "inline_callable_kernel merge register_callable rename_callable",
    "transform.concatenate": "concatenate_arrays",
    "transform.data": "add_padding_to_avoid_bank_conflicts add_prefetch alias_temporaries "
    "allocate_temporaries_for_base_storage change_arg_to_image reduction_arg_to_subst_rule remove_unused_arguments "
    "rename_argument set_argument_order set_array_axis_names set_array_dim_names set_temporary_address_space "
    "set_temporary_scope tag_array_axes tag_data_axes",
    "transform.diff": "DifferentiationContext diff_kernel",
    "transform.fusion": "fuse_kernels",
    "transform.iname": "add_inames_for_unused_hw_axes add_inames_to_insn affine_map_inames chunk_iname "
    "duplicate_inames find_unused_axis_tag get_iname_duplication_options has_schedulable_iname_nesting join_inames "
    "make_reduction_inames_unique map_domain prioritize_loops remove_inames_from_insn remove_predicates_from_insn "
    "remove_unused_inames rename_iname rename_inames split_iname split_reduction_inward split_reduction_outward "
    "tag_inames untag_inames",
    "transform.instruction": "add_dependency add_nosync find_instructions map_instructions remove_instructions "
    "replace_instruction_ids set_instruction_priority simplify_indices tag_instructions",
    "transform.loop_fusion": "get_kennedy_unweighted_fusion_candidates rename_inames_in_batch",
    "transform.pack_and_unpack_args": "pack_and_unpack_args_for_call",
    "transform.padding": "add_padding find_padding_multiple split_arg_axis split_array_axis split_array_dim",
    "transform.parameter": "assume fix_parameters",
    "transform.precompute": "precompute",
    "transform.privatize": "privatize_temporaries_with_inames unprivatize_temporaries_with_inames",
    "transform.realize_reduction": "realize_reduction",
    "transform.save": "save_and_reload_temporaries",
    "transform.subst": "assignment_to_subst expand_subst extract_subst find_one_rule_matching find_rules_matching",
}


def _forwarding(module: str, names: Sequence[str]) -> Callable[[str], object]:
    """Return a module's `__getattr__`, which takes these names from `kernelgen` when they are first needed."""

    def forward(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module("kernelgen"), name)

    return forward


def install() -> None:
    """Make the modules importable. This reads no file."""
    for path, text in MODULES.items():
        name, names = f"kernelgen.{path}", text.split()
        if name not in sys.modules:
            module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
            vars(module)["__all__"] = [each for each in names if each not in MISSING]
            package, _, last = name.rpartition(".")
            vars(sys.modules[package])[last] = module
        vars(sys.modules[name])["__getattr__"] = _forwarding(name, names)
