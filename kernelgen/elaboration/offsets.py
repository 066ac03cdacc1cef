"""Resolution of `indexof` and `indexof_vec` in arrays whose shapes are inferred."""

from __future__ import annotations

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import Expr, Invocation, has_any, parts, rewrite
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.syntax.subscripts import offset_of


def resolve_offsets(kernel: KernelIR) -> KernelIR:
    """Replace the calls that `Subscripts.index_of` has left, now that the shapes are known."""

    def resolved(instruction: Instruction) -> Instruction:
        def visit(node: Expr) -> Expr | None:
            if not (isinstance(node, Invocation) and node.name in ("indexof", "indexof_vec")):
                return None
            name, index = parts(node.children[0])
            index = tuple(rewrite(axis, visit) for axis in index)
            offset = offset_of(kernel.arrays[name], index, counts_components=node.name == "indexof_vec")
            if offset is None:
                message = f"{node.name} needs the shape of {name!r} to be declared, with {len(index)} axes"
                raise KernelgenError(message, instruction.place and instruction.place.at(node.name))
            return offset

        return instruction.map_expressions(lambda expr: rewrite(expr, visit) if has_any(expr, Invocation) else expr)

    return kernel.with_instructions(map(resolved, kernel.instructions))
