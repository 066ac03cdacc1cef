"""Write the loops once, transform them freely, and the result never changes."""

from kernelgen.compilation import compile
from kernelgen.config import VERSION as __version__  # noqa: N811
from kernelgen.emission import emit
from kernelgen.errors import ArgumentError, IllegalTransformError, KernelgenError, ToolchainError
from kernelgen.explanation import explain
from kernelgen.frontend.dsl.declarations import ArrayArg, GlobalArg, TemporaryVariable, ValueArg
from kernelgen.frontend.dsl.make_kernel import make_kernel
from kernelgen.frontend.dsl.text_transforms import assume, extract_subst
from kernelgen.ir.data import AddressSpace, auto
from kernelgen.ir.kernel import Kernel
from kernelgen.runtime.compiled import CompiledKernel
from kernelgen.runtime.host import vector_bytes
from kernelgen.target.statements import Source
from kernelgen.transform.buffer import buffer_array
from kernelgen.transform.check import check
from kernelgen.transform.data import (
    privatize_temporaries_with_inames,
    realize_reduction,
    set_temporary_address_space,
    tag_array_axes,
)
from kernelgen.transform.declare import (
    add_and_infer_dtypes,
    add_dtypes,
    assume_independent,
    fix_parameters,
    infer_unknown_types,
    redefine,
    set_options,
)
from kernelgen.transform.loops import duplicate_inames, map_domain, rename_iname, reverse, skew, split_iname, tile
from kernelgen.transform.precompute import precompute
from kernelgen.transform.prefetch import add_prefetch
from kernelgen.transform.rules import expand_subst
from kernelgen.transform.tagging import prioritize_loops, tag_inames, untag_inames

__all__ = [
    "AddressSpace",
    "ArgumentError",
    "ArrayArg",
    "CompiledKernel",
    "GlobalArg",
    "IllegalTransformError",
    "Kernel",
    "KernelgenError",
    "Source",
    "TemporaryVariable",
    "ToolchainError",
    "ValueArg",
    "__version__",
    "add_and_infer_dtypes",
    "add_dtypes",
    "add_prefetch",
    "assume",
    "assume_independent",
    "auto",
    "buffer_array",
    "check",
    "compile",
    "duplicate_inames",
    "emit",
    "expand_subst",
    "explain",
    "extract_subst",
    "fix_parameters",
    "infer_unknown_types",
    "make_kernel",
    "map_domain",
    "precompute",
    "prioritize_loops",
    "privatize_temporaries_with_inames",
    "realize_reduction",
    "redefine",
    "rename_iname",
    "reverse",
    "set_options",
    "set_temporary_address_space",
    "skew",
    "split_iname",
    "tag_array_axes",
    "tag_inames",
    "tile",
    "untag_inames",
    "vector_bytes",
]
