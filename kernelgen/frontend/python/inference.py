"""Type inference: the kind of each value, found by iterating to a fixed point through the phis.

Constants are propagated on the way, so a branch that cannot be taken is not typed, and is removed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place
from kernelgen.frontend.python.cases import call_kind
from kernelgen.frontend.python.graph import BasicBlock, Graph, GraphOp, Member, OpKind, Unsupported, refusal, spelling
from kernelgen.frontend.python.inlining import MustInline, Outlined
from kernelgen.frontend.python.kinds import (
    ArrayKind,
    Kind,
    NumberKind,
    ObjectKind,
    SequenceKind,
    TupleKind,
    as_variable,
    example,
    is_held,
    is_known,
    join,
    kind_of,
    number_type,
)
from kernelgen.frontend.python.result_kinds import item_kind
from kernelgen.frontend.python.signatures import Conversion
from kernelgen.ir.expr import TypeCast, walk
from kernelgen.ir.numtype import WEAK_INT
from kernelgen.ir.subroutine import Subroutine


def _known_truth(kind: Kind) -> bool | None:
    """Return whether a value of this kind is true, or None if only running tells."""
    if isinstance(kind, TupleKind):
        return bool(kind.items)
    return bool(example(kind, is_exact=True)) if is_known(kind) else None


def _feasible_successors(block: BasicBlock, graph: Graph) -> list[BasicBlock]:
    """Return the successors that the kinds found so far allow."""
    if not block.test:
        return block.successors
    kind = graph.types.get(block.test.args[0])
    if not kind:
        return []
    truth = _known_truth(kind) if block.test.kind is OpKind.BRANCH else None
    if truth is None:
        return block.successors
    return [block.successors[0 if truth else 1]]


def field_of(op: GraphOp, args: Sequence[Kind]) -> int | None:
    """Return the position of the field that a call reads from a named tuple, or None if it reads none."""
    if not isinstance(op.detail, Member) or op.detail.is_method or not isinstance(args[0], TupleKind):
        return None
    return args[0].fields.index(op.detail.name) if op.detail.name in args[0].fields else None


def _may_use_unsigned(subroutine: Subroutine) -> bool:
    """Return whether a subroutine has a mask or a cast to uint64, so that its Python ints may be unsigned."""
    return any(
        isinstance(node, p.BitwiseAnd) or (isinstance(node, TypeCast) and node.type.dtype == "u8")
        for instruction in subroutine.kernel.instructions
        for node in walk(instruction.expression)
    )


def _subroutine_kind(callee: Outlined, args: Sequence[Kind]) -> Kind:
    """Return the kind of a subroutine's result, or raise MustInline if the call would differ from Python's.

    A subroutine has one type for each number, takes and returns no unsigned Python int, and gives no warnings.
    """
    subroutine, result = callee.subroutine(args)
    numbers = [kind for kind in (*args, result) if isinstance(kind, NumberKind)]
    is_exact = all(kind.type.kind in "fc" and is_held(case, kind.type) for kind in numbers for case in kind.cases)
    types = [kind.type for kind in numbers]
    may_warn = any(not each.weak and each.kind in "iu" and each.dtype.itemsize < 4 for each in types)
    if not is_exact or may_warn or (WEAK_INT in types and _may_use_unsigned(subroutine)):
        raise MustInline(callee.definition)
    return NumberKind(result.type)


def _kind_of_result(op: GraphOp, args: Sequence[Kind], arguments: Sequence[Kind]) -> Kind | None:
    """Return the kind of an operation's result, or None if it has none.

    `args` are the kinds of its operands, and `arguments` those of the function's arguments.
    """
    match op.kind:
        case OpKind.ARGUMENT:
            return as_variable(arguments[int(op.detail)])
        case OpKind.CONSTANT:
            return kind_of(op.detail, is_known=True)
        case OpKind.COPY:
            return args[0]
        case OpKind.TUPLE:
            return TupleKind(tuple(args), op.detail)
        case OpKind.ITEM:
            return item_kind(args[0])
        case OpKind.CONVERT:
            if not isinstance(args[0], NumberKind) or (args[0].type.kind == "c" and op.detail.kind != "c"):
                raise Unsupported(f"this is declared {op.detail}, and cannot hold {args[0]}")
            return NumberKind(number_type(op.detail))
        case OpKind.UNPACK if isinstance(args[0], TupleKind):
            if len(args[0].items) != op.detail:
                raise Unsupported(f"{len(args[0].items)} values cannot be unpacked into {op.detail}")
            return args[0]
        case OpKind.UNPACK:
            if not isinstance(args[0], ArrayKind):
                raise Unsupported(f"{args[0]} cannot be unpacked")
            return TupleKind((item_kind(args[0]),) * op.detail)
        case OpKind.CALL if (field := field_of(op, args)) is not None and isinstance(args[0], TupleKind):
            return args[0].items[field]
        case OpKind.CALL if isinstance(op.detail, Conversion):
            return op.detail.result_kind(args)
        case OpKind.CALL if isinstance(op.detail, Outlined):
            return _subroutine_kind(op.detail, args)
        case OpKind.CALL if op.detail is operator.call:
            return call_kind(example(args[0]), args[1:], op.keywords)
        case OpKind.CALL:
            return call_kind(op.detail, args, op.keywords)
        case OpKind.REFUSE:
            raise Unsupported(op.detail)
    return None


class _Inference:
    """The state of the iteration. The kinds themselves go into `graph.types`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.definitions = graph.definitions()
        self.feasible_edges: set[tuple[BasicBlock, BasicBlock]] = set()
        # The kinds of each operation's operands when it was last typed.
        self.typed_with: dict[GraphOp, list[Kind]] = {}
        # An operation may fail on kinds that are not final, so its reason is kept until the fixed point.
        self.failures: dict[GraphOp, str] = {}

    def solve(self) -> None:
        """Type the reachable blocks again and again, until no kind changes and no edge becomes feasible."""
        while True:
            before = dict(self.graph.types), len(self.feasible_edges)
            for block in self.graph.blocks:
                is_entry = not block.predecessors
                if is_entry or any((source, block) in self.feasible_edges for source in block.predecessors):
                    self._type_block(block)
            if before == (self.graph.types, len(self.feasible_edges)):
                return

    def prune(self) -> None:
        """Turn the operations that failed into refusals, and remove all that cannot run."""
        for op, reason in self.failures.items():
            op.kind, op.detail = OpKind.REFUSE, reason
        for block in self.graph.blocks:
            infeasible = [successor for successor in block.successors if (block, successor) not in self.feasible_edges]
            for successor in infeasible:
                block.unlink(successor)
                block.test = None
            # Nothing runs after the read of a variable that never has a value.
            block.ops = list(itertools.takewhile(lambda op: op in self.typed_with, block.ops))
        self.graph.drop_unreachable()

    def _type_block(self, block: BasicBlock) -> None:
        """Type a block up to its first operation that fails or lacks an operand. If none does, go on to its edges."""
        types = self.graph.types
        for phi in block.phis:
            self._type_phi(block, phi)
        for op in block.ops:
            if not all(name in types for name in op.args):
                return
            args = [types[name] for name in op.args]
            if self.typed_with.get(op) != args:
                self.typed_with[op] = args
                self.failures.pop(op, None)
                try:
                    if kind := _kind_of_result(op, args, self.graph.arguments):
                        types[op.result or ""] = kind
                except Unsupported as reason:
                    self.failures[op] = str(reason)
            if op in self.failures:
                return
        self.feasible_edges.update((block, successor) for successor in _feasible_successors(block, self.graph))

    def _type_phi(self, block: BasicBlock, phi: GraphOp) -> None:
        types, name = self.graph.types, phi.result or ""
        for source, arg in zip(block.predecessors, phi.args, strict=True):
            if (source, block) in self.feasible_edges and arg in types:
                joined = join(types.get(name, types[arg]), types[arg])
                if not joined:
                    raise self._mismatch(phi)
                types[name] = joined

    def _reaching_assignments(self, name: str, visited: set[str]) -> Iterator[tuple[Place, Kind]]:
        """Yield the place and the kind of each assignment that reaches a value through phis."""
        op = self.definitions[name]
        if op.kind is OpKind.PHI:
            for source in op.args:
                if source not in visited:
                    visited.add(source)
                    yield from self._reaching_assignments(source, visited)
        elif name in self.graph.types:
            yield op.place, self.graph.types[name]

    def _mismatch(self, phi: GraphOp) -> KernelgenError:
        """Return the error for a phi without a kind. It shows two assignments whose kinds have no join."""
        assignments = list(self._reaching_assignments(phi.result or "", set()))
        here, one, there, other = next(
            (here, one, there, other)
            for (here, one), (there, other) in itertools.product(assignments, repeat=2)
            if not join(one, other)
        )
        name = spelling(phi.result or "")
        subject = repr(name) if name else "this value"
        return KernelgenError(
            f"jit cannot compile this: {subject} has no one type where the paths meet. "
            f"It is {one} at {here}\nand {other} at {there}"
        )


def infer_kinds(graph: Graph) -> None:
    """Fill `graph.types`, and remove the code that arguments of these kinds cannot reach."""
    inference = _Inference(graph)
    inference.solve()
    inference.prune()
    for _, op in graph.all_ops():
        if op.kind is not OpKind.PHI and op.result in graph.types and (name := spelling(op.result)):
            graph.assignments.append((op.place, name, graph.types[op.result]))
        if isinstance(op.detail, Outlined):
            graph.calls.append((op.place, f"{op.detail.__name__} is called"))


def _has_truth(kind: Kind | None) -> bool:
    return isinstance(kind, (NumberKind, ObjectKind, TupleKind)) or (isinstance(kind, ArrayKind) and not kind.rank)


def check_support(graph: Graph) -> None:
    """Refuse what is reachable and cannot be compiled."""
    for _, op in graph.all_ops():
        kinds = [graph.types.get(name) for name in op.args]
        if op.kind is OpKind.REFUSE:
            raise refusal(op.detail, op.place)
        if op.kind is OpKind.BRANCH and not _has_truth(kinds[0]):
            raise refusal(f"{kinds[0]} is neither true nor false; use any(), all() or size", op.place)
        # An iterator keeps its position between uses, which compiled code does not.
        kind = graph.types.get(op.result or "")
        is_iterator = isinstance(kind, SequenceKind) and kind.is_iterator
        if is_iterator and (op.kind is not OpKind.CALL or spelling(op.result or "")):
            raise refusal("zip, enumerate and their like must stand in the `for` statement itself", op.place)
