"""`kernelgen emit`, `explain` and `bench` as commands: their options and their failures."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, failure_of

PHYSICS = Path(__file__).parents[3] / "examples" / "embedded" / "physics.py"
SCALE = """import kernelgen as kg
scale = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = w*x[i]")
_draft = kg.split_iname(scale, "i", 2)
shift = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i+1]", name="shifted")
if __name__ == "__main__":
    raise SystemExit("this must not run")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("k.py").write_text(SCALE)


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def declarations():
    return re.findall(r"^int (.*);", Path("out/k.h").read_text(), re.M)


def test_options_pick_type_and_fix():
    command("emit k.py -o out --dtype x,w=float32,shifted.x=int8")
    assert declarations() == [
        "scale(int64_t n, float w, const float *x, float *y)",
        "shifted(int64_t n, const int8_t *x, int8_t *y)",
    ]
    command("emit k.py -o out -k scale --dtype x=float32 --fix n=8 --fix w=0.5")
    assert declarations() == ["scale(const float *x, float *y)"]
    assert sorted(contents()) == ["k.c", "k.h"]


def test_the_cpu_sets_the_vectors_and_the_flags(capsys):
    for cpu, vector in (("haswell", "f32x8"), ("x86-64-v4", "f32x16"), ("neoverse-n1", "f32x4")):
        command(f"emit k.py -o out -k shift --dtype x=float32 --auto --cpu {cpu}")
        command(f"flags --cpu {cpu}")
        code, flags = Path("out/k.c").read_text(), capsys.readouterr().out.strip()
        assert set(re.findall(r"f32x\d+", code)) == {vector}
        assert flags in code
        assert f"={cpu}" in flags
    assert "Did you mean 'haswell'" in failure_of("emit k.py --cpu haswel")


@pytest.mark.parametrize("language", ["c", "cuda"])
def test_the_same_bytes_on_every_run(language):
    for seed in "12":
        words = ["emit", PHYSICS, "--auto", "--fortran", "--target", language, "-o", seed]
        environment = os.environ | {"PYTHONHASHSEED": seed, "KERNELGEN_NO_CACHE": "1"}
        subprocess.run([sys.executable, "-m", "kernelgen", *words], env=environment, check=True)
    assert contents("1") == contents("2")
    lines = b"".join(contents("1").values()).decode().splitlines()
    assert [line for line in lines if len(line) > 120 or str(PHYSICS.parent) in line] == []


def test_check_fails_when_the_files_are_stale():
    words = "emit k.py -o out -k shift --dtype x=float32"
    assert "out/k.c: error: it is missing" in failure_of(f"{words} --check")
    assert not Path("out").exists()
    command(words)
    command(f"{words} --check")
    before = contents()
    Path("k.py").write_text(SCALE.replace("x[i+1]", "2*x[i+1]"))
    assert failure_of(f"{words} --check") == "out/k.c: error: it is stale"
    assert contents() == before


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("x = (", "k.py:7: error: SyntaxError"),
        ("def f():\n    return 1/0\nf()", "k.py:8: error: ZeroDivisionError"),
        ("bad = kg.split_iname(scale, 'q', 2)", "k.py:7: error: kernel 'loopy_kernel': unknown loop 'q'"),
        (
            "\nbad = kg.reverse(kg.make_kernel('{[i]: 0<=i<n}', 'x[i+1] = x[i]'), 'i')",
            "k.py:8: error: in 'bad': reverse",
        ),
        ("bad = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = z[i]')", "k.py:7: error: in 'bad': "),
        ("again = kg.split_iname(shift, 'i', 2)", "k.py:7: error: in 'again': 'shift' is named 'shifted' too"),
        ("@kg.jit('void(float64[:])')\ndef bad(a):\n    a[0] = {}", "k.py:8: error: in 'bad': "),
        ("@kg.jit('(float64[:],)')\ndef bad(a):\n    return a[::2]", "only numbers and whole arrays"),
        ("write = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = i')", "the C library has a function 'write'"),
        ("@kg.jit('float32[:](float64[:])')\ndef bad(a):\n    return 2*a", "says float32[:], but it returns"),
        ("double = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = i')", "cannot be the name of a function in C"),
    ],
)
def test_a_failure_names_its_line_and_leaves_the_files(more, said):
    command(words := "emit k.py -o out --dtype x,w=float32")
    before = contents()
    Path("k.py").write_text(SCALE + more)
    assert said in failure_of(words)
    assert contents() == before


def test_a_failure_between_two_files_puts_the_first_back(monkeypatch):
    command("emit k.py -o out --dtype x,w=float32")
    before, replace = contents(), os.replace

    def replace_but_the_header(source, target):
        if str(source).endswith(".h"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_but_the_header)
    assert "No space left" in failure_of("emit k.py -o out --dtype x,w=float64")
    assert contents() == before


def test_mistaken_options():
    assert "unknown kernel 'scal'. Did you mean 'scale'" in failure_of("emit k.py -k scal")
    assert "unknown variable 'xx'" in failure_of("emit k.py --dtype xx=float32")
    assert "int8, which cannot hold 300" in failure_of("emit k.py -k scale --dtype x,w=int8 --fix w=300")
    assert "no array has the shape (-1,)" in failure_of(f"emit {PHYSICS} -k relax --size x_size0=-1")
    assert "with --dtype" in failure_of("emit k.py")
    assert "nowhere.py: error: No such file" in failure_of("emit nowhere.py")
    Path("k.h").write_text("/* mine */\n")
    assert "k.h:1: error: kernelgen did not make this file" in failure_of("emit k.py --dtype x,w=float32")
    assert sorted(path.name for path in Path().iterdir()) == ["k.h", "k.py"]


def test_a_file_as_an_editor_on_windows_saves_it():
    command("emit k.py -o out --dtype x,w=float32")
    Path("k.py").write_text(SCALE.replace("    ", "\t"), encoding="utf-8-sig", newline="\r\n")
    command("emit k.py -o out --dtype x,w=float32 --check")


def test_explain(capsys):
    command(f"explain {PHYSICS} --auto")
    printed = capsys.readouterr().out
    assert re.findall(r"^kernel (\w+), for target c", printed, re.M) == ["heat", "norm", "relax"]
    assert "[g.0: threads]" in printed


def test_bench(capsys):
    command("bench k.py -k scale --dtype x,w=float32 --size n=100000 --auto")
    printed = capsys.readouterr().out
    milliseconds, operations, moved = map(float, re.search(r"^scale +(\S+) +(\S+) +(\S+)", printed, re.M).groups())
    # The rates are the counts over the time, whatever that is: one product and eight bytes for each element.
    assert (operations, moved) == pytest.approx((0.1 / milliseconds, 0.8 / milliseconds), rel=0.1, abs=0.01)
    assert "GFLOP/s in float32" in printed
    assert Path("k-roofline.png").read_bytes().startswith(b"\x89PNG")


def test_bench_needs_real_data_for_indices(capsys):
    gather = "gather = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = x[k[i]]')\n"
    Path("k.py").write_text(SCALE + gather + "def data():\n    return {'x': [1.0, 2.0], 'k': [1, 0, 1]}\n")
    assert "Use --args" in failure_of("bench k.py -k gather")
    command("bench k.py -k gather --args data --no-plot")
    assert "cannot be counted" in capsys.readouterr().out


def test_a_jitted_functions_parameters_keep_numbered_names(tmp_path):
    function = "@kg.jit('float64(float64, float64, float64)')\ndef f(x_1, x, x_2):\n    return x_1 - x / x_2\n"
    (tmp_path / "k.py").write_text(f"import kernelgen as kg\n{function}")
    command(f"emit {tmp_path}/k.py -o {tmp_path}")
    assert "(double x_1, double x, double x_2, " in (tmp_path / "k.h").read_text()
