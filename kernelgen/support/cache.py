"""The disk cache. It is disposable: when it cannot be used, the work is done again.

Each entry is a file that starts with its own digest, and appears whole or not at all. Unlike a database, that works
on a cluster's file system, and one damaged entry costs only itself.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from kernelgen.support import config
from kernelgen.support.files import write_atomically
from kernelgen.support.forks import no_fork

T = TypeVar("T")
_DIGEST_BYTES = 32
# Entries are spread over this many folders, each with its share of the limit, so that a store lists only a few.
_SHARDS = 16
# An #include of a file that may be the user's: any but <relative/path>.
_USER_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*(?:[^< \t]|</)", re.MULTILINE)
# The starts of the compiler flags that bring in files.
_FILE_FLAGS = ("-I", "-i", "-L", "-l", "@", "--include", "--pre-include")

# The lock files that this process has open, with their entries.
_open_locks: dict[BinaryIO, Path] = {}
# The entries that the parent had locked when it forked this process. A child does not wait for those, since the
# parent's thread that computes one may be waiting for the child.
_locked_at_fork: set[Path] = set()


@functools.cache
def _code_version() -> str:
    """Return a digest of kernelgen's sources and of the libraries' versions, as a part of each key.

    The version number would not do, since a checkout changes while that stays the same.
    """
    # `metadata` imports modules at its first use, and a child would wait for ever on such an import.
    with no_fork:
        versions = [metadata.version(name) for name in ("islpy", "numpy", "pymbolic")]
    # Entries in C know the size of an object's header, which is larger in free-threaded Python.
    digest = hashlib.sha256(repr([*versions, object.__basicsize__]).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{config.VERSION}-{digest.hexdigest()}"


def private_folder(directory: Path) -> Path:
    """Create and return this user's folder. It must be private, since entries are unpickled and loaded as code."""
    folder = directory / f"user-{os.getuid()}"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"others than this user can reach {folder}")
    return folder


def _fetch(path: Path) -> tuple[object] | None:
    """Return an entry's value in a tuple, and mark it as used. Return None if it is missing or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            with suppress(OSError):
                os.utime(path)
            return (pickle.loads(content[_DIGEST_BYTES:]),)
    return None


def _store(path: Path, value: object, limit: int) -> None:
    """Write an entry atomically, and then trim its shard to `limit` bytes."""
    content = pickle.dumps(value)
    write_atomically(path, hashlib.sha256(content).digest() + content)
    _trim(path.parent, limit)


def _trim(shard: Path, limit: int) -> None:
    """Delete a shard's least recently used entries until at most `limit` bytes are left."""
    files = []
    for path in shard.iterdir():
        with suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        # The empty files are locks.
        if total > limit and size:
            path.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock an entry, so that others wait while it is computed. The system frees the lock of a killed process."""
    if path in _locked_at_fork:
        yield
        return
    with no_fork:
        lock = path.with_suffix(".lock").open("ab", buffering=0)
        _open_locks[lock] = path
    try:
        # A file system without locks costs only work that is done twice.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            if path.exists():
                os.unlink(lock.name)
        with no_fork:
            _open_locks.pop(lock, None)
            lock.close()


def _drop_parents_locks() -> None:
    """Close a child's copies of the lock files, which would keep them locked for as long as it lives."""
    _locked_at_fork.update(_open_locks.values())
    while _open_locks:
        _open_locks.popitem()[0].close()


os.register_at_fork(after_in_child=_drop_parents_locks)


def _path(directory: Path, key: tuple[object, ...]) -> Path:
    name = hashlib.sha256(repr((_code_version(), *key)).encode()).hexdigest()
    return private_folder(directory) / name[0] / name[1:]


def recall(key: tuple[object, ...]) -> object:
    """Return the value that `remember` has stored for `key`, or None."""
    with suppress(OSError):
        if (directory := config.cache_directory()) and (entry := _fetch(_path(directory, key))):
            return entry[0]
    return None


def remember(key: tuple[object, ...], value: object) -> None:
    """Store a value in place of any other for `key`. A failure is silent, since `cached` has reported it."""
    with suppress(OSError):
        if directory := config.cache_directory():
            path = _path(directory, key)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _store(path, value, config.cache_limit() // _SHARDS)


def cached(key: tuple[object, ...], compute: Callable[[], T]) -> T:
    """Return the value stored for `key`, or else call `compute` and store its result. Keys are compared by repr."""
    directory, limit = config.cache_directory(), config.cache_limit()
    if directory is None:
        return compute()
    with ExitStack() as stack:
        try:
            path = _path(directory, key)
            if entry := _fetch(path):
                return cast(T, entry[0])
            path.parent.mkdir(mode=0o700, exist_ok=True)
            stack.enter_context(_locked(path))
        except OSError as error:
            _warn(directory, error)
            return compute()
        # Another process may have stored it while this one waited for the lock.
        if entry := _fetch(path):
            return cast(T, entry[0])
        value = compute()
        try:
            _store(path, value, limit // _SHARDS)
        except OSError as error:
            _warn(directory, error)
        return value


def reads_users_files(code: str, flags: Sequence[str]) -> bool:
    """Return whether a build may include the user's own headers, or link the user's libraries."""
    return bool(_USER_INCLUDE.search(code)) or any(
        flag.startswith(_FILE_FLAGS) or os.path.isfile(flag) for flag in flags
    )


def cached_binary(code: str, flags: Sequence[str], toolchain: tuple[object, ...], build: Callable[[], bytes]) -> bytes:
    """Return the result of `build`, cached unless it reads the user's headers or libraries, which may change."""
    if reads_users_files(code, flags):
        return build()
    return cached(("binary", code, tuple(flags), *toolchain), build)


def _warn(directory: Path, error: OSError) -> None:
    warnings.warn(f"kernelgen cannot use its cache in {directory}: {error.strerror or error}", stacklevel=2)
