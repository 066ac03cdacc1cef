"""Random Python functions that go wrong: bad indices, narrow integers, integers near 2^63, and iterations that raise.

Under `kg.jit` each must raise what CPython raises and leave its arguments as CPython does. It may also raise
OverflowError, but only if CPython met an integer past 64 bits. For a longer search, with AddressSanitizer:

    python test/harness/random_faults.py FIRST_SEED STOP [TARGET] [automatic]
"""

import inspect
import os
import random
import subprocess
import sys
import warnings

import numpy as np
import random_functions
from random_functions import HUGE, KINDS, Impossible, WideWatch, Writer, jitted, outcome, same, write_module

DTYPES = [np.int64] * 4 + [np.int32, np.int8, np.uint8, np.uint16]


class FaultyWriter(Writer):
    def index(self, scope, size, negative=True):
        def known():
            return self.pick([index for index, _ in scope.indices])

        def product():
            return f"({known()} * {self.pick([*scope.sizes(), known()])} + {self.pick([known(), '0'])})"

        if not negative or size not in scope.positive or self.chance(0.8):
            return super().index(scope, size, negative)
        return self.one_of(
            (4, lambda: self.element(scope, "int")),
            (3, lambda: self.pick(scope.variables("int"))),
            (1, lambda: f"({known()} {self.pick('+-')} {self.pick([1, 2, 'k'])})"),
            (1.5, product),
        )

    def scalar(self, scope, kind, depth=2):
        def part(kind=kind):
            return self.scalar(scope, kind, depth - 1)

        if depth <= 0 or self.chance(0.75):
            return super().scalar(scope, kind, depth)
        if kind == "float":
            return self.pick(["float(math.floor(math.sqrt({} + 2)))", "(8.0 // float({}))"]).format(part())
        return self.one_of(
            (3, lambda: f"({self.pick([7, 'k'])} {self.pick(['//', '%'])} int({part()}))"),
            (2, lambda: f"(int({part()}) {self.pick('+-*')} {self.pick(HUGE)})"),
            (2, lambda: f"(int({part()}) * {self.pick(HUGE)} {self.pick(['% 1000003', '& 255', '>> 60'])})"),
            (1, lambda: f"(1 << int({part()}))"),
        )


def arguments(seed, function):
    """Return three tuples of arguments, with one narrow dtype for all arrays of integers, and at times a huge `k`."""
    rng, names = random.Random(seed), list(inspect.signature(function).parameters)
    dtype = rng.choice(DTYPES)

    def changed(name, value):
        if isinstance(value, np.ndarray) and value.dtype.kind == "i" and dtype is not np.int64:
            return (abs(value) * (25 if value.size == 3 else 1)).astype(dtype)
        return rng.choice(HUGE) if name == "k" and rng.random() < 0.15 else value

    return [tuple(map(changed, names, values)) for values in random_functions.arguments(seed, function)]


def watched_runs(text, seed):
    """Return, for each tuple of arguments, whether an integer passed 64 bits. Raise Impossible for a useless text."""
    watch = WideWatch()
    f = watch.function(text)
    passed = [watch.passes_64_bits(f, values) for values in arguments(seed, f)]
    if len(watch.lines - watch.reached) > 0.4 * len(watch.lines):
        raise Impossible
    return passed


def case(seed):
    rng = random.Random(seed)
    results, with_helper = rng.choice([KINDS, ["int"], []]), rng.random() < 0.15
    while True:
        try:
            text = "import math\n" + write_module(rng, results, with_helper, False, FaultyWriter)
            # A shift by a huge count would take all memory before the watch could see its value.
            text = text.replace("1 << int(", "1 << min_70(") + "def min_70(x):\n    return min(int(x), 70)\n"
            return text, watched_runs(text, seed)
        except Impossible:
            pass


def check(seed, **jit_options):
    """Return how the calls ended. A difference is an AssertionError, and a refusal passes through."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        text, passed_64_bits = case(seed)
        verdict = "agreed"
        with jitted(text, seed, **jit_options) as (f, compiled):
            for ours, theirs, may_overflow in zip(arguments(seed, f), arguments(seed, f), passed_64_bits, strict=True):
                expected, actual = outcome(f, theirs), outcome(compiled, ours)
                if may_overflow and isinstance(actual, OverflowError):
                    verdict = "overflowed"
                    continue
                got, wanted = (actual, *ours), (expected, *theirs)
                assert same(got, wanted), " ".join(f"{got}, not {wanted}".split()) + f"\n{text}"
                if isinstance(expected, Exception) and verdict != "IndexError":
                    verdict = "IndexError" if isinstance(expected, IndexError) else "raised alike"
    return verdict


def sanitizing_environment():
    """Return the variables with which a new Python builds and runs its kernels under the sanitizers."""
    # The C++ library must be there from the start, for the exceptions of islpy.
    asked = (["gcc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so.6"))
    libraries = [subprocess.check_output(command, text=True).strip() for command in asked]
    return {
        "CC": "env -u LD_PRELOAD gcc -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
    }


if __name__ == "__main__":
    if "-fsanitize" not in os.environ.get("CC", "") and sys.argv[3:4] in ([], ["c"], ["host"]):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | sanitizing_environment())
    random_functions.search(*sys.argv[1:], check=check, may_refuse=True)
