"""The method that all benchmarks share: check, warm up, alternate, and keep the best."""

import time
from collections.abc import Callable, Mapping


def wall_time(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def best_times(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    pause: float = 0.3,
    measure: Callable[[Callable[[], object]], float] = wall_time,
) -> dict[str, float]:
    """The pause lets the last contestant's idle threads stop spinning."""
    best = dict.fromkeys(contestants, float("inf"))
    for _ in range(rounds):
        for name, function in contestants.items():
            time.sleep(pause)
            best[name] = min(best[name], *(measure(function) for _ in range(3)))
    return best
