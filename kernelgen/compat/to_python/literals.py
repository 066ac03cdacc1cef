"""Python source for the values in a kernel's declarations and in the arguments of its transforms."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass

import islpy as isl
import numpy as np

from kernelgen.errors import KernelgenError
from kernelgen.ir.data import AddressSpace, auto
from kernelgen.ir.numtype import NumpyType
from kernelgen.ir.tags import Tag
from kernelgen.ir.targets import TargetBase


class Literals:
    """Spells values, and collects the `imports` that the spellings need."""

    def __init__(self) -> None:
        self.imports = {"import kernelgen as lp", "import numpy as np"}

    def call(self, function: str, args: Iterable[object], keywords: Mapping[str, object], first: str = "") -> str:
        """Return a call. `first` is the source of an argument in front of the others."""
        items = [first, *map(self.of, args), *(f"{name}={self.of(value)}" for name, value in keywords.items())]
        return f"{function}({', '.join(filter(None, items))})"

    def of(self, value: object) -> str:
        match value:
            case AddressSpace():
                return f"lp.AddressSpace.{value.name}"
            case enum.Enum():
                return f"{self._class(type(value))}.{value.name}"
            case np.generic():
                return f"np.{value.dtype.name}({self.of(value.item())})"
            case complex():
                # Its repr loses the signs of zeros: `-1j` has the real part -0.0.
                return f"complex({self.of(value.real)}, {self.of(value.imag)})"
            case float() if not math.isfinite(value):
                return f"float({str(value)!r})"
            case None | int() | float() | bytes() | str():
                return repr(value)
            case Tag():
                return repr(str(value))
            case tuple():
                return f"({', '.join(map(self.of, value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(map(self.of, value))}]"
            case set() | frozenset():
                return f"frozenset([{', '.join(sorted(map(self.of, value)))}])"
            case Mapping():
                return f"{{{', '.join(f'{self.of(key)}: {self.of(item)}' for key, item in value.items())}}}"
            case np.dtype() | NumpyType():
                return self._dtype(np.dtype(value))
            case np.ndarray():
                return f"np.array({self.of(value.ravel().tolist())}, {self.of(value.dtype)}).reshape({value.shape})"
            case TargetBase():
                return f"lp.{value!r}"
            case isl.Set() | isl.BasicSet() | isl.Map() | isl.BasicMap():
                self.imports.add("import islpy as isl")
                return f"isl.{type(value).__name__}({str(value)!r})"
            case type():
                return self._class(value)
        if is_dataclass(value):
            attributes = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
            return self.call(self._class(type(value)), (), attributes)
        raise KernelgenError(f"{value!r:.60} has no spelling in Python")

    def _dtype(self, dtype: np.dtype) -> str:
        if not (dtype.names and dtype.fields):
            return f"np.{dtype.name}"
        entries = [dtype.fields[name] for name in dtype.names]
        layout = {
            "names": list(dtype.names),
            "formats": [entry[0] for entry in entries],
            "offsets": [entry[1] for entry in entries],
            "titles": [(*entry, None)[2] for entry in entries],
            "itemsize": dtype.itemsize,
        }
        return self.call("np.dtype", [layout], {})

    def _class(self, kind: type) -> str:
        if kind is auto:
            return "lp.auto"
        if issubclass(kind, np.generic):
            return f"np.{kind.__name__}"
        if "<locals>" in kind.__qualname__:
            raise KernelgenError(f"the class {kind.__name__} is defined in a function, so no script can import it")
        if kind.__module__ == "builtins":
            return kind.__name__
        self.imports.add(f"import {kind.__module__}")
        return f"{kind.__module__}.{kind.__qualname__}"
