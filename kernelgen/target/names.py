"""Identifiers: the user's names wherever a C-family compiler will take them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kernelgen.ir.functions import FUNCTIONS

_WORDS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class compl complex concept
    const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do
    double dynamic_cast else enum errno explicit export extern false float for friend goto if imaginary inline int
    linux long math_errhandling mutable namespace new noexcept not not_eq nullptr offsetof operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq i386 defined main
    kernel global local constant generic uniform pipe read_only write_only read_write vec_step barrier
    get_group_id get_local_id threadIdx blockIdx blockDim gridDim warpSize dim3
    aligned_alloc free pow I
"""
_LIBRARY = """
    abort abs atexit atof atoi atol bsearch calloc div drem exit finite fpclassify frexp gamma getenv ilogb j0 j1 jn
    labs ldexp ldiv llabs llrint llround logb lrint lround malloc max min modf nan nearbyint qsort rand random realloc
    madvise mincore mlock mlockall mmap mprotect msync munlock munlockall munmap remquo scalb scalbn select significand
    srand strtod strtol system y0 y1 yn
"""
_RESERVED = {*_WORDS.split(), *(name + suffix for name in (*FUNCTIONS, "pow") for suffix in ("", "f"))} - {
    "real",
    "imag",
}
_RESERVED_SHAPES = re.compile(
    r"""(u?(char|short|int|long|longlong)|float|double|half|quad|bool)(\d+(x\d+)?)?
      | (kg|omp|cl|CL|CLK|M|FP)_.* | _[_A-Z].* | (Py|cuda|cl)[A-Z_].* | .*_t | v(load|store)\d+
      | [A-Z0-9]+_[A-Z0-9_]+ | NAN | INFINITY | NULL | EOF | MAXFLOAT | BUFSIZ | W[A-Z]{5,}""",
    re.VERBOSE,
)


def is_reserved(name: str) -> bool:
    return name in _RESERVED or not name.isascii() or bool(_RESERVED_SHAPES.fullmatch(name))


def is_reserved_globally(name: str) -> bool:
    """A function also clashes with those that the included headers declare."""
    return is_reserved(name) or name in _LIBRARY.split()


class Names:
    """Gives each name an identifier of its own. `preferred` names are served first."""

    def __init__(self, preferred: Iterable[str] = ()) -> None:
        self.identifiers = {name: name for name in preferred if name.isidentifier() and not is_reserved(name)}
        self.taken = set(self.identifiers)

    def __getitem__(self, name: str) -> str:
        if name not in self.identifiers:
            spelled = "".join(c if c.isascii() else f"u{ord(c):x}" for c in name.strip("'").replace("'", "_"))
            if is_reserved(spelled):
                spelled = f"{spelled}_" if not is_reserved(f"{spelled}_") else f"v{spelled}_"
            while spelled in self.taken:
                spelled += "_"
            self.identifiers[name] = spelled
            self.taken.add(spelled)
        return self.identifiers[name]


def field_name(name: str) -> str:
    """NumPy lets any text name a field."""
    is_plain = name.isidentifier() and not is_reserved(name)
    return name if is_plain else f"kg_field_{name.encode().hex()}"
