"""Building and loading shared libraries."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kernelgen.cache import cached_binary
from kernelgen.config import timed
from kernelgen.errors import ToolchainError
from kernelgen.ir.kernel import Options
from kernelgen.runtime.host import cpu_description, native_cpu

_INSTALL = "Install gcc or clang (on Debian and Ubuntu: apt install gcc), or name a compiler in the CC variable."
_OMP_PAUSE_SOFT = 1
_paused_runtimes: set[int] = set()


def compiler_flags(options: Options, uses_threads: bool) -> list[str]:
    flags = [*native_cpu().flags(is_gcc=True), "-pipe", "-fPIC", "-shared"]
    flags.append(f"-ffp-contract={'fast' if options.fma else 'off'}")
    if options.fastmath:
        # Not -ffast-math, which would drop the tests for NaN and set flush-to-zero for the process.
        flags += ["-fassociative-math", "-freciprocal-math", "-fno-signed-zeros"]
    flags += ["-fopenmp"] * uses_threads + ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    return [*flags, *options.build_options]


@contextmanager
def _scratch_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="kernelgen-") as directory:
            yield directory
    except OSError as error:
        raise ToolchainError(
            f"a compiled kernel needs a temporary folder: {error}. Make room, or set TMPDIR."
        ) from error


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @staticmethod
    def find() -> Compiler:
        chosen = shlex.split(os.environ.get("CC", ""))
        for name in chosen[:1] or ("cc", "gcc", "clang"):
            if path := shutil.which(name):
                return Compiler((path, *chosen[1:]))
        raise ToolchainError(
            f"{f'the C compiler {chosen[0]!r} from CC was not' if chosen else 'no C compiler was'} found. {_INSTALL}"
        )

    def identity(self) -> tuple[object, ...]:
        """What tells one compiler from another, without starting it."""
        path = Path(self.command[0]).resolve()
        return *self.command, str(path), path.stat().st_size, path.stat().st_mtime_ns

    def build(self, code: str, flags: Sequence[str]) -> bytes:
        with _scratch_folder() as directory, timed("C compiler"):
            source, library = Path(directory, "kernel.c"), Path(directory, "kernel.so")
            source.write_text(code, encoding="utf-8")
            command = [*self.command, *flags, "-o", str(library), str(source), "-lm"]
            try:
                done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            except OSError as error:
                raise ToolchainError(
                    f"the C compiler {self.command[0]} cannot be started: {error}. {_INSTALL}"
                ) from error
            if done.returncode or not library.exists():
                lacks_openmp = any(word in done.stderr for word in ("omp.h", "-lomp", "libomp", "-lgomp", "'-fopenmp'"))
                advice = (
                    "It has no OpenMP: install its runtime (for clang on Debian: apt install libomp-dev).\n"
                    * lacks_openmp
                )
                end = (
                    f"was killed by signal {-done.returncode}"
                    if done.returncode < 0
                    else f"failed with status {done.returncode}"
                )
                raise ToolchainError(f"the C compiler {end}.\n{advice}{shlex.join(command)}\n{done.stderr[-4000:]}")
            return library.read_bytes()

    def load(self, code: str, flags: Sequence[str]) -> ctypes.PyDLL:
        binary = cached_binary(code, flags, (self.identity(), cpu_description()), lambda: self.build(code, flags))
        # A file of its own, which no other process can truncate while it is mapped.
        with _scratch_folder() as directory:
            path = Path(directory, "kernel.so")
            path.write_bytes(binary)
            try:
                library = ctypes.PyDLL(str(path))
            except OSError as error:
                raise ToolchainError(
                    f"the compiled kernel cannot be loaded: {error}. TMPDIR must allow code to run."
                ) from error
        _stop_threads_before_fork(library)
        return library


def _stop_threads_before_fork(library: ctypes.PyDLL) -> None:
    """A child that inherits libgomp's idle pool waits for ever on threads that it does not have."""
    pause = getattr(library, "omp_pause_resource_all", None)
    if pause and (address := ctypes.cast(pause, ctypes.c_void_p).value) and address not in _paused_runtimes:
        _paused_runtimes.add(address)
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
