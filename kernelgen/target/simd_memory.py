"""Vector types, loads and stores for the C target, in the extension that gcc and clang share.

The extension builds for any machine. Where x86 has a faster instruction, a helper picks it with the preprocessor.
Those are called as builtins, since immintrin.h takes long to compile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kernelgen.codegen.nodes import Assign, DType, Load, Op, Statement, Value, Var
from kernelgen.codegen.shared_bodies import FIRST_LANES
from kernelgen.codegen.vectors.complex_parts import PARTS
from kernelgen.codegen.vectors.values import mask_dtype
from kernelgen.target.fragments import SUM, type_suffix
from kernelgen.target.indices import element_offset
from kernelgen.target.statements import ALWAYS_INLINE, Printer

# After an array's name, the name of the flag that says whether its size is past the option `stream_threshold`.
IS_LARGE = "'is_large"
# In a loop of fewer vectors than this, one more masked vector costs more than aligned stores save.
_FEWEST_VECTORS_TO_ALIGN = 24
_INSERT_PAIR = "__builtin_ia32_insertf64x2_512_mask"
# By the size of a vector in bytes, the macro of the x86 instruction set that has it.
X86_VECTORS = {16: "__SSE2__", 32: "__AVX2__", 64: "__AVX512F__"}


def define_vector_type(printer: Printer, dtype: DType, lanes: int) -> str:
    name = f"kg_{type_suffix(dtype, lanes)}"
    size = dtype.itemsize * lanes
    return printer.add_definition(name, f"typedef {printer.type(dtype)} {name} __attribute__((vector_size({size})));")


def define_vector_helper(
    printer: Printer,
    stem: str,
    dtype: DType,
    lanes: int,
    result: str,
    parameters: str,
    body: str,
    attributes: str = ALWAYS_INLINE,
) -> str:
    """Define a helper for one vector type, and return its name.

    In the three texts, `$V` is the vector type, `$T` its element and `$M` its mask. `$each` loops `k` over the lanes.
    """

    def expand(text: str) -> str:
        text = text.replace("$each", f"for (int k = 0; k < {lanes}; ++k)").replace("$T", printer.type(dtype))
        if "$M" in text:
            text = text.replace("$M", printer.type(mask_dtype(dtype), lanes))
        return text.replace("$V", printer.type(dtype, lanes))

    name = f"kg_{stem}_{type_suffix(dtype, lanes)}"
    return printer.define(name, expand(result), expand(parameters), expand(body), attributes)


def address(printer: Printer, load: Load, may_be_outside: bool = False) -> str:
    """Print a pointer to the first lane of a load.

    If that lane may be masked out, it may lie outside the array. C allows no pointer arithmetic that leaves an array,
    so the address is then computed in integers.
    """
    pointer = f"&{printer.element(replace(load, fields=()))}"
    if may_be_outside:
        body = "return ($T *)((uintptr_t)p + (uintptr_t)k * sizeof *p);"
        helper = define_vector_helper(printer, "at", load.buffer.dtype, 1, "$T *", "const $T *p, int64_t k", body)
        pointer = f"{helper}({printer.names[load.buffer.name]}, {element_offset(printer, load)})"
    if load.fields == PARTS[1:]:
        return f"({printer.type(load.dtype)} *)((uintptr_t){pointer} + {load.dtype.itemsize})"
    return pointer if load.dtype == load.buffer.dtype else f"({printer.type(load.dtype)} *){pointer}"


def _load_of_parts(printer: Printer, load: Load) -> str:
    """Print a load of the real or the imaginary parts of adjacent complex numbers."""
    dtype, lanes, (part,) = load.dtype, load.lanes, load.fields
    start, offset = address(printer, replace(load, fields=()), load.mask is not None), PARTS.index(part)
    if load.mask:
        body = f"$V v = {{0}};\n$each\n  if (mask[k]) v[k] = p[2*k + {offset}];\nreturn v;"
        helper = define_vector_helper(printer, f"load_{part}_if", dtype, lanes, "$V", "const $T *p, $M mask", body)
        return f"{helper}({start}, {printer.text(load.mask)})"
    whole = _define_load(printer, dtype, lanes)
    picked = _shuffled("v0", "v1", range(offset, 2 * lanes, 2))
    body = f"const $V v0 = {whole}(p), v1 = {whole}(p + {lanes});\n{picked}"
    return f"{define_vector_helper(printer, f'load_{part}', dtype, lanes, '$V', 'const $T *p', body)}({start})"


def _shuffled(first: str, second: str, picks: Sequence[int]) -> str:
    """Return the lines that return some lanes of two vectors, counted through both."""
    elements = (f"{first}[{k}]" if k < len(picks) else f"{second}[{k - len(picks)}]" for k in picks)
    return f"""#if __has_builtin(__builtin_shufflevector)
return __builtin_shufflevector({first}, {second}, {", ".join(map(str, picks))});
#else
return ($V){{{", ".join(elements)}}};
#endif"""


def gathered_parts_body(printer: Printer, dtype: DType, offsets: Sequence[str], part: str) -> str:
    """Return a body that gives one part of the complex numbers at some offsets from `p`, by loading them whole."""
    lanes, place, load = len(offsets), PARTS.index(part), _define_load(printer, dtype, 2)

    def joined(pairs: Sequence[str]) -> str:
        if len(pairs) == 1:
            return f"{load}(p + {pairs[0]})"
        halves = joined(pairs[: len(pairs) // 2]), joined(pairs[len(pairs) // 2 :])
        return f"__builtin_shufflevector({', '.join((*halves, *map(str, range(2 * len(pairs)))))})"

    def inserted(pairs: Sequence[str]) -> str:
        vector = f"__builtin_ia32_pd512_pd({load}(p + {pairs[0]}))"
        for k, offset in enumerate(pairs[1:], 1):
            vector = f"{_INSERT_PAIR}({vector}, {load}(p + {offset}), {k}, ($V){{0}}, 0xff)"
        return vector

    def lines(vector_of: Callable[[Sequence[str]], str]) -> str:
        picks = ", ".join(str(k - k % 2 + place + lanes * (k % 2)) for k in range(lanes))
        halves = f"const $V even = {vector_of(offsets[::2])};\nconst $V odd = {vector_of(offsets[1::2])};"
        return f"{halves}\nreturn __builtin_shufflevector(even, odd, {picks});"

    # gcc joins the halves of 64 bytes in memory.
    on_avx512 = f"if defined(__AVX512DQ__) && __has_builtin({_INSERT_PAIR}) && __has_builtin(__builtin_shufflevector)"
    on_avx512 = f"{on_avx512}\n{lines(inserted)}\n#el" if lanes == 8 and dtype.kind == "f" else ""
    return f"""#{on_avx512}if __has_builtin(__builtin_shufflevector)
{lines(joined)}
#else
return ($V){{{", ".join(f"p[{offset} + {place}]" for offset in offsets)}}};
#endif"""


def interleaving_body(lanes: int, count: int, position: int) -> str:
    """Return a body that gives one vector of the sequence v0[0], v1[0], ..., v0[1], v1[1], ... of `count` vectors."""
    sources = [divmod(position * lanes + k, count) for k in range(lanes)]
    first = [lane + lanes * (field == 1) for lane, field in sources]
    if count == 2:
        return _shuffled("v0", "v1", first)
    lines = [f"$V v = __builtin_shufflevector(v0, v1, {', '.join(map(str, first))});"]
    for later in range(2, count):
        picks = (lanes + lane if field == later else k for k, (lane, field) in enumerate(sources))
        lines.append(f"v = __builtin_shufflevector(v, v{later}, {', '.join(map(str, picks))});")
    portable = f"return ($V){{{', '.join(f'v{field}[{lane}]' for lane, field in sources)}}};"
    return "\n".join(["#if __has_builtin(__builtin_shufflevector)", *lines, "return v;", "#else", portable, "#endif"])


def complex_store(printer: Printer, real: Statement, imaginary: Statement) -> str | None:
    """Print as one two statements that store the parts of the same adjacent complex numbers, if they do."""
    match real, imaginary:
        case Assign(Load(mask=None) as target, Var() as re), Assign(other, Var() as im) if target.lanes > 1:
            if (target.fields, other) != (PARTS[:1], replace(target, fields=PARTS[1:])):
                return None
        case _:
            return None
    dtype, lanes, whole = target.dtype, target.lanes, replace(target, fields=())
    store, lines = _define_store(printer, whole), []
    for k in (0, 1):
        body = interleaving_body(lanes, 2, k)
        half = define_vector_helper(printer, f"interleave_{k}_of_2", dtype, lanes, "$V", "$V v0, $V v1", body)
        lines.append(f"{store}(p + {k * lanes}, {half}(re, im));")
    helper = define_vector_helper(printer, "store_parts", dtype, lanes, "void", "$T *p, $V re, $V im", "\n".join(lines))
    return f"{helper}({address(printer, whole)}, {printer.text(re)}, {printer.text(im)});"


def define_keep(printer: Printer, dtype: DType, lanes: int) -> str:
    """Define the barrier that keeps the compiler from fusing or regrouping an operation with the next."""
    size, body = dtype.itemsize * lanes, '__asm__("" : "+m"(x));'
    if size in X86_VECTORS:
        on_arm = '#elif defined(__aarch64__)\n__asm__("" : "+w"(x));\n' if size == 16 else ""
        body = f'#if defined({X86_VECTORS[size]})\n__asm__("" : "+v"(x));\n{on_arm}#else\n{body}\n#endif'
    return define_vector_helper(printer, "keep", dtype, lanes, "$V", "$V x", f"{body}\nreturn x;")


def vector_load(printer: Printer, load: Load) -> str:
    if load.fields:
        return _load_of_parts(printer, load)
    if load.mask is None:
        return f"{_define_load(printer, load.dtype, load.lanes)}({address(printer, load)})"
    dtype, lanes = load.dtype, load.lanes
    body = _masked_load_body(printer, dtype, lanes)
    helper = define_vector_helper(printer, "load_if", dtype, lanes, "$V", "const $T *p, $M mask", body)
    if count := _lane_count(load):
        mask = define_lanes_below(printer, mask_dtype(dtype), lanes)
        body = f"return count == {lanes} ? {_define_load(printer, dtype, lanes)}(p) : {helper}(p, {mask}(count));"
        helper = define_vector_helper(printer, "load_n", dtype, lanes, "$V", "const $T *p, int64_t count", body)
        return f"{helper}({address(printer, load)}, {printer.text(count)})"
    return f"{helper}({address(printer, load, may_be_outside=True)}, {printer.text(load.mask)})"


def _lane_count(load: Load) -> Value | None:
    """Return how many lanes an access has, if its mask is given by such a count."""
    return load.mask.args[0] if isinstance(load.mask, Op) and load.mask.name == FIRST_LANES else None


def define_lanes_below(printer: Printer, dtype: DType, lanes: int) -> str:
    """Define the helper that makes the mask of the first `count` lanes."""
    limit = f"($T)(count < 0 ? 0 : count > {lanes} ? {lanes} : count)"
    body = f"return ($V)(($V){{{', '.join(map(str, range(lanes)))}}} < {limit});"
    return define_vector_helper(printer, "lanes_below", dtype, lanes, "$V", "int64_t count", body)


def _counted_store(printer: Printer, target: Load, value: Value, count: Value) -> str:
    """Print a store of the first `count` lanes, which needs no mask if that is all of them."""
    dtype, lanes, whole = target.dtype, target.lanes, replace(target, mask=None)
    stem, parameters, full_store = "store_n", "$T *p, $V v, int64_t count", f"{_define_store(printer, whole)}(p, v)"
    arguments = [address(printer, target), printer.text(value), printer.text(count)]
    if target.is_streamed:
        stem, full_store = "stream_n", f"{_define_stream(printer, whole)}(p, v, is_large)"
        parameters += ", bool is_large"
        arguments.append(printer.names[target.buffer.name + IS_LARGE])
    masked_store = (
        f"{_define_store(printer, target)}(p, v, {define_lanes_below(printer, mask_dtype(dtype), lanes)}(count))"
    )
    body = f"if (count == {lanes}) {full_store};\nelse {masked_store};"
    return f"{define_vector_helper(printer, stem, dtype, lanes, 'void', parameters, body)}({', '.join(arguments)})"


def vector_store(printer: Printer, target: Load, value: Value) -> str:
    if count := _lane_count(target):
        return _counted_store(printer, target, value, count)
    if target.is_streamed:
        arguments = [address(printer, target), printer.text(value), printer.names[target.buffer.name + IS_LARGE]]
        return f"{_define_stream(printer, target)}({', '.join(arguments)})"
    helper = _define_store(printer, target)
    arguments = [address(printer, target, may_be_outside=target.mask is not None), printer.text(value)]
    if target.mask is not None:
        arguments.append(printer.text(target.mask))
    return f"{helper}({', '.join(arguments)})"


def _unaligned_type(dtype: DType, lanes: int) -> str:
    """Return the line that declares `unaligned`, a vector type that is aligned only as its elements are."""
    return f"typedef $T unaligned __attribute__((vector_size({dtype.itemsize * lanes}), aligned({dtype.itemsize})));"


def _define_load(printer: Printer, dtype: DType, lanes: int) -> str:
    body = f"{_unaligned_type(dtype, lanes)}\nreturn *(const unaligned *)p;"
    return define_vector_helper(printer, "load", dtype, lanes, "$V", "const $T *p", body)


def _define_store(printer: Printer, target: Load) -> str:
    dtype, lanes = target.dtype, target.lanes
    if target.fields and target.mask is None:
        return define_vector_helper(printer, "store_part", dtype, lanes, "void", "$T *p, $V v", "$each p[2*k] = v[k];")
    if target.fields:
        body = "$each\n  if (mask[k]) p[2*k] = v[k];"
        return define_vector_helper(printer, "store_part_if", dtype, lanes, "void", "$T *p, $V v, $M mask", body)
    if target.mask is None:
        body = f"{_unaligned_type(dtype, lanes)}\n*(unaligned *)p = v;"
        return define_vector_helper(printer, "store", dtype, lanes, "void", "$T *p, $V v", body)
    body = _masked_store_body(printer, dtype, lanes)
    return define_vector_helper(printer, "store_if", dtype, lanes, "void", "$T *p, $V v, $M mask", body)


def has_x86_masks(dtype: DType, lanes: int) -> bool:
    """Return whether AVX or AVX-512 has the instructions for masks of this shape that the helpers use."""
    return dtype.itemsize >= 4 and dtype.itemsize * lanes >= 16


def define_any_lane(printer: Printer, dtype: DType, lanes: int) -> str:
    """Define the test whether any lane of a mask is set. x86 gathers the lanes' sign bits in one instruction."""
    body = "$T found = 0;\n$each found |= mask[k];\nreturn found != 0;"
    size = dtype.itemsize * lanes
    if size in X86_VECTORS:
        if dtype.itemsize < 4:
            feature = "__AVX512BW__" if size == 64 else X86_VECTORS[size]
            element, builtin = "char", "cvtb2mask512" if size == 64 else f"pmovmskb{8 * size}"
        elif size != 64:
            feature, element, builtin = "__AVX__", "float", "movmskps256" if size == 32 else "movmskps"
        elif dtype.itemsize == 8:
            feature, element, builtin = "__AVX512DQ__", "long long", "cvtq2mask512"
        else:
            feature, element, builtin = "__AVX512DQ__", "int", "cvtd2mask512"
        body = f"""#ifdef {feature}
typedef {element} bits __attribute__((vector_size({size})));
return __builtin_ia32_{builtin}((bits)mask) != 0;
#else
{body}
#endif"""
    return define_vector_helper(printer, "any", dtype, lanes, "int", "$V mask", body)


class _MaskedMove:
    """The spellings that x86's masked load and store share. They move any elements as floats of the same size."""

    def __init__(self, printer: Printer, verb: str, dtype: DType, lanes: int) -> None:
        is_double = dtype.itemsize == 8
        real = np.dtype(np.float64 if is_double else np.float32)
        precision = "pd" if is_double else "ps"
        self.size = dtype.itemsize * lanes
        self.mask_element = "long long" if is_double else "int"
        self.floats = printer.type(real, lanes)
        if self.size == 64:
            self.feature = "__AVX512DQ__"
            self.builtin = f"__builtin_ia32_{verb}u{precision}512_mask"
            self.pointer = f"({printer.type(real)} *)p"
            self.mask = f"__builtin_ia32_cvt{'q' if is_double else 'd'}2mask512((bits)mask)"
        else:
            self.feature = "__AVX__"
            self.builtin = f"__builtin_ia32_mask{verb}{precision}{'256' if self.size == 32 else ''}"
            self.pointer = f"({self.floats} *)p"
            self.mask = "(bits)mask"

    def body(self, x86_line: str, portable: str) -> str:
        """Return a body that runs `x86_line` where the builtin exists, and `portable` elsewhere."""
        return f"""#if defined({self.feature}) && __has_builtin({self.builtin})
typedef {self.mask_element} bits __attribute__((vector_size({self.size})));
{x86_line}
#else
{portable}
#endif"""


def _masked_load_body(printer: Printer, dtype: DType, lanes: int) -> str:
    portable = "$V v = {0};\n$each\n  if (mask[k]) v[k] = p[k];\nreturn v;"
    if not has_x86_masks(dtype, lanes):
        return portable
    move = _MaskedMove(printer, "load", dtype, lanes)
    operands = f"({move.floats}){{0}}, {move.mask}" if move.size == 64 else move.mask
    return move.body(f"return ($V){move.builtin}({move.pointer}, {operands});", portable)


def _masked_store_body(printer: Printer, dtype: DType, lanes: int) -> str:
    portable = "$each\n  if (mask[k]) p[k] = v[k];"
    if not has_x86_masks(dtype, lanes):
        return portable
    move = _MaskedMove(printer, "store", dtype, lanes)
    operands = f"({move.floats})v, {move.mask}" if move.size == 64 else f"{move.mask}, ({move.floats})v"
    return move.body(f"{move.builtin}({move.pointer}, {operands});", portable)


def _define_stream(printer: Printer, target: Load) -> str:
    """Define a store that bypasses the caches on x86, if the array is large and the address is aligned."""
    size = target.dtype.itemsize * target.lanes
    plain_store = _define_store(printer, target)
    body = f"""#if defined(__x86_64__) && defined({X86_VECTORS[size]})
if (is_large && (uintptr_t)p % {size} == 0) {{
#ifdef __clang__
  __builtin_nontemporal_store(v, ($V *)p);
#else
  typedef long long bits __attribute__((vector_size({size})));
  __builtin_ia32_movntdq{8 * size if size > 16 else ""}((bits *)p, (bits)v);
#endif
  return;
}}
#endif
(void)is_large;
{plain_store}(p, v);"""
    parameters = "$T *p, $V v, bool is_large"
    return define_vector_helper(printer, "stream", target.dtype, target.lanes, "void", parameters, body)


def lanes_to_alignment(printer: Printer, op: Op) -> str:
    """Print how many iterations to peel off a loop, so that its vector stores are aligned from there on."""
    store, count = op.args
    assert isinstance(store, Load)
    itemsize = store.dtype.itemsize
    body = f"""const int64_t gap = (int64_t)(-(uintptr_t)p % {itemsize * store.lanes} / {itemsize});
return count < {_FEWEST_VECTORS_TO_ALIGN * store.lanes} ? 0 : gap;"""
    parameters = "const $T *p, int64_t count"
    helper = define_vector_helper(printer, op.name, store.dtype, store.lanes, "int64_t", parameters, body)
    return f"({printer.text(count, SUM)} > 0 ? {helper}({address(printer, store)}, {printer.text(count)}) : 0)"


def strided_load_body(printer: Printer, dtype: DType, lanes: int, step: int) -> str:
    """Return a body that loads every `step`-th element from `p`, by shuffling `step` whole vectors together.

    The last of those ends at the last element that is wanted, so that nothing past it is read.
    """
    load = _define_load(printer, dtype, lanes)
    wanted = [step * k for k in range(lanes)]
    starts = [min(k * lanes, wanted[-1] + 1 - lanes) for k in range(step)]
    lines = [f"$V v = {load}(p);"]
    # For each lane of the result, the lane of `v` to take unless the next vector has the element.
    old_lanes = [position % lanes for position in wanted]
    for start in starts[1:]:
        picks = [
            lanes + position - start if start <= position < start + lanes else old_lane
            for position, old_lane in zip(wanted, old_lanes, strict=True)
        ]
        lines.append(f"v = __builtin_shufflevector(v, {load}(p + {start}), {', '.join(map(str, picks))});")
        old_lanes = list(range(lanes))
    portable = f"return ($V){{{', '.join(f'p[{position}]' for position in wanted)}}};"
    return "\n".join(["#if __has_builtin(__builtin_shufflevector)", *lines, "return v;", "#else", portable, "#endif"])
