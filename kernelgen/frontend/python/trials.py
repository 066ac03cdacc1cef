"""What both front ends share when they call NumPy or Python as they compile, to fold constants or to find a type."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kernelgen.frontend.python.operators import POWERS

# What a function raises for operands that it does not take.
CALL_ERRORS = (ArithmeticError, ValueError, TypeError, LookupError, AttributeError)
# A call of one of these is not folded if its exponent, or its count, is past the limit.
EXPONENTIALS = (*POWERS, operator.lshift, operator.ilshift)
LARGEST_FOLDED_EXPONENT = 2000


@contextmanager
def without_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield
