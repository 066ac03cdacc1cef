"""An index from data that a block uses many times."""

import numpy as np
import pytest

import kernelgen as kg


def row_sums():
    terms = " + ".join(f"{k + 1}*a[row,{k}]" for k in range(9))
    text = f"<> row = rows[i] {{id=first}}\n<> total = {terms} {{id=sum}}\nrow = row + 1 {{id=next, dep=sum}}\n"
    text += f"y[i] = total - ({terms}) {{dep=next}}"
    arguments = [kg.GlobalArg("a", np.float64, shape="m,9"), kg.GlobalArg("rows", np.int32, shape="n"), ...]
    return kg.make_kernel("{[i]: 0<=i<n}", f"for i\n{text}\nend", arguments, seq_dependencies=True)


def test_it_is_checked_once_for_each_of_its_values():
    a, rows = np.arange(45.0).reshape(5, 9) ** 2, np.array([3, 0, 2], np.int32)
    np.testing.assert_array_equal(kg.compile(row_sums())(a=a, rows=rows), (a[rows] - a[rows + 1]) @ np.arange(1, 10))
    assert kg.emit(row_sums()).code.count("= kg_in_bounds(") == 2


@pytest.mark.parametrize(("count", "row"), [(5, -1), (5, 4), (5, 5), (0, 0)])
def test_it_is_still_refused_out_of_bounds(count, row):
    with pytest.raises(kg.KernelgenError, match="out of bounds"):
        kg.compile(row_sums())(a=np.ones((count, 9)), rows=np.array([row], np.int32))
