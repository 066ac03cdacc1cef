"""The program of a function that is emitted as source: its arguments, and the checks that it can make with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.contract import Contract, make_contract
from kernelgen.analysis.flattened import sized_axes, spelled_out
from kernelgen.analysis.index_ranges import index_range
from kernelgen.analysis.types import infer_types
from kernelgen.codegen.checks import Checking
from kernelgen.codegen.nodes import Program
from kernelgen.codegen.pipeline import Machine, generate
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import region_of, try_region
from kernelgen.ir.data import ArrayArgument, Scalar, strides_of
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.faults import Fault
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import FALSE, all_of, compare, simplify
from kernelgen.ir.numtype import INDEX
from kernelgen.ir.printing import show
from kernelgen.legality.plan import completed
from kernelgen.legality.verdict import legal_plan
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.runtime.c import cpu_machine
from kernelgen.runtime.sizes import contract_shape

BROKEN_CONTRACT = "the sizes are not as it assumes"
_TARGETS = ("c", "opencl", "cuda")


def machine_for(kernel: KernelIR, target: str) -> Machine:
    """Return the machine that code for a target is generated for."""
    if target not in _TARGETS:
        raise KernelgenError(unknown("target for generated code", target, _TARGETS))
    return cpu_machine(kernel) if target == "c" else Machine(target=target)


def _entry_checks(ref: Ref, axis: int, extent: Expr, kernel: KernelIR) -> list[tuple[Expr, Fault]] | None:
    """Return the test on the sizes that an index such as `i*m + j` is out of bounds, with its fault.

    The list is empty if that cannot happen. Return None if there is no exact test.
    """
    domain, loops = ref.scope.domain & kernel.assumed, ref.scope.loops
    bounds = index_range(spelled_out(ref, axis), loops, domain, _holds_on)
    if not (bounds and bounds.is_exact):
        return None
    is_outside = p.LogicalOr((compare(bounds.least, "<", 0), compare(bounds.greatest, ">=", extent)))
    runs = condition_of(domain.without(loops).given(kernel.assumed))
    what = f"the index {kernel.shown_index(ref.name, axis, ref.index[axis])} of {show(kernel.declared(ref.expr))}"
    fault = Fault(f"{what} is out of bounds", ref.instruction.place)
    fails = all_of([runs, is_outside])
    return [(fails, fault)] if fails != FALSE else []


def _holds_on(condition: Expr, region: Region) -> bool:
    """Return whether a condition is known to hold at every point of a region."""
    return region <= (try_region(condition, variables(condition)) or Region.nothing())


def _axes_of_unknown_length(kernel: KernelIR, arrays: Mapping[str, ArrayArgument]) -> set[tuple[str, int]]:
    """Return the axes, each after its array's name, on which the caller may pass more than was inferred."""
    axes = set()
    for name, array in arrays.items():
        for axis, slack in enumerate(array.slack):
            is_open = slack is None or (kernel.arrays[name].shape or ())[axis] is None
            # The length is fixed if the strides of other axes depend on it.
            if is_open and (array.strides or axis == array.axis_order(len(array.slack))[0]):
                axes.add((name, axis))
    return axes


def _checking(kernel: KernelIR, args: Sequence[ArrayArgument | Scalar], has_host_code: bool) -> Checking:
    """Return the checks of an emitted function.

    By default it makes those that its signature allows. With `check_bounds=True` it takes every extent, and makes all.
    """
    arrays = {arg.name: arg for arg in args if isinstance(arg, ArrayArgument)}
    check_bounds = kernel.options.check_bounds
    unknown_axes = _axes_of_unknown_length(kernel, arrays) if check_bounds is None else set()
    refs_by_axis = sized_axes(kernel.written) if has_host_code and check_bounds is not False else {}

    checked_on_entry, entry_checks = set(), []
    for name, axis in sorted(refs_by_axis.keys() - unknown_axes):
        extent = contract_shape(arrays[name])[axis]
        tests = [_entry_checks(ref, axis, extent, kernel) for ref in refs_by_axis[name, axis]]
        if None not in tests:
            checked_on_entry.add((name, axis))
            entry_checks += [check for checks in tests for check in checks or ()]
    has_status = has_host_code or bool(check_bounds)
    return Checking(
        frozenset(checked_on_entry), tuple(dict.fromkeys(entry_checks)), frozenset(unknown_axes), has_status
    )


def _allowed_sizes(contract: Contract, inferred: Mapping[str, Expr], passed: set[str]) -> Region:
    """Return the values of the `passed` sizes and the `inferred` extents for which the contract holds."""
    allowed = region_of(contract.condition)
    return allowed.without(allowed.names - passed - inferred.keys())


def _arguments(kernel: KernelIR, contract: Contract, inferred: Mapping[str, Expr]) -> list[ArrayArgument | Scalar]:
    """Return the declared arguments with their types, then the extents that are not `inferred` but are needed."""
    types = infer_types(kernel.written, {})
    args: list[ArrayArgument | Scalar] = []
    needed: set[str] = set()
    for arg in contract.args:
        arg = replace(arg, type=types[arg.name])
        if isinstance(arg, ArrayArgument):
            shape = tuple(simplify(substitute(extent, inferred)) for extent in contract_shape(arg))
            arg = replace(arg, shape=shape)
            needed |= variables(*strides_of(arg))
            if kernel.options.check_bounds:
                needed |= variables(*shape)
        args.append(arg)
    return [*args, *(Scalar(extent.name, INDEX) for extent in contract.extents if extent.name in needed)]


def emitted_program(kernel: KernelIR, target: str, has_host_code: bool = True, checks_sizes: bool = True) -> Program:
    """Check a kernel, and generate the program of a function that is called without kernelgen.

    With `has_host_code`, it can test its sizes on entry; without `checks_sizes`, it leaves the contract to its caller.
    """
    machine = machine_for(kernel, target)
    legal_plan(kernel)
    kernel = completed(kernel)
    with budget("the bounds check"):
        contract = make_contract(kernel, exact=True)
    inferred = {extent.name: extent.default for extent in contract.extents if extent.default is not None}
    args = _arguments(kernel, contract, inferred)

    with budget("the bounds check"):
        checking = _checking(kernel, args, has_host_code)
        allowed = _allowed_sizes(contract, inferred, {arg.name for arg in args})
        forbidden = (Region.everything() - allowed).simplified()
        breaks_contract = simplify(substitute(condition_of(forbidden), inferred))
    if has_host_code and checks_sizes and breaks_contract != FALSE:
        checking = replace(checking, entry_checks=((breaks_contract, Fault(BROKEN_CONTRACT)), *checking.entry_checks))
    program = generate(kernel, args, machine, replace(checking, checks_finite=kernel.options.check_finite))
    if has_host_code or breaks_contract == FALSE:
        return program
    return replace(
        program, unchecked=(f"whether {show(breaks_contract)}, which it assumes to be false", *program.unchecked)
    )
