"""The two styles of C: the plain one, and the tuned one's bodies that are printed once."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from support import command, error_of, random, require_tool

import kernelgen as kg

STRICT = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O3", "-fno-trapping-math", "-shared", "-fPIC"]
SIZES = (0, 1, 3, 37, 203)


def cell(dtype=np.float64):
    knl = kg.make_kernel(
        "{[k,j]: 1<=k<=3 and 1<=j<=n}",
        """
        for k, j
          <>flux = (a[k,j+1] - a[k,j-1])*0.25 + (a[k+1,j] - a[k-1,j])*0.125
          <>sound = sqrt(1.4*abs(a[k,j])/(1 + b[k,j]*b[k,j]))
          if flux < 0
            q[k,j] = b[k,j]*(2*flux*flux + sound*abs(flux))/max(sound, 0.01)
          else
            q[k,j] = 0
          end
          e[k,j] = min(b[k,j] - q[k,j]*flux, 7.75)
        end
        """,
        [kg.GlobalArg("a,b,q,e", dtype, shape="0:4, 0:n+1"), ...],
        name="cell",
        seq_dependencies=True,
    )
    return kg.set_options(kg.tag_inames(knl, "k:g.0, j:simd"), stream_threshold=64, prefetch_distance=256)


def reduced(name, term, dtype=np.float64, tag="simd"):
    arrays = [kg.GlobalArg("a,b", dtype, shape="n+2"), kg.GlobalArg("s", dtype, shape=()), ...]
    return kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", f"s = {term}", arrays, name=name), {"i": tag})


def product():
    arrays = [kg.GlobalArg("a,b,c", np.float64, shape="n,n"), ...]
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])", arrays, name="matmul")
    return kg.auto_schedule(knl)


def periodic():
    terms = " + ".join(f"{k + 1}*a[(i + {k}) % n]*b[i]" for k in range(-3, 4))
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"c[i] = {terms}", [kg.GlobalArg("a,b,c", np.float64, "n"), ...], name="ring")
    return kg.tag_inames(knl, "i:simd")


def one_output():
    arrays = [kg.GlobalArg("a,b,c", np.float64, "n+2"), ...]
    knl = kg.make_kernel("{[i]: 0<=i<n}", f"c[i+1] = {LONG_TERM}", arrays, name="one_output")
    return kg.set_options(kg.tag_inames(knl, "i:simd"), stream_threshold=64)


LONG_TERM = " + ".join(f"{k}*a[i+{k % 3}]*b[i+{k % 2}]" for k in range(2, 9))
KERNELS = {
    "cell": cell,
    "single": lambda: cell(np.float32).copy(name="single"),
    "total": lambda: reduced("total", f"sum(i, {LONG_TERM})"),
    "short_total": lambda: reduced("short_total", "sum(i, a[i]*b[i])", np.float32),
    "least": lambda: reduced("least", "min(i, a[i] - b[i+1])"),
    "one_output": one_output,
    "matmul": product,
    "ring": periodic,
}


@pytest.fixture(scope="module")
def kernels():
    return {name: make() for name, make in KERNELS.items()}


def emitted(tmp_path, style):
    """Return the C file of all kernels."""
    source = tmp_path / "all.py"
    source.write_text(
        f"import runpy\nKERNELS = runpy.run_path({__file__!r})['KERNELS']\n"
        + "".join(f"{name} = KERNELS[{name!r}]()\n" for name in KERNELS)
    )
    command(f"emit {source} --style {style} -o {tmp_path}")
    return tmp_path / "all.c"


def built(source, compiler, *flags):
    library = source.with_name(f"{compiler}{len(flags)}.so")
    done = subprocess.run([compiler, *STRICT, *flags, source, "-o", library, "-lm"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return ctypes.CDLL(str(library))


def arrays_for(knl, n):
    shapes = {"cell": (5, n + 2), "single": (5, n + 2), "matmul": (n, n), "ring": (n,)}
    arrays = [arg for arg in knl.args if arg.name != "n"]
    return {
        arg.name: np.array(random(*shapes.get(knl.name, (n + 2,)), seed=k) - 0.5 if arg.shape else 0, arg.type.dtype)
        for k, arg in enumerate(arrays)
    }


def call(library, knl, arrays, n):
    passed = (ctypes.c_int64(n) if a.name == "n" else ctypes.c_void_p(arrays[a.name].ctypes.data) for a in knl.args)
    return getattr(library, knl.name)(*passed)


def assert_agrees(library, kernels):
    for knl in kernels.values():
        for n in SIZES:
            actual, expected = arrays_for(knl, n), arrays_for(knl, n)
            assert call(library, knl, actual, n) == 0
            if knl.name == "matmul":
                expected["c"] = expected["a"] @ expected["b"]
            else:
                kg.compile(knl, "reference")(**expected, n=n)
            for name, array in expected.items():
                tolerance = 1e3 * np.finfo(array.dtype).eps
                np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance, err_msg=knl.name)


def test_plain_c_is_strict_and_right(tmp_path, kernels):
    source = emitted(tmp_path, "plain")
    code = source.read_text()
    assert "vector_size" not in code and "__builtin_ia32" not in code and "if (n >= 1) {\n    #pragma" not in code
    assert code.count("const double flux = ") == 1
    assert "#pragma omp simd reduction(+: acc_i)" in code
    library = built(source, "gcc", "-fopenmp")
    assert_agrees(library, kernels)
    built(source, "gcc")

    arrays = arrays_for(kernels["least"], 37)
    arrays["a"][5] = np.nan
    assert call(library, kernels["least"], arrays, 37) == 0 and np.isnan(arrays["s"])

    require_tool("clang")
    assert_agrees(built(source, "clang", "-fopenmp-simd"), kernels)
    built(source, "clang")
    subprocess.run(["clang", *STRICT[:5], "-fopenmp", "-I", tmp_path, "-fsyntax-only", source], check=True)


def test_tuned_c_prints_a_long_body_once(tmp_path, kernels):
    source = emitted(tmp_path, "tuned")
    code = source.read_text()
    assert len(re.findall(r"const kg_f64x\d+ flux = ", code)) == 1
    assert code.count("kg_cell_j_body(") >= 3 and code.count("kg_one_output_i_body(") == 4 and "kg_stream_n_f64" in code
    assert code.count("kg_total_i_body(") == 3 and "kg_ring_i_body" in code
    assert_agrees(built(source, "gcc", "-fopenmp", "-march=native"), kernels)


def test_the_table_of_overlaps_tests_each_pair(tmp_path):
    source = tmp_path / "many.py"
    source.write_text(
        "import kernelgen as kg\n"
        "many = kg.make_kernel('{[i]: 0<=i<n}', 'x[i] = a[i] + b[n-1-i]; y[i] = c[i]',"
        " [kg.GlobalArg('a,b,c,x,y', float, 'n'), ...], name='many')"
    )
    command(f"emit {source} --style plain -o {tmp_path}")
    many, memory = built(tmp_path / "many.c", "gcc").many, np.zeros(50)

    def status(**starts):
        starts = {"a": 0, "b": 10, "c": 20, "x": 30, "y": 40} | starts
        return many(*(ctypes.c_void_p(memory[start:].ctypes.data) for start in starts.values()), ctypes.c_int64(10))

    assert [status(), status(a=10), status(a=30), status(c=40)] == [0] * 4
    assert [status(a=29), status(b=30), status(c=30), status(y=39), status(a=40)] == [2] * 5


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("y[i] = x[k[i]]", "run-time checks"),
        ("y[i//2] = y[i//2] + x[i] {atomic}", "one element of y"),
        ("if x[i] > 0; y[0] = 1; end", "several iterations may write one element of y"),
    ],
)
def test_no_simd_directive_where_it_could_be_wrong(text, reason):
    arrays = [kg.GlobalArg("x,y", np.float64, "n"), kg.GlobalArg("k", np.int64, "n"), ...]
    knl = kg.tag_inames(kg.make_kernel("{[i]: 0<=i<n}", text, arrays), "i:simd")
    assert "omp simd" not in kg.emit(knl, style="plain").code
    assert reason in kg.explain(kg.set_options(knl, style="plain"))


def test_both_styles_have_one_header(kernels):
    for knl in kernels.values():
        assert kg.emit(knl, style="plain").header == kg.emit(knl).header


def test_a_check_stays_although_nothing_uses_its_value(tmp_path):
    source = tmp_path / "dead.py"
    source.write_text(
        "import kernelgen as kg\n"
        "dead = kg.make_kernel('{[i]: 0<=i<n}', '<>t = int8(x[i]); y[i] = x[i]', "
        "[kg.GlobalArg('x,y', float, 'n'), ...])\n"
        "dead = kg.tag_inames(dead.copy(name='dead'), 'i:simd')"
    )
    command(f"emit {source} --style plain -o {tmp_path}")
    assert "#pragma omp simd reduction(min: status)" in (tmp_path / "dead.c").read_text()
    dead, x, y = built(tmp_path / "dead.c", "gcc", "-fopenmp").dead, np.ones(37), np.zeros(37)
    assert dead(x.ctypes, y.ctypes, ctypes.c_int64(37)) == 0
    x[9] = 1000
    assert dead(x.ctypes, y.ctypes, ctypes.c_int64(37)) == 2


@pytest.mark.parametrize(("vector_bytes", "outputs", "streams"), [(32, 1, True), (32, 2, False), (64, 2, True)])
def test_several_streams_need_whole_cache_lines(vector_bytes, outputs, streams):
    knl = kg.make_kernel("{[i]: 0<=i<n}", [f"y{k}[i] = x[i]" for k in range(outputs)])
    knl = kg.tag_inames(kg.add_dtypes(knl, {"x": np.float64}), "i:simd")
    assert ("kg_stream" in kg.emit(kg.set_options(knl, stream_threshold=1, vector_bytes=vector_bytes)).code) == streams


def test_a_plain_kernel_runs_from_python():
    knl = kg.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, x[j,i])")
    x = random(5, 37)
    for loop in "ij":
        plain = kg.set_options(kg.tag_inames(knl, {loop: "simd"}), style="plain")
        np.testing.assert_allclose(kg.compile(plain)(x=x), x.sum(0))


def test_a_tile_with_slow_operations_stays_a_loop():
    term = "sqrt(a[i]*a[i] + 2*b[i+1]*b[i+1])/(3 + a[i+2]*a[i+2]) + b[i]/(4 + a[i+1]*a[i+1])"
    knl = kg.split_iname(reduced("slow", f"min(i, {term})", tag="for"), "i", 32, inner_tag="vec")
    assert kg.emit(knl).code.count("kg_splat_f64x") < 16
    for n in SIZES:
        arrays = arrays_for(knl, n)
        expected = kg.compile(knl, "reference")(a=arrays["a"], b=arrays["b"])
        np.testing.assert_allclose(kg.compile(knl)(a=arrays["a"], b=arrays["b"]), expected)


def test_bad_styles():
    assert "unknown style 'plane'" in error_of(kg.emit, cell(), style="plane").lower()
    assert "for the target 'c'" in error_of(kg.emit, cell(), "cuda", style="plain")
