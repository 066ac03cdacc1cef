"""Instructions and expression nodes as objects, for programs that generate kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeAlias

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir import expr as nodes
from kernelgen.ir.data import auto
from kernelgen.ir.expr import Code, Expr, Invocation, Marker, MarkerKind, Values
from kernelgen.ir.instruction import Instruction, barrier_kind
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.user_tags import Taggable, UserTags, user_tags
from kernelgen.support.signatures import constructor, integer, name_list, tuples
from kernelgen.syntax.conversion import converted
from kernelgen.syntax.expressions import LINEAR, SWEEP, list_node, parse_list
from kernelgen.syntax.reductions import OperationName, ReductionOperation
from kernelgen.syntax.statements import (
    Guard,
    ParsedProgram,
    ParsedRule,
    ParsedStatement,
    StatementContext,
    assigned_name,
)

# An expression as a user gives it: text, a number, or pymbolic nodes with any of those as children.
UserExpr: TypeAlias = Any
# Text such as "i,j", or a collection of names.
Names: TypeAlias = str | Collection[str]


class Optional:
    """A value or none. As a `temp_var_type`, `Optional(dtype)` declares a temporary, and `Optional()` does not."""

    def __init__(self, *value: object) -> None:
        self.has_value = bool(value)
        self.value = value[0] if value else None


@dataclass(frozen=True)
class AtomicUpdate:
    """In an instruction's `atomicity`, makes its assignment atomic."""

    var_name: str


@dataclass(frozen=True)
class AtomicInit:
    """In an instruction's `atomicity`, marks the first write of an atomic variable. It changes nothing."""

    var_name: str


@dataclass(frozen=True)
class SubstitutionRule:
    """The rule `name(*arguments) := expression`."""

    name: str
    arguments: tuple[str, ...]
    expression: object

    def add_to(self, program: ParsedProgram, *_: object) -> None:
        place = Place("rules", len(program.rules) + 1, self.name)
        if self.name in program.rules:
            raise KernelgenError(f"rule {self.name!r} is defined twice", place)
        program.rules[self.name] = ParsedRule(name_list(self.arguments), converted(self.expression), place)


def _tag_text(tag: object) -> str:
    """Return a tag's text. loopy's tag objects hold it in `value`."""
    return str(getattr(tag, "value", tag))


def _temporary_type(name: str, temp_var_type: object) -> NumType | None:
    """Return the type that a `temp_var_type` declares, or None if it is to be inferred."""
    dtype = temp_var_type.value if isinstance(temp_var_type, Optional) else temp_var_type
    return None if dtype is None or dtype is auto else NumType(to_dtype(dtype, repr(name)))


@dataclass(frozen=True)
class InstructionSpec(Taggable):
    """An instruction that is in no kernel yet. Its attributes are the keywords that all kinds of instruction take.

    They hold what the user gave, such as text or pymbolic nodes, until `add_to` converts them.
    """

    assignees: tuple[UserExpr, ...]
    expression: UserExpr
    id: str | None = None
    depends_on: Names = frozenset()
    depends_on_is_final: bool = False
    groups: Names = frozenset()
    conflicts_with_groups: Names = frozenset()
    no_sync_with: object = frozenset()
    within_inames_is_final: bool = False
    within_inames: Names = frozenset()
    priority: int = 0
    predicates: frozenset[UserExpr] = frozenset()
    tags: UserTags = frozenset()
    temp_var_types: tuple[object, ...] = ()
    atomicity: tuple[object, ...] = ()

    @property
    def assignee(self) -> UserExpr:
        return self.assignees[0]

    def copy(self, **changes: Any) -> Self:
        """Return a copy with other attributes. A value of None leaves an attribute as it is."""
        known = [field.name for field in fields(self)]
        changes = {name: value for name, value in changes.items() if value is not None}
        for one, several in (("assignee", "assignees"), ("temp_var_type", "temp_var_types")):
            if one in changes:
                changes[several] = (changes.pop(one),)
        # Text is one condition, though it may have commas.
        if isinstance(changes.get("predicates"), str):
            changes["predicates"] = (changes["predicates"],)
        for name in changes.keys() & {"predicates", "temp_var_types", "atomicity"}:
            collected = tuple(_listed(changes[name]))
            changes[name] = frozenset(collected) if name == "predicates" else collected
        if "tags" in changes:
            changes["tags"] = user_tags(_listed(changes["tags"]))
        if "happens_after" in changes:
            changes["depends_on"] = frozenset(_listed(changes.pop("happens_after")))
        for name in changes:
            if name not in known:
                raise KernelgenError(unknown("keyword argument of an instruction", name, known))
        return replace(self, **changes)

    def with_transformed_expressions(self, f: Callable[[Expr], Expr]) -> Self:
        assignees, predicates = tuple(map(f, self.assignees)), frozenset(map(f, self.predicates))
        return replace(self, assignees=assignees, expression=f(self.expression), predicates=predicates)

    def _with_guards(self, context: StatementContext, place: Place, chains: Iterator[int]) -> StatementContext:
        """Return the context with one guard for each predicate. Their places differ in the column."""
        for column, predicate in enumerate(sorted(self.predicates, key=str)):
            is_negated = isinstance(predicate, str) and predicate.startswith("!")
            condition = converted(predicate[1:] if is_negated else predicate)
            guard = Guard(next(chains), condition, not is_negated, context, replace(place, column=column))
            context = replace(context, guards=(*context.guards, guard))
        return context

    def add_to(self, program: ParsedProgram, outer: StatementContext, chains: Iterator[int]) -> None:
        assignees = tuple(map(converted, self.assignees))
        names = [assigned_name(assignee) or "" for assignee in assignees]
        label = f"{{id={self.id}}}" if self.id else f"the assignment to {', '.join(names)}"
        place = Place("instruction objects", len(program.statements) + 1, label, is_label=True)
        if "" in names:
            raise KernelgenError("expected a variable or an array element to assign to", place)
        context = replace(
            outer,
            id=self.id and str(self.id),
            dep=outer.dep + name_list(self.depends_on, "depends_on"),
            has_all_dependencies=outer.has_all_dependencies or self.depends_on_is_final,
            inames=outer.inames + name_list(self.within_inames, "within_inames"),
            has_all_loops=self.within_inames_is_final,
            priority=integer(self.priority, "priority"),
            tags=outer.tags | self.tags,
            groups=outer.groups.union(name_list(self.groups)),
            conflicts=outer.conflicts.union(name_list(self.conflicts_with_groups)),
            is_atomic=any(isinstance(kind, AtomicUpdate) for kind in self.atomicity),
        )
        declares = tuple(
            (name, _temporary_type(name, given))
            for name, given in zip(names, self.temp_var_types, strict=False)
            if getattr(given, "has_value", given is not None)
        )
        is_plain = len(assignees) == 1 and not isinstance(self.expression, Code)
        assignee = assignees[0] if is_plain else Values(assignees)
        context = self._with_guards(context, place, chains)
        program.statements.append(ParsedStatement(assignee, converted(self.expression), context, place, declares))


@dataclass(frozen=True)
class ExistingInstruction:
    """An instruction of a kernel, as an item of a program that is elaborated anew."""

    instruction: Instruction

    def add_to(self, program: ParsedProgram, *_: object) -> None:
        old = self.instruction
        context = StatementContext(
            old.loops,
            id=old.id,
            dep=tuple(old.depends_on),
            has_all_dependencies=True,
            priority=old.priority,
            tags=old.tags,
        )
        assignee = old.assignee
        for name in old.fields:
            assignee = p.Lookup(assignee, name)
        assignee = converted(assignee)
        original = replace(old, predicates=tuple(map(converted, old.predicates)))
        place = old.place or Place("instruction objects", len(program.statements) + 1, old.id, is_label=True)
        program.statements.append(
            ParsedStatement(assignee, converted(old.expression), context, place, original=original)
        )


def _is_instruction(test: Callable[[InstructionSpec | Instruction], bool]) -> Callable[[object], bool]:
    """Return the test for `isinstance` that accepts the instructions, in a kernel or not, that pass `test`."""
    return lambda value: isinstance(value, (InstructionSpec, Instruction)) and test(value)


def _is_call(value: InstructionSpec | Instruction) -> bool:
    is_opaque = isinstance(value.expression, (Marker, Code))
    return not is_opaque and (len(value.assignees) != 1 or isinstance(value.assignee, Values))


@constructor(_is_instruction(lambda value: not (_is_call(value) or isinstance(value.expression, (Marker, Code)))))
def Assignment(  # noqa: N802
    assignee: UserExpr, expression: UserExpr, id: object = None, **keywords: object
) -> InstructionSpec:
    """`assignee = expression`, each a pymbolic expression or text.

    The keywords of all instructions are `depends_on`, `depends_on_is_final`, `within_inames`,
    `within_inames_is_final`, `predicates`, `priority`, `tags`, `groups`, `conflicts_with_groups` and
    `no_sync_with`. This one also has `temp_var_type` and `atomicity`.
    """
    return InstructionSpec((assignee,), expression).copy(id=id, **keywords)


@constructor(_is_instruction(lambda value: _is_call(value) or isinstance(value.expression, Invocation)))
def CallInstruction(  # noqa: N802
    assignees: object, expression: UserExpr, id: object = None, **keywords: object
) -> InstructionSpec:
    """A call, or anything else with several results. `temp_var_types` has one entry for each."""
    left = parse_list(assignees, "assignees") if isinstance(assignees, str) else tuple(_listed(assignees))
    return InstructionSpec(left, expression).copy(id=id, **keywords)


@constructor(_is_instruction(lambda value: isinstance(value.expression, Code)))
def CInstruction(  # noqa: N802
    iname_exprs: object,
    code: str,
    read_variables: Names = (),
    assignees: object = (),
    id: object = None,
    **keywords: object,
) -> InstructionSpec:
    """C text, which may write only `assignees`. It sees the kernel's variables by name, and arrays as flat pointers.

    `iname_exprs` are loops, or pairs of a name and an expression.
    """
    pairs = [(str(item), item) if isinstance(item, (str, p.Variable)) else item for item in _listed(iname_exprs)]
    pairs = tuples(pairs, [2], "iname_exprs", "a loop, or (name, expression)")
    operands = {**{name: name for name in name_list(read_variables)}, **dict(pairs)}
    for name in operands:
        if not str(name).isidentifier():
            raise KernelgenError(f"{name!r} is not a valid name")
    if isinstance(assignees, str):
        left = parse_list(assignees.replace(";", ","), "assignees")
    else:
        left = tuple(_listed(assignees))
    expression = Code(code, tuple(operands), tuple(converted(value, depth=1) for value in operands.values()))
    return InstructionSpec(left, expression).copy(id=id, **keywords)


def _listed(items: object) -> Iterable[Any]:
    """Return the items of text with commas or of a collection. Any other value is a single item."""
    if isinstance(items, str):
        return name_list(items)
    if isinstance(items, (set, frozenset)):
        return sorted(items, key=str)
    return items if isinstance(items, Iterable) and not isinstance(items, p.ExpressionNode) else (items,)


def _is_marker(*kinds: MarkerKind) -> Callable[[object], bool]:
    return _is_instruction(lambda value: isinstance(value.expression, Marker) and value.expression.kind in kinds)


@constructor(_is_marker(MarkerKind.LOCAL_BARRIER, MarkerKind.GLOBAL_BARRIER))
def BarrierInstruction(  # noqa: N802
    id: object, *, synchronization_kind: str = "global", mem_kind: str | None = None, **keywords: object
) -> InstructionSpec:
    """`... gbarrier` or `... lbarrier`. The memory to fence is inferred, whatever `mem_kind` says."""
    return InstructionSpec((), Marker(barrier_kind(synchronization_kind))).copy(id=id, **keywords)


@constructor(_is_marker(MarkerKind.NOP))
def NoOpInstruction(id: object = None, **keywords: object) -> InstructionSpec:  # noqa: N802
    """`... nop`, which does nothing, but can have dependencies and be one."""
    return InstructionSpec((), Marker(MarkerKind.NOP)).copy(id=id, **keywords)


@constructor(lambda value: isinstance(value, nodes.TypeCast))
def TypeCast(type: object, child: UserExpr) -> Expr:  # noqa: N802
    """`child`, converted as by NumPy's `astype`."""
    return nodes.TypeCast(NumType(to_dtype(type, "a TypeCast")), child)


@constructor(lambda value: isinstance(value, nodes.Reduction))
def Reduction(  # noqa: N802
    operation: str | ReductionOperation, inames: object, expr: UserExpr, allow_simultaneous: bool = False
) -> Expr:
    """`reduce(operation, inames, expr)`. The operation is a name, or a `ReductionOperation`."""
    loops = list_node(p.Variable(str(loop)) for loop in _listed(inames))
    named: object = operation
    if not isinstance(operation, str):
        named = getattr(operation, "builtin", None) or OperationName(type(operation).__name__, operation)
    return p.Call(p.Variable("reduce"), (converted(named), loops, expr))


@constructor(lambda value: isinstance(value, nodes.TaggedVariable))
def TaggedVariable(name: str, tags: object) -> Expr:  # noqa: N802
    """`name$tag`"""
    return nodes.TaggedVariable(name, frozenset(map(_tag_text, _listed(tags))))


def LinearSubscript(aggregate: Expr, index: UserExpr) -> Expr:  # noqa: N802
    """`aggregate[[index]]`"""
    return p.Call(LINEAR, (aggregate, index))


def SubArrayRef(swept_inames: object, subscript: Expr) -> Expr:  # noqa: N802
    """`[swept_inames]: subscript`"""
    return p.Call(SWEEP, (list_node(_listed(swept_inames)), subscript))
