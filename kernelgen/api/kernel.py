"""The kernel that users hold: an IR, and the history of the steps that made it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Concatenate, ParamSpec, Protocol, cast

import numpy as np
from pytools import UniqueNameGenerator

from kernelgen.api import notebook
from kernelgen.api.executor import Executor, Outputs
from kernelgen.api.history import Decision, Step
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.data import ArrayArgument, Scalar, Temporary
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import RuleUse
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Assumption, KernelIR, Options
from kernelgen.ir.numtype import NumType
from kernelgen.ir.tags import Tag
from kernelgen.support.signatures import checked
from kernelgen.transform import editing

P = ParamSpec("P")
_MOST_STATES_PICKLED = 40


class _PrettyPrinter(Protocol):
    """The part of IPython's printer that a kernel uses."""

    def text(self, text: str) -> None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """Instructions over loop domains. Make one with `make_kernel`."""

    ir: KernelIR
    history: tuple[Step, ...] = ()
    # The kernel before the last step, so that a failed check can find the step to blame.
    previous: Kernel | None = None
    # What `explain` passes on from the automatic scheduler.
    decisions: tuple[Decision, ...] = ()
    # The other kernels of its program as they were added, saved for their histories. Their current IRs are in `ir`.
    members: Mapping[str, Kernel] = field(default_factory=dict)
    # For a loopy program whose inputs lack dtypes: it converts the program anew for some, by loopy's rules of types.
    convert_again: Callable[[Mapping[str, np.dtype]], Kernel] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.ir == other.ir

    def __hash__(self) -> int:
        return hash(self.ir)

    def __repr__(self) -> str:
        return repr(self.ir)

    def __str__(self) -> str:
        return str(self.ir)

    def _repr_html_(self) -> str:
        return notebook.as_html(self)

    def _repr_pretty_(self, printer: _PrettyPrinter, is_cycle: bool) -> None:
        printer.text(notebook.loop_nest(self.ir))

    def __getstate__(self) -> dict[str, object]:
        state = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        # Pickle would recurse through all the earlier states. Without them, a refusal blames the last step.
        return state | {"previous": None} if len(self.history) > _MOST_STATES_PICKLED else state

    def copy(self, **changes: object) -> Kernel:
        """Return the kernel with some of its attributes changed.

        Those may be `instructions`, `args`, `temporary_variables`, `name`, `target`, `options` and `domains`.
        """
        return _apply_step(self, editing.copy, Step(Kernel.copy, (), changes)) if changes else self

    def with_types(self, types: Mapping[str, NumType]) -> Kernel:
        """Return the kernel with the types that a call has given its variables. This is no step of its history."""
        return replace(self, ir=self.ir.with_types(types))

    @functools.cached_property
    def untyped_arguments(self) -> tuple[str, ...]:
        return tuple(arg.name for arg in self.args if arg.type is None)

    def for_dtypes(self, dtypes: Mapping[str, np.dtype]) -> Kernel:
        """Return the kernel to compile for these dtypes: itself, or a new conversion with the same steps."""
        if not self.convert_again:
            return self
        kernel = self.convert_again({arg.name: arg.type.dtype for arg in self.args if arg.type} | dict(dtypes))
        kernel = functools.reduce(lambda kernel, step: step(kernel), self.history, kernel)
        return replace(kernel, decisions=self.decisions, convert_again=None)

    # Programs: kernels that call each other

    def __getitem__(self, name: str) -> Kernel:
        """Return this kernel, or another of its program. That one can then call all the others."""
        if name == self.name:
            return self
        return replace(self._member(name, self.ir[name]), members={**self.members, self.name: self})

    def _member(self, name: str, ir: KernelIR) -> Kernel:
        """Return another kernel of the program, with its history and its current `ir`."""
        return replace(self.members.get(name) or Kernel(ir), ir=ir, convert_again=None)

    def with_kernel(self, kernel: Kernel) -> Kernel:
        """Return the program with `kernel` in the place of the one that has its name."""
        if not isinstance(kernel, Kernel):
            raise KernelgenError(f"with_kernel takes a kernel, not {type(kernel).__name__}")
        ir = self.ir.with_kernel(kernel.ir)
        if kernel.name == self.name:
            return replace(kernel, ir=ir, members={**self.members, **kernel.members}, convert_again=None)
        members = {**self.members, kernel.name: replace(kernel, members={})}
        return replace(self, ir=ir, members=members, convert_again=None)

    # What users may read of the IR

    @property
    def name(self) -> str:
        return self.ir.name

    @property
    def args(self) -> tuple[ArrayArgument | Scalar, ...]:
        return self.ir.args

    @property
    def arg_dict(self) -> Mapping[str, ArrayArgument | Scalar]:
        return self.ir.arg_dict

    @property
    def temporary_variables(self) -> Mapping[str, Temporary]:
        return self.ir.temporary_variables

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return self.ir.instructions

    @property
    def domains(self) -> tuple[Domain, ...]:
        return self.ir.domains

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return self.ir.assumptions

    @property
    def iname_tags(self) -> Mapping[str, Tag]:
        return self.ir.iname_tags

    @property
    def options(self) -> Options:
        return self.ir.options

    @property
    def target(self) -> object:
        return self.ir.target

    # The rest are only loopy's spellings, saved so that programs written for it run unchanged.

    def __call__(self, /, *args: object, **kwargs: object) -> tuple[object, Outputs]:
        """Run as loopy does: `event, outputs = knl(queue, a=a)`."""
        entrypoint = None if "entrypoint" in self.ir.arg_dict else kwargs.pop("entrypoint", None)
        name = str(entrypoint or self.name)
        if name not in self._executors:
            self._executors[name] = Executor(self[name])
        return self._executors[name](*args, **kwargs)

    def executor(self, *context: object, entrypoint: str | None = None) -> Executor:
        return Executor(self[entrypoint or self.name], *context)

    @functools.cached_property
    def _executors(self) -> dict[str, Executor]:
        return {}

    def with_entrypoints(self, entrypoints: str | Iterable[str]) -> Kernel:
        names = [entrypoints] if isinstance(entrypoints, str) else sorted(entrypoints)
        entrypoint = self[self.name if self.name in names else names[0]]
        return replace(entrypoint, ir=replace(entrypoint.ir, is_entrypoint=True))

    @property
    def entrypoints(self) -> frozenset[str]:
        return frozenset(ir.name for ir in (self.ir, *self.ir.subkernels.values()) if ir.is_entrypoint)

    @property
    def default_entrypoint(self) -> Kernel:
        return self

    @property
    def callables_table(self) -> Mapping[str, Kernel | ScalarCallable]:
        return {
            name: self._member(name, callee) if isinstance(callee, KernelIR) else callee
            for name, callee in self.ir.callables_table.items()
        }

    @property
    def id_to_insn(self) -> Mapping[str, Instruction]:
        return self.ir.id_to_insn

    @property
    def substitutions(self) -> Mapping[str, RuleUse]:
        return self.ir.rules

    @property
    def preambles(self) -> tuple[tuple[str, str], ...]:
        return self.ir.preambles

    @property
    def preamble_generators(self) -> tuple[Callable[..., object], ...]:
        return self.ir.preamble_generators

    def all_inames(self) -> frozenset[str]:
        return self.ir.all_inames()

    def all_params(self) -> frozenset[str]:
        return self.ir.parameters

    def get_read_variables(self) -> frozenset[str]:
        return self.ir.read_variables

    def get_written_variables(self) -> frozenset[str]:
        return self.ir.written_variables

    def get_var_name_generator(self) -> UniqueNameGenerator:
        return self.ir.name_generator()

    def get_instruction_id_generator(self) -> UniqueNameGenerator:
        return self.ir.id_generator()

    def insn_inames(self, instruction: Instruction | str) -> frozenset[str]:
        return (self.id_to_insn[instruction] if isinstance(instruction, str) else instruction).within_inames


def require_kernel(kernel: object, function: str) -> None:
    """Raise unless the first argument of the public `function` is a `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise KernelgenError(f"{function} takes a kernel from make_kernel first, not {type(kernel).__name__}")


def _unwrapped(argument: object) -> object:
    """Return the IR of an argument that is a kernel, and any other argument as it is."""
    return argument.ir if isinstance(argument, Kernel) else argument


def _applied_to_callees(program: Kernel, step: Step) -> Kernel:
    """Return the program with a step applied to those of its other kernels that take it."""
    changed = program
    for callee in program.callables_table.values():
        if isinstance(callee, Kernel):
            with contextlib.suppress(KernelgenError):
                changed = changed.with_kernel(step(callee))
    return changed


def _apply_step(kernel: Kernel, edit: Callable[..., KernelIR], step: Step) -> Kernel:
    """Apply an edit of the IR with a step's arguments, and add the step to the history.

    An edit that does not apply to a program's own kernel goes to those of its other kernels to which it does.
    """
    # Copies, so that a list which the caller reuses does not rewrite the history.
    saved = Step(step.function, tuple(map(copy.copy, step.args)), {k: copy.copy(v) for k, v in step.kwargs.items()})
    keywords = {name: _unwrapped(value) for name, value in step.kwargs.items()}
    try:
        changed = replace(kernel, ir=edit(kernel.ir, *map(_unwrapped, step.args), **keywords))
    except IllegalTransformError:
        raise
    except KernelgenError:
        changed = _applied_to_callees(kernel, saved)
        if changed is kernel:
            raise
    return replace(changed, history=(*kernel.history, saved), previous=kernel)


def recorded(edit: Callable[Concatenate[KernelIR, P], KernelIR]) -> Callable[Concatenate[Kernel, P], Kernel]:
    """Return the public form of a transform, which checks its arguments and adds a step to the history."""

    @functools.wraps(edit)
    def apply(kernel: Kernel, *args: P.args, **kwargs: P.kwargs) -> Kernel:
        require_kernel(kernel, edit.__name__)
        return _apply_step(kernel, edit, Step(public, args, kwargs))

    public = cast("Callable[Concatenate[Kernel, P], Kernel]", checked(apply))
    # Pickle finds a step's function by this name.
    public.__module__ = "kernelgen"
    # Only functions with this mark are replayed from a stored schedule.
    vars(public)["is_step"] = True
    return public
