"""Renaming a kernel and nesting it in loops, as inlining and fusion need to make it a part of another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import pymbolic.primitives as p

from kernelgen.ir.affine import substitute_region
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Temporary, Variable
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Expr, Reduction, RuleUse, access, map_children
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.user_tags import merged_tags
from kernelgen.polyhedra.region import Region

V = TypeVar("V", bound=Variable)


class _Renamer:
    """Renames variables, loops and rules by `names`, and instruction ids by `ids`."""

    def __init__(self, names: Mapping[str, str], ids: Mapping[str, str]) -> None:
        self.names = names
        self.ids = ids
        # The new names that are not renamed themselves. A region that constrains one of them needs a substitution.
        self.merged = set(names.values()).difference(names)

    def name(self, old: str) -> str:
        return self.names.get(old, old)

    def id(self, old: str) -> str:
        return self.ids.get(old, old)

    def region(self, old: Region) -> Region:
        if old.names.isdisjoint(self.merged):
            return old.renamed(self.names)
        values = {name: p.Variable(self.names[name]) for name in old.names.intersection(self.names)}
        return substitute_region(old, values)

    def expr(self, node: Expr) -> Expr:
        node = map_children(node, self.expr)
        if isinstance(node, Reduction):
            origin = node.origin and tuple((self.name(loop), self.expr(value)) for loop, value in node.origin)
            loops = tuple(map(self.name, node.loops))
            return replace(node, loops=loops, domain=self.region(node.domain), origin=origin)
        if isinstance(node, p.Subscript):
            return p.Subscript(replace(node.aggregate, name=self.name(node.aggregate.name)), node.index)
        return replace(node, name=self.name(node.name)) if isinstance(node, (p.Variable, RuleUse)) else node

    def extent(self, extent: Expr | None) -> Expr | None:
        return None if extent is None else self.expr(extent)

    def variable(self, old: V) -> V:
        new = replace(old, name=self.name(old.name))
        if isinstance(new, ArrayVariable):
            shape = new.shape and tuple(map(self.extent, new.shape))
            strides = new.strides and tuple(stride and self.expr(stride) for stride in new.strides)
            new = replace(new, shape=shape, strides=strides, lower_bounds=tuple(map(self.expr, new.lower_bounds)))
        if isinstance(new, Temporary):
            return replace(new, typed_like=new.typed_like and self.name(new.typed_like))
        return replace(new, offset=self.expr(new.offset)) if isinstance(new, ArrayArgument) else new

    def instruction(self, old: Instruction) -> Instruction:
        return replace(
            old.map_expressions(self.expr),
            id=self.id(old.id),
            written_id=self.id(old.written_id),
            part_of=self.id(old.part_of),
            depends_on=frozenset(map(self.id, old.depends_on)),
            loops=tuple(map(self.name, old.loops)),
            domain=self.region(old.domain),
            pieces={self.name(loop): piece for loop, piece in old.pieces.items()},
            origin={self.name(loop): self.expr(value) for loop, value in old.origin.items()},
            term_origin={self.name(loop): self.expr(value) for loop, value in old.term_origin.items()},
            independence=tuple(
                replace(fact.map_expressions(self.expr), array=fact.array and self.name(fact.array))
                for fact in old.independence
            ),
        )

    def domain(self, old: Domain) -> Domain:
        return replace(
            old,
            loops=tuple(map(self.name, old.loops)),
            constraints=tuple(map(self.region, old.constraints)),
            parameters=frozenset(map(self.name, old.parameters)),
            elements={placeholder: self.expr(element) for placeholder, element in old.elements.items()},
        )

    def kernel(self, old: KernelIR) -> KernelIR:
        return replace(
            old,
            args=tuple(map(self.variable, old.args)),
            temporary_variables={self.name(name): self.variable(t) for name, t in old.temporary_variables.items()},
            instructions=tuple(map(self.instruction, old.instructions)),
            assumptions=tuple(replace(a, region=self.region(a.region)) for a in old.assumptions),
            iname_tags={self.name(loop): tag for loop, tag in old.iname_tags.items()},
            loop_user_tags={self.name(loop): tags for loop, tags in old.loop_user_tags.items()},
            priorities=tuple(tuple(map(self.name, priority)) for priority in old.priorities),
            splits=tuple((self.name(outer), self.name(inner)) for outer, inner in old.splits),
            slabbed=frozenset(map(self.name, old.slabbed)),
            domains=tuple(map(self.domain, old.domains)),
        )


def renamed(kernel: KernelIR, names: Mapping[str, str], ids: Mapping[str, str]) -> KernelIR:
    """Rename variables, loops, rules and instruction ids, in both the present and the written kernel."""
    return kernel.edited(_Renamer(names, ids).kernel)


def inside_loops(form: KernelIR, host: Instruction) -> KernelIR:
    """Nest a kernel in the loops and conditions of `host`. Its written kernel, if it has one, is left alone."""
    # Transforms made these temporaries, so the written order cannot show that they are private to a host iteration.
    staged = {instruction.staged for instruction in form.instructions}
    privatized = {name: t for name, t in form.temporary_variables.items() if name in staged or t.is_accumulator}
    instance_index = tuple(map(p.Variable, host.loops))

    def with_instance_index(name: str, index: tuple[Expr, ...]) -> Expr:
        return access(name, instance_index + index if name in privatized else index)

    def nested(instruction: Instruction) -> Instruction:
        instruction = instruction.map_accesses(with_instance_index)
        return replace(
            instruction,
            loops=host.loops + instruction.loops,
            domain=host.domain & instruction.domain,
            predicates=() if instruction.marker else host.predicates + instruction.predicates,
            depends_on=instruction.depends_on | (host.depends_on if instruction.role is Role.WRITTEN else frozenset()),
            tags=merged_tags(instruction.tags, host.tags),
            pieces={**host.pieces, **instruction.pieces},
            origin={**host.origin, **instruction.origin},
            independence=host.independence + instruction.independence,
            part_of=host.id or instruction.part_of,
        )

    widened = (replace(t, instance_axes=t.instance_axes + len(instance_index)) for t in privatized.values())
    return form.with_instructions(map(nested, form.instructions)).with_temporaries(*widened)
