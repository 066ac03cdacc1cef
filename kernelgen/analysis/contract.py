"""A kernel's contract: what each call must satisfy for the proofs about the kernel to hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import element, refs_by_variable
from kernelgen.analysis.bounds import affine_shapes, overruns
from kernelgen.analysis.conflicts import conflict_region, precedes
from kernelgen.analysis.flattened import sized_indices
from kernelgen.analysis.index_overflow import index_overflows
from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.analysis.tree import Order, order_as_listed
from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.ir.affine import between, equal, is_affine, region_of
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.expr import Expr, reductions_in, variables
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR, Requirement
from kernelgen.ir.linear import add, difference, from_terms, simplify, terms
from kernelgen.ir.numtype import INDEX
from kernelgen.polyhedra.region import Region

# Stands for an array's actual extent in a Solver's value.
EXTENT = "'extent"


@dataclass(frozen=True)
class Solver:
    """A way to find a parameter from an array that was passed: `value`, with EXTENT for the length of `axis`."""

    parameter: str
    array: str
    axis: int
    value: Expr


@dataclass(frozen=True)
class ArrayExtent:
    """An extra parameter, `name`, for the length of an axis that the kernel's own parameters do not fix.

    It is `default` for an array that the call allocates, and at most `limit` for one that is passed.
    """

    name: str
    array: str
    axis: int
    default: Expr | None
    limit: Expr | None


@dataclass(frozen=True)
class Contract:
    """What a call needs to know to find the sizes, check them and allocate outputs.

    The shapes of `args`, and the `condition` that must hold, are over the parameters and the `extents`.
    """

    args: tuple[ArrayArgument | Scalar, ...]
    outputs: tuple[str, ...]
    # Outputs whose old values are never seen, so that they can be allocated without clearing.
    overwritten: frozenset[str]
    solvers: tuple[Solver, ...]
    extents: tuple[ArrayExtent, ...]
    condition: Expr
    # Parameters that only strides and offsets use. Calls take those from the arrays.
    idle_parameters: frozenset[str]
    # Whether some indices can be checked only once the sizes are known; see `flattened`.
    has_sized_indices: bool

    @functools.cached_property
    def allocatable(self) -> frozenset[str]:
        """Return the outputs that a call may leave out."""
        return frozenset(array.name for array in self.arrays if array.name in self.outputs and not array.declared_input)

    @functools.cached_property
    def arrays(self) -> tuple[ArrayArgument, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, ArrayArgument))


def _extent_name(array: str, axis: int) -> str:
    return f"{array}'size{axis}"


def _ranked_solvers(array: ArrayArgument) -> Iterator[tuple[tuple[bool, bool, int], Solver]]:
    """Yield (rank, solver) for an array. Lower is better: exact axes come first, open ones last, then longer ones."""
    for axis, extent in enumerate(array.shape or ()):
        if extent is None:
            continue
        if isinstance(extent, p.Max) and len(variables(extent)) == 1:
            extent = next(child for child in extent.children if variables(child))
        coefficients = terms(extent)
        for term, coefficient in coefficients.items():
            rest = from_terms({other: c for other, c in coefficients.items() if other != term})
            if isinstance(term, p.Variable) and term.name not in variables(rest):
                value = simplify(p.FloorDiv(difference(p.Variable(EXTENT), rest), coefficient))
                rank = array.slack[axis] != 0, array.slack[axis] is None, -coefficients.get(1, 0)
                yield rank, Solver(term.name, array.name, axis, value)


def solvers_of(args: Iterable[ArrayArgument | Scalar]) -> tuple[Solver, ...]:
    """Return the ways to find parameters from the arguments' shapes, the best first."""
    ranked = (item for arg in args if isinstance(arg, ArrayArgument) for item in _ranked_solvers(arg))
    return tuple(solver for _, solver in sorted(ranked, key=lambda item: item[0]))


def _with_extents(kernel: KernelIR, exact: bool) -> tuple[KernelIR, list[ArrayExtent]]:
    """Return the written kernel with a new parameter for each extent that its own do not fix, and those.

    With `exact`, as for emitted code, an inferred extent is taken as it is rather than as a
    least length, and declared strides hold. Calls bring arrays into a dense layout instead.
    """
    extents = []

    def shaped(array: ArrayArgument) -> ArrayArgument:
        shape = list(array.shape or ())
        for axis, (extent, slack) in enumerate(zip(shape, array.slack, strict=True)):
            if extent is None or (slack != 0 and not exact):
                limit = None if slack is None or extent is None else add(extent, slack)
            elif not is_affine(extent, kernel.parameters):
                limit = extent
            else:
                continue
            extents.append(ArrayExtent(_extent_name(array.name, axis), array.name, axis, extent, limit))
            shape[axis] = p.Variable(extents[-1].name)
        if exact:
            return replace(array, shape=tuple(shape))
        return replace(array, shape=tuple(shape), strides=None, offset=0)

    args = [shaped(arg) if isinstance(arg, ArrayArgument) else arg for arg in kernel.written.args]
    return replace(kernel.written, args=(*args, *(Scalar(e.name, INDEX) for e in extents))), extents


_ErrorMaker = Callable[[KernelIR, Region, type[KernelgenError]], KernelgenError]


def _hazards(kernel: KernelIR) -> Iterator[tuple[Region, Region, _ErrorMaker]]:
    """Yield each access that, for some sizes, is out of bounds or reads an unwritten temporary.

    Each entry is (the sizes at which it fails, the sizes at which it runs at all, a function that makes its error).
    """

    for overrun in overruns(kernel, affine_shapes(kernel)):
        yield overrun.cells.onto(kernel.parameters), overrun.ref.cells.onto(kernel.parameters), overrun.error
    liveness_of = liveness_as_listed(kernel)
    for name, temporary in kernel.temporary_variables.items():
        if temporary.table or temporary.is_vouched_for:
            continue
        liveness = liveness_of(name)
        if not liveness.open_reads:
            for read in liveness.unwritten:
                yield read.cells.onto(kernel.parameters), Region.everything(), read.error


def _is_overwritten(kernel: KernelIR, array: ArrayArgument) -> bool:
    """Return whether the kernel is sure to write every element of an array, and reads none."""
    refs = refs_by_variable(kernel).get(array.name, [])
    if array.strides or not all(ref.is_write for ref in refs):
        return False
    ranges = []
    for axis, extent in enumerate(array.shape or ()):
        if extent is None or not is_affine(extent, kernel.parameters):
            return False
        ranges.append(between(0, element(axis), extent))
    elements = Region.intersection(ranges) & kernel.assumed
    return elements <= Region.union(ref.footprint for ref in refs if ref.is_certain)


def used_names(kernel: KernelIR) -> set[str]:
    """Return the names that a kernel reads, or that its domains, assumptions and shapes mention."""
    used = set(kernel.assumed.names)
    for instruction in kernel.instructions:
        reductions = (node.domain for node in reductions_in(instruction.expression))
        used.update(instruction.reads, instruction.domain.names, *(domain.names for domain in reductions))
    used |= variables(*(bound for array in kernel.arrays.values() for bound in array.lower_bounds))
    return used | variables(
        *(extent for array in kernel.arrays.values() for extent in array.shape or () if extent is not None)
    )


def _has_strides_in_c(kernel: KernelIR) -> bool:
    """Return whether the user's C indexes an array by declared strides, which each call must then match."""
    return any(
        kernel.arrays[name].strides for i in kernel.instructions for name in i.indexed_by_c & kernel.arrays.keys()
    )


def _ranges_of_narrow_sizes(kernel: KernelIR) -> dict[str, Region]:
    """Return the values that each size of a narrow `index_dtype` can have. A longer array would overflow outputs."""
    if kernel.index_dtype == INDEX.dtype:
        return {}
    stop = 2 ** (8 * kernel.index_dtype.itemsize - 1)
    sizes = (name for name in sorted(kernel.parameters) if kernel.arg_dict[name].dtype == kernel.index_dtype)
    return {name: between(-stop, name, stop) for name in sizes}


def make_contract(kernel: KernelIR, exact: bool = False) -> Contract:
    """Build a kernel's contract. Raise if an access is out of bounds whenever it runs.

    A branch for sizes below 1, such as `if (n == 0) x(1) = 0`, only rules those sizes out.
    With `exact`, arrays must have just the inferred extents and the declared strides, as for emitted code.
    """
    written, extents = _with_extents(kernel, exact)
    allowed = written.assumed
    positive = Region.intersection(region_of(p.Comparison(p.Variable(n), ">=", 1)) for n in kernel.parameters)
    usual = allowed if (allowed & positive).is_empty else allowed & positive
    for failing_sizes, running_sizes, make_error in _hazards(written):
        if running_sizes & written.assumed <= failing_sizes and not (running_sizes & usual).is_empty:
            raise make_error(written, failing_sizes, KernelgenError)
        allowed -= failing_sizes
    allowed -= Region.union(overflow.wrap.sizes for overflow in index_overflows(kernel))
    if not exact:
        allowed &= Region.intersection(_ranges_of_narrow_sizes(kernel).values())
    declared = [arg for arg in kernel.written.args if isinstance(arg, ArrayArgument)]
    outputs = [arg for arg in declared if arg.declared_output or arg.name in written.written_variables]
    return Contract(
        args=written.args[: len(kernel.args)],
        outputs=tuple(arg.name for arg in outputs),
        overwritten=frozenset(
            arg.name for arg in outputs if not arg.declared_input and _is_overwritten(kernel.written, arg)
        ),
        solvers=solvers_of(declared),
        extents=tuple(extents),
        condition=condition_of(allowed.simplified()),
        has_sized_indices=any(sized_indices(kernel.written)) or _has_strides_in_c(kernel),
        idle_parameters=kernel.parameters - used_names(kernel.written),
    )


def broken_condition(kernel: KernelIR, sizes: Mapping[str, int]) -> KernelgenError:
    """Return the error that explains why the contract's condition does not hold for these sizes."""
    point = equal(sizes.items())
    for assumption in kernel.assumptions:
        if (assumption.region & point).is_empty:
            values = ", ".join(f"{name}={sizes[name]}" for name in sorted(assumption.region.names))
            if isinstance(assumption, Requirement):
                return ArgumentError(
                    f"kernel {kernel.name!r}: for {values}, {assumption.reason}. It needs {assumption.text}."
                )
            return ArgumentError(
                f"kernel {kernel.name!r} assumes '{assumption.text}', which does not hold for {values}"
            )
    for name, fitting in _ranges_of_narrow_sizes(kernel).items():
        if (fitting & point).is_empty:
            return ArgumentError(
                f"kernel {kernel.name!r}: {name}={sizes[name]} does not fit its index_dtype, {kernel.index_dtype}"
            )
    for overflow in index_overflows(kernel):
        if not (overflow.wrap.sizes & point).is_empty:
            return overflow.error(kernel, point)
    written, _ = _with_extents(kernel, exact=False)
    make_error = next(make_error for failing, _, make_error in _hazards(written) if not (failing & point).is_empty)
    return make_error(written, point, ArgumentError)


def reads_precede_writes(kernel: KernelIR, order: Order, output: str, other: str) -> bool:
    """Return whether no element is read as `other` once it has been written as `output`."""
    refs = refs_by_variable(kernel)
    for write in (ref for ref in refs.get(output, ()) if ref.is_write):
        for read in (ref for ref in refs.get(other, ()) if not ref.is_write):
            first, second = write.instruction.id, read.instruction.id
            # The user's C may write one result before it has read all its operands.
            is_interleaved = first == second and not write.instruction.target
            earlier = precedes(order.shared(first, second), is_interleaved or order.rank[first] < order.rank[second])
            if read.instruction.accumulates and {output, read.instruction.target} <= write.instruction.reads:
                # As the user wrote it, each term went into the output at once.
                earlier = Region.everything()
            if not (conflict_region(write, read) & earlier & kernel.assumed).is_empty:
                return False
    return True


def may_share_memory(kernel: KernelIR, output: str, other: str) -> bool:
    """Return whether passing one array as both `output` and `other` leaves the result unchanged."""
    written = kernel.written
    order = order_as_listed(written)
    return other not in written.written_variables and reads_precede_writes(written, order, output, other)
