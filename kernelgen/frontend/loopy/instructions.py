"""loopy's instructions as kernelgen's, in the loops that they have there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import loopy as lp
import pymbolic.primitives as p
from loopy.library.function import MakeTupleCallable
from loopy.library.random123 import Random123Callable
from loopy.library.reduction import ArgExtOpCallable, SegmentOpCallable

from kernelgen.analysis.accesses import AccessScope
from kernelgen.analysis.graphs import NestingRules
from kernelgen.elaboration.c_code import with_operands
from kernelgen.elaboration.instructions import split_fields
from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.loopy.arithmetic import INT, stored, truth
from kernelgen.frontend.loopy.expressions import Expressions
from kernelgen.frontend.loopy.functions import is_loopys_own
from kernelgen.frontend.loopy.variables import user_tags_of
from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import (
    OPERATORS,
    Code,
    Expr,
    Invocation,
    Marker,
    SubArray,
    Values,
    access,
    children_of,
    mentioned,
    parts,
    rewrite_accesses,
    variables,
)
from kernelgen.ir.expr import MarkerKind as Kind
from kernelgen.ir.instruction import Instruction, barrier_kind
from kernelgen.ir.linear import difference
from kernelgen.ir.reindex import as_own_origin
from kernelgen.polyhedra.region import Region
from kernelgen.syntax.nests import Domains, Iterations
from kernelgen.syntax.random_calls import random_results
from kernelgen.syntax.reductions import Results
from kernelgen.syntax.resolve import bind_reductions


class LoopyDomains(Domains):
    """Domains with loopy's meaning: an inner loop that is empty also empties the outer loops of its domain."""

    def _iterations(self, loops: frozenset[str]) -> Iterations:
        own = super()._iterations(loops)
        related = self.related(sorted(loops))
        if loops.issuperset(related):
            return own
        whole = Region.intersection(self._constraints(related))
        projected = whole.without({*related, *self.data} - loops).given(own.region)
        return replace(own, region=own.region & projected)


def nesting_rules(kernel: lp.LoopKernel, domains: Domains, concurrent: Mapping[str, int]) -> NestingRules:
    """Return how a kernel's loops nest. `concurrent` ranks the parallel loops, which go outside where they can."""
    rules, users = NestingRules(), defaultdict(set)
    for instruction in kernel.instructions:
        for loop in instruction.within_inames:
            users[loop].add(instruction.id)
    position = domains.position.__getitem__
    nests = list(dict.fromkeys(tuple(sorted(i.within_inames, key=position)) for i in kernel.instructions))
    for nest in nests:
        for inner in nest:
            bounds = (kernel.writer_map().get(name, ()) for name in mentioned(*domains.data_of(inner)))
            around_bounds = {loop for writers in bounds for key in writers for loop in kernel.insn_inames(key)}
            for outer in sorted(around_bounds.union(domains.parents(inner))):
                rules.add(outer, inner)
    for nest in nests:
        rules.add_chain(sorted(concurrent.keys() & nest, key=lambda loop: (concurrent[loop], loop)))
        for inner in (loop for loop in nest if loop not in concurrent):
            # loopy enters each sequential loop once, so one with more instructions is further out.
            for outer in (loop for loop in nest if loop in concurrent or users[loop] > users[inner]):
                rules.add(outer, inner)
    for priority in sorted(kernel.loop_priority):
        rules.add_chain([loop for loop in priority if loop not in concurrent])
    return rules


def _spelt_as(target: Expr, value: Expr) -> Expr:
    """Give the reads of an update's own element the index of its `target`, by which updates are recognised."""
    if not isinstance(target, p.Subscript):
        return value
    array, own = parts(target)

    def edit(name: str, index: tuple[Expr, ...]) -> Expr:
        is_own = name == array and all(difference(a, b) == 0 for a, b in zip(index, own, strict=False))
        return target if is_own else access(name, index)

    return rewrite_accesses(value, edit)


def _indirection(expr: Expr, integers: Collection[str]) -> int:
    """Rank a condition by how indirect its loads and divisions are: `i`, `m[0]` or `t`, `a[i]`, `a[t]`, `a[k[i]]`."""
    if isinstance(expr, p.Variable):
        return 1 if expr.name in integers else 2
    if isinstance(expr, p.Subscript):
        return 2 + max((_indirection(each, integers) for each in expr.index_tuple), default=0)
    if isinstance(expr, (p.FloorDiv, p.Remainder)) and not isinstance(expr.denominator, int):
        return max(_indirection(expr.numerator, integers), 2 + _indirection(expr.denominator, integers))
    return max((_indirection(each, integers) for each in children_of(expr)), default=0)


class Instructions:
    """Translates the instructions of one kernel."""

    def __init__(
        self, expressions: Expressions, domains: Domains, rules: NestingRules, arrays: Mapping[str, ArrayVariable]
    ) -> None:
        self.expressions, self.domains, self.rules, self.arrays = expressions, domains, rules, arrays
        self.kernel = expressions.kernel

    def translate(self, instruction: lp.InstructionBase, number: int) -> Instruction:
        place = Place(f"loopy kernel {self.kernel.name!r}", number, f"{{id={instruction.id}}}", is_label=True)
        try:
            return self._instruction(instruction, place)
        except KernelgenError as error:
            raise KernelgenError(f"{error}\nThat is in {instruction.id!r} of kernel {self.kernel.name!r}.") from error

    def _instruction(self, instruction: lp.InstructionBase, place: Place) -> Instruction:
        around = frozenset(instruction.within_inames)
        loops = self.rules.sort(sorted(around, key=self.domains.position.__getitem__))
        assignee, expression = self._sides(instruction)
        assignee, fields = split_fields(assignee)
        scope = self._scope(instruction, loops)
        bounds = mentioned(
            *(datum for loop in around | instruction.reduction_inames() for datum in self.domains.data_of(loop))
        )
        writers = (key for name in bounds for key in self.kernel.writer_map().get(name, ()))
        translated = Instruction(
            instruction.id,
            assignee,
            bind_reductions(expression, around, self.domains, place),
            loops,
            scope.domain,
            () if isinstance(expression, Marker) else scope.conditions,
            depends_on=frozenset(instruction.depends_on).union(writers) - {instruction.id},
            tags=user_tags_of(instruction),
            priority=instruction.priority,
            place=place,
            written_id=instruction.id,
            fields=fields,
            is_atomic=any(isinstance(kind, lp.AtomicUpdate) for kind in getattr(instruction, "atomicity", ())),
        )
        return as_own_origin(translated)

    def _scope(self, instruction: lp.InstructionBase, loops: Sequence[str]) -> AccessScope:
        """Return an instruction's domain and predicates. Those of outer loops come first, and guard the others."""
        iterations, kernel = self.domains.of(frozenset(loops)), self.kernel

        def depth(condition: Expr) -> int:
            writers = (key for name in mentioned(condition) for key in kernel.writer_map().get(name, ()))
            names = variables(condition).union(*(kernel.insn_inames(key) for key in writers))
            return max((k for k, loop in enumerate(loops) if loop in names), default=-1)

        tests = [truth(self.expressions.value(test, None)) for test in sorted(instruction.predicates, key=str)]
        # loopy forgets how its `if` blocks were nested. `k[i] >= 0` must still guard `a[k[i]] > 0`.
        tests.sort(key=lambda test: _indirection(test, self.expressions.integers))
        scope = AccessScope(tuple(loops), iterations.region)
        for condition in sorted((*iterations.bounds, *tests), key=depth):
            scope = scope.where(condition, self.expressions.integers)
        return scope

    def _sides(self, instruction: lp.InstructionBase) -> tuple[Expr, Expr]:
        expressions = self.expressions
        if isinstance(instruction, lp.BarrierInstruction):
            return Values(()), Marker(barrier_kind(instruction.synchronization_kind))
        is_blank = isinstance(instruction, lp.CInstruction) and not instruction.code.strip()
        if is_blank or isinstance(instruction, lp.NoOpInstruction):
            return Values(()), Marker(Kind.NOP)
        if not isinstance(instruction, (lp.MultiAssignmentBase, lp.CInstruction)):
            raise KernelgenError(f"from_loopy cannot carry a {type(instruction).__name__}")
        assignees = [expressions.value(assignee, INT) for assignee in instruction.assignees]
        targets = tuple(assignee.expr for assignee in assignees)
        if isinstance(instruction, lp.CInstruction):
            operands = {name: expressions.index(value) for name, value in instruction.iname_exprs}
            operands |= {name: p.Variable(name) for name in sorted(instruction.read_variables)}
            return self._c_code(instruction.code, operands, targets, instruction.within_inames)
        call = instruction.expression
        function = expressions.functions.callee(call) if isinstance(call, p.Call) else None
        if isinstance(function, lp.CallableKernel):
            actuals = tuple(operand.expr for operand in expressions.functions.operands(call))
            return Values(targets), Invocation(function.subkernel.name, actuals)
        if isinstance(instruction, lp.Assignment):
            value = stored(expressions.value(call, assignees[0].dtype), assignees[0].dtype)
            return targets[0], _spelt_as(targets[0], value) if instruction.atomicity else value
        if (results := self._results(call, function)) is not None:
            return Values(targets), results
        if len(targets) == 1 and is_loopys_own(function):
            return targets[0], expressions.value(call, assignees[0].dtype).expr
        invocation = expressions.functions.invocation(call, expressions.functions.operands(call), instruction)
        return targets[0] if len(targets) == 1 and not isinstance(targets[0], SubArray) else Values(targets), invocation

    def _results(self, call: p.Call, function: lp.InKernelCallable) -> Results | None:
        """Return the results of one of loopy's own functions that have several, or None for another function."""
        if not isinstance(function, (MakeTupleCallable, ArgExtOpCallable, SegmentOpCallable, Random123Callable)):
            return None
        operands = tuple(operand.expr for operand in self.expressions.functions.operands(call))
        if isinstance(function, MakeTupleCallable):
            return Results(operands, len(operands))
        if isinstance(function, Random123Callable):
            return random_results(function.name, *operands)
        (old, old_label, new, new_label), operation = operands, function.name.reduction_op
        if isinstance(function, ArgExtOpCallable):
            is_better = p.Comparison(new, operation.update_comparison, old)
            return Results((p.If(is_better, new, old), p.If(is_better, new_label, old_label)), 2)
        combined = p.If(p.Comparison(new_label, "!=", 0), new, OPERATORS[operation.which]((old, new)))
        return Results((combined, p.BitwiseOr((old_label, new_label))), 2)

    def _c_code(
        self, text: str, operands: Mapping[str, Expr], targets: Sequence[Expr], loops: Collection[str]
    ) -> tuple[Expr, Code]:
        ranks = {name: len(array.shape) for name, array in self.arrays.items() if array.shape is not None}
        known = {*self.kernel.arg_dict, *self.arrays, *loops}
        return with_operands(Code(text, tuple(operands), tuple(operands.values())), targets, ranks, known)
