"""The sizes of a call: solving for the parameters from the arrays' shapes, and checking the shapes against them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import cast

from kernelgen.analysis.accesses import Ref
from kernelgen.analysis.contract import EXTENT, ArrayExtent, Contract, broken_condition
from kernelgen.analysis.flattened import reach, sized_indices
from kernelgen.analysis.size_equations import solve_together
from kernelgen.errors import ArgumentError, Place
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import Expr, variables
from kernelgen.ir.formulas import formula
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.lower_bounds import lower_bound, shape_text
from kernelgen.ir.printing import show
from kernelgen.polyhedra.budget import budget

# For an access and one of its axes, the least and the greatest index.
_IndexRanges = Mapping[tuple[Ref, int], tuple[int, int]]


def argument_error(kernel: KernelIR, message: str, place: Place | None = None) -> ArgumentError:
    return ArgumentError(f"kernel {kernel.name!r}: {message}", place)


def contract_shape(array: ArrayArgument) -> tuple[Expr, ...]:
    """Return the shape of one of a contract's arrays, in which every extent has an expression."""
    return cast("tuple[Expr, ...]", array.shape or ())


def evaluate_shape(shape: Iterable[Expr], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return a shape at the given sizes. A negative extent counts as zero."""
    return tuple(max(0, formula(extent)(sizes)) for extent in shape)


class SizeSolver:
    """Finds the sizes of one call, from the `shapes` of the arrays and the `parameters` that it passes."""

    def __init__(
        self, kernel: KernelIR, contract: Contract, shapes: Mapping[str, tuple[int, ...]], parameters: Mapping[str, int]
    ) -> None:
        self.kernel = kernel
        self.contract = contract
        self.shapes = shapes
        self.sizes = dict(parameters)
        # Where each parameter's value came from, for error messages.
        self.sources = dict.fromkeys(parameters, "as passed")

    def solve(self) -> dict[str, int]:
        """Return the values of the parameters and of the contract's extents, or raise if they break the contract."""
        contract = self.contract
        self._solve_parameters()
        index_ranges = self._index_ranges() if contract.has_sized_indices else {}
        for extent in contract.extents:
            self.sizes[extent.name] = self._length(extent, index_ranges)

        for array in contract.arrays:
            passed_shape = self.shapes.get(array.name)
            if passed_shape is not None and passed_shape != evaluate_shape(contract_shape(array), self.sizes):
                raise self._shape_error(array.name)
        self._check_bounds(index_ranges)
        if not formula(contract.condition)(self.sizes):
            with budget("the bounds check"):
                raise broken_condition(self.kernel, self.sizes)
        return self.sizes

    def _solve_parameters(self) -> None:
        sizes = self.sizes
        # One parameter may follow from another, so there are as many rounds as parameters.
        for _ in self.kernel.parameters:
            for solver in self.contract.solvers:
                if solver.parameter in sizes or solver.array not in self.shapes:
                    continue
                if variables(solver.value) <= {*sizes, EXTENT}:
                    length = self.shapes[solver.array][solver.axis]
                    sizes[solver.parameter] = formula(solver.value)({**sizes, EXTENT: length})
                    self.sources[solver.parameter] = f"from the shape of {solver.array!r}"

        if self.kernel.parameters - self.contract.idle_parameters - sizes.keys():
            self._solve_together()
        self.sizes = dict.fromkeys(self.contract.idle_parameters, 0) | sizes
        if missing := self.kernel.parameters - self.sizes.keys():
            name = min(missing)
            raise argument_error(self.kernel, f"the parameter {name!r} follows from no shape; pass it as {name}=...")

    def _solve_together(self) -> None:
        """Find the parameters that only several extents together give."""
        with budget("solving for the sizes"):
            solution = solve_together(self.kernel.written, self.shapes, self.sizes)
        if solution is None:
            missing = self.kernel.parameters - self.contract.idle_parameters - self.sizes.keys()
            names = [name for name in self.shapes if missing & variables(*filter(None, self._declared_shape(name)))]
            needs = "; ".join(map(self._describe_need, names))
            raise argument_error(self.kernel, f"no values of {', '.join(sorted(missing))} fit: {needs}")
        for name in solution.keys() - self.sizes.keys():
            self.sizes[name], self.sources[name] = formula(solution[name])({}), "from the shapes together"

    def _index_ranges(self) -> _IndexRanges:
        """Return the ranges of the indices, such as `i*m + j`, that are affine only once the sizes are known."""
        with budget("the bounds check"):
            return {index: reach(*index, self.sizes) for index in sized_indices(self.kernel.written)}

    def _length(self, extent: ArrayExtent, index_ranges: _IndexRanges) -> int:
        """Return the length of an axis that the parameters do not fix: as it was passed, or as it must be allocated."""
        sizes = self.sizes
        if extent.array in self.shapes:
            length = self.shapes[extent.array][extent.axis]
            if extent.limit is not None:
                assert extent.default is not None
                if length > max(0, formula(extent.limit)(sizes)) or length < formula(extent.default)(sizes):
                    raise self._shape_error(extent.array)
            return length

        needed = [
            high + 1
            for (ref, axis), (_, high) in index_ranges.items()
            if (ref.name, axis) == (extent.array, extent.axis)
        ]
        if extent.default is None and not needed:
            raise argument_error(
                self.kernel, f"the shape of {extent.array!r} does not follow from its indices; pass it, or declare it"
            )
        default: int = 0 if extent.default is None else formula(extent.default)(sizes)
        return max(default, *needed) if needed else max(0, default)

    def _check_bounds(self, index_ranges: _IndexRanges) -> None:
        shapes = {array.name: contract_shape(array) for array in self.contract.arrays}
        for (ref, axis), (low, high) in index_ranges.items():
            length = formula(shapes[ref.name][axis])(self.sizes)
            if low <= high and (low < 0 or high >= length):
                kernel = self.kernel
                first = formula(lower_bound(kernel.arrays[ref.name], axis))(self.sizes)
                limit = f"the bounds are {first}:{first + length - 1}" if first else f"the extent is {length}"
                raise argument_error(
                    kernel,
                    f"{show(kernel.declared(ref.expr))} is out of bounds on axis {axis} of {ref.name!r}. The index "
                    f"{kernel.shown_index(ref.name, axis, ref.index[axis])} runs from {low + first} to {high + first}, "
                    f"but {limit}, "
                    f"in the shape {evaluate_shape(shapes[ref.name], self.sizes)}.",
                    ref.instruction.place,
                )

    def _declared_shape(self, name: str) -> tuple[Expr | None, ...]:
        return self.kernel.arrays[name].shape or ()

    def _describe_need(self, name: str) -> str:
        wanted = shape_text(self.kernel.arrays[name], "any")
        return f"argument {name!r} has shape {self.shapes[name]}, but needs shape ({wanted})"

    def _shape_error(self, name: str) -> ArgumentError:
        message = self._describe_need(name)
        if parameters := sorted(variables(*filter(None, self._declared_shape(name)))):
            message += ", with " + ", ".join(f"{each}={self.sizes[each]} {self.sources[each]}" for each in parameters)
        return argument_error(self.kernel, message)
