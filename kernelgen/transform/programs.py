"""Programs: a kernel with the kernels and C functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.expr import Expr, Invocation, map_children
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.functions import FUNCTIONS, KNOWN_NAMES
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.calls import inline_calls
from kernelgen.transform.common import declaration


def _require_callable_name(name: str) -> None:
    if not name.isidentifier() or name in KNOWN_NAMES:
        raise KernelgenError(f"{name!r} is built in or is no name, so calls could not reach what is given that name")


def merge(translation_units: Sequence[KernelIR]) -> KernelIR:
    """Return a program in which each of these kernels can call the others.

    The program stands for the first of them that `make_kernel` made.
    """
    table: dict[str, KernelIR | ScalarCallable] = {}
    for unit in translation_units:
        if not unit.is_entrypoint:
            _require_callable_name(unit.name)
        for name, callee in {unit.name: replace(unit, callables_table={}), **unit.callables_table}.items():
            if table.setdefault(name, callee) != callee:
                raise KernelgenError(f"two different kernels or functions are named {name!r}")
    main = next((unit for unit in translation_units if unit.is_entrypoint), translation_units[0])
    program = table.pop(main.name)
    assert isinstance(program, KernelIR)
    return replace(program, callables_table=table)


@declaration
def inline_callable_kernel(kernel: KernelIR, function_name: str) -> KernelIR:
    """Put a kernel's instructions in the place of its calls, so that they can be transformed. Compiling does this too.

    for e: y[e,:] = twice(x[e,:])   ->   for e, twic_i: y[e,twic_i] = 2*x[e,twic_i]
    """
    if function_name not in kernel.subkernels:
        raise KernelgenError(unknown("called kernel", function_name, kernel.subkernels))
    for name in set(kernel.subkernels) - {function_name}:
        kernel = kernel.with_kernel(inline_calls(kernel[name], function_name))
    return inline_calls(kernel, function_name)


@declaration
def rename_callable(
    kernel: KernelIR, old_name: str, new_name: str | None = None, existing_ok: bool = False
) -> KernelIR:
    """Rename a kernel or function of a program, and its calls."""
    known = {kernel.name: kernel, **kernel.callables_table}
    if old_name not in known:
        raise KernelgenError(unknown("kernel or function", old_name, known))
    name = new_name or UniqueNameGenerator(set(known))(old_name)
    _require_callable_name(name)
    if name in known and not (existing_ok and name != kernel.name):
        raise KernelgenError(f"the name {name!r} is in use already")

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return replace(node, name=name) if isinstance(node, Invocation) and node.name == old_name else node

    def edit(form: KernelIR) -> KernelIR:
        return replace(form.map_expressions(visit), name=name if form.name == old_name else form.name)

    table = {
        key: callee.edited(edit) if isinstance(callee, KernelIR) else callee
        for key, callee in kernel.callables_table.items()
    }
    if old_name in table:
        table[name] = table.pop(old_name)
    return replace(kernel.edited(edit), callables_table=table)


def _without_built_in(kernel: KernelIR, name: str) -> KernelIR:
    """Turn a program's calls of a mathematical function into calls of what is registered under its name."""

    def visit(node: Expr) -> Expr:
        node = map_children(node, visit)
        return Invocation(name, node.parameters) if isinstance(node, p.Call) and node.function.name == name else node

    def edit(form: KernelIR) -> KernelIR:
        return form.map_expressions(visit)

    callees = {key: callee.edited(edit) for key, callee in kernel.subkernels.items()}
    return replace(kernel.edited(edit), callables_table={**kernel.callables_table, **callees})


@declaration
def register_callable(
    kernel: KernelIR, function_identifier: str, callable_: object, redefining_not_ok: bool = True
) -> KernelIR:
    """Let a kernel call a `ScalarCallable`, or another kernel, by this name."""
    if not isinstance(callable_, (ScalarCallable, KernelIR)):
        raise KernelgenError(f"register_callable takes a ScalarCallable or a kernel, not {type(callable_).__name__}")
    if isinstance(callable_, ScalarCallable) and function_identifier in FUNCTIONS:
        kernel = _without_built_in(kernel, function_identifier)
    else:
        _require_callable_name(function_identifier)
    if redefining_not_ok and kernel.callables_table.get(function_identifier, callable_) != callable_:
        raise KernelgenError(f"{function_identifier!r} is registered already; pass redefining_not_ok=False")
    return replace(kernel, callables_table={**kernel.callables_table, function_identifier: callable_})


@declaration
def register_preamble_generators(
    kernel: KernelIR, preamble_generators: Sequence[Callable[..., Iterable[tuple[str, str]]]]
) -> KernelIR:
    """Add functions that take a `PreambleInfo` and yield (key, C text) for the top of the generated code."""
    if not isinstance(preamble_generators, (tuple, list)) or not all(map(callable, preamble_generators)):
        raise KernelgenError("register_preamble_generators takes a list of functions")
    added = tuple(dict.fromkeys((*kernel.preamble_generators, *preamble_generators)))
    return kernel.edited(lambda form: replace(form, preamble_generators=added))
