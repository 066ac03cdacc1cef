"""The part of lowering that turns expressions into values: literals, variables, sections and intrinsic functions."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.fortran.arguments import Arguments
from kernelgen.frontend.fortran.arithmetic import require
from kernelgen.frontend.fortran.effects import base_of
from kernelgen.frontend.fortran.elementals import ELEMENTALS, complex_of
from kernelgen.frontend.fortran.folding import folded
from kernelgen.frontend.fortran.scopes import Generic, Missing, Scope, Symbol
from kernelgen.frontend.fortran.syntax import (
    SELECTOR,
    Apply,
    Category,
    Constructor,
    Expression,
    ImpliedDo,
    Name,
    Number,
    Opaque,
    Operation,
    OutsideSubset,
    Triplet,
    TypeSpec,
)
from kernelgen.frontend.fortran.transformationals import TRANSFORMATIONALS, listed
from kernelgen.frontend.fortran.values import (
    INTEGER,
    LOGICAL,
    LONG,
    Cell,
    Index,
    Storage,
    Type,
    Value,
    View,
    in_element_order,
    literal,
    scalar,
)
from kernelgen.frontend.fortran.variables import Frame
from kernelgen.ir.expr import Expr, mentioned, rewrite, walk
from kernelgen.ir.linear import FALSE, TRUE, add, compare, difference, multiply, simplify

_LONGEST_CONSTRUCTOR, _LONGEST_VARIABLE_CONSTRUCTOR = 100_000, 64
# For each kind, its decimal precision and exponent range.
_REAL_KINDS = {4: (6, 37), 8: (15, 307), 10: (18, 4931), 16: (33, 4931)}
_INTEGER_KINDS = {1: 2, 2: 4, 4: 9, 8: 18, 16: 38}
_OF_A_TYPE: dict[str, Callable[[Type], object]] = {
    "huge": lambda t: (np.finfo if t.is_floating else np.iinfo)(t.stored.dtype).max,
    "tiny": lambda t: np.finfo(t.stored.dtype).tiny,
    "epsilon": lambda t: np.finfo(t.stored.dtype).eps,
}
_COUNTS_OF_A_TYPE: dict[str, Callable[[Type], int]] = {
    "kind": lambda t: t.kind,
    "bit_size": lambda t: 8 * t.kind,
    "precision": lambda t: {4: 6, 8: 15}.get(t.kind, 0),
    "radix": lambda _: 2,
    "range": lambda t: _REAL_KINDS[t.kind][1] if t.is_floating else _INTEGER_KINDS[t.kind],
    "minexponent": lambda t: {4: -125, 8: -1021}.get(t.kind, 0),
    "maxexponent": lambda t: {4: 128, 8: 1024}.get(t.kind, 0),
    "digits": lambda t: {4: 24, 8: 53}[t.kind] if t.is_floating else 8 * t.kind - 1,
}
# No module is expected to give these another meaning for numbers, so they are used even where one was not found.
_UNIVERSAL = {
    "abs", "min", "max", "sqrt", "exp", "log", "sin", "cos", "real", "dble", "int", "mod", "sign", "kind",
    "selected_real_kind", "selected_int_kind",
}  # fmt: skip


def _arguments(call: Apply, keywords: Sequence[str], least: int) -> list[Expression | None]:
    """Return an intrinsic's arguments in the order of its `keywords`, with None for those that are left out."""
    names = [given or keyword for given, keyword in zip(call.keywords, keywords, strict=False)]
    if len(set(names)) < len(call.arguments) or not set(keywords[:least]) <= set(names) <= set(keywords):
        raise OutsideSubset(f"{call.name} is not supported with these arguments")
    given = dict(zip(names, call.arguments, strict=True))
    return [given.get(keyword) for keyword in keywords[: max(map(keywords.index, names), default=-1) + 1]]


class Expressions(Arguments):
    # The values of the `select case` constructs around the present statement.
    selectors: tuple[Value, ...] = ()

    @abc.abstractmethod
    def function_result(self, call: Apply, routines: Sequence[Scope]) -> Value | None:
        """Inline the one of some functions that a call fits, if there is one."""

    def value(self, expression: Expression) -> Value:
        match expression:
            case Number():
                return self._number(expression)
            case Name(name) if name == SELECTOR:
                return self.selectors[-1]
            case Operation("()", (operand,)):
                return self.value(operand)
            case Operation("(,)", operands):
                x, y = map(self.value, operands)
                kind = max(part.type.kind if part.type.is_floating else 4 for part in (x, y))
                return complex_of(self.arithmetic, x, y, scalar(INTEGER, kind))
            case Operation(operator, operands):
                function = functools.partial(self.arithmetic.operation, operator)
                return self.arithmetic.elementwise(function, *map(self.value, operands))
            case Constructor():
                return self._constructor(expression)
            case Apply() if not base_of(expression, self.scope):
                return self._function(expression)
            case Name() | Apply():
                return self.loaded(self.designated(expression))
        raise OutsideSubset(
            expression.reason if isinstance(expression, Opaque) else "a range stands where a value is needed"
        )

    def _number(self, number: Number) -> Value:
        type_ = Type(number.category, self.kind(number.kind))
        if number.category is Category.LOGICAL:
            return scalar(type_, TRUE if "true" in number.text else FALSE)
        if number.category is Category.REAL:
            return scalar(type_, literal(float(number.text.replace("d", "e")), type_))
        if len(number.text) > 20 or abs(int(number.text)) > np.iinfo(type_.stored.dtype).max + 1:
            raise OutsideSubset(f"{number.text[:30]} is too large for its kind")
        return scalar(type_, int(number.text))

    # Variables.

    def loaded(self, storage: Storage | Value) -> Value:
        if not isinstance(storage, View):
            return self.read(storage) if isinstance(storage, Cell) else storage
        view = storage
        return Value(view.type, lambda index: self._chosen(view.load(index)), view.known_shape())

    def _chosen(self, load: Expr) -> Expr:
        """Turn `a[j - 1 if test else j]` into a choice between two elements, each with an affine index."""
        picks = (
            n
            for n in walk(load)
            if isinstance(n, p.If) and self.writer.is_index(n, True) and not self.writer.is_index(n)
        )
        pick = next(picks, None)
        if pick is None:
            return load

        def taking(holds: bool) -> Expr:
            def visit(node: Expr) -> Expr | None:
                if isinstance(node, p.If) and node.condition == pick.condition:
                    return rewrite(node.then if holds else node.else_, visit)
                return None

            def tidy(node: Expr) -> Expr | None:
                return (
                    p.Subscript(node.aggregate, tuple(map(simplify, node.index)))
                    if isinstance(node, p.Subscript)
                    else None
                )

            return self._chosen(rewrite(rewrite(load, visit), tidy))

        return p.If(pick.condition, taking(True), taking(False))

    def designated(self, expression: Name | Apply, is_kept: bool = False) -> Storage | Value:
        """Return the variable, section or element that an expression names.

        With `is_kept`, it stays the same one whatever is assigned later.
        """
        storage = self.storage(self.symbol(expression.name))
        if isinstance(expression, Name):
            return storage
        if not isinstance(storage, View) or len(storage.shape) != len(expression.arguments) or any(expression.keywords):
            raise OutsideSubset(
                f"{expression.name} is given {len(expression.arguments)} subscripts, which is not its rank"
            )
        return self._section(storage, expression.arguments, is_kept)

    def _range(self, whole: View, axis: int, triplet: Triplet) -> tuple[Callable[[Expr], Expr], Expr, bool]:
        """Return the map from a section's index to the array's, the section's extent, and whether its step is 1."""
        lower, extent = whole.lower[axis], whole.shape[axis]
        first = 0 if triplet.first is None else difference(self.index(triplet.first, None), lower)
        if triplet.last is not None:
            last = difference(self.index(triplet.last, None), lower)
        else:
            last = add(whole.known_shape()[axis] if extent is None else extent, -1)
        step = 1 if triplet.step is None else self.index(triplet.step, None)
        return lambda k: add(first, multiply(step, k)), self.trip_count(first, last, step), step == 1

    def trip_count(self, first: Expr, last: Expr, step: Expr) -> Expr:
        """Return how many values a range has. For an empty one, that may be below 0."""
        span = add(difference(last, first), step)
        if step == 0:
            raise OutsideSubset("a step is 0")
        if isinstance(step, int):
            count = simplify(p.FloorDiv(multiply(step // abs(step), span), abs(step)))
            return self.affine(self.writer.linear(count))
        return self.writer.linear(self.arithmetic.quotient(scalar(LONG, span), scalar(LONG, step)).expr, None)

    def _section(self, whole: View, subscripts: Sequence[Expression], is_kept: bool) -> View:
        is_element = not any(isinstance(each, Triplet) for each in subscripts)
        # For each of the array's axes, the fixed index, or else the map from the section's index.
        fixed, maps = dict[int, Expr](), list[Callable[[Expr], Expr]]()
        shape, axes = list[Expr | None](), list[int | None]()
        for axis, subscript in enumerate(subscripts):
            if isinstance(subscript, Triplet):
                mapping, extent, is_dense = self._range(whole, axis, subscript)
            elif (value := self.value(subscript)).shape:
                require(value, "a vector subscript", Category.INTEGER)
                mapping = functools.partial(self._picked, value, whole.lower[axis])
                extent, is_dense = value.shape[0], False
            else:
                require(value, "a subscript", Category.INTEGER)
                changing = None if is_kept or not is_element else frozenset[str]()
                fixed[axis] = difference(self.writer.linear(value.expr, changing), whole.lower[axis])
                continue
            maps.append(mapping)
            shape.append(extent)
            axes.append(whole.axes[axis] if is_dense else None)

        def position(index: Index) -> Index:
            swept = (mapping(k) for mapping, k in zip(maps, index, strict=True))
            return whole.position(
                tuple(fixed[axis] if axis in fixed else next(swept) for axis in range(len(subscripts)))
            )

        return replace(whole, shape=tuple(shape), lower=(1,) * len(shape), position=position, axes=tuple(axes))

    def _picked(self, vector: Value, lower: Expr, k: Expr) -> Expr:
        return difference(self.writer.linear(vector.at((k,))), lower)

    # Array constructors.

    def _elements(self, items: Sequence[Expression]) -> Iterator[Value]:
        for item in items:
            if isinstance(item, ImpliedDo):
                yield from self._implied_elements(item)
                continue
            value = self.value(item)
            if mentioned(*value.shape):
                raise OutsideSubset("an array constructor holds an array whose size is not constant")
            extents = [max(0, int(folded(extent))) for extent in value.shape]
            yield from map(value.element, in_element_order(extents))

    def _with_counter(self, name: str, value: Expr, compute: Callable[[], list[Value]]) -> list[Value]:
        """Evaluate something with the variable of an implied do, which is local to that."""
        scope = self.scope.nested()
        self.frames[scope] = Frame({scope.declare(name): scalar(INTEGER, value)})
        try:
            with self.in_scope(scope):
                return compute()
        finally:
            del self.frames[scope]

    def _implied_elements(self, loop: ImpliedDo) -> Iterator[Value]:
        bounds = (loop.range.first, loop.range.last, loop.range.step)
        limits = [1 if each is None else self.index(each) for each in bounds]
        if mentioned(*limits):
            raise OutsideSubset("an implied do of varying length must be alone in its constructor, with one scalar")
        first, last, step = (int(folded(each)) for each in limits)
        if not abs(step) > 0 or (last - first) // step > _LONGEST_CONSTRUCTOR:
            raise OutsideSubset("an implied do is too long")
        for counter in range(first, last + step // abs(step), step):
            yield from self._with_counter(loop.name, counter, lambda: list(self._elements(loop.items)))

    def _generated(self, loop: ImpliedDo, declared: TypeSpec | None) -> Value | None:
        """Return `[(x, i = a, b)]` as a function of the index, if `x` is one scalar and the length is not constant."""
        bounds, scope = (loop.range.first, loop.range.last, loop.range.step), self.scope
        first, last, step = (1 if each is None else self.index(each, None) for each in bounds)
        if loop.items[1:] or isinstance(loop.items[0], ImpliedDo) or not mentioned(first, last, step):
            return None

        def item(counter: Expr) -> Value:
            with self.in_scope(scope):
                return self._with_counter(loop.name, counter, lambda: [self.value(loop.items[0])])[0]

        with self.dry_run():
            sample = item(first)
        if sample.shape:
            return None
        type_ = self.resolved_type(declared) if declared else sample.type

        def at(index: Index) -> Expr:
            return self.arithmetic.convert(item(add(first, multiply(step, index[0]))), type_).expr

        return Value(type_, at, (self.trip_count(first, last, step),))

    def _constructor(self, constructor: Constructor) -> Value:
        match constructor.items:
            case (ImpliedDo() as loop,) if generated := self._generated(loop, constructor.type):
                return generated
        elements = []
        for element in self._elements(constructor.items):
            elements.append(element)
            if len(elements) > _LONGEST_CONSTRUCTOR:
                raise OutsideSubset("an array constructor is too long")
        if not (elements or constructor.type):
            raise OutsideSubset("an array constructor is empty")
        type_ = self.resolved_type(constructor.type) if constructor.type else elements[0].type
        exprs = [self.arithmetic.convert(each, type_).expr for each in elements]
        if exprs and not mentioned(*exprs):
            return self.loaded(self.table("constants", type_, np.array(list(map(folded, exprs)))))
        if len(exprs) > _LONGEST_VARIABLE_CONSTRUCTOR:
            raise OutsideSubset(f"an array constructor has more than {_LONGEST_VARIABLE_CONSTRUCTOR} variable elements")
        return listed(type_, [self.arithmetic.held(scalar(type_, each)).expr for each in exprs])

    # Functions.

    def _function(self, call: Apply) -> Value:
        name, found = call.name, self.scope.lookup(call.name)
        is_intrinsic = name in ELEMENTALS or name in TRANSFORMATIONALS or name in self._inquiries
        is_declared = isinstance(found, (Scope, Generic)) or (
            isinstance(found, Symbol) and found.has("external", "dummy")
        )
        routines = self.scope.procedures(name) if is_declared or not is_intrinsic else []
        if result := self.function_result(call, routines) if routines else None:
            return result
        if isinstance(found, Missing) and (found.is_certain or name not in _UNIVERSAL):
            raise found.error(name)
        if not is_intrinsic or (
            is_declared and not (isinstance(found, Generic) and len(routines) >= len(found.specifics))
        ):
            raise OutsideSubset(
                f"it calls {name}, which is neither a supported intrinsic nor a function whose source is known"
            )
        if name in self._inquiries:
            return self._inquiries[name](call)
        if name in TRANSFORMATIONALS:
            function, keywords, least = TRANSFORMATIONALS[name]
            values = [each and self.value(each) for each in _arguments(call, keywords.split(), least)]
            return function(self.arithmetic, *values)
        return self._elemental(call)

    def _elemental(self, call: Apply) -> Value:
        entry = ELEMENTALS[call.name]
        values = [each and self.value(each) for each in _arguments(call, entry.keywords, entry.least)]
        given = [each for each in values if each]
        require(given[0], call.name, *entry.categories)

        def function(*operands: Value) -> Value:
            rest = iter(operands)
            return entry.function(self.arithmetic, *(each and next(rest) for each in values))

        return self.arithmetic.elementwise(function, *given)

    @functools.cached_property
    def _inquiries(self) -> dict[str, Callable[[Apply], Value]]:
        """The functions that do not need their arguments' values."""
        return {
            **dict.fromkeys((*_OF_A_TYPE, *_COUNTS_OF_A_TYPE), self._of_a_type),
            **dict.fromkeys(("size", "lbound", "ubound", "shape"), self._of_a_shape),
            **dict.fromkeys(("selected_real_kind", "selected_int_kind"), self._selected_kind),
            "present": self._present,
        }

    def _of_a_type(self, call: Apply) -> Value:
        (argument,) = _arguments(call, ["i" if call.name == "bit_size" else "x"], 1)
        assert argument
        symbol = base_of(argument, self.scope)
        with self.dry_run():
            type_ = self.type_of(symbol) if symbol and not symbol.selector else self.value(argument).type
        if call.name in _COUNTS_OF_A_TYPE:
            return scalar(INTEGER, _COUNTS_OF_A_TYPE[call.name](type_))
        require(scalar(type_, 0), call.name, Category.REAL, *[Category.INTEGER] * (call.name == "huge"))
        return scalar(type_, literal(_OF_A_TYPE[call.name](type_), type_))

    def _of_a_shape(self, call: Apply) -> Value:
        keywords = ["source", "kind"] if call.name == "shape" else ["array", "dim", "kind"]
        given = dict(zip(keywords, _arguments(call, keywords, 1), strict=False))
        array, dim, kind = given[keywords[0]], given.get("dim"), given.get("kind")
        assert array
        type_ = Type(Category.INTEGER, self.kind(kind))
        whole = self.designated(array) if isinstance(array, Name) else self.value(array)
        if isinstance(whole, Cell) or not whole.shape:
            raise OutsideSubset(f"{call.name} is given a scalar")

        def answer(axis: int) -> Expr:
            if not 0 <= axis < len(whole.shape):
                raise OutsideSubset(f"an array of rank {len(whole.shape)} has no dimension {axis + 1}")
            first, extent = whole.lower[axis] if isinstance(whole, View) else 1, whole.shape[axis]
            if extent is None and call.name != "lbound":
                raise OutsideSubset("it asks for the last extent of an assumed-size array")
            if extent is None or call.name in ("size", "shape"):
                return first if extent is None else self.writer.at_least_zero(extent)
            # An empty axis has the bounds 1 and 0.
            is_empty = FALSE if self.writer.knows(extent, ">", 0) else compare(extent, "<=", 0)
            if first == 1:
                return 1 if call.name == "lbound" else self.writer.at_least_zero(extent)
            return simplify(
                p.If(is_empty, 1, first) if call.name == "lbound" else p.If(is_empty, 0, add(first, extent, -1))
            )

        if dim:
            return scalar(type_, answer(int(folded(self.index(dim))) - 1))
        answers = [answer(axis) for axis in range(len(whole.shape))]
        return scalar(type_, multiply(*answers)) if call.name == "size" else listed(type_, answers)

    def _selected_kind(self, call: Apply) -> Value:
        is_real = call.name == "selected_real_kind"
        arguments = _arguments(call, ["p", "r"] if is_real else ["r"], 0)
        first, second = (*(int(folded(self.index(each))) if each else 0 for each in arguments), 0, 0)[:2]
        if is_real:
            fitting = (kind for kind, (digits, span) in _REAL_KINDS.items() if first <= digits and second <= span)
        else:
            fitting = (kind for kind, span in _INTEGER_KINDS.items() if first <= span)
        return scalar(INTEGER, next(fitting, -1))

    def _present(self, call: Apply) -> Value:
        (argument,) = _arguments(call, ["a"], 1)
        symbol = self.symbol(argument.name) if isinstance(argument, Name) else None
        if symbol is None or not symbol.has("optional"):
            raise OutsideSubset("present is given something that is no optional argument")
        return scalar(LOGICAL, TRUE if self.is_present(symbol) else FALSE)
