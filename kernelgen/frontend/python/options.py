"""The kernel's `fastmath`, given that each operation keeps the options of its own function when that is inlined."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from kernelgen.frontend.python.graph import Graph, GraphOp, Member, OpKind
from kernelgen.frontend.python.inlining import Outlined
from kernelgen.frontend.python.kinds import is_inexact, leaves_of
from kernelgen.ir.kernel import Options

# These only move numbers or look at shapes, so no compiler flag changes what they give.
WITHOUT_ARITHMETIC = {
    operator.getitem, operator.setitem, len, iter, zip, enumerate, reversed,
    np.empty, np.empty_like, np.shape, np.size, np.transpose, np.reshape, np.ravel, np.copy,
    *(Member(name, is_method=False) for name in ("shape", "size", "T")),
    *(Member(name, is_method=True) for name in ("transpose", "reshape", "ravel", "copy")),
    np.zeros, np.zeros_like, np.ones, np.ones_like,
}  # fmt: skip


def _must_be_exact(graph: Graph, op: GraphOp) -> bool:
    """Return whether `op` computes with floats on behalf of a function without `fastmath`."""
    if op.kind is not OpKind.CALL or (isinstance(op.detail, Hashable) and op.detail in WITHOUT_ARITHMETIC):
        return False
    if isinstance(op.detail, Outlined):
        subroutine, _ = op.detail.subroutine([graph.types[name] for name in op.args])
        return not subroutine.kernel.options.fastmath
    is_fast = op.options is not None and op.options.fastmath
    leaves = (leaf for name in (op.result, *op.args) for _, leaf in leaves_of(graph.types.get(name or "")))
    return not is_fast and any(map(is_inexact, leaves))


def _asks_for_fastmath(graph: Graph) -> bool:
    return any(op.options and op.options.fastmath for _, op in graph.all_ops())


def _first_exact_operation(graph: Graph) -> GraphOp | None:
    return next((op for _, op in graph.all_ops() if _must_be_exact(graph, op)), None)


def kernel_options(graph: Graph, options: Options) -> Options:
    """Return `options` with `fastmath` and `fma` set for the kernel of `graph`.

    Both apply to a whole kernel, so they are on only if no operation in it must be exact.
    """
    is_fast = _asks_for_fastmath(graph) and not _first_exact_operation(graph)
    return replace(options, fastmath=is_fast, fma=is_fast)


def notes_on_options(graph: Graph) -> list[str]:
    """Return what `explain` says if one function's `fastmath` is limited by another function."""
    exact = _first_exact_operation(graph) if _asks_for_fastmath(graph) else None
    if not exact:
        return []
    return [
        f"fastmath only regroups the reductions of outermost loops, because {exact.place.source}, "
        f"line {exact.place.line} computes with floats in a function without fastmath"
    ]


def may_regroup(graph: Graph, reduction: str) -> bool:
    """Return whether every step of a reduction, which is named by its phi, has `fastmath`."""
    _, members = graph.reductions[reduction]
    steps = (op for _, op in graph.all_ops() if op.kind is OpKind.CALL and op.result in members)
    return all(op.options and op.options.fastmath for op in steps)
