"""C functions that users register, and the preambles that go in front of generated code."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeAlias, TypeVar, cast

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError
from kernelgen.ir.numtype import NumpyType, NumType, to_dtype
from kernelgen.support.signatures import tuples

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from kernelgen.ir.data import AddressSpace
    from kernelgen.ir.expr import Expr, Invocation
    from kernelgen.ir.instruction import Instruction
    from kernelgen.ir.kernel import KernelIR

T = TypeVar("T")
_NO_CALLABLES: Mapping[str, ScalarCallable] = MappingProxyType({})


@dataclass(frozen=True)
class ValueArgDescriptor:
    """Says that an operand or a result of a C function is one number."""


@dataclass(frozen=True)
class FixedStrideArrayDimTag:
    """The distance, in elements, between neighbours on one axis of a sub-array."""

    stride: Expr
    layout_nesting_level: int | None = None


@dataclass(frozen=True)
class ArrayArgDescriptor:
    """Says how a sub-array that a C function gets a pointer to lies in memory."""

    shape: tuple[Expr, ...]
    address_space: AddressSpace
    dim_tags: tuple[FixedStrideArrayDimTag, ...]

    def copy(self, **changes: object) -> Self:
        return _changed(self, changes)


ArgDescriptor: TypeAlias = ValueArgDescriptor | ArrayArgDescriptor


class Operand(NamedTuple):
    """An operand of a call. `expr` stands for it in the pymbolic expression that a function makes of its call."""

    expr: Expr

    def __str__(self) -> str:
        return str(self.expr)


class OperandMapper(Protocol):
    """The `expression_to_code_mapper` that a function gets when it prints its own calls."""

    def __call__(
        self, expr: Expr, prec: object = None, type_context: object = None, needed_dtype: NumpyType | None = None
    ) -> Operand: ...

    def rec(self, expr: Expr, type_context: object = None, needed_dtype: NumpyType | None = None) -> Expr: ...

    def infer_type(self, expr: Expr) -> NumpyType: ...


def _changed(original: T, changes: Mapping[str, object]) -> T:
    copied = copy.copy(original)
    vars(copied).update(changes)
    return copied


class ScalarCallable:
    """A function that the target's compiler knows. It writes its results, and no other variable of the kernel.

    A subclass defines `with_types`, and `generate_preambles` if the function needs a definition. In the mappings
    `arg_id_to_dtype` and `arg_id_to_descr`, the keys 0, 1, ... are the operands, and -1, -2, ... the results.
    """

    name: str
    arg_id_to_dtype: Mapping[int, NumpyType | DTypeLike | None] | None
    arg_id_to_descr: Mapping[int, ArgDescriptor] | None
    name_in_target: str | None

    def __init__(
        self,
        name: str,
        arg_id_to_dtype: Mapping[int, NumpyType | DTypeLike | None] | None = None,
        arg_id_to_descr: Mapping[int, ArgDescriptor] | None = None,
        name_in_target: str | None = None,
    ) -> None:
        # A subclass may be a frozen dataclass.
        vars(self).update(
            name=name, arg_id_to_dtype=arg_id_to_dtype, arg_id_to_descr=arg_id_to_descr, name_in_target=name_in_target
        )

    def copy(self, **changes: object) -> Self:
        return _changed(self, changes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def is_ready_for_codegen(self) -> bool:
        return self.arg_id_to_dtype is not None and self.arg_id_to_descr is not None

    def with_types(self, arg_id_to_dtype: Mapping[int, NumpyType], callables_table: T) -> tuple[Self, T]:
        """Return a copy with `name_in_target` and `arg_id_to_dtype` for these types, and `callables_table`."""
        return self, callables_table

    def with_descrs(self, arg_id_to_descr: Mapping[int, ArgDescriptor], callables_table: T) -> tuple[Self, T]:
        """Return a copy with `arg_id_to_descr` for these shapes and strides, and `callables_table`."""
        return self.copy(arg_id_to_descr=arg_id_to_descr), callables_table

    def emit_call(self, expression_to_code_mapper: OperandMapper, expression: Invocation, target: object) -> Expr:
        """Return the C for a call inside an expression, as a pymbolic expression."""
        return p.Call(
            p.Variable(self.name_in_target or self.name), self._operands(expression, expression_to_code_mapper)
        )

    def emit_call_insn(
        self, insn: Instruction, target: object, expression_to_code_mapper: OperandMapper
    ) -> tuple[Expr, bool]:
        """Return the C for a call that is a whole right side, and whether its value is the first result.

        By default `c, d = f(a, b)` is `c = f(a, b, &d)`. A sub-array is a pointer, and so is never returned.
        """
        mapper, results = expression_to_code_mapper, insn.assignees
        is_array = [
            isinstance((self.arg_id_to_descr or {}).get(-1 - k), ArrayArgDescriptor) for k in range(len(results))
        ]
        is_returned = bool(results) and not is_array[0]
        pointers = [
            mapper.rec(result) if is_pointer else p.Call(p.Variable("&"), (mapper.rec(result),))
            for result, is_pointer in zip(results, is_array, strict=True)
        ]
        operands = self._operands(cast("Invocation", insn.expression), mapper)
        return p.Call(p.Variable(self.name_in_target or self.name), (*operands, *pointers[is_returned:])), is_returned

    def _operands(self, call: Invocation, mapper: OperandMapper) -> tuple[Expr, ...]:
        """Return the operands of a call, each converted to the type of its parameter."""
        dtypes = {k: NumpyType(dtype) for k, dtype in (self.arg_id_to_dtype or {}).items() if dtype is not None}
        return tuple(mapper.rec(operand, None, dtypes.get(k)) for k, operand in enumerate(call.parameters))

    def generate_preambles(self, target: object) -> Iterable[tuple[str, str]]:
        """Return (key, C text) pairs. The texts are emitted in the order of their keys, one for each key."""
        return ()


def overrides(function: ScalarCallable, method: str) -> bool:
    """Return whether a function's class has its own version of a method."""
    return getattr(type(function), method) is not getattr(ScalarCallable, method)


@dataclass(frozen=True, eq=False)
class TypedFunction:
    """A registered function, specialised for the types of its arguments."""

    callable: ScalarCallable
    arguments: tuple[NumType, ...]
    results: tuple[NumType, ...]

    @property
    def name(self) -> str:
        return str(self.callable.name)

    @property
    def c_name(self) -> str:
        return self.callable.name_in_target or self.callable.name

    @property
    def arg_dtypes(self) -> tuple[NumpyType, ...]:
        return tuple(NumpyType(argument.dtype) for argument in self.arguments)

    @property
    def result_dtypes(self) -> tuple[NumpyType, ...]:
        return tuple(NumpyType(result.dtype) for result in self.results)

    def described(self, descriptors: Mapping[int, ArgDescriptor]) -> TypedFunction:
        """Specialise the function for the shapes of one call, by calling its `with_descrs`."""
        return replace(self, callable=self.callable.with_descrs(descriptors, _NO_CALLABLES)[0])


def resolve_function(
    function: ScalarCallable, given: Sequence[NumType], assigned: Sequence[NumType | None] = (None,)
) -> TypedFunction:
    """Specialise a function for the `given` argument types, by calling its `with_types`.

    `assigned` has an entry for each result: the type of the variable that receives it, if that is known.
    """
    keys = range(-1, -1 - len(assigned), -1)
    offered = {k: NumpyType(argument.dtype) for k, argument in enumerate(given)}
    typed, _ = function.with_types(dict(offered), _NO_CALLABLES)
    if any(assigned) and any((typed.arg_id_to_dtype or {}).get(key) is None for key in keys):
        offered |= {key: NumpyType(known.dtype) for key, known in zip(keys, assigned, strict=True) if known}
        typed, _ = function.with_types(offered, _NO_CALLABLES)
    dtypes = {
        key: NumType(to_dtype(dtype, repr(function.name)))
        for key, dtype in (typed.arg_id_to_dtype or {}).items()
        if dtype is not None
    }
    result_keys = sorted((key for key in dtypes if key < 0), reverse=True)
    if result_keys != list(keys):
        raise KernelgenError(
            f"the call of {function.name!r} takes {len(keys)} result{'s' * (len(keys) != 1)}, but for "
            f"({', '.join(map(str, given))}) its with_types gives {len(result_keys)}. Results have the keys -1, -2, ..."
        )
    arguments = tuple(dtypes.get(k) or NumType(argument.dtype) for k, argument in enumerate(given))
    return TypedFunction(typed, arguments, tuple(dtypes[key] for key in keys))


@dataclass(frozen=True)
class PreambleInfo:
    """The argument of a preamble generator."""

    kernel: KernelIR
    seen_dtypes: frozenset[NumpyType]
    seen_functions: frozenset[TypedFunction]
    seen_atomic_dtypes: frozenset[NumpyType] = frozenset()


PreambleGenerator = Callable[[PreambleInfo], Iterable[tuple[str, str]] | None]


def preamble_texts(
    kernel: KernelIR, target: object, types: Iterable[NumType], functions: Iterable[TypedFunction]
) -> tuple[str, ...]:
    """Return a kernel's preambles in the order of their keys. Of several with one key, the first counts."""
    info = PreambleInfo(kernel, frozenset(NumpyType(used.dtype) for used in types), frozenset(functions))

    def entries() -> Iterator[tuple[str, str]]:
        yield from kernel.preambles
        for generator in kernel.preamble_generators:
            yield from generator(info) or ()
        for function in sorted(info.seen_functions, key=lambda function: function.c_name):
            yield from function.callable.generate_preambles(target) or ()

    texts: dict[str, str] = {}
    for key, text in tuples(entries(), [2], "preambles", "(key, text)"):
        texts.setdefault(str(key), text)
    return tuple(texts[key] for key in sorted(texts))
