"""From fparser's program units to scopes, with their declarations and statements."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgen.frontend.fortran.nodes import (
    children,
    descendants,
    expression,
    items,
    kind_of,
    line_of,
    parse_tree,
    triplet,
    type_spec,
    word,
    words_in,
)
from kernelgen.frontend.fortran.scopes import Generic, Scope, Symbol, Unit, Use
from kernelgen.frontend.fortran.statement_parsing import StatementParser
from kernelgen.frontend.fortran.syntax import (
    Apply,
    Assign,
    Category,
    Constructor,
    Expression,
    Name,
    Number,
    Opaque,
    Operation,
    OutsideSubset,
    Triplet,
    TypeSpec,
)

_UNITS = {
    "Module": Unit.MODULE,
    "Submodule": Unit.MODULE,
    "Main_Program": Unit.PROGRAM,
    "Main_Program0": Unit.PROGRAM,
    "Subroutine_Subprogram": Unit.SUBROUTINE,
    "Function_Subprogram": Unit.FUNCTION,
}
_ATTRIBUTE_STATEMENTS = (
    "allocatable", "asynchronous", "contiguous", "external", "intrinsic", "optional", "pointer", "protected", "save",
    "target", "value", "volatile",
)  # fmt: skip
_MOST_REPEATS = 4096


def _set_axes(symbol: Symbol, spec: object) -> None:
    if kind_of(spec) == "Assumed_Size_Spec":
        leading, lower = children(spec)
        symbol.axes = (*(triplet(children(axis)) for axis in items(leading)), triplet((lower, None)))
        symbol.is_assumed_size = True
    elif kind_of(spec).endswith(("Shape_Spec_List", "Shape_Spec")):
        symbol.axes = tuple(triplet(children(axis)) for axis in items(spec))
    elif spec is not None:
        symbol.axes = (Triplet(None, Opaque(f"the shape of {symbol.name} is not supported", words_in(spec))),)


def _declare_entity(scope: Scope, node: object) -> Symbol:
    """Declare a name that may have a shape behind it."""
    if kind_of(node) == "Name":
        return scope.declare(word(node))
    symbol = scope.declare(word(children(node)[0]))
    _set_axes(symbol, children(node)[1])
    return symbol


def _declare_typed(scope: Scope, node: object) -> None:
    declared, attributes, entities = children(node)
    for entity in items(entities):
        symbol = scope.declare(word(children(entity)[0]))
        symbol.type = type_spec(declared)
        for attribute in items(attributes):
            keyword, _, argument = word(attribute).replace(" ", "").partition("(")
            if keyword == "dimension":
                _set_axes(symbol, children(attribute)[1])
            elif keyword in ("public", "private"):
                scope.access[symbol.name] = keyword == "public"
            else:
                symbol.attributes.add(argument.rstrip(")") if keyword == "intent" else keyword)
        _, shape, length, initial = (*children(entity), None, None, None)[:4]
        _set_axes(symbol, shape)
        if length is not None:
            symbol.type = replace(symbol.type, kind=Opaque(f"{symbol.name} has a length of its own", frozenset()))
        if initial is not None:
            symbol.initial = expression(children(initial)[1])


def _data_values(values: object) -> Iterator[Expression]:
    for value in items(values):
        count, repeated = children(value) if kind_of(value) == "Data_Stmt_Value" else (1, value)
        if str(count).isdigit() and int(str(count)) <= _MOST_REPEATS:
            yield from [expression(repeated)] * int(str(count))
        else:
            yield Opaque("its data statement has a count that is not supported", frozenset())


def _declare_data(scope: Scope, node: object) -> None:
    """Record the values of a `data` statement, if it sets whole scalars or one whole array."""
    for group in children(node):
        objects, values = items(children(group)[0]), list(_data_values(children(group)[1]))
        for name in {name for each in objects for name in words_in(each)}:
            symbol = scope.variable(name)
            if symbol and not symbol.has("parameter"):
                symbol.initial = Opaque(f"the data statement of {name} is not supported", frozenset())
        symbols = [scope.declare(word(each)) for each in objects if kind_of(each) == "Name"]
        if len(symbols) == len(objects) == len(values) and not any(symbol.axes for symbol in symbols):
            for symbol, value in zip(symbols, values, strict=True):
                symbol.initial = value
        elif len(symbols) == len(objects) == 1:
            symbols[0].initial = Constructor(tuple(values), symbols[0].type or scope.implicit_type(symbols[0].name))


def _declare_use(scope: Scope, node: object) -> None:
    _, _, module, only, names = children(node)
    renames = {}
    for entry in items(names):
        local, theirs = children(entry)[1:] if kind_of(entry) == "Rename" else (entry, entry)
        renames[word(local)] = word(theirs)
    scope.uses.append(Use(word(module), renames, "only" in word(only)))


def _declare_implicit(scope: Scope, node: object) -> None:
    (specs,) = children(node)
    if isinstance(specs, str):
        scope.implicit |= dict.fromkeys(string.ascii_lowercase)
        return
    for declared, letters in map(children, items(specs)):
        for first, last in map(children, items(letters)):
            covered = (letter for letter in string.ascii_lowercase if word(first) <= letter <= word(last or first))
            scope.implicit |= dict.fromkeys(covered, type_spec(declared))


def _declare_interface(scope: Scope, node: object) -> None:
    header, *parts = children(node)
    specifics: list[str] = []
    for part in parts:
        if kind_of(part) == "Procedure_Stmt":
            specifics += map(word, items(children(part)[0]))
        elif kind_of(part).endswith("_Body"):
            opening = children(part)[0]
            specifics.append(name := word(children(opening)[1]))
            scope.declare(name).attributes |= {"external", *({"bind"} & words_in(opening))}
    if kind_of(generic := children(header)[0]) == "Name":
        earlier = scope.entities.get(word(generic))
        known = earlier.specifics if isinstance(earlier, Generic) else ()
        scope.entities[word(generic)] = Generic(scope, (*known, *specifics))


def _declare_type(scope: Scope, node: object) -> None:
    header = children(node)[0]
    definition = Scope(Unit.TYPE, word(children(header)[1]), scope, scope.source)
    if extended := re.search(r"extends\s*\(\s*(\w+)", word(header)):
        base = scope.lookup(extended[1])
        definition.entities |= base.entities if isinstance(base, Scope) else {}
    for component in (each for each in descendants(node) if kind_of(each) == "Data_Component_Def_Stmt"):
        _declare_typed(definition, component)
    scope.entities[definition.name] = definition
    if access := words_in(header) & {"public", "private"}:
        scope.access[definition.name] = "public" in access


def _declare_enumerators(scope: Scope, node: object) -> None:
    value: Expression = Number(Category.INTEGER, "0")
    for statement in children(node)[1:-1]:
        for entry in items(children(statement)[1]):
            has_value = kind_of(entry) == "Enumerator"
            symbol = scope.declare(word(children(entry)[0] if has_value else entry))
            symbol.type, symbol.initial = TypeSpec("integer"), expression(children(entry)[2]) if has_value else value
            symbol.attributes.add("parameter")
            value = Operation("+", (Name(symbol.name), Number(Category.INTEGER, "1")))


def _declare_attribute(scope: Scope, attribute: str, node: object) -> None:
    entities = children(node)[-1]
    if attribute == "save" and entities is None:
        scope.saves_all = True
    for entity in items(entities):
        if not word(entity).startswith("/"):
            _declare_entity(scope, entity).attributes.add(attribute)


def _declare(scope: Scope, node: object) -> None:
    """Enter a specification part, or one of its statements, into a scope."""
    kind, parts = kind_of(node), children(node)
    match kind:
        case "Specification_Part" | "Implicit_Part":
            for part in parts:
                _declare(scope, part)
        case "Type_Declaration_Stmt":
            _declare_typed(scope, node)
        case "Use_Stmt":
            _declare_use(scope, node)
        case "Include_Stmt":
            name = re.split("['\"]", line_of(node, scope.source).text)[1]
            scope.uses.append(Use(name, {}, is_only=False))
        case "Implicit_Stmt":
            _declare_implicit(scope, node)
        case "Parameter_Stmt":
            for name, value in map(children, items(parts[1])):
                symbol = scope.declare(word(name))
                symbol.initial = expression(value)
                symbol.attributes.add("parameter")
        case "Dimension_Stmt":
            for entity in children(parts[0]):
                _declare_entity(scope, entity)
        case "Common_Stmt":
            for entity in (each for block in children(parts[0]) for each in items(children(block)[1])):
                _declare_entity(scope, entity).attributes.add("common")
        case "Intent_Stmt":
            for entity in items(parts[1]):
                scope.declare(word(entity)).attributes.add(word(parts[0]).replace(" ", ""))
        case "Access_Stmt":
            scope.access |= dict.fromkeys(map(word, items(parts[1]) or [""]), word(parts[0]) == "public")
        case "Data_Stmt":
            _declare_data(scope, node)
        case "Interface_Block":
            _declare_interface(scope, node)
        case "Derived_Type_Def":
            _declare_type(scope, node)
        case "Enum_Def":
            _declare_enumerators(scope, node)
        case "Procedure_Declaration_Stmt":
            for name in words_in(node) - {"procedure"} - scope.entities.keys():
                if scope.lookup(name) is None:
                    scope.declare(name).attributes |= {"external", "bind"}
        case "Equivalence_Stmt" | "Namelist_Stmt" | "Cray_Pointer_Stmt":
            for symbol in filter(None, map(scope.variable, sorted(words_in(node)))):
                symbol.attributes.add("namelist" if kind == "Namelist_Stmt" else "equivalence")
        case _ if (attribute := kind.removesuffix("_Stmt").lower()) in _ATTRIBUTE_STATEMENTS:
            _declare_attribute(scope, attribute, node)
        case "Stmt_Function_Stmt":
            _declare_statement_function(scope, node)


def _declare_statement_function(scope: Scope, node: object) -> bool:
    """Declare a function such as `f(x) = x + 1`, which fparser takes for an assignment. Return whether it is one."""
    if kind_of(node) not in ("Assignment_Stmt", "Stmt_Function_Stmt"):
        return False
    parts = children(node)
    target = expression(parts[0])
    if kind_of(node) == "Stmt_Function_Stmt":
        target = Apply(word(parts[0]), tuple(map(expression, items(parts[1]))), ())
    if not isinstance(target, Apply) or "%" in target.name:
        return False
    dummies = tuple(each.name for each in target.arguments if isinstance(each, Name))
    declared = scope.lookup(target.name)
    if len(dummies) < len(target.arguments) or (declared and (not isinstance(declared, Symbol) or declared.axes)):
        return False
    line = line_of(node, scope.source)
    function = Scope(Unit.FUNCTION, target.name, scope, scope.source, line, line, dummies=dummies, result=target.name)
    for name in (*dummies, target.name):
        outer = scope.lookup(name)
        function.declare(name).type = outer.type if isinstance(outer, Symbol) else None
        function.declare(name).attributes.add("dummy" if name in dummies else "result")
    function.body = (Assign(line, line, function, Name(target.name), expression(parts[2])),)
    scope.entities[target.name] = function
    return True


def _declare_header(scope: Scope, header: object) -> None:
    prefix, _, dummies, suffix = children(header)
    prefixes = children(prefix)
    scope.prefixes = frozenset(word(each) for each in prefixes if kind_of(each) == "Prefix_Spec")
    scope.dummies = tuple(map(word, items(dummies)))
    for name in scope.dummies:
        scope.declare(name).attributes.add("dummy")
    if scope.unit is Unit.FUNCTION:
        scope.result = word(children(suffix)[0]) if kind_of(suffix) == "Suffix" else scope.name
        result = scope.declare(scope.result)
        result.attributes.add("result")
        result.type = next((type_spec(each) for each in prefixes if kind_of(each) != "Prefix_Spec"), None)


def _declare_parts(scope: Scope, parts: Sequence[object]) -> list[object]:
    """Enter all declarations of a unit, and return its executable statements.

    fparser starts an execution part at a statement function, and a specification part at the next declaration.
    """
    executable: list[object] = []
    for part in parts:
        if kind_of(part) == "Specification_Part":
            _declare(scope, part)
        if kind_of(part) != "Execution_Part":
            continue
        for node in children(part):
            if executable:
                executable.append(node)
            elif kind_of(node) == "Data_Stmt":
                _declare_data(scope, node)
            elif not _declare_statement_function(scope, node):
                executable.append(node)
    return executable


def _read_body(scope: Scope, nodes: Sequence[object]) -> None:
    for data in (each for each in descendants(nodes) if kind_of(each) == "Data_Stmt"):
        _declare_data(scope, data)
    scope.body = StatementParser(scope, nodes, _declare).body(nodes, scope.end)
    # These variables belong to this routine, even where one that it contains mentions them first.
    for node in descendants(nodes):
        if kind_of(node) in ("Assignment_Stmt", "Loop_Control"):
            target = children(node)[0] if kind_of(node) == "Assignment_Stmt" else children(children(node)[1])[:1]
            for name in (each for each in descendants(target) if kind_of(each) == "Name"):
                scope.variable(word(name))


def _declare_units(parent: Scope, nodes: Sequence[object]) -> None:
    units = [(node, _UNITS[kind_of(node)]) for node in nodes if kind_of(node) in _UNITS]
    for node, unit in units:
        header, source = children(node)[0], parent.source
        name = "main" if kind_of(node) == "Main_Program0" else word(children(header)[1])
        scope = Scope(unit, name, parent, source, line_of(node, source), line_of(node, source, last=True))
        parent.children.append(scope)
        parent.entities.setdefault(name, scope)
    for (node, unit), scope in zip(units, parent.children, strict=True):
        if unit in (Unit.SUBROUTINE, Unit.FUNCTION):
            _declare_header(scope, children(node)[0])
        if kind_of(node) == "Submodule":
            scope.uses.append(Use(f"the parent of submodule {scope.name}", {}, is_only=False))
        parts = {kind_of(part): part for part in children(node)}
        contained = children(parts.get("Module_Subprogram_Part") or parts.get("Internal_Subprogram_Part"))
        for entry in (each for part in children(node) if part not in contained for each in descendants(part)):
            if kind_of(entry) == "Entry_Stmt" and unit is not Unit.MODULE:
                scope.obstacle = OutsideSubset("it has an entry statement", line_of(entry, scope.source).place)
        _read_body(scope, _declare_parts(scope, children(node)))
        _declare_units(scope, contained)


def read_units(file: Scope) -> None:
    """Parse the source of a FILE, and enter its units into it."""
    _declare_units(file, parse_tree(file.source))
