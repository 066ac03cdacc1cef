"""Identifiers: the user's names wherever a C-family compiler will take them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kernelgen.ir.functions import FUNCTIONS

# The keywords and built-in names of C, C++, OpenCL and CUDA, and the library names that generated code relies on.
_KEYWORDS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class compl complex concept
    const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do
    double dynamic_cast else enum errno explicit export extern false float for friend goto if imaginary inline int
    linux long math_errhandling mutable namespace new noexcept not not_eq nullptr offsetof operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename
    typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq i386 defined main
    kernel global local constant generic uniform pipe read_only write_only read_write vec_step barrier
    get_group_id get_local_id threadIdx blockIdx blockDim gridDim warpSize dim3
    aligned_alloc free pow printf fflush I
"""
# Other functions that the included headers declare. A local variable may hide them, but a function would clash.
_LIBRARY = """
    abort abs atexit atof atoi atol bsearch calloc div drem exit finite fpclassify frexp gamma getenv ilogb j0 j1 jn
    labs ldexp ldiv llabs llrint llround logb lrint lround malloc max min modf nan nearbyint qsort rand random realloc
    madvise mincore mlock mlockall mmap mprotect msync munlock munlockall munmap remquo scalb scalbn select significand
    srand strtod strtol system y0 y1 yn
"""
_MATH_FUNCTIONS = {name + suffix for name in (*FUNCTIONS, "pow") for suffix in ("", "f")} - {"real", "imag"}
_RESERVED = {*_KEYWORDS.split(), *_MATH_FUNCTIONS}
# Scalar and vector types, the prefixes and suffixes of libraries and of kernelgen, and what looks like a macro.
_RESERVED_PATTERNS = re.compile(
    r"""(u?(char|short|int|long|longlong)|float|double|half|quad|bool)(\d+(x\d+)?)?
      | (kg|omp|cl|CL|CLK|M|FP)_.* | _[_A-Z].* | (Py|cuda|cl)[A-Z_].* | .*_t | v(load|store)\d+
      | [A-Z0-9]+_[A-Z0-9_]+ | NAN | INFINITY | NULL | EOF | MAXFLOAT | BUFSIZ | W[A-Z]{5,}""",
    re.VERBOSE,
)


def is_reserved(name: str) -> bool:
    """Return whether some target would not take a name for a local variable."""
    return name in _RESERVED or not name.isascii() or bool(_RESERVED_PATTERNS.fullmatch(name))


def is_reserved_globally(name: str) -> bool:
    """Return whether some target would not take a name for a function."""
    return is_reserved(name) or name in _LIBRARY.split()


class Names:
    """Maps each name in a program to a distinct identifier, which it chooses at the name's first use.

    The `preferred` names keep their spelling if it is allowed. A name that kernelgen made up has a prime in it, as in
    `a'pool`, and so differs from every user's name; it is spelled with an underscore.
    """

    def __init__(self, preferred: Iterable[str] = ()) -> None:
        self.identifiers = {name: name for name in preferred if name.isidentifier() and not is_reserved(name)}
        self.taken = set(self.identifiers)

    def __getitem__(self, name: str) -> str:
        if name not in self.identifiers:
            identifier = _allowed_spelling(name)
            while identifier in self.taken:
                identifier += "_"
            self.identifiers[name] = identifier
            self.taken.add(identifier)
        return self.identifiers[name]


def _allowed_spelling(name: str) -> str:
    """Return an identifier that resembles a name and is not reserved."""
    without_primes = name.strip("'").replace("'", "_")
    spelling = "".join(letter if letter.isascii() else f"u{ord(letter):x}" for letter in without_primes)
    if not is_reserved(spelling):
        return spelling
    return f"v{spelling}_" if is_reserved(f"{spelling}_") else f"{spelling}_"


def field_name(name: str) -> str:
    """Return the identifier for a field of a struct. NumPy lets any text name one."""
    is_plain = name.isidentifier() and not is_reserved(name)
    return name if is_plain else f"kg_field_{name.encode().hex()}"
