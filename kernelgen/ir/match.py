"""The match language, which picks instructions: `id:load* and not reads:a`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from kernelgen.config import MAX_NESTING
from kernelgen.errors import KernelgenError, Place, nearest, unknown
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import Kernel

_FIELDS: dict[str, Callable[[Instruction], Iterable[str]]] = {
    "id": lambda instruction: (instruction.id,),
    "tag": lambda instruction: instruction.tags,
    "iname": lambda instruction: instruction.all_loops,
    "reads": lambda instruction: instruction.reads,
    "writes": lambda instruction: (instruction.target,),
}


class _Selector:
    """Evaluates a match expression to a set of ids while it reads it."""

    def __init__(self, kernel: Kernel, text: str) -> None:
        self.kernel = kernel
        self.text = text
        self.tokens = [(m[0], m.start()) for m in re.finditer(r"[()]|[^\s()]+", text)][::-1]
        self.hints: list[str] = []
        if sum(word in ("(", "not") for word, _ in self.tokens) > MAX_NESTING:
            raise KernelgenError(f"a match may have at most {MAX_NESTING} brackets and negations")

    def fail(self, message: str) -> KernelgenError:
        column = self.tokens[-1][1] if self.tokens else len(self.text)
        return KernelgenError(message, Place("match", 1, self.text, column))

    def take(self, word: str) -> bool:
        return bool(self.tokens and self.tokens[-1][0] == word and self.tokens.pop())

    def either(self) -> set[str]:
        found = self.both()
        while self.take("or"):
            found |= self.both()
        return found

    def both(self) -> set[str]:
        found = self.single()
        while self.take("and"):
            found &= self.single()
        return found

    def single(self) -> set[str]:
        if self.take("not"):
            return set(self.kernel.id_to_insn) - self.single()
        if self.take("("):
            found = self.either()
            if not self.take(")"):
                raise self.fail("expected ')'")
            return found
        field, colon, pattern = (self.tokens[-1][0] if self.tokens else "").partition(":")
        if not colon:
            raise self.fail("expected a match such as id:NAME, tag:NAME, iname:NAME, reads:NAME or writes:NAME")
        if field not in _FIELDS:
            raise self.fail(unknown("kind of match", field, _FIELDS))
        self.tokens.pop()
        values = {instruction.id: _FIELDS[field](instruction) for instruction in self.kernel.instructions}
        found = {key for key, names in values.items() if any(fnmatchcase(n, pattern) for n in names)}
        if not found and (guess := nearest(pattern, {n for names in values.values() for n in names})):
            self.hints.append(f" Did you mean '{field}:{guess}'?")
        return found


def select(kernel: Kernel, within: str | None) -> set[str]:
    """The ids of the instructions that match. It is an error if none does."""
    if within is None or within == "":
        return set(kernel.id_to_insn)
    if not isinstance(within, str):
        raise KernelgenError(f"within= takes a match such as 'id:NAME', not {within!r}")
    selector = _Selector(kernel, within)
    found = selector.either()
    if selector.tokens:
        raise selector.fail("expected 'and' or 'or'")
    if not found:
        raise KernelgenError(f"within={within!r} matches nothing in kernel {kernel.name!r}.{''.join(selector.hints)}")
    return found
