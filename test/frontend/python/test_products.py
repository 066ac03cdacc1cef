"""`einsum`, and the rounding of products under default options."""

import numpy as np
import pytest
from support import assert_as_cpython, fractions, random, why_no_kernel

import kernelgen as kg
from kernelgen.runtime import host


def einsums(a, b, c):
    return (
        np.einsum("ij,jk->ik", a, b),
        np.einsum("ij,jk", a, b, optimize=True),
        np.einsum("ij, jk -> ki", a, b),
        np.einsum("ji,kj,k", b, a, a[:, 0]),
        np.einsum("...ii->...", c),
        np.einsum("b...j,...j->b...", c, c[0]),
        np.einsum("i,j", a[0], b[0]),
        np.einsum("ij,ij", a, a),
    )


@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.int8, np.bool_])
def test_einsum(dtype):
    call = random(5, 3, dtype=dtype), random(3, 7, dtype=dtype), random(2, 3, 3, dtype=dtype)
    compiled = assert_as_cpython(einsums, call)
    assert "host program" not in compiled.explain()
    assert [np.asarray(x).strides for x in compiled(*call)] == [np.asarray(x).strides for x in einsums(*call)]


def test_einsum_broadcasts_and_checks_its_extents(target):
    shapes = [((3, 3), (3, 2)), ((3, 3), (1, 2)), ((3, 3), (2, 2)), ((3, 1), (3, 2)), ((0, 0), (0, 2))]
    calls = [(fractions(*a), fractions(*b)) for a, b in shapes]
    assert_as_cpython(lambda a, b: np.einsum("ii,ij->j", a, b), *calls, target=target)


def test_an_einsum_that_gives_a_view_is_left_to_numpy():
    def f(a):
        np.einsum("ii->i", a)[:] = 0

    assert "gives a view" in why_no_kernel(f, fractions(3, 3))


def test_only_the_terms_of_products_fuse():
    def f(a, b):
        return a @ b, a[0] * b[0] + a[1] * b[1]

    # The exact result is lost if the second product is rounded.
    a, b = np.array([-1, 1 + 2.0**-30]), np.array([1, 1 - 2.0**-30])
    product, written_out = kg.jit(f, schedule=lambda knl: knl)(a, b)
    assert written_out == 0
    assert product == (-(2.0**-60) if "fma" in str(host.cpu_description()) else 0)
