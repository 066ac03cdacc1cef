"""The legality check without its shortcuts. Each of them claims to save time and to change no verdict."""

import contextlib
import dataclasses
import math
from itertools import chain
from unittest import mock

import kernelgen as kg
from kernelgen.analysis import conflicts as pairs
from kernelgen.analysis import liveness
from kernelgen.legality import check as legality
from kernelgen.legality import ordering, races
from kernelgen.legality.equivalence import present
from kernelgen.legality.plan import unchecked_plan
from kernelgen.polyhedra.budget import budget


def _every_use(uses, ref, is_write):
    by_axes = uses.filed.get((ref.name, is_write), {})
    return chain.from_iterable(refs for by_value in by_axes.values() for refs in by_value.values())


def _never(*_):
    return False


# (owner, name, what stands in for it)
SHORTCUTS = [
    (ordering, "_all_keep_order", _never),
    (ordering, "_pair_keeps_order", _never),
    (ordering, "_FEW_REFS", math.inf),
    (ordering, "representatives", lambda refs, *_: refs),
    (races, "distinct", list),
    (pairs, "is_pinned", _never),
    (pairs.Uses, "near", _every_use),
    (liveness.Liveness, "_plainly_covers", _never),
    (present, "_has_not_moved", _never),
]


@contextlib.contextmanager
def without_shortcuts():
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in SHORTCUTS:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        pairs.crosses.cache_clear()
        stack.callback(pairs.crosses.cache_clear)
        yield


def _is_legal(knl):
    # Analyses are remembered by the identity of the instructions, and each verdict must make its own.
    fresh = knl.ir.edited(lambda form: form.with_instructions(map(dataclasses.replace, form.instructions)))
    try:
        plan = unchecked_plan(fresh)
        legality.check_tree(plan.kernel, plan.tree, plan.extents)
    except kg.KernelgenError:
        return False
    return True


def assert_same_verdict(knl):
    """Plan and judge a kernel with the shortcuts, with those for long kernels forced on, and with none.

    Return whether the verdicts could be compared, since isl may run out of its budget.
    """
    try:
        with budget("the comparison of verdicts"):
            usual = _is_legal(knl)
            with mock.patch.object(ordering, "_FEW_REFS", 0):
                eager = _is_legal(knl)
            with without_shortcuts():
                thorough = _is_legal(knl)
    except kg.KernelgenError:
        return False
    assert usual == eager == thorough, (
        f"the shortcuts change the verdict to {not thorough}\n{knl.ir.written}\n{knl.history}"
    )
    return True
