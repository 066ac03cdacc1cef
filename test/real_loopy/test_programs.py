"""The programs of `loopy_programs`, built by loopy itself and run through kernelgen, against loopy's values."""

import loopy as lp
import pytest
from loopy_programs import compare

import kernelgen as kg

PROGRAMS, RECORDED = compare.programs(), compare.recorded()


@pytest.mark.parametrize("way", [None, "opencl"], ids=["default", "opencl"])
@pytest.mark.parametrize("name", sorted(PROGRAMS))
def test_it_gives_loopys_values_and_dtypes(monkeypatch, queue, name, way):
    # Nothing may run on loopy's own executor.
    monkeypatch.delattr("loopy.target.pyopencl_execution.PyOpenCLExecutor")
    with kg.run_loopy_kernels(way):
        values = PROGRAMS[name](lp, queue)
    assert compare.differences(values, RECORDED[name]) == []
    assert compare.dtype_differences(values, RECORDED[name]) == []
