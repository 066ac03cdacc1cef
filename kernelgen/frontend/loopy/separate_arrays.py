"""Give each part of an array with "sep" axes an argument of its own, so that a call need not copy them together."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import loopy as lp
import pymbolic.primitives as p
from loopy.preprocess import make_arrays_for_sep_arrays
from loopy.symbolic import IdentityMapper

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr

# For each array: its "sep" axes, and the name of the part at each position on them.
Separated: TypeAlias = Mapping[str, tuple[list[int], Mapping[tuple[int, ...], str]]]


def _cases(element: p.Subscript, separated: Separated) -> Iterator[tuple[list[p.Comparison], Expr]]:
    """Yield the element of each part that an access may mean, with the tests under which it does."""
    axes, names = separated[element.aggregate.name]
    index = element.index_tuple
    rest = tuple(each for axis, each in enumerate(index) if axis not in axes)
    for position, name in names.items():
        pairs = [(index[axis], value) for axis, value in zip(axes, position, strict=True)]
        if all(isinstance(each, p.ExpressionNode) or each == value for each, value in pairs):
            tests = [p.Comparison(each, "==", value) for each, value in pairs if isinstance(each, p.ExpressionNode)]
            yield tests, p.Subscript(p.Variable(name), rest) if rest else p.Variable(name)


class _PartChooser(IdentityMapper):  # type: ignore[misc]
    """Turns each read into a choice among the parts. loopy has such loops unrolled, so the C compiler settles it."""

    def __init__(self, separated: Separated) -> None:
        super().__init__()
        self.separated = separated

    def map_subscript(self, expr: p.Subscript) -> Expr:
        element = p.Subscript(expr.aggregate, self.rec(expr.index))
        if expr.aggregate.name not in self.separated:
            return element
        *others, (_, last) = _cases(element, self.separated)
        return functools.reduce(lambda rest, case: p.If(p.LogicalAnd(tuple(case[0])), case[1], rest), others, last)


def _in_parts(instruction: lp.InstructionBase, separated: Separated) -> Iterator[lp.InstructionBase]:
    """Yield an instruction with its reads in parts. One that writes comes once for each part, its own id last."""
    chooser = _PartChooser(separated)
    if separated.keys().isdisjoint(instruction.assignee_var_names()):
        yield instruction.with_transformed_expressions(chooser)
        return
    target = instruction.assignee
    cases = list(_cases(p.Subscript(target.aggregate, chooser(target.index)), separated))
    reading = instruction.copy(assignee=p.Variable("unused")).with_transformed_expressions(chooser)
    ids = [*(f"{instruction.id}.part{k}" for k in range(len(cases) - 1)), instruction.id]
    for k, (tests, element) in enumerate(cases):
        predicates, sources = reading.predicates | set(tests), reading.depends_on | set(ids[:k])
        yield reading.copy(id=ids[k], assignee=element, predicates=predicates, depends_on=sources)


def with_parts_as_arguments(kernel: lp.LoopKernel) -> lp.LoopKernel:
    """Return a typed kernel without rules, with the arguments that loopy's own code has, such as `a_s0` and `a_s1`."""
    with_parts = make_arrays_for_sep_arrays(kernel)
    separated = {
        name: (sorted(info.sep_axis_indices_set), info.subarray_names)
        for name, info in with_parts._separation_info().items()
    }
    if not separated:
        return kernel
    for each in kernel.instructions:
        used = each.dependency_names() if isinstance(each, lp.CInstruction) else each.assignee_var_names()
        if not (isinstance(each, lp.Assignment) or separated.keys().isdisjoint(used)):
            raise KernelgenError(f"kernelgen cannot pass an array with 'sep' axes to the call or C text {each.id!r}")
    instructions = [part for each in kernel.instructions for part in _in_parts(each, separated)]
    return with_parts.copy(
        args=[arg for arg in with_parts.args if arg.name not in separated], instructions=instructions
    )
