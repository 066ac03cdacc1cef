"""Affine equivalents of indices that are not affine as written: through scalar temporaries, casts or `% n`."""

from __future__ import annotations

from collections.abc import Mapping

import pymbolic.primitives as p

from kernelgen.analysis.tree import Order, order_as_listed
from kernelgen.analysis.wrapping import Wrap, integer_type, without_casts, wraps_of
from kernelgen.ir.affine import holds_on, is_affine
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, TypeCast, expand_rules, is_access, map_children, parts, substitute, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR, remembered
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.ir.numtype import INDEX
from kernelgen.polyhedra.region import Region


@remembered(16)
def _affine_temporaries(written: KernelIR) -> Mapping[str, tuple[Instruction, Expr]]:
    """Find the scalar temporaries whose only assignment is affine, such as `<>base = 3*e`.

    Return {name: (assignment, value)}. Each value is cast to its temporary's type, so that it wraps where the
    temporary does.
    """
    order = order_as_listed(written)
    definitions: dict[str, tuple[Instruction, Expr]] = {}
    for instruction in written.instructions:
        temporary = written.temporary_variables.get(instruction.target)
        if not temporary or len(written.writers(temporary.name)) != 1:
            continue
        if not (isinstance(instruction.assignee, p.Variable) and instruction.writes_in_full):
            continue
        value = expand_rules(instruction.expression)
        operands = {
            name: definitions[name][1]
            for name in variables(value)
            if name in definitions and _dominates(definitions[name][0], instruction, order)
        }
        value = substitute(value, operands)
        if instruction.accumulates or temporary.typed_like or not is_affine(without_casts(value), written.integers):
            continue
        value_type = temporary.type or integer_type(value)
        if value_type and value_type.kind in "iu":
            definitions[temporary.name] = instruction, TypeCast(INDEX if value_type.weak else value_type, value)
    return definitions


def _dominates(writer: Instruction, reader: Instruction, order: Order) -> bool:
    """Return whether, whenever the reader runs, the writer has run in the same iteration of the writer's loops."""
    is_inside = order.shared(writer.id, reader.id) == writer.loops and order.rank[writer.id] < order.rank[reader.id]
    return is_inside and not writer.predicates and reader.domain <= writer.domain


def _value_of_temporary(temporary: Temporary, instruction: Instruction, kernel: KernelIR) -> Expr | None:
    """Return the affine value that a temporary has where an instruction reads it, if that is known."""
    definition = _affine_temporaries(kernel.written).get(temporary.alias_of or temporary.name)
    reader = kernel.written.id_to_insn.get(instruction.written_id)
    if not (definition and reader):
        return None
    writer, value = definition
    if _dominates(writer, reader, order_as_listed(kernel.written)) and instruction.origin.keys() >= set(writer.loops):
        return substitute(value, instruction.origin)
    return None


def _remainder_as_conditional(node: p.Remainder, domain: Region, kernel: KernelIR) -> Expr:
    """Rewrite `x % n` as a conditional if `-n <= x < 2*n` on the domain, as at a periodic boundary."""
    value, period = without_casts(node.numerator), without_casts(node.denominator)
    wraps_at_most_once = p.LogicalAnd(
        (p.Comparison(multiply(-1, period), "<=", value), p.Comparison(value, "<", multiply(2, period)))
    )
    if not holds_on(wraps_at_most_once, domain & kernel.assumed, kernel.integers):
        return node
    if not (result_type := integer_type(node)):
        return node
    # The conditions keep the operands' casts, so that it is seen where those wrap.
    above = p.If(p.Comparison(node.numerator, ">=", node.denominator), difference(value, period), value)
    return TypeCast(result_type, p.If(p.Comparison(node.numerator, "<", 0), add(value, period), above))


def _typed_equivalent(index: Expr, instruction: Instruction, domain: Region, kernel: KernelIR) -> Expr:
    """Replace an index's affine temporaries by their values, and its periodic remainders by conditionals."""

    def visit(node: Expr) -> Expr:
        if is_access(node) and (temporary := kernel.temporary_variables.get(parts(node)[0])):
            value = _value_of_temporary(temporary, instruction, kernel)
            return node if value is None else value
        node = map_children(node, visit)
        if isinstance(node, p.Remainder) and not isinstance(node.denominator, int):
            return _remainder_as_conditional(node, domain, kernel)
        return node

    return visit(index)


def _equivalent(
    index: Expr, instruction: Instruction, domain: Region, kernel: KernelIR
) -> tuple[Expr, list[Wrap]] | None:
    """Return an index's affine equivalent and the overflows that it ignores, or None if there is none."""
    typed = _typed_equivalent(index, instruction, domain, kernel)
    if not is_affine(exact := without_casts(typed), kernel.integers):
        return None
    wraps = wraps_of(typed, domain, kernel)
    return None if wraps is None else (exact, wraps)


def affine_equivalent(index: Expr, instruction: Instruction, domain: Region, kernel: KernelIR) -> Expr | None:
    """Return an affine expression that has an index's value on `domain`, or None if none is found.

    It holds for all sizes but those of `excluded_wraps`, which the kernel's contract rules out.
    """
    found = _equivalent(index, instruction, domain, kernel)
    return found[0] if found else None


def excluded_wraps(index: Expr, instruction: Instruction, domain: Region, kernel: KernelIR) -> list[Wrap]:
    """Return the overflows of narrow integers that would make `affine_equivalent` wrong."""
    found = _equivalent(index, instruction, domain, kernel)
    return found[1] if found else []
