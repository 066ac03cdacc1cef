"""Random kernels, and arguments for them. Each has one exact result, in whatever order its reductions run."""

import random
import zlib

import numpy as np

import kernelgen as kg
from kernelgen.ir.formulas import formula

MARGIN = 4
EXTENT = f"2*n + {2 * MARGIN + 2}"
# Without uint64, whose mixtures with signed integers are floats.
DTYPES = {
    "signed": ("int64", "int64", "int32", "int16", "int8"),
    "unsigned": ("int64", "int32", "int8", "uint8", "uint16", "uint32"),
    # Devices have no narrow atomics.
    "features": ("int64", "int32"),
    "floats": ("float64", "float32"),
}
INDEX_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")


class Writer:
    """Imperfect and triangular nests, recurrences, predicates, temporaries, reductions and indirect indices."""

    def __init__(self, rng, kind):
        self.rng = rng
        self.kind, self.has_floats = kind, kind == "floats"
        self.domains = []
        self.lines = []
        self.temporaries = 0
        self.written = rng.sample(["a", "b", "p", "q"], rng.randint(1, 3))

    def loop(self, around):
        name = f"i{len(self.domains)}"
        bounds = [f"0<={name}<n"] * 4 + [f"1<={name}<n-1", f"0<={name}<3", f"0<={name}<n and {name} mod 2 = 0"]
        bounds += [f"0<={name}<={outer}" for outer in around] + [f"{outer}<{name}<n" for outer in around]
        self.domains.append(f"{{[{name}]: {self.rng.choice(bounds)}}}")
        return name

    def index(self, loop):
        rng = self.rng
        shift = MARGIN + rng.choice([0] * 5 + [-1, 1, -2])
        if loop is None:
            return str(shift)
        others = [f"n-{loop}+{shift}", f"2*{loop}+{shift}", f"{loop}//2", f"{loop}%2", f"at[{loop}]"]
        return rng.choice([f"{loop}+{shift}"] * 16 + others)

    def access(self, name, loops):
        rank = 2 if name in "abx" else 1
        chosen = list(loops[-rank:]) if self.rng.random() < 0.7 else self.rng.sample(loops, min(rank, len(loops)))
        return f"{name}[{', '.join(self.index(loop) for loop in ([None] * rank + chosen)[-rank:])}]"

    def condition(self, loops, scalars):
        affine = [f"{loop} {test}" for loop in loops for test in ("> 1", "< n - 2", "% 3 == 0")]
        on_data = [f"{self.value(loops, scalars, 0)} > 0" for _ in range(2)]
        one, other = self.rng.sample([*affine, *on_data], 2)
        return self.rng.choice([one, one, one, f"{one} and {other}", f"{one} or {other}"])

    def term(self, value):
        """A sum of floats is exact if they are small integers. One of unsigned integers would be a uint64."""
        return {"floats": "floor(min(max({}, -99.0), 99.0))", "unsigned": "int64({})"}.get(self.kind, "{}").format(
            value
        )

    def value(self, loops, scalars, depth=2):
        rng = self.rng
        kind = rng.random() if depth else 0
        if kind < 0.35:
            return rng.choice([self.access(rng.choice("abpqxxyy"), loops)] * 4 + [*loops[-1:], *scalars, *scalars])
        if kind < 0.5 and len(loops) < 3:
            loop = self.loop(loops)
            inner = self.value([*loops, loop], scalars, depth - 1)
            return f"sum({loop}, {self.term(inner)})" if rng.random() < 0.7 else f"max({loop}, {inner})"
        left, right = (self.value(loops, scalars, depth - 1) for _ in range(2))
        if kind < 0.58:
            return f"({left} if {self.condition(loops, scalars)} else {right})"
        rare = ["{} * 0.3 - {}", "abs({}) - {}"] if self.has_floats else ["{} // {}", "{} % {}", "{} >> ({} & 7)"]
        usual = ["{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}" if self.has_floats else "{} ^ {}"]
        return f"({rng.choice([*usual * 3, *rare, 'min({}, {})']).format(left, right)})"

    def block(self, loops, scalars):
        rng = self.rng
        scalars = list(scalars)
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            kind = rng.random()
            if len(loops) < 3 and kind < (0.95, 0.55, 0.2)[len(loops)]:
                loop = self.loop(loops)
                self.lines.append(f"for {loop}")
                self.block([*loops, loop], scalars)
                self.lines.append("end")
                continue
            if kind > 0.75:
                self.temporaries += 1
                name = rng.choice([*scalars, *[f"t{self.temporaries}"] * 3])
                self.lines.append(f"<>{name} = {self.value(loops, scalars)}")
                scalars.append(name)
            target = self.access(rng.choice(self.written), loops)
            line = f"{target} {rng.choice(['=', '=', '+='])} {self.value(loops, scalars)}"
            self.lines += [f"if {self.condition(loops, scalars)}", line, "end"] if rng.random() < 0.2 else [line]


class FeatureWriter(Writer):
    """Also bounds from data, atomics, tuples, scans, calls and arrays that are temporaries."""

    def loop(self, around):
        if not around or self.rng.random() < 0.65:
            return super().loop(around)
        name, outer = f"i{len(self.domains)}", self.rng.choice(around)
        low, high = f"ends[{outer}]", f"ends[{outer}+1]"
        bounds = [f"{low}<={name}<{high}", f"0<={name}<{high}", f"{low}<={name}<n"]
        self.domains.append(f"{{[{name}]: {self.rng.choice(bounds)}}}")
        return name

    def through_a_row(self, target, loops, scalars):
        self.temporaries += 1
        row, filling, reading = f"row{self.temporaries}", f"j{len(self.domains)}", f"k{len(self.domains)}"
        length = self.rng.choice(["n", "3"])
        self.domains.append(f"{{[{filling}, {reading}]: 0<={filling},{reading}<{length}}}")
        at = self.rng.choice([reading, f"{length}-1-{reading}"])
        return (
            f"for {filling}\n<>{row}[{filling}] = {self.value([*loops, filling], scalars, 1)}\nend\n"
            f"for {reading}\n{self.access(target, [*loops, reading])} += {row}[{at}]\nend"
        )

    def block(self, loops, scalars):
        super().block(loops, scalars)
        rng = self.rng
        one, other = (self.access(rng.choice(self.written), loops) for _ in range(2))
        row = f"{self.index(loops[-1] if loops else None)}, 0:{EXTENT}"
        lines = [
            lambda: f"{one} += {self.value(loops, scalars, 1)} {{atomic}}",
            lambda: f"{one}, {other} = {other}, {self.value(loops, scalars, 1)}",
            lambda: f"{one}, {other} = argmax({(k := self.loop(loops))}, {self.access('x', [*loops, k])}, {k})",
            lambda: f"{one} = sum({(k := self.loop(loops))}, y[{k}])",
            lambda: f"b[{row}] = turn({rng.choice('abx')}[{row}])",
            *[lambda: self.through_a_row(rng.choice(self.written), loops, scalars)] * 3,
            lambda: "... nop",
        ]  # fmt: skip
        if len(loops) < 3 and rng.random() < 0.7:
            self.lines.append(rng.choice(lines)())


class IndexWriter(FeatureWriter):
    """Indices that may be out of bounds: from data, flattened, and held in narrow temporaries, which wrap."""

    def __init__(self, rng, kind):
        super().__init__(rng, kind)
        self.open_loops = []
        # loop -> the index temporaries that are assigned at the top of its body
        self.held = {}

    def index(self, loop):
        rng = self.rng
        if loop is None or rng.random() < 0.7:
            return super().index(loop)
        other = rng.choice([loop, *self.open_loops])
        from_data = [f"at[{loop}]"] * 3 + [
            f"at[at[{loop}]]",
            f"at[{loop}] - 1",
            f"at[{loop}] + {other}",
            f"q[{loop}] & 15",
        ]
        flattened = [f"{other}*n + {loop}", f"{other}*(n//4) + {loop}", f"({loop} + 1) % (n + 1)", f"{loop}*{other}//2"]
        return rng.choice([*from_data, *flattened, *self.held.get(loop, ()) * 4])

    def block(self, loops, scalars):
        rng, around, self.open_loops = self.rng, self.open_loops, loops
        if loops and rng.random() < 0.5:
            loop, name = loops[-1], f"s{len(self.held)}"
            wrapping = [f"257*{loop}", f"65537*{loop} + 1", f"4294967296*{loop} + 2", f"30*{loop}", f"{loop} - 1"]
            value = rng.choice([f"{loop} + 2", f"at[{loop}]", f"at[{loop}]", *wrapping])
            self.lines.append(f"<{rng.choice(INDEX_DTYPES)}>{name} = {value}")
            self.held[loop] = (name,)
        super().block(loops, scalars)
        self.open_loops = around


class ScatterWriter(FeatureWriter):
    """Mostly indices and bounds from data, so that only the data can show a loop to be parallel."""

    def index(self, loop):
        return f"at[{loop}]" if loop and self.rng.random() < 0.45 else super().index(loop)

    def value(self, loops, scalars, depth=2):
        if depth == 2 and self.rng.random() < 0.6:
            # It reads nothing that is written.
            return f"({self.access('x', loops)} {self.rng.choice('+-*')} {self.access('y', loops)})"
        return super().value(loops, scalars, depth)


def random_scattering_kernel(rng):
    """A short one, since one more instruction seldom leaves a loop parallel."""
    while True:
        seed = rng.random()
        writer = ScatterWriter(random.Random(seed), "features")
        writer.block([], [])
        if 0 < len(writer.domains) <= 3 and len(writer.lines) <= 8 and "at[" in "".join(writer.lines):
            return kernel_by(ScatterWriter(random.Random(seed), "features"), rng.choices(INDEX_DTYPES, k=2))


def random_kernel(rng):
    kind = rng.choice(["signed"] * 3 + ["unsigned"] * 2 + ["features"] * 3 + ["floats"] * 2)
    return kernel_by((FeatureWriter if kind == "features" else Writer)(rng, kind), ("int64", "int64"))


def random_indexing_kernel(rng):
    return kernel_by(IndexWriter(rng, "features"), rng.choices(INDEX_DTYPES, k=2))


def kernel_by(writer, index_dtypes):
    """`index_dtypes` are those of the array of indices, `at`, and of the array of bounds, `ends`."""
    rng, kind = writer.rng, writer.kind
    writer.block([], [])

    def dtypes(name):
        # A float that does not fit an integer has no defined conversion, so none is stored in one.
        return DTYPES[kind] + ("int32", "int8") * (kind == "floats" and name in "xy")

    shapes = {name: (EXTENT,) * (2 if name in "abx" else 1) for name in "abxpqy"}
    arguments = [kg.GlobalArg(name, rng.choice(dtypes(name)), shape=shape) for name, shape in shapes.items()]
    arguments += [
        kg.GlobalArg(name, dtype, shape=EXTENT) for name, dtype in zip(("at", "ends"), index_dtypes, strict=True)
    ]
    arguments.append(kg.ValueArg("n", np.int64))
    text = "\n".join(writer.lines)
    knl = kg.make_kernel(writer.domains or "{:}", text, arguments, assumptions="n >= 0", seq_dependencies=True)
    if "turn(" in text:
        turn = kg.make_function("{[j]: 0<=j<m}", "<>t = u[m-1-j]\nv[j] = t + j", ["u", "v", "m"], name="turn")
        knl = kg.merge([knl, kg.split_iname(turn, "j", 3) if rng.random() < 0.5 else turn])
    return kg.set_options(knl, fma=False) if kind == "floats" else knl


def has_floats(knl):
    return any(arg.dtype.numpy_dtype.kind == "f" for arg in knl.args)


def arguments(knl, n, seed):
    """By name, so that two kernels get the same values for the arguments that they share."""
    values = {"n": n} if "n" in knl.arg_dict else {}
    for arg in (arg for arg in knl.args if arg.name != "n"):
        generator = np.random.default_rng([seed, zlib.crc32(arg.name.encode())])
        low, high = {"at": (0, eval(EXTENT)), "ends": (0, n + 1)}.get(arg.name, (-9, 10))
        shape = [formula(extent)({"n": n}) for extent in arg.shape]
        values[arg.name] = generator.integers(low, high, shape).astype(arg.dtype.numpy_dtype)
        # Half the time the indices have no repeats, and the bounds ascend.
        if arg.name == "at" and len(shape) == 1 and (seed + n) % 2:
            values["at"][...] = generator.permutation(*shape) if seed % 3 else np.arange(*shape)
        if arg.name == "ends" and (seed + n) % 4 < 2:
            values["ends"].sort()
    return values


def spoil(values, rng):
    """Put a bad value among the first indices or bounds. The kernel may never get to it."""
    for name in sorted({"at", "ends"} & values.keys()):
        array = values[name]
        limits = np.iinfo(array.dtype)
        # The interpreter lists the iterations between two bounds, so those stay near.
        extremes = [limits.min, limits.max] if name == "at" else [len(array) + 3]
        if rng.random() < 0.7:
            array[rng.randrange(values.get("n", 7) + 1)] = rng.choice([len(array), max(-1, limits.min), *extremes])


def small_kernel(domains, text, **dtypes):
    """Return a kernel with the arguments of a random one, so that `differential.compare` can run it."""
    shapes = {name: (EXTENT,) * (2 if name in "abx" else 1) for name in (*"abxpqy", "at", "ends")}
    declared = [kg.GlobalArg(name, dtypes.get(name, np.int64), shape=shape) for name, shape in shapes.items()]
    return kg.make_kernel(
        [f"{{[{domain}}}".replace(":", "]:", 1) for domain in domains],
        text.replace(";", "\n"),
        [*declared, kg.ValueArg("n", np.int64)],
        assumptions="n >= 0",
        seq_dependencies=True,
    )
