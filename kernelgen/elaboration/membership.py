"""Inference of the loops that each statement runs in, and of the order in which they nest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import combinations

from kernelgen.analysis.graphs import NestingRules
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import Reduction, mentioned, walk
from kernelgen.support.config import MAX_LOOP_DEPTH
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.resolve import as_reduction, free_loops
from kernelgen.syntax.statements import ParsedStatement


def _named_loops(statement: ParsedStatement, domains: Domains) -> set[str]:
    """Return the loops that a statement names: in its blocks, its `inames` option and its expressions."""
    context = statement.context
    for loop in (*context.blocks, *context.inames):
        if loop not in domains.owner:
            raise KernelgenError(unknown("loop", loop, domains.owner), statement.place.at(loop))
    if len(set(context.blocks)) < len(context.blocks):
        raise KernelgenError("this is inside two 'for' blocks over one loop", statement.place)
    used = (free_loops(expr, domains.owner) for expr in statement.expressions)
    return context.given_loops.union(*used)


def _reduced_loops(statement: ParsedStatement, named: set[str], domains: Domains) -> set[str]:
    """Return the loops of a statement's reductions. `min(k, x)` is one unless k is among the `named` loops."""
    loops: set[str] = set()
    for node in walk(statement.expression):
        if isinstance(node, Reduction):
            loops.update(node.loops)
        elif (extreme := as_reduction(node, domains.owner)) is not None:
            loops.update(set(extreme.loops) - named)
    return loops


def _loop_sets(statements: Sequence[ParsedStatement], domains: Domains, temporaries: Collection[str]) -> list[set[str]]:
    """Return the set of loops of each statement.

    A statement runs in the loops that it names, in their parents, and in each loop in which a temporary that it
    reads gets a new value. The last rule passes loops from writers to readers, so this iterates to a fixed point.
    """
    loop_sets = [_named_loops(statement, domains) for statement in statements]
    writers = defaultdict(list)
    for position, statement in enumerate(statements):
        for name in dict.fromkeys(statement.targets):
            if name in temporaries:
                writers[name].append(position)
    # A writer does not pass on the loops of its `for` blocks, those that it duplicates, and those in its index.
    withheld = [
        {*s.context.blocks, *dict(s.context.duplicates), *free_loops(s.assignee, domains.owner)} for s in statements
    ]
    reads = [mentioned(*s.expressions[1:]) | mentioned(s.assignee).difference(s.targets) for s in statements]
    reduced = [_reduced_loops(s, named, domains) for s, named in zip(statements, loop_sets, strict=True)]
    # For each temporary, the loops that all its writers pass on, and the statements that inherit them.
    passed_on: dict[str, set[str]] = {name: set() for name in writers}
    readers: dict[str, set[int]] = defaultdict(set)

    def grow(position: int) -> bool:
        """Add the loops that one statement needs so far, and return whether there were any."""
        loops, names, inner = loop_sets[position], reads[position], reduced[position]
        count_before = len(loops)
        for loop in [*loops, *inner]:
            loops.update(parent for parent in domains.parents(loop) if parent not in inner)
            names |= mentioned(*domains.data_of(loop))
        if not statements[position].context.has_all_loops:
            for name in names & passed_on.keys():
                readers[name].add(position)
                loops |= passed_on[name] - inner
        return len(loops) > count_before

    pending = {position for position, statement in enumerate(statements) if not statement.original}
    stale = set(writers)
    while pending or stale:
        pending = set(filter(grow, pending))
        for name in stale.union(*(passed_on.keys() & statements[k].targets for k in pending)):
            common = set.intersection(*(loop_sets[k] - withheld[k] for k in writers[name]))
            if common != passed_on[name]:
                passed_on[name] = common
                pending |= readers[name]
        stale = set()
    return loop_sets


def _block_nests(statements: Sequence[ParsedStatement], loop_sets: Sequence[set[str]]) -> list[tuple[str, ...]]:
    """Return the loops of each statement's `for` blocks, outermost first.

    Where `inames=` takes a statement out of one block but not out of a block inside it, the two change places.
    Only then can the inner one be shared.
    """
    rules = NestingRules()
    for statement, loops in zip(statements, loop_sets, strict=True):
        for outer, inner in combinations(statement.context.replaced_blocks, 2):
            if inner in loops and outer not in loops:
                rules.add(inner, outer)
    return [rules.sort(statement.context.blocks) for statement in statements]


def infer_loop_nests(
    statements: Sequence[ParsedStatement], domains: Domains, temporaries: Collection[str]
) -> list[tuple[str, ...]]:
    """Return the loops of each statement, outermost first."""
    loop_sets = _loop_sets(statements, domains, temporaries)
    users = defaultdict(set)
    for position, loops in enumerate(loop_sets):
        if len(loops) > MAX_LOOP_DEPTH:
            raise KernelgenError(
                f"this is inside more than the limit of {MAX_LOOP_DEPTH} loops", statements[position].place
            )
        for loop in loops:
            users[loop].add(position)
    in_declared_order = [tuple(sorted(loops, key=domains.position.__getitem__)) for loops in loop_sets]
    block_nests = _block_nests(statements, loop_sets)
    rules = NestingRules()
    for blocks in dict.fromkeys(block_nests):
        rules.add_chain(blocks)
    for nest in dict.fromkeys(in_declared_order):
        for inner in nest:
            # To be shared, a loop must be outside those that only some of its instructions are in.
            for outer in (*domains.parents(inner), *(loop for loop in nest if users[loop] > users[inner])):
                rules.add(outer, inner)
    return [
        (*(loop for loop in blocks if loop in loops), *rules.sort([loop for loop in loops if loop not in blocks]))
        for blocks, loops in zip(block_nests, in_declared_order, strict=True)
    ]
