"""Random ops in programs: the generator's bits, the distributions, and a session's seed."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch._higher_order_ops import while_loop

import fxlower
from fxlower.ops.philox import philox
from fxlower.saved import container
from fxlower.saved.opened import OpenedFile
from tests.entries import Calls, exported
from tests.support import EXECUTORS, core_graph, run_core

# From kat_vectors of Random123, for philox4x32 with 10 rounds: the counter's words, the key's, and the result's.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]
COUNT = 20_000


def own(model, *example, executor="numpy", dynamic=False):
    """A lowered program with its own generator."""
    model = model if isinstance(model, nn.Module) else Calls(model)
    program = fxlower.lower(exported(model, *example, dynamic=dynamic), executor=executor, fallback=False)
    program.seed(0)
    return program


def test_philox_gives_the_published_answers(executor):
    words = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS], np.uint32)
    low, high, key, *want = torch.from_numpy(words.view(np.int64).T.copy())
    got = run_core(core_graph(philox, *["i64[3]"] * 3), key, low, high, executor=executor)
    torch.testing.assert_close(list(got), want)


def uniform(low, high):
    return lambda x: (x - low) / (high - low)


CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape), uniform(0, 1)),
    "rand f64": (lambda x: torch.rand_like(x, dtype=torch.float64), uniform(0, 1)),
    "uniform": (lambda x: x.clone().uniform_(-2, 5), uniform(-2, 5)),
    "randn": (lambda x: torch.randn(x.shape), distributions.Normal(0, 1).cdf),
    "randn f64": (lambda x: torch.randn_like(x.double()), distributions.Normal(0, 1).cdf),
    "normal of numbers": (lambda x: torch.normal(1.0, 2.0, x.shape), distributions.Normal(1, 2).cdf),
    "normal of a mean": (lambda x: torch.normal(x, 3.0), distributions.Normal(1, 3).cdf),
    "normal of a deviation": (lambda x: torch.normal(-1.0, x * 2), distributions.Normal(-1, 2).cdf),
    "normal of both": (lambda x: torch.normal(x, x[:1] / 2), distributions.Normal(1, 0.5).cdf),
    "normal, transposed": (lambda x: x.view(2, -1).t().clone().normal_(2, 3), distributions.Normal(2, 3).cdf),
    "exponential": (lambda x: x.clone().exponential_(4), distributions.Exponential(4).cdf),
    "log_normal": (lambda x: x.clone().log_normal_(1, 0.5), distributions.LogNormal(1, 0.5).cdf),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), distributions.Cauchy(1, 2).cdf),
    "rrelu": (lambda x: nn.functional.rrelu(-x, 0.1, 0.4, training=True), uniform(-0.4, -0.1)),
}
WEIGHTS = torch.tensor([0, 1, 0, 3, 6.0, 0])
DISCRETE = {
    "randint": (lambda x: torch.randint(3, x.shape), [1, 1, 1]),
    "randint_like": (lambda x: torch.randint_like(x, -2, 1) + 3, [0, 1, 1, 1]),
    "random_": (lambda x: x.bool().random_(), [1, 1]),
    "random_ to": (lambda x: x.byte().random_(256) // 64, [1, 1, 1, 1]),
    "random_ of i64": (lambda x: x.long().random_() >> 61, [1, 1, 1, 1]),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), [3, 1]),
    "bernoulli_": (lambda x: x.view(2, -1).t().int().bernoulli_(0.9), [1, 9]),
    "dropout": (lambda x: nn.functional.dropout(x, 0.75), [3, 0, 0, 0, 1]),
    "dropout1d": (lambda x: nn.functional.dropout1d(x[:, None], 0.5), [1, 0, 1]),
    "geometric": (lambda x: x.clone().geometric_(0.5).clamp(max=4), [0, 4, 2, 1, 1]),
    "multinomial": (lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1), [0, 1, 0, 3, 6]),
    "with replacement": (lambda x: torch.multinomial(x[0] * WEIGHTS, COUNT, True), [0, 1, 0, 3, 6]),
    "the first without": (lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 0], [0, 1, 0, 3, 6]),
    "the second without": (lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 1], [0, 81, 0, 203, 136]),
    "randperm": (lambda x: (torch.randperm(COUNT) - torch.arange(COUNT)) % 4, [1, 1, 1, 1]),
}


def draw_all(x):
    return {name: draw(x) for name, (draw, _) in (CONTINUOUS | DISCRETE).items()}


def test_draws_have_their_distributions_and_are_independent():
    x = torch.ones(COUNT)
    got, eager = own(draw_all, x).run(x), draw_all(x)
    assert {name: (each.dtype, each.shape) for name, each in got.items()} == {
        name: (each.dtype, each.shape) for name, each in eager.items()
    }
    bound = 2 / math.sqrt(COUNT)  # Kolmogorov's distance passes it in one trial of a thousand.
    levels = {name: cdf(got[name].flatten().double()) for name, (_, cdf) in CONTINUOUS.items()}
    for name, each in levels.items():
        assert (each.sort().values - torch.arange(COUNT) / COUNT).abs().max() < bound, name
    for name, (_, weights) in DISCRETE.items():
        shares, want = got[name].flatten().long().bincount() / COUNT, torch.tensor(weights) / sum(weights)
        assert torch.equal(shares > 0, want > 0), name
        assert (shares - want).abs().max() < bound, name
    series = torch.stack([*levels.values(), *(each.roll(1) for each in levels.values())])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 2.5 * bound


def test_the_ends_of_a_range_are_kept():
    def draw(x):
        halves = [torch.rand_like(x, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
        return *halves, x.bfloat16().uniform_(2, 3) - 2, x.bernoulli(0.0), 1 - x.bernoulli(1.0), torch.randperm(99)

    *fractions, never, always, order = own(draw, x := torch.ones(COUNT)).run(x)
    assert all(each.min() == 0 and 0.98 < each.max() < 1 for each in fractions)
    assert not (never + always).any()
    assert sorted(order.tolist()) == list(range(99)) != order.tolist()


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        chosen = torch.multinomial(nn.functional.dropout(x) + 1, 1)
        return torch.rand_like(x), torch.randn_like(x), torch.randperm(x.shape[0]), chosen, self.calls.clone()


X = torch.ones(3, 5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with pytest.warns(fxlower.FallbackWarning, match="random generator"):
        program = fxlower.lower(exported(Sampler(), X), executor="numpy")
    program.save(path := tmp_path_factory.mktemp("random") / "sampler.fxl")
    return path


def test_a_seed_gives_the_same_numbers_on_every_executor_and_number_of_threads(path):
    def calls(executor, threads):
        session = fxlower.load(path, executor=executor, threads=threads).new_session(seed=2**64 - 5)
        return [session.run(torch.ones(shape)) for shape in [(3, 5), (301, 70), (1, 1)]]

    want = calls("numpy", 1)
    for got in [*(calls(executor, 1) for executor in EXECUTORS[1:]), calls("auto", 3)]:
        torch.testing.assert_close(got, want)
        assert all(torch.equal(a[0], b[0]) for a, b in zip(got, want, strict=True))


def test_a_sessions_generator_is_part_of_its_state(path):
    def draw(session):
        return session.run(X)[0].tolist()

    program, torchs = fxlower.load(path, executor="numpy"), torch.get_rng_state()
    session = program.new_session(seed=7)
    first, twins = draw(session), [session.copy(), copy.deepcopy(session), pickle.loads(pickle.dumps(session))]
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        session.run(X * math.nan)
    second = draw(session)
    assert first != second
    for twin in twins:
        assert draw(twin) == second
        twin.reset()
        assert draw(twin) == first
    session.seed(np.int64(7))
    assert (again := session.run(X))[0].tolist() == first
    assert again[-1] == 3, "seeding must keep the rest of the state"

    others = [first, draw(program.new_session(seed=8)), draw(session.new_session()), draw(program)]
    program.reset()
    assert len({str(each) for each in (*others, draw(program))}) == 5
    assert torch.equal(torch.get_rng_state(), torchs)
    with pytest.raises(ValueError, match="64 bits"):
        session.seed(2**64)
    with pytest.raises(TypeError):
        session.seed(1.5)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_a_lowered_program_gives_eagers_numbers_until_it_is_seeded(path):
    model = Sampler()
    program = fxlower.lower(exported(model, X), executor="numpy")
    for each in (program.new_session(), program):
        torch.manual_seed(3)
        want = Sampler()(X)
        torch.manual_seed(3)
        torch.testing.assert_close(each.run(X), want)
    want = fxlower.load(path, executor="numpy").new_session(seed=5).run(X)
    torch.testing.assert_close(program.new_session(seed=5).run(X), want)
    program.seed(5)
    torch.testing.assert_close(program.run(X), (*want[:-1], torch.tensor(2.0)))
    assert model.calls == 2
    program.reset()
    torch.testing.assert_close(program.run(X), want)
    with pytest.raises(ValueError, match="verify"):
        fxlower.lower(exported(model, X), executor="numpy", verify=True).seed(5)


class Decoder(nn.Module):
    """It samples from attention over a cache, so a session also counts the filled rows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 1, 256, 4))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_copy_(2, self.position, x)
        mask = (torch.arange(256) <= self.position)[None]
        self.position += 1
        attended = nn.functional.scaled_dot_product_attention(x, self.cache, self.cache, mask)
        return attended, torch.rand_like(attended)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_seeding_keeps_a_cache(tmp_path):
    eager, steps = Decoder(), torch.randn(40, 1, 1, 1, 4)
    program = fxlower.lower(exported(Decoder(), steps[0], dynamic=False), executor="numpy")
    program.save(tmp_path / "decoder.fxl")
    sessions = [program, program.new_session(), fxlower.load(tmp_path / "decoder.fxl", executor="numpy")]
    assert any(each.filled for each in sessions[-1]._module.state.values())
    for x in steps[:-1]:
        for each in (eager, *(session.run for session in sessions)):
            each(x)
    for session in sessions:
        session.seed(1)
    first, *others = (session.copy().run(steps[-1]) for session in sessions)
    torch.testing.assert_close((first[0], others), (eager(steps[-1])[0], [first, first]))


@pytest.mark.parametrize("position", [0, 1, 3, "2"])
def test_a_file_whose_generator_is_something_else_is_refused(path, position, tmp_path):
    contents = OpenedFile(path).contents
    text = json.loads(bytes(contents.text))
    (function,) = text["functions"].values()
    assert function["generator"] == 2
    function["generator"] = position
    altered = container.Draft.of(json.dumps(text).encode(), contents.tensors)
    container.write(tmp_path / "altered.fxl", altered)
    with pytest.raises(fxlower.ProgramFileError, match="its signature"):
        fxlower.load(tmp_path / "altered.fxl")


def test_each_round_of_a_loop_and_each_branch_draws_anew(tmp_path):
    def draw(x):
        def body(at, rows):
            row = torch.cond(at % 2 == 0, torch.rand_like, lambda x: torch.rand_like(x) - torch.rand_like(x), (x,))
            return at + 1, rows.index_copy(0, at[None], (row + torch.rand_like(x))[None])

        start = torch.zeros((), dtype=torch.int64), x.new_zeros(4, 3)
        return while_loop(lambda at, rows: at + torch.rand(()) < 4, body, start)[1], torch.rand_like(x)

    program = own(draw, x := torch.ones(3))
    program.save(tmp_path / "loop.fxl")
    want = [program.run(x) for _ in range(2)]
    assert torch.cat([each.flatten() for call in want for each in call]).unique().numel() == 30
    for executor in EXECUTORS:
        session = fxlower.load(tmp_path / "loop.fxl", executor=executor).new_session(seed=0)
        torch.testing.assert_close([session.run(x) for _ in range(2)], want)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: torch.bernoulli(x * 2), "bernoulli"),
        (lambda x: torch.normal(x, -x), "std >= 0"),
        (lambda x: torch.multinomial(x * 0, 1), "sum of probabilities"),
    ],
)
def test_a_bad_parameter_raises_as_in_eager(draw, message):
    with pytest.raises(RuntimeError):
        draw(X)
    with pytest.raises(RuntimeError, match=message):
        own(draw, X).run(X)


def test_a_distribution_that_only_pytorch_has_is_not_saved(tmp_path):
    with pytest.warns(fxlower.FallbackWarning), pytest.raises(ValueError, match="poisson"):
        fxlower.lower(exported(Calls(torch.poisson), X), executor="numpy").save(tmp_path / "poisson.fxl")
