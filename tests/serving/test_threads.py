"""One compiled model, called from many threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fxlower.frontend import torch_private
from tests.models import zoo
from tests.support import Compiled

THREADS = 8


@pytest.fixture(autouse=True)
def two_threads_in_each_call():
    torch.set_num_threads(2)


@torch.no_grad()
def test_mixed_shapes_and_bad_requests(executor):
    model, example = zoo.ENCODERS["bert"]()
    requests = [zoo.padded_tokens(batch, length) for batch in (2, 3, 5) for length in range(9, 60, 7)]
    expected = [model(*request) for request in requests]
    compiled = Compiled(model, executor, dynamic=True)
    compiled(*example)
    start = threading.Barrier(THREADS)

    @torch.no_grad()
    def client(number):
        start.wait()
        order = [(number * 5 + step) % len(requests) for step in range(30)]
        results = [compiled(*requests[at]) for at in order[:15]]
        ids, mask = requests[number]
        with pytest.raises(IndexError):
            compiled(ids + zoo.VOCABULARY, mask)
        results += [compiled(*requests[at]) for at in order[15:]]
        # Compared last, so that a result which a later call overwrote would show.
        torch.testing.assert_close(results, [expected[at] for at in order], rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(client, range(THREADS)))
    assert len(compiled.graphs) == 1


def test_threads_that_all_make_the_first_call(executor):
    model = torch.nn.Linear(64, 64).requires_grad_(False)
    inputs = [torch.randn(16, 64) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(Compiled(model, executor, freeze=True), inputs))
    torch.testing.assert_close(results, list(map(model, inputs)))


def test_a_second_thread_stops_dynamo_from_reordering_its_graphs():
    compiled = Compiled(torch.sin)
    with mock.patch.object(torch_private, "keep_order_of_graphs", wraps=torch_private.keep_order_of_graphs) as keep:
        compiled(torch.ones(3))
        assert not keep.called
        with ThreadPoolExecutor(1) as pool:
            pool.submit(compiled, torch.ones(3)).result()
        assert keep.called
