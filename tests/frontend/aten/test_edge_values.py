"""Values at which a formula that is right on paper parts from eager's kernel."""

import pytest
import torch
import torch.nn.functional as F

import fxlower
from tests.frontend.aten.checks import EXACT, INF, NAN, assert_each_like_eager, ramp
from tests.support import Compiled, assert_like_eager, fx_graph

aten = torch.ops.aten


def constant_rows(width, dtype=torch.float32):
    return torch.tensor([3.3, -0.1, 1e4 / 3, 0], dtype=dtype)[:, None].repeat(1, width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dynamic", [False, True])
def test_layer_norm_of_constant_rows_is_its_bias(executor, dtype, dynamic):
    def fn(x, bias):
        return torch.native_layer_norm(x, x.shape[1:], None, bias, 1e-12)[:2]

    calls = [(constant_rows(n, dtype), ramp(n, dtype=dtype)) for n in (7, 384, 1001)]
    assert_each_like_eager(fn, calls, executor, dynamic=dynamic, **EXACT)


def test_statistics_of_constant_data_are_exact(executor):
    def fn(x):
        grouped = torch.native_group_norm(x[None], None, None, 1, 4, 999, 2, 1e-12)
        return grouped, torch.native_batch_norm(x.expand(3, -1, -1), None, None, None, None, True, 0.1, 1e-12)

    for result, mean, inverse_deviation in Compiled(fn, executor)(torch.full((4, 999), 3.3)):
        assert not result.any()
        assert mean.eq(3.3).all()
        torch.testing.assert_close(inverse_deviation, torch.full_like(mean, 1e6))
    assert_like_eager(lambda x: torch.std_mean(x, 1), constant_rows(999, torch.float64), executor=executor, **EXACT)


def test_constant_rows_add_nothing_to_the_gradient_of_a_norms_weight(executor):
    weight = torch.ones(384, requires_grad=True)
    compiled = Compiled(lambda x: F.layer_norm(x, [384], weight, eps=1e-12).sum(), executor)
    assert not torch.autograd.grad(compiled(constant_rows(384)), weight)[0].any()


@pytest.mark.parametrize("first", [1e5, INF, NAN])
def test_a_norm_is_not_thrown_by_its_first_element(executor, first):
    def fn(x):
        mean = torch.native_batch_norm(x[None], None, None, None, None, True, 0.1, 1e-5)[1]
        return F.layer_norm(x, [4096])[:, 1:2048].clone(), mean

    x = torch.randn(3, 4096)
    x[0, 0] = x[1, 2048] = first
    assert_like_eager(fn, x, executor=executor, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_products_scaled_by_zero(executor, dtype, size):
    """Eager reads no factor where it calls BLAS, which is not for 16 bits or for a small `baddbmm`."""

    def fn(c, a):
        return [
            [torch.addmm(c, a[0], c, **how), torch.addmv(c[0], a[0], c[0], **how)]
            + [add(c, a, a, **how) for add in (torch.addbmm, torch.baddbmm)]
            for how in ({"alpha": 0}, {"alpha": 0, "beta": 0}, {"alpha": 0.0, "beta": 2})
        ]

    a = torch.full((2, size, size), NAN, dtype=dtype)
    assert_like_eager(fn, ramp(size, size, dtype=dtype), a, executor=executor)


@pytest.mark.parametrize(("dtype", "name"), [(torch.int64, "i64[]"), (torch.float64, "f64[]")])
def test_scales_of_a_product_that_turn_out_to_be_zero(executor, dtype, name):
    def fn(c, a, alpha, beta):
        return aten.addmm.default(c, a, a, alpha=aten.item.default(alpha), beta=aten.item.default(beta))

    program = fxlower.lower(fx_graph(fn), "f32[4,4]", "f32[4,4]", name, name, executor=executor, fallback=False)
    c, a = ramp(4, 4), ramp(4, 4)
    c[0, 0] = a[3, 3] = NAN
    for scales in torch.tensor([[2, 3], [0, 3], [2, 0], [0, 0]], dtype=dtype):
        torch.testing.assert_close(program(c, a, *scales)[0], fn(c, a, *scales), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_zero_keeps_its_sign_at_a_bound(executor, dtype):
    def fn(x):
        return x.relu(), F.relu6(x), x.clamp(max=0), x.clamp(min=-0.0), x.clamp(-1, -0.0)

    x = torch.tensor([0.0, -0.0] * 20, dtype=dtype)
    for result in Compiled(fn, executor)(x):
        assert result.signbit().equal(x.signbit())


def test_silu_keeps_its_tail(executor):
    assert_like_eager(F.silu, torch.linspace(-80, 0, 400), executor=executor, rtol=2e-6, atol=0)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)], ids=str)
def test_gradients_of_activations_with_mixed_dtypes(executor, dtypes):
    def fn(grad, x):
        return aten.threshold_backward(grad, x, 0.5) + 1, aten.mish_backward(grad, x).float()

    assert_like_eager(fn, *(ramp(9, dtype=dtype) / 4 for dtype in dtypes), executor=executor)
    assert_like_eager(aten.mish_backward, *(ramp(9, dtype=dtype) for dtype in dtypes), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_the_gradient_of_a_vectors_nll_loss_reads_the_first_target(executor, reduction):
    def fn(grad, x, target, total):
        return aten.nll_loss_backward(grad, x, target, None, reduction, -100, total)

    assert_like_eager(fn, torch.tensor(3.0), ramp(3), torch.tensor([2, 0, 1]), torch.tensor(2.0), executor=executor)


def test_trilinear_over_an_axis_that_no_factor_has(executor):
    def fn(*factors):
        return [aten._trilinear(*factors, [1], [1], [1], summed, axis) for summed in ([], [1], [2]) for axis in (0, 1)]

    assert_like_eager(fn, *torch.randn(3, 3, 4), executor=executor)


def test_the_largest_difference_skips_nan_in_cdist_alone(executor):
    x = torch.tensor([[NAN, 1, 4], [0, 1, 2], [0, 0.5, INF]])
    assert_like_eager(lambda x: (torch.cdist(x, x, INF), torch.pdist(x, INF)), x, executor=executor)


def test_a_lone_entry_of_a_range_is_its_start(executor):
    def fn(x):
        return [space(*ends, 1) for space in (torch.linspace, torch.logspace) for ends in ((x, 0), (2, x))]

    assert_like_eager(fn, torch.tensor(INF), executor=executor)
