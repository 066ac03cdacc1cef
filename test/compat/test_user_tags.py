"""User tags stay on kernels, loops, variables and instructions, and change no code."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from kernelgen.kernel.data import ConcurrentTag, GroupInameTag, LocalInameTag
from kernelgen.match import ObjTagged
from pytools.tag import NonUniqueTagError, Tag, UniqueTag
from support import error_of, run_python

import kernelgen as lp


@dataclass(frozen=True)
class Label(Tag):
    # An enum's member stands for its `value`. A tag object must not.
    value: str


@dataclass(frozen=True)
class Axis(UniqueTag):
    number: int


def labelled(label=Label):
    data = [
        *(lp.GlobalArg(name, np.float64, "n,n", tags=label(name)) for name in "aby"),
        lp.ValueArg("n", tags=[label("n")]),
        lp.TemporaryVariable("t", tags=frozenset({label("t")})),
    ]
    instructions = [
        "t = 2*a[i,j] {id=first}",
        lp.Assignment("y[i,j]", "t + sum(k, b[i,k])", id="last", tags={label("last"), "text"}),
    ]
    knl = lp.make_kernel("{[i,j,k]: 0<=i,j,k<n}", instructions, data, tags=label("kernel"))
    return lp.tag_inames(knl, {loop: label(loop) for loop in "ijk"})


def labels(knl):
    """Map the name of all that has a `Label` to its text."""
    owners = {"kernel": knl, **knl.inames, **knl.arg_dict, **knl.temporary_variables, "last": knl.id_to_insn["last"]}
    return {name: tag.value for name, owner in owners.items() for tag in owner.tags_of_type(Label)}


def assert_computes(knl):
    for n in (0, 1, 5):
        a, b = np.random.default_rng(n).random((2, n, n))
        np.testing.assert_allclose(lp.compile(knl)(a=a, b=b), 2 * a + b.sum(1, keepdims=True))


ALL = {name: name for name in ("kernel", "last", *"ijkabynt")}
OTHER = "{[q]: 0<=q<n}", "z[q] = 1"


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        (lambda knl: pickle.loads(pickle.dumps(knl)), {}),
        (lambda knl: pickle.loads(pickle.dumps(lp.compile(knl))).kernel, {}),
        (lambda knl: lp.split_iname(knl, "i", 4, inner_tag=Label("new")), {"i": None, "i_inner": "new"}),
        (lambda knl: lp.rename_iname(knl, "k", "z"), {"k": None, "z": "k"}),
        (lambda knl: lp.rename_iname(knl, "k", "z", preserve_tags=False), {"k": None}),
        (lambda knl: lp.rename_argument(knl, "a", "z"), {"a": None, "z": "a"}),
        (lambda knl: lp.add_prefetch(knl, "b", "k", default_tag=Label("new")), {"b_dim_1": "new"}),
        (lambda knl: lp.reverse(knl, "j"), {}),
        (lambda knl: lp.redefine(lp.realize_reduction(knl)), {}),
        (lambda knl: lp.to_batched(knl, 3, "a,y"), {}),
        (lambda knl: lp.split_array_axis(knl, "a", 0, 2), {}),
        (lambda knl: lp.fix_parameters(knl, n=3), {"n": None}),
        (lambda knl: lp.map_instructions(knl, "id:last", lambda i: i.copy(expression="t + sum(k, b[k,i])")), {}),
        (lambda knl: lp.fuse_kernels([lp.make_kernel(*OTHER), knl]), {}),
        (lambda knl: lp.untag_inames(knl, "i,j", Label), {"i": None, "j": None}),
        (lambda knl: knl.without_tags(Label("kernel")), {"kernel": None}),
        (lambda knl: knl.copy(inames={"i": knl.inames["i"].without_tags(Label("i"))}), {"i": None}),
        (lambda knl: knl.copy(args=[arg.without_tags(Label("a"), False) for arg in knl.args]), {"a": None}),
    ],
)
def test_tags_stay(step, changes):
    assert labels(step(labelled())) == {name: text for name, text in (ALL | changes).items() if text}


def test_an_inlined_kernel_keeps_its_loops_tags():
    callee = lp.tag_inames(lp.make_function("{[j]: 0<=j<4}", "y[j] = 2*x[j]", name="twice"), {"j": Label("j")})
    caller = lp.make_kernel("{:}", "b[:] = twice(a[:])", [lp.GlobalArg("a,b", float, 4)])
    inlined = lp.inline_callable_kernel(lp.merge([caller, callee]), "twice")
    assert [iname.tags for iname in inlined.inames.values()] == [{Label("j")}]


def test_a_fused_loop_keeps_its_own_unique_tag():
    knl = lp.make_kernel("{[i,j]: 0<=i,j<n}", "b[i] = 1; c[j] = 2")
    knl = lp.tag_inames(knl, {"i": Axis(0), "j": [Axis(1), Label("j")]})
    assert lp.rename_iname(knl, "j", "i", existing_ok=True).iname_tags("i") == {Axis(0), Label("j")}
    assert lp.rename_inames_in_batch(knl, {"both": ["i", "j"]}).iname_tags("both") == {Axis(0), Label("j")}


def test_queries_on_loops():
    knl = lp.tag_inames(labelled(), {"i": ["g.0", Axis(0)]})
    assert knl.iname_tags("i") == knl.inames["i"].tags == {Label("i"), Axis(0), GroupInameTag(0)}
    assert knl.iname_tags_of_type("i", (Axis, LocalInameTag)) == {Axis(0)}
    assert [tag.axis for tag in knl.iname_tags_of_type("i", ConcurrentTag)] == [0]
    assert lp.untag_inames(knl, "i", GroupInameTag).iname_tags("i") == {Label("i"), Axis(0)}
    assert "at least 1" in error_of(knl.iname_tags_of_type, "j", Axis, min_num=1)
    assert "unknown loop 'z'" in error_of(knl.iname_tags, "z")
    assert_computes(knl)


def test_matches_tell_text_from_objects():
    knl = lp.tag_instructions(labelled(), Axis(1), "id:first")
    found = [[i.id for i in lp.find_instructions(knl, match)] for match in (ObjTagged(Axis(1)), ObjTagged(Axis(2)))]
    assert found == [["first"], []]
    assert [i.id for i in lp.find_instructions(knl, "tag:*")] == ["last"]


def test_bad_tags():
    knl = labelled()
    with pytest.raises(NonUniqueTagError):
        lp.tag_inames(lp.tag_inames(knl, {"i": Axis(0)}), {"i": Axis(1)})
    with pytest.raises(NonUniqueTagError):
        knl.tagged(Axis(0)).tagged(Axis(1))
    assert "and not a class" in error_of(knl.tagged, Axis)
    assert "and not a class" in error_of(lp.tag_inames, knl, {"i": Axis})
    assert "only one way" in error_of(lp.tag_inames, knl, {"i": ["g.0", "unr"]})
    assert "no tag Axis(number=0)" in error_of(knl.args[0].without_tags, Axis(0))


def test_tags_count_for_equality_and_not_for_code():
    knl = labelled()
    assert knl == labelled() != knl.tagged(Axis(0))
    assert knl != lp.tag_inames(knl, {"i": Axis(0)})
    assert knl.ir.fingerprint() == lp.tag_inames(knl.tagged(Axis(0)), {"i": Axis(0)}).ir.fingerprint()


def test_tags_that_cannot_be_pickled(target):
    @dataclass(frozen=True)
    class Local(Tag):
        value: str

    a = np.arange(9.0).reshape(3, 3)
    np.testing.assert_allclose(lp.compile(labelled(Local), target)(a=a, b=a), 2 * a + a.sum(1, keepdims=True))


def test_a_process_without_the_class_uses_the_cached_code():
    script = """
    import numpy as np
    from pytools.tag import Tag
    class NAME(Tag): pass
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 7*a[i]", [kg.GlobalArg("a", tags=NAME()), ...])
    function = kg.compile(knl)
    print(function(a=np.arange(2)), *function.kernel.arg_dict["a"].tags)
    """
    for name in ("One", "Other"):
        assert run_python(script.replace("NAME", name)).strip() == f"[0 7] {name}()"


def test_an_automatic_schedule_keeps_them():
    scheduled = lp.auto_schedule(labelled(), sizes={"n": 500})
    assert scheduled.tags == {Label("kernel")}
    assert [arg.tags for arg in scheduled.args] == [{Label(name)} for name in "abyn"]
    assert_computes(scheduled)
