"""From lowered statements to a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.bounds import affine_shapes, overruns
from kernelgen.analysis.conflicts import FIRST, SECOND, on_side, precedes
from kernelgen.analysis.contract import make_contract, used_names
from kernelgen.analysis.shapes import infer_shapes
from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.calls import Lowering
from kernelgen.frontend.fortran.effects import base_of, mentioned_in
from kernelgen.frontend.fortran.scopes import Symbol
from kernelgen.frontend.fortran.syntax import Apply, OutsideSubset, Statement, Triplet, parts_in
from kernelgen.frontend.fortran.values import Cell, View
from kernelgen.frontend.fortran.writer import COUNT, Nest
from kernelgen.ir.expr import Expr, TypeCast, parts, rewrite, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.verifier import verified
from kernelgen.polyhedra.region import Region


def size_variables(body: Sequence[Statement], symbols: Iterable[Symbol]) -> frozenset[Symbol]:
    """Return the variables in the loop bounds and subscripts of some statements, and in the bounds of some arrays."""
    found = [mentioned_in(axis, symbol.scope) for symbol in symbols for axis in symbol.axes]
    for part, statement in parts_in(body):
        if isinstance(part, Triplet) or (isinstance(part, Apply) and base_of(part, statement.scope)):
            found.append(mentioned_in(part, statement.scope))
    return frozenset[Symbol]().union(*found)


def _needed(instructions: Sequence[Instruction], outputs: set[str]) -> list[Instruction]:
    """Return the instructions on which the outputs depend."""
    needed, count = set(outputs), -1
    while len(needed) > count:
        count = len(needed)
        for instruction in reversed(instructions):
            if instruction.target in needed:
                needed |= instruction.reads
    return [each for each in instructions if each.target in needed]


def _with_guarded_overruns(kernel: KernelIR, exempt: Container[str]) -> KernelIR:
    """Leave an index to a run-time check if only a condition on data keeps it in bounds.

    An example is `if (has_left(i)) y(i) = x(i - 1)`, in a loop over all of `x`.
    """

    def sizes(cells: Region) -> Region:
        return cells.onto(kernel.parameters) & kernel.assumed

    opaque: dict[Expr, set[int]] = defaultdict(set)
    for overrun in overruns(kernel, affine_shapes(kernel)):
        if parts(overrun.ref.expr)[0] in exempt:
            continue
        if overrun.ref.scope.conditions and sizes(overrun.ref.cells) <= sizes(overrun.cells):
            opaque[overrun.ref.expr].add(overrun.axis)

    def checked(node: Expr) -> Expr | None:
        if not (isinstance(node, p.Subscript) and node in opaque):
            return None
        return p.Subscript(
            node.aggregate,
            tuple(TypeCast(COUNT, k) if axis in opaque[node] else k for axis, k in enumerate(node.index)),
        )

    edited = (each.map_expressions(lambda expr: rewrite(expr, checked)) for each in kernel.instructions)
    return _with_guarded_overruns(kernel.with_instructions(edited), exempt) if opaque else kernel


def _last_iteration(instruction: Instruction) -> Region:
    """Return the part of an instruction's domain after which it does not run again."""
    loops, domain = instruction.loops, instruction.domain
    pairs = on_side(domain, loops, FIRST) & on_side(domain, loops, SECOND) & precedes(loops, False)
    followed = pairs.without([loop + SECOND for loop in loops]).renamed({loop + FIRST: loop for loop in loops})
    return (domain - followed).simplified()


def _store_last_values(lowering: Lowering, cell: Cell, argument: View) -> None:
    """Give the caller a scalar's final value from the last run of each assignment, as OpenMP's `lastprivate` does.

    A store behind the loops would make every iteration's value one that might be needed, and so keep them in order.
    """
    writer = lowering.writer
    earlier, writer.instructions = writer.instructions, []
    for instruction in earlier:
        writer.keep([instruction])
        if instruction.target == cell.name:
            with writer.inside(Nest(instruction.loops, _last_iteration(instruction), instruction.predicates)):
                is_recomputed = writer.is_index(instruction.expression)
                writer.emit(argument.reference(()), instruction.expression if is_recomputed else instruction.assignee)


def _store_outputs(lowering: Lowering) -> None:
    for cell, argument in lowering.outputs:
        writes = [each for each in lowering.writer.instructions if each.target == cell.name]
        in_loops = [each for each in writes if each.loops]
        if in_loops and not any(each.predicates or cell.name in each.reads for each in in_loops):
            _store_last_values(lowering, cell, argument)
        else:
            lowering.store(argument, lowering.read(cell))


def finished(lowering: Lowering, name: str, signature: Sequence[Symbol] = ()) -> KernelIR:
    """Return the kernel of all that a lowering has run. Its arguments start with those of `signature`, used or not."""
    writer = lowering.writer
    _store_outputs(lowering)
    with writer.attempt() as starts:
        for cell, value in lowering.initial.items():
            writer.emit(p.Variable(cell.name), value)
    instructions = _needed([*starts, *writer.instructions], set(lowering.passed))
    touched = {name for each in instructions for name in (*each.reads, each.target)}
    temporaries = {name: each for name, each in writer.temporaries.items() if name in touched}
    position = {symbol: k for k, symbol in enumerate(signature)}
    passed = sorted(
        lowering.passed.values(),
        key=lambda each: position.get(each.symbol, len(position)) if each.symbol else len(position) + 1,
    )
    args = tuple(e.argument for e in passed if e.symbol in position or e.argument.name in touched | writer.parameters)
    kernel = KernelIR(name, args, temporaries, tuple(instructions), tuple(writer.assumptions.values()))
    kernel = replace(kernel, loop_variables=writer.loop_variables, loop_places=writer.loop_places)
    try:
        kernel = _with_guarded_overruns(infer_shapes(kernel), lowering.sequences).with_roles()
        bounds = (first for array in kernel.arrays.values() for first in array.lower_bounds)
        required = {each.argument.name for each in passed if each.symbol in position}
        used = used_names(kernel) | variables(*bounds) | touched | required
        kernel = replace(kernel, args=tuple(arg for arg in kernel.args if arg.name in used))
        kernel = verified(kernel, "the Fortran front end")
        make_contract(kernel)
    except KernelgenError as error:
        raise OutsideSubset(str(error).removeprefix(f"kernel {name!r}").strip(": ")) from error
    return kernel
