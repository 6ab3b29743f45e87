import inspect
import warnings

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fxlower
from fxlower.frontend.lowering import LOWERINGS
from tests.support import Compiled, assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")


@torch.library.custom_op("fxlower_runtime_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("fxlower_runtime_test::liar", mutates_args=())
def liar(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


@torch.library.custom_op("fxlower_runtime_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


twice.register_fake(torch.empty_like)
liar.register_fake(torch.empty_like)


def with_a_gap(x):
    y = x.sin()
    z = twice(y)
    return z + twice(y.cos()) + y


def steps(compiled):
    return [name.removeprefix("fxlower::") for name in compiled.graphs[0].observer.steps]


def test_one_warning_says_what_and_why(executor):
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled = assert_like_eager(with_a_gap, torch.randn(3), executor=executor, fallback=True)
    (warning,) = (each for each in caught if each.category is fxlower.FallbackWarning)
    assert "twice.default(f32[3])" in str(warning.message)
    assert "no lowering" in str(warning.message)
    assert steps(compiled) == [executor, *["fxlower_runtime_test.twice.default"] * 2, executor]


def test_without_fallback_the_error_names_the_op_and_the_line():
    line = inspect.getsourcelines(with_a_gap)[1] + 2
    with pytest.raises(RuntimeError, match=rf"twice.default\(f32\[3\]\) at .*test_fallback.py:{line}:"):
        torch.compile(with_a_gap, backend="fxlower", options={"fallback": False})(torch.randn(3))


def test_a_bug_in_a_lowering_is_an_error(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda ctx, x: {}["missing"])
    with pytest.raises(RuntimeError, match="KeyError"):
        Compiled(torch.sin, fallback=True)(torch.randn(3))


def test_a_wrong_fake_implementation_cannot_overrun_memory(executor):
    with pytest.raises(RuntimeError, match=r"liar.* returned torch.float32\[1\].* declares f32\[100000\]"):
        Compiled(lambda x: liar(x) + 1, executor, fallback=True)(torch.randn(100_000))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.view_as_real(torch.complex(x, x * 2).asinh() * 1j).sum(-1).exp(),
        lambda x: torch.complex(x, x).conj().cumprod(0).conj().imag + 1,
        lambda x: (x.to(torch.float8_e4m3fn).float() + 1, x.to("meta").sin().shape[0]),
        lambda x: torch.linalg.qr(x.t() + 1),
        lambda x: torch.unique((x * 2).round()).exp(),
        lambda x: (bump(x), x * 2)[1],
        lambda x: (torch.rand_like(x.t() * 2) + torch.randn(x.shape[0]), torch.rand(2)),
    ],
)
def test_what_stays_in_pytorch_is_right(fn, dynamic, executor):
    assert assert_like_eager(fn, torch.randn(3, 4), executor=executor, dynamic=dynamic, fallback=True).fallbacks


def test_a_wrapped_op_is_reported_by_its_own_name():
    compiled = assert_like_eager(lambda x: (bump(x), x * 2)[1], torch.ones(2), fallback=True)
    assert compiled.fallbacks == ["fxlower_runtime_test.bump.default"]


def test_other_devices_stay_in_pytorch():
    compiled = Compiled(lambda x, y: (x.sin() + 1, y.cos()), fallback=True)
    far, near = compiled(torch.empty(2, device="meta"), torch.zeros(2))
    assert (far.device.type, near.tolist()) == ("meta", [1, 1])
    assert compiled.fallbacks == ["aten.sin.default", "aten.add.Tensor"]


def test_a_wrapper_subclass_is_compiled_through(executor):
    def fn(x):
        return (x @ x.t()).relu() + 1

    x = TwoTensor(torch.randn(3, 4), torch.randn(3, 4))
    got, want = Compiled(fn, executor)(x), fn(x)
    torch.testing.assert_close((got.a, got.b), (want.a, want.b))


def test_a_subclass_keeps_its_own_functions(executor):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is torch.sin else result

    x = torch.randn(3)
    result = Compiled(lambda x: torch.sin(x) + 1, executor)(x.as_subclass(Doubling))
    torch.testing.assert_close(result.as_subclass(torch.Tensor), 2 * x.sin() + 1)


def test_a_subclass_keeps_its_type(executor):
    class Tagged(torch.Tensor):
        pass

    result = Compiled(lambda x: x.exp() + 1, executor)(torch.zeros(2).as_subclass(Tagged))
    assert (type(result), result.tolist()) == (Tagged, [2, 2])


def test_a_sparse_tensor_between_compiled_steps(executor):
    def fn(x, y):
        return torch.sparse.mm(x.relu().to_sparse(), y.sin()).cos()

    assert_like_eager(fn, torch.randn(4, 4), torch.randn(4, 3), executor=executor, fullgraph=False, fallback=True)


def test_a_weight_is_not_written_out_for_a_later_run(executor):
    def fn(x, weight):
        return twice(x @ weight.t()) @ weight.t()

    compiled = assert_like_eager(fn, torch.randn(2, 3), torch.randn(3, 3), executor=executor, fallback=True)
    (graph,) = compiled.graphs
    runs = [step for step in graph.plan(graph.settings({})).artifact.plan.steps if hasattr(step, "code")]
    assert [[each.shape for each in run.allocations] for run in runs] == [[(2, 3)]] * 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": {"executer": "onnx"}}, "unknown fxlower option 'executer': use one of executor, fallback"),
        ({"options": {"executor": "gpu"}}, "use one of 'auto', 'numpy', 'onnx', 'native'"),
        ({"options": {"freeze": 1}}, "use one of True, False"),
        ({"mode": "fastest"}, "use one of 'default', 'lite', 'reduce-overhead'"),
    ],
)
def test_bad_options_list_the_good_ones(how, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.sin, backend="fxlower", **how)(torch.ones(2))


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes_are_accepted_and_steps_show_in_the_profiler(mode):
    compiled, x = torch.compile(lambda x: x.sin() + 1, backend="fxlower", mode=mode), torch.randn(3)
    first = compiled(x)
    with torch.profiler.profile() as profile:
        compiled(-x)
    torch.testing.assert_close(first, x.sin() + 1)
    assert any(event.name in ("fxlower::native", "fxlower::onnx") for event in profile.events())
