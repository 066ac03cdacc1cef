"""PolyBench, programs in NumPy's style, and random functions, against CPython."""

import os
import subprocess
import sys

import array_programs
import numpy as np
import polybench
import pytest
import random_faults
import random_functions
import random_programs

import kernelgen as kg

PROGRAMS = polybench.PROGRAMS | array_programs.PROGRAMS
PARALLEL = [name for name, program in PROGRAMS.items() if "prange" in program.function.__code__.co_names]


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "c") for name in PROGRAMS),
        *((name, where) for where in ("opencl", "cuda") for name in sorted({*PARALLEL, *array_programs.PROGRAMS})),
    ],
)
def test_a_program(name, where, request):
    if where == "cuda" and not request.config.getoption("--gpu"):
        pytest.skip("it needs a GPU")
    program = PROGRAMS[name]
    ours, theirs = (program.arguments(*program.small) for _ in range(2))
    compiled = kg.jit(program.function, target=where)
    for actual, expected in zip((compiled(*ours), *ours), (program.function(*theirs), *theirs), strict=True):
        if expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-5 if name == "deriche" else 1e-9, atol=1e-12)
    assert name not in PARALLEL or ("threads" if where == "c" else "groups") in compiled.annotate()


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(10, 120, 10))])
def test_random_functions(first):
    assert {random_functions.check(seed) for seed in range(first, first + 10)} <= {"agreed", "raised alike"}


@pytest.mark.parametrize(("first", "form"), [(0, "host"), pytest.param(10, "regions", marks=pytest.mark.slow)])
def test_random_functions_as_host_programs(first, form):
    verdicts = {random_functions.check(seed, target=form) for seed in range(first, first + 10)}
    assert verdicts <= {"agreed", "raised alike"}


@pytest.mark.slow
def test_random_functions_under_automatic_schedules():
    verdicts = {random_functions.check(seed, schedule=kg.auto_schedule) for seed in range(300, 306)}
    assert verdicts <= {"agreed", "raised alike"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "stop", "seen"), [(random_faults, "16", "IndexError"), (random_programs, "6", "agreed")]
)
def test_the_searches_under_address_sanitizer(search, stop, seen):
    environment = random_faults.sanitizing_environment()
    # gcc prints the bare name of a library that it does not have.
    if not all(map(os.path.isabs, environment["LD_PRELOAD"].split())):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("AddressSanitizer is not installed")
    command = [sys.executable, search.__file__, "0", stop]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Sanitizer" not in done.stderr, done.stdout + done.stderr
    assert "'refused': 0" in done.stdout and f"'{seen}': " in done.stdout and f"'{seen}': 0" not in done.stdout
