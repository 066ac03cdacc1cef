"""The kernel that is being scheduled, and the numbers that its schedule is made with."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.types import infer_types
from kernelgen.api.history import Decision
from kernelgen.api.kernel import Kernel
from kernelgen.api.transforms import map_domain, prioritize_loops, split_iname, tag_inames
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import variables
from kernelgen.ir.instruction import Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.verdict import legal_plan
from kernelgen.runtime import host


@dataclass(frozen=True)
class Choices:
    """The numbers that `autotune` varies. Zero leaves a number to the cost model.

    The names of the fields are stored in tuning results.
    """

    # A register tile's rows, and the vectors in each. On a device, a lane's rows and columns.
    rows: int = 0
    vectors: int = 0
    # The length of a packed panel along the sum, and the register tiles in a block of rows.
    depth: int = 0
    block: int = 0
    # The factor of unroll-and-jam, and the vectors in a strip of columns.
    jam: int = 4
    strip: int = 0
    # A time tile's steps, and its width on each axis that it cuts; or the height and width of a wavefront's tile.
    steps: int = 0
    width: int = 0
    # The lanes in a device's group.
    lanes: int = 256


class Ambition(enum.IntEnum):
    """Which rules a scheduler may use. If a schedule is refused or takes too long, the next lower level is tried."""

    # Only run the outer parallel loops in parallel.
    THREADS = 0
    # Also vectorise, interchange and unroll loops.
    LOOPS = 1
    # Also tile, fuse, distribute and skew loops, and recompute temporaries.
    TILES = 2
    # Also run triangular solvers in blocks.
    BLOCKS = 3


class OverBudget(Exception):
    """The budget has run out."""


class Budget:
    """What one kernel's scheduling may take: an amount of work, or the seconds that the user has allowed.

    Work is counted from the transforms alone, so the same kernel gets the same schedule on a busy machine. Each
    transform costs one unit for each instruction of the kernel, and one for each of the instruction's loops.
    """

    def __init__(self, work: float = math.inf, seconds: float = math.inf) -> None:
        self.work_left, self.deadline = work, time.monotonic() + seconds
        self.description = f"the budget of {seconds:g} seconds" if seconds < math.inf else "the budget of work"

    def spend_on(self, kernel: KernelIR) -> None:
        """Charge the cost of one transform of a kernel, and raise `OverBudget` if nothing is left."""
        self.work_left -= sum(1 + len(instruction.all_loops) for instruction in kernel.instructions)
        if self.work_left < 0 or time.monotonic() > self.deadline:
            raise OverBudget


@dataclass
class Trial:
    """The outcome of `Workbench.trial`."""

    is_kept: bool = False


def match_ids(ids: Iterable[str]) -> str:
    """Return the match that selects these instructions, for a transform's `within`."""
    return " or ".join(f"id:{key}" for key in ids)


class Workbench:
    """The state of one attempt to schedule a kernel, with shorthands for the transforms that rules use most."""

    def __init__(self, scheduled: Kernel, sizes: Mapping[str, int], choices: Choices, budget: Budget) -> None:
        # The kernel so far. Its history has the transforms that were applied.
        self.scheduled = scheduled
        self.sizes, self.choices, self.budget = sizes, choices, budget
        kernel = scheduled.ir
        self.types = infer_types(kernel.written, {}, partial=True)
        self.vector_bytes = kernel.options.vector_bytes or host.vector_bytes()
        self.decisions: list[Decision] = []
        self.tiled_contractions = 0
        # Transforms do not update this, so it knows loops by their earlier names until `resurvey` is called.
        self.survey = Survey(kernel, sizes)
        refs = (ref for key in self.survey.position for ref in self.survey.refs(key) if ref.name in kernel.arg_dict)
        # Whether some argument is too large to stay in the L2 cache.
        self.streams_memory = any(self.bytes_of(ref) > 2 * host.cpu().l2_bytes for ref in refs)

    @property
    def kernel(self) -> KernelIR:
        return self.scheduled.ir

    def bytes_of(self, ref: Ref, fixed: Loops = ()) -> float:
        """Estimate how many bytes of its array a reference touches in one iteration of the loops `fixed`."""
        survey, key = self.survey, ref.instruction.id
        loops = variables(*survey.memory_index(ref)).intersection(survey.loops_inside(key, fixed))
        return math.prod(float(survey.trip_count([key], loop)) for loop in loops) * self._item_size(ref.name)

    def _item_size(self, name: str) -> int:
        """Return the bytes of one element of a variable. One whose dtype is unknown is taken for a float64."""
        return self.types[name].dtype.itemsize if name in self.types else 8

    def apply(self, transform: Callable[..., Kernel], *args: object, **kwargs: object) -> None:
        """Apply a public transform. Keywords that are None are left out, which keeps the history short."""
        self.budget.spend_on(self.kernel)
        keywords = {name: value for name, value in kwargs.items() if value is not None}
        self.scheduled = transform(self.scheduled, *args, **keywords)

    def apply_copy(self, transform: Callable[..., Kernel], *args: object, **kwargs: object) -> list[str]:
        """Apply a transform that copies data to a temporary, and return the new loops of the copy."""
        before = self.kernel.all_inames()
        self.apply(transform, *args, **kwargs)
        return [loop for i in self.kernel.instructions if i.staged for loop in i.loops if loop not in before]

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Undo the transforms and decisions of a `with` block, unless the block sets the trial's `is_kept`.

        A transform that does not apply ends the block.
        """
        before = self.scheduled, self.survey, list(self.decisions), self.tiled_contractions, self.streams_memory
        trial = Trial()
        try:
            yield trial
        except KernelgenError:
            trial.is_kept = False
        if not trial.is_kept:
            self.scheduled, self.survey, self.decisions, self.tiled_contractions, self.streams_memory = before

    def is_legal(self) -> bool:
        """Return whether the check accepts the kernel so far."""
        try:
            legal_plan(self.kernel)
        except KernelgenError:
            return False
        return True

    def decide(self, rule: str, loops: Iterable[str], text: str) -> None:
        self.decisions.append(Decision(rule, tuple(loops), text))

    @property
    def ids(self) -> Ids:
        """The instructions that do work."""
        return tuple(instruction.id for instruction in self.kernel.instructions if not instruction.marker)

    def resurvey(self) -> Survey:
        """Replace the survey by one of the present kernel, and return it."""
        self.survey = Survey(self.kernel, self.sizes)
        return self.survey

    def ids_in(self, loop: str) -> Ids:
        """Return the instructions in a loop of the present kernel, without the copies that transforms added."""
        return tuple(i.id for i in self.kernel.instructions if loop in i.all_loops and i.role is Role.WRITTEN)

    def fresh(self, stem: str) -> str:
        return self.kernel.name_generator()(stem)

    def split(
        self, loop: str, length: int, outer_tag: str | None = None, inner_tag: str | None = None, stem: str = ""
    ) -> tuple[str, str]:
        """Split a loop, and return the names of the outer and the inner part. They start with `stem`, if given."""
        outer, inner = (self.fresh(f"{stem or loop}_{half}") for half in ("outer", "inner"))
        is_usual = (outer, inner) == (f"{loop}_outer", f"{loop}_inner")
        names = {} if is_usual else {"outer_iname": outer, "inner_iname": inner}
        self.apply(split_iname, loop, length, **names, outer_tag=outer_tag, inner_tag=inner_tag)
        return outer, inner

    def tag(self, loop: str, tag: str) -> None:
        self.apply(tag_inames, f"{loop}:{tag}")

    def prioritize(self, loops: Iterable[str]) -> None:
        """Nest these loops in this order, the outermost first."""
        if len(loops := tuple(loops)) > 1:
            self.apply(prioritize_loops, ",".join(loops))

    def permute(self, loops: Sequence[str], order: Sequence[str]) -> None:
        """Interchange loops for good, in the instructions that are in all of them. A priority could be overridden."""
        if list(loops) != list(order):
            self.apply(map_domain, f"{{ [{', '.join(loops)}] -> [{', '.join(order)}] }}")

    def item_bytes(self, ids: Ids) -> int:
        """Return the size of the widest array element that these instructions access."""
        survey = self.survey
        arrays = {ref.name for key in ids for ref in survey.refs(key) if survey.memory_index(ref)}
        names = arrays or {survey.instruction(key).target for key in ids}
        return max(map(self._item_size, names), default=8)

    def is_complex(self, ids: Ids) -> bool:
        """Return whether one of these instructions assigns a complex number, whose parts take a vector each."""
        targets = (self.survey.instruction(key).target for key in ids)
        return any(name in self.types and self.types[name].kind == "c" for name in targets)

    def lanes(self, ids: Ids) -> int:
        """Return how many of these instructions' elements a CPU vector is taken to hold."""
        return max(2, self.vector_bytes // max(4, self.item_bytes(ids) >> self.is_complex(ids)))

    def note_conflict(self, ids: Ids, loop: str, outer: Loops) -> None:
        """Record the conflict that keeps a loop sequential, if there is one."""
        if pair := self.survey.graph.carried_conflict(ids, loop, outer):
            write, other = pair if pair[0].is_write else pair[::-1]
            write_text, other_text = (self.survey.shown(ref) for ref in (write, other))
            verb = "writes" if other.is_write else "reads"
            text = f"{loop} runs in order: one iteration writes {write_text}, which another {verb} as {other_text}"
            self.decide("in order", [loop], text)
