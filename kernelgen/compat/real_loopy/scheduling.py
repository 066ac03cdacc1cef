"""The automatic schedules of one converted kernel, each for a range of sizes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernelgen.api.compilation import CompiledKernel, compile
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import fix_parameters
from kernelgen.autoschedule.entry import scheduled
from kernelgen.autoschedule.workbench import Choices
from kernelgen.dispatch.automatic import (
    LITTLE_WORK,
    hints_for,
    inner_bounds,
    keeps_bits_when_scheduled,
    sizes_to_schedule_for,
)
from kernelgen.ir.expr import data_in
from kernelgen.legality.plan import completed
from kernelgen.runtime import host
from kernelgen.runtime.binding import Binder
from kernelgen.runtime.c_compiler import can_use_threads
from kernelgen.runtime.executable import contract_of
from kernelgen.support.cache import cached

# In seconds. Small calls get a schedule once they have taken this long in all.
_HOT = 0.1
# In iterations, for a kernel that cannot get its schedule later, since that might change its bits.
_LITTLE_FOR_GOOD = 2**15
# The inner loops of libraries run over an element's nodes or an expansion's terms, and have few different lengths.
_LONGEST_PINNED, _MOST_PINNED_VERSIONS = 128, 6


@dataclass
class Version:
    compiled: CompiledKernel
    # The most that each size may be.
    limits: Mapping[str, int]
    # The sizes that are constants in it.
    pinned: Mapping[str, int]
    # The time that its calls have taken, if more of that may earn it a schedule.
    seconds: float | None = None

    def fits(self, sizes: Mapping[str, int]) -> bool:
        is_pinned_alike = all(sizes[name] == value for name, value in self.pinned.items())
        return is_pinned_alike and all(sizes[name] <= most for name, most in self.limits.items())


class Versions:
    """Compiles a kernel for "c" or "cuda" as its calls need it. Small calls on the CPU run as written."""

    def __init__(self, kernel: Kernel, target: str) -> None:
        self.kernel, self.target = kernel, target
        self.whole = completed(self.kernel.ir)
        self.binder = Binder(self.whole, contract_of(self.whole))
        self.versions: list[Version] = []

    def _new_version(self, sizes: Mapping[str, int], is_hot: bool) -> Version:
        whole = self.whole
        has_unknown_work = any(data_in(each.expression, *each.predicates) for each in whole.instructions)
        may_heat = keeps_bits_when_scheduled(whole, whole.options)
        hints: dict[str, int] | None
        if is_hot or has_unknown_work or self.target != "c":
            hints, limits = hints_for(whole, sizes)
        else:
            hints, limits = sizes_to_schedule_for(whole, sizes, LITTLE_WORK if may_heat else _LITTLE_FOR_GOOD)
        if hints is None:
            return Version(compile(self.kernel, self.target), limits, {}, 0.0 if may_heat else None)
        may_pin = sum(bool(each.pinned) for each in self.versions) < _MOST_PINNED_VERSIONS
        short = inner_bounds(whole) & whole.parameters if may_pin else ()
        pinned = {name: sizes[name] for name in sorted(short) if 1 <= sizes[name] <= _LONGEST_PINNED}

        def schedule() -> Kernel:
            kernel = fix_parameters(self.kernel, None, **pinned) if pinned else self.kernel
            expected = {name: hints.get(name, 1) for name in kernel.ir.parameters}
            return replace(scheduled(kernel, self.target, expected, Choices()), previous=None)

        key = ("loopy schedule", whole.fingerprint(), self.target, repr((hints, pinned, host.cpu(), can_use_threads())))
        return Version(compile(cached(key, schedule), self.target), limits, pinned)

    def run(self, sizes: Mapping[str, int], values: Mapping[str, object]) -> object:
        """Run a call whose parameters have these `sizes`, and return what the compiled kernel does."""
        version = next((each for each in self.versions if each.fits(sizes)), None)
        if version is None or (version.seconds or 0) > _HOT:
            version = self._new_version(sizes, is_hot=version is not None)
            self.versions.insert(0, version)
        start = time.perf_counter()
        result = version.compiled(**{name: value for name, value in values.items() if name not in version.pinned})
        if version.seconds is not None:
            version.seconds += time.perf_counter() - start
        return result
