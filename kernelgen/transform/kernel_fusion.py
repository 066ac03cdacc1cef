"""Kernel fusion: one kernel that does the work of several."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from pytools import UniqueNameGenerator

from kernelgen.analysis.graphs import components, graph_of, stable_order
from kernelgen.analysis.shapes import infer_shapes
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, Scalar
from kernelgen.ir.embedding import renamed
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.user_tags import merged_tags
from kernelgen.polyhedra.budget import budget
from kernelgen.support.signatures import tuples
from kernelgen.transform.declare import set_options
from kernelgen.transform.tagging import with_inherited_tags

T = TypeVar("T")
# (array, the number of the kernel that writes it, the number of one that then reads or writes it)
DataFlow = Iterable[tuple[str, int, int]]


def _with_unique_names(kernels: Sequence[KernelIR], suffixes: Sequence[str]) -> list[KernelIR]:
    """Rename the temporaries, rules and ids of each kernel, so that no two kernels share one."""
    fresh_name, fresh_id = UniqueNameGenerator(), UniqueNameGenerator()
    loops = {name for kernel in kernels for name in kernel.all_inames() | kernel.written.all_inames()}
    arguments = {name for kernel in kernels for name in kernel.arg_dict}
    if clashes := loops & arguments:
        raise KernelgenError(f"{min(clashes)!r} is a loop in one kernel and an argument in another")
    fresh_name.add_names(loops | arguments)
    unique = []
    for kernel, suffix in zip(kernels, suffixes, strict=True):
        if not f"name{suffix}".isidentifier():
            raise KernelgenError(f"{suffix!r} cannot end a name")
        forms = (kernel, kernel.written)
        local_names = dict.fromkeys(name for form in forms for name in (*form.temporary_variables, *form.rules))
        ids = dict.fromkeys(key for form in forms for key in form.id_to_insn)
        unique.append(
            renamed(kernel, {n: fresh_name(f"{n}{suffix}") for n in local_names}, {key: fresh_id(key) for key in ids})
        )
    return unique


def _with_separate_facts(kernel: KernelIR, number: int) -> KernelIR:
    """Mark a kernel's facts of independence as its own, since they say nothing of the other kernels."""

    def marked(instruction: Instruction) -> Instruction:
        return replace(instruction, independence=tuple(fact.of_part(str(number)) for fact in instruction.independence))

    return kernel.edited(lambda form: form.with_instructions(map(marked, form.instructions)))


def _merged_argument(one: ArrayArgument | Scalar, other: ArrayArgument | Scalar) -> ArrayArgument | Scalar:
    """Return one argument for two of the same name. A declared shape overrides an inferred one."""
    types = sorted(filter(None, (one.type, other.type)), key=lambda found: not found.is_index)
    is_alike = type(one) is type(other) and (len({t.dtype for t in types}) < 2 or all(t.is_index for t in types))
    merged = replace(one, type=types[0] if types else None)
    if isinstance(merged, ArrayArgument) and isinstance(other, ArrayArgument):
        is_alike &= len(merged.shape or ()) == len(other.shape or ())
        if merged.shape_is_inferred and other.shape_is_inferred:
            merged = replace(merged, shape=None, shape_is_inferred=False, slack=())
        elif merged.shape_is_inferred:
            merged = replace(other, type=merged.type)
        else:
            is_alike &= other.shape_is_inferred or merged.shape == other.shape
        merged = replace(merged, declared_output=merged.declared_output or other.declared_output or None)
    if not is_alike:
        raise KernelgenError(f"the kernels disagree on the kind, dtype or shape of the argument {one.name!r}")
    return replace(merged, tags=merged_tags(one.tags, other.tags))


def _concatenated(forms: Sequence[KernelIR], args: Sequence[ArrayArgument | Scalar], are_fused: bool) -> KernelIR:
    """Return a kernel with the instructions of all `forms`. Unless they `are_fused`, no two of them share a loop."""

    def placed(instruction: Instruction, number: int) -> Instruction:
        if are_fused:
            return instruction
        pieces = {loop: f"{number}:{instruction.pieces.get(loop, '')}" for loop in instruction.loops}
        return replace(instruction, pieces=pieces)

    def gathered(items_of: Callable[[KernelIR], Iterable[T]]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(item for form in forms for item in items_of(form)))

    # Each loop keeps the first domain that has it.
    owners: dict[str, object] = {}
    domains = [d for form in forms for d in form.domains if all(owners.setdefault(loop, d) is d for loop in d.loops)]
    return replace(
        forms[0],
        args=tuple(args),
        temporary_variables={name: t for form in forms for name, t in form.temporary_variables.items()},
        instructions=tuple(placed(i, number) for number, form in enumerate(forms) for i in form.instructions),
        callables_table={name: callee for form in forms for name, callee in form.callables_table.items()},
        assumptions=gathered(lambda form: form.assumptions),
        priorities=gathered(lambda form: form.priorities),
        splits=gathered(lambda form: form.splits),
        preambles=gathered(lambda form: form.preambles),
        preamble_generators=gathered(lambda form: form.preamble_generators),
        slabbed=frozenset(gathered(lambda form: form.slabbed)),
        domains=tuple(domains),
        index_dtype=max(form.index_dtype for form in forms),
        tags=functools.reduce(merged_tags, (form.tags for form in forms)),
        meaning=None,
    )


def _kernel_order(kernels: Sequence[KernelIR], data_flow: DataFlow | None) -> list[int]:
    """Return the kernels' numbers in an order that honours `data_flow`, and is otherwise as listed."""
    numbers, edges = range(len(kernels)), []
    for name, source, sink in tuples(data_flow or (), [3], "data_flow", "(array, writing kernel, later kernel)"):
        if not (
            source in numbers
            and sink in numbers
            and name in kernels[source].written_variables
            and name in kernels[sink].read_variables | kernels[sink].written_variables
        ):
            raise KernelgenError(f"data_flow: {name!r} is not written by kernel {source!r} and used by kernel {sink!r}")
        edges.append((source, sink))
    if len(set(components(graph_of(numbers, edges)).values())) < len(kernels):
        raise KernelgenError("data_flow has a cycle")
    return stable_order(numbers, edges)


def fuse_kernels(
    kernels: Sequence[KernelIR], suffixes: Sequence[str] | None = None, data_flow: DataFlow | None = None
) -> KernelIR:
    """Return a kernel that means running these one after another, with the loops of one name fused.

    for i: b[i] = a[i]             for i:
                              ->       b[i] = a[i]
    for i: c[i] = b[i]                 c[i] = b[i]

    They run as listed, unless `data_flow`, a list of (array, writing kernel, later kernel), says
    otherwise. Arguments of one name are merged. Temporaries stay separate, with `suffixes` if given.
    """
    if not kernels or len(suffixes or kernels) != len(kernels):
        raise KernelgenError("fuse_kernels takes a list of kernels, and one suffix for each if any")
    if len({(kernel.options.fastmath, kernel.options.fma) for kernel in kernels}) > 1:
        raise KernelgenError("the kernels differ in the options fastmath or fma")
    strictest = max((kernel.options.check_bounds for kernel in kernels), key=(False, None, True).index)
    kernels = [set_options(kernel, check_bounds=strictest) for kernel in kernels]
    callees: dict[str, object] = {}
    for name, callee in (entry for kernel in kernels for entry in kernel.callables_table.items()):
        if callees.setdefault(name, callee) != callee:
            raise KernelgenError(f"the kernels call different functions by the name {name!r}; use rename_callable")
    name = "_and_".join(kernel.name for kernel in kernels)
    with budget("fuse_kernels"):
        order = _kernel_order(kernels, data_flow)
        kernels = _with_unique_names(kernels, suffixes or [""] * len(kernels))
        kernels = [_with_separate_facts(kernel, number) for number, kernel in enumerate(kernels)]
        args: dict[str, ArrayArgument | Scalar] = {}
        for arg in (arg for kernel in kernels for arg in kernel.args):
            args[arg.name] = _merged_argument(args[arg.name], arg) if arg.name in args else arg
        meaning = infer_shapes(_concatenated([kernels[k].written for k in order], list(args.values()), are_fused=False))
        fused = _concatenated([kernels[k] for k in order], meaning.args, are_fused=True)
    for kernel in kernels:
        for loop in (*kernel.iname_tags, *kernel.loop_user_tags):
            if loop in kernel.all_inames():
                fused = with_inherited_tags(fused, loop, kernel, loop)
    return replace(fused, name=name, meaning=replace(meaning, name=name)).with_roles()
