"""The test that a script has made its kernel again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace

import pymbolic.primitives as p

from kernelgen.ir.expr import Expr, Literal, NaryOperation, Negative, Reduction, TypeCast, children_of, map_children
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import simplify
from kernelgen.polyhedra.region import Region

# The fields that say how a kernel was spelt or came about, and not what it computes.
_IGNORED = {"place", "part_of", "domains", "meaning", "splits", "slabbed", "slack", "shape_is_inferred", "assumptions"}


def _normal_instruction(instruction: Instruction) -> Instruction:
    def normal(node: Expr, around: Region) -> Expr:
        if isinstance(node, Reduction):
            around &= node.domain
            node = replace(node, domain=around)
        node = map_children(node, lambda child: normal(child, around))
        match node:
            case p.Subscript(array, tuple(index)):
                return p.Subscript(array, tuple(map(simplify, index)))
            case _ if isinstance(node, NaryOperation) and type(first := node.children[0]) is type(node):
                # `(a + b) + c` is printed without brackets, and is evaluated as `a + b + c` is.
                return type(node)((*children_of(first), *node.children[1:]))
            case Negative(int(value)):
                return -value
            case Negative(Literal(text)) if text[0].isdigit() and "j" not in text:
                return Literal(f"-{text}")
            case TypeCast(kind, p.Variable() as loop) if kind.is_index and loop.name in instruction.all_loops:
                return loop
        return node

    normalised = instruction.map_expressions(lambda expr: normal(expr, instruction.domain))
    return replace(normalised, pieces={loop: piece for loop, piece in instruction.pieces.items() if piece})


def _normal(kernel: KernelIR) -> KernelIR:
    """Return one form for all kernels that differ only in what has no effect."""
    loops = kernel.all_inames()
    priorities = (tuple(loop for loop in priority if loop in loops) for priority in kernel.priorities)
    inferred = (replace(t, type=None) for t in kernel.temporary_variables.values() if t.type and t.type.weak)
    return replace(
        kernel.with_temporaries(*inferred),
        instructions=tuple(map(_normal_instruction, kernel.instructions)),
        iname_tags={loop: tag for loop, tag in kernel.iname_tags.items() if loop in loops},
        loop_user_tags={loop: tags for loop, tags in kernel.loop_user_tags.items() if tags and loop in loops},
        priorities=tuple(priority for priority in priorities if len(priority) > 1),
    )


def is_same(one: object, other: object) -> bool:
    """Return whether two kernels, or two parts of kernels, are alike in all that decides what they compute."""
    if isinstance(one, KernelIR) and isinstance(other, KernelIR):
        if not is_same(one.assumed, other.assumed):
            return False
        one, other = _normal(one), _normal(other)
    if isinstance(one, Region) and isinstance(other, Region):
        return one <= other <= one
    if is_dataclass(one) and type(one) is type(other):
        names = (field.name for field in fields(one) if field.name not in _IGNORED)
        return all(is_same(getattr(one, name), getattr(other, name)) for name in names)
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return one == other
