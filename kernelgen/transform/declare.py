"""Declarations: what the user says of a kernel, rather than changes to how it runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.tree import flatten
from kernelgen.analysis.types import infer_types
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import substitute_region
from kernelgen.ir.data import Array, ArrayArgument, Scalar, Variable
from kernelgen.ir.expr import Expr, TypeCast, as_index, constant, substitute
from kernelgen.ir.instruction import Independence, Instruction, Role
from kernelgen.ir.kernel import Kernel, Options
from kernelgen.ir.linear import simplify
from kernelgen.ir.numtype import NumType, to_dtype
from kernelgen.ir.reindex import substitute_in
from kernelgen.schedule.plan import unchecked_plan
from kernelgen.signatures import name_list
from kernelgen.transform.recording import declaration, integer

V = TypeVar("V", bound=Variable)


def _fixed_value(arg: Scalar, value: Any) -> Expr:
    if arg.type and arg.type.is_index:
        return as_index(integer(value, f"the value of {arg.name!r}"))
    if not isinstance(value, (np.number, np.bool_, int, float, complex)):
        raise KernelgenError(f"the value of {arg.name!r} must be a number, not {value!r}")
    if isinstance(value, np.generic):
        return TypeCast(arg.type or NumType(to_dtype(value.dtype, repr(arg.name))), constant(value.item()))
    return TypeCast(arg.type, constant(value)) if arg.type else constant(value)


@declaration
def fix_parameters(kernel: Kernel, /, **values: Any) -> Kernel:
    """Replace scalar arguments by constants: `fix_parameters(knl, n=8)`."""
    scalars = {arg.name: arg for arg in kernel.args if isinstance(arg, Scalar)}
    for name in values:
        if name not in scalars:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('parameter', name, scalars)}")
    constants = {name: _fixed_value(scalars[name], value) for name, value in values.items()}

    def size(expr: Expr | None) -> Expr | None:
        return None if expr is None else simplify(substitute(expr, constants))

    def fixed(variable: V) -> V:
        if not isinstance(variable, Array):
            return variable
        shape = tuple(max(e, 0) if isinstance(e, int) else e for e in map(size, variable.shape or ()))
        sized = replace(variable, shape=shape, strides=variable.strides and tuple(map(size, variable.strides)))
        return replace(sized, offset=size(sized.offset)) if isinstance(sized, ArrayArgument) else sized

    def edit(kernel: Kernel) -> Kernel:
        assumptions = [replace(a, region=substitute_region(a.region, constants)) for a in kernel.assumptions]
        for assumption in assumptions:
            if assumption.region.is_empty:
                raise KernelgenError(f"kernel {kernel.name!r} assumes '{assumption.text}', which {values} breaks")
        return replace(
            kernel,
            args=tuple(fixed(arg) for arg in kernel.args if arg.name not in constants),
            temporary_variables={name: fixed(t) for name, t in kernel.temporary_variables.items()},
            instructions=tuple(substitute_in(instruction, constants) for instruction in kernel.instructions),
            assumptions=tuple(a for a in assumptions if a.region.names),
        )

    return kernel.edited(edit)


def with_types(kernel: Kernel, types: Mapping[str, NumType]) -> Kernel:
    def typed(variable: V) -> V:
        return replace(variable, type=types.get(variable.name, variable.type))

    def edit(kernel: Kernel) -> Kernel:
        temporaries = {name: typed(t) for name, t in kernel.temporary_variables.items()}
        return replace(kernel, args=tuple(map(typed, kernel.args)), temporary_variables=temporaries)

    return kernel.edited(edit)


def _add_dtypes(kernel: Kernel, dtype_dict: Mapping[str, Any]) -> Kernel:
    known = {**kernel.arg_dict, **kernel.written.temporary_variables}
    types = {}
    for name, spec in ((name, spec) for names, spec in dtype_dict.items() for name in name_list(names)):
        if name not in known:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('variable', name, known)}")
        dtype, old = to_dtype(spec, repr(name)), known[name].type
        if old and old.is_index and name in kernel.parameters:
            if dtype.kind not in "iu":
                raise KernelgenError(f"{name!r} is used as a size or index, so it must be an integer, not {dtype}")
            types[name] = replace(old, dtype=dtype)
        elif old and old.dtype != dtype:
            raise KernelgenError(f"{name!r} has dtype {old} already, and cannot become {dtype}")
        else:
            types[name] = NumType(dtype)
    return with_types(kernel, types)


def _infer(kernel: Kernel, expect_completion: bool) -> Kernel:
    types = infer_types(kernel.written, {}, partial=not expect_completion)
    return with_types(kernel, types)


@declaration
def add_dtypes(kernel: Kernel, dtype_dict: Mapping[str, Any]) -> Kernel:
    """Declare dtypes: `add_dtypes(knl, {"a,b": np.float32})`."""
    return _add_dtypes(kernel, dtype_dict)


@declaration
def infer_unknown_types(kernel: Kernel, expect_completion: bool = False) -> Kernel:
    """Declare the dtypes that follow from the known ones. With `expect_completion`, a gap is an error."""
    return _infer(kernel, expect_completion)


@declaration
def add_and_infer_dtypes(kernel: Kernel, dtype_dict: Mapping[str, Any], expect_completion: bool = False) -> Kernel:
    """`add_dtypes`, then `infer_unknown_types`."""
    return _infer(_add_dtypes(kernel, dtype_dict), expect_completion)


def updated_options(options: Options, changes: Mapping[str, Any]) -> Options:
    names = [option.name for option in fields(Options)]
    changes = dict(changes)
    for name, value in changes.items():
        if name not in names:
            raise KernelgenError(unknown("option", name, names))
        if name == "build_options":
            changes[name] = tuple(value.split() if isinstance(value, str) else map(str, value or ()))
        elif name == "vector_bytes" and value not in (None, 16, 32, 64):
            raise KernelgenError(f"vector_bytes must be 16, 32 or 64, not {value!r}")
        elif name != "vector_bytes" and value not in (True, False):
            raise KernelgenError(f"the option {name} must be True or False, not {value!r}")
    return replace(options, **changes)


@declaration
def set_options(kernel: Kernel, /, *switches: str, **options: Any) -> Kernel:
    """Set options by keyword, or switch them on by name.

    fastmath        let the compiler regroup arithmetic (False)
    fma             allow fused multiply-add (True)
    check_bounds    check indices that are not affine as the kernel runs (False)
    vector_bytes    the width of `vec` on the CPU: 16, 32 or 64 (the machine's)
    build_options   more flags for the target's compiler
    write_code      print the generated code (False)
    """
    changes = {**dict.fromkeys(name_list(switches), True), **options}
    return kernel.edited(lambda kernel: replace(kernel, options=updated_options(kernel.options, changes)))


@declaration
def assume_independent(kernel: Kernel, inames: Any, arrays: Any) -> Kernel:
    """Vouch that different iterations of `inames` never meet through an indirect index into `arrays`.

    Nothing checks this. If it is false, a parallel or reordered loop gives wrong results.
    """
    loops, names = name_list(inames), name_list(arrays)
    kernel.require_loops(loops)
    for name in names:
        if name not in kernel.arrays:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('array', name, kernel.arrays)}")
    entries = tuple(Independence(len(kernel.history), name, tuple(map(p.Variable, loops))) for name in names)
    return kernel.with_meaning().with_instructions(
        replace(i, independence=i.independence + entries) if set(loops) <= set(i.loops) else i
        for i in kernel.instructions
    )


@declaration
def redefine(kernel: Kernel) -> Kernel:
    """Take the present order as the meaning, whatever was written. Races are still refused."""
    plan = unchecked_plan(kernel)

    def as_written(instruction: Instruction) -> Instruction:
        origin = {loop: p.Variable(loop) for loop in instruction.loops}
        return replace(instruction, written_id=instruction.id, origin=origin, role=Role.WRITTEN)

    temporaries = {
        name: replace(t, alias_of=None, is_partial_result=False) for name, t in plan.kernel.temporary_variables.items()
    }
    instructions = tuple(map(as_written, flatten(plan.tree)))
    return replace(
        plan.kernel, instructions=instructions, temporary_variables=temporaries, priorities=(), splits=(), meaning=None
    )
