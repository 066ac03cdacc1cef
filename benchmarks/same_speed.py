"""Each computation in all its spellings, under the automatic scheduler with `fastmath`.

    PYTHONPATH=examples python benchmarks/same_speed.py [FAMILY ...]

A figure is a spelling's time over that of the fastest in its family.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from functions import assert_same, outcome
from polybench.program import Program
from spellings import PROGRAMS
from timing import best_times, wall_time

import kernelgen as kg


def timed_run(program: Program) -> Callable[[], float]:
    """Check a program against its loops as written, and return a function that times one run from the start."""
    ours = kg.jit(program.function, fastmath=True)
    initial, arguments, others = (program.arguments(*program.large) for _ in range(3))
    written = kg.jit(program.function, schedule=lambda kernel: kernel, parallel=False)
    assert_same(outcome(ours(*arguments), arguments), outcome(written(*others), others))
    changed = [(array, old) for array, old in zip(arguments, initial, strict=True) if not np.array_equal(array, old)]

    def run() -> float:
        for array, old in changed:
            array[...] = old
        return wall_time(partial(ours, *arguments))

    return run


def main() -> None:
    os.environ["KERNELGEN_NO_CACHE"] = "1"
    families: dict[str, dict[str, Program]] = defaultdict(dict)
    for name, program in PROGRAMS.items():
        family, spelling = name.split(":")
        families[family][spelling] = program
    for family in sys.argv[1:] or families:
        runs = {spelling: timed_run(program) for spelling, program in families[family].items()}
        times = best_times(runs, rounds=8, pause=0, measure=lambda run: run())
        best = min(times.values())
        print(f"{family} ({best:.4f} s): {', '.join(f'{name} {time / best:.2f}' for name, time in times.items())}")


if __name__ == "__main__":
    main()
