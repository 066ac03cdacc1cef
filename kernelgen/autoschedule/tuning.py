"""`autotune`, which times schedules on this machine and varies one parameter at a time."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from kernelgen.api.compilation import CompiledKernel
from kernelgen.api.compilation import compile as compile_kernel
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.autoschedule import records
from kernelgen.autoschedule.entry import require_seconds, scheduled
from kernelgen.autoschedule.timing import ExampleCall, best_time
from kernelgen.autoschedule.workbench import Choices
from kernelgen.errors import KernelgenError
from kernelgen.runtime import host
from kernelgen.runtime.c_compiler import can_use_threads
from kernelgen.support.signatures import checked

# The values have the types that the schedule takes, which only its author knows.
Parameters = dict[str, Any]
# The values to try for each field of `Choices`. The first is the default.
_CPU_SPACE = {
    "rows": (0, 4, 6, 8, 12), "vectors": (0, 1, 2, 3, 4), "depth": (0, 128, 256, 512, 1024), "block": (0, 4, 8, 16, 32),
    "steps": (0, 4, 8, 16, 32), "width": (0, 8, 16, 32, 64), "jam": (4, 1, 2, 8), "strip": (0, 4, 8, 32, 128, 512),
}  # fmt: skip
_DEVICE_SPACE = {"rows": (0, 2, 4, 8), "vectors": (0, 2, 4, 8), "lanes": (256, 32, 64, 128)}
# A candidate must be this much faster, so that noise does not pick the winner.
_MARGIN = 0.98
_SECONDS_OF_TIMING, _MOST_RUNS = 0.2, 50


class _Trials:
    """Runs candidates on copies of the arguments, and compares each with the kernel as it was given."""

    def __init__(self, kernel: Kernel, args: Mapping[str, object] | Sequence[object], target: str) -> None:
        self.target = target
        reference = compile_kernel(kernel, "c")
        self.example = ExampleCall(reference, args)
        self.outputs = reference.executable.contract.outputs
        self.expected = self._results(reference)

    def _fresh_arguments(self) -> dict[str, object]:
        """Return the example's arguments, with copies of the outputs."""
        arrays = {name: np.array(a) if name in self.outputs else a for name, a in self.example.arrays.items()}
        return {**self.example.scalars, **arrays}

    def _results(self, compiled: CompiledKernel) -> dict[str, np.ndarray]:
        arrays = compiled.executable.run_by_name(self._fresh_arguments())
        return {name: arrays[name] for name in self.outputs}

    def seconds(self, candidate: Kernel) -> float:
        """Return a candidate's best time. Raise if its results differ from the given kernel's."""
        compiled = compile_kernel(candidate, self.target)
        results = self._results(compiled)
        for name in self.outputs:
            if not _agree(results[name], self.expected[name]):
                raise KernelgenError(f"its {name!r} differs from the given kernel's")

        def run() -> float:
            return compiled.executable.timed_run({**results, **self._fresh_arguments()})

        return best_time(run, _SECONDS_OF_TIMING, 1, _MOST_RUNS)


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two results agree. Sums may have been regrouped, so floats need only half their digits."""
    if expected.dtype.kind not in "fc":
        return bool(np.array_equal(actual, expected))
    tolerance = np.sqrt(np.finfo(expected.dtype).eps)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True))


def _neighbours(space: Mapping[str, Sequence[object]], best: Parameters) -> Iterator[Parameters]:
    """Yield `best`, and then the untried points that differ from it in one value. The caller updates `best`."""
    seen = [dict(best)]
    yield seen[0]
    while True:
        count = len(seen)
        for name, values in space.items():
            for value in values:
                candidate = {**best, name: value}
                if candidate not in seen:
                    seen.append(candidate)
                    yield candidate
        if len(seen) == count:
            return


class _Search:
    """One call of `autotune`: the candidates that it can make, and the file that holds the best one."""

    def __init__(
        self,
        kernel: Kernel,
        trials: _Trials,
        schedule: Callable[..., Kernel] | None,
        space: Mapping[str, Sequence[object]],
        shows_progress: bool,
    ) -> None:
        self.kernel, self.trials, self.schedule, self.space = kernel, trials, schedule, space
        self.shows_progress = shows_progress
        self.target = trials.target
        self.typed, self.sizes = trials.example.typed(kernel), trials.example.sizes(kernel)
        self.machine = self._machine_name()
        arrays = {name: f"{array.dtype}{list(array.shape)}" for name, array in sorted(trials.example.arrays.items())}
        self.arguments = arrays | {name: str(size) for name, size in self.sizes.items()}
        history = [str(step) for step in kernel.history]
        self.path = records.path_for(
            kernel, self.target, self.machine, self.arguments, self._schedule_key(), history, kernel.options.fastmath
        )

    def _machine_name(self) -> str:
        if self.target != "c":
            return compile_kernel(self.typed, self.target).executable.device_name()
        return host.cpu_name() if can_use_threads() else f"{host.cpu_name()}, no OpenMP"

    def _schedule_key(self) -> list[object] | None:
        """Return what identifies the user's schedule, if there is one."""
        if not self.schedule:
            return None
        key: list[object] = [getattr(self.schedule, "__qualname__", ""), self.space]
        # With the steps of one candidate in the key, an edited schedule does not get the old one's result.
        with suppress(KernelgenError):
            sample = self._candidate(self._defaults())
            key.append(records.steps_as_data(sample.history[len(self.typed.history) :]))
        return key

    def _defaults(self) -> Parameters:
        return {name: values[0] for name, values in self.space.items()}

    def _candidate(self, parameters: Parameters) -> Kernel:
        if self.schedule is None:
            return scheduled(self.typed, self.target, self.sizes, Choices(**parameters))
        candidate = self.schedule(self.typed, **parameters)
        require_kernel(candidate, "the result of a schedule")
        return candidate

    def _label(self, parameters: Parameters) -> str:
        """Return parameters as text. Those of the automatic scheduler are left out where they are the default."""
        shown = (
            f"{name}={value}" for name, value in parameters.items() if self.schedule or value != self.space[name][0]
        )
        return ", ".join(shown) or "the model's choice"

    def _say(self, text: str) -> None:
        if self.shows_progress:
            print(f"autotune {self.kernel.name}: {text}", file=sys.stderr, flush=True)

    def _record(self, candidate: Kernel, parameters: Parameters, seconds: float) -> records.Record:
        steps = records.steps_as_data(candidate.history[len(self.kernel.history) :])
        if self.schedule and steps is not None and not records.reproduces(steps, self.typed, candidate):
            steps = None
        return records.Record(
            self.kernel.name, self.target, self.machine, self.arguments, parameters, seconds, False, steps
        )

    def best(self, deadline: float, again: bool) -> Kernel:
        """Return the stored result if it is complete. Otherwise search, starting from what is stored."""
        record = None if again else records.load(self.path)
        parameters = record.parameters_in(self.space) if record else self._defaults()
        if record and record.is_complete:
            self._say(f"{1e3 * record.seconds:.3g} ms, as found earlier and stored in {self.path}")
            return self._candidate(parameters) if record.steps is None else records.replayed(self.typed, record.steps)
        return self._search_from(parameters, deadline)

    def _search_from(self, best_parameters: Parameters, deadline: float) -> Kernel:
        """Search by coordinate descent, and store each improvement at once."""
        winner: tuple[Kernel, records.Record] | None = None
        refusal: KernelgenError | None = None
        tried: set[bytes] = set()
        try:
            for parameters in _neighbours(self.space, best_parameters):
                if time.monotonic() > deadline and winner:
                    break
                label = self._label(parameters)
                try:
                    candidate = self._candidate(parameters)
                    fingerprint = candidate.ir.fingerprint()
                    if fingerprint in tried:
                        continue
                    tried.add(fingerprint)
                    seconds = self.trials.seconds(candidate)
                except KernelgenError as error:
                    refusal = error
                    self._say(f"{label} is refused: {str(error).splitlines()[0]}")
                    continue
                left = max(0, deadline - time.monotonic())
                if not winner or seconds < _MARGIN * winner[1].seconds:
                    winner = candidate, self._record(candidate, parameters, seconds)
                    records.store(self.path, winner[1])
                    best_parameters.update(parameters)
                    label += "  (best)"
                self._say(f"{1e3 * seconds:9.3f} ms  {label}; {left:.0f} s left")
        except KeyboardInterrupt:
            if not winner:
                raise
            self._say(f"interrupted. The best so far is in {self.path}, and the next call goes on from it.")
            return winner[0]

        if not winner:
            raise KernelgenError(f"autotune found no schedule of {self.kernel.name!r} that works. The last: {refusal}")
        kernel, record = winner
        records.store(self.path, replace(record, is_complete=True))
        self._say(f"{1e3 * record.seconds:.3g} ms, stored in {self.path}")
        return kernel


@checked
def autotune(
    kernel: Kernel,
    args: object,
    budget: float = 30.0,
    *,
    target: str = "c",
    schedule: Callable[..., Kernel] | None = None,
    space: Mapping[str, Sequence[object]] | None = None,
    again: bool = False,
    progress: bool = True,
) -> Kernel:
    """Return the fastest schedule that `budget` seconds find for these arguments, which are a dict or a tuple.

    It searches around the choices of `auto_schedule`; or, given `schedule(kernel, **parameters)`,
    over the values in `space`. Each candidate is run on copies and compared with the given kernel.
    The winner is stored for this machine, and later calls return it at once, unless `again`.
    Ctrl-C ends the search with the best so far.
    """
    require_kernel(kernel, "autotune")
    deadline = time.monotonic() + require_seconds(budget)
    searched = (_CPU_SPACE if target == "c" else _DEVICE_SPACE) if space is None else space
    values = {n: list(v) if isinstance(v, Iterable) and not isinstance(v, str) else [] for n, v in searched.items()}
    if (schedule is None) != (space is None) or not values or not all(values.values()):
        raise KernelgenError("autotune takes a schedule together with a space: a list of values for each parameter")
    if not isinstance(args, (Mapping, tuple, list)):
        raise KernelgenError(f"autotune takes the kernel's arguments as a dict or a tuple, not {type(args).__name__}")
    return _Search(kernel, _Trials(kernel, args, target), schedule, values, progress).best(deadline, again)
