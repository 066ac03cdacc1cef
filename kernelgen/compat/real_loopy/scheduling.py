"""The automatic schedules of one converted kernel, each for a range of sizes."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kernelgen.api.compilation import CompiledKernel, compile
from kernelgen.api.kernel import Kernel
from kernelgen.autoschedule.entry import scheduled
from kernelgen.autoschedule.workbench import Choices
from kernelgen.dispatch.automatic import hints_for, keeps_bits_when_scheduled, sizes_to_schedule_for
from kernelgen.ir.expr import data_in
from kernelgen.legality.plan import completed
from kernelgen.runtime import host
from kernelgen.runtime.binding import Binder
from kernelgen.runtime.executable import contract_of
from kernelgen.support.cache import cached

# In seconds. Small calls get a schedule once they have taken this long in all.
_HOT = 0.1


@dataclass
class Version:
    compiled: CompiledKernel
    # The most that each size may be.
    limits: Mapping[str, int]
    # The time that its calls have taken, if more of that may earn it a schedule.
    seconds: float | None


class Versions:
    """Compiles a kernel for "c" or "cuda" as its calls need it. Small calls on the CPU run as written."""

    def __init__(self, kernel: Kernel, target: str) -> None:
        # Its schedules are cached, and the cache holds no user tags.
        self.kernel, self.target = replace(kernel, ir=kernel.ir.without_user_tags()), target
        self.whole = completed(self.kernel.ir)
        self.binder = Binder(self.whole, contract_of(self.whole))
        self.versions: list[Version] = []

    def _new_version(self, sizes: Mapping[str, int], is_hot: bool) -> Version:
        whole = self.whole
        has_unknown_work = any(data_in(each.expression, *each.predicates) for each in whole.instructions)
        choose = hints_for if is_hot or has_unknown_work or self.target != "c" else sizes_to_schedule_for
        hints, limits = choose(whole, sizes)
        if hints is None:
            may_heat = keeps_bits_when_scheduled(whole, whole.options)
            return Version(compile(self.kernel, self.target), limits, 0.0 if may_heat else None)
        expected = dict.fromkeys(whole.parameters, 1) | hints
        key = ("loopy schedule", whole.fingerprint(), self.target, repr((hints, host.cpu())))
        kernel = cached(key, lambda: replace(scheduled(self.kernel, self.target, expected, Choices()), previous=None))
        return Version(compile(kernel, self.target), limits, None)

    def run(self, sizes: Mapping[str, int], values: Mapping[str, object]) -> object:
        """Run a call whose parameters have these `sizes`, and return what the compiled kernel does."""
        fitting = (each for each in self.versions if all(sizes[name] <= most for name, most in each.limits.items()))
        version = next(fitting, None)
        if version is None or (version.seconds or 0) > _HOT:
            version = self._new_version(sizes, is_hot=version is not None)
            self.versions.insert(0, version)
        start = time.perf_counter()
        result = version.compiled(**values)
        if version.seconds is not None:
            version.seconds += time.perf_counter() - start
        return result
