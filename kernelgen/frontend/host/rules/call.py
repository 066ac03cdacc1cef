"""One call, as the rules see it, and the ways in which they can answer."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, cast

from kernelgen.frontend.host.program import Case, HostFunction, Operand, Primitive, PythonCall
from kernelgen.frontend.host.trial import Outcome, Raises, try_call
from kernelgen.frontend.host.types import RANDOM_GENERATORS, Cell, Composite, Type, has_cells, is_constant, widened
from kernelgen.frontend.host.values import type_of
from kernelgen.frontend.python.callees import Callee, callee_of, callee_of_call, parameters_of
from kernelgen.frontend.python.graph import FunctionOptions, Member
from kernelgen.frontend.python.kinds import NumberKind
from kernelgen.frontend.python.watching import Watched

LIBRARY = "kernelgen.frontend.host.library"
# The library keeps CPython's errors whatever the options of its caller.
_LIBRARY_OPTIONS = FunctionOptions(
    boundscheck=True, checks_arithmetic=True, fastmath=False, allows_threads=False, uses_cache=True
)


class Site(Protocol):
    """The operation that makes a call, in the program that is being typed."""

    @property
    def watched(self) -> Watched: ...

    def cell(self, key: object, length: int | None = None, is_boxed: bool = False) -> Cell:
        """Return the cell of a container that the operation makes. It is the same one each time for one key."""

    def function(self, callee: Callee, arguments: Mapping[str, Type], is_own: bool) -> HostFunction:
        """Return a function for these arguments. If it `is_own`, no other operation shares it or its cells."""


def as_passed(type_: Type) -> Type:
    """Return the type with which a value enters or leaves a function. Of numbers, only a bool stays a constant."""
    if isinstance(type_, NumberKind) and type_.type.kind == "b":
        return type_
    return widened(type_)


def _no_cells(key: object) -> Cell:
    raise AssertionError("a constant holds no container")


def literal(value: object) -> Operand:
    """Return an operand that is a constant."""
    return Operand(type_of(value, _no_cells, is_known=True))


def packed(*parts: Operand) -> Operand:
    """Return an operand that is the tuple of others."""
    return Operand(Composite(tuple(part.type for part in parts)), parts=parts)


@dataclass(frozen=True)
class Call:
    function: object
    args: tuple[Operand, ...]
    keywords: Mapping[str, Operand]
    site: Site
    options: FunctionOptions

    @property
    def types(self) -> list[Type]:
        """The types of the positional arguments."""
        return [arg.type for arg in self.args]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.args, *self.keywords.values())

    @property
    def method(self) -> str | None:
        """The name of the method that is called on the first argument, if it is a method."""
        return self.function.name if isinstance(self.function, Member) and self.function.is_method else None

    @property
    def attribute(self) -> str | None:
        return self.function.name if isinstance(self.function, Member) and not self.function.is_method else None

    def is_of(self, *functions: object) -> bool:
        return any(self.function is function for function in functions)

    def with_function(self, function: object, *args: Operand) -> Call:
        return replace(self, function=function, args=args, keywords={})

    def constant(self, value: object) -> Case:
        """Answer that the result is known."""
        result = type_of(value, _no_cells, is_known=True)
        assert is_constant(result)
        return Case(Primitive.CONSTANT, (), result)

    def primitive(self, primitive: Primitive, result: Type, *operands: Operand) -> Case:
        """Answer with a primitive, on the call's own arguments unless others are given."""
        return Case(primitive, operands or self.args, result)

    def trial(self, with_empty_lists: bool = True) -> Outcome:
        def new_cell(key: tuple[object, ...]) -> Cell:
            return self.site.cell(key, is_boxed=key[-1] is not list)

        keywords = {name: operand.type for name, operand in self.keywords.items()}
        function, owner = self._callable, getattr(self.function, "__self__", None)
        if isinstance(owner, (*RANDOM_GENERATORS, random.Random)):
            function = getattr(copy.deepcopy(owner), function.__name__)
        return try_call(function, self.types, keywords, new_cell, with_empty_lists)

    @property
    def _callable(self) -> Callable[..., object]:
        return cast("Callable[..., object]", self.function)

    def in_python(self, result: Type, writes_operands: bool = False, has_effects: bool = False) -> Case:
        """Answer that Python makes the call."""
        return Case(
            PythonCall(self._callable, tuple(self.keywords), writes_operands, has_effects), self.operands, result
        )

    def in_library(self, function: Callable[..., object], *args: Operand) -> Case:
        """Answer with a function of `library/`, on the call's own arguments unless others are given."""
        callee = callee_of(function, _LIBRARY_OPTIONS, Watched())
        assert callee
        return (self.with_function(function, *args) if args else self).invoke(callee)

    def callee(self) -> Callee | None:
        """Return the callee, if the function is one that is compiled from its source."""
        return callee_of_call(self.function, self.options, self.site.watched)

    def invoke(self, callee: Callee) -> Case:
        """Answer with a call of a function that is compiled from its source."""
        try:
            bound = callee.bind(self.args, self.keywords)
        except TypeError as error:
            raise Raises(str(error)) from error
        operands: dict[str, Operand] = {}
        for position, parameter in enumerate(parameters_of(callee.definition, takes_varargs=True)):
            if parameter.kind is parameter.VAR_POSITIONAL:
                operands[parameter.name] = packed(*self.args[position:])
            elif parameter.name in bound:
                operands[parameter.name] = bound[parameter.name]
        types = {name: as_passed(operand.type) for name, operand in operands.items()}
        module = callee.function.__module__ or ""
        is_own = module == f"{LIBRARY}.lists" or (module.startswith(LIBRARY) and any(map(has_cells, types.values())))
        function = self.site.function(callee, types, is_own)
        return Case(function, tuple(operands.values()), function.result)
