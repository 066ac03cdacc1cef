"""`make_kernel`: from text to a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen.analysis.dependencies import written_order
from kernelgen.analysis.shapes import infer_shapes
from kernelgen.config import timed
from kernelgen.errors import KernelgenError
from kernelgen.frontend.dsl.domains import Domains, parse_assumption, parse_domain
from kernelgen.frontend.dsl.instructions import make_instructions, resolve_statements
from kernelgen.frontend.dsl.statements import parse_program
from kernelgen.frontend.dsl.variables import find_variables, split_declarations
from kernelgen.ir.kernel import Assumption, Kernel
from kernelgen.polyhedra.budget import budget
from kernelgen.signatures import checked
from kernelgen.transform.declare import fix_parameters, set_options


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


@checked
def make_kernel(
    domains: Any,
    instructions: str | Sequence[str],
    kernel_data: Any = (...,),
    *,
    assumptions: Any = "",
    fixed_parameters: Mapping[str, int] | None = None,
    name: str | None = None,
    seq_dependencies: bool = False,
    default_order: str = "C",
    options: str | Mapping[str, Any] = "",
    silenced_warnings: Any = (),
    lang_version: tuple[int, int] | None = None,
) -> Kernel:
    """A kernel from its loop domains and instructions.

    `kernel_data` declares arguments, in order, and temporaries; `...` stands for the arguments
    that are left, in alphabetical order. `assumptions` are conditions on the parameters, which
    each call checks. `seq_dependencies` makes each instruction follow the one above it.
    `options` are those of `set_options`. `silenced_warnings` and `lang_version` change nothing.
    """
    name = "kernel_function" if name is None else name
    if not isinstance(name, str) or not name.isidentifier():
        raise KernelgenError(f"a kernel's name must be an identifier, not {name!r}")
    if default_order not in ("C", "F"):
        raise KernelgenError(f"default_order must be 'C' or 'F', not {default_order!r}")
    for text in _listed(instructions):
        if not isinstance(text, str):
            raise KernelgenError(f"instructions must be text, not {text!r}")
    with budget("make_kernel"), timed("make_kernel"):
        loops = Domains([parse_domain(domain) for domain in _listed(domains)])
        program = parse_program(_listed(instructions))
        if not program.statements:
            raise KernelgenError("the kernel has no instructions")
        entries = split_declarations(kernel_data)
        declared = [entry if isinstance(entry, str) else entry.name for entry in entries]
        statements = resolve_statements(program, loops, {*loops.owner, *loops.parameters, *declared})
        assumed = tuple(
            Assumption(" ".join(str(text).split()), parse_assumption(text)) for text in _listed(assumptions) if text
        )
        assumed_names = sorted(name for assumption in assumed for name in assumption.region.names)
        found = find_variables(statements, loops, entries, assumed_names, default_order)
        integers = found.parameters.union(loops.owner)
        unordered = make_instructions(statements, loops, found.temporaries, integers, seq_dependencies)
        without_implied = {
            instruction.id
            for instruction, statement in zip(unordered, statements, strict=True)
            if seq_dependencies or statement.context.has_all_dependencies
        }
        ordered = written_order(unordered, without_implied, {arg.name for arg in found.args})
        kernel = Kernel(name, found.args, found.temporaries, tuple(ordered), assumed)
        if kernel.assumed.is_empty:
            raise KernelgenError("the assumptions hold for no value of the parameters")
        kernel = infer_shapes(kernel)
    if fixed_parameters:
        kernel = fix_parameters(kernel, **fixed_parameters)
    if options:
        kernel = set_options(kernel, **options) if isinstance(options, Mapping) else set_options(kernel, options)
    return replace(kernel, history=(), previous=None)
