"""A slice of the sweep of generated networks."""

import collections

import pytest

from tests.entries import ENTRIES
from tests.networks.sweep import compare


@pytest.mark.parametrize("entry", ENTRIES)
def test_generated_networks(entry):
    calls = collections.Counter()
    for seed in range(8):
        assert compare(seed, entry, calls) is None
    assert calls["answered"] > calls.total() / 2
