"""Timing the launches of a kernel on a device: repeatedly, and yet with the effect of one call."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelgen.codegen.nodes import DeviceCall, For, Statement, nested_statements
from kernelgen.ir.expr import Code
from kernelgen.ir.kernel import KernelIR
from kernelgen.runtime.device import ReadyLaunches
from kernelgen.tools.profiling.runs import Reading, Run, has_run_enough
from kernelgen.tools.profiling.timers import OUTSIDE, TimedCode, Timer, has_several_threads


def _launches_in(body: Iterable[Statement], around: tuple[str, ...] = ()) -> Iterator[tuple[DeviceCall, TimedCode]]:
    for statement in body:
        if isinstance(statement, DeviceCall):
            yield statement, TimedCode(around, has_several_threads(statement))
        else:
            inside = (*around, statement.name) if isinstance(statement, For) else around
            yield from _launches_in(nested_statements(statement), inside)


def _timer_of(launch: DeviceCall) -> Timer:
    return Timer(launch.sources, OUTSIDE) if launch.sources else OUTSIDE


def _is_repeatable(kernel: KernelIR) -> bool:
    """Return whether a kernel neither prints nor has the user's own C, whose effects cannot be undone."""
    has_text = any(isinstance(each.expression, Code) for each in kernel.instructions)
    has_effects = has_text or kernel.preambles or kernel.has_c_functions or kernel.options.is_traced
    return not has_effects and all(map(_is_repeatable, kernel.subkernels.values()))


class LaunchTimers:
    """A timer for each launch of a kernel. Each call adds one run to `runs`; the first is the fastest of several."""

    def __init__(self, kernel: KernelIR) -> None:
        self._kernel = kernel
        self.runs: list[Run] = []
        self.timers: dict[Timer, TimedCode] = {OUTSIDE: TimedCode()}
        self.notes: tuple[str, ...] = ()

    def __call__(self, ready: ReadyLaunches) -> None:
        if ready.kernel is not self._kernel:
            # It only gathers or scatters the parts of an argument.
            ready.run()
            return
        for launch, code in _launches_in(ready.launches.program.body):
            self.timers.setdefault(_timer_of(launch), code).has_threads |= code.has_threads
        is_repeated = not self.runs and _is_repeatable(self._kernel)
        self.runs.append(self._fastest_run(ready) if is_repeated else self._divided_run(ready))

    def _divided_run(self, ready: ReadyLaunches) -> Run:
        """Run a call, and wait for each launch."""
        device, readings = ready.launches.device, defaultdict[Timer, Reading](Reading)
        device.finish()
        start = previous = time.perf_counter()

        def read_clock(launch: DeviceCall) -> None:
            nonlocal previous
            device.finish()
            now, reading = time.perf_counter(), readings[_timer_of(launch)]
            reading.seconds += now - previous
            reading.entries += 1
            reading.threaded += has_several_threads(launch)
            previous = now

        ready.run(after_each=read_clock)
        return Run(previous - start, ready.binding.sizes, ready.binding.types, readings)

    def _fastest_run(self, ready: ReadyLaunches) -> Run:
        """Return the time of the fastest run without waits, divided as that of the fastest run with them."""
        device = ready.launches.device
        saved = [(array, device.copy(array)) for array in ready.written if array.span()]

        def restore() -> None:
            for array, before in saved:
                device.overwrite(array, before)

        # A driver may compile in the first run.
        ready.run()
        divided, totals = list[Run](), list[float]()
        while not (divided and has_run_enough(divided)):
            restore()
            divided.append(self._divided_run(ready))
            restore()
            totals.append(ready.timed_run())
        run = min(divided, key=lambda each: each.seconds)
        for reading in run.readings.values():
            reading.seconds *= min(totals) / run.seconds
        run.seconds = min(totals)
        return run
