"""An index from data cannot reach from one concatenated array into the next."""

import numpy as np
from support import error_of

import kernelgen as kg


def test_indices_stay_in_their_own_array(target):
    knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = a[j[i]] + b[k[i]]", [kg.GlobalArg("a,b", float, 2), ...])
    function = kg.compile(kg.concatenate_arrays(kg.split_iname(knl, "i", 2), "a,b", "c"), target)
    c = np.array([1.0, 2.0, 10.0, 20.0])
    assert function(c=c, j=[0, 1, 1], k=[1, 0, 1]).tolist() == [21, 12, 22]
    assert "axis 0 of 'a'" in error_of(function, c=c, j=[2], k=[0])
    assert "axis 0 of 'b'" in error_of(function, c=c, j=[0], k=[-1])


def test_an_affine_index_that_leaves_its_array_is_refused():
    declared = [kg.TemporaryVariable(name, float, 4) for name in "st"]
    text = "s[i] = a[i]; t[i] = 2*a[i]; y[j] = s[j+1] + t[j]"
    knl = kg.make_kernel("{[i,j]: 0<=i,j<4}", text, [*declared, ...])
    for form in (knl, kg.set_temporary_address_space(knl, "s,t", "private")):
        assert "out of bounds on axis 0 of 's'" in error_of(kg.concatenate_arrays, form, "s,t", "both")
