"""Generated nests under the automatic scheduler, beside the same loops as written. Both have `fastmath`.

    PYTHONPATH=examples python benchmarks/never_slower.py [FIRST_SEED STOP]

A ratio is the speed with the schedule over that without. The source of each nest that is 10% slower is printed.
"""

import os
import statistics
import sys
from functools import partial

import numpy as np
from generated_nests import generated
from timing import best_times, wall_time

import kernelgen as kg

LEAST = 1 / 1.1


def ratio(seed: int) -> tuple[float, float]:
    """Return a nest's ratio, and the time of its first call."""
    program, _ = generated(seed)
    runs = {
        name: partial(kg.jit(program.function, fastmath=True, **options), *program.arguments(*program.large))
        for name, options in (("ours", {}), ("written", {"schedule": lambda kernel: kernel, "parallel": False}))
    }
    first, _ = map(wall_time, runs.values())
    for ours, theirs in zip(runs["ours"].args, runs["written"].args, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-2 if np.result_type(ours) == np.float32 else 1e-9)
    # Where arrays lie in memory affects the speed, so both get the same ones.
    runs["written"] = partial(runs["written"].func, *runs["ours"].args)
    times = best_times(runs, rounds=2, pause=0)
    if times["written"] < LEAST * times["ours"]:
        # A loss may be the machine's noise, which more runs remove.
        times = best_times(runs, rounds=8, pause=0.01)
    return times["written"] / times["ours"], first


def main() -> None:
    os.environ["KERNELGEN_NO_CACHE"] = "1"
    results = {}
    for seed in range(*map(int, sys.argv[1:] or [200])):
        results[seed] = speed, first = ratio(seed)
        print(f"{seed:4} {speed:6.2f}  first call {first:.2f} s", flush=True)
        if speed < LEAST:
            print(generated(seed)[1])
    ratios, firsts = zip(*results.values(), strict=True)
    print(
        f"geometric mean {statistics.geometric_mean(ratios):.2f}; minimum {min(ratios):.2f}; "
        f"{sum(each < LEAST for each in ratios)} of {len(ratios)} are more than 10% slower; "
        f"first call: median {statistics.median(firsts):.2f} s, maximum {max(firsts):.2f} s"
    )


if __name__ == "__main__":
    main()
