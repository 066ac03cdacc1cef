"""Check the invariants of the statement tree that the printers rely on. The tests run this after each pass.

- Each variable and buffer is declared before its use, and no name is declared twice in one block.
- A variable is used with the lanes that it was declared with.
- An access has one scalar index for each axis of its buffer, and a mask with its own lanes.
- The two sides of an assignment agree in lanes and in type.
- Constants, loop variables and read-only buffers are not written.
- The condition of an `if` is a scalar, and the step of a loop is positive.
- A `break` leaves a loop that runs on neither threads nor vectors.
- Barriers stand inside launches, and launches do not nest.
- Each run-time check has its number.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from kernelgen.codegen.checks import FaultCode
from kernelgen.codegen.nodes import (
    BOOL,
    STATUS,
    THREADS,
    Assign,
    Atomic,
    Break,
    CompoundStatement,
    Declare,
    DeviceCall,
    For,
    If,
    Index,
    Let,
    Load,
    Program,
    Statement,
    Sync,
    Value,
    Var,
    hardware_index,
    name_of,
    subvalues,
    used_values,
)
from kernelgen.ir.expr import variables
from kernelgen.ir.tags import Tag, TagKind


class _BrokenInvariant(Exception):
    pass


@dataclass(frozen=True)
class _Binding:
    """What a declaration says of a name."""

    lanes: int = 1
    is_constant: bool = False


@dataclass(frozen=True)
class _Surroundings:
    """The declarations that a block sees, the innermost loop around it, and whether it is inside a launch."""

    bindings: dict[str, _Binding]
    loop: For | None = None
    is_in_launch: bool = False


_CONSTANT = _Binding(is_constant=True)
_HARDWARE_INDICES = {
    hardware_index(Tag(kind, axis)).name: _CONSTANT for kind in (TagKind.GROUP, TagKind.LANE) for axis in range(3)
}


def verify(program: Program, after_pass: str) -> None:
    """Raise an AssertionError that names the pass and the invariant, if a program breaks one."""
    names = [STATUS, THREADS, *(argument.name for argument in program.arguments)]
    names += [buffer.name for buffer, _ in program.tables]
    # A thread's part of a pool has a Declare of its own.
    names += [allocation.buffer.name for allocation in program.allocations if not allocation.per_thread]
    try:
        _verify_block(program.body, _Surroundings(dict.fromkeys(names, _Binding())))
    except _BrokenInvariant as broken:
        raise AssertionError(f"after the pass {after_pass}, in kernel {program.name!r}: {broken}") from None


def _verify_block(body: Iterable[Statement], outer: _Surroundings) -> None:
    inside = replace(outer, bindings=dict(outer.bindings))
    declared_here: set[str] = set()
    for statement in body:
        _verify_statement(statement, inside)
        if isinstance(statement, Let):
            name, binding = statement.target.name, _Binding(statement.target.lanes, statement.is_constant)
        elif isinstance(statement, Declare):
            name, binding = statement.buffer.name, _Binding()
        else:
            continue
        if name in declared_here:
            raise _BrokenInvariant(f"{name} is declared twice in one block")
        declared_here.add(name)
        inside.bindings[name] = binding


def _verify_statement(statement: Statement, around: _Surroundings) -> None:
    for value in subvalues(*used_values(statement)):
        _verify_value(value, around.bindings)
    match statement:
        case Let(target, value):
            _verify_sides_agree(target, value)
        case Assign(target, value):
            _verify_sides_agree(target, value)
            _verify_writable(target, around.bindings)
        case Atomic(target):
            _verify_writable(target, around.bindings)
        case If(test, then, otherwise):
            if test.lanes != 1:
                raise _BrokenInvariant("the condition of an if is a vector")
            _verify_block(then, around)
            _verify_block(otherwise, around)
        case For(name, step=step, body=body):
            if step < 1:
                raise _BrokenInvariant(f"loop {name} has the step {step}, which is not positive")
            _verify_block(body, replace(around, bindings=around.bindings | {name: _CONSTANT}, loop=statement))
        case CompoundStatement(body):
            _verify_block(body, around)
        case DeviceCall(name, body=body):
            if around.is_in_launch:
                raise _BrokenInvariant(f"launch {name} is inside another launch")
            _verify_block(body, _Surroundings(around.bindings | _HARDWARE_INDICES, is_in_launch=True))
        case Sync():
            if not around.is_in_launch:
                raise _BrokenInvariant("a barrier is outside all launches")
        case Break():
            if around.loop is None:
                raise _BrokenInvariant("a break is outside all loops")
            if around.loop.tag.kind in (TagKind.GROUP, TagKind.VECTOR, TagKind.SIMD):
                raise _BrokenInvariant(f"a break leaves the parallel loop {around.loop.name}")


def _verify_value(value: Value, bindings: dict[str, _Binding]) -> None:
    """Check one node of a value, without its operands."""
    if isinstance(value, Index):
        if undeclared := [name for name in variables(value.expr) if name not in bindings]:
            raise _BrokenInvariant(f"{min(undeclared)} is used where it is not declared")
    elif isinstance(value, (Var, Load)):
        name = name_of(value)
        if name not in bindings:
            raise _BrokenInvariant(f"{name} is used where it is not declared")
        if isinstance(value, Load):
            _verify_access(value)
        elif value.lanes != bindings[name].lanes:
            raise _BrokenInvariant(f"{name} is declared with {bindings[name].lanes} lanes and used with {value.lanes}")
    elif isinstance(value, FaultCode):
        raise _BrokenInvariant(f"a run-time check has no number: {value.fault.message}")


def _verify_access(load: Load) -> None:
    name, rank = load.buffer.name, len(load.buffer.strides)
    if len(load.index) != rank:
        raise _BrokenInvariant(f"{name} has rank {rank}, but an access to it has {len(load.index)} indices")
    if any(axis.lanes != 1 for axis in load.index):
        raise _BrokenInvariant(f"an index into {name} is a vector")
    if load.mask and load.mask.lanes != load.lanes:
        raise _BrokenInvariant(f"an access to {load.lanes} lanes of {name} has a mask of {load.mask.lanes}")


def _verify_sides_agree(target: Var | Load, value: Value) -> None:
    if target.lanes != value.lanes:
        raise _BrokenInvariant(f"{name_of(target)} has {target.lanes} lanes, but its value has {value.lanes}")
    # Vector code holds the booleans that it stores as bytes.
    is_boolean_from_byte = target.dtype == BOOL and value.dtype == np.uint8
    if target.dtype != value.dtype and not is_boolean_from_byte:
        raise _BrokenInvariant(f"{name_of(target)} has the type {target.dtype}, but its value has {value.dtype}")


def _verify_writable(target: Var | Load, bindings: dict[str, _Binding]) -> None:
    if isinstance(target, Var) and bindings[target.name].is_constant:
        raise _BrokenInvariant(f"the constant {target.name} is assigned")
    if isinstance(target, Load) and not target.buffer.is_written:
        raise _BrokenInvariant(f"the read-only buffer {target.buffer.name} is written")
