"""The kernel that users hold: an IR, and the history of the steps that made it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Concatenate, ParamSpec, Protocol, Self, TypeVar, cast

import islpy as isl
import numpy as np
from pytools import UniqueNameGenerator

from kernelgen.api import grid_sizes, notebook
from kernelgen.api.executor import Executor, Outputs
from kernelgen.api.history import Decision, Step
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.data import ArrayArgument, Scalar, Temporary
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import Expr, RuleUse
from kernelgen.ir.foreign import ScalarCallable
from kernelgen.ir.iname import Iname
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Assumption, KernelIR, Options
from kernelgen.ir.numtype import NumpyType, NumType
from kernelgen.ir.tags import Tag
from kernelgen.ir.user_tags import Taggable, UserTag, UserTags
from kernelgen.support.signatures import checked
from kernelgen.transform import editing
from kernelgen.transform.tagging import tags_of_loop

P = ParamSpec("P")
T = TypeVar("T")
_MOST_STATES_PICKLED = 40


class _PrettyPrinter(Protocol):
    """The part of IPython's printer that a kernel uses."""

    def text(self, text: str) -> None: ...


class _InameTags(dict[str, Tag]):
    """How each tagged loop runs. Calling it, as loopy's programs do, gives all tags of one loop."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel.iname_tags)
        self._kernel = kernel

    def __call__(self, iname: str) -> frozenset[UserTag | Tag]:
        self._kernel.require_loops([iname])
        return tags_of_loop(self._kernel, iname)


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Taggable):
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

        Those may be `instructions`, `args`, `temporary_variables`, `name`, `target`, `options`, `domains`, `inames`,
        `index_dtype` and `tags`.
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

    def require_loopy_dtypes(self, step: str) -> None:
        """Raise for a step that a new conversion could not repeat."""
        if self.convert_again:
            raise KernelgenError(
                f"{step} needs the dtypes of the loopy program {self.name!r}. Add them before from_loopy."
            )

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
        if kernel.name != self.name:
            self.require_loopy_dtypes("with_kernel")
        ir = self.ir.with_kernel(kernel.ir)
        if kernel.name == self.name:
            return replace(kernel, ir=ir, members={**self.members, **kernel.members})
        members = {**self.members, kernel.name: replace(kernel, members={})}
        return replace(self, ir=ir, members=members)

    # What users may read of the IR

    @functools.cached_property
    def _declared(self) -> KernelIR:
        return self.ir.with_declared_indices()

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
        return self._declared.instructions

    @property
    def domains(self) -> tuple[Domain, ...]:
        return self.ir.domains

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return self.ir.assumptions

    @property
    def iname_tags(self) -> _InameTags:
        return _InameTags(self.ir)

    @property
    def tags(self) -> UserTags:
        return self.ir.tags

    def _with_tags(self, tags: frozenset[UserTag | Tag]) -> Self:
        return cast("Self", self.copy(tags=tags))

    @property
    def index_dtype(self) -> NumpyType:
        return NumpyType(self.ir.index_dtype)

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
        return self._declared.id_to_insn

    @property
    def substitutions(self) -> Mapping[str, RuleUse]:
        return self._declared.rules

    @property
    def preambles(self) -> tuple[tuple[str, str], ...]:
        return self.ir.preambles

    @property
    def preamble_generators(self) -> tuple[Callable[..., object], ...]:
        return self.ir.preamble_generators

    def all_inames(self) -> frozenset[str]:
        return self.ir.all_inames()

    @functools.cached_property
    def inames(self) -> Mapping[str, Iname]:
        return MappingProxyType({loop: Iname(loop, tags_of_loop(self.ir, loop)) for loop in sorted(self.all_inames())})

    def iname_tags_of_type(
        self,
        iname: str,
        tag_type_or_types: type[T] | tuple[type[T], ...],
        max_num: int | None = None,
        min_num: int | None = None,
    ) -> frozenset[T]:
        """Return a loop's tags of some classes. Raise if there are more than `max_num`, or fewer than `min_num`."""
        found = Iname(iname, self.iname_tags(iname)).tags_of_type(tag_type_or_types)
        if max_num is not None and len(found) > max_num:
            raise KernelgenError(f"loop {iname!r} has {len(found)} such tags, and may have at most {max_num}")
        if min_num is not None and len(found) < min_num:
            raise KernelgenError(f"loop {iname!r} has {len(found)} such tags, and needs at least {min_num}")
        return found

    def get_grid_size_upper_bounds(
        self, callables_table: object = None, ignore_auto: bool = False, return_dict: bool = False
    ) -> grid_sizes.Grid[isl.PwAff]:
        """Return the most groups, and the most lanes, that the loops need on each axis, as functions of the sizes."""
        return grid_sizes.upper_bounds(self.ir, grid_sizes.as_isl_function, return_dict)

    def get_grid_size_upper_bounds_as_exprs(
        self, callables_table: object = None, ignore_auto: bool = False, return_dict: bool = False
    ) -> grid_sizes.Grid[Expr]:
        return grid_sizes.upper_bounds(self.ir, grid_sizes.as_pymbolic, return_dict)

    def stringify(self, *, with_dependencies: bool = False) -> str:
        """Return the kernel's text, perhaps with a line for each instruction that depends on others."""
        dependent = [i for i in self.instructions if i.depends_on and with_dependencies]
        return "\n".join([str(self), *(f"  {i.id} depends on {', '.join(sorted(i.depends_on))}" for i in dependent)])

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
