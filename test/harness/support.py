"""Helpers for tests that run kernels."""

import copy
import functools
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.tools import cli

SIZES = (0, 1, 37)


def random(*shape, dtype=np.float64, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "biu":
        return generator.integers(0 if np.dtype(dtype).kind in "bu" else -50, 50, shape).astype(dtype)
    values = generator.uniform(-1, 1, shape)
    return (values + 1j * generator.uniform(-1, 1, shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def fractions(*shape, seed=0):
    return abs(random(*shape, seed=seed))


def run(knl, target="c", /, **arguments):
    return kg.compile(knl, target=target)(**arguments)


def assert_same(actual, expected):
    """The same dtype and shape, and the same values up to rounding."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = 200 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_keeps_meaning(written, transformed, target, *calls):
    """On each call's arguments, the transformed kernel gives what the interpreter makes of the written one."""
    reference, compiled = kg.compile(written, target="reference"), kg.compile(transformed, target=target)
    for arguments in calls:
        expected, actual = (
            function(
                **{name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
            )
            for function in (reference, compiled)
        )
        for got, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
            assert_same(got, wanted)


def assert_refused(knl, *phrases):
    with pytest.raises(kg.IllegalTransformError) as caught:
        kg.check(knl)
    for phrase in phrases:
        assert phrase in str(caught.value)


def error_of(function, *args, **kwargs):
    with pytest.raises(kg.KernelgenError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def command(line):
    """Run the `kernelgen` command in this process."""
    cli.main(line.split())


def failure_of(line):
    with pytest.raises(SystemExit) as caught:
        command(line)
    return caught.value.code


def run_python(script, launcher=(), **environment):
    """Run a script in a new process, and return what it printed."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **environment}
    command = [*launcher, sys.executable, "-c", "import numpy as np, kernelgen as kg\n" + textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def require_tool(name):
    """Optional on a developer's machine, but never skipped in CI."""
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def run_opencl_program(folder, *sources):
    """Build a C program and run it on the system's OpenCL driver. pip's device is there only for pyopencl."""
    trial = b"#include <CL/cl.h>\nint main() { cl_platform_id found; return clGetPlatformIDs(1, &found, NULL) != 0; }"
    built = subprocess.run(["gcc", "-xc", "-", "-lOpenCL"], input=trial, cwd=folder, capture_output=True)
    if built.returncode or subprocess.run(["./a.out"], cwd=folder).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("OpenCL's headers and a driver are not installed")
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations"]
    subprocess.run(["gcc", *flags, *sources, "-lOpenCL"], cwd=folder, check=True)
    subprocess.run(["./a.out"], cwd=folder, check=True)


def _outcome(function, arguments):
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except kg.KernelgenError:
        raise
    except Exception as error:
        return error


def _assert_alike(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, (tuple, list, set)):
        for pair in zip(actual, expected, strict=True):
            _assert_alike(*pair)
    elif isinstance(expected, dict):
        _assert_alike(list(actual.items()), list(expected.items()))
    elif isinstance(expected, np.random.Generator):
        assert actual.bit_generator.state == expected.bit_generator.state
    elif isinstance(expected, (np.ndarray, np.generic, float, complex)):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.names:
            _assert_alike(*([array[name] for name in expected.dtype.names] for array in (actual, expected)))
        elif expected.dtype.kind in "fc":
            tolerance = 200 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
    elif not isinstance(expected, Exception):
        assert actual == expected


def assert_as_cpython(function, *calls, **options):
    """The result with its type, or the kind of exception, and the arguments afterwards.

    A call is a tuple of arguments, or a function that makes one. Each is made twice: the second has a shortcut.
    """
    compiled = kg.jit(function, **options)
    for call in calls:
        make = call if callable(call) else functools.partial(copy.deepcopy, call)
        expected = _outcome(function, theirs := make())
        for _ in range(2):
            _assert_alike(_outcome(compiled, ours := make()), expected)
            _assert_alike(ours, theirs)
    return compiled


def assert_hosted(function, *calls, **options):
    """The same, for a function that must run as a host program. Return what `explain` says."""
    said = assert_as_cpython(function, *calls, **options).explain()
    assert "as a host program" in said
    return said


def why_no_kernel(function, *args):
    """The reason why a function is not one kernel. As a host program it must then do what CPython does."""
    assert_hosted(function, args)
    return error_of(kg.jit(function, target="reference"), *args)
