"""Loading compiled code into the process, and unloading it when nothing can call it any more."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from kernelgen.errors import ToolchainError
from kernelgen.runtime.executable import Entry

_OMP_PAUSE_SOFT = 1


class Library:
    """A loaded shared library. It stays loaded while this object or an entry made from it lives."""

    def __init__(self, binary: bytes | Path, may_unload: bool, is_global: bool = False) -> None:
        with nullcontext(str(binary)) if isinstance(binary, Path) else _private_copy(binary) as path:
            try:
                self._library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL if is_global else ctypes.DEFAULT_MODE)
            except OSError as error:
                raise ToolchainError(f"the compiled kernel cannot be loaded: {error}") from error
        # Each entry holds this token, whose finalizer unloads the library. It is an array since the garbage collector
        # does not track those: the finalizer of a tracked object can run while a `__del__` may still call an entry.
        self._keep_loaded = np.empty(0)
        if not _register_openmp_runtime(self._library) and may_unload:
            weakref.finalize(self._keep_loaded, _ctypes.dlclose, self._library._handle).atexit = False

    def function(self, name: str, result: type | None, *parameters: type) -> Callable[..., object]:
        """Return one of its C functions, with these ctypes. It is called with the GIL."""
        return ctypes.PYFUNCTYPE(result, *parameters)((name, self._library))

    def entry(self, factory: str, state: tuple[object, ...]) -> Entry:
        """Call the C function `factory`, which makes a Python function that keeps `state`."""
        function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)((factory, self._library))
        entry: Entry = function((*state, self._keep_loaded))
        return entry


@contextmanager
def _private_copy(binary: bytes) -> Iterator[str]:
    """Yield the path of a file that holds `binary`, which no other process can truncate while it is mapped.

    It gets no folder of its own: NFS keeps a mapped file under a hidden name, and its folder could not be removed.
    The name is new each time, since the loader takes a known name for a library that it has already.
    """
    path = None
    try:
        path = Path(tempfile.gettempdir(), f"kernelgen-{uuid.uuid4().hex}.so")
        is_in_memory = _forbids_code(path.parent)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.memfd_create("kernelgen") if is_in_memory else os.open(path, flags, 0o600), "wb") as file:
            file.write(binary)
            file.flush()
            if is_in_memory:
                path.symlink_to(f"/proc/self/fd/{file.fileno()}")
            yield str(path)
    except OSError as error:
        raise no_temporary_folder(error) from error
    finally:
        if path:
            with suppress(OSError):
                path.unlink()


def _forbids_code(folder: Path) -> bool:
    """Return whether Linux has mounted a folder with `noexec`."""
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def no_temporary_folder(error: OSError) -> ToolchainError:
    return ToolchainError(f"a compiled kernel needs a temporary folder: {error}. Make room, or set TMPDIR.")


# The addresses of `omp_get_max_threads` in the OpenMP runtimes that kernels have loaded.
_openmp_runtimes: set[int | None] = set()


def _register_openmp_runtime(library: ctypes.PyDLL) -> bool:
    """Note a library's OpenMP runtime, and return whether it is new. If so, the library must never be unloaded.

    The runtime's idle threads run its code for ever. They are stopped before each fork, since a child would wait for
    ever on a pool that it does not have.
    """
    if not hasattr(library, "omp_get_max_threads"):
        return False
    address = ctypes.cast(library.omp_get_max_threads, ctypes.c_void_p).value
    if address in _openmp_runtimes:
        return False
    _openmp_runtimes.add(address)
    if hasattr(library, "omp_pause_resource_all"):
        pause = library.omp_pause_resource_all
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
    return True
