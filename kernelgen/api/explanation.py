"""`explain`: what a kernel's schedule is, in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol, runtime_checkable

from kernelgen.analysis.tree import Barrier, Launch, LoopNode, Node, loops_in
from kernelgen.analysis.types import infer_types
from kernelgen.api.blame import blaming_steps, require_legal
from kernelgen.api.compilation import CompiledKernel
from kernelgen.api.emitted_program import emitted_program, machine_for
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.codegen.pipeline import arrange
from kernelgen.codegen.placement.storage import Storage
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.ir.numtype import NumType
from kernelgen.ir.printing import show
from kernelgen.ir.tags import SEQUENTIAL, Tag
from kernelgen.legality.plan import completed
from kernelgen.legality.verdict import legal_plan
from kernelgen.polyhedra.budget import budget
from kernelgen.support.signatures import checked

_ON_THE_CPU = {"g": "threads", "l": "inner loop", "vec": "SIMD", "simd": "SIMD", "unr": "unrolled", "ilp": "unrolled"}
_ON_A_DEVICE = {"g": "groups", "l": "lanes", "unr": "unrolled", "ilp": "unrolled"}
# The comments on the steps that the check takes on trust.
_STEP_COMMENTS = {
    "redefine": "the order at that point was declared the meaning",
    "assume_independent": "vouched for, not proven",
}


@runtime_checkable
class JittedFunction(Protocol):
    """What `explain` and the pictures need of a function under `jit`."""

    def kernel(self) -> Kernel: ...

    def explain(self) -> str: ...


def kernel_of(shown: Kernel | CompiledKernel | JittedFunction, function: str) -> Kernel:
    """Return the kernel behind what a user has passed to `function`."""
    if isinstance(shown, JittedFunction):
        return shown.kernel()
    if isinstance(shown, CompiledKernel):
        return shown.kernel
    require_kernel(shown, function)
    return shown


def meanings_of_tags(target: str) -> Mapping[str, str]:
    """Return what a loop becomes on a target, by the kind of its tag."""
    return _ON_A_DEVICE if target in ("opencl", "cuda") else _ON_THE_CPU


def _tag_text(tag: Tag, meanings: Mapping[str, str]) -> str:
    if tag == SEQUENTIAL:
        return ""
    return f"  [{tag}: {meanings[tag.kind]}]" if tag.kind in meanings else f"  [{tag}]"


def _cannot_be_unrolled(loop: LoopNode) -> bool:
    """Return whether a loop holds a launch, or a loop with barriers. Those are never duplicated."""
    inner = list(loops_in(loop.body))
    has_launch = any(isinstance(node, Launch) for each in (loop, *inner) for node in each.body)
    return has_launch or any(isinstance(node, Barrier) for each in inner for node in each.body)


def _tree_lines(kernel: KernelIR, nodes: Iterable[Node], meanings: Mapping[str, str], indent: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Launch):
            yield f"{indent}launch"
            yield from _tree_lines(kernel, node.body, meanings, indent + "  ")
        elif isinstance(node, LoopNode):
            for_this_loop = {**meanings, "unr": "kept as a loop"} if _cannot_be_unrolled(node) else meanings
            yield f"{indent}for {node.name}{_tag_text(kernel.tag(node.name), for_this_loop)}"
            yield from _tree_lines(kernel, node.body, meanings, indent + "  ")
        elif isinstance(node, Barrier):
            yield f"{indent}barrier"
        else:
            yield indent + str(kernel.shown(node))


def _storage_text(storage: Storage, is_device: bool) -> str:
    shape = f"[{', '.join(map(show, storage.shape))}]" if storage.axes else ""
    count = f"one for each iteration of {storage.home[-1].name}" if storage.home else "one"
    reuse = f", in the memory of {storage.successor_of}" if storage.successor_of else ""
    return f"  {storage.name}{shape}: {storage.space.name.lower() if is_device else count}{reuse}"


def _schedule_lines(kernel: KernelIR, target: str, types: Mapping[str, NumType] | None) -> Iterator[str]:
    """Yield the lines about the loops as they run, and about where the temporaries are stored."""
    machine = machine_for(kernel, target)
    plan = legal_plan(kernel)
    with budget("explain"):
        if types is not None:
            types = infer_types(plan.kernel, infer_types(kernel.written, types))
        plan, storage = arrange(plan, machine, types)
    yield "loops, checked against the written order:"
    yield from _tree_lines(plan.kernel, plan.tree, meanings_of_tags(target), "  ")
    if storage:
        yield "temporaries:"
        yield from (_storage_text(each, machine.is_device) for each in storage.values())


def _code_lines(
    kernel: KernelIR, target: str, types: Mapping[str, NumType] | None, versions: Mapping[str, tuple[str, ...]]
) -> list[str]:
    """Return the lines about the loops as they run, and about the code for each set of dtypes."""
    declared = infer_types(kernel.written, {}, partial=True)
    has_types = declared.keys() >= kernel.written.arrays.keys() | kernel.arg_dict.keys()
    if not types:
        types = {} if has_types else None
    lines = list(_schedule_lines(kernel, target, types))
    if not versions and has_types:
        # A call from Python knows every extent, as an emitted function does only under this option.
        options = replace(kernel.options, check_bounds=kernel.options.check_bounds is not False)
        versions = {"the declared dtypes": emitted_program(replace(kernel, options=options), target).notes}
    for dtypes, notes in versions.items():
        lines += [f"with {dtypes}:", *(f"  {note}" for note in notes or ["no explicit vectors"])]
    if not versions:
        lines.append("Vectors and registers are decided once the dtypes are known.")
    return lines


def _declaration_lines(kernel: Kernel) -> Iterator[str]:
    """Yield the lines about a kernel's steps, its assumptions, and the options that it changes."""
    if kernel.history:
        yield "steps:"
    for step in kernel.history:
        yield f"  {step}  # {_STEP_COMMENTS[step.name]}" if step.name in _STEP_COMMENTS else f"  {step}"
    yield from map(str, kernel.decisions)
    for assumption in kernel.assumptions:
        yield f"assumes {assumption.text}"
    for name, value in vars(kernel.options).items():
        if value != getattr(Options, name):
            yield f"option {name}={value}"


@checked
def explain(kernel: Kernel | CompiledKernel | JittedFunction, target: str | None = None) -> str:
    """Describe the steps that made a kernel, its loops as they run, and where its temporaries live.

    Given dtypes, or a compiled kernel that has run, it also says which loops became vectors,
    what is kept in registers, and what is checked. The loops are then those of the latest dtypes.
    `target` is the compiled kernel's own, or "c". Of a jitted function it explains the latest version.
    """
    if isinstance(kernel, JittedFunction):
        return explain(kernel.kernel(), target) if target else kernel.explain()
    versions: Mapping[str, tuple[str, ...]] = {}
    types: Mapping[str, NumType] | None = None
    if isinstance(kernel, CompiledKernel):
        target = target or kernel.target
        versions = kernel.executable.notes_by_dtypes if target == kernel.target else {}
        types = kernel.executable.latest_types
        kernel = kernel.kernel
    require_kernel(kernel, "explain")
    target = target or "c"

    lines = [f"kernel {kernel.name}, for target {target}", *_declaration_lines(kernel)]
    if target == "reference":
        all_notes = dict.fromkeys(note for notes in versions.values() for note in notes)
        return "\n".join([*lines, *(all_notes or ["interpreted in written order"])])
    require_legal(kernel)
    with blaming_steps(kernel):
        return "\n".join([*lines, *_code_lines(completed(kernel.ir), target, types, versions)])
