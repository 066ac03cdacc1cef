"""A bound on the work of each isl query, and the lock that keeps isl on one thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import islpy as isl

from kernelgen.errors import KernelgenError

# A context of our own, so that the budget never touches the user's own isl work.
CONTEXT = isl.Context()
# Keep a strided loop's own variable, rather than count its steps.
CONTEXT.set_ast_build_scale_strides(0)
OPERATIONS_PER_QUERY = 3_000_000

_lock = threading.RLock()


def renew() -> None:
    """Start a query with a full budget."""
    CONTEXT.reset_operations()


@contextmanager
def budget(task: str, error: type[KernelgenError] = KernelgenError) -> Iterator[None]:
    """Run isl under its budget. Running out raises `error`: it never counts as an answer."""
    with _lock:
        CONTEXT.set_max_operations(OPERATIONS_PER_QUERY)
        renew()
        try:
            yield
        except isl.Error as cause:
            if "maximal number of operations" not in str(cause):
                raise
            raise error(
                f"{task} ran out of its budget of {OPERATIONS_PER_QUERY} isl operations for one "
                "query, so the kernel is refused. This is conservative: simpler domains, indices "
                "or transforms may pass."
            ) from cause
        finally:
            renew()
