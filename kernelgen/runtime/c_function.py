"""The kernel of a jitted function, compiled for the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.runtime.binding import canonical_dtype
from kernelgen.runtime.c import CExecutable, UnbuiltExecutable
from kernelgen.runtime.c_entry import Returned
from kernelgen.runtime.executable import Entry, allocator


class CFunction(CExecutable):
    """`returned` says what its entry returns and declines. For `repeated_loops`, see `Checking`.

    All dtypes must be declared.
    """

    def __init__(self, kernel: KernelIR, returned: Returned, repeated_loops: frozenset[str]) -> None:
        self._returned = returned
        self._repeated_loops = repeated_loops
        super().__init__(kernel)

    def _prepare(self) -> None:
        super()._prepare()
        # The only entry, for callers that need no binder.
        ((self.direct, self.recipe),) = self._entries.values()

    def _entry_options(self, types: Mapping[str, NumType], given: Mapping[str, NumType]) -> dict[str, object]:
        """Take Python numbers only for weak scalars, and clear no output, since the function fills its own arrays."""
        outputs = (arg for arg in self.contract.arrays if arg.name in self.contract.allocatable)
        return {
            **{arg.name: allocator(arg, canonical_dtype(types[arg.name].dtype), np.empty) for arg in outputs},
            **{name: True for name, type_ in types.items() if type_.weak},
        }

    def _protected_arrays(self) -> frozenset[str]:
        """Leave out the function's results, which the caller does not see after a failure."""
        return super()._protected_arrays() - self.contract.allocatable

    def _result_maker(self) -> Callable[..., object]:
        """Return the maker of None. The entry itself makes the tuple of several outputs."""
        return type(None)

    def _call_entry(self, entry: Entry, values: dict[str, object]) -> None:
        """Call the entry, and store the numbers that it returns in the arrays of rank 0 that stand for them."""
        assert self._returned
        names, numbers = self._returned.names, self._returned.numbers
        result = super()._call_entry(entry, {name: value for name, value in values.items() if name not in numbers})
        outputs = (result,) if len(names) == 1 else cast("tuple[object, ...]", result or ())
        for name, output in zip(names, outputs, strict=True):
            if name in numbers:
                cast("np.ndarray", values[name])[()] = output


class UnbuiltFunction(UnbuiltExecutable, CFunction):
    """A jitted function's kernel that only gives its code."""
