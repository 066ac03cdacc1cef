"""The search for wrong results: random kernels under random schedules, on every way of running them.

    python test/harness/differential.py FIRST_SEED STOP [c] [sanitized] [opencl] [cuda] [--gpu] [--asan] [--scatters]

Each case takes the next of the ways in turn. What is accepted must compile, equal the interpreter's result, and have no
race on physical addresses (physical.py). What is refused must have a true witness. The last verdict must be the same
without the check's shortcuts (shortcuts.py).

Of seven cases, two have indices that may be out of bounds, and must fail exactly when the interpreter does. One gets
bugs planted in it (random_bugs.py), and the check must refuse each that changes the result. One is
full of index arrays, with and without repeats; `--scatters` makes all cases so.

With OCLGRIND_LOG set, a case also fails if Oclgrind reports a fault in that file.
CUDA runs on the CPU, unless `--gpu` is given. The way `sanitized` runs emitted C; `--asan` also puts the way `c`, and
so the code that restores the arrays after a failed check, under AddressSanitizer.
"""

import contextlib
import copy
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import cuda_double
import numpy as np
from physical import TooLong, run_watched, scalar_program
from random_bugs import with_random_bug
from random_faults import sanitizing_environment
from random_kernels import arguments, random_indexing_kernel, random_kernel, random_scattering_kernel, spoil
from random_schedules import USUAL_SIZE, random_step
from shortcuts import assert_same_verdict
from witnesses import verdict_on

import kernelgen as kg
from kernelgen.analysis.flattened import sized_axes, sized_indices
from kernelgen.legality.equivalence.expressions import Comparer
from kernelgen.legality.verdict import legal_plan
from kernelgen.legality.violations import Mismatch
from kernelgen.tools.offline.exports import Export
from kernelgen.tools.offline.loading import Definition
from kernelgen.tools.offline.options import BuildOptions
from kernelgen.tools.offline.sources import files_for

WAYS = ("c", "sanitized", "opencl", "cuda")
SIZES = (0, 1, 2, USUAL_SIZE)
# Long enough for compilers' vector loops, and so too long for the interpreter.
LONG_SIZE = 49
STRICT = "-std=c11 -O0 -Wall -Wextra -Werror -fopenmp -fsanitize=address,undefined -fno-sanitize-recover"
# The sizes at which the statement tree is run with each access watched: the largest that is quick enough.
WATCHED_SIZES = (USUAL_SIZE, 2)
BUGS_PER_CASE = 12
STATUS_POLL = r"(?s)Read-write data race(?=.*atomic_cmpxchg\(status, 0, )(?=.*if \(status\[0\] [!=]= 0\))"
# Positions in Oclgrind's log.
_logged_by_failed_calls = []


def run_sanitized(knl, calls):
    """Run an emitted file in a program that reads the arrays and writes them back. Return the statuses."""
    export = Export(Definition("knl", knl, Path("k.py"), 1), knl, {})
    arrays = [name for name in calls[0] if name != "n"]
    lines = ['#include <stdio.h>\n#include <stdlib.h>\n#include "k.h"\nint main(void) {']
    for values in calls:
        sizes = {name: values[name].nbytes for name in arrays}
        lines += [
            "{",
            *(f"void *{a} = malloc({size}); if (!fread({a}, {size}, 1, stdin)) return 9;" for a, size in sizes.items()),
        ]
        passed = ", ".join(str(values["n"]) if arg.name == "n" else arg.name for arg in knl.args)
        lines.append(f'fprintf(stderr, "%d ", {knl.name}({passed}));')
        lines += [*(f"fwrite({name}, {size}, 1, stdout); free({name});" for name, size in sizes.items()), "}"]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (
            files_for(Path("k.py"), lambda: [export], BuildOptions())[0] | {"main.c": "\n".join([*lines, "}"])}
        ).items():
            Path(folder, name).write_text(text)
        given = b"".join(values[name].tobytes() for values in calls for name in arrays)
        built = subprocess.run(["gcc", *STRICT.split(), "k.c", "main.c", "-lm"], cwd=folder, capture_output=True)
        assert built.returncode == 0, built.stderr.decode()[:2000]
        done = subprocess.run("./a.out", cwd=folder, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[:2000]
    position = 0
    for array in (values[name] for values in calls for name in arrays):
        array[...] = np.frombuffer(done.stdout, array.dtype, array.size, position).reshape(array.shape)
        position += array.nbytes
    return [int(status) for status in done.stderr.split()]


def is_accepted(knl, counts):
    try:
        kg.check(knl)
    except kg.IllegalTransformError as error:
        counts[verdict_on(knl, str(error))] += 1
        return False
    except kg.KernelgenError:
        return False
    return True


def random_case(rng, target, is_automatic, counts, make_kernel=random_kernel):
    """A kernel, and the same under a schedule."""
    knl = written = make_kernel(rng)
    assert is_accepted(written, counts)
    if is_automatic:
        return written, kg.auto_schedule(written, target, {"n": rng.choice([40, 3000])}, budget=600)
    for number in range(rng.randint(2, 9)):
        candidate, is_declaration = random_step(rng, knl, target, number == 0) or (None, False)
        # Most refused steps are dropped, so that long legal schedules come about.
        if candidate and ((rng.random() < 0.12 and not is_declaration) or is_accepted(candidate, counts)):
            knl, written = candidate, candidate if is_declaration else written
    return written, knl


def results_of(function, knl, sizes, seed):
    """By size, the arguments after a call. Assumptions rule some sizes out."""
    found = {}
    for n in sizes if "n" in knl.arg_dict else [USUAL_SIZE]:
        try:
            function(**(values := arguments(knl, n, seed)))
        except kg.ArgumentError:
            continue
        found[n] = values
    return found


def assert_same_results(actual, expected, written, knl, label=""):
    for name, value in expected.items():
        assert np.array_equal(actual[name], value, equal_nan=True), (
            f"{name} differs{label} for n={expected.get('n')}\n{written.ir.written}\n{knl.history}"
        )


def watch(written, knl, target, expected, seed):
    """Look for races on physical addresses. Return whether any size was small enough."""
    program = scalar_program(knl, target)
    for n in (n for n in WATCHED_SIZES if n in expected):
        try:
            run_watched(program, values := arguments(knl, n, seed))
        except TooLong:
            continue
        assert_same_results(values, expected[n], written, knl, " in the watched run")
        return True
    return False


def compare(written, knl, way, seed=0, counts=None):
    """Raises unless the kernel gives what the interpreter makes of the written one. False if that cannot run."""
    try:
        expected = results_of(kg.compile(written, "reference"), written, SIZES, seed)
    except kg.KernelgenError:
        return False
    # The bounds check takes a bound from data for any value, and a number may not fit a narrow type.
    if USUAL_SIZE not in expected:
        return False
    if counts is not None:
        counts["watched"] += watch(written, knl, target_of(way), expected, seed)
    if way == "c" and "n" in written.arg_dict and seed % 2:
        plain = kg.compile(written, build_options="-O0")
        expected |= results_of(plain, written, [LONG_SIZE], seed)
    if target_of(way) == "c" and seed % 5 == 4:
        knl = kg.set_options(knl, style="plain")
    actual = {n: arguments(knl, n, seed) for n in expected}
    if way == "sanitized":
        assert not any(run_sanitized(knl, list(actual.values())))
    else:
        function = kg.compile(knl, way)
        for values in actual.values():
            function(**values)
    for n, values in expected.items():
        assert_same_results(actual[n], values, written, knl)
    return True


def target_of(way):
    return "c" if way == "sanitized" else way


def assert_target_refuses(knl, way, reason):
    try:
        kg.compile(knl, target_of(way))(**arguments(knl, USUAL_SIZE, 0))
    except kg.KernelgenError:
        return
    raise AssertionError(f"{way} compiles what check refuses for it\n{reason}")


def _fail_on_mismatch(mismatch, message):
    # `is_known` only tries a proof, and goes on if it fails.
    if any(frame.f_code is Comparer.is_known.__code__ for frame, _ in traceback.walk_stack(sys._getframe())):
        return super(Mismatch, mismatch).__init__(message)
    raise AssertionError(f"a public transform changes the work, or the proof that it does not is too weak\n{message}")


def refusal_of(knl, way, counts):
    """Say who refuses a kernel, if anyone does. Raise unless the shortcuts and the target agree with `check`."""
    is_legal = is_accepted(knl, counts)
    counts["verdicts compared"] += assert_same_verdict(knl)
    if not is_legal:
        return "refused"
    try:
        kg.check(knl, target_of(way))
    except kg.KernelgenError as error:
        assert knl.history, f"{way} refuses a kernel as it is written\n{knl}\n{error}"
        assert_target_refuses(knl, way, error)
        return "refused by the target"
    return None


def judge(written, knl, way, counts, seed=0):
    """Say what came of one kernel under one schedule. Raise if anything is wrong."""
    if refusal := refusal_of(knl, way, counts):
        return refusal
    # From here on, a refusal is a fault: what `check` accepts for a target, that target compiles.
    if not compare(written, knl, way, seed, counts):
        return "no valid kernel"
    return "accepted" if knl.ir.meaning else "untransformed"


@mock.patch.object(Mismatch, "__init__", _fail_on_mismatch)
def try_case(rng, way, counts):
    """Judge a random kernel under a random schedule. `counts` gets the refusals by kind, and what was compared."""
    is_automatic = rng.random() < 0.12
    written, knl = random_case(rng, target_of(way), is_automatic, counts)
    outcome = judge(written, knl, way, counts, rng.randrange(1000))
    assert not (is_automatic and outcome.startswith("refused")), f"an automatic schedule is {outcome}\n{knl.history}"
    return outcome


@mock.patch.object(Mismatch, "__init__", _fail_on_mismatch)
def try_scatters(rng, way, counts):
    """Like `try_case`, for a kernel full of index arrays. Each loop in turn is offered a parallel tag."""
    written = knl = random_scattering_kernel(rng)
    if rng.random() < 0.25:
        knl = kg.auto_schedule(written, target_of(way), {"n": 3000}, budget=600)
    else:
        for loop in sorted(written.all_inames()):
            with contextlib.suppress(kg.KernelgenError):
                kg.check(candidate := kg.tag_inames(knl, {loop: rng.choice(["g.0", "g.0", "simd"])}))
                knl = candidate
    if rng.random() < 0.6:
        # So that the usual size has whole vectors.
        knl = kg.set_options(knl, vector_bytes=rng.choice([16, 32]))
    counts["with inspectors"] += bool(legal_plan(knl.ir).unproven)
    return judge(written, knl, way, counts, rng.randrange(1000))


def _fails(function, values):
    first = len(oclgrind_log())
    try:
        function(**values)
    except kg.ArgumentError as error:
        _logged_by_failed_calls.append(range(first, len(oclgrind_log())))
        return str(error)
    return None


def compare_failures(knl, way, rng, counts):
    """A call fails exactly if the interpreter finds a bad index. A failure leaves the arrays as they were."""
    calls = []
    interpreter = kg.compile(knl, "reference")
    # A call from Python refuses sizes at which `i*n + j` could be bad. Emitted code may test just what it reaches.
    sized = {(ref.name, axis) for ref, axis in sized_indices(knl.ir.written)}
    is_exact = way == "sanitized" and not sized <= sized_axes(knl.ir.written).keys()
    for n in (0, 1, 2, 3, USUAL_SIZE, USUAL_SIZE) if "n" in knl.arg_dict else [USUAL_SIZE] * 3:
        given = arguments(knl, n, rng.randrange(1000))
        if rng.random() < 0.5:
            spoil(given, rng)
        failure = _fails(interpreter, expected := copy.deepcopy(given))
        # Other sizes are ruled out by an assumption, which emitted code leaves to its caller.
        if failure is None or ("out of bounds" in failure and not (is_exact and "runs from" in failure)):
            calls.append((copy.deepcopy(given), given if failure else expected, failure))
            counts["calls with a bad index" if failure else "calls without one"] += 1
    if way == "sanitized":
        outcomes = run_sanitized(knl, [actual for actual, _, _ in calls]) if calls else []
    else:
        function = kg.compile(knl, way)
        outcomes = [_fails(function, actual) for actual, _, _ in calls]
    for (actual, expected, failure), outcome in zip(calls, outcomes, strict=True):
        assert bool(outcome) == bool(failure), (
            f"n={actual.get('n')}: the interpreter says {failure!r}, {way} {outcome!r}\n{knl.ir.written}\n{knl.history}"
        )
        # Emitted code works in the caller's arrays, and may have written some by the time it fails.
        if not (failure and way == "sanitized"):
            assert_same_results(actual, expected, knl, knl)


@mock.patch.object(Mismatch, "__init__", _fail_on_mismatch)
def try_bad_indices(rng, way, counts):
    """Like `try_case`, for a kernel and data whose indices may be out of bounds."""
    _, knl = random_case(rng, target_of(way), rng.random() < 0.2, counts, random_indexing_kernel)
    if refusal := refusal_of(knl, way, counts):
        return refusal
    compare_failures(knl, way, rng, counts)
    return "accepted with bad indices"


def try_bugs(rng, way, counts):
    """Plant bugs in a legal kernel, one at a time. `check` must refuse each that changes the result."""
    written, knl = random_case(rng, target_of(way), rng.random() < 0.12, counts)
    try:
        kg.check(knl)
        expected = results_of(kg.compile(written, "reference"), written, SIZES, 0)
    except kg.KernelgenError:
        return "refused"
    for number in range(BUGS_PER_CASE):
        try:
            kg.check(broken := with_random_bug(rng, knl))
            program = scalar_program(broken, target_of(way))
        except kg.KernelgenError:
            counts["bugs refused"] += 1
            continue
        counts["harmless bugs"] += 1
        for n in expected:
            with contextlib.suppress(TooLong):
                run_watched(program, values := arguments(knl, n, 0))
                assert_same_results(values, expected[n], written, knl, f" with bug {number}")
    return "planted with bugs"


def oclgrind_log():
    log = Path(os.environ.get("OCLGRIND_LOG", os.devnull))
    return log.read_text() if log.exists() else ""


def oclgrind_findings(log, start=0):
    """Return the entries of Oclgrind's log from a position on, but for the races that are meant.

    Lanes poll the status while one sets it. All that fail a check use element 0, but that call's results are lost.
    """

    def is_meant(entry):
        has_failed = any(entry.start() in span for span in _logged_by_failed_calls)
        return re.match(STATUS_POLL, entry[0]) or (has_failed and re.match(r"\S+ data race", entry[0]))

    return [entry[0] for entry in re.compile(r"^\S.*(?:\n\t.*)*", re.M).finditer(log, start) if not is_meant(entry)]


ATTEMPTS = (try_case, try_bad_indices, try_case, try_bad_indices, try_case, try_bugs, try_scatters)


def search(seeds, ways):
    outcomes, counts = Counter(), Counter()
    try:
        for seed in seeds:
            way, logged = ways[seed % len(ways)], len(oclgrind_log())
            try:
                outcome = ATTEMPTS[seed // len(ways) % len(ATTEMPTS)](random.Random(seed), way, counts)
                found = oclgrind_findings(oclgrind_log(), logged)
                assert not found, f"Oclgrind has found something:\n{found[0]}"
            except Exception:
                outcome = "failed"
                print(f"seed {seed} failed on {way}\n{traceback.format_exc(limit=-3)}", flush=True)
            outcomes[outcome] += 1
    finally:
        print(outcomes.total(), dict(outcomes), "on the way:", dict(counts))
    return outcomes


if __name__ == "__main__":
    if "--asan" in sys.argv:
        sys.argv.remove("--asan")
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | sanitizing_environment())
    if "--scatters" in sys.argv:
        sys.argv.remove("--scatters")
        ATTEMPTS = (try_scatters,)
    if "--gpu" in sys.argv:
        sys.argv.remove("--gpu")
    else:
        cuda_double.install()
    if log := os.environ.get("OCLGRIND_LOG"):
        # Oclgrind empties it only with the first context, and findings up to its old length would be skipped.
        Path(log).write_text("")
    warnings.simplefilter("ignore")
    sys.exit(bool(search(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:] or WAYS)["failed"]))
