"""The CPU that this process runs on."""

from __future__ import annotations

import functools
import os
import platform
import re
from pathlib import Path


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
    sizes = f"vectors of {vector_bytes()} bytes, L2 of {cache_bytes(2) // 1024} KiB"
    return f"{(*names, platform.machine())[0]}, {threads} threads, {sizes}"


def vector_bytes() -> int:
    """The width of this CPU's vectors, for choosing tile sizes."""
    features = cpu_description().split()
    return 64 if "avx512dq" in features else 32 if "avx2" in features else 16


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of one core's data cache at level 1 or 2, or of the shared one at level 3.

    Where Linux does not tell, it is a common one.
    """
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        found, kind, size = (
            (folder / name).read_text().strip() if (folder / name).exists() else ""
            for name in ("level", "type", "size")
        )
        if found == str(level) and kind != "Instruction" and size.endswith("K"):
            return 1024 * int(size[:-1])
    return {1: 32, 2: 512, 3: 32768}[level] * 1024


def vector_registers() -> int:
    return 32 if vector_bytes() == 64 or platform.machine().lower() in ("aarch64", "arm64") else 16
