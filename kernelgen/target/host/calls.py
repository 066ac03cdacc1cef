"""One call in a host function: the choice among its cases by the tags of its arguments, and the code of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from kernelgen.frontend.host.program import Arithmetic, Case, Elementwise, HostFunction, Operand, Primitive
from kernelgen.frontend.host.types import NEVER, NONE, Composite, Type, Union, is_constant
from kernelgen.frontend.python.kinds import NumberKind, ObjectKind
from kernelgen.target.host import arithmetic, arrays, sequences, tables
from kernelgen.target.host.finite_checks import FiniteCheck
from kernelgen.target.host.layouts import Layouts, Value
from kernelgen.target.host.steps import Result, Step


def _draw(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    source, distribution, *parameters = operands
    assert isinstance(distribution.type, ObjectKind)
    arguments = ", ".join(["task", "0" if source.type == NONE else source.text, *(each.text for each in parameters)])
    return Result(step.variable(result, f"kg_draw_{distribution.type.value}({arguments})"))


_PRIMITIVES: dict[Primitive, Callable[[Step, Type, Sequence[Value]], Result]] = {
    Primitive.CONSTANT: lambda step, result, _: Result(step.layouts.constant(result)),
    Primitive.IDENTITY: lambda step, result, operands: Result(operands[0]),
    Primitive.COMPOSE: sequences.compose,
    Primitive.PART: sequences.part,
    Primitive.PARTS: sequences.parts,
    Primitive.CONCATENATE: sequences.concatenate,
    Primitive.LENGTH: sequences.length,
    Primitive.ITERATOR: sequences.iterator,
    Primitive.LOOP_ITEM: sequences.loop_item,
    Primitive.NEW_LIST: sequences.new_list,
    Primitive.GET_ITEM: sequences.get_item,
    Primitive.SET_ITEM: sequences.set_item,
    Primitive.APPEND: sequences.append,
    Primitive.POP: sequences.pop,
    Primitive.ALLOCATE: arrays.allocate,
    Primitive.INDEX: arrays.index,
    Primitive.SET_ELEMENT: arrays.set_element,
    Primitive.SHAPE: arrays.shape,
    Primitive.SIZE: arrays.size,
    Primitive.TRANSPOSE: arrays.transpose,
    Primitive.IS_CONTIGUOUS: arrays.is_contiguous,
    Primitive.RESHAPE: arrays.reshape,
    Primitive.DRAW: _draw,
}


def _operand(layouts: Layouts, operand: Operand, args: Sequence[Value]) -> Value:
    if operand.position is not None:
        return args[operand.position] if operand.item is None else args[operand.position].part(operand.item)
    if operand.parts is None:
        return layouts.constant(operand.type)
    assert isinstance(operand.type, Composite)
    return layouts.composite(operand.type, [_operand(layouts, part, args) for part in operand.parts])


def _print_case(step: Step, case: Case, args: Sequence[Value], names: Mapping[HostFunction, str]) -> Result:
    layouts, action = step.layouts, case.action
    args = [layouts.as_case(arg, type_) for arg, type_ in zip(args, case.given, strict=True)]
    operands = [_operand(layouts, operand, args) for operand in case.operands]
    if isinstance(action, Primitive):
        return _PRIMITIVES[action](step, case.result, operands)
    if isinstance(action, Arithmetic):
        return arithmetic.on_numbers(step, action.formula, case.result, operands)
    if isinstance(action, Elementwise):
        return arithmetic.elementwise(step, action, case.result, operands)
    if not isinstance(action, HostFunction):
        return tables.on_table(step, action, case.result, operands) or step.call_python(action, operands, case.result)
    passed = [layouts.converted(each, type_).text for each, type_ in zip(operands, action.parameters, strict=True)]
    arguments = ", ".join(["task", *[step.place] * action.is_library, *passed])
    return Result(step.variable(action.result, f"{names[action]}({arguments})"), is_owned=True)


def _condition(case: Case, args: Sequence[Value]) -> str:
    tests = [
        f"{arg.text}.tag == {arg.type.cases.index(type_)}"
        for arg, type_ in zip(args, case.given, strict=True)
        if isinstance(arg.type, Union) and not isinstance(type_, Union)
    ]
    return " && ".join(tests) or "true"


def print_call(
    new_step: Callable[[], Step],
    cases: Sequence[Case],
    args: Sequence[Value],
    target: Value,
    is_borrowed: bool,
    names: Mapping[HostFunction, str],
    check: FiniteCheck | None = None,
) -> list[str]:
    """Print a call that assigns to `target`, which gets a reference of its own unless it `is_borrowed`.

    Cases that differ only in the tag of a number share their code, as `float` and `np.float64` mostly do.
    """
    groups: dict[object, list[tuple[str, Step, Result]]] = {}
    for case in cases:
        step = new_step()
        result = _print_case(step, case, args, names)
        if check:
            check.emit(step, case, args, result.value)
        is_number = isinstance(result.value.type, NumberKind)
        key = (*step.lines, result.value.text, step.layouts.name(result.value.type)) if is_number else len(groups)
        groups.setdefault(key, []).append((_condition(case, args), step, result))

    lines: list[str] = []
    for number, group in enumerate(groups.values()):
        _, step, (value, is_owned) = group[0]
        layouts = step.layouts
        if value.type == NEVER:
            step.emit("__builtin_unreachable();")
        elif not is_constant(target.type):
            if isinstance(target.type, Union) and isinstance(value.type, NumberKind):
                tags = [(test, str(layouts.case_for(each.value.type, target.type)[0])) for test, _, each in group]
                value = layouts.tagged(target.type, layouts.chosen(tags), value)
            step.emit(f"{target.text} = {layouts.converted(value, target.type).text};")
            if not (is_owned or is_borrowed):
                step.retain(target)
        condition = " || ".join(test for test, _, _ in group)
        is_last = number == len(groups) - 1
        opening = f"{'else ' * bool(number)}{'' if is_last else f'if ({condition}) '}"
        if opening or len(step.lines) > 1 or (step.lines and not step.lines[0].startswith(f"{target.text} = ")):
            lines += [f"{opening}{{", *(f"  {line}" for line in step.lines), "}"]
        else:
            lines += step.lines
    return lines
