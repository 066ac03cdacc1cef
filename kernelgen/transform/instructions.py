"""Edits of instructions: their order, their barriers and their labels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from itertools import pairwise

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_of
from kernelgen.analysis.graphs import conflict_edges, stable_order
from kernelgen.analysis.tree import Edge
from kernelgen.analysis.written_order import written_order
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.embedding import renamed
from kernelgen.ir.expr import Marker, MarkerKind, Values, variables
from kernelgen.ir.instruction import Instruction, Role, barrier_kind
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import matching, select
from kernelgen.ir.user_tags import UserTag, user_tags
from kernelgen.legality.equivalence.copies import stores_too_much
from kernelgen.legality.phases import with_cut_as_meaning
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import integer, name_list
from kernelgen.transform.common import MatchOrIds, Names, declaration


def _selected_ids(kernel: KernelIR, spec: MatchOrIds) -> set[str]:
    """Return the ids of the instructions that a match selects, or that are named, whole or by their parts."""
    if spec is None or (isinstance(spec, str) and (":" in spec or not spec)):
        return select(kernel, spec)
    known = {name for i in kernel.instructions for name in (i.id, i.part_of) if name}
    keys = name_list(spec, "instructions")
    for key in keys:
        if key not in known:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('instruction id', key, known)}")
    return {i.id for i in kernel.instructions if i.id in keys or i.part_of in keys}


def _with_dependencies(form: KernelIR, edges: Iterable[Edge]) -> list[Instruction]:
    added: dict[str, set[str]] = {}
    for source, sink in edges:
        added.setdefault(sink, set()).update({source} - {sink})
    return [replace(i, depends_on=i.depends_on | added[i.id]) if i.id in added else i for i in form.instructions]


def with_edges(kernel: KernelIR, edges: Sequence[Edge]) -> KernelIR:
    """Add dependencies (earlier id, later id), and sort the instructions anew.

    An edge between two written instructions, or their parts, becomes part of the meaning.
    """
    written_ids = {i.id: i.written_id for i in kernel.instructions if i.role is Role.WRITTEN}
    written_edges = ((written_ids[a], written_ids[b]) for a, b in edges if a in written_ids and b in written_ids)
    written = _with_dependencies(kernel.written, written_edges)
    meaning = kernel.written.with_instructions(written_order(written, kernel.written.id_to_insn, ()))
    if not kernel.meaning:
        return meaning

    # The parts of a written instruction move as it does. A load moves with the next of those, a store with the last.
    present = {i.id: i for i in _with_dependencies(kernel, edges)}
    rank = {instruction.id: k for k, instruction in enumerate(meaning.instructions)}
    places, place = {}, len(rank)
    for key in reversed(present):
        if key in written_ids:
            place = rank[written_ids[key]]
        places[key] = place
    for previous, key in pairwise(present):
        if present[key].role is Role.STORE:
            places[key] = places[previous]
    listed = sorted(present, key=places.__getitem__)

    declared = [(source, key) for key in listed for source in sorted(present[key].depends_on)]
    of_copies = [(a, b) for a, b in conflict_edges(kernel.instructions) if a not in written_ids or b not in written_ids]
    order = stable_order(listed, [], [*declared, *of_copies])
    return replace(kernel.with_instructions(present[key] for key in order), meaning=meaning)


@declaration
def add_dependency(kernel: KernelIR, insn_match: MatchOrIds, depends_on: MatchOrIds) -> KernelIR:
    """Make some instructions follow others, as `dep=` does. Each side is a match or an id.

    a[i] = a[i] + 1  {id=shift}        a[i] = 3*a[i]
    a[i] = 3*a[i]    {id=scale}   ->   a[i] = a[i] + 1        add_dependency(knl, "id:shift", "id:scale")
    """
    sinks, sources = sorted(_selected_ids(kernel, insn_match)), sorted(_selected_ids(kernel, depends_on))
    return with_edges(kernel, [(source, sink) for sink in sinks for source in sources])


@declaration
def add_nosync(
    kernel: KernelIR,
    scope: str,
    source: MatchOrIds,
    sink: MatchOrIds,
    bidirectional: bool = False,
    force: bool = False,
    empty_ok: bool = False,
) -> KernelIR:
    """Return the kernel unchanged, since barriers are placed only where two lanes or groups do conflict."""
    if scope not in ("any", "local", "global"):
        raise KernelgenError(unknown("scope", scope, ("any", "local", "global")))
    if not empty_ok:
        _selected_ids(kernel, source)
        _selected_ids(kernel, sink)
    return kernel


def _with_barrier(form: KernelIR, model: Instruction, hosts: Sequence[Instruction], loops: Collection[str]) -> KernelIR:
    """Insert a barrier like `model` after the first of `hosts`. It runs in `loops`, wherever any host does."""
    first = hosts[0]
    nest = tuple(loop for loop in first.loops if loop in loops)
    inner = set(first.loops).difference(nest)
    barrier = replace(
        model,
        loops=nest,
        domain=Region.union(host.domain.without(set(host.loops).difference(nest)) for host in hosts).simplified(),
        pieces={loop: piece for loop, piece in first.pieces.items() if loop in nest},
        origin={loop: value for loop, value in first.origin.items() if inner.isdisjoint(variables(value))},
    )
    after = form.instructions.index(first) + 1
    return form.with_instructions((*form.instructions[:after], barrier, *form.instructions[after:]))


def _with_barrier_in_meaning(kernel: KernelIR, model: Instruction, hosts: Sequence[Instruction]) -> KernelIR:
    """Insert the barrier that a transformed kernel has just been given into its written form too."""
    written = kernel.written
    written_hosts = [written.id_to_insn[host.written_id] for host in hosts if host.written_id in written.id_to_insn]
    barrier = kernel.id_to_insn[model.id]
    loops = set(barrier.origin).intersection(*(host.loops for host in written_hosts)) if written_hosts else set()
    meaning = _with_barrier(written, model, written_hosts or written.instructions[-1:], loops)
    origin = {loop: value for loop, value in barrier.origin.items() if loop in loops}
    instructions = tuple(replace(i, origin=origin) if i is barrier else i for i in kernel.instructions)
    return with_cut_as_meaning(replace(kernel, meaning=meaning, instructions=instructions), model.id)


@declaration
def add_barrier(
    kernel: KernelIR,
    insn_before: MatchOrIds = "",
    insn_after: MatchOrIds = "",
    id_based_on: str | None = None,
    tags: UserTag | Iterable[UserTag] | None = None,
    synchronization_kind: str = "global",
    mem_kind: str | None = None,
    within_inames: Names = None,
) -> KernelIR:
    """Finish some instructions before others start, in each iteration of `within_inames`.

    for i:                     for i: b[i] = a[i]
        b[i] = a[i]        ->  for i: c[i] = b[n-1-i]
        c[i] = b[n-1-i]

    A local barrier does not hold back other groups.
    """
    kind, uncut = MarkerKind(barrier_kind(synchronization_kind)), name_list(within_inames)
    kernel.require_loops(uncut)
    before = [] if insn_before is None else sorted(_selected_ids(kernel, insn_before))
    after = [] if insn_after is None else sorted(_selected_ids(kernel, insn_after))
    if clash := set(before).intersection(after):
        raise KernelgenError(f"{min(clash)!r} cannot be both before and after the barrier")
    hosts = [kernel.id_to_insn[key] for key in (*before, *after)] or list(kernel.instructions[-1:])
    key = kernel.id_generator()(id_based_on or ("g_barrier" if kind is MarkerKind.GLOBAL_BARRIER else "l_barrier"))

    # It stays in all loops that its two sides share, and cuts them, so that each iteration keeps its temporaries.
    shared = set(hosts[0].loops).intersection(*(host.loops for host in hosts))
    cut = sorted(loop for loop in shared.difference(uncut) if not kernel.tag(loop).is_parallel)
    labels = user_tags(name_list(tags) if isinstance(tags, str) else tags)
    model = Instruction(key, Values(()), Marker(kind), (), Region.everything(), tags=labels, written_id=key)
    present = _with_barrier(kernel, replace(model, expression=Marker(kind, tuple(map(p.Variable, cut)))), hosts, shared)
    if kernel.meaning:
        present = _with_barrier_in_meaning(present, model, hosts)
    return with_edges(present, [*((source, key) for source in before), *((key, sink) for sink in after)])


def _without_ids(form: KernelIR, removed: Collection[str]) -> KernelIR:
    """Remove instructions. Whatever depended on one inherits its dependencies."""
    inherited: dict[str, frozenset[str]] = {}
    remaining = []
    for instruction in form.instructions:
        sources = frozenset().union(*(inherited.get(key, {key}.difference(removed)) for key in instruction.depends_on))
        if instruction.id in removed:
            inherited[instruction.id] = sources
        else:
            remaining.append(replace(instruction, depends_on=sources))
    return form.with_instructions(remaining)


def without_instructions(kernel: KernelIR, written_ids: Collection[str]) -> KernelIR:
    """Remove some written instructions, their parts, and the copies that only they used."""
    removed = {i.id for i in kernel.instructions if i.written_id in written_ids}
    while True:
        remaining = [i for i in kernel.instructions if i.id not in removed]
        used = {name for i in remaining for name in i.dependency_names() if name != i.staged}
        if not (unused_copies := {i.id for i in remaining if i.staged and i.staged not in used}):
            break
        removed |= unused_copies
    targets = {name for i in kernel.instructions if i.id in removed for name in i.targets}
    unused = targets - kernel.written.arrays.keys() - used
    temporaries = {name: t for name, t in kernel.temporary_variables.items() if name not in unused}
    written = _without_ids(kernel.written, written_ids)
    if not kernel.meaning:
        return written
    return replace(_without_ids(kernel, removed), temporary_variables=temporaries, meaning=written)


@declaration
def remove_instructions(kernel: KernelIR, insn_ids: MatchOrIds) -> KernelIR:
    """Remove instructions, given by a match or as ids. Whatever depended on one inherits its dependencies."""
    picked = _selected_ids(kernel, insn_ids)
    for instruction in (kernel.id_to_insn[key] for key in sorted(picked)):
        if instruction.written_id not in picked or instruction.role is not Role.WRITTEN:
            raise KernelgenError(
                f"a transform made {instruction.id!r} for other instructions, so it cannot be removed alone"
            )
    rest = without_instructions(kernel, picked)
    for store in (i for i in rest.instructions if i.role is Role.STORE):
        if any(stores_too_much(rest, ref) for ref in refs_of(store, rest) if ref.name == store.staged):
            raise KernelgenError(
                f"the buffer {store.staged!r} would still be copied to elements of {store.target!r} that nothing "
                "writes any more. Remove the instructions before buffer_array."
            )
    return rest


@declaration
def replace_instruction_ids(kernel: KernelIR, replacements: Mapping[str, Names]) -> KernelIR:
    """Rename instructions: `{old: [new, ...]}`. What depended on the old id depends on all the new ones."""
    names = {old: name_list(new) for old, new in replacements.items()}
    _selected_ids(kernel, list(names))
    ids = {old: new[0] for old, new in names.items() if new}
    if len({ids.get(key, key) for key in kernel.id_to_insn}) < len(kernel.id_to_insn):
        raise KernelgenError("two instructions would have one id")
    kernel = renamed(kernel, {}, ids)
    further_ids = {ids[old]: sorted(_selected_ids(kernel, list(new[1:]))) for old, new in names.items() if new[1:]}
    edges = [
        (source, i.id)
        for i in kernel.instructions
        for key in sorted(i.depends_on)
        for source in further_ids.get(key, ())
    ]
    return with_edges(kernel, edges) if edges else kernel


def _edit_selected(kernel: KernelIR, match: MatchOrIds, edit: Callable[[Instruction], Instruction]) -> KernelIR:
    ids = _selected_ids(kernel, match)
    return kernel.edited(lambda form: form.with_instructions(edit(i) if i.id in ids else i for i in form.instructions))


@declaration
def tag_instructions(
    kernel: KernelIR, new_tag: UserTag | Enum | Iterable[UserTag], within: str | None = None
) -> KernelIR:
    """Add a tag to instructions, which is a `pytools.tag.Tag`, or text that `within="tag:..."` selects."""
    return _edit_selected(kernel, within, lambda i: i.tagged(new_tag))


@declaration
def set_instruction_priority(kernel: KernelIR, insn_match: MatchOrIds, priority: int) -> KernelIR:
    """Set the priority of instructions. Of two that nothing else orders, the higher goes first."""
    kernel = _edit_selected(kernel, insn_match, lambda i: replace(i, priority=integer(priority, "a priority")))
    return with_edges(kernel, [])


def find_instructions(program: KernelIR, insn_match: str) -> list[Instruction]:
    """Return the instructions that match, perhaps none."""
    kernels = [kernel.with_declared_indices() for kernel in (program, *program.subkernels.values())]
    matches = ((kernel, matching(kernel.instructions, kernel.name, insn_match)) for kernel in kernels)
    return [instruction for kernel, ids in matches for instruction in kernel.instructions if instruction.id in ids]
