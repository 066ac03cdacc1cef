"""Instructions: one assignment each, with the iterations at which it runs."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kernelgen.errors import Place
from kernelgen.ir.expr import Expr, Reduction, mentioned, parts, walk
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region

# The piece that the loops of reductions belong to; see Instruction.pieces.
REDUCTION_PIECE = "reduction"


class Role(enum.Enum):
    WRITTEN = "the user's instruction, or a part of it"
    LOAD = "fills a temporary on behalf of its readers"
    FILL = "fills a temporary with values that nothing may read"
    STORE = "empties a buffer on behalf of its writers"


@dataclass(frozen=True)
class Independence:
    """The user's word that indirect accesses to `array` meet only where `values` agree."""

    declaration: int
    array: str
    values: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Instruction:
    """`assignee = expression` at each point of `domain` where all `predicates` hold.

    Conditions that isl can describe are part of the domain. Predicates are the others:
    they are opaque, and make a write one that may not happen.
    """

    id: str
    assignee: Expr
    expression: Expr
    # Outermost first, before priorities and tags have their say.
    loops: tuple[str, ...]
    domain: Region
    predicates: tuple[Expr, ...] = ()
    depends_on: frozenset[str] = frozenset()
    tags: frozenset[str] = frozenset()
    priority: int = 0
    place: Place | None = None
    # Instructions share a loop when they agree on its name and on its piece here.
    pieces: Mapping[str, str] = field(default_factory=dict)

    # The written instruction that this one came from, and the map from present iterations
    # to its iterations: written loop -> quasi-affine function of the present loops.
    # A copy comes from none: it has its own id here, and what its users' maps agree on.
    written_id: str = ""
    origin: Mapping[str, Expr] = field(default_factory=dict)
    # Orders the parts of one written iteration: a reduction's parts come before zero.
    phase: int = 0
    role: Role = Role.WRITTEN
    # A reduction's name, if `expression` is folded into the assignee in any order.
    accumulates: str | None = None
    independence: tuple[Independence, ...] = ()

    @property
    def target(self) -> str:
        return parts(self.assignee)[0]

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
        """Every name whose value is used, loops and sizes included."""
        names = mentioned(self.expression, *self.predicates, *parts(self.assignee)[1])
        return frozenset(names | {self.target} if self.accumulates else names)

    @functools.cached_property
    def all_loops(self) -> tuple[str, ...]:
        """Its own loops, then those of its reductions."""
        inner = (n for node in walk(self.expression) if isinstance(node, Reduction) for n in node.loops)
        return tuple(dict.fromkeys((*self.loops, *inner)))

    def map_expressions(self, function: Callable[[Expr], Expr]) -> Instruction:
        return replace(
            self,
            assignee=function(self.assignee),
            expression=function(self.expression),
            predicates=tuple(map(function, self.predicates)),
        )

    def __str__(self) -> str:
        target, value = show(self.assignee), show(self.expression)
        if self.accumulates:
            sign = {"sum": "+", "product": "*", "any": "|", "all": "&"}.get(self.accumulates)
            text = f"{target} {sign}= {value}" if sign else f"{target} = {self.accumulates}({target}, {value})"
        else:
            text = f"{target} = {value}"
        return "".join(f"if {show(predicate)}: " for predicate in self.predicates) + text
