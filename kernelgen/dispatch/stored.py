"""Versions in the disk cache, so that another process reaches its first result without running the front end.

What is stored is a version's fast path, under the fingerprint of the call that it was compiled for. The user's objects
are stored as positions in that fingerprint, and a library's by name, so that each is the other process's own.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import cloudpickle
import numpy as np

from kernelgen.dispatch.arguments import flattened
from kernelgen.dispatch.automatic import rounded
from kernelgen.dispatch.fingerprint import (
    Fingerprint,
    NoFingerprint,
    ReadLocation,
    is_librarys,
    library_name,
    library_object,
)
from kernelgen.dispatch.shortcuts import Shortcut
from kernelgen.dispatch.version import VersionOptions
from kernelgen.errors import ToolchainError
from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.watching import Watched
from kernelgen.runtime import host
from kernelgen.runtime.c_compiler import Compiler, can_use_threads
from kernelgen.runtime.executable import Entry
from kernelgen.support import cache, config

# The most versions for one fingerprint. They differ in their sizes, or in the items of their containers.
_MOST_VERSIONS = 16
# The modules whose instances are plain data, which may be stored by value. An array or a random generator may not.
_VALUE_MODULES = ("kernelgen", "pymbolic", "ast", "operator", "functools", "constantdict")
_PICKLING_MODULES = ("cloudpickle", "copyreg", "types", "dataclasses")
_VALUE_CLASSES = (
    *(np.number, np.bool_, np.dtype, np.finfo, np.iinfo, complex, range, slice, type(...), type(NotImplemented), type),
    *(types.FunctionType, types.CodeType, types.CellType, types.ModuleType, types.MethodType),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
)


class EntryRecipe(Protocol):
    """Compiled code as data, which any process can load."""

    def load(self) -> Entry: ...


@dataclass(frozen=True)
class Storable:
    """A version that has been compiled, as far as it is stored."""

    shortcut: Shortcut
    # The compiled entry that the shortcut is or calls, and how to load that again.
    entry: Entry
    recipe: EntryRecipe
    watched: Watched
    # The rounded sizes that it was scheduled for, by (input, axis). It is restored only for calls with those.
    sizes: Mapping[tuple[int, int | None], int]
    # Other objects for its owner to have back.
    extras: tuple[object, ...]


@dataclass(frozen=True)
class Restored:
    """A version from the disk cache."""

    shortcut: Shortcut
    watched: Watched
    extras: tuple[object, ...]
    # Makes arguments like those of the call that it was restored for, for `explain`. It keeps none of their arrays.
    example_arguments: Callable[[], object]


@dataclass(frozen=True)
class _Record:
    sizes: Mapping[tuple[int, int | None], int]
    reads: list[ReadLocation]
    lists_are_constant: bool
    # The pickle of the shortcut and the extras.
    content: bytes


def _from_library(module: str, name: str) -> object:
    importlib.import_module(module)
    return library_object(module, name)


def _load(recipe: EntryRecipe) -> Entry:
    return recipe.load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, fingerprint: Fingerprint, version: Storable) -> None:
        super().__init__(file)
        self._fingerprint, self._version = fingerprint, version

    def persistent_id(self, value: object) -> int | None:
        return self._fingerprint.position(value)

    def reducer_override(self, value: object) -> object:
        if value is self._version.entry:
            return _load, (self._version.recipe,)
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            # Entries test these by identity.
            return np.dtype, (value.char,)
        if not isinstance(value, (type, types.FunctionType)) and (name := library_name(value)):
            return _from_library, name
        if isinstance(value, (type, types.FunctionType, types.ModuleType)):
            # One of the user's that has no position, such as the class of a list's items, is not in the digest.
            module = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
            if not (is_librarys(module) or module.partition(".")[0] in (*_VALUE_MODULES, *_PICKLING_MODULES)):
                raise NoFingerprint(f"it holds {value.__name__}, which its fingerprint does not cover")
        if not (isinstance(value, _VALUE_CLASSES) or type(value).__module__.partition(".")[0] in _VALUE_MODULES):
            raise NoFingerprint(f"it holds an object of the class {type(value).__name__}")
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, fingerprint: Fingerprint) -> None:
        super().__init__(io.BytesIO(content))
        self._fingerprint = fingerprint

    def persistent_load(self, position: int) -> object:
        return self._fingerprint.objects[position]


def _structure(value: object) -> object:
    """Return a key that is equal for items of a container that have the same type in a host program."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim
    if isinstance(value, tuple):
        return type(value), *map(_structure, value)
    if isinstance(value, (list, set, dict)):
        return type(value), frozenset(map(_structure, value.items() if isinstance(value, dict) else value))
    return type(value) if isinstance(value, (int, float, complex, str, np.number)) else id(value)


def _outline(value: object) -> Callable[[], object]:
    """Return a function that makes a value with the same types, and arrays of the same shapes."""
    if isinstance(value, np.ndarray):
        return functools.partial(np.empty, value.shape, value.dtype, "F" if np.isfortran(value) else "C")
    if isinstance(value, tuple):
        cls, fields = type(value), list(map(_outline, value))
        return lambda: tuple.__new__(cls, [field() for field in fields])
    if isinstance(value, (list, set, dict)):
        distinct = {_structure(item): item for item in (value.items() if isinstance(value, dict) else value)}
        container, items = cast("Callable[[object], object]", type(value)), list(map(_outline, distinct.values()))
        return lambda: container([item() for item in items])
    return lambda: value


def _has_sizes(args: Sequence[object], sizes: Mapping[tuple[int, int | None], int]) -> bool:
    inputs = [cast("np.ndarray", leaf) for _, leaf in flattened("", tuple(args))]
    return all(
        rounded(int(inputs[position]) if axis is None else inputs[position].shape[axis]) == size
        for (position, axis), size in sizes.items()
        # The others are captured arrays, whose shapes are in the fingerprint.
        if position < len(inputs)
    )


class Slot:
    """The place in the disk cache for calls like one. `options` is all else that decides the function's code."""

    def __init__(self, function: Jitted, args: Sequence[object], options: object) -> None:
        self._args = args
        self._fingerprint = Fingerprint(function, args)
        machine = Compiler.find().identity(), host.cpu_description(), host.cpu(), can_use_threads()
        self._key = "versions", self._fingerprint.digest, options, sys.version, *machine

    @staticmethod
    def find(function: Jitted, args: Sequence[object], options: VersionOptions) -> Slot | None:
        """Return the slot for a call, or None if its versions cannot be stored."""
        if options.options.names_files or config.cache_directory() is None:
            return None
        try:
            with config.timed("fingerprint"):
                return Slot(function, args, options)
        except (NoFingerprint, ToolchainError) as reason:
            config.debug(f"the function is not stored, because {reason}")
            return None

    def _records(self) -> list[_Record]:
        return cast("list[_Record]", cache.recall(self._key) or [])

    def restore(self, known: Mapping[bytes, Restored]) -> dict[bytes, Restored]:
        """Load the versions that may take the call, except those that are `known`.

        Those that were scheduled for its sizes come first, and then the oldest.
        """
        restored, outline = {}, functools.cache(lambda: _outline(tuple(self._args)))
        for record in sorted(self._records(), key=lambda record: not record.sizes):
            content = self._fingerprint.digest.encode() + record.content
            if content not in known and _has_sizes(self._args, record.sizes):
                try:
                    with config.timed("restore"):
                        shortcut, extras = _Unpickler(record.content, self._fingerprint).load()
                except Exception as reason:
                    # Such as a library that has lost a name. If the fault is real, compiling meets it again.
                    config.debug(f"a stored version is not used, because {reason!r}")
                    continue
                watched = self._fingerprint.watch(record.reads, record.lists_are_constant)
                restored[content] = Restored(shortcut, watched, extras, outline())
        return restored

    def store(self, version: Storable) -> None:
        content = io.BytesIO()
        try:
            reads = self._fingerprint.locate(version.watched)
            _Pickler(content, self._fingerprint, version).dump((version.shortcut, version.extras))
        except (NoFingerprint, pickle.PicklingError, TypeError, RecursionError) as reason:
            config.debug(f"the function is not stored, because {reason}")
            return
        record = _Record(version.sizes, reads, version.watched.lists_are_constant, content.getvalue())
        records = self._records()
        if record not in records:
            cache.remember(self._key, [*records, record][-_MOST_VERSIONS:])
