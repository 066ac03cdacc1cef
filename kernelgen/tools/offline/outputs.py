"""Writing the emitted files to their folder: all of them, or none."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelgen.errors import KernelgenError
from kernelgen.tools.offline.layout import MARK
from kernelgen.tools.offline.loading import LocatedError


def stale(folder: Path, files: Mapping[str, str]) -> list[Path]:
    """Return the paths that are missing, or whose contents differ from `files`."""
    paths = {folder / name: text.encode(errors="surrogateescape") for name, text in files.items()}
    return [path for path, content in paths.items() if not path.is_file() or path.read_bytes() != content]


def _replace_all(drafts: Path, folder: Path, names: list[str]) -> None:
    """Move the drafts into the folder. After any failure, restore the old files from their `.old` copies."""
    replaced = []
    try:
        for name in names:
            replaced.append(name)
            os.replace(drafts / name, folder / name)
    except BaseException:
        for name in replaced:
            if (backup := drafts / f"{name}.old").exists():
                os.replace(backup, folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        raise


def write(folder: Path, files: Mapping[str, str]) -> None:
    """Write the files, or raise and change none. A file that kernelgen did not generate is never replaced."""
    try:
        existing = [folder / name for name in files if (folder / name).exists()]
        for path in existing:
            if (content := path.read_bytes()) and MARK.encode() not in content.partition(b"\n")[0]:
                raise LocatedError(path, 1, "kernelgen did not make this file, and will not replace it")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kernelgen-", dir=folder) as drafts:
            for name, text in files.items():
                Path(drafts, name).write_bytes(text.encode(errors="surrogateescape"))
            for path in existing:
                shutil.copy2(path, Path(drafts, f"{path.name}.old"))
            _replace_all(Path(drafts), folder, list(files))
    except OSError as error:
        raise KernelgenError(f"{folder}: error: cannot write there: {error}") from error


def write_make_rule(path: Path, target: Path, inputs: Iterable[object]) -> None:
    """Write the rule that a target depends on some files, as make and ninja read it."""

    def escaped(name: object) -> str:
        return re.sub(r"([ #])", r"\\\1", os.path.abspath(str(name))).replace("$", "$$")

    try:
        path.write_text(f"{escaped(target)}: {' '.join(map(escaped, inputs))}\n")
    except OSError as error:
        raise KernelgenError(f"{path}: error: cannot write there: {error.strerror}") from error
