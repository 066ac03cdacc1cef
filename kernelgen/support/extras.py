"""Importing the optional libraries."""

from __future__ import annotations

import importlib
from types import ModuleType

from kernelgen.errors import ToolchainError


def library(name: str, extra: str = "pictures") -> ModuleType:
    """Import an optional library, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ToolchainError(f"this needs {name}. In kernelgen's folder, run: pip install '.[{extra}]'") from error
