"""Settings from the environment, and the limits on input."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from kernelgen.errors import KernelgenError
from kernelgen.support.progress import in_stage

VERSION = "0.1.0"

MAX_TEXT_LENGTH = 10_000_000
MAX_NESTING = 60
MAX_EXPRESSION_DEPTH = 300
MAX_LOOP_DEPTH = 32
MAX_EXPANDED_NODES = 200_000
MAX_UNROLLED_STATEMENTS = 20_000
MAX_BLOCKS = 5_000
MAX_VERSIONS = 32
# Sizes stay below this, so that no bound or index overflows 64 bits.
LARGEST_SIZE = 2**48

DEFAULT_CACHE_MEGABYTES = 1024

# Set while files are emitted, which may not depend on how long anything takes.
is_reproducible: ContextVar[bool] = ContextVar("is_reproducible", default=False)
# Set while a function that says `cache=False` is compiled.
_is_cache_bypassed: ContextVar[bool] = ContextVar("is_cache_bypassed", default=False)


def _is_enabled(name: str) -> bool:
    """Return whether an environment variable is set to anything but "" or "0"."""
    return os.environ.get(name, "0") not in ("", "0")


def verifies_passes() -> bool:
    """Return whether the verifiers run between passes, as they do in the tests."""
    return _is_enabled("KERNELGEN_VERIFY")


def debugs_everything() -> bool:
    """Return whether the environment puts all that this process runs into the debug mode."""
    return _is_enabled("KERNELGEN_DEBUG_INFO") and not is_reproducible.get()


def checks_everything_finite() -> bool:
    """Return whether the environment asks for `check_finite` in all that this process runs on the target c."""
    return _is_enabled("KERNELGEN_CHECK_FINITE") and not is_reproducible.get()


def debug_directory() -> Path:
    """Return where the debug mode keeps sources and libraries. Nothing deletes them."""
    return Path(os.environ.get("KERNELGEN_DEBUG_DIR") or platformdirs.user_cache_path("kernelgen") / "debug")


def allow_depth(depth: int) -> None:
    """Raise Python's recursion limit for expressions of this depth. Passes need a dozen frames for each level."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 20 * depth))


@contextmanager
def cache_bypassed() -> Iterator[None]:
    """Neither read nor write the disk cache in this thread, until the block ends."""
    token = _is_cache_bypassed.set(True)
    try:
        yield
    finally:
        _is_cache_bypassed.reset(token)


def cache_directory() -> Path | None:
    """Return where compiled kernels are kept, or None if caching is off."""
    if _is_enabled("KERNELGEN_NO_CACHE") or _is_cache_bypassed.get():
        return None
    return Path(os.environ.get("KERNELGEN_CACHE_DIR") or platformdirs.user_cache_dir("kernelgen"))


def cache_limit() -> int:
    """Return the most bytes that the disk cache may hold."""
    text = os.environ.get("KERNELGEN_CACHE_MB") or str(DEFAULT_CACHE_MEGABYTES)
    if not text.strip().isdecimal():
        raise KernelgenError(f"KERNELGEN_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Run a block as a stage of a compile, and print its time if KERNELGEN_DEBUG is set."""
    start = time.perf_counter()
    with in_stage(stage):
        yield
    debug(f"{stage:<28}{1e3 * (time.perf_counter() - start):9.2f} ms")


def debug(message: str) -> None:
    """Print a line if KERNELGEN_DEBUG is set."""
    if _is_enabled("KERNELGEN_DEBUG"):
        print(f"kernelgen: {message}", file=sys.stderr)


def tuning_directory() -> Path:
    """Return where `autotune` keeps its results. They took time to find, so they are no part of the cache."""
    return Path(os.environ.get("KERNELGEN_TUNING_DIR") or platformdirs.user_data_path("kernelgen") / "tuning")
