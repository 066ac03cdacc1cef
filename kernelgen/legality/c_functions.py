"""Resolve the calls of C functions, and check the sub-arrays to which they get pointers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import element, refs_by_variable, refs_of
from kernelgen.errors import KernelgenError, Limit
from kernelgen.ir.affine import region_of
from kernelgen.ir.data import ArrayVariable, Temporary, dense_strides
from kernelgen.ir.expr import Expr, Invocation, SubArray, Values, mentioned, parts, rewrite
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.functions import DOT
from kernelgen.ir.instruction import Instruction, element_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.printing import show
from kernelgen.ir.sub_arrays import swept_strides
from kernelgen.legality.doubts import Doubt
from kernelgen.legality.violations import Unproven


def _overwritten_results(written: KernelIR, call: Instruction) -> tuple[int, ...]:
    """Return the positions of the results that a call is taken to write in full: temporaries without earlier values.

    Any other result may keep its values or be updated, as by BLAS, so that these must still reach the function.
    """
    earlier = set(written.instructions[: written.instructions.index(call)])

    def may_hold_values(name: str) -> bool:
        writes = [ref for ref in refs_by_variable(written)[name] if ref.is_write]
        cells = [ref.footprint for ref in writes if ref.instruction is call]
        return any(not (ref.footprint & own).is_empty for ref in writes if ref.instruction in earlier for own in cells)

    names = (parts(element_of(result))[0] for result in call.assignees)
    return tuple(k for k, name in enumerate(names) if name in written.temporary_variables and not may_hold_values(name))


def _declared_strides(kernel: KernelIR, part: SubArray) -> tuple[Expr, ...] | None:
    """Return the strides that a sub-array has by its array's declaration, or None if it has none."""
    name, index = parts(part.child)
    array = kernel.arrays[name]
    extents = zip(array.shape or (), _unknown_extents(kernel, name), strict=True)
    shape = [p.Variable(unknown) if extent is None else extent for extent, unknown in extents]
    order = array.axis_order(len(shape))
    if isinstance(array, Temporary):
        # Axes that privatise a temporary are stored outside the others.
        rank = len(shape) - array.privatized_axes
        shape, order = shape[:rank], tuple(axis for axis in order if axis < rank)
        index = index[array.instance_axes :][:rank]
    return swept_strides(index, array.strides or dense_strides(tuple(shape), order), len(part.extents))


def _has_dense_storage(array: ArrayVariable) -> bool:
    """Return whether an array is stored as it is declared. For an argument, each call tests that."""
    return not isinstance(array, Temporary) or array.is_dense


def _check_operands(written: KernelIR, call: Instruction) -> None:
    """Raise unless one pointer can stand for each sub-array, and the place of no result depends on another."""
    for part in call.passed_to_c:
        name = parts(part.child)[0]
        refs = [ref for ref in refs_of(call, written) if ref.expr == part.child]
        starts_below_zero = name in written.temporary_variables and any(
            not (ref.cells & written.assumed & region_of(p.Comparison(p.Variable(element(axis)), "<", 0))).is_empty
            for ref in refs
            for axis, is_known in enumerate(ref.is_known)
            if is_known
        )
        strides = _declared_strides(written, part)
        if strides is None or not mentioned(*strides) <= written.integers | {*_unknown_extents(written, name)}:
            reason = "their distance is not a fixed stride"
        elif starts_below_zero or not _has_dense_storage(written.arrays[name]):
            reason = "that temporary has padding or negative indices, or is a table in another order than C's"
        else:
            continue
        raise Limit(
            f"{written.quoted(call)}A C function cannot get a pointer to these elements of {name!r}, since {reason}. "
            "Copy them to a plain temporary, and pass that."
        )
    if isinstance(call.assignee, Values):
        for result in call.assignees:
            if changing := mentioned(*parts(element_of(result))[1]).intersection(call.targets):
                message = f"this call writes {min(changing)!r}, on which the place of {show(result)} depends"
                raise KernelgenError(message, call.place)


def _unknown_extents(kernel: KernelIR, name: str) -> list[str]:
    """Return a name for the length of each axis of an array, for use where only the caller knows that."""
    return [f"{name}'size{axis}" for axis in range(len(kernel.arrays[name].shape or ()))]


def check_passed_strides(kernel: KernelIR) -> None:
    """Raise a Violation if a transform has given a sub-array other strides, on which its C function may rely."""
    written = kernel.written
    expected = {_declared_strides(written, part) for call in written.instructions for part in call.passed_to_c}
    for call in kernel.instructions:
        source = written.id_to_insn.get(call.written_id)
        originals = source.passed_to_c if source and len(source.passed_to_c) == len(call.passed_to_c) else ()
        for position, part in enumerate(call.passed_to_c):
            allowed = {_declared_strides(written, originals[position])} if originals else expected
            if _declared_strides(kernel, part) not in allowed:
                doubt = Doubt(
                    "it cannot tell whether the function relies on the old ones",
                    "Keep the layout of that array, or write the copy out in the kernel and pass that.",
                )
                raise Unproven(
                    f"{kernel.quoted(call)}The C function would get a sub-array with other strides.\n{doubt}"
                )


def resolve_c_functions(kernel: KernelIR, table: Mapping[str, KernelIR | ScalarCallable]) -> KernelIR:
    """Give each call of a C function the description that `table` has for it. `dot` is built in unless it has one."""

    def resolve(node: Expr) -> Expr | None:
        if not isinstance(node, Invocation):
            return None
        function = table.get(node.name)
        operands = tuple(rewrite(child, resolve) for child in node.children)
        if isinstance(function, ScalarCallable):
            return Invocation(node.name, operands, function)
        return p.Call(DOT, operands) if node.name == DOT.name and not (function or node.function) else None

    if not any(call.name in table or call.name == DOT.name for i in kernel.instructions for call in i.invocations):
        return kernel
    kernel = kernel.edited(lambda form: form.map_expressions(lambda expr: rewrite(expr, resolve)))
    overwritten = {}
    for call in kernel.written.instructions:
        is_c_call = isinstance(call.expression, Invocation) and call.expression.function
        if is_c_call or call.passed_to_c:
            _check_operands(kernel.written, call)
        if is_c_call and not call.target:
            overwritten[call.id] = _overwritten_results(kernel.written, call)

    def marked(call: Instruction) -> Instruction:
        if not (isinstance(call.expression, Invocation) and call.written_id in overwritten):
            return call
        return replace(call, expression=replace(call.expression, overwrites=overwritten[call.written_id]))

    return kernel.edited(lambda form: form.with_instructions(map(marked, form.instructions)))
