"""The primitives on tuples and lists, and the items of whatever a loop runs over."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from kernelgen.frontend.host.rules.language import item_type
from kernelgen.frontend.host.types import (
    INT,
    NEVER,
    NONE,
    Boxed,
    Composite,
    ListType,
    Type,
    Union,
    is_text,
    is_tuple,
    known_integer,
)
from kernelgen.frontend.python import host_calls
from kernelgen.frontend.python.intervals import TOO_LARGE
from kernelgen.frontend.python.kinds import ArrayKind, NumberKind
from kernelgen.target.host import arrays
from kernelgen.target.host.layouts import Value, is_own_list
from kernelgen.target.host.steps import Result, Step


def _container(value: Value) -> type | None:
    return value.type.container if isinstance(value.type, Composite) else None


def _as_int(step: Step, value: Value) -> Value:
    """Return an integer as an int64, and raise OverflowError if it is greater."""
    for condition, case in step.layouts.by_case(value):
        if isinstance(case.type, NumberKind) and case.type.type.dtype == np.uint64:
            step.raise_if(f"({condition}) && {case.text} > INT64_MAX", "OverflowError", TOO_LARGE)
    return Value(INT, step.layouts.index(value))


def compose(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    assert isinstance(result, Composite)
    if result.container is range:
        operands = [Value(item, _as_int(step, each).text) for item, each in zip(result.items, operands, strict=True)]
        step.raise_if(f"!{operands[2].text}", "ValueError", "range() arg 3 must not be zero")
    return Result(step.layouts.composite(result, operands))


def _select(step: Step, whole: Value, position: str, result: Type) -> Value:
    choices = [(f"{position} == {k}", step.layouts.converted(part, result).text) for k, part in enumerate(whole.parts)]
    return Value(result, step.layouts.chosen(choices) if choices else "0")


def _position(step: Step, index: Value, length: str, message: str) -> str:
    position = step.let("int64_t", step.layouts.index(index))
    step.raise_if(
        f"(uint64_t){position} >= (uint64_t){length} && (uint64_t)({position} += {length}) >= (uint64_t){length}",
        "IndexError",
        message,
    )
    return position


def part(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    whole, index = operands
    count, known = len(whole.parts), known_integer(index.type)
    if known is not None and -count <= known < count:
        return Result(whole.part(known % count))
    return Result(_select(step, whole, _position(step, index, str(count), "tuple index out of range"), result))


def parts(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    whole, positions = operands
    return compose(step, result, [whole.part(known_integer(each.type) or 0) for each in positions.parts])


def concatenate(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    return compose(step, result, [each for operand in operands for each in operand.parts])


def _range_bounds(value: Value) -> list[str]:
    """Print the start, the stop and the step of a range, each as a literal if it is known."""
    return [each.text if known_integer(each.type) is None else str(known_integer(each.type)) for each in value.parts]


def fixed_length(value: Value) -> str | None:
    """Print the number of items of an iterable, if that cannot change while a loop runs over it."""
    container = _container(value)
    if isinstance(value.type, ArrayKind):
        return f"{value.text}.shape[0]"
    if is_tuple(value.type):
        return str(len(value.type.items))
    if container is range:
        return f"kg_range_length({', '.join(_range_bounds(value))})"
    if container is np.flatiter:
        return arrays.size_of(value.part(0))
    if container is np.ndindex:
        return f"({' * '.join(each.text for each in value.parts) or 1})"
    if container in (enumerate, reversed):
        return fixed_length(value.part(0))
    if container is zip:
        lengths = [length for each in value.parts if (length := fixed_length(each))]
        if len(lengths) == len(value.parts):
            least = lengths[0] if lengths else "0"
            for length in lengths[1:]:
                least = f"kg_least({least}, {length})"
            return least
    return None


def _length(step: Step, value: Value) -> str:
    if is_own_list(value.type):
        return f"{value.text}->length"
    return fixed_length(value) or step.call_python(len, [value], INT).value.text


def length(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    return Result(Value(INT, _length(step, operands[0])))


def _as_iterable(step: Step, value: Value, type_: Type) -> Value:
    """Return what a loop holds for an iterable, with a reference of its own."""
    if isinstance(value.type, Boxed) or is_text(value.type):
        return step.call_python(iter, [value], type_).value
    step.retain(value)
    return value


def iterator(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    first = operands[0] if operands else None
    if first and (result == first.type or isinstance(result, Boxed)):
        is_boxed = isinstance(result, Boxed)
        return Result(_as_iterable(step, first, result), is_owned=True) if is_boxed else Result(first)
    assert isinstance(result, Composite)
    if first and result.container is np.ndindex:
        items = [_as_int(step, each) for each in first.parts]
        step.raise_if(
            " || ".join(f"{each.text} < 0" for each in items) or "0",
            "ValueError",
            "negative dimensions are not allowed",
        )
    elif first and result.container in (enumerate, reversed):
        # The second part is the first count, or the length that the sequence has now.
        second = _as_int(step, operands[1]) if result.container is enumerate else Value(INT, _length(step, first))
        items = [_as_iterable(step, first, result.items[0]), second]
    else:
        items = [_as_iterable(step, each, type_) for each, type_ in zip(operands, result.items, strict=True)]
    return Result(step.layouts.composite(result, items), is_owned=True)


def test_for_item(step: Step, value: Value, position: str, flag: str) -> None:
    """Clear a flag unless an iterable has an item at a position. This moves Python's iterators on."""
    container = _container(value)
    if isinstance(value.type, Union):
        for condition, case in step.layouts.by_case(value):
            with step.block(f"if ({condition})"):
                test_for_item(step, case, position, flag)
    elif count := fixed_length(value):
        step.emit(f"{flag} &= {position} < {count};")
    elif container is reversed:
        step.emit(f"{flag} &= {position} < {value.part(1).text};")
        test_for_item(step, value.part(0), f"({value.part(1).text} - 1 - {position})", flag)
    elif container in (zip, enumerate):
        for each in value.parts if container is zip else value.parts[:1]:
            test_for_item(step, each, position, flag)
    else:
        with step.block(f"if ({flag})"):
            is_iterator = isinstance(value.type, Boxed)
            test = (
                f"kg_advance(task, {step.place}, {value.text})"
                if is_iterator
                else f"{position} < {_length(step, value)}"
            )
            step.emit(f"{flag} = {test};")


def _count(step: Step, start: Value, position: str) -> Value:
    """Return the number that `enumerate` gives to the item at a position."""
    if not step.options.checks_arithmetic:
        return Value(INT, f"({start.text} + {position})")
    count = step.variable(INT)
    step.raise_if(f"__builtin_add_overflow({start.text}, {position}, &{count.text})", "OverflowError", TOO_LARGE)
    return count


def _item(step: Step, value: Value, position: str) -> Result:
    """Return the item of an iterable at a position that it has."""
    container, result = _container(value), item_type(value.type)
    if isinstance(value.type, Union):
        return _item_of_union(step, value, position, result)
    if isinstance(value.type, ArrayKind):
        return Result(arrays.row(step, value, position, result))
    if container is np.flatiter:
        return Result(arrays.element(step, value.part(0), arrays.flat_address(step, value.part(0), position), result))
    if container is range:
        start, _, stride = _range_bounds(value)
        return Result(Value(INT, f"({start} + {position} * {stride})"))
    if is_tuple(value.type):
        return Result(_select(step, value, position, result))
    if container is reversed:
        return _item(step, value.part(0), f"({value.part(1).text} - 1 - {position})")
    if container is np.ndindex:
        return _multi_index(step, value, position, result)
    if container in (zip, enumerate):
        if container is zip:
            items = [_item(step, each, position) for each in value.parts]
        else:
            items = [Result(_count(step, value.part(1), position)), _item(step, value.part(0), position)]
        is_owned = any(item.is_owned for item in items)
        for item in items:
            if is_owned and not item.is_owned:
                step.retain(item.value)
        whole = (
            step.layouts.composite(result, [item.value for item in items])
            if isinstance(result, Composite)
            else Value(NEVER, "0")
        )
        return Result(whole, is_owned)
    if isinstance(value.type, Boxed):
        taken = step.variable(result)
        step.emit(f"kg_take_item(task, {step.place}, {value.text}, {step.layouts.table(result)}, &{taken.text});")
        return Result(taken, is_owned=True)
    if not is_own_list(value.type):
        return step.call_python(operator.getitem, [value, Value(INT, position)], result)
    return _taken(step, _slot(step, value, position))


def _item_of_union(step: Step, value: Value, position: str, result: Type) -> Result:
    chosen = step.variable(result, step.layouts.zero(result))
    for condition, case in step.layouts.by_case(value):
        with step.block(f"if ({condition})"):
            item, is_owned = _item(step, case, position)
            step.emit(f"{chosen.text} = {step.layouts.converted(item, result).text};")
            if not is_owned:
                step.retain(chosen)
    return Result(chosen, is_owned=True)


def _multi_index(step: Step, extents: Value, position: str, result: Type) -> Result:
    rest, index = step.let("int64_t", position), []
    for extent in reversed(extents.parts):
        index.append(Value(INT, step.let("int64_t", f"{rest} % {extent.text}")))
        step.emit(f"{rest} /= {extent.text};")
    return compose(step, result, index[::-1])


def loop_item(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    return _item(step, operands[0], step.counter)


def _slot(step: Step, items: Value, position: str) -> Value:
    assert isinstance(items.type, ListType)
    item = items.type.cell.item
    return Value(item, f"(({step.layouts.name(item)} *){items.text}->items)[{position}]")


def _taken(step: Step, slot: Value) -> Result:
    """Return an item of a list with a reference of its own, since the list may lose it."""
    item = step.variable(slot.type, slot.text)
    step.retain(item)
    return Result(item, is_owned=True)


def _store(step: Step, slot: Value, value: Value) -> None:
    step.emit(f"{slot.text} = {step.layouts.converted(value, slot.type).text};")
    step.retain(slot)


def new_list(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    assert isinstance(result, ListType)
    if result.cell.is_boxed:
        return step.call_python(host_calls.new_list, operands, result)
    items = step.variable(
        result, f"kg_new_list(task, {step.place}, {step.layouts.table(result.cell.item)}, {len(operands)})"
    )
    for position, operand in enumerate(operands):
        _store(step, _slot(step, items, str(position)), operand)
    step.emit(f"{items.text}->length = {len(operands)};")
    return Result(items, is_owned=True)


def get_item(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    items, index = operands
    if not is_own_list(items.type):
        return step.call_python(operator.getitem, operands, result)
    return _taken(step, _slot(step, items, _position(step, index, f"{items.text}->length", "list index out of range")))


def set_item(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    items, index, value = operands
    if not is_own_list(items.type):
        return step.call_python(operator.setitem, operands, NONE)
    slot = _slot(step, items, _position(step, index, f"{items.text}->length", "list assignment index out of range"))
    old = step.variable(slot.type, slot.text)
    _store(step, slot, value)
    step.release(old)
    return Result(Value(NONE, "0"))


def append(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    items, value = operands
    if not is_own_list(items.type):
        return step.call_python(list.append, operands, NONE)
    position = step.let("int64_t", f"{items.text}->length")
    step.emit(f"if (KG_UNLIKELY({position} == {items.text}->capacity)) kg_grow(task, {step.place}, {items.text});")
    _store(step, _slot(step, items, position), value)
    step.emit(f"{items.text}->length = {position} + 1;")
    return Result(Value(NONE, "0"))


def pop(step: Step, result: Type, operands: Sequence[Value]) -> Result:
    (items,) = operands
    if not is_own_list(items.type):
        return step.call_python(list.pop, operands, result)
    step.raise_if(f"!{items.text}->length", "IndexError", "pop from empty list")
    return Result(step.variable(result, _slot(step, items, f"--{items.text}->length").text), is_owned=True)
