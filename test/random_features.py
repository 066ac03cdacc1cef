"""Random kernels with what random_kernels.py leaves out: data bounds, atomics, tuples, scans and calls."""

import numpy as np
import random_kernels
from random_kernels import EXTENT, Writer

import kernelgen as kg

ROW = f"0:{EXTENT}"


class FeatureWriter(Writer):
    def loop(self, around):
        if not around or self.rng.random() < 0.65:
            return super().loop(around)
        name, outer = f"i{len(self.domains)}", self.rng.choice(around)
        low, high = f"ends[{outer}]", f"ends[{outer}+1]"
        bounds = [f"{low}<={name}<{high}", f"0<={name}<{high}", f"{low}<={name}<n"]
        self.domains.append(f"{{[{name}]: {self.rng.choice(bounds)}}}")
        return name

    def block(self, loops, scalars):
        super().block(loops, scalars)
        rng = self.rng
        one, other = (self.access(rng.choice(self.written), loops) for _ in range(2))
        row = self.index(loops[-1] if loops else None)
        lines = [
            lambda: f"{one} += {self.value(loops, scalars, 1)} {{atomic}}",
            lambda: f"{one}, {other} = {other}, {self.value(loops, scalars, 1)}",
            lambda: f"{one}, {other} = argmax({(k := self.loop(loops))}, {self.access('x', [*loops, k])}, {k})",
            lambda: f"{one} = sum({(k := self.loop(loops))}, y[{k}])",
            lambda: f"b[{row}, {ROW}] = turn({rng.choice('abx')}[{row}, {ROW}])",
            lambda: "... nop",
        ]  # fmt: skip
        if len(loops) < 3 and rng.random() < 0.7:
            self.lines.append(rng.choice(lines)())


def random_kernel(rng):
    writer = FeatureWriter(rng)
    writer.block([], [])
    arguments = [
        kg.GlobalArg("a,b,x", np.int64, shape=(EXTENT, EXTENT)),
        kg.GlobalArg("p,q,y,at,ends", np.int64, shape=EXTENT),
    ]
    text = "\n".join(writer.lines)
    knl = kg.make_kernel(writer.domains or "{:}", text, arguments, assumptions="n >= 0", seq_dependencies=True)
    turn = kg.make_function("{[j]: 0<=j<m}", "<>t = u[m-1-j]\nv[j] = t + j", ["u", "v", "m"], name="turn")
    return kg.merge([knl, kg.split_iname(turn, "j", 3)])


def random_step(rng, knl):
    instruction = rng.choice(knl.instructions)
    loops = list(instruction.all_loops) or ["none"]
    loop, temporaries = rng.choice(loops), sorted(knl.temporary_variables) or ["none"]
    steps = [
        *[lambda: random_kernels.random_step(rng, knl)] * 12,
        *[lambda: kg.chunk_iname(knl, loop, 3, outer_tag=rng.choice([None, "g.0", "l.0"]))] * 2,
        lambda: kg.join_inames(knl, loops[-2:]),
        lambda: rng.choice([kg.split_reduction_inward, kg.split_reduction_outward])(knl, loop),
        lambda: kg.make_reduction_inames_unique(knl),
        lambda: kg.assignment_to_subst(knl, rng.choice(temporaries)),
        lambda: kg.alias_temporaries(knl, rng.sample(temporaries, min(2, len(temporaries)))),
        lambda: kg.inline_callable_kernel(knl, "turn"),
        lambda: kg.simplify_indices(kg.fold_constants(knl)),
        lambda: kg.map_instructions(knl, None, lambda i: i.copy(predicates=[*i.predicates, "n >= 0"])),
        lambda: kg.preprocess_kernel(knl),
    ]  # fmt: skip
    return rng.choice(steps)()


def arguments(n, seed):
    arrays = random_kernels.arguments(n, seed)
    return {**arrays, "ends": np.random.default_rng(seed).integers(0, n + 1, len(arrays["at"]))}


def try_seed(seed, targets):
    try:
        return random_kernels.try_seed(seed, targets, random_kernel, random_step, arguments)
    except kg.ArgumentError as error:
        # The bounds check assumes that a bound from data may have any value.
        assert "is out of bounds on axis" in str(error)
        return "refused"


if __name__ == "__main__":
    random_kernels.search(try_seed)
