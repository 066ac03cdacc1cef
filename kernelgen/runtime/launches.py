"""The host's part of a device program: it allocates the temporaries, runs the outer loops, and launches."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelgen.codegen.nodes import (
    FIRST_CHECK,
    STATUS,
    Break,
    Buffer,
    CompoundStatement,
    Const,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Load,
    Op,
    Program,
    Statement,
    Value,
    contains,
)
from kernelgen.ir.formulas import formula
from kernelgen.runtime.device_api import Device, DeviceArray, Launcher
from kernelgen.runtime.faults import fault_error
from kernelgen.target.checks import DEVICE_REPORT_WORDS
from kernelgen.target.device import DeviceFunction
from kernelgen.target.large_tables import TableAllocation

_MOST_RECORDED_LAUNCHES = 256

# It fetches the value of a temporary with one element from the device. The host reads only such flags.
Fetch: TypeAlias = Callable[[str], int]
_OPERATIONS: dict[str, Callable[..., int]] = {"==": operator.eq, "!=": operator.ne, "not": operator.not_, "or": max}


def _evaluate(value: Value, sizes: Mapping[str, int], fetch: Fetch) -> int:
    """Return the value of an integer or a condition in the host's part of a program."""
    result: int
    match value:
        case Index(expr):
            result = formula(expr)(sizes)
        case Const(text):
            result = ast.literal_eval(text)
        case Load(buffer):
            result = fetch(buffer.name)
        case _:
            assert isinstance(value, Op)
            result = _OPERATIONS[value.name](*(_evaluate(arg, sizes, fetch) for arg in value.args))
    return result


def _interpret(
    body: Iterable[Statement], sizes: dict[str, int], fetch: Fetch
) -> Generator[tuple[DeviceCall, list[int]], None, bool]:
    """Run host statements, and yield each launch with its numbers of groups. Return whether a `break` was reached.

    At each launch, `sizes` holds the values of the loops around it.
    """
    for statement in body:
        match statement:
            case DeviceCall():
                groups = [formula(count)(sizes) for count in statement.groups]
                if min(groups) > 0:
                    yield statement, groups
            case For(name, first, last, step):
                for index in range(formula(first)(sizes), formula(last)(sizes) + 1, step):
                    sizes[name] = index
                    has_broken = yield from _interpret(statement.body, sizes, fetch)
                    if has_broken:
                        break
            case If(test, (Break(),)):
                if _evaluate(test, sizes, fetch):
                    return True
            case If(test, then, otherwise):
                yield from _interpret(then if _evaluate(test, sizes, fetch) else otherwise, sizes, fetch)
            case Let(target, value):
                sizes[target.name] = _evaluate(value, sizes, fetch)
            case CompoundStatement(inner):
                yield from _interpret(inner, sizes, fetch)
    return False


class _Launch(NamedTuple):
    call: DeviceCall
    launcher: Launcher
    groups: Sequence[int]
    # The function's arguments: the sizes and the tables, and None for those that each call gives.
    arguments: list[object]
    # The positions and the names of the latter.
    slots: list[tuple[int, str]]


# The variant of a launch's function that is to run, its launcher, and the numbers of groups to launch.
Choice: TypeAlias = tuple[DeviceFunction, Launcher, Sequence[int]]


class Launches:
    """All that a call does on the device, worked out once for its sizes.

    `choose` takes a launch and the groups that it needs. `tables` has the memory of each `TableAllocation`.
    """

    def __init__(
        self,
        device: Device,
        program: Program,
        sizes: Mapping[str, int],
        choose: Callable[[DeviceCall, Sequence[int]], Choice],
        tables: Mapping[str, object],
    ) -> None:
        self.device = device
        self.program = program
        self.sizes = sizes
        self.choose = choose
        self.tables = tables
        self.temporaries = temporary_sizes(program, sizes)
        # The launches in order, unless data decides them or they are too many. Each call then runs the host's part.
        self.recorded: list[_Launch] | None = None
        if not contains(program.body, Break):
            first = list(islice(self._launches({}), _MOST_RECORDED_LAUNCHES + 1))
            if len(first) <= _MOST_RECORDED_LAUNCHES:
                self.recorded = first

    def _launches(self, temporaries: Mapping[str, DeviceArray]) -> Iterator[_Launch]:
        def fetch(name: str) -> int:
            array = temporaries[name]
            on_host = np.zeros(array.shape, array.dtype)
            self.device.download(array, on_host)
            value: int = on_host[0]
            return value

        # No formula names a table, so the tables can share the dict of the sizes.
        known: dict[str, Any] = {**self.sizes, **self.tables}
        for call, needed_groups in _interpret(self.program.body, known, fetch):
            function, launcher, groups = self.choose(call, needed_groups)
            slots = [(k, argument.name) for k, argument in enumerate(function.arguments) if argument.name not in known]
            arguments = [known.get(argument.name) for argument in function.arguments]
            yield _Launch(call, launcher, groups, arguments, slots)

    def run(self, values: dict[str, object], after_each: Callable[[DeviceCall], None] | None = None) -> object:
        """Enqueue the launches, and return the last event. With run-time checks, wait, and raise if one has failed.

        `values` has each array's memory and the scalars that are not sizes. The temporaries are added to it.
        """
        device, checks, event = self.device, self.program.checks, None
        temporaries = {
            name: device.empty((count,), dtype, (dtype.itemsize,)) for name, count, dtype in self.temporaries
        }
        if checks:
            status = np.zeros(1 + max(DEVICE_REPORT_WORDS), np.int32)
            temporaries[STATUS] = device.empty(status.shape, status.dtype, status.strides)
            device.clear(temporaries[STATUS])
        for name, array in temporaries.items():
            values[name] = array.memory

        launches = self._launches(temporaries) if self.recorded is None else self.recorded
        for call, launcher, groups, template, slots in launches:
            arguments = template.copy()
            for position, name in slots:
                arguments[position] = values[name]
            event = launcher(groups, arguments)
            if after_each:
                after_each(call)

        if checks:
            device.download(temporaries[STATUS], status)
            if status[0]:
                low, high = map(int, status[list(DEVICE_REPORT_WORDS)])
                refused_index = high << 32 | low % 2**32
                raise fault_error(self.program.name, checks[status[0] - FIRST_CHECK], refused_index, self.sizes)
        return event


def temporary_sizes(program: Program, sizes: Mapping[str, int]) -> list[tuple[str, int, np.dtype]]:
    """Return the name, the number of elements and the dtype of each allocation that a call makes."""

    def count(buffer: Buffer) -> int:
        return math.prod(max(1, formula(extent)(sizes)) for extent in buffer.shape)

    allocations = (a for a in program.allocations if not isinstance(a, TableAllocation))
    return [(a.buffer.name, max(map(count, a.users)), a.buffer.dtype) for a in allocations]
