import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlower
from tests.frontend.aten.checks import assert_each_like_eager, ramp
from tests.support import Compiled, assert_like_eager, aten_graph

aten = torch.ops.aten


def graph_of(target, *args, **kwargs):
    """One call on one input, with no metadata."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(target, (graph.placeholder("x"), *args), kwargs),))
    return torch.fx.GraphModule({}, graph)


@pytest.mark.parametrize(
    ("target", "args"),
    [
        (aten.slice.Tensor, (0, 1, None)),
        (aten.slice.Tensor, (0, -3, -1)),
        (aten.slice.Tensor, (0, 2, 5, 2)),
        (aten.slice.Tensor, (0, -4, 2**63 - 1, 3)),
        (aten.roll.default, ([5], [0])),
        (aten.roll.default, ([-1], [0])),
        (aten.flip.default, ([0],)),
        (aten.diagonal.default, (-1,)),
        (aten.tril.default, (1,)),
        (aten.repeat.default, ([2, 1, 2],)),
        (aten.diag_embed.default, (1, 0, 2)),
        (aten.median.default, ()),
    ],
)
def test_one_program_is_exact_for_every_size(executor, target, args):
    program = fxlower.lower(graph_of(target, *args), "f32[n,3]", executor=executor, fallback=False)
    for n in range(8):
        torch.testing.assert_close(program(ramp(n, 3))[0], target(ramp(n, 3), *args), equal_nan=True)


@pytest.mark.parametrize(
    ("target", "args"),
    [
        (aten.select.int, (0, 2)),
        (aten.select.int, (2, 0)),
        (aten.narrow.default, (1, 2, 2)),
        (aten.narrow.default, (1, 4, 0)),
        (aten.permute.default, ([0, 0],)),
        (aten.view.default, ([-1, -1],)),
        (aten.view.default, ([-1, 4],)),
        (aten.view.default, ([0, -1],)),
        (aten.expand.default, ([4, 3],)),
        (aten.sum.dim_IntList, ([1, -1],)),
        (aten.split_with_sizes.default, ([1, 3], 1)),
        (aten.unflatten.int, (1, [2, -1])),
        (aten.topk.default, (4,)),
        (aten.constant_pad_nd.default, ([-2, -2],)),
    ],
)
def test_a_graph_that_nothing_checked_gets_eagers_error(target, args):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        target(ramp(2, 3), *args)
    with pytest.raises(eager.type):
        fxlower.lower(graph_of(target, *args), "f32[2,3]")


def test_the_number_of_pieces_is_that_of_the_traced_graph():
    def fn(x):
        return x.split(2)

    program = fxlower.lower(aten_graph(fn, ramp(4, 3), metadata=True), "f32[n,3]")
    torch.testing.assert_close(program(ramp(4, 3)), fn(ramp(4, 3)))
    with pytest.raises(RuntimeError, match="number of results"):
        fxlower.lower(aten_graph(fn, ramp(4, 3)), "f32[n,3]")


def test_arguments_may_be_keywords_or_absent():
    program = fxlower.lower(graph_of(aten.slice.Tensor, end=2), "f32[n]", fallback=False)
    torch.testing.assert_close(program(ramp(5))[0], ramp(5)[:2])


def test_sizes_of_one_and_zero_in_a_later_call(executor):
    def fn(x):
        return x.squeeze(1) * 2, x[:, 1:] - x[:, :-1], x.unflatten(0, (2, -1)) + 1, torch.cat([x, x.new_zeros(0)], 1)

    assert_each_like_eager(fn, [(ramp(4, n),) for n in (3, 5, 1, 0)], executor)


def test_padding_in_every_mode(executor):
    def fn(x):
        return [F.pad(x, (3, 0, 1, 2), mode) for mode in ("reflect", "replicate", "circular")], F.pad(x, (-1, 2, 1, -2))

    assert_each_like_eager(fn, [(ramp(1, 2, 3, 5),), (ramp(1, 2, 6, 4),)], executor, dynamic=True)


def test_channels_last_survives(executor):
    def fn(x):
        rolled = x.roll((1, 2), (2, 3))
        return rolled, rolled.as_strided((3, 5), (7, 2), 1) + 1, F.pad(x, (1, 0, 0, 1), "reflect"), torch.cat([x, x], 1)

    assert_like_eager(fn, ramp(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), executor=executor)


def test_writes_through_views(executor):
    def fn(x):
        before = x.view(torch.int32) + 1
        x[1:, ::2] = 7
        x.diagonal(1).mul_(2)
        x.t()[0].add_(x[:, 1])
        return before, x / 1, (x + 1).unsafe_chunk(2)

    assert_like_eager(fn, ramp(4, 4), executor=executor)


def test_bits_read_at_another_width(executor):
    def fn(x):
        pairs = [(x, torch.uint8), (x, torch.int16), (x, torch.int64), (x.half(), torch.float32), (x > 0, torch.int32)]
        return [source.view(dtype).clone() for source, dtype in pairs], x.double().view(torch.int8).clone()

    assert_each_like_eager(fn, [(torch.randn(3, 8),), (torch.randn(2, 12),)], executor, rtol=0, atol=0)


def test_a_buffer_carries_state(executor):
    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(5))

        def forward(self, x):
            self.seen.copy_(self.seen.roll(-len(x)))
            self.seen[-len(x) :] = x
            return self.seen.cumsum(0)

    eager, compiled = Window(), Compiled(Window(), executor)
    for n in (2, 3, 2):
        torch.testing.assert_close(compiled(ramp(n)), eager(ramp(n)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_writes_through_as_strided(executor, dynamic):
    def fn(x, source):
        y = x * 2
        y.as_strided((2, 3), (1, 4), 1).add_(source)
        return y, torch.as_strided_scatter(x.t() + 1, source, (2, 3), (3, 1))

    assert_each_like_eager(fn, [(ramp(4, 5), ramp(2, 3)), (ramp(5, 4).t(), ramp(2, 3))], executor, dynamic=dynamic)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_as_strided_scatter_leaves_a_shared_storage_to_pytorch():
    def fn(x, source):
        return [torch.as_strided_scatter(each, source, (2,), (3,), 4) for each in (x, (x * 2)[:2])]

    compiled = assert_like_eager(fn, ramp(5, 4)[1:], ramp(2), fallback=True)
    assert compiled.fallbacks
    assert "scatter" not in compiled.op_names


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[0].fill_(7),
        lambda x: x[:, 1:].fill_(7),
        lambda x: x.diagonal().fill_(7),
        lambda x: x.copy_(x * 2),
        lambda x: x.as_strided((1,), (1,), 4).fill_(7),
    ],
)
def test_an_input_keeps_its_place_in_its_storage_through_a_write(write):
    def fn(x):
        write(x)
        around = x.as_strided((2,), (3,), 3) * 1
        x.as_strided((2,), (1,), 5).fill_(-1)
        return around, x * 1

    compiled = None
    for start in (0, 2):
        compiled = assert_like_eager(
            fn, ramp(12)[start : start + 9].view(3, 3), compiled=compiled, fallback=True, may_refuse=True
        )
    assert "reaches into the storage" in str(compiled.refusals[0])


def test_a_scatter_into_part_of_a_tensor_keeps_the_rest_of_its_storage():
    assert_like_eager(lambda x: torch.slice_scatter((x * 2)[:4], x[:1], 0, 0, 1).as_strided((8,), (1,)) + 1, ramp(8))


def test_as_strided_scatter_through_an_empty_view(executor):
    def fn(x, source):
        return torch.as_strided_scatter(x * 2, source, (0, 3), (1, 0), 2)

    assert_like_eager(fn, ramp(9), ramp(0, 3), executor=executor)
