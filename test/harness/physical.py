"""A second race check, on physical addresses: it runs the typed statement tree and watches every access.

It shares nothing with the legality check. The tree has its storage, launches and barriers by then, so this also judges
the passes that come after the check. Two accesses to one address race if one is a write, they are not both atomic, and
they are made by different threads, vector lanes, groups, or lanes with no barrier between them. Two writes of one
value do not race.
"""

import ast
import functools
import itertools
import math
import operator
from dataclasses import replace
from unittest import mock

import numpy as np

from kernelgen.api.emission import emitted_program
from kernelgen.codegen import nodes, pipeline
from kernelgen.ir.data import AddressSpace
from kernelgen.ir.formulas import formula
from kernelgen.ir.linear import COMPARISONS

MOST_STATEMENTS = 60_000
# What memory holds before it is written. Edges of tiles may compute with it, but no result may depend on it.
GARBAGE = 77
OPERATIONS = {
    **COMPARISONS,
    **{"+": np.add, "*": np.multiply, "/": np.divide, "//": np.floor_divide, "%": np.remainder},
    **{"&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor, "min": np.minimum, "max": np.maximum},
    **{"<<": np.left_shift, ">>": np.right_shift, "shift<<": np.left_shift, "shift>>": np.right_shift},
}
FUNCTIONS = {
    **{"minus": np.negative, "neg": np.negative, "~": np.invert, "not": operator.not_},
    **{"abs": np.abs, "fabs": np.abs, "floor": np.floor, "cast": lambda value: value},
}


class Race(AssertionError):
    """Two accesses that nothing orders."""


class TooLong(Exception):
    """The program runs more than MOST_STATEMENTS statements."""


class _Leave(Exception):
    """A `break`."""


class Memory:
    """One variable or array. Each address remembers who wrote it last, and who has read or updated it since."""

    def __init__(self, name, size, contents=None, space=AddressSpace.PRIVATE, is_variable=False):
        self.name, self.size, self.space, self.is_variable = name, size, space, is_variable
        self.contents = {} if contents is None else contents
        self.accesses = {}

    def touch(self, address, kind, thread, value=None):
        assert 0 <= address < self.size, f"{self.name}[{address}] is outside its {self.size} elements"
        seen = self.accesses.setdefault(address, {"read": set(), "write": set(), "atomic": set()})
        is_rewrite = kind == "write" and np.array_equal(self.contents.get(address, ()), value, equal_nan=True)
        for other_kind, others in seen.items():
            if (kind == "write" and not is_rewrite) or other_kind != kind:
                for other in others:
                    if self.are_concurrent(other, thread):
                        raise Race(f"{self.name}[{address}]: a {other_kind} by {other} races with a {kind} by {thread}")
        if kind == "write" and not is_rewrite:
            for others in seen.values():
                others.clear()
        seen[kind].add(thread)

    def are_concurrent(self, one, other):
        """A thread is a path of (kind, which run of the construct, which of its iterations, barriers so far)."""
        for (kind, run, position, barriers), (_, other_run, other_position, other_barriers) in zip(
            one, other, strict=False
        ):
            fenced = 0 if self.space is AddressSpace.LOCAL else 1
            if run != other_run or barriers[fenced] != other_barriers[fenced]:
                return False
            if position != other_position:
                # To call a loop independent is a promise about memory, and not about variables.
                return not (kind == "independent" and self.is_variable)
        return False


class Machine:
    """Runs statements as generators, which stop at each barrier. `scope` maps names to integers and to Memory."""

    def __init__(self, is_device):
        self.is_device = is_device
        self.runs = itertools.count()
        self.statements_left = MOST_STATEMENTS

    def place(self, target, scope, thread):
        if isinstance(target, nodes.Var):
            return scope[target.name], 0
        buffer = target.buffer
        index = [int(self.value(axis, scope, thread)) for axis in target.index]
        steps = (position * formula(stride)(scope) for position, stride in zip(index, buffer.strides, strict=True))
        return scope[buffer.name], formula(buffer.offset)(scope) + sum(steps)

    def value(self, value, scope, thread):
        match value:
            case nodes.Index(expr):
                return np.asarray(formula(expr)(scope)).astype(value.dtype)[()]
            case nodes.Const(text):
                return value.dtype.type(float(text) if value.dtype.kind == "f" else ast.literal_eval(text))
            case nodes.Var(name) if not isinstance(scope[name], Memory):
                return value.dtype.type(scope[name])
            case nodes.Var() | nodes.Load():
                memory, address = self.place(value, scope, thread)
                memory.touch(address, "read", thread)
                return memory.contents.get(address, value.dtype.type(GARBAGE))
        operands = (self.value(arg, scope, thread) for arg in value.args)
        if value.name == "select":
            return self.value(value.args[1 if next(operands) else 2], scope, thread)
        if value.name in ("and", "or"):
            result = (all if value.name == "and" else any)(operands)
        elif value.name in FUNCTIONS:
            result = FUNCTIONS[value.name](*operands)
        else:
            result = functools.reduce(OPERATIONS[value.name], operands)
        return np.asarray(result).astype(value.dtype)[()]

    def block(self, body, scope, thread):
        """`thread` is a list of one path, so that a lane can go on under a new path after a barrier."""
        scope = dict(scope)
        for statement in body:
            self.statements_left -= 1
            if self.statements_left < 0:
                raise TooLong
            yield from self.statement(statement, scope, thread)

    def statement(self, statement, scope, thread):
        match statement:
            case nodes.Let(target, value, is_constant):
                found = self.value(value, scope, thread[0])
                is_index = is_constant and target.dtype == nodes.INT64
                scope[target.name] = int(found) if is_index else Memory(target.name, 1, {0: found}, is_variable=True)
            case nodes.Declare(buffer, pool):
                scope[buffer.name] = Memory(buffer.name, scope[buffer.name].size if pool else size_of(buffer, scope))
            case nodes.Assign(target, value):
                found, (memory, address) = self.value(value, scope, thread[0]), self.place(target, scope, thread[0])
                memory.touch(address, "write", thread[0], found)
                memory.contents[address] = found
            case nodes.Atomic(target, operation, value):
                found, (memory, address) = self.value(value, scope, thread[0]), self.place(target, scope, thread[0])
                memory.touch(address, "atomic", thread[0])
                old = memory.contents[address].astype(value.dtype)
                memory.contents[address] = OPERATIONS[operation](old, found).astype(target.dtype)
            case nodes.If(test, then, otherwise):
                yield from self.block(then if self.value(test, scope, thread[0]) else otherwise, scope, thread)
            case nodes.CompoundStatement(body):
                yield from self.block(body, scope, thread)
            case nodes.For():
                yield from self.loop(statement, scope, thread)
            case nodes.DeviceCall():
                self.launch(statement, scope)
            case nodes.Sync():
                yield statement
            case nodes.Break():
                raise _Leave
            case _:
                raise NotImplementedError(statement)

    def loop(self, loop, scope, thread):
        is_parallel = not self.is_device and loop.tag.kind in ("g", "vec", "simd")
        if loop.is_parallel_if is not None:
            is_parallel = self.value(loop.is_parallel_if, scope, thread[0])
        if loop.accumulators:
            # Each lane has its own copy of those.
            is_parallel = False
        kind, run = loop.tag.kind if is_parallel else "independent" * loop.is_independent, next(self.runs)
        for position in range(formula(loop.first)(scope), formula(loop.last)(scope) + 1, loop.step):
            own = [(*thread[0], (kind, run, position, (0, 0)))] if kind else thread
            try:
                yield from self.block(loop.body, scope | {loop.name: position}, own)
            except _Leave:
                return

    def launch(self, call, scope):
        is_local = [isinstance(s, nodes.Declare) and s.buffer.space is AddressSpace.LOCAL for s in call.body]
        local = [statement.buffer for statement in itertools.compress(call.body, is_local)]
        body = list(itertools.compress(call.body, map(operator.not_, is_local)))
        run = next(self.runs)
        for group in itertools.product(*(range(formula(count)(scope)) for count in call.groups)):
            shared = {buffer.name: Memory(buffer.name, size_of(buffer, scope), space=buffer.space) for buffer in local}
            numbers = {f"'g.{axis}": number for axis, number in enumerate(group)}
            self.group(call, body, scope | shared | numbers, ("group", run, group, (0, 0)))

    def group(self, call, body, scope, path):
        threads = {lane: [()] for lane in itertools.product(*map(range, call.lanes))}
        running = {
            lane: self.block(body, scope | {f"'l.{axis}": number for axis, number in enumerate(lane)}, thread)
            for lane, thread in threads.items()
        }
        # All barriers so far, and those that fence global memory too.
        barriers = (0, 0)
        while True:
            for lane, thread in threads.items():
                thread[0] = (path, ("lane", path, lane, barriers))
            reached, *others = (next(lane, None) for lane in running.values())
            if any(other is not reached for other in others):
                raise Race("the lanes of a group do not all reach the same barrier")
            if reached is None:
                return
            barriers = (barriers[0] + 1, barriers[1] + reached.fences_global)


def size_of(buffer, scope):
    return math.prod(max(1, formula(extent)(scope)) for extent in buffer.shape)


def scalar_program(knl, target):
    """The statement tree with its `vec` loops still loops, and without run-time checks."""
    with mock.patch.multiple(
        pipeline,
        vectorize=lambda program, **_: program,
        keep_in_registers=lambda program, **_: program,
        privatise_updates=lambda program, **_: program,
        add_prefetches=lambda program: program,
    ):
        unchecked = knl.ir.edited(lambda form: replace(form, options=replace(form.options, check_bounds=False)))
        return emitted_program(unchecked, target)


def run_watched(program, values):
    """Run a scalar program on dense arrays in C order, which it updates. Raise Race at the first race."""
    is_device = any(isinstance(statement, nodes.DeviceCall) for statement in nodes.statements_in(program.body))
    scope = {name: int(values[name]) for name in program.integers}
    arrays = {argument.name: values[argument.name] for argument in program.arguments if argument.name not in scope}
    for name, array in arrays.items():
        scope[name] = Memory(name, array.size, dict(enumerate(array.flat)), AddressSpace.GLOBAL)
    for allocation in program.allocations:
        size = max(size_of(buffer, scope) for buffer in (allocation.buffer, *allocation.followers))
        scope[allocation.buffer.name] = Memory(allocation.buffer.name, size, space=AddressSpace.GLOBAL)
    with np.errstate(all="ignore"):
        assert not list(Machine(is_device).block(program.body, scope, [()])), "a barrier outside any launch"
    for name, array in arrays.items():
        array.flat = list(scope[name].contents.values())
