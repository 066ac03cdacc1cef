"""An integer index into one axis of an array: proven in bounds where that can be done, and else checked."""

from __future__ import annotations

import functools

import pymbolic.primitives as p

from kernelgen.analysis.flattened import digit_limits, split_by_stride
from kernelgen.analysis.index_ranges import index_range
from kernelgen.frontend.python.kinds import INT64
from kernelgen.frontend.python.lowering.signs import is_nonnegative
from kernelgen.frontend.python.lowering.values import ArrayValue, Number
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, InBounds, mentioned, substitute, variables
from kernelgen.ir.linear import add, compare, difference, step_along, terms
from kernelgen.polyhedra.region import Region


def index_error(axis: int, index: int, *shape: int) -> IndexError:
    """Return NumPy's exception for an index that is out of bounds."""
    size = shape[axis]
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {size}; the array's shape is {shape}")


def from_the_start(writer: Writer, position: Expr, extent: Expr) -> Expr:
    """Return a position as counted from the start. A negative one counts from the end."""
    if is_nonnegative(writer, position):
        return position
    if writer.holds(position, "<", 0):
        return add(position, extent)
    return p.If(compare(position, "<", 0), add(position, extent), position)


def _is_inside_for_these_sizes(writer: Writer, position: Expr, extent: Expr) -> bool:
    """Return whether the sizes keep a non-affine index such as `i*m + j` in bounds.

    That then becomes an assumption.
    """

    def holds(condition: Expr, region: Region) -> bool:
        return writer.sizes.holds(writer.sizes.linear(condition), region)

    domain = writer.scope.domain
    if writer.sizes.is_affine(position) or not (writer.sizes.is_index(position) and writer.sizes.is_affine(extent)):
        return False
    if (domain & writer.sizes.known).is_empty:
        return True
    extremes = index_range(position, writer.scope.loops, domain, holds)
    if extremes is None:
        return False
    if not (holds(compare(extremes.least, ">=", 0), domain) and holds(compare(extremes.greatest, "<", extent), domain)):
        return False
    # With `i < ld` assumed too, the analyses can tell the elements `i + j*ld` apart.
    for limit in digit_limits(split_by_stride(position, writer.scope.loops) or {}, writer.sizes.integers) or ():
        holds(limit, domain)
    return True


def _is_inside_by_its_loop(writer: Writer, position: Expr, extent: Expr) -> bool:
    """Return whether the index is that of `row[j]` for `j` in `range(len(row))`, where data gives the length."""
    loops = sorted(variables(position).intersection(writer.open_loops))
    if len(loops) != 1 or not writer.sizes.is_affine(position) or step_along(position, loops[0]) != 1:
        return False
    room = difference(extent, substitute(position, {loops[0]: writer.open_loops[loops[0]]}))
    return isinstance(room, int) and room >= 0 and is_nonnegative(writer, position)


def _walks_from_data(writer: Writer, position: Expr) -> bool:
    """Return whether an index is `q` in `for q in range(start[r], stop)`, and may be taken not to be negative.

    Its iterations then have different elements. A negative one fails its deferred check, and the run in written order
    that follows counts it from the end.
    """
    if writer.settings.is_emitted or not (writer.settings.boundscheck and writer.exits.may_defer_errors):
        return False
    while isinstance(position, p.Variable) and (variable := writer.buffers.get(position.name)) and variable.definition:
        position = variable.definition
    form = terms(position)
    loops = [term for term in form if isinstance(term, p.Variable) and term.name in writer.open_loops]
    starts = [term for term in form if isinstance(term, p.Variable) and term.name in writer.buffers]
    return len(loops) == len(starts) == 1 and list(form.values()) == [1, 1]


def _check_at_once(writer: Writer, index: Number, position: Expr, array: ArrayValue, axis: int) -> None:
    """Emit a bounds check that raises where it stands. `index` is what the message shows."""
    fails = p.LogicalOr((compare(position, "<", 0), compare(position, ">=", array.shape[axis])))
    error = functools.partial(index_error, axis)
    writer.exits.check(fails, error, index, *map(Number, array.shape), exception=IndexError)


def checked_position(writer: Writer, index: Number, array: ArrayValue, axis: int) -> Expr:
    """Return the position that an index stands for, as an expression that is safe to access the array with."""
    extent, given = array.shape[axis], writer.as_index(index)
    if _is_inside_by_its_loop(writer, given, extent):
        return given
    must_check = writer.settings.boundscheck or writer.checks_all_indices
    if must_check and _is_inside_for_these_sizes(writer, given, extent):
        return given
    # Loops and sizes alone decide the values of a static index.
    is_static = writer.sizes.is_affine(given) and variables(given).isdisjoint(writer.open_loops)
    is_from_data = not writer.sizes.is_index(given)
    wraps = not (is_nonnegative(writer, given) or _walks_from_data(writer, given))
    check = InBounds(given, extent, wraps, writer.exits.fault(IndexError, "an index is out of bounds"))
    may_wait = must_check and writer.exits.may_defer_errors and not is_static
    if may_wait and is_from_data and writer.holds(extent, ">", 0):
        return writer.exits.defer(check, "index")
    position = writer.as_index(Number(from_the_start(writer, given, extent)))
    if may_wait:
        # The position stays as it is, so that the dependence analysis can read it, or because there may be no
        # element 0 to fall back on. Code generation then keeps the access itself inside the array.
        writer.exits.defer(check, "check")
        for name in mentioned(array.element).intersection(writer.buffers):
            writer.buffers[name].needs_guards = True
    elif must_check or (is_static and writer.sizes.is_affine(extent)) or isinstance(index.known, int):
        shown = writer.evaluate(index) if index.type.dtype == "uint64" else Number(given, INT64)
        _check_at_once(writer, shown, position, array, axis)
    else:
        writer.trusts_an_index |= is_from_data or not variables(given).isdisjoint(writer.open_loops)
    return position
