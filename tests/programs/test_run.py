"""`run`, state and sessions. Each test holds for a lowered program, and for one that went through a file."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxlower
from tests.programs.models import ANY, Running, lowered, reloaded


@pytest.fixture(params=["lowered", "loaded"])
def finish(request, tmp_path):
    return lambda program: program if request.param == "lowered" else reloaded(program, tmp_path)


class Nested(nn.Module):
    def forward(self, x, pair, *, table, flag):
        return {"sum": x + pair[0] * table["a"], "rest": [pair[1].neg() if flag else x, (x.shape[0], None)]}


def nested_arguments(rows):
    return (torch.randn(rows), [torch.randn(rows), torch.randn(2)]), {"table": {"a": torch.randn(1)}, "flag": True}


@pytest.fixture
def nested(finish):
    args, kwargs = nested_arguments(3)
    shapes = {"x": [ANY], "pair": [[ANY], None], "table": {"a": None}, "flag": None}
    return finish(lowered(Nested(), *args, kwargs=kwargs, dynamic_shapes=shapes))


def test_it_takes_and_returns_the_models_structures(nested):
    (x, pair), kwargs = nested_arguments(5)
    expected = Nested()(x, pair, **kwargs)
    for result in (nested.run(x, pair, **kwargs), nested.run(**kwargs, pair=pair, x=x)):
        assert [type(result), type(result["rest"]), result["rest"][1]] == [dict, list, (5, None)]
        assert_close(result, expected)
    assert_close(nested(x, *pair, kwargs["table"]["a"], True), (expected["sum"], -pair[1], 5, None))


def test_arrays_give_arrays_however_they_lie(nested):
    frozen, unaligned = np.float32([2]), np.zeros(9, np.uint8)[1:].view(np.float32)
    frozen.flags.writeable, unaligned[:] = False, [1, 2]
    x = np.arange(8, dtype=np.float32)
    result = nested.run(x[::-2], (x[:4], unaligned), table={"a": frozen}, flag=True)
    assert (type(result["sum"]), result["sum"].tolist(), result["rest"][0].tolist()) == (np.ndarray, [7] * 4, [-1, -2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"flag": ...}, TypeError, r"takes \(x, pair, \*, table, flag\), but it was not given 'flag'"),
        ({"flags": 1}, TypeError, "it was given 'flags'"),
        ({"flag": False}, ValueError, "must be True, as when it was traced"),
        ({"table": {"b": 1}}, TypeError, r"input table must be a dict with the keys \['a'\]"),
        ({"pair": [1]}, TypeError, "input pair must be a list of 2"),
        ({"x": "abc"}, TypeError, "input 'x' must be a tensor"),
        ({"x": np.ma.zeros(3, np.float32)}, TypeError, "input 'x' must be a tensor"),
        ({"x": np.zeros(3, complex)}, (TypeError, RuntimeError), "input 'x' .*complex128"),
        ({"x": torch.zeros(4)}, RuntimeError, r"must be f32\[.*\].*, but is f32\[\d\]"),
        ({"x": torch.zeros(3).to_sparse()}, TypeError, "input 'x' must be a plain dense tensor"),
    ],
)
def test_bad_arguments_are_named(nested, change, error, message):
    (x, pair), kwargs = nested_arguments(3)
    with pytest.raises(error, match=message):
        nested.run(**{key: each for key, each in ({"x": x, "pair": pair} | kwargs | change).items() if each is not ...})


def test_a_hugging_face_output_is_a_dict(finish):
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertModel(config).eval()
    inputs = {"input_ids": torch.randint(9, (2, 5)), "attention_mask": torch.ones(2, 5, dtype=torch.long)}
    result = finish(lowered(model, kwargs=inputs)).run(**inputs)
    assert type(result) is dict
    assert_close(result, dict(model(**inputs)))


@dataclasses.dataclass
class Point:
    x: torch.Tensor
    y: torch.Tensor


torch.export.register_dataclass(Point)


def test_a_lowered_program_takes_registered_classes():
    class Swap(nn.Module):
        def forward(self, point):
            return Point(point.y + 1, point.x)

    point = Point(torch.randn(2), torch.randn(3))
    assert_close(lowered(Swap(), point).run(point), {"x": point.y + 1, "y": point.x})


def test_a_graph_module_in_bfloat16(finish):
    program = finish(fxlower.lower(make_fx(lambda x: x * 2)(torch.ones(2, dtype=torch.bfloat16))))
    result = program.run(np.array([1, 3], ml_dtypes.bfloat16))
    assert (result.dtype, result.tolist()) == (ml_dtypes.bfloat16, [2, 6])


def test_an_input_is_updated_in_place(finish):
    class Add(nn.Module):
        def forward(self, x, y):
            return x.add_(y).sum()

    program, x, array = finish(lowered(Add(), torch.ones(2), torch.ones(2))), torch.ones(4), np.ones(4, np.float32)
    assert (program.run(x[::2], torch.ones(2)), program.run(array[::2], np.ones(2, np.float32))) == (4, 4)
    assert x.tolist() == array.tolist() == [2, 1, 2, 1]
    with pytest.raises(ValueError, match="cannot share memory"):
        program.run(array[:2], array[1:3])
    with pytest.raises(ValueError, match="elements cannot overlap"):
        program.run(torch.ones(1).expand(2), torch.ones(2))


def test_any_tensor_gives_tensors_and_a_numpy_integer_is_a_size(finish):
    class Head(nn.Module):
        def forward(self, x, y, count):
            return x + y * count

    program = finish(lowered(Head(), torch.ones(2), torch.ones(2), 3, dynamic_shapes=[None, None, ANY]))
    assert_close(program.run(torch.ones(2), np.ones(2, np.float32), np.int64(4)), torch.full((2,), 5.0))


class Aliased(nn.Module):
    def __init__(self, alias, dtype=torch.float32):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3, dtype=dtype))
        self.register_buffer("alias", alias(self.total))

    def forward(self, x):
        self.total.add_(x)
        return self.alias * 2


def test_state_may_have_two_names_but_no_view(finish):
    program, x = finish(lowered(Aliased(lambda x: x), torch.ones(3))), torch.ones(3)
    assert [program.run(x)[0, 0] for _ in range(2)] == [2, 4]
    with pytest.raises(ValueError, match=r"cannot share memory, as do \[\['total', 'alias'\]\]"):
        lowered(Aliased(lambda x: x[0]), x)


def test_state_that_only_pytorch_can_read():
    with pytest.warns(fxlower.FallbackWarning):
        program = lowered(Aliased(lambda x: x, torch.complex32), x := torch.ones(3))
    assert [each.run(x)[0, 0] for each in (program, program, program.new_session())] == [2, 4, 2]


@torch.no_grad()
def test_state_persists_resets_and_is_a_sessions_own(finish):
    model, x = Running(), torch.randn(2, 4)
    twin = copy.deepcopy(model)
    expected = [twin(x) for _ in range(3)]
    program = finish(lowered(model, x))
    assert_close([program.run(x), program.run(x)], expected[:2])
    session = program.new_session()
    assert_close([session.run(x), program.run(x), session.run(x)], [expected[0], expected[2], expected[1]])
    program.reset()
    assert_close([program.run(x), session.run(x)], [expected[0], expected[2]])


def test_a_lowered_program_updates_the_models_tensors_and_saves_their_first_values(tmp_path):
    model, x = Running(), torch.randn(2, 4)
    program = lowered(model, x)
    first = program.run(x)
    assert_close(model.total * model.calls, first)
    assert_close(reloaded(program, tmp_path).run(x), first)


def test_sessions_run_on_threads_at_once(finish):
    program = finish(lowered(Running(), torch.ones(2, 4), dynamic_shapes=[{0: ANY}]))

    def converse(rows):
        session = program.new_session()
        return [session.run(torch.ones(rows, 4)) for _ in range(100)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(converse, range(2, 10))), list(map(converse, range(2, 10))), rtol=0, atol=0)


def test_sizes_that_only_the_trace_knows():
    """A slice whose length is 1 broadcasts, and a split's count follows from two symbolic sizes."""

    class Model(torch.nn.Module):
        def forward(self, x):
            first, second, third = x.repeat(3).split(x.shape[0])
            return first + second * third + x[:1][torch.sym_max(0, 1 - x.shape[0]) :]

    program = fxlower.lower(Model(), examples=[(torch.randn(4),), (torch.randn(6),)])
    torch.testing.assert_close(program.run(x := torch.randn(9)), Model()(x))
