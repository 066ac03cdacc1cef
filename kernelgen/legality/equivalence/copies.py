"""Prove that the temporaries of `add_prefetch`, `precompute` and `buffer_array` hold what their uses stand for.

That a copy is made at the right time is a matter of order, which `legality.check` judges.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import combinations_with_replacement

from kernelgen.analysis.accesses import AccessScope, Ref, element, refs_by_variable, refs_of, rewrite_in_scope
from kernelgen.analysis.boxes import filled_box
from kernelgen.analysis.conflicts import FIRST, SECOND, agree, on_side
from kernelgen.ir.affine import between, is_affine
from kernelgen.ir.expr import Expr, data_in, is_access, parts
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.equivalence.coverage import Piece, images, restricted
from kernelgen.legality.equivalence.expressions import Comparer, EvaluationContext, Integers, context_of
from kernelgen.legality.equivalence.links import Link, link_to, runs_throughout
from kernelgen.legality.violations import Mismatch
from kernelgen.polyhedra.region import Region


def _sides(copy: Instruction) -> tuple[Expr, Expr]:
    """Return the element of the temporary that a load or store accesses, and what it is a copy of."""
    return (copy.expression, copy.assignee) if copy.role is Role.STORE else (copy.assignee, copy.expression)


def stores_too_much(kernel: KernelIR, store: Ref) -> bool:
    """Return whether the copy out of a buffer takes an element that no use of the buffer writes."""
    uses = (ref for ref in refs_by_variable(kernel)[store.name] if ref.instruction.staged != store.name)
    return not store.footprint & kernel.assumed <= Region.union(use.footprint for use in uses if use.is_write)


def _footprint_in_chunks(kernel: KernelIR, ref: Ref) -> Region:
    """Return a reference's footprint, less the elements that the bounds of its chunks leave out."""
    bounds = [predicate for predicate in ref.instruction.predicates if data_in(predicate)]
    context = context_of(ref.instruction, kernel, Integers(kernel))
    piece = restricted(Piece(ref.cells & kernel.assumed, ref.scope.loops), bounds, context, kernel.parameters)
    return Region.union(images(piece)) if piece else ref.footprint


class Copies:
    """Compares accesses to staged temporaries with the written expressions that they replace."""

    def __init__(self, kernel: KernelIR, comparer: Comparer) -> None:
        self.kernel, self.comparer = kernel, comparer
        # staged temporary -> the instructions that load, fill and store it
        self.of: dict[str, list[Instruction]] = defaultdict(list)
        for instruction in kernel.instructions:
            if instruction.staged:
                self.of[instruction.staged].append(instruction)

    def holds(self, node: Expr) -> bool:
        """Return whether a node is an access to a staged temporary."""
        return is_access(node) and parts(node)[0] in self.of

    def _refuse(self, instruction: Instruction, reason: str) -> Mismatch:
        return Mismatch(self.kernel.quoted(instruction) + reason)

    def is_only_loaded(self, node: Expr) -> bool:
        """Return whether a node accesses a staged temporary that has one load, and neither a fill nor a store."""
        return self.holds(node) and [copy.role for copy in self.of[parts(node)[0]]] == [Role.LOAD]

    def affine_index(self, node: Expr, context: EvaluationContext) -> tuple[list[Expr], EvaluationContext]:
        """Return the index of an access with its precomputed parts expanded, and the context for that."""
        index = []
        for axis in parts(node)[1]:
            axis, context = self.expand(axis, context)
            index.append(axis)
        return index, context

    def _links(self, node: Expr, context: EvaluationContext) -> tuple[list[Link], EvaluationContext]:
        """Link an access to each instruction that loads, fills or stores its temporary."""
        index, context = self.affine_index(node, context)
        copies = self.of[parts(node)[0]]
        return [link_to(self.kernel, copy, _sides(copy)[0], index, context) for copy in copies], context

    def load_of(self, node: Expr, context: EvaluationContext) -> Link:
        """Return the iterations that load an element of a temporary which `is_only_loaded`."""
        (link,), context = self._links(node, context)
        self._require(Role.LOAD, node, [link], context)
        return link

    def _require(self, role: Role, node: Expr, links: list[Link], context: EvaluationContext) -> None:
        """Raise unless the element is loaded, or stored, as `role` says, at every iteration of the context."""
        candidates = [link for link in links if link.instruction.role is role]
        if not runs_throughout(self.kernel, self.comparer, candidates, context):
            word = "stored" if role is Role.STORE else "loaded"
            raise self._refuse(
                context.instruction, f"This uses elements of {parts(node)[0]} that are not always {word}."
            )

    def expand(self, expr: Expr, context: EvaluationContext) -> tuple[Expr, EvaluationContext]:
        """Replace the reads of copies that are only loaded by the loaded values."""

        def loaded(node: Expr, branch: AccessScope) -> Expr | None:
            nonlocal context
            if not self.is_only_loaded(node):
                return None
            # A copy that is read in a branch need only be loaded where the branch is taken.
            before = context
            link = self.load_of(node, before.within(branch.domain).where(*branch.conditions))
            context = replace(before, find_region=lambda: link.context.region | (before.region - branch.domain))
            return rewrite_in_scope(link.bound(link.instruction.expression), branch, context.integers, loaded)

        if context.integers.has_all(expr):
            return expr, context
        expanded = rewrite_in_scope(expr, AccessScope((), Region.everything()), context.integers, loaded)
        return expanded, context

    def _all_copy(self, expected: Expr, links: list[Link]) -> bool:
        """Return whether all the linked loads load `expected`, and all the stores store to it."""
        for link in links:
            source, context = link.bound(_sides(link.instruction)[1]), link.context.where(*link.predicates)
            if link.instruction.role is Role.LOAD and not self.comparer.same(expected, source, context):
                return False
            if link.instruction.role is Role.STORE and not self.writes(expected, source, context):
                return False
        return True

    def reads(self, expected: Expr, actual: Expr, context: EvaluationContext) -> bool:
        """Return whether an element of a copy has the expected value."""
        links, context = self._links(actual, context)
        # Nothing may read what a FILL has written, which `check_values_exist` ensures.
        if all(link.instruction.role is not Role.FILL for link in links):
            self._require(Role.LOAD, actual, links, context)
        return self._all_copy(expected, links)

    def writes(self, expected: Expr, actual: Expr, context: EvaluationContext, is_partial: bool = False) -> bool:
        """Return whether a write of `actual` ends up in `expected`. One that `is_partial` may keep the old value."""
        if not self.holds(actual):
            return self.comparer.same(expected, actual, context)
        links, context = self._links(actual, context)
        self._require(Role.STORE, actual, links, context)
        roles = {link.instruction.role for link in links}
        if is_partial and Role.FILL not in roles:
            self._require(Role.LOAD, actual, links, context)
        return self._all_copy(expected, links)

    def is_stored_regardless(self, write: Instruction) -> bool:
        """Return whether a buffer's element is stored even where this instruction leaves all or some of it alone."""

        def guards(instruction: Instruction) -> int:
            return sum(not data_in(predicate) for predicate in instruction.predicates)

        # A data bound may end the loop short of the elements that are stored. `_check_store` sees to those of chunks.
        has_data_bound = data_in(*self.kernel.written.id_to_insn[write.written_id].predicates)
        stores = (copy for copy in self.of.get(write.target, ()) if copy.role is Role.STORE)
        return any(has_data_bound or write.fields or guards(store) < guards(write) for store in stores)

    def check_extents(self) -> None:
        """Raise if a load or store touches more elements than the uses need, unless that can do no harm."""
        for name, copies in self.of.items():
            refs = refs_by_variable(self.kernel)[name]
            uses = [ref for ref in refs if ref.instruction.staged != name]
            for copy in (ref for ref in refs if ref.instruction.staged == name):
                if copy.instruction.role is Role.STORE:
                    self._check_store(copy, [ref for ref in refs if ref.is_write])
                if copy.instruction.role is Role.LOAD:
                    self._check_load(copy, uses)
            if any(instruction.role is Role.STORE for instruction in copies):
                self._check_one_place(name)

    def _check_store(self, store: Ref, writes: list[Ref]) -> None:
        """Raise unless a store takes only elements that the uses write. `writes` include the buffer's loads."""
        if stores_too_much(self.kernel, store):
            raise self._refuse(store.instruction, "This stores elements that the written kernel does not write.")
        if any(data_in(*write.instruction.predicates) for write in writes):
            filled = Region.union(_footprint_in_chunks(self.kernel, write) for write in writes)
            if not _footprint_in_chunks(self.kernel, store) & self.kernel.assumed <= filled:
                reason = f"This stores elements of {store.name} that may be neither loaded nor written."
                raise self._refuse(store.instruction, reason)

    def _check_load(self, load: Ref, uses: list[Ref]) -> None:
        """Raise unless a load stays within the bounding box of the uses, or is provably in bounds."""
        loaded, used = load.footprint & self.kernel.assumed, Region.union(use.footprint for use in uses)
        if loaded <= used:
            return
        first_axis = self.kernel.temporary_variables[load.name].instance_axes
        if loaded <= filled_box(used, [element(axis) for axis in range(first_axis, len(load.index))]):
            return
        if not all(map(self._is_in_bounds, refs_of(load.instruction, self.kernel))):
            raise self._refuse(load.instruction, "This loads elements that nothing uses, and may be out of bounds.")

    def _is_in_bounds(self, ref: Ref) -> bool:
        array = self.kernel.arrays[ref.name]
        if ref.name in self.kernel.temporary_variables and array.shape_is_inferred:
            return True
        shape = array.shape or ()
        return all(
            extent is not None
            and is_affine(extent, self.kernel.parameters)
            and ref.cells & self.kernel.assumed <= between(0, element(axis), extent)
            for axis, extent in enumerate(shape, len(ref.index) - len(shape))
        )

    def _check_one_place(self, name: str) -> None:
        """Raise if a buffer holds one element in two places, since a read could then miss a write."""
        count = self.kernel.temporary_variables[name].instance_axes
        refs = (ref for ref in refs_by_variable(self.kernel)[name] if ref.instruction.staged == name)
        copies = [ref for ref in refs if ref.instruction.role is not Role.FILL]
        for one, other in combinations_with_replacement(copies, 2):
            sources = [_sides(ref.instruction)[1] for ref in (one, other)]
            if not all(map(is_access, sources)) or parts(sources[0])[0] != parts(sources[1])[0]:
                continue
            ours, theirs = (
                (*ref.index[:count], *parts(source)[1]) for ref, source in zip((one, other), sources, strict=True)
            )
            if not all(is_affine(axis, self.kernel.integers) for axis in (*ours, *theirs)):
                continue
            region = on_side(one.scope.domain, one.scope.loops, FIRST) & self.kernel.assumed
            region &= on_side(other.scope.domain, other.scope.loops, SECOND) & agree(one, ours, other, theirs)
            if not region <= agree(one, one.index, other, other.index):
                raise self._refuse(other.instruction, f"{name} holds one element in two places.")
