"""The shares of a host program's time that its loop nests take.

A host program runs once, and may enter a short loop millions of times, so readings of the clock would distort it.
Instead it keeps the number of the running nest in a variable, at which another thread looks at regular times.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.dispatch.hosted import HostVersion
from kernelgen.frontend.host.loops import loops_of
from kernelgen.frontend.host.pipeline import PlannedProgram
from kernelgen.frontend.host.program import HostFunction
from kernelgen.frontend.python.graph import BasicBlock, GraphOp, OpKind, SourceLoop
from kernelgen.ir.kernel import Options
from kernelgen.runtime.host_programs.loading import HostEntryRecipe
from kernelgen.target.host.functions import FunctionPrinter, RegionRunner
from kernelgen.target.host.steps import File

# Only the calling thread marks its nests. Its task is the first to enter a function.
_MARKS = """static kg_task *kg_sampled_task;
static struct { _Alignas(64) volatile int nest; } kg_running;
KG_INLINE void kg_mark(kg_task *task, int nest) { if (task == kg_sampled_task) kg_running.nest = nest; }
KG_INLINE int kg_marked(kg_task *task)
{
  if (KG_UNLIKELY(!kg_sampled_task)) kg_sampled_task = task;
  return task == kg_sampled_task ? kg_running.nest : 0;
}

"""
# It stands at the end of the file, where the names in its headers cannot clash with the user's.
_SAMPLER = """
#include <pthread.h>
#include <sys/select.h>
static pthread_t kg_sampler;
static volatile int kg_is_sampling, kg_pauses;

static void *kg_sample(void *samples)
{
  while (kg_is_sampling) {
    select(0, 0, 0, 0, &(struct timeval){.tv_usec = 200});
    if (kg_is_sampling && !kg_pauses) ((int64_t *)samples)[kg_running.nest] += 1;
  }
  return 0;
}

#pragma GCC visibility push(default)
int kg_start_sampling(int64_t *samples)
{
  kg_is_sampling = 1;
  return pthread_create(&kg_sampler, 0, kg_sample, samples);
}
void kg_stop_sampling(void) { kg_is_sampling = 0, pthread_join(kg_sampler, 0); }
void kg_add_pauses(int count) { kg_pauses += count; }
#pragma GCC visibility pop
"""


@dataclass(frozen=True)
class HostNest:
    """A loop with those inside it that are no nests themselves. Without a loop, the rest of a recursive function."""

    function: HostFunction
    loop: SourceLoop | None


def _holds_several_nests(loop: SourceLoop, function: HostFunction, planned: PlannedProgram) -> bool:
    inner = [each for each in loops_of(function) if each.parent is loop]
    has_several = len(inner) > 1 or any(_holds_several_nests(each, function, planned) for each in inner)
    return has_several and loop not in planned.parallel_loops


def host_nests(planned: PlannedProgram) -> list[HostNest]:
    """Return the nests of the user's functions. A call's time outside them counts for the nest that has made it."""
    nests = []
    for function in planned.program.users_functions:
        if function.is_recursive:
            nests.append(HostNest(function, None))
        for loop in loops_of(function):
            around = (each for each in loop.header.loops() if each is not loop)
            if all(_holds_several_nests(each, function, planned) for each in around):
                nests.append(HostNest(function, loop))
    return nests


def nest_of(block: BasicBlock, function: HostFunction, nests: Mapping[HostNest, object]) -> HostNest | None:
    """Return the innermost of `nests` that holds a block."""
    candidates = (HostNest(function, loop) for loop in (*block.loops(), None))
    return next((each for each in candidates if each in nests), None)


class _MarkingPrinter(FunctionPrinter):
    """Marks each change from one nest to another with the nest's number."""

    def __init__(
        self,
        numbers: Mapping[HostNest, int],
        file: File,
        planned: PlannedProgram,
        function: HostFunction,
        names: Mapping[HostFunction, str],
        runner: RegionRunner,
        options: Options,
    ) -> None:
        super().__init__(file, planned, function, names, runner, options)
        self._numbers = numbers
        self._has_marks = function is planned.program.entry or any(each.function is function for each in numbers)

    def _mark(self, block: BasicBlock) -> str:
        nest = nest_of(block, self.function, self._numbers)
        return f"kg_mark(task, {self._numbers[nest] if nest else 'callers_nest'});"

    def prologue(self) -> list[str]:
        marks = ["const int callers_nest = kg_marked(task);", self._mark(self.graph.blocks[0])]
        return [*marks, *super().prologue()] if self._has_marks else super().prologue()

    def _operation(self, block: BasicBlock, op: GraphOp) -> Iterator[str]:
        if op.kind is OpKind.RETURN and self._has_marks:
            yield "kg_mark(task, callers_nest);"
        yield from super()._operation(block, op)

    def edge(self, source: BasicBlock, target: BasicBlock) -> list[str]:
        is_marked = not self._inside and self._mark(source) != self._mark(target)
        return [*[self._mark(target)] * is_marked, *super().edge(source, target)]


class SampledProgram:
    """A host program with marks, for one call of its `entry`."""

    def __init__(self, version: HostVersion) -> None:
        # Number 0 stands for the time outside all nests.
        self._numbers = {nest: number for number, nest in enumerate(host_nests(version.planned), 1)}
        self._samples = np.zeros(len(self._numbers) + 1, np.int64)
        printed = version.printed_by(functools.partial(_MarkingPrinter, self._numbers))
        recipe = HostEntryRecipe(replace(printed, code=_MARKS + printed.code + _SAMPLER))
        self._library = recipe.library()
        self.entry = recipe.entry_of(self._library)
        self._add_pauses = self._library.function("kg_add_pauses", None, ctypes.c_int)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        if self._library.function("kg_start_sampling", ctypes.c_int, ctypes.c_void_p)(self._samples.ctypes.data):
            raise RuntimeError("profile cannot start the thread that samples a host program")
        try:
            yield
        finally:
            self._library.function("kg_stop_sampling", None)()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._add_pauses(1)
        try:
            yield
        finally:
            self._add_pauses(-1)

    @property
    def sample_count(self) -> int:
        return int(self._samples.sum())

    def shares(self) -> dict[HostNest, float]:
        """Return the fraction of the samples that each nest has."""
        return {nest: int(self._samples[number]) / max(1, self.sample_count) for nest, number in self._numbers.items()}
