"""What schedules and compilers need to know of a CPU, and the CPUs that can be named."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.errors import KernelgenError, unknown

# The version that a file for several CPUs always has, since every x86-64 CPU can run it.
BASELINE = "x86-64"
_V2 = ("ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd")
# Instructions that only tell apart the CPUs of one vector width. AMD alone has sse4a.
_MARKS = {
    "znver2": "sse4a",
    "znver3": "sse4a vpclmulqdq",
    "cascadelake": "avx512vnni",
    "icelake-server": "avx512vnni avx512vbmi2",
    "sapphirerapids": "avx512vnni avx512vbmi2 avx512bf16",
    "znver4": "avx512vnni avx512vbmi2 avx512bf16 sse4a",
    "znver5": "avx512vnni avx512vbmi2 avx512bf16 sse4a",
}
_PORTABLE_FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math")


@dataclass(frozen=True)
class Cpu:
    """A CPU, by the name that compilers know.

    `l2_bytes` is for one core, and `l3_bytes` is all that a core can reach.
    """

    name: str
    vector_bytes: int
    l2_bytes: int
    l3_bytes: int
    is_arm: bool = False

    @property
    def vector_registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.is_arm else 16

    @property
    def features(self) -> tuple[str, ...]:
        """The instructions beyond the baseline's that its version uses, by the names that gcc and clang can test."""
        return {16: () if self.name == BASELINE else _V2, 32: _V3, 64: _V4}[self.vector_bytes]

    @property
    def marks(self) -> tuple[str, ...]:
        """Further instructions, by which it is recognised among CPUs with its `features`."""
        return tuple(_MARKS.get(self.name, "").split())

    def flags(self, is_gcc: bool) -> list[str]:
        """Return the compiler flags that optimise for this CPU."""
        flags = list(_PORTABLE_FLAGS)
        if self.is_arm:
            return [*flags, f"-{'march' if self.name.startswith('armv') else 'mcpu'}={self.name}"]
        # By default gcc uses only half the width of AVX-512.
        flags += [f"-march={self.name}", "-mprefer-vector-width=512"]
        if is_gcc:
            # For AMD it avoids FMA in sums. clang only warns of this parameter.
            flags.append("--param=avoid-fma-max-bits=0")
        return flags


# Names, the bytes of a vector, L2 in KiB, L3 in MiB, and whether they are Arm's.
_FAMILIES = (
    ("x86-64 x86-64-v2", 16, 256, 16, False),
    ("x86-64-v3 haswell broadwell skylake", 32, 256, 32, False),
    ("znver2", 32, 512, 16, False),
    ("znver3", 32, 512, 32, False),
    ("x86-64-v4 skylake-avx512 cascadelake znver4 znver5", 64, 1024, 32, False),
    ("icelake-server", 64, 1280, 48, False),
    ("sapphirerapids", 64, 2048, 96, False),
    ("armv8-a", 16, 512, 16, True),
    ("neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2", 16, 1024, 32, True),
)
KNOWN_CPUS = {
    name: Cpu(name, width, l2 << 10, l3 << 20, is_arm)
    for names, width, l2, l3, is_arm in _FAMILIES
    for name in names.split()
}


def require_cpu(name: str) -> None:
    if name not in ("native", *KNOWN_CPUS):
        raise KernelgenError(unknown("CPU", name, ("native", *KNOWN_CPUS)))


def versions_for(names: Sequence[str]) -> list[str]:
    """Return the CPUs that a file for these has versions for, in the order in which it tries them.

    For several, that is the widest first and the baseline last. Of CPUs that cannot be told apart, the first stays.
    """
    names = list(dict.fromkeys(names))
    for name in names:
        require_cpu(name)
    if len(names) == 1:
        return names
    if "native" in names:
        raise KernelgenError("native cannot be one of several CPUs; give this machine's CPU by its name")
    if arm := [name for name in names if KNOWN_CPUS[name].is_arm]:
        raise KernelgenError(
            f"only x86-64 CPUs can share a file, and {arm[0]} is Arm's. Code for armv8-a runs on all of those."
        )
    distinct: dict[tuple[str, ...], Cpu] = {}
    for cpu in (KNOWN_CPUS[name] for name in (*names, BASELINE)):
        distinct.setdefault(cpu.features + cpu.marks, cpu)
    return [cpu.name for cpu in sorted(distinct.values(), key=lambda cpu: (-len(cpu.features), -len(cpu.marks)))]


def flags_for(cpus: Sequence[Cpu], is_gcc: bool) -> list[str]:
    """Return the compiler flags for a file with versions for these CPUs. With several, it needs no -march."""
    return cpus[0].flags(is_gcc) if len(cpus) == 1 else list(_PORTABLE_FLAGS)
