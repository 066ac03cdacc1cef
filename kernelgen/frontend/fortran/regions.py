"""Finding a routine's *regions*: the runs of loop nests that one call of a kernel can replace.

The routine stays Fortran around them, with its branches, calls and output. So a region may be called by one thread or
by a whole team, and this module also decides which.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelgen.analysis.liveness import liveness_as_listed
from kernelgen.errors import Place
from kernelgen.frontend.fortran.calls import Lowering
from kernelgen.frontend.fortran.directives import Directives, Extent, refuse_conditional_lines
from kernelgen.frontend.fortran.effects import Effects, Symbols, base_of, mentioned_in
from kernelgen.frontend.fortran.kernels import finished, size_variables
from kernelgen.frontend.fortran.nodes import words_in
from kernelgen.frontend.fortran.scopes import Scope, Symbol
from kernelgen.frontend.fortran.source import Directive
from kernelgen.frontend.fortran.syntax import (
    RETURN,
    Assign,
    Block,
    Body,
    Call,
    Concurrent,
    Do,
    Expression,
    If,
    Loop,
    Name,
    Other,
    OutsideSubset,
    Statement,
    Triplet,
    Where,
    While,
    parts_in,
    parts_of,
    statements_in,
)
from kernelgen.frontend.fortran.variables import Boundary, Passed
from kernelgen.ir.kernel import KernelIR
from kernelgen.legality.tagged import span_of
from kernelgen.polyhedra.budget import budget

# Nests are joined up to this many instructions.
_LONGEST_RUN = 100
# The Fortran compiler unrolls and inlines loops with so few iterations in all.
_FEWEST_ITERATIONS = 256
# There is a kernel for each combination of the optional arguments that a region asks for.
_MOST_VARIANTS = 8


@dataclass(frozen=True, eq=False)
class Region:
    routine: Scope
    statements: Body
    kernel: KernelIR
    passed: Mapping[str, Passed]
    # Fortran conditions that must hold for the call, in the order in which they may be tested.
    guards: tuple[str, ...]
    # Whether all threads of a team call it, in the place of a worksharing loop.
    joins_team: bool
    # The kernel's loops that the user's directives make parallel.
    parallel_loops: frozenset[str]
    # The local arrays that have become its temporaries, each with the kernel's name for it, if it has one.
    scratch: Mapping[Symbol, frozenset[str]]
    # Whether each optional argument is present in the calls that it serves. Others go to other regions.
    presence: Mapping[Symbol, bool]
    # The variables of modules that the call must `use`, with their local names.
    imports: Mapping[Symbol, str]
    # The regions of the same statements for the other answers of `present`.
    variants: tuple[Region, ...] = ()

    @property
    def place(self) -> Place:
        return self.statements[0].line.place


@dataclass
class Outcome:
    """What becomes of a routine."""

    regions: list[Region] = field(default_factory=list)
    # For each loop or array statement that stays Fortran, why.
    refusals: list[OutsideSubset] = field(default_factory=list)
    # The directives that must go, since the kernels in their parallel regions start threads of their own.
    dissolved: list[Directive] = field(default_factory=list)
    # The calls in those parallel regions. Each gets one to itself, since its callee may share work among the threads.
    team_calls: list[Statement] = field(default_factory=list)


def _is_array(part: Expression, scope: Scope) -> bool:
    """Return whether a part of an expression is a range, or the name of a whole array or of a section."""
    symbol = base_of(part, scope) if isinstance(part, Name) else None
    if symbol and symbol.selector and symbol.scope.parent:
        return any(_is_array(each, symbol.scope.parent) for each in parts_of(symbol.selector))
    return isinstance(part, Triplet) or bool(symbol and symbol.axes)


def _holds(statement: Statement, *kinds: type[Statement]) -> bool:
    return any(isinstance(each, kinds) for each in statements_in([statement]))


def has_loops(statement: Statement) -> bool:
    """Return whether a statement is or holds a loop, or an assignment that works on arrays."""
    on_arrays = (isinstance(each, Assign) and _is_array(part, each.scope) for part, each in parts_in([statement]))
    return _holds(statement, Loop, Where) or any(on_arrays)


def _names_parts(block: Block) -> bool:
    """Return whether it is an `associate` with a name for something else than a whole variable."""
    return block.inner is not None and any(each.selector for each in block.inner.symbols())


def _is_worth_a_call(kernel: KernelIR) -> bool:
    """Return whether a kernel works on arrays, and has a nest that is long for some sizes."""
    total = 0.0
    for instruction in (each for each in kernel.instructions if each.all_loops):
        domain = instruction.full_domain
        total = max(total, math.prod(span_of(domain, loop) or math.inf for loop in instruction.all_loops))
    return total > _FEWEST_ITERATIONS and any(array.shape for array in kernel.arrays.values())


def _is_self_contained(region: Region, symbol: Symbol) -> bool:
    """Return whether a region writes each element of a local array before it reads that."""
    names = region.scratch[symbol].intersection(region.kernel.temporary_variables)
    return not any(each.unwritten or each.unproven_reads for each in map(liveness_as_listed(region.kernel), names))


class Partition:
    """Splits one routine into regions and Fortran. After `reject`, `outcome` does so again without that region."""

    def __init__(self, routine: Scope, effects: Effects) -> None:
        self.routine, self.effects, self.directives = routine, effects, Directives(routine)
        everything = frozenset(effects.mentioned(routine.body))
        hidden = {word for each in self.directives.conditional_lines() for word in words_in(each.text)}
        captured = set[Symbol]().union(*map(effects.mentioned_by, routine.children))
        # The variables that code outside the routine's own statements may read.
        self.escaping = frozenset(
            s
            for s in everything
            if not s.is_local or s.scope.routine is not routine or s in captured or s.name in hidden
        )
        self.live_after: dict[Statement, Symbols] = {}
        effects.live_before(routine.body, self.escaping, {RETURN: self.escaping, "": everything}, self.live_after)
        changing = effects.assigned(routine.body).union(*map(effects.assigned_by, routine.routines()))
        self.steady = frozenset(
            s for s in map(routine.declare, routine.dummies) if s not in changing and s.name not in hidden
        )
        # The local arrays that may become temporaries. Those that turn out to pass values between regions are removed.
        self.scratch = {s for s in everything - self.escaping if s.axes and self._has_fixed_size(s)}
        self._rejected: dict[Body, OutsideSubset] = {}
        self._regions: dict[tuple[Body, Symbols, bool], Region | OutsideSubset] = {}
        self._outcome = Outcome()
        self._dissolved: list[Extent] = []

    def _has_fixed_size(self, array: Symbol) -> bool:
        used = (symbol for axis in array.axes for symbol in mentioned_in(axis, array.scope))
        is_steady = all(each in self.steady or each.has("parameter") or each.keeps_its_shape for each in used)
        return is_steady and not array.has("allocatable", "dummy") and array.scope is self.routine

    def reject(self, region: Region, reason: str) -> None:
        self._rejected[region.statements] = OutsideSubset(reason, region.place)

    def _kept_original(self, construct: Extent) -> Symbol | None:
        """Return a private variable that a construct assigns, and whose original may be read behind it."""
        inside = self.directives.outermost_in(construct)
        counters = {each.scope.variable(each.name) for each in statements_in(inside) if isinstance(each, Do)}
        needed = (self.effects.assigned(inside) - counters) & self.live_after.get(inside[-1], set()) if inside else ()
        private = (symbol for symbol in needed if construct.discards(symbol.name))
        # An array counts as live wherever a later statement names it, even as another private copy.
        kept = (symbol for symbol in private if not symbol.axes or self._is_used_as_original(symbol))
        return min(kept, key=lambda symbol: symbol.name, default=None)

    def _is_used_as_original(self, symbol: Symbol) -> bool:
        copies = [each for each in self.directives.extents if each.discards(symbol.name)]
        outside = (s for s in self.directives.statements if not any(each.covers(s.line.start) for each in copies))
        return symbol in self.escaping or any(symbol in self.effects.mentioned_here(each) for each in outside)

    # Lowering.

    def _check_directives(self, run: Body) -> None:
        """Refuse statements that would compute something else if their directives were ignored."""
        rows = range(run[0].line.start, run[-1].end.end + 1)
        refuse_conditional_lines([each for each in self.directives.conditional_lines() if each.start in rows])
        for construct in self.directives.extents:
            if (construct.start in rows or construct.loop in run) and (kept := self._kept_original(construct)):
                reason = f"{kept.name} is private, and the value that it had before may be needed afterwards"
                raise OutsideSubset(reason, construct.directive.place)

    def _with_variants(self, run: Body, scratch: Symbols, joins_team: bool) -> Region:
        regions, pending = list[Region](), [frozenset[Symbol]()]
        while pending:
            if len(regions) == _MOST_VARIANTS:
                raise OutsideSubset("it asks for too many optional arguments whether they are present")
            absent = pending.pop()
            regions.append(region := self._lowered(run, scratch, joins_team, absent))
            # Each question behind the last that was denied starts a branch of its own.
            asked = list(region.presence)
            start = max((asked.index(each) + 1 for each in absent), default=0)
            pending += (absent | {each} for each in asked[start:])
        return replace(regions[0], variants=tuple(regions[1:]))

    def _lowered(self, run: Body, scratch: Symbols, joins_team: bool, absent: Symbols) -> Region:
        effects, scope = self.effects, run[0].scope
        self._check_directives(run)
        mentioned, assigned = effects.mentioned(run), frozenset(effects.assigned(run))
        arrays = {symbol for symbol in mentioned if symbol.axes}
        live_out = ((self.live_after[run[-1]] | self.escaping) - arrays) | (arrays - scratch)
        # A variable that is only assigned on some paths must come back with its earlier value.
        live_in = effects.live_before(run, live_out & assigned, {})
        bounds = {each for array in arrays for axis in array.axes for each in mentioned_in(axis, array.scope)}
        sizes = size_variables(run, mentioned)
        boundary = Boundary(scope, True, assigned, live_in | (bounds - assigned), live_out, sizes, self.steady, absent)
        lowering = Lowering(boundary, effects)
        lowering.run(run)
        kernel = finished(lowering, self.routine.name)
        parallel = frozenset(lowering.parallel_loops & kernel.all_inames())
        return Region(
            self.routine,
            run,
            kernel,
            lowering.passed,
            tuple(lowering.guards),
            joins_team,
            parallel,
            {symbol: lowering.names_of({symbol}) for symbol in scratch},
            lowering.presence,
            lowering.imports,
        )

    def _region(self, run: Sequence[Statement], joins_team: bool = False) -> Region | OutsideSubset:
        body = tuple(run)
        if body in self._rejected:
            return self._rejected[body]
        key = body, frozenset(self.scratch & self.effects.mentioned(body)), joins_team
        if key not in self._regions:
            try:
                with budget("reading Fortran", OutsideSubset):
                    self._regions[key] = self._with_variants(*key)
            except OutsideSubset as error:
                self._regions[key] = OutsideSubset(error.reason, error.place or body[0].line.place)
        if isinstance(self._regions[key], OutsideSubset) and key[1]:
            # As arguments, the arrays may hold values from before.
            kept, self.scratch = self.scratch, self.scratch - key[1]
            if isinstance(second := self._region(run, joins_team), Region):
                return second
            self.scratch = kept
        return self._regions[key]

    # Teams.

    def _team_around(self, statement: Statement) -> Extent | None:
        """Return the outermost OpenMP construct that runs a statement on several threads, if it is to stay."""
        teams = (e for e in self.directives.teams_around(statement.line.start) if e.directive.family == "omp")
        team = next(teams, None)
        return None if team is None or team.loop is statement or team in self._dissolved else team

    def _steps(self, body: Iterable[Statement]) -> Iterator[Statement]:
        """Yield some statements, with those in the branches of an `if` construct in its place."""
        for statement in body:
            if isinstance(statement, If) and statement.line is not statement.end:
                yield from self._steps(each for branch in statement.bodies for each in branch)
            else:
                yield statement

    def _can_have_own_team(self, call: Statement, team: Extent) -> bool:
        """Return whether a call does the same in a parallel region without clauses as it does in `team`."""
        words = words_in(team.directive.text)
        if team.name != ["parallel"] or words & {"default", "if", "num_threads", "proc_bind", "copyin"}:
            return False
        shares_all = all(symbol.axes and symbol.name not in words for symbol in self.effects.assigned([call]))
        is_plain = all(isinstance(each, (If, Call)) for each in statements_in([call])) and not call.line.label
        is_governed = any(each.covers(call.line.start) for each in self.directives.extents if each is not team)
        return shares_all and is_plain and not is_governed and call.line is call.end

    def _dissolve(self, team: Extent) -> None:
        """Remove a parallel region if all its loops can go to kernels, which start threads of their own."""
        steps = list(self._steps(self.directives.outermost_in(team)))
        calls = [each for each in steps if _holds(each, Call) and not isinstance(each, Loop)]
        regions = [self._region([each]) for each in steps if each not in calls]
        kernels = [each.kernel for each in regions if isinstance(each, Region)]
        directives = [each for each in self.directives.all if team.covers(each.start) and each.family in ("omp", "")]
        has_conditional_lines = not all(each.family for each in directives)
        if len(kernels) < len(regions) or not any(map(_is_worth_a_call, kernels)) or has_conditional_lines:
            return
        if any(self._kept_original(each) for each in self.directives.extents if team.covers(each.start)):
            return
        if all(self._can_have_own_team(call, team) for call in calls):
            self._dissolved.append(team)
            self._outcome.dissolved += directives
            self._outcome.team_calls += calls

    def _dissolve_teams(self) -> None:
        self._dissolved = []
        if self.directives.is_orphaned:
            return
        for team in self.directives.extents:
            is_outermost = team.starts_threads and self.directives.teams_around(team.start)[0] is team
            if is_outermost and team.directive.family == "omp" and not team.loop:
                self._dissolve(team)

    def _in_a_team(self, statement: Statement, team: Extent | None) -> Region | OutsideSubset:
        """Return the region for a statement that all threads of a team reach."""
        is_shared = any(each.name[0] == "do" for each in self.directives.on_loop(statement))
        if not is_shared or (team and team.name != ["parallel"]):
            return OutsideSubset("it runs inside a parallel region, and is no `omp do` loop", statement.line.place)
        if team and team.default_sharing != "shared":
            return OutsideSubset("its parallel region stays Fortran, and has a default clause", team.directive.place)
        rows = {row for each in self.directives.on_loop(statement) for row in (each.start, each.end)}
        clauses = (each.text for each in self.directives.all if each.start in rows or each.end in rows)
        if team is None and any("nowait" in text for text in clauses):
            # Threads may be calling at different times, which the barriers of a kernel would turn into a deadlock.
            return OutsideSubset("it is a `nowait` loop of its caller's threads", statement.line.place)
        return self._region([statement], joins_team=True)

    # Runs.

    def _add(self, region: Region | OutsideSubset) -> None:
        if isinstance(region, OutsideSubset):
            self._outcome.refusals.append(region)
        elif _is_worth_a_call(region.kernel):
            self._outcome.regions += [region, *(each for each in region.variants if _is_worth_a_call(each.kernel))]

    def _flush(self, run: list[Region]) -> None:
        """Make one region of some statements, or else one of each."""
        heavy = [position for position, each in enumerate(run) if _is_worth_a_call(each.kernel)]
        members = run[heavy[0] : heavy[-1] + 1] if heavy else []
        joined = self._region([each.statements[0] for each in members]) if members[1:] else None
        for region in [joined] if isinstance(joined, Region) else members:
            self._add(region)
        run.clear()

    def _may_follow(self, run: Sequence[Region], region: Region) -> bool:
        """Return whether a statement can join a run: nothing jumps to it, and no directive opens or closes between."""
        (statement,), gap = region.statements, range(run[-1].statements[0].end.end, region.statements[0].line.start)
        own = [e for each in (*run, region) for e in self.directives.on_loop(each.statements[0])]
        between = (each for each in self.directives.all if each.start in gap and each not in self._outcome.dissolved)
        is_short = sum(len(each.kernel.instructions) for each in (*run, region)) <= _LONGEST_RUN
        return is_short and not statement.line.label and all(any(e.covers(d.start) for e in own) for d in between)

    def _only_repeats(self, loop: Loop) -> bool:
        """Return whether a loop is one over time steps, which calls routines with loops or runs until it converges."""
        calls = (each for each in statements_in(loop.body) if isinstance(each, Call))
        callees = [routine for each in calls for routine in each.scope.procedures(each.call.name)]
        has_long_calls = any(has_loops(each) or isinstance(each, Call) for routine in callees for each in routine.body)
        if isinstance(loop, Do):
            return has_long_calls and loop.scope.variable(loop.name) not in self.effects.mentioned(loop.body)
        return isinstance(loop, While) and (has_long_calls or any(map(has_loops, loop.body)))

    def _stays_fortran(self, statement: Statement) -> bool:
        """Return whether a statement only steers others, so that regions are looked for inside it."""
        is_construct = statement.line is not statement.end
        if isinstance(statement, Loop):
            is_in_team = self.directives.teams_around(statement.line.start) or self.directives.on_loop(statement)
            return not is_in_team and self._only_repeats(statement)
        if isinstance(statement, Block) and _names_parts(statement):
            # Inside one kernel, a section is known to be part of its array.
            return isinstance(self._region([statement]), OutsideSubset)
        return isinstance(statement, (If, Block)) and is_construct and has_loops(statement)

    def _descend(self, statement: Statement) -> None:
        """Look for regions in a construct, where a `block` may stand."""
        is_forall = isinstance(statement, Concurrent) and statement.is_forall
        is_open_loop = isinstance(statement, Loop) and not (is_forall or self.directives.on_loop(statement))
        if isinstance(statement, Block) and statement.inner is None:
            self._walk(statement.body)
        elif is_open_loop or self._stays_fortran(statement):
            for body in statement.bodies:
                # The last statement of a labelled loop must stay its last.
                self._walk(each for each in body if each.end is not statement.end)

    def _walk(self, body: Iterable[Statement]) -> None:
        run: list[Region] = []
        for statement in body:
            team, is_heavy = self._team_around(statement), has_loops(statement)
            is_in_team = team is not None or (
                self.directives.is_orphaned and not self.directives.teams_around(statement.line.start)
            )
            if self._stays_fortran(statement):
                self._flush(run)
                self._descend(statement)
                continue
            calls = _holds(statement, Call, Other)
            if statement in self._outcome.team_calls or (not is_heavy and (is_in_team or calls or not run)):
                self._flush(run)
                continue
            region = self._in_a_team(statement, team) if is_in_team else self._region([statement])
            if isinstance(region, Region) and not is_in_team:
                if run and not self._may_follow(run, region):
                    self._flush(run)
                run.append(region)
                continue
            self._flush(run)
            steers_team = (
                is_in_team
                and not self.directives.on_loop(statement)
                and any(map(self.directives.on_loop, statements_in([statement])))
            )
            if is_heavy and not steers_team:
                self._add(region)
            if isinstance(region, OutsideSubset):
                self._descend(statement)
        self._flush(run)

    def _passed_on(self) -> Iterator[Symbol]:
        """Yield the scratch arrays that may carry values into a region or out of one."""
        regions = self._outcome.regions
        inside = {each for region in regions for each in statements_in(region.statements)}
        outside = [each for each in self.directives.statements if each not in inside]
        # A host loop or a jump may run a region again.
        may_repeat = any(isinstance(each, Loop) or (isinstance(each, Other) and not each.words) for each in outside)
        yield from self.scratch.intersection(set[Symbol]().union(*map(self.effects.mentioned_here, outside)))
        for symbol in self.scratch:
            users = [region for region in regions if symbol in region.scratch]
            if (may_repeat or users[1:]) and not all(_is_self_contained(region, symbol) for region in users):
                yield symbol

    def outcome(self) -> Outcome:
        if self.routine.obstacle:
            return Outcome(refusals=[self.routine.obstacle])
        while True:
            self._outcome, scratch = Outcome(), set(self.scratch)
            self._dissolve_teams()
            self._walk(self.routine.body)
            with budget("reading Fortran"):
                self.scratch -= set(self._passed_on())
            if self.scratch == scratch:
                return self._outcome
