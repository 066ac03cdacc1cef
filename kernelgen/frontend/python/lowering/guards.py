"""Guards: the condition under which a block runs, as the list of the branches and loop exits that lead to it."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.frontend.python.lowering.conditions import any_of, conjunction, negation
from kernelgen.ir.expr import Expr


@dataclass(frozen=True)
class Choice:
    """The fact that `subject` has one of `values`."""

    # A branch's condition, or the variable that holds a loop's exit or state.
    subject: Expr
    values: frozenset[int]
    # All values that the variable can have. None for a condition, whose values are the two booleans.
    possible: frozenset[int] | None = None

    @staticmethod
    def of_branch(condition: Expr, outcome: bool) -> Choice:
        return Choice(condition, frozenset([outcome]))

    @property
    def condition(self) -> Expr:
        if self.possible is None:
            return self.subject if True in self.values else negation(self.subject)
        return any_of(p.Comparison(self.subject, "==", value) for value in sorted(self.values))

    @property
    def is_certain(self) -> bool:
        return self.values == (self.possible or {False, True})


Guard = tuple[Choice, ...]


def condition_of(guard: Guard) -> Expr:
    return conjunction(choice.condition for choice in guard)


def with_choice(guard: Guard, choice: Choice) -> Guard:
    """Return a guard with one more choice, unless that always holds."""
    return guard if choice.is_certain else (*guard, choice)


def common_prefix(guards: Sequence[Guard]) -> Guard:
    """Return the longest prefix that all guards have."""
    levels = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*guards, strict=False))
    return tuple(level[0] for level in levels)


def merge_siblings(guards: Sequence[Guard]) -> list[Guard]:
    """Return fewer guards for the same paths: those that differ only in the values of their last choice become one."""
    pending, by_last_subject = deque(guards), dict[object, Guard]()
    while pending:
        guard = pending.popleft()
        key = (guard[:-1], guard[-1].subject) if guard else None
        if sibling := by_last_subject.pop(key, None):
            pending.append(with_choice(guard[:-1], replace(guard[-1], values=guard[-1].values | sibling[-1].values)))
        else:
            by_last_subject[key] = guard
    return list(by_last_subject.values())
