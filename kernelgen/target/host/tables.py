"""Dicts and sets with integer keys, which stay hash tables of compiled code's own until Python first needs them.

Each operation here has two ways: on the table, and by Python once the table has become an object.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from kernelgen.frontend.host.program import PythonCall
from kernelgen.frontend.host.types import BOOL, NONE, Boxed, Composite, Type, Union, cases_of, is_number, is_tuple, walk
from kernelgen.frontend.python.graph import Member
from kernelgen.frontend.python.kinds import NumberKind, ObjectKind
from kernelgen.target.host.layouts import Value, dtype_of
from kernelgen.target.host.steps import Result, Step

_GET, _ADD = Member("get", is_method=True), Member("add", is_method=True)


def _width(key: Type) -> int | None:
    """Return the number of integers in a key that is a tuple of them, 0 for one integer, and None for any other key."""
    parts = key.items if is_tuple(key) and key.container is not list else (key,)
    if not (parts and all(map(_fits_int64, parts))):
        return None
    return 0 if parts == (key,) else len(parts)


def _fits_int64(type_: Type) -> bool:
    return is_number(type_, "biu") and all(dtype_of(case) != "uint64" for case in cases_of(type_))


def _is_plain(type_: Type) -> bool:
    """Return whether a value holds no references."""
    return all(isinstance(part, (NumberKind, ObjectKind, Composite, Union)) for part in walk(type_))


def _entry_type(table: Type) -> Composite | None:
    """Return the entries' type, if a dict or a set may be a table: its keys are integers, and its values numbers."""
    if not (isinstance(table, Boxed) and table.cls in (dict, set)) or _width(table.cells[0].item) is None:
        return None
    entry = Composite(tuple(cell.item for cell in table.cells))
    return entry if _is_plain(entry) else None


def _words(step: Step, key: Value) -> str:
    """Print a key's integers as an array, and their number."""
    parts = key.parts if is_tuple(key.type) else [key]
    return f"(const int64_t[]){{{', '.join(map(step.layouts.index, parts))}}}, {len(parts)}"


def is_table_operation(call: PythonCall, result: Type, operands: Sequence[Type]) -> bool:
    function = call.function
    if not operands:
        return function in (dict, set) and _entry_type(result) is not None
    entry = _entry_type(operands[0])
    if not entry or call.keywords or not _is_plain(result):
        return False
    is_keyed = function in (operator.contains, operator.getitem, operator.setitem, _GET, _ADD) and len(operands) > 1
    return function is len or (is_keyed and _width(operands[1]) == _width(entry.items[0]))


def on_table(step: Step, call: PythonCall, result: Type, operands: Sequence[Value]) -> Result | None:
    """Print an operation on a dict or a set that may be a table. Return None if only Python has the operation."""
    if not is_table_operation(call, result, [operand.type for operand in operands]):
        return None
    layouts, function, entry = step.layouts, call.function, _entry_type(operands[0].type if operands else result)
    assert entry
    if not operands:
        return Result(step.variable(result, f"kg_new_table(task, {step.place}, {layouts.table(entry)})"), is_owned=True)
    handle, table = operands[0].text, f"((kg_table *){operands[0].text})"
    value, is_done = step.variable(result), step.let("bool", f"!{handle}->object")
    with step.block(f"if ({is_done})"):
        if function is len:
            step.emit(f"{value.text} = {table}->entries.length;")
        else:
            position = step.let("int64_t", f"kg_find({table}, {_words(step, operands[1])})")
            found = Value(entry, f"(({layouts.name(entry)} *){table}->entries.items)[{position}]")
            if function is operator.contains:
                step.emit(f"{value.text} = {layouts.converted(Value(BOOL, f'({position} >= 0)'), result).text};")
            elif function in (operator.setitem, _ADD):
                with step.block(f"if ({position} < 0)"):
                    step.emit(f"{position} = kg_insert(task, {step.place}, {table}, {_words(step, operands[1])});")
                    step.emit(f"{found.part(0).text} = {layouts.converted(operands[1], entry.items[0]).text};")
                if function is operator.setitem:
                    step.emit(f"{found.part(1).text} = {layouts.converted(operands[2], entry.items[1]).text};")
            else:
                step.emit(f"if ({position} >= 0) {value.text} = {layouts.converted(found.part(1), result).text};")
                # Python raises the KeyError.
                default = layouts.converted((*operands[2:], Value(NONE, "0"))[0], result) if function == _GET else None
                step.emit(f"else {value.text} = {default.text};" if default else f"else {is_done} = false;")
    step.fall_back(f"!{is_done}", function, operands, value)
    return Result(value)
