"""The disk cache. It is disposable: when it cannot be used, the work is done again."""

from __future__ import annotations

import functools
import hashlib
import pickle
import sqlite3
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from pytools.persistent_dict import NoSuchEntryError, PersistentDict

from kernelgen import config

T = TypeVar("T")


@functools.cache
def _release() -> str:
    """The version and the sources, since a checkout changes while its version does not."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"{config.VERSION}-{digest.hexdigest()[:12]}"


def _open(directory: Path) -> PersistentDict[Any, Any]:
    # Private, because entries are unpickled and loaded as code. A connection is opened per
    # use, because SQLite's must not cross a fork.
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return PersistentDict(f"kernelgen-{config.VERSION}", container_dir=str(directory), safe_sync=False)


def cached(key: tuple[object, ...], compute: Callable[[], T]) -> T:
    """The stored value for `key`, else the result of `compute`, which is then stored."""
    directory = config.cache_directory()
    if directory is None:
        return compute()
    key = (_release(), *key)
    failures = (OSError, sqlite3.Error, pickle.UnpicklingError)
    try:
        return cast(T, _open(directory).fetch(key))
    except (NoSuchEntryError, *failures):
        # A cache that cannot be read is reported below, when it cannot be written either.
        pass
    value = compute()
    try:
        _open(directory).store(key, value)
    except failures as error:
        warnings.warn(f"kernelgen cannot use its cache in {directory}: {error}", stacklevel=2)
    return value
