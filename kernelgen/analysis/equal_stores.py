"""Find the variables whose writes in a loop may run in any order, because all that meet store the same value."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.conflicts import crosses
from kernelgen.ir.expr import Anything, Expr, Invocation, access, has_any, mentioned, rewrite_accesses, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR


def _is_plain(instruction: Instruction) -> bool:
    """Return whether an instruction is an assignment whose value follows from its operands."""
    is_assignment = instruction.target and instruction.writes_in_full
    return bool(is_assignment) and not has_any(instruction.expression, (Anything, Invocation))


def _private_writers(kernel: KernelIR, name: str, store: Ref, inside: set[Instruction]) -> list[Instruction] | None:
    """Return the writers of a temporary of which each iteration of `store` fills an instance for itself, or None."""
    temporary, refs = kernel.temporary_variables.get(name), refs_by_variable(kernel)[name]
    instances = {ref.index[: temporary.instance_axes] for ref in refs} if temporary else set()
    if len(instances) != 1 or variables(*instances.pop()) - kernel.parameters != set(store.scope.loops):
        return None
    writers = [ref.instruction for ref in refs if ref.is_write]
    return writers if all(writer in inside and _is_plain(writer) for writer in writers) else None


def _deciding_loops(kernel: KernelIR, store: Ref, refs: Sequence[Ref]) -> set[str] | None:
    """Return the loops of `store` whose values decide what it stores, or None if other iterations may affect that.

    `refs` are all the references inside the loop. Values are followed through private temporaries.
    """
    inside = {ref.instruction for ref in refs}
    changing = {ref.name for ref in refs if ref.is_write}

    def without_instance(name: str, index: tuple[Expr, ...]) -> Expr:
        temporary = kernel.temporary_variables.get(name)
        return access(name, index[temporary.instance_axes :] if temporary and name in changing else index)

    def names_in(*exprs: Expr) -> set[str]:
        return mentioned(*(rewrite_accesses(expr, without_instance) for expr in exprs))

    names, followed = names_in(store.instruction.expression), set[str]()
    while pending := names & changing - followed:
        followed.add(name := min(pending))
        if name == store.name or (writers := _private_writers(kernel, name, store, inside)) is None:
            return None
        for writer in writers:
            names |= names_in(*writer.expressions)
            names |= writer.domain.given(store.scope.domain).names
    return names.intersection(store.scope.loops)


def stores_one_value(kernel: KernelIR, name: str, refs: Sequence[Ref], outer: Sequence[str]) -> bool:
    """Return whether all writes to one element of `name` store the same value, as those of `found[0] = 1` do.

    `refs` are all the references inside a loop, and the answer holds within one iteration of the loops `outer` to it.
    """
    writes = [ref for ref in refs if ref.is_write and ref.name == name]
    temporary, value = kernel.temporary_variables.get(name), writes[0].instruction.expression
    stores = [write.instruction for write in writes]
    if temporary and temporary.is_accumulator:
        return False
    if not all(_is_plain(store) and not store.accumulates and store.expression == value for store in stores):
        return False
    # Between two instructions, an operand that changes in the loop may get another value.
    if len(writes) > 1 and not mentioned(value).isdisjoint(ref.name for ref in refs if ref.is_write):
        return False
    deciding = _deciding_loops(kernel, writes[0], refs)
    if deciding is None:
        return False
    # The element must determine those loops.
    loops = tuple(sorted(deciding.difference(outer)))
    return not (loops and any(crosses(a, b, tuple(outer), loops, kernel.assumed) for a in writes for b in writes))


def without_equal_stores(
    kernel: KernelIR, pairs: Iterable[tuple[Ref, Ref]], refs: Sequence[Ref], outer: Sequence[str]
) -> Iterator[tuple[Ref, Ref]]:
    """Yield pairs of conflicting references, less the pairs of writes for which `stores_one_value` holds."""
    has_one_value = functools.cache(lambda name: stores_one_value(kernel, name, refs, outer))
    return ((a, b) for a, b in pairs if not (a.is_write and b.is_write and has_one_value(a.name)))
