"""The CPU that this process runs on, or that it builds for."""

from __future__ import annotations

import functools
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from kernelgen.runtime.cpus import KNOWN_CPUS, Cpu, require_cpu


@functools.cache
def cpu_description() -> str:
    """Return all that `-march=native` depends on. Without Linux's list of features, use the machine's name."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    lines = re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*$", text, re.M)
    return "\n".join([platform.machine(), *(dict.fromkeys(lines) or [platform.node()])])


def cpu_name() -> str:
    """Return the CPU's model, with all else that decides which schedule is the fastest."""
    names = re.findall(r"^(?:model name|CPU part)\s*: *(.*)$", cpu_description(), re.M)
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    sizes = f"vectors of {vector_bytes()} bytes, L2 of {cpu().l2_bytes // 1024} KiB"
    model = names[0] if names else platform.machine()
    return f"{model}, {threads} threads, {sizes}"


def _text_of(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def _cache_bytes(level: int, default: int) -> int:
    """Return the size that Linux reports for the data cache of a level, or else `default`."""
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        its_level, kind, size = (_text_of(folder / name) for name in ("level", "type", "size"))
        if its_level == str(level) and kind != "Instruction" and size.endswith("K"):
            return 1024 * int(size[:-1])
    return default


@functools.cache
def native_cpu() -> Cpu:
    """Return the CPU that this process runs on. A cache whose size is unknown gets a common one."""
    features = cpu_description().split()
    is_arm = platform.machine().lower() not in ("x86_64", "amd64")
    width = 64 if "avx512dq" in features else 32 if "avx2" in features else 16
    return Cpu("native", width, _cache_bytes(2, 512 << 10), _cache_bytes(3, 32 << 20), is_arm)


_chosen: ContextVar[Cpu | None] = ContextVar("cpu", default=None)


def cpu() -> Cpu:
    """Return the CPU that schedules and vectors are made for: the native one, except under `building_for`."""
    return _chosen.get() or native_cpu()


@contextmanager
def building_for(name: str) -> Iterator[Cpu]:
    """Make schedules and vectors for the named CPU within the block."""
    require_cpu(name)
    token = _chosen.set(KNOWN_CPUS.get(name))
    try:
        yield cpu()
    finally:
        _chosen.reset(token)


def vector_bytes() -> int:
    """Return the width of the CPU's vectors, for choosing tile sizes.

    Under `kernelgen emit --cpu`, it is that CPU's.
    """
    return cpu().vector_bytes
