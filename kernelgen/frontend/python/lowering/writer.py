"""The writer, through which all lowering emits instructions and declares variables."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.boxes import Unbounded, window
from kernelgen.errors import Place
from kernelgen.frontend.python.graph import FunctionOptions, Unsupported, refusal, spelling
from kernelgen.frontend.python.intervals import SIGNED
from kernelgen.frontend.python.kinds import INT64, UINT64
from kernelgen.frontend.python.lowering.exits import FIRST_CAPACITY, Exits, TooSmall
from kernelgen.frontend.python.lowering.layouts import Layout, as_order, with_all_axes
from kernelgen.frontend.python.lowering.pending import LoopScope, LoweredVariable, PendingInstruction, Site
from kernelgen.frontend.python.lowering.results import ResultWriter
from kernelgen.frontend.python.lowering.sizes import Sizes
from kernelgen.frontend.python.lowering.values import ArrayValue, Number, Value, axes, map_parts, names_in
from kernelgen.frontend.python.naming import UNNAMED
from kernelgen.ir.affine import between, region_of
from kernelgen.ir.expr import Datum, Expr, Literal, Neutral, TypeCast, access, constant, parts, variables
from kernelgen.ir.linear import TRUE, add, simplify
from kernelgen.ir.numtype import PYTHON_TYPES, NumType
from kernelgen.polyhedra.region import Region
from kernelgen.support.names import NameKeeper

FROZEN = (
    "the real or imaginary part of an array, and a reshaped array with gaps, cannot be written, "
    "nor can their originals while they are in use. Call copy() on them first."
)


@dataclass(frozen=True)
class LoweringSettings:
    """The options that decide how a function is lowered."""

    # None gives threads to prange loops, True to operations on whole arrays too, and False to nothing.
    parallel: bool | None = None
    boundscheck: bool = True
    checks_arithmetic: bool = True
    # Whether the sums of an outermost loop may be regrouped, as those of a prange are.
    regroups: bool = False
    # Whether a step that is a parameter may be taken for a constant.
    pins_steps: bool = True
    # Whether what holds of the sizes of the call at hand may become an assumption.
    assumes_sizes: bool = True
    # Whether it is for an emitted file, whose callers get no warnings and one type for each result.
    is_emitted: bool = False
    # Whether a mixed number always goes back in its own type, since the caller computes on with it.
    keeps_result_types: bool = False
    # Whether errors in loops are only flagged, so that the loops keep threads and vectors; see `Exits`.
    defers_errors: bool = False
    # Whether that also goes for the `raise` and `assert` statements of loops that could be parallel without them.
    defers_raises: bool = False
    # "C" or "F" for an emitted function, whose results have one order. None leaves each in NumPy's.
    result_order: str | None = None
    # The `prange` loops that are lowered as `range`, since they may race.
    ordered_pranges: frozenset[Place] = frozenset()
    # The extents and integers among the inputs that are taken for constants, by the names of their parameters.
    pinned_sizes: frozenset[str] = frozenset()
    # Whether each operation on floats gets an instruction of its own, at its own line, for `check_finite`.
    is_eager: bool = False


class NestKind(enum.StrEnum):
    """What a loop nest came from. The values are the words that `annotate` prints."""

    FOR = "for"
    WHILE = "while"
    PRANGE = "prange"
    ARRAY = "array"
    REDUCTION = "reduction"


@dataclass
class Nest:
    """The kernel's loops for one `for` or `while` statement, or for one operation on arrays."""

    loops: tuple[str, ...]
    place: Place
    kind: NestKind
    # Whether it is a prange or array nest inside a parallel loop, which has taken the threads.
    is_inner: bool = False
    # Whether it is a reduction whose terms must be combined from left to right.
    is_ordered: bool = False
    # Remarks for `explain` and `annotate`.
    notes: list[str] = field(default_factory=list)

    @property
    def is_outer_prange(self) -> bool:
        return self.kind is NestKind.PRANGE and not self.is_inner

    @property
    def is_outer_array(self) -> bool:
        return self.kind is NestKind.ARRAY and not self.is_inner

    @property
    def is_unordered_reduction(self) -> bool:
        return self.kind is NestKind.REDUCTION and not self.is_ordered


class Writer:
    """The kernel under construction, and the point in it at which the next instruction is emitted.

    Values are lazy: an expression is not assigned to a variable until it must be. So before a buffer is written,
    the live values that read it are evaluated.

    A `stem` is what a new variable or loop is named after.
    """

    # The source position of what is being lowered.
    place: Place

    def __init__(self, settings: LoweringSettings, checks_all_indices: bool = False) -> None:
        self.settings = settings
        self._parallel_as_given = settings.parallel
        self.fresh = NameKeeper()
        self.sizes = Sizes(self.fresh, settings.assumes_sizes)
        self.exits = Exits(self)
        self.results = ResultWriter(self)

        self.instructions: list[PendingInstruction] = []
        # All arrays and scalar variables, but for the scalar arguments.
        self.buffers: dict[str, LoweredVariable] = {}
        self.scalar_arguments: dict[str, NumType] = {}
        self.nests: list[Nest] = []
        # What becomes the kernel's attributes of these names.
        self.loop_variables: dict[str, tuple[str, Expr]] = {}
        self.variable_names: dict[str, str] = {}
        # The loops whose trip count depends on data, each with its stop.
        self.open_loops: dict[str, Expr] = {}
        # Upper bounds of the extents that depend on data.
        self.extent_limits: dict[Expr, Expr] = {}
        # The parameters that say how much room the arrays get whose extents have no such bound.
        self.capacities: list[str] = []
        # Whether indices are checked even without `boundscheck`, and whether one from data has gone unchecked.
        self.checks_all_indices = checks_all_indices
        self.trusts_an_index = False
        # Whether an array would have another dtype on some path, in a way that could show.
        self.has_varying_dtype = False

        self.scope = LoopScope((), Region.everything())
        # The predicates that nothing has been raised or returned yet. Each new instruction gets them.
        self.running: tuple[Expr, ...] = ()
        # The loops of the prange statement around this point that has the threads.
        self.parallel_loops: tuple[str, ...] = ()
        # The live values, by their names in the graph.
        self.env: dict[str, Value] = {}
        # What is being lowered, the stem for its result, and the operands of which it is the last use.
        self.site: Site | None = None
        self.stem = ""
        self.dying_operands: tuple[Value, ...] = ()
        # For each loop around this point: the buffers that a site alternates between, as its arrays are carried.
        self.pools: list[dict[Site, list[str]]] = []

    # The current point

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Move to a source position, and report what is `Unsupported` inside the block as an error there."""
        self.place = place
        try:
            yield
        except Unsupported as reason:
            raise refusal(reason, place) from None

    def use_options(self, options: FunctionOptions | None) -> None:
        """Lower what follows under the options of the function in which it was written."""
        if options:
            self.settings = replace(
                self.settings,
                parallel=self._parallel_as_given if options.allows_threads else False,
                boundscheck=options.boundscheck,
                checks_arithmetic=options.checks_arithmetic,
                regroups=options.fastmath,
            )

    def holds(self, left: Expr, relation: str, right: Expr) -> bool:
        """Return whether a comparison holds in the whole current scope. This may add an assumption on the sizes."""
        return self.sizes.holds(p.Comparison(left, relation, right), self.scope.domain)

    def restricted(self, scope: LoopScope, condition: Expr) -> LoopScope:
        """Return the part of a scope in which a condition holds."""
        if condition == TRUE:
            return scope
        if self.sizes.is_affine(condition):
            return replace(scope, domain=(scope.domain & region_of(condition)).simplified())
        return replace(scope, predicates=(*scope.predicates, condition))

    @contextmanager
    def within(self, scope: LoopScope) -> Iterator[None]:
        """Emit the block's instructions in another scope."""
        outer, self.scope = self.scope, scope
        yield
        self.scope = outer

    def where(self, condition: Expr) -> AbstractContextManager[None]:
        """Emit the block's instructions under a condition."""
        return self.within(self.restricted(self.scope, condition))

    # Loops

    def loop_names(self, stem: str, count: int) -> tuple[str, ...]:
        return tuple(self.fresh(f"{stem}_{'ijklmn'[k % 6]}") for k in range(count))

    def declare_loop(self, name: str, first: Expr, length: Expr) -> tuple[Region, tuple[Expr, ...]]:
        """Declare a loop. Return the set of its values, and its upper bound as a predicate if that is not affine."""
        self.sizes.integers.add(name)
        stop = add(first, length)
        if self.sizes.is_affine(length):
            return between(first, name, stop), ()
        self.open_loops[name] = stop
        bound = p.Comparison(p.Variable(name), "<", Datum(self.variable_for(Number(stop), "count")))
        return region_of(p.Comparison(first, "<=", p.Variable(name))), (bound,)

    def loop_scope(self, names: Sequence[str], lengths: Sequence[Expr], first: Expr = 0) -> LoopScope:
        """Declare a nest of loops inside the current scope, and return the scope of its body."""
        scope = self.scope
        for name, length in zip(names, lengths, strict=True):
            domain, bounds = self.declare_loop(name, first, length)
            scope = LoopScope((*scope.loops, name), scope.domain & domain, (*scope.predicates, *bounds))
        return scope

    @contextmanager
    def _element_loops(self, shape: Sequence[Expr], stem: str, layout: Layout) -> Iterator[tuple[Expr, ...]]:
        """Enter independent loops over the elements of an array, nested as `layout` says. Yield the index."""
        names = self.loop_names(stem, len(shape))
        nesting = with_all_axes(layout, len(shape))
        loops = tuple(names[k] for k in nesting)
        if names:
            self.nests.append(Nest(loops, self.place, NestKind.ARRAY, is_inner=bool(self.parallel_loops)))
        with self.within(self.loop_scope(loops, [shape[k] for k in nesting])):
            yield tuple(map(p.Variable, names))

    # Instructions and scalars

    def emit(
        self, assignee: Expr, expression: Expr, *, accumulates: str | None = None, is_atomic: bool = False
    ) -> PendingInstruction:
        """Append an assignment in the current scope. Unlike `write`, this pays no heed to lazy values."""
        scope = replace(self.scope, predicates=(*self.running, *self.scope.predicates))
        instruction = PendingInstruction(assignee, expression, scope, self.place, accumulates, is_atomic)
        self.instructions.append(instruction)
        return instruction

    def move_last_to(self, position: int) -> None:
        """Move the instruction that was emitted last to an earlier position."""
        self.instructions.insert(position, self.instructions.pop())

    def start_accumulator(self, position: int, accumulator: Expr, operation: str) -> None:
        """Insert the instruction that sets an accumulator to the neutral element of its operation."""
        self.instructions.insert(position, PendingInstruction(accumulator, Neutral(operation), self.scope, self.place))

    def new_variable(
        self,
        stem: str,
        number_type: NumType,
        *,
        loops: tuple[str, ...] | None = None,
        is_mutable: bool = False,
        is_accumulator: bool = False,
        definition: Expr | None = None,
    ) -> p.Variable:
        """Declare a scalar. It is private to the iterations of `loops`, which are those of the scope by default."""
        name = self.fresh(stem or "t")
        self.variable_names[name] = stem or UNNAMED
        self.buffers[name] = LoweredVariable(
            NumType(number_type.dtype),
            (),
            self.scope.loops if loops is None else loops,
            is_mutable=is_mutable,
            is_accumulator=is_accumulator,
            definition=definition,
        )
        return p.Variable(name)

    def cast(self, value: Number, target_type: NumType) -> Expr:
        """Return an expression for a number that has exactly the given dtype, whatever it is then combined with."""
        dtype = target_type.dtype
        if (known := value.known_real) is not None:
            if dtype == np.int64 and not -(2**63) <= known < 2**63:
                raise Unsupported(f"the integer {known} does not fit in 64 bits")
            for python_type, its_type in PYTHON_TYPES.items():
                if its_type.dtype == dtype:
                    return constant(python_type(known))
            return TypeCast(NumType(dtype), constant(float(known)) if dtype.kind == "f" else value.expr)
        # Index arithmetic is done in 64 bits, whatever the number's type.
        is_index = value.type.kind in "iu" and self.sizes.is_index(value.expr)
        present = np.int64 if is_index else value.type.dtype
        return value.expr if present == dtype else TypeCast(NumType(dtype), value.expr)

    def is_stable(self, expr: Expr) -> bool:
        """Return whether an expression is cheap, and no later instruction can change its value."""
        if isinstance(expr, p.Variable) and (buffer := self.buffers.get(expr.name)):
            return not buffer.is_mutable
        return isinstance(expr, (Literal, p.Variable)) or self.sizes.is_index(expr)

    def variable_for(self, value: Number, stem: str = "") -> p.Variable:
        """Return a variable that holds a number and is never assigned again."""
        if isinstance(value.expr, p.Variable) and value.expr.name in self.buffers and self.is_stable(value.expr):
            return value.expr
        variable = self.new_variable(stem, value.type, definition=value.expr)
        self.emit(variable, self.cast(value, value.type))
        return variable

    def evaluate(self, value: Number, stem: str = "") -> Number:
        """Return a number in a form that may be used repeatedly and later: in a variable, unless it is stable."""
        return value if self.is_stable(value.expr) else Number(self.variable_for(value, stem), value.type)

    def as_index(self, value: Number, stem: str = "index") -> Expr:
        """Return an integer as an expression in loops, sizes and stable int64 variables, which may be simplified."""
        if value.type.dtype == np.uint64 and value.bounds.high > SIGNED.high and not self.sizes.is_index(value.expr):
            # No axis is that long, and the bits of a greater value would count from the end.
            value = Number(p.Min((self.cast(value, UINT64), SIGNED.high)), UINT64)
        expr = self.evaluate(Number(self.cast(value, INT64)), stem).expr
        return self.sizes.linear(simplify(expr)) if self.sizes.is_index(expr) else expr

    def as_extent(self, expr: Expr, limit: Expr | None = None) -> Expr:
        """Return an expression as the extent of an array. `limit` is another extent that is at least as large."""
        expr = self.as_index(Number(simplify(expr)), "extent")
        if limit is not None and not self.sizes.is_affine(expr):
            self.extent_limits[expr] = self.extent_limits.get(limit, limit)
        return expr

    # Arrays

    def _new_capacity(self, extent: Expr) -> Expr:
        """Return a new parameter that bounds an extent. If it is too small, the call is made again with more."""
        name = self.fresh("capacity")
        self.capacities.append(name)
        capacity = self.sizes.parameter(name, FIRST_CAPACITY)
        needed = self.variable_for(Number(extent), "needed")
        # Threads cannot pass values to an exception.
        details = () if self.parallel_loops else (Number(needed),)
        self.exits.check(p.Comparison(needed, ">", capacity), TooSmall, name, *details)
        return capacity

    def _room_for(self, extent: Expr) -> Expr:
        """Return an upper bound of an extent in the parameters alone."""
        bound, parameters = self.extent_limits.get(extent, extent), self.sizes.values.keys()
        if not self.sizes.is_affine(bound):
            return self._new_capacity(extent)
        if variables(bound) <= parameters:
            return bound
        try:
            elements = window(self.scope.domain & between(0, "'element", bound), "'element", (), parameters)
        except Unbounded:
            return self._new_capacity(extent)
        return add(elements.base, elements.size)

    def _free_buffer(self, shape: tuple[Expr, ...], element_type: NumType, order: str | Layout) -> str | None:
        """Return a matching buffer that the current site allocated for an earlier iteration, and that is dead."""
        if self.site is None:
            return None
        pooled = [name for pool in self.pools for name in pool.get(self.site, ())]
        live = names_in((*self.env.values(), *self.dying_operands)) if pooled else set()
        for name in pooled:
            buffer = self.buffers[name]
            if name not in live and (buffer.type, buffer.order, buffer.requested_shape) == (element_type, order, shape):
                return name
        return None

    def allocate(self, shape: Sequence[Expr], element_type: NumType, stem: str = "", layout: Layout = ()) -> ArrayValue:
        """Return a new array whose elements are not set."""
        shape, element_type, order = tuple(shape), NumType(element_type.dtype), as_order(layout, len(shape))
        name = self._free_buffer(shape, element_type, order)
        if name is None:
            room = tuple(map(self._room_for, shape))
            name = self.fresh(stem or "array")
            self.buffers[name] = LoweredVariable(
                element_type,
                room,
                self.scope.loops,
                order=order,
                is_mutable=True,
                site=self.site,
                requested_shape=shape,
            )
        array = ArrayValue(access(name, axes(len(shape))), shape, element_type, is_view=True)
        return array.with_layout(with_all_axes(layout, len(shape)))

    def fill(self, target: ArrayValue, element: Callable[[tuple[Expr, ...]], Number], is_atomic: bool = False) -> None:
        """Emit loops that set each element of a view to `element(index)`."""
        # An argument with gaps is copied into C order for the call.
        layout = target.layout if self.buffers[target.buffer].order else ()
        with self._element_loops(target.shape, target.buffer, layout) as index:
            self.emit(target.at(index).expr, self.cast(element(index), target.type), is_atomic=is_atomic)

    def copy(self, array: ArrayValue, stem: str = "") -> ArrayValue:
        """Copy an array into a new buffer, and return the view of that."""
        copy = self.allocate(array.shape, array.type, stem, array.layout)
        self.fill(copy, array.at)
        return copy

    def materialise(self, array: ArrayValue, stem: str = "") -> ArrayValue:
        """Return an array as a view. A lazy one is computed into a new buffer."""
        if array.is_view:
            return array
        return replace(array, element=self.copy(array, stem).element, type=NumType(array.type.dtype), is_view=True)

    # Lazy values

    def evaluate_all(self, value: Value, stem: str = "") -> Value:
        """Evaluate each number and materialise each array in a value."""

        def evaluate_part(part: Value) -> Value:
            if isinstance(part, Number):
                return self.evaluate(part, stem)
            return self.materialise(part, stem) if isinstance(part, ArrayValue) else part

        return map_parts(value, evaluate_part)

    def before_writing(self, name: str) -> None:
        """Evaluate the live values that read a buffer which is about to be written."""

        def preserve(stem: str, part: Value) -> Value:
            if isinstance(part, ArrayValue) and name in part.frozen:
                raise Unsupported(FROZEN)
            reads_buffer = isinstance(part, (Number, ArrayValue)) and name in names_in(part)
            return self.evaluate_all(part, stem) if reads_buffer else part

        site = self.site
        for key, value in self.env.items():
            self.site = key
            self.env[key] = map_parts(value, functools.partial(preserve, spelling(key)))
        self.site = site

    def write(self, assignee: Expr, value: Number) -> None:
        """Assign to a variable that live values may read."""
        name = parts(assignee)[0]
        self.before_writing(name)
        self.emit(assignee, self.cast(value, self.buffers[name].type))
