"""Construction of instructions from resolved statements: their ids, domains and explicit dependencies."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.elaboration.membership import infer_loop_nests
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import is_affine, try_region
from kernelgen.ir.expr import Expr, Marker, Reduction, TypeCast, data_in, has_any, mentioned, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.match import matching
from kernelgen.ir.numtype import WEAK_FLOAT
from kernelgen.ir.reindex import Reindexing, as_own_origin, reindex_instruction
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.resolve import bind_reductions, free_loops
from kernelgen.syntax.statements import ParsedStatement


def _ids(statements: Sequence[ParsedStatement]) -> list[str]:
    """Return each statement's id: the given one, or a fresh one from its prefix."""
    fresh = UniqueNameGenerator()
    for statement in statements:
        if key := statement.context.id:
            if fresh.is_name_conflicting(key):
                raise KernelgenError(f"the id {key!r} is used twice", statement.place.at(key))
            fresh.add_name(key)
    return [statement.context.id or fresh(statement.context.id_prefix) for statement in statements]


def _matching_dependencies(statement: ParsedStatement, own_id: str, ids: Collection[str]) -> set[str]:
    """Return the ids that the patterns in a statement's `dep` option match."""
    dependencies = set()
    for pattern in statement.context.dep:
        matches = [pattern] if pattern in ids else [key for key in ids if fnmatchcase(key, pattern) and key != own_id]
        if not matches:
            raise KernelgenError(unknown("instruction id", pattern, ids), statement.place.at(pattern))
        dependencies.update(matches)
    return dependencies


def _with_fractional_powers(instruction: Instruction, integers: Collection[str]) -> Instruction:
    """Compute an integer power such as `2**-i` in floats, as Python does, if its exponent can be negative."""

    def widen(node: Expr, scope: AccessScope) -> Expr | None:
        if (
            not isinstance(node, p.Power)
            or isinstance(node.exponent, int)
            or not is_affine(scope.resolve(node.base), integers)
        ):
            return None
        negative = try_region(p.Comparison(scope.resolve(node.exponent), "<", 0), integers)
        if negative is None or (scope.domain & negative).is_empty:
            return None
        return p.Power(TypeCast(WEAK_FLOAT, node.base), node.exponent)

    has_powers = has_any(instruction.expression, p.Power)
    return rewrite_reads(instruction, integers, widen) if has_powers else instruction


def split_fields(assignee: Expr) -> tuple[Expr, tuple[str, ...]]:
    """Split an assignee such as `a[i].x.y` into the element and the path of field names."""
    if not isinstance(assignee, p.Lookup):
        return assignee, ()
    whole, fields = split_fields(assignee.aggregate)
    return whole, (*fields, assignee.name)


def _loop_domain(
    original: Instruction | None, loops: frozenset[str], domains: Domains
) -> tuple[Region, Sequence[Expr]]:
    """Return the iterations of a statement's loops, as a set over `loops` and the data bounds that it still needs."""
    region = Region.everything()
    if original:
        # An edit may have taken the instruction out of some loops, or put it into others.
        region = original.domain.without(original.domain.names.intersection(domains.owner) - loops)
        if loops <= original.domain.names | variables(*filter(data_in, original.predicates)):
            return region, ()
    iterations = domains.of(loops)
    return region & iterations.region, iterations.bounds


def _scope(
    statement: ParsedStatement, loops: tuple[str, ...], domains: Domains, integers: Collection[str]
) -> AccessScope:
    """Return a statement's domain and predicates.

    Conditions and data bounds are ordered from the outermost loop inwards, so that each guards the reads of the rest.
    """
    around = frozenset(loops)
    region, bounds = _loop_domain(statement.original, around, domains)

    def depth(names: Collection[str]) -> int:
        return max((k for k, loop in enumerate(loops) if loop in names), default=-1)

    by_depth: list[tuple[int, Expr]] = [(depth(variables(bound)), bound) for bound in bounds]
    deepest = -1
    for guard in statement.context.guards:
        deepest = max(deepest, depth({*guard.context.blocks, *free_loops(guard.condition, domains.owner)}))
        condition = bind_reductions(guard.condition, around, domains, guard.place)
        by_depth.append((deepest, condition if guard.holds else p.LogicalNot(condition)))
    by_depth.sort(key=lambda entry: entry[0])

    inherited = statement.original.predicates if statement.original else ()
    scope = AccessScope(loops, region)
    for condition in dict.fromkeys((*inherited, *(condition for _, condition in by_depth))):
        scope = scope.where(condition, integers)
    return scope


def _instruction(
    statement: ParsedStatement, key: str, loops: tuple[str, ...], domains: Domains, integers: Collection[str]
) -> Instruction:
    """Return the instruction for a statement, with the id `key`, in the nest `loops`."""
    context, place = statement.context, statement.place
    scope = _scope(statement, loops, domains, integers)
    assignee, fields = split_fields(bind_reductions(statement.assignee, frozenset(loops), domains, place))
    if any(has_any(expr, Reduction) for expr in (assignee, *scope.conditions)):
        raise KernelgenError(
            "a reduction in an index on the left or in a condition needs a temporary of its own", place
        )
    instruction = replace(
        statement.original or Instruction(key, 0, 0, (), scope.domain, place=place, is_atomic=context.is_atomic),
        id=key,
        assignee=assignee,
        fields=fields,
        expression=bind_reductions(statement.expression, frozenset(loops), domains, place),
        loops=loops,
        domain=scope.domain,
        predicates=() if isinstance(statement.expression, Marker) else scope.conditions,
        tags=context.tags,
        priority=context.priority,
        written_id=key,
    )
    return _with_fractional_powers(as_own_origin(instruction), integers)


def _with_duplicates(
    instruction: Instruction, statement: ParsedStatement, domains: Domains, fresh: UniqueNameGenerator
) -> Instruction:
    """Apply the option `dup`, which moves the instruction into copies of some of its loops."""
    for loop, wanted in statement.context.duplicates:
        if loop not in instruction.all_loops:
            if loop not in domains.owner:
                raise KernelgenError(f"dup: {unknown('loop', loop, domains.owner)}", statement.place.at("dup"))
            # It shares nothing through this loop, which at most sweeps out a sub-array.
            continue
        name = wanted or fresh(loop)
        instruction = reindex_instruction(instruction, Reindexing({loop: p.Variable(name)}, (name,)), ())
        instruction = as_own_origin(instruction)
    return instruction


def _data_bounds(instruction: Instruction) -> Iterator[tuple[str, Expr]]:
    """Yield each data bound of an instruction, after the innermost loop that it names."""
    for bound in filter(data_in, instruction.predicates):
        yield max(variables(bound).intersection(instruction.loops), key=instruction.loops.index, default=""), bound


def _refuse_writes_to_bounds(instructions: Sequence[Instruction]) -> None:
    """Raise if a variable that a loop's data bound reads is written inside that loop."""
    bounding = {(loop, name) for i in instructions for loop, bound in _data_bounds(i) for name in mentioned(bound)}
    if not bounding:
        return
    for instruction in instructions:
        for loop, name in product(instruction.loops, instruction.targets):
            if (loop, name) in bounding:
                message = f"{name!r} bounds the loop {loop!r}, and cannot be written in it"
                raise KernelgenError(message, instruction.place)


def make_instructions(
    statements: Sequence[ParsedStatement],
    domains: Domains,
    temporaries: Collection[str],
    integers: Collection[str],
    fresh: UniqueNameGenerator,
    kernel_name: str,
    in_sequence: bool,
) -> list[Instruction]:
    """Return one instruction for each statement, in the order of the text."""
    ids = _ids(statements)
    for statement in statements:
        for wanted in filter(None, dict(statement.context.duplicates).values()):
            if fresh.is_name_conflicting(wanted) and wanted not in domains.owner:
                raise KernelgenError(f"the name {wanted!r} is in use already", statement.place.at(wanted))
    nests = infer_loop_nests(statements, domains, temporaries)
    instructions = [
        _with_duplicates(_instruction(statement, key, loops, domains, integers), statement, domains, fresh)
        for statement, key, loops in zip(statements, ids, nests, strict=True)
    ]
    _refuse_writes_to_bounds(instructions)
    known = dict.fromkeys(ids)

    def with_dependencies(position: int) -> Instruction:
        statement, key, instruction = statements[position], ids[position], instructions[position]
        sources = _matching_dependencies(statement, key, known)
        for query in statement.context.dep_queries:
            matches = matching(instructions, kernel_name, query) - {key}
            if not matches:
                raise KernelgenError(f"dep_query={query} matches no other instruction", statement.place)
            sources |= matches
        previous = [ids[position - 1]] if in_sequence and position > 0 else []
        depends_on = frozenset(sources.union(previous))
        return instruction if depends_on == instruction.depends_on else replace(instruction, depends_on=depends_on)

    return list(map(with_dependencies, range(len(statements))))
