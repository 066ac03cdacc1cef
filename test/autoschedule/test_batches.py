"""Loops over many small problems."""

import numpy as np
import pytest

import kernelgen as kg

RNG = np.random.default_rng(0)


def assembly(last_line, *arguments):
    """Return a finite-element kernel, whose cells gather their values, and make `local` in many short loops."""
    steps = "\n".join(f"<> scale{k + 1} = scale{k}*scale{k} - corner[{k % 6}]" for k in range(10))
    text = f"""
    for e
        <> corner[g] = x[cells[e,g]]
        <> scale0 = corner[0]/2
        {steps}
        <> value[q] = scale10*sum(i, basis[q,i]*corner[i])
        <> local[j] = sum(p, basis[p,j]*value[p]*value[p])
        {last_line}
    end
    """
    declared = [kg.GlobalArg("x", np.float64, shape="m"), kg.GlobalArg("cells", np.int32, shape="n,6"), *arguments]
    kernel = kg.make_kernel("{[e,g,i,j,k,p,q]: 0<=e<n and 0<=g,i,j,k<6 and 0<=p,q<12}", text, [*declared, ...])
    return kg.set_options(kg.add_dtypes(kernel, {"basis": np.float64}), fma=False)


def values_for(n):
    return {"x": RNG.random(50) / 2, "cells": RNG.integers(0, 50, (n, 6), np.int32), "basis": RNG.random((12, 6))}


def rules_of(kernel):
    return {decision.rule for decision in kernel.decisions}


def test_a_cell_stays_in_one_piece():
    written = assembly("out[e,k] = local[k]")
    kernel = kg.auto_schedule(written, sizes={"n": 50_000})
    assert rules_of(kernel) == {"batch"}
    assert "g.0" in map(str, kernel.ir.iname_tags.values())
    for values in map(values_for, (0, 1, 1003)):
        np.testing.assert_allclose(kg.compile(kernel)(**values), kg.compile(written)(**values), rtol=1e-12)


@pytest.mark.parametrize("n", [0, 1, 20_011])
def test_a_scatter_runs_in_order_after_each_block_of_cells(n):
    written = assembly("y[cells[e,k]] = y[cells[e,k]] + local[k]", kg.GlobalArg("y", np.float64, shape="m"))
    kernel, values = kg.auto_schedule(written, sizes={"n": 50_000}), values_for(n)
    assert rules_of(kernel) == {"batch", "ordered tail"}
    actual, expected = (kg.compile(each)(**values, y=np.ones(50)) for each in (kernel, written))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_the_pieces_of_a_loop_are_split_once():
    text = """
    z[i] = 2*x[i]  {id=fill}
    <> first = z[0]  {id=pick, dep=fill}
    y[i] = x[i] / first  {dep=pick}
    """
    written = kg.add_dtypes(kg.make_kernel("{[i]: 0<=i<n}", text), {"x": np.float64})
    kernel = kg.auto_schedule(written)
    assert "limit" not in rules_of(kernel)
    x = RNG.random(37)
    np.testing.assert_allclose(kg.compile(kernel)(x=x, z=np.zeros(37))[0], x / (2 * x[0]))
