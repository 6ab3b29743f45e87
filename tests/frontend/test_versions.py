"""A later PyTorch that lacks a private name gets one clear error."""

import importlib

import pytest
import torch
from torch._functorch._aot_autograd import graph_compile

from fxlower.frontend import torch_private
from fxlower.frontend.torch_private import releases


@pytest.fixture(autouse=True)
def later_release(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")


def test_one_that_has_every_name_is_accepted():
    assert importlib.reload(torch_private).OpOverload is torch._ops.OpOverload


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._ops, "OpOverloadPacket"),
        (torch._C, "_DisableAutocast"),
        (graph_compile, "collect_bw_donated_buffer_idxs"),
    ],
    ids=["imported", "called", "patched"],
)
def test_a_missing_name_is_named(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    newest = ".".join(map(str, releases.NEWEST_TESTED))
    with pytest.raises(ImportError, match=rf"version 2\.99\.0 lacks .*{name}.* to {newest}"):
        importlib.reload(torch_private)
