"""Loop nests of random kinds, shapes and spellings, as Python functions. A seed always gives the same one."""

import linecache
import math
import random
from dataclasses import dataclass, field

import numpy as np
from polybench.program import Program

KINDS = ("map", "stencil", "fold", "contraction", "recurrence", "triangle", "steps", "stages")
SHORT_EXTENTS = (3, 4, 5, 8, 12, 17, 33)


@dataclass
class Writer:
    """The text of one function. Loop `i` runs up to `ni`, and an array's axes are named by their loops."""

    random: random.Random
    loops: str
    is_flat: bool
    arrays: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    def shuffled(self, loops: str) -> str:
        return "".join(self.random.sample(loops, len(loops))) if self.random.random() < 0.35 else loops

    def array(self, axes: str) -> str:
        name = "abcdefgh"[len(self.arrays)]
        self.arrays[name] = axes
        return name

    def at(self, name: str, **offsets: int) -> str:
        axes = self.arrays[name]
        index = [f"{axis} + {offsets[axis]}".replace("+ -", "- ") if offsets.get(axis) else axis for axis in axes]
        if not self.is_flat:
            return f"{name}[{', '.join(index)}]"
        flat = index[0]
        for axis, value in zip(axes[1:], index[1:], strict=True):
            flat = f"({flat}) * n{axis} + {value}"
        return f"{name}[{flat}]"

    def operand(self, loops: str) -> str:
        """Return an element of a new array, which may lack one of the loops."""
        missing = self.random.choice(loops) if len(loops) > 1 and self.random.random() < 0.3 else ""
        return self.at(self.array(self.shuffled(loops.replace(missing, ""))))

    def combined(self, x: str, y: str) -> str:
        forms = ("{} * {}", "{} + 0.5 * {}", "max({}, {})", "abs({} - {})", "{} / (1 + {})", "math.sqrt({} + {})")
        return self.random.choice((*forms, "{} * math.exp(-{})")).format(x, y)

    def nest(self, loops: str, body: list[str], border: int = 0, **stops: str) -> list[str]:
        """Return the lines of a body inside some loops. A few run backwards, unless they have a border."""
        for loop in reversed(loops):
            stop = stops.get(loop, f"n{loop} - {border}" if border else f"n{loop}")
            is_reversed = not border and self.random.random() < 0.1
            bounds = f"{stop} - 1, -1, -1" if is_reversed else f"{border}, {stop}"
            body = [f"for {loop} in range({bounds}):", *(f"    {line}" for line in body)]
        return body

    def sweep(self, old: str, new: str) -> list[str]:
        axes = self.random.sample(self.loops, self.random.randint(1, len(self.loops)))
        terms = [self.at(old), *(self.at(old, **{axis: step}) for axis in axes for step in (-1, 1))]
        return self.nest(
            self.shuffled(self.loops), [f"{self.at(new)} = ({' + '.join(terms)}) * {1 / len(terms):.3}"], 1
        )

    def fold(self, kept: str, summed: str, term: str, **stops: str) -> list[str]:
        out = self.at(self.array(kept))
        update = self.random.choice(("{0} += {1}", "{0} += {1}", "{0} = max({0}, {1})"))
        if self.random.random() < 0.5:
            return self.nest(self.loops if stops else self.shuffled(self.loops), [update.format(out, term)], **stops)
        inner = self.nest(summed, [update.format("total", term)], **stops)
        return self.nest(kept, [f"total = {out}", *inner, f"{out} = total"], **stops)

    def body(self, kind: str) -> list[str]:
        loops, last = self.loops, self.loops[-1]
        if kind == "map":
            value = self.combined(self.operand(loops), self.operand(loops))
            return self.nest(self.shuffled(loops), [f"{self.at(self.array(loops))} = {value}"])
        if kind == "fold":
            summed = self.random.choice(loops)
            return self.fold(loops.replace(summed, ""), summed, self.combined(self.operand(loops), self.operand(loops)))
        if kind in ("contraction", "triangle"):
            x, y = (self.at(self.array(self.shuffled(loops.replace(other, "")))) for other in loops[-3:-1])
            stops = {self.random.choice(loops[1:]): f"min(i + 1, n{last})"} if kind == "triangle" else {}
            return self.fold(loops[:-1], last, f"{x} * {y}", **stops)
        if kind == "recurrence":
            name, axes = self.array(loops), self.random.sample(loops, min(len(loops), self.random.choice((1, 1, 2))))
            earlier = " + ".join(self.at(name, **{axis: -1}) for axis in axes)
            return self.nest(self.shuffled(loops), [f"{self.at(name)} = 0.4 * ({earlier}) + {self.operand(loops)}"], 1)
        a, b = self.array(loops), self.array(loops)
        if kind == "steps":
            return self.nest("t", [*self.sweep(a, b), *self.sweep(b, a)], t="6")
        return self.sweep(a, b) + (self.sweep(b, self.array(loops)) if kind == "stages" else [])


def _extents(generator: random.Random, loops: str, work: float) -> dict[str, int]:
    """Share some work among the loops. Some are very short."""
    short = {loop: generator.choice(SHORT_EXTENTS) for loop in generator.sample(loops, generator.randrange(len(loops)))}
    weights = {loop: generator.uniform(1, 2) for loop in loops if loop not in short}
    rest = work / math.prod(short.values())
    return short | {loop: round(rest ** (weight / sum(weights.values()))) + 3 for loop, weight in weights.items()}


def generated(seed: int) -> tuple[Program, str]:
    """Return a program, and its source."""
    generator = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    depths = {"fold": (2, 2, 3), "contraction": (3, 3, 4), "triangle": (3,)}.get(kind, (1, 2, 2, 3))
    loops = "ijkl"[: generator.choice(depths)]
    writer = Writer(generator, loops, is_flat=generator.random() < 0.2)
    lines = writer.body(kind)
    extents = _extents(generator, loops, 2 ** generator.uniform(20.5, 23) / (4 if kind == "steps" else 1))
    if kind == "triangle":
        extents["j"] = extents["k"] = round(math.sqrt(extents["j"] * extents["k"]))
    dtype = generator.choice((np.float64, np.float64, np.float32))
    order = "C" if writer.is_flat else generator.choice("CCCF")

    parameters = [*(f"n{loop}" for loop in loops), *writer.arrays]
    source = "".join(f"{line}\n" for line in (f"def {kind}({', '.join(parameters)}):", *(f"    {x}" for x in lines)))
    file, namespace = f"<nest {seed}>", {"math": math}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)

    def arguments(*sizes: int) -> tuple[object, ...]:
        values, extent = np.random.default_rng(seed), dict(zip(loops, sizes, strict=True))
        arrays = (values.random([extent[axis] for axis in axes], dtype) for axes in writer.arrays.values())
        return *sizes, *(array.ravel() if writer.is_flat else np.asarray(array, order=order) for array in arrays)

    large = tuple(extents[loop] for loop in loops)
    remark = f"# {np.dtype(dtype)}, order {order}, sizes {large}\n"
    return Program(namespace[kind], arguments, tuple(min(n, 19) for n in large), large), source + remark
