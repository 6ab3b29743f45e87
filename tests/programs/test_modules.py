"""Programs that are made from a model and examples, with several functions and with sizes that a session chooses."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxlower
from tests.programs.models import Decoder, Transcriber, reloaded
from tests.support import pages_touched

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def transcriber(**options):
    model, tokens = Transcriber(), torch.arange(5)
    examples = [("listen", (torch.randn(6, 64),)), ("write", (tokens[:3], 0)), ("write", (tokens[3:], 3))]
    return model, fxlower.lower({"listen": model.listen, "write": model.write}, examples=examples, **options)


@pytest.mark.parametrize("is_saved", [False, True])
def test_functions_share_weights_and_state(is_saved, executor, tmp_path):
    model, program = transcriber(executor=executor)
    program = reloaded(program, tmp_path, executor=executor) if is_saved else program
    assert program.functions == ("listen", "write")
    assert not model.heard.any(), "lowering ran the user's own model"
    sound, tokens = torch.randn(6, 64), torch.tensor([4, 1, 7, 7, 2])
    program["listen"].run(sound), model.listen(sound)
    for start, stop in ((0, 4), (4, 5)):
        assert_close(program["write"].run(tokens[start:stop], position=start), model.write(tokens[start:stop], start))
    with pytest.raises(TypeError, match=r"program\['listen'\]"):
        program.run(sound)
    with pytest.raises(KeyError, match="no function 'speak'"):
        program["speak"]


def test_a_weight_of_two_functions_is_stored_once(tmp_path):
    model, x = nn.Linear(256, 256), torch.randn(2, 256)
    program = fxlower.lower({"a": model, "b": model}, examples=[("a", (x,)), ("b", (x[0],))], precision="int8")
    program.save(path := tmp_path / "model.fxl")
    assert path.stat().st_size < 1.2 * 256 * 256


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_session_chooses_its_capacity_and_is_copied_for_what_it_holds(is_saved, tmp_path):
    model, tokens = Decoder(capacity=300), torch.randint(9, (300,))
    program = fxlower.lower(Decoder.like(model, capacity=16), examples=[(tokens[:3], 0), (tokens[:2], 3)])
    program = reloaded(program, tmp_path) if is_saved else program
    assert program.sizes == {"capacity": 16}
    with pytest.raises(RuntimeError, match="the session's capacity is 16"):
        program.run(tokens[:20], 0)
    session = program.new_session(capacity=1 << 20)
    assert_close(session.run(tokens[:200], 0), model(tokens[:200], 0))
    assert pages_touched(session.copy) < 1000
    twins = [session.copy(), *([pickle.loads(pickle.dumps(session))] if is_saved else [])]
    session.run(tokens[:5], 0)
    for twin in twins:
        assert twin.sizes == {"capacity": 1 << 20}
        assert_close(twin.run(tokens[200:201], 200), model(tokens[200:201], 200))
    with pytest.raises(TypeError, match="no size 'length'"):
        program.new_session(length=3)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return {"same": x * 2, "scaled": x * self.calls}


class Branching(nn.Module):
    def forward(self, x):
        return x.cumsum(0) if x.shape[0] > 1 else -x


def test_the_tolerance_of_the_comparison():
    examples = [(torch.ones(3),), (torch.ones(4),)]
    assert fxlower.lower(Counting(), examples=examples, tolerance=0.7).run(torch.ones(1))["scaled"] == 1
    with pytest.raises(ValueError, match="tolerance=nan is not valid"):
        fxlower.lower(Counting(), examples=examples, tolerance=float("nan"))


class Looping(nn.Module):
    def forward(self, x):
        return sum(x[at] for at in range(len(x)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Counting, r"in call 2, of 'forward': result\['scaled'\] is 50.0% off"),
        (Branching, r"shapes \[\[1\]\], of 'forward': result is 200.0% off. Does the model branch on a size of 1"),
        (Looping, r"in call 2, of 'forward': it raises input 'x' must be f32\[3\]"),
    ],
)
def test_what_export_bakes_in_is_an_error(model, message):
    with pytest.raises(ValueError, match=message):
        fxlower.lower(model(), examples=[(torch.ones(3),), (torch.ones(4),)])


@pytest.mark.parametrize(
    ("examples", "error", "message"),
    [
        (None, TypeError, "a model with `examples`"),
        ([], ValueError, "no example"),
        ([torch.ones(2)], TypeError, "a tuple of arguments"),
        ([(torch.ones(2),), (torch.ones(2, 2),)], ValueError, "same ranks"),
        ([(torch.ones(1, 3),), (torch.ones(3, 1),)], ValueError, "at least 2"),
    ],
)
def test_bad_examples(examples, error, message):
    with pytest.raises(error, match=message):
        fxlower.lower(nn.ReLU(), examples=examples)


def test_a_recurrent_layer_is_saved_for_any_length(tmp_path):
    model = nn.LSTM(5, 7, 2)
    program = reloaded(fxlower.lower(model, examples=[(torch.randn(4, 2, 5),), (torch.randn(6, 3, 5),)]), tmp_path)
    assert_close(program.run(x := torch.randn(50, 1, 5)), model(x))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 4), nn.Parameter(torch.randn(512, 4))

    def forward(self, tokens, scale):
        return (self.words(tokens) + self.places[: tokens.shape[0]]) * scale


@pytest.mark.parametrize("is_saved", [False, True])
def test_inputs_are_converted_and_a_size_error_names_its_limit(is_saved, tmp_path):
    model, examples = Positions(), [{"tokens": torch.arange(n), "scale": torch.ones(1)} for n in (3, 5)]
    program = fxlower.lower(model, examples=examples)
    program = reloaded(program, tmp_path) if is_saved else program
    wanted = model(torch.tensor([1, 8]), torch.tensor([0.1]))
    for tokens, scale in [([1, 8], [0.1]), (np.int32([1, 8]), np.float64([0.1]))]:
        assert_close(program.run(tokens=tokens, scale=scale), wanted.numpy())
    assert_close(program.run(tokens=torch.tensor([1, 8]).int(), scale=torch.tensor([0.1]).double()), wanted)
    with pytest.raises(RuntimeError, match=r"input 'tokens' must be i64"):
        program.run(tokens=[1.0], scale=[1])
    with pytest.raises(ValueError, match="input 'tokens' holds an integer that does not fit i64"):
        program.run(tokens=np.uint64([2**63]), scale=[1])
    with pytest.raises(ValueError, match="input 'scale' holds an integer that does not fit f32"):
        program.run(tokens=[1], scale=[2**24 + 1])
    with pytest.raises(RuntimeError, match=r"input 'tokens' has 600 along axis 0 \(at most 512\)"):
        program.run(tokens=[0] * 600, scale=[1])


def test_attachments(tmp_path):
    fxlower.lower(nn.ReLU(), examples=[(torch.ones(2),)]).save(tmp_path / "a.fxl", {"notes": b"one", "empty": b""})
    fxlower.load(tmp_path / "a.fxl").save(tmp_path / "b.fxl", {"notes": b"two"})
    assert fxlower.load(tmp_path / "b.fxl", verify_weights=True).attachments == {"notes": b"two", "empty": b""}
