"""Decide which conflicts in a group loop may be left to an *inspector*, which tests the indices in front of the loop.

In `out[order[i]] = ...`, only the data says whether two iterations share an element. On the CPU, such a loop gets
threads if the inspector finds that none do, and runs in order otherwise. `codegen/inspectors.py` builds the test.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen.analysis.accesses import Ref, refs_by_variable, refs_of
from kernelgen.ir.expr import Invocation, has_any, mentioned, variables
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR


def _is_private_scalar(kernel: KernelIR, name: str, body: Sequence[Instruction], loop: str) -> bool:
    temporary = kernel.temporary_variables.get(name)
    if temporary is None or temporary.shape:
        return False
    return all(ref.instruction in body and loop in variables(*ref.index) for ref in refs_by_variable(kernel)[name])


def can_inspect(kernel: KernelIR, body: Sequence[Instruction], loop: str, first: Ref, second: Ref) -> bool:
    """Return whether data decides a conflict in a loop, and the elements can be listed without running the loop.

    They can unless an index, a bound or a condition of the array's accesses depends on what the loop stores.
    """
    if not (first.depends_on_data or second.depends_on_data) or not all(instruction.target for instruction in body):
        return False
    if len(first.index) == kernel.arrays[first.name].instance_axes:
        # A scalar has no index to test. It is shared whenever the loop has two iterations.
        return False
    needed: set[str] = set()
    for ref in (ref for instruction in body for ref in refs_of(instruction, kernel) if ref.name == first.name):
        needed |= mentioned(*ref.index, *ref.scope.conditions)
    count = 0
    while len(needed) > count:
        count = len(needed)
        for instruction in (instruction for instruction in body if instruction.target in needed):
            # The user's function could not be called twice.
            if has_any(instruction.expression, Invocation):
                return False
            needed |= instruction.reads
    written = needed.intersection(instruction.target for instruction in body)
    return all(_is_private_scalar(kernel, name, body, loop) for name in written)
