import os
from pathlib import Path

import pytest

GOLDEN = Path(__file__).parent / "golden"


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in test/golden")
    parser.addoption("--targets", default="reference,c,opencl", help="the targets on which kernels run")


def pytest_generate_tests(metafunc):
    targets = metafunc.config.getoption("--targets").split(",")
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", targets)
    if "compiled_target" in metafunc.fixturenames:
        metafunc.parametrize("compiled_target", [target for target in targets if target != "reference"])


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["KERNELGEN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("KERNELGEN_NO_CACHE", None)


@pytest.fixture
def golden(request):
    def compare(name, text):
        if request.config.getoption("--update-golden"):
            (GOLDEN / name).write_text(text)
        assert text == (GOLDEN / name).read_text()

    return compare
