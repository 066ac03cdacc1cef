"""Finding the reads that a tile is to serve, and redirecting them to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pymbolic.primitives as p

from kernelgen.analysis.accesses import AccessScope, rewrite_reads
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.affine import is_affine
from kernelgen.ir.data import AddressSpace, Temporary, to_address_space
from kernelgen.ir.expr import (
    Expr,
    RuleUse,
    expand_rules,
    is_access,
    parts,
    tags_of,
    walk,
)
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.match import stack_match
from kernelgen.ir.printing import show
from kernelgen.transform.common import AddressSpaceLike, new_name
from kernelgen.transform.staging import Tile, Use

# A node's coordinates, if it is one of the uses.
Finder = Callable[[Expr], tuple[Expr, ...] | None]


def array_finder(spec: str) -> tuple[str, Finder]:
    """Return the array that `a` or `a$tag` names, and a Finder for its accesses that have those tags."""
    name, *tags = (word.strip() for word in spec.split("$"))

    def index_of(node: Expr) -> tuple[Expr, ...] | None:
        is_use = is_access(node) and parts(node)[0] == name and tags_of(node).issuperset(tags)
        return parts(node)[1] if is_use else None

    return name, index_of


def find_uses(kernel: KernelIR, within: str | None, find: Finder, source: str | None = None) -> list[Use]:
    """Return the reads that `find` and `within` select. C text is skipped, and so are the copies of `source`."""
    uses, matches = [], stack_match(kernel, within)
    for instruction in kernel.instructions:

        def record(node: Expr, scope: AccessScope, instruction: Instruction = instruction) -> Expr | None:
            coordinates = find(node)
            rules = (*scope.rules, node) if isinstance(node, RuleUse) else scope.rules
            if coordinates is None or not matches(instruction, rules):
                return None
            uses.append(Use(instruction, scope, tuple(map(scope.resolve, coordinates)), node))
            return node

        if not instruction.is_c_text and (source is None or instruction.staged != source):
            rewrite_reads(instruction, kernel.integers, record)
    return uses


def redirect_uses(tile: Tile, find: Finder) -> list[Instruction]:
    """Return the kernel's instructions, with the reads among the tile's uses going to its temporary."""
    served = {(use.instruction, use.scope.rules, use.node, use.coordinates) for use in tile.uses}

    def redirected(instruction: Instruction) -> Instruction:
        def redirect(node: Expr, scope: AccessScope) -> Expr | None:
            coordinates = find(node)
            if coordinates is None:
                return None
            if (instruction, scope.rules, node, tuple(map(scope.resolve, coordinates))) not in served:
                return None
            return tile.element_at([expand_rules(c) for c in coordinates])

        return rewrite_reads(instruction, tile.kernel.integers, redirect)

    users = {use.instruction for use in tile.uses}
    return [redirected(i) if i in users else i for i in tile.kernel.instructions]


def tile_name(kernel: KernelIR, wanted: str | None, stem: str) -> str:
    """Return the name for a tile's temporary.

    If `wanted` is an earlier tile's, or a temporary that nothing uses, it is only the stem. Storage is shared
    whatever the names, where lifetimes allow it.
    """
    reusable = kernel.temporary_variables.keys() - kernel.written.written_variables - kernel.tables.keys()
    if wanted and wanted in reusable:
        return new_name(kernel, None, wanted)
    return new_name(kernel, wanted, stem)


def tile_space(kernel: KernelIR, wanted_name: str | None, space: AddressSpaceLike) -> AddressSpace | None:
    """Return the address space for a tile: the given one, or else that of the temporary whose name it asks for."""
    namesake = kernel.temporary_variables.get(wanted_name or "")
    given = to_address_space(space)
    return namesake.address_space if namesake and given is None else given


def loop_names(tile: Tile, wanted: Sequence[str | None], stems: Sequence[str]) -> list[str]:
    """Return a loop's name for each axis of a tile. One that the user names may exist, and is then shared."""
    kernel = tile.kernel
    fresh = kernel.name_generator()
    fresh.add_names({tile.name, *filter(None, wanted)}, conflicting_ok=True)
    names: list[str] = []
    for name, stem in zip(wanted, stems, strict=True):
        if name in (*tile.outer, *names) or (name and name not in kernel.all_inames()):
            new_name(kernel.with_temporaries(*map(Temporary, (tile.name, *names))), name, "")
        names.append(name or fresh(stem))
    return names


def load_tile(
    tile: Tile,
    find: Finder,
    value: Callable[[tuple[Expr, ...]], Expr],
    loops: Sequence[str],
    key: str,
    temporary: Temporary,
    bounding_box: bool,
) -> KernelIR:
    """Return the kernel with an instruction, `key`, that fills a tile from `value`, and with the uses reading it."""
    kernel = tile.kernel
    load = tile.copy(key, Role.LOAD, value(tile.coordinates(loops)), loops, tile.uses, bounding_box)
    integers = {*kernel.integers, *loops}
    reads = (node for node in walk(expand_rules(load.expression)) if isinstance(node, p.Subscript))
    indirect = [read for read in reads if not all(is_affine(index, integers) for index in read.index)]
    if indirect and (bounding_box or not tile.is_exact):
        raise IllegalTransformError(
            f"{tile.name!r} would read {show(indirect[0])} where the kernel does not, "
            "and that index may be out of bounds. Sweep loops that span a box, without fetch_bounding_box, "
            "or copy the index array alone."
        )
    return tile.surround(redirect_uses(tile, find), [load]).with_temporaries(temporary)


def instruction_id(kernel: KernelIR, wanted: str | None, stem: str) -> str:
    """Return `wanted`, which must be a free id. If it is None, make a free id from `stem`."""
    if wanted in kernel.id_to_insn:
        raise KernelgenError(f"the id {wanted!r} is in use already")
    return wanted or kernel.id_generator()(stem)
