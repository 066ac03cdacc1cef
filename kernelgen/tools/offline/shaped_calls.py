"""Calls with arrays that know their shapes, as Fortran's do: the C that finds the sizes from them, and checks them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pymbolic.primitives as p

from kernelgen.analysis.contract import EXTENT, solvers_of
from kernelgen.codegen.nodes import FIRST_CHECK, INT64, Buffer, Var
from kernelgen.ir.data import ArrayArgument
from kernelgen.ir.expr import Expr, substitute, variables
from kernelgen.ir.linear import FALSE, TRUE, add, all_of, compare, multiply, simplify
from kernelgen.target.c import GIVEN, CPrinter
from kernelgen.tools.offline.entries import Entry
from kernelgen.tools.offline.headers import layout, lower_bounds, shown
from kernelgen.tools.offline.layout import c_function
from kernelgen.tools.offline.routines import SIZE_SUFFIX, divisors_in


def _dense_axes(array: Buffer) -> tuple[int, ...] | None:
    """Return an array's axes from the fastest to the slowest, or None if it has gaps or an offset."""
    axes: list[int] = []
    step: Expr = 1
    while len(axes) < len(array.shape):
        fitting = [k for k, stride in enumerate(array.strides) if k not in axes and simplify(stride) == step]
        if not fitting:
            return None
        # An axis of one element has the stride of the next. Of several such, C order has the last first.
        axes.append(max(fitting, key=lambda k: (array.shape[k] == 1, k)))
        step = multiply(step, array.shape[axes[-1]])
    return tuple(axes) if array.offset == 0 else None


@dataclass(frozen=True)
class ShapedArray:
    """An array argument. One with gaps or an offset has no `axes`, and is passed as one flat array."""

    buffer: Buffer
    # From the fastest to the slowest.
    axes: tuple[int, ...] | None
    # By how much each of the buffer's axes may be longer than its extent. None is no limit.
    slack: tuple[int | None, ...]

    @property
    def rank(self) -> int:
        return 1 if self.axes is None else len(self.axes)

    def extent(self, axis: int) -> p.Variable:
        """Return the variable that holds the length of an axis as it was passed."""
        return p.Variable(f"{self.buffer.name}'extent{(self.axes or (0,)).index(axis) + 1}")

    def mismatches(self) -> Iterator[Expr]:
        """Yield the conditions under which the array that was passed does not fit."""
        buffer = self.buffer
        if self.axes is None:
            reaches = [multiply(add(n, -1), stride) for n, stride in zip(buffer.shape, buffer.strides, strict=True)]
            first, last = (add(buffer.offset, *(end((0, reach)) for reach in reaches)) for end in (p.Min, p.Max))
            is_outside = p.LogicalOr((compare(first, "<", 0), compare(last, ">=", self.extent(0))))
            yield all_of([*(compare(n, ">", 0) for n in buffer.shape), is_outside])
            yield compare(self.extent(0), "<", 0)
            return
        for axis in self.axes:
            least, slack = p.Max((0, buffer.shape[axis])), self.slack[axis]
            yield p.Comparison(self.extent(axis), "!=" if slack == 0 else "<", simplify(least))
            if slack:
                yield p.Comparison(self.extent(axis), ">", simplify(p.Max((0, add(buffer.shape[axis], slack)))))


class ShapedCall:
    """A public function, as it is called with shapes. The sizes that follow from those are no arguments."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.routine = entry, entry.routine.most_general()
        self.symbol = f"{entry.routine.prefix}kg_shaped_{entry.name}"
        buffers = (each for each in entry.parameters if isinstance(each, Buffer) and each.shape)
        self.arrays = {buffer.name: self._shaped(buffer) for buffer in buffers}
        # The value of each size that the shapes determine. Each comes after those that it uses.
        self.determined = self._solve()
        self.parameters = [each for each in entry.parameters if each.name not in self.determined]

    def _shaped(self, buffer: Buffer) -> ShapedArray:
        axes, slack = _dense_axes(buffer), self.routine.slack_of(buffer)
        # Only the slowest axis can be longer, since the strides depend on the others.
        slowest = axes[-1] if axes else None
        return ShapedArray(buffer, axes, tuple(extra if k == slowest else 0 for k, extra in enumerate(slack)))

    def _solve(self) -> dict[str, Expr]:
        sources = [a for a in self.arrays.values() if a.axes and a.buffer.name not in self.routine.made_arrays]
        given = [each.name for each in self.entry.parameters if isinstance(each, Var)]
        arguments = (ArrayArgument(a.buffer.name, shape=a.buffer.shape, slack=a.slack) for a in sources)
        solutions = [
            (each.parameter, substitute(each.value, {EXTENT: self.arrays[each.array].extent(each.axis)}))
            for each in solvers_of(arguments)
            if not divisors_in(each.value)
            and (self.arrays[each.array].slack[each.axis] == 0 or each.parameter not in given)
        ]
        unknown = {name for name, _ in solutions} - self.routine.own_arguments
        in_bounds = variables(*(first for a in sources for first in lower_bounds(a.buffer, self.routine)))
        determined: dict[str, Expr] = {}
        while unknown:
            ready = ((name, value) for name, value in solutions if name in unknown and not variables(value) & unknown)
            if solution := next(ready, None):
                determined[solution[0]] = solution[1]
                unknown.remove(solution[0])
            else:
                # The shapes leave a choice, as of `low` and `high` in `low:high`. A lower bound stays an argument.
                unknown.remove(
                    min(unknown, key=lambda n: (n not in in_bounds, given.index(n) if n in given else len(given), n))
                )
        return determined

    def _extents(self) -> list[str]:
        """Return the names of the lengths that are passed, in their order."""
        return [array.extent(axis).name for array in self.arrays.values() for axis in array.axes or (0,)]

    @functools.cached_property
    def _checks(self) -> dict[str, list[Expr]]:
        """The conditions under which a call is refused, by the reason."""
        entry, checks = self.entry, dict[str, list[Expr]]()
        scalars = {each.name for each in entry.parameters if isinstance(each, Var)}
        known = {*scalars, *self.determined, *self._extents()}
        or_has_gaps = ", or is not contiguous" if entry.routine.export.joins_team else ""
        for name, array in self.arrays.items():
            problem = "does not hold all of" if array.axes is None else "does not have"
            reason = f"{entry.printer.names[name]} {problem} the {layout(array.buffer, entry, True)}{or_has_gaps}"
            checks[reason] = [
                condition
                for mismatch in array.mismatches()
                if mismatch != FALSE and variables(mismatch) <= known
                for condition in (*(p.Comparison(divisor, "==", 0) for divisor in divisors_in(mismatch)), mismatch)
            ]
        # The function cannot test what it assumes of extents that it does not take.
        assumed = self.routine.condition()
        for part in assumed.children if isinstance(assumed, p.LogicalAnd) else (assumed,):
            if part != TRUE and variables(part) <= known and not variables(part) <= scalars:
                checks[f"it is not so that {shown(entry.printer, part)}"] = [p.LogicalNot(part)]
        for size in entry.parameters:
            if size.name in self.determined and size.dtype != INT64:
                bits = 8 * size.dtype.itemsize - (size.dtype.kind == "i")
                least, most = (-(2**bits) if size.dtype.kind == "i" else 0), min(2**bits, 2**62) - 1
                limits = [compare(p.Variable(size.name), sign, limit) for sign, limit in (("<", least), (">", most))]
                checks[f"{entry.printer.names[size.name]} does not fit in {size.dtype}"] = limits
        return {reason: conditions for reason, conditions in checks.items() if conditions}

    @functools.cached_property
    def statuses(self) -> dict[int, str]:
        """The reason for each error status: the function's own, and then those for shapes."""
        own = self.entry.statuses
        return own | dict(enumerate(self._checks, max(own, default=FIRST_CHECK - 1) + 1))

    def _scope(self, printer: CPrinter, parameters: list[Buffer | Var]) -> tuple[list[str], list[str]]:
        """Return the declarations of some parameters and the lengths, and the lines that make all sizes of them."""
        names, declared, lines = printer.names, [], []
        for each in parameters:
            is_narrow = isinstance(each, Var) and each.dtype.kind in "iu" and each.dtype.itemsize < INT64.itemsize
            declared.append(printer.parameter(each, names[each.name + GIVEN * is_narrow], is_restricted=False))
            lines += [f"const int64_t {names[each.name]} = {names[each.name + GIVEN]};"] if is_narrow else []
        lines += (f"const int64_t {names[name]} = kg_extents[{k}];" for k, name in enumerate(self._extents()))
        lines += (
            f"const int64_t {names[name]} = {printer.index_text(size)};" for name, size in self.determined.items()
        )
        unused = ["kg_extents", *(names[name] for name in (*self._extents(), *self.determined))]
        return [*declared, "const int64_t *kg_extents"], [*lines, f"(void){', (void)'.join(unused)};"]

    def size_parameters(self) -> list[Buffer | Var]:
        """Return the parameters that the size of its workspace needs, besides the lengths."""
        return [each for each in self.routine.sizes if each.name not in self.determined]

    def definitions(self, printer: CPrinter) -> Iterator[str]:
        """Yield its C functions. They take the lengths of all arrays in one list, each array's fastest axis first.

        The status goes through a pointer, since a pure Fortran function cannot have outputs.
        """
        entry = self.entry
        declared, lines = self._scope(printer, self.parameters)
        status_of = {reason: status for status, reason in self.statuses.items()}
        for reason, conditions in self._checks.items():
            test = printer.index_text(p.LogicalOr(tuple(conditions)) if conditions[1:] else conditions[0])
            lines.append(f"if ({test}) {{ *kg_status = {status_of[reason]}; return; }}")
        lines.append(f"*kg_status = {entry.symbol}({', '.join(entry.declarations())});")
        yield c_function(
            f"void {self.symbol}", [*declared, *printer.trailing_parameters().values(), "int *kg_status"], lines
        )
        if printer.has_workspace:
            declared, lines = self._scope(printer, self.size_parameters())
            lines.append(f"return {entry.symbol}{SIZE_SUFFIX}({', '.join(entry.size_declarations())});")
            yield c_function(f"int64_t {self.symbol}{SIZE_SUFFIX}", declared, lines)
