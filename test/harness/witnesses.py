"""Confirms the two iterations that a refusal names, by listing iterations and evaluating indices."""

import re

from kernelgen.analysis.accesses import element, refs_of
from kernelgen.analysis.tree import Order, tree_as_listed
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import mentioned
from kernelgen.ir.formulas import formula
from kernelgen.ir.instruction import Role
from kernelgen.legality.plan import completed, unchecked_plan

_SENTENCE = re.compile(
    r"^(?:At \((?P<later>.*?)\) )?(?:[Tt]his|[Tt]he second) (?P<verb>reads|writes) "
    r"(?P<array>\w+)(?:\[(?P<index>.*?)\])?, which (?:the first at |the first|the same iteration)?"
    r"(?:\((?P<earlier>.*?)\))? has (?P<done>written|read) by then",
    re.M,
)
# A witness has small iterations, but it does not say for which size.
_SMALL_SIZES = (*range(64), 70, 140, 300)


class _Endless(Exception):
    """Only data bounds a loop, so its iterations cannot be listed."""


def _points(domain, loops, n, fixed=()):
    region = domain & equal([("n", n), *dict(fixed).items()])
    region = region.without(region.names - set(loops))
    if not region.is_bounded(loops):
        raise _Endless
    found = [] if region.is_empty else region.points_of(loops) if loops else [()]
    return [{"n": n, **dict(zip(loops, point, strict=True))} for point in found]


def _touches(kernel, instruction, iteration, n, array, index, is_write):
    refs = [ref for ref in refs_of(instruction, kernel) if (ref.name, ref.is_write) == (array, is_write)]
    # Where a scalar holds an index, only the analysis knows its value.
    return any(
        tuple(formula(axis)(point) for axis in ref.index[len(ref.index) - len(index) :]) == index
        if mentioned(*ref.index).isdisjoint(kernel.arrays)
        else ref.equivalents and not (ref.cells & _at(point, ref, index)).is_empty
        for ref in refs
        for point in _points(ref.scope.domain, ref.scope.loops, n, iteration)
    )


def _at(point, ref, index):
    return equal(
        [*point.items(), *zip(map(element, range(len(ref.index) - len(index), len(ref.index))), index, strict=True)]
    )


def _instances(kernel, written, iteration, n):
    """The present iterations that do a written one's work."""
    for instruction in (i for i in kernel.instructions if i.written_id == written.id and i.role is Role.WRITTEN):
        link = equal((f"'{loop}", instruction.origin[loop]) for loop in iteration)
        fixed = {f"'{loop}": value for loop, value in iteration.items()}
        yield from ((instruction, point) for point in _points(instruction.domain & link, instruction.loops, n, fixed))


def _may_swap(kernel, order, first, second):
    (one, here), (other, there) = first, second
    for loop in order.shared(one.id, other.id):
        if here[loop] != there[loop]:
            return kernel.tag(loop).is_parallel or there[loop] < here[loop]
    return order.rank[other.id] < order.rank[one.id]


def verdict_on(kernel, message):
    """The kind of a refusal, such as "confirmed" or "a limit". A witness that does not hold raises."""
    try:
        return _verdict_on(kernel.ir, message)
    except _Endless:
        return "in a loop that data bounds"


def _verdict_on(kernel, message):
    if "changes the result" not in message:
        assert "a limit of" in message, f"this neither has a witness nor says that it is a limit:\n{message}"
        return "a limit"
    if "With private copies" in message:
        return "of a copy"
    if not (said := _SENTENCE.search(message)):
        return "without a pair"
    plan = unchecked_plan(completed(kernel))
    written, texts = plan.kernel.written, [line.strip() for line in message[: said.start()].splitlines()[1:]]
    if said["array"] not in written.arrays or not {*texts} <= {written.quoted(i).strip() for i in written.instructions}:
        return "of a copy"
    later, earlier = ({n: int(v) for n, v in re.findall(r"(\w+)=(-?\d+)", said[k] or "")} for k in ("later", "earlier"))
    earlier = later if "the same iteration" in said[0] else earlier
    index = tuple(map(int, said["index"].split(","))) if said["index"] else ()
    before, after = Order(tree_as_listed(written.instructions)), Order(plan.tree)
    # Copies and address spaces lose a value without moving the two instructions.
    is_about_order = "In the new order" in message or "nothing keeps them" in message
    has_copies = any(instruction.staged for instruction in plan.kernel.instructions)
    firsts, seconds = ([i for i in written.instructions if written.quoted(i).strip() == texts[k]] for k in (0, -1))
    nearby = (value + step for value in (*index, *earlier.values(), *later.values()) for step in range(-10, 11))
    sizes = dict.fromkeys((*_SMALL_SIZES, *(n for n in nearby if n > 0)))
    for one, other, n in ((one, other, n) for n in sizes for one in firsts for other in seconds):
        shared = before.shared(one.id, other.id)
        if (set(earlier), set(later)) != (set(one.loops), set(other.loops)):
            continue
        places = [
            (*(point[loop] for loop in shared), before.rank[i.id]) for i, point in ((one, earlier), (other, later))
        ]
        meets = _touches(written, one, earlier, n, said["array"], index, said["done"] == "written") and _touches(
            written, other, later, n, said["array"], index, said["verb"] == "writes"
        )
        if meets and places[0] <= places[1]:
            pairs = (
                (a, b)
                for a in _instances(plan.kernel, one, earlier, n)
                for b in _instances(plan.kernel, other, later, n)
            )
            if any(_may_swap(plan.kernel, after, *pair) for pair in pairs):
                return "confirmed"
            if has_copies or not is_about_order:
                return "of a copy"
    raise AssertionError(f"this witness does not hold:\n{message}\n{kernel}")
