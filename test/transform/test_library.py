"""The transforms beyond the core, each where it keeps the result and where it would not."""

import numpy as np
import pytest
from support import assert_keeps_meaning, assert_refused, assert_same, error_of, random, run

import kernelgen as kg

LINE = "{[i]: 0<=i<n}"


def calls(*names):
    return [{name: random(n, seed=k) for k, name in enumerate(names)} for n in (1, 2, 13)]


def refusal(function, *args, **kwargs):
    with pytest.raises(kg.IllegalTransformError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("fixed", [{}, {"n": 13}])
def test_chunks_keep_a_recurrence_in_order(compiled_target, fixed):
    knl = kg.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + a[i]", fixed_parameters=fixed)
    assert_keeps_meaning(knl, kg.chunk_iname(knl, "i", 5), compiled_target, *calls("a")[-1 if fixed else 0 :])
    assert_refused(kg.chunk_iname(knl, "i", 5, outer_tag="g.0"))
    assert_refused(kg.reverse(kg.chunk_iname(knl, "i", 5), "i_outer"))


def test_chunks_in_parallel(compiled_target):
    knl = kg.make_kernel("{[i,k]: 0<=i,k<n}", "<>t = 2*a[i]; b[i] += t; s = sum(k, a[k])")
    chunked = kg.chunk_iname(kg.chunk_iname(knl, "i", 4, outer_tag="g.0"), "k", 3, outer_tag="l.0")
    assert_keeps_meaning(knl, chunked, compiled_target, {"a": random(0), "b": random(0)}, *calls("a", "b"))


def test_joined_loops(compiled_target):
    knl = kg.make_kernel("{[i,j,k]: 1<=i<n and -1<=j<=k<3}", "a[i,j+1] += a[i-1,k+1]")
    assert_keeps_meaning(knl, kg.join_inames(knl, "i,j,k"), compiled_target, {"a": random(5, 4)})
    assert "constant bounds" in error_of(kg.join_inames, knl, "j,i")
    assert_refused(kg.join_inames(kg.fix_parameters(knl, n=5), "j,i"))


def test_an_affine_map_must_be_one_to_one():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "a[i,j] = i")
    assert "same image" in refusal(kg.affine_map_inames, knl, "i,j", "s", "s = i + j")


def test_fusion_candidates_pass_the_check():
    knl = kg.make_kernel("{[i,j,k,l]: 0<=i,j,k,l<n}", "p[i] = a[i]; q[j] = p[n-1-j]; r[k] = q[k] + a[k]; s[l] = a[l]")
    batches = kg.get_kennedy_unweighted_fusion_candidates(knl, "i,j,k,l")
    assert sorted(map(sorted, batches.values())) == [["i", "l"], ["j", "k"]]
    assert_keeps_meaning(knl, kg.rename_inames_in_batch(knl, batches), "c", *calls("a"))


@pytest.mark.parametrize("split", [kg.split_reduction_inward, kg.split_reduction_outward])
def test_nested_reductions(compiled_target, split):
    knl = kg.make_kernel(LINE, "s = max(i, a[i])")
    assert_keeps_meaning(
        knl, split(kg.split_iname(knl, "i", 4, inner_tag="l.0"), "i_inner"), compiled_target, *calls("a")
    )


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("<>t = a[i]; a[i] = 0; out[i] = t", "has overwritten since t was assigned"),
        ("<>t[i] = a[i]; a[k] = 0; out[j] = t[j]", "has overwritten"),
        ("for i\n <>t = a[i]\nend\nout[0] = t", "only the last iteration"),
        ("for i\n <>t = a[i]\n t = t + 1\n out[i] = t\nend", "has overwritten"),
        ("for i\n <>t = 0\n t = a[i] {if=a[i] > 0}\n out[i] = t\nend", "may not have run"),
        ("t[i] = a[i]; out[j] = t[j+1]", "may not have run"),
    ],
)
def test_an_assignment_that_cannot_become_a_rule(text, phrase):
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", text, [kg.GlobalArg("a", float), ...], seq_dependencies=True)
    assert phrase in refusal(kg.assignment_to_subst, knl, "t")


def test_a_rule_keeps_the_rounding_of_its_temporary(compiled_target):
    text = "<int32>t[i] = 10*a[i] + sum(k, b[k]); out[j] = t[j] - t[n-1-j]"
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", text)
    ruled = kg.assignment_to_subst(kg.split_iname(knl, "j", 4, outer_tag="g.0"), "t")
    assert not ruled.temporary_variables
    assert_keeps_meaning(knl, ruled, compiled_target, *calls("a", "b"))


def test_each_read_gets_the_assignment_that_it_saw():
    text = "for i\n <>t = a[i]\n p[i] = t\n t = 2*a[i]\n q[i] = t\nend"
    knl = kg.make_kernel(LINE, text, seq_dependencies=True)
    assert "dtype must be known" in error_of(kg.assignment_to_subst, knl, "t")
    assert_keeps_meaning(knl, kg.assignment_to_subst(kg.add_dtypes(knl, {"a": float}), "t"), "c", *calls("a"))


def test_aliased_temporaries_take_turns_or_are_refused(compiled_target):
    domain, fills = "{[i,j,k,l]: 0<=i,j,k,l<n}", "<>s[i] = a[i]; <>t[j] = 2*a[j]; "
    apart = kg.make_kernel(domain, fills + "p[k] = s[n-1-k]; q[l] = t[n-1-l]")
    assert_keeps_meaning(apart, kg.alias_temporaries(apart, "s,t"), compiled_target, *calls("a"))
    together = kg.make_kernel(domain, fills + "p[k] = s[n-1-k] + t[k]")
    assert_refused(kg.alias_temporaries(together, "s,t"), "alias_temporaries", "alive at once")


def test_unprivatize():
    knl = kg.make_kernel("{[i]: 1<=i<n}", "<>t[i] = a[i]; b[i] = t[i]")
    assert kg.unprivatize_temporaries_with_inames(knl, "i").temporary_variables["t"].shape == ()
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "<>t[i] = a[i]; b[j] = t[j]")
    assert "outlive" in refusal(kg.unprivatize_temporaries_with_inames, knl, "i")


def test_layouts_of_temporaries_and_copies(compiled_target):
    knl = kg.make_kernel(
        "{[i,j,k,c]: 0<=i,j,k<7 and 0<=c<3}", "<>s[i,c] = a[i]*c; <>t[j,c] = -a[j] {dup=c}; b[k] = s[6-k,2]*t[k,1]"
    )
    knl = kg.add_dtypes(knl, {"a": float})
    changed = kg.concatenate_arrays(kg.add_prefetch(knl, "a", "i", within="writes:s"), "s,t", "both")
    changed = kg.split_array_axis(kg.add_padding(changed, "both", 0, 4), "both,a_fetch", 0, 3, order="F")
    assert_keeps_meaning(knl, changed, compiled_target, {"a": random(7)})


def test_padding_shows_in_emitted_code():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<5}", "a[i,j] = 0", [kg.GlobalArg("a", float, "n,5"), ...])
    assert "a[8*i + j]" in kg.emit(kg.add_padding(knl, "a", 0, 8)).code


def test_batches(compiled_target):
    knl = kg.make_kernel(LINE, "<>t = w*a[i]; y[i] = t + b[i]")
    knl = kg.add_prefetch(kg.split_iname(knl, "i", 4, inner_tag="l.0"), "a", "i_inner", default_tag="l.auto")
    batched = kg.tag_inames(kg.to_batched(knl, "count", "a,w,y"), "ibatch:g.0")
    a, w, b = random(3, 9), random(3), random(9)
    assert_same(run(batched, compiled_target, a=a, w=w, b=b), w[:, None] * a + b)
    assert_refused(kg.tag_inames(kg.to_batched(knl, 3, "a"), "ibatch:g.0"))


def test_renamed_and_merged_arguments():
    knl = kg.split_iname(kg.make_kernel("{[i]: 0<=i<n and i<m}", "y[i] = a[i] + b[i]", assumptions="m >= 2"), "i", 2)
    knl = kg.rename_argument(kg.rename_argument(knl, "b", "a", existing_ok=True), "m", "n", existing_ok=True)
    knl = kg.set_argument_order(kg.rename_argument(knl, "n", "size"), "y,size,a")
    assert kg.compile(knl)(None, 3, [1, 2, 3]).tolist() == [2, 4, 6]
    assert "size >= 2" in error_of(run, knl, a=[1], size=1)


@pytest.mark.parametrize(("old", "new"), [("b", "a"), ("a", "b")])
def test_merged_arguments_lose_their_declared_independence(old, new):
    knl = kg.assume_independent(kg.make_kernel(LINE, "a[ix[i]] = b[ix[i] + 1]"), "i", "a")
    kg.check(kg.reverse(kg.rename_argument(knl, old, "z"), "i"))
    assert "assume_independent" in error_of(
        kg.check, kg.reverse(kg.rename_argument(knl, old, new, existing_ok=True), "i")
    )


def test_a_dependency_added_after_transforms_changes_the_meaning(target):
    knl = kg.make_kernel(LINE, "a[i] = a[i] + b[i] {id=shift}; a[i] = 3*a[i] {id=scale}")
    knl = kg.add_prefetch(kg.split_iname(knl, "i", 4), "b", "i_inner")
    assert_same(run(kg.add_dependency(knl, "id:shift", "scale"), target, a=random(9), b=np.ones(9)), 3 * random(9) + 1)
    assert "cycle" in error_of(kg.add_dependency, kg.add_dependency(knl, "shift", "scale"), "scale", "shift")


def test_a_write_to_a_buffer_is_removed_only_if_others_write_its_elements():
    text = "a[2*i] += 1 {id=even}; a[2*i+1] += 2 {id=odd, dep=even}; a[2*i] *= 3 {id=again, dep=odd}"
    knl = kg.buffer_array(kg.make_kernel("{[i]: 0<=i<3}", text), "a", "i", default_tag=None)
    assert "before buffer_array" in error_of(kg.remove_instructions, knl, "id:odd")
    assert_same(run(kg.remove_instructions(knl, "id:again"), "c", a=np.zeros(6)), np.tile([1.0, 2.0], 3))


def test_a_removed_instruction_takes_its_parts_and_copies_along(target):
    knl = kg.make_kernel("{[i,k]: 0<=i,k<n}", "p[i] = sum(k, a[k]) {id=gone}; q[i] = b[i]")
    knl = kg.realize_reduction(kg.add_prefetch(knl, "a", "k"))
    assert "cannot be removed alone" in error_of(kg.remove_instructions, knl, "writes:a_fetch")
    assert_same(run(kg.remove_unused_arguments(kg.remove_instructions(knl, "id:gone")), target, b=random(3)), random(3))


def test_an_instruction_is_repeated_only_if_that_cannot_show():
    knl = kg.make_kernel(LINE, "s = s + 1 {id=count}; <>t = a[0] {id=load, dep=*}; a[i] = t + 1")
    assert "s changes in the loop" in refusal(kg.add_inames_to_insn, knl, "i", "id:count")
    assert "a changes in the loop" in refusal(kg.add_inames_to_insn, knl, "i", "id:load")


def test_simplifications():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<4}", "y[(4*i + j)//4, (4*i + j) % 4] = (m + 1)*a[i] + 1e20 - 1e20")
    simple = kg.fold_constants(kg.simplify_indices(kg.fix_parameters(knl, m=2)))
    assert str(simple.instructions[0]) == "y[i,j] = 3*a[i] + 1e+20 - 1e+20"


def test_common_factors_move_only_under_fastmath():
    text = "for i\n <>t[i] = 0\n t[i] = t[i] + w[i]*a[k] - 2*w[i]\n y[i] = t[i]\nend"
    knl = kg.add_dtypes(kg.make_kernel("{[i,k]: 0<=i,k<n}", text, seq_dependencies=True), {"a,w": float})
    assert kg.collect_common_factors_on_increment(knl, "t", [0]).instructions == knl.instructions
    collected = kg.collect_common_factors_on_increment(kg.set_options(knl, fastmath=True), "t", [0])
    assert list(map(str, collected.instructions))[1:] == ["t[i] = t[i] + a[k] - 2", "y[i] = w[i]*t[i]"]
    assert_keeps_meaning(knl, collected, "c", *calls("a", "w"))


def test_a_prefetch_after_a_split_after_a_fusion(compiled_target):
    make, use = kg.make_kernel(LINE, "<>t = 2*a[i]; b[i] = t"), kg.make_kernel(LINE, "<>t = b[i]; c[i] = t + a[i]")
    knl = kg.split_iname(
        kg.fuse_kernels([use, make], data_flow=[("b", 1, 0)]), "i", 4, outer_tag="g.0", inner_tag="l.0"
    )
    knl = kg.add_prefetch(knl, "a", "i_inner", default_tag="l.auto")
    assert_same(run(knl, compiled_target, a=random(13)).c, 3 * random(13))
    assert kg.explain(knl).count("for i_outer") == 1


def test_a_fusion_that_would_change_the_result():
    make, use = kg.make_kernel(LINE, "b[i] = a[i]"), kg.make_kernel(LINE, "c[i] = b[n-1-i]")
    assert_refused(kg.fuse_kernels([make, use]), "fuse_kernels")
    assert "disagree" in error_of(kg.fuse_kernels, [make, kg.make_kernel(LINE, "c[i] = b[i,i]")])


def test_rules_by_tag_and_by_caller():
    knl = kg.make_kernel(LINE, "f(k) := 2*a[k]\ng(k) := f(k) + 1\ny[i] = f$here(i) + f(i)*g(i)")
    tagged = kg.precompute(knl, "f$here", "i")
    assert str(tagged.instructions[-1]) == "y[i] = f_0[i] + f(i)*g(i)"
    called = kg.precompute(knl, "f", "i", within="f < g")
    assert "g(k) := f_0[k] + 1" in str(called)
    assert "f$here(i) + f(i)*g(i)" in str(called)
    for transformed in (tagged, called):
        assert_keeps_meaning(knl, transformed, "c", *calls("a"))


def test_einsum():
    a, b = random(2, 3, 4), random(4, 3)
    assert_same(run(kg.make_einsum("bij,ji->bi", ["a", "b2"]), a=a, b2=b), np.einsum("bij,ji->bi", a, b))
    assert "must stand once" in error_of(kg.make_einsum, "ij->k", ["a"])


def test_an_index_from_data_takes_the_type_of_the_loop_in_a_rule():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<3}", "<>t[i] = 100*i; y[j] = t[at[j]]")
    assert_keeps_meaning(knl, kg.assignment_to_subst(knl, "t"), "c", {"at": np.array([2, 1, 0], np.int8)})


@pytest.mark.parametrize("text", ["<float64>t[i] = a[i]; t[j] = -a[j]", "t[i] = a[i]"])
def test_an_index_from_data_may_ask_for_what_another_assignment_or_the_caller_left(text):
    args = [kg.GlobalArg("a" if "<" in text else "a,t", float, shape=8), ...]
    knl = kg.make_kernel("{[i,j,k]: 0<=i,k<4 and 4<=j<8}", f"{text}; y[k] = t[at[k]]", args)
    assert "may not have run" in refusal(kg.assignment_to_subst, knl, "t")


def test_a_new_rule_takes_in_the_rules_that_name_its_loops():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "f(x) := a[x] + b[i]\n<>t[i] = f(i)\ny[j] = t[j]")
    fetched = kg.add_prefetch(kg.assignment_to_subst(knl, "t"), "b", "j")
    assert_keeps_meaning(knl, fetched, "c", *calls("a", "b"))


def test_a_narrow_index_does_not_wrap_in_concatenated_arrays():
    text = "<float64>s[i] = i; <float64>t[i] = -i; y[k] = s[k] + t[at[k]]"
    knl = kg.make_kernel("{[i,k]: 0<=i<200 and 0<=k<2}", text)
    assert_keeps_meaning(knl, kg.concatenate_arrays(knl, "s,t"), "c", {"at": np.array([3, 100], np.uint8)})


@pytest.mark.parametrize("update", ["t + w*p[i]*p[i]", "w*p[i] + w*p[i] + t", "t + p[i]*p[i]*w"])
def test_integers_wrap_as_before_when_factors_are_collected(update):
    knl = kg.make_kernel(LINE, f"<float64>t = 0; t = {update}; y = t", seq_dependencies=True)
    knl = kg.set_options(kg.add_dtypes(knl, {"w": float, "p": np.int8}), fastmath=True)
    collected = kg.collect_common_factors_on_increment(knl, "t")
    assert_keeps_meaning(knl, collected, "c", {"w": 2.0, "p": np.full(4, 100, np.int8)})


def test_a_reduction_is_no_common_factor():
    text = "<float64>t = 0; t = t + a[i]*sum(k, w); y = t"
    knl = kg.set_options(kg.make_kernel("{[i,k]: 0<=k<i<n}", text, seq_dependencies=True), fastmath=True)
    assert_keeps_meaning(knl, kg.collect_common_factors_on_increment(knl, "t"), "c", {"w": 3.0, "a": random(4)})


def test_what_is_known_of_one_kernel_says_nothing_of_those_fused_with_it():
    args = [kg.GlobalArg("a", float, shape="n"), ...]
    pair = [kg.make_kernel(LINE, text, args) for text in ("a[p[i]] = i", "b[i] = a[q[i]]")]
    vouched = [kg.assume_independent(knl, "i", "a") for knl in pair]
    assert_refused(kg.fuse_kernels(vouched))
    kg.check(kg.tag_inames(kg.fuse_kernels([vouched[0], kg.make_kernel(LINE, "c[i] = 0")]), "i:g.0"))
    make, use = kg.make_kernel(LINE, "a[i] = i"), kg.make_kernel(LINE, "b[i] = a[i]")
    assert_refused(kg.fuse_kernels([kg.chunk_iname(make, "i", 8), kg.chunk_iname(use, "i", 2)]))


def test_what_is_vouched_for_one_run_does_not_hold_across_batches():
    knl = kg.make_kernel(LINE, "a[p[i]] = 2*a[p[i]] + b[i]", [kg.GlobalArg("a", float, shape="n"), ...])
    knl = kg.assume_independent(knl, "i", "a")
    assert_refused(kg.prioritize_loops(kg.to_batched(knl, 2, "p"), "i,ibatch"))
    for varying in ("b", "a,p,a"):
        kg.check(kg.prioritize_loops(kg.to_batched(knl, 2, varying), "i,ibatch"))


def test_fused_kernels_keep_their_own_callees():
    programs = [
        kg.merge([kg.make_kernel("{:}", f"{name} = f(a)"), kg.make_function("{:}", f"y = {k}*x", name="f")])
        for k, name in enumerate("bc")
    ]
    assert "different functions" in error_of(kg.fuse_kernels, programs)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda knl: kg.assignment_to_subst(kg.privatize_temporaries_with_inames(knl, "i"), "t"),
        lambda knl: kg.split_array_axis(kg.privatize_temporaries_with_inames(knl, "i"), "t", 0, 2),
        lambda knl: kg.split_array_dim(knl, ["a", 0], 4),
        lambda knl: kg.fuse_kernels([knl, knl], data_flow=[("y", 0)]),
        lambda knl: kg.fuse_kernels([knl, knl], suffixes=["", " x"]),
        lambda knl: kg.affine_map_inames(knl, "i", "j", None),
        lambda knl: kg.to_batched(knl, 2, "a", "a b"),
        lambda knl: knl.with_kernel(3),
        lambda knl: kg.rename_argument(kg.rename_iname(knl, "i", "j"), "y", "i"),
    ],
)
def test_mistakes_get_an_error_of_ours(mistake):
    error_of(mistake, kg.make_kernel(LINE, "<>t = a[i]; y[i] = t"))


@pytest.mark.parametrize("term", ["p[i]*p[i]*w", "w*p[i]", "n*2*p[i]*w"])
def test_factors_of_unknown_dtypes_may_wrap(term):
    knl = kg.make_kernel(LINE, f"<float64>t = 0; t = t + {term}; y = t", seq_dependencies=True)
    knl = kg.set_options(knl, fastmath=True)
    collected = kg.collect_common_factors_on_increment(knl, "t")
    assert_keeps_meaning(knl, collected, "c", {"w": np.int8(3), "p": np.full(4, 100, np.int8)})


def test_a_prefetch_by_loops_finds_reads_through_a_rules_parameter():
    knl = kg.make_kernel("{[i,j]: 0<=i,j<n}", "f(p, q) := a[p] - 2*a[q]\ny[i,j] = f(i, j)*f(j, i) + a[j]")
    packed = kg.add_prefetch(knl, "a", "j", layout="loops")
    assert_keeps_meaning(knl, packed, "c", *calls("a"))


@pytest.mark.parametrize("value", ["i", "0.1*i"])
def test_a_rule_for_an_argument_is_not_weak(value):
    knl = kg.make_kernel(LINE, f"t[i] = {value}; y[i] = t[i]*x[i]")
    x = random(5, dtype=np.float32)
    assert_same(kg.compile(kg.assignment_to_subst(knl, "t"))(x=x), kg.compile(knl, "reference")(x=x).y)


def test_a_template_does_not_regroup_an_index_from_data():
    text = "y[i] = a[k[i] + 1 + i] - a[k[i] + i + 1]"
    knl = kg.make_kernel(LINE, text, [kg.GlobalArg("a", shape=300), ...])
    extracted = kg.extract_subst(knl, "f", "a[k[i] + i + 1]")
    assert_keeps_meaning(knl, extracted, "c", {"a": random(300), "k": np.full(2, 255, np.uint8)})
