"""A slice of the sweep of generated networks."""

import collections

import pytest

from tests.entries import ENTRIES
from tests.networks.sweep import compare


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("first", range(0, 12, 4))
def test_generated_networks(first, entry):
    calls = collections.Counter()
    for seed in range(first, first + 4):
        assert compare(seed, entry, calls) is None
    assert calls["answered"] > calls.total() / 2
