"""The C compiler: finding it, choosing its flags, enabling OpenMP, and building shared libraries."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kernelgen.errors import ToolchainError
from kernelgen.ir.kernel import Options
from kernelgen.ir.traces import c_string
from kernelgen.runtime.assembly import cpu_listing
from kernelgen.runtime.c_library import Library, no_temporary_folder
from kernelgen.runtime.host import cpu_description, native_cpu
from kernelgen.support.cache import cached_binary, reads_users_files
from kernelgen.support.config import is_reproducible, timed
from kernelgen.support.debug_files import debug_folder, digest, keep
from kernelgen.support.forks import no_fork
from kernelgen.target.source_lines import with_pinned_lines

_INSTALL = "Install gcc or clang (on Debian and Ubuntu: apt install gcc), or name a compiler in the CC variable."
_OPENMP = "-fopenmp"
_INSTALL_OPENMP = (
    "It has no OpenMP, which loops tagged g need. Install its runtime (for clang on Debian: apt install libomp-dev; "
    "on macOS: brew install libomp), or leave the loops untagged."
)
_OPENMP_TRIAL = """#include <omp.h>
#ifndef _OPENMP
#error OpenMP is off
#endif
void kg_trial(int *ids)
{
#pragma omp parallel
  ids[omp_get_thread_num()] = omp_get_max_threads();
}
"""
# With DWARF 5, addr2line 2.40 and so perf take the first file of a `#line` for the compiled one.
_DEBUG_FLAGS = ("-g", "-gdwarf-4")
_HOMEBREW_LIBOMP = ("/opt/homebrew/opt/libomp", "/usr/local/opt/libomp")
# Why an automatic or quick schedule has no threads, for `explain`.
NO_OPENMP = "the C compiler has no OpenMP"

# The loaded libraries by their binaries, so that a kernel which is compiled again shares its library.
_loaded: weakref.WeakValueDictionary[bytes, Library] = weakref.WeakValueDictionary()


def compiler_flags(options: Options, uses_threads: bool) -> list[str]:
    """Return the flags that build a kernel as a shared library for this machine."""
    flags = [*native_cpu().flags(is_gcc=True), "-pipe", "-fPIC", "-shared"]
    flags.append(f"-ffp-contract={'fast' if options.fma else 'off'}")
    if options.fastmath:
        # Not -ffast-math, which would drop the tests for NaN and set flush-to-zero for the process.
        flags += ["-fassociative-math", "-freciprocal-math", "-fno-signed-zeros"]
    if uses_threads:
        flags.append(_OPENMP)
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    return [*flags, *options.build_options]


def can_use_threads() -> bool:
    """Return whether kernelgen's own schedules may use threads on the CPU.

    Code that is only emitted is built elsewhere, with or without OpenMP. So the answer is yes while files are emitted,
    and on a machine without a compiler.
    """
    if is_reproducible.get():
        return True
    try:
        return Compiler.find().openmp_flags() is not None
    except ToolchainError:
        return True


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a new folder. Not a TemporaryDirectory, which a child that is forked meanwhile would remove as it exits."""
    try:
        with no_fork:
            folder = Path(tempfile.mkdtemp(prefix="kernelgen-"))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise no_temporary_folder(error) from error


def _openmp_spellings() -> Iterator[tuple[str, ...]]:
    """Yield the sets of flags that may enable OpenMP, the likeliest first."""
    yield (_OPENMP,)
    # Apple's clang knows the directives, but rejects the flag and has no runtime.
    apple = ("-Xpreprocessor", _OPENMP, "-lomp")
    yield apple
    # Where conda, Homebrew and MacPorts put LLVM's runtime.
    places = [(f"{prefix}/include", f"{prefix}/lib") for prefix in (sys.prefix, *_HOMEBREW_LIBOMP)]
    for headers, libraries in (*places, ("/opt/local/include/libomp", "/opt/local/lib/libomp")):
        if Path(headers, "omp.h").exists():
            yield *apple, f"-I{headers}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"


@dataclass(frozen=True)
class Compiler:
    """A C compiler. `command` is its path, followed by any flags that the variable CC gives."""

    command: tuple[str, ...]

    @staticmethod
    def find() -> Compiler:
        """Return the compiler that CC names, or else the first of cc, gcc and clang on the PATH."""
        chosen = shlex.split(os.environ.get("CC", ""))
        for name in chosen[:1] or ("cc", "gcc", "clang"):
            if path := shutil.which(name):
                return Compiler((path, *chosen[1:]))
        if chosen:
            raise ToolchainError(f"the C compiler {chosen[0]!r} from CC was not found. {_INSTALL}")
        raise ToolchainError(f"no C compiler was found. {_INSTALL}")

    def identity(self) -> tuple[object, ...]:
        """Return a cache key that tells one compiler from another, without starting it."""
        path = Path(self.command[0]).resolve()
        return *self.command, str(path), path.stat().st_size, path.stat().st_mtime_ns

    def load(self, code: str, flags: Sequence[str]) -> Library:
        """Build a library, or take it from the cache, and load it. `-fopenmp` stands for any spelling of that flag."""
        binary = self._binary(code, flags)
        if reads_users_files(code, flags):
            # The user's libraries may have started threads or registered callbacks.
            return Library(binary, may_unload=False)
        library = _loaded.get(binary) or Library(binary, may_unload=True)
        _loaded[binary] = library
        return library

    def load_for_debugging(self, code: str, flags: Sequence[str], name: str) -> Library:
        """Build a library with debug information, and load it from the folder that keeps it and its source."""
        is_unique = reads_users_files(code, flags)
        key = digest(with_pinned_lines(code, ""), tuple(flags), self._toolchain(), is_unique and uuid.uuid4())
        source = debug_folder() / f"{''.join(filter(str.isalnum, name))[:40]}-{key}.c"
        library = source.with_suffix(".so")
        if not (library.exists() and source.exists()):
            # The compiler gets a copy in a scratch folder, which this directive hides.
            code = with_pinned_lines(f"#line 2 {c_string(str(source))} /* this file */\n{code}", str(source))
            keep(source, code.encode())
            keep(library, self._build_with_any_openmp(code, [*flags, *_DEBUG_FLAGS]))
        return Library(library, may_unload=False)

    def assembly(self, code: str, flags: Sequence[str], is_wanted: Callable[[str], bool]) -> str:
        """Return the listing of those functions of some code whose symbols are wanted."""
        generated = "kernelgen-generated.c"
        code = with_pinned_lines(f'#line 2 "{generated}" /* this file */\n{code}', generated)
        text = self._build_with_any_openmp(code, [*flags, *_DEBUG_FLAGS, "-S"]).decode(errors="replace")
        return cpu_listing(text, generated, is_wanted)

    def load_for_others(self, code: str, flags: Sequence[str]) -> Library:
        """Do what `load` does, for a library whose symbols later ones use. It is never unloaded."""
        return Library(self._binary(code, flags), may_unload=False, is_global=True)

    def openmp_flags(self) -> tuple[str, ...] | None:
        """Return the flags with which it builds OpenMP code that loads, or None if there are none."""
        return _openmp_flags(self, self._toolchain())

    def _binary(self, code: str, flags: Sequence[str]) -> bytes:
        return cached_binary(code, flags, self._toolchain(), lambda: self._build_with_any_openmp(code, flags))

    def _toolchain(self) -> tuple[object, ...]:
        """Return a cache key for all that decides a binary, besides its source and flags."""
        return self.identity(), cpu_description()

    def _build_with_any_openmp(self, code: str, flags: Sequence[str]) -> bytes:
        """Build with `-fopenmp` as it is, which nearly all compilers take. After a failure, try its other spellings."""
        try:
            return self.build(code, flags)
        except ToolchainError as error:
            spelling: tuple[str, ...] | None = (_OPENMP,)
            # A compiler that builds nothing at all keeps its first error.
            if _OPENMP in flags:
                with suppress(ToolchainError):
                    spelling = self.openmp_flags()
            if spelling == (_OPENMP,):
                raise
            if spelling is None:
                first, _, rest = str(error).partition("\n")
                raise ToolchainError(f"{first}\n{_INSTALL_OPENMP}\n{rest}") from None
        return self.build(code, [flag for flag in flags if flag != _OPENMP], spelling)

    def build(self, code: str, flags: Sequence[str], last_flags: Sequence[str] = ()) -> bytes:
        """Compile and link, and return the binary. `last_flags` follow the source, as libraries must."""
        with _scratch_folder() as folder, timed("C compiler"):
            source, library, log = folder / "kernel.c", folder / "kernel.so", folder / "messages"
            source.write_text(code, encoding="utf-8")
            command = [*self.command, *flags, "-o", str(library), str(source), *last_flags, "-lm"]
            status = _run(command, log)
            if status or not library.exists():
                end = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
                messages = log.read_text(errors="replace")[-4000:]
                raise ToolchainError(f"the C compiler {end}.\n{shlex.join(command)}\n{messages}")
            return library.read_bytes()


def _run(command: Sequence[str], log: Path) -> int:
    """Run a compiler with its output in a file, and return its status.

    A child that is forked meanwhile would hold a pipe open for as long as it lives, and Popen has one while it starts.
    """
    with log.open("wb") as output:
        try:
            with no_fork:
                process = subprocess.Popen(command, stdout=output, stderr=output)
        except OSError as error:
            raise ToolchainError(f"the C compiler {command[0]} cannot be started: {error}. {_INSTALL}") from error
    try:
        return process.wait()
    finally:
        process.kill()
        process.wait()


@functools.cache
def _openmp_flags(compiler: Compiler, toolchain: tuple[object, ...]) -> tuple[str, ...] | None:
    """Return the first spelling of the OpenMP flags that works, or None.

    The disk cache keeps only a success, so a runtime that is installed later is found.
    """
    plain = compiler_flags(Options(), uses_threads=False)
    for spelling in _openmp_spellings():
        with suppress(ToolchainError):
            build = functools.partial(compiler.build, _OPENMP_TRIAL, plain, spelling)
            Library(cached_binary(_OPENMP_TRIAL, plain, (*toolchain, spelling), build), may_unload=True)
            return spelling
    # A compiler that cannot build anything just now, as on a full disk, raises here and is asked again later.
    Library(compiler.build("void kg_trial(void) {}", plain), may_unload=True)
    return None
