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

from kernelgen.errors import KernelgenError, unknown
from kernelgen.runtime.cpus import KNOWN_CPUS, Cpu


@functools.cache
def cpu_description() -> str:
    """All that `-march=native` depends on. Without Linux's list of features, it is the machine's name."""
    info = Path("/proc/cpuinfo")
    lines = (
        re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*$", info.read_text(), re.M) if info.exists() else []
    )
    return "\n".join([platform.machine(), *(dict.fromkeys(lines) or [platform.node()])])


def cpu_name() -> str:
    """With what decides which schedule is the fastest."""
    names = re.findall(r"^(?:model name|CPU part)\s*: *(.*)$", cpu_description(), re.M)
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    sizes = f"vectors of {vector_bytes()} bytes, L2 of {cpu().l2_bytes // 1024} KiB"
    return f"{(*names, platform.machine())[0]}, {threads} threads, {sizes}"


def _cache_bytes(level: int, usual: int) -> int:
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        found, kind, size = (
            (folder / name).read_text().strip() if (folder / name).exists() else ""
            for name in ("level", "type", "size")
        )
        if found == str(level) and kind != "Instruction" and size.endswith("K"):
            return 1024 * int(size[:-1])
    return usual


@functools.cache
def native_cpu() -> Cpu:
    """Where Linux does not tell a cache's size, it is a common one."""
    features, is_arm = cpu_description().split(), platform.machine().lower() not in ("x86_64", "amd64")
    width = 64 if "avx512dq" in features else 32 if "avx2" in features else 16
    return Cpu("native", width, _cache_bytes(2, 512 << 10), _cache_bytes(3, 32 << 20), is_arm)


_chosen: ContextVar[Cpu | None] = ContextVar("cpu", default=None)


def cpu() -> Cpu:
    """The one that schedules and vectors are made for."""
    return _chosen.get() or native_cpu()


@contextmanager
def building_for(name: str) -> Iterator[Cpu]:
    if name not in ("native", *KNOWN_CPUS):
        raise KernelgenError(unknown("CPU", name, ("native", *KNOWN_CPUS)))
    token = _chosen.set(KNOWN_CPUS.get(name))
    try:
        yield cpu()
    finally:
        _chosen.reset(token)


def vector_bytes() -> int:
    """The width of the CPU's vectors, for choosing tile sizes. Under `kernelgen emit --cpu`, it is that CPU's."""
    return cpu().vector_bytes
