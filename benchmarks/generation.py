"""The time from a kernel's text to its source, with no cache and with the check.

    python benchmarks/generation.py [PYTHON_WITH_LOOPY]

loopy needs another islpy, so it runs in an environment of its own. Each case has a fresh process, and counts CPU time.
"""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
import warnings
from types import ModuleType

import numpy as np

GROWING = ("one_loop", "many_loops", "one_array", "one_temporary", "split_updates", "many_launches")


def one_loop(lp: ModuleType, count: int):
    lines = ["<>t0 = x[i]", *(f"<>t{k} = 2*t{k - 1} + x[i]" for k in range(1, count - 1)), f"y[i] = t{count - 2}"]
    return lp.add_dtypes(lp.make_kernel("{[i]: 0<=i<n}", "\n".join(["for i", *lines, "end"])), {"x": np.float64})


def many_loops(lp: ModuleType, count: int):
    lines = [f"x{k + 1}[i{k}] = 2*x{k}[i{k}] + 1" for k in range(count)]
    knl = lp.make_kernel([f"{{[i{k}]: 0<=i{k}<n}}" for k in range(count)], "\n".join(lines))
    return lp.add_dtypes(knl, {"x0": np.float64})


def one_array(lp: ModuleType, count: int):
    lines = [f"y[i,{k + 1}] = 2*y[i,{k}] + x[i]" for k in range(count)]
    knl = lp.make_kernel("{[i]: 0<=i<n}", "\n".join(lines), seq_dependencies=True)
    return lp.tag_inames(lp.add_dtypes(knl, {"x,y": np.float64}), "i:g.0")


def one_temporary(lp: ModuleType, count: int):
    lines = ["for i", "<>t = x[i]", *(f"t = t*t + {k}" for k in range(count - 2)), "y[i] = t", "end"]
    return lp.add_dtypes(lp.make_kernel("{[i]: 0<=i<n}", lines, seq_dependencies=True), {"x": np.float64})


def split_updates(lp: ModuleType, count: int):
    return lp.split_iname(one_temporary(lp, count), "i", 32, outer_tag="g.0", inner_tag="l.0")


def many_launches(lp: ModuleType, count: int):
    lines = [f"{'<>' * (k + 1 < count)}x{k + 1}[i{k}] = 2*x{k}[n-1-i{k}] + 1" for k in range(count)]
    knl = lp.make_kernel([f"{{[i{k}]: 0<=i{k}<n}}" for k in range(count)], lines)
    return lp.tag_inames(lp.add_dtypes(knl, {"x0": np.float64}), "i*:g.0")


def tiled_product(lp: ModuleType, size: int):
    knl = lp.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    knl = lp.split_iname(lp.add_dtypes(knl, {"a,b": np.float32}), "i", size, outer_tag="g.1", inner_tag="l.1")
    knl = lp.split_iname(lp.split_iname(knl, "j", size, outer_tag="g.0", inner_tag="l.0"), "k", size)
    for name, sweep in (("a", "i_inner,k_inner"), ("b", "k_inner,j_inner")):
        knl = lp.add_prefetch(knl, name, sweep, fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto")
    return knl


def long_sum(lp: ModuleType, count: int):
    text = "y[i] = " + " + ".join(f"{k + 1}*x[i+{k}]" for k in range(count))
    return lp.add_dtypes(lp.make_kernel("{[i]: 0<=i<n}", text), {"x": np.float64})


def unrolled_product(lp: ModuleType, size: int):
    knl = lp.make_kernel(f"{{[i,j,k]: 0<=i,j,k<{size}}}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    return lp.tag_inames(lp.add_dtypes(knl, {"a,b": np.float64}), "i:unr, j:unr, k:unr")


def measure(package: str, case: str, size: int) -> dict[str, float]:
    start = time.process_time()
    lp = importlib.import_module(package)
    if case != "import":
        warnings.simplefilter("ignore")
        # What a library loads or builds at its first use is no part of a kernel's time.
        lp.generate_code_v2(one_loop(lp, 3)).device_code()
        start = time.process_time()
        assert lp.generate_code_v2(globals()[case](lp, size)).device_code()
    return {
        "seconds": time.process_time() - start,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def best(python: str, package: str, case: str, size: int, runs: int) -> dict[str, float]:
    environment = os.environ | {"KERNELGEN_NO_CACHE": "1", "LOOPY_NO_CACHE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    words = [python, __file__, "--measure", package, case, str(size)]
    return min(
        (json.loads(subprocess.check_output(words, env=environment)) for _ in range(runs)), key=lambda r: r["seconds"]
    )


def main(peer: str | None) -> None:
    for case, size in (("import", 0), ("one_loop", 100), ("many_loops", 100), ("tiled_product", 16)) if peer else ():
        contestants = ((sys.executable, "kernelgen"), (peer, "loopy"))
        rounds = [[best(*who, case, size, 1)["seconds"] for who in contestants] for _ in range(7)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        print(
            f"{case:17}{size:6}  {theirs / ours:5.2f} times as fast as loopy ({ours:.3f} and {theirs:.3f} s)",
            flush=True,
        )
    for case, sizes in (
        *((case, (100, 1000, 10_000)) for case in GROWING),
        ("long_sum", (500, 5000)),
        ("unrolled_product", (12,)),
    ):
        last = None
        for size in sizes:
            found = best(sys.executable, "kernelgen", case, size, 1 if size > 100 else 3)
            growth = ", ".join(f"{found[key] / last[key]:.1f} times the {key}" for key in last or ())
            print(f"{case:17}{size:6}  {found['seconds']:7.3f} s, {found['megabytes']:4.0f} MB  {growth}", flush=True)
            last = found


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))))
    else:
        main(*sys.argv[1:2] or [None])
