"""Lower a kernel to a typed program, with the passes that all targets share.

`generate` is the entry point. It arranges the checked loop tree for the machine (`placement/`), turns the tree into
statements (`loops.py`), and runs the list of passes in `_optimised` on those.

The passes in barriers.py, grid.py, index_width.py, shared_bodies.py and unused.py serve one target or tool, which calls
them itself.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen.analysis.contract import reads_precede_writes
from kernelgen.analysis.tree import LoopNode, Order
from kernelgen.analysis.types import infer_types, type_of
from kernelgen.codegen.check_exits import add_exits
from kernelgen.codegen.check_hoisting import hoist_checks
from kernelgen.codegen.checks import Checking, check_notes, guard_empty_arrays, number_checks, without_checks
from kernelgen.codegen.device_inspectors import DeviceInspector, device_inspectors
from kernelgen.codegen.device_loops import DeviceLoopGenerator, can_read_data_bounds
from kernelgen.codegen.finite_checks import in_written_order
from kernelgen.codegen.inspectors import add_inspectors
from kernelgen.codegen.long_sums import block_long_sums, sum_accumulators
from kernelgen.codegen.loops import LoopGenerator
from kernelgen.codegen.memory import Memory
from kernelgen.codegen.nodes import (
    Allocation,
    Declare,
    For,
    Let,
    Program,
    Statement,
    Var,
    const,
    statements_of,
    values_in,
)
from kernelgen.codegen.placement.device import arrange_for_device
from kernelgen.codegen.placement.in_place import accumulate_in_place
from kernelgen.codegen.placement.run_time_checks import with_run_time_checks
from kernelgen.codegen.placement.sharing import with_shared_storage
from kernelgen.codegen.placement.simd_lanes import lanes_as_vectors
from kernelgen.codegen.placement.storage import Storage, host_storage
from kernelgen.codegen.plain import confirm_simd_loops, leave_unrolling_to_compiler, mark_simd_loops, tidy
from kernelgen.codegen.prefetches import add_prefetches
from kernelgen.codegen.probe import probe_of
from kernelgen.codegen.registers import keep_in_registers
from kernelgen.codegen.repeated_checks import share_repeated_checks
from kernelgen.codegen.reuse import reuse_storage
from kernelgen.codegen.scatters import privatise_updates
from kernelgen.codegen.undo import with_undo
from kernelgen.codegen.unroll import unroll
from kernelgen.codegen.vectors.loops import vectorize
from kernelgen.codegen.vectors.searches import skip_blocks_of_searches
from kernelgen.codegen.verifier import verify
from kernelgen.errors import IllegalTransformError, KernelgenError, refusal_heading
from kernelgen.ir.data import AddressSpace, ArrayArgument, Scalar
from kernelgen.ir.foreign import preamble_texts
from kernelgen.ir.instruction import Role
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import NumType
from kernelgen.ir.subroutine import Subroutine
from kernelgen.ir.tags import TagKind
from kernelgen.ir.targets import target_object
from kernelgen.legality.data_bounds import DataBounds
from kernelgen.legality.plan import Plan
from kernelgen.legality.verdict import legal_plan
from kernelgen.polyhedra.budget import budget
from kernelgen.support.config import timed, verifies_passes

# In bytes. A thread's whole stack may be 128 KiB, as with musl, so more than this goes on the heap.
_MOST_ON_STACK = 32 * 1024
_MOST_ON_STACK_IN_ALL = 64 * 1024
# A longer program keeps its checks after its probe. They are a small part of it, and a copy takes long to compile.
_MOST_VALUES_COPIED = 250
_LONGEST_PROBE = 500
_ONLY_FOR_THE_CPU = ("share_repeated_checks", "privatise_updates", "skip_blocks_of_searches", "add_prefetches")


@dataclass(frozen=True)
class Machine:
    """What code is generated for: a CPU with vectors of `vector_bytes`, or a device if that is None.

    `loops_over_lanes` is set for a device that is really a CPU, and runs the lanes of a group in a loop.
    """

    vector_bytes: int | None = None
    loops_over_lanes: bool = False
    # The name of the target, for the user's C functions alone.
    target: str = "c"

    @property
    def is_device(self) -> bool:
        return self.vector_bytes is None


def all_types(plan: Plan, given: Mapping[str, NumType]) -> dict[str, NumType]:
    """Return the type of each variable. The written kernel decides them, so that no transform can change one."""
    kernel = plan.kernel
    types = infer_types(kernel, infer_types(kernel.written, given))
    for instruction in kernel.instructions:
        temporary = kernel.temporary_variables.get(instruction.staged or "")
        if temporary and temporary.type and instruction.role is Role.LOAD:
            natural = type_of(instruction.expression, types)
            if natural and natural.dtype != temporary.type.dtype:
                raise IllegalTransformError(
                    f"{refusal_heading('precompute', kernel.name, is_proven=False)}\n{temporary.name!r} is to be "
                    f"{temporary.dtype}, but the rule's values are {natural}. "
                    "Put a cast in the rule, or leave out dtype."
                )
            types[temporary.name] = natural or temporary.type
    return types


def arrange(plan: Plan, machine: Machine, types: Mapping[str, NumType] | None) -> tuple[Plan, dict[str, Storage]]:
    """Return the plan as a machine runs it, and the storage of its temporaries.

    Without `types`, the steps that need them are skipped.
    """
    if types:
        plan = accumulate_in_place(plan, types, machine.is_device)
    if machine.is_device:
        plan, storage = arrange_for_device(plan, types)
        # This raises if a loop's bounds cannot be read in front of it. The automatic scheduler must learn that here.
        order = Order(plan.tree)
        DataBounds(plan.kernel, order, functools.partial(can_read_data_bounds, plan.kernel, order))
        return plan, storage
    if types:
        plan = lanes_as_vectors(plan, types)
    order = Order(plan.tree)
    storage = host_storage(plan.kernel, order)
    if types:
        for group in _heap_groups(plan, storage.values(), types):
            storage |= with_shared_storage(plan.kernel, order, group, types)
    return plan, storage


def _heap_groups(plan: Plan, storages: Iterable[Storage], types: Mapping[str, NumType]) -> list[list[Storage]]:
    """Return the arrays that are too large for the stack, in groups whose members may share memory.

    An array that is private to a thread can share only with those that are declared in the same loop.
    """
    groups: dict[tuple[LoopNode, ...], list[Storage]] = defaultdict(list)
    for storage in storages:
        if not storage.axes:
            continue
        size = storage.constant_size
        if not size or size * types[storage.name].dtype.itemsize > _MOST_ON_STACK:
            groups[storage.home if _is_per_thread(plan, storage) else ()].append(storage)
    return list(groups.values())


def _is_per_thread(plan: Plan, storage: Storage) -> bool:
    """Return whether an array is private to iterations that may run at once. Its declaration must then show that."""
    return any(plan.kernel.tag(loop.name).kind in (TagKind.GROUP, TagKind.SIMD) for loop in storage.home)


def _cpu_statements(plan: Plan, memory: Memory) -> tuple[tuple[Statement, ...], list[Allocation]]:
    """Return the statements for a CPU, and the heap allocations of the arrays that are not on the stack."""
    declarations: dict[LoopNode | None, list[Statement]] = defaultdict(list)
    allocations = []
    on_stack = 0
    for name, storage in memory.storage.items():
        home = declarations[storage.home[-1] if storage.home else None]
        dtype = memory.types[name].dtype
        size = storage.constant_size and storage.constant_size * dtype.itemsize
        if name not in memory.buffers:
            home.append(Let(Var(name, dtype), const(0, dtype)))
        elif size and size <= _MOST_ON_STACK and on_stack + size <= _MOST_ON_STACK_IN_ALL:
            home.append(Declare(memory.buffers[name]))
            on_stack += size
        elif _is_per_thread(plan, storage):
            allocations.append(Allocation(memory.buffers[name], per_thread=True))
            home.append(Declare(memory.buffers[name], pool=f"{name}'pool"))
        else:
            allocations.append(Allocation(memory.buffers[name]))
    return LoopGenerator(plan, memory, declarations).generate(), allocations


def _device_statements(
    plan: Plan, memory: Memory, machine: Machine, inspectors: Mapping[str, DeviceInspector]
) -> tuple[tuple[Statement, ...], list[Allocation]]:
    """Return the statements for a device, and the allocations of the temporaries in global memory."""
    body = DeviceLoopGenerator(plan, memory, machine.loops_over_lanes, inspectors).generate()
    in_global = (name for name, storage in memory.storage.items() if storage.space is AddressSpace.GLOBAL)
    for_inspectors = (allocation for inspector in inspectors.values() for allocation in inspector.allocations)
    return body, [*(Allocation(memory.buffers[name]) for name in in_global), *for_inspectors]


def _inspectors(
    checked: Plan, arranged: Plan, memory: Memory, arrays: Sequence[ArrayArgument]
) -> dict[str, DeviceInspector]:
    """Return the inspectors for a device. They are cut from the scalar code that a CPU would run."""
    if not checked.unproven:
        return {}
    scalar = Memory(
        checked.kernel,
        arrays,
        host_storage(checked.kernel, Order(checked.tree)),
        memory.types,
        memory.checking,
        memory.target,
    )
    return device_inspectors(arranged, _cpu_statements(checked, scalar)[0], memory.with_all_extents)


def _subroutines(called: Iterable[object], is_debug: bool) -> tuple[Program, ...]:
    """Generate the subroutines among the called functions, each after those that it calls.

    They are plain sequential code, so any machine will do.
    """
    programs: dict[str, Program] = {}
    for subroutine in sorted((function for function in called if isinstance(function, Subroutine)), key=repr):
        kernel = subroutine.kernel
        kernel = replace(kernel, options=replace(kernel.options, debug=True)) if is_debug else kernel
        program = generate(kernel, kernel.args, Machine(vector_bytes=16), Checking())
        programs |= {inner.name: inner for inner in program.subroutines}
        programs[repr(subroutine)] = replace(program, name=repr(subroutine), subroutines=())
    return tuple(programs.values())


def generate(kernel: KernelIR, args: Sequence[ArrayArgument | Scalar], machine: Machine, checking: Checking) -> Program:
    """Check a kernel's schedule, and lower it to a program. `args` are the arguments as the caller lays them out."""
    plan = legal_plan(kernel)
    if kernel.options.check_finite and machine.is_device:
        raise KernelgenError(f"check_finite is for the target 'c', not for {machine.target!r}. Run the kernel there.")
    if checking.checks_finite:
        kernel = in_written_order(kernel)
        plan = legal_plan(kernel)
    with budget("code generation"):
        with timed("infer_types"):
            types = all_types(plan, {arg.name: arg.type for arg in args if arg.type})
        with timed("with_run_time_checks"):
            plan, types = with_run_time_checks(plan, types, machine.is_device)
        with timed("arrange"):
            checked, (plan, storage) = plan, arrange(plan, machine, types)
        with timed("generate_loops"):
            arrays = [arg for arg in args if isinstance(arg, ArrayArgument)]
            memory = Memory(plan.kernel, arrays, storage, types, checking, target_object(kernel.target, machine.target))
            inspectors = _inspectors(checked, plan, memory, arrays) if machine.is_device else {}
            if machine.is_device:
                body, allocations = _device_statements(plan, memory, machine, inspectors)
            else:
                body, allocations = _cpu_statements(plan, memory)
    program = number_checks(_assemble(kernel, args, memory, body, allocations))
    program = replace(program, notes=tuple(note for inspector in inspectors.values() for note in inspector.notes))
    if program.checks and not checking.has_status:
        # The caller could not be told of a fault.
        dropped = [f"whether {fault.summary()}" for fault in program.checks]
        program = replace(without_checks(program), unchecked=(*program.unchecked, *dropped))
    _verify(program, "generate_loops")

    if program.checks and checking.kept and checking.repeated_loops:
        with budget("code generation"), timed("with_undo"):
            program = with_undo(program, plan, checking) or program
        _verify(program, "with_undo")
    is_guarded = program.checks and checking.kept and not program.undoes_failures
    probe = _probe(plan, program, checking.kept) if is_guarded else None
    program = replace(program, notes=(*program.notes, *check_notes(program, checking, has_probe=probe is not None)))
    after_probe = None
    if probe and _gains_without_checks(program):
        unchecked = replace(program, body=without_checks(program).body)
        _verify(unchecked, "without_checks")
        after_probe = _optimised(unchecked, machine, memory)
    program = _optimised(program, machine, memory)
    return replace(program, probe=_optimised(probe, machine, memory) if probe else None, after_probe=after_probe)


def _gains_without_checks(program: Program) -> bool:
    """Return whether a copy without checks is worth compiling. In a `simd` loop, they become one test per vector."""
    has_simd = any(each.tag.kind is TagKind.SIMD for each in statements_of(For, program.body))
    return not has_simd and len(list(values_in(program.body))) <= _MOST_VALUES_COPIED


def _assemble(
    kernel: KernelIR,
    args: Sequence[ArrayArgument | Scalar],
    memory: Memory,
    body: tuple[Statement, ...],
    allocations: Iterable[Allocation],
) -> Program:
    """Return the program for some statements, with the tables and functions that they use."""
    read = memory.kernel.read_variables
    tables = memory.kernel.tables.items()
    return Program(
        name=kernel.name,
        arguments=tuple(memory.buffers.get(arg.name) or Var(arg.name, memory.types[arg.name].dtype) for arg in args),
        integers=frozenset(arg.name for arg in args if isinstance(arg, Scalar) and arg.type and arg.type.is_index),
        allocations=tuple(allocations),
        body=body,
        options=kernel.options,
        entry_checks=memory.checking.entry_checks,
        reports_index=memory.checking.reports_index,
        unchecked=tuple(memory.unchecked),
        tables=tuple((memory.buffers[name], array.table) for name, array in tables if array.table and name in read),
        preambles=preamble_texts(memory.kernel, memory.target, memory.types.values(), memory.functions.values()),
        subroutines=_subroutines((each.callable for each in memory.functions.values()), kernel.options.is_debug),
    )


def _probe(plan: Plan, program: Program, outputs: frozenset[str]) -> Program | None:
    """Return a program that makes the same checks without writing `outputs`, if there is one."""
    order = Order(plan.tree)
    with budget("code generation"), timed("probe"):
        probe = probe_of(program, outputs, lambda name: reads_precede_writes(plan.kernel, order, name, name))
    if not probe:
        return None
    _verify(probe, "probe")
    # One that repeats most of a long program takes long to compile, and runs longer than saving the outputs would.
    size, whole = (len(list(values_in(each.body))) for each in (probe, program))
    return None if size > _LONGEST_PROBE and 2 * size > whole else probe


def _verify(program: Program, after_pass: str) -> None:
    if verifies_passes():
        verify(program, after_pass)


def _optimised(program: Program, machine: Machine, memory: Memory) -> Program:
    """Run the passes on the statement tree, in order."""
    passes: dict[str, Callable[[Program], Program]] = {
        # First, while each array is accessed as it was written.
        "add_inspectors": functools.partial(add_inspectors, has_all_extents=memory.with_all_extents),
        "privatise_updates": functools.partial(privatise_updates, has_all_extents=memory.with_all_extents),
        # Before vectorize, which can then load neighbouring elements as one vector.
        "hoist_checks": functools.partial(hoist_checks, is_device=machine.is_device),
        "share_repeated_checks": share_repeated_checks,
        # After these two, so that only the checks that are left get guards.
        "guard_empty_arrays": guard_empty_arrays,
        # After hoist_checks, since a search may have no checks left. Before vectorize, for which it makes loops.
        "skip_blocks_of_searches": functools.partial(skip_blocks_of_searches, has_all_extents=memory.with_all_extents),
        "vectorize": functools.partial(vectorize, vector_bytes=machine.vector_bytes),
        # After vectorize, so that each vector body is made once and then copied.
        "unroll": unroll,
        # After unroll, which gives the elements of a tile constant offsets.
        "keep_in_registers": functools.partial(keep_in_registers, is_device=machine.is_device),
        # After keep_in_registers, which takes loads out of loops.
        "add_prefetches": add_prefetches,
        # After keep_in_registers, so that the accumulators are variables.
        "block_long_sums": functools.partial(block_long_sums, names=sum_accumulators(memory.kernel, memory.types)),
        # After keep_in_registers, which leaves a loop with an exit alone.
        "add_exits": functools.partial(add_exits, is_device=machine.is_device),
        # Last, since the others tell buffers apart by name.
        "reuse_storage": functools.partial(reuse_storage, storage=memory.storage, buffers=memory.buffers),
    }
    if program.options.is_plain and not machine.is_device:
        passes |= {"vectorize": mark_simd_loops, "unroll": leave_unrolling_to_compiler}
        passes |= {"tidy": tidy, "confirm_simd_loops": confirm_simd_loops}
        del passes["skip_blocks_of_searches"], passes["add_prefetches"]
    for name, step in passes.items():
        if machine.is_device and name in _ONLY_FOR_THE_CPU:
            continue
        with timed(name):
            program = step(program)
        _verify(program, name)
    return program
