"""The code of one case of one operation, while it is being printed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelgen.errors import Place
from kernelgen.frontend.host.program import Formula, PythonCall
from kernelgen.frontend.host.types import NEVER, Boxed, ListType, Type
from kernelgen.frontend.python.graph import FunctionOptions, Member, title
from kernelgen.frontend.python.kinds import ArrayKind, ObjectKind
from kernelgen.ir.traces import c_string
from kernelgen.target.host.formulas import Formulas
from kernelgen.target.host.layouts import Layouts, Value


class Result(NamedTuple):
    value: Value
    # Whether it comes with a reference to what it holds. Otherwise it borrows its operands'.
    is_owned: bool = False


@dataclass
class File:
    """What the functions of one program share."""

    layouts: Layouts = field(default_factory=Layouts)
    formulas: Formulas = field(default_factory=Formulas)
    # The definitions that follow the layouts and the formulas: sites and loops, each by its text without its name.
    definitions: dict[str, str] = field(default_factory=dict)
    places: dict[Place, int] = field(default_factory=dict)
    _sites: dict[object, str] = field(default_factory=dict)

    def place(self, place: Place) -> str:
        return str(self.places.setdefault(place, len(self.places)))

    def define(self, stem: str, text: str) -> str:
        """Return the name of a definition whose text has `@` for it, and add that if it is new."""
        return self.definitions.setdefault(text, f"kg_{stem}{len(self.definitions)}")

    def site(self, call: PythonCall, operands: Sequence[Type], result: Type) -> str:
        key = (id(call.function), call.keywords, call.has_effects, *operands, result)
        if key not in self._sites:
            tables = ", ".join(map(self.layouts.table, operands)) or "0"
            name = "this operation" if isinstance(call.function, Formula) else title(call.function)
            expected = f"{name} was compiled to give {result}"
            # The function itself is kept, since the key has only its id.
            function = _quick_form(call.function, operands)
            position = self.layouts.add_objects(function, call.keywords or None, expected, call.function)
            members = f"{position}, {len(operands)}, {int(call.has_effects)}, {self.layouts.table(result)}"
            self._sites[key] = self.define(
                "site", f"static const kg_site @ = {{{members}, (const kg_type *const[]){{{tables}}}}};"
            )
        return self._sites[key]


def _quick_form(function: Callable[..., object], operands: Sequence[Type]) -> Callable[..., object]:
    """Return a method or an attribute as a function that is written in C."""
    if not isinstance(function, Member):
        return function
    if not function.is_method:
        return operator.attrgetter(function.name)
    owner = operands[0]
    cls = np.ndarray if isinstance(owner, ArrayKind) else list if isinstance(owner, ListType) else None
    method: Callable[..., object] = getattr(owner.cls if isinstance(owner, Boxed) else cls, function.name, function)
    return method


@dataclass
class Step:
    file: File
    # The C expression for the number of its place.
    place: str
    options: FunctionOptions
    # The counter of the innermost loop.
    counter: str = ""
    lines: list[str] = field(default_factory=list)
    _depth: int = 0
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def layouts(self) -> Layouts:
        return self.file.layouts

    def inner(self) -> Step:
        """Return a step for code that will stand inside this one's, and so needs other names."""
        return Step(self.file, self.place, self.options, self.counter, _numbers=self._numbers)

    def emit(self, *lines: str) -> None:
        self.lines += ("  " * self._depth + line for line in lines)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.emit(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    def let(self, c_type: str, text: str | None = None) -> str:
        """Declare a variable, and return its name."""
        name = f"t{next(self._numbers)}"
        self.emit(f"{c_type} {name};" if text is None else f"{c_type} {name} = {text};")
        return name

    def variable(self, type_: Type, text: str | None = None) -> Value:
        return Value(type_, self.let(self.layouts.name(type_), text))

    def raise_if(self, condition: str, exception: str, message: str) -> None:
        self.emit(
            f"if (KG_UNLIKELY({condition})) kg_raise(task, {self.place}, PyExc_{exception}, {c_string(message)});"
        )

    def retain(self, value: Value) -> None:
        self.emit(*(f"kg_retain(task, {owner});" for owner in self.layouts.owners(value)))

    def release(self, value: Value) -> None:
        self.emit(*(f"kg_release(task, {owner});" for owner in self.layouts.owners(value)))

    def address(self, value: Value) -> str:
        """Print the address of a copy of a value, so that its own variable can stay in registers."""
        return "0" if isinstance(value.type, ObjectKind) else f"({self.layouts.name(value.type)}[]){{{value.text}}}"

    def call_python(self, call: PythonCall | Callable[..., object], operands: Sequence[Value], result: Type) -> Result:
        call = call if isinstance(call, PythonCall) else PythonCall(call)
        site = self.file.site(call, [operand.type for operand in operands], result)
        value = self.variable(result)
        addresses = ", ".join(map(self.address, operands)) or "0"
        self.emit(f"kg_call(task, {self.place}, &{site}, (const void *[]){{{addresses}}}, &{value.text});")
        if result == NEVER:
            self.emit("__builtin_unreachable();")
        return Result(value, is_owned=True)

    def fall_back(
        self, condition: str, function: Callable[..., object], operands: Sequence[Value], result: Value
    ) -> None:
        """Under a condition, let Python compute a result or raise its error."""
        with self.block(f"if (KG_UNLIKELY({condition}))"):
            self.emit(f"{result.text} = {self.call_python(function, operands, result.type).value.text};")
