"""Conversions between vectors of different element types, in the forms for which gcc finds few instructions."""

from __future__ import annotations

import numpy as np

from kernelgen.codegen.nodes import INT64, DType
from kernelgen.codegen.vectors.values import mask_dtype
from kernelgen.target.expressions import converts_through_int64
from kernelgen.target.fragments import type_suffix
from kernelgen.target.simd_memory import define_any_lane, define_keep, define_vector_helper
from kernelgen.target.statements import Printer

_INT32 = np.dtype(np.int32)
# Before AVX-512, x86 converts vectors of floats only to and from 32-bit integers.
_LACKS_64_BITS = "defined(__SSE2__) && !defined(__AVX512DQ__)"


def converted(printer: Printer, text: str, source: DType, target: DType, lanes: int) -> str:
    """Print a vector, given as text, in another type."""
    if source == target:
        return text
    if source.kind != "f" and target.kind == "f" and source.itemsize < 4:
        return converted(printer, converted(printer, text, source, _INT32, lanes), _INT32, target, lanes)
    if "f" not in (source.kind, target.kind) and source.itemsize > 2 * target.itemsize:
        half = np.dtype(f"{target.kind}{source.itemsize // 2}")
        return converted(printer, converted(printer, text, source, half, lanes), half, target, lanes)

    vector = printer.type(target, lanes)
    if source.kind == "f" and (target == INT64 or converts_through_int64(source, target)):
        body = _float_to_integer(printer, source, target, lanes)
    elif (source, target) == (INT64, np.dtype(np.float64)):
        body = _int64_to_float64(printer, lanes)
    elif source.itemsize < target.itemsize:
        body = f"return ($V){{{', '.join(f'v[{k}]' for k in range(lanes))}}};"
    else:
        return f"__builtin_convertvector({text}, {vector})"
    stem, parameter = f"from_{type_suffix(source)}", f"{printer.type(source, lanes)} v"
    return f"{define_vector_helper(printer, stem, target, lanes, '$V', parameter, body)}({text})"


def _float_to_integer(printer: Printer, source: DType, target: DType, lanes: int) -> str:
    mask = mask_dtype(source)
    limit = int(source.type(2**31).view(mask))
    is_large = f"(({printer.type(mask, lanes)})v & {np.iinfo(mask).max}) >= {limit}"
    small = converted(printer, converted(printer, "v", source, _INT32, lanes), _INT32, target, lanes)
    shortcut = f"if (__builtin_expect(!{define_any_lane(printer, mask, lanes)}({is_large}), 1)) return {small};"
    if target == INT64:
        return f"#if {_LACKS_64_BITS}\n{shortcut}\n#endif\nreturn __builtin_convertvector(v, $V);"
    return f"{shortcut}\n$V result = {{0}};\n$each result[k] = ($T)(int64_t)v[k];\nreturn result;"


def _int64_to_float64(printer: Printer, lanes: int) -> str:
    keep, unsigned = define_keep(printer, np.dtype(np.float64), lanes), printer.type(np.dtype(np.uint64), lanes)
    return f"""#if {_LACKS_64_BITS}
/* Each half goes into the fraction of a power of two. Only the last sum is rounded. */
const $V high = ($V)((({unsigned})v >> 32) ^ 0x4530000080000000u);
const $V low = ($V)((({unsigned})v & 0xffffffffu) | 0x4330000000000000u);
return {keep}({keep}(high - {float(2**84 + 2**63 + 2**52).hex()}) + low);
#else
return __builtin_convertvector(v, $V);
#endif"""
