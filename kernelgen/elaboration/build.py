"""The passes from parsed statements to a kernel's IR, in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pytools import UniqueNameGenerator

from kernelgen.analysis.shapes import infer_shapes
from kernelgen.analysis.written_order import written_order
from kernelgen.elaboration.c_code import require_plain_arrays, with_c_operands
from kernelgen.elaboration.conditions import resolve_statements
from kernelgen.elaboration.instructions import make_instructions
from kernelgen.elaboration.objects import ExistingInstruction, InstructionSpec, SubstitutionRule
from kernelgen.elaboration.offsets import resolve_offsets
from kernelgen.elaboration.terms import order_with_reduction_terms
from kernelgen.elaboration.tuples import split_tuple_assignments
from kernelgen.elaboration.variables import Declaration, find_variables
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, ArrayVariable
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.verifier import verified
from kernelgen.syntax.domains import parse_domain
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.resolve import Resolver
from kernelgen.syntax.statements import ParsedProgram, ParsedStatement, ProgramItem, parse_program, written_by


def listed(value: object) -> Sequence[Any]:
    """Return a list or tuple as it is, and any other value as a list of one."""
    return value if isinstance(value, (list, tuple)) else [value]


def read_program(instructions: Sequence[object]) -> ParsedProgram:
    """Parse a user's instructions, which may be text, instruction objects, rules or another kernel's instructions."""
    items: list[str | ProgramItem] = []
    for item in instructions:
        if not isinstance(item, (str, InstructionSpec, Instruction, SubstitutionRule)):
            raise KernelgenError(f"instructions must be text, instruction objects or rules, not {item!r:.80}")
        items.append(ExistingInstruction(item) if isinstance(item, Instruction) else item)
    return parse_program(items)


def exclusive_groups(
    options: Iterable[tuple[str, frozenset[str], frozenset[str]]],
) -> list[tuple[str, list[str], list[str]]]:
    """Return (group, its members, rivals), from each instruction's id and its options `groups` and `conflicts`.

    The rivals are the ids of instructions that name the group in `conflicts`: either those that belong to the same
    groups, or a single one that belongs to none.
    """
    members, rivals = defaultdict(list), defaultdict(list)
    for key, groups, conflicts in options:
        for group in groups:
            members[group].append(key)
        for group in sorted(conflicts):
            rivals[group, groups or key].append(key)
    return [(group, members[group], keys) for (group, _), keys in rivals.items() if members[group]]


def _in_written_order(kernel: KernelIR, statements: Sequence[ParsedStatement], in_sequence: bool) -> KernelIR:
    """Sort a kernel's instructions, which correspond one to one to `statements`, into the written order."""
    contexts = {i.id: statement.context for i, statement in zip(kernel.instructions, statements, strict=True)}
    # The instructions for which no dependency is inferred.
    explicit = {key for key, context in contexts.items() if in_sequence or context.has_all_dependencies}
    exclusive = exclusive_groups((key, context.groups, context.conflicts) for key, context in contexts.items())
    arguments = {arg.name for arg in kernel.args}

    def sort(form: KernelIR) -> KernelIR:
        # The update of an accumulator is as explicit about its dependencies as the statement that it is a part of.
        updates = (i.id for i in form.instructions if i.accumulates and i.part_of in explicit)
        return form.with_instructions(written_order(form.instructions, explicit.union(updates), arguments, exclusive))

    return order_with_reduction_terms(kernel, sort)


def finished(kernel: KernelIR) -> KernelIR:
    """Run the passes that follow the ordering: split tuple assignments, and infer the shapes and the outputs."""
    kernel = resolve_offsets(infer_shapes(split_tuple_assignments(kernel))).with_roles()
    require_plain_arrays(kernel)
    return kernel


def build(
    shell: KernelIR,
    domains: Sequence[object],
    program: ParsedProgram,
    entries: Sequence[Declaration | str],
    default: ArrayArgument = ArrayArgument(""),  # noqa: B008
    in_sequence: bool = False,
) -> KernelIR:
    """Return `shell` with the domains, instructions and variables that a parsed program and its declarations give.

    `default` has the attributes of undeclared arrays. With `in_sequence`, each instruction depends on the one above.
    The program has the user's indices, also in instructions that come from another kernel.
    """
    loops = Domains(list(map(parse_domain, domains)), written_by(program.statements))
    declared = {entry if isinstance(entry, str) else entry.name: entry for entry in entries}
    arrays = {
        name: replace(entry, order=entry.order or default.order)
        for name, entry in declared.items()
        if isinstance(entry, ArrayVariable)
    }

    resolver = Resolver(loops, program.rules, arrays)
    loops.resolve_data(lambda datum: resolver.resolve(datum, None))
    program = with_c_operands(program, loops, declared)
    statements = resolve_statements(program, resolver, {*loops.owner, *loops.parameters, *declared})

    assumed = sorted(name for assumption in shell.assumptions for name in assumption.region.names)
    variables = find_variables(statements, loops, entries, assumed, default)
    args, temporaries = variables.args, variables.temporaries
    fresh = UniqueNameGenerator({*loops.owner, *(arg.name for arg in args), *temporaries, *program.rules})
    integers = variables.parameters.union(loops.owner)
    instructions = make_instructions(statements, loops, temporaries, integers, fresh, shell.name, in_sequence)

    kernel = replace(shell, args=args, temporary_variables=temporaries, domains=loops.listed)
    kernel = kernel.with_instructions(instructions).with_zero_based_indices()
    kernel = _in_written_order(kernel, statements, in_sequence)
    if kernel.assumed.is_empty:
        raise KernelgenError("the assumptions hold for no value of the parameters")
    return verified(finished(kernel), "elaboration")


def checked_name(name: object) -> str:
    """Return a kernel's name, or raise if it is no identifier."""
    if not isinstance(name, str) or not name.isidentifier():
        raise KernelgenError(f"a kernel's name must be an identifier, not {name!r}")
    return name
