"""What only loopy programs use. test/compat/loopy_programs has whole programs."""

import numpy as np
import pytest
from support import error_of, run_python

import kernelgen as lp

LINE = "{[i]: 0<=i<n}"


def typed(text):
    return lp.add_dtypes(lp.make_kernel(LINE, text, [lp.GlobalArg("a,y", shape="n"), ...]), {"a,y": np.float32})


def test_imports_from_submodules():
    script = """
    from kernelgen.version import LOOPY_USE_LANGUAGE_VERSION_2018_2
    from kernelgen.diagnostic import LoopyError, LoopyWarning
    from kernelgen.kernel.data import GlobalArg
    from kernelgen.match import Id, Not, Writes
    import sys
    knl = kg.make_kernel("{:}", "a = 1 {id=one}; b = 2 {id=two}")
    print([i.id for i in kg.find_instructions(knl, Not(Writes("a")) & Id("*"))], "pyopencl" in sys.modules)
    """
    assert run_python(script).strip() == "['two'] False"


@pytest.mark.parametrize("name", ["ISPCTarget", "ImageArg", "diff_kernel"])
def test_what_is_not_supported_says_so(name):
    assert f"{name} is not supported" in error_of(getattr(lp, name))


def test_options_that_would_show_are_not_ignored():
    assert "not supported" in error_of(lp.set_options, typed("y[i] = a[i]"), edit_code=True)
    assert "not supported" in error_of(lp.CTarget, fortran_abi=True)
    assert not hasattr(lp, "split_inames")


@pytest.mark.parametrize(
    "wrong", ["y[i] = a[i]*1.001", "y[i] = a[n-1-i]", "y[i] = a[i] {if=i < n - 1}", "y[i] = a[i]; a[i] = 0"]
)
def test_auto_test_notices(wrong):
    tested = lp.make_kernel(LINE, wrong, [lp.GlobalArg("a,y", np.float32, "n"), ...], seq_dependencies=True)
    with pytest.raises(lp.diagnostic.AutomaticTestFailure, match="differs from the reference"):
        lp.auto_test_vs_ref(typed("y[i] = a[i]"), None, tested, parameters={"n": 50}, quiet=True)


def test_auto_test_prints_code_and_rates(capsys):
    knl = typed("y[i] = w*a[i]")
    lp.auto_test_vs_ref(knl, None, lp.split_iname(knl, "i", 4), [1.0], ["things"], {"n": 50, "w": 2.0})
    printed = capsys.readouterr().out
    assert "i_outer" in printed
    assert "things/s" in printed


def test_a_call_without_a_queue_runs_as_c():
    event, (y,) = typed("y[i] = 2*a[i]")(a=[1, 2])
    assert (event, y.tolist()) == (None, [2, 4])
    assert "only a queue goes by position" in error_of(typed("y[i] = a[i]"), np.zeros(2))


def test_text_in_a_graph_stays_text():
    code = lp.CInstruction("i", 'y[i] = sizeof "a\\"b";', assignees="y[i]")
    graph = lp.get_dot_dependency_graph(lp.make_kernel(LINE, [code]))
    assert graph.replace("\\\\", "").replace('\\"', "").count('"') == 8
