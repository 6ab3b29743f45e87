import itertools

import pytest
import torch
import torch.nn.functional as F

from fxlower.frontend.lowering import CORE_DTYPES, Scalar
from fxlower.frontend.rules.promotion import result_type
from fxlower.ir import Builder, DType, TensorType
from fxlower.ops import Tensor
from tests.frontend.aten.checks import EXACT, INF, NAN, assert_each_like_eager, assert_raises_like_eager, ramp
from tests.support import Compiled, assert_like_eager

SPECIAL = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, -7e30])


def test_result_type_agrees_with_torch_on_every_pair():
    builder = Builder()
    operands = [(number, number) for number in (True, 3, 2.5)]
    operands += [
        (torch.zeros(shape, dtype=dtype), Tensor(builder, builder.input(TensorType(core, shape))))
        for dtype, core in CORE_DTYPES.items()
        for shape in ((), (2,))
    ]
    operands.append((2.5, Scalar(builder, builder.input(TensorType(DType.F64, ())))))
    for (a, lowered_a), (b, lowered_b) in itertools.product(operands, repeat=2):
        assert result_type(lowered_a, lowered_b) is CORE_DTYPES[torch.result_type(a, b)], (a, b)


def test_promotion_is_eagers_and_not_numpys(executor):
    def fn(i64, i32, i8, u8, f32):
        double = torch.tensor(0.1, dtype=torch.float64)
        return (
            *(i64 + f32, i64 * 1.5, i64 / i64, i64.sqrt(), i8.sqrt(), f32 + double, i32 * double, u8.sum(), u8 + i8),
            *(i32 + i64[0], i32.clamp(-0.5, 1.5), i32.cumsum(0), (i32 > 0).sum(), torch.arange(0, 0.3, 0.1)),
        )

    dtypes = torch.int64, torch.int32, torch.int8, torch.uint8, torch.float32
    assert_like_eager(fn, *(ramp(5, dtype=dtype) for dtype in dtypes), executor=executor)


def test_the_default_dtype_decides_what_integers_become():
    torch.set_default_dtype(torch.float64)
    try:
        assert_like_eager(lambda x: (x / 3, x * 0.1, torch.ones(2), x.exp()), torch.arange(4))
    finally:
        torch.set_default_dtype(torch.float32)


def test_integers_wrap(executor):
    def fn(u8, i8, i64):
        return u8 + 300, u8 > -1, (u8 * u8).float(), -u8, i8.abs(), i8 // -1, i64**39, i64 << 62, (i64 * 2**62).sum()

    u8, i8 = torch.tensor([200, 0, 255], dtype=torch.uint8), torch.tensor([-128, 127, 5], dtype=torch.int8)
    assert_like_eager(fn, u8, i8, torch.tensor([3, -3, 7]), executor=executor)


def test_negative_integer_exponents(executor):
    bases, exponents = torch.tensor([-2, -1, 0, 1, 2]).unsqueeze(1), torch.tensor([-3, -2, 0, 5])
    assert_like_eager(torch.pow, bases, exponents, executor=executor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_where_eager_does(executor, dtype):
    def fn(x, wide):
        return x * 70000.0, x / 1e-5, x + 0.1, (x + 4096) - 4096, x == 0.001, x * wide[0], wide.to(dtype).float() - wide

    wide = torch.tensor([0.3, 1234.567, 4099.0, -70000.0])
    assert_like_eager(fn, torch.tensor([0.001, 1.0, -0.37, 0.0]).to(dtype), wide, executor=executor, **EXACT)


def test_a_float16_loss_overflows_where_eagers_does(executor):
    x, target = torch.tensor([-12.0, 0.3]).half(), torch.ones(2).half()
    assert_like_eager(lambda a, b: F.soft_margin_loss(a, b, reduction="none"), x, target, executor=executor)


def test_float64_scalars_keep_their_precision(executor):
    def fn(x):
        return (
            torch.add(x, 0.1, alpha=0.3),
            F.leaky_relu(x, 0.1),
            F.layer_norm(x, [6], eps=0.1),
            F.gelu(x),
            x.lerp(-x, 0.1),
        )

    assert_like_eager(fn, ramp(6, dtype=torch.float64) / 7, executor=executor, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32])
def test_division_rounds_right_for_all_signs(executor, dtype):
    def fn(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), -7 // b, a % -3

    assert_like_eager(
        fn, ramp(23, 1, dtype=dtype), torch.tensor([5, -5, 1, -1, 4]).to(dtype), executor=executor, **EXACT
    )


def test_the_lowest_integer_divided_by_minus_one_wraps(executor):
    lowest = torch.tensor([-(2**63), 7])
    assert_like_eager(lambda a, b: (a // b, a % b), lowest, torch.tensor([-1, -1]), executor=executor)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises(executor, divide):
    x = torch.tensor([4, 5])
    assert_raises_like_eager(lambda a, b: divide(a, b), (x, x), (x, x - 4), executor)


def test_dividing_nothing_by_zero_is_no_error():
    assert_like_eager(lambda a, b: a // b, torch.zeros(0, dtype=torch.int64), torch.tensor([0]))


def test_special_values_in_binary_ops(executor):
    functions = [torch.maximum, torch.fmin, torch.atan2, torch.copysign, torch.hypot, torch.logaddexp, torch.xlogy]
    functions += [torch.pow, torch.logical_xor, torch.ge, torch.clamp_min]
    assert_like_eager(lambda a, b: [f(a, b) for f in functions], SPECIAL.unsqueeze(1), SPECIAL, executor=executor)


def test_special_values_in_float_division(executor):
    modest = SPECIAL[:-2]
    assert_like_eager(lambda a, b: (a // b, a % b, a.fmod(b)), modest.unsqueeze(1), modest, executor=executor)


def test_special_values_in_unary_ops(executor):
    functions = [torch.sign, torch.signbit, torch.trunc, torch.ceil, torch.round, torch.frac, torch.relu, torch.rsqrt]
    functions += [torch.nan_to_num, torch.isinf, torch.log2, torch.sigmoid, F.softplus, F.elu, F.hardtanh, F.logsigmoid]
    assert_like_eager(lambda x: [x**0.5, x**0, x.bool(), *(f(x) for f in functions)], SPECIAL, executor=executor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(executor, dtype):
    def fn(twos, tens):
        return twos.log2(), tens.log10()

    powers = torch.tensor([2**n for n in range(60)], dtype=dtype), torch.tensor([10**n for n in range(11)], dtype=dtype)
    assert_like_eager(fn, *powers, executor=executor, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int32])
def test_ldexp_overflows_where_eager_does(executor, dtype):
    def fn(x, exponent):
        exponents = exponent.int(), exponent.half(), exponent.float(), exponent, exponent[0]
        return [torch.ldexp(x, each) for each in exponents]

    x = torch.tensor([[0.0], [1e-30], [1e-3], [-3.0], [1e4]]).repeat(1, 8).to(dtype)
    exponent = torch.tensor([200.0, -1100, -160, -20, 0, 20, 130, 1100], dtype=torch.float64)
    assert_like_eager(fn, x, exponent, executor=executor)


def test_the_tail_of_sigmoid_keeps_its_relative_accuracy(executor):
    assert_like_eager(
        lambda x: (x.sigmoid(), F.silu(x).abs().log()), -torch.arange(80.0), executor=executor, rtol=1e-5, atol=0
    )


def test_where_selects_bools(executor):
    def fn(a, b):
        return a.where(b, ~a), a.masked_fill(b, True), a + b, a * b, a.maximum(b), a < b

    assert_like_eager(fn, ramp(7) > 0, ramp(7) % 2 == 0, executor=executor)


def test_python_numbers_may_vary_between_calls(executor):
    def fn(x, n, scale):
        return x * n, x / scale, x.clamp(max=n), torch.add(x, x, alpha=n), torch.full((2,), n)

    assert_each_like_eager(fn, [(ramp(4), n, n / 3) for n in (2, 5, 11)], executor, dynamic=True)


def test_a_symbolic_size_of_one_broadcasts(executor):
    assert_each_like_eager(lambda x, y: x[1:] + y, [(ramp(2), ramp(5)), (ramp(4), ramp(3))], executor, dynamic=True)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x.masked_fill(x > 0, -1e9), ramp(3).half()),
        (lambda x: x.clamp(1000, 2000), ramp(3, dtype=torch.int8)),
        (lambda x: x.softmax(0), ramp(3, dtype=torch.int64)),
        (lambda x: x.argmax(), ramp(3) > 0),
        (lambda x: x @ x.double(), ramp(3, 3)),
    ],
)
def test_what_eager_refuses_is_refused(fn, x):
    with pytest.raises(RuntimeError) as eager:
        fn(x)
    with pytest.raises(RuntimeError) as ours:
        Compiled(fn, fallback=True)(x)
    assert type(ours.value) is eager.type or "TorchRuntimeError" in type(ours.value).__name__


def test_a_range_of_integers_with_a_float_for_its_step():
    assert_like_eager(lambda x: torch.arange(len(x), -len(x), -2.0, dtype=torch.int64), torch.ones(5), dynamic=True)
