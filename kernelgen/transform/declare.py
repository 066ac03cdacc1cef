"""Declarations: what the user states about a kernel, such as dtypes, options and assumptions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields, replace
from typing import Any, TypeVar

import islpy as isl
import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.tree import flatten
from kernelgen.analysis.types import infer_types
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import substitute_region
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Variable
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Expr, TypeCast, as_index, constant, substitute
from kernelgen.ir.instruction import Independence, Instruction, Role
from kernelgen.ir.kernel import STYLES, Assumption, KernelIR, Options
from kernelgen.ir.linear import simplify
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.match import select
from kernelgen.ir.numtype import INDEX, NumType, to_dtype
from kernelgen.ir.reindex import substitute_in
from kernelgen.legality.calls import inline_calls
from kernelgen.legality.plan import unchecked_plan
from kernelgen.support.signatures import integer, name_list
from kernelgen.syntax.domains import parse_assumption
from kernelgen.transform.common import DTypeLike, Names, declaration, require_array

V = TypeVar("V", bound=Variable)

# loopy's options. Those without effect switch its own checks, wrappers and comments.
_OLD_SPELLINGS = {"write_cl": "write_code", "cl_build_options": "build_options"}
_UNSUPPORTED = ("edit_code",)
_WITHOUT_EFFECT = (
    "allow_fp_reordering", "allow_terminal_colors", "annotate_inames", "check_dep_resolution",
    "cl_exec_manage_array_events", "disable_global_barriers", "enforce_array_accesses_within_bounds",
    "enforce_variable_access_ordered", "insert_gbarriers", "no_numpy", "skip_arg_checks", "write_wrapper",
)  # fmt: skip


def _can_hold(target: NumType, value: complex) -> bool:
    """Return whether a type holds a number. A float may be rounded, but nothing may be truncated or overflow."""
    if target.kind in "fc":
        parts = (abs(value.real), abs(value.imag))
        return all(part <= float(np.finfo(target.dtype).max) or not part < math.inf for part in parts)
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target.dtype).min, np.iinfo(target.dtype).max)
    return not isinstance(value, complex) and low <= value <= high and value == int(value)


def _fixed_value(arg: Scalar, value: object) -> Expr:
    """Return the constant, in the argument's type, that is to take a scalar argument's place."""
    number = value.item() if isinstance(value, np.generic) else value
    if arg.type and isinstance(number, (int, float, complex)) and not _can_hold(arg.type, number):
        raise KernelgenError(f"{arg.name!r} is {arg.type.dtype}, which cannot hold {number}")
    if arg.type and arg.type.is_index:
        return as_index(integer(value, f"the value of {arg.name!r}"))
    if not isinstance(value, (np.number, np.bool_, int, float, complex)):
        raise KernelgenError(f"the value of {arg.name!r} must be a number, not {value!r}")
    if isinstance(value, np.generic):
        return TypeCast(arg.type or NumType(to_dtype(value.dtype, repr(arg.name))), constant(value.item()))
    return TypeCast(arg.type, constant(value)) if arg.type else constant(value)


@declaration
def fix_parameters(kernel: KernelIR, /, within: str | None = None, **values: complex | np.generic) -> KernelIR:
    """Replace scalar arguments by constants: `fix_parameters(knl, n=8)`."""
    if len(select(kernel, within)) < len(kernel.instructions):
        raise KernelgenError("fix_parameters cannot fix a parameter for only some of the instructions")
    scalars = {arg.name: arg for arg in kernel.args if isinstance(arg, Scalar)}
    for name in values:
        if name not in scalars:
            raise KernelgenError(f"kernel {kernel.name!r}: {unknown('parameter', name, scalars)}")
    constants = {name: _fixed_value(scalars[name], value) for name, value in values.items()}

    def size(expr: Expr) -> Expr:
        return simplify(substitute(expr, constants))

    def fixed(variable: V) -> V:
        if not isinstance(variable, ArrayVariable):
            return variable
        extents = (None if extent is None else size(extent) for extent in variable.shape or ())
        shape = tuple(max(extent, 0) if isinstance(extent, int) else extent for extent in extents)
        sized = replace(variable, shape=shape, strides=variable.strides and tuple(map(size, variable.strides)))
        sized = replace(sized, lower_bounds=normal_bounds(*map(size, sized.lower_bounds)))
        return replace(sized, offset=size(sized.offset)) if isinstance(sized, ArrayArgument) else sized

    def fixed_domain(domain: Domain) -> Domain:
        return replace(
            domain,
            constraints=tuple(substitute_region(constraint, constants) for constraint in domain.constraints),
            parameters=domain.parameters.difference(constants),
            elements={name: substitute(element, constants) for name, element in domain.elements.items()},
        )

    def edit(kernel: KernelIR) -> KernelIR:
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
            domains=tuple(map(fixed_domain, kernel.domains)),
        )

    return kernel.edited(edit)


def _add_dtypes(kernel: KernelIR, dtype_dict: Mapping[str, DTypeLike]) -> KernelIR:
    """Give variables their dtypes. A size or index may take any integer dtype; any other cannot change."""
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
    return kernel.with_types(types)


def with_index_dtype(kernel: KernelIR, index_dtype: DTypeLike, sizes: Iterable[str]) -> KernelIR:
    """Set the kernel's `index_dtype`, and give that dtype to the parameters `sizes`."""
    dtype = to_dtype(index_dtype, "index_dtype")
    if dtype.kind != "i":
        raise KernelgenError(f"index_dtype must be a signed integer dtype, not {dtype}")
    return _add_dtypes(kernel, dict.fromkeys(sizes, dtype)).edited(lambda form: replace(form, index_dtype=dtype))


def _infer(kernel: KernelIR, expect_completion: bool) -> KernelIR:
    whole = inline_calls(kernel) if kernel.callables_table else kernel
    return kernel.with_types(infer_types(whole.written, {}, partial=not expect_completion))


@declaration
def add_dtypes(kernel: KernelIR, dtype_dict: Mapping[str, DTypeLike]) -> KernelIR:
    """Declare dtypes: `add_dtypes(knl, {"a,b": np.float32})`."""
    return _add_dtypes(kernel, dtype_dict)


@declaration
def infer_unknown_types(kernel: KernelIR, expect_completion: bool = False) -> KernelIR:
    """Declare the dtypes that follow from the known ones. With `expect_completion`, all must follow."""
    return _infer(kernel, expect_completion)


@declaration
def add_and_infer_dtypes(
    kernel: KernelIR,
    dtype_dict: Mapping[str, DTypeLike],
    expect_completion: bool = False,
    kernel_name: str | None = None,
) -> KernelIR:
    """Declare dtypes as `add_dtypes` does, and then those that follow, as `infer_unknown_types` does."""
    if kernel_name not in (None, kernel.name):
        return kernel.with_kernel(add_and_infer_dtypes(kernel[kernel_name or ""], dtype_dict, expect_completion))
    return _infer(_add_dtypes(kernel, dtype_dict), expect_completion)


def updated_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """Return options with the user's changes, which are checked. loopy's spellings are accepted."""
    names = [option.name for option in fields(Options)]
    changes = {_OLD_SPELLINGS.get(name, name): value for name, value in changes.items() if name not in _WITHOUT_EFFECT}
    for name in _UNSUPPORTED:
        if changes.pop(name, False):
            raise KernelgenError(f"the option {name} is not supported")
    for name, value in changes.items():
        if name not in names:
            raise KernelgenError(unknown("option", name, names))
        if name == "build_options":
            changes[name] = tuple(value.split() if isinstance(value, str) else map(str, value or ()))
        elif name == "style":
            if value not in STYLES:
                raise KernelgenError(unknown("style", value, STYLES))
        elif name == "vector_bytes" and value not in (None, 16, 32, 64):
            raise KernelgenError(f"vector_bytes must be 16, 32 or 64, not {value!r}")
        elif name in ("thread_threshold", "stream_threshold", "prefetch_distance"):
            changes[name] = integer(value, name, least=0)
        elif name != "vector_bytes" and value not in (True, False, getattr(Options, name)):
            raise KernelgenError(f"the option {name} must be True or False, not {value!r}")
    return replace(options, **changes)


@declaration
def set_options(kernel: KernelIR, /, *switches: Names | Options | Mapping[str, object], **options: object) -> KernelIR:
    """Set options by keyword, or switch them on by name.

    fastmath        let the compiler regroup arithmetic (False)
    fma             allow fused multiply-add (True)
    thread_threshold  on the CPU, a `g` loop with fewer operations than about this runs on one thread (0)
    stream_threshold  on x86-64, `vec` loops write an output of more bytes than this past the caches (0: never)
    prefetch_distance  on the CPU, `vec` loops ask for their arguments about this many bytes ahead (0: not)
    reproducible    on the CPU, atomic updates always go to private copies, for the same bits on every run (False)
    check_bounds    check the indices and values that are not proven (on); True adds emitted arguments for that
    vector_bytes    the width of `vec` on the CPU: 16, 32 or 64 (the machine's)
    style           on the CPU, "plain" keeps the schedule's loops and leaves vectors to the compiler ("tuned")
    build_options   more flags for the target's compiler
    debug           keep the source and the library, with the user's lines for gdb and perf (False)
    check_finite    on the CPU, run in written order and stop at the first NaN or infinity (False)
    write_code      print the generated code (False)
    trace_assignments  print a line for each assignment as it runs (False)
    trace_assignment_values  the same, with the value (False)
    return_dict     `knl(queue, ...)` returns its outputs by name (False)
    """
    changes: dict[str, object] = {}
    for switch in (*switches, options):
        given = vars(switch) if isinstance(switch, Options) else switch
        changes |= given if isinstance(given, Mapping) else dict.fromkeys(name_list(given), True)
    return kernel.edited(lambda kernel: replace(kernel, options=updated_options(kernel.options, changes)))


@declaration
def assume_independent(kernel: KernelIR, inames: Names, arrays: Names) -> KernelIR:
    """Declare that no two iterations of `inames` share an element of `arrays`, where data decides that.

    This covers indices and loop bounds that are read from arrays.
    Nothing checks it. If it is false, a parallel or reordered loop gives wrong results.
    """
    loops, names = name_list(inames), name_list(arrays)
    kernel.require_loops(loops)
    for name in names:
        require_array(kernel, name)
    facts = tuple(Independence(kernel.new_independence_label(), name, tuple(map(p.Variable, loops))) for name in names)
    return kernel.with_meaning().with_instructions(
        replace(i, independence=i.independence + facts) if set(loops) <= set(i.loops) else i
        for i in kernel.instructions
    )


@declaration
def redefine(kernel: KernelIR) -> KernelIR:
    """Make the present order of execution the kernel's meaning, whatever was written. Races are still refused."""
    plan = unchecked_plan(kernel)
    listed = list(flatten(plan.tree))
    rank = {instruction.id: k for k, instruction in enumerate(listed)}
    accumulators = {instruction.target for instruction in listed if instruction.accumulates}
    writers: dict[str, list[str]] = defaultdict(list)
    for instruction in (instruction for instruction in listed if instruction.target in accumulators):
        writers[instruction.target].append(instruction.id)

    def as_written(instruction: Instruction) -> Instruction:
        # Barriers have become cuts between loops, and the present order outranks what was declared.
        earlier = frozenset(key for key in instruction.depends_on if rank.get(key, len(rank)) < rank[instruction.id])
        # No later declaration may part the start, the updates and the result of a reduction.
        used = (key for name in instruction.dependency_names() for key in writers.get(name, ()))
        earlier |= {key for key in used if rank[key] < rank[instruction.id]}
        origin = {loop: p.Variable(loop) for loop in instruction.loops}
        return replace(instruction, written_id=instruction.id, origin=origin, role=Role.WRITTEN, depends_on=earlier)

    temporaries = {
        name: replace(t, alias_of=None, is_partial_result=False) for name, t in plan.kernel.temporary_variables.items()
    }
    instructions = tuple(map(as_written, listed))
    return replace(
        plan.kernel, instructions=instructions, temporary_variables=temporaries, priorities=(), splits=(), meaning=None
    )


def assumption_of(given: object, domains: Iterable[Domain], written: Set[str]) -> Assumption:
    """Parse an assumption, less what it says of the `written` variables that bound loops of `domains`."""
    data = {name for domain in domains for name in domain.parameters if name in written}
    return Assumption(" ".join(str(given).split()), parse_assumption(given, data=data))


def _with_parameters(kernel: KernelIR, names: Sequence[str], text: str) -> KernelIR:
    """Make parameters of the scalar arguments that the assumption `text` names."""
    scalars = {arg.name: arg.type or INDEX for arg in kernel.args if isinstance(arg, Scalar)}
    for name in names:
        if name not in scalars:
            raise KernelgenError(f"in '{text}': {unknown('parameter', name, scalars)}")
        if scalars[name].kind not in "iu":
            raise KernelgenError(f"in '{text}': {name!r} must be an integer, not {scalars[name]}")
    return kernel.with_types({name: replace(INDEX, dtype=scalars[name].dtype) for name in names})


@declaration
def assume(kernel: KernelIR, assumptions: str | isl.Set | isl.BasicSet) -> KernelIR:
    """Declare a condition on integer arguments, such as "n mod 16 = 0". Each call checks it.

    What it says of a temporary that bounds a loop is neither checked nor relied on.
    """
    assumption = assumption_of(assumptions, kernel.domains, kernel.written_variables)
    if others := sorted(assumption.region.names - kernel.parameters):
        kernel = _with_parameters(kernel, others, assumption.text)
    if (assumption.region & kernel.assumed).is_empty:
        raise KernelgenError(f"with '{assumption.text}', the assumptions hold for no value of the parameters")
    return kernel.edited(lambda kernel: replace(kernel, assumptions=(*kernel.assumptions, assumption)))
