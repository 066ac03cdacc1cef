"""Inference of what the text of a CInstruction reads and writes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.elaboration.variables import Declaration
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import Anything, Code, Expr, Print, Values, access, is_access, parts, walk
from kernelgen.ir.kernel import KernelIR
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.statements import ParsedProgram, ParsedStatement

# C text after which a statement may be skipped: control flow, a directive or a comment.
_CONTROL = re.compile(r"\b(if|for|while|do|switch|goto|return)\b|[{#?]|&&|\|\||/[/*]")


def _is_sure_to_write(text: str, name: str) -> bool:
    """Return whether the first thing that C text does with a variable is to assign to it, unconditionally."""
    word = rf"\b{re.escape(name)}\b"
    before = re.split(word, text, maxsplit=1)[0]
    assignment = re.match(rf"{word}\s*(?:\[[^]]*\]\s*)*=(?!=)([^;]*)", text[len(before) :])
    is_statement = not before.strip() or before.rstrip().endswith(";")
    return bool(assignment and is_statement and not _CONTROL.search(before) and not re.search(word, assignment[1]))


def with_operands(
    code: Code, written: Sequence[Expr], ranks: Mapping[str, int], known: Collection[str]
) -> tuple[Values, Code]:
    """Return both sides of C text that reads the `known` names which it mentions, and any element of such an array."""
    targets = [parts(node)[0] for node in written]

    def any_element(name: str) -> Expr:
        is_indexed = re.search(rf"\b{re.escape(name)}\s*\[", code.text)
        return access(name, [Anything()] * ranks.get(name, 1 if is_indexed else 0))

    operands = {
        name: any_element(name) if value == p.Variable(name) else value
        for name, value in zip(code.names, code.children, strict=True)
    }
    identifiers = set(re.findall(r"(?<![\w.])[^\W\d]\w*", code.text))
    for name in sorted(identifiers.intersection(known).difference(targets)):
        operands.setdefault(name, any_element(name))
    # A variable that is both read and written has one name in C, but the analyses must still see the read.
    operands = {f"{name}'read" if name in targets else name: value for name, value in operands.items()}

    assignees: dict[str, Expr] = {}
    for node in written:
        name, index = parts(node)
        assignees[name] = node if index and targets.count(name) == 1 else any_element(name)
    is_straight = all(_is_sure_to_write(code.text, name) for name in targets)
    expression = Code(code.text, (*operands, *assignees), tuple(operands.values()), is_straight)
    return Values(tuple(assignees.values())), expression


def _new_code(statement: ParsedStatement) -> Code | None:
    """Return a statement's C text, unless it comes from an existing instruction and so has its operands already."""
    code = statement.expression
    return code if isinstance(code, Code) and not (isinstance(code, Print) or statement.original) else None


def with_c_operands(
    program: ParsedProgram, domains: Domains, declared: Mapping[str, Declaration | str]
) -> ParsedProgram:
    """Give each CInstruction of a program the operands that its text mentions."""
    if all(_new_code(statement) is None for statement in program.statements):
        return program
    exprs = [expr for s in program.statements if not isinstance(s.expression, Code) for expr in s.expressions]
    accesses = [parts(node) for expr in exprs for node in walk(expr) if is_access(node)]
    ranks = {name: len(index) for name, index in accesses}
    for name, entry in declared.items():
        if isinstance(entry, ArrayVariable) and entry.shape is not None:
            ranks[name] = len(entry.shape)
    known = {*ranks, *declared, *domains.parameters} - domains.owner.keys() - program.rules.keys()

    def complete(statement: ParsedStatement) -> ParsedStatement:
        code, context = _new_code(statement), statement.context
        if code is None:
            return statement
        left, right = with_operands(code, statement.assignees, ranks, {*known, *context.blocks, *context.inames})
        return replace(statement, assignee=left, expression=right)

    return replace(program, statements=list(map(complete, program.statements)))


def require_plain_arrays(kernel: KernelIR) -> None:
    """Refuse C text that would index an array from another start, or a temporary by a layout that it is not in."""
    for instruction in kernel.instructions:
        if not instruction.is_c_text:
            continue
        if bounded := instruction.dependency_names() & kernel.arrays_with_bounds.keys():
            message = f"a CInstruction counts from 0, so it cannot use {min(bounded)!r}, which has lower bounds"
            raise KernelgenError(message, instruction.place)
        for name in sorted(instruction.dependency_names().intersection(kernel.temporary_variables)):
            temporary = kernel.temporary_variables[name]
            if not temporary.is_dense:
                raise KernelgenError(
                    f"a CInstruction sees {name!r} as a dense array{' in C order' if temporary.table else ''}, "
                    "but it is declared with another layout",
                    instruction.place,
                )
