"""`profile`, and the commands that time a file's kernels."""

import re
from pathlib import Path

import numpy as np
import pyopencl.array
import pytest
from support import error_of

import kernelgen as kg
from kernelgen.tools.cli import main
from kernelgen.tools.counts.work import Work
from kernelgen.tools.pictures import limits, roofline
from kernelgen.tools.profiling import advice, host_rows, rows, runs

LARGE = 1_500_001


@pytest.fixture(autouse=True)
def _independent_of_time(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "_measure_arithmetic", lambda *_: 1e10)
    monkeypatch.setattr(limits, "_measure_bandwidth", lambda *_: 1e10)
    monkeypatch.setattr(rows, "_LEAST_ADVISED", 0)
    monkeypatch.setattr(runs, "_MOST_RUNS", 3)
    monkeypatch.setattr(advice, "get_num_threads", lambda: 2)
    monkeypatch.chdir(tmp_path)


def texts(nest):
    return [place.text.strip() for place in nest.lines]


def sweeps(u, v, steps):
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            v[i] = 0.5 * (u[i - 1] + u[i + 1])
        for i in range(1, len(u)):
            u[i] = 0.5 * u[i - 1] + v[i]  # <b>
    return u[-1]


def test_sweeps_in_a_time_loop_have_rows_and_the_effect_of_one_call():
    function, n = kg.jit(sweeps), 200_003
    u, v = np.linspace(0, 1, n), np.zeros(n)
    plain = u.copy(), v.copy()
    report = kg.profile(function, u, v, steps=3)
    assert report.result == function(*plain, 3)
    np.testing.assert_array_equal((u, v), plain)
    first, second = report.nests
    assert texts(first) == ["for i in range(1, len(u) - 1):", "v[i] = 0.5 * (u[i - 1] + u[i + 1])"]
    assert (first.work.operations, first.work.bytes) == (3 * 2 * (n - 2), 3 * 8 * (2 * n - 2))
    assert "one iteration of i writes u[i], which another reads as u[i-1]" in second.causes
    assert not second.changes
    assert "# &lt;b&gt;" in report._repr_html_()
    assert "# <b>" in str(report)


def test_short_sweeps_share_a_timer(monkeypatch):
    monkeypatch.setattr(runs, "_SHORTEST_TIMED", 1)
    u, v = np.linspace(0, 1, 5), np.zeros(5)
    expected = sweeps(u.copy(), v.copy(), 500)
    report = kg.profile(kg.jit(sweeps), u, v, 500)
    assert report.result == expected
    assert [nest.work.operations for nest in report.nests] == [500 * (2 * 3 + 2 * 4)]


def total(a):
    s = 0.0
    for i in range(len(a)):
        s += a[i] * a[i]
    return s


def scatter(a, k, out):
    for i in range(len(a)):
        out[k[i]] = 2 * a[i]


def scatter_as_advised(a, k, out):
    for i in kg.prange(len(a), assume_independent=True):
        out[k[i]] = 2 * a[i]


def scale(a):
    for i in range(len(a)):
        a[i] *= 2


ROWS = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<m}", "y[i] = sum(k, a[i,k])")
ADVICE = {
    "fastmath=True": lambda a: (kg.jit(total), kg.jit(total, fastmath=True), a),
    "parallel=False": lambda a: (kg.jit(scale, parallel=False), kg.jit(scale), a),
    "assume_independent=True": lambda a: (kg.jit(scatter), kg.jit(scatter_as_advised), a, np.arange(LARGE), a.copy()),
    "auto_schedule": lambda a: (ROWS, kg.auto_schedule(ROWS), a[: 1001 * 1003].reshape(1001, 1003)),
}


@pytest.mark.parametrize("words", ADVICE)
def test_following_the_advice_frees_the_nest(words):
    before, after, *args = ADVICE[words](np.ones(LARGE))
    (slow,), (fast,) = (kg.profile(each, *args).nests for each in (before, after))
    (change,) = slow.changes
    assert words in change
    assert slow.causes
    assert change.startswith("for threads")
    assert (slow.threads, fast.threads) == (False, True)
    assert fast.vectors or "vectors" not in change.partition(":")[0]


@pytest.mark.parametrize("n", [0, 1, 37])
def test_a_small_call_says_that_it_started_no_threads(n):
    report = kg.profile(kg.compile(kg.auto_schedule(ROWS)), a=np.ones((n, 3)))
    np.testing.assert_array_equal(report.result, np.full(n, 3.0))
    assert sum(nest.work.operations for nest in report.nests) == 3 * n
    assert not any(nest.threads for nest in report.nests)
    assert "thread_threshold" in str(report) or not n


def test_a_host_program_runs_once_and_its_kernels_have_rows():
    @kg.jit
    def rounds(a, seen):
        for r in range(2):
            seen[str(r)] = seen.get(str(r), 0) + 1
            for i in range(len(a)):
                a[i] += 1

    a, seen = np.zeros(4_000_001), {"0": 0}
    report = kg.profile(rounds, a, seen)
    assert (seen, a.min(), a.max()) == ({"0": 1, "1": 1}, 2, 2)
    assert [nest.work.operations for nest in report.nests if nest.work.operations] == [2 * len(a)]
    assert "str is called in Python" in str(report)


def depth(n):
    return 1 + depth(n // 2) if n else 0


def mixed_work(a, out):
    kept = []
    for x in a:
        if x > 0.5:
            kept.append(x)
    for i in range(len(out)):
        out[i] = depth(i)
    return len(kept)


@pytest.mark.parametrize("n", [0, 1, 37])
def test_each_nest_of_a_host_program_has_a_row(monkeypatch, n):
    monkeypatch.setattr(host_rows, "_FEWEST_SAMPLES", 0)
    monkeypatch.setattr(host_rows, "_LEAST_SHARE", 0)
    a, out, expected = np.linspace(0, 1, n), np.zeros(n), np.zeros(n)
    report = kg.profile(kg.jit(mixed_work), a, out)
    assert report.result == mixed_work(a, expected)
    np.testing.assert_array_equal(out, expected)
    recursion, keeping, filling = report.nests
    assert "recursive function depth" in recursion.title
    assert texts(keeping) == ["for x in a:", "if x > 0.5:", "kept.append(x)"]
    assert "does not run over a range" in keeping.causes[0]
    assert not keeping.changes
    assert filling.changes == (f"for threads: write kg.prange in place of range in line {filling.lines[0].line}",)


def test_samples_go_to_the_nest_that_runs():
    @kg.jit
    def spin(flag, wait):
        seen = [0]
        for i in range(0):
            seen.append(i)
        while flag[0]:
            seen[0] += len(str(wait))
            flag[0] -= 1
        return seen[0]

    (nest,) = kg.profile(spin, np.array([2_000_000]), 7).nests
    assert texts(nest)[0] == "while flag[0]:"
    assert "is a while loop" in nest.causes[0]


def test_a_read_of_what_the_nest_has_written_moves_no_bytes():
    chain = kg.make_kernel("{[i]: 0<=i<n}", "b[i] = 2*a[i]\nc[i] = b[i] + 1", seq_dependencies=True)
    ahead = kg.make_kernel("{[i]: 0<=i<n}", "b[i] = 2*a[i]\nc[i] = b[i+1]", seq_dependencies=True)
    assert kg.profile(chain, a=np.ones(5)).nests[0].work.bytes == 3 * 5 * 8
    assert kg.profile(ahead, a=np.ones(5), b=np.ones(6)).nests[0].work.bytes == 4 * 5 * 8


def test_a_print_is_named_as_the_cause():
    (nest,) = kg.profile(kg.make_kernel("{[i]: 0<=i<n}", "print(x[i])"), x=np.ones(1)).nests
    assert "it prints" in nest.causes[0]


def test_work_that_data_decides_is_not_counted():
    @kg.jit
    def irregular(a, b):
        for i in range(len(a)):
            while a[i] > 1:
                a[i] /= 2
        for j in range(len(b)):
            if b[j] > 0:
                b[j] *= 3

    a, b = np.full(9, 8.0), np.ones(7)
    unknown, bounded = kg.profile(irregular, a, b).nests
    assert (unknown.work, bounded.work) == (Work(), Work(7, 112, is_upper_bound=True))
    assert (a[0], b[0]) == (1, 3)


def test_the_steps_of_a_while_loop_are_counted_as_it_runs():
    @kg.jit
    def halve(a, b):
        while a[0] > 1:
            for i in range(len(a)):
                a[i] /= 2
            for i in range(1, len(b)):
                b[i] += b[i - 1]

    report = kg.profile(halve, np.full(9, 8.0), np.ones(5))
    assert [nest.work.operations for nest in report.nests[-2:]] == [3 * 9, 3 * 4]


def test_an_early_exit_is_named_as_the_cause():
    @kg.jit
    def find(a):
        for i in range(len(a)):
            if a[i] > 2:
                return i
        return -1

    report = kg.profile(find, np.arange(5.0))
    assert report.result == 3
    assert "may end its loop" in report.nests[0].causes[0]


def test_errors():
    a = np.ones(3)
    with pytest.raises(IndexError):
        kg.profile(kg.jit(scatter), a, np.array([0, 7, 1]), a.copy())
    assert "@kg.jit" in error_of(kg.profile, total, a)
    assert "interpreter" in error_of(kg.profile, kg.compile(ROWS, "reference"), np.ones((2, 2)))


def test_every_target_gives_its_result_and_its_counts(target):
    if target != "reference":
        report = kg.profile(kg.compile(kg.auto_schedule(ROWS, target), target), np.ones((5, 3)))
        np.testing.assert_array_equal(report.result, np.full(5, 3.0))
        assert [nest.work for nest in report.nests] == [Work(15, 160)]


def test_each_launch_of_a_device_has_a_row_and_the_effect_of_one_call(target):
    if target in ("opencl", "cuda"):
        two = kg.make_kernel("{[i,j]: 0<=i,j<n}", "a[i] = a[i] + 1\nb[j] = 2*a[n-1-j]", seq_dependencies=True)
        compiled, a = kg.compile(kg.split_iname(two, "i", 4, outer_tag="g.0", inner_tag="l.0"), target), np.arange(7.0)
        report = kg.profile(compiled, a=a)
        np.testing.assert_array_equal((a, report.result.b), (np.arange(1, 8), 2 * np.arange(7, 0, -1)))
        first, second = report.nests
        assert (texts(first), first.threads, first.changes) == (["a[i] = a[i] + 1"], True, ())
        assert (texts(second), second.threads) == (["b[j] = 2*a[n-1-j]"], False)
        assert "auto_schedule" in second.changes[0]


def test_a_call_with_opencl_arrays_is_timed_even_if_it_could_be_replayed():
    compiled = kg.compile(kg.make_kernel("{[i]: 0<=i<n}", "a[i] = a[i] + 1"), "opencl")
    a = pyopencl.array.to_device(compiled.executable.own_queue, np.zeros(7))
    compiled(a=a)
    assert [nest.work.operations for nest in kg.profile(compiled, a=a).nests] == [7]
    assert a.get().tolist() == [2] * 7


FILE = """import kernelgen as kg
gather = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = x[k[i]]')
heat = kg.make_kernel('{[i]: 0<=i<n}', 'y[i] = 2*x[i]')
@kg.jit('void(float64[:], float64)')
def shift(a, by):
    for i in range(len(a)):
        a[i] += by
"""
FORTRAN = """subroutine twice(n, a)
  integer :: n, i
  real(8) :: a(n)
  do i = 1, n
    a(i) = 2*a(i)
  end do
end subroutine
"""


def test_profile_command(capsys):
    Path("k.py").write_text(FILE)
    main(["profile", "k.py", "--size", "n=1e3,a_size0=2**7"])
    printed = capsys.readouterr()
    assert re.search(r"heat took.*n=1000\b.*shift took.*a_size0=128.* 7 +a\[i\] \+= by", printed.out, re.S)
    assert "k.py:2: note: left out: in 'gather'" in printed.err
    Path("k.f90").write_text(FORTRAN)
    Path("inputs.py").write_text("import numpy as np\ndef data():\n    return {'n': 9, 'a': np.ones(9)}\n")
    main(["profile", "k.f90", "--args", "inputs.py:data"])
    assert re.search(r"n=9.* 4 +do i = 1, n\n +5 +a\(i\) = 2\*a\(i\)", capsys.readouterr().out, re.S)


def test_profile_of_the_loops_of_a_routine_that_is_no_kernel(capsys):
    body = "real(8) :: a(n), s\n  print *, n\n  s = 0\n  do i = 1, n\n    s = s + a(i)\n  end do\n  print *, s\n"
    Path("k.f90").write_text(f"subroutine total(n, a)\n  integer :: n, i\n  {body}end subroutine\n")
    main(["profile", "k.f90", "--fortran", "--auto", "--size", "n=1e6"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "6 do i = 1, n 7 s = s + a(i)" in printed
    assert "!$omp parallel do, with a reduction clause for s" in printed
    Path("inputs.py").write_text("import numpy as np\ndef data():\n    return {'N': 9, 'a': np.ones(9), 's': 0.0}\n")
    main(["profile", "k.f90", "--fortran", "--args", "inputs.py:data"])
    assert "n=9" in capsys.readouterr().out


def test_the_bounds_of_an_allocatable_array_are_guessed_from_its_uses(capsys):
    loop = "do j = 1, n\n  do i = -1, n\n    w(i,j) = w(i,j) + w(i,j+1)\n  end do\nend do"
    Path("k.f90").write_text(f"subroutine s(n, w)\nreal(8), allocatable :: w(:,:)\n{loop}\nend subroutine\n")
    main(["profile", "k.f90", "--fortran", "--size", "n=7"])
    assert "n=7, w_lbound1=-1, w_lbound2=1, w_size1=9, w_size2=8" in capsys.readouterr().out
    Path("inputs.py").write_text("import numpy as np\ndef data():\n    return {'n': 3, 'w': np.ones((5, 4))}\n")
    main(["profile", "k.f90", "--fortran", "--args", "inputs.py:data"])
    assert "w_lbound1=-1" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="quarter of the memory at n=10000000"):
        main(["profile", "k.f90", "--fortran", "--size", "n=1e7"])


def test_bench_goes_on_after_a_kernel_that_cannot_run(capsys):
    Path("k.py").write_text(FILE.partition("@")[0])
    main(["bench", "k.py", "--size", "n=2.5e2", "--no-plot"])
    printed = capsys.readouterr()
    assert re.search(r"^heat .* at n=250$", printed.out, re.M)
    assert "Use --args" in printed.err


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--dtype=x=float", "float32 or float64"),
        ("--dtype=x=int", "int32 or int64"),
        ("--size=n=1.5", "no whole number"),
        ("--size=n=1e30", "64 bits"),
        ("--size=n=e", "should read like"),
    ],
)
def test_unclear_values_are_refused(option, words, capsys):
    with pytest.raises(SystemExit):
        main(["emit", "k.py", option])
    assert words in capsys.readouterr().err


def test_output_that_names_a_file():
    Path("k.py").write_text(FILE)
    command = ["emit", "k.py", "-k", "heat", "--dtype", "x=double", "--fix", "n=1e2", "-o"]
    main([*command, "out/k.c"])
    assert "i < 100" in Path("out/k.c").read_text()
    with pytest.raises(SystemExit, match="takes a folder"):
        main([*command, "heat.c"])
    assert not Path("heat.c").exists()
    main([*command, "heat.c/"])
    assert Path("heat.c/k.c").is_file()


def test_the_roofline_names_sizes_clear_of_its_axes():
    points = [limits.Measurement(f"_k{k}", 1e-3, Work(10**k, 10**6), {"n": 5}) for k in (3, 9)]
    figure = roofline.draw(points, limits.MachineRates("a CPU", {"float64": 1e10}, 1e10))
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts[1:]] == ["_k3 at n=5", "_k9 at n=5"]
    assert not legend.get_window_extent().overlaps(figure.axes[0].get_tightbbox())
