"""Build a printed host program and the support that it needs, and return its entry."""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
from dataclasses import dataclass

from kernelgen.ir.kernel import Options
from kernelgen.runtime.c_compiler import Compiler, can_use_threads, compiler_flags
from kernelgen.runtime.c_entry import COUNT_WORDS
from kernelgen.runtime.c_library import Library
from kernelgen.runtime.executable import Entry
from kernelgen.runtime.host_programs import callbacks
from kernelgen.support.forks import ForkSafeLock
from kernelgen.target.host.program import FACTORY, PrintedProgram

# In this order, since each uses what those before it define.
_SUPPORT_FILES = ("support.h", "tasks.c", "objects.c", "arrays.c", "random.c", "threads.c")
# The later -O2 holds. Only loops marked `omp simd` are worth vectorising here, and gcc 12 gets some others wrong.
# A tail call that became a jump would let an endless recursion run for ever.
_FLAGS = (
    "-O2", "-fopenmp-simd", "-fno-tree-slp-vectorize", "-fwrapv", "-fno-strict-aliasing", "-fno-optimize-sibling-calls",
)  # fmt: skip
# The time that -O2 takes grows faster than a function does, so past this many lines -O1 is used.
_LONGEST_OPTIMISED = 10_000
_lock = ForkSafeLock()


def _text(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@functools.cache
def _support() -> Library:
    code = "\n".join([f"#define _GNU_SOURCE\n#define KG_COUNT_WORDS {COUNT_WORDS}", *map(_text, _SUPPORT_FILES)])
    flags = [*compiler_flags(Options(fma=False), uses_threads=can_use_threads()), *_FLAGS, "-pthread"]
    library = Compiler.find().load_for_others(code, flags)
    library.function("kg_initialise", None, ctypes.py_object)(callbacks.settings())
    return library


def support() -> Library:
    """Return the support library, which is loaded once and for good."""
    with _lock:
        return _support()


@dataclass(frozen=True)
class HostEntryRecipe:
    """All that it takes to load a program, in this process or another."""

    printed: PrintedProgram

    def load(self) -> Entry:
        """Return a function of `(args, keywords)` that runs the program, or gives NotImplemented for other types."""
        return self.entry_of(self.library())

    def library(self) -> Library:
        support()
        compiler, code, name = Compiler.find(), _text("support.h") + self.printed.code, self.printed.debug_name
        return compiler.load_for_debugging(code, self._flags(), name) if name else compiler.load(code, self._flags())

    def entry_of(self, library: Library) -> Entry:
        return library.entry(FACTORY, (self.printed.objects, self.printed.captured))

    def assembly(self) -> str:
        """Return the listing of the program, without the function that only makes its entry."""
        code = _text("support.h") + self.printed.code
        return Compiler.find().assembly(code, self._flags(), lambda symbol: FACTORY not in symbol)

    def _flags(self) -> list[str]:
        flags = [*compiler_flags(Options(fma=False), uses_threads=False), *_FLAGS]
        return [*flags, "-O1"] if self.printed.longest_function > _LONGEST_OPTIMISED else flags
