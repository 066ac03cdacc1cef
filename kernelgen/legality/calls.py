"""Inline calls. A called kernel is always inlined, with its schedule, so that one check covers caller and callee."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.contract import EXTENT, make_contract, solvers_of, used_names
from kernelgen.analysis.size_equations import solve_together
from kernelgen.analysis.types import infer_types
from kernelgen.errors import KernelgenError, unknown
from kernelgen.ir.affine import holds_on, is_affine, substitute_region
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary, offset_parameter, stride_parameter
from kernelgen.ir.embedding import inside_loops, renamed
from kernelgen.ir.expr import (
    SWEPT,
    Expr,
    Invocation,
    Marker,
    MarkerKind,
    SubArray,
    Values,
    access,
    as_index,
    is_access,
    mentioned,
    parts,
    substitute,
    variables,
)
from kernelgen.ir.faults import Fault
from kernelgen.ir.functions import DOT, KNOWN_NAMES
from kernelgen.ir.instruction import Instruction, Role, element_of
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import Assumption, KernelIR
from kernelgen.ir.linear import add, multiply, simplify
from kernelgen.ir.lower_bounds import normal_bounds
from kernelgen.ir.printing import show
from kernelgen.ir.reindex import substitute_in
from kernelgen.legality.c_functions import resolve_c_functions
from kernelgen.legality.equivalence.inlining import validate_inlining
from kernelgen.legality.passed_arrays import IndexFaults, axes_to_check, index_limits, static_overruns, with_checks
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region


def _signature(callee: KernelIR) -> tuple[list[str], list[str]]:
    """Return the names of a kernel's outputs, which stand on the left of a call, and those of its inputs."""
    args = callee.with_roles().args
    return [arg.name for arg in args if arg.is_output], [arg.name for arg in args if arg.is_input]


def _reshape(index: Sequence[Expr], shape: Sequence[Expr | None], extents: Sequence[Expr]) -> list[Expr] | None:
    """Return the index in an array of `extents` that has the same offset, in C order, as `index` has in `shape`.

    Return None unless both shapes are constant and have the same number of elements.
    """
    old, new = ([n for n in lengths if isinstance(n, int)] for lengths in (shape, extents))
    if (len(old), len(new)) != (len(shape), len(extents)) or math.prod(old) != math.prod(new):
        return None
    offset = add(0, *(multiply(position, math.prod(old[axis + 1 :])) for axis, position in enumerate(index)))
    return [simplify(p.Remainder(p.FloorDiv(offset, math.prod(new[axis + 1 :])), n)) for axis, n in enumerate(new)]


class _Call:
    """One call, in the written or the present form of the caller.

    `callee` has been renamed to share no name with the caller. `original` has its old names, for messages.
    """

    def __init__(self, caller: KernelIR, call: Instruction, callee: KernelIR, original: Mapping[str, str]) -> None:
        self.caller, self.call, self.callee, self.original = caller, call, callee, original
        assert isinstance(call.expression, Invocation)
        self.name = call.expression.name
        outputs, inputs = _signature(callee)
        given = call.expression.children
        if len(given) != len(inputs):
            inputs = [name for name in inputs if name not in callee.parameters]
        if (len(given), len(call.assignees)) != (len(inputs), len(outputs)):
            takes, gives = (", ".join(original[name] for name in names) for names in _signature(callee)[::-1])
            raise self.error(f"it takes ({takes}) and gives ({gives})")
        # an argument of the callee -> what the call passes for it
        self.given = dict(zip(inputs, given, strict=True))
        for name, assignee in zip(outputs, call.assignees, strict=True):
            if self.given.setdefault(name, assignee) != assignee:
                raise self.error(f"it updates {original[name]!r}, so that must be the same on both sides")
        for name, part in self.given.items():
            if is_access(element_of(part)) and name in callee.arrays:
                changing = mentioned(*parts(element_of(part))[1]).intersection(call.targets)
                if changing:
                    raise self.error(f"it writes {min(changing)!r}, on which the place of {self._shown(part)} depends")
        self.sizes = self._sizes()

    def error(self, message: str) -> KernelgenError:
        place = self.call.place and self.call.place.at(self.name)
        return KernelgenError(f"in the call of {self.name!r}: {message}", place)

    def _sizes(self) -> dict[str, Expr]:
        """Return the value of each of the callee's parameters: as passed, or as a passed shape implies."""
        sizes = {name: as_index(value) for name, value in self.given.items() if name in self.callee.parameters}
        # Before the rest is solved for, since isl takes only affine values.
        self._require_affine(sizes)
        # Twice, since one size may follow from another.
        for solver in 2 * solvers_of(self.callee.args):
            part = self.given.get(solver.array)
            rank = len(self.callee.arrays[solver.array].shape or ())
            if isinstance(part, SubArray) and len(part.extents) == rank and variables(solver.value) <= {*sizes, EXTENT}:
                value = simplify(substitute(solver.value, {**sizes, EXTENT: part.extents[solver.axis]}))
                sizes.setdefault(solver.parameter, as_index(value))
        if self.callee.parameters - sizes.keys():
            shapes = {name: part.extents for name, part in self.given.items() if isinstance(part, SubArray)}
            sizes |= solve_together(self.callee, shapes, sizes) or {}
        if missing := self.callee.parameters - sizes.keys():
            raise self.error(f"its size {self.original[min(missing)]!r} follows from no argument")
        self._require_affine(sizes)
        return sizes

    def _require_affine(self, sizes: Mapping[str, Expr]) -> None:
        for name, value in sizes.items():
            if not is_affine(value, self.caller.integers):
                raise self.error(f"the size {self.original[name]!r} must be affine, but is {show(value)}")

    def _shape_of(self, array: ArrayVariable) -> tuple[Expr | None, ...]:
        """Return the shape of one of the callee's arrays in the caller's terms."""
        return tuple(e if e is None else simplify(substitute(e, self.sizes)) for e in array.shape or ())

    def _in_callers_sizes(self, temporary: Temporary) -> Temporary:
        bounds = normal_bounds(*(simplify(substitute(bound, self.sizes)) for bound in temporary.lower_bounds))
        return replace(temporary, shape=self._shape_of(temporary), lower_bounds=bounds)

    def _shown(self, part: Expr) -> str:
        return show(self.caller.declared(part))

    def _sub_arrays(self) -> Iterator[tuple[str, SubArray, list[Expr]]]:
        """Yield each array of the callee that is passed a sub-array, with that and the limits of its indices."""
        for name, part in self.given.items():
            array = self.callee.arrays.get(name)
            if isinstance(array, ArrayArgument) and isinstance(part, SubArray) and is_access(part.child):
                shape = self._shape_of(array)
                if len(shape) == len(part.extents) or None not in shape:
                    yield name, part, index_limits(array, shape, part.extents)

    def index_faults(self) -> IndexFaults:
        """Return the faults of the run-time checks that the callee's indices need."""
        faults = {}
        for name, part, limits in self._sub_arrays():
            where = f"of {self.original[name]!r}, in the call of {self.name!r}"
            faults[name] = {
                axis: Fault(f"an index is out of bounds on axis {axis} {where}", self.call.place)
                for axis in axes_to_check(self.caller, self.callee.written, name, part, limits)
            }
        return faults

    def element(self, name: str, index: Sequence[Expr], faults: Mapping[int, Fault] | None) -> Expr:
        """Return the caller's array element that the callee's `name[index]` refers to, with these checks."""
        part, array = self.given[name], self.callee.arrays[name]
        shape = self._shape_of(array)
        extents = part.extents if isinstance(part, SubArray) else ()
        if faults:
            index = with_checks(index, index_limits(array, shape, extents), faults)
        where = self.call.domain & self.caller.assumed
        if len(shape) == len(extents):
            fits = [p.Comparison(a, "<=", b) for a, b in zip(shape, extents, strict=True) if a is not None]
            if all(holds_on(test, where, self.caller.integers) for test in fits):
                return substitute(element_of(part), dict(zip(SWEPT, index, strict=False)))
        reshaped = _reshape(index, shape, extents)
        if reshaped is not None:
            return substitute(element_of(part), dict(zip(SWEPT, reshaped, strict=False)))
        wanted, passed = (", ".join("any" if e is None else show(e) for e in sizes) for sizes in (shape, extents))
        raise self.error(f"{self.original[name]!r} needs the shape ({wanted}), but {self._shown(part)} has ({passed})")

    def is_by_value(self, name: str) -> bool:
        """Return whether an argument is a number that is copied in. Raise if it mixes up numbers and arrays."""
        arg, part = self.callee.arg_dict[name], self.given[name]
        is_number = isinstance(arg, Scalar) or not (arg.shape or name in self.callee.written_variables)
        if is_number and isinstance(part, SubArray) and (isinstance(arg, Scalar) or set(part.extents) - {1}):
            raise self.error(f"{self.original[name]!r} is one number, not {self._shown(part)}")
        if not is_number and not is_access(element_of(part)):
            raise self.error(f"{self.original[name]!r} is an array, not {self._shown(part)}")
        return is_number and not isinstance(part, SubArray)

    def body(self, form: KernelIR, faults: IndexFaults) -> tuple[list[Instruction], list[Temporary]]:
        """Return the instructions and temporaries that replace the call, made from one form of the callee."""
        call = self.call
        by_value = [name for name in self.given if name not in self.sizes and self.is_by_value(name)]
        arrays = self.given.keys() - {*by_value, *self.sizes}
        passed: dict[str | None, str | None] = {name: parts(element_of(self.given[name]))[0] for name in arrays}

        def bind_arguments(instruction: Instruction) -> Instruction:
            if instruction.is_c_text and (used := arrays & instruction.dependency_names()):
                name = self.original[min(used)]
                raise self.error(f"a CInstruction cannot use the array {name!r}, which a call passes")

            def edit(name: str, index: tuple[Expr, ...]) -> Expr:
                return self.element(name, index, faults.get(name)) if name in arrays else access(name, index)

            instruction = substitute_in(instruction, self.sizes).map_accesses(edit)
            # A declaration of independence is dropped if the call passes its array for another argument too.
            entries = (e for e in instruction.independence if list(passed.values()).count(passed.get(e.array)) < 2)
            restricted = (replace(e, array=passed.get(e.array, e.array)).of_part(call.id, call.loops) for e in entries)
            return replace(instruction, independence=tuple(restricted))

        form = form.with_instructions(map(bind_arguments, form.instructions))
        form = form.with_temporaries(*map(self._in_callers_sizes, form.temporary_variables.values()))
        form = inside_loops(form, call)
        copies = [
            replace(
                call, id=name, written_id=name, assignee=p.Variable(name), expression=self.given[name], part_of=call.id
            )
            for name in by_value
        ]
        scalars = [Temporary(name, self.callee.arg_dict[name].type, shape=()) for name in by_value]
        # A no-op keeps the call's id, for the instructions that depend on it.
        last = replace(call, assignee=Values(()), expression=Marker(MarkerKind.NOP), predicates=())
        last = replace(last, depends_on=call.depends_on.union(form.id_to_insn))
        return [*copies, *form.instructions, last], [*scalars, *form.temporary_variables.values()]

    def assumptions(self) -> list[Assumption]:
        """Return what the caller must assume, so that at every call the callee's assumptions and bounds hold."""
        # Each is a set of the call's iterations and the caller's sizes, with what is wrong there.
        failures = [
            (Region.everything() - assumption.region, f"it assumes '{assumption.text}', which does not hold")
            for assumption in self.callee.assumptions
        ]
        for name, part, limits in self._sub_arrays():
            reason = f"an index of {self.original[name]!r} is out of bounds, for which it gets {self._shown(part)}"
            failures += (
                (each, reason) for each in static_overruns(self.callee.written, name, limits, self.caller.integers)
            )
        needed = []
        for failure, reason in failures:
            broken = self.call.domain & substitute_region(failure, self.sizes)
            region = (Region.everything() - broken.without(self.call.loops)).simplified()
            if (region & self.caller.assumed).is_empty:
                raise self.error(reason)
            if not self.caller.assumed <= region:
                needed.append(Assumption(show(condition_of(region)), region))
        return needed

    def with_declared_types(self, caller: KernelIR) -> KernelIR:
        """Give the arrays that are passed the dtypes that the callee declares for them."""
        known, declared = infer_types(caller.written, {}, partial=True), {}
        for name, part in self.given.items():
            wanted = self.callee.arg_dict[name].type
            if wanted and name not in self.sizes and not self.is_by_value(name):
                passed = parts(element_of(part))[0]
                if known.get(passed, wanted).dtype != wanted.dtype:
                    raise self.error(f"{self.original[name]!r} is {wanted}, but {passed!r} is {known[passed]}")
                declared[passed] = wanted
        return caller.with_types(declared)


def _without_automatic_layout(callee: KernelIR) -> KernelIR:
    """Drop the parameters that `auto` made for a callee's offsets and strides. The caller's arrays have their own."""
    arrays = [arg for arg in callee.args if isinstance(arg, ArrayArgument)]
    automatic = variables(
        *(offset_parameter(array.name) for array in arrays),
        *(stride_parameter(array.name, axis) for array in arrays for axis in range(len(array.strides or ()))),
    )
    if not (dropped := automatic & callee.parameters - used_names(callee.written)):
        return callee
    kept = (arg for arg in callee.args if arg.name not in dropped)
    args = tuple(replace(arg, strides=None, offset=0) if isinstance(arg, ArrayArgument) else arg for arg in kept)
    return callee.edited(lambda form: replace(form, args=args))


def _rename_apart(caller: KernelIR, callee: KernelIR) -> tuple[KernelIR, dict[str, str]]:
    """Rename a callee so that it shares no name or id with the caller. Also return the old name of each new one."""
    fresh_name, fresh_id = caller.name_generator(), caller.id_generator()
    fresh_name.add_names({*caller.written.all_inames(), *caller.written.temporary_variables}, conflicting_ok=True)
    forms = (callee, callee.written)
    local = (name for form in forms for name in (*sorted(form.all_inames()), *form.temporary_variables, *form.rules))
    stem = f"{callee.name[:4]}_"
    # Rules keep their names where these are free, so that later transforms can use them.
    names = {name: fresh_name(name if name in callee.rules else stem + name) for name in dict.fromkeys(local)}
    fresh_id.add_names(fresh_name.existing_names, conflicting_ok=True)
    ids = {key: fresh_id(stem + key) for key in dict.fromkeys(key for form in forms for key in form.id_to_insn)}
    fresh_name.add_names(fresh_id.existing_names, conflicting_ok=True)
    names |= {name: fresh_name(stem + name) for name in callee.arg_dict}
    return renamed(callee, names, ids), {new: old for old, new in names.items()}


def _inline_call(kernel: KernelIR, key: str, callee: KernelIR) -> KernelIR:
    """Inline the call `key` in both forms of a kernel, and validate the result."""
    call = kernel.id_to_insn[key]
    written = kernel.written.id_to_insn.get(call.written_id)
    if not (written and isinstance(written.expression, Invocation)):
        raise Mismatch(
            f"  {kernel.shown(call)}\nThis call runs more than once, or the written kernel does not make it."
        )
    # This raises if the callee leaves its own declared shapes.
    make_contract(callee)
    callee, original = _rename_apart(kernel, _without_automatic_layout(callee))
    written_site = _Call(kernel.written, written, callee, original)
    faults = written_site.index_faults()

    def with_body(form: KernelIR, key: str, body: KernelIR) -> KernelIR:
        site = _Call(form, form.id_to_insn[key], callee, original)
        instructions, temporaries = site.body(body, faults)
        form = form.with_instructions(new for i in form.instructions for new in (instructions if i.id == key else [i]))
        return replace(form.with_temporaries(*temporaries), assumptions=(*form.assumptions, *site.assumptions()))

    kernel = _Call(kernel, call, callee, original).with_declared_types(kernel)
    kernel = kernel.with_meaning() if callee.meaning else kernel
    meaning = kernel.meaning and with_body(kernel.meaning, call.written_id, callee.written)
    inlined = replace(
        with_body(kernel, key, callee),
        meaning=meaning,
        iname_tags={**kernel.iname_tags, **callee.iname_tags},
        loop_user_tags={**kernel.loop_user_tags, **callee.loop_user_tags},
        priorities=(*callee.priorities, *kernel.priorities),
        splits=(*kernel.splits, *callee.splits),
        slabbed=kernel.slabbed | callee.slabbed,
        preambles=(*kernel.preambles, *callee.preambles),
        preamble_generators=tuple(dict.fromkeys((*kernel.preamble_generators, *callee.preamble_generators))),
    )
    validate_inlining(kernel, inlined, call.written_id, callee, written_site.sizes, faults)
    return inlined


def inline_calls(kernel: KernelIR, only: str | None = None, callers: tuple[str, ...] = ()) -> KernelIR:
    """Inline the calls of all kernels, or of the kernel named `only`, and resolve the calls of C functions.

    `callers` are the kernels that this one is being inlined into, to detect recursion.
    """
    table = kernel.callables_table
    for instruction in kernel.instructions:
        for node in instruction.invocations:
            place = instruction.place and instruction.place.at(node.name)
            if node.function or only not in (None, node.name):
                continue
            is_built_in = node.name == DOT.name and node.name not in table
            if node.name in (*callers, kernel.name) and not is_built_in:
                raise KernelgenError(
                    f"kernel {node.name!r} calls itself: {' -> '.join((*callers, kernel.name))}", place
                )
            if is_built_in:
                if len(node.children) != 2 or not instruction.target:
                    raise KernelgenError("dot takes two vectors, and gives one number", place)
                continue
            if node.name not in table:
                raise KernelgenError(unknown("function", node.name, (*KNOWN_NAMES, *table, *kernel.rules)), place)
            callee = table[node.name]
            if not isinstance(callee, KernelIR):
                continue
            if node is not instruction.expression or instruction.role is not Role.WRITTEN or instruction.fields:
                raise KernelgenError(f"a call of the kernel {node.name!r} must be the whole right side", place)
            callee = replace(callee, callables_table={**table, **callee.callables_table})
            kernel = _inline_call(kernel, instruction.id, inline_calls(callee, None, (*callers, kernel.name)))

    return resolve_c_functions(kernel, table)
