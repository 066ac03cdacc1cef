"""Running a kernel with timers: repeatedly, and yet with the effect of one call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen.codegen.nodes import Program, Verbatim, statements_in
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.runtime.binding import Binding, Number
from kernelgen.runtime.c import CExecutable, CSource
from kernelgen.runtime.c_function import CFunction
from kernelgen.runtime.executable import Entry
from kernelgen.tools.profiling.timers import OUTSIDE, READ_TIMERS, TimedCode, Timer, TimingPrinter

# Runs are repeated until they have taken this many seconds, or are this many.
_SECONDS, _MOST_RUNS = 0.3, 30
# Nests that take fewer seconds than this for each entry share a timer, since two readings of the clock would show.
_SHORTEST_TIMED = 2e-6
_FEW_ENTRIES = 100


@dataclass
class Reading:
    """A timer's seconds, how often its nest was entered, and how many parallel regions in it started threads."""

    seconds: float = 0
    entries: float = 0
    threaded: float = 0
    # The iterations of its loop, if that is a `while` loop around other timers.
    steps: float = 0


@dataclass
class Run:
    """One run of a kernel. A timer whose code was not entered may have no reading."""

    seconds: float
    sizes: Mapping[str, int]
    types: Mapping[str, NumType]
    readings: Mapping[Timer, Reading]


def has_run_enough(runs: Sequence[Run]) -> bool:
    return len(runs) >= _MOST_RUNS or sum(run.seconds for run in runs) > _SECONDS


def _too_finely_divided(readings: Mapping[Timer, Reading]) -> set[Timer]:
    """Return the timers inside which other timers start so often that they slow the code down."""
    crowded = set()
    for timer in readings.keys() - {OUTSIDE}:
        inner = [reading for each, reading in readings.items() if each.parent == timer]
        entries = sum(reading.entries for reading in inner)
        if entries > _FEW_ENTRIES and _seconds_under(timer, readings) < _SHORTEST_TIMED * entries:
            crowded.add(timer)
    return crowded


def _seconds_under(timer: Timer, readings: Mapping[Timer, Reading]) -> float:
    return readings[timer].seconds + sum(_seconds_under(each, readings) for each in readings if each.parent == timer)


class TimedExecutable(CExecutable):
    """A kernel's usual code with timers in it. Each call adds one run to `runs`.

    The first call runs the code several times from the same arrays, and keeps the fastest run.
    """

    def __init__(self, kernel: KernelIR) -> None:
        self.runs: list[Run] = []
        self.timers: Mapping[Timer, TimedCode] = {}
        self.notes: tuple[str, ...] = ()
        self._undivided: set[Timer] = set()
        self._is_repeatable = True
        self._entry_seconds = 0.0
        super().__init__(kernel)

    def _printer(self, program: Program) -> TimingPrinter:
        printer = TimingPrinter(program, self._undivided)
        self.timers, self.notes = printer.timers, program.notes
        # What prints, or is the user's own C, may have effects that cannot be undone.
        bodies = (each.body for each in (program, *program.subroutines))
        has_text = any(isinstance(each, Verbatim) for body in bodies for each in statements_in(body))
        self._is_repeatable = not (has_text or program.preambles)
        return printer

    def _source(self, types: Mapping[str, NumType]) -> CSource:
        """Bypass the disk cache, which has the source without timers."""
        return self.generate_source(types)

    def _call_entry(self, entry: Entry, values: dict[str, object]) -> object:
        def timed(*args: object) -> object:
            start = time.perf_counter()
            result = entry(*args)
            self._entry_seconds = time.perf_counter() - start
            return result

        return super()._call_entry(timed, values)

    def _run_once(self, binding: Binding, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Number]) -> Run:
        library, _ = self._library(binding.types)
        table = np.zeros((len(self.timers), 4))
        try:
            super()._run_on_host(binding, arrays, scalars)
        finally:
            library.function(READ_TIMERS, None, ctypes.c_void_p)(table.ctypes.data)
        readings = {timer: Reading(*row) for timer, row in zip(self.timers, table.tolist(), strict=True)}
        in_nests = sum(reading.seconds for timer, reading in readings.items() if timer != OUTSIDE)
        readings[OUTSIDE] = Reading(max(0.0, self._entry_seconds - in_nests), 1)
        return Run(self._entry_seconds, binding.sizes, binding.types, readings)

    def _run_on_host(self, binding: Binding, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, Number]) -> None:
        self._library(binding.types)
        if self.runs or not self._is_repeatable:
            self.runs.append(self._run_once(binding, arrays, scalars))
            return
        saved = {name: arrays[name].copy(order="K") for name in self.contract.outputs}
        runs: list[Run] = []
        while True:
            runs.append(self._run_once(binding, arrays, scalars))
            if crowded := _too_finely_divided(runs[-1].readings):
                self._undivided |= crowded
                self._libraries, self._entries, runs = {}, {}, []
            elif has_run_enough(runs):
                break
            for name, before in saved.items():
                arrays[name][...] = before
        self.runs.append(min(runs, key=lambda run: run.seconds))


class TimedFunction(CFunction, TimedExecutable):
    """The same for the kernel of a jitted function."""
