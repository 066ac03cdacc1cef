"""The expression nodes of the IR, and functions that traverse and rewrite them.

Most nodes are pymbolic's, and the rest are defined here. Integers are plain ints. A Sum or Product is evaluated
from left to right and is never regrouped, so nesting stands for the user's parentheses.
"""

from __future__ import annotations

import ast
import enum
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import pymbolic.primitives as p
from pymbolic.mapper import IdentityMapper
from pymbolic.mapper.stringifier import PREC_NONE, StringifyMapper

from kernelgen.ir.faults import Fault
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.polyhedra.region import Region

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class _KernelText(StringifyMapper[[]]):
    """Prints a node for pymbolic's `str`, which knows only its own."""

    def __call__(self, expr: Expr, prec: int = PREC_NONE) -> str:  # type: ignore[override]
        from kernelgen.ir.printing import ATOM, CONDITIONAL, show  # noqa: PLC0415

        return show(expr, CONDITIONAL if prec == PREC_NONE else ATOM)


@p.expr_dataclass()
class _OwnNode(p.ExpressionNode):
    """A node that pymbolic does not have."""

    def make_stringifier(self, originating_stringifier: object = None) -> _KernelText:
        return _KernelText()


@p.expr_dataclass()
class Literal(_OwnNode):
    """A float, complex or bool constant. It is stored as text, because `1 == 1.0` would make unlike nodes equal."""

    text: str

    @property
    def value(self) -> bool | float | complex:
        if self.text in ("True", "False"):
            return bool(ast.literal_eval(self.text))
        return complex(self.text) if "j" in self.text else float(self.text)


@p.expr_dataclass()
class Minus(_OwnNode):
    """A term that its Sum subtracts. Adding `-1*x` would differ for unsigned x."""

    child: Expr


@p.expr_dataclass()
class Negative(_OwnNode):
    """Unary minus."""

    child: Expr


@p.expr_dataclass()
class TypeCast(_OwnNode):
    """The value of `child`, converted to `type`."""

    type: NumType
    child: Expr


@p.expr_dataclass()
class Datum(_OwnNode):
    """An integer in a loop bound that is read from memory, so that isl cannot reason about it.

    A condition that contains a Datum is called a *data bound*.
    """

    child: Expr


@p.expr_dataclass()
class Values(_OwnNode):
    """A tuple of values: the terms of a reduction with a Combiner, or the assignees of a call, a marker or C code."""

    children: tuple[Expr, ...]


@dataclass(frozen=True)
class Combiner:
    """An associative operation on tuples, with its neutral element.

    `results` are expressions in the variables that `operand` names.
    """

    neutrals: tuple[Expr, ...]
    results: tuple[Expr, ...]

    @staticmethod
    def operand(side: int, component: int) -> str:
        """Return the placeholder name for one component of the left (`side` 0) or right (`side` 1) operand."""
        return f"'{'ab'[side]}{component}"

    def __call__(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
        """Return the expressions that combine two tuples."""
        values = {
            self.operand(side, component): value
            for side, operands in enumerate((earlier, later))
            for component, value in enumerate(operands)
        }
        return tuple(substitute(result, values) for result in self.results)


@p.expr_dataclass()
class Reduction(_OwnNode):
    """The reduction of `child` by `operation` over the iterations of `loops`.

    The iterations are the points of `domain` at which the data bounds in `bounds` hold. The domain is a set over
    `loops`, the enclosing loops and the parameters.

    With a `combiner`, the order of the terms matters, and the node's value is one `component` of the resulting tuple.
    The child is then a `Values` with one term per component, followed by the value of each written loop, so that
    transforms keep track of the written order.

    `origin` gives each written loop of the reduction as a function of the present loops, and is None while they
    are the same. Traversals visit neither it nor the domain: only `ir.reindex` and `ir.embedding` edit them.
    """

    operation: str
    loops: tuple[str, ...]
    child: Expr
    domain: Region
    bounds: tuple[Expr, ...] = ()
    combiner: Combiner | None = None
    component: int = 0
    origin: tuple[tuple[str, Expr], ...] | None = None

    @property
    def inames(self) -> tuple[str, ...]:
        return self.loops

    @property
    def expr(self) -> Expr:
        return self.child


@p.expr_dataclass()
class Widened(_OwnNode):
    """`child`, converted to the type of the accumulator of the reduction `operation`.

    If `operation` is STORE, it is converted to the type that a temporary would have if it held the value.
    """

    operation: str
    child: Expr


@p.expr_dataclass()
class Neutral(_OwnNode):
    """The neutral element of the reduction `operation`, in the type of the variable that it is assigned to."""

    operation: str


@p.expr_dataclass()
class RuleUse(_OwnNode):
    """A use of a substitution rule. Each use has its own body, so transforms can edit one alone."""

    name: str
    formals: tuple[str, ...]
    arguments: tuple[Expr, ...]
    body: Expr
    tags: frozenset[str] = frozenset()


@p.expr_dataclass()
class TaggedVariable(p.Variable):
    """`a$tag`: the name of an array or a rule, marked so that a transform can pick this use."""

    tags: frozenset[str]


class MarkerKind(enum.StrEnum):
    """The kinds of instructions that compute nothing. The values are their spellings in kernel text."""

    NOP = "nop"
    LOCAL_BARRIER = "lbarrier"
    GLOBAL_BARRIER = "gbarrier"


@p.expr_dataclass()
class Marker(_OwnNode):
    """The right side of a no-op or a barrier.

    A barrier ends a phase of the parallel loops around it, and of the loops that `children` name.
    """

    kind: MarkerKind
    children: tuple[Expr, ...] = ()


@p.expr_dataclass()
class Invocation(_OwnNode):
    """A call of a kernel or a C function. `function` describes the C function, once the name has been resolved."""

    name: str
    children: tuple[Expr, ...]
    function: ScalarCallable | None = None
    # The positions of the results that a C function is taken to write in full, without reading them.
    overwrites: tuple[int, ...] = ()

    @property
    def parameters(self) -> tuple[Expr, ...]:
        return self.children


@p.expr_dataclass()
class SubArray(_OwnNode):
    """The array elements `child` for all values of the variables in SWEPT, each from 0 to below its extent."""

    extents: tuple[Expr, ...]
    child: Expr

    @property
    def subscript(self) -> Expr:
        return self.child


@p.expr_dataclass()
class Code(_OwnNode):
    """C text as the right side of an instruction.

    `names` are the C variables that hold the values of `children`, followed by those for the instruction's assignees.
    """

    text: str
    names: tuple[str, ...]
    children: tuple[Expr, ...]
    # Whether the text is certain to write all its assignees.
    is_straight: bool = False

    @property
    def visible(self) -> Code:
        """The node without the children that have primed names, which only tell the analyses what is read."""
        children = tuple(child for name, child in zip(self.names, self.children, strict=False) if "'" not in name)
        return replace(self, names=tuple(name for name in self.names if "'" not in name), children=children)


@p.expr_dataclass()
class Print(Code):
    """A `print` statement. Its line has `texts` around the values of `children`, so there is one more of those."""

    texts: tuple[str, ...] = ()

    mapper_method = "map_code"


@p.expr_dataclass()
class Anything(_OwnNode):
    """An index or a condition whose value is unknown."""


@p.expr_dataclass()
class Vector(_OwnNode):
    """A value of a vector dtype, from its components."""

    type: NumType
    children: tuple[Expr, ...]


@p.expr_dataclass()
class Checked(_OwnNode):
    """The value of `child`, unless the condition `fails` holds. Then it is zero, and the call ends with `fault`.

    The kernel need not stop at once, so a check adds no dependence between iterations, and its loop can stay parallel.
    """

    child: Expr
    fails: Expr
    fault: Fault


@p.expr_dataclass()
class InBounds(_OwnNode):
    """An index that must lie in `range(extent)`. Any other gives zero and `fault`, as in `Checked`.

    If it `wraps`, a negative index counts from the end, as in Python.
    """

    child: Expr
    extent: Expr
    wraps: bool
    fault: Fault


# Every node that may stand in a kernel. stubs/pymbolic gives the children of pymbolic's nodes this type too.
Access: TypeAlias = p.Variable | p.Subscript
NaryOperation: TypeAlias = (
    p.Sum | p.Product | p.Min | p.Max | p.BitwiseAnd | p.BitwiseOr | p.BitwiseXor | p.LogicalAnd | p.LogicalOr
)
Division: TypeAlias = p.Quotient | p.FloorDiv | p.Remainder
_PymbolicNode: TypeAlias = (
    Access
    | NaryOperation
    | Division
    | p.Power
    | p.LeftShift
    | p.RightShift
    | p.BitwiseNot
    | p.LogicalNot
    | p.Comparison
    | p.If
    | p.Call
    | p.Lookup
    | p.Slice
)
_KernelNode: TypeAlias = (
    Literal
    | Minus
    | Negative
    | TypeCast
    | Datum
    | Values
    | Reduction
    | Widened
    | Neutral
    | RuleUse
    | Marker
    | Invocation
    | SubArray
    | Code
    | Print
    | Anything
    | Vector
    | Checked
    | InBounds
)
Expr: TypeAlias = int | _PymbolicNode | _KernelNode

# The operation of a `Widened` that belongs to no reduction.
STORE = "store"
# The index variables of a `SubArray`, one for each axis. A prime keeps a name distinct from all that users can write.
SWEPT = tuple(f"'swept{axis}" for axis in range(8))


def formal_name(rule: str, parameter: str) -> str:
    """Return the name of a rule's parameter inside the rule's body. The dot keeps loops from capturing it."""
    return f"{rule}.{parameter}"


def constant(value: bool | int | float | complex) -> Expr:
    """Return the node for a Python number."""
    return value if type(value) is int else Literal(repr(value))


def access(name: str, index: Iterable[Expr] = ()) -> Access:
    """Return `name[index]`, or the plain variable if the index is empty."""
    index = tuple(index)
    return p.Subscript(p.Variable(name), index) if index else p.Variable(name)


def is_access(node: object) -> TypeIs[Access]:
    return isinstance(node, (p.Variable, p.Subscript))


def parts(node: Expr) -> tuple[str, tuple[Expr, ...]]:
    """Return the name and the index of a node that is known to be a Variable or a Subscript."""
    if isinstance(node, p.Variable):
        return node.name, ()
    assert isinstance(node, p.Subscript), node
    return node.aggregate.name, node.index


def tags_of(node: Expr) -> frozenset[str]:
    """Return the tags of a use such as `a$tag[i]`."""
    name = node.aggregate if isinstance(node, p.Subscript) else node
    return name.tags if isinstance(name, (TaggedVariable, RuleUse)) else frozenset()


class Rewriter(IdentityMapper[[]]):
    """A mapper that rebuilds one node with `visit` applied to each child. Array and function names are no children."""

    def __init__(self, visit: Callable[[Expr], Expr]) -> None:
        self.visit = visit

    def rec(self, expr: Expr) -> Expr:  # type: ignore[override]
        return self.visit(expr)

    # pymbolic's asserts that an operand is no tuple. In a user's text it may be one, until that is refused by name.
    rec_arith = rec  # type: ignore[assignment]

    def map_call(self, expr: p.Call) -> Expr:
        return p.Call(expr.function, tuple(map(self.visit, expr.parameters)))

    def map_literal(self, expr: Literal | Neutral | Anything) -> Expr:
        return expr

    def map_minus(self, expr: Minus | Negative | TypeCast | Datum | Widened) -> Expr:
        return replace(expr, child=self.visit(expr.child))

    def map_rule_use(self, expr: RuleUse) -> Expr:
        return replace(expr, arguments=tuple(map(self.visit, expr.arguments)), body=self.visit(expr.body))

    def map_reduction(self, expr: Reduction) -> Expr:
        return replace(expr, bounds=tuple(map(self.visit, expr.bounds)), child=self.visit(expr.child))

    def map_values(self, expr: Values | Marker | Invocation | Code | Vector) -> Expr:
        return replace(expr, children=tuple(map(self.visit, expr.children)))

    def map_sub_array(self, expr: SubArray) -> Expr:
        return SubArray(tuple(map(self.visit, expr.extents)), self.visit(expr.child))

    def map_checked(self, expr: Checked) -> Expr:
        return Checked(self.visit(expr.child), self.visit(expr.fails), expr.fault)

    def map_in_bounds(self, expr: InBounds) -> Expr:
        return replace(expr, child=self.visit(expr.child), extent=self.visit(expr.extent))

    map_neutral = map_anything = map_literal
    map_negative = map_type_cast = map_datum = map_widened = map_minus
    map_marker = map_invocation = map_code = map_vector = map_values


_LEAVES = (int, p.Variable, Literal)


def map_children(node: Expr, visit: Callable[[Expr], Expr]) -> Expr:
    """Return the node with `visit` applied to each child.

    An unchanged Subscript, Sum or Product is returned as the same object, which keeps its cached traversals.
    """
    if isinstance(node, _LEAVES):
        return node
    # Most nodes are of these three kinds, for which a mapper's dispatch would be most of the time.
    if not isinstance(node, (p.Subscript, p.Sum, p.Product)):
        return cast("Expr", Rewriter(visit)(node))
    old = node.index if isinstance(node, p.Subscript) else node.children
    new = tuple([visit(child) for child in old])
    if all(map(operator.is_, old, new)):
        return node
    return p.Subscript(node.aggregate, new) if isinstance(node, p.Subscript) else type(node)(new)


def rewrite(expr: Expr, replacement: Callable[[Expr], Expr | None]) -> Expr:
    """Replace nodes from the top down. Where `replacement` returns None, keep the node and rewrite its children."""

    def visit(node: Expr) -> Expr:
        new = replacement(node)
        return map_children(node, visit) if new is None else new

    return visit(expr)


def rewrite_accesses(expr: Expr, edit: Callable[[str, tuple[Expr, ...]], Expr]) -> Expr:
    """Replace each variable and array element, from the bottom up, by `edit(name, index)`.

    An element keeps its tags if it is replaced by an element of the same array.
    """

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        if not is_access(node):
            return node
        edited = edit(*parts(node))
        if isinstance(node, p.Subscript) and isinstance(edited, p.Subscript) and tags_of(node):
            is_same_array = edited.aggregate.name == node.aggregate.name
            return p.Subscript(node.aggregate, edited.index) if is_same_array else edited
        return edited

    return visit(expr)


def children_of(node: Expr) -> Sequence[Expr]:
    if isinstance(node, p.Subscript):
        return node.index
    if isinstance(node, (p.Sum, p.Product)):
        return node.children
    children: list[Expr] = []

    def collect(child: Expr) -> Expr:
        children.append(child)
        return child

    map_children(node, collect)
    return children


def _cache_of(expr: Expr) -> dict[str, Any]:
    """Return the dict in which a node caches results. Ints and the parser's tuples have none, and get an empty one."""
    return getattr(expr, "__dict__", {})


def _descendants(expr: Expr) -> tuple[Expr, ...]:
    """Return the nodes below `expr` in preorder. The result is cached on the node, since many passes ask for it."""
    cache = _cache_of(expr)
    descendants: tuple[Expr, ...] | None = cache.get("_descendants")
    if descendants is None:
        nodes, pending = [], list(reversed(children_of(expr)))
        while pending:
            node = pending.pop()
            nodes.append(node)
            if not isinstance(node, _LEAVES):
                pending += reversed(children_of(node))
        descendants = cache["_descendants"] = tuple(nodes)
    return descendants


def walk(expr: Expr) -> Iterator[Expr]:
    """Iterate over an expression's nodes in preorder."""
    return iter((expr,) if isinstance(expr, _LEAVES) else (expr, *_descendants(expr)))


def has_any(expr: Expr, kinds: type | tuple[type, ...]) -> bool:
    """Return whether an expression contains a node of one of these classes."""
    return any(map(issubclass, set(map(type, walk(expr))), repeat(kinds)))


def variables(*exprs: Expr) -> set[str]:
    """Return the names that occur without an index: loops, parameters and scalars."""
    return {node.name for expr in exprs for node in walk(expr) if isinstance(node, p.Variable)}


def _names(expr: Expr) -> Collection[str]:
    """Return the names of the variables and arrays in one expression. The result is cached on the node."""
    if isinstance(expr, p.Variable):
        return (expr.name,)
    cache = _cache_of(expr)
    names: frozenset[str] | None = cache.get("_names")
    if names is None:
        nodes = [node.aggregate if type(node) is p.Subscript else node for node in walk(expr)]
        names = cache["_names"] = frozenset([node.name for node in nodes if isinstance(node, p.Variable)])
    return names


def mentioned(*exprs: Expr) -> set[str]:
    """Return the names of all variables and arrays in the expressions."""
    return set().union(*map(_names, exprs))


def reductions_in(expr: Expr) -> list[Reduction]:
    """Return the reductions of an expression, each in front of those inside it."""
    return [node for node in walk(expr) if isinstance(node, Reduction)]


def reduced_loops(expr: Expr) -> set[str]:
    """Return the loops of all the reductions in an expression."""
    return {loop for node in reductions_in(expr) for loop in node.loops}


def data_in(*exprs: Expr) -> list[Datum]:
    """Return the distinct `Datum` nodes, in the order of their first occurrence."""
    return list(dict.fromkeys(node for expr in exprs for node in walk(expr) if isinstance(node, Datum)))


def bounded_names(bound: Expr) -> set[str]:
    """Return the variables that a data bound has outside its data: `j`, for `j < ends[i]`."""
    return variables(rewrite(bound, lambda node: 0 if isinstance(node, Datum) else None))


def through_last_bound(conditions: Sequence[Expr]) -> tuple[Expr, ...]:
    """Return the conditions up to and including the last data bound.

    A loop's extent depends on all of these, since the earlier ones guard the reads in the later ones.
    """
    count = max((position + 1 for position, condition in enumerate(conditions) if data_in(condition)), default=0)
    return tuple(conditions[:count])


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Replace variables by expressions. To replace them in the domains of reductions too, use `ir.reindex`."""
    if not values:
        return expr
    return rewrite(expr, lambda node: values.get(node.name) if isinstance(node, p.Variable) else None)


def as_index(expr: Expr) -> Expr:
    """Give an integer constant the index type, so that it can replace a loop or a size without a change of type."""
    return TypeCast(INDEX, expr) if isinstance(expr, int) else expr


def expand_rules(expr: Expr) -> Expr:
    """Replace each use of a substitution rule by its body, with the arguments substituted."""

    def expand(node: Expr) -> Expr | None:
        if not isinstance(node, RuleUse):
            return None
        arguments = (as_index(expand_rules(argument)) for argument in node.arguments)
        return substitute(expand_rules(node.body), dict(zip(node.formals, arguments, strict=True)))

    return rewrite(expr, expand) if has_any(expr, RuleUse) else expr


# The node class that combines the terms of each built-in reduction.
OPERATORS: dict[str, type[NaryOperation]] = {
    "sum": p.Sum,
    "product": p.Product,
    "min": p.Min,
    "max": p.Max,
    "any": p.BitwiseOr,
    "all": p.BitwiseAnd,
}
