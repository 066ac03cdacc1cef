"""Instructions: one assignment each, with the iterations at which it runs."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir.expr import (
    Code,
    Expr,
    Invocation,
    Marker,
    MarkerKind,
    Print,
    SubArray,
    Values,
    is_access,
    mentioned,
    parts,
    reductions_in,
    rewrite_accesses,
    walk,
)
from kernelgen.ir.printing import show
from kernelgen.ir.user_tags import Taggable, UserTags, user_tags
from kernelgen.polyhedra.region import Region

# The entry in `Instruction.pieces` for the loops of reductions.
REDUCTION_PIECE = "reduction"
# The nominal trip count of a `while` loop. The loop ends when a predicate that all its instructions share fails.
ENDLESS = 2**62


_COMMUTING = (p.Sum, p.Product, p.Min, p.Max, p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor)
_UPDATE_SIGNS = {"sum": "+", "product": "*", "any": "|", "all": "&"}
# The fields that `Instruction.copy` may change, each with the conversion of a user's value.
_EDITABLE: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("id", "assignee", "expression", "loops"), lambda value: value),
    "priority": operator.index,
    "depends_on": frozenset,
    "tags": user_tags,
    "predicates": tuple,
}


def is_endless_in(domain: Region, loop: str) -> bool:
    """Return whether `loop` is a `while` loop, which the domain bounds only by ENDLESS."""
    return any(c.constant == ENDLESS - 1 and c.coefficients == {loop: -1} for c in domain.constraints)


def element_of(assignee: Expr) -> Expr:
    """Return the variable or array element under an assignee's field lookups and sub-array."""
    while isinstance(assignee, p.Lookup):
        assignee = assignee.aggregate
    return assignee.child if isinstance(assignee, SubArray) else assignee


class Role(enum.Enum):
    """Says whether an instruction does the written kernel's work, or is a copy that a transform added."""

    WRITTEN = "the user's instruction, or a part of it"
    LOAD = "fills a temporary on behalf of its readers"
    FILL = "fills a temporary with values that nothing may read"
    STORE = "empties a buffer on behalf of its writers"


@dataclass(frozen=True)
class Independence:
    """A user's declaration that indirect accesses to `array` conflict only between iterations with equal `values`.

    If `array` is None, it is a fact about a loop that was split into chunks. The values are then the chunk, the
    iteration, the loop's first iteration and a chunk's length, and a later chunk has only later iterations.
    """

    declaration: str
    array: str | None
    values: tuple[Expr, ...]
    # For a declaration in a called kernel, the loops around the call. It holds within each of their iterations.
    within: tuple[Expr, ...] = ()

    def map_expressions(self, function: Callable[[Expr], Expr]) -> Independence:
        return replace(self, values=tuple(map(function, self.values)), within=tuple(map(function, self.within)))

    def of_part(self, part: str, loops: Iterable[str] = ()) -> Independence:
        """Restrict the declaration to the inlined or fused kernel `part`, and to one iteration of `loops`."""
        return replace(self, declaration=f"{part}:{self.declaration}", within=(*map(p.Variable, loops), *self.within))


@dataclass(frozen=True, eq=False)
class Instruction(Taggable):
    """`assignee = expression` at each point of `domain` where all `predicates` hold.

    The domain is a set over `loops` and the parameters, and includes the conditions that isl can describe.
    Predicates are the other conditions. The analyses treat a write under a predicate as one that may not happen.

    A marker, C code, and a call that does not give just one number have `Values` on the left, and their `target` is "".
    """

    id: str
    assignee: Expr
    expression: Expr
    # Outermost first, before priorities and tags reorder them.
    loops: tuple[str, ...]
    domain: Region
    predicates: tuple[Expr, ...] = ()
    depends_on: frozenset[str] = frozenset()
    tags: UserTags = frozenset()
    priority: int = 0
    place: Place | None = None
    # Records loop distribution: two instructions share a loop only if they have the same piece for it.
    pieces: Mapping[str, str] = field(default_factory=dict)

    # The written instruction that this one came from, and the map from present iterations
    # to its iterations: written loop -> quasi-affine function of the present loops.
    # A load or store that a transform added has its own id here, and the entries that its users' maps have in common.
    written_id: str = ""
    origin: Mapping[str, Expr] = field(default_factory=dict)
    # The same for the loops of the written reduction whose terms this adds to an accumulator.
    term_origin: Mapping[str, Expr] = field(default_factory=dict)
    # Orders the parts of one written iteration. The parts of a reduction have negative phases.
    phase: int = 0
    role: Role = Role.WRITTEN
    # If the assignee is an accumulator, the reduction that combines `expression` into it, in any order.
    accumulates: str | None = None
    independence: tuple[Independence, ...] = ()
    # The path to the one field of a struct that is written.
    fields: tuple[str, ...] = ()
    is_atomic: bool = False
    # The id of the statement or call of which this is a part. The match `id:...` tests it too.
    part_of: str = ""

    @property
    def assignees(self) -> tuple[Expr, ...]:
        return self.assignee.children if isinstance(self.assignee, Values) else (self.assignee,)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Its left side, its right side and its predicates."""
        return self.assignee, self.expression, *self.predicates

    def nodes(self) -> Iterator[Expr]:
        """Iterate over the nodes of all its `expressions`."""
        return (node for expr in self.expressions for node in walk(expr))

    @property
    def invocations(self) -> list[Invocation]:
        """Its calls of kernels and C functions."""
        return [node for node in self.nodes() if isinstance(node, Invocation)]

    @functools.cached_property
    def targets(self) -> tuple[str, ...]:
        """The names of the variables that it writes."""
        return tuple(dict.fromkeys(parts(element_of(assignee))[0] for assignee in self.assignees))

    @property
    def target(self) -> str:
        """The name of the variable that a plain assignment writes, or "" for any other instruction."""
        return "" if isinstance(self.assignee, Values) else self.targets[0]

    @property
    def is_exit(self) -> bool:
        """Whether it writes its own predicate, as a `break` does."""
        return self.target in mentioned(*self.predicates)

    @property
    def marker(self) -> MarkerKind | None:
        return self.expression.kind if isinstance(self.expression, Marker) else None

    @property
    def is_barrier(self) -> bool:
        return self.marker not in (None, MarkerKind.NOP)

    @property
    def writes_in_full(self) -> bool:
        """Whether it is certain to overwrite the whole value of each assignee, whenever it runs."""
        if isinstance(self.expression, Code):
            return self.expression.is_straight
        return not (self.fields or isinstance(self.assignee, Values))

    def overwrites(self, position: int) -> bool:
        """Return the same for the assignee at one position."""
        return self.writes_in_full or (
            isinstance(self.expression, Invocation) and position in self.expression.overwrites
        )

    @functools.cached_property
    def passed_to_c(self) -> tuple[SubArray, ...]:
        """The sub-arrays to which C functions get pointers, as operands or for their results."""
        passed = [part for call in self.invocations if call.function for part in call.children]
        if isinstance(self.expression, Invocation) and self.expression.function:
            passed += self.assignees
        return tuple(part for part in passed if isinstance(part, SubArray))

    @property
    def is_c_text(self) -> bool:
        """Whether it is C of the user's. A `print` is lowered like that, but its operands are plain expressions."""
        return isinstance(self.expression, Code) and not isinstance(self.expression, Print)

    @property
    def indexed_by_c(self) -> frozenset[str]:
        """The names that the user's C sees, so that it depends on the layout of those that are arrays."""
        if self.is_c_text:
            return self.dependency_names()
        return frozenset(parts(part.child)[0] for part in self.passed_to_c)

    @property
    def update(self) -> tuple[type, tuple[Expr, ...]] | None:
        """The `commutative_update`, if the instruction is atomic."""
        return self.commutative_update if self.is_atomic else None

    @functools.cached_property
    def commutative_update(self) -> tuple[type, tuple[Expr, ...]] | None:
        """The node class and the other operands, if this is a commutative update such as `a[i] += x`."""
        if not isinstance(self.expression, _COMMUTING) or self.fields:
            return None
        operands = self.expression.children
        others = tuple(child for child in operands if not (is_access(child) and parts(child) == parts(self.assignee)))
        reads_target_elsewhere = self.target in mentioned(*others, *self.predicates, *parts(self.assignee)[1])
        if reads_target_elsewhere or len(others) != len(operands) - 1:
            return None
        return type(self.expression), others

    @property
    def is_whole(self) -> bool:
        """Whether it has the id of an instruction that the user wrote. The parts and copies of transforms have not."""
        return self.role is Role.WRITTEN and self.id == self.written_id

    @property
    def staged(self) -> str | None:
        """The temporary that this instruction loads or stores, if a transform made it for that."""
        if self.role is Role.WRITTEN or self.id != self.written_id:
            return None
        return parts(self.expression)[0] if self.role is Role.STORE else self.target

    @property
    def within_inames(self) -> frozenset[str]:
        return frozenset(self.loops)

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The names that it reads, including loops and parameters."""
        indices = (axis for assignee in self.assignees for axis in parts(element_of(assignee))[1])
        names = mentioned(self.expression, *self.predicates, *indices)
        return frozenset(names | {self.target} if self.accumulates else names)

    @functools.cached_property
    def all_loops(self) -> tuple[str, ...]:
        """Its own loops, then those of its reductions."""
        inner = (loop for node in reductions_in(self.expression) for loop in node.loops)
        return tuple(dict.fromkeys((*self.loops, *inner)))

    @property
    def full_domain(self) -> Region:
        """The points of `all_loops`: its own domain, within those of its reductions."""
        inner = (node.domain for node in reductions_in(self.expression))
        return Region.intersection([self.domain, *inner])

    def map_expressions(self, function: Callable[[Expr], Expr]) -> Instruction:
        """Apply a function to both sides and the predicates. Return the same object if none of them changes."""
        old = self.expressions
        assignee, expression, *predicates = new = list(map(function, old))
        if all(map(operator.is_, old, new)):
            return self
        return replace(self, assignee=assignee, expression=expression, predicates=tuple(predicates))

    def map_accesses(self, edit: Callable[[str, tuple[Expr, ...]], Expr]) -> Instruction:
        """Replace each variable and array element by `edit(name, index)`, as `rewrite_accesses` does."""
        return self.map_expressions(lambda expr: rewrite_accesses(expr, edit))

    def __getstate__(self) -> dict[str, object]:
        """Leave the cached properties out of a pickle."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    def with_transformed_expressions(self, f: Callable[[Expr], Expr]) -> Instruction:
        return self.map_expressions(f)

    def assignee_var_names(self) -> tuple[str, ...]:
        return self.targets

    def read_dependency_names(self) -> frozenset[str]:
        return self.reads

    def write_dependency_names(self) -> frozenset[str]:
        return frozenset(self.targets)

    def dependency_names(self) -> frozenset[str]:
        return self.reads.union(self.targets)

    def reduction_inames(self) -> frozenset[str]:
        return frozenset(self.all_loops).difference(self.loops)

    def copy(self, **changes: Any) -> Instruction:
        """Return a copy with other attributes. `map_instructions` and `Kernel.copy` check the result."""
        if "within_inames" in changes:
            loops = set(changes.pop("within_inames"))
            changes["loops"] = (*(loop for loop in self.loops if loop in loops), *sorted(loops.difference(self.loops)))
        for name in ("no_sync_with", "depends_on_is_final", "within_inames_is_final"):
            changes.pop(name, None)
        for name, value in changes.items():
            if name not in _EDITABLE:
                raise KernelgenError(unknown("attribute of an instruction", name, (*_EDITABLE, "within_inames")))
            changes[name] = _EDITABLE[name](value)
        return replace(self, **changes) if changes else self

    def __str__(self) -> str:
        target, value = ".".join((show(self.assignee), *self.fields)), show(self.expression)
        if not self.assignees:
            text = value
        elif self.accumulates:
            sign = _UPDATE_SIGNS.get(self.accumulates)
            text = f"{target} {sign}= {value}" if sign else f"{target} = {self.accumulates}({target}, {value})"
        else:
            text = f"{target} = {value}"
        conditions = "".join(f"if {show(predicate)}: " for predicate in self.predicates)
        return conditions + text + (" {atomic}" if self.is_atomic else "")


def barrier_kind(synchronization_kind: str) -> MarkerKind:
    """Return the marker for a "global" or a "local" barrier."""
    if synchronization_kind not in ("global", "local"):
        raise KernelgenError(unknown("synchronization_kind", synchronization_kind, ("global", "local")))
    return MarkerKind.GLOBAL_BARRIER if synchronization_kind == "global" else MarkerKind.LOCAL_BARRIER
