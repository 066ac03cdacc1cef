"""`auto_schedule`, which tries ever simpler schedules until one is legal and within its budget."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelgen.api.blame import require_legal
from kernelgen.api.emitted_program import machine_for
from kernelgen.api.history import Decision
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.api.transforms import inline_callable_kernel, set_options
from kernelgen.autoschedule.costs import THREAD_START
from kernelgen.autoschedule.cpu import CpuScheduler
from kernelgen.autoschedule.devices import DeviceScheduler
from kernelgen.autoschedule.normal_form import normalise
from kernelgen.autoschedule.pipelines import shorten_pipelines
from kernelgen.autoschedule.workbench import Ambition, Budget, Choices, OverBudget, Workbench
from kernelgen.codegen.pipeline import arrange
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import variables
from kernelgen.ir.instruction import Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.legality.tagged import span_of
from kernelgen.polyhedra.budget import budget as isl_budget
from kernelgen.runtime import host
from kernelgen.runtime.c_compiler import NO_OPENMP, can_use_threads
from kernelgen.runtime.dry_run import check_code_generation
from kernelgen.runtime.targets import TARGETS
from kernelgen.support.config import is_reproducible, timed
from kernelgen.support.signatures import checked, integer

# In the units of `Budget`: about six seconds, and over three times what the largest example takes.
_DEFAULT_WORK = 15_000
# For a parameter that bounds nested loops, one loop around others of constant length, and single loops alone.
_TYPICAL_SIZE, _TYPICAL_COUNT, _TYPICAL_LENGTH = 1024, 2**17, 2**22
_TYPICAL_START = 2
# In bytes.
_PREFETCH_DISTANCE, _SHORTEST_PREFETCHED_ROW, _SHORTEST_STREAMED_ROW = 8192, 256, 1024


class Threads(NamedTuple):
    """What the caller says about a CPU's threads."""

    are_allowed: bool = True
    # The loops that the user wants parallel, and whether their work is such that no estimate should overrule that.
    requested: frozenset[str] = frozenset()
    are_certain: bool = False
    # The work from which on they pay.
    threshold: int = THREAD_START


_ANY_THREADS = Threads()


def _row_bytes(bench: Workbench) -> dict[str, int]:
    """Return how much of a row the loops write, for each array whose rows they walk."""
    survey = bench.survey
    return {
        ref.name: math.prod(survey.trip_count([key], loop) for loop in loops) * bench.item_bytes((key,))
        for key in bench.ids
        for ref in survey.refs(key)
        if ref.is_write and (loops := variables(*survey.memory_index(ref)[-1:]).intersection(survey.loops(key)))
    }


def _tuned_options(
    bench: Workbench, threads: Threads, row_bytes: Mapping[str, int], may_be_cached: bool
) -> dict[str, int]:
    """Return the options that suit a CPU schedule, except those that the user has set.

    The thresholds let each run decide on threads and streaming stores for its own sizes.
    """
    kernel = bench.kernel
    kinds = {tag.kind for tag in kernel.iname_tags.values()}
    outputs = kernel.written_variables.intersection(kernel.arg_dict) - kernel.read_variables
    # Stores past the caches must fill whole lines, which short rows seldom do.
    outputs -= {name for name, size in row_bytes.items() if size < _SHORTEST_STREAMED_ROW}
    stores = (i for i in kernel.instructions if i.target in outputs and not i.reduction_inames())
    has_vector_stores = any(kernel.tag(loop).is_vector for store in stores for loop in store.loops)

    options = {}
    if TagKind.GROUP in kinds and not (kernel.options.thread_threshold or threads.are_certain):
        options["thread_threshold"] = threads.threshold
    if any(instruction.is_atomic for instruction in kernel.instructions) and not kernel.options.reproducible:
        options["reproducible"] = True
    if has_vector_stores and not kernel.options.stream_threshold:
        options["stream_threshold"] = host.cpu().l3_bytes
    has_long_rows = max(row_bytes.values(), default=math.inf) >= _SHORTEST_PREFETCHED_ROW or bench.tiled_contractions
    is_streaming = bench.streams_memory and (TagKind.SIMD in kinds or (TagKind.VECTOR in kinds and has_long_rows))
    prefetches_pay = not may_be_cached or any(instruction.staged for instruction in kernel.instructions)
    if is_streaming and prefetches_pay and not kernel.options.prefetch_distance:
        options["prefetch_distance"] = _PREFETCH_DISTANCE
    return options


def _attempt(
    kernel: Kernel,
    target: str,
    sizes: Mapping[str, int],
    choices: Choices,
    ambition: Ambition,
    budget: Budget,
    threads: Threads,
    may_be_cached: bool,
) -> Kernel:
    """Schedule a kernel with the rules of one level of ambition. Raise if the result is refused."""
    bench = Workbench(kernel, sizes, choices, budget)
    if ambition >= Ambition.TILES:
        shorten_pipelines(bench, may_overlap=target == "c")
        normalise(bench, for_blocks=target == "c" and ambition >= Ambition.BLOCKS)
    ids = bench.ids
    if target == "c":
        row_bytes = _row_bytes(bench)
        CpuScheduler(bench, ambition, threads.are_allowed, threads.requested).schedule_body(ids, (), is_threaded=False)
        if options := _tuned_options(bench, threads, row_bytes, may_be_cached):
            bench.scheduled = set_options(bench.scheduled, **options)
    else:
        DeviceScheduler(bench, ambition).schedule_body(ids, ())
    result = replace(bench.scheduled, decisions=(*kernel.decisions, *dict.fromkeys(bench.decisions)))
    with timed("check of the schedule"):
        # Without the earlier states, a refusal is not traced back to its step.
        plan = require_legal(replace(result, previous=None))
        arrange(plan, machine_for(result.ir, target), None)
        if plan.unproven and target != "c":
            # Only code generation finds out whether a device can make the test of the data.
            check_code_generation(result.ir, target)
    return result


def typical_sizes(kernel: KernelIR) -> dict[str, int]:
    """Return a value for each parameter, for use where the caller expects none."""
    sizes = dict.fromkeys(sorted(kernel.parameters), _TYPICAL_LENGTH)
    for instruction in (each for each in kernel.instructions if len(each.all_loops) > 1):
        domain = instruction.full_domain
        depth = sum(span_of(domain, loop) is None for loop in instruction.all_loops)
        for name in domain.names & sizes.keys():
            sizes[name] = min(sizes[name], _TYPICAL_SIZE if depth > 1 else _TYPICAL_COUNT)
    return sizes | dict.fromkeys(_starts_of_ranges(kernel), _TYPICAL_START)


def _starts_of_ranges(kernel: KernelIR) -> set[str]:
    """Return the parameters that say where loops start: `first` and `halo`, in `first - halo <= i <= last + halo`."""
    starts, margins, ends = set[str](), set[str](), set[str]()
    for domain, loops in {(each.domain, each.loops) for each in kernel.instructions}:
        for loop in loops:
            lower, upper = ([c.coefficients for c in domain.constraints if c.bounds(loop, sign)] for sign in (1, -1))
            below = {name: factor for each in lower for name, factor in each.items() if name in kernel.parameters}
            only_above = {name for each in upper for name, factor in each.items() if factor > 0} - below.keys()
            ends |= only_above
            if only_above & kernel.parameters:
                starts |= below.keys()
                margins |= {
                    name for name, factor in below.items() if factor > 0 and any(name in each for each in upper)
                }
    return (starts - ends) | margins


def _reason_not_to_schedule(kernel: KernelIR) -> str | None:
    if any(
        tag.kind not in (TagKind.SEQUENTIAL, TagKind.IN_ORDER, TagKind.UNROLL, TagKind.UNROLL_HINT)
        for tag in kernel.iname_tags.values()
    ):
        return "it has parallel loops already"
    if any(i.role is not Role.WRITTEN or i.is_barrier for i in kernel.instructions):
        return "it has copies or barriers, which belong to a schedule of its own"
    return None


def _budget(seconds: float | None) -> Budget:
    if is_reproducible.get():
        return Budget()
    return Budget(work=_DEFAULT_WORK) if seconds is None else Budget(seconds=seconds)


def _with_limits(kernel: Kernel, texts: Iterable[str]) -> Kernel:
    """Record why the scheduler did less than it could have."""
    limits = (Decision("limit", (), text) for text in dict.fromkeys(texts))
    return replace(kernel, decisions=(*kernel.decisions, *limits))


def scheduled(
    kernel: Kernel,
    target: str,
    sizes: Mapping[str, int],
    choices: Choices,
    seconds: float | None = None,
    threads: Threads = _ANY_THREADS,
    may_be_cached: bool = False,
) -> Kernel:
    """Schedule a kernel, with less ambition after each failure. Its decisions say why a schedule is simpler.

    `may_be_cached` says that the arrays may as well be in the cache, where prefetches only cost.
    """
    require_legal(kernel)
    while callee := next(filter(None, map(kernel.ir.callee_of, kernel.instructions)), None):
        kernel = inline_callable_kernel(kernel, callee)
    if reason := _reason_not_to_schedule(kernel.ir):
        return _with_limits(kernel, [f"not scheduled automatically, because {reason}"])
    if target == "c" and threads.are_allowed and not can_use_threads():
        threads = threads._replace(are_allowed=False)
        kernel = _with_limits(kernel, [f"this schedule has no threads, because {NO_OPENMP}"])
    sizes = typical_sizes(kernel.ir) | dict(sizes)
    budget, remarks = _budget(seconds), list[str]()
    with isl_budget("automatic scheduling"):
        for ambition in sorted(Ambition, reverse=True):
            # The simplest schedule is always afforded.
            limit = Budget() if ambition is Ambition.THREADS else budget
            try:
                with timed(f"auto_schedule {ambition.name.lower()}"):
                    result = _attempt(kernel, target, sizes, choices, ambition, limit, threads, may_be_cached)
                return _with_limits(result, remarks)
            except OverBudget:
                remarks.append(f"this is a simpler schedule, because {budget.description} ran out")
            except KernelgenError as error:
                remarks.append(f"this is a simpler schedule, because of: {str(error).splitlines()[0]}")
    return _with_limits(kernel, remarks)


def require_seconds(budget: object) -> float:
    if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not budget >= 0:
        raise KernelgenError(f"the budget must be a number of seconds, not {budget!r}")
    return budget


def checked_sizes(kernel: KernelIR, sizes: Mapping[str, int] | None) -> dict[str, int]:
    """Return a user's sizes as ints. Raise if one is no integer, or is for no parameter."""
    if unknown_names := sorted((sizes or {}).keys() - kernel.parameters):
        raise KernelgenError(f"kernel {kernel.name!r}: {unknown('parameter', unknown_names[0], kernel.parameters)}")
    return {name: integer(value, f"the size {name!r}") for name, value in (sizes or {}).items()}


@checked
def auto_schedule(
    kernel: Kernel, target: str = "c", sizes: Mapping[str, int] | None = None, budget: float | None = None
) -> Kernel:
    """Schedule a kernel for a target, by public transforms alone. `explain` says what was done, and why not more.

    `sizes` are the expected values of parameters; the result is right for all values. Give the
    dtypes first, or float64 is expected. A kernel that takes too much work to schedule gets a simpler
    schedule, the same on every run. With `budget`, the limit is that many seconds instead.
    """
    require_kernel(kernel, "auto_schedule")
    if target not in TARGETS:
        raise KernelgenError(unknown("target", target, TARGETS))
    budget = None if budget is None else require_seconds(budget)
    if target == "reference":
        return kernel
    return scheduled(kernel, target, checked_sizes(kernel.ir, sizes), Choices(), budget)


@checked
def schedule_script(kernel: Kernel) -> str:
    """Return the steps that made a kernel as the text of a Python function `schedule`. It needs `kernelgen` as `kg`."""
    require_kernel(kernel, "schedule_script")
    lines = ["def schedule(knl):"]
    for step in kernel.history:
        name, _, arguments = str(step).partition("(")
        separator = "" if arguments == ")" else ", "
        lines.append(f"    knl = kg.{name}(knl{separator}{arguments}")
    return "\n".join([*lines, "    return knl", ""])
