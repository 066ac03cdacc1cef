"""Classification of the names in a kernel's text as arrays, scalars, parameters and temporaries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import pymbolic.primitives as p

from kernelgen.errors import KernelgenError, Place, unknown
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary, auto, offset_parameter
from kernelgen.ir.expr import SWEPT, Expr, Minus, Negative, expand_rules, is_access, parts, variables, walk
from kernelgen.ir.numtype import INDEX
from kernelgen.ir.printing import operands
from kernelgen.support.signatures import name_list
from kernelgen.syntax.layouts import with_stride_parameters
from kernelgen.syntax.nests import Domains
from kernelgen.syntax.statements import ParsedStatement, written_by

Declaration = ArrayArgument | Scalar | Temporary


@dataclass(frozen=True)
class Variables:
    """A kernel's variables. `parameters` are the names of the arguments that serve as sizes or in indices."""

    args: tuple[ArrayArgument | Scalar, ...]
    temporaries: dict[str, Temporary]
    parameters: frozenset[str]


def _has_auto_offset(array: ArrayArgument) -> bool:
    # Until `_named` replaces it, a declaration's offset may be `auto` instead of an expression.
    offset: object = array.offset
    return offset is auto


def _named(entry: Declaration, name: str) -> Declaration:
    """Return a declaration under this name, with a parameter for an offset or a stride that is `auto`."""
    entry = replace(entry, name=name)
    if isinstance(entry, ArrayArgument) and _has_auto_offset(entry):
        entry = replace(entry, offset=offset_parameter(name))
    return with_stride_parameters(entry) if isinstance(entry, ArrayVariable) else entry


def split_declarations(kernel_data: Iterable[object]) -> list[Declaration | str]:
    """Return a user's `kernel_data` with one entry for each name.

    A bare name stands for an argument whose kind is to be inferred, and "..." for all undeclared arguments.
    """
    entries: list[Declaration | str] = []
    for entry in kernel_data:
        if isinstance(entry, Declaration):
            entries += [_named(entry, name) for name in name_list(entry.name)]
        elif entry is Ellipsis or isinstance(entry, str):
            given_names = name_list("..." if entry is Ellipsis else entry)
            entries += [name for name in given_names if not (name == "..." and name in entries)]
        else:
            raise KernelgenError(
                f"kernel_data takes GlobalArg, ValueArg, TemporaryVariable, names and ..., not {entry!r}"
            )
    names = [entry if isinstance(entry, str) else entry.name for entry in entries]
    if len(set(names)) < len(names):
        raise KernelgenError(f"{max(names, key=names.count)!r} is declared twice")
    return entries


def _index_names(index: Expr) -> Iterator[str]:
    """Yield the names that an index uses in integer arithmetic, outside any call, cast or subscript."""
    if isinstance(index, p.Variable):
        yield index.name
    elif isinstance(index, (Minus, Negative)):
        yield from _index_names(index.child)
    elif isinstance(index, (p.Sum, p.Product, p.FloorDiv, p.Remainder, p.Min, p.Max)):
        for operand in operands(index):
            yield from _index_names(operand)


def _layout_names(entry: Declaration | str) -> set[str]:
    """Return the names in a declaration's shape, bounds, strides and offset."""
    if not isinstance(entry, ArrayVariable):
        return set()
    offset = entry.offset if isinstance(entry, ArrayArgument) else 0
    sizes = (*(entry.shape or ()), *entry.lower_bounds, *(entry.strides or ()), offset)
    return variables(*(size for size in sizes if size is not None))


def _declarations(
    statements: Sequence[ParsedStatement], entries: Sequence[Declaration | str]
) -> dict[str, Declaration]:
    """Return the declarations in `entries`, together with the temporaries that statements declare with `<>`."""
    declared = {entry.name: entry for entry in entries if not isinstance(entry, str)}
    for statement in statements:
        for name, declared_type in statement.declares:
            earlier = declared.get(name) or Temporary(name, order="C")
            if not isinstance(earlier, Temporary) or name in entries:
                raise KernelgenError(
                    f"{name!r} is an argument, and cannot be a temporary too", statement.place.at(name)
                )
            if earlier.type and declared_type not in (None, earlier.type):
                raise KernelgenError(f"{name!r} is declared with two dtypes", statement.place.at(name))
            declared[name] = replace(earlier, type=declared_type) if declared_type else earlier
    return declared


@dataclass
class _Usage:
    """How a kernel's text uses its names."""

    written: set[str]
    # The names that must be arrays or temporaries, because they are written, indexed or have fields.
    in_memory: set[str]
    in_indices: set[str] = field(default_factory=set)
    first_place: dict[str, Place | None] = field(default_factory=dict)


def _usage(statements: Sequence[ParsedStatement], domains: Domains) -> _Usage:
    written = written_by(statements)
    usage = _Usage(written, in_memory=set(written))
    exprs: list[tuple[Expr, Place | None]] = [(expr, s.place) for s in statements for expr in s.expressions]
    exprs += [(domains.data[name], domain.place) for domain in domains.listed for name in domain.elements]
    for expr, place in exprs:
        for node in walk(expand_rules(expr)):
            # A name with a prime is a placeholder that kernelgen made.
            if is_access(node) and not parts(node)[0].startswith("'"):
                name, index = parts(node)
                if name not in usage.first_place:
                    usage.first_place[name] = place and place.at(name)
                if index:
                    usage.in_memory.add(name)
                for axis in index:
                    usage.in_indices.update(_index_names(axis))
            elif isinstance(node, p.Lookup) and is_access(node.aggregate):
                usage.in_memory.add(parts(node.aggregate)[0])
    usage.in_indices.difference_update(SWEPT)
    return usage


def _refuse_mixed_uses(usage: _Usage, declared: Mapping[str, Declaration], sizes: Set[str], domains: Domains) -> None:
    """Raise if a loop, a size or a ValueArg is also used as a variable in memory."""
    for name in sorted(usage.in_memory | declared.keys()):
        place = usage.first_place.get(name)
        if name in domains.owner:
            raise KernelgenError(f"{name!r} is a loop, so it cannot be declared, indexed or assigned to", place)
        if name in usage.in_memory and name in sizes:
            raise KernelgenError(
                f"{name!r} is a parameter of a domain or shape, so it cannot be an array or be assigned to", place
            )
        if name in usage.in_memory and isinstance(declared.get(name), Scalar):
            raise KernelgenError(f"{name!r} is a ValueArg, so it cannot be indexed or assigned to", place)


def _refuse_writes_to_constants(result: Variables, usage: _Usage) -> None:
    for arg in result.args:
        if isinstance(arg, ArrayArgument) and arg.declared_output is False and arg.name in usage.written:
            message = f"{arg.name!r} is written, but declared with is_output=False"
            raise KernelgenError(message, usage.first_place[arg.name])
    for name in usage.written:
        if name in result.temporaries and result.temporaries[name].table:
            raise KernelgenError(f"{name!r} has an initializer, so it cannot be assigned to", usage.first_place[name])


def _completed(entry: Declaration | str, usage: _Usage, parameters: Set[str], default: ArrayArgument) -> Declaration:
    """Return a full declaration: a bare name gets a kind, an array an order, and a parameter the index type."""
    if isinstance(entry, str):
        entry = _named(default, entry) if entry in usage.in_memory else Scalar(entry)
    if isinstance(entry, ArrayVariable):
        return replace(entry, order=entry.order or default.order)
    if entry.name not in parameters:
        return entry
    if entry.type and entry.type.kind not in "iu":
        raise KernelgenError(f"{entry.name!r} is used as a size or index, so it must be an integer, not {entry.type}")
    return replace(entry, type=replace(INDEX, dtype=(entry.type or INDEX).dtype))


def find_variables(
    statements: Sequence[ParsedStatement],
    domains: Domains,
    entries: Sequence[Declaration | str],
    assumed: Iterable[str],
    default: ArrayArgument,
) -> Variables:
    """Return a kernel's arguments, temporaries and parameters, from its declarations and the uses of its names.

    `assumed` are the names in its assumptions, and `default` has the attributes of undeclared arrays.
    """
    declared = _declarations(statements, entries)
    usage = _usage(statements, domains)
    usage.in_memory.update(name for name, entry in declared.items() if isinstance(entry, ArrayVariable))

    # Sizes are the names in domains, layouts and assumptions. They need no declaration.
    sizes = domains.parameters.union(*map(_layout_names, entries))
    for name in assumed:
        if name in domains.owner or name not in {*sizes, *usage.first_place, *declared}:
            raise KernelgenError(f"in the assumptions: {unknown('parameter', name, sizes)}")
    sizes.update(assumed)
    _refuse_mixed_uses(usage, declared, sizes, domains)
    sizes.update(
        name for name, entry in declared.items() if isinstance(entry, Scalar) and entry.type and entry.type.is_index
    )

    # The other parameters are the scalars that indices use.
    parameters = sizes | (usage.in_indices - usage.in_memory - domains.owner.keys())
    known = {*domains.owner, *declared, *sizes, *(entry for entry in entries if isinstance(entry, str))}
    for name in sorted(parameters - known):
        if _looks_like_misspelt_loop(name, statements, domains):
            raise KernelgenError(
                f"{unknown('loop', name, domains.owner)} If it is an argument, declare it: ValueArg({name!r}).",
                usage.first_place[name],
            )
    if _has_auto_offset(default):
        offsets = {offset_parameter(name).name for name in usage.in_memory - declared.keys()}
        sizes, parameters = sizes | offsets, parameters | offsets

    undeclared = sorted({*usage.first_place, *sizes} - domains.owner.keys() - declared.keys() - set(entries))
    if "..." not in entries:
        for name in undeclared:
            if name not in sizes:
                raise KernelgenError(unknown("variable", name, known), usage.first_place[name])
        entries = [*entries, "..."]
    in_order = [each for entry in entries for each in (undeclared if entry == "..." else [entry])]
    completed = [_completed(entry, usage, parameters, default) for entry in in_order]

    args = tuple(entry for entry in completed if not isinstance(entry, Temporary))
    temporaries = {
        name: entry if entry.order else replace(entry, order="C")
        for name, entry in declared.items()
        if isinstance(entry, Temporary)
    }
    result = Variables(args, temporaries, frozenset(parameters))
    _refuse_writes_to_constants(result, usage)
    return result


def _looks_like_misspelt_loop(name: str, statements: Sequence[ParsedStatement], domains: Domains) -> bool:
    """Return whether an undeclared name in an index is more likely a misspelt loop than an argument.

    It is if it stands in an index that has no loop, and it is a prefix of a loop's name or the other way round.
    """
    indices = (
        set(_index_names(axis))
        for statement in statements
        for expr in statement.expressions
        for node in walk(expand_rules(expr))
        if isinstance(node, p.Subscript)
        for axis in node.index_tuple
    )
    stands_alone = any(name in names and names.isdisjoint(domains.owner) for names in indices)
    return stands_alone and any(name.startswith(loop) or loop.startswith(name) for loop in domains.owner)
