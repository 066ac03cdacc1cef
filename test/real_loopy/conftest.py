import warnings

import loopy as lp
import pytest
from loopy_programs import compare


@pytest.fixture(scope="session")
def queue():
    return compare.make_queue()


@pytest.fixture(autouse=True)
def _loopy_without_cache_or_advice():
    with lp.CacheMode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
