import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import EXECUTORS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# pytest gives its handlers to loggers that do not propagate, and with a handler Dynamo writes out a costly trace.
logging.getLogger("torch.__trace").propagate = True


def pytest_collection_finish():
    """Tracing allocates fast, and each full collection would walk all of torch, transformers and OpInfo."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["FXLOWER_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def fresh_start():
    """Dynamo runs a function in eager once it has compiled it 8 times."""
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return request.param
