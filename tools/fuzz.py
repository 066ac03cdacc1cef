"""Run the random searches of `test/harness` on all cores.

    python tools/fuzz.py                               # every search, in full
    python tools/fuzz.py kernels:3000:4000 fortran     # some seeds of one search, and all of another

Each search is cut into shards, and the searches advance together. A shard that fails or hangs does not stop the others.
Its output stays in `build/fuzz`.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOGS = ROOT / "build" / "fuzz"
# A shard takes about two minutes. One that takes this long has met a loop that does not end.
MOST_SECONDS = 1200


@dataclass(frozen=True)
class Search:
    """A script of the harness, with the seeds for it and the arguments that follow those."""

    script: str
    seeds: range
    arguments: str = ""
    seeds_per_shard: int = 100
    is_under_oclgrind: bool = False

    def shards(self) -> Iterator[range]:
        return (self.seeds[k : k + self.seeds_per_shard] for k in range(0, len(self.seeds), self.seeds_per_shard))


SEARCHES = {
    "kernels": Search("differential.py", range(18000)),
    "races": Search("differential.py", range(18000, 20000), "opencl", is_under_oclgrind=True),
    "sanitized": Search("differential.py", range(20000, 22000), "c --asan"),
    "scatters": Search("differential.py", range(22000, 32000), "--scatters"),
    "functions": Search("random_functions.py", range(10000)),
    "automatic": Search("random_functions.py", range(10000, 11000), "c automatic"),
    "host": Search("random_functions.py", range(11000, 13000), "host"),
    "regions": Search("random_functions.py", range(13000, 14000), "regions"),
    "faults": Search("random_faults.py", range(2000)),
    "programs": Search("random_programs.py", range(2000)),
    "emitted-fortran": Search("random_fortran.py", range(400), "emitted", seeds_per_shard=20),
    "fortran": Search("random_fortran.py", range(400, 600), "c", seeds_per_shard=20),
}


def chosen(word: str) -> tuple[str, Search]:
    """Return the search that NAME or NAME:FIRST:STOP stands for."""
    match = re.fullmatch(r"([\w-]+)(?::(\d+):(\d+))?", word)
    if not match or match[1] not in SEARCHES:
        sys.exit(f"{word!r} is not NAME or NAME:FIRST:STOP. The names are {', '.join(SEARCHES)}.")
    search = SEARCHES[match[1]]
    seeds = range(int(match[2]), int(match[3])) if match[2] else search.seeds
    if not seeds:
        sys.exit(f"{word!r} has no seeds.")
    return match[1], replace(search, seeds=seeds)


def passes(name: str, search: Search, seeds: range) -> bool:
    """Run one shard, and print what came of it."""
    log = LOGS / f"{name}-{seeds.start}-{seeds.stop}.log"
    command = [sys.executable, f"test/harness/{search.script}", str(seeds.start), str(seeds.stop)]
    # Threads that spin would take the cores of the other shards.
    environment = os.environ | {"KERNELGEN_NO_CACHE": "1", "OMP_WAIT_POLICY": "passive"}
    if search.is_under_oclgrind:
        command = ["oclgrind", "--data-races", "--max-errors", "1000000", *command]
        environment |= {"PYOPENCL_CTX": "oclgrind", "OCLGRIND_LOG": str(log.with_suffix(".oclgrind"))}
    # Unlike subprocess's own limit, `timeout` also ends the processes that a search has started.
    command = ["timeout", str(MOST_SECONDS), *command, *search.arguments.split()]
    with log.open("w") as output:
        status = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output).returncode
    outcome = f"FAILED with status {status}, see {log.relative_to(ROOT)}" if status else "passed"
    print(f"{name}:{seeds.start}:{seeds.stop} {outcome}", flush=True)
    return status == 0


def main() -> None:
    searches = [chosen(word) for word in sys.argv[1:] or SEARCHES]
    shards = [(name, search, seeds) for name, search in searches for seeds in search.shards()]
    shards.sort(key=lambda shard: shard[1].seeds.index(shard[2].start) / len(shard[1].seeds))
    LOGS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(lambda shard: passes(*shard), shards))
    print(f"{sum(outcomes)} of {len(outcomes)} shards passed")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
