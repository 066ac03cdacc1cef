"""Random Python functions. Under `kg.jit` each must do what it does in CPython.

Run this file with a range of seeds, and optionally a target and the word "automatic", for a longer search:

    python test/harness/random_functions.py 0 2000 opencl

`source(seed)` is a module that defines `f`, and `arguments(seed, f)` is what `f` is called with. One more call
has narrow dtypes, or an integer near 2^63. That may raise OverflowError, but only if CPython met one past 64 bits.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import itertools
import random
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import kernelgen as kg
from kernelgen.dispatch.kernels import KernelVersions

# Each array parameter's kind of element and its sizes.
ARRAYS = {
    "a": ("int", ("n",)),
    "b": ("int", ("n",)),
    "p": ("int", ("n", "n")),
    "u": ("float", ("n",)),
    "v": ("float", ("n",)),
    "w": ("float", ("m",)),
    "g": ("float", ("n", "m")),
    "h": ("float", ("n", "m")),
}
ARRAY_SETS = ["ab", "uv", "au", "abu", "auv", "abp", "ap", "gh", "guw", "ghu", "agw", "puv", "apgu"]
KINDS = ["int", "float"]
# The slices of a family have equal lengths, whatever the size.
WHOLE = [":", ":", ":", "::-1"]
SLICES = [
    ["1:", ":-1", "1:", ":-1", ":0:-1", "-2::-1"],
    ["2:", "1:-1", ":-2", "-2:0:-1"],
    ["::2", "::-2"],
    ["1::2", ":-1:2", "-2::-2"],
    ["::3", "::-3"],
    [":3", "-3:", ":-4:-1"],
    [":100", "-100:", "100::-1"],
]
MESSAGE = "out of range"
MAX_DEPTH = 3
HUGE = [2**63 - 1, -(2**63), 2**62, 2**63 - 3, -(2**62) - 1, 2**32 + 1, 3037000500]
NARROW = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


@dataclass
class Scope:
    """What is known at one point of a function.

    A size is an expression whose value never changes. A variable of the kind "float" may hold an int, so such
    variables never become indices.
    """

    scalars: dict = field(default_factory=dict)
    arrays: dict = field(default_factory=dict)
    # Pairs of an expression and a size, with 0 <= expression < size.
    indices: list = field(default_factory=list)
    positive: list = field(default_factory=lambda: ["4"])
    # Variables that an index or a loop's end depends on.
    frozen: list = field(default_factory=list)
    depth: int = 0
    in_loop: bool = False

    def inner(self, loop=False):
        known = (self.scalars, self.arrays, self.indices, self.positive, self.frozen)
        return Scope(*(facts.copy() for facts in known), self.depth + 1, self.in_loop or loop)

    def variables(self, kind):
        return [name for name, its_kind in self.scalars.items() if its_kind == kind]

    def assignable(self, kind):
        return [name for name in self.variables(kind) if name not in self.frozen]

    def sizes(self):
        return [size for _, shape in self.arrays.values() for size in shape]

    def add_index(self, size, *expressions):
        self.indices += [(expression, size) for expression in expressions]
        self.positive.append(size)


class Impossible(Exception):
    """The scope lacks what this construct needs, so another is drawn."""


class Expressions:
    """They are written with every parenthesis. `ast.unparse` drops the needless ones."""

    def __init__(self, rng):
        self.rng = rng
        # The kinds of the helper's array and of its result, if it may be called in an expression.
        self.pure_helper = None

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        if not options:
            raise Impossible
        return self.rng.choice(options)

    def one_of(self, *options):
        """Calls one of some (weight, function) pairs."""
        options = [option for option in options if option[0]]
        while options:
            (option,) = self.rng.choices(options, [weight for weight, _ in options])
            try:
                return option[1]()
            except Impossible:
                options.remove(option)
        raise Impossible

    def constant(self, kind):
        return str(self.pick([1, 2, 3, 5, 0, -1, -2] if kind == "int" else [0.5, 1.5, 2.0, 0.25, -1.0, -0.5, 3.0]))

    def index(self, scope, size, negative=True):
        if size not in scope.positive:
            raise Impossible
        known = [index for index, its_size in scope.indices if its_size == size]
        index = self.one_of(
            (12, lambda: self.pick(known[-3:])),
            (3, lambda: self.pick(known)),
            (1, lambda: f"({size} - 1 - {self.pick(known)})"),
            (1, lambda: f"({self.pick(known)} // 2)"),
            (2, lambda: f"({self.pick(scope.variables('int'))} % {size})"),
            (1, lambda: f"({self.element(scope, 'int')} % {size})"),
            (1, lambda: self.pick(["0", "-1", "-1"] if negative else ["0"])),
        )
        if negative and index not in ("0", "-1") and self.chance(0.1):
            return self.pick([f"(-1 - {index})", f"({index} - {size})"])
        return index

    def element(self, scope, kind):
        reachable = [
            name
            for name, (its_kind, shape) in scope.arrays.items()
            if its_kind == kind and all(size in scope.positive for size in shape)
        ]
        name = self.pick(reachable)
        separator = "][" if self.chance(0.1) else ", "
        return f"{name}[{separator.join(self.index(scope, size) for size in scope.arrays[name][1])}]"

    def leaf(self, scope, kind):
        return self.one_of(
            (6, lambda: self.element(scope, kind)),
            (4, lambda: self.pick(scope.variables(kind))),
            (0.5 * (kind == "int"), lambda: self.pick(scope.sizes())),
            (1, lambda: self.constant(kind)),
        )

    def scalar(self, scope, kind, depth=2):
        if depth <= 0 or self.chance(0.2):
            return self.leaf(scope, kind)

        def part(kind=kind):
            return self.scalar(scope, kind, depth - self.pick([1, 2]))

        def either():
            return part(self.pick([kind, kind, "int"]))

        common = [
            (8, lambda: f"({part()} {self.pick('+-')} {either()})"),
            (3, lambda: f"({part()} * {self.constant(kind)})"),
            (1.5, lambda: f"({part()} * {either()} % {self.pick([5, 7, 16])})"),
            (1.5, lambda: f"{self.pick(['min', 'max'])}({part()}, {either()})"),
            (1, lambda: self.pick(["abs({})", "abs({})", "(-{})", "(({}) ** 2)"]).format(part())),
            (1.5, lambda: f"({part()} if {self.condition(scope, depth - 2)} else {either()})"),
            (2, lambda: self.reduction(scope, kind)),
            (6, lambda: self.pure_call(scope, kind)),
        ]
        if kind == "float":
            return self.one_of(
                *common,
                (1, lambda: f"({part('int')} / {self.pick([2, 4, -2])})"),
                (0.5, lambda: f"({part()} {self.pick(['%', '//'])} {self.pick([1.5, 2.0, -2.0])})"),
                (0.5, lambda: f"float({part('int')})"),
            )
        return self.one_of(
            *common,
            (2, lambda: f"({part()} {self.pick(['%', '//'])} {self.pick([2, 3, 4, 7, -3])})"),
            (0.7, lambda: f"({part()} {self.pick(['&', '|', '^', '>>', '<<'])} {self.pick([1, 2, 3])})"),
            (0.7, lambda: f"{self.pick(['int', 'round'])}({part('float')})"),
            (0.3, lambda: f"int({self.condition(scope, 0)})"),
            (0.3, lambda: f"({part()} {self.pick(['and', 'or'])} {part()})"),
        )

    def condition(self, scope, depth=1):
        kind = self.pick(KINDS)

        def value():
            return self.scalar(scope, kind, depth - self.pick([0, 1, 1]))

        def other():
            return value() if self.chance(0.6) else self.constant(kind)

        def comparison():
            left, right = value(), other()
            operator = self.pick(["<", "<=", ">", ">=", "<", ">", "!=", "=="])
            return f"({left} {operator} {self.constant(kind) if right == left else right})"

        def part():
            return self.condition(scope, depth - 1)

        def guarded():
            size, inner = self.pick([size for size in scope.sizes() if size not in scope.positive]), scope.inner()
            inner.positive.append(size)
            guard = self.pick([f"{size} > 0 and", f"{size} == 0 or"])
            return f"({guard} {self.element(inner, kind)} > {other()})"

        return self.one_of(
            (8, comparison),
            (2, lambda: f"({self.leaf(scope, 'int')} % {self.pick([2, 3])} {self.pick(['==', '!='])} 0)"),
            (2, lambda: f"({self.pick([-2, 0, 1])} {self.pick(['<', '<='])} {value()} < {other()})"),
            (3 * (depth > 0), lambda: f"({part()} {self.pick(['and', 'or'])} {part()})"),
            (1 * (depth > 0), lambda: f"(not {part()})"),
            (1 * (depth > 0), guarded),
            (0.5 * (depth > 0), lambda: f"(not {value()})"),
        )

    def axis(self, scope, size):
        """A size, and a family of slices of it."""

        def triangular():
            i = self.pick([index for index, its_size in scope.indices if its_size == size])
            return self.pick([[f":{i}", f"{size} - {i}:"], [f"{i}:", f":{size} - {i}"], [f"{i} + 1:"], [f"{i}::-1"]])

        def clipped():
            start, stop = (self.leaf(scope, "int") if self.chance(0.7) else "" for _ in range(2))
            return [f"{start}:{stop}:{self.pick(['', '', '', 2, -1, -2])}"]

        return size, self.one_of((4, lambda: WHOLE), (5, lambda: self.pick(SLICES)), (4, triangular), (1.5, clipped))

    def some_axes(self, scope, ranks=(1, 1, 2)):
        """A kind and axes for which there is a view."""
        kind, shape = self.pick(list(scope.arrays.values()))
        sizes = list(shape)
        if len(shape) == 2 and self.pick(ranks) == 1 and all(size in scope.positive for size in shape):
            sizes = [self.pick(sizes)]
        return kind, [self.axis(scope, size) for size in sizes]

    def view(self, scope, kind, axes, broadcast=False):
        """Each of an array's dimensions runs along one of the axes, or else gets an index."""
        options = []
        for name, (its_kind, shape) in scope.arrays.items():
            for places in itertools.permutations([None, *range(len(axes))], len(shape)):
                count = len(places) - places.count(None)
                fits = all(
                    size in scope.positive if place is None else size == axes[place][0]
                    for size, place in zip(shape, places, strict=True)
                )
                if its_kind == kind and fits and (count == len(axes) or (broadcast and count)):
                    options.append((name, shape, places))
        name, shape, places = self.pick(options)
        parts = [
            self.index(scope, size) if place is None else self.pick(axes[place][1])
            for size, place in zip(shape, places, strict=True)
        ]
        if len(axes) == 2 and 1 not in places:
            parts.append("None")
        elif len(axes) == 2 and 0 not in places and self.chance(0.5):
            parts.insert(0, "None")
        while parts and parts[-1] == ":" and self.chance(0.8):
            parts.pop()
        return name + (f"[{', '.join(parts)}]" if parts else "") + (".T" if places == (1, 0) else "")

    def array(self, scope, kind, axes, depth=2):
        if depth <= 0:
            return self.view(scope, kind, axes)

        def part(kind=kind):
            return self.array(scope, kind, axes, depth - self.pick([1, 2]))

        def operand():
            its_kind = self.pick([kind, kind, "int"])
            return self.one_of(
                (3, lambda: self.view(scope, its_kind, axes, broadcast=True)), (1, lambda: self.leaf(scope, its_kind))
            )

        def outer():
            rows, columns = (self.view(scope, kind, [axis]) for axis in axes)
            return f"({rows}[:, None] {self.pick('+-*')} {columns})"

        def along_axis():
            summed, place = self.axis(scope, self.pick(scope.sizes())), self.pick([0, 1])
            matrix = self.view(scope, kind, [*axes, summed] if place else [summed, *axes])
            return f"{matrix}.sum(axis={place})"

        return self.one_of(
            (2, lambda: self.view(scope, kind, axes)),
            (6, lambda: f"({part()} {self.pick('++--*')} {operand()})"),
            (2, lambda: f"({self.constant(kind)} {self.pick('*-')} {part()})"),
            (1, lambda: f"({part()} % {self.pick([3, 5, 8])})"),
            (0.7, lambda: f"np.{self.pick(['minimum', 'maximum'])}({part()}, {operand()})"),
            (0.5, lambda: f"np.abs({part()})"),
            (0.7, lambda: f"np.where({part()} > {operand()}, {part()}, {operand()})"),
            (0.7 * (kind == "float"), lambda: f"({part('int')} {self.pick(['* 0.5', '/ 4'])})"),
            (2 * (len(axes) == 2), outer),
            (2 * (len(axes) == 1), along_axis),
        )

    def reduction(self, scope, kind):
        _, axes = self.some_axes(scope)

        def apply(name):
            terms = self.array(scope, kind, axes, self.pick([0, 0, 1]))
            return self.pick([f"np.{name}({terms})", f"{terms}.{name}()"])

        def dot():
            return self.pick(["np.dot({}, {})", "np.dot({}, {})", "({} @ {})"]).format(
                *(self.view(scope, kind, axes) for _ in range(2))
            )

        # The maximum of nothing raises.
        filled = all(size in scope.positive for size, _ in axes)
        return self.one_of(
            (3, lambda: apply("sum")),
            (2 if filled else 0.2, lambda: apply(self.pick(["max", "max", "min"]))),
            (3 * (len(axes) == 1), dot),
        )

    def call(self, scope, array_kind):
        vector = self.view(scope, array_kind, [self.axis(scope, self.pick(scope.sizes()))])
        last = self.pick(["", ", {}", ", x={}"]).format(self.leaf(scope, "float"))
        return f"helper({vector}, {self.leaf(scope, 'int')}{last})"

    def pure_call(self, scope, kind):
        if not self.pure_helper or self.pure_helper[1] != kind:
            raise Impossible
        return self.call(scope, self.pure_helper[0])


class Writer(Expressions):
    """One function's statements. Each method returns lines, and has about `room` of them to spend."""

    def __init__(self, rng, results, stores=True, yields=False):
        super().__init__(rng)
        self.results = results
        self.stores = stores
        self.yields = yields
        # The kinds of the helper's array and of its result, and the kind of the generator's array.
        self.helper = self.generator = None
        self.numbers = itertools.count(1)

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def define(self, scope, kind):
        name = self.fresh("k" if kind == "int" else "s")
        scope.scalars[name] = kind
        return name

    def block(self, scope, room):
        lines = []
        while len(lines) < max(room, 1):
            lines += self.statement(scope, room - len(lines))
        return lines

    def statement(self, scope, room):
        nests = scope.depth < MAX_DEPTH and room >= 2
        return self.one_of(
            (5, lambda: self.assignment(scope)),
            (7 * self.stores, lambda: self.store(scope)),
            (3 * self.stores, lambda: self.slice_store(scope)),
            (2, lambda: self.swap(scope)),
            (2.5 * (room >= 2), lambda: self.new_array(scope)),
            (3 * bool(self.helper), lambda: self.helper_call(scope)),
            (6 * self.yields, lambda: self.yield_(scope)),
            (0.25, lambda: [f"assert {self.condition(scope, 0)} or {self.condition(scope, 0)}, {MESSAGE!r}"]),
            ((5 if scope.in_loop else 0.6) * (room >= 2), lambda: self.jump(scope)),
            (5 * nests, lambda: self.branch(scope, room)),
            ([16, 9, 5, 0][min(scope.depth, 3)] * nests, lambda: self.for_loop(scope, room)),
            (2.5 * (nests and room >= 4), lambda: self.while_loop(scope, room)),
        )

    def assignment(self, scope):
        kind = self.pick(KINDS)
        value = self.scalar(scope, kind)
        if not scope.assignable(kind) or self.chance(0.25):
            return [f"{self.define(scope, kind)} = {value}"]
        return [self.update(self.pick(scope.assignable(kind)), value)]

    def update(self, target, value):
        return self.one_of(
            (5, lambda: f"{target} = {value}"),
            (6, lambda: f"{target} {self.pick('++-')}= {value}"),
            (0.4, lambda: f"{target} *= {self.pick([-1, 2])}"),
            (1, lambda: f"{target} = ({target} * 3 + {value}) % 11"),
            (1, lambda: f"{target} = {self.pick(['min', 'max'])}({target}, {value})"),
        )

    def store(self, scope):
        kind = self.pick([kind for kind, _ in scope.arrays.values()])
        return [self.update(self.element(scope, kind), self.scalar(scope, self.pick([kind, kind, kind, "int"])))]

    def slice_store(self, scope):
        kind, axes = self.some_axes(scope)
        target = self.view(scope, kind, axes)
        value = self.one_of(
            (6, lambda: self.array(scope, kind, axes)),
            (2, lambda: self.view(scope, kind, axes, broadcast=True)),
            (1, lambda: self.scalar(scope, kind, 1)),
        )
        operator = self.pick(["=", "=", "=", "+=", "-="])
        if target.endswith(".T") or (operator == "=" and not target.endswith("]")):
            target += "[:]"
        return [f"{target} {operator} {value}"]

    def swap(self, scope):
        kind = self.pick(KINDS)

        def exchange(first, second):
            if first == second:
                raise Impossible
            return [f"{first}, {second} = {second}, {first}"]

        def pair(names):
            return self.pick(list(itertools.permutations(names, 2)))

        def recurrence():
            first, second = pair(scope.assignable(kind))
            return [f"{first}, {second} = {second}, {first} + {self.scalar(scope, kind, 1)}"]

        def arrays():
            like = self.pick(list(scope.arrays.values()))
            return exchange(*pair([name for name, its_type in scope.arrays.items() if its_type == like]))

        return self.one_of(
            (1, lambda: exchange(*pair(scope.assignable(kind)))),
            (1, recurrence),
            (4 * self.stores, lambda: exchange(self.element(scope, kind), self.element(scope, kind))),
            (1 * self.stores, lambda: exchange(self.element(scope, kind), self.pick(scope.assignable(kind)))),
            (2, arrays),
        )

    def new_array(self, scope):
        kind, axes = self.some_axes(scope)
        name = self.fresh("t")
        sizes = tuple(size for size, _ in axes)
        shape = tuple(size if slices is WHOLE else f"{name}.shape[{i}]" for i, (size, slices) in enumerate(axes))

        def allocation():
            its_shape = self.pick([sizes, sizes, ("4",)])
            dtype = ", dtype=np.int64" if kind == "int" else ""
            return f"np.{self.pick(['zeros', 'zeros', 'ones'])}(({', '.join(its_shape)}){dtype})", its_shape

        value, shape = self.one_of(
            (4, lambda: (self.view(scope, kind, axes), shape)),
            (2, lambda: (f"{self.view(scope, kind, axes)}.copy()", shape)),
            (2, lambda: (self.array(scope, kind, axes), shape)),
            (2.5, allocation),
            (0.5, lambda: (f"np.zeros_like({self.view(scope, kind, axes)})", shape)),
        )
        scope.arrays[name] = kind, shape
        # A use at once, since later statements often pass the new array by.
        focus = scope.inner()
        focus.arrays = {other: like for other, like in scope.arrays.items() if like[1] == shape}
        return [f"{name} = {value}", *(self.slice_store(focus) if self.stores and self.chance(0.5) else [])]

    def helper_call(self, scope):
        array_kind, kind = self.helper
        call = self.call(scope, array_kind)
        return [f"{self.pick(scope.assignable(kind))} {self.pick(['=', '+='])} {call}"]

    def yield_(self, scope):
        return [f"yield {self.index(scope, 'n', negative=False)}, {self.scalar(scope, 'int', 1)}"]

    def return_(self, scope, last=False):
        def result(kind):
            if kind not in KINDS:
                return self.array(scope, kind.split()[0], [self.axis(scope, "n")], 1)
            if not last:
                return self.scalar(scope, kind, 1)
            # Everything that was computed should show in the result.
            temporaries = [name for name, like in scope.arrays.items() if name[0] == "t" and like[0] == kind]
            terms = scope.variables(kind) + [f"{name}.sum()" for name in temporaries]
            return " + ".join(term if i == 0 else f"{i + 1} * {term}" for i, term in enumerate(terms))

        return f"return {', '.join(map(result, self.results))}"

    def jump(self, scope):
        error = self.pick(["ValueError", "RuntimeError", "ArithmeticError"])
        jump = self.one_of(
            (4 * scope.in_loop, lambda: "break"),
            (3 * scope.in_loop, lambda: "continue"),
            (2, lambda: self.return_(scope)),
            (1.5, lambda: f"raise {error}({MESSAGE!r})"),
        )
        return [f"if {self.condition(scope)}:", f"    {jump}"]

    def suite(self, header, body):
        return [f"{header}:", *(f"    {line}" for line in body)]

    def leak(self, inner, scope):
        """Lets later statements read variables that only some paths assign."""
        if self.chance(0.3):
            scope.scalars |= {name: kind for name, kind in inner.scalars.items() if name not in scope.scalars}

    def branch(self, scope, room):
        headers = self.pick([["if"], ["if"], ["if", "else"], ["if", "else"], ["if", "elif", "else"], ["if", "elif"]])
        headers = headers[: room // 2]
        kind = self.pick(KINDS)
        shared = self.fresh("k" if kind == "int" else "s") if self.chance(0.3) else None
        lines, inners = [], []
        for header in headers:
            inner = scope.inner()
            unknown = [size for size in scope.sizes() if size not in scope.positive]
            if header != "else" and unknown and self.chance(0.3):
                inner.positive.append(self.pick(unknown))
                header += f" {inner.positive[-1]}{self.pick(['', ' > 0', ' > 1'])}"
            elif header != "else":
                header += f" {self.condition(scope)}"
            length = self.rng.randint(1, min(4, room // len(headers) - 1))
            body = self.block(inner, length - bool(shared)) if length > bool(shared) else []
            if shared:
                body.append(f"{shared} = {self.scalar(inner, self.pick([kind, 'int']))}")
            lines += self.suite(header, body)
            inners.append(inner)
        self.leak(self.pick(inners), scope)
        if shared:
            scope.scalars[shared] = kind
        return lines

    def range_header(self, scope, inner, name):
        size = self.pick(scope.sizes() or ["n"])
        outer = [index for index, its_size in scope.indices if its_size == size]
        neighbours = {
            f"{size}": [],
            f"1, {size}": [f"({name} - 1)"],
            f"{size} - 1": [f"({name} + 1)"],
            f"1, {size} - 1": [f"({name} - 1)", f"({name} + 1)"],
            f"{size} - 1, -1, -1": [],
            f"{size} - 1, 0, -{self.pick([1, 2, 3])}": [f"({name} - 1)"],
            f"{self.pick([0, 1])}, {size}, {self.pick([2, 3])}": [],
        }

        def within(bounds):
            inner.add_index(size, name, *neighbours.get(bounds, []))
            return bounds

        def triangular():
            forms = ["{0}", "{0} + 1", "{0}, {1}", "{0} + 1, {1}", "{0}, -1, -1", "{1} - 1, {0}, -1", "{0}, {1}, 2"]
            return within(self.pick(forms).format(self.pick(outer), size))

        def from_data(forms):
            return self.pick(forms).format(self.leaf(scope, "int"), self.leaf(scope, "int"), size)

        inside = ["min({0}, {2})", "max({0}, 0), {2}", "0, {2}, {0} % 3 + 1", "{2} - 1, -1, -1 - {0} % 2"]
        anywhere = [
            "{0} % 5",
            "{0} % 4, {1} % 7",
            "{0} % 6, -2, -2",
            "3",
            "-2, 3",
            "7, 0, -3",
            "2, -2, {0} % 2 * 2 - 1",
        ]
        bounds = self.one_of(
            (5, lambda: within(size)),
            (6, lambda: within(self.pick(list(neighbours)))),
            (14, triangular),
            (2, lambda: within(from_data(inside))),
            (2, lambda: from_data(anywhere)),
        )
        return f"for {name} in range({bounds})"

    def array_header(self, scope, inner, name):
        def item():
            kind, axes = self.some_axes(scope)
            view, variable = self.view(scope, kind, axes), self.fresh("e")
            size, slices = axes[-1]
            if len(axes) == 1:
                inner.scalars[variable] = kind
            else:
                inner.arrays[variable] = kind, (size if slices is WHOLE else f"len({variable})",)
            return variable, view, axes[0][0]

        variable, view, size = item()
        if self.chance(0.35):
            second, its_view, _ = item()
            variable, view = f"({variable}, {second})", f"zip({view}, {its_view})"
        if self.chance(0.5):
            inner.add_index(size, name)
            return f"for {name}, {variable} in enumerate({view})"
        inner.positive.append(size)
        if name not in scope.scalars:
            del inner.scalars[name]
        return f"for {variable} in {view}"

    def generator_header(self, scope, inner, name):
        size = self.pick(scope.sizes())
        call = f"walk({self.view(scope, self.generator, [(size, WHOLE)])}, {self.leaf(scope, 'int')})"
        inner.add_index(size, name)
        return f"for {name}, {self.define(inner, 'int')} in {call}"

    def for_loop(self, scope, room):
        inner = scope.inner(loop=True)
        reused = scope.assignable("int") and self.chance(0.15)
        name = self.pick(scope.assignable("int")) if reused else self.fresh("i")
        inner.scalars[name] = "int"
        inner.frozen.append(name)
        header = self.one_of(
            (7, lambda: self.range_header(scope, inner, name)),
            (3, lambda: self.array_header(scope, inner, name)),
            (10 * bool(self.generator), lambda: self.generator_header(scope, inner, name)),
        )
        body = self.block(inner, self.rng.randint(min(2, room - 1), min(room - 1, 9)))
        if name in inner.scalars and len(body) + 3 <= room and self.chance(0.2):
            body.append(f"{name} {self.pick(['=', '+='])} {self.scalar(inner, 'int', 1)}")
            inner.indices = scope.indices.copy()
            body += self.block(inner, 1)
        return self.finish_loop(scope, inner, self.suite(header, body), room)

    def while_loop(self, scope, room):
        """The counter moves first, so that `continue` cannot skip it."""
        size, counter, inner = self.pick(scope.sizes() or ["n"]), self.fresh("c"), scope.inner(loop=True)
        inner.scalars[counter] = "int"
        inner.frozen.append(counter)
        start, test, step, is_index = self.pick(
            [
                (size, f"{counter} > 0", [f"{counter} -= 1"], True),
                (size, counter, [f"{counter} //= 2"], True),
                ("-1", f"{counter} + 1 < {size}", [f"{counter} += 1"], True),
                ("0", f"{counter} < 6", [f"{counter} += 1 + {self.leaf(scope, 'int')} % 2"], False),
                ("0", "True", [f"{counter} += 1", f"if {counter} > {size}:", "    break"], False),
            ]
        )
        if test != "True" and self.chance(0.4):
            test += f" and {self.condition(inner, 0)}"
        if is_index:
            inner.add_index(size, counter)
        body = step + self.block(inner, self.rng.randint(1, min(room - 3, 5)))
        lines = self.finish_loop(scope, inner, self.suite(f"while {test}", body), room - 1)
        scope.scalars[counter] = "int"
        return [f"{counter} = {start}", *lines]

    def finish_loop(self, scope, inner, lines, room):
        breaks = any(line.strip() == "break" for line in lines)
        if len(lines) + 2 <= room and self.chance(0.5 if breaks else 0.04):
            lines += self.suite("else", self.block(scope.inner(), 1))
        self.leak(inner, scope)
        return lines


def write_helper(rng, array_kind, kind, stores, style):
    writer = style(rng, [kind], stores)
    scope = Scope({"k": "int", "x": "float"}, {"z": (array_kind, ("len(z)",))})
    body = writer.block(scope, rng.randint(1, 4))
    return writer.suite("def helper(z, k, x=1.5)", [*body, writer.return_(scope, last=True)])


def write_generator(rng, array_kind):
    writer = Writer(rng, [], stores=False, yields=True)
    scope, body = Scope({"k": "int"}, {"z": (array_kind, ("n",))}), []
    while not any("yield" in line for line in body):
        body = writer.block(scope.inner(), rng.randint(3, 5))
    return writer.suite("def walk(z, k)", ["n = len(z)", *body])


def write_module(rng, results, with_helper, with_generator, style=Writer):
    scope = Scope({"k": "int", "x": "float"}, {name: ARRAYS[name] for name in rng.choice(ARRAY_SETS)})
    kinds = [kind for kind, _ in scope.arrays.values()]
    writer = style(rng, [f"{rng.choice(kinds)} array" if result == "array" else result for result in results])
    lines, body = ["import numpy as np"], []
    if with_helper:
        writer.helper, stores = (rng.choice(kinds), rng.choice(KINDS)), writer.chance(0.5)
        writer.pure_helper = None if stores else writer.helper
        lines += write_helper(rng, *writer.helper, stores, style)
    if with_generator:
        writer.generator = rng.choice(kinds)
        lines += write_generator(rng, writer.generator)
    for kind in rng.sample(KINDS, rng.randint(0, 2)):
        # Half of the float variables start as ints.
        value = writer.constant(rng.choice([kind, "int"]))
        body.append(f"{writer.define(scope, kind)} = {value}")
    sizes = sorted(set(scope.sizes()))
    if writer.chance(0.3):
        body += writer.suite(f"if {' or '.join(f'{size} == 0' for size in sizes)}", [writer.return_(scope)])
        scope.positive += sizes
    parameters = [name for name in ARRAYS if name in scope.arrays]
    if writer.chance(0.5):
        parameters += sizes
    else:
        for size in sizes:
            name = rng.choice([name for name in parameters if size in ARRAYS[name][1]])
            body.insert(0, f"{size} = {name}.shape[{ARRAYS[name][1].index(size)}]")
    body += writer.block(scope, rng.randint(6, 18) - len(body))
    if results:
        body.append(writer.return_(scope, last=True))
    function = writer.suite(f"def f({', '.join(parameters)}, k, x)", body)
    text = "\n".join(function)
    if not 6 <= len(function) <= 20 or with_helper > ("helper(" in text) or with_generator > ("walk(" in text):
        raise Impossible
    return ast.unparse(ast.parse("\n".join(lines + function))) + "\n"


def argument_set(rng, n, m):
    def draw(kind, shape):
        return rng.integers(-4, 10, shape) if kind == "int" else rng.integers(-12, 21, shape) / 4

    sizes = {"n": n, "m": m}
    values = {name: draw(kind, [sizes[size] for size in shape]) for name, (kind, shape) in ARRAYS.items()}
    layout = rng.choice(["apart"] * 18 + ["same", "same", "shifted", "shifted", "reversed", "part", "strided"])
    for first, second in ("ab", "uv", "gh"):
        kind, shape = ARRAYS[first][0], values[first].shape
        if layout == "same":
            values[second] = values[first]
        elif layout == "reversed":
            values[second] = values[first][::-1]
        elif layout == "shifted":
            base = draw(kind, (n + 1, *shape[1:]))
            values[first], values[second] = (base[1:], base[:-1]) if rng.random() < 0.5 else (base[:-1], base[1:])
        elif layout == "strided":
            values[first] = draw(kind, (2 * n, *shape[1:]))[::2]
    if layout == "part" and n and m:
        values |= {"a": values["p"][-1], "u": values["g"][:, 0], "w": values["g"][0]}
    return values | sizes | {"k": int(draw("int", ())), "x": float(draw("float", ()))}


def arguments(seed, function):
    """Three tuples of arguments, in fresh arrays. Some of the arrays overlap."""
    rng = np.random.default_rng(seed)
    sizes = [([3, 5], [3, 5, 7]), ([7, 9, 11], [1, 3, 5]), ([0, 1], [0, 1, 3])]
    sets = [argument_set(rng, int(rng.choice(n)), int(rng.choice(m))) for n, m in sizes]
    return [tuple(values[name] for name in inspect.signature(function).parameters) for values in sets]


def extreme_arguments(seed, function):
    """A tuple of arguments with narrow dtypes, or with a `k` near 2^63."""
    rng = random.Random(seed)
    values = dict(zip(inspect.signature(function).parameters, arguments(seed, function)[0], strict=True))
    if rng.random() < 0.3:
        return tuple((values | {"k": rng.choice(HUGE)}).values())
    dtype, scale = rng.choice(NARROW), rng.choice([1, 1, 13])

    def narrowed(array):
        return array.astype(np.float32) if array.dtype.kind == "f" else (abs(array) * scale).astype(dtype)

    return tuple(narrowed(value) if isinstance(value, np.ndarray) else value for value in values.values())


class Watch(ast.NodeTransformer):
    """Passes every value that a module computes through `see`."""

    def __init__(self):
        self.lines, self.reached = set(), set()
        self.steps = 0

    def function(self, text):
        """Return a module's function `f`, watched."""
        namespace = {"see": self.see, "see_store": self.see_store}
        exec(compile(ast.fix_missing_locations(self.visit(ast.parse(text))), "<candidate>", "exec"), namespace)
        return namespace["f"]

    def visit(self, node):
        match node:
            case ast.Assign([ast.Subscript() as target], ast.Name() | ast.Subscript() as value):
                node.value = ast.parse(f"see_store({ast.unparse(value)}, {ast.unparse(target)})").body[0].value
                ast.increment_lineno(node.value, node.lineno - 1)
        node = self.generic_visit(node)
        is_read = isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Load)
        if not is_read and not isinstance(node, ast.BinOp | ast.Call):
            return node
        self.lines.add(node.lineno)
        return ast.Call(ast.Name("see", ast.Load()), [node, ast.Constant(node.lineno)], [])

    def see(self, value, line=None):
        """Values of 24 bits have exact products and sums, so neither fusing nor regrouping changes a result."""
        self.reached.add(line)
        self.steps += 1
        if isinstance(value, np.ndarray):
            wild = (abs(value) >= 2**18).any() or (value * 64 % 1).any()
        else:
            wild = isinstance(value, int | float | np.number) and (abs(value) >= 2**18 or value * 64 % 1)
        if wild or self.steps > 50_000:
            raise Impossible
        return value

    def see_store(self, value, target):
        """NumPy breaks its overlap rule for vectors with unequal strides of one sign, as in `a[4:9:2] = a[4:7]`."""
        if np.ndim(value) == np.ndim(target) == 1 and np.shares_memory(value, target):
            ratio = value.strides[0] / target.strides[0]
            if ratio > 0 and ratio != 1:
                raise Impossible
        return value


class WideWatch(Watch):
    """Floats must stay exact, as regrouping would change them. Integers may be anything that CPython computes fast."""

    has_passed_64_bits = False

    def visit(self, node):
        visited = super().visit(node)
        match node:
            case ast.AugAssign(ast.Name(name)):
                # The new value may be one that nothing reads.
                return [visited, ast.parse(f"see({name})").body[0]]
            case ast.UnaryOp(ast.USub() | ast.Invert()):
                return ast.Call(ast.Name("see", ast.Load()), [visited], [])
        return visited

    def see(self, value, line=None):
        if np.asarray(value).dtype.kind == "f":
            return super().see(value, line)
        super().see(None, line)
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            self.has_passed_64_bits = True
            if value.bit_length() > 1000:
                raise Impossible
        return value

    def passes_64_bits(self, function, values):
        """Return whether a call meets an integer past 64 bits. Raise Impossible if the call is of no use."""
        self.has_passed_64_bits = False
        if isinstance(outcome(function, values), Impossible | MemoryError | TypeError):
            raise Impossible
        return self.has_passed_64_bits


def is_useful(text, seed, raises_allowed):
    """Whether the function stays exact, reaches most of its lines, and seldom raises."""
    watch, raised = Watch(), 0
    f = watch.function(text)
    for values in arguments(seed, f):
        try:
            f(*values)
        except UnboundLocalError:
            raised += 1
        except (ArithmeticError, AssertionError, RuntimeError, ValueError) as error:
            # Any other error is a fault of the writer.
            if not re.match(f"{MESSAGE}|zero-size array", str(error)):
                raise
            raised += 1
        for value in values:
            watch.see(value)
    return raised <= raises_allowed and len(watch.lines - watch.reached) <= 0.2 * len(watch.lines)


def source(seed):
    rng = random.Random(seed)
    # These are drawn once, or the rejections would favour the simplest choices.
    results = rng.choice([KINDS] * 6 + [["int"], ["float"], [], ["array"], ["float", "array"]])
    with_helper, with_generator, raises_allowed = rng.random() < 0.2, rng.random() < 0.15, rng.choice([1, 1, 2])
    while True:
        try:
            text = write_module(rng, results, with_helper, with_generator)
            if is_useful(text, seed, raises_allowed):
                return text
        except Impossible:
            pass


def outcome(function, values):
    try:
        return function(*values)
    except kg.KernelgenError:
        raise
    except Exception as error:
        return error


def same(actual, expected):
    """Numbers are compared by value, since a variable that is a float on any path is one on all."""
    if isinstance(expected, Exception) or expected is None:
        return type(actual) is type(expected)
    if isinstance(expected, tuple):
        return isinstance(actual, tuple) and len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(expected, np.ndarray):
        return isinstance(actual, np.ndarray) and actual.dtype == expected.dtype and np.array_equal(actual, expected)
    return isinstance(actual, int | float | np.number) and actual == expected


def _refuse(*args):
    raise kg.KernelgenError("the search says so")


@contextlib.contextmanager
def jitted(text, seed, **jit_options):
    """Give a module's function `f`, and the same under `jit`.

    The target "host" makes it a host program, and "regions" one that runs each loop as a kernel if it can.
    """
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        if jit_options.get("target") == "regions":
            stack.enter_context(mock.patch("kernelgen.frontend.host.regions._Estimate.work", return_value="1e30"))
        if jit_options.get("target") in ("host", "regions"):
            del jit_options["target"]
            stack.enter_context(mock.patch.object(KernelVersions, "require_small", _refuse))
        warnings.simplefilter("ignore")
        path = Path(folder, f"random_function_{seed}.py")
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        yield module.f, kg.jit(module.f, **jit_options)


def check(seed, **jit_options):
    """Returns "agreed" or "raised alike". A difference is an AssertionError, and a refusal passes through."""
    text, verdict = source(seed), "agreed"
    with jitted(text, seed, **jit_options) as (f, compiled):
        names = ["the result", *inspect.signature(f).parameters]
        calls = [(*pair, False) for pair in zip(arguments(seed, f), arguments(seed, f), strict=True)]
        extreme_case = len(calls)
        with contextlib.suppress(Impossible):
            watch = WideWatch()
            may_overflow = watch.passes_64_bits(watch.function(text), extreme_arguments(seed, f))
            calls.append((extreme_arguments(seed, f), extreme_arguments(seed, f), may_overflow))
        for case, (ours, theirs, may_overflow) in enumerate(calls):
            try:
                expected, actual = outcome(f, theirs), outcome(compiled, ours)
            except kg.KernelgenError as error:
                # With narrow arguments, an array's dtype may depend on the path, which one kernel cannot hold.
                varies = jit_options and re.search(r"has no one type .* It is \w+\[:|\w+ on other paths", str(error))
                # An update that NumPy refuses for the narrow type is refused even if no call reaches it.
                if case == extreme_case and (varies or "fails with UFuncTypeError" in str(error)):
                    continue
                raise
            if may_overflow and isinstance(actual, OverflowError):
                continue
            for name, got, wanted in zip(names, (actual, *ours), (expected, *theirs), strict=True):
                if not same(got, wanted):
                    reason = " ".join(f"{name} is {got!r}, not {wanted!r}, for argument set {case}".split())
                    raise AssertionError(f"{reason}\n{text}") from (actual if isinstance(actual, Exception) else None)
            if isinstance(expected, Exception):
                verdict = "raised alike"
    return verdict


def try_seed(check, seed, options):
    # With no handler the alarm ends the process, even inside a compiled loop.
    signal.alarm(120)
    try:
        return check(seed, **options), None
    except Exception as error:
        verdict = "refused" if isinstance(error, kg.KernelgenError) else "failed"
        return verdict, f"{type(error).__name__}: {error}".splitlines()[0][:240]
    finally:
        signal.alarm(0)


def search(first, stop, target=None, automatic=None, *, check=check, may_refuse=False):
    """Seeds run in another process, so that the search outlives a crash."""
    counts = Counter({"agreed": 0, "raised alike": 0, "refused": 0, "failed": 0})
    pool, options = ProcessPoolExecutor(1), {"target": target} if target else {}
    if automatic:
        options["schedule"] = functools.partial(kg.auto_schedule, target=target)
    for seed in range(int(first), int(stop)):
        try:
            verdict, reason = pool.submit(try_seed, check, seed, options).result()
        except BrokenProcessPool:
            verdict, reason, pool = "failed", "the process crashed or hung", ProcessPoolExecutor(1)
        counts[verdict] += 1
        if reason:
            print(f"seed {seed} {verdict}: {reason}", flush=True)
    pool.shutdown()
    print(dict(counts))
    sys.exit(bool(counts["failed"] or (counts["refused"] and not may_refuse)))


if __name__ == "__main__":
    search(*sys.argv[1:])
