"""Paths through the control-flow graph, and their merging where they reach one block.

Numbers that differ between paths are merged in variables. Paths on which a name stands for different arrays are not
merged: the code that follows is lowered once for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pymbolic.primitives as p

from kernelgen.frontend.python.graph import BasicBlock, Graph, SourceLoop, ValueWeb, spelling
from kernelgen.frontend.python.kinds import NumberKind
from kernelgen.frontend.python.lowering.conditions import any_of
from kernelgen.frontend.python.lowering.guards import Choice, Guard, common_prefix, condition_of, merge_siblings
from kernelgen.frontend.python.lowering.pending import LoopScope
from kernelgen.frontend.python.lowering.scopes import branch_scope
from kernelgen.frontend.python.lowering.values import Mixed, Number, Value, expect, map_parts, numbers_in, with_numbers
from kernelgen.frontend.python.lowering.writer import Writer
from kernelgen.ir.expr import Expr, mentioned, walk
from kernelgen.ir.linear import simplify
from kernelgen.ir.numtype import BOOL, NumType
from kernelgen.support.config import MAX_VERSIONS

TOO_MANY_VERSIONS = (
    f"the array variables here can stand for more than {MAX_VERSIONS} combinations of arrays, which is the limit. "
    "An array that changes its shape from one iteration to the next does that; use indices for it."
)
# A conditional expression of this many nodes is replaced by a variable.
_LONG_SELECTION = 30

# An assignment that is part of a parallel copy.
Copy = tuple[p.Variable, Number]


@dataclass
class Path:
    """One way into a block: the condition under which it is taken, and the values of the block's phis and live-ins."""

    guard: Guard
    env: dict[str, Value]


@dataclass
class BodyFrame:
    """The body of a loop, or of the function, while it is being lowered. Guards are relative to its `scope`."""

    loop: SourceLoop | None
    scope: LoopScope
    # The variables that are private to it, by their web, the number's position in the web's values, and its dtype.
    web_variables: dict[tuple[ValueWeb, int, np.dtype[np.generic]], p.Variable] = field(default_factory=dict)
    scopes: dict[Guard, LoopScope] = field(default_factory=dict)


def _structure(value: Value) -> Value:
    """Return what the values of a name must share for two paths to merge: all but the expressions of their numbers."""
    return map_parts(value, lambda part: Number(0, part.type) if isinstance(part, Number) else part)


def emit_parallel_copy(writer: Writer, copies: Sequence[Copy]) -> None:
    """Emit assignments so that each reads the values from before all of them. A cycle is broken by temporaries."""
    pending = [(target, value) for target, value in copies if target != value.expr]

    def is_read_by_others(target: p.Variable) -> bool:
        return target.name in mentioned(*(value.expr for other, value in pending if other != target))

    while pending:
        ready = next((k for k, (target, _) in enumerate(pending) if not is_read_by_others(target)), None)
        if ready is None:
            pending = [(target, writer.evaluate(value)) for target, value in pending]
        else:
            target, value = pending.pop(ready)
            writer.emit(target, writer.cast(value, value.type))


class Paths:
    """Gives paths their scopes, keeps the variables in which their numbers meet, and merges them."""

    def __init__(self, writer: Writer, graph: Graph) -> None:
        self.writer, self.graph = writer, graph
        # The function's body, and then the loops around the current point.
        self.frames = [BodyFrame(None, writer.scope)]
        self._web_of_variable: dict[Expr, ValueWeb] = {}

    def scope_of(self, guard: Guard) -> LoopScope:
        """Return the part of the current body's scope in which a guard holds."""
        frame = self.frames[-1]
        if not guard:
            return frame.scope
        if guard not in frame.scopes:
            frame.scopes[guard] = branch_scope(self.writer, self.scope_of(guard[:-1]), guard[-1].condition, frame.scope)
        return frame.scopes[guard]

    def web_variable(self, name: str, position: int, number_type: NumType) -> p.Variable:
        """Return the variable that all values in the web of `name` share for their number at `position`."""
        web = self.graph.webs[name]
        frame = next(frame for frame in reversed(self.frames) if not frame.loop or frame.loop in web.loops)
        key = web, position, number_type.dtype
        if key not in frame.web_variables:
            variable = self.writer.new_variable(web.name, number_type, is_mutable=True, loops=frame.scope.loops)
            frame.web_variables[key] = variable
            self._web_of_variable[variable] = web
        return frame.web_variables[key]

    def evaluate(self, name: str) -> None:
        """Evaluate a live value here, since it is used more than once or in another block."""
        env = self.writer.env
        value = env[name]
        if not isinstance(value, Mixed):
            self._evaluate_unmixed(name)
            return
        # The common part goes last, as a plain number, since the other parts may read the variable that it is put in.
        env[name] = value.parts[1:]
        self._evaluate_unmixed(name)
        others = expect(tuple, env[name])
        env[name] = value.common
        self._evaluate_unmixed(name)
        env[name] = value.with_parts((env[name], *others))

    def _evaluate_unmixed(self, name: str) -> None:
        """Evaluate a value. A number of a web goes straight into the web's variable, which saves a copy."""
        writer, web = self.writer, self.graph.webs.get(name)
        value, writer.site = writer.env[name], name

        def is_in_web_variable(part: Value) -> bool:
            return isinstance(part, Number) and web is not None and self._web_of_variable.get(part.expr) is web

        def evaluate_part(part: Value) -> Value:
            return part if is_in_web_variable(part) else writer.evaluate_all(part, spelling(name))

        if not (isinstance(value, Number) and web and NumberKind(value.type) in web.kinds):
            writer.env[name] = map_parts(value, evaluate_part)
        elif not (is_in_web_variable(value) or writer.is_stable(value.expr)):
            # The value may read the variable, and needs no protection from its own assignment.
            writer.env[name] = None
            variable = self.web_variable(name, 0, value.type)
            writer.write(variable, value)
            writer.env[name] = Number(variable, value.type)

    def evaluate_live_values(self) -> None:
        """Evaluate all values at the end of a block. Those of webs go last, since they overwrite variables."""
        for name in sorted(self.writer.env, key=lambda name: name in self.graph.webs):
            self.evaluate(name)

    def merge(self, block: BasicBlock, paths: Sequence[Path]) -> list[Path]:
        """Merge the paths into a block as far as they can be: one is left for each combination of arrays."""
        groups: list[tuple[dict[str, Value], list[Path]]] = []
        for path in paths:
            structure = {name: _structure(value) for name, value in path.env.items()}
            for other, members in groups:
                if other == structure:
                    members.append(path)
                    break
            else:
                groups.append((structure, [path]))
        return [self._merge_group(block, members) for _, members in groups]

    def _merge_group(self, block: BasicBlock, paths: Sequence[Path]) -> Path:
        """Merge paths whose values differ only in their numbers."""
        writer, phis = self.writer, {phi.result for phi in block.phis}
        env: dict[str, Value] = {}
        copies_by_path: list[list[Copy]] = [[] for _ in paths]
        for name, value in paths[0].env.items():
            merged = []
            for position, options in enumerate(zip(*(numbers_in(path.env[name]) for path in paths), strict=True)):
                if expression := self._merge_without_copies(paths, options):
                    merged.append(expression)
                    continue
                number_type = options[0].type
                if name in phis:
                    target = self.web_variable(name, position, number_type)
                else:
                    target = writer.new_variable(spelling(name), number_type, loops=self.frames[-1].scope.loops)
                merged.append(Number(target, number_type))
                for copies, option in zip(copies_by_path, options, strict=True):
                    copies.append((target, option))
            env[name] = with_numbers(value, merged)
        for path, copies in zip(paths, copies_by_path, strict=True):
            with writer.within(self.scope_of(path.guard)):
                emit_parallel_copy(writer, copies)
        return Path(self._merged_guard(paths), env)

    def _merge_without_copies(self, paths: Sequence[Path], options: Sequence[Number]) -> Number | None:
        """Return one expression for a number that has one of `options` on each path, if no variable is needed.

        That is so if they are all the same, or are integers that loops and sizes decide.
        """
        first = options[0]
        if len(set(options)) == 1 and (self.writer.is_stable(first.expr) or first.expr in self._web_of_variable):
            return first
        depth = len(common_prefix([path.guard for path in paths]))
        selection = options[-1].expr
        for path, option in zip(paths[-2::-1], options[-2::-1], strict=True):
            selection = p.If(condition_of(path.guard[depth:]), option.expr, selection)
        if (
            first.type.kind == "i"
            and len(list(walk(selection))) < _LONG_SELECTION
            and self.writer.sizes.is_affine(selection)
        ):
            return Number(simplify(selection), first.type)
        return None

    def _merged_guard(self, paths: Sequence[Path]) -> Guard:
        """Return the guard that holds if one of the paths was taken."""
        guards = merge_siblings([path.guard for path in paths])
        prefix = common_prefix(guards)
        if len(guards) == 1 or prefix in guards:
            return prefix
        condition = any_of(condition_of(guard[len(prefix) :]) for guard in guards)
        if not self.writer.sizes.is_affine(condition):
            with self.writer.within(self.scope_of(prefix)):
                condition = self.writer.variable_for(Number(condition, BOOL), "is_reached")
        return (*prefix, Choice.of_branch(condition, True))
