import os

import pytest
import torch

from tests.support import EXECUTORS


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
