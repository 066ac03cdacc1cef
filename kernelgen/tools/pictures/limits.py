"""The rates that this machine reaches, and how near to them some work comes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.creation import make_kernel
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import add_dtypes, split_iname, tag_inames
from kernelgen.autoschedule.entry import auto_schedule
from kernelgen.autoschedule.timing import best_time
from kernelgen.runtime import host
from kernelgen.runtime.threads import get_num_threads
from kernelgen.tools.counts.work import Work

# Enough sums under way to fill the pipelines, and few enough for 16 registers.
_CHAINS, _STEPS = 12, 4096
_SINGLE = "float32"


@dataclass(frozen=True)
class Measurement:
    """A kernel's time and work. `sizes` are the values of its parameters."""

    name: str
    seconds: float
    work: Work
    sizes: Mapping[str, int]

    @property
    def sizes_text(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.sizes.items())


@dataclass(frozen=True)
class MachineRates:
    """The peak operations per second for each dtype, and the peak bytes per second."""

    machine: str
    operations: Mapping[str, float]
    bandwidth: float

    def share(self, work: Work, seconds: float) -> tuple[str, float]:
        """Return the name of the limit that bounds some work, and the fraction of it that the work reaches."""
        times = {
            "arithmetic": (work.operations or 0) / self.operations[work.dtype],
            "memory": (work.bytes or 0) / self.bandwidth,
        }
        limit = max(times, key=times.__getitem__)
        return limit, times[limit] / seconds

    def __str__(self) -> str:
        peaks = "".join(f"{rate / 1e9:.1f} GFLOP/s in {dtype}, " for dtype, rate in self.operations.items())
        return f"limits measured on {self.machine}: {peaks}{self.bandwidth / 1e9:.1f} GB/s"


def _rate(kernel: Kernel, target: str, values: Mapping[str, object], work: int) -> float:
    compiled = compile_kernel(kernel, target)
    return work / best_time(lambda: compiled.executable.timed_run(values))


@functools.cache
def _measure_arithmetic(target: str, dtype: str, threads: int) -> float:
    """Return the operations per second of independent chains of fused multiply-adds in registers."""
    lanes = host.vector_bytes() // np.dtype(dtype).itemsize if target == "c" else 64
    kernel = make_kernel(
        f"{{[g,c,t,v]: 0<=g<n and 0<=c<{_CHAINS} and 0<=t<{_STEPS} and 0<=v<{lanes}}}",
        "for g, c, v\n<>s = x[g,c,v]\nfor t\ns = s*a + b\nend\nx[g,c,v] = s\nend",
        seq_dependencies=True,
    )
    kernel = tag_inames(
        add_dtypes(kernel, {"x,a,b": dtype}), {"g": "g.0", "c": "ilp", "v": "vec" if target == "c" else "l.0"}
    )
    kernel = split_iname(kernel, "t", 4, inner_tag="unr")
    chains = np.ones((8192 if target == "cuda" else 4096, _CHAINS, lanes), dtype)
    return _rate(kernel, target, {"x": chains, "a": 0.5, "b": 0.5}, 2 * _STEPS * chains.size)


@functools.cache
def _measure_bandwidth(target: str, threads: int) -> float:
    """Return the bytes per second of a triad on arrays that no cache holds."""
    kernel = auto_schedule(add_dtypes(make_kernel("{[i]: 0<=i<n}", "a[i] = b[i] + 3*c[i]"), {"b,c": _SINGLE}), target)
    size = min(max(host.cpu().l3_bytes, 2**25), 2**27)
    return _rate(kernel, target, {name: np.ones(size, _SINGLE) for name in "abc"}, 12 * size)


def measured_limits(target: str, dtypes: Collection[str]) -> MachineRates:
    """Return a target's limits. They are measured once in a process for each number of threads."""
    device = compile_kernel(make_kernel("{[i]: 0<=i<n}", "x[i] = x[i]"), target).executable.device_name()
    machine = host.cpu_name() if target == "c" else device
    threads = get_num_threads() if target == "c" else 0
    operations = {dtype: _measure_arithmetic(target, dtype, threads) for dtype in sorted(dtypes)}
    return MachineRates(machine, operations, _measure_bandwidth(target, threads))
