"""Flattened indices such as `i*m + j`. They are not affine, but they read no data, so much can be proven of them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import pairwise, product

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.ir.affine import equal, extremes_of, is_affine, region_of
from kernelgen.ir.expr import Expr, map_children, mentioned, substitute, variables
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify, terms
from kernelgen.polyhedra.region import Region


def split_by_stride(index: Expr, loops: Container[str]) -> dict[tuple[Expr, ...], Expr] | None:
    """Split an index into {factors of a stride: its multiplier}, where no stride depends on a loop.

    `i*m + j` gives {(m,): i, (): j}. Return None if a term multiplies two factors that depend on loops.
    """
    multipliers: dict[tuple[Expr, ...], Expr] = {}
    form = terms(index)
    counts_down = any(isinstance(term, p.Variable) and term.name in loops and c < 0 for term, c in form.items())
    for term, coefficient in form.items():
        factors = term.children if isinstance(term, p.Product) else (term,)
        moving = [factor for factor in factors if any(name in loops for name in variables(factor))]
        if counts_down and isinstance(term, p.Variable):
            # In `i*m + m - 1 - j`, the second `m` is where `j` starts, and no stride.
            multipliers[()] = add(multipliers.get((), 0), multiply(coefficient, term))
            continue
        stride = tuple(sorted((factor for factor in factors if factor not in (1, *moving)), key=repr))
        if len(moving) > 1:
            return None
        multiplier = moving[0] if moving else 1
        inner = split_by_stride(multiplier, loops) if moving and stride else {(): multiplier}
        if inner is None:
            return None
        for inner_stride, digit in inner.items():
            key = tuple(sorted(stride + inner_stride, key=repr))
            multipliers[key] = add(multipliers.get(key, 0), multiply(coefficient, digit))
    return multipliers


def as_axes(index: Expr, loops: Container[str], integers: Set[str]) -> list[Expr]:
    """Return the multipliers of a flattened index's strides, the longest stride first. Return any other index alone."""
    by_stride = None if is_affine(index, integers) else split_by_stride(index, loops)
    if not by_stride or mentioned(index) - integers or not all(is_affine(d, integers) for d in by_stride.values()):
        return [index]
    return [by_stride.get(stride, 0) for stride in sorted({(), *by_stride}, key=lambda each: (-len(each), repr(each)))]


def digit_limits(by_stride: Mapping[tuple[Expr, ...], Expr], integers: Set[str]) -> list[Expr] | None:
    """Return the conditions that each digit but the first is below the next stride, or None unless all are affine."""
    if mentioned(*(factor for stride in by_stride for factor in stride)) - integers:
        return None
    limits: list[Expr] = []
    for lower, upper in pairwise(sorted({(), *by_stride}, key=len)):
        radix = list(upper)
        for factor in lower:
            if factor not in radix:
                return None
            radix.remove(factor)
        if len(radix) != 1 or not is_affine(radix[0], integers):
            return None
        digit = by_stride.get(lower, 0)
        limits += [p.Comparison(0, "<=", digit), p.Comparison(digit, "<", radix[0])]
    return limits if all(is_affine(digit, integers) for digit in by_stride.values()) else None


@functools.lru_cache(maxsize=4096)
def digits(ref: Ref, axis: int) -> tuple[Mapping[tuple[Expr, ...], Expr], Region]:
    """Return a flattened index as the digits of a mixed-radix number, by stride. They are {} if it is none.

    Equal indices have equal digits, except for the sizes that are returned too, at which some digit overflows.
    """
    by_stride = split_by_stride(ref.index[axis], ref.scope.loops)
    limits = digit_limits(by_stride, ref.integers) if by_stride else None
    if not by_stride or limits is None:
        return {}, Region.everything()
    overflowing = ref.scope.domain - Region.intersection(map(region_of, limits))
    return by_stride, overflowing.shadow(ref.scope.loops).simplified()


def radices(kernel: KernelIR, name: str) -> frozenset[str]:
    """Return the sizes in a flat array's strides, if accesses with different digits are different elements."""
    refs = refs_by_variable(kernel).get(name, [])
    if not refs or any(ref.is_affine != (False,) for ref in refs):
        return frozenset()
    found = [digits(ref, 0) for ref in refs]
    strides = {frozenset({(), *by_stride}) for by_stride, _ in found}
    if len(strides) > 1 or not all((overflowing & kernel.assumed).is_empty for _, overflowing in found):
        return frozenset()
    return frozenset(variables(*(factor for stride in strides.pop() for factor in stride)))


def unflattened(refs: Sequence[Ref]) -> dict[Ref, Ref]:
    """Map references to one array to copies with an affine axis for each stride, where that is possible.

    References whose new indices are equal touch the same element, but others may too.
    """
    splittable = {}
    for ref in refs:
        axes = [split_by_stride(index, ref.scope.loops) for index in ref.index]
        multipliers = {(k, stride): digit for k, axis in enumerate(axes) for stride, digit in (axis or {}).items()}
        is_plain = all(
            is_affine(d, ref.integers) and mentioned(*s) <= ref.integers for (_, s), d in multipliers.items()
        )
        if is_plain and None not in axes:
            splittable[ref] = multipliers
    strides = list(dict.fromkeys(stride for multipliers in splittable.values() for stride in multipliers))
    return {
        ref: replace(ref, index=tuple(multipliers.get(s, 0) for s in strides), is_affine=(True,) * len(strides))
        for ref, multipliers in splittable.items()
    }


def dividends(ref: Ref) -> Mapping[object, Expr]:
    """Return each affine `k` that an index holds as `[k // m, k % m]`, keyed by the two axes and the divisor.

    Equal indices have equal dividends under equal keys.
    """
    invariant = ref.integers - set(ref.scope.loops)
    # This grows while it is read, since a dividend may itself be a quotient or a remainder.
    values: list[tuple[object, Expr]] = list(enumerate(ref.index))
    for quotient_key, quotient in values:
        if isinstance(quotient, p.FloorDiv) and mentioned(quotient.denominator) <= invariant:
            remainder = p.Remainder(quotient.numerator, quotient.denominator)
            remainder_keys = [key for key, value in values if value == remainder]
            if remainder_keys:
                values.append(((quotient_key, remainder_keys[0], quotient.denominator), quotient.numerator))
    return {key: value for key, value in values[len(ref.index) :] if is_affine(value, ref.integers)}


def sized_indices(kernel: KernelIR) -> Iterator[tuple[Ref, int]]:
    """Yield (reference, axis) for each index into an argument that is affine only once the sizes are known."""
    for name, refs in refs_by_variable(kernel).items():
        if name not in kernel.arg_dict or kernel.arrays[name].is_vouched_for:
            continue
        for ref, axis in product(refs, range(len(refs[0].index))):
            sized = substitute(spelled_out(ref, axis), dict.fromkeys(kernel.parameters, 2**20))
            if not ref.is_affine[axis] and is_affine(sized, kernel.integers):
                yield ref, axis


def spelled_out(ref: Ref, axis: int) -> Expr:
    """Return an index with the values of the scalar temporaries that it reads, where those are known.

    An index under a condition is returned as it is, since a test of those temporaries may keep it in bounds.
    """
    index = ref.index[axis]
    is_abbreviated = not (mentioned(index) <= ref.integers or ref.scope.conditions)
    return ref.equivalents.get(axis, index) if is_abbreviated else index


def sized_axes(kernel: KernelIR) -> dict[tuple[str, int], list[Ref]]:
    """Return each (array, axis) on which the sizes decide the range of every index, with its sized references."""
    sized_refs = defaultdict(list)
    for ref, axis in sized_indices(kernel):
        if ref.scope.is_bounded:
            sized_refs[ref.name, axis].append(ref)
    refs = refs_by_variable(kernel)
    return {
        (name, axis): sized
        for (name, axis), sized in sized_refs.items()
        if all(ref.is_known[axis] or ref in sized for ref in refs[name])
    }


def reach(ref: Ref, axis: int, sizes: Mapping[str, int]) -> tuple[int, int]:
    """Return the least and greatest value of a sized index for these sizes, or (0, -1) if it is never evaluated."""

    def sized(node: Expr) -> Expr:
        node = simplify(map_children(node, sized))
        return 0 if isinstance(node, (p.FloorDiv, p.Remainder)) and node.denominator == 0 else node

    index = sized(substitute(spelled_out(ref, axis), sizes))
    low, high = extremes_of(index, ref.scope.domain & equal(sizes.items()))
    return (0, -1) if low is None or high is None else (low, high)
