"""From parsed statements to instructions: their ids, loops, domains and dependencies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from kernelgen.analysis.accesses import Scope, rewrite_reads
from kernelgen.analysis.graphs import NestingRules
from kernelgen.config import MAX_LOOP_DEPTH
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.dsl.domains import Domains
from kernelgen.frontend.dsl.resolve import Resolver, bind_reductions, free_loops
from kernelgen.frontend.dsl.statements import Context, Guard, Program, Statement
from kernelgen.ir.affine import is_affine, try_region
from kernelgen.ir.expr import Expr, Reduction, TypeCast, is_access, mentioned, parts, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.numtype import WEAK_FLOAT


def expressions_of(statement: Statement) -> list[Expr]:
    return [statement.assignee, statement.expression, *(guard.condition for guard in statement.context.guards)]


def resolve_statements(program: Program, domains: Domains, taken: Collection[str]) -> list[Statement]:
    """The statements with their calls resolved.

    A block's condition is evaluated once, so it gets a temporary if the kernel could change it.
    """
    resolver = Resolver(domains.owner, program.rules)
    names = UniqueNameGenerator({*taken, *mentioned(*(e for s in program.statements for e in expressions_of(s)))})
    writers = defaultdict(list)
    for statement in program.statements:
        writers[parts(statement.assignee)[0]].append(statement)
    resolved: list[Statement] = []
    conditions: dict[object, Expr] = {}

    def may_change(condition: Expr, chain: int) -> bool:
        changers = [writers[name] for name in mentioned(condition)]
        is_inside = any(guard.chain == chain for group in changers for s in group for guard in s.context.guards)
        return is_inside or any(len(group) > 1 for group in changers)

    def settle(context: Context) -> Context:
        return replace(context, guards=tuple(replace(g, condition=condition_of(g)) for g in context.guards))

    def condition_of(guard: Guard) -> Expr:
        if guard.place not in conditions:
            condition = resolver.resolve(guard.condition, guard.place)
            if may_change(condition, guard.chain) or any(isinstance(n, Reduction) for n in walk(condition)):
                flag, outer = p.Variable(names("condition")), settle(guard.context)
                members = [
                    s.context for s in program.statements if any(g.place == guard.place for g in s.context.guards)
                ]
                # It waits for what the block waits for, but for nothing in the block.
                inner = {context.id for context in members}
                waits = tuple(dep for dep in members[0].dep if not any(fnmatchcase(str(key), dep) for key in inner))
                context = replace(outer, id=None, id_prefix=flag.name, dep=waits, has_all_dependencies=True)
                resolved.append(Statement(flag, condition, context, guard.place, declares=True))
                condition = flag
            conditions[guard.place] = condition
        return conditions[guard.place]

    for statement in program.statements:
        context = settle(statement.context)
        assignee = resolver.resolve(statement.assignee, statement.place)
        if not is_access(assignee) or any(isinstance(node, Reduction) for node in walk(assignee)):
            raise KernelgenError("the left side can be neither a rule nor hold a reduction", statement.place)
        expression = resolver.resolve(statement.expression, statement.place)
        resolved.append(replace(statement, assignee=assignee, expression=expression, context=context))
    return resolved


def _loop_sets(statements: Sequence[Statement], domains: Domains, temporaries: Collection[str]) -> list[set[str]]:
    """The loops of each statement: those it names, and those in which the temporaries it reads are fresh."""
    sets = []
    for statement in statements:
        context = statement.context
        for loop in (*context.blocks, *context.inames):
            if loop not in domains.owner:
                raise KernelgenError(unknown("loop", loop, domains.owner), statement.place.at(loop))
        if len(set(context.blocks)) < len(context.blocks):
            raise KernelgenError("this is inside two 'for' blocks over one loop", statement.place)
        used = set().union(*(free_loops(expr, domains.owner) for expr in expressions_of(statement)))
        sets.append({*context.blocks, *context.inames, *used})
    writers = defaultdict(list)
    for position, statement in enumerate(statements):
        if parts(statement.assignee)[0] in temporaries:
            writers[parts(statement.assignee)[0]].append(position)
    # A writer's loops that its `for` blocks close or its index spreads out are not passed on.
    kept = [{*s.context.blocks, *free_loops(s.assignee, domains.owner)} for s in statements]
    reads = [mentioned(*expressions_of(s)[1:], *parts(s.assignee)[1]).intersection(writers) for s in statements]
    reduced = [
        {n for node in walk(s.expression) if isinstance(node, Reduction) for n in node.loops} for s in statements
    ]
    changed = True
    while changed:
        before = sum(map(len, sets))
        for statement, loops, names, inner in zip(statements, sets, reads, reduced, strict=True):
            for loop in [*loops, *inner]:
                loops.update(parent for parent in domains.parents(loop) if parent not in inner)
            if not statement.context.has_all_loops:
                for name in names:
                    loops |= set.intersection(*(sets[k] - kept[k] for k in writers[name])) - inner
        changed = sum(map(len, sets)) > before
    return sets


def _nests(statements: Sequence[Statement], sets: Sequence[set[str]], domains: Domains) -> list[tuple[str, ...]]:
    users = defaultdict(set)
    for position, loops in enumerate(sets):
        if len(loops) > MAX_LOOP_DEPTH:
            raise KernelgenError(
                f"this is inside more than the limit of {MAX_LOOP_DEPTH} loops", statements[position].place
            )
        for loop in loops:
            users[loop].add(position)
    listed = [tuple(sorted(loops, key=domains.position.__getitem__)) for loops in sets]
    rules = NestingRules()
    for blocks in dict.fromkeys(statement.context.blocks for statement in statements):
        rules.add_chain(blocks)
    for nest in dict.fromkeys(listed):
        for inner in nest:
            # To be shared, a loop must be outside those that only some of its instructions are in.
            for outer in (*domains.parents(inner), *(loop for loop in nest if users[loop] > users[inner])):
                rules.add(outer, inner)
    return [
        statement.context.blocks + rules.sort([loop for loop in loops if loop not in statement.context.blocks])
        for statement, loops in zip(statements, listed, strict=True)
    ]


def _ids(statements: Sequence[Statement]) -> list[str]:
    fresh = UniqueNameGenerator()
    for statement in statements:
        if key := statement.context.id:
            if fresh.is_name_conflicting(key):
                raise KernelgenError(f"the id {key!r} is used twice", statement.place.at(key))
            fresh.add_name(key)
    return [statement.context.id or fresh(statement.context.id_prefix) for statement in statements]


def _dependencies(statement: Statement, own: str, ids: Collection[str]) -> set[str]:
    found = set()
    for pattern in statement.context.dep:
        matches = [pattern] if pattern in ids else [key for key in ids if fnmatchcase(key, pattern) and key != own]
        if not matches:
            raise KernelgenError(unknown("instruction id", pattern, ids), statement.place.at(pattern))
        found.update(matches)
    return found


def _with_fractional_powers(instruction: Instruction, integers: Collection[str]) -> Instruction:
    """As in Python, `2**-i` is a fraction. Whether an exponent can be negative shows only in the domain."""

    def widen(node: Expr, scope: Scope) -> Expr | None:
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

    has_powers = any(isinstance(node, p.Power) for node in walk(instruction.expression))
    return rewrite_reads(instruction, integers, widen) if has_powers else instruction


def make_instructions(
    statements: Sequence[Statement],
    domains: Domains,
    temporaries: Collection[str],
    integers: Collection[str],
    in_sequence: bool,
) -> list[Instruction]:
    """One instruction for each statement, in the order of the text."""
    ids = _ids(statements)
    known = dict.fromkeys(ids)
    nests = _nests(statements, _loop_sets(statements, domains, temporaries), domains)
    instructions = []
    for position, (statement, key, loops) in enumerate(zip(statements, ids, nests, strict=True)):
        around = frozenset(loops)
        scope = Scope(loops, domains.of(around))
        for guard in statement.context.guards:
            condition = bind_reductions(guard.condition, around, domains, guard.place)
            scope = scope.where(condition if guard.holds else p.LogicalNot(condition), integers)
        depends_on = _dependencies(statement, key, known)
        if in_sequence and position:
            depends_on.add(ids[position - 1])
        instruction = Instruction(
            id=key,
            assignee=bind_reductions(statement.assignee, around, domains, statement.place),
            expression=bind_reductions(statement.expression, around, domains, statement.place),
            loops=loops,
            domain=scope.domain,
            predicates=scope.conditions,
            depends_on=frozenset(depends_on),
            tags=statement.context.tags,
            priority=statement.context.priority,
            place=statement.place,
            written_id=key,
            origin={loop: p.Variable(loop) for loop in loops},
        )
        if any(isinstance(n, Reduction) for expr in (instruction.assignee, *scope.conditions) for n in walk(expr)):
            raise KernelgenError(
                "a reduction in an index on the left or in a condition needs a temporary of its own", statement.place
            )
        instructions.append(_with_fractional_powers(instruction, integers))
    return instructions
