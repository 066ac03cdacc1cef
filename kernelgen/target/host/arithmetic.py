"""Formulas on numbers, and elementwise loops. Where the compiled way fails or does not apply, Python evaluates them."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from kernelgen.frontend.host.program import Elementwise, Formula
from kernelgen.frontend.host.types import INT, NONE, Type, known_integer, widened
from kernelgen.frontend.python.intervals import TOO_LARGE
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind, ObjectKind
from kernelgen.frontend.python.operators import PLAIN_OPERATORS
from kernelgen.target.host import arrays
from kernelgen.target.host.formulas import FormulaFunction
from kernelgen.target.host.layouts import Value, dtype_of, number_type, rank_of
from kernelgen.target.host.steps import Result, Step

# The compiler's own test for overflow is the quickest, where nothing is vectorised.
_CHECKED_BUILTINS: dict[object, str] = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
# NumPy has vector code for these, which the C library has not.
_MATH = {
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "arcsin", "arccos", "arctan",
    "arctan2", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "cbrt", "pow", "ipow", "power",
}  # fmt: skip


def _number_kind(type_: Type) -> NumberKind:
    """Return the kind of a number, or of an array's elements."""
    assert isinstance(type_, (NumberKind, ArrayKind))
    return NumberKind(type_.type)


def on_numbers(step: Step, formula: Formula, result: Type, operands: Sequence[Value]) -> Result:
    checks = step.options.checks_arithmetic
    is_on_ints = formula.operands == (0, 1) and [widened(each.type) for each in operands] == [INT, INT]
    if is_on_ints and checks and formula.function in _CHECKED_BUILTINS:
        value = step.variable(result)
        arguments = f"{operands[0].text}, {operands[1].text}, &{value.text}"
        overflows = f"__builtin_{_CHECKED_BUILTINS[formula.function]}_overflow({arguments})"
        step.raise_if(overflows, "OverflowError", TOO_LARGE)
        return Result(value)
    function = step.file.formulas.function(formula, tuple(_number_kind(each.type) for each in operands), checks)
    if not function or function.result is None or function.result != dtype_of(result):
        return step.call_python(formula, operands, result)
    value = step.variable(result)
    status = [f"&{step.let('int64_t')}"] if function.can_fail else []
    step.emit(f"{function.name}({', '.join([*(each.text for each in operands), f'&{value.text}', *status])});")
    if status:
        step.fall_back(status[0][1:], formula, operands, value)
    return Result(value)


def _of_one_element(node: Formula) -> Formula:
    """Return the formula that NumPy applies to each element."""
    operands = tuple(_of_one_element(each) if isinstance(each, Formula) else each for each in node.operands)
    return Formula(PLAIN_OPERATORS.get(node.function, node.function), operands)


def _has_math(node: Formula | int | NumberKind | ObjectKind) -> bool:
    if not isinstance(node, Formula):
        return False
    exponent = node.operands[-1]
    is_simple_power = isinstance(exponent, NumberKind) and known_integer(exponent) in (2, 3, 4)
    is_math = getattr(node.function, "__name__", "") in _MATH and not is_simple_power
    return is_math or any(map(_has_math, node.operands))


def _renumbered(node: Formula, first: int) -> Formula:
    operands = (
        _renumbered(each, first) if isinstance(each, Formula) else each - first if isinstance(each, int) else each
        for each in node.operands
    )
    return Formula(node.function, tuple(operands))


def _loop(step: Step, function: FormulaFunction | None, target: np.dtype, inputs: Sequence[Value], numbers: str) -> str:
    """Define the loop along one axis, and return its name. Without a function it copies its one input."""
    dtypes = [target, *(dtype_of(each.type) for each in inputs if isinstance(each.type, ArrayKind))]

    def body(steps: Sequence[str]) -> str:
        places = iter(arrays.memory(dtype, f"p{k} + k * {steps[k]}") for k, dtype in enumerate(dtypes))
        written = next(places)
        values = [
            next(places) if isinstance(each.type, ArrayKind) else f"numbers.f{k}" for k, each in enumerate(inputs)
        ]
        if not function:
            return f"{written} = ({number_type(target)}){values[0]};"
        assert function.result is not None
        call = f"{function.name}({', '.join(values)}, &value);"
        return f"{{ {number_type(function.result)} value; {call} {written} = ({number_type(target)})value; }}"

    is_dense = " && ".join(f"steps[{k}] == {dtype.itemsize}" for k, dtype in enumerate(dtypes))
    lines = [
        "static void @(int64_t count, char *const *pointers, const int64_t *steps, const void *given)",
        "{",
        f"  const {numbers} numbers = *(const {numbers} *)given;",
        *(f"  char *const p{k} = pointers[{k}]; const int64_t step{k} = steps[{k}];" for k in range(len(dtypes))),
        f"  if (count >= 16 && {is_dense}) {{",
        *(["#pragma omp simd"] if not function or function.may_be_vectorised else []),
        f"    for (int64_t k = 0; k < count; ++k) {body([str(dtype.itemsize) for dtype in dtypes])}",
        "  } else",
        f"    for (int64_t k = 0; k < count; ++k) {body([f'step{k}' for k in range(len(dtypes))])}",
        "}",
    ]
    return step.file.define("loop", "\n".join(lines))


def _is_cast_as_in_c(computed: np.dtype, stored: np.dtype, updates: bool) -> bool:
    """Return whether a C cast gives what NumPy stores. For a negative float as an unsigned integer, C has no rule."""
    differs = (computed.kind == "c" and stored.kind != "c") or (computed.kind == "f" and stored.kind == "u")
    return computed == stored or (updates and not differs)


def elementwise(step: Step, action: Elementwise, result: Type, operands: Sequence[Value]) -> Result:
    formula, inputs = action.formula, list(operands)
    source: Formula | int | NumberKind | ObjectKind = formula
    is_store = formula.function is operator.setitem
    if is_store:
        source, inputs = formula.operands[2], inputs[2:]
        source = _renumbered(source, 2) if isinstance(source, Formula) else source
    dtype = arrays.element_dtype(*operands[:2]) if is_store else dtype_of(result)

    function = None
    if isinstance(source, Formula):
        kinds = tuple(_number_kind(each.type) for each in inputs)
        function = step.file.formulas.function(_of_one_element(source), kinds, checks_arithmetic=True)
    computed = function.result if function else None if isinstance(source, Formula) else dtype_of(inputs[0].type)
    if computed is None or (function and function.can_fail) or not _is_cast_as_in_c(computed, dtype, action.updates):
        return step.call_python(formula, operands, result)

    if is_store:
        target = arrays.view_for_store(step, *operands[:2])
        if isinstance(inputs[0].type, NumberKind) and not function:
            inputs = [arrays.stored_number(step, inputs[0], dtype)]
    else:
        target = step.variable(result, operands[0].text if action.updates else None)
    members = [(k, each) for k, each in enumerate(inputs) if not isinstance(each.type, ArrayKind)]
    numbers = step.layouts.struct(
        "numbers", " ".join(f"{step.layouts.name(each.type)} f{k};" for k, each in members) or "kg_nothing unused;"
    )
    described = [
        f"{{&{target.text}, {rank_of(target.type)}, {dtype.itemsize}}}",
        *(arrays.as_operand(step, each) for each in inputs if isinstance(each.type, ArrayKind)),
    ]
    flags = " | ".join(["0", *["KG_UPDATES"] * action.updates, *["KG_HAS_MATH"] * _has_math(formula)])
    given = f"&({numbers}){{{', '.join(each.text for _, each in members) or 0}}}"
    loop = _loop(step, function, dtype, inputs, numbers)
    listed = f"{len(described)}, (kg_operand[]){{{', '.join(described)}}}"
    run = f"kg_map(task, {step.place}, {loop}, {listed}, {given}, {flags})"
    if not action.updates:
        step.fall_back(f"!{run}", formula, operands, target)
        return Result(target, is_owned=True)
    with step.block(f"if (KG_UNLIKELY(!{run}))"):
        step.release(step.call_python(formula, operands, result).value)
    return Result(Value(NONE, "0") if is_store else operands[0])
