"""Indices that are not affine as they stand, but equal something that is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import pymbolic.primitives as p

from kernelgen.analysis.tree import Order, tree_as_listed
from kernelgen.ir.affine import is_affine, try_region
from kernelgen.ir.expr import Expr, expand_rules, is_access, map_children, parts, substitute, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Kernel, remembered
from kernelgen.ir.linear import add, difference, multiply
from kernelgen.polyhedra.region import Region


@remembered(16)
def _abbreviations(written: Kernel) -> tuple[Mapping[str, tuple[Instruction, Expr]], Order]:
    """The scalar temporaries whose one assignment is affine, such as `<>base = 3*e`."""
    order = Order(tree_as_listed(written.instructions))
    writes = Counter(name for instruction in written.instructions for name in instruction.targets)
    found: dict[str, tuple[Instruction, Expr]] = {}
    for i in written.instructions:
        temporary = written.temporary_variables.get(i.target)
        if temporary and writes[i.target] == 1 and isinstance(i.assignee, p.Variable) and i.writes_in_full:
            holds_indices = not temporary.type or temporary.type.dtype.name in ("int32", "int64")
            value = expand_rules(i.expression)
            value = substitute(
                value, {n: found[n][1] for n in variables(value) if n in found and _sees(i, found[n][0], order)}
            )
            if holds_indices and not i.accumulates and is_affine(value, written.integers):
                found[i.target] = i, value
    return found, order


def _sees(reader: Instruction, writer: Instruction, order: Order) -> bool:
    """Whether a reader always follows a writer in the writer's own iteration."""
    is_inside = order.shared(writer.id, reader.id) == writer.loops and order.rank[writer.id] < order.rank[reader.id]
    return is_inside and not writer.predicates and reader.domain <= writer.domain


def affine_equivalent(index: Expr, instruction: Instruction, domain: Region, kernel: Kernel) -> Expr | None:
    """An affine expression with an index's value on `domain`, if one is found."""

    def visit(node: Expr) -> Expr:
        if is_access(node) and (temporary := kernel.temporary_variables.get(parts(node)[0])):
            found, order = _abbreviations(kernel.written)
            writer, value = found.get(temporary.alias_of or temporary.name, (None, None))
            reader = kernel.written.id_to_insn.get(instruction.written_id)
            is_seen = (
                writer and reader and _sees(reader, writer, order) and instruction.origin.keys() >= set(writer.loops)
            )
            return substitute(value, instruction.origin) if is_seen else node
        node = map_children(node, visit)
        if not isinstance(node, p.Remainder) or isinstance(period := node.denominator, int):
            return node
        # As in a periodic boundary, the value wraps at most once.
        at: Expr = node.numerator
        is_near = p.LogicalAnd(
            (p.Comparison(multiply(-1, period), "<=", at), p.Comparison(at, "<", multiply(2, period)))
        )
        if not domain & kernel.assumed <= (try_region(is_near, kernel.integers) or Region.nothing()):
            return node
        above = p.If(p.Comparison(at, ">=", period), difference(at, period), at)
        return p.If(p.Comparison(at, "<", 0), add(at, period), above)

    equivalent = visit(index)
    return equivalent if is_affine(equivalent, kernel.integers) else None
