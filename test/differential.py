"""The long search: random kernels of mixed types under every transform, on every way of running them.

    python test/differential.py FIRST_SEED STOP [c] [sanitized] [opencl] [cuda]

Each case takes the next of the ways in turn. What is accepted must equal the interpreter's result, and what is
refused must have a true witness. For Oclgrind, run it under `oclgrind --data-races --log FILE`, and read the file.
"""

import contextlib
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
import random_features
import random_kernels
from random_kernels import EXTENT
from witnesses import verdict_on

import kernelgen as kg
from kernelgen.analysis.boxes import Unbounded
from kernelgen.offline.exports import Export
from kernelgen.offline.loading import Definition
from kernelgen.offline.sources import files_for

SIZES = (0, 1, 2, 7)
# Signed integers, so that every order of a sum gives the same, and no mixture becomes a float.
DTYPES = ("int64", "int64", "int32", "int16", "int8")
STRICT = "-std=c11 -O0 -Wall -Wextra -Werror -fopenmp -fsanitize=address,undefined -fno-sanitize-recover"


def random_kernel(rng):
    has_features = rng.random() < 0.3
    writer = (random_features.FeatureWriter if has_features else random_kernels.Writer)(rng)
    writer.block([], [])
    dtypes = DTYPES[:3] if has_features else DTYPES
    shapes = {name: (EXTENT,) * (2 if name in "abx" else 1) for name in "abxpqy"}
    arguments = [kg.GlobalArg(name, rng.choice(dtypes), shape=shape) for name, shape in shapes.items()]
    arguments += [kg.GlobalArg("at,ends", np.int64, shape=EXTENT), kg.ValueArg("n", np.int64)]
    text = "\n".join(writer.lines)
    knl = kg.make_kernel(writer.domains or "{:}", text, arguments, assumptions="n >= 0", seq_dependencies=True)
    turn = kg.make_function("{[j]: 0<=j<m}", "<>t = u[m-1-j]\nv[j] = t + j", ["u", "v", "m"], name="turn")
    return kg.merge([knl, turn]) if has_features else knl


def random_step(rng, knl, target):
    instruction, other = rng.choice(knl.instructions), rng.choice(knl.instructions)
    loops, own = list(instruction.all_loops) or ["none"], f"id:{instruction.id}"
    loop, outer, temporary = (
        rng.choice(loops),
        rng.choice(loops),
        rng.choice(sorted(knl.temporary_variables) or ["none"]),
    )
    steps = [
        *[lambda: random_features.random_step(rng, knl)] * 24,
        *[lambda: kg.auto_schedule(knl, target, {"n": rng.choice([40, 3000])}, budget=600)] * 3,
        lambda: kg.cut_iname(knl, loop, f"{loop} < {rng.choice([outer, '2', 'n - 2'])}"),
        lambda: kg.move_instructions(knl, own, before=f"id:{other.id}"),
        lambda: kg.tag_inames(kg.make_reduction(knl, loop, own), {loop: rng.choice(["vec", "l.0", "g.0"])}),
        lambda: kg.buffer_array(knl, instruction.target, "", within=own, outer_inames=loops[:1]),
        lambda: kg.map_domain(knl, f"{{[{outer}, {loop}] -> [u0, v0]: u0 = {loop} + {outer} and v0 = {outer}}}"),
        lambda: kg.affine_map_inames(knl, loop, "w0", f"w0 = {loop} + 2"),
        lambda: kg.rename_inames(knl, [loop, *other.loops[-1:]], "both", existing_ok=True),
        lambda: kg.untag_inames(knl, loop, object),
        lambda: kg.expand_subst(knl),
        lambda: kg.collect_common_factors_on_increment(knl, instruction.target),
        lambda: kg.unprivatize_temporaries_with_inames(knl, loop),
        lambda: kg.add_padding(knl, temporary, 0, 5),
        lambda: kg.tag_array_axes(knl, temporary, "N0,N1"),
        lambda: kg.split_array_axis(knl, temporary, 0, 2),
        lambda: kg.set_options(knl, stream_threshold=1, prefetch_distance=64, vector_bytes=rng.choice([16, 32])),
    ]  # fmt: skip
    return rng.choice(steps)()


def arguments(knl, n, seed):
    values = random_features.arguments(n, seed)
    return {name: v if name == "n" else v.astype(knl.arg_dict[name].dtype.numpy_dtype) for name, v in values.items()}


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
            f"if (loopy_kernel({', '.join(str(values['n']) if a.name == 'n' else a.name for a in knl.args)})) return 8;"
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


def try_case(rng, way, refusals):
    """What came of one kernel and one schedule. It raises if anything is wrong, and counts the refusals by kind."""
    target = "c" if way == "sanitized" else way
    knl = written = random_kernel(rng)
    assert is_accepted(written, refusals)
    for _ in range(rng.randint(2, 9)):
        with contextlib.suppress(kg.KernelgenError):
            candidate = random_step(rng, knl, target)
            # Most refused steps are dropped, so that long legal schedules come about.
            knl = candidate if rng.random() < 0.15 or is_accepted(candidate, refusals) else knl
    if not is_accepted(knl, refusals):
        return "refused"
    seed = rng.randrange(1000)
    expected, actual = ([arguments(written, n, seed) for n in SIZES] for _ in range(2))
    try:
        reference = kg.compile(written, "reference")
        for values in expected:
            reference(**values)
    except kg.KernelgenError:
        # The bounds check takes a bound from data for any value, and a constant may not fit a narrow type.
        return "no valid kernel"
    try:
        if way == "sanitized":
            run_sanitized(knl, actual)
        else:
            function = kg.compile(knl, target)
            for values in actual:
                function(**values)
    except Unbounded:
        return "needs endless storage"
    for ours, theirs in zip(actual, expected, strict=True):
        for name in "abpq":
            assert np.array_equal(ours[name], theirs[name]), (
                f"{name} differs for n={ours['n']}\n{written}\n{knl.history}"
            )
    return "accepted" if knl.history else "untransformed"


if __name__ == "__main__":
    cuda_double.install()
    warnings.simplefilter("ignore")
    outcomes, refusals, ways = Counter(), Counter(), sys.argv[3:] or ["c", "sanitized", "opencl", "cuda"]
    try:
        for case in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                outcomes[try_case(random.Random(case), ways[case % len(ways)], refusals)] += 1
            except Exception:
                outcomes["failed"] += 1
                print(f"seed {case} failed on {ways[case % len(ways)]}\n{traceback.format_exc(limit=-3)}", flush=True)
    finally:
        print(outcomes.total(), dict(outcomes), "refusals:", dict(refusals))
    sys.exit(bool(outcomes["failed"]))
