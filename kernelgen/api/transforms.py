"""The public transforms. Each wraps the function of its name in `transform/`, which works on the IR alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from kernelgen.api.history import Step
from kernelgen.api.kernel import Kernel, recorded, require_kernel
from kernelgen.errors import KernelgenError
from kernelgen.ir.kernel import KernelIR
from kernelgen.support.signatures import checked
from kernelgen.transform import (
    arguments,
    assignments,
    batched_fusion,
    buffering,
    cutting,
    declare,
    double_buffering,
    editing,
    in_place,
    instructions,
    kernel_fusion,
    layout,
    loops,
    maps,
    overlap,
    precomputation,
    prefetch,
    programs,
    reductions,
    regrouping,
    renaming,
    rules,
    simplification,
    tagging,
    temporaries,
)

P = ParamSpec("P")
R = TypeVar("R")


def _query(function: Callable[Concatenate[KernelIR, P], R]) -> Callable[Concatenate[Kernel, P], R]:
    """Return the public form of a function that only looks at a kernel."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def ask(*args: object, **kwargs: object) -> R:
        bound = signature.bind(*args, **kwargs)
        kernel, *others = bound.args
        require_kernel(kernel, function.__name__)
        return function(kernel.ir, *others, **bound.kwargs)

    return checked(ask)


def _irs(kernels: Sequence[Kernel], function: str) -> list[KernelIR]:
    """Check the list of kernels that a user has passed to `function`, and return their IRs."""
    if not isinstance(kernels, (tuple, list)) or not kernels:
        raise KernelgenError(f"{function} takes a list of kernels")
    for kernel in kernels:
        require_kernel(kernel, function)
        kernel.require_loopy_dtypes(function)
    return [kernel.ir for kernel in kernels]


@checked
@functools.wraps(programs.merge)
def merge(translation_units: Sequence[Kernel]) -> Kernel:
    ir = programs.merge(_irs(translation_units, "merge"))
    members = {name: member for unit in translation_units for name, member in {**unit.members, unit.name: unit}.items()}
    return replace(members.pop(ir.name), ir=ir, members=members)


def _fuse_again(kernel: Kernel) -> Kernel:
    """Stand for `fuse_kernels` in a history. It has that name, and cannot be replayed."""
    raise KernelgenError("fuse_kernels cannot be replayed, since it takes several kernels")


_fuse_again.__name__ = "fuse_kernels"


@checked
@functools.wraps(kernel_fusion.fuse_kernels)
def fuse_kernels(
    kernels: Sequence[Kernel], suffixes: Sequence[str] | None = None, data_flow: kernel_fusion.DataFlow | None = None
) -> Kernel:
    ir = kernel_fusion.fuse_kernels(_irs(kernels, "fuse_kernels"), suffixes, data_flow)
    return Kernel(ir, history=(Step(_fuse_again, (), {}),), decisions=kernels[0].decisions)


remove_unused_arguments = recorded(arguments.remove_unused_arguments)
rename_argument = recorded(arguments.rename_argument)
set_argument_order = recorded(arguments.set_argument_order)
to_batched = recorded(arguments.to_batched)
assignment_to_subst = recorded(assignments.assignment_to_subst)
buffer_array = recorded(buffering.buffer_array)
double_buffer = recorded(double_buffering.double_buffer)
cut_iname = recorded(cutting.cut_iname)
accumulate_in_place = recorded(in_place.accumulate_in_place)
merge_instructions = recorded(cutting.merge_instructions)
move_instructions = recorded(cutting.move_instructions)
add_and_infer_dtypes = recorded(declare.add_and_infer_dtypes)
add_dtypes = recorded(declare.add_dtypes)
assume = recorded(declare.assume)
assume_independent = recorded(declare.assume_independent)
fix_parameters = recorded(declare.fix_parameters)
infer_unknown_types = recorded(declare.infer_unknown_types)
redefine = recorded(declare.redefine)
set_options = recorded(declare.set_options)
add_inames_to_insn = recorded(editing.add_inames_to_insn)
map_instructions = recorded(editing.map_instructions)
remove_inames_from_insn = recorded(editing.remove_inames_from_insn)
add_barrier = recorded(instructions.add_barrier)
add_dependency = recorded(instructions.add_dependency)
add_nosync = recorded(instructions.add_nosync)
find_instructions = _query(instructions.find_instructions)
remove_instructions = recorded(instructions.remove_instructions)
replace_instruction_ids = recorded(instructions.replace_instruction_ids)
set_instruction_priority = recorded(instructions.set_instruction_priority)
tag_instructions = recorded(instructions.tag_instructions)
add_padding = recorded(layout.add_padding)
concatenate_arrays = recorded(layout.concatenate_arrays)
find_padding_multiple = _query(layout.find_padding_multiple)
set_array_axis_names = recorded(layout.set_array_axis_names)
split_array_axis = recorded(layout.split_array_axis)
split_array_dim = recorded(layout.split_array_dim)
tag_array_axes = recorded(layout.tag_array_axes)
chunk_iname = recorded(loops.chunk_iname)
join_inames = recorded(loops.join_inames)
reverse = recorded(loops.reverse)
skew = recorded(loops.skew)
split_iname = recorded(loops.split_iname)
tile = recorded(loops.tile)
affine_map_inames = recorded(maps.affine_map_inames)
map_domain = recorded(maps.map_domain)
precompute = recorded(precomputation.precompute)
add_prefetch = recorded(prefetch.add_prefetch)
inline_callable_kernel = recorded(programs.inline_callable_kernel)
register_callable = recorded(programs.register_callable)
register_preamble_generators = recorded(programs.register_preamble_generators)
rename_callable = recorded(programs.rename_callable)
make_reduction_inames_unique = recorded(reductions.make_reduction_inames_unique)
realize_reduction = recorded(reductions.realize_reduction)
split_reduction_inward = recorded(reductions.split_reduction_inward)
split_reduction_outward = recorded(reductions.split_reduction_outward)
make_atomic = recorded(regrouping.make_atomic)
make_reduction = recorded(regrouping.make_reduction)
duplicate_inames = recorded(renaming.duplicate_inames)
get_iname_duplication_options = _query(renaming.get_iname_duplication_options)
get_kennedy_unweighted_fusion_candidates = _query(batched_fusion.get_kennedy_unweighted_fusion_candidates)
has_schedulable_iname_nesting = _query(renaming.has_schedulable_iname_nesting)
rename_iname = recorded(renaming.rename_iname)
rename_inames = recorded(renaming.rename_inames)
rename_inames_in_batch = recorded(batched_fusion.rename_inames_in_batch)
expand_subst = recorded(rules.expand_subst)
extract_subst = recorded(rules.extract_subst)
collect_common_factors_on_increment = recorded(simplification.collect_common_factors_on_increment)
fold_constants = recorded(simplification.fold_constants)
simplify_indices = recorded(simplification.simplify_indices)
prioritize_loops = recorded(tagging.prioritize_loops)
tag_inames = recorded(tagging.tag_inames)
untag_inames = recorded(tagging.untag_inames)
alias_temporaries = recorded(temporaries.alias_temporaries)
share_temporaries = recorded(temporaries.share_temporaries)
overlap_tiles = recorded(overlap.overlap_tiles)
privatize_temporaries_with_inames = recorded(temporaries.privatize_temporaries_with_inames)
set_temporary_address_space = recorded(temporaries.set_temporary_address_space)
unprivatize_temporaries_with_inames = recorded(temporaries.unprivatize_temporaries_with_inames)
