"""How the values of a host program are laid out in C, and the conversions between their types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelgen.frontend.host.types import (
    NEVER,
    STRING,
    Boxed,
    Composite,
    ListType,
    Record,
    Type,
    Union,
    cases_of,
    family,
    is_text,
)
from kernelgen.frontend.host.values import composite_value
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind

_NUMBERS = {
    "bool": "bool", "float32": "float", "float64": "double",
    "complex64": "float _Complex", "complex128": "double _Complex",
}  # fmt: skip
_PYTHON_KINDS = {"b": "KG_BOOL", "i": "KG_INT", "f": "KG_FLOAT", "c": "KG_COMPLEX"}
_BOUNDS = operator.attrgetter("start", "stop", "step")


class Value(NamedTuple):
    """A C expression without effects, and the type of what it holds."""

    type: Type
    text: str

    def part(self, position: int) -> Value:
        assert isinstance(self.type, Composite)
        return Value(self.type.items[position], f"{self.text}.f{position}")

    @property
    def parts(self) -> list[Value]:
        assert isinstance(self.type, Composite)
        return [self.part(position) for position in range(len(self.type.items))]


def number_type(dtype: np.dtype) -> str:
    return _NUMBERS.get(dtype.name, f"{dtype.name}_t")


def number_literal(value: complex, dtype: np.dtype) -> str:
    """Print a number exactly."""

    def real(x: float) -> str:
        magnitude = "NAN" if math.isnan(x) else "INFINITY" if math.isinf(x) else repr(abs(x))
        return f"{'-' * (math.copysign(1, x) < 0)}{magnitude}"

    if dtype.kind == "c":
        text = f"__builtin_complex((double){real(float(value.real))}, (double){real(float(value.imag))})"
    elif dtype.kind == "f":
        text = real(float(value.real))
    else:
        integer = int(value.real)
        text = f"{integer}u" if integer >= 2**63 else "INT64_MIN" if integer == -(2**63) else str(integer)
    return f"(({number_type(dtype)}){text})"


def rank_of(type_: Type) -> int:
    return type_.rank if isinstance(type_, ArrayKind) else 0


def dtype_of(type_: Type) -> np.dtype:
    assert isinstance(type_, (NumberKind, ArrayKind, Record))
    return type_.dtype if isinstance(type_, Record) else type_.type.dtype


def is_own_list(type_: Type) -> bool:
    """Return whether a value is a list in compiled code's own layout, and not Python's."""
    return isinstance(type_, ListType) and not type_.cell.is_boxed


class Layouts:
    """The C types of one file, the tables that describe them to the run-time support, and its Python objects."""

    def __init__(self) -> None:
        # In an order in which each uses only those before it.
        self.definitions: list[str] = []
        self.objects: list[object] = []
        # The values that the entry converts for each call, each with its type. `captured` reads one.
        self.captured_values: list[tuple[object, Type]] = []
        self._structs: dict[str, str] = {}
        self._tables: dict[Type, str] = {}

    def add_objects(self, *objects: object) -> int:
        """Add some objects in a row, and return the position of the first."""
        self.objects += objects
        return len(self.objects) - len(objects)

    def captured(self, value: object, type_: Type) -> Value:
        positions = (k for k, (known, _) in enumerate(self.captured_values) if known is value)
        position = next(positions, len(self.captured_values))
        if position == len(self.captured_values):
            self.captured_values.append((value, type_))
        return Value(type_, f"((const kg_captured *)task->captured)->f{position}")

    def struct(self, stem: str, members: str) -> str:
        """Return the name of a struct with these members, and define it if need be."""
        if members not in self._structs:
            self._structs[members] = name = f"kg_{stem}{len(self._structs)}"
            self.definitions.append(f"typedef struct {{ {members} }} {name};")
        return self._structs[members]

    def _slots(self, union: Union) -> list[str]:
        """Return the C types that a union has room for. Cases with the same one share it, and constants need none."""
        return list(dict.fromkeys(self.name(case) for case in union.cases if not isinstance(case, ObjectKind)))

    def name(self, type_: Type) -> str:
        match type_:
            case NumberKind(number):
                return number_type(number.dtype)
            case ArrayKind() | Record():
                rank = rank_of(type_)
                return self.struct(
                    "array", f"kg_owner *owner; char *data; int64_t is_writable, shape[{rank}], strides[{rank}];"
                )
            case Composite(items):
                members = " ".join(f"{self.name(item)} f{k};" for k, item in enumerate(items))
                return self.struct("tuple", members or "kg_nothing unused;")
            case Union(cases) if cases:
                slots = (f" {slot} s{k};" for k, slot in enumerate(self._slots(type_)))
                return self.struct("union", "int8_t tag;" + "".join(slots))
            case ListType() | Boxed():
                return "kg_list *" if is_own_list(type_) else "kg_owner *"
        return "kg_nothing"

    def zero(self, type_: Type) -> str:
        return f"({self.name(type_)}){{0}}"

    def constant(self, type_: Type) -> Value:
        """Return the value of a type that `is_constant`."""
        if isinstance(type_, Composite):
            return self.composite(type_, [self.constant(item) for item in type_.items])
        if isinstance(type_, NumberKind):
            assert type_.value is not None
            value = type_.value.item() if isinstance(type_.value, np.generic) else type_.value
            return Value(type_, number_literal(value, type_.type.dtype))
        return Value(type_, "0")

    def composite(self, type_: Composite, parts: Sequence[Value]) -> Value:
        fields = (self.converted(part, item).text for part, item in zip(parts, type_.items, strict=True))
        return Value(type_, f"(({self.name(type_)}){{{', '.join(fields) or 0}}})")

    def _slot(self, union: Union, case: Type) -> str:
        return f"s{self._slots(union).index(self.name(case))}"

    def as_case(self, value: Value, case: Type) -> Value:
        """Return a value that is known to be in one of its cases."""
        if not isinstance(value.type, Union) or isinstance(case, Union):
            return value
        return Value(case, "0" if isinstance(case, ObjectKind) else f"{value.text}.{self._slot(value.type, case)}")

    def by_case(self, value: Value) -> Iterator[tuple[str, Value]]:
        """Yield each case of a value, with the condition that it is in that case."""
        for tag, case in enumerate(cases_of(value.type)):
            yield f"{value.text}.tag == {tag}" if isinstance(value.type, Union) else "true", self.as_case(value, case)

    @staticmethod
    def chosen(choices: Sequence[tuple[str, str]]) -> str:
        """Print the expression whose condition holds. The last needs no test."""
        *others, (_, text) = choices
        for condition, choice in reversed(others):
            text = text if choice == text else f"({condition} ? {choice} : {text})"
        return text

    @staticmethod
    def case_for(type_: Type, union: Type) -> tuple[int, Type]:
        """Return the tag and the case of `union` that hold a value of a type that is no union."""
        families = [family(case) for case in cases_of(union)]
        tag = families.index(family(STRING) if is_text(type_) and family(STRING) in families else family(type_))
        return tag, cases_of(union)[tag]

    def tagged(self, union: Union, tag: str, value: Value) -> Value:
        slot = "" if isinstance(value.type, ObjectKind) else f", .{self._slot(union, value.type)} = {value.text}"
        return Value(union, f"(({self.name(union)}){{{tag}{slot}}})")

    def converted(self, value: Value, target: Type) -> Value:
        """Return a value in a type that includes its own."""
        source = value.type
        if source == target:
            return value
        if source == NEVER:
            return Value(target, self.zero(target))
        if isinstance(source, Union):
            choices = [(condition, self.converted(case, target).text) for condition, case in self.by_case(value)]
            return Value(target, self.chosen(choices))
        if isinstance(target, Union):
            tag, case = self.case_for(source, target)
            return self.tagged(target, str(tag), self.converted(value, case))
        if isinstance(target, Composite):
            return self.composite(target, value.parts)
        if isinstance(source, ObjectKind):
            assert target == STRING, (source, target)
            return self.captured(source.value, STRING)
        assert family(source) == family(target), (source, target)
        return Value(target, value.text)

    def index(self, value: Value) -> str:
        """Print an integer as an int64. A greater one becomes the greatest, which is as far out of bounds."""
        choices = []
        for condition, case in self.by_case(value):
            if isinstance(case.type, NumberKind):
                is_wide = case.type.type.dtype == np.uint64
                choices.append(
                    (condition, f"({case.text} > INT64_MAX ? INT64_MAX : {case.text})" if is_wide else case.text)
                )
        return f"(int64_t){self.chosen(choices)}"

    def owners(self, value: Value) -> list[str]:
        """Return the owners that a value holds references to. The unused slots of a union are null."""
        match value.type:
            case ArrayKind() | Record():
                return [f"{value.text}.owner"]
            case ListType() | Boxed():
                return [f"(kg_owner *){value.text}"]
            case Composite():
                return [owner for part in value.parts for owner in self.owners(part)]
            case Union():
                return list(dict.fromkeys(owner for _, case in self.by_case(value) for owner in self.owners(case)))
        return []

    def table(self, type_: Type) -> str:
        """Return a pointer to the `kg_type` of a type, and define that if need be."""
        if type_ not in self._tables:
            kind, objects, fields = self._description(type_)
            listed = ", ".join(f"{{{offset}, {self.table(field)}}}" for offset, field in fields)
            name, count = f"kg_type{len(self._tables)}", rank_of(type_) or len(fields)
            members = f"{kind}, sizeof({self.name(type_)}), {self.add_objects(*objects)}, {count}"
            self.definitions.append(
                f"static const kg_type {name} = {{{members}, {f'(const kg_field[]){{{listed}}}' if fields else 0}}};"
            )
            self._tables[type_] = f"&{name}"
        return self._tables[type_]

    def _description(self, type_: Type) -> tuple[str, Sequence[object], list[tuple[str, Type]]]:
        """Return a type's kind, its objects, and its fields with their offsets, as support.h defines them."""
        name = self.name(type_)
        match type_:
            case ObjectKind(value):
                return "KG_CONSTANT", [value], []
            case NumberKind(number) if number.weak:
                return _PYTHON_KINDS[number.kind], [None], []
            case NumberKind() | ArrayKind() | Record():
                kind = {NumberKind: "KG_SCALAR", ArrayKind: "KG_ARRAY", Record: "KG_RECORD"}[type(type_)]
                return kind, [dtype_of(type_), dtype_of(type_).type], []
            case Composite(items, container):
                make = None if container is tuple else functools.partial(composite_value, container)
                split = _BOUNDS if container in (range, slice) else tuple if container is list else None
                return (
                    "KG_COMPOSITE",
                    [container, make, split],
                    [(f"offsetof({name}, f{k})", each) for k, each in enumerate(items)],
                )
            case ListType(cell):
                return "KG_BOXED" if cell.is_boxed else "KG_LIST", [list], [("0", cell.item)]
            case Boxed(cls, cells):
                # An abstract class stands for one of Python's iterators or views, which needs no test.
                is_abstract = cls.__module__ == Iterator.__module__
                return "KG_BOXED", [None if is_abstract else cls], [("0", cell.item) for cell in cells]
        assert isinstance(type_, Union), type_
        offsets = (
            "0" if isinstance(c, ObjectKind) else f"offsetof({name}, {self._slot(type_, c)})" for c in type_.cases
        )
        return "KG_UNION", [None], list(zip(offsets, type_.cases, strict=True))
