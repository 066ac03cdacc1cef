"""Running a user's Python file to find the kernels that it defines."""

from __future__ import annotations

import ast
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kernelgen.api.compilation import CompiledKernel
from kernelgen.api.kernel import Kernel
from kernelgen.dispatch.function import JitFunction
from kernelgen.errors import KernelgenError, unknown
from kernelgen.frontend.dsl.make_kernel import DEFAULT_NAME


class LocatedError(KernelgenError):
    """An error whose message starts with a file and a line, as a compiler's does."""

    def __init__(self, path: object, line: int | None, message: object) -> None:
        super().__init__(f"{path}{f':{line}' if line else ''}: error: {message}")


@dataclass(frozen=True)
class Definition:
    """A kernel or a jitted function, under a variable at the top level of a file."""

    variable: str
    value: Kernel | JitFunction
    path: Path
    line: int | None

    @property
    def name(self) -> str:
        return self.value.name if isinstance(self.value, Kernel) and self.value.name != DEFAULT_NAME else self.variable

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report the errors of a `with` block at this definition's line, or at the line of the user's that raised."""
        try:
            yield
        except LocatedError:
            raise
        except KernelgenError as error:
            raise LocatedError(self.path, self.line, f"in {self.variable!r}: {error}") from error
        except Exception as error:
            # A schedule is the user's own code.
            if located := _located_in_users_code(self.path, error):
                raise located from error
            raise


@dataclass(frozen=True)
class Module:
    path: Path
    variables: Mapping[str, object]
    definitions: Sequence[Definition]
    # The routines of a Fortran file that are no kernels, each with its error.
    refused: Mapping[str, LocatedError] = field(default_factory=dict)
    # For a Fortran file, the files that were read for it.
    inputs: Sequence[str] = ()

    def left_out(self) -> Iterator[str]:
        """Yield a note for each function that is not taken by default, though nothing marks it as private."""
        yield from (str(error).replace(": error: ", ": note: ", 1) for error in self.refused.values())
        for each in self.definitions:
            if _is_public(each, needs_signature=False) and not _is_public(each, needs_signature=True):
                yield f"{each.path}:{each.line}: note: {each.variable} is left out, since it has no signature"

    def select(self, names: Sequence[str], needs_signatures: bool = True) -> list[Definition]:
        """Return the definitions with these names or variables, or without names all public ones.

        A kernel that several variables hold is returned once.
        """
        known = {name: each for each in self.definitions for name in (each.name, each.variable)}
        known |= {each.variable: each for each in self.definitions}
        for name in names:
            if name in self.refused and name not in known:
                raise self.refused[name]
            if name not in known:
                raise LocatedError(self.path, None, unknown("kernel", name, known))
        if names:
            chosen = [known[name] for name in names]
        else:
            chosen = [each for each in self.definitions if _is_public(each, needs_signatures)]
        if not chosen and self.refused:
            raise LocatedError(
                self.path,
                None,
                "none of its routines is a kernel as a whole. For C, --fortran makes kernels of their loops.",
            )
        if not chosen:
            raise LocatedError(
                self.path, None, "it has no kernel and no jitted function with a signature at its top level"
            )
        distinct = {id(each.value): each for each in reversed(chosen)}
        return list(reversed(distinct.values()))


def _is_public(definition: Definition, needs_signature: bool) -> bool:
    """Return whether a definition is taken by default: it is not private, no callee, and has the signature it needs."""
    value = definition.value
    is_entry = (
        value.ir.is_entrypoint
        if isinstance(value, Kernel)
        else bool(value.declaration.signatures) or not needs_signature
    )
    return is_entry and not definition.variable.startswith("_")


def _located_in_users_code(path: Path, error: BaseException) -> LocatedError | None:
    """Return an error located at the deepest call in any file of the folder of `path`, if there is such a call."""
    if isinstance(error, SyntaxError) and error.filename:
        return LocatedError(error.filename, error.lineno, f"{type(error).__name__}: {error.msg}")
    message = str(error) if isinstance(error, KernelgenError) else f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_file() and file.resolve().parent == path.resolve().parent:
            return LocatedError(frame.filename, frame.lineno, message)
    return None


def _bindings(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield each name that is bound outside functions and classes, with its line, in the order of the source."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.ClassDef)):
            yield child.name, child.lineno
        elif isinstance(child, ast.alias):
            yield child.asname or child.name, child.lineno
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, child.lineno
        else:
            yield from _bindings(child)


@contextmanager
def forgetting_imports(path: Path) -> Iterator[None]:
    """Forget the modules beside a file that a `with` block imports, so that the next `load` runs them again."""
    folder, before = path.resolve().parent, set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            file, top = getattr(sys.modules[name], "__file__", None), folder / name.partition(".")[0]
            is_beside = file and (Path(file) == top.with_suffix(".py") or top in Path(file).parents)
            if is_beside and top.name != "kernelgen":
                del sys.modules[name]


def load(path: Path) -> Module:
    """Run a file as a module, without its `if __name__ == "__main__":` part. It can import the files beside it."""
    sys.path.insert(0, str(path.resolve().parent))
    try:
        lines = dict(_bindings(ast.parse(path.read_bytes(), str(path))))
        variables = runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        raise _located_in_users_code(path, error) or LocatedError(
            path, None, getattr(error, "strerror", None) or error
        ) from error
    values = {name: value.kernel if isinstance(value, CompiledKernel) else value for name, value in variables.items()}
    kernels = ((name, value) for name, value in values.items() if isinstance(value, (Kernel, JitFunction)))
    return Module(path, variables, [Definition(name, value, path, lines.get(name)) for name, value in kernels])
