"""Running fparser, and reading the expressions in its tree. Its nodes have no static types, so they go as `object`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from fparser.common.readfortran import FortranStringReader
from fparser.common.sourceinfo import FortranFormat
from fparser.two.Fortran2003 import Intrinsic_Function_Reference, Intrinsic_Name
from fparser.two.parser import ParserFactory
from fparser.two.utils import Base, InternalSyntaxError

from kernelgen.errors import KernelgenError
from kernelgen.frontend.fortran.source import Line, Source
from kernelgen.frontend.fortran.syntax import (
    Apply,
    Category,
    Constructor,
    Expression,
    ImpliedDo,
    Name,
    Number,
    Opaque,
    Operation,
    Triplet,
    TypeSpec,
)
from kernelgen.support.config import allow_depth
from kernelgen.support.forks import ForkSafeLock

_DEEPEST_BRACKETS, _LONGEST_STATEMENT, _DEEPEST_EXPRESSION = 40, 40_000, 600
_STRING = re.compile(r"""('[^']*')+|("[^"]*")+""")
_FORMAT = re.compile(r"format\s*\(.*\)$")
# Clauses of Fortran 2018, which fparser does not know. `statement_parsing.py` reads them from the text.
LOCALITY = re.compile(r"\b(local_init|local|shared|default|reduce)\s*\(([^()]*)\)")
_CONCURRENT = re.compile(r"(\w+\s*:\s*)?do[\s\d,]*concurrent\s*\(")
_INDEX_TYPE = re.compile(r"integer\s*(\([^:]*\))?\s*::")
# Two operators in a row, as in `x**-2`, are an extension that all compilers have.
_SIGNED_OPERAND = re.compile(
    r"(?<=[\w).])(\s*(?:\*\*|[-+*/])\s*)([-+]\s*(?>(?:[\d.]+[ed][-+])?[\w.%]+(?:\([^()]*\))?))(?!\s*(\*\*|\())"
)
# Other spellings that fparser lacks, each with one that means the same to a kernel.
_RESPELT = {
    r"^implicit\s*none\s*\(\s*external\s*\)$": "",
    r"^implicit\s*none\s*\(.*\)$": "implicit none",
    r"^type\s*\(\s*\*\s*\)": "class(*)",
    r"^((?:write|read)\s*\([^()]*\))\s*,": r"\1",
    r"(?<=[(,])\s*%(val|ref|loc)\s*\(": r"passed_by_\1(",
    r"(?<![\w.])([\d.]*\d\.?)q([-+]?\d+)": r"\1e\2_16",
}
# What may stand in front of a `%`: a name, or an element such as `blocks(i+1,2)`.
_OWNER = re.compile(r"\w+(\([\w+\-,]+\))?")
_RELATIONS = {".eq.": "==", ".ne.": "/=", ".lt.": "<", ".le.": "<=", ".gt.": ">", ".ge.": ">="}
_LITERALS = {"Int": Category.INTEGER, "Real": Category.REAL, "Logical": Category.LOGICAL}
_OPERATIONS = (
    "Level_2_Expr", "Level_2_Unary_Expr", "Add_Operand", "Mult_Operand", "Level_4_Expr", "And_Operand", "Or_Operand",
    "Equiv_Operand", "Level_5_Expr",
)  # fmt: skip
STANDARD_INTRINSICS = frozenset(name.lower() for name in Intrinsic_Name.function_names)
# fparser keeps its symbol tables in a global.
_lock = ForkSafeLock()


def kind_of(node: object) -> str:
    """Return the name of a node's rule in the Fortran standard, such as "If_Stmt"."""
    return type(node).__name__


def children(node: object) -> Sequence[object]:
    return node if isinstance(node, (list, tuple)) else getattr(node, "children", ())


def items(node: object) -> Sequence[object]:
    """Return the entries of a list, which may be absent or a lone entry."""
    if node is None:
        return ()
    return children(node) if kind_of(node).lower().endswith("list") else (node,)


def descendants(node: object) -> Iterator[object]:
    yield node
    for child in children(node):
        yield from descendants(child)


def word(node: object) -> str:
    return str(node).lower()


def words_in(text: object) -> frozenset[str]:
    """Return all that could be a name in some code."""
    return frozenset(re.findall(r"(?<![\w%])[a-z]\w*", _STRING.sub("", word(text))))


def line_of(node: object, source: Source, last: bool = False) -> Line:
    """Return the first or the last statement of a node."""
    while not (item := getattr(node, "item", None)):
        node = children(node)[-1 if last else 0]
    line: Line = source.lines[item.span[0] - 1]
    return line


def construct_name(node: object) -> str:
    """Return the name in front of a construct's first statement, or ""."""
    return getattr(getattr(node, "item", None), "name", None) or ""


def _for_parser(line: Line) -> str:
    """Return a statement as fparser can read it. What is left out cannot matter to a kernel, or is read elsewhere."""
    # The string of ones is also a valid rest of a constant such as z'ff'.
    code = _STRING.sub("'1'", line.text).lower().replace("\t", " ")
    if line.label and _FORMAT.match(code):
        return ""
    if len(code) > _LONGEST_STATEMENT:
        raise KernelgenError(f"a statement may have at most {_LONGEST_STATEMENT:,} characters", line.place)
    if max(accumulate((c == "(") - (c == ")") for c in code)) > _DEEPEST_BRACKETS:
        raise KernelgenError(f"brackets may nest at most {_DEEPEST_BRACKETS} deep", line.place)
    if stray := re.search(r"[^ -~]|[&!#;]", code):
        raise KernelgenError(f"the character {stray[0]!a} cannot stand here in Fortran", line.place)
    if re.match(r"include\s*'", code):
        # With a name that no file has, fparser does not look for it again.
        return "include '?'"
    for pattern, replacement in _RESPELT.items():
        code = re.sub(pattern, replacement, code)
    if _CONCURRENT.match(code):
        code = _INDEX_TYPE.sub("", LOCALITY.sub("", code))
    if "=" in code and not code.startswith("data"):
        code = _SIGNED_OPERAND.sub(r"\1(\2)", code)
    return f"{line.label or ''} {code}"


def _intrinsic_if_it_fits(text: str, parent_cls: object) -> object:
    try:
        return Intrinsic_Function_Reference(text, parent_cls=parent_cls)
    except InternalSyntaxError:
        return None


def _new_parser() -> Callable[[FortranStringReader], object]:
    """Return a parser that leaves the arguments of intrinsics uncounted. An array `index(i)` may have such a name."""
    parser: Callable[[FortranStringReader], object] = ParserFactory().create(std="f2008")
    # Each new parser has new lists of rules.
    for rules in Base.subclasses.values():
        rules[:] = [
            _intrinsic_if_it_fits if rule.__name__ == "Intrinsic_Function_Reference" else rule for rule in rules
        ]
    return parser


def parse_tree(source: Source) -> Sequence[object]:
    """Return fparser's node for each program unit."""
    if not source.lines:
        return ()
    allow_depth(_DEEPEST_EXPRESSION)
    reader = FortranStringReader("\n".join(map(_for_parser, source.lines)), ignore_comments=True)
    reader.set_format(FortranFormat(True, False))
    reader.exit_on_error = False
    try:
        with _lock:
            units = children(_new_parser()(reader))
    # On bad input, fparser raises errors of all kinds.
    except (Exception, SystemExit) as error:
        line = source.lines[max(min(reader.linecount, len(source.lines)), 1) - 1]
        problem = "is too long to parse" if isinstance(error, RecursionError) else "is not valid Fortran here"
        hint = ", or an `end` is missing" if line is source.lines[-1] else ""
        raise KernelgenError(f"this statement {problem}{hint}", line.place) from error
    # fparser drops what surrounds a main program without a `program` statement.
    if not units or line_of(units[0], source) is not source.lines[0]:
        raise KernelgenError("beside other units, a main program needs a `program` statement", source.lines[0].place)
    if (last := line_of(units[-1], source, last=True)) is not source.lines[-1]:
        raise KernelgenError("what follows this statement is not valid Fortran here", last.place)
    return units


def type_spec(node: object) -> TypeSpec:
    name, selector = word(children(node)[0]), children(node)[1]
    if kind_of(node) == "Declaration_Type_Spec":
        return TypeSpec(word(selector), is_derived=True)
    if name.startswith("double") or name == "byte":
        stem = {"byte": "integer", "double complex": "complex"}.get(name, "real")
        return TypeSpec(stem, Number(Category.INTEGER, "1" if name == "byte" else "8"))
    if kind_of(selector) != "Kind_Selector":
        return TypeSpec(name)
    kind = expression(children(selector)[1])
    # In `complex*16`, the number counts the bytes of both parts.
    is_in_bytes = name == "complex" and children(selector)[0] == "*"
    return TypeSpec(name, Operation("/", (kind, Number(Category.INTEGER, "2"))) if is_in_bytes else kind)


def optional(node: object) -> Expression | None:
    return None if node is None else expression(node)


def triplet(bounds: Sequence[object]) -> Triplet:
    return Triplet(*map(optional, bounds))


def application(name: str, arguments: object) -> Apply:
    values, keywords = [], []
    for argument in items(arguments):
        has_keyword = kind_of(argument) in ("Actual_Arg_Spec", "Component_Spec")
        keywords.append(word(children(argument)[0]) if has_keyword else "")
        values.append(expression(children(argument)[1] if has_keyword else argument))
    return Apply(name, tuple(values), tuple(keywords))


def _literal(category: Category, text: str, kind: object) -> Number:
    if kind is None:
        return Number(category, text, Number(Category.INTEGER, "8") if "d" in text else None)
    return Number(category, text, Number(Category.INTEGER, str(kind)) if str(kind).isdigit() else Name(word(kind)))


def expression(node: object) -> Expression:
    kind, parts = kind_of(node), children(node)
    if kind == "Name":
        return Name(word(node))
    if category := _LITERALS.get(kind.removeprefix("Signed_").removesuffix("_Literal_Constant")):
        return _literal(category, word(parts[0]).replace(" ", ""), parts[1])
    if kind in _OPERATIONS:
        operator = word(parts[-2]).replace(" ", "")
        return Operation(_RELATIONS.get(operator, operator), tuple(map(expression, (*parts[:-2], parts[-1]))))
    match kind:
        case "Parenthesis":
            return Operation("()", (expression(parts[1]),))
        case "Complex_Literal_Constant":
            return Operation("(,)", tuple(map(expression, parts)))
        case "Subscript_Triplet":
            return triplet(parts)
        case "Part_Ref" | "Intrinsic_Function_Reference" | "Structure_Constructor" | "Function_Reference":
            return application(word(parts[0]).replace(" ", ""), parts[1])
        case "Data_Ref" if all(_OWNER.fullmatch(word(part).replace(" ", "")) for part in parts[:-1]):
            path, last = "".join(f"{word(part)}%" for part in parts[:-1]).replace(" ", ""), expression(parts[-1])
            if isinstance(last, Apply):
                return Apply(path + last.name, last.arguments, last.keywords)
            return Name(path + word(parts[-1]))
        case "Array_Constructor" if kind_of(parts[1]) == "Ac_Spec":
            declared, values = children(parts[1])
            if kind_of(declared) == "Intrinsic_Type_Spec":
                return Constructor(tuple(map(expression, items(values))), type_spec(declared))
        case "Array_Constructor":
            return Constructor(tuple(map(expression, items(parts[1]))))
        case "Ac_Implied_Do":
            name, bounds = children(parts[1])
            return ImpliedDo(tuple(map(expression, items(parts[0]))), word(name), triplet(children(bounds)))
    reasons = {
        "Char_Literal_Constant": "it uses text",
        "Data_Ref": "it uses a component of a section, or of an element with an involved subscript",
        **dict.fromkeys(("Binary_Constant", "Octal_Constant", "Hex_Constant"), "it uses a constant such as z'ff'"),
    }
    return Opaque(reasons.get(kind, f"the expression {word(node)[:60]} is not supported"), words_in(node))
