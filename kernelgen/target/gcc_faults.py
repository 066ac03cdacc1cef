"""Optimisations that gcc 12 gets wrong, switched off for the programs that could trigger the bugs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from kernelgen.codegen.nodes import (
    Assign,
    Atomic,
    Const,
    DType,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Value,
    Var,
    contains,
    declared_in,
    names_in,
    own_values,
    statements_in,
    statements_of,
    subvalues,
    values_in,
)
from kernelgen.codegen.plain import SimdLoop
from kernelgen.codegen.vectors.memory import memory_step
from kernelgen.ir.linear import difference

T = TypeVar("T")
# gcc's max-completely-peel-times.
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class OptimizationBarrier:
    """A macro that keeps gcc from merging an operation with the next one. Unlike a switch, it allows vectorising."""

    name: str
    # A sentence on the bug that it avoids.
    fault: str

    def definition(self) -> str:
        return "\n".join([
            f"/* {self.fault} */",
            "#if __GNUC__ >= 12 && !defined(__clang__)",
            f"#define {self.name}(...) __builtin_assoc_barrier(__VA_ARGS__)",
            "#else",
            f"#define {self.name}(...) (__VA_ARGS__)",
            "#endif",
        ])  # fmt: skip


ROUNDED_PRODUCT = OptimizationBarrier(
    "KG_ROUNDED", "gcc 12's vectoriser fuses a*b - c beside a*b + c, even where contraction is off."
)
TRUNCATED_FLOAT = OptimizationBarrier("KG_TRUNCATED", "gcc 12 takes (double)(int)x for trunc(x), which can be -0.0.")


def _has_no_load_groups(loop: For) -> bool:
    """Return whether each load of an `omp simd` loop stays in place or moves on by one element.

    gcc groups only loads with a longer step, and does not unroll such a loop to vectorise the one around it.
    """
    if not isinstance(loop, SimdLoop) or loop.step != 1:
        return False
    declared = declared_in(loop.body)
    return all(
        load.buffer.dtype.kind not in "cV"
        and all(isinstance(axis, Index) for axis in load.index)
        and declared.isdisjoint(names_in(load))
        and memory_step(load, loop.name) in (0, 1)
        for load in values_in(loop.body)
        if isinstance(load, Load)
    )


def _has_conditional_scalar_loads(program: Program) -> bool:
    """Return whether an innermost loop loads a scalar under an `if`, or in an operand that may not be evaluated."""
    innermost_loops = [loop for loop in statements_of(For, program.body) if not contains(loop.body, For)]
    body = [statement for loop in innermost_loops if not _has_no_load_groups(loop) for statement in loop.body]
    conditional_values: list[Value] = []
    for branch in statements_of(If, body):
        conditional_values += values_in((*branch.body, *branch.otherwise))
    for value in values_in(body):
        if isinstance(value, Op) and value.name in ("select", "and", "or"):
            conditional_values += subvalues(*value.args[1:])
    return any(isinstance(value, Load) and value.lanes == 1 for value in conditional_values)


def _has_variable_shifts(program: Program) -> bool:
    return any(isinstance(value, Op) and value.name in ("<<", ">>") for value in values_in(program.body))


def _has_permuted_sums(program: Program) -> bool:
    """Return whether gcc would permute loaded vectors to vectorise a float sum that must keep its order."""
    return not program.options.fastmath and any(map(_is_permuted_sum, statements_of(For, program.body)))


def _is_permuted_sum(loop: For) -> bool:
    """Return whether a float accumulator takes several elements of one array in an iteration of a loop.

    In a loop of constant length, it is enough that it takes them backwards or with an unknown step.
    """
    # For each accumulator and array, the number of terms that read the array.
    term_counts: Counter[tuple[str, str]] = Counter()
    for statement in loop.body:
        match statement:
            case Assign(Var(name, dtype, lanes=1) as total, Op("+", terms)) if dtype.kind in "fc" and total in terms:
                has_constant_length = isinstance(difference(loop.last, loop.first), int)
                for term in terms:
                    loads = [value for value in subvalues(term) if isinstance(value, Load)]
                    if has_constant_length and any(_may_go_backwards(load, loop) for load in loads):
                        return True
                    term_counts.update({(name, load.buffer.name) for load in loads})
    return _has_repeats(term_counts)


def _may_go_backwards(load: Load, loop: For) -> bool:
    step = memory_step(load, loop.name)
    return step is None or (isinstance(step, int) and step < 0)


def _has_repeats(counts: Counter[T]) -> bool:
    return any(count > 1 for count in counts.values())


def _is_short(loop: For) -> bool:
    """Return whether gcc can see that a loop has few enough iterations to unroll."""
    lengths = (difference(last, first) for first in loop.lower_bounds for last in loop.upper_bounds)
    return any(isinstance(length, int) and length < _MOST_UNROLLED * loop.step for length in lengths)


def _integer_accumulators(loop: For) -> Counter[tuple[DType, frozenset[str]]]:
    """Count the updates of integer accumulators in a loop, by their dtype and the arrays that their terms read."""
    counts: Counter[tuple[DType, frozenset[str]]] = Counter()
    inside = list(statements_in(loop.body))
    updates = [s for s in inside if isinstance(s, (Assign, Atomic)) and s.target.dtype.kind in "iu"]
    if not updates:
        return counts
    values_read = set(subvalues(*(s.value for s in inside if isinstance(s, (Assign, Atomic, Let)))))
    varying = {loop.name, *declared_in(loop.body)}
    unrolled_loops = {s.name for s in inside if isinstance(s, For) and _is_short(s)}
    for update in updates:
        target, value = update.target, update.value
        target_names = names_in(target)
        is_carried = (target in values_read or isinstance(update, Atomic)) and target_names.isdisjoint(varying)
        is_choice = isinstance(value, Op) and value.name in ("min", "max", "select")
        is_reset = isinstance(update, Assign) and isinstance(value, Const)
        if is_carried and target.lanes == 1 and not (is_choice or is_reset):
            arrays = frozenset(v.buffer.name for v in subvalues(value) if isinstance(v, Load) and v != target)
            # gcc unrolls a short inner loop, and then has an accumulator for each of its iterations.
            counts[target.dtype, arrays] += 1 if target_names.isdisjoint(unrolled_loops) else 2
    return counts


def _has_similar_integer_sums(program: Program) -> bool:
    """Return whether a loop has two integer accumulators of one dtype, whose terms read the same arrays."""
    return any(_has_repeats(_integer_accumulators(loop)) for loop in statements_of(For, program.body))


def _has_nests_to_distribute(program: Program) -> bool:
    """Return whether one statement in a loop nest writes an array that another one uses."""
    for nest in statements_of(For, program.body):
        inside = list(statements_in(nest.body))
        stored = {s.target.buffer.name for s in inside if isinstance(s, Assign) and isinstance(s.target, Load)}
        use_counts = Counter(name for statement in inside for name in names_in(*own_values(statement)) & stored)
        if _has_repeats(use_counts):
            return True
    return False


@dataclass(frozen=True)
class _Bug:
    may_affect: Callable[[Program], bool]
    # The arguments of `#pragma GCC optimize` that avoid it.
    switches: tuple[str, ...]
    description: str


_BUGS = (
    _Bug(
        _has_permuted_sums,
        ("no-tree-loop-vectorize",),
        "gcc 12's vectoriser takes the wrong elements into some sums that must keep their order.",
    ),
    _Bug(
        _has_similar_integer_sums,
        ("no-tree-loop-vectorize",),
        "gcc 12's vectoriser loses some integer sums that run side by side.",
    ),
    _Bug(
        _has_conditional_scalar_loads,
        ("no-tree-loop-if-convert",),
        "gcc 12's vectoriser gives some groups of conditional loads the wrong masks.",
    ),
    _Bug(
        _has_variable_shifts,
        ("no-tree-vectorize",),
        "gcc 12's vectoriser narrows some shifts to fewer bits than they shift by.",
    ),
    _Bug(
        _has_nests_to_distribute,
        ("no-tree-loop-distribution", "no-tree-loop-distribute-patterns"),
        "gcc 12's loop distribution overlooks some dependences.",
    ),
)


def gcc_faults(program: Program) -> dict[str, tuple[str, ...]]:
    """Return the description of each bug that could affect a program, with the switches that avoid it."""
    programs = (program, *program.subroutines)
    return {bug.description: bug.switches for bug in _BUGS if any(map(bug.may_affect, programs))}


def gcc_workarounds(program: Program) -> Iterator[str]:
    """Yield the pragmas that apply the switches from `gcc_faults` to the rest of a file."""
    for description, switches in gcc_faults(program).items():
        yield "#if defined(__GNUC__) && !defined(__clang__)"
        yield f"/* {description} */"
        yield f"#pragma GCC optimize({', '.join(map(json.dumps, switches))})"
        yield "#endif"
