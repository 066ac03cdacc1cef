"""Give each part of an array with "sep" axes an argument of its own, so that a call need not copy them together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.preprocess import make_arrays_for_sep_arrays
from loopy.symbolic import IdentityMapper, SubstitutionMapper, WalkMapper
from pymbolic.mapper.substitutor import make_subst_func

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
    """Turns each read into a choice among the parts that it may mean."""

    def __init__(self, separated: Separated) -> None:
        super().__init__()
        self.separated = separated

    def map_subscript(self, expr: p.Subscript) -> Expr:
        element = p.Subscript(expr.aggregate, self.rec(expr.index))
        if expr.aggregate.name not in self.separated:
            return element
        *others, (_, last) = _cases(element, self.separated)
        return functools.reduce(lambda rest, case: p.If(p.LogicalAnd(tuple(case[0])), case[1], rest), others, last)


class _PartLoopFinder(WalkMapper):  # type: ignore[misc]
    """Collects the variables that are the index on a "sep" axis, each with the length of that axis."""

    def __init__(self, separated: Separated) -> None:
        super().__init__()
        self.separated, self.lengths = separated, dict[str, int]()

    def map_subscript(self, expr: p.Subscript) -> None:
        axes, names = self.separated.get(expr.aggregate.name, ([], {(): ""}))
        for axis, last in zip(axes, max(names), strict=True):
            if isinstance(index := expr.index_tuple[axis], p.Variable):
                self.lengths[index.name] = max(last + 1, self.lengths.get(index.name, 0))
        self.rec(expr.index)


def _unrolled(
    instruction: lp.MultiAssignmentBase, separated: Separated, kernel: lp.LoopKernel
) -> Iterator[lp.MultiAssignmentBase]:
    """Yield a copy of an instruction for each value of those of its loops that choose a part."""
    finder = _PartLoopFinder(separated)
    finder((*instruction.assignees, instruction.expression))
    lengths = {loop: length for loop, length in finder.lengths.items() if loop in instruction.within_inames}
    for loop, length in lengths.items():
        if kernel.get_constant_iname_length(loop) > length:
            raise KernelgenError(f"loop {loop!r} is longer than the 'sep' axis that it indexes in {instruction.id!r}")
    for values in itertools.product(*map(range, lengths.values())):
        point = dict(zip(lengths, values, strict=True))
        # They keep the type of a loop, which Python's numbers would take from the context.
        constants = make_subst_func({loop: np.int32(value) for loop, value in point.items()})
        copy = instruction.with_transformed_expressions(SubstitutionMapper(constants)) if point else instruction
        tests = {p.Comparison(p.Variable(loop), "==", value) for loop, value in point.items()}
        yield copy.copy(predicates=copy.predicates | tests)


def _in_parts(instruction: lp.MultiAssignmentBase, separated: Separated) -> Iterator[lp.MultiAssignmentBase]:
    """Yield an instruction with its reads in parts. One that writes comes once for each part that it may write."""
    chooser = _PartChooser(separated)
    if separated.keys().isdisjoint(instruction.assignee_var_names()):
        yield instruction.with_transformed_expressions(chooser)
        return
    target = instruction.assignee
    reading = instruction.copy(assignee=p.Variable("unused")).with_transformed_expressions(chooser)
    for tests, element in _cases(p.Subscript(target.aggregate, chooser(target.index)), separated):
        yield reading.copy(assignee=element, predicates=reading.predicates | set(tests))


def _replacements(
    instruction: lp.InstructionBase, separated: Separated, kernel: lp.LoopKernel
) -> list[lp.InstructionBase]:
    """Return the instructions for one. Each depends on those before it, and the last has its id."""
    if separated.keys().isdisjoint(instruction.dependency_names()):
        return [instruction]
    copies = [part for copy in _unrolled(instruction, separated, kernel) for part in _in_parts(copy, separated)]
    ids = [*(f"{instruction.id}.part{k}" for k in range(len(copies) - 1)), instruction.id]
    return [copy.copy(id=ids[k], depends_on=copy.depends_on | set(ids[:k])) for k, copy in enumerate(copies)]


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
    instructions = [part for each in kernel.instructions for part in _replacements(each, separated, kernel)]
    return with_parts.copy(
        args=[arg for arg in with_parts.args if arg.name not in separated], instructions=instructions
    )
