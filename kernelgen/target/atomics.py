"""Atomic updates: the target's own where it has one, and else a loop around compare-and-swap."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kernelgen.codegen.nodes import Atomic, DType, Load, Op, Statement, Var
from kernelgen.codegen.values import convert
from kernelgen.target.expressions import short_name
from kernelgen.target.statements import Printer

_WORDS = {"+": "add", "*": "mul", "min": "min", "max": "max", "&": "and", "|": "or", "^": "xor"}


class AtomicPrinter(Printer):
    def native_atomic(self, word: str, dtype: DType) -> str | None:
        """The call that updates `*p` by `v`, if there is one."""
        raise NotImplementedError

    def compare_and_swap(self, bits: DType) -> str:
        """The function from (pointer, expected, desired) to what was there."""
        raise NotImplementedError

    def _helper(self, name: str, dtype: DType, operand: DType, space: str) -> str:
        word, whole = _WORDS[name], self.type(dtype)
        # Wrapping commutes with these, and a sum may be regrouped.
        may_narrow = operand == dtype or name in ("+", "&", "|", "^")
        if dtype.kind == "c":
            real = np.finfo(dtype).dtype
            add, pointer = self._helper(name, real, np.finfo(operand).dtype, space), f"({space}{self.type(real)} *)p"
            body = "\n".join(
                f"{add}({pointer} + {k}, {self.complex_part('v', part)});" for k, part in enumerate(("re", "im"))
            )
        elif may_narrow and (native := self.native_atomic(word, dtype)):
            body = f"{native.replace('$v', f'({whole})v')};"
        else:
            bits = np.dtype(f"u{dtype.itemsize}")
            old, value = Var("'old", dtype), Var("'value", operand)
            new = convert(Op(name, (convert(old, operand), value), operand), dtype)
            body = f"""const {self.type(operand)} {self.text(value)} = v;
union {{ {whole} value; {self.type(bits)} bits; }} seen = {{0}}, next;
for (;;) {{
  const {whole} {self.text(old)} = seen.value;
  const {self.type(bits)} expected = seen.bits;
  next.value = {self.text(new)};
  seen.bits = {self.compare_and_swap(bits)}(({space}{self.type(bits)} *)p, expected, next.bits);
  if (seen.bits == expected) return;
}}"""
        suffix = "".join(f"_{part}" for part in (short_name(operand) * (operand != dtype), space.strip("_ ")) if part)
        parameters = f"{space}{whole} *p, {self.type(operand)} v"
        return self.define(f"kg_atomic_{word}_{short_name(dtype)}{suffix}", "void", parameters, body)

    def statement(self, statement: Statement) -> Iterator[str]:
        if not isinstance(statement, Atomic):
            yield from super().statement(statement)
            return
        target: Load = statement.target
        helper = self._helper(statement.operation, target.dtype, statement.value.dtype, self.space_of(target.buffer))
        yield f"{helper}(&{self.element(target)}, {self.text(statement.value)});"
