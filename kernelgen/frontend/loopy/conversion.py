"""The passes from a loopy program to a kernel's IR, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.data import InameImplementationTag, UnrollHintTag
from loopy.symbolic import WalkMapper, get_dependencies

from kernelgen.analysis.tree import tree_as_listed
from kernelgen.analysis.written_order import written_order
from kernelgen.elaboration.build import exclusive_groups, finished
from kernelgen.errors import KernelgenError
from kernelgen.frontend.loopy import lock_step, variables
from kernelgen.frontend.loopy.arithmetic import UNSIGNED
from kernelgen.frontend.loopy.expressions import Expressions
from kernelgen.frontend.loopy.instructions import Instructions, LoopyDomains, nesting_rules
from kernelgen.frontend.loopy.preparation import kernels_of, prepared
from kernelgen.frontend.loopy.separate_arrays import with_parts_as_arguments
from kernelgen.ir.data import AddressSpace, ArrayVariable
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import Assumption, KernelIR, Options
from kernelgen.ir.printing import show
from kernelgen.ir.tags import Tag, TagKind, parse_tag
from kernelgen.ir.verifier import verified
from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.region import Region
from kernelgen.support.config import timed
from kernelgen.syntax.domains import parse_domain
from kernelgen.syntax.subscripts import Subscripts


class _IndexNames(WalkMapper):  # type: ignore[misc]
    """Collects the names in the indices of expressions."""

    def __init__(self) -> None:
        super().__init__()
        self.names = set[str]()

    def map_subscript(self, expr: p.Subscript) -> None:
        self.names.update(get_dependencies(expr.index))

    map_linear_subscript = map_subscript


def _parameters(kernel: lp.LoopKernel, sizes: set[str]) -> frozenset[str]:
    """Return the scalars that isl must know: the `sizes`, and integers in indices, predicates and calls."""
    scalars = {arg.name: variables.dtype_of(arg) for arg in kernel.args if isinstance(arg, lp.ValueArg)}
    others = {name for name, dtype in scalars.items() if dtype is None or dtype.kind in "iu"} - sizes
    # Their arithmetic wraps, so a predicate on one is not affine anyway.
    unsigned = {name for name, dtype in scalars.items() if dtype in UNSIGNED}
    finder = _IndexNames()
    if not others:
        return frozenset(sizes.intersection(scalars))
    for instruction in kernel.instructions:
        if isinstance(instruction, lp.MultiAssignmentBase):
            finder((*instruction.assignees, instruction.expression))
        tested = set[str]().union(*map(get_dependencies, instruction.predicates)) - unsigned
        if isinstance(instruction, lp.CallInstruction):
            # A callee may take it as a size.
            tested |= get_dependencies(instruction.expression)
        finder.names.update(name for name in tested & others if scalars[name] is not None)
    return frozenset((sizes | (others & finder.names)).intersection(scalars))


def _loop_tags(kernel: lp.LoopKernel) -> dict[str, Tag]:
    tags = {}
    for name, iname in kernel.inames.items():
        for tag in (tag for tag in iname.tags if isinstance(tag, InameImplementationTag)):
            has_count = isinstance(tag, UnrollHintTag) and tag.value
            spelling = f"unr_hint.{tag.value}" if has_count else {"forceseq": "for"}.get(str(tag), str(tag))
            try:
                tags[name] = parse_tag(spelling)
            except KernelgenError:
                raise KernelgenError(f"from_loopy cannot carry the tag {tag} of loop {name!r}") from None
            if tags[name].kind is TagKind.AUTO_LANE:
                raise KernelgenError(f"loop {name!r} is still tagged l.auto; loopy's assign_automatic_axes settles it")
    return tags


def _options(kernel: lp.LoopKernel) -> Options:
    given = kernel.options
    flags = given.build_options or ()
    flags = flags.split() if isinstance(flags, str) else flags
    relaxed = {"-cl-fast-relaxed-math", "-cl-unsafe-math-optimizations"}
    return Options(
        fastmath=not relaxed.isdisjoint(flags),
        build_options=tuple(flag for flag in flags if not flag.startswith("-cl-")),
        write_code=bool(given.write_code),
        trace_assignments=bool(given.trace_assignments),
        trace_assignment_values=bool(given.trace_assignment_values),
        return_dict=bool(given.return_dict),
    )


def _written(kernel: lp.LoopKernel, program: lp.TranslationUnit, parallel: Mapping[str, Tag]) -> KernelIR:
    """Return a kernel's variables and instructions, in an order that respects their dependencies."""
    domains = LoopyDomains(list(map(parse_domain, kernel.domains)), kernel.get_written_variables())
    assumed = Region.from_isl(kernel.assumptions)
    # What is assumed of a bound from data cannot be checked at the call, and so is not relied on.
    assumed = assumed.without(assumed.names - kernel.arg_dict.keys())
    parameters = _parameters(kernel, {*domains.parameters, *assumed.names, *variables.layout_names(kernel)})
    args = tuple(variables.argument(arg, parameters) for arg in kernel.args)
    used = kernel.get_read_variables() | kernel.get_written_variables()
    temporaries = {name: variables.temporary(each) for name, each in kernel.temporary_variables.items() if name in used}
    arrays = {each.name: each for each in (*args, *temporaries.values()) if isinstance(each, ArrayVariable)}

    subscripts = Subscripts(arrays, domains, lambda message, _: KernelgenError(message))
    expressions = Expressions(kernel, program, parameters.union(domains.owner), subscripts)
    rules = nesting_rules(kernel, domains, {loop: lock_step.rank(tag) for loop, tag in parallel.items()})
    translator = Instructions(expressions, domains, rules, arrays)
    instructions = [translator.translate(each, number) for number, each in enumerate(kernel.instructions, 1)]
    final = {each.id for each in kernel.instructions if each.depends_on_is_final}
    exclusive = exclusive_groups((each.id, each.groups, each.conflicts_with_groups) for each in kernel.instructions)
    return KernelIR(
        kernel.name,
        args,
        temporaries,
        tuple(written_order(instructions, final, (), exclusive)),
        () if Region.everything() <= assumed else (Assumption(show(condition_of(assumed)), assumed),),
        _options(kernel),
        domains=domains.listed,
        tags=variables.user_tags_of(kernel),
        loop_user_tags={loop: tags for loop, iname in kernel.inames.items() if (tags := variables.user_tags_of(iname))},
        callables_table=expressions.functions.c_functions,
        is_entrypoint=kernel.name in program.entrypoints,
        preambles=tuple((str(key), str(text)) for key, text in expressions.functions.preambles()),
    )


def _address_space(kernel: lp.LoopKernel, name: str) -> AddressSpace:
    """Return where loopy keeps a temporary. One that it has not placed, or that the conversion made, is private."""
    space = kernel.temporary_variables[name].address_space if name in kernel.temporary_variables else lp.auto
    return AddressSpace.PRIVATE if space is lp.auto else AddressSpace(int(space))


def _kernel(kernel: lp.LoopKernel, program: lp.TranslationUnit, keeps_tags: bool) -> KernelIR:
    tags = _loop_tags(kernel)
    parallel = {loop: tag for loop, tag in tags.items() if tag.is_parallel}
    result = finished(_written(kernel, program, parallel))
    if parallel := {loop: tag for loop, tag in parallel.items() if loop in result.all_inames()}:
        spaces = {name: _address_space(kernel, name) for name in result.temporary_variables}
        result = lock_step.in_lock_step(result, parallel, spaces, joins_strips=not keeps_tags)
    elif any(not each.marker for each in result.instructions):
        result = result.with_instructions(lock_step.without_markers(tree_as_listed(result.instructions)))

    loops = result.all_inames()
    kept = {loop: tag for loop, tag in tags.items() if loop in loops and keeps_tags}
    sequential = (tuple(n for n in each if n in loops and n not in parallel) for each in sorted(kernel.loop_priority))
    priorities = tuple(each for each in sequential if len(each) > 1 and keeps_tags)
    if kept or priorities:
        result = replace(result.with_meaning(), iname_tags=kept, priorities=priorities)
    return verified(result, "from_loopy")


def converted(
    program: lp.TranslationUnit,
    entrypoint: str,
    keeps_tags: bool,
    dtypes: Mapping[str, np.dtype],
    takes_parts: bool = False,
) -> KernelIR:
    """Return the kernel `entrypoint`, with the program's other kernels as its callees.

    `dtypes` are for the arguments that declare none. With `takes_parts`, the parts of "sep" arrays are arguments.
    """
    with timed("loopy's own passes"):
        program = prepared(program, entrypoint, dtypes)
        program = program.with_kernel(with_parts_as_arguments(program[entrypoint])) if takes_parts else program
    with budget("from_loopy"), timed("from_loopy"):
        kernels = {each.name: _kernel(each, program, keeps_tags) for each in kernels_of(program)}
    functions = {name: function for each in kernels.values() for name, function in each.callables_table.items()}
    main = kernels.pop(entrypoint)
    callees = {name: replace(each, callables_table={}) for name, each in kernels.items()}
    return replace(main, callables_table={**functions, **callees})
