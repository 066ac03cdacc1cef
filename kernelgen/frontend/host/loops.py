"""What the analyses of a host function's loops share."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from kernelgen.frontend.host.program import HostFunction
from kernelgen.frontend.python.graph import BasicBlock, GraphOp, OpKind, SourceLoop


def loops_of(function: HostFunction) -> list[SourceLoop]:
    """Return the loops that can run, each before those inside it."""
    return [block.loop for block in function.graph.blocks if block.loop and block.is_header]


@dataclass(frozen=True)
class LoopBody:
    function: HostFunction
    loop: SourceLoop

    @functools.cached_property
    def blocks(self) -> list[BasicBlock]:
        return [block for block in self.function.graph.blocks if self.loop.holds(block)]

    @functools.cached_property
    def ops(self) -> list[GraphOp]:
        return [op for block in self.blocks for op in (*block.phis, *block.steps())]

    @functools.cached_property
    def defined(self) -> dict[str, GraphOp]:
        return {op.result: op for op in self.ops if op.result}

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The values from outside that the loop reads, other than as the first value of one of its own phis."""
        header = self.loop.header
        reads = [name for op in self.ops if op not in header.phis for name in op.args]
        for phi in header.phis:
            reads += (arg for source, arg in zip(header.predecessors, phi.args, strict=True) if self.loop.holds(source))
        return [name for name in dict.fromkeys(reads) if name not in self.defined]

    @functools.cached_property
    def _definitions(self) -> dict[str, GraphOp]:
        return self.function.graph.definitions()

    def origin(self, name: str) -> GraphOp:
        """Return the operation that makes a value, behind any copies and `iter`."""
        op = self._definitions[name]
        passes_on = op.kind is OpKind.COPY or (op.kind is OpKind.CALL and op.detail is iter)
        return self.origin(op.args[0]) if passes_on else op

    @property
    def iterable(self) -> str | None:
        """The value that a `for` loop runs over."""
        test = self.loop.header.test
        return test.args[0] if test and test.kind is OpKind.NEXT else None

    def first_value(self, phi: GraphOp) -> str:
        """Return the value with which a phi of the header enters the loop."""
        edges = zip(self.loop.header.predecessors, phi.args, strict=True)
        return next(arg for source, arg in edges if not self.loop.holds(source))

    @property
    def is_left_early(self) -> bool:
        """Whether a `break` or a `return` can end the loop."""
        inner = [block for block in self.blocks if block is not self.loop.header]
        has_break = any(not self.loop.holds(successor) for block in inner for successor in block.successors)
        return has_break or any(op.kind is OpKind.RETURN for op in self.ops)
