"""The work that some instructions need as they are written: their floating-point operations, and their bytes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, Ref, element, refs_of, rewrite_reads
from kernelgen.analysis.types import infer_types, type_of
from kernelgen.errors import KernelgenError
from kernelgen.ir.affine import equal
from kernelgen.ir.expr import Expr, Reduction
from kernelgen.ir.functions import CASTS
from kernelgen.ir.instruction import Instruction, is_endless_in
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.legality.calls import inline_calls
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.tools.counts.count import Count
from kernelgen.tools.counts.operations import operations_of

_SINGLE, _DOUBLE = "float32", "float64"


@dataclass(frozen=True)
class Work:
    """A count is None if data decides it. `dtype` is the precision of most operations."""

    operations: int | None = None
    bytes: int | None = None
    dtype: str = _DOUBLE
    # Whether conditions on data were counted as true.
    is_upper_bound: bool = False

    def __add__(self, other: Work) -> Work:
        def total(first: int | None, second: int | None) -> int | None:
            return None if first is None or second is None else first + second

        is_upper_bound = self.is_upper_bound or other.is_upper_bound
        return Work(
            total(self.operations, other.operations), total(self.bytes, other.bytes), self.dtype, is_upper_bound
        )

    def __mul__(self, times: int) -> Work:
        operations, moved = (count and count * times for count in (self.operations, self.bytes))
        return replace(self, operations=operations, bytes=moved)


def _real_operations(name: str, type_: NumType | None) -> int:
    if not type_ or type_.kind not in "fc":
        return 0
    return 1 if type_.kind == "f" else 2 if name in ("add", "sum") else 6


def _comes_first(write: Ref, read: Ref, outer_loops: Collection[str]) -> bool:
    """Return whether a write, which is listed before a read, is sure to reach their common elements first."""
    if write.instruction is read.instruction or write.scope.conditions:
        return False
    shared_loops = set(write.scope.loops).intersection(read.scope.loops).difference(outer_loops)
    return write.index == read.index or not shared_loops


class WorkCounter:
    """Counts parts of a kernel's written form, given the types of its arguments."""

    def __init__(self, kernel: KernelIR, types: Mapping[str, NumType]) -> None:
        self.kernel = inline_calls(kernel.written)
        self._types = infer_types(self.kernel, types)

    def work(
        self,
        sizes: Mapping[str, int],
        ids: Collection[str] | None = None,
        outer_loops: Collection[str] = (),
        arrays: Collection[str] | None = None,
        is_one_step: bool = False,
    ) -> Work:
        """Return the work of the instructions `ids`, by default of all.

        Each element of `arrays`, by default of the arguments, counts once if it is read and once if it is written.
        A read of what an earlier one of the instructions has written does not count, since a cache holds that.
        An element counts anew in each iteration of `outer_loops`. With `is_one_step`, only their iteration 0 counts.
        """
        kernel = self.kernel
        instructions = [each for each in kernel.instructions if ids is None or each.id in ids]
        arrays = kernel.arg_dict if arrays is None else arrays
        with budget("counting"):
            if is_one_step:
                first = equal((loop, 0) for loop in outer_loops)
                instructions = [replace(each, domain=(each.domain & first).simplified()) for each in instructions]
            refs = [ref for each in instructions for ref in refs_of(each, kernel)]
            if any(map(self._may_end_early, instructions)) or not all(ref.scope.is_bounded for ref in refs):
                return Work()
            try:
                operations: Counter[str] = Counter()
                for dtype, count in (each for instruction in instructions for each in self._operations(instruction)):
                    operations[dtype] += int(count.eval_with_dict(sizes))
                moved = self._bytes([ref for ref in refs if ref.index and ref.name in arrays], outer_loops, sizes)
            except KernelgenError:
                return Work()
        dtype = _SINGLE if operations[_SINGLE] > operations[_DOUBLE] else _DOUBLE
        return Work(operations.total(), moved, dtype, any(ref.scope.conditions for ref in refs))

    def _may_end_early(self, instruction: Instruction) -> bool:
        return instruction.is_exit or any(is_endless_in(instruction.domain, loop) for loop in instruction.loops)

    def _operations(self, instruction: Instruction) -> Iterator[tuple[str, Count]]:
        """Yield the counts of an instruction's real operations, each with its precision."""
        found: list[tuple[str, NumType | None, Region, tuple[str, ...]]] = []

        def record(node: Expr, scope: AccessScope) -> None:
            if isinstance(node, Reduction):
                terms = scope.domain & node.domain
                found.append((node.operation, type_of(node.child, self._types), terms, scope.loops + node.loops))
            elif not (isinstance(node, p.Call) and getattr(node.function, "name", "") in CASTS):
                found.extend((*each, scope.domain, scope.loops) for each in operations_of(node, self._types))

        rewrite_reads(instruction, self.kernel.integers, record)
        if instruction.accumulates:
            found.append(
                (instruction.accumulates, self._types[instruction.target], instruction.domain, instruction.loops)
            )
        for name, type_, domain, loops in found:
            if type_ and (weight := _real_operations(name, type_)):
                yield np.finfo(type_.dtype).dtype.name, Count.of(self.kernel, domain, loops) * weight

    def _bytes(self, refs: Sequence[Ref], outer_loops: Collection[str], sizes: Mapping[str, int]) -> int | None:
        if any(ref.is_indirect for ref in refs):
            return None
        footprints: dict[tuple[str, bool, tuple[str, ...]], list[Region]] = defaultdict(list)
        writes: dict[tuple[str, tuple[str, ...]], list[tuple[Ref, Region]]] = defaultdict(list)
        for ref in refs:
            axes = [element(axis) for axis in range(len(ref.index))]
            kept = [loop for loop in ref.scope.loops if loop in outer_loops]
            touched = ref.scope.domain & equal(zip(axes, ref.index, strict=True))
            footprint, names = touched.without(set(ref.scope.loops) - set(kept)), (*kept, *axes)
            if ref.is_write:
                writes[ref.name, names].append((ref, footprint))
            else:
                for write, written in writes[ref.name, names]:
                    if _comes_first(write, ref, outer_loops):
                        footprint -= written
            footprints[ref.name, ref.is_write, names].append(footprint)
        counts = (
            Count.of(self.kernel, Region.union(parts).simplified(), names) * self._types[name].dtype.itemsize
            for (name, _, names), parts in footprints.items()
        )
        return sum(int(count.eval_with_dict(sizes)) for count in counts)
