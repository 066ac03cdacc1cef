"""The check of order gives one verdict, whether it pairs all references or only their representatives."""

import random
from collections import Counter

import pytest
from test_found_faults import kernel

import kernelgen as kg
from kernelgen.schedule import legality, plan, representatives
from kernelgen.schedule.violations import Violation

STATEMENTS = [
    *("a[i+1,j+1] = a[i+1,j+1] + 1", "a[i+1,j+1] = a[i,j+2]", "a[i+1,j+1] = a[i+1,j]", "b[i,j] = a[i+1,j+1]"),
    *("p[i] = p[i] + y[j]", "p[j] = b[i,j]", "a[i+1,j+1] = sum(k, a[i+1,k])", "t = t + x[i,j]", "b[i,j] = t"),
]


def random_step(rng, knl, count):
    some = " or ".join(f"id:s{k}" for k in rng.sample(range(count), rng.choice([1, 1, 2])))
    loop = rng.choice("ij")
    return rng.choice(
        [
            lambda: kg.duplicate_inames(knl, loop, some),
            lambda: kg.split_iname(knl, loop, 2, within=rng.choice([None, some])),
            lambda: kg.prioritize_loops(knl, "j,i"),
            lambda: kg.set_instruction_priority(knl, some, 5),
            lambda: kg.add_prefetch(knl, "a", loop, within=some, default_tag=None),
            lambda: kg.buffer_array(knl, "p", [], default_tag=None),
            lambda: kg.cut_iname(knl, loop, f"{loop} < 2"),
        ]
    )()


def random_kernel(rng):
    lines = rng.choices(rng.sample(STATEMENTS, rng.choice([1, 2, 2, 3])), k=rng.randint(5, 9))
    body = "; ".join(f"{line} {{id=s{k}}}" for k, line in enumerate(lines))
    knl = kernel(["i, j: 0<=i,j<n", "k: 0<=k<3"], f"for i; <>t = y[i]; for j; {body}; end; end")
    for _ in range(rng.randint(1, 2)):
        knl = random_step(rng, knl, len(lines))
    return knl


def is_in_order(unchecked):
    try:
        legality._Checker(unchecked.kernel, unchecked.tree).check_order()
    except Violation:
        return False
    return True


def verdicts(monkeypatch, seeds):
    found = Counter()

    def counted(refs, *orders):
        kept = representatives.representatives(refs, *orders)
        found["left out"] += len(refs) - len(kept)
        return kept

    for seed in seeds:
        try:
            unchecked = plan.unchecked_plan(random_kernel(random.Random(seed)))
        except kg.KernelgenError:
            continue
        monkeypatch.setattr(legality, "representatives", lambda refs, *_: refs)
        verdict = is_in_order(unchecked)
        monkeypatch.setattr(legality, "representatives", counted)
        assert is_in_order(unchecked) == verdict, seed
        found[verdict] += 1
    return found


@pytest.mark.filterwarnings("ignore")
def test_representatives_change_no_verdict(monkeypatch):
    found = verdicts(monkeypatch, range(30))
    assert found[True] and found[False] and found["left out"]


def test_the_pairs_do_not_grow_with_the_instructions(monkeypatch):
    pairs = []
    monkeypatch.setattr(legality._Checker, "requirements", lambda _, *pair: pairs.append(pair) or ())
    counts = []
    for length in (5, 50):
        knl = kernel(["i: 0<=i<n"], "for i;" + "p[i] = p[i]*p[i] + 1;" * length + "end")
        kg.check(kg.split_iname(knl, "i", 4))
        counts.append(len(pairs) - sum(counts))
    assert 0 < counts[0] == counts[1]
