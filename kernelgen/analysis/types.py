"""Type inference: NumPy 2's rules for each operation, and a fixed point over the variables."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pymbolic.primitives as p
from pytools.graph import compute_sccs

from kernelgen.errors import KernelgenError
from kernelgen.ir.expr import (
    STORE,
    Anything,
    Checked,
    Code,
    Datum,
    Expr,
    InBounds,
    Invocation,
    Literal,
    Marker,
    Minus,
    Negative,
    Neutral,
    Reduction,
    SubArray,
    TypeCast,
    Vector,
    Widened,
    children_of,
    expand_rules,
    map_children,
    mentioned,
    parts,
    rewrite,
)
from kernelgen.ir.foreign import TypedFunction, resolve_function
from kernelgen.ir.functions import DOT, FUNCTIONS
from kernelgen.ir.instruction import Instruction, element_of
from kernelgen.ir.kernel import KernelIR
from kernelgen.ir.numtype import BOOL, INDEX, PYTHON_TYPES, WEAK_BOOL, WEAK_FLOAT, WEAK_INT, NumType, promote
from kernelgen.ir.primitives import PRIMITIVES
from kernelgen.ir.printing import operands, show

_BITWISE = (p.BitwiseAnd, p.BitwiseOr, p.BitwiseXor)
_SHIFTS = (p.LeftShift, p.RightShift)
_FUNCTIONS = FUNCTIONS | PRIMITIVES


class TypeMismatch(Exception):
    """An operation does not take operands of such types. The caller adds the place."""


def _mismatch(node: Expr, operand: NumType) -> TypeMismatch:
    return TypeMismatch(f"{show(node)} is not defined for {operand} operands")


def _floating(operand: NumType) -> NumType:
    """Return the floating-point type in which NumPy computes a function such as `sin` of this type."""
    if operand.kind in "fc":
        return operand
    return WEAK_FLOAT if operand.weak else NumType(np.result_type(operand.dtype, np.float32))


def working_type(node: Expr, types: Sequence[NumType]) -> NumType:
    """Return the type to which an operation converts operands of these types."""
    common = functools.reduce(promote, types)
    if common.kind == "V":
        if not isinstance(node, p.If) and (not common.components or isinstance(node, p.Comparison)):
            raise _mismatch(node, common)
        return common
    if isinstance(node, p.Call):
        function = _FUNCTIONS[node.function.name]
        common = types[0] if node.function == p.Variable("ldexp") else common
        if common.kind == "c" and not function.takes_complex:
            raise _mismatch(node, common)
        keeps_integers = node.function.name in ("floor", "ceil", "trunc")
        return common if function.computes == "same" or keeps_integers else _floating(common)
    if isinstance(node, (*_BITWISE, *_SHIFTS, p.BitwiseNot)) and common.kind in "fc":
        raise _mismatch(node, common)
    is_ordering = isinstance(node, p.Comparison) and node.operator not in ("==", "!=")
    if common.kind == "c" and (is_ordering or isinstance(node, (p.FloorDiv, p.Remainder, p.Min, p.Max))):
        raise _mismatch(node, common)
    if isinstance(node, (p.Comparison, p.If, p.Min, p.Max, *_BITWISE)):
        return common
    if isinstance(node, p.Quotient) and common.kind in "biu":
        return WEAK_FLOAT if common.weak else NumType(np.dtype(np.float64))
    if isinstance(node, p.Power) and common.weak and isinstance(node.exponent, int) and node.exponent < 0:
        return _floating(common)
    if common == WEAK_BOOL:
        return WEAK_INT
    if common == BOOL and isinstance(node, (Negative, Minus)):
        raise TypeMismatch("booleans cannot be negated or subtracted; use `not`, `^` or a cast")
    if common == BOOL and isinstance(node, (p.FloorDiv, p.Remainder, p.Power, *_SHIFTS)):
        return NumType(np.dtype(np.int8))
    return common


def result_type(node: Expr, working: NumType) -> NumType:
    """Return the type of an operation's result, given its `working_type`."""
    gives = _FUNCTIONS[node.function.name].gives if isinstance(node, p.Call) else "same"
    if isinstance(node, p.Call) and node.function == p.Variable("quotient"):
        return NumType(np.dtype(np.float64))
    if gives == "bool" or isinstance(node, p.Comparison):
        return WEAK_BOOL if working.weak else BOOL
    if gives == "real" and working.kind == "c":
        return NumType(np.finfo(working.dtype).dtype, working.weak)
    return working


def reduction_type(operation: str, operand: NumType) -> NumType:
    """Return the type in which a reduction accumulates operands of this type."""
    if operation in ("any", "all"):
        return BOOL
    if operation in ("min", "max", STORE):
        if operand.kind == "c" and operation != STORE:
            raise TypeMismatch(f"{operation} is not defined for {operand} operands")
    elif operand.kind in "biu" and not operand.weak:
        return NumType(np.dtype(np.uint64 if operand.kind == "u" else np.int64))
    elif operand.kind == "b":
        return INDEX
    return INDEX if operand == WEAK_INT else operand


def operands_of(node: Expr) -> tuple[Expr, ...]:
    """Return the operands that decide an operation's type."""
    match node:
        case p.Call(_, arguments):
            return tuple(arguments)
        case p.Comparison(left, _, right) | p.If(_, left, right):
            return left, right
        case Negative(child) | p.BitwiseNot(child):
            return (child,)
    return operands(node)


def type_of(expr: Expr, types: Mapping[str, NumType]) -> NumType | None:
    """Return an expression's type, or None if it has none yet. Operands of unknown type are ignored."""
    match expr:
        case int():
            return WEAK_INT
        case Literal():
            return PYTHON_TYPES[type(expr.value)]
        case p.Variable() | p.Subscript():
            found = types.get(parts(expr)[0])
            return INDEX if found and found.is_index else found
        case TypeCast() | Vector():
            return expr.type
        case Neutral() | Marker() | Code():
            return None
        case Checked(child) | SubArray(_, child):
            return type_of(child, types)
        case Datum() | Anything() | InBounds():
            return INDEX
        case p.Lookup(aggregate, str(field)):
            struct_type = type_of(aggregate, types)
            return struct_type and struct_type.field(field)[1]
        case p.Call(function) if function == DOT:
            total = dot_product(expr, types)
            return None if total is None else type_of(total, types)
        case Invocation(DOT.name, (left, right), None) if (vector := type_of(left, types)) and vector.components:
            return type_of(p.Call(DOT, (left, right)), types)
        case Invocation():
            typed = typed_function(expr, types)
            return typed.results[0] if typed else None
        case Reduction() if expr.combiner:
            return combined_types(expr, types)[expr.component]
        case p.LogicalAnd() | p.LogicalOr() | p.LogicalNot():
            tests = [type_of(child, types) for child in children_of(expr)]
            return WEAK_BOOL if all(test is None or test.weak for test in tests) else BOOL
        case Minus(child):
            return type_of(child, types)
        case Reduction(operation, _, child) | Widened(operation, child):
            operand = type_of(child, types)
            return operand and reduction_type(operation, operand)
    known = [found for operand in operands_of(expr) if (found := type_of(operand, types))]
    if not known:
        return None
    if isinstance(expr, (p.Sum, p.Product)) and len(known) > 1:
        return functools.reduce(lambda left, right: working_type(expr, (left, right)), known)
    return result_type(expr, working_type(expr, known))


def typed_function(
    call: Invocation, types: Mapping[str, NumType], results: Sequence[Expr] | None = None
) -> TypedFunction | None:
    """Specialise the C function of a call that assigns to `results`, or that stands in an expression.

    Return None if the function or the type of an operand is not known yet.
    """
    given = [found for operand in call.children if (found := type_of(operand, types))]
    if not call.function or len(given) < len(call.children):
        return None
    return resolve_function(call.function, given, [None] if results is None else [type_of(r, types) for r in results])


def dot_product(call: p.Call, types: Mapping[str, NumType]) -> Expr | None:
    """Return `dot(a, b)` as a sum of products of components, or None if an operand has no type yet."""
    left, right = (type_of(operand, types) for operand in call.parameters)
    if not (left and right):
        return None
    if left != right or not left.components:
        raise TypeMismatch(f"dot takes two vectors of one type, such as float4, and not {left} and {right}")
    return p.Sum(tuple(p.Product(tuple(p.Lookup(each, name) for each in call.parameters)) for name in left.components))


def combined_types(node: Expr, types: Mapping[str, NumType]) -> list[NumType | None]:
    """Return the types in which a Combiner's components accumulate: the fixed point from the terms' types."""
    assert isinstance(node, Reduction) and node.combiner
    combiner = node.combiner
    current = [type_of(term, types) for term in children_of(node.child)[: len(combiner.results)]]
    while True:
        known = {combiner.operand(side, k): t for side in (0, 1) for k, t in enumerate(current) if t}
        results = [type_of(result, known) for result in combiner.results]
        joined = [promote(old, new) if old and new else old for old, new in zip(current, results, strict=True)]
        joined = [INDEX if t == WEAK_INT else t for t in joined]
        if joined == current:
            return current
        current = joined


def component(expr: Expr, name: str, types: Mapping[str, NumType]) -> Expr:
    """Return one field of a struct or vector expression. Vectors compute by field, and a scalar is broadcast."""
    expr_type = type_of(expr, types)
    if not expr_type or expr_type.kind != "V":
        return expr
    if isinstance(expr, (p.Variable, p.Subscript, p.Lookup)):
        return p.Lookup(expr, name)
    if isinstance(expr, Vector):
        field_name, field_type = expr_type.field(name)
        return TypeCast(field_type, expr.children[expr_type.components.index(field_name)])
    return map_children(expr, lambda child: component(child, name, types))


def _assigned_type(
    instruction: Instruction, position: int, value: Expr, types: Mapping[str, NumType]
) -> NumType | None:
    """Return the type of what an instruction, whose right side is `value`, gives its assignee at `position`."""
    try:
        if isinstance(value, Invocation) and not instruction.target:
            typed = typed_function(value, types, instruction.assignees)
            return typed.results[position] if typed else None
        value_type = type_of(value, types)
        return (
            reduction_type(instruction.accumulates, value_type)
            if value_type and instruction.accumulates
            else value_type
        )
    except TypeMismatch as mismatch:
        raise KernelgenError(str(mismatch), instruction.place) from mismatch
    except KernelgenError as error:
        raise KernelgenError(str(error), instruction.place) from error.__cause__


def _type_owner(name: str, kernel: KernelIR) -> str:
    """Return the variable whose type `name` shares, by following `typed_like` to its end."""
    temporary = kernel.temporary_variables.get(name)
    return _type_owner(temporary.typed_like, kernel) if temporary and temporary.typed_like else name


def infer_types(kernel: KernelIR, given: Mapping[str, NumType], partial: bool = False) -> dict[str, NumType]:
    """Return the type of every name. With `partial`, names that depend on a missing type are left out."""
    types = dict.fromkeys(kernel.all_inames(), INDEX)
    types |= {v.name: v.type for v in (*kernel.args, *kernel.temporary_variables.values()) if v.type}
    types |= given
    temporaries = kernel.temporary_variables
    if types.keys() >= {*kernel.arg_dict, *temporaries} and not any(t.typed_like for t in temporaries.values()):
        return types
    if kernel.index_dtype != INDEX.dtype:
        types |= _outputs_of_index_dtype(kernel, types)
    causes = _propagate_types(kernel, types)
    if causes and not partial:
        names = ", ".join(map(repr, sorted(causes)))
        raise KernelgenError(
            f"kernel {kernel.name!r} has no dtype for {names}. Pass a value for it, or use add_dtypes."
        )
    return types


def _outputs_of_index_dtype(kernel: KernelIR, known: Mapping[str, NumType]) -> dict[str, NumType]:
    """Return the types of the untyped outputs that would be int64 only because loops and sizes are.

    They come from a second inference, in which loops and sizes have the kernel's `index_dtype`.
    """
    index, int32, int64 = (NumType(np.dtype(dtype)) for dtype in (kernel.index_dtype, np.int32, np.int64))

    def typed(node: Expr) -> Expr | None:
        """Give an integer constant a type that holds it, since a weak one would be truncated to the loops' dtype."""
        if isinstance(node, int):
            return TypeCast(int32 if abs(node) < 2**31 else int64, node)
        if isinstance(node, TypeCast) and node.type.is_index:
            return typed(node.child) if isinstance(node.child, int) else TypeCast(index, node.child)
        is_constant = isinstance(node, (p.Sum, p.Product, p.Power, p.LeftShift)) and not mentioned(node)
        return TypeCast(int64, node) if is_constant and type_of(node, {}) == WEAK_INT else None

    wide = dict(known)
    _propagate_types(kernel, wide)
    narrow = {}
    for name, found in known.items():
        if found.is_index:
            # The type of a temporary is inferred anew, and a size has its own.
            if name not in kernel.temporary_variables:
                narrow[name] = NumType(found.dtype) if name in kernel.parameters else index
        else:
            narrow[name] = int64 if found == WEAK_INT else found
    instructions = (replace(i, expression=rewrite(expand_rules(i.expression), typed)) for i in kernel.instructions)
    try:
        _propagate_types(kernel.with_instructions(instructions), narrow)
    except KernelgenError:
        # An operation takes its operands only as they are with 64 bits.
        return {}
    outputs = (name for name in kernel.arg_dict if name not in known and wide.get(name) == int64)
    return {name: narrow[name] for name in outputs if name in narrow and narrow[name].kind == "i"}


def _propagate_types(kernel: KernelIR, types: dict[str, NumType]) -> set[str]:
    """Add to `types` all that the assignments imply. Return the variables for want of whose types some are unknown."""
    aliases = defaultdict(list)
    for name in (*kernel.arg_dict, *kernel.temporary_variables):
        aliases[_type_owner(name, kernel)].append(name)
    assignments = defaultdict(list)
    for instruction in kernel.instructions:
        value = instruction.expression
        if (instruction.target and not instruction.fields) or (
            isinstance(value, Invocation) and not instruction.target
        ):
            for position, assignee in enumerate(instruction.assignees):
                owner = _type_owner(parts(element_of(assignee))[0], kernel)
                assignments[owner].append((instruction, position, expand_rules(value)))

    def operands_assigned_to(name: str) -> list[str]:
        read = {_type_owner(operand, kernel) for *_, value in assignments[name] for operand in mentioned(value)}
        return sorted(read & aliases.keys())

    # variable -> the variables whose types its own depends on
    needs = {name: [] if name in types else operands_assigned_to(name) for name in aliases}
    # variable without a type -> the variable that is the cause
    missing: dict[str, str] = {}
    # Tarjan's algorithm gives each SCC after those that it needs.
    for members in compute_sccs(needs):
        unsettled = [name for name in members if name not in types]
        cause = next((missing[need] for name in members for need in needs[name] if need in missing), None)
        changed = cause is None
        while changed:
            changed = False
            for name in unsettled:
                for instruction, position, value in assignments[name]:
                    if assigned := _assigned_type(instruction, position, value, types):
                        joined = promote(types.get(name, assigned), assigned)
                        # Only a variable on a cycle can change again.
                        changed |= joined != types.get(name) and (len(members) > 1 or name in needs[name])
                        types |= dict.fromkeys(aliases[name], joined)
        for name in members:
            if name not in types:
                missing[name] = cause or name
                continue
            if name in unsettled and name in kernel.arg_dict:
                types[name] = NumType(types[name].dtype)
            elif name in unsettled and types[name] == WEAK_INT:
                # A counter has no bound that is known here, so it must not narrow to another operand's type.
                types[name] = INDEX
            types |= dict.fromkeys(aliases[name], types[name])
    return set(missing.values())
