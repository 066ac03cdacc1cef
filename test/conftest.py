import os
import shutil
import sys
from pathlib import Path

import cuda_double
import pytest
from hypothesis import settings

GOLDEN = Path(__file__).parent / "golden"
# CUDA on the CPU needs NVRTC, which pip has for Linux, and a C++ compiler.
HAS_CUDA_TOOLS = sys.platform == "linux" and shutil.which("g++")
TARGETS = ["reference", "c", "opencl", *["cuda"] * bool(HAS_CUDA_TOOLS or os.environ.get("CI"))]

settings.register_profile("quick", max_examples=10, deadline=None, derandomize=True, database=None)
settings.register_profile("long", max_examples=1000, deadline=None, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in test/golden")
    parser.addoption("--targets", default=",".join(TARGETS), help="the targets on which kernels run")
    parser.addoption("--gpu", action="store_true", help="run CUDA on a real GPU rather than on the CPU")


def pytest_configure(config):
    # Spinning threads would take the cores from the other workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("KERNELGEN_VERIFY", "1")
    if not config.getoption("--gpu"):
        cuda_double.install()


def pytest_generate_tests(metafunc):
    targets = metafunc.config.getoption("--targets").split(",")
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", targets)
    if "compiled_target" in metafunc.fixturenames:
        metafunc.parametrize("compiled_target", [target for target in targets if target != "reference"])


def pytest_collection_modifyitems(items):
    """Leave a test's runs on devices to the slow tier, unless it is about the runtime or the printers."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target = parameters.get("target") or parameters.get("compiled_target")
        if target in ("opencl", "cuda") and item.path.parent.name not in ("runtime", "target", "dispatch"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["KERNELGEN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["KERNELGEN_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))
    os.environ["KERNELGEN_DEBUG_DIR"] = str(tmp_path_factory.mktemp("debug"))
    os.environ.pop("KERNELGEN_NO_CACHE", None)


@pytest.fixture
def cl(request):
    if "opencl" not in request.config.getoption("--targets"):
        pytest.skip("OpenCL is not among --targets")
    pytest.importorskip("pyopencl.array")
    return pytest.importorskip("pyopencl")


@pytest.fixture
def double(request):
    if request.config.getoption("--gpu") or "cuda" not in request.config.getoption("--targets"):
        pytest.skip("needs the stand-in for the CUDA driver, and so g++")
    return cuda_double


@pytest.fixture
def golden(request):
    def compare(name, text):
        if request.config.getoption("--update-golden"):
            (GOLDEN / name).write_text(text)
        assert text == (GOLDEN / name).read_text()

    return compare
