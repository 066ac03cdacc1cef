"""A random use of each public transform."""

import contextlib

from random_kernels import has_floats

import kernelgen as kg
from kernelgen.ir.expr import variables

# The size that every assumption allows.
USUAL_SIZE = 7
TAGS = ["g.0", "g.0", "g.1", "l.0", "l.0", "l.1", "vec", "vec", "simd", "simd", "ilp", "unr"]


class Picks:
    """Parts of a kernel for a transform to work on."""

    def __init__(self, rng, knl, target):
        self.knl, self.target, self.any = knl, target, rng.choice
        instruction, other = rng.choice(knl.instructions), rng.choice(knl.instructions)
        self.id, self.own, self.other = instruction.id, f"id:{instruction.id}", f"id:{other.id}"
        self.following = f"id:{knl.instructions[(knl.instructions.index(instruction) + 1) % len(knl.instructions)].id}"
        self.within = rng.choice([None, None, None, self.own])
        every_loop = sorted(knl.all_inames()) or ["none"]
        self.loops = list(instruction.all_loops) or every_loop
        self.loop, self.near, self.far = rng.choice(self.loops), rng.choice(self.loops), rng.choice(every_loop)
        self.some, self.inner = (
            rng.sample(self.loops, rng.randint(1, len(self.loops))),
            self.loops[-rng.randint(1, 2) :],
        )
        self.read = rng.choice(sorted(instruction.reads.intersection(knl.ir.arrays)) or ["x"])
        self.written = instruction.target
        temporaries = sorted(knl.temporary_variables) or ["none"]
        self.temporaries = rng.sample(temporaries, min(2, len(temporaries)))
        self.temporary = self.temporaries[0]
        self.size, self.copy_tag = rng.choice([2, 3, 4, 9]), rng.choice([None, None, "l.auto"])
        self.tags = {"outer_tag": rng.choice([None, "g.0"]), "inner_tag": rng.choice([*TAGS[3:], None, None])}

    def with_rule(self):
        return kg.extract_subst(self.knl, "f", "u + v" if self.size == 9 else "x[u,v]", "u,v")

    def exact(self):
        """For the steps that may round floats differently."""
        if has_floats(self.knl):
            raise kg.KernelgenError("not for floats")
        return self.knl


def _with_true_predicate(instruction):
    return instruction.copy(predicates=[*instruction.predicates, "y[0] < 300 or y[0] >= 300"])


# By name, its weight and a use. These keep the result.
TRANSFORMS = [
    ("split_iname", 20, lambda k, p: kg.split_iname(k, p.loop, p.size, within=p.within, **p.tags)),
    ("tag_inames", 15, lambda k, p: kg.tag_inames(k, {p.loop: p.any(TAGS)})),
    ("prioritize_loops", 10, lambda k, p: kg.prioritize_loops(k, p.some)),
    ("add_prefetch", 10, lambda k, p: kg.add_prefetch(
        k, p.read, p.inner, default_tag=p.copy_tag, within=p.within, fetch_bounding_box=p.size == 2)),
    ("add_prefetch", 4, lambda k, p: kg.add_prefetch(k, p.read, p.some, layout="loops")),
    ("buffer_array", 9, lambda k, p: kg.buffer_array(k, p.written, p.inner, default_tag=p.copy_tag, within=p.within)),
    ("buffer_array", 2, lambda k, p: kg.buffer_array(k, p.written, "", within=p.own, outer_inames=p.loops[:1])),
    ("precompute", 5, lambda k, p: kg.precompute(p.with_rule(), "f", p.inner, default_tag=p.copy_tag)),
    ("extract_subst", 1, lambda k, p: p.with_rule()),
    ("expand_subst", 1, lambda k, p: kg.expand_subst(k, p.within)),
    ("assignment_to_subst", 2, lambda k, p: kg.assignment_to_subst(k, p.temporary)),
    ("auto_schedule", 4, lambda k, p: kg.auto_schedule(k, p.target, {"n": p.any([40, 3000])}, budget=600)),
    ("tile", 5, lambda k, p: kg.tile(k, p.loops[:2], p.size)),
    ("skew", 5, lambda k, p: kg.skew(k, p.loop, p.near, p.any([1, 2, -1]), within=p.within)),
    ("reverse", 5, lambda k, p: kg.reverse(k, p.loop, within=p.within)),
    ("chunk_iname", 4, lambda k, p: kg.chunk_iname(k, p.loop, 3, outer_tag=p.any([None, "g.0", "l.0"]))),
    ("join_inames", 2, lambda k, p: kg.join_inames(k, p.loops[-2:])),
    ("cut_iname", 3, lambda k, p: kg.cut_iname(k, p.loop, f"{p.loop} < {p.any([p.near, '2', 'n - 2'])}")),
    ("map_domain", 2, lambda k, p: kg.map_domain(
        k, f"{{[{p.near}, {p.loop}] -> [u0, v0]: u0 = {p.loop} + {p.near} and v0 = {p.near}}}")),
    ("affine_map_inames", 1, lambda k, p: kg.affine_map_inames(k, p.loop, "w0", f"w0 = {p.loop} + 2")),
    ("rename_iname", 4, lambda k, p: kg.rename_iname(k, p.loop, p.far, existing_ok=True, within=p.within)),
    ("rename_inames", 1, lambda k, p: kg.rename_inames(k, [p.loop, p.far], "both", existing_ok=True)),
    ("rename_inames_in_batch", 1, lambda k, p: kg.rename_inames_in_batch(k, {"joint": [p.loop, p.far]})),
    ("duplicate_inames", 4, lambda k, p: kg.duplicate_inames(k, p.loop, p.own)),
    ("untag_inames", 1, lambda k, p: kg.untag_inames(k, p.loop)),
    ("move_instructions", 2, lambda k, p: kg.move_instructions(k, p.own, before=p.other)),
    ("merge_instructions", 1, lambda k, p: kg.merge_instructions(k, f"{p.own} or {p.following}")),
    ("accumulate_in_place", 2, lambda k, p: kg.accumulate_in_place(k, p.temporary)),
    ("realize_reduction", 4, lambda k, p: kg.realize_reduction(k, p.any([None, p.id]))),
    ("split_reduction_inward", 1, lambda k, p: kg.split_reduction_inward(k, p.loops[-1])),
    ("split_reduction_outward", 1, lambda k, p: kg.split_reduction_outward(k, p.loops[-1])),
    ("make_reduction_inames_unique", 1, lambda k, p: kg.make_reduction_inames_unique(k)),
    ("make_reduction", 2, lambda k, p: kg.tag_inames(
        kg.make_reduction(p.exact(), p.loop, p.own), {p.loop: p.any(["vec", "l.0", "g.0"])})),
    ("collect_common_factors_on_increment", 1, lambda k, p: kg.collect_common_factors_on_increment(
        p.exact(), p.temporary)),
    ("privatize_temporaries_with_inames", 4, lambda k, p: kg.privatize_temporaries_with_inames(k, p.loop)),
    ("unprivatize_temporaries_with_inames", 1, lambda k, p: kg.unprivatize_temporaries_with_inames(k, p.loop)),
    ("set_temporary_address_space", 5, lambda k, p: kg.set_temporary_address_space(
        k, p.temporary, p.any(["private", "local", "global"]))),
    ("alias_temporaries", 2, lambda k, p: kg.alias_temporaries(k, p.temporaries, None, p.size < 4)),
    ("share_temporaries", 1, lambda k, p: kg.share_temporaries(k, p.temporary)),
    ("overlap_tiles", 2, lambda k, p: kg.overlap_tiles(k, p.loop, [p.size], f"iname:{p.loop} or iname:{p.far}")),
    ("concatenate_arrays", 1, lambda k, p: kg.concatenate_arrays(k, p.temporaries, "joined")),
    ("add_padding", 1, lambda k, p: kg.add_padding(k, p.temporary, 0, 5)),
    ("tag_array_axes", 1, lambda k, p: kg.tag_array_axes(k, p.temporary, "N0,N1")),
    ("split_array_axis", 1, lambda k, p: kg.split_array_axis(k, p.temporary, 0, 2)),
    ("split_array_dim", 1, lambda k, p: kg.split_array_dim(k, (p.temporary, 0), 2)),
    ("set_array_axis_names", 0.5, lambda k, p: kg.set_array_axis_names(k, "x", "row,column")),
    ("inline_callable_kernel", 2, lambda k, p: kg.inline_callable_kernel(k, "turn")),
    ("rename_callable", 0.5, lambda k, p: kg.rename_callable(k, "turn", "turned")),
    ("fold_constants", 1, lambda k, p: kg.fold_constants(k)),
    ("simplify_indices", 1, lambda k, p: kg.simplify_indices(k)),
    ("preprocess_kernel", 1, lambda k, p: kg.preprocess_kernel(k)),
    ("infer_unknown_types", 1, lambda k, p: kg.infer_unknown_types(k)),
    ("replace_instruction_ids", 0.5, lambda k, p: kg.replace_instruction_ids(k, {p.id: ["renamed"]})),
    ("tag_instructions", 0.5, lambda k, p: kg.tag_instructions(k, "label", p.own)),
    ("add_nosync", 0.5, lambda k, p: kg.add_nosync(k, "any", p.own, p.other, force=True)),
    ("set_argument_order", 0.5, lambda k, p: kg.set_argument_order(k, sorted(k.arg_dict))),
    ("set_options", 3, lambda k, p: kg.set_options(
        k, stream_threshold=1, prefetch_distance=64, vector_bytes=p.any([16, 32]))),
]  # fmt: skip
# After one of these, the kernel has a new meaning, new arguments or fewer sizes.
DECLARATIONS = [
    ("double_buffer", 1, lambda k, p: kg.double_buffer(
        kg.add_prefetch(k, p.read, p.loops[-1:], temporary_name="ahead"), "ahead", p.loops[-2:][0])),
    ("redefine", 1, lambda k, p: kg.redefine(k)),
    ("add_barrier", 6, lambda k, p: kg.add_barrier(
        k, p.own, p.following, synchronization_kind=p.any(["global", "local"]), within_inames=p.loops[: p.size % 2])),
    ("add_inames_to_insn", 1, lambda k, p: kg.add_inames_to_insn(k, p.far, p.own)),
    ("remove_inames_from_insn", 1, lambda k, p: kg.remove_inames_from_insn(k, frozenset([p.loop]), p.own)),
    ("map_instructions", 1, lambda k, p: kg.map_instructions(k, p.own, _with_true_predicate)),
    ("make_atomic", 2, lambda k, p: kg.tag_inames(kg.make_atomic(k, p.own), {p.loop: p.any(["g.0", "simd"])})),
    ("add_dependency", 1, lambda k, p: kg.add_dependency(k, p.own, p.other)),
    ("set_instruction_priority", 1, lambda k, p: kg.set_instruction_priority(k, p.own, 3)),
    ("remove_instructions", 1, lambda k, p: kg.remove_instructions(k, {p.id})),
    ("assume", 2, lambda k, p: kg.assume(k, p.any(["n >= 1", "n mod 7 = 0", "n mod 2 = 1", "n <= 50"]))),
    ("fix_parameters", 2, lambda k, p: kg.fix_parameters(k, n=USUAL_SIZE)),
    ("to_batched", 1, lambda k, p: kg.to_batched(k, 2, sorted({*"abpqx"} & {*k.arg_dict}), sequential=p.size < 4)),
    ("fuse_kernels", 0.5, lambda k, p: kg.fuse_kernels(
        [k, kg.make_kernel(f"{{[{p.loops[0]}]: 0<={p.loops[0]}<n}}", f"<>also = y[{p.loops[0]}]")])),
    ("rename_argument", 0.5, lambda k, p: kg.rename_argument(k, p.any("ax"), "z")),
    ("remove_unused_arguments", 0.5, lambda k, p: kg.remove_unused_arguments(k)),
    ("split_array_dim", 1, lambda k, p: kg.split_array_dim(k, (p.any("axpy"), 0), 2)),
]  # fmt: skip


def _phases(knl):
    """A written barrier ends a phase of the parallel loops around it, so those are part of the meaning."""
    return [
        (barrier.id, barrier.origin, loop)
        for barrier in knl.instructions
        if barrier.is_barrier
        for loop in barrier.loops
        if knl.ir.tag(loop).is_parallel and loop not in variables(barrier.expression)
    ]


def random_step(rng, knl, target, is_first=False):
    """The kernel after one more step, and whether that was a declaration; None if it did not apply."""
    # A declaration is put to the test by the transforms that follow it.
    entries = DECLARATIONS if is_first and rng.random() < 0.3 else [*TRANSFORMS, *DECLARATIONS]
    (entry,) = rng.choices(entries, [weight for _, weight, _ in entries])
    with contextlib.suppress(kg.KernelgenError):
        changed = entry[2](knl, Picks(rng, knl, target))
        is_declaration = entry in DECLARATIONS or _phases(changed) != _phases(knl)
        return (changed, is_declaration) if changed.instructions else None
