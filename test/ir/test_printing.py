"""The expressions of instructions, as users print them."""

import numpy as np
import pytest

import kernelgen as kg


@pytest.mark.parametrize("text", ["2.5*b[i] - 1", "-(b[i] - 0.5)**2", "b[i] - (b[0] - 1e3) + -b[1]", "3*sum(k, b[k])"])
def test_a_printed_expression_has_the_same_value(text):
    def kernel(value):
        return kg.make_kernel("{[i,k]: 0<=i,k<3}", f"a[i] = {value}")

    printed, b = str(kernel(text).instructions[0].expression), np.array([1.0, 4.0, -7.0])
    np.testing.assert_array_equal(*(kg.compile(kernel(each), "reference")(b=b) for each in (text, printed)))
