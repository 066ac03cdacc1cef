"""Random kernels and random schedules. Whatever the check accepts must equal the interpreter's result.

Run this file with a range of seeds and some targets for a longer search:

    python test/random_kernels.py 0 2000 c opencl
"""

import random
import sys
import traceback
from collections import Counter

import numpy as np

import kernelgen as kg

MARGIN = 4
EXTENT = f"2*n + {2 * MARGIN + 2}"
TAGS = ["g.0", "g.0", "g.1", "l.0", "l.0", "l.1", "vec", "vec", "ilp", "unr", None, None]


class Writer:
    """Integer kernels, so that results are exact in any order of reduction."""

    def __init__(self, rng):
        self.rng = rng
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
        return rng.choice([f"{loop}+{shift}"] * 12 + [f"n-{loop}+{shift}", f"{loop}//2", f"{loop}%2", f"at[{loop}]"])

    def access(self, name, loops):
        rank = 2 if name in "abx" else 1
        chosen = list(loops[-rank:]) if self.rng.random() < 0.7 else self.rng.sample(loops, min(rank, len(loops)))
        return f"{name}[{', '.join(self.index(loop) for loop in ([None] * rank + chosen)[-rank:])}]"

    def condition(self, loops, scalars):
        affine = [f"{loop} {test}" for loop in loops for test in ("> 1", "< n - 2", "% 3 == 0")]
        one, other = self.rng.sample([*affine, *(f"{self.value(loops, scalars, 0)} > 0" for _ in range(3))], 2)
        return self.rng.choice([one, one, one, f"{one} and {other}", f"{one} or {other}"])

    def value(self, loops, scalars, depth=2):
        rng = self.rng
        kind = rng.random() if depth else 0
        if kind < 0.35:
            return rng.choice([self.access(rng.choice("abpqxxyy"), loops)] * 4 + [*loops[-1:], *scalars, *scalars])
        if kind < 0.5 and len(loops) < 3:
            loop = self.loop(loops)
            return f"{rng.choice(['sum', 'sum', 'max'])}({loop}, {self.value([*loops, loop], scalars, depth - 1)})"
        left, right = (self.value(loops, scalars, depth - 1) for _ in range(2))
        if kind < 0.58:
            return f"({left} if {self.condition(loops, scalars)} else {right})"
        return f"({left} {rng.choice('++-*^')} {right})"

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


def random_kernel(rng):
    writer = Writer(rng)
    writer.block([], [])
    arguments = [
        kg.GlobalArg("a,b,x", np.int64, shape=(EXTENT, EXTENT)),
        kg.GlobalArg("p,q,y,at", np.int64, shape=EXTENT),
    ]
    text = "\n".join(writer.lines)
    return kg.make_kernel(writer.domains or "{:}", text, arguments, assumptions="n >= 0", seq_dependencies=True)


def random_step(rng, knl):
    instruction = rng.choice(knl.instructions)
    loops = list(instruction.all_loops) or sorted(knl.all_inames()) or ["none"]
    loop, some = rng.choice(loops), rng.sample(loops, rng.randint(1, len(loops)))
    inner = loops[-rng.randint(1, 2) :]
    within = rng.choice([None, None, None, f"id:{instruction.id}"])
    array = rng.choice(sorted(instruction.reads.intersection(knl.arrays)) or ["x"])
    tag = rng.choice([None, None, "l.auto"])
    size = rng.choice([2, 3, 4, 9])
    tags = {"outer_tag": rng.choice([None, "g.0"]), "inner_tag": rng.choice(TAGS[3:])}
    template = "u + v" if size == 9 else "x[u,v]"
    other = rng.choice(sorted(knl.all_inames()) or ["none"])
    temporary = rng.choice(sorted(knl.temporary_variables) or ["none"])
    steps = [
        *[lambda: kg.split_iname(knl, loop, size, within=within, **tags)] * 4,
        *[lambda: kg.tag_inames(knl, {loop: rng.choice(TAGS[:-2])})] * 3,
        *[lambda: kg.prioritize_loops(knl, some)] * 2,
        *[lambda: kg.add_prefetch(knl, array, inner, default_tag=tag, within=within, fetch_bounding_box=size == 2)] * 2,
        *[lambda: kg.buffer_array(knl, instruction.target, inner, default_tag=tag, within=within)] * 2,
        lambda: kg.add_prefetch(knl, array, some, layout="loops"),
        lambda: kg.precompute(kg.extract_subst(knl, "f", template, "u,v"), "f", inner, default_tag=tag),
        lambda: kg.tile(knl, loops[:2], size),
        lambda: kg.skew(knl, loop, rng.choice(loops), rng.choice([1, 2, -1]), within=within),
        lambda: kg.reverse(knl, loop, within=within),
        lambda: kg.rename_iname(knl, loop, other, existing_ok=True, within=within),
        lambda: kg.duplicate_inames(knl, loop, f"id:{instruction.id}"),
        lambda: kg.realize_reduction(knl),
        lambda: kg.privatize_temporaries_with_inames(knl, loop),
        lambda: kg.set_temporary_address_space(knl, temporary, rng.choice(["private", "local", "global"])),
    ]  # fmt: skip
    return rng.choice(steps)()


def random_schedule(rng, knl, random_step):
    """Most refused steps are dropped, so that long legal schedules come about."""
    for _ in range(rng.randint(2, 9)):
        try:
            candidate = random_step(rng, knl)
            if rng.random() < 0.85:
                kg.check(candidate)
            knl = candidate
        except kg.KernelgenError:
            continue
    return knl


def arguments(n, seed):
    generator, extent = np.random.default_rng(seed), eval(EXTENT)
    arrays = {name: generator.integers(-9, 10, (extent,) * (2 if name in "abx" else 1)) for name in "abxpqy"}
    return {**arrays, "at": generator.integers(0, extent, extent), "n": n}


def try_seed(seed, targets, random_kernel=random_kernel, random_step=random_step, arguments=arguments, schedule=None):
    """Returns "refused", "untransformed" or "accepted"; raises if the result is wrong."""
    rng = random.Random(seed)
    written = random_kernel(rng)
    transformed = schedule(written) if schedule else random_schedule(rng, written, random_step)
    try:
        kg.check(transformed)
    except kg.KernelgenError:
        assert transformed.history, f"seed {seed}: the written kernel is refused\n{written}"
        return "refused"
    reference = kg.compile(written, "reference")
    for target in targets:
        function = kg.compile(transformed, target)
        for n in (0, 1, 2, 7, 10):
            expected, actual = arguments(n, seed), arguments(n, seed)
            reference(**expected)
            function(**actual)
            for name in "abpq":
                assert np.array_equal(actual[name], expected[name]), (
                    f"seed {seed}: {name} differs for n={n}\n{written}\n{kg.explain(transformed, target)}"
                )
        if target != "c":
            continue
        # Long enough for compilers' vector loops, and so too long for the interpreter.
        expected, actual = arguments(41, seed), arguments(41, seed)
        kg.compile(written, build_options="-O0")(**expected)
        function(**actual)
        assert all(np.array_equal(actual[name], expected[name]) for name in "abpq"), f"seed {seed} differs for n=41"
    return "accepted" if transformed.history else "untransformed"


def search(try_seed):
    outcomes = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            outcomes[try_seed(seed, sys.argv[3:])] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed} failed\n{traceback.format_exc(limit=-3)}", flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failed"]))


if __name__ == "__main__":
    search(try_seed)
