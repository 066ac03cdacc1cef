"""The call of `make_kernel` that gives a kernel without transforms."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import zip_longest

import pymbolic.primitives as p

from kernelgen.compat.to_python.literals import Literals
from kernelgen.errors import KernelgenError
from kernelgen.ir.data import ArrayArgument, ArrayVariable, Scalar, Temporary, Variable
from kernelgen.ir.domain import Domain
from kernelgen.ir.expr import (
    SWEPT,
    Code,
    Expr,
    Invocation,
    Print,
    Reduction,
    SubArray,
    TypeCast,
    data_in,
    map_children,
    substitute,
    variables,
)
from kernelgen.ir.instruction import Instruction
from kernelgen.ir.isl_ast import condition_of
from kernelgen.ir.kernel import KernelIR, Options
from kernelgen.ir.linear import TRUE
from kernelgen.ir.lower_bounds import axis_text
from kernelgen.ir.numtype import INDEX
from kernelgen.ir.printing import AND, show
from kernelgen.ir.user_tags import UserTag
from kernelgen.syntax.nests import Domains
from kernelgen.transform.editing import with_present_loops


def _domain_text(domain: Domain) -> str:
    conditions = (substitute(condition_of(constraint), domain.elements) for constraint in domain.constraints)
    text = " and ".join(show(each, AND).replace("False", "false") for each in conditions if each != TRUE)
    parameters = f"[{', '.join(sorted(domain.parameters))}] -> " if domain.parameters else ""
    return f"{parameters}{{[{', '.join(domain.loops)}]: {text}}}"


def _reads_data(domain: Domain, kernel: KernelIR) -> bool:
    return bool(domain.elements or domain.parameters & kernel.written_variables)


def _axis_tags(array: ArrayVariable) -> str:
    """Return the `dim_tags` of an array whose `order` lists its axes."""
    tags = dict.fromkeys(array.separate_axes, "sep")
    if array.vector_axis is not None:
        tags[array.vector_axis] = "vec"
    plain = [axis for axis in array.axis_order(len(array.order)) if axis not in tags]
    tags |= {axis: f"N{level}" for level, axis in enumerate(reversed(plain))}
    return ",".join(tags[axis] for axis in sorted(tags))


def _sizes(sizes: Sequence[Expr | None]) -> tuple[int | str | None, ...]:
    return tuple(size if size is None or isinstance(size, int) else show(size) for size in sizes)


def _is_word(tag: UserTag) -> bool:
    return isinstance(tag, str) and bool(re.fullmatch(r"\w+", tag))


class KernelText:
    """Spells one kernel. With `declares_shapes`, it declares the exact extents that were inferred too."""

    def __init__(self, kernel: KernelIR, literals: Literals, declares_shapes: bool) -> None:
        self.kernel, self.literals, self.declares_shapes = kernel.with_declared_indices(), literals, declares_shapes
        # A domain of which a transform has replaced one loop no longer bounds the others.
        kept = [d for d in kernel.domains if kernel.all_inames().issuperset(d.loops) or _reads_data(d, kernel)]
        self.domains = Domains(with_present_loops(kernel, kept), kernel.written_variables)
        self.fresh = kernel.name_generator()
        self.fresh.add_names(self.domains.owner, conflicting_ok=True)
        # The text has no constant with the type of a size, so each of those is a parameter that is fixed at once.
        self.fixed: dict[int, str] = {}
        # The loops that sweep out sub-arrays, by their axis and extent.
        self.swept: dict[tuple[int, Expr], str] = {}

    def _spelled(self, node: Expr, is_index: bool = False) -> Expr:
        """Return an expression with nodes that `show` prints as the parser reads them."""
        match node:
            case TypeCast(kind, int(value)) if kind.is_index and not is_index:
                if value not in self.fixed:
                    self.fixed[value] = self.fresh(f"size_{value}".replace("-", "minus_"))
                return p.Variable(self.fixed[value])
            case p.Min(children) | p.Max(children) if not is_index:
                # `min(i, x)` could be a reduction.
                name = "minimum" if isinstance(node, p.Min) else "maximum"
                return p.Call(p.Variable(name), tuple(map(self._spelled, children)))
            case Code() if not isinstance(node, Print):
                raise KernelgenError("it has a CInstruction")
            case Reduction(operation) if node.combiner:
                raise KernelgenError(f"it has the reduction {operation}")
        return map_children(node, functools.partial(self._spelled, is_index=is_index or isinstance(node, p.Subscript)))

    def _text(self, expr: Expr) -> str:
        """Return the text of a side of an instruction, or of one argument or result of a call."""
        if not isinstance(expr, SubArray):
            return show(self._spelled(expr))
        for key in enumerate(expr.extents):
            if key not in self.swept:
                self.swept[key] = self.fresh("swept")
        loops = [self.swept[key] for key in enumerate(expr.extents)]
        element = substitute(expr.child, dict(zip(SWEPT, map(p.Variable, loops), strict=False)))
        return f"[{', '.join(loops)}]: {self._text(element)}"

    def _statement(self, instruction: Instruction) -> str:
        value = instruction.expression
        if isinstance(value, Invocation):
            text = f"{value.name}({', '.join(map(self._text, value.children))})"
        else:
            text = self._text(value)
        if instruction.assignees:
            text = f"{'.'.join((', '.join(map(self._text, instruction.assignees)), *instruction.fields))} = {text}"

        # The domains give the data bounds again.
        conditions = [each for each in instruction.predicates if not data_in(each)]
        restriction = condition_of(instruction.domain.given(self.domains.of(instruction.within_inames).region))
        conditions = conditions if restriction == TRUE else [restriction, *conditions]
        options = {
            "id": instruction.id,
            "dep": "*" + ":".join(sorted(instruction.depends_on)),
            "if": ":".join(f"({self._text(each)})" for each in conditions),
            "priority": instruction.priority,
            "tags": ":".join(sorted(map(str, filter(_is_word, instruction.tags)))),
        }
        listed = [f"{key}={setting}" for key, setting in options.items() if setting]
        return f"{text}  {{{', '.join(listed + ['atomic'] * instruction.is_atomic)}}}"

    def _lines(self) -> Iterator[str]:
        """Yield the rules, and then the instructions in `for` blocks."""
        for name, use in self.kernel.rules.items():
            yield f"{name}({', '.join(show(p.Variable(formal)) for formal in use.formals)}) := {self._text(use.body)}"
        around: tuple[str, ...] = ()
        for instruction in (*self.kernel.instructions, None):
            loops = instruction.loops if instruction else ()
            while around != loops[: len(around)]:
                around = around[:-1]
                yield "    " * len(around) + "end"
            for loop in loops[len(around) :]:
                yield "    " * len(around) + f"for {loop}"
                around += (loop,)
            if instruction:
                yield "    " * len(around) + self._statement(instruction)

    def _layout(self, array: ArrayVariable) -> dict[str, object]:
        """Return the keywords for an array's shape and the order of its axes."""
        keywords: dict[str, object] = {}
        shape, slack = array.shape or (), array.slack if isinstance(array, ArrayArgument) else ()
        if array.lower_bounds:
            is_exact = [not array.shape_is_inferred or each == 0 for each in slack] or [True] * len(shape)
            axes = zip_longest(array.lower_bounds, shape, is_exact, fillvalue=0)
            keywords["shape"] = tuple(axis_text(first, size if exact else None) or None for first, size, exact in axes)
        elif not array.shape_is_inferred:
            keywords["shape"] = _sizes(shape)
        elif self.declares_shapes:
            is_exact = [each == 0 for each in slack] or [True] * len(shape)
            keywords["shape"] = _sizes([size if exact else None for size, exact in zip(shape, is_exact, strict=True)])
        elif slack and all(each is None for each in slack):
            keywords["shape"] = None
        if isinstance(array.order, tuple) and array.order:
            keywords["dim_tags"] = _axis_tags(array)
        given = {
            "order": array.order == "F" and "F",
            "strides": _sizes(array.strides or ()),
            "dim_names": array.axis_names,
        }
        return keywords | {key: value for key, value in given.items() if value}

    def _declaration(self, variable: Variable) -> str:
        kind, default = variable.type, replace(INDEX, dtype=self.kernel.index_dtype)
        # A weak type of a temporary is inferred again.
        is_declared = kind and kind != default and (isinstance(variable, Scalar) or not kind.weak)
        keywords = self._layout(variable) if isinstance(variable, ArrayVariable) else {}
        optional: dict[str, object] = {"tags": variable.tags or None}
        function = "ValueArg"
        if isinstance(variable, ArrayArgument):
            function = "GlobalArg"
            optional["offset"] = _sizes([variable.offset])[0] or None
            optional |= {"is_input": variable.declared_input, "is_output": variable.declared_output}
        elif isinstance(variable, Temporary):
            function = "TemporaryVariable"
            optional |= {name: getattr(variable, name) for name in ("address_space", "base_storage", "initializer")}
        keywords |= {key: value for key, value in optional.items() if value is not None}
        return self.literals.call(f"lp.{function}", [variable.name, *[variable.dtype] * bool(is_declared)], keywords)

    def _domain_texts(self) -> list[str]:
        """Return the domains. Call this after `_lines`, which finds the fixed sizes and the sub-arrays."""
        texts = list(map(_domain_text, self.domains.listed))
        for (_, extent), loop in self.swept.items():
            texts.append(f"{{[{loop}]: 0 <= {loop} < {show(extent)}}}")
        named = self.domains.parameters.union(variables(*(extent for _, extent in self.swept)))
        if others := sorted({*self.kernel.parameters - named, *self.fixed.values()}):
            texts.append(f"[{', '.join(others)}] -> {{:}}")
        return texts

    def statements(self, var_name: str) -> list[str]:
        """Return the statements that bind the kernel to a variable, with the tags and priorities that it has."""
        kernel, literals = self.kernel, self.literals
        lines = [line.replace("\\", "\\\\") for line in self._lines()]
        options = {field.name: getattr(kernel.options, field.name) for field in fields(Options)}
        keywords = {
            "name": kernel.name,
            "assumptions": [show(condition_of(each.region)).replace("True", "true") for each in kernel.assumptions],
            "fixed_parameters": {name: value for value, name in self.fixed.items()},
            "index_dtype": kernel.index_dtype != INDEX.dtype and kernel.index_dtype.name,
            "options": {name: value for name, value in options.items() if value != getattr(Options, name)},
            "target": kernel.target,
            "preambles": kernel.preambles,
            "preamble_generators": kernel.preamble_generators,
            "tags": kernel.tags,
        }
        declarations = map(self._declaration, (*kernel.args, *kernel.temporary_variables.values()))
        arguments = [
            *("[", *(f"    {text!r}," for text in self._domain_texts()), "],"),
            *('"""', *lines, '""",'),
            *("[", *(f"    {text}," for text in declarations), "],"),
            *(f"{key}={literals.of(value)}," for key, value in keywords.items() if value),
        ]
        function = "make_kernel" if kernel.is_entrypoint else "make_function"
        statements = ["\n    ".join([f"{var_name} = lp.{function}(", *arguments]) + "\n)"]

        def apply(transform: str, *args: object) -> None:
            statements.append(f"{var_name} = {literals.call(f'lp.{transform}', args, {}, var_name)}")

        for instruction in kernel.instructions:
            if others := frozenset(tag for tag in instruction.tags if not _is_word(tag)):
                apply("tag_instructions", others, f"id:{instruction.id}")
        tags = [*kernel.iname_tags.items(), *kernel.loop_user_tags.items()]
        if tags := [(loop, tag) for loop, tag in tags if tag and loop in kernel.all_inames()]:
            apply("tag_inames", tags)
        for priority in kernel.priorities:
            if len(loops := [loop for loop in priority if loop in kernel.all_inames()]) > 1:
                apply("prioritize_loops", ",".join(loops))
        return statements
