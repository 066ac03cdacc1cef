"""The sizes at which a 32-bit index overflows. The dependence analysis takes it as exact, so calls must avoid them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from kernelgen.analysis.accesses import Ref, refs_by_variable
from kernelgen.analysis.indices import excluded_wraps
from kernelgen.analysis.witness import values_text
from kernelgen.analysis.wrapping import Wrap
from kernelgen.errors import ArgumentError
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.printing import show
from kernelgen.polyhedra.region import Region


@dataclass(frozen=True)
class IndexOverflow:
    """A reference whose index overflows for the sizes in `wrap`."""

    ref: Ref
    wrap: Wrap

    def error(self, kernel: KernelIR, sizes: Region) -> ArgumentError:
        names = sorted(self.wrap.sizes.names)
        point = (self.wrap.sizes & sizes).sample(names)
        return ArgumentError(
            f"kernel {kernel.name!r}: for {values_text(names, point)}, the value {show(self.wrap.value)} in the index "
            f"of {show(kernel.declared(self.ref.expr))} overflows {self.wrap.dtype}. Use a wider type.",
            self.ref.place,
        )


def index_overflows(kernel: KernelIR) -> Iterator[IndexOverflow]:
    """Yield the overflows in the written kernel and in the present one, since the analysis uses the indices of both."""
    forms = (kernel.meaning, kernel) if kernel.meaning else (kernel,)
    for form in forms:
        for ref in chain.from_iterable(refs_by_variable(form).values()):
            for index, is_affine in zip(ref.index, ref.is_affine, strict=True):
                if not is_affine:
                    wraps = excluded_wraps(index, ref.instruction, ref.scope.domain, form)
                    yield from (IndexOverflow(ref, wrap) for wrap in wraps)
