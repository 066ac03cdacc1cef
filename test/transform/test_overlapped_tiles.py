"""`overlap_tiles` and `share_temporaries`, against the interpreter and CPython."""

import random as generators

import numpy as np
import pytest
from support import assert_as_cpython, assert_keeps_meaning, assert_refused, error_of, fractions, random

import kernelgen as kg

LINES = "{[h,i,j]: 0<=h<n+4 and 0<=i<n+2 and 0<=j<n}"


def test_each_tile_computes_its_own_borders(compiled_target):
    knl = kg.make_kernel(LINES, "<>s[h] = a[h]**2; <>t[i] = s[i] - s[i+2]; b[j] = t[j] + t[j+2] + s[j+1]")
    tiled = kg.tag_inames(kg.overlap_tiles(knl, "j", [4]), "j_tile:g.0")
    assert_keeps_meaning(knl, tiled, compiled_target, *({"a": random(n + 4)} for n in (1, 4, 13)))


def random_chain(generator):
    """Stages in a time loop, some with a scalar or a guarded second write. A stage may write an argument."""
    lines, domains = [], ["{[t]: 0<=t<2}"]
    for k in range(count := generator.randint(2, 4)):
        i, j, inset = f"i{k}", f"j{k}", 2 * k + 2
        domains.append(f"{{[{i},{j}]: {inset}<={i}<m-{inset} and {inset}<={j}<n-{inset}}}")
        sources = ["a", *(f"s{earlier}" for earlier in range(k))]
        reads = (generator.choice([sources[-1], *sources]) for _ in range(3))
        value = " + ".join(f"{name}[{i}+{generator.randint(-2, 1)},{j}+{generator.randint(0, 2)}]" for name in reads)
        target = f"out[t,{i},{j}]" if k == count - 1 else f"s{k}[{i},{j}]"
        declared = target if k == count - 1 or generator.random() < 0.1 else f"<>{target}"
        lines += [f"for {i},{j}", f"<>x{k} = {value} + t", f"{declared} = x{k}"]
        lines += [f"if x{k} > 0", f"{target} = -x{k}", "end"] * (generator.random() < 0.3) + ["end"]
    return kg.make_kernel(domains, "\n".join(["for t", *lines, "end"]), [kg.GlobalArg("a", shape="m,n"), ...]), i, j


def overlaps_rightly(seed):
    generator = generators.Random(seed)
    knl, *loops = random_chain(generator)
    loops = loops[: generator.randint(1, 2)]
    try:
        tiled = kg.overlap_tiles(knl, loops, [generator.choice([1, 3, 5]) for _ in loops])
    except kg.IllegalTransformError:
        return False
    tiled = kg.tag_inames(tiled, {f"{loops[0]}_tile": "g.0"})
    assert_keeps_meaning(knl, tiled, "c", {"a": random(23, 20, dtype=np.int64)}, {"a": random(1, 0, dtype=np.int64)})
    return True


def test_random_chains():
    assert sum(map(overlaps_rightly, range(5))) >= 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<>t[i] = a[i]; b[j] = t[n-j]", "values of 't' from all along 'i'"),
        ("t[i] = a[i]; b[j] = t[j+2]", "an element of 't' that another uses too"),
        ("<>t[i] = a[i]; a[j] = t[j+2]", "an element of 'a' that another uses too"),
        ("<>t[i] = a[i]; c[0] = t[0]; b[j] = t[j] + c[0]", "no assignment in a loop"),
    ],
)
def test_tiles_that_would_depend_on_each_other_are_refused(text, cause):
    knl = kg.make_kernel("{[i,j]: 0<=i<n+2 and 0<=j<n}", text)
    assert cause in error_of(kg.overlap_tiles, knl, "j", [4])
    assert "a positive length" in error_of(kg.overlap_tiles, knl, "j", [0])


def test_an_error_in_an_element_that_nothing_reads_is_raised():
    def f(a, out):
        t = np.empty(len(a))
        for i in range(len(a)):
            t[i] = 1 / float(a[i])
        for j in range(len(out)):
            out[j] = t[j] + t[j + 1]

    calls = [(np.arange(last - 20.0, last), np.zeros(5)) for last in (0, 1)]
    assert_as_cpython(
        f, *calls, schedule=lambda knl: kg.auto_schedule(knl, sizes=dict.fromkeys(knl.all_params(), 10**7))
    )


def test_a_shared_temporary_gets_no_copies(compiled_target):
    knl = kg.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "for i; <>t[j] = a[i,j]; b[i,k] = t[n-1-k]; end")
    shared = kg.share_temporaries(knl, "t")
    assert_keeps_meaning(knl, shared, compiled_target, *({"a": fractions(n, n)} for n in (0, 1, 7)))
    kg.check(kg.tag_inames(knl, "i:g.0"))
    assert_refused(kg.tag_inames(shared, "i:g.0"), "t[")
