import functools
import gc
import logging
import os
import types

import pytest
import torch
from hypothesis import HealthCheck, settings

from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.loader import teams
from fxlower.executors.native.loader.executable import NativeExecutable
from tests.support import EXECUTORS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# pytest gives its handlers to loggers that do not propagate, and with a handler Dynamo writes out a costly trace.
logging.getLogger("torch.__trace").propagate = True


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, help="run native kernels on this many threads, however little their work")
    parser.addoption("--own-team", action="store_true", help="run them on fxlower's own threads, and not PyTorch's")


def pytest_configure(config):
    if threads := config.getoption("--threads"):
        tuning.LEAST_WORK_TO_WAKE, tuning.LEAST_SHARED_WORK, tuning.LEAST_CHUNK_WORK = -1, 0, 1
        arrange = NativeExecutable._arrange
        NativeExecutable._arrange = functools.wraps(arrange)(
            lambda self, sizes, offered: arrange(self, sizes, threads)._replace(offered_threads=offered)
        )
    if config.getoption("--own-team"):
        teams.openmp = types.SimpleNamespace(runtime=lambda: None, unpinned=teams.openmp.unpinned)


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
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=EXECUTORS)
def executor(request):
    return request.param
