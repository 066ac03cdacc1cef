"""Validate inlining: a call has become the callee's instructions, in its loops and on the elements that it passes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import pymbolic.primitives as p

from kernelgen.ir.affine import substitute_region, try_region
from kernelgen.ir.expr import (
    SWEPT,
    Expr,
    Invocation,
    MarkerKind,
    SubArray,
    access,
    as_index,
    expand_rules,
    variables,
)
from kernelgen.ir.instruction import Instruction, element_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify, terms
from kernelgen.legality.equivalence.expressions import Comparer, context_of, instantiate
from kernelgen.legality.equivalence.rewrites import Form, Rewrite
from kernelgen.legality.passed_arrays import IndexFaults, index_limits, with_checks


class _Site:
    """One call. `sizes` has the values that the inliner found for the callee's parameters."""

    def __init__(
        self, rewrite: Rewrite, call: Instruction, callee: KernelIR, sizes: Mapping[str, Expr], faults: IndexFaults
    ) -> None:
        self.rewrite, self.call, self.callee, self.faults = rewrite, call, callee, faults
        self.sizes = {name: as_index(expand_rules(value)) for name, value in sizes.items()}
        self.context = context_of(call, rewrite.before.kernel, rewrite.integers)
        args = callee.with_roles().args
        assert isinstance(call.expression, Invocation)
        inputs = [arg.name for arg in args if arg.is_input]
        if len(inputs) > len(call.expression.children):
            inputs = [name for name in inputs if name not in callee.parameters]
        outputs = zip((arg.name for arg in args if arg.is_output), call.assignees, strict=True)
        self.passed = dict((*zip(inputs, call.expression.children, strict=True), *outputs))
        # A number is copied before the callee starts, so that the callee's writes cannot change it.
        self.numbers = [
            name
            for name, value in self.passed.items()
            if name not in {*callee.parameters, *callee.written_variables}
            and not (isinstance(value, SubArray) or (name in callee.arrays and callee.arrays[name].shape))
        ]

    def check_sizes(self) -> None:
        """Raise unless each size is the one passed, or else the greatest at which the callee's arrays fit."""
        for name in sorted(self.callee.parameters):
            if name in self.passed:
                is_right = self.context.proves_equal(self.sizes[name], self.passed[name])
            else:
                larger = {**self.sizes, name: add(self.sizes[name], 1)}
                is_right = any(
                    self._proves(instantiate(needed, larger), ">", given)
                    or self._proves(instantiate(needed, self.sizes), "==", given)
                    for needed, given in self._extents()
                    if needed is not None and name in variables(needed)
                )
            if not is_right:
                raise self.rewrite.refuse("The inlined instructions have other sizes than this passes.", self.call)

    def _proves(self, left: Expr, relation: str, right: Expr) -> bool:
        """Return whether a comparison is known to hold at every iteration of the call."""
        if terms(left) == terms(right):
            return "=" in relation
        region = try_region(p.Comparison(left, relation, right), self.rewrite.integers)
        return region is not None and self.context.region <= region

    def _extents(self) -> list[tuple[Expr | None, Expr]]:
        """Return each extent of the callee's arrays, paired with that of the sub-array which is passed for it."""
        return [
            pair
            for name, value in self.passed.items()
            if isinstance(value, SubArray) and name in self.callee.arrays
            for pair in zip(self.callee.arrays[name].shape or (), value.extents, strict=False)
        ]

    def _element(self, name: str, index: tuple[Expr, ...]) -> Expr:
        """Return the caller's access for one of the callee's."""
        if name not in self.passed or name in self.numbers:
            return access(name, index)
        part = self.passed[name]
        extents = part.extents if isinstance(part, SubArray) else ()
        shape = [e if e is None else simplify(instantiate(e, self.sizes)) for e in self.callee.arrays[name].shape or ()]
        if faults := self.faults.get(name):
            index = with_checks(index, index_limits(self.callee.arrays[name], shape, extents), faults)
        pairs = zip(shape, extents, strict=False)
        if len(shape) != len(extents) or not all(a is None or self._proves(a, "<=", b) for a, b in pairs):
            old, new = ([n for n in lengths if isinstance(n, int)] for lengths in (shape, extents))
            if (len(old), len(new)) != (len(shape), len(extents)) or math.prod(old) != math.prod(new):
                raise self.rewrite.refuse("The callee would reach past what this passes.", self.call)
            index = _reshaped(index, old, new)
        return instantiate(element_of(part), dict(zip(SWEPT, index, strict=False)))

    def expected(self, instruction: Instruction) -> Instruction:
        """Return what one of the callee's instructions must have become."""
        call, temporaries = self.call, self.callee.temporary_variables

        def edit(name: str, index: tuple[Expr, ...]) -> Expr:
            if name in temporaries and temporaries[name].is_accumulator:
                return access(name, (*map(p.Variable, call.loops), *index))
            return self._element(name, index)

        bound = instruction.map_expressions(lambda expr: instantiate(expr, self.sizes)).map_accesses(edit)
        return replace(
            bound,
            loops=call.loops + bound.loops,
            domain=call.domain & substitute_region(bound.domain, self.sizes),
            predicates=() if bound.marker else call.predicates + bound.predicates,
        )

    def copy_of(self, number: str) -> Instruction:
        """Return the instruction that must copy in a number that is passed by value."""
        return replace(self.call, id=number, assignee=p.Variable(number), expression=self.passed[number])


def _reshaped(index: Sequence[Expr], shape: Sequence[int], extents: Sequence[int]) -> tuple[Expr, ...]:
    """Return the index in an array of `extents` that has the same offset, in C order, as `index` has in `shape`."""
    flat = add(0, *(multiply(position, math.prod(shape[axis + 1 :])) for axis, position in enumerate(index)))
    strides = (math.prod(extents[axis + 1 :]) for axis in range(len(extents)))
    return tuple(simplify(p.Remainder(p.FloorDiv(flat, s), n)) for s, n in zip(strides, extents, strict=True))


def validate_inlining(
    before: KernelIR, after: KernelIR, key: str, callee: KernelIR, sizes: Mapping[str, Expr], faults: IndexFaults
) -> None:
    """Raise unless `after` has the instructions of `callee`, which is renamed apart, in place of the call `key`."""
    rewrite = Rewrite.between(f"inlining {callee.name!r}", before, after)
    caller, body = rewrite.before.kernel, Form(callee)
    call, comparer = caller.id_to_insn[key], Comparer()
    callee_names = {*body.kernel.all_inames(), *body.kernel.arrays, *body.kernel.arg_dict}
    if common := callee_names.intersection((*caller.all_inames(), *caller.arrays, *caller.arg_dict)):
        raise rewrite.refuse(f"The caller and the callee would share the name {min(common)!r}.", call)
    site = _Site(rewrite, call, body.kernel, sizes, faults)
    site.check_sizes()
    expected = [*map(site.copy_of, site.numbers), *map(site.expected, body.kernel.instructions)]
    # What is left of the call is a marker behind the inlined instructions, for others to depend on.
    first, listed = caller.instructions.index(call), rewrite.after.kernel.instructions
    inlined, rest = listed[first : first + len(expected)], listed[first + len(expected) :]
    is_in_place = [i.id for i in inlined] == [i.id for i in expected] == [i.id for i in rewrite.added]
    if rewrite.removed or not (is_in_place and rest[0].id == key and rest[0].marker is MarkerKind.NOP):
        raise rewrite.refuse("The callee's instructions do not stand in the place of this call.", call)
    rewrite.compare_kept(comparer, exempt=[key])
    for one, other in zip(expected, inlined, strict=True):
        rewrite.compare(one, other, comparer)
    for above, below in pairwise((*inlined, rest[0])):
        are_from_callee = above.id in body.order.rank and below.id in body.order.rank
        shared = call.loops + (body.order.shared(above.id, below.id) if are_from_callee else ())
        if rewrite.after.order.shared(above.id, below.id) != shared:
            raise rewrite.refuse("These do not share the loops that they share in the callee.", above, below)
