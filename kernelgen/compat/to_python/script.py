"""The script for a kernel: the text of one of its earlier states, and then the transforms that followed."""

from __future__ import annotations

import functools
import keyword
from dataclasses import dataclass, replace

from kernelgen.api.history import Step
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.compat.to_python.comparison import is_same
from kernelgen.compat.to_python.kernel_text import KernelText
from kernelgen.compat.to_python.literals import Literals
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.polyhedra.budget import budget
from kernelgen.support.signatures import checked
from kernelgen.transform.rebasing import rebased

_NO_TEXT = "it holds something that the kernel language cannot say"


@dataclass(frozen=True)
class _Script:
    imports: set[str]
    statements: list[str]
    # The kernel that it makes.
    result: Kernel


def _is_plain(kernel: Kernel) -> bool:
    """Return whether a kernel's instructions and temporaries are the written ones."""
    present, written = kernel.ir, kernel.ir.written
    return present.instructions == written.instructions and present.temporary_variables == written.temporary_variables


def _states(kernel: Kernel) -> list[Kernel]:
    """Return the states from which a script may start, the latest first. Those without transformed loops lead."""
    states = [kernel]
    while previous := states[-1].previous:
        states.append(previous)
    return sorted(states, key=lambda state: not _is_plain(state))


def _step_text(step: Step, var_name: str, literals: Literals) -> str:
    if step.function is Kernel.copy:
        return f"{var_name} = {literals.call(f'{var_name}.copy', (), step.kwargs)}"
    return f"{var_name} = {literals.call(f'lp.{step.name}', step.args, step.kwargs, var_name)}"


def _script_from(state: Kernel, kernel: Kernel, var_name: str, declares_shapes: bool) -> _Script:
    """Return the script that makes `kernel` from the text of `state`, or raise."""
    if state.ir.has_c_functions:
        raise KernelgenError("it calls a registered function")
    literals, statements, merged = Literals(), [], [var_name]
    steps = kernel.history[len(state.history) :]
    step_texts = [_step_text(step, var_name, literals) for step in steps]

    def replayed(start: Kernel) -> Kernel:
        return functools.reduce(lambda current, step: step(current), steps, start)

    again = replayed(state).ir
    if not (is_same(again, kernel.ir) and is_same(again.written, kernel.ir.written)):
        raise KernelgenError("it was changed by more than the transforms in its history")
    # A kernel that only has tags needs no proof that its listed order is the written one.
    start = state if _is_plain(state) else replace(state, ir=rebased(state.ir, "t_unit_to_python"))
    for name, callee in state.callables_table.items():
        assert isinstance(callee, Kernel)
        merged.append(f"{var_name}_{name}")
        script = _script(callee, merged[-1])
        literals.imports |= script.imports
        statements += script.statements
        start = start.with_kernel(script.result)
    statements += KernelText(start.ir, literals, declares_shapes).statements(var_name)
    if len(merged) > 1:
        statements.append(f"{var_name} = lp.merge([{', '.join(merged)}])")
    statements += step_texts

    namespace: dict[str, Kernel] = {}
    try:
        exec("\n".join([*literals.imports, *statements]), namespace)
    except KernelgenError as error:
        raise KernelgenError(_NO_TEXT) from error
    if not is_same(namespace[var_name].ir, replayed(start).ir):
        raise KernelgenError(_NO_TEXT)
    return _Script(literals.imports, statements, namespace[var_name])


def _script(kernel: Kernel, var_name: str) -> _Script:
    """Return the first script that does make the kernel again."""
    reasons = []
    for state in _states(kernel):
        for declares_shapes in (False, True):
            try:
                return _script_from(state, kernel, var_name, declares_shapes)
            except IllegalTransformError:
                # The state's instructions do not give its result in the order in which they are listed.
                break
            except KernelgenError as error:
                reasons.append(str(error))
    reason = reasons[0] if reasons else _NO_TEXT
    raise KernelgenError(f"t_unit_to_python cannot write kernel {kernel.name!r}: {reason}. Use pickle for it.")


@checked
def t_unit_to_python(
    t_unit: Kernel, *, var_name: str = "t_unit", return_preamble_and_body_separately: bool = False
) -> str | tuple[str, str]:
    """Return a Python script that makes the kernel again, with those that it calls, in the variable `var_name`.

    The script is run once, and its result is compared with the kernel. The preamble is its imports.
    """
    require_kernel(t_unit, "t_unit_to_python")
    if not var_name.isidentifier() or keyword.iskeyword(var_name) or var_name in ("lp", "np", "isl"):
        raise KernelgenError(f"{var_name!r} cannot be the name of the script's variable")
    with budget("t_unit_to_python"):
        script = _script(t_unit, var_name)
    preamble, body = "\n".join(sorted(script.imports)), "\n".join(script.statements)
    return (preamble, body) if return_preamble_and_body_separately else f"{preamble}\n\n{body}\n"
