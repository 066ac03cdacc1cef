"""The debug mode, assembly listings, `print` and `check_finite`."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import require_tool

import kernelgen as kg
from kernelgen.tools.cli import main

HERE = Path(__file__)
FORTRAN = """subroutine step(n, a, b)
  integer, intent(in) :: n
  real(8), intent(in) :: a(n)
  real(8), intent(out) :: b(n)
  integer :: i
  do i = n, 1, -1
    b(i) = 1 / (a(i) - 3)
  end do
end subroutine
"""


def line_of(text):
    """Return the number of the line of this file that is `text`."""
    return [line.strip() for line in HERE.read_text().splitlines()].index(text) + 1


def ratio():
    text = """
        <> gap = b[i] - 1
        y[i] = a[i] / gap
    """
    return kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<n}", text, name="ratio"), {"a,b": np.float64})


def lines_of_instructions(binary, mnemonic):
    """Return the (file, line) that the debug information gives for each instruction that matches."""
    require_tool("objdump")
    listing = subprocess.run(["objdump", "-dl", binary], capture_output=True, text=True, check=True).stdout
    found, place = set(), None
    for line in listing.splitlines():
        if match := re.match(r"(/.*):(\d+)", line):
            place = Path(match[1]), int(match[2])
        elif re.search(rf"\t{mnemonic}", line):
            found.add(place)
    return found


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Return a function that gives the one library that the debug mode has kept."""
    monkeypatch.setenv("KERNELGEN_DEBUG_DIR", str(tmp_path / 'a "folder"'))

    def library():
        (path,) = tmp_path.rglob("*.so")
        assert path.with_suffix(".c").exists()
        return path

    return library


DIVISION = r"(v?div[sp]d|fdiv)"


def test_kernel_text_maps_to_its_python_file_also_through_helpers(kept):
    knl = kg.split_iname(kg.split_iname(ratio(), "i", 64, outer_tag="g.0"), "i_inner", 4, inner_tag="vec")
    compiled, a = kg.compile(knl, debug=True), np.arange(2.0, 73.0)
    np.testing.assert_array_equal(compiled(a=a, b=a), a / (a - 1))
    own = {(HERE, line_of("<> gap = b[i] - 1")), (HERE, line_of("y[i] = a[i] / gap"))}
    assert lines_of_instructions(kept(), DIVISION) == {(HERE, line_of("y[i] = a[i] / gap"))}
    assert lines_of_instructions(kept(), r"(vmaskmov|v?subpd|fsub)") <= own


def test_text_in_no_file_gets_a_copy_and_the_environment_switches_the_mode_on(kept, monkeypatch):
    monkeypatch.setenv("KERNELGEN_DEBUG_INFO", "1")
    statement = " / ".join(["y[i] = 3", "x[i]"])
    kg.compile(kg.make_kernel("{[i]: 0<=i<n}", f"\n{statement}"))(x=np.ones(1))
    ((path, line),) = lines_of_instructions(kept(), DIVISION)
    assert path.read_text().splitlines()[line - 1] == statement


def test_a_jitted_function_has_its_lines(kept):
    @kg.jit(debug=True)
    def inverse(x):
        for i in range(len(x)):
            x[i] = 7 / x[i]

    inverse(x := np.full(3, 2.0))
    assert x.tolist() == [3.5] * 3
    assert lines_of_instructions(kept(), DIVISION) == {(HERE, line_of("x[i] = 7 / x[i]"))}
    assert f"test_debugging.py:{line_of('x[i] = 7 / x[i]')}: x[i] = 7 / x[i]" in inverse.assembly()


def test_a_host_program_has_its_lines(kept):
    @kg.jit(debug=True)
    def fraction(x, n):
        if n == 0:
            return x
        return x / fraction(x + 1, n - 1)

    assert fraction(1.0, 2) == 1.5
    assert lines_of_instructions(kept(), DIVISION) == {(HERE, line_of("return x / fraction(x + 1, n - 1)"))}
    assert ": return x / fraction(x + 1, n - 1)" in fraction.assembly()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_an_emitted_file_has_the_fortran_lines(tmp_path, compiler):
    require_tool(compiler)
    (source := tmp_path / "s.f90").write_text(FORTRAN)
    main(["emit", str(source), "--debug", "--auto", "-o", str(tmp_path / "out")])
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-O1", "-gdwarf-4", "-fopenmp"]
    subprocess.run([compiler, *flags, "-c", "out/s.c"], cwd=tmp_path, check=True)
    assert lines_of_instructions(tmp_path / "s.o", DIVISION) == {(source, 7)}


def test_assembly_has_the_users_line_above_its_instructions(tmp_path, capsys):
    comment = f"test_debugging.py:{line_of('y[i] = a[i] / gap')}: y[i] = a[i] / gap"
    for listing in (kg.assembly(ratio()), kg.assembly(kg.tag_inames(ratio(), "i:g.0"), "cuda")):
        before = re.split(rf"{DIVISION}|div\.rn", listing)[0]
        assert re.findall(r"test_debugging\.py.*", before)[-1] == comment
    (tmp_path / "s.f90").write_text(FORTRAN)
    main(["assembly", str(tmp_path / "s.f90")])
    assert "# s.f90:7: b(i) = 1 / (a(i) - 3)" in capsys.readouterr().out
    with pytest.raises(kg.KernelgenError, match="target for assembly 'opencl'"):
        kg.assembly(ratio(), "opencl")


def test_assembly_builds_no_library(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELGEN_DEBUG_DIR", str(tmp_path))

    @kg.jit
    def halve(x):
        x /= 2

    assert re.search(DIVISION, kg.assembly(ratio())) and ": x /= 2" in halve.assembly(np.ones(3))
    assert not list(tmp_path.rglob("*.so"))


def test_print_keeps_text_as_text_and_prints_each_line_once(target, capfd, request):
    text = r"""
        y[i] = 2*x[i]
        if y[i] > 0
            print("%s kg_operand0 ??/ */ \"é\" # ;", i, y[i], x[i] > 1, sum(k, k))
        end
        print('end')
    """
    knl = kg.make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", text)
    compiled = kg.compile(kg.split_iname(knl, "i", 2, outer_tag="g.0", inner_tag="l.0"), target)
    assert compiled(x=np.array([0.25, -1, 1.5])).tolist() == [0.5, -2, 3]
    ctypes.CDLL(None).fflush(None)
    start = '%s kg_operand0 ??/ */ "é" # ;'
    # On the CPU, a CUDA launch runs once for each of two orders of its threads.
    runs = 2 if target == "cuda" and not request.config.getoption("--gpu") else 1
    expected = [f"{start} 0 0.5 0 3", f"{start} 2 3 1 3", "end"]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected * runs)


@pytest.mark.parametrize(
    ("text", "message"),
    [('print("a" i)', "expected ',' or"), (r'print("\0")', "character 0"), ('y = "a"', "expected")],
)
def test_bad_prints(text, message):
    with pytest.raises(kg.KernelgenError, match=message):
        kg.make_kernel("{[i]: 0<=i<n}", text)


def failure(function, *args, **kwargs):
    with pytest.raises(kg.NonFiniteError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_the_first_is_in_written_order_and_the_arguments_stay():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = 1 / x[i,j]")
    compiled = kg.compile(kg.tag_inames(kg.prioritize_loops(knl, "j,i"), "j:g.0"), check_finite=True)
    x, y = np.array([[1.0, 1, 0], [0, 1, 1]]), np.zeros((2, 3))
    for _ in range(2):
        assert failure(compiled, x=x, y=y).endswith("\nat i = 0, j = 2:\n  x[0, 2] is 0\n  y[0, 2] would become inf")
    assert not y.any()
    assert compiled(x=x + 1).tolist() == (1 / (x + 1)).tolist()
    assert compiled(x=np.zeros((0, 3))).size == 0


@pytest.mark.parametrize(
    ("text", "x", "ending"),
    [
        ("y[i] = 2*x[i]", [1, np.nan], "at i = 1:\n  x[1] is nan\n  y[1] would become nan"),
        ("y[i] = x[i] - x[i]", [np.inf], "x[0] is inf\n  y[0] would become nan"),
        ("y[i] = (x[i-1] if i > 0 else 1) / x[i]", [0.0], "at i = 0:\n  x[0] is 0\n  y[0] would become inf"),
        ("y = sum(i, x[i])", np.float32([3e38, 3e38]), "x[1] is 3e+38\n  the sum would become inf"),
        ("y[i] = x[i]*x[i]", [1e200j], "x[0] is 0 + 1e+200j\n  y[0] would become -inf + 0j"),
        ("y[i] = 0 if isnan(x[i]) else x[i]", [np.nan], None),
        ("y[i] = sqrt(x[i]) if x[i] > 0 else x[i]", [np.nan, 4], None),
        ("y = min(i, x[i] + 1)", [np.inf, 2], None),
    ],
)
def test_what_stops_and_what_passes(text, x, ending):
    knl, x = kg.make_kernel("{[i]: 0<=i<n}", text), np.array(x)
    checked = kg.compile(knl, check_finite=True)
    if ending:
        assert failure(checked, x=x).endswith(ending)
    else:
        np.testing.assert_array_equal(checked(x=x), kg.compile(knl, "reference")(x=x))


def test_other_targets_refuse_the_check():
    with pytest.raises(kg.KernelgenError, match="check_finite is for the target 'c'"):
        kg.compile(ratio(), "reference", check_finite=True)
    with pytest.raises(kg.KernelgenError, match="check_finite is for the target 'c'"):
        kg.emit(kg.set_options(ratio(), check_finite=True), "cuda")


def test_a_jitted_function_reports_its_own_line_and_loop_variable(monkeypatch):
    monkeypatch.setenv("KERNELGEN_CHECK_FINITE", "1")

    @kg.jit
    def logs(x, scale):
        best = np.inf
        for k in range(len(x) - 1, 0, -2):
            shifted = x[k] - 1
            level = np.log(shifted)
            best = min(best, level + 1 / scale)
        return best

    x = np.array([2.0, 1, 2, 3])
    where = f"{HERE}, line {line_of('level = np.log(shifted)')}:\n  level = np.log(shifted)\n"
    assert failure(logs, x, 1.0).endswith(f"{where}at k = 1:\n  shifted is 0\n  level would become -inf")
    assert logs(x + 1, 1.0) == 1
    with pytest.raises(ZeroDivisionError):
        logs(x + 1, 0.0)


def test_a_host_program_checks_numbers_and_arrays():
    @kg.jit(check_finite=True)
    def table(x, big):
        found = {0: np.full(2, np.nan).copy()[0]}
        for k in range(3, 5):
            found[k] = big * big
            found[-k] = (x / (k - 4)).sum()
        return len(found)

    assert failure(table, np.ones(2), 1e200).endswith("k = 3:\n  big is 1e+200\n  big * big becomes inf")
    ending = "at k = 4:\n  x is 1 at [0]\n  k - 4 is 0\n  x / (k - 4) becomes inf at [0]"
    assert failure(table, np.ones(2), 1.0).endswith(ending)


def doubled_inverses(x):
    for k in range(len(x)):
        x[k] = 2 * (7 % 4 / x[k])


def largest_inverse(x):
    return np.max(1 / (x * 2))


def greatest(x):
    return np.max(x)


def average(x):
    return x.mean()


def by_second(x):
    y = x / x[1]
    return y + 1


def running_total(x):
    s = 0.0
    for k in range(len(x)):
        s += x[k]
    return s


def diagonal_sum(x):
    return np.trace(x)


def scaled_in_place(x):
    for i, j in np.ndindex(x.shape):
        x[i, j] /= (  # One expression in three lines.
            x[1, 0]  # The corner.
            - 1
        )


def sum_of_list(x):
    items = list(x)
    return sum(items)


def logarithm_of_determinant(x):
    return np.linalg.slogdet(x)


HUGE = [1e308, 1e308]


@pytest.mark.parametrize(
    ("function", "x", "lines"),
    [
        (doubled_inverses, [1, 0], ["at k = 1:", "x[1] is 0", "7 % 4 / x[k] would become inf"]),
        (largest_inverse, [1, 0], ["where:", "(x * 2)[1] is 0", "(1 / (x * 2))[1] would become inf"]),
        (greatest, [1, np.nan], ["where:", "the max is 1", "x[1] is nan", "the max would become nan"]),
        (average, [], ["where:", "the sum is 0", "x.shape[0] is 0", "x.mean() would become nan"]),
        (by_second, [1, 0], ["where:", "x[0] is 1", "x[1] is 0", "y[0] would become inf"]),
        (running_total, HUGE, ["at k = 1:", "s is 1e+308", "x[1] is 1e+308", "s would become inf"]),
        (
            diagonal_sum,
            np.diag(HUGE),
            [
                "where:",
                "an intermediate value is 1e+308",
                "x[1, 1] is 1e+308",
                "an intermediate value would become inf",
            ],
        ),
        (
            scaled_in_place,
            [[2, 1], [1, 1]],
            [
                f"at the count of the loop in line {line_of('for i, j in np.ndindex(x.shape):')} = 0:",
                *("x[0, 0] is 2", "x[1, 0] - 1 is 0", "x[i, j] would become inf"),
            ],
        ),
        (sum_of_list, HUGE, ["where:", "items is a list of length 2", "sum(items) becomes inf"]),
        (
            logarithm_of_determinant,
            [[0]],
            ["where:", "x is an array of shape (1, 1)", "np.linalg.slogdet(x) becomes -inf"],
        ),
    ],
)
def test_the_message_has_only_the_users_own_names_and_loops(function, x, lines):
    message = failure(kg.jit(check_finite=True)(function), np.array(x, float))
    assert [line.strip() for line in message.splitlines()[3:]] == lines


def test_a_host_program_lets_copies_and_old_infinities_pass():
    @kg.jit(check_finite=True)
    def unpacked(x):
        missing, far = x
        return {0: missing, 1: sum([far, far], 1.0)}

    np.testing.assert_equal(unpacked(np.array([np.nan, np.inf])), {0: np.nan, 1: np.inf})


def test_a_converted_fortran_program_stops(tmp_path):
    require_tool("gfortran")
    (tmp_path / "s.f90").write_text(FORTRAN)
    (tmp_path / "m.f90").write_text("real(8) :: b(4)\ncall step(4, [3d0, 1d0, 3d0, 1d0], b)\nend\n")
    main(["emit", str(tmp_path / "s.f90"), "--fortran", "--auto", "--check-finite", "-o", str(tmp_path / "out")])
    subprocess.run(["gfortran", "-fopenmp", "m.f90", "out/s.f90", "out/s.c"], cwd=tmp_path, check=True)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "s.f90, line 7:\n  b(i) = 1 / (a(i) - 3)\nat i = 3:\n  a[3] is 3\n" in done.stderr


def test_an_emitted_jitted_function_returns_a_status(tmp_path):
    (tmp_path / "k.py").write_text(
        "import numpy as np\nimport kernelgen as kg\n"
        '@kg.jit("void(float64[:])")\ndef roots(x):\n    r = np.sqrt(x)\n    x[:] = r + 1\n'
    )
    (tmp_path / "m.c").write_text('#include "k.h"\nint main(void) { double x[] = {1, -4}; return roots(x, 2); }\n')
    main(["emit", str(tmp_path / "k.py"), "--check-finite", "--debug", "-o", str(tmp_path)])
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["gcc", *flags, "m.c", "k.c", "-lm"], cwd=tmp_path, check=True)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True)
    assert "line 5:\n  r = np.sqrt(x)\nwhere:\n  x[1] is -4\n  r[1] would become" in done.stderr
    assert re.search(rf"\b{done.returncode}\b.*a NaN or an infinity at: r = ", (tmp_path / "k.h").read_text())
