"""What a routine's OpenMP and OpenACC directives say about who runs its statements.

A kernel computes what the statements do on one thread. Directives matter only where other threads run the same code,
and where they allow a sum to be regrouped.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgen.frontend.fortran.nodes import words_in
from kernelgen.frontend.fortran.scopes import Scope
from kernelgen.frontend.fortran.source import Directive
from kernelgen.frontend.fortran.syntax import Loop, OutsideSubset, Statement, statements_in

# The words of a directive's name. In Fortran, the blanks between them are optional.
_NAME_WORD = re.compile(
    r"\s*(end|parallel|target|teams|distribute|do|loop|simd|taskloop|workshare|sections|kernels|serial|data|atomic"
    r"|enter|exit|update|declare)"
)
_STARTS_THREADS = {"parallel", "target", "teams", "kernels", "serial"}
_ON_A_LOOP = {"do", "loop", "simd", "distribute", "taskloop"}
# Directives that mean the same whoever runs them, or that only move data.
_PASSIVE = {"declare", "threadprivate", "data", "update"}
_REDUCTION = re.compile(r"\breduction\s*\([^:()]*:((?:[^()]|\([^()]*\))*)\)")
_PRIVATE = re.compile(r"\b(?:first)?private\s*\(([^()]*)\)")
_DEFAULT = re.compile(r"\bdefault\s*\(\s*(\w+)")


def _name(directive: Directive) -> list[str]:
    words, position = [], 0
    while found := _NAME_WORD.match(directive.text, position):
        words.append(found[1])
        position = found.end()
    return words or re.findall(r"\w+", directive.text)[:1]


@dataclass(frozen=True)
class Extent:
    """The rows from a directive to the end of what it governs, with any `end` directive."""

    directive: Directive
    end: int
    # The loop that it stands in front of, if it is a directive for one.
    loop: Statement | None = None

    @property
    def start(self) -> int:
        return self.directive.start

    @cached_property
    def name(self) -> list[str]:
        return _name(self.directive)

    @property
    def starts_threads(self) -> bool:
        return not _STARTS_THREADS.isdisjoint(self.name) and _PASSIVE.isdisjoint(self.name)

    @property
    def default_sharing(self) -> str:
        """What its `default` clause says."""
        return found[1] if (found := _DEFAULT.search(self.directive.text)) else "shared"

    def discards(self, name: str) -> bool:
        """Return whether it gives each thread a copy of a variable, and leaves the original as it was."""
        text = self.directive.text
        if name not in words_in(text):
            return self.default_sharing.endswith("private")
        is_copied_back = any(name in words_in(names) for names in re.findall(r"lastprivate\s*\(([^()]*)", text))
        return not is_copied_back and any(name in words_in(names) for names in _PRIVATE.findall(text))

    def covers(self, row: int) -> bool:
        return self.start <= row <= self.end


class Directives:
    """The directives of one routine."""

    def __init__(self, routine: Scope) -> None:
        assert routine.line and routine.end
        contained = routine.children[0].line if routine.children else None
        rows = range(routine.line.start, (contained or routine.end).start)
        self.all = [each for each in routine.source.directives if each.start in rows]
        self.statements = list(statements_in(routine.body))
        self.extents = self._extents([each for each in self.all if each.family in ("omp", "acc")])

    def _following(self, row: int) -> Statement | None:
        return next((each for each in self.statements if each.line.start > row), None)

    def _extents(self, directives: Sequence[Directive]) -> list[Extent]:
        extents: list[Extent] = []
        # The positions of those that an `end` directive may still close.
        unclosed: list[int] = []
        for directive in directives:
            name, following = _name(directive), self._following(directive.end)
            if name[:1] == ["end"]:
                fitting = [k for k in unclosed if extents[k].name[: len(name) - 1] == name[1:] != []]
                exact = [k for k in fitting if extents[k].name == name[1:]]
                for k in (exact or fitting)[-1:]:
                    extents[k] = Extent(extents[k].directive, directive.end, extents[k].loop)
                    unclosed = unclosed[: unclosed.index(k)]
                continue
            unclosed.append(len(extents))
            if following and isinstance(following, Loop) and not _ON_A_LOOP.isdisjoint(name):
                extents.append(Extent(directive, following.end.end, following))
            else:
                extents.append(
                    Extent(directive, following.end.end if following and "atomic" in name else directive.end)
                )
        return extents

    @cached_property
    def is_orphaned(self) -> bool:
        """Whether it has an OpenMP directive that binds to its caller's team, so that all threads may be calling it."""
        for extent in self.extents:
            is_private = extent.starts_threads or extent.name == ["simd"] or not _PASSIVE.isdisjoint(extent.name)
            if extent.directive.family == "omp" and not is_private and not self.teams_around(extent.start):
                return True
        return any(word.startswith("omp_get_thread") for word in self._words_outside_teams())

    def _words_outside_teams(self) -> set[str]:
        lines = (each.line for each in self.statements)
        texts = (*((each.text, each.start) for each in lines), *((each.text, each.start) for each in self.all))
        return {word for text, row in texts if not self.teams_around(row) for word in words_in(text)}

    def teams_around(self, row: int) -> list[Extent]:
        """Return the constructs around a row that start threads, the outermost first."""
        return [each for each in self.extents if each.starts_threads and each.covers(row)]

    def outermost_in(self, construct: Extent) -> list[Statement]:
        """Return the statements that a construct governs, without those inside them."""
        inside = [each for each in self.statements if construct.covers(each.line.start)]
        nested = {each for parent in inside for body in parent.bodies for each in body}
        return [each for each in inside if each not in nested]

    def on_loop(self, statement: Statement) -> list[Extent]:
        return [each for each in self.extents if each.loop is statement]

    def reduced_in(self, statement: Statement) -> set[str]:
        """Return the variables that a `reduction` clause names, in a directive around a statement."""
        texts = (each.directive.text for each in self.extents if each.covers(statement.line.start))
        return {name for text in texts for names in _REDUCTION.findall(text) for name in words_in(names)}

    def is_atomic(self, statement: Statement) -> bool:
        return any("atomic" in each.name and each.covers(statement.line.start) for each in self.extents)

    def conditional_lines(self) -> list[Directive]:
        """Return the statements behind `!$`, which only a build with OpenMP has."""
        return [each for each in self.all if not each.family]

    def tags_of(self, statement: Statement) -> frozenset[str]:
        """Return the tags that loopy's comments `!$loopy begin tagged: NAME` give a statement."""
        tags: set[str] = set()
        for directive in (each for each in self.all if each.family == "loopy" and each.start < statement.line.start):
            if found := re.match(r"(begin|end) tagged:\s*(\S+)", directive.text):
                tags = tags | {found[2]} if found[1] == "begin" else tags - {found[2]}
        return frozenset(tags)


def refuse_conditional_lines(lines: Sequence[Directive]) -> None:
    """Raise if there are any such lines. A kernel cannot know whether the program is built with OpenMP."""
    if lines:
        raise OutsideSubset("it has a line that only OpenMP compiles", lines[0].place)


def is_threadprivate(name: str, scope: Scope, is_in_common: bool) -> bool:
    """Return whether a directive in a scope's file may give each thread its own copy of a variable."""
    lists = (each.text for each in scope.source.directives if each.text.startswith("threadprivate"))
    return any(name in words_in(text) or (is_in_common and "/" in text) for text in lists)
