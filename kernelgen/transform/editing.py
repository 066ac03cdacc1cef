"""Edits that put new instructions or variables into a kernel, and so must elaborate it again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import pymbolic.primitives as p

from kernelgen.elaboration.build import build, checked_name, listed, read_program
from kernelgen.elaboration.variables import split_declarations
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading, unknown
from kernelgen.ir.data import ArrayVariable, Temporary
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Expr, Reduction, has_any, map_children, reductions_in, substitute
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import select
from kernelgen.ir.user_tags import user_tags
from kernelgen.support.signatures import name_list
from kernelgen.syntax.domains import parse_domain
from kernelgen.syntax.statements import ParsedRule
from kernelgen.transform.common import Names, declaration
from kernelgen.transform.declare import set_options, with_index_dtype
from kernelgen.transform.instructions import with_edges
from kernelgen.transform.rebasing import rebased
from kernelgen.transform.tagging import with_inames

_LABELS = ("tags", "priority", "depends_on")
_BODY_ATTRIBUTES = ("instructions", "domains", "args", "temporary_variables")
_ATTRIBUTES = (
    *_BODY_ATTRIBUTES, "name", "target", "options", "preambles", "preamble_generators", "silenced_warnings", "tags",
    "inames", "index_dtype",
)  # fmt: skip


def with_present_loops(form: KernelIR, domains: Sequence[Domain]) -> list[Domain]:
    """Return the domains, and one more for each nest of loops that transforms have made."""
    extended, covered = list(domains), {loop for domain in domains for loop in domain.loops}
    for instruction in form.instructions:
        nests: list[Instruction | Reduction] = [instruction, *reductions_in(instruction.expression)]
        for nest in nests:
            if loops := tuple(loop for loop in nest.loops if loop not in covered):
                extended.append(
                    Domain(loops, (nest.domain,), nest.domain.names.difference(loops, instruction.all_loops))
                )
                covered.update(loops)
    return extended


def _rebuilt(
    form: KernelIR, instructions: Sequence[object], domains: Sequence[Domain], variables: Sequence[object]
) -> KernelIR:
    """Elaborate a kernel anew from instructions and variables in any of the forms that `make_kernel` takes.

    The instructions have the user's indices.
    """
    program = read_program(instructions)
    for name, use in form.with_declared_indices().rules.items():
        parameters = {formal: p.Variable(formal.rpartition(".")[2]) for formal in use.formals}
        rule = ParsedRule(tuple(v.name for v in parameters.values()), substitute(use.body, parameters), None)
        program.rules.setdefault(name, rule)
    return build(form, with_present_loops(form, domains), program, split_declarations(list(variables)))


def _has_only_new_labels(old: Instruction, new: object) -> bool:
    """Return whether `new` differs from `old` at most in its tags, its priority and added dependencies."""
    if not isinstance(new, Instruction):
        return False
    others = (field.name for field in fields(Instruction) if field.name not in _LABELS)
    return all(getattr(old, name) == getattr(new, name) for name in others) and new.depends_on >= old.depends_on


def _without_departed_loops(instruction: Instruction, known: Collection[str]) -> Instruction:
    """Project the loops that an instruction has left out of its reductions' domains."""

    def freed(node: Expr) -> Expr:
        node = map_children(node, freed)
        if not isinstance(node, Reduction):
            return node
        departed = sorted(node.domain.names.intersection(known).difference(instruction.all_loops))
        if departed and not node.domain.without(departed) & instruction.domain <= node.domain:
            raise KernelgenError(
                f"the range of a reduction in {instruction.id!r} depends on the loop {', '.join(map(repr, departed))}, "
                "so the instruction cannot leave it",
                instruction.place,
            )
        return replace(node, domain=node.domain.without(departed)) if departed else node

    # An edit may have put text in its place.
    if isinstance(instruction.expression, str) or not has_any(instruction.expression, Reduction):
        return instruction
    return replace(instruction, expression=freed(instruction.expression))


def _with_body(kernel: KernelIR, edit: str, changes: Mapping[str, Any]) -> KernelIR:
    """Replace some of `_BODY_ATTRIBUTES`. `edit` is the public function's name, for errors."""
    present = kernel.with_declared_indices().instructions
    instructions = listed(changes.get("instructions", present))
    args = listed(changes.get("args", kernel.args))
    temporaries = changes.get("temporary_variables", kernel.temporary_variables)
    domains = [parse_domain(domain) for domain in listed(changes.get("domains", kernel.domains))]
    if any(domain not in domains for domain in kernel.domains):
        raise KernelgenError(f"{edit} can add domains, but not change or drop one; each instruction keeps its own")
    added = [domain for domain in domains if domain not in kernel.domains]
    variables = [*args, *temporaries.values()]
    bounds = {v.name: v.lower_bounds for v in split_declarations(variables) if isinstance(v, ArrayVariable)}
    has_same_bounds = all(bounds.get(name, ()) == array.lower_bounds for name, array in kernel.arrays.items())
    is_alike = has_same_bounds and len(instructions) == len(present)
    if kernel.meaning and is_alike and all(map(_has_only_new_labels, present, instructions)):
        return _with_same_computation(kernel, instructions, args, temporaries, added)

    base = rebased(kernel, edit)

    def placed(item: object) -> object:
        if not isinstance(item, Instruction):
            return item
        # Rebasing says anew which instructions share which loops.
        pieces = base.id_to_insn.get(item.id, item).pieces
        return _without_departed_loops(replace(item, pieces=pieces), kernel.all_inames())

    return _rebuilt(base, list(map(placed, instructions)), [*base.domains, *added], variables)


def _with_same_computation(
    kernel: KernelIR,
    instructions: Sequence[Instruction],
    args: Sequence[object],
    temporaries: Mapping[str, Temporary],
    added_domains: Sequence[Domain],
) -> KernelIR:
    """Change the labels, dependencies and variables of a transformed kernel, and keep its transforms."""
    written = kernel.written
    edited = {name: t for name, t in temporaries.items() if t is not kernel.temporary_variables.get(name)}
    declared = {**written.temporary_variables, **{name: t for name, t in edited.items() if name in written.arrays}}
    as_written = written.with_declared_indices().instructions
    meaning = _rebuilt(written, as_written, [*written.domains, *added_domains], [*args, *declared.values()])
    edited |= {name: t for name, t in meaning.temporary_variables.items() if name in edited}

    pairs = list(zip(kernel.instructions, instructions, strict=True))
    labelled = [replace(old, tags=new.tags, priority=new.priority) for old, new in pairs]
    edges = [(source, new.id) for old, new in pairs for source in sorted(new.depends_on - old.depends_on)]
    if strays := {source for source, _ in edges} - kernel.id_to_insn.keys():
        raise KernelgenError(unknown("instruction id", min(strays), kernel.id_to_insn))
    present = kernel.with_instructions(labelled).with_temporaries(*edited.values())
    present = replace(present, args=meaning.args, domains=(*kernel.domains, *added_domains), meaning=meaning)
    return with_edges(present, edges)


@declaration
def copy(kernel: KernelIR, /, **changes: Any) -> KernelIR:
    """Return a kernel with other attributes, as `Kernel.copy` describes."""
    if strays := changes.keys() - set(_ATTRIBUTES):
        raise KernelgenError(f"copy: {unknown('attribute', min(strays), _ATTRIBUTES)}")
    if not changes.keys().isdisjoint(_BODY_ATTRIBUTES):
        kernel = _with_body(kernel, "copy", changes)
    if "options" in changes:
        kernel = set_options(kernel, changes["options"])
    if "inames" in changes:
        kernel = with_inames(kernel, changes["inames"])
    if "index_dtype" in changes:
        sizes = [name for name in kernel.parameters if kernel.arg_dict[name].dtype == kernel.index_dtype]
        kernel = with_index_dtype(kernel, changes["index_dtype"], sizes)
    tags = user_tags(changes.get("tags", kernel.tags))
    lists: dict[str, Any] = {key: tuple(changes[key]) for key in ("preambles", "preamble_generators") if key in changes}
    name, target = checked_name(changes.get("name", kernel.name)), changes.get("target", kernel.target)
    return kernel.edited(lambda form: replace(form, name=name, target=target, tags=tags, **lists))


@declaration
def map_instructions(kernel: KernelIR, insn_match: str | None, f: Callable[[Instruction], object]) -> KernelIR:
    """Replace each instruction that matches by `f` of it, such as `insn.copy(expression=...)`."""
    ids = select(kernel, insn_match)
    instructions = [f(i) if i.id in ids else i for i in kernel.with_declared_indices().instructions]
    return _with_body(kernel, "map_instructions", {"instructions": instructions})


def _require_repeatable(kernel: KernelIR, instruction: Instruction, loops: set[str], edit: str) -> None:
    """Raise unless an instruction gives the same result whether it runs once or in each iteration of `loops`."""
    touched = instruction.dependency_names()
    others = (i for i in kernel.instructions if i is not instruction and not loops.isdisjoint(i.all_loops))
    changed = {name for other in others for name in other.targets} | instruction.reads.intersection(instruction.targets)
    if not instruction.writes_in_full and not instruction.marker:
        changed.update(instruction.targets)
    if clashes := touched & changed:
        raise IllegalTransformError(
            f"{refusal_heading(edit, kernel.name, is_proven=False)}\n{kernel.quoted(instruction)}"
            f"{min(clashes)} changes in the loop, so it may matter how often this runs. "
            "If the repetition is meant, write the statement inside that loop."
        )


@declaration
def add_inames_to_insn(kernel: KernelIR, inames: Names, insn_match: str | None) -> KernelIR:
    """Repeat instructions in more loops. It is refused if a repetition could give another value.

    t = 2*s[0]                     for i:
    for i: b[i] = t*a[i]     ->        t = 2*s[0]
                                       b[i] = t*a[i]

    Where a new loop has no iteration, they no longer run.
    Parallel loops are left out, since kernelgen itself repeats an instruction on the lanes that need it.
    """
    known = kernel.all_inames().union(*(domain.loops for domain in kernel.domains))
    for loop in name_list(inames):
        if loop not in known:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('loop', loop, known)}")
    loops = {loop for loop in name_list(inames) if not kernel.tag(loop).is_parallel}
    ids = select(kernel, insn_match)

    def widened(instruction: Instruction) -> Instruction:
        if instruction.id not in ids or not (added := loops.difference(instruction.loops)):
            return instruction
        _require_repeatable(kernel, instruction, added, "add_inames_to_insn")
        wanted = added.union(instruction.loops)
        # Nest the loops as the instruction does that has the most of them.
        host = max(kernel.instructions, key=lambda other: len(wanted.intersection(other.loops)))
        nest = (*(n for n in host.loops if n in wanted), *instruction.loops, *sorted(added))
        return replace(instruction, loops=tuple(dict.fromkeys(nest)))

    instructions = list(map(widened, kernel.with_declared_indices().instructions))
    return _with_body(kernel, "add_inames_to_insn", {"instructions": instructions})


@declaration
def remove_inames_from_insn(kernel: KernelIR, inames: Names, insn_match: str | None) -> KernelIR:
    """Take instructions out of loops that they do not use. It is the reverse of `add_inames_to_insn`."""
    loops, ids = set(name_list(inames)), select(kernel, insn_match)
    kernel.require_loops(sorted(loops))

    def narrowed(instruction: Instruction) -> Instruction:
        if instruction.id not in ids or not (dropped := loops.intersection(instruction.loops)):
            return instruction
        if used := dropped & instruction.reads:
            loop = min(used)
            raise KernelgenError(f"{instruction.id!r} uses the loop {loop!r}, so it cannot leave it", instruction.place)
        _require_repeatable(kernel, instruction, dropped, "remove_inames_from_insn")
        return replace(instruction, loops=tuple(loop for loop in instruction.loops if loop not in dropped))

    instructions = list(map(narrowed, kernel.with_declared_indices().instructions))
    return _with_body(kernel, "remove_inames_from_insn", {"instructions": instructions})
