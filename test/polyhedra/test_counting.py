import math
import random
from itertools import product

import pytest

from kernelgen.polyhedra.budget import budget
from kernelgen.polyhedra.counting import count_points, fixed
from kernelgen.polyhedra.region import parse_region


def random_formula(rng, rank, reach):
    """Text that both isl and Python read, once `=` is doubled."""

    def form():
        terms = (f"{rng.choice([0, 0, 1, 1, -1, -1, 2, -2, 3, -4, 5])}*${k}" for k in range(rank))
        return f"({' + '.join(terms)} + {rng.randint(-3, 2 * reach)})"

    def condition():
        modulus, inner = rng.randint(2, 4), form()
        return rng.choice(
            [
                *(f"{form()} >= 0" for _ in range(5)),
                f"0 <= {inner} < {rng.randint(1, 8)}",
                f"{inner} % {modulus} = 1",
                f"{inner} % {modulus + 1} < {modulus}",
                f"({form()} < 0 or {form()} < 0)",
            ]
        )

    box = (f"{-rng.randint(0, reach)} <= ${k} <= {rng.randint(0, reach)}" for k in range(rank))
    return " and ".join([*box, *(condition() for _ in range(rng.randint(1, 3)))])


@pytest.mark.parametrize(("rank", "reach"), [(1, 50), (2, 25), (3, 8), (4, 4)])
def test_random_regions_against_enumeration(rank, reach):
    rng, names = random.Random(rank), tuple("abcd"[:rank])
    for _ in range(40):
        formula = random_formula(rng, rank, reach)
        header = ", ".join(f"${k}" for k in range(rank))
        holds = eval(f"lambda {header}: {formula}".replace("$", "_").replace(" = ", " == "))
        expected = sum(holds(*point) for point in product(range(-reach, reach + 1), repeat=rank))
        with budget("counting"):
            assert count_points(parse_region(formula, names), names) == expected, formula


def test_tiling_keeps_the_count():
    rng, names = random.Random(0), tuple("abcd")
    for _ in range(40):
        formula = random_formula(rng, 2, 25)
        tiled = formula.replace("$0", f"({(rows := rng.randint(2, 9))}*$0 + $2)")
        tiled = tiled.replace("$1", f"({(columns := rng.randint(2, 9))}*($1 - {rng.randint(0, 2)}*$0) + $3)")
        tiled += f" and 0 <= $2 < {rows} and 0 <= $3 < {columns}"
        with budget("counting"):
            expected = len(parse_region(formula, names[:2]).points_of(names[:2]))
            assert count_points(parse_region(tiled, names), names) == expected, tiled


@pytest.mark.parametrize("n", [0, 1, 17, 10**6, 10**30])
@pytest.mark.parametrize(
    ("formula", "rank", "expected"),
    [
        ("$0 > 0", 0, lambda n: n > 0),
        ("0 <= $1 <= $2 <= $3 <= $4 < $0", 4, lambda n: math.comb(n + 3, 4)),
        ("0 <= 16$1 + $2 <= 7$3 + $4 < $0 and 0 <= $2 < 16 and 0 <= $4 < 7", 4, lambda n: math.comb(n + 1, 2)),
        ("exists k: $1 = 3k and 0 <= k < $0", 1, lambda n: n),
        # The partitions of n into at most three parts.
        ("$1 >= 0 and $2 >= 0 and 2$1 + 3$2 <= $0", 2, lambda n: ((n + 3) ** 2 + 6) // 12),
    ],
)
def test_closed_forms(formula, rank, expected, n):
    names = tuple("abcd"[:rank])
    with budget("counting"):
        assert count_points(fixed(parse_region(formula, ("n", *names)), {"n": n}), names) == expected(n)
