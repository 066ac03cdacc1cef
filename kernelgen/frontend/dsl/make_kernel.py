"""`make_kernel`: from text and objects to a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from kernelgen.elaboration.build import build, checked_name, listed, read_program
from kernelgen.elaboration.variables import split_declarations
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, auto
from kernelgen.ir.foreign import PreambleGenerator
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.user_tags import user_tags
from kernelgen.polyhedra.budget import budget
from kernelgen.support.config import timed
from kernelgen.support.signatures import checked, tuples
from kernelgen.syntax.domains import parse_domain
from kernelgen.syntax.statements import written_by
from kernelgen.transform.common import DTypeLike
from kernelgen.transform.declare import assumption_of, fix_parameters, set_options, with_index_dtype
from kernelgen.transform.tagging import prioritize_loops

DEFAULT_NAME = "loopy_kernel"


@checked
def make_kernel(
    domains: object,
    instructions: object,
    kernel_data: object = (...,),
    *,
    temporary_variables: Mapping[str, object] | None = None,
    substitutions: Mapping[str, object] | None = None,
    assumptions: object = "",
    fixed_parameters: Mapping[str, Any] | None = None,
    name: str | None = None,
    seq_dependencies: bool = False,
    default_order: Any = "C",
    default_offset: Any = 0,
    index_dtype: DTypeLike = None,
    loop_priority: Iterable[str | tuple[str, ...]] | None = None,
    options: Any = "",
    target: object = None,
    preambles: Iterable[tuple[str, str]] | None = (),
    preamble_generators: Iterable[PreambleGenerator] | None = (),
    symbol_manglers: object = (),
    silenced_warnings: object = (),
    lang_version: tuple[int, int] | None = None,
    tags: object = None,
) -> KernelIR:
    """Make a kernel from its loop domains and its instructions, which are text, objects or a list of both.

    `kernel_data` declares arguments, in order, and temporaries; `...` stands for the arguments
    that are left, in alphabetical order. `assumptions` are conditions on the parameters, which
    each call checks. `seq_dependencies` makes each instruction follow the one above it.
    `options` are those of `set_options`. `preambles` are (key, C text) for the top of the code.
    `index_dtype` is the dtype of undeclared sizes, and of outputs that are made of loops and sizes.
    `tags` are user tags. `silenced_warnings` and `lang_version` change nothing.
    """
    name = checked_name(DEFAULT_NAME if name is None else name)
    default_order = "C" if default_order is auto else default_order
    if default_order not in ("C", "F"):
        raise KernelgenError(f"default_order must be 'C' or 'F', not {default_order!r}")
    if default_offset not in (None, 0, auto):
        raise KernelgenError(f"default_offset must be 0 or auto, not {default_offset!r}")
    if symbol_manglers:
        raise KernelgenError("symbol_manglers are not supported. Use a ValueArg, or a function from register_callable.")
    with budget("make_kernel"), timed("make_kernel"):
        program = read_program([*(substitutions or {}).values(), *listed(instructions)])
        parsed_domains = [parse_domain(domain) for domain in listed(domains)]
        written = written_by(program.statements)
        shell = KernelIR(
            name,
            args=(),
            temporary_variables={},
            instructions=(),
            assumptions=tuple(assumption_of(given, parsed_domains, written) for given in listed(assumptions) if given),
            preambles=tuple(
                (str(key), str(text)) for key, text in tuples(preambles or (), [2], "preambles", "(key, text)")
            ),
            preamble_generators=tuple(preamble_generators or ()),
            target=target,
            tags=user_tags(tags),
        )
        entries = split_declarations([*listed(kernel_data), *(temporary_variables or {}).values()])
        default = ArrayArgument("", order=default_order, offset=default_offset or 0)
        kernel = build(shell, parsed_domains, program, entries, default, seq_dependencies)
    if index_dtype is not None:
        typed = {entry.name for entry in entries if not isinstance(entry, str) and entry.type}
        kernel = with_index_dtype(kernel, index_dtype, kernel.parameters - typed)
    if fixed_parameters:
        kernel = fix_parameters(kernel, **fixed_parameters)
    if options:
        kernel = set_options(kernel, options)
    for priority in sorted(loop_priority or ()):
        kernel = prioritize_loops(kernel, priority)
    return kernel


def make_function(*args: Any, **kwargs: Any) -> KernelIR:
    """Make a kernel as `make_kernel` does, but one that only other kernels call. See `merge`."""
    return replace(make_kernel(*args, **kwargs), is_entrypoint=False)
