"""A kernel's IR: an immutable value that transforms copy and edit. Users hold it through `api.kernel.Kernel`."""

from __future__ import annotations

import functools
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import TypeVar, cast

import numpy as np
from pytools import UniqueNameGenerator

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import SWEPT, Code, Expr, Invocation, RuleUse, access
from kernelgen.ir.foreign import PreambleGenerator, ScalarCallable
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.lower_bounds import Shift, lower_bound, shape_text, shifted, to_declared, to_zero_based
from kernelgen.ir.numtype import INDEX, NumType
from kernelgen.ir.printing import show
from kernelgen.ir.tags import SEQUENTIAL, Tag
from kernelgen.ir.user_tags import UserTags, text_tags
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import checks_everything_finite, debugs_everything

T = TypeVar("T")
# The ways to write C: with vectors and unrolled loops of our own, or with the loops of the schedule.
STYLES = ("tuned", "plain")


@dataclass(frozen=True)
class Options:
    """A kernel's options, which `set_options` documents."""

    fastmath: bool = False
    fma: bool = True
    thread_threshold: int = 0
    # None checks as True does, but adds no argument to an emitted function for it.
    check_bounds: bool | None = None
    vector_bytes: int | None = None
    build_options: tuple[str, ...] = ()
    write_code: bool = False
    return_dict: bool = False
    stream_threshold: int = 0
    prefetch_distance: int = 0
    reproducible: bool = False
    trace_assignments: bool = False
    trace_assignment_values: bool = False
    # One of STYLES.
    style: str = "tuned"
    debug: bool = False
    check_finite: bool = False

    @property
    def is_debug(self) -> bool:
        return self.debug or debugs_everything()

    @property
    def checks_finite(self) -> bool:
        return self.check_finite or checks_everything_finite()

    @property
    def names_files(self) -> bool:
        """Whether the code has the paths and lines of the user's files, which no key of the cache has."""
        return self.is_debug or self.checks_finite

    @property
    def is_plain(self) -> bool:
        return self.style == "plain"

    @property
    def is_traced(self) -> bool:
        return self.trace_assignments or self.trace_assignment_values


@dataclass(frozen=True)
class Assumption:
    """A condition on the parameters, as the user wrote it and as the set of values that satisfy it."""

    text: str
    region: Region


@dataclass(frozen=True)
class Requirement(Assumption):
    """An assumption that kernelgen has added. `reason` says what the kernel would do without it."""

    reason: str


@functools.cache
def _field_names(kind: Hashable) -> tuple[str, ...] | None:
    return tuple(f.name for f in fields(kind) if not f.metadata.get("is_incidental")) if is_dataclass(kind) else None


def _canonical_text(root: object) -> str:
    """Serialise a value in full and reproducibly. A pickle depends on hash seeds, and pymbolic's repr is cut short."""
    # By identity, since instructions share their domains and predicates. `root` keeps these objects alive.
    known: dict[int, str] = {}

    def text(value: object) -> str:
        if isinstance(value, (str, int)) or value is None:
            return repr(value)
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(text, value))})"
        if id(value) not in known:
            known[id(value)] = new_text(value)
        return known[id(value)]

    def new_text(value: object) -> str:
        if (names := _field_names(cast("Hashable", type(value)))) is not None:
            return f"{type(value).__name__}{text([getattr(value, name) for name in names])}"
        if isinstance(value, Mapping):
            return text(list(value.items()))
        return repr(sorted(value)) if isinstance(value, frozenset) else repr(value)

    return text(root)


@dataclass(frozen=True, eq=False, repr=False)
class KernelIR:
    """Instructions over loop domains, with the tags and priorities that say how the loops run.

    A transformed kernel holds the kernel as it was written in `meaning`, and is checked against it. Each of the two,
    the present and the written kernel, is called a *form* of the kernel.
    """

    name: str
    args: tuple[ArrayArgument | Scalar, ...]
    temporary_variables: Mapping[str, Temporary]
    # In the order in which one iteration runs them.
    instructions: tuple[Instruction, ...]
    assumptions: tuple[Assumption, ...] = ()
    options: Options = Options()
    iname_tags: Mapping[str, Tag] = field(default_factory=dict)
    # Each lists loops from the outside in. A later one overrides an earlier one.
    priorities: tuple[tuple[str, ...], ...] = ()
    # (outer, inner) of each split, which nest that way unless something says otherwise.
    splits: tuple[tuple[str, str], ...] = ()
    # The inner loops of splits for which the user wants separate code for full and for partial tiles.
    slabbed: frozenset[str] = frozenset()
    # The domains as written. Each instruction has its own domain; these are for instructions that are added later.
    domains: tuple[Domain, ...] = ()
    # The other kernels of a program, and C functions, by the names that calls use.
    callables_table: Mapping[str, KernelIR | ScalarCallable] = field(default_factory=dict)
    # Whether it is for callers outside its program. Only those are emitted.
    is_entrypoint: bool = True
    # (key, text) for the top of the generated file, and functions that make more.
    preambles: tuple[tuple[str, str], ...] = ()
    preamble_generators: tuple[PreambleGenerator, ...] = ()
    # The target that the kernel was declared for, if any. It is passed to `generate_preambles`.
    target: object = None
    # The dtype of undeclared sizes, and of outputs that are made of loops and sizes. Arithmetic has 64 bits anyway.
    index_dtype: np.dtype = INDEX.dtype
    # The user tags of the kernel, and those of its loops. Variables and instructions hold their own.
    tags: UserTags = frozenset()
    loop_user_tags: Mapping[str, UserTags] = field(default_factory=dict)
    # For messages, where a front end has renamed or renumbered: each loop's variable in the user's text, with its
    # value, or None if the user has not written the loop; and each temporary's name there.
    loop_variables: Mapping[str, tuple[str, Expr] | None] = field(
        default_factory=dict, metadata={"is_incidental": True}
    )
    variable_names: Mapping[str, str] = field(default_factory=dict, metadata={"is_incidental": True})
    # For profiles, the line of each loop's header in the user's text, if it has one.
    loop_places: Mapping[str, Place] = field(default_factory=dict, metadata={"is_incidental": True})
    # The written kernel, whose order of execution defines the result. None if that is this kernel itself.
    meaning: KernelIR | None = None

    def __getitem__(self, name: str) -> KernelIR:
        """Return the kernel of this program that has the name, with all the others in its `callables_table`."""
        if name == self.name:
            return self
        kernels = self.subkernels
        if name not in kernels:
            raise KernelgenError(unknown("kernel", name, (self.name, *kernels)))
        others = {key: callee for key, callee in self.callables_table.items() if key != name}
        return replace(kernels[name], callables_table={**others, self.name: replace(self, callables_table={})})

    def with_kernel(self, kernel: KernelIR) -> KernelIR:
        """Return the program with `kernel` in the place of the kernel of the same name."""
        if kernel.name == self.name:
            return replace(kernel, callables_table={**self.callables_table, **kernel.callables_table})
        return replace(self, callables_table={**self.callables_table, kernel.name: replace(kernel, callables_table={})})

    @property
    def written(self) -> KernelIR:
        """The kernel as it was written, before any transform that keeps its meaning."""
        return self.meaning or self

    @property
    def subkernels(self) -> Mapping[str, KernelIR]:
        """The other kernels of its program."""
        return {name: callee for name, callee in self.callables_table.items() if isinstance(callee, KernelIR)}

    @property
    def has_c_functions(self) -> bool:
        return len(self.subkernels) < len(self.callables_table)

    @property
    def has_typed_inputs(self) -> bool:
        return all(arg.type or not arg.is_input for arg in self.args)

    def callee_of(self, instruction: Instruction) -> str | None:
        """Return the name of the kernel that an instruction calls, or None."""
        call = instruction.expression
        return call.name if isinstance(call, Invocation) and call.name in self.subkernels else None

    @functools.cached_property
    def arg_dict(self) -> Mapping[str, ArrayArgument | Scalar]:
        return {arg.name: arg for arg in self.args}

    @functools.cached_property
    def id_to_insn(self) -> Mapping[str, Instruction]:
        return {instruction.id: instruction for instruction in self.instructions}

    @functools.cached_property
    def arrays(self) -> Mapping[str, ArrayVariable]:
        """Everything that is kept in memory: array arguments and temporaries."""
        arguments = {arg.name: arg for arg in self.args if isinstance(arg, ArrayArgument)}
        return {**arguments, **self.temporary_variables}

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        """The scalar arguments that domains, shapes and indices may use."""
        return frozenset(arg.name for arg in self.args if isinstance(arg, Scalar) and arg.type and arg.type.is_index)

    @functools.cached_property
    def _loops(self) -> frozenset[str]:
        return frozenset(loop for instruction in self.instructions for loop in instruction.all_loops)

    def all_inames(self) -> frozenset[str]:
        """Return the loops of all instructions and of their reductions."""
        return self._loops

    @functools.cached_property
    def integers(self) -> frozenset[str]:
        """The names that may occur in a Region: loops, parameters and the indices of sub-arrays."""
        return self._loops.union(self.parameters, SWEPT)

    @functools.cached_property
    def assumed(self) -> Region:
        """The set of parameter values that satisfy all assumptions."""
        return Region.intersection(assumption.region for assumption in self.assumptions)

    @functools.cached_property
    def fixed_parameters(self) -> Mapping[str, int]:
        """The parameters of which an assumption says the value."""
        equalities = (c for each in self.assumptions for c in each.region.constraints if c.is_equality)
        names = {name for c in equalities if len(c.coefficients) == 1 for name in c.coefficients}
        extremes = {name: self.assumed.extremes(name) for name in sorted(names)}
        return {name: low for name, (low, high) in extremes.items() if low is not None and low == high}

    @functools.cached_property
    def written_variables(self) -> frozenset[str]:
        return frozenset(name for instruction in self.instructions for name in instruction.targets)

    @functools.cached_property
    def read_variables(self) -> frozenset[str]:
        return frozenset(name for instruction in self.instructions for name in instruction.reads) - self._loops

    @functools.cached_property
    def tables(self) -> Mapping[str, Temporary]:
        """The temporaries with constant contents."""
        return {name: temporary for name, temporary in self.temporary_variables.items() if temporary.table}

    @functools.cached_property
    def rules(self) -> Mapping[str, RuleUse]:
        """One use of each substitution rule."""
        nodes = (node for instruction in self.instructions for node in instruction.nodes())
        return {node.name: node for node in nodes if isinstance(node, RuleUse)}

    def _grouped(self, keys_of: Callable[[Instruction], Iterable[str]]) -> Mapping[str, Sequence[Instruction]]:
        groups = defaultdict(list)
        for instruction in self.instructions:
            for key in keys_of(instruction):
                groups[key].append(instruction)
        return groups

    @functools.cached_property
    def _writers(self) -> Mapping[str, Sequence[Instruction]]:
        return self._grouped(lambda instruction: instruction.targets)

    def writers(self, name: str) -> Sequence[Instruction]:
        """Return the instructions that write a variable, in order."""
        return self._writers.get(name, [])

    @functools.cached_property
    def _bodies(self) -> Mapping[str, Sequence[Instruction]]:
        return self._grouped(lambda instruction: instruction.loops)

    def body_of(self, loop: str) -> Sequence[Instruction]:
        """Return the instructions inside a loop, in order. A reduction's loop has none."""
        return self._bodies.get(loop, [])

    def written_name(self, name: str) -> str:
        """Return the name that a variable has in the written kernel. Privatising may have renamed a temporary."""
        temporary = self.temporary_variables.get(name)
        return (temporary and temporary.alias_of) or name

    def tag(self, loop: str) -> Tag:
        return self.iname_tags.get(loop, SEQUENTIAL)

    def name_generator(self) -> UniqueNameGenerator:
        """Return a generator of names that no loop, variable or rule has yet."""
        return UniqueNameGenerator({*self._loops, *self.arg_dict, *self.temporary_variables, *self.rules})

    def id_generator(self) -> UniqueNameGenerator:
        return UniqueNameGenerator(set(self.id_to_insn))

    def new_independence_label(self) -> str:
        """Return a label for an `Independence` that none of the instructions' facts has yet."""
        taken = {fact.declaration for instruction in self.instructions for fact in instruction.independence}
        return UniqueNameGenerator(taken)("fact")

    def require_loops(self, loops: Iterable[str]) -> None:
        """Raise unless each of the names is a loop of the kernel."""
        for loop in loops:
            if loop not in self._loops:
                raise KernelgenError(f"kernel {self.name!r}: {unknown('loop', loop, self._loops)}")

    def with_instructions(self, instructions: Iterable[Instruction]) -> KernelIR:
        return replace(self, instructions=tuple(instructions))

    def map_expressions(self, function: Callable[[Expr], Expr]) -> KernelIR:
        """Apply `Instruction.map_expressions` to all instructions of this form."""
        return self.with_instructions(instruction.map_expressions(function) for instruction in self.instructions)

    def map_indices(
        self, name: str, edit: Callable[[tuple[Expr, ...]], Iterable[Expr]], new_name: str | None = None
    ) -> KernelIR:
        """Apply `edit` to the whole index of each access to a variable in this form, and perhaps rename the access."""

        def edited(accessed: str, index: tuple[Expr, ...]) -> Expr:
            return access(new_name or name, edit(index)) if accessed == name else access(accessed, index)

        return self.with_instructions(instruction.map_accesses(edited) for instruction in self.instructions)

    def with_temporaries(self, *temporaries: Temporary) -> KernelIR:
        """Add temporaries, or replace those of the same names."""
        added = {temporary.name: temporary for temporary in temporaries}
        return replace(self, temporary_variables={**self.temporary_variables, **added})

    def with_types(self, types: Mapping[str, NumType]) -> KernelIR:
        """Set the types of the named variables, in both forms."""

        def edit(form: KernelIR) -> KernelIR:
            args = tuple(replace(arg, type=types.get(arg.name, arg.type)) for arg in form.args)
            temporaries = {
                n: replace(t, type=types[n]) if n in types else t for n, t in form.temporary_variables.items()
            }
            return replace(form, args=args, temporary_variables=temporaries)

        return self.edited(edit)

    def with_roles(self) -> KernelIR:
        """Set `is_read` and `is_written` of each array argument from the written kernel's accesses."""
        read, written = self.written.read_variables, self.written.written_variables
        args = tuple(
            replace(arg, is_read=arg.name in read, is_written=arg.name in written)
            if isinstance(arg, ArrayArgument)
            else arg
            for arg in self.args
        )
        return self if args == self.args else self.edited(lambda form: replace(form, args=args))

    def with_meaning(self) -> KernelIR:
        """Record this kernel as the written one, unless it has one already. Transforms start with this."""
        return self if self.meaning else replace(self, meaning=self)

    def edited(self, edit: Callable[[KernelIR], KernelIR]) -> KernelIR:
        """Apply an edit to both the present and the written kernel."""
        return replace(edit(self), meaning=edit(self.meaning) if self.meaning else None)

    @functools.cached_property
    def _user_tags(self) -> Mapping[tuple[str, str], UserTags]:
        """The user tags by the kind and the name of their owners, except for the text on instructions."""
        owned = {("kernel", ""): self.tags}
        owned |= {("loop", loop): tags for loop, tags in self.loop_user_tags.items()}
        owned |= {("variable", each.name): each.tags for each in (*self.args, *self.temporary_variables.values())}
        owned |= {("instruction", i.id): i.tags - text_tags(i.tags) for i in self.instructions if i.tags}
        return {owner: tags for owner, tags in owned.items() if tags}

    def without_user_tags(self) -> KernelIR:
        """Return the kernel as the cache may hold it. Another process may lack the classes of its tags."""
        if not (self._user_tags or self.written._user_tags or self.subkernels):
            return self

        def edit(form: KernelIR) -> KernelIR:
            callees = {name: callee.without_user_tags() for name, callee in form.subkernels.items()}
            return replace(
                form,
                args=tuple(replace(arg, tags=frozenset()) for arg in form.args),
                temporary_variables={n: replace(t, tags=frozenset()) for n, t in form.temporary_variables.items()},
                instructions=tuple(replace(i, tags=text_tags(i.tags)) for i in form.instructions),
                callables_table={**form.callables_table, **callees},
                tags=frozenset(),
                loop_user_tags={},
            )

        return self.edited(edit)

    def fingerprint(self) -> bytes:
        """Return bytes that differ between two kernels whenever their generated code could."""
        # Nothing tells what a user's function will do, so code that depends on one is never taken from a cache.
        is_unique = self.preamble_generators or self.has_c_functions or self.options.names_files
        return self._text + (uuid.uuid4().bytes if is_unique else b"")

    @functools.cached_property
    def _text(self) -> bytes:
        if self._user_tags:
            return self.without_user_tags()._text
        left_out = ("meaning", "domains", "callables_table", "target", "tags", "loop_user_tags")
        state = [getattr(self, name) for name in _field_names(KernelIR) or () if name not in left_out]
        return _canonical_text(state).encode() + (self.meaning._text if self.meaning else b"")

    @functools.cached_property
    def arrays_with_bounds(self) -> Mapping[str, ArrayVariable]:
        """The arrays that have lower bounds."""
        return {name: array for name, array in self.arrays.items() if array.lower_bounds}

    def _shifted(self, expr: Expr, shift: Shift) -> Expr:
        return shifted(expr, self.arrays_with_bounds, self.integers, shift) if self.arrays_with_bounds else expr

    def declared(self, expr: Expr) -> Expr:
        """Return an expression with the user's indices, which start at the arrays' lower bounds."""
        return self._shifted(expr, to_declared)

    def with_declared_indices(self) -> KernelIR:
        """Return the kernel with the user's indices in its present instructions. No analysis may see that form."""
        if not self.arrays_with_bounds:
            return self
        return self.map_expressions(self.declared)

    def with_zero_based_indices(self) -> KernelIR:
        """Undo `with_declared_indices`."""
        if not self.arrays_with_bounds:
            return self
        return self.map_expressions(functools.partial(self._shifted, shift=to_zero_based))

    def shown_index(self, name: str, axis: int, index: Expr) -> str:
        """Return the text of one index of an access to the array `name`, as the user would write it."""
        bound, index = lower_bound(self.arrays[name], axis), self.declared(index)
        return show(index if bound == 0 else to_declared(index, bound, self.integers))

    def shown(self, instruction: Instruction) -> Instruction:
        """Return an instruction as it is shown to users, with their own indices."""
        return self.without_instance_axes(instruction.map_expressions(self.declared))

    def without_instance_axes(self, instruction: Instruction) -> Instruction:
        """Return an instruction without the indices that privatise its temporaries."""

        def hide(name: str, index: tuple[Expr, ...]) -> Expr:
            temporary = self.temporary_variables.get(name)
            hidden = temporary.instance_axes if temporary and not temporary.is_partial_result else 0
            return access(name, index[hidden:])

        return instruction.map_accesses(hide)

    def quoted(self, instruction: Instruction) -> str:
        """Return a line for a message: the user's own statement that an instruction stands for, or the copy it is."""
        owner = self.id_to_insn.get(instruction.written_id, instruction)
        if instruction.role is not Role.WRITTEN and owner.staged:
            return f"  the copy {'out of' if owner.role is Role.STORE else 'into'} {owner.staged}\n"
        written = self.written.id_to_insn.get(instruction.written_id, instruction)
        if isinstance(written.expression, Code) and written.is_c_text:
            return f"  {' '.join(written.expression.text.split())}\n"
        if written.place is None or written.place.is_label:
            return f"  {self.written.shown(replace(written, predicates=()))}\n"
        line, column = written.place.text, written.place.column
        text = (line[:column].rpartition(";")[2] + line[column:].partition(";")[0]).strip()
        goes_on = text.endswith("\\") or sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))
        return f"  {text}{' ...' * goes_on}\n"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, KernelIR) and self._contents() == other._contents())

    def __hash__(self) -> int:
        return hash((self.name, len(self.instructions), len(self.args)))

    def __getstate__(self) -> dict[str, object]:
        """Leave the cached properties out of a pickle."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    def _contents(self) -> tuple[object, ...]:
        return self.fingerprint(), dict(self.callables_table), self.target, self._user_tags

    def __repr__(self) -> str:
        return f"<kernel {self.name!r}>"

    def __str__(self) -> str:
        lines = [f"kernel {self.name}"]
        for variable in (*self.args, *self.temporary_variables.values()):
            kind = "temporary" if isinstance(variable, Temporary) else "argument"
            extents = f"[{shape_text(variable, '?')}]" if isinstance(variable, ArrayVariable) and variable.shape else ""
            dtype = "size" if variable.type == INDEX else variable.type or "auto"
            lines.append(f"  {kind} {variable.name}: {dtype}{extents}")
        lines += [f"  assume {assumption.text}" for assumption in self.assumptions]
        lines += [f"  tag {loop}: {tag}" for loop, tag in self.iname_tags.items() if loop in self._loops]
        lines += [f"  priority {', '.join(priority)}" for priority in self.priorities]
        for use in self.rules.values():
            formals = ", ".join(show(access(formal)) for formal in use.formals)
            lines.append(f"  {use.name}({formals}) := {show(self.declared(use.body))}")
        with budget("printing"):
            for instruction in self.instructions:
                if instruction.loops:
                    domain = show(condition_of(instruction.domain))
                    lines.append(f"  for {', '.join(instruction.loops)} where {domain}")
                indent = "    " if instruction.loops else "  "
                lines.append(f"{indent}{self.shown(instruction)}  {{id={instruction.id}}}")
        return "\n".join((*lines, *map(str, self.subkernels.values())))


def remembered(
    count: int, key: Callable[[KernelIR], Hashable] = id
) -> Callable[[Callable[[KernelIR], T]], Callable[[KernelIR], T]]:
    """Cache a function's results for the latest `count` kernels, or for their `key`s.

    By default the cache goes by identity, because a result may hold a kernel's own instruction objects.
    """

    def decorate(function: Callable[[KernelIR], T]) -> Callable[[KernelIR], T]:
        # The slot for a result. It keeps its kernel alive, and with that the kernel's identity.
        slot_for: Callable[[Hashable], list[tuple[T, KernelIR]]] = functools.lru_cache(maxsize=count)(lambda _: [])

        @functools.wraps(function)
        def cached(kernel: KernelIR) -> T:
            if not (slot := slot_for(key(kernel))):
                slot.append((function(kernel), kernel))
            return slot[0][0]

        # A key may take as long to hash as the kernel is, and a pass may ask once for each variable.
        return cached if key is id else remembered(count)(cached)

    return decorate
