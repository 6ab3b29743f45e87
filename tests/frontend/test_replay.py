"""Dynamo traces the first few of a model's equal blocks, and the rest are replayed, unless they could differ."""

import functools
import types

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fxlower
from fxlower.frontend.torch_private import modules
from tests.frontend.traces import replays, traced
from tests.models import zoo

DEPTH, ODD = 6, 4
"""Three blocks are traced, so the odd one would be replayed."""
ALL = DEPTH - 3
GAIN = 1.0


class Slot:
    def __init__(self):
        self.total, self.count = torch.zeros(2, 4), 5


class Block(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.linear, self.index, self.body, self.scale = nn.Linear(4, 4), index, body, 2.0
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x, model):
        return self.body(self, self.linear(x).tanh(), model)


class Stack(nn.Module):
    def __init__(self, body, between=lambda model, at, x: x):
        super().__init__()
        self.blocks, self.between = nn.ModuleList(Block(at, body) for at in range(DEPTH)), between
        self.slots, self.log, self.shared = [Slot() for _ in range(DEPTH)], [], types.SimpleNamespace(gain=1.0)
        self.gains = [3.0] * DEPTH

    def forward(self, x):
        for at, block in enumerate(self.blocks):
            x = self.between(self, at, block(x, self))
        return x


@torch.no_grad()
def with_state(model):
    result = model(torch.randn(2, 4))
    return result, [vars(each) for each in model.slots], model.log, [each.total for each in model.blocks]


def scaled(block, x, model):
    return x * block.scale


def adding_to_its_slot(block, x, model):
    slot = model.slots[block.index]
    slot.total, slot.count = slot.total + x, slot.count + 1
    return x + slot.total


def keeping_a_view(block, x, model):
    model.slots[block.index].total = (y := torch.cat([x, x.sin()]))[2:]
    return y[:2]


def writing_its_buffer(block, x, model):
    block.total[0] += x[0]
    return block.total + x


def setting_its_attribute(block, x, model):
    block.last = x
    return x + 1


@pytest.mark.parametrize(
    "body",
    [
        scaled,
        adding_to_its_slot,
        keeping_a_view,
        writing_its_buffer,
        setting_its_attribute,
        lambda block, x, model: x * model.gains[block.index],
        lambda block, x, model: x + torch.rand_like(x),
        lambda block, x, model: x + block.linear.weight.T[:2],
        lambda block, x, model: sum([x + each for each in (block.total, block.linear.bias)]),
    ],
)
def test_equal_blocks_are_replayed(body):
    assert replays(Stack(body), with_state) == ALL


def setting(name, value):
    return lambda model: setattr(model.blocks[ODD], name, value)


def with_a_default(model):
    for at, block in enumerate(model.blocks):
        block.body = lambda block, x, model, at=at: x + 1 if at == ODD else x


def with_a_closure(model):
    def body_at(at):
        return lambda block, x, model: x + 1 if at == ODD else x

    for at, block in enumerate(model.blocks):
        block.body = body_at(at)


def with_a_partial(model):
    for at, block in enumerate(model.blocks):
        block.body = functools.partial(lambda at, block, x, model: x + 1 if at == ODD else x, at)


def with_settings_of_its_own(model):
    for at, block in enumerate(model.blocks):
        block.settings = types.SimpleNamespace(gain=2.0) if at == ODD else model.shared


def with_a_set(model):
    model.chosen = {model.blocks[ODD]}


@torch.compiler.assume_constant_result
def is_odd(block):
    return block.index == ODD


def nothing(model):
    pass


ODD_ONES = {
    "a constant": (scaled, setting("scale", 3.0)),
    "the sign of a zero": (lambda b, x, m: (x * 0 * b.scale).signbit().float(), setting("scale", -0.0)),
    "an attribute that it alone has": (lambda b, x, m: x * getattr(b, "extra", 1), setting("extra", 2)),
    "its mode": (lambda b, x, m: x + b.training, setting("training", False)),
    "its function": (scaled, setting("body", lambda b, x, m: x - 1)),
    "a buffer's dtype": (lambda b, x, m: x * b.total.itemsize, setting("total", torch.zeros(2, 4).double())),
    "an attribute of a weight": (
        lambda b, x, m: x + hasattr(b.total, "extra"),
        lambda m: setattr(m.blocks[ODD].total, "extra", 1),
    ),
    "a hook": (scaled, lambda m: m.blocks[ODD].linear.register_forward_hook(lambda module, args, y: -y)),
    "a tied weight": (
        lambda b, x, m: x + (b.linear.bias is m.blocks[0].linear.bias),
        lambda m: setattr(m.blocks[ODD].linear, "bias", m.blocks[0].linear.bias),
    ),
    "its index": (lambda b, x, m: x + 1 if b.index == ODD else x, nothing),
    "its index, also used in a lookup": (lambda b, x, m: x * m.gains[b.index] + (b.index == ODD), nothing),
    "the item that it looks up": (lambda b, x, m: x * m.gains[b.index], lambda m: m.gains.__setitem__(ODD, 0.5)),
    "its slot's counter": (adding_to_its_slot, lambda m: setattr(m.slots[ODD], "count", 9)),
    "a slot that it shares": (adding_to_its_slot, lambda m: m.slots.__setitem__(ODD, m.slots[ODD - 1])),
    "its slot's place": (lambda b, x, m: x + (m.slots[b.index] is m.slots[ODD]), nothing),
    "a default": (None, with_a_default),
    "a closure": (None, with_a_closure),
    "a partial": (None, with_a_partial),
    "settings that the others share": (lambda b, x, m: x * b.settings.gain, with_settings_of_its_own),
    "its identity": (lambda b, x, m: x + (b is m.blocks[ODD]), nothing),
    "a set that holds it": (lambda b, x, m: x + (b in m.chosen), with_a_set),
    "an unguarded function": (lambda b, x, m: x + is_odd(b), nothing),
}


@pytest.mark.parametrize(("body", "change"), ODD_ONES.values(), ids=ODD_ONES)
def test_a_block_that_differs_is_traced(body, change):
    change(model := Stack(body))
    assert replays(model, with_state) < ALL


@pytest.mark.parametrize("at", [1, 2])
@pytest.mark.parametrize(
    "reach",
    [lambda m, at: m.blocks[at].linear.bias, lambda m, at: m.slots[at].total],
    ids=["weight", "slot"],
)
def test_all_blocks_read_what_is_a_recorded_ones_own(reach, at):
    replays(Stack(lambda b, x, m: adding_to_its_slot(b, x, m) + reach(m, at)), with_state)


def test_blocks_with_generators_of_their_own():
    """Whether they are replayed depends on the release of torch."""
    replays(Stack(lambda b, x, m: sum(x + each.sum() for each in b.parameters())), with_state)


def appending(block, x, model):
    model.log.append(x)
    return x


def counting(block, x, model):
    model.shared.gain = 1 + (model.shared.gain == 1)
    return x * model.shared.gain


def without_gradients(block, x, model):
    with torch.no_grad():
        y = x.sin()
    return x + y


@pytest.mark.parametrize("body", [appending, counting])
def test_blocks_that_change_what_they_share_are_traced(body):
    assert replays(Stack(body), with_state) == 0


def test_blocks_that_change_a_mode_are_traced():
    assert replays(Stack(without_gradients), lambda model: model(torch.ones(2, 4))) == 0


def test_blocks_that_draw_from_one_generator_are_traced():
    def gains():
        yield from (1, 1, 1, 1, 2, 3)

    class Drawing(Stack):
        def forward(self, x):
            source = gains()
            for block in self.blocks:
                x = block(x, source)
            return x + sum(source)

    assert replays(Drawing(lambda b, x, source: x * next(source)), with_state) == 0


def before_the_odd_one(change):
    def between(model, at, x):
        if at == ODD - 1:
            change(model)
        return x

    return between


def set_the_global(model):
    global GAIN
    GAIN = 2.0


CHANGES = {
    "a shared object": (lambda b, x, m: x * m.shared.gain, lambda m: setattr(m.shared, "gain", 2.0)),
    "a shared list": (lambda b, x, m: x * len(m.log), lambda m: m.log.append(1)),
    "the next block": (scaled, lambda m: setattr(m.blocks[ODD], "scale", 3.0)),
    "a part of the next block": (
        lambda b, x, m: x * b.linear.in_features,
        lambda m: setattr(m.blocks[ODD].linear, "in_features", 3),
    ),
    "the next slot": (adding_to_its_slot, lambda m: setattr(m.slots[ODD], "count", 0)),
    "a global": (lambda b, x, m: x * GAIN, set_the_global),
    "the mode": (lambda b, x, m: x + torch.is_grad_enabled(), lambda m: torch.set_grad_enabled(True)),
}


@pytest.mark.parametrize(("body", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_blocks_is_seen(body, change, monkeypatch):
    def run(model):
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        with torch.no_grad():
            return model(torch.ones(2, 4)), [each.count for each in model.slots]

    assert 0 < replays(Stack(body, before_the_odd_one(change)), run) < ALL


@pytest.mark.parametrize(
    "change",
    [
        setting("scale", 3.0),
        setting("index", 0),
        lambda m: m.blocks[ODD].linear.register_forward_hook(lambda module, args, y: -y),
        lambda m: setattr(m.slots[ODD], "count", 0),
    ],
    ids=["constant", "index", "hook", "counter"],
)
def test_a_later_change_of_a_replayed_block_is_seen(change):
    def run(model):
        before = with_state(model)[0]
        change(model)
        return before, with_state(model)

    model = Stack(lambda b, x, m: scaled(b, adding_to_its_slot(b, x, m), m))
    quick = traced(model, run, replaying=True)
    torch.manual_seed(0)
    assert_close(quick.result, run(model))
    assert quick.replayed >= ALL


def test_a_float_that_changes_in_every_block_costs_no_extra_graph():
    def run(model):
        for scale in (2.0, 3.0, 4.0, 5.0):
            for block in model.blocks:
                block.scale = scale
            yield with_state(model)[0]

    assert replays(Stack(scaled), lambda model: list(run(model))) >= ALL


def test_two_kinds_of_block_take_turns():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1 * (at % 2))) for at in range(9)))
    assert replays(model, lambda model: model(torch.ones(2, 4))) == 4


def test_the_parts_of_blocks_that_all_differ_are_replayed():
    model = Stack(lambda b, x, m: b.inner(x) * b.index)
    model.blocks.extend(Block(at, model.blocks[0].body) for at in range(DEPTH, 2 * DEPTH))
    for block in model.blocks:
        block.inner = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    assert replays(model, with_state) == 5


def test_an_untested_release_traces_every_block(monkeypatch):
    monkeypatch.setattr(modules, "is_newer_than_tested", lambda: True)
    assert traced(Stack(scaled), with_state, replaying=True).replayed == 0


def decoder(model_type, **settings):
    sizes = zoo.TEXT | {"num_hidden_layers": 4, "num_key_value_heads": 2, "pad_token_id": 0}
    return zoo.build(transformers.AutoModelForCausalLM, model_type, **sizes, **settings)


def generating(model):
    return model.generate(torch.arange(3, 9)[None], min_new_tokens=3, max_new_tokens=3, do_sample=False)


def test_a_decoder_with_a_cache():
    assert replays(decoder("llama"), generating) == 2


def test_a_decoder_with_sliding_windows_on_fxlower():
    model = decoder("mistral", sliding_window=4)
    expected = generating(model)
    assert generating(fxlower.compile(model, executor="numpy", fallback=False)).equal(expected)
    assert len(fxlower.stats(model).graphs) == 2


def test_training_on_fxlower():
    def gradients(model):
        return torch.autograd.grad(model(torch.ones(2, 4)).sum(), list(model.parameters()))

    model = Stack(lambda b, x, m: x + x.sin())
    assert replays(model, gradients) == ALL
    expected = gradients(model)
    assert_close(gradients(fxlower.compile(model, fallback=False)), expected)
    assert len(fxlower.stats(model).graphs) == 1
