"""The match language, which picks instructions: `id:load* and not reads:a`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from kernelgen.errors import KernelgenError, Place, nearest, unknown
from kernelgen.ir.expr import RuleUse, Values
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.user_tags import match_key, text_tags
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import MAX_NESTING

_FIELDS: dict[str, Callable[[Instruction], Iterable[str]]] = {
    "id": lambda instruction: (instruction.id, instruction.part_of) if instruction.part_of else (instruction.id,),
    "tag": lambda instruction: text_tags(instruction.tags),
    "object": lambda instruction: list(map(match_key, instruction.tags - text_tags(instruction.tags))),
    "iname": lambda instruction: instruction.all_loops,
    "reads": lambda instruction: instruction.reads,
    "writes": lambda instruction: instruction.targets,
}
_SEPARATOR = re.compile(r"[<>]")


class Match(str):
    """A match that can be combined with `&`, `|` and `~`. It is a string that holds the match's text."""

    def __and__(self, other: str) -> Match:
        return Match(f"({self}) and ({other})")

    def __or__(self, other: str) -> Match:
        return Match(f"({self}) or ({other})")

    def __invert__(self) -> Match:
        return Match(f"not ({self})")


class _Selector:
    """A recursive-descent parser that evaluates a match to the set of ids that it selects."""

    def __init__(self, instructions: Iterable[Instruction], kernel_name: str, text: str) -> None:
        self.instructions = {instruction.id: instruction for instruction in instructions}
        self.kernel_name = kernel_name
        self.text = text
        # (text, column), in reverse order, so that the next token is the last.
        self.tokens = [(m[0], m.start()) for m in re.finditer(r"[()]|[^\s()]+", text)][::-1]
        self.hints: list[str] = []
        if sum(word in ("(", "not") for word, _ in self.tokens) > MAX_NESTING:
            raise KernelgenError(f"a match may have at most {MAX_NESTING} brackets and negations")

    def fail(self, message: str) -> KernelgenError:
        column = self.tokens[-1][1] if self.tokens else len(self.text)
        return KernelgenError(message, Place("match", 1, self.text, column))

    def take(self, word: str) -> bool:
        """Consume the next token if it is `word`, and return whether it was."""
        if not self.tokens or self.tokens[-1][0] != word:
            return False
        self.tokens.pop()
        return True

    def disjunction(self) -> set[str]:
        selected = self.conjunction()
        while self.take("or"):
            selected |= self.conjunction()
        return selected

    def conjunction(self) -> set[str]:
        selected = self.primary()
        while self.take("and"):
            selected &= self.primary()
        return selected

    def primary(self) -> set[str]:
        if self.take("not"):
            return set(self.instructions) - self.primary()
        if self.take("("):
            selected = self.disjunction()
            if not self.take(")"):
                raise self.fail("expected ')'")
            return selected
        return self.field_test()

    def field_test(self) -> set[str]:
        """Evaluate one `field:pattern`."""
        field, colon, pattern = (self.tokens[-1][0] if self.tokens else "").partition(":")
        if not colon:
            raise self.fail("expected a match such as id:NAME, tag:NAME, iname:NAME, reads:NAME or writes:NAME")
        if field not in (*_FIELDS, "in_kernel"):
            raise self.fail(unknown("kind of match", field, _FIELDS))
        self.tokens.pop()
        if field == "in_kernel":
            return set(self.instructions if fnmatchcase(self.kernel_name, pattern) else ())
        values = {key: _FIELDS[field](instruction) for key, instruction in self.instructions.items()}
        selected = {key for key, names in values.items() if any(fnmatchcase(n, pattern) for n in names)}
        if not selected and (guess := nearest(pattern, {n for names in values.values() for n in names})):
            self.hints.append(f" Did you mean '{field}:{guess}'?")
        return selected


def matching(
    instructions: Iterable[Instruction], kernel_name: str, match: object, hints: list[str] | None = None
) -> set[str]:
    """Return the ids of the instructions that match, which may be none. Add guesses at typos to `hints`."""
    if match is None or match == "":
        return {instruction.id for instruction in instructions}
    if not isinstance(match, str):
        raise KernelgenError(f"a match is text such as 'id:NAME', not {match!r}")
    selector = _Selector(instructions, kernel_name, match)
    selected = selector.disjunction()
    if selector.tokens:
        raise selector.fail("expected 'and' or 'or'")
    if hints is not None:
        hints.extend(selector.hints)
    return selected


def _stack_levels(within: str | None) -> tuple[Sequence[str | None], bool]:
    """Split a stack match such as `id:a > rule$` into its levels, from the instruction inwards.

    Also return whether it ends in `$`, which forbids uses of rules below the last level.
    """
    if not isinstance(within, str):
        return [within], False
    levels = [level.strip() for level in _SEPARATOR.split(within.strip().removesuffix("$"))]
    if "<" in within:
        if ">" in within:
            raise KernelgenError(f"the match {within!r} has both '<' and '>'")
        # `rule < caller` need not name the levels further out.
        levels = ["...", *reversed(levels)]
    return levels, within.strip().endswith("$")


def select(kernel: KernelIR, within: str | None) -> set[str]:
    """Return the ids of the instructions that match, and raise if there are none."""
    levels, _ = _stack_levels(within)
    if len(levels) > 1:
        raise KernelgenError(f"{within!r} picks uses of rules, but this transform works on whole instructions")
    hints: list[str] = []
    selected = matching(kernel.instructions, kernel.name, None if levels == ["..."] else levels[0], hints)
    if not selected:
        raise KernelgenError(f"within={within!r} matches nothing in kernel {kernel.name!r}.{''.join(hints)}")
    return selected


StackMatch = Callable[[Instruction, Sequence[RuleUse]], bool]


def stack_match(kernel: KernelIR, within: str | None) -> StackMatch:
    """Return a test of whether a place matches, given its instruction and the uses of rules that enclose it."""
    levels, is_anchored = _stack_levels(within)
    if len(levels) == 1 and not is_anchored:
        ids = select(kernel, within)
        return lambda instruction, _: instruction.id in ids

    def fits(levels: Sequence[str | None], stack: Sequence[Instruction]) -> bool:
        if not levels:
            return not (is_anchored and stack)
        level, inner_levels = levels[0], levels[1:]
        assert level is not None
        if level == "...":
            return any(fits(inner_levels, stack[skipped:]) for skipped in range(len(stack) + 1))
        # A bare name is a rule's or an instruction's.
        text = level if ":" in level else f"id:{level}"
        return bool(stack and matching(stack[:1], kernel.name, text)) and fits(inner_levels, stack[1:])

    def as_instruction(use: RuleUse) -> Instruction:
        return Instruction(use.name, Values(()), use.body, (), Region.everything(), tags=use.tags)

    return lambda instruction, uses: fits(levels, [instruction, *map(as_instruction, uses)])
