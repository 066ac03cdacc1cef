"""Indices that are affine but for one integer from data, as `start + q` is in a row of a sparse matrix.

While that integer keeps its value, such an index tells iterations apart as an affine one does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import pymbolic.primitives as p

from kernelgen.analysis.tree import order_as_listed
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, InBounds, is_access, parts, rewrite, substitute, variables, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.ir.linear import from_terms, terms


class Offset(NamedTuple):
    """The index `base + rest`. The scalar `base` has one value for each value of `instance`, and `rest` is affine."""

    base: str
    instance: tuple[Expr, ...]
    rest: Expr


@remembered(16)
def _constants(written: KernelIR) -> Mapping[str, Instruction]:
    """Return the assignment of each 64-bit scalar of a Python function that gets one value in each iteration."""
    found = {}
    for instruction in written.instructions:
        temporary = written.temporary_variables.get(instruction.target)
        if not (temporary and temporary.is_vouched_for and temporary.dtype == "int64"):
            continue
        is_private = parts(instruction.assignee)[1] == tuple(map(p.Variable, instruction.loops))
        is_only_writer = len(written.writers(temporary.name)) == 1
        if is_private and is_only_writer and not (temporary.shape or instruction.accumulates):
            found[temporary.name] = instruction
    return found


def offset_form(index: Expr, instruction: Instruction, kernel: KernelIR) -> Offset | None:
    """Return an index as an offset from a scalar of an outer loop, if it is one.

    An index check that does not count from the end is looked through: if it fails, the run's results are dropped.
    """
    constants, order = _constants(kernel.written), order_as_listed(kernel.written)
    if not constants or instruction.written_id not in order.rank:
        return None
    bases: dict[str, tuple[Expr, ...]] = {}

    def expanded(node: Expr) -> Expr | None:
        if isinstance(node, InBounds) and not node.wraps:
            return rewrite(node.child, expanded)
        if not is_access(node) or not isinstance(kernel.arrays.get(parts(node)[0]), Temporary):
            return None
        name, instance = parts(node)
        assignment = constants.get(name)
        if assignment is None or order.rank[assignment.id] > order.rank[instruction.written_id]:
            return node
        value = substitute(assignment.expression, dict(zip(assignment.loops, instance, strict=True)))
        is_offset = isinstance(value, (p.Sum, InBounds)) and not any(map(is_other_array, walk(value)))
        if is_offset and not (isinstance(value, InBounds) and value.wraps):
            return rewrite(value, expanded)
        bases[name] = instance
        return p.Variable(name)

    def is_other_array(node: Expr) -> bool:
        return is_access(node) and parts(node)[0] in kernel.arrays and parts(node)[0] not in constants

    value = rewrite(index, expanded)
    if len(bases) != 1 or not is_affine(value, kernel.integers | bases.keys()):
        return None
    ((base, instance),) = bases.items()
    form = terms(value)
    if form.pop(p.Variable(base), 0) != 1 or base in variables(*form):
        return None
    return Offset(base, instance, from_terms(form))
