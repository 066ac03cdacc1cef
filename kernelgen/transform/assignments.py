"""Turning an assignment into a substitution rule, where each read provably sees what the rule would compute."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, Ref, element, refs_by_variable, refs_of, rewrite_reads
from kernelgen.analysis.conflicts import FIRST, SECOND, agree, cells_on_side, on_side, precedes, same
from kernelgen.analysis.tree import order_as_listed
from kernelgen.analysis.types import TypeMismatch, infer_types, type_of
from kernelgen.analysis.witness import element_text, values_text
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading
from kernelgen.ir.affine import between, is_affine
from kernelgen.ir.expr import (
    STORE,
    Expr,
    Invocation,
    Reduction,
    RuleUse,
    SubArray,
    TypeCast,
    Widened,
    as_index,
    expand_rules,
    formal_name,
    has_any,
    is_access,
    map_children,
    mentioned,
    parts,
    reduced_loops,
    substitute,
    tags_of,
    variables,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, difference
from kernelgen.ir.match import select
from kernelgen.ir.numtype import INDEX, WEAK_INT, NumType
from kernelgen.ir.reindex import substitute_everywhere
from kernelgen.legality.equivalence.substitution import validate_substitution
from kernelgen.polyhedra.region import Region
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, declaration, require_array
from kernelgen.transform.instructions import without_instructions
from kernelgen.transform.staging import require_stageable

# The side of a third reference, besides FIRST for the assignment and SECOND for the read.
_THIRD = "'3"


class _Flow:
    """The flow dependences of one variable in the written kernel."""

    def __init__(self, kernel: KernelIR, name: str) -> None:
        self.kernel, self.name = kernel, name
        self.order = order_as_listed(kernel)
        self.refs = refs_by_variable(kernel)
        self.writes = [ref for ref in self.refs.get(name, ()) if ref.is_write]

    def error(self, reason: str, *shown: Instruction, is_proven: bool = False) -> IllegalTransformError:
        heading = refusal_heading(f'assignment_to_subst("{self.name}")', self.kernel.name, is_proven)
        lines = "".join(dict.fromkeys(map(self.kernel.quoted, shown)))
        advice = "" if is_proven else f"\nLeave {self.name} in memory, or write the rule out in the kernel, with :=."
        return IllegalTransformError(f"{heading}\n{lines}{reason}{advice}")

    def earlier(self, one: Ref, other: Ref, sides: tuple[str, str], may_tie: bool = False) -> Region:
        """Return the pairs of iterations in which `one` runs before `other`.

        With `may_tie`, that includes one and the same iteration of a single instruction.
        """
        a, b = one.instruction.id, other.instruction.id
        return precedes(self.order.shared(a, b), self.order.rank[a] < self.order.rank[b] + may_tie, sides)

    def defined_elements(self) -> Region:
        """Return the elements that may hold a value, and so all that an indirect read may ask for."""
        array = self.kernel.arrays[self.name]
        extents = () if array.shape_is_inferred else array.shape or ()
        box = Region.intersection(
            between(0, element(axis - len(extents) + len(self.writes[0].index)), extent)
            for axis, extent in enumerate(extents)
            if extent is not None and is_affine(extent, self.kernel.parameters)
        )
        return box if self.name in self.kernel.arg_dict else box & Region.union(w.footprint for w in self.writes)

    def definition(self, read: Ref) -> Instruction:
        """Return the last assignment above a read. Raise unless the read always sees it, with unchanged operands."""
        above = [w for w in self.writes if self.order.rank[w.instruction.id] < self.order.rank[read.instruction.id]]
        write = (above or self.writes)[-1]
        dependence = self._dependence(write, read)
        self._require_unchanged_operands(write.instruction, read, dependence)
        return write.instruction

    def _dependence(self, write: Ref, read: Ref) -> Region:
        """Return the map iteration of `write` -> iterations of `read` that use its value. Raise if it misses one."""
        definition, reader = write.instruction, read.instruction
        indexing = _offsets(write.index).keys() & definition.loops
        if len(indexing) < len(write.index) or not definition.writes_in_full or definition.accumulates:
            raise KernelgenError(
                f"{self.name!r} must be assigned in full, at indices that are distinct loops", definition.place
            )
        other_loops = [loop for loop in definition.loops if loop not in indexing]
        if not set(other_loops) <= set(self.order.shared(definition.id, reader.id)):
            raise self.error(
                "The second may read what only the last iteration of the first has left.", definition, reader
            )

        axes = [axis for axis, is_affine in enumerate(read.is_affine) if is_affine]
        dependence = agree(write, [write.index[k] for k in axes], read, [read.index[k] for k in axes])
        dependence &= same(other_loops)
        reads = on_side(read.scope.domain, read.scope.loops, SECOND) & self.kernel.assumed
        dependence &= reads & on_side(definition.domain, definition.loops, FIRST)

        write_loops = [loop + FIRST for loop in definition.loops]
        is_covered = reads <= dependence.without(write_loops)
        if read.is_indirect:
            wanted = cells_on_side(read, SECOND) & self.defined_elements() & self.kernel.assumed
            is_covered &= wanted <= (dependence & cells_on_side(write, FIRST)).without(write_loops)
        predicates = definition.predicates
        is_guarded = set(predicates) <= set(read.scope.conditions) and indexing.isdisjoint(variables(*predicates))
        if not (is_covered and is_guarded and dependence <= self.earlier(write, read, (FIRST, SECOND))):
            raise self.error("The first may not have run for the element that the second reads.", definition, reader)
        return dependence

    def _require_unchanged_operands(self, definition: Instruction, read: Ref, dependence: Region) -> None:
        """Raise if an element that the definition touches is overwritten between the definition and the read."""
        reader = read.instruction
        for source in refs_of(definition, self.kernel):
            for overwrite in (ref for ref in self.refs[source.name] if ref.is_write):
                writer = overwrite.instruction
                overwrites_own_operand = writer is definition and not source.is_write
                after_definition = self.earlier(source, overwrite, (FIRST, _THIRD), overwrites_own_operand)
                before_read = self.earlier(overwrite, read, (_THIRD, SECOND))
                region = dependence & cells_on_side(source, FIRST) & cells_on_side(overwrite, _THIRD)
                region &= after_definition & before_read
                if region.is_empty:
                    continue
                point = region.sample([loop + SECOND for loop in reader.loops])
                at_write = values_text(writer.loops, point, suffix=_THIRD)
                at_read = values_text(reader.loops, point, suffix=SECOND)
                reason = (
                    f"At ({at_read}) the last of these would use {element_text(self.kernel, source, point)}, which "
                    f"{writer.id!r} at ({at_write}) has overwritten since {self.name} was assigned."
                )
                is_proven = source.is_certain and overwrite.is_certain and read.is_certain
                raise self.error(reason, definition, writer, reader, is_proven=is_proven)


def _body(definition: Instruction, formals: Mapping[str, Expr]) -> Expr:
    """Return an assignment's value, with the rule's `formals` in the place of those loops."""

    def detached(node: Expr) -> Expr:
        node = map_children(node, detached)
        if isinstance(node, RuleUse) and not variables(node.body).isdisjoint(formals):
            # A rule's body can name loops, but not another rule's parameters.
            return expand_rules(node)
        if not isinstance(node, Reduction):
            return node
        domain = node.domain.without(formals)
        if not definition.domain & domain <= node.domain:
            raise KernelgenError(
                "a rule cannot hold a reduction whose bounds depend on its parameters", definition.place
            )
        return replace(node, domain=domain)

    if isinstance(definition.expression, Invocation):
        raise KernelgenError("a call of a kernel cannot become a rule; inline it first", definition.place)
    return as_index(substitute(detached(definition.expression), formals))


def _offsets(index: Sequence[Expr]) -> dict[str, int]:
    """Return the variable and the constant of each subscript such as `i` or Fortran's `i - 1`."""
    offsets = {}
    for subscript in index:
        for name in variables(subscript):
            if isinstance(offset := difference(subscript, p.Variable(name)), int):
                offsets[name] = offset
    return offsets


def _may_be_weak_integer(kernel: KernelIR, definition: Instruction) -> bool:
    """Return whether the assigned value may be a Python integer.

    A variable would give such a value 64 bits, whereas a rule would let it narrow to another operand's type.
    """
    unknown = {name: INDEX if name in kernel.arrays else WEAK_INT for name in definition.reads}
    with contextlib.suppress(TypeMismatch):
        return type_of(expand_rules(definition.expression), unknown | infer_types(kernel, {}, partial=True)) == WEAK_INT
    return False


def _argument_type(kernel: KernelIR, definition: Instruction) -> NumType | None:
    """Return the type that an argument gives to a weak value. A temporary would leave the value weak."""
    types, value = infer_types(kernel, {}, partial=True), expand_rules(definition.expression)
    if definition.target not in kernel.arg_dict or not types.keys() >= mentioned(value):
        return None
    with contextlib.suppress(TypeMismatch):
        return NumType(found.dtype) if (found := type_of(value, types)) and found.weak else None
    return None


def _with_rule_uses(form: KernelIR, name: str, rules: Mapping[str, RuleUse]) -> KernelIR:
    """Replace the reads of `name` by uses of rules.

    `rules` has a use for each written reader's id, over the written loops.
    """

    def edited(instruction: Instruction) -> Instruction:
        def use(node: Expr, scope: AccessScope) -> Expr | None:
            if not (is_access(node) and parts(node)[0] == name):
                return None
            rule = substitute_everywhere(rules[instruction.written_id], instruction.origin)
            assert isinstance(rule, RuleUse)
            if captured := reduced_loops(rule).intersection(scope.loops):
                raise KernelgenError(f"the rule would run over {min(captured)!r} inside that loop", instruction.place)
            # An index stands for a loop, and so must have a loop's type even if it is data or made of literals.
            index = (
                i if isinstance(i, int) or (is_affine(i, form.integers) and variables(i)) else TypeCast(INDEX, i)
                for i in parts(node)[1]
            )
            return replace(rule, arguments=(*index, *rule.arguments), tags=tags_of(node))

        return rewrite_reads(instruction, form.integers, use) if instruction.written_id in rules else instruction

    return form.with_instructions(map(edited, form.instructions))


def _without_variable(form: KernelIR, name: str) -> KernelIR:
    temporaries = {other: temporary for other, temporary in form.temporary_variables.items() if other != name}
    return replace(form, args=tuple(arg for arg in form.args if arg.name != name), temporary_variables=temporaries)


def _require_no_use_in_memory(kernel: KernelIR, name: str) -> None:
    """Raise if a copy, a call or C text uses the variable, since those cannot use a rule."""
    for user in kernel.instructions:
        needs_memory = user.staged or user.is_c_text or has_any(user.expression, SubArray)
        if needs_memory and name in user.dependency_names():
            raise KernelgenError(f"{user.id!r} needs {name!r} in memory: it is a copy, a call or C text", user.place)


def _rule_for(
    written: KernelIR, definition: Instruction, name: str, extra: Sequence[str], dtype: NumType | None
) -> RuleUse:
    """Return a use of a new rule that computes an assignment's value. It lacks the arguments for the indices."""
    offsets = _offsets(parts(definition.assignee)[1])
    loops = [*offsets, *extra]
    if len(set(loops).intersection(definition.loops)) < len(loops):
        raise KernelgenError(f"extra_arguments must be other loops of {definition.id!r}, as it was written")
    formals = {loop: p.Variable(formal_name(name, loop)) for loop in loops}
    body = _body(definition, {loop: add(formal, -offsets.get(loop, 0)) for loop, formal in formals.items()})
    if stored := dtype or _argument_type(written, definition):
        body = TypeCast(stored, body)
    elif _may_be_weak_integer(written, definition):
        body = Widened(STORE, body)
    return RuleUse(name, tuple(formal.name for formal in formals.values()), tuple(map(p.Variable, extra)), body)


@declaration
def assignment_to_subst(
    kernel: KernelIR,
    lhs_name: str,
    extra_arguments: Names = (),
    within: str | None = None,
    force_retain_argument: bool = False,
) -> KernelIR:
    """Compute a variable where it is read, by a rule whose parameters are its indices, then `extra_arguments`.

    for i: t[i] = a[i]**2               t_subst(i) := a[i]**2
    for j: b[j] = t[j+1] - t[j]    ->   for j: b[j] = t_subst(j+1) - t_subst(j)

    If no read is left, the assignment and the variable go, even if that is an argument. An argument
    without a declared dtype is taken to have that of the assigned value.
    """
    require_array(kernel, lhs_name)
    require_stageable(kernel, lhs_name)
    written, extra = kernel.written, name_list(extra_arguments)
    flow = _Flow(written, lhs_name)
    ids = {kernel.id_to_insn[key].written_id for key in select(kernel, within)}
    reads = [ref for ref in flow.refs.get(lhs_name, ()) if not ref.is_write and ref.instruction.id in ids]
    if not (reads and flow.writes):
        raise KernelgenError(
            f"{lhs_name!r} must be assigned in kernel {kernel.name!r}, and read by a selected instruction"
        )
    _require_no_use_in_memory(kernel, lhs_name)
    dtype = written.arrays[lhs_name].type
    if dtype is None and len(flow.writes) > 1:
        dtype = infer_types(written, {}, partial=True).get(lhs_name)
        if dtype is None:
            raise KernelgenError(f"{lhs_name!r} has several assignments, so its dtype must be known; use add_dtypes")

    fresh = kernel.name_generator()
    rule_by_definition: dict[Instruction, RuleUse] = {}
    rule_by_reader: dict[str, RuleUse] = {}
    for read in reads:
        definition = flow.definition(read)
        if definition not in rule_by_definition:
            rule_by_definition[definition] = _rule_for(written, definition, fresh(f"{lhs_name}_subst"), extra, dtype)
        rule_by_reader[read.instruction.id] = rule_by_definition[definition]
        if lhs_name in mentioned(*read.instruction.predicates) and has_any(definition.expression, Reduction):
            raise KernelgenError(f"a condition reads {lhs_name!r}, and cannot hold its reduction", definition.place)

    changed = kernel.edited(lambda form: _with_rule_uses(form, lhs_name, rule_by_reader))
    is_still_read = any(lhs_name in instruction.reads for instruction in changed.written.instructions)
    if not (is_still_read or (force_retain_argument and lhs_name in kernel.arg_dict)):
        changed = without_instructions(changed, {write.instruction.id for write in flow.writes})
        changed = changed.edited(lambda form: _without_variable(form, lhs_name))
    validate_substitution(kernel, changed, lhs_name)
    return changed
