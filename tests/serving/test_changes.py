"""A model that changes after `fxlower.compile` gives its new answer, where Dynamo alone would not see the change."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.testing import assert_close

import fxlower


class Helper:
    def __call__(self, x):
        return x + 1


class Base(nn.Module):
    gain = 2

    def inherited(self, x):
        return x + 2

    @staticmethod
    def static(x):
        return x + 3

    @classmethod
    def of_class(cls, x):
        return x + 4


class Block(Base):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.helper = nn.Linear(4, 4), nn.Linear(4, 4), Helper()

    def forward(self, x):
        x = self.of_class(self.static(self.inherited(self.helper(self.second(self.first(x)))))) * self.gain
        return -x if self.first.weight is self.second.weight else x


def halve(_, x):
    return x / 2


@contextlib.contextmanager
def reloaded(function, other):
    """As IPython's autoreload does it."""
    function.__code__, old = other.__code__, function.__code__
    yield
    function.__code__ = old


def tied(*blocks):
    for each in blocks:
        each.second.weight = each.first.weight
    return contextlib.nullcontext()


def for_linear(hook):
    return lambda module, *args: hook(*args) if isinstance(module, nn.Linear) else None


CHANGES = {
    "tied parameters": tied,
    "a global hook": lambda *_: register_module_forward_hook(for_linear(lambda args, y: -y)),
    "a global pre-hook": lambda *_: register_module_forward_pre_hook(for_linear(lambda args: -args[0])),
    "forward": lambda *_: mock.patch.object(Block, "forward", halve),
    "a new __call__": lambda *_: mock.patch.object(Block, "__call__", halve),
    "a helper's method": lambda *_: mock.patch.object(Helper, "__call__", halve),
    "a base's method": lambda *_: mock.patch.object(Base, "inherited", halve),
    "a method's code": lambda *_: reloaded(Base.inherited, halve),
    "a new override": lambda *_: mock.patch.object(Block, "inherited", halve),
    "an overridden constant": lambda *_: mock.patch.object(Block, "gain", 3),
    "a static method": lambda *_: mock.patch.object(Base, "static", staticmethod(lambda x: -x)),
    "a class method": lambda *_: mock.patch.object(Base, "of_class", classmethod(halve)),
}


@pytest.mark.parametrize(("change", "layers"), [*((each, 1) for each in CHANGES), ("tied parameters", 5)])
@torch.no_grad()
def test_a_change_compiles_again(change, layers):
    """The last of five layers is replayed."""
    eager, x = nn.Sequential(*(Block() for _ in range(layers))), torch.randn(2, 4)
    model = fxlower.compile(copy.deepcopy(eager), executor="numpy", fallback=False)
    before = model(x)
    with CHANGES[change](eager[-1], model[-1]):
        assert not torch.allclose(eager(x), before)
        assert_close(model(x), eager(x))
    assert (len(fxlower.stats(model).graphs), fxlower.stats(model).eager_calls) == (2, 0)
