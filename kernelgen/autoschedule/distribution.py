"""Loop distribution, which gives some instructions a nest of their own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import combinations

from kernelgen.analysis.graphs import components, graph_of, stable_order
from kernelgen.api.transforms import duplicate_inames, move_instructions
from kernelgen.autoschedule.dependences import Ids, Loops
from kernelgen.autoschedule.survey import Survey
from kernelgen.autoschedule.workbench import Workbench, match_ids
from kernelgen.ir.expr import variables


def _dependence_edges(survey: Survey, ids: Ids, fixed: Loops) -> set[tuple[str, str]]:
    """Return the pairs (earlier, later) of ids that have a dependence. Those that must share loops get both edges."""
    edges: set[tuple[str, str]] = set()
    refs = [ref for key in ids for ref in survey.refs(key)]
    rank = max(len(survey.memory_index(ref)) for ref in refs if ref.is_write)
    for first, second in survey.graph.conflict_pairs(ids):
        one, other = first.instruction, second.instruction
        if one is other or (one.id, other.id) in edges or not survey.graph.edge(first, second, fixed):
            continue
        edges.add((one.id, other.id))
        # Distribution expands a scalar temporary to an array. That must not have more axes than the results,
        # and is not worth it for a scalar that is private to the one loop body that uses it.
        if first.name in survey.kernel.temporary_variables and not survey.memory_index(first):
            depth = len(variables(*first.index).intersection(survey.loops_inside(one.id, fixed)))
            users = {ref.instruction.loops for ref in refs if ref.name == first.name}
            is_local = len(users) == 1 and set(one.loops[-1:]) <= variables(*first.index)
            if depth > rank or (is_local and not survey.reductions(one.id)):
                edges.add((other.id, one.id))
    for one, other in combinations(map(survey.instruction, ids), 2):
        if one.id in other.depends_on:
            edges.add((one.id, other.id))
    return edges


def sccs(survey: Survey, ids: Ids, fixed: Loops) -> list[Ids]:
    """Return the SCCs of the dependence graph in topological order. Each can have its own loops inside `fixed`."""
    if len(ids) == 1:
        return [ids]
    edges = _dependence_edges(survey, ids, fixed)
    component = components(graph_of(ids, sorted(edges)))
    between = [(component[a], component[b]) for a, b in sorted(edges)]
    order = stable_order(list(dict.fromkeys(component[key] for key in ids)), between)
    return [tuple(key for key in ids if component[key] == number) for number in order]


def isolating_groups(survey: Survey, ids: Ids, fixed: Loops, isolated: Collection[str]) -> list[Ids]:
    """Group the instructions for distribution: an SCC with one of `isolated` alone, and the others merged."""
    groups: list[Ids] = []
    for scc in sccs(survey, ids, fixed):
        if (
            groups
            and not any(key in isolated for key in (*groups[-1], *scc))
            and survey.position[groups[-1][-1]] < survey.position[scc[0]]
        ):
            groups[-1] += scc
        else:
            groups.append(scc)
    return groups


def distribute(bench: Workbench, groups: Sequence[Ids], fixed: Loops) -> None:
    """Give each group loops of its own inside `fixed`, and put the groups in this order."""
    survey = bench.survey
    present = sorted((key for group in groups for key in group), key=survey.position.__getitem__)
    for k, group in enumerate(groups):
        rest = [key for key in present if any(key in later for later in groups[k:])]
        if tuple(rest[: len(group)]) != group:
            first_other = next(key for key in rest if key not in group)
            bench.apply(move_instructions, match_ids(group), before=match_ids([first_other]))
    taken: set[str] = set()
    for group in groups:
        loops = dict.fromkeys(loop for key in group for loop in survey.instruction(key).all_loops if loop not in fixed)
        if shared := [loop for loop in loops if loop in taken]:
            bench.apply(duplicate_inames, ",".join(shared), match_ids(group))
        taken.update(loops)
    bench.resurvey()
