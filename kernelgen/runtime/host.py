"""The CPU that this process runs on."""

from __future__ import annotations

import functools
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


def vector_bytes() -> int:
    """The width of this CPU's vectors, for choosing tile sizes."""
    features = cpu_description().split()
    return 64 if "avx512dq" in features else 32 if "avx2" in features else 16
