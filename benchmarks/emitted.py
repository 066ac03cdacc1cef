"""Emitted files, built with the flags that `kernelgen flags` gives, beside the same functions called from Python.

PYTHONPATH=examples python benchmarks/emitted.py
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import application_loops
import numpy as np
import polybench
from functions import assert_same, outcome, run_times
from polybench.program import Program

import kernelgen as kg

PROGRAMS = polybench.PROGRAMS | application_loops.PROGRAMS
NAMES = ("gemm", "jacobi-2d", "mvt", "n-body", "harris", "lattice-boltzmann")


def emitted(program: Program, folder: Path) -> Callable[..., None]:
    function, examples = program.function, program.arguments(*program.large)
    names = function.__code__.co_varnames[: len(examples)]
    kinds = (f"{np.asarray(a).dtype}" + f"[{','.join(':' * np.ndim(a))}]" * bool(np.ndim(a)) for a in examples)
    (folder / "one.py").write_text(
        f"import kernelgen, {function.__module__} as home\n"
        f"one = kernelgen.jit('void({', '.join(kinds)})', fastmath=True)(home.{function.__name__})\n"
    )
    sizes = {f"{name}_size{k}": n for name, a in zip(names, examples, strict=True) for k, n in enumerate(np.shape(a))}
    hints = sizes | {name: a for name, a in zip(names, examples, strict=True) if isinstance(a, int)}
    words = ["emit", "one.py", "--size", ",".join(f"{name}={n}" for name, n in hints.items())]
    subprocess.run([sys.executable, "-m", "kernelgen", *words], cwd=folder, check=True)
    flags = [*subprocess.check_output([sys.executable, "-m", "kernelgen", "flags"], text=True).split(), "-fopenmp"]
    subprocess.run(
        ["gcc", "-std=c11", *flags, "-shared", "-fPIC", "one.c", "-lm", "-o", "one.so"], cwd=folder, check=True
    )
    entry = ctypes.CDLL(str(folder / "one.so")).one

    def call(*arguments: object) -> None:
        given = (a.ctypes if np.ndim(a) else np.ctypeslib.as_ctypes(np.asarray(a)) for a in arguments)
        if status := entry(*given, *map(ctypes.c_int64, sizes.values())):
            raise RuntimeError(f"the emitted {function.__name__} returned {status}")

    return call


if __name__ == "__main__":
    for name in NAMES:
        with tempfile.TemporaryDirectory() as directory:
            program = PROGRAMS[name]
            both = {"emitted": emitted(program, Path(directory)), "Python": kg.jit(program.function, fastmath=True)}
        results = [program.arguments(*program.large) for _ in both]
        assert_same(*(outcome(f(*arguments), arguments) for f, arguments in zip(both.values(), results, strict=True)))
        times = run_times(program, both, rounds=3)
        print(f"{name:18} {times['Python'] / times['emitted']:.2f} times as fast as from Python", flush=True)
