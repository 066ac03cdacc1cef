"""The errors of the legality check, and the description of a conflict by two concrete iterations."""

from __future__ import annotations

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.conflicts import FIRST, SECOND, on_side
from kernelgen.analysis.witness import element_text, values_text
from kernelgen.errors import IllegalTransformError
from kernelgen.ir.affine import equal
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.doubts import Doubt, doubt_about
from kernelgen.polyhedra.region import Region

# The prefix of a written loop's name, in regions that have present loops too.
WRITTEN = "w:"


class Violation(IllegalTransformError):
    """A schedule breaks a dependence. This is the body of a message, to which `api.blame` adds the step to blame."""


class Unproven(Violation):
    """A schedule may break a dependence, and the check cannot tell. The message says what would work."""


class Mismatch(Unproven):
    """Two forms of a kernel differ in their work, not just in its order. No public transform should cause this."""


def origin_region(instruction: Instruction) -> Region:
    """Return the map from an instruction's present iterations to its written ones."""
    return equal((WRITTEN + loop, value) for loop, value in instruction.origin.items())


def with_side(region: Region, instruction: Instruction, written: Instruction, side: str) -> Region:
    """Add the suffix `side` to the present and the written loops of an instruction in a region."""
    return on_side(region, (*instruction.loops, *(WRITTEN + loop for loop in written.loops)), side)


def describe_pair(
    kernel: KernelIR,
    first: Ref,
    second: Ref,
    region: Region,
    written: tuple[Instruction, Instruction] | None = None,
    is_proven: bool = True,
) -> str:
    """Describe a conflict at one point of `region`, a set of pairs of iterations in which `first` must come first.

    `written` are the user's instructions for which the two stand, if `region` has their iterations too.
    """
    sides = ((first, FIRST), (second, SECOND))
    if written is None and all(ref.instruction.role is Role.WRITTEN for ref, _ in sides):
        one, other = (kernel.written.id_to_insn[ref.instruction.written_id] for ref, _ in sides)
        written = one, other
        for (ref, side), source in zip(sides, written, strict=True):
            region &= with_side(origin_region(ref.instruction), ref.instruction, source, side)
    prefix = WRITTEN if written else ""
    shown = written or (first.instruction, second.instruction)
    first_loops = [prefix + loop + FIRST for loop in shown[0].loops]
    second_loops = [prefix + loop + SECOND for loop in shown[1].loops]
    point = region.sample(second_loops + first_loops)
    earlier = values_text(shown[0].loops, point, prefix, FIRST)
    later = values_text(shown[1].loops, point, prefix, SECOND)
    cell = element_text(kernel, first, point)

    lines = dict.fromkeys(map(kernel.quoted, shown))
    if len(lines) == 1:
        subject, other_access = "this", f"({earlier})" if earlier != later else "the same iteration"
    else:
        subject, other_access = "the second", f"the first at ({earlier})" if earlier else "the first"
    opening = f"At ({later}) {subject}" if later else subject.capitalize()
    verb, done = "write" if second.is_write else "read", "written" if first.is_write else "read"
    if is_proven:
        sentence = f"{opening} {verb}s {cell}, which {other_access} has {done} by then."
    else:
        what = f"an element of {cell.partition('[')[0]} that" if "[" in cell else f"{cell}, which"
        sentence = f"{opening} may {verb} {what} {other_access} has {done} by then."
    return f"{''.join(lines)}{sentence}\n"


def conflict_violation(
    kernel: KernelIR,
    first: Ref,
    second: Ref,
    region: Region,
    reason: str,
    written: tuple[Instruction, Instruction] | None = None,
    doubt: Doubt | None = None,
) -> Violation:
    """Return the error for a conflict, as `describe_pair` takes it, that a schedule breaks for a `reason`.

    It is Unproven if the references themselves leave a doubt, or if the caller has one.
    """
    own_doubt = doubt_about(kernel, first, second)
    text = describe_pair(kernel, first, second, region, written, is_proven=not own_doubt) + reason
    doubt = own_doubt or doubt
    return Unproven(f"{text}\n{doubt}") if doubt else Violation(text)
