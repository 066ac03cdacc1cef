"""The number of integer points in a region, by summing over one variable after another.

The work depends on the region's shape and coefficients, and not on its size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import permutations, product

import islpy as isl

from kernelgen.polyhedra.budget import CONTEXT, renew
from kernelgen.polyhedra.polynomials import Form, Polynomial, Term, collect, partial_sum, put, substituted
from kernelgen.polyhedra.region import PARAM, SET, Region, parse_region

# Up to this many parts, it does not pay to look for a thin direction to enumerate.
_FEW_PARTS = 8


def fixed(region: Region, values: Mapping[str, int]) -> Region:
    """The region with numbers in the place of some names."""
    equalities = (parse_region(f"$0 = {value}", (name,)) for name, value in values.items())
    return Region.intersection((region, *equalities)).without(values)


def count_points(region: Region, names: Sequence[str]) -> int:
    """How many values `names` take together. They must be bounded, and no other name may be constrained."""
    renew()
    points = region.over(names)
    points = points.project_out(PARAM, 0, points.dim(PARAM)).compute_divs().coalesce().make_disjoint()
    count = 0
    for piece in points.get_basic_sets():
        # Each division has one value at each point, so making it a variable keeps the count.
        lifted = piece.lift()
        equalities, inequalities = _forms_of(lifted)
        forms = (*equalities, *map(_negated, equalities), *inequalities)
        count += int(sum(_total(_Sum(forms, {(0,) * lifted.dim(SET): Fraction(1)})).values()))
    return count


@dataclass(frozen=True)
class _Sum:
    """The sum of `weight` over the points at which no form is negative.

    A variable that no form mentions is not summed over, so the result is a polynomial too.
    """

    forms: tuple[Form, ...]
    weight: Polynomial

    def substituted(self, variable: int, value: Form) -> _Sum:
        forms = tuple(_plus(put(form, variable, 0), value, form[variable]) for form in self.forms)
        return _Sum(forms, substituted(self.weight, variable, value))

    def aligned(self, form: Form) -> tuple[_Sum, int, int]:
        """The same sum in other coordinates, and the one variable and coefficient that `form` has in them.

        This is Euclid's algorithm on the form's coefficients.
        """
        result = self
        while True:
            pivot, *others = sorted(_variables([form]), key=lambda k: abs(form[k]))
            if not others:
                return result, pivot, form[pivot]
            value = put((*(-(c // form[pivot]) for c in form[:-1]), 0), pivot, 1)
            result, form = result.substituted(pivot, value), _plus(put(form, pivot, 0), value, form[pivot])

    def reduced(self) -> _Sum:
        """The same sum in coordinates with smaller coefficients, by Gauss's reduction of pairs of columns."""
        result = self
        while True:
            start = result
            for k, m in permutations(sorted(_variables(self.forms)), 2):
                columns = [(form[k], form[m]) for form in result.forms]
                q = round(Fraction(sum(a * b for a, b in columns), sum(a * a for a, _ in columns)))
                if sum(abs(b - q * a) - abs(b) for a, b in columns) < 0:
                    result = result.substituted(k, put(put(_constant(self.forms[0], 0), k, 1), m, -q))
            if result is start:
                return result

    def on(self, form: Form) -> _Sum:
        """The part where a form is zero. The form's coefficients must have no common factor."""
        result, variable, sign = self.aligned(form)
        return result.substituted(variable, _constant(form, -sign * form[-1]))


def _plus(form: Form, other: Form, scale: int = 1) -> Form:
    return tuple(a + scale * b for a, b in zip(form, other, strict=True))


def _negated(form: Form) -> Form:
    return tuple(-c for c in form)


def _constant(like: Form, value: int) -> Form:
    return (*(0 for _ in like[:-1]), value)


def _variables(forms: Iterable[Form]) -> set[int]:
    return {k for form in forms for k, c in enumerate(form[:-1]) if c}


def _text(form: Form) -> str:
    return "".join(f"{c}x{k} + " for k, c in enumerate(form[:-1]) if c) + str(form[-1])


def _tuple_text(form: Form) -> str:
    return f"[{', '.join(f'x{k}' for k in range(len(form) - 1))}]"


def _polytope(forms: Sequence[Form]) -> isl.BasicSet:
    renew()
    formula = " and ".join(f"{_text(form)} >= 0" for form in forms)
    return isl.BasicSet.read_from_str(CONTEXT, f"{{ {_tuple_text(forms[0])} : {formula} }}")


def _forms_of(piece: isl.BasicSet) -> tuple[list[Form], list[Form]]:
    """The equalities and the inequalities."""

    def rows(matrix: isl.Mat) -> list[Form]:
        columns = range(matrix.cols())
        return [tuple(int(matrix.get_element_val(r, c).to_str()) for c in columns) for r in range(matrix.rows())]

    order = SET, PARAM, isl.dim_type.div, isl.dim_type.cst
    return rows(piece.equalities_matrix(*order)), rows(piece.inequalities_matrix(*order))


def _components(forms: Iterable[Form]) -> list[list[Form]]:
    """Groups of forms that share no variable."""
    groups: list[list[Form]] = []
    for form in forms:
        own = _variables([form])
        joined = [group for group in groups if own & _variables(group)]
        groups = [*(group for group in groups if group not in joined), [form, *(f for g in joined for f in g)]]
    return groups


def _total(problem: _Sum) -> Polynomial:
    if not problem.weight or any(form[-1] < 0 for form in problem.forms if not any(form[:-1])):
        return {}
    variables = _variables(problem.forms)
    if len(variables) < 2:
        return _over_range(problem, *variables) if variables else problem.weight
    points = _polytope(problem.forms)
    if points.is_empty():
        return {}
    equalities, forms = _forms_of(points.remove_redundancies())
    if equalities:
        rest = (*equalities, *map(_negated, equalities), *forms)
        return _total(_Sum(rest, problem.weight).on(equalities[0]))
    weight = problem.weight
    for component in _components(forms):
        connected = _Sum(tuple(component), weight)
        weight = collect(term for part in _untiled(connected) or _split(connected) for term in _total(part).items())
    return weight


def _over_range(problem: _Sum, variable: int) -> Polynomial:
    first = max(-(form[-1] // form[variable]) for form in problem.forms if form[variable] > 0)
    last = min(form[-1] // -form[variable] for form in problem.forms if form[variable] < 0)
    terms = partial_sum(problem.weight, variable).items() if first <= last else ()
    return collect((put(e, variable, 0), c * (last ** e[variable] - (first - 1) ** e[variable])) for e, c in terms)


def _untiled(problem: _Sum) -> list[_Sum]:
    """Undo a split, such as i = 16*outer + inner with 0 <= inner < 16, if there is one.

    Then only two parallel faces bound some direction, and each line in it has equally many points between them.
    """
    forms, variables = problem.forms, sorted(_variables(problem.forms))
    if any(exponents[k] for exponents in problem.weight for k in variables):
        return []
    for low, high in product(forms, forms):
        *slope, gap = _plus(low, high)
        if low < high or any(slope):
            continue
        others, width = [form for form in forms if form not in (low, high)], gap + 1
        axes = [put(_constant(low, 0), k, 1) for k in variables]
        plain = (_plus(axis, (*low[:-1], 0), scale) for axis in axes for scale in (width, -width))
        for direction in (*_directions_along(others, axes), *plain):
            step, outer = _dot(low, direction), next((k for k in variables if abs(direction[k]) == 1), None)
            if not step or width % step or outer is None:
                continue
            # isl shortens 16*outer + inner >= 0 to outer >= 0. This spells it out again.
            spelled = [
                _plus(high if _dot(form, direction) * step > 0 else low, form, width) if _dot(form, direction) else form
                for form in others
            ]
            if not any(_dot(form, direction) for form in spelled):
                weight = {exponents: width // abs(step) * c for exponents, c in problem.weight.items()}
                return [_Sum(tuple(put(form, outer, 0) for form in spelled), weight)]
    return []


def _dot(form: Form, direction: Form) -> int:
    return sum(a * b for a, b in zip(form, direction, strict=True))


def _directions_along(forms: Iterable[Form], basis: list[Form]) -> list[Form]:
    """The combinations of `basis` along which no form changes, each as short as it can be."""
    for form in forms:
        pivot = next((direction for direction in basis if _dot(form, direction)), None)
        if pivot:
            step = _dot(form, pivot)
            basis = [_plus(tuple(step * c for c in d), pivot, -_dot(form, d)) for d in basis if d != pivot]
    return [tuple(c // math.gcd(*direction) for c in direction) for direction in basis]


def _split(problem: _Sum) -> list[_Sum]:
    """Simpler sums that add up to this one, as few as can be found."""
    problem = problem.reduced()
    variables = sorted(_variables(problem.forms))
    cost, variable = min((sum(abs(form[k]) for form in problem.forms), k) for k in variables)
    if cost > _FEW_PARTS:
        points = _polytope(problem.forms)
        axes = (put(_constant(problem.forms[0], 0), k, 1) for k in variables)
        width, low, thinnest = min((*_extent(points, form), form) for form in (*axes, *problem.forms))
        if width <= cost:
            return [problem.on((*thinnest[:-1], thinnest[-1] - low - k)) for k in range(width)]
    merged: dict[tuple[Form, ...], list[Term]] = defaultdict(list)
    for part in _ends(problem, variable):
        merged[tuple(sorted(part.forms))] += part.weight.items()
    return [_Sum(forms, collect(terms)) for forms, terms in merged.items()]


def _extent(points: isl.BasicSet, form: Form) -> tuple[int, int]:
    """The length and the start of the range of a form's values."""
    below, high = (
        points.max_val(isl.Aff.read_from_str(CONTEXT, f"{{ {_tuple_text(form)} -> [({_text(signed)})] }}")).to_python()
        for signed in (_negated(form), form)
    )
    return high + below + 1, -below


def _ends(problem: _Sum, variable: int) -> Iterator[_Sum]:
    """Sum over one variable: the partial sum up to its last value, less that before its first.

    Each bound gives its term in the chamber where it is the tightest, and the range is not empty.
    """
    partial = partial_sum(problem.weight, variable)
    bounds = [form for form in problem.forms if form[variable]]
    for position, bound in enumerate(bounds):
        step = abs(bound[variable])
        sign = bound[variable] // step
        chamber = [form for form in problem.forms if not form[variable]]
        for k, other in enumerate(bounds):
            *slope, gap = _plus(tuple(step * c for c in other), bound, -sign * other[variable])
            # A tie goes to the earlier bound.
            chamber.append((*slope, gap - (k < position and sign * other[variable] > 0)))
        whole = _Sum((*chamber, bound), {exponents: -sign * c for exponents, c in partial.items()})
        classes = [whole]
        if step > 1:
            # Within one residue class, the bound's division by `step` is affine.
            whole, other_variable, _ = whole.aligned(put(bound, variable, 0))
            classes = [
                whole.substituted(other_variable, put(_constant(bound, r), other_variable, step)) for r in range(step)
            ]
        for part in classes:
            *slope, constant = (-sign * (c // step) for c in put(part.forms[-1], variable, 0))
            end = (*slope, constant - (sign > 0))
            yield _Sum(tuple(form for form in part.forms[:-1] if any(form)), substituted(part.weight, variable, end))
