"""A bound on the work of each isl query, and the lock that keeps isl on one thread."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import islpy as isl

from kernelgen.errors import KernelgenError
from kernelgen.support.forks import ForkSafeLock

# A context of our own, so that the budget never touches the user's own isl work.
CONTEXT = isl.Context()
# Keep a strided loop's own variable, rather than count its steps.
CONTEXT.set_ast_build_scale_strides(0)
OPERATIONS_PER_QUERY = 3_000_000

_lock = ForkSafeLock()
# Passes make many small, long-lived objects. At Python's default threshold, the garbage collector would spend a fifth
# of the time on walking them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def renew() -> None:
    """Start a query with a full budget."""
    CONTEXT.reset_operations()


def _is_spent() -> bool:
    """Return whether the budget has run out, which isl's parser reports as a syntax error."""
    try:
        isl.Space.params_alloc(CONTEXT, 0)
    except isl.Error:
        return True
    return False


@contextmanager
def budget(task: str, error: type[KernelgenError] = KernelgenError) -> Iterator[None]:
    """Hold the lock on isl for a block, and bound each query in it.

    A query that runs out of its budget raises `error`, with a message that names `task`. It never counts as an answer.
    """
    with _lock:
        CONTEXT.set_max_operations(OPERATIONS_PER_QUERY)
        renew()
        thresholds = gc.get_threshold()
        if thresholds[0]:
            gc.set_threshold(max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
        try:
            yield
        except isl.Error as cause:
            if "maximal number of operations" not in str(cause) and not _is_spent():
                raise
            raise error(
                f"{task} ran out of its budget of {OPERATIONS_PER_QUERY} isl operations for one query. "
                "It needs fewer with sizes that fix_parameters has fixed, with fewer splits of one loop, "
                "and with indices and bounds that have no // or %."
            ) from cause
        finally:
            gc.set_threshold(*thresholds)
            renew()
