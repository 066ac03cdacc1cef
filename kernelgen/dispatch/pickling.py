"""Jitted functions in other processes. What travels is the function and its source, never compiled code."""

from __future__ import annotations

import functools
import linecache
import pickle
import sys
import types
import zlib
from typing import Any

import cloudpickle

from kernelgen.frontend.python.markers import Jitted
from kernelgen.frontend.python.source import codes_in, lines_of


def _is_importable(function: Jitted) -> bool:
    module, name = function.py_func.__module__, function.py_func.__qualname__
    is_found = getattr(sys.modules.get(module), name, None) is function
    return is_found and module != "__main__" and module not in cloudpickle.list_registry_pickle_by_value()


def _add_callees(function: types.FunctionType, sources: dict[types.FunctionType, tuple[str, ...]]) -> None:
    """The plain functions of its own script or notebook that it may call. The other side may not have their text."""
    names = {name for code in (function.__code__, *codes_in(function.__code__)) for name in code.co_names}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    for value in (*map(function.__globals__.get, sorted(names)), *cells, *(function.__defaults__ or ())):
        if isinstance(value, types.FunctionType) and value not in sources and value.__module__ == function.__module__:
            sources[value] = lines_of(value)
            _add_callees(value, sources)


@functools.lru_cache(maxsize=64)
def _rebuilt(content: bytes) -> Jitted:
    """A worker that gets the same function with each task compiles it once."""
    kind, arguments, sources = pickle.loads(content)
    for function, filename, lines in sources:
        if lines_of(function) != lines:
            name = f"{filename} (as pickled, {zlib.crc32(repr(lines).encode()):08x})"
            # Without a time, linecache keeps an entry whatever the disk says.
            linecache.cache[name] = (sum(map(len, lines)), None, list(lines), name)
            function.__code__ = function.__code__.replace(co_filename=name)
    rebuilt: Jitted = kind(*arguments)
    return rebuilt


def reduced(function: Jitted, arguments: tuple[Any, ...]) -> str | tuple[Any, ...]:
    """`arguments` make the function again."""
    if _is_importable(function):
        return str(function.py_func.__qualname__)
    sources = {function.py_func: function._lines}
    _add_callees(function.py_func, sources)
    named = [(each, each.__code__.co_filename, lines) for each, lines in sources.items()]
    return _rebuilt, (cloudpickle.dumps((type(function), arguments, named)),)
