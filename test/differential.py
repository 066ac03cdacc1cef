"""The search for wrong results: random kernels under random schedules, on every way of running them.

    python test/differential.py FIRST_SEED STOP [c] [sanitized] [opencl] [cuda] [--gpu]

Each case takes the next of the ways in turn. What is accepted must equal the interpreter's result, and what is
refused must have a true witness. With OCLGRIND_LOG set, a case also fails if Oclgrind writes to that file.
CUDA runs on the CPU, unless `--gpu` is given.
"""

import os
import random
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import cuda_double
import numpy as np
from random_kernels import arguments, random_kernel
from random_schedules import USUAL_SIZE, random_step
from witnesses import verdict_on

import kernelgen as kg
from kernelgen.offline.exports import Export
from kernelgen.offline.loading import Definition
from kernelgen.offline.sources import files_for

WAYS = ("c", "sanitized", "opencl", "cuda")
SIZES = (0, 1, 2, USUAL_SIZE)
# Long enough for compilers' vector loops, and so too long for the interpreter.
LONG_SIZE = 49
STRICT = "-std=c11 -O0 -Wall -Wextra -Werror -fopenmp -fsanitize=address,undefined -fno-sanitize-recover"
# What only a target finds out, since it depends on where temporaries live and on what a launch is.
REFUSED_BY_TARGETS = (
    "a loop that only data bounds",
    "is bounded by data that cannot",
    "needs groups of",
    "no barrier can stand",
)


def run_sanitized(knl, calls):
    """As an emitted file in a program of its own, which reads the arrays and writes them back."""
    export = Export(Definition("knl", knl, Path("k.py"), 1), knl, {})
    arrays = [name for name in calls[0] if name != "n"]
    lines = ['#include <stdio.h>\n#include <stdlib.h>\n#include "k.h"\nint main(void) {']
    for values in calls:
        sizes = {name: values[name].nbytes for name in arrays}
        lines += [
            "{",
            *(f"void *{a} = malloc({size}); if (!fread({a}, {size}, 1, stdin)) return 9;" for a, size in sizes.items()),
        ]
        lines.append(
            f"if ({knl.name}({', '.join(str(values['n']) if a.name == 'n' else a.name for a in knl.args)})) return 8;"
        )
        lines += [*(f"fwrite({name}, {size}, 1, stdout); free({name});" for name, size in sizes.items()), "}"]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (
            files_for(Path("k.py"), [export], "c", False) | {"main.c": "\n".join([*lines, "}"])}
        ).items():
            Path(folder, name).write_text(text)
        given = b"".join(values[name].tobytes() for values in calls for name in arrays)
        done = subprocess.run(
            f"gcc {STRICT} k.c main.c -lm && ./a.out", shell=True, cwd=folder, input=given, capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()[:2000]
    position = 0
    for array in (values[name] for values in calls for name in arrays):
        array[...] = np.frombuffer(done.stdout, array.dtype, array.size, position).reshape(array.shape)
        position += array.nbytes


def is_accepted(knl, refusals):
    try:
        kg.check(knl)
    except kg.IllegalTransformError as error:
        refusals[verdict_on(knl, str(error))] += 1
        return False
    except kg.KernelgenError:
        return False
    return True


def random_case(rng, target, is_automatic, refusals):
    """A kernel, and the same under a schedule."""
    knl = written = random_kernel(rng)
    assert is_accepted(written, refusals)
    if is_automatic:
        return written, kg.auto_schedule(written, target, {"n": rng.choice([40, 3000])}, budget=600)
    for number in range(rng.randint(2, 9)):
        candidate, is_declaration = random_step(rng, knl, target, number == 0) or (None, False)
        # Most refused steps are dropped, so that long legal schedules come about.
        if candidate and ((rng.random() < 0.12 and not is_declaration) or is_accepted(candidate, refusals)):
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


def compare(written, knl, way, seed=0):
    """Raises unless the kernel gives what the interpreter makes of the written one. False if that cannot run."""
    try:
        expected = results_of(kg.compile(written, "reference"), written, SIZES, seed)
    except kg.KernelgenError:
        return False
    # The bounds check takes a bound from data for any value, and a number may not fit a narrow type.
    if USUAL_SIZE not in expected:
        return False
    if way == "c" and "n" in written.arg_dict and seed % 2:
        plain = kg.compile(written, build_options="-O0")
        expected |= results_of(plain, written, [LONG_SIZE], seed)
    actual = {n: arguments(knl, n, seed) for n in expected}
    if way == "sanitized":
        run_sanitized(knl, list(actual.values()))
    else:
        function = kg.compile(knl, way)
        for values in actual.values():
            function(**values)
    for n, values in expected.items():
        for name, value in values.items():
            assert np.array_equal(actual[n][name], value, equal_nan=True), (
                f"{name} differs for n={n}\n{written.written}\n{knl.history}"
            )
    return True


def try_case(rng, way, refusals):
    """What came of one kernel and one schedule. It raises if anything is wrong, and counts the refusals by kind."""
    is_automatic = rng.random() < 0.12
    written, knl = random_case(rng, "c" if way == "sanitized" else way, is_automatic, refusals)
    if not is_accepted(knl, refusals):
        assert not is_automatic
        return "refused"
    try:
        if not compare(written, knl, way, rng.randrange(1000)):
            return "no valid kernel"
    except kg.KernelgenError as error:
        is_by_hand = not is_automatic and (knl.meaning or any(step.name == "add_barrier" for step in knl.history))
        if is_by_hand and any(words in str(error) for words in REFUSED_BY_TARGETS):
            return "refused by the target"
        raise
    return "accepted" if knl.meaning else "untransformed"


def search(seeds, ways):
    outcomes, refusals = Counter(), Counter()
    log = Path(os.environ.get("OCLGRIND_LOG", os.devnull))
    try:
        for seed in seeds:
            way, logged = ways[seed % len(ways)], log.exists() and log.stat().st_size
            try:
                outcome = try_case(random.Random(seed), way, refusals)
                assert (log.exists() and log.stat().st_size) == logged, f"Oclgrind has found something: see {log}"
            except Exception:
                outcome = "failed"
                print(f"seed {seed} failed on {way}\n{traceback.format_exc(limit=-3)}", flush=True)
            outcomes[outcome] += 1
    finally:
        print(outcomes.total(), dict(outcomes), "refusals:", dict(refusals))
    return outcomes


if __name__ == "__main__":
    if "--gpu" in sys.argv:
        sys.argv.remove("--gpu")
    else:
        cuda_double.install()
    warnings.simplefilter("ignore")
    sys.exit(bool(search(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:] or WAYS)["failed"]))
