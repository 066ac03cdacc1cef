"""Find the predicates that neighbouring instructions share, so that one branch or loop exit can test them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.lifetimes import enclosing_loops
from kernelgen.analysis.tree import Barrier, LoopNode, Node, Order, instructions_in
from kernelgen.codegen.memory import Memory
from kernelgen.ir.expr import Checked, Datum, Expr, InBounds, children_of, has_any, is_access, mentioned, parts
from kernelgen.ir.instruction import Instruction


class Branches:
    """Answers which predicates can be tested once for several nodes of the loop tree.

    Only predicates on scalar variables that have no checks are moved. Those can be tested anywhere, and in any order.
    """

    def __init__(self, memory: Memory, order: Order) -> None:
        self.memory = memory
        self.arrays = {name for name in memory.buffers if name not in memory.storage or memory.storage[name].axes}
        self.names_in = functools.cache(lambda predicate: frozenset(mentioned(predicate)))
        self.enclosing_loops = functools.cache(lambda name: enclosing_loops(memory.kernel, order, name))
        self.common_predicates = functools.cache(self._common_predicates)
        self.written_by = functools.cache(lambda node: {name for i in instructions_in([node]) for name in i.targets})

    def _is_movable(self, predicate: Expr) -> bool:
        return self.names_in(predicate).isdisjoint(self.arrays) and not has_any(predicate, (Datum, Checked, InBounds))

    def _common_predicates(self, node: Node) -> tuple[Expr, ...]:
        """Return the movable predicates that all instructions in a node have, local helpers aside."""
        if isinstance(node, Instruction):
            return tuple(filter(self._is_movable, node.predicates))
        if isinstance(node, Barrier):
            return ()
        inside = list(instructions_in([node]))
        candidates = dict.fromkeys(
            predicate for instruction in inside for predicate in self.common_predicates(instruction)
        )
        return tuple(
            predicate
            for predicate in candidates
            if all(predicate in self.common_predicates(i) or self._is_local_helper(i, node) for i in inside)
        )

    def _is_local_helper(self, instruction: Instruction, node: Node) -> bool:
        """Return whether an instruction is part of a reduction or a copy, used within one iteration of `node`."""
        temporary = self.memory.kernel.temporary_variables.get(instruction.target)
        is_helper = temporary is not None and (
            temporary.is_partial_result
            or temporary.is_accumulator
            or not (temporary.is_vouched_for or temporary.alias_of)
        )
        return is_helper and node in self.enclosing_loops(instruction.target)

    def can_test(self, predicate: Expr, loops: Collection[str]) -> bool:
        """Return whether all variables of a predicate are in scope inside `loops`."""
        kernel, storage = self.memory.kernel, self.memory.storage
        homes = (loop.name for name in self.names_in(predicate) if name in storage for loop in storage[name].home)
        return all(loop in loops for loop in (*homes, *self.names_in(predicate) & kernel.all_inames()))

    def shared(self, node: Node, loops: Collection[str]) -> list[Expr]:
        """Return the predicates that guard a whole node and can be tested inside `loops`."""
        return [predicate for predicate in self.common_predicates(node) if self.can_test(predicate, loops)]

    def changes(self, node: Node, predicate: Expr) -> bool:
        """Return whether a node writes a variable that a predicate reads."""
        return not self.names_in(predicate).isdisjoint(self.written_by(node))

    def while_conditions(self, loop: LoopNode) -> set[Expr]:
        """Return the predicates by which a `while` loop ends: its instructions share them, and it changes them."""
        written = [i for i in loop.instructions if i.id == i.written_id and not self._is_local_helper(i, loop)]
        if not written:
            return set()
        shared = set(written[0].predicates).intersection(*(i.predicates for i in written))
        return {test for test in shared if self.changes(loop, test) and loop.name not in self.names_in(test)}

    def end_of_branch(self, nodes: Sequence[Node], start: int, predicate: Expr) -> int:
        """Return the largest `stop` for which one test of a predicate can guard `nodes[start:stop]`."""
        stop = start
        while stop < len(nodes) and predicate in self.common_predicates(nodes[stop]):
            stop += 1
            if self.changes(nodes[stop - 1], predicate):
                break
        return stop


def negated(predicate: Expr) -> Expr:
    if isinstance(predicate, p.Comparison) and predicate.operator == "==":
        return p.Comparison(predicate.left, "!=", predicate.right)
    return predicate.child if isinstance(predicate, p.LogicalNot) else p.LogicalNot(predicate)


def is_flag_test(predicate: Expr, temporaries: Collection[str]) -> bool:
    """Return whether a predicate only tests temporaries for truth or for equality with a constant.

    The host of a device can evaluate such a predicate too.
    """
    if isinstance(predicate, (p.LogicalNot, p.LogicalOr)):
        return all(is_flag_test(child, temporaries) for child in children_of(predicate))
    if isinstance(predicate, p.Comparison) and predicate.operator == "==" and isinstance(predicate.right, int):
        predicate = predicate.left
    return is_access(predicate) and parts(predicate)[0] in temporaries
