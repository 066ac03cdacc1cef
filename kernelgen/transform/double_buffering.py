"""Double buffering: a loop loads its next tile while it computes with the present one."""

from __future__ import annotations

from dataclasses import replace

import pymbolic.primitives as p

from kernelgen.analysis.accesses import refs_by_variable
from kernelgen.errors import IllegalTransformError, KernelgenError
from kernelgen.ir.data import Temporary
from kernelgen.ir.expr import Expr, access, variables
from kernelgen.ir.instruction import Instruction, Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.linear import add
from kernelgen.ir.reindex import Reindexing, as_own_origin, reindex_instruction
from kernelgen.legality.verdict import legal_plan
from kernelgen.support.signatures import name_list
from kernelgen.transform.common import Names, declaration, require_temporaries
from kernelgen.transform.declare import redefine


def _load_of(kernel: KernelIR, name: str, loop: str) -> Instruction:
    """Return the instruction that loads a tile in each iteration of a loop. Raise unless it may run one earlier."""
    refs = refs_by_variable(kernel).get(name, [])
    writers = [ref.instruction for ref in refs if ref.is_write]
    count = kernel.temporary_variables[name].instance_axes
    is_tile = all(p.Variable(loop) in ref.index[:count] and ref.index[:count] == refs[0].index[:count] for ref in refs)
    if len(writers) != 1 or writers[0].role is not Role.LOAD or not is_tile:
        raise KernelgenError(f"{name!r} is no copy that add_prefetch or precompute makes anew in each turn of {loop!r}")
    (load,) = writers
    if load.predicates or loop in variables(*(axis for axis in refs[0].index[:count] if axis != p.Variable(loop))):
        raise KernelgenError(f"{name!r} cannot be loaded ahead, since data bounds its tile or other loops move it")
    inside = (each for each in kernel.instructions if loop in each.all_loops)
    if changed := load.reads.intersection(target for each in inside for target in each.targets):
        raise IllegalTransformError(f"{name!r} cannot be loaded ahead, since loop {loop!r} writes {min(changed)!r}")
    return load


def _buffered(kernel: KernelIR, name: str, key: str, loop: str) -> KernelIR:
    """Give a tile two halves that take turns, and cut its load `key` in two, one iteration ahead of its uses."""
    tile, turn = kernel.temporary_variables[name], p.Variable(loop)
    count, rank = tile.instance_axes, len(tile.shape or ())

    def in_turns(index: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return *(axis for axis in index[:count] if axis != turn), p.Remainder(turn, 2), *index[count:]

    order = (0, *(axis + 1 for axis in tile.axis_order(rank)))
    halves = replace(tile, shape=(2, *(tile.shape or ())), order=order, instance_axes=count - 1, axis_names=())
    kernel = kernel.map_indices(name, in_turns).with_temporaries(replace(halves, is_shared=True))
    load = as_own_origin(reindex_instruction(kernel.id_to_insn[key], Reindexing({loop: add(turn, 1)}, (loop,)), ()))

    next_name, next_key = kernel.name_generator()(f"{name}_next"), kernel.id_generator()(f"{key}_ahead")
    registers = Temporary(next_name, shape=(), shape_is_inferred=True, instance_axes=len(load.loops))
    held = access(next_name, tuple(map(p.Variable, load.loops)))
    ahead = replace(load, id=next_key, written_id=next_key, assignee=held)
    last = kernel.body_of(loop)[-1]
    instructions: list[Instruction] = []
    for each in kernel.instructions:
        instructions.append(ahead if each.id == key else replace(each, depends_on=each.depends_on - {key}))
        if each is last:
            store = replace(load, expression=held, depends_on=frozenset({last.id, next_key}))
            own_loop = load.loops[load.loops.index(loop) + 1 :][:1]
            instructions.append(replace(store, pieces={**load.pieces, **dict.fromkeys(own_loop, key)}))
    return kernel.with_instructions(instructions).with_temporaries(registers)


@declaration
def double_buffer(kernel: KernelIR, names: Names, iname: str) -> KernelIR:
    """Load the tiles `names` one iteration of a loop ahead, so that the wait for memory overlaps the computation.

    for k:                         for k, from one iteration earlier:
        a_fetch = tile k of a  ->      a_fetch_next = tile k+1 of a, in registers
        use(a_fetch)                   use(a_fetch[k%2])
                                       a_fetch[(k+1)%2] = a_fetch_next

    An iteration then needs one barrier rather than two. Do this last: it fixes the schedule, as `redefine` does.
    """
    kernel.require_loops([iname])
    if kernel.tag(iname).is_parallel:
        raise KernelgenError(f"double_buffer needs a loop that runs in order, and {iname!r} is {kernel.tag(iname)}")
    loads = {tile.name: _load_of(kernel, tile.name, iname).id for tile in require_temporaries(kernel, name_list(names))}
    legal_plan(kernel)
    kernel = redefine(kernel)
    for name, key in loads.items():
        kernel = _buffered(kernel, name, key, iname)
    return kernel
