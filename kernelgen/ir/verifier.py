"""The verifier, which checks between passes that a kernel's IR is well formed.

A failure is a bug in the pass that ran last, never a user's mistake. The checks ask isl no questions, so they say
nothing about bounds or dependences: `legality` checks those.

Two kinds of names need no declaration: SWEPT inside a `SubArray`, and the operands of a `Combiner` in its results.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, field, fields
from typing import NoReturn, get_args

import pymbolic.primitives as p

from kernelgen.ir.data import ArrayVariable
from kernelgen.ir.expr import (
    SWEPT,
    Combiner,
    Expr,
    Marker,
    MarkerKind,
    Minus,
    Reduction,
    RuleUse,
    SubArray,
    TaggedVariable,
    Values,
    children_of,
    is_access,
)
from kernelgen.ir.instruction import Instruction, element_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.tags import TagKind
from kernelgen.support.config import verifies_passes

_SEQUENCE_FIELDS = ("arguments", "bounds", "children", "extents", "formals", "index", "loops", "parameters")
# Each class that a node may have, with its fields that must be tuples. Elaboration turns slices into sub-arrays.
_NODE_CLASSES = {
    kind: [attribute.name for attribute in fields(kind) if attribute.name in _SEQUENCE_FIELDS]
    for kind in (*get_args(Expr), TaggedVariable)
    if kind not in (int, p.Slice)
}


class _Malformed(Exception):
    """The argument says which invariant is broken."""


def _fail(message: str) -> NoReturn:
    raise _Malformed(message)


def _require_distinct(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        _fail(f"the {what} {repeated[0]!r} occurs twice")


@dataclass
class _Uses:
    """What an instruction needs the kernel to declare."""

    # Each variable or array that it reads or writes, with the number of indices.
    accesses: set[tuple[str, int]] = field(default_factory=set)
    # The names in its domains that are not loops in scope.
    parameters: set[str] = field(default_factory=set)


def _check_node(node: Expr) -> None:
    """Check one node's class and fields, but not its children."""
    if type(node) not in _NODE_CLASSES:
        _fail(f"{node!r:.60} has the class {type(node).__name__}, which is no node of the IR")
    for name in _NODE_CLASSES[type(node)]:
        if type(getattr(node, name)) is not tuple:
            _fail(f"the {name} of a {type(node).__name__} must be a tuple")
    match node:
        case p.Subscript() if not (isinstance(node.aggregate, p.Variable) and node.index):
            _fail("a Subscript must have an array's name and at least one index")
        case p.Call() if not isinstance(node.function, p.Variable):
            _fail("a Call must have a function's name")
        case RuleUse() if len(node.formals) != len(node.arguments):
            _fail(f"the use of rule {node.name!r} must have one argument for each formal")
        case Minus():
            _fail("a Minus must be a term of a Sum, and not the first")
        case Marker():
            _fail("a Marker must be the whole right side")


def _check_expression(root: Expr, loops: Set[str], uses: _Uses) -> None:
    """Check each node of an expression that stands inside `loops`, and add the names that are free in it to `uses`."""
    pending = [(root, loops)]
    while pending:
        node, bound = pending.pop()
        if type(node) is int:
            continue
        _check_node(node)
        children = children_of(node)
        match node:
            case p.Variable(name) if name not in bound:
                uses.accesses.add((name, 0))
            case p.Subscript(array, index):
                uses.accesses.add((array.name, len(index)))
            case p.Sum(terms):
                children = [*terms[:1], *(term.child if isinstance(term, Minus) else term for term in terms[1:])]
            case SubArray(extents, _):
                bound = {*bound, *SWEPT[: len(extents)]}
            case RuleUse():
                pending.append((node.body, {*bound, *node.formals}))
                children = node.arguments
            case Reduction():
                _require_distinct(node.loops, "reduction loop")
                bound = {*bound, *node.loops}
                uses.parameters |= node.domain.names - bound
                if node.combiner:
                    count = len(node.combiner.results)
                    operands = {Combiner.operand(side, k) for side in (0, 1) for k in range(count)}
                    pending += [(result, bound | operands) for result in node.combiner.results]
                    children = [*children, *node.combiner.neutrals]
        pending += [(child, bound) for child in children]


# Passes keep most instruction objects as they are, so each is checked by itself only once.
_checked: weakref.WeakKeyDictionary[Instruction, _Uses] = weakref.WeakKeyDictionary()


def _check_alone(instruction: Instruction) -> _Uses:
    """Check the invariants of an instruction that do not depend on its kernel, and return the names that it uses."""
    if instruction in _checked:
        return _checked[instruction]
    if type(instruction.loops) is not tuple or type(instruction.predicates) is not tuple:
        _fail("the loops and the predicates must be tuples")
    _require_distinct(instruction.loops, "loop")
    if not all(is_access(element_of(assignee)) for assignee in instruction.assignees):
        _fail("an assignee must be a variable, an array element or a sub-array")

    right: tuple[Expr, ...] = (instruction.expression,)
    if isinstance(instruction.expression, Marker):
        if not isinstance(instruction.expression.kind, MarkerKind):
            _fail("a marker's kind must be a MarkerKind")
        if instruction.predicates or instruction.assignee != Values(()):
            _fail("a marker can have neither predicates nor assignees")
        # Its children name the loops whose phases it ends, and it need not be inside those.
        right = ()

    loops = frozenset(instruction.loops)
    uses = _Uses(parameters=set(instruction.domain.names - loops))
    for expr in (instruction.assignee, *right, *instruction.predicates):
        _check_expression(expr, loops, uses)
    _checked[instruction] = uses
    return uses


def _rank(array: ArrayVariable) -> int | None:
    """Return how many indices an access to the array has, or None if its shape is not known yet."""
    if array.shape is None:
        return None
    return len(array.shape) + array.instance_axes


def _check_instruction(instruction: Instruction, kernel: KernelIR) -> None:
    uses = _check_alone(instruction)
    if strangers := uses.parameters - kernel.parameters:
        _fail(f"a domain names {min(strangers)!r}, which is neither a loop in scope nor a parameter")
    for name, count in sorted(uses.accesses):
        if name not in kernel.arrays and name not in kernel.arg_dict:
            _fail(f"{name!r} is neither declared nor a loop in scope")
        rank = _rank(kernel.arrays[name]) if name in kernel.arrays else 0
        if rank not in (None, count):
            _fail(f"{name!r} has rank {rank}, but is accessed with {count} indices")
    for name in instruction.targets:
        if name not in kernel.arrays:
            _fail(f"{name!r} is written, but is neither an array argument nor a temporary")


def _check_form(kernel: KernelIR) -> None:
    """Check one form of a kernel: the present or the written one."""
    _require_distinct((instruction.id for instruction in kernel.instructions), "id")
    for key, temporary in kernel.temporary_variables.items():
        if key != temporary.name:
            _fail(f"the temporary {temporary.name!r} is listed as {key!r}")
    for loop, tag in kernel.iname_tags.items():
        if not isinstance(tag.kind, TagKind):
            _fail(f"the kind of the tag of {loop!r} must be a TagKind")
    for instruction in kernel.instructions:
        try:
            _check_instruction(instruction, kernel)
        except _Malformed as error:
            _fail(f"instruction {instruction.id!r}: {error}")
    names = (*(arg.name for arg in kernel.args), *kernel.temporary_variables, *sorted(kernel.all_inames()))
    _require_distinct(names, "name")


def verify(kernel: KernelIR, after: str) -> None:
    """Raise an AssertionError that names the pass `after`, if the kernel or its written form breaks an invariant."""
    forms = {"kernel": kernel, "the written form of kernel": kernel.meaning}
    for description, form in forms.items():
        try:
            if form is not None:
                _check_form(form)
        except _Malformed as error:
            raise AssertionError(f"after {after}, {description} {kernel.name!r} is malformed: {error}") from None


def verified(kernel: KernelIR, after: str) -> KernelIR:
    """Return the kernel. Verify it first if KERNELGEN_VERIFY is set, as it is in the tests."""
    if verifies_passes():
        verify(kernel, after)
    return kernel
