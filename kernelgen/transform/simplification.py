"""Transforms that rewrite arithmetic."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_in_scope, rewrite_reads
from kernelgen.analysis.types import infer_types, type_of
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import equal, is_affine
from kernelgen.ir.expr import (
    Expr,
    Literal,
    Minus,
    Reduction,
    TypeCast,
    as_index,
    expand_rules,
    has_any,
    is_access,
    map_children,
    mentioned,
    parts,
    rewrite,
    substitute,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import simplify
from kernelgen.ir.numtype import INDEX, WEAK_INT, NumType
from kernelgen.legality.equivalence.regrouping import validate_common_factors
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, declaration, require_temporaries, transform
from kernelgen.transform.rebasing import rebased


def _is_nonlinear(expr: Expr) -> bool:
    return has_any(expr, (p.FloorDiv, p.Remainder, p.If, p.Min, p.Max))


def with_simplified_indices(kernel: KernelIR, arrays: Container[str]) -> KernelIR:
    """Simplify the affine indices of these arrays, using the bounds of the loops around them."""

    def simplified(index: Expr, scope: AccessScope) -> Expr:
        if not is_affine(index, kernel.integers):
            return rewrite_in_scope(index, scope, kernel.integers, visit)
        index = simplify(index)
        if not _is_nonlinear(index) or scope.domain.is_empty:
            return index
        solved = least(scope.domain & equal([("'index", index)]), "'index")
        return index if _is_nonlinear(solved) else solved

    def visit(node: Expr, scope: AccessScope) -> Expr | None:
        is_chosen = isinstance(node, p.Subscript) and parts(node)[0] in arrays
        return map_children(node, lambda index: simplified(index, scope)) if is_chosen else None

    def edited(instruction: Instruction) -> Instruction:
        edited = rewrite_reads(instruction, kernel.integers, visit)
        return replace(
            edited, assignee=visit(edited.assignee, AccessScope(edited.loops, edited.domain)) or edited.assignee
        )

    return kernel.with_instructions(map(edited, kernel.instructions))


@transform
def simplify_indices(kernel: KernelIR) -> KernelIR:
    """Simplify affine indices, using the bounds of the loops.

    for j in 0..3: a[(4*i + j) // 4]   ->   a[i]
    """
    return with_simplified_indices(kernel, kernel.arrays)


@transform
def fold_constants(kernel: KernelIR) -> KernelIR:
    """Compute the integer subexpressions that have no variables. Arithmetic on floats keeps its order.

    a[i] * (3*2 + 1)   ->   a[i] * 7
    """

    def folded(node: Expr) -> Expr | None:
        if isinstance(node, Minus) or not is_affine(node, ()) or not isinstance(value := simplify(node), int):
            return None
        if mentioned(node) or abs(value) >= 2**63:
            return None
        node_type = type_of(node, {})
        if node_type == WEAK_INT:
            return value
        return as_index(value) if node_type == INDEX else None

    return kernel.map_expressions(lambda expr: rewrite(expr, folded))


def _summands(value: Expr) -> list[Expr]:
    return list(value.children) if isinstance(value, p.Sum) else [value]


def _increments(instruction: Instruction) -> list[Expr]:
    """Return the terms that an instruction adds to its target, which it may also set to 0."""
    terms = _summands(expand_rules(instruction.expression))
    if instruction.assignee in terms:
        terms.remove(instruction.assignee)
    terms = [term for term in terms if term not in (0, Literal("0.0"))]
    if instruction.target in mentioned(*terms, *instruction.predicates) or not instruction.writes_in_full:
        raise KernelgenError(f"{instruction.id!r} is no increment of its target", instruction.place)
    return terms


def _factors(term: Expr) -> list[Expr]:
    term = term.child if isinstance(term, Minus) else term
    return list(term.children) if isinstance(term, p.Product) else [term]


def _collected(form: KernelIR, name: str, axes: Sequence[int], types: Mapping[str, NumType]) -> KernelIR:
    """Move the factors that all increments of `name` share to its reads. Return `form` if none can be."""
    writers = form.writers(name)

    def known_type(expr: Expr) -> NumType | None:
        return type_of(expr, types) if types.keys() >= mentioned(expr) else None

    def may_wrap(factors: Sequence[Expr]) -> bool:
        """Return whether a product may multiply integers of a fixed width before its first float."""
        leading = list(
            takewhile(lambda factor_type: not factor_type or factor_type.kind not in "fc", map(known_type, factors))
        )
        return len(leading) > 1 and not all(factor_type and factor_type.weak for factor_type in leading)

    if any(may_wrap(_factors(term)) for writer in writers for term in _increments(writer)):
        return form
    coordinates = {axis: p.Variable(f"'axis{axis}") for axis in axes}

    def generalized(factor: Expr, writer: Instruction) -> Expr:
        """Return a factor in terms of the element's coordinates, so that those of different writers compare."""
        index = parts(writer.assignee)[1]
        pairs = ((index[axis], coordinate) for axis, coordinate in coordinates.items())
        return substitute(factor, {old.name: new for old, new in pairs if isinstance(old, p.Variable)})

    terms = [[generalized(f, writer) for f in _factors(term)] for writer in writers for term in _increments(writer)]
    changing = form.all_inames() | form.written_variables
    common = [
        f
        for f in dict.fromkeys(terms[0] if terms else ())
        if all(f in term for term in terms) and not mentioned(f) & changing and not has_any(f, Reduction)
    ]

    def stripped(term: Expr, writer: Instruction) -> Expr:
        remaining = _factors(term)
        for factor in common:
            remaining.pop([generalized(other, writer) for other in remaining].index(factor))
        # What is left must still be computed in floating point.
        is_constant = all(isinstance(factor, int) for factor in remaining)
        if not (is_constant or ((first := known_type(remaining[0])) and first.kind in "fc")):
            remaining[0] = TypeCast(NumType(types[name].dtype), remaining[0])
        remaining = remaining or [1]
        product = p.Product(tuple(remaining)) if len(remaining) > 1 else remaining[0]
        return Minus(product) if isinstance(term, Minus) else product

    def restored(node: Expr) -> Expr | None:
        if not (is_access(node) and parts(node)[0] == name):
            return None
        values = {coordinate.name: parts(node)[1][axis] for axis, coordinate in coordinates.items()}
        return p.Product((*(substitute(factor, values) for factor in common), node))

    def edited(i: Instruction) -> Instruction:
        if i not in writers:
            if i.is_c_text and name in i.reads and form.arrays[name].shape:
                raise KernelgenError(f"{i.id!r} needs {name!r} in memory, since it is C text", i.place)
            return i.map_expressions(lambda expr: rewrite(expr, restored))
        value, increments = expand_rules(i.expression), _increments(i)
        new = [stripped(term, i) if term in increments else term for term in _summands(value)]
        return replace(i, expression=p.Sum(tuple(new)) if len(new) > 1 else new[0])

    return form.with_instructions(map(edited, form.instructions)) if common else form


@declaration
def collect_common_factors_on_increment(
    kernel: KernelIR, var_name: str, vary_by_axes: Names | Sequence[int | str] = ()
) -> KernelIR:
    """Move the factors that all increments of a temporary share to where it is read.

    for k: t = t + w*a[k]      ->   for k: t = t + a[k]
    out = t                         out = w*t

    A factor may depend on the indices at `vary_by_axes`. This regroups floating-point sums, so it
    does its work only under the option `fastmath`, and needs the temporary's dtype to be known.
    It changes nothing if a term may start with a product of integers, as when its factors' dtypes are unknown.
    """
    if len(name_list(var_name)) != 1:
        raise KernelgenError(f"var_name must name one temporary, not {var_name!r}")
    (temporary,) = require_temporaries(kernel, var_name)
    given = name_list(vary_by_axes) if not isinstance(vary_by_axes, (tuple, list)) else vary_by_axes
    names, numbers = temporary.axis_names, range(len(temporary.shape or ()))
    if not all(axis in (*names, *numbers) for axis in given):
        raise KernelgenError(f"{vary_by_axes!r} are not all axes of {var_name!r}")
    axes = [names.index(axis) if axis in names else int(axis) for axis in given]
    if not kernel.options.fastmath:
        return kernel
    types = infer_types(kernel.written, {}, partial=True)
    var_type = types.get(var_name)
    if not var_type or var_type.kind not in "fc":
        raise KernelgenError(f"{var_name!r} must be known to hold floats to have its factors collected")
    form = rebased(kernel.with_types({var_name: var_type}), "collect_common_factors_on_increment")
    collected = _collected(form, var_name, axes, infer_types(form, {}, partial=True))
    if collected is not form:
        validate_common_factors(form, collected, var_name)
    return collected
