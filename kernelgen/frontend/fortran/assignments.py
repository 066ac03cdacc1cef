"""The part of lowering for assignments. An array assignment computes its whole right side before it stores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.frontend.fortran.arithmetic import negation, require
from kernelgen.frontend.fortran.expressions import Expressions
from kernelgen.frontend.fortran.syntax import (
    Apply,
    Assign,
    Category,
    Expression,
    Name,
    OutsideSubset,
    Statement,
    Where,
    statements_in,
)
from kernelgen.frontend.fortran.values import LOGICAL, Cell, Index, Storage, Value, View, scalar
from kernelgen.ir.expr import Expr, access, mentioned, parts, walk
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.linear import FALSE, difference

# The longest array assignment that is written out, which keeps small vectors in scalars.
_MOST_WRITTEN_OUT = 4


def _may_overlap(write: Index, other: Index, varying: set[str]) -> bool:
    """Return whether two references to an array may meet in different iterations, between which `varying` change."""
    pairs = [(mine, theirs, bool(mentioned(mine) & varying)) for mine, theirs in zip(write, other, strict=True)]
    gaps = (difference(mine, theirs) for mine, theirs, is_swept in pairs if not is_swept)
    are_apart = any(isinstance(gap, int) and gap != 0 for gap in gaps)
    return not are_apart and any(is_swept and mine != theirs for mine, theirs, is_swept in pairs)


def has_overlap(instructions: Sequence[Instruction], targets: set[str], outer: Sequence[str]) -> bool:
    """Return whether the order of the loops inside `outer` matters to what is read from the arrays `targets`."""
    writes = [each for each in instructions if each.target in targets]
    # A subscript such as `abs(keys(i))` is held in a temporary, which varies as the loops do.
    computed = {each.target for each in instructions if each.loops[len(outer) :]}
    for instruction in instructions:
        exprs = (instruction.assignee, instruction.expression, *instruction.predicates)
        for other in (node for expr in exprs for node in walk(expr) if isinstance(node, p.Subscript)):
            for write in (each for each in writes if each.target == other.aggregate.name):
                if _may_overlap(parts(write.assignee)[1], other.index, computed.union(write.loops[len(outer) :])):
                    return True
    return False


class Assignments(Expressions):
    def target(self, expression: Expression) -> Storage:
        storage = self.designated(expression) if isinstance(expression, (Name, Apply)) else self.value(expression)
        if isinstance(storage, Value) or (isinstance(storage, View) and storage.table is not None):
            raise OutsideSubset("it assigns to something that is no variable")
        return storage

    def store(self, target: Storage, value: Value, index: Index = ()) -> None:
        """Assign a scalar to a variable, or to one element of an array."""
        if isinstance(target, Cell):
            self.write(target, value)
        else:
            self.writer.emit(target.reference(index), self.arithmetic.convert(value, target.type).expr)

    def _operand(self, expression: Expression, shape: Index) -> Value:
        """Return an array of the rank of `shape`, or a scalar that assignments to arrays cannot change."""
        value = self.value(expression)
        if value.shape and len(value.shape) != len(shape):
            raise OutsideSubset("it combines arrays of different ranks")
        return value if value.shape else self.arithmetic.held(value)

    def assign(self, statement: Assign) -> None:
        target = self.target(statement.target)
        if isinstance(target, Cell) or not target.shape:
            self.store(target, self.value(statement.value))
            return
        value = self._operand(statement.value, target.known_shape())
        if isinstance(statement.target, Name) and self.symbol(statement.target.name).has("allocatable"):
            for mine, theirs in zip(target.known_shape(), value.shape, strict=False):
                self.writer.require_equal(mine, theirs, f"the assignment would allocate {statement.target.name} anew")
        self.assign_array(target, value)

    def assign_array(self, target: View, value: Value, mask: Value | None = None) -> None:
        writer, shape = self.writer, target.known_shape()
        if len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= _MOST_WRITTEN_OUT and not mask:
            self._assign_written_out(target, value, shape[0])
            return
        with writer.attempt() as direct:
            self._each(shape, mask, lambda index: self.store(target, value.element(index), index))
        if not has_overlap(direct, {target.name}, writer.nest.loops):
            writer.keep(direct)
            return
        copy = self._buffer(target, "copy", value)
        self._each(shape, mask, lambda index: self.store(copy, value.element(index), index))
        self._each(shape, mask, lambda index: self.store(target, scalar(copy.type, copy.load(index)), index))

    def _assign_written_out(self, target: View, value: Value, length: int) -> None:
        with self.writer.attempt() as steps:
            elements = [value.element((k,)) for k in range(length)]
            references = [target.reference((k,)) for k in range(length)]
        self.writer.keep(steps)
        if any(target.name in mentioned(*parts(each)[1]) for each in references):
            raise OutsideSubset(f"{target.name} is its own vector subscript")
        if target.name in mentioned(*(each.expr for each in elements)):
            elements = [self.arithmetic.held(each) for each in elements]
        for reference, element in zip(references, elements, strict=True):
            self.writer.emit(reference, self.arithmetic.convert(element, target.type).expr)

    def _buffer(self, like: View, stem: str, value: Value) -> View:
        """Return a temporary with an element for each of a section's."""
        writer, shape = self.writer, like.known_shape()
        with writer.attempt() as steps, writer.over(shape) as index:
            if like.name in mentioned(*like.position(index), *(each.expression for each in steps)):
                raise OutsideSubset(f"{like.name} is its own vector subscript")
        # Where an extent varies, the accesses say how large it gets.
        extents = [
            extent if writer.is_size(extent) else self._largest_extent(like, axis) for axis, extent in enumerate(shape)
        ]
        name = writer.temporary(f"{like.name}_{stem}", value.type.computed, extents)
        return View.of_temporary(value.type, name, shape, like.lower)

    def _largest_extent(self, section: View, axis: int) -> Expr | None:
        whole = self.writer.temporaries.get(section.name) or self.passed[section.name].argument
        own = section.axes[axis]
        return None if own is None else getattr(whole, "shape", ())[own]

    def _each(self, shape: Index, mask: Value | None, action: Callable[[Index], None]) -> None:
        writer = self.writer
        with (
            writer.over(shape) as index,
            writer.inside(writer.where(writer.test(mask.at(index))) if mask else writer.nest),
        ):
            action(index)

    # Masked assignments.

    def _mask(self, expression: Expression) -> Value:
        mask = self.value(expression)
        require(mask, "where", Category.LOGICAL)
        if not mask.shape:
            raise OutsideSubset("the mask of a where is no array")
        return mask

    def _masked_target(self, statement: Statement, rank: int) -> View:
        target = self.target(statement.target) if isinstance(statement, Assign) else None
        if not isinstance(target, View) or len(target.shape) != rank:
            raise OutsideSubset("a where may hold only assignments to arrays of its mask's rank")
        return target

    def _in_one_loop(self, construct: Where, targets: set[str]) -> Callable[[Index], None]:
        """Evaluate the operands of a `where`, and return what it does for one element."""
        writer = self.writer
        masks = [None if mask is None else self._mask(mask) for mask, _ in construct.branches]
        assert masks[0]
        shape = masks[0].shape

        def actions(body: Sequence[Statement]) -> Iterator[Callable[[Index], None]]:
            for statement in body:
                writer.place = statement.line.place
                if isinstance(statement, Where):
                    yield self._in_one_loop(statement, targets)
                    continue
                targets.add((target := self._masked_target(statement, len(shape))).name)
                assert isinstance(statement, Assign)
                yield functools.partial(self._store_element, statement, target, self._operand(statement.value, shape))

        bodies = [list(actions(body)) for body in construct.bodies]

        def run(index: Index) -> None:
            with writer.inside(writer.nest):
                for mask, body in zip(masks, bodies, strict=True):
                    test = writer.test(mask.at(index)) if mask else None
                    with writer.inside(writer.nest if test is None else writer.where(test)):
                        for action in body:
                            action(index)
                    writer.nest = writer.nest if test is None else writer.where(negation(test))

        return run

    def _store_element(self, statement: Statement, target: View, value: Value, index: Index) -> None:
        self.writer.place = statement.line.place
        self.store(target, value.element(index), index)

    def _kept_mask(self, mask: Value, pending: Value | None) -> Value:
        """Return the present value of a mask where `pending` holds, and false elsewhere."""
        name = self.writer.temporary("mask", LOGICAL.computed, mask.shape)
        if pending:
            self._each(mask.shape, None, lambda index: self.writer.emit(access(name, index), FALSE))
        self._each(mask.shape, pending, lambda index: self.writer.emit(access(name, index), mask.at(index)))
        return Value(LOGICAL, functools.partial(access, name), mask.shape)

    def _in_steps(self, construct: Where, pending: Value | None) -> None:
        """Run each assignment of a `where` over all its elements, with the masks kept in arrays."""
        for expression, body in construct.branches:
            active = pending
            if expression is not None:
                mask = self._mask(expression)
                active = self._kept_mask(mask, pending)
                failed = self.arithmetic.elementwise(functools.partial(self.arithmetic.operation, ".not."), active)
                both = functools.partial(self.arithmetic.operation, ".and.")
                pending = self.arithmetic.elementwise(both, pending, failed) if pending else failed
            assert active
            for statement in body:
                self.writer.place = statement.line.place
                if isinstance(statement, Where):
                    self._in_steps(statement, active)
                    continue
                target = self._masked_target(statement, len(active.shape))
                assert isinstance(statement, Assign)
                self.assign_array(target, self._operand(statement.value, active.shape), active)

    def assign_where(self, construct: Where) -> None:
        writer, targets = self.writer, set[str]()
        first_mask = construct.branches[0][0]
        assert first_mask
        with writer.attempt() as operands:
            run = self._in_one_loop(construct, targets)
        with self.dry_run():
            shape = self._mask(first_mask).shape
        if all(map(writer.is_index, shape)):
            with writer.attempt() as loop, writer.over(shape) as index:
                run(index)
            # Scalar operands are computed in front of the loop, and would miss what an earlier assignment stores.
            is_single = len(construct.branches) == 1 and len(list(statements_in([construct]))) == 2
            is_stale = not is_single and any(not targets.isdisjoint(each.reads) for each in operands)
            if not is_stale and not has_overlap(loop, targets, writer.nest.loops):
                writer.keep([*operands, *loop])
                return
        self._in_steps(construct, None)

    def mark_atomic(self) -> None:
        """Let the latest instruction run in any order with its other runs, if it is an update."""
        if self.writer.instructions and (atomic := replace(self.writer.instructions[-1], is_atomic=True)).update:
            self.writer.instructions[-1] = atomic
