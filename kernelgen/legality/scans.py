"""Turn a reduction whose range grows with a loop around it into a scan, which computes all its prefixes at once.

That loop is the *swept* loop. The scan's steps become ordinary instructions of both the written and the present kernel,
so the check covers them. Their loops take the tags of the swept loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

import pymbolic.primitives as p

from kernelgen.analysis.tree import order_as_listed
from kernelgen.ir.affine import between, substitute_region
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import (
    OPERATORS,
    Combiner,
    Expr,
    Negative,
    Neutral,
    Reduction,
    Widened,
    access,
    children_of,
    mentioned,
    reductions_in,
    rewrite,
    variables,
    walk,
)
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.isl_ast import condition_of, greatest, least
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add, multiply, simplify
from kernelgen.ir.reindex import detached, substitute_everywhere, substitute_in
from kernelgen.ir.tags import Tag, TagKind
from kernelgen.legality.equivalence.scans import POSITION, Run, ScanClaims, validate_scan
from kernelgen.legality.tagged import STRIP_LENGTH, span_of
from kernelgen.polyhedra.region import Region

# The components of the value at a position.
Series: TypeAlias = Callable[[Expr], tuple[Expr, ...]]


@dataclass(frozen=True)
class Prefixes:
    """A reduction, seen as the prefix from position 0 to `last` of a sequence of terms."""

    # The written loop with which `last` moves; None for a fold that has only one length.
    sweep: str | None
    # The values of POSITION that some iteration needs, as a set over the other loops too.
    positions: Region
    # The value of the reduction's loop at POSITION.
    term: Expr
    last: Expr


def _outermost_reductions(expr: Expr) -> list[Reduction]:
    """Return the reductions of an expression that are not inside another one, from left to right."""
    if isinstance(expr, Reduction):
        return [expr]
    return [node for child in children_of(expr) for node in _outermost_reductions(child)]


def prefixes_of(kernel: KernelIR, instruction: Instruction, node: Reduction) -> Prefixes | None:
    """Describe a written reduction as prefixes of one sequence of terms. Return None if it is not of that form."""
    if len(node.loops) != 1 or node.bounds or instruction.predicates or _is_conditional(instruction.expression, node):
        return None
    whole = instruction.domain & node.domain & kernel.assumed
    # A loop can be swept if the reduction's range depends on it, but its terms do not.
    in_range = whole.given(instruction.domain).names.intersection(instruction.loops)
    in_inner_ranges = (inner.domain.given(whole).names for inner in reductions_in(node.child))
    candidates = in_range - variables(node.child).union(*in_inner_ranges)
    sweeps: list[str | None] = [loop for loop in reversed(instruction.loops) if loop in candidates]
    if node.combiner:
        # A fold must keep the order of its terms, so a scan is the only way to compute it in parallel.
        sweeps.append(None)
    # A suffix is a prefix backwards, unless the order matters.
    signs = (1,) if node.combiner else (1, -1)
    for sweep, sign in product(sweeps, signs):
        if prefixes := _prefixes_along(kernel, instruction, whole, node.loops[0], sweep, sign):
            return prefixes
    return None


def _prefixes_along(
    kernel: KernelIR, instruction: Instruction, whole: Region, loop: str, sweep: str | None, sign: int
) -> Prefixes | None:
    """Try one swept loop, and one direction of the reduction's `loop`. `whole` is the set of all terms' iterations."""
    directed = substitute_region(whole, {loop: multiply(sign, p.Variable(loop))})
    used = directed.without([sweep] if sweep else [])
    if directed.is_empty or not used.is_bounded([loop]):
        return None
    term = add(p.Variable(POSITION), least(used, loop))
    positions = substitute_region(used, {loop: term})
    # iteration of the instruction -> the positions that it reduces
    needed = substitute_region(directed, {loop: term})
    has_terms, last = needed.without([POSITION]), greatest(needed, POSITION)
    outer = instruction.domain & kernel.assumed
    if not outer & between(0, POSITION, add(last, 1)) <= needed:
        last = p.If(condition_of(has_terms.given(outer)), last, -1)
    prefix = outer & between(0, POSITION, add(last, 1))
    if not prefix <= needed <= prefix:
        return None
    return Prefixes(sweep, positions, term if sign > 0 else simplify(Negative(term)), last)


def _is_conditional(expr: Expr, node: Expr) -> bool:
    """Return whether `node` is inside a conditional or short-circuit operation of `expr`."""
    choices = (outer for outer in walk(expr) if isinstance(outer, (p.If, p.LogicalAnd, p.LogicalOr)))
    return any(node in walk(choice) for choice in choices)


class _Steps:
    """Builds the written instructions of one scan. `model` has the loops that they are all in."""

    def __init__(self, kernel: KernelIR, model: Instruction, node: Reduction) -> None:
        self.model, self.node = model, node
        self.fresh_name, self.fresh_id = kernel.name_generator(), kernel.id_generator()
        self.fresh_name.add_names(kernel.written.all_inames(), conflicting_ok=True)
        self.instructions: list[Instruction] = []
        self.temporaries: list[Temporary] = []
        self.tags: dict[str, Tag] = {}
        # For each component, the array whose type all its arrays have.
        self.types: list[str] = []
        # array -> its component, and the run of terms that it holds at an index
        self.runs: dict[str, tuple[int, Callable[[Expr], Run]]] = {}
        pair = tuple(p.Variable(Combiner.operand(side, 0)) for side in (0, 1))
        self.combine: Combiner = node.combiner or Combiner(
            (Neutral(node.operation),), (OPERATORS[node.operation](pair),)
        )

    def new_loop(self, word: str, tag: Tag | None = None) -> p.Variable:
        name = self.fresh_name(f"{self.node.loops[0]}_{word}")
        if tag:
            self.tags[name] = tag
        return p.Variable(name)

    def new_arrays(self, word: str, start: Callable[[Expr], Expr], scale: int) -> Series:
        """Declare an array for each component. The element at `at` will combine the positions from `start(at)` to `at`.

        Each of those positions stands for `scale` terms. All arrays of one component share a type, so that no step
        rounds differently from another.
        """

        def run(at: Expr) -> Run:
            return multiply(scale, start(at)), add(multiply(scale, at), scale - 1)

        names = [self.fresh_name(f"{self.node.loops[0]}_{word}") for _ in self.combine.results]
        self.types = self.types or names
        self.runs |= {name: (component, run) for component, name in enumerate(names)}
        shape = (None,) * (len(self.model.loops) + 1)
        self.temporaries += [
            Temporary(name, shape=shape, shape_is_inferred=True, typed_like=None if name == like else like)
            for name, like in zip(names, self.types, strict=True)
        ]
        outer = tuple(map(p.Variable, self.model.loops))
        return lambda position: tuple(access(name, (*outer, simplify(position))) for name in names)

    def assign(
        self, targets: Sequence[Expr], values: Sequence[Expr], loops: Sequence[p.Variable], domain: Region
    ) -> None:
        """Add an instruction for each component, inside the model's loops and then `loops`."""
        nest = (*self.model.loops, *(loop.name for loop in loops))
        for target, value in zip(targets, values, strict=True):
            key = self.fresh_id(f"{self.model.id}_scan")
            origin = {loop: p.Variable(loop) for loop in nest}
            made = replace(self.model, assignee=target, expression=value, loops=nest, domain=domain, origin=origin)
            self.instructions.append(replace(made, id=key, written_id=key))

    def choose(self, condition: Expr, then: Sequence[Expr], otherwise: Sequence[Expr]) -> list[Expr]:
        return [p.If(condition, a, b) for a, b in zip(then, otherwise, strict=True)]

    def scan(
        self, term: Series, positions: Region, lanes: tuple[Tag, int] | None, groups: Tag | None, scale: int = 1
    ) -> Series:
        """Add the steps that compute the running totals of `term`, and return those. Position -1 is neutral.

        `lanes` is the tag and the length of a lane loop, and `groups` the tag of a group loop. With either, the
        positions are scanned in blocks.
        """
        length = lanes[1] if lanes else STRIP_LENGTH[TagKind.GROUP]

        def block_start(at: Expr) -> Expr:
            return multiply(length, p.FloorDiv(at, length))

        def runs_of(width: int) -> Series:
            return self.new_arrays("run", lambda at: p.Max((add(at, 1 - width), block_start(at))), scale)

        totals = self.new_arrays("scan", block_start if groups else lambda _: 0, scale)
        if not groups:
            self.assign(totals(-1), self.combine.neutrals, (), self.model.domain)
        if not (lanes or groups):
            at = self.new_loop("step")
            domain = substitute_region(positions, {POSITION: at})
            self.assign(totals(at), self.combine(totals(add(at, -1)), term(at)), [at], domain)
            return totals
        block = self.new_loop("block", groups)

        def step(target: Series, value: Callable[[Expr, Expr], Sequence[Expr]]) -> None:
            """Add a step that computes `value(position, lane)` for each position, block by block."""
            lane = self.new_loop("lane", lanes[0] if lanes else None)
            at = add(multiply(length, block), lane)
            domain = substitute_region(positions, {POSITION: at}) & between(0, lane.name, length)
            self.assign(target(at), value(at, lane), [block, lane], domain)

        def joined(earlier: Series, later: Series, gap: int) -> Callable[[Expr, Expr], Sequence[Expr]]:
            """Return the value that combines `later` with `earlier` at `gap` positions before, within a block."""
            return lambda at, lane: self.choose(
                p.Comparison(lane, ">=", gap), self.combine(earlier(add(at, -gap)), later(at)), later(at)
            )

        if lanes:
            # Each round doubles the run of terms that a lane has summed.
            latest = runs_of(1)
            step(latest, lambda at, _: term(at))
            for gap in (2**level for level in range((length - 1).bit_length())):
                earlier, latest = latest, runs_of(2 * gap)
                step(latest, joined(earlier, earlier, gap))
            carry = totals(add(multiply(length, block), -1))
            step(totals, lambda at, _: latest(at) if groups else self.combine(carry, latest(at)))
        else:
            step(totals, joined(totals, term, 1))
        if not groups:
            return totals

        # Each group has scanned its own block. Scan the totals of the blocks, and add them in when an element is read.
        def end_of(block: Expr) -> Expr:
            return add(multiply(length, block), length - 1)

        ends = substitute_region(positions, {POSITION: end_of(p.Variable(POSITION))})
        carried = self.scan(lambda block: totals(end_of(block)), ends, lanes, None, length)
        return lambda at: tuple(
            self.choose(
                p.Comparison(at, ">=", 0),
                self.combine(carried(add(simplify(p.FloorDiv(at, length)), -1)), totals(at)),
                carried(-1),
            )
        )


def _replaced(instruction: Instruction, node: Expr, value: Expr) -> Instruction:
    """Replace the very object `node` in an instruction's right side."""
    return replace(instruction, expression=rewrite(instruction.expression, lambda n: value if n is node else None))


@dataclass(frozen=True)
class _ScanSite:
    """A reduction that can be computed by a scan, in both forms of the kernel."""

    written: Instruction
    written_node: Reduction
    present: Instruction
    present_node: Reduction
    prefixes: Prefixes
    # The present loops whose iterations share one scan.
    served: set[str]
    # For each kind of tag among those loops, the loop with the lowest axis.
    tagged: Mapping[TagKind, str]
    # The origin of `present`, without the swept loop.
    outer_origin: Mapping[str, Expr]
    # The written instructions in the swept loop. The scan goes in front of them.
    members: Sequence[Instruction]


def _find_scan(kernel: KernelIR, present: Instruction, number: int) -> _ScanSite | None:
    """Decide whether to compute an instruction's outermost reduction of this number by a scan."""
    written = kernel.written.id_to_insn[present.written_id]
    written_nodes, present_nodes = _outermost_reductions(written.expression), _outermost_reductions(present.expression)
    if len(written_nodes) != len(present_nodes):
        return None
    written_node, present_node = written_nodes[number], present_nodes[number]
    # The scan is made from the written terms, so it would lose a prefetch or a precomputation in the present ones.
    if mentioned(present_node) - kernel.integers - mentioned(written_node):
        return None
    prefixes = prefixes_of(kernel.written, written, written_node)
    if not prefixes:
        return None

    sweep = prefixes.sweep
    served = variables(present.origin[sweep]).intersection(present.loops) if sweep else set(present_node.loops)
    by_tag = sorted(served, key=lambda loop: str(kernel.tag(loop)), reverse=True)
    tagged = {kernel.tag(loop).kind: loop for loop in by_tag}
    # The chunks of a swept loop share one scan, which keeps the bounds of the other loops' chunks.
    for bound in present.predicates:
        if not variables(bound).isdisjoint(served):
            served = served | variables(bound).intersection(present.loops)
    if sweep and any(kernel.tag(loop).is_parallel for loop in present_node.loops):
        # The user has asked for a parallel reduction in each iteration.
        return None
    if not sweep and not tagged.keys() & {TagKind.GROUP, TagKind.LANE}:
        return None
    outer_origin = {loop: value for loop, value in present.origin.items() if loop != sweep}
    if variables(*outer_origin.values()) & served:
        return None
    # The written instruction is rewritten too, so it must have only one present counterpart.
    if any(i.written_id == written.id and i is not present for i in kernel.instructions):
        return None

    members: Sequence[Instruction] = (written,)
    if sweep:
        path = order_as_listed(kernel.written).path[written.id]
        members = path[written.loops.index(sweep)].instructions
        if mentioned(written_node.child).intersection(name for i in members for name in i.targets):
            return None
    return _ScanSite(written, written_node, present, present_node, prefixes, served, tagged, outer_origin, members)


def _add_steps(kernel: KernelIR, site: _ScanSite, steps: _Steps) -> Expr:
    """Add the instructions of a scan to `steps`. Return the written expression that replaces the reduction."""
    node, prefixes = site.written_node, site.prefixes
    if node.combiner:
        terms = children_of(node.child)[: len(node.combiner.results)]
    else:
        terms = [Widened(node.operation, node.child)]
    whole = site.written.domain & node.domain & kernel.assumed

    def term(position: Expr) -> tuple[Expr, ...]:
        value = {node.loops[0]: simplify(substitute_everywhere(prefixes.term, {POSITION: position}))}
        return tuple(substitute_everywhere(detached(expr, whole), value) for expr in terms)

    lanes = None
    if lane_loop := site.tagged.get(TagKind.LANE):
        span = span_of(site.present.domain & site.present_node.domain & kernel.assumed, lane_loop)
        usual = STRIP_LENGTH[TagKind.LANE]
        lanes = kernel.tag(lane_loop), span if span and span <= 4 * usual else usual
    group_loop = site.tagged.get(TagKind.GROUP)
    totals = steps.scan(term, prefixes.positions, lanes, kernel.tag(group_loop) if group_loop else None)
    return totals(simplify(p.Max((prefixes.last, -1))))[node.component]


def _with_scan(kernel: KernelIR, site: _ScanSite, number: int) -> tuple[KernelIR, ScanClaims]:
    """Replace a reduction by a scan in both forms of the kernel. Also return what `validate_scan` is to prove."""
    written, present, sweep, served = site.written, site.present, site.prefixes.sweep, site.served
    # The scan gets its own copies of the loops inside the swept one.
    inner_loops = written.loops[written.loops.index(sweep) + 1 :] if sweep else ()
    piece = f"scan of {present.id} {number}"
    model = Instruction(
        written.id,
        assignee=0,
        expression=0,
        loops=tuple(loop for loop in written.loops if loop != sweep),
        domain=written.domain.without([sweep or ""]),
        place=written.place,
        pieces={**written.pieces, **dict.fromkeys(inner_loops, piece)},
        part_of=written.id,
    )
    steps = _Steps(kernel, model, site.written_node)
    value = _add_steps(kernel, site, steps)

    def in_present_loops(step: Instruction) -> Instruction:
        step = substitute_in(step, site.outer_origin)
        present_inner_loops = variables(*(site.outer_origin[loop] for loop in inner_loops))
        return replace(
            step,
            loops=tuple(loop for loop in present.loops if loop not in served) + step.loops[len(model.loops) :],
            domain=step.domain & present.domain.without(served),
            predicates=tuple(bound for bound in present.predicates if variables(bound).isdisjoint(served)),
            pieces={**present.pieces, **dict.fromkeys(present_inner_loops, piece)},
            independence=tuple(
                fact for fact in present.independence if not fact.array and variables(*fact.values).isdisjoint(served)
            ),
        )

    def with_steps(form: KernelIR, added: Sequence[Instruction], reader: Instruction) -> KernelIR:
        ids = {member.id for member in site.members}
        at = next(k for k, i in enumerate(form.instructions) if i.written_id in ids)
        rest = (reader if i.id == reader.id else i for i in form.instructions[at:])
        return form.with_instructions((*form.instructions[:at], *added, *rest)).with_temporaries(*steps.temporaries)

    meaning = with_steps(kernel.written, steps.instructions, _replaced(written, site.written_node, value))
    reader = _replaced(present, site.present_node, substitute_everywhere(value, present.origin))
    kernel = with_steps(kernel, list(map(in_present_loops, steps.instructions)), reader)
    scanned = replace(kernel, meaning=meaning, iname_tags={**kernel.iname_tags, **steps.tags})
    return scanned, ScanClaims(site.written_node, site.prefixes.term, site.prefixes.last, steps.runs)


def is_scan(kernel: KernelIR, instruction: Instruction) -> bool:
    """Return whether `expand_scans` would compute one of an instruction's reductions by a scan."""
    count = len(_outermost_reductions(instruction.expression))
    return any(_find_scan(kernel, instruction, number) for number in range(count))


def expand_scans(kernel: KernelIR) -> KernelIR:
    """Replace each reduction that qualifies by a scan, and validate the result."""
    for key in [i.id for i in kernel.instructions if i.role is Role.WRITTEN and len(i.all_loops) > len(i.loops)]:
        for number in reversed(range(len(_outermost_reductions(kernel.id_to_insn[key].expression)))):
            if site := _find_scan(kernel, kernel.id_to_insn[key], number):
                scanned, claims = _with_scan(kernel, site, number)
                validate_scan(kernel, scanned, site.written.id, claims)
                kernel = scanned
    return kernel
