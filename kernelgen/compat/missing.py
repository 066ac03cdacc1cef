"""loopy's names that kernelgen does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from kernelgen.errors import KernelgenError

_REASONS = {
    "ISPCTarget UseStreamingStoreTag": "there is no ISPC target. The tag vec gives SIMD code in C",
    "ImageArg change_arg_to_image": "there are no OpenCL images. Use a GlobalArg",
    "diff_kernel DifferentiationContext": "there is no symbolic differentiation",
    "CallMangleInfo register_symbol_manglers InKernelCallable CallableKernel": "use ScalarCallable, or merge",
    "pack_and_unpack_args_for_call": "calls are inlined, so any sub-array can be passed as it is",
    "generate_loop_schedules get_subkernels get_subkernel_to_insn_id_map get_global_barrier_order "
    "find_most_recent_global_barrier KernelState": "explain shows the order, the barriers and the launches",
    "infer_arg_descr": "calls are matched when the kernel is compiled",
    "clear_in_mem_caches": "compiled code lives as long as its kernel",
    "generate_body GeneratedProgram ASTBuilderBase": "emit gives the source",
    "show_dependency_graph": "dependency_graph gives the graph",
    "remove_predicates_from_insn HappensAfter": "use map_instructions",
    "find_rules_matching find_one_rule_matching": "a kernel's `substitutions` has its rules",
    "MemoryOrdering MemoryScope OrderedAtomic VarAtomicity": "atomics are relaxed updates; use AtomicUpdate",
    "CCompiler": "name the compiler in the variable CC, and its flags in the option build_options",
    "reduction_arg_to_subst_rule": "use extract_subst",
    "add_padding_to_avoid_bank_conflicts": "temporaries are stored densely",
    "find_unused_axis_tag UniqueName memoize_on_disk": "it has no counterpart",
}
MISSING = {name: reason for names, reason in _REASONS.items() for name in names.split()}


def missing(name: str) -> Callable[..., NoReturn]:
    """Return a function that raises when it is called, so that a program which only imports the name still runs."""
    if name not in MISSING:
        raise AttributeError(f"module 'kernelgen' has no attribute {name!r}")

    def unsupported(*args: object, **kwargs: object) -> NoReturn:
        raise KernelgenError(f"{name} is not supported: {MISSING[name]}.")

    return unsupported
