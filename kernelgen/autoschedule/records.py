"""The files in which `autotune` stores its results: JSON, with the schedule as a list of transforms to replay.

Users keep these files, so their names and their contents are a stored format.
"""

from __future__ import annotations

import hashlib
import importlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgen.api.history import Step
from kernelgen.api.kernel import Kernel
from kernelgen.errors import KernelgenError
from kernelgen.support.config import tuning_directory
from kernelgen.support.files import write_atomically

FORMAT = 1
# As JSON holds them: each has the keys "transform", "arguments" and "keywords".
Steps = list[dict[str, Any]]


@dataclass(frozen=True)
class Record:
    """The best schedule of one search. `is_complete` is False if the search was interrupted.

    `steps` is None for a schedule that JSON cannot hold. It is then made again from `parameters`.
    """

    kernel: str
    target: str
    machine: str
    arguments: Mapping[str, str]
    parameters: Mapping[str, object]
    seconds: float
    is_complete: bool
    steps: Steps | None

    def parameters_in(self, space: Mapping[str, Sequence[object]]) -> dict[str, object]:
        """Return the parameters as the values of `space`, since JSON turns tuples into lists and objects into text."""
        return {
            name: next((value for value in space.get(name, ()) if _as_json(value) == _as_json(stored)), stored)
            for name, stored in self.parameters.items()
        }


def _as_json(value: object) -> str:
    return json.dumps(value, default=str)


def replayed(kernel: Kernel, steps: Steps) -> Kernel:
    """Apply stored steps to a kernel. Only public transforms may be named."""
    package = importlib.import_module("kernelgen")
    for step in steps:
        name = step["transform"]
        transform = getattr(package, name) if name in package.__all__ else None
        if transform is None or not getattr(transform, "is_step", False):
            raise KernelgenError(f"a tuning result names {name!r}, which is no transform")
        kernel = transform(kernel, *step["arguments"], **step["keywords"])
    return kernel


def reproduces(steps: Steps, kernel: Kernel, made: Kernel) -> bool:
    """Return whether the stored steps turn `kernel` into `made`. A user's schedule may do more than call transforms."""
    try:
        return replayed(kernel, json.loads(_as_json(steps))) == made
    except KernelgenError:
        return False


def steps_as_data(steps: tuple[Step, ...]) -> Steps | None:
    """Return steps in their stored form, or None if JSON cannot hold their arguments."""
    data = [{"transform": step.name, "arguments": list(step.args), "keywords": dict(step.kwargs)} for step in steps]
    try:
        json.dumps(data)
    except TypeError:
        return None
    return data


def path_for(kernel: Kernel, *facts: object) -> Path:
    """Return the file for a kernel and these facts. Its name depends on the kernel's text, and not on its IR."""
    written = [(i.id, i.loops, str(kernel.ir.shown(i))) for i in kernel.ir.instructions]
    digest = hashlib.sha256(_as_json([written, *facts]).encode()).hexdigest()[:16]
    stem = "".join(c for c in kernel.name if c.isalnum() or c == "_")[:60]
    return tuning_directory() / f"{stem}-{digest}.json"


def load(path: Path) -> Record | None:
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if (version := fields.pop("format")) != FORMAT:
            raise KernelgenError(f"{path} has format {version}, and this kernelgen reads format {FORMAT}")
        return Record(**fields)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise KernelgenError(
            f"{path} is no tuning result ({error}). Repair or delete it, or pass again=True."
        ) from error


def store(path: Path, record: Record) -> None:
    """Write a record atomically, so that an interruption leaves the earlier one."""
    text = json.dumps({"format": FORMAT, **vars(record)}, indent=2, ensure_ascii=False, default=str)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f"{text}\n".encode())
    except OSError as error:
        raise KernelgenError(f"autotune cannot write {path}: {error}. Set KERNELGEN_TUNING_DIR.") from error
